"""Hand each step to XLA's own collective, in place of its table.

    %1 = reduce_scatter %0 axes=[x] program=scatter after=0 op=max
    %2 = all_gather %1 axes=[x] program=gather after=2

becomes

    %1 = all_to_all %0 axes=[x] using=xla
    %2 = fold %1 rows=3 op=max axes=[x]
    %3 = all_gather %2 axes=[x] using=xla
"""

from __future__ import annotations

from dataclasses import replace

from schedc.ir import ops
from schedc.ir.builder import Builder, map_stages, rewrite
from schedc.ir.check import Level, contract
from schedc.ir.module import Body, Module
from schedc.support.errors import SchedcError


@contract(needs=Level.REQUESTED)
def native(module: Module) -> Module:
    if module.topology.has_failures or any(program.mesh for program in module.programs):
        raise SchedcError(
            f"this {module.algorithm} schedule is irregular, so XLA has no collectives for its "
            "steps; drop native=True, or compile with algorithm='torus' on a topology without "
            "failures"
        )
    return replace(map_stages(module, _native), programs=())


def _native(module: Module) -> Body:
    payload_of: dict[str, str] = {}
    """For the result of each lossy step, the `compress` that now makes its errors."""

    def rule(builder: Builder, op: ops.Op) -> str | None:
        if isinstance(op, ops.Error) and op.args[0] in payload_of:
            return builder.add(ops.Error((payload_of[op.args[0]],)))
        if not isinstance(op, ops.Collective):
            return None
        if not isinstance(op, ops.ReduceScatter) or (op.op == "sum" and not op.codec):
            plain = replace(op, pieces=1, phase=None, program=None, after=None)
            return builder.add(replace(plain, using=ops.NATIVE))
        rows, (value,) = module.topology.group_size(op.axes), op.args
        sent = []

        def exchange(data: str) -> str:
            sent.append(data)
            return builder.add(ops.AllToAll((data,), axes=op.axes, using=ops.NATIVE))

        if op.codec:
            program, width = module.program(op), builder.size(value)
            slot = program.unit(width) if program else width // (rows * op.pieces)
            value = builder.through_payloads(value, op.codec, slot, exchange)
        else:
            value = exchange(value)
        result = builder.add(ops.Fold((value,), rows=rows, op=op.op, axes=op.axes))
        payload_of[result] = sent[0]
        return result

    return rewrite(module, rule)
