"""Refusing the programs in which an exchange would silently give wrong steps.

optax shows a transformation neither what stands round it nor where its gradients come from. So
these checks read the states of the optax calls that are running, and the trace so far.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from schedc.jax import axes
from schedc.jax.gradients import LOCAL, summed_along
from schedc.jax.gradients.replicas import by_path
from schedc.optax.provenance import is_argument, is_recorded, maker, operands, sources
from schedc.support.errors import SchedcError, warn

WRAPPERS = {optax.MultiStepsState: "MultiSteps", optax.ApplyIfFiniteState: "apply_if_finite"}
"""Round an exchange, the first keeps sums that a checkpoint takes from one chip, and the second
may skip the exchange on one chip alone, for which the others wait for ever."""

_MIXING = {"reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "dot_general"}
_IN_GRADIENTS = {"sharding_constraint", "reshard", "shard_map", "dot_general", "scan"}
"""Going back from rows of gradients, one of these is the end of the backward pass."""


def misplaced(state: Any, name: str) -> SchedcError:
    """For the state of one of the `WRAPPERS`, which holds that of the transformation `name`."""
    wrapper = WRAPPERS[type(state)]
    wrapped = f"optax.{wrapper}(optimiser, ...)"
    place = f"optax.chain(schedc.optax.{name}(...), {wrapped})"
    if name in ("local_sgd", "diloco"):
        place = f"schedc.optax.{name}({wrapped}, ...)"
    return SchedcError(
        f"optax.{wrapper} stands round schedc.optax.{name}, where it sees gradients that differ "
        f"between replicas; it belongs round the optimiser alone, as in {place}"
    )


def check_under_jit(name: str, rows: Any) -> None:
    for call in _running():
        _refuse_wrapper(name, call)
        if isinstance(call.get("state"), optax.PartitionState) and find(rows, optax.MaskedNode):
            _refuse_parts_that_keep_rows(name, call)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(rows))
    if _follows_a_norm(rows) if is_traced else _follows_an_eager_norm(rows):
        place = "in its inner optimiser" if name == "diloco" else "after it"
        raise SchedcError(
            f"before schedc.optax.{name}, a norm is taken of all replicas' rows together, as by "
            f"clip_by_global_norm, which makes the step too short; put that {place}"
        )


def check_in_shard_map(name: str, gradients: Any, along: axes.Names, extra: Any) -> None:
    if "weights" in extra:
        raise SchedcError(f"{name} takes no weights; multiply each chip's loss by its weight")
    if axes.size(along) == 1 or not any(axes.are_manual((axis,)) for axis in along):
        return
    for call in _running():
        _refuse_wrapper(name, call)
        if _lacks_rows(_kept_earlier(call, gradients), along):
            raise SchedcError(
                f"a transformation before schedc.optax.{name} keeps state of each chip's own "
                "gradients, of which a checkpoint would hold only one chip's; move it after the "
                "exchange"
            )
    traced = [x for x in jax.tree.leaves(gradients) if isinstance(x, jax.core.Tracer)]
    for axis in axes.ordered(axes.checked(along)):
        if traced and axes.size([axis]) > 1:
            _refuse_sums(traced, axis)


def refuse_leaves_without_gradients(name: str, gradients: Any, params: Any) -> None:
    """Equinox gives None for what is frozen or no float."""
    given = by_path(gradients)
    for path in by_path(params):
        if path not in given:
            raise SchedcError(
                f"params{jax.tree_util.keystr(path)} has no gradient; give {name}'s init and "
                "update only the leaves that are trained, as equinox.filter(model, "
                "equinox.is_inexact_array) does, or give it a gradient of zeros"
            )


def _running() -> Iterator[dict[str, Any]]:
    """The variables of each optax call that this one is part of."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("optax."):
            yield dict(frame.f_locals)


def _finished(call: dict[str, Any]) -> list[tuple[Any, Any]]:
    """If the call is a chain's, the `update` and the state of each part that has run."""
    if not {"update_fns", "state", "new_state"} <= call.keys():
        return []
    parts = zip(call["update_fns"], call["state"], call["new_state"], strict=False)
    return [(update, state) for update, state, _ in parts]


