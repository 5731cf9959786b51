"""MSCCL XML to a module. See docs/formats.md."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import permutations

import numpy as np

from schedc.ir.analysis.explicit import from_program, width
from schedc.ir.device.moves import NONE, TICKS, Flow, merged, moves_of, packed
from schedc.ir.device.msccl import RECEIVES, SENDS, Algo, Buffers, Order
from schedc.ir.module import Module
from schedc.ir.program import ADD, WRITE, Program
from schedc.ir.specs import Broadcast, Spec
from schedc.support import limits
from schedc.support.errors import SchedcError
from schedc.topology.links import DEFAULT_BANDWIDTH, DEFAULT_LATENCY
from schedc.topology.topology import Topology

_FULLY_CONNECTED = 1024
"""The most GPUs for which the default topology lists every pair: a million links."""


def to_module(algo: Algo, order: Order, spec: Spec | None, topology: Topology | None) -> Module:
    """The schedule that the file describes, right or wrong.

    By default a chunk is one float32 and the topology is fully connected.
    """
    spec, topology = spec or _default_spec(algo), topology or _default_topology(algo)
    groups, chunks = _fitting_groups(algo, spec, topology), algo.buffers.chunks
    table = _table(_timed(_flow(order, algo.buffers)), chunks, groups)
    program = Program("msccl", topology.size, chunks, table, mesh=True, routed=True)
    name = algo.header.get("name")
    return from_program(spec, topology, program, f"msccl:{name}" if name else "msccl")


def _default_spec(algo: Algo) -> Spec:
    shape = (algo.buffers.size("i"),)
    if algo.buffers.collective is not Broadcast:
        return algo.buffers.collective(shape)
    receivers = {tb.gpu for tb in algo.blocks if any(step.type in RECEIVES for step in tb.steps)}
    root = min(set(range(algo.buffers.ngpus)) - receivers, default=0)
    return Broadcast(shape, root=int(algo.header.get("root", root)))


def _default_topology(algo: Algo) -> Topology:
    ngpus = algo.buffers.ngpus
    if ngpus <= _FULLY_CONNECTED:
        pairs = list(permutations(range(ngpus), 2))
    else:
        used = {(block.gpu, block.send) for block in algo.blocks if block.send >= 0}
        pairs = sorted(used | {(b, a) for a, b in used})
    edges = tuple((a, b, DEFAULT_BANDWIDTH, DEFAULT_LATENCY) for a, b in pairs)
    return replace(Topology.torus((ngpus,), wrap=False), edges=edges)


def _fitting_groups(algo: Algo, spec: Spec, topology: Topology) -> np.ndarray:
    """The chips that play the file's GPUs: a row for each group of the spec."""
    buffers, name = algo.buffers, algo.buffers.collective.__name__
    if not isinstance(spec, buffers.collective):
        raise SchedcError(f"the file's collective is {name}, but spec is {spec}; pass such a spec")
    if isinstance(spec, Broadcast) and (root := algo.number("root")) not in (None, spec.root):
        raise SchedcError(f"the file's root is {root}, but that of spec is {spec.root}")
    axes = spec.axes_in(topology)
    if (members := topology.group_size(axes)) != buffers.ngpus:
        raise SchedcError(
            f"the file is for {buffers.ngpus} gpus, but {spec} on a {topology} runs among "
            f"{members} chips; pass a topology or axes with {buffers.ngpus}"
        )
    if spec.size == 0 or width(spec, topology) % buffers.chunks:
        raise SchedcError(
            f"the file cuts its input into {buffers.size('i')} equal chunks, but {spec} has "
            f"{spec.size} elements; use a shape with a multiple of {buffers.size('i')}, such as "
            f"({max(1, math.ceil(spec.size / buffers.size('i'))) * buffers.size('i')},)"
        )
    return topology.groups(axes)


