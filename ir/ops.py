"""The ops of the collective level: an SSA program that every chip runs on flat arrays.

Several ops see their operand as `rows` equal rows, and work on each row.

`Op` is a closed union of the kinds at the end of this file. Whatever gives ops a meaning matches on
them and ends in `assert_never`. So to add an op, name it in one kind, and mypy lists what to write.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, assert_never, dataclass_transform, get_args

import numpy as np

from schedc.ir.codec import Codec
from schedc.topology.topology import Axes, Topology

COMBINERS = ("sum", "max", "min", "prod")
NATIVE = "xla"
"""The `using` of a collective that XLA carries out."""
KERNEL = "kernel"
"""The `using` of a collective that stands for a whole Pallas kernel."""


@dataclass_transform(frozen_default=True, kw_only_default=True)
@dataclass(frozen=True)
class _Op:
    """`args` name the operands and `name` the one result. Each subclass is a frozen dataclass,
    whose fields are the op's attributes. An `arity` of None allows any number of operands."""

    args: tuple[str, ...] = ()
    name: str = ""

    opcode: ClassVar[str]
    arity: ClassVar[int | None]

    def __init_subclass__(cls, opcode: str = "", arity: int | None = 1) -> None:
        cls.opcode, cls.arity = opcode, arity
        dataclass(frozen=True, kw_only=True)(cls)


class Input(_Op, opcode="input", arity=0):
    """The flattened input of spec `index`."""

    index: int = 0


class State(_Op, opcode="state", arity=0):
    """The `kind` of state (residual, momentum or basis) last kept for spec `index`."""

    kind: str
    index: int = 0


class Cast(_Op, opcode="cast"):
    """Convert to `dtype`. With `saturate`, finite values past float16's range become its ends."""

    dtype: str
    saturate: bool = False


class Scale(_Op, opcode="scale"):
    """Multiply by `times`; divide by `over` and by the size of the chip's group along `axes`."""

    times: int = 1
    over: int = 1
    axes: Axes = ()


class Pad(_Op, opcode="pad"):
    """Lengthen each row to `length`, with unspecified contents; under compression, with zeros."""

    length: int
    rows: int = 1


class Slice(_Op, opcode="slice"):
    """Elements [start:stop] of each row."""

    start: int
    stop: int
    rows: int = 1


class Concat(_Op, opcode="concat", arity=None):
    """Join the operands row by row."""

    rows: int = 1


class Transpose(_Op, opcode="transpose"):
    """Reshape to (*shape, -1), put the leading dimensions in `order`, and flatten."""

    shape: tuple[int, ...]
    order: tuple[int, ...]

    def sources(self) -> np.ndarray:
        """For each block of the result, which block of the operand it is."""
        return np.arange(math.prod(self.shape)).reshape(self.shape).transpose(self.order).ravel()

    def inverse(self, operand: str) -> Transpose:
        """The op that puts the blocks of `operand`, which lie as in this one's result, back."""
        shape = tuple(self.shape[axis] for axis in self.order)
        return Transpose((operand,), shape=shape, order=tuple(np.argsort(self.order).tolist()))


class Fold(_Op, opcode="fold"):
    """Combine the rows into one, first to last.

    `axes` is a hint for the verifier: row i stems from member i along those axes.
    """

    rows: int
    op: str = "sum"
    axes: Axes = ()


class Add(_Op, opcode="add", arity=2):
    """The sum of two values."""


class Embed(_Op, opcode="embed"):
    """Zeros for every member along `axes`, with the operand as the chip's own shard."""

    axes: Axes


class Compress(_Op, opcode="compress"):
    """Encode each row of `length` elements to a payload of bytes."""

    codec: Codec
    length: int


class Decompress(_Op, opcode="decompress"):
    """Decode each payload to `length` elements of `dtype`."""

    codec: Codec
    length: int
    dtype: str = "float32"


class Error(_Op, opcode="error"):
    """What the op that it names lost on this chip, shaped like that op's first operand.

    For `compress`, the operand less its decoded payload. For `reduce_scatter`, what its entries
    banked. For `expand`, the matrix less this chip's equal share of the result.
    """


