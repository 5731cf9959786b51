"""Ops that are not looked into, but that treat each row alike, so that the rows may be sharded.

A row is summed up in a key: the sum of an unknown function of each element and its position. What
holds for any such function holds for one under which unequal rows have unequal keys.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.core import ShapedArray

from schedc.importers.jaxpr.equations import FALLBACKS, Equation
from schedc.importers.jaxpr.layout import permuted, reshaped, stretched
from schedc.importers.jaxpr.reader import Data, Reader, Shape, shape_of
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import BY_ROWS, Primitive

_KEY = np.dtype("uint32")


def _positions(reader: Reader, axes: Sequence[int], shape: Shape, why: str) -> Data:
    call, lengths = steps.Call(Primitive("position"), why), tuple(shape[axis] for axis in axes)
    return stretched(reader, reader.record(call, (), lengths, _KEY), shape, axes)


def _by_rows(
    reader: Reader,
    what: Hashable,
    rows: Sequence[tuple[Any, Mapping[int, int]]],
    made: Any,
    why: str,
) -> Data:
    """`rows` has each operand, and for the axes that count its rows, those of the result."""
    keys, types = [], []
    for value, axes in rows:
        shape = shape_of(value)
        inner = [axis for axis in range(len(shape)) if axis not in axes]
        operands = _positions(reader, inner, shape, why), value
        placed = reader.record(steps.Apply(Primitive("placed")), operands)
        count, length = (math.prod(shape[axis] for axis in part) for part in (axes, inner))
        listed = permuted(reader, placed, shape, [*axes, *inner])
        key = reader.record(
            steps.Fold("sum", (count, length, 1)), [listed], listed.shape[: len(axes)]
        )
        keys.append(stretched(reader, key, made.shape, list(axes.values())))
        types.append((value.dtype, *(shape[axis] for axis in inner)))
    own = [axis for axis in range(made.ndim) if all(axis not in a.values() for _, a in rows)]
    step = steps.Apply(Primitive(BY_ROWS, (what, made.dtype, *types)))
    return reader.record(step, [_positions(reader, own, made.shape, why), *keys], dtype=made.dtype)


def _along_an_axis(reader: Reader, equation: Equation, given: list[Any], why: str) -> Any:
    params, rank = equation.params, len(shape_of(given[0]))
    if not params.get("is_stable", True):
        return None
    axis = params["axes"][0] if "axes" in params else params.get("axis", params.get("dimension"))
    kept = [other for other in range(rank) if other != axis]
    axes = dict(zip(kept, kept if equation.made[0].ndim == rank else range(rank - 1), strict=True))
    rows, what = [(value, axes) for value in given], (equation.name, equation.parameters)
    return [_by_rows(reader, (what, n), rows, made, why) for n, made in enumerate(equation.made)]


def _gather(reader: Reader, equation: Equation, given: list[Any], why: str) -> Any:
    """The axes of the operand that it takes whole count rows, as those of the indices do."""
    (operand, indices), (made,), params = given, equation.made, equation.params
    if params["indices_are_sorted"]:
        return None
    numbers, shape, sizes = params["dimension_numbers"], shape_of(operand), params["slice_sizes"]
    points = dict(enumerate(axis for axis in range(made.ndim) if axis not in numbers.offset_dims))
    gone = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
    sliced = zip((a for a in range(len(shape)) if a not in gone), numbers.offset_dims, strict=True)
    axes = {a: b for a, b in sliced if sizes[a] == shape[a] and a not in numbers.start_index_map}
    batched = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    axes |= {axis: points[other] for axis, other in batched}
    counts = tuple(None if axis in axes else size for axis, size in enumerate(sizes))
    what = "gather", numbers, counts, params["mode"], repr(params["fill_value"])
    return [_by_rows(reader, what, [(operand, axes), (indices, points)], made, why)]


def _scatter_add(reader: Reader, equation: Equation, given: list[Any], why: str) -> Any:
    """Of whole slices. It adds a matmul of the updates with whether each goes to each place."""
    (base, indices, updates), (made,), params = given, equation.made, equation.params
    numbers, shape, lengths = params["dimension_numbers"], made.shape, shape_of(updates)
    places, batch = numbers.scatter_dims_to_operand_dims, numbers.operand_batching_dims
    whole = [axis for axis in range(made.ndim) if axis not in (*places, *batch)]
    within, others = numbers.update_window_dims, numbers.scatter_indices_batching_dims
    is_plain = sorted(places) == sorted(numbers.inserted_window_dims) and made.dtype != bool
    is_plain &= [lengths[axis] for axis in within] == [shape[axis] for axis in whole]
    rank = len(shape_of(indices)) - 1
    points = [axis for axis in range(rank) if axis not in others]
    count = math.prod(shape_of(indices)[axis] for axis in points)
    if not is_plain or (count > 1 and (params["unique_indices"] or params["indices_are_sorted"])):
        return None
    sizes = [math.prod(shape[axis] for axis in axes) for axes in (batch, places, whole)]
    listed = permuted(reader, indices, shape_of(indices), [*others, *points, rank])
    listed = reshaped(reader, listed, (sizes[0], count, len(places)))
    what = "scatter-add", params["mode"], tuple(shape[axis] for axis in places)
    hits = _by_rows(
        reader, what, [(listed, {0: 0, 1: 2})], ShapedArray((*sizes[:2], count), made.dtype), why
    )
    outer = [axis for axis in range(len(lengths)) if axis not in within]
    updates = permuted(reader, updates, lengths, [*(outer[a] for a in (*others, *points)), *within])
    order = [*batch, *places, *whole]
    added = reader.record(steps.Fold("sum", (sizes[1], count, sizes[2])), [hits, updates], shape)
    added = permuted(reader, added, [shape[axis] for axis in order], np.argsort(order).tolist())
    return [reader.record(steps.Apply("sum"), [base, added])]


FALLBACKS.update(dict.fromkeys(("argmax", "argmin", "cumsum", "sort", "top_k"), _along_an_axis))
FALLBACKS.update({"gather": _gather, "scatter-add": _scatter_add})
