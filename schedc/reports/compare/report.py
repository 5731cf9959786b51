"""A comparison as text, as data for `--json`, and as a picture."""

from __future__ import annotations

import importlib.util
import io
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from schedc.ir.specs import Reduction
from schedc.reports import record, wording
from schedc.reports.compare import TIE, Case, Comparison, Curve, Point, Range, Training
from schedc.reports.text import BACKENDS_REMARK, unpriced
from schedc.reports.tree import Block, Bullets, Facts, Section, Table, as_text
from schedc.reports.wording import seconds, size
from schedc.support.errors import SchedcError

if TYPE_CHECKING:
    from matplotlib.axes import Axes


WORTHWHILE = 0.02
"""The share of a step that a codec must save to be worth more than a mention."""


def title(comparison: Comparison) -> str:
    spec = comparison.specs[0]
    op = f" ({spec.op})" if isinstance(spec, Reduction) else ""
    along = "" if spec.axes is None else f" along {', '.join(spec.axes)}"
    return f"{type(spec).__name__}{op} of {spec.dtype}{along} on {comparison.topology}"


def text(comparison: Comparison, training: Training | None, cases: Sequence[Case] = ()) -> str:
    curves = *comparison.algorithms, *comparison.codecs
    absent = [f"{curve.name}: {curve.reason}" for curve in curves if curve.reason]
    about = (
        "Each schedule's modelled time on the links and in its codec, by payload per chip; * marks "
        "the shortest dense one, and the shortest of all. Backends, below, says what to run."
    )
    return as_text(
        [
            Section(title(comparison), [about, _times(comparison)]),
            Section("Crossovers", [_crossovers(comparison)], "interpolated between those payloads"),
            Section("Left out", [Bullets(absent)]) if absent else None,
            _backends(cases) if cases else None,
            _training(training) if training else None,
        ]
    )


def data(comparison: Comparison, training: Training | None, cases: list[Case]) -> dict[str, Any]:
    def points(curve: Curve) -> dict[str, Any]:
        names = "seconds", "bytes_per_chip", "algorithm"
        columns = {name: [p and getattr(p, name) for p in curve.points] for name in names}
        return {"name": curve.name, **columns, "reason": curve.reason or None}

    spec = comparison.specs[0]
    return {
        "collective": spec.kind,
        "dtype": spec.dtype,
        "topology": record.topology(comparison.topology),
        "sizes": comparison.sizes,
        "lower_bound": comparison.bound,
        "algorithms": [points(curve) for curve in comparison.algorithms],
        "codecs": [
            points(curve) | {"pays": [r[1:] for r in comparison.pays(curve)]}
            for curve in comparison.codecs
        ],
        "fastest": [r._asdict() for r in comparison.fastest()],
        "backends": [
            {"size": case.payload, "codec": case.codec, **record.backends(case.advice)}
            for case in cases
        ],
        "training": training and asdict(training),
    }


def ranges(comparison: Comparison, payloads: Iterable[Range]) -> str:
    """Such as "up to 4 KiB and from 1 MiB"."""
    least, most = comparison.sizes[0], comparison.sizes[-1]

    def words(start: int, stop: int) -> str:
        if start == least:
            return "at every payload" if stop == most else f"up to {size(stop)}"
        return f"from {size(start)} to {size(stop)}" if stop < most else f"from {size(start)}"

    return " and ".join(words(start, stop) for _, start, stop in payloads)


def _times(comparison: Comparison) -> Table:
    def cell(point: Point | None, least: float) -> str:
        if point is None:
            return "- "
        return seconds(point.seconds) + ("*" if point.seconds <= least * TIE else " ")

    def rows(curves: Iterable[Curve], rivals: Iterable[Curve]) -> list[list[str]]:
        best = np.min([curve.at(comparison.sizes) for curve in rivals], axis=0)
        return [[c.name, *map(cell, c.points, best)] for c in curves if any(c.points)]

    blank = [""] * (len(comparison.sizes) + 1)
    lines = [
        ["", *(size(nbytes) + " " for nbytes in comparison.sizes)],
        ["dense bound", *(seconds(bound) + " " for bound in comparison.bound)],
        *rows(comparison.algorithms, comparison.algorithms),
    ]
    if codecs := rows(comparison.codecs, [comparison.dense, *comparison.codecs]):
        lines += [blank, *codecs]
    return Table(lines, "<" + ">" * len(comparison.sizes))


def _crossovers(comparison: Comparison) -> Facts:
    rows = [(r.name, f"is fastest {ranges(comparison, [r])}") for r in comparison.fastest()]
    for codec in (codec for codec in comparison.codecs if any(codec.points)):
        where = ranges(comparison, comparison.pays(codec))
        words = f"shortens the schedule {where}" if where else "never shortens it"
        rows.append((codec.name, words))
    return Facts(rows)


def _backends(cases: Sequence[Case]) -> Section:
    """A row for each codec and payload. The advice is spelt out for each codec's last."""
    rows = [["", "payload", *(f"{option.backend} " for option in cases[0].advice.shown)]]
    for case in cases:
        rows.append([case.codec, size(case.payload)])
        for option in case.advice.shown:
            time = seconds(option.seconds) if option.estimate else "-"
            rows[-1].append(time + ("*" if option is case.advice.chosen else " "))
    blocks: list[Block] = [Table(rows, "<>>>>")]
    for case in {case.codec: case for case in cases}.values():
        words = f"{case.codec}, at {size(case.payload)}: {case.advice.reasoned}"
        blocks += [Bullets([words]), unpriced(case.advice)]
    if caveats := dict.fromkeys(words for case in cases for words in case.advice.caveats()):
        blocks.append(" ".join(caveats))
    return Section("Backends", blocks, f"{BACKENDS_REMARK}; * marks the one to use")