def _flow(order: Order, buffers: Buffers) -> Flow:
    """Run the steps on values. A value's time is, for now, the round in which its step ends.

    A message takes one round, and nothing else takes any. A block sends one message a round, so
    that a pipeline stays one, unless the file names the round. That can only delay a message.
    """
    flow, slots = Flow(), replace(buffers, inplace=True)
    held: list[dict[int, int]] = [{} for _ in range(buffers.ngpus)]
    for gpu, chunks in enumerate(held):
        for address, slot in zip(buffers.span(gpu, "i"), slots.span(gpu, "i"), strict=True):
            chunks[address] = flow.add(gpu, address)
            flow.inputs[chunks[address]] = slot

    def load(gpu: int, addresses: range) -> list[int]:
        chunks = held[gpu]
        for address in addresses:
            if address not in chunks:
                chunks[address] = flow.add(gpu, address)
        return [chunks[address] for address in addresses]

    ends = [0] * (len(order.steps) + 1)  # The last stands for step -1.
    in_flight: dict[int, tuple[int, list[int]]] = {}
    last_sent: dict[tuple[int, int], int] = {}
    for number in order.sequence:
        step, (previous, dependency, sender) = order.steps[number], order.causes(number)
        arrival, message = in_flight.pop(sender, (0, []))
        ends[number] = end = max(ends[previous], ends[dependency], arrival)
        gpu, (reads, writes) = step.gpu, buffers.operands(step)
        values = load(gpu, reads)
        if step.type in RECEIVES or step.type == "re":
            sources = values if step.type == "re" else message
            bases = load(gpu, writes) if step.type == "re" else values or [NONE] * step.cnt
            parts = zip(writes or reads, sources, bases, strict=True)
            values = [flow.add(gpu, name, end, source, base) for name, source, base in parts]
            covered = zip(values, map(held[gpu].get, writes), strict=False)
            flow.covers.update((value, old) for value, old in covered if old is not None)
        held[gpu].update(zip(writes, values, strict=False))
        if step.type in SENDS:
            due = step.schedc_round or last_sent.get((gpu, step.tb), 0) + 1
            last_sent[gpu, step.tb] = leaves = max(end + 1, due)
            in_flight[number] = leaves, values
    for gpu in range(buffers.ngpus):
        flow.outputs += zip(load(gpu, buffers.span(gpu, "o")), slots.span(gpu, "o"), strict=True)
    return flow


def _timed(flow: Flow) -> Flow:
    """Messages travel at whole rounds, and local sums at the ticks between them."""
    operands = [operand for value in flow.values for operand in value[2:4] if operand != NONE]
    operands += (value for value, _ in flow.outputs)
    uses = np.bincount(operands, minlength=len(flow.values)).tolist()
    values = flow.values.copy()
    for value, (number, chip, source, base, name) in enumerate(values):
        if source == NONE:
            continue
        time = max(number * TICKS, values[source][0] + 2)
        if base != NONE:
            # A round can add to one place several times, if nobody needs the partial sums.
            chained = values[base][3] != NONE and uses[base] == 1
            time = max(time, values[base][0] + (0 if chained else 2))
        if values[source][1] != chip:
            time += -time % TICKS
        values[value] = time, chip, source, base, name
    covers = {
        new: old
        for new, old in flow.covers.items()
        if not uses[old] and values[old][0] < values[new][0]
    }
    return replace(flow, values=values, covers=covers)


def _table(flow: Flow, chunks: int, groups: np.ndarray) -> np.ndarray:
    moves = packed(moves_of(flow, chunks, in_rounds=True), chunks, np.ones(1, np.int64), chunks)
    time, src, dst, start, base, to, count = merged(moves, []).T
    limits.enforce("sends", len(time) * len(groups), limits.SENDS)
    number = np.unique(time, return_inverse=True)[1] + 1
    flags = np.where(base == NONE, WRITE, ADD)
    columns = number, groups[:, src], groups[:, dst], start, start + count, to, flags
    return np.stack(np.broadcast_arrays(*columns), axis=-1)
