"""Exported files run correctly on a model of the runtime, and come back proved."""

import random
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pytest
from msccl_runtime import assert_within_limits, execute, expected

import schedc
from schedc import AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter, Send, Topology
from schedc.backends import msccl
from schedc.formats import from_xml
from schedc.support.errors import SchedcWarning

pytestmark = pytest.mark.filterwarnings("error::schedc.SchedcWarning")

TOPOLOGIES = [
    Topology.torus((1,)),
    Topology.torus((5,)),
    pytest.param(Topology.torus((3, 4)), marks=pytest.mark.slow),
    pytest.param(Topology.torus((2, 3), wrap=False), marks=pytest.mark.slow),
    Topology.torus((3, 3)).without_chips([4]).without_links([(0, 1)]),
]


def survives(schedule, **limits):
    """Check the XML on the model, with FIFOs that hold nothing, and return it imported again."""
    xml = schedule.emit("msccl")
    assert_within_limits(xml, **limits)
    again = from_xml(xml)
    assert schedc.verify(again)
    shape = len(again.topology.chips), again.spec.size
    inputs = np.random.default_rng(0).integers(2**30, size=shape).astype(float)
    wanted = expected(schedule.spec.kind, inputs, getattr(schedule.spec, "root", 0))
    np.testing.assert_array_equal(execute(xml, inputs, rendezvous=True), wanted)
    return again


def reloaded(schedule):
    return from_xml(schedule.emit("msccl"), schedule.spec, schedule.topology)


def assert_same_bits(a, b):
    shape = len(a.topology.chips), *a.spec.shape
    inputs = np.random.default_rng(0).standard_normal(shape).astype("float32")
    np.testing.assert_array_equal(a.run(inputs), b.run(inputs))


