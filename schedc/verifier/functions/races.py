"""Whether two accesses to a chip's memory can overlap in time, with one of them a write.

Only the owner of a buffer can learn that a DMA on it is over. So every access is a stretch of the
owner's steps, and two are ordered just if their stretches do not meet.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, combinations_with_replacement, islice
from typing import Any, NamedTuple

import numpy as np

from schedc.ir.device import trace as steps
from schedc.ir.device.trace import Buffer, Place, Trace, Window
from schedc.verifier.functions.events import Events, Ordering, Post, Run, Wait
from schedc.verifier.verdict import Counterexample, RefutedError, UndecidedError

PIECES = 2**22
"""The most pieces that one sweep sorts."""
PASSES = 64
_LOOKS = (3, 5, 9, 17, 33)
"""The passes after which races are looked for, though the order is not yet settled."""
SUSPECTS = 8
"""How many unordered pairs are tried, in search of a run in which they do meet."""
_DEEDS = {steps.Copy: "DMA", steps.Signal: "signal", steps.Load: "load", steps.Store: "store"}


class _NoWitnessError(UndecidedError):
    """Two accesses are not known to be ordered, and yet no run was found in which they meet."""


class _Access(NamedTuple):
    """By step `at` of `chip`. A DMA's access lasts as long as its post."""

    at: int
    chip: int
    writes: bool
    span: Window
    post: Any = None


class _Race(NamedTuple):
    owner: int
    buffer: Buffer
    first: _Access
    second: _Access
    element: int = 0


class _Table(NamedTuple):
    """The accesses to one buffer of one chip, by ascending `begin`, with the hull of each."""

    begin: np.ndarray
    end: np.ndarray
    low: np.ndarray
    high: np.ndarray
    writes: np.ndarray
    access: Callable[[int], _Access]

    def meetings(self, other: _Table) -> Iterator[tuple[_Access, _Access]]:
        """Pairs whose hulls meet and of which one writes. Within one table, only those that meet in
        time too, of which the first is a DMA's."""
        if other is self and not self.may_meet():
            return
        for first, stop in enumerate(np.searchsorted(self.begin, self.end).tolist()):
            them = slice(first + 1, stop) if other is self else slice(0, len(other.low))
            if them.start < them.stop:
                meets = (other.low[them] < self.high[first]) & (other.high[them] > self.low[first])
                for n in np.flatnonzero(meets & (other.writes[them] | self.writes[first])).tolist():
                    yield self.access(first), other.access(them.start + n)

    def may_meet(self) -> bool:
        """A quick way to see that there are no meetings. The buffer is cut wherever a hull ends,
        and in each piece every access is held against the latest end of those before it."""
        cuts = np.unique(np.append(self.low, self.high))
        first = np.searchsorted(cuts, self.low)
        counts = np.maximum(np.searchsorted(cuts, self.high) - first, 0)
        if counts.sum() > PIECES:
            return True
        access = np.arange(len(counts)).repeat(counts)
        piece = np.arange(len(access)) + (first - (counts.cumsum() - counts))[access]
        order = np.argsort(piece, kind="stable")
        access, apart = access[order], piece[order] * (self.end.max() + 2)
        begin, end = apart + self.begin[access], apart + self.end[access]
        writes = self.writes[access]
        touched = np.maximum.accumulate(end)[:-1]
        written = np.maximum.accumulate(np.where(writes, end, -1))[:-1]
        return bool((begin[1:] < np.where(writes[1:], touched, written)).any())


def _cores_may_meet(tables: list[_Table]) -> bool:
    """Whether one core may write what another touches, at any time. For the sweep, each core's
    accesses take no time, and lie before those of the cores that are listed ahead of it."""
    time = np.arange(len(tables))[::-1].repeat([len(table.low) for table in tables])
    low, high, writes = (np.concatenate([table[n] for table in tables]) for n in (2, 3, 4))
    return bool(writes.any()) and _Table(time, time, low, high, writes, tables[0].access).may_meet()


