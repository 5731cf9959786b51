"""Hypothesis strategies. All shrink towards few chips and few elements."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import networkx as nx
from hypothesis import reject
from hypothesis import strategies as st

from schedc import compiler
from schedc.driver import search
from schedc.driver.request import make_request
from schedc.ir import dtypes
from schedc.ir import specs as kinds
from schedc.planners import ALGORITHMS
from schedc.planners.plan import DoesNotApplyError
from schedc.schedule import Schedule
from schedc.support.errors import instance, whole_number
from schedc.testing.mutation import mutate
from schedc.topology.topology import Topology

DTYPES = ("float32", "int32", "bfloat16", "float16", "complex64", "int8", "uint16")
"""Those that JAX has without x64."""


@st.composite
def topologies(draw: st.DrawFn, *, max_chips: int = 16, irregular: bool = True) -> Topology:
    """Connected topologies: tori and grids, and with `irregular` also failures and graphs."""
    room, dims = whole_number("max_chips", max_chips, 1), []
    for _ in range(draw(st.integers(1, 3))):
        dims.append(draw(st.sampled_from([n for n in (2, 3, 4, 5, 8, 1) if n <= room])))
        room //= dims[-1]
    topology = Topology.torus(dims, wrap=[not draw(st.booleans()) for _ in dims])
    sorts = ("torus", "torus", "torus", "link", "chip", "graph")
    kind = draw(st.sampled_from(sorts)) if irregular and topology.size > 2 else "torus"
    graph = topology.graph().to_undirected()
    if kind == "link" and (spare := sorted(set(graph.edges) - set(nx.bridges(graph)))):
        broken = topology.without_links([draw(st.sampled_from(spare))])
        return broken if nx.is_strongly_connected(broken.graph()) else topology
    if kind == "chip":
        spare = sorted(set(graph) - set(nx.articulation_points(graph)))
        return topology.without_chips([draw(st.sampled_from(spare))])
    if kind == "graph":
        chip = st.integers(0, topology.size - 1)
        graph = nx.empty_graph(topology.size, nx.MultiGraph)
        graph.add_edges_from((n, draw(st.integers(0, n - 1))) for n in range(1, topology.size))
        graph.add_edges_from(draw(st.lists(st.tuples(chip, chip), max_size=topology.size)))
        return Topology.from_graph(graph)
    return topology


@st.composite
def specs(
    draw: st.DrawFn, topology: Topology | None = None, *, dtypes: Sequence[str] = DTYPES
) -> kinds.Spec:
    """Small specs of every kind that fit `topology`; without one, those that fit any."""
    fields: dict[str, Any] = {"dtype": draw(st.sampled_from(dtypes))}
    choices: list[type[kinds.Spec]] = [kinds.AllReduce] * 3 + [kinds.Broadcast, kinds.AllGather]
    sizes = [1]
    if topology is not None:
        if draw(st.booleans()):
            order = draw(st.permutations(topology.names))
            fields["axes"] = order[: draw(st.integers(1, len(order)))]
        axes = tuple(fields.get("axes", topology.names))
        sizes = sorted(set(topology.group_sizes(axes).tolist()))
        choices = choices[:4] if sizes[1:] else [*choices, kinds.ReduceScatter, kinds.AllToAll]
    cls = draw(st.sampled_from(choices))
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 7, 12, 25, 0]), max_size=2))
    if cls in (kinds.AllGather, kinds.ReduceScatter, kinds.AllToAll):
        shape = [(shape or [1])[0] * (1 if cls is kinds.AllGather else sizes[0]), *shape[1:]]
    if issubclass(cls, kinds.Reduction):
        fields["op"] = draw(st.sampled_from(_reductions(fields["dtype"])))
    if cls is kinds.Broadcast:
        fields["root"] = draw(st.integers(0, sizes[0] - 1))
    return cls(tuple(shape), **fields)


@st.composite
def schedules(
    draw: st.DrawFn,
    *,
    topology: st.SearchStrategy[Topology] | None = None,
    algorithms: Sequence[str] | None = None,
    dtypes: Sequence[str] = DTYPES,
) -> Schedule:
    """Compiled, uncompressed schedules, by any of `algorithms` that applies."""
    mesh = draw(topologies() if topology is None else topology)
    spec = draw(specs(mesh, dtypes=dtypes))
    for algorithm in draw(st.permutations(algorithms or list(ALGORITHMS))):
        if algorithm in ALGORITHMS:
            try:
                search.lowered(make_request(spec, mesh), algorithm)
            except DoesNotApplyError:
                continue
        return compiler.compile(spec, mesh, algorithm=algorithm)
    reject()


def mutations(schedule: Schedule) -> st.SearchStrategy[Schedule]:
    """Well-formed schedules that differ from this one by one small edit, to an op or to a table.

    Most are wrong, and some are still right.
    """
    module = instance("schedule", schedule, Schedule, "what schedc.compile returns")._module
    return st.integers(0, 2**32).map(lambda seed: Schedule(mutate(module, random.Random(seed))))


def _reductions(dtype: str) -> list[str]:
    ordered = dtypes.canonical(dtype) not in dtypes.COMPLEX
    return [op for op in kinds.REDUCTIONS if ordered or op not in ("max", "min")]
