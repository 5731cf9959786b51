"""How much longer measured ops took than their bytes need, by size and by what else is sent.

A link's bandwidth is the best that it reached. Over TCP a usual message is slower, by a factor that
does not simply fall with its size: handshakes queue behind data, and two directions take turns.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from schedc.support.errors import SchedcError, real_number, sequence, whole_number


class Slowdown(NamedTuple):
    """Factors on the link time of an array of `bytes`: in the only permute of its round, beside
    other permutes, in a permute that also holds the opposite message, and in XLA's collective."""

    bytes: int
    alone: float
    together: float
    swap: float
    collective: float = 1.0


Curve = tuple[Slowdown, ...]
"""Those of one axis, by ascending size. Empty where none were measured."""


def read_curve(rows: Iterable[Sequence[Any]]) -> Curve:
    curve = tuple(_slowdown(sequence("a slowdown", row)) for row in rows)
    if any(first.bytes >= second.bytes for first, second in pairwise(curve)):
        raise SchedcError("slowdowns must be listed by ascending bytes")
    return curve


def read_curves(curves: Sequence[Any], dims: Sequence[int]) -> tuple[Curve, ...]:
    """One for each axis, or none at all if each is empty."""
    if len(curves) != len(dims):
        raise SchedcError(f"slowdowns has {len(curves)} lists for {len(dims)} axes; give one each")
    return tuple(map(read_curve, curves)) if any(curves) else ()


def only_swaps(factor: Any) -> Curve:
    """What a stored `swap_slowdown` means."""
    return () if factor is None else (Slowdown(1, 1.0, 1.0, _factor("swap_slowdown", factor)),)


def _slowdown(row: Sequence[Any]) -> Slowdown:
    if len(row) != len(Slowdown._fields):
        raise SchedcError(f"a slowdown is [{', '.join(Slowdown._fields)}], not {list(row)!r:.60}")
    nbytes = whole_number("the bytes of a slowdown", row[0], 1)
    return Slowdown(nbytes, *(_factor("a slowdown", factor) for factor in row[1:]))


def _factor(what: str, value: Any) -> float:
    if real_number(what, value) < 1:
        raise SchedcError(f"{what} must be at least 1, not {value!r}")
    return float(value)
