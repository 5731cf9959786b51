"""The alpha-beta model, played round by round.

The sends of a round from one chip to another form a message. A link carries one message at a
time, in round and then list order, for latency + bytes / bandwidth. A message starts once its data
has arrived and its link is free. `Queues` describes those that pass a switch or a neighbour. Local
copies and arithmetic are free.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from schedc.cost.progress import Clock, Sends
from schedc.ir.module import Module
from schedc.ir.program import DST, SRC, spread
from schedc.support import limits
from schedc.topology.links import Shifts
from schedc.topology.topology import Axes, Topology
from schedc.topology.wiring import DIRECT, PORT, Wiring

BATCH = 2**17
"""About so many cells are read in the rounds that are prepared together."""

_Times = tuple[np.ndarray, np.ndarray]
"""When messages start, and when they arrive."""


def folding(module: Module) -> dict[str, np.ndarray]:
    """Whom the first live chip sends each entry of each op to, if it can stand for all chips.

    That is exact if each entry's offset names one link out of every chip, all equally fast, and
    two offsets name the same links or none in common. On a switched axis, what a chip receives
    then mirrors what it sends, so the port that it sends through stands for both.
    """
    topology, links = module.topology, module.topology.links
    if topology.switches:
        return {}
    folded, kinds = {}, np.full(len(links), -1)
    for op, program, _ in module.scheduled():
        if program.shifts is None:
            return {}
        offset = program.shifts.subtract(program.table[:, DST], program.table[:, SRC])
        offsets, which = np.unique(offset, return_inverse=True)
        receivers = []
        for step in offsets.tolist():
            used = _direction(topology, op.axes, program.shifts, step)
            if used is None or not ((kinds[used] < 0).all() or (kinds[used] == used[0]).all()):
                return {}
            kinds[used] = used[0]
            receivers.append(links.dst[used[0]])
        folded[op.name] = np.array(receivers, np.int64)[which]
    return folded


@lru_cache(maxsize=64)
def _direction(topology: Topology, axes: Axes, shifts: Shifts, step: int) -> np.ndarray | None:
    """Each live chip's link to the member `step` on from it, if all have one, equally fast."""
    groups, links = topology.groups(axes), topology.links
    used = np.sort(links.find(groups, groups[:, shifts.add(range(shifts.size), step)]), axis=None)
    _, *figures = topology.wiring.of_links
    alike = used[0] >= 0 and not any(np.ptp(figure[used]) for figure in figures)
    return used if alike else None


class Queues:
    """When the messages of a round start and arrive. `free` is when each wire has done all that it
    was given.

    A wire between two chips is held until the message has arrived. A port is held only while the
    bytes pass it, and a message starts when both of its ports are free. A trunk has buffers before
    it: it takes its share of each message in turn, and delays the arrival if it has fallen behind.
    In a round that routes messages past neighbours, the wires between chips work as trunks do.
    """

    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self.free = wiring, np.zeros(len(wiring.wires))
        shares = wiring.of_links.shares
        own = shares.indices[shares.indptr[:-1]]
        self.own = np.where(wiring.switch_ends[own] == DIRECT, own, -1)
        """The wire of each link that is one, and -1 for a link through a switch."""

    def send(
        self,
        src: np.ndarray,
        dst: np.ndarray,
        nbytes: np.ndarray,
        ready: np.ndarray,
        rank: np.ndarray,
    ) -> _Times:
        """The start and the arrival of messages between distinct pairs. Those that want the same
        wire go by their turn, and then by `rank`."""
        link = self.wiring.links.find(src, dst)
        start, finish = np.zeros((2, len(src)))
        # Without routes, no two messages share a direct wire.
        alone = (self.own[link] >= 0) & (link.min() >= 0)
        start[alone], finish[alone] = self.direct(link[alone], nbytes[alone], ready[alone])
        if len(rest := np.flatnonzero(~alone)):
            start[rest], finish[rest] = self._in_turn(
                src[rest], dst[rest], nbytes[rest], ready[rest], rank[rest]
            )
        return start, finish

    def direct(self, link: np.ndarray, nbytes: np.ndarray, ready: np.ndarray) -> _Times:
        """`send`, for messages that each have a wire to themselves."""
        links, wire = self.wiring.links, self.own[link]
        start = np.maximum(ready, self.free[wire])
        self.free[wire] = finish = start + links.latency[link] + nbytes / links.bandwidth[link]
        return start, finish

    def _in_turn(
        self,
        src: np.ndarray,
        dst: np.ndarray,
        nbytes: np.ndarray,
        ready: np.ndarray,
        rank: np.ndarray,
    ) -> _Times:
        wiring = self.wiring
        shares, bandwidth, latency, turn = wiring.resources(src, dst)
        message = np.arange(len(src)).repeat(np.diff(shares.indptr))
        wire, kind = shares.indices, wiring.switch_ends[shares.indices]
        passing = shares.data * nbytes[message] / wiring.wires.bandwidth[wire]
        port = kind == PORT
        edges = np.searchsorted(message[port], np.arange(len(src) + 1)).tolist()
        wires, seconds = wire[port].tolist(), passing[port].tolist()
        free, starts = self.free.tolist(), ready.tolist()
        for i in np.lexsort((rank, turn)).tolist() if wires else ():
            own, start = range(edges[i], edges[i + 1]), starts[i]
            for k in own:
                if free[wires[k]] > start:
                    start = free[wires[k]]
            for k in own:
                free[wires[k]] = start + seconds[k]
            starts[i] = start
        self.free[:] = free
        began = np.array(starts)
        finish, message = began + latency + nbytes / bandwidth, message[~port]
        passed = self._buffered(wire[~port], began[message], passing[~port], latency[message])
        np.maximum.at(finish, message, passed + latency[message])
        return began, finish

    def _buffered(
        self, wire: np.ndarray, start: np.ndarray, seconds: np.ndarray, latency: np.ndarray
    ) -> np.ndarray:
        """When each share has passed its wire. That serves the first to start first, and of those
        on a wire between chips the one with the shortest way."""
        way = latency * (self.wiring.switch_ends[wire] == DIRECT)
        order, passed = np.lexsort((way, start, wire)), np.zeros(len(wire))
        _, first, count = np.unique(wire[order], return_index=True, return_counts=True)
        for length in np.unique(count).tolist():
            queues = order[first[count == length, None] + np.arange(length)]
            wires, work = wire[queues[:, 0]], seconds[queues].cumsum(axis=1)
            idle = np.maximum.accumulate(start[queues] - (work - seconds[queues]), axis=1)
            passed[queues] = work + np.maximum(idle, self.free[wires, None])
            self.free[wires] = passed[queues[:, -1]]
        return passed


