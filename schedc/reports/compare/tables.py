"""A comparison as text, and as data for `--json`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple
from typing import Any

import numpy as np

from schedc.ir.specs import Reduction
from schedc.reports import record
from schedc.reports.compare import TIE, Case, Comparison, Curve, Point, Range, Training
from schedc.reports.text import BACKENDS_REMARK, unpriced
from schedc.reports.tree import Block, Bullets, Facts, Section, Table, as_text
from schedc.reports.wording import seconds, size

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
        words = f"{case.codec}, at {size(case.payload)}: {case.advice}"
        blocks += [Bullets([words]), unpriced(case.advice)]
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
