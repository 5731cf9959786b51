"""A loss's value and `aux` for the whole batch, put together from those of its micro-batches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import P
from jax.tree_util import keystr

from schedc.jax.axes import typed_spec
from schedc.jax.gradients import examples
from schedc.jax.gradients.growth import MEAN, SUM, Growths
from schedc.jax.gradients.means import scaled_by
from schedc.jax.gradients.programs import CARRIERS, Graph, Program, Value
from schedc.jax.gradients.replicas import Replicas
from schedc.support.errors import SchedcError, warn

_EXTREMES: dict[str, Any] = {"max": jnp.max, "min": jnp.min, "or": jnp.any, "and": jnp.all}
_MOVES = *CARRIERS, "stack", "concatenate", "transpose", "sharding_constraint", "reshard"
_WAY_OUT = "return a result for each example, a sum, a mean, or a maximum by itself"


def joined(found: Any, shares: Any, part: Program, whole: Program, replicas: Replicas) -> Any:
    """`found` has a row for each run of `part`. `whole` is that program for the whole batch."""
    own, outputs = part.results[0], whole.results[0]
    if isinstance(own, Value):
        return _mean(found, shares)
    growths = Growths(part, whole, len(shares), lambda each: jax.tree.leaves(each.results[0][1]))
    strides = examples.strides(whole, whole.arguments[1])
    chosen = (value for step in part.steps if step.deciders() for value in step.outputs)
    varying = part.data.after([*part.arguments[1], *chosen])
    extremes, unsettled = _extremes(part, varying), growths.unsettled()

    def way(value: Value, like: Value, is_float: bool) -> tuple[Callable[..., Any] | None, bool]:
        """What joins the rows, if not their mean, and whether that is sure."""
        step, kind = whole.maker(like), growths[like]
        name = step.name if step else ""
        if kind == SUM:
            return jnp.sum, True
        if kind == MEAN and value in extremes:
            return extremes[value], True
        if step and name == "sqrt" and growths[step.inputs[0]] == SUM:
            return jnp.linalg.norm, True
        is_total = kind.power >= 1
        if step and name == "reduce_sum" and not growths.is_known:
            summed = {(step.inputs[0], d) for d in step.params["axes"]}
            is_total = not (is_float and summed.isdisjoint(strides))
        # If the loss takes no other size of batch, there is no whole batch to differ from.
        is_sure = kind == MEAN and like not in unsettled and (growths.is_known or whole is part)
        return jnp.sum if is_total and name == "reduce_sum" else None, is_sure

    def one(path: Any, x: Any, value: Value, like: Value) -> Any:
        grown = [d for d, length in enumerate(like.shape) if length != value.shape[d]]
        if len(grown) == 1 and like.size == x.size:
            return _interleaved(x, grown[0], strides.get((like, grown[0]), 1), replicas)
        literal = whole.origin(like)
        if not grown and literal.is_number and literal.shape in ((), like.shape):  # As `len(h)` is.
            return jnp.full_like(x[0], literal.constant)
        join, is_sure = way(value, like, is_float := jnp.issubdtype(x.dtype, jnp.inexact))
        if not (grown or join or value in varying) and growths[like] == MEAN:
            return _mean(x, shares) if is_float else x[0]
        if grown or not (join or is_float):
            raise SchedcError(
                f"aux{keystr(path)} is a {x.dtype} of shape {x.shape[1:]} that cannot be put "
                f"together from micro-batches; {_WAY_OUT}"
            )
        if not is_sure:
            warn(
                f"aux{keystr(path)} is the {'sum' if join else 'mean'} of the micro-batches' "
                f"results, which may differ from the whole batch's; {_WAY_OUT}"
            )
        return join(x, axis=0).astype(x.dtype) if join else _mean(x, shares)

    aux = jax.tree.map_with_path(one, found[1], own[1], outputs[1])
    return _mean(found[0], shares), aux


def _extremes(program: Program, varying: set[Value]) -> dict[Value, Callable[..., Any]]:
    """The maxima and their like, also when stacked or carried through layers, with their joins."""
    found: dict[Value, Callable[..., Any]] = {}
    flows = list(program.flows())
    for name, join in _EXTREMES.items():
        if starts := [y for _, y, step in flows if step.name == f"reduce_{name}"]:
            names = *_MOVES, name, f"p{name}"
            moves = Graph((x, y) for x, y, step in flows if step.bodies or step.name in names)
            reached = moves.after(starts)
            found |= dict.fromkeys(reached - moves.after(varying - reached), join)
    return found


def _mean(x: Any, shares: Any) -> Any:
    return scaled_by(x, shares).sum(axis=0).astype(x.dtype)


def _interleaved(x: Any, d: int, stride: int, replicas: Replicas) -> Any:
    """The rows as one array, along whose dimension `d` they take turns, `stride` places each."""
    (count, *shape), spec = x.shape, typed_spec(x)[1:]
    before, length, after = shape[:d], shape[d], shape[d + 1 :]
    stride = 1 if length % stride else stride
    split = P(None, *spec[:d], replicas.fitting(spec[d], length // stride), None, *spec[d + 1 :])
    x = replicas.reshaped(x, (count, *before, length // stride, stride, *after), split)
    return replicas.reshaped(jnp.moveaxis(x, 0, d + 1), (*before, count * length, *after), P(*spec))
