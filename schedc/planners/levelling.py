"""Splitting shards among the links that could bring them, so that the busiest is done soonest."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np

_NEAR = 3


def levelled(rounds: np.ndarray, options: np.ndarray, rates: np.ndarray, pieces: int) -> np.ndarray:
    """How many of each shard's pieces take each link. Shard i arrives in `rounds[i]`, over the
    links that `options[i]` marks."""
    number, marked, which = _kinds(rounds, options)
    totals = np.bincount(which) * pieces
    even, odd = divmod(totals, marked.sum(axis=1))
    amounts = marked * even[:, None]
    seconds = np.array([np.bincount(number, column) for column in amounts.T]) / rates[:, None]
    if marked.sum(axis=1).max() > 1 and (len(rates) != 2 or odd.any() or np.ptp(seconds, 0).any()):
        amounts = _solved(number, marked, totals, rates / rates.max())
    return _dealt(amounts, which, pieces)


def levelled_all_along(
    rounds: np.ndarray, options: np.ndarray, rates: np.ndarray, wires: np.ndarray, pieces: int
) -> np.ndarray:
    """As `levelled`, for rounds that overlap. Links with the same number in `wires` share their
    load, and the busiest wire's total is least. Within that, the rounds from any one to the last
    load the links as evenly as they can.

    That is a flow of least cost: down a chain of rounds for each link, and then through its wire.
    """
    import networkx as nx

    capacity = np.bincount(wires, rates)
    reaches = options @ (wires[:, None] == np.arange(len(capacity)))
    loads = levelled(np.ones_like(rounds), reaches, capacity, pieces).sum(axis=0)
    number, marked, which = _kinds(rounds, options)
    graph = nx.MultiDiGraph()
    graph.add_node("done", demand=len(rounds) * pieces)
    for kind, count in enumerate(np.bincount(which).tolist()):
        graph.add_node(kind, demand=-count * pieces)
        graph.add_edges_from((kind, (link, number[kind])) for link in np.flatnonzero(marked[kind]))
    for link, last in product(range(len(rates)), range(1, rounds.max() + 1)):
        fair = np.count_nonzero(rounds >= last) * pieces * rates[link] / rates.sum()
        onward = (link, last - 1) if last > 1 else ("wire", wires[link])
        graph.add_edges_from(((link, last), onward, arc) for arc in _dearer_past(fair))
    for wire, most in enumerate((loads / capacity).max() * capacity):
        graph.add_edge(("wire", wire), "done", capacity=int(most + 1e-9))
    flow, amounts = nx.network_simplex(graph)[1], np.zeros_like(marked)
    for kind, link in zip(*np.nonzero(marked), strict=True):
        amounts[kind, link] = flow[kind][link, number[kind]][0]
    return _dealt(amounts, which, pieces)


def _dearer_past(fair: float) -> Iterator[dict[str, int]]:
    """Parallel arcs whose cost is the square of the flow's distance from `fair`, near that."""
    first = max(0, int(fair) - _NEAR)
    yield {"capacity": first, "weight": -100 * (_NEAR + 1)}
    for unit in range(first, int(fair) + _NEAR + 1):
        yield {"capacity": 1, "weight": round(100 * (unit + 0.5 - fair))}
    yield {"weight": 100 * (_NEAR + 1)}


def _kinds(rounds: np.ndarray, options: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The round and the options of each kind of shard, and each shard's kind."""
    kinds, which = np.unique(np.column_stack([rounds, options]), axis=0, return_inverse=True)
    return kinds[:, 0], kinds[:, 1:], which.ravel()


def _dealt(amounts: np.ndarray, which: np.ndarray, pieces: int) -> np.ndarray:
    """The shards of a kind stand end to end, and each link takes a stretch of them."""
    order, counts = np.argsort(which, kind="stable"), np.bincount(which)
    place = np.empty_like(order)
    place[order] = np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts)
    ends = (amounts.cumsum(axis=1)[which] - place[:, None] * pieces).clip(0, pieces)
    return np.diff(ends, prepend=0)


def _solved(
    rounds: np.ndarray, options: np.ndarray, totals: np.ndarray, rates: np.ndarray
) -> np.ndarray:
    """A linear program finds each round's least length. That sets whole-numbered limits on the
    links, under which a second one is a flow problem, so that its solution is whole too."""
    from scipy.optimize import linprog
    from scipy.sparse import coo_matrix, hstack

    kind, link = np.nonzero(options)
    columns, ones = np.arange(len(kind)), np.ones(len(kind))
    uses, row = np.unique(rounds[kind] * len(rates) + link, return_inverse=True)
    when, rate = uses // len(rates), rates[uses % len(rates)]
    covers, loads = coo_matrix((ones, (kind, columns))), coo_matrix((ones, (row, columns)))
    lengths = coo_matrix((-rate, (np.arange(len(uses)), when)))
    spans = lengths.shape[1]
    relaxed = linprog(
        np.append(0 * ones, np.ones(spans)),
        hstack([loads, lengths]),
        0 * rate,
        hstack([covers, coo_matrix((len(totals), spans))]),
        totals,
        method="highs-ds",
    )
    limits = np.ceil(relaxed.x[len(kind) :][when] * rate - 1e-6)
    # Where limits were rounded up, the slack goes to the slow links.
    whole = linprog(1 / rates[link], loads, limits, covers, totals, method="highs-ds")
    amounts = np.zeros_like(options)
    amounts[kind, link] = np.rint(whole.x)
    return amounts
