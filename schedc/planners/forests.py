"""Forests of few hops that keep every link busy from the first hop to the last.

Each member of a slot's forest has a level, above its parent's. It sends its sum so many hops before
the hub's swaps, and gets the result so many after them. A link that has work for hops x to y alone
cannot start before x, and its last byte still has the hops after y to go:

    time >= load of hops x to y + the time of all the other hops

So a link may take more than its share if some of that is early and some late. Slots choose again
and again, each time by prices that rise steeply with these bounds.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from schedc.planners.network import Network

HUB_SWEEPS, SWEEPS = 4, 12
"""How often each slot chooses again with its hub, and then without."""
STEEPNESS = 0.7
"""A price rises by this exponent with each slot."""
CROWDING = 1.5
"""The weight of a link's load within one hop, beside that of its bounds."""
NOISE = 1.2
"""Prices are blurred by up to this factor, so that forests drift among those that are as good."""
FREE, BARRED = -2, -1
"""The places in the prices of taking no link, and of one that may not be taken."""


class Hub(NamedTuple):
    """Members that end with the same sum, by a send in each of the `hops` on one of the `links`."""

    members: np.ndarray
    hops: np.ndarray
    links: np.ndarray


class Slot(NamedTuple):
    """The number of its hub, and for each member its level, 0 in the hub, and its parent."""

    hub: int
    levels: np.ndarray
    parents: np.ndarray


class Forests:
    """For slots of at most `hops` hops. Times are in those of a slot on the fastest link, and a hop
    takes `pace`. A *place* is the index of a hop and a link in `loads` and in the prices."""

    def __init__(self, network: Network, hubs: Sequence[Hub], hops: int, pace: float) -> None:
        links, self.pace, self.random = network.links, pace, np.random.default_rng(0)
        self.links, self.members = links, np.arange(network.size)
        self.loads = np.zeros((hops, len(links)))
        self.slowness = np.tile(links.bandwidth.max() / links.bandwidth, hops)
        ports = np.bincount(links.src).max()
        self.near = np.array([np.resize(links.dst[links.src == m], ports) for m in self.members]).T
        """By port and member, the neighbour. One with few links has some twice."""
        self.link = np.zeros((network.size, network.size), int)
        self.link[links.src, links.dst] = range(len(links))
        self.swaps = np.array([hub.hops.max(initial=-1) + 1 for hub in hubs])
        self.tops = (hops - self.swaps) // 2
        self.within = [
            (top + hub.hops) * len(links) + hub.links
            for hub, top in zip(hubs, self.tops, strict=True)
        ]
        apart = network.hops(self.members)
        self.distances = np.array([apart[hub.members].min(axis=0) for hub in hubs])
        levels = self.distances[:, None]
        places = self.places(np.arange(len(hubs))[:, None, None], levels, self.near)
        nearer = self.distances[:, self.near] < levels
        self.shortest = np.where(nearer, places, np.where(levels, BARRED, FREE))
        # No two neighbours move at once.
        side = apart[0] % 2
        alone = ~((side[self.near] == side) & (self.near < self.members)).any(axis=0)
        self.movers = [alone & (side == 0), alone & (side == 1)]

    def places(self, hub: np.ndarray | int, levels: np.ndarray, parents: np.ndarray) -> np.ndarray:
        """Those that each member takes on the way up, and on the way down."""
        first, last = self.tops[hub] - levels, self.tops[hub] + self.swaps[hub] + levels - 1
        up, down = self.link[self.members, parents], self.link[parents, self.members]
        return np.stack([first * len(self.links) + up, last * len(self.links) + down])

    def taken(self, slot: Slot) -> np.ndarray:
        return np.append(self.places(*slot)[:, slot.levels > 0], self.within[slot.hub])

    def add(self, slot: Slot, times: int) -> Slot:
        taken = self.taken(slot)
        np.add.at(self.loads.ravel(), taken, times * self.slowness[taken])
        return slot

    def backlogs(self) -> np.ndarray:
        """For each link, its load before each hop, less the time of those hops."""
        return np.vstack([np.zeros(len(self.links)), (self.loads - self.pace).cumsum(axis=0)])

    def time(self) -> float:
        """The highest of the bounds."""
        backlogs = self.backlogs()
        longest = (backlogs[1:] - np.minimum.accumulate(backlogs[:-1])).max()
        return float(longest + (len(self.loads) + 1) * self.pace)

    def prices(self) -> np.ndarray:
        """A place costs the sum of exp(bound) over its link's ranges of hops that hold it. A chip
        waits for all its links, so the busiest of each hop costs more too."""
        backlogs, soft_maximum = STEEPNESS * self.backlogs(), np.logaddexp.accumulate
        bounds = soft_maximum(-backlogs[:-1]) + soft_maximum(backlogs[:0:-1])[::-1]
        crowded = CROWDING * 2 ** (self.loads - self.loads.max(axis=1, keepdims=True))
        # Hosts may differ in the last bit of an exponential, and must still break ties alike.
        prices = (np.exp(bounds - bounds.max()) + crowded).astype("float32")
        return np.append(prices.ravel() * self.slowness, [0, np.inf])

    def cheapest(self, prices: np.ndarray) -> Slot:
        """By shortest paths."""
        costs = prices[self.shortest].sum(axis=0)
        totals = costs.min(axis=1).sum(axis=1) + [prices[places].sum() for places in self.within]
        hub = int(totals.argmin())
        ports = (costs[hub] * self.random.uniform(1, 1.01, self.near.shape)).argmin(axis=0)
        return Slot(hub, self.distances[hub], self.near[ports, self.members])

    def rerouted(self, slot: Slot, prices: np.ndarray, movers: np.ndarray) -> Slot:
        """Each mover takes the cheapest level and parent that its children leave it."""
        hub, levels, parents = slot
        ceilings = np.full(len(levels), self.tops[hub] + 1)
        np.minimum.at(ceilings, parents[levels > 0], levels[levels > 0])
        options = np.arange(1, self.tops[hub] + 1)[:, None, None]
        costs = prices[self.places(hub, options, self.near)].sum(axis=0)
        costs *= self.random.uniform(1, NOISE, costs.shape)
        costs[(options <= levels[self.near]) | (options >= ceilings)] = np.inf
        below, ports = np.divmod(costs.reshape(-1, len(levels)).argmin(axis=0), len(self.near))
        moves = movers & (levels > 0)
        moved = self.near[ports, self.members]
        return Slot(hub, np.where(moves, below + 1, levels), np.where(moves, moved, parents))

    def planted(self, count: int) -> Forests:
        """With so many slots, which have settled on their hubs."""
        self.slots = [self.add(self.cheapest(self.prices()), 1) for _ in range(count)]
        self.best = self.time(), self.slots
        self.improved(HUB_SWEEPS, with_hub=True)
        return self

    def improved(self, sweeps: int = SWEEPS, with_hub: bool = False) -> list[Slot]:
        """The best slots so far."""
        for _ in range(sweeps):
            self.slots = [self.chosen_again(slot, with_hub) for slot in self.slots]
            self.best = min((self.time(), self.slots), self.best, key=itemgetter(0))
        return self.best[1]

    def chosen_again(self, slot: Slot, with_hub: bool) -> Slot:
        self.add(slot, -1)
        prices = self.prices()
        if with_hub:
            slot = min(slot, self.cheapest(prices), key=lambda s: prices[self.taken(s)].sum())
        for movers in self.movers if slot.levels.any() else ():
            slot = self.rerouted(slot, prices, movers)
        return self.add(slot, 1)
