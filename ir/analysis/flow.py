"""What a kernel's region computes, cell by cell.

A region pads its operand to whole stripes and transposes it, so that cell u of its tables is the
u-th part of every stripe. Its other ops move and combine whole cells. Following them on one symbol
for each cell therefore says what happens to any stripe.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Generic, NamedTuple, Protocol, TypeVar, assert_never

import numpy as np

from schedc.ir import ops
from schedc.ir.codec import Codec
from schedc.ir.inference import payload_bytes, require
from schedc.ir.module import Module
from schedc.ir.program import ADD, DST, ENCODE, SRC, Program
from schedc.ir.region import LANES, Region
from schedc.support import limits
from schedc.support.errors import SchedcError
from schedc.topology.topology import Axes

V = TypeVar("V")
PAYLOAD = "payload"
"""The type of an encoded cell."""
MOST_CELLS = 2**20
"""The most cells in one stripe on all the chips that are followed, and the most sends of them."""


class Function(NamedTuple):
    """Local work on cells, with a result of type `dtype`.

    `name` is a combiner, "cast", "encode", "decode", or "scale", which divides by `divisor`.
    """

    name: str
    dtype: str
    divisor: float = 1.0

    @property
    def multiplies(self) -> bool:
        """Whether a scale can be a product, since a power of two has an exact inverse."""
        return self.divisor.is_integer() and int(self.divisor).bit_count() == 1


class Algebra(Protocol[V]):
    """Symbols for cells. Each belongs to one chip."""

    def source(self, chip: int, cell: int) -> V: ...
    def apply(self, chip: int, function: Function, *operands: V) -> V: ...
    def move(self, src: int, dst: int, value: V) -> V: ...


class Side(NamedTuple):
    """A region's operand or result: `shards` rows of `size` elements. Each row gives `cells`
    cells to a stripe."""

    dtype: str
    shards: int
    size: int
    cells: int


@dataclass(frozen=True, eq=False)
class Striping:
    """A region taken apart. `inner` are the ops from the value `entry` to the value `exit`."""

    module: Module
    region: Region
    stripes: int
    operand: Side
    result: Side
    entry: str
    exit: str
    inner: tuple[ops.Op, ...]

    @property
    def cell(self) -> int:
        """The elements of one cell of all the stripes."""
        return self.stripes * self.region.tuning.rows * LANES

    @cached_property
    def collectives(self) -> list[ops.Collective]:
        return [op for op in self.inner if isinstance(op, ops.Collective)]

    @cached_property
    def programs(self) -> list[Program]:
        return [program for op in self.collectives if (program := self.module.program(op))]

    @cached_property
    def axes(self) -> Axes:
        used = {axis for op in self.collectives for axis in op.axes}
        return tuple(axis for axis in self.module.topology.names if axis in used)

    @cached_property
    def alike(self) -> bool:
        """Whether every group along `axes` runs the same tables, among its own members alone."""
        return not (self.module.topology.failed_chips or any(p.mesh for p in self.programs))

    @property
    def essence(self) -> Hashable:
        """Equal for regions that differ only in their names and rounds."""
        number = {op.name: str(n) for n, op in enumerate(self.inner)}

        def bare(op: ops.Op) -> ops.Op:
            op = replace(op, name="", args=tuple(number.get(arg, "") for arg in op.args))
            return replace(op, program=None, after=None) if isinstance(op, ops.Collective) else op

        tables = (replace(program, name="table") for program in self.programs)
        inner = map(bare, self.inner)
        return self.module.topology, self.operand, self.region.tuning, *inner, *tables

    @cached_property
    def codec(self) -> Codec | None:
        codecs = {getattr(op, "codec", None) for op in self.inner} - {None}
        require(len(codecs) < 2, "a kernel has one codec")
        return next(iter(codecs), None)


def striping(module: Module, region: Region) -> Striping:
    """Raises unless the region has the shape of a kernel."""
    try:
        return _taken_apart(module, region)
    except SchedcError as error:
        raise SchedcError(f"kernel %{region.operand} -> %{region.result}: {error}") from error


def _taken_apart(module: Module, region: Region) -> Striping:
    body, types = module.body, module.types
    require(region.operand in types and region.result in types, "a value is not defined")
    inside = body.inside(region)
    names = {op.name for op in inside}
    match inside:
        case [ops.Pad() as pad, ops.Transpose() as deal, *inner, ops.Transpose() as back, last] if (
            isinstance(last, ops.Slice)
            and (pad.args, deal.args, last.args) == ((region.operand,), (pad.name,), (back.name,))
            and deal.order == back.order == (0, 2, 1)
        ):
            shards, stripes, cells = deal.shape
            shards_out, cells_out, stripes_out = back.shape
        case _:
            raise SchedcError("it must open with pad and transpose, and close with their inverses")
    for op in inside[:-1]:
        stays = op.name not in body.results and all(u.name in names for u in body.users[op.name])
        require(stays, f"%{op.name} is read outside it")
    reachable = {deal.name, *(op.name for op in inner)}
    reads = [arg for op in (*inner, back) for arg in op.args]
    require(reachable.issuperset(reads), "it reads more than its operand")
    size, stripe = types[region.operand].size // pad.rows, cells * region.tuning.rows * LANES
    require((pad.rows, last.rows) == (shards, shards_out), "its rows are not its shards")
    require(pad.length == stripes * stripe, f"its cells do not have {region.tuning.rows} rows")
    require(pad.length - stripe < size, "a whole stripe is padding")
    same = (stripes_out, cells_out, last.start, last.stop) == (stripes, cells, 0, size)
    require(same and types[back.name].size == shards_out * pad.length, "its two ends differ")
    require(types[region.operand].dtype == types[region.result].dtype, "its ends differ in dtype")
    operand = Side(types[region.operand].dtype, shards, size, cells)
    result, ends = operand._replace(shards=shards_out), (deal.name, back.args[0])
    found = Striping(module, region, stripes, operand, result, *ends, tuple(inner))
    require(found.collectives, "it holds no collective")
    require(len(found.programs) == len(found.collectives), "a collective has no program")
    return found


def follow(
    found: Striping, algebra: Algebra[V], chips: Iterable[int], one_lane: bool = False
) -> dict[int, list[V | None]]:
    """Each of these chips' cells of the result, with None for what is unspecified.

    The chips must be whole groups. With `one_lane`, shifted tables are run for shard 0 alone.
    """
    return _Follower(found, algebra, list(chips), one_lane).run()


class _Follower(Generic[V]):
    def __init__(
        self, found: Striping, algebra: Algebra[V], chips: list[int], one_lane: bool
    ) -> None:
        self.found, self.algebra, self.chips, self.one_lane = found, algebra, chips, one_lane
        self.module, self.topology = found.module, found.module.topology
        self.values: dict[str, dict[int, list[V | None]]] = {}

    def run(self) -> dict[int, list[V | None]]:
        found, source = self.found, self.algebra.source
        cells = range(self.count(found.entry))
        self.values[found.entry] = {chip: [source(chip, u) for u in cells] for chip in self.chips}
        for op in found.inner:
            self.count(op.name)
            if isinstance(op, ops.Collective):
                self.values[op.name] = self.exchanged(op)
            else:
                self.values[op.name] = {chip: self.local(op, chip) for chip in self.chips}
        return self.values[found.exit]

    def cells_in(self, size: int, value: str) -> int:
        """How many cells so many elements of a value are."""
        cell, codec = self.found.cell, self.found.codec
        if codec and self.module.types[value].dtype == "uint8":
            cell = payload_bytes(codec, cell)
        require(size % cell == 0, f"%{value} is cut within a cell")
        return size // cell

    def count(self, value: str) -> int:
        cells = self.cells_in(self.module.types[value].size, value)
        limits.enforce("cells in a stripe", cells * len(self.chips), MOST_CELLS)
        return cells

    def apply(self, chip: int, function: Function, *operands: V | None) -> V | None:
        known = [operand for operand in operands if operand is not None]
        return self.algebra.apply(chip, function, *known) if len(known) == len(operands) else None

    def local(self, op: ops.Local, chip: int) -> list[V | None]:
        x, *others = (self.values[arg][chip] for arg in op.args)
        dtype = self.module.types[op.name].dtype

        def each(function: Function, *operands: Sequence[V | None]) -> list[V | None]:
            return [self.apply(chip, function, *cells) for cells in zip(*operands, strict=True)]

        def rows(cells: list[V | None], count: int) -> list[list[V | None]]:
            length, odd = divmod(len(cells), count)
            require(not odd, f"%{op.name} cuts within a cell")
            return [cells[row * length : (row + 1) * length] for row in range(count)]

        match op:
            case ops.Cast():
                require(not op.saturate, f"a kernel cannot saturate, as %{op.name} does")
                return each(Function("cast", dtype), x)
            case ops.Scale():
                size = self.topology.group_sizes(op.axes)[self.topology.chips.index(chip)]
                return each(Function("scale", dtype, int(size) * op.over / op.times), x)
            case ops.Compress() | ops.Decompress():
                require(op.length % self.found.cell == 0, f"%{op.name} codes parts of cells")
                if isinstance(op, ops.Compress):
                    return each(Function("encode", PAYLOAD), x)
                return each(Function("decode", dtype), x)
            case ops.Add():
                return each(Function("sum", dtype), x, *others)
            case ops.Fold():
                return reduce(lambda a, b: each(Function(op.op, dtype), a, b), rows(x, op.rows))
            case ops.Pad():
                length = self.cells_in(op.length, op.name)
                return [c for row in rows(x, op.rows) for c in row + [None] * (length - len(row))]
            case ops.Slice():
                start, stop = (self.cells_in(end, op.name) for end in (op.start, op.stop))
                return [cell for row in rows(x, op.rows) for cell in row[start:stop]]
            case ops.Concat():
                parts = zip(*(rows(part, op.rows) for part in (x, *others)), strict=True)
                return [cell for row in parts for part in row for cell in part]
            case ops.Transpose():
                blocks = rows(x, math.prod(op.shape))
                return [cell for block in op.sources() for cell in blocks[block]]
            case ops.Input() | ops.State() | ops.Embed() | ops.Error() | ops.Apply() | ops.Expand():
                raise SchedcError(f"a kernel cannot hold %{op.name} = {op.opcode}")
        assert_never(op)

    def exchanged(self, op: ops.Collective) -> dict[int, list[V | None]]:
        program, (operand,) = self.module.program(op), op.args
        assert program is not None
        width = max(self.count(operand), self.count(op.name))
        slot = self.cells_in(program.unit(self.module.width(op)), op.name)
        extent = program.extent * program.lanes * slot
        limits.enforce("cells in a stripe", extent * len(self.chips), 4 * MOST_CELLS)
        positions = self.topology.positions(op.axes).tolist()
        position = dict(zip(self.topology.chips, positions, strict=True))
        held: dict[int, list[V | None]] = {}
        for chip, cells in self.values[operand].items():
            first = position[chip] * len(cells) if isinstance(op, ops.AllGather) else 0
            held[chip] = [None] * extent
            held[chip][first : first + len(cells)] = cells
        self.play(op, program, slot, held)
        if not isinstance(op, ops.ReduceScatter):
            return {chip: cells[:width] for chip, cells in held.items()}
        shard = self.count(op.name)
        return {chip: cells[position[chip] * shard :][:shard] for chip, cells in held.items()}

    def play(
        self, op: ops.Collective, program: Program, slot: int, held: dict[int, list[V | None]]
    ) -> None:
        groups, dtype = self.topology.groups(op.axes), self.module.types[op.name].dtype
        groups = groups[np.isin(groups[:, 0], self.chips)]
        lanes = 1 if self.one_lane else program.lanes
        combine = Function(op.op if isinstance(op, ops.Reducing) else "sum", dtype)
        encode, decode, sends = Function("encode", PAYLOAD), Function("decode", dtype), 0
        for _, entries in program.by_round():
            runs = slice(None, None, program.lanes // lanes)
            ends = (program.chips(groups, entries[:, end])[:, runs].tolist() for end in (SRC, DST))
            arrivals = []
            for (*_, start, stop, to, flags), *pairs in zip(entries.tolist(), *ends, strict=True):
                sends += (stop - start) * slot * len(pairs[0]) * (program.lanes // lanes)
                limits.enforce("sends of cells in a stripe", sends, MOST_CELLS)
                for run, (src, dst) in enumerate(zip(*pairs, strict=True)):
                    lane = run % lanes * program.slots
                    cells = held[src][(lane + start) * slot : (lane + stop) * slot]
                    for at, cell in enumerate(cells, (lane + to) * slot):
                        if flags & ENCODE:
                            cell = self.apply(src, encode, cell)
                        if cell is not None and src != dst:
                            cell = self.algebra.move(src, dst, cell)
                        if flags & ENCODE:
                            cell = self.apply(dst, decode, cell)
                        arrivals.append((dst, at, cell, flags & ADD))
            for dst, at, cell, adds in arrivals:
                held[dst][at] = self.apply(dst, combine, held[dst][at], cell) if adds else cell
