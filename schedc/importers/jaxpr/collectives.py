"""`shard_map`, `axis_index`, `ppermute` and XLA's collectives."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from schedc.importers.jaxpr import versions
from schedc.importers.jaxpr.equations import Equation, is_ref, rule
from schedc.importers.jaxpr.layout import UFUNCS, permuted, read, reshaped
from schedc.importers.jaxpr.reader import (
    CORE,
    TABLE_ELEMENTS,
    Reader,
    Shape,
    as_table,
    bits_of,
    compact,
    flat_table,
    shape_of,
    spread,
)
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import Combiner, Window

_GROUPS = "axis_name axis_index_groups"
_COMBINERS: dict[str, Combiner] = {"pmax": "max", "pmin": "min"}


def _axes(reader: Reader, names: Any) -> tuple[Any, ...]:
    axes = tuple(names) if isinstance(names, tuple | list) else (names,)
    for axis in axes:
        if axis not in reader.axes:
            raise reader.unreadable(f"{axis!r} is not an axis of the mesh")
    return axes


@rule("axis_index", "axis_name")
def _axis_index(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    name = equation.params["axis_name"]
    if reader.kernel and name in (axes := reader.kernel.core_axes):
        core = reader.coordinates[CORE] if reader.kernel.cores > 1 else np.zeros(1, np.int32)
        point = np.unravel_index(core, tuple(axes.values()))
        return [point[list(axes).index(name)].astype(np.int32)]
    if reader.kernel and name in reader.kernel.grid_names:
        return [reader.kernel.point[reader.kernel.grid_names.index(name)]]
    return [_index_along(reader, _axes(reader, name))]


def _index_along(reader: Reader, axes: tuple[Any, ...]) -> np.ndarray:
    index = np.zeros(1, np.int32)
    for axis in axes:
        index = index * reader.axes[axis] + reader.coordinates[axis]
    return index


def _rows(reader: Reader, axes: tuple[Any, ...]) -> np.ndarray:
    """A row of chips for each group along these axes, in the order of its members."""
    inner = [list(reader.axes).index(axis) for axis in axes]
    grid = np.arange(reader.chips).reshape(tuple(reader.axes.values()))
    grid = grid.transpose(*(axis for axis in range(grid.ndim) if axis not in inner), *inner)
    return grid.reshape(-1, math.prod(reader.axes[axis] for axis in axes))


@rule("shard_map", "jaxpr mesh in_specs out_specs check_vma newly_manual_axes")
def _shard_map(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    """Outside it every chip holds all of a global array, and its own copy of replicas. But a
    collective's results stay as each chip has them."""
    params, outer, per_chip = equation.params, reader.mesh, reader.purpose == "collective"
    if per_chip and outer is not None:
        raise reader.unreadable("there is a shard_map inside the function; pass its body")
    if list(params["mesh"].shape.items()) != [a for a in reader.axes.items() if a[0] != CORE]:
        raise reader.unreadable("two `shard_map`s have different meshes")
    if not reader.active.all() or any(is_ref(v.aval) for v in equation.eqn.invars):
        return None
    shards, variables = [], versions.opened(params["jaxpr"])[2]
    for value, variable, spec in zip(given, variables, params["in_specs"], strict=True):
        whole, shape = shape_of(value), variable.aval.shape
        indices = [_index_along(reader, axes) for axes in _cuts(reader, spec, len(whole))]
        starts = [reader.number(i, "a shard") * n for i, n in zip(indices, shape, strict=True)]
        window = Window.box(whole, starts, shape)
        shards.append(value if shape == whole else read(reader, value, window, shape))
    reader.mesh = params["mesh"]
    made = reader.run(reader.body(params["jaxpr"]), shards)
    reader.mesh = outer
    if per_chip:
        return made
    results = zip(made, equation.made, params["out_specs"], strict=True)
    return [
        _alike(reader, equation, _assembled(reader, x, a.shape, spec)) for x, a, spec in results
    ]


