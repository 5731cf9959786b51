"""`schedc opt`."""

from __future__ import annotations

from dataclasses import replace

import click

from schedc.cli import inputs, options, terminal
from schedc.cli.options import option
from schedc.driver import search
from schedc.ir.text.printer import to_text
from schedc.passes import pipeline
from schedc.support.errors import SchedcError


@click.command("opt", cls=options.Command)
@click.argument("file", default=terminal.STANDARD)
@option(
    "-p",
    "--pass",
    "names",
    type=options.each(options.one_of("pass", (*pipeline.PASSES, "all"))),
    repeatable=True,
    help=f"{', '.join(pipeline.PASSES)}; or all that compile runs. Repeatable, in order.",
)
@option("--algorithm", type=options.algorithm, help="Decompose by this, not by the file's own.")
@option("-o", "--output", metavar="FILE", default=terminal.STANDARD, help="By default, stdout.")
def command(file: str, names: tuple[str, ...], algorithm: str | None, output: str) -> None:
    """Run passes on IR text, from a file or standard input.

    The IR is checked after each pass, but not proved: pipe it to `schedc verify -`.
    """
    terminal.check([output], [file], {})
    module = inputs.schedule_in(file, {}, {})._module
    if module.fused:
        raise SchedcError("a fused schedule has no ops for passes to rewrite")
    steps = [step for name in names for step in (pipeline.PIPELINE if name == "all" else [name])]
    if not all(op.using or op.program for op in module.body.collectives):
        module = replace(module, algorithm=algorithm or module.algorithm)
        if module.algorithm == "auto" and "decompose" in steps:
            module = replace(module, algorithm=search.choose(module).module.algorithm)
    terminal.write(output, to_text(pipeline.run(module, steps)))
