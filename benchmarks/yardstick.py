"""The unit of compile time: proving per-axis rings on 4x4x8 in one z3 query over the whole mesh.

Compile times are given as multiples of it, so that they carry over from machine to machine.
"""

import math
import time

import numpy as np
import z3

DIMS = (4, 4, 8)


def seconds() -> float:
    """The best of three runs, since a slow one would flatter every ratio."""
    return min(_once() for _ in range(3))


def _once() -> float:
    began = time.perf_counter()
    n = math.prod(DIMS)
    points = np.array(np.unravel_index(range(n), DIMS)).T
    first = [[z3.Real(f"in_{chip}_{shard}") for shard in range(n)] for chip in range(n)]
    buffers = [list(row) for row in first]
    for axis in range(len(DIMS)):
        _ring(buffers, points, axis, reduce=True)
    for axis in reversed(range(len(DIMS))):
        _ring(buffers, points, axis, reduce=False)
    totals = [z3.Sum(list(column)) for column in zip(*first, strict=True)]
    solver = z3.Solver()
    solver.add(z3.Or([a != b for row in buffers for a, b in zip(row, totals, strict=True)]))
    if solver.check() != z3.unsat:
        raise AssertionError("the yardstick's own schedule is wrong")
    return time.perf_counter() - began


def _ring(buffers: list[list[z3.ArithRef]], points: np.ndarray, axis: int, reduce: bool) -> None:
    length = DIMS[axis]
    onward = np.roll(np.arange(len(points)).reshape(DIMS), -1, axis).ravel()
    related = (points[:, None, :axis] == points[None, :, :axis]).all(axis=-1)
    behind = (points[:, None, axis] - points[None, :, axis]) % length
    for lag in range(reduce, length - 1 + reduce):
        pairs = np.argwhere(related & (behind == lag)).tolist()
        for chip, shard, value in [(onward[c], s, buffers[c][s]) for c, s in pairs]:
            buffers[chip][shard] = buffers[chip][shard] + value if reduce else value
