"""Write out each kernel as a region: its pattern, applied to every stripe at once.

    %1 = all_reduce %0 axes=[x] using=kernel

becomes

    %1 = pad %0 length=3072
    %2 = transpose %1 shape=[1,3,1] order=[0,2,1]
    %3 = all_reduce %2 axes=[x] program=packed2_reduce
    %4 = transpose %3 shape=[1,1,3] order=[0,2,1]
    %5 = slice %4 start=0 stop=3000
    kernel %0 -> %5 rows=8

The result is ordinary IR, so the interpreter and the proof see the very cells, and the very blocks
of a codec, that the kernel works on. Casts and a mean's division move inside where they can.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from schedc.ir import ops, specs
from schedc.ir.analysis import explicit
from schedc.ir.builder import Builder, collective_of, from_specs, map_stages
from schedc.ir.check import Level, contract
from schedc.ir.codec import Codec
from schedc.ir.inference import Type, payload_bytes
from schedc.ir.module import Body, Module
from schedc.ir.program import DST, ENCODE, FLAGS, SRC, Program, registered
from schedc.ir.region import LANES, Region, Tuning
from schedc.passes.decompose import decompose
from schedc.passes.lower import lower
from schedc.passes.simplify import simplify
from schedc.planners import TABLES
from schedc.planners.plan import Algorithm, DoesNotApplyError, Request, TableWriter
from schedc.topology.topology import Topology


def planned(algorithm: Algorithm, request: Request) -> Module:
    """The algorithm's answer to a request of a stripe's size, with as few cells as it allows."""
    plan, op, topology = algorithm.plan(request), request.op, request.topology
    grain = math.lcm(*(step.pieces for colour in plan.colours for step in colour.steps))
    scatters = isinstance(op, ops.AllReduce) and plan.form == "scatter"
    cells = grain * len(plan.colours) * (request.members if scatters else 1)
    spec = explicit.spec_of(op, "float32", cells * ops.rows(op, topology)[0])
    module = from_specs([spec], topology, algorithm.name)
    enlarged = max(1, request.size // module.specs[0].size)

    def at_full_size(writer: TableWriter) -> TableWriter:
        return lambda step: writer(replace(step, size=step.size * enlarged))

    writers = {name: at_full_size(write) for name, write in {**TABLES, **algorithm.tables}.items()}
    return simplify(lower(decompose(module, replace(algorithm, plan=lambda _: plan)), writers))


def own(module: Module) -> Module:
    """The pattern of a schedule's explicit rounds."""
    (spec,), topology, program = module.specs, module.topology, explicit.flatten(module)
    op = collective_of(spec, topology, "")
    shards = topology.group_size(op.axes) if ops.has_shards(op) else 1
    cut = explicit.for_kernel(program, shards, topology)
    cells = cut.slots // shards * ops.rows(op, topology)[0]
    small = replace(spec, shape=(cells,), dtype="float32")
    if isinstance(small, specs.Reduction):
        small = replace(small, op=small.combiner, accumulate=None)
    return explicit.from_program(small, topology, cut, module.algorithm)


@dataclass(frozen=True)
class Job:
    """What one kernel has to do: `before`, `op` and `after` in a row. The ops have no names."""

    topology: Topology
    operand: Type
    before: tuple[ops.Op, ...]
    op: ops.Collective
    after: tuple[ops.Op, ...]
    codec: Codec | None

    @property
    def shards(self) -> int:
        """The rows of the operand."""
        return ops.rows(self.op, self.topology)[0]

    @property
    def dtypes(self) -> set[str]:
        casts = (op for op in (*self.before, *self.after) if isinstance(op, ops.Cast))
        return {self.operand.dtype, *(op.dtype for op in casts)}


Chooser = Callable[[Job], tuple[Module, Tuning]]
"""Gives a job its pattern and its tuning."""


@contract(needs=Level.LOWERED)
def stripe(module: Module, codec: Codec | None, choose: Chooser) -> Module:
    programs = dict(module.tables)
    striped = map_stages(module, lambda stage: _striped(stage, codec, choose, programs))
    return replace(striped, programs=tuple(programs.values()))


def alone(job: Job, pattern: Module, tuning: Tuning) -> Module:
    """A module that holds just this job's region, for timing it."""
    spec = specs.AllReduce((job.operand.size,), job.operand.dtype)
    writer = _Writer(Builder(Module(job.topology, (spec,), Body((), ()))), {})
    result = writer.region(writer.builder.add(ops.Input()), job, pattern, tuning)
    body = replace(writer.builder.body([result]), kernels=tuple(writer.regions))
    return replace(writer.builder.module, body=body, programs=tuple(writer.programs.values()))


def collapsed(module: Module) -> Module:
    """The module with one op for each region, as the code round the kernels sees it. Its kind
    says only how long the result is."""
    return map_stages(module, _collapsed).pruned()


def _collapsed(module: Module) -> Body:
    body, types = module.body, module.types
    calls: dict[str, ops.Op] = {}
    for region in body.kernels:
        inside = body.inside(region)
        used = {axis for op in inside if isinstance(op, ops.Collective) for axis in op.axes}
        axes = tuple(axis for axis in module.topology.names if axis in used)
        growth = types[region.result].size - types[region.operand].size
        kind = ops.AllReduce if growth == 0 else ops.AllGather if growth > 0 else ops.ReduceScatter
        calls[region.result] = kind((region.operand,), region.result, axes=axes, using=ops.KERNEL)
    outer = Body(tuple(calls.get(op.name, op) for op in body.ops), body.outputs, body.keeps)
    return replace(outer, ops=outer.live)


