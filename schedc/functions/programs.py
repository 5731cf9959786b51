"""`verify_safe` and `verify_equivalent`, and the steps that every proof of a function takes."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from schedc.ir.device import trace as steps
from schedc.ir.device.trace import LANES, SUBLANES, Buffer, Trace
from schedc.support.errors import SchedcError, instance, real_number
from schedc.support.limits import collector_paused
from schedc.topology.topology import Topology, as_topology
from schedc.verifier.functions import Assumptions, DataInDoubtError, check_followed, prove_arrays
from schedc.verifier.functions.diagnosis import Array
from schedc.verifier.functions.events import Events
from schedc.verifier.solver import Solver
from schedc.verifier.verdict import Counterexample, RefutedError, UndecidedError, Verdict, decided

CHIPS = 1024
GENERATION = "v5p"
"""What kernels are traced for, where neither the mesh nor the topology is a TPU's."""
T = TypeVar("T")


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
    return _verify([fn], args, *settings(timeout, topology, routed, in_order))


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
    return _verify([fn, reference], args, *settings(timeout, topology, routed, in_order))


def settings(timeout: Any, topology: Any, routed: Any, in_order: Any) -> tuple[Solver, Assumptions]:
    instance("in_order", in_order, bool, "True")
    instance("routed", routed, bool, "True")
    topology = None if topology is None else as_topology(topology)
    unlimited = timeout is None or (isinstance(timeout, float) and timeout == math.inf)
    solver = Solver(math.inf if unlimited else real_number("timeout", timeout, zero=True))
    return solver, Assumptions(topology, routed, in_order)


def as_for_a_tpu(
    prove: Callable[[], Verdict], assumptions: Assumptions, unproved: Verdict
) -> Verdict:
    """Carries out a proof, in which kernels are traced as for a TPU."""
    from schedc.importers.jaxpr import versions

    topology = assumptions.topology
    with (
        versions.as_for_a_tpu((topology and topology.generation) or GENERATION),
        collector_paused(),
    ):
        return decided(prove, unproved)


def traced(trace: Callable[[], T], what: str, given: str) -> T:
    import jax

    try:
        return trace()
    except jax.errors.ConcretizationTypeError as error:
        raise UndecidedError(f"Python's own control depends on a traced value: {error}") from error
    except Exception as error:
        raise SchedcError(f"{what} fails on {given}: {type(error).__name__}: {error}") from error


def chip_names(mesh: Any, topology: Topology | None) -> tuple[int, ...]:
    chips = mesh.size if mesh else 1
    if mesh and topology and len(topology.chips) != chips:
        raise SchedcError(
            f"the mesh has {chips} devices, but the {topology} has {len(topology.chips)} chips; "
            "they are matched row by row"
        )
    if chips > CHIPS:
        raise UndecidedError(f"{chips:,} chips are past the limit of {CHIPS:,}")
    return topology.chips[:chips] if topology else tuple(range(chips))


def read(closed: Any, names: tuple[int, ...], solver: Solver, *how: Any, **options: Any) -> Events:
    from schedc.importers import jaxpr

    try:
        return Events(
            jaxpr.read(closed, names, solver.check_clock, *how, **options), solver.check_clock
        )
    except jaxpr.reader.UnreadableError as error:
        needs_values = isinstance(error, jaxpr.reader.DependsOnDataError)
        raise (_NeedsValuesError if needs_values else UndecidedError)(str(error)) from None
    except jaxpr.reader.IllFormedError as error:
        check_followed(Events(error.trace, solver.check_clock))
        fault = Counterexample(error.kind, str(error), error.chip, source=error.source)
        raise RefutedError(fault) from None


def described(tree: Any) -> str:
    import jax

    return str(jax.tree.map(lambda y: f"{y.dtype}{list(y.shape)}", tree)).replace("'", "")


class _NeedsValuesError(UndecidedError):
    """What steers the function is not known."""


_FOLLOWED_FOR: dict[type, int] = {_NeedsValuesError: 2**25, DataInDoubtError: 2**12}
"""The most elements of a given value that is followed for each reason."""


def _verify(
    functions: list[Any], args: tuple[Any, ...], solver: Solver, assumptions: Assumptions
) -> Verdict:
    import jax

    for name, function in zip(("fn", "reference"), functions, strict=False):
        if not callable(function):
            raise SchedcError(f"{name} must be a function of global arrays, not {function!r:.80}")
    arguments = list(_arguments(functions[0], args))
    prove = partial(_prove, functions, args, arguments, solver, assumptions)
    decide = partial(as_for_a_tpu, prove, assumptions, Verdict("unknown"))
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        is_tracing = isinstance(jax.lax.full((), 0), jax.core.Tracer)
    if not is_tracing:
        return decide()
    # What JAX is tracing, and in which mesh, is kept for each thread.
    with_types = jax.enable_x64(jax.numpy.result_type(float) == np.float64)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(with_types(decide)).result()


