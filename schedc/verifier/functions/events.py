"""The semaphore operations of each chip: whether they can all take place, and what each wait shows.

Only its owner waits on a semaphore, and no control depends on one. So if one order runs to the
end, all do, and they leave the same counts behind.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, Literal, NamedTuple

import numpy as np

from schedc.ir.device import trace as steps
from schedc.ir.device.trace import WHOLE_TILES, Buffer, PerChip, Ragged, Semaphore, Trace
from schedc.verifier.verdict import Counterexample, RefutedError


@dataclass(eq=False, slots=True)
class Counter:
    """One semaphore of one chip."""

    owner: int
    buffer: Buffer
    number: int
    posts: list[Post] = field(default_factory=list)
    waits: list[int] = field(default_factory=list)

    @property
    def senders(self) -> set[int]:
        return {post.chip for post in self.posts}

    def __str__(self) -> str:
        index = [int(i) for i in np.unravel_index(self.number, self.buffer.shape or (1,))]
        return f"entry {index} of {self.buffer.name}" if self.buffer.shape else self.buffer.name


@dataclass(eq=False, slots=True)
class Post:
    """What a chip adds to a semaphore: a signal, or the bytes of a DMA as they leave or land.

    Moments are steps of the semaphore's owner. The owner has passed `after` before this can begin,
    and it is over once the owner has passed `done`. `link` is the far end of a remote DMA.
    """

    at: int
    step: Any
    chip: int
    counter: Counter
    amount: int
    kind: Literal["signal", "leaves", "lands"]
    link: int | None = None
    ragged: Ragged = WHOLE_TILES
    after: int = -1
    done: float = math.inf
    clock: Any = None


class Wait(NamedTuple):
    at: int
    counter: Counter
    amount: int
    ragged: Ragged


class Meeting(NamedTuple):
    """A barrier, or a kernel's end. Chips need not meet at the latter, but they can."""

    at: int
    is_barrier: bool


Event = Post | Wait | Meeting
Turns = dict[int, list[tuple[int, int]]]
"""For the step that enters each kernel, a possible order: a chip, and the step that it runs to."""


class Events:
    def __init__(self, trace: Trace, check_clock: Callable[[], None]) -> None:
        self.trace, self.check_clock = trace, check_clock
        self.of_chip: list[list[Event]] = [[] for _ in trace.names]
        self.posts_to: list[list[Post]] = [[] for _ in trace.names]
        self.counters: dict[tuple[int, Buffer, int], Counter] = {}
        for at, step in enumerate(trace.steps):
            if isinstance(step, steps.Synchronisation):
                self._add(at, step)
            is_barrier = isinstance(step, steps.Barrier) and bool(trace.takers[at].any())
            if is_barrier or (isinstance(step, steps.Leave) and step.kernel):
                for events in self.of_chip:
                    events.append(Meeting(at, is_barrier))

    def _add(self, at: int, step: steps.Synchronisation) -> None:
        chips = np.flatnonzero(self.trace.takers[at])
        self.check_clock()

        def each(number: PerChip) -> list[int]:
            return [number] * len(chips) if type(number) is int else number[chips].tolist()

        def counters(semaphore: Semaphore, owners: list[int]) -> list[Counter]:
            known = self.counters
            keys = zip(owners, repeat(semaphore.buffer), each(semaphore.number))
            return [known.get(key) or known.setdefault(key, Counter(*key)) for key in keys]

        here = chips.tolist()
        amounts = each(step.source.nbytes if isinstance(step, steps.Copy) else step.amount)
        if isinstance(step, steps.Wait):
            for counter, amount in zip(counters(step.semaphore, here), amounts, strict=True):
                if amount:
                    counter.waits.append(at)
                    self.of_chip[counter.owner].append(Wait(at, counter, amount, step.ragged))
            return
        there = here if step.peer is None else each(step.peer)
        is_counted = isinstance(step, steps.Signal) or step.is_counted
        ends: list[tuple[Any, list[Counter], Any]]
        if isinstance(step, steps.Signal):
            ends = [("signal", counters(step.semaphore, there), WHOLE_TILES)]
        else:
            ends = [("leaves", counters(step.sent, here), step.source.ragged)] if step.sent else []
            ends.append(("lands", counters(step.received, there), step.target.ragged))
        for kind, found, ragged in ends:
            for chip, peer, counter, amount in zip(here, there, found, amounts, strict=True):
                if amount:
                    link = None if kind == "signal" or peer == chip else peer
                    post = Post(at, step, chip, counter, amount * is_counted, kind, link, ragged)
                    counter.posts.append(post)
                    self.of_chip[chip].append(post)
                    self.posts_to[counter.owner].append(post)


