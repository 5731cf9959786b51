"""Options that several commands share, their values as people type them, and their help."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection
from decimal import Decimal
from functools import partial, wraps
from itertools import chain
from typing import Any

import click

from schedc.compiler import algorithms
from schedc.ir import dtypes
from schedc.ir.specs import FUSED, REDUCTIONS, SPECS, AllReduce, AllToAll, ReduceScatter, Spec
from schedc.support import limits, units
from schedc.support.errors import SchedcError, unknown
from schedc.topology import presets
from schedc.topology.topology import Topology

Given = dict[str, Any]
"""Those of a group of options that the user gave."""

_KINDS: dict[str, type[Spec]] = {**SPECS, **FUSED}
_LARGEST = 1e200


def size(text: str) -> int:
    """Bytes, from 256MiB or 1GB."""
    return round(_quantity(text, units.in_bytes, "a size; write it like 256MiB, 1GB or 4096"))


def rate(text: str) -> float:
    """Bytes per second, from 90GB/s, 90e9 or 25Gbit/s."""
    example = "a rate; write it like 90GB/s, 25Gbit/s or 90e9"
    return float(_quantity(text, units.in_bytes_per_second, example))


def duration(text: str) -> float:
    """Seconds, from 1us, 20ms or 1e-6."""
    return float(_quantity(text, units.in_seconds, "a time; write it like 1us, 20ms or 1.5s"))


def shape(text: str) -> tuple[int, ...]:
    return () if text.strip().lower() in ("scalar", "()", "[]") else presets.lengths(text)


def names(text: str) -> tuple[str, ...]:
    """Split at the commas that are not inside brackets, such as a codec's."""
    return tuple(part.strip() for part in re.split(r",(?![^(]*\))", text) if part.strip())


def axes(text: str) -> tuple[str, ...]:
    """At least one, since a shell variable that is not set would otherwise do nothing, quietly."""
    if not (found := names(text)):
        raise _unreadable(text, "axes; write them like x or x,y")
    return found


def name(text: str) -> str:
    """Low-Latency is low_latency."""
    return text.strip().lower().replace("-", "_")


def one_of(kind: str, choices: Collection[str]) -> Callable[[str], str]:
    @wraps(name)
    def read(text: str) -> str:
        if name(text) not in choices:
            raise unknown(kind, text, choices)
        return name(text)

    return read


def algorithm(text: str) -> str:
    """The choices are not known until the plug-ins have been imported."""
    return one_of("algorithm", algorithms())(text)


def collective(text: str) -> type[Spec]:
    """all_reduce, all-reduce and AllReduce are the same."""
    for known, kind in _KINDS.items():
        if known.replace("_", "") == "".join(filter(str.isalpha, text.lower())):
            return kind
    raise unknown("collective", text, _KINDS)


