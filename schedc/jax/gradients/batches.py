"""A loss on parts of its batch: on micro-batches in turn, or on each replica's own examples."""

from __future__ import annotations

import contextlib
import copy
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.tree_util import keystr

from schedc.jax.axes import all_named, splits, typed_spec
from schedc.jax.gradients.cotangents import starts_from_share
from schedc.jax.gradients.means import shares_of, widened
from schedc.jax.gradients.outputs import joined
from schedc.jax.gradients.programs import Program, Replay, Step, Value, user_line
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

    def part_types(self, count: int, sharded_as: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        """Of the examples in one of `count` parts, sharded as these arrays are where that fits."""

        def part(x: Any, model: Any) -> jax.ShapeDtypeStruct:
            (first, *others), length = typed_spec(model), len(x) // count
            sharding = self.replicas.typed(P(self.replicas.fitting(first, length), *others))
            return jax.ShapeDtypeStruct((length, *x.shape[1:]), model.dtype, sharding=sharding)

        return list(map(part, self.examples, sharded_as))


class _Part(Replay):
    """`function(call, params, *others)` on one of several parts of the call's batch.

    It is traced for `types`: those of the parameters, the part's examples and the others. Random
    numbers differ from part to part if they are drawn for each example, or from a key among the
    call's arguments. The axes `dropped` are taken out of every sharding.
    """

    _number: Any

    def __init__(
        self, function: Callable[..., Any], call: Call, *types: Any, dropped: tuple[str, ...] = ()
    ) -> None:
        self.call, self.types, self.dropped = call, types, set(dropped)
        self.function = lambda params, examples, *rest: function(call.on(examples), params, *rest)
        try:
            self.program = Program(self.function, *types)
        except (TypeError, ValueError) as error:
            self._suspect_further_arguments(error)
            raise
        steps = self.program.steps if dropped else []
        moving = [step for step in steps if self._names_dropped(step) or _picks_for_examples(step)]
        moving += filter(_is_mistyped, steps)
        self.draws = self._own_draws()
        super().__init__(self.program, [*self.draws, *moving])

    def results(self, number: Any, *arguments: Any) -> Any:
        def numbered(number: Any, *arguments: Any) -> Any:
            part = copy.copy(self)  # The tracer must not outlive this call.
            part._number = number
            return part(*arguments)

        return jax.jit(numbered)(number, *arguments)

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

    def _stripped(self, sharding: Any) -> Any:
        if not isinstance(sharding, jax.NamedSharding) or not self.dropped & all_named(sharding):
            return sharding
        sums = {key: getattr(sharding.spec, key) - self.dropped for key in ("reduced", "unreduced")}
        return sharding.update(spec=P(*without(splits(sharding), self.dropped), **sums))

    def _names_dropped(self, step: Step) -> bool:
        specs = *step.params.get("in_specs", ()), *step.params.get("out_specs", ())
        if any(self.dropped & all_named(spec) for spec in specs):
            raise _refusal(self.call, step.line(), "the specs of its shard_map fix its shapes")
        types = (value.sharding for value in step.inputs + step.outputs)
        return any(self._stripped(x) is not x for x in (*types, *step.params.values()))

    def constant(self, value: Value) -> Any:
        if (stripped := self._stripped(value.sharding)) is value.sharding:
            return value.constant
        return self.call.replicas.pinned(value.constant, stripped.spec)

    def change(self, step: Step, args: list[Any]) -> Sequence[Any]:
        def folded(key: Any) -> Any:
            return jax.vmap(folded)(key) if key.ndim else jax.random.fold_in(key, self._number)

        if step in self.draws:
            args[0] = folded(args[0])
        if _is_mistyped(step):
            specs = [without(splits(y.sharding), self.dropped) for y in step.outputs]
            return self.call.replicas.here.as_if_auto(partial(self.untyped, step), specs)(*args)
        if _picks_for_examples(step) and not self.call.replicas.mesh.explicit_axes:
            # If operand and indices are sharded differently, XLA moves the operand across replicas.
            args[1] = self.call.replicas.pinned(args[1], P())
        return self.bind(step, *args, **{key: self._stripped(x) for key, x in step.params.items()})


def _is_mistyped(step: Step) -> bool:
    """On Explicit axes, `vmap` turns these into ops that it cannot type."""
    names = "conv_general_dilated", "dynamic_slice", "dynamic_update_slice"
    return step.name in names and not step.maps


def _picks_for_examples(step: Step) -> bool:
    """As `take_along_axis` does, with the label of each token."""
    is_lookup = step.name == "gather" and not step.maps
    return is_lookup and bool(step.params["dimension_numbers"].operand_batching_dims)


def accumulated(call: Call, params: Any) -> Any:
    """The weighted mean of the micro-batches' values and gradients.

    Micro-batch m has every `micro`-th example from m, so a sharded batch never has to move.
    """

    def cut(x: Any, part: Any) -> Any:
        (first, *others), shape = part.sharding.spec, (len(part), call.micro, *x.shape[1:])
        return call.replicas.reshaped(x, shape, P(first, None, *others)).swapaxes(0, 1)

    examples = list(map(jnp.asarray, call.examples))
    types = call.part_types(call.micro, examples)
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
    """Rows of outputs and gradients, each for a replica's own examples and row of parameters.

    A model for the whole mesh shards its batch as `P(("data", "fsdp"))`. One replica's part of
    that batch is `P("fsdp")`, so the replicas' axis is taken out of the model's shardings.
    """
    replicas, whole = call.replicas, list(map(jnp.asarray, call.examples))

    def traced(params: Any, sharded_as: list[Any]) -> _Part:
        function = Call.value_and_grad if call.micro == 1 else accumulated
        types = call.part_types(replicas.count, sharded_as)
        return _Part(function, call, params, types, dropped=replicas.along)

    # Traced under the vmap, the derivative of a shard_map knows not to sum over the replicas.
    def one(number: Any, params: Any, examples: list[Any]) -> Any:
        try:
            part = traced(params, examples)
        except Exception:
            if not replicas.mesh.explicit_axes:
                raise
            # On Explicit axes, types must agree with a model that names the replicas' axis.
            part = traced(params, whole)
        return part.results(number, params, examples)

    numbers = replicas.pinned_rows(jnp.arange(replicas.count))
    parts = [replicas.pinned_rows(replicas.cut(x, 0)) for x in whole]
    try:
        return replicas.each(one)(numbers, rows, parts)
    except SchedcError:
        raise
    except Exception as error:
        frames = reversed(traceback.extract_tb(error.__traceback__))
        line = user_line((frame.filename, frame.lineno or 0) for frame in frames)
        said = " ".join(str(error).split())[:300]
        is_named = any(f"'{axis}'" in said or f"@{axis}" in said for axis in replicas.along)
        if not (line and is_named and ("shard" in said.lower() or "spec" in said.lower())):
            raise
        raise _refusal(call, line, f"JAX refuses that for one replica's part: {said}") from error


def _refusal(call: Call, line: str, why: str) -> SchedcError:
    names = ", ".join(map(repr, call.replicas.along))
    return SchedcError(
        f"the model names the replicas' axis {names}, and {why}\n  {line}\nThe model sees one "
        f"replica's part of the batch; take {names} out of the specs used there, as in "
        f"P(({names}, 'fsdp')) -> P('fsdp')"
    )