def _kept_earlier(call: dict[str, Any], gradients: Any) -> Iterator[Any]:
    """The arrays in those states, less an exchange's own and those of leaves masked from here."""
    leaves = by_path(gradients, is_leaf=lambda x: isinstance(x, optax.MaskedNode))
    masked = {path for path, x in leaves.items() if isinstance(x, optax.MaskedNode)}
    for path, x in by_path([state for _, state in _finished(call)], is_leaf=_is_exchange).items():
        if getattr(x, "ndim", 0) and masked.isdisjoint(path[n:] for n in range(len(path))):
            yield x


def _refuse_wrapper(name: str, call: dict[str, Any]) -> None:
    if type(call.get("state")) in WRAPPERS:
        raise misplaced(call["state"], name)


def _refuse_parts_that_keep_rows(name: str, call: dict[str, Any]) -> None:
    """`optax.apply_updates` would broadcast a parameter to the rows of its update."""
    for label, other in call.get("transforms", {}).items():
        if not find(call["state"].inner_states[label], _is_exchange) and _keeps_rows(other):
            place = "in diloco's inner optimiser" if name == "diloco" else "after that"
            raise SchedcError(
                f"the transformation for {label!r} in optax.partition gets a row for each replica "
                "and keeps them, so its parameters would grow rows; begin it with "
                f"schedc.optax.replica_mean, or put the partition {place}"
            )


def _is_exchange(state: Any) -> bool:
    return hasattr(state, "residual")


def _keeps_rows(other: optax.GradientTransformation) -> bool:
    def update(rows: Any) -> Any:
        return other.update(rows, other.init(rows[0]), rows[0])[0]

    with suppress(Exception):  # It may need a tree of its own, or concrete values.
        return jax.eval_shape(update, jax.ShapeDtypeStruct((2, 1), "float32")).ndim == 2
    return False


def _follows_a_norm(rows: Any) -> bool:
    """Whether traced rows were computed from a norm of all of them together."""

    def is_after_gradients(x: Any) -> bool:
        return all(e.primitive.name not in _IN_GRADIENTS for e, _ in axes.nested([maker(x)]))

    equations = [e for e, _ in axes.nested(maker(x) for x in sources(rows, is_after_gradients))]
    sums = (e for e in equations if e.primitive.name == "reduce_sum" and 0 in e.params["axes"])
    takes_root = any(e.primitive.name in ("sqrt", "rsqrt") for e in equations)
    shapes = set(map(jnp.shape, jax.tree.leaves(rows)))
    return takes_root and any(e.invars[0].aval.shape in shapes for e in sums)


def _follows_an_eager_norm(rows: Any) -> bool:
    """An eager call has no trace, so each part of a chain that has run is traced now."""
    found, own = [], by_path(rows)

    def again(update: Any, state: Any, call: dict[str, Any]) -> None:
        steps, _ = update(call["updates"], state, call["params"], **call["extra_args"])
        found.append(_follows_a_norm([x for path, x in by_path(steps).items() if path in own]))

    for call in _running():
        for update, state in _finished(call):
            if not find(state, _is_exchange):
                with suppress(Exception):  # It may have changed the tree, or need concrete values.
                    jax.make_jaxpr(partial(again, update, state, call))()
    return any(found)


def _refuse_sums(gradients: list[Any], axis: Any) -> None:
    """Of replicated parameters, `jax.grad` gives the sum over the chips."""

    def is_same(x: Any) -> bool:
        return axis not in axes.varies(x)

    def leads(x: Any, y: Any) -> bool:
        """Between that sum and here, the values are replicated or have the gradient's size."""
        is_local = LOCAL in str(maker(x).source_info.name_stack)
        return not is_local and (y.size == x.size or (is_same(x) and is_same(y)))

    earlier = sources(gradients, leads=leads)
    harm = (
        f"jax.grad sums gradients along {axis}, uncompressed, and for a loss of each chip's own "
        f"the step is {axes.size([axis])} times too long; use schedc.jax.local_grad"
    )
    if axis in summed_along(maker(x) for x in earlier if is_same(x)):
        raise SchedcError(harm)
    if all(map(is_same, gradients)):
        if not is_recorded(gradients[0]):  # No trace shows where they come from.
            raise SchedcError(harm)
        warn(f"the gradients are the same on all chips. {harm}")


