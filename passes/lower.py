"""Give each step the table that it asks for, and mark the entries that compress.

    %1 = all_gather %0 axes=[x] using=ring phase=0

becomes

    program ring3_gather members=3 slots=1 shifts=[3] { ... }
    %1 = all_gather %0 axes=[x] phase=0 program=ring3_gather

`using` may also name a table that the module already holds, as for a user's algorithm.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from schedc.ir import ops
from schedc.ir.builder import Builder, rewrite_stages
from schedc.ir.check import Level, contract
from schedc.ir.module import Module, Type
from schedc.ir.program import BANK, DST, ENCODE, FLAGS, SRC, STOP, Program, registered
from schedc.passes.decompose import named, request_for
from schedc.planners import TABLES
from schedc.planners.plan import TableWriter
from schedc.support.errors import unknown


@contract(needs=Level.DECOMPOSED, gives=Level.LOWERED)
def lower(module: Module, writers: Mapping[str, TableWriter] = TABLES) -> Module:
    programs = dict(module.tables)
    written: dict[tuple[ops.Collective, Type], str] = {}

    def rule(builder: Builder, op: ops.Op) -> str | None:
        if not isinstance(op, ops.Collective) or op.using in (None, ops.NATIVE, ops.KERNEL):
            return None
        kind = replace(op, args=(), name="", phase=None), builder.types[op.args[0]]
        if kind not in written:
            written[kind] = registered(_program(module, writers, *kind), programs)
        return builder.add(replace(op, using=None, pieces=1, program=written[kind]))

    lowered = rewrite_stages(module, rule)
    return replace(lowered, programs=tuple(programs.values()))


def _program(
    module: Module, writers: Mapping[str, TableWriter], op: ops.Collective, operand: Type
) -> Program:
    if op.using and op.using in writers:
        program = named(writers[op.using](request_for(module, op, operand)), op)
    elif op.using in module.tables:
        program = module.tables[op.using]
    else:
        raise unknown("table", op.using, writers)
    if not ops.hop_codec(op):
        return program
    table = program.table.copy()
    banks = module.compression is not None and module.compression.error_feedback
    hops = table[:, SRC] != table[:, DST]
    if banks:
        # A chip that only relays has no residual to keep an error in, so it makes none.
        hops &= table[:, STOP] <= program.slots
    table[hops, FLAGS] |= ENCODE | BANK * banks
    return replace(program, name=f"{program.name}_lossy", table=table)
