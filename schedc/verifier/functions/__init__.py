"""Proofs about a trace: of its links, then of its deadlocks and races, and then of each result.

Each gives a verdict of proved, or raises `RefutedError` or `UndecidedError`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, product
from typing import Any, NamedTuple

import numpy as np

from schedc.ir import dtypes
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import Trace
from schedc.topology.topology import Topology
from schedc.verifier.functions.calls import check_rows
from schedc.verifier.functions.collectives import Check, CollectiveSums, Goal
from schedc.verifier.functions.dataflow import Dataflow, Writtenness, may_be_blank
from schedc.verifier.functions.diagnosis import Array, Comparison, DataInDoubtError, History
from schedc.verifier.functions.events import Events, Post, Turns, Wait, complete_run
from schedc.verifier.functions.polynomials import Expansion
from schedc.verifier.functions.races import check_order
from schedc.verifier.functions.sums import Sums
from schedc.verifier.functions.terms import ROWS, Arrays, Runs, Terms
from schedc.verifier.solver import Solver
from schedc.verifier.verdict import Counterexample, RefutedError, UndecidedError, Verdict


class Proof(NamedTuple):
    """What keeps the clock and the obligations, and what is assumed of the links."""

    solver: Solver
    topology: Topology | None
    routed: bool
    in_order: bool


def prove_arrays(
    sides: list[Events], arguments: Sequence[Array], results: Sequence[Array], proof: Proof
) -> Verdict:
    """That a function of global arrays is safe, and gives what the second does, if there is one."""
    (events, *references), solver = sides, proof.solver
    arrays, (turns, notes) = Arrays(Terms(), rows=1), _prove_order(events, proof)
    flows = [(Dataflow if references else Writtenness)(events, arrays)]
    held = [flows[0].results(turns)]
    claim = "no result comes from memory that was never written"
    for reference in references:
        try:
            turns, _ = _prove_order(reference, proof._replace(topology=None))
        except RefutedError as error:
            raise UndecidedError(f"the reference is not safe itself: {error}") from None
        flows.append(Dataflow(reference, arrays))
        held.append(flows[-1].results(turns))
        claim = "the function gives what the reference does, over the reals"

    def compare(number: int, expansion: Expansion) -> None:
        pairs = zip(held, sides, strict=True)
        distinct = [_distinct(arrays, side[number], x.trace.cores) for side, x in pairs]
        for runs in product(*distinct):
            if runs[0].size and (references or may_be_blank(runs[0])):
                comparison = Comparison(expansion, arguments, results[number], runs)
                comparison.prove(History(events), distinct[0][runs[0]], number)

    for number, result in enumerate(results):
        _in_two_tries(partial(compare, number), sums := Sums(solver, result.dtype))
        if references:
            sums.prove(result.name)
    for copies, source in chain.from_iterable(flow.replicas() for flow in flows):
        first, *others = _distinct(arrays, copies)
        if others:
            sums = Sums(solver, first.terms[0].dtype)
            _in_two_tries(partial(_prove_alike, first, others, source), sums)
            sums.prove(f"the result at {source}")
    return Verdict("proved", notes=(claim, *notes), obligations=tuple(solver.proved))


def _in_two_tries(prove: Callable[[Expansion], None], sums: Sums) -> None:
    """With long products abridged, and in full if that leaves a doubt."""
    try:
        prove(abridged := Expansion(sums, abridges=True))
    except DataInDoubtError:
        if not abridged.has_abridged:
            raise
        prove(Expansion(sums))


def _prove_alike(first: Runs, others: list[Runs], source: str, expansion: Expansion) -> None:
    """Each chip was followed with its own copy, which is right only if XLA cannot mix them up."""
    if not all(expansion.are_equal(first, other) for other in others):
        raise DataInDoubtError(
            f"the `shard_map` at {source} calls a result replicated whose copies may differ, "
            "and XLA may then mix them; name the axis in `out_specs`"
        )


def _distinct(arrays: Arrays, held: list[Runs], cores: int = 1) -> dict[Runs, int]:
    """Each array that some chip holds, and the first that does. A chip's cores hold the same."""
    first: dict[Runs, int] = {}
    for chip in range(0, len(held), cores):
        if not chip or held[chip] is not held[chip - cores]:
            first.setdefault(arrays.shared(held[chip]), chip)
    return first


