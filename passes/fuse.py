"""Lowers a fused spec to the instructions of each role, in the order that a list scheduler finds.

    spec all_gather_matmul …             load_tile, load_own, release, claim, wait, send, …,
    main fused rows=256 width=256 …  →   wait, accumulate, send, …, accumulate, move_wide

ir/device/fused.py explains the words, and backends/fused/runtime.py the instructions.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from schedc.cost.cores import COPY_SECONDS, core_of
from schedc.cost.fused import VECTOR, Tasks, block_cycles
from schedc.ir.device.fused import FusedProgram, Instruction, Job, Tiling, rounded_up
from schedc.planners.stripes import Colour, Group, Message, slot_size

BATCH_SECONDS = 1.5e-6
"""One instruction multiplies for about this long at most, since meanwhile no link is fed."""
FETCHES = 16
"""The batches of a scatter's wide side that may be on their way from HBM."""
_ARRAYS = {"load_own": "narrow", "store_own": "narrow", "move_wide": "wide", "load_tile": "weights"}


def fuse(job: Job, group: Group, tiling: Tiling, panels: int | None = None) -> FusedProgram:
    """For all panels, or the first few. The tasks did run in its order, so it cannot deadlock."""
    colours = group.balanced((panels or job.panels(tiling)) * job.stripes(tiling))
    return (_Gather if job.spec.gathers else _Scatter)(job, group, tiling, colours).program()


class _Stripe(NamedTuple):
    number: int
    panel: int
    column: int
    row: int
    band: int
    slot: int
    colour: Colour


class _Work(NamedTuple):
    """Where a task stands: on which role, after which others, and how early in the pipeline."""

    role: int
    needs: Sequence[int]
    rank: float

    def after(self, *tasks: int) -> _Work:
        return self._replace(needs=[*self.needs, *tasks])


