"""Which send of a wrong table is to blame for a wrong element, or where one is missing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from schedc.ir import ops
from schedc.ir.module import Module
from schedc.ir.program import ADD, DST, ROUND, SRC
from schedc.verifier.concrete.element_history import Reading
from schedc.verifier.tables.lemmas import MOST_FAULTS, duty_at

MOST_COPIES = 1000
"""Of one contribution on one chip. A few sends can double them again and again."""

Place = tuple[int, int]
"""A member and a slot."""
Slots = dict[int, set[int]]
"""Some slots of each member."""


class Moment(NamedTuple):
    """The fault is the send on `link`, or a send that is missing from the chip `stop`."""

    round: int
    words: str
    link: tuple[int, int] | None = None
    stop: int | None = None

    def __str__(self) -> str:
        if self.stop is None:
            return f"It first shows in round {self.round}: {self.words}"
        return (
            f"On chip {self.stop}, {self.words} has rested since round {self.round}, and no send "
            "takes it on"
        )


class _Move(NamedTuple):
    """What an entry does to one slot."""

    round: int
    source: Place
    target: Place
    adds: bool


class _Landing(NamedTuple):
    """The contributions that a move carries, and those that its target holds before and after it.
    Each contribution is one bit."""

    move: _Move
    carried: int
    before: int
    after: int


class _Rest(NamedTuple):
    """Contributions that lie on a member, ready to be sent from the round `since` on."""

    member: int
    bits: int
    since: int


def first_fault(module: Module, readings: list[Reading]) -> Moment | None:
    """The earliest fault behind the first of these readings that breaks its contract."""
    for reading in readings[: 100 * MOST_FAULTS]:
        if first := min(_Inquiry(reading).moments(), key=lambda at: at.round, default=None):
            after = module.finish_rounds[reading.op.name] - reading.program.rounds
            return first._replace(round=after + first.round)
    return None


class _Inquiry:
    """Into one slot of a table's result. Rounds count from the table's start."""

    def __init__(self, reading: Reading) -> None:
        lemma, program, member, slot = reading.lemma, reading.program, reading.member, reading.slot
        self.op, self.program, self.slot, self.chips = reading.op, program, slot, reading.chips
        self.end, self.check_clock = (member, slot), lemma.solver.check_clock
        self.reduces = isinstance(self.op, ops.Reducing)
        group, width = next(g for g in lemma.groups if member in g), program.slots * program.lanes
        duty = duty_at(self.op, group.index(member), len(group), width, slot)
        self.due = {(group[source], slot + duty.shift) for source in duty.sources}
        _, _, (node, shift) = next(lemma.replay.runs(member, slot, slot + 1))
        found = lemma.replay.expand(node, slot + shift)
        self.found = {place: count for place, count in found.items() if place[0] < program.members}

    def moments(self) -> Iterator[Moment]:
        strays = [place for place in self.found if place not in self.due]
        repeats = sorted(place for place in self.due if self.found.get(place, 0) > 1)
        rounds = self.leading_to(self.end) if strays or repeats else []
        adds = [move for moves in rounds for move in moves if move.adds]
        if adds and not self.reduces:
            yield self.blame(adds[0], "adds, where it should write")
            return
        if strays:
            yield self.intrusion(strays[0], rounds)
        if repeats:
            landings = _played({repeats[0]: 1}, rounds)
            twice = next(at.move for at in landings if at.move.adds and at.carried & at.before)
            yield self.blame(twice, f"adds {self.whose(repeats[0])} to itself")
        if not strays and (missing := self.due.difference(self.found)):
            yield self.loss(missing)

    def intrusion(self, origin: Place, rounds: list[list[_Move]]) -> Moment:
        """Where data that has no part in the result first gets in the way."""
        for move, carried, _, after in _played({origin: 1}, rounds):
            if after and origin[1] >= self.program.slots:
                how = "reads" if carried else "adds to"
                return self.blame(move, f"{how} scratch that was never written")
            if carried and move.target[1] == self.slot:
                stale = not self.reduces and move.source[1] == self.slot
                what = "passes on a place that the right data has not reached"
                return self.blame(move, what if stale else "brings data that belongs elsewhere")
        chip, whose = self.chips[self.end[0]], self.whose(min(self.due))
        words = f"the rounds end, and no send has brought {whose} to its place on chip {chip}"
        return Moment(max(self.program.rounds, 1), words)

    def loss(self, missing: set[Place]) -> Moment:
        """Contributions are lost where a write covers them, or else where they stop moving."""
        origins = sorted(self.due)
        held = {origin: 1 << bit for bit, origin in enumerate(origins)}
        lacking = sum(held[origin] for origin in missing)
        rests = [_Rest(member, bits & lacking, 1) for (member, _), bits in held.items()]
        erased: dict[_Move, int] = {}
        changed: dict[Place, int] = defaultdict(int)
        added: set[tuple[int, int]] = set()
        for move, carried, before, after in _played(held, self.leading_from(origins)):
            erased[move], changed[move.target] = before & ~after & lacking, move.round
            if move.adds and carried:
                added.add((move.source[0], move.target[0]))
            if after & ~before:
                rests.append(_Rest(move.target[0], after & lacking, move.round + 1))
        # Of the places that end with this wrong sum, the first to get it made it.
        sharing = origins if isinstance(self.op, ops.AllReduce) else [self.end]
        alike = (place for place in sharing if held.get(place) == held.get(self.end))
        first, *copies = sorted(alike, key=changed.__getitem__)
        moves = [move for each in self.leading_to(first) for move in each]
        for move in moves:
            if lost := erased.get(move):
                return self.blame(move, f"writes over {self.whose(origins[lost.bit_length() - 1])}")
        # A send would have to reach one of these members before it passes its share on.
        deadlines = {move.source[0]: move.round for move in moves}
        deadlines[first[0]] = changed[copies[0]] if copies else self.program.rounds + 1
        member, bits, since = self.likeliest(rests, deadlines, added)
        whose = self.whose(origins[bits.bit_length() - 1])
        return Moment(min(since, max(self.program.rounds, 1)), whose, stop=self.chips[member])

    def likeliest(
        self, rests: list[_Rest], deadlines: dict[int, int], added: set[tuple[int, int]]
    ) -> _Rest:
        """Where a send is missing, of all the members on which the lacking contributions lie.

        Several sends may each mend the result, so the one that fits the table best is named.
        `added` has the ends of the adds that went into this sum.
        """
        busy = set(map(tuple, self.program.table[:, [ROUND, SRC, DST]].tolist()))
        used = {(src, dst) for _, src, dst in busy}
        peers = defaultdict(set)
        for src, dst in used:
            peers[src].add(dst)
            peers[dst].add(src)

        def fit(rest: _Rest, taker: int) -> tuple[bool, ...]:
            in_time = rest.since < deadlines[taker]
            idle = (rest.since, rest.member, taker) not in busy
            returns = (taker, rest.member) in added  # Sums tend to go back as they came.
            return in_time, (rest.member, taker) in used, idle and returns, idle

        def likelihood(rest: _Rest) -> tuple[Any, ...]:
            takers = peers[rest.member].intersection(deadlines) - {rest.member}
            return max((fit(rest, taker) for taker in takers), default=()), rest.since

        most = max(rest.bits.bit_count() for rest in rests)
        return max((rest for rest in rests if rest.bits.bit_count() == most), key=likelihood)

    def leading_to(self, place: Place) -> list[list[_Move]]:
        """The moves of each round that a place's last value is made by."""
        wanted: Slots = defaultdict(set, {place[0]: {place[1]}})
        rounds = []
        for _, entries in reversed(list(self.program.by_round())):
            moves = self.moves(entries, defaultdict(set), wanted)
            for member, slot in (move.target for move in moves if not move.adds):
                wanted[member].discard(slot)
            for member, slot in (move.source for move in moves):
                wanted[member].add(slot)
            rounds.append(moves)
        return rounds[::-1]

    def leading_from(self, origins: list[Place]) -> Iterator[list[_Move]]:
        """The moves of each round that read or write a place which these contributions reached."""
        reached: Slots = defaultdict(set, {member: {slot} for member, slot in origins})
        for _, entries in self.program.by_round():
            moves = self.moves(entries, reached, reached)
            yield moves
            for member, slot in (move.target for move in moves):
                reached[member].add(slot)
                if len(reached[member]) > MOST_COPIES:
                    return

    def moves(self, entries: np.ndarray, read: Slots, written: Slots) -> list[_Move]:
        """The parts of a round's entries that read or that write these slots."""
        self.check_clock()
        return [
            _Move(number, (src, slot), (dst, slot + to - start), bool(flags & ADD))
            for number, src, dst, start, stop, to, flags in entries.tolist()
            for slot in sorted(read[src] | {target - to + start for target in written[dst]})
            if start <= slot < stop
        ]

    def blame(self, move: _Move, what: str) -> Moment:
        src, dst = link = self.chips[move.source[0]], self.chips[move.target[0]]
        return Moment(move.round, f"the send from chip {src} to chip {dst} {what}", link)

    def whose(self, origin: Place) -> str:
        return f"the contribution of chip {self.chips[origin[0]]}"


def _played(held: dict[Place, int], rounds: Iterable[list[_Move]]) -> Iterator[_Landing]:
    """Make the moves, which changes the contributions that each place has `held`."""
    for moves in rounds:
        for move, carried in [(move, held.get(move.source, 0)) for move in moves]:
            before = held.get(move.target, 0)
            held[move.target] = before | carried if move.adds else carried
            yield _Landing(move, carried, before, held[move.target])
