"""What the elements of an array are, as polynomials over the inputs, for a box of them at once.

A matmul adds a dimension to the box, and sums over it. A quotient is a product with a reciprocal,
and a product of exponentials is the exponential of a sum, so a softmax may be rescaled as it goes.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import islice, pairwise, permutations, product
from typing import Any, NamedTuple

from schedc.verifier.functions import poles, terms
from schedc.verifier.functions.boxes import (
    Index,
    Monomial,
    Polynomial,
    Vector,
    joined,
    narrowed,
    piecewise,
)
from schedc.verifier.functions.sums import Count, Flaw, Rounding, Sum, Sums, uncovered
from schedc.verifier.functions.terms import DIVIDE, UNKNOWN, UNWRITTEN, Runs, Term
from schedc.verifier.precision import is_whole
from schedc.verifier.verdict import UndecidedError

FACTORS = 20_000
"""The most terms of a product, or of an op's operands."""
LONG = 64
"""The most indices of a product or an op that are listed in full when abridging."""
_ONE = Monomial((), ())
_IDENTITIES = {"max": "-inf", "min": "inf"}
_Part = tuple[int, tuple[Vector, ...]]


class Contents(NamedTuple):
    """What goes into the elements of a box."""

    counts: Polynomial
    flaws: set[Flaw]
    roundings: set[Rounding]


class Op(NamedTuple):
    """For each operand, its monomials and their coefficients. Of their indices, only the strides
    along the sums are here. The rest are the op's own indices: in turn, or those it `picks`."""

    name: Any
    operands: tuple[tuple[tuple[Monomial, Count], ...], ...]
    picks: Vector = ()


