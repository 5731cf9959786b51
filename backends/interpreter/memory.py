"""The buffers of all chips, laid out by `ir.placement` and freed after their last use."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from itertools import accumulate

import numpy as np

from schedc.backends.interpreter.rounds import TablePlayer, windows
from schedc.ir import dtypes, ops
from schedc.ir.analysis.placement import Place, Places, folded, folds_of_payloads
from schedc.ir.module import Module
from schedc.ir.program import FLAGS, Program
from schedc.support import limits

MOST_LABELS = 2**22


def folds_of_gathers(module: Module) -> dict[str, ops.Fold]:
    """For each `all_gather` that with its `fold` reduces the group in member order, that fold."""
    return {
        source.name: fold
        for source, fold in folded(module)
        if isinstance(source, ops.AllGather)
        and (program := module.program(source))
        and fold.rows == program.members
        and _delivers(program)
    }


def _delivers(program: Program) -> bool:
    """Whether the table only copies, and leaves every slot everywhere: seen by moving labels."""
    members, extent = np.arange(program.members), program.extent * program.lanes
    if program.mesh or program.table[:, FLAGS].any() or len(members) * extent > MOST_LABELS:
        return False
    labels = np.arange(program.slots * program.lanes)
    held = np.full((len(members), extent), -1, np.int32)
    held[members[:, None], labels.reshape(len(members), -1)] = labels.reshape(len(members), -1)
    for _ in TablePlayer(
        program, members[None], held.ravel(), members * extent, 1, np.add
    ).rounds():
        pass
    return bool((held[:, : len(labels)] == labels).all())


def junk(chips: int, size: int, dtype: np.dtype) -> np.ndarray:
    """What unwritten memory holds: 3 to 99, unlike the next element's and the next chip's."""
    cycle = (3 + 37 * np.arange(97) % 97).astype(dtype)
    return windows(np.tile(cycle, (size + 5 * chips) // 97 + 1), size)[: 5 * chips : 5]


def enforce_room(nbytes: int) -> None:
    way_out = "run a smaller shape or fewer chips, or use to_jax()"
    limits.enforce("bytes for the interpreter", nbytes, limits.INTERPRETER_BYTES, way_out)


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


class Allocation:
    """What is the same in every run of one body.

    Some ops are carried out along with an earlier one: an `error` with the op that loses it, and
    with `fused` a `fold` with its operand's op, whose own result then never exists.
    """

    def __init__(self, module: Module, *, fused: bool = True) -> None:
        self.module, self.placement = module, Places(module)
        body = module.body
        self.folds = folds_of_payloads(module) | folds_of_gathers(module) if fused else {}
        self.early = {
            op.name
            for op in body.ops
            if isinstance(op, ops.Error) or (op.args and op.args[0] in self.folds)
        }
        self.exchanged = {at.buffer for at in self.placement.data.values()}
        self.freed: dict[int, list[int]] = defaultdict(list)
        """The buffers that are dead after each op, by its number."""
        change = [0] * (len(body.ops) + 2)
        for buffer, (first, last) in self._lifetimes().items():
            self.freed[last].append(buffer)
            change[first] += self.placement.buffers[buffer].nbytes
            change[last + 1] -= self.placement.buffers[buffer].nbytes
        self.peak_bytes = max(accumulate(change)) * len(module.topology.chips)
        self._origins: dict[Place, np.ndarray] = {}

    def origins(self, at: Place) -> np.ndarray:
        """Where a place is for each live chip, in its buffer seen flat."""
        if at not in self._origins:
            offsets = at.offsets(self.module.topology)
            rows = np.arange(len(offsets)) * self.placement.buffers[at.buffer].size
            self._origins[at] = rows + offsets
        return self._origins[at]

    def _lifetimes(self) -> dict[int, tuple[int, int]]:
        body = self.module.body
        when: dict[str, int] = {}
        uses = defaultdict(list)
        for number, op in enumerate(body.ops):
            when[op.name] = when[op.args[0]] if op.name in self.early else number
            for name in {op.name, *op.args} - self.folds.keys():
                uses[self.placement.places[name].buffer].append(when[op.name])
        for name in body.results:
            uses[self.placement.places[name].buffer].append(len(body.ops))
        return {buffer: (min(times), max(times)) for buffer, times in uses.items()}


@lru_cache(maxsize=4)
def layouts(module: Module) -> list[Allocation]:
    """One for each stage. They are remembered, since a training loop steps one module often."""
    return [Allocation(stage) for stage in module.stages()]


class Memory:
    """Values have one row per live chip. An array that is not writeable is someone else's."""

    def __init__(self, allocation: Allocation) -> None:
        self.allocation, self.types = allocation, allocation.module.types
        self.places = allocation.placement.places
        self.chips = len(allocation.module.topology.chips)
        self.buffers: dict[int, np.ndarray] = {}

    def buffer(self, number: int) -> np.ndarray:
        if number not in self.buffers:
            dtype, size = self.allocation.placement.buffers[number]
            self.buffers[number] = np.empty((self.chips, size), dtypes.to_numpy(dtype))
        return self.buffers[number]

    def value(self, name: str) -> np.ndarray:
        return self.read(self.places[name], self.types[name].size)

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

    def store(self, name: str, values: np.ndarray, *, lasting: bool = False) -> None:
        """Give a value its contents, converted to its type. `lasting` ones never change.

        The array itself becomes the buffer if it can.
        """
        at = self.places[name]
        dtype, size = self.allocation.placement.buffers[at.buffer]
        fits = values.shape[1] == size and values.dtype == dtypes.to_numpy(dtype)
        ours = values.flags.writeable or (lasting and at.buffer not in self.allocation.exchanged)
        if fits and ours and values.flags.c_contiguous:
            self.buffers[at.buffer] = values
        else:
            self.write(at, values)

    def take(self, name: str) -> np.ndarray:
        """A value as an array that shares no memory with any other."""
        number = self.places[name].buffer
        buffer = self.buffer(number)
        if buffer.flags.writeable and buffer.shape[1] == self.types[name].size:
            self.buffers[number] = read_only(buffer)
            return buffer
        return np.require(self.value(name), requirements=["C", "W"])

    def free(self, number: int) -> None:
        """Drop what op `number` was the last to use."""
        for buffer in self.allocation.freed[number]:
            self.buffers.pop(buffer, None)
