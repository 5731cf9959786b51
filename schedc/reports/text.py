"""A schedule explained, in sections that the text and the page share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from schedc.cost.estimate import Estimate
from schedc.cost.fused import padding_bytes
from schedc.driver.fused import Fusion
from schedc.driver.search import Candidate
from schedc.ir.device.kernel import Kernel
from schedc.ir.module import Module
from schedc.reports.advice import NAMES, Advice
from schedc.reports.subject import Subject, phases
from schedc.reports.tree import Bar, Bars, Block, Facts, Section, Table, as_text, markup
from schedc.reports.wording import counted, described, seconds, size, span, times
from schedc.verifier import Verdict

MOST_ROWS, MOST_KERNELS = 16, 4
BACKENDS_REMARK = "modelled, with memory traffic and fixed costs"
_PARTS = {"links": "on the links", "encoding": "encoding and decoding", "overhead": "of overhead"}


def explain(subject: Subject) -> str:
    module = subject.module
    others = [(other.algorithm, _standing(other, subject)) for other in subject.runners_up]
    return as_text(
        [
            *head(module, subject.verdict),
            Section("Phases", [phase_table(module)]) if module.body.collectives else None,
            cost(subject),
            payoff(subject),
            backends(subject.advice),
            Section("Runners-up", [Facts(others)]) if others else None,
        ]
    )


def head(module: Module, verdict: Verdict) -> list[Section]:
    """`schedc verify` gives the list of obligations."""
    lines = [line.strip() for line in str(replace(verdict, obligations=())).splitlines()]
    return [Section(module.title, [Facts(setting(module))]), Section("Verdict", lines)]


def fused(fusion: Fusion, estimates: dict[str, Estimate]) -> list[Section]:
    """The tiling of a fused matmul's kernel, and each of the `estimates` against the "floor"."""
    rows = [("", "time", "over the floor", "limited by")]
    for name, estimate in estimates.items():
        ratio = times(estimate.seconds / estimates["floor"].seconds)
        rows.append((name, seconds(estimate.seconds), ratio, estimate.limited_by))
    backends = Section("Backends", [Table(rows, "<>><")], BACKENDS_REMARK)
    if not (tiling := fusion.module.tiling):
        return [backends]
    job, orders = fusion.job, counted(len(fusion.program.layouts), "order")
    stripes = f"{job.stripes(tiling)} of {tiling.width} columns, {tiling.slots} in VMEM at once"
    facts = [
        ("panels", f"{job.panels(tiling)} of {tiling.rows} x {job.band(tiling)} from each chip"),
        ("stripes", f"{stripes}, in {orders} of the axes"),
        ("a product", f"{tiling.group * tiling.rows} tokens"),
        ("a message", f"up to {size(tiling.piece * job.buffers(tiling, 1)['pool'].block_bytes)}"),
    ]
    if padding := padding_bytes(job, tiling):
        facts.append(("padding", f"XLA moves {size(padding)} to make whole tiles"))
    return [Section("Kernel", [Facts(facts)]), backends]


def setting(module: Module) -> list[tuple[str, str]]:
    """What the title leaves out."""
    network = described(module.topology)
    payload = f"{size(sum(spec.nbytes for spec in module.specs))} per chip"
    if len(module.specs) > 1:
        payload += ": " + "; ".join(map(str, module.specs[:3]))
    if len(module.specs) > 3:
        payload += "; ..."
    rows = [("algorithm", module.algorithm), ("payload", payload), ("network", network)]
    if module.backend != "ppermute":
        rows.insert(1, ("backend", module.backend))
    if compression := module.compression:
        words = [str(compression.codec)]
        if compression.axes is not None:
            words.append(f"along {', '.join(compression.axes)}")
        if compression.error_feedback:
            words.append("with error feedback")
        if module.warmup:
            words.append(f"after a warm-up of {counted(module.warmup[-1][0], 'step')}")
        rows.append(("codec", " ".join(words)))
    return rows


def phase_table(module: Module, most: int = MOST_ROWS) -> Block:
    """A row for each phase, with the middle of a long list left out."""
    rows = []
    for phase in phases(module):
        rounds = span(*phase.rounds) if phase.rounds else "-"
        sent = "-" if phase.mean_bytes_per_chip is None else size(phase.mean_bytes_per_chip)
        rows.append((rounds, phase.collective, phase.along, str(phase.colours), phase.wire, sent))
    if len(rows) > most:
        kept = most // 2 - 1
        rows[kept:-kept] = [("...", f"{len(rows) - 2 * kept} more", "see --json", "", "", "")]
    heading = "rounds", "collective", "along", "colours", "wire", "mean per chip"
    return Table([heading, *rows], "><<><>") if rows else "Nothing has to move."


