"""Playing a step program on symbols: which expression each slot of each member ends with."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from itertools import compress
from operator import ne

import numpy as np

from schedc.ir.program import ADD, BANK, ENCODE, Program
from schedc.verifier.verdict import UndecidedError

Value = tuple[int, int]
"""A node and a shift: slot p holds the node evaluated at position p + shift."""
_Arrival = tuple[int, list[int], int, list[Value], int]
"""The receiver, where each piece starts, where the last ends, their values, and whether to add."""

ENCODED = -1
MOST_PIECES = 40_000_000
"""Sends that keep cutting each other's ranges can fragment a buffer without end."""

_HEAVY = 3
"""A range in flight, or a banked slot, takes the memory of this many pieces."""
_STRIDE = 1000
_END = 2**62


class Replay:
    """Nodes below `members` are leaves: at position q, slot q of that member's initial buffer.

    Any other is `left(q) + right(q + skew)`, or `left(q)` less a compression error if `right` is
    ENCODED. A node's operands have smaller numbers than it has.
    """

    def __init__(self, program: Program, check_clock: Callable[[], None]) -> None:
        self.members = n = program.members
        self.left, self.right, self.skew = [0] * n, [0] * n, [0] * n
        self.banked: dict[int, list[tuple[int, Value]]] = {}
        """For each slot, the members that keep an error there, with the encoding that made it."""
        cells = program.cells
        inner = cells.start > 0
        parts = np.split(cells.start[inner], np.searchsorted(cells.member[inner], range(1, n)))
        self._cuts = [[0, *part.tolist(), _END] for part in parts]
        self._values = [[(member, 0)] * len(cuts) for member, cuts in enumerate(self._cuts)]
        self._name, self._check_clock = program.name, check_clock
        self._pieces = self._checked = 0
        for _, entries in program.by_round():
            self._write(self._read(entries.tolist()))

    def runs(self, member: int, start: int, stop: int) -> Iterator[tuple[int, int, Value]]:
        """The longest ranges within [start:stop] whose slots hold one value."""
        cuts, values = self._cuts[member], self._values[member]
        i = bisect_right(cuts, start) - 1
        while start < stop:
            value = values[i]
            i += 1
            while cuts[i] < stop and values[i] == value:
                i += 1
                self._pieces += 1
            end = min(cuts[i], stop)
            yield start, end, value
            start = end

    def pieces(self, member: int, start: int, stop: int) -> tuple[list[int], list[Value]]:
        """Where each of the `runs` starts, and their values: the same, but all at once."""
        cuts, values = self._cuts[member], self._values[member]
        first = bisect_right(cuts, start) - 1
        if cuts[first + 1] >= stop:
            return [start], [values[first]]
        end = bisect_left(cuts, stop, first)
        self._count(end - first)
        later = values[first + 1 : end]
        differs = list(map(ne, later, values[first:end]))
        starts = [start, *compress(cuts[first + 1 : end], differs)]
        return starts, [values[first], *compress(later, differs)]

    def expand(self, node: int, position: int) -> Counter[tuple[int, int]]:
        """How often each node, at each position, enters into this one."""
        counts = Counter({(node, position): 1})
        waiting = [(-node, position)]
        while waiting:
            negated, position = heappop(waiting)
            for operand in self.operands(-negated, position):
                if operand not in counts:
                    heappush(waiting, (-operand[0], operand[1]))
                counts[operand] += counts[-negated, position]
        return counts

    def encodings(self, top: int) -> tuple[int, ...]:
        """The encodings that a node is made of, each once."""
        seen, waiting = {top: None}, [top]
        while waiting:
            for node, _ in self.operands(waiting.pop(), 0):
                if node not in seen:
                    seen[node] = None
                    waiting.append(node)
        return tuple(node for node in seen if self.right[node] == ENCODED)

    def operands(self, node: int, position: int) -> list[tuple[int, int]]:
        if node < self.members:
            return []
        left, right = (self.left[node], position), self.right[node]
        return [left] if right == ENCODED else [left, (right, position + self.skew[node])]

    def _read(self, entries: list[list[int]]) -> list[_Arrival]:
        arrivals: list[_Arrival] = []
        in_flight = 0
        for _, src, dst, start, stop, to, flags in entries:
            starts, values = self.pieces(src, start, stop)
            in_flight += len(starts)
            self._count(_HEAVY * (stop - start) if flags & BANK else 1, in_flight)
            if flags & ENCODE:
                values = [(self._node(node, ENCODED, 0), shift) for node, shift in values]
            if flags & BANK:
                for first, end, value in zip(starts, [*starts[1:], stop], values, strict=True):
                    for slot in range(first, end):
                        self.banked.setdefault(slot, []).append((src, value))
            if move := to - start:
                starts = [first + move for first in starts]
                values = [(node, shift - move) for node, shift in values]
            arrivals.append((dst, starts, stop + move, values, flags & ADD))
        return arrivals

    def _write(self, arrivals: list[_Arrival]) -> None:
        for dst, starts, stop, arrived, adds in arrivals:
            cuts, values = self._cuts[dst], self._values[dst]
            if adds:
                for start, end, value in zip(starts, [*starts[1:], stop], arrived, strict=True):
                    self._add(values, self._span(cuts, values, start, end), value)
            else:
                span = self._span(cuts, values, starts[0], stop)
                if len(starts) == 1:
                    values[span.start : span.stop] = arrived * len(span)
                else:
                    cuts[span.start : span.stop], values[span.start : span.stop] = starts, arrived
                    self._pieces += _tail(cuts, span.start)

    def _add(self, values: list[Value], span: range, value: Value) -> None:
        old, new = None, value
        for i in span:
            if values[i] != old:
                node, shift = old = values[i]
                new = self._node(node, value[0], value[1] - shift), shift
            values[i] = new

    def _span(self, cuts: list[int], values: list[Value], start: int, stop: int) -> range:
        """The pieces that make up [start:stop], once it is cut out."""
        first = self._cut(cuts, values, start)
        end = first + 1 if cuts[first + 1] == stop else self._cut(cuts, values, stop)
        self._count(end - first)
        return range(first, end)

    def _count(self, pieces: int, in_flight: int = 0) -> None:
        """Keep the clock and the limit, also within a round, which can be any amount of work."""
        self._pieces += pieces
        if self._pieces <= self._checked:
            return
        self._check_clock()
        self._checked = self._pieces + _STRIDE
        if self._pieces + _HEAVY * in_flight > MOST_PIECES:
            raise UndecidedError(f"{self._name} cuts its buffers into too many ranges to follow")

    def _node(self, left: int, right: int, skew: int) -> int:
        self.left.append(left)
        self.right.append(right)
        self.skew.append(skew)
        return len(self.left) - 1

    def _cut(self, cuts: list[int], values: list[Value], at: int) -> int:
        i = bisect_left(cuts, at)
        if cuts[i] != at:
            cuts.insert(i, at)
            values.insert(i, values[i - 1])
            self._pieces += _tail(cuts, i)
        return i


def _tail(cuts: list[int], i: int) -> int:
    """The work of shifting a long list from here on, in pieces."""
    return (len(cuts) - i) // 4096 * 8
