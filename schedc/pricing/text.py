"""A priced program as tables, for a terminal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from schedc.pricing import cells
from schedc.pricing.assignments import Assignment
from schedc.pricing.bill import Bill
from schedc.reports.wording import paragraph, printable, seconds, table


def text(
    bill: Bill, assignments: Sequence[Assignment], others: Sequence[Bill], most: int | None
) -> str:
    """`others` are the same program on other topologies. `most` limits the rows of ops."""
    sections = [
        [cells.title(bill), f"  {cells.summary(bill)}", *paragraph(cells.about_total(bill))],
        _totals(bill),
        _collectives(bill, most),
        _unpriced(bill),
        _strategies(bill),
        _savings(bill),
        _assignments(bill, assignments),
        _others(bill, others),
        ["Assumptions", *(line for note in bill.notes() for line in paragraph(note, "- "))],
    ]
    written = ("\n".join(lines) for lines in sections)
    return printable("\n\n".join(filter(None, written)))


def _totals(bill: Bill) -> Iterator[str]:
    if bill.collectives:
        for title, label in ("By axis", cells.along), ("By op", lambda c: c.kind):
            totals = bill.by(label).items()
            yield title
            yield from _table(
                [[k, seconds(t), cells.share(t, bill.seconds)] for k, t in totals], "<>>"
            )


def _collectives(bill: Bill, most: int | None) -> Iterator[str]:
    if ranked := bill.costliest():
        yield "Collectives, costliest first"
        yield from paragraph(cells.LEGEND)
        yield from _table([cells.HEADINGS, *map(cells.row, ranked[:most])], cells.ALIGN)
        if most is not None and (rest := ranked[most:]):
            spent = seconds(sum(collective.step_seconds for collective in rest))
            yield f"  and {len(rest):,} more, which take {spent}; --all lists them"


def _unpriced(bill: Bill) -> Iterator[str]:
    if bill.unpriced:
        yield "Listed as unpriced, and missing from the total"
        rows = [
            [u.name, cells.source(u), u.opcode, cells.count(u), u.reason] for u in bill.unpriced
        ]
        yield from _table([["op", "source", "opcode", "count", "why"], *rows], "<<<><")


def _strategies(bill: Bill) -> Iterator[str]:
    users = defaultdict(list)
    for collective in bill.costliest():
        if collective.strategy:
            users[collective.strategy].append(collective.name)
    if users:
        yield "XLA's strategies"
        for strategy, names in users.items():
            yield from paragraph(f"{strategy}: {cells.some(names)}", "- ")


def _savings(bill: Bill) -> Iterator[str]:
    if not bill.collectives:
        return
    yield "What schedc offers"
    savings = cells.savings(bill)
    for call, saved, names in savings:
        yield f"  {call}"
        part = cells.share(saved, bill.seconds)
        yield f"    saves {seconds(saved)} ({part}) on {cells.some(names)}"
    if cells.overlap(savings):
        yield f"  {cells.ALTERNATIVES}"
    if not savings:
        yield f"  Nothing that is clearly faster: {cells.KEEP}."


def _assignments(bill: Bill, ranked: Sequence[Assignment]) -> Iterator[str]:
    if len(ranked) > 1 or (ranked and cells.change(ranked[0].seconds, bill.seconds) != "the same"):
        yield "Assignments of the mesh's axes, fastest first"
        rows = [
            [seconds(a.seconds), cells.change(a.seconds, bill.seconds), cells.layout(a)]
            for a in ranked[: cells.MOST_ASSIGNMENTS]
        ]
        yield from _table(rows, ">><")
        yield f"  {cells.about_assignments(bill, ranked[0])}"
        yield from (f"    {line}" for line in ranked[0].code.splitlines())


def _others(bill: Bill, others: Sequence[Bill]) -> Iterator[str]:
    if others:
        yield "On other topologies, fastest first"
        rows = [
            [seconds(b.seconds), cells.change(b.seconds, bill.seconds), str(b.placement.topology)]
            for b in sorted([bill, *others], key=lambda b: b.seconds)
        ]
        yield from _table(rows, ">><")
        yield from (line for b in others for note in b.caveats() for line in paragraph(note, "- "))


def _table(rows: Sequence[Sequence[str]], align: str) -> list[str]:
    """A name from the file must not break its row."""
    return table([[printable(cell).replace("\n", " ") for cell in row] for row in rows], align)
