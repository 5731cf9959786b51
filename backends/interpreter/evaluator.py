"""What each op does, as calls of numpy functions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, assert_never

import numpy as np

from schedc.backends.interpreter import arrays, player
from schedc.codecs import arithmetic
from schedc.codecs.state import keeping, stored
from schedc.ir import dtypes, ops, reference
from schedc.ir.codec import Codec
from schedc.ir.inference import payload_bytes
from schedc.ir.module import Module
from schedc.ir.program import Program
from schedc.ir.reference import COMBINERS
from schedc.topology.topology import Axes


class Evaluator(ABC):
    """Goes through one body. The interpreter makes each `call`, and the numpy plan prints it.

    Some ops are carried out along with an earlier one: an `error` with the op that loses it, and
    each of `folds` with its operand's op, whose own result then never exists.
    """

    def __init__(self, module: Module, folds: dict[str, ops.Fold], inputs: Any, state: Any) -> None:
        self.module, self.folds, self.inputs, self.state = module, folds, inputs, state
        self.number = 0
        """The current op's index, which is part of its random key."""

    @abstractmethod
    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any: ...

    @abstractmethod
    def value(self, name: str) -> Any: ...

    @abstractmethod
    def store(self, name: str, value: Any) -> None: ...

    @abstractmethod
    def load(self, name: str, given: Any) -> None:
        """Store an array of the caller's, which must not change."""

    @abstractmethod
    def groups(self, axes: Axes) -> Any: ...

    @abstractmethod
    def play(self, op: ops.Collective, program: Program, combine: np.ufunc, coder: Any) -> None:
        """Carry out a collective that has a program, and store its result and its errors."""

    def execute(self, op: ops.Op, number: int) -> None:
        self.number = number
        if is_early(op, self.folds):
            return
        if isinstance(op, ops.Input):
            self.load(op.name, self.inputs[op.index])
        elif isinstance(op, ops.State):
            self.load(op.name, self.call(stored, self.state, op.kind, op.index))
        elif isinstance(op, ops.Collective) and (program := self.module.program(op)):
            codec = ops.hop_codec(op)
            coder = codec and self.coder(codec, program.unit(self.module.width(op)))
            self.play(op, program, combiner(op), coder)
        else:
            x, *others = map(self.value, op.args)
            self.store(self.folds.get(op.name, op).name, self.result(op, x, *others))
            for error in self.module.body.errors(op.name):
                self.store(error.name, self.lost(op, x))

    def result(self, op: ops.Op, x: Any, *others: Any) -> Any:
        call = self.call
        match op:
            case ops.Cast():
                dtype = dtypes.to_numpy(self.module.types[op.name].dtype)
                largest = [dtypes.LARGEST_FLOAT16] if op.saturate else []
                return call(arrays.convert, x, dtype, *largest)
            case ops.Scale():
                return self.divided(x, op.axes, op.over / op.times)
            case ops.Pad():
                return call(arrays.pad, x, op.length, op.rows, self.filling)
            case ops.Slice():
                return call(reference.cut, x, op.start, op.stop, op.rows)
            case ops.Concat():
                return call(reference.join, [x, *others], op.rows)
            case ops.Transpose():
                return call(reference.transpose, x, op.shape, op.order)
            case ops.Fold():
                return call(reference.fold, x, op.rows, combiner(op))
            case ops.Add():
                return call(np.add, x, *others)
            case ops.Embed():
                return call(reference.embed, x, self.groups(op.axes))
            case ops.Compress():
                return call(player.compress, x, self.coder(op.codec, op.length))
            case ops.Decompress():
                folding = (fold.rows, combiner(fold)) if (fold := self.folds.get(op.name)) else ()
                coder = self.coder(op.codec, op.length)
                return call(player.decompress, x, coder, dtypes.to_numpy(op.dtype), *folding)
            case ops.Apply():
                kernel = getattr(arithmetic, op.function)
                return call(kernel, np, x, *others, **arithmetic.settings(op))
            case ops.Expand():
                return call(arithmetic.expand, np, *others, rank=op.rank)
            case ops.AllReduce():
                return call(reference.direct_all_reduce, x, self.groups(op.axes), combiner(op))
            case ops.ReduceScatter():
                return call(reference.direct_reduce_scatter, x, self.groups(op.axes), combiner(op))
            case ops.AllGather():
                return call(reference.direct_all_gather, x, self.groups(op.axes))
            case ops.AllToAll():
                return call(reference.direct_all_to_all, x, self.groups(op.axes))
            case ops.Broadcast():
                return call(reference.direct_broadcast, x, self.groups(op.axes), op.root)
            case ops.Input() | ops.State() | ops.Error():
                raise AssertionError(f"{op.opcode} is not worked out from operands")
        assert_never(op)

    def lost(self, op: ops.Op, x: Any) -> Any:
        """A collective without a program has no hops yet, so a codec on it loses nothing."""
        if isinstance(op, ops.Compress):
            coder, payloads = self.coder(op.codec, op.length), self.value(op.name)
            return self.call(
                np.subtract, x, self.call(player.decompress, payloads, coder, "float32")
            )
        if isinstance(op, ops.Expand):
            return self.call(np.subtract, x, self.divided(self.value(op.name), op.axes, 1))
        return self.call(np.zeros_like, x)

    def kept_state(self) -> Any:
        kept = [(kind, index, self.value(name)) for kind, index, name in self.module.body.keeps]
        return self.call(keeping, np, self.state, kept)

    def divided(self, x: Any, axes: Axes, factor: float) -> Any:
        """By the size of each chip's group, times a factor."""
        sizes = self.module.topology.group_sizes(axes)
        if sizes.min() == sizes.max():
            return self.call(reference.divide, x, sizes[0] * factor)
        return self.call(
            reference.divide, x, self.call(arrays.group_sizes, self.groups(axes), factor)
        )

    def coder(self, codec: Codec, length: int) -> Any:
        stream = "shared" if codec.shared_noise else self.number
        key = (self.state, stream) if codec.stochastic else ()
        return self.call(player.Coder, codec, length, payload_bytes(codec, length), *key)

    @property
    def filling(self) -> Callable[..., np.ndarray]:
        """Under compression padding shares blocks with data, so it must be zero."""
        return np.zeros if self.module.compression else arrays.junk


def is_early(op: ops.Op, folds: dict[str, ops.Fold]) -> bool:
    """Whether the op is carried out along with that of its first operand."""
    return isinstance(op, ops.Error) or (bool(op.args) and op.args[0] in folds)


def combiner(op: ops.Op) -> np.ufunc:
    return COMBINERS[op.op if isinstance(op, ops.Fold | ops.Reducing) else "sum"]
