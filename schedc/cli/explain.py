"""`schedc explain`."""

from __future__ import annotations

from typing import Any

import click

from schedc.cli import inputs, options, terminal
from schedc.cli.options import option
from schedc.schedule import verify
from schedc.support.errors import SchedcError
from schedc.support.progress import status_line
from schedc.tpu import compile_for_tpu


@click.command("explain", cls=options.Command)
@option("--html", metavar="FILE", help="Also write a page that plays the schedule.")
@option("--tpu", is_flag=True, help="Add what the TPU compiler makes of it; needs libtpu.")
@option("--native", is_flag=True, help="With --tpu: of the form with XLA's collectives.")
@options.timeout
@options.as_json
@inputs.with_schedule
def command(
    html: str | None, tpu: bool, native: bool, timeout: float | None, as_json: bool, **source: Any
) -> int:
    """Show a schedule's verdict, phases, cost and bound, and which backend to use.

    All times are modelled. Those under Backends count memory traffic and fixed costs, which the
    time under Cost leaves out. A runner-up "at least" some time was ruled out by that floor.
    """
    terminal.check([html], [source["file"]], source["wiring"], as_json)
    if native and not tpu:
        raise SchedcError("--native needs --tpu")
    with status_line("reading") as show:
        schedule = inputs.schedule_in(**source)
        show("proving")
        # "unknown" is kept too, or the reports would prove it again, with no timeout.
        schedule._verdict = verdict = verify(schedule, timeout=timeout)
        show("compiling for the TPU")
        compiled = compile_for_tpu(schedule, native=native) if tpu and verdict else None

    def explanation() -> str | dict[str, Any]:
        if not as_json:
            return schedule.explain() + (f"\n\n{compiled}" if compiled else "")
        figures = compiled and {key: value for key, value in vars(compiled).items() if key != "hlo"}
        return schedule._record() | ({"tpu": figures} if figures else {})

    terminal.deliver(explanation, {html: schedule._page})
    if tpu and not compiled:
        terminal.complain("warning: --tpu compiles emitted code, which only a proved schedule has")
    return 0 if verdict else terminal.NOT_PROVED
