"""The names of an emitted module: at its top level, and within the function for one body."""

from __future__ import annotations

import math

from schedc.backends.ppermute.table_text import number_list, plan_text
from schedc.backends.pysource import function_text
from schedc.backends.pysource.artifact import Callee
from schedc.backends.pysource.codec_source import KernelSource
from schedc.backends.pysource.function_text import definitions_in, literal
from schedc.backends.pysource.lines import call, identifier
from schedc.codecs import FP8, QSGD, Int4, Int8, Sign, TernGrad
from schedc.codecs.arithmetic import noise
from schedc.ir import ops
from schedc.ir.analysis.placement import folds_of_payloads
from schedc.ir.codec import Codec
from schedc.ir.device.permutes.channels import MoveTable
from schedc.ir.inference import payload_bytes
from schedc.ir.module import Module
from schedc.support import limits
from schedc.topology.links import Shifts
from schedc.topology.topology import Axes

RUNTIME = (
    *(f"ppermute/runtime/{name}.py" for name in ("interface", "groups", "arithmetic", "exchange")),
    "pysource/emitted_state.py",
)
"""The files that a module's helpers are copied from. None is imported, to leave jax unloaded."""


def needed_by(code: str) -> list[str]:
    return function_text.needed_by(code, *RUNTIME)


names_in = function_text.names_in
_BLOCK_BY_BLOCK = Int8, Int4, FP8, QSGD, TernGrad, Sign
"""Not their subclasses, which may look at a whole row."""
_LONG_ROW, _ROW_COUNTS = 2**16, (32, *range(16, 65), *range(15, 7, -1))
_RESERVED = (
    *("jax", "jnp", "lax", "np", "per_device", "build", "init_state", "check_arguments"),
    *("NAME", "TOPOLOGY", "AXES", "FAILED_CHIPS", "CHIPS", "MESH_SHAPE", "MESH_AXES"),
    *("INPUTS", "MEMORY", "COMPILER_OPTIONS"),
)
_COMBINERS = {"sum": "jnp.add", "max": "jnp.maximum", "min": "jnp.minimum", "prod": "jnp.multiply"}


class TopLevel:
    """The kernels and tables that the bodies of a module share."""

    def __init__(self, taken: tuple[str, ...] = ()) -> None:
        self.kernels = KernelSource([*_RESERVED, *taken, *definitions_in(*RUNTIME)])
        self.tables: dict[str, str] = {}

    def table(self, wish: str, text: str) -> str:
        """The name of a constant with this value."""
        if text not in self.tables:
            self.tables[text] = self.kernels.fresh(wish.upper())
        return self.tables[text]


class Scope:
    """Names the values of one body, and collects the lines that must come before its ops."""

    def __init__(self, module: Module, top: TopLevel, callee: Callee | None = None) -> None:
        self.module, self.top = module, top
        own = Callee({}, {op.name: number for number, op in enumerate(module.body.ops)})
        self.called, self.numbers = callee or own
        self.declarations: dict[str, str] = {}
        self.folds = folds_of_payloads(module)

    def value(self, name: str) -> str:
        return f"v{self.numbers[name]}"

    def residual(self, index: int) -> str:
        return f"state.residual[{index}]" if self.module.listed else "state.residual"

    def declare(self, wish: str, text: str) -> str:
        """The name of a local variable with this value."""
        if text not in self.declarations:
            taken = wish in self.declarations.values()
            self.declarations[text] = f"{wish}_{len(self.declarations)}_" if taken else wish
        return self.declarations[text]

    def group(self, axes: Axes) -> str:
        text = call("Group", "chip", *map(literal, axes))
        return self.declare(f"along_{identifier('_'.join(axes)) or 'none'}", text)

    def ring(self, axes: Axes, shifts: Shifts) -> str:
        order = shifts.order and self.top.table("ring_order", number_list(shifts.order))
        dims = shifts.dims if len(shifts.dims) > 1 else ()
        text = call("Ring", self.group(axes), dims=dims, twist=shifts.twist, order=order)
        return self.declare(f"ring_{identifier('_'.join(axes))}", text)

    def group_size(self, axes: Axes) -> str:
        sizes = self.module.topology.group_sizes(axes)
        if sizes.min() == sizes.max():
            return str(sizes[0])
        return f"chip.own({self.group(axes)}.per_chip(len))"

    def coder(self, op: ops.Op, codec: Codec, length: int, dtype: str) -> str:
        random = ""
        if codec.stochastic and not isinstance(op, ops.Decompress):
            key = "state.seed, state.step" if self.module.stateful else "0, 0"
            stream = self.top.kernels.function(noise), key, self.numbers[op.name]
            random = "lambda *at: {}(jnp, {}, chip.row, {}, *at)".format(*stream)
            if codec.shared_noise:
                random = f"lambda _, at: {stream[0]}(jnp, {key}, at % {length})"
        length //= _rows(codec, length)
        sizes = length, payload_bytes(codec, length)
        text = call("Coder", self.top.kernels.codec(codec), *sizes, literal(dtype), random=random)
        return self.declare(f"coder{self.numbers[op.name]}", text)

    def plan_name(self, table: MoveTable) -> str:
        return self.top.table(f"{identifier(table.name)}_plan", plan_text(table))

    def combiner(self, op: ops.Op) -> str:
        function = _COMBINERS[op.op if isinstance(op, ops.Fold | ops.Reducing) else "sum"]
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


def _rows(codec: Codec, length: int) -> int:
    """Into how many rows a chunk is cut for its codec. The blocks and the bytes are the same.

    A TPU's registers have eight rows, so on one long row a codec takes three times the cycles.
    """
    if type(codec) not in _BLOCK_BY_BLOCK or length < _LONG_ROW:
        return 1
    whole = math.lcm(codec.alignment, 8)  # Blocks, and bytes of codes.
    return next((rows for rows in _ROW_COUNTS if length % (rows * whole) == 0), 1)
