"""Breadth-first broadcast (Zhao and others, "Efficient Direct-Connect Topologies").

In round t a member receives every shard whose owner is t hops away, from the neighbours that are
t - 1 hops from it, split so as to level its incoming links. ReduceScatter is the reverse. That
takes the fewest rounds on any graph, and on a torus it also meets the bandwidth bound.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from schedc.ir import ops
from schedc.ir.program import WRITE, Program, reversed_table
from schedc.planners.network import (
    Network,
    Symmetry,
    chips_listed,
    distinct_networks,
    intake_seconds,
    longest_trip,
    owners,
    program,
    require_small,
    symmetry,
)
from schedc.planners.plan import Algorithm, Colour, DoesNotApplyError, Plan, Request, Step
from schedc.planners.timetable import Forest, Sweep

Wires = tuple[int, ...]
"""A number for each of a member's links, the same for those that share their load."""
_SLOWEST = 1e-6
"""Of the fastest link's rate. The solver would take a far smaller one for zero."""
MOST_CHOICES = 30_000
"""The most unknowns in a linear program. A torus has about three times as many with each axis."""


def levelled(
    rounds: np.ndarray, options: np.ndarray, rates: np.ndarray, pieces: int, wires: Wires = ()
) -> np.ndarray:
    """How many of each shard's pieces take each link. Shard i arrives in `rounds[i]`, over the
    links that `options[i]` marks.

    With `wires` the rounds overlap, as in a kernel, and the busiest wire's total is least. While
    the pipeline fills or drains only the last rounds carry anything, so within that, the rounds
    from any one to the last load the links as evenly as they can.
    """
    keys = np.column_stack([rounds, np.packbits(options, axis=1)])
    _, first, which = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    number, marked, which = rounds[first], options[first].astype(np.int64), which.ravel()
    totals = np.bincount(which) * pieces
    even, odd = divmod(totals, marked.sum(axis=1))
    amounts = marked * even[:, None]
    seconds = np.array([np.bincount(number, column) for column in amounts.T]) / rates[:, None]
    if marked.sum(axis=1).max() > 1 and (len(rates) != 2 or odd.any() or np.ptp(seconds, 0).any()):
        amounts = _solved(number, marked, totals, np.maximum(rates / rates.max(), _SLOWEST), wires)
    return _dealt(amounts, which, pieces)


def _dealt(amounts: np.ndarray, which: np.ndarray, pieces: int) -> np.ndarray:
    """The shards of a kind stand end to end, and each link takes a stretch of them."""
    order, counts = np.argsort(which, kind="stable"), np.bincount(which)
    place = np.empty_like(order)
    place[order] = np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts)
    ends = (amounts.cumsum(axis=1)[which] - place[:, None] * pieces).clip(0, pieces)
    return np.diff(ends, prepend=0)


