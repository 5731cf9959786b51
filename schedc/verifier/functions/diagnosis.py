"""From an element that is not what it should be to a counterexample, in the user's own lines."""

from __future__ import annotations

import math
import operator
import zlib
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np

from schedc.ir.device import trace as steps
from schedc.ir.device.trace import Buffer, Window
from schedc.verifier.functions import terms
from schedc.verifier.functions.boxes import Index, Monomial
from schedc.verifier.functions.events import Events
from schedc.verifier.functions.polynomials import Contents, Expansion
from schedc.verifier.functions.sums import not_followed, uncovered
from schedc.verifier.functions.terms import COMBINERS, Element, Runs, Term
from schedc.verifier.precision import is_whole, range_of
from schedc.verifier.verdict import Counterexample, RefutedError, UndecidedError

BLOCKS = 4
"""How many undecided blocks are worked out in numbers, in search of one that is plainly wrong."""
FOLLOWED = 400
"""How many steps back an element is followed, to list the lines that it passes."""
EVALUATED = 1_000_000
"""The most operations that are carried out to show that one element is wrong."""
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in ("exp", "log", "log1p", "tanh", "sqrt", "erf")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne", "abs")},
    "erfc": math.erfc,
    "logistic": lambda x: (1 + math.tanh(x / 2)) / 2,
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "div": operator.truediv,
    "select_n": lambda which, *cases: cases[which],
}
_SCALES = ((-1, 1), (0.01, 1), (-0.03, 0.03))
"""The ranges of the inputs that are tried: any sign, for logarithms, and before tanh is flat."""
FOLDS: dict[str, Any] = {"sum": sum, "prod": math.prod, "max": max, "min": min}

_Place = tuple[int, int, int]
"""A chip, a step, and an element of what the step gives or moves."""


class DataInDoubtError(UndecidedError):
    """The order of events is proved, but a result is neither proved nor refuted."""


def value_of(root: Element, inputs: Callable[[Element], Any], values: dict[Element, Any]) -> Any:
    """Without rounding or compression errors, given each element of the inputs. `values` keeps
    what is worked out."""
    stack, most = [root], len(values) + EVALUATED
    while stack:
        term, offset = element = stack[-1]
        if element in values:
            stack.pop()
            continue
        if term.kind in terms.VIEWS:
            array, index = terms.inside(term, offset)
            parts = [array.at(index)]
        elif term.kind == "fold":
            along, operands = range(term.detail[1][1]), terms.folded(term, offset)
            parts = [runs.at(first + k * step) for runs, first, step in operands for k in along]
        else:
            parts = [(part, offset + shift) for part, shift in term.parts if part.kind != "error"]
        if absent := [part for part in parts if part not in values]:
            stack += absent
        else:
            given = [values[part] for part in parts]
            values[stack.pop()] = inputs(element) if term.kind == "input" else _value(term, given)
        if len(values) + len(stack) > most:
            raise UndecidedError(f"an element takes more than {EVALUATED:,} operations")
    return values[root]


def _value(term: Term, given: list[Any]) -> Any:
    if term.kind == "constant":
        if isinstance(term.detail, tuple) or term.detail.imag:
            raise UndecidedError("a constant is no real number")
        value = term.detail.real
        value = Fraction(value) if math.isfinite(value) else value
    elif term.kind in COMBINERS:
        value = FOLDS[term.kind](given)
    elif term.kind == "fold":
        combiner, (_, inner, _), _ = term.detail
        value = FOLDS[combiner](math.prod(given[k::inner]) for k in range(inner))
    elif term.kind == "op" and term.detail.name in _FUNCTIONS:
        value = _FUNCTIONS[term.detail.name](*given)
    elif term.kind in ("op", "call", "finite"):
        raise UndecidedError(not_followed(term))
    else:
        value = given[0] * (term.detail if term.kind == "scale" else 1)
    if term.dtype == "bool":
        return int(value != 0)
    if is_whole(term.dtype):
        low, high = range_of(term.dtype)
        if term.kind == "cast" and not is_whole(term.parts[0][0].dtype):
            value = min(max(value, low), high)
        return (int(value) - low) % (high - low + 1) + low
    return value


