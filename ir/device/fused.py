"""The device program of a collective that is fused with a matmul.

A block is the tokens of one chip. Its *narrow* side is the one that travels: `x` for a gather, the
result for a scatter. The *wide* side stays in VMEM: a gather's float32 sums, a scatter's `x`.

    panel    some rows of every block, whose wide side fits VMEM. It reads the weights once.
    band     some columns of the wide side, where a panel cannot have them all
    stripe   some columns of a panel's narrow side. It meets one tile of the weights.
    place    a block's number, counted from the chip itself, so that alike chips share a program
    role     the chips that do
    fold     a stripe of under 8 rows is cut into parts that lie below each other, to fill a tile
    edge     the last columns or rows of a ragged array, which XLA pads, as DMAs move whole tiles
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schedc.ir import dtypes
from schedc.ir.region import LANES
from schedc.ir.specs import Fused
from schedc.support.errors import SchedcError
from schedc.topology.topology import Axes, Topology

Shape = tuple[int, ...]
SUBLANES = 8
STAGES = 3
"""The groups of a gather's blocks that may be on their way to HBM."""
RINGS = ("ring", "per_axis", "torus")
"""The algorithms of `ppermute` code: one way round, both ways, and along all axes at once."""
STRIPED = "striped"
"""That of a kernel."""
INT8_TILES = 8
"""An encoded block is this many of the codec's tiles, so that their scales fill a vector."""
EDGE_BYTES = 2**15
"""XLA pads a block of fewer bytes sooner than a second DMA for its edge is started."""


