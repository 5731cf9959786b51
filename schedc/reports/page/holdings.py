"""What each chip holds, found by following a sample of elements through the IR.

For each sampled element we count how many chips' inputs a chip has of it. That works at any
payload size and through any codec, where running the interpreter would not. It is a picture and
no proof: a count cannot tell one chip's contribution from another's.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import NamedTuple, assert_never

import numpy as np

from schedc.ir import ops
from schedc.ir.module import Module
from schedc.ir.program import ADD, DST, FLAGS, SRC, START, STOP, TO, Program
from schedc.ir.specs import AllGather, AllToAll, Broadcast, ReduceScatter, Reduction

SAMPLES = (64, 9)
"""How many elements to follow: the first number that fits in `MOST_COUNTS`."""
MOST_COUNTS = 1_000_000
MOST_COPIES = 2**16 - 1
"""A wrong schedule may double a count in every round."""
_GOLDEN = (5**0.5 - 1) / 2


class Output(NamedTuple):
    """An element of one chip's output."""

    spec: int
    chip: int
    element: int


class Holdings(NamedTuple):
    """`counts[frame, chip, sample]`, where frame 0 is the start, and `whole[chip, sample]`, the
    count of a finished element. The sample `included` ends up at the output that was asked for."""

    labels: list[str]
    counts: np.ndarray
    whole: np.ndarray
    included: int | None


class _TooLargeError(Exception):
    pass


def holdings(
    module: Module, chips: list[int], ends: np.ndarray, include: Output | None = None
) -> Holdings | None:
    """For these chips, after each of the rounds `ends`. None if the samples spread too far."""
    for most in SAMPLES if any(spec.size for spec in module.specs) else ():
        samples, included = _sampled(module, most, include)
        with suppress(_TooLargeError):
            follower = _Follower(module, samples, np.array(chips), ends)
            labels = [sample.label(module) for sample in samples]
            return Holdings(labels, follower.run(), follower.whole[chips], included)
    return None


class _Sample(NamedTuple):
    """An element of a spec's input: of every member of a group, or else of one `member`."""

    spec: int
    element: int
    member: int | None

    def label(self, module: Module) -> str:
        tensor = f"tensor {self.spec}, " if module.listed else ""
        member = "" if self.member is None else f" of member {self.member}"
        return f"{tensor}element {self.element:,}{member}"


def _sampled(module: Module, most: int, include: Output | None) -> tuple[list[_Sample], int | None]:
    """One from each equal part of the data, at uneven offsets so as not to beat with the shards;
    and which of them ends up at `include`."""
    topology, sizes = module.topology, []
    for spec in module.specs:
        distinct = isinstance(spec, AllGather | AllToAll)
        sizes.append(spec.size * (topology.group_size(spec.axes_in(topology)) if distinct else 1))
    firsts, total = [0, *accumulate(sizes)], sum(sizes)
    count, included = min(most, total), None
    edges = np.arange(count + 1) * total // count
    picks = edges[:-1] + (np.arange(count) * _GOLDEN % 1 * np.diff(edges)).astype(np.int64)
    if include and (wanted := firsts[include.spec] + _source(module, include)) < total:
        included = bisect_right(edges, wanted) - 1
        picks[included] = wanted
    samples = []
    for pick in picks.tolist():
        spec = module.specs[index := bisect_right(firsts, pick) - 1]
        member, element = divmod(pick - firsts[index], spec.size)
        source = spec.root if isinstance(spec, Broadcast) else member
        samples.append(_Sample(index, element, None if isinstance(spec, Reduction) else source))
    return samples, included


def _source(module: Module, output: Output) -> int:
    """Where an output element comes from, counted through the members' inputs end to end."""
    spec, topology = module.specs[output.spec], module.topology
    if not isinstance(spec, ReduceScatter | AllToAll) or output.chip not in topology.chips:
        return output.element
    axes = spec.axes_in(topology)
    shard = spec.size // topology.group_size(axes) or 1
    own = int(topology.positions(axes)[topology.chips.index(output.chip)])
    member, element = divmod(output.element, shard)
    return member * spec.size + own * shard + element


