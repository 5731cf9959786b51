"""A loss on parts of its batch: on micro-batches in turn, or on each replica's own examples."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.tree_util import keystr

from schedc.jax.axes import splits, typed_spec
from schedc.jax.gradients.cotangents import starts_from_share
from schedc.jax.gradients.means import shares_of, widened
from schedc.jax.gradients.outputs import joined
from schedc.jax.gradients.parts import Alone, Numbered, as_auto, on_this_mesh, refusal
from schedc.jax.gradients.programs import Program, Step, Value, user_line
from schedc.jax.gradients.replicas import Replicas, without
from schedc.support.errors import SchedcError, warn

_DRAWS = "random_bits", "random_split", "random_gamma"


@dataclass(frozen=True)
class Call:
    """A loss with all its arguments but the parameters, and how its batch is cut."""

    fun: Callable[..., Any]
    batch: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_aux: bool
    replicas: Replicas
    micro: int
    weights: Callable[[Any], Any] | None

    @property
    def examples(self) -> list[Any]:
        """Scalars in a batch are the same for every part."""
        return [x for x in jax.tree.leaves(self.batch) if jnp.shape(x)]

    def on(self, examples: Sequence[Any]) -> Call:
        own = iter(examples)
        batch = jax.tree.map(lambda x: next(own) if jnp.shape(x) else x, self.batch)
        return replace(self, batch=batch)

    def value_and_grad(self, params: Any, share: Any = 1) -> Any:
        """The outputs, and `share` times the gradients."""

        def shared(params: Any) -> Any:
            outputs = self.fun(params, self.batch, *self.args, **self.kwargs)
            return share * (outputs[0] if self.has_aux else outputs), outputs

        return jax.grad(shared, has_aux=True)(params)[::-1]

    def weight(self) -> Any:
        found = jnp.asarray(self.weights(self.batch) if self.weights else 1, jnp.float32)
        if found.shape:
            raise SchedcError(
                f"weights must give one number for a micro-batch, not shape {found.shape}; sum it"
            )
        return found

    def checked(self) -> Call:
        count, who = self.replicas.count * self.micro, str(self.replicas)
        who += f" with {self.micro} micro-batches each" if self.micro > 1 else ""
        if not self.examples:
            raise SchedcError(f"the batch has no array to split among {who}; it comes second")
        length = len(max(self.examples, key=jnp.size))
        for path, x in jax.tree.leaves_with_path(self.batch):
            if jnp.shape(x) and (len(x) != length or length % count or not length):
                rule = f"a multiple of {count}" if len(x) == length else f"{length}, as elsewhere"
                raise SchedcError(
                    f"batch{keystr(path)} of shape {x.shape} does not divide among {who}; make "
                    f"dimension 0 {rule}, or if it does not count examples, pass the array as a "
                    "further argument"
                )
        return self

    def part_types(self, count: int, dropped: Sequence[str] = ()) -> list[jax.ShapeDtypeStruct]:
        """Of the examples in one of `count` parts, sharded as the whole is where that fits."""

        def part(x: Any) -> jax.ShapeDtypeStruct:
            (first, *others), length = without(typed_spec(x), dropped), len(x) // count
            sharding = self.replicas.typed(P(self.replicas.fitting(first, length), *others))
            shape, dtype = (length, *x.shape[1:]), jax.typeof(x).dtype
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

        return list(map(part, self.examples))


class _Part:
    """`function(call, params, *others)` on one of several parts of the call's batch.

    It is traced for `types`: those of the parameters, the part's examples and the others. Random
    numbers differ from part to part if they are drawn for each example, or from a key among the
    call's arguments.
    """

    def __init__(self, function: Callable[..., Any], call: Call, *types: Any) -> None:
        self.call, self.types = call, types
        self.function = lambda params, examples, *rest: function(call.on(examples), params, *rest)
        try:
            self.program = Program(self.function, *types)
        except (TypeError, ValueError) as error:
            self._suspect_further_arguments(error)
            raise
        self.draws = self._own_draws()

    def results(self, number: Any, *arguments: Any, replay: Any = Numbered) -> Any:
        return jax.jit(lambda n, *own: replay(self.program, self.draws, n)(*own))(
            number, *arguments
        )

    @cached_property
    def on_whole_batch(self) -> Program:
        """What changes its shape here counts examples."""
        params, part, *others = self.types
        pairs = zip(self.call.examples, part, strict=True)
        return Program(self.function, params, [y.update(shape=x.shape) for x, y in pairs], *others)

    def on_any_whole_batch(self) -> Program:
        """That of the part itself, if the loss takes no other size of batch."""
        with contextlib.suppress(Exception):
            return self.on_whole_batch
        return self.program

    def _own_draws(self) -> set[Step]:
        """By shape and by key, in which a recomputation agrees with the draw that it repeats."""
        draws = [step for step in self.program.steps if step.name in _DRAWS]
        if not draws:
            return set()
        shapes = {step.outputs[0].shape for step in draws}
        with contextlib.suppress(TypeError, ValueError):  # The loss takes no other batch size.
            others = [step for step in self.on_whole_batch.steps if step.name in _DRAWS]
            pairs = [
                (a.outputs[0].shape, b.outputs[0].shape) for a, b in zip(draws, others, strict=True)
            ]
            shapes = {own for own, other in pairs if own != other}
        given = set(map(id, jax.tree.leaves((self.call.batch, self.call.args, self.call.kwargs))))
        keyed = self.program.data.after(
            x for x in self.program.body.constants if id(x.constant) in given
        )
        own = (step for step in draws if step.outputs[0].shape in shapes or step.inputs[0] in keyed)
        from_examples = self.program.data.after(self.program.arguments[1])
        return {step for step in own if step.inputs[0] not in from_examples}

    def _suspect_further_arguments(self, error: Exception) -> None:
        """The likely cause of a clash of shapes, as in `loss(params, x, y)`."""
        length = len(self.call.examples[0])
        further = {"args": self.call.args, "kwargs": self.call.kwargs}
        for (root, *path), x in jax.tree.leaves_with_path(further):
            if "shape" in str(error) and getattr(x, "shape", ())[:1] == (length,):
                raise SchedcError(
                    f"{root.key}{keystr(tuple(path))} has a row for each of the {length} examples, "
                    "but only the batch is cut into parts; pass both as the batch, like "
                    f"(params, (x, y)). JAX said: {error}"
                ) from error


@jax.numpy_dtype_promotion("standard")
def accumulated(call: Call, params: Any) -> Any:
    """The weighted mean of the micro-batches' values and gradients.

    Micro-batch m has every `micro`-th example from m, so a sharded batch never has to move.
    """

    def cut(x: Any, part: Any) -> Any:
        (first, *others), shape = part.sharding.spec, (len(part), call.micro, *x.shape[1:])
        return call.replicas.reshaped(x, shape, P(first, None, *others)).swapaxes(0, 1)

    examples = list(map(jnp.asarray, call.examples))
    types = call.part_types(call.micro)
    parts = list(map(cut, examples, types))
    shares = shares_of(jax.vmap(lambda own: call.on(own).weight())(parts))
    part = _Part(Call.value_and_grad, call, params, types, shares[0])
    program = part.program
    # What sees the examples only through maxima is a statistic posing as a gradient, as in fp8.
    maxima = {step.outputs[0] for step in program.steps if step.name == "reduce_max"}
    summed = program.data.after(jax.tree.leaves(program.arguments[1:]), maxima)
    is_added = jax.tree.map(summed.__contains__, program.results[1])
    if not call.weights:
        _warn_of_own_counts(program, summed)
    from_share = starts_from_share(program, part.on_any_whole_batch, summed, call.micro)

    def once(totals: Any, given: Any) -> Any:
        def added(total: Any, x: Any, adds: bool) -> Any:
            if not adds:
                return jnp.fmax(total, x)
            # A micro-batch with no weight has a mean of 0 / 0.
            return total + jnp.where(share == 0, 0, x if from_share else share * x)

        number, examples, share = given
        seed = share if from_share else jnp.ones_like(share)
        outputs, gradients = part.results(number, params, examples, seed)
        return jax.tree.map(added, totals, gradients, is_added), outputs

    def start(x: Any, adds: bool) -> Any:
        return jnp.full_like(x, 0 if adds else -jnp.inf)

    starts = jax.tree.map(start, widened(params), is_added)
    totals, outputs = lax.scan(once, starts, (jnp.arange(call.micro), parts, shares))
    gradients = jax.tree.map(lambda x, like: x.astype(like.dtype), totals, program.types[1])
    # Only the whole batch's shapes show which results are for each example.
    aux = jax.tree.leaves(program.results[0])[1:]
    whole = part.on_any_whole_batch() if aux else program
    whole = part.on_whole_batch if any(x.shape for x in aux) else whole
    outputs = jax.tree.map(call.replicas.summed, outputs)
    return joined(outputs, shares, program, whole, call.replicas), gradients


def _warn_of_own_counts(program: Program, summed: set[Value]) -> None:
    """Within a loop, a scalar may be a single example's."""
    used = program.data.before(program.body.outputs[:1])
    for step in program.steps:
        divisor = program.origin(step.inputs[1]) if step.name == "div" else None
        is_count = divisor and divisor in summed and not divisor.shape and step.outputs[0] in used
        if is_count and all(outer.name not in ("scan", "while") for outer in step.ancestors):
            warn(
                "the loss divides by a number that differs between micro-batches, so their plain "
                "mean is not the whole batch's loss. For a mean over tokens, pass weights=, like "
                f"lambda batch: batch['mask'].sum(). See\n  {step.line()}"
            )
            return


