"""Rows of unsigned codes as rows of bytes, with no bit wasted.

Codes are stored in planes: the low bytes of a whole row, then the next bytes, and so on. Unlike
interleaved bytes, planes need no short last dimension, which a TPU would pad to 128 lanes, and do
not depend on the machine's byte order. XLA cannot widen bytes or fold their rounding away.
"""

from __future__ import annotations

from typing import Any


def planes(bits: int) -> list[int]:
    """The widths, each of which divides a byte, that add up to `bits`."""
    return [8] * (bits // 8) + [width for width in (4, 2, 1) if bits & width]


def packed_bytes(count: int, bits: int) -> int:
    return sum(-(-count * width // 8) for width in planes(bits))


def pieces(xp: Any, x: Any, length: int, count: int) -> Any:
    """[rows, n] as [rows, count, length], filled up with zeros."""
    if spare := count * length - x.shape[1]:
        x = xp.pad(x, ((0, 0), (0, spare)))
    return x.reshape(x.shape[0], count, length)


def pack(xp: Any, codes: Any, bits: int) -> Any:
    """The low `bits` bits of integers [rows, count], as uint8[rows, bytes]."""
    packed, shift = [], 0
    for width in planes(bits):
        plane = (codes >> shift if shift else codes).astype("uint8")
        if width < 8:
            share = 8 // width
            parts = pieces(xp, plane & (2**width - 1), -(-codes.shape[1] // share), share)
            plane = sum(parts[:, i] << i * width for i in range(share))
        packed.append(plane)
        shift += width
    return xp.concatenate(packed, axis=1)


def unpack(xp: Any, payload: Any, count: int, bits: int) -> Any:
    """The uint32[rows, count] that were packed at the start of `payload`."""
    codes, shift, start = None, 0, 0
    for width in planes(bits):
        stop = start + packed_bytes(count, width)
        plane = payload[:, start:stop]
        if width < 8:
            parts = [(plane >> i) & (2**width - 1) for i in range(0, 8, width)]
            plane = xp.concatenate(parts, axis=1)[:, :count]
        plane = plane.astype("uint32")
        codes = plane if codes is None else codes | plane << shift
        shift, start = shift + width, stop
    return codes
