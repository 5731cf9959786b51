"""That on endless rings one stripe, and so each, is computed as the region's tables say.

Every cell is written once, and read only afterwards, and for the stripe that it was written for.
Its contents are an expression over the chips' inputs. Those that are stored must be the very
expressions of the tables, down to the order of each sum and the place of each encoding.
"""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from schedc.ir.analysis.flow import Function, Striping, follow
from schedc.ir.device import kernel as device
from schedc.ir.device.kernel import INBOX, INPUT, OUTBOX, OUTPUT, Expression, Kernel, Place
from schedc.verifier.device.semaphores import Moment, Order, fault, instructions, use
from schedc.verifier.verdict import Counterexample, RefutedError


def check_dataflow(found: Striping, order: Order) -> None:
    kernel, terms, chips = order.kernel, _Terms(), found.module.topology.chips
    if found.alike and (first := _one_group(kernel, found.module.topology.groups(found.axes))):
        kernel, chips = first
    stored = _Stripe(kernel, order, terms, chips).run()
    for chip, wanted in follow(found, terms, chips).items():
        if wrong := [cell for cell, term in enumerate(wanted) if term != stored[chip][cell]]:
            message = f"in the kernel, cell {wrong[0]} of chip {chip} is not that of the tables"
            raise RefutedError(Counterexample("wrong result", message, chip))


def _one_group(kernel: Kernel, groups: np.ndarray) -> tuple[Kernel, tuple[int, ...]] | None:
    """The kernel on the first group's chips alone, if on each other group it is a copy of that."""
    member = np.empty(groups.size, np.int64)
    member[groups] = np.arange(groups.shape[1])
    cast, peers, cells = kernel.cast[groups], kernel.peers[groups], kernel.cells[groups]
    if peers.max() >= groups.size:
        return None
    within = np.where(peers[0] < 0, -1, member[peers[0]])
    wanted = np.where(within < 0, -1, groups[:, within])
    if (peers != wanted).any() or (cast != cast[0]).any() or (cells != cells[0]).any():
        return None
    return replace(kernel, cast=cast[0], peers=within, cells=cells[0]), tuple(groups[0].tolist())


class _Terms:
    """Equal expressions have equal numbers, wherever they are."""

    def __init__(self) -> None:
        self.numbers: dict[object, int] = {}

    def source(self, chip: int, cell: int) -> int:
        return self.numbers.setdefault((chip, cell), len(self.numbers))

    def apply(self, chip: int, function: Function, *operands: int) -> int:
        return self.numbers.setdefault((function, operands), len(self.numbers))

    def move(self, src: int, dst: int, value: int) -> int:
        return value


class _Cell(NamedTuple):
    """`terms` has one for each chip of the role. They are there from `ready` on, and belong to the
    stripe that is `behind` the frame."""

    terms: list[int]
    ready: Moment
    behind: int


