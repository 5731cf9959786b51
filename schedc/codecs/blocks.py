"""What block quantisers share: a code for each element and a float32 scale for each block."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from schedc.ir.codec import Codec
from schedc.support import limits
from schedc.support.errors import SchedcError, whole_number

# Rows of unsigned codes as rows of bytes, with no bit wasted.
#
# Codes are stored in planes: the low bytes of a whole row, then the next bytes, and so on. Unlike
# interleaved bytes, planes need no short last dimension, which a TPU would pad to 128 lanes, and do
# not depend on the machine's byte order. XLA cannot widen bytes or fold their rounding away.


def planes(bits: int) -> list[int]:
    """Widths that add up to `bits`: whole bytes, then those that divide a byte."""
    return [width for width in (bits // 8 * 8, bits & 4, bits & 2, bits & 1) if width]


def packed_bytes(count: int, bits: int) -> int:
    return sum(-(-count * width // 8) for width in planes(bits))


def pieces(xp: Any, x: Any, length: int, count: int) -> Any:
    """[rows, n] as [rows, count, length], filled up with zeros."""
    if spare := count * length - x.shape[1]:
        x = xp.pad(x, ((0, 0), (0, spare)))
    return x.reshape(x.shape[0], count, length)


def offsets(xp: Any, stop: int, step: int, dtype: Any) -> Any:
    """The bits at which fields start, along the middle of three dimensions."""
    return (xp.arange(stop // step, dtype=dtype) * step).reshape(1, -1, 1)


def pack(xp: Any, codes: Any, bits: int) -> Any:
    """The low `bits` bits of integers [rows, count], as uint8[rows, bytes]."""
    (rows, count), packed, shift = codes.shape, [], 0
    for width in planes(bits):
        plane = codes >> shift if shift else codes
        if width > 8:
            plane = (plane[:, None] >> offsets(xp, width, 8, plane.dtype)).reshape(rows, -1)
        plane = plane.astype("uint8")
        if width < 8:
            fields = pieces(xp, plane & (2**width - 1), packed_bytes(count, width), 8 // width)
            plane = (fields << offsets(xp, 8, width, "uint8")).sum(axis=1, dtype="uint8")
        packed.append(plane)
        shift += width
    return xp.concatenate(packed, axis=1)


def unpack(xp: Any, payload: Any, count: int, bits: int) -> Any:
    """The uint32[rows, count] that were packed at the start of `payload`."""
    rows, codes, shift, start = payload.shape[0], None, 0, 0
    for width in planes(bits):
        stop = start + packed_bytes(count, width)
        plane = payload[:, start:stop]
        if width < 8:
            fields = (plane[:, None] >> offsets(xp, 8, width, "uint8")) & (2**width - 1)
            plane = fields.reshape(rows, -1)[:, :count]
        plane = plane.astype("uint32")
        if width > 8:
            fields = plane.reshape(rows, -1, count) << offsets(xp, width, 8, "uint32")
            plane = fields.sum(axis=1, dtype="uint32")
        codes = plane if codes is None else codes | plane << shift
        shift, start = shift + width, stop
    return codes


def check_recompress(codec: Codec) -> None:
    if not isinstance(codec.recompress, bool):
        raise SchedcError(f"recompress must be true or false, not {codec.recompress!r}")


def peak(xp: Any, blocks: Any) -> Any:
    """The largest magnitude in each block, or NaN if it holds one.

    Magnitudes order as their bits do, with NaN above inf. Not every float maximum keeps a NaN.
    """
    return (blocks.view("int32") & 0x7FFFFFFF).max(axis=-1, keepdims=True).view("float32")


def step_size(xp: Any, span: Any, steps: int) -> Any:
    """`span / steps`, but no less than the smallest normal float, so that it can divide."""
    # A hair under 1 / steps at the top of the range, or `steps` of them could round up to inf.
    step = span * xp.where(span > 3e38, xp.float32(0.9999998 / steps), xp.float32(1 / steps))
    return xp.where(step < 2.0**-126, xp.float32(2.0**-126), step)


@dataclass(frozen=True)
class BlockQuantiser(Codec):
    """The payload is the packed codes, then the scales. A row's last block may be short.

    A block that holds NaN or inf gets a scale that is not finite, and decodes to NaN throughout.
    """

    block: int = 128

    scale_free = True

    def __post_init__(self) -> None:
        check_recompress(self)
        object.__setattr__(self, "block", whole_number("block", self.block, 1))
        limits.enforce("elements in a block", self.block, limits.ELEMENTS)

    def bits(self) -> int:
        """The width of a code."""
        raise NotImplementedError

    def quantise(self, xp: Any, blocks: Any, noise: Any, length: int) -> tuple[Any, Any]:
        """Codes [rows, blocks, block] and scales [rows, blocks, 1] for rows of `length`."""
        raise NotImplementedError

    def values(self, xp: Any, codes: Any) -> Any:
        """What uint32 codes stand for, in units of their block's scale."""
        raise NotImplementedError

    def blocks(self, xp: Any, x: Any) -> Any:
        length = x.shape[1]
        return pieces(xp, x, min(self.block, length), -(-length // self.block))

    def encode(self, xp: Any, x: Any, noise: Any) -> Any:
        rows, length = x.shape
        noise = None if noise is None else self.blocks(xp, noise)
        codes, scales = self.quantise(xp, self.blocks(xp, x), noise, length)
        packed = pack(xp, codes.reshape(rows, -1)[:, :length], self.bits())
        return xp.concatenate([packed, pack(xp, scales[:, :, 0].view("uint32"), 32)], axis=1)

    def decode(self, xp: Any, payload: Any, length: int) -> Any:
        count = -(-length // self.block)
        codes = self.blocks(xp, unpack(xp, payload, length, self.bits()))
        scales = unpack(xp, payload[:, -4 * count :], count, 32).view("float32")[:, :, None]
        # The choice also keeps XLA from fusing this product with a later sum, which rounds
        # differently from numpy and would now and then tip the next hop to another level.
        decoded = xp.where(xp.isfinite(scales), self.values(xp, codes) * scales, xp.nan)
        return decoded.reshape(payload.shape[0], -1)[:, :length]

    def payload_bytes(self, length: int) -> int:
        return packed_bytes(length, self.bits()) + 4 * -(-length // self.block)
