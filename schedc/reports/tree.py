"""A report as a tree of sections, tables and bars, and that as text and as HTML.

Text is always escaped: only `tag` and `trusted` make markup.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib import resources
from typing import NamedTuple

from schedc.reports.wording import paragraph, printable, table


class Markup(str):
    """Text that is not escaped again. In a tree, it is for the page alone."""


class Table(NamedTuple):
    """`align` has a < or > for each column. The first row is the heading, and `hints` say more
    about the other rows on a page."""

    rows: Sequence[Sequence[str]]
    align: str
    hints: Sequence[str | None] = ()


class Facts(NamedTuple):
    rows: Sequence[tuple[str, str]]


class Bar(NamedTuple):
    """`parts` are lengths, by the name of their colour."""

    label: str
    parts: dict[str, float]
    figure: str


class Bars(NamedTuple):
    """In text, only the labels and the figures. A bar longer than `most` is cut."""

    rows: Sequence[Bar]
    most: float = float("inf")


class Code(NamedTuple):
    text: str


class Bullets(NamedTuple):
    items: Sequence[str]


Block = str | Table | Facts | Bars | Code | Bullets | None


class Section(NamedTuple):
    title: str
    blocks: Sequence[Block]
    remark: str = ""


def as_text(sections: Iterable[Section | None]) -> str:
    def lines(section: Section) -> Iterator[str]:
        yield section.title + (f" ({section.remark})" if section.remark else "")
        for block in section.blocks:
            yield from _lines(block)

    written = ("\n".join(lines(section)) for section in sections if section)
    return printable("\n\n".join(written))


def _lines(block: Block) -> list[str]:
    match block:
        case Markup() | None:
            return []
        case Table(rows, align):
            # A name from a file must not break its row.
            return table([[printable(c).replace("\n", " ") for c in row] for row in rows], align)
        case Facts(rows):
            width = max((len(label) for label, _ in rows), default=0) + 2
            return [line for label, words in rows for line in paragraph(words, label.ljust(width))]
        case Bars(rows):
            return _lines(Table([(bar.label, bar.figure) for bar in rows], "<>"))
        case Code(text):
            return [f"    {line}" for line in text.splitlines()]
        case Bullets(items):
            return [line for item in items for line in paragraph(item, "- ")]
    return paragraph(block)


def as_html(section: Section | None) -> Markup:
    if section is None:
        return joined()
    heading = tag("h2", section.title, tag("small", section.remark) if section.remark else None)
    return tag("section", heading, (markup(block, section.title) for block in section.blocks))


def markup(block: Block, title: str = "") -> Markup:
    match block:
        case Markup() | None:
            return joined(block)
        case Facts([]) | Bullets([]):
            return joined()
        case Table((heading, *rows), align, hints):
            body = (
                tag("tr", _cells("td", row, align), title=hint)
                for row, hint in zip(rows, hints or [None] * len(rows), strict=True)
            )
            head = tag("thead", tag("tr", _cells("th", heading, align)))
            whole = tag("table.phases", head, tag("tbody", body))
            return tag("div.scroll", whole, tabindex=0, role="region", aria_label=title)
        case Facts(facts):
            return tag("dl.facts", (joined(tag("dt", k), tag("dd", v)) for k, v in facts))
        case Bars(bars, most):
            longest = min(most, max((sum(bar.parts.values()) for bar in bars), default=0.0))
            return tag("div.bars", (_bar(bar, longest or 1.0) for bar in bars))
        case Code(text):
            return tag("pre.code", text)
        case Bullets(items):
            return tag("ul.notes", (tag("li", item) for item in items))
    return tag("p", str(block))


def _cells(cell: str, row: Sequence[str], align: str) -> Iterator[Markup]:
    for words, side in zip(row, align, strict=True):
        yield tag(f"{cell}.right" if side == ">" else cell, words)


def _bar(bar: Bar, longest: float) -> Markup:
    parts = (
        tag(f"i.{kind}", style=f"width:{min(length / longest, 1):.2%}")
        for kind, length in bar.parts.items()
        if length
    )
    track = tag("span.track.cut" if sum(bar.parts.values()) > longest else "span.track", parts)
    return joined(tag("span", bar.label), track, tag("span.right", bar.figure))


def document(title: str, body: Markup, script: Markup | None = None) -> str:
    """A whole page, which needs no network and whose policy forbids using one."""
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    if script:
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy += f"; script-src 'sha256-{digest}'"
    head = Markup(
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
    )
    style = tag("style", trusted("summary.css"), trusted("page.css"))
    head = tag("head", head, tag("title", title), style)
    body = tag("body.schedc", body, script and tag("script", script))
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def figures(rows: Iterable[tuple[str, str]]) -> Markup:
    """The large figures at the top of a page."""
    return tag("dl.figures", (tag("div", tag("dt", name), tag("dd", n)) for name, n in rows))


def tag(name: str, *children: str | Iterable[str] | None, **attributes: object) -> Markup:
    """An element. `name` may carry classes, as in "td.number". In attributes' names an underscore
    stands for a hyphen. Children and attributes that are None are left out."""
    name, *classes = name.split(".")
    pairs = {"class": " ".join(classes) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{_value(value)}"'
        for key, value in pairs.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{joined(*children)}</{name}>")


def joined(*children: str | Iterable[str] | None) -> Markup:
    flat = (
        part for child in children for part in ([child] if isinstance(child, str) else child or ())
    )
    return Markup("".join(p if isinstance(p, Markup) else escape(printable(p)) for p in flat))


def trusted(file: str) -> Markup:
    """One of the files beside the page's code."""
    return Markup(resources.files(__package__).joinpath("page", file).read_text("utf-8"))


def _value(value: object) -> str:
    return f"{round(value, 1):g}" if isinstance(value, float) else escape(printable(str(value)))
