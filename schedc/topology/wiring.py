"""The wires under a topology's links and along its axes, and which of them a message takes.

Planners and the verifier see links between chips, and a switch as a link between each two of its
members. Those links share wires: a *port* joins a chip to a switch, and a *trunk* joins two
switches. Prices and bounds count the wires. Without switches, each link is a wire of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from schedc.support import limits
from schedc.topology.links import Links, is_cut

DIRECT, PORT, TRUNK = range(3)


class Resources(NamedTuple):
    """What some messages take. `shares` is a sparse matrix with the part of each message's bytes
    that each wire carries. `bandwidth` is the rate of a message that has its wires to itself.

    Ports serve the messages of a round by ascending `turn`: how far round the switch each goes, as
    a part of a lap. Each chip then sends to another, so that no port waits.
    """

    shares: Any
    bandwidth: np.ndarray
    latency: np.ndarray
    turn: np.ndarray


class Hub(NamedTuple):
    """A switch that joins all chips, though links are listed only between chips of one `rail`."""

    node: int
    rail: np.ndarray
    island: np.ndarray
    """Chips with the same label have wires of their own, and keep off the hub."""


@dataclass(frozen=True, eq=False)
class Wiring:
    """The nodes of `wires` are the chips and then the switches. `links` have an even share of the
    wires as their bandwidth. Only where there are switches is anything `shared`."""

    links: Links
    wires: Links
    shared: Resources | None = None
    hub: Hub | None = None

    @cached_property
    def of_links(self) -> Resources:
        """A row for each link."""
        from scipy.sparse import identity

        links = self.links
        return self.shared or Resources(
            identity(len(links), format="csr"), links.bandwidth, links.latency, links.src * 0
        )

    @cached_property
    def switch_ends(self) -> np.ndarray:
        """How many ends of each wire are switches, which makes it DIRECT, a PORT or a TRUNK."""
        chips = self.links.size
        return (self.wires.src >= chips).astype(np.int64) + (self.wires.dst >= chips)

    @cached_property
    def levels(self) -> np.ndarray:
        """How many wires each node is from the nearest chip; infinite for a stray switch."""
        if self.wires.size == self.links.size:
            return np.zeros(self.wires.size)  # This spares importing scipy.
        return self.wires.shortest(np.arange(self.links.size), directed=False, min_only=True)

    def resources(self, src: ArrayLike, dst: ArrayLike) -> Resources:
        """What a message from each `src` to its `dst` takes: their link, or else the hub, or else
        the lexicographically smallest shortest path of links."""
        from scipy.sparse import csr_matrix

        src, dst = (np.ravel(ends).astype(np.int64) for ends in np.broadcast_arrays(src, dst))
        link = self.links.find(src, dst)
        if (link >= 0).all():
            return Resources(*(column[link] for column in self.of_links))
        ports = self._hub_ports(src, dst)
        by_hub = np.flatnonzero((link < 0) & (ports >= 0).all(axis=0))
        routed = np.setdiff1d(np.flatnonzero(link < 0), by_hub, assume_unique=True)
        paths = list(map(self.links.route, src[routed].tolist(), dst[routed].tolist()))
        rows = np.append(np.flatnonzero(link >= 0), routed.repeat([len(path) for path in paths]))
        steps = np.append(link[link >= 0], [step for path in paths for step in path]).astype(int)
        taken = csr_matrix((np.ones(len(rows)), (rows, steps)), (len(src), len(self.links)))
        ends = np.tile(by_hub, 2), ports[:, by_hub].ravel()
        hubbed = csr_matrix((np.ones(len(ends[0])), ends), (len(src), len(self.wires)))
        shares = taken @ self.of_links.shares + hubbed
        lap = (dst - src) % self.links.size / self.links.size * (shares @ self.switch_ends > 0)
        return Resources(
            shares,
            rates_alone(shares, self.wires.bandwidth),
            taken @ self.of_links.latency + hubbed @ self.wires.latency,
            np.where(link >= 0, self.of_links.turn[link], lap),
        )

    def way(self, src: int, dst: int) -> tuple[list[tuple[int, float]], float]:
        """The seconds that a byte takes on each wire between two chips, and the latency."""
        links = self.links
        if self.shared is None and (link := int(links.find(src, dst))) >= 0:  # This spares scipy.
            return [(link, 1 / links.bandwidth.item(link))], links.latency.item(link)
        shares, _, latency, _ = self.resources(src, dst)
        per_byte = shares.data / self.wires.bandwidth[shares.indices]
        return list(zip(shares.indices.tolist(), per_byte.tolist(), strict=True)), latency.item()

    def _hub_ports(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """The senders' and the receivers' ports, or -1 where the hub does not serve."""
        if self.hub is None:
            return np.full((2, len(src)), -1)
        node, _, island = self.hub
        ports = np.stack([self.wires.find(src, node), self.wires.find(node, dst)])
        return np.where(island[src] != island[dst], ports, -1)


def rates_alone(shares: Any, bandwidth: np.ndarray) -> np.ndarray:
    """The rate of each row's message, which its most loaded wire sets."""
    return least_by_row(shares, bandwidth[shares.indices] / shares.data)


