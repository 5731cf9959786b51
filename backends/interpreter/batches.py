"""A step program's entries, regrouped so that many can be carried out by one numpy call."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from schedc.ir.program import Program


class Batch(NamedTuple):
    """Entries of one round that are alike but for their places, and whose targets lie apart."""

    round: int
    slots: int
    flags: int
    overwritten: bool
    """Whether the round also writes what they read."""
    entries: np.ndarray


_KNOWN: WeakKeyDictionary[Program, list[Batch]] = WeakKeyDictionary()


def batches(program: Program) -> list[Batch]:
    """In an order in which entries with a target in common keep the order of the table."""
    if program not in _KNOWN:
        _KNOWN[program] = _batches(program) if len(program.table) else []
    return _KNOWN[program]


def _batches(program: Program) -> list[Batch]:
    number, src, dst, start, stop, to, flags = program.table.T
    slots = stop - start
    # Every member's buffer in every round is laid on one line, where ranges can be compared.
    _, buffers = np.unique(number * program.members + np.stack([src, dst]), return_inverse=True)
    reads, writes = buffers.reshape(2, -1) * program.extent + np.stack([start, to])
    order = np.argsort(writes, kind="stable")
    begins = writes[order]
    reach = np.concatenate([[0], np.maximum.accumulate(begins + slots[order])])
    overwritten = reach[np.searchsorted(begins, reads + slots)] > reads
    clusters = np.empty_like(order)
    clusters[order] = np.cumsum(begins >= reach[:-1])
    keys = np.stack([overwritten, flags, slots, _earlier_equals(clusters), number])
    order = np.lexsort(keys)
    keys, table = keys[:, order], program.table[order]
    firsts = np.flatnonzero(np.diff(keys, prepend=-1).any(axis=0))
    return [
        Batch(number, slots, flags, bool(overwritten), table[first:last])
        for (overwritten, flags, slots, _, number), (first, last) in zip(
            keys[:, firsts].T.tolist(), pairwise([*firsts.tolist(), len(table)]), strict=True
        )
    ]


def _earlier_equals(labels: np.ndarray) -> np.ndarray:
    """How many of the labels before each one are equal to it."""
    order = np.argsort(labels, kind="stable")
    ascending = labels[order]
    counts = np.empty_like(order)
    counts[order] = np.arange(len(labels)) - np.searchsorted(ascending, ascending)
    return counts
