"""The form of `ppermute` code: what the emitter prints and the cost model prices.

A TPU overlaps only permutes that stand in the same block. So time is cut into spans in which the
same collectives are under way, and a span is either written out or one loop for all of them.

This is no pass: its result is no module, and neither of its readers may import a pass.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from schedc.ir import ops
from schedc.ir.analysis.placement import folds_of_payloads
from schedc.ir.device.channels import Channel, MoveTable, move_table
from schedc.ir.module import Module
from schedc.ir.program import ADD, ENCODE, ROUND, Program

UNROLLED_ROUNDS = 16
"""A longer program is a loop. The TPU compiler takes about 0.1 s for each permute that it sees."""
MOST_PERMUTES = 256
"""Past this many, a body of short programs is looped too, if that leaves under half of them."""
MOST_ENTRIES, MOST_SLOTS = 32, 64
"""The largest program that is written out chunk by chunk."""


class Chunk(NamedTuple):
    """Slots [start:stop] of the shard for which the chip plays `member`."""

    member: int
    start: int
    stop: int

    @property
    def slots(self) -> list[tuple[int, int]]:
        return [(self.member, slot) for slot in range(self.start, self.stop)]


class Hop(NamedTuple):
    """An entry, as one chip sees it: the chunk that it sends, and the one that it receives."""

    source: Chunk
    target: Chunk
    flags: int


class View(NamedTuple):
    """An op's data, as the elements from `start` on of the value `whole`."""

    whole: str
    start: int = 0


@dataclass(frozen=True, eq=False)
class Travelling:
    """A short program on a ring, written out with each chunk as a value of its own.

    A partial sum goes from the `ppermute` that brought it to the one that takes it on, and never
    back into a buffer. A ReduceScatter only reads its operand, and an AllGather only writes its
    result. `rounds` has the hops of each round, by its number. With `leaves_terms`, the last sum
    is left to the result's only reader, so it is never written to memory and read back.
    """

    op: ops.Collective
    program: Program
    keeps_errors: bool
    view: View
    rounds: dict[int, list[Hop]]
    leaves_terms: bool = False

    @property
    def hops(self) -> list[Hop]:
        return [hop for hops in self.rounds.values() for hop in hops]

    @property
    def shapes(self) -> np.ndarray:
        """For each round, its entry of `channels`."""
        return np.arange(len(self.rounds))

    @cached_property
    def channels(self) -> list[list[Channel]]:
        return [
            [
                Channel((source.member,), (target.member,), len(source.slots), bool(flags & ENCODE))
                for source, target, flags in hops
            ]
            for hops in self.rounds.values()
        ]


@dataclass(frozen=True, eq=False)
class Tabled:
    """Any program. Each chip looks up its moves, packs a message for each channel, and applies
    what arrives to one buffer. `table` is None if nothing moves."""

    op: ops.Collective
    program: Program
    keeps_errors: bool
    table: MoveTable | None

    @property
    def shapes(self) -> np.ndarray:
        """For each round, its entry of `channels`."""
        return self.table.shapes if self.table else np.zeros(0, int)

    @property
    def channels(self) -> list[list[Channel]]:
        return self.table.channels if self.table else []


Run = Travelling | Tabled
"""How one collective with a program is carried out."""


class Span(NamedTuple):
    """Rounds [start:stop] of the body. `runs` has each run with how many of its rounds are done.

    The rounds are "written" one by one, "unrolled" from one text while tracing, or a "loop".
    """

    start: int
    stop: int
    runs: tuple[tuple[Run, int], ...]
    style: Literal["written", "unrolled", "loop"]


