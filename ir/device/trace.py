"""What a traced function does on every chip, with loops run out and all indices worked out.

A trace is one list of steps, each taken by some of the chips. A value is a flat array of data, and
has the number of the step that gives it. Inside a kernel, chips go at their own pace.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

LANES, SUBLANES = 128, 8
"""The columns and the rows of a tile of 32-bit words."""

Ragged = tuple[int, ...]
"""The rows and the columns of a block, each 0 unless it is padded to a whole tile."""
WHOLE_TILES = 0, 0
PUSHED = (1,)
"""Is appended for what a SparseCore copies out of its VMEM, whose semaphore it may ignore."""

PerChip = Any
"""An integer that all chips share, or an array with one for each."""


def on_chip(number: PerChip, chip: int) -> int:
    return number if type(number) is int else number.item(chip)


def strides_of(shape: Sequence[int]) -> list[int]:
    """How far apart neighbours along each dimension of a row-major array are."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class Window(NamedTuple):
    """Rows of `length` neighbouring elements. `outer` has a count and a stride for each dimension
    of rows, the slowest first. What lists or finds elements needs the window `on` one chip."""

    start: PerChip
    length: PerChip
    outer: tuple[tuple[PerChip, int], ...] = ()

    @staticmethod
    def of(start: PerChip, dimensions: Iterable[tuple[PerChip, int]]) -> Window:
        """From a count and a stride for each dimension, with neighbouring ones joined."""
        joined: list[tuple[PerChip, int]] = [(1, 1)]
        for count, stride in reversed(list(dimensions)):
            inner, step = joined[-1]
            if type(count) is int and count == 1:
                continue
            if type(inner) is int and inner * step == stride:
                joined[-1] = count * inner, step
            else:
                joined.append((count, stride))
        return Window(start, joined[0][0], tuple(joined[:0:-1]))

    @staticmethod
    def box(shape: Sequence[int], starts: Sequence[PerChip], counts: Sequence[PerChip]) -> Window:
        """A block of a row-major array."""
        strides = strides_of(shape)
        start = sum(first * stride for first, stride in zip(starts, strides, strict=True))
        return Window.of(start, zip(counts, strides, strict=True))

    @property
    def size(self) -> PerChip:
        size = self.length
        for count, _ in self.outer:
            size = size * count
        return size

    @property
    def hull(self) -> tuple[PerChip, PerChip]:
        """The first element, and one past the last."""
        low, high = self.start, self.start + self.length
        for count, stride in self.outer:
            reach = (count - 1) * stride
            low, high = (low + reach, high) if stride < 0 else (low, high + reach)
        return low, high

    def on(self, chip: int) -> Window:
        outer = tuple([(on_chip(count, chip), stride) for count, stride in self.outer])
        return Window(on_chip(self.start, chip), on_chip(self.length, chip), outer)

    def starts(self) -> np.ndarray:
        """Where each row begins."""
        starts = np.array([self.start])
        for count, stride in self.outer:
            starts = (starts[:, None] + stride * np.arange(count)).ravel()
        return starts

    def elements(self) -> np.ndarray:
        return (self.starts()[:, None] + np.arange(self.length)).ravel()

    def element(self, index: Any) -> Any:
        """Where its own element `index` lies. That may be anything that acts as an integer."""
        at, (*inner, (_, slowest)) = self.start, [(self.length, 1), *reversed(self.outer)]
        for count, stride in inner:
            index, digit = divmod(index, count)
            at = digit * stride + at
        return index * slowest + at

    def index_of(self, element: Any) -> Any:
        """The inverse of `element`, for a block of a row-major array. None outside it."""
        rest, index = element - self.start, 0
        for count, stride in *self.outer, (self.length, 1):
            digit, rest = divmod(rest, stride)
            if not 0 <= digit < count:
                return None
            index = digit + index * count
        return index

    def shared(self, other: Window) -> int | None:
        """An element that both hold, if there is one."""
        (low, high), (other_low, other_high) = self.hull, other.hull
        if not (self.size and other.size and low < other_high and other_low < high):
            return None
        if period := math.gcd(*(stride for _, stride in self.outer + other.outer)):
            gap = (other.start - self.start) % period
            if self.length <= gap <= period - other.length:
                return None
        mine, theirs = self.starts(), np.sort(other.starts())
        following = np.searchsorted(theirs, mine - other.length, side="right")
        met = np.append(theirs, high)[following]
        hits = np.flatnonzero(met < mine + self.length)
        return int(max(met[hits[0]], mine[hits[0]])) if len(hits) else None


