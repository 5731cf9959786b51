"""What only a plan calls: it keeps each value in an array of its own, and its tables as text."""

from __future__ import annotations

from typing import Any

import numpy as np

from schedc.backends.interpreter.arrays import junk, pad
from schedc.backends.interpreter.player import Player, Table
from schedc.ir.reference import parts


def flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1).copy()


def groups_along(axes: list[int], dims: tuple[int, ...], chips: np.ndarray) -> list[np.ndarray]:
    """For each group along these axes, its live members' rows."""
    rows = np.full(np.prod(dims), -1)
    rows[chips] = np.arange(len(chips))
    others = [axis for axis in range(len(dims)) if axis not in axes]
    members = int(np.prod([dims[axis] for axis in axes]))
    groups = rows.reshape(dims).transpose(*others, *axes).reshape(-1, members)
    return [group[group >= 0] for group in groups if group.max() >= 0]


def program(text: str, slots: int, order: str = "", **grid: Any) -> Table:
    """A table. "2->3 add 0:4 to 8" adds slots 0 to 3 of member 2 to those from 8 of member 3."""
    entries, flags = [], {"add": Player.ADD, "encoded": Player.ENCODE, "banked": Player.BANK}
    for block in text.split("round ")[1:]:
        number, moves = block.split(":", 1)
        for move in moves.replace("->", " ").replace(":", " ").split(","):
            src, dst, action, start, stop, *words = move.split()
            to = words[1] if "to" in words else start
            flag = sum(flags.get(word, 0) for word in [action, *words])
            entries.append([*map(int, (number, src, dst, start, stop, to)), flag])
    return Table(entries, slots, order=list(map(int, order.split())), **grid)


def exchange(x: np.ndarray, groups: Any, table: Table, *reducing: Any) -> np.ndarray:
    """Play a table on a copy of `x`, with scratch after it."""
    unit = x.shape[1] // (table.slots * table.lanes)
    held = pad(x, table.extent * table.lanes * unit, 1, junk)
    Player(table, groups, held, np.arange(len(x)) * held.shape[1], unit, *reducing).play()
    return held[:, : x.shape[1]]


def own_shard(x: np.ndarray, groups: Any) -> np.ndarray:
    position = np.argsort(np.concatenate(groups)) % len(groups[0])
    return parts(x, len(groups[0]))[np.arange(len(x)), position]
