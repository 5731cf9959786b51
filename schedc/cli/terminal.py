"""What commands print and write."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from schedc.reports.wording import printable
from schedc.support import files, limits
from schedc.support.errors import SchedcError
from schedc.support.progress import status_line
from schedc.topology.topology import names_a_file

NOT_PROVED, BAD_INPUT = 1, 2
STANDARD = "-"
"""The name of standard input or output."""


def say(text: str) -> bool:
    """Print, and tell whether anyone was listening. Once the reader of a pipe has gone, the
    command goes on in silence, so that its files and its exit status are still right."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not "\N{MICRO SIGN}".encode(encoding, "ignore"):
        text = text.replace("\N{MICRO SIGN}", "u")
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        # Python flushes once more on exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return False
        raise SchedcError(f"cannot write to standard output: {error.strerror}") from error
    return True


def report(content: str | dict[str, Any]) -> None:
    """Print text, or data as JSON: one key to a line, so that an array is not a line a number."""
    if isinstance(content, dict):
        pairs = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        content = "{\n" + ",\n".join(pairs) + "\n}"
    say(content)


def complain(text: str) -> None:
    """A line on standard error, which keeps standard output fit for a pipe."""
    with suppress(OSError):
        print(f"schedc: {printable(text)}", file=sys.stderr, flush=True)


def standard_input() -> str:
    data = sys.stdin.buffer.read(limits.FILE_BYTES + 1) if sys.stdin else b""
    limits.enforce("bytes on standard input", len(data), limits.FILE_BYTES)
    return files.decode(data)


def check(
    outputs: Sequence[str | None],
    inputs: Iterable[str | None],
    wiring: Mapping[str, Any],
    as_json: bool = False,
) -> None:
    """Refuse, before any work is done, outputs that would destroy an input or cannot be written."""
    if (piped := outputs.count(STANDARD)) + as_json > 1:
        sharers = "two outputs" if piped > 1 else "--json and an output"
        raise SchedcError(f"{sharers} cannot share standard output; name a file")
    graph = wiring["topology"] if names_a_file(wiring.get("topology", "")) else None
    read = *inputs, graph, wiring.get("profile")
    taken = {path: "an input" for path in read if path and os.path.isfile(path)}
    for output in outputs:
        if output is None or output == STANDARD:
            continue
        path = files.as_path(output)
        for other, role in taken.items():
            if _same(path, Path(other)):
                raise SchedcError(f"{output} is also {role} of this command; choose another name")
        try:
            if path.is_dir() or output.endswith("/"):
                raise SchedcError(f"cannot write {output!r}: it is a folder; name a file in it")
            if not path.parent.is_dir():
                raise SchedcError(f"cannot write {output}: there is no folder {path.parent}")
            with suppress(FileNotFoundError):
                path.stat()  # Raises for a loop of links.
        except OSError as error:
            raise SchedcError(f"cannot write {output}: {error.strerror}") from error
        taken[output] = "another output"


def deliver(
    summary: Callable[[], str | dict[str, Any]],
    outputs: Mapping[str | None, Callable[[], str | bytes]],
) -> None:
    """Write the outputs that have a path, and report unless one of them takes standard output.

    All are made before any is written, so that a refusal leaves no file changed.
    """
    with status_line("explaining"):
        made = {path: make() for path, make in outputs.items() if path is not None}
        shown = None if STANDARD in made else summary()
    if shown:
        report(shown)
    for path, content in made.items():
        write(path, content)


def write(path: str, content: str | bytes) -> None:
    if path == STANDARD and isinstance(content, str):
        say(content.removesuffix("\n"))
    else:
        files.write(path, content)
        complain(f"wrote {path}")


def _same(a: Path, b: Path) -> bool:
    try:
        return a.samefile(b) and a.is_file()
    except (OSError, ValueError):
        return a.absolute() == b.absolute()
