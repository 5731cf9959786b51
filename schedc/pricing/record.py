"""A priced program as data, for `--json`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from schedc.importers.hlo import Site
from schedc.pricing import cells
from schedc.pricing.assignments import Assignment
from schedc.pricing.bill import Bill, PricedCollective
from schedc.reports import record

_FIGURES = (
    *("kind", "group_size", "result_bytes", "seconds", "lower_bound", "step_seconds"),
    *("axes", "mesh_axes", "routed", "strategy"),
)


def data(bill: Bill, assignments: Sequence[Assignment], others: Sequence[Bill]) -> dict[str, Any]:
    mesh = bill.placement.mesh
    return {
        "program": bill.program.name,
        **_totals(bill),
        "mesh": dict(zip(mesh.names, mesh.shape, strict=True)),
        "layout": bill.placement.layout(),
        "by_axis": bill.by(cells.along),
        "by_op": bill.by(lambda collective: collective.kind),
        "collectives": [*map(_collective, bill.collectives)],
        "unpriced": [_site(u) | {"opcode": u.opcode, "reason": u.reason} for u in bill.unpriced],
        "assignments": [*map(asdict, assignments)],
        "what_if": [_totals(other) | {"assumptions": list(other.notes())} for other in others],
        "assumptions": list(bill.notes()),
    }


def _totals(bill: Bill) -> dict[str, Any]:
    return {
        "topology": record.topology(bill.placement.topology),
        "seconds": bill.seconds,
        "lower_bound": bill.lower_bound,
    }


def _site(site: Site) -> dict[str, Any]:
    return {name: getattr(site, name) for name in ("name", "source", "op_name", "count")}


def _collective(collective: PricedCollective) -> dict[str, Any]:
    figures = {name: getattr(collective, name) for name in _FIGURES}
    advice = asdict(collective.advice) | {"advice": cells.verdict(collective)}
    return _site(collective) | figures | advice
