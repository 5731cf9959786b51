"""Choosing an algorithm: lower the request with each one that might win, and keep the cheapest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from schedc.ir.errors import SchedcError
from schedc.ir.module import Module
from schedc.passes import pipeline
from schedc.passes.algorithms import ALGORITHMS
from schedc.passes.algorithms.plan import DoesNotApplyError
from schedc.passes.cost import Cost
from schedc.passes.decompose import request_for

_SHARED = pipeline.PIPELINE[: pipeline.PIPELINE.index("decompose")]


@dataclass(frozen=True)
class Candidate:
    """`seconds` is the modelled time; if `skipped`, a floor under it that had already lost.
    It is None, with a `reason`, for an algorithm that does not apply."""

    algorithm: str
    seconds: float | None
    skipped: bool = False
    reason: str = ""


@dataclass(frozen=True)
class Choice:
    """The module after each pass, the cost of the last, and what else `auto` considered."""

    stages: tuple[tuple[str, Module], ...]
    cost: Cost
    candidates: tuple[Candidate, ...] = ()

    @property
    def module(self) -> Module:
        return self.stages[-1][1]


def lower_with(request: Module, algorithm: str) -> Choice:
    """The whole pipeline with one algorithm. Raises DoesNotApplyError if it has no answer."""
    start = replace(request, algorithm=algorithm)
    stages = ("input", start), *pipeline.stages(start)
    return Choice(stages, Cost(stages[-1][1]))


def choose(request: Module, progress: Callable[[str], None] = lambda name: None) -> Choice:
    """The cheapest schedule. `progress` hears the name of each algorithm before it is tried."""
    shared = pipeline.run(request, _SHARED)
    asked = [request_for(shared, op, shared.types[op.args[0]]) for op in shared.body.collectives]
    floors = {
        name: max(map(algorithm.floor, asked), default=0.0)
        for name, algorithm in ALGORITHMS.items()
    }
    best: Choice | None = None
    candidates = []
    for name in sorted(floors, key=floors.__getitem__):
        if best and floors[name] >= best.cost.seconds:
            candidates.append(Candidate(name, floors[name], skipped=True))
            continue
        progress(name)
        try:
            tried = lower_with(request, name)
        except DoesNotApplyError as error:
            candidates.append(Candidate(name, None, reason=str(error)))
            continue
        candidates.append(Candidate(name, tried.cost.seconds))
        if best is None or tried.cost.seconds < best.cost.seconds:
            best = tried
    if best is None:
        reasons = "; ".join(f"{c.algorithm}: {c.reason}" for c in candidates)
        raise SchedcError(f"no algorithm applies on {request.topology} ({reasons})")
    return replace(best, candidates=tuple(candidates))


def applicable(request: Module) -> list[str]:
    """The algorithms that have an answer."""
    names = []
    for name in ALGORITHMS:
        try:
            lower_with(request, name)
        except DoesNotApplyError:
            continue
        names.append(name)
    return names
