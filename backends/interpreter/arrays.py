"""Arguments, buffers and the local ops that `ir.reference` lacks. A numpy plan holds a copy.

Arrays have a row for each live chip, and `groups` lists the rows of each group in member order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from schedc.backends.interpreter.player import Player, Table, windows
from schedc.codecs.state import State, checked_tree, described
from schedc.ir.reference import join
from schedc.support.errors import SchedcError


def checked(what: str, given: Any, leading: Any, shape: Any, dtype: Any) -> np.ndarray:
    """An array of this type. Floats may be rounded; nothing else may change a value."""
    wanted, dtype = (*leading, *shape), np.dtype(dtype)
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise SchedcError(f"{what} must be an array of shape {wanted}: {error}") from error
    if generality(array.dtype) is None:
        held = f"an array of {array.dtype}" if array.ndim else described(given)
        raise SchedcError(f"{what} must be an array of {dtype} with shape {wanted}, not {held}")
    if array.shape != wanted:
        way_out = f"that is one row of shape {shape} for each of the {leading[0]} chips"
        if what.startswith("state"):
            way_out = "a state belongs to the schedule whose init_state() made it"
        raise SchedcError(f"{what} must have shape {wanted}, not {array.shape}; {way_out}")
    if array.dtype == dtype or not array.size:
        return array if array.size else np.empty(wanted, dtype)
    if generality(array.dtype) > generality(dtype):
        raise SchedcError(
            f"{what} is {array.dtype}, which {dtype} cannot hold; "
            f"convert it with astype({dtype.name!r}), or compile for its own type"
        )
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        lost = np.isfinite(array) & ~np.isfinite(cast) if generality(dtype) else cast != array
    if lost.any():
        value = f"{array.flat[lost.argmax()]}, which is out of the range of {dtype}"
        raise SchedcError(f"{dtype} cannot hold {what}: one value is {value}")
    return cast


def generality(dtype: np.dtype) -> Any:
    """0 for whole numbers, 1 for floats, 2 for complex numbers, and None for anything else."""
    kind = "f" if dtype.name.startswith(("bfloat", "float")) else dtype.kind
    return {"b": 0, "i": 0, "u": 0, "f": 1, "c": 2}.get(kind)


def checked_state(state: Any, chips: int, types: dict[str, Any]) -> State:
    """A State, from one or from the tuple or dict that a checkpoint made of it."""
    if hasattr(state, "keys") and set(state) | {"memory"} == set(types):
        state = [state.get(field) for field in types]
    if not isinstance(state, tuple | list) or len(state) != len(types):
        raise SchedcError(
            f"state must come from init_state() or step(), or be a tuple or dict of its fields "
            f"({', '.join(types)}), not {described(state)}"
        )
    fields = dict(zip(types, state, strict=True))
    fields["memory"] = {} if fields["memory"] is None else fields["memory"]
    for field, given in fields.items():
        fields[field] = checked_tree(checked, f"state.{field}", given, (chips,), types[field])
    state = State(**fields)
    if not 0 <= state.step.min() == state.step.max():
        raise SchedcError(
            f"state.step runs from {state.step.min()} to {state.step.max()}, but all chips must "
            "have taken the same number of steps; restore them from one checkpoint"
        )
    return state


def convert(x: np.ndarray, dtype: Any, largest: float | None = None) -> np.ndarray:
    """`x` as `dtype`. Finite values past `largest` become it."""
    if largest:
        x = np.where(np.isinf(x), x, x.clip(-largest, largest))
    return (x if np.dtype(dtype).kind in "bc" else x.real).astype(dtype)


def junk(shape: tuple[int, int], dtype: Any) -> np.ndarray:
    """What unwritten memory holds: 3 to 99, unlike the next element's and the next chip's."""
    (chips, size), cycle = shape, (3 + 37 * np.arange(97) % 97).astype(dtype)
    return windows(np.tile(cycle, (size + 5 * chips) // 97 + 1), size)[: 5 * chips : 5]


def pad(x: np.ndarray, length: int, count: int, filling: Any) -> np.ndarray:
    """Lengthen each of `count` parts with what `filling` makes."""
    return join([x, filling((len(x), count * length - x.shape[1]), x.dtype)], count)


def groups_along(axes: list[int], dims: tuple[int, ...], chips: np.ndarray) -> list[np.ndarray]:
    """For each group along these axes, its live members' rows."""
    rows = np.full(np.prod(dims), -1)
    rows[chips] = np.arange(len(chips))
    others = [axis for axis in range(len(dims)) if axis not in axes]
    members = int(np.prod([dims[axis] for axis in axes]))
    groups = rows.reshape(dims).transpose(*others, *axes).reshape(-1, members)
    return [group[group >= 0] for group in groups[groups.max(axis=1) >= 0]]


def group_sizes(groups: Sequence[np.ndarray]) -> np.ndarray:
    """The size of each chip's group."""
    sizes = [len(group) for group in groups]
    return np.repeat(sizes, sizes)[np.argsort(np.concatenate(groups))]


def positions(groups: Sequence[np.ndarray]) -> np.ndarray:
    """Each chip's place in its group, where all are of one size."""
    return np.argsort(np.concatenate(groups)) % len(groups[0])


def read_only(array: np.ndarray) -> np.ndarray:
    view = array.view()
    view.flags.writeable = False
    return view


def own(array: np.ndarray) -> np.ndarray:
    """An array that is not writeable is another's, and is copied."""
    return array if array.flags.writeable else array.copy()


class Buffer:
    """Memory with a row for each chip. A `start` in it is a number, or one for each chip.

    `x` is `borrowed` if it is the caller's: it will not change, so only a write needs a copy.
    """

    def __init__(self, x: np.ndarray, borrowed: bool = False) -> None:
        array = np.ascontiguousarray(x.reshape(len(x), -1))
        self.array = read_only(array) if borrowed else own(array)

    def origins(self, start: Any) -> np.ndarray:
        """Where `start` is for each chip, in the array seen flat."""
        return start + np.arange(len(self.array)) * self.array.shape[1]

    def read(self, start: Any = 0, size: int | None = None) -> np.ndarray:
        if isinstance(start, int):
            return read_only(self.array[:, start:][:, :size])
        return windows(self.array.reshape(-1), size or 0)[self.origins(start)]

    def take(self, start: Any = 0, size: int | None = None) -> np.ndarray:
        """As an array that shares no memory with any other."""
        value = self.read(start, size)
        if size is None:
            value, self.array = self.array, value
        return own(value)

    def write(self, start: Any, x: np.ndarray) -> None:
        self.array, x = own(self.array), x.reshape(len(x), -1)
        if isinstance(start, int):
            self.array[:, start : start + x.shape[1]] = x
        else:
            windows(self.array.reshape(-1), x.shape[1])[self.origins(start)] = x

    def fill(self, start: Any, size: int, filling: Any) -> None:
        self.write(start, filling((len(self.array), size), self.array.dtype))

    def embed(self, start: Any, shard: np.ndarray, position: np.ndarray, members: int) -> None:
        """A shard of junk for each member, but for the chip's own."""
        self.fill(start, members * shard.shape[1], junk)
        self.write(start + position * shard.shape[1], shard)

    def play(self, start: Any, size: int, groups: Any, table: Table, **options: Any) -> None:
        """Carry out a table on `size` elements, and on the scratch after them."""
        self.array = own(self.array)
        unit = size // (table.slots * table.lanes)
        Player(table, groups, self.array, self.origins(start), unit, **options).play()
