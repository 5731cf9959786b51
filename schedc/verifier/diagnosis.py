"""Finding the round in which a table goes wrong, by following one contribution forwards."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from schedc.ir import ops
from schedc.ir.module import Module
from schedc.ir.program import ADD, Program
from schedc.ir.timeline import finish_rounds
from schedc.verifier.lemmas import MOST_FAULTS, Lemmas, program_groups, table_duties
from schedc.verifier.trace import Reading

Place = tuple[int, int]
"""A member and a slot."""


class Moment(NamedTuple):
    round: int
    words: str
    link: tuple[int, int] | None = None


class _Move(NamedTuple):
    """An entry that carries the contribution (`times` over, once it has landed) or destroys it."""

    round: int
    src: int
    dst: int
    slot: int
    times: int


def first_fault(module: Module, lemmas: Lemmas, readings: list[Reading]) -> Moment | None:
    """The earliest fault behind the first of these readings that breaks its contract."""
    for reading in readings[: 100 * MOST_FAULTS]:
        if moments := list(_moments(module, lemmas, reading)):
            return min(moments, key=lambda moment: moment.round)
    return None


def _moments(module: Module, lemmas: Lemmas, reading: Reading) -> Iterator[Moment]:
    op, member, slot, chips = reading
    program, lemma = module.program(op), lemmas.of(module, op)
    assert program and lemma
    group = next(g for g in program_groups(module, op, program) if member in g)
    duties = table_duties(op, program, group.index(member), len(group))
    duty = next(duty for duty in duties if duty.start <= slot < duty.stop)
    due = {(group[source], slot + duty.shift) for source in duty.sources}
    _, _, (node, shift) = next(lemma.replay.runs(member, slot, slot + 1))
    found = lemma.replay.expand(node, slot + shift)
    leaves = {place: count for place, count in found.items() if place[0] < program.members}
    after = finish_rounds(module)[op.name] - program.rounds

    def moment(move: _Move, what: str) -> Moment:
        link = chips[move.src], chips[move.dst]
        words = f"the send from chip {link[0]} to chip {link[1]} {what}"
        return Moment(after + move.round, words, link)

    for place in [place for place in leaves if place not in due][:1]:
        carried = [move for move in _follow(program, place) if move.times]
        if place[1] >= program.slots:
            yield moment(carried[0], "reads scratch that was never written")
        for move in [move for move in carried if move.slot == slot][:1]:
            yield moment(move, "brings data that belongs elsewhere")
    for place in [place for place in due if leaves.get(place, 0) > 1][:1]:
        move = next(move for move in _follow(program, place) if move.times > 1)
        yield moment(move, f"adds the contribution of chip {chips[place[0]]} to itself")
    if set(leaves) < due:
        # A chip's own contribution never moves if its send is dropped; any other shows the round.
        losses = [_loss(reading, program, place) for place in sorted(due.difference(leaves))[:2]]
        latest = max(losses, key=lambda loss: loss.round)
        yield latest._replace(round=after + latest.round)


def _loss(reading: Reading, program: Program, origin: Place) -> Moment:
    """A contribution is lost where it is written over, or else where it stops moving."""
    chips, moves = reading.chips, list(_follow(program, origin))
    whose = f"the contribution of chip {chips[origin[0]]}"
    if moves and not moves[-1].times and _should_add(reading.op, program, moves[-1]):
        link = chips[moves[-1].src], chips[moves[-1].dst]
        words = f"the send from chip {link[0]} to chip {link[1]} writes over {whose}"
        return Moment(moves[-1].round, words, link)
    last = max((move for move in moves if move.times), default=_Move(0, 0, origin[0], 0, 1))
    words = f"{whose} rests on chip {chips[last.dst]}, and no send takes it on"
    return Moment(min(last.round + 1, max(program.rounds, 1)), words)


def _should_add(op: ops.Collective, program: Program, write: _Move) -> bool:
    """Whether a write comes amid the summing, and is not just the spreading of a finished sum."""
    number, _, _, start, stop, to, flags = program.table.T
    adds, now = flags & ADD > 0, number == write.round
    later = (number >= write.round) & (to <= write.slot) & (write.slot < to + stop - start)
    lone = (now & ~adds).sum() == 1 < now.sum()
    return isinstance(op, ops.ReduceScatter) or bool(lone or (later & adds).any())


def _follow(program: Program, origin: Place) -> Iterator[_Move]:
    held: dict[int, Counter[int]] = defaultdict(Counter)
    held[origin[0]][origin[1]] = 1
    for number, entries in program.by_round():
        rows = [row for row in entries.tolist() if held[row[1]] or held[row[2]]]
        loads = [
            {slot - start + to: count for slot, count in held[src].items() if start <= slot < stop}
            for _, src, _, start, stop, to, _ in rows
        ]
        for (_, src, dst, start, stop, to, flags), load in zip(rows, loads, strict=True):
            for slot in [s for s in held[dst] if to <= s < to + stop - start and not flags & ADD]:
                del held[dst][slot]
                if slot not in load:
                    yield _Move(number, src, dst, slot, 0)
            held[dst].update(load)
            for slot in load:
                yield _Move(number, src, dst, slot, held[dst][slot])
