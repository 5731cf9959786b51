"""What a topology is made of, and what can be asked of it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from schedc.support.errors import SchedcError, listing, nearest
from schedc.topology import presets
from schedc.topology.links import Edge, Links, Shifts, Twist
from schedc.topology.profile import Curve
from schedc.topology.wiring import SWITCHED, Hub, Join, Resources, Wiring, wiring_of

if TYPE_CHECKING:
    import networkx as nx


Axes = tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Fabric:
    """The fields and the queries of a `Topology`, which adds the ways to build one.

    Along a switched axis, `bandwidth` is a port's and `latency` is from chip to chip.
    """

    dims: tuple[int, ...]
    names: Axes
    wrap: tuple[bool, ...]
    bandwidth: tuple[float, ...]
    latency: tuple[float, ...]
    overhead: float = 0.0
    hbm: float | None = None
    twist: Twist = ()
    edges: tuple[Edge, ...] | None = None
    """The one-way links of a topology that is a graph; None for a torus."""
    failed_links: tuple[tuple[int, int], ...] = ()
    failed_chips: tuple[int, ...] = ()
    tpu_name: str | None = field(default=None, compare=False)
    collective_overhead: float | None = None
    permute_overhead: float | None = None
    """Both are None unless the user or a profile gave them. Read them through `fixed_costs`."""
    slowdowns: tuple[Curve, ...] = ()
    """What a profile measured for each axis, or empty. Only estimates count them."""
    part_of: str | None = field(default=None, compare=False)
    """The generation of TPU chips that are no whole slice, and so have no `tpu_name`."""
    joins: tuple[Join, ...] = ()
    """How each axis is joined. Empty if all join neighbours; read it through `join`."""
    switches: int = 0
    """How many nodes of `edges`, numbered after the chips, are switches."""
    flops: float | None = field(default=None, compare=False)
    """A chip's rate in a matmul. Only `price` reads it, so a schedule's file does not keep it."""

    @cached_property
    def generation(self) -> str | None:
        """The TPU generation of the chips, such as "v5p", if they are TPUs."""
        return presets.family_of(self.tpu_name) if self.tpu_name else self.part_of

    @cached_property
    def fixed_costs(self) -> presets.FixedCosts:
        """The seconds that each collective and each ppermute take, whatever their size.

        Those that were given come first, then `overhead`, then the generation's, then zero.
        """
        collective = permute = 0.0
        if preset := presets.GENERATIONS.get(self.generation or ""):
            collective, permute = preset.collective_overhead, preset.permute_overhead
        collective = self.overhead or collective
        return presets.FixedCosts(
            collective if self.collective_overhead is None else self.collective_overhead,
            permute if self.permute_overhead is None else self.permute_overhead,
        )

    @cached_property
    def chips(self) -> tuple[int, ...]:
        """The live chips' numbers, ascending."""
        return tuple(np.setdiff1d(np.arange(self.size), self.failed_chips).tolist())

    def graph(self) -> nx.DiGraph:
        """The live chips and links, with `bandwidth` and `latency` on each edge.

        An edge through a switch has its even share of the ports as `bandwidth`.
        """
        import networkx as nx

        graph = nx.DiGraph()
        graph.add_nodes_from(self.chips)
        for src, dst, bandwidth, latency in self.links:
            graph.add_edge(src, dst, bandwidth=bandwidth, latency=latency)
        return graph

    @property
    def size(self) -> int:
        """The number of chips, failed ones included."""
        return math.prod(self.dims)

    @property
    def has_failures(self) -> bool:
        return bool(self.failed_links or self.failed_chips)

    @property
    def is_graph(self) -> bool:
        """Whether the links are listed one by one, so that the one axis says nothing of them."""
        return self.edges is not None

    @property
    def is_regular(self) -> bool:
        """Whether the axes say all there is to know: it is no graph, and nothing has failed."""
        return not (self.is_graph or self.has_failures)

    @property
    def has_switches(self) -> bool:
        return bool(self.switches) or any(map(self.is_switched, self.names))

    def join(self, name: str) -> Join:
        return self.joins[self.axis(name)] if self.joins else "neighbours"

    def is_switched(self, name: str) -> bool:
        return self.join(name) in SWITCHED and self.length(name) > 1

    @property
    def dcn_axes(self) -> Axes:
        """The axes that cross the data-centre network, whether it is a switch or a ring."""
        first = self.names[0]
        is_network = self.join(first) == "network" or first == "slice" or self.slices > 1
        return (first,) if is_network and self.dims[0] > 1 else ()

    @cached_property
    def slices(self) -> int:
        """How many whole slices named `tpu_name` this is; 1 if it has no such name."""
        if not self.tpu_name:
            return 1
        return self.size // (math.prod(presets.shape_of(self.tpu_name)) * self.cores) or 1

    @cached_property
    def cores(self) -> int:
        """How many of `chips` are devices of one real chip, along a last axis "core"."""
        rank = len(presets.shape_of(self.tpu_name)) if self.tpu_name else 0
        return self.dims[-1] if self.names[-1] == "core" and len(self.dims) > rank else 1

    def axis_rate(self, name: str) -> float:
        """The bytes per second that a chip can send along an axis, to all its neighbours."""
        axis, length = self.axis(name), self.length(name)
        ways = {"neighbours": 2 if self.wrap[axis] and length > 2 else 1, "all": length - 1}
        return self.bandwidth[axis] * ways.get(self.join(name), 1)

    def tiers(self, axes: Axes) -> list[Axes]:
        """The axes, grouped by the rate of their links or ports, fastest first."""
        rate = {name: self.bandwidth[self.axis(name)] for name in axes}
        ranked = sorted(set(rate.values()), reverse=True)
        return [tuple(name for name in axes if rate[name] == tier) for tier in ranked]

    @cached_property
    def links(self) -> Links:
        """The one-way links between chips that work. A switch links each two of its members, and
        such a link has an even share of their ports."""
        if self.has_switches:
            return self.wiring.links
        return self._wires()[0]

    @cached_property
    def wiring(self) -> Wiring:
        """The ports, trunks and direct wires that the links share."""
        if not self.has_switches:
            return Wiring(self.links, self.links)
        wires, hub = self._wires()
        return wiring_of(wires, self.size, self.failed_links, hub)

    def resources(self, src: ArrayLike, dst: ArrayLike) -> Resources:
        """The `wiring.wires` that a message from each chip of `src` to that of `dst` takes."""
        return self.wiring.resources(src, dst)

    def axis(self, name: str) -> int:
        """The number of the axis with this name."""
        if name not in self.names:
            raise SchedcError(
                f"axis {name!r} is not in the topology (axes: {', '.join(self.names)})"
                + nearest(name, self.names)
            )
        return self.names.index(name)

    def length(self, name: str) -> int:
        return self.dims[self.axis(name)]

    def groups(self, axes: Axes) -> np.ndarray:
        """One row of chips per group along `axes`, in member order. Failed chips are skipped,
        and -1 fills up the rows that they shorten."""
        if axes not in self._groups:
            inner = [self.axis(name) for name in axes]
            if len(set(inner)) < len(inner):
                raise SchedcError(f"axes {axes} name an axis twice; name each once")
            outer = [a for a in range(len(self.dims)) if a not in inner]
            grid = np.arange(self.size).reshape(self.dims).transpose(outer + inner)
            rows = grid.reshape(-1, math.prod(self.dims[a] for a in inner))
            if self.failed_chips:
                dead = np.isin(rows, self.failed_chips)
                packed = np.argsort(dead, axis=1, kind="stable")
                rows = np.take_along_axis(np.where(dead, -1, rows), packed, axis=1)
                rows = rows[rows[:, 0] >= 0][:, (rows >= 0).any(axis=0)]
            rows.flags.writeable = False
            self._groups[axes] = rows
        return self._groups[axes]

    def group_size(self, axes: Axes) -> int:
        """The number of members of every group along `axes`. Raises if they differ."""
        groups = self.groups(axes)
        if groups[:, -1].min() < 0:
            sizes = ", ".join(map(str, np.unique((groups >= 0).sum(axis=1))))
            raise SchedcError(
                f"failed chips leave groups of unequal size ({sizes}) along {', '.join(axes)}; "
                "only an uncompressed AllReduce or a Broadcast allows that"
            )
        return groups.shape[1]

    def group_of(self, axes: Axes) -> np.ndarray:
        """Each chip's row in `groups`, and -1 for one that has failed."""
        groups, numbers = self.groups(axes), np.full(self.size, -1)
        numbers[groups[groups >= 0]] = np.nonzero(groups >= 0)[0]
        return numbers

    def within_groups(self, axes: Axes) -> np.ndarray:
        """Whether each link has both ends in one group along `axes`."""
        group = self.group_of(axes)
        return group[self.links.src] == group[self.links.dst]

    def positions(self, axes: Axes) -> np.ndarray:
        """Each live chip's place in its group along `axes`, in the order of `chips`."""
        groups = self.groups(axes)
        return np.nonzero(groups >= 0)[1][np.argsort(groups[groups >= 0])]

    def group_sizes(self, axes: Axes) -> np.ndarray:
        """The size of each live chip's group along `axes`, in the order of `chips`."""
        groups = self.groups(axes)
        sizes = (groups >= 0).sum(axis=1)
        return np.repeat(sizes, sizes)[np.argsort(groups[groups >= 0])]

    def require_connected(self, axes: Axes) -> None:
        """Raise, naming the parts, if members of a group along `axes` cannot reach each other."""
        groups = self.groups(axes)
        if self.is_regular:
            return
        labels = self.links.parts
        if ((labels[groups] == labels[groups[:, :1]]) | (groups < 0)).all():
            return
        parts: dict[int, list[int]] = {}
        for chip in self.chips:
            parts.setdefault(labels[chip], []).append(chip)
        shown = [f"chips {listing(part)}" for part in sorted(parts.values(), key=len)[:4]]
        raise SchedcError(
            f"the {self} is cut into {len(parts)} parts that cannot all reach each other "
            f"({'; '.join(shown)}{'; ...' if len(parts) > 4 else ''}); restore a link between "
            "them, or drop the smaller parts with without_chips"
        )

    def __str__(self) -> str:
        words = [self._intact_name()]
        for count, what in (len(self.failed_chips), "chip"), (len(self.failed_links), "link"):
            if count:
                words.append(f"less {count} {what}{'s' if count > 1 else ''}")
        return " ".join(words)

    @cached_property
    def _groups(self) -> dict[Axes, np.ndarray]:
        return {}

    def _wires(self) -> tuple[Links, Hub | None]:
        """The wires that work, between the chips and the switches that are numbered after them."""
        failures = self.failed_links, self.failed_chips
        nodes, hub = self.size + self.switches, None
        if self.edges is not None:
            return Links.of(np.array(self.edges, float).reshape(-1, 4), nodes, *failures), None
        shifts, chips = Shifts(self.dims, self.twist), np.arange(self.size)
        points, rows = shifts.coordinates(chips), [np.empty((0, 4))]
        for axis in np.flatnonzero(np.array(self.dims) > 1):
            length, join, latency = self.dims[axis], self.join(self.names[axis]), self.latency[axis]
            place, stride = points[:, axis], math.prod(self.dims[axis + 1 :])
            if join == "neighbours":
                here = chips[(place < length - 1) | self.wrap[axis]]
                there = shifts.member(points[here] + np.eye(len(self.dims), dtype=int)[axis])
            elif join == "all":
                onward = (place + np.arange(1, length // 2 + 1)[:, None]) % length
                here, there = chips, chips + (onward - place) * stride
            else:
                group = chips // (stride * length) * stride + chips % stride
                if join == "network":
                    hub, group = Hub(nodes, group, place), np.zeros_like(group)
                here, there, latency = chips, nodes + group, latency / 2
                nodes = int(there.max()) + 1
            for ends in (here, there), (there, here):
                columns = np.broadcast_arrays(*ends, self.bandwidth[axis], latency)
                rows.append(np.stack(columns, axis=-1).reshape(-1, 4))
        return Links.of(np.concatenate(rows), nodes, *failures), hub

    def _intact_name(self) -> str:
        shape = "x".join(map(str, self.dims))
        if self.is_graph:
            switches = f" and {self.switches} switch{'es' if self.switches > 1 else ''}"
            return f"graph of {self.size} chips{switches if self.switches else ''}"
        if self.tpu_name:
            name = f"{self.tpu_name} by cores" if self.cores > 1 else self.tpu_name
            return f"{self.slices} slices of {name}" if self.slices > 1 else name
        if self.joins == ("network", "switch"):
            return f"cluster of {self.dims[0]} boxes of {self.dims[1]}"
        kinds = [self._axis_kind(name) for name in self.names]
        if len(kinds) == 1:
            return f"{kinds[0]} of {self.size}"
        if self.joins:
            return f"{shape} mesh ({', '.join(kinds)})"
        return f"{shape} {'torus' if any(self.wrap) else 'grid'}"

    def _axis_kind(self, name: str) -> str:
        plain = "ring" if self.wrap[self.axis(name)] else "line"
        return {"neighbours": plain, "all": "complete graph"}.get(self.join(name), "switch")


T = TypeVar("T", bound=Fabric)

CORE_SPEEDUP = 6
"""An assumption: how much faster than a link between chips two cores of one chip are joined."""


def part_of(whole: T, chips: np.ndarray) -> T | None:
    """The torus that some chips of a healthy one form, or None unless they are an evenly spaced
    box. Its chips are these, in ascending order."""
    if len(chips) == whole.size:
        return whole
    lines = [np.unique(line) for line in np.unravel_index(chips, whole.dims)]
    gaps = [np.unique(np.diff(line)).tolist() or [1] for line in lines]
    dims = tuple(map(len, lines))
    if math.prod(dims) != len(chips) or any(len(gap) > 1 for gap in gaps):
        return None
    plain = np.array([whole.join(name) == "neighbours" for name in whole.names])
    strides = np.where(plain, np.ravel(gaps), 1)
    wrap = np.array(whole.wrap) & (strides * dims == whole.dims) | ~plain
    twist = whole.twist
    if twist:
        moves = np.array(twist) != 0
        if (np.array(dims) != whole.dims)[moves.any(axis=0) | moves.any(axis=1)].any():
            twist, wrap = (), wrap & ~moves.any(axis=1)
    # A step of several hops shares its links with the groups that lie in between.
    return replace(
        whole,
        dims=dims,
        wrap=tuple(wrap.tolist()),
        bandwidth=tuple(np.divide(whole.bandwidth, strides).tolist()),
        latency=tuple(np.multiply(whole.latency, strides).tolist()),
        twist=twist,
        joins=whole.joins if (~plain & (np.array(dims) > 1)).any() else (),
        tpu_name=None,
        part_of=whole.generation,
    )


def with_cores(chips: T, cores: int) -> T:
    """The same machine with a member for each device. Cores share their chip's links and memory."""
    if cores in (1, chips.cores):
        return chips
    rank = len(chips.dims)
    each = range(cores)
    return replace(
        chips,
        dims=(*chips.dims, cores),
        names=(*chips.names, "core"),
        wrap=(*chips.wrap, False),
        bandwidth=(*(b / cores for b in chips.bandwidth), CORE_SPEEDUP * max(chips.bandwidth)),
        latency=(*chips.latency, min(chips.latency)),
        hbm=None if chips.hbm is None else chips.hbm / cores,
        flops=None if chips.flops is None else chips.flops / cores,
        twist=chips.twist and (*((*row, 0) for row in chips.twist), (0,) * (rank + 1)),
        joins=chips.joins and (*chips.joins, "neighbours"),
        slowdowns=chips.slowdowns and (*chips.slowdowns, ()),
        failed_chips=tuple(chip * cores + core for chip in chips.failed_chips for core in each),
        failed_links=tuple(
            sorted((a * cores + k, b * cores + k) for a, b in chips.failed_links for k in each)
        ),
    )