class Array(NamedTuple):
    """An argument or a result of a function on global arrays, and its `value` if it was given."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    value: Any = None

    def block(self, low: int, high: int) -> str:
        """From one corner to the other."""
        corners = zip(*(np.unravel_index(at, self.shape) for at in (low, high)), strict=True)
        ranges = (str(a) if a == b else f"{a}:{b + 1}" if a < b else ":" for a, b in corners)
        return f"{self.name}[{', '.join(ranges)}]"


class Comparison(NamedTuple):
    """One result as some chip holds it, and then the reference's, if there is one."""

    expansion: Expansion
    arguments: Sequence[Array]
    result: Array
    arrays: tuple[Runs, ...]

    def prove(self, history: History, chip: int, number: int) -> None:
        """Raises unless it is right. It is the result of this number, on this chip."""
        boxes, doubts = self.expansion.boxes(*self.arrays), []
        faults = ((box, fault) for box, held in boxes if (fault := self._fault(box, held)))
        for box, (kind, what, element) in islice(faults, BLOCKS):
            block = self.result.block(*box.bounds())
            if kind != "doubt":
                chip = history.origin(chip, number, element)
                message = f"{block} on chip {history.trace.names[chip]} is wrong: {what}"
                raise history.refuted(kind, message, chip, number, element)
            doubts.append(f"{block}: {what}")
            if self.expansion.has_abridged:
                break
        if doubts:
            raise DataInDoubtError(doubts[0])

    def _fault(self, box: Index, contents: list[Contents]) -> tuple[str, str, int] | None:
        """Its kind, which may be "doubt", what is amiss, and an element."""
        found, wanted = contents[0], contents[-1]
        for flaw in sorted(f for f in found.flaws if f.kind == "unwritten scratch"):
            return *flaw, box.base
        for flaw in sorted(found.flaws | wanted.flaws):
            if found is not wanted or flaw.kind == "doubt":
                return "doubt", flaw.why, box.base
        if found is not wanted and self.expansion.difference(found.counts, wanted.counts, box):
            return self._shown(box)
        for rounding in uncovered(found.roundings, wanted.roundings):
            what = f"at {rounding.source} it is rounded to {rounding.dtype}"
            return "wrong result", f"{what}, as the reference is not", box.base
        for rounding in uncovered((r for r in wanted.roundings if r.is_cast), found.roundings):
            what = f"only the reference has the cast to {rounding.dtype} at {rounding.source}"
            return "doubt", what, box.base
        return None

    def _shown(self, box: Index) -> tuple[str, str, int]:
        """Polynomials that look different may be equal, so only numbers can refute."""
        # What was worked out from given floats has been rounded.
        is_rounded = any(a.value is not None and not is_whole(a.dtype) for a in self.arguments)
        tolerance = 2e-2 if is_rounded else 1e-4
        values: dict[Element, Any] = {}
        # An abridged form is often only another form, and is then tried again in full.
        most = 1 if self.expansion.has_abridged else None
        for seed, element in islice(product(range(len(_SCALES)), box.corners()), most):
            self.expansion.sums.solver.check_clock()
            if element == box.base or len(values) > EVALUATED:
                values.clear()
            try:
                inputs = partial(self._input, seed)
                a, b = (value_of(runs.at(element), inputs, values) for runs in self.arrays)
            except (ArithmeticError, TypeError, ValueError):  # The second, of complex numbers.
                continue
            except UndecidedError as error:
                return "doubt", f"the result may differ from the reference's: {error}", element
            is_exact = isinstance(a, int) and isinstance(b, int)
            if a != b if is_exact else abs(a - b) > tolerance * (abs(a) + abs(b)) + 1e-9:
                return "wrong result", self._in_words(element), element
        what = "the result has another form than the reference's, yet no input was found to show it"
        if self.expansion.unsure:
            what += "; what may not be finite is neither cancelled nor multiplied out"
        return "doubt", what, box.base

    def _input(self, seed: int, element: Element) -> Any:
        term, index = element
        argument = self.arguments[term.detail[0]]
        if argument.value is not None:
            return np.asarray(argument.value).flat[index].item()
        share = zlib.crc32(f"{index * 2654435761} {term.detail} {seed}".encode()) / 2**32
        if is_whole(term.dtype):
            low, high = range_of(term.dtype)
            return max(low, -99) + int(share * (min(high, 99) + 1 - max(low, -99)))
        least, most = _SCALES[seed]
        return least + share * (most - least)

    def _in_words(self, element: int) -> str:
        point, expansion, clauses = Index(element), self.expansion, []
        found, wanted = (expansion.of(runs, point).counts for runs in self.arrays)
        for monomial, count in expansion.difference(found, wanted, point).items():
            rest = expansion.difference(wanted, {monomial: 1}, point)
            belongs = all(n > 0 for n in rest.values())
            what = self._product(monomial)
            if belongs and abs(count) == 1:
                clauses.append(f"lacks {what}" if count < 0 else f"counts {what} twice")
            elif belongs or count < 0:
                clauses.append(f"is off by {count} times {what}")
            else:
                clauses.append(f"holds {what}, which does not belong there")
        listed = "; it ".join(sorted(clauses, reverse=True)[:3])
        more = f", and {len(clauses) - 3} more" if clauses[3:] else ""
        return f"{self.result.block(element, element)} {listed}{more}"

    def _product(self, monomial: Monomial) -> str:
        words = []
        for number, indices in self.expansion.parts(monomial):
            factor = self.expansion.factors[number][0]
            if isinstance(factor, str):
                words.append(factor)
            elif isinstance(factor, Term) and factor.kind == "input":
                index = Index(indices[0][0], indices[0][1:], monomial.counts)
                words.append(self.arguments[factor.detail[0]].block(*index.bounds()))
            else:
                name = factor.detail[0] if isinstance(factor, Term) else factor.name[0]
                words.append(f"`{getattr(name, 'name', name)}` of some operands")
        product = " * ".join(words) or "a constant"
        return f"the sum of {product}" if monomial.counts else product


