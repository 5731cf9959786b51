"""Turning a finding into a counterexample that a person can act on."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from schedc.ir import dtypes, ops
from schedc.ir.module import Module
from schedc.ir.program import ADD, DST, ROUND, SRC, Program
from schedc.support import limits
from schedc.support.errors import listing
from schedc.verifier import claims
from schedc.verifier.claims import Claim
from schedc.verifier.concrete import Finding
from schedc.verifier.concrete.element_history import Atom, Reading, Tracer, Weight
from schedc.verifier.tables.lemmas import MOST_FAULTS, Lemmas, duty_at
from schedc.verifier.verdict import Counterexample

MOST_COPIES = 1000
"""Of one contribution on one chip. A few sends can double them again and again."""

Place = tuple[int, int]
"""A member and a slot."""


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


class _Rest(NamedTuple):
    """Contributions that lie on a member, ready to be sent from the round `since` on."""

    member: int
    bits: int
    since: int


class _Spread:
    """Where some contributions go as a table is played. Each is one bit of an integer."""

    def __init__(
        self, program: Program, origins: list[Place], check_clock: Callable[[], None]
    ) -> None:
        self.origins = origins
        self.held = {origin: 1 << bit for bit, origin in enumerate(origins)}
        self.rests = [_Rest(member, bits, 1) for (member, _), bits in self.held.items()]
        self.changed: dict[Place, int] = defaultdict(int)
        """The last round in which each place was written or added to."""
        self.erased: dict[_Move, int] = {}
        """What each write covered, and did not bring back."""
        self.added: set[tuple[int, int]] = set()
        """The senders and receivers of the adds that carried any."""
        self.slots: dict[int, set[int]] = defaultdict(set)
        for member, slot in origins:
            self.slots[member].add(slot)
        for _, entries in program.by_round():
            check_clock()
            moves = [move for entry in entries.tolist() for move in self.moves_of(*entry)]
            for move, carried in [(move, self.held.get(move.source, 0)) for move in moves]:
                self.land(move, carried)
            if any(len(self.slots[move.target[0]]) > MOST_COPIES for move in moves):
                break

    def moves_of(
        self, number: int, src: int, dst: int, start: int, stop: int, to: int, flags: int
    ) -> Iterator[_Move]:
        """The parts of an entry that read or write a place which the contributions have been in."""
        shift = to - start
        for slot in sorted(self.slots[src] | {slot - shift for slot in self.slots[dst]}):
            if start <= slot < stop:
                yield _Move(number, (src, slot), (dst, slot + shift), bool(flags & ADD))

    def land(self, move: _Move, carried: int) -> None:
        (member, slot), before = move.target, self.held.get(move.target, 0)
        after = before | carried if move.adds else carried
        self.held[move.target], self.changed[move.target] = after, move.round
        self.slots[member].add(slot)
        if move.adds and carried:
            self.added.add((move.source[0], member))
        if before & ~after:
            self.erased[move] = before & ~after
        if after & ~before:
            self.rests.append(_Rest(member, after, move.round + 1))

    def one_of(self, bits: int) -> Place:
        return self.origins[bits.bit_length() - 1]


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
        missing = self.due.difference(self.found)
        moves = self.leading_to(self.end) if strays or repeats else []
        if not self.reduces and (add := next((move for move in moves if move.adds), None)):
            yield self.blame(add, "adds, where it should write")
            return
        for place in strays[:1]:
            yield self.intrusion(place, moves)
        for place in repeats[:1]:
            move = next(move for move, _, times in _copies(place, moves) if times > 1)
            yield self.blame(move, f"adds {self.whose(place)} to itself")
        if missing and not strays:
            yield self.loss(missing)

    def intrusion(self, origin: Place, moves: list[_Move]) -> Moment:
        """Where data that has no part in the result first gets in the way."""
        scratch = origin[1] >= self.program.slots
        for move, carried, times in _copies(origin, moves):
            if not times:
                continue
            if scratch:
                how = "reads" if carried else "adds to"
                return self.blame(move, f"{how} scratch that was never written")
            if move.target[1] == self.slot and carried:
                stale = not self.reduces and move.source[1] == self.slot
                what = "passes on a place that the right data has not reached"
                return self.blame(move, what if stale else "brings data that belongs elsewhere")
        chip, whose = self.chips[self.end[0]], self.whose(min(self.due))
        words = f"the rounds end, and no send has brought {whose} to its place on chip {chip}"
        return Moment(max(self.program.rounds, 1), words)

    def loss(self, missing: set[Place]) -> Moment:
        """Contributions are lost where a write covers them, or else where they stop moving."""
        spread = _Spread(self.program, sorted(self.due), self.check_clock)
        lacking = sum(1 << bit for bit, origin in enumerate(spread.origins) if origin in missing)
        first, *copies = self.wrong_alike(spread)
        moves = self.leading_to(first)
        for move in moves:
            if lost := spread.erased.get(move, 0) & lacking:
                return self.blame(move, f"writes over {self.whose(spread.one_of(lost))}")
        # A send would have to reach one of these members before it passes its share on.
        deadlines = {move.source[0]: move.round for move in moves}
        deadlines[first[0]] = spread.changed[copies[0]] if copies else self.program.rounds + 1
        rest = self.likeliest(spread, lacking, deadlines)
        whose = self.whose(spread.one_of(rest.bits & lacking))
        since = min(rest.since, max(self.program.rounds, 1))
        return Moment(since, whose, stop=self.chips[rest.member])

    def likeliest(self, spread: _Spread, lacking: int, deadlines: dict[int, int]) -> _Rest:
        """Where a send is missing, of all the members on which the lacking contributions lie.

        Several sends may each mend the result, so the one that fits the table best is named.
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
            returns = (taker, rest.member) in spread.added  # Sums tend to go back as they came.
            return in_time, (rest.member, taker) in used, idle and returns, idle

        def likelihood(rest: _Rest) -> tuple[Any, ...]:
            takers = peers[rest.member].intersection(deadlines) - {rest.member}
            return max((fit(rest, taker) for taker in takers), default=()), rest.since

        most = max((rest.bits & lacking).bit_count() for rest in spread.rests)
        fullest = [rest for rest in spread.rests if (rest.bits & lacking).bit_count() == most]
        return max(fullest, key=likelihood)

    def wrong_alike(self, spread: _Spread) -> list[Place]:
        """The places that end with this wrong sum, in the order in which they got it."""
        if not isinstance(self.op, ops.AllReduce):
            return [self.end]
        wrong, places = spread.held.get(self.end), sorted(self.due)
        alike = [place for place in places if spread.held.get(place) == wrong] or [self.end]
        return sorted(alike, key=spread.changed.__getitem__)

    def leading_to(self, place: Place) -> list[_Move]:
        """The moves that a place's last value is made by, in order."""
        wanted: dict[int, set[int]] = defaultdict(set)
        wanted[place[0]].add(place[1])
        rounds = []
        for number, entries in reversed(list(self.program.by_round())):
            self.check_clock()
            moves = [
                _Move(number, (src, slot - to + start), (dst, slot), bool(flags & ADD))
                for _, src, dst, start, stop, to, flags in entries.tolist()
                for slot in sorted(wanted[dst])
                if to <= slot < to + stop - start
            ]
            for member, slot in (move.target for move in moves if not move.adds):
                wanted[member].discard(slot)
            for member, slot in (move.source for move in moves):
                wanted[member].add(slot)
            rounds.append(moves)
        return [move for moves in reversed(rounds) for move in moves]

    def blame(self, move: _Move, what: str) -> Moment:
        src, dst = link = self.chips[move.source[0]], self.chips[move.target[0]]
        return Moment(move.round, f"the send from chip {src} to chip {dst} {what}", link)

    def whose(self, origin: Place) -> str:
        return f"the contribution of chip {self.chips[origin[0]]}"


