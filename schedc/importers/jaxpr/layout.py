"""Primitives that only move elements: reshapes, slices, updates, padding, gathers, scatters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from schedc.importers.jaxpr.equations import Equation, rule
from schedc.importers.jaxpr.reader import (
    TABLE_ELEMENTS,
    Data,
    DependsOnDataError,
    Ramp,
    Reader,
    Shape,
    are_counted,
    flat_table,
    is_fill,
    is_table,
    shape_of,
    spread,
)
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import Combiner, PerChip, Window, strides_of

BLOCKS = 4096
"""The most blocks of data that one gather or scatter may move."""
UFUNCS: dict[Combiner, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _cells(table: np.ndarray, window: Window) -> tuple[Any, Any]:
    """The index of a window in a flat table. All chips must share its counts."""
    if type(window.start) is int and not window.outer:
        return slice(None), slice(window.start, window.start + window.length)
    elements = np.reshape(window.start, (-1, 1)) + window._replace(start=0).elements()
    return np.arange(len(table))[:, None], elements


def read(reader: Reader, value: Any, window: Window, shape: Shape) -> Any:
    if not isinstance(value, Data):
        if is_fill(value):
            return spread(value, shape)
        table = flat_table(value)
        rows = math.inf if table is None else max(len(table), np.size(window.start))
        if rows * window.size <= TABLE_ELEMENTS:
            return table[_cells(table, window)].reshape(rows, *shape)
        value = reader.data(value)
    number = value.value
    if window.outer or type(window.start) is not int or window.length != math.prod(value.shape):
        number = reader.record(steps.Read(window), [value], shape).value
    return Data(number, shape, value.dtype, value.reason, value.unwritten)


def reshaped(reader: Reader, value: Any, shape: Shape) -> Any:
    return read(reader, value, Window(0, math.prod(shape)), shape)


def permuted(reader: Reader, value: Any, shape: Sequence[int], order: Sequence[int]) -> Any:
    """Seen at a shape, and with the axes of that in another order."""
    strides = strides_of(shape)
    window = Window.of(0, ((shape[axis], strides[axis]) for axis in order))
    return read(reader, value, window, tuple(shape[axis] for axis in order))


def stretched(reader: Reader, value: Any, shape: Shape, axes: Sequence[int] = ()) -> Any:
    """Broadcast, with its own axes at these or the first. A constant with a pattern becomes data
    first, so that the pattern is not repeated."""
    if (lengths := shape_of(value)) == shape and list(axes) == sorted(axes):
        return value
    own = zip(axes or range(len(lengths)), lengths, strides_of(lengths), strict=True)
    strides = {axis: stride for axis, length, stride in own if length != 1}
    window = Window.of(0, ((length, strides.get(axis, 0)) for axis, length in enumerate(shape)))
    return read(reader, value if is_fill(value) else reader.data(value), window, shape)


def written(reader: Reader, base: Any, parts: Sequence[tuple[Window, Any]]) -> Any:
    """`base`, with each value in its window."""
    values = [base, *(value for _, value in parts)]
    tables: list[Any] = [None] if Data in map(type, values) else list(map(flat_table, values))
    if all(map(is_table, tables)):
        rows = max([*map(len, tables), *(np.size(window.start) for window, _ in parts)])
        if rows * tables[0].shape[1] <= TABLE_ELEMENTS:
            table = np.array(np.broadcast_to(tables[0], (rows, tables[0].shape[1])))
            for (window, _), part in zip(parts, tables[1:], strict=True):
                table[_cells(table, window)] = part
            return table.reshape(rows, *shape_of(base))
    for window, value in parts:
        base = reader.record(steps.Update(window), [base, value])
    return base


def _blocks(shape: Shape, axis: int, parts: Sequence[Any]) -> list[Window]:
    """Where the parts of an array lie along an axis. A part of a lower rank has length 1 there."""
    rows, inner, windows, first = math.prod(shape[:axis]), math.prod(shape[axis + 1 :]), [], 0
    for part in map(shape_of, parts):
        length = part[axis] if len(part) == len(shape) else 1
        windows.append(Window.box((rows, shape[axis], inner), (0, first, 0), (rows, length, inner)))
        first += length
    return windows


def concatenated(reader: Reader, parts: Sequence[Any], shape: Shape, dtype: Any, axis: int) -> Any:
    if math.prod(shape[:axis]) == 1 and not all(is_table(x) or type(x) is Ramp for x in parts):
        return reader.record(steps.Join(), parts, shape, dtype)
    placed = list(zip(_blocks(shape, axis, parts), parts, strict=True))
    return written(reader, spread(np.zeros(1, dtype), shape), placed)


@rule("concatenate", "dimension")
@rule("stack", "axis")
def _concatenate(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    (made,), axis = equation.made, equation.params.get("axis", equation.params.get("dimension"))
    if axis and not isinstance(made.dtype, np.dtype):
        return None
    return [concatenated(reader, given, made.shape, made.dtype, axis)]


@rule("split", "axis sizes")
@rule("unstack", "axis")
def _split(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    windows = _blocks(shape_of(given[0]), equation.params["axis"], equation.made)
    pairs = zip(windows, equation.made, strict=True)
    return [read(reader, given[0], window, made.shape) for window, made in pairs]


@rule("slice", "start_indices limit_indices strides")
@rule("rev", "dimensions")
@rule("tile", "reps")
def _strided(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    params, lengths, shape = equation.params, shape_of(given[0]), equation.made[0].shape
    if equation.parsed is None:
        start, dimensions = 0, []
        for axis, (length, stride) in enumerate(zip(lengths, strides_of(lengths), strict=True)):
            if equation.name == "slice":
                start += int(params["start_indices"][axis]) * stride
                gap = int(params["strides"][axis]) if params["strides"] else 1
                dimensions.append((shape[axis], gap * stride))
            elif equation.name == "tile":
                dimensions += [(int(params["reps"][axis]), 0), (length, stride)]
            elif axis in params["dimensions"]:
                start += (length - 1) * stride
                dimensions.append((length, -stride))
            else:
                dimensions.append((length, stride))
        equation.parsed = Window.of(start, dimensions)
    return [read(reader, given[0], equation.parsed, shape)]


@rule("reshape", "dimensions new_sizes")
@rule("squeeze", "dimensions")
@rule("transpose", "permutation")
def _reshape(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    (value,), shape = given, equation.made[0].shape
    if order := equation.params.get("dimensions" if equation.name == "reshape" else "permutation"):
        value = permuted(reader, value, shape_of(value), order)
    if isinstance(value, Ramp):
        before = math.prod(value.shape[: value.axis]), value.shape[value.axis]
        for axis, length in enumerate(shape):
            if (math.prod(shape[:axis]), length) == before:
                return [replace(value, shape=shape, axis=axis)]
    return [reshaped(reader, value, shape)]


@rule("broadcast_in_dim", "broadcast_dimensions shape")
@rule("broadcast_to", "shape")
def _broadcast(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    (value,), lengths, shape = given, shape_of(given[0]), equation.made[0].shape
    last = range(len(shape) - len(lengths), len(shape))
    axes = list(equation.params.get("broadcast_dimensions", last))
    if axes != sorted(axes):
        return None
    if isinstance(value, Ramp):
        return [replace(value, shape=shape, axis=axes[value.axis])]
    if is_table(value):
        added = [axis + 1 for axis in range(len(shape)) if axis not in axes]
        return [spread(np.expand_dims(value, added), shape)]
    return [stretched(reader, value, shape, axes)]


def _clamped(reader: Reader, starts: list[Any], shape: Shape, counts: Shape) -> tuple[Window, Any]:
    """A block that would stick out is moved back inside. Also, on which chips that happened."""
    inside: list[PerChip] = []
    moved: Any = False
    for start, length, count in zip(starts, shape, counts, strict=True):
        first = reader.number(start, "an index")
        if start.dtype == np.uint64:
            first = reader.number(np.minimum(start, length), "an index")
        least, most = (min, max) if type(first) is int else (np.minimum, np.maximum)
        inside.append(least(most(first, 0), length - count))
        moved = moved | (first != inside[-1])
    return Window.box(shape, inside, counts), moved


@rule("dynamic_slice", "slice_sizes")
def _dynamic_slice(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    (value, *starts), shape = given, equation.made[0].shape
    window, moved = _clamped(reader, starts, shape_of(value), shape)
    return [reader.doubted(read(reader, value, window, shape), moved, value)]


@rule("dynamic_update_slice")
def _dynamic_update_slice(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    base, part, *starts = given
    window, moved = _clamped(reader, starts, shape_of(base), shape_of(part))
    return [reader.doubted(written(reader, base, [(window, part)]), moved, base, part)]


@rule("pad", "padding_config")
def _pad(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    shape, config = equation.made[0].shape, equation.params["padding_config"]
    if any(min(low, high) < 0 for low, high, _ in config):
        return reader.evaluated(equation, given)
    axes = list(zip(config, shape_of(given[0]), strides_of(shape), strict=True))
    start = sum(int(low) * stride for (low, _, _), _, stride in axes)
    window = Window.of(start, ((n, (int(gap) + 1) * stride) for (_, _, gap), n, stride in axes))
    return [written(reader, stretched(reader, given[1], shape), [(window, given[0])])]


@rule("roll", "axis stride stride_axis")
def _roll(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    """It is a block of the array beside itself."""
    (made,), axis = equation.made, equation.params["axis"]
    shift = reader.number(given[1], "a shift")
    if equation.params["stride"] is not None or reader.first_with(shift < 0) is not None:
        return None
    shape = tuple(2 * n if a == axis else n for a, n in enumerate(made.shape))
    starts = [-shift % n if a == axis else 0 for a, n in enumerate(made.shape)]
    twice = concatenated(reader, given[:1] * 2, shape, made.dtype, axis)
    return [read(reader, twice, Window.box(shape, starts, made.shape), made.shape)]


@rule("empty empty2", "dtype shape memory_space")
def _empty(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    return [empty(reader, equation.made[0])]


def empty(reader: Reader, aval: Any) -> Data:
    blank = reader.record(steps.Blank(), (), aval.shape, aval.dtype)
    return blank._replace(unwritten=f"the array made at {reader.source}")


_INDEXED = "dimension_numbers indices_are_sorted mode unique_indices"
_SCATTERS: dict[str, Combiner | None] = {
    "scatter": None,
    "scatter-add": "sum",
    "scatter-mul": "prod",
    "scatter-max": "max",
    "scatter-min": "min",
}


class _Blocks:
    """Those of a gather or a scatter. For each chip and block, `starts` has its first element and
    `dropped` whether it is dropped for sticking out. `outside` marks the chips where any does."""

    def __init__(self, reader: Reader, equation: Equation, given: Any, axes: Any, counts: Shape):
        shape, indices, mode = shape_of(given[0]), given[1], equation.params["mode"].name
        if (table := flat_table(indices)) is None:
            what = f"an index of `{equation.name}` depends on data, or there are too many"
            raise DependsOnDataError(f"at {reader.source}, {what}")
        axes, self.count = list(axes), math.prod(shape_of(indices)[:-1])
        points = table.reshape(len(table), self.count, len(axes)).astype(np.int64)
        inside = np.clip(points, 0, np.subtract(shape, counts)[axes])
        outside = (inside != points).any(axis=2)
        self.dropped, self.outside = outside & (mode == "FILL_OR_DROP"), outside.any(axis=1)
        # A gather that promises to stay in bounds is clamped by XLA, but a scatter is not.
        is_clear = equation.name == "gather" or mode in ("CLIP", "FILL_OR_DROP")
        is_clear = is_clear and indices.dtype != np.uint64
        if not is_clear and reader.first_with(self.outside) is not None:
            raise reader.unreadable(f"`{equation.name}` goes out of bounds")
        self.starts = inside @ np.array(strides_of(shape), np.int64)[axes]
        self.block = Window.box(shape, [0] * len(counts), counts)
        in_one_row = len(axes) == 1 and len(shape_of(indices)) == 2
        said_sorted = equation.params["indices_are_sorted"] and in_one_row
        if said_sorted and reader.first_with(np.diff(points, axis=1) < 0) is not None:
            raise reader.unreadable(f"the indices of `{equation.name}` are not sorted, as told")

    def elements(self) -> np.ndarray:
        """Each chip's, block after block. Those that are dropped are -1."""
        elements = self.starts[:, :, None] + self.block.elements()
        elements[self.dropped] = -1
        return elements.reshape(len(elements), elements[0].size)

    def window(self, number: int) -> Window:
        starts = self.starts[:, number]
        return self.block._replace(start=int(starts[0]) if len(starts) == 1 else starts)

    def may_collide(self) -> bool:
        """Whether two blocks of some chip share an element."""
        block = self.block
        for row, gone in zip(self.starts, self.dropped, strict=True):
            ordered = np.sort(row[~gone])
            for first, start in enumerate(ordered.tolist()):
                near = ordered[first + 1 : np.searchsorted(ordered, start + block.hull[1])]
                others = (block._replace(start=int(other) - start) for other in near)
                if any(block.shared(other) is not None for other in others):
                    return True
        return False


