"""The modelled time of emitted `ppermute` code, read from the form that the emitter prints.

The chips go through the rounds in step. A round lasts as long as its busiest link, with every
message padded to the size of its `ppermute`. Memory traffic does not overlap with the rounds, since
each message waits for the sum before it. Each `ppermute` adds a fixed cost, and a profile may slow
it further.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, assert_never

import numpy as np

from schedc.cost import progress, xla
from schedc.cost.bounds import Job
from schedc.cost.estimate import Congestion, Estimate, Limit
from schedc.ir import dtypes, ops
from schedc.ir.device.channels import Channel
from schedc.ir.device.permutes import PermuteBody, Run, Span, Tabled, Travelling
from schedc.ir.inference import payload_bytes
from schedc.ir.module import Module
from schedc.ir.program import ADD
from schedc.topology.topology import Topology


def estimate(
    module: Module, elsewhere: Callable[[ops.Collective], Estimate] | None = None
) -> Estimate:
    """One step, after any warm-up.

    `elsewhere` prices each collective that has no program, by default as one of XLA's.
    """
    topology, body = module.topology, PermuteBody(module)
    transfer, latency, permutes = _on_the_wires(module, body)
    hbm_bytes = _memory_bytes(module, body) + progress.codec_bytes(module)
    fixed = permutes * topology.fixed_costs.permute
    if permutes:
        fixed = max(fixed, topology.fixed_costs.collective)
    busy: dict[Limit, float] = {
        "latency": latency + fixed,
        "links": transfer,
        "memory": hbm_bytes / topology.hbm if topology.hbm else 0.0,
    }
    seconds = sum(busy.values())
    for op in body.computed.values():
        if isinstance(op, ops.Collective):
            other = elsewhere(op) if elsewhere else _by_xla(module, op)
            seconds, hbm_bytes = seconds + other.seconds, hbm_bytes + other.hbm_bytes
            for limit, time in other.busy.items():
                busy[limit] = busy.get(limit, 0.0) + time
    return Estimate(seconds, round(hbm_bytes), busy)


def memory_bytes(module: Module) -> float:
    """The memory traffic of a chip, codecs aside. In each round, that of the busiest."""
    return _memory_bytes(module, PermuteBody(module))


def wire_bytes(module: Module, run: Run, channel: Channel) -> int:
    """The size of a `ppermute`."""
    unit, codec = run.program.unit(module.width(run.op)), ops.hop_codec(run.op)
    if codec and channel.encoded:
        return channel.slots * payload_bytes(codec, unit)
    return channel.slots * _slot_bytes(module, run)


def _by_xla(module: Module, op: ops.Collective) -> Estimate:
    topology, types = module.topology, module.types
    members = topology.groups(op.axes).shape[1]
    if members == 1:
        return Estimate(0.0, 0)
    rate = xla.rate(Job.of(topology, op))
    return xla.of_rate(topology, rate, types[op.args[0]].nbytes, types[op.name].nbytes, members)


class _Load(NamedTuple):
    """The wires that a `ppermute` uses, and for each the seconds per byte and of latency."""

    wires: np.ndarray
    per_byte: np.ndarray
    latency: np.ndarray
    congestion: Congestion


def _load(topology: Topology, src: np.ndarray, dst: np.ndarray) -> _Load:
    """Of one message from each `src` to its `dst`. A routed one loads every wire of its route."""
    src, dst = src[src != dst], dst[src != dst]
    shares, _, delays, _ = topology.resources(src, dst)
    distinct, which = np.unique(shares.indices, return_inverse=True)
    latency = np.zeros(len(distinct))
    np.maximum.at(latency, which, delays.repeat(np.diff(shares.indptr)))
    per_byte = np.bincount(which, shares.data) / topology.wiring.wires.bandwidth[distinct]
    return _Load(distinct, per_byte, latency, Congestion.of_permute(topology, src, dst))


def _on_the_wires(module: Module, body: PermuteBody) -> list[float]:
    """The seconds that the rounds spend on transfer and on latency, and their permutes."""
    topology, totals = module.topology, np.zeros(3)
    loads: dict[tuple[object, ...], _Load] = {}

    def load_of(run: Run, channel: Channel) -> _Load:
        program, ends = run.program, (channel.senders, channel.receivers)
        if shifts := program.shifts:
            ends = (0,), (int(shifts.subtract(channel.receivers[0], channel.senders[0])),)
        key = run.op.axes, program.mesh, shifts, ends
        if key not in loads:
            groups = topology.groups(run.op.axes)
            src, dst = (program.chips(groups, np.array(end)).ravel() for end in ends)
            loads[key] = _load(topology, src, dst)
        return loads[key]

    for shapes, count in Counter(_rounds(body)).items():
        channels = ((run, channel) for run, shape in shapes for channel in run.channels[shape])
        if remote := [(run, c) for run, c in channels if c.senders != c.receivers]:
            transfer, latency = np.zeros((2, len(topology.wiring.wires)))
            for run, channel in remote:
                load, nbytes = load_of(run, channel), wire_bytes(module, run, channel)
                slowdown = load.congestion.factor(nbytes, together=len(remote) > 1)
                transfer[load.wires] += load.per_byte * (nbytes * slowdown)
                latency[load.wires] = np.maximum(latency[load.wires], load.latency)
            last = np.argmax(transfer + latency)
            totals += count * np.array([transfer[last], latency[last], len(remote)])
    return list(totals.tolist())


def _rounds(body: PermuteBody) -> Iterator[tuple[tuple[Run, int], ...]]:
    """For each round, the runs that are under way, with the shape of their round."""
    for span in body.statements:
        if isinstance(span, Span):
            count, runs = span.stop - span.start, [run for run, _ in span.runs]
            columns = (run.shapes[done : done + count].tolist() for run, done in span.runs)
            for shapes in zip(*columns, strict=True):
                yield tuple(zip(runs, shapes, strict=True))


def _memory_bytes(module: Module, body: PermuteBody) -> float:
    """A local op reads and writes everything once, but XLA fuses a scale into the cast before."""
    local = (
        op for op in body.computed.values() if isinstance(op, ops.Rearranging | ops.Arithmetic)
    )
    fused = {module.body.sole_user(op.name) for op in module.body.ops if isinstance(op, ops.Cast)}
    apart = (op for op in local if not (isinstance(op, ops.Scale) and op in fused))
    total = sum(progress.touched(module, op) for op in apart)
    return float(total + sum(_run_bytes(module, run) for run in body.runs.values()))


def _run_bytes(module: Module, run: Run) -> int:
    """A `ppermute` reads and writes its message. Storing it reads and writes it again, and adding
    it also reads what it is added to. A table also packs each message, and copies it to an inbox.
    """
    op, slot = run.op, _slot_bytes(module, run)
    uses = np.bincount(run.shapes, minlength=len(run.channels)).tolist()
    channels = [(c, n) for shape, n in zip(run.channels, uses, strict=True) for c in shape]
    total = sum(2 * n * wire_bytes(module, run, c) for c, n in channels if c.senders != c.receivers)
    operand, result = module.types[op.args[0]].nbytes, module.types[op.name].nbytes
    match run:
        case Travelling():
            total += sum((3 if h.flags & ADD else 2) * len(h.target.slots) * slot for h in run.hops)
            if isinstance(op, ops.AllGather):
                total += 2 * operand
            return total - 2 * result if run.leaves_terms else total
        case Tabled(table=table):
            if isinstance(op, ops.AllGather):
                total += result + 2 * operand  # Zeros, with the chip's own shard among them.
            elif isinstance(op, ops.ReduceScatter):
                total += 2 * result
            if table is None:
                return total
            total += sum(4 * n * channel.slots * slot for channel, n in channels)
            if run.program.extent > run.program.slots:
                total += max(operand, result) + run.program.extent * slot  # Room for scratch.
            # Shapes are static, so each move takes the longest's time, and keeps what it masks.
            moves = table.moves
            passes = 3 if (moves.flags & ADD).any() or np.ptp(moves.length) else 2
            window = int(moves.length.max()) * table.grain * slot
            return total + passes * window * table.arrivals
    assert_never(run)


def _slot_bytes(module: Module, run: Run) -> int:
    op = run.op
    return run.program.unit(module.width(op)) * dtypes.itemsize(module.types[op.name].dtype)
