"""Traces functions, and hands them to the prover. Importing this imports jax."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jax.tree_util import keystr

from schedc.functions import timing
from schedc.importers import jaxpr
from schedc.importers.jaxpr import reader, versions
from schedc.importers.jaxpr.control import Coding
from schedc.importers.jaxpr.equations import Outlines
from schedc.ir import dtypes
from schedc.ir.codec import Codec
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import LANES, SUBLANES, Buffer, Trace
from schedc.ir.device.wire import TileCodec
from schedc.ir.specs import AllToAll, ReduceScatter, require_spec
from schedc.support.errors import SchedcError, instance, real_number
from schedc.support.limits import collector_paused
from schedc.topology.topology import Topology, as_topology
from schedc.verifier import functions as prover
from schedc.verifier.functions import Events, Goal, Proof
from schedc.verifier.functions.diagnosis import Array, DataInDoubtError
from schedc.verifier.solver import Solver
from schedc.verifier.verdict import Counterexample, RefutedError, UndecidedError, Verdict, decided

CHIPS = 1024
GENERATION = "v5p"
"""What kernels are traced for, where neither the mesh nor the topology is a TPU's."""
T = TypeVar("T")


class _NeedsValuesError(UndecidedError):
    """What steers the function is not known."""


_FOLLOWED_FOR: dict[type, int] = {_NeedsValuesError: 2**25, DataInDoubtError: 2**12}
"""The most elements of a given value that is followed for each reason."""


def proof_of(timeout: Any, topology: Any, routed: Any, in_order: Any) -> Proof:
    instance("in_order", in_order, bool, "True")
    instance("routed", routed, bool, "True")
    unlimited = timeout is None or (isinstance(timeout, float) and timeout == math.inf)
    solver = Solver(math.inf if unlimited else real_number("timeout", timeout, zero=True))
    return Proof(solver, None if topology is None else as_topology(topology), routed, in_order)


def _decided(prove: Callable[[], Verdict], proof: Proof, identical: bool | None = None) -> Verdict:
    """Carries out a proof, in which kernels are traced as for a TPU."""
    generation = (proof.topology and proof.topology.generation) or GENERATION
    with versions.as_for_a_tpu(generation), collector_paused():
        return decided(prove, Verdict("unknown", identical))


def _traced(trace: Callable[[], T], what: str, given: str) -> T:
    try:
        return trace()
    except jax.errors.ConcretizationTypeError as error:
        raise UndecidedError(f"Python's own control depends on a traced value: {error}") from error
    except Exception as error:
        raise SchedcError(f"{what} fails on {given}: {type(error).__name__}: {error}") from error


# CPython keeps frames in blocks of 16 KiB, and maps and unmaps one whenever calls cross the edge of
# the last. That can take a third of the time of a deep trace. A frame this large gets one block,
# with room to spare for all that it calls.
_traced.__code__ = _traced.__code__.replace(co_stacksize=2**16)


def _chip_names(mesh: Any, topology: Topology | None) -> tuple[int, ...]:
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
    """What `jaxpr.read` gives, with its errors as those of a proof."""
    try:
        trace = jaxpr.read(closed, names, solver.check_clock, *how, **options)
    except reader.UnreadableError as error:
        needs_values = isinstance(error, reader.DependsOnDataError)
        raise (_NeedsValuesError if needs_values else UndecidedError)(str(error)) from None
    except reader.IllFormedError as error:
        prover.check_followed(Events(error.trace, solver.check_clock))
        fault = Counterexample(error.kind, str(error), error.chip, source=error.source)
        raise RefutedError(fault) from None
    return Events(trace, solver.check_clock)


def _described(tree: Any) -> str:
    return str(jax.tree.map(lambda y: f"{y.dtype}{list(y.shape)}", tree)).replace("'", "")


def verify(functions: list[Any], args: tuple[Any, ...], proof: Proof) -> Verdict:
    """That a function of global arrays is safe, and equal to the second, if there is one."""
    for name, function in zip(("fn", "reference"), functions, strict=False):
        if not callable(function):
            raise SchedcError(f"{name} must be a function of global arrays, not {function!r:.80}")
    arguments = list(_arguments(functions[0], args))
    decide = partial(_decided, partial(_prove, functions, args, arguments, proof), proof)
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        is_tracing = isinstance(jax.lax.full((), 0), jax.core.Tracer)
    if not is_tracing:
        return decide()
    # What JAX is tracing, and in which mesh, is kept for each thread.
    with_types = jax.enable_x64(jnp.result_type(float) == np.float64)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(with_types(decide)).result()


