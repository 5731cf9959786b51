"""Fuse and cancel slices and pads, drop what nothing uses, and round wide sums early.

    %1 = pad %0 length=9
    %2 = slice %1 start=0 stop=4  # All of %0
    %3 = all_reduce %2 axes=[x]

becomes

    %1 = all_reduce %0 axes=[x]
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from schedc.ir import ops
from schedc.ir.builder import Builder, map_stages, rewrite, rewrite_stages
from schedc.ir.check import Level, contract
from schedc.ir.module import Body, Module


@contract(needs=Level.REQUESTED)
def simplify(module: Module) -> Module:
    return map_stages(map_stages(rewrite_stages(module, _fused), _live), _narrowed).pruned()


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


def _narrowed(module: Module) -> Body:
    """Round each shard of a wide sum before it is gathered, which halves the bytes of the gather
    and changes no bit of the results.

    %2 = reduce_scatter %1 axes=[x]             %2 = reduce_scatter %1 axes=[x]
    %3 = all_gather %2 axes=[x]          =>     %3 = scale %2 axes=[x]
    %4 = scale %3 axes=[x]                      %4 = cast %3 dtype=bfloat16
    %5 = cast %4 dtype=bfloat16                 %5 = all_gather %4 axes=[x]
    """
    body = module.body
    # With failed chips, the divisor of a mean may differ from chip to chip.
    if module.compression or module.topology.failed_chips or not (endings := _endings(module)):
        return body
    early = {op.name for op in body.ops if isinstance(op, ops.ReduceScatter) and op.name in endings}
    for op in body.ops:
        if op.name in endings and not (early.isdisjoint(op.args) or isinstance(op, ops.Cast)):
            if not early.issuperset(op.args):
                return body
            early.add(op.name)

    def rule(builder: Builder, op: ops.Op) -> str | None:
        if isinstance(op, ops.ReduceScatter) and op.name in early:
            value = builder.add(op)
            for step in endings[op.name]:
                value = builder.add(replace(step, args=(value,)))
            return value
        is_done = isinstance(op, ops.Scale | ops.Cast) and body[op.name].args[0] in early
        return op.args[0] if is_done else None

    return rewrite(module, rule) if early else body


def least_share(module: Module) -> float:
    """The part of its collectives' bytes that is still sent, at the least, once it is narrowed."""
    casts = (op for op in module.body.ops if isinstance(op, ops.Cast) and _narrows(module, op))
    ratios = (module.types[op.name].nbytes / module.types[op.args[0]].nbytes for op in casts)
    return 1 if module.compression else (1 + min(ratios, default=1)) / 2


def _endings(module: Module) -> dict[str, tuple[ops.Op, ...]]:
    """For each value that is only moved, scaled and then rounded, those scales and that cast."""
    uses: dict[str, set[tuple[ops.Op, ...]]] = defaultdict(set)
    for result in module.body.results:
        uses[result].add(())
    endings = {}
    for op in reversed(module.body.ops):
        ending: tuple[ops.Op, ...] = ()
        if len(uses[op.name]) == 1 and all(uses[op.name]):
            ending = endings[op.name] = uses[op.name].pop()
        if isinstance(op, ops.Cast) and _narrows(module, op):
            ending = (replace(op, args=(), name=""),)
        elif isinstance(op, ops.Scale) and ending:
            ending = replace(op, args=(), name=""), *ending
        elif not _moves(op):
            ending = ()
        for arg in op.args:
            uses[arg].add(ending)
    return endings


def _narrows(module: Module, op: ops.Cast) -> bool:
    return module.types[op.name].nbytes < module.types[op.args[0]].nbytes


def _moves(op: ops.Op) -> bool:
    """A gather without a table may stand for a kernel, whose types are settled."""
    return (
        bool(op.program)
        if isinstance(op, ops.AllGather)
        else isinstance(op, ops.Slice | ops.Concat)
    )
