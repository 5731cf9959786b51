"""Algorithms that users write as rounds of sends, made into plans and tables like any other's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from schedc.ir import ops, specs
from schedc.ir.analysis import explicit
from schedc.ir.program import DST, SRC, Program
from schedc.planners.plan import Colour, DoesNotApplyError, Plan, Request, Step
from schedc.support.errors import SchedcError
from schedc.topology.topology import Axes, Topology

Rounds = Iterable[Iterable[explicit.Send]]
RoundsWriter = Callable[[specs.Spec, Topology], Rounds]

_LEADING_BITS = 10
"""A shard is padded until only these bits of its length are set. That costs at most 0.2%, and lets
a function halve it again and again."""


@dataclass(frozen=True)
class Registered:
    """A user's function. Its tables are written with the plan, which needs to know their cuts."""

    name: str
    function: RoundsWriter

    def plan(self, request: Request) -> Plan:
        op = request.op
        if request.compressed and request.compressed != op.axes:
            return Plan((Colour((Step(op.axes, self.name),)),))  # It is asked for each part.
        if not isinstance(op, ops.AllReduce):
            return self._plan(request, op)
        halves = request.scattering().op, ops.AllGather(axes=op.axes)
        if request.compressed:
            try:
                return self._plan(request, *halves)
            except DoesNotApplyError as error:
                raise DoesNotApplyError(
                    f"to compress each hop it must also write a ReduceScatter and an AllGather, "
                    f"but {error}"
                ) from error
        try:
            return replace(self._plan(request, op), form="whole")
        except DoesNotApplyError:
            with suppress(DoesNotApplyError):
                if not request.ragged:
                    return self._plan(request, *halves)
            raise

    def _plan(self, request: Request, *parts: ops.Collective) -> Plan:
        """One step, with a table for each of the ops that it becomes."""
        tables = {part.opcode: self._table(request, part) for part in parts}
        shards = replace(request, op=parts[0]).shards
        pieces = math.lcm(*(table.slots // shards for table in tables.values()))
        written = {
            opcode: explicit.recut(table, partial(np.multiply, shards * pieces // table.slots))
            for opcode, table in tables.items()
        }
        return Plan((Colour((Step(request.op.axes, self.name, pieces),)),), written=written)

    def _table(self, request: Request, op: ops.Collective) -> Program:
        topology, spec = request.topology, _spec(request, op)
        groups = list(_groups(topology, op.axes))
        written = {group: self._rounds(spec, group) for group in dict(groups)}
        served, program = next(iter(written.items()))
        if len(written) > 1 or topology.failed_chips:
            tables = [written[group].table.copy() for group, _ in groups]
            for table, (_, chips) in zip(tables, groups, strict=True):
                table[:, [SRC, DST]] = chips[table[:, [SRC, DST]]]
            served, whole = topology, np.concatenate(tables)
            program = Program(self.name, topology.size, program.slots, whole, mesh=True)
        shards = request.members if ops.has_shards(op) else 1
        if request.op.using == ops.KERNEL:
            return explicit.for_kernel(program, shards, served)
        # A codec pads every slot to whole blocks.
        most = shards * request.most_pieces if request.compressed else math.inf
        program = explicit.in_cells(program, shards, most)
        return replace(program, routed=explicit.passes_neighbours(program, served))

    def _rounds(self, spec: specs.Spec, group: Topology) -> Program:
        try:
            program = explicit.program_of(spec, group, self.function(spec, group))
        except DoesNotApplyError as error:
            raise DoesNotApplyError(str(error) or f"it refuses {spec} on the {group}") from error
        except Exception as error:
            why = error if isinstance(error, SchedcError) else f"{type(error).__name__}: {error}"
            raise SchedcError(
                f"algorithm {self.name!r} failed for {spec} on the {group}: {why}"
            ) from error
        return replace(program, name=self.name, mesh=False)


def _spec(request: Request, op: ops.Collective) -> specs.Spec:
    """What the function is asked for. Every member has a whole shard of it, even for an op that
    has no shards."""
    members, codec = request.members, ops.hop_codec(request.op)
    shard = request.size if isinstance(request.op, ops.AllGather) else -(-request.size // members)
    grain = 1 << max(shard.bit_length() - _LEADING_BITS, 0)
    grain = math.lcm(grain, codec.alignment if codec else 1)
    size = -(-shard // grain) * grain * (1 if isinstance(op, ops.AllGather) else members)
    return replace(explicit.spec_of(op, request.dtype, size), axes=None)


def _groups(topology: Topology, axes: Axes) -> Iterator[tuple[Topology, np.ndarray]]:
    """Each group as a topology of its own, with the numbers that its chips have in the whole."""
    if axes == topology.names:
        yield topology, np.arange(topology.size)
        return
    intact = replace(topology, failed_links=(), failed_chips=())
    alone, groups = _along(intact, axes), intact.groups(axes)
    if not topology.has_failures:
        yield alone, groups[0]
        return
    for chips in groups:
        member = {chip: number for number, chip in enumerate(chips.tolist())}
        cut = [(member[a], member[b]) for a, b in topology.failed_links if {a, b} <= member.keys()]
        dead = [member[chip] for chip in topology.failed_chips if chip in member]
        if len(dead) < len(chips):
            cut = [link for link in cut if alone.links.find(*link) >= 0]
            yield alone.without_links(cut).without_chips(dead), chips


def _along(topology: Topology, axes: Axes) -> Topology:
    """These axes of a torus, in this order. One whose twist leads out of them does not wrap."""
    kept = [topology.axis(name) for name in axes]
    twist = np.array(topology.twist or np.zeros((len(topology.dims),) * 2, int))[kept]
    leaves = np.delete(twist, kept, axis=1).any(axis=1)
    twist = twist[:, kept] * np.expand_dims(~leaves, 1)
    part = Topology.torus(
        [topology.dims[axis] for axis in kept],
        wrap=(np.take(topology.wrap, kept) & ~leaves).tolist(),
        names=axes,
        bandwidth=[topology.bandwidth[axis] for axis in kept],
        latency=[topology.latency[axis] for axis in kept],
        overhead=topology.overhead,
        hbm=topology.hbm,
    )
    if twist.any():
        part = part.twisted(tuple(map(tuple, twist.tolist())))
    joined = part.joined(["switch" if j == "network" else j for j in map(topology.join, axes)])
    return replace(joined, part_of=topology.generation)