@rule("gather", f"{_INDEXED} fill_value slice_sizes")
def _gather(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    (made,), params, numbers = equation.made, equation.params, equation.params["dimension_numbers"]
    if numbers.operand_batching_dims or not isinstance(made.dtype, np.dtype):
        room = np.subtract(shape_of(given[0]), params["slice_sizes"])[list(numbers.start_index_map)]
        is_inside = is_table(given[1]) and ((given[1] >= 0) & (given[1] <= room)).all()
        is_sure = is_inside or (reader.trusts_floats and not reader.kernel)
        return reader.evaluated(equation, given) if is_sure else None
    counts = tuple(map(int, params["slice_sizes"]))
    blocks = _Blocks(reader, equation, given, numbers.start_index_map, counts)
    fill = np.array([params["fill_value"] if blocks.dropped.any() else 0]).astype(made.dtype)
    found: Any
    table = flat_table(given[0])
    if table is not None and max(len(table), len(blocks.starts)) * made.size <= TABLE_ELEMENTS:
        elements = blocks.elements()
        found = np.where(elements < 0, fill, table[np.arange(len(table))[:, None], elements])
    elif blocks.count <= BLOCKS:
        operand, parts = reader.data(given[0]), []
        for number, dropped in enumerate(blocks.dropped.T):
            part = read(reader, operand, blocks.window(number), counts)
            cases = part, spread(fill, counts) if dropped.any() else part
            parts.append(reader.merged(dropped, cases))
        found = reader.record(steps.Join(), parts, made.shape, made.dtype)
    else:
        return None
    # The blocks stand one after another, and their axes must be put in place.
    axes = [*(a for a in range(made.ndim) if a not in numbers.offset_dims), *numbers.offset_dims]
    found = permuted(reader, found, [made.shape[axis] for axis in axes], np.argsort(axes).tolist())
    return [reader.doubted(found, blocks.outside, given[0])]


@rule(" ".join(_SCATTERS), f"{_INDEXED} update_consts update_jaxpr")
def _scatter(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    (base, _, updates), (made,) = given, equation.made
    combiner, numbers = _SCATTERS[equation.name], equation.params["dimension_numbers"]
    applies_function = combiner is None and equation.params["update_jaxpr"] is not None
    if numbers.operand_batching_dims or applies_function or (combiner and made.dtype == bool):
        return None
    shape, within = shape_of(updates), numbers.update_window_dims
    lengths, inserted = iter(shape[axis] for axis in within), numbers.inserted_window_dims
    counts = tuple(1 if axis in inserted else next(lengths) for axis in range(made.ndim))
    blocks = _Blocks(reader, equation, given, numbers.scatter_dims_to_operand_dims, counts)
    order = [*(axis for axis in range(len(shape)) if axis not in within), *within]
    listed = permuted(reader, updates, shape, order)
    table, news = flat_table(base), flat_table(listed)
    is_sure = not combiner or reader.is_sure(made.dtype) or are_counted(made.dtype, table, news)
    if is_table(table) and is_table(news) and is_sure:
        found = _scattered(table, blocks.elements(), news, combiner)
        if found is not None:
            return [
                reader.doubted(reshaped(reader, found, made.shape), blocks.outside, *given[::2])
            ]
    # Blocks that are combined may overlap: XLA's order only matters to the rounding.
    in_any_order = combiner and reader.purpose != "collective"
    in_any_order = in_any_order and not equation.params["unique_indices"]
    if blocks.count > BLOCKS or (not in_any_order and blocks.may_collide()):
        what = "a scatter has too many blocks, or ones that overlap and so have no fixed order"
        return reader.not_followed(equation, given, what)
    result, listed, size = reader.data(base), reader.data(listed), blocks.block.size
    for number, dropped in enumerate(blocks.dropped.T):
        old = read(reader, result, blocks.window(number), counts)
        part = read(reader, listed, Window(number * size, size), counts)
        if combiner:
            part = reader.record(steps.Apply(combiner), [old, part])
        part = reader.merged(dropped, (part, old if dropped.any() else part))
        result = written(reader, result, [(blocks.window(number), part)])
    return [reader.doubted(result, blocks.outside)]


def _scattered(table: np.ndarray, where: np.ndarray, news: np.ndarray, combiner: Any) -> Any:
    """None if unequal numbers are put in one place. Those for place -1 are dropped."""
    rows = max(len(table), len(where), len(news))
    table = np.pad(np.broadcast_to(table, (rows, table.shape[1])), ((0, 0), (0, 1)))
    cells = np.arange(rows)[:, None], where
    if combiner:
        UFUNCS[combiner].at(table, cells, news)
        return table[:, :-1]
    table[cells] = news
    return table[:, :-1] if ((table[cells] == news) | (where < 0)).all() else None
