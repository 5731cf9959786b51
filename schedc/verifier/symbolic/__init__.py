"""The proof of the collective level, for a symbolic chip and element.

The count of one atom (chip m, element j) in one output is a sum over the members of each group on
its path. Once z3 has shown that a member's term only holds atoms of chips with that member's
digits, the sum has one term left, that for the digits of m, and the count is a finite formula.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from schedc.ir import ops
from schedc.ir.module import Module
from schedc.verifier import claims
from schedc.verifier.claims import Claim
from schedc.verifier.precision import Arithmetic, objection
from schedc.verifier.solver import conjunction, numeral, total
from schedc.verifier.symbolic.element_paths import Leaf, Path, Walk
from schedc.verifier.symbolic.indices import Case, Form, Frame, IrregularError, Within, frames
from schedc.verifier.tables.lemmas import Lemmas


class Outcome(NamedTuple):
    """`suspects` are the (chip, element) at which z3 doubted the claim or its replicas."""

    proved: bool
    identical: bool = False
    suspects: tuple[tuple[int, int], ...] = ()


def compose(module: Module, claim: Claim, lemmas: Lemmas) -> Outcome:
    try:
        each = frames(module.topology, claim.wanted.axes)
        outcomes = [_Composition(module, claim, lemmas, frame).outcome() for frame in each]
    except IrregularError:
        return Outcome(False)
    proved, identical, suspects = zip(*outcomes, strict=True)
    return Outcome(all(proved), all(identical), sum(suspects, ()))


class _Composition:
    def __init__(self, module: Module, claim: Claim, lemmas: Lemmas, frame: Frame) -> None:
        self.claim, self.frame, self.solver = claim, frame, lemmas.solver
        self.walk = walk = Walk(module, frame, lemmas)
        self.space, self.digits = walk.space, frame.digits(claim.wanted.axes)
        self.root = Path(walk.digit_variables("c"), self.element(module.types[claim.value].size))
        partial = claim.arithmetic.partial
        wanted = walk.contract(claim.wanted, partial, claim.size, self.root)
        weight = Fraction(1, walk.members(self.digits) if claim.mean else 1)
        self.wanted = replace(wanted, weight=weight)
        self.output = self.checked(walk.leaves(claim.value, self.root), claim.arithmetic)
        for label, path in self.output:
            # Otherwise two halves of a contribution would pass for the whole of it.
            if label == claim.source and path.weight != weight:
                self.space.demand(path.case)
        self.kept = [Leaf(claim.old, self.wanted)]
        if claim.kept:
            kept = walk.leaves(claim.kept, replace(self.wanted, history=()))
            self.kept = self.checked(kept, claim.residual_arithmetic)

    def element(self, size: int) -> Form:
        """Any element. Among shards it is spelt in digits, which spares divisions."""
        if not isinstance(self.claim.wanted, ops.AllGather | ops.AllToAll):
            return self.space.variable("i", size)
        shard = size // self.walk.members(self.digits)
        row = self.walk.position(self.walk.digit_variables("d"), self.digits)
        return row * shard + self.space.variable("i", shard)

    def checked(self, leaves: Iterable[Leaf], allowed: Arithmetic) -> list[Leaf]:
        found = []
        for label, path in leaves:
            if objection(allowed, path.history):
                self.space.demand(path.case)
            if label is not None:
                found.append(Leaf(label, path))
                for digit in path.summed:
                    self.space.demand(path.case, Within(path.chip[digit] - self.walk.source[digit]))
        return found

    def outcome(self) -> Outcome:
        claim, title = self.claim, self.claim.title
        premises = [*self.space.premises(), "(declare-const j Int)"]
        routes = f"slices, groups, payloads, ops and types all fit on the way to {title}"
        counts = f"{title} holds each contribution that it should exactly once, and nothing else"
        if any(claims.is_error(label or "") for label, _ in self.output):
            counts += " but compression errors, each once"
        demands = (f"(=> {Case(given).smt()} {fact.smt()})" for given, fact in self.space.demands)
        obligations: dict[str, Iterable[str]] = {routes: demands, counts: self.counts()}
        if claim.old:
            text = f"{title} and the new residuals add up to the inputs and the old ones"
            obligations[text] = self.conservation()
        refute = self.solver.refute
        models = (refute(text, "QF_LIA", premises, goals) for text, goals in obligations.items())
        if suspects := tuple(self.located(model) for model in models if model is not None):
            return Outcome(False, suspects=suspects)
        if self.walk.rests_on_faults or not claim.has_replicas:
            return Outcome(not self.walk.rests_on_faults)
        varying = self.space.dependents(f"c{digit}" for digit in self.digits)
        twins = {name: f"{name}_twin" for name in varying}
        text = f"all replicas of {title} are computed by the same expression tree"
        premises += self.space.premises(twins) if twins else ()
        model = refute(text, "QF_LIA", premises, self.agreement(twins))
        if model is None:
            return Outcome(True, True)
        return Outcome(not claim.must_match, False, (self.located(model),))

    def counts(self) -> Iterator[str]:
        claim, due = self.claim, self.count([self.wanted])
        for label in dict.fromkeys([claim.source, *(label for label, _ in self.output)]):
            count = self.count(path for other, path in self.output if other == label)
            if label == claim.source:
                yield f"(= {count} {due})"
            elif label == claim.old:
                yield f"(or (= {count} 0) (= {count} {due}))"
            elif claims.is_error(label or ""):
                once = self.whole(-self.wanted.weight * claim.headroom)
                yield f"(or (= {count} 0) (= {count} {once}))"
            else:
                yield f"(= {count} 0)"

    def conservation(self) -> Iterator[str]:
        claim, leaves = self.claim, [*self.output, *self.kept]
        for label in dict.fromkeys([claim.source, claim.old, *(label for label, _ in leaves)]):
            due = self.count([self.wanted] if label in (claim.source, claim.old) else [])
            yield f"(= {self.count(path for other, path in leaves if other == label)} {due})"

    def agreement(self, twins: dict[str, str]) -> Iterator[str]:
        for _, path in self.output:
            forms = dict.fromkeys((*path.order, *path.chip, path.index))
            same = conjunction(f"(= {form.smt()} {form.smt(twins)})" for form in forms)
            yield f"(=> {path.case.smt()} (and {path.case.smt(twins)} {same}))"

    def count(self, paths: Iterable[Path]) -> str:
        """The weight of the atom (m, j) on these paths, as a whole multiple of a common unit."""
        terms = []
        for path in paths:
            chips = zip(path.chip, self.walk.source, strict=True)
            hits = [f"(= {at.smt()} {m.smt()})" for at, m in chips if at != m]
            hit = conjunction([path.case.smt(), *hits, f"(= {path.index.smt()} j)"])
            terms.append(f"(ite {hit} {self.whole(path.weight)} 0)")
        return total(terms)

    def whole(self, weight: Fraction) -> str:
        return numeral(weight * self.denominator)

    @cached_property
    def denominator(self) -> int:
        paths = [self.wanted, *(path for _, path in (*self.output, *self.kept))]
        return math.lcm(*(path.weight.denominator for path in paths))

    def located(self, model: dict[str, int]) -> tuple[int, int]:
        def value(form: Form) -> int:
            return form.constant + sum(c * model.get(name, 0) for name, c in form.terms)

        return int(self.frame.grid[tuple(map(value, self.root.chip))]), value(self.root.index)
