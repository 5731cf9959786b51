"""Following one symbolic element of one symbolic chip back through the collective level.

A collective stands for its contract, which its lemma has proved. A sum over a group becomes one
path, in which the digits of the summed member are variables: so nothing here grows with the chips.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import compress, pairwise
from typing import NamedTuple, assert_never

from schedc.ir import ops
from schedc.ir.inference import payload_bytes
from schedc.ir.module import Module
from schedc.verifier import claims
from schedc.verifier.precision import History, joined
from schedc.verifier.symbolic.indices import Case, Form, Frame, IrregularError, Space, Within
from schedc.verifier.tables.lemmas import Lemma, Lemmas

MOST_STEPS = 200_000
"""Ops that read one value twice can double the paths again and again."""
MOST_ROWS = 4


@dataclass(frozen=True)
class Path:
    """`weight` times element `index` on `chip`, in `case`, summed over the digits `summed`.

    Two replicas compute the same expression tree if they agree on the case and on `order`.
    """

    chip: tuple[Form, ...]
    index: Form
    case: Case = field(default_factory=Case)
    weight: Fraction = Fraction(1)
    summed: tuple[int, ...] = ()
    history: History = ()
    order: tuple[Form, ...] = ()

    def after(self, action: str, dtype: str) -> Path:
        return replace(self, history=joined(((action, dtype),), self.history))


class Leaf(NamedTuple):
    """A path that ends in atoms with this label; with None, in zeros."""

    label: str | None
    path: Path


class Walk:
    def __init__(self, module: Module, frame: Frame, lemmas: Lemmas) -> None:
        self.module, self.frame, self.lemmas = module, frame, lemmas
        self.space = Space()
        self.sizes = frame.grid.shape
        self.source = self.digit_variables("m")
        self.rests_on_faults = False
        self._steps = 0

    def digit_variables(self, prefix: str) -> tuple[Form, ...]:
        return tuple(self.space.variable(f"{prefix}{d}", n) for d, n in enumerate(self.sizes))

    def members(self, digits: tuple[int, ...]) -> int:
        return math.prod(self.sizes[digit] for digit in digits)

    def position(self, chip: tuple[Form, ...], digits: tuple[int, ...]) -> Form:
        position = Form()
        for digit in digits:
            position = self.space.join(position, self.sizes[digit], chip[digit])
        return position

    def leaves(self, value: str, path: Path) -> Iterator[Leaf]:
        self._steps += 1
        if self._steps > MOST_STEPS:
            raise IrregularError
        self.lemmas.solver.check_clock()
        module, op = self.module, self.module.body[value]
        dtype, size = module.types[value]
        match op:
            case ops.Cast():
                yield from self.leaves(op.args[0], path.after("cast", dtype))
            case ops.Scale():
                factor = Fraction(op.times, op.over * self.members(self.frame.digits(op.axes)))
                path = path if factor == 1 else path.after("scale", dtype)
                yield from self.leaves(op.args[0], replace(path, weight=path.weight * factor))
            case ops.Slice() | ops.Pad() | ops.Concat():
                yield from self.cut(op, path)
            case ops.Transpose():
                yield from self.leaves(op.args[0], self.transposed(op, size, path))
            case ops.Add():
                for arg in op.args:
                    yield from self.leaves(arg, path.after("sum", dtype))
            case ops.Fold():
                yield from self.folded(op, path)
            case ops.Embed():
                yield from self.embedded(op, path)
            case ops.Decompress():
                yield from self.decoded(op, path)
            case ops.Expand():
                path = self.contract(ops.AllReduce(axes=op.axes), dtype, size, path)
                yield from self.less_error(op, path)
            case ops.Input() | ops.State() | ops.Compress() | ops.Error() | ops.Apply():
                yield Leaf(claims.label(op), path.after("source", dtype))
            case _:
                yield from self.communicated(op, path)

    def contract(self, op: ops.Collective, dtype: str, size: int, path: Path) -> Path:
        """The path into the operand, of `size` elements, from the result of a correct `op`."""
        digits = self.frame.digits(op.axes)
        own, shard = self.position(path.chip, digits), size // self.members(digits)
        if isinstance(op, ops.Reducing):
            if isinstance(op, ops.ReduceScatter):
                path = replace(path, index=self.space.join(own, shard, path.index))
            chip = tuple(self.source[d] if d in digits else at for d, at in enumerate(path.chip))
            return replace(self.summing(path, digits, op.op, dtype), chip=chip)
        if isinstance(op, ops.Broadcast):
            return self.on_member(path, digits, Form(constant=op.root))
        if isinstance(op, ops.AllGather):
            case, member, index = self.space.divide(path.case, path.index, size)
        elif isinstance(op, ops.AllToAll):
            case, member, index = self.space.divide(path.case, path.index, shard)
            index = self.space.join(own, shard, index)
        else:
            assert_never(op)
        return self.on_member(replace(path, case=case, index=index), digits, member)

    def communicated(self, op: ops.Collective, path: Path) -> Iterator[Leaf]:
        lemma = self.lemmas.of(self.module, op)
        if lemma and not lemma.holds:
            self.rests_on_faults = True
            self.avoid_faults(op, lemma, path)
        if isinstance(op, ops.Reducing):
            # Which tree a sum has depends on its slot, perhaps its member, and perhaps its group.
            digits = self.frame.digits(op.axes)
            alike = isinstance(op, ops.AllReduce) and (lemma is None or lemma.identical)
            by_group = lemma and lemma.program.mesh
            matters = (not alike if d in digits else by_group for d in range(len(self.sizes)))
            path = replace(path, order=(*path.order, path.index, *compress(path.chip, matters)))
        path = self.contract(op, *self.module.types[op.args[0]], path)
        lossy = claims.is_lossy(self.module, op)
        yield from self.less_error(op, path) if lossy else self.leaves(op.args[0], path)

    def less_error(self, op: ops.Op, path: Path) -> Iterator[Leaf]:
        """The lossy op's operand, less the error that it makes there."""
        error = path.after("source", self.module.types[op.args[0]].dtype)
        yield Leaf(claims.error_label(op.name), replace(error, weight=-path.weight))
        yield from self.leaves(op.args[0], path)

    def folded(self, op: ops.Fold, path: Path) -> Iterator[Leaf]:
        """Rows that are the members of a group make one path. Other rows make one each."""
        (dtype, size), digits = self.module.types[op.name], self.frame.digits(op.axes)
        if self.members(digits) == op.rows:
            rows = [self.position(self.source, digits)]
            path = self.summing(path, digits, op.op, dtype)
        elif op.rows <= MOST_ROWS:
            rows = [Form(constant=row) for row in range(op.rows)]
            path = path.after(op.op, dtype) if op.rows > 1 else path
        else:
            raise IrregularError
        for row in rows:
            index = self.space.join(row, size, path.index)
            yield from self.leaves(op.args[0], replace(path, index=index))

    def summing(self, path: Path, digits: tuple[int, ...], op: str, dtype: str) -> Path:
        if set(digits) & set(path.summed):
            self.space.demand(path.case)
        return replace(path.after(op, dtype), summed=path.summed + digits) if digits else path

    def on_member(self, path: Path, digits: tuple[int, ...], member: Form) -> Path:
        chip, case = list(path.chip), path.case
        for digit in digits[:0:-1]:
            case, member, chip[digit] = self.space.divide(case, member, self.sizes[digit])
        if digits:
            chip[digits[0]] = member
        return replace(path, chip=tuple(chip), case=case)

    def cut(self, op: ops.Slice | ops.Pad | ops.Concat, path: Path) -> Iterator[Leaf]:
        space, types, edges = self.space, self.module.types, self.module.columns[op.name]
        case, row, column = path.case, Form(), path.index
        if op.rows > 1:
            case, row, column = space.divide(case, column, types[op.name].size // op.rows)
        if isinstance(op, ops.Slice):
            column += op.start
        low, high = space.bounds(case, column)
        first, last = max(bisect_right(edges, low) - 1, 0), bisect_right(edges, high)
        parts = zip(op.args[first:last], pairwise(edges[first : last + 1]), strict=True)
        reached = [(arg, a, b) for arg, (a, b) in parts if max(a, low) < min(b, high + 1)]
        # Whatever lies outside the parts that are followed, such as padding, must be out of reach.
        followed = (reached[0][1], reached[-1][2]) if reached else (0, 0)
        space.demand(case, Within(column, *followed))
        for arg, start, stop in reached:
            alone = len(reached) == 1 and start <= low and high < stop
            if inside := case if alone else space.given(case, Within(column, start, stop)):
                at, length = column - start, stop - start
                index = space.join(row, length, at if alone else space.named(inside, at, length))
                yield from self.leaves(arg, replace(path, case=inside, index=index))

    def transposed(self, op: ops.Transpose, size: int, path: Path) -> Path:
        block = size // math.prod(op.shape)
        case, rest, offset = self.space.divide(path.case, path.index, block)
        digits = {}
        for axis in op.order[:0:-1]:
            case, rest, digits[axis] = self.space.divide(case, rest, op.shape[axis])
        digits[op.order[0]], row = rest, Form()
        for axis, length in enumerate(op.shape):
            row = self.space.join(row, length, digits[axis])
        return replace(path, case=case, index=self.space.join(row, block, offset))

    def embedded(self, op: ops.Embed, path: Path) -> Iterator[Leaf]:
        dtype, shard = self.module.types[op.args[0]]
        case, member, index = self.space.divide(path.case, path.index, shard)
        own = self.position(path.chip, self.frame.digits(op.axes))
        yield Leaf(None, path.after("zero", dtype))
        if inside := self.space.given(case, Within(member - own)):
            yield from self.leaves(op.args[0], replace(path, case=inside, index=index))

    def decoded(self, op: ops.Decompress, path: Path) -> Iterator[Leaf]:
        """The first byte of a payload shows where it was made. Every other must come from there."""
        space, width = self.space, payload_bytes(op.codec, op.length)
        case, row, column = space.divide(path.case, path.index, op.length)
        byte = space.variable(f"b{len(space.ranges)}", width)
        for encoder, first in self.payloads(op, Path(path.chip, row * width, case)):
            case, origin, _ = space.divide(first.case, first.index, width)
            for other, each in self.payloads(op, Path(path.chip, row * width + byte, case)):
                if other != encoder:
                    space.demand(each.case)
                wanted = origin * width + byte, *first.chip
                for due, found in zip(wanted, (each.index, *each.chip), strict=True):
                    space.demand(each.case, Within(due - found))
            index = space.join(origin, op.length, column)
            path_in = replace(path, chip=first.chip, index=index, case=case)
            yield from self.less_error(encoder, path_in.after("cast", op.dtype))

    def payloads(self, op: ops.Decompress, path: Path) -> Iterator[tuple[ops.Op, Path]]:
        for label, end in self.leaves(op.args[0], path):
            encoder = claims.labelled(self.module, label)
            if encoder and claims.same_format(encoder, op) and len(end.history) == 1:
                yield encoder, end
            else:
                self.space.demand(end.case)

    def avoid_faults(self, op: ops.Collective, lemma: Lemma, path: Path) -> None:
        """Demand that no wrong cell is read, so that z3 finds an output that reads one."""
        program, digits = lemma.program, self.frame.digits(op.axes)
        unit, own = program.unit(self.module.width(op)), self.position(path.chip, digits)
        place = path.index
        if isinstance(op, ops.ReduceScatter):
            place += own * self.module.types[op.name].size
        for member, start, stop in lemma.faults:
            reads = [Within(place, start * unit, stop * unit)]
            if not program.mesh:
                reads.append(Within(own - member))
            elif point := self.frame.point(member):
                reads += [Within(at - digit) for at, digit in zip(path.chip, point, strict=True)]
            else:
                continue
            self.space.demand(Case((*path.case.conditions, *reads)))
