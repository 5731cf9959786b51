"""The time of a kernel: its device program played in time, its fixed cost and its padding.

A chip has one core, which runs its instructions in order. A link carries one DMA at a time, for
bytes / bandwidth; the data is there a latency later, as is a signal. A chip's HBM serves one copy
at a time. Chips of one role move in step, so each role is played once.
"""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from schedc.cost.cores import COPY_SECONDS, Core, core_of, formula_cycles
from schedc.cost.estimate import Estimate, Limit
from schedc.ir.analysis.flow import Side
from schedc.ir.device import kernel as device
from schedc.ir.device.kernel import Kernel
from schedc.ir.device.wire import tile_rows
from schedc.ir.region import LANES
from schedc.topology.topology import Topology

STEADY_STEPS = 36
"""About how many steps are played with the pipeline full. The rest repeat them."""


def played_stripes(kernel: Kernel) -> int:
    return min(kernel.stripes, kernel.lags + max(3, STEADY_STEPS // kernel.steps))


@lru_cache(maxsize=2)
def simulate(kernel: Kernel, topology: Topology, core: Core) -> Estimate:
    """The kernel alone, without the cost of launching it."""
    played = played_stripes(kernel)
    player = _Player(kernel, topology, core.unrolled if kernel.is_unrolled else core, played)
    seconds = player.run()
    rates = {limit: max(seconds.values()) for limit, seconds in player.busy.items()}
    if played < kernel.stripes:
        middle, last = (2 * kernel.lags + played) // 3 - 1, played - 1
        period = (player.ends[last] - player.ends[middle]) / (last - middle)
        seconds += max(period, *rates.values()) * (kernel.stripes - played)
    stripes = kernel.stripes - 1 + player.last_share
    busy: dict[Limit, float] = {limit: rate * stripes for limit, rate in rates.items()}
    busy["latency"] = max(0.0, seconds - max(busy.values()))
    sides = kernel.operand, kernel.result
    return Estimate(seconds, sum(_tiled_bytes(side) for side in sides), busy)


def _tiled_bytes(side: Side) -> int:
    tile = tile_rows(side.dtype) * LANES
    return side.shards * -(-side.size // tile) * 4096


class _Step(NamedTuple):
    """`fixed` is the time that it takes even with nothing to do. `work`, a message's seconds and
    the count of some copies are each summed over the lags before."""

    given: device.Step
    fixed: float
    awaits: list[tuple[str, int]]
    work: list[float]
    messages: list[list[float]]
    copies: list[tuple[str, int, float, list[float]]]


class _Player:
    def __init__(self, kernel: Kernel, topology: Topology, core: Core, stripes: int) -> None:
        self.kernel, self.core, self.stripes = kernel, core, stripes
        self.cycles = [formula_cycles(core, kernel, formula) for formula in kernel.formulas]
        chips, links = np.array(topology.chips), topology.links
        self.ports = []
        """For each role and port, the role at its end, and its link's bandwidth and latency."""
        for row, *_ in kernel.players:
            peers = kernel.peers[row][kernel.peers[row] >= 0]
            found = links.find(chips[row], chips[peers])
            columns = kernel.cast[peers], links.bandwidth[found], links.latency[found]
            self.ports.append(list(zip(*(column.tolist() for column in columns), strict=True)))
        cell = kernel.buffers[device.INPUT]
        self.copy_seconds = cell.cell_bytes / (topology.hbm or np.inf)
        self.last_share = kernel.operand.size / (kernel.operand.cells * cell.rows * LANES) % 1 or 1
        self.busy: dict[Limit, dict[object, float]] = defaultdict(lambda: defaultdict(float))
        """The seconds that each link, core and HBM spends on a stripe."""
        self.steps = [
            [self.prepared(n, role.steps[step], len(stages)) for n, role in enumerate(kernel.roles)]
            for steps, stages in kernel.phases
            for step in steps
        ]
        self.ends: list[float] = []

    def prepared(self, role: int, step: device.Step, tests: int) -> _Step:
        kernel, core, messages = self.kernel, self.core, []
        for send in step.sends:
            each = kernel.buffers[device.OUTBOX].cell_bytes / self.ports[role][send.port][1]
            messages.append([cells * each for cells in kernel.summed(send.counts)])
            self.busy["links"][role, send.port] += messages[-1][-1]
        awaits = [(name, wait.shift) for name in device.POSTS for wait in getattr(step, name)]
        work = kernel.summed((c.lag, self.cycles[c.formula] / core.clock) for c in step.computes)
        stages, copies = kernel.by_stage(step), []
        cycles = (len(awaits) + len(step.takes)) * core.wait + len(messages) * core.send
        cycles += len(step.signals) * core.signal
        for stage, name in device.COPIES.items():
            if some := stages.get(stage):
                each = core.copy + core.ragged * stage.startswith("ragged")
                counts = kernel.summed((copy.lag, 1) for copy in some)
                copies.append((name, some[0].done, each / core.clock, counts))
                cycles += each * len(some)
        fixed = (tests * core.skip + len(stages) * core.enter) / core.clock
        self.busy["arithmetic"][role] += fixed + work[-1] + cycles / core.clock
        self.busy["memory"][role] += (len(step.stores) + len(step.loads)) * self.copy_seconds
        return _Step(step, fixed, awaits, work, messages, copies)

    def run(self) -> float:
        kernel, core, stripes = self.kernel, self.core, self.stripes
        send, wait, signal = (n / core.clock for n in (core.send, core.wait, core.signal))
        ticks = stripes + kernel.lags
        now = [len(role.greets) * signal for role in kernel.roles]
        greeted = [
            sent + max((latency for *_, latency in ports), default=0)
            for sent, ports in zip(now, self.ports, strict=True)
        ]
        now = now if kernel.meets else [when + wait for when in greeted]
        free = [[0.0] * len(ports) for ports in self.ports]
        memory = [0.0] * len(now)
        fired: dict[tuple[int, str, int], float] = {}
        turn = {name: ring.turn for name, ring in kernel.semaphores.items()}

        def post(role: int, name: str, shift: int, when: float) -> None:
            key = role, name, tick * turn[name] + shift
            if when > fired.get(key, 0):
                fired[key] = when

        def waited(t: float, name: str, shift: int) -> float:
            when = fired.pop((role, name, tick * turn[name] + shift), None)
            return t if when is None else max(t, when) + wait

        for tick in range(ticks):
            low, high = max(0, tick - stripes + 1), min(tick, kernel.lags) + 1
            for number, roles in enumerate(self.steps, tick * kernel.steps):
                for role, (step, fixed, awaits, work, messages, copies) in enumerate(roles):
                    t, ports = now[role] + fixed, self.ports[role]
                    for name, shift in awaits:
                        t = waited(t, name, shift)
                    t += work[high] - work[low]
                    for take in step.takes:
                        t = waited(t, device.CREDIT, take.shift)
                    if number == kernel.meets > 0:
                        t = max(t, greeted[role]) + wait
                    for (port, _, _, _, sent, arrived), sums in zip(
                        step.sends, messages, strict=True
                    ):
                        if length := sums[high] - sums[low]:
                            t += send
                            end = free[role][port] = max(t, free[role][port]) + length
                            post(role, device.SENT, sent, end)
                            post(ports[port][0], device.ARRIVED, arrived, end + ports[port][2])
                    for port, shift, ahead in step.signals:
                        if tick < ticks - ahead:
                            t += signal
                            post(ports[port][0], device.CREDIT, shift, t + ports[port][2])
                    for name, done, copy, counts in copies:
                        if cells := counts[high] - counts[low]:
                            end = max(memory[role], t + copy) + cells * self.copy_seconds
                            t += cells * copy
                            memory[role] = max(end, t + self.copy_seconds)
                            post(role, name, done, memory[role] + COPY_SECONDS)
                    now[role] = t
            self.ends.append(sum(now) / len(now))
        return max(now)


def launched(kernel: Kernel, topology: Topology) -> Estimate:
    """Shards that are not whole registers are padded before the kernel and cut after it."""
    alone = simulate(kernel, topology, core_of(topology))
    ragged = kernel.operand.size % (tile_rows(kernel.operand.dtype) * LANES)
    copied = 2 * alone.hbm_bytes if ragged else 0
    fixed, copying = topology.fixed_costs.collective, copied / topology.hbm if topology.hbm else 0.0
    busy = dict(alone.busy)
    busy["latency"] += fixed
    busy["memory"] += copying
    return Estimate(alone.seconds + fixed + copying, alone.hbm_bytes + copied, busy)
