"""One call of a collective: what it computes, and how the user wants it done."""

from __future__ import annotations

import contextlib
import numbers
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from schedc import compiler
from schedc.backends.pysource.codec_source import KernelSource
from schedc.driver.request import make_compression, make_request
from schedc.ir import dtypes, specs
from schedc.ir.codec import Codec, Compressor
from schedc.ir.module import Compression, Module
from schedc.jax import axes
from schedc.planners import REGISTERED
from schedc.support.errors import SchedcError, nearest, one_of, sequence, whole_number
from schedc.topology.topology import Topology, as_topology

Backend = Literal["auto", "ppermute", "pallas", "xla"]
Groups = tuple[tuple[int, ...], ...]
IndexGroups = Sequence[Sequence[int]] | None

REDUCTIONS = ("sum", "mean", "max", "min")
SMALL = 1024
"""Below this many elements, a codec's scales and padding eat most of what it saves."""
_TRANSPOSES = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}
_COMPILING = threading.RLock()


@contextlib.contextmanager
def one_thread_at_a_time() -> Iterator[None]:
    """JAX may trace in several threads, which neither z3 nor Python 3.11's `ast` allows."""
    with _COMPILING:
        yield


class Transport(TypedDict, total=False):
    """The `Options` that `psum` and its kin take by keyword alone."""

    backend: Backend
    """By default "auto". "ppermute" and "pallas" are schedc's code, and "xla" is XLA's."""
    compress_axes: Sequence[str] | str | None
    """The axes of the topology or of the mesh to compress along; by default, all."""
    bucket_bytes: int
    """A larger tree travels in buckets of about this size; by default 64 MiB."""


class Options(Transport, total=False):
    """The keywords of every call that exchanges arrays."""

    topology: Topology | str | None
    """That of the whole mesh, or of one group along the axes. By default it is read from TPU
    devices, and for others is a torus of the mesh's shape."""
    algorithm: str
    """One of `schedc.algorithms()`. Without compression the default, "auto", is XLA's own
    collective unless the cost model shows a gain."""


@dataclass(frozen=True)
class Exchange:
    """A collective along mesh axes, tiled on dimension 0."""

    kind: str
    """One of `REDUCTIONS` for an AllReduce, or else the `kind` of a spec."""
    along: axes.Names
    compression: Compression | None
    backward: Compression | None
    """That of the cotangents. Without it they travel by XLA's collective."""
    groups: Groups | None
    topology: Topology | None = None
    algorithm: str = "auto"
    backend: str = "auto"
    bucket_bytes: int = 64 * 2**20
    """With int8 on v5p 4x4x4, this is on the links several times as long as its hops' latency."""
    smallest: int = 1
    """Arrays of fewer elements are not compressed."""
    to: str = "varying"
    """How the result of a gather is typed. With "reduced", the operand of a sum is unreduced."""
    minor: bool = field(default=False, compare=False)
    """Whether these arrays are a lesser part of a tree, whose traffic is judged by the rest."""

    @staticmethod
    @one_thread_at_a_time()
    def of(
        kind: str,
        axis_name: axes.AxisName,
        codec: Compressor | str | None,
        options: Options,
        groups: IndexGroups = None,
        backward: Compressor | str | None = None,
        error_feedback: bool | None = None,
    ) -> Exchange:
        """From a user's arguments, which it checks. `compress_axes` serves either codec."""
        known, given = Options.__annotations__, dict[str, Any](options)
        if stray := next((keyword for keyword in given if keyword not in known), None):
            raise TypeError(f"unexpected keyword argument {stray!r}{nearest(stray, known)}")
        along, compress_axes = axes.names(axis_name), given.pop("compress_axes", None)
        if given.get("topology") is not None:
            given["topology"] = as_topology(given["topology"])
        forth = back = None
        if backward is not None:
            back = make_compression(backward, None, compress_axes)
        if codec is not None or not back:
            forth = make_compression(codec, error_feedback, compress_axes)
        return Exchange(kind, along, forth, back, _checked_groups(groups, along), **given)

    def __post_init__(self) -> None:
        one_of("algorithm", self.algorithm, compiler.algorithms())
        one_of("backend", self.backend, get_args(Backend))
        whole_number("bucket_bytes", self.bucket_bytes, 1)
        compressed = self.compression or self.backward
        if self.backend == "xla" and (compressed or self.algorithm != "auto"):
            given = "compression" if compressed else "algorithm"
            raise SchedcError(f"backend='xla' is XLA's own collective; drop it, or drop {given}")
        if self.groups and self.topology is not None:
            raise SchedcError(
                "axis_index_groups makes a ring of each group, in the order listed, so it takes "
                "no topology; drop that, or split the mesh axis in two"
            )
        if len(self.group_sizes) > 1 and (compressed or self.kind not in REDUCTIONS):
            raise SchedcError(
                f"axis_index_groups has groups of {self.group_sizes} members, which only an "
                "uncompressed psum, pmean, pmax or pmin allows; make them equal"
            )

    @property
    def group_sizes(self) -> list[int]:
        return sorted({*map(len, self.groups or ())})

    @property
    def codec(self) -> Compressor | None:
        return self.compression.codec if self.compression else None

    @property
    def cuts_arrays(self) -> bool:
        """Whether an array may travel in parts: not if the codec looks at the whole of it."""
        if isinstance(codec := self.codec, Codec):
            return not (codec.per_tensor or codec.momentum_decay)
        return codec is None

    @one_thread_at_a_time()
    def code(self) -> object:
        """For the keys of caches: a notebook may define a codec's helpers or an algorithm anew."""
        source, codec = KernelSource(), self.codec
        if isinstance(codec, Codec) and not codec.__module__.startswith("schedc."):
            source.codec(codec)
        return source.text(), *REGISTERED.values()

    def on_one_chip(self) -> Module:
        """A request that shows which state the codec keeps."""
        anywhere = self.compression and replace(self.compression, axes=None)
        return make_request(specs.AllReduce((1,)), Topology.torus((1,)), anywhere)

    def stateless(self, transformation: str = "all_reduce") -> Exchange:
        """Itself, for a plain call. `transformation` is the one that takes the other codecs."""
        for way in self, self.transposed():
            if way.codec and way.on_one_chip().stateful:
                raise SchedcError(
                    f"{way.codec.name} carries state from step to step (residuals, factors or "
                    "random keys), which a plain collective cannot hold; use schedc.optax."
                    f"{transformation}(axis_name, compression={str(way.codec)!r}), or a codec "
                    "such as int8"
                )
        return self

    def transposed(self) -> Exchange:
        """For the cotangents."""
        kind = _TRANSPOSES.get(self.kind, self.kind)
        return replace(self, kind=kind, compression=self.backward, backward=None, smallest=SMALL)

    def dense(self) -> Exchange:
        """For the arrays of a tree that the codec leaves alone."""
        return replace(self, compression=None, backend="auto") if self.compression else self

    def members(self) -> int:
        """The devices in a group; in the largest, if they differ."""
        return max(self.group_sizes) if self.groups else axes.size(self.along)

    def span(self) -> axes.Names:
        """The mesh axes that take part. Round a failure, groups relay through each other."""
        topology = self.topology
        if topology is None or topology.is_regular or len(topology.chips) == self.members():
            return self.along
        manual = jax.sharding.get_abstract_mesh().manual_axes
        return topology.names if axes.are_manual(topology.names) else tuple(manual)

    def compresses(self, x: Any) -> bool:
        return bool(self.compression) and x.dtype.name in dtypes.FLOATS and x.size >= self.smallest

    def spec(self, x: Any, along: tuple[str, ...] | None) -> specs.Spec:
        # Adding in 16 bits would have twice the error of XLA's collective.
        is_narrow = x.dtype.name in ("bfloat16", "float16")
        how: dict[str, Any] = {"op": self.kind} if self.kind in REDUCTIONS else {}
        if self.kind in ("sum", "mean", "reduce_scatter") and is_narrow:
            how["accumulate"] = "float32"
        spec = specs.SPECS["all_reduce" if self.kind in REDUCTIONS else self.kind]
        return spec(x.shape, x.dtype, axes=along, **how)

    def by_xla(self, x: Any) -> Any:
        if self.kind == "mean" and getattr(x, "dtype", None) == jnp.float16:
            # The sum may overflow where the mean does not.
            return self.by_xla(x.astype(jnp.float32)).astype(x.dtype)
        options: dict[str, Any] = {"tiled": True, "axis_index_groups": self.groups}
        match self.kind:
            case "all_gather":
                return lax.all_gather(x, self.along, to=self.to, **options)
            case "reduce_scatter":
                return lax.psum_scatter(x, self.along, **options)
            case "all_to_all":
                return lax.all_to_all(x, self.along, 0, 0, **options)
        if self.groups:
            return _reduced_in_groups(self.kind, x, self.along, self.groups)
        return getattr(lax, f"p{self.kind}")(x, self.along)


