"""Stand-ins for `jax.value_and_grad` whose gradients cross an axis through schedc, or not yet."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from schedc.ir.codec import Compressor
from schedc.jax import axes
from schedc.jax.exchange import SMALL, Exchange, Options
from schedc.jax.gradients import batches
from schedc.jax.gradients.means import RowMean
from schedc.jax.gradients.partial_sums import PartialSums, Plan
from schedc.jax.gradients.programs import Program, Value
from schedc.jax.gradients.replicas import Parameter, Replicas, axis_names, by_path
from schedc.support.errors import SchedcError, warn, whole_number
from schedc.support.limits import collector_paused

LOCAL = "schedc_local_grad"
"""The name of the scope in which `local_grad` differentiates."""
_NOTABLE = 0.01
"""Gradients that travel dense are worth a warning from this share of all. Below it are the scales
of a batch normalisation, whose sums the backward pass itself needs."""


def value_and_grad(
    fun: Callable[..., Any],
    axis_name: Any,
    param_specs: Any = None,
    *,
    compression: Compressor | str | None = None,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    rows: bool = False,
    weights: Callable[[Any], Any] | None = None,
    micro_batches: int = 1,
    mesh: Mesh | None = None,
    **options: Unpack[Options],
) -> Callable[..., Any]:
    """`jax.value_and_grad(fun)`, with gradients that cross `axis_name` through schedc.

    The value, `aux`, random numbers and gradients are JAX's; only the codec's error differs.
    Examples are looked for along dimension 0 of the arrays that `fun` takes or closes over.

    Args:
        axis_name: The replicas' axis, or a tuple of axes. It may not also split a parameter.
        param_specs: A tree of the parameters' `PartitionSpec`s or `NamedSharding`s; one may stand
            for a subtree. By default, what their types show, which on Auto axes is replicated.
        compression: A codec without state. Leaves of under 1,024 elements on a chip stay exact.
        rows: Give each gradient as rows, one for each replica, whose mean it is. They have not
            crossed the axis yet; `schedc.optax.replica_mean` takes them, with any codec.
        micro_batches: Run `fun` on this many parts of the batch in turn, add up their gradients in
            float32, and exchange once. The batch is the first argument that is not differentiated.
        weights: From a micro-batch to its weight in that mean, such as its count of tokens.
        mesh: By default that of `jax.set_mesh`, or else that of the arguments.
        options: As for `psum`.
    """
    micro = _checked(fun, weights, micro_batches)
    if rows and compression is not None:
        raise SchedcError(
            "rows=True leaves the exchange to schedc.optax.replica_mean; give compression there"
        )
    along = axis_names(axis_name, mesh)
    exchange = Exchange.of("sum", along, compression, options).stateless("replica_mean")

    @functools.wraps(fun)
    @collector_paused()
    def gradients(*given: Any, **kwargs: Any) -> Any:
        places, is_one = _places(argnums, len(given)), not isinstance(argnums, Sequence)
        params = given[places[0]] if is_one else tuple(given[i] for i in places)
        args = tuple(x for place, x in enumerate(given) if place not in places)
        replicas = Replicas.of(axis_name, mesh, given)

        def loss(arrays: Any, *args: Any, **kwargs: Any) -> Any:
            own = _filled(params, arrays)
            chosen = dict(zip(places, [own] if is_one else own, strict=True))
            others = iter(args)
            merged = (chosen[i] if i in chosen else next(others) for i in range(len(given)))
            return jax.tree.map(_Static.boxed, fun(*merged, **kwargs))

        def plain(arrays: Any) -> Any:
            if micro == 1:
                return jax.value_and_grad(loss, has_aux=has_aux)(arrays, *args, **kwargs)
            batch = args[0] if args else None
            call = batches.Call(loss, batch, args[1:], kwargs, has_aux, replicas, micro, weights)
            return batches.accumulated(call.checked(), arrays)

        arrays = jax.tree.map(replicas.summed, _differentiable(params))
        leaves = replicas.parameters(arrays, param_specs)
        found = _exactly(Plan(Program(plain, arrays), replicas), arrays, leaves, exchange, rows)
        return _Static.unboxed(found)

    return gradients


def replica_value_and_grad(
    fun: Callable[..., Any],
    axis_name: Any,
    param_specs: Any = None,
    *,
    has_aux: bool = False,
    weights: Callable[[Any], Any] | None = None,
    micro_batches: int = 1,
    param_rows: bool = False,
    mesh: Mesh | None = None,
) -> Callable[..., Any]:
    """Each replica's own value and gradients, on its own part of the batch, as rows.

    Call the result as `(params, batch, *args, **kwargs)`. The batch is cut along dimension 0, and
    nothing is sent along `axis_name`, so statistics across examples are those of the part. Random
    numbers differ by replica if they are drawn for each example, or from a key among the arguments.

    Args:
        param_rows: The parameters come as rows too, as from `schedc.optax.replica_params`.
        param_specs, micro_batches, weights, mesh: As for `value_and_grad`.
    """
    micro, along = _checked(fun, weights, micro_batches), axis_names(axis_name, mesh)

    @functools.wraps(fun)
    @collector_paused()
    def rows(model: Any, batch: Any, /, *args: Any, **kwargs: Any) -> Any:
        replicas, params = Replicas.of(along, mesh, (model, batch)), _differentiable(model)
        if param_rows:
            _refuse_rows_without_gradients(model, params)

        def loss(arrays: Any, *args: Any, **kwargs: Any) -> Any:
            return jax.tree.map(_Static.boxed, fun(_filled(model, arrays), *args, **kwargs))

        matched = replicas.parameters_of_rows if param_rows else replicas.parameters
        own = [leaf.spec for leaf in matched(params, param_specs)]
        specs = jax.tree.unflatten(jax.tree.structure(params), own)
        call = batches.Call(loss, batch, args, kwargs, has_aux, replicas, micro, weights).checked()

        def pinned(x: Any, spec: jax.P) -> Any:
            return replicas.pinned(x, replicas.rows(spec))

        # Without these pins XLA may gather a table across the replicas to look rows up in it.
        given = jax.tree.map(pinned if param_rows else replicas.spread, params, specs)
        outputs, gradients = batches.on_each_replica(call, given)
        outputs = _Static.unboxed(jax.tree.map(replicas.pinned_rows, outputs))
        return outputs, jax.tree.map(pinned, gradients, specs)

    return rows


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    """A name or a function in `aux`, which a traced program cannot return."""

    leaf: Any

    @staticmethod
    def boxed(x: Any) -> Any:
        return _Static(x) if isinstance(x, str) or callable(x) else x

    @staticmethod
    def unboxed(tree: Any) -> Any:
        def is_box(x: Any) -> bool:
            return isinstance(x, _Static)

        return jax.tree.map(lambda x: x.leaf if is_box(x) else x, tree, is_leaf=is_box)


def _checked(fun: Any, weights: Any, micro_batches: int) -> int:
    if not callable(fun):
        raise SchedcError(f"fun must be a function of the parameters, not {fun!r:.80}")
    if weights is not None and not callable(weights):
        raise SchedcError(
            "weights must be a function of the batch, like lambda batch: batch['mask'].sum(), "
            f"not {weights!r:.80}"
        )
    return whole_number("micro_batches", micro_batches, 1)


def _places(argnums: Any, count: int) -> list[int]:
    """Of the differentiated arguments, counted from the first."""
    chosen = argnums if isinstance(argnums, Sequence) else [argnums]
    places = [i % count for i in chosen if i in range(-count, count)]
    if len(set(places)) < len(chosen):
        raise SchedcError(
            f"argnums is {argnums}, but {count} arguments are positional; name some, each once"
        )
    return places


def _differentiable(params: Any) -> Any:
    """An Equinox model also holds functions, flags and numbers, and gets None as the gradient of
    all but its arrays of floats."""

    def is_array(x: Any) -> bool:
        return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)

    module = getattr(sys.modules.get("equinox"), "Module", ())
    leaves = jax.tree.leaves(params, is_leaf=lambda node: isinstance(node, module))
    is_plain = all(is_array(x) or type(x) in (int, float, complex) for x in leaves)
    if is_plain or (len(leaves) == 1 and not isinstance(leaves[0], module)):
        return params
    return jax.tree.map(lambda x: x if is_array(x) else None, params)


def _filled(params: Any, arrays: Any) -> Any:
    """A parameter that was given as `reduced` is so again."""

    def leaf(old: Any, new: Any) -> Any:
        if new is not None and (typed := jax.typeof(old).sharding).spec.reduced:
            return jax.sharding.reshard(new, typed)
        return old if new is None else new

    return jax.tree.map(leaf, params, arrays)


def _refuse_rows_without_gradients(rows: Any, arrays: Any) -> None:
    trained = by_path(arrays)
    for path, x in by_path(rows).items():
        if path not in trained and getattr(x, "shape", None):
            raise SchedcError(
                f"params{jax.tree_util.keystr(path)} is no float, so it cannot differ by replica; "
                "take it out of the parameters, and pass it as a further argument"
            )


def _exactly(
    plan: Plan, params: Any, leaves: Sequence[Parameter], exchange: Exchange, as_rows: bool
) -> Any:
    """The outputs and the gradients of the plan's program, whose sums are cut into rows."""
    replicas = plan.replicas
    if (as_rows or exchange.compression) and replicas.count > 1:
        _warn_of_dense(plan, leaves)

    def rows(x: Any, value: Value, leaf: Parameter) -> Any:
        # A row is as large as the sum of all, or larger, which float16 may not hold.
        x = x.astype("float32") if x.dtype == jnp.float16 else x
        if value not in plan.rows:
            return replicas.spread(x, leaf.spec)
        return replicas.pinned(x * replicas.count, replicas.rows(leaf.spec))

    def sums(found: list[Any]) -> list[Any]:
        cut = [i for i, value in enumerate(plan.gradients) if value in plan.rows]
        crossing = RowMean(exchange, replicas, tuple(leaves[i] for i in cut))
        totals = dict(zip(cut, crossing.stateless([found[i] for i in cut]), strict=True))
        return [replicas.pinned(totals.get(i, x), leaves[i].spec) for i, x in enumerate(found)]

    def run(params: Any) -> Any:
        outputs, gradients = PartialSums(plan)(params)
        found, structure = jax.tree.flatten(gradients)
        results = map(rows, found, plan.gradients, leaves) if as_rows else sums(found)
        return outputs, jax.tree.unflatten(structure, results)

    return jax.jit(run)(params)


