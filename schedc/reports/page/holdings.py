"""What each chip holds, found by following a sample of elements through the IR.

For each sampled element we count how many chips' inputs a chip has of it. That works at any
payload size and through any codec, where running the interpreter would not. It is a picture and
no proof: a count cannot tell one chip's contribution from another's.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple, assert_never

import numpy as np
from numpy.typing import ArrayLike

from schedc.ir import ops
from schedc.ir.analysis.timeline import scheduled
from schedc.ir.module import Module
from schedc.ir.program import ADD, DST, FLAGS, SRC, START, STOP, TO, Program
from schedc.ir.specs import AllGather, AllToAll, Broadcast, ReduceScatter, Reduction

SAMPLES = (64, 9)
"""How many elements to follow: the first number that fits in `MOST_COUNTS`."""
MOST_COUNTS = 1_000_000
MOST_COPIES = 2**16 - 1
"""A wrong schedule may double a count in every round."""
_GOLDEN = (5**0.5 - 1) / 2
_HELD = np.dtype([("chip", "i4"), ("sample", "i4"), ("position", "f8"), ("count", "i4")])
"""A chip has `count` inputs of a sample at a position of some value. Positions are fractional, so
that they can be scaled to a payload's length and back."""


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
            counts = _Follower(module, samples, chips, ends).run()
            whole = np.transpose([sample.whole[chips] for sample in samples])
            return Holdings([sample.label for sample in samples], counts, whole, included)
    return None


class _Sample:
    """An element of a spec's input: of every chip if those are `summed`, or else of one member of
    each group. `offset` counts through the members' inputs end to end."""

    def __init__(self, module: Module, index: int, offset: int) -> None:
        spec, topology = module.specs[index], module.topology
        axes, live = spec.axes_in(topology), np.array(topology.chips)
        member, self.element = divmod(offset, spec.size)
        self.spec, self.summed = index, isinstance(spec, Reduction)
        self.label = f"{f'tensor {index}, ' if module.listed else ''}element {self.element:,}"
        self.chips, self.whole = live, np.ones(topology.size, np.int32)
        if self.summed:
            self.whole[live] = topology.group_sizes(axes)
        else:
            member = spec.root if isinstance(spec, Broadcast) else member
            self.chips = live[topology.positions(axes) == member]
            self.label += f" of member {member}"


def _sampled(module: Module, most: int, include: Output | None) -> tuple[list[_Sample], int | None]:
    """One from each equal part of the data, at uneven offsets so as not to beat with the shards;
    and which of them ends up at `include`."""
    topology, sizes = module.topology, []
    for spec in module.specs:
        distinct = isinstance(spec, AllGather | AllToAll)
        sizes.append(spec.size * (topology.group_size(spec.axes_in(topology)) if distinct else 1))
    firsts, total = np.cumsum([0, *sizes]), sum(sizes)
    count, included = min(most, total), None
    edges = np.arange(count + 1) * total // count
    picks = edges[:-1] + (np.arange(count) * _GOLDEN % 1 * np.diff(edges)).astype(np.int64)
    if include and (wanted := firsts[include.spec] + _source(module, include)) < total:
        included = int(np.searchsorted(edges, wanted, side="right")) - 1
        picks[included] = wanted
    specs = np.searchsorted(firsts, picks, side="right") - 1
    places = zip(specs.tolist(), (picks - firsts[specs]).tolist(), strict=True)
    return [_Sample(module, *place) for place in places], included


def _source(module: Module, output: Output) -> int:
    """The offset from which an output element comes."""
    spec, topology = module.specs[output.spec], module.topology
    if not isinstance(spec, ReduceScatter | AllToAll) or output.chip not in topology.chips:
        return output.element
    axes = spec.axes_in(topology)
    shard = spec.size // topology.group_size(axes) or 1
    own = int(topology.positions(axes)[topology.chips.index(output.chip)])
    member, element = divmod(output.element, shard)
    return member * spec.size + own * shard + element


def _held(*columns: ArrayLike) -> np.ndarray:
    return np.rec.fromarrays(np.broadcast_arrays(*columns), _HELD).view(np.ndarray)


