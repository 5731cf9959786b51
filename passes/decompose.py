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
from functools import cache, partial
from itertools import count

from schedc.ir import dtypes, ops
from schedc.ir.builder import Builder, rewrite_stages
from schedc.ir.check import Level, contract
from schedc.ir.codec import Codec
from schedc.ir.inference import payload_bytes
from schedc.ir.module import Module, Type
from schedc.ir.program import Program, registered
from schedc.planners import ALGORITHMS
from schedc.planners.plan import Algorithm, Colour, Plan, Request, Step
from schedc.support.errors import SchedcError, unknown
from schedc.topology.topology import Axes, Topology

TILE = 1024
"""TPUs move arrays in tiles of 8 x 128 elements."""

_SHORT = {"reduce_scatter": "scatter", "all_gather": "gather", "all_reduce": "reduce"}

Emit = Callable[[ops.Collective], str]
"""Adds a collective, or what stands for it, and returns its result."""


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
    return replace(request, compressed=module.compressed_axes(op.axes), wire_itemsize=wire)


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
        return around_fast_axes(builder, op, slow, codec.alignment, again, again)
    return _Splitter(builder, programs, op, plan, codec, slow, total).run()


def _separates(plan: Plan, slow: Axes) -> bool:
    """Whether the plan has steps of their own for the slow axes."""
    steps = (step for colour in plan.colours for step in colour.steps)
    return plan.form == "scatter" and all(len({a in slow for a in s.axes}) == 1 for s in steps)


def around_fast_axes(
    builder: Builder, op: ops.Collective, slow: Axes, alignment: int, inner: Emit, dense: Emit
) -> str:
    """`op` as `inner` along the slow axes and `dense` steps along the others, in the order in
    which the least data crosses the slow ones."""
    fast = tuple(axis for axis in op.axes if axis not in slow)
    if not fast:
        return inner(op)
    topology, (value,) = builder.module.topology, op.args
    if topology.failed_chips and not (
        isinstance(op, ops.AllReduce) and _is_grid(topology, fast, slow)
    ):
        raise SchedcError(
            f"with these failed chips, {type(op).__name__} cannot be compressed along only some of "
            "its axes; drop compress_axes"
        )

    def exact(part: ops.Collective) -> str:
        return dense(replace(part, codec=None) if isinstance(part, ops.Reducing) else part)

    if not isinstance(op, ops.AllReduce):
        steps = [(fast, exact), (slow, inner)]
        return _in_steps(builder, op, steps[::-1] if isinstance(op, ops.Broadcast) else steps)
    if topology.group_size(fast) == 1:
        return inner(replace(op, axes=slow))
    padded = builder.pad(value, topology.group_size(fast) * alignment)
    shard = dense(ops.ReduceScatter((padded,), axes=fast, op=op.op))
    summed = inner(replace(op, args=(shard,), axes=slow))
    return builder.slice(dense(ops.AllGather((summed,), axes=fast)), 0, builder.size(value))


def _is_grid(topology: Topology, fast: Axes, slow: Axes) -> bool:
    """Whether the chips that are left of each group still form whole rows and columns."""
    rows, columns = topology.groups(fast).shape[1], topology.groups(slow).shape[1]
    return bool((topology.group_sizes(fast + slow) == rows * columns).all())


def _in_steps(builder: Builder, op: ops.Collective, steps: Sequence[tuple[Axes, Emit]]) -> str:
    """`op` as a collective of its own kind along the axes of each step, with the rows put in the
    order that each needs. An AllGather mirrors a ReduceScatter, so it takes the steps backwards."""
    (value,), layout = op.args, op.axes
    order = tuple(axis for axes, _ in steps for axis in axes)
    if isinstance(op, ops.ReduceScatter):
        value = builder.reorder(value, op.axes, order)
    elif isinstance(op, ops.AllGather):
        steps, layout = steps[::-1], order
    for axes, emit in steps:
        if isinstance(op, ops.AllToAll):
            leading = axes + tuple(axis for axis in layout if axis not in axes)
            value, layout = builder.reorder(value, layout, leading), leading
        part = op
        if isinstance(op, ops.Broadcast) and axes != op.axes:
            part = op.along(axes, builder.module.topology)
        value = emit(replace(part, args=(value,), axes=axes))
    return builder.reorder(value, layout, op.axes)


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
        builder, op = self.builder, self.op
        if isinstance(op, ops.AllReduce) and self.plan.form == "scatter":
            for step in steps:
                value = self.add(step, ops.ReduceScatter((value,), axes=step.axes, op=op.op))
            return self.spread(value, steps)
        if isinstance(op, ops.AllReduce) and self.plan.form == "gather":
            for step in steps:
                rows, gathered = self.members(step.axes), self.gather(value, [step])
                value = builder.add(ops.Fold((gathered,), rows=rows, op=op.op, axes=step.axes))
            return value
        each = [(step.axes, partial(self.add, step)) for step in steps]
        return _in_steps(builder, replace(op, args=(value,)), each)

    def spread(self, value: str, steps: Sequence[Step]) -> str:
        """Gather the shards of a sum that these steps have scattered."""
        lossy = [step for step in steps if self.is_lossy(step)]
        if self.codec and lossy:
            # The owner decodes its own payload like everyone else, so that replicas are identical.
            length = self.builder.size(value) // _pieces(lossy)
            codec = self.codec.for_chunk(length, self.total)
            value = self.builder.through_payloads(
                value, codec, length, lambda payload: self.gather(payload, lossy)
            )
        return self.gather(value, steps[: len(steps) - len(lossy)])

    def gather(self, value: str, steps: Sequence[Step]) -> str:
        for step in reversed(steps):
            value = self.add(step, ops.AllGather((value,), axes=step.axes))
        return value

    def add(self, step: Step, op: ops.Collective) -> str:
        if self.codec and isinstance(op, ops.ReduceScatter):
            slot = self.builder.size(op.args[0]) // (self.members(step.axes) * step.pieces)
            codec = self.codec.for_chunk(slot, self.total) if self.is_lossy(step) else None
            op = replace(op, codec=codec)
        op = replace(op, using=step.using, pieces=step.pieces, phase=next(self.phases))
        if table := self.plan.written.get(op.opcode):
            op = replace(op, using=registered(named(table, op), self.programs), pieces=1)
        return self.builder.add(op)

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
    phases = (getattr(op, "phase", None) for op in ops.upstream(builder.ops, value).values())
    return max((phase + 1 for phase in phases if phase is not None), default=0)


def _pieces(steps: Sequence[Step]) -> int:
    return math.lcm(*(step.pieces for step in steps))
