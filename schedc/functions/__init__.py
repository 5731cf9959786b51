"""Proofs of the code that runs: users' own JAX and Pallas functions, and emitted modules."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from schedc.functions import programs, timing
from schedc.functions.programs import described, verify_equivalent, verify_safe
from schedc.ir import dtypes
from schedc.ir.codec import Codec, Compressor, resolve
from schedc.ir.device.fused import Job
from schedc.ir.device.wire import TileCodec
from schedc.ir.module import Module
from schedc.ir.specs import AllToAll, Fused, ReduceScatter, Spec, require_spec
from schedc.ir.text.parser import parse_head
from schedc.support import files
from schedc.support.errors import ParseError, SchedcError, instance
from schedc.topology.fabric import part_of
from schedc.topology.topology import Topology
from schedc.verifier.functions import prove_collective
from schedc.verifier.functions.collectives import Goal
from schedc.verifier.verdict import Counterexample, RefutedError, UndecidedError, Verdict

__all__ = ["verify_equivalent", "verify_file", "verify_function", "verify_safe", "verify_source"]


class Claim(NamedTuple):
    """`head` has the topology, the specs and the compression, but no body."""

    head: Module
    routed: bool
    init_state: Callable[[], Any] | None

    @staticmethod
    def among(names: Mapping[str, Any]) -> Claim | None:
        """That of a module with these top-level names."""
        if not isinstance(text := names.get("CLAIM"), str):
            return None
        try:
            head = parse_head(text.rstrip())
        except ParseError as error:
            raise SchedcError(f"in the module's CLAIM, {error}") from error
        return Claim(head, names.get("ROUTED") is True, names.get("init_state"))


def _codings(codec: Codec, specs: Sequence[Spec], shape: tuple[int, ...]) -> Iterator[Any]:
    """The library's own code, with which a function's calls of a codec are compared: the ways in
    which it encodes float32 of this shape, as a kernel's tile or by rows."""
    import jax.numpy as jnp
    from jax.experimental.pallas import tpu as pltpu

    from schedc.importers.jaxpr.control import Coding

    if len(shape) != 2:
        return
    rows, length = shape
    if isinstance(codec, TileCodec) and length == 128 and codec.alignment in (1, rows * 128):
        tile = (partial(f, jnp, pltpu.bitcast) for f in (codec.encode_tile, codec.decode_tile))
        yield Coding(f"{codec.name} tile", 1, *tile)
    chunks = [codec.for_chunk(length, spec.size) for spec in specs if spec.size]
    for variant in dict.fromkeys(replace(c, recompress=False) for c in [*chunks, codec]):
        encode = partial(lambda c, x, noise=None: c.encode(jnp, x, noise), variant)
        yield Coding(variant, rows, encode, partial(lambda c, x: c.decode(jnp, x, length), variant))