def _arguments(function: Any, args: tuple[Any, ...]) -> Iterator[Array]:
    import jax

    try:
        parameters = inspect.signature(function).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):
        names = []
    for (position, *path), leaf in jax.tree.leaves_with_path(args):
        name = names[position.idx] if position.idx < len(names) else f"args[{position.idx}]"
        try:
            aval = jax.typeof(leaf)
        except TypeError:
            raise SchedcError(
                f"{name} must be an array or a jax.ShapeDtypeStruct, not {leaf!r:.80}; bind other "
                "arguments with functools.partial"
            ) from None
        has_value = not isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer)
        value = leaf if has_value and isinstance(aval.dtype, np.dtype) else None
        yield Array(name + jax.tree_util.keystr(tuple(path)), aval.shape, str(aval.dtype), value)


def _prove(
    functions: list[Any],
    args: tuple[Any, ...],
    arguments: list[Array],
    solver: Solver,
    assumptions: Assumptions,
) -> Verdict:
    import jax

    from schedc.importers.jaxpr import mesh_of, trace_global

    plain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype), args)
    given = described(plain)
    pairs = [traced(partial(trace_global, functions[0], args), "the function", given)]
    for reference in functions[1:]:
        try:
            pairs.append(trace_global(reference, args))
        except Exception:  # Plain JAX need not say how its results are sharded.
            pairs.append(traced(partial(trace_global, reference, plain), "the reference", given))
    jaxprs, shapes = zip(*pairs, strict=True)
    found, *wanted = map(described, shapes)
    if wanted and _layout(shapes[0]) != _layout(shapes[1]):
        message = f"the function gives {found}, but the reference {wanted[0]}"
        raise RefutedError(Counterexample("wrong result", message))
    results = [
        Array("result" + jax.tree_util.keystr(path), leaf.shape, str(leaf.dtype))
        for path, leaf in jax.tree.leaves_with_path(shapes[0])
    ]
    meshes, purpose = list(map(mesh_of, jaxprs)), "equivalence" if wanted else "safety"
    names = [chip_names(*pair) for pair in zip(meshes, (assumptions.topology, None), strict=False)]

    # To follow a value costs as much as its size, so the smallest are tried first, one at a time.
    sizes = {n: math.prod(a.shape) for n, a in enumerate(arguments) if a.value is not None}
    unfollowed = sorted(sizes, key=sizes.__getitem__)
    known: dict[int, np.ndarray] = {}
    while True:
        try:
            events = read(jaxprs[0], names[0], solver, purpose, known=known)
            theirs = read(jaxprs[1], names[1], solver, purpose, known=known) if wanted else None
            verdict = prove_arrays(events, theirs, arguments, results, solver, assumptions)
        except UndecidedError as error:
            most = _FOLLOWED_FOR.get(type(error), -1)
            if not unfollowed or sizes[unfollowed[0]] > most:
                raise
            argument = arguments[unfollowed[0]]
            known[unfollowed.pop(0)] = np.asarray(argument.value).astype(argument.dtype)
        else:
            claim, *notes = verdict.notes
            notes += _vmem_notes(events.trace, meshes[0])
            return replace(verdict, notes=(*_scoped(claim, known, arguments), *notes))


def _layout(tree: Any) -> list[Any]:
    """Its shapes, types and keys. Lists and tuples count alike."""
    import jax

    return [
        ([key for key in path if not hasattr(key, "idx")], leaf.shape, leaf.dtype)
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def _scoped(claim: str, known: dict[int, np.ndarray], arguments: Sequence[Array]) -> Iterator[str]:
    """The claim, with the inputs for which it holds."""
    if not known:
        yield f"for all inputs, {claim}"
        return
    others = " and any other arguments" if len(known) < len(arguments) else ""
    names = ", ".join(arguments[number].name for number in sorted(known))
    yield f"only for the given {names}{others}, {claim}"
    yield "to prove it for all values of an argument, pass a jax.ShapeDtypeStruct"
    if any(array.dtype.kind not in "iub" for array in known.values()):
        yield "arithmetic on those floats was done here, and a TPU may break a near tie otherwise"


def _vmem_notes(trace: Trace, mesh: Any) -> Iterator[str]:
    from schedc.importers.jaxpr import versions

    held = peak = 0
    for step in trace.steps:
        if isinstance(step, steps.Enter | steps.Leave):
            nbytes = sum(_tiled_bytes(buffer) for buffer in step.buffers if buffer.space == "vmem")
            held += nbytes if isinstance(step, steps.Enter) else -nbytes
            peak = max(peak, held)
    if peak:
        chip, capacity = versions.vmem_of(mesh)
        share = "which does not fit in" if peak > capacity else "of"
        yield (
            f"a kernel holds up to {peak / 2**20:,.2f} MiB of VMEM, {share} the "
            f"{capacity // 2**20} MiB of a {chip} core"
        )


def _tiled_bytes(buffer: Buffer) -> int:
    """The last two dimensions are padded to a tile, which has fewer rows if the buffer has."""
    *outer, rows, columns = (1, 1, *buffer.shape)
    packing = max(int(4 / buffer.itemsize), 1)
    tile = min(SUBLANES * packing, max(packing, 2 ** (max(rows, 1) - 1).bit_length()))
    padded = math.ceil(rows / tile) * tile * math.ceil(columns / LANES) * LANES
    return int(buffer.copies * math.prod(outer) * padded * buffer.itemsize)
