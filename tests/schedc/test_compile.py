import io
import pickle
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given, settings
from plain_numpy import expected, whole_inputs

import schedc
from schedc import AllReduce, SchedcError, Schedule, Topology
from schedc.support import progress
from schedc.testing import assert_correct, schedules

RING = Topology.torus((3,))
HELD = np.array([[1, 2, 3], [3, 2, 1], [5, 3, 1]], "float32")


def test_the_worked_example():
    schedule = schedc.compile(AllReduce((3,)), RING, algorithm="ring")
    rounds = schedule.rounds()
    assert [send[:3] for send in rounds[0]] == [(0, 1, 2), (1, 2, 0), (2, 0, 1)]
    halfway = Schedule.from_rounds(schedule.spec, RING, rounds[:2]).run(HELD)
    assert halfway.diagonal().tolist() == [9, 7, 5]
    assert (len(rounds), schedule.run(HELD).tolist()) == (4, [[9, 7, 5]] * 3)
    mean = schedc.compile(AllReduce((3,), op="mean"), RING, algorithm="ring").run(HELD)
    np.testing.assert_allclose(mean, [[3, 2.33, 1.67]] * 3, atol=0.005)


@settings(max_examples=120)
@given(schedules())
def test_every_schedule_equals_numpy_and_has_identical_replicas(schedule):
    assert_correct(schedule)
    scatters = isinstance(schedule.spec, schedc.ReduceScatter | schedc.AllToAll)
    assert schedc.verify(schedule).identical is (None if scatters else True)


@given(schedules())
def test_only_naive_and_ring_send_past_neighbours(schedule):
    graph = schedule.topology.graph()
    pairs = {(send.src, send.dst) for sends in schedule.rounds() for send in sends}
    routed = [pair for pair in pairs if pair[0] != pair[1] and not graph.has_edge(*pair)]
    assert not routed or schedule.algorithm in ("naive", "ring")


def test_a_list_of_specs_of_any_kinds_maps_lists_to_lists():
    topology = Topology.torus((2, 3))
    kinds = AllReduce, schedc.ReduceScatter, schedc.AllGather, schedc.AllToAll, schedc.Broadcast
    specs = [kind((6, length)) for kind in kinds for length in (0, 1, 5)]
    inputs = [whole_inputs(spec, topology, seed) for seed, spec in enumerate(specs)]
    schedule = schedc.compile(specs, topology, algorithm="per_axis")
    assert len(schedule._module.body.collectives) == 4 + 2 + 2 + 2 + 2
    for spec, given_, found in zip(specs, inputs, schedule.run(inputs), strict=True):
        np.testing.assert_array_equal(found, expected(spec, topology, given_))


def test_a_float16_mean_does_not_overflow_when_its_result_fits():
    schedule = schedc.compile(AllReduce((2,), "float16", op="mean"), Topology.torus((8,)))
    np.testing.assert_allclose(schedule.run(np.full((8, 2), 10000, "float16")), 10000, rtol=2e-3)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"algorithm": "trous"}, "did you mean 'torus'"),
        ({"compression": "int9"}, "unknown codec"),
        ({"error_feedback": True}, "needs compression"),
        ({"compression": "int8", "compress_axes": "w"}, "axis 'w'"),
        ({"compression": "int8", "compress_axes": ()}, "names no axis"),
        ({"algorithm": np.arange(2)}, "unknown algorithm"),
        ({"error_feedback": np.arange(2)}, "True, False or None"),
        ({"timeout": -1}, "timeout"),
        ({"dump": 3}, "path"),
    ],
)
def test_bad_arguments_are_explained(keywords, words):
    with pytest.raises(SchedcError, match=words):
        schedc.compile(AllReduce((8,)), RING, **keywords)


@pytest.mark.parametrize(("spec", "topology"), [((8,), RING), ([], RING), (AllReduce((8,)), "v5p")])
def test_other_things_than_specs_and_topologies_are_refused(spec, topology):
    with pytest.raises(SchedcError, match=r"spec|TPU name"):
        schedc.compile(spec, topology)


