"""Narrow floats. They round with integer arithmetic, which XLA cannot fold away."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from schedc.codecs.blocks import BlockQuantiser, check_recompress, pack, peak, step_size, unpack
from schedc.ir.codec import register
from schedc.ir.device.wire import TileCodec


def shortened(bits: Any, dropped: int) -> Any:
    """The bits of a float without the last `dropped`, rounded to nearest with ties to even."""
    return (bits + (2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped


@register
@dataclass(frozen=True)
class BF16(TileCodec):
    """bfloat16: the upper half of each float32, rounded to nearest."""

    name = "bf16"
    scale_free = True
    tile_dtype = "bfloat16"

    def __post_init__(self) -> None:
        check_recompress(self)

    def encode(self, xp: Any, x: Any, noise: Any) -> Any:
        # Rounding the bits of a NaN could carry into its sign and leave a number.
        codes = xp.where(xp.isnan(x), xp.uint32(0x7FC0), shortened(x.view("uint32"), 16))
        return pack(xp, codes, 16)

    def decode(self, xp: Any, payload: Any, length: int) -> Any:
        return (unpack(xp, payload, length, 16) << 16).view("float32")

    def payload_bytes(self, length: int) -> int:
        return 2 * length

    def encode_tile(self, jnp: Any, bitcast: Any, tile: Any) -> tuple[Any]:
        return (tile.astype(jnp.bfloat16),)

    def decode_tile(self, jnp: Any, bitcast: Any, *parts: Any) -> Any:
        return parts[0].astype(jnp.float32)


@register
@dataclass(frozen=True)
class FP8(BlockQuantiser):
    """float8 e4m3, with each block of `block` elements scaled to the largest value, 448."""

    recompress: bool = field(default=True, kw_only=True)

    name = "fp8"

    def bits(self) -> int:
        return 8

    def quantise(self, xp: Any, blocks: Any, noise: Any, length: int) -> tuple[Any, Any]:
        scales = step_size(xp, peak(xp, blocks), 448)
        size = xp.minimum(xp.abs(blocks) * (1 / scales), 448)
        # The exponent's bias falls from 127 to 7. Below 2^-6 values are multiples of 2^-9.
        normal = shortened(size.view("int32"), 20) - (120 << 3)
        codes = xp.where(size < 2.0**-6, xp.rint(size * 512).astype("int32"), normal)
        return xp.where(blocks < 0, codes | 128, codes), scales

    def values(self, xp: Any, codes: Any) -> Any:
        code = (codes & 127).astype("int32")
        normal = ((code + (120 << 3)) << 20).view("float32")
        size = xp.where(code < 8, code.astype("float32") / 512, normal)
        return xp.where(codes < 128, size, -size)
