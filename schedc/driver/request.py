"""From the arguments of `compile` to the checked module that the passes start from."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from schedc.codecs import Int8, Int8Lanes
from schedc.codecs.powersgd import PowerSGD
from schedc.ir import specs
from schedc.ir.builder import from_specs
from schedc.ir.check import check, check_compression
from schedc.ir.codec import Compressor, resolve
from schedc.ir.module import Compression, Module
from schedc.ir.specs import Spec
from schedc.support.errors import SchedcError
from schedc.topology.topology import Topology


def make_request(
    spec: Spec | Sequence[Spec], topology: Topology, compression: Compression | None = None
) -> Module:
    """The checked module that the passes start from."""
    checked = [*map(specs.require_spec, spec if isinstance(spec, list | tuple) else [spec])]
    if not checked:
        raise SchedcError("the list of specs is empty; give at least one")
    for item in checked:
        topology.require_connected(item.axes_in(topology))
        if compression:
            check_compression(compression, item, topology)
    if compression and compression.axes is not None:
        reached = {axis for item in checked for axis in item.axes_in(topology)}
        if reached.isdisjoint(compression.axes):
            raise SchedcError(
                f"compress_axes={compression.axes} names no axis that the collective runs along "
                f"({', '.join(sorted(reached))}); name one, or drop compression"
            )
    request = from_specs(checked, topology, "auto", compression, isinstance(spec, list | tuple))
    check(request)
    return request


def request_of(module: Module, *, dense: bool = False) -> Module:
    """What was asked for, before any pass or backend had its say; if `dense`, without a codec."""
    compression = None if dense else module.compression
    if compression and isinstance(compression.codec, Int8Lanes):
        compression = replace(compression, codec=Int8())
    return from_specs(module.specs, module.topology, "auto", compression, module.listed)


def with_square_view(request: Module) -> Module:
    """The request with PowerSGD's view "square", if the user chose none and it matters. In the IR
    no view means "first", as stored files have it."""
    compression = request.compression
    if not (compression and isinstance(compression.codec, PowerSGD)) or compression.codec.view:
        return request
    codec, square = compression.codec, replace(compression.codec, view="square")
    if all(codec.matrix(spec.shape) == square.matrix(spec.shape) for spec in request.specs):
        return request
    return replace(request, compression=replace(compression, codec=square))


def make_compression(
    codec: Compressor | str | None, error_feedback: bool | None, axes: Sequence[str] | str | None
) -> Compression | None:
    if not isinstance(error_feedback, Hashable) or error_feedback not in (None, True, False):
        raise SchedcError(f"error_feedback must be True, False or None, not {error_feedback!r}")
    if codec is None:
        if error_feedback or axes is not None:
            given = "error_feedback" if error_feedback else "compress_axes"
            raise SchedcError(f"{given} needs compression, such as compression='int8'")
        return None
    resolved = resolve(codec)
    feedback = resolved.error_feedback if error_feedback is None else bool(error_feedback)
    return Compression(resolved, feedback, specs.axis_tuple(axes))
