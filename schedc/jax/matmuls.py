"""The two matmuls of tensor parallelism, each fused with its collective, and their derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import Mesh

from schedc import compiler
from schedc.cost import fused as cost
from schedc.ir import dtypes
from schedc.ir.codec import Compressor
from schedc.ir.device.fused import RINGS, Job
from schedc.ir.specs import AllGatherMatmul, Fused, MatmulReduceScatter
from schedc.jax import axes, collectives, schedules
from schedc.jax.axes import AxisName
from schedc.jax.exchange import Exchange, IndexGroups, Options, Transport, one_thread_at_a_time
from schedc.jax.placement import Placement
from schedc.reports.advice import MARGIN
from schedc.support.errors import SchedcError, warn
from schedc.topology.topology import Topology


def all_gather_matmul(
    x: Any,
    w: Any,
    axis_name: AxisName,
    topology: Topology | str | None = None,
    algorithm: str = "auto",
    compression: Compressor | str | None = None,
    *,
    backward_compression: Compressor | str | None = None,
    axis_index_groups: IndexGroups = None,
    **transport: Unpack[Transport],
) -> Any:
    """As `lax.all_gather(x, axis_name, tiled=True) @ w`, multiplying each block as it arrives.

    The other arguments are those of `psum`. `backend="pallas"` makes it one kernel, which may send
    "int8"; `backend="ppermute"` runs on any devices.

    Args:
        x: This device's tokens, along dimension 0. Its last dimension is contracted.
        w: A matrix.
        backward_compression: A codec for the cotangent of `x`, which otherwise travels exactly.
    """
    options = Options(topology=topology, algorithm=algorithm, **transport)
    how = compression, options, axis_index_groups, backward_compression
    return _apply(_Call(Exchange.of("all_gather", axis_name, *how).stateless()), x, w)


def matmul_psum_scatter(
    x: Any,
    w: Any,
    axis_name: AxisName,
    topology: Topology | str | None = None,
    algorithm: str = "auto",
    compression: Compressor | str | None = None,
    *,
    backward_compression: Compressor | str | None = None,
    axis_index_groups: IndexGroups = None,
    **transport: Unpack[Transport],
) -> Any:
    """As `lax.psum_scatter(x @ w, axis_name, tiled=True)`, sending each block once it is complete.

    It takes the arguments of `all_gather_matmul`. The devices must divide dimension 0 of `x`.
    Partial sums travel in the result's type, and are added in float32.
    """
    options = Options(topology=topology, algorithm=algorithm, **transport)
    how = compression, options, axis_index_groups, backward_compression
    return _apply(_Call(Exchange.of("reduce_scatter", axis_name, *how).stateless()), x, w)


@dataclass(frozen=True)
class _Call:
    exchange: Exchange
    transposed: bool = False
    """Whether the weights are given as `w.T`, as a backward pass has them."""

    @property
    def gathers(self) -> bool:
        return self.exchange.kind == "all_gather"

    def in_turn(self, collective: Callable[[Any], Any], x: Any, w: Any) -> Any:
        w = w.T if self.transposed else w
        return collective(x) @ w if self.gathers else collective(x @ w)

    def by_xla(self, x: Any, w: Any) -> Any:
        return self.in_turn(self.exchange.by_xla, x, w)

    def unfused(self, x: Any, w: Any) -> Any:
        """By schedc's plain collective, which has every codec, algorithm and kind of group."""
        return self.in_turn(functools.partial(schedules.apply, self.exchange), x, w)


def _apply(call: _Call, x: Any, w: Any) -> Any:
    exchange, x, w = call.exchange, jnp.asarray(x), jnp.asarray(w)
    members = exchange.members()
    if x.ndim < 2 or w.ndim != 2 or x.shape[-1] != w.shape[0]:
        raise SchedcError(
            f"cannot multiply x of shape {x.shape} by w of shape {w.shape}: x has tokens first, "
            "and w is a matrix with as many rows as the last dimension of x is long"
        )
    if not call.gathers:
        collectives.check_parts(x, 0, members, tiled=True)
    dtype = jnp.result_type(x, w)
    sharded = any(any(axes.typed_spec(array)) for array in (x, w))
    plain = members == 1 or not (x.size and w.size) or dtype.name not in dtypes.FLOATS or sharded
    if plain or not axes.are_manual(exchange.along) or exchange.groups or exchange.backend == "xla":
        return call.unfused(x, w)
    rows, w = x.reshape(-1, x.shape[-1]).astype(dtype), w.astype(dtype)
    varying = axes.varies(rows).union(axes.varies(w), exchange.span())
    y = _fused(call, *axes.as_varying((rows, w), varying))
    return y.reshape(-1, *x.shape[1:-1], y.shape[1])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fused(call: _Call, x: Any, w: Any) -> Any:
    def placed(mesh: Mesh | None, x: Any, w: Any) -> list[Any]:
        return [_placed(call, mesh, x, w)]

    return axes.with_devices(placed, lambda x, w: [call.by_xla(x, w)], x, w)[0]


