"""Whether an op may give an infinity or a NaN on finite inputs, as `1 / x` does and
`rsqrt(x * x + 1)` does not."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from schedc.ir.device.trace import BY_ROWS
from schedc.verifier.functions.terms import Runs, Term
from schedc.verifier.precision import is_whole

DEPTH = 100
"""How far into a term its sign is looked for."""
EXPONENTIALS = "exp", "exp2"


class _Sign(IntEnum):
    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2
    NEVER_SHOWN = 3


_NEEDS = {
    **dict.fromkeys(("div", "rem"), (1, _Sign.POSITIVE)),
    **dict.fromkeys(("log", "log2", "rsqrt", "reciprocal", "pow"), (0, _Sign.POSITIVE)),
    **dict.fromkeys(("log1p", "log2p1", "sqrt"), (0, _Sign.NOT_NEGATIVE)),
    **dict.fromkeys(("erf_inv", "bitcast", "pack", "unpack", BY_ROWS), (0, _Sign.NEVER_SHOWN)),
    "integer_pow": (0, _Sign.POSITIVE),
}
"""For each op that has a pole, an operand and the sign that keeps it away from that."""


def has_one(term: Term) -> bool:
    return term.kind == "op" and term.detail.name in _NEEDS


class Signs:
    """Of terms over the reals, where they are finite. An exponential may be zero, under a mask."""

    def __init__(self) -> None:
        self._known: dict[Term, _Sign] = {}

    def may_meet_a_pole(self, term: Term, is_positive: Callable[[int], bool]) -> bool:
        """`is_positive` says so of an operand, where its masks are known."""
        if not has_one(term):
            return False
        operand, needed = _NEEDS[term.detail.name]
        sign = _Sign.POSITIVE if is_positive(operand) else self._of(term.parts[operand][0], DEPTH)
        return sign < needed

    def _of(self, term: Term, depth: int) -> _Sign:
        if not depth or is_whole(term.dtype) or "complex" in term.dtype:
            return _Sign.ANY
        if term not in self._known:
            self._known[term] = self._worked_out(term, depth - 1)
        return self._known[term]

    def _worked_out(self, term: Term, depth: int) -> _Sign:
        signs = (self._of(part, depth) for part in _parts(term))
        match term.detail.name if term.kind == "op" else term.kind:
            case "constant" if isinstance(term.detail, float) and term.detail >= 0:
                return _Sign.POSITIVE if term.detail else _Sign.NOT_NEGATIVE
            case "exp" | "exp2" | "logistic" | "abs":
                return _Sign.NOT_NEGATIVE
            case "prod" if term.parts[0] == term.parts[1]:
                return max(*signs, _Sign.NOT_NEGATIVE)
            case "max":
                return max(signs)
            case "sum":
                low, high = sorted(signs)
                return low and high
            case "scale" if term.detail <= 0:
                return _Sign.ANY if term.detail else _Sign.NOT_NEGATIVE
            case "scale" | "prod" | "min" | "div" | "sqrt" | "rsqrt" | "cast" | "unordered":
                return min(signs)
            case "fold" | "rows" | "view" | "overlay":
                return min(signs)
        return _Sign.ANY


def _parts(term: Term) -> list[Term]:
    """All that its elements are made from."""
    match term.kind:
        case "rows":
            return [strip.term for strip in term.detail[2]]
        case "fold" | "view" | "overlay":
            arrays = term.detail[2] if term.kind == "fold" else term.detail
            return [part for runs in arrays if isinstance(runs, Runs) for part in runs.terms]
    return [part for part, _ in term.parts]