def _solved(
    rounds: np.ndarray, options: np.ndarray, totals: np.ndarray, rates: np.ndarray, wires: Wires
) -> np.ndarray:
    """A linear program finds each round's least length. That sets whole-numbered limits on the
    links, under which a second one is a flow problem, so that its solution is whole too."""
    if (choices := options[options.sum(axis=1) > 1].sum()) > MOST_CHOICES:
        raise DoesNotApplyError(
            f"levelling its links takes {choices:,} choices, past the limit of {MOST_CHOICES:,}"
        )
    from scipy.optimize import linprog
    from scipy.sparse import block_diag, coo_matrix, hstack, vstack

    kind, link = np.nonzero(options)
    columns, ones = np.arange(len(kind)), np.ones(len(kind))
    covers = coo_matrix((ones, (kind, columns)))

    def uses(choice: np.ndarray, when: np.ndarray, port: np.ndarray, rate: np.ndarray) -> Any:
        """For each port in each round, the choices that load it and the length that bounds it."""
        used, row = np.unique(when * len(rate) + port, return_inverse=True)
        lengths = coo_matrix((-rate[used % len(rate)], (np.arange(len(used)), used // len(rate))))
        return coo_matrix((ones[choice], (row, choice))), lengths

    def relaxed(loads: Any, lengths: Any, weights: np.ndarray) -> list[np.ndarray]:
        """The shares of the choices, and the lengths, whose weighted sum is least."""
        objective, within = np.append(0 * ones, weights), hstack([loads, lengths])
        covered = hstack([covers, coo_matrix((len(totals), len(weights)))])
        zeros = np.zeros(loads.shape[0])
        found = linprog(objective, within, zeros, covered, totals, method="highs-ds")
        return np.split(found.x, [len(kind)])

    if wires:
        # A choice counts in every round up to its own, and in round 0 for its wire.
        when, choice = np.nonzero(np.arange(rounds.max() + 1)[:, None] <= rounds[kind])
        port = np.where(when, link[choice], len(rates) + np.array(wires)[link[choice]])
        loads, lengths = uses(choice, when, port, np.append(rates, np.bincount(wires, rates)))
        # The wires come first, and the least load of each round is raised too.
        later = np.ones(rounds.max())
        weights = np.concatenate([[10 * (len(later) + 1)], later, [0], -later])
        loads, lengths = vstack([loads, -loads]), block_diag([lengths, -lengths])
        limits = loads.tocsr() @ relaxed(loads, lengths, weights)[0]
    else:
        loads, lengths = uses(columns, rounds[kind], link, rates)
        limits = -lengths.tocsr() @ relaxed(loads, lengths, np.ones(rounds.max() + 1))[1]
    # Where limits were rounded up, the slack goes to the slow links.
    whole = linprog(
        1 / rates[link], loads, np.ceil(limits - 1e-6), covers, totals, method="highs-ds"
    )
    amounts = np.zeros_like(options)
    amounts[kind, link] = np.rint(whole.x)
    return amounts


ENTRIES = 20_000
"""Without symmetry, shards are cut into pieces only while a table stays about this short."""
MOST_LEVELLED = 256
"""The most chips that each get a linear program of their own."""


def plan(request: Request) -> Plan:
    if isinstance(request.op, ops.AllToAll):
        raise DoesNotApplyError("it cannot send each member a shard of its own, as this needs")
    if not isinstance(request.op, ops.Broadcast) and request.ragged:
        raise DoesNotApplyError("failed chips leave groups of unequal size")
    return Plan((Colour((step(request),)),))


def step(request: Request) -> Step:
    """The step along all of the request's axes, with the fewest pieces that level the links."""
    request = request.scattering()
    topology, axes = request.topology, request.op.axes
    if isinstance(request.op, ops.Broadcast):
        return Step(axes, "breadth_first")
    if not (alike := symmetry(topology, axes)):
        require_small(request)
    if alike or _is_regular(request):
        return Step(axes, "breadth_first", _even_pieces(request))
    affordable = ENTRIES // (chips_listed(request) * request.shards)
    forks = any(len(net.links) > 2 * (net.size - 1) for net in distinct_networks(request))
    return Step(axes, "breadth_first", max(1, min(4 * forks, affordable, request.most_pieces)))


def _even_pieces(request: Request) -> int:
    """The fewest pieces with which each round's shards divide evenly among member 0's links."""
    (network,) = distinct_networks(request)
    counts = np.bincount(network.hops(0))[1:, None]
    choices = np.array([p for p in (1, 2, 3, 4, 6, 12) if p <= request.most_pieces])
    rates = network.links.bandwidth[network.links.src == 0]
    share = rates / rates.sum()
    quota = np.ceil(counts[..., None] * choices[:, None] * share - 1e-9)
    times = (quota / share).max(axis=2).sum(axis=0) / choices
    return int(choices[(times <= 1.002 * times.min()).argmax()])


def _is_regular(request: Request) -> bool:
    """Whether a linear program for each chip is worth its time: as on a torus given as a graph,
    all chips have the same bandwidth, and that is what limits the payload."""
    network, *others = distinct_networks(request)
    if others or not network.size == network.members <= MOST_LEVELLED or network.mirror is None:
        return False
    links = network.links
    intake = np.bincount(links.dst, links.bandwidth)
    latency = network.diameter * links.latency.max()
    return bool(np.allclose(intake, intake[0]) and intake_seconds(request) > 10 * latency)


def write(request: Request) -> Program:
    op, slots = request.op, request.op.pieces * request.shards
    inward = isinstance(op, ops.ReduceScatter)
    if request.shards > 1 and (alike := symmetry(request.topology, op.axes)):
        # On two-way links both halves of an AllReduce can share one solution.
        table = shifted(alike, op.pieces, inward and alike.network.mirror is None)
        table = reversed_table(table) if inward else table
        return Program("breadth_first", request.members, op.pieces, table, alike.shifts)
    if isinstance(op, ops.AllReduce | ops.AllToAll):
        raise DoesNotApplyError(f"breadth_first has no table for {op.opcode}")
    return program(request, "breadth_first", slots, lambda net: _forest(request, net).table())


@lru_cache(maxsize=16)
def shifted(alike: Symmetry, pieces: int, inward: bool = False, wires: Wires = ()) -> np.ndarray:
    """How shard 0 spreads; if `inward`, against the links. All shards together then load each of
    a member's links as this one loads all the links of that direction."""
    hops, members = alike.network.hops(0, inward=inward), np.arange(1, alike.network.size)
    back = alike.shifts.add if inward else alike.shifts.subtract
    senders = back(members[:, None], alike.offsets)
    nearer = hops[senders] < hops[members, None]
    amounts = levelled(hops[members], nearer, alike.rates, pieces, wires)
    row, port = np.nonzero(amounts)
    stop = amounts.cumsum(axis=1)[row, port]
    start, dst = stop - amounts[row, port], members[row]
    columns = hops[dst], senders[row, port], dst, start, stop, start, WRITE
    return np.column_stack(np.broadcast_arrays(*columns))


def _forest(request: Request, network: Network) -> Forest:
    op, mirror = request.op, network.mirror
    roots = owners(op, op.pieces * request.shards)
    assert roots is not None
    inward = isinstance(op, ops.ReduceScatter)
    if request.shards > 1 and op.pieces > 1 and _is_regular(request):
        sweep = _levelled(network, op.pieces)
    else:
        sweep = _spread(network, roots, inward and mirror is None)
    still = Sweep.still(sweep.link.shape)
    if inward and mirror is None:
        return Forest(network, roots, sweep.backwards(sweep.round.max()), still)
    forest = Forest(network, roots, still, sweep)
    return forest.mirrored() if inward else forest


@lru_cache(maxsize=4)
def _levelled(network: Network, pieces: int) -> Sweep:
    """Each chip splits the shards among its own links as well as can be."""
    links, chips = network.links, np.arange(network.size)
    hops = network.hops(chips)
    chosen = np.full((len(chips), len(chips), pieces), -1)
    for chip in chips:
        ports, others = np.flatnonzero(links.dst == chip), chips[chips != chip]
        nearer = hops[others][:, links.src[ports]] < hops[others, chip, None]
        amounts = levelled(hops[others, chip], nearer, links.bandwidth[ports], pieces)
        taken = np.tile(ports, len(others)).repeat(amounts.ravel())
        chosen[chip, others] = taken.reshape(-1, pieces)
    return Sweep(chosen.reshape(len(chips), -1), hops.T.repeat(pieces, axis=1))


def _spread(network: Network, roots: np.ndarray, inward: bool) -> Sweep:
    """Slot by slot, each chip takes the link that is least busy in that round, of those that
    come from one hop nearer. A second pass chooses again, knowing the later slots."""
    links = network.links
    near, far = (links.dst, links.src) if inward else (links.src, links.dst)
    starts, which = np.unique(roots, return_inverse=True)
    hops = network.hops(starts, inward=inward)[which]
    load = np.zeros((len(links), hops.max() + 1))
    chosen = np.full(hops.shape, -1)
    for slot in list(range(len(roots))) * 2:
        depth, chips = hops[slot], np.flatnonzero(hops[slot])
        if chosen[slot].max() >= 0:
            load[chosen[slot, chips], depth[chips]] -= 1
        options = np.flatnonzero(depth[near] < depth[far])
        busy = (load[options, depth[far[options]]] + 1) / links.bandwidth[options]
        options = options[np.lexsort((busy, far[options]))]
        chosen[slot, chips] = options[np.searchsorted(far[options], chips)]
        load[chosen[slot, chips], depth[chips]] += 1
    return Sweep(chosen.T, hops.T)


def transfer_seconds(request: Request) -> float:
    """The time for which a ReduceScatter or AllGather keeps its busiest link sending."""
    if symmetry(request.topology, request.op.axes) or _is_regular(request):
        return intake_seconds(request)
    cut = replace(request, op=replace(request.op, pieces=step(request).pieces))
    longest = 0.0
    for network in distinct_networks(cut):
        forest = _forest(cut, network)
        used = np.maximum(forest.up.link, forest.down.link)
        load = np.bincount(used[used >= 0], minlength=len(network.links)) / len(forest.roots)
        longest = max(longest, float((load / network.links.bandwidth).max()))
    return longest * request.whole_bytes


def floor(request: Request) -> float:
    """The worst-linked member passes all the other shards, and the furthest is many hops away.
    On two-way links an AllReduce does both twice, the second time as the mirror of the first."""
    plan(request)
    half = request.scattering()
    two_way = all(network.mirror is not None for network in distinct_networks(request))
    once = max(intake_seconds(half), longest_trip(half, 0.0))
    return 2 * once if two_way and half is not request else once


ALGORITHM = Algorithm("breadth_first", plan, {"breadth_first": write}, floor)
