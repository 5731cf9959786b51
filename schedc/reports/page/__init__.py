"""A schedule as one self-contained web page, and in short for a notebook.

`layout` places chips and links, and `film` and `holdings` work out what happens to them round by
round. The picture is whole without a script, with links coloured by their load; player.js
animates it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from string import Template

import numpy as np

from schedc.reports import text, tree
from schedc.reports.page import film
from schedc.reports.page.film import Film
from schedc.reports.page.layout import CHIP, MOST_CHIPS, PITCH, Layout, Wire, lay_out
from schedc.reports.subject import Subject
from schedc.reports.tree import Bar, Bars, Facts, Markup, Section, as_html, joined, tag, trusted
from schedc.reports.wording import seconds, size, switch_name
from schedc.topology.topology import Topology

MOST_COMPACT_CHIPS = 64
MOST_PHASES, MOST_COMPACT_PHASES = 2000, 100


def full(subject: Subject) -> str:
    module, (layout, played, svg) = subject.module, _scene(subject, MOST_CHIPS)
    phases = [text.phase_table(module, MOST_PHASES), Facts(text.setting(module))]
    body = Template(trusted("page.html")).substitute(
        heading=_heading(subject),
        fault=_fault(subject),
        mesh=svg,
        note=joined(layout.note, None if played else f". No rounds to play: {subject.unpriced}"),
        parts=_parts(subject),
        backends=joined(as_html(text.payoff(subject)), as_html(text.backends(subject.advice))),
        cost=as_html(text.cost(subject)),
        verdict=as_html(Section("Verdict", [tag("pre.words", str(subject.verdict))])),
        phases=as_html(Section("Phases", phases)),
        data=film.packed(subject, layout.chips, played),
    )
    return tree.document(module.title, Markup(body), trusted("player.js"))


def compact(subject: Subject) -> str:
    """A fragment without scripts, which notebooks may strip, and without a new search."""
    layout, played, svg = _scene(subject, MOST_COMPACT_CHIPS)
    note = "; ".join(filter(None, [layout.note, "darker links are busier" if played else ""]))
    phases = tree.markup(text.phase_table(subject.module, MOST_COMPACT_PHASES), "Phases")
    beside = tag("div.beside", tag("figure", svg, tag("figcaption", note)), phases)
    style = tag("style", trusted("summary.css"))
    return tag("div.schedc.compact", style, _heading(subject), _fault(subject), beside)


def _scene(subject: Subject, most: int) -> tuple[Layout, Film | None, Markup]:
    """Where things lie, what happens to them if the schedule has rounds, and the picture."""
    topology, fault = subject.module.topology, subject.verdict.counterexample
    wrong, link, number = (fault.chip, fault.link, fault.round) if fault else (None, None, None)
    # The ring goes round the chip that should have sent, if there is one.
    blamed = fault.stops_at if fault and fault.stops_at is not None else wrong
    layout = lay_out(topology, [c for c in (*(link or ()), blamed, wrong) if c is not None], most)
    drawn = pairs(layout, topology)
    played = None if subject.unpriced else film.film(subject.module, drawn, number)
    if played and subject.kernel:
        played = played.overlapped(topology, subject.seconds)
    load = played.load.tolist() if played else [0.0] * len(drawn)
    return layout, played, _draw(layout, topology, load, blamed, link)


def _heading(subject: Subject) -> Markup:
    module, verdict, figures = subject.module, subject.verdict, []
    status = "proved, approximate" if verdict and verdict.approximate else verdict.status
    badges = [module.algorithm, "pallas"] if subject.kernel else [module.algorithm]
    badges += [module.compression.codec.name] if module.compression else []
    first = tag(f"span.badge.{verdict.status}", status)
    row = tag("p.badges", first, (tag("span.badge", words) for words in badges))
    if not subject.unpriced:
        figures.append(("modelled time", seconds(subject.seconds)))
    if subject.bound:
        figures.append(("lower bound", seconds(subject.bound.seconds)))
    if subject.ratio is not None:
        figures.append(("time / bound", f"{subject.ratio:.3f}"))
    if not subject.unpriced:
        figures.append(("rounds", f"{subject.cost.rounds:,}"))
        figures.append(("sent by the busiest chip", size(subject.cost.bytes_per_chip)))
    return joined(tag("header", tag("h1", module.title), row), tree.figures(figures))


def _fault(subject: Subject) -> Markup:
    verdict = subject.verdict
    return joined() if verdict else tag(f"pre.words.alarm.{verdict.status}", str(verdict))


def _parts(subject: Subject) -> Markup:
    """The modelled time, where the timeline of the links is not all of it."""
    if subject.kernel:
        words = "The rounds and the timeline show the tables run once on the whole payload."
        time = seconds(subject.seconds)
        return tag("p", f"{words} A kernel runs them on stripes that overlap, in {time}.")
    if not (words := text.parts(subject)):
        return joined()
    bar = Bars([Bar("modelled time", subject.cost._parts, seconds(subject.seconds))])
    return joined(tree.markup(bar), tag("p", f"{words}. The timeline shows the links' part."))


LEVELS = 5
"""Links are coloured by the classes load1 to load5, and load0 when idle."""
_GAP, _LANE, _STUB, _BARB = 3, 3.2, 0.45 * PITCH, 7 - 4.5j
Link = tuple[int, int]


def pairs(layout: Layout, topology: Topology) -> np.ndarray:
    """The sender and receiver of each working wire in the picture."""
    return layout.ends[topology.wiring.wires.find(*layout.ends.T) >= 0]


def _draw(
    layout: Layout, topology: Topology, load: Sequence[float], chip: int | None, link: Link | None
) -> Markup:
    """`load` has a share of the time for each of `pairs`. `chip` and `link` are at fault."""
    placed = [node.at for node in layout.nodes + layout.switches]
    points = np.array(placed + [at for _, at in layout.captions])
    margin = 0.7 * PITCH
    left, top = points.real.min() - margin, points.imag.min() - margin * 0.85
    width, height = points.real.max() + margin - left, points.imag.max() + margin - top
    captions = (tag("text", words, x=at.real, y=at.imag) for words, at in layout.captions)
    return tag(
        "svg.mesh",
        tag("g.wires", _wires(layout, topology, load)),
        tag("g.chips", _chips(layout, topology)),
        tag("g.switches", _switches(layout, topology)),
        tag("g.held"),
        tag("g.labels", _labels(layout)),
        tag("g.captions", captions, font_size=max(13, width / 75) * 1.15),
        tag("g.fault", _marks(layout, chip, link)),
        viewBox=f"{left:.0f} {top:.0f} {width:.0f} {height:.0f}",
        style=f"--natural:{width * 1.3:.0f}px;--stroke:{min(4, max(2.2, width / 550)):.1f}",
        role="img",
        aria_label=f"The {topology}",
    )


def _wires(layout: Layout, topology: Topology, load: Sequence[float]) -> Iterator[Markup]:
    shares = iter(load)
    for wire, link in zip(layout.wires, topology.wiring.wires.find(*layout.ends.T), strict=True):
        if link >= 0:
            level = min(LEVELS, int(np.ceil(next(shares) * LEVELS)))
            yield tag(f"path.wire.load{level}", d=_path(wire))
            continue
        yield tag("path.broken", d=_path(wire, barb=0j))
        if tuple(sorted((wire.src.chip, wire.dst.chip))) in topology.failed_links:
            middle = (wire.src.at + wire.dst.at) / 2
            at = middle if wire.heading is None else wire.src.at + wire.heading * _STUB * 0.9
            yield tag("path.cross", d=_cross(at, 8))


def _path(wire: Wire, barb: complex = _BARB) -> str:
    """Each link keeps to its left and ends in half an arrowhead, so both ways show."""
    a, b = wire.src.at, wire.dst.at
    way = wire.heading or (b - a) / abs(b - a)
    near, edge = wire.src.edge(way) + _GAP, wire.dst.edge(way) + _GAP
    a, b = a - way * 1j * _LANE, b - way * 1j * _LANE
    head = _xy(b - way * edge) + " " + _xy(b - way * (edge + barb.conjugate()))
    if wire.heading is None:
        return f"M{_xy(a + way * near)} {head}"
    reach = max(_STUB, edge + 18)
    return f"M{_xy(a + way * edge)} {_xy(a + way * reach)}M{_xy(b - way * reach)} {head}"


def _switches(layout: Layout, topology: Topology) -> Iterator[Markup]:
    for node, at, radius in layout.switches:
        name = tag("title", switch_name(topology, node))
        yield tag("circle.switch", name, cx=at.real, cy=at.imag, r=radius)


def _chips(layout: Layout, topology: Topology) -> Iterator[Markup]:
    for chip, at, _ in layout.nodes:
        corner = at - CHIP / 2 * (1 + 1j)
        failed = chip in topology.failed_chips
        box = {"x": corner.real, "y": corner.imag, "width": CHIP, "height": CHIP, "rx": 8}
        yield tag("rect.chip.failed" if failed else "rect.chip", **box, data_chip=chip)
        if failed:
            yield tag("path.cross", d=_cross(at + 15j, 7))


def _labels(layout: Layout) -> Iterator[Markup]:
    for chip, at, _ in layout.nodes:
        yield tag("text.number", str(chip), x=at.real, y=at.imag)
    for src, dst, heading in layout.wires:
        if heading in (1, -1, 1j, -1j):
            at = src.at + heading * (_STUB + (13 if heading.real else 9))
            yield tag("text.far", str(dst.chip), x=at.real, y=at.imag)


def _marks(layout: Layout, chip: int | None, link: Link | None) -> Iterator[Markup]:
    at = {node.chip: node.at for node in reversed(layout.nodes)}
    if chip in at:
        yield tag("circle", cx=at[chip].real, cy=at[chip].imag, r=0.8 * CHIP)
    if link and len(at.keys() & link) == 2:
        a, b = at[link[0]], at[link[1]]
        bend = (a + b) / 2 - (b - a) * 0.3j
        leaving, arriving = (bend - a) / abs(bend - a), (b - bend) / abs(b - bend)
        a, b = a + leaving * 0.7 * CHIP, b - arriving * 0.8 * CHIP
        barbs = (_xy(b - arriving * (12 + side)) for side in (6j, -6j))
        yield tag("path", d=f"M{_xy(a)}Q{_xy(bend)} {_xy(b)}M" + f" {_xy(b)} ".join(barbs))


def _cross(at: complex, arm: float) -> str:
    return "".join(f"M{_xy(at - arm * way)} {_xy(at + arm * way)}" for way in (1 + 1j, 1 - 1j))


def _xy(point: complex) -> str:
    return f"{round(point.real, 1):g},{round(point.imag, 1):g}"
