"""The modelled time of a proved trace: that of its messages, in the order that it allows.

A `ppermute` is priced as a round of a schedule is, and XLA's collectives by the model of them. In
a kernel a link carries one DMA at a time, which lands a hop after it has left, and local DMAs share
the chip's memory bandwidth. Arithmetic is free.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Generator
from functools import cache, reduce
from typing import Any

import numpy as np

from schedc.cost import xla
from schedc.cost.bounds import Job
from schedc.cost.simulation import Queues
from schedc.ir.device import trace as steps
from schedc.topology.topology import Topology
from schedc.verifier.functions.events import Counter, Events, Meeting, Post


def seconds(events: Events, topology: Topology) -> float:
    trace, queues = events.trace, cache(lambda: Queues(topology.wiring))
    names, kernels = np.array(trace.names), _Kernels(events, topology)
    start = np.zeros(trace.chips)
    entries, ready = {kernel.start: kernel for kernel in trace.kernels()}, dict[int, np.ndarray]()
    end, at = 0.0, 0
    while at < len(trace.steps):
        step, taken = trace.steps[at], entries.get(at, range(at, at + 1))
        given = (value for n in taken for value in trace.operands[n] if value < at)
        times = reduce(np.maximum, [ready.get(value, start) for value in given] or [start])
        if at in entries:  # What a kernel gives is there when its last chip has left.
            times = start = np.full(trace.chips, kernels.run(np.maximum(times, kernels.now)))
        elif isinstance(step, steps.Permute):
            times = _permute(step.senders, step.nbytes, times, names, queues())
        elif isinstance(step, steps.Native):
            times = _native(step, np.full(trace.chips, end), names, queues(), topology)
        if at in entries or isinstance(step, steps.Exchange):
            end = max(end, float(times.max()))
        ready[at], at = times, taken.stop
    return end


def _permute(
    senders: np.ndarray, nbytes: float, ready: np.ndarray, names: np.ndarray, queues: Queues
) -> np.ndarray:
    receivers = np.flatnonzero((senders >= 0) & (senders != np.arange(len(senders))))
    arrives = np.where(senders < 0, 0.0, ready)
    if len(receivers) and nbytes:
        src, sizes = senders[receivers], np.full(len(receivers), float(nbytes))
        arrives[receivers] = queues.send(names[src], names[receivers], sizes, ready[src], src)[1]
    return arrives


def _native(
    step: steps.Native, ready: np.ndarray, names: np.ndarray, queues: Queues, topology: Topology
) -> np.ndarray:
    """Groups that are not those of some axes of the topology go round a ring of their members."""
    groups = step.groups
    members, points = groups.shape[1], np.unravel_index(names[groups[0]], topology.dims)
    axes = tuple(name for name, along in zip(topology.names, points, strict=True) if np.ptp(along))
    if members == 1:
        return ready
    if sorted(np.sort(names[groups]).tolist()) == sorted(np.sort(topology.groups(axes)).tolist()):
        rate = xla.rate(Job(topology, step.kind, axes))
        result = xla.result_bytes(step.kind, step.nbytes, members)
        return ready + xla.of_rate(topology, rate, step.nbytes, result, members).seconds
    senders = np.empty(len(names), int)
    senders[groups] = np.roll(groups, 1, axis=1)
    laps = 2 if step.kind in ("all_reduce", "broadcast") else 1
    nbytes = step.nbytes / {"all_gather": 1, "all_to_all": 2}.get(step.kind, len(groups[0]))
    for _ in range(laps * (members - 1)):
        ready = _permute(senders, nbytes, ready, names, queues)
    return ready


class _Kernels:
    """Plays one kernel after another against the clock."""

    def __init__(self, events: Events, topology: Topology) -> None:
        self.topology, self.now = topology, 0.0
        self.check_clock = events.check_clock
        self.pending = [iter(of_chip) for of_chip in events.of_chip]
        self.free: dict[Any, float] = defaultdict(float)
        self.counts: dict[Counter, int] = defaultdict(int)
        self.blocked: dict[Counter, int] = {}
        self.agenda: list[tuple[float, int, int, Post | None]] = []
        self.tickets = itertools.count()
        names = events.trace.names
        self.way = cache(lambda src, dst: topology.wiring.way(names[src], names[dst]))

    def run(self, inputs: np.ndarray) -> float:
        self.entered = float(inputs.max())
        chips = [self._chip(chip) for chip in range(len(inputs))]
        for chip, time in enumerate(inputs.tolist()):
            self._at(time, chip)
        while self.agenda:
            self.now, _, chip, post = heapq.heappop(self.agenda)
            if post is not None:
                self.counts[post.counter] += post.amount
                if self.counts[post.counter] < self.blocked.get(post.counter, np.inf):
                    continue
                del self.blocked[post.counter]
            self.check_clock()
            next(chips[chip], None)
        return self.now

    def _at(self, time: float, chip: int, post: Post | None = None) -> None:
        heapq.heappush(self.agenda, (time, next(self.tickets), chip, post))

    def _chip(self, chip: int) -> Generator[None]:
        """Yields whenever the chip has to wait."""
        left = 0.0
        for event in self.pending[chip]:
            if isinstance(event, Meeting):
                if not event.is_barrier:
                    return
                self._at(self.entered + float(self.topology.links.latency.max(initial=0)), chip)
                yield
            elif isinstance(event, Post):
                owner, step = event.counter.owner, event.step
                if isinstance(step, steps.Copy) and (event.kind == "leaves" or step.sent is None):
                    left = self._transfer(event, step)
                hop = self.way(chip, owner)[1] if owner != chip else 0.0
                self._at((self.now if event.kind == "signal" else left) + hop, owner, event)
            else:
                if self.counts[event.counter] < event.amount:
                    self.blocked[event.counter] = event.amount
                    yield
                self.counts[event.counter] -= event.amount

    def _transfer(self, post: Post, step: steps.Copy) -> float:
        """When the last byte of a DMA has left."""
        free, hbm = self.free, self.topology.hbm
        if post.link is None:
            passes = (step.source.buffer.space == "hbm") + (step.target.buffer.space == "hbm")
            if not (hbm and passes):
                return self.now
            memory = "hbm", post.chip
            free[memory] = max(free[memory], self.now) + passes * post.amount / hbm
            return free[memory]
        wires = self.way(post.chip, post.link)[0]
        begins = max(self.now, *(free[wire] for wire, _ in wires))
        for wire, per_byte in wires:
            free[wire] = begins + per_byte * post.amount
        return max(free[wire] for wire, _ in wires)
