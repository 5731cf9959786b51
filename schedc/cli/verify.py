"""`schedc verify`."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from schedc.cli import inputs, options, terminal
from schedc.cli.options import Given, option
from schedc.functions import verify_equivalent, verify_file, verify_safe
from schedc.reports import record
from schedc.reports.wording import printable
from schedc.schedule import verify
from schedc.support.errors import SchedcError
from schedc.support.progress import status_line
from schedc.verifier.verdict import Verdict


@click.command("verify", cls=options.Command)
@option("--smtlib", metavar="FILE", help="Write the proof obligations as SMT-LIB 2.")
@option("--in-order", is_flag=True, help="Assume that the DMAs of a link land in order.")
@option("--reference", metavar="NAME", help="The plain function that FUNCTION must equal.")
@option("--args", metavar="NAME", help="The list of FUNCTION's arguments. By default, ARGS.")
@options.timeout
@options.as_json
@inputs.with_schedule
def command(
    file: str,
    smtlib: str | None,
    in_order: bool,
    reference: str | None,
    args: str | None,
    timeout: float | None,
    as_json: bool,
    payload: Given,
    wiring: Given,
) -> int:
    """Prove or refute a .sched, MSCCL .xml or emitted .py file, or FILE.py:FUNCTION.

    A .py file is imported, which runs its code: verify only one that you would run. Of an emitted
    one, per_device is proved, on the topology that the file names or on that of -t.

    FUNCTION takes global arrays, and is proved safe, or equal to the file's function --reference.
    The file lists its arguments, as arrays or ShapeDtypeStructs, or has a function that does.
    """
    path, _, name = file.rpartition(":")
    file, name = (path, name) if path.lower().endswith(".py") else (file, "")
    is_python = file.lower().endswith(".py")
    if not name and (reference or args):
        raise SchedcError("--reference and --args are for FILE.py:FUNCTION")
    if is_python and payload:
        raise SchedcError("--shape and --dtype are for an XML file; a .py file states its own")
    if in_order and not is_python:
        raise SchedcError("--in-order is for the kernel of a .py file")
    terminal.check([smtlib], [file], wiring, as_json)
    topology = inputs.topology_of(wiring) if wiring and is_python else None
    settings: Given = {"topology": topology, "timeout": timeout, "in_order": in_order}
    # What a module prints is no part of the report.
    with status_line("proving"), redirect_stdout(sys.stderr if is_python else sys.stdout):
        if name:
            verdict = _verify_function(Path(file), name, reference, args or "ARGS", settings)
            request: dict[str, Any] = {"function": name, "reference": reference}
        elif is_python:
            verdict, claim = verify_file(file, **settings)
            request = record.request(replace(claim.head, topology=topology or claim.head.topology))
        else:
            schedule = inputs.schedule_in(file, payload, wiring)
            verdict, request = verify(schedule, timeout=timeout), record.request(schedule._module)
    if smtlib != terminal.STANDARD:
        terminal.report(record.verdict(verdict) | request if as_json else printable(str(verdict)))
    if smtlib is not None and verdict:
        terminal.write(smtlib, verdict.smtlib())
    elif smtlib is not None:
        terminal.complain(f"warning: there is no proof to write to {smtlib} ({verdict.status})")
    return 0 if verdict else terminal.NOT_PROVED


def _verify_function(
    path: Path, name: str, reference: str | None, args: str, settings: Given
) -> Verdict:
    names = inputs.imported(path)
    with inputs.blamed(path):
        listed = names[args]() if callable(names.get(args)) else names.get(args)
    for wanted in filter(None, (name, reference)):
        if wanted not in names:
            raise SchedcError(f"{path} has no {wanted}")
    if not isinstance(listed, list | tuple):
        raise SchedcError(
            f"{path} needs a list of the function's arguments, like "
            f'{args} = [jax.ShapeDtypeStruct((8, 128), "float32")]'
        )
    if reference:
        return verify_equivalent(names[name], names[reference], *listed, **settings)
    return verify_safe(names[name], *listed, **settings)