@pytest.mark.parametrize("kind", [AllReduce, ReduceScatter, AllGather, AllToAll, Broadcast])
@pytest.mark.parametrize("topology", TOPOLOGIES, ids=str)
def test_every_algorithm_survives_with_its_order_of_additions(topology, kind):
    n = len(topology.chips)
    spec = Broadcast((23,), root=n // 2) if kind is Broadcast else kind((23,))
    spec = kind((n, 7)) if kind in (ReduceScatter, AllToAll) else spec
    exported = 0
    for algorithm in schedc.algorithms():
        try:
            schedule = schedc.compile(spec, topology, algorithm=algorithm)
        except schedc.SchedcError as error:
            assert "apply" in str(error)
            continue
        survives(schedule)
        again = reloaded(schedule)
        assert schedc.verify(again) and again.cost.rounds <= schedule.cost.rounds
        assert_same_bits(schedule, again)
        exported += 1
    assert exported


def test_gpus_are_members_in_the_order_of_the_axes():
    schedule = schedc.compile(AllGather((2,), axes=("y", "x")), Topology.torus((2, 3)))
    survives(schedule)
    assert_same_bits(schedule, reloaded(schedule))


def test_an_exchange_of_whole_buffers_does_not_wait_on_its_own_send():
    rounds = [[Send(c, c ^ bit, 0, 5, True) for c in range(8)] for bit in (1, 2, 4)]
    schedule = schedc.Schedule.from_rounds(AllReduce((5,)), Topology.torus((2, 2, 2)), rounds)
    assert survives(schedule).cost.rounds == 3
    assert_same_bits(schedule, reloaded(schedule))


def test_scratch_may_be_far_away_reused_askew_and_moved_as_junk():
    far = 10**9
    rounds = [
        [Send(0, 1, 0, 3, to=far)],
        [Send(1, 1, far, far + 3, True, to=0), Send(0, 1, 3, 12, to=far + 1)],
        [Send(1, 1, far + 1, far + 9, True, to=3)],
        [Send(1, 0, 0, 9)],
    ]
    again = survives(schedc.Schedule.from_rounds(AllReduce((7,)), Topology.torus((2,)), rounds))
    assert again.spec.size == 7


def test_a_large_payload_is_rounded_to_chunks_that_divide_it():
    schedule = schedc.compile(AllReduce((2**24,)), Topology.torus((3,)), algorithm="ring")
    assert survives(schedule).spec.size == 32
    assert reloaded(schedule).cost.seconds == pytest.approx(schedule.cost.seconds, rel=0.04)
    assert int(ElementTree.fromstring(schedule.emit("msccl")).get("maxBytes")) > 2**26


def test_a_payload_that_nothing_divides_gets_a_warning():
    schedule = schedc.compile(AllReduce((1_000_003,)), Topology.torus((4,)), algorithm="ring")
    with pytest.warns(SchedcWarning, match="a multiple of 4"):
        survives(schedule)


def test_long_sends_are_split():
    schedule = schedc.compile(AllReduce((401,)), Topology.torus((2,)), algorithm="ring")
    assert survives(schedule).spec.size == 401
    assert_same_bits(schedule, reloaded(schedule))


def test_long_rings_are_spread_over_channels():
    schedule = schedc.compile(AllReduce((40,)), Topology.torus((40,)), algorithm="ring")
    survives(schedule)
    assert 'nchannels="2"' in schedule.emit("msccl")


def all_pairs(n):
    sends = [Send(a, b, a, a + 1) for a in range(n) for b in range(n) if a != b]
    return schedc.Schedule.from_rounds(AllGather((1,)), Topology.torus((n,)), [sends])


def test_many_peers_share_blocks_to_fit_rccl():
    survives(all_pairs(40))


def comment(schedule):
    return schedule.emit("msccl").splitlines()[1]


@pytest.mark.slow
def test_the_comment_names_just_the_runtimes_that_would_load_the_file():
    assert all(name in comment(all_pairs(4)) for name in ("Azure", "RCCL", "microsoft/msccl"))
    survives(all_pairs(66), blocks_per_gpu=216)
    assert "RCCL" not in comment(all_pairs(66)) and "Azure" in comment(all_pairs(66))
    long = one_by_one(32 * 64 + 1)
    assert_within_limits(long.emit("msccl"), steps_per_block=256)
    assert comment(long).endswith("within the limits of: microsoft/msccl. -->")


def test_a_reduce_scatter_is_spelled_for_azure_and_says_how_to_spell_it_otherwise():
    schedule = schedc.compile(ReduceScatter((4, 2)), Topology.torus((4,)))
    assert 'coll="reducescatter"' in schedule.emit("msccl")
    assert "For microsoft/msccl, spell coll as reduce_scatter" in comment(schedule)


@pytest.mark.slow
def test_no_step_waits_for_a_block_whose_id_takes_more_than_eight_bits():
    def naive(chips):
        return schedc.compile(AllReduce((chips,)), Topology.torus((chips,)), algorithm="naive")

    assert_within_limits(naive(72).emit("msccl"), 256, 216)
    with pytest.raises(schedc.SchedcError, match="limit of 127 for a depid"):
        naive(130).emit("msccl")


def one_by_one(chunks):
    rounds = [[Send(0, 1, c, c + 1)] for c in reversed(range(chunks))]
    return schedc.Schedule.from_rounds(Broadcast((chunks,)), Topology.torus((2,)), rounds)


def star(n):
    sends = [Send(0, chip, 0, 1) for chip in range(1, n)]
    return schedc.Schedule.from_rounds(Broadcast((1,)), Topology.torus((n,)), [sends])


@pytest.mark.parametrize(
    ("build", "size", "limit"),
    [
        (star, 218, "216 thread blocks per GPU"),
        (one_by_one, 4077, "4,096 XML elements to read, and the limit is 4,095"),
        pytest.param(
            one_by_one,
            32 * 256 + 1,
            "32 channels, at the limit of 256 steps",
            marks=pytest.mark.slow,
        ),
        pytest.param(one_by_one, 2**15, "32,767 chunks", marks=pytest.mark.slow),
    ],
)
def test_the_exceeded_limit_is_named(build, size, limit):
    with pytest.raises(schedc.SchedcError, match=limit):
        msccl.emit(build(size)._module)


@pytest.mark.parametrize(("build", "size"), [(star, 217), (one_by_one, 4076)])
def test_the_limits_themselves_are_allowed(build, size):
    assert_within_limits(msccl.emit(build(size)._module), 256, 216)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (AllReduce((8,), op="mean"), {}, "the division of a mean"),
        (AllReduce((8,), axes="x"), {}, "the 2 groups"),
        (AllReduce((8,), "bfloat16", accumulate="float32"), {}, "the casts"),
        (AllReduce((8,), "bool"), {}, "the casts"),
        (AllReduce((0,)), {}, "the empty"),
        (AllReduce((4096,)), {"compression": "bf16"}, "compression"),
        ([AllReduce((8,)), AllReduce((4,))], {}, "2 specs"),
    ],
)
def test_what_xml_cannot_say_is_refused(spec, options, message):
    schedule = schedc.compile(spec, Topology.torus((2, 2)), **options)
    with pytest.raises(schedc.SchedcError, match=f"cannot express {message}"):
        schedule.emit("msccl")