def _alike(reader: Reader, equation: Equation, result: Any) -> Any:
    """XLA may take any chip's copy of a result, or parts of several, so they must be proved equal.
    Known numbers that differ count as data, and so steer nothing."""
    rows = _rows(reader, tuple(a for a in reader.axes if a in equation.params["newly_manual_axes"]))
    if (table := as_table(result)) is not None:
        bits = bits_of(compact(table))
        if len(bits) == 1 or (bits[rows] == bits[rows[:, :1]]).all():
            return result
    result = reader.data(result)
    reader.trace.replicas.append((result.value, rows, reader.source))
    return result


def _cuts(reader: Reader, spec: Any, rank: int) -> list[tuple[Any, ...]]:
    """The axes of the mesh along which each dimension is cut."""
    return [_axes(reader, names or ()) for names in (*spec.partitions, *[()] * rank)[:rank]]


def _assembled(reader: Reader, shard: Any, whole: Shape, spec: Any) -> Any:
    cuts = _cuts(reader, spec, len(whole))
    if spec.unreduced:
        if shard.dtype == bool:
            raise reader.unreadable("a `shard_map` gives unreduced booleans")
        addends = _rows(reader, tuple(axis for axis in reader.axes if axis in spec.unreduced))
        combiner = versions.pending(spec)
        shard = native(reader, "all_reduce", addends, shard, shape_of(shard), combiner)
    groups = _rows(reader, sum(cuts, ()))
    if groups.shape[1] == 1:
        return shard
    # From [members along each dimension, then the shard's own] to [member, own] for each.
    shape = [*(math.prod(reader.axes[axis] for axis in axes) for axes in cuts), *shape_of(shard)]
    order = [axis + half for axis in range(len(whole)) for half in (0, len(whole))]
    gathered = native(reader, "assemble", groups, shard, whole)
    return reshaped(reader, permuted(reader, gathered, shape, order), whole)


def _plain_name(equation: Equation) -> str:
    """The variants of a collective differ only in the types that JAX gives their values."""
    return re.sub("^unreduced_|_invariant$|_reduced$", "", equation.name)


def groups_of(reader: Reader, equation: Equation) -> np.ndarray:
    """A row of chips for each group, in the order of its members."""
    if reader.kernel or not reader.active.all():
        raise reader.unreadable(
            f"`{equation.name}` stands in a kernel, or in a branch or a loop that only some chips "
            "take, where the others may never join it"
        )
    params = equation.params
    rows = _rows(reader, _axes(reader, params.get("axis_name", params.get("axes"))))
    if (parts := params.get("axis_index_groups")) is None:
        return rows
    covers = sorted(member for part in parts for member in part) == list(range(rows.shape[1]))
    if not covers or len(set(map(len, parts))) > 1:
        raise reader.unreadable("`axis_index_groups` must part the axis into equal groups")
    return rows[:, np.array(parts)].reshape(-1, len(parts[0]))


def _senders(reader: Reader, perm: Any, groups: np.ndarray) -> np.ndarray:
    if (np.diff(groups) < 0).any():
        raise reader.unreadable(
            "`ppermute` names its axes in another order than the mesh's, which versions of JAX "
            "read differently; use the mesh's order"
        )
    for entry in perm:
        if len(entry) != 2 or not all(hasattr(end, "__index__") for end in entry):
            raise reader.ill_formed(0, f"has a ppermute with {entry}, which is no two members")
    pairs, members = np.array(perm, int).reshape(-1, 2), groups.shape[1]
    for index in pairs[(pairs >= members) | (pairs < -members)]:
        raise reader.ill_formed(0, f"has a ppermute that names member {index} of {members}")
    if any(len(set(ends)) < len(ends) for ends in (pairs % members).T.tolist()):
        raise reader.unreadable("`ppermute` names a sender or a receiver twice")
    senders = np.full(reader.chips, -1)
    senders[groups[:, pairs[:, 1]]] = groups[:, pairs[:, 0]]
    return senders