def test_an_algorithm_that_does_not_apply_names_those_that_do():
    with pytest.raises(SchedcError, match=r"torus does not apply.*failed chips.*that do: .*trees"):
        schedc.compile(
            AllReduce((8,)), Topology.torus((3, 3)).without_chips([4]), algorithm="torus"
        )


@pytest.mark.filterwarnings("ignore::schedc.SchedcWarning")
@pytest.mark.parametrize("algorithm", ["auto", "naive", "low_latency"])
@pytest.mark.parametrize("size", [1024, 2**16])
def test_a_codec_that_recompresses_is_never_carried_once_instead(algorithm, size):
    ring = Topology.torus((8,))
    schedule = schedc.compile(AllReduce((size,)), ring, algorithm=algorithm, compression="int8")
    assert schedule.cost.bytes_per_chip == 2 * 7 / 8 * size * (128 + 4) / 128


@pytest.mark.parametrize(
    ("spec", "failed"),
    [(schedc.ReduceScatter((24,)), [4]), (AllReduce((24,)), [4]), (AllReduce((24,)), [0, 4, 8])],
)
def test_compress_axes_with_a_failed_chip_is_explained(spec, failed):
    topology = Topology.torus((3, 3)).without_chips(failed)
    with pytest.raises(SchedcError, match="drop compress_axes"):
        schedc.compile(spec, topology, compression="int8", compress_axes="x")


@pytest.mark.parametrize(("axis", "approximate"), [("x", False), ("y", True)])
def test_an_axis_that_failures_leave_with_one_chip_is_not_compressed(axis, approximate):
    row = Topology.torus((2, 2)).without_chips([0, 1])
    schedule = schedc.compile(AllReduce((4096,)), row, compression="sign", compress_axes=axis)
    assert schedc.verify(schedule).approximate == approximate


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64"])
def test_an_integer_mean_can_accumulate_in_float32(dtype):
    schedule = schedc.compile(AllReduce((2,), dtype, op="mean", accumulate="float32"), RING)
    np.testing.assert_allclose(schedule.run(np.full((3, 2), 100, dtype)), 100, rtol=1e-6)


def test_compression_that_sends_more_bytes_warns():
    with pytest.warns(schedc.SchedcWarning, match="sends 16 times the bytes"):
        schedc.compile(
            AllReduce((6 * 2**16,)),
            Topology.torus((4, 4, 4)),
            algorithm="torus",
            compression="topk(fraction=0.25)",
        )


def test_only_a_proved_schedule_is_emitted_and_no_verdict_is_stored():
    wrong = Schedule.from_rounds(AllReduce((3,)), RING, [])
    wrong._verdict = schedc.Verdict("proved")
    for use in Schedule.emit, Schedule.to_jax:
        with pytest.raises(schedc.NotProvedError, match="is missing"):
            use(pickle.loads(pickle.dumps(wrong)))
    assert (wrong.run(HELD) == HELD).all()


def test_importing_and_compiling_need_no_jax():
    program = (
        "import sys, schedc; assert not {'jax', 'z3'} & set(sys.modules);"
        "schedc.compile(schedc.AllReduce((8,)), schedc.Topology.torus((4,))).emit('jax');"
        "print('jax' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_job_shows_progress_on_a_terminal_alone(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    with progress.status_line() as show:
        show("trying trees")
        for _ in range(500 * is_terminal):
            time.sleep(0 if "trees" in stream.getvalue() else 0.01)
    assert ("schedc: trying trees" in stream.getvalue()) == is_terminal


def test_a_tpu_name_serves_as_a_topology():
    named = schedc.compile(AllReduce((8,)), "v5e:2x2")
    assert named.topology == Topology.tpu("v5e:2x2")
    assert Schedule.from_rounds(named.spec, "v5e:2x2", named.rounds()).topology == named.topology


def test_the_repr_names_the_codec_and_shows_escape_codes_as_text():
    lossy = schedc.compile(AllReduce((4096,)), RING, algorithm="ring", compression="int8")
    assert lossy.compression == schedc.codecs.Int8()
    assert f"by ring, in {lossy.compression}>" in repr(lossy)
    edited = schedc.parse(str(lossy).replace("algorithm ring", r'algorithm "\u001b[2J\n"'))
    assert r"by \x1b[2J\n," in repr(edited)
