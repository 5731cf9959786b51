"""Mark the collectives that kernels carry out. No DMA leaves its slice, so the rest is split off.

    %1 = all_reduce %0 axes=[slice,x,y]

becomes

    %1 = reduce_scatter %0 axes=[x,y] using=kernel
    %2 = all_reduce %1 axes=[slice]
    %3 = all_gather %2 axes=[x,y] using=kernel
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from schedc.ir import ops
from schedc.ir.builder import Builder, rewrite_stages
from schedc.ir.check import Level, contract
from schedc.ir.module import Module
from schedc.ir.region import LANES
from schedc.passes.decompose import around_fast_axes
from schedc.support.errors import SchedcError


@contract(needs=Level.COMPRESSED)
def outline(module: Module) -> Module:
    return rewrite_stages(module, _outlined)


def _outlined(builder: Builder, op: ops.Op) -> str | None:
    if not isinstance(op, ops.Collective) or op.using or op.program:
        return None
    topology = builder.module.topology
    across = tuple(axis for axis in op.axes if axis in topology.dcn_axes)
    if across == op.axes:
        return None
    if ops.hop_codec(op) and set(builder.module.compressed_axes(op.axes)) - set(across):
        return None  # A kernel encodes for itself, so this one is for the other backend.
    if across and topology.failed_chips:
        raise SchedcError("slices with failed chips do not line up for a kernel in each")

    def inside(part: ops.Collective) -> str:
        return builder.add(replace(part, using=ops.KERNEL))

    def between(part: ops.Collective) -> str:
        if isinstance(part, ops.Reducing) and part.codec:
            shard, total = builder.size(part.args[0]), builder.size(op.args[0])
            part = replace(part, codec=part.codec.for_chunk(shard, total))
        return builder.add(part)

    if not across:
        return inside(op)
    codec = ops.hop_codec(op)
    alignment = int(np.lcm(16 * LANES, codec.alignment if codec else 1))
    return around_fast_axes(builder, op, across, alignment, between, inside)
