"""Options that several commands share, and help that lists them in sections."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import click

from schedc.cli import values
from schedc.cli.values import Value

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class _Option(click.Option):
    def __init__(self, *names: Any, section: str, **settings: Any) -> None:
        super().__init__(*names, **settings)
        self.section = section


class Command(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                sections[getattr(parameter, "section", "Options")].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def section(title: str) -> Callable[..., Decorator]:
    """`click.option`, for the options that help lists under this title."""
    return lambda *names, **settings: click.option(*names, cls=_Option, section=title, **settings)


def together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def repeatable(name: str, read: Callable[[str], Iterable[Any]]) -> dict[str, Any]:
    """The settings of an option that takes a list, and may be given again for more."""
    return {
        "type": Value(name, read),
        "multiple": True,
        "callback": lambda context, parameter, lists: tuple(chain.from_iterable(lists)),
    }


AXES = Value("axes", values.axes)
KEYWORD = Value("name", values.keyword)
DURATION = Value("time", values.duration)

as_json = click.option("--json", "as_json", is_flag=True, help="Report as JSON.")
timeout = click.option("--timeout", type=DURATION, help="Give up the proof after this long.")
