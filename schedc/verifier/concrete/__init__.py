"""Following actual elements, wherever z3 has doubts, and making counterexamples of them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from schedc.ir.module import Module
from schedc.verifier import claims
from schedc.verifier.claims import Claim
from schedc.verifier.concrete.element_history import Atom, Tracer, Weight, weighted_sum
from schedc.verifier.precision import Arithmetic, objection
from schedc.verifier.tables.lemmas import Lemmas, live_groups
from schedc.verifier.verdict import UndecidedError

LARGE_MESH, PROBES = 128, 32
GOLDEN = (5**0.5 - 1) / 2
"""Its multiples fill the unit interval evenly, however many are taken."""


@dataclass(frozen=True)
class Finding:
    """What is wrong with one element of a claim's value.

    `excess` is by how much each atom's weight is off, in units of one contribution, and `due` the
    atoms that belong there. `words` describe a fault that no weight shows. If `masked`, the
    value is right all the same.
    """

    kind: str
    chip: int
    element: int
    excess: dict[Atom, Weight]
    due: frozenset[Atom] = frozenset()
    words: str = ""
    masked: bool = False


class Judge:
    def __init__(self, module: Module, claim: Claim, lemmas: Lemmas) -> None:
        self.module, self.claim, self.solver = module, claim, lemmas.solver
        self.tracer = Tracer(module, lemmas)
        self.identical = True
        self.run = 1
        """How many elements the last verdict covers."""
        self._equations: dict[str, None] = {}
        self._sound: dict[tuple[int, int, int], int] = {}

    def element(self, chip: int, index: int) -> Finding | None:
        claim, tracer, terms = self.claim, self.tracer, self.tracer.terms
        term, traced = tracer.at(claim.value, chip, index)
        chips, place, run = tracer.sources(claim.wanted, claim.size, chip, index)
        self.run = min(traced, run)
        if (key := (term, chips[0], place)) in self._sound:
            self.run = min(self.run, self._sound[key])
            return None
        output = [(term, len(chips) if claim.mean else 1)]
        weights, due = terms.weights(output), [Atom(claim.source, c, place) for c in chips]
        old = [Atom(claim.old, c, place) for c in chips] if claim.old else []
        extras = {a: -claim.headroom for a in weights if claims.is_error(a.label)}
        extras |= {a: 1 for a in old if a in weights}
        words = self.objection(claim.arithmetic, [term])
        if excess := self.balance(output, dict.fromkeys(due, 1) | extras):
            kind = next((atom.label for atom in excess if atom.fault), "wrong result")
            kind = "residual" if all(atom.label == claim.old for atom in excess) else kind
            return Finding(kind, chip, index, excess, frozenset(due + old), words)
        counts = terms.weights([(term, 1)], scaled=False)
        repeats = {atom: counts[atom] - 1 for atom in due if counts[atom] > 1}
        if words or repeats:
            why = words or "a scale only hides that"
            return Finding("wrong result", chip, index, repeats, frozenset(due), why, not words)
        if claim.old:
            kept = [tracer.at(claim.kept, c, place) for c in chips] if claim.kept else []
            self.run = min([self.run, *(length for _, length in kept)])
            both = output + [(residual, 1) for residual, _ in kept]
            excess = self.balance(both, dict.fromkeys(due + old if kept else due, 1))
            words = self.objection(claim.residual_arithmetic, [residual for residual, _ in kept])
            if excess or words:
                return Finding("residual", chip, index, excess, frozenset(due + old), words)
        self._sound[key] = self.run
        return None

    def replicas(self, chip: int, index: int) -> Finding | None:
        """Compare an element with those of the rest of the chip's group."""
        value, tracer = self.claim.value, self.tracer
        for other in tracer.seat(self.claim.wanted.axes, chip)[0]:
            if tracer.at(value, other, index)[0] != tracer.at(value, chip, index)[0]:
                self.identical = False
                words = f"chip {other} computes it in another way, so the two drift apart"
                return Finding("replicas", chip, index, {}, words=words)
        return None

    def probes(self) -> list[tuple[int, int]]:
        """Chips and elements, spread out, at which to look before a large mesh is written out.

        A faulty op spoils a whole colour, which `everything` may take hours to reach. Probes can
        only refute.
        """
        chips, size = self.module.topology.chips, self.module.types[self.claim.value].size
        if len(chips) < LARGE_MESH:
            return []
        spread = [(number * GOLDEN) % 1 for number in range(PROBES)]
        return [(chips[n * len(chips) // PROBES], int(at * size)) for n, at in enumerate(spread)]

    def everything(self) -> Iterator[Finding]:
        """All findings. If there are none but on replicas, z3 then proves every equation."""
        claim, size = self.claim, self.module.types[self.claim.value].size
        for group in live_groups(self.module, claim.wanted.axes):
            index = 0
            while index < size:
                step = size
                for chip in group:
                    if finding := self.element(chip, index):
                        yield finding
                    step = min(step, self.run)
                if claim.has_replicas and (finding := self.replicas(group[0], index)):
                    yield finding
                index += step
        text = f"{claim.title} is right on every chip, with the whole mesh written out"
        premises = self.tracer.terms.definitions()
        if self.solver.refute(text, "QF_LRA", premises, self._equations) is not None:
            raise UndecidedError(f"z3 does not confirm that {text}")

    def balance(self, found: list[tuple[int, int]], due: dict[Atom, int]) -> dict[Atom, Weight]:
        """By how much a sum of terms differs from a sum of atoms. Notes the equation for z3."""
        terms = self.tracer.terms
        owed = [(terms.named(atom), -weight) for atom, weight in due.items()]
        self._equations[f"(= {weighted_sum(found + owed)} 0)"] = None
        return terms.weights(found + owed)

    def objection(self, allowed: Arithmetic, roots: list[int]) -> str:
        histories = sorted({past for root in roots for past in self.tracer.terms.histories[root]})
        return next(filter(None, (objection(allowed, past) for past in histories)), "")
