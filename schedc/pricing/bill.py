"""A program on a topology: the price of each collective, and the step that they make."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import islice
from os.path import basename

from schedc.importers.hlo import Collective, Site
from schedc.importers.hlo.groups import Groups
from schedc.importers.hlo.program import Block, Branch, Loop, Start, walk
from schedc.importers.hlo.work import Work
from schedc.pricing.footprint import Footprint, Transfer
from schedc.pricing.offers import Advice, Catalogue
from schedc.pricing.placement import Assignment, Placement, candidates
from schedc.pricing.step import Choices, Player, Span, Step, Tally, compute_seconds, timed
from schedc.reports.advice import UNTRIED
from schedc.reports.wording import counted, some
from schedc.topology.topology import Topology

MOST_GROUPINGS = 32
"""For another assignment, only the collectives on so many of the costliest are priced anew."""
LEAST_CANDIDATES, _EFFORT = 8, 2**19
"""More assignments are tried while their chips, counted once for each grouping, are below that."""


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
    _bill: Bill = field(repr=False, compare=False)

    @property
    def step_seconds(self) -> float:
        """Its time on the links in a step, hidden or not."""
        return self.seconds * self.runs

    @property
    def lower_bound(self) -> float:
        """Seconds that no dense schedule can beat, with all of its groups running at once."""
        return self._bill.transfers[self._read].footprint.lower_bound(self._read)

    @property
    def routed(self) -> bool:
        """Whether it is priced by its routes: it is a permute, or its groups are no boxes."""
        return bool(self.axes) and self._bill.transfers[self._read].footprint.box is None

    @property
    def advice(self) -> Advice:
        """The best that schedc offers in its place. The first use takes a moment."""
        return self._bill.catalogue.advice(self._read)


class Bill:
    """The file's cycles count on the chips that it was `compiled_for`.

    Attributes:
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
        nested = (item for item in walk(self.body) if isinstance(item, Loop | Branch))
        self.untold = tuple(filter(choices.leave_open, nested))
        told = _started(self.body) - _started(self.untold)
        self.mesh_axes = cache(lambda groups: placement.mesh_axes(groups.rows))
        self.collectives = [self._priced(op, op in told) for op in self.transfers]
        self.unpriced = list(self.program.unpriced)
        self.seconds = sum(collective.step_seconds for collective in self.collectives)

    def _priced(self, op: Collective, told: bool) -> PricedCollective:
        return PricedCollective(
            *(op.name, op.source, op.op_name),
            runs=self.tally.runs.get(op, 0) if told else op.runs,
            guessed=op.guessed and not told,
            kind=op.kind,
            group_size=op.groups.rows.shape[1],
            result_bytes=op.result_bytes,
            axes=self.transfers[op].footprint.axes,
            mesh_axes=self.mesh_axes(op.groups),
            strategy=op.strategy,
            seconds=self.transfers[op].seconds,
            exposed_seconds=self.tally.exposed.get(op, 0.0),
            _read=op,
            _bill=self,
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
        work = [item for item in walk(self.program.body) if isinstance(item, Work)]

        def located(kind: type) -> list[str]:
            items = (item for item in self.untold if isinstance(item, kind))
            return [f"{i.name} ({basename(i.source)})" if i.source else i.name for i in items]

        unlimited = {
            "What {} sends is not known, and is left out.": [u.name for u in self.program.unpriced],
            "The cost of {} is unknown, so only its memory traffic counts.": [
                *dict.fromkeys(each.unknown for each in work if each.unknown)
            ],
            "The length of {} is unknown, and taken as one trip; say it with --trips or trips=.": (
                located(Loop)
            ),
        }
        limited = {
            "The slowest branch of {} is taken; say how often with --taken or taken=.": (
                located(Branch)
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


def _started(block: Block) -> set[Collective]:
    return {item.op for item in walk(block) if isinstance(item, Start)}
