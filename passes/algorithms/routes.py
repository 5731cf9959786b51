"""AllToAll on any graph: a path for each pair of members, and when each shard takes each hop."""

from __future__ import annotations

import numpy as np

from schedc.ir.program import WRITE
from schedc.passes.algorithms.forest import rows
from schedc.passes.algorithms.network import Network
from schedc.passes.algorithms.pace import Pace, pace_for

PASSES = 4


def table(network: Network, shard_bytes: float) -> np.ndarray:
    """Shards leave from a copy in scratch, since arrivals may overwrite them while they wait."""
    links, n = network.links, network.members
    src, dst = np.nonzero(~np.eye(n, dtype=bool))
    paths = _paths(network, src, dst, shard_bytes)
    load = np.bincount(paths[paths >= 0], minlength=len(links))
    seconds = (load * shard_bytes / links.bandwidth).max()
    rounds = min(np.sqrt(seconds / max(links.latency.min(), 1e-12)), 8.0 * paths.shape[1])
    times = _timetable(paths, pace_for(links, shard_bytes, load, seconds / max(rounds, 1.0)))
    shard, hop = np.nonzero(paths >= 0)
    link, held = paths[shard, hop], n + shard
    to = np.where(links.dst[link] == dst[shard], src[shard], held)
    late = times[:, 0] > 1
    start = np.where((hop == 0) & ~late[shard], dst[shard], held)
    sends = rows(times[shard, hop], links.src[link], links.dst[link], start, to, WRITE)
    saved = rows(1, src, src, dst, n + np.arange(len(src)), WRITE)
    return np.concatenate([saved[late], sends])


def _paths(network: Network, src: np.ndarray, dst: np.ndarray, shard_bytes: float) -> np.ndarray:
    """The links of each shard's path, filled up with -1.

    The shards for one member follow a tree of cheapest paths. A link's price rises steeply with
    its load, and each tree is laid again several times, against the load of the others.
    """
    from scipy.sparse.csgraph import dijkstra

    links, n = network.links, network.members
    shard = shard_bytes / links.bandwidth
    load, own = np.zeros(len(links)), np.zeros((n, len(links)))
    onward = np.full((n, links.size), -1)
    graph = network.adjacency.copy()
    for member in list(range(n)) * PASSES:
        load -= own[member]
        busy = (load + n / 8) * shard
        pressure = np.square(np.square(busy / busy.max()))
        price = links.latency + n * shard * (pressure + 0.01)
        # Whole numbers add up exactly, so that ties fall the same way on every host.
        graph.data[:] = price = np.ceil(price * (2**30 / price.max()))
        cost = dijkstra(graph.T, indices=member)
        cheapest = np.flatnonzero(cost[links.src] == cost[links.dst] + price)
        chips, first = np.unique(links.src[cheapest], return_index=True)
        onward[member, chips] = cheapest[first]
        taken = _followed(onward, links.dst, np.arange(n), np.full(n, member))
        own[member] = np.bincount(taken[taken >= 0], minlength=len(links))
        load += own[member]
    return _followed(onward, links.dst, src, dst)


def _followed(onward: np.ndarray, ends: np.ndarray, at: np.ndarray, dst: np.ndarray) -> np.ndarray:
    hops = []
    while (link := onward[dst, at]).max() >= 0:
        hops.append(link)
        at = np.where(link >= 0, ends[link], at)
    return np.column_stack(hops)


def _timetable(paths: np.ndarray, pace: Pace) -> np.ndarray:
    """The round of each hop. At each link the shards with the longest way left go first."""
    times = np.zeros_like(paths)
    length = (paths >= 0).sum(axis=1)
    done, landed, busy = np.zeros_like(length), np.zeros_like(length), np.zeros_like(pace.rounds)
    number = 0
    while (done < length).any():
        number += 1
        shards = np.flatnonzero((done < length) & (landed < number))
        link = paths[shards, done[shards]]
        order = np.lexsort(((done - length)[shards], link))
        shards, link = shards[order], link[order]
        place = np.arange(len(link)) - np.searchsorted(link, link)
        goes = (place < pace.room[link]) & (busy[link] < number)
        shards, link = shards[goes], link[goes]
        times[shards, done[shards]] = number
        busy[link] = landed[shards] = number + pace.rounds[link] - 1
        done[shards] += 1
    return times
