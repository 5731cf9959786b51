"""What each op of a simulated schedule sends and encodes, and when each piece of it is ready."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from schedc.ir import dtypes, ops
from schedc.ir.analysis.timeline import scheduled
from schedc.ir.inference import payload_bytes
from schedc.ir.module import Module
from schedc.ir.program import DST, ENCODE, FLAGS, SRC, START, STOP, Cells, Program, spread
from schedc.support import limits


def wire_bytes(module: Module, op: ops.Collective, program: Program) -> np.ndarray:
    """What each entry puts on the wire, scales and indices included."""
    table, plain = program.table, _plain_bytes(module, op, program)
    if isinstance(op, ops.Reducing) and op.codec:
        payload = payload_bytes(op.codec, program.unit(module.width(op)))
        plain = np.where(
            table[:, FLAGS] & ENCODE, (table[:, STOP] - table[:, START]) * payload, plain
        )
    return plain * (table[:, SRC] != table[:, DST])


def sent_bytes(module: Module) -> np.ndarray:
    """The bytes that each chip sends."""
    total = np.zeros(module.topology.size)
    for op, program, _ in scheduled(module):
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


class Folded(NamedTuple):
    """The first live chip, and whom it sends to for each entry of a table."""

    chip: int
    receivers: np.ndarray


@dataclass
class Clock:
    """When each value is whole on each chip."""

    module: Module
    runs: dict[str, Run]

    def ready(self, value: str) -> np.ndarray:
        times, waiting, seen = np.zeros(self.module.topology.size), [value], set()
        while waiting:
            if (name := waiting.pop()) in seen:
                continue
            seen.add(name)
            if (run := self.runs.get(name)) and run.times is not None:
                np.maximum(times, run.done, out=times)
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
            return run.parts()
        if isinstance(op, ops.Transpose) and chips * (count := math.prod(op.shape)) <= MOST_PARTS:
            return _recut(self.parts(op.args[0]), count)[:, op.sources()]
        return self.ready(value)[:, None]


def _recut(times: np.ndarray, count: int) -> np.ndarray:
    """The times of `count` equal parts, from those of another number."""
    edges = np.arange(count + 1) * times.shape[1]
    inner = np.maximum.reduceat(times, edges[:-1] // count, axis=1)
    return np.maximum(inner, times[:, (edges[1:] - 1) // count])


def _touched(ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    way_out = "to price it, send fewer ranges that overlap"
    count = (ranges[:, 1] - ranges[:, 0]).sum()
    limits.enforce("pieces of buffers in one round", count, MOST_CELLS, way_out)
    return spread(ranges)


class Run:
    """One op's progress: when each cell is ready, in each run of its table."""

    def __init__(
        self,
        module: Module,
        op: ops.Collective,
        program: Program,
        after: int,
        folded: Folded | None,
        number: int,
    ) -> None:
        self.op, self.program, self.after, self.folded = op, program, after, folded
        self.groups = module.topology.groups(op.axes)
        self.nbytes = wire_bytes(module, op, program)
        self.cells = Cells.of(program)
        self.rank = number << 32
        self.times: np.ndarray | None = None
        self.done = np.zeros(0)
        self.operand: np.ndarray | None = None
        """When each chip has each slot of the operand, if that is followed slot by slot."""

    def begin(self, clock: Clock) -> np.ndarray:
        self.done = clock.ready(self.op.args[0])
        times = self.done[self.chips(self.cells.member)]
        in_parts = isinstance(self.op, ops.Broadcast | ops.AllToAll)
        if in_parts and len(self.done) * self.program.slots <= MOST_PARTS:
            self.operand = _recut(clock.parts(self.op.args[0]), self.program.slots)
            cell, chips, slot = self.slots()
            times[:] = 0
            np.maximum.at(times, cell, self.operand[chips, slot])
        return times

    def slots(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each data slot that the table touches: its cell, its chips and its number."""
        cells = self.cells
        first, stop = np.concatenate([cells.read, cells.written]).T
        opened, closed = (np.bincount(end, minlength=len(cells.start)) for end in (first, stop))
        touched = np.flatnonzero(np.cumsum(opened - closed))
        ends = np.column_stack([cells.start[touched], cells.start[touched + 1]])
        slot, counts = spread(ends.clip(0, self.program.slots))
        cell = touched.repeat(counts)
        return cell, self.chips(cells.member[cell]), slot[:, None]

    def parts(self) -> np.ndarray:
        assert self.operand is not None and self.times is not None
        cell, chips, slot = self.slots()
        result = self.operand.copy()
        result[chips, slot] = self.times[cell]
        return result

    def chips(self, members: np.ndarray) -> np.ndarray:
        if self.folded:
            return np.full((len(members), 1), self.folded.chip)
        return self.program.chips(self.groups, members)

    def sends(self, rows: slice, clock: Clock) -> tuple[np.ndarray, ...]:
        """Sender, receiver, bytes, the time when the data is there, and place in the list."""
        if self.times is None:
            self.times = self.begin(clock)
        entries = self.program.table[rows]
        src = self.chips(entries[:, SRC])
        dst = self.folded.receivers[rows] if self.folded else self.chips(entries[:, DST])
        cells, counts = _touched(self.cells.read[rows])
        ready = np.maximum.reduceat(self.times[cells], np.cumsum(counts) - counts)
        order = self.rank + np.arange(rows.start, rows.stop)
        copies = src.shape[1]
        return (
            src.ravel(),
            dst.ravel(),
            self.nbytes[rows].repeat(copies),
            ready.ravel(),
            order.repeat(copies),
        )

    def arrive(self, rows: slice, times: np.ndarray) -> None:
        assert self.times is not None
        dst = self.chips(self.program.table[rows, DST])
        np.maximum.at(self.done, dst.ravel(), times)
        cells, counts = _touched(self.cells.written[rows])
        copies = dst.shape[1]
        places = (cells[:, None] * copies + np.arange(copies)).ravel()
        later = times.reshape(dst.shape).repeat(counts, axis=0).ravel()
        np.maximum.at(self.times.reshape(-1), places, later)
