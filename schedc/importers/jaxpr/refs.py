"""Inside a kernel: loads, stores, DMAs and semaphores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.dtypes import itemsize_bits

from schedc.importers.jaxpr import cells, versions
from schedc.importers.jaxpr.elementwise import repacked, select
from schedc.importers.jaxpr.equations import Equation, rule
from schedc.importers.jaxpr.layout import stretched
from schedc.importers.jaxpr.memory import Ref
from schedc.importers.jaxpr.reader import (
    CORE,
    Data,
    Reader,
    Shape,
    is_table,
    shape_of,
)
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import PerChip, Place, Semaphore, Window, on_chip, strides_of

Dimension = tuple[PerChip, int]
"""A count and a stride."""
_EFFECT = "_unsafe_no_write_effect device_id_type"


class _View(NamedTuple):
    """Part of a ref. Seen as a wider type, an element is `packed` from several of its own. Seen
    as a narrower one, each of its own has several `parts`, and places are counted in those."""

    ref: Ref
    start: PerChip
    dimensions: list[Dimension]
    dtype: Any
    packed: Dimension = (1, 0)
    parts: int = 1

    @property
    def window(self) -> Window:
        if (parts := self.parts) > 1:
            start, length, outer = Window.of(self.start, self.dimensions)
            return Window(start // parts, length // parts, tuple((n, s // parts) for n, s in outer))
        if self.packed[0] == 1:
            return Window.of(self.start, self.dimensions)
        return Window.of(self.start, [*self.dimensions[:-1], self.packed, *self.dimensions[-1:]])

    @property
    def place(self) -> Place:
        """Columns are padded to whole lanes. So are a buffer's rows to whole tiles, which may
        be as low as one word."""
        buffer = self.ref.buffer
        counts = [0, 0, *(count if type(count) is int else 0 for count, _ in self.dimensions)]
        rows, columns = counts[-2] * self.packed[0] // self.parts, counts[-1]
        is_tiled = not rows % steps.SUBLANES or rows * buffer.itemsize in (4, 8, 16)
        if is_tiled or (rows,) != buffer.shape[-2:-1]:
            rows = 0
        return Place(buffer, self.window, (rows, columns if columns % steps.LANES else 0))


@dataclass(frozen=True)
class _Operand:
    """Stands for an operand of an equation in the tree of its indices."""

    number: int


def _tree(equation: Equation, skipped: int = 0) -> Any:
    if equation.parsed is None:
        tree = equation.params.get("tree") or equation.params["args_tree"]
        equation.parsed = tree.unflatten(map(_Operand, range(skipped, len(equation.inputs))))
    return equation.parsed


def _number(reader: Reader, leaf: Any, given: list[Any], what: str) -> PerChip:
    if type(leaf) is not _Operand:
        return int(leaf)
    value = given[leaf.number]
    if is_table(value) and value.ndim > 1:
        raise reader.unreadable("a ref is indexed by an array")
    return reader.number(value, what)


def _located(
    reader: Reader, given: list[Any], leaf: Any, transforms: Any = (), is_touched: bool = True
) -> _View:
    while hasattr(leaf, "transforms"):
        leaf, transforms = leaf.ref, (*leaf.transforms, *transforms)
    ref = given[leaf.number] if type(leaf) is _Operand else None
    if not isinstance(ref, Ref):
        raise reader.unreadable("a ref is not one of the kernel's own")
    view = _View(ref, 0, ref.dimensions, ref.dtype)
    for transform in transforms:
        seen: _View | None = None
        match kind := type(transform).__name__:
            case "NDIndexer":
                seen = _indexed(reader, given, view, transform.indices, is_touched)
            case "ReshapeTransform":
                seen = _reshaped(view, transform.shape)
            case "BitcastTransform":
                seen = _bitcast(view, np.dtype(transform.dtype))
        if seen is None:
            raise reader.unreadable(f"{ref.buffer.name} is seen through such a {kind}")
        view = seen
    if view.parts > 1:
        (start, length, outer), lanes = Window.of(view.start, view.dimensions), ref.dimensions[-1]
        cuts = (n % (view.parts * lanes[0]) for n in (start, length, *(s for _, s in outer)))
        if view.dimensions[-1:] != [lanes] or any(map(np.any, cuts)):
            raise reader.unreadable(f"{ref.buffer.name} is cut within a row of its words")
    return view


def _indexed(
    reader: Reader, given: list[Any], view: _View, indices: Any, is_touched: bool
) -> _View:
    start, kept = view.start, []
    for index, (length, stride) in zip(indices, view.dimensions, strict=True):
        is_slice = hasattr(index, "stride")
        is_static = is_slice and type(length) is int
        if is_static and (index.start, index.size, index.stride) == (0, length, 1):
            kept.append((length, stride))
            continue
        first = _number(reader, index.start if is_slice else index, given, "an index")
        count = _number(reader, index.size, given, "a size") if is_slice else 1
        gap = int(index.stride) if is_slice else 1
        fault = is_touched and (first < 0) | (first >= length - (count - 1) * gap)
        if type(count) is not int or count <= 0:
            fault = (fault & (count != 0)) | (count < 0)
        if (chip := reader.first_with(fault)) is not None:
            taken = f"{on_chip(count, chip)} from index {on_chip(first, chip)}"
            where = f"an axis of length {on_chip(length, chip)} of {view.ref.buffer.name}"
            # `emit_pipeline` copies a ragged last block up to the end of its tile, on purpose.
            padding = -on_chip(length, chip) % (steps.LANES if stride == 1 else steps.SUBLANES)
            is_computed = is_slice and type(index.size) is _Operand
            if is_computed and padding and on_chip(first + count - length, chip) == padding:
                raise reader.unreadable(f"{taken} reach into the padding of {where}")
            raise reader.ill_formed(chip, f"takes {taken} along {where}")
        offset = first if stride == 1 else first * stride
        start = offset if type(start) is int and not start else start + offset
        if is_slice:
            kept.append((count, stride * gap))
    return _View(view.ref, start, kept, view.dtype, view.packed, view.parts)


def _reshaped(view: _View, shape: Sequence[int]) -> _View | None:
    """None unless each new dimension lies within one stretch of evenly spaced elements."""
    _, length, outer = Window.of(0, view.dimensions)
    stretches = [*outer, (length, 1)]
    if any(type(count) is not int for count, _ in stretches):
        return None
    dimensions: list[Dimension] = []
    left, stride = stretches.pop()
    for count in reversed(shape):
        if left == 1 and count > 1:
            left, stride = stretches.pop()
        if left % count:
            return None
        dimensions.append((count, stride))
        left, stride = left // count, stride * count
    return view._replace(dimensions=dimensions[::-1])


def _bitcast(view: _View, dtype: np.dtype) -> _View | None:
    bits, own, (old, gap) = itemsize_bits(dtype), itemsize_bits(view.ref.dtype), view.packed
    if bits == itemsize_bits(view.dtype):
        return view._replace(dtype=dtype)
    if view.parts > 1 or len(view.dimensions) < 2:
        return None
    (*outer, (rows, stride), last), count, parts = view.dimensions, bits // own, own // bits
    if not count:
        dimensions = [*((n, step * parts) for n, step in outer), (rows * parts, stride), last]
        narrow = _View(view.ref, view.start * parts, dimensions, dtype, parts=parts)
        return narrow if old == 1 and (stride, 1) == last == view.ref.dimensions[-1] else None
    if old > 1 and stride != old * gap and np.any(rows != 1):
        return None
    gap = gap if old > 1 else stride
    dimensions = [*outer, (rows * old // count, gap * count), last]
    return _View(view.ref, view.start, dimensions, dtype, (count, gap))


@rule("get swap addupdate", "tree")
@rule("masked_load masked_swap", "args_tree cache_modifier eviction_policy is_volatile")
def _access(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    """`get`, `swap` and `addupdate`, and the forms of the first two that take a mask."""
    name, mask, new = equation.name, None, None
    if name == "masked_swap":
        leaf, transforms, new, mask = _tree(equation)
    elif name == "masked_load":
        leaf, transforms, mask, _ = _tree(equation)
    else:
        new = None if name == "get" else _Operand(1)
        leaf, transforms = _Operand(0), _tree(equation, 1 if new is None else 2)
    if reader.kernel is None:
        is_plain = all(type(transform).__name__ == "NDIndexer" for transform in transforms)
        return cells.accessed(reader, equation, given) if is_plain else None
    if name == "get" and (word := _word(reader, transforms, given)) is not None:
        return [word]
    if mask is not None and new is None:
        return None
    view = _located(reader, given, leaf, transforms)
    ref, shape = view.ref, equation.made[0].shape if equation.made else shape_of(given[1])
    is_static = all(type(count) is int for count, _ in view.dimensions)
    if ref.buffer.space not in ("vmem", "smem") or not is_static:
        raise reader.unreadable(f"{ref.buffer.name} cannot be loaded or stored in this way")
    if new is None:
        return [_load(reader, view, shape)]
    needs_old = mask is not None or name == "addupdate" or equation.used[0]
    old: Any = _load(reader, view, shape) if needs_old else None
    value = stretched(reader, given[new.number], shape)
    if name == "addupdate":
        is_known = is_table(old) and is_table(value) and value.dtype.kind in "iu"
        value = old + value if is_known else reader.record(steps.Apply("sum"), [old, value])
    if mask is not None:
        value = select(reader, given[mask.number], [old, value], shape)
    if view.dtype != ref.dtype:
        value = repacked(reader, value, (view.window.size // shape[-1], shape[-1]), ref.dtype)
    ref.store(reader, view.window, value)
    return [old][: len(equation.made)]


def _word(reader: Reader, transforms: Any, given: list[Any]) -> Any:
    """A short cut for the commonest load: at a known index within a flat table that is known."""
    ref, *indices = given
    is_plain = type(ref) is Ref and ref.buffer.space == "smem" and len(ref.dimensions) == 1
    if not (is_plain and len(transforms) == len(indices) == 1 and type(indices[0]) is np.ndarray):
        return None
    if indices[0].ndim > 1 or getattr(transforms[0], "indices", None) != (_Operand(1),):
        return None
    index = reader.number(indices[0], "an index")
    is_outside = reader.first_with((index < 0) | (index >= ref.whole.length)) is not None
    return None if is_outside else ref.scalar(reader, index)


def _load(reader: Reader, view: _View, shape: Shape) -> Any:
    ref, in_smem = view.ref, view.ref.buffer.space == "smem"
    if view.dtype != ref.dtype:
        window = view.window
        loaded = reader.record(steps.Load(ref.buffer, window), (), (window.size,), ref.dtype)
        loaded = repacked(reader, loaded, shape, view.dtype)
    elif in_smem and not view.dimensions:
        return ref.scalar(reader, view.start)
    else:
        loaded = ref.load(reader, view.window, shape)
    lacks_stores = in_smem and ref.was_written and not reader.kernel.watches_smem
    if lacks_stores and isinstance(loaded, Data):
        return reader.opaque(loaded, "SMEM that the kernel wrote is not read word by word")
    return loaded


def _place(reader: Reader, given: list[Any], leaf: Any) -> _View:
    view = _located(reader, given, leaf)
    if view.ref.buffer.space == "semaphore" or view.ref.is_pipelined:
        why = "which Pallas moves block by block; leave it in HBM"
        raise reader.unreadable(f"a DMA touches {view.ref.buffer.name}, {why}")
    return view


def _semaphore(reader: Reader, given: list[Any], leaf: Any, transforms: Any = ()) -> Semaphore:
    view = _located(reader, given, leaf, transforms)
    if view.ref.buffer.space != "semaphore" or view.dimensions:
        raise reader.unreadable(f"{view.ref.buffer.name} is used as one semaphore")
    if reader.kernel.is_split:
        raise reader.unreadable("a semaphore is used while cores may share a parallel grid")
    return Semaphore(view.ref.buffer, view.start)


def _peer(
    reader: Reader, equation: Equation, given: list[Any], device: Any, core: Any = None
) -> PerChip | None:
    if device is None and core is None:
        return None
    mesh, kernel = tuple(axis for axis in reader.axes if axis != CORE), reader.kernel
    if device is None:
        device = {}
    elif equation.params["device_id_type"].name == "LOGICAL":
        device = {mesh: device}
    elif not isinstance(device, dict):
        listed = device if isinstance(device, tuple | list) else (device,)
        if len(listed) != len(mesh):
            raise reader.unreadable(f"a device id needs an entry for each axis of {mesh}")
        device = dict(zip(mesh, listed, strict=True))
    point: dict[Any, PerChip] = dict(reader.coordinates)
    for names, leaf in (device if core is None else {**device, kernel.core_axis: core}).items():
        axes = names if isinstance(names, tuple) else (names,)
        index = _number(reader, leaf, given, "a device id")
        if axes == (kernel.core_axis,):
            if kernel.cores == 1 and reader.first_with(index != 0) is not None:
                raise reader.unreadable("a signal or a DMA goes to a core that runs no kernel")
            axes = (CORE,) if kernel.cores > 1 else ()
        if not set(axes) <= set(reader.axes):
            raise reader.unreadable(f"a device id names {names!r}, which is no axis of the mesh")
        length = math.prod(reader.axes[axis] for axis in axes)
        if (chip := reader.first_with((index < 0) | (index >= length))) is not None:
            what = f"addresses device {on_chip(index, chip)} of the {length} along {names!r}"
            raise reader.ill_formed(chip, what)
        for axis in reversed(axes):
            index, point[axis] = divmod(index, reader.axes[axis])
    strides = strides_of(list(reader.axes.values()))
    peer = sum(at * stride for at, stride in zip(point.values(), strides, strict=True))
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
    read, written, received, sent, device = _tree(equation)
    if equation.params["add"] or (device is None) != (sent is None) or received is None:
        return None
    source, target = _place(reader, given, read), _place(reader, given, written)
    if source.dtype != target.dtype:
        raise reader.unreadable("a DMA joins buffers of different types")
    _check_shapes(reader, source, target)
    peer = _peer(reader, equation, given, device)
    sent = None if sent is None else _semaphore(reader, given, sent)
    copy = steps.Copy(source.place, target.place, peer, sent, _semaphore(reader, given, received))
    if not copy.received.buffer.dtype == (sent or copy.received).buffer.dtype == "dma_sem":
        raise reader.unreadable("a DMA counts on a regular semaphore, in units of the hardware's")
    reader.record(copy)
    target.ref.receive(reader, copy, source.ref)
    return []


def _check_shapes(reader: Reader, *views: _View) -> None:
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
    _, target, semaphore, _, _ = _tree(equation)
    place = _located(reader, given, target, is_touched=False).place
    reader.record(steps.Wait(_semaphore(reader, given, semaphore), place.nbytes, place.ragged))
    return []


@rule("semaphore_signal semaphore_wait", f"{_EFFECT} args_tree decrement")
def _signal_or_wait(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    leaf, transforms, count, *rest = _tree(equation)
    semaphore = _semaphore(reader, given, leaf, transforms)
    amount = _number(reader, count, given, "the amount of a signal or a wait")
    if reader.first_with(amount < 0) is not None:
        raise reader.unreadable("a semaphore is moved by a negative amount")
    if equation.name == "semaphore_signal":
        reader.record(steps.Signal(semaphore, _peer(reader, equation, given, *rest), amount))
        return []
    decrements = _number(reader, versions.decrements(equation.params, rest), given, "a wait")
    if reader.first_with(decrements == 0) is not None:
        raise reader.unreadable("a wait does not decrement its semaphore")
    reader.record(steps.Wait(semaphore, amount))
    return []
