"""Patterns: what a kernel does to one stripe, as a lowered module with one element to a cell."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from schedc.ir import ops, specs
from schedc.ir.analysis import explicit
from schedc.ir.builder import collective_of, from_specs
from schedc.ir.module import Module
from schedc.ir.program import START, STOP, TO, Program
from schedc.passes.decompose import decompose
from schedc.passes.lower import lower
from schedc.passes.simplify import simplify
from schedc.planners import TABLES
from schedc.planners.plan import Algorithm, Request, TableWriter
from schedc.support import limits
from schedc.topology.topology import Topology

PROPORTIONAL_CELLS = 1024
"""Up to this many, a table's own ranges keep their proportions. Past it each becomes one cell."""
MOST_CUTS = 2**14


def planned(algorithm: Algorithm, request: Request) -> Module:
    """The algorithm's answer to a request of a stripe's size, with as few cells as it allows."""
    plan, op, topology = algorithm.plan(request), request.op, request.topology
    grain = math.lcm(*(step.pieces for colour in plan.colours for step in colour.steps))
    scatters = isinstance(op, ops.AllReduce) and plan.form == "scatter"
    cells = grain * len(plan.colours) * (request.members if scatters else 1)
    module = from_specs([_spec(op, topology, cells)], topology, algorithm.name)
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
    cuts = _cuts(program, shards)
    table = program.table.copy()
    table[:, [START, STOP, TO]] = np.searchsorted(cuts, table[:, [START, STOP, TO]])
    slots = int(np.searchsorted(cuts, program.slots))
    small = replace(spec, shape=(slots // shards * ops.rows(op, topology)[0],), dtype="float32")
    if isinstance(small, specs.Reduction):
        small = replace(small, op=small.combiner, accumulate=None)
    cut = replace(program, slots=slots, table=table)
    return explicit.from_program(small, topology, cut, module.algorithm)


def _cuts(program: Program, shards: int) -> np.ndarray:
    """Places between which every range moves whole, the same in each shard."""
    shard = program.slots // shards
    moves = np.unique(program.table[:, [START, STOP, TO]], axis=0)
    grain = np.gcd.reduce([shard, *moves.ravel()])
    if program.extent // grain <= PROPORTIONAL_CELLS:
        return np.arange(0, program.extent + 1, grain)
    moves = np.vstack([moves, *([0, shard, number * shard] for number in range(shards))])
    start, stop, to = moves.T
    cuts, count = np.unique([start, stop, to, to + stop - start]), 0
    while len(cuts) > count:
        count, found = len(cuts), [cuts]
        limits.enforce("different ranges in a kernel's rounds", count, MOST_CUTS)
        for first, last, there in moves[start != to].tolist():
            for a, b in (first, there), (there, first):
                found.append(cuts[slice(*cuts.searchsorted([a, a + last - first]))] + b - a)
        cuts = np.unique(np.concatenate(found))
    return cuts


def _spec(op: ops.Collective, topology: Topology, cells: int) -> specs.Spec:
    shape = (cells * ops.rows(op, topology)[0],)
    settings = {name: getattr(op, name) for name in ("op", "root") if hasattr(op, name)}
    return specs.SPECS[op.opcode](shape, axes=op.axes, **settings)
