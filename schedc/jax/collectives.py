"""`psum` and its kin, with the arguments and the corner cases of `jax.lax`'s, and their mesh."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from schedc.backends.ppermute import mesh_artifact
from schedc.ir.codec import Compressor
from schedc.jax.axes import AxisName
from schedc.jax.exchange import SMALL, Exchange, IndexGroups, Options, Transport
from schedc.jax.schedules import apply
from schedc.support.errors import SchedcError, one_of
from schedc.topology.devices import as_list
from schedc.topology.topology import Topology, as_topology


def psum(
    tree: Any,
    axis_name: AxisName,
    topology: Topology | str | None = None,
    algorithm: str = "auto",
    compression: Compressor | str | None = None,
    *,
    axis_index_groups: IndexGroups = None,
    **transport: Unpack[Transport],
) -> Any:
    """As `jax.lax.psum`, by a proved schedule. The leaves of `tree` share their messages.

    Args:
        axis_name: A mesh axis of the enclosing `shard_map`, or a tuple of them in any order.
        compression: A codec without state, such as "int8". Only floats are compressed.
        axis_index_groups: Lists of indices along the axes, each of which has a sum of its own.
        topology, algorithm, transport: See `Options`.
    """
    options = Options(topology=topology, algorithm=algorithm, **transport)
    return apply(Exchange.of("sum", axis_name, compression, options, axis_index_groups), tree)


def pmean(
    tree: Any,
    axis_name: AxisName,
    topology: Topology | str | None = None,
    algorithm: str = "auto",
    compression: Compressor | str | None = None,
    *,
    axis_index_groups: IndexGroups = None,
    **transport: Unpack[Transport],
) -> Any:
    """As `jax.lax.pmean`, with the arguments of `psum`. A float16 mean that fits is finite."""
    options = Options(topology=topology, algorithm=algorithm, **transport)
    return apply(Exchange.of("mean", axis_name, compression, options, axis_index_groups), tree)


def pmax(
    tree: Any,
    axis_name: AxisName,
    topology: Topology | str | None = None,
    algorithm: str = "auto",
    *,
    axis_index_groups: IndexGroups = None,
    **transport: Unpack[Transport],
) -> Any:
    """As `jax.lax.pmax`, with the arguments of `psum` but no compression."""
    options = Options(topology=topology, algorithm=algorithm, **transport)
    return apply(Exchange.of("max", axis_name, None, options, axis_index_groups), tree)


def pmin(
    tree: Any,
    axis_name: AxisName,
    topology: Topology | str | None = None,
    algorithm: str = "auto",
    *,
    axis_index_groups: IndexGroups = None,
    **transport: Unpack[Transport],
) -> Any:
    """As `jax.lax.pmin`, with the arguments of `psum` but no compression."""
    options = Options(topology=topology, algorithm=algorithm, **transport)
    return apply(Exchange.of("min", axis_name, None, options, axis_index_groups), tree)


def psum_scatter(
    tree: Any,
    axis_name: AxisName,
    topology: Topology | str | None = None,
    algorithm: str = "auto",
    compression: Compressor | str | None = None,
    *,
    scatter_dimension: int = 0,
    tiled: bool = False,
    axis_index_groups: IndexGroups = None,
    backward_compression: Compressor | str | None = None,
    **transport: Unpack[Transport],
) -> Any:
    """As `jax.lax.psum_scatter`, with the arguments of `psum`.

    `backward_compression` is a codec for the gather of cotangents, which is otherwise exact.
    """
    options = Options(topology=topology, algorithm=algorithm, **transport)
    exchange = Exchange.of(
        "reduce_scatter", axis_name, compression, options, axis_index_groups, backward_compression
    )
    if not exchange.along:
        return tree

    def to_front(x: Any) -> Any:
        _check_dimension("scatter_dimension", scatter_dimension, jnp.ndim(x))
        check_parts(x, scatter_dimension, exchange.members(), tiled)
        return jnp.moveaxis(x, scatter_dimension, 0)

    parts = apply(exchange, jax.tree.map(to_front, tree))
    return jax.tree.map(lambda y: jnp.moveaxis(y, 0, scatter_dimension) if tiled else y[0], parts)


def all_gather(
    tree: Any,
    axis_name: AxisName,
    topology: Topology | str | None = None,
    algorithm: str = "auto",
    compression: Compressor | str | None = None,
    *,
    axis: int = 0,
    tiled: bool = False,
    to: Literal["varying", "invarying", "reduced"] = "varying",
    axis_index_groups: IndexGroups = None,
    backward_compression: Compressor | str | None = None,
    **transport: Unpack[Transport],
) -> Any:
    """As `jax.lax.all_gather`, with the arguments of `psum`.

    `to="invarying"` types the result as replicated, and then no cotangent has to travel.
    Otherwise `backward_compression` is a codec for their scatter, which is by default exact.
    """
    options = Options(topology=topology, algorithm=algorithm, **transport)
    exchange = Exchange.of(
        "all_gather", axis_name, compression, options, axis_index_groups, backward_compression
    )
    one_of("value of to", to, ("varying", "invarying", "reduced"))
    if to != "varying" and exchange.groups:
        raise SchedcError("each of axis_index_groups has a result of its own; use to='varying'")
    exchange = replace(exchange, to=to, backward=None if to == "invarying" else exchange.backward)
    if not exchange.along:
        return tree

    def to_front(x: Any) -> Any:
        _check_dimension("axis", axis, jnp.ndim(x) + (not tiled))
        return jnp.moveaxis(x, axis, 0) if tiled else jnp.asarray(x)[None]

    gathered = apply(exchange, jax.tree.map(to_front, tree))
    return jax.tree.map(lambda y: jnp.moveaxis(y, 0, axis), gathered)


def all_to_all(
    x: Any,
    axis_name: AxisName,
    split_axis: int,
    concat_axis: int,
    *,
    tiled: bool = False,
    compression: Compressor | str | None = None,
    backward_compression: Compressor | str | None = None,
    axis_index_groups: IndexGroups = None,
    **options: Unpack[Options],
) -> Any:
    """As `jax.lax.all_to_all`, of an array or a tree, with the arguments of `psum`.

    Each element is compressed once, and arrays of under 1,024 elements not at all.
    `backward_compression` is a codec for the cotangents, which otherwise travel exactly.
    """
    exchange = Exchange.of(
        "all_to_all", axis_name, compression, options, axis_index_groups, backward_compression
    )
    members = exchange.members()

    def to_parts(x: Any) -> Any:
        """Row i is for member i. The other dimensions keep their order, and so their blocks."""
        _check_dimension("split_axis", split_axis, jnp.ndim(x))
        _check_dimension("concat_axis", concat_axis, jnp.ndim(x))
        check_parts(x, split_axis, members, tiled)
        split = split_axis % x.ndim
        cut = *x.shape[:split], members, x.shape[split] // members, *x.shape[split + 1 :]
        return jnp.moveaxis(x.reshape(cut) if tiled else x, split, 0)

    def joined(parts: Any) -> Any:
        if not tiled:
            return jnp.moveaxis(parts, 0, concat_axis)
        concat = concat_axis % (parts.ndim - 1)
        return jax.lax.collapse(jnp.moveaxis(parts, 0, concat), concat, concat + 2)

    parts = jax.tree.map(to_parts, x)
    if exchange.along:
        parts = apply(replace(exchange, smallest=SMALL), parts)
    return jax.tree.map(joined, parts)


def _check_dimension(what: str, dimension: Any, rank: int) -> None:
    if not isinstance(dimension, int | np.integer) or not -rank <= dimension < rank:
        raise SchedcError(f"{what}={dimension!r} is not among {rank} dimensions; count from 0")


def check_parts(x: Any, dimension: int, members: int, tiled: bool) -> None:
    length = x.shape[dimension]
    if length % members if tiled else length != members:
        rule = f"{members} long, or a multiple of that with tiled=True"
        rule = f"a multiple of {members} long; pad it" if tiled else rule
        raise SchedcError(
            f"dimension {dimension} of {x.shape} cannot be scattered over {members} chips: "
            f"it must be {rule}"
        )


def make_mesh(topology: Topology | str, devices: Any = None) -> jax.sharding.Mesh:
    """A mesh of `devices` (by default all) whose neighbours are neighbours on the wire.

    Its axes are the topology's. With failed chips it has one axis, of the live ones.
    """
    artifact = mesh_artifact(as_topology(topology))
    return artifact.make_mesh(None if devices is None else as_list(devices))
