"""Tables for members that stand in a ring or a line, and talk only to the next one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from schedc.ir import ops
from schedc.ir.program import WRITE, Program, reversed_table
from schedc.planners.plan import DoesNotApplyError, Request
from schedc.support import limits
from schedc.topology.links import Shifts
from schedc.topology.topology import Topology

_Entry = tuple[int, int, int, int, int, int, int]


@dataclass(frozen=True)
class Chain:
    """Members in `order`, 0 first. Data travels up to `forward` places on and `backward` places
    back; past the ends only if the chain is `closed`."""

    order: Sequence[int]
    forward: int
    backward: int
    closed: bool = True

    def walks(self, start: int) -> Iterator[list[int]]:
        """The members that data from place `start` visits, in each direction, its owner first."""
        n = len(self.order)
        for sign, reach in (1, self.forward), (-1, self.backward):
            places = (start + sign * hop for hop in range(reach + 1))
            yield [self.order[place % n] for place in places if self.closed or 0 <= place < n]

    def program(self, name: str, op: ops.Collective, routed: bool = False) -> Program:
        n = len(self.order)
        shifts = None
        if isinstance(op, ops.Broadcast):
            slots, table = op.pieces, np.array(list(self._spread(op.root, range(op.pieces))))
        elif self.closed and isinstance(op, ops.ReduceScatter | ops.AllGather):
            shifts = Shifts((n,), order=() if list(self.order) == [*range(n)] else (*self.order,))
            slots, table = 1, self._shifted(op)
        elif 3 * n * n > limits.SENDS:
            raise DoesNotApplyError(f"{n:,} chips in a row need over {limits.SENDS:,} sends")
        elif isinstance(op, ops.AllToAll):
            slots, table = n, np.array(list(self._all_to_all()))
        else:
            spreads = (self._spread(owner, range(owner, owner + 1)) for owner in self.order)
            slots, table = n, np.array([row for rows in spreads for row in rows])
            table = reversed_table(table) if isinstance(op, ops.ReduceScatter) else table
        return Program(name, n, slots, table, shifts, routed=routed)

    def _spread(self, owner: int, slots: range) -> Iterator[_Entry]:
        """The slots leave one after another, a round apart."""
        for walk in self.walks(self.order.index(owner)):
            for hop in range(1, len(walk)):
                for lag, slot in enumerate(slots):
                    yield hop + lag, walk[hop - 1], walk[hop], slot, slot + 1, slot, WRITE

    def _shifted(self, op: ops.Collective) -> np.ndarray:
        if isinstance(op, ops.AllGather):
            return np.array(list(self._spread(0, range(1))))
        # Partial sums come from where the AllGather will not go, so both use the same links.
        mirror = Chain(self.order, self.backward, self.forward)
        return reversed_table(list(mirror._spread(0, range(1))))

    def _all_to_all(self) -> Iterator[_Entry]:
        """Every shard leaves in round 1. A relay holds the one for member m in slot n + m."""
        n = len(self.order)
        for start in range(n):
            for walk in self.walks(start):
                for hop in range(1, len(walk)):
                    src, dst, held = walk[hop - 1], walk[hop], n if hop > 1 else 0
                    yield hop, src, dst, held + dst, held + dst + 1, walk[0], WRITE
                    for first, stop in _runs(walk[hop + 1 :]):
                        yield hop, src, dst, held + first, held + stop, n + first, WRITE


def _runs(members: list[int]) -> Iterator[tuple[int, int]]:
    """The members as ranges of consecutive numbers."""
    present = set(members)
    starts = sorted(member for member in present if member - 1 not in present)
    stops = sorted(member + 1 for member in present if member + 1 not in present)
    return zip(starts, stops, strict=True)


def _write(name: str, request: Request) -> Program:
    n = request.members
    reaches = {
        "ring": (n - 1, 0),
        "ring_back": (0, n - 1),
        "two_way": (n // 2, (n - 1) // 2),
        "two_way_back": ((n - 1) // 2, n // 2),
        "line": (n - 1, n - 1),
    }
    return Chain(range(n), *reaches[name], closed=name != "line").program(name, request.op)


_NAMES = "ring", "ring_back", "two_way", "two_way_back", "line"
TABLES = {name: partial(_write, name) for name in _NAMES}


@lru_cache(maxsize=64)
def closes(topology: Topology, axis: str) -> bool:
    """Whether every group along the axis is a two-way ring. Raises unless each is a line."""
    if topology.failed_chips:
        raise DoesNotApplyError("it cannot go round failed chips")
    here = topology.groups((axis,))
    there = np.roll(here, -1, axis=1)
    linked = np.minimum(topology.links.find(here, there), topology.links.find(there, here)) >= 0
    if not linked[:, :-1].all():
        group, place = np.argwhere(~linked[:, :-1])[0]
        ends = f"chips {here[group, place]} and {there[group, place]}"
        raise DoesNotApplyError(f"it needs a two-way link between {ends}, neighbours along {axis}")
    return bool(linked.all())


def shape(topology: Topology, axis: str) -> str | None:
    """What every group along the axis is: "ring", "line", or None where failures are in the way."""
    try:
        return "ring" if closes(topology, axis) else "line"
    except DoesNotApplyError:
        return None


@lru_cache(maxsize=64)
def is_complete(topology: Topology, axis: str) -> bool:
    """Whether a switch or a complete graph links each two members of every group along the axis."""
    if topology.join(axis) == "neighbours" or topology.failed_chips:
        return False
    groups = topology.groups((axis,))
    linked = topology.links.find(groups[:, :, None], groups[:, None]) >= 0
    return bool(linked.sum() == groups.size * (groups.shape[1] - 1))


def pipeline_depth(request: Request, hops: int, share: float = 1.0) -> int:
    """The pieces for a Broadcast: (hops - 1 + p) (latency + time / p) is least near this p."""
    if not isinstance(request.op, ops.Broadcast):
        return 1
    links = request.topology.wiring.of_links
    seconds = share * request.nbytes / links.bandwidth.min()
    best = math.sqrt(max(hops - 1, 0) * seconds / max(links.latency.max(), 1e-9))
    return max(1, min(round(best), 64, int(share * request.size)))


def chain_floor(request: Request, members: int) -> float:
    """The least time in which the payload passes through a one-way chain."""
    links = request.topology.wiring.of_links
    laps = 2 if isinstance(request.op, ops.AllReduce) else 1
    hop = links.latency.min() + request.whole_bytes / members / links.bandwidth.max()
    return float(laps * (members - 1) * hop)


def axes_floor(request: Request) -> float:
    """The latency of taking the axes one by one, there and back for an AllReduce."""
    topology, op = request.topology, request.op
    if topology.failed_chips:
        raise DoesNotApplyError("it cannot go round failed chips")
    if isinstance(op, ops.Broadcast) or topology.is_graph:
        return 0.0

    def width(axis: str) -> int:
        length = topology.length(axis)
        if topology.join(axis) != "neighbours":
            return min(length - 1, 1)
        return length - 1 if shape(topology, axis) == "line" else length // 2

    hops = sum(map(width, op.axes))
    return float((2 if isinstance(op, ops.AllReduce) else 1) * hops * topology.links.latency.min())
