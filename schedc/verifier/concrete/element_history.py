"""Following one actual element of one actual chip back through ops and tables, entry by entry.

This assumes no contract and reads no hint, so it settles what the symbolic proof leaves open.
"""

from __future__ import annotations

import math
from bisect import insort
from collections import defaultdict
from collections.abc import Hashable, Iterable
from fractions import Fraction
from functools import cached_property, lru_cache, reduce
from typing import NamedTuple, assert_never

import numpy as np

from schedc.ir import ops
from schedc.ir.inference import payload_bytes
from schedc.ir.module import Module
from schedc.topology.topology import Axes
from schedc.verifier import claims
from schedc.verifier.precision import History, joined
from schedc.verifier.solver import numeral, total
from schedc.verifier.tables.lemmas import Lemma, Lemmas, duty_at, live_groups
from schedc.verifier.tables.replay import ENCODED
from schedc.verifier.verdict import UndecidedError

MOST_STEPS = 3_000_000

Weight = int | Fraction
Traced = tuple[int, int]
"""A term, and how many elements from this one on have the same term, but for a shift."""


class Atom(NamedTuple):
    """One element of something with a label. `site` tells apart the errors inside a table.

    An atom with words in `fault` may not reach a result at all; its label is the kind of fault.
    """

    label: str
    chip: int
    element: int
    site: Hashable = ()
    fault: str = ""


class _Term(NamedTuple):
    """The sum of the operands times their weights, or an atom, computed by `action`."""

    action: str
    dtype: str
    operands: tuple[tuple[int, Weight], ...] = ()
    atom: Atom | None = None


class Terms:
    """Expression trees of single elements. Equal trees have equal numbers."""

    def __init__(self) -> None:
        self._terms: list[_Term] = []
        self._numbers: dict[_Term, int] = {}
        self._atoms: dict[Atom, int] = {}
        self.histories: list[frozenset[History]] = []

    def atom(self, atom: Atom, dtype: str) -> int:
        self._atoms[atom] = self._number(_Term("source", dtype, atom=atom))
        return self._atoms[atom]

    def named(self, atom: Atom) -> int:
        """The term of an atom, whether or not a trace has met it."""
        return self._atoms[atom] if atom in self._atoms else self.atom(atom, "")

    def atom_of(self, term: int) -> Atom | None:
        return self._terms[term].atom

    def zero(self, dtype: str) -> int:
        return self._number(_Term("zero", dtype))

    def cast(self, term: int, dtype: str) -> int:
        return self._number(_Term("cast", dtype, ((term, 1),)))

    def scale(self, term: int, factor: Fraction, dtype: str) -> int:
        return term if factor == 1 else self._number(_Term("scale", dtype, ((term, factor),)))

    def combine(self, op: str, a: int, b: int, dtype: str) -> int:
        """Only addition commutes bit for bit."""
        a, b = sorted((a, b)) if op == "sum" else (a, b)
        return self._number(_Term(op, dtype, ((a, 1), (b, 1))))

    def less(self, term: int, error: Atom, dtype: str) -> int:
        """What a codec makes of a term."""
        return self._number(_Term("cast", dtype, ((term, 1), (self.atom(error, dtype), -1))))

    def weights(
        self, roots: Iterable[tuple[int, Weight]], *, scaled: bool = True
    ) -> dict[Atom, Weight]:
        """A weighted sum of terms, as the weights of its atoms; unless `scaled`, their counts."""
        due: dict[int, Weight] = defaultdict(int)
        found: dict[Atom, Weight] = defaultdict(int)
        for number, weight in roots:
            due[number] += weight
        waiting = sorted(due)  # A term's operands have smaller numbers than it has.
        while waiting:
            action, _, operands, atom = self._terms[number := waiting.pop()]
            if atom:
                found[atom] += due[number]
            for operand, weight in operands:
                if operand not in due:
                    insort(waiting, operand)
                due[operand] += due[number] * (weight if scaled or action != "scale" else 1)
        return {atom: weight for atom, weight in found.items() if weight}

    def definitions(self) -> Iterable[str]:
        """Every term as a real named t0, t1 and so on."""
        for number, term in enumerate(self._terms):
            if term.atom:
                yield f"(declare-const t{number} Real)"
            else:
                yield f"(define-fun t{number} () Real {weighted_sum(term.operands)})"

    def _number(self, term: _Term) -> int:
        number = self._numbers.setdefault(term, len(self._terms))
        if number == len(self._terms):
            self._terms.append(term)
            earlier = tuple(self.histories[operand] for operand, _ in term.operands)
            self.histories.append(_continued(earlier, (term.action, term.dtype)))
        return number


