"""The modelled time of a collective with its matmul: the floor, and that of each backend."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from schedc.cost import bounds, xla
from schedc.cost.cores import Core, core_of
from schedc.cost.estimate import Estimate, Limit
from schedc.ir import specs
from schedc.ir.device.fused import SUBLANES, FusedProgram, Job, Tiling, rings, rounded_up
from schedc.topology.presets import GENERATIONS
from schedc.topology.topology import Topology

VECTOR = 1024
"""The 32-bit values in a register."""


class FusedCost(NamedTuple):
    """`lower_bound` is the longest of the matmul, the memory traffic and the links' work."""

    seconds: float
    lower_bound: float


def floor(job: Job) -> Estimate:
    """The longest of the matmul at one core's peak, the operands and the result once through HBM,
    and the blocks through the narrowest cut; and a hop for the barrier and for each link across."""
    topology, core = job.topology, core_of(job.topology)
    plain = _collective(job)
    exchange = bounds.Job(topology, plain.kind, job.axes)
    nbytes = plain.size * (1 if job.int8 else job.itemsize)
    hbm_bytes = _hbm_bytes(job)
    busy: dict[Limit, float] = {
        "arithmetic": 2 * job.members * job.tokens * job.narrow * job.wide / _peak(core),
        "memory": _in_memory(topology, hbm_bytes),
        "links": bounds.cut_bound(exchange, nbytes).seconds,
    }
    hops = bounds.distance_bound(exchange).seconds + min(topology.latency)
    return Estimate(max(busy.values()) + hops, hbm_bytes, busy)


def of_xla(job: Job) -> Estimate:
    """The collective, and then or before it the matmul."""
    exchange, rows = xla.of_specs([_collective(job)], job.topology), job.members * job.tokens
    seconds, nbytes = _product(job, rows)
    busy = {**exchange.busy, "arithmetic": seconds}
    return Estimate(exchange.seconds + seconds, exchange.hbm_bytes + nbytes, busy)


def of_rings(job: Job, algorithm: str) -> Estimate:
    """The `ppermute` code. Every product reads all the weights, and runs while others travel."""
    topology, fixed = job.topology, job.topology.fixed_costs.permute
    on_links: dict[Hashable, float] = defaultdict(float)
    products, chains, hbm_bytes = [], [], 0
    for start, stop, laps in rings(job, algorithm):
        rows, chain = stop - start, 0.0
        products.append(_product(job, rows))
        for axis, way in laps:
            nbytes = rows * job.narrow * job.itemsize
            steps, (rate, latency, shared) = job.shape[axis] - 1, _ring(job, axis)
            on_links[axis, shared or way] += steps * nbytes / rate
            chain += steps * (fixed + latency + nbytes / rate)
            products += [_product(job, rows)] * steps
            rows, hbm_bytes = rows * (steps + 1), hbm_bytes + 2 * steps * nbytes
        chains.append(chain)
    # What a TPU does within a product takes a GPU passes of their own: to copy each block of the
    # wide side, and in a scatter to add float32 to what has arrived.
    columns = 2 * job.wide if job.spec.gathers else 2 * job.wide + 4 * job.narrow
    passes = 0 if topology.generation else job.members * job.tokens * columns * job.itemsize
    hbm_bytes += passes + sum(nbytes for _, nbytes in products)
    busy: dict[Limit, float] = {
        "arithmetic": sum(seconds for seconds, _ in products) + _in_memory(topology, passes),
        "memory": _in_memory(topology, hbm_bytes),
        "links": max(on_links.values(), default=0.0),
        "latency": max(chains),
    }
    # The last block to arrive is multiplied after it, and the first to leave before.
    exchange = max(busy["links"], busy["latency"]) + max(products)[0]
    return Estimate(max(exchange, *busy.values()), hbm_bytes, busy)


