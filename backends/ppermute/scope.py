"""The function for one body: the names in it, and an expression for each op without rounds."""

from __future__ import annotations

import math
from typing import Any, assert_never

from schedc.backends.pysource.artifact import Callee
from schedc.backends.pysource.codec_source import KernelSource
from schedc.backends.pysource.function_text import literal
from schedc.backends.pysource.lines import call, identifier
from schedc.codecs import FP8, QSGD, Int4, Int8, Sign, TernGrad, arithmetic, state
from schedc.ir import dtypes, ops
from schedc.ir.analysis.placement import folds_of_payloads
from schedc.ir.codec import Codec
from schedc.ir.inference import payload_bytes
from schedc.ir.module import Module
from schedc.ir.reference import COMBINERS
from schedc.support import limits
from schedc.topology.topology import Axes

_FILES = [f"ppermute/runtime/{n}.py" for n in ("interface", "groups", "arithmetic", "exchange")]
RUNTIME: list[Any] = [*_FILES, arithmetic, state]
"""What a module's helpers are copied from. The files are not imported, to leave jax unloaded."""

_BLOCK_BY_BLOCK = Int8, Int4, FP8, QSGD, TernGrad, Sign
"""Not their subclasses, which may look at a whole row."""
_LONG_ROW, _ROW_COUNTS = 2**16, (32, *range(16, 65), *range(15, 7, -1))


