"""Plays a trace on symbols. A trace without races ends alike in every order, so one will do."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, assert_never

import numpy as np

from schedc.ir.device import trace as steps
from schedc.ir.device.trace import Buffer, Combiner, Primitive, Trace, on_chip
from schedc.verifier.functions.events import Events, Turns
from schedc.verifier.functions.terms import IS_FINITE, SELECT, UNWRITTEN, Arrays, Runs, Term, zipped
from schedc.verifier.precision import is_whole

BANDS = 16
"""The most runs of rows that are folded one by one."""
_EFFECTS = steps.Store | steps.Copy | steps.Leave | steps.Exchange


@dataclass(frozen=True, eq=False)
class _Payload:
    format: Hashable
    plain: Runs
    widths: tuple[int, ...]


class Dataflow:
    """With `bit_for_bit`, terms that XLA may round differently are told apart."""

    def __init__(self, events: Events, arrays: Arrays, bit_for_bit: bool = False) -> None:
        self.trace = trace = events.trace
        self.check_clock, self.arrays, self.terms = events.check_clock, arrays, arrays.terms
        self._values: list[dict[int, Runs]] = [{} for _ in trace.names]
        self._memory: list[dict[Buffer, Runs]] = [{} for _ in trace.names]
        self._payloads: dict[Hashable, _Payload] = {}
        self._products = _products(trace) if bit_for_bit else set()
        self._takers = np.zeros((trace.chips, len(trace.steps)), bool)
        """Nobody takes a step that no result can depend on, such as those of a codec's noise."""
        self._last_uses: dict[int, tuple[int, ...]] = {}
        """For each step that is taken, the values that no later one reads."""
        needed, kept = set(trace.results), {value for value, _, _ in trace.replicas}
        for at in reversed(range(len(trace.steps))):
            if at in needed or isinstance(trace.steps[at], _EFFECTS):
                self._takers[:, at] = trace.takers[at]
                self._last_uses[at] = tuple(set(trace.operands[at]) - needed - kept)
                needed.update(trace.operands[at])
        self._used = needed.difference(trace.results)

    def results(self, turns: Turns) -> list[list[Runs]]:
        """For each result of the function, what each chip holds."""
        trace, at = self.trace, 0
        while at < len(trace.steps):
            if at in turns:
                reached = [at] * trace.chips
                for chip, stop in turns[at]:
                    taken = reached[chip] + np.flatnonzero(self._takers[chip, reached[chip] : stop])
                    self._run([chip], taken.tolist())
                    reached[chip] = stop
                at = max(reached) - 1
            elif isinstance(step := trace.steps[at], steps.Exchange):
                self._exchange(step, at)
            else:
                self._run(np.flatnonzero(self._takers[:, at]).tolist(), [at])
            at += 1
        return [[values[value] for values in self._values] for value in trace.results]

    def replicas(self) -> Iterator[tuple[list[Runs], str]]:
        """After `results`: copies that are called equal on the way to those, and at which line."""
        for value, rows, source in self.trace.replicas:
            for row in rows.tolist() if value in self._used else ():
                yield [self._values[chip][value] for chip in row], source

    def combine(self, op: Combiner, a: Runs, b: Runs) -> Runs:
        if len(a.starts) == 1 == len(b.starts):
            return Runs(a.size, [0], [self.terms.combined(op, a.firsts[0], b.firsts[0])])
        self.arrays.count(made := zipped(partial(self.terms.combined, op), a, b))
        return made

    def scaled(self, runs: Runs, factor: Any) -> Runs:
        return runs.mapped(lambda term: self.terms.scaled(term, factor))

    def _run(self, chips: list[int], taken: list[int]) -> None:
        self.check_clock()
        for at in taken:
            step, operands = self.trace.steps[at], self.trace.operands[at]
            for chip in chips:
                values = self._values[chip]
                # A value of a branch that the chip did not take is absent, and is not chosen.
                if (made := self._take(step, [*map(values.get, operands)], chip, at)) is not None:
                    values[at] = made
                for value in self._last_uses[at]:
                    values.pop(value, None)

    def _take(self, step: steps.Step, given: list[Any], chip: int, at: int) -> Runs | None:
        """The most frequent steps come first."""
        arrays, terms, trace = self.arrays, self.terms, self.trace
        size, dtype = trace.sizes[at], trace.dtypes[at]
        match step:
            case steps.Load():
                return arrays.read(self._buffer(chip, step.buffer), step.window, chip)
            case steps.Store():
                if trace.holder(chip, step.buffer) == chip:
                    arrays.write(self._buffer(chip, step.buffer), step.window, chip, given[0])
            case steps.Apply():
                terms.source = trace.sources[at]
                return self._apply(step, given, chip, at)
            case steps.Read():
                return arrays.read(given[0], step.window, chip)
            case steps.Update():
                made = Runs(size, given[0].starts.copy(), given[0].firsts.copy())
                arrays.write(made, step.window, chip, given[1])
                return made
            case steps.Copy((source, read, _), (target, written, _), peer):
                owner = chip if peer is None else on_chip(peer, chip)
                moved = arrays.read(self._buffer(chip, source), read, chip)
                if source.dtype != target.dtype and source.itemsize == target.itemsize:
                    moved = moved.mapped(partial(terms.bitcast, dtype=target.dtype))
                elif source.dtype != target.dtype:
                    terms.source = f"at {trace.sources[at]}, a DMA joins buffers of different types"
                    call = steps.Call(Primitive("DMA", (target, at)), terms.source)
                    moved = Runs.of(written.on(chip).size, self._whole(call, [moved], target.dtype))
                arrays.write(self._buffer(owner, target), written, chip, moved)
            case steps.Join():
                return arrays.join(given)
            case steps.Choose(pattern):
                return arrays.join(given[k].cut(a, b - a) for a, b, k in pattern.on(chip))
            case steps.Constant(pattern):
                constant = partial(terms.make, "constant", dtype)
                return arrays.join(Runs.of(b - a, constant(k)) for a, b, k in pattern.on(chip))
            case steps.Argument(number, is_global):
                holder = None if is_global else chip - chip % trace.cores
                return Runs.of(size, self._leaf("input", dtype, (number, holder)))
            case steps.Blank(doubt):
                term = terms.make("blank", dtype, f"the array made at {trace.sources[at]}")
                return Runs.of(size, terms.over("doubt", dtype, term, doubt) if doubt else term)
            case steps.Opaque(reason):
                return Runs.of(size, self._leaf("opaque", dtype, reason))
            case steps.Doubt(reason, chips):
                doubted = partial(terms.over, "doubt", dtype, detail=reason)
                return given[0].mapped(doubted) if chips[chip] else given[0]
            case steps.Fold():
                terms.source = trace.sources[at]
                return self._fold(step, given, size, dtype)
            case steps.Call():
                terms.source = step.reason
                return Runs.of(size, self._whole(step, given, dtype))
            case steps.Encode():
                return self._encode(step, given[0], (chip, at) if step.random else None)
            case steps.Decode():
                return arrays.join(self._decode(step, given, row, at) for row in range(step.rows))
            case steps.Leave(buffers):
                for buffer in buffers:
                    if not buffer.is_shared:  # The other core may still read it.
                        self._memory[chip].pop(buffer, None)
            case _:
                raise AssertionError(f"{step} is taken elsewhere")
        return None

    def _leaf(self, kind: Any, dtype: str, detail: Hashable) -> Term:
        return self.terms.make(kind, dtype, detail)

    def _fold(self, step: steps.Fold, operands: list[Runs], size: int, dtype: str) -> Runs:
        """Rows of one term, wherever they lie in it, give rows of one fold. So the blocks of a
        tiled matmul differ only in their offsets."""
        (_, inner, columns), left, right = step.lengths, operands[0].coalesced(), operands[1:]
        is_batched = right and right[0].size > inner * columns
        is_plain = len(left.starts) <= BANDS and len(set(left.terms)) == 1
        if is_batched or not is_plain or any(start % inner for start in left.starts):
            return Runs.of(size, self._whole(step, operands, dtype))
        made = Runs(size, [start // inner * columns for start in left.starts], [])
        for term, offset in left.firsts:
            row, column = divmod(offset, inner)
            fold = self._whole(step, [Runs.of(left.size, term, column), *right], dtype)
            made.firsts.append((fold, row * columns))
        return made

    def _whole(self, step: steps.Fold | steps.Call, operands: list[Runs], dtype: str) -> Term:
        """The term of a step whose elements each depend on many of the operands'."""
        shared = tuple(map(self.arrays.shared, operands))
        if len(shared) == 1 and [term.kind for term in shared[0].terms] == ["blank"]:
            return self.terms.make("blank", dtype, shared[0].terms[0].detail)
        if isinstance(step, steps.Fold):
            term = self.terms.make("fold", dtype, (*step, shared))
        else:
            term = self.terms.make("call", dtype, (step.primitive, shared))
        return term.holds(inner for operand in shared for inner in operand.terms)

    def _buffer(self, chip: int, buffer: Buffer) -> Runs:
        memory = self._memory[self.trace.holder(chip, buffer) if buffer.is_shared else chip]
        if buffer not in memory:
            blank = self.terms.make("blank", buffer.dtype, buffer.name)
            memory[buffer] = Runs.of(math.prod(buffer.shape), blank)
        return memory[buffer]

    def _apply(self, step: steps.Apply, given: list[Runs], chip: int, at: int) -> Runs:
        terms, dtype, operands = self.terms, self.trace.dtypes[at], self.trace.operands[at]
        if step.operation in ("sum", "sub") and not self._products.isdisjoint(operands):
            own, pairs = partial(self._fused, chip), zip(operands, given, strict=True)
            given = [x.mapped(own) if value in self._products else x for value, x in pairs]
        first = given[0]
        match step.operation:
            case "sum" | "prod" | "max" | "min" as op:
                for other in given[1:]:
                    first = self.combine(op, first, other)
                return first if step.ordered else self._unordered(first, at)
            case "sub":
                return self.combine("sum", first, self.scaled(given[1], -1))
            case "neg":
                return self.scaled(first, -1)
            case "cast":
                return first.mapped(lambda term: terms.cast(term, dtype))
            case "bitcast":
                return first.mapped(lambda term: terms.bitcast(term, dtype))
            case "div":
                return zipped(terms.divided, *given)
            case "select":
                return zipped(terms.selected, *given)
            case Primitive() as primitive:
                return zipped(partial(terms.applied, primitive, dtype), *given)
            case _:
                assert_never(step.operation)

    def _fused(self, chip: int, product: Term) -> Term:
        """XLA may add a chip's own product without rounding it. Another chip gets it rounded."""
        is_exact = product.kind == "scale" and math.frexp(abs(product.detail))[0] == 0.5
        if product.fixed or is_exact or not product.mixed:
            return product
        return self.terms.over("unordered", product.dtype, product, ("fused", chip))

    def _unordered(self, runs: Runs, at: int) -> Runs:
        over = partial(self.terms.over, "unordered")
        return runs.mapped(lambda term: term if term.fixed else over(term.dtype, term, at))

    def _exchange(self, step: steps.Exchange, at: int) -> None:
        self.check_clock()
        (operand,), values = self.trace.operands[at], self._values
        given = [held.pop(operand) if self._last_uses[at] else held[operand] for held in values]
        if isinstance(step, steps.Permute):
            zeros = Runs.of(given[0].size, self.terms.zero(self.trace.dtypes[at]))
            for held, sender in zip(values, step.senders.tolist(), strict=True):
                held[at] = zeros if sender < 0 else given[sender]
            return
        for group in step.groups.tolist():
            inputs = [given[chip] for chip in group]
            made = self.collective(step.kind, inputs, step.combiner, step.root, at)
            for chip, runs in zip(group, made, strict=True):
                values[chip][at] = runs

    def collective(
        self, kind: str, given: list[Runs], combiner: Combiner, root: int, at: int = -1
    ) -> list[Runs]:
        """What each kind of collective means: from its members' inputs, their results."""
        members, part = range(len(given)), given[0].size // len(given)
        if kind in ("all_reduce", "reduce_scatter"):
            given = [self._unordered(reduce(partial(self.combine, combiner), given), at)]
        if kind in ("reduce_scatter", "all_to_all"):
            return [self.arrays.join(x.cut(m * part, part) for x in given) for m in members]
        return [given[root] if kind == "broadcast" else self.arrays.join(given)] * len(members)

    def _encode(self, step: steps.Encode, operand: Runs, noise: Hashable) -> Runs:
        """Equal rows give equal payloads, unless the codec draws on noise."""
        length, payloads = operand.size // step.rows, []
        for row in range(step.rows):
            plain = self.arrays.shared(operand.cut(row * length, length))
            key, new = (plain, noise and (noise, row)), _Payload(step.format, plain, step.widths)
            payloads.append(self._payloads.setdefault((step.format, key), new))
        return self.arrays.join(
            Runs.of(width, self.terms.make("payload", dtype, (payload, number)))
            for number, (width, dtype) in enumerate(zip(step.widths, step.dtypes, strict=True))
            for payload in payloads
        )

    def _decode(self, step: steps.Decode, given: list[Runs], row: int, at: int) -> Runs:
        rows, length = step.rows, self.trace.sizes[at] // step.rows
        parts = [x.cut(row * x.size // rows, x.size // rows).coalesced() for x in given]
        payload = _whole_payload(parts)
        if payload is None or (payload.format, payload.plain.size) != (step.format, length):
            return Runs.of(length, self._misread(parts, self.trace.sources[at]))
        make, error = self.terms.make, self.terms.make("error", "float32", payload)
        lossy = [
            (make("lossy", term.dtype, None, ((term, 0), (error, start - offset))), offset)
            for start, (term, offset) in payload.plain
        ]
        return Runs(length, payload.plain.starts, lossy)

    def _misread(self, parts: Sequence[Runs], source: str) -> Term:
        found = [term for part in parts for term in part.terms]
        for term in found:
            if term.kind in ("opaque", "blank"):
                return self.terms.make(term.kind, "float32", term.detail)
        if any(term.kind not in ("payload", "constant") for term in found):
            return self.terms.make("opaque", "float32", f"at {source}, a payload was not followed")
        why = f"what is decoded at {source} is not one whole payload of that codec"
        return self.terms.make("misread", "float32", why)


class Writtenness(Dataflow):
    """Only follows what may come from memory that was never written. All else is one term."""

    def combine(self, op: Combiner, a: Runs, b: Runs) -> Runs:
        return self._mixed([a, b], masks=False)

    def _leaf(self, *_: Any) -> Term:
        return self.terms.make("written", "")

    def _whole(self, step: steps.Fold | steps.Call, operands: list[Runs], dtype: str) -> Term:
        is_suspect = any(map(may_be_blank, operands))
        return super()._whole(step, operands, dtype) if is_suspect else self._leaf()

    def _apply(self, step: steps.Apply, given: list[Runs], chip: int, at: int) -> Runs:
        """A select, or arithmetic on bits, may be there to keep such memory out."""
        keeps = step.operation in ("sum", "sub", "neg", "div", "cast", "bitcast", IS_FINITE)
        on_bits = not keeps and is_whole(self.trace.dtypes[at])
        return self._mixed(given, masks=on_bits or step.operation == "select")

    def _mixed(self, operands: list[Runs], masks: bool) -> Runs:
        def mix(*elements: tuple[Term, int]) -> tuple[Term, int]:
            suspects = [element for element in elements if element[0].origins & UNWRITTEN]
            if not suspects:
                return self._leaf(), 0
            if masks:
                return self.terms.applied(SELECT, "", *suspects)
            blank = [element for element in suspects if element[0].kind == "blank"]
            return reduce(partial(self.terms.combined, "sum"), blank[:1] or suspects)

        if suspects := list(filter(may_be_blank, operands)):
            return zipped(mix, *suspects).coalesced()
        return Runs.of(operands[0].size, self._leaf())


def may_be_blank(runs: Runs) -> bool:
    return any(term.origins & UNWRITTEN for term, _ in runs.firsts)


def _products(trace: Trace) -> set[int]:
    """The values that come from a product of floats without leaving the chip, or being added."""
    found: set[int] = set()
    for at, step in enumerate(trace.steps):
        operation = step.operation if isinstance(step, steps.Apply) else None
        multiplies = operation in ("prod", "div") and not is_whole(trace.dtypes[at])
        passes_on = isinstance(step, steps.Move) or operation in ("cast", "neg")
        if multiplies or (passes_on and not found.isdisjoint(trace.operands[at])):
            found.add(at)
    return found


def _whole_payload(parts: Sequence[Runs]) -> _Payload | None:
    """The payload whose arrays these are, whole and in order."""
    if not all([(term.kind, at) for term, at in part.firsts] == [("payload", 0)] for part in parts):
        return None
    found: list[Any] = [(*part.terms[0].detail, part.size) for part in parts]
    payload: _Payload = found[0][0]
    return payload if found == [(payload, *array) for array in enumerate(payload.widths)] else None