def _arguments(function: Any, args: tuple[Any, ...]) -> Iterator[Array]:
    try:
        parameters = inspect.signature(function).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):
        names = []
    for (position, *path), leaf in jax.tree.leaves_with_path(args):
        name = names[position.idx] if position.idx < len(names) else f"args[{position.idx}]"
        try:
            aval = jax.typeof(leaf)
            shape, dtype = aval.shape, aval.dtype
        except (AttributeError, TypeError):  # The first, of a token.
            raise SchedcError(
                f"{name} must be an array or a jax.ShapeDtypeStruct, not {leaf!r:.80}; bind other "
                "arguments with functools.partial"
            ) from None
        has_value = not isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer)
        value = leaf if has_value and isinstance(dtype, np.dtype) else None
        yield Array(name + keystr(tuple(path)), shape, str(dtype), value)


def _prove(functions: list[Any], args: Any, arguments: list[Array], proof: Proof) -> Verdict:
    plain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype), args)
    given, theirs = _described(plain), None
    ours, shapes = _traced(partial(jaxpr.trace_global, functions[0], args), "the function", given)
    for reference in functions[1:]:
        try:
            theirs, wanted = jaxpr.trace_global(reference, args)
        except Exception:  # Plain JAX need not say how its results are sharded.
            trace = partial(jaxpr.trace_global, reference, plain)
            theirs, wanted = _traced(trace, "the reference", given)
        if _layout(shapes) != _layout(wanted):
            message = (
                f"the function gives {_described(shapes)}, but the reference {_described(wanted)}"
            )
            raise RefutedError(Counterexample("wrong result", message))
    leaves, mesh = _arrays(shapes), jaxpr.mesh_of(ours)
    results = [Array(f"result{keystr(path)}", y.shape, str(y.dtype)) for path, y in leaves]
    sides = [(ours, _chip_names(mesh, proof.topology))]
    sides += [(theirs, _chip_names(jaxpr.mesh_of(theirs), None))] if theirs else []
    purpose = "equivalence" if theirs else "safety"

    # To follow a value costs as much as its size, so the smallest are tried first, one at a time.
    sizes = {n: math.prod(a.shape) for n, a in enumerate(arguments) if a.value is not None}
    unfollowed = sorted(sizes, key=sizes.__getitem__)
    known: dict[int, np.ndarray] = {}
    while True:
        is_last = not unfollowed or sizes[unfollowed[0]] > _FOLLOWED_FOR[_NeedsValuesError]
        how: Any = {"known": known, "goes_every_way": is_last}
        try:
            events = [read(*side, proof.solver, purpose, **how) for side in sides]
            verdict = prover.prove_arrays(events, arguments, results, proof)
        except UndecidedError as error:
            if not unfollowed or sizes[unfollowed[0]] > _FOLLOWED_FOR.get(type(error), -1):
                raise
            argument = arguments[unfollowed[0]]
            known[unfollowed.pop(0)] = np.asarray(argument.value).astype(argument.dtype)
        else:
            claim, *notes = *verdict.notes, *_vmem_notes(events[0].trace, mesh)
            return replace(verdict, notes=(*_scoped(claim, known, arguments), *notes))


def _arrays(results: Any) -> list[tuple[Any, Any]]:
    """Each with its path."""
    leaves = jax.tree.leaves_with_path(results)
    if not all(hasattr(leaf, "dtype") for _, leaf in leaves):
        raise UndecidedError("a result is a token, and only arrays are followed; leave it out")
    return leaves