def on_each_replica(call: Call, rows: Any) -> Any:
    """Rows of outputs and gradients, each for a replica's own examples and row of parameters."""
    replicas, mesh, part = call.replicas, call.replicas.mesh.abstract_mesh, _for_replica(call, rows)
    is_blind = any(step.params.get("check_vma") is False for step in part.program.steps)

    def one(*given: Any) -> Any:
        # Without check_vma, a derivative must be traced here to know not to sum over the replicas.
        own = _for_replica(call, rows) if is_blind else part
        return own.results(*given, replay=partial(Alone, replicas.along))

    def typed(x: Any, like: Value) -> Any:
        spec = replicas.rows(without(splits(like.sharding), replicas.along))
        return jax.sharding.reshard(x, replicas.typed(spec)) if mesh.explicit_axes else x

    # Where a type splits a dimension, the Auto axes can only split it further.
    major_first = tuple(sorted(replicas.along, key=mesh.auto_axes.__contains__))
    numbers = replicas.pinned_rows(jnp.arange(replicas.count))
    parts = [replicas.pinned_rows(replicas.cut(jnp.asarray(x), 0)) for x in call.examples]
    try:
        with jax.sharding.use_abstract_mesh(as_auto(mesh)):
            given = jax.tree.map(on_this_mesh, (numbers, rows, parts))
            found, structure = jax.tree.flatten(jax.vmap(one, spmd_axis_name=major_first)(*given))
    except SchedcError:
        raise
    except Exception as error:
        raise SchedcError(
            "each replica's loss runs under jax.vmap, which cannot batch this one; use "
            f"schedc.jax.value_and_grad, or mend what JAX says: {_said(error)}"
        ) from error
    return jax.tree.unflatten(structure, map(typed, found, part.program.body.outputs))


