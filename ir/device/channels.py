"""A step program as a table of moves, each on a channel. A channel is one `ppermute`.

XLA needs the pairs and the size of each `ppermute` at compile time. So the rounds of a program
fall into a few shapes, each a set of channels, and all else is data in tables.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from schedc.ir.program import DST, ENCODE, FLAGS, SRC, START, STOP, TO, Program, spread
from schedc.topology.topology import Axes, Topology


class Moves(NamedTuple):
    """Columns of equal length. A move takes `length` slots from `start` on `src` to `to` on `dst`.

    With shifts, `src` and `dst` are points of the ring; in a mesh program, rows of live chips.
    """

    round: np.ndarray
    src: np.ndarray
    dst: np.ndarray
    channel: np.ndarray
    start: np.ndarray
    to: np.ndarray
    length: np.ndarray
    flags: np.ndarray


class Channel(NamedTuple):
    """One `ppermute`, of `slots` of the program's slots, between pairs of its members.

    With shifts there is one pair, which stands for all its shifts.
    """

    senders: tuple[int, ...]
    receivers: tuple[int, ...]
    slots: int
    encoded: bool


@dataclass(frozen=True, eq=False)
class MoveTable:
    """Each of its `slots` is `grain` of the program's. With shifts, `members` is None.

    `shapes` has an entry for each round with moves. Rounds of one shape share their channels.
    `players` has the member of the program that each number in `src` and `dst` stands for.
    """

    name: str
    slots: int
    grain: int
    members: int | None
    players: np.ndarray
    shapes: np.ndarray
    moves: Moves

    @property
    def rounds(self) -> int:
        return len(self.shapes)

    @cached_property
    def steps(self) -> np.ndarray:
        """For each move, how many rounds with moves come before its own."""
        return np.unique(self.moves.round, return_inverse=True)[1]

    @cached_property
    def widths(self) -> np.ndarray:
        """How many channels each shape has."""
        return _by_key(np.maximum, self.shapes[self.steps], self.moves.channel + 1)

    @cached_property
    def channels(self) -> list[list[Channel]]:
        """Those of each shape. A `ppermute` is as long as its longest message."""
        moves, members, width = self.moves, self.members or 1, self.widths.max()
        sender, key = moves.src % members, self.shapes[self.steps] * width + moves.channel
        messages = (self.steps * width + moves.channel) * members + sender
        message = np.unique(messages, return_inverse=True)[1]
        sizes = _by_key(np.maximum, key, _by_key(np.add, message, moves.length)[message]).tolist()
        firsts = np.unique(key * members + sender, return_index=True)[1]
        channels: list[list[Channel]] = [[] for _ in self.widths]
        for own in np.split(firsts, np.flatnonzero(np.diff(key[firsts])) + 1):
            src, dst = (tuple(self.players[end[own]].tolist()) for end in (moves.src, moves.dst))
            slots, encoded = sizes[key[own[0]]] * self.grain, bool(moves.flags[own[0]] & ENCODE)
            channels[key[own[0]] // width].append(Channel(src, dst, slots, encoded))
        return channels

    @cached_property
    def arrivals(self) -> int:
        """Summed over the rounds, the most moves that one chip applies."""
        members = self.members or 1
        keys, counts = np.unique(
            self.steps * members + self.moves.dst % members, return_counts=True
        )
        return int(_by_key(np.maximum, keys // members, counts).sum())


def _by_key(combine: np.ufunc, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each number up to the largest key, its values combined, starting from 0."""
    totals = np.zeros(keys.max() + 1, np.int64)
    combine.at(totals, keys, values)
    return totals


MOST_CHANNELS = 72
"""Up to so many `ppermute`s in a loop, rounds get shapes of their own rather than padding."""

_LOCAL, _ROUTED = -2, -1
"""Kinds of route, besides the links, which are numbered by speed."""


