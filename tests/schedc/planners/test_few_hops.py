"""Kernels for short AllReduces."""

import numpy as np
import pytest
from kernels import only_kernel, tuned

import schedc
from schedc import AllReduce, Topology
from schedc.functions import verify_source
from schedc.ir import ops
from schedc.ir.program import DST, SRC
from schedc.ir.region import Tuning
from schedc.planners import few_hops
from schedc.planners.plan import Request
from schedc.testing import assert_correct

SHORT = Tuning(32, 4, 2, unrolled=1)
SHAPES = [
    Topology.torus((5,)),
    Topology.torus((8,)),
    Topology.torus((2, 3), wrap=False),
    pytest.param(Topology.torus((4, 6)), marks=pytest.mark.slow),
    pytest.param(Topology.torus((3, 4, 2), wrap=(False, True, False)), marks=pytest.mark.slow),
]


@pytest.mark.parametrize("topology", SHAPES, ids=str)
@pytest.mark.parametrize("op", ["sum", "max"])
def test_every_mix_is_right_and_its_replicas_are_identical(topology, op):
    for number in range(3):
        schedule = tuned(AllReduce((50_000,), op=op), topology, SHORT, None, number, short=True)
        verdict = schedc.verify(schedule)
        assert (verdict.status, verdict.identical) == ("proved", True)
        assert_correct(schedule)


