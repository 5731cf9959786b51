"""Replicas under plain `jit`: the axes that they lie along, and how their arrays are sharded.

Rows are arrays with a leading row for each replica, sharded as `P(axis_name, *spec)`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.tree_util import GetAttrKey, keystr

from schedc.jax import axes
from schedc.jax.axes import listed, named_in, splits, typed_spec
from schedc.support.errors import SchedcError, nearest, warn

_moved = jax.jit(lax.with_sharding_constraint, static_argnums=1)


@dataclass(frozen=True)
class Parameter:
    """One leaf of the parameters, without a leading row."""

    path: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: Any
    spec: P

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"params{keystr(self.path)}"


@dataclass(frozen=True)
class Replicas:
    mesh: Mesh | AbstractMesh
    along: tuple[str, ...]

    @staticmethod
    def of(axis_name: Any, mesh: Mesh | None, arrays: Any) -> Replicas:
        """On the mesh that is given, or else that of `jax.set_mesh`, or else that of the arrays."""
        along, context = axis_names(axis_name, mesh), jax.sharding.get_abstract_mesh()
        if context.manual_axes:
            raise SchedcError(
                "this call is for plain jit, but stands in a shard_map over "
                f"{listed(context.manual_axes)}; move it out, or use schedc.jax.local_grad with "
                "schedc.jax.pmean or schedc.optax.all_reduce"
            )
        for found in mesh, context, *meshes_of(arrays):
            if found and not found.empty:
                require_axes(along, found)
                return Replicas(found, along)
        raise SchedcError(
            f"there is no mesh to find {listed(along)} in; pass mesh=, or call this under "
            "jax.set_mesh(mesh)"
        )

    def __str__(self) -> str:
        return f"{self.count} replicas along {listed(self.along)}"

    @property
    def here(self) -> Replicas:
        """On the mesh as the current op sees it, since JAX makes axes Auto round some ops."""
        mesh = jax.sharding.get_abstract_mesh()
        return self if mesh.empty else Replicas(mesh, self.along)

    @property
    def count(self) -> int:
        return self.size(self.along)

    @property
    def others(self) -> tuple[str, ...]:
        """The axes along which a replica has several chips."""
        return tuple(a for a, n in self.mesh.shape.items() if n > 1 and a not in self.along)

    def size(self, names: Collection[str]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in names)

    def rows(self, spec: Iterable[Any]) -> P:
        return P(self.along, *spec)

    def shard_shape(self, shape: tuple[int, ...], spec: P) -> tuple[int, ...]:
        return NamedSharding(self.mesh, spec).shard_shape(shape)

    def typed(self, spec: P) -> NamedSharding:
        """The part of a spec that shows in an array's type."""
        return NamedSharding(self.mesh, without(spec, self.mesh.auto_axes))

    def pinned(self, x: Any, spec: P) -> Any:
        """`x`, sharded by `spec`. Explicit axes take a `reshard`, and Auto ones a constraint."""
        if explicit := self.mesh.explicit_axes:
            x = jax.sharding.reshard(x, self.typed(spec))
        if self.mesh.auto_axes:
            # An eager constraint refuses an array that was made before the mesh was set.
            constrain = lax.with_sharding_constraint if isinstance(x, jax.core.Tracer) else _moved
            x = constrain(x, NamedSharding(self.mesh, without(spec, explicit)))
        return x

    def pinned_rows(self, x: Any) -> Any:
        """Row i on replica i, and otherwise sharded as it is."""
        if self.mesh.explicit_axes:
            spec = self.rows(without(typed_spec(x)[1:], self.along))
            x = jax.sharding.reshard(x, self.typed(spec))
        if self._auto:
            spec = P(self._auto, *[P.UNCONSTRAINED] * (x.ndim - 1))
            x = lax.with_sharding_constraint(x, NamedSharding(self.mesh, spec))
        return x

    def spread(self, x: Any, spec: P) -> Any:
        """Rows that all hold `x`."""
        return self.pinned(lax.broadcast(self.pinned(x, spec), (self.count,)), self.rows(spec))

    def cut(self, x: Any, d: int) -> Any:
        """Dimension `d` as a leading row for each replica, and what is left of it in its place."""
        spec, length = without(typed_spec(x), self.along), x.shape[d] // self.count
        shape = *x.shape[:d], self.count, length, *x.shape[d + 1 :]
        spec = P(*spec[:d], self.along, self.fitting(spec[d], length), *spec[d + 1 :])
        return jnp.moveaxis(self.reshaped(x, shape, spec), d, 0)

    def fitting(self, split: Any, length: int) -> tuple[str, ...]:
        """An entry of a spec, less its last axes if they do not divide the length."""
        names = named_in(split)
        while length % self.size(names):
            names = names[:-1]
        return names

    def reshaped(self, x: Any, shape: tuple[int, ...], spec: P) -> Any:
        """Explicit axes cannot tell which of the new dimensions they split, so `spec` says."""
        if not self.mesh.explicit_axes:
            return jnp.reshape(x, shape)
        return jnp.reshape(self.summed(x), shape, out_sharding=self.typed(spec))

    def summed(self, x: Any) -> Any:
        """`x`, typed as neither reduced nor unreduced."""
        return self.pinned(x, typed_spec(x)) if axes.all_named(axes.typed_marks(x)) else x

    def each(self, function: Callable[..., Any], in_axes: Any = 0) -> Callable[..., Any]:
        """`function` of each replica's rows, with nothing sent between replicas."""
        auto = self._auto if self._auto == self.along else None
        return jax.vmap(function, in_axes, spmd_axis_name=auto)

    def as_if_auto(self, function: Callable[..., Any], specs: Any) -> Callable[..., Any]:
        """For what `vmap` cannot type on Explicit axes, such as pads, updates and `cond`s."""
        if not (explicit := self.mesh.explicit_axes):
            return function
        typed = jax.tree.map(self.typed, specs)
        return jax.sharding.auto_axes(function, axes=explicit, out_sharding=typed)

    @property
    def _auto(self) -> tuple[str, ...]:
        return tuple(axis for axis in self.along if axis in self.mesh.auto_axes)

    def parameters(self, params: Any, specs: Any) -> tuple[Parameter, ...]:
        """In the order of `jax.tree.leaves(params)`. Without specs, as sharded as they show."""
        if specs is None:
            specs = jax.tree.map(lambda x: without(_own_spec(x), self.along), params)
        found = self._matched(params, specs, 0)
        for leaf, x in zip(found, jax.tree.leaves(params), strict=True):
            lost = set(named_in(*_own_spec(x))) - set(named_in(*leaf.spec))
            if lost := {axis for axis in lost if self.mesh.shape.get(axis, 1) > 1}:
                warn(
                    f"{leaf} is sharded along {listed(lost)}, but param_specs gives it "
                    f"{leaf.spec}, so each step gathers it; pass the parameters' own specs"
                )
                break
        return found

    def parameters_of_rows(self, rows: Any, specs: Any) -> tuple[Parameter, ...]:
        for path, x in by_path(rows).items():
            if jnp.shape(x)[:1] != (self.count,):
                raise SchedcError(
                    f"rows{keystr(path)} has shape {jnp.shape(x)}, but needs a "
                    f"leading row for each of the {self}; take the gradients from "
                    "schedc.jax.value_and_grad with rows=True"
                )
        return self._matched(rows, specs, 1)

    def _matched(self, tree: Any, specs: Any, leading: int) -> tuple[Parameter, ...]:
        """A spec may stand for a whole subtree, as in `jit`'s shardings."""
        given, nodes = (by_path(x, is_leaf=lambda node: node is None) for x in (specs, tree))
        unused, found = {path for path, spec in given.items() if spec is not None and path}, []
        for path, x in by_path(tree).items():
            prefix = next((path[:n] for n in range(len(path), -1, -1) if path[:n] in given), None)
            if prefix is None:
                raise SchedcError(
                    f"param_specs has no spec for params{keystr(path)}; give a tree "
                    "like the parameters, with a PartitionSpec for each leaf or subtree, or None "
                    "if replicated"
                )
            unused.discard(prefix)
            spec = _as_spec(given[prefix], prefix)
            found.append(Parameter(path, jnp.shape(x)[leading:], jnp.result_type(x), spec))
            self._check(found[-1])
        if unused := unused - nodes.keys():  # What gets no gradient is None, and may have a spec.
            raise SchedcError(
                f"there is no parameter for param_specs{min(map(keystr, unused))}; "
                "drop it, so that the two trees match"
            )
        return tuple(found)

    def _check(self, leaf: Parameter) -> None:
        spec, shape, used = leaf.spec, leaf.shape, named_in(*leaf.spec)
        require_axes(used, self.mesh, f" in the spec of {leaf}")
        if axis := next((axis for axis in used if axis in self.along), None):
            raise SchedcError(
                f"{leaf} is split along {axis!r} by {spec}, but each replica along that axis needs "
                f"all of it; take {axis!r} out of the spec, or make the mesh with one axis for "
                "replicas and another for parameters, like ('data', 'fsdp')"
            )
        if len(set(used)) < len(used):
            raise SchedcError(f"the spec {spec} of {leaf} names an axis twice; name each once")
        if len(spec) > len(shape):
            raise SchedcError(
                f"the spec {spec} has more entries than {leaf} of shape {shape} has dimensions; "
                "shorten it, and leave out the replicas' row"
            )
        for length, split in zip(shape, spec, strict=False):
            if length % (parts := self.size(named_in(split))):
                raise SchedcError(
                    f"{leaf} of shape {shape} cannot be split by {spec}: {parts} does not divide "
                    f"{length}; pad it, or split another dimension"
                )


