"""Which code to run: XLA's collective, `ppermute` code or a kernel, compressed or not.

Every report, every warning and `backend="auto"` asks here, so that all give one answer.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Literal

from schedc.codecs import Int8, Int8Lanes
from schedc.cost import permutes, xla
from schedc.cost.bounds import Job, cut_bound, distance_bound, lower_bound
from schedc.cost.cores import core_of
from schedc.cost.estimate import Estimate, Limit
from schedc.driver import kernel_search, search, tuner
from schedc.driver.kernels import Kernels
from schedc.driver.request import request_of
from schedc.ir import dtypes
from schedc.ir.device.wire import DTYPES
from schedc.ir.inference import payload_bytes
from schedc.ir.module import Compression, Module
from schedc.reports.wording import seconds, size, times
from schedc.support.errors import SchedcError

MARGIN = 1.1
"""By how much the model must favour code that is less tried, for the advice to be to use it."""
MOST_SYMMETRIC_CHIPS, MOST_CHIPS, MOST_ALL_TO_ALL_CHIPS = 256, 64, 16
"""In a slice. Past these, planning a kernel takes too long for a report that was not about one."""
NAMES = {"xla": "XLA's collective", "ppermute": "the ppermute code", "pallas": "the Pallas kernel"}
UNTRIED = "No kernel has run on hardware"

Effort = Literal["least", "enough", "kernel", "all"]
"""How much to plan: only what is quick; whatever can change the answer; also the kernel that a
report shows; or that however large it is."""

QUICK = ("per_axis", "torus", "colours", "ring", "low_latency")
_FEW_CHIPS, _FEW_IRREGULAR_CHIPS, _MANY_CHIPS = 8, 128, 256
"""A search of all algorithms is quick on the first two, and even `QUICK` is slow past the last."""
_DOUBT = 0.25
"""How far a tuned kernel may lie from the formula, or below the kernel before tuning."""
_SPENT_ON = {"links": "the links", "latency": "latency and fixed costs", "arithmetic": "arithmetic"}


@dataclass(frozen=True, eq=False)
class Option:
    """`about` says what was priced or, without an estimate, why nothing was.

    A rough estimate has the `extremes` of its time, and a way to `refine` it.
    """

    backend: str
    estimate: Estimate | None
    about: str = ""
    compressed: bool = False
    algorithm: str = "auto"
    extremes: tuple[float, ...] = ()
    refine: Callable[[], Option] | None = None

    @property
    def seconds(self) -> float:
        return self.estimate.seconds if self.estimate else math.inf

    @property
    def to_beat(self) -> float:
        """The model has XLA wait for its memory traffic. A lead must hold even if it does not."""
        if self.backend != "xla" or not self.estimate:
            return self.seconds / MARGIN
        memory = self.estimate.busy.get("memory", 0.0)
        return max(self.seconds - memory, memory) / MARGIN

    def taking(self, time: float) -> Option:
        return replace(self, estimate=self.estimate and replace(self.estimate, seconds=time))


def choose(options: Iterable[Option]) -> Option | None:
    """Of options from the most tried to the least, the first, unless another is clearly faster."""
    chosen = None
    for option in options:
        if option.seconds < (chosen.to_beat if chosen else math.inf):
            chosen = option
    return chosen


@dataclass(frozen=True)
class Advice:
    """`options` are XLA's, then ppermute code and a kernel, then those two with the codec if there
    is one. `shown` are the kernel, the ppermute code and XLA's that a report is about."""

    request: Module
    options: tuple[Option, ...]
    shown: tuple[Option, Option, Option]

    @cached_property
    def chosen(self) -> Option | None:
        return choose(self.options)

    @cached_property
    def dense(self) -> Option | None:
        """What to use without compression."""
        return choose(self.options[:3])

    @property
    def compressed(self) -> Option:
        """What to use with the codec, if it has to be used."""
        best = self.chosen if self.pays else choose(self.options[3:])
        return best or self.options[-1]

    @property
    def use(self) -> str | None:
        return self.chosen.backend if self.chosen else None

    @property
    def pays(self) -> bool:
        """Whether to compress."""
        return bool(self.chosen and self.chosen.compressed)

    @property
    def instruction(self) -> str:
        if not (chosen := self.chosen):
            return "No backend has a time for this."
        if chosen.backend == "xla":
            return f"Use {NAMES['xla']}, through jax.lax."
        keywords = [f'backend="{chosen.backend}"'] if chosen.backend != self.request.backend else []
        if chosen.algorithm != "auto" and chosen not in self.shown:
            keywords.append(f'algorithm="{chosen.algorithm}"')
        if self.request.compression and not chosen.compressed:
            keywords.append("no compression")
        how = f", with {' and '.join(keywords)}" if keywords else ""
        return f"Use {NAMES[chosen.backend]}{how}."

    @property
    def reasoned(self) -> str:
        """The instruction, and how the other codes compare."""
        if not (chosen := self.chosen):
            return self.instruction
        others = (o for o in reversed(self.shown) if o.estimate and o is not chosen)
        return " ".join([self.instruction, *(_against(chosen, other) for other in others)])

    def caveats(self) -> Iterator[str]:
        if not (chosen := self.chosen):
            return
        if self.shown[0].seconds < chosen.to_beat:
            yield "A kernel is advised only on a TPU slice, or a torus that states its hbm."
        if chosen.backend == "pallas" or self.shown[0].estimate:
            yield f"{UNTRIED}: before you use one, check it against jax.lax on your slice."
        if self.request.topology.hbm is None:
            yield "The topology states no memory bandwidth (hbm), so memory is free here."

    def __str__(self) -> str:
        return " ".join([self.reasoned, *self.caveats()])


