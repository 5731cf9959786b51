"""The `schedc` command: where its subcommands are, and how all of them end."""

from __future__ import annotations

import importlib
import signal
import sys
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NoReturn

import click

from schedc.cli import options
from schedc.cli.terminal import BAD_INPUT, NOT_PROVED, complain
from schedc.support.errors import NotProvedError, SchedcError, unknown
from schedc.support.progress import on_ctrl_c

_COMMANDS = {
    **dict.fromkeys(["compile", "verify"], "schedules"),
    "run": "run",
    **dict.fromkeys(["opt", "explain"], "schedules"),
    **dict.fromkeys(["compare", "price", "calibrate"], "prices"),
}
"""The file that has each, as `NAME_command`, in the order of the help."""


def _load_plugins(ctx: click.Context, param: click.Parameter, paths: Sequence[Path]) -> None:
    for path in map(Path.resolve, paths):
        if not any(getattr(m, "__file__", None) == str(path) for m in [*sys.modules.values()]):
            options.imported(path)


_with_plugins = click.option(
    "--plugin",
    metavar="FILE.py",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    is_eager=True,
    expose_value=False,
    callback=_load_plugins,
    help="Import this file first, for the algorithms and codecs that it registers.",
)


@cache
def _command(name: str) -> click.Command:
    module = importlib.import_module(f"schedc.cli.{_COMMANDS[name]}")
    return _with_plugins(getattr(module, f"{name}_command"))


class _Commands(click.Group):
    """A command is imported when it is asked for, so that none waits for what the others need."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in _COMMANDS and not ctx.resilient_parsing:
            raise unknown("command", name, _COMMANDS)
        return _command(name) if name in _COMMANDS else None


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="schedc", message="schedc %(version)s")
@_with_plugins
def _schedc() -> None:
    """Compile, prove and explain collective communication on TPU-style meshes.

    \b
      schedc compile -t v5p:4x4x4 --size 256MiB -o all_reduce.sched
      schedc explain all_reduce.sched --html all_reduce.html

    Exits with 1 for a schedule that is not proved, and with 2 for bad input.
    """


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line and exit."""
    # Python's own handler runs only between bytecodes, so never inside a solver.
    with on_ctrl_c(signal.default_int_handler, signal.SIG_DFL), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
        sys.exit(_status(arguments))


def _status(arguments: Sequence[str] | None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    try:
        return _schedc.main(words, "schedc", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.ClickException as error:
        context = getattr(error, "ctx", None)
        way_out = f" See `{context.command_path} --help`." if context else ""
        message = error.format_message()
        complain(f"error: {message}{'' if message.endswith(('.', '?', '?)')) else '.'}{way_out}")
    except SchedcError as error:
        complain(f"error: {error}")
        return NOT_PROVED if isinstance(error, NotProvedError) else BAD_INPUT
    except MemoryError:
        complain("error: out of memory; try a smaller payload or topology")
    except (KeyboardInterrupt, click.Abort):
        return 128 + signal.SIGINT
    return BAD_INPUT