def _striped(
    module: Module, codec: Codec | None, choose: Chooser, programs: dict[str, Program]
) -> Body:
    chains = [_chain(module, op) for op in module.body.collectives if op.using == ops.KERNEL]
    ends = {chain[-1].name: chain for chain in chains}
    absorbed = {op.name for chain in chains for op in chain[:-1]}
    writer = _Writer(Builder(module), programs)

    def rule(builder: Builder, op: ops.Op) -> str | None:
        if op.name in absorbed:
            return op.args[0]
        if op.name not in ends:
            return None
        chain = [replace(link, args=(), name="") for link in ends[op.name]]
        at, collective = next((i, c) for i, c in enumerate(chain) if isinstance(c, ops.Collective))
        before, after = tuple(chain[:at]), tuple(chain[at + 1 :])
        inside = None if _gathers_replicas(module, ends[op.name][at]) else codec
        job = Job(module.topology, builder.types[op.args[0]], before, collective, after, inside)
        return writer.region(op.args[0], job, *choose(job))

    body = writer.builder.finish(module.body, writer.builder.copy(module.body, rule))
    return replace(body, kernels=tuple(writer.regions))


def _gathers_replicas(module: Module, op: ops.Op) -> bool:
    """Whether every slice gathers the same values. Were each to encode them for itself, their
    errors could not be proved alike, so these travel dense."""
    earlier = (e for e in module.body.behind(op.args[0]) if isinstance(e, ops.Collective))
    return isinstance(op, ops.AllGather) and any(e.using != ops.KERNEL for e in earlier)


def _chain(module: Module, op: ops.Collective) -> list[ops.Op]:
    """The op with as many of the casts and scales round it as end in the type they start from."""
    body, types = module.body, module.types
    chain: list[ops.Op] = [op]
    while isinstance(user := body.sole_user(chain[-1].name), ops.Cast | ops.Scale):
        chain.append(user)
    whole = chain.copy()
    while isinstance(source := body[whole[0].args[0]], ops.Cast | ops.Scale):
        if body.sole_user(source.name) is not whole[0]:
            break
        whole.insert(0, source)
    if types[whole[0].args[0]].dtype == types[whole[-1].name].dtype:
        return whole
    while types[chain[-1].name].dtype != types[op.name].dtype:
        chain.pop()
    return chain


@dataclass
class _Writer:
    builder: Builder
    programs: dict[str, Program]
    regions: list[Region] = field(default_factory=list)

    def region(self, operand: str, job: Job, pattern: Module, tuning: Tuning) -> str:
        add, size = self.builder.add, job.operand.size // job.shards
        cells = pattern.specs[0].size // job.shards
        stripes = -(-size // (cells * tuning.rows * LANES))
        cell = stripes * tuning.rows * LANES
        value = add(ops.Pad((operand,), length=cells * cell, rows=job.shards))
        # An unrolled kernel has one stripe, in which each of the pattern's cells is cut instead.
        dealt = (1, stripes * cells) if tuning.unrolled else (stripes, cells)
        value = add(ops.Transpose((value,), shape=(job.shards, *dealt), order=(0, 2, 1)))
        for op in job.before:
            value = add(replace(op, args=(value,)))
        value = self.stretched(pattern, value, cell, job.codec)
        for op in job.after:
            value = add(replace(op, args=(value,)))
        shards = self.builder.size(value) // (cells * cell)
        value = add(ops.Transpose((value,), shape=(shards, *dealt[::-1]), order=(0, 2, 1)))
        value = add(ops.Slice((value,), start=0, stop=size, rows=shards))
        self.regions.append(Region(operand, value, tuning))
        return value

    def stretched(self, pattern: Module, entry: str, cell: int, codec: Codec | None) -> str:
        """The pattern with `cell` elements for each of its own. With a codec, sums are encoded
        for each hop, and what is only moved is encoded once."""
        builder = self.builder

        def coded(value: str, wanted: bool) -> str:
            if not codec or (builder.types[value].dtype == "uint8") == wanted:
                return value
            kind = ops.Compress if wanted else ops.Decompress
            return builder.add(kind((value,), codec=codec, length=cell))

        def rule(_: Builder, op: ops.Op) -> str:
            if isinstance(op, ops.Input):
                return entry
            moves = isinstance(op, ops.Collective) and not isinstance(op, ops.Reducing)
            if isinstance(op, ops.Rearranging):
                moves = all(builder.types[arg].dtype == "uint8" for arg in op.args)
            op = replace(op, args=tuple(coded(arg, moves) for arg in op.args))
            length = payload_bytes(codec, cell) if codec and moves else cell
            if isinstance(op, ops.Pad):
                op = replace(op, length=op.length * length)
            elif isinstance(op, ops.Slice):
                op = replace(op, start=op.start * length, stop=op.stop * length)
            elif isinstance(op, ops.Collective):
                op = self.tabled(op, pattern, None if moves else codec)
            return builder.add(op)

        return coded(builder.copy(pattern.body, rule)[pattern.body.outputs[0]], False)

    def tabled(self, op: ops.Collective, pattern: Module, codec: Codec | None) -> ops.Collective:
        program = pattern.program(op)
        assert program is not None
        if codec:
            if not isinstance(op, ops.ReduceScatter):
                raise DoesNotApplyError("only a ReduceScatter can encode its hops")
            table = program.table.copy()
            table[table[:, SRC] != table[:, DST], FLAGS] |= ENCODE
            program = replace(program, name=f"{program.name}_lossy", table=table)
            op = replace(op, codec=codec)
        return replace(op, program=registered(program, self.programs), phase=None, after=None)