Combiner = Literal["sum", "prod", "max", "min"]


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory that each chip has for the length of a kernel or a scope.

    A TensorCore holds several `copies` of a block that Pallas moves, and none of a SparseCore's
    memory. The cores of a chip may share a buffer.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    itemsize: float
    space: Literal["hbm", "vmem", "smem", "semaphore"]
    copies: int = 1
    is_shared: bool = False


class Place(NamedTuple):
    buffer: Buffer
    window: Window
    ragged: Ragged = WHOLE_TILES

    @property
    def nbytes(self) -> PerChip:
        return self.window.size * int(8 * self.buffer.itemsize) // 8


class Semaphore(NamedTuple):
    buffer: Buffer
    number: PerChip


class Pattern(NamedTuple):
    """An array by stretches: on chip c, `values[c, i]` stands from `cuts[c, i]` to the next cut.
    If all chips share the cuts or the values, those have one row."""

    cuts: np.ndarray
    values: np.ndarray

    def on(self, chip: int) -> list[tuple[int, int, Any]]:
        """The start, the stop and the value of each stretch, as long as they can be. Zeros of
        unlike signs are kept apart."""
        cuts, values = (table[chip % len(table)].tolist() for table in self)
        found: list[tuple[int, int, Any]] = []
        for start, stop, value in zip(cuts, cuts[1:], values, strict=False):
            if found and found[-1][2] == value and (value or str(found[-1][2]) == str(value)):
                found[-1] = found[-1][0], stop, value
            elif start < stop:
                found.append((start, stop, value))
        return found


class Primitive(NamedTuple):
    """A function that is not looked into. Equal ones give equal results from equal operands."""

    name: str
    parameters: Hashable = ()


BY_ROWS = "by rows"
"""The name of the primitive that gives an element from its position and the keys of its rows."""


class Argument(NamedTuple):
    """Each chip has its own, unless it is a global array. Arguments are the first steps."""

    number: int
    is_global: bool


class Constant(NamedTuple):
    pattern: Pattern


class Blank(NamedTuple):
    """A value whose memory was never written. `doubt` says why it may have been after all."""

    doubt: str | None = None


class Opaque(NamedTuple):
    """A value of which nothing is known. `reason` says why."""

    reason: str


class Doubt(NamedTuple):
    """Its operand by JAX's rules, which the compiler is known to break on these chips."""

    reason: str
    chips: np.ndarray


class Read(NamedTuple):
    window: Window


class Update(NamedTuple):
    """The first operand, with the second in its window."""

    window: Window


@dataclass(frozen=True)
class Join:
    """The operands, end to end."""


class Choose(NamedTuple):
    """Each element from the operand that the pattern names."""

    pattern: Pattern


class Apply(NamedTuple):
    """Arithmetic, element by element. Without `ordered`, XLA picks the order of the operands."""

    operation: Combiner | Literal["sub", "neg", "div", "cast", "bitcast", "select"] | Primitive
    ordered: bool = True


class Fold(NamedTuple):
    """Combines `a[batch, row, k]` over k, or with two operands `a[batch, row, k] * b[batch, k, j]`.

    `lengths` are those of the rows, of k and of j.
    """

    combiner: Combiner
    lengths: tuple[int, ...]


class Call(NamedTuple):
    """One result of a pure primitive, of which any element may depend on all of the operands."""

    primitive: Primitive
    reason: str


class Encode(NamedTuple):
    """Each of `rows` equal parts of the operand, as `widths[i]` elements of the payloads' array i.
    The result has those arrays end to end."""

    format: Hashable
    rows: int
    widths: tuple[int, ...]
    dtypes: tuple[str, ...]
    random: bool


