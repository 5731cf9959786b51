"""The call that schedc offers in place of each collective, and what it would save in a step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from schedc.cost import fused
from schedc.driver.request import make_compression, make_request
from schedc.importers.hlo import Collective
from schedc.ir import dtypes
from schedc.ir.device.fused import Job
from schedc.ir.specs import SPECS, AllGatherMatmul
from schedc.pricing.footprint import Transfer
from schedc.pricing.placement import Placement
from schedc.pricing.step import STAND_IN, Tally
from schedc.reports.advice import MARGIN, QUICK, Option, advise, choose
from schedc.support.errors import SchedcError
from schedc.topology.topology import Axes, Topology

CODEC = "int8"
MOST_SIZES = 4
"""Collectives that differ only in size are planned at so many sizes, and interpolated between."""
DOMINANT = 0.3
"""For an op with this share of the time on the links, a close call is settled by planning more."""
_ABOVE_FLOOR = 1.03
_REDUCTIONS = {"add": "psum", "maximum": "pmax", "minimum": "pmin"}


@dataclass(frozen=True)
class Offer:
    """`call` computes what the plain JAX in `replaces` does, in `seconds` for one execution.

    It `pays` if it is clearly faster than XLA, and shortens the step. The seconds of a fused call
    are those that it takes beyond its matmul.
    """

    seconds: float
    call: str
    pays: bool
    replaces: str


@dataclass(frozen=True)
class Advice:
    """An offer is None where schedc has none. `best` is the one to take, or None to keep XLA's,
    and then `reason` may say why."""

    dense: Offer | None = None
    compressed: Offer | None = None
    reason: str = ""
    fused: Offer | None = None
    best: Offer | None = None

    @property
    def worthwhile(self) -> dict[str, Offer]:
        """The best offer, and the others that pay and leave the values as they are."""
        named = {"dense": self.dense, "fused": self.fused}
        if self.best is self.compressed:
            named[CODEC] = self.compressed
        return {name: offer for name, offer in named.items() if self.best and offer and offer.pays}


class _Family(NamedTuple):
    """Collectives that differ only in size. `joined` ones carry several arrays."""

    topology: Topology
    axes: Axes
    kind: str
    dtype: str
    joined: bool
    lossy: bool


class Catalogue:
    """Plans are made when advice is asked for."""

    def __init__(
        self, placement: Placement, transfers: Mapping[Collective, Transfer], tally: Tally
    ) -> None:
        self.placement, self.transfers, self.tally = placement, transfers, tally
        self.advice, self.planned = cache(self._advice), cache(self._planned)
        self.order, self.anchors = cache(placement.order), cache(self._anchors)
        self.families = {op: self._family(op) for op in transfers}
        self.spent: dict[_Family | str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for op, transfer in transfers.items():
            self.spent[self.families[op]][op.input_bytes] += transfer.seconds * op.runs
        self.total = sum(sum(sizes.values()) for sizes in self.spent.values())

    def _family(self, op: Collective) -> _Family | str:
        """Or why there is no offer."""
        seconds, footprint, _ = self.transfers[op]
        if not seconds:
            return "nothing moves"
        if op.ragged or not _call(op, "") or not (dtype := _dtype(op)):
            return "schedc.jax has no call for it"
        if footprint.box is None or not self._along(op):
            return "its groups are no box of chips along the mesh's axes"
        lossy = dtype in dtypes.FLOATS and op.reduction in ("add", None)
        # The CPU's compiler writes the AllToAll of one array with an operand for each member.
        joined = len(op.arrays) > 1 and op.kind != "all_to_all"
        return _Family(*footprint.box, op.kind, dtype, joined, lossy)

    def _along(self, op: Collective) -> str:
        """The `axis_name` of a call, as code. A sum is the same in any order of its members."""
        axes = self.order(op.groups)
        if not axes and op.kind == "all_reduce" and self.placement.follows(op.groups):
            axes = self.placement.mesh_axes(op.groups.rows)
        return repr(axes[0] if len(axes) == 1 else axes) if axes else ""

    def _advice(self, op: Collective) -> Advice:
        if isinstance(family := self.families[op], str):
            return Advice(reason=family)
        usual = Option("xla", self.transfers[op].footprint.estimate(op))
        if not (options := self._interpolated(family, op.input_bytes)):
            return Advice(reason="schedc has no schedule for it")
        chosen, offers = choose([usual, *options]), {}
        for lossy in False, True:
            alike = [option for option in options if option.compressed == lossy]
            if option := chosen if chosen in alike else choose(alike):
                offers[lossy] = self._offer(op, family, option, usual)
        best = offers[chosen.compressed] if chosen and chosen is not usual else None
        reason = "compute hides it" if best and not best.pays else ""
        best = best if best and best.pays else None
        joint = self._fused(op, family, usual)
        if joint and joint.pays and not (best and best.seconds < joint.seconds):
            best = joint
        return Advice(offers.get(False), offers.get(True), reason, joint, best)

    def _offer(self, op: Collective, family: _Family, option: Option, usual: Option) -> Offer:
        along, is_kernel = self._along(op), option.backend == "pallas"
        call, replaces = _call(op, along)[:-1], _call(op, along)
        if option.compressed and self._is_gradient(op, family):
            call, replaces = f"value_and_grad(loss, {along}, param_specs", "value_and_grad(loss)"
        else:
            replaces = f"lax.{replaces}"
        codec = f"compression={CODEC!r}, " if option.compressed else ""
        # The call's own search finds the other algorithms, which do not apply on every machine.
        named = not is_kernel and option.algorithm in QUICK
        how = f"algorithm={option.algorithm!r}" if named else f"backend={option.backend!r}"
        pays = option.seconds < usual.to_beat and self._shortens(op, option.seconds, is_kernel)
        return Offer(option.seconds, f"schedc.jax.{call}, {codec}{how})", pays, f"jax.{replaces}")

    def _fused(self, op: Collective, family: _Family, usual: Option) -> Offer | None:
        """A planned kernel comes within a few percent of its floor."""
        topology, along = family.topology, self._along(op)
        if not (op.matmul and topology.generation and family.dtype in dtypes.FLOATS):
            return None
        if not topology.is_regular or set(family.axes).intersection(topology.dcn_axes):
            return None
        shape, (dimension,) = op.arrays[0].shape, op.dimensions
        shard = shape[dimension] // op.groups.rows.shape[1], math.prod(shape) // shape[dimension]
        job = Job(AllGatherMatmul(shard, family.dtype, columns=op.matmul.columns), topology)
        whole = _ABOVE_FLOOR * fused.floor(job).seconds + topology.fixed_costs.collective
        matmul = min(whole, op.matmul.flops / (topology.flops or STAND_IN.flops))
        pays = whole < usual.to_beat + matmul / MARGIN and self._shortens(op, whole - matmul, True)
        call = f"schedc.jax.all_gather_matmul(x, w, {along}, backend='pallas')"
        replaces = f"jax.lax.all_gather(x, {along}, tiled=True) @ w"
        if math.prod(shape[:dimension]) > 1:
            call = f"{call.replace('(x, w', '(w.T, x.T', 1)}.T"
            replaces = f"x @ jax.lax.all_gather(w, {along}, axis=1, tiled=True)"
        return Offer(whole - matmul, call, pays, replaces)

    def _is_gradient(self, op: Collective, family: _Family) -> bool:
        """Whether it sums gradients between slices, along no axis that may split a parameter."""
        across = set(family.axes).intersection(family.topology.dcn_axes)
        replicas = across == set(family.axes) or len(self.placement.mesh_axes(op.groups.rows)) == 1
        return op.kind == "all_reduce" and op.backward and bool(across) and replicas

    def _shortens(self, op: Collective, seconds: float, is_kernel: bool) -> bool:
        """XLA can hide ppermute code as it hides its own op, but the core waits for a kernel."""
        runs = self.tally.runs.get(op, 0)
        return not runs or self.tally.exposed.get(op, 0.0) > (seconds * runs if is_kernel else 0.0)

    def _anchors(self, family: _Family) -> list[int]:
        spent = self.spent[family]
        ranked = dict.fromkeys([min(spent), max(spent), *sorted(spent, key=lambda n: -spent[n])])
        return sorted(list(ranked)[:MOST_SIZES])

    def _interpolated(self, family: _Family, nbytes: int) -> list[Option]:
        anchors = self.anchors(family)
        below = max(size for size in anchors if size <= nbytes)
        above = min(size for size in anchors if size >= nbytes)
        found, lows = [], self.planned(family, below)
        for low, high in zip(lows, self.planned(family, above), strict=False):
            nearer = low if nbytes**2 < below * above else high
            seconds = float(np.interp(nbytes, (below, above), (low.seconds, high.seconds)))
            found.append(nearer.taking(seconds if math.isfinite(seconds) else math.inf))
        return found

    def _planned(self, family: _Family, nbytes: int) -> tuple[Option, ...]:
        """The adviser's options other than XLA's."""
        topology, axes, kind, dtype, joined, lossy = family
        members = 1 if kind in ("all_reduce", "all_gather") else topology.groups(axes).shape[1]
        arrays = 2 if joined else 1
        size = math.ceil(nbytes / dtypes.itemsize(dtype) / members / arrays) * members
        dominant = self.spent[family][nbytes] >= DOMINANT * self.total
        try:
            specs = [SPECS[kind]((size,), dtype, axes=axes)] * arrays
            compression = make_compression(CODEC if lossy else None, None, None)
            request = make_request(specs if joined else specs[0], topology, compression)
            return advise(request, "enough" if dominant else "least").options[1:]
        except SchedcError:
            return ()


def _call(op: Collective, along: str) -> str:
    """As `jax.lax` and `schedc.jax` both spell it. Empty if they have none."""
    match op.kind, op.reduction, op.dimensions:
        case "all_reduce", reduction, _ if reduction in _REDUCTIONS:
            return f"{_REDUCTIONS[reduction]}(x, {along})"
        case "reduce_scatter", "add", (dimension,):
            return f"psum_scatter(x, {along}, scatter_dimension={dimension}, tiled=True)"
        case "all_gather", _, (dimension,):
            return f"all_gather(x, {along}, axis={dimension}, tiled=True)"
        case "all_to_all", _, (split, joined):
            return f"all_to_all(x, {along}, {split}, {joined}, tiled=True)"
    return ""


def _dtype(op: Collective) -> str | None:
    """One that stands for all of a tuple's arrays: an exact one, if there is any."""
    try:
        names = [dtypes.canonical("bool" if a.dtype == "pred" else a.dtype) for a in op.arrays]
    except SchedcError:
        return None
    return min(names, key=lambda name: (name in dtypes.FLOATS, dtypes.itemsize(name)), default=None)
