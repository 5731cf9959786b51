"""AllReduces for short messages, which send more bytes, or less evenly, to take fewer hops.

A slot is added up a forest into a *hub*, whose members swap until each has the sum, and is then
copied down the forest. Along each axis of a torus or a grid, a hub takes one of three ways:

    one member                     the fewest bytes, and twice the hops
    two neighbours, who swap       one hop less, but both work on the other axes
    a whole ring, in arcs          the sum of each arc reaches all; with arcs of 2, no hop is spare

A ring of 4 in arcs of 2 is recursive doubling. All members add in the same order, so they end with
the same bits. `forests.py` gives each slot its hub and its forest.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise, permutations, product, starmap
from random import Random
from typing import NamedTuple

import numpy as np

from schedc.cost.cores import core_of
from schedc.ir import ops
from schedc.ir.program import ADD, DST, ROUND, SRC, START, TO, WRITE, Program
from schedc.planners import chains, packed
from schedc.planners.forests import Forests, Hub, Slot
from schedc.planners.network import Network, networks, symmetry
from schedc.planners.plan import Algorithm, Colour, Plan, Request, Step
from schedc.topology.links import Links

MOST_MEMBERS, MOST_AXES = 256, 3
MOST_HUBS = 400
"""Of those that take as many hops, so many are drawn to choose from."""
MOST_CELLS = 8192
"""The slots of a lone stripe, on all its members together. Off a torus no symmetric table can stand
in, so one table may have twice as many."""
PORT_SECONDS, STEP_SECONDS, FULL_SECONDS = 1.25e-8, 1.8e-7, 3e-7
"""About what the core takes: for a slot on each of its links, for a step, and for a step in which
all links are busy, as they are with over 16 slots."""
HIDING_HOPS, HIDING_CYCLES = 1.5, 4200
"""On a large torus, shortest paths to each chip win once a link has bytes for this long for each
hop: they must outlast the latency, and the core's work on so many small cells."""
BEAT = 4
SET_ASIDE, SEND, ADD_FIRST, ADD_OTHERS = range(1, BEAT + 1)
"""The rounds of a table within each hop."""

Path = Sequence[int]
Entry = tuple[int, int, int, int, int, int, int]


class Way(NamedTuple):
    """Along one axis, the table by which the `owners` of one slot get its sum, and the hops that
    takes with those from and to the furthest member. Slots from 1 up are scratch."""

    owners: list[int]
    table: np.ndarray
    hops: int


