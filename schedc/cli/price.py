"""`schedc price`."""

from __future__ import annotations

import json
import re
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import click

from schedc.cli import inputs, options, terminal
from schedc.cli.options import Given, option
from schedc.pricing import ROWS, price, report
from schedc.support import files
from schedc.support.errors import SchedcError, real_number
from schedc.support.progress import status_line
from schedc.topology import presets
from schedc.topology.topology import Topology, as_topology, names_a_file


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


@click.command("price", cls=options.Command)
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
@inputs.with_topology()
def command(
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
    topology = replace(inputs.topology_of(wiring), **stated)
    elsewhere = [replace(_other(name, wiring, topology), **stated) for name in what_if]
    with status_line("reading"):
        is_piped = file == terminal.STANDARD
        program = terminal.standard_input() + "\n" if is_piped else files.as_path(file)
        priced = price(program, topology, **keywords)
        others = [priced.on(other) for other in elsewhere]
    table = partial(report.text, most=None if everything else ROWS)
    summary = partial(report.data if as_json else table, priced, others)
    page = partial(report.page, priced, others)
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
    kept += inputs.NETWORK if is_repeated or one.dcn_axes else []
    if "profile" in wiring and first.dcn_axes:
        wiring = {"dcn_bandwidth": first.bandwidth[0], "dcn_latency": first.latency[0], **wiring}
    return inputs.topology_of({"topology": name, **{k: wiring[k] for k in kept if k in wiring}})
