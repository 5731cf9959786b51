"""How a program's values grow with its batch, read from its traces for two sizes of batch.

A sum over the examples has the power 1, and so has a constant such as `len(batch)`. Products add
their powers and quotients subtract them, so a mean has the power 0 however it is written.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from schedc.jax.gradients import examples
from schedc.jax.gradients.partial_sums import linear_operands
from schedc.jax.gradients.programs import CARRIERS, Body, Program, Step, Value

PRODUCTS = "mul", "dot_general", "conv_general_dilated"
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}
_CURVES = "exp", "log", "log1p", "tanh", "logistic", "erf", "erfc", "sin", "cos"
_SCALELESS = *_CURVES, "eq", "ne", "lt", "le", "gt", "ge", "is_finite", "sign", "argmax", "argmin"


class Growth(NamedTuple):
    power: float
    adds_up: bool = True
    """False for the likes of `sum + mean` and `abs(sum)`."""


MEAN, SUM = Growth(0), Growth(1)
_UNKNOWN = Growth(2**-10, False)
"""A power that nothing but itself cancels."""


class Growths:
    """Of the values in `whole` that its `ends` are computed from. `part` has 1 / `count` of its
    examples. If their steps differ, nothing `is_known`."""

    def __init__(
        self, part: Program, whole: Program, count: int, ends: Callable[[Program], list[Value]]
    ) -> None:
        self.part, self.whole, self.count = part, whole, count
        ours, theirs = (_leading_to(program, ends(program)) for program in (part, whole))
        self.is_known = part is not whole and [s.name for s in ours] == [s.name for s in theirs]
        self.twins = dict(zip(theirs, ours, strict=True)) if self.is_known else {}
        self._found: dict[Value, Growth | None] = {}
        """None for zeros, which may join a sum of any power."""
        if self.is_known:
            self._run(whole.body)

    def __getitem__(self, value: Value) -> Growth:
        return self._found.get(value) or MEAN

    def unsettled(self) -> set[Value]:
        """What has no power, yet drifts as the batch grows, as `2 * max` and `log(sum)` do."""
        starts, apart = [], set()
        for step, twin in self.twins.items():
            pairs = zip(step.inputs + step.outputs, twin.inputs + twin.outputs, strict=False)
            apart |= {x for x, own in pairs if x.shape != own.shape}
            is_extreme = step.name in ("reduce_max", "reduce_min") and step.inputs[0] in apart
            if is_extreme or (step.name in _CURVES and self[step.inputs[0]].power):
                starts += step.outputs
        return self.whole.data.after(starts, apart)

    def _run(self, body: Body) -> None:
        self._found |= dict.fromkeys(x for x in body.outputs if x.is_zero)
        for step in body.steps:
            twin = self.twins.get(step, step)
            for x, own in zip(step.inputs, twin.inputs, strict=False):
                self._read_constant(x, own)
            if not (links := step.links()):
                self._found |= dict.fromkeys(step.outputs, self._of(step, twin))
                continue
            self._pass(links)
            for inner in step.bodies:
                self._run(inner)
            if step.name == "scan":
                self._count_turns(step, twin)
            self._pass(links)

    def _pass(self, links: list[tuple[Value, Value]]) -> None:
        for source, target in links:
            if source in self._found:
                self._found[target] = _joined([self._found[source], self._found.get(target)])

    def _power(self, large: Any, small: Any) -> float:
        """To the nearest half, since a variance divides by one less than the count."""
        is_ratio = 0 < large < math.inf and 0 < small < math.inf
        return round(2 * math.log(large / small, self.count)) / 2 if is_ratio else 0

    def _read_constant(self, x: Value, own: Value) -> None:
        large, small = self.whole.origin(x), self.part.origin(own)
        a, b = large.constant, small.constant
        if large.is_zero:
            self._found[x] = None
        elif not (large.is_number and small.is_number) or np.array_equal(a, b, equal_nan=True):
            self._found.setdefault(x, MEAN)
        elif large.size > 1 and large.shape == small.shape:
            self._found[x] = _UNKNOWN  # As `h.shape` is, whose numbers do not all count examples.
        else:
            self._found[x] = Growth(self._power(*(float(np.abs(y).max(initial=0)) for y in (a, b))))

    def _count_turns(self, step: Step, twin: Step) -> None:
        """A loop over chunks of the batch sums over examples in its carry."""
        turns, body = self._power(step.params["length"], twin.params["length"]), step.bodies[0]
        for before, after in zip(body.inputs[step.carry()], body.outputs, strict=False):
            maker = self.whole.maker(after)
            terms = maker.inputs if maker and maker.name in ("add", "add_any", "sub") else []
            if before in map(self.whole.origin, terms):
                self._found[after] = _grown(self[after].power + turns, self[after].adds_up)

    def _of(self, step: Step, twin: Step) -> Growth | None:
        given, name = [self[x] for x in step.inputs], step.name
        terms = self._power(_terms(step), _terms(twin))
        # Where examples are mixed into others, as by a router, most terms may be zeros.
        is_plain = not terms or step.outputs[0].shape == twin.outputs[0].shape
        if name in (*PRODUCTS, "div"):
            power = given[0].power + given[1].power * (-1 if name == "div" else 1)
            return _grown(power + terms, is_plain and all(each.adds_up for each in given))
        if name in ("reduce_sum", "cumsum", "scatter-add"):
            added = _grown(given[-1].power + terms, is_plain and given[-1].adds_up)
            return _joined([self._found[step.inputs[0]], added]) if given[1:] else added
        if name in ("max", "min", "clamp"):
            return _grown((_joined(self._found[x] for x in step.inputs) or MEAN).power, False)
        if passed := (0,) if name in CARRIERS else linear_operands(step):
            return _joined(self._found[step.inputs[i]] for i in passed)
        if name in _SCALELESS or not given:
            return MEAN
        if name == "pow" and given[0].power:
            return _UNKNOWN
        return _grown(given[0].power * _POWERS.get(name, step.params.get("y", 1)), False)


def _grown(power: float, adds_up: bool) -> Growth:
    """An epsilon beside a count no longer matters once a sum is divided by it."""
    return Growth(power, adds_up or not power)


def _joined(terms: Iterable[Growth | None]) -> Growth | None:
    """The fastest term counts. Beside one that shrinks, a steady one may be a mere epsilon."""
    kinds = {term for term in terms if term}
    if len(kinds) < 2:
        return next(iter(kinds), None)
    return Growth(max(kinds).power or _UNKNOWN.power, False)


def _terms(step: Step) -> float:
    """In proportion to how many numbers the step adds up for each of its results."""
    if step.name == "cumsum":
        return step.inputs[0].shape[step.params["axis"]]
    if step.name == "scatter-add":
        return step.inputs[2].size / (step.outputs[0].size or 1)
    places = (next(iter(cut.items())) for cut in examples.summed(step))
    return math.prod(step.inputs[index].shape[d] for index, d in places)


def _leading_to(program: Program, ends: list[Value]) -> list[Step]:
    """Without casts and reshapes, some of which JAX leaves out for a batch of one."""
    used = program.data.before(ends)
    return [s for s in program.steps if s.name not in CARRIERS and not used.isdisjoint(s.outputs)]