def algorithms(request: Request, registers: int, nbytes: int, slots: int) -> list[Algorithm]:
    """The most promising for an AllReduce of so many bytes, with up to so many `slots`. A slot is
    at least a register."""
    topology, op = request.topology, request.op
    axes = [axis for axis in op.axes if topology.length(axis) > 1]
    if not isinstance(op, ops.AllReduce) or topology.is_graph or topology.failed_chips:
        return []
    shapes = [chains.shape(topology, axis) for axis in axes]
    (network, _), *others = networks(topology, op.axes)
    if others or None in shapes or request.members > MOST_MEMBERS or len(axes) > MOST_AXES:
        return []
    lengths = [topology.length(axis) for axis in axes]
    ways = [
        list(_ways(length, shape == "ring" and length > 2, op.op == "sum"))
        for length, shape in zip(lengths, shapes, strict=True)
    ]
    hubs, links, torus = _Hubs(network, ways, lengths), network.links, symmetry(topology, op.axes)
    seconds, latency = nbytes / links.bandwidth.max(), links.latency.max()
    fewest, most = min(hubs.by_hops), min(slots, MOST_CELLS * (1 if torus else 2) // network.size)
    wanted = _wanted_slots(links, nbytes, fewest)
    hiding = fewest * max(HIDING_HOPS * latency, HIDING_CYCLES / core_of(topology).clock)
    is_long = 2 * network.size * seconds / len(links) > hiding
    if wanted >= 2 * slots or (is_long if torus and network.size > 16 else wanted >= 2 * most):
        return []
    size = max(round(registers / wanted), -(-registers // most))
    cells, found = -(-registers // size) * network.size, list[list[np.ndarray]]()
    # The tuner can halve a slot, but not take a third off it.
    for each in (3, 2) if size == 3 and cells < MOST_CELLS / 8 else (size,):
        pace = 1 + (latency + STEP_SECONDS / 2) * registers / each / seconds
        found += islice(hubs.mixes(-(-registers // each), pace), 1 if cells > MOST_CELLS else 2)
    return [_algorithm(request, tables) for tables in found]


def _wanted_slots(links: Links, nbytes: int, hops: int) -> float:
    """A hop passes a slot on whole, so more slots wait less, and ask more of the core. And no link
    idles if a hop lasts a whole number of them."""
    seconds, slot = nbytes / links.bandwidth.min(), PORT_SECONDS * np.bincount(links.src).max()
    affordable = max(4, min(16, seconds / STEP_SECONDS), seconds / FULL_SECONDS)
    wanted = min(math.sqrt((hops + 1) * seconds / slot), affordable)
    in_hops = seconds / (float(links.latency.max()) + STEP_SECONDS / 2)
    return max(1.0, round(wanted / in_hops) * in_hops or wanted)


class _Hubs:
    """Those of a torus or a grid, by the hops that a slot takes with each."""

    def __init__(self, network: Network, ways: list[list[Way]], lengths: list[int]) -> None:
        self.network, self.members = network, np.arange(network.size).reshape(lengths)
        self.by_hops: dict[int, list[tuple[Sequence[Way], Sequence[int]]]] = defaultdict(list)
        for chosen in product(*ways):
            orders = permutations(axis for axis, way in enumerate(chosen) if len(way.table))
            self.by_hops[sum(way.hops for way in chosen)] += [(chosen, order) for order in orders]

    def hub(self, ways: Sequence[Way], order: Sequence[int]) -> tuple[Hub, np.ndarray]:
        tables, members = [_table([])], self.members[np.ix_(*(way.owners for way in ways))]
        for axis in order:
            owners, table, _ = ways[axis]
            lines = members.swapaxes(axis, -1).reshape(-1, len(owners))
            ends = np.searchsorted(owners, table[:, [SRC, DST]])
            tables.append(np.tile(table, (len(lines), 1)))
            tables[-1][:, [SRC, DST]] = lines[:, ends].reshape(-1, 2)
        table = _in_turn(*tables)
        sends = table[table[:, SRC] != table[:, DST]]
        links = self.network.links.find(sends[:, SRC], sends[:, DST])
        return Hub(members.ravel(), sends[:, ROUND] // BEAT, links), table

    def mixes(self, count: int, pace: float) -> Iterator[list[np.ndarray]]:
        """For each number of hops that may pay, the tables of so many slots, best first. `pace` is
        that of `Forests`. Its bounds flatter tall forests, so each hop pays a toll too."""
        made: list[tuple[Hub, np.ndarray]] = []
        found, random, times, toll = [], Random(0), [math.inf], pace / 10
        for hops, some in sorted(self.by_hops.items()):
            # While a link must carry every slot, a few more hops may be needed to gain anything.
            settled = min(times) not in times[-2:] and times[-1] < count + hops * toll
            if settled or hops * (pace + toll) > min(times):
                break
            drawn = random.sample(some, min(len(some), MOST_HUBS))
            made = [*made[-MOST_HUBS // 2 :], *starmap(self.hub, drawn)]
            hubs, tables = zip(*made, strict=True)
            forests = Forests(self.network, hubs, hops, pace).planted(count)
            found.append((forests, tables))
            times.append(forests.best[0] + hops * toll)
        for forests, tables in (found[number] for number in np.argsort(times[1:], kind="stable")):
            yield [_through(tables[slot.hub], slot) for slot in forests.improved()]


def _through(hub: np.ndarray, slot: Slot) -> np.ndarray:
    """One slot's table."""
    up, down, top = list[Entry](), list[Entry](), slot.levels.max()
    for member in np.flatnonzero(slot.levels).tolist():
        up += _along([member, slot.parents[member]], top - slot.levels[member], ADD)
        down += _along([slot.parents[member], member], slot.levels[member] - 1, WRITE)
    return _in_turn(_table(up), hub, _table(down))


def _ways(length: int, ring: bool, commutes: bool) -> Iterator[Way]:
    """All three kinds, at each place along a ring or a line."""

    def walk(start: int, hops: int, sign: int) -> Path:
        return [(start + sign * hop) % length for hop in range(hops + 1)]

    def swap(a: int, b: int, after: int = 0) -> list[Entry]:
        return _shared([([a], [[a, b]]), ([b], [[b, a]])], after, commutes) if a != b else []

    for gap, first in product((0, 1), range(length)):
        rest, second = length - 1 - gap, (first + gap) % length
        if ring or first <= rest:
            furthest = -(-rest // 2) if ring else max(first, rest - first)
            yield Way(sorted({first, second}), _table(swap(first, second)), 2 * furthest + gap)
    for size in (size for size in range(2 - length % 2, length, 2) if ring and length % size == 0):
        half, reach = (size - 1) // 2, (length - size) // 2
        for starts in (range(offset, length, size) for offset in range(size)):
            inward, outward, parts = list[Entry](), list[Entry](), []
            for start in starts:
                left, right = walk(start + half, half, -1), walk(start + size // 2, half, 1)
                inward += *_along(left[::-1], 0, ADD), *_along(right[::-1], 0, ADD)
                inward += swap(left[0], right[0], half)
                outward += *_along(left, 0, WRITE), *_along(right, 0, WRITE)
                onward = [walk(left[-1], reach, -1), walk(right[-1], reach, 1)]
                parts.append((walk(start, size - 1, 1), onward))
            table = _in_turn(*map(_table, (inward, outward, _shared(parts, 0, commutes))))
            yield Way(list(range(length)), table, _hops(table))


def _along(path: Path, after: int, flags: int, slot: int = 0) -> Iterator[Entry]:
    for hop, (src, dst) in enumerate(pairwise(path), after):
        yield hop * BEAT + SEND, src, dst, slot, slot + 1, slot, flags


def _shared(parts: list[tuple[Path, list[Path]]], after: int, commutes: bool) -> list[Entry]:
    """Each part has its holders, and paths from them to all other holders, who add all the parts
    in the same order. Two that are a hop apart can add in place, if their order does not matter."""
    paths = [path for _, some in parts for path in some]
    hops = max(map(len, paths)) - 1
    if commutes and len(parts) == 2 and hops == 1:
        return [entry for path in paths for entry in _along(path, after, ADD)]
    entries, last = [], (after + hops - 1) * BEAT
    for slot, (holders, onward) in enumerate(parts, 1):
        entries += [(after * BEAT + SET_ASIDE, at, at, 0, 1, slot, WRITE) for at in holders]
        entries += [entry for path in onward for entry in _along(path, after, WRITE, slot)]
        number, flags = (last + ADD_FIRST, WRITE) if slot == 1 else (last + ADD_OTHERS, ADD)
        entries += [(number, at, at, slot, slot + 1, 0, flags) for some, _ in parts for at in some]
    return entries


def _table(entries: list[Entry]) -> np.ndarray:
    return np.array(entries, np.int64).reshape(-1, 7)


def _hops(table: np.ndarray) -> int:
    return -(-int(table[:, ROUND].max(initial=0)) // BEAT)


def _in_turn(*tables: np.ndarray) -> np.ndarray:
    """One after another, each with scratch of its own."""
    joined, rounds, scratch = [], 0, 0
    for table in tables:
        moved = table.copy()
        moved[:, ROUND] += rounds
        moved[:, START : TO + 1] += scratch * (table[:, [START, START, TO]] > 0)
        joined.append(moved)
        rounds, scratch = rounds + BEAT * _hops(table), scratch + table[:, TO].max(initial=0)
    return np.concatenate(joined)


def _algorithm(request: Request, tables: list[np.ndarray]) -> Algorithm:
    op, slots = request.op, len(tables)
    scratch = max(table[:, TO].max() for table in tables)
    placed = [table.copy() for table in tables]
    for slot, table in enumerate(placed):
        is_scratch = table[:, [START, START, TO]] > 0
        table[:, START : TO + 1] += np.where(is_scratch, slots - 1 + slot * scratch, slot)
    table = np.concatenate(placed)
    table[:, ROUND] = np.unique(table[:, ROUND], return_inverse=True)[1] + 1
    written = {op.opcode: Program(packed.NAME, request.members, slots, table)}
    plan = Plan((Colour((Step(op.axes, packed.NAME, slots),)),), "whole", written)
    return Algorithm(packed.NAME, lambda _: plan)