class Apply(_Op, opcode="apply", arity=None):
    """A local kernel, of which the verifier knows only that it is deterministic.

    momentum(g, u)      decay * u + g
    mask(u, sent)       u, with zeros where `sent` is not zero
    project(M, Q)       M Q, where Q has `rank` columns
    orthogonalise(P)    orthonormal columns that span those of P
    coproject(M, P)     the transpose of M, times P
    warm_start(Q, old)  the columns of Q rescaled, or those of `old` where zero or not finite
    """

    function: str
    rank: int = 0
    decay: float = 0.0


class Expand(_Op, opcode="expand", arity=3):
    """From (M, P, Q), P times the transpose of Q: a low-rank sum of the M along `axes`."""

    rank: int
    axes: Axes


class _Collective(_Op):
    """Communication within each group along `axes`.

    Decomposing sets `using` and `pieces`, which say what table to write, and the hint `phase`.
    Lowering replaces the first two by `program`. Scheduling replaces `phase` by `after`: round r
    of the program is round `after + r` of the schedule.
    """

    axes: Axes
    using: str | None = None
    pieces: int = 1
    phase: int | None = None
    program: str | None = None
    after: int | None = None


class _Reducing(_Collective):
    """`codec` compresses each hop."""

    op: str = "sum"
    codec: Codec | None = None


class AllReduce(_Reducing, opcode="all_reduce"):
    """Every member along `axes` ends with the operands combined by `op`."""


class ReduceScatter(_Reducing, opcode="reduce_scatter"):
    """Member i along `axes` ends with part i of the operands combined by `op`.

    `codec` compresses each hop.
    """


class AllGather(_Collective, opcode="all_gather"):
    """Every member along `axes` ends with the operands end to end."""


class AllToAll(_Collective, opcode="all_to_all"):
    """Member i along `axes` ends with part i of every member's operand."""


class Broadcast(_Collective, opcode="broadcast"):
    """Every member along `axes` ends with the operand of member `root`."""

    root: int = 0

    def along(self, axes: Axes, topology: Topology) -> Broadcast:
        """Its step along some of its axes, from the member that lies where the root does."""
        lengths = {axis: topology.length(axis) for axis in self.axes}
        point = dict(zip(lengths, np.unravel_index(self.root, [*lengths.values()]), strict=True))
        root = np.ravel_multi_index([point[axis] for axis in axes], [lengths[a] for a in axes])
        return replace(self, axes=axes, root=int(root))


Source = Input | State
"""Ops without operands."""
Rearranging = Pad | Slice | Concat | Transpose
"""Ops that put elements in other places, the same on every chip, and change none."""
Arithmetic = Cast | Scale | Fold | Add | Embed
"""The other ops that an exact schedule has between its collectives."""
Coding = Compress | Decompress | Error | Apply | Expand
"""Ops that only compression needs."""
Local = Source | Rearranging | Arithmetic | Coding

Reducing = AllReduce | ReduceScatter
Collective = Reducing | AllGather | AllToAll | Broadcast

Op = Local | Collective

OPS: dict[str, type[Op]] = {cls.opcode: cls for cls in get_args(Op)}


def has_shards(op: Collective) -> bool:
    """Whether the operand or the result has a part for each member of the group."""
    match op:
        case ReduceScatter() | AllGather() | AllToAll():
            return True
        case AllReduce() | Broadcast():
            return False
    assert_never(op)


def replicates(op: Collective) -> bool:
    """Whether the members of a group all end with the same result."""
    match op:
        case AllReduce() | AllGather() | Broadcast():
            return True
        case ReduceScatter() | AllToAll():
            return False
    assert_never(op)


def rows(op: Collective, topology: Topology) -> tuple[int, int]:
    """The rows of the operand and of the result: one for each member, or one in all."""
    if not has_shards(op):
        return 1, 1
    members = topology.group_size(op.axes)
    return (1 if replicates(op) else members), (1 if isinstance(op, Reducing) else members)


def upstream(defined: Mapping[str, Op], *values: str) -> dict[str, Op]:
    """The ops that these values depend on, their own included, by name and in no order."""
    found, waiting = {}, list(values)
    while waiting:
        if (name := waiting.pop()) not in found:
            found[name] = defined[name]
            waiting += defined[name].args
    return found


def hop_codec(op: Op) -> Codec | None:
    """The codec that compresses each hop of the op, if there is one."""
    return op.codec if isinstance(op, Reducing) else None