def least_by_row(matrix: Any, values: np.ndarray) -> np.ndarray:
    """The least of the `values`, one for each stored entry, in each row, or else infinity."""
    least = np.minimum.reduceat(np.append(values, np.inf), matrix.indptr[:-1])
    return np.where(np.diff(matrix.indptr) > 0, least, np.inf)


Join = Literal["neighbours", "all", "switch", "network"]
"""neighbours  a line, or a ring if the axis wraps
all         a link between each two chips of a group
switch      a switch for each group
network     one switch for all groups, so that it also reaches chips off the axis
"""
JOINS: tuple[Join, ...] = get_args(Join)
SWITCHED: tuple[Join, ...] = ("switch", "network")


# From wires between chips and switches to the links between the chips.
#
# Two chips talk over the fastest way that leads through switches alone. Where several are equally
# fast and short, as through the six NVSwitches of a box or the spines of a fat tree, a message is
# spread over them all.


MOST_WAYS = 2**22
"""The pairs of ports that reach each other: one switch of 2,048, or 64 slices of 1,024 chips."""
MOST_SHARES = 2**24
MOST_TRUNKED = 2048
_FILLS = 4
_SMALLER = "use fewer chips on a switch"


class _Ways(NamedTuple):
    """Each leaves a chip by the wire `out` and enters another by `into`. `peers` is how many chips
    share the switches between them."""

    out: np.ndarray
    into: np.ndarray
    turn: np.ndarray
    peers: np.ndarray

    def only(self, kept: np.ndarray) -> _Ways:
        return _Ways(*(column[kept] for column in self))


def wiring_of(
    wires: Links, chips: int, failed_links: Sequence[tuple[int, int]], hub: Hub | None = None
) -> Wiring:
    """The nodes of `wires` from `chips` up are switches."""
    from scipy.sparse import csr_matrix, vstack

    ways = _ways(wires, chips, hub)
    trunks, hops, crossing = _crossings(wires, chips, wires.dst[ways.out], wires.src[ways.into])
    rate = np.minimum(wires.bandwidth[ways.out], wires.bandwidth[ways.into])
    rate = np.minimum(rate, rates_alone(trunks, wires.bandwidth)[crossing])
    pair = wires.src[ways.out] * chips + wires.dst[ways.into]
    kept = _best(pair, rate * np.isfinite(hops[crossing]), hops[crossing])
    ways, crossing = ways.only(kept), crossing[kept]
    limits.enforce("shares of wires", np.diff(trunks.indptr)[crossing].sum(), MOST_SHARES, _SMALLER)

    pairs, first, row, count = np.unique(
        pair[kept], return_index=True, return_inverse=True, return_counts=True
    )

    def spread(columns: np.ndarray, width: int) -> Any:
        return csr_matrix((1 / count[row], (row, columns)), (len(pairs), width))

    shares = spread(ways.out, len(wires)) + spread(ways.into, len(wires))
    shares += spread(crossing, trunks.shape[0]) @ trunks
    # A wire between two chips serves them, unless even their share of a switch is faster.
    own = np.flatnonzero((wires.src < chips) & (wires.dst < chips))
    offered = rates_alone(shares, wires.bandwidth) / np.maximum(ways.peers[first] - 1, 1)
    pairs = np.append(wires.src[own] * chips + wires.dst[own], pairs)
    order = np.lexsort((-np.append(wires.bandwidth[own], offered), pairs))
    order = order[np.diff(pairs[order], prepend=-1) > 0]
    order = order[~is_cut(pairs[order], chips, failed_links)]
    alone = csr_matrix((np.ones(len(own)), (np.arange(len(own)), own)), (len(own), len(wires)))
    shares = vstack([alone, shares], format="csr")[order]
    turn = np.append(np.zeros(len(own)), ways.turn[first])[order]
    latency = _rounded(shares @ wires.latency)
    src, dst = np.divmod(pairs[order], chips)
    links = Links(chips, src, dst, even_split(shares, wires), latency)
    peak = _rounded(rates_alone(shares, wires.bandwidth))
    return Wiring(links, wires, Resources(shares, peak, latency, turn), hub)


