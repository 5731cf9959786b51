"""Running a tree's leaves through schedules, which are compiled and proved on first use.

Leaves that are alike share their messages. A long list of them goes in buckets, each of which can
leave as soon as its own arrays exist.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh

from schedc import compiler
from schedc.codecs import arithmetic
from schedc.codecs.state import State
from schedc.cost import permutes, xla
from schedc.driver.request import make_request
from schedc.driver.targets import Backend
from schedc.ir import dtypes
from schedc.ir.module import Module
from schedc.ir.specs import Spec
from schedc.jax import axes
from schedc.jax.exchange import REDUCTIONS, SMALL, Exchange, one_thread_at_a_time
from schedc.jax.placement import Placement, in_groups, place
from schedc.reports.advice import advise, without_kernels
from schedc.support.errors import SchedcError, warn
from schedc.topology.topology import Topology

CACHED_SCHEDULES = 256
Leaves = dict[int, Any]
"""Some leaves of a tree, by their numbers."""


def apply(exchange: Exchange, tree: Any) -> Any:
    """The exchange on every leaf."""
    leaves, structure = jax.tree.flatten(tree)
    is_alone = exchange.stateless().members() == 1
    payloads = {i: x for i, x in enumerate(leaves) if _is_payload(x) and not is_alone}
    results: Leaves = {}
    for own, alike in together(exchange, axes.as_varying(payloads, exchange.span())):
        xs = list(alike.values())
        inexact = _both_ways if exchange.backward else _floats
        function = inexact if jnp.issubdtype(xs[0].dtype, jnp.inexact) else _integers
        results |= zip(alike, function(own, xs), strict=True)
    found = [results[i] if i in results else exchange.by_xla(x) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, found)


def _is_payload(x: Any) -> bool:
    """Constants stay constants, as in `psum(1, "x")`, and XLA has the types that schedc lacks."""
    if not isinstance(x, jax.core.Tracer):
        return False
    kind = jax.typeof(x)
    return kind.size > 0 and kind.dtype.name in dtypes.NAMES


def together(exchange: Exchange, leaves: Leaves) -> list[tuple[Exchange, Leaves]]:
    """The leaves in the lists that share their messages, each with its own exchange."""
    alike: dict[Any, Leaves] = defaultdict(dict)
    for i, x in leaves.items():
        # In one bucket, a leaf would come to vary along every axis that another varies along.
        varying = axes.varies(x).union(exchange.span(), axes.named_in(*axes.typed_spec(x)))
        own = exchange if exchange.compresses(x) else exchange.dense()
        own = replace(own, to="reduced") if axes.unreduced(x) & {*own.along} else own
        marks = axes.marked(x), axes.typed_marks(x)
        alike[own, jnp.issubdtype(x.dtype, jnp.inexact), varying, marks][i] = x
    parts = [(own, part) for (own, *_), xs in alike.items() for part in _parts(own, xs)]
    largest = max((_nbytes(part.values()) for own, part in parts if own.compression), default=0)
    if largest:
        warn_if_gathered(jax.sharding.get_abstract_mesh().auto_axes)
    return [(replace(own, minor=_nbytes(part.values()) < largest), part) for own, part in parts]


def _parts(exchange: Exchange, xs: Leaves) -> Iterable[Leaves]:
    """Past `bucket_bytes`, arrays that can be cut go by dtype, into flat buckets. Others fill lists
    of that size, in the order of their shapes, so that most lists share a schedule."""
    if _nbytes(xs.values()) <= exchange.bucket_bytes:
        return [xs]
    parts: dict[Any, Leaves] = defaultdict(dict)
    if exchange.cuts_arrays:
        for i, x in xs.items():
            parts[x.dtype][i] = x
        return parts.values()
    number = room = 0
    for i, x in sorted(xs.items(), key=lambda pair: pair[1].shape):
        if x.nbytes > room:
            number, room = number + 1, exchange.bucket_bytes
        parts[number][i], room = x, room - x.nbytes
    return parts.values()


def warn_if_gathered(sharding: Iterable[Any]) -> None:
    """Of these axes, which may shard an array that has to be whole to be compressed."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes and (free := {axis for axis in sharding if mesh.shape[axis] > 1}):
        warn(
            f"this shard_map leaves {axes.listed(free)} to XLA, which gathers any array that is "
            "sharded there before it is compressed, and so may send more than without "
            "compression; for sharded parameters use schedc.jax.value_and_grad or "
            "schedc.optax.replica_mean under plain jit"
        )


