"""`schedc compile`."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import click

from schedc import compiler
from schedc.cli import inputs, options, terminal
from schedc.cli.options import Given, axes, name, shape, size
from schedc.cli.terminal import STANDARD
from schedc.driver.targets import NAMES, SUFFIXES
from schedc.ir.codec import REGISTRY, Compressor, LowRank, resolve
from schedc.ir.specs import FUSED
from schedc.support.errors import SchedcError

_SUFFIXES = {".sched": "sched", **SUFFIXES}
_FORMATS = ("sched", *NAMES)

_input, _output = options.section("Collective"), options.section("Output")
_how = options.section("Compiling", into="settings")


def codec(text: str) -> Compressor | None:
    return None if text.lower() == "none" else resolve(text)


@click.command("compile", cls=options.Command)
@inputs.with_topology()
@_input(
    "--shape",
    type=shape,
    multiple=True,
    help="One chip's input, such as 1024x1024, or scalar. Repeat it for a list of tensors.",
)
@_input("--size", type=size, multiple=True, help="In place of --shape: its bytes, such as 256MiB.")
@options.declare
@options.of_spec("--columns", type=int, help=f"Of one chip's weights, for {' or '.join(FUSED)}.")
@_how("--algorithm", type=name, help=", ".join(compiler.algorithms()) + ".")
@_how("--compression", type=codec, help=f"{', '.join(REGISTRY)}; or like 'topk(k=10)'.")
@_how(
    "--error-feedback/--no-error-feedback",
    help="Carry compression errors into the next step; by default for sign, topk and powersgd.",
)
@_how("--compress-axes", type=axes, help="Compress only along these axes.")
@_how("--backend", type=name, help="ppermute (default), or pallas for a kernel in each slice.")
@_how("--dump", metavar="FOLDER", help="Write the IR after each pass.")
@_output(
    "-o",
    "--output",
    metavar="FILE",
    multiple=True,
    help="Write .sched (IR), .py (JAX) or .xml (MSCCL); - is standard output. Repeatable.",
)
@_output(
    "--emit",
    type=options.one_of("format", _FORMATS),
    help=f"{', '.join(_FORMATS)}, whatever the file's suffix.",
)
@_output("--native", is_flag=True, help="In JAX code, use XLA's collectives in place of ppermute.")
@_output("--html", metavar="FILE", help="Write the page that `schedc explain --html` does.")
@options.timeout
@options.as_json
def command(
    wiring: Given,
    shape: tuple[tuple[int, ...], ...],
    size: tuple[int, ...],
    spec: Given,
    settings: Given,
    output: tuple[str, ...],
    emit: str | None,
    native: bool,
    html: str | None,
    timeout: float | None,
    as_json: bool,
) -> None:
    """Compile a collective, prove it and explain it."""
    paths = output or ((STANDARD,) if emit else ())
    formats = {path: emit or _format(path) for path in paths}
    if native and "jax" not in formats.values():
        raise SchedcError("--native is for JAX code; add an output such as -o all_reduce.py")
    terminal.check([*paths, html], [], wiring, as_json)
    topology = inputs.topology_of(wiring)
    if bool(shape) == bool(size):
        both = ", not both" if shape else ""
        raise SchedcError(f"give one chip's input as --shape 1024x1024 or as --size 256MiB{both}")
    matrix = isinstance(settings.get("compression"), LowRank)
    specs = [options.of_shape(spec, each) for each in shape]
    specs += [options.of_size(spec, each, topology, matrix=matrix) for each in size]
    wanted = specs if len(specs) > 1 else specs[0]
    schedule = compiler.compile(wanted, topology, timeout=timeout, **settings)

    def text(form: Any) -> str:
        if form == "sched":
            return str(schedule)
        target = form if emit or native else schedule._own(form)
        return schedule.emit(target, native=native and form == "jax")

    texts: dict[Any, Any] = {path: partial(text, form) for path, form in formats.items()}
    summary = schedule._record if as_json else schedule.explain
    terminal.deliver(summary, {**texts, html: schedule._page})


def _format(path: str) -> str:
    suffix = ".sched" if path == STANDARD else Path(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise SchedcError(
            f"cannot tell what to write to {path!r}; end its name in .sched (IR), .py (JAX) or "
            ".xml (MSCCL), or give --emit"
        )
    return _SUFFIXES[suffix]
