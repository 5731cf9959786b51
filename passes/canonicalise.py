"""Drop axes of length 1, and collectives that have nothing to move.

    %1 = all_reduce %0 axes=[x,y]  # x has one chip
    %2 = all_reduce %1 axes=[x]

becomes

    %1 = all_reduce %0 axes=[y]
"""

from __future__ import annotations

from dataclasses import replace

from schedc.ir import ops
from schedc.ir.builder import Builder, rewrite_stages
from schedc.ir.check import Level, contract
from schedc.ir.module import Module


@contract(needs=Level.REQUESTED)
def canonicalise(module: Module) -> Module:
    return rewrite_stages(module, _canonical)


def _canonical(builder: Builder, op: ops.Op) -> str | None:
    if not isinstance(op, ops.Collective) or op.program or op.using:
        return None
    topology = builder.module.topology
    if topology.groups(op.axes).shape[1] == 1 or builder.size(op.args[0]) == 0:
        return op.args[0]
    return builder.add(replace(op, axes=tuple(a for a in op.axes if topology.length(a) > 1)))