def _copies(origin: Place, moves: list[_Move]) -> Iterator[tuple[_Move, int, int]]:
    """Each move, with how often it carries a contribution, and how often its target then has it."""
    held = Counter({origin: 1})
    for _, grouped in groupby(moves, key=lambda move: move.round):
        for move, carried in [(move, held[move.source]) for move in grouped]:
            held[move.target] = carried + held[move.target] if move.adds else carried
            yield move, carried, held[move.target]


def counterexample(
    module: Module, claim: Claim, lemmas: Lemmas, finding: Finding
) -> Counterexample:
    excess, chip, element = finding.excess, finding.chip, finding.element
    own = {atom.chip: off for atom, off in excess.items() if atom in finding.due}
    missing = sorted(source for source, off in own.items() if off == -1)
    repeated = sorted(source for source, off in own.items() if off >= 1)
    message = f"element {element} of {claim.title} on chip {chip}"
    if finding.kind == "residual":
        message += ", with the new residuals, does not add up to the inputs and the old ones"
    message += ": " + "; ".join(_clauses(claim, finding))
    tracer = Tracer(module, lemmas)
    tracer.at(claim.value, chip, element)
    inputs = partial(_inputs, module, claim, finding) if _shows(claim, finding) else None
    found = Counterexample(
        finding.kind, message, chip, element, claim.index, missing, repeated, _make_inputs=inputs
    )
    if not (at := first_fault(module, tracer.doubtful)):
        return found
    return replace(
        found, message=f"{message}. {at}", round=at.round, link=at.link, stops_at=at.stop
    )