class Run:
    """Takes every chip as far as it can go, with each DMA finished at once.

    `order` lists a chip and how many of its events are then past. To try another order, `withheld`
    says how much of some posts never arrives, and `halts` the steps that some chips never take.
    """

    def __init__(
        self,
        events: Events,
        withheld: Mapping[Post, int] | None = None,
        halts: Mapping[int, int] | None = None,
    ) -> None:
        self.events, self.withheld, self.halts = events, withheld or {}, halts or {}
        self.reached = [0] * events.trace.chips
        self.counts: dict[Counter, int] = defaultdict(int)
        self.order: list[tuple[int, int]] = []

    def pending(self, chip: int) -> Event | None:
        events = self.events.of_chip[chip]
        return events[self.reached[chip]] if self.reached[chip] < len(events) else None

    def gets_to(self, chip: int, at: int) -> bool:
        event = self.pending(chip)
        return event is None or event.at >= at

    def advance(self, *, through_kernels: bool) -> None:
        """To the end of the current kernel, or of all."""
        while True:
            self._until_blocked(through_kernels)
            meeting, *others = set(map(self.pending, range(len(self.reached))))
            if others or not (isinstance(meeting, Meeting) and meeting.is_barrier):
                return
            if meeting.at >= min(self.halts.values(), default=math.inf):
                return
            self.step_past()

    def step_past(self) -> None:
        """The meeting at which all chips stand."""
        self.reached = [position + 1 for position in self.reached]

    def _until_blocked(self, through_kernels: bool) -> None:
        counts, ready = self.counts, deque(range(len(self.reached)))
        blocked: dict[Counter, int] = {}
        while ready:
            chip = ready.popleft()
            self.events.check_clock()
            events, halt = self.events.of_chip[chip], self.halts.get(chip, math.inf)
            position = self.reached[chip]
            while position < len(events) and (event := events[position]).at < halt:
                if isinstance(event, Post):
                    counter = event.counter
                    counts[counter] += event.amount - self.withheld.get(event, 0)
                    if counts[counter] >= blocked.get(counter, math.inf):
                        del blocked[counter]
                        ready.append(counter.owner)
                elif isinstance(event, Wait):
                    if counts[event.counter] < event.amount:
                        blocked[event.counter] = event.amount
                        break
                    counts[event.counter] -= event.amount
                elif event.is_barrier or not through_kernels:
                    break
                position += 1
            self.reached[chip] = position
            self.order.append((chip, position))


def complete_run(events: Events) -> tuple[Run, Turns]:
    """One order in which everything happens. Raises at a deadlock or a semaphore left over."""
    trace, run = events.trace, Run(events)
    turns: Turns = {}
    for kernel in trace.kernels():
        first = len(run.order)
        run.advance(through_kernels=False)
        _check_finished(run)
        order = [(chip, events.of_chip[chip][n].at) for chip, n in run.order[first:]]
        turns[kernel.start] = [*order, *((chip, kernel.stop) for chip in range(trace.chips))]
        run.step_past()
    return run, turns


def _check_finished(run: Run) -> None:
    trace = run.events.trace
    waits = [e for chip in range(trace.chips) if isinstance(e := run.pending(chip), Wait)]
    if waits:
        wait = min(waits, key=lambda wait: wait.at)
        counter, source = wait.counter, trace.sources[wait.at]
        chip, others = trace.names[counter.owner], len(waits) - 1
        message = (
            f"chip {chip} waits for ever at {source}: it needs {_amount(counter, wait.amount)} on "
            f"{counter}, which only ever gets to {run.counts[counter]}"
        )
        if others:
            message += f"; {others} more {'chips are' if others > 1 else 'chip is'} stuck too"
        raise RefutedError(Counterexample("deadlock", message, chip, source=source))
    for counter, left in run.counts.items():
        if left:
            issued = [post for post in counter.posts if run.gets_to(post.chip, post.at + 1)]
            last = max(issued, key=lambda post: post.at)
            chip, source = trace.names[counter.owner], trace.sources[last.at]
            what = "signal" if last.kind == "signal" else "DMA"
            message = (
                f"chip {chip} ends its kernel with {_amount(counter, left)} left on {counter}; the "
                f"last {what} to it is that of chip {trace.names[last.chip]} at {source}"
            )
            raise RefutedError(Counterexample("semaphore", message, chip, source=source))