class Scope:
    """Names the values of one body, prints its ops without rounds, and collects the lines that must
    come before them all."""

    def __init__(self, module: Module, top: KernelSource, callee: Callee | None = None) -> None:
        self.module, self.top = module, top
        own = Callee({}, {op.name: number for number, op in enumerate(module.body.ops)})
        self.called, self.numbers = callee or own
        self.declarations: dict[str, str] = {}
        self.allocated: set[str] = set()
        self.folds = folds_of_payloads(module)

    def value(self, name: str) -> str:
        return f"v{self.numbers[name]}"

    def declare(self, wish: str, text: str) -> str:
        """The name of a local variable with this value."""
        if text not in self.declarations:
            taken = wish in self.declarations.values()
            self.declarations[text] = f"{wish}_{len(self.declarations)}_" if taken else wish
        return self.declarations[text]

    def group(self, axes: Axes) -> str:
        text = call("Group", "chip", *map(literal, axes))
        return self.declare(f"along_{identifier('_'.join(axes)) or 'none'}", text)

    def group_size(self, axes: Axes) -> str:
        sizes = self.module.topology.group_sizes(axes)
        if sizes.min() == sizes.max():
            return str(sizes[0])
        return f"chip.own({self.group(axes)}.per_chip(len))"

    def coder(self, op: ops.Op, codec: Codec, length: int, dtype: str) -> str:
        random = ""
        if codec.stochastic and not isinstance(op, ops.Decompress):
            key = "state.seed, state.step" if self.module.stateful else "0, 0"
            place = f"chip.row, {self.numbers[op.name]}, *at"
            random = f"lambda *at: noise(jnp, {key}, {place})"
            if codec.shared_noise:
                random = f"lambda _, at: noise(jnp, {key}, at % {length})"
        length //= _rows(codec, length)
        sizes = length, payload_bytes(codec, length)
        text = call("Coder", self.top.codec(codec), *sizes, literal(dtype), random=random)
        return self.declare(f"coder{self.numbers[op.name]}", text)

    def combiner(self, op: ops.Op) -> str:
        function = "jnp." + COMBINERS[getattr(op, "op", "sum")].__name__
        narrow = self.module.types[op.name].dtype in ("bfloat16", "float16")
        return call("rounded", function) if narrow else function

    def tile(self, *sizes: int) -> tuple[int, ...]:
        """The trailing dimensions for an array whose length and cuts are these `sizes`.

        A TPU stores arrays in tiles of 8 x 128, so these shapes are the same bytes as the flat
        array; and eight whole rows of a matrix are the same bytes as the matrix.
        """
        shape, common = self.module.specs[0].shape, math.gcd(*sizes)
        keeps_rows = len(shape) > 1 and shape[-1] % 128 == 0 and not self.module.compression
        options = [(8, shape[-1])] if keeps_rows and shape[-1] and not self.module.listed else []
        tile = next(t for t in [*options, (8, 128), (128,), ()] if common % math.prod(t) == 0)
        rows = max(sizes) // math.prod(tile)
        limits.enforce("32-bit indices", rows, 2**31 - 1, "split the tensor, or pad it")
        return tile

    def expression(self, op: ops.Op) -> str:
        module = self.module
        dtype, size = module.types[op.name]
        args = [self.value(arg) for arg in op.args]
        x, (given, length) = (args[0], module.types[op.args[0]]) if args else ("", ("", 0))
        match op:
            case ops.Input():
                return f"x[{op.index}].ravel()" if module.listed else "x.ravel()"
            case ops.State():
                return f'stored(state, "{op.kind}", {op.index}).ravel()'
            case _ if size == 0:
                return call("jnp.zeros_like", x, literal(dtype), shape="(0,)")
            case ops.Cast():
                if op.saturate:
                    largest = dtypes.LARGEST_FLOAT16
                    x = f"jnp.where(jnp.isinf({x}), {x}, {x}.clip({-largest}, {largest}))"
                real = given in dtypes.COMPLEX and dtype not in (*dtypes.COMPLEX, "bool")
                cast = call(f"{x}.real.astype" if real else f"{x}.astype", literal(dtype))
                narrows = dtype in ("bfloat16", "float16") and module.body.users[op.name]
                return call("lax.optimization_barrier", cast) if narrows else cast
            case ops.Scale():
                over = f" * {float(op.over)}" if op.over > 1 else ""
                times = f" / {op.times}" if op.times > 1 else ""
                return call("divided", x, self.group_size(op.axes) + over + times)
            case ops.Pad(rows=1):
                return f"jnp.pad({x}, (0, {size - length}))"
            case ops.Pad():
                rows, spare = (op.rows, length // op.rows), (size - length) // op.rows
                return f"jnp.pad({x}.reshape{rows}, ((0, 0), (0, {spare}))).ravel()"
            case ops.Slice(rows=1):
                return f"{x}[{op.start}:{op.stop}]"
            case ops.Slice():
                return f"{x}.reshape({op.rows}, -1)[:, {op.start}:{op.stop}].ravel()"
            case ops.Concat(rows=1):
                return f"jnp.concatenate([{', '.join(args)}])"
            case ops.Concat():
                return call("join_rows", op.rows, *args)
            case ops.Transpose():
                return f"{x}.reshape{(*op.shape, -1)}.transpose{(*op.order, len(op.order))}.ravel()"
            case ops.Fold():
                return self.fold(op)
            case ops.Add():
                return call(self.combiner(op), *args)
            case ops.Embed():
                return call("embed", self.group(op.axes), x, tile=self.tile(size, length))
            case ops.Compress():
                return f"{self.coder(op, op.codec, op.length, given)}.encode({x})"
            case ops.Decompress():
                return f"{self.coder(op, op.codec, op.length, dtype)}.decode({x})"
            case ops.Error():
                return self.error(module.body[op.args[0]])
            case ops.Apply():
                settings = arithmetic.settings(op).values()
                return call(op.function, "jnp", *args, *map(literal, settings))
            case ops.Expand():
                return call("expand", "jnp", *args[1:], op.rank)
        if op.name in self.called:
            return call(self.called[op.name], "chip", x)
        return self.native(op, x)

    def fold(self, op: ops.Fold) -> str:
        rows, read = self.module.body[op.args[0]], ""
        if rows.name in self.folds:
            assert isinstance(rows, ops.Decompress)
            read = self.coder(rows, rows.codec, rows.length, rows.dtype) + ".decode"
        operand = self.value(rows.args[0] if read else rows.name)
        return call("fold", operand, op.rows, self.combiner(op), read=read)

    def error(self, lossy: ops.Op) -> str:
        operand, result = self.value(lossy.args[0]), self.value(lossy.name)
        match lossy:
            case ops.Compress():
                dtype = self.module.types[lossy.args[0]].dtype
                coder = self.coder(lossy, lossy.codec, lossy.length, dtype)
                return f"{operand} - {coder}.decode({result})"
            case ops.Expand():
                return f"{operand} - divided({result}, {self.group_size(lossy.axes)})"
            case ops.ReduceScatter(program=str()):
                return f"lost{self.numbers[lossy.name]}"
        return f"jnp.zeros_like({operand})"

    def native(self, op: ops.Collective, x: str) -> str:
        """A collective without a program: XLA's own, or the nearest that XLA has."""
        sizes = self.module.topology.group_sizes(op.axes)
        if sizes.max() == 1:
            return x
        group, combiner = self.group(op.axes), self.combiner(op)
        is_bool = self.module.types[op.name].dtype == "bool"
        sums = isinstance(op, ops.Reducing) and op.op == "sum" and not is_bool
        scatter, *combine = ("sum_scatter",) if sums else ("reduce_scatter", combiner)
        match op:
            case ops.Broadcast() if sizes.min() < sizes.max():
                return f"from_member({group}, {x})({op.root})"
            case ops.AllReduce() if sizes.min() < sizes.max():
                return call("uneven_all_reduce", group, x, combiner)
            case ops.Broadcast():
                return call("broadcast", group, x, op.root)
            case ops.AllReduce():
                return call("all_reduce", group, x, scatter, *combine)
            case ops.ReduceScatter():
                return call(scatter, group, x, *combine)
            case ops.AllGather() | ops.AllToAll():
                return call(op.opcode, group, x)
        assert_never(op)


def _rows(codec: Codec, length: int) -> int:
    """Into how many rows a chunk is cut for its codec. The blocks and the bytes are the same.

    A TPU's registers have eight rows, so on one long row a codec takes three times the cycles.
    """
    if type(codec) not in _BLOCK_BY_BLOCK or length < _LONG_ROW:
        return 1
    whole = math.lcm(codec.alignment, 8)  # Blocks, and bytes of codes.
    return next((rows for rows in _ROW_COUNTS if length % (rows * whole) == 0), 1)
