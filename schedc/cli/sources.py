"""What a command reads: a schedule, or a user's Python file."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from schedc import formats
from schedc.cli import options, terminal, topologies
from schedc.cli.options import Given
from schedc.schedule import Schedule
from schedc.support.errors import ParseError, SchedcError

_XML = "For MSCCL XML, which states no types or links"
_of_payload = options.section(_XML, into="payload")
declare = options.together(
    click.argument("file"),
    _of_payload("--shape", type=options.shape, help="One chip's input."),
    _of_payload("--dtype", metavar="NAME", help="By default, float32."),
    topologies.declare(_XML, required=False),
)


def read(file: str, payload: Given, wiring: Given) -> Schedule:
    """The schedule in a file or on standard input, as the options of `declare` would have it."""
    is_piped, topology = file == terminal.STANDARD, topologies.build(wiring) if wiring else None
    if is_piped and (topology or payload):
        raise SchedcError("-t, --shape and --dtype are for an XML file, not for standard input")
    try:
        if is_piped:
            return formats.parse(terminal.standard_input())
        schedule = formats.load(file, topology=topology)
    except ParseError as error:
        raise SchedcError(f"{'standard input' if is_piped else file}, {error}") from error
    if not payload:
        return schedule
    return formats.load(file, spec=replace(schedule._module.specs[0], **payload), topology=topology)


def imported(path: Path) -> dict[str, Any]:
    """Run a Python file as a module, which may import the files beside it, and give its names."""
    sys.path.append(str(path.resolve().parent))
    name = f"{path.stem}_{len(sys.modules)}" if path.stem in sys.modules else path.stem
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = str(path)
    with blamed(path):
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return vars(module)


@contextmanager
def blamed(path: Path) -> Iterator[None]:
    """What the code of this file raises is bad input."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        places = ["it", *(f"line {each.lineno}" for each in frames if each.filename == str(path))]
        problem = f"{places[-1]} raised {type(error).__name__}: {error}"
        raise SchedcError(f"{path} cannot be imported: {problem}") from error