def _against(winner: Option, loser: Option) -> str:
    name = NAMES[loser.backend][0].upper() + NAMES[loser.backend][1:]
    if loser.compressed and not winner.compressed:
        name = f"With the codec, {NAMES[loser.backend]}"
    elif loser.backend == winner.backend:
        name = f"By {loser.algorithm}, it"
    if math.isclose(winner.seconds, loser.seconds, rel_tol=0.005):
        return f"{name} takes as long."
    if loser.seconds < winner.seconds:
        lead = f"{name} is {1 - loser.seconds / winner.seconds:.0%} faster in the model"
        if loser.seconds < winner.to_beat:
            return f"{lead}."
        if loser.seconds * MARGIN < winner.seconds:
            return f"{lead}, but only if XLA does not overlap its memory traffic too."
        return f"{lead}, which is too close to call."
    ratio = f"{times(loser.seconds / winner.seconds)} as long" if winner.seconds else "longer"
    return f"{name} takes {ratio}: {_cause(winner, loser)}."


def _cause(winner: Option, loser: Option) -> str:
    """Where the loser loses the most."""
    first, second = winner.estimate, loser.estimate
    assert first and second
    ahead, behind = _paid(winner.backend, first, second), _paid(loser.backend, second, first)
    limit = max(behind, key=lambda limit: behind[limit] - ahead.get(limit, 0.0))
    if limit == "memory" and second.hbm_bytes <= first.hbm_bytes:
        return f"it waits {seconds(behind[limit])} for memory, which a kernel overlaps"
    if limit == "memory":
        return f"it moves {size(second.hbm_bytes)} through memory, against {size(first.hbm_bytes)}"
    spent = f"it spends {seconds(behind[limit])} on {_SPENT_ON[limit]}"
    rival = ahead.get(limit) or first.busy.get(limit)
    return f"{spent}, against {seconds(rival)}" if rival else spent


def _paid(backend: str, estimate: Estimate, rival: Estimate) -> dict[Limit, float]:
    """A kernel hides all but its longest part. The rest of its time goes on copies round it, if it
    moves more bytes than its rival, and on filling and draining."""
    if backend != "pallas" or not estimate.busy:
        return dict(estimate.busy) or {"latency": estimate.seconds}
    longest = estimate.busy[estimate.limited_by]
    rest, copies = estimate.seconds - longest, estimate.hbm_bytes > rival.hbm_bytes
    memory = min(rest, estimate.busy.get("memory", 0.0)) if copies else 0.0
    paid: dict[Limit, float] = {"memory": memory, "latency": rest - memory}
    return paid | {estimate.limited_by: paid.get(estimate.limited_by, 0.0) + longest}


def advise(
    request: Module,
    effort: Effort = "enough",
    *,
    lowered: Module | None = None,
    auto: Module | None = None,
    kernel: Option | None = None,
    dense: Advice | None = None,
) -> Advice:
    """For the specs, topology and compression of `request`. The keywords are what the caller
    already has: ppermute code to show, what `auto` makes, a kernel, and the advice without a codec.
    """
    if request.compression and not dense:
        dense = advise(request_of(request, dense=True), "least" if effort == "least" else "enough")
    rivals = dense.options if dense else [_xla(request)]
    topology, blank = request.topology, Option("pallas", None, "", bool(request.compression))
    eligible = kernel or topology.generation or (topology.hbm and not topology.has_switches)
    kernel = kernel or _kernel(request, effort if eligible or effort != "enough" else "least")
    about = "this schedule" if lowered is request else ""
    given = _as_permutes(lowered, about) if lowered else None
    code = given
    # On a TPU a kernel sends no more than ppermute code, and pays for no ppermute and no copy.
    if not (topology.generation and kernel.estimate):
        code = _fastest_permutes(request, choose(rivals), effort, given, auto)
    code = code or replace(blank, backend="ppermute", about="no algorithm was priced")
    options = [*rivals, code, kernel if eligible else blank]
    while effort != "least" and _is_open(options):
        options = [option.refine() if option.refine else option for option in options]
    shown = options[-1] if eligible else kernel, given or code, options[0]
    return Advice(request, tuple(options), shown)


