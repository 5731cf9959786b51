"""A term as a count of each thing that goes into it, and z3's proof that the count is right.

For a sum the count is a coefficient. For max, min and prod, equal counts give equal results too,
since they commute and associate.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

from schedc.verifier.functions.terms import (
    BITCAST,
    DIVIDE,
    IS_FINITE,
    SELECT,
    VIEWS,
    Term,
    factor_of,
    ordered,
)
from schedc.verifier.precision import is_whole, keeps, range_of
from schedc.verifier.solver import Solver, declared, numeral, total
from schedc.verifier.verdict import UndecidedError

Count = int | Fraction
Interval = tuple[int, int, Count]
_LEAVES = ("input", *VIEWS)
_ROUNDED = ("cast", "sum", "prod", "scale", "fold", "op", "constant")
_EXACT = ("max", "min", "select_n", "clamp", "abs", "sign", "floor", "ceil", "round")
NODES = 10_000_000
"""The most nodes of expressions that are counted through."""


class Flaw(NamedTuple):
    """What keeps an element from being proved, whatever its counts.

    A "doubt" leaves it undecided. An "oddity" is wrong only if some input shows that it is.
    A "caveat" leaves it undecided only if it is otherwise right.
    """

    kind: Literal["doubt", "oddity", "caveat", "wrong result", "unwritten scratch", "codec"]
    why: str


class Rounding(NamedTuple):
    """To a type that is narrower than the result's: of a cast, or of arithmetic in that type."""

    dtype: str
    origins: int
    mixed: bool
    is_cast: bool
    source: str


def uncovered(ours: Iterable[Rounding], theirs: Collection[Rounding]) -> list[Rounding]:
    """Those for which the other side has none as coarse, of a value that is made of as much."""
    return sorted(
        a
        for a in ours
        if not any(
            keeps(a.dtype, b.dtype) and a.mixed == b.mixed and not a.origins & ~b.origins
            for b in theirs
        )
    )


class Sum(NamedTuple):
    """Element i is element i + shift of each leaf, so many times: (leaf, later, shift, count).

    A leaf is an input, an error, a view, or a formula: a term that is not linear. `later` says that
    arithmetic follows it.
    """

    counts: tuple[tuple[Term, bool, int, Count], ...]
    flaws: frozenset[Flaw]
    roundings: frozenset[Rounding]