class Expansion:
    """Looks through views, products, matmuls and other ops, down to the inputs.

    `factors` lists what monomials are made of, and how many indices each takes: an input, an error,
    a call, an op, or a constant that is not finite. Those in `unsure` may not be finite. Such a
    factor is never multiplied into a sum and never has a negative coefficient, so it cannot cancel.

    Written out, layers that follow each other grow exponentially. If it `abridges`, long products
    are not multiplied out and an op takes equal indices once, so some equal results look different.
    """

    def __init__(self, sums: Sums, abridges: bool = False) -> None:
        self.sums, self.abridges, self.has_abridged = sums, abridges, False
        self.factors: list[tuple[Any, int]] = []
        self._numbers: dict[Hashable, int] = {}
        self._stretches: dict[tuple[Runs, bool], tuple[list[int], list[tuple[Sum, int]]]] = {}
        self._operands: dict[Hashable, Contents] = {}
        self._calls: dict[Hashable, list[Term]] = defaultdict(list)
        self._first_calls: dict[Term, Term] = {}
        self._matrices: dict[Hashable, tuple[Term, int]] = {}
        self._leaves: dict[int, list[int]] = {}
        self.unsure: set[int] = set()
        self._exponentials: set[int] = set()
        self._signs = poles.Signs()

    def boxes(self, *arrays: Runs) -> Iterator[tuple[Index, list[Contents]]]:
        """Boxes that tile arrays of one size, and what each array holds there."""
        return piecewise(lambda at: [self.of(x, at) for x in arrays], Index.over(arrays[0].size))

    def of(self, array: Runs | Term, index: Index) -> Contents:
        found, rank = Contents(defaultdict(int), set(), set()), len(index.counts)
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
                    continue
                made, count = self._formula(leaf, at, found), weight * count
                if count <= 0 and not self._is_sure(made):
                    made, count = self._product(made, {_ONE: count} if count else {}, rank), 1
                for monomial, times in made.items():
                    found.counts[monomial] += count * times
        return found._replace(counts={key: count for key, count in found.counts.items() if count})

    def difference(self, found: Polynomial, wanted: Polynomial, at: Index) -> Polynomial:
        rest = Counter(found)
        rest.subtract(wanted)
        return joined(rest, len(at.counts), self.sums)

    def stretches(self, runs: Runs, later: bool = False) -> tuple[list[int], list[tuple[Sum, int]]]:
        """Where the sum changes, and from each such place the sum and the shift to its elements."""
        if (runs, later) not in self._stretches:
            starts, sums = list[int](), list[tuple[Sum, int]]()
            spans = pairwise([*runs.starts, runs.size])
            for (start, stop), (term, offset) in zip(spans, runs.firsts, strict=True):
                is_band = term.kind == "rows" and stop - start >= term.detail[0]
                found, anchor = (self._band if is_band else self.sums.of)(term, later)
                entry = found, (offset + anchor - start if found.counts else 0)
                if not sums or sums[-1] != entry:
                    starts.append(start)
                    sums.append(entry)
            self._stretches[runs, later] = starts, sums
        return self._stretches[runs, later]

    def _band(self, matrix: Term, later: bool) -> tuple[Sum, int]:
        """As rows of the first matrix whose strips hold the same sums, however they were added."""
        width, columns, strips = matrix.detail
        held = [(*self.sums.of(term, later), offset, stride) for term, offset, stride in strips]
        top = next(((anchor + offset) // stride for _, anchor, offset, stride in held if stride), 0)
        form = tuple([(x, anchor + at - top * stride, stride) for x, anchor, at, stride in held])
        first, its_top = self._matrices.setdefault((width, columns, form), (matrix, top))
        return self.sums.of(first, later)[0], (top - its_top) * width

    def parts(self, monomial: Monomial) -> list[_Part]:
        """Its factors, each with its own indices."""
        indices = iter(monomial.indices)
        return [(n, tuple(islice(indices, self.factors[n][1]))) for n in monomial.factors]

    def _factor(self, what: Hashable, *indices: Vector) -> Monomial:
        if (number := self._numbers.setdefault(what, len(self.factors))) == len(self.factors):
            self.factors.append((what, len(indices)))
        return Monomial((number,), indices)

    def _special(self, what: Hashable, *indices: Vector) -> Monomial:
        """A factor that may not be finite."""
        self.unsure.update((factor := self._factor(what, *indices)).factors)
        return factor

    def _is_sure(self, polynomial: Polynomial) -> bool:
        return not self.unsure or all(self.unsure.isdisjoint(key.factors) for key in polynomial)

    def _is_infinite(self, polynomial: Polynomial, infinity: str) -> bool:
        """Whether it is this infinity for all inputs."""
        if polynomial.get(key := Monomial((self._numbers.get(infinity, -1),), ()), 0) <= 0:
            return False
        return self._is_sure({other: 1 for other in polynomial if other != key})

    def _operand(self, array: Runs | Term, index: Index, into: Contents) -> Polynomial:
        key = array, index.base, index.strides, index.counts
        if (found := self._operands.get(key)) is None:
            if all(index.strides):
                found = self.of(array, index)
                if len(found.counts) > 1:
                    counts = joined(found.counts, len(index.counts), self.sums)
                    found = found._replace(counts=counts)
            else:  # Each path to it has other dimensions, but those that it varies along are few.
                found = Contents({}, set(), set())
                found.counts.update(narrowed(lambda at: self._operand(array, at, found), index))
            self._operands[key] = found
        into.flaws.update(found.flaws)
        into.roundings.update(found.roundings)
        return found.counts

    def _formula(self, term: Term, at: Index, into: Contents) -> Polynomial:
        if term.kind == "fold":
            return self._fold(term, at, into)
        if term.kind == "call":
            make = self._factor if is_whole(term.dtype) else self._special
            return {make(self._first_like(term, into), (at.base, *at.strides)): 1}
        if term.kind == "constant":
            if (factor := terms.factor_of(term, snap=True)) is None:
                return {self._special(repr(term.detail)): 1}
            return {_ONE: factor}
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

        def is_positive(operand: int) -> bool:
            is_real = not any(is_whole(x.dtype) or "complex" in x.dtype for x, _ in term.parts)
            return is_real and self._is_positive(given[operand])

        is_idle = getattr(term.detail, "name", None) == "abs" and is_positive(0)
        if (term.kind == "finite" or is_idle) and self._is_sure(given[0]):
            return given[0]
        if term.kind in ("max", "min"):
            return self._extreme(name, _added(self._members(name, x, rank) for x in given), rank)
        if is_whole(term.dtype):
            return self._op(name, given, rank, is_finite=True)
        if term.detail == terms.SELECT and all(case == given[-1] for case in given[1:]):
            cases = [Contents({}, set(), set()) for _ in given[1:]]
            for (part, shift), case in zip(term.parts[1:], cases, strict=True):
                self._operand(part, at + shift, case)
            if not any(uncovered(a.roundings, b.roundings) for a, b in permutations(cases, 2)):
                return given[-1]
        if getattr(term.detail, "name", None) in poles.EXPONENTIALS:
            return self._exponential(name, given[0], rank)
        has_pole = self._signs.may_meet_a_pole(term, is_positive)
        dividend = given.pop(0) if term.detail == DIVIDE else None
        made = self._op(name, given, rank, False if has_pole else None)
        return made if dividend is None else self._product(dividend, made, rank)

    def _is_positive(self, polynomial: Polynomial) -> bool:
        """Whether it adds up exponentials, and masks have left some."""
        are_so = (n > 0 and self._exponentials.issuperset(x.factors) for x, n in polynomial.items())
        return bool(polynomial) and all(are_so)

    def _exponential(self, name: Hashable, exponent: Polynomial, rank: int) -> Polynomial:
        if self._is_infinite(exponent, "-inf"):
            return {}
        (made,) = self._op(name, [exponent], rank) if exponent else [_ONE]
        self._exponentials.update(made.factors)
        return {made: 1}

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
        return total if combiner == "sum" else self._extreme(name, total, rank)

    def _extreme(self, name: Any, members: Polynomial, rank: int) -> Polynomial:
        if not members:
            return {self._special(_IDENTITIES[name[0]]): 1}
        return self._op(name, [members], rank)

    def _members(self, combiner: Any, operand: Polynomial, rank: int) -> Polynomial:
        """A maximum depends only on which values go into it. They are listed as a formal sum, so
        that a maximum of maxima joins as a sum of sums does."""
        if combiner[0] in _IDENTITIES and self._is_infinite(operand, _IDENTITIES[combiner[0]]):
            return {}
        for (factors, indices, counts), count in operand.items() if len(operand) == 1 else ():
            op = self.factors[factors[0]][0] if len(factors) == count == 1 and not counts else None
            if isinstance(op, Op) and op.name == combiner:
                return _operand_of(op, indices)
        return self._op(("member of", combiner), [operand], rank)

    def _op(
        self,
        name: Hashable,
        operands: Sequence[Polynomial],
        rank: int,
        is_finite: bool | None = None,
    ) -> Polynomial:
        """By default it `is_finite` if its operands are."""
        indices, forms = [], []
        for operand in operands:
            form = []
            for (factors, listed, counts), n in sorted(joined(operand, rank, self.sums).items()):
                indices += [index[: 1 + rank] for index in listed]
                form.append((Monomial(factors, tuple(i[1 + rank :] for i in listed), counts), n))
            forms.append(tuple(form))
        picks: Vector = ()
        if self.abridges and len(indices) > LONG:
            # Indices into different arrays are equal by chance, as those of the first shard are.
            uses, places = zip(self._leaves_in(forms), indices, strict=True), dict[Any, int]()
            picks = tuple([places.setdefault(use, len(places)) for use in uses])
            indices = [index for _, index in places]
            self.has_abridged = True
        if len(indices) > FACTORS:
            raise UndecidedError(f"an op's operands have more than the limit of {FACTORS:,} terms")
        is_finite = all(map(self._is_sure, operands)) if is_finite is None else is_finite
        make = self._factor if is_finite else self._special
        return {make(Op(name, tuple(forms), picks), *indices): 1}

    def _leaves_in(self, operands: Iterable[Iterable[tuple[Monomial, Count]]]) -> Iterator[int]:
        """For each index of an op's operands, the factor that is finally read at it."""
        for number in (n for form in operands for monomial, _ in form for n in monomial.factors):
            op, count = self.factors[number]
            if isinstance(op, Op) and number not in self._leaves:
                leaves = zip(op.picks or range(count), self._leaves_in(op.operands), strict=True)
                self._leaves[number] = list(dict(leaves).values())
            yield from self._leaves.get(number) or [number] * count

    def _product(self, left: Polynomial, right: Polynomial, rank: int) -> Polynomial:
        if not (self._is_sure(left) and self._is_sure(right)):
            pairs = (left, right), (right, left)
            left, right = (x if self._is_sure(y) else self._whole(x, rank) for x, y in pairs)
        sides, size = (left, right), _indices_in(left, right)
        if self.abridges and size > LONG and not any(map(self._only_rescales, sides)):
            left, right = (self._op(("sum",), [x], rank) if len(x) > 1 else x for x in sides)
            self.has_abridged, size = True, _indices_in(left, right)
        if len(left) * len(right) > FACTORS or size > 10 * FACTORS:
            raise UndecidedError(f"a product has more than the limit of {FACTORS:,} terms")
        total: Polynomial = defaultdict(int)
        for (a, times), (b, count) in product(left.items(), right.items()):
            self.sums.solver.check_clock()
            indices = [index + (0,) * len(b.counts) for index in a.indices]
            indices += [i[: 1 + rank] + (0,) * len(a.counts) + i[1 + rank :] for i in b.indices]
            parts = self.parts(Monomial(a.factors + b.factors, tuple(indices)))
            if self._exponentials:
                parts = self._merged(parts, rank + len(a.counts) + len(b.counts))
            parts.sort()
            factors, listed = tuple(n for n, _ in parts), sum((own for _, own in parts), ())
            total[Monomial(factors, listed, a.counts + b.counts)] += times * count
        return total

    def _whole(self, side: Polynomial, rank: int) -> Polynomial:
        """As one product with a positive coefficient."""
        if len(side) == 1 and all(n > 0 and not key.counts for key, n in side.items()):
            return side
        if len(side) == 1 and not any(key.counts or key == _ONE for key in side):
            positive = {key: -n for key, n in side.items()}  # Its sign becomes a factor.
            return self._product(positive, self._whole({_ONE: -1}, rank), rank)
        if (scale := max(map(abs, side.values()), default=1)) != 1:
            side = {key: Fraction(count, scale) for key, count in side.items()}
        return dict.fromkeys(self._op(("sum",), [side], rank), scale)

    def _only_rescales(self, side: Polynomial) -> bool:
        return len(side) == 1 and self._exponentials.issuperset(next(iter(side)).factors)

    def _merged(self, parts: list[_Part], rank: int) -> list[_Part]:
        """With one exponential in the place of two that are finite."""
        found = [p for p in parts if p[0] in self._exponentials and p[0] not in self.unsure]
        ops = [self.factors[number][0] for number, _ in found]
        if len(ops) != 2 or ops[0].name != ops[1].name:
            return parts
        total = _added(_operand_of(op, own) for op, (_, own) in zip(ops, found, strict=True))
        (merged,) = self._exponential(ops[0].name, joined(total, rank, self.sums), rank)
        return [part for part in parts if part not in found] + self.parts(merged)

    def _first_like(self, call: Term, into: Contents) -> Term:
        """The first call of the same primitive on equal operands."""
        primitive, operands = call.detail
        if call.origins & (UNWRITTEN | UNKNOWN):
            what = "and its operands are not known, or may never have been written"
            into.flaws.add(Flaw("doubt", f"{call.source}, {what}"))
        elif call not in self._first_calls:
            earlier = self._calls[primitive, call.dtype]
            alike = (c for c in earlier if all(map(self.are_equal, operands, c.detail[1])))
            self._first_calls[call] = first = next(alike, call)
            earlier += [call] if first is call else []
        return self._first_calls.get(call, call)

    def are_equal(self, ours: Runs, theirs: Runs) -> bool:
        return ours is theirs or not any(
            a.flaws
            or b.flaws
            or uncovered(a.roundings, b.roundings)
            or uncovered(b.roundings, a.roundings)
            or self.difference(a.counts, b.counts, at)
            for at, (a, b) in self.boxes(ours, theirs)
        )


def _added(polynomials: Iterable[Polynomial]) -> Polynomial:
    total = Counter[Monomial]()
    for polynomial in polynomials:
        total.update(polynomial)
    return total


def _indices_in(left: Polynomial, right: Polynomial) -> int:
    """Of their product."""
    ours, theirs = (sum(len(monomial.indices) for monomial in side) for side in (left, right))
    return ours * len(right) + theirs * len(left)


def _operand_of(op: Op, indices: Sequence[Vector]) -> Polynomial:
    """The first, where the op takes these indices. Monomials that differed may be equal there."""
    rest = map(indices.__getitem__, op.picks) if op.picks else iter(indices)
    total: Polynomial = defaultdict(int)
    for (factors, listed, counts), count in op.operands[0]:
        total[Monomial(factors, tuple(next(rest) + own for own in listed), counts)] += count
    return total


def _typed(name: Hashable, term: Term) -> Hashable:
    """An op with the types that matter: those of whole numbers, which wrap, and of bits. Of floats,
    only whether they are complex, and `-0.0` where the op can tell it from `0.0`."""
    op = getattr(name, "name", None)
    sees_bits = op in ("bitcast", "pack", "unpack", "nextafter")
    parts = () if term.kind in terms.COMBINERS else term.parts
    types = [term.dtype, *(part.dtype for part, _ in parts)]
    kept = [dtype if sees_bits or is_whole(dtype) else "complex" in dtype for dtype in types]
    if sees_bits or op == "atan2" or poles.has_one(term):
        kept += [part.kind == "constant" and repr(part.detail) == "-0.0" for part, _ in parts]
    return name, *kept
