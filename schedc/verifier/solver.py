"""The one place that calls z3. Obligations are SMT-LIB text: that is faster than z3's Python
terms, and is exactly what another solver can be given."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterable
from fractions import Fraction
from functools import cached_property
from typing import Any

from schedc.verifier.verdict import Obligation, UndecidedError

MANY, SHORT, EFFORT = 32, 20_000, 100_000
"""After so many obligations, or at once if it is of reals, one of so few characters first gets so
many of z3's steps."""
_THREAD = threading.local()


class Solver:
    """Keeps the clock, and the obligations that have been proved."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.deadline = time.monotonic() + self.timeout
        self.proved: list[Obligation] = []
        self._unsat: set[str] = set()
        """The problems of those. Tensors of one shape pose the same ones."""

    def check_clock(self) -> None:
        if time.monotonic() >= self.deadline:
            raise UndecidedError(f"the proof timed out after {self.timeout:g} s; allow it longer")

    def refute(
        self, claim: str, logic: str, premises: Iterable[str], goals: Iterable[str]
    ) -> dict[str, int] | None:
        """None if the premises imply all the goals; otherwise the integers of a counter-model."""
        self.check_clock()
        problem = "\n".join([*premises, f"(assert (not {conjunction(goals)}))", ""])
        script = f"; {' '.join(claim.split())}\n(set-logic {logic})\n{problem}"
        is_routine = (len(self.proved) >= MANY or logic == "QF_LRA") and len(problem) < SHORT
        is_settled = is_routine and (problem in self._unsat or self._soon_unsat(problem))
        if not is_settled and (model := self._model(claim, script)) is not None:
            return model
        self.proved.append(Obligation(claim, script + "(check-sat)\n"))
        if is_routine:
            self._unsat.add(problem)
        return None

    def _model(self, claim: str, script: str) -> dict[str, int] | None:
        import z3

        solver = z3.Solver(ctx=self._context)
        if math.isfinite(self.timeout):
            left = self.deadline - time.monotonic()
            solver.set("timeout", max(1, min(math.ceil(1000 * left), 2**31)))
        try:
            solver.from_string(script)
            answer = solver.check()
        except z3.Z3Exception as error:
            raise UndecidedError(f"z3 failed on the claim that {claim}: {error}") from error
        if answer == z3.unsat:
            return None
        if answer == z3.sat:
            model = solver.model()
            return {d.name(): model[d].as_long() for d in model if z3.is_int_value(model[d])}
        # z3 catches Ctrl-C itself while it works.
        if "keyboard" in (reason := solver.reason_unknown()):
            raise KeyboardInterrupt
        self.check_clock()
        raise UndecidedError(f"z3 gave up ({reason}) on the claim that {claim}")

    def _soon_unsat(self, problem: str) -> bool:
        """A try with little effort in the thread's lasting solver. Setting up a new one takes ten
        times as long as most obligations do, and a list of tensors has thousands."""
        import z3

        commands = f"(set-option :reproducible-resource-limit {EFFORT}) (push) {problem}"
        commands += "(check-sat) (get-info :reason-unknown) (pop)"
        # It is only put back after a clean answer, since otherwise it may still hold assertions.
        context = vars(_THREAD).pop("context", None) or z3.Context()
        try:
            answer = z3.Z3_eval_smtlib2_string(context.ref(), commands)
        except z3.Z3Exception:
            return False
        if "keyboard" in answer:
            raise KeyboardInterrupt
        _THREAD.context = context
        return bool(answer.startswith("unsat\n"))

    @cached_property
    def _context(self) -> Any:
        """A context of its own, so that proofs can run in several threads."""
        import z3

        return z3.Context()


def conjunction(terms: Iterable[str]) -> str:
    return _folded("and", terms, "true")


def total(terms: Iterable[str]) -> str:
    return _folded("+", terms, "0")


def numeral(value: int | Fraction) -> str:
    if max(value.numerator.bit_length(), value.denominator.bit_length()) > 4096:
        raise UndecidedError("the scales multiply to a number too long to write down")
    if value < 0:
        return f"(- {numeral(-value)})"
    return str(value) if value.denominator == 1 else f"(/ {value.numerator} {value.denominator})"


def declared(names: Iterable[str], sort: str) -> list[str]:
    return [f"(declare-const {name} {sort})" for name in names]


def _folded(function: str, terms: Iterable[str], empty: str) -> str:
    listed = list(terms)
    return f"({function} {' '.join(listed)})" if len(listed) > 1 else (*listed, empty)[0]
