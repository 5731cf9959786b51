"""A gradient's program with its sums over examples left as one partial sum for each replica.

    dw = dot(x[32, 8], dy[32, 4])        parts = dot(x[4, 8, 8], dy[4, 8, 4])   one row a replica
    g = dw.T + 0.1 * w              →    g = parts.swapaxes(1, 2) + 0.1 * w / 4

A sum is cut only if all that follows it, up to a gradient, is linear in it. So the rows add up to
what the program computed, and all that the loss needs whole is still XLA's to exchange.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

from schedc.importers.jaxpr.versions import pending
from schedc.jax.axes import all_named, as_parts, as_varying, named_in, splits
from schedc.jax.exchange import SMALL
from schedc.jax.gradients import examples
from schedc.jax.gradients.programs import JOINS, Body, Graph, Program, Replay, Step, Value
from schedc.jax.gradients.replicas import Replicas

_LINEAR_IN_THE_FIRST = {
    *("neg", "real", "imag", "conj", "div", "convert_element_type", "copy", "name", "fft"),
    *("reshape", "transpose", "squeeze", "broadcast_in_dim", "tile", "rev", "split", "unstack"),
    *("slice", "dynamic_slice", "gather", "reduce_sum", "cumsum", "reduce_window_sum"),
    *("sharding_constraint", "reshard", "device_put", "scatter-mul"),
}
_LINEAR_IN_EITHER = {"mul", "dot_general"}
_CONVOLUTION = "conv_general_dilated"
_SUMS_OF_CHIPS = {"psum", "psum_invariant", "unreduced_psum"}
_LINEAR_COLLECTIVES = {"pvary", "reduce_scatter", "all_gather", "all_gather_invariant"}
_LINEAR_COLLECTIVES |= {"unreduced_reduce_scatter"}


def linear_operands(step: Step) -> Sequence[int]:
    """The operands that the step is linear in: jointly, or for a product one at a time."""
    name, count = step.name, len(step.inputs)
    # NaN, the usual fill, is the same in a sum as in its rows.
    if name == "gather" and (fill := step.params["fill_value"]) and not np.isnan(fill):
        return ()
    if name in JOINS | _LINEAR_IN_EITHER:
        return range(count)
    if name in _LINEAR_IN_THE_FIRST | _SUMS_OF_CHIPS | _LINEAR_COLLECTIVES:
        return (0,) if name != "device_put" or count == 1 else ()
    others = {"scatter": (0, 2), "scatter-add": (0, 2), "dynamic_update_slice": (0, 1)}
    return range(1, count) if name == "select_n" else others.get(name, ())


def _axes_of_collective(step: Step) -> set[Any]:
    if step.name not in _SUMS_OF_CHIPS | _LINEAR_COLLECTIVES:
        return set()
    return set(named_in(step.params.get("axes", step.params.get("axis_name"))))


class Plan:
    """Which sums are cut, and which values are rows as a result."""

    def __init__(self, program: Program, replicas: Replicas) -> None:
        self.program, self.replicas, self.along = program, replicas, set(replicas.along)
        outputs, self.gradients = map(jax.tree.leaves, program.results)
        self.examples = examples.of(program, self.gradients, replicas)
        self._sums = {step: cut for step in program.steps if (cut := self._cut(step)) is not None}
        edges, self._needs = [], []
        for step in program.steps:
            linear, needed = self._linearity(step)
            edges += linear
            self._needs += [(value, step) for value in needed]
        self._linear = Graph(edges)
        needed = [*outputs, *self.examples, *(value for value, _ in self._needs)]
        needed += [value for edge in edges for value in edge if not self._may_be_rows(value)]
        self._settle(needed)
        products = [step for step in program.steps if step.name in _LINEAR_IN_EITHER]
        squares = [(x, s) for s in products if self.rows.issuperset(s.inputs) for x in s.inputs]
        self._needs += squares
        self._settle([*needed, *(value for value, _ in squares)])

    def _settle(self, needed: Iterable[Value]) -> None:
        free = self._linear.before(self.gradients) - self._linear.before(needed)
        self.cuts = {step: cut for step, cut in self._sums.items() if step.outputs[0] in free}
        self.rows = self._linear.after(value for step in self.cuts for value in step.outputs)

    def manual(self, step: Step) -> Step | None:
        """The `shard_map` round a step, in which a replica sees only its own shards."""
        return next(filter(self.maps_replicas, step.maps), None)

    def maps_replicas(self, step: Step) -> bool:
        return step.name == "shard_map" and bool(self.along & step.params["newly_manual_axes"])

    def _may_be_rows(self, value: Value) -> bool:
        """Rounding each row to 8 bits is not rounding their sum, and rows need the axis free."""
        aval = value.aval
        if not isinstance(aval, jax.core.ShapedArray) or aval.dtype.itemsize < 2:
            return False
        spec, manual = aval.sharding.spec, aval.manual_axis_type
        is_plain = not (spec.unreduced or spec.reduced or manual.reduced)
        is_free = is_plain and not self.along & (
            all_named(spec) | manual.varying | manual.unreduced
        )
        return is_free and jnp.issubdtype(aval.dtype, jnp.inexact)

    def _is_unreduced(self, value: Value) -> bool:
        """Whether the program itself holds it as a partial sum for each replica."""
        typed = getattr(value.sharding, "spec", P()), getattr(value.aval, "manual_axis_type", P())
        return any(self.along <= x.unreduced and pending(x) == "sum" for x in typed)

    def _cut(self, step: Step) -> dict[int, int] | None:
        """For a sum over examples, the dimension to cut in each operand; for one of chips, none."""
        if not step.outputs or not all(map(self._may_be_rows, step.outputs)):
            return None
        if step.name == "reshard" and self._is_unreduced(step.inputs[0]) and not step.maps:
            return {}
        if outer := self.manual(step):
            is_split = any(self.along <= all_named(spec) for spec in outer.params["in_specs"])
            is_whole = step.name in _SUMS_OF_CHIPS and not step.params.get("axis_index_groups")
            is_one = len(step.outputs) == 1 and self.along <= _axes_of_collective(step)
            return {} if is_split and is_whole and is_one else None
        if step.maps and step.name == _CONVOLUTION:
            return None
        for cut in sorted(examples.summed(step), key=lambda cut: min(cut.values())):
            places = [(step.inputs[index], d) for index, d in cut.items()]
            divides = all(x.shape[d] % self.replicas.count == 0 for x, d in places)
            if divides and any(d in self.examples.get(x, ()) for x, d in places):
                return cut
        return None

    def _linearity(self, step: Step) -> tuple[list[tuple[Value, Value]], list[Value]]:
        """The values that rows may pass between, and those that the step needs whole."""
        outer = self.manual(step)
        # Without check_vma, nothing says whether another operand is the same on all replicas.
        is_blind = outer is not None and not outer.params["check_vma"]
        if (links := step.links()) or step.bodies:
            is_map, manual = step.name == "shard_map", step.params.get("newly_manual_axes", ())
            is_partly_manual = 0 < len(self.along.intersection(manual)) < len(self.along)
            if is_blind or (outer and is_map) or is_partly_manual:
                return [], [*step.deciders(), *(value for link in links for value in link)]
            return links, self._pinned_by_specs(step) if is_map else step.deciders()
        linear = linear_operands(step)
        variables = sum(value.constant is None for value in step.inputs)
        named = all_named(step.params.get("sharding")) | _axes_of_collective(step)
        if (is_blind and variables > 1) or self.along & named:
            linear = ()
        if step in self._sums:
            linear = (0,) if step.name == "scatter-add" else ()
        edges = [(step.inputs[index], result) for index in linear for result in step.outputs]
        return edges, [value for index, value in enumerate(step.inputs) if index not in linear]

    def _pinned_by_specs(self, step: Step) -> list[Value]:
        body, specs = step.bodies[0], (*step.params["in_specs"], *step.params["out_specs"])
        pairs = zip((*body.inputs, *body.outputs), specs, strict=True)
        return [value for value, spec in pairs if self.along & all_named(spec)]

    def confinement(self, step: Step) -> tuple[int, int, int] | None:
        """For a product of examples with weights, or a lookup: the operand with the examples, their
        dimension in it, and that in the result.

        Unless the replicas are a dimension of the op, XLA's partitioner may move a sharded table
        between them, and with FSDP and tensor parallelism together a product's operands too.
        """
        replicas, fewest = self.replicas, {"gather": 1, "dot_general": 2}.get(step.name)
        if not fewest or len(replicas.others) < fewest or replicas.mesh.explicit_axes or step.maps:
            return None
        match [(index, d) for index, x in enumerate(step.inputs) for d in self.examples.get(x, ())]:
            case [(index, d)] if step.inputs[index].shape[d] % replicas.count == 0:
                e = examples.free(step, index).get(d)
                return None if e is None or step.outputs[0] in self.rows else (index, d, e)
        return None

    def culprits(self) -> dict[Step, list[int]]:
        """The steps at which examples or their sums were lost track of, and the gradients that
        XLA therefore exchanges, by their places."""
        examples, results = self.examples, {x for step in self.cuts for x in step.outputs}
        sums = self._linear.after((x for step in self._sums for x in step.outputs), examples)
        spoiling = {step for value, step in self._needs if value in sums and value.size >= SMALL}
        starts: dict[Step, list[Value]] = defaultdict(list)
        edges = []
        for source, target, step in self.program.flows():
            if target in examples or target in results or not target.shape:
                continue
            edges.append((source, target))
            is_sum = step in self._sums or self._is_unreduced(target)
            is_summary = is_sum or step.name.startswith(("reduce_", "arg"))
            is_count = step.name == "scatter-add" and jnp.issubdtype(target.aval.dtype, jnp.integer)
            is_lost = source in examples and not (is_summary or is_count)
            if is_lost or (step in spoiling and source in sums):
                starts[step].append(target)
        large = [(i, x) for i, x in enumerate(self.gradients) if x.size >= SMALL]
        graph, found = Graph(edges), {}
        blamed: set[Value] = set()
        for step, values in starts.items():
            reached = graph.after(values, blamed)
            blamed |= reached
            if places := [i for i, gradient in large if gradient in reached]:
                found[step] = places
        return found


class PartialSums(Replay):
    """Gives each of `plan.rows` with a leading row for each replica. In a `shard_map` over the
    replicas, a chip has just its own row, without that dimension."""

    def __init__(self, plan: Plan) -> None:
        steps = plan.program.steps
        touched = (step for step in steps if not plan.rows.isdisjoint(step.inputs + step.outputs))
        self.confined = {step: found for step in steps if (found := plan.confinement(step))}
        super().__init__(plan.program, (*touched, *self.confined))
        self.plan, self.rows = plan, plan.rows
        self._copies: dict[Value, Any] = {}

    @property
    def replicas(self) -> Replicas:
        return self.plan.replicas.here

    def run(self, body: Body, args: Sequence[Any]) -> list[Any]:
        """Both passes share one copy of a body's weights, so that XLA gathers them once."""
        outer, self._copies = self._copies, {}
        results = super().run(body, args)
        self._copies = outer
        return results

    def change(self, step: Step, args: list[Any]) -> Sequence[Any]:
        if step.links():
            return self.bind(step, *args)
        if step in self.confined:
            return [self._within_replicas(step, args, *self.confined[step])]
        cut, is_manual = self.plan.cuts.get(step), self.plan.manual(step) is not None
        if cut is not None and is_manual:
            others = tuple(axis for axis in step.params["axes"] if axis not in self.plan.along)
            args = [as_parts(x, self.plan.along) for x in args]
            return self.bind(step, *args, axes=others) if others else args
        if step.name == "reshard" and not is_manual:
            return [self._resharded(step, args[0])]
        mapped = [value in self.rows for value in step.inputs]
        for index, d in (cut or {}).items():
            args[index], mapped[index] = self.replicas.cut(args[index], d), True
        for index in () if step.name in _LINEAR_IN_EITHER else linear_operands(step):
            if not mapped[index]:
                args[index] = self._spread(step, args[index], step.inputs[index])
                mapped[index] = True
        if is_manual:
            return self.bind(step, *as_varying(args, self.plan.along))
        if step.name == _CONVOLUTION:
            return [self._convolved(step, args)]
        in_axes = tuple(0 if is_rows else None for is_rows in mapped)
        own = self._product if cut and step.name == "dot_general" else self.untyped

        def on_rows(*operands: Any) -> list[Any]:
            results = self.replicas.each(partial(own, step), in_axes)(*operands)
            return list(map(self.replicas.pinned_rows, results))

        specs = [self.replicas.rows(splits(y.sharding)) for y in step.outputs]
        return self.replicas.as_if_auto(on_rows, specs)(*args)

    def _resharded(self, step: Step, x: Any) -> Any:
        """Under `vmap`, it would gather the rows where an Auto axis turns Explicit."""
        to, along = step.params["dst_sharding"], self.plan.along
        if step in self.plan.cuts:  # Each replica's part of an unreduced sum is its row.
            given, made = P(*to.spec, unreduced=along), self.replicas.rows(to.spec)
            parts = jax.shard_map(
                lambda y: as_parts(y, along)[None], mesh=to.mesh, in_specs=given, out_specs=made
            )
            return parts(jax.sharding.reshard(x, to.update(spec=given)))
        rows = replace(self.replicas, mesh=to.mesh).typed(self.replicas.rows(to.spec))
        return self.replicas.pinned_rows(*self.bind(step, x, dst_sharding=rows))

    def _product(self, step: Step, *operands: Any) -> list[Any]:
        """With its leading sums as one, XLA's CPU backend transposes an operand many times faster.
        Where other axes may split those dimensions, joining them would cost traffic."""
        (left, right), (batched, _) = step.params["dimension_numbers"]
        mesh, summed = self.replicas.mesh, len(left)
        is_leading = tuple(left) == tuple(right) == tuple(range(summed)) and not batched
        if not is_leading or mesh.size > self.replicas.count:
            return self.untyped(step, *operands)
        joined = (lax.collapse(x, 0, summed) for x in operands)
        return self.untyped(step, *joined, dimension_numbers=(((0,), (0,)), ((), ())))

    def _within_replicas(self, step: Step, args: list[Any], index: int, d: int, e: int) -> Any:
        # A broadcast would not pass the weights' sharding on.
        replicas = self.replicas
        copied = self._giving_rows(lambda x: x[None], P(), self.plan.along)
        weights = step.inputs[1 - index]
        if weights not in self._copies:
            self._copies[weights] = replicas.pinned_rows(copied(args[1 - index]))
        rows = [self._copies[weights]] * 2
        rows[index] = replicas.pinned_rows(replicas.cut(args[index], d))
        (result,) = replicas.each(partial(self.bind, step))(*rows)
        return jnp.moveaxis(replicas.pinned_rows(result), 0, e).reshape(step.outputs[0].shape)

    def _convolved(self, step: Step, rows: list[Any]) -> Any:
        """XLA partitions the gradient of a grouped convolution wrongly, and `vmap` would make any
        convolution a grouped one. So each chip takes whole examples, in a `shard_map`."""
        replicas, cut = self.replicas, self.plan.cuts[step]
        within = replicas.fitting(replicas.others, rows[0].shape[cut[0] + 1])
        specs = tuple(P(replicas.along, *[None] * cut[i], within) for i in cut)

        def own(*shards: Any) -> Any:
            (part,) = self.bind(step, *(x[0] for x in shards), out_sharding=None)
            return lax.psum(part, within)[None]

        result = self._giving_rows(own, specs, set())(*map(replicas.pinned, rows, specs))
        return replicas.pinned(result, replicas.rows(step.outputs[0].aval.sharding.spec))

    def _giving_rows(self, function: Any, specs: Any, axes: set[str]) -> Any:
        """A `shard_map` over these axes, or if there are none over all."""
        mesh, rows = self.replicas.mesh, P(self.replicas.along)
        return jax.shard_map(
            function, mesh=mesh, in_specs=specs, out_specs=rows, axis_names=axes, check_vma=False
        )

    def _spread(self, step: Step, x: Any, value: Value) -> Any:
        """Rows that add up to a value which every replica has."""
        count = self.plan.replicas.count
        share = jnp.asarray(x, value.aval.dtype) / count
        if self.plan.manual(step):
            return as_varying(share, self.plan.along)
        return self.replicas.pinned_rows(lax.broadcast(share, (count,)))

    def passed(self, step: Step, x: Any, source: Value, target: Value) -> Any:
        if target not in self.rows:
            return x
        if source not in self.rows:
            return self._spread(step, x, source)
        if self.plan.maps_replicas(step):
            return x[0] if source in step.inputs else x[None]
        is_stacked = len(source.shape) != len(target.shape)
        return x.swapaxes(0, 1) if is_stacked and not self.plan.manual(step) else x

    def spec(self, step: Step, spec: Any, value: Value) -> Any:
        if value not in self.rows:
            return spec
        return P(self.replicas.along if self.plan.maps_replicas(step) else None, *spec)
