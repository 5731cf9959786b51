"""A run in the interpreter, as lines to read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from schedc.backends.interpreter import Frame
from schedc.ir.analysis import explicit
from schedc.ir.analysis.explicit import Send
from schedc.ir.module import Module
from schedc.reports.wording import counted, printable, table

MOST_VALUES, MOST_SENDS = 12, 3


def holdings(module: Module, array: np.ndarray, chips: Sequence[int]) -> list[str]:
    """A line for each of these chips, from an array with a row for every live one."""
    rows = [(f"chip {chip}", _values(_row(module, array, chip))) for chip in chips]
    return table(rows, "<<") + _others(module, chips)


def lines(module: Module, frames: Iterable[Frame], chips: Sequence[int]) -> Iterator[str]:
    """What these chips send in each round, and what they hold after it."""
    spec, topology = module.specs[0], module.topology
    width = explicit.width(spec, topology)
    own = explicit.input_starts(spec, topology)
    unwritten = np.ones((topology.size, MOST_VALUES), bool)
    for chip, first in zip(topology.chips, own, strict=True):
        unwritten[chip, first : first + spec.size] = False
    for frame in frames:
        yield printable(frame.title)
        if frame.round is None:
            yield from holdings(module, frame.buffers, chips)
            continue
        sent = defaultdict(list)
        for send in frame.sends:
            sent[send.src].append(send)
            first = send.start if send.to is None else send.to
            unwritten[send.dst, first : first + send.stop - send.start] = False
        rows = []
        for chip in chips:
            held = _values(_row(module, frame.buffers, chip), unwritten[chip], width)
            rows.append((f"chip {chip}", held, _sends(sent[chip])))
        yield from table(rows, "<<<") + _others(module, chips)


def plain(array: np.ndarray) -> Any:
    """Nested lists that JSON can hold: a complex number is a pair, and NaN and inf are text."""
    if array.dtype.kind == "c":
        return plain(np.stack([array.real, array.imag], axis=-1))
    if array.dtype.kind in "biu":
        return array.tolist()
    wide = array.astype(np.float64)
    values, odd = wide.astype(object), ~np.isfinite(wide)
    values[odd] = wide[odd].astype(str)
    return values.tolist()


def _row(module: Module, array: np.ndarray, chip: int) -> np.ndarray:
    return array[module.topology.chips.index(chip)].reshape(-1)


def _others(module: Module, chips: Sequence[int]) -> list[str]:
    hidden = len(module.topology.chips) - len(chips)
    return [f"  ... and {counted(hidden, 'more chip')}"] if hidden else []


def _values(row: np.ndarray, unwritten: np.ndarray | None = None, width: int | None = None) -> str:
    """Such as "[1, 2.5 | 7, _]", where scratch follows the bar and _ has not been written."""
    words = [
        "_" if unwritten is not None and unwritten[i] else _number(value)
        for i, value in enumerate(row[:MOST_VALUES].tolist())
    ]
    parts = [words] if width is None or width >= len(words) else [words[:width], words[width:]]
    more = f", ... {len(row) - len(words):,} more" if len(row) > len(words) else ""
    return f"[{' | '.join(', '.join(part) for part in parts)}{more}]"


def _number(value: Any) -> str:
    if isinstance(value, int):
        return str(value)
    return f"{value:.3g}" if abs(value) < 999.5 else f"{value:.7g}"


def _sends(sends: list[Send]) -> str:
    more = [f"and {len(sends) - MOST_SENDS:,} more"] if len(sends) > MOST_SENDS else []
    return "; ".join([*map(_send, sends[:MOST_SENDS]), *more])


def _send(send: Send) -> str:
    single = send.stop - send.start == 1
    what = f"element {send.start}" if single else f"elements {send.start}:{send.stop}"
    at = "" if send.to is None else f" at {send.to}"
    if send.src == send.dst:
        return f"{'added' if send.reduce else 'copied'} its {what}{at}"
    return f"sent {what} to chip {send.dst}, which {'added' if send.reduce else 'stored'} it{at}"
