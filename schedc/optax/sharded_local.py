"""DiLoCo (Douillard et al., 2023) under plain `jit`, for parameters that are sharded."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import optax
from jax import lax

from schedc.ir.codec import Compressor
from schedc.jax import axes
from schedc.jax.exchange import Options
from schedc.jax.gradients.means import RowMean, numeric, widened
from schedc.jax.gradients.replicas import Replicas, axis_names, by_path, unboxed
from schedc.optax import boxes, misuse, states
from schedc.optax.averaging import Mean, whole_for_integers
from schedc.optax.local import like, optimiser
from schedc.optax.sharded_mean import ReplicaMeanState, ShardedMean, of_rows, specs_for
from schedc.support.errors import SchedcError, whole_number


class DiLoCoState(NamedTuple):
    """Checkpoints store this: keep the layout."""

    local_steps: Any
    """The steps since the last average."""
    drift: Any
    """Rows of how far each replica has moved from the shared parameters, in 32 bits or more."""
    inner: Any
    """Rows of the inner optimiser's state."""
    outer: Any
    mean: ReplicaMeanState


def diloco(
    inner: optax.GradientTransformation,
    axis_name: axes.AxisName,
    param_specs: Any = None,
    *,
    every: int,
    outer: optax.GradientTransformation | None = None,
    compression: Compressor | str | None = None,
    error_feedback: bool | None = None,
    mesh: jax.sharding.Mesh | None = None,
    seed: int = 0,
    **options: Unpack[Options],
) -> optax.GradientTransformationExtraArgs:
    """Take `every` steps of `inner` on each replica alone, then one of `outer` for all.

    It works under plain `jit`. The parameters are the shared ones, whose updates are zero between
    averages. `update` takes rows of gradients at `replica_params(params, state)`. Its `weights=`,
    one for each replica, weigh the average that this step ends in; other keywords go to both
    optimisers. Of a `value=` for each replica, `inner` gets its own and `outer` the mean. The
    arguments not listed are those of `replica_mean`.

    Args:
        inner: Sees a replica's whole gradient, so clipping belongs here.
        every: Counts calls of `update`, so under `optax.MultiSteps` micro-batches.
        outer: Gets the mean of (old - new parameters) as its gradient. The default is the paper's
            `optax.sgd(0.7, 0.9, nesterov=True)`; `optax.sgd(1.0)` is plain local SGD.
    """
    mean = Mean.of(axis_names(axis_name, mesh), compression, error_feedback, seed, options)
    every, alone = whole_number("every", every, 1), optimiser("inner", inner)
    together = optimiser("outer", optax.sgd(0.7, 0.9, nesterov=True) if outer is None else outer)

    def mean_of_drift(params: Any) -> ShardedMean:
        replicas = Replicas.of(axis_name, mesh, params)
        leaves = replicas.parameters(params, specs_for(params, param_specs, replicas))
        wide = (replace(p, dtype=jnp.promote_types(p.dtype, jnp.float32)) for p in leaves)
        return ShardedMean(mean.exchange, replicas, tuple(wide), mean)

    def init(params: Any) -> DiLoCoState:
        if states.is_placeholder(params):
            optimisers = alone.init(params), together.init(params)
            return DiLoCoState(0, params, *optimisers, ReplicaMeanState(**mean.init(params)))
        return fresh(mean_of_drift(params), params)

    @functools.partial(jax.jit, static_argnums=0)
    def fresh(plan: ShardedMean, params: Any) -> DiLoCoState:
        params = _pinned(plan, params)
        own = optax.tree.zeros_like(widened(params)), alone.init(params)
        drift, rows = jax.tree.map(lambda x: lax.broadcast(x, (plan.replicas.count,)), own)
        drift, rows = boxes.with_rows((drift, rows), plan.replicas.along)
        shared = together.init(widened(params)), plan.init(params)
        return _pinned_state(plan, DiLoCoState(jnp.int32(0), drift, rows, *shared))

    def update(
        updates: Any, state: Any, params: Any = None, *, weights: Any = None, **extra: Any
    ) -> tuple[Any, DiLoCoState]:
        misuse.check_under_jit("diloco", updates)
        updates = numeric(updates)
        if params is None:
            raise SchedcError("diloco averages parameters; call update(gradients, state, params)")
        misuse.refuse_leaves_without_gradients("diloco", updates, params)
        plan = mean_of_drift(params)
        of_rows(plan.replicas, updates, param_specs, params)
        states.require(state, DiLoCoState)
        states.checked("drift", state.drift, _rows_of(params, plan.replicas.count), rows=True)
        if every > 1:
            misuse.refuse_gradients_at_shared_params(updates, params, state.drift)

        stored, state = state, boxes.noted_as(state, params)
        state, params = _pinned_state(plan, state), _pinned(plan, params)
        updates = _pinned(plan, updates, rows=True)
        own = _pinned(plan, replica_params(params, state), rows=True)
        is_each = jnp.shape(extra.get("value", 0)) == (plan.replicas.count,)
        values = _pinned(plan, {"value": jnp.asarray(extra["value"])} if is_each else {}, rows=True)
        extra |= jax.tree.map(jnp.mean, values)
        given = updates, state.inner, own, values
        steps, rows = _on_each_replica(plan.replicas, alone, extra, *given)
        drift = jax.tree.map(lambda x, step: x + step.astype(x.dtype), state.drift, steps)
        # A basis for other shards starts afresh, and both branches have to say so.
        kept = plan.pinned(plan.read(state.mean, params)).put(state.mean, params)
        state = DiLoCoState(state.local_steps + 1, drift, rows, state.outer, kept)
        state = _pinned_state(plan, state)

        def average() -> tuple[Any, Any]:
            change, kept = plan.update(jax.tree.map(jnp.negative, state.drift), state.mean, weights)
            steps, shared = together.update(change, state.outer, widened(params), **extra)
            count, drift = optax.tree.zeros_like((state.local_steps, state.drift))
            shared = jax.tree.map(like, shared, state.outer)
            following = DiLoCoState(count, drift, state.inner, shared, kept)
            return _pinned(plan, steps), _pinned_state(plan, following)

        def go_on() -> tuple[Any, Any]:
            return _pinned(plan, optax.tree.zeros_like(widened(params))), state

        updates, following = lax.cond(state.local_steps >= every, average, go_on)
        return whole_for_integers(updates, params), boxes.noted_as(following, stored)

    return optax.GradientTransformationExtraArgs(init, update)