class Sums:
    """Over the reals, for a result of this type. Each kind of `Flaw` is one for any result.

    `lossy` says that an error of compression was met. Only a `ledger` counts those.
    """

    ARITHMETIC: tuple[str, ...] = ()
    """The kinds of term that make `later` true for their parts."""

    def __init__(self, solver: Solver, result: str, ledger: bool = False) -> None:
        self.solver, self.result, self.ledger, self.lossy = solver, result, ledger, False
        self._of_term: dict[tuple[Term, bool], tuple[Sum, int]] = {}
        self._sums: dict[Sum, Sum] = {}
        self._goals: dict[str, int] = {}
        """What z3 is to prove, and of how many variables."""
        self._nodes = 0

    def of(self, term: Term, later: bool) -> tuple[Sum, int]:
        """The sum, and what to add to an offset in the term to get one in the sum."""
        key = ordered(term), later
        if (found := self._of_term.get(key)) is None:
            self.solver.check_clock()
            found = self._of_term[key] = self._count(*key)
        return found

    def added(self, intervals: list[Interval]) -> list[Interval]:
        """The fewest weighted intervals that add up to these. For z3, a sum over an interval is
        the difference of two sums from the line's beginning."""
        changes: dict[int, Count] = defaultdict(int)
        for start, stop, weight in intervals:
            changes[start] += weight
            changes[stop] -= weight
        names = {end: f"x{rank}" for rank, end in enumerate(sorted(changes))}
        ends = [end for end in names if changes[end]]
        weights = accumulate(changes[end] for end in ends)
        added = [(*pair, n) for pair, n in zip(pairwise(ends), weights, strict=False) if n]
        sides = (
            total(_times(n, f"(- {names[stop]} {names[start]})") for start, stop, n in sorted(side))
            for side in (intervals, added)
        )
        self._goals[f"(= {' '.join(sides)})"] = len(names)
        return added

    def prove(self, what: str) -> None:
        """Have z3 check every count. Expressions of one form are proved once."""
        goals = list(self._goals)
        for first in range(0, len(goals), 256):
            batch = goals[first : first + 256]
            most = max(self._goals[goal] for goal in batch)
            symbols = declared((f"x{n}" for n in range(most)), "Real")
            ways = "the one way" if len(goals) == 1 else f"{len(batch)} of the {len(goals)} ways"
            claim = f"{ways} in which {what} is computed: each contribution counts as it should"
            if self.solver.refute(claim, "QF_LRA", symbols, batch) is not None:
                raise UndecidedError(f"z3 does not agree with the count for {what}")

    def _count(self, root: Term, later: bool) -> tuple[Sum, int]:
        """Hands each node's weight down to its parts, until only leaves have any. A term is younger
        than its parts, so its weight is complete when it comes off the heap."""
        heap = [(-root.number, 0, later, root)]
        weights: dict[Any, Count] = {heap[0]: 1}
        names, flaws, roundings, definitions = {heap[0]: "x0"}, set[Flaw](), set[Rounding](), []
        # 2q - q is q + 0q, which is not q if that is infinite.
        cancels, voided = False, dict[Any, bool]()
        while heap:
            _, shift, later, term = node = heapq.heappop(heap)
            flaws.update(self._flaws(term, later))
            roundings.update(self._roundings(term))
            if term.kind in _LEAVES or self._is_formula(term):
                continue
            self.lossy |= term.kind == "lossy"
            weight, addends, later = weights.pop(node), [], later or term.kind in self.ARITHMETIC
            for part, further, factor in _addends(term):
                is_given = part.kind in ("input", "error")
                at = 0 if part.fixed else shift + further
                inner = -part.number, at, later and not is_given, part
                if inner not in names:
                    weights[inner], names[inner] = 0, f"x{len(names)}"
                    if not is_given:
                        heapq.heappush(heap, inner)
                before, share = weights[inner], weight * factor
                weights[inner] = before + share
                cancels |= bool(share) and not weights[inner]
                if not is_given and (
                    not share or (before and before * share < 0) or node in voided
                ):
                    voided[inner] = True
                addends.append(_times(factor, names[inner]))
            definitions.append(f"(let (({names[node]} {total(addends)})) ")
        for cast in (rounding for rounding in roundings if cancels and rounding.is_cast):
            flaws.add(Flaw("caveat", f"terms cancel, but for the rounding at {cast.source}"))
        self._nodes += len(names)
        if self._nodes > NODES:
            raise UndecidedError(f"the results take more than the limit of {NODES:,} operations")
        if all(flaw.kind == "caveat" for flaw in flaws):
            wanted = total(_times(count, names[leaf]) for leaf, count in weights.items())
            goal = f"{''.join(reversed(definitions))}(= x0 {wanted}){')' * len(definitions)}"
            self._goals[goal] = len(names)
        # What cancels may still hold a flaw, unless it is an input or an error.
        dropped = ("input", "error")
        kept = [
            (leaf, later, shift, count)
            for (_, shift, later, leaf), count in sorted(weights.items(), reverse=True)
            if (count or leaf.kind not in dropped) and (self.ledger or leaf.kind != "error")
        ]
        kept += [(x, later, at, 0) for n, at, later, x in voided if weights.get((n, at, later, x))]
        anchor = kept[0][2] if kept else 0
        counts = tuple([(leaf, later, shift - anchor, n) for leaf, later, shift, n in kept])
        found = Sum(counts, frozenset(flaws), frozenset(roundings))
        return self._sums.setdefault(found, found), anchor

    def _flaws(self, term: Term, later: bool) -> Iterator[Flaw]:
        if term.kind == "opaque" or _may_be_written(term):
            yield Flaw("doubt", term.detail)
        elif term.kind == "doubt":
            yield Flaw("caveat", term.detail)
        elif term.kind == "blank":
            why = f"it comes from {term.detail}, where nothing was written"
            yield Flaw("unwritten scratch", why)

    def _roundings(self, term: Term) -> Iterator[Rounding]:
        if term.kind in _ROUNDED and term.dtype and not (is_whole(term.dtype) or _is_exact(term)):
            is_cast = term.kind == "cast"
            is_kept = is_cast and keeps(term.dtype, uncast(term).dtype)
            is_wide = not is_whole(self.result) and keeps(term.dtype, self.result)
            if not (is_kept or is_wide):
                yield Rounding(term.dtype, term.origins, term.mixed, is_cast, term.source)

    def _is_formula(self, term: Term) -> bool:
        if term.kind == "cast":
            # Whole numbers wrap, and a narrower type of them only wraps more.
            old, new = term.parts[0][0], term.dtype
            if not is_whole(old.dtype):
                return is_whole(new) or ("complex" in old.dtype and "complex" not in new)
            narrows = is_whole(new) and _count_of(new) <= _count_of(old.dtype)
            return new == "bool" or (old.mixed and not narrows)
        is_number = term.kind == "constant" and term.detail != 0
        return is_number or term.kind in ("prod", "max", "min", "op", "fold", "call", "finite")


def _addends(term: Term) -> list[tuple[Term, int, Count]]:
    """What a term adds up: parts, each with a shift and a factor."""
    if term.kind == "lossy":
        (part, _), error = term.parts
        if part.kind == "cast" and part.parts[0][0].dtype == "float64":
            part = part.parts[0][0]  # Codecs take float32, and that rounding is theirs.
        return [(part, 0, 1), (*error, -1)]
    if term.kind == "op" or _may_be_written(term):
        return []
    return [(*part, term.detail if term.kind == "scale" else 1) for part in term.parts]


def not_followed(term: Term) -> str:
    """Why a formula is more than a collective does."""
    if term.kind == "call":
        return term.source
    if term.kind == "fold":
        why = "a matmul or a long reduction is not followed"
    elif term.detail in (BITCAST, IS_FINITE, None):
        why = "the result comes to depend on a value's bits"
    elif term.detail == DIVIDE:
        why = "data is divided by data or by zero, or rounded to whole numbers"
    elif term.detail == SELECT:
        why = "a select depends on data"
    else:
        why = f"`{term.detail.name}` is not followed"
    return f"at {term.source}, {why}"


def _is_exact(term: Term) -> bool:
    """Whether it rounds nothing, in any type."""
    if term.kind == "constant":
        return factor_of(term, snap=True) == factor_of(term, snap=False)
    if term.kind == "scale":
        return abs(term.detail) == 1
    return term.kind in ("op", "fold") and term.detail[0] in _EXACT


def _may_be_written(term: Term) -> bool:
    return term.kind == "doubt" and term.parts[0][0].kind == "blank"


def uncast(term: Term) -> Term:
    while term.kind == "cast":
        term = term.parts[0][0]
    return term


def _count_of(dtype: str) -> int:
    low, high = range_of(dtype)
    return high - low


def _times(factor: Count, name: str) -> str:
    return name if factor == 1 else f"(* {numeral(factor)} {name})"