def numbers(text: str) -> tuple[int, ...]:
    """Numbers and ranges, from 5 or 0-3,7."""
    found: list[int] = []
    for part in re.split(r"[,\s]+", text.strip(", ")):
        match = re.fullmatch(r"(\d{1,6})(?:-(\d{1,6}))?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise _unreadable(text, "whole numbers; write them like 5 or 0-3,7")
        found += range(int(match[1]), int(match[2] or match[1]) + 1)
    return tuple(found)


def links(text: str) -> tuple[tuple[int, int], ...]:
    """Pairs of chips, from 0-1, 0-1,5-6 or 0,1."""
    pair = r"(\d{1,9})\s*(?:<?->?|:|\N{EN DASH})\s*(\d{1,9})"
    if alone := re.fullmatch(r"\s*\(?(\d{1,9})\s*[, ]\s*(\d{1,9})\)?\s*", text):
        return ((int(alone[1]), int(alone[2])),)
    if not re.fullmatch(rf"\s*{pair}([,;\s]+{pair})*[,;\s]*", text):
        raise _unreadable(text, "links; write them like 0-1 or 0-1,5-6")
    return tuple((int(a), int(b)) for a, b in re.findall(pair, text))


def each(read: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    """A reader of several values, with commas between them."""
    return wraps(read)(lambda text: tuple(map(read, names(text) or (text,))))


def _quantity(text: str, scale: Callable[[str], Decimal | None], example: str) -> Decimal:
    number, unit = units.split(text) or (None, "")
    if number is None or not 0 <= number < _LARGEST or (factor := scale(unit)) is None:
        raise _unreadable(text, example)
    return number * factor


def _unreadable(text: str, example: str) -> SchedcError:
    return SchedcError(f"cannot read {text!r} as {example}")


class _Option(click.Option):
    """Help lists it under the title `section`. The command gets it in the dictionary `into`, if
    that names one. A `repeatable` option takes a list, and may be given again for more."""

    def __init__(
        self, *names: Any, section: str, into: str | None, repeatable: bool = False, **settings: Any
    ) -> None:
        if repeatable:
            settings |= {"multiple": True, "callback": lambda _, __, lists: (*chain(*lists),)}
        super().__init__(*names, **settings)
        self.section, self.into = section, into

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        try:
            return super().type_cast_value(ctx, value)
        except SchedcError as error:
            raise SchedcError(f"{max(self.opts, key=len)}: {error}") from None


_OTHER_WORDS = {
    "--compression": "codec codecs compress compressor quantize quantise quantization wire",
    "--topology": "mesh slice tpu torus devices network graph",
    "--collective": "kind primitive",
    "--dtype": "type precision",
    "--size": "bytes payload message-size",
    "--op": "reduction reduce",
    "--emit": "format target",
    "--output": "save write",
    "--html": "page",
    "--backend": "kernel pallas",
}
"""What people call an option. Spelling alone would take --codec for --collective."""


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            own = {flag for parameter in self.params for flag in parameter.opts}
            word = error.option_name.lstrip("-").lower().replace("_", "-")
            meant = [flag for flag, words in _OTHER_WORDS.items() if word in words.split()]
            if not meant:
                raise
            guess = f" Did you mean {meant[0]!r}?" if meant[0] in own else ""
            raise click.UsageError(f"No such option {error.option_name!r}.{guess}", ctx) from None

    def invoke(self, ctx: click.Context) -> Any:
        for parameter in self.params:
            if (into := getattr(parameter, "into", None)) and (key := parameter.name):
                group, value = ctx.params.setdefault(into, {}), ctx.params.pop(key)
                if ctx.get_parameter_source(key) is not click.core.ParameterSource.DEFAULT:
                    group[key] = value
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                sections[getattr(parameter, "section", "Options")].append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def section(title: str, into: str | None = None) -> Callable[..., Decorator]:
    """`click.option`, for options whose `type` may be one of the readers above."""
    return partial(click.option, cls=_Option, section=title, into=into)


def together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


option = section("Options")
as_json = option("--json", "as_json", is_flag=True, help="Report as JSON.")
timeout = option("--timeout", type=duration, help="Give up the proof after this long.")

of_spec = section("Collective", into="spec")
declare = together(
    of_spec("--collective", type=collective, metavar="NAME", help=f"{', '.join(SPECS)}."),
    of_spec("--dtype", metavar="NAME", help="float32 (default), bf16, int8, ..."),
    of_spec("--op", type=name, help=f"{', '.join(REDUCTIONS)}; by default, sum."),
    of_spec("--axes", type=axes, help="Work along these axes, such as x,y; by default, all."),
    of_spec("--root", type=int, metavar="N", help="The member that broadcasts; by default, 0."),
    of_spec("--accumulate", metavar="DTYPE", help="A wider type for partial sums: float32."),
)


def of_shape(spec: Given, shape: tuple[int, ...]) -> Spec:
    keywords = dict(spec)
    kind = keywords.pop("collective", AllReduce)
    for keyword in keywords:
        takers = [known for known, cls in _KINDS.items() if keyword in cls.__dataclass_fields__]
        if kind.kind not in takers:
            raise SchedcError(f"--{keyword} is for {' and '.join(takers)}, not {kind.kind}")
    if kind.kind in FUSED and ("columns" not in spec or len(shape) != 2):
        raise SchedcError(
            f"{kind.kind} is for schedc compile, with x as --shape 256x8192 and the columns of the "
            "weights as --columns 4096"
        )
    return kind(shape, **keywords)


def of_size(spec: Given, nbytes: int, topology: Topology, *, matrix: bool) -> Spec:
    """The smallest input of at least `nbytes` that the collective takes. With `matrix`, that of
    an AllReduce is as square as it can be, since low-rank codecs leave vectors dense."""
    kind = spec.get("collective", AllReduce)
    elements = -(-nbytes // dtypes.itemsize(dtypes.canonical(spec.get("dtype", "float32"))))
    limits.enforce("elements", elements, limits.ELEMENTS)
    if kind in (ReduceScatter, AllToAll):
        elements += -elements % topology.group_size(spec.get("axes", topology.names))
    if matrix and elements and kind is AllReduce:
        rows = next(n for n in range(math.isqrt(elements), 0, -1) if elements % n == 0)
        return of_shape(spec, (rows, elements // rows))
    return of_shape(spec, (elements,))
