"""`schedc.price`: how long a compiled step takes, what it waits for, and what would shorten it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import islice
from os.path import basename
from typing import Any

from schedc.importers.hlo import Collective, Program, Site, read_program
from schedc.importers.hlo.groups import Groups
from schedc.importers.hlo.program import Block, Branch, Loop, walk
from schedc.importers.hlo.work import Work
from schedc.pricing import report
from schedc.pricing.footprint import Footprint, Transfer
from schedc.pricing.offers import Advice, Catalogue
from schedc.pricing.placement import Assignment, Placement, candidates, mesh_for, place
from schedc.pricing.step import Choices, Player, Span, Step, Tally, compute_seconds, timed
from schedc.reports.advice import UNTRIED
from schedc.reports.wording import counted, printable, some
from schedc.support.errors import SchedcError, real_number, sequence, unknown, warn, whole_number
from schedc.topology.topology import Topology, as_topology

MOST_GROUPINGS = 32
"""For another assignment, only the collectives on so many of the costliest are priced anew."""
LEAST_CANDIDATES, _EFFORT = 8, 2**19
"""More assignments are tried while their chips, counted once for each grouping, are below that."""

Shares = float | Sequence[float]
ROWS = 40
"""How many collectives a table lists, unless it is asked for all."""


@dataclass(frozen=True)
class PricedCollective(Site):
    """One op. Bytes are those of one chip, and times are modelled.

    `seconds` is for one execution, and `exposed_seconds` is how long a step waits for all of them.
    `axes` are physical and `mesh_axes` the program's. `strategy` is XLA's, if the file names it.
    """

    kind: str
    group_size: int
    result_bytes: int
    axes: tuple[str, ...]
    mesh_axes: tuple[str, ...]
    strategy: str | None
    seconds: float
    exposed_seconds: float
    _read: Collective = field(repr=False, compare=False)
    _whole: Pricing = field(repr=False, compare=False)

    @property
    def step_seconds(self) -> float:
        """Its time on the links in a step, hidden or not."""
        return self.seconds * self.runs

    @property
    def lower_bound(self) -> float:
        """Seconds that no dense schedule can beat, with all of its groups running at once."""
        return self._whole.transfers[self._read].footprint.lower_bound(self._read)

    @property
    def routed(self) -> bool:
        """Whether it is priced by its routes: it is a permute, or its groups are no boxes."""
        return bool(self.axes) and self._whole.transfers[self._read].footprint.box is None

    @property
    def advice(self) -> Advice:
        """The best that schedc offers in its place. The first use takes a moment."""
        return self._whole.catalogue.advice(self._read)


class Pricing:
    """The modelled time of a program's step and of its collectives. `print` shows the tables.

    Attributes:
        compiled_for: The chips on which the file's cycles count.
        collectives: In the order of the file.
        unpriced: What communicates in a way that is not understood, with a `name` and a `reason`.
        seconds: The sum of the collectives' `step_seconds`: their time on the links, hidden or not.
    """

    def __init__(self, placement: Placement, compiled_for: Topology, choices: Choices) -> None:
        self.placement, self.compiled_for, self.choices = placement, compiled_for, choices
        self.program, self.topology = placement.program, placement.topology
        self.title = f"{self.program.name} on {self.topology}"
        at = cache(partial(Footprint, placement))
        self.transfers = {op: at(op.groups).transfer(op) for op in self.program.collectives}
        self.body = self._timed()
        self.tally = self.played({})
        mesh_axes = cache(lambda groups: placement.mesh_axes(groups.rows))
        self.collectives = [self._priced(op, mesh_axes(op.groups)) for op in self.transfers]
        self.unpriced = list(self.program.unpriced)
        self.seconds = sum(collective.step_seconds for collective in self.collectives)

    def on(self, topology: Topology | str) -> Pricing:
        """The same program on another topology of as many devices.

        The name of a TPU slice keeps the number of slices, and a network that is not the default.
        """
        placement = place(self.program, _beside(self.topology, topology), self.placement.mesh)
        return Pricing(placement, self.compiled_for, self.choices)

    def table(self, *, rows: int | None = ROWS, what_if: Iterable[Topology | str] = ()) -> str:
        """The report as text. `what_if` are other topologies to set beside this one."""
        return report.text(self, self._others(what_if), rows)

    def html(self, *, what_if: Iterable[Topology | str] = ()) -> str:
        """The report as a page, with a timeline of the core and the links."""
        return report.page(self, self._others(what_if))

    def as_dict(self, *, what_if: Iterable[Topology | str] = ()) -> dict[str, Any]:
        """The report as data for JSON."""
        return report.data(self, self._others(what_if))

    def trace(self) -> dict[str, Any]:
        """The timeline as data for JSON, which Perfetto opens."""
        return report.trace(self)

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"<Pricing of {printable(self.title)}. {report.summary(self)}>"

    def _others(self, what_if: Iterable[Topology | str]) -> list[Pricing]:
        listed = [what_if] if isinstance(what_if, Topology | str) else sequence("what_if", what_if)
        return [self.on(topology) for topology in listed]

    def _priced(self, op: Collective, mesh_axes: tuple[str, ...]) -> PricedCollective:
        told = op in self.tally.runs and op not in self.tally.guessed
        return PricedCollective(
            *(op.name, op.source, op.op_name),
            runs=self.tally.runs[op] if told else op.runs,
            guessed=op.guessed and not told,
            kind=op.kind,
            group_size=op.groups.rows.shape[1],
            result_bytes=op.result_bytes,
            axes=self.transfers[op].footprint.axes,
            mesh_axes=mesh_axes,
            strategy=op.strategy,
            seconds=self.transfers[op].seconds,
            exposed_seconds=self.tally.exposed.get(op, 0.0),
            _read=op,
            _whole=self,
        )

    def _timed(self, *, worst: bool = False, apart: bool = False) -> Block:
        seconds = partial(compute_seconds, self.topology, self.compiled_for, worst=worst)
        return timed(self.program.body, seconds, apart=apart)

    def played(self, changed: Mapping[Collective, Transfer]) -> Tally:
        return Player({**self.transfers, **changed}, self.choices).step(self.body)

    @cached_property
    def spans(self) -> list[Span]:
        spans: list[Span] = []
        Player(self.transfers, self.choices, spans).step(self._timed(apart=True))
        return spans

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue(self.placement, self.transfers, self.tally)

    @cached_property
    def step(self) -> Step:
        """One step's `seconds`, which are its `compute_seconds` and its `exposed_seconds`."""
        tally = self.tally
        least = most = tally.seconds
        if self.doubts:
            best, worst = {}, {}
            for op, transfer in self.transfers.items():
                times = transfer.footprint.extremes(op)
                best[op], worst[op] = (transfer._replace(seconds=time) for time in times)
            low = Player(best, self.choices._replace(least=True)).step(self.body)
            if not self.program.scheduled:
                worst = {op: transfer._replace(blocks=True) for op, transfer in worst.items()}
            least = min(least, low.seconds if self.program.scheduled else low.compute)
            most = max(most, Player(worst, self.choices).step(self._timed(worst=True)).seconds)
        most = math.inf if any(self.doubts.values()) else most
        return Step(tally.seconds, tally.compute, sum(tally.exposed.values()), least, most)

    @cached_property
    def doubts(self) -> dict[str, bool]:
        """Each guess that the step rests on, and whether it leaves the step without a limit."""
        items, (taken, trips, _) = list(walk(self.program.body)), self.choices
        work = [item for item in items if isinstance(item, Work)]

        def located(items: Iterator[Loop | Branch]) -> list[str]:
            return [f"{i.name} ({basename(i.source)})" if i.source else i.name for i in items]

        loops = (i for i in items if isinstance(i, Loop) and trips.get(i.name, i.trips) is None)
        branches = (i for i in items if isinstance(i, Branch) and i.name not in taken)
        unlimited = {
            "What {} sends is not known, and is left out.": [u.name for u in self.program.unpriced],
            "The cost of {} is unknown, so only its memory traffic counts.": [
                *dict.fromkeys(each.unknown for each in work if each.unknown)
            ],
            "The length of {} is unknown, and taken as one trip; say it with --trips or trips=.": (
                located(loops)
            ),
        }
        limited = {
            "The slowest branch of {} is taken; say how often with --taken or taken=.": (
                located(branches)
            ),
            "What {} sends depends on the data, and is taken to be spread evenly.": [
                op.name for op in self.program.collectives if op.ragged
            ],
            "The kernel {} counts as compute by its stated cost, and does not say which links "
            "it takes.": [each.name for each in work if each.remote_bytes],
            "The HLO of {} is not scheduled, so the order of the file stands in for XLA's.": (
                [] if self.program.scheduled else [self.program.name]
            ),
        }
        return {
            words.format(some(names)): words in unlimited
            for words, names in (unlimited | limited).items()
            if names
        }

    @property
    def lower_bound(self) -> float:
        """The sum of the collectives' bounds in a step."""
        return sum(collective.lower_bound * collective.runs for collective in self.collectives)

    @cached_property
    def assignments(self) -> list[Assignment]:
        """Ways to lay the mesh's axes on the physical ones, fastest first, each with its `code`.

        Of those that take equally long, only the simplest is kept.
        """
        if not self.topology.is_regular or not self.collectives:
            return []
        alike: dict[Groups, list[PricedCollective]] = defaultdict(list)
        for collective in self.collectives:
            alike[collective._read.groups].append(collective)
        costliest = sorted(alike, key=lambda g: -sum(c.step_seconds for c in alike[g]))
        del costliest[MOST_GROUPINGS:]
        known: dict[tuple[Groups, bytes], dict[Collective, Transfer]] = {}
        ranked: dict[str, Assignment] = {}
        most = max(LEAST_CANDIDATES, _EFFORT // (self.topology.size * len(costliest)))
        for other, axes, code in islice(candidates(self.placement), most):
            moved = dict(self.transfers)
            for groups in costliest:
                if (key := (groups, other.of(groups.rows).tobytes())) not in known:
                    at = Footprint(other, groups)
                    known[key] = {c._read: at.transfer(c._read) for c in alike[groups]}
                moved |= known[key]
            total = sum(c.runs * moved[c._read].seconds for c in self.collectives)
            if (rounded := f"{total:.6e}") not in ranked:
                ranked[rounded] = Assignment(total, self.played(moved).seconds, axes, code)
        return sorted(ranked.values(), key=lambda a: (float(f"{a.step_seconds:.6e}"), a.seconds))

    @property
    def best_seconds(self) -> float:
        """The step with the mesh laid out in the best way."""
        return min([self.step.seconds, *(a.step_seconds for a in self.assignments)])

    def ranked(self) -> list[PricedCollective]:
        """Those for which the step waits longest come first."""
        return sorted(self.collectives, key=lambda c: (-c.exposed_seconds, -c.step_seconds))

    def by(self, label: Callable[[PricedCollective], str]) -> dict[str, list[PricedCollective]]:
        """The collectives under each label, the longest wait first."""
        found = defaultdict(list)
        for collective in self.ranked():
            found[label(collective)].append(collective)
        return dict(sorted(found.items(), key=lambda i: -sum(c.exposed_seconds for c in i[1])))

    @property
    def assumptions(self) -> list[str]:
        placement = self.placement
        mesh = f"The mesh is {placement.mesh}"
        if placement.mesh.guessed:
            mesh += ", guessed from the groups; --mesh or mesh= gives the real one and its names"
        layout = "; ".join(f"{k} along {', '.join(v)}" for k, v in placement.layout().items())
        mesh += f". Its devices lie {placement.how}{': ' if layout else ''}{layout}."
        notes = [self._about_compute(), *self.program.notes, *self.doubts, mesh]
        notes += filter(None, [placement.misfit, *self.caveats()])
        if self.collectives:
            told = "" if self.topology.generation else " Off a TPU, give the call this topology=."
            notes.append(f"Offers are estimates. {UNTRIED}, and int8 changes the values.{told}")
        return notes

    def _about_compute(self) -> str:
        model = "a roofline of flops and bytes"
        if any(isinstance(item, Work) and item.cycles for item in walk(self.program.body)):
            chips = self.compiled_for.generation or "v5p"
            model = f"the file's cycle counts, taken to be for {chips}, or else a roofline"
        lacking = " and no ".join(n for n in ("flops", "hbm") if not getattr(self.topology, n))
        rates = f" The topology states no {lacking}, so compute takes a v5p's." if lacking else ""
        return (
            f"Times are modelled, not measured. Compute is {model}. Local copies that XLA starts "
            f"early are taken to be hidden.{rates}"
        )

    def caveats(self) -> Iterator[str]:
        """Where the program would not run on this topology as it is priced."""
        topology, slices = self.topology, self.program.slices
        if slices != topology.slices and (slices > 1 or topology.generation):
            yield (
                f"The program was compiled for {counted(slices, 'slice')}. On {topology}, XLA "
                "would split its collectives differently."
            )
        if topology.generation == "tpu7x" and topology.cores == 1:
            yield (
                f"On {topology}, each device is priced as a whole chip, though a tpu7x chip is "
                "two devices."
            )


__all__ = ["Pricing", "price"]


def price(
    program: Any,
    topology: Topology | str,
    *,
    mesh: Any = None,
    taken: float | Mapping[str, Shares] | None = None,
    trips: int | Mapping[str, int] | None = None,
) -> Pricing:
    """Model one step of a compiled program: its compute, and its waits for collectives.

    Args:
        program: What `jax.jit(f).lower(...).compile()` returns, its `as_text()`, the path of such
            text, or the folder that `--xla_dump_to` wrote.
        topology: A `Topology` with a chip for each device, or text such as "v5p:4x4x4".
        mesh: The program's `jax.sharding.Mesh`, or its axes, like `{"data": 4, "fsdp": 16}`.
            Devices without TPU coordinates are taken to lie where `jax.make_mesh` would put them.
        taken: How often a conditional takes its slowest branch, such as 0.01. Give one share for
            all conditionals, or for each name that the report gives a share or one per branch.
        trips: The length of loops that depend on data: one number for all, or one for each name.
    """
    chips, read = as_topology(topology), read_program(program)
    placement = place(read, chips, mesh_for(read, mesh, program))
    if placement.misfit:
        warn(placement.misfit)
    return Pricing(placement, placement.topology, _choices(read, taken, trips))


def _choices(program: Program, taken: Any, trips: Any) -> Choices:
    items = list(walk(program.body))
    branches = {item.name: len(item.ways) for item in items if isinstance(item, Branch)}
    loops = [item.name for item in items if isinstance(item, Loop) and item.trips is None]

    def named(what: str, given: Any, names: Iterable[str]) -> Iterable[tuple[str, Any]]:
        if given is not None and not names:
            raise SchedcError(f"{program.name} has no {what}; leave that argument out")
        if not isinstance(given, Mapping):
            return () if given is None else dict.fromkeys(names, given).items()
        if strange := [name for name in given if name not in names]:
            raise unknown(what, strange[0], names)
        return given.items()

    return Choices(
        {k: _shares(k, v, branches[k]) for k, v in named("conditional", taken, branches)},
        {k: whole_number("trips", n) for k, n in named("loop of unknown length", trips, loops)},
    )


def _shares(name: str, given: Any, branches: int) -> Shares:
    each = isinstance(given, list | tuple)
    shares = [real_number("taken", share, zero=True) for share in (given if each else [given])]
    if each and len(shares) == branches and math.isclose(sum(shares), 1, rel_tol=0.011):
        return [share / sum(shares) for share in shares]
    if not each and shares[0] <= 1:
        return shares[0] if branches > 1 else 1.0
    raise SchedcError(
        f"{name} has {branches} branches, so taken is a share from 0 to 1 for the slowest, or "
        f"{branches} shares that add up to 1, not {given!r:.60}"
    )


def _beside(first: Topology, other: Topology | str) -> Topology:
    one = as_topology(other)
    if not (isinstance(other, str) and one.tpu_name and first.slices > 1 and one.size < first.size):
        return one
    usual = Topology.tpu(first.tpu_name or one.tpu_name, first.slices)
    network = {
        f"dcn_{name}": getattr(first, name)[0]
        for name in ("bandwidth", "latency")
        if getattr(first, name)[0] != getattr(usual, name)[0]
    }
    model = "switch" if first.has_switches else "ring"
    return Topology.tpu(one.tpu_name, first.slices, dcn=model, **network)