def _amount(counter: Counter, amount: int) -> str:
    return f"{amount} bytes" if counter.buffer.dtype == "dma_sem" else str(amount)


class _Tally:
    """The posts to one semaphore that may have been made, and are not known to be over.

    `spare` is what they add up to, less what has been waited for; `by_shape` has its parts.
    """

    def __init__(self, counter: Counter) -> None:
        self.later = deque(sorted(counter.posts, key=lambda post: (post.after, post.at)))
        self.spare = 0
        self.by_shape: dict[Ragged, int] = defaultdict(int)
        self.chains: dict[tuple[int, str, int | None], _Chain] = {}
        self.is_ambiguous = False

    def take(self, wait: Wait, in_order: bool) -> Iterator[Post]:
        """For each sender, the last post that the wait newly shows to have been made."""
        while self.later and self.later[0].after < wait.at:
            post = self.later.popleft()
            self.spare += post.amount
            self.by_shape[post.ragged] += post.amount
            key: tuple[int, str, int | None] = post.chip, post.kind, post.link
            chain = self.chains.get(key) or self.chains.setdefault(key, _Chain())
            chain.unseen.append(post)
            chain.unseen_amount += post.amount
        self.spare -= wait.amount
        self.by_shape[wait.ragged] -= wait.amount
        if len(self.by_shape) > 1 and (in_order or not self.spare):
            self.is_ambiguous = any(n for shape, n in self.by_shape.items() if shape != wait.ragged)
        for key, chain in list(self.chains.items()):
            seen = None
            while chain.unseen_amount > self.spare:
                seen = chain.unseen.popleft()
                chain.unseen_amount -= seen.amount
                chain.unfinished.append(seen)
            if seen is not None:
                yield seen
            if not self.spare or key[1] == "signal" or (in_order and key[2] is not None):
                # Unless the later posts make up all that is spare, the last one seen may lack some.
                under_way = 1 if chain.unseen_amount < self.spare else 0
                while len(chain.unfinished) > under_way:
                    chain.unfinished.popleft().done = wait.at
            if not (chain.unseen or chain.unfinished):
                del self.chains[key]

    def common_knowledge(self) -> np.ndarray | None:
        """A clock that holds whichever of the unseen posts made up the last wait. For each chip,
        the worst case is that those posts were made which know least of it."""
        posts = [post for chain in self.chains.values() for post in chain.unseen]
        amounts = np.array([post.amount for post in posts])
        if (needed := amounts.sum() - self.spare) <= 0:
            return None
        clocks = np.array([post.clock for post in posts])
        clocks[np.arange(len(posts)), [post.chip for post in posts]] = [post.at for post in posts]
        order = np.argsort(clocks, axis=0)
        last_needed = (amounts[order].cumsum(axis=0) >= needed).argmax(axis=0)
        return np.take_along_axis(clocks, order, 0)[last_needed, np.arange(clocks.shape[1])]


@dataclass
class _Chain:
    """Posts of one kind from one chip, in the order in which it makes them."""

    unseen: deque[Post] = field(default_factory=deque)
    unseen_amount: int = 0
    unfinished: deque[Post] = field(default_factory=deque)


