"""Times that no schedule can beat: the larger of a cut's and a distance's."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from schedc.ir import dtypes, ops, specs
from schedc.ir.codec import Codec, LowRank
from schedc.ir.inference import payload_bytes
from schedc.ir.module import Module
from schedc.passes.bounds.bound import Bound, Job, highest
from schedc.passes.bounds.cuts import cut_bound
from schedc.passes.bounds.distance import distance_bound

__all__ = ["Bound", "Job", "cut_bound", "distance_bound", "lower_bound"]

_ROUNDING = 1e-11
"""A schedule that meets the bound may come out this far below it, as floats add up."""


def lower_bound(module: Module, *, thorough: bool = True) -> Bound:
    """The bound for the module's specs, in the narrowest format that its compression has.

    Only if `thorough` does it search an irregular topology for its weakest cut.
    """
    topology = module.topology
    jobs: dict[Job, float] = defaultdict(float)
    for spec in module.specs:
        if spec.size:
            axes, root = spec.axes_in(topology), getattr(spec, "root", 0)
            jobs[Job(topology, spec.kind, axes, root)] += _fewest_bytes(module, spec)
    cuts = (cut_bound(job, nbytes, thorough=thorough) for job, nbytes in jobs.items())
    best = highest(*cuts, *map(distance_bound, jobs))
    return replace(best, seconds=best.seconds * (1 - _ROUNDING))


def _fewest_bytes(module: Module, spec: specs.Spec) -> float:
    itemsize: float = min(dtypes.itemsize(spec.dtype), dtypes.itemsize(spec.result_dtype))
    codec = module.compression and module.compression.codec
    if isinstance(codec, LowRank) and (matrix := codec.matrix(spec.shape)):
        factors = codec.rank * sum(matrix) * dtypes.itemsize(dtypes.widened(spec.dtype))
        return min(factors, spec.size * itemsize)
    if isinstance(codec, Codec):
        # Headers and rounding make the rate depend on where a tensor is cut into rows.
        sample = spec.size if codec.per_tensor else min(spec.size, 2**16)
        rows = [(codec.for_chunk(sample, spec.size), sample), *_encoded_rows(module)]
        itemsize = min(itemsize, *(payload_bytes(*row) / row[1] for row in rows))
    return spec.size * itemsize


def _encoded_rows(module: Module) -> list[tuple[Codec, int]]:
    """The codec and the length of each kind of row that the module encodes."""
    rows = []
    for op in module.body.ops:
        if isinstance(op, ops.Compress):
            rows.append((op.codec, op.length))
        elif isinstance(op, ops.Reducing) and op.codec and (program := module.program(op)):
            rows.append((op.codec, program.unit(module.width(op))))
    return rows
