"""What the elements of an array are, as polynomials over the inputs, for many elements at once.

Elements are taken in strided boxes, as long as all index arithmetic stays affine. Where it would
not, the box is split and the work begins again on each part. A matmul adds a dimension to the box,
and sums over it. Neighbouring sums are joined, so that the tiling leaves no trace.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, product
from operator import add
from typing import Any, NamedTuple, TypeVar

from schedc.verifier.functions import terms
from schedc.verifier.functions.sums import Count, Flaw, Interval, Rounding, Sum, Sums, uncovered
from schedc.verifier.functions.terms import UNKNOWN, UNWRITTEN, Runs, Term
from schedc.verifier.precision import is_whole
from schedc.verifier.verdict import UndecidedError

BOXES = 100_000
FACTORS = 20_000
"""The most terms of a product, or of an op's operands."""
_POLES = {"div": 1, **dict.fromkeys(("log", "rsqrt", "reciprocal", "pow", "integer_pow"), 0)}
"""Ops that may not be finite where this operand is zero."""
T = TypeVar("T")
_Vector = tuple[int, ...]


class _SplitError(Exception):
    """Asks for parts of one dimension: each its first point, and the count and the step of the
    dimensions that replace it."""

    def __init__(self, axis: int, parts: Sequence[tuple[int, list[tuple[int, int]]]]) -> None:
        self.axis, self.parts = axis, parts


