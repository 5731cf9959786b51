"""Lay a request's tensors out for kernels: one bucket for those that are alike, in tile order.

    %1 = all_reduce %0 axes=[x]  # of a matrix
    %3 = all_reduce %2 axes=[x]

becomes

    %1 = transpose %0 shape=[2,8,4] order=[0,2,1]
    %3 = concat %1, %2
    %4 = all_reduce %3 axes=[x]

and the slices and the transpose that undo it.

A TPU stores a matrix as tiles of 8 x 128. Taken tile by tile it is already the rows of 128 that a
kernel reads, so XLA makes no copy for these transposes, as it would for a plain reshape.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from schedc.ir import ops, specs
from schedc.ir.builder import Builder, from_specs, rows_of
from schedc.ir.check import Level, contract
from schedc.ir.device.wire import tile_rows
from schedc.ir.module import Module
from schedc.ir.region import LANES


@contract(needs=Level.REQUESTED)
def arrange(module: Module) -> Module:
    """It leaves alone a body that any pass has changed, and tensors with state or a budget."""
    codec = module.compression.codec if module.compression else None
    fresh = from_specs(module.specs, module.topology, module.algorithm, module.compression)
    if module.body != fresh.body or module.stateful or getattr(codec, "per_tensor", False):
        return module
    # Tensors of a bucket start at whole blocks, so that no block spans two.
    alignment = getattr(codec, "alignment", 1)
    builder = Builder(module)
    buckets: dict[specs.Spec, list[int]] = defaultdict(list)
    for index, spec in enumerate(module.specs):
        buckets[replace(spec, shape=(1,), axes=spec.axes_in(module.topology))].append(index)
    outputs: dict[int, str] = {}
    for bucket in buckets.values():
        results = _bucket(builder, bucket, alignment if len(bucket) > 1 else 1)
        outputs.update(zip(bucket, results, strict=True))
    return replace(module, body=builder.body([outputs[i] for i in range(len(module.specs))]))


def without_tile_order(module: Module) -> Module:
    """Less the transposes that `arrange` adds, for pricing: they move nothing."""
    body = module.body
    free: dict[str, str] = {}
    for op in body.ops:
        if isinstance(op, ops.Transpose) and op.order == (0, 2, 1):
            outermost = isinstance(body[op.args[0]], ops.Input) or op.name in body.outputs
            if outermost and math.prod(op.shape) * LANES == module.types[op.name].size:
                free[op.name] = free.get(op.args[0], op.args[0])

    def named(values: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(free.get(value, value) for value in values)

    kept = tuple(replace(op, args=named(op.args)) for op in body.ops if op.name not in free)
    return replace(module, body=replace(body, ops=kept, outputs=named(body.outputs)))


def _bucket(builder: Builder, indices: list[int], alignment: int) -> list[str]:
    module = builder.module
    tensors, topology = [module.specs[index] for index in indices], module.topology
    rows_in, rows_out = rows = rows_of(tensors[0], topology)
    tiles = [_tiles(spec, rows_in) for spec in tensors]

    def tiled(index: int, tile: tuple[int, int, int] | None) -> str:
        value = builder.add(ops.Input(index=index))
        return builder.transpose(value, tile, (0, 2, 1)) if tile else value

    def run(joined: str) -> str:
        whole = replace(tensors[0], shape=(builder.size(joined),))
        body = from_specs([whole], topology, module.algorithm, module.compression).body
        renamed = builder.copy(body, lambda _, op: joined if isinstance(op, ops.Input) else None)
        return renamed[body.outputs[0]]

    def untiled(value: str, tile: tuple[int, int, int] | None) -> str:
        if not tile:
            return value
        bands, height, width = tile
        return builder.transpose(value, (bands // rows_in * rows_out, width, height), (0, 2, 1))

    results = builder.end_to_end([*map(tiled, indices, tiles)], alignment, rows, run)
    return [*map(untiled, results, tiles)]


def _tiles(spec: specs.Spec, shards: int) -> tuple[int, int, int] | None:
    """Bands of tiles, rows in a tile and tiles in a band, if each shard is whole bands."""
    if len(spec.shape) < 2 or spec.size == 0 or spec.shape[-1] % LANES or spec.shape[-1] == LANES:
        return None
    rows, tile = math.prod(spec.shape[:-1]), tile_rows("float32")
    if spec.shape[-2] % tile or rows % (tile * shards):
        return None
    return rows // tile, tile, spec.shape[-1] // LANES
