"""When each slot crosses each link of its trees, and the table that says so."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from schedc.ir.program import ADD, WRITE, spread
from schedc.planners.network import Network
from schedc.topology.links import Links

MOST_ROUNDS = 200
LONGEST = 32
"""The most rounds that a message is planned to take, however slow its link."""


@dataclass(frozen=True, eq=False)
class Pace:
    """For each link, the most slots in a message, the rounds that those take, and a slot's time."""

    room: np.ndarray
    rounds: np.ndarray
    slot_seconds: np.ndarray

    def tapered(self, backlog: np.ndarray) -> np.ndarray:
        """The room for links with this much left to send. A slow link's last messages shrink,
        since nothing hides what has to follow them."""
        return np.where(self.rounds > 1, (backlog // 2).clip(1, self.room), self.room)

    def rounds_for(self, counts: np.ndarray, latency: np.ndarray) -> np.ndarray:
        """The rounds that messages of so many slots take."""
        part = (latency + counts * self.slot_seconds) / (latency + self.room * self.slot_seconds)
        return np.ceil(self.rounds * part).astype(np.int64)


def pace_for(
    links: Links, slot_bytes: float, load: np.ndarray, share: float, least: int = 1
) -> Pace:
    """A pace for links that carry `load` slots, with messages of about `share` seconds. One that
    takes several rounds anyway has room for at `least` so many slots, to save on latency.

    Rates seldom divide evenly, so it tries round lengths near the one asked for, and takes the one
    with which the busiest link is done first.
    """
    slot, latency = slot_bytes / links.bandwidth, links.latency
    if uniform(links):
        room = max(1, round(min(share / slot[0], load.max())))
        return Pace(np.full(len(links), room), np.ones(len(links), np.int64), slot)
    share = max(share, (load * slot).max() / MOST_ROUNDS)
    # The length that balances latency against filling the pipeline grows with latency's root.
    wanted = latency + share * np.sqrt(latency / max(latency.mean(), 1e-300))
    # Each kind of quick link proposes lengths that its own messages would fill exactly.
    kinds = np.unique(np.column_stack([slot, latency])[load > 0], axis=0)
    alone = kinds.sum(axis=1)
    lengths = {
        delay + max(1, round(share * stretch / seconds)) * seconds: None
        for seconds, delay in kinds[alone <= share + alone.min()][:16].tolist()
        for stretch in (1.0, 0.85, 1.15)
    }

    def finish(length: float) -> float:
        pace = _at(length, slot, latency, wanted)
        return float(((load / pace.room + (load > 0)) * pace.rounds).max() * length)

    length = min(lengths, key=finish)
    pace = _at(length, slot, latency, wanted)
    widened = (pace.rounds > 1) & (pace.room < least)
    rounds = np.where(widened, np.ceil((latency + least * slot) / length), pace.rounds)
    room = np.where(widened, least, pace.room)
    return Pace(room, rounds.clip(1, LONGEST).astype(np.int64), slot)


def uniform(links: Links) -> bool:
    return not (np.ptp(links.bandwidth) or np.ptp(links.latency))


def _at(length: float, slot: np.ndarray, latency: np.ndarray, wanted: np.ndarray) -> Pace:
    """For each link a message of about the `wanted` seconds, or one that is a round or two longer
    if that is far fuller."""
    length *= 1 + 1e-9
    rounds = np.maximum(np.ceil((latency + slot) / length), wanted // length).clip(1, 2**31)
    rounds = rounds + np.arange(3)[:, None]
    room = np.floor((rounds * length - latency) / slot).clip(1, 2**31)
    rate = room / rounds
    fill = (latency + room * slot) / (rounds * length)
    chosen = ((fill >= 0.9) | (rate == rate.max(axis=0))).argmax(axis=0), np.arange(len(slot))
    return Pace(room[chosen].astype(np.int64), rounds[chosen].astype(np.int64), slot)


class Sweep(NamedTuple):
    """For each chip and slot, the link between the chip and its parent, and the round in which
    the slot crosses it. The link is -1 at a root, and everywhere if nothing moves."""

    link: np.ndarray
    round: np.ndarray

    @staticmethod
    def still(shape: tuple[int, ...]) -> Sweep:
        return Sweep(np.full(shape, -1), np.zeros(shape, np.int64))

    def backwards(self, last: int) -> Sweep:
        return Sweep(self.link, last + 1 - self.round)


@dataclass(frozen=True, eq=False)
class Forest:
    """Each slot is added `up` a tree to its root, and then copied `down` one."""

    network: Network
    roots: np.ndarray
    up: Sweep
    down: Sweep

    def mirrored(self) -> Forest:
        """The sums that undo this forest's copies, over the opposite links."""
        back, (link, number) = self.network.mirror, self.down
        assert back is not None
        up = Sweep(np.where(link >= 0, back[link], -1), number).backwards(number.max())
        return replace(self, up=up, down=Sweep.still(link.shape))

    def table(self) -> np.ndarray:
        """Sends take the even rounds, which leaves the odd ones for relays to add in."""
        links, members, slots = self.network.links, self.network.members, len(self.roots)
        number, src, dst, slot = self._edges(self.down, links.dst, links.src)
        start, to = slot + slots * (src >= members), slot + slots * (dst >= members)
        return np.concatenate([self._sums(), rows(number, src, dst, start, to, WRITE)])

    def _sums(self) -> np.ndarray:
        """A relay has nothing of its own to add to. Each partial sum that reaches it gets a
        scratch slot, and the later ones are then added to the first."""
        links, members, slots = self.network.links, self.network.members, len(self.roots)
        number, src, dst, slot = self._edges(self.up, links.src, links.dst)
        relayed = np.flatnonzero(dst >= members)
        relayed = relayed[np.argsort(number[relayed], kind="stable")]
        to = slot.copy()
        to[relayed] = 2 * slots + np.arange(len(relayed))
        total = np.tile(np.arange(slots), (links.size, 1))
        total[members:] = 2 * slots + len(relayed)
        np.minimum.at(total, (dst[relayed], slot[relayed]), to[relayed])
        sends = rows(number, src, dst, total[src, slot], to, np.where(dst < members, ADD, WRITE))
        sums = rows(number + 1, dst, dst, to, total[dst, slot], ADD)
        return np.concatenate([sends, sums[to != total[dst, slot]]])

    def _edges(self, sweep: Sweep, child: np.ndarray, parent: np.ndarray) -> list[np.ndarray]:
        """Round, sender, receiver and slot of each edge that has a member beneath it."""
        links = self.network.links
        chip, slot = np.nonzero(sweep.link >= 0)
        link = sweep.link[chip, slot]
        needed = np.zeros(sweep.link.shape, bool)
        needed[: self.network.members] = True
        for _ in range(self.network.members, links.size):
            needed[parent[link[needed[chip, slot]]], slot[needed[chip, slot]]] = True
        kept = needed[child[link], slot]
        columns = 2 * sweep.round[chip, slot], links.src[link], links.dst[link], slot
        return [column[kept] for column in columns]


def rows(*columns: np.ndarray | int) -> np.ndarray:
    """Entries of one slot each, from their round, src, dst, start, to and flags."""
    number, src, dst, start, to, flags = np.broadcast_arrays(*columns)
    return np.column_stack([number, src, dst, start, start + 1, to, flags])


# When each slot crosses each link of its trees.
#
# This is list scheduling, improved by playing the forest forwards and backwards in turn, each time
# with the last play's times as priorities. Backwards, a reduction is a broadcast. A link with room
# to spare takes over a broadcast's edge from a busier one, so the plays also repair the trees.


TASKS = 600_000
"""Plays are rationed so that each stage of the search schedules about this many edges."""
DRAFT = ContextVar("draft", default=False)


@contextmanager
def drafting() -> Iterator[None]:
    """Timetables take a tenth of the plays, and may be a few percent slower. For sweeps alone."""
    token = DRAFT.set(True)
    try:
        yield
    finally:
        DRAFT.reset(token)


def quickest(forest: Forest, paces: Sequence[Pace], draft: bool) -> Forest:
    """The best timetable found. Each pace gets a short trial, and the best two more plays."""
    unlimited = replace(paces[0], room=np.full_like(paces[0].room, len(forest.roots)))
    forest = _Play(forest, unlimited, backwards=True).run(repairs=False)[1]
    plays = 0 if draft else TASKS // (2 * forest.up.link.size)
    paces = paces if plays > 2 else paces[len(paces) // 2 - 1 :][:2]
    # Copies alone are repaired going forwards, so a draft of them needs no play backwards.
    brief = 1 if draft and forest.up.link.max() < 0 else 2
    trials = [(*_improved(_staggered(forest, pace), pace, brief), pace) for pace in paces]
    trials.sort(key=lambda trial: trial[0])
    results = [trial[:2] for trial in trials]
    for _, start, pace in trials[: 0 if draft else 2 if plays > 12 else 1]:
        results.append(_improved(start, pace, min(max(plays, 2), 8)))
    return min(results, key=lambda result: result[0])[1]


def _improved(forest: Forest, pace: Pace, plays: int) -> tuple[float, Forest]:
    tried = []
    for number in range(plays):
        seconds, forest = _Play(forest, pace, backwards=number % 2 == 1).run(repairs=True)
        tried.append((seconds, forest))
    return min(tried, key=lambda pair: pair[0])


def _staggered(forest: Forest, pace: Pace) -> Forest:
    """Priorities by which the slots set off one after another, so that the first are on their way
    down while the last go up. No later play finds that order by itself."""
    if min(forest.up.link.max(), forest.down.link.max()) < 0:
        return forest
    used = np.append(forest.up.link, forest.down.link)
    load = np.bincount(used[used >= 0], minlength=len(pace.room))
    slots, rounds = len(forest.roots), int((load * pace.rounds // pace.room).max())
    lag = np.arange(slots) * rounds // slots
    up, down = (Sweep(sweep.link, sweep.round + lag) for sweep in (forest.up, forest.down))
    return replace(forest, up=up, down=down)


class _Play:
    """A cell is a chip's slot. Task c sends cell c up, and task `cells + c` brings it down."""

    def __init__(self, forest: Forest, pace: Pace, backwards: bool) -> None:
        links = forest.network.links
        self.forest, self.pace, self.backwards = forest, pace, backwards
        self.src, self.dst = (links.dst, links.src) if backwards else (links.src, links.dst)
        up, down = (forest.down, forest.up) if backwards else (forest.up, forest.down)
        self.slots, self.cells = len(forest.roots), up.link.size
        self.link = np.concatenate([up.link.ravel(), down.link.ravel()])
        before = np.concatenate([up.round.ravel(), down.round.ravel()])
        self.due = before.max() - before if backwards else before
        self.round = np.zeros_like(self.link)
        tasks = np.flatnonzero(self.link >= 0)
        order = self.link[tasks] * (self.due.max() + 1) + self.due[tasks]
        self.queue = tasks[np.argsort(order, kind="stable")]
        self.place = np.zeros_like(self.link)
        self.place[self.queue] = np.arange(len(tasks))
        self.fronts = np.searchsorted(self.link[self.queue], np.arange(len(links) + 1))
        self.backlog = np.diff(self.fronts)
        self.ready = np.zeros(len(tasks), bool)
        row, slot = self.link.reshape(-1, self.slots), np.arange(self.slots)
        self.source = ((self.src * self.slots)[row] + slot).ravel()
        self.target = ((self.dst * self.slots)[row] + slot).ravel()
        """The cell that each task reads, and the one that it fills."""
        ups, downs = np.split(tasks, [np.searchsorted(tasks, self.cells)])
        self.awaited = np.bincount(self.target[ups], minlength=self.cells)
        parents = self.source[downs]
        self.children = downs[np.argsort(parents, kind="stable")] - self.cells
        counts = np.bincount(parents, minlength=self.cells)
        self.family = np.column_stack([counts.cumsum() - counts, counts.cumsum()])
        self.has = np.zeros(self.cells, bool)
        self.lacks = down.link.ravel() >= 0
        self.whole = np.zeros(self.cells)
        """When each cell's last message arrived, in seconds."""
        self.free = np.zeros(len(links))
        self.ready[self.place[ups[self.awaited[ups] == 0]]] = True
        roots = forest.roots * self.slots + np.arange(self.slots)
        self.hold(roots[self.awaited[roots] == 0])

    def run(self, repairs: bool) -> tuple[float, Forest]:
        pace, left, number = self.pace, len(self.queue), 0
        busy = np.zeros_like(pace.rounds)
        flying: dict[int, list[np.ndarray]] = defaultdict(list)
        lockstep = pace.rounds.max() == 1  # Then every message lands in the round that sends it.
        while left:
            number += 1
            room = pace.room.copy()
            if not lockstep:
                room = np.where(busy < number, pace.tapered(self.backlog) if repairs else room, 0)
            parts = [self.take(room)]
            for _ in range(2 if repairs and self.lacks.any() else 0):
                parts.append(self.take_over(room))
                if not len(parts[-1]):
                    break
            tasks = np.concatenate(parts)
            link = self.link[tasks]
            counts = self.send(tasks, link)
            left -= len(tasks)
            if lockstep:
                self.round[tasks] = busy[link] = number
                self.land(tasks)
                continue
            rounds = pace.rounds_for(counts, self.forest.network.links.latency)
            busy[link] = lands = number + rounds[link] - 1
            self.round[tasks] = lands if self.backwards else number
            for when in np.unique(lands).tolist():
                flying[when].append(tasks[lands == when])
            if number in flying:
                self.land(np.concatenate(flying.pop(number)))
        shape = 2, -1, self.slots
        up, down = map(Sweep, self.link.reshape(shape), self.round.reshape(shape))
        if self.backwards:
            up, down = down.backwards(busy.max()), up.backwards(busy.max())
        return float(self.free.max()), replace(self.forest, up=up, down=down)

    def take(self, room: np.ndarray) -> np.ndarray:
        """The most urgent tasks that wait at each link. Uses up `room`."""
        (waiting,) = self.ready.nonzero()
        edges = waiting.searchsorted(self.fronts)
        counts = np.minimum(edges[1:] - edges[:-1], room)
        room -= counts
        self.backlog -= counts
        places = waiting[spread(np.array([edges[:-1], edges[:-1] + counts]).T)[0]]
        self.ready[places] = False
        tasks = self.queue[places]
        self.lacks[tasks[tasks >= self.cells] - self.cells] = False
        return tasks

    def take_over(self, room: np.ndarray) -> np.ndarray:
        """What links with room can do now for links that are further behind. Uses up `room`."""
        (idle,) = room.nonzero()
        has, lacks = self.has.reshape(-1, self.slots), self.lacks.reshape(-1, self.slots)
        possible = has.take(self.src[idle], axis=0) & lacks.take(self.dst[idle], axis=0)
        (found,) = possible.ravel().nonzero()
        if not len(found):
            return found
        row, slot = divmod(found, self.slots)
        link = idle[row]
        tasks = self.cells + self.dst[link] * self.slots + slot
        rounds, other = self.pace.rounds, self.link[tasks]
        behind = self.backlog * rounds / self.pace.room
        helps = (rounds[link] <= rounds[other]) & (behind[link] <= behind[other])
        link, tasks, other = link[helps], tasks[helps], other[helps]
        if not len(tasks):
            return tasks
        order = np.lexsort((self.due[tasks], -behind[other], link))
        link, tasks = link[order], tasks[order]
        fits = np.arange(len(link)) - np.searchsorted(link, link) < room[link]
        tasks, first = np.unique(tasks[fits], return_index=True)
        self.backlog -= np.bincount(self.link[tasks], minlength=len(room))
        self.link[tasks] = link = link[fits][first]
        self.source[tasks] = self.src[link] * self.slots + tasks % self.slots
        room -= np.bincount(link, minlength=len(room))
        self.lacks[tasks - self.cells] = self.ready[self.place[tasks]] = False
        return tasks

    def send(self, tasks: np.ndarray, link: np.ndarray) -> np.ndarray:
        """Returns the slots in each link's message."""
        latency = self.forest.network.links.latency
        np.maximum.at(self.free, link, self.whole[self.source[tasks]])
        counts = np.bincount(link, minlength=len(self.free))
        self.free += (counts > 0) * latency + counts * self.pace.slot_seconds
        np.maximum.at(self.whole, self.target[tasks], self.free[link])
        return counts

    def land(self, tasks: np.ndarray) -> None:
        cells = self.target[tasks]
        if len(summed := cells[tasks < self.cells]):
            np.subtract.at(self.awaited, summed, 1)
            summed = summed[self.awaited[summed] == 0]  # Twice does no harm.
            is_root = self.link[summed] < 0
            self.ready[self.place[summed[~is_root]]] = True
            cells = np.concatenate([summed[is_root], cells[tasks >= self.cells]])
        self.hold(cells)

    def hold(self, cells: np.ndarray) -> None:
        """These cells now hold their result, so their children may have it."""
        self.has[cells] = True
        children = self.children[spread(self.family.take(cells, axis=0))[0]]
        self.ready[self.place[children[self.lacks[children]] + self.cells]] = True