def prove_collective(events: Events, goals: Sequence[Goal], proof: Proof) -> Verdict:
    trace, solver, (turns, order_notes) = events.trace, proof.solver, _prove_order(events, proof)
    arrays, history = Arrays(Terms(), rows=max(ROWS, trace.chips)), History(events)
    flow = Dataflow(events, arrays, bit_for_bit=True)
    results = flow.results(turns)
    lossy, same, feedback = False, [], False
    for goal in goals:
        goal = goal._replace(groups=[[c * trace.cores for c in group] for group in goal.groups])
        is_unused = goal.residual and all(
            (term.kind, term.detail, offset) == ("input", (goal.residual, chip), start)
            for chip, runs in enumerate(results[goal.residual])
            for start, (term, offset) in runs
        )
        goal = goal._replace(residual=None) if is_unused else goal
        approximate = Check(flow, history, CollectiveSums(solver, goal, False)).prove(results)
        if is_unused and approximate:
            message = f"result {goal.number} is compressed, but its residual stays as it was"
            raise RefutedError(
                Counterexample("residual", message, trace.names[0], spec=goal.number)
            )
        if goal.residual:
            Check(flow, history, CollectiveSums(solver, goal, True)).prove(results)
        if goal.spec.kind not in ("reduce_scatter", "all_to_all"):
            same.append(_are_identical(goal, results[goal.number], arrays, history, approximate))
        lossy, feedback = lossy or approximate, feedback or goal.residual is not None
    identical = all(same) if same else None
    notes = [*_result_notes(goals, identical, lossy, feedback), *order_notes]
    return Verdict("proved", identical, None, lossy, tuple(notes), tuple(solver.proved))


def _are_identical(
    goal: Goal, results: list[Runs], arrays: Arrays, history: History, must_be: bool
) -> bool:
    """Whether replicas compute each element by the same expression. Whole numbers do not round,
    so right ones are identical."""
    if goal.spec.result_dtype not in (*dtypes.FLOATS, *dtypes.COMPLEX) and not must_be:
        return True
    for group in goal.groups:
        (ours, _), *others = _distinct(arrays, [results[chip] for chip in group]).items()
        if not others:
            continue
        if not must_be:
            return False
        (theirs, member), names = others[0], history.trace.names
        element = min(at for at in ours.starts + theirs.starts if ours.at(at) != theirs.at(at))
        message = (
            f"chips {names[group[0]]} and {names[group[member]]} come to element {element} "
            "through different compression errors"
        )
        error = history.refuted("replicas", message, group[member], goal.number, element)
        if arrays.has_views:
            raise UndecidedError(f"it may be that {error.counterexample.message}")
        raise error
    return True


def _result_notes(
    goals: Sequence[Goal], identical: bool | None, lossy: bool, feedback: bool
) -> Iterator[str]:
    what = goals[0].spec if len(goals) == 1 else f"each of {len(goals)} collectives"
    yield f"the function gives every chip the result of {what}, over the reals"
    if lossy:
        yield (
            "the result is approximate: it is the exact one less compression errors, each counted "
            "once; how large those are is not proved"
        )
    if feedback:
        yield "every error is kept in exactly one residual, so nothing is lost"
    if identical:
        yield "replicas are identical bit for bit"
    elif identical is not None:
        yield "replicas are not proved identical: floats may differ in their last bits"


def _prove_order(events: Events, proof: Proof) -> tuple[Turns, list[str]]:
    """An order in which the chips may take their steps, and notes on what holds in all."""
    trace, (_, topology, routed, in_order), notes = events.trace, proof, []
    if topology is not None:
        _check_links(trace, topology, routed)
    if any(isinstance(step, steps.Native) and step.kind != "assemble" for step in trace.steps):
        notes.append("XLA's own collectives are trusted")
    try:
        run, turns = complete_run(events)
        ordering = check_order(events, run, in_order) if events.counters else None
    except RefutedError as error:
        check_followed(events)
        if trace.forks:
            what = f"data decides a branch at {trace.forks[0]}, and if all such can go every way"
            raise UndecidedError(f"{what}, {error.counterexample.message}") from None
        raise
    # The reader had such a DMA land at its own step. Without races that gives the numbers that any
    # run gives, if the receiver may be at that step while the DMA is under way.
    for post in _followed_posts(events):
        if not post.after < post.at < post.done:
            raise _out_of_step(events, post)
    # A kernel that closes its barrier by itself may be followed by any other.
    if ordering and ordering.ever_open:
        check_rows(events, ordering, in_order)
    if events.counters:
        how = "in whatever order DMAs finish"
        if in_order:
            how = "assuming that the DMAs from one chip to another leave and land in order"
        notes.append(f"there is no race, no deadlock and no semaphore left over, {how}")
    links = "links were not checked" if topology is None else f"all links exist in the {topology}"
    return turns, [*notes, links]


