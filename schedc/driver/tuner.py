"""Choosing a kernel's pattern and tuning, by timing them in the model.

The tunings that look best to a formula are played first. The best of those then moves to a
neighbouring tuning for as long as that is faster, and spends what effort is left on longer leaps.
Effort is counted in instructions, never in seconds, and the leaps are seeded, so every host makes
the same choice.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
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
HOPELESS = 1.15
"""A tuning whose guess is this far behind the best is not played."""
GAIN = 0.9995
"""A move must be at least this much faster."""
MOST_LEAPS, SECONDS_FOR_A_LEAP = 300, 1e-6
"""A kernel that takes longer is worth more leaps."""
MOST_ROWS = 1024
"""The compiler unrolls the work on a cell, so larger ones make long code."""
HEADROOM = 0.02
"""A tuning is judged by its time plus this share of its core's. Bundle counts leave out stalls, so
of two that are about as fast, the one that asks less of the core is the safer."""
MOST_STEPS = 256
_MULTIPLES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128
_STEPS = 1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20, 24, 32, 44, 64
_FEW_STRIPES = 1, 2, 3, 4, 5, 6, 8, 11, 16, 22, 32, 43, 64
_STAGES = 24
"""About how many kinds of instruction a kernel has."""
_JITTER = 1.1
"""Steps differ, so a limit of the core or of latency binds this much before its average does."""
_RIPPLE = 0.6
"""See `Demand.seconds`."""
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
    demands: list[tuple[Module, Demand]] = []
    reason = "its tables need more VMEM, SMEM or semaphores than a core has"
    core = cores.core_of(job.topology)
    for pattern in dict.fromkeys(patterns):
        try:
            module = alone(job, pattern, Tuning(row_multiple(job.codec, job.dtypes)))
            demands.append((pattern, Demand(tasks(striping(module, module.body.kernels[0])), core)))
        except SchedcError as error:
            reason = str(error)
    guesses = sorted(_guesses(demands))
    trials = list(dict.fromkeys(guess.trial for guess in guesses))

    def spent() -> int:
        return sum(trial.spent for trial in trials)

    for number, guess in enumerate(guesses):
        enough = number >= GUESSES or guess.hopeless or spent() > effort // 2
        favourite = guess.behind == 1 and not guess.is_repeat and spent() < EFFORT // 2
        if enough and not favourite and any(trial.tuning for trial in trials):
            break
        if not guess.trial.tuning or guess.trial.spent < effort * SHARE:
            guess.trial.better(guess.tuning)
    hopeful = sorted((trial for trial in trials if trial.tuning), key=lambda trial: trial.seconds)
    if not hopeful:
        raise DoesNotApplyError(reason)
    hopeful[0].climb(hopeful[0].spent + effort - spent())
    for trial in hopeful[1:]:
        if trial.seconds < HOPELESS * hopeful[0].seconds:
            trial.climb(min(trial.spent + effort - spent(), effort * SHARE))
    best = min(hopeful, key=lambda trial: trial.seconds)
    assert best.tuning
    if best.tuning.credit_every:
        best.wander(best.spent + effort - spent())
    module = alone(job, best.pattern, best.tuning)
    _latest.clear()
    _latest[striping(module, module.body.kernels[0]).essence] = best.kernel
    return best.pattern, best.tuning


@dataclass(order=True)
class _Guess:
    """`behind` is its time over that of the best guess of its kind, since the formulas err in
    different ways. They are rough, so each trial's first guess comes before any one's second."""

    hopeless: bool
    is_repeat: bool
    behind: float
    tuning: Tuning = field(compare=False)
    trial: _Trial = field(compare=False)


def _guesses(demands: list[tuple[Module, Demand]]) -> Iterator[_Guess]:
    for kind in Demand.lone_guesses, Demand.long_guesses, Demand.short_guesses:
        ranked = {_Trial(pattern, demand): kind(demand) for pattern, demand in demands}
        least = min([sys.float_info.max, *(some[0][0] for some in ranked.values() if some)])
        for trial, some in ranked.items():
            for rank, (seconds, tuning) in enumerate(some[: 8 * GUESSES]):
                yield _Guess(seconds / least > HOPELESS, rank > 0, seconds / least, tuning, trial)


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

    def __init__(self, pattern: Module, demand: Demand) -> None:
        self.pattern, self.topology, self.demand = pattern, pattern.topology, demand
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
        work, core = self.demand.work, self.demand.core
        kernel = framed(work, tuning, self.demand.stripes(tuning.rows))
        self.spent += TASK_EFFORT * len(work.tasks) + kernel.steps * len(kernel.roles)
        if misfit(kernel, core):
            return False
        played = simulate(kernel, self.topology, core)
        seconds = played.seconds + HEADROOM * played.busy["arithmetic"]
        self.spent += (kernel.lags + played_stripes(kernel)) * kernel.steps * len(kernel.roles)
        if seconds >= self.seconds * GAIN:
            return False
        self.tuning, self.kernel, self.seconds = tuning, kernel, seconds
        return True


class Demand:
    """What a stripe asks of the busiest link, core and memory. The `row_` figures are seconds or
    bytes for each row of a cell. `work` is for the least cell that its types and codec allow."""

    def __init__(self, work: Work, core: cores.Core) -> None:
        found = work.found
        topology, least = found.module.topology, found.region.tuning.rows
        self.work, self.core, self.least, self.hops = work, core, least, work.hops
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
        self.sending = found.stripes * least * self.row_link
        """The time of the busiest link for all the stripes."""

    def stripes(self, rows: int) -> int:
        operand = self.work.found.operand
        return -(-operand.size // (operand.cells * rows * LANES))

    def sizes(self, credits: bool) -> list[int]:
        """The rows that a cell may have. Where stripes are few, the last must not be half empty."""
        enough = self.work.found.stripes
        multiples = {*_MULTIPLES, enough} if credits else {-(-enough // n) for n in _FEW_STRIPES}
        most = min(enough, MOST_ROWS / self.least)
        return [self.least * n for n in sorted(multiples) if n <= most]

    def paced(self, tuning: Tuning) -> Tuning:
        """With enough steps for one step's cells to come from HBM while others go there."""
        if not tuning.credit_every:
            return replace(tuning, lead=max(1, tuning.reach - 1))
        copying = tuning.rows * self.row_memory / tuning.steps + cores.COPY_SECONDS
        step = max(tuning.rows * self.row_link / tuning.steps, 1e-6)
        return replace(tuning, lead=min(4, math.ceil(copying / step)))

    def long_guesses(self) -> list[Guess]:
        """With credits. Where the links' time is near that of the hops, they are a last resort."""
        alike, found = self.alike, []
        lengths = [steps for steps in _STEPS if not alike or steps <= self.most_sent + 1]
        for rows, reach in product(self.sizes(True), range(1, 8 if alike else 5)):
            depth = reach * self.hops
            # With no message to hide behind, a stripe may as well finish within its tick.
            for steps in lengths if reach > 1 else [min(MOST_STEPS, depth + 5)]:
                every = steps if steps < 5 or reach == 1 else 1
                patient = sorted({1, min(depth, 1024)}) if alike else [0]
                found += [Tuning(rows, steps, reach, patience, every) for patience in patient]
        ranked = self.ranked(found) or [(self.seconds(found[0]), self.paced(found[0]))]
        is_short = self.sending < 2 * self.hops * self.latency and self.lone_guesses()
        return [(math.inf, tuning) for _, tuning in ranked] if is_short else ranked

    def short_guesses(self) -> list[Guess]:
        """For a message that fits VMEM whole, in a few stripes of one step each."""
        return self.ranked(
            Tuning(rows, 1, reach, reach * self.hops, credit_every=0)
            for rows, reach in product(self.sizes(False), (1, 2, 3, 4, 6))
            if max(2, reach) <= self.stripes(rows) < cores.SEMAPHORES - reach * self.hops
        )

    def lone_guesses(self) -> list[Guess]:
        """The same unrolled, in four steps or in as many as the core can keep up with."""
        rows, found = self.work.found.stripes * self.least, []
        room = self.core.vmem_bytes / rows - self.row_landed
        if rows > MOST_ROWS or room < self.row_copied / 8:
            return []
        unrolled = 1 if room > 1.25 * (self.row_landed + self.row_copied) else 2
        cells = math.ceil(0.9 * STEP_SECONDS * self.most_sent / self.sending)
        most = -(-self.most_sent // cells)
        for steps in sorted({most, max(most, min(4, self.most_sent))}):
            hop = self.latency + STEP_SECONDS / 2 + self.sending / steps
            # Too long a reach costs little, since a step in which nothing arrives is short.
            reach = min(steps, 16, math.ceil(hop * steps / self.sending - 0.1))
            if steps + reach * self.hops <= MOST_STEPS:
                lead = reach if unrolled == 1 else 1
                tuning = Tuning(rows, steps, reach, MOST_STEPS, 0, lead, unrolled)
                found.append((self.hops * hop + self.sending, tuning))
        return sorted(found, key=itemgetter(0))

    def ranked(self, tunings: Iterable[Tuning]) -> list[Guess]:
        """Those that look as if they fit, the likeliest first."""
        fitting = (t for t in map(self.paced, tunings) if self.vmem_bytes(t) < self.core.vmem_bytes)
        return sorted(((self.seconds(t), t) for t in fitting), key=itemgetter(0))

    def vmem_bytes(self, tuning: Tuning) -> float:
        if not tuning.credit_every:
            return self.stripes(tuning.rows) * tuning.rows * (self.row_landed + self.row_copied / 2)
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
        steps, reach, core = tuning.steps, tuning.reach, self.core
        port = core.send + (core.signal / tuning.credit_every if tuning.credit_every else 0)
        cycles = _STAGES * (core.skip + core.enter / 2) + 4 * core.wait
        idle = (cycles + port * max(map(len, self.work.rates))) / core.clock
        link, memory = (tuning.rows * row / steps for row in (self.row_link, self.row_memory))
        busy = idle + (self.scalar + tuning.rows * self.row_vector) / steps
        trip = link * steps * -(-self.most_sent // steps) / self.most_sent + self.latency + busy
        full = max(link, memory, _JITTER * busy, _JITTER * trip / reach)
        empty = max(idle, self.latency / reach)
        lost = empty * math.sqrt(empty / full) + _RIPPLE * full / reach**2
        filling = self.hops * reach * (lost if self.alike else (empty + full) / 2)
        return self.stripes(tuning.rows) * steps * (full + HEADROOM * busy) + filling


def _neighbours(now: Tuning, demand: Demand) -> Iterator[Tuning | None]:
    """One for each kind of move, in a fixed order. None stands for one that is out of range."""

    def changed(**changes: int) -> Tuning | None:
        tuning = _changed(now, changes)
        return demand.paced(tuning) if tuning and changes.keys() & {"rows", "steps"} else tuning

    if now.unrolled:
        yield from (changed(reach=now.reach + change) for change in (-1, 1))
        yield from (changed(lead=lead) for lead in (1, now.steps + now.reach))
        yield changed(steps=demand.most_sent)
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
    if now.credit_every:
        yield changed(credit_every=now.steps if now.credit_every == 1 else 1)
        yield changed(credit_every=2)
    else:
        yield changed(patience=0)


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
    sizes = demand.sizes(bool(now.credit_every))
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
