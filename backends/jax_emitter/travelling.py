"""Short programs on rings, written out with each chunk as a value of its own.

A partial sum goes from the `ppermute` that brought it to the one that takes it on, and never back
into a buffer. A ReduceScatter only reads its operand, and an AllGather only writes its result.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from schedc.backends.jax_emitter.layout import call
from schedc.backends.jax_emitter.scope import Scope
from schedc.ir import ops
from schedc.ir.program import ADD, BANK, ENCODE, START, STOP, TO, Program

MOST_ENTRIES = 32


class Cell(NamedTuple):
    """Slots [start:stop] of the shard for which the chip plays `member`."""

    member: int
    start: int
    stop: int


@dataclass(frozen=True)
class View:
    """An op's data, as the elements from `start` on of the value `whole`."""

    whole: str
    start: int = 0


def applies(op: ops.Collective, program: Program) -> bool:
    """Whether chunks stay whole, a link carries one at a time, and a gather only passes them on."""
    table = program.table
    if program.shifts is None or len(table) > MOST_ENTRIES:
        return False
    cells = set(_ranges(program))
    held, used = {Cell(0, *cell) for cell in cells}, set()
    for number, entries in program.by_round():
        arrived = set()
        for source, target, flags in _hops(entries):
            link = number, int(program.shifts.subtract(target.member, source.member))
            if link in used or not {source[1:], target[1:]} <= cells:
                return False
            if isinstance(op, ops.AllGather) and (flags or source not in held or target in held):
                return False
            used.add(link)
            arrived.add(target)
        held |= arrived
    return True


def _ranges(program: Program) -> list[tuple[int, int]]:
    start, stop, to = program.table[:, [START, STOP, TO]].T
    cuts = np.unique([0, program.slots, *start, *stop, *to, *(to + stop - start)])
    return list(pairwise(cuts.tolist()))


def _hops(entries: np.ndarray) -> list[tuple[Cell, Cell, int]]:
    return [
        (Cell(src, start, stop), Cell(dst, to, to + stop - start), flags)
        for _, src, dst, start, stop, to, flags in entries.tolist()
    ]