def _placed(call: _Call, mesh: Mesh | None, x: Any, w: Any) -> Any:
    """On TPUs this is traced last, so it sees even a `vmap` round a `jit` or a `checkpoint`."""

    def once(operands: Any) -> Any:
        (x, w), placement = operands, schedules.placement_of(call.exchange, mesh)
        kind = AllGatherMatmul if call.gathers else MatmulReduceScatter
        columns = w.shape[0 if call.transposed else 1]
        spec = kind(x.shape, x.dtype, columns=columns, transposed=call.transposed)
        function = _compiled(call.exchange, placement, spec)
        if function and placement.doubt:
            warn(placement.doubt)
        return (function or call.unfused)(x, w)

    def batched(size: int, has_batch: Any, operands: Any) -> tuple[Any, bool]:
        """Dense examples that share weights share a kernel. Compressed ones keep their scales."""
        dims = jax.tree.map(lambda has: 0 if has else None, has_batch)
        if size and dims == [(0, None)] and not call.exchange.compression:
            return _as_tokens(functools.partial(_placed, call, mesh), *operands), True
        return jax.vmap(functools.partial(axes.call_kernel, once), dims)(operands), True

    if call.exchange.backend == "pallas":
        return axes.call_kernel(once, (x, w), batched)
    return once((x, w))


def _as_tokens(function: Callable[[Any, Any], Any], xs: Any, w: Any) -> Any:
    """`function` of each of the `xs`, in one call that reads the weights once."""
    y = function(xs.swapaxes(0, 1).reshape(-1, xs.shape[2]), w)
    return y.reshape(-1, len(xs), y.shape[1]).swapaxes(0, 1)


@functools.lru_cache(schedules.CACHED_SCHEDULES)
@one_thread_at_a_time()
def _compiled(exchange: Exchange, placement: Placement, spec: Fused) -> Callable[..., Any] | None:
    """None where the collective and the matmul run in turn."""
    topology, algorithm, compression = placement.topology, exchange.algorithm, exchange.compression
    options: dict[str, Any] = {"backend": "ppermute"}
    fusable = () if exchange.backend == "pallas" else RINGS
    if placement.axes is not None or algorithm not in ("auto", *fusable):
        return None
    if exchange.backend == "pallas":
        options = {"backend": "pallas", "compression": compression and compression.codec}
        options["compress_axes"] = compression and placement.topology_axes(compression.axes)
    elif compression:
        return None
    elif exchange.backend == algorithm == "auto":
        job = Job(spec, topology)
        fastest = min(cost.of_rings(job, name).seconds for name in RINGS)
        if placement.assumed or fastest * MARGIN >= cost.of_xla(job).seconds:
            return None
    schedule = compiler.compile(spec, topology, algorithm=algorithm, **options)
    per_device = schedule._artifact().per_device

    @jax.jit
    def schedc_matmul(x: Any, w: Any) -> Any:
        where = {"devices": placement.indices, "blocks": placement.members}
        return per_device(x, w, axis_name=placement.span, **where)

    return schedc_matmul


def _fused_jvp(call: _Call, primals: Any, tangents: Any) -> Any:
    (x, w), (dx, dw) = primals, tangents
    pairs = [pair for pair in ((dx, w), (x, dw)) if SymbolicZero not in map(type, pair)]
    changes = [_tangent.bind(*pair, call=call) for pair in pairs]
    return _fused(call, x, w), functools.reduce(jnp.add, changes)


def _tangent_type(x: Any, w: Any, *, call: _Call) -> Any:
    return jax.make_jaxpr(call.by_xla)(x, w).out_avals[0]


def _cotangent_of_x(cotangent: Any, x: Any, w: Any, *, call: _Call) -> Any:
    """Each of the two calls is the other's transpose."""
    return _fused(_Call(call.exchange.transposed(), not call.transposed), cotangent, w)


def _cotangent_of_w(cotangent: Any, x: Any, w: Any, *, call: _Call) -> Any:
    """The narrow side is gathered again, which saves keeping every device's tokens until now."""
    gather = replace(call.exchange, kind="all_gather").by_xla
    x, cotangent = (gather(x), cotangent) if call.gathers else (x, gather(cotangent))
    return cotangent.T @ x if call.transposed else x.T @ cotangent


def _tangent_batch(args: Any, dims: Any, *, call: _Call) -> tuple[Any, int]:
    if dims[1] is None and args[0].size and not any(axes.typed_spec(args[0])):
        xs = jnp.moveaxis(args[0], dims[0], 0)
        return _as_tokens(functools.partial(_tangent.bind, call=call), xs, args[1]), 0
    return jax.vmap(call.by_xla, tuple(dims))(*args), 0


_fused.defjvp(_fused_jvp, symbolic_zeros=True)

# Forwards, tangents go through XLA. Backwards, this primitive is transposed into fused calls.
_tangent = Primitive("schedc_matmul_tangent")
_tangent.def_impl(lambda x, w, *, call: call.by_xla(x, w))
_tangent.def_abstract_eval(_tangent_type)
mlir.register_lowering(_tangent, mlir.lower_fun(_tangent.impl, multiple_results=False))
batching.primitive_batchers[_tangent] = _tangent_batch
ad.defbilinear(_tangent, _cotangent_of_x, _cotangent_of_w)