class _Accesses:
    """A row for each place that a step touches, with its hull on each chip. The end of a buffer's
    life counts as a write of all of it. Buffers that no DMA touches cannot race, and are left out.
    """

    def __init__(self, trace: Trace) -> None:
        copies = [(at, s) for at, s in enumerate(trace.steps) if isinstance(s, steps.Copy)]
        self.rows = [(at, step.source, False) for at, step in copies]
        self.rows += [(at, step.target, True) for at, step in copies]
        self.copies = np.array([at for at, _ in copies], np.int64)
        self.is_local = np.array([step.sent is None for _, step in copies], bool)
        numbers = {b: n for n, b in enumerate(dict.fromkeys(p.buffer for _, p, _ in self.rows))}
        for at, step in enumerate(trace.steps):
            places = [Place(*step)] if isinstance(step, steps.Load | steps.Store) else []
            if isinstance(step, steps.Leave):
                places = [Place(b, Window(0, math.prod(b.shape))) for b in step.buffers]
            for place in places:
                if place.buffer in numbers and not place.buffer.is_shared:
                    self.rows.append((at, place, not isinstance(step, steps.Load)))
        table = [(at, writes, numbers[place.buffer]) for at, place, writes in self.rows]
        self.at, self.writes, self.buffer = np.array(table, np.int64).reshape(-1, 3).T
        self.takes = np.array([trace.takers[at] for at, _, _ in self.rows], bool)
        self.low, self.high = np.empty((2, len(self.rows), trace.chips), np.int64)
        for number, (_, place, _) in enumerate(self.rows):
            self.low[number], self.high[number] = place.window.hull

    def tables(self, owner: int, posts: list[Post]) -> dict[Buffer, _Table]:
        """From all posts to a chip's semaphores, and its own steps."""
        if not (posts := [post for post in posts if post.kind != "signal"]):
            return {}
        listed = np.array([(p.at, p.chip, p.after, p.done, p.kind == "lands") for p in posts])
        at, sender, after, done, lands = np.minimum(listed, 2**40).astype(np.int64).T
        copy = np.searchsorted(self.copies, at)
        reads, writes = np.flatnonzero(self.is_local[copy] | (lands == 0)), np.flatnonzero(lands)
        own = 2 * len(self.copies) + np.flatnonzero(self.takes[2 * len(self.copies) :, owner])
        post = np.concatenate([writes, reads, np.full(len(own), -1)])
        row = np.concatenate([len(self.copies) + copy[writes], copy[reads], own])
        chip = np.where(post < 0, owner, sender[post])
        begin, end = (np.where(post < 0, self.at[row], moment[post]) for moment in (after, done))
        columns = begin, end, self.low[row, chip], self.high[row, chip], self.writes[row] > 0

        def access(part: np.ndarray, number: int) -> _Access:
            n = part[number]
            (at, place, writes), by = self.rows[row[n]], int(chip[n])
            own = None if post[n] < 0 else posts[post[n]]
            return _Access(at, by, writes, place.window.on(by), own)

        order = np.lexsort((begin, self.buffer[row]))
        tables = {}
        for part in np.split(order, np.flatnonzero(np.diff(self.buffer[row[order]])) + 1):
            table = _Table._make([*(column[part] for column in columns), partial(access, part)])
            tables[self.rows[row[part[0]]][1].buffer] = table
        return tables


def check_order(events: Events, run: Run, in_order: bool) -> Ordering:
    """Raises unless every access is ordered, however the DMAs finish."""
    try:
        return _ordered(Ordering(events, run, in_order, thorough=False))
    except _NoWitnessError:
        return _ordered(Ordering(events, run, in_order, thorough=True))


def _ordered(ordering: Ordering) -> Ordering:
    events, accesses = ordering.events, _Accesses(ordering.events.trace)
    for done in range(1, PASSES + 1):
        settled = ordering.refine()
        # Passes only take order away, so a race is there to stay. But looking takes time.
        if settled or done in _LOOKS:
            races = chain(_early_arrivals(events), _races(events, accesses, ordering.in_order))
            if doubts := [_refute(x, events, ordering.in_order) for x in islice(races, SUSPECTS)]:
                raise _NoWitnessError(doubts[0])
        if settled:
            break
    else:
        raise UndecidedError(f"which post satisfies which wait was not settled in {PASSES} passes")
    if wait := ordering.ambiguous:
        raise UndecidedError(
            f"at {events.trace.sources[wait.at]}, a DMA is awaited as a block of another shape, "
            "and semaphores may count the padding of tiles; or as one of another direction on the "
            "SparseCore, which may ignore the semaphore of what leaves its VMEM"
        )
    return ordering


def _early_arrivals(events: Events) -> Iterator[_Race]:
    """Posts that may reach a buffer before it is there. One of a scope may lie where those of an
    earlier scope did, and is there from the end of that. Others are from the kernel's entry."""
    trace, born, gone = events.trace, dict[Buffer, int](), dict[Buffer, int]()
    entry, ended = 0, dict[bool, int]()
    for at, step in enumerate(trace.steps):
        if isinstance(step, steps.Enter):
            entry, ended = (at, {}) if step.kernel else (entry, ended)
            born |= {b: ended.get(b.space == "semaphore", entry) for b in step.buffers}
        elif isinstance(step, steps.Leave):
            for buffer in step.buffers:
                ended[buffer.space == "semaphore"] = gone[buffer] = at
    for owner, posts in enumerate(events.posts_to):
        for post in (post for post in posts if post.chip != owner):
            targets = [] if post.kind == "signal" else [post.step.target.buffer]
            for buffer in filter(born.__contains__, (*targets, post.counter.buffer)):
                start, end = born[buffer], gone[buffer]
                lives = trace.takers[end][owner] and post.after < end
                is_reused = isinstance(trace.steps[start], steps.Leave)
                if not lives or (is_reused and post.after < start):
                    raise UndecidedError(
                        f"at {trace.sources[post.at]}, chip {trace.names[post.chip]} reaches "
                        f"{buffer.name} on chip {trace.names[owner]}, which may not be in that "
                        "scope; where a scope's memory lies is up to the compiler, so make it "
                        "scratch of the kernel"
                    )
                if post.after < start:
                    early = _Access(post.at, post.chip, True, Window(0, 0), post)
                    yield _Race(owner, buffer, early, _Access(start, owner, True, Window(0, 0)))


