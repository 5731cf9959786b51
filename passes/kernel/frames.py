"""From timed tasks to the device level: frames for their cells, messages, and the waits between.

    step 0: send(input[0])         step 0: compute outbox[0] = input[0]; take credit; send
    step 2: output[0] = inbox  =>  step 2: await arrived; compute output[0] = inbox[0]; signal

All the cells that a step sends down one link make one message, whatever their stripes. The
messages of a step share their semaphores, so that one wait serves for all its links.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Any

from schedc.ir.device import kernel as device
from schedc.ir.device.kernel import (
    ARRIVED,
    CREDIT,
    INBOX,
    INPUT,
    LOADED,
    OUTBOX,
    OUTPUT,
    SENT,
    STORED,
    Buffer,
    Formula,
    Kernel,
    Place,
    Ring,
)
from schedc.ir.device.wire import cell_format
from schedc.ir.ops import Broadcast
from schedc.ir.region import Tuning
from schedc.passes.kernel.tasks import Task, Work
from schedc.passes.kernel.timing import timed
from schedc.support.errors import SchedcError

MOST_RESULTS = 3
"""Tasks that read the same cell in the same step share a formula, up to this many."""


def framed(work: Work, tuning: Tuning, stripes: int) -> Kernel:
    if tuning.unrolled and stripes > 1:
        raise SchedcError("only a kernel of one stripe can be unrolled")
    return _Framer(work, tuning, stripes).run()


class _Framer:
    def __init__(self, work: Work, tuning: Tuning, stripes: int) -> None:
        self.work, self.tuning, self.steps, self.stripes = work, tuning, tuning.steps, stripes
        self.flight = tuning.lead + 1
        """The steps from the one that ends with a copy to the one that opens with its wait."""
        self.meets = 1 if tuning.unrolled else self.flight
        """The step of the first sends."""
        self.every, self.slack = tuning.credit_every or tuning.steps, max(1, tuning.reach - 1)
        self.step: dict[Any, int] = {t: at + self.meets for t, at in timed(work, tuning).items()}
        self.flat = self.flat_buffers()
        if tuning.unrolled:
            self.steps = max(self.step.values()) + 1 + (1 if OUTPUT in self.flat else self.flight)
        self.made: dict[tuple[int, int], dict[str, list[Any]]] = defaultdict(
            lambda: defaultdict(list)
        )
        """The instructions of each role and step, by their field."""
        self.written: dict[Task, Place] = {}
        self.landed: dict[Task, int] = {}
        self.made_in_outbox: dict[Task | int, Task] = {}
        """Held values that a send passes on as they are, and so need no cell but that send's."""
        self.fetched: dict[tuple[int, int], tuple[int, int]] = {}
        """By role and cell of the input, the step that loads it and where to."""
        self.awaited: dict[tuple[str, int, int, int], list[int]] = defaultdict(list)
        """By semaphore, role, step and shift of the wait, the lag of each cell."""
        self.filled: Counter[tuple[str, int, int]] = Counter()
        """The cells taken in each buffer, role and step."""
        self.lives: Counter[str] = Counter()
        """The most steps from filling a frame of each buffer to reading it."""
        self.lags = 0

    def add(self, role: int, step: int, field: str, instruction: Any) -> None:
        self.made[role, step % self.steps][field].append(instruction)

    def flat_buffers(self) -> set[str]:
        """Those that are one frame, with a place for every cell of an unrolled kernel. A ring is as
        long as its longest life and as wide as its fullest step, so it may be the larger."""
        if not self.tuning.unrolled:
            return set()
        held = {task: self.step[task] for task in self.work.tasks if _is_held(task)}
        names = {f"held_{task.dtype}" for task in held}
        if self.tuning.unrolled == 1:
            return {INPUT, OUTPUT, INBOX, OUTBOX, *names}
        life = max(
            (self.step[r] - at for task, at in held.items() for r in task.readers), default=0
        )
        ring = (life + 1) * _most((task.role, at) for task, at in held.items())
        return {INBOX, *names} if _most(task.role for task in held) < ring else {INBOX}

    def shift(self, buffer: str, filled: int, step: int) -> int:
        """In `step`, the frame of a buffer that step `filled` fills."""
        return 0 if buffer in self.flat else step % self.steps - (step - filled)

    def take_cells(self, buffer: str, role: int, step: int, count: int) -> Place:
        key = buffer, role, self.shift(buffer, step, step)
        self.filled[key] += count
        return Place(key[2], self.filled[key] - count)

    def posted(self, semaphore: str, role: int, step: int) -> int:
        """The frame to which a cell's DMA of this step posts, for which the role will wait."""
        due = step + (self.flight if semaphore in (LOADED, STORED) else self.tuning.reach)
        if self.tuning.unrolled == 1 and semaphore in (SENT, STORED):
            step, due = 0, self.steps - 1  # Their cells are not used again, so one wait serves.
        elif semaphore == LOADED and not step:
            due = self.meets
        lag, at = divmod(due, self.steps)
        self.awaited[semaphore, role, at, at - (due - step)].append(lag)
        self.lags = max(self.lags, lag)
        return step % self.steps

    def run(self) -> Kernel:
        work, found = self.work, self.work.found
        self.messages()
        self.copies()
        for (semaphore, role, step, shift), lags in self.awaited.items():
            self.add(role, step, semaphore, device.Await(shift, _counts(lags)))
        formulas = self.computes()
        buffers, steps = self.buffers(), self.steps
        semaphores = {
            LOADED: Ring(self.flight, steps),
            STORED: Ring(self.flight, steps),
            SENT: Ring(self.tuning.reach, steps),
            ARRIVED: Ring(steps, steps) if self.tuning.unrolled else buffers[INBOX].ring,
            CREDIT: Ring(1, 1) if self.tuning.unrolled else self.credits(),
        }
        group = found.module.topology.groups(found.axes).shape[1]
        closed = found.alike or group == len(work.cast)
        from_all = closed and not any(isinstance(op, Broadcast) for op in found.collectives)
        return Kernel(
            found.operand,
            found.result,
            self.stripes,
            self.lags,
            found.codec,
            buffers,
            semaphores,
            formulas,
            self.roles(),
            work.cast,
            work.peers,
            work.cells,
            meets=1 if self.tuning.unrolled else 0,
            together=group if from_all else 0,
        )

    def roles(self) -> tuple[device.Role, ...]:
        """A chip greets those that will send to it, or give it credits."""
        ports = [set(range(len(rates))) for rates in self.work.rates]
        incoming, outgoing = ports, ports
        if self.tuning.unrolled:
            incoming, outgoing = [set() for _ in ports], [set() for _ in ports]
            for task in filter(lambda task: task.sends, self.work.tasks):
                incoming[task.receiver].add(task.back)
                outgoing[task.role].add(task.port)

        def step(role: int, number: int) -> device.Step:
            return device.Step(**{key: tuple(v) for key, v in self.made[role, number].items()})

        return tuple(
            device.Role(
                tuple(sorted(incoming[role])),
                len(outgoing[role]),
                tuple(step(role, number) for number in range(self.steps)),
            )
            for role in range(len(ports))
        )

    def messages(self) -> None:
        steps = self.steps
        bundles: dict[tuple[int, int, int], list[Task]] = defaultdict(list)
        for task in sorted(self.work.tasks, key=self.step.__getitem__):
            if task.sends:
                bundles[task.role, self.step[task] % steps, task.port].append(task)
        for (role, step, port), cells in sorted(bundles.items()):
            receiver = cells[0].receiver
            source = self.take_cells(OUTBOX, role, step, len(cells))
            target = self.take_cells(INBOX, receiver, step, len(cells))
            for offset, task in enumerate(cells):
                self.written[task] = Place(source.shift, source.cell + offset)
                self.landed[task] = target.cell + offset
                if OUTBOX in self.flat and task.expression == 0 and _is_held(task.operands[0]):
                    self.made_in_outbox.setdefault(task.operands[0], task)
                sent = self.posted(SENT, role, self.step[task])
                arrived = self.posted(ARRIVED, receiver, self.step[task])
            counts = _counts(self.step[task] // steps for task in cells)
            self.add(role, step, "sends", device.Send(port, source, target, counts, sent, arrived))

    def copies(self) -> None:
        """A cell comes from HBM just before its first use, and goes there once it is made."""
        for task in sorted(self.work.tasks, key=self.step.__getitem__):
            role, step = task.role, self.step[task]
            for cell in task.operands:
                if isinstance(cell, int) and (role, cell) not in self.fetched:
                    start = max(0, step - self.flight)
                    self.fetched[role, cell] = start, self.copy(INPUT, role, start, cell).cell
            if task.cell >= 0:
                self.written[task] = self.copy(OUTPUT, role, step, task.cell)

    def copy(self, buffer: str, role: int, step: int, cell: int) -> Place:
        field, semaphore = ("loads", LOADED) if buffer == INPUT else ("stores", STORED)
        place, done = self.take_cells(buffer, role, step, 1), self.posted(semaphore, role, step)
        self.add(role, step, field, device.Copy(step // self.steps, cell, place, done))
        return place

    def computes(self) -> tuple[Formula, ...]:
        """Formulas are numbered so that whatever reads a held value comes after what holds it."""
        numbers: dict[tuple[float, Formula], int] = {}
        for rank, part in sorted(self.parts(), key=itemgetter(0)):
            role, step, cells = part[0].role, self.step[part[0]], part[0].operands
            results = tuple([task.expression for task in part])
            formula = Formula(
                tuple(map(self.source, cells)), tuple(map(self.target, part)), results
            )
            number = numbers.setdefault((rank, formula), len(numbers))
            operands = tuple([self.read(role, cell, step) for cell in cells])
            targets = tuple([self.written[task] for task in part])
            compute = device.Compute(number, step // self.steps, operands, targets)
            self.add(role, step, "computes", compute)
        for fields in self.made.values():
            fields["computes"].sort()
        return tuple(formula for _, formula in numbers)

    def parts(self) -> Iterator[tuple[float, list[Task]]]:
        """Tasks that share a formula, and how many held values of their step lead up to it. Every
        step tests for each formula of each rank, so tasks that no other reads take only the first
        rank or the last, and in the short steps of an unrolled kernel none are joined."""
        level: dict[Task | int, int] = {}
        shared: dict[object, list[Task]] = defaultdict(list)
        for task in self.work.tasks:
            step = self.step[task]
            if _is_held(task):
                held = (o for o in task.operands if o in level and self.step[o] == step)
                level[task] = max((level[o] + 1 for o in held), default=0)
                if send := self.made_in_outbox.get(task):
                    self.written[task] = self.written[send]
                else:
                    self.written[task] = self.take_cells(self.target(task), task.role, step, 1)
            elif self.made_in_outbox.get(task.operands[0]) is task:
                continue
            alone = len(task.operands) > 1 or task in level or self.tuning.unrolled
            shared[task if alone else (task.role, step, task.operands[0])].append(task)
        for together in shared.values():
            together.sort(key=lambda task: not task.sends)
            for start in range(0, len(together), MOST_RESULTS):
                first = together[start]
                rank = level.get(first, math.inf if any(map(_is_held, first.operands)) else 0)
                yield rank, together[start : start + MOST_RESULTS]

    def read(self, role: int, operand: Task | int, step: int) -> Place:
        """A frame is numbered by the step that filled it."""
        if isinstance(operand, int):
            filled, cell = self.fetched[role, operand]
        else:
            filled = self.step[operand]
            cell = self.landed[operand] if operand.sends else self.written[operand].cell
        if step - filled >= self.lives[buffer := self.source(operand)]:
            self.lives[buffer] = step - filled
        return Place(self.shift(buffer, filled, step), cell)

    def source(self, operand: Task | int) -> str:
        if isinstance(operand, int):
            return INPUT
        return INBOX if operand.sends else self.target(operand)

    def target(self, task: Task) -> str:
        if task.sends or task in self.made_in_outbox:
            return OUTBOX
        return OUTPUT if task.cell >= 0 else f"held_{task.dtype}"

    def credits(self) -> Ring:
        """A chip signals all its peers, and waits for theirs `slack` steps later."""
        every, slack = self.every, self.slack
        turn = self.steps // every
        for role, rates in enumerate(self.work.rates):
            for step in range(0, self.steps * bool(rates), every):
                ahead = (step + slack) // self.steps
                self.lags = max(self.lags, ahead)
                for port in range(len(rates)):
                    self.add(role, step, "signals", device.Signal(port, step // every, ahead))
                take = device.Take(step // every - ahead * turn, len(rates), ahead)
                self.add(role, step + slack, "takes", take)
        # A peer has taken a credit once its own next one has come back.
        return Ring(2 * -(-slack // every), turn)

    def buffers(self) -> dict[str, Buffer]:
        """A frame of the inbox is free once it has been read and a credit has said so."""
        frames = {name: life + 1 for name, life in self.lives.items()}
        frames[INBOX] = self.lives[INBOX] + self.slack + self.every - 1
        frames |= {INPUT: self.lives[INPUT], OUTPUT: self.flight, OUTBOX: self.tuning.reach}
        dtypes = {self.target(task): task.dtype for task in self.work.tasks}
        dtypes |= {INPUT: self.work.found.operand.dtype, INBOX: dtypes[OUTBOX]}
        cells: dict[str, int] = defaultdict(int)
        for (name, _, _), count in self.filled.items():
            cells[name] = max(cells[name], count)
        return {
            name: Buffer(
                Ring(1, 1) if name in self.flat else Ring(frames[name], self.steps),
                cells[name],
                *cell_format(self.work.found.codec, dtypes[name], self.tuning.rows),
            )
            for name in sorted(frames)
        }


def _is_held(task: Task | int) -> bool:
    return isinstance(task, Task) and not task.sends and task.cell < 0


def _counts(lags: Iterable[int]) -> device.Counts:
    return tuple(sorted(Counter(lags).items()))


def _most(keys: Iterable[object]) -> int:
    return max(Counter(keys).values(), default=0)
