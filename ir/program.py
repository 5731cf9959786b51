"""Step programs: how one group carries out one collective op, round by round."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from schedc.ir.inference import BadPartError, require
from schedc.support import limits
from schedc.topology.links import Shifts

ROUND, SRC, DST, START, STOP, TO, FLAGS = range(7)
"""The columns of a table."""

WRITE, ADD, ENCODE, BANK = 0, 1, 2, 4
"""Flags. ADD combines with what the receiver holds. ENCODE sends each slot through the op's codec,
and BANK makes the sender keep the error of that."""


@dataclass(frozen=True, eq=False)
class Program:
    """A table of entries (round, src, dst, start, stop, to, flags), with rounds counted from 1.

    Each member has one buffer of equal slots. The first `slots` hold the op's data, in place: a
    ReduceScatter leaves its result in the member's own shard, and an AllGather finds its operand
    there. Slots past them are scratch. An entry reads slots [start:stop] of member `src` as they
    stood when the round began, and writes or adds them at slot `to` of member `dst`.

    With `shifts`, the table describes shard 0 alone, cut into `slots` slots, and shard k does the
    same with every member shifted by k. With `mesh`, the members are all the topology's chips by
    number, so that a group may relay through the others. With `routed`, members need not be
    neighbours.
    """

    name: str
    members: int
    slots: int
    table: np.ndarray | Any
    """An array, once made. The type says `Any` since any rows of numbers may be given."""
    shifts: Shifts | None = None
    mesh: bool = False
    routed: bool = False

    def __post_init__(self) -> None:
        rows = np.asarray(self.table, np.int64).reshape(-1, 7)
        limits.enforce("sends", len(rows), limits.SENDS)
        rows = rows[np.argsort(rows[:, ROUND], kind="stable")]
        rows.flags.writeable = False
        object.__setattr__(self, "table", rows)
        self._check()

    @property
    def rounds(self) -> int:
        return int(self.table[-1, ROUND]) if len(self.table) else 0

    @cached_property
    def extent(self) -> int:
        """The slots in a member's buffer, scratch included; with shifts, in one shard."""
        _, _, _, start, stop, to, _ = self.table.T
        return int(np.maximum(stop, to + stop - start).max(initial=self.slots))

    @property
    def lanes(self) -> int:
        """How many times one group runs the table at once."""
        return self.members if self.shifts else 1

    @cached_property
    def lossy(self) -> bool:
        return bool((self.table[:, FLAGS] & ENCODE).any())

    @cached_property
    def cells(self) -> Cells:
        _, src, dst, start, stop, to, _ = self.table.T
        stride = self.extent + 1
        ends = [src * stride + start, src * stride + stop]
        ends += [dst * stride + to, dst * stride + to + stop - start]
        keys, index = np.unique(np.stack(ends, axis=1), return_inverse=True)
        index = index.reshape(-1, 4)
        return Cells(*divmod(keys, stride), index[:, :2], index[:, 2:])

    def unit(self, width: int) -> int:
        """The elements in a slot, where the op's data has `width` elements."""
        return width // (self.slots * self.lanes)

    def by_round(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each round that has entries, with them."""
        return by_round(self.table)

    def chips(self, groups: np.ndarray, members: np.ndarray) -> np.ndarray:
        """The chips that play these members: one row for each, one column per run of the table.

        `groups` are the op's. Runs are ordered by group, then lane; run r works on the slots
        from `(r % lanes) * slots` on.
        """
        if self.mesh:
            return members[:, None]
        if self.shifts is None:
            return groups.T[members]
        shifted = self.shifts.add(members[:, None], np.arange(self.members))
        return groups[:, shifted].transpose(1, 0, 2).reshape(len(members), groups.size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        header = self.name, self.members, self.slots, self.shifts, self.mesh, self.routed
        return *header, self.table.tobytes()

    def _check(self) -> None:
        name, members, slots = self.name, self.members, self.slots
        is_word = re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)
        require(is_word, f"a program's name must be an identifier, not {name!r}")
        require(min(members, slots) > 0, f"program {name} needs at least one member and one slot")
        limits.enforce("members", members, limits.CHIPS)
        limits.enforce("slots", slots, limits.ELEMENTS)
        limits.enforce("rounds", self.rounds, limits.ROUNDS)
        covered = not self.shifts or (self.shifts.size == members and not self.mesh)
        require(covered, f"the shifts of {name} must cover its {members} members")
        number, src, dst, start, stop, to, flags = self.table.T
        strangers = (np.minimum(src, dst) < 0) | (np.maximum(src, dst) >= members)
        backwards = (np.minimum(start, to) < 0) | (stop <= start)
        too_far = np.maximum(stop, to) > limits.ELEMENTS
        scratch = bool(self.shifts) & (np.maximum(stop, to + stop - start) > slots)
        rules = {
            "rounds count from 1": number < 1,
            f"members run from 0 to {members - 1}": strangers,
            "a range needs 0 <= start < stop, and 0 <= to": backwards,
            f"slots end at the limit of {limits.ELEMENTS:,}": too_far,
            f"a program with shifts has no scratch past slot {slots - 1}": scratch,
            "only an encoded entry can bank": (flags >> 3 != 0) | (flags & (ENCODE | BANK) == BANK),
            "only errors of data slots can be banked": (flags & BANK != 0) & (stop > slots),
        }
        for rule, broken in rules.items():
            if broken.any():
                row = int(broken.argmax())
                entry = f"round {number[row]}, {src[row]} -> {dst[row]} of {start[row]}:{stop[row]}"
                raise BadPartError(f"program {name}, {entry}: {rule}", row)


def registered(program: Program, programs: dict[str, Program]) -> str:
    """The name under which an equal table is, or now is, in `programs`."""
    name, number = program.name, 1
    while name in programs and programs[name]._identity[1:] != program._identity[1:]:
        number += 1
        name = f"{program.name}_{number}"
    if name not in programs:
        programs[name] = program if number == 1 else replace(program, name=name)
    return name


def by_round(table: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """The rounds of a table that is sorted by round."""
    edges = np.flatnonzero(np.diff(table[:, ROUND], prepend=-1, append=-1))
    for first, last in pairwise(edges.tolist() if len(table) else ()):
        yield int(table[first, ROUND]), table[first:last]


def move_text(start: int, stop: int, to: int, flags: int) -> str:
    """What an entry of a table does, without its round and its ends."""
    text = f"{'add' if flags & ADD else 'write'} {start}:{stop}"
    if to != start:
        text += f" to {to}"
    if flags & ENCODE:
        text += " encoded banked" if flags & BANK else " encoded"
    return text


def reversed_table(table: ArrayLike) -> np.ndarray:
    """The ReduceScatter that mirrors an AllGather in which nothing arrives twice."""
    number, src, dst, start, stop, to, _ = np.asarray(table, np.int64).reshape(-1, 7).T
    last = number.max(initial=0)
    flags = np.full_like(number, ADD)
    return np.column_stack([last + 1 - number, dst, src, to, to + stop - start, start, flags])


@dataclass(frozen=True)
class Cells:
    """Cell i is the slots of `member[i]` from `start[i]` up to its next cell.

    `read` and `written` give the first cell of each entry, and the one after its last.
    """

    member: np.ndarray
    start: np.ndarray
    read: np.ndarray
    written: np.ndarray


def spread(ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All the numbers in rows of (first, stop), end to end, and how many each row gave."""
    first, stop = ranges.T
    counts = stop - first
    offsets = (stop - counts.cumsum()).repeat(counts)
    return offsets + np.arange(len(offsets)), counts
