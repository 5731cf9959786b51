"""Choosing a kernel's pattern and tuning, by timing them in the model.

The tunings that look best to a formula are played first. The best of those then moves to a
neighbouring tuning for as long as that is faster, and spends what effort is left on longer leaps.
Effort is counted in instructions, never in seconds, and the leaps are seeded, so every host makes
the same choice.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from operator import itemgetter
from random import Random

from schedc.backends.pallas import smem_bytes
from schedc.cost import cores
from schedc.cost.kernel import played_stripes, simulate
from schedc.ir.analysis.flow import Striping, striping
from schedc.ir.device.kernel import Expression, Kernel
from schedc.ir.device.wire import SPILL_BYTES, cell_format, row_bytes, row_multiple
from schedc.ir.module import Module
from schedc.ir.region import LANES, Tuning
from schedc.passes.kernel.frames import framed
from schedc.passes.kernel.stripe import Job, alone
from schedc.passes.kernel.tasks import Work, tasks
from schedc.planners.few_hops import STEP_SECONDS
from schedc.planners.plan import DoesNotApplyError
from schedc.support.errors import SchedcError
from schedc.support.limits import collector_paused

EFFORT = 400_000
TASK_EFFORT = 4
"""What it takes to place a task, where playing one role's step takes 1."""
SHARE = 0.15
"""Of the effort, the most for a pattern's guesses, and for a pattern that does not lead."""
GUESSES = 16
HOPELESS, CLOSE = 1.15, 1.06
"""A tuning whose guess is this far behind the best is not played. An unrolled kernel has less to
gain from further tunings, and each takes longer to play."""
GAIN = 0.9995
"""A move must be at least this much faster."""
MOST_LEAPS, SECONDS_FOR_A_LEAP = 300, 1e-6
"""A kernel that takes longer is worth more leaps."""
MOST_ROWS = 1024
"""The compiler unrolls the work on a cell, so larger ones make long code."""
HEADROOM = 0.02
"""A tuning is judged by its time plus this share of its core's. Bundle counts leave out stalls, so
of two that are about as fast, the one that asks less of the core is the safer."""
MOST_STEPS, MOST_CELLS = 256, 256
"""Of an unrolled kernel. The latter limits only how finely it cuts a pattern's cells."""
_MULTIPLES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128
_STEPS = 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 32, 44, 64
_STAGES = 24
"""About how many kinds of instruction a kernel has. This and the factors below are fitted to the
simulation. They only shape and rank the guesses, and no estimate rests on them."""
_UNROLLED = 0.55
"""About what is left of the core's scalar work in an unrolled kernel."""
_JITTER = 1.1
"""Steps differ, so a limit of the core or of latency binds this much before its average does."""
_RIPPLE = 0.6
"""See `Demand.seconds`."""
_IN_THE_WAY = 0.4
"""Of a step's work, what lies between a cell's arrival and its send. The rest is for others."""
_AVERAGE_STEP = 0.7
"""Of a full step's work. A lone stripe's first and last steps have few cells."""
_LATE_COPY = 1.2
"""A copy takes longer than its semaphore's delay: its bytes, and those before it, need time too."""
_SLOW_HOP = 1.3
"""With credits a hop lasts whole steps, and so this many latencies at best. The barrier and the
copies at both ends count as two hops more."""
Guess = tuple[float, Tuning]

_latest: dict[Hashable, Kernel] = {}
"""The last search's winner, which is about to be asked for."""


@collector_paused()
def device_program(found: Striping) -> Kernel:
    """Raises unless the region's kernel fits a core."""
    region, core = found.region, cores.core_of(found.module.topology)
    kernel = _latest.pop(found.essence, None) or framed(tasks(found), region.tuning, found.stripes)
    if reason := misfit(kernel, core):
        raise SchedcError(f"kernel %{region.operand} -> %{region.result}: {reason}")
    return kernel