def weighted_sum(operands: Iterable[tuple[int, Weight]]) -> str:
    return total(f"t{t}" if w == 1 else f"(* {numeral(w)} t{t})" for t, w in operands)


@lru_cache(maxsize=1024)
def _continued(
    earlier: tuple[frozenset[History], ...], event: tuple[str, str]
) -> frozenset[History]:
    return frozenset(joined(past, (event,)) for pasts in earlier or [[()]] for past in pasts)


class Tracer:
    def __init__(self, module: Module, lemmas: Lemmas) -> None:
        self.module, self.lemmas, self.terms = module, lemmas, Terms()
        self.doubtful: list[Reading] = []
        """The readings from programs that break their contract somewhere."""
        self._traced: dict[tuple[object, ...], Traced] = {}
        self._seats: dict[Axes, dict[int, tuple[list[int], int]]] = {}

    def seat(self, axes: Axes, chip: int) -> tuple[list[int], int]:
        """The chip's group, and its position in it."""
        if axes not in self._seats:
            groups = live_groups(self.module, axes)
            self._seats[axes] = {c: (g, place) for g in groups for place, c in enumerate(g)}
        return self._seats[axes][chip]

    def sources(
        self, op: ops.Collective, size: int, chip: int, index: int
    ) -> tuple[list[int], int, int]:
        """The chips and the element of a correct op's operand, of `size` elements, that one
        element of its result is made of; and for how many elements those are the next ones."""
        group, own = self.seat(op.axes, chip)
        width = size * len(group) if isinstance(op, ops.AllGather) else size
        place = index + own * (size // len(group)) if isinstance(op, ops.ReduceScatter) else index
        duty = duty_at(op, own, len(group), width, place)
        return [group[m] for m in duty.sources], (place + duty.shift) % size, duty.stop - place

    def at(self, value: str, chip: int, index: int) -> Traced:
        key = value, chip, index
        if key not in self._traced:
            term, run = self._trace(self.module.body[value], chip, index)
            self._remember(key, (term, min(run, self.module.types[value].size - index)))
        return self._traced[key]

    def _remember(self, key: tuple[object, ...], traced: Traced) -> None:
        self._traced[key] = traced
        self.lemmas.solver.check_clock()
        if len(self._traced) > MOST_STEPS:
            raise UndecidedError(
                "the schedule does not follow from the contracts of its steps, and is too large to "
                "write out for the whole mesh"
            )

    def _trace(self, op: ops.Op, chip: int, index: int) -> Traced:
        module, terms = self.module, self.terms
        dtype, size = module.types[op.name]
        if isinstance(op, ops.Collective):
            if lemma := self.lemmas.of(module, op):
                own = self.seat(op.axes, chip)[1] if isinstance(op, ops.ReduceScatter) else 0
                return Reading(self, op, lemma, chip, own * size + index).result()
            return self._by_contract(op, op, chip, index)
        match op:
            case ops.Cast():
                term, run = self.at(op.args[0], chip, index)
                return terms.cast(term, dtype), run
            case ops.Scale():
                term, run = self.at(op.args[0], chip, index)
                factor = Fraction(op.times, op.over * len(self.seat(op.axes, chip)[0]))
                return terms.scale(term, factor, dtype), run
            case ops.Slice() | ops.Pad() | ops.Concat():
                return self._cut(op, chip, index)
            case ops.Transpose():
                block = size // math.prod(op.shape)
                digits = np.unravel_index(index // block, [op.shape[axis] for axis in op.order])
                row = np.ravel_multi_index([digits[k] for k in np.argsort(op.order)], op.shape)
                term, run = self.at(op.args[0], chip, int(row) * block + index % block)
                return term, min(run, block - index % block)
            case ops.Add():
                return self._folded("sum", dtype, [self.at(arg, chip, index) for arg in op.args])
            case ops.Fold():
                rows = [self.at(op.args[0], chip, row * size + index) for row in range(op.rows)]
                return self._folded(op.op, dtype, rows)
            case ops.Embed():
                shard = module.types[op.args[0]].size
                if index // shard == self.seat(op.axes, chip)[1]:
                    return self.at(op.args[0], chip, index % shard)
                return terms.zero(dtype), shard - index % shard
            case ops.Decompress():
                return self._decoded(op, chip, index)
            case ops.Expand():
                return self._by_contract(op, ops.AllReduce(axes=op.axes), chip, index)
            case ops.Error():
                lossy = module.body[op.args[0]]
                if isinstance(lossy, ops.Collective) and (lemma := self.lemmas.of(module, lossy)):
                    return Reading(self, lossy, lemma, chip, index).banked()
            case ops.Input() | ops.State() | ops.Compress() | ops.Apply():
                pass
            case _:
                assert_never(op)
        return terms.atom(Atom(claims.label(op), chip, index), dtype), size

    def _cut(self, op: ops.Slice | ops.Pad | ops.Concat, chip: int, index: int) -> Traced:
        dtype, size = self.module.types[op.name]
        row, column = divmod(index, size // op.rows)
        left = size // op.rows - column
        column += op.start if isinstance(op, ops.Slice) else 0
        for arg in op.args:
            length = self.module.types[arg].size // op.rows
            if column < length:
                term, run = self.at(arg, chip, row * length + column)
                return term, min(run, left, length - column)
            column -= length
        return self._fault("unwritten scratch", chip, f"the padding of %{op.name}", dtype), left

    def _by_contract(self, op: ops.Op, meaning: ops.Collective, chip: int, index: int) -> Traced:
        dtype, size = self.module.types[op.args[0]]
        chips, element, run = self.sources(meaning, size, chip, index)
        lossy = claims.is_lossy(self.module, op)
        parts = [
            self._less_error(op, c, element, dtype) if lossy else self.at(op.args[0], c, element)
            for c in chips
        ]
        term, shortest = self._folded(getattr(meaning, "op", "sum"), dtype, parts)
        return term, min(run, shortest)

    def _decoded(self, op: ops.Decompress, chip: int, index: int) -> Traced:
        width, (row, column) = payload_bytes(op.codec, op.length), divmod(index, op.length)
        first = self._whole(op.args[0], chip, row * width, width)
        encoder = claims.labelled(self.module, first.label) if first else None
        if first and encoder and claims.same_format(encoder, op) and first.element % width == 0:
            element = first.element // width * op.length + column
            term, run = self._less_error(encoder, first.chip, element, op.dtype)
            return term, min(run, op.length - column)
        problem = "bytes that are not one whole payload"
        if isinstance(encoder, ops.Compress) and not claims.same_format(encoder, op):
            problem = f"a payload of {encoder.length} elements in {encoder.codec}"
        words = f"%{op.name}, which decodes {problem} as {op.length} elements in {op.codec}"
        return self._fault("codec", chip, words, op.dtype), op.length - column

    def _whole(self, value: str, chip: int, start: int, length: int) -> Atom | None:
        """The first of a range of elements, if they are consecutive atoms of one source."""
        firsts, offset = set(), 0
        while offset < length:
            term, run = self.at(value, chip, start + offset)
            atom = self.terms.atom_of(term)
            firsts.add(atom and atom._replace(element=atom.element - offset))
            offset += run
        return firsts.pop() if len(firsts) == 1 else None

    def _less_error(self, op: ops.Op, chip: int, index: int, dtype: str) -> Traced:
        term, run = self.at(op.args[0], chip, index)
        made_in = self.module.types[op.args[0]].dtype
        term = self.terms.less(term, Atom(claims.error_label(op.name), chip, index), made_in)
        return term if dtype == made_in else self.terms.cast(term, dtype), run

    def _folded(self, op: str, dtype: str, parts: list[Traced]) -> Traced:
        term = reduce(lambda a, b: self.terms.combine(op, a, b, dtype), (t for t, _ in parts))
        return term, min(run for _, run in parts)

    def _fault(self, kind: str, chip: int, words: str, dtype: str) -> int:
        return self.terms.atom(Atom(kind, chip, 0, fault=words), dtype)


class Reading:
    """One place in the buffer of a chip that has run a table: a `slot` of one `member`."""

    def __init__(
        self, tracer: Tracer, op: ops.Collective, lemma: Lemma, chip: int, place: int
    ) -> None:
        module, program = tracer.module, lemma.program
        self.tracer, self.op, self.program = tracer, op, program
        self.lemma, self.replay = lemma, lemma.replay
        self.dtype, self.unit = module.types[op.name].dtype, program.unit(module.width(op))
        self.group, own = tracer.seat(op.axes, chip)
        slot, self.offset = divmod(place, self.unit)
        self.lane, self.slot = divmod(slot, program.slots)
        self.member = chip if program.mesh else own
        if program.shifts:
            self.member = int(program.shifts.subtract(own, self.lane))
        self.key = op.name, -1 if program.mesh else self.group[0], self.lane, self.offset

    @cached_property
    def chips(self) -> list[int]:
        """The chip that plays each member."""
        members = np.arange(self.program.members)
        if self.program.shifts:
            members = self.program.shifts.add(members, self.lane)
        return (members if self.program.mesh else np.array(self.group)[members]).tolist()

    def result(self) -> Traced:
        if not self.lemma.holds:
            self.tracer.doubtful.append(self)
        _, stop, (node, shift) = next(self.replay.runs(self.member, self.slot, self.program.slots))
        traced, waiting = self.tracer._traced, [(node, self.slot + shift)]
        while waiting:
            if (*self.key, *waiting[-1]) in traced:
                waiting.pop()
                continue
            operands = self.replay.operands(*waiting[-1])
            if new := [pair for pair in operands if (*self.key, *pair) not in traced]:
                waiting += new
                continue
            parts = [traced[*self.key, *pair] for pair in operands]
            self.tracer._remember((*self.key, *waiting[-1]), self.node(*waiting[-1], parts))
        term, run = traced[*self.key, node, self.slot + shift]
        return term, min(run, (stop - self.slot) * self.unit - self.offset)

    def banked(self) -> Traced:
        terms, run = self.tracer.terms, self.unit - self.offset
        kept = (value for m, value in self.replay.banked.get(self.slot, ()) if m == self.member)
        errors = [self.error(node, self.slot + shift) for node, shift in kept]
        parts = [terms.atom(error, self.dtype) for error in errors] or [terms.zero(self.dtype)]
        return self.tracer._folded("sum", self.dtype, [(part, run) for part in parts])

    def node(self, node: int, position: int, parts: list[Traced]) -> Traced:
        if not parts:
            return self.leaf(self.chips[node], position)
        if self.replay.right[node] == ENCODED:
            term = self.tracer.terms.less(parts[0][0], self.error(node, position), self.dtype)
            return term, min(parts[0][1], self.unit - self.offset)
        return self.tracer._folded(getattr(self.op, "op", "sum"), self.dtype, parts)

    def leaf(self, chip: int, slot: int) -> Traced:
        tracer, (operand,) = self.tracer, self.op.args
        size = tracer.module.types[operand].size
        place = (self.lane * self.program.slots + slot) * self.unit + self.offset
        gathers = isinstance(self.op, ops.AllGather)
        index = place - tracer.seat(self.op.axes, chip)[1] * size if gathers else place
        if 0 <= index < size:
            return tracer.at(operand, chip, index)
        words = f"element {place} of the buffer on chip {chip}, which was never written"
        return tracer._fault("unwritten scratch", chip, words, self.dtype), self.unit - self.offset

    def error(self, node: int, position: int) -> Atom:
        return Atom(claims.error_label(self.op.name), self.group[0], position, (*self.key, node))