def axis_names(axis_name: Any, mesh: Mesh | None = None) -> tuple[str, ...]:
    """The user's `axis_name` as a tuple, if that and `mesh` are of the right kinds."""
    if not isinstance(mesh, Mesh | None):
        raise SchedcError(f"mesh must be a jax.sharding.Mesh, not {mesh!r:.80}")
    along = axes.names(axis_name)
    if not along or not all(isinstance(axis, str) for axis in along):
        raise SchedcError(f"axis_name must name at least one axis, like 'data', not {axis_name!r}")
    return along


def require_axes(names: Iterable[Any], mesh: Mesh | AbstractMesh, where: str = "") -> None:
    known = list(map(str, mesh.axis_names))
    for axis in (axis for axis in names if axis not in mesh.shape):
        end = nearest(axis, known) or "; name one of those"
        raise SchedcError(f"axis {axis!r}{where} is not in the mesh (axes: {listed(known)}){end}")


def _as_spec(given: Any, path: tuple[Any, ...]) -> P:
    spec = given.spec if isinstance(given, NamedSharding) else given
    if spec is not None and (not isinstance(spec, P) or P.UNCONSTRAINED in splits(spec)):
        raise SchedcError(
            f"param_specs{keystr(path)} must be a PartitionSpec of mesh axes, like "
            f"jax.P('fsdp'), or None, not {given!r:.80}"
        )
    return P(*splits(spec))


def meshes_of(arrays: Any) -> list[Mesh | AbstractMesh]:
    """The meshes that arrays are placed on. Of a tracer's, only the shape shows."""
    shardings = map(_sharding_of, jax.tree.leaves(arrays))
    return [sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding)]


def _own_spec(x: Any) -> P:
    return P(*splits(_sharding_of(x)))


def _sharding_of(x: Any) -> Any:
    return getattr(jax.typeof(x) if isinstance(x, jax.core.Tracer) else x, "sharding", None)


def without(spec: Iterable[Any], dropped: Collection[Any]) -> P:
    """The spec, replicated along these axes."""

    def kept(split: Any) -> Any:
        names = named_in(split)
        return tuple(axis for axis in names if axis not in dropped) if names else split

    return P(*map(kept, spec))


def unboxed(path: tuple[Any, ...]) -> tuple[Any, ...]:
    """Flax boxes an array as the `value` of a variable, and unboxes it on the way to optax."""
    return path[:-1] if path[-1:] == (GetAttrKey("value"),) else path


def by_path(tree: Any, **options: Any) -> dict[tuple[Any, ...], Any]:
    return {unboxed(path): x for path, x in jax.tree.leaves_with_path(tree, **options)}