@collector_paused()
def tune(job: Job, patterns: Iterable[Module], effort: int = EFFORT) -> tuple[Module, Tuning]:
    """Raises DoesNotApplyError if no pattern makes a kernel that fits."""
    trials, guesses = [], []
    reason = "its tables need more VMEM, SMEM or semaphores than a core has"
    for pattern in dict.fromkeys(patterns):
        try:
            demand = Demand(job, pattern)
        except SchedcError as error:
            reason = str(error)
            continue
        for some in demand.lone_guesses(max(effort, EFFORT // 16)), demand.long_guesses():
            trials.append(trial := _Trial(demand))
            ranked = enumerate(sorted(some, key=itemgetter(0))[: 8 * GUESSES])
            guesses += [(rank > 0, seconds, tuning, trial) for rank, (seconds, tuning) in ranked]

    def spent() -> int:
        return sum(trial.spent for trial in trials)

    # The formulas are rough, so each trial's first guess comes before any one's second.
    guesses.sort(key=itemgetter(0, 1))
    for _, seconds, tuning, trial in guesses:
        fastest, played = min(t.seconds for t in trials), sum(len(t.tried) for t in trials)
        if fastest < math.inf and (played >= GUESSES or spent() > effort // 2):
            break
        has_effort = not trial.tuning or trial.spent < effort * SHARE
        margin = CLOSE if tuning.unrolled and trial.tuning else HOPELESS
        if has_effort and seconds < margin * max(fastest, guesses[0][1]):
            trial.better(tuning)
    hopeful = sorted((trial for trial in trials if trial.tuning), key=lambda trial: trial.seconds)
    if not hopeful:
        raise DoesNotApplyError(reason)
    hopeful[0].climb(hopeful[0].spent + effort - spent())
    for trial in hopeful[1:]:
        if trial.seconds < (CLOSE if trial.kernel.is_unrolled else HOPELESS) * hopeful[0].seconds:
            trial.climb(min(trial.spent + effort - spent(), effort * SHARE))
    best = min(hopeful, key=lambda trial: trial.seconds)
    assert best.tuning
    if not best.tuning.unrolled:
        best.wander(best.spent + effort - spent())
    _latest.clear()
    _latest[best.demand.region(best.tuning).essence] = best.kernel
    return best.demand.pattern, best.tuning


def misfit(kernel: Kernel, core: cores.Core) -> str | None:
    """What the kernel needs more of than a core has, if anything."""
    semaphores = sum(ring.frames for ring in kernel.semaphores.values())
    needs = {
        "bytes of VMEM": (kernel.vmem_bytes + SPILL_BYTES, core.vmem_bytes),
        "bytes of SMEM": (smem_bytes(kernel), cores.SMEM_BYTES // 2),
        "semaphores": (semaphores, cores.SEMAPHORES),
    }
    for what, (needed, there) in needs.items():
        if needed > there:
            return f"it needs {needed:,} {what}, and a core has {there:,} for it"
    return None


class _Trial:
    """One pattern, and the best tuning of it so far."""

    def __init__(self, demand: Demand) -> None:
        self.demand = demand
        self.tuning: Tuning | None = None
        self.kernel: Kernel
        self.tried: set[Tuning] = set()
        self.seconds, self.spent = math.inf, 0

    def climb(self, effort: float) -> None:
        def near() -> list[Tuning | None]:
            assert self.tuning
            return list(_neighbours(self.tuning, self.demand))

        moved = True
        while moved:
            moved = False
            for move in range(len(near())):
                while self.spent < effort and self.better(near()[move]):
                    moved = True

    def wander(self, effort: int) -> None:
        """Leap, and climb from any leap that gains."""
        random = Random(0)
        for _ in range(min(MOST_LEAPS, int(self.seconds / SECONDS_FOR_A_LEAP))):
            assert self.tuning
            if self.spent < effort and self.better(_leap(self.tuning, self.demand, random)):
                self.climb(effort)

    def better(self, tuning: Tuning | None) -> bool:
        if tuning is None or tuning in self.tried:
            return False
        self.tried.add(tuning)
        demand, core = self.demand, self.demand.core
        work, stripes = demand.cut(tuning)
        kernel = framed(work, tuning, stripes)
        self.spent += TASK_EFFORT * len(work.tasks) + kernel.steps * len(kernel.roles)
        if misfit(kernel, core):
            return False
        played = simulate(kernel, demand.job.topology, core)
        seconds = played.seconds + HEADROOM * played.busy["arithmetic"]
        self.spent += (kernel.lags + played_stripes(kernel)) * kernel.steps * len(kernel.roles)
        if seconds >= self.seconds * GAIN:
            return False
        self.tuning, self.kernel, self.seconds = tuning, kernel, seconds
        return True


class Demand:
    """What a stripe asks of the busiest link, core and memory. The `row_` figures are seconds or
    bytes for each row of a cell. `work` is for the least cell that its types and codec allow."""

    def __init__(self, job: Job, pattern: Module) -> None:
        self.job, self.pattern, topology = job, pattern, job.topology
        core, least = cores.core_of(topology), row_multiple(job.codec, job.dtypes)
        work = tasks(found := self.region(Tuning(least)))
        self.work, self.core, self.least, self.hops = work, core, least, work.hops
        most = min(found.stripes, MOST_ROWS / least)
        self.sizes = [least * n for n in sorted({*_MULTIPLES, found.stripes}) if n <= most]
        """The rows that a cell may have, with credits."""
        self.cuts = {1: work}
        """The work of a lone stripe, by the parts into which it cuts the pattern's cells."""
        self.latency, self.most_sent = topology.links.latency.max(), max(work.loads.values())
        self.alike = len(work.rates) == 1
        """Whether all chips share one role, as on a torus."""

        @cache
        def vector(expression: Expression, reads: int, stored: str) -> float:
            rows = least, reads * least, cell_format(found.codec, stored, least)[0]
            return cores.vector_cycles(core, found.codec, (expression,), *rows) / least

        vectors, scalars, landed, copied = ([0.0] * len(work.rates) for _ in range(4))
        for task in work.tasks:
            copies = sum(isinstance(operand, int) for operand in task.operands) + (task.cell >= 0)
            copied[task.role] += copies
            vectors[task.role] += vector(task.expression, len(task.operands), task.dtype)
            scalars[task.role] += core.call + core.address * (len(task.operands) + 1)
            scalars[task.role] += core.copy * copies
            landed[task.receiver] += task.sends
        wire = next(task.dtype for task in work.tasks if task.sends)
        rows, dtype = cell_format(found.codec, wire, least)
        sent = rows * row_bytes(dtype) / least
        self.row_link, self.row_landed = sent * work.longest_load, sent * max(landed)
        self.row_vector, self.scalar = max(vectors) / core.clock, max(scalars) / core.clock
        self.row_copied = max(copied) * row_bytes(found.operand.dtype)
        self.row_memory = self.row_copied / (topology.hbm or math.inf)

    def region(self, tuning: Tuning) -> Striping:
        module = alone(self.job, self.pattern, tuning)
        return striping(module, module.body.kernels[0])

    def cut(self, tuning: Tuning) -> tuple[Work, int]:
        """The work of a stripe, and how many there are."""
        stripes = self.stripes(tuning.rows)
        if tuning.unrolled and stripes not in self.cuts:
            self.cuts[stripes] = tasks(self.region(tuning))
        return (self.cuts[stripes], 1) if tuning.unrolled else (self.work, stripes)

    def stripes(self, rows: int) -> int:
        operand = self.work.found.operand
        return -(-operand.size // (operand.cells * rows * LANES))

    def paced(self, tuning: Tuning) -> Tuning:
        """With enough steps for one step's cells to come from HBM while others go there."""
        copying = tuning.rows * self.row_memory / tuning.steps + cores.COPY_SECONDS
        step = max(tuning.rows * self.row_link / tuning.steps, 1e-6)
        return replace(tuning, lead=min(4, math.ceil(copying / step)))

    def long_guesses(self) -> list[Guess]:
        """With credits: those that look as if they fit, or else the smallest."""
        alike, found = self.alike, []
        lengths = [steps for steps in _STEPS if not alike or steps <= self.most_sent + 1]
        for rows, reach in product(self.sizes, range(1, 8 if alike else 5)):
            depth = reach * self.hops
            # With no message to hide behind, a stripe may as well finish within its tick.
            for steps in lengths if reach > 1 else [min(MOST_STEPS, depth + 5)]:
                every = steps if steps < 5 or reach == 1 else 1
                patient = sorted({1, min(depth, 1024)}) if alike else [0]
                found += [Tuning(rows, steps, reach, patience, every) for patience in patient]
        paced = [*map(self.paced, found)]
        fitting = [tuning for tuning in paced if self.vmem_bytes(tuning) < self.core.vmem_bytes]
        return [(self.seconds(tuning), tuning) for tuning in fitting or paced[:1]]

    def lone_guesses(self, effort: int) -> Iterator[Guess]:
        """Unrolled, in four steps or in as many as the core can keep up with. Cells are cut
        only as finely as can be played with half the effort."""
        whole, work = self.work.found.stripes, self.work
        affordable = effort // (2 * TASK_EFFORT * len(work.tasks))
        finest = max(1, min(MOST_CELLS // work.cells.shape[1], affordable))
        sizes = {self.least * -(-whole // parts) for parts in _MULTIPLES if parts <= finest}
        for rows in sorted(rows for rows in sizes if rows <= MOST_ROWS):
            cell, sent = rows * self.row_link / self.most_sent, self.stripes(rows) * self.most_sent
            most = -(-sent // math.ceil(0.9 * STEP_SECONDS / cell))
            for steps in sorted({most, max(most, min(4, sent))}):
                yield from self.lone(rows, steps)

    def lone(self, rows: int, steps: int) -> Iterator[Guess]:
        """With the reach and the lead that such steps need, if it looks as if it fits. A link's
        bytes overlap with the hops in which it has work, and the shorter then counts for little."""
        parts = self.stripes(rows)
        link, vector = (parts * rows * row / steps for row in (self.row_link, self.row_vector))
        busy = _UNROLLED * (self.idle(0) + parts * self.scalar / steps) + vector
        hop, sending = self.latency + link + _IN_THE_WAY * busy, steps * max(link, busy)
        crossing = max(
            spare * hop + math.hypot(share * sending, (self.hops - spare) * hop)
            for spare, share in self.work.bottlenecks
        )
        pace = (
            link if parts * self.work.cells.shape[1] <= steps else max(link, _AVERAGE_STEP * busy)
        )
        # A message may be a little late: that stalls one step, and a longer reach delays every hop.
        reach = min(16, steps if steps < hop / link + 1 else math.ceil(hop / pace - 0.2))
        lead = min(16, math.ceil(_LATE_COPY * cores.COPY_SECONDS / pace))
        room = self.core.vmem_bytes / (parts * rows) - self.row_landed
        # Flat buffers also hold all that is sent and copied, and a quarter more for sums.
        lead, unrolled = (lead, 1) if room > 1.25 * (self.row_landed + self.row_copied) else (1, 2)
        if room > self.row_copied / 8 and steps + reach * self.hops <= MOST_STEPS:
            seconds = self.latency + cores.COPY_SECONDS + crossing + HEADROOM * steps * busy
            yield seconds, Tuning(rows, steps, reach, MOST_STEPS, 0, lead, unrolled)

    def idle(self, signals: float) -> float:
        """The core's seconds for a step apart from its cells, with so many signals to a port."""
        core = self.core
        port = core.send + core.signal * signals
        cycles = _STAGES * (core.skip + core.enter / 2) + 4 * core.wait
        return (cycles + port * max(map(len, self.work.rates))) / core.clock

    def vmem_bytes(self, tuning: Tuning) -> float:
        frames = 3 * tuning.reach + tuning.patience / 3 + tuning.credit_every
        if self.alike:
            # Every step is full, so some cell waits most of a tick for its turn.
            frames = max(frames, 0.8 * tuning.steps + tuning.reach + tuning.credit_every)
        share = -(-self.most_sent // tuning.steps) / self.most_sent * tuning.rows
        return share * (self.row_landed * frames + self.row_copied * 1.5 * (tuning.lead + 1))

    def seconds(self, tuning: Tuning) -> float:
        """The steps of all stripes, and what each step of a stripe's way loses to fill and drain.

        Where roles differ, a step is then half full on average. On a torus all links fill alike, so
        a step is short in proportion, and only two things are lost: the steps that would be shorter
        than an empty one, and a share of a full one that a longer reach smooths out. The root and
        the share are fitted to the simulation; they only decide what is played first.
        """
        steps, reach, idle = tuning.steps, tuning.reach, self.idle(1 / tuning.credit_every)
        link, memory = (tuning.rows * row / steps for row in (self.row_link, self.row_memory))
        busy = idle + (self.scalar + tuning.rows * self.row_vector) / steps
        trip = link * steps * -(-self.most_sent // steps) / self.most_sent + self.latency + busy
        full = max(link, memory, _JITTER * busy, _JITTER * trip / reach)
        empty = max(idle, self.latency / reach)
        lost = empty * math.sqrt(empty / full) + _RIPPLE * full / reach**2
        filling = self.hops * reach * (lost if self.alike else (empty + full) / 2)
        seconds = self.stripes(tuning.rows) * steps * (full + HEADROOM * busy) + filling
        return max(seconds, _SLOW_HOP * (self.hops + 2) * self.latency)


def _neighbours(now: Tuning, demand: Demand) -> Iterator[Tuning | None]:
    """One for each kind of move, in a fixed order. None stands for one that is out of range."""

    def changed(**changes: int) -> Tuning | None:
        tuning = _changed(now, changes)
        return demand.paced(tuning) if tuning and changes.keys() & {"rows", "steps"} else tuning

    if now.unrolled:
        link = demand.stripes(now.rows) * now.rows * demand.row_link / now.steps
        starves = link > STEP_SECONDS and (now.reach - 2) * link < demand.latency
        yield _changed(now, {"steps": demand.stripes(now.rows) * demand.most_sent})
        yield None if starves else changed(reach=now.reach - 1)
        yield changed(reach=now.reach + 1) if now.reach < now.steps else None
        return
    for change in 1, -1:
        rows = _next_size(now, demand, change)
        yield changed(reach=now.reach + change)
        yield changed(steps=now.steps + change * max(1, now.steps // 4))
        yield changed(rows=rows)
        yield changed(rows=rows, steps=round(now.steps * rows / now.rows))
        yield changed(reach=now.reach + change, steps=now.steps + change * -(-now.steps // 3))
        yield changed(lead=now.lead + change)
    yield changed(patience=2 * now.patience + 2)
    yield changed(patience=now.reach * demand.hops)
    yield changed(credit_every=now.steps if now.credit_every == 1 else 1)
    yield changed(credit_every=2)


def _leap(now: Tuning, demand: Demand, random: Random) -> Tuning | None:
    """Where VMEM is full, no single move may fit: a longer reach needs shorter steps, or sooner
    credits, along with it. Steps are best where they divide the busiest link's cells evenly."""

    def pick(*options: int, keep: int = 1) -> int:
        """The first option is to change nothing, and is `keep` times as likely as each other."""
        return random.choices(options, [keep] + [1] * (len(options) - 1))[0]

    rows = _next_size(now, demand, pick(0, -1, 1, -2, 2, keep=4))
    reach = now.reach + random.choices([0, 1, -1, 2], weights=[3, 2, 1, 1])[0]
    steps = now.steps * rows / now.rows * pick(now.reach, reach) / now.reach
    in_a_message = max(1, round(demand.most_sent / max(steps, 1)) + pick(0, -1, 1, keep=3))
    steps = -(-demand.most_sent // in_a_message) + pick(0, 1, 2, -1, keep=3)
    changes = {
        "patience": pick(now.patience, 0, 1, 4, reach * demand.hops, keep=2),
        "credit_every": pick(now.credit_every, 1, 2, 4, 8, steps, keep=2),
        "lead": now.lead + pick(0, 1, -1, keep=3),
    }
    return _changed(now, changes | {"rows": rows, "reach": reach, "steps": steps})


def _next_size(now: Tuning, demand: Demand, change: int) -> int:
    sizes = demand.sizes
    return sizes[min(max(sizes.index(now.rows) + change, 0), len(sizes) - 1)]


def _changed(now: Tuning, changes: dict[str, int]) -> Tuning | None:
    """Credits keep their pace as far as that divides the steps; one in each tick stays so."""
    steps = changes.get("steps", now.steps)
    pace = steps if now.credit_every == now.steps > 1 else now.credit_every
    divisors = (n for n in range(changes.get("credit_every", pace), 1, -1) if steps % n == 0)
    try:
        return replace(now, **changes | {"credit_every": next(divisors, 1) if pace else 0})
    except SchedcError:
        return None