def test_an_output_of_junk_is_not_exported():
    schedule = schedc.Schedule.from_rounds(AllGather((1,)), Topology.torus((2,)), [])
    with pytest.raises(schedc.SchedcError, match="element 1 of the output of gpu 0 is wrong"):
        msccl.emit(schedule._module)


@pytest.mark.parametrize(("kind", "algorithm"), [(AllReduce, "torus"), (Broadcast, "ring")])
def test_colours_and_pipelines_keep_their_cost(kind, algorithm):
    topology = Topology.torus((3, 4), bandwidth=1e8)
    schedule = schedc.compile(kind((1152,)), topology, algorithm=algorithm)
    assert reloaded(schedule).cost.seconds == pytest.approx(schedule.cost.seconds, rel=0.01)


def test_sends_that_reach_no_output_are_left_out():
    rounds = [[Send(1, 2, 0, 1), Send(0, 1, 0, 1)], [Send(1, 2, 0, 1)]]
    schedule = schedc.Schedule.from_rounds(Broadcast((1,)), Topology.torus((3,)), rounds)
    assert survives(schedule).rounds() == [[Send(0, 1, 0, 1)], [Send(1, 2, 0, 1)]]


def random_all_reduce(rng, n, size):
    """Each range is summed up a random tree, directly or through scratch, and sent back."""
    rounds = [[] for _ in range(4 * n + 2)]
    cuts = sorted({0, size, *rng.sample(range(size), 3)})
    for start, stop in pairwise(cuts):
        chips, length, time = rng.sample(range(n), n), stop - start, rng.randrange(2)
        spare = size + n * start + rng.randrange(length)
        tree = [(chip, rng.choice(chips[:k])) for k, chip in enumerate(chips) if k]
        for child, parent in reversed(tree):
            if rng.random() < 0.4:
                rounds[time].append(Send(child, parent, start, stop, to=spare))
                rounds[time + 1].append(Send(parent, parent, spare, spare + length, True, start))
                time += 1
            else:
                rounds[time].append(Send(child, parent, start, stop, True))
                if (child, parent) == tree[0]:
                    rounds[time].append(Send(parent, child, start, stop, True))
            time += 1
        for child, parent in tree:
            rounds[time].append(Send(parent, child, start, stop))
            time += 1
    return schedc.Schedule.from_rounds(AllReduce((size,)), Topology.torus((n,)), rounds)


def test_random_rounds_give_the_same_bits_on_the_runtime():
    for seed in range(60):
        rng = random.Random(seed)
        n, size = rng.randint(2, 5), rng.randint(3, 12)
        schedule = random_all_reduce(rng, n, size)
        inputs = np.random.default_rng(seed).standard_normal((n, size)).astype("float32")
        outputs = execute(msccl.emit(schedule._module), inputs, seed, rendezvous=True)
        np.testing.assert_allclose(outputs, expected("allreduce", inputs), atol=1e-5)
        np.testing.assert_array_equal(outputs, schedule.run(inputs))