def verify_function(
    fn: Callable[..., Any],
    spec: Spec | Sequence[Spec],
    mesh: Any,
    *,
    topology: Topology | str | None = None,
    timeout: float | None = None,
    in_order: bool = False,
    routed: bool = False,
    compression: Compressor | str | None = None,
    check_vma: bool | None = None,
) -> Verdict:
    """Prove or refute that a JAX function is a collective. It needs no devices and no data.

    Args:
        fn: A function of one chip's input, written for `jax.shard_map`. It may call Pallas kernels.
        spec: The collective. With a list of them, `fn` takes and gives lists.
        mesh: A `jax.sharding.Mesh` or `AbstractMesh`. Chips are numbered row by row.
        topology: Check that its links exist, and give the modelled time as `seconds`.
        timeout: Seconds, after which the verdict is "unknown".
        in_order: Assume that the DMAs from one chip to another leave and land in order.
        routed: Let a `ppermute` go past a neighbour, unless something has failed.
        compression: The codec whose kernels `fn` may call. An emitted `per_device` knows its own.
        check_vma: The setting of `shard_map` under which `fn` runs, which changes what derivatives
            of collectives are. By default the proof holds for both, as far as `fn` traces.

    >>> import jax, schedc
    >>> mesh = jax.sharding.AbstractMesh((8,), ("x",))
    >>> schedc.verify_function(lambda x: jax.lax.psum(x, "x"), schedc.AllReduce((4,)), mesh).status
    'proved'
    """
    import jax

    if not callable(fn):
        raise SchedcError(f"fn must be a function of one chip's input, not {fn!r:.80}")
    if not isinstance(mesh, jax.sharding.Mesh | jax.sharding.AbstractMesh) or mesh.empty:
        raise SchedcError(
            'mesh must be a JAX mesh, like jax.sharding.AbstractMesh((8,), ("x",)), '
            f"not {mesh!r:.80}"
        )
    if check_vma is not None:
        instance("check_vma", check_vma, bool, "True")
    solver, assumptions = programs.settings(timeout, topology, routed, in_order)
    listed = isinstance(spec, list | tuple)
    if not (specs := tuple(map(require_spec, spec if isinstance(spec, list | tuple) else [spec]))):
        raise SchedcError("the list of specs is empty; give at least one")
    module = getattr(fn, "__globals__", {})
    claim = Claim.among(module) if module.get("per_device") is fn else None
    claimed = claim.head.compression if claim else None
    codec = (claimed and claimed.codec) if compression is None else resolve(compression)
    codings = partial(_codings, codec, specs) if isinstance(codec, Codec) else None
    assumptions = assumptions._replace(routed=routed or bool(claim and claim.routed))

    def prove() -> Verdict:
        names, state = programs.chip_names(mesh, assumptions.topology), _state(claim)
        feedback = bool(state and claimed and claimed.error_feedback)
        goals, verdicts = list(_goals(specs, mesh, assumptions.topology, feedback)), []
        for jaxpr in _traced(fn, goals, listed, state, mesh, check_vma, names[0]):
            events = programs.read(jaxpr, names, solver, "collective", codings=codings)
            verdicts.append(prove_collective(events, goals, solver, assumptions))
        verdict = min(verdicts, key=lambda verdict: bool(verdict.identical))
        if assumptions.topology is None or events.trace.cores > 1:
            return verdict
        return replace(verdict, seconds=timing.seconds(events, assumptions.topology))

    replicated = not all(isinstance(s, ReduceScatter | AllToAll) for s in specs)
    types = {t for s in specs for t in (s.dtype, getattr(s, "accumulate", None))}
    wide = not types.isdisjoint(("float64", "complex128", "int64", "uint64"))
    with jax.enable_x64(wide or jax.numpy.result_type(float) == np.float64):
        return programs.as_for_a_tpu(
            prove, assumptions, Verdict("unknown", False if replicated else None)
        )


def verify_source(source: str, name: str = "<emitted>", **options: Any) -> tuple[Verdict, Claim]:
    """Run an emitted module, and prove its `per_device` to be what its `CLAIM` says. `name` is
    what its lines are blamed on. Options are those of `verify_function`."""
    import jax

    names: dict[str, Any] = {"__name__": "emitted", "__file__": name}
    try:
        exec(compile(source, name, "exec", dont_inherit=True), names)
    except (Exception, SystemExit) as error:
        raise SchedcError(f"{name} cannot be imported: {type(error).__name__}: {error}") from error
    claim, shape = Claim.among(names), names.get("MESH_SHAPE")
    if claim is None or not isinstance(shape, dict) or "per_device" not in names:
        raise SchedcError(
            f"{name} does not say which collective it is, as emitted modules do in CLAIM; "
            f"emit it again, or name a function of your own, as in {name}:FUNCTION"
        )
    head = claim.head
    try:
        mesh = jax.sharding.AbstractMesh(tuple(shape.values()), tuple(shape))
    except (TypeError, ValueError) as error:
        raise SchedcError(f"MESH_SHAPE of {name} is no mesh: {error}") from error
    options["topology"] = options.get("topology") or head.topology
    if isinstance(fused := head.specs[0], Fused):
        return _verify_fused(names["per_device"], fused, head, **options), claim
    spec = list(head.specs) if head.listed else head.specs[0]
    return verify_function(names["per_device"], spec, mesh, **options), claim