@dataclass(frozen=True)
class Tiling:
    """How a fused kernel cuts and pipelines its work."""

    rows: int
    """Of a block, in one panel."""
    width: int
    """The columns of a stripe."""
    slots: int
    """The stripes in VMEM at once."""
    tiles: int
    """The tiles of the weights in VMEM at once."""
    banks: int = 1
    """The panels whose wide sides are in VMEM at once."""
    bands: int = 1
    """Each is a panel of its own, for which the narrow side travels again."""
    group: int = 1
    """The blocks in one product."""
    piece: int = 1
    """The most blocks in one message."""
    lead: int = 1
    """By how many stripes a stripe's first work is at first ranked ahead of its last."""
    passes: int = 1
    """How often the order of the work is then improved."""
    burst: int = 1
    """The blocks of the wide side in one DMA: one, or all, since no others are sure to adjoin."""

    def __post_init__(self) -> None:
        if least := [name for name, value in vars(self).items() if value < 1]:
            raise SchedcError(f"{least[0]} must be at least 1")
        if self.height % SUBLANES or self.width % LANES:
            raise SchedcError(f"rows is 1, 2, 4 or a multiple of 8, and {LANES} must divide width")

    @property
    def fold(self) -> int:
        return max(SUBLANES // self.rows, 1)

    @property
    def height(self) -> int:
        """The rows of a block in memory. Its narrow side is folded, and its wide side padded."""
        return self.rows * self.fold

    @property
    def stages(self) -> tuple[int, int]:
        """The batches of a gather's sums that may be on their way to HBM, and a batch's blocks."""
        return (STAGES, self.group) if self.burst == 1 else (1, self.burst)


@dataclass(frozen=True)
class Job:
    """A spec on a topology. `int8` is the most values that may share a scale, if it sends int8."""

    spec: Fused
    topology: Topology
    int8: int = 0

    @cached_property
    def axes(self) -> Axes:
        """In the topology's order, by which a group's chips are numbered."""
        return tuple(sorted(self.spec.axes_in(self.topology), key=self.topology.axis))

    @cached_property
    def members(self) -> int:
        return self.topology.group_size(self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a group. A mesh has no holes, so round a failure the chips stand in a row."""
        failed = self.topology.failed_chips
        return (self.members,) if failed else tuple(map(self.topology.length, self.axes))

    @property
    def tokens(self) -> int:
        """The rows of a whole block."""
        return self.spec.shape[0] // (1 if self.spec.gathers else self.members)

    @property
    def narrow(self) -> int:
        return self.spec.shape[1] if self.spec.gathers else self.spec.columns

    @property
    def wide(self) -> int:
        return self.spec.columns if self.spec.gathers else self.spec.shape[1]

    @property
    def itemsize(self) -> int:
        return dtypes.itemsize(self.spec.dtype)

    def panels(self, tiling: Tiling) -> int:
        return -(-self.tokens // tiling.rows) * tiling.bands

    def band(self, tiling: Tiling) -> int:
        """The columns of a panel's wide side."""
        return rounded_up(-(-self.wide // tiling.bands), LANES)

    def stripes(self, tiling: Tiling) -> int:
        """Of one panel."""
        return -(-self.narrow // tiling.width)

    def tiles(self, tiling: Tiling) -> int:
        """Of all the weights."""
        return self.stripes(tiling) * tiling.bands

    def padded(self, tiling: Tiling) -> tuple[int, int, int]:
        """The tokens, and the narrow and the wide side, as the kernel takes them."""
        narrow, wide = self.stripes(tiling) * tiling.width, tiling.bands * self.band(tiling)
        return rounded_up(self.tokens, tiling.height), narrow, wide

    def arrays(self, tiling: Tiling) -> dict[str, Array]:
        """Those in HBM. One whose blocks are small or have ragged rows is all edge."""
        tokens, narrow, wide = self.padded(tiling)
        rows, width, band = tiling.rows, tiling.width, self.band(tiling)

        def array(given: Shape, padded: Shape, block: int, rows_fit: bool = True) -> Array:
            units = (1, 2 * SUBLANES, LANES)[-len(given) :]  # A bfloat16 register.
            sides = zip(given, padded, units, strict=True)
            kept = tuple(n if n == whole else n - n % unit for n, whole, unit in sides)
            pays = rows_fit and all(kept) and block * self.itemsize >= EDGE_BYTES
            return Array(given, kept if pays or given == padded else (0,) * len(given), padded)

        fit, chips, folded = tokens == self.tokens, self.members, narrow // tiling.fold
        order = 1 if self.spec.gathers != self.spec.transposed else -1
        return {
            "narrow": array((1, self.tokens, self.narrow), (1, tokens, folded), rows * width, fit),
            "wide": array((chips, self.tokens, self.wide), (chips, tokens, wide), rows * band, fit),
            "weights": array(self.spec.weights, (narrow, wide)[::order], width * band),
        }

    def buffers(self, tiling: Tiling, pool: int) -> dict[str, Buffer]:
        """A kernel's VMEM, if `pool` blocks of stripes are held at once."""
        spec, rows, width, wide = self.spec, tiling.height, tiling.width, self.band(tiling)
        tile = (width, wide) if spec.gathers != spec.transposed else (wide, width)
        held, width = tiling.banks * self.members, width // tiling.fold
        buffers = {
            "pool": Buffer((pool, rows, width), spec.dtype),
            "tiles": Buffer((tiling.tiles, *tile), spec.dtype),
        }
        if self.int8:
            words = rows * width // LANES // 4
            buffers["pool"] = Buffer((pool, words + INT8_TILES, LANES), "int32")
        if self.int8 or not spec.gathers:
            buffers["own"] = Buffer((tiling.slots, rows, width), spec.dtype)
        if spec.gathers:
            buffers["stage"] = Buffer((math.prod(tiling.stages), rows, wide), spec.dtype)
            # The last block holds zeros, to which a block's first product is added.
            return buffers | {"wide": Buffer((held + 1, rows, wide), "float32")}
        return buffers | {"wide": Buffer((held, rows, wide), spec.dtype)}

    def vmem_bytes(self, tiling: Tiling, pool: int) -> int:
        """With room for what registers cannot hold, a product's tokens and its float32 result, and
        a thirty-second more for whatever else the TPU compiler keeps there."""
        sides = tiling.width, self.band(tiling)
        inner, columns = sides if self.spec.gathers else sides[::-1]
        values = tiling.group * tiling.height * (self.itemsize * inner + 4 * columns)
        held = sum(b.shape[0] * b.block_bytes for b in self.buffers(tiling, pool).values())
        return (held + values) * 33 // 32


class Array(NamedTuple):
    """DMAs reach the first `kept` rows and columns where they lie, and the rest in the edges."""

    given: Shape
    kept: Shape
    padded: Shape

    @property
    def cuts(self) -> list[list[int]]:
        return [sorted({0, *ends}) for ends in zip(self.kept, self.padded, strict=True)]


class Buffer(NamedTuple):
    shape: tuple[int, int, int]
    dtype: str

    @property
    def block_bytes(self) -> int:
        _, rows, columns = self.shape
        return rows * columns * dtypes.itemsize(self.dtype)


class Instruction(NamedTuple):
    """A method of the kernel's runtime, its operands, and the arguments that select its code."""

    action: str
    operands: tuple[int, ...]
    variant: tuple[str | int | None, ...] = ()

    @property
    def kind(self) -> tuple[str, tuple[str | int | None, ...], int]:
        """Instructions of one kind share their code."""
        return self.action, self.variant, len(self.operands)


@dataclass(frozen=True, eq=False)
class FusedProgram:
    job: Job
    tiling: Tiling
    roles: tuple[tuple[Instruction, ...], ...]
    cast: np.ndarray
    """Each chip's role."""
    frames: np.ndarray
    """For each chip and place, the chip that lies there."""
    links: np.ndarray
    """Each chip with each of its neighbours."""
    layouts: np.ndarray
    """For each order of the axes, the places in the order in which a stripe holds their blocks."""
    pool: int
    semaphores: int
    """Of DMAs. Each slot has another, for its credits."""
    seconds: float
    busy: dict[str, float]
    """The seconds for which the busiest "link", "hbm" and "core" work."""

    @cached_property
    def smem_bytes(self) -> int:
        """A word for each instruction, and the kind and the operands of each different one."""
        return 4 * max(len(role) + sum(1 + len(s.operands) for s in {*role}) for role in self.roles)


def rings(job: Job, algorithm: str) -> list[tuple[int, int, list[tuple[int, int]]]]:
    """For `ppermute` code: stretches of a block's rows, each with the axes that it goes round in
    turn, and which way."""
    axes = [axis for axis, length in enumerate(job.shape) if length > 1]
    firsts = range(len(axes) if algorithm == "torus" and axes else 1)
    ways = (1,) if algorithm == "ring" or max(job.shape, default=1) <= 2 else (1, -1)
    routes = [[(axis, way) for axis in axes[i:] + axes[:i]] for i in firsts for way in ways]
    cuts = [job.tokens * i // len(routes) for i in range(len(routes) + 1)]
    return [(a, b, laps) for a, b, laps in zip(cuts, cuts[1:], routes, strict=False) if a < b]


def rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