class PermuteBody:
    """`module.body` as `statements` in the order in which they run: spans, and each op once its
    value is due. `runs` has the collectives with programs, and `computed` the ops that do their
    own work.

    A `concat` of parts that were gathered in place is neither. A `slice` that a run reads in place
    has no statement, nor has a `decompress` whose payloads its `fold` decodes one by one.
    """

    def __init__(self, module: Module) -> None:
        self.module, self.body, self.ops = module, module.body, module.body.live
        self.programmed = {
            op.name: (op, program)
            for op in self.ops
            if isinstance(op, ops.Collective) and (program := module.program(op))
        }
        self.move_table = cache(partial(move_table, module.topology))
        self.looped = self.should_loop()
        self.travels = {
            name for name, item in self.programmed.items() if not self.looped and _travels(*item)
        }
        self.views: dict[str, View] = {}
        self.silent = set(folds_of_payloads(module))
        """Ops whose work another op does."""
        self.find_views()
        self.banked = {op.args[0] for op in self.ops if isinstance(op, ops.Error)}
        self.runs = {name: self.run(*item) for name, item in self.programmed.items()}
        for name, run in self.runs.items():
            reader = (user := self.body.sole_user(name)) and self.runs.get(user.name)
            if isinstance(run, Travelling) and isinstance(reader, Travelling):
                self.runs[name] = replace(run, leaves_terms=self.may_leave_terms(run, reader))
        others = (op for op in self.ops if op.name not in self.runs)
        self.computed = {op.name: op for op in others if op.name not in self.silent}

    def table(self, name: str, looped: bool) -> MoveTable | None:
        op, program = self.programmed[name]
        return self.move_table(program, () if program.mesh else op.axes, looped)

    def timeline(self, *, looped: bool) -> dict[str, range]:
        """The rounds of each op, counting only those rounds of a program that have moves."""
        times: dict[str, range] = {}
        for op in self.ops:
            start = max((times[arg].stop for arg in op.args), default=0)
            table = None
            if isinstance(op, ops.Collective) and op.program:
                start, table = max(start, op.after or 0), self.table(op.name, looped)
            times[op.name] = range(start, start + (table.rounds if table else 0))
        return times

    def should_loop(self) -> bool:
        programs = {program.name: program for _, program in self.programmed.values()}
        if any(len(np.unique(p.table[:, ROUND])) > UNROLLED_ROUNDS for p in programs.values()):
            return True
        tables = [table for name in self.programmed if (table := self.table(name, False))]
        written_out = sum(table.widths[table.shapes].sum() for table in tables)
        if written_out <= MOST_PERMUTES:
            return False
        times, in_loops = self.timeline(looped=True), 0
        cuts = _cuts(times)
        for name in self.programmed:
            if table := self.table(name, True):
                in_loops += sum(cut in times[name] for cut in cuts) * table.widths.sum()
        return bool(2 * in_loops < written_out)

    def find_views(self) -> None:
        """Let colours read their slices of one array, and write their parts of another."""
        for op in self.ops:
            user = self.body.sole_user(op.name)
            if isinstance(op, ops.Slice) and op.rows == 1:
                if isinstance(user, ops.ReduceScatter) and user.name in self.travels:
                    self.views[user.name] = View(op.args[0], op.start)
                    self.silent.add(op.name)
            elif isinstance(op, ops.Concat) and op.rows == 1 and self.is_gathered(op):
                offset = 0
                for arg in op.args:
                    self.views[arg] = View(op.name, offset)
                    offset += self.module.types[arg].size
                self.silent.add(op.name)

    def is_gathered(self, op: ops.Concat) -> bool:
        return all(
            isinstance(self.body[arg], ops.AllGather)
            and self.body.sole_user(arg)
            and arg in self.travels
            for arg in op.args
        )

    def run(self, op: ops.Collective, program: Program) -> Run:
        errors = op.name in self.banked
        if op.name in self.travels:
            whole = op.name if isinstance(op, ops.AllGather) else op.args[0]
            view = self.views.get(op.name, View(whole))
            return Travelling(op, program, errors, view, _rounds(program))
        return Tabled(op, program, errors, self.table(op.name, self.looped))

    def may_leave_terms(self, run: Travelling, reader: Travelling) -> bool:
        """Whether the run ends in a plain sum, which the reader can work out as it reads."""
        own = Chunk(0, 0, run.program.slots)
        return (
            [(hop.target, hop.flags) for hop in run.hops[-1:]] == [(own, ADD)]
            and isinstance(run.op, ops.ReduceScatter)
            and run.op.op == "sum"
            and self.module.types[run.op.name].dtype not in ("bfloat16", "float16")
            and isinstance(reader.op, ops.ReduceScatter)
            and not (reader.program.lossy or reader.keeps_errors)
        )

    @cached_property
    def statements(self) -> list[ops.Op | Span]:
        times, due = self.timeline(looped=self.looped), defaultdict(list)
        for op in self.ops:
            if op.name not in self.silent or isinstance(op, ops.Concat):
                due[times[op.name].stop].append(op)
        cuts, statements = _cuts(times), list[ops.Op | Span]()
        for now, then in pairwise([*cuts, cuts[-1]]):
            statements += due[now]
            if active := [name for name in self.runs if now in times[name]]:
                runs = tuple((self.runs[name], now - times[name].start) for name in active)
                if then == now + 1 or not self.travels.isdisjoint(active):
                    statements.append(Span(now, then, runs, "written"))
                else:
                    statements.append(Span(now, then, runs, "loop" if self.looped else "unrolled"))
        return statements


def _cuts(times: dict[str, range]) -> list[int]:
    return sorted({end for rounds in times.values() for end in (rounds.start, rounds.stop)})


def _travels(op: ops.Collective, program: Program) -> bool:
    """Whether a link carries one chunk at a time, and a gather only passes chunks on."""
    if program.shifts is None or len(program.table) > MOST_ENTRIES or program.slots > MOST_SLOTS:
        return False
    held, used = set(Chunk(0, 0, program.slots).slots), set()
    for number, hops in _rounds(program).items():
        before = set(held)
        for source, target, flags in hops:
            link = number, int(program.shifts.subtract(target.member, source.member))
            passes_on = not flags and before >= {*source.slots} and held.isdisjoint(target.slots)
            if link in used or (isinstance(op, ops.AllGather) and not passes_on):
                return False
            used.add(link)
            held.update(target.slots)
    return True


def _rounds(program: Program) -> dict[int, list[Hop]]:
    rounds = defaultdict(list)
    for number, src, dst, start, stop, to, flags in program.table.tolist():
        rounds[number].append(
            Hop(Chunk(src, start, stop), Chunk(dst, to, to + stop - start), flags)
        )
    return rounds