def _nbytes(xs: Iterable[Any]) -> int:
    return sum(x.nbytes for x in xs)


class Buckets:
    """A list of arrays as lists of the same `types`, so that one schedule serves them all.

    A short list is its own bucket. A long one of one dtype lies end to end in flat buckets,
    each array from a multiple of the codec's block, so that no block spans two. Where the exchange
    cuts dimension 0 into `rows`, row r of a bucket holds part of row r of some arrays.
    """

    def __init__(self, exchange: Exchange, xs: Sequence[Any]) -> None:
        self.types = self.arrays = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in xs)
        is_long = len(xs) > 1 and _nbytes(xs) > exchange.bucket_bytes
        self.is_flat = is_long and exchange.cuts_arrays and len({x.dtype for x in xs}) == 1
        if not self.is_flat:
            return
        self.rows = exchange.members() if exchange.kind in ("reduce_scatter", "all_to_all") else 1
        block = getattr(exchange.codec, "alignment", 1)
        lengths = (math.ceil(x.size / self.rows / block) * block for x in xs)
        *self.starts, total = itertools.accumulate(lengths, initial=0)
        # An array exists all at once, so more buckets than arrays would overlap nothing more.
        needed = math.ceil(total * self.rows * xs[0].dtype.itemsize / exchange.bucket_bytes)
        self.length = math.ceil(total / min(len(xs), needed) / block) * block
        self.bounds = range(0, total + self.length, self.length)
        self.starts.append(self.bounds[-1])
        self.types = (jax.ShapeDtypeStruct((self.rows * self.length,), xs[0].dtype),)

    def pack(self, xs: Sequence[Any]) -> list[list[Any]]:
        """The buckets, from the arrays or from others of the same shapes."""
        if not self.is_flat:
            return [list(xs)]
        parts = [
            jnp.pad(x.reshape(self.rows, -1), ((0, 0), (0, end - start - x.size // self.rows)))
            for x, (start, end) in zip(xs, itertools.pairwise(self.starts), strict=True)
        ]
        spans = itertools.pairwise(self.bounds)
        return [[_columns(parts, self.starts, *span).reshape(-1)] for span in spans]

    def unpack(self, buckets: Iterable[list[Any]]) -> list[Any]:
        """Each array's result, which may have another number of rows."""
        if not self.is_flat:
            return next(iter(buckets))
        parts, results = [bucket.reshape(-1, self.length) for (bucket,) in buckets], []
        for x, start in zip(self.arrays, self.starts, strict=False):
            y = _columns(parts, self.bounds, start, start + x.size // self.rows)
            results.append(y.reshape(x.shape if y.size == x.size else (-1, *x.shape[1:])))
        return results


def _columns(parts: Sequence[Any], starts: Sequence[int], start: int, stop: int) -> Any:
    """Columns [start:stop] of the parts side by side, read from those parts alone."""
    touched = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop))
    pieces = [parts[i][:, max(0, start - starts[i]) : stop - starts[i]] for i in touched]
    return jnp.concatenate(pieces, axis=1)


def _run(exchange: Exchange, xs: Sequence[Any]) -> list[Any]:
    """The results for arrays that vary along `exchange.span()`, typed as `jax.lax`'s are."""
    is_shared = _is_shared(exchange)

    def by_xla(*arrays: Any) -> list[Any]:
        return list(map(exchange.by_xla, arrays))

    def typed(y: Any, x: Any) -> Any:
        weak = jax.typeof(x).weak_type and jax.eval_shape(exchange.by_xla, x).weak_type
        return axes.as_replicated(y, exchange.along if is_shared else (), weak=weak)

    def on_shards(mesh: Mesh | None, *shards: Any) -> list[Any]:
        buckets = Buckets(exchange, shards)
        function = _function(exchange, mesh, buckets.types, optional=True)
        if function is None:
            return by_xla(*shards)
        return list(map(typed, buckets.unpack(map(function, buckets.pack(shards))), shards))

    def placed(mesh: Mesh | None, *arrays: Any) -> list[Any]:
        """On TPUs this is traced last, so it sees even a `vmap` round a `jit` or a `checkpoint`."""
        run = functools.partial(_on_shards, exchange, functools.partial(on_shards, mesh))
        is_kernel = exchange.backend == "pallas" and axes.are_manual(exchange.along)
        return _batchable(exchange, run, list(arrays)) if is_kernel else run(arrays)

    if exchange.backend == "xla" or len(exchange.group_sizes) > 1:
        return by_xla(*xs)
    if free := axes.all_named(marks := axes.typed_marks(xs[0])):
        if jax.__version_info__ < (0, 12):
            raise SchedcError(
                f"the array is reduced or unreduced along {axes.listed(free)}, which before JAX "
                "0.12 must be manual too; add that to the axis_names of your shard_map"
            )
        own = functools.partial(_run, exchange)
        return jax.shard_map(own, in_specs=marks, out_specs=marks, axis_names=free)(xs)
    if exchange.to == "reduced" or axes.marked(xs[0]):
        # JAX says what it allows of these, and what types they give.
        types = [y.manual_axis_type for y in jax.make_jaxpr(by_xla)(*xs).out_avals]
        ys = _run(replace(exchange, to="varying"), [axes.as_parts(x, axes.marked(x)) for x in xs])
        return [axes.retyped(y, axes.varies(y), to) for y, to in zip(ys, types, strict=True)]
    return _with_devices(exchange, placed, by_xla, xs)


def _batchable(exchange: Exchange, kernel: Callable[[Any], list[Any]], xs: list[Any]) -> list[Any]:
    """Under `vmap`, dense examples share a kernel. Compressed ones must not share scales."""

    def as_last_dimension(size: int, batched: list[list[bool]], arrays: list[Any]) -> Any:
        def moved(source: int, target: int, ys: list[Any]) -> list[Any]:
            pairs = zip(ys, batched[0], strict=True)
            return [jnp.moveaxis(y, source, target) if has_batch else y for y, has_batch in pairs]

        return moved(-1, 0, _batchable(exchange, kernel, moved(0, -1, arrays))), batched[0]

    return axes.call_kernel(kernel, xs, None if exchange.compression else as_last_dimension)


def _integers(exchange: Exchange, xs: list[Any]) -> list[Any]:
    """They are added in their own type, as XLA adds them."""
    if exchange.kind != "mean" or len(exchange.group_sizes) > 1:
        return _run(exchange, xs)
    return [total / exchange.members() for total in _run(replace(exchange, kind="sum"), xs)]


_floats = jax.custom_jvp(_run, nondiff_argnums=(0,))


@_floats.defjvp
def _floats_jvp(exchange: Exchange, primals: Any, tangents: Any) -> Any:
    """Tangents go exactly, through XLA. The transpose of a sum then costs no traffic at all."""
    if exchange.kind in ("max", "min"):
        raise SchedcError(
            f"p{exchange.kind} has no derivative, as in jax.lax; put jax.lax.stop_gradient round "
            "its argument"
        )
    changes = list(map(exchange.by_xla, axes.as_varying(tangents[0], exchange.span())))
    return _floats(exchange, *primals), changes


_both_ways = jax.custom_vjp(_run, nondiff_argnums=(0,))
_both_ways.defvjp(
    lambda exchange, xs: (_both_ways(exchange, xs), None),
    lambda exchange, _, cotangents: (apply(exchange.transposed(), cotangents),),
)


def _is_shared(exchange: Exchange) -> bool:
    return exchange.to == "invarying" or (exchange.kind in REDUCTIONS and not exchange.groups)


def step(exchange: Exchange, xs: list[Any], state: State) -> tuple[list[Any], State]:
    """The means of alike arrays, and the state with its next residuals and memory."""
    varying = axes.varies(xs[0]).union(exchange.span())
    given, structure = jax.tree.flatten(axes.as_varying((xs, state), varying))

    def placed(mesh: Mesh | None, *arrays: Any) -> list[Any]:
        xs, state = jax.tree.unflatten(structure, arrays)
        buckets, means, residuals = Buckets(exchange, xs), [], []
        function = _function(exchange, mesh, buckets.types, optional=False)
        memory = jax.tree.map(jnp.ravel, state.memory)
        pairs = zip(buckets.pack(xs), buckets.pack(state.residual), strict=True)
        for number, (bucket, residual) in enumerate(pairs):
            # Each call of a schedule numbers its random streams from 0.
            seed = state.seed + arithmetic.mix(jnp, jnp.uint32(number << 16))
            mean, after = function(bucket, State(residual, state.step, seed, memory))
            means.append(mean)
            residuals.append(after.residual)
        same = [axes.as_replicated(mean, exchange.along) for mean in buckets.unpack(means)]
        memory = {key: after.memory[key].reshape(old.shape) for key, old in state.memory.items()}
        following = state._replace(residual=buckets.unpack(residuals), memory=memory)
        return jax.tree.leaves((same, following))

    def model(*arrays: Any) -> list[Any]:
        return [*map(exchange.by_xla, arrays[: len(xs)]), *arrays[len(xs) :]]

    def resharded(x: Any, spec: jax.P) -> Any:
        return (
            jax.sharding.reshard(x, spec)
            if any(spec) or axes.all_named(jax.typeof(x).sharding)
            else x
        )

    # Residuals and factors belong to whole tensors, so a tensor cannot stay split.
    results = _with_devices(exchange, placed, model, [resharded(x, jax.P()) for x in given])
    return jax.tree.unflatten(structure, map(resharded, results, map(axes.typed_spec, given)))


def _with_devices(exchange: Exchange, function: axes.Placed, model: Any, xs: Any) -> list[Any]:
    is_manual = axes.are_manual(exchange.along)
    return axes.with_devices(function, model, *xs) if is_manual else list(function(None, *xs))


def _on_shards(exchange: Exchange, function: Callable[..., Any], xs: Sequence[Any]) -> list[Any]:
    """Flattening cannot cross an Explicit axis that shards an array, so each shard goes alone."""
    layout = own = list(map(axes.typed_spec, xs))
    if not any(map(any, layout)):
        return function(*xs)
    if exchange.kind not in REDUCTIONS:
        layout = [jax.P(None, *spec[1:]) for spec in layout]
    mesh = jax.sharding.get_abstract_mesh()
    interpreted = exchange.backend == "pallas" and mesh.abstract_device and not axes.on_tpu()
    if interpreted and jax.__version_info__ < (0, 12):
        raise SchedcError(
            "off a TPU a kernel runs in JAX's interpreter, which before JAX 0.12 needs all axes "
            "manual; add the Explicit ones to the axis_names of your shard_map"
        )
    ys = jax.shard_map(
        function,
        in_specs=tuple(layout),
        out_specs=layout,
        axis_names=set(mesh.explicit_axes),
        check_vma=bool(axes.checked(exchange.along)),
    )(*map(jax.sharding.reshard, xs, layout))
    return list(map(jax.sharding.reshard, ys, own))


def placement_of(exchange: Exchange, mesh: Mesh | None) -> Placement:
    shape: dict[Any, int] = dict(jax.sharding.get_abstract_mesh().shape)
    described = exchange.topology.names if exchange.topology else ()
    mapped = [a for a in (*described, *exchange.along) if a not in shape and axes.is_bound(a)]
    shape |= {axis: lax.axis_size(axis) for axis in mapped}
    if exchange.groups:
        return in_groups(exchange.along, shape, exchange.groups)
    placement = place(exchange.along, shape, exchange.topology, mesh.devices if mesh else None)
    if mesh is None and placement.assumed and axes.on_tpu() and axes.are_manual(exchange.along):
        doubt = (
            "the mesh is abstract, so the chips' places are unknown and its shape stands in for "
            "the topology; give shard_map a Mesh, use jax.set_mesh, or pass topology="
        )
        return replace(placement, doubt=doubt)
    return placement


def _function(exchange: Exchange, mesh: Mesh | None, types: Any, *, optional: bool) -> Any:
    """The schedule for these arrays on this mesh, with the warnings that the user should hear.
    An `optional` one is None where XLA's collective is as good."""
    placement, compression = placement_of(exchange, mesh), exchange.compression
    if optional and compression and placement.topology_axes(compression.axes) == ():
        exchange = exchange.dense()  # The mesh axes to compress along have length 1.
    function, advice, loss = _compiled(exchange, placement, types, exchange.code())
    is_slight = exchange.minor and all(x.size < SMALL for x in types)
    if function is None or (optional and is_slight and advice):
        return None
    # Virtual devices are for values, so they hear nothing of lost time.
    advice = None if exchange.minor else advice or (loss if axes.on_tpu() else None)
    for message in filter(None, (placement.doubt, advice)):
        warn(message)
    return function


@functools.lru_cache(CACHED_SCHEDULES)
@one_thread_at_a_time()
def _compiled(
    exchange: Exchange, placement: Placement, types: Any, code: object
) -> tuple[Any, str | None, str | None]:
    """The emitted `per_device`, placed on the mesh; the compiler's warning that the codec does not
    suit these arrays; and the warning that it costs time on TPUs."""
    asked = [exchange.spec(x, placement.axes) for x in types]
    algorithm = _algorithm(exchange, placement, asked)
    if algorithm is None:
        return None, None, None
    if compression := exchange.compression:
        compression = replace(compression, axes=placement.topology_axes(compression.axes))
    request = make_request(asked, placement.topology, compression)
    backend: Backend = "pallas" if exchange.backend == "pallas" else "ppermute"
    schedule, advice = compiler.compile_request(request, algorithm, backend)
    if schedule._require_proof("run").identical is False:
        raise SchedcError(
            f"the replicas of {schedule.algorithm} may differ in their last bits, which JAX does "
            "not allow of a replicated value; choose another algorithm"
        )
    artifact = schedule._artifact()
    per_device, devices = artifact.per_device, np.argsort(placement.indices)
    if backend == "pallas" and _is_shared(exchange) and not placement.topology.dcn_axes:
        # Within one slice a kernel is the whole collective, so it can state its result's type.
        for number in range(len(schedule._kernels.programs)):
            artifact._namespace[f"KERNEL_{number}"].replicated = exchange.along

    @jax.jit
    def schedc_schedule(xs: list[Any], *state: State) -> Any:
        if exchange.kind in ("reduce_scatter", "all_to_all"):
            xs = [_reordered(x, placement.members) for x in xs]
        ys = per_device(xs, *state, axis_name=placement.span, placement=devices)
        if exchange.kind in ("all_gather", "all_to_all"):
            ys = [_reordered(y, np.argsort(placement.members).tolist()) for y in ys]
        return ys

    is_unaware = exchange.compression and exchange.backend == "auto"
    return schedc_schedule, advice, loss_warning(schedule._module) if is_unaware else None


def _reordered(x: Any, order: Sequence[int]) -> Any:
    """The equal parts of dimension 0, in this order."""
    if list(order) == sorted(order):
        return x
    return x.reshape(len(order), -1, *x.shape[1:])[np.array(order)].reshape(x.shape)


def _algorithm(exchange: Exchange, placement: Placement, asked: list[Spec]) -> str | None:
    if exchange.algorithm != "auto" or exchange.backend == "pallas":
        return exchange.algorithm
    if exchange.compression is None and exchange.backend == "auto":
        return None if placement.assumed else better_algorithm(asked, placement.topology)
    # A search would tune to made-up rates. `per_axis` sends the least, in the fewest messages.
    return "per_axis" if placement.assumed else "auto"


def better_algorithm(specs: list[Spec], topology: Topology) -> str | None:
    """The algorithm whose ppermutes to use in place of XLA's collective, if any."""
    chosen = without_kernels(make_request(specs, topology))
    if chosen is None:
        return "auto"  # Compiling it says why nothing applies.
    return None if chosen.backend == "xla" else chosen.algorithm


def loss_warning(module: Module) -> str | None:
    """For compressed ppermutes within a TPU slice that lose both precision and time."""
    topology = module.topology
    crossed = {axis for spec in module.specs for axis in spec.axes_in(topology)}
    if not (topology.generation and topology.is_regular) or crossed & set(topology.dcn_axes):
        return None
    ours, theirs = permutes.estimate(module).seconds, xla.estimate(module).seconds
    if ours <= theirs:
        return None
    return (
        f"compressed ppermute code is modelled at {ours / theirs:.1f} times the "
        f"time of XLA's dense collective on the {topology}. {advise(module).instruction} "
        "backend='ppermute' keeps this code without the warning"
    )
