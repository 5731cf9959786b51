"""int8 in the layout that a TPU's vector unit encodes fastest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from schedc.codecs.blocks import check_recompress, pack, peak, pieces, step_size, unpack
from schedc.ir.codec import register
from schedc.ir.device.wire import TileCodec
from schedc.support.errors import SchedcError, whole_number


@register
@dataclass(frozen=True)
class Int8Lanes(TileCodec):
    """The nearest of -127 to 127, times a scale for each `block` values of one lane.

    The data is seen as tiles of `block` rows of 128 lanes, so that finding a block's largest value
    crosses no lanes. A tile's payload is its codes, four rows to a word, and then a row of scales.
    A block that holds NaN or inf decodes to NaN throughout.
    """

    block: int = 256

    name = "int8_lanes"
    scale_free = True
    tile_dtype = "int32"

    def __post_init__(self) -> None:
        check_recompress(self)
        object.__setattr__(self, "block", whole_number("block", self.block, 1))
        if self.block % 32 or self.block > 256:
            raise SchedcError(f"block must be a multiple of 32 up to 256, not {self.block}")

    @property
    def alignment(self) -> int:
        return self.block * 128

    def encode(self, xp: Any, x: Any, noise: Any) -> Any:
        rows, tile = x.shape[0], self.block * 128
        tiles = pieces(xp, x, tile, -(-x.shape[1] // tile)).reshape(-1, self.block, 128)
        blocks = xp.swapaxes(tiles, 1, 2)
        scales = step_size(xp, peak(xp, blocks), 127)
        scales = xp.where(xp.isfinite(scales), scales, xp.float32(xp.nan))
        levels = xp.rint(xp.where(xp.isnan(scales), 0, blocks * (1 / scales)))
        words = xp.swapaxes((levels.astype("int32") & 255).reshape(len(tiles), 128, -1, 4), 1, 2)
        codes = words.reshape(len(tiles), -1).astype("uint8")
        scales = pack(xp, scales[:, :, 0].view("uint32"), 32)
        return xp.concatenate([codes, scales], axis=1).reshape(rows, -1)

    def decode(self, xp: Any, payload: Any, length: int) -> Any:
        tile = self.block * 128
        tiles = payload.reshape(-1, tile + 512)
        words = tiles[:, :tile].view("int8").reshape(len(tiles), -1, 128, 4)
        levels = xp.swapaxes(words, 2, 3).reshape(len(tiles), -1, 128).astype("float32")
        scales = unpack(xp, tiles[:, tile:], 128, 32).view("float32")[:, None, :]
        # The choice keeps XLA from fusing this product with a later sum.
        decoded = xp.where(xp.isfinite(scales), levels * scales, xp.nan)
        return decoded.reshape(payload.shape[0], -1)[:, :length]

    def payload_bytes(self, length: int) -> int:
        return -(-length // (self.block * 128)) * (self.block + 4) * 128

    def encode_tile(self, jnp: Any, bitcast: Any, tile: Any) -> tuple[Any, Any]:
        # Magnitudes order as their bits do, with NaN above inf. Not every float maximum keeps NaN.
        magnitudes = bitcast(tile, jnp.int32) & 0x7FFFFFFF
        peak = bitcast(magnitudes.max(axis=0, keepdims=True), jnp.float32)
        # A hair under 1 / 127 at the top of the range, or 127 steps could round up to inf.
        scale = peak * jnp.where(peak > 3e38, jnp.float32(0.9999998 / 127), jnp.float32(1 / 127))
        scale = jnp.where(peak < jnp.inf, jnp.maximum(scale, 2.0**-126), jnp.nan)
        levels = jnp.round(tile * (1 / scale)).astype(jnp.int32).astype(jnp.int8)
        return bitcast(levels, jnp.int32), bitcast(scale, jnp.int32)

    def decode_tile(self, jnp: Any, bitcast: Any, *parts: Any) -> Any:
        levels, scale = parts
        return bitcast(levels, jnp.int8).astype(jnp.float32) * bitcast(scale, jnp.float32)

    def tile_parts(self, rows: int) -> tuple[int, int]:
        return rows // 4, 1

    def tile_operations(self, repack: int, divide: int) -> tuple[float, float]:
        # Magnitude, comparison, choice, product and rounding; and a block's scale and inverse.
        return 5 + repack + (13 + divide) * 8 / self.block, 1.5 + repack
