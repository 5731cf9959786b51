"""Algorithms, codecs and backends against each other, over payload sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schedc.cost import bounds
from schedc.driver import search
from schedc.ir.builder import from_specs
from schedc.ir.module import Compression, Module
from schedc.ir.specs import Spec
from schedc.planners import ALGORITHMS, timetable
from schedc.reports.advice import Advice, Effort, advise
from schedc.support.errors import SchedcError
from schedc.topology.topology import Topology

MOST_CHIPS = 1024
"""Past this, a ring through all chips takes seconds to price and cannot win."""
MOST_EXACT_CHIPS = 16
"""Past this, codecs are priced on draft timetables, since the full search takes most of a run."""
TIE = 1.002
"""Times within this factor of each other count as equal."""
CONTENDER = 1.01
"""A codec is tried with the algorithms that come this close to the lead at some payload."""


class Point(NamedTuple):
    seconds: float
    bytes_per_chip: int
    algorithm: str
    module: Module


Row = tuple[Point | None, ...]
"""One algorithm at each payload, with None where it does not apply."""


@dataclass(frozen=True)
class Curve:
    """The best of some algorithms. `reason` says why it has no point for some payload."""

    name: str
    sizes: tuple[int, ...]
    rows: tuple[Row, ...]
    reason: str = ""

    @cached_property
    def points(self) -> Row:
        columns = zip(*self.rows, strict=True)
        return tuple(min(filter(None, c), key=lambda p: p.seconds, default=None) for c in columns)

    def at(self, payloads: Sequence[float] | np.ndarray) -> np.ndarray:
        """Seconds; infinite where it does not apply. Between two payloads, an algorithm's time is
        taken as a straight line in the bytes, as it is in the alpha-beta model."""
        times = ([point.seconds if point else np.nan for point in row] for row in self.rows)
        lines = [np.interp(payloads, self.sizes, row) for row in times]
        return np.nan_to_num(lines, nan=np.inf).min(axis=0)


class Range(NamedTuple):
    """Payloads, in bytes, over which `name` is ahead."""

    name: str
    start: int
    stop: int


@dataclass(frozen=True)
class Comparison:
    """`specs` ascend in size. `bound` is that without compression."""

    topology: Topology
    specs: tuple[Spec, ...]
    bound: tuple[float, ...]
    algorithms: tuple[Curve, ...]
    codecs: tuple[Curve, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(spec.nbytes for spec in self.specs)

    @cached_property
    def dense(self) -> Curve:
        return _best_of("dense", self.algorithms)

    @cached_property
    def payloads(self) -> np.ndarray:
        """`sizes`, and enough between them to find a crossover to about 1%."""
        return np.union1d(np.geomspace(self.sizes[0], self.sizes[-1], 2000).round(), self.sizes)

    def fastest(self) -> list[Range]:
        """Which algorithm leads where. A leader keeps its place through a tie."""
        times = np.array([curve.at(self.payloads) for curve in self.algorithms])
        level = times <= times.min(axis=0) * TIE
        ranges, first = [], 0
        while first < len(self.payloads):
            lasts = np.cumprod(level[:, first:], axis=1).sum(axis=1)
            ranges.append(self._range(self.algorithms[lasts.argmax()], first, first + lasts.max()))
            first += lasts.max()
        return ranges

    def pays(self, codec: Curve) -> list[Range]:
        """Where a codec is faster than the best dense algorithm."""
        ahead = codec.at(self.payloads) * TIE < self.dense.at(self.payloads)
        edges = np.flatnonzero(np.diff(ahead, prepend=False, append=False))
        return [self._range(codec, first, stop) for first, stop in edges.reshape(-1, 2)]

    def _range(self, curve: Curve, first: int, stop: int) -> Range:
        ends = self.payloads[[first, min(stop, len(self.payloads) - 1)]]
        return Range(curve.name, int(ends[0]), int(ends[1]))


def compare(
    topology: Topology,
    specs: Sequence[Spec],
    algorithms: Sequence[str],
    codecs: dict[str, Compression],
) -> Comparison:
    """Price these algorithms, or else all. Only those that users registered are proved."""
    sizes = tuple(spec.nbytes for spec in specs)
    hopeless = set() if algorithms else _hopeless(topology, specs)
    algorithms = algorithms or list(ALGORITHMS)

    def priced(algorithm: str, compression: Compression | None = None) -> Curve:
        if algorithm in hopeless:
            reason = "not priced, since it cannot lead at any payload; name it to have it priced"
            return Curve(algorithm, sizes, ((None,) * len(sizes),), reason)
        row: list[Point | None] = []
        reason = ""
        for spec in specs:
            try:
                request = from_specs([spec], topology, algorithm, compression)
                choice = search.proved(search.lowered(request, algorithm))
                cost, module = choice.cost, choice.module
                row.append(Point(cost.seconds, cost.bytes_per_chip, module.algorithm, module))
            except SchedcError as error:
                row.append(None)
                reason = reason or str(error).partition("\n")[0]
        return Curve(algorithm, sizes, (tuple(row),), reason)

    dense = tuple(map(priced, algorithms))
    best = _best_of("dense", dense)
    if not all(best.points):
        raise SchedcError(f"none of these algorithms applies on the {topology} ({best.reason})")
    leaders = [c.name for c in dense if (c.at(sizes) <= best.at(sizes) * CONTENDER).any()]
    others = [name for name in algorithms if name not in leaders and name not in hopeless]
    compressed = []
    for name, compression in codecs.items():
        with timetable.drafting() if topology.size > MOST_EXACT_CHIPS else nullcontext():
            tried = [priced(algorithm, compression) for algorithm in leaders]
            if not all(all(curve.points) for curve in tried):
                tried += [priced(other, compression) for other in others]
        compressed.append(_best_of(name, tried))
    bound = (bounds.lower_bound(from_specs([spec], topology, "auto")).seconds for spec in specs)
    return Comparison(topology, tuple(specs), tuple(bound), dense, tuple(compressed))


def _hopeless(topology: Topology, specs: Sequence[Spec]) -> set[str]:
    """On a large topology, the algorithms that `auto` skips at every payload."""
    if topology.size <= MOST_CHIPS:
        return set()
    choices = (search.choose(from_specs([spec], topology, "auto")) for spec in specs)
    tried = {c.algorithm for choice in choices for c in choice.candidates if not c.skipped}
    return set(ALGORITHMS) - tried


def _best_of(name: str, curves: Sequence[Curve]) -> Curve:
    best = Curve(name, curves[0].sizes, tuple(row for curve in curves for row in curve.rows))
    reasons = "; ".join(f"{curve.name}: {curve.reason}" for curve in curves if curve.reason)
    return best if all(best.points) else Curve(name, best.sizes, best.rows, reasons)


class Case(NamedTuple):
    """`codec` is "dense" for none."""

    payload: int
    codec: str
    advice: Advice


def by_backend(
    comparison: Comparison,
    codecs: dict[str, Compression],
    payload: int,
    *,
    everywhere: bool = False,
    every_codec: bool = False,
) -> Iterator[Case]:
    """At one payload, or else at all, with every kernel planned."""
    effort: Effort = "all" if everywhere else "enough"

    def rank(curve: Curve) -> tuple[bool, bool, float]:
        """int8 or else bf16, which a kernel can encode; failing those, the fastest."""
        name = codecs[curve.name].codec.name
        return name != "int8", name != "bf16", float(curve.at([payload])[0])

    curves = [curve for curve in comparison.codecs if any(curve.points)]
    curves = curves if every_codec else sorted(curves, key=rank)[:1]
    dense: dict[int, Advice] = {}
    for curve in comparison.dense, *curves:
        for spec, point in zip(comparison.specs, curve.points, strict=True):
            if point and (everywhere or spec.nbytes == payload):
                request = from_specs([spec], comparison.topology, "auto", codecs.get(curve.name))
                known = dense.get(spec.nbytes)
                advice = advise(request, effort, lowered=point.module, dense=known)
                dense.setdefault(spec.nbytes, advice)
                yield Case(spec.nbytes, curve.name, advice)


@dataclass(frozen=True)
class StepTime:
    """The mean over steps, when the collective runs once in `every` and overlaps with nothing."""

    method: str
    every: int
    communication: float
    seconds: float
    saved: float
    """The share of a dense, synchronous step's time that is gone."""


@dataclass(frozen=True)
class Training:
    """`steps` begin with the dense, synchronous one. `best` is the codec to use, or "dense"."""

    payload: int
    compute: float
    steps: tuple[StepTime, ...]
    best: str


def training(cases: Sequence[Case], payload: int, compute: float, every: Sequence[int]) -> Training:
    """The code to run for each codec at one of the payloads; then local SGD, dense and with the
    codec to use."""
    advised = {case.codec: case.advice for case in cases if case.payload == payload}
    options = {name: a.dense if name == "dense" else a.compressed for name, a in advised.items()}
    times = {name: option.seconds for name, option in options.items() if option}
    paying = (name for name, advice in advised.items() if advice.pays)
    best = min(paying, key=times.__getitem__, default="dense")
    usual = compute + times["dense"]

    def step(method: str, every: int) -> StepTime:
        communication = times[method] / every
        saved = 1 - (compute + communication) / usual if usual else 0.0
        return StepTime(method, every, communication, compute + communication, saved)

    local = dict.fromkeys(["dense", best])
    steps = [step(method, 1) for method in times]
    steps += [step(method, h) for h in sorted(set(every) - {1}) for method in local]
    return Training(payload, compute, tuple(steps), best)