def _verify_fused(
    per_device: Callable[..., Any], spec: Fused, head: Module, topology: Topology, **options: Any
) -> Verdict:
    """In one group, against the two operations of `jax.lax`. With int8, only that it is safe."""
    import jax

    job = Job(spec, head.topology)
    axes = tuple(f"axis{number}" for number in range(len(job.shape)))
    mesh, split, counted = jax.sharding.AbstractMesh(job.shape, axes), jax.P(axes), axes
    if not head.topology.failed_chips:
        counted = tuple(axes[job.axes.index(axis)] for axis in spec.axes_in(head.topology))

    def reference(x: Any, w: Any) -> Any:
        w = w.T if spec.transposed else w
        if spec.gathers:
            return jax.lax.all_gather(x, counted, tiled=True) @ w
        return jax.lax.psum_scatter(x @ w, counted, tiled=True)

    ours, theirs = (
        jax.shard_map(function, mesh=mesh, in_specs=split, out_specs=split)
        for function in (partial(per_device, axis_name=axes), reference)
    )
    shapes = [(job.members * rows, columns) for rows, columns in (spec.shape, spec.weights)]
    dtype, sharding = dtypes.to_numpy(spec.dtype), jax.NamedSharding(mesh, split)
    args = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape in shapes]
    if head.backend == "pallas":  # A ppermute may be routed, but a DMA must keep to the links.
        options["topology"] = part_of(topology, topology.groups(job.axes)[0])
    with jax.enable_x64(spec.dtype == "float64"):
        if head.compression:
            return replace(verify_safe(ours, *args, **options), approximate=True)
        return verify_equivalent(ours, theirs, *args, **options)


def verify_file(path: files.PathLike, **options: Any) -> tuple[Verdict, Claim]:
    """`verify_source` of a file."""
    return verify_source(files.read_text(path), os.fspath(path), **options)


def _goals(
    specs: Sequence[Spec], mesh: Any, topology: Topology | None, feedback: bool
) -> Iterator[Goal]:
    """A spec names axes of the mesh, or else of the topology. Members are rows of the mesh."""
    grid = Topology.torus(tuple(mesh.shape.values()), names=list(map(str, mesh.shape)))
    for number, spec in enumerate(specs):
        named = set(spec.axes or ())
        on = (
            topology
            if topology and named - set(mesh.shape) and named <= set(topology.names)
            else grid
        )
        groups = [
            np.searchsorted(on.chips, row[row >= 0]).tolist() for row in on.groups(spec.axes_in(on))
        ]
        yield Goal(
            spec, spec.result_shape(on), groups, number, len(specs) + number if feedback else None
        )


def _traced(
    fn: Any, goals: list[Goal], listed: bool, state: list[Any], mesh: Any, vma: Any, chip: int
) -> list[Any]:
    """A jaxpr for each setting of `check_vma` under which the function does something else."""
    import jax

    from schedc.importers.jaxpr import equations, trace_per_chip

    inputs = [
        jax.ShapeDtypeStruct(goal.spec.shape, dtypes.to_numpy(goal.spec.dtype)) for goal in goals
    ]
    outputs = [
        jax.ShapeDtypeStruct(goal.shape, dtypes.to_numpy(goal.spec.result_dtype)) for goal in goals
    ]
    given, result = (inputs, outputs) if listed else (inputs[0], outputs[0])
    wanted = described((result, *state) if state else result)
    where = f"one chip's {described(inputs[0])} in a mesh of {dict(mesh.shape)}"
    jaxprs, failures = [], []
    for setting in (True, False) if vma is None else (vma,):
        trace = partial(trace_per_chip, fn, (given, *state), mesh, setting)
        try:
            jaxpr, results = programs.traced(trace, "the function", where)
        except (SchedcError, UndecidedError) as error:  # Most kernels run only without the check.
            failures.append(error)
            continue
        as_list = listed and not state and isinstance(results, tuple)
        if (found := described(list(results) if as_list else results)) != wanted:
            message = f"the function gives {found}, but each chip should get {wanted}"
            raise RefutedError(Counterexample("wrong result", message, chip))
        jaxprs.append(jaxpr)
    if not jaxprs:
        raise failures[-1]
    are_alike = jaxprs[1:] and equations.outline(jaxprs[0]) == equations.outline(jaxprs[1])
    return jaxprs[1:] if are_alike else jaxprs


def _state(claim: Claim | None) -> list[Any]:
    """The shapes of one chip's state, if the function is an emitted one that takes a state."""
    import jax

    if claim is None or claim.init_state is None:
        return []
    state = claim.init_state()
    if state.memory:
        raise UndecidedError("the kernels of PowerSGD and of momentum correction are not followed")
    return [jax.tree.map(lambda rows: jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype), state)]
