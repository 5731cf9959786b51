"""The buffers of all chips, laid out by `ir.placement` so that collectives work in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from schedc.backends.interpreter.arrays import junk
from schedc.backends.interpreter.evaluator import Evaluator, combiner, is_early
from schedc.backends.interpreter.player import Player, Table, windows
from schedc.codecs.state import State
from schedc.ir import dtypes, ops, reference
from schedc.ir.analysis.placement import Place, Places, folded, folds_of_payloads
from schedc.ir.module import Module
from schedc.ir.program import DST, FLAGS, SRC, Program
from schedc.support import limits
from schedc.topology.topology import Axes

MOST_LABELS = 2**22


def table_of(program: Program) -> Table:
    shifts = program.shifts
    grid = (shifts.dims, shifts.twist, shifts.order) if shifts else ()
    return Table(program.table, program.slots, *grid)


def enforce_room(nbytes: int) -> None:
    way_out = "run a smaller shape or fewer chips, or use to_jax()"
    limits.enforce("bytes for the interpreter", nbytes, limits.INTERPRETER_BYTES, way_out)


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


class Allocation:
    """What is the same in every run of one body. Without `fused`, every op has a value."""

    def __init__(self, module: Module, *, fused: bool = True) -> None:
        self.module, self.placement = module, Places(module)
        self.table, self.groups = cache(table_of), cache(self._groups)
        self.origins, delivers = cache(self._origins), cache(self._delivers)
        self.folds = folds_of_payloads(module) if fused else {}
        for source, fold in folded(module) if fused else ():
            program = isinstance(source, ops.AllGather) and module.program(source)
            if program and fold.rows == program.members and delivers(program):
                self.folds[source.name] = fold
        self.exchanged = {at.buffer for at in self.placement.data.values()}
        self.freed: dict[int, list[int]] = defaultdict(list)
        """The buffers that are dead after each op, by its number."""
        change = [0] * (len(module.body.ops) + 2)
        for buffer, times in self._uses().items():
            self.freed[max(times)].append(buffer)
            change[min(times)] += self.placement.buffers[buffer].nbytes
            change[max(times) + 1] -= self.placement.buffers[buffer].nbytes
        self.peak_bytes = max(accumulate(change)) * len(module.topology.chips)

    def _groups(self, axes: Axes) -> list[np.ndarray]:
        topology, live = self.module.topology, np.array(self.module.topology.chips)
        return [np.searchsorted(live, chips[chips >= 0]) for chips in topology.groups(axes)]

    def _origins(self, at: Place) -> np.ndarray:
        """Where a place is for each live chip, in its buffer seen flat."""
        offsets = at.offsets(self.module.topology)
        return offsets + np.arange(len(offsets)) * self.placement.buffers[at.buffer].size

    def _delivers(self, program: Program) -> bool:
        """Whether the table only copies, and leaves every slot everywhere. It moves labels."""
        members, extent = np.arange(program.members), program.extent * program.lanes
        if program.mesh or program.table[:, FLAGS].any() or len(members) * extent > MOST_LABELS:
            return False
        labels = np.arange(program.slots * program.lanes).reshape(len(members), -1)
        held = np.full((len(members), extent), -1, np.int32)
        held[members[:, None], labels] = labels
        Player(self.table(program), [members], held, members * extent, 1).play()
        return bool((held[:, : labels.size] == labels.ravel()).all())

    def _uses(self) -> dict[int, list[int]]:
        """For each buffer, the numbers of the ops that use it."""
        body, places = self.module.body, self.placement.places
        when: dict[str, int] = {}
        uses = defaultdict(list)
        for number, op in enumerate(body.ops):
            when[op.name] = when[op.args[0]] if is_early(op, self.folds) else number
            for name in {op.name, *op.args} - self.folds.keys():
                uses[places[name].buffer].append(when[op.name])
        for name in body.results:
            uses[places[name].buffer].append(len(body.ops))
        return uses


class Machine(Evaluator):
    """One run of one body, on checked arguments. An array that is not writeable is not its own."""

    def __init__(self, allocation: Allocation, inputs: list[Any], state: State | None) -> None:
        super().__init__(allocation.module, allocation.folds, inputs, state)
        self.allocation, self.placement = allocation, allocation.placement
        self.places, self.chips = self.placement.places, len(self.module.topology.chips)
        self.buffers: dict[int, np.ndarray] = {}

    def run(self) -> Iterator[ops.Op]:
        """Carry out each op, and yield it while its value is still there."""
        for number, op in enumerate(self.module.body.ops):
            if op.name not in self.placement.views:
                with np.errstate(all="ignore"):
                    self.execute(op, number)
            elif isinstance(op, ops.Pad):
                at, (dtype, size) = self.places[op.name], self.module.types[op.args[0]]
                filling = self.filling((self.chips, op.length - size), dtypes.to_numpy(dtype))
                self.write(replace(at, offset=size), filling)
            yield op
            for buffer in self.allocation.freed[number]:
                self.buffers.pop(buffer, None)

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    def groups(self, axes: Axes) -> list[np.ndarray]:
        return self.allocation.groups(axes)

    def play(self, op: ops.Collective, program: Program, combine: np.ufunc, coder: Any) -> None:
        topology, width = self.module.topology, self.module.width(op)
        if fold := self.folds.get(op.name):
            x, groups = self.value(op.args[0]), self.groups(op.axes)
            self.store(fold.name, reference.direct_all_reduce(x, groups, combiner(fold)))
            return
        data, unit = self.placement.data[op.name], program.unit(width)
        extent = program.extent * program.lanes * unit
        self.enter(op, extent)
        buffer, origins = self.buffer(data.buffer), self.allocation.origins(data)
        groups, failed = self.groups(op.axes), topology.failed_chips
        if program.mesh:
            groups = [np.argsort([*topology.chips, *failed])]
            origins = np.resize(origins, topology.size)
        if uses_failed := program.mesh and np.isin(program.table[:, [SRC, DST]], failed).any():
            # The verifier refutes this program. To run it, failed chips get the last rows.
            enforce_room(self.allocation.peak_bytes + topology.size * extent * buffer.itemsize)
            buffer = junk((topology.size, extent), buffer.dtype).copy()
            buffer[: self.chips], origins = self.read(data, extent), np.arange(len(buffer)) * extent
        errors = self.module.body.errors(op.name)
        lost = np.zeros((len(buffer), width if errors else 0), buffer.dtype)
        table, banked = self.allocation.table(program), lost if errors else None
        Player(table, groups, buffer, origins, unit, combine, coder, banked).play()
        if uses_failed:
            self.write(data, buffer[: self.chips])
        for error in errors:
            self.store(error.name, lost[: self.chips])
            lost = read_only(lost)

    def enter(self, op: ops.Collective, extent: int) -> None:
        """Put the operand where the op expects it, and junk in the rest of its slots."""
        data, entry = self.placement.data[op.name], self.placement.entry[op.name]
        gathers = isinstance(op, ops.AllGather)
        x = self.value(op.args[0]) if gathers or entry != self.places[op.args[0]] else None
        unset, dtype = 0 if gathers else self.module.width(op), self.buffer(data.buffer).dtype
        if extent > unset:
            scratch = replace(data, offset=data.offset + unset)
            self.write(scratch, junk((self.chips, extent - unset), dtype))
        if x is not None:
            self.write(entry, x)

    def buffer(self, number: int) -> np.ndarray:
        if number not in self.buffers:
            dtype, size = self.placement.buffers[number]
            self.buffers[number] = np.empty((self.chips, size), dtypes.to_numpy(dtype))
        return self.buffers[number]

    def value(self, name: str) -> np.ndarray:
        return self.read(self.places[name], self.module.types[name].size)

    def read(self, at: Place, size: int) -> np.ndarray:
        buffer = self.buffer(at.buffer)
        if at.shards and size:
            return windows(buffer.reshape(-1), size)[self.allocation.origins(at)]
        return read_only(buffer[:, at.offset : at.offset + size])

    def write(self, at: Place, values: np.ndarray) -> None:
        buffer, size = self.buffer(at.buffer), values.shape[1]
        if at.shards and size:
            windows(buffer.reshape(-1), size)[self.allocation.origins(at)] = values
        elif size:
            buffer[:, at.offset : at.offset + size] = values

    def load(self, name: str, given: np.ndarray) -> None:
        self.store(name, read_only(given.reshape(self.chips, -1)), lasting=True)

    def store(self, name: str, value: np.ndarray, *, lasting: bool = False) -> None:
        """The array itself becomes the buffer if it can. A `lasting` one never changes."""
        at = self.places[name]
        dtype, size = self.placement.buffers[at.buffer]
        fits = value.shape[1] == size and value.dtype == dtypes.to_numpy(dtype)
        ours = value.flags.writeable or (lasting and at.buffer not in self.allocation.exchanged)
        if fits and ours and value.flags.c_contiguous:
            self.buffers[at.buffer] = value
        else:
            self.write(at, value)

    def take(self, name: str) -> np.ndarray:
        """A value as an array that shares no memory with any other."""
        number = self.places[name].buffer
        buffer = self.buffer(number)
        if buffer.flags.writeable and buffer.shape[1] == self.module.types[name].size:
            self.buffers[number] = read_only(buffer)
            return buffer
        return np.require(self.value(name), requirements=["C", "W"])