def without_kernels(request: Module) -> Option | None:
    """The choice between XLA's collective and ppermute code, for a request without a codec."""
    usual = _xla(request)
    if _floor(request) >= usual.to_beat:
        return usual
    return choose([usual, _fastest_permutes(request, usual, "enough") or usual])


def priced(backend: str, request: Module, price: Callable[[], Estimate], about: str) -> Option:
    compressed = backend != "xla" and bool(request.compression)
    try:
        return Option(backend, price(), about, compressed)
    except kernel_search.NoKernelError as error:
        return Option(backend, None, error.reason, compressed)
    except SchedcError as error:
        return Option(backend, None, str(error), compressed)


def _fastest_permutes(
    request: Module,
    rival: Option | None,
    effort: Effort,
    given: Option | None = None,
    auto: Module | None = None,
) -> Option | None:
    """`auto` leaves out fixed costs and memory traffic, so another algorithm may be faster as code.
    Where no schedule can beat the `rival`, any one will do."""
    topology, chips = request.topology, len(request.topology.chips)
    few = chips <= (_FEW_CHIPS if topology.is_regular else _FEW_IRREGULAR_CHIPS)
    names = list(QUICK[: None if chips <= _MANY_CHIPS else 1] if topology.is_regular else ())
    if rival and _floor(request) >= rival.to_beat:
        names = [] if given else names[:1] or (["auto"] if few else [])
    elif few or effort != "least":
        names.append("auto")
    found = [given] if given else []
    for name in names:
        with suppress(SchedcError):
            known = auto if name == "auto" else None
            found.append(_as_permutes(known or search.lowered(request_of(request), name).module))
    return min(found, key=lambda option: option.seconds, default=None)


def _floor(request: Module) -> float:
    """Under any ppermute code. Dense code passes what it sends through memory at least 3 times."""
    topology, (spec, *_) = request.topology, request.specs
    floor, sent = lower_bound(request, thorough=False).seconds, least_bytes(request)
    if request.compression:
        return floor + topology.fixed_costs.collective
    if topology.is_regular and len(set(topology.latency)) == 1:
        # Every round pays a hop, so the hops and the bytes add up.
        job = Job(topology, spec.kind, spec.axes_in(topology))
        nbytes = sum(s.nbytes for s in request.specs if (s.kind, s.axes) == (spec.kind, spec.axes))
        floor = max(floor, cut_bound(job, nbytes).seconds + distance_bound(job).seconds)
    return floor + topology.fixed_costs.collective + 3 * sent / (topology.hbm or math.inf)


def least_bytes(request: Module) -> float:
    """What the average chip must send without compression."""
    total = 0.0
    for spec in request.specs:
        n = request.topology.groups(spec.axes_in(request.topology)).shape[1]
        total += {"all_reduce": 2, "all_gather": n}.get(spec.kind, 1) * (n - 1) / n * spec.nbytes
    return total


def _as_permutes(module: Module, about: str = "") -> Option:
    about = about or f"the same request, by {module.algorithm}"
    option = priced("ppermute", module, lambda: permutes.estimate(module), about)
    return replace(option, algorithm=module.algorithm)


def _xla(request: Module) -> Option:
    if request.topology.has_failures:
        return Option("xla", None, "its collectives do not go round failed chips or links")
    if any(getattr(spec, "op", None) == "prod" for spec in request.specs):
        return Option("xla", None, "jax.lax has no collective for a product")
    return priced("xla", request, lambda: xla.estimate(request), "jax.lax, which does not compress")


def _is_open(options: Sequence[Option]) -> bool:
    """Whether a better estimate of some option could change the choice."""
    if not any(option.refine for option in options):
        return False
    ends = ([*map(o.taking, o.extremes)] if o.refine else [o] for o in options)
    choices = {case.index(choose(case) or case[0]) for case in product(*ends)}
    return len(choices) > 1


def _kernel(module: Module, effort: Effort) -> Option:
    """By the formula, then as planned, and then as tuned. Each takes far longer than the last."""
    request = request_of(module)
    refusal = not_planned(request, effort)

    def planned(work: int = 0) -> Option:
        def price() -> Estimate:
            return Kernels(kernel_search.lowered(request, effort=work).module).estimate

        about = "the same request" if work else "the same request, before tuning"
        option = priced("pallas", request, price, about)
        return option if work else _rough(option, 1.0, partial(planned, tuner.EFFORT))

    formula = by_formula(request)
    if not refusal and (effort in ("kernel", "all") or (effort == "enough" and not formula)):
        return planned()
    about = "the same request, by a formula" if formula else refusal or "not planned here"
    option = Option("pallas", formula, about, bool(request.compression))
    return _rough(option, 1 + _DOUBT, None if refusal else planned)


