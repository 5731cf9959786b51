"""A pipeline over fast and slow axes, such as the links inside slices and those between them.

Each stage of the payload is scattered along the fast axes, so that only a shard crosses the slow
ones, and then gathered again. One stage crosses while others are scattered or gathered. The first
and last are small, since nothing hides them; a linear program sets the shares.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import combinations_with_replacement

import numpy as np

from schedc.ir import ops
from schedc.ir.topology import Axes
from schedc.passes.algorithms import breadth_first, measures
from schedc.passes.algorithms.plan import Algorithm, Colour, DoesNotApplyError, Plan, Request

MOST_STAGES = 10
GAIN = 0.004
"""Each further stage lengthens the code, so it has to save this part of the time."""

_Time = tuple[float, float]
"""The seconds that the whole payload takes on some links, and the latency of each stage there."""


def plan(request: Request) -> Plan:
    op = request.op
    if not (splits := _splits(request)):
        return breadth_first.plan(request)
    _, shares, fast, slow = min((*_stages(request, *split), *split) for split in splits)
    steps = tuple(breadth_first.step(request.along(axes, min(shares))) for axes in (fast, slow))
    if isinstance(op, ops.AllGather):
        shares = shares[::-1]
    phases = [_phases(op, stage, len(shares)) for stage in range(len(shares))]
    return Plan(tuple(map(Colour, [steps] * len(shares), shares, phases)))


def _splits(request: Request) -> list[tuple[Axes, Axes]]:
    """The ways to part the axes into fast and slow. Compressed axes have to be the slow ones."""
    topology, axes = request.topology, request.op.axes
    if isinstance(request.op, ops.AllToAll | ops.Broadcast):
        raise DoesNotApplyError("it is for AllReduce, ReduceScatter and AllGather")
    if topology.failed_chips:
        raise DoesNotApplyError("it cannot go round failed chips")
    rate = dict(zip(topology.names, topology.bandwidth, strict=True))
    if 0 < len(request.compressed) < len(axes):
        choices = [request.compressed]
    elif len({rate[axis] for axis in topology.names if topology.length(axis) > 1}) == 1:
        raise DoesNotApplyError("it needs axes that differ in bandwidth, as with slices=2")
    else:
        limits = sorted({rate[axis] for axis in axes})[:-1]
        choices = [tuple(axis for axis in axes if rate[axis] <= limit) for limit in limits]
    return [(tuple(axis for axis in axes if axis not in slow), slow) for slow in choices]


def _phases(op: ops.Collective, stage: int, stages: int) -> tuple[int, ...]:
    """No two stages use the same links in one phase, where their messages would become one."""
    if not isinstance(op, ops.AllReduce):
        return stage, stage + 1
    return stage, 2 * stage + 1, 2 * stage + 2, max(stages + stage, 2 * stage + 3)


def _stages(request: Request, fast: Axes, slow: Axes) -> tuple[float, tuple[float, ...]]:
    """The modelled time of the best pipeline, and its shares."""
    topology, half = request.topology, request.scattering()
    inside = topology.group_size(fast)

    def time(axes: Axes, divisor: float) -> _Time:
        part, n = half.along(axes), topology.group_size(axes)
        latency = max(topology.latency[topology.axis(axis)] for axis in axes)
        dense = 1.0 if axes[0] in request.compressed else half.size * half.itemsize / half.nbytes
        nbytes = half.whole_bytes * dense / divisor * (n - 1) / n
        return nbytes / measures.least_rate(part), latency * measures.diameter(part)

    inner, (crossing, latency) = time(fast, 1), time(slow, inside)
    if half is request:
        machines = inner, (crossing, latency), (0.0, 0.0)
    else:
        machines = inner, (2 * crossing, 2 * latency), inner
    best = score = sum(map(sum, machines))
    shares: tuple[float, ...] = (1.0,)
    for count in range(2, min(MOST_STAGES, half.most_pieces // 4) + 1):
        if max(count * (machines[0][1] + machines[2][1]), count * machines[1][1]) > best:
            break
        seconds, found = _flow_shop(machines, count)
        if (weighed := seconds * (1 + GAIN * (count - 1))) < score and min(found) > 0:
            best, score, shares = seconds, weighed, found
    return best, shares


@lru_cache(maxsize=64)
def _flow_shop(machines: tuple[_Time, _Time, _Time], count: int) -> tuple[float, tuple[float, ...]]:
    """The least time of `count` stages, and their shares.

    The longest chain scatters stages up to i, takes i to j across, and gathers from j on; or it is
    all the work of the fast links.
    """
    from scipy.optimize import linprog

    stage, scale = np.arange(count), sum(map(sum, machines))
    chains = [
        [stage <= i, (i <= stage) & (stage <= j), stage >= j]
        for i, j in combinations_with_replacement(range(count), 2)
    ]
    busy = np.array([*chains, [stage >= 0, stage < 0, stage >= 0]], float)
    seconds, latency = np.array(machines).T / scale
    # A second variable bounds every share. Pressing on it picks the most even of equal answers.
    rows = np.zeros((len(busy) + count, count + 2))
    rows[: len(busy), :count], rows[: len(busy), count] = (busy * seconds[:, None]).sum(axis=1), -1
    rows[len(busy) :, :count], rows[len(busy) :, -1] = np.eye(count), -1
    limits = np.append(-(busy.sum(axis=2) * latency).sum(axis=1), np.zeros(count))
    objective = np.append(1e-6 * stage**2, [1, 1e-3])
    solved = linprog(objective, rows, limits, [[1] * count + [0, 0]], [1], method="highs-ds")
    return round(solved.x[count], 6) * scale, tuple(solved.x[:count].round(4).tolist())


def floor(request: Request) -> float:
    """Without a split it is one breadth-first step; with one, so is each tier."""
    if not (splits := _splits(request)):
        return breadth_first.floor(request)
    return min(breadth_first.floor(request.along(fast, 0.0)) for fast, _ in splits)


ALGORITHM = Algorithm(
    "hierarchy", "fast axes round slow ones, in overlapping stages", plan, floor=floor
)
