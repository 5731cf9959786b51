"""What each op of a simulated schedule sends and encodes, and when each piece of it is ready."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from schedc.ir import dtypes, ops
from schedc.ir.inference import payload_bytes
from schedc.ir.module import Module
from schedc.ir.program import DST, ENCODE, FLAGS, ROUND, SRC, START, STOP, Program, spread
from schedc.support import limits


def wire_bytes(module: Module, op: ops.Collective, program: Program) -> np.ndarray:
    """What each entry puts on the wire, scales and indices included."""
    table, plain = program.table, _plain_bytes(module, op, program)
    if codec := ops.hop_codec(op):
        payload = payload_bytes(codec, program.unit(module.width(op)))
        encoded = (table[:, STOP] - table[:, START]) * payload
        plain = np.where(table[:, FLAGS] & ENCODE, encoded, plain)
    return plain * (table[:, SRC] != table[:, DST])


def sent_bytes(module: Module) -> np.ndarray:
    """The bytes that each chip sends."""
    total = np.zeros(module.topology.size)
    for op, program, _ in module.scheduled():
        total += _per_chip(module, op, program, SRC, wire_bytes(module, op, program))
    return total


def codec_bytes(module: Module) -> float:
    """The most memory traffic that any chip spends on encoding and decoding."""
    total = np.zeros(module.topology.size)
    for op in module.body.collectives:
        if (program := module.program(op)) and program.lossy:
            both = _plain_bytes(module, op, program) + wire_bytes(module, op, program)
            both = both * (program.table[:, FLAGS] & ENCODE > 0)
            total += sum(_per_chip(module, op, program, end, both) for end in (SRC, DST))
    local = sum(touched(module, op) for op in module.body.ops if isinstance(op, ops.Coding))
    return float(total.max() + local)


def _plain_bytes(module: Module, op: ops.Collective, program: Program) -> np.ndarray:
    slot = program.unit(module.width(op)) * dtypes.itemsize(module.types[op.name].dtype)
    return (program.table[:, STOP] - program.table[:, START]) * float(slot)


def touched(module: Module, op: ops.Op) -> int:
    """The bytes that a local op reads and writes."""
    read = (op.name,) if isinstance(op, ops.Slice) else op.args
    return sum(module.types[value].nbytes for value in (op.name, *read))


def _per_chip(
    module: Module, op: ops.Collective, program: Program, end: int, amounts: np.ndarray
) -> np.ndarray:
    """Amounts per entry, added up for the chips at one end of the entries."""
    per_member = np.bincount(program.table[:, end], amounts, program.members)
    if program.mesh:
        return per_member
    total = np.zeros(module.topology.size)
    total[module.topology.groups(op.axes)] = per_member.sum() if program.shifts else per_member
    return total


MOST_PARTS = 2**22
"""Past this many parts on all chips together, a value counts as ready once all of it is."""
MOST_CELLS = 2**26
"""How many pieces of buffers one round may touch, which bounds the memory that it takes."""


class Clock:
    """When each value is there on each chip. `times` holds those of all the runs' cells.

    For each op that is `folded`, the first live chip stands for all, and sends each entry to the
    chip given there.
    """

    def __init__(self, module: Module, folded: dict[str, np.ndarray]) -> None:
        self.module, self.runs, size = module, dict[str, Run](), 0
        for op, program, after in module.scheduled():
            if len(program.table):
                self.runs[op.name] = Run(module, op, after, folded.get(op.name), size)
                size = self.runs[op.name].end
        self.times = np.zeros(size)

    def ready(self, value: str) -> np.ndarray:
        """When a value is whole on each chip."""
        times, waiting, seen = np.zeros(self.module.topology.size), [value], set()
        while waiting:
            if (name := waiting.pop()) in seen:
                continue
            seen.add(name)
            if (run := self.runs.get(name)) and run.begun:
                np.maximum(times, self.times[run.done : run.end], out=times)
            else:
                waiting += self.module.body[name].args
        return times

    def parts(self, value: str) -> np.ndarray:
        """When each of some equal parts of a value is there, in a row for each chip.

        A Broadcast or an AllToAll along one axis can start on parts that the last one delivered
        early. The first message of any other step waits for the last of the step before.
        """
        op, chips = self.module.body[value], self.module.topology.size
        if (run := self.runs.get(value)) and run.operand is not None:
            cell, there, slot = run.slots()
            result = run.operand.copy()
            result[there, slot] = run.cells_in(self.times)[cell]
            return result
        if isinstance(op, ops.Transpose) and chips * (count := math.prod(op.shape)) <= MOST_PARTS:
            return _recut(self.parts(op.args[0]), count)[:, op.sources()]
        return self.ready(value)[:, None]


def _recut(times: np.ndarray, count: int) -> np.ndarray:
    """The times of `count` equal parts, from those of another number."""
    edges = np.arange(count + 1) * times.shape[1]
    inner = np.maximum.reduceat(times, edges[:-1] // count, axis=1)
    return np.maximum(inner, times[:, (edges[1:] - 1) // count])


class Sends(NamedTuple):
    """`rank` is the order in which they are listed. The rest are places in the clock: that of the
    receiver's last arrival, and the ranges that are read and written."""

    round: np.ndarray
    src: np.ndarray
    dst: np.ndarray
    nbytes: np.ndarray
    rank: np.ndarray
    done: np.ndarray
    read: np.ndarray
    written: np.ndarray