def refuse_gradients_at_shared_params(rows: Any, params: Any, drift: Any) -> None:
    """For a step that is handed DiLoCo's state: a fresh one has no drift."""
    used = {id(y) for x in sources(rows) for y in operands(x)}
    shared, own = (any(id(x) in used for x in jax.tree.leaves(tree)) for tree in (params, drift))
    if shared and not own and not sources(drift):
        raise SchedcError(
            "these gradients were taken at the shared parameters, which stand still between outer "
            "steps; take them at schedc.optax.replica_params(params, state), with "
            "schedc.jax.replica_value_and_grad(..., param_rows=True)"
        )


def refuse_params_without_rows(params: Any, state: Any, along: axes.Names) -> None:
    if _lacks_rows(jax.tree.leaves(params), along) and is_argument(state.step):
        raise SchedcError(
            "local_sgd's parameters differ from chip to chip, but come into shard_map without "
            "rows, so a checkpoint would hold only one chip's; give them a leading row for each "
            f"chip and the spec {jax.P(along)}, and pass update this chip's row"
        )


def _lacks_rows(arrays: Iterable[Any], along: axes.Names) -> bool:
    """With check_vma off, JAX lets floats that differ between chips pass as replicated."""
    given = [x for x in arrays if is_argument(x) and x.shape[:1] != (1,)]
    floats = any(jnp.issubdtype(x.dtype, jnp.inexact) for x in given)
    return floats and axes.size(along) > 1 and not axes.checked(along)


def refuse_norms_of_shards(
    what: str, update: Callable[..., Any], arguments: Any, along: axes.Names
) -> None:
    """Refuse an `update` that mixes elements, if other manual axes may split the parameters."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    others = [axis for axis in manual if axis not in along and axes.size([axis]) > 1]
    tracked = axes.checked(others)
    varying = {axis for x in jax.tree.leaves(arguments[-1]) for axis in axes.varies(x)}
    split = [axis for axis in others if axis in varying or axis not in tracked]
    if not split:
        return
    # Typed alike, an optimiser's `cond`s trace whatever its state varies along.
    jaxpr = jax.make_jaxpr(update)(*axes.as_varying(arguments, (*along, *split))).jaxpr
    equations = [equation for equation, _ in axes.nested(jaxpr.eqns)]
    # One that communicates along an axis knows of it, as `all_reduce` does.
    unknown = set(split) - axes.crossed(equations)
    mixing = (e for e in equations if e.primitive.name in _MIXING)
    if unknown and any(e.invars[0].aval.size > 1 for e in mixing):
        are = "are" if tracked else "may be (check_vma=False hides whether they are)"
        raise SchedcError(
            f"the {what} optimiser reduces over whole arrays, as clip_by_global_norm does, but the "
            f"parameters {are} split along {axes.listed(unknown)}, so it would see only one "
            "shard; use schedc.optax.diloco under plain jit, where it sees whole gradients"
            + ("" if tracked else ", or turn check_vma on if they are not split")
        )


@contextmanager
def loops_of_constants() -> Iterator[None]:
    """Round an optimiser whose `cond` or loop may set a constant beside each chip's own value."""
    try:
        yield
    except TypeError as error:
        if "manual ax" not in str(error):
            raise
        raise SchedcError(
            "the optimiser has a branch or a loop, as a line search does, that JAX cannot type "
            "for values which differ between chips; give shard_map check_vma=False"
        ) from error


def find(tree: Any, wanted: Any) -> list[Any]:
    """The outermost nodes of the tree that are of these classes, or that this function accepts."""
    accepts = (lambda x: isinstance(x, wanted)) if isinstance(wanted, type | tuple) else wanted
    return list(filter(accepts, jax.tree.leaves(tree, is_leaf=accepts)))
