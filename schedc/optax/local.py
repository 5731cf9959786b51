"""Local SGD (Stich, 2019), and with an outer optimiser DiLoCo (Douillard et al., 2023)."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import optax
from jax import lax

from schedc.ir.codec import Compressor
from schedc.jax import axes
from schedc.jax.exchange import Options
from schedc.jax.gradients.means import numeric, widened
from schedc.jax.gradients.replicas import axis_names
from schedc.optax import boxes, misuse, states
from schedc.optax.averaging import Mean, whole_for_integers
from schedc.support.errors import SchedcError, whole_number


class LocalSGDState(NamedTuple):
    """Every array has one leading row per chip. Checkpoints store this: keep the layout.

    The fields from `step` on are those of `AllReduceState`, and `step` counts the averages.
    """

    owner: dict[str, Any]
    local_steps: Any
    """The steps since the last average."""
    anchor: Any
    """The parameters after the last average, which are the same on every chip."""
    inner: Any
    outer: Any
    step: Any
    seed: Any
    residual: Any
    momentum: Any
    basis: Any


def local_sgd(
    inner: optax.GradientTransformation,
    axis_name: axes.AxisName,
    every: int,
    outer: optax.GradientTransformation | None = None,
    compression: Compressor | str | None = None,
    error_feedback: bool | None = None,
    *,
    mesh: jax.sharding.Mesh | None = None,
    seed: int = 0,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """Take `every` steps of `inner` on each chip alone, then average the change in parameters.

    It works inside `shard_map`, and comes last in a chain. The first step takes the exact mean of
    the chips' parameters as the start; after it, nothing is sent between averages. The other
    arguments are those of `all_reduce`.

    Args:
        every: Counts calls of `update`, so under `optax.MultiSteps` micro-batches.
        outer: Gets the mean of (old - new parameters) as its gradient, and the mean of each
            further float argument of `update`. The default, `optax.sgd(1.0)`, is plain
            averaging; DiLoCo's is `optax.sgd(0.7, 0.9, nesterov=True)`.
    """
    along, every = axis_names(axis_name, mesh), whole_number("every", every, 1)
    mean = Mean.of(along, compression, error_feedback, seed, options)
    alone = optimiser("inner", inner)
    together = optimiser("outer", optax.sgd(1.0) if outer is None else outer)

    def init(params: Any) -> LocalSGDState:
        optimisers = alone.init(params), together.init(params)
        first = states.unowned(along), jnp.int32(0), params, *optimisers
        return states.spread(LocalSGDState(*first, **mean.init(widened(params))), params, mesh)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        misuse.check_in_shard_map("local_sgd", updates, along, extra)
        updates = numeric(updates)
        rows = states.Rows(state, LocalSGDState, along)
        own, foreign = rows.take(mesh)
        own = boxes.noted_as(own, params)
        _check_params(params, own.anchor)
        if every > 1:
            misuse.refuse_params_without_rows(params, state, along)
        for what, each in ("inner", alone), ("outer", together):
            step = functools.partial(_update, each, extra)
            misuse.refuse_norms_of_shards(what, step, (updates, getattr(own, what), params), along)
        steps, inner_state = _update(alone, extra, updates, own.inner, params)
        misuse.refuse_leaves_without_gradients("local_sgd", steps, params)
        steps = whole_for_integers(jax.tree.map(_wide_like, steps, params), params)
        # Parameters may have been loaded since init, or differ from chip to chip.
        is_first = (own.step == 0) & (own.local_steps == 0)
        anchor = _when(is_first, lambda _: jax.tree.map(meeting_point, params), own.anchor)
        own = own._replace(local_steps=own.local_steps + 1, anchor=anchor, inner=inner_state)
        is_due, between = own.local_steps >= every, axes.as_varying((steps, own), along)
        steps, own = _when(is_due, functools.partial(average, params, extra), between)
        return states.spoilt(steps, foreign), rows.put(boxes.noted_as(own, state))

    def meeting_point(p: Any) -> Any:
        """The mean of a parameter; and to the last bit the parameter, where all chips agree."""
        base = jnp.zeros_like(p) if jnp.iscomplexobj(p) else lax.pmax(lax.stop_gradient(p), along)
        return base + lax.pmean(_minus(widened(p), base), along).astype(p.dtype)

    def shared(x: Any) -> Any:
        is_float = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
        return lax.pmean(x, along) if is_float else x

    def average(params: Any, extra: Any, between: tuple[Any, LocalSGDState]) -> tuple[Any, Any]:
        """The steps to the new anchor, in place of the inner optimiser's last ones."""
        steps, own = between
        moved = jax.tree.map(
            lambda a, p, step: _minus(widened(a), p) - step, own.anchor, params, steps
        )
        change, following = mean.step(moved, own)
        own = states.if_finite(change, following, own)
        change = jax.tree.map(lambda c, a: c.astype(a.dtype), change, own.anchor)
        # Typed as varying, they would fail an optimiser's `cond`, as in `reduce_on_plateau`.
        kept, anchor = jax.tree.map(lambda x: axes.as_replicated(x, along), (own.outer, own.anchor))
        updates, kept = together.update(change, kept, anchor, **jax.tree.map(shared, extra))
        anchor = optax.apply_updates(own.anchor, whole_for_integers(updates, params))
        to_anchor = jax.tree.map(
            lambda a, p, s: _minus(a.astype(s.dtype), p), anchor, params, steps
        )
        return to_anchor, own._replace(local_steps=jnp.int32(0), anchor=anchor, outer=kept)

    return optax.GradientTransformationExtraArgs(init, update)


