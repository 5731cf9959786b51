"""The chips that a collective's groups cover, and what it costs XLA to run it on them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from schedc.cost import xla
from schedc.cost.bounds import Job, cut_bound, distance_bound
from schedc.cost.estimate import Congestion, Estimate
from schedc.cost.xla import Rate
from schedc.importers.hlo import Collective
from schedc.importers.hlo.groups import Groups
from schedc.pricing.placement import Placement, spanned
from schedc.support.errors import SchedcError
from schedc.topology import fabric
from schedc.topology.topology import Axes, Topology

MOST_MESSAGES = 2**16
"""An AllToAll with more is priced on an even sample of the distances round its groups."""
_MOST_SOURCES = 16


class Transfer(NamedTuple):
    """One that `blocks` is a kernel, which keeps the core until it ends."""

    seconds: float
    footprint: Footprint
    blocks: bool = False


@dataclass(frozen=True, kw_only=True)
class _ListedJob(Job):
    """A job whose groups follow no axes."""

    footprint: Footprint

    @property
    def groups(self) -> np.ndarray:
        return self.footprint.rows


class Footprint:
    """`rows` are groups of chips, filled up with -1, or with `pairs` the messages of a permute."""

    def __init__(self, placement: Placement, groups: Groups) -> None:
        self.topology, self.pairs = placement.topology, groups.pairs
        rows = placement.of(groups.rows)
        self.rows = rows[rows[:, 0] != rows[:, 1]] if self.pairs else rows
        self.axes = spanned(self.rows, self.topology.dims, self.topology.names)
        self.rate = cache(self._rate)
        self.bound = cache(self._bound)

    @cached_property
    def fills_axes(self) -> bool:
        """Whether the groups are just those along `axes`."""
        along = self.topology.groups(self.axes)
        if self.pairs or along.shape != self.rows.shape:
            return False
        ours, theirs = np.sort(self.rows), np.sort(along)
        return np.array_equal(ours[ours[:, -1].argsort()], theirs[theirs[:, -1].argsort()])

    @cached_property
    def box(self) -> tuple[Topology, Axes] | None:
        """A topology and axes along which the collective is the same, if each group is the same
        evenly spaced box of chips. Boxes that interleave have their share of the links."""
        topology, rows = self.topology, np.sort(self.rows)
        if not topology.is_regular:
            return (topology, self.axes) if self.fills_axes else None
        if self.pairs or rows.size < topology.size or rows.min() < 0:
            return None
        offsets = np.array(np.unravel_index(rows, topology.dims))
        offsets -= offsets[:, :, :1]
        part = None if np.ptp(offsets, axis=1).any() else fabric.part_of(topology, rows[0])
        return None if part is None else (part, self.axes)

    @cached_property
    def wires(self) -> np.ndarray:
        """Which of them a permute takes."""
        return loads(self.topology, self.rows[:, 0], self.rows[:, 1], 1.0)[0] > 0

    def meets(self, other: Footprint) -> bool:
        """Whether they share a link. A collective takes all links along its axes, both ways."""
        if set(self.axes).isdisjoint(other.axes):
            return False
        return not (self.pairs and other.pairs) or bool((self.wires & other.wires).any())

    def transfer(self, op: Collective) -> Transfer:
        try:
            return Transfer(self.estimate(op).seconds, self)
        except SchedcError as error:
            raise SchedcError(f"cannot price {op.name}: {error}") from error

    def estimate(self, op: Collective, *, full: bool = False) -> Estimate:
        """Of XLA's op. A ragged one evenly fills the smaller of its buffers, or if `full` both."""
        if not self.axes:
            return Estimate(0.0, 0)
        fills = max if full else min
        nbytes = fills(op.input_bytes, op.result_bytes) if op.ragged else op.input_bytes
        sizes = nbytes, op.result_bytes, self.rows.shape[1]
        return xla.of_rate(
            self.topology, self.rate(op.kind), *sizes, permute=self.pairs, hbm_bytes=op.hbm_bytes
        )

    def extremes(self, op: Collective) -> tuple[float, float]:
        """A ragged op may keep all at home. At worst it fills its larger buffer, or sends all of
        the smaller to the member that is half a group away."""
        usual = self.estimate(op)
        if not (op.ragged and usual.seconds):
            return usual.seconds, usual.seconds
        _, src, dst, _ = _shifted(self.rows, np.array([self.rows.shape[1] // 2]))
        skewed = min(op.input_bytes, op.result_bytes) * loads(self.topology, src, dst, 1.0)[0].max()
        least = usual.seconds - usual.busy["links"]
        return least, max(self.estimate(op, full=True).seconds, least + float(skewed))

    def lower_bound(self, op: Collective) -> float:
        if op.ragged or not (self.axes and op.input_bytes):
            return 0.0
        bound = self.bound(op.kind)
        return max(bound.latency, bound.per_byte * op.input_bytes)

    def _rate(self, kind: str) -> Rate:
        """Groups that are no box take a two-way ring, in the order of the file or of the chips,
        whichever is faster. An AllToAll sends each part straight to its owner."""
        topology, rows = self.topology, self.rows
        if self.pairs:
            return of_pairs(topology, rows)
        if self.box:
            return xla.rate(Job(self.box[0], kind, self.axes))
        if kind == "all_to_all":
            rate = _direct(topology, rows)
        else:
            ascending = np.ma.sort(np.ma.masked_less(rows, 0)).filled(-1)
            rings = (_ring(topology, kind, order) for order in (rows, ascending))
            rate = min(rings, key=lambda ring: ring.per_byte)
        return rate._replace(congestion=Congestion.of_collective(topology, self.axes))

    def _bound(self, kind: str) -> Rate:
        """On all links of the topology, whether or not the groups' routes take them."""
        topology, wires = self.topology, self.topology.wiring.wires
        if self.fills_axes:
            job = Job(topology, kind, self.axes)
            return Rate(distance_bound(job).seconds, cut_bound(job, 1, thorough=True).seconds)
        # The longest way from a group's first member to another, for some of the groups.
        some = self.rows[:: len(self.rows) // _MOST_SOURCES + 1]
        ways = wires.shortest(some[:, 0], np.maximum(wires.latency, np.finfo(float).tiny))
        latency = float(np.take_along_axis(ways, some, axis=1)[some >= 0].max())
        # Each message of a permute is a broadcast to one.
        job = _ListedJob(topology, "broadcast" if self.pairs else kind, (), footprint=self)
        return Rate(latency, cut_bound(job, 1).seconds)


def of_pairs(topology: Topology, pairs: np.ndarray) -> Rate:
    """A permute: each pair carries the whole operand, and all run at once."""
    src, dst = pairs.T
    per_byte, latency = loads(topology, src, dst, 1.0)
    slowest = float(latency.max(initial=0)), float(per_byte.max(initial=0))
    return Rate(*slowest, Congestion.of_permute(topology, src, dst))


def loads(
    topology: Topology, src: np.ndarray, dst: np.ndarray, shares: np.ndarray | float
) -> tuple[np.ndarray, np.ndarray]:
    """The seconds for each byte on each wire, when each message carries its share of that
    byte, and the latency of each message."""
    wiring, weights = topology.wiring, np.broadcast_to(shares, src.shape)
    on_links, latency = np.zeros(len(wiring.links)), np.zeros(len(src))
    own_way = np.flatnonzero((src != dst) & ~_goes_by_axes(topology, src, dst))
    at = src.copy()
    at[own_way] = dst[own_way]
    for moving, here, there in _hops(topology, at, dst):
        link = wiring.links.find(here, there)
        on_links += np.bincount(link, weights[moving], len(on_links))
        latency[moving] += wiring.of_links.latency[link]
    carried = wiring.of_links.shares.T @ on_links
    if len(own_way):
        taken = topology.resources(src[own_way], dst[own_way])
        carried += taken.shares.T @ weights[own_way]
        latency[own_way] = taken.latency
    return carried / wiring.wires.bandwidth, latency


def _ring(topology: Topology, kind: str, rows: np.ndarray) -> Rate:
    group, src, dst, n = _shifted(rows, np.array([1]))
    sent = {"all_reduce": 2 * (n - 1) / n, "reduce_scatter": (n - 1) / n, "all_gather": n - 1}
    each_way = np.tile(sent.get(kind, np.ones(len(n))) / 2, 2)
    per_byte, latency = loads(topology, np.append(src, dst), np.append(dst, src), each_way)
    laps = np.bincount(group, latency[: len(src)])
    return Rate(float(laps.max()) / 2, float(per_byte.max()))


def _direct(topology: Topology, rows: np.ndarray) -> Rate:
    peers = rows.shape[1] - 1
    count = min(peers, max(1, MOST_MESSAGES // rows.size))
    distances = [(a + b + 1) // 2 for a, b in pairwise(np.arange(count + 1) * peers // count)]
    _, src, dst, n = _shifted(rows, np.array(distances))
    per_byte, latency = loads(topology, src, dst, peers / count / n)
    return Rate(float(latency.max()), float(per_byte.max()))


def _shifted(rows: np.ndarray, distances: np.ndarray) -> list[np.ndarray]:
    """From each member to those at these distances round its group: the group, the sender, the
    receiver and the group's size."""
    group, member = np.nonzero(rows >= 0)
    size = (rows >= 0).sum(axis=1)[group]
    receivers = rows[group, (member + distances[:, None]) % size]
    return [a.ravel() for a in np.broadcast_arrays(group, rows[group, member], receivers, size)]


def _goes_by_axes(topology: Topology, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    """The others take the topology's own route: on a graph or a twist, or between slices."""
    if not topology.is_regular or topology.twist:
        return np.zeros(len(src), bool)
    part = topology.size // topology.dims[0]
    return (src // part == dst // part) | (topology.join(topology.names[0]) != "network")


def _hops(
    topology: Topology, at: np.ndarray, dst: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Which messages move, from where and to where: one axis after another, the shorter way."""
    stride = topology.size
    for name, length, wraps in zip(topology.names, topology.dims, topology.wrap, strict=True):
        stride //= length
        goal = dst // stride % length
        while len(moving := np.flatnonzero(at // stride % length != goal)):
            here = at[moving]
            point = here // stride % length
            step = goal[moving] - point
            if topology.join(name) == "neighbours":
                step = np.where(step % length <= length // 2, 1, -1) if wraps else np.sign(step)
            at[moving] += ((point + step) % length - point) * stride
            yield moving, here, at[moving]
