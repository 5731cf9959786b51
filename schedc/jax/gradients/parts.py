"""A program for a part of the batch, run again for one micro-batch or for one replica."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

import jax
from jax import P, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import (
    AbstractMesh,
    AxisType,
    ManualAxisType,
    Mesh,
    NamedSharding,
    get_abstract_mesh,
)

from schedc.jax.axes import all_named, crossed, splits
from schedc.jax.gradients.programs import Program, Replay, Step, Value
from schedc.jax.gradients.replicas import Replicas, without
from schedc.support.errors import SchedcError


def as_auto(mesh: Any) -> Any:
    types = (AxisType.Auto if kind == AxisType.Explicit else kind for kind in mesh.axis_types)
    return mesh.update(axis_types=tuple(types))


def on_this_mesh(x: Any) -> Any:
    """The array, typed for the current mesh, whose axes may be of other types than its own."""
    aval, mesh = jax.typeof(x), get_abstract_mesh()
    own = aval.sharding.mesh if isinstance(aval, jax.core.ShapedArray) else mesh
    return jax.sharding.reshard(x, P()) if own != mesh and own.shape == mesh.shape else x


class Numbered(Replay):
    """The part's `number` goes into the keys of the `draws`."""

    def __init__(
        self, program: Program, draws: Collection[Step], number: Any, changed: Iterable[Step] = ()
    ) -> None:
        super().__init__(program, [*draws, *changed])
        self.draws, self.number = draws, number

    def take(self, step: Step, args: list[Any]) -> Sequence[Any]:
        def folded(key: Any) -> Any:
            if key.ndim:
                return jax.vmap(folded)(key)
            return jax.random.fold_in(key, on_this_mesh(self.number))

        return super().take(step, [folded(args[0]), *args[1:]] if step in self.draws else args)


