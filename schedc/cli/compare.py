"""`schedc compare`."""

from __future__ import annotations

from functools import partial

import click

from schedc.cli import inputs, options, terminal
from schedc.cli.options import Given, each
from schedc.driver.request import make_compression, make_request
from schedc.ir.module import Compression
from schedc.ir.region import BACKENDS
from schedc.ir.specs import AllReduce, Spec
from schedc.planners import ALGORITHMS
from schedc.reports import compare
from schedc.reports.compare import by_backend, report, training
from schedc.support.errors import SchedcError
from schedc.support.progress import status_line
from schedc.topology.topology import Axes, Topology

SIZES = tuple(2**power for power in range(10, 31, 4))
CODECS = ("bf16", "int8", "int4", "sign", "topk(fraction=0.01)", "powersgd(rank=4)")
PAYLOAD, EVERY = 256 * 2**20, (8,)

_what, _step = options.section("What to compare"), options.section("A step of training")


@click.command("compare", cls=options.Command)
@inputs.with_topology()
@options.declare
@_what(
    "--sizes",
    type=each(options.size),
    repeatable=True,
    help="Payloads per chip, such as 4KiB,1MiB; by default, 1KiB to 1GiB in steps of 16 times.",
)
@_what(
    "--algorithms",
    "--algorithm",
    type=each(options.algorithm),
    repeatable=True,
    help=f"By default, all: {', '.join(ALGORITHMS)}. Also auto.",
)
@_what(
    "--codecs",
    "--compression",
    type=options.names,
    repeatable=True,
    help=f"Or none. By default, those of {', '.join(CODECS)} that apply.",
)
@_what("--compress-axes", type=options.axes, help="Compress only along these axes.")
@_what(
    "--backend",
    type=options.one_of("backend", BACKENDS),
    help="With pallas, set the backends side by side at every payload, not only at one.",
)
@_step("--size", type=options.size, help="The gradients' bytes; by default, 256MiB.")
@_step("--shape", type=options.shape, help="In place of --size: their shape.")
@_step("--compute", "--compute-time", type=options.duration, help="Per step, such as 20ms.")
@_step(
    "-H",
    "--local-steps",
    type=options.numbers,
    repeatable=True,
    help=f"Steps of local SGD between averages, such as 4,16; by default, {EVERY[0]}.",
)
@options.option(
    "--plot", "picture", metavar="FILE", help="Draw it with matplotlib: .png, .svg or .pdf."
)
@options.as_json
def command(
    wiring: Given,
    spec: Given,
    sizes: tuple[int, ...],
    algorithms: tuple[str, ...],
    codecs: tuple[str, ...],
    compress_axes: Axes | None,
    backend: str | None,
    size: int | None,
    shape: tuple[int, ...] | None,
    compute: float | None,
    local_steps: tuple[int, ...],
    picture: str | None,
    as_json: bool,
) -> None:
    """Price algorithms, codecs and backends over payload sizes.

    It says which backend to use at the step's payload, or else the largest. With --compute, it
    also says whether compression pays for a step of training, which takes compute +
    communication / H without overlap. All times are modelled, and crossovers are interpolated:
    add --sizes near one to sharpen it.
    """
    if size is not None and shape is not None:
        raise SchedcError("give the payload as --size or as --shape, not both")
    if local_steps and compute is None:
        raise SchedcError("--local-steps needs the compute time of a step, such as --compute 20ms")
    if 0 in local_steps:
        raise SchedcError("--local-steps must be at least 1, not 0")
    terminal.check([picture], [], wiring)
    form = "" if picture is None else report.format_of(picture)
    topology = inputs.topology_of(wiring)
    sized = partial(options.of_size, spec, topology=topology, matrix=True)
    own = None
    if shape is not None:
        own = options.of_shape(spec, shape)
    elif size is not None or compute is not None:
        own = sized(PAYLOAD if size is None else size)
    specs = [*map(sized, sizes or SIZES), *filter(None, [own])]
    by_size = {each.nbytes: each for each in specs}
    if 0 in by_size:
        raise SchedcError("an empty payload takes no time; compare sizes above 0")
    make_request(specs[0], topology)
    compressions = _codecs(codecs, compress_axes, specs[0], topology)
    ascending, payload = [by_size[n] for n in sorted(by_size)], own.nbytes if own else max(by_size)
    scope = {"everywhere": backend == "pallas", "every_codec": compute is not None}
    names = [*dict.fromkeys(algorithms)]
    with status_line("pricing"):
        comparison = compare.compare(topology, ascending, names, compressions)
        cases = list(by_backend(comparison, compressions, payload, **scope))
    every = local_steps or (EVERY if isinstance(own, AllReduce) else ())
    steps = None if compute is None else training(cases, payload, compute, every)
    terminal.report((report.data if as_json else report.text)(comparison, steps, cases))
    if picture is not None:
        terminal.write(picture, report.picture(comparison, form))


def _codecs(
    names: tuple[str, ...], axes: Axes | None, spec: Spec, topology: Topology
) -> dict[str, Compression]:
    """A codec that was asked for must apply; of the default ones, at least one must take `axes`."""
    found, refusals = {}, []
    for name in (name for name in names or CODECS if name.lower() != "none"):
        compression = make_compression(name, None, axes)
        assert compression is not None
        try:
            make_request(spec, topology, compression)
            found[name] = compression
        except SchedcError as error:
            refusals.append(error)
    if refusals and (names or (axes is not None and not found)):
        raise refusals[0]
    return found
