"""Following actual elements, wherever z3 has doubts, and making counterexamples of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from schedc.ir import dtypes
from schedc.ir.module import Module
from schedc.support import limits
from schedc.support.errors import listing
from schedc.verifier import claims
from schedc.verifier.claims import Claim
from schedc.verifier.concrete.blame import first_fault
from schedc.verifier.concrete.element_history import Atom, Tracer, Weight, weighted_sum
from schedc.verifier.precision import Arithmetic, objection
from schedc.verifier.tables.lemmas import Lemmas, live_groups
from schedc.verifier.verdict import Counterexample, RefutedError, UndecidedError

LARGE_MESH, PROBES = 128, 32
GOLDEN = (5**0.5 - 1) / 2
"""Its multiples fill the unit interval evenly, however many are taken."""
_MASKED = "a scale only hides that"

Excess = dict[Atom, Weight]
"""By how much each atom's weight is off, in units of one contribution."""


class Judge:
    """Its methods raise at the first fault."""

    def __init__(self, module: Module, claim: Claim, lemmas: Lemmas) -> None:
        self.module, self.claim, self.lemmas = module, claim, lemmas
        self.tracer = Tracer(module, lemmas)
        self._equations: dict[str, None] = {}
        self._sound: dict[tuple[int, int, int], int] = {}

    def prove(self, suspects: Iterable[tuple[int, int]]) -> bool:
        """Try these chips and elements, and then all. Returns whether replicas are identical."""
        claim, size = self.claim, self.module.types[self.claim.value].size
        for chip, index in (*suspects, *self.probes()):
            self.element(chip, index)
            if claim.must_match:
                self.replicas(chip, index)
        identical = True
        for group in live_groups(self.module, claim.wanted.axes):
            index = 0
            while index < size:
                run = min(self.element(chip, index) for chip in group)
                identical &= claim.has_replicas and self.replicas(group[0], index)
                index += run
        text = f"{claim.title} is right on every chip, with the whole mesh written out"
        premises = self.tracer.terms.definitions()
        if self.lemmas.solver.refute(text, "QF_LRA", premises, self._equations) is not None:
            raise UndecidedError(f"z3 does not confirm that {text}")
        return identical

    def probes(self) -> list[tuple[int, int]]:
        """Chips and elements, spread out, at which to look before a large mesh is written out.

        A faulty op spoils a whole colour, which may otherwise take hours to reach.
        """
        chips, size = self.module.topology.chips, self.module.types[self.claim.value].size
        if len(chips) < LARGE_MESH:
            return []
        spread = [(number * GOLDEN) % 1 for number in range(PROBES)]
        return [(chips[n * len(chips) // PROBES], int(at * size)) for n, at in enumerate(spread)]

    def element(self, chip: int, index: int) -> int:
        """How many elements are right, from this one on."""
        claim, tracer, terms = self.claim, self.tracer, self.tracer.terms
        term, traced = tracer.at(claim.value, chip, index)
        chips, place, run = tracer.sources(claim.wanted, claim.size, chip, index)
        run = min(traced, run)
        if (key := (term, chips[0], place)) in self._sound:
            return min(run, self._sound[key])
        output = [(term, len(chips) if claim.mean else 1)]
        weights, due = terms.weights(output), [Atom(claim.source, c, place) for c in chips]
        old = [Atom(claim.old, c, place) for c in chips] if claim.old else []
        extras = {a: -claim.headroom for a in weights if claims.is_error(a.label)}
        extras |= {a: 1 for a in old if a in weights}
        refuted = partial(self.refuted, chip, index, {*due, *old})
        words = self.objection(claim.arithmetic, [term])
        if excess := self.balance(output, dict.fromkeys(due, 1) | extras):
            kind = next((atom.label for atom in excess if atom.fault), "wrong result")
            kind = "residual" if all(atom.label == claim.old for atom in excess) else kind
            raise refuted(kind, excess, words)
        counts = terms.weights([(term, 1)], scaled=False)
        repeats = {atom: counts[atom] - 1 for atom in due if counts[atom] > 1}
        if words or repeats:
            raise refuted("wrong result", repeats, words or _MASKED)
        if claim.old:
            kept = [tracer.at(claim.kept, c, place) for c in chips] if claim.kept else []
            run = min([run, *(length for _, length in kept)])
            both = output + [(residual, 1) for residual, _ in kept]
            excess = self.balance(both, dict.fromkeys(due + old if kept else due, 1))
            words = self.objection(claim.residual_arithmetic, [residual for residual, _ in kept])
            if excess or words:
                raise refuted("residual", excess, words)
        self._sound[key] = run
        return run

    def replicas(self, chip: int, index: int) -> bool:
        """Whether the rest of the chip's group computes an element in the same way."""
        value, tracer = self.claim.value, self.tracer
        for other in tracer.seat(self.claim.wanted.axes, chip)[0]:
            if tracer.at(value, other, index)[0] != tracer.at(value, chip, index)[0]:
                if not self.claim.must_match:
                    return False
                words = f"chip {other} computes it in another way, so the two drift apart"
                raise self.refuted(chip, index, set(), "replicas", {}, words)
        return True

    def balance(self, found: list[tuple[int, int]], due: dict[Atom, int]) -> Excess:
        """By how much a sum of terms differs from a sum of atoms. Notes the equation for z3."""
        terms = self.tracer.terms
        owed = [(terms.named(atom), -weight) for atom, weight in due.items()]
        self._equations[f"(= {weighted_sum(found + owed)} 0)"] = None
        return terms.weights(found + owed)

    def objection(self, allowed: Arithmetic, roots: list[int]) -> str:
        histories = sorted({past for root in roots for past in self.tracer.terms.histories[root]})
        return next(filter(None, (objection(allowed, past) for past in histories)), "")

    def refuted(
        self, chip: int, element: int, due: set[Atom], kind: str, excess: Excess, words: str
    ) -> RefutedError:
        """The atoms `due` belong in the element. `words` describe a fault that no weight shows."""
        module, claim = self.module, self.claim
        own = {atom.chip: off for atom, off in excess.items() if atom in due}
        missing = sorted(source for source, off in own.items() if off == -1)
        repeated = sorted(source for source, off in own.items() if off >= 1)
        message = f"element {element} of {claim.title} on chip {chip}"
        if kind == "residual":
            message += ", with the new residuals, does not add up to the inputs and the old ones"
        message += ": " + "; ".join(filter(None, [*_clauses(claim, kind, excess, due), words]))
        found = Counterexample(kind, message, chip, element, claim.index, missing, repeated)
        if kind != "residual" and words != _MASKED:  # Those leave the step's output right.
            found = replace(found, _make_inputs=partial(_inputs, module, claim, excess, due))
        tracer = Tracer(module, self.lemmas)
        tracer.at(claim.value, chip, element)
        if at := first_fault(module, tracer.doubtful):
            message += f". {at}"
            found = replace(found, message=message, round=at.round, link=at.link, stops_at=at.stop)
        return RefutedError(found)


def _clauses(claim: Claim, kind: str, excess: Excess, due: set[Atom]) -> Iterator[str]:
    alike: dict[tuple[str, Any], list[Atom]] = {}
    for atom, off in excess.items():
        alike.setdefault((atom.label, off if atom in due else off > 0), []).append(atom)
    for atoms in list(alike.values())[:6]:
        atom, off = atoms[0], excess[atoms[0]]
        chips = sorted({atom.chip for atom in atoms})
        whose = f"{'chips' if len(chips) > 1 else 'chip'} {listing(chips)}"
        if atom.fault:
            yield f"it reads {atom.fault}"
        elif claims.is_error(atom.label):
            how = "counted too often" if off > 0 or kind != "residual" else "lost"
            yield f"the compression error of {atom.label.split()[1]} is {how}"
        elif atom not in due:
            yield f"it wrongly holds element {atom.element} of {atom.label} from {whose}"
        else:
            what = "old residual" if atom.label == claim.old else "contribution"
            yield f"the {what} of {whose} {_how_often(off + 1)}"


def _how_often(weight: Weight) -> str:
    if weight > 2**64:
        return "is counted more than 2^64 times"
    if weight.denominator > 1:
        return f"has {float(weight):.3g} times the weight that it should"
    return {0: "is missing", 2: "is counted twice"}.get(int(weight), f"is counted {weight} times")


def _inputs(module: Module, claim: Claim, excess: Excess, due: set[Atom]) -> Any:
    """Neutral elements everywhere but on one atom whose weight is wrong, if there is such a one.
    Whether they show the fault is for the interpreter to say."""
    chips = module.topology.chips
    needed = len(chips) * sum(spec.nbytes for spec in module.specs)
    limits.enforce("bytes of inputs", needed, limits.INTERPRETER_BYTES, "try a smaller shape")
    op = claim.arithmetic.op
    junk = any(atom.label == "unwritten scratch" for atom in excess)
    numbers = {f"input {number}": number for number in range(len(module.specs))}
    numbers.setdefault(claim.source, claim.index if claim.value in module.body.outputs else -1)
    visible = [
        atom
        for atom, off in excess.items()
        if numbers.get(atom.label, -1) >= 0 and (op == "sum" or atom not in due or off < 0)
    ] or [atom for atom in excess if op == "prod" and atom in due]
    if not (junk or visible):
        arrays = [_varied(module, number) for number in range(len(module.specs))]
        return arrays if module.listed else arrays[0]
    # `run` fills scratch with numbers from 3 to 99, which these backgrounds leave in view.
    background, marked = {"sum": (0, 1), "max": (0, 1), "min": (120, 0), "prod": (1, 2)}[op]
    arrays = [np.zeros((len(chips), *s.shape), dtypes.to_numpy(s.dtype)) for s in module.specs]
    for array in arrays if background else ():
        array[...] = background
    if visible and not (junk and op == "sum"):
        array = arrays[numbers[visible[0].label]].reshape(len(chips), -1)
        marked = not background if array.dtype == bool else marked
        array[chips.index(visible[0].chip), visible[0].element] = marked
    return arrays if module.listed else arrays[0]


def _varied(module: Module, index: int) -> np.ndarray:
    """Values that tell the ops apart, that a narrower type cannot hold, and that a zero beats."""
    spec, topology = module.specs[index], module.topology
    places = topology.positions(spec.axes_in(topology))[:, None]
    if spec.dtype == "bool":
        values = places % 3 > 0
    elif spec.dtype in dtypes.INTEGERS:
        values = np.iinfo(spec.dtype).max // 256 * 2 + 3 + 2 * (places % 3)
    else:
        fractions = np.random.default_rng(0).random((len(places), spec.size))
        values = 1 + (places % 3 + fractions) / 3 + (1j if spec.dtype in dtypes.COMPLEX else 0)
    if getattr(spec, "op", None) == "max" and not spec.dtype.startswith(("uint", "bool")):
        values = -values
    values = np.broadcast_to(values, (len(places), spec.size))
    return values.astype(dtypes.to_numpy(spec.dtype)).reshape(len(places), *spec.shape)
