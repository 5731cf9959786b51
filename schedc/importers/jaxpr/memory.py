"""A kernel's buffers, and the numbers in them that are known."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from schedc.importers.jaxpr.equations import is_whole
from schedc.importers.jaxpr.reader import (
    TABLE_ELEMENTS,
    Data,
    Reader,
    Shape,
    flat_table,
    is_fill,
    is_table,
    joined_rows,
    shape_of,
)
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import Buffer, PerChip, Window, on_chip, strides_of

_UNWRITTEN, _DATA, _KNOWN = range(3)
COUNTERS = 2**16
"""The largest buffer outside SMEM in which one number, stored all over, is still followed."""


class Ref:
    """A buffer, and the numbers in it that are known. `table` has them, flat, and `states` says
    which cells count; without `states`, all do. It `is_lent` if it is the caller's own array.
    It may be said to lie on one `kind` of core."""

    def __init__(self, buffer: Buffer, dtype: Any = None, kind: str = "") -> None:
        self.buffer, self.dtype, self.kind = buffer, dtype, kind
        self.dimensions = list(zip(buffer.shape, strides_of(buffer.shape), strict=True))
        self.whole = Window(0, math.prod(buffer.shape))
        self.table: Any = None
        self.states: Any = None
        self.is_lent = self.is_pipelined = self.has_data = self.was_written = False

    def scalar(self, reader: Reader, index: PerChip) -> Any:
        """A load from SMEM. That of a known number is only recorded if a DMA could race with it."""

        def cell(table: np.ndarray) -> np.ndarray:
            if type(index) is int:
                return table[:, index].copy()
            return table[np.arange(len(table)), index % table.shape[1]]

        watched, states = reader.kernel.watches_smem, None
        if self.table is None:
            states = np.full(reader.chips, _DATA if self.has_data else _UNWRITTEN)
        elif self.states is not None and reader.first_with(cell(self.states) != _KNOWN) is not None:
            states = cell(self.states)
        if states is not None or watched:
            loaded = reader.record(steps.Load(self.buffer, Window(index, 1)), dtype=self.dtype)
            reader.trace.followed.add(self.buffer)
        if states is None:
            return cell(self.table)
        if self.table is not None:
            loaded = reader.merged(states == _KNOWN, (loaded, cell(self.table)))
        is_blank = (states[reader.active] == _UNWRITTEN).all() and not watched
        reason = f"at {reader.source}, {self.buffer.name} holds data, or nothing yet"
        return loaded._replace(reason=reason, unwritten=self.buffer.name if is_blank else None)

    def load(self, reader: Reader, window: Window, shape: Shape) -> Any:
        """A table, if all of it is known. Numbers that steer may also fill only a part of it."""
        loaded = reader.record(steps.Load(self.buffer, window), (), shape, self.dtype)
        if self.table is None or not window.size:
            return loaded
        table = np.zeros((reader.chips, window.size), self.dtype)
        is_known = np.zeros(table.shape, bool)
        for chip in np.flatnonzero(reader.active).tolist():
            found, states = self._known(reader, chip, window.on(chip))
            if self.dtype != np.int32 and np.any(states != _KNOWN):
                return loaded
            if found is not None:
                table[chip], is_known[chip] = found, states == _KNOWN
        if not is_known.any():
            return loaded
        is_known[~reader.active] = True
        if is_known.all():
            return joined_rows(table).reshape(-1, *shape)
        guesses = (np.where(is_known, table, n).reshape(-1, *shape) for n in (0, 1))
        return loaded._replace(guesses=tuple(guesses))

    def contents(self, reader: Reader) -> Any:
        return self.load(reader, self.whole, self.buffer.shape)

    def bring_in(self, reader: Reader, value: Any) -> None:
        """An operand of the kernel."""
        self.table, self.states = flat_table(value), None
        if self.table is not None and self.buffer.space == "smem":
            self.table = joined_rows(self.table)
            value = reader.opaque(value, "a table in SMEM is used as data")
        elif not self._is_worth_following(value) or (self.buffer.is_shared and not self.is_lent):
            self.table = None
        if isinstance(value, Data) and value.guesses and self._follows(reader, wanted=True):
            zeros, ones = map(flat_table, value.guesses)
            self._put(..., zeros, np.where(zeros == ones, _KNOWN, _DATA))
        reader.record(steps.Store(self.buffer, self.whole), [value])
        self.has_data = True

    def store(self, reader: Reader, window: Window, value: Any) -> None:
        is_scalar = not shape_of(value) and self.buffer.space == "smem"
        follows = self._follows(reader, self._is_worth_following(value))
        if not (follows and is_scalar and is_table(value)) or reader.kernel.watches_smem:
            reader.record(steps.Store(self.buffer, window), [value])
        if follows:
            table, chips = flat_table(value), np.flatnonzero(reader.active)
            if is_scalar:
                cells: Any = chips, (window.start * reader.everyone)[chips]
                self._put(cells, None if table is None else table[chips % len(table), 0])
            for chip in () if is_scalar else chips.tolist():
                cells = chip, window.on(chip).elements()
                self._put(cells, None if table is None else table[chip % len(table)])
        self._note_write(reader)

    def receive(self, reader: Reader, copy: steps.Copy, source: Ref) -> None:
        """As if the DMA landed at once. The prover checks that it might have."""
        if source.dtype != self.dtype:
            source = Ref(source.buffer)
        if self._follows(reader, source.table is not None):
            chips = np.flatnonzero(reader.active).tolist()
            sent = [source._known(reader, chip, copy.source.window.on(chip)) for chip in chips]
            for chip, found in zip(chips, sent, strict=True):
                owner = chip if copy.peer is None else on_chip(copy.peer, chip)
                self._put((owner, copy.target.window.on(chip).elements()), *found)
        self._note_write(reader)

    def forget(self, reader: Reader, doubt: str | None) -> None:
        """From here on it holds nothing."""
        blank = reader.record(steps.Blank(doubt), (), self.buffer.shape, self.dtype)
        reader.record(steps.Store(self.buffer, self.whole), [blank])
        self.table, self.states, self.has_data = None, None, True

    def _note_write(self, reader: Reader) -> None:
        if self.is_lent:
            what = "an operand that others may still read; alias it to a result"
            raise reader.unreadable(f"the kernel writes {self.buffer.name}, {what}")
        self.has_data = self.was_written = True

    def _is_worth_following(self, value: Any) -> bool:
        """Not the zeros that an accumulator starts with, which would cost as much as its size."""
        if isinstance(value, Data) or self.buffer.space == "smem":
            return not isinstance(value, Data)
        return not is_fill(value) or (is_whole(value.dtype) and self.whole.size <= COUNTERS)

    def _follows(self, reader: Reader, wanted: bool) -> bool:
        """Makes room for a write, if the buffer is followed or is `wanted` to be."""
        shape = reader.chips, self.whole.size
        if self.states is not None:
            return True
        if math.prod(shape) > TABLE_ELEMENTS or self.buffer.is_shared:
            self.table = None
        elif self.table is not None:
            self.states = np.full(shape, _KNOWN, np.int8)
            self.table = np.array(np.broadcast_to(self.table, shape))
        elif wanted or self.buffer.space == "smem":
            self.states = np.full(shape, _DATA if self.has_data else _UNWRITTEN, np.int8)
            self.table = np.zeros(shape, self.dtype)
        return self.states is not None

    def _known(self, reader: Reader, chip: int, span: Window) -> tuple[Any, Any]:
        """The numbers, and their states."""
        cells = span.elements() if span.outer else slice(span.start, span.start + span.length)
        states = _KNOWN if self.states is None else self.states[chip, cells].copy()
        if self.table is None or not np.any(states == _KNOWN):
            return None, _DATA
        reader.trace.followed.add(self.buffer)
        return self.table[chip % len(self.table), cells].copy(), states

    def _put(self, cells: Any, numbers: np.ndarray | None, states: Any = _KNOWN) -> None:
        self.states[cells] = _DATA if numbers is None else states
        if numbers is not None:
            self.table[cells] = numbers


class Aliased(Ref):
    """All of an operand or of its alias, in VMEM or SMEM. The two are one buffer if XLA keeps the
    array there, and otherwise each is a copy."""

    twin: Ref

    def receive(self, reader: Reader, copy: steps.Copy, source: Ref) -> None:
        raise reader.unreadable(f"a DMA into {self.buffer.name} may also change its alias")

    def store(self, reader: Reader, window: Window, value: Any) -> None:
        super().store(reader, window, value)
        doubt = f"at {reader.source}, a store to {self.buffer.name} may also change its alias"
        blank = reader.record(steps.Blank(doubt), (), (window.size,), self.dtype)
        Ref.store(self.twin, reader, window, blank)