def _checked_groups(given: IndexGroups, along: axes.Names) -> Groups | None:
    if given is None:
        return None
    groups = tuple(
        tuple(whole_number("an index in axis_index_groups", i) for i in sequence("a group", group))
        for group in sequence("axis_index_groups", given)
    )
    count = axes.size(along)
    if not all(groups) or sorted(i for group in groups for i in group) != list(range(count)):
        raise SchedcError(
            f"axis_index_groups must hold each index from 0 to {count - 1} once, in groups that "
            f"are not empty, not {given!r:.80}"
        )
    return groups


def _reduced_in_groups(kind: str, x: Any, along: axes.Names, groups: Groups) -> Any:
    """`jax.lax`'s reductions refuse groups under `vmap`, when `shard_map` checks replication, and
    on TPUs if they are unequal."""
    equal = len({*map(len, groups)}) == 1
    if equal and isinstance(x, numbers.Number):
        return x * len(groups[0]) if kind == "sum" else x  # type: ignore[operator]
    x = axes.as_varying(jnp.asarray(x), along)
    if axes.unreduced(x) & {*along}:
        raise SchedcError("an unreduced value is a sum over whole axes; drop axis_index_groups")
    if kind in ("sum", "mean") and x.dtype == bool:
        x = x.astype(jnp.int32)
    if equal and axes.are_manual(along):
        reduction = getattr(lax, "psum_p" if kind == "mean" else f"p{kind}_p")
        y = _in_groups.bind(x, reduction=reduction, axes=along, axis_index_groups=groups)
        return y / len(groups[0]) if kind == "mean" else y
    rows, own = axes.stacked(x, along), np.zeros(axes.size(along), np.int32)
    for number, group in enumerate(groups):
        own[list(group)] = number
    results = jnp.stack([getattr(jnp, kind)(rows[np.array(group)], axis=0) for group in groups])
    y = results[jnp.asarray(own)[lax.axis_index(along)]]
    return y if kind == "mean" else y.astype(x.dtype)


# XLA's all-reduce, with a result that is typed as varying.
_in_groups = Primitive("schedc_reduce_in_groups")
_in_groups.def_impl(lambda x, reduction, **params: reduction.bind(x, **params))
_in_groups.def_abstract_eval(lambda aval, **params: aval)
mlir.register_lowering(_in_groups, mlir.lower_fun(_in_groups.impl, multiple_results=False))
batching.defvectorized(_in_groups)
ad.deflinear2(_in_groups, lambda ct, x, **params: [_in_groups.bind(ct, **params)])