def of_kernel(program: FusedProgram) -> Estimate:
    """With the fixed cost of a launch, and the passes that pad a ragged shape."""
    job, tiling, topology = program.job, program.tiling, program.job.topology
    padding, launch = padding_bytes(job, tiling), topology.fixed_costs.collective
    reads = job.panels(tiling) // tiling.bands if tiling.tiles < job.tiles(tiling) else 1
    moves = tiling.bands if job.spec.gathers else 2 * tiling.bands - 1
    hbm_bytes = _hbm_bytes(job, reads, moves) + padding
    busy: dict[Limit, float] = {
        "arithmetic": program.busy["core"],
        "memory": _in_memory(topology, hbm_bytes),
        "links": program.busy["link"],
        "latency": launch,
    }
    return Estimate(program.seconds + _in_memory(topology, padding) + launch, hbm_bytes, busy)


def padding_bytes(job: Job, tiling: Tiling) -> int:
    """XLA reads and writes the edges."""
    sizes = (map(math.prod, array) for array in job.arrays(tiling).values())
    return job.itemsize * sum(given + padded - 2 * kept for given, kept, padded in sizes)


def block_cycles(core: Core, job: Job, tiling: Tiling, multiplies: bool, inputs: int) -> float:
    """For one block of a stripe: its share of a product, and the vector work that runs beside that
    to add `inputs` partial sums and to convert what travels."""
    narrow = tiling.rows * tiling.width / VECTOR
    unpack, pack = (3 + core.repack, 7 + core.repack) if job.int8 else (1, 1)
    if not job.spec.gathers:
        adds = inputs + 1 if multiplies else inputs - 1
        stores, operations = narrow, narrow * (inputs * unpack + adds + pack)
    elif multiplies:
        stores = tiling.height * job.band(tiling) / VECTOR
        operations = 2 * stores + narrow * unpack * bool(job.int8)
    else:
        stores, operations = narrow, narrow * pack
    if multiplies and tiling.fold > 1:  # Each register's few rows are widened, rotated and merged.
        operations += 3 * SUBLANES * (tiling.width + job.band(tiling)) / VECTOR
    product = matmul_cycles(core, tiling.group * tiling.rows, tiling.width, job.band(tiling))
    return max(product / tiling.group * multiplies, operations / core.alus, stores / core.stores)


def matmul_cycles(core: Core, rows: int, inner: int, columns: int) -> float:
    """Fewer rows than the matrix unit is long wait for it to take in the weights."""
    padded = rounded_up(inner, core.mxu_size) * rounded_up(columns, core.mxu_size)
    return 2 * max(rows, core.mxu_size) * padded / core.mxu_flops


def _product(job: Job, rows: int) -> tuple[float, int]:
    """The seconds and the memory traffic of one of XLA's matmuls, which use all a chip's cores."""
    topology, core = job.topology, core_of(job.topology)
    chip = GENERATIONS.get(topology.generation or "")
    peak = chip.flops / topology.cores if chip else topology.flops or _peak(core)
    nbytes = job.itemsize * (rows * (job.narrow + job.wide) + job.narrow * job.wide)
    seconds = matmul_cycles(core, rows, job.narrow, job.wide) * core.mxu_flops / peak
    return max(seconds, _in_memory(topology, nbytes)), nbytes


def _ring(job: Job, axis: int) -> tuple[float, float, bool]:
    """The rate and the latency of a step round an axis, and whether both ways share that rate. On
    a line, the message that closes the ring takes the links of the other way."""
    topology = job.topology
    if not topology.is_regular:
        _, _, rates, latencies = zip(*topology.links, strict=True)
        return min(rates), max(latencies), True
    name = job.axes[axis]
    rate, latency = topology.bandwidth[topology.axis(name)], topology.latency[topology.axis(name)]
    return rate, latency, topology.axis_rate(name) == rate


def _collective(job: Job) -> specs.Spec:
    if job.spec.gathers:
        return specs.AllGather((job.tokens, job.narrow), job.spec.dtype, axes=job.axes)
    shape = job.members * job.tokens, job.narrow
    return specs.ReduceScatter(shape, job.spec.dtype, axes=job.axes)


def _hbm_bytes(job: Job, weight_reads: int = 1, narrow_moves: int = 1) -> int:
    sides = job.tokens * (narrow_moves * job.narrow + job.members * job.wide)
    return job.itemsize * (sides + weight_reads * job.narrow * job.wide)


def _peak(core: Core) -> float:
    return core.mxu_flops * core.clock


def _in_memory(topology: Topology, nbytes: int) -> float:
    return nbytes / (topology.hbm or math.inf)


