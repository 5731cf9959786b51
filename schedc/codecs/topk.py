"""Top-k sparsification, with the options of Deep Gradient Compression."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Self

from schedc.codecs.blocks import check_recompress, pack, unpack
from schedc.ir.codec import Codec, register
from schedc.support import limits
from schedc.support.errors import SchedcError, real_number, whole_number

DEFAULT_FRACTION = 0.01
WARMUP_FRACTIONS = (1 / 4, 1 / 16, 1 / 64, 1 / 256)


def largest(xp: Any, x: Any, count: int) -> Any:
    """Where each row has its `count` largest magnitudes, ascending.

    NaN and inf come first, so that they show in the result. Among equals the earliest wins.
    """
    rank = xp.where(xp.isnan(x), -xp.inf, -xp.abs(x))
    places = xp.argpartition(rank, count - 1, axis=1)[:, :count]
    if hasattr(x, "at"):
        return xp.sort(places, axis=1)
    # Only JAX's partition is stable.
    last = xp.take_along_axis(rank, places[:, -1:], axis=1)
    above, tied = rank < last, rank == last
    room = count - above.sum(axis=1, keepdims=True)
    return xp.nonzero(above | (tied & (tied.cumsum(axis=1) <= room)))[1].reshape(-1, count)


def scattered(xp: Any, values: Any, places: Any, length: int) -> Any:
    """Rows of zeros, with `values` at `places`."""
    dense = xp.zeros((values.shape[0], length), values.dtype)
    # Bytes that another codec wrote must decode to something, and alike in both libraries.
    where = xp.arange(values.shape[0])[:, None], xp.minimum(places, length - 1).astype("int32")
    if hasattr(dense, "at"):
        return dense.at[where].set(values)
    dense[where] = values
    return dense


@register
@dataclass(frozen=True)
class TopK(Codec):
    """The `k` largest magnitudes of each tensor, or a `fraction` of them (by default 0.01).

    Each takes 8 bytes: its value and its place. `momentum` turns on momentum correction with that
    decay. Over the first `warmup` steps the fraction falls through 25, 6.25, 1.56 and 0.39%.
    """

    k: int | None = None
    fraction: float | None = None
    momentum: float = 0.0
    warmup: int = 0

    name = "topk"
    error_feedback = True
    per_tensor = True
    scale_free = True

    def __post_init__(self) -> None:
        check_recompress(self)
        checked: dict[str, float] = {
            "momentum": real_number("momentum", self.momentum, zero=True),
            "warmup": whole_number("warmup", self.warmup),
        }
        if self.k is None:
            given = DEFAULT_FRACTION if self.fraction is None else self.fraction
            checked["fraction"] = real_number("fraction", given)
            if given > 1:
                raise SchedcError(f"fraction must be at most 1, not {given!r}; 1% is 0.01")
        else:
            checked["k"] = whole_number("k", self.k, 1)
            if self.fraction is not None:
                raise SchedcError(f"topk has k={self.k} and fraction={self.fraction}; give one")
            if self.warmup:
                raise SchedcError("a warm-up lowers the fraction; give fraction in place of k")
        if self.momentum >= 1:
            raise SchedcError(f"momentum must be below 1, not {self.momentum!r}; 0.9 is usual")
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    def kept(self, length: int) -> int:
        """How many of `length` elements are sent."""
        return min(length, self.k or max(1, round((self.fraction or 0) * length)))

    def encode(self, xp: Any, x: Any, noise: Any) -> Any:
        places = largest(xp, x, self.kept(x.shape[1]))
        values = xp.take_along_axis(x, places, axis=1)
        return pack(xp, xp.concatenate([values.view("uint32"), places.astype("uint32")], 1), 32)

    def decode(self, xp: Any, payload: Any, length: int) -> Any:
        count = self.kept(length)
        words = unpack(xp, payload, 2 * count, 32)
        return scattered(xp, words[:, :count].view("float32"), words[:, count:], length)

    def payload_bytes(self, length: int) -> int:
        limits.enforce("elements for topk", length, 2**31 - 1, "split the tensor")
        return 8 * self.kept(length)

    @property
    def momentum_decay(self) -> float:
        return self.momentum

    def for_chunk(self, length: int, total: int) -> Self:
        if self.k is None:
            return self
        return replace(self, k=max(1, round(min(self.k, total) * length / total)))

    def warmup_stages(self) -> tuple[tuple[int, Self | None], ...]:
        denser = [f for f in WARMUP_FRACTIONS if f > (self.fraction or 1)][: self.warmup]
        return tuple(
            (self.warmup * stage // len(denser), replace(self, fraction=fraction, warmup=0))
            for stage, fraction in enumerate(denser, 1)
        )