def _training(training: Training) -> Section:
    dense, *others = training.steps
    rows = [("", "communication", "step", "saved")]
    for method, every, communication, time, saved in map(astuple, training.steps):
        name = method if every == 1 else f"local SGD, H = {every}, {method}"
        rows.append((name, seconds(communication), seconds(time), f"{saved:.1%}"))
    share = dense.communication / dense.seconds if dense.seconds else 0.0
    answers = [f"Communication is {share:.1%} of a dense step, and no method can save more."]
    if best := next((step for step in others if step.method == training.best != "dense"), None):
        little = "" if best.saved >= WORTHWHILE else " only"
        answers.append(f"Compression pays: at best, {best.method} saves{little} {best.saved:.1%}.")
    elif any(step.every == 1 for step in others):
        answers.append("Compression does not pay: no codec is clearly faster than dense.")
    local = (step for step in others if step.method == dense.method)
    answers += [f"Local SGD at H = {step.every} saves {step.saved:.1%}." for step in local]
    answers.append("This is time per step: the steps needed to converge are not modelled.")
    compute, payload = seconds(training.compute), size(training.payload)
    heading = f"A step with {compute} of compute and {payload} per chip"
    return Section(heading, [Table(rows, "<>>>"), " ".join(answers)], "without overlap")


FORMATS = ("png", "svg", "pdf")
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9.5,
    "legend.frameon": False,
    "svg.hashsalt": "schedc",
    "text.parse_math": False,  # Axis names are users' text.
}


def format_of(path: str) -> str:
    """The kind of picture that a file's name asks for. Raises if it cannot be made."""
    suffix = Path(path).suffix.lower().removeprefix(".")
    if suffix not in FORMATS:
        raise SchedcError(f"cannot plot to {path!r}; end its name in .{', .'.join(FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise SchedcError("--plot needs matplotlib, which is not installed: pip install matplotlib")
    return suffix


def picture(comparison: Comparison, form: str) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        moves = comparison.dense.at(comparison.sizes).min() > 0
        panels = 1 + int(moves and any(any(codec.points) for codec in comparison.codecs))
        figure = Figure((1 + 6 * panels, 5.6), dpi=100, layout="constrained")
        figure.suptitle(f"{title(comparison)} (modelled)", fontweight="bold")
        left, *right = figure.subplots(1, panels, squeeze=False)[0]
        _algorithms(left, comparison)
        for axes in right:
            _codecs(axes, comparison)
        buffer = io.BytesIO()
        figure.savefig(buffer, format=form)
    return buffer.getvalue()


def _algorithms(axes: Axes, comparison: Comparison) -> None:
    leads = comparison.fastest()
    for number, curve in enumerate(c for c in comparison.algorithms if any(c.points)):
        _line(axes, comparison, curve, f"C{number}", [r for r in leads if r.name == curve.name])
    # The bound is the larger of a constant and a multiple of the payload.
    sizes, payloads, bound = comparison.sizes, comparison.payloads, np.array(comparison.bound)
    floor = bound[np.searchsorted(sizes, payloads, side="right") - 1]
    slope = (bound / sizes).min()
    axes.plot(payloads, np.maximum(floor, slope * payloads), "k--", lw=1, label="lower bound")
    if (dense := comparison.dense.at(sizes)).min() > 0:
        axes.set_yscale("log")
        axes.set_ylim(top=min(axes.get_ylim()[1], dense.max() * 12))
    axes.yaxis.set_major_formatter(lambda value, _: wording.seconds(max(value, 0)))
    _finish(axes, comparison, "Algorithms: thick where fastest", "time")


def _codecs(axes: Axes, comparison: Comparison) -> None:
    """On the scale of the other panel, most codecs would lie on top of each other."""
    dense = comparison.dense.at(comparison.payloads)
    _line(axes, comparison, comparison.dense, "black", [], dense)
    for number, codec in enumerate(c for c in comparison.codecs if any(c.points)):
        _line(axes, comparison, codec, f"C{number}", comparison.pays(codec), dense)
    axes.set_yscale("log", base=2)
    axes.set_ylim(top=min(axes.get_ylim()[1], 10))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:.3g}x")
    _finish(
        axes, comparison, "Codecs: thick where the schedule is shorter", "time / best dense time"
    )


def _line(
    axes: Axes,
    comparison: Comparison,
    curve: Curve,
    colour: str,
    ahead: list[Range],
    unit: np.ndarray | float = 1.0,
) -> None:
    """Thick over the ranges in which it is ahead, with a ring at each crossover."""
    payloads, times = comparison.payloads, curve.at(comparison.payloads) / unit
    where = ranges(comparison, ahead)
    label = f"{curve.name}: {where}" if where else curve.name
    axes.plot(payloads, times, c=colour, lw=1.1, label=label)
    for _, start, stop in ahead:
        within = (payloads >= start) & (payloads <= stop)
        axes.plot(payloads[within], times[within], c=colour, lw=2.8, zorder=3)
        ends = [end for end in (start, stop) if payloads[0] < end < payloads[-1]]
        axes.plot(ends, np.interp(ends, payloads, times), "o", c=colour, mfc="white", zorder=4)


def _finish(axes: Axes, comparison: Comparison, title: str, quantity: str) -> None:
    sizes = comparison.sizes
    axes.set(title=title, xlabel="payload per chip", ylabel=quantity, xscale="log")
    ticks = [a for a, b in zip(sizes, (*sizes[1:], np.inf), strict=True) if b >= 3 * a]
    axes.set_xticks(ticks, [wording.size(size) for size in ticks], fontsize=8)
    axes.minorticks_off()
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2, fontsize=8.5)
