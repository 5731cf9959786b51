"""A priced program as text, as a page, as data for JSON, and as a trace for Perfetto."""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from schedc.importers.hlo import Collective, Site
from schedc.pricing.bill import Bill, PricedCollective
from schedc.pricing.footprint import Transfer
from schedc.pricing.offers import CODEC
from schedc.pricing.placement import Assignment
from schedc.pricing.step import Span
from schedc.reports import record, tree
from schedc.reports.tree import Bar, Bars, Block, Bullets, Code, Markup, Section, Table, joined, tag
from schedc.reports.wording import counted, flop_rate, rate, seconds, size, some
from schedc.topology.topology import Topology

KEEP = "keep XLA's"
MOST_BARS, MOST_ASSIGNMENTS, MOST_CALLS = 8, 6, 12
_NOTICEABLE = 0.01
_PIXELS = 1500
"""On the page, spans closer than this part of the step are joined."""
_SITE = "name", "source", "op_name", "count"
_FIGURES = (
    *("kind", "group_size", "result_bytes", "seconds", "lower_bound", "step_seconds"),
    *("exposed_seconds", "axes", "mesh_axes", "routed", "strategy"),
)


def text(bill: Bill, others: Sequence[Bill], most: int | None) -> str:
    """`others` are the program on other topologies, and `most` limits the rows of ops."""
    top = Section(bill.title, [f"{summary(bill)}.", *_warnings(bill)], "modelled")
    return tree.as_text([top, *_sections(bill, others, most)])


def page(bill: Bill, others: Sequence[Bill]) -> str:
    figures = [("a step", _duration(bill)), ("compute", seconds(bill.step.compute_seconds))]
    if bill.collectives:
        figures.append(("waiting for collectives", _part(bill.step.exposed_seconds, bill)))
    about = tag("p.quiet", f"{summary(bill)}. Modelled, not measured.")
    alarms = [tag("p.alarm", words) for words in _warnings(bill)]
    timeline, *rest = map(tree.as_html, [_timeline(bill), *_sections(bill, others, None)])
    header = tag("header", tag("h1", bill.title), about)
    top = tag("div.top", header, tree.figures(figures) if bill.step.seconds else None)
    main = tag("main.priced", top, alarms, timeline, tag("div.columns", rest[:2]), rest[2:])
    return tree.document(bill.title, main)


def summary(bill: Bill) -> str:
    step, unpriced = bill.step, len(bill.unpriced)
    words = f"A step takes {_duration(bill)}" if step.seconds else "Nothing in it has a known time"
    if not bill.collectives:
        sends = f"{counted(unpriced, 'op')} that may communicate could not be priced"
        return f"{words}. {sends if unpriced else 'The program has no collectives'}"
    if _duration(bill) != seconds(step.seconds):
        words += f". As guessed below, {seconds(step.seconds)}"
    links = sum(t.seconds * bill.tally.runs.get(op, 0) for op, t in bill.transfers.items())
    return (
        f"{words}: {seconds(step.compute_seconds)} of compute, and "
        f"{_part(step.exposed_seconds, bill)} of waiting for "
        f"{counted(len(bill.collectives), 'collective')} with {seconds(links)} on the links"
        + (f", and {unpriced:,} unpriced" if unpriced else "")
    )


def _duration(bill: Bill) -> str:
    least, most = seconds(bill.step.least), bill.step.most
    if math.isinf(most):
        return f"at least {least}" if bill.step.least else "an unknown time"
    return " to ".join(dict.fromkeys([least, seconds(most)]))


def _warnings(bill: Bill) -> list[str]:
    return list(filter(None, [bill.placement.misfit, *bill.doubts]))


def _part(time: float, bill: Bill) -> str:
    return f"{seconds(time)} ({time / bill.step.seconds:.0%})" if time else "none"


def _change(time: float, bill: Bill) -> str:
    ratio = time / bill.step.seconds - 1 if bill.step.seconds else 0.0
    return f"{seconds(time)} ({'the same' if abs(ratio) < 0.005 else f'{ratio:+.0%}'})"


