"""The routes of a fused kernel's stripes: a gather along one axis after another.

Each stripe takes the axes in an order of its own, its colour, so that all links carry alike. It
lies in VMEM in that order, which makes every message one DMA. A scatter sends a gather's messages
backwards. Only one chip of each role is planned; ir/device/fused.py explains the words.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from schedc.ir.device.fused import Job


class Line(NamedTuple):
    """An axis of a group. All chips of a ring are alike, as are mirror images on a line."""

    length: int
    wraps: bool
    bandwidth: float
    latency: float

    def seen(self, chip: int, other: int) -> int:
        """Where one chip has another. Where it has itself is its role."""
        if self.wraps:
            return (other - chip) % self.length
        mirrored = self.length % 2 == 0 and 2 * chip >= self.length
        return self.length - 1 - other if mirrored else other

    def hops(self, chip: int, turn: int) -> Iterator[tuple[int, int, int]]:
        """Each step in which a chip passes a block on, with its peer and the block's owner. The
        block from across an even ring goes the way of `turn`."""
        for way in 1, -1:
            if self.wraps:
                steps = (self.length - (way != turn)) // 2
            elif 0 <= chip + way < self.length:
                steps = chip + 1 if way > 0 else self.length - chip
            else:
                continue
            for step in range(steps):
                yield step, (chip + way) % self.length, (chip - way * step) % self.length


class Link(NamedTuple):
    """From role `src` to role `dst`, which have each other at the places `peer` and `caller`."""

    src: int
    peer: int
    dst: int
    caller: int
    line: Line

    @property
    def back(self) -> Link:
        return Link(self.dst, self.caller, self.src, self.peer, self.line)


class Message(NamedTuple):
    """`first` is where the blocks lie in the sender's stripe, and `lands` in the receiver's."""

    round: int
    link: Link
    first: int
    lands: int
    blocks: int


@dataclass(frozen=True, eq=False)
class Colour:
    layout: tuple[int, ...]
    messages: tuple[Message, ...]

    def pieces(self, most: int) -> Iterator[tuple[Message, float]]:
        """A gather's messages, cut to size, each with how far through the stripe it is."""
        rounds = self.messages[-1].round + 1
        for round_, link, first, lands, count in self.messages:
            for at in range(0, count, most):
                piece = Message(round_, link, first + at, lands + at, min(most, count - at))
                yield piece, (round_ + (at + piece.blocks) / count) / rounds

    def backwards(self, most: int, group: int) -> Iterator[tuple[Message, int, float]]:
        """A scatter's, each also with the blocks that it adds to. A partial sum lands where the
        next will be made, or past the stripe if something else will be there first."""
        spare: dict[int, int] = defaultdict(lambda: len(self.layout))
        taken: set[tuple[int, int]] = set()
        for (round_, link, first, lands, count), progress in reversed([*self.pieces(most)]):
            wanted, at = {(link.src, block) for block in range(first, first + count)}, first
            if first % group or count % group or wanted & taken:
                at, spare[link.src] = spare[link.src], spare[link.src] + count
            taken |= wanted
            yield Message(round_, link.back, lands, at, count), first, 1 - progress


class Group:
    """The chips of one group, in row-major order, as a product of lines."""

    def __init__(self, job: Job) -> None:
        topology = job.topology
        self.lines: list[Line] = []
        coordinates: list[list[tuple[int, ...]]] = []
        for axis in map(topology.axis, job.axes):
            length, rates = topology.dims[axis], (topology.bandwidth[axis], topology.latency[axis])
            twisted = bool(topology.twist) and any(topology.twist[axis])
            wraps = topology.wrap[axis] and length > 2 and not twisted
            if wraps and length == 4:  # As a square it takes two messages, not three.
                self.lines += [Line(2, False, *rates)] * 2
                coordinates.append([(0, 0), (0, 1), (1, 1), (1, 0)])
            elif length > 1:
                self.lines.append(Line(length, wraps, *rates))
                coordinates.append([(i,) for i in range(length)])
        self.points = [sum(parts, ()) for parts in itertools.product(*coordinates)]
        self.shape = tuple(line.length for line in self.lines)
        self.size = len(self.points)

    @cached_property
    def places(self) -> np.ndarray:
        """The place at which each chip has each other."""
        seen = []
        for line, at in zip(self.lines, np.array(self.points).T, strict=True):
            ends = range(line.length)
            seen.append(np.array([[line.seen(a, b) for b in ends] for a in ends])[np.ix_(at, at)])
        return np.ravel_multi_index(seen, self.shape)

    @cached_property
    def roles(self) -> list[int]:
        """A role is named by the place at which its chips have themselves."""
        return np.unique(self.places.diagonal()).tolist()

    @cached_property
    def colours(self) -> list[Colour]:
        axes = list(range(len(self.lines)))
        rotations = [tuple(axes[first:] + axes[:first]) for first in axes]
        both_ways = [*rotations, *(order[::-1] for order in rotations)]
        orders = itertools.permutations(axes) if len(axes) <= 4 else both_ways
        turns = (1, -1) if any(line.wraps for line in self.lines) else (1,)
        return [self._colour(order, turn) for order in orders for turn in turns]

    @cached_property
    def links(self) -> dict[int, list[Link]]:
        """Those that leave each role."""
        links = sorted({message.link for message in self.colours[0].messages})
        return {role: [link for link in links if link.src == role] for role in self.roles}

    def balanced(self, stripes: int) -> list[Colour]:
        """A colour for each stripe: the one that leaves the busiest links lightest."""
        links = list(itertools.chain(*self.links.values()))
        loads = np.zeros((len(self.colours), len(links)))
        for load, colour in zip(loads, self.colours, strict=True):
            for message in colour.messages:
                load[links.index(message.link)] += message.blocks / message.link.line.bandwidth
        loads, total, chosen = np.rint(loads / loads.max() * 1e6), np.zeros(len(links)), []
        for _ in range(stripes):
            best = np.lexsort(np.sort(total + loads).T)[0]
            total += loads[best]
            chosen.append(self.colours[best])
        return chosen

    def _colour(self, order: tuple[int, ...], turn: int) -> Colour:
        layout = np.arange(self.size).reshape(self.shape).transpose(order[::-1]).ravel().tolist()
        position, messages, count, rounds = np.argsort(layout).tolist(), [], 1, 0
        for axis in order:
            line, stride = self.lines[axis], math.prod(self.shape[axis + 1 :])
            for role in self.roles:
                chip = role // stride % line.length
                start = position[role] - position[role] % (count * line.length)
                for step, peer, owner in line.hops(chip, turn):
                    ends = chip, peer, line.seen(peer, peer), line.seen(peer, chip)
                    src, there, dst, here = (role + (end - chip) * stride for end in ends)
                    link = Link(src, there, dst, here, line)
                    first, lands = start + owner * count, start + line.seen(peer, owner) * count
                    messages.append(Message(rounds + step, link, first, lands, count))
            count, rounds = count * line.length, max(message.round for message in messages) + 1
        return Colour(tuple(layout), tuple(sorted(messages)))


@lru_cache(256)
def slot_size(group: Group, gathers: bool, piece: int, size: int) -> tuple[int, int]:
    """The most blocks that a stripe takes in VMEM, and the most messages that a chip gets of it."""
    blocks, most = group.size, 0
    for colour in group.colours:
        listed = colour.pieces(piece) if gathers else colour.backwards(piece, size)
        messages = [entry[0] for entry in listed]
        blocks = max(blocks, *(message.lands + message.blocks for message in messages))
        most = max(most, *Counter(message.link.dst for message in messages).values())
    return blocks, most
