"""Tables for any graph: each group as a small network of its own, and one program for them all."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from schedc.ir import ops
from schedc.ir.program import DST, FLAGS, ROUND, SRC, START, STOP, TO, Program
from schedc.planners.plan import DoesNotApplyError, Request
from schedc.topology.links import Links, Shifts
from schedc.topology.topology import Axes, Topology


def reused(table: np.ndarray, slots: int) -> np.ndarray:
    """The table with each member's scratch renumbered, so that a slot serves again after its last
    use. Every entry moves one slot."""
    writes, reads = table[:, TO] >= slots, table[:, START] >= slots
    if not writes.any():
        return table
    stride = table[:, TO].max() + 1
    places = np.concatenate([table[writes][:, [DST, TO]], table[reads][:, [SRC, START]]])
    rounds = np.concatenate([table[writes, ROUND], table[reads, ROUND]])
    member, slot = places.T
    values, which = np.unique(member * stride + slot, return_inverse=True)
    first, last = np.full(len(values), rounds.max()), np.zeros(len(values), np.int64)
    np.minimum.at(first, which, rounds)
    np.maximum.at(last, which, rounds)
    order = np.argsort(first, kind="stable")
    lives = np.column_stack([values // stride, first, last])[order]
    held: dict[int, list[tuple[int, int]]] = {}
    given = []
    for member, born, dies in lives.tolist():
        busy = held.setdefault(member, [])
        slot = heapq.heappop(busy)[1] if busy and busy[0][0] < born else slots + len(busy)
        heapq.heappush(busy, (dies, slot))
        given.append(slot)
    slot_of = np.array(given)[np.argsort(order)][which]
    table = table.copy()
    table[writes, TO], table[reads, START] = np.split(slot_of, [writes.sum()])
    table[:, STOP] = table[:, START] + 1
    return table


@dataclass(frozen=True, eq=False)
class Network:
    """One group's chips, renumbered: its members in order, then any relays that connect them."""

    members: int
    links: Links

    @property
    def size(self) -> int:
        return self.links.size

    @cached_property
    def mirror(self) -> np.ndarray | None:
        """The opposite of each link, if each has one that is as fast."""
        links = self.links
        back = links.find(links.dst, links.src)
        alike = (links.bandwidth[back] == links.bandwidth) & (links.latency[back] == links.latency)
        return back if back.min() >= 0 and alike.all() else None

    def hops(self, sources: Any, *, inward: bool = False) -> np.ndarray:
        """The distance from each source to each chip; if `inward`, the other way."""
        return self.links.shortest(sources, backward=inward).astype(np.int64)

    def far_apart(self, count: int) -> np.ndarray:
        """Members each of which is as far as can be from those before it."""
        chosen, nearest = [], self.hops(0)[: self.members]
        for number in range(count):
            chosen.append(int(nearest.argmax()))
            hops = self.hops(chosen[-1])[: self.members]
            nearest = np.minimum(nearest, hops) if number else hops
        return np.array(chosen)

    @cached_property
    def diameter(self) -> int:
        """The hops between two members that are far apart; on a torus or grid, the furthest."""
        return int(self.hops(self.far_apart(2))[:, : self.members].max())

    def round_trips(self, seconds: np.ndarray) -> np.ndarray:
        """For each member, the time from the furthest other plus that to the furthest, where each
        link takes its `seconds`. In a large network, only a few others count."""
        ends = np.arange(self.members) if self.members <= 256 else self.far_apart(16)
        # Whole multiples of one unit add up exactly, so that equal trips compare equal.
        unit = seconds[seconds > 0].min(initial=1.0) / 16
        lengths = np.floor(seconds / unit)
        ways = (self.links.shortest(ends, lengths, backward=b) for b in (False, True))
        there, back = (way.max(axis=0) for way in ways)
        return (there + back)[: self.members] * unit


