"""Arithmetic, comparisons, selects and reductions, on tables and on data."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
from jax.dtypes import issubdtype, itemsize_bits

from schedc.importers.jaxpr.equations import BITCASTS, NUMPY_HAS, SHIFTS, Equation, is_whole, rule
from schedc.importers.jaxpr.layout import UFUNCS, permuted, read, reshaped, stretched
from schedc.importers.jaxpr.reader import (
    TABLE_ELEMENTS,
    Data,
    Ramp,
    Reader,
    Shape,
    are_counted,
    as_table,
    compact,
    is_fill,
    is_table,
    pattern_of,
    shape_of,
    spread,
)
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import Combiner, Pattern, Primitive, Window

RAMP = 4096
"""From this length on, an iota is kept as a ramp."""
TERMS = 4096
"""The most elements that a collective may reduce to one. Each is a contribution of its own."""

_ON_DATA: dict[str, Any] = {
    **{name: name for name in ("sub", "neg", "div", "max", "min")},
    **dict.fromkeys(("add", "add_any"), "sum"),
    **dict.fromkeys(BITCASTS, "bitcast"),
    "mul": "prod",
    "convert_element_type": "cast",
}
_ON_BOOLEANS = {"or": "max", "and": "min", "max": "max", "min": "min"}
_REDUCTIONS: dict[str, Combiner] = {
    "reduce_sum": "sum",
    "reduce_prod": "prod",
    **dict.fromkeys(("reduce_max", "reduce_or"), "max"),
    **dict.fromkeys(("reduce_min", "reduce_and"), "min"),
}
_ON_BITS = "lt_to", "le_to"
"""Comparisons in the total order of floats, which round nothing."""
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


@rule("mul", "out_dtype")
@rule("integer_pow", "y")
@rule("round", "rounding_method")
@rule("reciprocal", "approx full_range")
@rule("convert_element_type", "new_dtype weak_type")
@rule("bitcast_convert_type", "new_dtype")
@rule("bitcast", "ty dtype dim")
@rule("exp exp2 expm1 log log1p logistic tanh sqrt rsqrt cbrt sin cos tan", "accuracy")
@rule("erf erfc log2 log2p1 exp2m1 one_minus_square sinh cosh asinh atan", "accuracy")
@rule("erf_inv pow atan2 nextafter clz real imag complex lt_to le_to")
@rule("conj", "input_dtype")
@rule("reduce_precision", "exponent_bits mantissa_bits")
@rule(" ".join(NUMPY_HAS))
def _elementwise(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    name, (made,), last = equation.name, equation.made, given[-1]
    if name in SHIFTS and reader.kernel and not _shifts_within_a_word(reader, as_table(last)):
        name = f"Mosaic's {name}"
    elif not any(isinstance(value, Data) for value in given):
        known = _on_ramps(equation, given) or _on_tables(reader, equation, given)
        if known is not None:
            return known
    if name == "select_n":
        return [select(reader, given[0], given[1:], made.shape)]
    operation = _ON_DATA.get(name)
    if operation == "cast" and last.dtype == made.dtype:
        return given
    if operation == "bitcast" and shape_of(last) != made.shape:
        along_rows = "ty" in equation.params and equation.params.get("dim", -2) in (
            -2,
            made.ndim - 2,
        )
        return [repacked(reader, last, made.shape, made.dtype)] if along_rows else None
    if last.dtype == bool and operation != "cast":
        operation = _ON_BOOLEANS.get(name)
    if operation not in ("cast", "bitcast") and any(x.dtype != made.dtype for x in given):
        operation = None
    operands = [reader.data(stretched(reader, value, made.shape)) for value in given]
    if name == "square" or (name == "integer_pow" and 1 <= equation.params["y"] <= 4):
        operation, operands = "prod", operands * equation.params.get("y", 2)
    step = steps.Apply(operation or Primitive(name, equation.parameters))
    result = reader.record(step, operands, made.shape, made.dtype)
    for value in given:
        if isinstance(value, Data) and value.reason:
            return [result._replace(reason=value.reason, unwritten=value.unwritten)]
    return [result]


def _shifts_within_a_word(reader: Reader, amounts: Any) -> bool:
    """Past that XLA shifts all bits out, but the shifts of MLIR that Mosaic uses are undefined."""
    if not is_table(amounts):
        return False
    return reader.first_with(compact(amounts).astype("u8") >= 8 * amounts.itemsize) is None


def repacked(reader: Reader, value: Any, shape: Shape, dtype: Any) -> Data:
    """A TPU's bitcast: a wide word holds the same column of neighbouring rows."""
    value, old, new = reader.data(value), itemsize_bits(value.dtype), itemsize_bits(dtype)
    if new == old:
        return reader.record(steps.Apply("bitcast"), [value], shape, dtype)
    count, rows = max(new // old, old // new), math.prod(shape[:-1])
    if new > old:
        stack, row = (rows, count, shape[-1]), (rows, 1, shape[-1])
        windows = (Window.box(stack, (0, number, 0), row) for number in range(count))
        parts = [read(reader, value, window, shape) for window in windows]
        return reader.record(steps.Apply(Primitive("pack")), parts, shape, dtype)
    unpacks = (steps.Apply(Primitive("unpack", n)) for n in range(count))
    parts = [reader.record(unpack, [value], dtype=dtype) for unpack in unpacks]
    joined = reader.record(steps.Join(), parts, (count, rows // count, shape[-1]))
    return reshaped(reader, permuted(reader, joined, joined.shape, (1, 0, 2)), shape)


def _on_tables(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    function, shape = equation.function, equation.made[0].shape
    divides = equation.name in ("div", "rem")
    if function is None:
        return None if divides else reader.evaluated(equation, given, equation.name in _ON_BITS)
    if not all(map(is_table, tables := list(map(as_table, given)))):
        return None
    tables = [compact(spread(table, shape)) for table in tables]
    if math.prod(np.broadcast_shapes(*(table.shape for table in tables))) > TABLE_ELEMENTS:
        return None
    if divides and not equation.may_round:
        if reader.first_with(tables[1] == 0) is not None:
            raise reader.unreadable("a number is divided by zero")
        tables[1] = tables[1] + (tables[1] == 0)  # For the chips that do not get here.
    made = function(*tables)
    if not (reader.trusts_floats or _is_exact(equation, tables, made)):
        return None
    if equation.may_round and divides and made.dtype.kind != "c":
        # XLA may multiply by the reciprocal, which must not lead to another index.
        other = tables[0] * (1 / tables[1])
        if any((whole(made) != whole(other)).any() for whole in (np.floor, np.ceil)):
            return None
    return [spread(made, shape)]


def _is_exact(equation: Equation, tables: list[np.ndarray], made: np.ndarray) -> bool:
    """Whether nothing was rounded, even if a division is a product with the reciprocal. XLA also
    flushes subnormal numbers to zero, and may give a zero either sign."""
    sees_bits = equation.name in BITCASTS
    for floats in (table for table in (*tables, made) if not is_whole(table.dtype)):
        tiny = np.finfo(np.float64 if floats.real.itemsize == 8 else np.float32).tiny
        if ((abs(floats) < tiny) & (sees_bits or floats != 0)).any():
            return False
    if not equation.may_round:
        return True
    dtype = np.clongdouble if made.dtype.kind == "c" else np.longdouble
    wide = [table.astype(dtype) for table in tables]
    if equation.name == "convert_element_type":
        # XLA rounds a lone constant as numpy does.
        return made.size == 1 or bool(((made == wide[0]) | (made != made)).all())
    if equation.name == "div" and (np.frexp(np.abs(wide[1]))[0] != 0.5).any():
        return False
    assert equation.function
    return bool((made.astype(dtype) == equation.function(*wide)).all())


def _on_ramps(equation: Equation, given: list[Any]) -> list[Any] | None:
    """The masks that code builds from an iota and the chip's index, kept as ranges."""
    name, (made,) = equation.name, equation.made
    ramps = [x for x in given if isinstance(x, Ramp) and x.shape == made.shape]
    numbers = [compact(x).reshape(-1) for x in given if ramps and is_fill(x)]
    if not ramps or len(ramps) + len(numbers) < len(given) or len(given) > 2:
        return None
    if any((abs(number.astype(float)) > 2**60).any() for number in numbers):
        return None
    ramp, other = ramps[0], ramps[-1]
    if ramp.count is not None:
        if name == "not":
            return [replace(ramp, inside=not ramp.inside)]
        if name != "and" or not (ramp.inside and other.inside and ramp.axis == other.axis):
            return None
        first = np.minimum(ramp.first, other.first)
        count = first + np.minimum(ramp.count - ramp.first, other.count - other.first)
        return [replace(ramp, first=first, count=count * numbers[0] if numbers else count)]
    if name == "convert_element_type" and made.dtype.kind in "iu":
        return _ramp(made, ramp.axis, ramp.first)
    if not numbers or (name == "sub" and given[0] is not ramp):
        return None
    number = numbers[0].astype(np.int64)
    if name in ("add", "sub"):
        return _ramp(made, ramp.axis, ramp.first + (number if name == "add" else -number))
    at, start, end = number - ramp.first, np.zeros(1, int), np.full(1, made.shape[ramp.axis])
    ranges = {"lt": (start, at), "le": (start, at + 1), "gt": (at + 1, end), "ge": (at, end)}
    ranges["eq"] = ranges["ne"] = at, at + 1
    if name not in ranges:
        return None
    low, high = ranges[name if given[0] is ramp else _MIRRORED.get(name, name)]
    return [Ramp(made.shape, made.dtype, ramp.axis, -low, high - low, inside=name != "ne")]


def _ramp(aval: Any, axis: int, first: np.ndarray) -> list[Ramp] | None:
    """None if the numbers would wrap round."""
    limits = np.iinfo(aval.dtype)
    low, high = int(first.min()), int(first.max()) + aval.shape[axis] - 1
    fits = max(limits.min, -(2**60)) <= low and high <= min(limits.max, 2**60)
    return [Ramp(aval.shape, aval.dtype, axis, first)] if fits else None


@rule("iota", "dimension dtype shape")
def _iota(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    (aval,), axis, zero = equation.made, equation.params["dimension"], np.zeros(1, np.int64)
    if aval.shape[axis] >= RAMP and aval.dtype.kind in "iu" and (ramp := _ramp(aval, axis, zero)):
        return ramp
    table = as_table(Ramp(aval.shape, aval.dtype, axis, zero))
    return None if table is None else [table]


def select(reader: Reader, which: Any, cases: list[Any], shape: Shape) -> Data:
    """`select_n` of cases that hold data."""
    operands = [reader.data(stretched(reader, case, shape)) for case in cases]
    if not math.prod(shape):
        return operands[0]
    # With the axes along which the mask varies in front, it has few stretches.
    pattern: Pattern | None = None
    if isinstance(which, Ramp) and which.count is not None:
        order, length = sorted(range(len(shape)), key=which.axis.__ne__), shape[which.axis]
        low = np.clip(-which.first, 0, length)
        high = np.clip(which.count - which.first, low, length)
        cuts = np.column_stack(np.broadcast_arrays(0, low, high, length))
        values = [0, 1, 0] if which.inside else [1, 0, 1]
        pattern = Pattern(cuts * (math.prod(shape) // length), np.array([values]))
    elif is_table(which):
        numbers = np.clip(compact(spread(which, shape)).astype(np.int32), 0, len(cases) - 1)
        order = sorted(range(len(shape)), key=lambda axis: numbers.shape[axis + 1] == 1)
        pattern = pattern_of(spread(numbers, shape).transpose(0, *(axis + 1 for axis in order)))
        which = which if pattern else reader.opaque(operands[0], "a mask changes too often")
    if pattern is None:
        operands.insert(0, stretched(reader, which, shape))
        return reader.record(steps.Apply("select"), operands, shape, cases[0].dtype)
    turned = [permuted(reader, operand, shape, order) for operand in operands]
    chosen = reader.record(steps.Choose(pattern), turned)
    return permuted(reader, chosen, chosen.shape, np.argsort(order).tolist())


@rule(" ".join(_REDUCTIONS), "axes")
def _reduce(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    (made,), shape, axes = equation.made, shape_of(given[0]), sorted(equation.params["axes"])
    combiner, table = _REDUCTIONS[equation.name], as_table(given[0])
    on_bits = equation.name in ("reduce_or", "reduce_and") and made.dtype != bool
    is_small = is_table(table) and 0 < table.size <= TABLE_ELEMENTS
    if is_small and (is_whole(made.dtype) or combiner in ("max", "min")) and not on_bits:
        return [UFUNCS[combiner].reduce(table, tuple(axis + 1 for axis in axes), made.dtype)]
    terms = math.prod(shape[axis] for axis in axes)
    if (known := reader.evaluated(equation, given)) or on_bits or not terms:
        return known
    operand = reader.data(given[0])
    if terms > (TERMS if reader.purpose == "collective" else 2):
        order = [*(axis for axis in range(len(shape)) if axis not in axes), *axes]
        fold = steps.Fold(combiner, (made.size, terms, 1))
        return [reader.record(fold, [permuted(reader, operand, shape, order)], made.shape)]
    counts = [1 if axis in axes else length for axis, length in enumerate(shape)]
    points = np.ndindex(*(length if axis in axes else 1 for axis, length in enumerate(shape)))
    parts = [read(reader, operand, Window.box(shape, at, counts), made.shape) for at in points]
    return [reader.record(steps.Apply(combiner, ordered=terms <= 2), parts)]


@rule("dot_general", "dimension_numbers precision preferred_element_type")
def _dot(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    (left, right), (made,) = map(shape_of, given), equation.made
    # An algorithm may round the operands, and a mix of integers and floats casts them.
    is_plain = isinstance(equation.params["precision"], tuple | None)
    if known := reader.evaluated(equation, given, is_plain and are_counted(made.dtype, *given)):
        return known
    (inner, other_inner), (batch, other_batch) = equation.params["dimension_numbers"]
    rows = [axis for axis in range(len(left)) if axis not in (*inner, *batch)]
    columns = [axis for axis in range(len(right)) if axis not in (*other_inner, *other_batch)]
    sides = (left, rows), (left, inner), (right, columns)
    lengths = tuple(math.prod(shape[axis] for axis in axes) for shape, axes in sides)
    kinds = {x.dtype.kind in "iu" for x in (*given, made)}
    if not (is_plain and len(kinds) == 1 and all(lengths)) or made.dtype == bool:
        return None
    operands = []
    orders = (*batch, *rows, *inner), (*other_batch, *other_inner, *columns)
    for operand, order in zip(map(reader.data, given), orders, strict=True):
        narrows = itemsize_bits(made.dtype) < itemsize_bits(operand.dtype)
        wraps = issubdtype(operand.dtype, np.integer)
        if operand.dtype != made.dtype and (narrows or wraps):
            operand = reader.record(steps.Apply("cast"), [operand], dtype=made.dtype)
        operands.append(permuted(reader, operand, operand.shape, order))
    return [reader.record(steps.Fold("sum", lengths), operands, made.shape, made.dtype)]


@rule("prng_seed prng_random_bits rng_uniform", "shape")
def _random(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    return [reader.opaque(aval, "random bits are drawn") for aval in equation.made]


@rule("argmax argmin", "axes index_dtype")
def _best(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    """In a kernel, nothing fixes which of equal numbers is found."""
    if reader.kernel and is_table(table := as_table(given[0])):
        axis = equation.params["axes"][0] + 1
        best = (table.max if equation.name == "argmax" else table.min)(axis, keepdims=True)
        if reader.first_with((table == best).sum(axis) != 1) is not None:
            return None
    return reader.evaluated(equation, given)


@rule("cumsum cummax", "axis reverse")
@rule("top_k", "axis is_stable k")
@rule("sort", "dimension is_stable num_keys")
def _only_known(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    """Only a stable sort fixes where equal keys take their values."""
    all_are_keys = equation.params.get("num_keys") == len(given)
    is_sure = all_are_keys or equation.params.get("is_stable", True)
    return reader.evaluated(equation, given) if is_sure else None