def _for_replica(call: Call, rows: Any) -> _Part:
    replicas, function = call.replicas, Call.value_and_grad if call.micro == 1 else accumulated

    def row_type(x: Any) -> jax.ShapeDtypeStruct:
        own = {"sharding": replicas.typed(P(*typed_spec(x)[1:])), "weak_type": x.weak_type}
        return jax.ShapeDtypeStruct(x.shape[1:], x.dtype, **own)

    def traced(dropped: Sequence[str]) -> _Part:
        examples = call.part_types(replicas.count, dropped)
        with jax.sharding.use_abstract_mesh(replicas.mesh.abstract_mesh):
            return _Part(function, call, jax.tree.map(row_type, rows), examples)

    try:
        if replicas.mesh.explicit_axes:
            with contextlib.suppress(Exception):
                return traced(replicas.along)
        # On Explicit axes, types must agree with a model that names the replicas' axis.
        return traced(())
    except SchedcError:
        raise
    except Exception as error:
        frames = reversed(traceback.extract_tb(error.__traceback__))
        line = user_line((frame.filename, frame.lineno or 0) for frame in frames)
        said = _said(error)
        is_named = any(f"'{axis}'" in said or f"@{axis}" in said for axis in replicas.along)
        if not (line and is_named and ("shard" in said.lower() or "spec" in said.lower())):
            raise
        why = f"JAX refuses that for one replica's part: {said}"
        raise refusal(replicas.along, line, why) from error


def _said(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or repr(error)