def optimiser(what: str, given: Any) -> optax.GradientTransformationExtraArgs:
    if not all(callable(getattr(given, method, None)) for method in ("init", "update")):
        raise SchedcError(f"{what} must be an optimiser, like optax.sgd(0.1), not {given!r:.80}")
    return optax.with_extra_args_support(given)


def _update(tx: Any, extra: Any, updates: Any, state: Any, params: Any) -> Any:
    """`tx.update` on one chip. `reduce_on_plateau` has a `cond` between a constant and its own
    state, so that and the value it watches must pass as replicated. They return to rows after."""

    def is_plateau(node: Any) -> bool:
        return isinstance(node, optax.contrib.ReduceLROnPlateauState)

    def untracked(tree: Any) -> Any:
        along = axes.ordered(axes.varies(plateaus[0].scale))
        return jax.tree.map(lambda x: axes.as_replicated(x, along), tree)

    if "value" not in extra or not (plateaus := misuse.find(state, is_plateau)):
        with misuse.loops_of_constants():
            return tx.update(updates, state, params, **extra)
    given = jax.tree.map(lambda x: untracked(x) if is_plateau(x) else x, state, is_leaf=is_plateau)
    steps, after = tx.update(updates, given, params, **extra | {"value": untracked(extra["value"])})
    return steps, jax.tree.map(like, after, state)


def _check_params(params: Any, anchor: Any) -> None:
    if params is None:
        raise SchedcError("local_sgd averages parameters; call update(gradients, state, params)")
    found, wanted = jax.tree.map(jnp.shape, (params, anchor))
    if found != wanted:
        raise SchedcError(
            f"the parameters have shapes {found}, but init saw {wanted}; give both one chip's "
            "parameters, without a leading row"
        )
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(anchor), strict=True)
    if others := {axis for p, a in pairs for axis in axes.varies(p) - axes.varies(a)}:
        raise SchedcError(
            f"the parameters vary along {axes.listed(others)}, but the state's copy of them does "
            "not; split both along that axis, or neither"
        )


def _minus(a: Any, b: Any) -> Any:
    """An infinite parameter, as in a frozen attention mask, has not moved if it stays so."""
    return jnp.where(jnp.isinf(a) & (a == b), 0, a - b)


def _wide_like(step: Any, param: Any) -> Any:
    """In 16 bits, adding the step to the anchor would not bring every chip to the same place."""
    return step.astype(widened(param).dtype)


def _when(condition: Any, change: Any, tree: Any) -> Any:
    """`change(tree)` if the condition holds, and otherwise the tree."""
    return lax.cond(condition, lambda: jax.tree.map(like, change(tree), tree), lambda: tree)


def like(x: Any, model: Any) -> Any:
    """Both branches of a `cond` must give the same types."""
    return axes.as_varying(jnp.asarray(x, jnp.result_type(model)), axes.varies(model))