def _source(site: Site) -> str:
    """Without the folders."""
    return re.sub(r"^(near )?.*[/\\]", r"\1", site.source or "no line")


def _line(site: Site) -> str:
    return _source(site).removeprefix("near ")


def _count(site: Site) -> str:
    if site.count is not None:
        return f"{site.count:,.3g}" if site.count % 1 else f"{site.count:,.0f}"
    return "?" if site.runs == 1 else f"{site.runs:,} x ?"


def _along(collective: PricedCollective) -> str:
    if not collective.axes:
        return "no axis"
    return f"{', '.join(collective.mesh_axes)} ({', '.join(collective.axes)})"


def _verdict(collective: PricedCollective) -> str:
    """The offer to take, after the best that leaves the values as they are."""
    advice, paying = collective.advice, collective.advice.worthwhile
    exact = (name for name in paying if name != CODEC)
    first = min(exact, key=lambda name: paying[name].seconds, default=KEEP)
    best = next((name for name, offer in paying.items() if offer is advice.best), KEEP)
    return f"{first}, or {best}" if best == CODEC else best


def _sections(bill: Bill, others: Sequence[Bill], most: int | None) -> Iterator[Section | None]:
    yield _waiting(bill, "Waiting by source line", _line)
    yield _waiting(bill, "Waiting by mesh axis", _along)
    yield _offers(bill)
    yield _assignments(bill)
    yield _machines(bill, others)
    yield _collectives(bill, most)
    if bill.unpriced:
        rows = [(u.name, _source(u), u.opcode, _count(u), u.reason) for u in bill.unpriced]
        table = Table([("op", "source", "opcode", "count", "why"), *rows], "<<<><")
        yield Section("Listed as unpriced, and missing from the total", [table])
    notes = [note for note in bill.assumptions if note not in _warnings(bill)]
    yield Section("Assumptions", [Bullets([*notes, _rates(bill.topology)])])


def _waiting(bill: Bill, heading: str, label: Callable[[PricedCollective], str]) -> Section | None:
    """A bar for each label, in which each kind of collective has its colour."""
    groups = list(bill.by(label).items())
    if rest := groups[MOST_BARS + 1 :] and groups[MOST_BARS:]:
        groups[MOST_BARS:] = [(f"{len(rest):,} others", [c for _, each in rest for c in each])]
    bars = []
    for name, collectives in groups:
        kinds: dict[str, float] = defaultdict(float)
        for collective in collectives:
            kinds[collective.kind] += collective.exposed_seconds
        bars.append(Bar(name, kinds, _part(sum(kinds.values()), bill)))
    return Section(heading, [Bars(bars)]) if bars else None


def _collectives(bill: Bill, most: int | None) -> Section | None:
    if not (ranked := bill.ranked()):
        return None
    rows = [("op", "wait", "source", "kind", "along", "bytes", "count", "each", "bound", "advice")]
    rows += [
        (
            *(c.name, seconds(c.exposed_seconds) if c.exposed_seconds else "none", _source(c)),
            *(c.kind, _along(c), size(c.result_bytes), _count(c)),
            *(seconds(c.seconds), seconds(c.lower_bound), _verdict(c)),
        )
        for c in ranked[:most]
    ]
    remarks = ((c.source, c.op_name, c.advice.reason) for c in ranked[:most])
    blocks: list[Block] = [
        "Wait is the op's part of the step. Each is XLA's time for one execution, and no dense "
        "schedule beats the bound. Bytes are one chip's result.",
        Table(rows, "<><<<>>>><", ["; ".join(filter(None, each)) for each in remarks]),
    ]
    if rest := ranked[len(rows) - 1 :]:
        waited = seconds(sum(collective.exposed_seconds for collective in rest))
        blocks.append(f"and {len(rest):,} more, with a wait of {waited}; --all lists them")
    strategies = bill.by(lambda collective: collective.strategy or "").items()
    named = [f"XLA runs {some([c.name for c in ops])} by {how}." for how, ops in strategies if how]
    return Section("Collectives", [*blocks, Bullets(named)], "the longest wait first")


