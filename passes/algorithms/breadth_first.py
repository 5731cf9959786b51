"""Breadth-first broadcast (Zhao and others, "Efficient Direct-Connect Topologies").

In round t a member receives every shard whose owner is t hops away, from the neighbours that are
t - 1 hops from it, split so as to level its incoming links. ReduceScatter is the reverse. That
takes the fewest rounds on any graph, and on a torus it also meets the bandwidth bound.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from schedc.ir import ops
from schedc.ir.program import WRITE, Program, reversed_table
from schedc.passes.algorithms import levelling, measures
from schedc.passes.algorithms.forest import Forest, Sweep
from schedc.passes.algorithms.network import Network, owners, program
from schedc.passes.algorithms.plan import Algorithm, Colour, DoesNotApplyError, Plan, Request, Step
from schedc.passes.algorithms.symmetry import Symmetry, symmetry

ENTRIES = 20_000
"""Without symmetry, shards are cut into pieces only while a table stays about this short."""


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
    if alike := symmetry(topology, axes):
        counts = np.bincount(alike.network.hops(0))[1:, None]
        choices = np.array([p for p in (1, 2, 3, 4, 6, 12) if p <= request.most_pieces])
        share = alike.rates / alike.rates.sum()
        quota = np.ceil(counts[..., None] * choices[:, None] * share - 1e-9)
        times = (quota / share).max(axis=2).sum(axis=0) / choices
        return Step(axes, "breadth_first", int(choices[(times <= 1.002 * times.min()).argmax()]))
    measures.require_small(request)
    affordable = ENTRIES // (measures.chips_listed(request) * request.shards)
    forks = any(len(network.links) > 2 * (network.size - 1) for network in measures.kinds(request))
    return Step(axes, "breadth_first", max(1, min(4 * forks, affordable, request.most_pieces)))


def write(request: Request) -> Program:
    op, slots = request.op, request.op.pieces * request.shards
    inward = isinstance(op, ops.ReduceScatter)
    if request.shards > 1 and (alike := symmetry(request.topology, op.axes)):
        # On two-way links both halves of an AllReduce can share one solution.
        table = _shifted(alike, op.pieces, inward and alike.network.mirror is None)
        table = reversed_table(table) if inward else table
        return Program("breadth_first", request.members, op.pieces, table, alike.shifts)
    roots = owners(op, slots)
    if roots is None or isinstance(op, ops.AllToAll):
        raise DoesNotApplyError(f"breadth_first has no table for {op.opcode}")
    return program(
        request, "breadth_first", slots, lambda network: _forest(network, roots, inward).table()
    )


@lru_cache(maxsize=16)
def _shifted(alike: Symmetry, pieces: int, inward: bool) -> np.ndarray:
    """How shard 0 spreads; if `inward`, against the links. All shards together then load each of
    a member's links as this one loads all the links of that direction."""
    hops, members = alike.network.hops(0, inward=inward), np.arange(1, alike.network.size)
    back = alike.shifts.add if inward else alike.shifts.subtract
    senders = back(members[:, None], alike.offsets)
    nearer = hops[senders] < hops[members, None]
    amounts = levelling.levelled(hops[members], nearer, alike.rates, pieces)
    row, port = np.nonzero(amounts)
    stop = amounts.cumsum(axis=1)[row, port]
    start, dst = stop - amounts[row, port], members[row]
    columns = hops[dst], senders[row, port], dst, start, stop, start, WRITE
    return np.column_stack(np.broadcast_arrays(*columns))


def _forest(network: Network, roots: np.ndarray, inward: bool) -> Forest:
    still = Sweep.still((network.size, len(roots)))
    if not inward:
        return Forest(network, roots, still, _spread(network, roots, False))
    if network.mirror is None:
        up = _spread(network, roots, True)
    else:
        down = _spread(network, roots, False)
        up = Sweep(np.where(down.link >= 0, network.mirror[down.link], -1), down.round)
    return Forest(network, roots, up.backwards(up.round.max()), still)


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


def floor(request: Request) -> float:
    """The worst-linked member passes all the other shards, and the furthest is many hops away.
    On two-way links an AllReduce does both twice, the second time as the mirror of the first."""
    plan(request)
    half = request.scattering()
    two_way = all(network.mirror is not None for network in measures.kinds(request))
    once = max(measures.intake_seconds(half), measures.longest_trip(half, 0.0))
    return 2 * once if two_way and half is not request else once


ALGORITHM = Algorithm(
    "breadth_first", "every shard along shortest paths", plan, {"breadth_first": write}, floor
)
