"""The blocks that Pallas moves into and out of a kernel as it goes through its grid."""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import compress, groupby
from typing import Any

import numpy as np

from schedc.importers.jaxpr import versions
from schedc.importers.jaxpr.layout import read, written
from schedc.importers.jaxpr.memory import Ref
from schedc.importers.jaxpr.reader import Reader, shape_of, spread
from schedc.ir.device.trace import Window, on_chip


class Blocks:
    """An operand or a result, of which the kernel sees one block at a time.

    Pallas fetches a block when its index changes, and writes back the block that it replaces.
    `owners` has, for each block so far, the point along the grid's parallel axes at which it was.
    An operand shares that with its `alias`. `visits` are the blocks of a result that were written,
    and `parts` what some chips wrote back.
    """

    def __init__(self, reader: Reader, ref: Ref, mapping: Any, value: Any) -> None:
        self.reader, self.ref, self.value = reader, ref, value
        self.index_map, self.shape = reader.body(mapping.index_map_jaxpr), shape_of(value)
        self.counts = block_shape(mapping)
        kinds = [type(dimension).__name__ for dimension in mapping.block_shape]
        self.by_elements = "Element" in kinds
        self.units = [1 if k == "Element" else n for k, n in zip(kinds, self.counts, strict=True)]
        if not (is_plain(mapping) and {*kinds} <= {"Blocked", "Squeezed", "Element"}):
            raise reader.unreadable(f"the blocks of {ref.buffer.name} are padded, or of a new kind")
        if ref.buffer.space not in ("vmem", "smem"):
            raise reader.unreadable(f"{ref.buffer.name} is cut into blocks")
        self.windows: tuple[Window, Window] | None = None
        self.owners: dict[tuple[int, int], Any] = {}
        self.visits: set[tuple[int, int]] = set()
        self.parts: list[tuple[np.ndarray, Window, Any]] = []
        self.places: list[tuple[int, int]] = []
        self.starters, self.writers = (defaultdict[Any, set[Any]](set) for _ in range(2))
        self.alias: Blocks | None = None
        ref.is_pipelined = True

    def _block(self, arguments: list[Any], must_tile: bool) -> tuple[Window, list[int]]:
        """Where the index map puts it, and how much of it lies within the array."""
        reader, name = self.reader, self.ref.buffer.name
        index = [reader.number(i, "a block's index") for i in reader.run(self.index_map, arguments)]
        starts, inside = [i * unit for i, unit in zip(index, self.units, strict=True)], []
        for start, count, length in zip(starts, self.counts, self.shape, strict=True):
            if (chip := reader.first_with((start < 0) | (start >= length))) is not None:
                block = [on_chip(i, chip) for i in index]
                raise reader.ill_formed(chip, f"moves {name} to a block outside its array, {block}")
            left = length - start
            is_odd = self.by_elements and (left < count) | (must_tile & (start % count != 0))
            if reader.first_with(is_odd) is not None:
                what = "reaches past its array, or is written and may overlap another"
                raise reader.unreadable(f"a block of {name} that is placed by elements {what}")
            lefts = [left] if type(left) is int else left[reader.active].tolist()
            if min(lefts) < count and min(lefts) != max(lefts):
                raise reader.unreadable(f"only some chips are at the ragged end of {name}")
            inside.append(min(count, lefts[0]))
        return Window.box(self.shape, starts, inside), inside

    def move(self, arguments: list[Any], share: Any, is_result: bool) -> None:
        reader, ref, name = self.reader, self.ref, self.ref.buffer.name
        active, before = reader.active, self.windows
        window, inside = self._block(arguments, must_tile=is_result or self.alias is not None)
        moved = active & (before is None or window.start != before[0].start)
        places = list(enumerate(np.ravel(active * window.start).tolist()))
        self.places = places
        owned = compress(places, active) if is_result or self.alias else ()
        if any(self.owners.setdefault(place, share) != share for place in owned):
            raise reader.unreadable(f"cores that share the grid may write one block of {name}")
        if not moved.any():
            return
        if self.alias and not self.alias.visits.isdisjoint(compress(places, moved)):
            raise reader.unreadable(f"{name} is fetched where its alias may have been written")
        within_block = Window.box(self.counts, [0] * len(inside), inside)
        if not moved.all():
            if before and ref.was_written and not is_result:
                raise reader.unreadable(f"only some chips leave a block of {name} that they wrote")
            if before and (before[0][1:], before[1]) != (window[1:], within_block):
                raise reader.unreadable(f"only some chips are at the ragged end of {name}")
            window = window._replace(
                start=np.where(moved, window.start, before[0].start if before else 0)
            )
        with reader.only(moved):
            if is_result:
                self.write_back()
                self.visits.update(compress(places, moved))
            self.windows = window, within_block
            if is_result or inside != self.counts:
                ref.forget(reader, None)
            if not is_result:
                ref.store(reader, within_block, read(reader, self.value, window, (window.size,)))
                ref.was_written = False  # Not by the kernel.

    def check_held(self, share: tuple[int, ...], is_first: bool) -> None:
        """Shares of the grid follow each other in any order, so none may write an operand's block
        that another starts with: a core would not fetch that again."""
        for place in self.places if is_first or self.ref.was_written else ():
            starters, writers = self.starters[place], self.writers[place]
            starters.update([share] * is_first)
            writers.update([share] * self.ref.was_written)
            if starters and writers and not (len(starters) == 1 and starters == writers):
                name = self.ref.buffer.name
                raise self.reader.unreadable(
                    f"a core may still hold a block of {name} that it wrote"
                )

    def write_back(self) -> None:
        if self.windows is not None:
            (window, inside), reader = self.windows, self.reader
            self.parts.append(
                (reader.active, window, self.ref.load(reader, inside, (inside.size,)))
            )

    def result(self) -> Any:
        self.write_back()
        reader, value = self.reader, self.value
        blocks = (-(-length // n) for length, n in zip(self.shape, self.counts, strict=True))
        if len(self.visits) == reader.active.sum() * math.prod(blocks):  # Nothing is left of it.
            value = spread(np.zeros(1, value.dtype), self.shape)
        for _, group in groupby(self.parts, lambda part: part[0].tobytes()):
            (chips, *_), windows, parts = zip(*group, strict=True)
            with reader.only(chips):
                new = written(reader, value, list(zip(windows, parts, strict=True)))
            value = new if chips[reader.active].all() else reader.merged(chips, (value, new))
        return value


def is_plain(mapping: Any) -> bool:
    """Whether its blocks are parts of the array as that lies, and nothing else."""
    is_padded = any(any(getattr(dimension, "padding", ())) for dimension in mapping.block_shape)
    return not (is_padded or versions.is_transformed(mapping))


def block_shape(mapping: Any) -> list[int]:
    return [getattr(dimension, "block_size", 1) for dimension in mapping.block_shape]
