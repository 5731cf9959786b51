"""Where chips are drawn. Points are complex numbers, with y growing downwards as in SVG."""

from __future__ import annotations

import cmath
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from schedc.reports.wording import some
from schedc.topology.links import Shifts
from schedc.topology.topology import Topology

CHIP = 54
"""The side of a chip."""
PITCH = 116
SWITCH, MARK = 24, 6
"""The radius of a switch, and of the mark for one at the end of a port."""
MOST_CHIPS, MOST_LINKS, MOST_IN_RING, MOST_NAMED = 256, 2100, 48, 64
_STUB_ANGLES = (-45, -135, -22, -158, -68, -112)
"""Degrees at which links leave for the next layer, along each axis that is not in the plane."""


class Node(NamedTuple):
    """`chip` is its number among the nodes of the wiring. Only a switch has a `radius`."""

    chip: int
    at: complex
    radius: float = 0

    def edge(self, way: complex) -> float:
        """How far it reaches from its centre, this way."""
        return self.radius or CHIP / 2 / max(abs(way.real), abs(way.imag))


class Wire(NamedTuple):
    """A one-way link between two nodes. With a `heading`, it leaves its sender that way and
    reaches its receiver that way, and the part between is not drawn."""

    src: Node
    dst: Node
    heading: complex | None = None


class Layout:
    """`note` says how to read the picture. A chip may have several nodes."""

    def __init__(self, topology: Topology, note: str = "") -> None:
        self.topology, self.note = topology, note
        self.nodes: list[Node] = []
        self.switches: list[Node] = []
        self.wires: list[Wire] = []
        self.captions: list[tuple[str, complex]] = []

    @property
    def chips(self) -> list[int]:
        return sorted({node.chip for node in self.nodes})

    @property
    def ends(self) -> np.ndarray:
        """The sender and the receiver of each wire."""
        return np.array([(w.src.chip, w.dst.chip) for w in self.wires], np.int64).reshape(-1, 2)

    def wired(self, nodes: list[Node]) -> Layout:
        """Adds these chips and switches, with a straight line for every wire among them."""
        size, links = self.topology.size, self.topology.wiring.wires
        node = {n: Node(n, at, SWITCH if n >= size else 0) for n, at, _ in nodes}
        among = np.isin(links.src, list(node)) & np.isin(links.dst, list(node))
        ends = zip(links.src[among].tolist(), links.dst[among].tolist(), strict=True)
        self.wires += [Wire(node[src], node[dst]) for src, dst in ends]
        self.nodes += [each for each in node.values() if not each.radius]
        self.switches += [each for each in node.values() if each.radius]
        return self

    def add_port(self, axis: int, node: Node, heading: complex) -> None:
        """One whose switch is too far to draw a line to."""
        at = node.at + heading * (node.edge(heading) + 34)
        self.switches.append(mark := Node(_switch_along(self.topology, axis, node.chip), at, MARK))
        self.wires += [Wire(node, mark), Wire(mark, node)]

    def add_caption(self, chip: int, axes: list[int], at: complex) -> None:
        """Where a chip lies along these axes, if there are any."""
        point = np.unravel_index(chip, self.topology.dims)
        if words := ", ".join(f"{self.topology.names[axis]} = {point[axis]}" for axis in axes):
            self.captions.append((words, at))


def lay_out(topology: Topology, focus: Sequence[int] = (), most: int = MOST_CHIPS) -> Layout:
    """Failed chips and links are placed too. Past `most` chips, only a part is: that round the
    first chip of `focus`, or else round a failure. The note names failures that are left out."""
    centre = (*focus, *itertools.chain(*topology.failed_links), *topology.failed_chips, 0)[0]
    layout = _laid_out(replace(topology, failed_links=(), failed_chips=()), centre, most)
    drawn, wires = set(layout.chips), set(map(tuple, layout.ends.tolist()))
    chips = [chip for chip in topology.failed_chips if chip not in drawn]
    links = [f"{a}-{b}" for a, b in topology.failed_links if (a, b) not in wires]
    for noun, hidden in ("chips", chips), ("links", links):
        if hidden:
            layout.note += f". Failed {noun} outside the picture: {some(hidden, MOST_NAMED)}"
    return layout


def _laid_out(topology: Topology, centre: int, most: int) -> Layout:
    crowded = topology.size > most or len(topology.wiring.wires) > MOST_LINKS
    if topology.is_graph:
        return _graph(topology, centre if crowded else None)
    axes = [axis for axis, length in enumerate(topology.dims) if length > 1]
    joins = [topology.join(topology.names[axis]) for axis in axes]
    if crowded or len(axes) > 2 + len(_STUB_ANGLES) or max(topology.dims) > 64 or "all" in joins:
        return _rings(topology, axes, centre)
    if joins and "neighbours" not in joins:
        return _boxes(topology, axes)
    if len(axes) == 1 and topology.size > (2 if topology.wrap[axes[0]] else 8):
        circle = _circle(range(topology.size), 0j, closed=topology.wrap[axes[0]])
        return Layout(topology).wired(circle)
    return _layers(topology, axes)


