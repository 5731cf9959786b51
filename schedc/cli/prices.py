"""The commands that model time, `compare` and `price`, and `calibrate`, which fits the model."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import click

from schedc import pricing
from schedc.cli import options, terminal
from schedc.cli.options import Given, each, option
from schedc.cli.terminal import complain
from schedc.driver.request import make_compression, make_request
from schedc.ir.module import Compression
from schedc.ir.region import BACKENDS
from schedc.ir.specs import AllReduce, Spec
from schedc.planners import ALGORITHMS
from schedc.pricing import ROWS
from schedc.reports import compare
from schedc.reports.compare import by_backend, report, training
from schedc.support import files
from schedc.support.errors import SchedcError, real_number
from schedc.support.progress import status_line
from schedc.topology import presets
from schedc.topology.topology import Axes, Topology, as_topology, names_a_file

SIZES = tuple(2**power for power in range(10, 31, 4))
CODECS = ("bf16", "int8", "int4", "sign", "topk(fraction=0.01)", "powersgd(rank=4)")
PAYLOAD, EVERY = 256 * 2**20, (8,)

_what, _step = options.section("What to compare"), options.section("A step of training")


@click.command(cls=options.Command)
@options.with_topology()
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
def compare_command(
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
    topology = options.topology_of(wiring)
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


def _mesh(text: str) -> dict[str, int] | tuple[int, ...]:
    """data=4,fsdp=16, or only the lengths."""
    if not re.search("[=:]", text):
        return presets.lengths(text)
    axis = r"""["']?([\w.-]+)["']?\s*[=:]\s*([0-9]{1,9})"""
    pairs = re.findall(axis, text)
    if re.sub(axis, "", text).strip(",; {}()") or len(dict(pairs)) < len(pairs):
        raise SchedcError(f"cannot read {text!r} as a mesh; name each axis once: data=4,fsdp=16")
    return {name: int(length) for name, length in pairs}


def _setting(text: str) -> tuple[str, Any]:
    """NAME=1,2, or only the numbers."""
    name, _, listed = text.rpartition("=")
    try:
        numbers = [int(n) if n.strip().isdigit() else float(Fraction(n)) for n in listed.split(",")]
    except (ValueError, ArithmeticError):
        raise SchedcError(
            f"cannot read {text!r}; write it like 0.01 or conditional.3=0.01"
        ) from None
    return name.strip().lstrip("%"), numbers if len(numbers) > 1 else numbers[0]


def _by_name(ctx: click.Context, param: click.Parameter, settings: tuple[Any, ...]) -> Any:
    by_name = dict(settings)
    if "" in by_name and len(settings) > 1:
        raise SchedcError("a value without a name is for all; name each, or give only that one")
    return by_name.get("", by_name or None)


_named = partial(option, type=_setting, multiple=True, callback=_by_name)


@click.command(cls=options.Command)
@click.argument("file")
@option("--mesh", type=_mesh, metavar="AXES", help="The program's, such as data=4,fsdp=16.")
@option(
    "--what-if",
    multiple=True,
    metavar="TOPOLOGY",
    help="Also price it on this one, with as many slices and the rates given. May be repeated.",
)
@_named(
    "--taken",
    metavar="[NAME=]SHARE",
    help="How often a conditional takes its slowest branch, or each branch. May be repeated.",
)
@_named("--trips", metavar="[NAME=]N", help="The length of a loop that depends on data. Likewise.")
@option("--flops", type=float, help="A chip's rate in a matmul, such as 459e12.")
@option("--all", "everything", is_flag=True, help=f"List more than the costliest {ROWS} ops.")
@option("--html", metavar="FILE", help="Also write a page with a timeline.")
@option("--trace", metavar="FILE", help="Also write the timeline as JSON, for Perfetto.")
@options.as_json
@options.with_topology()
def price_command(
    file: str,
    what_if: tuple[str, ...],
    flops: float | None,
    everything: bool,
    html: str | None,
    trace: str | None,
    as_json: bool,
    wiring: Given,
    **keywords: Any,
) -> None:
    """Model a step that XLA has compiled: its time, what it waits for, and what would help.

    FILE is optimised HLO, as compiled.as_text() gives it, or a folder from --xla_dump_to.
    """
    terminal.check([html, trace], [file], wiring, as_json)
    stated: Given = {} if flops is None else {"flops": real_number("--flops", flops)}
    topology = replace(options.topology_of(wiring), **stated)
    elsewhere = [replace(_other(name, wiring, topology), **stated) for name in what_if]
    with status_line("reading"):
        is_piped = file == terminal.STANDARD
        program = terminal.standard_input() + "\n" if is_piped else files.as_path(file)
        priced = pricing.price(program, topology, **keywords)
        others = [priced.on(other) for other in elsewhere]
    table = partial(pricing.report.text, most=None if everything else ROWS)
    summary = partial(pricing.report.data if as_json else table, priced, others)
    page = partial(pricing.report.page, priced, others)
    terminal.deliver(summary, {html: page, trace: lambda: json.dumps(priced.trace()) + "\n"})


def _other(name: str, wiring: Given, first: Topology) -> Topology:
    """With the rates that were given for `-t`, and of a profile the network between slices.

    A TPU slice is repeated to make up as many chips. A rate for each axis needs as many axes.
    """
    one, kept = as_topology(name), ["overhead", "hbm"]
    is_repeated = bool(one.tpu_name) and first.slices > 1 and one.size < first.size
    counts = [1] if names_a_file(name) else [1, len(one.dims), len(one.dims) + is_repeated]
    kept += [key for key in ("bandwidth", "latency") if len(wiring.get(key, ())) in counts]
    kept += ["slices", "dcn"] if is_repeated else []
    kept += options.NETWORK if is_repeated or one.dcn_axes else []
    if "profile" in wiring and first.dcn_axes:
        wiring = {"dcn_bandwidth": first.bandwidth[0], "dcn_latency": first.latency[0], **wiring}
    return options.topology_of({"topology": name, **{k: wiring[k] for k in kept if k in wiring}})


MOST_BYTES, MOST_BYTES_ON_CPU, LEAST_BYTES = 2**26, 2**24, 2**10
_many = options.section("In many processes; start it once in each", into="group")


@click.command(cls=options.Command)
@option("-o", "--output", required=True, metavar="FILE", help="The profile, as JSON.")
@option("--max-size", type=options.size, help="The largest message: 64MiB, or 16MiB on CPUs.")
@_many("--coordinator", envvar="JAX_COORDINATOR_ADDRESS", metavar="HOST:PORT", help="Process 0's.")
@_many("--processes", type=int, envvar="JAX_NUM_PROCESSES", metavar="N", help="How many there are.")
@_many("--process-id", type=int, envvar="JAX_PROCESS_ID", metavar="I", help="This one's, from 0.")
@options.with_topology(
    "The axes to measure along; by default, those of the devices", required=False
)
def calibrate_command(output: str, max_size: int | None, group: Given, wiring: Given) -> None:
    """Measure the devices at hand, and write a profile for --profile."""
    terminal.check([output], [], wiring)
    if max_size is not None and not LEAST_BYTES <= max_size <= 2**30:
        raise SchedcError(f"--max-size must be from 1KiB to 1GiB, not {max_size:,} bytes")
    if 0 < len(group) < 3:
        raise SchedcError("--coordinator, --processes and --process-id go together; give all three")
    wanted = options.topology_of(wiring) if wiring else None
    # These import jax, which `schedc --help` starts without.
    from schedc import calibration

    if group:
        calibration.join(**group, progress=complain)
    topology, mesh = calibration.find(wanted)
    complain(f"measuring {calibration.described([*mesh.devices.flat])}")
    if calibration.are_virtual(mesh):
        complain("warning: these devices share one CPU, so the profile describes no network")
    usual = MOST_BYTES_ON_CPU if mesh.devices.flat[0].platform == "cpu" else MOST_BYTES
    profile = calibration.measure(topology, mesh, max_size or usual, complain)
    terminal.deliver(lambda: calibration.summary(profile, topology), {output: profile.to_json})