@dataclass(slots=True)
class Index:
    """An integer at each point of a box, whose `counts` are all above 1: `base`, and a stride for
    each dimension. It acts as one integer does, and where it cannot, has the box split."""

    base: int
    strides: _Vector = ()
    counts: _Vector = ()

    @staticmethod
    def over(size: int) -> Index:
        return Index(0, (1,), (size,)) if size > 1 else Index(0)

    def bounds(self) -> tuple[int, int]:
        low = high = self.base
        for count, stride in zip(self.counts, self.strides, strict=True):
            if stride < 0:
                low += (count - 1) * stride
            else:
                high += (count - 1) * stride
        return low, high

    def corners(self) -> list[int]:
        """Where two affine indices must differ, if they do anywhere in the box."""
        return list(dict.fromkeys([*(self.base + s for s in (0, *self.strides)), self.bounds()[1]]))

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.base + other, self.strides, self.counts)
        strides = tuple(map(add, self.strides, other.strides))
        return Index(self.base + other.base, strides, self.counts)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        if factor == 1:
            return self
        return Index(self.base * factor, tuple([s * factor for s in self.strides]), self.counts)

    def reached(self, starts: Sequence[int]) -> int:
        """How many of some ascending numbers."""
        low, high = self.bounds()
        if (first := bisect_right(starts, low)) < (last := bisect_right(starts, high)):
            raise self._split_at(starts[(first + last) // 2])
        return first

    def __lt__(self, bound: int) -> bool:
        return not self.reached([bound])

    def __ge__(self, bound: int) -> bool:
        return not self < bound

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        whole = tuple([s // divisor if s >= 0 else -(-s // divisor) for s in self.strides])
        left = tuple([s - n * divisor for s, n in zip(self.strides, whole, strict=True)])
        rest = Index(self.base % divisor, left, self.counts)
        low, high = rest.bounds()
        if low >= 0 and high < divisor:
            return Index(self.base // divisor, whole, self.counts), rest
        for axis, (count, stride) in enumerate(zip(self.counts, rest.strides, strict=True)):
            if stride and count >= 2 * (period := divisor // math.gcd(divisor, stride)):
                rows, more = divmod(count, period)
                parts = [(0, [(rows, period), (period, 1)]), (rows * period, [(more, 1)])]
                raise _SplitError(axis, parts if more else parts[:1])
        raise rest._split_at(divisor if high >= divisor else 0)

    def _split_at(self, bound: int) -> _SplitError:
        """Across the dimension with the longest stride, into what is below, astride and above."""
        axis = max(range(len(self.counts)), key=lambda axis: abs(self.strides[axis]))
        count, stride = self.counts[axis], self.strides[axis]
        (low, high), reach = self.bounds(), (count - 1) * stride
        gaps = bound - low + min(reach, 0), bound - high + max(reach, 0)
        crossings = {-(-gap // stride) if stride > 0 else gap // stride + 1 for gap in gaps}
        cuts = [0, *(sorted(cut for cut in crossings if 0 < cut < count) or [count // 2]), count]
        return _SplitError(axis, [(a, [(b - a, 1)]) for a, b in pairwise(cuts)])

    def _part(self, axis: int, first: int, dimensions: list[tuple[int, int]]) -> Index:
        strides, counts, stride = self.strides[:axis], self.counts[:axis], self.strides[axis]
        for count, step in dimensions:
            if count > 1:
                strides, counts = (*strides, stride * step), (*counts, count)
        strides, counts = strides + self.strides[axis + 1 :], counts + self.counts[axis + 1 :]
        return Index(self.base + first * stride, strides, counts)


def piecewise(work: Callable[..., T], *indices: Index, outer: int = 0) -> Iterator[tuple[Index, T]]:
    """For boxes that tile that of the indices: the first index there, and what `work` gives.
    The first `outer` dimensions are those of an enclosing box, and are left to that to split."""
    boxes = [list(indices)]
    for _ in range(BOXES):
        box = boxes.pop()
        try:
            found = work(*box)
        except _SplitError as split:
            if split.axis < outer:
                raise
            boxes += ([i._part(split.axis, *part) for i in box] for part in reversed(split.parts))
        else:
            yield box[0], found
        if not boxes:
            return
    raise UndecidedError(f"strided indices fall into more than the limit of {BOXES:,} boxes")


class Monomial(NamedTuple):
    """A product of numbered factors, which take the `indices` in turn, summed over a grid of
    `counts`. Each index lists its base, its strides in the box, and then those in that grid."""

    factors: _Vector
    indices: tuple[_Vector, ...]
    counts: _Vector = ()


Polynomial = dict[Monomial, Any]
_Grid = tuple[_Vector, tuple[tuple[_Vector, int], ...]]
"""Where a monomial's indices begin, and for each sum their steps and its count."""


def joined(polynomial: Polynomial, rank: int, sums: Sums) -> Polynomial:
    """With sums as long as they can be, so that equal polynomials nearly always look alike.
    `rank` is the number of the box's dimensions."""
    families: dict[Any, dict[_Grid, Any]] = defaultdict(dict)
    for (factors, indices, counts), weight in polynomial.items():
        bases, *columns = zip(*indices, strict=True) if indices else [()] * (1 + rank + len(counts))
        family = families[factors, tuple(columns[:rank])]
        _enter(family, bases, zip(columns[rank:], counts, strict=True), weight)
    result: Polynomial = {}
    for (factors, outer), grids in families.items():
        for (bases, lines), weight in _fewest(grids, sums).items():
            indices = tuple(zip(bases, *outer, *(step for step, _ in lines), strict=True))
            result[Monomial(factors, indices, tuple(count for _, count in lines))] = weight
    return result


def _enter(
    grids: dict[_Grid, Any], bases: _Vector, sums: Iterable[tuple[_Vector, int]], weight: Any
) -> None:
    """Add a grid, with its steps ascending and in order, and none that continues another."""
    upward = []
    for step, count in sums:
        if count == 1 or not any(step):
            weight *= count
        elif next(filter(None, step)) > 0:
            upward.append((step, count))
        else:
            bases = _moved(bases, step, count - 1)
            upward.append((tuple(-s for s in step), count))
    kept: list[tuple[_Vector, int]] = []
    for step, count in sorted(upward):
        if kept and step == tuple(s * kept[-1][1] for s in kept[-1][0]):
            kept[-1] = kept[-1][0], kept[-1][1] * count
        else:
            kept.append((step, count))
    key = bases, tuple(kept)
    if total := grids.pop(key, 0) + weight:
        grids[key] = total


def _moved(bases: _Vector, step: _Vector, times: int) -> _Vector:
    return tuple([base + times * s for base, s in zip(bases, step, strict=True)])


def _fewest(grids: dict[_Grid, Any], sums: Sums) -> dict[_Grid, Any]:
    """Joins along the steps that the sums have, and then along the gap between two alike."""
    while len(grids) > 1:
        before = len(grids)
        for step in sorted({step for _, lines in grids for step, _ in lines}):
            grids = _along(step, grids, sums)
        if len(grids) >= before:
            ordered = sorted(grids, key=lambda grid: grid[::-1])
            gaps = (_moved(b, a, -1) for (a, x), (b, y) in pairwise(ordered) if x == y)
            if (gap := min(gaps, default=None)) is None:
                break
            if len(grids := _along(gap, grids, sums)) >= before:
                break
    return grids


def _along(step: _Vector, grids: dict[_Grid, Any], sums: Sums) -> dict[_Grid, Any]:
    """Grids that differ only in an interval of one line add up as those intervals do."""
    lead = next(n for n, s in enumerate(step) if s)
    lines: dict[_Grid, list[Interval]] = defaultdict(list)
    for (bases, own), weight in grids.items():
        first, others = bases[lead] // step[lead], list(own)
        along = [pair for pair in own if pair[0] == step]
        count = others.pop(others.index(along[0]))[1] if along else 1
        lines[_moved(bases, step, -first), tuple(others)].append((first, first + count, weight))
    result: dict[_Grid, Any] = {}
    for (origin, rest), intervals in lines.items():
        for start, stop, weight in sums.added(intervals) if intervals[1:] else intervals:
            _enter(result, _moved(origin, step, start), (*rest, (step, stop - start)), weight)
    return result


class Contents(NamedTuple):
    """What goes into the elements of a box."""

    counts: Polynomial
    flaws: set[Flaw]
    roundings: set[Rounding]


class Op(NamedTuple):
    """For each operand, its monomials and their coefficients. Of their indices, only the strides
    along the sums are here. The rest are the indices that the op takes."""

    name: Any
    operands: tuple[tuple[tuple[Monomial, Count], ...], ...]


class Expansion:
    """Looks through views, products, matmuls and other ops, down to the inputs.

    `factors` lists what monomials are made of, and how many indices each takes: an input, an error,
    a call, an op, or a constant that is not finite.
    """

    def __init__(self, sums: Sums) -> None:
        self.sums = sums
        self.factors: list[tuple[Any, int]] = []
        self._numbers: dict[Hashable, int] = {}
        self._stretches: dict[tuple[Runs, bool], tuple[list[int], list[tuple[Sum, int]]]] = {}
        self._operands: dict[Hashable, Contents] = {}
        self._calls: dict[Hashable, list[Term]] = defaultdict(list)
        self._first_calls: dict[Term, Term] = {}

    def boxes(self, *arrays: Runs) -> Iterator[tuple[Index, list[Contents]]]:
        """Boxes that tile arrays of one size, and what each array holds there."""
        return piecewise(lambda at: [self.of(x, at) for x in arrays], Index.over(arrays[0].size))

    def of(self, array: Runs | Term, index: Index) -> Contents:
        found = Contents(defaultdict(int), set(), set())
        pending: list[tuple[Runs | Term, Index, bool, Count]] = [(array, index, False, 1)]
        while pending:
            self.sums.solver.check_clock()
            array, index, later, weight = pending.pop()
            if isinstance(array, Term):
                total, anchor = self.sums.of(array, later)
            else:
                starts, sums = self.stretches(array, later)
                total, anchor = sums[index.reached(starts) - 1]
            found.flaws.update(total.flaws)
            found.roundings.update(total.roundings)
            for leaf, later, shift, count in total.counts:
                if leaf.kind in ("input", "error"):
                    form = index.base + anchor + shift, *index.strides
                    found.counts[self._factor(leaf, form)] += weight * count
                    continue
                at = index + (anchor + shift)
                if leaf.kind in terms.VIEWS:
                    pending.append((*terms.inside(leaf, at), later, weight * count))
                else:
                    for monomial, times in self._formula(leaf, at, found).items():
                        found.counts[monomial] += weight * count * times
        gone = {n for key, count in found.counts.items() if not count for n in key.factors}
        if any(_is_infinite(self.factors[n][0]) for n in gone):
            why = "an infinity or a NaN is multiplied by zero or cancelled, which gives NaN"
            found.flaws.add(Flaw("doubt", why))
        return found._replace(counts={key: count for key, count in found.counts.items() if count})

    def difference(self, found: Polynomial, wanted: Polynomial, at: Index) -> Polynomial:
        rest = dict(found)
        for monomial, count in wanted.items():
            rest[monomial] = rest.get(monomial, 0) - count
        return joined(rest, len(at.counts), self.sums)

    def stretches(self, runs: Runs, later: bool = False) -> tuple[list[int], list[tuple[Sum, int]]]:
        """Where the sum changes, and from each such place the sum and the shift to its elements."""
        if (runs, later) not in self._stretches:
            starts, sums = list[int](), list[tuple[Sum, int]]()
            for start, (term, offset) in runs:
                found, anchor = self.sums.of(term, later)
                entry = found, (offset + anchor - start if found.counts else 0)
                if not sums or sums[-1] != entry:
                    starts.append(start)
                    sums.append(entry)
            self._stretches[runs, later] = starts, sums
        return self._stretches[runs, later]

    def parts(self, monomial: Monomial) -> list[tuple[int, tuple[_Vector, ...]]]:
        """Its factors, each with its own indices."""
        indices = iter(monomial.indices)
        return [(n, tuple(islice(indices, self.factors[n][1]))) for n in monomial.factors]

    def _factor(self, what: Hashable, *indices: _Vector) -> Monomial:
        if (number := self._numbers.setdefault(what, len(self.factors))) == len(self.factors):
            self.factors.append((what, len(indices)))
        return Monomial((number,), indices)

    def _operand(self, array: Runs | Term, index: Index, into: Contents) -> Polynomial:
        key = array, index.base, index.strides, index.counts
        if (found := self._operands.get(key)) is None:
            found = self.of(array, index)
            if len(found.counts) > 1:
                found = found._replace(counts=joined(found.counts, len(index.counts), self.sums))
            self._operands[key] = found
        into.flaws.update(found.flaws)
        into.roundings.update(found.roundings)
        return found.counts

    def _formula(self, term: Term, at: Index, into: Contents) -> Polynomial:
        if term.kind == "fold":
            return self._fold(term, at, into)
        if term.kind == "call":
            return {self._factor(self._first_like(term, into), (at.base, *at.strides)): 1}
        if term.kind == "constant":
            if (factor := terms.factor_of(term, snap=True)) is None:
                return {self._factor(repr(term.detail)): 1}
            return {Monomial((), ()): factor}
        # A select, or arithmetic on bits, may be there to keep out memory that was never written.
        masks = term.kind == "finite" or term.detail == terms.SELECT or is_whole(term.dtype)
        inner = into._replace(flaws=set()) if masks and term.origins & UNWRITTEN else into
        given = [self._operand(part, at + shift, inner) for part, shift in term.parts]
        for flaw in inner.flaws if inner is not into else ():
            why = f"at {term.source}, memory that was never written may get through"
            into.flaws.add(Flaw("doubt", why) if flaw.kind == "unwritten scratch" else flaw)
        name, rank = _typed(term.detail or term.kind, term), len(at.counts)
        if term.kind == "prod":
            return self._product(given[0], given[1], rank)
        if term.kind in ("max", "min"):
            members: Polynomial = defaultdict(int)
            for operand in given:
                for monomial, count in self._members(name, operand, rank).items():
                    members[monomial] += count
            given = [members]
        return self._op(name, given, rank)

    def _fold(self, term: Term, at: Index, into: Contents) -> Polynomial:
        (combiner, (_, inner, _), _), operands = term.detail, terms.folded(term, at)
        name, rank = _typed(combiner, term), len(at.counts)

        def addends(*indices: Index) -> Polynomial:
            pairs = zip(operands, indices, strict=True)
            left, *right = [self._operand(runs, index, into) for (runs, _, _), index in pairs]
            if combiner != "sum":
                return self._members(name, left, len(indices[0].counts))
            return self._product(left, right[0], len(indices[0].counts)) if right else left

        indices = [
            Index(first.base, (*first.strides, step), (*at.counts, inner)) if inner > 1 else first
            for _, first, step in operands
        ]
        total: Polynomial = defaultdict(int)
        for part, found in piecewise(addends, *indices, outer=rank):
            for (factors, listed, counts), count in found.items():
                total[Monomial(factors, listed, part.counts[rank:] + counts)] += count
        return total if combiner == "sum" else self._op(name, [total], rank)

    def _members(self, combiner: Hashable, operand: Polynomial, rank: int) -> Polynomial:
        """A maximum depends only on which values go into it. They are listed as a formal sum, so
        that a maximum of maxima joins as a sum of sums does."""
        for (factors, indices, counts), count in operand.items() if len(operand) == 1 else ():
            op = self.factors[factors[0]][0] if len(factors) == count == 1 and not counts else None
            if isinstance(op, Op) and op.name == combiner:
                rest = iter(indices)
                return {
                    member._replace(indices=tuple(next(rest) + own for own in member.indices)): n
                    for member, n in op.operands[0]
                }
        return self._op(("member of", combiner), [operand], rank)

    def _op(self, name: Hashable, operands: Sequence[Polynomial], rank: int) -> Polynomial:
        indices, forms = [], []
        for operand in operands:
            form = []
            for (factors, listed, counts), n in sorted(joined(operand, rank, self.sums).items()):
                indices += [index[: 1 + rank] for index in listed]
                form.append((Monomial(factors, tuple(i[1 + rank :] for i in listed), counts), n))
            forms.append(tuple(form))
        if len(indices) > FACTORS:
            raise UndecidedError(f"an op's operands have more than the limit of {FACTORS:,} terms")
        return {self._factor(Op(name, tuple(forms)), *indices): 1}

    def _product(self, left: Polynomial, right: Polynomial, rank: int) -> Polynomial:
        if len(left) * len(right) > FACTORS:
            raise UndecidedError(f"a product has more than the limit of {FACTORS:,} terms")
        total: Polynomial = defaultdict(int)
        zero = {Monomial((), ()): 0}  # What it multiplies is still listed, and may be infinite.
        for (a, times), (b, count) in product((left or zero).items(), (right or zero).items()):
            indices = [index + (0,) * len(b.counts) for index in a.indices]
            indices += [i[: 1 + rank] + (0,) * len(a.counts) + i[1 + rank :] for i in b.indices]
            parts = sorted(self.parts(Monomial(a.factors + b.factors, tuple(indices))))
            factors, listed = tuple(n for n, _ in parts), sum((own for _, own in parts), ())
            total[Monomial(factors, listed, a.counts + b.counts)] += times * count
        return total

    def _first_like(self, call: Term, into: Contents) -> Term:
        """The first call of the same primitive on equal operands."""
        primitive, operands = call.detail
        if call.origins & (UNWRITTEN | UNKNOWN):
            what = "and its operands are not known, or may never have been written"
            into.flaws.add(Flaw("doubt", f"{call.source}, {what}"))
        elif call not in self._first_calls:
            earlier = self._calls[primitive, call.dtype]
            alike = (c for c in earlier if all(map(self._are_equal, operands, c.detail[1])))
            self._first_calls[call] = first = next(alike, call)
            earlier += [call] if first is call else []
        return self._first_calls.get(call, call)

    def _are_equal(self, ours: Runs, theirs: Runs) -> bool:
        return ours is theirs or not any(
            a.flaws
            or b.flaws
            or uncovered(a.roundings, b.roundings)
            or uncovered(b.roundings, a.roundings)
            or self.difference(a.counts, b.counts, at)
            for at, (a, b) in self.boxes(ours, theirs)
        )


def _is_infinite(factor: Any) -> bool:
    """Whether it is an infinity or a NaN for all inputs, as `x / 0` and `log(0)` are."""
    if not isinstance(factor, Op):
        return factor in ("inf", "-inf", "nan")
    primitive, result, *_ = factor.name
    pole = _POLES.get(getattr(primitive, "name", ""))
    return pole is not None and isinstance(result, bool) and not factor.operands[pole]


def _typed(name: Hashable, term: Term) -> Hashable:
    """An op with the types that matter: those of whole numbers, which wrap, and of bits. Of floats,
    only whether they are complex, and `-0.0` where the op can tell it from `0.0`."""
    op = getattr(name, "name", None)
    sees_bits = op in ("bitcast", "pack", "unpack", "nextafter")
    parts = () if term.kind in terms.COMBINERS else term.parts
    types = [term.dtype, *(part.dtype for part, _ in parts)]
    kept = [dtype if sees_bits or is_whole(dtype) else "complex" in dtype for dtype in types]
    if sees_bits or op in (*_POLES, "atan2"):
        kept += [part.kind == "constant" and repr(part.detail) == "-0.0" for part, _ in parts]
    return name, *kept