class _Stripe:
    def __init__(self, kernel: Kernel, order: Order, terms: _Terms, chips: tuple[int, ...]) -> None:
        self.kernel, self.order, self.terms = kernel, order, terms
        self.chips = [[chips[row] for row in rows] for rows in kernel.players]
        self.operand_cells = kernel.cells_of(kernel.operand)
        self.result_cells = kernel.cells_of(kernel.result)
        self.cells: dict[tuple[int, str, int, int], _Cell] = {}
        self.stored: dict[int, dict[int, int]] = {chip: {} for chip in chips}

    def run(self) -> dict[int, dict[int, int]]:
        kernel = self.kernel
        stores = Counter((role, copy.cell) for role, _, copy in instructions(kernel, "stores"))
        for role, cell in np.ndindex(len(kernel.roles), kernel.result.shards * kernel.result.cells):
            if stores[role, cell] != 1:
                message = f"stores cell {cell} of a stripe {stores[role, cell]} times"
                raise fault("wrong result", kernel, role, message)
        agenda: list[tuple[Moment, Any, tuple[Any, ...]]] = []
        actions: tuple[Any, ...] = self.load, self.compute, self.store
        for field, action in zip(("loads", "computes", "stores"), actions, strict=True):
            for role, at, given in instructions(kernel, field):
                agenda.append((at.later(given.lag * kernel.steps), action, (role, at, given)))
        for role, at, send in instructions(kernel, "sends"):
            offset = 0
            for lag, count in send.counts:
                part = role, at, send, lag, range(offset, offset := offset + count)
                agenda.append((at.later(lag * kernel.steps), self.send, part))
        for _, action, arguments in sorted(agenda, key=lambda entry: entry[0]):
            action(*arguments)
        return self.stored

    def write(self, role: int, name: str, place: Place, lag: int, at: Moment, terms: Any) -> None:
        kind, ticks, moment = use(self.kernel, self.kernel.buffers[name].ring, place.shift, at)
        if (key := (role, name, kind, place.cell)) in self.cells:
            raise fault("race", self.kernel, role, f"has {name} cell {place.cell} written twice")
        self.cells[key] = _Cell(terms, moment, ticks + lag)

    def read(self, role: int, name: str, place: Place, lag: int, at: Moment) -> list[int]:
        kind, ticks, moment = use(self.kernel, self.kernel.buffers[name].ring, place.shift, at)
        cell = self.cells.get((role, name, kind, place.cell))
        reads = f"reads {name} cell {place.cell} in step {at.step} at lag {lag}"
        if cell is None:
            raise fault("unwritten scratch", self.kernel, role, f"{reads}, before it is written")
        if cell.behind != ticks + lag:
            raise fault("wrong result", self.kernel, role, f"{reads}, which has another stripe")
        if cell.ready >= moment:
            raise fault("race", self.kernel, role, f"{reads}, before it has waited for it")
        return cell.terms

    def load(self, role: int, at: Moment, copy: device.Copy) -> None:
        done = self.order.finish(role, device.LOADED, copy.done, at)
        meant = self.operand_cells[self.kernel.players[role], copy.cell].tolist()
        terms = list(map(self.terms.source, self.chips[role], meant))
        self.write(role, INPUT, copy.place, copy.lag, done, terms)

    def store(self, role: int, at: Moment, copy: device.Copy) -> None:
        terms = self.read(role, OUTPUT, copy.place, copy.lag, at)
        meant = self.result_cells[self.kernel.players[role], copy.cell].tolist()
        for chip, cell, term in zip(self.chips[role], meant, terms, strict=True):
            self.stored[chip][cell] = term
        # Past the end of a shard a store clears its cell, which nothing may then read.
        kind = use(self.kernel, self.kernel.buffers[OUTPUT].ring, copy.place.shift, at).kind
        key = role, OUTPUT, kind, copy.place.cell
        self.cells[key] = self.cells[key]._replace(ready=Moment(sys.maxsize, 0, 0))

    def compute(self, role: int, at: Moment, compute: device.Compute) -> None:
        reads, writes, results = self.kernel.formulas[compute.formula]
        places = zip(reads, compute.operands, strict=True)
        operands = [self.read(role, name, place, compute.lag, at) for name, place in places]

        def value(expression: Expression) -> list[int]:
            if isinstance(expression, int):
                return operands[expression]
            function, arguments = expression
            columns = zip(*map(value, arguments), strict=True)
            return [self.terms.apply(0, function, *column) for column in columns]

        for name, place, result in zip(writes, compute.targets, results, strict=True):
            self.write(role, name, place, compute.lag, at, value(result))

    def send(self, role: int, at: Moment, send: device.Send, lag: int, offsets: range) -> None:
        kernel, far = self.kernel, self.order.wiring[role, send.port].role
        senders = np.argsort(kernel.peers[kernel.players[role], send.port]).tolist()
        done = self.order.finish(far, device.ARRIVED, send.arrived, at)
        for offset in offsets:
            source, target = (Place(end.shift, end.cell + offset) for end in send[1:3])
            terms = self.read(role, OUTBOX, source, lag, at)
            self.write(far, INBOX, target, lag, done, [terms[sender] for sender in senders])
