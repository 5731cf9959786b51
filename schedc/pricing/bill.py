"""A program's collectives with their prices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache

from schedc.importers.hlo import Collective, Program, Site, Unpriced
from schedc.importers.hlo.groups import Groups
from schedc.pricing.footprint import Footprint
from schedc.pricing.offers import Advice, Catalogue
from schedc.pricing.placement import Placement
from schedc.reports.wording import counted
from schedc.support.errors import SchedcError


@dataclass(frozen=True)
class PricedCollective(Site):
    """One op. Bytes are those of one chip, and times are modelled, for one execution.

    `axes` are physical and `mesh_axes` the program's. `strategy` is XLA's, if the file names it.
    """

    kind: str
    group_size: int
    result_bytes: int
    axes: tuple[str, ...]
    mesh_axes: tuple[str, ...]
    strategy: str | None
    seconds: float
    _read: Collective = field(repr=False, compare=False)
    _footprint: Footprint = field(repr=False, compare=False)
    _catalogue: Catalogue = field(repr=False, compare=False)

    @property
    def step_seconds(self) -> float:
        """Its part of the step's total."""
        return self.seconds * self.runs

    @property
    def lower_bound(self) -> float:
        """Seconds that no dense schedule can beat, with all of its groups running at once."""
        return self._footprint.lower_bound(self._read)

    @property
    def routed(self) -> bool:
        """Whether it is priced by its routes: it is a permute, or its groups are no boxes."""
        return bool(self.axes) and self._footprint.box is None

    @property
    def advice(self) -> Advice:
        """The best that schedc offers in its place. The first use takes a moment."""
        return self._catalogue.advice(self._read)


@dataclass(frozen=True)
class Bill:
    program: Program
    placement: Placement
    collectives: tuple[PricedCollective, ...]

    @property
    def unpriced(self) -> tuple[Unpriced, ...]:
        return self.program.unpriced

    @property
    def seconds(self) -> float:
        return sum(collective.step_seconds for collective in self.collectives)

    @property
    def lower_bound(self) -> float:
        return sum(collective.lower_bound * collective.runs for collective in self.collectives)

    def costliest(self) -> list[PricedCollective]:
        return sorted(self.collectives, key=lambda collective: -collective.step_seconds)

    def by(self, label: Callable[[PricedCollective], str]) -> dict[str, float]:
        """The step's seconds under each label, most first."""
        totals: dict[str, float] = defaultdict(float)
        for collective in self.collectives:
            totals[label(collective)] += collective.step_seconds
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def notes(self) -> Iterator[str]:
        """What was assumed."""
        yield (
            "Times are modelled, not measured. The total is time on the links, one collective "
            "after another: overlap with compute is not modelled."
        )
        yield from self.program.notes
        placement, topology = self.placement, self.placement.topology
        mesh = f"The mesh is {placement.mesh}"
        if placement.mesh.guessed:
            mesh += ", guessed from the groups; --mesh or mesh= gives the real one and its names"
        layout = "; ".join(f"{k} along {', '.join(v)}" for k, v in placement.layout().items())
        yield f"{mesh}. Its devices lie {placement.how}{': ' if layout else ''}{layout}."
        yield from self.caveats()
        if topology.generation:
            yield (
                "schedc's kernels (backend='pallas') have never run on hardware, and int8 changes "
                "the values. Offers are estimates for a call inside a shard_map."
            )
        if any(collective.doubt for collective in self.collectives):
            yield (
                "A count with ? is unknown. The total takes each loop of unknown length as one "
                "trip, and each branch as taken."
            )

    def caveats(self) -> Iterator[str]:
        """Where the program would not run on this topology as it is priced."""
        topology, slices = self.placement.topology, self.program.slices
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


def make_bill(program: Program, placement: Placement) -> Bill:
    @cache
    def placed(groups: Groups) -> tuple[Footprint, tuple[str, ...]]:
        footprint = Footprint(placement.topology, placement.of(groups.rows), pairs=groups.pairs)
        return footprint, placement.mesh_axes(groups.rows)

    catalogue = Catalogue(placement.mesh)

    def priced(read: Collective) -> PricedCollective:
        footprint, mesh_axes = placed(read.groups)
        try:
            seconds = footprint.seconds(read)
        except SchedcError as error:
            raise SchedcError(f"cannot price {read.name}: {error}") from error
        catalogue.add(read, footprint, mesh_axes, seconds)
        return PricedCollective(
            *(read.name, read.source, read.op_name, read.runs, read.doubt),
            kind=read.kind,
            group_size=read.groups.rows.shape[1],
            result_bytes=read.result_bytes,
            axes=footprint.axes,
            mesh_axes=mesh_axes,
            strategy=read.strategy,
            seconds=seconds,
            _read=read,
            _footprint=footprint,
            _catalogue=catalogue,
        )

    return Bill(program, placement, tuple(map(priced, program.collectives)))
