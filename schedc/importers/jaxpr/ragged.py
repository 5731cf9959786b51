"""The ops of expert layers that work on groups of rows, where the sizes of those are known."""

from __future__ import annotations

import math
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from schedc.importers.jaxpr.collectives import groups_of, native
from schedc.importers.jaxpr.equations import Equation, rule
from schedc.importers.jaxpr.reader import DependsOnDataError, Reader, flat_table, is_table, shape_of
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import Window


@rule("ragged_all_to_all", "axis_name axis_index_groups")
def _all_to_all(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    """As if each chip gathered all operands, and took from them the rows that it is sent."""
    if reader.purpose == "collective":  # Its messages would be priced as the gather's.
        return None
    groups, (operand, output) = groups_of(reader, equation), given[:2]
    (rows, *row), members = shape_of(operand), groups.shape[1]
    if (operand.dtype, row) != (output.dtype, list(shape_of(output)[1:])):
        return None
    moves = _incoming(reader, groups, given[2:], rows, shape_of(output)[0]) * math.prod(row)
    gathered = native(reader, "all_gather", groups, operand, (members * rows, *row))
    if is_table(source := flat_table(gathered)) and is_table(table := flat_table(output)):
        table = np.array(np.broadcast_to(table, (reader.chips, table.shape[1])))
        for chip in range(reader.chips):
            for first, to, size in moves[..., chip].tolist():
                table[chip, to : to + size] = source[chip, first : first + size]
        return [table.reshape(reader.chips, *shape_of(output))]
    gathered = reader.data(gathered)
    for first, to, size in moves:
        part = reader.record(steps.Read(Window(first, size)), [gathered], (int(size.max()),))
        output = reader.record(steps.Update(Window(to, size)), [output, part])
    return [output]


def _incoming(reader: Reader, groups: np.ndarray, given: list[Any], rows: int, room: int) -> Any:
    """For each slice, on each chip: its row among the group's operands, its row in the result, and
    its number of rows."""
    tables = list(map(flat_table, given))
    if not all(map(is_table, tables)):
        what = "an offset or a size of `ragged_all_to_all` depends on data"
        raise DependsOnDataError(f"at {reader.source}, {what}")
    members, order = groups.shape[1], np.argsort(groups, axis=None)
    # Each is [group, the member that has it, the other member, slice].
    first, size, to, expected = (
        table[groups % len(table)].reshape(*groups.shape, members, -1).astype(np.int64)
        for table in tables
    )

    def by_chip(table: np.ndarray) -> np.ndarray:
        return table.reshape(reader.chips, -1)[order]

    is_outside = (
        (size < 0) | (np.minimum(first, to) < 0) | (first + size > rows) | (to + size > room)
    )
    if (is_outside & (size != 0)).any():
        raise reader.unreadable("`ragged_all_to_all` goes out of bounds")
    first = first + rows * np.arange(members)[:, None, None]
    first, to, size = (by_chip((x * (size > 0)).swapaxes(1, 2)) for x in (first, to, size))
    for chip, number in np.argwhere(size != by_chip(expected)).tolist():
        sizes = f"{by_chip(expected)[chip, number]} rows as slice {number}"
        raise reader.ill_formed(chip, f"expects {sizes}, but is sent {size[chip, number]}")
    for spans in zip(to.tolist(), (to + size).tolist(), strict=True):
        if any(a[1] > b[0] for a, b in pairwise(sorted(zip(*spans, strict=True)))):
            raise reader.unreadable("slices of `ragged_all_to_all` overlap where they land")
    return np.array([first, to, size]).transpose(2, 0, 1)


@rule(
    "ragged_dot_general",
    "ragged_dot_dimension_numbers precision preferred_element_type group_offset",
)
def _dot(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    """Of a matrix by groups of its rows, and the two products that its gradient takes."""
    params, (left, _, sizes) = equation.params, given[:3]
    numbers = params["ragged_dot_dimension_numbers"]
    (inner, _), (batch, _) = numbers.dot_dimension_numbers
    if params["group_offset"] is not None or batch or len(inner) != 1 or len(shape_of(left)) != 2:
        return None
    if not (reader.purpose == "equivalence" and is_table(sizes) and sizes.ndim == 2):
        return None
    if (sizes < 0).any() or (sizes.sum(1) > shape_of(left)[numbers.lhs_ragged_dimensions[0]]).any():
        return None
    given = given + reader.not_followed(equation, given, "a `ragged_dot` has rows in no group")
    if equation.parsed is None:
        shapes = [jax.ShapeDtypeStruct(shape_of(x), x.dtype) for x in given]
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            equation.parsed = jax.make_jaxpr(partial(_by_groups, params))(*shapes)
        reader.body(equation.parsed).has_lines = False
    return reader.run(reader.body(equation.parsed), given)


def _by_groups(params: Any, left: Any, right: Any, sizes: Any, result: Any) -> Any:
    """`result` has the rows that are in no group, which differ by platform."""
    numbers, ends = params["ragged_dot_dimension_numbers"], jnp.cumsum(sizes, dtype=int)
    ((inner, other), _), (ragged,) = numbers.dot_dimension_numbers, numbers.lhs_ragged_dimensions

    def dot(a: Any, b: Any, axes: Any) -> Any:
        return jax.lax.dot_general(
            a, b, ((inner, axes), ((), ())), params["precision"], result.dtype
        )

    def within(group: int, x: Any, axis: int, otherwise: Any = 0) -> Any:
        index = jax.lax.broadcasted_iota(int, x.shape, axis)
        return jnp.where(
            (ends[group] - sizes[group] <= index) & (index < ends[group]), x, otherwise
        )

    if ragged in inner:
        pairs = ((within(g, left, ragged), within(g, right, other[0])) for g in range(len(sizes)))
        return jnp.stack([dot(*pair, other) for pair in pairs])
    (stacked,) = numbers.rhs_group_dimensions
    for group, weights in enumerate(jnp.unstack(right, axis=stacked)):
        result = within(group, dot(left, weights, [a - (a > stacked) for a in other]), 0, result)
    return result
