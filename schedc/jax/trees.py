"""An exchange of every leaf of a tree: which leaves travel together, and their derivatives."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from schedc.ir import dtypes
from schedc.jax import axes
from schedc.jax.exchange import Exchange
from schedc.jax.schedules import nbytes, run
from schedc.support.errors import SchedcError, warn

Leaves = dict[int, Any]
"""Some leaves of a tree, by their numbers."""


def apply(exchange: Exchange, tree: Any) -> Any:
    """The exchange on every leaf."""
    leaves, structure = jax.tree.flatten(tree)
    is_alone = exchange.stateless().members() == 1
    payloads = {i: x for i, x in enumerate(leaves) if _is_payload(x) and not is_alone}
    results: Leaves = {}
    for own, alike in together(exchange, axes.as_varying(payloads, exchange.span())):
        xs = list(alike.values())
        inexact = _both_ways if exchange.backward else _floats
        function = inexact if jnp.issubdtype(xs[0].dtype, jnp.inexact) else _integers
        results |= zip(alike, function(own, xs), strict=True)
    found = [results[i] if i in results else exchange.by_xla(x) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, found)


def _is_payload(x: Any) -> bool:
    """Constants stay constants, as in `psum(1, "x")`, and XLA has the types that schedc lacks."""
    if not isinstance(x, jax.core.Tracer):
        return False
    kind = jax.typeof(x)
    return kind.size > 0 and kind.dtype.name in dtypes.NAMES and not kind.manual_axis_type.unreduced


def together(exchange: Exchange, leaves: Leaves) -> list[tuple[Exchange, Leaves]]:
    """The leaves in the lists that share their messages, each with its own exchange."""
    alike: dict[Any, Leaves] = defaultdict(dict)
    for i, x in leaves.items():
        # In one bucket, a leaf would come to vary along every axis that another varies along.
        varying = axes.varies(x).union(exchange.span(), axes.named_in(*axes.typed_spec(x)))
        alike[exchange.compresses(x), jnp.issubdtype(x.dtype, jnp.inexact), varying][i] = x
    kinds = ((exchange if key[0] else exchange.dense(), xs) for key, xs in alike.items())
    parts = [(own, part) for own, xs in kinds for part in _parts(own, xs)]
    largest = max((nbytes(part.values()) for own, part in parts if own.compression), default=0)
    if largest:
        warn_if_gathered(jax.sharding.get_abstract_mesh().auto_axes)
    return [(replace(own, minor=nbytes(part.values()) < largest), part) for own, part in parts]


def _parts(exchange: Exchange, xs: Leaves) -> Iterable[Leaves]:
    """Past `bucket_bytes`, arrays that can be cut go by dtype, into flat buckets. Others fill lists
    of that size, in the order of their shapes, so that most lists share a schedule."""
    if nbytes(xs.values()) <= exchange.bucket_bytes:
        return [xs]
    parts: dict[Any, Leaves] = defaultdict(dict)
    if exchange.cuts_arrays:
        for i, x in xs.items():
            parts[x.dtype][i] = x
        return parts.values()
    number = room = 0
    for i, x in sorted(xs.items(), key=lambda pair: pair[1].shape):
        if x.nbytes > room:
            number, room = number + 1, exchange.bucket_bytes
        parts[number][i], room = x, room - x.nbytes
    return parts.values()


def warn_if_gathered(sharding: Iterable[Any]) -> None:
    """Of these axes, which may shard an array that has to be whole to be compressed."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and (free := {axis for axis in sharding if mesh.shape[axis] > 1}):
        warn(
            f"this shard_map leaves {axes.listed(free)} to XLA, which gathers any array that is "
            "sharded there before it is compressed, and so may send more than without "
            "compression; for sharded parameters use schedc.jax.value_and_grad or "
            "schedc.optax.replica_mean under plain jit"
        )


def _run(exchange: Exchange, xs: list[Any]) -> list[Any]:
    """Under `vmap`, dense examples share a kernel. Compressed ones must not share scales."""

    def as_last_dimension(size: int, batched: list[list[bool]], arrays: list[Any]) -> Any:
        def moved(source: int, target: int, ys: list[Any]) -> list[Any]:
            pairs = zip(ys, batched[0], strict=True)
            return [jnp.moveaxis(y, source, target) if has_batch else y for y, has_batch in pairs]

        return moved(-1, 0, _run(exchange, moved(0, -1, arrays))), batched[0]

    if exchange.backend != "pallas" or not axes.are_manual(exchange.along):
        return run(exchange, xs)
    rule = None if exchange.compression else as_last_dimension
    return axes.call_kernel(functools.partial(run, exchange), xs, rule)


def _integers(exchange: Exchange, xs: list[Any]) -> list[Any]:
    """They are added in their own type, as XLA adds them."""
    if exchange.kind != "mean" or len(exchange.group_sizes) > 1:
        return _run(exchange, xs)
    return [total / exchange.members() for total in _run(replace(exchange, kind="sum"), xs)]


_floats = jax.custom_jvp(_run, nondiff_argnums=(0,))


@_floats.defjvp
def _floats_jvp(exchange: Exchange, primals: Any, tangents: Any) -> Any:
    """Tangents go exactly, through XLA. The transpose of a sum then costs no traffic at all."""
    if exchange.kind in ("max", "min"):
        raise SchedcError(
            f"p{exchange.kind} has no derivative, as in jax.lax; put jax.lax.stop_gradient round "
            "its argument"
        )
    changes = list(map(exchange.by_xla, axes.as_varying(tangents[0], exchange.span())))
    return _floats(exchange, *primals), changes


_both_ways = jax.custom_vjp(_run, nondiff_argnums=(0,))
_both_ways.defvjp(
    lambda exchange, xs: (_both_ways(exchange, xs), None),
    lambda exchange, _, cotangents: (apply(exchange.transposed(), cotangents),),
)