def _warn_of_dense(plan: Plan, leaves: Sequence[Parameter]) -> None:
    messages, total = [], sum(leaf.size for leaf in leaves)
    if not plan.examples and any(leaf.size >= SMALL for leaf in leaves):
        messages.append(
            "no gradient is compressed, since no array of the batch divides among the "
            f"{plan.replicas}; make dimension 0 a multiple of that"
        )
    for step, places in plan.culprits().items():
        if sum(leaves[i].size for i in places) >= _NOTABLE * total:
            names = [str(leaves[i]) for i in places]
            listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")
            messages.append(
                f"the gradients of {listed} are exact, but cross {axes.listed(plan.along)} "
                "uncompressed: their sums over examples cannot be kept apart through "
                f"`{step.name}` at\n  {step.line()}"
            )
    for message in messages:
        warn(message)


def local_grad(
    fun: Callable[..., Any], axis_name: Any, argnums: int | Sequence[int] = 0, **options: Any
) -> Callable[..., Any]:
    """As `jax.grad`, whose keywords it takes, but without the sum over the chips.

    Inside `shard_map`, `jax.grad` of replicated parameters sums over the chips with an all-reduce
    of XLA's. Here each chip keeps its own gradient, and their mean along `axis_name` is the
    gradient of the mean loss, whether or not `fun` ends in a `pmean` itself.
    """
    with_value = local_value_and_grad(fun, axis_name, argnums, **options)

    @functools.wraps(fun)
    def gradients(*args: Any, **kwargs: Any) -> Any:
        value, found = with_value(*args, **kwargs)
        return (found, value[1]) if options.get("has_aux") else found

    return gradients


