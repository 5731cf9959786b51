"""Gradients of Flax NNX models that cross the replicas' axis through schedc."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
from jax.sharding import Mesh

from schedc.ir.codec import Compressor
from schedc.jax import Options, gradients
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

    The `Rngs` and batch statistics of all arguments advance, but what `fun` does to other
    attributes, as by `model.train()`, stays within it. `argnums` names one argument, or with
    `nnx.DiffState` some of its variables; for several models, make that argument a tuple.
    `param_specs` is a tree like `nnx.state(model, nnx.Param)`, or what `nnx.get_partition_spec`
    gives for the whole state. The other arguments are those of `schedc.jax.value_and_grad`.
    """
    if not isinstance(argnums, int | nnx.DiffState):
        raise SchedcError(f"argnums must name one argument, not {argnums}; pass models as a tuple")
    if options.keys() & {"micro_batches", "weights"}:
        raise SchedcError(
            "micro-batches cannot advance a model's variables in turn; give the parameters of "
            "nnx.split(model, nnx.Param, ...) to schedc.jax.value_and_grad"
        )
    chosen = nnx.DiffState(argnums, nnx.Param) if isinstance(argnums, int) else argnums
    if isinstance(param_specs, nnx.Module | nnx.State):
        param_specs = _filtered(param_specs, chosen.filter)

    def pure(params: Any, given: Any) -> Any:
        """The loss of copies of the arguments, with its `aux` and the variables it wrote."""
        leaves, structure = jax.tree.flatten(given, is_leaf=_has_state)
        copies = nnx.clone(list(filter(_has_state, leaves)))
        own = iter(copies)
        leaves = [next(own) if _has_state(x) else x for x in leaves]
        args, kwargs = jax.tree.unflatten(structure, leaves)
        nnx.update(args[chosen.argnum], params)
        before = {path: jax.tree.leaves(x) for path, x in nnx.to_flat_state(nnx.state(copies))}
        outputs = fun(*args, **kwargs)
        value, aux = outputs if has_aux else (outputs, None)
        variables = nnx.to_flat_state(nnx.state(copies))
        written = [(path, x) for path, x in variables if _ids(x) != _ids(before.get(path))]
        return value, (aux, nnx.from_flat_state(written))

    how: dict[str, Any] = {"compression": compression, "rows": rows, "mesh": mesh, **options}
    exact = gradients.value_and_grad(pure, axis_name, param_specs, has_aux=True, **how)

    @functools.wraps(fun)
    def advancing(*args: Any, **kwargs: Any) -> Any:
        if not all(map(_has_state, jax.tree.leaves(args[chosen.argnum], is_leaf=_has_state))):
            raise SchedcError(
                f"argument {chosen.argnum} holds more than models and variables, which would get "
                "no gradient; wrap its arrays in nnx.Param, or use schedc.jax.value_and_grad"
            )
        params = nnx.state(args[chosen.argnum], chosen.filter)
        (value, (aux, written)), found = exact(params, (args, kwargs))
        leaves = jax.tree.leaves((args, kwargs), is_leaf=_has_state)
        nnx.update(list(filter(_has_state, leaves)), written)
        return (value, aux) if has_aux else value, found

    return advancing


def _has_state(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _ids(tree: Any) -> list[int]:
    return list(map(id, jax.tree.leaves(tree)))


def _filtered(specs: Any, wanted: Any) -> Any:
    """Without the specs of batch statistics and `Rngs`."""
    state = specs if isinstance(specs, nnx.State) else nnx.state(specs)
    return nnx.filter_state(state, nnx.Any(wanted, lambda _, x: not _has_state(x)))
