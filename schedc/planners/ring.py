"""One one-way ring through all members, from neighbour to neighbour wherever such a ring exists."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from schedc.ir import ops
from schedc.ir.program import Program
from schedc.planners import chains
from schedc.planners.plan import Algorithm, Colour, DoesNotApplyError, Plan, Request, Step
from schedc.topology.topology import Axes, Topology

SEARCH_STEPS = 50_000
"""Finding a ring in a graph is NP-hard, so the search gives up after this many moves."""


def plan(request: Request) -> Plan:
    if request.ragged:
        raise DoesNotApplyError("failed chips leave groups of unequal size")
    pieces = chains.pipeline_depth(request, request.members - 1)
    return Plan((Colour((Step(request.op.axes, "tour", pieces),)),))


def tour(request: Request) -> Program:
    topology, op = request.topology, request.op
    groups = topology.groups(op.axes)

    def is_linked(order: list[int]) -> bool:
        found = topology.links.find(groups[:, order], groups[:, np.roll(order, -1)])
        return bool(found.min() >= 0)

    order = [*range(groups.shape[1])] if topology.failed_chips else _snake(topology, op.axes)
    if not is_linked(order) and not topology.is_regular:
        order = _search(topology, groups) or order
    if not is_linked(order) and topology.has_failures:
        raise DoesNotApplyError("no ring was found that avoids the failures")
    return chains.Chain(order, len(order) - 1, 0).program("ring", op, not is_linked(order))


def _snake(topology: Topology, axes: Axes) -> list[int]:
    """A cycle through a grid. Only with odd lengths and no wraparound does it need one long hop."""
    path, closed = np.zeros(1, np.int64), False
    for axis in axes:
        number, length = topology.axis(axis), topology.length(axis)
        wraps = topology.wrap[number] and not (topology.twist and any(topology.twist[number]))
        grid = path[:, None] * length + np.arange(length)
        if 1 in grid.shape:
            path, closed = grid.ravel(), closed or (wraps and length > 1)
            continue
        if len(grid) % 2 and not wraps:
            grid, wraps = grid.T, closed
        # Back and forth along the rows, and home up the first column.
        grid[1::2, 1:] = grid[1::2, :0:-1].copy()
        path = np.concatenate([grid[::-1, 0], grid[:, 1:].ravel()])
        closed = wraps or len(grid) % 2 == 0
    return np.roll(path, -int(path.argmin())).tolist()


def _search(topology: Topology, groups: np.ndarray) -> list[int] | None:
    """Backtracking that tries the member with the fewest ways on first (Warnsdorff's rule)."""
    links, n = topology.links, groups.shape[1]
    member = np.full(topology.size, -1)
    member[groups[0]] = np.arange(n)
    src, dst = member[links.src], member[links.dst]
    everywhere = (links.find(groups[:, src], groups[:, dst]) >= 0).all(axis=0)
    onward: list[list[int]] = [[] for _ in range(n)]
    for a, b in np.column_stack([src, dst])[everywhere & (np.minimum(src, dst) >= 0)].tolist():
        onward[a].append(b)
    homeward = {a for a in range(n) if 0 in onward[a]}
    path, free = [0], set(range(1, n))

    def choices() -> list[int]:
        near = (b for b in onward[path[-1]] if b in free and not homeward.isdisjoint(free))
        return sorted(near, key=lambda b: (b in homeward, sum(c in free for c in onward[b])))[::-1]

    untried = [choices()]
    for _ in range(SEARCH_STEPS):
        if not free and path[-1] in homeward:
            return path
        if untried[-1]:
            path.append(untried[-1].pop())
            free.remove(path[-1])
            untried.append(choices())
        elif len(path) > 1:
            untried.pop()
            free.add(path.pop())
        else:
            break
    return None


def floor(request: Request) -> float:
    plan(request)
    if isinstance(request.op, ops.AllToAll):
        # Shards go half-way round on average, so each link carries n / 2 of them per hop.
        request = replace(request, size=request.size * request.members // 2)
    return chains.chain_floor(request, request.members)


ALGORITHM = Algorithm("ring", plan, {"tour": tour}, floor)