def _radius(count: int) -> float:
    pitch = PITCH * (1.6 if count < 7 else 1)
    return pitch / (2 * math.sin(math.pi / max(count, 2)))


def _circle(chips: Iterable[int], centre: complex, *, closed: bool = True) -> list[Node]:
    """Clockwise from the top."""
    listed = list(chips)
    places = len(listed) + (not closed)
    turns = (np.arange(len(listed)) + (0 if closed else 0.5)) / places
    points = centre - 1j * _radius(places) * np.exp(2j * np.pi * turns)
    return list(map(Node, listed, points.tolist()))


def _switch_along(topology: Topology, axis: int, chip: int) -> int:
    """The switch between a chip and the others of its group."""
    point = [*np.unravel_index(chip, topology.dims)]
    other = np.ravel_multi_index(point + np.eye(len(point), dtype=int)[axis], topology.dims, "wrap")
    return int(topology.wiring.wires.dst[topology.resources(chip, other).shares.indices].max())


def _boxes(topology: Topology, axes: list[int]) -> Layout:
    """Every axis is a switch. Each group along the last one stands round its switch."""
    *outer, inner = axes
    names, groups = topology.names, topology.groups((topology.names[inner],))
    pitch, across = 2 * _radius(groups.shape[1]) + 2 * PITCH, math.ceil(math.sqrt(2 * len(groups)))
    layout = Layout(topology, "a circle is a switch")
    for number, group in enumerate(groups.tolist()):
        middle = complex(number % across, number // across) * pitch
        chips = _circle(group, middle)
        layout.wired([*chips, Node(_switch_along(topology, inner, group[0]), middle)])
        for node, (turn, axis) in itertools.product(chips, enumerate(outer)):
            angle = cmath.phase(node.at - middle) + 0.7 * (turn - (len(outer) - 1) / 2)
            layout.add_port(axis, node, cmath.rect(1, angle))
        layout.add_caption(group[0], outer, middle - 1j * (pitch / 2 - 12))
    if outer:
        layout.note += f"; a dot is the switch along {', '.join(names[axis] for axis in outer)}"
    return layout


def _layers(topology: Topology, axes: list[int]) -> Layout:
    """The last two axes as a grid, once for each point along the others."""
    dims, names = topology.dims, topology.names
    outer, plane = axes[:-2], axes[-2:]
    height, width = [1, 1, *(dims[axis] for axis in plane)][-2:]
    count = topology.size // (height * width)
    step = complex((width + 0.55) * PITCH, (height + 0.75) * PITCH)
    across = min(
        (n for n in range(1, count + 1) if count % n == 0 or (len(outer) == 1 and count > 4)),
        key=lambda n: abs(math.log(n * step.real / (-(-count // n) * step.imag) / 1.9)),
    )
    layout = Layout(topology)
    for layer in range(count):
        corner = complex(layer % across * step.real, layer // across * step.imag)
        first = layer * height * width
        for row, column in itertools.product(range(height), range(width)):
            at = corner + complex(column, row) * PITCH
            layout.nodes.append(Node(first + row * width + column, at))
        layout.add_caption(first, outer, corner + complex((width - 1) / 2, -0.68) * PITCH)
    angles = [cmath.rect(1, math.radians(angle)) for angle in _STUB_ANGLES]
    headings = dict(zip(reversed(axes), [1, 1j, *angles], strict=False))
    switched = [axis for axis in axes if topology.is_switched(names[axis])]
    for axis, node in itertools.product(switched, layout.nodes):
        layout.add_port(axis, node, headings[axis])
    for axis in (axis for axis in axes if axis not in switched):
        for src, dst in _onward(topology, axis):
            a, b, heading = layout.nodes[src], layout.nodes[dst], headings[axis]
            adjacent = axis in plane and abs(b.at - a.at - heading * PITCH) < 1
            layout.wires.append(Wire(a, b, None if adjacent else heading))
            layout.wires.append(Wire(b, a, None if adjacent else -heading))
    ways = zip(reversed(plane), ("across", "down"), strict=False)
    layout.note = ", ".join(f"{names[axis]} runs {way}" for axis, way in ways)
    if diagonal := [names[axis] for axis in outer if axis not in switched]:
        layout.note += f"; diagonals lead to other layers along {', '.join(diagonal)}"
    if switched:
        layout.note += f"; a dot is the switch along {', '.join(names[a] for a in switched)}"
    if any(wire.heading in (1, 1j) for wire in layout.wires):
        layout.note += "; a link that wraps round is labelled with the chip at its other end"
    return layout


def _onward(topology: Topology, axis: int) -> list[tuple[int, int]]:
    """The links that lead up an axis."""
    shifts, chips = Shifts(topology.dims, topology.twist), np.arange(topology.size)
    points = shifts.coordinates(chips)
    following = shifts.member(points + np.eye(len(topology.dims), dtype=int)[axis])
    last = points[:, axis] == topology.dims[axis] - 1
    doubled = topology.dims[axis] == 2 and not (topology.twist and any(topology.twist[axis]))
    kept = ~last | (topology.wrap[axis] and not doubled)
    return list(zip(chips[kept].tolist(), following[kept].tolist(), strict=True))


def _rings(topology: Topology, axes: list[int], centre: int) -> Layout:
    """Side by side, the ring or line through one chip along each axis."""
    what = "group" if topology.joins else "ring"
    layout = Layout(topology, f"one {what} per axis, through chip {centre}")
    left = 0.0
    for axis in axes:
        chips, closed = _ring(topology, axis, centre)
        radius = _radius(len(chips) + (not closed))
        nodes = _circle(chips, left + radius, closed=closed)
        if topology.is_switched(topology.names[axis]):
            nodes.append(Node(_switch_along(topology, axis, centre), left + radius))
        layout.wired(nodes)
        shown = f"{len(chips)} of " if len(chips) < topology.dims[axis] else ""
        twisted = ", twisted" if len(chips) > topology.dims[axis] else ""
        words = f"{topology.names[axis]}: {shown}{topology.dims[axis]} chips{twisted}"
        inside = len(chips) > 6 and topology.join(topology.names[axis]) == "neighbours"
        layout.captions.append((words, complex(left + radius, 0 if inside else -radius - CHIP)))
        left += 2 * radius + PITCH
    return layout


def _ring(topology: Topology, axis: int, centre: int) -> tuple[list[int], bool]:
    """The chips on the way up an axis and down it, and whether the two ways meet."""
    up = dict(_onward(topology, axis))
    down = {dst: src for src, dst in up.items()}
    chips = [centre]
    while len(chips) < MOST_IN_RING and up.get(chips[-1], centre) != centre:
        chips.append(up[chips[-1]])
    if up.get(chips[-1]) == centre:
        return chips, True
    while len(chips) < MOST_IN_RING and chips[0] in down:
        chips.insert(0, down[chips[0]])
    return chips, False


def _graph(topology: Topology, near: int | None) -> Layout:
    """All of it, or the part `near` a chip: by springs where that keeps every link clear of other
    chips, and otherwise on a circle."""
    import networkx as nx

    chips = list(range(topology.wiring.wires.size))
    if near is not None:
        chips = sorted(np.argsort(topology.wiring.wires.hops_to(near), kind="stable")[:40].tolist())
    layout = Layout(topology).wired(_concentric(chips, topology.size))
    graph = nx.Graph(map(tuple, layout.ends.tolist()))
    if len(graph) == len(chips) > 3 and nx.is_connected(graph) and nx.density(graph) < 0.5:
        placed = nx.kamada_kawai_layout(graph)
        points = np.array([complex(*placed[chip]) for chip in chips])
        points = _spread(points, np.searchsorted(chips, layout.ends))
        sprung = Layout(topology).wired(list(map(Node, chips, points.tolist())))
        if len(chips) > 16 or _is_clear(sprung):
            layout = sprung
    notes = [] if near is None else [f"the {len(layout.nodes)} chips nearest to chip {near}"]
    layout.note = "; ".join([*notes, "a circle is a switch"] if layout.switches else notes)
    return layout


def _concentric(numbers: list[int], chips: int) -> list[Node]:
    """The chips on a circle, and the switches on one inside it."""
    outer, inner = [n for n in numbers if n < chips], [n for n in numbers if n >= chips]
    inside = _radius(len(inner)) if len(inner) > 1 else 0.0
    around = max(1.4 * _radius(len(outer)), inside + 1.4 * PITCH if inner else 0.0)
    return [
        Node(number, at * radius / _radius(len(ring)))
        for ring, radius in ((outer, around), (inner, inside))
        for number, at, _ in _circle(ring, 0j)
    ]


def _spread(points: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Scaled to links of a usual length, turned to lie flat, and with chips pushed apart."""
    points = points * 1.5 * PITCH / np.median(abs(np.subtract(*points[ends.T])))
    points = points * np.exp(-0.5j * np.angle(((points - points.mean()) ** 2).sum()))
    points = points + np.exp(1j * np.arange(len(points)))  # Parts chips that coincide.
    for _ in range(50):
        apart = points[:, None] - points
        distance = np.maximum(abs(apart), 1e-9)
        points = points + (apart / distance * np.maximum(PITCH - distance, 0)).sum(1) / 4
    return points


def _is_clear(layout: Layout) -> bool:
    points = np.array([node.at for node in layout.nodes + layout.switches])
    for src, dst, _ in layout.wires:
        seen = (points - src.at) / (dst.at - src.at)
        beside = (seen.real > 0.01) & (seen.real < 0.99)
        if (beside & (abs(seen.imag * abs(dst.at - src.at)) < 0.7 * CHIP)).any():
            return False
    return True