def move_table(topology: Topology, program: Program, axes: Axes, looped: bool) -> MoveTable | None:
    """None if nothing moves. Unless `looped`, no message is longer than its round needs."""
    table = program.table
    if program.mesh:
        table = table[~np.isin(table[:, [SRC, DST]], topology.failed_chips).any(axis=1)]
    if not len(table):
        return None
    # A codec sees each slot as a row, so only exact programs can have larger ones.
    bounds = np.append(table[:, [START, STOP, TO]], program.slots)
    grain = 1 if program.lossy else int(np.gcd.reduce(bounds))
    number, src, dst, start, stop, to, flags = table.T
    start, to, length = start // grain, to // grain, (stop - start) // grain

    steps = np.unique(number, return_inverse=True)[1]
    routes = _Routes(program, topology, axes, table)
    shapes, channel = _assign(routes, steps, length, looped=looped)
    players = np.array(topology.chips) if program.mesh else np.arange(program.members)
    if program.shifts and program.shifts.order:
        players = np.array(program.shifts.order)
    order = np.argsort(players)
    src, dst = order[np.searchsorted(players, [src, dst], sorter=order)]
    members = None if program.shifts else len(players)
    moves = _windowed(Moves(number, src, dst, channel, start, to, length, flags))
    return MoveTable(program.name, program.slots // grain, grain, members, players, shapes, moves)


class _Routes:
    """The distinct (sender, receiver, encoded) of a table. With shifts every sender is member 0.

    `of_entry` is each entry's route. Routes of one `direction` never share a sender or receiver.
    """

    def __init__(self, program: Program, topology: Topology, axes: Axes, table: np.ndarray) -> None:
        src, dst, members = table[:, SRC], table[:, DST], program.members
        if program.shifts:
            src, dst = np.zeros_like(src), program.shifts.subtract(dst, src)
        keys = (src * members + dst) * 2 + (table[:, FLAGS] & ENCODE != 0)
        distinct, self.of_entry = np.unique(keys, return_inverse=True)
        self.src, self.dst, self.encoded = np.unravel_index(distinct, (members, members, 2))

        chips = np.arange(members) if program.mesh else topology.groups(axes)[0]
        here, there = chips[self.src], chips[self.dst]
        speeds = np.unique(topology.links.bandwidth, return_inverse=True)[1]
        self.kind = np.append(speeds, _ROUTED)[topology.links.find(here, there)]
        self.kind[here == there] = _LOCAL
        dims = topology.dims
        apart = np.subtract(np.unravel_index(there, dims), np.unravel_index(here, dims))
        self.direction = np.ravel_multi_index(tuple(apart), dims, mode="wrap")

    def colours(self, loads: np.ndarray, used: np.ndarray) -> np.ndarray:
        """A channel for each route that is `used`: first fit, by direction, the heaviest first.

        Slow and fast links share no channel, or the fast ones would wait.
        """
        heaviest = _by_key(np.maximum, self.direction[used], loads)
        order = np.lexsort((self.direction[used], -heaviest[self.direction[used]]))
        columns = self.src, self.dst, self.kind, self.encoded
        busy: dict[tuple[int, ...], int] = {}
        numbers: dict[tuple[int, ...], int] = {}
        channels = np.empty(len(used), np.int64)
        for index, (src, dst, *pool) in zip(
            order.tolist(), np.column_stack(columns)[used[order]].tolist(), strict=True
        ):
            ends = (0, src, *pool), (1, dst, *pool)
            taken = busy.get(ends[0], 0) | busy.get(ends[1], 0)
            free = ~taken & (taken + 1)
            busy.update({end: busy.get(end, 0) | free for end in ends})
            channels[index] = numbers.setdefault((free, *pool), len(numbers))
        return channels


def _assign(
    routes: _Routes, steps: np.ndarray, length: np.ndarray, *, looped: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each round's shape and each entry's channel."""
    count = len(routes.src)
    messages, message = np.unique(steps * count + routes.of_entry, return_inverse=True)
    step, route = np.divmod(messages, count)
    load = _by_key(np.add, message, length)
    options = list(_groupings(routes, step, route, load, looped=looped))
    sizes = [_channels_needed(routes, shapes[step], route) for shapes in options]
    allowed = max(MOST_CHANNELS, 2 * min(sizes))
    shapes = next(shapes for shapes, size in zip(options, sizes, strict=True) if size <= allowed)

    uses, use = np.unique(shapes[step] * count + route, return_inverse=True)
    most = _by_key(np.maximum, use, load)
    edges = np.searchsorted(uses, np.arange(1, shapes.max() + 1) * count)
    parts = zip(np.split(most, edges), np.split(uses % count, edges), strict=True)
    channels = np.concatenate([routes.colours(loads, used) for loads, used in parts])
    return shapes, channels[use][message]


def _groupings(
    routes: _Routes, step: np.ndarray, route: np.ndarray, load: np.ndarray, *, looped: bool
) -> Iterator[np.ndarray]:
    """Ways to give each round a shape, from the most faithful to the most compact.

    A round lasts as long as its longest message on each kind of link, so padding the others up to
    that costs no time. A routed message takes links from others, so it is best never added.
    """
    edges = np.flatnonzero(np.diff(step)) + 1
    if not looped:
        rounds = np.split(np.column_stack([route, load]), edges)
        yield _numbered([messages.tobytes() for messages in rounds])
        return
    longest = np.zeros((step[-1] + 1, routes.kind.max() - _LOCAL + 1))
    np.maximum.at(longest, (step, routes.kind[route] - _LOCAL), load)
    routed = [own[routes.kind[own] == _ROUTED].tobytes() for own in np.split(route, edges)]
    for ratio in 1.02, 1.1, 1.25, 1.5, 2, 4:
        levels = np.ceil(np.log(longest + 0.5) / np.log(ratio))
        yield _numbered([(row.tobytes(), own) for row, own in zip(levels, routed, strict=True)])
    for ratio in 1.1, 2, 2.0**64:
        yield _numbered(np.floor(np.log(longest.max(axis=1)) / np.log(ratio)).tolist())


def _numbered(keys: list[object]) -> np.ndarray:
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _channels_needed(routes: _Routes, shape: np.ndarray, route: np.ndarray) -> int:
    """At least: summed over the shapes, the most routes that leave or reach one member."""
    count, members = len(routes.src), max(routes.src.max(), routes.dst.max()) + 1
    shape, route = np.divmod(np.unique(shape * count + route), count)
    most = np.zeros(shape.max() + 1, np.int64)
    for ends in routes.src, routes.dst:
        keys, degrees = np.unique(shape * members + ends[route], return_counts=True)
        np.maximum.at(most, keys // members, degrees)
    return int(most.sum())


def _windowed(moves: Moves) -> Moves:
    """The moves, with the long ones cut up. Each costs a chip as much as the longest does."""
    lengths, counts = np.unique(moves.length, return_counts=True)
    mean = np.average(lengths, weights=counts)
    options = {*np.quantile(lengths, np.linspace(0, 1, 33), method="nearest").tolist(), int(mean)}
    window = min(sorted(options), key=lambda w: (-(-lengths // w) * counts).sum() * (w + mean))
    pieces = -(-moves.length // window)
    cut = Moves(*(column.repeat(pieces) for column in moves))
    done = spread(np.column_stack([0 * pieces, pieces]))[0] * window
    length = np.minimum(cut.length - done, window)
    return cut._replace(start=cut.start + done, to=cut.to + done, length=length)