class _Held(NamedTuple):
    """Each entry says that a chip has `copies` inputs of a sample at a position of some value.
    Positions are fractional, so that they can be scaled to a payload's length and back."""

    chip: np.ndarray
    sample: np.ndarray
    position: np.ndarray
    copies: np.ndarray

    def moved(self, position: np.ndarray, kept: np.ndarray | slice = slice(None)) -> _Held:
        return _Held(self.chip[kept], self.sample[kept], position[kept], self.copies[kept])


class _Follower:
    """`seen` becomes the `counts` of the holdings. -1 marks what a frame does not change."""

    def __init__(
        self, module: Module, samples: list[_Sample], chips: np.ndarray, ends: np.ndarray
    ) -> None:
        self.module, self.samples, self.chips, self.ends = module, samples, chips, ends
        self.live = np.array(module.topology.chips)
        self.summed = np.array([sample.member is None for sample in samples])
        self.values: dict[str, _Held] = {}
        self.whole = np.ones((module.topology.size, len(samples)), np.int32)
        self.seen = np.full((len(ends) + 1, len(chips), len(samples)), -1, np.int32)
        self.seen[0] = 0

    def run(self) -> np.ndarray:
        timed = {op.name: (program, after) for op, program, after in self.module.scheduled()}
        for op in self.module.body.ops:
            if isinstance(op, ops.Collective):
                self.values[op.name] = self.collective(op, *timed[op.name])
            else:
                parts = self.inputs(op.index) if isinstance(op, ops.Input) else self.local(op)
                columns = zip(np.zeros((4, 0), np.int32), *parts, strict=True)
                self.values[op.name] = _Held(*map(np.concatenate, columns))
            if len(self.values[op.name].chip) > MOST_COUNTS:
                raise _TooLargeError
        for before, after in pairwise(self.seen):
            np.copyto(after, before, where=after < 0)
        return self.seen

    def inputs(self, index: int) -> Iterator[_Held]:
        topology, live = self.module.topology, self.live
        axes = self.module.specs[index].axes_in(topology)
        members, sizes = topology.positions(axes), topology.group_sizes(axes)
        for number, (spec, element, member) in enumerate(self.samples):
            if spec == index:
                chips = live if member is None else live[members == member]
                self.whole[live, number] = sizes if member is None else 1
                self.seen[0, :, number] = np.isin(self.chips, chips)
                yield _Held(*np.broadcast_arrays(chips, number, element + 0.5, 1))

    def local(self, op: ops.Local) -> Iterator[_Held]:
        """What each operand gives to the result."""
        size = self.module.types[op.name].size
        offset = -op.start if isinstance(op, ops.Slice) else 0
        for arg in op.args if isinstance(op, ops.Concat | ops.Add) else op.args[:1]:
            held, length = self.values[arg], self.module.types[arg].size
            match op:
                case ops.Pad() | ops.Slice() | ops.Concat():
                    row, at = np.divmod(held.position, length // op.rows or 1)
                    at, offset, width = at + offset, offset + length // op.rows, size // op.rows
                    yield held.moved(row * width + at, (at >= 0) & (at < width))
                case ops.Transpose():
                    targets, block = np.argsort(op.sources()), size // math.prod(op.shape)
                    source, at = np.divmod(held.position, block or 1)
                    yield held.moved(targets[source.astype(np.int64)] * block + at)
                case ops.Fold() | ops.Cast() | ops.Scale() | ops.Add():
                    yield held.moved(held.position % size)
                case ops.Compress() | ops.Decompress() | ops.Apply() | ops.Expand() | ops.Embed():
                    yield held.moved(held.position * (size / (length or 1)))
                case ops.Input() | ops.State() | ops.Error():
                    pass
                case _:
                    assert_never(op)

    def collective(self, op: ops.Collective, program: Program, after: int) -> _Held:
        topology, held = self.module.topology, self.values[op.args[0]]
        groups, width = topology.groups(op.axes), self.module.width(op)
        shard, own = width // groups.shape[1], np.zeros(topology.size)
        own[self.live] = topology.positions(op.axes) * shard
        if isinstance(op, ops.AllGather):
            held = held.moved(held.position + own[held.chip])
        buffers = _Buffers(topology.size, held)
        for number, entries in program.by_round() if len(held.chip) else ():
            touched = buffers.exchange(program, entries, groups, program.unit(width))
            self.note(op, buffers, touched[self.chips], after + number)
        chip, place = np.nonzero(buffers.counts)
        counts = buffers.counts[chip, place]
        held = _Held(chip, buffers.sample[place], buffers.position[place], counts)
        at = held.position - own[chip] if isinstance(op, ops.ReduceScatter) else held.position
        return held.moved(at, (at >= 0) & (at < self.module.types[op.name].size))

    def note(self, op: ops.Collective, buffers: _Buffers, touched: np.ndarray, number: int) -> None:
        """Record what the drawn chips have, after a round, of the samples that it wrote to."""
        counts = buffers.counts[self.chips]
        _, firsts, which = np.unique(buffers.sample, return_index=True, return_inverse=True)
        most = np.maximum.reduceat(counts, firsts, axis=1)
        if isinstance(op, ops.AllGather):  # Its inputs lie side by side until they are added up.
            inputs = self.summed[buffers.sample] & (buffers.position < self.module.width(op))
            most = np.maximum(most, np.add.reduceat(counts * inputs, firsts, axis=1))
        chip, place = np.nonzero(touched)
        frame = self.seen[np.searchsorted(self.ends, number) + 1]
        frame[chip, buffers.sample[place]] = most[chip, which[place]]


class _Buffers:
    """`counts[chip, place]` while a table runs. A place has a `sample`, ascending, and a
    `position`."""

    def __init__(self, chips: int, held: _Held) -> None:
        self.sample, self.position = np.zeros(0, np.int64), np.zeros(0)
        self.counts = np.zeros((chips, 0), np.int32)
        places = self.places(held.sample, held.position)
        np.add.at(self.counts, (held.chip, places), held.copies)

    def places(self, sample: np.ndarray, position: np.ndarray) -> np.ndarray:
        """The numbers of these places. Making room for new ones renumbers the others."""
        known = len(self.sample)
        sample, position = np.append(self.sample, sample), np.append(self.position, position)
        keys = sample << 56 | position.astype(np.int64)
        _, first, number = np.unique(keys, return_index=True, return_inverse=True)
        if len(self.counts) * len(first) > MOST_COUNTS:
            raise _TooLargeError
        counts = np.zeros((len(self.counts), len(first)), np.int32)
        counts[:, number[:known]] = self.counts
        self.sample, self.position, self.counts = sample[first], position[first], counts
        return number[known:]

    def exchange(
        self, program: Program, entries: np.ndarray, groups: np.ndarray, unit: int
    ) -> np.ndarray:
        """Plays one round, and says which counts it wrote to."""

        def covered(entries: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
            """Each entry with each place in its range that begins at the column `first`."""
            slot = self.position // unit
            offset = (slot % program.slots if program.shifts else slot) - entries[:, [first]]
            length = entries[:, [STOP]] - entries[:, [START]]
            entry, place = np.nonzero((offset >= 0) & (offset < length))
            return entries[entry], place

        def cells(members: np.ndarray, place: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """The index of those members' counts at those places, in every group."""
            if program.shifts:
                lane = (self.position[place] // (unit * program.slots)).astype(np.int64)
                members = program.shifts.add(members, lane)
            return members[:, None] if program.mesh else groups.T[members], place[:, None]

        sends, place = covered(entries, START)
        sent = self.counts[cells(sends[:, SRC], place)]
        sends, place, sent = (array[sent.any(axis=1)] for array in (sends, place, sent))
        if (shift := (sends[:, TO] - sends[:, START]) * unit).any():
            place = self.places(self.sample[place], self.position[place] + shift)
        writes, lost = covered(entries[entries[:, FLAGS] & ADD == 0], TO)
        received, overwritten = cells(sends[:, DST], place), cells(writes[:, DST], lost)
        touched = np.zeros(self.counts.shape, bool)
        touched[overwritten] = self.counts[overwritten] > 0
        np.logical_or.at(touched, received, sent > 0)
        self.counts[overwritten] = 0
        np.add.at(self.counts, received, sent)
        np.minimum(self.counts, MOST_COPIES, out=self.counts)
        return touched
