"""A layout as SVG. It is whole without a script: links are coloured by their load."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from schedc.reports.page.layout import CHIP, PITCH, Layout, Wire
from schedc.reports.tree import Markup, tag
from schedc.reports.wording import switch_name
from schedc.topology.topology import Topology

LEVELS = 5
"""Links are coloured by the classes load1 to load5, and load0 when idle."""
_GAP, _LANE, _STUB, _BARB = 3, 3.2, 0.45 * PITCH, 7 - 4.5j
Link = tuple[int, int]


def pairs(layout: Layout, topology: Topology) -> np.ndarray:
    """The sender and receiver of each working wire in the picture."""
    return layout.ends[topology.wiring.wires.find(*layout.ends.T) >= 0]


def draw(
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