class Messages(NamedTuple):
    """Those of one round. Times are in seconds."""

    round: int
    src: np.ndarray
    dst: np.ndarray
    nbytes: np.ndarray
    start: np.ndarray
    finish: np.ndarray


def seconds(module: Module) -> float:
    """When the last message arrives."""
    arrivals = (finish.max(initial=0) for *_, finish in _played(module, folded=True))
    return float(max(arrivals, default=0))


def messages(module: Module, *, folded: bool = False) -> Iterator[Messages]:
    """Every message, by round. With `folded`, only those of the first live chip if all chips do
    the same at the same time, which makes a pod as cheap to price as one ring."""
    for numbers, *columns in _played(module, folded):
        for first, stop in pairwise(_edges(numbers).tolist()):
            yield Messages(int(numbers[first]), *(column[first:stop] for column in columns))


def _played(module: Module, folded: bool) -> Iterator[list[np.ndarray]]:
    """The columns of `Messages`, for one batch of rounds at a time. An op begins with a batch."""
    clock, queues = Clock(module, folding(module) if folded else {}), Queues(module.topology.wiring)
    if not (runs := list(clock.runs.values())):
        return
    begins, ends = np.array([run.rounds[[0, -1]] for run in runs]).T
    numbers, which = np.unique(np.concatenate([run.rounds for run in runs]), return_inverse=True)
    cells = np.concatenate([np.diff(run.program.cells.read) * run.copies for run in runs])
    batches = np.bincount(which, cells.ravel()).cumsum() // BATCH
    firsts = np.union1d(begins, numbers[_edges(batches)[:-1]]).tolist()
    for first, stop in pairwise([*firsts, ends.max() + 1]):
        active = [runs[number] for number in np.flatnonzero((begins < stop) & (first <= ends))]
        for run in active:
            if not run.begun:
                run.begin(clock)
        columns = zip(*(run.sends(first, stop) for run in active), strict=True)
        yield _batch(queues, clock.times, *_by_message(Sends(*map(np.concatenate, columns))))


def _by_message(sends: Sends) -> tuple[Sends, np.ndarray]:
    """The sends in order, and the edges of their messages. A local copy counts as a message of its
    own, behind the others of its round."""
    pairs, count = limits.CHIPS**2, len(sends.src)
    pair, own = sends.src * limits.CHIPS + sends.dst, pairs + np.arange(count)
    number = sends.round - sends.round.min()
    keys = number * (pairs + count) + np.where(sends.src == sends.dst, own, pair)
    order = np.argsort(keys, kind="stable")
    return Sends(*(column[order] for column in sends)), _edges(keys[order])


def _batch(queues: Queues, times: np.ndarray, sends: Sends, edges: np.ndarray) -> list[Any]:
    """Play some rounds. All that does not depend on the times is worked out for them at once."""
    number, src, dst, _, rank, *_ = (column[edges[:-1]] for column in sends)
    nbytes, remote = np.add.reduceat(sends.nbytes, edges[:-1]), src != dst
    link = queues.wiring.links.find(src, dst)
    direct = np.minimum(link, queues.own[link])[remote].min(initial=0) >= 0
    # Message m reads the cells read[reads[m] : reads[m + 1]], and writes likewise.
    (read, reads), (written, writes) = spread(sends.read), spread(sends.written)
    reads, writes = (np.append(0, counts.cumsum())[edges] for counts in (reads, writes))
    writer = np.arange(len(src)).repeat(np.diff(writes))
    rounds, (start, finish) = _edges(number), np.zeros((2, len(src)))
    counts = np.add.reduceat(remote, rounds[:-1], dtype=np.int64)
    for (a, b), count in zip(pairwise(rounds.tolist()), counts.tolist(), strict=True):
        finish[a:b] = np.maximum.reduceat(times[read[reads[a] : reads[b]]], reads[a:b] - reads[a])
        at, cells = slice(a, a + count), slice(writes[a], writes[b])
        if direct:
            start[at], finish[at] = queues.direct(link[at], nbytes[at], finish[at])
        elif count:
            start[at], finish[at] = queues.send(src[at], dst[at], nbytes[at], finish[at], rank[at])
        np.maximum.at(times, written[cells], finish[writer[cells]])
    np.maximum.at(times, sends.done, finish.repeat(np.diff(edges)))
    return [column[remote] for column in (number, src, dst, nbytes, start, finish)]


def _edges(values: np.ndarray) -> np.ndarray:
    """Where each stretch of equal values starts, and the last ends."""
    return np.flatnonzero(np.diff(values, prepend=-1, append=-1))
