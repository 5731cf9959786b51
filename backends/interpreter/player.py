"""Step programs and codecs, carried out on all chips at once. A numpy plan holds a copy of these.

Arrays have a row for each live chip, and `groups` lists the rows of each group in member order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from schedc.codecs.arithmetic import noise
from schedc.support.errors import SchedcError


class Table:
    """A step program, from entries (round, src, dst, start, stop, to, flags).

    With `dims`, the entries are those of shard 0, and shard k runs them in a lane of its own with
    every member shifted by k. Members stand on that grid in `order`, and wrapping round axis a also
    moves by `twist[a]`.
    """

    def __init__(
        self, entries: Any, slots: int, dims: Any = (), twist: Any = (), order: Any = ()
    ) -> None:
        self.slots, self.dims, self.twist = slots, dims, twist
        self.lanes = int(np.prod(dims))
        self.order = np.array(order or range(self.lanes))
        self.points = np.transpose(np.unravel_index(np.argsort(self.order), dims or (1,)))
        table = np.array(entries, int).reshape(-1, 7)
        _, _, _, start, stop, to, _ = table.T
        self.extent = int(np.maximum(stop, to + stop - start).max(initial=slots))
        self.rounds: dict[int, list[Any]] = {}
        for number, *batch in self.batches(table) if len(table) else ():
            self.rounds.setdefault(number, []).append(batch)

    def batches(self, table: np.ndarray) -> Iterator[Any]:
        """(round, slots, flags, overwritten, entries) for entries that are alike but for their
        places, and whose targets lie apart. `overwritten` says that the round also writes what
        they read. Entries with a target in common keep the order of the table."""
        number, src, dst, start, stop, to, flags = table.T
        slots, ends = stop - start, np.stack([src, dst])
        # Every member's buffer in every round is laid on one line, where ranges can be compared.
        _, buffers = np.unique(number * (ends.max() + 1) + ends, return_inverse=True)
        reads, writes = buffers.reshape(2, -1) * self.extent + np.stack([start, to])
        order = np.argsort(writes, kind="stable")
        begins = writes[order]
        reach = np.concatenate([[0], np.maximum.accumulate(begins + slots[order])])
        overwritten = reach[np.searchsorted(begins, reads + slots)] > reads
        # Entries whose targets overlap form a cluster, and take turns.
        clusters, turns = np.empty((2, len(table)), int)
        clusters[order] = np.cumsum(begins >= reach[:-1])
        order = np.argsort(clusters, kind="stable")
        turns[order] = np.arange(len(table)) - np.searchsorted(clusters[order], clusters[order])
        keys = np.stack([overwritten, flags, slots, turns, number])
        order = np.lexsort(keys)
        firsts = np.flatnonzero(np.diff(keys[:, order], prepend=-1).any(axis=0))
        kinds = np.column_stack([number, slots, flags, overwritten])[order[firsts]].tolist()
        for kind, entries in zip(kinds, np.split(table[order], firsts[1:]), strict=True):
            yield *kind, entries

    def players(self, groups: np.ndarray, members: np.ndarray) -> np.ndarray:
        """The rows that play these members, by member, group and lane."""
        if not self.dims:
            return groups.T[members, :, None]
        moved = self.points[members, None] + self.points
        if self.twist:
            moved += moved // self.dims @ self.twist
        points = np.ravel_multi_index(tuple(moved.transpose(2, 0, 1)), self.dims, mode="wrap")
        return groups[:, self.order[points]].swapaxes(0, 1)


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


def windows(flat: np.ndarray, length: int) -> np.ndarray:
    """A view whose row i is `flat[i : i + length]`, so that one index array picks many ranges."""
    strides = flat.itemsize, flat.itemsize
    return np.ndarray((flat.size - length + 1, length), flat.dtype, flat, 0, strides)


class Player:
    """Carries out a table in place. The slots of row r of `buffer`, of `unit` elements each, start
    at its flat element `origins[r]`. `coder` compresses hops, and banks their errors in `lost`."""

    ADD, ENCODE, BANK = 1, 2, 4
    # Sends are gathered this much at a time, which stays in the cache until it is scattered.
    BLOCK_BYTES = 2**17
    # From this length on, a call for each send costs less than the copy that gathering makes.
    LONG_BYTES = 2**13
    LISTED_SENDS = 2**16

    def __init__(
        self,
        table: Table,
        groups: Sequence[Any],
        buffer: np.ndarray,
        origins: np.ndarray,
        unit: int,
        combine: np.ufunc = np.add,
        coder: Any = None,
        lost: Any = None,
    ) -> None:
        self.table, self.groups, self.origins, self.unit = table, np.array(groups), origins, unit
        self.combine, self.coder, self.lost = combine, coder, lost
        self.memory, self.stride = buffer.reshape(-1), buffer.shape[1]
        self.snapshot: Any = None
        self.all_starts = None
        if self.groups.size * table.lanes <= 16 * self.LISTED_SENDS:
            self.all_starts = self.starts(np.arange(self.groups.shape[1]))

    def play(self, *numbers: int) -> None:
        """These rounds, or else all. Every message is read before any of its round arrives."""
        for number in numbers or self.table.rounds:
            batches = self.table.rounds.get(number, ())
            for slots, _, overwritten, entries in batches:
                for reads, _ in self.sends(entries) if overwritten else ():
                    if self.snapshot is None:
                        self.snapshot = np.empty_like(self.memory)  # Most is never paged in.
                    self.move(self.memory, reads, self.snapshot, reads, slots, 0, number)
            for slots, flags, overwritten, entries in batches:
                source = self.snapshot if overwritten else self.memory
                for reads, writes in self.sends(entries):
                    self.move(source, reads, self.memory, writes, slots, flags, number)

    def sends(self, entries: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Where the entries read and write, in every group and lane, a part at a time."""
        count = max(1, self.LISTED_SENDS // (len(self.groups) * self.table.lanes))
        for first in range(0, len(entries), count):
            _, src, dst, start, _, to, _ = entries[first : first + count].T
            reads = self.starts(src) + start[:, None, None] * self.unit
            writes = self.starts(dst) + to[:, None, None] * self.unit
            yield reads.ravel(), writes.ravel()

    def starts(self, members: np.ndarray) -> np.ndarray:
        """Slot 0 of these members, by member, group and lane."""
        if self.all_starts is not None:
            return self.all_starts[members]
        lanes = np.arange(self.table.lanes) * self.table.slots * self.unit
        return self.origins[self.table.players(self.groups, members)] + lanes

    def move(
        self, source: Any, reads: Any, target: Any, writes: Any, slots: int, flags: int, number: int
    ) -> None:
        length = slots * self.unit
        nbytes = length * source.itemsize
        if (nbytes >= self.LONG_BYTES or len(reads) < 4) and not flags & self.ENCODE:
            for read, write in zip(reads.tolist(), writes.tolist(), strict=True):
                message, held = source[read : read + length], target[write : write + length]
                if flags & self.ADD:
                    self.combine(held, message, out=held)
                else:
                    held[:] = message
            return
        sources, targets = windows(source, length), windows(target, length)
        count = max(1, self.BLOCK_BYTES // nbytes)
        for first in range(0, len(reads), count):
            read, write = reads[first : first + count], writes[first : first + count]
            messages = sources[read]
            if flags & self.ENCODE and self.coder:
                messages = self.hop(messages, read, flags, number)
            if flags & self.ADD:
                self.combine(targets[write], messages, out=messages)
            targets[write] = messages

    def hop(self, messages: np.ndarray, reads: np.ndarray, flags: int, number: int) -> np.ndarray:
        """What the receivers decode."""
        rows = reads // self.stride
        offsets = reads - self.origins[rows]
        payloads = self.coder.encode(messages, rows, offsets, number)
        arrived = self.coder.decode(payloads).astype(messages.dtype)
        if flags & self.BANK and self.lost is not None:
            places = (rows * self.lost.shape[1] + offsets)[:, None] + np.arange(messages.shape[1])
            np.add.at(self.lost.reshape(-1), places.ravel(), (messages - arrived).ravel())
        return arrived


class Coder:
    """A codec from rows of `length` elements to `nbytes`. If it rounds at random, `state` is the
    key of its noise, and `stream` the number of its op, or "shared" if all rows get the same."""

    def __init__(
        self, codec: Any, length: int, nbytes: int, state: Any = None, stream: Any = None
    ) -> None:
        self.codec, self.length, self.nbytes, self.stream = codec, length, nbytes, stream
        self.key = (state.seed, state.step) if state else np.zeros((2, 1), "uint32")

    def encode(self, x: np.ndarray, chips: Any, offsets: Any, round_number: int) -> np.ndarray:
        """Row i of `x` is what chip `chips[i]` holds from `offsets[i]` on in the op's data."""
        rows, dice = np.array(x, np.float32, order="C").reshape(-1, self.length), None
        if self.stream is not None:
            # Without a state, one key stands for all chips.
            seed, step = (key.take(chips, mode="wrap")[:, None] for key in self.key)
            elements = offsets[:, None] + np.arange(x.shape[1])
            place: tuple[Any, ...] = chips[:, None], self.stream, round_number, elements
            if self.stream == "shared":
                place = (elements % self.length,)
            dice = noise(np, seed, step, *place).reshape(rows.shape)
        payloads = self.codec.encode(np, rows, dice)
        return self.checked("encode", payloads, "uint8", len(rows), self.nbytes).reshape(len(x), -1)

    def decode(self, payloads: np.ndarray) -> np.ndarray:
        rows = np.array(payloads, order="C").reshape(-1, self.nbytes)
        decoded = self.codec.decode(np, rows, self.length)
        decoded = self.checked("decode", decoded, "float32", len(rows), self.length)
        return decoded.reshape(len(payloads), -1)

    def checked(self, kernel: str, result: Any, dtype: str, *shape: int) -> np.ndarray:
        array = np.asarray(result)
        if (array.dtype, array.shape) != (dtype, shape):
            raise SchedcError(
                f"{kernel} of {self.codec} must return {dtype}{list(shape)} for {shape[0]} rows of "
                f"{self.length} elements, not {array.dtype}{list(array.shape)}"
            )
        return array


def batched(chips: np.ndarray, size: int) -> list[np.ndarray]:
    """The chips, so many at a time that a codec's temporaries for `size` stay in the cache."""
    count = max(1, 2**17 // size)
    return [chips[first : first + count] for first in range(0, len(chips), count)]


def compress(x: np.ndarray, coder: Coder) -> np.ndarray:
    payloads = np.empty((len(x), x.shape[1] // coder.length * coder.nbytes), np.uint8)
    for chips in batched(np.arange(len(x)), x.shape[1]):
        payloads[chips] = coder.encode(x[chips[0] : chips[-1] + 1], chips, 0 * chips, 0)
    return payloads


def decompress(
    payloads: np.ndarray, coder: Coder, dtype: Any, count: int = 1, combine: np.ufunc = np.add
) -> np.ndarray:
    """Each chip's payloads decoded, cut into `count` parts and combined first to last."""
    # After an AllGather a whole group holds the same bytes, and one chip can work for all.
    firsts: dict[bytes, int] = {}
    twins = [firsts.setdefault(row.tobytes(), chip) for chip, row in enumerate(payloads)]
    del firsts
    pieces = payloads.reshape(len(payloads), count, -1)
    result = np.empty((len(payloads), pieces.shape[2] // coder.nbytes * coder.length), dtype)
    for chips in batched(np.unique(twins), result.shape[1]):
        total = coder.decode(pieces[chips, 0]).astype(dtype)
        for part in range(1, count):
            combine(total, coder.decode(pieces[chips, part]), out=total)
        result[chips] = total
    for chip, twin in enumerate(twins):
        if twin != chip:
            result[chip] = result[twin]
    return result
