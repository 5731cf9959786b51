"""Running the command line in this process, as a user would in a shell."""

import contextlib
import io
import json
import shlex
import sys
from typing import NamedTuple
from unittest import mock

from schedc.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=_refuse)


def run(line, stdin=b""):
    out, err = io.StringIO(), io.StringIO()
    given = io.TextIOWrapper(io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin))
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        mock.patch.object(sys, "stdin", given),
    ):
        try:
            main(shlex.split(line))
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


def ok(line, stdin=b""):
    result = run(line, stdin)
    assert result.status == 0, result.err
    return result


def refusal(line, stdin=b""):
    """The message with which bad input is refused."""
    result = run(line, stdin)
    assert (result.status, result.out) == (2, "")
    assert result.err.startswith("schedc: error: ")
    return result.err


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")
