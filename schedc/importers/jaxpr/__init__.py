"""From a JAX function to a trace. Importing this imports jax."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import PartitionSpec

from schedc.importers.jaxpr import branches, ragged, rows, sparse, versions  # noqa: F401  (Rules.)
from schedc.importers.jaxpr.control import Codings
from schedc.importers.jaxpr.equations import least_work, within
from schedc.importers.jaxpr.reader import CORE, EQUATIONS, Purpose, Reader
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import Trace

CORES = 8192
"""The most on all chips together. Each keeps a clock with an entry for every other."""


def trace_per_chip(
    function: Callable[..., Any], arguments: tuple[Any, ...], mesh: Any, check_vma: bool
) -> tuple[Any, Any]:
    """The jaxpr of a function under `shard_map`, and the shapes that it gives on one chip.

    `arguments` are trees of one chip's shapes. Raises whatever the function raises.
    """
    axes, results = tuple(mesh.axis_names), []

    def on_each_chip(*given: Any) -> list[Any]:
        made = function(*jax.tree.map(lambda x: jax.lax.pcast(x, axes, to="varying"), given))
        made = jax.tree.map(jax.numpy.asarray, made)
        results.append(jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype), made))
        return [jax.lax.expand_dims(y, [0]) for y in jax.tree.leaves(made)]

    specs: Any = {"in_specs": PartitionSpec(), "out_specs": PartitionSpec(axes)}
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        mapped = jax.shard_map(on_each_chip, check_vma=check_vma, **specs)
        return jax.make_jaxpr(mapped)(*arguments), results[-1]


def trace_global(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    """The jaxpr of a function of global arrays, in the mesh of their shardings, and its shapes."""
    meshes = (
        getattr(getattr(x, "sharding", None), "mesh", None) for x in jax.tree.leaves(arguments)
    )
    context, mesh = jax.sharding.get_abstract_mesh(), next(filter(None, meshes), None)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh if mesh and context.empty else context):
        return jax.make_jaxpr(function, return_shape=True)(*arguments)


def mesh_of(jaxpr: Any) -> Any:
    """That of the first `shard_map`, if there is one."""
    mapped = (eqn for eqn in within(*jaxpr.eqns) if eqn.primitive.name == "shard_map")
    return next((eqn.params["mesh"] for eqn in mapped), None)


def read(
    jaxpr: Any,
    names: tuple[int, ...],
    check_clock: Callable[[], None],
    purpose: Purpose,
    *,
    codings: Codings | None = None,
    known: Mapping[int, np.ndarray] | None = None,
    goes_every_way: bool = False,
) -> Trace:
    """The trace of chips with these numbers. Its arguments and results are the jaxpr's.

    For a "collective", the jaxpr is from `trace_per_chip`, and they are one chip's. Otherwise they
    are global arrays, of which `known` has some by their numbers.
    """
    if any(eqn.primitive.name == "remat_opt" for eqn in within(*jaxpr.eqns)):
        # It runs another function once `jit` has found that its residuals are not used.
        pruned, _ = dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals), instantiate=True)
        jaxpr = ClosedJaxpr(pruned, jaxpr.consts)
    known, mesh = known or {}, mesh_of(jaxpr)
    axes: dict[Any, int] = dict(mesh.shape) if mesh else {}
    on_cores = map(versions.on_cores, within(*jaxpr.eqns))
    if (cores := max((found.cores for found in on_cores if found), default=1)) > 1:
        axes[CORE], names = cores, tuple(np.repeat(names, cores).tolist())
    trusts_floats = any(array.dtype.kind not in "iub" for array in known.values())
    trace = Trace(names, cores=cores)
    reader = Reader(trace, axes, check_clock, purpose, codings, trusts_floats, goes_every_way)
    if trace.chips > CORES:
        raise reader.unreadable(f"{trace.chips:,} cores are past the limit of {CORES:,}")
    reader.check_limits(least_work(jaxpr.jaxpr) / EQUATIONS)
    arguments: list[Any] = [
        reader.record(steps.Argument(number, purpose != "collective"), (), aval.shape, aval.dtype)
        for number, aval in enumerate(jaxpr.in_avals)
    ]
    for number, array in known.items():
        arguments[number] = array[None]
    # Chips that do not reach an equation compute it too, on whatever they hold.
    with np.errstate(all="ignore"):
        try:
            results = reader.run(reader.body(jaxpr), arguments)
            reader.trace.results += [reader.data(result).value for result in results]
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            name = reader.equation.name if reader.equation else "the jaxpr"
            what = f"`{name}` has a form that is not followed ({error!r})"
            raise reader.unreadable(what) from error
    return reader.trace