def backends(advice: Advice | None) -> Section | None:
    if advice is None:
        return None
    rows, bars = [("backend", "time", "limited by", "memory traffic", "what is priced")], []
    for option in dict.fromkeys(filter(None, [*advice.shown, advice.chosen])):
        if estimate := option.estimate:
            name, time = option.backend, seconds(option.seconds)
            if advice.request.compression and not option.compressed and name != "xla":
                name += ", dense"
            rows.append((name, time, estimate.limited_by, size(estimate.hbm_bytes), option.about))
            colour = "own" if option is advice.chosen else "other"
            bars.append(Bar(name, {colour: option.seconds}, time))
    blocks: list[Block] = [markup(Bars(bars)), Table(rows, "<><><"), unpriced(advice), str(advice)]
    return Section("Backends", blocks, BACKENDS_REMARK)


def unpriced(advice: Advice) -> Facts:
    """Why some backends have no time."""
    return Facts([(option.backend, option.about) for option in advice.shown if not option.estimate])


def payoff(subject: Subject) -> Section | None:
    """The fastest code with the codec, against the code to use without it."""
    advice, sent = subject.advice, subject.sent
    if not (advice and advice.dense and sent):
        return None
    best, dense = advice.compressed, advice.dense
    words = "is too close to call" if best.seconds < dense.seconds else "does not pay"
    where = f" along {', '.join(sent.axes)}" if sent.axes else ""
    by = f" by {best.algorithm}" if best.backend == "ppermute" else ""
    sentence = (
        f"Compression {'pays' if advice.pays else words} here: {seconds(best.seconds)} as "
        f"{NAMES[best.backend]}{by}, against {seconds(dense.seconds)} for {NAMES[dense.backend]} "
        f"without it. This schedule sends {size(sent.bytes_per_chip)} per chip against "
        f"{size(sent.dense_bytes_per_chip)}{where}."
    )
    return Section("Against no compression", [sentence])


def _standing(other: Candidate, subject: Subject) -> str:
    """How another algorithm would do."""
    if other.seconds is None:
        return f"does not apply: {other.reason}"
    words = _time_of(other)
    if subject.unpriced or not subject.cost.seconds:
        return words
    ratio = other.seconds / subject.cost.seconds
    if other.skipped and ratio < 1:
        return words
    return f"{words} ({times(ratio)} this time{', faster' if ratio < 0.995 else ''})"


def _time_of(other: Candidate) -> str:
    return ("at least " if other.skipped else "") + seconds(other.seconds or 0.0)


def cost(subject: Subject) -> Section:
    """On the page, bars end at four times this schedule's, so that close ones differ."""
    bars, own = [], 0.0 if subject.unpriced else subject.seconds
    if bound := subject.bound:
        bars.append(Bar("lower bound", {"bound": bound.seconds}, seconds(bound.seconds)))
    if not subject.unpriced:
        bars.append(Bar("this schedule", {"own": own}, seconds(own)))
    for other in subject.runners_up:
        if other.seconds is not None:
            kind = "floor" if other.skipped else "other"
            bars.append(Bar(other.algorithm, {kind: other.seconds}, _time_of(other)))
    chart = markup(Bars(bars, 4 * own or float("inf")))
    return Section("Cost", [chart, Facts([*_cost_rows(subject)])], "modelled, not measured")


def _cost_rows(subject: Subject) -> Iterator[tuple[str, str]]:
    cost, bound = subject.cost, subject.bound
    distance = "" if subject.ratio is None else f", {subject.ratio:.3f} times the lower bound"
    if subject.unpriced:
        yield "time", f"unknown: {subject.unpriced}"
    elif kernel := subject.kernel:
        yield "time", f"{seconds(kernel.seconds)} as a Pallas kernel{distance}"
        busy = ", ".join(f"{name} {seconds(time)}" for name, time in kernel.busy.items() if time)
        yield "parts", f"{busy}, which overlap: limited by {kernel.limited_by}"
        yield "kernel", "; ".join(map(_kernel, subject.kernels.programs[-MOST_KERNELS:]))
        yield "sent", f"{size(cost.bytes_per_chip)} by the busiest chip"
    else:
        yield "time", f"{seconds(cost.seconds)} in {counted(cost.rounds, 'round')}{distance}"
        if words := parts(subject):
            yield "parts", words
        yield "sent", f"{size(cost.bytes_per_chip)} by the busiest chip"
        if cost.memory_seconds:
            yield "memory", f"{seconds(cost.memory_seconds)} of memory traffic, not in that time"
    if bound is None:
        yield "bound", "none: some chips cannot reach each other, so no schedule can be right"
    else:
        yield "bound", f"{seconds(bound.seconds)}: {bound.reason}"


def parts(subject: Subject) -> str:
    """Where the time goes, if not all to one place."""
    spent = {} if subject.unpriced else {k: t for k, t in subject.cost._parts.items() if t}
    if len(spent) < 2:
        return ""
    words = " + ".join(f"{seconds(time)} {_PARTS[name]}" for name, time in spent.items())
    largest = max(spent, key=spent.__getitem__)
    return f"{words}: {'the links decide' if largest == 'links' else f'{largest} decides'}"


def _kernel(kernel: Kernel) -> str:
    return f"{counted(kernel.stripes, 'stripe')} through {size(kernel.vmem_bytes)} of VMEM"