class Run:
    """One op's progress. From `first` on, the clock has a time for each cell in each copy of the
    table, and then from `done` to `end` the time of each chip's last arrival."""

    def __init__(
        self, module: Module, op: ops.Collective, after: int, folded: np.ndarray | None, first: int
    ) -> None:
        self.program = program = module.tables[str(op.program)]
        self.op, self.folded, self.topology = op, folded, module.topology
        self.rounds, self.nbytes = program.table[:, ROUND] + after, wire_bytes(module, op, program)
        self.copies = self.chips(np.zeros(1, np.int64)).size
        self.first, self.done = first, first + self.copies * len(program.cells.start)
        self.end, self.begun = self.done + self.topology.size, False
        self.operand: np.ndarray | None = None
        """When each chip has each slot of the operand, if that is followed slot by slot."""

    def cells_in(self, times: np.ndarray) -> np.ndarray:
        return times[self.first : self.done].reshape(self.copies, -1).T

    def begin(self, clock: Clock) -> None:
        (operand,), times, program = self.op.args, self.cells_in(clock.times), self.program
        ready = clock.times[self.done : self.end] = clock.ready(operand)
        in_parts = isinstance(self.op, ops.Broadcast | ops.AllToAll)
        if in_parts and len(ready) * program.slots <= MOST_PARTS:
            self.operand = _recut(clock.parts(operand), program.slots)
            cell, chips, slot = self.slots()
            np.maximum.at(times, cell, self.operand[chips, slot])
        else:
            times[:] = ready[self.chips(program.cells.member)]
        self.begun = True

    def slots(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each data slot that the table touches: its cell, its chips and its number."""
        cells = self.program.cells
        first, stop = np.concatenate([cells.read, cells.written]).T
        opened, closed = (np.bincount(end, minlength=len(cells.start)) for end in (first, stop))
        touched = np.flatnonzero(np.cumsum(opened - closed))
        ends = np.column_stack([cells.start[touched], cells.start[touched + 1]])
        slot, counts = spread(ends.clip(0, self.program.slots))
        cell = touched.repeat(counts)
        return cell, self.chips(cells.member[cell]), slot[:, None]

    def chips(self, members: np.ndarray) -> np.ndarray:
        if self.folded is not None:
            return np.full((len(members), 1), self.topology.chips[0])
        return self.program.chips(self.topology.groups(self.op.axes), members)

    def sends(self, first: int, stop: int) -> Sends:
        """Those of the rounds from `first` up to `stop`."""
        rows, cells = np.arange(*self.rounds.searchsorted([first, stop])), self.program.cells
        ranges = np.stack([cells.read[rows], cells.written[rows]])
        count, way_out = np.diff(ranges).sum(1).max(), "to price it, send fewer ranges that overlap"
        limits.enforce("pieces of buffers in one round", count, MOST_CELLS, way_out)
        copies = self.first + np.arange(self.copies)[:, None] * len(cells.start)
        read, written = (ranges[:, :, None] + copies).reshape(2, -1, 2)
        src, owner = (self.chips(self.program.table[rows, end]).ravel() for end in (SRC, DST))
        dst = owner if self.folded is None else self.folded[rows]
        rows = rows.repeat(self.copies)
        rank, done = self.first * limits.SENDS + rows, self.done + owner
        return Sends(self.rounds[rows], src, dst, self.nbytes[rows], rank, done, read, written)
