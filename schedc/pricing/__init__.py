"""`schedc.price`: how long a compiled step takes, what it waits for, and what would shorten it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from schedc.importers.hlo import Program, read_program
from schedc.importers.hlo.program import Branch, Loop, walk
from schedc.pricing import report
from schedc.pricing.bill import Bill
from schedc.pricing.placement import mesh_for, place
from schedc.pricing.step import Choices
from schedc.reports.wording import printable
from schedc.support.errors import SchedcError, real_number, sequence, unknown, warn, whole_number
from schedc.topology.topology import Topology, as_topology

__all__ = ["Pricing", "price"]

Shares = float | Sequence[float]
ROWS = 40
"""How many collectives a table lists, unless it is asked for all."""


class Pricing(Bill):
    """The modelled time of a program's step and of its collectives. `print` shows the tables."""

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
