"""Gradients of Flax NNX models that cross the replicas' axis through schedc."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
from jax.sharding import Mesh

from schedc.ir.codec import Compressor
from schedc.jax.exchange import Options
from schedc.jax.gradients import Exact
from schedc.jax.gradients.replicas import Replicas
from schedc.support.errors import SchedcError

try:
    from flax import nnx
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("schedc.nnx needs flax: pip install flax", name="flax") from error

__all__ = ["value_and_grad"]


def value_and_grad(
    fun: Callable[..., Any],
    axis_name: Any,
    param_specs: Any = None,
    *,
    compression: Compressor | str | None = None,
    argnums: int | nnx.DiffState = 0,
    has_aux: bool = False,
    rows: bool = False,
    mesh: Mesh | None = None,
    **options: Unpack[Options],
) -> Callable[..., Any]:
    """`flax.nnx.value_and_grad(fun)`, with gradients that cross `axis_name` through schedc.

    The `Rngs` and batch statistics of all arguments advance. `argnums` names one argument, or with
    `nnx.DiffState` some of its variables; for several models, make that argument a tuple.
    `param_specs` is a tree like `nnx.state(model, nnx.Param)`, or what `nnx.get_partition_spec`
    gives for the whole state. The other arguments are those of `schedc.jax.value_and_grad`.
    """
    if not isinstance(argnums, int | nnx.DiffState):
        raise SchedcError(f"argnums must name one argument, not {argnums}; pass models as a tuple")
    chosen = nnx.DiffState(argnums, nnx.Param) if isinstance(argnums, int) else argnums
    if isinstance(param_specs, nnx.Module | nnx.State):
        param_specs = _filtered(param_specs, chosen.filter)
    exact = Exact(axis_name, param_specs, compression, rows, mesh, options)
    plain = nnx.value_and_grad(fun, argnums=argnums, has_aux=has_aux)

    @functools.wraps(fun)
    def gradients(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=_has_state)
        objects = [x for x in leaves if _has_state(x)]
        graph, state = nnx.split(objects)

        def pure(params: Any) -> Any:
            copies = nnx.merge(graph, state, copy=True)
            own = iter(copies)
            args, kwargs = jax.tree.unflatten(
                structure, [next(own) if _has_state(x) else x for x in leaves]
            )
            nnx.update(args[chosen.argnum], params)
            before = _arrays(nnx.state(copies))
            outputs, found = plain(*args, **kwargs)
            written = [
                (path, variable)
                for path, variable in nnx.to_flat_state(nnx.state(copies))
                if _arrays(variable).keys() - before.keys()
            ]
            return (outputs, nnx.from_flat_state(written)), found

        params = nnx.state(args[chosen.argnum], chosen.filter)
        replicas = Replicas.of(axis_name, mesh, (params, args))
        (outputs, written), found = exact(pure, params, replicas)
        nnx.update(objects, written)
        return outputs, found

    return gradients


def _has_state(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _arrays(tree: Any) -> dict[int, Any]:
    return {id(x): x for x in jax.tree.leaves(tree)}


def _filtered(specs: Any, wanted: Any) -> Any:
    """Without the specs of batch statistics and `Rngs`."""
    state = specs if isinstance(specs, nnx.State) else nnx.state(specs)
    return nnx.filter_state(state, nnx.Any(wanted, lambda _, x: not _has_state(x)))