def _rough(option: Option, most: float, refine: Callable[[], Option] | None) -> Option:
    if not option.estimate:
        return option
    least = max(option.seconds * (1 - _DOUBT), option.estimate.busy.get("links", 0.0))
    return replace(option, extremes=(least, option.seconds * most), refine=refine)


def not_planned(request: Module, effort: Effort) -> str:
    """Why not, if a kernel is not planned for a report."""
    topology, ask = request.topology, 'ask for it with backend="pallas"'
    chips = len(topology.chips) // math.prod(map(topology.length, topology.dcn_axes))
    pairs = zip(topology.wrap, topology.dims, strict=True)
    symmetric = all(wraps or length < 3 for wraps, length in pairs) and not topology.has_failures
    most = MOST_SYMMETRIC_CHIPS if symmetric else MOST_CHIPS
    if any(spec.kind == "all_to_all" for spec in request.specs):
        most = MOST_ALL_TO_ALL_CHIPS
    crossed = {axis for spec in request.specs for axis in spec.axes_in(topology)}
    if crossed.issubset(topology.dcn_axes):
        return "nothing moves within a slice"
    if effort == "all" or chips > kernel_search.MOST_CHIPS:
        return ""
    if not (topology.generation or (topology.is_regular and not topology.has_switches)):
        return f"planned only for TPU slices and tori; {ask}"
    return f"not planned past {most} chips here; {ask}" if chips > most else ""


_SLACK, _START_SECONDS, _VECTOR, _FILLING = 1.02, 1e-6, 1024, 0.4
_DENSE_HOP, _ENCODED_HOP = 1.3, 1.8
"""A hop's time, in latencies of its link."""


def by_formula(request: Module) -> Estimate | None:
    """A kernel's time without planning it, for alike collectives on a torus, dense or in int8.

    A tuned kernel keeps its links, its memory or its ALUs busy, whichever has most to do, after a
    latency of a few steps for each hop. The constants are fitted to `estimate("pallas")`.
    """
    topology, (spec, *others), wanted = request.topology, request.specs, request.compression
    job = Job(topology, spec.kind, spec.axes_in(topology))
    if (
        not (topology.is_regular and spec.dtype in DTYPES)
        or (topology.has_switches and not topology.generation)
        or len(topology.chips) > kernel_search.MOST_CHIPS * topology.slices
        or not set(job.axes).isdisjoint(topology.dcn_axes)
        or wanted not in (None, Compression(Int8()))
        or any((o.kind, o.axes, o.dtype) != (spec.kind, spec.axes, spec.dtype) for o in others)
        or spec.kind == "broadcast"
    ):
        return None
    itemsize, core, members = dtypes.itemsize(spec.dtype), core_of(topology), job.groups.shape[1]
    elements = sum(each.size for each in request.specs)
    nbytes = elements * itemsize
    moved = nbytes + (result := xla.result_bytes(spec.kind, nbytes, members))
    busy: dict[Limit, float] = {
        "links": cut_bound(job, nbytes).seconds,
        "memory": moved / topology.hbm if topology.hbm else 0.0,
    }
    if wanted and elements:
        codec = Int8Lanes(256)
        # Each chip's share is padded to whole cells.
        cell = codec.alignment * (1 if spec.kind == "all_gather" else members)
        busy["links"] *= -(-elements // cell) * cell / elements
        busy["links"] *= payload_bytes(codec, codec.alignment) / (codec.alignment * itemsize)
        gather, scatter = 5 + core.repack, 10 + 2 * core.repack
        operations = {"all_gather": gather, "all_reduce": gather + scatter}.get(spec.kind, scatter)
        vectors = max(nbytes, result) / itemsize / _VECTOR
        busy["arithmetic"] = vectors * operations / core.alus / core.clock
    hops, busiest = distance_bound(job).seconds, max(busy.values())
    latency = topology.fixed_costs.collective + _START_SECONDS
    latency += hops * (_ENCODED_HOP if wanted else _DENSE_HOP)
    if spec.kind == "all_reduce":
        # Encoded sums go out and back. Any pipeline trades its filling against more messages.
        latency += (hops * _ENCODED_HOP if wanted else 0.0) + _FILLING * math.sqrt(hops * busiest)
    # Several arrays are copied into one before the kernel, and out of it afterwards.
    copies = 2 if others else 0
    time = latency + _SLACK * busiest + copies * busy["memory"]
    busy |= {"latency": latency, "memory": (1 + copies) * busy["memory"]}
    return Estimate(time, (1 + copies) * moved, busy)
