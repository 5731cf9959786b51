"""Inside a kernel: the parts of refs that indices name, and loads and stores."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.dtypes import itemsize_bits

from schedc.importers.jaxpr import cells
from schedc.importers.jaxpr.elementwise import repacked, select
from schedc.importers.jaxpr.equations import Equation, rule
from schedc.importers.jaxpr.layout import stretched
from schedc.importers.jaxpr.memory import Ref
from schedc.importers.jaxpr.reader import (
    Data,
    Reader,
    Shape,
    is_table,
    shape_of,
)
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import PerChip, Place, Window, on_chip

Dimension = tuple[PerChip, int]
"""A count and a stride."""


class View(NamedTuple):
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


class Held(NamedTuple):
    """What a part of a ref holds on some chips."""

    view: View
    chips: np.ndarray
    value: Any

    @property
    def place(self) -> Hashable:
        """Equal for those that see the same elements in the same way."""
        ref, start, dimensions, *how = self.view
        return ref, *np.ravel(start).tolist(), tuple(dimensions), *how, self.chips.tobytes()


@dataclass(frozen=True)
class Operand:
    """Stands for an operand of an equation in the tree of its indices."""

    number: int


def tree_of(equation: Equation, skipped: int = 0) -> Any:
    if equation.parsed is None:
        tree = equation.params.get("tree") or equation.params["args_tree"]
        equation.parsed = tree.unflatten(map(Operand, range(skipped, len(equation.inputs))))
    return equation.parsed


def number_of(reader: Reader, leaf: Any, given: list[Any], what: str) -> PerChip:
    if type(leaf) is not Operand:
        return int(leaf)
    value = given[leaf.number]
    if is_table(value) and value.ndim > 1:
        raise reader.unreadable("a ref is indexed by an array")
    return reader.number(value, what)


def located(
    reader: Reader, given: list[Any], leaf: Any, transforms: Any = (), is_touched: bool = True
) -> View:
    while hasattr(leaf, "transforms"):
        leaf, transforms = leaf.ref, (*leaf.transforms, *transforms)
    ref = given[leaf.number] if type(leaf) is Operand else None
    if not isinstance(ref, Ref):
        raise reader.unreadable("a ref is not one of the kernel's own")
    if ref.kind not in ("", reader.kernel.kind) and ref.buffer.space != "semaphore":
        raise reader.unreadable(f"{ref.buffer.name} lies on another kind of core")
    view = View(ref, 0, ref.dimensions, ref.dtype)
    for transform in transforms:
        seen: View | None = None
        match kind := type(transform).__name__:
            case "NDIndexer":
                seen = indexed(reader, given, view, transform.indices, is_touched)
            case "ReshapeTransform":
                seen = _reshaped(view, transform.shape)
            case "BitcastTransform":
                seen = _bitcast(view, np.dtype(transform.dtype), reader.kernel.is_tiled)
        if seen is None:
            raise reader.unreadable(f"{ref.buffer.name} is seen through such a {kind}")
        view = seen
    if view.parts > 1:
        (start, length, outer), lanes = Window.of(view.start, view.dimensions), ref.dimensions[-1]
        cuts = (n % (view.parts * lanes[0]) for n in (start, length, *(s for _, s in outer)))
        if view.dimensions[-1:] != [lanes] or any(map(np.any, cuts)):
            raise reader.unreadable(f"{ref.buffer.name} is cut within a row of its words")
    return view


def indexed(reader: Reader, given: list[Any], view: View, indices: Any, is_touched: bool) -> View:
    start, kept = view.start, []
    for index, (length, stride) in zip(indices, view.dimensions, strict=True):
        is_slice = hasattr(index, "stride")
        is_static = is_slice and type(length) is int
        if is_static and (index.start, index.size, index.stride) == (0, length, 1):
            kept.append((length, stride))
            continue
        first = number_of(reader, index.start if is_slice else index, given, "an index")
        count = number_of(reader, index.size, given, "a size") if is_slice else 1
        gap = int(index.stride) if is_slice else 1
        fault = is_touched and (first < 0) | (first >= length - (count - 1) * gap)
        if type(count) is not int or count <= 0:
            fault = (fault & (count != 0)) | (count < 0)
        if (chip := reader.first_with(fault)) is not None:
            taken = f"{on_chip(count, chip)} from index {on_chip(first, chip)}"
            where = f"an axis of length {on_chip(length, chip)} of {view.ref.buffer.name}"
            # `emit_pipeline` copies a ragged last block up to the end of its tile, on purpose.
            padding = -on_chip(length, chip) % (steps.LANES if stride == 1 else steps.SUBLANES)
            is_computed = is_slice and type(index.size) is Operand
            if is_computed and padding and on_chip(first + count - length, chip) == padding:
                raise reader.unreadable(f"{taken} reach into the padding of {where}")
            raise reader.ill_formed(chip, f"takes {taken} along {where}")
        offset = first if stride == 1 else first * stride
        start = offset if type(start) is int and not start else start + offset
        if is_slice:
            kept.append((count, stride * gap))
    return View(view.ref, start, kept, view.dtype, view.packed, view.parts)


def _reshaped(view: View, shape: Sequence[int]) -> View | None:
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


def _bitcast(view: View, dtype: np.dtype, is_tiled: bool) -> View | None:
    """Only in a TensorCore's tiles does a word hold the same column of neighbouring rows."""
    bits, own, (old, gap) = itemsize_bits(dtype), itemsize_bits(view.ref.dtype), view.packed
    if bits == itemsize_bits(view.dtype):
        return view._replace(dtype=dtype)
    if view.parts > 1 or len(view.dimensions) < 2 or not is_tiled:
        return None
    (*outer, (rows, stride), last), count, parts = view.dimensions, bits // own, own // bits
    if not count:
        dimensions = [*((n, step * parts) for n, step in outer), (rows * parts, stride), last]
        narrow = View(view.ref, view.start * parts, dimensions, dtype, parts=parts)
        return narrow if old == 1 and (stride, 1) == last == view.ref.dimensions[-1] else None
    if old > 1 and stride != old * gap and np.any(rows != 1):
        return None
    gap = gap if old > 1 else stride
    dimensions = [*outer, (rows * old // count, gap * count), last]
    return View(view.ref, view.start, dimensions, dtype, (count, gap))


@rule("get swap addupdate", "tree")
@rule("masked_load masked_swap", "args_tree cache_modifier eviction_policy is_volatile")
def _access(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    """`get`, `swap` and `addupdate`, and the forms of the first two that take a mask."""
    name, mask, new = equation.name, None, None
    if name == "masked_swap":
        leaf, transforms, new, mask = tree_of(equation)
    elif name == "masked_load":
        leaf, transforms, mask, _ = tree_of(equation)
    else:
        new = None if name == "get" else Operand(1)
        leaf, transforms = Operand(0), tree_of(equation, 1 if new is None else 2)
    if reader.kernel is None:
        is_plain = all(type(transform).__name__ == "NDIndexer" for transform in transforms)
        return cells.accessed(reader, equation, given) if is_plain else None
    if name == "get" and (word := _word(reader, transforms, given)) is not None:
        return [word]
    if mask is not None and new is None:
        return None
    view = located(reader, given, leaf, transforms)
    ref, shape = view.ref, equation.made[0].shape if equation.made else shape_of(given[1])
    is_static = all(type(count) is int for count, _ in view.dimensions)
    if ref.buffer.space not in ("vmem", "smem") or not is_static:
        raise reader.unreadable(f"{ref.buffer.name} cannot be loaded or stored in this way")
    if new is None:
        return [load(reader, view, shape)]
    needs_old = mask is not None or name == "addupdate" or equation.used[0]
    old: Any = load(reader, view, shape) if needs_old else None
    value = stretched(reader, given[new.number], shape)
    if name == "addupdate":
        is_known = is_table(old) and is_table(value) and value.dtype.kind in "iu"
        value = old + value if is_known else reader.record(steps.Apply("sum"), [old, value])
    if mask is not None:
        value = select(reader, given[mask.number], [old, value], shape)
    store(reader, view, value)
    return [old][: len(equation.made)]


def store(reader: Reader, view: View, value: Any) -> None:
    ref, shape = view.ref, shape_of(value)
    if reader.overwritten is not None:
        reader.overwritten.append(Held(view, reader.active, load(reader, view, shape)))
    if view.dtype != ref.dtype:
        value = repacked(reader, value, (view.window.size // shape[-1], shape[-1]), ref.dtype)
    ref.store(reader, view.window, value)


def _word(reader: Reader, transforms: Any, given: list[Any]) -> Any:
    """A short cut for the commonest load: at a known index within a flat table that is known."""
    ref, *indices = given
    is_plain = type(ref) is Ref and ref.buffer.space == "smem" and len(ref.dimensions) == 1
    if not (is_plain and len(transforms) == len(indices) == 1 and type(indices[0]) is np.ndarray):
        return None
    if indices[0].ndim > 1 or getattr(transforms[0], "indices", None) != (Operand(1),):
        return None
    index = reader.number(indices[0], "an index")
    is_outside = reader.first_with((index < 0) | (index >= ref.whole.length)) is not None
    return None if is_outside else ref.scalar(reader, index)


def load(reader: Reader, view: View, shape: Shape) -> Any:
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
