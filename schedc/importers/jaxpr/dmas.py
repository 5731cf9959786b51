"""Inside a kernel: DMAs and semaphores.

A vector subcore *pushes* to HBM if it scatters, or names a source semaphore. Its semaphore then
only shows that the source was read. All pushes have landed after a fence: a wait for the write of
one that is no scatter, or the kernel's end.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from schedc.importers.jaxpr import versions
from schedc.importers.jaxpr.equations import Equation, rule
from schedc.importers.jaxpr.layout import read
from schedc.importers.jaxpr.memory import Ref
from schedc.importers.jaxpr.reader import CORE, Reader, shape_of
from schedc.importers.jaxpr.refs import Operand, View, indexed, load, located, number_of, tree_of
from schedc.importers.jaxpr.versions import SCALAR, TENSOR, VECTOR
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import PerChip, Semaphore, Window, on_chip, strides_of

_EFFECT = "_unsafe_no_write_effect device_id_type"
_NO_CORE = "a signal or a DMA goes to a core that runs no kernel"


def _listing(reader: Reader, given: list[Any], leaf: Any) -> Any:
    """On the SparseCore, a vector or a ref may list the rows that a DMA moves."""
    indices = getattr(leaf.transforms[-1], "indices", ()) if hasattr(leaf, "transforms") else ()
    if not (indices and reader.kernel.is_sparse):
        return None
    value = given[indices[0].number] if type(indices[0]) is Operand else None
    if isinstance(value, Ref) or hasattr(indices[0], "transforms"):
        return located(reader, given, indices[0])
    return value if value is not None and shape_of(value) else None


def _leaves_vmem(reader: Reader, given: list[Any], ends: list[Any]) -> bool:
    """Whether it is a vector subcore's plain DMA out of its VMEM."""
    if reader.kernel.kind != VECTOR or any(_listing(reader, given, x) is not None for x in ends):
        return False
    source, target = (located(reader, given, leaf, is_touched=False).ref.buffer for leaf in ends)
    return source.space == "vmem" != target.space


def _each_row(
    reader: Reader, given: list[Any], ends: list[Any], sent: Semaphore | None, received: Semaphore
) -> Iterator[list[View]]:
    """The ends of a DMA, or of one for each row if the rows are listed."""
    listings = [_listing(reader, given, leaf) for leaf in ends]
    if all(listing is None for listing in listings):
        yield [_place(reader, given, leaf) for leaf in ends]
        return
    far = int(listings[0] is None)
    rows, near = listings[far], _place(reader, given, ends[1 - far])
    if isinstance(rows, View):
        sink = rows.place._replace(buffer=replace(rows.ref.buffer))
        reader.record(steps.Copy(rows.place, sink, None, sent, received, is_counted=False))
        rows = load(reader, rows, tuple(n for n, _ in rows.dimensions))
    (count, stride), *others = near.dimensions
    *earlier, last = ends[far].transforms
    whole = located(reader, given, ends[far].ref, earlier)
    if type(count) is not int or shape_of(rows) != (count,) or max(near.parts, whole.parts) > 1:
        raise reader.unreadable("a DMA lists other rows than it moves, or parts of their words")
    one_row = SimpleNamespace(start=Operand(len(given)), size=1, stride=1)
    for number in range(count):
        row = read(reader, rows, Window(number, 1), ())
        there = indexed(reader, [*given, row], whole, (one_row, *last.indices[1:]), True)
        here = near._replace(start=near.start + number * stride, dimensions=[(1, stride), *others])
        yield [here, there] if far else [there, here]


def _place(reader: Reader, given: list[Any], leaf: Any) -> View:
    view = located(reader, given, leaf)
    if view.ref.buffer.space == "semaphore" or view.ref.is_pipelined:
        why = "which Pallas moves block by block; leave it in HBM"
        raise reader.unreadable(f"a DMA touches {view.ref.buffer.name}, {why}")
    return view


