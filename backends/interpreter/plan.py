"""A body as lines of numpy code. The interpreter runs them, and `numpy_plan` puts them in a file.

Values lie in buffers b0, b1 and so on, where `Places` puts them, so collectives work in place.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import assert_never

import numpy as np

from schedc.backends.interpreter import arrays, player
from schedc.backends.pysource.codec_source import KernelSource
from schedc.backends.pysource.function_text import literal
from schedc.backends.pysource.lines import call, identifier
from schedc.codecs import arithmetic, state
from schedc.ir import dtypes, ops, reference
from schedc.ir.analysis.placement import Place, Places
from schedc.ir.codec import Codec
from schedc.ir.inference import payload_bytes
from schedc.ir.module import Module
from schedc.ir.program import Program
from schedc.topology.topology import Axes

RUNTIME = reference, arithmetic, state, player, arrays
"""What the lines call. They also read `inputs`, `state`, DIMS, CHIPS and the tables of `top`."""


class Plan:
    """`lines` has those of each op, and `ending` leaves the outputs in `y` and the state in `kept`.

    Some ops are carried out along with an earlier one: an `error` with the op that loses it, and
    each of `folds` with its operand's op, whose own result then never exists.
    `refer` gives an expression for a codec, a program or a dtype.
    """

    def __init__(
        self,
        module: Module,
        folds: dict[str, ops.Fold],
        top: KernelSource,
        refer: Callable[[Codec | Program | np.dtype], str],
    ) -> None:
        self.module, self.folds, self.top, self.refer = module, folds, top, refer
        self.placement, self.allocated = Places(module), set[int]()
        self.places, self.buffers = self.placement.places, self.placement.buffers
        self.numbers = {op.name: number for number, op in enumerate(module.body.ops)}
        self.lines = {op.name: list(self.carry_out(op)) for op in module.body.ops}
        self.ending = list(self.results())
        self.freed: dict[str, list[str]] = defaultdict(list)
        """The lines that free what is dead after each op."""
        change = [0] * (len(self.numbers) + 2)
        for buffer, times in self.uses().items():
            change[min(times)] += self.buffers[buffer].nbytes
            change[max(times) + 1] -= self.buffers[buffer].nbytes
            if max(times) < len(self.numbers):
                self.freed[module.body.ops[max(times)].name].append(f"del b{buffer}")
        self.peak_bytes = max(accumulate(change)) * len(module.topology.chips)

    def results(self) -> Iterator[str]:
        module, outputs = self.module, []
        if module.stateful:
            kept = (f'("{kind}", {index}, {self.value(x)})' for kind, index, x in module.body.keeps)
            yield f"kept = keeping(np, state, [{', '.join(kept)}])"
        for spec, output in zip(module.specs, module.body.outputs, strict=True):
            shape = len(module.topology.chips), *spec.result_shape(module.topology)
            outputs.append(call(f"{self.value(output, 'take')}.reshape", *shape))
        yield f"y = [{', '.join(outputs)}]" if module.listed else f"y = {outputs[0]}"

    def uses(self) -> dict[int, list[int]]:
        """For each buffer, the numbers of the ops that use it."""
        uses = defaultdict(list)
        for op in self.module.body.ops:
            when = self.numbers[op.args[0] if self.is_early(op) else op.name]
            for name in (name for name in (op.name, *op.args) if name not in self.folds):
                uses[self.places[name].buffer].append(when)
        for name in self.module.body.results:
            uses[self.places[name].buffer].append(len(self.numbers))
        return uses

    def is_early(self, op: ops.Op) -> bool:
        return isinstance(op, ops.Error) or (bool(op.args) and op.args[0] in self.folds)

    def carry_out(self, op: ops.Op) -> Iterator[str]:
        module = self.module
        if op.name in self.placement.views or self.is_early(op):
            if isinstance(op, ops.Pad):
                size, buffer = module.types[op.args[0]].size, self.places[op.name].buffer
                yield call(f"b{buffer}.fill", size, op.length - size, self.filling)
        elif isinstance(op, ops.Input):
            x = f"inputs[{op.index}]" if module.listed else "inputs"
            yield from self.store(op.name, x, borrowed=True)
        elif isinstance(op, ops.State):
            x = call("stored", "state", literal(op.kind), op.index)
            yield from self.store(op.name, x, borrowed=True)
        elif isinstance(op, ops.Collective) and op.program and op.name not in self.folds:
            yield from self.play(op)
        else:
            operands = map(self.value, op.args)
            yield from self.store(self.folds.get(op.name, op).name, self.result(op, *operands))
            for error in module.body.errors(op.name):
                yield from self.store(error.name, self.lost(op))

    def result(self, op: ops.Op, x: str, *others: str) -> str:
        fold = self.folds.get(op.name)
        match op:
            case ops.Cast():
                largest = op.saturate and dtypes.LARGEST_FLOAT16
                return call("convert", x, self.dtype(op.name), largest=largest)
            case ops.Scale():
                return self.divided(x, op.axes, op.over / op.times)
            case ops.Pad():
                return call("pad", x, op.length, op.rows, self.filling)
            case ops.Slice():
                return call("cut", x, op.start, op.stop, op.rows)
            case ops.Concat():
                return call("join", f"[{', '.join([x, *others])}]", op.rows)
            case ops.Transpose():
                return call("transpose", x, literal(op.shape), literal(op.order))
            case ops.Fold():
                return call("fold", x, op.rows, _combiner(op))
            case ops.Add():
                return call("np.add", x, *others)
            case ops.Embed():
                return call("embed", x, self.groups(op.axes))
            case ops.Compress():
                return call("compress", x, self.coder(op, op.codec, op.length))
            case ops.Decompress():
                coder = self.coder(op, op.codec, op.length)
                folding = (fold.rows, _combiner(fold)) if fold else ()
                return call("decompress", x, coder, self.dtype(op.name), *folding)
            case ops.Apply():
                settings = arithmetic.settings(op).values()
                return call(op.function, "np", x, *others, *map(literal, settings))
            case ops.Expand():
                return call("expand", "np", *others, op.rank)
            case ops.AllGather() if fold:
                return call("direct_all_reduce", x, self.groups(op.axes), _combiner(fold))
            case ops.AllReduce() | ops.ReduceScatter():
                return call(f"direct_{op.opcode}", x, self.groups(op.axes), _combiner(op))
            case ops.AllGather() | ops.AllToAll():
                return call(f"direct_{op.opcode}", x, self.groups(op.axes))
            case ops.Broadcast():
                return call("direct_broadcast", x, self.groups(op.axes), op.root)
            case ops.Input() | ops.State() | ops.Error():
                raise AssertionError(f"{op.opcode} is not worked out from operands")
        assert_never(op)

    def lost(self, op: ops.Op) -> str:
        """The error of an op. That of a collective is zero until its hops add to it."""
        x, result = self.value(op.args[0]), self.value(op.name)
        if isinstance(op, ops.Compress):
            coder = self.coder(op, op.codec, op.length)
            return call("np.subtract", x, call("decompress", result, coder, '"float32"'))
        if isinstance(op, ops.Expand):
            return call("np.subtract", x, self.divided(result, op.axes, 1))
        return self.array("np.zeros", op.args[0], self.module.types[op.args[0]].size)

    def play(self, op: ops.Collective) -> Iterator[str]:
        """Put the operand where the program expects it, and junk in the rest of its slots."""
        program, width, (x,) = self.module.program(op), self.module.width(op), op.args
        assert program
        data, unit = self.placement.data[op.name], program.unit(width)
        buffer, start = f"b{data.buffer}", self.start(data)
        yield from self.allocate(op.name)
        if isinstance(op, ops.AllGather):
            members, position = self.module.topology.group_size(op.axes), self.position(op.axes)
            yield call(f"{buffer}.embed", start, self.value(x), position, members)
        elif data != self.places[x]:
            yield call(f"{buffer}.write", start, self.value(x))
        if scratch := program.extent * program.lanes * unit - width:
            end = self.start(replace(data, offset=data.offset + width))
            yield call(f"{buffer}.fill", end, scratch, "junk")

        errors = [error.name for error in self.module.body.errors(op.name)]
        if errors:
            yield from self.store(errors[0], self.lost(op))
        if program.mesh:
            # A failed chip takes no part, so any row will do for it.
            rows = f'[CHIPS.searchsorted(range({program.members}), "right") - 1]'
            players = self.top.table("mesh", rows)
        else:
            players = self.groups(op.axes)
        codec = ops.hop_codec(op)
        yield call(
            f"{buffer}.play",
            *(start, width, players, self.refer(program)),
            combine=isinstance(op, ops.Reducing) and _combiner(op),
            coder=codec and self.coder(op, codec, unit),
            lost=errors and f"b{self.places[errors[0]].buffer}.array",
        )
        for error in errors[1:]:
            yield from self.store(error, self.value(errors[0]))

    def value(self, name: str, method: str = "read") -> str:
        at, size = self.places[name], self.module.types[name].size
        part = () if size == self.buffers[at.buffer].size else (self.start(at), size)
        return call(f"b{at.buffer}.{method}", *part)

    def store(self, name: str, value: str, *, borrowed: bool = False) -> Iterator[str]:
        at = self.places[name]
        if self.module.types[name].size == self.buffers[at.buffer].size:
            self.allocated.add(at.buffer)
            yield f"b{at.buffer} = {call('Buffer', value, borrowed=borrowed)}"
        else:
            yield from self.allocate(name)
            yield call(f"b{at.buffer}.write", self.start(at), value)

    def allocate(self, name: str) -> Iterator[str]:
        if (buffer := self.places[name].buffer) not in self.allocated:
            self.allocated.add(buffer)
            yield f"b{buffer} = Buffer({self.array('np.empty', name, self.buffers[buffer].size)})"

    def start(self, at: Place) -> str:
        terms = [str(at.offset)] if at.offset or not at.shards else []
        return " + ".join(terms + [f"{s.length} * {self.position(s.axes)}" for s in at.shards])

    def position(self, axes: Axes) -> str:
        wish = identifier("_".join(["position", *axes]))
        return self.top.table(wish, call("positions", self.groups(axes)))

    def groups(self, axes: Axes) -> str:
        groups = call("groups_along", list(map(self.module.topology.axis, axes)), "DIMS", "CHIPS")
        return self.top.table(identifier("_".join(["along", *axes])), groups)

    def array(self, function: str, like: str, size: int) -> str:
        return call(function, f"(len(CHIPS), {size})", self.dtype(like))

    def dtype(self, name: str) -> str:
        return self.refer(dtypes.to_numpy(self.module.types[name].dtype))

    def divided(self, x: str, axes: Axes, factor: float) -> str:
        """By the size of each chip's group, times a factor."""
        sizes = self.module.topology.group_sizes(axes)
        if sizes.min() == sizes.max():
            return call("divide", x, sizes[0] * factor)
        return call("divide", x, f"group_sizes({self.groups(axes)}) * {factor}")

    def coder(self, op: ops.Op, codec: Codec, length: int) -> str:
        stream = '"shared"' if codec.shared_noise else self.numbers[op.name]
        key = ("state" if self.module.stateful else None, stream) if codec.stochastic else ()
        return call("Coder", self.refer(codec), length, payload_bytes(codec, length), *key)

    @property
    def filling(self) -> str:
        """Under compression padding shares blocks with data, so it must be zero."""
        return "np.zeros" if self.module.compression else "junk"


def _combiner(op: ops.Fold | ops.Reducing) -> str:
    return f"np.{reference.COMBINERS[op.op].__name__}"
