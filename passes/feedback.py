"""Keep every compression error as the next step's residual.

An error arises in the layout of some shard or colour. Walking the ops backwards, and undoing each
one's movement, brings it home to the place in the input that it belongs to.

    %2 = add %0, %1  # The input and the last residual
    %3 = pad %2 length=256
    %4 = compress %3 codec=sign length=256

becomes

    %2 = add %0, %1
    %3 = pad %2 length=256
    %4 = compress %3 codec=sign length=256
    %5 = error %4
    %6 = slice %5 start=0 stop=250
    keep %6 kind=residual index=0
"""

from __future__ import annotations

from collections import defaultdict
from functools import reduce

from schedc.ir import ops
from schedc.ir.builder import Builder, map_stages
from schedc.ir.check import Level, contract
from schedc.ir.module import Body, Keep, Module
from schedc.support.errors import SchedcError


@contract(needs=Level.COMPRESSED)
def feedback(module: Module) -> Module:
    if module.compression is None or not module.compression.error_feedback:
        return module
    return map_stages(module, _with_residuals)


def _with_residuals(module: Module) -> Body:
    if any(keep.kind == "residual" for keep in module.body.keeps):
        return module.body
    for step in module.body.collectives:
        if ops.hop_codec(step) and not (step.using or step.program):
            raise SchedcError(
                f"pass feedback cannot take this module; %{step.name} = {step.opcode} compresses "
                "each hop, and has no hops yet; run decompose first"
            )
    builder = Builder(module)
    renamed = builder.copy(module.body)
    _pull_back(builder)
    return builder.finish(module.body, renamed)


def _pull_back(builder: Builder) -> None:
    # For each value, the errors that are shaped like it, and those shaped like a slice of it.
    whole: dict[str, list[str]] = defaultdict(list)
    sliced: dict[str, list[tuple[ops.Slice, str]]] = defaultdict(list)
    for op in reversed(list(builder.ops.values())):
        lossy = isinstance(op, ops.ReduceScatter) and op.codec is not None
        if lossy or isinstance(op, ops.Compress | ops.Expand):
            whole[op.args[0]].append(builder.add(ops.Error((op.name,))))
        if parts := sorted(sliced[op.name], key=lambda part: part[0].start):
            whole[op.name].append(builder.concat([error for _, error in parts], parts[0][0].rows))
        if not whole[op.name]:
            continue
        error = reduce(lambda a, b: builder.add(ops.Add((a, b))), whole[op.name])
        match op:
            case ops.Add() if isinstance(state := builder.ops[op.args[1]], ops.State):
                builder.keeps.append(Keep("residual", state.index, error))
            case ops.Scale(times=1, axes=()):
                whole[op.args[0]].append(builder.add(ops.Scale((error,), times=op.over)))
            case ops.Slice():
                sliced[op.args[0]].append((op, error))
            case ops.Pad() | ops.Concat():
                lengths = [builder.size(arg) // op.rows for arg in op.args]
                for arg, part in zip(op.args, builder.split(error, lengths, op.rows), strict=True):
                    whole[arg].append(part)
            case ops.Transpose():
                whole[op.args[0]].append(builder.add(op.inverse(error)))
            case ops.ReduceScatter():
                whole[op.args[0]].append(builder.add(ops.Embed((error,), axes=op.axes)))
            case _:
                raise SchedcError(f"an error cannot be fed back through {op.opcode}")
