"""Sizes past which input is refused at once, before it can exhaust time or memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from schedc.support.errors import SchedcError

CHIPS = 65_536
"""Chips in a topology."""
AXES = 16
"""Axes of a topology."""
SENDS = 4_000_000
"""Sends in one table or in `rounds()`, and chunks that an MSCCL file holds or moves."""
ROUNDS = 4_000_000
"""Rounds of a schedule."""
ELEMENTS = 2**44
"""Elements of one chip's input."""
VALUE_ELEMENTS = 2**58
"""Elements of a value once it is padded or gathered. Its bytes still fit in an int64."""
FILE_BYTES = 512 * 2**20
"""Bytes of a file that is read."""
CODEC_TEXT = 2**20
"""Characters of a codec with its arguments, as it is typed or stored."""
INTERPRETER_BYTES = 16 * 2**30
"""Bytes that `run` allocates."""


def enforce(what: str, count: int, limit: int, way_out: str = "") -> None:
    """Raise if `count` of `what` is past `limit`."""
    if count > limit:
        shown = f"{count:,}" if count < 10**30 else "more than 10^30"
        advice = f"; {way_out}" if way_out else ""
        raise SchedcError(f"{shown} {what} are past the limit of {limit:,}{advice}")


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes millions of objects that stay alive, which Python would scan in vain."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()
