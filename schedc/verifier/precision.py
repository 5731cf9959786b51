"""The part of a result that counting contributions cannot see: its ops and its types."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from schedc.ir import dtypes

History = tuple[tuple[str, str], ...]
"""What befell one contribution, in order: pairs of an action and the type that it gave.
The first is "source" or "zero"; the others are "cast", "scale" or a combining op."""


class Arithmetic(NamedTuple):
    """How a result may be computed: with `op`, in `partial` or wider, and rounded to `result`."""

    op: str
    partial: str
    result: str


def joined(earlier: History, later: History) -> History:
    repeats = bool(earlier and later) and earlier[-1] == later[0]
    return earlier + later[repeats:]


@lru_cache(maxsize=1024)
def objection(allowed: Arithmetic, history: History) -> str | None:
    """What is wrong with a contribution's history, if anything."""
    (origin, needed), *events = history
    if origin == "zero" and allowed.op != "sum":
        return f"it takes zeros into a {allowed.op}"
    previous, rounded = needed, False
    for action, dtype in events:
        if action == "cast":
            if needed in _WHOLE and allowed.partial not in _WHOLE and dtype not in _WHOLE:
                needed = allowed.partial  # The spec asks for integers to be summed as floats.
            truncates = previous not in _WHOLE and dtype in _WHOLE
            if truncates or not (_holds(dtype, needed) or _holds(dtype, allowed.result)):
                return f"it passes through {dtype}, which cannot hold {previous}"
            rounded = rounded or not _holds(dtype, needed)
        elif action == "scale":
            if allowed.op != "sum":
                return f"it scales a {allowed.op}"
            needed = allowed.partial if _holds(dtype, allowed.partial) else dtype
        elif action != allowed.op:
            return f"it is combined by {action}, not by {allowed.op}"
        elif rounded or not _holds(dtype, allowed.partial):
            return f"partial results are rounded to less than {allowed.partial}"
        else:
            needed = allowed.partial
        previous = dtype
    return None


_WHOLE = (*dtypes.INTEGERS, "bool")


def _holds(wide: str, narrow: str) -> bool:
    """Whether `wide` has every value of `narrow`, and the same kind of arithmetic."""
    if wide in _WHOLE and narrow in _WHOLE:
        return bool(np.can_cast(narrow, wide))
    alike = any(wide in kind and narrow in kind for kind in (dtypes.FLOATS, dtypes.COMPLEX))
    return wide == narrow or (alike and dtypes.itemsize(wide) > dtypes.itemsize(narrow))
