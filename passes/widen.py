"""Sum a mean of 8- or 16-bit integers in int32, unless its spec names a type in `accumulate`.

schedc's own schedules never sum so narrowly, but stored and hand-written ones may, and would wrap.

    %1 = all_reduce %0 axes=[x] : int8[4]
    %2 = cast %1 dtype=float32

becomes

    %1 = cast %0 dtype=int32
    %2 = all_reduce %1 axes=[x] : int32[4]
    %3 = cast %2 dtype=float32
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from schedc.ir import ops
from schedc.ir.builder import Builder
from schedc.ir.check import Level, contract
from schedc.ir.module import Module
from schedc.ir.specs import Reduction
from schedc.support.errors import warn


@contract(needs=Level.REQUESTED)
def widen(module: Module) -> Module:
    if not (wide := _narrow_sums(module)):
        return module
    warn(
        "this schedule sums a mean in its own 8 or 16 bits, where it would wrap, so it is summed "
        "in int32; to keep the narrow sum, name that type in the spec's accumulate"
    )
    body, types, builder = module.body, module.types, Builder(module)

    def rule(builder: Builder, op: ops.Op) -> str:
        # A plain sum that shares a bucket with the mean is cast back, and so wraps as before.
        wanted = ["int32" if op.name in wide else types[arg].dtype for arg in body[op.name].args]
        return builder.add(replace(op, args=tuple(map(builder.cast, op.args, wanted))))

    new = builder.copy(body, rule)
    outputs = [builder.cast(new[name], types[name].dtype) for name in body.outputs]
    kernels = tuple(replace(k, operand=new[k.operand], result=new[k.result]) for k in body.kernels)
    return replace(module, body=replace(builder.body(outputs), kernels=kernels))


def _narrow_sums(module: Module) -> set[str]:
    """The ops that make such a sum, or read one on its way to the mean."""
    means: dict[str, list[str]] = defaultdict(list)
    for number, spec in enumerate(module.specs):
        if isinstance(spec, Reduction) and spec.outgrows_its_type:
            means[spec.dtype].append(module.body.outputs[number])
    found: set[str] = set()
    for dtype, outputs in means.items():
        for op in module.body.behind(*outputs):
            sums = isinstance(op, ops.Reducing | ops.Fold | ops.Add)
            if (sums or found.intersection(op.args)) and module.types[op.args[0]].dtype == dtype:
                found.add(op.name)
    return found
