"""A chip and its groups: sending within them, and the chunks that differ from chip to chip."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from schedc.backends.ppermute.runtime.interface import (
    AXES,
    CHIPS,
    FAILED_CHIPS,
    MESH_AXES,
    MESH_SHAPE,
    TOPOLOGY,
)


class Chip:
    """The chip that runs the code. `row` counts the live chips before it.

    The device at index i along `axes` plays row `placement[i]`, and `indices` is the inverse.
    """

    def __init__(self, axis_name: Any, placement: Any = None) -> None:
        self.axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
        try:
            shape = {axis: lax.axis_size(axis) for axis in self.axes}
        except NameError as error:
            raise ValueError(f"per_device must run in a shard_map over {self.axes}") from error
        wrong_shape = placement is None and self.axes == MESH_AXES and shape != MESH_SHAPE
        if wrong_shape or np.prod(list(shape.values())) != CHIPS:
            raise ValueError(f"{TOPOLOGY} needs {CHIPS} chips, as in {MESH_SHAPE}, not {shape}")
        in_order = [axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in shape]
        if len(in_order) == len(self.axes) and tuple(in_order) != self.axes:
            raise ValueError(f"the axes {self.axes} must be in the mesh's order, {in_order}")
        rows = np.arange(CHIPS) if placement is None else np.asarray(placement)
        if rows.ndim != 1 or sorted(rows.tolist()) != list(range(CHIPS)):
            raise ValueError(f"placement must list 0 to {CHIPS - 1} once each, not {placement}")
        self.placed, self.indices = placement is not None, np.argsort(rows)
        self.row = lax.axis_index(self.axes)
        if (rows != np.arange(CHIPS)).any():
            self.row = self.own(rows)

    def own(self, table: Any) -> Any:
        """This chip's entry of a table with one for each."""
        return lookup(jnp.asarray(table, "int32"), self.row)

    def permute(self, x: Any, pairs: Any) -> Any:
        """For each pair of rows, the first one's `x` goes to the second. Other chips get zeros."""
        if not self.placed or set(self.axes) <= set(jax.sharding.get_abstract_mesh().manual_axes):
            return lax.ppermute(x, self.axes, list(map(tuple, self.indices[pairs].tolist())))
        # Under vmap, ppermute takes only one axis, and only if everyone sends.
        senders, everyone = np.full(CHIPS, -1), x[None]
        src, dst = pairs.T
        senders[dst] = self.indices[src]
        for axis in reversed(self.axes):
            everyone = lax.all_gather(everyone, axis, tiled=True)
        sender = self.own(senders)
        return jnp.where(sender < 0, jnp.zeros_like(x), everyone[sender])


def varying(tree: Any, *others: Any) -> Any:
    """The arrays typed as varying along every mesh axis that one of them, or of `others`, does."""

    def axes(array: Any) -> Any:
        return jax.typeof(array).manual_axis_type.varying

    def cast(array: Any) -> Any:
        missing = tuple(sorted(wanted - axes(array), key=str))
        return lax.pcast(array, missing, to="varying") if missing else array

    wanted = frozenset().union(*map(axes, jax.tree.leaves((tree, others))))
    return jax.tree.map(cast, tree)


def lookup(table: Any, index: Any) -> Any:
    return lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def on_the_wire(collective: Any, x: Any, *arguments: Any, **options: Any) -> Any:
    """A collective that only moves data. XLA may widen 16-bit floats, but leaves integers be."""
    # A TPU sends bfloat16 as it is, and would copy it to call it something else.
    on_tpu = "TPU" in str(jax.sharding.get_abstract_mesh().abstract_device)
    if x.dtype not in ("bfloat16", "float16") or (on_tpu and x.dtype == "bfloat16"):
        return collective(x, *arguments, **options)

    @jax.custom_jvp
    def move(x: Any) -> Any:
        return collective(x.view("uint16"), *arguments, **options).view(x.dtype)

    move.defjvps(lambda tangent, *_: collective(tangent, *arguments, **options))
    return move(x)


class Group:
    """The chips that differ from this one only along `axes`. `position` is its place among them."""

    def __init__(self, chip: Any, *axes: str) -> None:
        live = np.ones(CHIPS + len(FAILED_CHIPS), bool)
        live[FAILED_CHIPS] = False
        grid = np.where(live, live.cumsum() - 1, -1).reshape(tuple(AXES.values()))
        grid = np.moveaxis(grid, [list(AXES).index(axis) for axis in axes], range(-len(axes), 0))
        lines = grid.reshape(-1, np.prod([AXES[axis] for axis in axes], dtype=int))
        self.chip = chip
        self.groups = [line[line >= 0].tolist() for line in lines if line.max() >= 0]
        self.size = max(map(len, self.groups))
        self.position = chip.own(self.per_chip(lambda group: range(len(group))))

    def per_chip(self, values_of: Any) -> Any:
        """A table with one entry for each chip, from a function of its group's rows."""
        table = np.zeros(CHIPS, int)
        for group in self.groups:
            table[group] = values_of(group)
        return table

    def permute(self, x: Any, senders: Any, receivers: Any) -> Any:
        """In every group, each sender's `x` goes to its receiver. Other members get zeros."""
        if np.array_equal(senders, receivers):
            return x
        pairs = np.array(self.groups)[:, np.column_stack([senders, receivers])].reshape(-1, 2)
        return on_the_wire(self.chip.permute, x, pairs)


