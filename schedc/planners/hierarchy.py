"""A pipeline over fast and slow axes, such as the links inside slices and those between them.

Each stage of the payload is scattered along the fast axes, so that only a shard crosses the slow
ones, and then gathered again. One stage crosses while others are scattered or gathered. The first
and last are small, since nothing hides them; a linear program sets the shares.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations_with_replacement
from typing import Literal, NamedTuple

import numpy as np

from schedc.ir import ops
from schedc.ir.program import ADD, DST, ROUND, SRC, WRITE, Program
from schedc.planners import breadth_first
from schedc.planners.network import diameter
from schedc.planners.plan import Algorithm, Colour, DoesNotApplyError, Plan, Request, Step
from schedc.topology.topology import Axes, Topology

MOST_STAGES = 16
GAIN = 0.004
"""Each further stage lengthens the code, so it has to save this part of the time."""


class Time(NamedTuple):
    """The seconds that the whole payload takes on some links, and the latency of each use. That
    of a switch is a `delay`: it holds up the data, but not the ports."""

    seconds: float = 0.0
    latency: float = 0.0
    delay: float = 0.0


Order = Literal["in turn", "paired", "interleaved"]
"""How an AllReduce's stages cross. Unless in turn, each crosses in two halves, and the second goes
with the first half of the next stage: paired in the same messages, or interleaved behind them."""


@dataclass(frozen=True)
class Line:
    """Scattering and gathering take turns on the fast links."""

    scatter: Time
    cross: Time
    gather: Time
    order: Order = "in turn"


class Stages(NamedTuple):
    """`score` is the modelled time, with a charge for each stage."""

    score: float
    shares: tuple[float, ...]
    order: Order


def pipeline(inner: Time, cross: Time, most: int, *, there_and_back: bool) -> Stages:
    """The best of up to `most` stages, given the times of one pass over each tier."""
    if not there_and_back:
        return _best_stages(Line(inner, cross, Time()), most)
    seconds, latency, delay = cross
    # In turn, a port stands idle while a stage's sums are on their way to their owners.
    in_turn = Line(inner, Time(2 * seconds, 2 * latency + delay, delay), inner)
    halves = Time(2 * seconds, latency, 2 * delay)
    overlapped = Line(inner, halves, inner, "interleaved" if delay else "paired")
    return min(_best_stages(line, most) for line in (in_turn, overlapped))


def phases(stage: int, stages: Stages, *, there_and_back: bool) -> tuple[int, ...]:
    """The phase of each of a stage's passes. Stages that use the same links in one phase share
    their messages, so only pairs do."""
    count = len(stages.shares)
    if not there_and_back:
        return stage, stage + 1
    if stages.order == "interleaved":
        return 2 * stage, 2 * stage + 1, 2 * stage + 4, max(2 * count + stage, 2 * stage + 5)
    cross = stage + 1 if stages.order == "paired" else 2 * stage + 1
    return stage, cross, cross + 1, max(count + stage, cross + 2)


def _best_stages(line: Line, most: int) -> Stages:
    scatter, cross, gather = line.scatter, line.cross, line.gather
    once = sum(scatter + cross + gather) + (cross.latency if line.order == "paired" else 0)
    best = Stages(once, (1.0,), "in turn")
    busy = max(scatter.seconds + gather.seconds, cross.seconds)
    for count in range(2, min(MOST_STAGES, most) + 1):
        charge = 1 + GAIN * (count - 1)
        waiting = count * max(scatter.latency + gather.latency, cross.latency)
        if max(waiting, busy * charge) > best.score:
            break
        if line.order == "interleaved" and count * cross.delay > cross.seconds:
            break  # Half a stage is too short to hide the delay of the one before.
        seconds, shares = _flow_shop(line, count)
        if seconds * charge < best.score and min(shares) > 0:
            best = Stages(seconds * charge, shares, line.order)
    return best


@lru_cache(maxsize=256)
def _flow_shop(line: Line, count: int) -> tuple[float, tuple[float, ...]]:
    """The least time of `count` stages, and their shares.

    The longest chain scatters stages up to i, makes crossings i to j, and gathers the stages that
    crossing j or a later one completes; or it is all the work of the fast links.
    """
    from scipy.optimize import linprog

    stage, lag = np.arange(count), int(line.order != "in turn")
    times = np.array([line.scatter, line.cross, line.gather])
    scale = times.sum()
    parts, uses = [[stage >= 0, stage < 0, stage >= 0]], [[count, 0, count]]
    for i, j in combinations_with_replacement(range(count + lag), 2):
        halves = [(i <= crossing) & (crossing <= j) for crossing in (stage, stage + lag)]
        scattered, gathered = stage <= i, stage + lag >= j
        parts.append([scattered, np.mean(halves, axis=0), gathered])
        uses.append([scattered.sum(), j + 1 - i, gathered.sum()])
    seconds, latency, delay = times.T / scale
    # A second variable bounds every share. Pressing on it picks the most even of equal answers.
    chains = len(parts)
    rows = np.zeros((chains + count, count + 2))
    rows[:chains, :count], rows[:chains, count] = seconds @ np.array(parts, float), -1
    rows[chains:, :count], rows[chains:, -1] = np.eye(count), -1
    waits = np.append(delay[0] + delay[2], np.full(chains - 1, delay.sum()))
    limits = np.append(-(np.array(uses) @ latency + waits), np.zeros(count))
    objective = np.append(1e-6 * stage**2, [1, 1e-3])
    solved = linprog(objective, rows, limits, [[1] * count + [0, 0]], [1], method="highs-ds")
    return round(solved.x[count], 6) * scale, tuple(solved.x[:count].round(4).tolist())


# The pipeline of `hierarchy` where no axis names the tiers, as with boxes in a graph.
#
# An island is a set of chips that fast links join, each to each. Every shard has an agent on each
# island, which adds up the island's part and sends it to the shard's owner. Gathering is the
# reverse.


PIECES = 128
"""Stages are whole pieces of a shard."""
ENTRIES = 200_000
MOST_SPLITS = 4


class _Tier(NamedTuple):
    """The sends of a ReduceScatter within the islands or between them, by member and shard. `time`
    is for one byte in each shard."""

    src: np.ndarray
    dst: np.ndarray
    shard: np.ndarray
    time: Time


def _plan_islands(request: Request) -> Plan:
    """Partial sums can be compressed only in a ReduceScatter, so a codec splits the two phases."""
    whole = isinstance(request.op, ops.AllReduce) and not request.compressed
    _island_splits(request.topology, request.op.axes)
    pieces = min(PIECES, request.scattering().most_pieces)
    step = Step(request.op.axes, "islands", pieces * request.members if whole else pieces)
    return Plan((Colour((step,)),), "whole" if whole else "scatter")


def _write_islands(request: Request) -> Program:
    op, members = request.op, request.members
    if isinstance(op, ops.AllToAll | ops.Broadcast) or op.pieces * request.shards % members:
        raise DoesNotApplyError(f"islands has no table for this {op.opcode}")
    pieces = op.pieces * request.shards // members
    splits = _island_splits(request.topology, op.axes)
    options = [(_island_stages(request, split, pieces), split) for split in splits]
    stages, tiers = min(options, key=lambda option: option[0])
    shares = stages.shares[::-1] if isinstance(op, ops.AllGather) else stages.shares
    edges = np.rint(np.cumsum([0, *shares]) / sum(shares) * pieces).astype(np.int64)
    inward = [(tier.src, tier.dst, tier.shard, ADD) for tier in tiers]
    outward = [(tier.dst, tier.src, tier.shard, WRITE) for tier in tiers[::-1]]
    moves = {"reduce_scatter": inward, "all_gather": outward}.get(op.opcode, inward + outward)
    rows = []
    for stage in np.flatnonzero(np.diff(edges)).tolist():
        numbers = phases(stage, stages, there_and_back=isinstance(op, ops.AllReduce))
        for number, (src, dst, shard, flags) in zip(numbers, moves, strict=True):
            start, stop = (shard * pieces + edge for edge in edges[stage : stage + 2])
            columns = np.broadcast_arrays(number, src, dst, start, stop, start, flags)
            rows.append(np.column_stack(columns))
    table, chips = np.concatenate(rows), request.topology.groups(op.axes)[0]
    table[:, ROUND] = np.unique(table[:, ROUND], return_inverse=True)[1] + 1
    link = request.topology.links.find(chips[table[:, SRC]], chips[table[:, DST]])
    in_turn = np.argsort(request.topology.wiring.of_links.turn[link], kind="stable")
    return Program("islands", members, pieces * members, table[in_turn])


def _island_stages(request: Request, tiers: tuple[_Tier, _Tier], pieces: int) -> Stages:
    shard, both = request.whole_bytes / request.members, isinstance(request.op, ops.AllReduce)
    inner, cross = (tier.time._replace(seconds=tier.time.seconds * shard) for tier in tiers)
    most = min(pieces // 4, ENTRIES // ((2 if both else 1) * request.members**2))
    return pipeline(inner, cross, most, there_and_back=both)


@lru_cache(maxsize=8)
def _island_splits(topology: Topology, axes: Axes) -> list[tuple[_Tier, _Tier]]:
    """The two tiers, for each way of telling fast links from slow ones that leaves islands."""
    groups, links, rates = topology.groups(axes), topology.links, topology.wiring.of_links.bandwidth
    if groups.size**2 > ENTRIES:
        raise DoesNotApplyError(f"on a graph it takes up to {int(ENTRIES**0.5)} chips")
    chips, found = groups[0], []
    for rate in np.unique(rates)[:-1][:MOST_SPLITS]:
        island = np.unique(links.only(rates > rate).parts[chips], return_inverse=True)[1]
        if not 0 < island.max() < len(chips) - 1:
            continue
        agent = _agents(island)
        member, shard = np.indices(agent.shape)
        crosses = (member == agent) & (member != shard)
        inner = _tier(topology, chips, np.array([member, agent, shard])[:, member != agent])
        cross = _tier(topology, chips, np.array([member, shard, shard])[:, crosses])
        if inner and cross:
            found.append((inner, cross))
    if not found:
        raise DoesNotApplyError("it needs boxes with a fast switch each, and slower links between")
    return found


def _agents(island: np.ndarray) -> np.ndarray:
    """For each member and shard, the shard's agent on the member's island. On equal islands, that
    is the chip in the same place as the owner."""
    order, sizes = np.argsort(island, kind="stable"), np.bincount(island)
    first, rank = (sizes.cumsum() - sizes)[island, None], np.argsort(order)
    return order[first + (rank - first) % sizes[island, None]]


def _tier(topology: Topology, chips: np.ndarray, sends: np.ndarray) -> _Tier | None:
    """From rows of senders, receivers and shards. None unless each pair has links both ways."""
    src, dst, shard = sends
    ends = chips[src], chips[dst]
    if min(topology.links.find(*ends).min(), topology.links.find(*ends[::-1]).min()) < 0:
        return None
    shares, _, latency, _ = topology.resources(*ends)
    seconds = (np.ravel(shares.sum(axis=0)) / topology.wiring.wires.bandwidth).max()
    return _Tier(src, dst, shard, Time(float(seconds), delay=float(latency.max())))


def plan(request: Request) -> Plan:
    op = request.op
    if _lacks_axes(request):
        return _plan_islands(request)
    if not (splits := _splits(request)):
        return breadth_first.plan(request)
    stages, fast, slow = min((_stages(request, *split), *split) for split in splits)
    shares = stages.shares
    steps = tuple(breadth_first.step(request.along(axes, min(shares))) for axes in (fast, slow))
    if isinstance(op, ops.AllGather):
        shares = shares[::-1]
    both = isinstance(op, ops.AllReduce)
    timing = [phases(stage, stages, there_and_back=both) for stage in range(len(shares))]
    return Plan(tuple(map(Colour, [steps] * len(shares), shares, timing)))


def _lacks_axes(request: Request) -> bool:
    """Whether there are switches, but no axes to tell the tiers by."""
    if isinstance(request.op, ops.AllToAll | ops.Broadcast):
        raise DoesNotApplyError("it is for AllReduce, ReduceScatter and AllGather")
    topology = request.topology
    return topology.has_switches and topology.is_graph


def _splits(request: Request) -> list[tuple[Axes, Axes]]:
    """The ways to part the axes into fast and slow. Compressed axes have to be the slow ones."""
    topology, axes = request.topology, request.op.axes
    if topology.failed_chips:
        raise DoesNotApplyError("it cannot go round failed chips")
    if 0 < len(request.compressed) < len(axes):
        choices = [request.compressed]
    elif len(topology.tiers(tuple(a for a in topology.names if topology.length(a) > 1))) == 1:
        raise DoesNotApplyError("it needs axes that differ in bandwidth, as with slices=2")
    else:
        tiers = topology.tiers(axes)
        slower = (sum(tiers[first:], ()) for first in range(len(tiers) - 1, 0, -1))
        choices = [tuple(axis for axis in axes if axis in slow) for slow in slower]
    return [(tuple(axis for axis in axes if axis not in slow), slow) for slow in choices]


def _stages(request: Request, fast: Axes, slow: Axes) -> Stages:
    topology, half = request.topology, request.scattering()

    def time(axes: Axes, share: float) -> Time:
        part = half.along(axes)
        latency = max(topology.latency[topology.axis(axis)] for axis in axes)
        dense = 1.0 if axes[0] in request.compressed else half.size * half.itemsize / half.nbytes
        seconds = breadth_first.transfer_seconds(part) * half.whole_bytes / part.whole_bytes
        hops = diameter(part)
        if hops == 1 and all(map(topology.is_switched, axes)):
            return Time(seconds * dense * share, delay=latency)
        return Time(seconds * dense * share, latency * hops)

    inner, cross = time(fast, 1), time(slow, 1 / topology.group_size(fast))
    return pipeline(inner, cross, half.most_pieces // 4, there_and_back=half is not request)


def floor(request: Request) -> float:
    """Without a split it is one breadth-first step; with one, so is each tier."""
    if _lacks_axes(request):
        _plan_islands(request)
        return 0.0
    if not (splits := _splits(request)):
        return breadth_first.floor(request)
    return min(breadth_first.floor(request.along(fast, 0.0)) for fast, _ in splits)


ALGORITHM = Algorithm("hierarchy", plan, {"islands": _write_islands}, floor)