class _Kernel:
    """What both directions share: the tiles, the slots with their credits, and the messages."""

    def __init__(self, job: Job, group: Group, tiling: Tiling, colours: list[Colour]) -> None:
        self.job, self.group, self.tiling, self.colours = job, group, tiling, colours
        self.core, self.buffers, self.tasks = core_of(job.topology), job.buffers(tiling, 1), Tasks()
        self.arrays = job.arrays(tiling)
        self.cycles = cache(partial(block_cycles, self.core, job, tiling))
        product = self.cycles(True, 0) * tiling.group / self.core.clock
        self.batch = tiling.group * max(1, int(BATCH_SECONDS / product))
        self.layouts = list(dict.fromkeys(colour.layout for colour in colours))
        self.slot_blocks, _ = slot_size(group, job.spec.gathers, tiling.piece, tiling.group)
        self.pool = tiling.slots * self.slot_blocks
        self.instructions: dict[int, tuple[int, Instruction]] = {}
        self.semaphores: dict[Hashable, int] = {}
        self.awaited: dict[Hashable, int] = {}
        """By role and semaphore, the last wait for a local DMA."""
        self.users: dict[Hashable, list[int]] = defaultdict(list)
        """By role, the tasks that use a stripe's slot or tile, or use or fetch a panel's place."""

    def program(self) -> FusedProgram:
        group, tiling = self.group, self.tiling
        self.credit = self.credits(None, dict.fromkeys(group.roles, ()), 0)
        for number, colour in enumerate(self.colours):
            panel, column = divmod(number, self.job.stripes(tiling))
            row, band = divmod(panel, tiling.bands)
            self.add(_Stripe(number, panel, column, row, band, number % tiling.slots, colour))
        ends = self.tasks.scheduled(tiling.passes)
        roles: dict[int, list[Instruction]] = {role: [] for role in group.roles}
        for task in sorted(self.instructions, key=ends.__getitem__):
            role, instruction = self.instructions[task]
            roles[role].append(instruction)
        frames, cast = np.argsort(group.places), group.places.diagonal()
        peers = [(chip, link.peer) for chip, role in enumerate(cast) for link in group.links[role]]
        return FusedProgram(
            self.job,
            tiling,
            roles=tuple(map(tuple, roles.values())),
            cast=np.searchsorted(group.roles, cast),
            frames=frames,
            links=np.array([(chip, frames[chip, place]) for chip, place in peers]),
            layouts=np.array(self.layouts),
            pool=self.pool,
            semaphores=len(self.semaphores),
            seconds=max(ends),
            busy=self.tasks.busiest(),
        )

    def add(self, stripe: _Stripe) -> None:
        """The attributes that it sets are those of the stripe in hand."""
        number, roles, tiling = stripe.number, self.group.roles, self.tiling
        self.stripe, self.base = stripe, stripe.slot * self.slot_blocks
        self.layout = self.layouts.index(stripe.colour.layout) * self.group.size
        self.bank, weights = stripe.panel % tiling.banks * self.group.size, self.job.tiles(tiling)
        self.tile = number % min(tiling.tiles, weights)
        self.freed = {role: self.users[role, "slot", number - tiling.slots] for role in roles}
        if number >= tiling.slots:
            self.credit = self.credits(stripe.slot, self.freed, number)
        if number < weights or tiling.tiles < weights:  # Weights that all fit are loaded once.
            load = "load_tile", self.tile, stripe.column, stripe.band
            for role in roles:
                work = _Work(role, self.users[role, "tile", number - tiling.tiles], number)
                self.copy(work, load, "tiles", self.tile)
        self.sent: Counter[int] = Counter()
        self.received: Counter[int] = Counter()
        self.exchange()
        for role in roles:
            # A DMA semaphore counts bytes, so one wait serves all of the stripe's sends.
            work = _Work(role, self.users[role, "slot", number], number)
            closed = self.wait(work, "pool", self.sent[role], ("sent", stripe.slot))
            self.users[role, "slot", number] = [closed]
            self.pool = max(self.pool, self.sent[role])

    def exchange(self) -> None:
        raise NotImplementedError

    def runs(self, first: int, stop: int, keys: Sequence[Hashable]) -> Iterator[range]:
        """These blocks, in batches whose groups have the same keys."""
        size = self.tiling.group
        for _, alike in itertools.groupby(range(first, stop, size), lambda b: keys[b : b + size]):
            starts = list(alike)
            for start in range(starts[0], starts[-1] + size, self.batch):
                yield range(start, min(start + self.batch, starts[-1] + size))

    def places(self, run: range) -> Sequence[int]:
        return self.stripe.colour.layout[run.start : run.stop]

    def bursts(self, run: range) -> range:
        """The blocks that move from or to HBM when these do."""
        return range(
            run.start - run.start % self.tiling.burst, rounded_up(run.stop, self.tiling.burst)
        )

    def earlier(self, role: int, panels: int, run: range) -> list[int]:
        """The tasks that use the wide side of these blocks, so many panels back."""
        panel = self.stripe.panel - panels
        return [task for place in self.places(run) for task in self.users[role, panel, place]]

    def order(self, work: _Work, cycles: float, step: Instruction, delay: float = 0.0) -> int:
        role, needs, rank = work
        task = self.tasks.add(("core", role), cycles / self.core.clock, needs, rank, delay)
        self.instructions[task] = role, step
        return task

    def sync(self, work: _Work, cycles: float, step: Instruction, delay: float = 0.0) -> int:
        """An instruction that takes a moment and keeps DMAs going ranks before every product."""
        rank = work.rank - 2 * len(self.colours) - self.tiling.lead
        return self.order(_Work(work.role, work.needs, rank), cycles, step, delay)

    def semaphore(self, key: Hashable) -> int:
        return self.semaphores.setdefault(key, len(self.semaphores))

    def wait(self, work: _Work, buffer: str, blocks: int, key: Hashable) -> int:
        step = Instruction("wait", (blocks, self.semaphore(key)), (buffer,))
        return self.sync(work, self.core.wait, step)

    def copy(self, work: _Work, words: Any, buffer: str, number: int, blocks: int = 1) -> int:
        """Moves blocks of a buffer from or to HBM, on the array's semaphore of this number."""
        (role, _, rank), (action, *operands) = work, words
        key, work = (_ARRAYS[action], number), self.after_copy(work, _ARRAYS[action], number)
        step = Instruction(action, (*operands, self.semaphore(key)))
        _, kept, padded = self.arrays[_ARRAYS[action]]
        each = 2 if any(kept) and kept != padded else 1  # One more DMA for an edge.
        start = self.sync(work, -(-blocks // self.tiling.burst) * each * self.core.copy, step)
        seconds = blocks * self.buffers[buffer].block_bytes / (self.job.topology.hbm or math.inf)
        moved = self.tasks.transfer(("hbm", role), seconds, start, rank, COPY_SECONDS)
        self.awaited[role, key] = self.wait(_Work(role, [moved], rank), buffer, blocks, key)
        return self.awaited[role, key]

    def move_wide(self, work: _Work, run: range, buffer: str, at: int, number: int) -> int:
        where = self.layout + run.start, self.stripe.row, self.stripe.band
        return self.copy(work, ("move_wide", at, len(run), *where), buffer, number, len(run))

    def after_copy(self, work: _Work, array: str, number: int) -> _Work:
        """After the last DMA on that semaphore, if there has been one."""
        last = self.awaited.get((work.role, (array, number)))
        return work if last is None else work.after(last)

    def credits(self, slot: int | None, needs: dict[int, Any], rank: float) -> dict[int, int]:
        """Every chip signals its neighbours, and then waits for them all at once."""
        named, barrier = ((), (None,)) if slot is None else ((slot,), ())
        given, waits, hop = {}, {}, max(line.latency for line in self.group.lines)
        for role, links in self.group.links.items():
            step = Instruction("release", (*named, *(link.peer for link in links)), barrier)
            work = _Work(role, needs[role], rank)
            given[role] = self.sync(work, len(links) * self.core.signal, step, hop)
        for role, links in self.group.links.items():
            work = _Work(role, [given[role], *(given[link.dst] for link in links)], rank)
            step = Instruction("claim", (*named, len(links)), barrier)
            waits[role] = self.sync(work, self.core.wait, step)
        return waits

    def send(self, message: Message, needs: Iterable[int], rank: float) -> int:
        """Returns the receiver's wait."""
        (_, link, first, lands, blocks), slot = message, self.stripe.slot
        landed = "landed", slot, self.received[link.dst]
        posts = self.semaphore(("sent", slot)), self.semaphore(landed)
        step = Instruction(
            "send", (self.base + first, blocks, self.base + lands, link.peer, *posts)
        )
        work = _Work(link.src, [*needs, self.credit[link.src]], rank)
        start = self.sync(work, self.core.send, step)
        seconds = blocks * self.buffers["pool"].block_bytes / link.line.bandwidth
        wire = self.tasks.transfer(("link", link), seconds, start, rank, link.line.latency)
        self.users[link.src, "slot", self.stripe.number].append(wire)
        self.sent[link.src] += blocks
        self.received[link.dst] += 1
        return self.wait(_Work(link.dst, [wire], rank), "pool", blocks, landed)

    def multiply(self, work: _Work, run: range, inputs: int, step: Instruction) -> int:
        role, cycles = work.role, self.core.enter + len(run) * self.cycles(True, inputs)
        task = self.order(self.after_copy(work, "weights", self.tile), cycles, step)
        for used in "slot", "tile":
            self.users[role, used, self.stripe.number].append(task)
        for place in self.places(run):
            self.users[role, self.stripe.panel, place].append(task)
        return task

    def operands(self, run: range) -> tuple[int, int, int]:
        """Where a product finds the wide side of its blocks, and its weights."""
        return self.layout + run.start, self.bank, self.tile


class _Gather(_Kernel):
    @cached_property
    def cleared(self) -> dict[int, int]:
        cycles = self.buffers["wide"].block_bytes / (4 * VECTOR) / self.core.stores
        clear = Instruction("clear", ())
        return {role: self.order(_Work(role, [], 0), cycles, clear) for role in self.group.roles}

    def exchange(self) -> None:
        size, roles, stripe = self.group.size, self.group.roles, self.stripe
        # For each block of the stripe, the task after which it is there, and that task's rank.
        arrivals = {role: [(self.own(role), float(stripe.number))] * size for role in roles}
        for message, progress in stripe.colour.pieces(self.tiling.piece):
            _, link, first, lands, blocks = message
            rank = stripe.number + self.tiling.lead * progress
            needs = [task for task, _ in arrivals[link.src][first : first + blocks]]
            arrival = self.send(message, needs, rank), rank
            arrivals[link.dst][lands : lands + blocks] = [arrival] * blocks
        for role, arrived in arrivals.items():
            if stripe.column + 1 == self.job.stripes(self.tiling):
                self.finish(role, arrived)
                continue
            for run in self.runs(0, size, arrived):
                self.accumulate(self.ready(role, run, arrived), run)

    def accumulate(self, work: _Work, run: range, *end: int) -> int:
        operands = self.base + run.start, len(run), *self.operands(run), *end
        return self.multiply(work, run, 0, Instruction("accumulate", operands))

    def own(self, role: int) -> int:
        number, _, column, row, _, slot, colour = self.stripe
        at = self.base + colour.layout.index(role)
        work = _Work(role, self.freed[role], number - 0.5)
        if not self.job.int8:
            return self.copy(work, ("load_own", at, row, column), "pool", slot)
        loaded = self.copy(work, ("load_own", slot, row, column), "own", slot)
        cycles = self.core.enter + self.cycles(False, 0)
        return self.sync(work.after(loaded), cycles, Instruction("pack_own", (slot, at)))

    def ready(self, role: int, run: range, arrived: list[tuple[int, float]]) -> _Work:
        tasks, ranks = zip(*arrived[run.start : run.stop], strict=True)
        before = self.earlier(role, self.tiling.banks, run)
        return _Work(role, [*tasks, *before, self.cleared[role]], max(ranks))

    def finish(self, role: int, arrived: list[tuple[int, float]]) -> None:
        """A panel's last stripe is added last, and its sums leave for HBM as they are complete."""
        size, panel, groups = self.tiling.group, self.stripe.panel, []
        for first in range(0, self.group.size, size):
            run = range(first, first + size)
            work, before = self.ready(role, run, arrived), self.earlier(role, 0, run)
            latest = max([work.rank, *(self.tasks.rank[task] for task in before)])
            groups.append((latest, run, work.after(*before)))
        groups.sort(key=lambda group: group[0])
        stages, blocks = self.tiling.stages
        for first in range(0, self.group.size, blocks):
            stage, tasks = (panel * self.group.size + first) // blocks % stages, []
            together = groups[first // size : (first + blocks) // size]
            for _, run, work in together:
                work = self.after_copy(work, "wide", stage)
                tasks.append(self.accumulate(work, run, stage * blocks))
                self.users |= {(role, panel, place): tasks[-1:] for place in self.places(run)}
            work = _Work(role, tasks, together[-1][0])
            self.move_wide(work, self.bursts(run), "stage", stage * blocks, stage)


class _Sum(NamedTuple):
    """Once `task` is done, a partial sum lies `offset` blocks after the one that it adds to."""

    offset: int
    task: int


class _Scatter(_Kernel):
    def exchange(self) -> None:
        (number, _, column, row, band, slot, colour), tiling = self.stripe, self.tiling
        size, roles = self.group.size, self.group.roles
        # For each block of the stripe: the sums that await adding, and the task that last wrote it.
        self.pending: dict[int, list[tuple[_Sum, ...]]] = {role: [()] * size for role in roles}
        self.written: dict[int, dict[int, int]] = {role: {} for role in roles}
        for message, adds_to, progress in colour.backwards(tiling.piece, tiling.group):
            _, link, first, lands, blocks = message
            work = _Work(link.src, self.freed[link.src], number + tiling.lead * progress)
            summed = self.add_up(work, range(first, first + blocks), final=False)
            arrived = _Sum(lands - adds_to, self.send(message, summed, work.rank))
            for block in range(adds_to, adds_to + blocks):
                self.pending[link.dst][block] += (arrived,)
        for role in roles:
            work = _Work(role, self.freed[role], number + tiling.lead)
            work, own = self.after_copy(work, "narrow", slot), colour.layout.index(role)
            stores = self.users[role, "result", column]
            if band:  # It adds to what the bands before it have stored.
                load = "load_own", slot, row, column
                work = work.after(self.copy(work.after(stores[-1]), load, "own", slot))
            work = work.after(*self.add_up(work, range(own, own + 1), final=True))
            stores.append(self.copy(work, ("store_own", slot, row, column), "own", slot))

    def add_up(self, work: _Work, blocks: range, *, final: bool) -> list[int]:
        """The tasks that complete these blocks. A product takes in the sums that all blocks of its
        group await, since the matrix unit hides that. Others are added afterwards."""
        size, pending, written = self.tiling.group, self.pending[work.role], self.written[work.role]
        keys = [(sums, block in written) for block, sums in enumerate(pending)]
        for run in self.runs(blocks.start - blocks.start % size, blocks.stop, keys):
            if run.start not in written:
                shared = [s for s in pending[run.start] if all(s in pending[b] for b in run)]
                ready = work.after(*self.fetch(work, run), *(task for _, task in shared))
                step = self.summing(run, shared, multiplies=True, final=final and size == 1)
                written |= dict.fromkeys(run, self.multiply(ready, run, len(shared), step))
                for block in run:
                    pending[block] = tuple(s for s in pending[block] if s not in shared)
        states = {block: (pending[block], written[block]) for block in blocks}
        for (rest, made), alike in itertools.groupby(blocks, states.__getitem__):
            if rest or (final and size > 1):
                first, *others = alike
                run, inputs = range(first, first + 1 + len(others)), [_Sum(0, made), *rest]
                cycles = self.core.enter + len(run) * self.cycles(False, len(inputs))
                step = self.summing(run, inputs, multiplies=False, final=final)
                task = self.order(work.after(*(task for _, task in inputs)), cycles, step)
                self.users[work.role, "slot", self.stripe.number].append(task)
                written |= dict.fromkeys(run, task)
        return [written[block] for block in blocks]

    def summing(self, run: range, inputs: list[_Sum], multiplies: bool, final: bool) -> Instruction:
        at = self.base + run.start
        target, starts = self.stripe.slot if final else at, [at + offset for offset, _ in inputs]
        operands = target, len(run), *self.operands(run), *starts
        return Instruction("add_up", operands, (multiplies, final, final and self.stripe.band > 0))

    def fetch(self, work: _Work, run: range) -> list[int]:
        """The waits for the wide side of these blocks, which a panel's first stripe loads."""
        role, key = work.role, (work.role, "fetch", self.stripe.panel)
        if not self.users[key, self.places(run)[0]]:
            moved = self.bursts(run)
            work = work._replace(needs=self.earlier(role, self.tiling.banks, moved))
            fetches = self.users[role, "fetches"]
            fetches.append(self.move_wide(work, moved, "wide", self.bank, len(fetches) % FETCHES))
            self.users |= {(key, place): fetches[-1:] for place in self.places(moved)}
        return [task for place in self.places(run) for task in self.users[key, place]]