class Ring:
    """A group whose members all do the same, each shifted by its own place on a ring or torus.

    A shift is the number of a point of the `dims` grid, or its negative for the way back. Wrapping
    round axis `a` also moves by `twist[a]`. `order[p]` is the member at point `p`.
    """

    def __init__(self, group: Any, dims: Any = None, twist: Any = (), order: Any = None) -> None:
        self.group, self.dims, self.twist, self.order = group, dims or (group.size,), twist, order
        self.point = group.position
        if order is not None:
            self.point = lookup(jnp.asarray(np.argsort(order), "int32"), group.position)

    def member(self, shift: Any, points: Any = None) -> Any:
        """The member at this shift from the chip, or from each of `points`."""
        points = self.point if points is None else points
        xp = np if isinstance(points, np.ndarray) else jnp
        if len(self.dims) == 1:
            moved = (points + shift) % self.dims[0]
        else:
            dims = np.array(self.dims)
            strides = dims.prod() // dims.cumprod()
            steps = xp.sign(shift) * (abs(shift) // strides % dims)
            places = points[..., None] // strides % dims + steps
            if self.twist:
                places += ((places // dims)[..., None] * np.array(self.twist)).sum(axis=-2)
            moved = (places % dims * strides).sum(axis=-1)
        return moved if self.order is None else xp.asarray(self.order)[moved]

    def permute(self, x: Any, sender: int, receiver: int) -> Any:
        points = np.arange(self.group.size)
        return self.group.permute(x, self.member(sender, points), self.member(receiver, points))

    def send(self, x: Any, shift: int) -> Any:
        """Every member sends `x` on by `shift`."""
        return self.permute(x, 0, shift)


def take(array: Any, start: Any, rows: int) -> Any:
    return lax.dynamic_slice_in_dim(array, start, rows, allow_negative_indices=False)


def put(array: Any, start: Any, rows: Any) -> Any:
    return lax.dynamic_update_slice_in_dim(array, rows, start, 0, allow_negative_indices=False)


def blank(size: int, like: Any) -> Any:
    """Memory that will be written before it is read, and so need not be cleared."""
    # `vmap` would batch a bare `lax.empty`, and with it results that `jacfwd` needs unbatched.
    whole = jax.P() if jax.sharding.get_abstract_mesh().explicit_axes else None
    empty = jax.custom_batching.sequential_vmap(
        lambda: lax.empty((size,), like.dtype, out_sharding=whole)
    )
    return varying(empty(), like)


class Shards:
    """Where a ring's shards lie in a flat array: from `start` on, with `length` elements each.

    Chunks have the shape (rows, *tile). A TPU can address whole tiles without moving them.
    """

    def __init__(self, ring: Any, length: int, start: int = 0, tile: Any = ()) -> None:
        self.ring, self.length, self.start, self.tile = ring, length, start, tile
        self.row = int(np.prod(tile))

    def read(self, array: Any, shift: int, start: int = 0, stop: Any = None) -> Any:
        """Elements [start:stop] of the shard of the member at `shift` from this chip."""
        first, *others = self.terms(array, shift, start, stop)
        return sum(others, first)

    def terms(self, array: Any, shift: int, start: int = 0, stop: Any = None) -> Any:
        """Those elements of each array in a list, which stands for their sum."""
        first, rows = self.first_row(shift, start), ((stop or self.length) - start) // self.row
        terms = array if isinstance(array, list) else [array]
        return [take(self.tiled(term), first, rows) for term in terms]

    def write(self, array: Any, chunk: Any, shift: int, start: int = 0) -> Any:
        return put(self.tiled(array), self.first_row(shift, start), self.tiled(chunk)).reshape(-1)

    def tiled(self, array: Any) -> Any:
        return array.reshape(-1, *self.tile)

    def first_row(self, shift: int, start: int) -> Any:
        return (
            self.ring.member(shift) * (self.length // self.row) + (self.start + start) // self.row
        )

    def elements(self, shift: int, start: int = 0, stop: Any = None) -> Any:
        """The numbers of those elements in the op's data."""
        return self.ring.member(shift) * self.length + jnp.arange(start, stop or self.length)


def own_shard(group: Any, array: Any, tile: Any = ()) -> Any:
    tiles = array.reshape(-1, *tile)
    rows = len(tiles) // group.size
    return take(tiles, group.position * rows, rows).reshape(-1)


def embed(group: Any, shard: Any, tile: Any = ()) -> Any:
    """Zeros for every member, with `shard` as this chip's own."""
    tiles = shard.reshape(-1, *tile)
    zeros = jnp.zeros_like(tiles, shape=(group.size * len(tiles), *tile))
    return put(zeros, group.position * len(tiles), tiles).reshape(-1)
