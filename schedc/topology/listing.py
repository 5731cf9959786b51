"""Nodes and links as a graph or a file lists them, and the machine that they make."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from schedc.support import limits
from schedc.support.errors import SchedcError
from schedc.topology import presets, rates


class Link(NamedTuple):
    """`where` tells a user which one it is, such as "line 3"."""

    where: str
    source: Hashable
    target: Hashable
    one_way: bool
    attributes: Mapping[Any, Any]


class Listing(NamedTuple):
    """Each node has its attributes. Chips are numbered in this order, and switches after them.
    With `by_number`, chips whose names are all numbers go in the order of those."""

    nodes: Mapping[Any, Mapping[str, Any]]
    links: Sequence[Link]
    by_number: bool = False

    @staticmethod
    def of(graph: Any) -> Listing:
        import networkx as nx

        if not isinstance(graph, nx.Graph) or len(graph) == 0:
            raise SchedcError(f"expected a networkx graph with at least one node, not {graph!r}")
        one_way, edges = graph.is_directed(), graph.edges(data=True)
        return Listing(graph.nodes, [Link(f"edge {a}-{b}", a, b, one_way, c) for a, b, c in edges])

    def preset(self, given: Mapping[str, float], file: str | None = None) -> presets.Preset:
        """`given` are the user's rates for links that state none."""
        limits.enforce("chips", len(self.nodes), limits.CHIPS)
        switches = {node: data for node, data in self.nodes.items() if _is_switch(node, data)}
        if not (chips := [node for node in self.nodes if node not in switches]):
            raise SchedcError("every node of the graph is a switch; leave at least one chip")
        if self.by_number and all(chip.isdecimal() and len(chip) < 20 for chip in chips):
            chips.sort(key=int)
        number = {node: i for i, node in enumerate([*chips, *switches])}
        for link in self.links:
            if missing := [node for node in (link.source, link.target) if node not in number]:
                problem = f"node {missing[0]!r} is not among the nodes; list it"
                raise SchedcError(f"{link.where}: {problem}")
        stated = rates.of_links([(link.where, link.attributes) for link in self.links], given, file)
        edges = []
        for link, rate in zip(self.links, stated, strict=True):
            a, b = number[link.source], number[link.target]
            ways = [(a, b)] if link.one_way else [(a, b), (b, a)]
            edges += [(*ends, rate["bandwidth"], rate["latency"]) for ends in ways]
        return presets.graph(len(chips), edges, len(switches))


def _is_switch(node: Hashable, attributes: Mapping[str, Any]) -> bool:
    mark = attributes.get("switch")
    if not (mark is None or (isinstance(mark, Real | np.bool_) and mark in (True, False))):
        raise SchedcError(f"node {node!r} has switch={mark!r:.40}; write True or False")
    return bool(mark)


def label(value: object) -> str:
    """One spelling for labels that look alike. Spreadsheets turn 7 into 7.0 or 007."""
    visible = re.sub(r"[\0\u200b\ufeff]", "", str(value))
    text = " ".join(unicodedata.normalize("NFKC", visible).split())
    match = re.fullmatch(r"\+?(\d{1,18})(?:[.,]0)?", text, re.ASCII)
    return str(int(match[1])) if match else text
