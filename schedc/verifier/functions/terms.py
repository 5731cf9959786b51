"""Expressions for data. A term stands for a whole row of elements, numbered by an offset, and an
array is a list of runs: stretches in which one element follows another in one term.

The term x₀[i] + x₁[i] is the same object wherever it turns up, and a block of a matrix is one run,
of a term that lists its rows by strips of columns. So the work depends on the ways in which a
function computes an element, and not on how many elements there are.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from schedc.ir import dtypes
from schedc.ir.device.trace import Combiner, Primitive, Window, on_chip
from schedc.verifier.precision import is_whole, keeps, range_of
from schedc.verifier.verdict import UndecidedError

TERMS = 2_000_000

Kind = Literal[
    Combiner,
    "input",  # detail: the argument, and the chip or None for a global array
    "written",  # anything that was computed from memory that was written
    "constant",  # detail: the number
    "blank",  # detail: the memory that was never written
    "opaque",  # detail: why nothing is known
    "misread",  # detail: what is wrong with a payload that was decoded
    "scale",  # detail: the factor
    "cast",
    "op",  # detail: the primitive that is applied to its parts
    "fold",  # detail: the combiner, the lengths, and the runs of the operands
    "call",  # detail: the primitive, and the runs of its operands
    "finite",  # its part, or zero where that is not finite
    "doubt",  # its part, if the compiler keeps to the rules; detail: why it may not
    "unordered",  # its part, combined in an order of XLA's choosing; detail: by which step
    "payload",  # detail: the payload, and which of its arrays
    "error",  # what compression loses; detail: the payload
    "lossy",  # its first part, less the error that is its second
    "rows",  # detail: the length of a row, where its strips begin, and those strips
    "view",  # detail: runs, and the span of them that this lists
    "overlay",  # detail: runs, a span of them, and the runs that stand there instead
]
COMBINERS = ("sum", "prod", "max", "min")
VIEWS = ("rows", "view", "overlay")
BITCAST, DIVIDE, IS_FINITE, SELECT = map(Primitive, ("bitcast", "div", "is_finite", "select_n"))
UNWRITTEN, UNKNOWN, FIRST_ARGUMENT = 1, 2, 4
"""The bits of a term's `origins`."""
_ORIGINS = {"blank": UNWRITTEN, "opaque": UNKNOWN, "doubt": UNKNOWN}
_FIXED = {"constant", "blank", "opaque", "misread", "written"}
_MIXED = {*COMBINERS, "scale", "op", "fold", "call"}


@dataclass(eq=False, slots=True)
class Term:
    """Element i is made from element i + shift of each of `parts`, which are (term, shift).

    A `fixed` term has all its elements alike. A `mixed` one holds arithmetic. `origins` has a bit
    for each kind of thing that may go into it, and `source` is a line that computes it, or
    for a call why it is not followed.
    """

    number: int
    kind: Kind
    dtype: str
    parts: tuple[Element, ...]
    detail: Any
    source: str
    fixed: bool
    mixed: bool
    origins: int

    def holds(self, terms: Iterable[Term]) -> Term:
        for term in terms:
            self.mixed |= term.mixed
            self.origins |= term.origins
        return self

    def at(self, index: Any) -> Element:
        return self, index


Element = tuple[Term, int]
"""A term and an offset."""


