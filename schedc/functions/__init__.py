"""Proofs of the code that runs: users' own JAX and Pallas functions, and emitted modules."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from schedc.ir import dtypes
from schedc.ir.codec import Compressor, resolve
from schedc.ir.device.fused import Job
from schedc.ir.module import Module
from schedc.ir.specs import Fused, Spec
from schedc.ir.text.parser import parse_head
from schedc.support import files
from schedc.support.errors import ParseError, SchedcError
from schedc.topology.fabric import part_of
from schedc.topology.topology import Topology
from schedc.verifier.verdict import Verdict


def verify_safe(
    fn: Callable[..., Any],
    *args: Any,
    timeout: float | None = None,
    topology: Topology | str | None = None,
    in_order: bool = False,
    routed: bool = False,
) -> Verdict:
    """Prove or refute that a function's kernels are safe, whatever they compute.

    Safe means no race, no deadlock, no access out of bounds, no result from memory that was never
    written, and no semaphore left over, also when calls follow each other. It needs no devices.

    Args:
        fn: A function of global arrays, as it is given to `jax.jit`, with its own `shard_map`.
        args: `ShapeDtypeStruct`s, or trees of them. Give what steers the kernel, such as gates or
            group sizes, as arrays: the verdict then holds for those values.
        timeout: Seconds, after which the verdict is "unknown".
        topology: Check that its links exist. Chips are matched to the mesh row by row.
        in_order: Assume that the DMAs from one chip to another leave and land in order.
        routed: Let a `ppermute` go past a neighbour, unless something has failed.
    """
    from schedc.functions import programs

    return programs.verify([fn], args, programs.proof_of(timeout, topology, routed, in_order))


def verify_equivalent(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    *args: Any,
    timeout: float | None = None,
    topology: Topology | str | None = None,
    in_order: bool = False,
    routed: bool = False,
) -> Verdict:
    """Prove or refute that a function is safe, and gives for all inputs what `reference` gives.

    They are compared over the reals: sums and matmuls may be tiled and added in any order, and
    other ops must meet equal operands. Rounding to a type that is narrower than the result's is
    refuted unless the reference does it too. Other arguments are those of `verify_safe`.

    >>> import jax, schedc
    >>> x = jax.ShapeDtypeStruct((512, 512), "float32")
    >>> halves = lambda a, b: a[:, :256] @ b[:256] + a[:, 256:] @ b[256:]
    >>> schedc.verify_equivalent(halves, jax.numpy.matmul, x, x).status
    'proved'
    """
    from schedc.functions import programs

    proof = programs.proof_of(timeout, topology, routed, in_order)
    return programs.verify([fn, reference], args, proof)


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
    from schedc.functions import programs

    proof = programs.proof_of(timeout, topology, routed, in_order)
    codec = None if compression is None else resolve(compression)
    module, init_state, feedback = getattr(fn, "__globals__", {}), None, False
    if module.get("per_device") is fn and (claim := Claim.among(module)):
        proof, init_state = proof._replace(routed=routed or claim.routed), claim.init_state
        if claimed := claim.head.compression:
            codec, feedback = codec or claimed.codec, claimed.error_feedback
    return programs.Collective(fn, spec, mesh, codec, init_state, feedback).verify(proof, check_vma)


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