Resource = tuple[str, Hashable]
"""A kind, such as "link", and which one."""


class Tasks:
    """Work that takes a resource for a while, and whose effect shows a `delay` later."""

    def __init__(self) -> None:
        self.resources: dict[Resource, int] = {}
        self.resource: list[int] = []
        self.seconds: list[float] = []
        self.delay: list[float] = []
        self.rank: list[float] = []
        self.needs: list[list[int]] = []
        self.transfers: list[int] = []
        """The DMAs. Each needs only the task that starts it."""

    def add(
        self, resource: Resource, seconds: float, needs: Iterable[int], rank: float, delay: float
    ) -> int:
        self.resource.append(self.resources.setdefault(resource, len(self.resources)))
        self.seconds.append(seconds)
        self.delay.append(delay)
        self.rank.append(rank)
        self.needs.append(sorted(set(needs)))
        return len(self.rank) - 1

    def transfer(
        self, resource: Resource, seconds: float, start: int, rank: float, delay: float
    ) -> int:
        self.transfers.append(self.add(resource, seconds, [start], rank, delay))
        return self.transfers[-1]

    def busiest(self) -> dict[str, float]:
        """For each kind of resource, the seconds of work on the one that has most."""
        work = zip(self.resources, np.bincount(self.resource, self.seconds).tolist(), strict=True)
        return {kind: seconds for (kind, _), seconds in sorted(work, key=lambda pair: pair[1])}

    def scheduled(self, passes: int) -> list[float]:
        """When each task ends.

        A schedule that is played backwards, latest task first, shows how long each can wait. That
        ranks the tasks for the next one forwards.
        """
        followers = _reversed(self.needs)
        ends, found = self._played(self.needs, followers, self.rank), []
        for _ in range(passes):
            backwards = self._played(followers, self.needs, [-end for end in ends], backwards=True)
            rank = [-end for end in backwards]
            ends = self._played(self.needs, followers, rank)
            found.append((max(ends), ends, rank))
        _, ends, rank = min(found)
        # A real link has no ranks: it serves DMAs as they come. So start them in the order found.
        needs = list(self.needs)
        last: dict[int, int] = {}
        for transfer in sorted(self.transfers, key=ends.__getitem__):
            (start,), resource = self.needs[transfer], self.resource[transfer]
            if resource in last:
                needs[start] = [*needs[start], last[resource]]
            rank[transfer], last[resource] = ends[transfer], start
        return self._played(needs, _reversed(needs), rank)

    def _played(
        self,
        needs: list[list[int]],
        followers: list[list[int]],
        rank: Sequence[float],
        backwards: bool = False,
    ) -> list[float]:
        """A resource that is free takes the ready task of least rank."""
        resource, seconds, delay = self.resource, self.seconds, self.delay
        unmet, ready, ends = [*map(len, needs)], [0.0] * len(needs), [0.0] * len(needs)
        queues: list[list[tuple[float, int]]] = [[] for _ in self.resources]
        idle = [True] * len(queues)
        # Tasks that become ready, and after those of the same moment, resources that become free.
        agenda = [(0.0, False, task) for task, count in enumerate(unmet) if not count]
        while agenda:
            now, frees, number = heapq.heappop(agenda)
            if not frees:
                wanted = resource[number]
                heapq.heappush(queues[wanted], (rank[number], number))
                if idle[wanted]:
                    idle[wanted] = False
                    heapq.heappush(agenda, (now, True, wanted))
            elif queues[number]:
                _, task = heapq.heappop(queues[number])
                ends[task] = end = now + seconds[task]
                heapq.heappush(agenda, (end, True, number))
                for follower in followers[task]:
                    effect = end + delay[follower if backwards else task]
                    if effect > ready[follower]:
                        ready[follower] = effect
                    unmet[follower] -= 1
                    if not unmet[follower]:
                        heapq.heappush(agenda, (ready[follower], False, follower))
            else:
                idle[number] = True
        return ends


def _reversed(needs: list[list[int]]) -> list[list[int]]:
    followers: list[list[int]] = [[] for _ in needs]
    for task, before in enumerate(needs):
        for other in before:
            followers[other].append(task)
    return followers
