"""Buffer assignment: where each value lives, so that collectives can work in place.

A ReduceScatter leaves its result inside its operand, the AllGather that mirrors it grows that
shard back, and slices and concats of neighbouring ranges cost nothing. Whatever does not fit
that pattern gets a buffer of its own and a copy, so every well-formed module has a placement.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

import numpy as np

from schedc.ir import ops
from schedc.ir.module import Module, Type
from schedc.topology.topology import Axes, Topology


def folds_of_payloads(module: Module) -> dict[str, ops.Fold]:
    """For each `decompress` whose payloads can be combined one by one, the op that does so."""
    return {
        source.name: fold
        for source, fold in folded(module)
        if isinstance(source, ops.Decompress) and module.types[fold.name].size % source.length == 0
    }


def folded(module: Module) -> Iterator[tuple[ops.Op, ops.Fold]]:
    """Each op that only a fold reads, with that fold."""
    for op in module.body.ops:
        if isinstance(user := module.body.sole_user(op.name), ops.Fold):
            yield op, user


@dataclass(frozen=True)
class Shard:
    """One level of a chip-dependent offset: `length` times the chip's position along `axes`.

    `origin` is the constant offset of the whole that the shard is part of.
    """

    axes: Axes
    length: int
    origin: int


@dataclass(frozen=True)
class Place:
    """The start of a value: `offset`, plus that of each shard, into buffer number `buffer`."""

    buffer: int
    offset: int = 0
    shards: tuple[Shard, ...] = ()

    def offsets(self, topology: Topology) -> np.ndarray:
        """The offset on each live chip."""
        total = np.full(len(topology.chips), self.offset)
        return sum((topology.positions(s.axes) * s.length for s in self.shards), total)

    def shard(self, axes: Axes, length: int) -> Place:
        """The place of the chip's own shard of the value that starts here."""
        return replace(self, shards=(*self.shards, Shard(axes, length, self.offset)))


class Places:
    """`views` are the local ops that move nothing. Every other one fills a buffer of its own. With
    `typeless`, casts and scales count as moving nothing.

    `data[op]` is where a collective's slots start, and `entry[op]` where it expects its operand.
    If that is not the operand's place, a copy comes first.
    """

    def __init__(self, module: Module, *, typeless: bool = False) -> None:
        self.module, self.typeless = module, typeless
        self.buffers: list[Type] = []
        self.places: dict[str, Place] = {}
        self.views: set[str] = set()
        self.data: dict[str, Place] = {}
        self.entry: dict[str, Place] = {}
        self.shared: set[str] = set()
        """The views whose memory other values than their own views will read."""
        # Each tensor of a bucket asks about the whole bucket.
        self.may_overwrite, is_cut_up = cache(self._may_overwrite), cache(self._is_cut_up)
        for op in module.body.ops:
            if isinstance(op, ops.Collective):
                self.places[op.name] = self.collective(op)
            elif view := self.view(op):
                self.places[op.name] = view
                self.views.add(op.name)
                if not (all(map(self.may_overwrite, op.args)) or is_cut_up(op.args[0])):
                    self.shared.add(op.name)
            else:
                self.places[op.name] = self.allocate(module.types[op.name])

    def view(self, op: ops.Op) -> Place | None:
        places, types = self.places, self.module.types
        match op:
            case ops.Cast() | ops.Scale() if self.typeless:
                return places[op.args[0]]
            case ops.Slice(rows=1):
                whole = places[op.args[0]]
                return replace(whole, offset=whole.offset + op.start)
            case ops.Pad(rows=1) if self.grow(op.args[0], op.length):
                return places[op.args[0]]
            case ops.Concat(rows=1) if all(
                places[b] == replace(places[a], offset=places[a].offset + types[a].size)
                for a, b in pairwise(op.args)
            ):
                return places[op.args[0]]
        return None

    def collective(self, op: ops.Collective) -> Place:
        module, (operand,) = self.module, op.args
        (dtype, size), width = module.types[operand], module.width(op)
        program = module.program(op)
        extent = program.extent * program.lanes * program.unit(width) if program else width
        data = at = self.places[operand]
        if isinstance(op, ops.AllGather):
            data = replace(at, shards=at.shards[:-1])
            fits = extent == width and at == data.shard(op.axes, size)
        else:
            fits = extent == width or self.grow(operand, extent)
        if not (fits and self.may_overwrite(operand)):
            data = self.allocate(Type(dtype, extent))
        self.data[op.name] = data
        gathers = isinstance(op, ops.AllGather)
        self.entry[op.name] = data.shard(op.axes, size) if gathers else data
        if isinstance(op, ops.ReduceScatter):
            return data.shard(op.axes, module.types[op.name].size)
        return data

    def allocate(self, buffer: Type) -> Place:
        self.buffers.append(buffer)
        return Place(len(self.buffers) - 1)

    def grow(self, value: str, size: int) -> bool:
        """Lengthen the buffer of a value that fills it, and say whether that was possible."""
        at = self.places[value]
        buffer = self.buffers[at.buffer]
        fills = at == Place(at.buffer) and buffer.size == self.module.types[value].size
        if fills and self.may_overwrite(value):
            self.buffers[at.buffer] = buffer._replace(size=size)
            return True
        return False

    def readers(self, value: str) -> list[ops.Op]:
        """The ops that read a value's memory. An `error` reads its lossy op's operand."""
        body, direct = self.module.body, self.module.body.users[value]
        local = [op for op in direct if not isinstance(op, ops.Collective)]
        return [*direct, *(error for op in local for error in body.errors(op.name))]

    def _may_overwrite(self, value: str) -> bool:
        """Whether the value's one reader is free to destroy it."""
        readers = self.readers(value)
        if isinstance(self.module.body[value], ops.Collective):
            readers = [op for op in readers if op.args != (value,) or not isinstance(op, ops.Error)]
        return len(readers) == 1 and self.is_private(value)

    def is_private(self, value: str) -> bool:
        return value not in self.shared and value not in self.module.body.leaving

    def _is_cut_up(self, value: str) -> bool:
        """Whether its only readers are slices, which do not overlap."""
        readers = self.readers(value)
        slices = [r for r in readers if isinstance(r, ops.Slice) and r.rows == 1]
        spans = sorted((each.start, each.stop) for each in slices)
        apart = len(slices) == len(readers) and all(a[1] <= b[0] for a, b in pairwise(spans))
        return apart and self.is_private(value)
