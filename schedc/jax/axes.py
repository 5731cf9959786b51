"""What traced code knows of its mesh: the named axes, which of them a value varies along, and in
the end the devices."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import custom_batching, lax
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType, Mesh, get_abstract_mesh

from schedc.support.errors import SchedcError, nearest

Names = tuple[Any, ...]
AxisName = Hashable | Sequence[Hashable]
Placed = Callable[..., Sequence[Any]]
"""A function of a mesh, or None where its devices cannot be known, and of arrays."""


def names(axis_name: Any) -> Names:
    """One name or several, as a tuple."""
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if any(isinstance(a, int | frozenset | None) or not isinstance(a, Hashable) for a in axes):
        raise SchedcError(f"axis_name is a name or a tuple of them, not {axis_name!r:.80}")
    if len(set(axes)) < len(axes):
        raise SchedcError(f"axis_name {axes} names an axis twice; name each once")
    return axes


def named_in(*entries: Any) -> Names:
    """The mesh axes that these entries of a `PartitionSpec` name."""
    return tuple(axis for axis in jax.tree.leaves(entries) if axis is not jax.P.UNCONSTRAINED)


def splits(layout: Any) -> tuple[Any, ...]:
    """The entries of a spec or a sharding. JAX unpacks no spec that is reduced or unreduced."""
    return getattr(getattr(layout, "spec", layout), "partitions", ())


def all_named(layout: Any) -> set[Hashable]:
    """The axes that a spec or a sharding splits, or is reduced or unreduced along."""
    spec = getattr(layout, "spec", layout)
    return {
        *named_in(*splits(spec)),
        *getattr(spec, "reduced", ()),
        *getattr(spec, "unreduced", ()),
    }


def typed_spec(x: Any) -> jax.P:
    """How its type says that `x` is split, which is along Explicit axes alone."""
    return jax.P(*splits(jax.typeof(x).sharding))


def typed_marks(x: Any) -> jax.P:
    """The Explicit axes along which it is reduced or unreduced."""
    return jax.typeof(x).sharding.spec.update(partitions=())


def is_bound(axis: Hashable) -> bool:
    try:
        lax.axis_size(axis)
    except NameError:
        return False
    return True


def are_manual(axes: Names) -> bool:
    """Whether a `shard_map` has bound them all, rather than a `vmap`."""
    return set(axes) <= set(get_abstract_mesh().manual_axes)


def size(axes: Iterable[Hashable]) -> int:
    """The number of devices along the axes, which a `shard_map` or `vmap` must have bound."""
    for axis in (axes := tuple(axes)):
        if not is_bound(axis):
            manual = [str(name) for name in get_abstract_mesh().manual_axes]
            raise SchedcError(
                f"axis {axis!r} is not bound here (bound: {', '.join(manual) or 'none'}); call "
                f"this inside a jax.shard_map over that axis{nearest(axis, manual)}"
            )
    return math.prod(map(lax.axis_size, axes))


def varies(x: Any) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def unreduced(x: Any) -> frozenset[Hashable]:
    """The manual axes along which each chip holds only its part of `x`, which is their sum."""
    return jax.typeof(x).manual_axis_type.unreduced


def marked(x: Any) -> frozenset[Hashable]:
    """Those, and the ones along which it is `reduced`, so that its cotangent is unreduced."""
    return unreduced(x) | jax.typeof(x).manual_axis_type.reduced


def checked(axes: Iterable[Hashable]) -> set[Hashable]:
    """The axes for which JAX keeps that record: not those of `vmap`, nor with check_vma off."""
    return {axis for axis in axes if axis in varies(lax.axis_index(axis))}


def ordered(axes: Iterable[Hashable]) -> Names:
    """A set of axes in an order that is the same on every host."""
    return tuple(sorted(axes, key=str))


def listed(axes: Iterable[Hashable]) -> str:
    return ", ".join(map(str, ordered(axes)))


def as_varying(tree: Any, axes: Iterable[Hashable]) -> Any:
    wanted = checked(ordered(axes))

    def cast(x: Any) -> Any:
        missing = ordered(wanted - varies(x) - unreduced(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def stacked(x: Any, axes: Names, to: str = "varying") -> Any:
    """Every device's `x` as rows, in the order of `axis_index`."""
    rows = x[None]
    for axis in reversed(axes):
        rows = lax.all_gather(rows, axis, tiled=True, to=to)
    return rows


def nested(equations: Iterable[Any], scope: str = "") -> Iterator[tuple[Any, str]]:
    """The equations and all within them, each with the names of the scopes that it lies in."""
    for equation in equations:
        own = f"{scope}/{equation.source_info.name_stack}"
        yield equation, own
        for jaxpr in jaxprs_in_params(equation.params):
            yield from nested(jaxpr.eqns, own)


def crossed(equations: Iterable[Any]) -> set[Hashable]:
    """The axes along which these equations communicate."""
    sending = (e.params for e in equations if e.primitive.name not in ("pvary", "axis_index"))
    return set(jax.tree.leaves([(each.get("axes"), each.get("axis_name")) for each in sending]))


def as_replicated(x: Any, axes: Names, *, weak: bool = False) -> Any:
    """Record that `x` is the same all along the axes. JAX takes that on trust, so it needs a
    proof. `weak` gives the result a weak type, like that of a Python number."""
    dropped = tuple(axis for axis in axes if axis in varies(x))
    return retyped(x, dropped, weak=weak) if dropped or weak else x