class _Follower:
    """`seen` becomes the `counts` of the holdings. -1 marks what a frame does not change."""

    def __init__(
        self, module: Module, samples: list[_Sample], chips: list[int], ends: np.ndarray
    ) -> None:
        self.module, self.samples, self.chips, self.ends = module, samples, chips, ends
        self.summed = np.array([sample.summed for sample in samples])
        self.values: dict[str, np.ndarray] = {}
        self.seen = np.full((len(ends) + 1, len(chips), len(samples)), -1, np.int32)
        self.seen[0] = np.transpose([np.isin(chips, sample.chips) for sample in samples])

    def run(self) -> np.ndarray:
        timed = {op.name: (program, after) for op, program, after in scheduled(self.module)}
        for op in self.module.body.ops:
            if isinstance(op, ops.Collective):
                self.values[op.name] = self.collective(op, *timed[op.name])
            else:
                self.values[op.name] = np.concatenate([np.empty(0, _HELD), *self.local(op)])
            if len(self.values[op.name]) > MOST_COUNTS:
                raise _TooLargeError
        for before, after in pairwise(self.seen):
            np.copyto(after, before, where=after < 0)
        return self.seen

    def local(self, op: ops.Local) -> Iterator[np.ndarray]:
        """What each operand gives to the result."""
        if isinstance(op, ops.Input):
            own = ((n, sample) for n, sample in enumerate(self.samples) if sample.spec == op.index)
            yield from (_held(sample.chips, n, sample.element + 0.5, 1) for n, sample in own)
        size = self.module.types[op.name].size
        offset = -op.start if isinstance(op, ops.Slice) else 0
        for arg in op.args if isinstance(op, ops.Concat | ops.Add) else op.args[:1]:
            held, length = self.values[arg].copy(), self.module.types[arg].size
            match op:
                case ops.Pad() | ops.Slice() | ops.Concat():
                    row, at = np.divmod(held["position"], length // op.rows or 1)
                    at, offset, width = at + offset, offset + length // op.rows, size // op.rows
                    held["position"] = row * width + at
                    held = held[(at >= 0) & (at < width)]
                case ops.Transpose():
                    targets, block = np.argsort(op.sources()), size // math.prod(op.shape)
                    source, at = np.divmod(held["position"], block or 1)
                    held["position"] = targets[source.astype(np.int64)] * block + at
                case ops.Fold():
                    held["position"] %= size
                case ops.Compress() | ops.Decompress() | ops.Apply() | ops.Expand() | ops.Embed():
                    held["position"] *= size / (length or 1)
                case ops.Input() | ops.State() | ops.Error():
                    return
                case ops.Cast() | ops.Scale() | ops.Add():
                    pass
                case _:
                    assert_never(op)
            yield held

    def collective(self, op: ops.Collective, program: Program, after: int) -> np.ndarray:
        topology, held = self.module.topology, self.values[op.args[0]].copy()
        groups, width = topology.groups(op.axes), self.module.width(op)
        shard, own = width // groups.shape[1], np.zeros(topology.size)
        own[list(topology.chips)] = topology.positions(op.axes) * shard
        if isinstance(op, ops.AllGather):
            held["position"] += own[held["chip"]]
        buffers = _Buffers(topology.size, held)
        for number, entries in program.by_round() if len(held) else ():
            touched = buffers.exchange(program, entries, groups, program.unit(width))
            self.note(op, buffers, touched[self.chips], after + number)
        chip, place = np.nonzero(buffers.counts)
        counts = buffers.counts[chip, place]
        held = _held(chip, buffers.sample[place], buffers.position[place], counts)
        if isinstance(op, ops.ReduceScatter):
            held["position"] -= own[chip]
        return held[(held["position"] >= 0) & (held["position"] < self.module.types[op.name].size)]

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

    def __init__(self, chips: int, held: np.ndarray) -> None:
        self.sample, self.position = np.zeros(0, np.int64), np.zeros(0)
        self.counts = np.zeros((chips, 0), np.int32)
        places = self.places(held["sample"], held["position"])
        np.add.at(self.counts, (held["chip"], places), held["count"])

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

        def covered(entries: np.ndarray, first: int) -> tuple[np.ndarray, ...]:
            """Each entry with each place in its range that begins at the column `first`, and its
            senders and receivers there."""
            slot = (self.position // unit).astype(np.int64)
            lane, slot = np.divmod(slot, program.slots) if program.shifts else (slot * 0, slot)
            offset, length = slot - entries[:, [first]], entries[:, [STOP]] - entries[:, [START]]
            entry, place = np.nonzero((offset >= 0) & (offset < length))
            ends = entries[entry][:, [SRC, DST]].T
            if program.shifts:
                ends = program.shifts.add(ends, lane[place])
            return entries[entry], place, *(ends[..., None] if program.mesh else groups.T[ends])

        sends, place, senders, receivers = covered(entries, START)
        sent = self.counts[senders, place[:, None]]
        kept = sent.any(axis=1)
        sends, place, receivers, sent = sends[kept], place[kept], receivers[kept], sent[kept]
        if (shift := (sends[:, TO] - sends[:, START]) * unit).any():
            place = self.places(self.sample[place], self.position[place] + shift)
        _, lost, _, losers = covered(entries[entries[:, FLAGS] & ADD == 0], TO)
        touched = np.zeros(self.counts.shape, bool)
        touched[losers, lost[:, None]] = self.counts[losers, lost[:, None]] > 0
        np.logical_or.at(touched, (receivers, place[:, None]), sent > 0)
        self.counts[losers, lost[:, None]] = 0
        np.add.at(self.counts, (receivers, place[:, None]), sent)
        np.minimum(self.counts, MOST_COPIES, out=self.counts)
        return touched