class Alone(Numbered):
    """A replica's part, in the form that `vmap` can give to each replica `along` these axes.

    A model for the whole mesh shards its batch as `P(("data", "fsdp"))`. One replica's part of
    that batch is `P("fsdp")`, so the replicas' axes are taken out of the model's shardings. On
    Explicit axes `vmap` cannot type many ops, among them `cond`s, pads and reshapes. So all axes
    are Auto here, and what the types said is kept as constraints.
    """

    def __init__(
        self, along: tuple[str, ...], program: Program, draws: Collection[Step], number: Any
    ) -> None:
        self.along = along
        super().__init__(program, draws, number, filter(self._changes, program.steps))

    def _changes(self, step: Step) -> bool:
        specs = *step.params.get("in_specs", ()), *step.params.get("out_specs", ())
        if any(all_named(spec).intersection(self.along) for spec in specs):
            raise refusal(self.along, step.line(), "the specs of its shard_map fix its shapes")
        if crossed([step.equation]).intersection(self.along):
            raise refusal(self.along, step.line(), "its collective would mix the replicas")
        with step.equation.ctx.manager:
            is_typed = self._mesh(step) != get_abstract_mesh()
        is_typed |= any(outer.params["check_vma"] for outer in step.maps)
        is_named = any(all_named(x).intersection(self.along) for x in step.params.values())
        return is_typed or is_named or _is_gathered(step) or _picks_for_examples(step)

    def _mesh(self, step: Step) -> AbstractMesh:
        manual = dict.fromkeys(self.along if step.maps else (), AxisType.Manual)
        return as_auto(get_abstract_mesh()).update_axis_types(manual)

    def take(self, step: Step, args: list[Any]) -> Sequence[Any]:
        with jax.sharding.use_abstract_mesh(self._mesh(step)):
            return super().take(step, list(map(on_this_mesh, args)))

    def constant(self, value: Value) -> Any:
        return value.constant if get_abstract_mesh().explicit_axes else on_this_mesh(value.constant)

    def place(self, step: Step) -> dict[str, Any]:
        """`vmap` needs the replicas' axes to be manual too, and gets `check_vma`'s types wrong."""
        manual = step.params["newly_manual_axes"].union(() if step.maps else self.along)
        mesh = get_abstract_mesh() if step.maps else as_auto(step.params["mesh"])
        return {"mesh": mesh, "axis_names": manual, "check_vma": False}

    def change(self, step: Step, args: list[Any]) -> Sequence[Any]:
        if _picks_for_examples(step) and not step.inputs[1].sharding.mesh.explicit_axes:
            # If operand and indices are sharded differently, XLA moves the operand across replicas.
            args[1] = lax.with_sharding_constraint(args[1], P())
        params = step.params
        # Before JAX 0.12 these two, and `pvary`, work only under `check_vma`.
        if step.name == "psum_invariant":
            return lax.psum(args, params["axes"])
        if step.name == "all_gather_invariant":
            how = {"axis": params["all_gather_dimension"], "tiled": params["tiled"]}
            return lax.all_gather(args, params["axis_name"], **how)
        is_hint = step.name == "sharding_constraint" and step.maps
        if step.name not in ("reshard", "pvary") and not is_hint:
            own = partial(self.untyped, step, **jax.tree.map(self._parameter, dict(params)))
            args = (self._kept_apart(step, own) if _is_gathered(step) else own)(*args)
        return list(map(self._constrained, map(on_this_mesh, args), step.outputs))

    def _kept_apart(self, step: Step, op: Any) -> Any:
        """XLA gets some sharded convolutions wrong, so there each chip takes whole examples."""
        mapped = partial(jax.shard_map, check_vma=False)
        if step.name != "conv_general_dilated":
            return mapped(op, in_specs=P(), out_specs=P(), axis_names=set(self.along))
        x, w, y = step.params["dimension_numbers"]
        # The weights' gradient has the examples where the others have features, and sums them.
        is_sum = step.params["feature_group_count"] == 1 and (
            x[1] == 0 or step.params["batch_group_count"] > 1
        )
        replicas = Replicas(self._mesh(step), self.along)
        within = replicas.fitting(replicas.others, step.inputs[0].shape[x[is_sum]])
        of_x, of_w, of_y = (P(*[None] * d, within) for d in (x[is_sum], w[1], y[0]))
        if not is_sum:
            return mapped(op, in_specs=(of_x, P()), out_specs=of_y)
        return mapped(lambda *xs: lax.psum(op(*xs), within), in_specs=(of_x, of_w), out_specs=P())

    def _constrained(self, x: Any, value: Value) -> Any:
        """As its type says, which leaves open what the Auto axes do."""
        if not isinstance(value.aval, jax.core.ShapedArray) or value.aval.dtype == jax.float0:
            return x
        mesh, spec = value.sharding.mesh, without(splits(value.sharding), self.along)
        if set(mesh.auto_axes) - set(self.along):
            spec = P(*(split or P.UNCONSTRAINED for split in spec))
        sharding = NamedSharding(get_abstract_mesh(), spec)
        is_typed = mesh.explicit_axes and not mesh.manual_axes
        return lax.with_sharding_constraint(x, sharding) if is_typed else x

    def _parameter(self, x: Any) -> Any:
        match x:
            case Mesh() | AbstractMesh() if x.explicit_axes:
                return as_auto(x)
            case NamedSharding():
                return x.update(mesh=as_auto(x.mesh), spec=without(splits(x), self.along))
            case jax.core.ShapedArray():
                whole = NamedSharding(get_abstract_mesh(), P())
                return x.update(sharding=whole, manual_axis_type=ManualAxisType())
            case ClosedJaxpr() if all(isinstance(y, jax.core.ShapedArray) for y in x.in_avals):
                # As a linear solve has, whose meaning is more than a call's.
                inner = Alone(self.along, Program(jaxpr_as_fun(x), *x.in_avals), (), self.number)
                return jax.make_jaxpr(inner.__call__)(*map(self._parameter, x.in_avals))
        return x


def _is_gathered(step: Step) -> bool:
    """Unless a `shard_map` keeps them apart, XLA gathers all replicas' operands for these."""
    names = "conv_general_dilated", "fft", "top_k", "triangular_solve"
    return step.name in names and not step.maps


def _picks_for_examples(step: Step) -> bool:
    """As `take_along_axis` does, with the label of each token."""
    is_lookup = step.name == "gather" and not step.maps
    return is_lookup and bool(step.params["dimension_numbers"].operand_batching_dims)


def refusal(along: Sequence[str], line: str, why: str) -> SchedcError:
    names = ", ".join(map(repr, along))
    return SchedcError(
        f"the model names the replicas' axis {names}, and {why}\n  {line}\nThe model sees one "
        f"replica's part of the batch; take {names} out of the specs used there, as in "
        f"P(({names}, 'fsdp')) -> P('fsdp')"
    )
