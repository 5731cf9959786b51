import json
from dataclasses import replace
from pathlib import Path

import pytest

import schedc
from schedc import AllReduce, SchedcError, Topology
from schedc.topology.presets import GENERATIONS

PROFILE = {
    "schedc_profile": 1,
    "axes": {"x": {"length": 4, "bandwidth": 2.5e7, "latency": 1e-4}},
    "collective_overhead": 3e-4,
    "permute_overhead": 2e-4,
}


def written(tmp_path, text):
    (tmp_path / "profile.json").write_text(text)
    return tmp_path / "profile.json"


def test_a_saved_tpu_schedule_has_its_generations_fixed_costs_without_storing_them():
    schedule = schedc.compile(AllReduce((8,)), Topology.tpu("v5p:2x2x1"))
    assert "overhead" not in str(schedule)
    preset = GENERATIONS["v5p"]
    costs = schedc.parse(str(schedule)).topology.fixed_costs
    assert costs == (preset.collective_overhead, preset.permute_overhead)


def test_given_fixed_costs_come_first_are_saved_and_leave_cost_alone():
    given = Topology.tpu("v5e:2x2", collective_overhead=0, permute_overhead=1e-3)
    ours, plain = (schedc.compile(AllReduce((8,)), t) for t in (given, Topology.tpu("v5e:2x2")))
    assert schedc.parse(str(ours)).topology.fixed_costs == (0, 1e-3)
    assert ours.cost.seconds == plain.cost.seconds
    assert Topology.torus((2,), overhead=5e-6).fixed_costs == (5e-6, 0)


def slowed(tmp_path, slowdowns, **more):
    """A switch of 4 on which a byte takes a microsecond, and nothing else takes any time."""
    axis = {"length": 4, "bandwidth": 1e6, "latency": 0, "one_port": True, "slowdowns": slowdowns}
    profile = PROFILE | {"axes": {"x": axis}, "collective_overhead": 0, "permute_overhead": 0}
    return Topology.switch(4).with_profile(written(tmp_path, json.dumps(profile | more)))


@pytest.mark.parametrize(
    ("algorithm", "elements", "backend", "microseconds"),
    [
        ("ring", 1000, "ppermute", 6 * 1000 * 1.5),
        ("ring", 100, "ppermute", 6 * 100 * 1.5),
        ("ring", 2000, "ppermute", 6 * (1500 + 3000) / 2),
        ("ring", 9000, "ppermute", 6 * 9000),
        ("torus", 2000, "ppermute", 12 * 1000 * 3),
        # Of the three shifts, that by two is a swap.
        ("naive", 250, "ppermute", 1000 * (3 + 2 * 3 / 1.5 + 3)),
        ("ring", 250, "xla", 1.5 * 1000 * 1.25),
    ],
)
def test_slowdowns_count_by_size_and_pattern(tmp_path, algorithm, elements, backend, microseconds):
    switch = slowed(tmp_path, [[1000, 1.5, 3, 2, 1.25], [3000, 1, 1, 1, 1]])
    schedule = schedc.compile(AllReduce((elements,)), switch, algorithm=algorithm)
    saved = schedc.parse(str(schedule))
    assert saved.topology == switch
    assert saved.estimate(backend).seconds == pytest.approx(microseconds * 1e-6)


def test_auto_avoids_what_was_measured_to_be_slow(tmp_path):
    crowded = replace(slowed(tmp_path, [[1000, 1, 1.3, 1, 1]]), latency=(5e-5,))
    topologies = replace(crowded, slowdowns=()), crowded
    assert [schedc.compile(AllReduce((1000,)), t).algorithm for t in topologies] == [
        "torus",
        "ring",
    ]


def test_slowdowns_leave_cost_alone(tmp_path):
    plain, slow = slowed(tmp_path, []), slowed(tmp_path, [[1000, 2, 2, 2, 2]])
    costs = {schedc.compile(AllReduce((1000,)), t).cost.seconds for t in (plain, slow)}
    assert len(costs) == 1


def test_one_stored_factor_for_all_swaps_still_counts(tmp_path):
    stored = schedc.load(Path(__file__).parents[2] / "golden/schedules/v2_swap.sched")
    assert stored.estimate().seconds == pytest.approx((1 + 2 + 1) * 1e-3)
    assert stored.topology.slowdowns == slowed(tmp_path, [], swap_slowdown=2).slowdowns


@pytest.mark.parametrize(
    ("slowdowns", "message"),
    [
        ([[1000, 0.5, 1, 1, 1]], "at least 1, not 0.5"),
        ([[1000, 1]], r"is \[bytes, alone, together, swap, collective\]"),
        ([[2000, 1, 1, 1, 1], [1000, 1, 1, 1, 1]], "ascending"),
        ([1000, 1, 1, 1, 1], "a slowdown"),
        ("slow", "slowdowns"),
    ],
)
def test_broken_slowdowns_are_refused(tmp_path, slowdowns, message):
    with pytest.raises(SchedcError, match=message):
        slowed(tmp_path, slowdowns)


def test_a_profile_sets_the_axes_that_it_measured(tmp_path):
    path = written(tmp_path, json.dumps(PROFILE))
    measured = Topology.torus((4, 2), hbm=1e12).with_profile(path)
    assert (measured.bandwidth, measured.latency) == ((2.5e7, 90e9), (1e-4, 1e-6))
    assert (measured.fixed_costs, measured.hbm) == ((3e-4, 2e-4), 1e12)
    assert Topology.torus((4,), names="data").with_profile(path).bandwidth == (2.5e7,)
    with pytest.raises(SchedcError, match="measured the axes x, but the topology has a, b"):
        Topology.torus((2, 2), names=("a", "b")).with_profile(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(PROFILE)[:-9], "not whole JSON"),
        ("[]", "must be a JSON object"),
        ("{}", "lacks 'schedc_profile'"),
        (json.dumps(PROFILE | {"schedc_profile": 2}), "version 2.*upgrade"),
        (json.dumps(PROFILE | {"permute_overhead": -1}), "permute_overhead must be"),
    ],
)
def test_a_broken_profile_is_refused(tmp_path, text, message):
    with pytest.raises(SchedcError, match=message):
        Topology.torus((4,)).with_profile(written(tmp_path, text))
