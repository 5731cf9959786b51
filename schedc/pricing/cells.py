"""The words and figures that the table and the page share."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from schedc.importers.hlo import Site
from schedc.pricing.assignments import Assignment
from schedc.pricing.bill import Bill, PricedCollective
from schedc.pricing.offers import CODEC, Offer
from schedc.reports.wording import counted, seconds, size

KEEP = "keep XLA's"
MOST_ASSIGNMENTS = 6
HEADINGS = (
    *("op", "source", "kind", "along", "bytes", "count", "each", "bound", "step"),
    *("dense", CODEC, "advice"),
)
ALIGN = "<<<<>>>>>>><"
LEGEND = (
    "Bytes are one chip's result. Each is XLA's time for one execution, and step is that times the "
    f"count. No dense schedule beats the bound, but {CODEC} sends less and may. Dense and {CODEC} "
    "are schedc's best for one execution."
)
ALTERNATIVES = "Two calls for the same op are alternatives, so their savings do not add up."
_NOTICEABLE = 0.01


class Saving(NamedTuple):
    """What one call would save in a step, in place of these ops."""

    call: str
    seconds: float
    names: list[str]


def title(bill: Bill) -> str:
    return f"{bill.program.name} on {bill.placement.topology}"


def summary(bill: Bill) -> str:
    unpriced = f", and {len(bill.unpriced):,} unpriced" if bill.unpriced else ""
    return (
        f"{seconds(bill.seconds)} a step in {counted(len(bill.collectives), 'collective')}"
        f"{unpriced}; the bound is {seconds(bill.lower_bound)}"
    )


def about_total(bill: Bill) -> str:
    """What a reader of the first figure alone must know."""
    words = "Modelled, not measured. Overlap with compute is not modelled."
    if unknown := sum(collective.count is None for collective in bill.collectives):
        words += f" The count of {counted(unknown, 'collective')} is unknown; see the assumptions."
    return words


def row(collective: PricedCollective) -> list[str]:
    advice = collective.advice
    return [
        collective.name,
        source(collective),
        collective.kind,
        along(collective),
        size(collective.result_bytes),
        count(collective),
        *map(seconds, (collective.seconds, collective.lower_bound, collective.step_seconds)),
        *(seconds(offer.seconds) if offer else "-" for offer in (advice.dense, advice.compressed)),
        verdict(collective),
    ]


def verdict(collective: PricedCollective) -> str:
    advice = collective.advice
    if advice.best is None:
        return KEEP
    if advice.best is advice.dense:
        return "dense"
    return f"dense, or {CODEC}" if advice.dense and advice.dense.pays else f"{KEEP}, or {CODEC}"


def source(site: Site) -> str:
    """Without the folders."""
    return re.sub(r"^(near )?.*[/\\]", r"\1", site.source or "-")


def count(site: Site) -> str:
    if site.count is not None:
        return f"{site.count:,}"
    return "?" if site.runs == 1 else f"{site.runs:,} x ?"


def along(collective: PricedCollective) -> str:
    if not collective.axes:
        return "no axis"
    return f"{', '.join(collective.mesh_axes)} ({', '.join(collective.axes)})"


def share(part: float, whole: float) -> str:
    return f"{part / whole:.0%}" if whole else "-"


def change(seconds: float, now: float) -> str:
    ratio = seconds / now - 1 if now else 0.0
    return "the same" if abs(ratio) < 0.005 else f"{ratio:+.0%}"


def savings(bill: Bill) -> list[Saving]:
    """For each call that pays, most first."""
    gains: dict[str, list[tuple[PricedCollective, Offer]]] = defaultdict(list)
    for collective in bill.costliest():
        for offer in collective.advice.dense, collective.advice.compressed:
            if offer and offer.pays:
                gains[offer.call].append((collective, offer))
    found = (
        Saving(
            call,
            sum((c.seconds - offer.seconds) * c.runs for c, offer in places),
            [c.name for c, _ in places],
        )
        for call, places in gains.items()
    )
    return sorted(found, key=lambda saving: -saving.seconds)


def overlap(offered: Sequence[Saving]) -> bool:
    names = [name for saving in offered for name in saving.names]
    return len(set(names)) < len(names)


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def layout(assignment: Assignment) -> str:
    return "; ".join(f"{name} on {axes}" for name, axes in assignment.axes.items())


def about_assignments(bill: Bill, best: Assignment) -> str:
    if best.seconds < bill.seconds * (1 - _NOTICEABLE):
        return f"The first saves {seconds(bill.seconds - best.seconds)} a step. To use it:"
    return "None is faster than the mesh as it lies now, so keep that. The first is:"
