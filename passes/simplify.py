"""Fuse and cancel slices and pads, and drop what nothing uses.

    %1 = pad %0 length=9
    %2 = slice %1 start=0 stop=4  # All of %0
    %3 = all_reduce %2 axes=[x]

becomes

    %1 = all_reduce %0 axes=[x]
"""

from __future__ import annotations

from dataclasses import replace

from schedc.ir import ops
from schedc.ir.builder import Builder, map_stages, rewrite, rewrite_stages
from schedc.ir.check import Level, contract
from schedc.ir.module import Body, Module
from schedc.passes.narrow import narrowed


@contract(needs=Level.REQUESTED)
def simplify(module: Module) -> Module:
    return map_stages(map_stages(rewrite_stages(module, _fused), _live), narrowed).pruned()


def _fused(builder: Builder, op: ops.Op) -> str | None:
    if not isinstance(op, ops.Slice | ops.Pad):
        return None
    inner, rows = builder.ops[op.args[0]], op.rows
    if not isinstance(inner, ops.Slice | ops.Pad) or inner.rows != rows:
        return None
    match op, inner:
        case ops.Pad(), ops.Pad():
            return builder.add(replace(op, args=inner.args))
        case ops.Slice(), ops.Slice():
            return builder.slice(inner.args[0], inner.start + op.start, inner.start + op.stop, rows)
        case ops.Slice(start=0), ops.Pad() if op.stop * rows == builder.size(inner.args[0]):
            return inner.args[0]
    return None


def _live(module: Module) -> Body:
    return rewrite(replace(module, body=replace(module.body, ops=module.body.live)))
