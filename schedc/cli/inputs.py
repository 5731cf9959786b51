"""What a command is given: `-t` and its companions, a schedule, or a user's Python file."""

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
from schedc.cli import options, terminal
from schedc.cli.options import Given, axes, duration, each, rate
from schedc.schedule import Schedule
from schedc.support.errors import ParseError, SchedcError
from schedc.topology.topology import Axes, Topology, builder

_EVERY_AXIS = "*"
RATES = ("bandwidth", "latency", "overhead", "hbm")
NETWORK = ("dcn_bandwidth", "dcn_latency")
_KEYWORDS = ("names", "dcn", "cores", *RATES, *NETWORK)


def with_topology(title: str = "Topology", *, required: bool = True) -> options.Decorator:
    option = options.section(title, into="wiring")
    some_axes = {"type": axes, "is_flag": False, "flag_value": _EVERY_AXIS, "metavar": "[AXES]"}
    return options.together(
        option(
            "-t",
            "--topology",
            required=required,
            metavar="TOPOLOGY",
            help="A torus (4x4x4), a TPU name (v5p-256, v5p:4x4x8_twisted), GPU boxes "
            "(dgx-h100:4), one switch (switch:8) or a file.",
        ),
        option("--wrap", **some_axes, help="Wrap only these axes, or all."),
        option("--no-wrap", **some_axes, help="Do not wrap these, or any."),
        option("--names", type=axes, help="Names for the axes, in place of x,y,z."),
        option(
            "--bandwidth",
            type=each(rate),
            help="One way per link or port, such as 90GB/s; one value, or one per axis.",
        ),
        option("--latency", type=each(duration), help="Per hop, such as 1us; likewise."),
        option("--overhead", type=duration, help="The fixed cost of a collective."),
        option("--hbm", type=rate, help="A chip's memory bandwidth."),
        option("--slices", type=int, metavar="N", help="TPU slices, joined over DCN."),
        option("--dcn", type=options.name, metavar="switch|ring", help="How DCN joins the slices."),
        option("--dcn-bandwidth", type=rate, help="Per chip, between slices or boxes."),
        option("--dcn-latency", type=duration, help="Per hop between slices or boxes."),
        option("--cores", is_flag=True, help="Both devices of each tpu7x chip."),
        option(
            "--switch",
            type=axes,
            metavar="NAMES",
            repeatable=True,
            help="Nodes of a graph file that only forward.",
        ),
        option("--profile", metavar="FILE", help="Rates that schedc calibrate measured."),
        option(
            "--without-link",
            "--without-links",
            type=options.links,
            repeatable=True,
            help="Failed links, such as 0-1 or 0-1,5-6.",
        ),
        option(
            "--without-chip",
            "--without-chips",
            type=options.numbers,
            repeatable=True,
            help="Failed chips, such as 5 or 5,8-11.",
        ),
    )


def topology_of(wiring: Given) -> Topology:
    if "topology" not in wiring:
        raise SchedcError("options that change a topology need one; give it with -t")
    make, is_sliced = builder(wiring["topology"]), wiring.get("slices", 1) != 1
    is_tpu, is_file = make.func is Topology.tpu, make.func is Topology.from_file
    has_network = is_sliced or (make.func is Topology.gpu and make().dcn_axes)
    has_ends = is_tpu or make.func is Topology.torus
    for names, apply, need in (
        (["slices"], is_tpu or not is_sliced, "needs a TPU name, such as -t v5p:4x4x4"),
        (["cores"], is_tpu, "needs a TPU name, such as -t tpu7x:4x4x4"),
        (["dcn"], is_sliced, "needs --slices of 2 or more"),
        (NETWORK, has_network, "needs --slices or boxes of 2 or more"),
        (["switch"], is_file, "names a node of a graph file; for one switch, use -t switch:8"),
        (["wrap", "no_wrap"], has_ends, "is for a torus or a TPU name, not a switch or a file"),
        (["names"], not is_file, "is for axes, and a file lists its links"),
    ):
        if not apply and (given := [name for name in names if name in wiring]):
            raise SchedcError(f"--{given[0].replace('_', '-')} {need}")
    keywords = {k: v for k, v in wiring.items() if k in _KEYWORDS}
    for name in sorted(keywords.keys() & {"bandwidth", "latency"}):
        if len(keywords[name]) == 1:
            keywords[name] = keywords[name][0]
        elif is_file:
            raise SchedcError(f"--{name} is for a file's links that state none; give one value")
    if is_sliced:
        keywords["slices"] = wiring["slices"]
    if "switch" in wiring:
        keywords["switches"] = wiring["switch"]
    if "wrap" in wiring or "no_wrap" in wiring:
        keywords["wrap"] = _wraps(make(**keywords), wiring.get("wrap"), wiring.get("no_wrap", ()))
    topology = make(**keywords)
    if "profile" in wiring:
        topology = _profiled(topology, wiring)
    cut = topology.without_links(wiring.get("without_link", ()))
    return cut.without_chips(wiring.get("without_chip", ()))


def _wraps(usual: Topology, wrap: Axes | None, no_wrap: Axes) -> list[bool]:
    def numbered(axes: Axes) -> set[int]:
        return {usual.axis(name) for name in (usual.names if _EVERY_AXIS in axes else axes)}

    wrapped, unwrapped = numbered(wrap or ()), numbered(no_wrap)
    if both := wrapped & unwrapped:
        name = usual.names[min(both)]
        raise SchedcError(f"--wrap and --no-wrap both cover axis {name!r}; keep one of them")
    wraps = [
        (axis in wrapped if wrap else default) and axis not in unwrapped
        for axis, default in enumerate(usual.wrap)
    ]
    if usual.has_switches:
        # Only by its name does the axis between slices become a line.
        wraps[0] = usual.names[0] not in no_wrap
    return wraps[:-1] if usual.cores > 1 else wraps  # Two cores have no ends to join.


def _profiled(stated: Topology, wiring: Given) -> Topology:
    """Options come before the profile."""
    measured = stated.with_profile(wiring["profile"])
    kept = {name: getattr(stated, name) for name in RATES if name in wiring}
    if stated.is_graph and kept.keys() & {"bandwidth", "latency"}:
        raise SchedcError(
            "--profile sets every link of a graph; drop it, or --bandwidth and --latency"
        )
    for name in "bandwidth", "latency":
        if f"dcn_{name}" in wiring:
            kept[name] = getattr(stated, name)[0], *kept.get(name, getattr(measured, name))[1:]
    if "overhead" in wiring:
        kept["collective_overhead"] = None
    return replace(measured, **kept)


_XML = "For MSCCL XML, which states no types or links"
_of_payload = options.section(_XML, into="payload")
with_schedule = options.together(
    click.argument("file"),
    _of_payload("--shape", type=options.shape, help="One chip's input."),
    _of_payload("--dtype", metavar="NAME", help="By default, float32."),
    with_topology(_XML, required=False),
)


def schedule_in(file: str, payload: Given, wiring: Given) -> Schedule:
    """The schedule in a file or on standard input, by the options of `with_schedule`."""
    is_piped, topology = file == terminal.STANDARD, topology_of(wiring) if wiring else None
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