def _offers(bill: Bill) -> Section | None:
    """Each call that pays, with the step played anew for it."""
    if not bill.collectives:
        return None
    takers: dict[tuple[str, str], dict[Collective, Transfer]] = defaultdict(dict)
    for collective in bill.ranked():
        op, footprint = collective._read, bill.transfers[collective._read].footprint
        for offer in collective.advice.worthwhile.values():
            transfer = Transfer(offer.seconds, footprint, blocks="pallas" in offer.call)
            takers[offer.call, offer.replaces][op] = transfer
    savings = [
        (bill.step.seconds - bill.played(ops).seconds, call, replaces, ops)
        for (call, replaces), ops in itertools.islice(takers.items(), MOST_CALLS)
    ]
    blocks: list[Block] = []
    for saved, call, replaces, ops in sorted(savings, key=lambda saving: -saving[0]):
        gain = f"Saves {_part(saved, bill)}" if saved > 0 else "Saves nothing in the step as played"
        lines = some([*dict.fromkeys(map(_line, ops))])
        where = f"{some([op.name for op in ops])} ({lines})"
        blocks += [Code(call), f"{gain} in place of {replaces}, for {where}."]
    offered = [op for *_, ops in savings for op in ops]
    if len(set(offered)) < len(offered):
        blocks.append("Two calls for the same op are alternatives, so their savings do not add up.")
    return Section("What schedc offers", blocks or [f"Nothing that is clearly faster: {KEEP}."])


def _layout(assignment: Assignment) -> str:
    return "; ".join(f"{name} on {axes}" for name, axes in assignment.axes.items())


def _assignments(bill: Bill) -> Section | None:
    ranked = bill.assignments[:MOST_ASSIGNMENTS]
    gains = (saved := bill.step.seconds - bill.best_seconds) > _NOTICEABLE * bill.step.seconds
    if len(ranked) < 2 and not gains:
        return None
    bars = [
        Bar(_layout(a), {"other" if n else "own": a.step_seconds}, _change(a.step_seconds, bill))
        for n, a in enumerate(ranked)
    ]
    blocks: list[Block] = ["None is faster than the mesh as it lies now, so keep that."]
    if gains:
        blocks = [f"The first saves {seconds(saved)} a step. To use it:", Code(ranked[0].code)]
    return Section("Assignments of the mesh's axes", [Bars(bars), *blocks], "fastest step first")


def _machines(here: Bill, others: Sequence[Bill]) -> Section | None:
    if not others:
        return None
    rows, notes = [["topology", "best step", "as laid by default", "compute", "best layout"]], []
    for bill in sorted([here, *others], key=lambda bill: bill.best_seconds):
        better = bill.best_seconds < bill.step.seconds * (1 - _NOTICEABLE)
        times = (_change(time, here) for time in (bill.best_seconds, bill.step.seconds))
        layout = _layout(bill.assignments[0]) if better else "the default"
        rows.append([str(bill.topology), *times, seconds(bill.step.compute_seconds), layout])
        notes += [_rates(bill.topology), *bill.caveats()] if bill is not here else []
    return Section("On other topologies", [Table(rows, "<>>><"), Bullets(notes)], "fastest first")


def _rates(topology: Topology) -> str:
    axes = defaultdict(list)
    for name, bandwidth in zip(topology.names, topology.bandwidth, strict=True):
        axes[rate(bandwidth)].append(name)
    words = [f"{speed} along {', '.join(names)}" for speed, names in axes.items()]
    words = ["the links of its graph"] if topology.is_graph else words
    words += [f"memory at {rate(topology.hbm)}"] if topology.hbm else []
    words += [f"matmuls at {flop_rate(topology.flops)}"] if topology.flops else []
    return f"Rates of {topology}: {'; '.join(words)}."


def _lanes(bill: Bill) -> dict[str, list[Span]]:
    """The core's, and one for each set of axes. Permutes that run at once get a further one."""
    lanes: dict[str, list[Span]] = defaultdict(list)
    for span in bill.spans:
        first = name = "core" if span.axes is None else f"links along {', '.join(span.axes)}"
        for number in itertools.count(2):
            if not lanes[name] or lanes[name][-1].stop <= span.start:
                break
            name = f"{first} ({number})"
        lanes[name].append(span)
    return dict(sorted(lanes.items()))


