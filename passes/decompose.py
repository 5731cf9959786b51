"""Split each collective into colours and per-axis steps, as the module's algorithm plans.

    %1 = all_reduce %0 axes=[x,y]

becomes

    %1 = reduce_scatter %0 axes=[x] using=ring phase=0
    %2 = reduce_scatter %1 axes=[y] using=line phase=1
    %3 = all_gather %2 axes=[y] using=line phase=2
    %4 = all_gather %3 axes=[x] using=ring phase=3
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count

from schedc.ir import dtypes, ops
from schedc.ir.builder import Builder, rewrite_stages
from schedc.ir.check import Level, contract
from schedc.ir.codec import Codec
from schedc.ir.inference import payload_bytes
from schedc.ir.module import Module, Type
from schedc.ir.program import Program, registered
from schedc.passes import payloads
from schedc.planners import ALGORITHMS
from schedc.planners.plan import Algorithm, Colour, Plan, Request, Step
from schedc.support.errors import unknown
from schedc.topology.topology import Axes

TILE = 1024
"""TPUs move arrays in tiles of 8 x 128 elements."""

_SHORT = {"reduce_scatter": "scatter", "all_gather": "gather", "all_reduce": "reduce"}


@contract(needs=Level.COMPRESSED, gives=Level.DECOMPOSED)
def decompose(module: Module, algorithm: Algorithm | None = None) -> Module:
    """By default, with the algorithm that the module names."""
    if algorithm is None and module.algorithm not in ALGORITHMS:
        raise unknown("algorithm to decompose by", module.algorithm, ALGORITHMS)
    planner = algorithm or ALGORITHMS[module.algorithm]
    plan = cache(planner.plan)
    programs = dict(module.tables)

    def rule(builder: Builder, op: ops.Op) -> str | None:
        if isinstance(op, ops.Collective) and not (op.using or op.program):
            return _decomposed(builder, plan, programs, op)
        return None

    decomposed = rewrite_stages(module, rule)
    return replace(decomposed, programs=tuple(programs.values()))


def named(table: Program, op: ops.Collective) -> Program:
    """The table under a name that also tells its members and its kind, as "ring3_gather" does."""
    return replace(table, name=f"{table.name}{table.members}_{_SHORT.get(op.opcode, op.opcode)}")


def request_for(module: Module, op: ops.Collective, operand: Type) -> Request:
    op, itemsize = replace(op, args=(), name=""), dtypes.itemsize(operand.dtype)
    request = Request(module.topology, op, operand.size, itemsize, dtype=operand.dtype)
    if not (codec := ops.hop_codec(op)):
        return request
    sample = min(operand.size, 2**16)
    wire = payload_bytes(codec.for_chunk(sample, operand.size), sample) / sample
    return replace(request, compressed=payloads.compressed_axes(module, op), wire_itemsize=wire)


def _decomposed(
    builder: Builder,
    plan_for: Callable[[Request], Plan],
    programs: dict[str, Program],
    op: ops.Collective,
    total: int = 0,
) -> str:
    """`total` is the size of the tensor that the operand is a shard of, if it is one."""
    module, total = builder.module, total or builder.size(op.args[0])
    request = request_for(module, op, builder.types[op.args[0]])
    plan = plan_for(request)
    codec, slow = ops.hop_codec(op), request.compressed

    def again(part: ops.Collective) -> str:
        return _decomposed(builder, plan_for, programs, part, total)

    if codec and slow != op.axes and not _separates(plan, slow):
        return payloads.around_fast_axes(builder, op, slow, codec.alignment, again, again)
    return _Splitter(builder, programs, op, plan, codec, slow, total).run()


def _separates(plan: Plan, slow: Axes) -> bool:
    """Whether the plan has steps of their own for the slow axes."""
    steps = (step for colour in plan.colours for step in colour.steps)
    return plan.form == "scatter" and all(len({a in slow for a in s.axes}) == 1 for s in steps)


@dataclass
class _Splitter:
    builder: Builder
    programs: dict[str, Program]
    op: ops.Collective
    plan: Plan
    codec: Codec | None
    slow: Axes
    total: int

    def run(self) -> str:
        builder, op, (value,) = self.builder, self.op, self.op.args
        rows_in, rows_out = ops.rows(op, builder.module.topology)
        row, first_phase = builder.size(value) // rows_in, _next_phase(builder, value)
        colours = self.plan.colours
        lengths = _lengths(row, [c.share for c in colours], [self.grain(c) for c in colours])
        used = {number: length for number, length in enumerate(lengths) if length}
        padded = builder.pad(value, sum(lengths), rows_in)
        parts = builder.split(padded, list(used.values()), rows_in)
        results = []
        for number, part in zip(used, parts, strict=True):
            self.phases = (first_phase + phase for phase in colours[number].phases or count())
            steps = sorted(colours[number].steps, key=self.is_lossy)
            results.append(self.colour(part, steps))
        return builder.slice(builder.concat(results, rows_out), 0, row, rows_out)

    def grain(self, colour: Colour) -> int:
        """What the length of a colour's part, or of each of its rows, must be a multiple of."""
        grain = _pieces(colour.steps) * (self.codec.alignment if self.codec else 1)
        scatters = isinstance(self.op, ops.AllReduce) and self.plan.form == "scatter"
        return grain * (self.members(self.op.axes) if scatters else 1)

    def colour(self, value: str, steps: Sequence[Step]) -> str:
        """What one colour's steps make of its part of the operand."""
        builder, op, layout = self.builder, self.op, self.op.axes
        order = tuple(axis for step in steps for axis in step.axes)
        match op:
            case ops.AllReduce() if self.plan.form == "scatter":
                return self.scatter_and_gather(value, steps)
            case ops.AllReduce() if self.plan.form == "gather":
                for step in steps:
                    rows, gathered = self.members(step.axes), self.gather(value, [step])
                    value = builder.add(ops.Fold((gathered,), rows=rows, op=op.op, axes=step.axes))
            case ops.ReduceScatter():
                return self.scatter(builder.reorder(value, op.axes, order), steps)
            case ops.AllGather():
                return builder.reorder(self.gather(value, steps), order, op.axes)
            case ops.AllToAll():
                for step in steps:
                    leading = step.axes + tuple(axis for axis in layout if axis not in step.axes)
                    value = self.add(op, builder.reorder(value, layout, leading), step)
                    layout = leading
                return builder.reorder(value, layout, op.axes)
            case _:
                for step in steps:
                    value = self.add(op, value, step)
        return value

    def scatter_and_gather(self, value: str, steps: Sequence[Step]) -> str:
        value = self.scatter(value, steps)
        lossy = [step for step in steps if self.is_lossy(step)]
        if self.codec and lossy:
            # The owner decodes its own payload like everyone else, so that replicas are identical.
            length = self.builder.size(value) // _pieces(lossy)
            codec = self.codec.for_chunk(length, self.total)
            value = payloads.through_payloads(
                self.builder, value, codec, length, lambda payload: self.gather(payload, lossy)
            )
        return self.gather(value, steps[: len(steps) - len(lossy)])

    def scatter(self, value: str, steps: Sequence[Step]) -> str:
        assert isinstance(self.op, ops.Reducing)
        for step in steps:
            op = ops.ReduceScatter(axes=step.axes, op=self.op.op)
            if self.codec and self.is_lossy(step):
                slot = self.builder.size(value) // (self.members(step.axes) * step.pieces)
                op = replace(op, codec=self.codec.for_chunk(slot, self.total))
            value = self.add(op, value, step)
        return value

    def gather(self, value: str, steps: Sequence[Step]) -> str:
        for step in reversed(steps):
            value = self.add(ops.AllGather(axes=step.axes), value, step)
        return value

    def add(self, op: ops.Collective, value: str, step: Step) -> str:
        if isinstance(op, ops.Broadcast) and step.axes != op.axes:
            op = op.along(step.axes, self.builder.module.topology)
        op = replace(op, args=(value,), axes=step.axes, using=step.using, pieces=step.pieces)
        if table := self.plan.written.get(op.opcode):
            op = replace(op, using=registered(named(table, op), self.programs), pieces=1)
        return self.builder.add(replace(op, phase=next(self.phases)))

    def members(self, axes: Axes) -> int:
        return self.builder.module.topology.group_size(axes)

    def is_lossy(self, step: Step) -> bool:
        return step.axes[0] in self.slow


def _lengths(size: int, shares: Sequence[float], grains: Sequence[int]) -> list[int]:
    """Multiples of the grains, in proportion to the shares, that add up to `size` or just over."""
    lengths: list[int] = []
    for number, grain in enumerate(grains, 1):
        is_last = number == len(grains)
        end = size if is_last else min(size, round(size * sum(shares[:number]) / sum(shares)))
        due = max(0, end - sum(lengths))
        if not is_last or due % grain:
            # Whole tiles, as far as they cost less than one part in 500; never the only padding.
            room = size // (500 * len(grains) * grain)
            grain *= min(TILE, 1 << max(room.bit_length() - 1, 0))
        lengths.append(-(-due // grain) * grain)
    return lengths


def _next_phase(builder: Builder, value: str) -> int:
    """The first phase after those of all the collectives that a value waits for."""
    behind, fresh = set[str](), {value}
    while fresh:
        behind |= fresh
        fresh = {arg for name in fresh for arg in builder.ops[name].args} - behind
    phases = (getattr(builder.ops[name], "phase", None) for name in behind)
    return max((phase + 1 for phase in phases if phase is not None), default=0)


def _pieces(steps: Sequence[Step]) -> int:
    return math.lcm(*(step.pieces for step in steps))