def replica_params(params: Any, state: Any) -> Any:
    """Rows of each replica's own parameters, from the shared ones and a state of `diloco`'s.

    Leaves that `optax.partition` or `optax.masked` keeps from it are the same in every row.
    """
    parts = [own.drift for own in misuse.find(state, DiLoCoState)]
    if not parts:
        raise SchedcError(f"the state must hold that of schedc.optax.diloco, not {state!r:.80}")
    shapes = _rows_of(params, next(map(len, jax.tree.leaves(parts)), 1))
    drifts: dict[Any, Any] = {}
    for part in parts:
        paths = by_path(part) if misuse.find(part, optax.MaskedNode) else shapes
        drifts |= states.checked("drift", part, {path: shapes.get(path) for path in paths})
    rows = [drifts[path] if path in drifts else jnp.zeros(shape) for path, shape in shapes.items()]
    drift = jax.tree.unflatten(jax.tree.structure(params), rows)
    shared = jax.tree.map(lambda x: jnp.expand_dims(x, 0), params)
    return optax.apply_updates(shared, whole_for_integers(drift, params))


def _rows_of(params: Any, count: int) -> dict[Any, tuple[int, ...]]:
    return {path: (count, *jnp.shape(x)) for path, x in by_path(params).items()}


def _on_each_replica(replicas: Replicas, inner: Any, extra: dict[str, Any], *rows: Any) -> Any:
    """`inner.update` of rows, the last of which are keywords. The `extra` ones are shared."""

    def steps(arrays: dict[str, Any], *rows: Any) -> Any:
        return replicas.each(lambda *own: inner.update(*own[:3], **extra | arrays | own[3]))(*rows)

    arrays = {key: x for key, x in extra.items() if isinstance(x, jax.Array)}
    try:
        return replicas.as_if_auto(steps, jax.tree.map(axes.typed_spec, rows[:2]))(arrays, *rows)
    except ValueError as error:
        if "aval mesh" not in str(error):
            raise
        raise SchedcError(
            "on Explicit axes diloco's inner optimiser cannot close over arrays of the mesh; give "
            "it numbers or numpy arrays, and put optax.inject_hyperparams round it, not diloco"
        ) from error


def _pinned_state(plan: RowMean, state: DiLoCoState) -> DiLoCoState:
    drift, inner = _pinned(plan, (state.drift, state.inner), rows=True)
    steps, outer = _pinned(plan, (state.local_steps, state.outer))
    return DiLoCoState(steps, drift, inner, outer, state.mean)


def _pinned(plan: RowMean, tree: Any, *, rows: bool = False) -> Any:
    """An array that has a parameter's shape, and ends in its path, is sharded as that is."""
    replicas, specs = plan.replicas, {(p.path, p.shape): p.spec for p in plan.parameters}

    def pin(path: Any, x: Any) -> Any:
        path, shape = unboxed(path), jnp.shape(x)[int(rows) :]
        keys = ((path[n:], shape) for n in range(len(path) + 1))
        spec = next((specs[key] for key in keys if key in specs), None if shape else jax.P())
        if spec is None:
            return replicas.pinned_rows(x) if rows else x
        return replicas.pinned(x, replicas.rows(spec) if rows else spec)

    return jax.tree.map_with_path(pin, tree)