def _timeline(bill: Bill) -> Section | None:
    if not (whole := max((span.stop for span in bill.spans), default=0.0)):
        return None

    def drawn(spans: Sequence[Span]) -> Iterator[Markup]:
        merged = list(spans[:1])
        for span in spans[1:]:
            last = merged[-1]
            alike = last.kind == span.kind == "compute" or span.stop - last.start < whole / _PIXELS
            if alike and span.start - last.stop < whole / _PIXELS:
                merged[-1] = last._replace(stop=span.stop)
            else:
                merged.append(span)
        for name, kind, _, start, stop in merged:
            style = f"left:{start / whole:.2%};width:{(stop - start) / whole:.2%}"
            words = f"{kind if kind == 'compute' else name}: {seconds(stop - start)}"
            yield tag(f"i.{kind}", style=style, title=words)

    lanes = (joined(tag("span", n), tag("div.lane", drawn(s))) for n, s in _lanes(bill).items())
    scale = tag("div.scale.quiet", tag("span", "0"), tag("span", seconds(whole)))
    chart = tag("div.bars.lanes", lanes, tag("span"), scale, role="img", aria_label=summary(bill))
    words = {"exposed": "the core waits", "other": "further trips"}
    kinds = dict.fromkeys(span.kind for span in bill.spans)
    key = tag("p.quiet", (tag("span.key", tag(f"i.{k}"), words.get(k, k)) for k in kinds))
    return Section("Timeline", [chart, key], "one step, through the likeliest branches")


def trace(bill: Bill) -> dict[str, Any]:
    """In Chrome's trace format, whose times are in microseconds."""
    events: list[dict[str, Any]] = []
    for number, (lane, spans) in enumerate(_lanes(bill).items(), 1):
        where = {"pid": 1, "tid": number}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": lane}, **where})
        for name, kind, _, start, stop in spans:
            times = {"ts": round(start * 1e6, 3)}
            times["dur"] = round(round(stop * 1e6, 3) - times["ts"], 3)
            label = f"wait for {name}" if kind == "exposed" else name
            events.append({"ph": "X", "name": label, "cat": kind, **times, **where})
    return {"traceEvents": events, "otherData": {"title": f"{bill.title} (modelled)"}}


def data(bill: Bill, others: Sequence[Bill]) -> dict[str, Any]:
    def totals(label: Callable[[PricedCollective], str], figure: str) -> dict[str, float]:
        return {k: sum(getattr(c, figure) for c in each) for k, each in bill.by(label).items()}

    def source(collective: PricedCollective) -> str:
        return (collective.source or "").removeprefix("near ")

    return {
        "program": bill.program.name,
        **_totals(bill),
        "mesh": bill.placement.mesh.lengths,
        "layout": bill.placement.layout(),
        "by_axis": totals(_along, "step_seconds"),
        "by_op": totals(lambda collective: collective.kind, "step_seconds"),
        "exposed_by_axis": totals(_along, "exposed_seconds"),
        "exposed_by_source": totals(source, "exposed_seconds"),
        "collectives": [
            record.fields(c, *_SITE, *_FIGURES) | asdict(c.advice) | {"advice": _verdict(c)}
            for c in bill.collectives
        ],
        "unpriced": [record.fields(op, *_SITE, "opcode", "reason") for op in bill.unpriced],
        "what_if": [*map(_totals, others)],
    }


def _totals(bill: Bill) -> dict[str, Any]:
    return {
        "topology": record.topology(bill.topology),
        "step": {name: t if math.isfinite(t) else None for name, t in asdict(bill.step).items()},
        "seconds": bill.seconds,
        "lower_bound": bill.lower_bound,
        "assignments": [*map(asdict, bill.assignments)],
        "assumptions": [*bill.assumptions, _rates(bill.topology)],
    }
