"""A TensorCore of each generation: its memories, and the cycles that a kernel's parts take."""

from __future__ import annotations

from dataclasses import dataclass, replace

from schedc.ir.analysis.flow import Function
from schedc.ir.codec import Codec
from schedc.ir.device.kernel import INPUT, Call, Expression, Formula, Kernel
from schedc.ir.device.wire import TileCodec
from schedc.topology.topology import Topology

MiB = 2**20
SMEM_BYTES = MiB
SEMAPHORES = 400
"""The compiler takes this many, and refuses 450."""
COPY_SECONDS = 0.5e-6
"""An assumption: from the end of a local DMA until its semaphore fires."""


@dataclass(frozen=True)
class Core:
    """Clocks are assumed. Counts are fitted to the TPU compiler's bundles, which omit stalls.

    A vector is one register, of 8 x 128 x 32 bits. A cycle loads `loads` and stores `stores`.
    """

    clock: float
    vmem_bytes: int
    alus: float = 3.4
    """The ALU operations in a cycle, as far as the compiler fills the four slots."""
    loads: int = 3
    stores: int = 1
    divide: int = 10
    """The ALU operations for a vector of quotients."""
    repack: int = 1
    """The same to pack a vector into 8 bits, or to unpack one."""
    native_bf16: bool = False
    mxu_flops: int = 2**17
    """The bfloat16 flops in a cycle, of matrix units that are `mxu_size` square."""
    mxu_size: int = 128
    send: float = 49
    """The cycles to start a message. Those below go with it."""
    copy: float = 39
    ragged: float = 12
    """More for a copy that may reach past the end of its shard."""
    wait: float = 19
    signal: float = 30
    call: float = 6
    """To start a formula, and then to find each of its cells."""
    address: float = 3
    skip: float = 8
    """To see whether a step has some kind of instruction, and then to enter its loop."""
    enter: float = 9

    @property
    def unrolled(self) -> Core:
        """In a kernel of one tick no ring turns, and no instruction asks which stripes exist. These
        counts are not the compiler's: they are those above, less the share of that work."""
        return replace(self, send=33, copy=30, wait=13, address=1)


_V5 = Core(1.5e9, 128 * MiB)
_V6 = Core(
    1.75e9, 128 * MiB, alus=3.7, stores=2, divide=2, native_bf16=True, mxu_flops=2**19, mxu_size=256
)
CORES = {
    "v4": Core(1.05e9, 16 * MiB, alus=1.5, loads=1, repack=8, skip=4, enter=6),
    "v5e": _V5,
    "v5p": replace(_V5, clock=1.75e9, vmem_bytes=64 * MiB),
    "v6e": _V6,
    "tpu7x": replace(_V6, clock=2.2e9, vmem_bytes=64 * MiB),
}


def core_of(topology: Topology) -> Core:
    """A topology that is no TPU slice is taken to be made of v5p chips."""
    return CORES[topology.generation or "v5p"]


def formula_cycles(core: Core, kernel: Kernel, formula: Formula) -> float:
    """For one cell."""
    reads, writes, results = formula
    rows = [sum(kernel.buffers[name].rows for name in names) for names in ([INPUT], reads, writes)]
    vector = vector_cycles(core, kernel.codec, results, *rows)
    return vector + core.call + core.address * (len(reads) + len(writes))


def vector_cycles(
    core: Core,
    codec: Codec | None,
    results: tuple[Expression, ...],
    rows: int,
    loaded: int,
    stored: int,
) -> float:
    """For a cell of `rows` rows. The compiler loads and stores 8 at a time, of bfloat16 too."""
    operations = sum(_operations(core, codec, function) for function in _calls(results))
    return max(operations * rows / core.alus, loaded / core.loads, stored / core.stores) / 8


def _calls(expressions: tuple[Expression, ...]) -> list[Function]:
    calls = [e for e in dict.fromkeys(expressions) if isinstance(e, Call)]
    return [function for call in calls for function in (call.function, *_calls(call.arguments))]


def _operations(core: Core, codec: Codec | None, function: Function) -> float:
    """The ALU operations for 1,024 elements."""
    narrow = function.dtype == "bfloat16"
    match function.name:
        case "encode" | "decode" if isinstance(codec, TileCodec):
            encode, decode = codec.tile_operations(core.repack, core.divide)
            return encode if function.name == "encode" else decode
        case "cast":
            return 1
        case "scale":
            return (1 if function.multiplies else core.divide) + 2 * narrow
    if narrow:
        return 0.5 if core.native_bf16 else 3.5
    return 1