def local_value_and_grad(
    fun: Callable[..., Any], axis_name: Any, argnums: int | Sequence[int] = 0, **options: Any
) -> Callable[..., Any]:
    """As `jax.value_and_grad`, with each chip's own value and the gradients of `local_grad`."""
    along, differentiated = axes.names(axis_name), jax.value_and_grad(fun, argnums, **options)

    @functools.wraps(fun)
    def local(*args: Any, **kwargs: Any) -> Any:
        axes.size(along)
        places = _places(argnums, len(args))
        cast = [axes.as_varying(arg, along) if i in places else arg for i, arg in enumerate(args)]
        with jax.named_scope(LOCAL):
            value, gradients = differentiated(*cast, **kwargs)
        varying = axes.varies(value[0] if options.get("has_aux") else value)
        if others := {axis for axis in varying - set(along) if axes.size([axis]) > 1}:
            _refuse_sums_along(others, lambda: differentiated(*cast, **kwargs)[1])
        # Of a loss that all chips share, each chip's gradient is only its part.
        sharers = axes.size(axes.checked(along) - varying)

        def scaled(x: Any) -> Any:
            return x if sharers == 1 or x.dtype == jax.float0 else x * sharers

        return value, jax.tree.map(scaled, gradients)

    return local


def _refuse_sums_along(others: set[Any], gradients: Callable[[], Any]) -> None:
    """Where the loss differs along an axis that shares parameters, JAX adds up all those losses."""
    for axis in axes.ordered(others & summed_along(jax.make_jaxpr(gradients)().jaxpr.eqns)):
        raise SchedcError(
            f"the loss differs along {axis!r} too, so these would be the gradients of the sum of "
            f"{axes.size([axis])} chips' losses; end it with jax.lax.pmean(loss, {axis!r}), or "
            "with psum if that sum is what you mean"
        )


def summed_along(equations: Any) -> set[Any]:
    """The axes along which cotangents travel in these equations, other than in `local_grad`."""
    scoped = axes.nested(equations)
    return axes.crossed(e for e, scope in scoped if "transpose(" in scope and LOCAL not in scope)