@rule("ppermute", "axis_name perm")
def _ppermute(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    if equation.parsed is None or reader.kernel or not reader.active.all():
        equation.parsed = _senders(reader, equation.params["perm"], groups_of(reader, equation))
    senders, results = equation.parsed, list[Any]()
    for value in given:
        shape, table = shape_of(value), as_table(value)
        sent = steps.Permute(senders, math.prod(shape) * value.dtype.itemsize)
        results.append(reader.record(sent, [value]))
        if table is not None and reader.chips * compact(table)[0].size <= TABLE_ELEMENTS:
            arrived = compact(table)[senders % len(table)]
            arrived[senders < 0] = 0
            results[-1] = spread(arrived, shape)
    return results


def native(
    reader: Reader, kind: str, groups: np.ndarray, value: Any, shape: Shape, *options: Any
) -> Any:
    """The result, at this shape. Where the operand is known, so are a reduction and a move."""
    size, members = math.prod(shape_of(value)), groups.shape[1]
    step = steps.Native(kind, groups, size * value.dtype.itemsize, *options)
    is_small = reader.is_sure(value.dtype) and 0 < groups.size * members * size <= TABLE_ELEMENTS
    table = flat_table(value) if is_small and kind not in ("reduce_scatter", "broadcast") else None
    if table is None:
        return reader.record(step, [value], shape)
    if kind != "assemble":  # The messages are sent all the same.
        reader.record(step, [value], shape)
    group, member = np.divmod(np.argsort(groups, axis=None), members)
    table = table[groups[group] % len(table)]  # Each chip's view of its group.
    if kind == "all_reduce":
        table = UFUNCS[step.combiner].reduce(table, 1, value.dtype)
    elif kind == "all_to_all":
        table = table.reshape(reader.chips, members, members, -1)[range(reader.chips), :, member]
    return table.reshape(reader.chips, *shape)


@rule("psum psum_invariant pmax pmin", "axes axis_index_groups")
@rule("unreduced_psum unreduced_pmax unreduced_pmin", "axes")
def _all_reduce(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    groups, combiner = groups_of(reader, equation), _COMBINERS.get(_plain_name(equation), "sum")
    if combiner == "sum" and any(value.dtype == bool for value in given):
        return None
    return [native(reader, "all_reduce", groups, x, shape_of(x), combiner) for x in given]


@rule(
    "all_gather all_gather_invariant all_gather_reduced",
    f"{_GROUPS} all_gather_dimension axis_size tiled",
)
@rule("reduce_scatter unreduced_reduce_scatter", f"{_GROUPS} scatter_dimension axis_size tiled")
@rule("all_to_all", f"{_GROUPS} split_axis concat_axis tiled")
def _in_parts(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    """In a trace the members' parts lie end to end, and in JAX along any axis."""
    (value,), shape, params = given, equation.made[0].shape, equation.params
    groups, kind = groups_of(reader, equation), _plain_name(equation)
    members, lengths = groups.shape[1], shape_of(value)
    if kind == "reduce_scatter" and value.dtype == bool:
        return None
    if (axis := params.get("split_axis", params.get("scatter_dimension"))) is not None:
        parts = math.prod(lengths[:axis]), members, math.prod(lengths[axis:]) // members
        value = permuted(reader, value, parts, (1, 0, 2))
    value = native(reader, kind, groups, value, shape)
    if (axis := params.get("concat_axis", params.get("all_gather_dimension"))) is not None:
        parts = members, math.prod(shape[:axis]), math.prod(shape[axis:]) // members
        value = permuted(reader, value, parts, (1, 0, 2))
    return [reshaped(reader, value, shape)]


@rule("pbroadcast", "axis_name source")
def _broadcast(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    groups, (value,), root = groups_of(reader, equation), given, equation.params["source"]
    if not 0 <= root < groups.shape[1]:
        return None
    return [native(reader, "broadcast", groups, value, shape_of(value), "sum", root)]
