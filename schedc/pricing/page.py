"""A priced program as a page. It has no script, and all text in it is escaped."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib import resources

from schedc.pricing import cells
from schedc.pricing.assignments import Assignment
from schedc.pricing.bill import Bill, PricedCollective
from schedc.reports.page.markup import Markup, joined, tag, trusted
from schedc.reports.wording import seconds

_HEAD = Markup(
    '<meta charset="utf-8">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
)
_MOST_BARS = 8


def page(bill: Bill, assignments: Sequence[Assignment], others: Sequence[Bill]) -> str:
    own_style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    style = Markup(trusted("summary.css") + trusted("page.css") + own_style)
    main = tag(
        "main",
        _top(bill),
        _unpriced(bill),
        tag(
            "div.columns",
            _section("Time by axis", _chart(bill, cells.along)),
            _section("Time by op", _chart(bill, lambda collective: collective.kind)),
        ),
        tag(
            "div.columns",
            _section("What schedc offers", _savings(bill)),
            _what_if(bill, assignments, others),
        ),
        _section("Collectives", _collectives(bill)),
        _section("Assumptions", tag("ul", (tag("li", note) for note in bill.notes()))),
    )
    head = tag("head", _HEAD, tag("title", cells.title(bill)), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, tag('body.schedc', main), lang='en')}\n"


def _section(title: str, *content: Markup | None) -> Markup:
    return tag("section", tag("h2", title), *content)


def _top(bill: Bill) -> Markup:
    figures = {
        "on the links, each step": seconds(bill.seconds),
        "bound": seconds(bill.lower_bound),
        "collectives": f"{len(bill.collectives):,}",
    }
    about = tag("p.quiet", cells.about_total(bill))
    listed = (tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items())
    return tag(
        "div.top", tag("header", tag("h1", cells.title(bill)), about), tag("dl.figures", listed)
    )


def _chart(bill: Bill, label: Callable[[PricedCollective], str]) -> Markup:
    """A bar for each label, in which each kind of collective has its colour."""
    totals, rows = bill.by(label), []
    longest = max(totals.values(), default=0.0)
    for name, total in list(totals.items())[:_MOST_BARS]:
        under = replace(bill, collectives=tuple(c for c in bill.collectives if label(c) == name))
        segments = (
            _bar(spent, longest, kind, f"{kind}: {seconds(spent)}")
            for kind, spent in under.by(lambda collective: collective.kind).items()
        )
        figure = f"{seconds(total)} ({cells.share(total, bill.seconds)})"
        rows.append(
            joined(tag("span", name), tag("div.stack", segments), tag("span.right", figure))
        )
    rest = sum(list(totals.values())[_MOST_BARS:])
    return joined(
        tag("div.bars", rows), tag("p.quiet", f"Others: {seconds(rest)}") if rest else None
    )


def _bar(value: float, longest: float, colour: str, title: str | None = None) -> Markup:
    width = 100 * value / longest if longest else 0
    return tag("i", title=title, style=f"width:{width:.2f}%;background:var(--{colour})")


def _savings(bill: Bill) -> Markup:
    savings = cells.savings(bill)
    offers = [
        joined(
            tag("pre", call),
            tag(
                "p.quiet",
                tag("b", f"Saves {seconds(saved)} ({cells.share(saved, bill.seconds)})"),
                f" on {cells.some(names)}",
            ),
        )
        for call, saved, names in savings
    ]
    if cells.overlap(savings):
        offers.append(tag("p.quiet", cells.ALTERNATIVES))
    return joined(offers or tag("p", f"Nothing that is clearly faster: {cells.KEEP}."))


def _what_if(bill: Bill, assignments: Sequence[Assignment], others: Sequence[Bill]) -> Markup:
    def bars(times: Sequence[tuple[str, float]]) -> Markup:
        longest = max(time for _, time in times)
        rows = (
            joined(
                tag("span", name),
                tag("div.stack", _bar(time, longest, "quiet" if time > times[0][1] else "accent")),
                tag("span.right", f"{seconds(time)} ({cells.change(time, bill.seconds)})"),
            )
            for name, time in times
        )
        return tag("div.bars", rows)

    sections = []
    if ranked := assignments[: cells.MOST_ASSIGNMENTS]:
        chart = bars([(cells.layout(each), each.seconds) for each in ranked])
        about = tag("p", cells.about_assignments(bill, ranked[0]))
        sections.append(
            _section("Assignments of the mesh's axes", chart, about, tag("pre", ranked[0].code))
        )
    if others:
        bills = sorted([bill, *others], key=lambda each: each.seconds)
        chart = bars([(str(each.placement.topology), each.seconds) for each in bills])
        caveats = (tag("p.quiet", note) for other in others for note in other.caveats())
        sections.append(_section("On other topologies", chart, *caveats))
    return tag("div", sections)


def _collectives(bill: Bill) -> Markup:
    def row(collective: PricedCollective) -> Markup:
        advice = collective.advice
        remarks = {
            "op": collective.strategy,
            "source": collective.op_name and collective.op_name.rpartition("/")[2],
            "along": f"groups of {collective.group_size}" if not collective.routed else "by routes",
            "count": collective.doubt,
            "advice": advice.reason,
        }
        hints = {
            "source": " ".join(filter(None, (collective.source, collective.op_name))),
            "dense": advice.dense and advice.dense.call,
            cells.CODEC: advice.compressed and advice.compressed.call,
        }
        contents = (
            joined(
                tag("span", cell, title=hints.get(name) or None),
                tag("small", remark) if (remark := remarks.get(name)) else None,
            )
            for name, cell in zip(cells.HEADINGS, cells.row(collective), strict=True)
        )
        return _row("td", contents)

    table = tag("table.phases", _row("th", cells.HEADINGS), map(row, bill.costliest()))
    about = f"{cells.LEGEND} Point at one to see the call."
    return joined(tag("p.quiet", about), tag("div.scroll", table))


def _row(cell: str, contents: Iterable[str]) -> Markup:
    sides = zip(contents, cells.ALIGN, strict=True)
    return tag("tr", (tag(f"{cell}.right" if side == ">" else cell, text) for text, side in sides))


def _unpriced(bill: Bill) -> Markup | None:
    if not bill.unpriced:
        return None
    items = (
        tag("li", tag("b", u.name), f" ({cells.source(u)}, count {cells.count(u)}): {u.reason}")
        for u in bill.unpriced
    )
    heading = tag("h2", "Listed as unpriced, and missing from the total")
    return tag("div.alarm", heading, tag("ul", items))