@lru_cache(maxsize=32)
def networks(topology: Topology, axes: Axes) -> tuple[tuple[Network, np.ndarray], ...]:
    """Each distinct network, with a row of chips for each group that has it."""
    links, groups = topology.links, topology.groups(axes)
    group_of = topology.group_of(axes)
    # Without a twist, the first group of a regular topology stands for all.
    listed = groups[:1] if topology.is_regular and not topology.twist else groups
    inside = np.flatnonzero(topology.within_groups(axes) & (group_of[links.src] < len(listed)))
    inside = inside[np.argsort(group_of[links.src[inside]], kind="stable")]
    own = np.split(inside, np.searchsorted(group_of[links.src[inside]], range(1, len(listed))))
    part = links.only(inside).parts
    number = np.zeros(topology.size, np.int64)
    found: dict[tuple[int, bytes], tuple[Network, list[np.ndarray]]] = {}
    for row, used in zip(listed, own, strict=True):
        chips = members = row[row >= 0]
        if len(members) == 1:
            continue
        if np.ptp(part[members]):
            used = np.union1d(used, _detours(links, members, part))
            chips = np.concatenate([members, np.setdiff1d(links.src[used], members)])
        number[chips] = np.arange(len(chips))
        ends = number[links.src[used]], number[links.dst[used]]
        edges = np.column_stack([*ends, links.bandwidth[used], links.latency[used]])
        if (key := (len(members), edges.tobytes())) not in found:
            found[key] = Network(len(members), Links.of(edges, len(chips), (), ())), []
        found[key][1].append(chips)
    if listed is not groups:
        return tuple((network, groups) for network, _ in found.values())
    return tuple((network, np.array(rows)) for network, rows in found.values())


def _detours(links: Links, members: np.ndarray, part: np.ndarray) -> list[int]:
    """Links that join each part of a group, there and back, to the nearest of the earlier parts."""
    used: list[int] = []
    joined = part[members] == part[members[0]]
    while not joined.all():
        near, rest = members[joined], members[~joined]
        far = int(rest[links.hops_to(near[-1])[rest].argmin()])
        home = int(near[links.hops_to(far)[near].argmin()])
        there = links.route(home, far)
        back = links.find(links.dst[there], links.src[there]).tolist()
        used += there + (back if min(back) >= 0 else links.route(far, home))
        joined |= part[members] == part[far]
    return used


def is_shared(topology: Topology, axes: Axes) -> bool:
    """Whether there are several groups, and one table serves them all."""
    network, chips = networks(topology, axes)[0]
    return len(chips) > 1 and network.size == network.members and chips.size == topology.size


def owners(op: ops.Collective, slots: int) -> np.ndarray | None:
    """The member at which each slot starts or ends, if the op says so."""
    if isinstance(op, ops.Broadcast):
        return np.full(slots, op.root)
    return None if isinstance(op, ops.AllReduce) else np.arange(slots) // op.pieces


def program(
    request: Request, name: str, slots: int, write: Callable[[Network], np.ndarray]
) -> Program:
    """The program in which each group runs the table that `write` gives for its network.

    Those tables may skip rounds, and may spend a new scratch slot on every value that they hold.
    """
    topology = request.topology
    kinds = networks(topology, request.op.axes)
    if is_shared(topology, request.op.axes):
        return Program(name, request.members, slots, _finished(write(kinds[0][0]), slots))
    tables, taken = [], 0
    for network, chips in kinds:
        table = write(network)
        spent = max(0, table[:, TO].max() + 1 - slots)
        for row in chips:
            placed = table.copy()
            placed[:, [SRC, DST]] = row[table[:, [SRC, DST]]]
            placed[:, [START, STOP, TO]] += taken * (table[:, [START, START, TO]] >= slots)
            tables.append(placed)
            taken += spent
    return Program(name, topology.size, slots, _finished(np.concatenate(tables), slots), mesh=True)


def _finished(table: np.ndarray, slots: int) -> np.ndarray:
    table = reused(table, slots)
    table[:, ROUND] = np.unique(table[:, ROUND], return_inverse=True)[1] + 1
    return joined(table, slots)


def joined(table: np.ndarray, slots: int) -> np.ndarray:
    """The table in order, with the entries for neighbouring data slots made one."""
    table = table[np.lexsort(table[:, [START, FLAGS, DST, SRC, ROUND]].T)]
    before, after = table[:-1], table[1:]
    follows = (before[:, [ROUND, SRC, DST, FLAGS]] == after[:, [ROUND, SRC, DST, FLAGS]]).all(1)
    follows &= (before[:, STOP] == after[:, START]) & (after[:, START] != slots)
    follows &= before[:, TO] - before[:, START] == after[:, TO] - after[:, START]
    runs = table[np.append(True, ~follows)]
    runs[:, STOP] = table[np.append(~follows, True), STOP]
    return runs