class History:
    """Follows one element back through a trace that has no races."""

    def __init__(self, events: Events) -> None:
        self.events, self.trace = events, events.trace
        self._writes: dict[tuple[Buffer, int], list[tuple[float, int, int, Window]]] = {}

    def refuted(
        self, kind: str, message: str, chip: int, number: int, element: int, **more: Any
    ) -> RefutedError:
        """For an element of a chip's result, with the lines that it comes from."""
        first, *lines = self._lines(chip, self.trace.results[number], element)
        earlier = f", by way of {', '.join(lines[:5])}" if lines else ""
        message, name = f"{message}. It comes from {first}{earlier}", self.trace.names[chip]
        fault = Counterexample(kind, message, name, element, number, source=first, **more)
        return RefutedError(fault)

    def origin(self, chip: int, number: int, element: int) -> int:
        """The chip whose shard holds an element of a result that is a global array."""
        place = chip, self.trace.results[number], element
        while isinstance(step := self.trace.steps[place[1]], steps.Read | steps.Native):
            place = next(self._before(*place), place)
            if isinstance(step, steps.Native):
                break
        return place[0]

    def _lines(self, *root: int) -> list[str]:
        """Those at which it is sent, placed or combined, the latest first."""
        queue, seen = deque[Any]([root]), set[_Place]()
        telling, others = list[str](), list[str]()
        while queue and len(seen) < FOLLOWED:
            if (place := queue.popleft()) in seen:
                continue
            seen.add(place)
            (chip, at, element), tells = place, False
            queue += (earlier := list(self._before(*place)))
            match self.trace.steps[at]:
                case steps.Argument() | steps.Native("assemble"):
                    continue
                case steps.Permute() | steps.Native() | steps.Copy() | steps.Fold():
                    tells = True
                case steps.Apply(operation):
                    tells = operation in (*COMBINERS, "div", "sub")
                case steps.Update(window):
                    tells = window.on(chip).index_of(element) is not None
            (telling if tells or not earlier else others).append(self.trace.sources[at])
        return list(dict.fromkeys(telling or others)) or ["the function's argument"]

    def _before(self, chip: int, at: int, element: int) -> Iterator[_Place]:
        operands, sizes = self.trace.operands[at], self.trace.sizes
        match self.trace.steps[at]:
            case steps.Read(window):
                yield chip, operands[0], window.on(chip).element(element)
            case steps.Update(window):
                index = window.on(chip).index_of(element)
                yield (chip, operands[0], element) if index is None else (chip, operands[1], index)
            case steps.Apply() | steps.Store() | steps.Doubt():
                yield from ((chip, operand, element) for operand in operands)
            case steps.Choose(pattern):
                chosen = next(k for _, stop, k in pattern.on(chip) if element < stop)
                yield chip, operands[chosen], element
            case steps.Join():
                for operand in operands:
                    if 0 <= element < sizes[operand]:
                        yield chip, operand, element
                    element -= sizes[operand]
            case steps.Permute(senders) if senders[chip] >= 0:
                yield int(senders[chip]), operands[0], element
            case steps.Native("assemble" | "all_gather", groups):
                member, element = divmod(element, sizes[operands[0]])
                yield next(g for g in groups.tolist() if chip in g)[member], operands[0], element
            case steps.Fold(_, (_, inner, columns)):
                yield chip, operands[0], element // columns * inner
            case steps.Load(buffer, window) | steps.Copy((buffer, window, _)):
                writes, element = self._writes_to(buffer, chip), window.on(chip).element(element)
                for _, by, writer, span in reversed(writes[: bisect_right(writes, (at,))]):
                    if span.size and (index := span.index_of(element)) is not None:
                        yield writer, by, index
                        break

    def _writes_to(self, buffer: Buffer, owner: int) -> list[tuple[float, int, int, Window]]:
        """By when they are over: that, the step, the chip that takes it, and the place."""
        if (buffer, owner) not in self._writes:
            trace, writes = self.trace, self._writes.setdefault((buffer, owner), [])
            for at, step in enumerate(trace.steps):
                if type(step) is steps.Store and step.buffer is buffer and trace.takers[at][owner]:
                    writes.append((at, at, owner, step.window.on(owner)))
            for post in self.events.posts_to[owner]:
                if post.kind == "lands" and (target := post.step.target).buffer is buffer:
                    writes.append((post.done, post.at, post.chip, target.window.on(post.chip)))
            writes.sort()
        return self._writes[buffer, owner]