def _races(events: Events, accesses: _Accesses, in_order: bool) -> Iterator[_Race]:
    """Within what each core awaits, and between the cores of a chip on the memory they share."""
    for first_core in range(0, events.trace.chips, events.trace.cores):
        cores = range(first_core, first_core + events.trace.cores)
        tables = {core: accesses.tables(core, events.posts_to[core]) for core in cores}
        shared = {buffer for core in cores for buffer in tables[core] if buffer.is_shared}
        shared = {b for b in shared if _cores_may_meet([t[b] for t in tables.values() if b in t])}
        for owner, other in combinations_with_replacement(cores, 2):
            for buffer, table in tables[owner].items():
                events.check_clock()
                if owner != other and not (buffer in shared and buffer in tables[other]):
                    continue
                for a, b in table.meetings(tables[other][buffer]):
                    events.check_clock()
                    if owner == other:
                        is_ordered = in_order and _share_a_link(a, b)
                    else:
                        is_ordered = _precedes(a.post, b.post) or _precedes(b.post, a.post)
                    if not is_ordered and (element := a.span.shared(b.span)) is not None:
                        yield _Race(owner, buffer, a, b, element)


def _share_a_link(first: _Access, second: _Access) -> bool:
    posts = [access.post for access in (first, second) if access.writes and access.post]
    return len(posts) == 2 and first.chip == second.chip and all(p.link is not None for p in posts)


def _precedes(first: Post, second: Post) -> bool:
    waiter = first.counter.owner
    return first.done <= (second.at if second.chip == waiter else second.clock[waiter])


def _refute(race: _Race, events: Events, in_order: bool) -> str:
    """Raises if a run gets both accesses under way at once: clocks alone can miss an order.
    Otherwise, says what is in doubt."""
    trace, both = events.trace, (race.first, race.second)
    withheld = {access.post: 1 for access in both if access.post}
    for slow in list(withheld) if in_order else ():
        later = (e for e in events.of_chip[slow.chip] if isinstance(e, Post) and e.at > slow.at)
        for post in later if slow.link is not None else ():
            if (post.kind, post.link) == (slow.kind, slow.link):
                withheld[post] = post.amount
    run = Run(events, withheld, {access.chip: access.at for access in both if not access.post})
    run.advance(through_kernels=True)
    message, chip = _described(race, trace), trace.names[race.owner]
    if not all(run.gets_to(access.chip, access.at) for access in both):
        return f"no order was found between two accesses, nor a race: {message}"
    story = dict.fromkeys(line for access in both for line in _story(access, run))
    message += "".join(f"\n  {number}. {line}" for number, line in enumerate(story, 1))
    sender, source = trace.names[race.first.chip], trace.sources[race.first.at]
    link = (sender, chip) if sender != chip else None
    raise RefutedError(
        Counterexample("race", message, chip, race.element, link=link, source=source)
    )


def _deed(trace: Trace, at: int) -> str:
    deed = _DEEDS.get(type(trace.steps[at]), "end of the kernel or scope")
    return f"{deed} at {trace.sources[at]}"


def _story(access: _Access, run: Run) -> Iterator[str]:
    """How a chip gets to an access, in a run with a race."""
    trace, own = run.events.trace, run.events.of_chip[access.chip]
    chip = trace.label(access.chip)
    if isinstance(trace.steps[access.at], steps.Enter):
        yield f"{chip} has not yet entered the kernel of {trace.sources[access.at]}"
        return
    for wait in [event for event in own if isinstance(event, Wait) and event.at < access.at][-1:]:
        possible = (post for post in wait.counter.posts if post.after < wait.at)
        for post in [post for post in possible if run.gets_to(post.chip, post.at + 1)][-1:]:
            yield f"{trace.label(post.chip)}'s {_deed(trace, post.at)} counts on {wait.counter}"
        yield f"{chip} gets past its wait at {trace.sources[wait.at]}"
    slow = ", which is slow to finish" if access.post and access.post.kind != "signal" else ""
    yield f"{chip} comes to its {_deed(trace, access.at)}{slow}"


def _described(race: _Race, trace: Trace) -> str:
    owner, buffer, first, second, element = race
    one, other = (f"{trace.label(x.chip)}'s {_deed(trace, x.at)}" for x in (first, second))
    if isinstance(trace.steps[second.at], steps.Enter):
        return (
            f"{one} can reach {buffer.name} on chip {trace.names[owner]} before that chip has "
            "entered the kernel; begin with a barrier"
        )
    index = [int(i) for i in np.unravel_index(element, buffer.shape or (1,))]
    verbs = ["write" if access.writes else "read" for access in (first, second)]
    return (
        f"on chip {trace.names[owner]}, {one} can {verbs[0]} element {index} of {buffer.name} "
        f"while {'a later one from that line' if one == other else other} {verbs[1]}s it"
    )