def _followed_posts(events: Events) -> Iterator[Post]:
    """The landings of DMAs from other chips, in memory from which the reader took numbers."""
    followed = events.trace.followed
    for post in chain.from_iterable(events.posts_to if followed else ()):
        if post.kind == "lands" and post.link is not None and post.step.target.buffer in followed:
            yield post


def check_followed(events: Events) -> None:
    """Before a fault is believed: raises if a chip took numbers from a DMA before it was read."""
    for counter in dict.fromkeys(post.counter for post in _followed_posts(events)):
        own, balance = events.of_chip[counter.owner], 0
        waits: list[Any] = [e for e in own if isinstance(e, Wait) and e.counter is counter]
        for event in sorted(counter.posts + waits, key=lambda event: event.at):
            if isinstance(event, Post) and balance < 0:
                raise _out_of_step(events, event)
            balance += event.amount if isinstance(event, Post) else -event.amount


def _out_of_step(events: Events, post: Post) -> UndecidedError:
    return UndecidedError(
        f"at {events.trace.sources[post.at]}, numbers that steer another chip are sent, and the "
        "chips are not at the same point of the kernel then"
    )


def _check_links(trace: Trace, topology: Topology, routed: bool) -> None:
    """With `routed`, a `ppermute` may go past a neighbour, unless something has failed."""
    links, names, seen = topology.links, np.array(trace.names), set()
    for at, what, senders, receivers in _sends(trace):
        if (key := (what, senders.tobytes(), receivers.tobytes())) in seen:
            continue
        seen.add(key)
        src, dst = names[senders], names[receivers]
        missing = (links.find(src, dst) < 0) & (src != dst)
        routes = what == "collective" or (what == "ppermute" and routed)
        if routes and not topology.has_failures:
            missing &= links.parts[src] != links.parts[dst]
        elif what == "collective":
            missing = src != dst
        if what in ("DMA", "signal") and topology.dcn_axes:
            in_a_slice = topology.size // topology.dims[0]
            missing |= src // in_a_slice != dst // in_a_slice
        if missing.any():
            a, b, source = int(src[missing][0]), int(dst[missing][0]), trace.sources[at]
            why = _why(topology, what, a, b, routes)
            message = f"at {source} chip {a} sends to chip {b} by a {what}, but {why}"
            raise RefutedError(
                Counterexample("missing link", message, a, link=(a, b), source=source)
            )


def _why(topology: Topology, what: str, a: int, b: int, routes: bool) -> str:
    if what in ("DMA", "signal") and topology.dcn_axes and topology.links.find(a, b) >= 0:
        return "a kernel cannot reach another slice"
    if what == "collective" and topology.has_failures:
        return "XLA's collectives do not know of failures"
    if (min(a, b), max(a, b)) in topology.failed_links:
        return "their link has failed"
    if topology.has_failures:
        return "they have no link, and the hardware does not route round failures"
    if routes:
        return "no path leads there"
    return "they have no link" + ("; `routed=True` allows that" if what == "ppermute" else "")


def _sends(trace: Trace) -> Iterator[tuple[int, str, np.ndarray, np.ndarray]]:
    for at, step in enumerate(trace.steps):
        if isinstance(step, steps.Permute) and step.nbytes:
            receivers = np.flatnonzero(step.senders >= 0)
            yield at, "ppermute", step.senders[receivers], receivers
        elif isinstance(step, steps.Native) and step.kind != "assemble":
            yield at, "collective", step.groups.ravel(), np.roll(step.groups, -1, axis=1).ravel()
        elif isinstance(step, steps.Copy | steps.Signal) and step.peer is not None:
            senders = np.flatnonzero(trace.takers[at])
            what = "DMA" if isinstance(step, steps.Copy) else "signal"
            yield at, what, senders, np.broadcast_to(step.peer, trace.chips)[senders]