def as_parts(x: Any, axes: Iterable[Hashable]) -> Any:
    """What is reduced or unreduced along these axes, as each chip's own. JAX has no such cast."""
    own = marked(x).intersection(axes)
    return retyped(x, own, ManualAxisType(varying=own)) if own else x


def retyped(x: Any, axes: Iterable[Hashable], to: Any = None, *, weak: bool = False) -> Any:
    """`x`, which along these manual axes is what the record `to` says, or else replicated."""
    return _retyped.bind(x, axes=ordered(axes), to=to or ManualAxisType(), weak=weak)


def _retyped_type(aval: Any, *, axes: Names, to: Any, weak: bool) -> Any:
    old, kinds = aval.manual_axis_type, ("varying", "unreduced", "reduced")
    sets = {kind: getattr(old, kind).difference(axes) | getattr(to, kind) for kind in kinds}
    # Only a record with unreduced axes says how their parts combine.
    record = (old if old.unreduced.difference(axes) else to).update(**sets)
    return aval.update(manual_axis_type=record, weak_type=weak)


def _retyped_parts(x: Any, **how: Any) -> Any:
    """From JAX 0.12.2 an unreduced value is a wrapper round its parts."""
    return _retyped_type(jax.typeof(x), **how).raise_val(*jax.typeof(x).lower_val(x))


def _retyped_transpose(cotangent: Any, x: Any, *, axes: Names, to: Any, weak: bool) -> list[Any]:
    """The replicas are one value, so its cotangent must count once."""
    if not (to.empty and x.aval.manual_axis_type.varying.issuperset(axes)):
        raise SchedcError("rows of an unreduced gradient have no derivative; use jax.grad")
    counts = lax.axis_index(axes) == 0 if axes else True
    return [jnp.where(counts, as_varying(cotangent, axes), 0)]


_retyped: Any = Primitive("schedc_retyped")
_retyped.def_impl(lambda x, **how: x)
_retyped.def_abstract_eval(_retyped_type)
_retyped.is_high = lambda aval, **how: aval.is_high or _retyped_type(aval, **how).is_high
_retyped.to_lojax = _retyped_parts
mlir.register_lowering(_retyped, lambda ctx, x, **how: [x])
batching.defvectorized(_retyped)
ad.deflinear2(_retyped, _retyped_transpose)


def call_kernel(kernel: Callable[[Any], Any], tree: Any, rule: Any = None) -> Any:
    """`kernel(tree)`, which `vmap` cannot batch: under it, by a `custom_vmap` rule, or else one
    example after another. Without `vmap` the kernel stands bare, for tools that read the jaxpr."""
    if not any(hasattr(x, "batch_dim") for x in jax.tree.leaves(tree)):
        return kernel(_unbatched(tree))
    if rule is None:
        return custom_batching.sequential_vmap(kernel)(tree)
    batchable = custom_batching.custom_vmap(kernel)
    batchable.def_vmap(rule)
    return batchable(tree)


_unbatched = custom_batching.custom_vmap(lambda tree: tree)


@_unbatched.def_vmap
def _refuse_batch(*args: Any) -> Any:
    raise SchedcError(
        "off a TPU, vmap cannot batch a kernel that jit or a loop has traced already; put the vmap "
        "directly round the collective, or use backend='ppermute'"
    )


def with_devices(function: Placed, model: Callable[..., Sequence[Any]], *args: Any) -> list[Any]:
    """`function(mesh, *args)`, whose results must have the types of `model(*args)`.

    While a `shard_map` is traced, its mesh has a shape and a kind of device, but no devices, and
    so no coordinates. They appear when it is lowered, so on TPUs `function` is traced only then.
    """
    if not on_tpu():
        return list(function(None, *args))
    types = tuple(jax.make_jaxpr(model)(*args).out_avals)
    return _late.bind(*args, function=function, model=model, types=types)


def on_tpu() -> bool:
    device = get_abstract_mesh().abstract_device
    return device is not None and device.device_kind.startswith("TPU")


def _lower(ctx: Any, *args: Any, function: Placed, **params: Any) -> Any:
    found = getattr(ctx.module_context.axis_context, "mesh", None)
    mesh = found if isinstance(found, Mesh) else _set_mesh(found)
    return mlir.lower_fun(lambda *xs: function(mesh, *xs), multiple_results=True)(ctx, *args)


def _set_mesh(abstract: Any) -> Mesh | None:
    """The mesh of `jax.set_mesh`, if it is the one that a `shard_map` knew only the shape of."""
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:  # JAX shows it only while nothing is being traced.
        return None
    return mesh if abstract is not None and mesh.shape_tuple == abstract.shape_tuple else None


def _batch(args: Any, dims: Any, *, function: Placed, model: Any, types: Any) -> Any:
    def batched(mesh: Mesh | None, *xs: Any) -> Sequence[Any]:
        return jax.vmap(lambda *rows: function(mesh, *rows), tuple(dims))(*xs)

    return with_devices(batched, jax.vmap(model, tuple(dims)), *args), [0] * len(types)


_late = Primitive("schedc_collective")
_late.multiple_results = True
_late.def_abstract_eval(lambda *avals, types, **params: types)
mlir.register_lowering(_late, _lower)
batching.primitive_batchers[_late] = _batch
