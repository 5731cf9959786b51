"""Symbolic indices as linear forms over integers, and symbolic chips as tuples of digits.

Shortcuts keep the forms small, so that z3 needs no search. None is believed: each one is written
down as a demand, which z3 has to prove.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from schedc.topology.topology import Axes, Topology
from schedc.verifier.solver import conjunction, declared, numeral, total

Terms = tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Form:
    """The sum of `constant` and each variable times its coefficient."""

    terms: Terms = ()
    constant: int = 0

    def __add__(self, other: Form | int) -> Form:
        if isinstance(other, int):
            return Form(self.terms, self.constant + other)
        sums = dict(self.terms)
        for name, coefficient in other.terms:
            sums[name] = sums.get(name, 0) + coefficient
        return Form(tuple(sorted(t for t in sums.items() if t[1])), self.constant + other.constant)

    def __mul__(self, factor: int) -> Form:
        terms = tuple((name, c * factor) for name, c in self.terms if factor)
        return Form(terms, self.constant * factor)

    def __sub__(self, other: Form | int) -> Form:
        return self + other * -1

    def multiples(self, step: int) -> tuple[Form, Form]:
        """(a, b) with self = step * a + b, where a has the terms that `step` divides."""
        whole = tuple((name, c // step) for name, c in self.terms if c % step == 0)
        return Form(whole), Form(tuple(t for t in self.terms if t[1] % step), self.constant)

    def smt(self, renamed: Mapping[str, str] | None = None) -> str:
        names = [(renamed or {}).get(name, name) for name, _ in self.terms]
        products = [
            name if c == 1 else f"(* {numeral(c)} {name})"
            for name, (_, c) in zip(names, self.terms, strict=True)
        ]
        return total([*products, numeral(self.constant)] if self.constant else products)


class Within(NamedTuple):
    """start <= form < stop."""

    form: Form
    start: int = 0
    stop: int = 1

    def smt(self, renamed: Mapping[str, str] | None = None) -> str:
        return f"(<= {numeral(self.start)} {self.form.smt(renamed)} {numeral(self.stop - 1)})"


NEVER = Within(Form(), 1, 2)


@dataclass(frozen=True)
class Case:
    """Conditions that hold together, and the least and greatest value that they leave to forms."""

    conditions: tuple[Within, ...] = ()
    known: Mapping[Terms, tuple[int, int]] = field(default_factory=dict)

    def smt(self, renamed: Mapping[str, str] | None = None) -> str:
        return conjunction(condition.smt(renamed) for condition in self.conditions)


class _Division(NamedTuple):
    """dividend = divisor * quotient + remainder."""

    dividend: Form
    divisor: int
    quotient: str
    remainder: str


class Space:
    """The variables of one proof, and what it demands of them."""

    def __init__(self) -> None:
        self.ranges: dict[str, tuple[int, int]] = {}
        self.demands: dict[tuple[tuple[Within, ...], Within], None] = {}
        self._by_remainder: dict[str, _Division] = {}
        self._by_dividend: dict[Form, list[_Division]] = {}

    def variable(self, name: str, size: int) -> Form:
        """A free variable that runs from 0 to size - 1."""
        self.ranges[name] = 0, size - 1
        return Form(((name, 1),))

    def demand(self, case: Case, fact: Within = NEVER) -> None:
        """Have z3 prove that `fact` holds in this case; by default, that the case cannot be."""
        if fact.form.terms or not fact.start <= fact.form.constant < fact.stop:
            self.demands[case.conditions, fact] = None

    def bounds(self, case: Case, form: Form) -> tuple[int, int]:
        low = high = 0
        for name, coefficient in form.terms:
            ends = [coefficient * end for end in case.known.get(((name, 1),), self.ranges[name])]
            low, high = low + min(ends), high + max(ends)
        least, most = case.known.get(form.terms, (low, high))
        return max(low, least) + form.constant, min(high, most) + form.constant

    def given(self, case: Case, fact: Within) -> Case | None:
        """The case in which `fact` holds too, or None if there is none."""
        low, high = self.bounds(case, fact.form)
        if max(low, fact.start) > min(high, fact.stop - 1):
            self.demand(Case((*case.conditions, fact)))
            return None
        narrowed = self._knowing(case, fact.form, max(low, fact.start), min(high, fact.stop - 1))
        return Case((*case.conditions, fact), narrowed.known)

    def divide(self, case: Case, form: Form, divisor: int) -> tuple[Case, Form, Form]:
        """The quotient and the remainder, with what is now known of them."""
        low, high = self.bounds(case, form)
        quotient, remainder = self._divided(case, form, divisor)
        self.demand(case, Within(remainder, 0, divisor))
        case = self._knowing(case, quotient, low // divisor, high // divisor)
        if low // divisor != high // divisor:
            low, high = 0, divisor - 1
        return self._knowing(case, remainder, low % divisor, high % divisor), quotient, remainder

    def join(self, quotient: Form, divisor: int, remainder: Form) -> Form:
        """divisor * quotient + remainder, with divisions that this undoes taken out."""
        form = quotient * divisor + remainder
        while True:
            terms = dict(form.terms)
            for name, coefficient in form.terms:
                cut = self._by_remainder.get(name)
                if cut and terms.get(cut.quotient) == coefficient * cut.divisor:
                    rest = tuple(t for t in form.terms if t[0] not in (name, cut.quotient))
                    form = Form(rest, form.constant) + cut.dividend * coefficient
                    break
            else:
                return form

    def named(self, case: Case, form: Form, size: int) -> Form:
        """A form that runs from 0 to size - 1 in this case, as one variable.

        Divisions take a sum apart, and would forget what is known of the whole of it.
        """
        if len(form.terms) < 2:
            return form
        quotient, remainder = self._defined(case, form, size)
        self.demand(case, Within(quotient))
        return remainder

    def premises(self, renamed: Mapping[str, str] | None = None) -> Iterator[str]:
        """Declarations and definitions; with `renamed`, of a second copy of those variables."""
        names = renamed or {name: name for name in self.ranges}
        yield from declared(names.values(), "Int")
        for name, new in names.items():
            if not name.startswith("q"):  # A quotient's range follows from its definition.
                yield f"(assert (<= 0 {new} {self.ranges[name][1]}))"
            if cut := self._by_remainder.get(name):
                whole = Form(((cut.quotient, cut.divisor), (name, 1)))
                yield f"(assert (= {cut.dividend.smt(names)} {whole.smt(names)}))"

    def dependents(self, names: Iterable[str]) -> list[str]:
        """These variables, and all that are defined from them."""
        found = dict.fromkeys(names)
        for cut in self._by_remainder.values():
            if any(name in found for name, _ in cut.dividend.terms):
                found.update(dict.fromkeys((cut.quotient, cut.remainder)))
        return list(found)

    def _divided(self, case: Case, form: Form, divisor: int) -> tuple[Form, Form]:
        if divisor == 1:
            return form, Form()
        steps = {math.gcd(coefficient, divisor) for _, coefficient in form.terms} | {divisor}
        for step in sorted(steps - {1}, reverse=True):
            # form = step * a + b: if b stays below step, only a has to be divided.
            a, b = form.multiples(step)
            low, high = self.bounds(case, b)
            if (carry := low // step) == high // step:
                quotient, remainder = self._divided(case, a + carry, divisor // step)
                return quotient, remainder * step + b - carry * step
        whole, rest = form.multiples(divisor)
        quotient, remainder = self._defined(case, rest, divisor)
        return whole + quotient, remainder

    def _defined(self, case: Case, form: Form, divisor: int) -> tuple[Form, Form]:
        """Variables for a division; those of an earlier one, if one divisor divides the other."""
        earlier = self._by_dividend.setdefault(form, [])
        for cut in earlier:
            quotient, remainder = Form(((cut.quotient, 1),)), Form(((cut.remainder, 1),))
            if divisor % cut.divisor == 0:
                upper, middle = self._divided(case, quotient, divisor // cut.divisor)
                return upper, middle * cut.divisor + remainder
            if cut.divisor % divisor == 0:
                middle, lower = self._divided(case, remainder, divisor)
                return quotient * (cut.divisor // divisor) + middle, lower
        number = len(self._by_remainder)
        cut = _Division(form, divisor, f"q{number}", f"r{number}")
        self._by_remainder[cut.remainder] = cut
        earlier.append(cut)
        low, high = self.bounds(Case(), form)
        self.ranges[cut.quotient] = low // divisor, high // divisor
        return Form(((cut.quotient, 1),)), self.variable(cut.remainder, divisor)

    def _knowing(self, case: Case, form: Form, low: int, high: int) -> Case:
        least, most = self.bounds(case, form)
        ends = max(low, least) - form.constant, min(high, most) - form.constant
        return Case(case.conditions, {**case.known, form.terms: ends})


class IrregularError(Exception):
    """The symbolic proof has no way to say this; the whole mesh has to be written out."""


@dataclass(frozen=True)
class Frame:
    """`grid` holds a chip at each tuple of digits. Without failed chips the digits are the axes.

    Failed chips leave no such grid, so there the digits are a group along `only`, and a member.
    """

    topology: Topology
    grid: np.ndarray
    only: Axes | None = None

    def digits(self, axes: Axes) -> tuple[int, ...]:
        """The digits that number a group's members, the most significant first."""
        axes = _long(self.topology, axes)
        if self.only is None:
            return tuple(map(self.topology.axis, axes))
        if axes not in ((), self.only):
            raise IrregularError
        return (1,) if axes and self.grid.shape[1] > 1 else ()

    def point(self, chip: int) -> list[int] | None:
        found = np.argwhere(self.grid == chip)
        return found[0].tolist() if len(found) else None


def frames(topology: Topology, axes: Axes) -> list[Frame]:
    """Frames that together hold every live chip once, each with its whole group along `axes`."""
    if not topology.failed_chips:
        return [Frame(topology, np.arange(topology.size).reshape(topology.dims))]
    groups = topology.groups(axes)
    sizes = (groups >= 0).sum(axis=1)
    only = _long(topology, axes)
    return [Frame(topology, groups[sizes == size, :size], only) for size in np.unique(sizes)]


def _long(topology: Topology, axes: Axes) -> Axes:
    return tuple(axis for axis in axes if topology.length(axis) > 1)