def _shows(claim: Claim, finding: Finding) -> bool:
    """Whether there are inputs on which one step of `run` is wrong."""
    if finding.kind == "residual" or finding.masked:
        return False
    op, logical = claim.arithmetic.op, claim.arithmetic.partial == "bool"

    def harmless(atom: Atom, off: Weight) -> bool:
        if atom.fault:  # `run` fills a bool's scratch with True.
            return logical and op in ("min", "prod")
        return atom in finding.due and off > 0 and (logical or op in ("max", "min"))

    return bool(finding.words) or not all(map(harmless, finding.excess, finding.excess.values()))


def _clauses(claim: Claim, finding: Finding) -> Iterator[str]:
    alike: dict[tuple[str, Any], list[Atom]] = {}
    for atom, off in finding.excess.items():
        alike.setdefault((atom.label, off if atom in finding.due else off > 0), []).append(atom)
    for atoms in list(alike.values())[:6]:
        atom, off = atoms[0], finding.excess[atoms[0]]
        chips = sorted({atom.chip for atom in atoms})
        whose = f"{'chips' if len(chips) > 1 else 'chip'} {listing(chips)}"
        if atom.fault:
            yield f"it reads {atom.fault}"
        elif claims.is_error(atom.label):
            how = "counted too often" if off > 0 or finding.kind != "residual" else "lost"
            yield f"the compression error of {atom.label.split()[1]} is {how}"
        elif atom not in finding.due:
            yield f"it wrongly holds element {atom.element} of {atom.label} from {whose}"
        else:
            what = "old residual" if atom.label == claim.old else "contribution"
            yield f"the {what} of {whose} {_how_often(off + 1)}"
    if finding.words:
        yield finding.words


def _how_often(weight: Weight) -> str:
    if weight > 2**64:
        return "is counted more than 2^64 times"
    if weight.denominator > 1:
        return f"has {float(weight):.3g} times the weight that it should"
    return {0: "is missing", 2: "is counted twice"}.get(int(weight), f"is counted {weight} times")


def _inputs(module: Module, claim: Claim, finding: Finding) -> Any:
    """Neutral elements everywhere but on one atom whose weight is wrong, if there is such a one."""
    chips = module.topology.chips
    needed = len(chips) * sum(spec.nbytes for spec in module.specs)
    limits.enforce("bytes of inputs", needed, limits.INTERPRETER_BYTES, "try a smaller shape")
    op = claim.arithmetic.op
    junk = any(atom.label == "unwritten scratch" for atom in finding.excess)
    numbers = {f"input {number}": number for number in range(len(module.specs))}
    numbers.setdefault(claim.source, claim.index if claim.value in module.body.outputs else -1)
    visible = [
        atom
        for atom, off in finding.excess.items()
        if numbers.get(atom.label, -1) >= 0 and (op == "sum" or atom not in finding.due or off < 0)
    ] or [atom for atom in finding.excess if op == "prod" and atom in finding.due]
    if not (junk or visible):
        arrays = [_varied(module, number) for number in range(len(module.specs))]
        return arrays if module.listed else arrays[0]
    # `run` fills scratch with numbers from 3 to 99, which these backgrounds leave in view.
    background, marked = {"sum": (0, 1), "max": (0, 1), "min": (120, 0), "prod": (1, 2)}[op]
    arrays = [np.zeros((len(chips), *s.shape), dtypes.to_numpy(s.dtype)) for s in module.specs]
    for array in arrays if background else ():
        array[...] = background
    if visible and not (junk and op == "sum"):
        array = arrays[numbers[visible[0].label]].reshape(len(chips), -1)
        marked = not background if array.dtype == bool else marked
        array[chips.index(visible[0].chip), visible[0].element] = marked
    return arrays if module.listed else arrays[0]


def _varied(module: Module, index: int) -> np.ndarray:
    """Values that tell the ops apart, that a narrower type cannot hold, and that a zero beats."""
    spec, topology = module.specs[index], module.topology
    places = topology.positions(spec.axes_in(topology))[:, None]
    if spec.dtype == "bool":
        values = places % 3 > 0
    elif spec.dtype in dtypes.INTEGERS:
        values = np.iinfo(spec.dtype).max // 256 * 2 + 3 + 2 * (places % 3)
    else:
        fractions = np.random.default_rng(0).random((len(places), spec.size))
        values = 1 + (places % 3 + fractions) / 3 + (1j if spec.dtype in dtypes.COMPLEX else 0)
    if getattr(spec, "op", None) == "max" and not spec.dtype.startswith(("uint", "bool")):
        values = -values
    values = np.broadcast_to(values, (len(places), spec.size))
    return values.astype(dtypes.to_numpy(spec.dtype)).reshape(len(places), *spec.shape)
