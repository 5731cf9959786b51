import os
import subprocess
import sys
from dataclasses import replace

import networkx as nx
import pytest
from networks import BIG, KINDS, assert_works, grid, lowered, random_graph, torus
from sweeps import sweep

import schedc
from schedc import AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter, SchedcError, Topology
from schedc.driver import search
from schedc.driver.request import make_compression, make_request
from schedc.planners import ALGORITHMS
from schedc.planners.plan import DoesNotApplyError

SLICES = torus(2, 3, 2, bandwidth=(5e9, 90e9, 90e9), latency=(1e-5, 1e-6, 1e-6))
TOPOLOGIES = [
    torus(3, 4),
    grid(2, 3),
    SLICES,
    torus(3, 4).without_links([(0, 1)]),
    random_graph(6, 4, directed=True, rates=(20e9, 90e9)),
]


def assert_auto_is_honest(request):
    """Every floor is one, and no algorithm that it skipped would have won."""
    best, (floors, _) = search.choose(request).cost.seconds, search._floors(search._begun(request))
    for name in ALGORITHMS:
        try:
            seconds = search.lowered(request, name).cost.seconds
        except DoesNotApplyError:
            continue
        assert floors[name] <= seconds * (1 + 1e-9), name
        assert best <= 1.01 * seconds, name


@sweep("topology", TOPOLOGIES, ids=str)
@pytest.mark.parametrize("size", [2**8, 2**14, 2**19, 2**23])
def test_auto_is_within_one_percent_of_every_algorithm(topology, size):
    assert_auto_is_honest(make_request(AllReduce((size,)), topology))


@sweep("topology", TOPOLOGIES, ids=str)
@pytest.mark.parametrize("kind", KINDS[1:])
def test_the_same_holds_for_the_other_collectives(topology, kind):
    assert_auto_is_honest(make_request(kind((12 * 2**14,)), topology))


@sweep("axes", [None, "x", "y"])
@pytest.mark.parametrize("codec", ["int8", "sign", "topk(k=70, recompress=true)"])
def test_the_same_holds_under_compression(codec, axes):
    compression = make_compression(codec, None, axes)
    assert_auto_is_honest(make_request(AllReduce((2**20,)), SLICES, compression))


@pytest.mark.parametrize(
    ("topology", "spec", "name"),
    [
        (torus(4, 4, 4), AllReduce((256,)), "low_latency"),
        (torus(4, 4, 4), AllReduce((2**30,)), "torus"),
        (torus(4, 4, 8), BIG, "breadth_first"),
        (torus(16, 20, 28), AllReduce((2**30,)), "colours"),
        (grid(2, 4), BIG, "trees"),
        (Topology.tpu("v5p:4x4x4", slices=2), BIG, "hierarchy"),
    ],
    ids=str,
)
def test_auto_picks_by_payload_and_topology_and_prefers_the_simpler_on_a_tie(topology, spec, name):
    assert lowered(spec, topology).module.algorithm == name


def test_algorithms_that_cannot_win_are_not_built(monkeypatch):
    tried = []
    monkeypatch.setattr(search, "show", lambda text: tried.append(text.removeprefix("trying ")))
    choice = search.choose(make_request(BIG, torus(4, 8, 8)))
    assert not {"naive", "ring", "trees"} & set(tried)
    assert [candidate.algorithm for candidate in choice.candidates] == list(ALGORITHMS)
    assert {c.algorithm for c in choice.candidates if c.seconds and not c.skipped} == set(tried)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("topology", "axes"),
    [
        (torus(1), None),
        (torus(2), None),
        (Topology.from_graph(nx.cycle_graph(4, nx.DiGraph)), None),
        (Topology.from_graph(nx.star_graph(5)), None),
        (grid(3, 3).without_chips([0, 1, 2]), ("y", "x")),
        (grid(3, 2).without_chips([2, 3]), "y"),
        (grid(2, 3).without_links([(0, 1), (4, 5)]), "y"),
    ],
    ids=str,
)
def test_every_collective_works_on_every_connected_topology(kind, topology, axes):
    for rows in 0, 12:
        assert_works(kind((rows, 3), axes=axes), topology)


@pytest.mark.parametrize("kind", [AllReduce, Broadcast])
def test_a_failed_chip_may_split_a_group_and_leave_another_alone(kind):
    assert_works(kind((5,), axes="y"), grid(3, 3).without_chips([1, 6, 7]))


def test_one_algorithm_serves_a_list_of_different_collectives():
    specs = [AllToAll((8, 100)), ReduceScatter((8,)), AllGather((3,)), AllReduce((2**16,))]
    assert schedc.verify(schedc.compile(specs, grid(3, 3).without_chips([4])))


def test_past_every_limit_the_error_names_them():
    with pytest.raises(SchedcError, match=r"no algorithm applies.*limit of 1,048,576"):
        schedc.compile(AllGather((8,)), grid(35, 35).without_chips([1]))


@pytest.mark.parametrize("algorithm", ["per_axis", "torus", "colours"])
@pytest.mark.parametrize("spec", [Broadcast((2**20,), root=7), AllToAll((60 * 2**12,))], ids=str)
def test_steps_in_a_row_cost_what_their_explicit_rounds_do(spec, algorithm):
    topology = torus(3, 4, 5, wrap=(True, False, True))
    schedule = schedc.compile(spec, topology, algorithm=algorithm)
    flat = schedc.Schedule.from_rounds(spec, topology, schedule.rounds())
    assert schedule.cost.seconds == pytest.approx(flat.cost.seconds, rel=0.02)


def test_overhead_does_not_hide_a_loser_from_its_floor():
    plain = make_request(BIG, torus(4, 4))
    late = replace(plain, topology=torus(4, 4, overhead=1e-4))
    floors = (search._floors(search._begun(request))[0]["ring"] for request in (plain, late))
    assert next(floors) + 1e-4 == pytest.approx(next(floors))


@pytest.mark.slow
def test_the_choice_is_the_same_in_every_process():
    script = (
        "import schedc\n"
        "grid = schedc.Topology.torus((3, 3), wrap=False).without_chips([0])\n"
        "for t in grid, schedc.Topology.torus((3, 4, 5)), schedc.Topology.tpu('v5e:2x2', 2):\n"
        "    print(schedc.compile(schedc.AllReduce((2**22,)), t))"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert first == second


def test_a_round_too_intricate_to_price_is_refused_before_it_takes_the_memory():
    size, count = 2**20, 9000
    rounds = [
        [schedc.Send(1, 0, 2 * i, 2 * i + 1, True) for i in range(count)],
        [schedc.Send(0, 1, 0, size, True)] * count,
    ]
    schedule = schedc.Schedule.from_rounds(AllReduce((size,)), torus(2), rounds)
    with pytest.raises(SchedcError, match="pieces of buffers in one round"):
        _ = schedule.cost.seconds


@pytest.mark.parametrize("codec", ["sign", "powersgd(rank=1)"])
def test_a_long_list_is_judged_by_its_collectives_and_no_worse(codec):
    specs, ring = [AllReduce((64 + n, 128)) for n in range(33)], Topology.torus((2, 3))
    request = make_request(specs, ring, make_compression(codec, None, None))
    choice = search.choose(request)
    for candidate in choice.candidates:
        if candidate.seconds and candidate.algorithm in ("ring", "colours", "low_latency"):
            seconds = search.lowered(request, candidate.algorithm).cost.seconds
            assert choice.cost.seconds <= 1.01 * seconds
            assert candidate.skipped or candidate.seconds == pytest.approx(seconds, rel=0.01)