def _ways(wires: Links, chips: int, hub: Hub | None) -> _Ways:
    """Every pair of ports on switches that trunks join."""
    from scipy.sparse.csgraph import connected_components

    cluster = connected_components(wires.adjacency[chips:, chips:], directed=False)[1]

    def ports(chip: np.ndarray, switch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The wires, and for each a number that sorts by who can reach it and then by chip."""
        found = np.flatnonzero((chip < chips) & (switch >= chips))
        circle = cluster[switch[found] - chips].astype(np.int64)
        if hub:
            circle = np.where(
                switch[found] == hub.node, len(cluster) + hub.rail[chip[found]], circle
            )
        seats = circle * chips + chip[found]
        return found[np.argsort(seats)], np.sort(seats)

    (out, senders), (into, receivers) = ports(wires.src, wires.dst), ports(wires.dst, wires.src)
    first = np.searchsorted(receivers // chips, senders // chips, "left")
    stop = np.searchsorted(receivers // chips, senders // chips, "right")
    counts = stop - first
    limits.enforce("pairs of ports", counts.sum(), MOST_WAYS, _SMALLER)
    # Port `a` of the senders is paired with each port `b` of the receivers from `first` to `stop`.
    a = np.arange(len(out)).repeat(counts)
    b = np.arange(len(a)) + (stop - counts.cumsum()).repeat(counts)
    seats = np.union1d(senders, receivers)
    peers = np.bincount(seats // chips)[senders // chips][a]
    apart = np.searchsorted(seats, receivers)[b] - np.searchsorted(seats, senders)[a]
    return _Ways(out[a], into[b], apart % peers / peers, peers).only(apart != 0)


def _crossings(
    wires: Links, chips: int, starts: np.ndarray, ends: np.ndarray
) -> tuple[Any, np.ndarray, np.ndarray]:
    """For each distinct pair of switches, the share that each trunk carries and the number of
    hops; and which of them each given pair is. A switch divides traffic among the trunks that lead
    a hop nearer, by their rates."""
    from scipy.sparse import csr_matrix, identity, vstack
    from scipy.sparse.csgraph import dijkstra

    trunk = np.flatnonzero((wires.src >= chips) & (wires.dst >= chips))
    if not len(trunk) or not len(starts):
        return csr_matrix((1, len(wires))), np.zeros(1), np.zeros(len(starts), np.int64)
    count, near, far = wires.size - chips, wires.src[trunk] - chips, wires.dst[trunk] - chips
    limits.enforce("switches with trunks between them", count, MOST_TRUNKED)
    pairs, which = np.unique((ends - chips) * count + starts - chips, return_inverse=True)
    back = wires.adjacency[chips:, chips:].T.tocsr()
    rows, lengths = [], []
    for group in np.split(pairs, np.flatnonzero(np.diff(pairs // count)) + 1):
        hops, sources = dijkstra(back, indices=group[0] // count, unweighted=True), group % count
        onward = hops[far] < hops[near]
        rates, here = wires.bandwidth[trunk[onward]], near[onward]
        parts = rates / np.bincount(here, rates, count)[here]
        step = csr_matrix((parts, (here, far[onward])), (count, count))
        visits = front = identity(count, format="csr")[sources]
        while (front := front @ step).nnz:
            visits = visits + front
        rows.append(visits @ csr_matrix((parts, (here, trunk[onward])), (count, len(wires))))
        lengths.append(hops[sources])
        limits.enforce("shares of wires", sum(row.nnz for row in rows), MOST_SHARES, _SMALLER)
    return vstack(rows, format="csr"), np.concatenate(lengths), which


def _best(pair: np.ndarray, rate: np.ndarray, hops: np.ndarray) -> np.ndarray:
    """Which ways are the fastest of their pair, and of those the shortest."""
    pairs, which = np.unique(pair, return_inverse=True)
    kept = rate > 0
    for merit in rate, 1 / (1 + hops):
        best = np.zeros(len(pairs))
        np.maximum.at(best, which[kept], merit[kept])
        kept &= merit >= best[which] * (1 - 1e-9)
    return kept


def even_split(shares: Any, wires: Links) -> np.ndarray:
    """A rate for each link that all can have at once. What a slow trunk or port leaves unused of
    a wire goes to the other links on it."""
    rates, growing = np.zeros(shares.shape[0]), np.ones(shares.shape[0])
    spare = wires.bandwidth
    for _ in range(_FILLS):
        each = spare / np.maximum(shares.T @ growing, 1e-12)
        rates += growing * least_by_row(shares, each[shares.indices])
        spare = wires.bandwidth - shares.T @ rates
        growing = (shares @ (spare < 1e-9 * wires.bandwidth) == 0).astype(float)
        if not growing.any():
            break
    return _rounded(rates)


def _rounded(values: np.ndarray) -> np.ndarray:
    """To 13 digits, so that links that are alike compare equal however their shares were added."""
    distinct, which = np.unique(values, return_inverse=True)
    return np.array([float(f"{value:.13g}") for value in distinct.tolist()])[which]