class Travelling:
    """The lines for one op. `begin`, each `round` and `end` must be called in order."""

    def __init__(self, scope: Scope, op: ops.Collective, view: View, *, errors: bool) -> None:
        module, program = scope.module, scope.module.program(op)
        assert program and program.shifts
        self.scope, self.op, self.program, self.shifts = scope, op, program, program.shifts
        self.view, self.errors, self.number = view, errors, scope.numbers[op.name]
        self.unit = program.unit(module.width(op))
        self.tile = scope.tile(module.types[view.whole].size, view.start, self.unit)
        self.array, self.shards = scope.value(view.whole), f"shards{self.number}"
        self.ring = scope.ring(op.axes, self.shifts)
        self.gathers = isinstance(op, ops.AllGather)
        self.steps = [(number, _hops(entries)) for number, entries in program.by_round()]
        self.rounds = len(self.steps)
        self.own = [Cell(0, *cell) for cell in _ranges(program)]
        self.held: dict[Cell, str] = {}
        self.banked: set[Cell] = set()
        self.leaves_terms = False

    def hand_over(self, reader: Travelling) -> None:
        """Leave the last sum to the result's only reader, if it can add as it reads.

        The result is then a list of terms, and is never written to memory and read back.
        """
        last = [(target, flags) for _, hops in self.steps[-1:] for _, target, flags in hops]
        self.leaves_terms = (
            last == [(Cell(0, 0, self.program.slots), ADD)]
            and self.scope.combiner(self.op) == "jnp.add"
            and not (self.gathers or reader.gathers or reader.program.lossy or reader.errors)
        )

    def begin(self) -> list[str]:
        layout = self.ring, self.unit * self.program.slots
        lines = [
            f"{self.shards} = {call('Shards', *layout, start=self.view.start, tile=self.tile)}"
        ]
        if self.errors:
            size = self.scope.module.width(self.op)
            lines.append(f"lost{self.number} = jnp.zeros_like({self.array}, shape={size})")
            if self.view.start:
                lines.append(f"errors{self.number} = {call('Shards', *layout, tile=self.tile)}")
        for cell in self.own * self.gathers:
            start, stop = cell.start * self.unit, cell.stop * self.unit
            part = self.scope.value(self.op.args[0]) + f"[{start}:{stop}]" * (len(self.own) > 1)
            name = self.held[cell] = self.free_name(set(self.held.values()))
            lines += [f"{name} = {self.shards}.tiled({part})", self.store(cell)]
        return lines

    def round(self, step: int) -> list[str]:
        number, hops = self.steps[step]
        before, lines = dict(self.held), []
        for index, (source, target, flags) in enumerate(hops):
            sent = before.get(source) or self.read(source)
            shift = self.shift(self.shifts.subtract(target.member, source.member))
            if flags & ENCODE:
                lines += self.encode(sent, source, number, bank=bool(flags & BANK))
                arrived = self.decoded(f"{self.ring}.send(payload, {shift})")
            else:
                arrived = f"{self.ring}.send({sent}, {shift})"
            if self.leaves_terms and step == self.rounds - 1:
                own = self.held.get(target) or f"*{self.shards}.terms({self.array}, 0)"
                return [f"{self.scope.value(self.op.name)} = [{own}, {arrived}]"]
            if flags & ADD:
                arrived = self.combined(self.held.get(target) or self.read(target), arrived)
            self.held.pop(target, None)
            wanted = self.wanted(step, index)
            live = {name for cell, name in self.held.items() if cell in wanted}
            live |= {before[cell] for cell, _, _ in hops[index + 1 :] if cell in before}
            is_read = self.gathers or target in wanted
            name = self.held[target] = self.free_name(live) if is_read else "_"
            lines += [f"{name} = {arrived}", *[self.store(target)] * self.gathers]
        return lines

    def end(self) -> list[str]:
        result = self.scope.value(self.op.name)
        if self.gathers or self.leaves_terms:
            return []
        parts = [self.held.get(cell) or self.read(cell) for cell in self.own]
        whole = parts[0] if len(parts) == 1 else f"jnp.concatenate([{', '.join(parts)}])"
        return [f"{result} = {whole}.ravel()"]

    def wanted(self, step: int, index: int) -> set[Cell]:
        """The cells that something reads after this entry's round, or adds to after the entry."""
        later = [hop for _, hops in self.steps[step + 1 :] for hop in hops]
        adding = [*self.steps[step][1][index + 1 :], *later]
        return {
            *(source for source, _, _ in later),
            *(target for _, target, flags in adding if flags & ADD),
            *self.own * (not self.gathers),
        }

    def encode(self, sent: str, cell: Cell, number: int, *, bank: bool) -> list[str]:
        assert isinstance(self.op, ops.Reducing) and self.op.codec
        lost, lines = f"lost{self.number}", []
        if not sent.isidentifier():
            lines, sent = [f"chunk = {sent}"], "chunk"
        elements = call(f"{self.shards}.elements", *self.place(cell))
        noise = (number, elements) if self.op.codec.stochastic else ()
        lines.append(f"payload = {call(f'{self.coder()}.encode', sent, *noise)}")
        if bank and self.errors:
            errors = f"errors{self.number}" if self.view.start else self.shards
            lines.append(f"error = {sent} - {self.decoded('payload')}")
            if cell in self.banked:
                lines.append(f"error += {call(f'{errors}.read', lost, *self.place(cell))}")
            lines.append(
                f"{lost} = {call(f'{errors}.write', lost, 'error', *self.place(cell)[:2])}"
            )
            self.banked.add(cell)
        return lines

    def coder(self) -> str:
        assert isinstance(self.op, ops.Reducing) and self.op.codec
        dtype = self.scope.module.types[self.op.name].dtype
        return self.scope.coder(self.op, self.op.codec, self.unit, dtype)

    def decoded(self, payload: str) -> str:
        return call(f"{self.coder()}.decode", payload, tile=self.tile)

    def combined(self, held: str, arrived: str) -> str:
        combiner = self.scope.combiner(self.op)
        return f"{held} + {arrived}" if combiner == "jnp.add" else call(combiner, held, arrived)

    def read(self, cell: Cell) -> str:
        return call(f"{self.shards}.read", self.array, *self.place(cell))

    def store(self, cell: Cell) -> str:
        write = call(f"{self.shards}.write", self.array, self.held[cell], *self.place(cell)[:2])
        return f"{self.array} = {write}"

    def place(self, cell: Cell) -> tuple[int, ...]:
        """The chip plays member m for the shard whose owner is m back from it."""
        part = (cell.start * self.unit, cell.stop * self.unit) if len(self.own) > 1 else ()
        return -self.shift(cell.member), *part

    def shift(self, member: int | np.ndarray) -> int:
        """The shift from member 0 to this one; on a plain ring, by the shorter way."""
        shifts = self.shifts
        point = shifts.order.index(int(member)) if shifts.order else int(member)
        return point - shifts.size * (len(shifts.dims) == 1 and 2 * point > shifts.size)

    def free_name(self, live: set[str]) -> str:
        names = (f"part{self.number}" + f"_{n}" * (n > 1) for n in count(1))
        return next(name for name in names if name not in live)
