"""The tunings that lie near one: by single moves for a climb, and by several at once for a leap."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from random import Random

from schedc.driver.guesses import Demand
from schedc.ir.region import Tuning
from schedc.support.errors import SchedcError


def neighbours(now: Tuning, demand: Demand) -> Iterator[Tuning | None]:
    """One for each kind of move, in a fixed order. None stands for one that is out of range."""

    def changed(**changes: int) -> Tuning | None:
        tuning = _changed(now, changes)
        return demand.paced(tuning) if tuning and changes.keys() & {"rows", "steps"} else tuning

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


def leap(now: Tuning, demand: Demand, random: Random) -> Tuning | None:
    """Where VMEM is full, no single move may fit: a longer reach needs shorter steps, or sooner
    credits, along with it. Steps are best where they divide the busiest link's cells evenly."""

    def pick(*options: int) -> int:
        return options[int(random.random() * len(options))]  # Only `random` is stable by contract.

    rows = _next_size(now, demand, pick(0, 0, 0, 0, -1, 1, -2, 2))
    reach = now.reach + pick(0, 0, 0, 1, 1, -1, 2)
    steps = now.steps * rows / now.rows * pick(now.reach, reach) / now.reach
    in_a_message = max(1, round(demand.most_sent / max(steps, 1)) + pick(0, 0, 0, -1, 1))
    steps = -(-demand.most_sent // in_a_message) + pick(0, 0, 0, 1, 2, -1)
    changes = {
        "patience": pick(now.patience, now.patience, 0, 1, 4, reach * demand.hops),
        "credit_every": pick(now.credit_every, now.credit_every, 1, 2, 4, 8, steps),
        "lead": now.lead + pick(0, 0, 0, 1, -1),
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
        return replace(now, **changes | {"credit_every": next(divisors, 1)})
    except SchedcError:
        return None