class Terms:
    """Makes each term once. Only what is exact in every type is simplified."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Term] = {}
        self._pairs: dict[Hashable, Element] = {}
        self.source = ""
        """The line that is being played."""

    def make(
        self, kind: Kind, dtype: str, detail: Any = None, parts: tuple[Element, ...] = ()
    ) -> Term:
        key = kind, dtype, repr(detail) if kind == "constant" else detail, parts
        if (term := self._made.get(key)) is None:
            if len(self._made) >= TERMS:
                raise UndecidedError(f"the data takes more than the limit of {TERMS:,} forms")
            origins = FIRST_ARGUMENT << detail[0] if kind == "input" else _ORIGINS.get(kind, 0)
            traits = self.source, bool(parts) or kind in _FIXED, kind in _MIXED, origins
            term = self._made[key] = Term(len(self._made), kind, dtype, parts, detail, *traits)
            for part, _ in parts:
                term.fixed &= part.fixed
                term.mixed |= part.mixed
                term.origins |= part.origins
        return term

    def over(self, kind: Kind, dtype: str, term: Term, detail: Hashable = None) -> Term:
        return self.make(kind, dtype, detail, ((term, 0),))

    def zero(self, dtype: str) -> Term:
        return self.make("constant", dtype, np.zeros((), dtype).item())

    def combined(self, op: Combiner, first: Element, second: Element) -> Element:
        """Operands commute, so they are put in one order."""
        (a, at), (b, other) = first, second
        if a.fixed:
            at = other
        elif b.fixed:
            other = at
        key = op, a, b, other - at
        if (found := self._pairs.get(key)) is None:
            found = self._pairs[key] = self._combined(op, a, b, other - at)
        return found[0], at + found[1]

    def _combined(self, op: Combiner, a: Term, b: Term, shift: int) -> Element:
        for constant, term, offset in ((a, b, shift), (b, a, 0)) if a.fixed or b.fixed else ():
            if constant.kind == "constant" and constant.detail == _identity(op, constant.dtype):
                return term, offset
            if op == "prod" and (factor := factor_of(constant, snap=True)) is not None:
                return self.scaled(term, factor), offset
        if op in ("max", "min") and a is b and not shift:
            return a, 0
        if (a.number, 0) <= (b.number, shift):
            return self.make(op, a.dtype, None, ((a, 0), (b, shift))), 0
        return self.make(op, a.dtype, None, ((b, 0), (a, -shift))), shift

    def scaled(self, term: Term, factor: int | Fraction) -> Term:
        if factor == 1 or (term.kind == "constant" and term.detail == 0):
            return term
        return self.over("scale", term.dtype, term, factor)

    def applied(self, primitive: Primitive, dtype: str, *operands: Element) -> Element:
        at = next((offset for term, offset in operands if not term.fixed), 0)
        parts = tuple((term, 0 if term.fixed else offset - at) for term, offset in operands)
        return self.make("op", dtype, primitive, parts), at

    def divided(self, dividend: Element, divisor: Element) -> Element:
        term, offset = dividend
        if not (factor := factor_of(divisor[0], snap=False)) or is_whole(term.dtype):
            return self.applied(DIVIDE, term.dtype, dividend, divisor)
        return self.scaled(term, 1 / Fraction(factor)), offset

    def cast(self, term: Term, dtype: str) -> Term:
        if term.kind == "blank":
            return self.make("blank", dtype, term.detail)
        if term.kind == "constant" and term is self.zero(term.dtype):
            return self.zero(dtype)
        if term.kind == "constant" and {dtype, term.dtype} <= {*dtypes.FLOATS, *dtypes.INTEGERS}:
            with np.errstate(all="ignore"):
                number = np.array(term.detail, term.dtype).astype(dtype).item()
            if number == term.detail:
                return self.make("constant", dtype, number)
        made = self.over("cast", dtype, term)
        made.mixed |= is_whole(dtype) and not keeps(dtype, term.dtype)  # It wraps or truncates.
        return made

    def bitcast(self, term: Term, dtype: str) -> Term:
        if term.kind == "op" and term.detail == BITCAST:
            term = term.parts[0][0]
        if term.dtype == dtype:
            return term
        if term.kind == "constant" and term is self.zero(term.dtype):
            return self.zero(dtype)
        return self.over("op", dtype, term, BITCAST)

    def selected(self, *operands: Element) -> Element:
        """Of the selects on data, only those that replace what is not finite are looked into."""
        (test, at), (otherwise, other), (term, offset) = operands[0], operands[1], operands[-1]
        if test.detail == IS_FINITE and test.parts[0][0] is term and (term.fixed or at == offset):
            if otherwise is self.zero(term.dtype):
                return self.over("finite", term.dtype, term), offset
            addends = [(ordered(part), other + shift) for part, shift in otherwise.parts]
            if otherwise.kind == "sum" and addends == [(ordered(term), offset)] * 2:
                return term, offset  # Twice an infinity or a NaN is itself.
        return self.applied(SELECT, term.dtype, *operands)


def ordered(term: Term) -> Term:
    """What it is over the reals, whatever order XLA chooses."""
    while term.kind == "unordered":
        term = term.parts[0][0]
    return term


def _identity(op: Combiner, dtype: str) -> Any:
    if op in ("sum", "prod"):
        return int(op == "prod")
    low, high = range_of(dtype) if is_whole(dtype) else (-math.inf, math.inf)
    return low if op == "max" else high


def factor_of(constant: Term, *, snap: bool) -> int | Fraction | None:
    """A constant as a ratio. With `snap`, the nearest float to 1 / n counts as 1 / n."""
    if constant.kind in ("scale", "cast") and constant.fixed and not is_whole(constant.dtype):
        inner = constant.parts[0][0]
        is_rounded = inner.kind != "constant" and not keeps(inner.dtype, constant.dtype)
        if is_whole(inner.dtype) or is_rounded or (factor := factor_of(inner, snap=snap)) is None:
            return None
        return factor * constant.detail if constant.kind == "scale" else factor
    if constant.kind != "constant" or isinstance(constant.detail, tuple):  # That is of float0.
        return None
    number = constant.detail
    if number.imag or not math.isfinite(number.real):
        return None
    exact = Fraction(number.real)
    if snap and 2**-24 < exact < 1:
        whole = round(1 / exact)
        if np.array(1 / whole).astype(constant.dtype).item() == number:
            return Fraction(1, whole)
    return exact.numerator if exact.denominator == 1 else exact


RUNS = 30_000_000
"""The most runs that joins and strided reads and writes may handle in all."""
ROWS = 256
"""The most rows of a collective's span that are taken apart, and the most planes of a write."""
PLANES = 16
"""The most planes of a span that are read one by one."""


