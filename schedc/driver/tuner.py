"""Choosing a kernel's pattern and tuning, by timing them in the model.

The tunings that look best to a formula are played first. The best of those then moves to a
neighbouring tuning for as long as that is faster, and spends what effort is left on longer leaps.
Effort is counted in instructions, never in seconds, and the leaps are seeded, so every host makes
the same choice.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from random import Random

from schedc.backends.pallas import smem_bytes
from schedc.cost import cores
from schedc.cost.kernel import played_stripes, simulate
from schedc.driver import tunings
from schedc.driver.tunings import HEADROOM, Demand, Guess
from schedc.ir.analysis.flow import Striping, striping
from schedc.ir.device.kernel import Kernel
from schedc.ir.device.wire import SPILL_BYTES, row_multiple
from schedc.ir.module import Module
from schedc.ir.region import Tuning
from schedc.passes.kernel.frames import framed
from schedc.passes.kernel.stripe import Job, alone
from schedc.passes.kernel.tasks import tasks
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
    for pattern in patterns:
        try:
            module = alone(job, pattern, Tuning(row_multiple(job.codec, job.dtypes)))
            demands.append((pattern, Demand(tasks(striping(module, module.body.kernels[0])), core)))
        except SchedcError as error:
            reason = str(error)
    kinds = Demand.long_guesses, Demand.short_guesses, Demand.lone_guesses
    guesses = sorted(guess for kind in kinds for guess in _guesses(demands, kind))
    trials = list(dict.fromkeys(guess.trial for guess in guesses))

    def spent() -> int:
        return sum(trial.spent for trial in trials)

    for number, guess in enumerate(guesses):
        enough = number >= GUESSES or guess.hopeless or spent() > effort // 2
        favourite = guess.behind == 1 and not guess.is_repeat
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


def _guesses(
    demands: list[tuple[Module, Demand]], kind: Callable[[Demand], list[Guess]]
) -> list[_Guess]:
    ranked = [(_Trial(pattern, demand), kind(demand)) for pattern, demand in demands]
    least = min((some[0][0] for _, some in ranked if some), default=0)
    guesses = (
        _Guess(seconds > HOPELESS * least, rank > 0, seconds / least, tuning, trial)
        for trial, some in ranked
        for rank, (seconds, tuning) in enumerate(some)
    )
    return sorted(guesses)[: 8 * GUESSES]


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
            return list(tunings.neighbours(self.tuning, self.demand))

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
            if self.spent < effort and self.better(tunings.leap(self.tuning, self.demand, random)):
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
