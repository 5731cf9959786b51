"""Give each task the step in which a stripe has it done: modulo scheduling (Rau, 1994).

    send(input[0])                 step 0
    send(input[1] + inbox)   =>    step 2, with reach=2

Step s of one stripe runs beside step s - steps of the next. So a link's cells are spread evenly
over the remainders of their steps, and its messages come out alike.
"""

from __future__ import annotations

import math

from schedc.ir.region import Tuning
from schedc.passes.kernel.tasks import Task, Work

STAGGER = 0.6
"""The cells of a lone stripe start one after another, within this share of a link's time."""
Room = dict[tuple[int, int], list[int]]
"""By role and port, the cells that a link may still take in each step."""


def timed(work: Work, tuning: Tuning) -> dict[Task, int]:
    """Each task's step, from 0 up."""
    order = _tightest(work, tuning) if tuning.unrolled and tuning.steps > 1 else work.longest_first
    step, room = _packed(work, tuning, order)
    for task in reversed(order):
        if not task.readers:
            continue
        due = min(map(step.__getitem__, task.readers))
        if task.sends:
            free, wanted = room[task.role, task.port], due - tuning.reach - tuning.patience
            free[step[task] % len(free)] += 1
            later = range(max(wanted, step[task]), due - tuning.reach + 1)
            earlier = range(wanted - 1, step[task] - 1, -1)
            due = next(s for s in (*later, *earlier) if free[s % len(free)])
            free[due % len(free)] -= 1
        step[task] = due
    if tuning.unrolled:
        # What a chip keeps of its own input waits until that is loaded for a send.
        loaded = {(t.role, t.operands): step[t] for t in reversed(order) if t.sends}
        for task in order:
            if task.cell >= 0 and isinstance(task.operands[0], int) and len(task.operands) == 1:
                step[task] = loaded.get((task.role, task.operands), step[task])
    return step


def _packed(
    work: Work, tuning: Tuning, order: list[Task], backward: bool = False
) -> tuple[dict[Task, int], Room]:
    """Each task in turn takes the first step that it can; if `backward`, counted from the end.
    No link takes so many cells in a step that it would outlast the busiest."""
    step: dict[Task, int] = {}
    most, reach = work.longest_load / tuning.steps, tuning.reach
    period = 2 * (tuning.steps + reach * work.hops) if tuning.unrolled else tuning.steps
    room = {(r, p): [math.ceil(most * work.rates[r][p] - 1e-9)] * period for r, p in work.loads}
    # Cells so few that all set off within a hop do so in turn, and never again wait for the core.
    cells = work.found.operand.cells
    in_turn = tuning.unrolled and max(cells, tuning.steps) <= reach
    for task in order:
        at = 0
        for other in task.readers if backward else task.operands:
            if isinstance(other, Task):
                at = max(at, step[other] + reach * (task if backward else other).sends)
            elif in_turn:
                at = max(at, other % cells)
        if task.sends:
            free = room[task.role, task.port]
            while not free[at % period]:
                at += 1
            free[at % period] -= 1
        step[task] = at
    return step, room


def _tightest(work: Work, tuning: Tuning) -> list[Task]:
    """An order for a stripe that has no other to fill its gaps. Packing a schedule against its end,
    and then against its start, closes most of them."""
    program, cells = work.found.programs[0], work.cells.shape[1]
    parts = max(1, cells // (program.slots * program.lanes))
    turn: dict[Task | int, float] = {c: (c % parts + c / cells) / parts for c in range(cells)}
    for task in work.tasks:
        turn[task] = max(map(turn.__getitem__, task.operands))

    def late(stagger: float) -> dict[Task, int]:
        due = {t: stagger * turn[t] - tuning.reach * work.hops_left[t] for t in work.tasks}
        early, _ = _packed(work, tuning, sorted(work.tasks, key=due.__getitem__))
        return _packed(work, tuning, sorted(work.tasks, key=early.__getitem__)[::-1], True)[0]

    # One role is cheap to time twice, and on a torus cells may as well start together.
    staggers = (STAGGER * tuning.steps, 0)[: 1 + (len(work.rates) == 1)]
    shortest = min(map(late, staggers), key=lambda step: max(step.values()))
    return sorted(work.tasks, key=shortest.__getitem__, reverse=True)