def _layout(tree: Any) -> list[Any]:
    """Its shapes, types and keys. Lists and tuples count alike."""
    return [
        ([key for key in path if not hasattr(key, "idx")], leaf.shape, leaf.dtype)
        for path, leaf in _arrays(tree)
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


@dataclass
class Collective:
    """A function of one chip's input, and what it is said to be. With `init_state` it also takes
    and gives a state, which has the residuals if there is error `feedback`."""

    fn: Any
    spec: Any
    mesh: Any
    codec: Any
    init_state: Callable[[], Any] | None
    feedback: bool

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise SchedcError(f"fn must be a function of one chip's input, not {self.fn!r:.80}")
        if not isinstance(self.mesh, Mesh | AbstractMesh) or self.mesh.empty:
            raise SchedcError(
                'mesh must be a JAX mesh, like jax.sharding.AbstractMesh((8,), ("x",)), '
                f"not {self.mesh!r:.80}"
            )
        self.is_listed = isinstance(self.spec, list | tuple)
        self.specs = tuple(map(require_spec, self.spec if self.is_listed else [self.spec]))
        if not self.specs:
            raise SchedcError("the list of specs is empty; give at least one")

    def verify(self, proof: Proof, check_vma: bool | None) -> Verdict:
        if check_vma is not None:
            instance("check_vma", check_vma, bool, "True")
        prove = partial(self._prove, proof, (True, False) if check_vma is None else (check_vma,))
        replicated = not all(isinstance(spec, ReduceScatter | AllToAll) for spec in self.specs)
        types = {t for spec in self.specs for t in (spec.dtype, getattr(spec, "accumulate", None))}
        is_wide = not types.isdisjoint(("float64", "complex128", "int64", "uint64"))
        with jax.enable_x64(is_wide or jnp.result_type(float) == np.float64):
            return _decided(prove, proof, False if replicated else None)

    def _prove(self, proof: Proof, settings: Sequence[bool]) -> Verdict:
        names, goals = _chip_names(self.mesh, proof.topology), list(self._goals(proof.topology))
        codings, verdicts = self._codings if isinstance(self.codec, Codec) else None, []
        for closed in self._jaxprs(goals, settings, names[0]):
            events = read(closed, names, proof.solver, "collective", codings=codings)
            verdicts.append(prover.prove_collective(events, goals, proof))
        verdict = min(verdicts, key=lambda verdict: bool(verdict.identical))
        if proof.topology is None or events.trace.cores > 1:
            return verdict
        return replace(verdict, seconds=timing.seconds(events, proof.topology))

    def _goals(self, topology: Topology | None) -> Iterator[Goal]:
        """A spec names axes of the mesh, or else of the topology. Members are rows of the mesh."""
        axes = self.mesh.shape
        of_mesh = Topology.torus(tuple(axes.values()), names=list(map(str, axes)))
        for number, spec in enumerate(self.specs):
            named, grid = set(spec.axes or ()), of_mesh
            if topology and named <= set(topology.names) and not named <= set(axes):
                grid = topology
            rows = grid.groups(spec.axes_in(grid))
            groups = [np.searchsorted(grid.chips, row[row >= 0]).tolist() for row in rows]
            residual = len(self.specs) + number if self.feedback and self.init_state else None
            yield Goal(spec, spec.result_shape(grid), groups, number, residual)

    def _jaxprs(self, goals: list[Goal], settings: Sequence[bool], chip: int) -> list[Any]:
        """One for each setting of `check_vma` under which the function does something else."""
        state = [self.init_state()] if self.init_state else []
        if state and state[0].memory:
            raise UndecidedError("the kernels of PowerSGD and momentum correction are not followed")
        state = jax.tree.map(lambda rows: jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype), state)
        inputs = [_like(spec.shape, spec.dtype) for spec in self.specs]
        outputs = [_like(goal.shape, goal.spec.result_dtype) for goal in goals]
        given, result = (inputs, outputs) if self.is_listed else (inputs[0], outputs[0])
        wanted = _described((result, *state) if state else result)
        where = f"one chip's {_described(inputs[0])} in a mesh of {dict(self.mesh.shape)}"
        jaxprs, failures = [], []
        for setting in settings:
            trace = partial(jaxpr.trace_per_chip, self.fn, (given, *state), self.mesh, setting)
            try:
                closed, results = _traced(trace, "the function", where)
            except (SchedcError, UndecidedError) as error:
                failures.append(error)  # Most kernels run only without the check.
                continue
            as_list = self.is_listed and not state and isinstance(results, tuple)
            if (found := _described(list(results) if as_list else results)) != wanted:
                message = f"the function gives {found}, but each chip should get {wanted}"
                raise RefutedError(Counterexample("wrong result", message, chip))
            jaxprs.append(closed)
        if not jaxprs:
            raise failures[-1]
        outline = Outlines().of
        return jaxprs[1:] if jaxprs[1:] and outline(jaxprs[0]) == outline(jaxprs[1]) else jaxprs

    def _codings(self, shape: tuple[int, ...]) -> Iterator[Coding]:
        """The library's own code, with which the function's calls of a codec are compared: the ways
        in which it encodes float32 of this shape, as a kernel's tile or by rows."""
        if len(shape) != 2:
            return
        codec, (rows, length) = self.codec, shape
        if isinstance(codec, TileCodec) and length == 128 and codec.alignment in (1, rows * 128):
            from jax.experimental.pallas.tpu import bitcast

            tile = (partial(f, jnp, bitcast) for f in (codec.encode_tile, codec.decode_tile))
            yield Coding(f"{codec.name} tile", 1, *tile)
        chunks = [codec.for_chunk(length, spec.size) for spec in self.specs if spec.size]
        for variant in dict.fromkeys(replace(c, recompress=False) for c in [*chunks, codec]):
            encode = partial(lambda c, x, noise=None: c.encode(jnp, x, noise), variant)
            decode = partial(lambda c, x: c.decode(jnp, x, length), variant)
            yield Coding(variant, rows, encode, decode)


def _like(shape: tuple[int, ...], dtype: str) -> Any:
    return jax.ShapeDtypeStruct(shape, dtypes.to_numpy(dtype))