def _semaphore(
    reader: Reader, given: list[Any], leaf: Any, transforms: Any = (), kind: str = ""
) -> Semaphore:
    """It lies on a `kind` of core, by default the one that runs."""
    view, own = located(reader, given, leaf, transforms), reader.kernel.kind
    if (view.ref.kind or own) != (kind or own):
        raise reader.unreadable(f"{view.ref.buffer.name} lies on another kind of core")
    if view.ref.buffer.space != "semaphore" or view.dimensions:
        raise reader.unreadable(f"{view.ref.buffer.name} is used as one semaphore")
    if reader.kernel.is_split:
        raise reader.unreadable("a semaphore is used while cores may share a parallel grid")
    return Semaphore(view.ref.buffer, view.start)


def _by_axes(reader: Reader, equation: Equation, device: Any, core: Any) -> dict[Any, Any]:
    """A device id and a core's index, in whichever form, as a place along some axes."""
    mesh = tuple(axis for axis in reader.axes if axis != CORE)
    if device is None:
        device = {}
    elif equation.params["device_id_type"].name == "LOGICAL":
        device = {mesh: device}
    elif not isinstance(device, dict):
        listed = device if isinstance(device, tuple | list) else (device,)
        if len(listed) != len(mesh):
            raise reader.unreadable(f"a device id needs an entry for each axis of {mesh}")
        device = dict(zip(mesh, listed, strict=True))
    if core is not None and reader.kernel.is_sparse:
        raise reader.unreadable("a core is named by `core_index`; name its axes in `device_id`")
    return device if core is None else {**device, tuple(reader.kernel.core_axes): core}