@dataclass(frozen=True, eq=False)
class Symmetry:
    """Every member has a link to the member `offsets[i]` on from it, of rate `rates[i]`."""

    network: Network
    shifts: Shifts
    offsets: np.ndarray
    rates: np.ndarray


@lru_cache(maxsize=16)
def symmetry(topology: Topology, axes: Axes) -> Symmetry | None:
    """That of the groups along `axes`, if all are the same torus, twisted or not."""
    if topology.failed_chips:
        return None
    (network, _), *others = networks(topology, axes)
    if others or network.size > network.members:
        return None
    shifts, links = _shifts(topology, axes), network.links
    own = links.src == 0
    offsets, rates = links.dst[own], links.bandwidth[own]
    members = np.arange(network.size)[:, None]
    found = links.find(members, shifts.add(members, offsets))
    if found.size < len(links) or found.min() < 0 or (links.bandwidth[found] != rates).any():
        return None
    return Symmetry(network, shifts, offsets, rates)


def _shifts(topology: Topology, axes: Axes) -> Shifts:
    numbers = [topology.axis(name) for name in axes]
    twist = tuple(tuple(topology.twist[a][b] for b in numbers) for a in numbers if topology.twist)
    return Shifts(tuple(topology.dims[a] for a in numbers), twist if np.any(twist) else ())


# What the networks of a request's groups allow, for planning and for floors.


MOST_PAIRS = 2**20
MOST_ROUTES, MOST_ROUTES_WITH_AXES = 2**18, 2**16
"""An AllToAll has an entry for each hop of each pair, so it stops sooner if it can go by axes."""


def distinct_networks(request: Request) -> list[Network]:
    return [network for network, _ in networks(request.topology, request.op.axes)]


def diameter(request: Request) -> int:
    return max(network.diameter for network in distinct_networks(request))


def least_rate(request: Request) -> float:
    """The least bandwidth into any member from its network; for a ReduceScatter, out of it."""
    outward = isinstance(request.op, ops.ReduceScatter)
    rates = (
        np.bincount(net.links.src if outward else net.links.dst, net.links.bandwidth)[: net.members]
        for net in distinct_networks(request)
    )
    return float(min(map(np.min, rates)))


def intake_seconds(request: Request) -> float:
    """The time in which the worst-linked member passes every shard but its own."""
    if request.shards == 1:
        return 0.0
    return request.whole_bytes * (1 - 1 / request.shards) / least_rate(request)


def longest_trip(request: Request, slot_bytes: float) -> float:
    """The time that some slot needs on idle links, if it is passed on whole, and if one member
    adds it up."""
    op, longest = request.op, 0.0
    for network in distinct_networks(request):
        seconds = network.links.latency + slot_bytes / network.links.bandwidth
        if isinstance(op, ops.AllReduce):
            trip = network.round_trips(seconds).min()
        elif isinstance(op, ops.Broadcast):
            trip = network.hops(op.root)[: network.members].max() * seconds.min()
        else:
            trip = network.diameter * seconds.min()
        longest = max(longest, float(trip))
    return longest


def chips_listed(request: Request) -> int:
    """The chips that a table without shifts has entries for."""
    topology = request.topology
    return request.members if is_shared(topology, request.op.axes) else len(topology.chips)


def require_small(request: Request) -> None:
    """Raise if a table that lists every hop of every shard would be too long to prove."""
    pairs = chips_listed(request) * request.shards
    most, topology = MOST_PAIRS, request.topology
    if isinstance(request.op, ops.AllToAll):
        has_axes = len(request.op.axes) > 1 and not topology.failed_chips
        most = MOST_ROUTES_WITH_AXES if has_axes else MOST_ROUTES
    if pairs > most:
        raise DoesNotApplyError(
            f"its table would list {pairs:,} pairs of chip and shard, past the limit of {most:,}"
        )
