"""HTML and SVG in which text is always escaped: only `tag` and `trusted` make markup."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from importlib import resources

from schedc.reports.wording import printable


class Markup(str):
    """Text that is not escaped again."""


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
    """One of this package's own files."""
    return Markup(resources.files(__package__).joinpath(file).read_text("utf-8"))


def _value(value: object) -> str:
    return f"{round(value, 1):g}" if isinstance(value, float) else escape(printable(str(value)))