@pytest.mark.parametrize(
    "topology, diameter",
    [
        (Topology.tpu("v6e:2x4"), 4),
        (Topology.torus((4, 8)), 6),
        (Topology.torus((3, 3)).without_chips([0]), 2),
        pytest.param(Topology.tpu("v5p:4x4x4"), 6, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_one_register_takes_a_hop_for_the_barrier_and_one_for_each_link_across(topology, diameter):
    schedule = schedc.compile(AllReduce((1024,)), topology, backend="pallas")
    seconds = schedule.estimate().seconds - topology.fixed_costs.collective
    assert diameter + 1 < seconds / topology.links.latency.max() < 1.15 * diameter + 2
    assert not any(step.signals for role in only_kernel(schedule)[1].roles for step in role.steps)


@pytest.mark.slow
@pytest.mark.parametrize("dims, wrap", [((2, 3, 3), False), ((3, 5), False), ((6, 6), True)])
def test_most_hops_of_a_few_megabytes_hide_behind_their_bytes(dims, wrap):
    topology, spec = Topology.torus(dims, wrap=wrap, bandwidth=9e10), AllReduce((3 * 2**18,))
    schedule = schedc.compile(spec, topology, backend="pallas")
    sending = 2 * (topology.size - 1) * spec.nbytes / topology.links.bandwidth.sum()
    hops = (1 + topology.links.hops_to(0).max()) * topology.links.latency.max()
    assert schedule.estimate().seconds - topology.fixed_costs.collective < 1.15 * (sending + hops)
    assert schedc.verify(schedule).identical


@pytest.mark.slow
def test_a_slow_core_keeps_few_hops_for_longer_messages():
    torus, spec = Topology.tpu("v4:4x4x4"), AllReduce((2**19,))
    seconds = schedc.compile(spec, torus, backend="pallas").estimate().seconds
    sending = 2 * 63 * spec.nbytes / torus.links.bandwidth.sum()
    assert seconds - torus.fixed_costs.collective < 1.15 * (sending + 7e-6)


def test_a_sum_that_is_kept_and_one_that_is_only_sent_share_their_formula():
    tuning, grid = Tuning(8, 4, 2, 0, 0, 1, unrolled=1), Topology.tpu("v5e:2x4")
    kernel = only_kernel(tuned(AllReduce((2**16,)), grid, tuning, pattern=0, short=True))[1]
    firsts = [formula for formula in kernel.formulas if "input" in formula.reads]
    assert len(firsts) == len(set(firsts)) > 1


def test_the_forests_of_a_grid_are_low_and_leave_no_link_with_every_slot():
    grid = Topology.torus((6, 6), wrap=False, bandwidth=9e10)
    request = Request(grid, ops.AllReduce(axes=grid.names), 2**18, 4)
    algorithm, *_ = few_hops.algorithms(request, 2**8, 2**20, slots=32)
    (program,) = algorithm.plan(request).written.values()
    loads = np.bincount(grid.links.find(program.table[:, SRC], program.table[:, DST]))
    assert loads.max() < 0.85 * program.slots
    assert program.rounds <= 10 + 4


@pytest.mark.parametrize("steps, reach, lead", [(1, 1, 1), (3, 2, 9), (40, 5, 2)])
@pytest.mark.parametrize("kind", [AllReduce, schedc.ReduceScatter, schedc.AllToAll])
def test_an_unrolled_kernel_is_one_tick_and_waits_once_for_all_its_sends(kind, steps, reach, lead):
    tuning, grid = Tuning(48, steps, reach, 3, 0, lead, unrolled=1), Topology.tpu("v5e:2x2")
    schedule = tuned(kind((4, 1100)), grid, tuning, pattern=0, short=True)
    kernel = only_kernel(schedule)[1]
    assert schedc.verify(schedc.parse(str(schedule)))
    assert (kernel.stripes, kernel.lags) == (1, 0)
    assert all(sum(len(step.sent) for step in role.steps) == 1 for role in kernel.roles)


def test_an_unrolled_kernel_makes_a_sum_where_it_is_sent_from_and_tests_for_few_stages():
    tuning, square = Tuning(8, 1, 1, 0, 0, 1, unrolled=1), Topology.torus((2, 2))
    schedule = tuned(AllReduce((1024,)), square, tuning, pattern=0, short=True)
    kernel = only_kernel(schedule)[1]
    assert set(kernel.buffers) == {"input", "output", "inbox", "outbox"}
    assert kernel.phases[-1][1] == ["sent", "stored"]
    assert sum(len(step.computes) for step in kernel.roles[0].steps) == 3  # A copy and two sums.
    assert verify_source(schedule.emit("pallas"))[0]


@pytest.mark.parametrize(
    "kind, size, whole, ragged",
    [
        (AllReduce, 4096, 2, 0),
        (AllReduce, 4000, 2, 0),
        (AllReduce, 5000, 2, 1),
        (schedc.AllGather, 3072, 1, 1),
    ],
)
def test_an_unrolled_kernel_looks_for_a_shards_end_only_in_cells_past_it(kind, size, whole, ragged):
    """A cell holds 2,048 values, and XLA pads a shard to a multiple of 1,024."""
    tuning, line = Tuning(16, 1, 1, 0, 0, 1, unrolled=1), Topology.torus((3,), wrap=False)
    schedule = tuned(kind((size,)), line, tuning, pattern=0)
    kernel = only_kernel(schedule)[1]
    steps = [kernel.by_stage(step) for step in kernel.roles[0].steps]
    counts = [
        sum(len(step.get(stage, ())) for step in steps) for stage in ("loads", "ragged_loads")
    ]
    assert counts == [whole, ragged]
    assert verify_source(schedule.emit("pallas"))[0]


def test_an_unrolled_kernel_that_reuses_its_frames_needs_less_vmem():
    spec, grid = AllReduce((2**17,)), Topology.tpu("v5e:2x4")
    tunings = [Tuning(48, 24, 4, 99, 0, 2, unrolled) for unrolled in (1, 2)]
    flat, ringed = (tuned(spec, grid, tuning, pattern=0, short=True) for tuning in tunings)
    assert schedc.verify(ringed)
    assert only_kernel(ringed)[1].vmem_bytes < 0.8 * only_kernel(flat)[1].vmem_bytes


@pytest.mark.slow
def test_a_few_long_lived_sums_do_not_push_an_unrolled_kernel_out_of_vmem():
    schedule = schedc.compile(AllReduce((2**20,)), "v4:2x4x4", backend="pallas")
    assert only_kernel(schedule)[1].is_unrolled


def test_a_file_that_unrolls_several_stripes_is_refuted():
    text = str(tuned(AllReduce((2**15,)), Topology.torus((2,)), Tuning(8, credit_every=0)))
    assert schedc.verify(schedc.parse(text))
    verdict = schedc.verify(
        schedc.parse(text.replace("credit_every=0", "credit_every=0 unrolled=1"))
    )
    assert "only a kernel of one stripe" in str(verdict)


@pytest.mark.filterwarnings("ignore::schedc.SchedcWarning")
@pytest.mark.parametrize("codec", [None, "int8(block=32)"])
@pytest.mark.parametrize("kind", [AllReduce, schedc.AllGather, schedc.AllToAll])
def test_an_unrolled_kernel_cuts_the_cells_of_any_pattern(kind, codec):
    spec, ring = kind((3, 40_000)), Topology.torus((3,))
    whole, cut = (tuned(spec, ring, Tuning(rows, 4, unrolled=1), codec, 0) for rows in (960, 64))
    assert only_kernel(cut)[1].is_unrolled
    assert only_kernel(cut)[1].operand.cells > 4 * only_kernel(whole)[1].operand.cells
    assert schedc.verify(schedc.parse(str(cut)))
    inputs = np.random.default_rng(0).integers(-99, 99, (3, *spec.shape)).astype("float32")
    exact = schedc.compile(spec, ring).run(inputs)
    np.testing.assert_allclose(cut.run(inputs), exact, atol=4 if codec else 0)


def test_the_root_of_an_unrolled_broadcast_sends_before_it_has_loaded_everything():
    tuning, pair = Tuning(8, 16, 2, 99, unrolled=1), Topology.torus((2,))
    kernel = only_kernel(tuned(schedc.Broadcast((2**14,)), pair, tuning, pattern=0))[1]
    assert max(len(step.loads) for step in kernel.roles[0].steps) == 2


def test_a_few_registers_set_off_in_turn():
    schedule = schedc.compile(AllReduce((4096,)), "v4:2x2x2", backend="pallas")
    steps = (step for role in only_kernel(schedule)[1].roles for step in role.steps)
    assert max(len(step.sends) for step in steps) == 1


@pytest.mark.slow
def test_a_short_kernel_runs_along_one_axis_of_a_mesh_with_a_ragged_end():
    topology, spec = Topology.torus((2, 4)), AllReduce((5, 700), "int32", axes="y")
    inputs = np.random.default_rng(0).integers(-99, 99, (8, *spec.shape), "int32")
    found = schedc.compile(spec, topology, backend="pallas").to_jax()(inputs)
    wanted = inputs.reshape(2, 4, *spec.shape).sum(axis=1).repeat(4, axis=0)
    np.testing.assert_array_equal(found, wanted)