class Decode(NamedTuple):
    format: Hashable
    rows: int


class Permute(NamedTuple):
    """Each chip gets the operand of its sender, or zeros if that is -1."""

    senders: np.ndarray
    nbytes: int


class Native(NamedTuple):
    """One of XLA's collectives, with the `kind` of its spec. `groups` has a row of chips for each.

    "assemble" gathers without sending: the shards that leave a `shard_map` are one global array.
    """

    kind: str
    groups: np.ndarray
    nbytes: int
    combiner: Combiner = "sum"
    root: int = 0


class Enter(NamedTuple):
    """A kernel begins, or a scope within one. Its buffers are there from now on.

    The compiler deletes a kernel whose results are not used, unless it `has_effects`.
    """

    buffers: tuple[Buffer, ...]
    kernel: bool
    has_effects: bool = False


class Leave(NamedTuple):
    buffers: tuple[Buffer, ...]
    kernel: bool


@dataclass(frozen=True)
class Barrier:
    """No chip goes on until all are here."""


class Load(NamedTuple):
    buffer: Buffer
    window: Window


class Store(NamedTuple):
    buffer: Buffer
    window: Window


class Copy(NamedTuple):
    """A DMA starts. It adds its bytes to `received` on the chip `peer` as they land, and to `sent`
    here as they leave. A local one has no peer and no `sent`. Unless it `is_counted` it adds
    nothing, and lasts as long as the next: that is how a DMA reads its list of rows."""

    source: Place
    target: Place
    peer: PerChip | None
    sent: Semaphore | None
    received: Semaphore
    is_counted: bool = True


class Signal(NamedTuple):
    semaphore: Semaphore
    peer: PerChip | None
    amount: PerChip


class Wait(NamedTuple):
    """Until the semaphore holds `amount`, which is then taken from it."""

    semaphore: Semaphore
    amount: PerChip
    ragged: Ragged = WHOLE_TILES


Source = Argument | Constant | Blank | Opaque
Move = Read | Update | Join | Choose
Exchange = Permute | Native
Synchronisation = Copy | Signal | Wait
InKernel = Enter | Leave | Barrier | Load | Store | Synchronisation
Step = Source | Move | Doubt | Apply | Fold | Call | Encode | Decode | Exchange | InKernel


@dataclass
class Trace:
    """Step i is taken by the chips that `takers[i]` marks, at the file and line `sources[i]`. It
    reads the values `operands[i]`, and gives one of `sizes[i]` elements of `dtypes[i]`.

    Chips are counted row by row through the mesh. `names` has their numbers in the topology. Where
    kernels run on several `cores`, each core counts as a chip, and neighbours share a name.

    The reader took numbers from the buffers in `followed`, as if each DMA landed when it started.
    For each of the `loops` that XLA runs in turn, it noted the steps between which its passes lie.
    A `shard_map` calls each value in `replicas` the same within each row of chips, at that line.
    At the lines in `forks` data decides a branch, and the steps of every way are here.
    """

    names: tuple[int, ...]
    steps: list[Step] = field(default_factory=list)
    takers: list[np.ndarray] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    operands: list[tuple[int, ...]] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    cores: int = 1
    followed: set[Buffer] = field(default_factory=set)
    loops: list[list[int]] = field(default_factory=list)
    replicas: list[tuple[int, np.ndarray, str]] = field(default_factory=list)
    forks: list[str] = field(default_factory=list)

    @property
    def chips(self) -> int:
        return len(self.names)

    def label(self, chip: int) -> str:
        core = f"core {chip % self.cores} of " if self.cores > 1 else ""
        return f"{core}chip {self.names[chip]}"

    def holder(self, chip: int, buffer: Buffer) -> int:
        """What the cores of a chip share is held by the first."""
        return chip - chip % self.cores if buffer.is_shared else chip

    def kernels(self) -> list[range]:
        """The steps of each."""
        ends = [at for at, s in enumerate(self.steps) if isinstance(s, Enter | Leave) and s.kernel]
        return [range(first, last + 1) for first, last in zip(ends[::2], ends[1::2], strict=False)]
