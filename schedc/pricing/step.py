"""Playing a program in time: the core computes, and waits for collectives that it needs.

A collective runs from its start, beside the core. Those that share a link take turns, in the order
in which they start. A wait is charged to whichever of them holds the links meanwhile.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from schedc.cost.cores import core_of
from schedc.importers.hlo import Collective
from schedc.importers.hlo.counts import MOST_RUNS
from schedc.importers.hlo.program import Block, Branch, Busy, Item, Loop, Start, Wait
from schedc.importers.hlo.work import Work
from schedc.pricing.footprint import Footprint, Transfer
from schedc.support import limits
from schedc.topology.presets import GENERATIONS
from schedc.topology.topology import Topology

MOST_TRIPS = 64
"""A loop that has not settled by then is taken to go on like its last trip."""
MOST_SPANS = 50_000
"""Past so many, a timeline shows the rest of a loop as one span, as it does for mere compute."""
STAND_IN = GENERATIONS["v5p"]
"""The chip whose rates serve where a topology states none."""


@dataclass(frozen=True)
class Step:
    """The modelled time of one step: `compute_seconds` in which the core works, and
    `exposed_seconds` in which it waits for collectives.

    Where that rests on a guess, the step takes from `least` to `most`, which may be infinite.
    """

    seconds: float
    compute_seconds: float
    exposed_seconds: float
    least: float
    most: float


def compute_seconds(chips: Topology, compiled_for: Topology, work: Work, *, worst: bool) -> float:
    """The compiler's cycles, or else a roofline. On other chips, the roofline scales the cycles.

    A kernel sends over all links of its chip or, at `worst`, over the slowest alone.
    """

    def roofline(topology: Topology) -> float:
        flops, hbm = topology.flops or STAND_IN.flops, topology.hbm or STAND_IN.hbm
        return max(work.flops / flops, work.hbm_bytes / hbm)

    seconds = roofline(chips)
    if work.cycles and (before := roofline(compiled_for)):
        seconds *= work.cycles / core_of(compiled_for).clock / before
    elif work.cycles:
        seconds = work.cycles / core_of(chips).clock
    if work.remote_bytes and len(rates := chips.links.bandwidth[chips.links.src == chips.chips[0]]):
        return max(seconds, work.remote_bytes / float(rates.min() if worst else rates.sum()))
    return seconds


def timed(block: Block, seconds: Callable[[Work], float], *, apart: bool = False) -> Block:
    """The block with `Busy` for `Work`. Unless they are kept `apart`, neighbours are joined."""
    items: list[Item] = []
    for item in block:
        match item:
            case Work() if items and isinstance(items[-1], Busy) and not apart:
                items[-1] = Busy("", items[-1].seconds + seconds(item))
            case Work():
                items.append(Busy(item.name, seconds(item)))
            case Loop():
                items.append(item._replace(body=timed(item.body, seconds, apart=apart)))
            case Branch():
                ways = tuple(timed(way, seconds, apart=apart) for way in item.ways)
                items.append(item._replace(ways=ways))
            case _:
                items.append(item)
    return tuple(items)


class Choices(NamedTuple):
    """What the file does not tell, by the name of a conditional or a loop. Of the others, the
    slowest branch is taken and one trip is made or, for the `least` time, the fastest and none."""

    taken: Mapping[str, float | Sequence[float]]
    trips: Mapping[str, int]
    least: bool = False

    def leave_open(self, item: Loop | Branch) -> bool:
        if isinstance(item, Loop):
            return self.trips.get(item.name, item.trips) is None
        return item.name not in self.taken


class Span(NamedTuple):
    """On the core if `axes` is None, and else on the links along them."""

    name: str
    kind: str
    axes: tuple[str, ...] | None
    start: float
    stop: float


@dataclass
class Tally:
    """Means over the branches."""

    compute: float = 0.0
    exposed: dict[Collective, float] = field(default_factory=lambda: defaultdict(float))
    runs: dict[Collective, float] = field(default_factory=lambda: defaultdict(int))

    @property
    def seconds(self) -> float:
        return self.compute + sum(self.exposed.values())

    def add(self, other: Tally, times: float) -> None:
        self.compute += other.compute * times
        for op, runs in other.runs.items():
            self.runs[op] += runs * times
        for op, seconds in other.exposed.items():
            self.exposed[op] += seconds * times


@dataclass(frozen=True, eq=False)
class _Flight:
    """One execution of a collective, which had to queue `behind` another if it started late."""

    number: int
    op: Collective
    finish: float
    behind: _Flight | None


class Player:
    """With `spans`, it records there the way through each conditional that is likeliest."""

    def __init__(
        self,
        transfers: Mapping[Collective, Transfer],
        choices: Choices,
        spans: list[Span] | None = None,
    ) -> None:
        self.transfers, self.choices, self.spans = transfers, choices, spans
        self.now, self.started = 0.0, 0
        self.open: dict[Collective, tuple[_Flight, ...]] = {}
        """Those that have not been awaited, oldest first."""
        self.latest: dict[Footprint, _Flight] = {}

    def step(self, body: Block) -> Tally:
        tally = self.play(body)
        for flight in chain.from_iterable(self.open.values()):
            self._wait(flight, tally)
        return tally

    def play(self, block: Block) -> Tally:
        tally = Tally()
        for item in block:
            match item:
                case Busy(name, seconds):
                    self._pass(name, "compute", self.now + seconds)
                    tally.compute += seconds
                case Start(op):
                    self._start(op, tally)
                case Wait(ops):
                    self._wait(self._close(ops), tally)
                case Loop():
                    self._loop(item, tally)
                case Branch():
                    self._branch(item, tally)
        return tally

    def _pass(self, name: str, kind: str, until: float) -> None:
        if self.spans is not None and until > self.now:
            self.spans.append(Span(name, kind, None, self.now, until))
        self.now = max(self.now, until)

    def _start(self, op: Collective, tally: Tally) -> None:
        seconds, footprint, blocks = self.transfers[op]
        self.latest = {at: f for at, f in self.latest.items() if f.finish > self.now}
        ahead = (flight for at, flight in self.latest.items() if at.meets(footprint))
        behind = max(ahead, key=lambda flight: flight.finish, default=None)
        start = behind.finish if behind else self.now
        flight = _Flight(self.started, op, start + seconds, behind)
        self.open[op], self.latest[footprint] = (*self.open.get(op, ()), flight), flight
        self.started += 1
        tally.runs[op] += 1
        if self.spans is not None and seconds:
            self.spans.append(Span(op.name, op.kind, footprint.axes, start, flight.finish))
        if blocks:
            self._wait(flight, tally)

    def _close(self, ops: Sequence[Collective]) -> _Flight | None:
        waiting = (self.open[op][0] for op in ops if op in self.open)
        oldest = min(waiting, key=lambda flight: flight.number, default=None)
        if oldest and (later := self.open.pop(oldest.op)[1:]):
            self.open[oldest.op] = later
        return oldest

    def _wait(self, flight: _Flight | None, tally: Tally) -> None:
        queue = []
        while flight and flight.finish > self.now:
            queue.append(flight)
            flight = flight.behind
        for each in reversed(queue):
            tally.exposed[each.op] += each.finish - self.now
            self._pass(each.op.name, "exposed", each.finish)

    def _loop(self, loop: Loop, tally: Tally) -> None:
        """Once a trip leaves the links as the one before did, the others are alike."""
        trips = self.choices.trips.get(loop.name, loop.trips)
        left = (0 if self.choices.least else 1) if trips is None else trips
        first, before, played = self.started, None, 0
        while left:
            began, quiet = self.now, not self._under_way(0)
            trip = self.play(loop.body)
            left, played = left - 1, played + 1
            own = self._under_way(first)
            after = [self.now - began, *(flight.finish - self.now for flight in own)]
            alike = before and len(before) == len(after) and np.allclose(before, after, 1e-9, 0)
            settled = alike or played >= MOST_TRIPS or (quiet and not own)
            drawn = self.spans is not None and max(len(self.spans), played) < MOST_SPANS
            skips = left if settled and not (drawn and trip.runs) else 0
            runs = int(max(trip.runs.values(), default=0) * skips)
            limits.enforce("runs of an op", runs, MOST_RUNS)
            tally.add(trip, 1 + skips)
            if skips:
                self._shift(own, rest := skips * after[0])
                kind = "other" if trip.runs else "compute"
                self._pass(f"{skips:,} more trips of {loop.name}", kind, self.now + rest)
            left, before = left - skips, after

    def _under_way(self, first: int) -> list[_Flight]:
        """Those that started as number `first` or later, and have not ended."""
        known = set(chain(self.latest.values(), *self.open.values()))
        going = (flight for flight in known if flight.number >= first and flight.finish > self.now)
        return sorted(going, key=lambda flight: flight.number)

    def _shift(self, flights: Sequence[_Flight], seconds: float) -> None:
        moved: dict[_Flight | None, _Flight] = {}
        for f in flights:
            moved[f] = _Flight(f.number, f.op, f.finish + seconds, moved.get(f.behind))
        self.open = {op: tuple(moved.get(f, f) for f in each) for op, each in self.open.items()}
        self.latest = {at: moved.get(f, f) for at, f in self.latest.items()}

    def _branch(self, branch: Branch, tally: Tally) -> None:
        forks = [copy.copy(self) for _ in branch.ways]
        for fork in forks:
            fork.open, fork.latest = dict(self.open), dict(self.latest)
            fork.spans = None if self.spans is None else []
        ways = [fork.play(way) for fork, way in zip(forks, branch.ways, strict=True)]
        shares = self.choices.taken.get(branch.name)
        if not isinstance(shares, Sequence):
            pick = min if shares is None and self.choices.least else max
            one, share = pick(ways, key=lambda way: way.seconds), 1 if shares is None else shares
            shares = [share if way is one else (1 - share) / (len(ways) - 1) for way in ways]
        for way, share in zip(ways, shares, strict=True):
            tally.add(way, share)
        likeliest = forks[max(range(len(forks)), key=shares.__getitem__)]
        self.now, self.started = likeliest.now, likeliest.started
        self.open, self.latest = likeliest.open, likeliest.latest
        if self.spans is not None:
            self.spans += likeliest.spans or ()