def _peer(
    reader: Reader, equation: Equation, given: list[Any], kind: str, device: Any, core: Any = None
) -> PerChip | None:
    """A core of this kind. Along the axes that are not named, it stands where the sender does."""
    kernel = reader.kernel
    if device is None and core is None and kind == kernel.kind:
        return None
    named = _by_axes(reader, equation, device, core)
    lengths = {axis: n for axis, n in reader.axes.items() if axis != CORE} | kernel.core_axes
    shape, last = tuple(lengths.values()), list(lengths)[-1]
    # Where the function has more cores than this kernel, each runs a copy of it.
    own, copy = divmod(np.arange(reader.chips), copies := reader.chips // math.prod(shape))
    point: dict[Any, PerChip] = dict(zip(lengths, np.unravel_index(own, shape), strict=True))
    if kind not in kernel.kinds or (kind != kernel.kind == SCALAR and last not in named):
        raise reader.unreadable(_NO_CORE)
    if len(kernel.kinds) > 1:
        lengths[last] -= 1
        if kind == SCALAR:
            point[last] = lengths.pop(last)
    for names, leaf in named.items():
        axes = names if isinstance(names, tuple) else (names,)
        index = number_of(reader, leaf, given, "a device id")
        if not set(axes) <= set(lengths):
            raise reader.unreadable(f"a device id names {names!r}, which is no axis of the mesh")
        length = math.prod(lengths[axis] for axis in axes)
        if (chip := reader.first_with((index < 0) | (index >= length))) is not None:
            if set(axes) <= set(kernel.core_axes) and (length == 1 or kernel.is_sparse):
                raise reader.unreadable(_NO_CORE)
            what = f"addresses device {on_chip(index, chip)} of the {length} along {names!r}"
            raise reader.ill_formed(chip, what)
        for axis in reversed(axes):
            index, point[axis] = divmod(index, lengths[axis])
    peer = copy + copies * sum(map(operator.mul, point.values(), strides_of(shape)))
    is_dropped = versions.DROPS_CORES and kind == kernel.kind != TENSOR
    if is_dropped and reader.first_with((peer // copies - own) % kernel.cores) is not None:
        raise reader.unreadable("this JAX may drop the core or subcore that a device id names")
    if not kernel.communicates:
        kernel.communicates = reader.first_with(peer != np.arange(reader.chips)) is not None
    return peer


def names_a_device(eqn: Any) -> bool:
    """The compiler begins a kernel that holds such an equation with a barrier, even if it is never
    reached or names the chip itself."""
    if (name := eqn.primitive.name) not in ("dma_start", "dma_wait", "semaphore_signal"):
        return name == "get_barrier_semaphore"
    tree = eqn.params.get("tree") or eqn.params["args_tree"]
    return tree.unflatten(eqn.invars)[3 if name == "semaphore_signal" else 4] is not None


@rule("dma_start", f"{_EFFECT} tree add priority")
def _dma_start(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    *ends, received, sent, device = tree_of(equation)
    kernel = reader.kernel
    if received is not None and sent is None and _listing(reader, given, ends[1]) is not None:
        sent, received = received, None
    pushes = device is None and sent is not None
    if equation.params["add"] or (kernel.kind != VECTOR if pushes else received is None):
        return None
    sent = None if sent is None else _semaphore(reader, given, sent)
    received = kernel.stream if pushes else _semaphore(reader, given, received)
    if not received.buffer.dtype == (sent or received).buffer.dtype == "dma_sem":
        raise reader.unreadable("a DMA counts on a regular semaphore, in units of the hardware's")
    may_not_count = device is None and _leaves_vmem(reader, given, ends)
    for source, target in _each_row(reader, given, ends, sent, received):
        if source.dtype != target.dtype:
            raise reader.unreadable("a DMA joins buffers of different types")
        _check_shapes(reader, source, target)
        peer, place = _peer(reader, equation, given, kernel.kind, device), target.place
        if pushes:
            place = place._replace(ragged=steps.WHOLE_TILES)
            kernel.pushed = kernel.pushed + place.nbytes * reader.active
        elif may_not_count:
            place = place._replace(ragged=place.ragged + steps.PUSHED)
        reader.record(copy := steps.Copy(source.place, place, peer, sent, received))
        target.ref.receive(reader, copy, source.ref)
    return []


def fence(reader: Reader) -> None:
    """Waits until all pushes have landed."""
    kernel = reader.kernel
    if np.any(owed := kernel.pushed * reader.active):
        reader.record(steps.Wait(kernel.stream, owed))
        kernel.pushed = kernel.pushed - owed


def _check_shapes(reader: Reader, *views: View) -> None:
    shapes = [[n for n, _ in view.dimensions if type(n) is not int or n != 1] for view in views]
    if len(shapes[0]) != len(shapes[1]):
        rank = max(len(view.dimensions) for view in views)
        shapes = [([1] * rank + [n for n, _ in view.dimensions])[-rank:] for view in views]
    for ours, theirs in zip(*shapes, strict=True):
        if (chip := reader.first_with(ours != theirs)) is not None:
            source, target = ([on_chip(n, chip) for n, _ in view.dimensions] for view in views)
            raise reader.ill_formed(chip, f"copies a block of shape {source} into one of {target}")


@rule("dma_wait", f"{_EFFECT} tree insert_dummy_device is_wait_send")
def _dma_wait(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    """Only the size of the block counts. To await many DMAs at once, kernels overrun a ref."""
    source, target, semaphore, sent, device = tree_of(equation)
    is_push = device is None and not equation.params.get("is_wait_send")
    if (is_push := is_push and _leaves_vmem(reader, given, [source, target])) and sent is not None:
        fence(reader)
        return []
    block = target if _listing(reader, given, target) is None else source
    place = located(reader, given, block, is_touched=False).place
    ragged = place.ragged + steps.PUSHED * is_push
    reader.record(steps.Wait(_semaphore(reader, given, semaphore), place.nbytes, ragged))
    return []


@rule("semaphore_signal semaphore_wait", f"{_EFFECT} args_tree decrement")
def _signal_or_wait(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    leaf, transforms, count, *rest = tree_of(equation)
    signals = equation.name == "semaphore_signal"
    kind = (signals and located(reader, given, leaf).ref.kind) or reader.kernel.kind
    semaphore = _semaphore(reader, given, leaf, transforms, kind)
    amount = number_of(reader, count, given, "the amount of a signal or a wait")
    if reader.first_with(amount < 0) is not None:
        raise reader.unreadable("a semaphore is moved by a negative amount")
    if signals:
        reader.record(steps.Signal(semaphore, _peer(reader, equation, given, kind, *rest), amount))
        return []
    decrements = number_of(reader, versions.decrements(equation.params, rest), given, "a wait")
    if reader.first_with(decrements == 0) is not None:
        raise reader.unreadable("a wait does not decrement its semaphore")
    reader.record(steps.Wait(semaphore, amount))
    return []