class Ordering:
    """Fills in `after`, `done` and `clock` of every post.

    A wait could be satisfied by any post that does not itself come after the wait. Say that those
    add up to `spare` more than has been waited for. Then up to `spare` may still be missing, from
    anyone: a chip is known to have got as far as its posts reach without their last `spare`, and a
    DMA is known to be over only if nothing is spare. At a barrier, or with `thorough` at any wait,
    what all sufficient sets of posts know is known as well.

    What comes after a wait depends on what the waits show. So this starts from one run, takes each
    post to come after whatever it followed there, and gives up those assumptions that the vector
    clocks do not bear out, until all that are left are. That is sound by induction on a real run:
    at the first wait that returned too early, only posts that were counted as possible were made.

    With `in_order`, the DMAs from one chip to another leave and land as they were started.
    """

    def __init__(self, events: Events, run: Run, in_order: bool, thorough: bool) -> None:
        self.events, self.order, self.in_order = events, run.order, in_order
        self.ever_open, self.left_open = set[Buffer](), set[Buffer]()
        """At the end of any kernel, and of the last: the barriers at which a chip may still wait
        when another has left, whose next signal could then pass for that of a third."""
        self.ambiguous: Wait | None = None
        """A wait that takes another amount, if semaphores count the padding of tiles."""
        self.pooled = {
            counter
            for counter in events.counters.values()
            if (thorough or counter.buffer.dtype == "barrier") and len(counter.senders) > 1
        }
        self._barriers: dict[int, list[Counter]] = defaultdict(list)
        """For each chip, those of other chips that it signals, and is not the only one to."""
        for counter in self.pooled:
            if counter.buffer.dtype == "barrier":
                for chip in counter.senders - {counter.owner}:
                    self._barriers[chip].append(counter)
        passed, met = [-1] * events.trace.chips, -1
        for chip, event in self._in_turn():
            passed[chip] = event.at
            if isinstance(event, Post):
                event.after, event.clock = max(passed[event.counter.owner], met), None
            elif isinstance(event, Meeting):
                met = event.at

    def refine(self) -> bool:
        """One pass. True if it bore out all that it assumed."""
        trace, settled, ambiguous, was_open = self.events.trace, True, None, set[Buffer]()
        clocks = [np.full(trace.chips, -1, np.int32) for _ in trace.names]
        tallies = {counter: _Tally(counter) for counter in self.events.counters.values()}
        for chip, event in self._in_turn():
            if isinstance(event, Post):
                if event.counter in self.pooled and event.clock is not None:
                    # An earlier wait may have relied on its clock of the last pass.
                    settled &= np.array_equal(event.clock, clocks[chip])
                event.clock, event.done = clocks[chip], math.inf
            elif isinstance(event, Meeting):
                if event.is_barrier:
                    clocks[chip] = np.maximum(clocks[chip], event.at)
                else:
                    was_open.update(self._open(chip, clocks[chip], event.at))
            else:
                tally = tallies[event.counter]
                for post in tally.take(event, self.in_order):
                    if post.chip != chip:
                        clock = clocks[chip] = np.maximum(clocks[chip], post.clock)
                        clock[post.chip] = max(clock.item(post.chip), post.at)
                is_pooled = tally.spare and event.counter in self.pooled
                if is_pooled and (common := tally.common_knowledge()) is not None:
                    clocks[chip] = np.maximum(clocks[chip], common)
                if tally.is_ambiguous:
                    ambiguous = ambiguous or event
        self.left_open = {x for pair in enumerate(clocks) for x in self._open(*pair, math.inf)}
        self.ever_open, self.ambiguous = was_open | self.left_open, ambiguous
        for counter in tallies:
            for post in counter.posts:
                if post.chip != counter.owner:
                    known = min(post.after, post.clock.item(counter.owner))
                    waits = counter.waits
                    settled &= bisect_right(waits, known) == bisect_right(waits, post.after)
                    post.after = known
                if counter not in self.pooled and trace.cores == 1:
                    post.clock = None
        if self.in_order:
            self._finish_earlier_dmas()
        return settled

    def _open(self, chip: int, clock: np.ndarray, end: float) -> Iterator[Buffer]:
        for counter in self._barriers.get(chip, ()):
            passed = bisect_right(counter.waits, clock.item(counter.owner))
            if passed < bisect_right(counter.waits, end):
                yield counter.buffer

    def _finish_earlier_dmas(self) -> None:
        for events in self.events.of_chip:
            done: dict[tuple[str, int], float] = {}
            for post in reversed(events):
                if isinstance(post, Post) and post.link is not None:
                    key = post.kind, post.link
                    done[key] = post.done = min(post.done, done.get(key, math.inf))

    def _in_turn(self) -> Iterator[tuple[int, Post | Wait | Meeting]]:
        reached = [0] * self.events.trace.chips
        for chip, stop in self.order:
            self.events.check_clock()
            for event in self.events.of_chip[chip][reached[chip] : stop]:
                yield chip, event
            reached[chip] = stop