class Strip(NamedTuple):
    """Some columns of a matrix. At row r and column c is element `offset + r * stride + c`."""

    term: Term
    offset: int
    stride: int

    def moved(self, rows: int, columns: int) -> Strip:
        if self.term.fixed:
            return Strip(self.term, 0, 0)
        return Strip(self.term, self.offset + rows * self.stride + columns, self.stride)


Strips = list[tuple[int, Strip]]
"""Each with its first column."""


@dataclass(eq=False, slots=True)
class Runs:
    """At `starts[i]` stands the element `firsts[i]`, and after it the next ones of its term."""

    size: int
    starts: list[int]
    firsts: list[Element]

    @staticmethod
    def of(size: int, term: Term, offset: int = 0) -> Runs:
        return Runs(size, [0], [(term, offset)]) if size else Runs(0, [], [])

    @property
    def terms(self) -> list[Term]:
        return [term for term, _ in self.firsts]

    def __iter__(self) -> Iterator[tuple[int, Element]]:
        return zip(self.starts, self.firsts, strict=True)

    def at(self, index: int) -> Element:
        run = bisect_right(self.starts, index) - 1
        term, offset = self.firsts[run]
        return term, offset + index - self.starts[run]

    def mapped(self, function: Callable[[Term], Term]) -> Runs:
        return Runs(self.size, self.starts, [(function(term), at) for term, at in self.firsts])

    def rows_from(self, start: int, width: int, stride: int) -> int:
        """How many rows, `stride` apart, lie within the run in which the first begins."""
        following = bisect_right(self.starts, start)
        stop = self.starts[following] if following < len(self.starts) else self.size
        return max((stop - start - width) // stride + 1, 0)

    def cut(self, start: int, length: int) -> Runs:
        if not length:
            return Runs(0, [], [])
        starts = self.starts
        first = bisect_right(starts, start)
        term, offset = self.firsts[first - 1]
        cut = Runs(length, [0], [(term, offset + start - starts[first - 1])])
        if (last := bisect_left(starts, start + length, first)) > first:
            cut.starts += [at - start for at in starts[first:last]]
            cut.firsts += self.firsts[first:last]
        return cut

    def put(self, start: int, new: Runs) -> None:
        """Overwrite, in place."""
        if not new.size:
            return
        starts, stop = self.starts, start + new.size
        first = bisect_left(starts, start)
        last = bisect_left(starts, stop, first)
        if stop < self.size and (last == len(starts) or starts[last] > stop):
            self.firsts.insert(last, self.at(stop))
            starts.insert(last, stop)
        starts[first:last] = [at + start for at in new.starts]
        self.firsts[first:last] = new.firsts

    def coalesced(self) -> Runs:
        """With runs as long as they can be, so that equal arrays have equal lists."""
        joined, previous, shift = Runs(self.size, [], []), None, 0
        for start, (term, offset) in self:
            if term is not previous or not (term.fixed or offset - start == shift):
                joined.starts.append(start)
                joined.firsts.append((term, 0 if term.fixed else offset))
                previous, shift = term, offset - start
        return joined


def zipped(function: Callable[..., Element], *arrays: Runs) -> Runs:
    """A function of the elements that stand at one place in arrays of one size."""
    starts = arrays[0].starts
    for array in arrays[1:]:
        starts = starts if array.starts == starts else sorted({*starts, *array.starts})
    columns = [x.firsts if x.starts == starts else map(x.at, starts) for x in arrays]
    return Runs(arrays[0].size, starts, list(map(function, *columns)))


class Arrays:
    """Joins, and reads and writes of spans. Those of up to `rows` rows are taken apart. What is no
    block of a matrix becomes one term, a view or an overlay, which is looked into at the end."""

    def __init__(self, terms: Terms, rows: int) -> None:
        self.terms, self.rows = terms, rows
        self.handled, self.has_views = 0, False
        self._shared: dict[Hashable, Runs] = {}

    def shared(self, runs: Runs) -> Runs:
        """One object for all arrays that are equal. It must not be changed."""
        runs = runs.coalesced()
        key = runs.size, tuple(runs.starts), tuple(runs.firsts)
        return self._shared.setdefault(key, runs)

    def count(self, runs: Runs) -> None:
        self.handled += len(runs.starts)
        if self.handled > RUNS or len(runs.starts) > RUNS // 30:
            raise UndecidedError(f"the data is cut into more than the limit of {RUNS:,} pieces")

    def join(self, parts: Iterable[Runs]) -> Runs:
        whole = Runs(0, [], [])
        for part in parts:
            self.count(part)
            whole.starts += [whole.size + start for start in part.starts]
            whole.firsts += part.firsts
            whole.size += part.size
        return whole

    def read(self, runs: Runs, window: Window, chip: int) -> Runs:
        if not window.outer:
            return runs.cut(on_chip(window.start, chip), on_chip(window.length, chip))
        if not (span := window.on(chip)).size:
            return runs.cut(0, 0)
        low, high = span.hull
        hull = runs.cut(low, high - low)
        if (first := hull.at(0)[0]).fixed and len(set(hull.terms)) == 1:
            return Runs.of(span.size, first)
        if (rows := span.size // span.length) <= self.rows:
            return self.join(runs.cut(start, span.length) for start in span.starts().tolist())
        self.count(hull)
        span, (count, stride) = span._replace(start=span.start - low), span.outer[-1]
        most_planes = PLANES if span.length > 1 else 1
        if stride < span.length or rows // count > most_planes:
            return self._lazy("view", span.size, self.shared(hull), span)
        hull, starts = hull.coalesced(), span._replace(outer=span.outer[:-1]).starts().tolist()
        bands = (self._bands(hull, start, count, span.length, stride) for start in starts)
        return self.join(band for plane in bands for band in plane)

    def write(self, runs: Runs, window: Window, chip: int, new: Runs) -> None:
        """Overwrite, in place."""
        if not (window.outer and new.size):
            runs.put(on_chip(window.start, chip), new)
            return
        span = window.on(chip)
        if (rows := new.size // span.length) <= self.rows:
            for row, start in enumerate(span.starts().tolist()):
                runs.put(start, new.cut(row * span.length, span.length))
            return
        count, pitch = span.outer[-1]
        if rows // count <= ROWS and not runs.size % pitch:
            starts = span._replace(outer=span.outer[:-1]).starts().tolist()
            size = count * span.length
            if all(start % pitch + span.length <= pitch for start in starts):
                for plane, start in enumerate(starts):
                    self._paste(runs, start, pitch, span.length, new.cut(plane * size, size))
                return
        self.count(runs)
        runs.put(0, self._lazy("overlay", runs.size, self.shared(runs), span, self.shared(new)))

    def _bands(self, runs: Runs, start: int, count: int, width: int, stride: int) -> Iterator[Runs]:
        """A block, in bands of rows that each lie within one run."""
        while count:
            if rows := min(count, runs.rows_from(start, width, stride)):
                yield self._matrix(rows, width, _strips(*runs.at(start), width, stride))
            else:
                yield runs.cut(start, width)
            start, count = start + max(rows, 1) * stride, count - max(rows, 1)

    def _paste(self, runs: Runs, start: int, pitch: int, width: int, new: Runs) -> None:
        """Put `new` into some columns of a matrix, a band of rows at a time."""
        column, done = start % pitch, 0
        self.count(new)
        while done < new.size:
            first = start - column
            rows = min(runs.rows_from(first, pitch, pitch), new.rows_from(done, width, width))
            if rows:
                old, after = _strips(*runs.at(first), pitch, pitch), column + width
                strips = old[: bisect_left(old, column, key=itemgetter(0))]
                pasted = _strips(*new.at(done), width, width)
                strips += [(column + at, strip.moved(0, -column)) for at, strip in pasted]
                if after < pitch:
                    behind = bisect_right(old, after, key=itemgetter(0))
                    strips += [(after, old[behind - 1][1]), *old[behind:]]
                runs.put(first, self._matrix(rows, pitch, strips))
            else:
                runs.put(start, new.cut(done, width))
            start, done = start + max(rows, 1) * pitch, done + max(rows, 1) * width

    def _matrix(self, rows: int, width: int, strips: Strips) -> Runs:
        """Blocks from the same columns of a term are one term, at the offset of their first row."""
        kept = [strips[0], *(pair for before, pair in pairwise(strips) if before[1] != pair[1])]
        first = kept[0][1]
        if len(kept) == 1 and (first.term.fixed or first.stride == width):
            return Runs.of(rows * width, first.term, first.offset)
        top = first.offset // first.stride if len(kept) == 1 else 0
        columns, listed = zip(*([(0, first.moved(-top, 0))] if top else kept), strict=True)
        term = self.terms.make("rows", first.term.dtype, (width, columns, listed))
        self.has_views = True
        return Runs.of(rows * width, term.holds(strip.term for strip in listed), top * width)

    def _lazy(self, kind: Any, size: int, runs: Runs, span: Window, *new: Runs) -> Runs:
        term = self.terms.make(kind, runs.terms[0].dtype, (runs, span, *new))
        self.has_views = True
        return Runs.of(size, term.holds(inner for array in (runs, *new) for inner in array.terms))


def _strips(term: Term, offset: int, width: int, stride: int) -> Strips:
    """The block of a term whose rows are `stride` apart."""
    if term.kind == "rows":
        pitch, columns, strips = term.detail
        row, column = divmod(offset, pitch)
        if stride == pitch and column + width <= pitch:
            first, last = bisect_right(columns, column) - 1, bisect_left(columns, column + width)
            pairs = list(zip(columns[first:last], strips[first:last], strict=True))
            if offset:
                return [(max(at - column, 0), strip.moved(row, column)) for at, strip in pairs]
            return pairs
    return [(0, Strip(term, offset, stride).moved(0, 0))]


def inside(view: Term, index: Any) -> tuple[Runs | Term, Any]:
    """Where an element of one of the `VIEWS` lies. The index may stand for many."""
    if view.kind == "rows":
        pitch, columns, strips = view.detail
        row, column = divmod(index, pitch)
        term, offset, stride = strips[bisect_right(columns, column) - 1]
        return term, row * stride + column + offset
    runs, span, *new = view.detail
    if not new:
        return runs, span.element(index)
    within = span.index_of(index)
    return (runs, index) if within is None else (new[0], within)


def folded(fold: Term, index: Any) -> list[tuple[Runs, Any, int]]:
    """For an element of a fold: each operand, its first element that goes in, and the step.
    A left operand that is one run goes on as its term does, whatever its size."""
    _, (rows, inner, columns), (left, *right) = fold.detail
    row, column = divmod(index, columns)
    if right and right[0].size > inner * columns:
        column += divmod(row, rows)[0] * (inner * columns)
    return [(left, row * inner, 1), *((runs, column, columns) for runs in right)]
