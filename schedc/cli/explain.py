"""`schedc explain`."""

from __future__ import annotations

from typing import Any

import click

from schedc.cli import options, outputs, sources
from schedc.cli.terminal import report, status
from schedc.ir.errors import SchedcError
from schedc.progress import status_line
from schedc.reports import page, record, text
from schedc.reports.subject import Subject
from schedc.schedule import verify


@click.command("explain", cls=options.Command)
@sources.file
@click.option("--html", metavar="FILE", help="Also write a page that plays the schedule.")
@options.timeout
@options.as_json
@sources.declare
def command(file: str, html: str | None, timeout: float | None, as_json: bool, **given: Any) -> int:
    """Show a schedule's phases, cost, bound and verdict."""
    outputs.check([html], sources.paths(file, given))
    piped = html == outputs.STANDARD
    if as_json and piped:
        raise SchedcError("--json and --html cannot share standard output; name a file")
    with status_line() as show:
        show("reading")
        schedule = sources.read(file, given)
        show("proving")
        subject = Subject(schedule._module, schedule.cost, verify(schedule, timeout=timeout), None)
        show("pricing the alternatives")
        explanation = (record.explanation if as_json else text.explain)(subject)
        markup = "" if html is None else page.full(subject)
    if not piped:
        report(explanation)
    if html is not None:
        outputs.write(html, markup)
    return status(subject.verdict)
