"""Tables for a kernel's stripe: as few slots as will load every link evenly.

A kernel overlaps its stripes, so the rounds of one stripe need not be level; only the totals
must. That takes far fewer slots than `trees`, and so leaves each one larger. On a torus, one
shifted tree of shortest paths does. Elsewhere there is a spanning tree for each slot.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from schedc.ir import ops
from schedc.ir.program import Program, reversed_table
from schedc.planners import breadth_first, packing, routes
from schedc.planners.network import Network, Symmetry, networks, owners, program, symmetry
from schedc.planners.packing import negotiated
from schedc.planners.plan import Algorithm, Colour, Plan, Request, Step
from schedc.planners.timetable import Forest, Sweep
from schedc.topology.topology import Topology

NAME = "packed"
MOST_TREES = 32
MOST_PIECES = 3
ENTRIES = 4_000
"""Without symmetry, shards are cut into pieces only while a table stays about this short."""


@dataclass(frozen=True)
class Packing:
    """`pieces` slots for each shard; with `whole`, for all of an AllReduce. `both_ways` says that
    sums go up the trees and results come down."""

    pieces: int
    whole: bool = False
    both_ways: bool = False

    @property
    def algorithm(self) -> Algorithm:
        return Algorithm(NAME, self.plan, {NAME: self.write})

    def plan(self, request: Request) -> Plan:
        colour = Colour((Step(request.op.axes, NAME, self.pieces),))
        return Plan((colour,), "whole" if self.whole else "scatter")

    def write(self, request: Request) -> Program:
        op, slots = request.op, self.pieces * request.shards
        if isinstance(op, ops.AllToAll):
            # Long messages, since only the paths matter here.
            return program(request, "routes", slots, lambda network: routes.table(network, 2**20))
        if request.shards > 1 and (alike := symmetry(request.topology, op.axes)):
            table = breadth_first.shifted(alike, self.pieces, wires=_wires(alike, self.both_ways))
            table = reversed_table(table) if isinstance(op, ops.ReduceScatter) else table
            return Program(NAME, request.members, self.pieces, table, alike.shifts)
        return program(
            request, NAME, slots, lambda network: self._forest(op, network, slots).table()
        )

    def _forest(self, op: ops.Collective, network: Network, slots: int) -> Forest:
        links = network.links
        if (roots := owners(op, slots)) is None:
            roots = packing.central_roots(network, slots, np.ones(len(links)))
        down = _descent(network, tuple(roots.tolist()), self.both_ways)
        still, height = Sweep.still(down.link.shape), down.round.max()
        back = np.where(down.link >= 0, links.find(links.dst, links.src)[down.link], -1)
        up = Sweep(back, down.round).backwards(height) if isinstance(op, ops.Reducing) else still
        later = (
            still if isinstance(op, ops.ReduceScatter) else Sweep(down.link, height + down.round)
        )
        return Forest(network, roots, up, later)


def packings(topology: Topology, op: ops.Collective, lossy: bool) -> Iterator[Packing]:
    """Those worth timing, by ascending number of slots within each kind."""
    network = max((kind for kind, _ in networks(topology, op.axes)), key=lambda kind: kind.size)
    alike, summed = symmetry(topology, op.axes), isinstance(op, ops.AllReduce)
    if isinstance(op, ops.AllToAll):
        yield Packing(1)
    elif isinstance(op, ops.Broadcast):
        fewest = int(np.bincount(network.links.dst).min())
        yield from (Packing(trees) for trees in sorted({1, fewest, 2 * fewest}))
    elif alike:
        ways = max(_wires(alike, summed)) + 1
        yield from (Packing(p, False, summed) for p in _even(network.size - 1, ways, MOST_PIECES))
    elif lossy or not summed:
        affordable = max(1, min(MOST_PIECES, ENTRIES // network.size**2))
        yield from (Packing(pieces, False, summed) for pieces in range(1, affordable + 1))
    if summed and not lossy:
        counts = _even(network.members - 1, len(network.links) // 2, MOST_TREES)
        if np.ptp(network.links.bandwidth) or topology.has_failures:
            counts = sorted({*counts, MOST_TREES // 2})
        yield from (Packing(trees, True, True) for trees in counts)


def _even(edges: int, wires: int, most: int) -> list[int]:
    """The fewest copies of a tree whose edges divide among the wires roughly, well, and at best."""
    copies = np.arange(1, most + 1)
    waste = -(-copies * edges // wires) * wires / (copies * edges)
    enough = (np.maximum(waste.min(), allowed) for allowed in (np.inf, 1.08, 1.02, 1.004))
    return sorted({int(copies[(waste <= allowed).argmax()]) for allowed in enough})


def _wires(alike: Symmetry, both_ways: bool) -> breadth_first.Wires:
    opposite = alike.shifts.subtract(0, alike.offsets) if both_ways else alike.offsets
    return tuple(np.unique(np.minimum(alike.offsets, opposite), return_inverse=True)[1].tolist())


@lru_cache(maxsize=16)
def _descent(network: Network, roots: tuple[int, ...], both_ways: bool) -> Sweep:
    """Each slot's way down from its root, a level in each round."""
    link = negotiated(network, list(roots), both_ways).T
    parent, slot = network.links.src[link], np.arange(len(roots))
    depth = np.zeros_like(link)
    while ((deeper := np.where(link >= 0, depth[parent, slot] + 1, 0)) != depth).any():
        depth = deeper
    return Sweep(link, depth)
