"""The estimate of `ppermute` code, against formulas and against the traced code itself."""

from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest
from emitted import compiled, inputs_for, load, primitives

from schedc import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    ReduceScatter,
    Schedule,
    Send,
    Topology,
)
from schedc.cost import permutes
from schedc.cost.estimate import Estimate
from schedc.ir.device.permutes import UNROLLED_ROUNDS, PermuteBody, Span
from schedc.passes import pipeline

RATES = {"bandwidth": 1e9, "latency": 1e-6, "hbm": 1e10}
FIXED = {"permute_overhead": 3e-6, "collective_overhead": 7e-6}
GRID, BROKEN = Topology.torus((2, 3), wrap=False), Topology.torus((3, 3)).without_chips([4])
CASES = {
    "travelling": (AllReduce((3000,)), (3, 4), "torus", None),
    "encoded": (AllReduce((9000,)), (4,), "ring", "int8(recompress=true)"),
    "lines": (ReduceScatter((600,), "bfloat16"), GRID, "per_axis", None),
    "shifted tables": (AllGather((300,)), (4, 4), "breadth_first", None),
    "irregular": (AllReduce((9999,)), BROKEN, "trees", None),
    "relayed": (Broadcast((999,), axes="x"), BROKEN, "trees", None),
    "routed": (AllToAll((60,)), GRID, "naive", None),
    "looped": (AllReduce((4000,)), (20,), "ring", None),
}


def ring(members, elements, **fields):
    topology = Topology.torus((members,), **RATES, **FIXED, **fields)
    return compiled(ReduceScatter((members * elements,)), topology, algorithm="ring")


@pytest.fixture(scope="module", params=CASES)
def schedule(request):
    spec, topology, algorithm, compression = CASES[request.param]
    return compiled(spec, topology, algorithm=algorithm, compression=compression)


def test_the_form_has_the_permutes_of_the_traced_code(schedule):
    module, emitted = schedule._module, load(schedule)
    traced = primitives(emitted.build(emitted.make_mesh()), inputs_for(module))
    found = Counter(
        (
            equation.invars[0].aval.size * equation.invars[0].aval.dtype.itemsize,
            len(equation.params["perm"]),
        )
        for equation in traced
        if equation.primitive is jax.lax.ppermute_p
    )
    expected = Counter()
    for span in (s for s in PermuteBody(module).statements if isinstance(s, Span)):
        for run, done in span.runs:
            shapes = run.shapes[done : done + span.stop - span.start]
            groups = module.topology.groups(run.op.axes)
            # A loop's body has each shape once.
            for shape in range(len(run.channels)) if span.style == "loop" else shapes:
                for channel in (c for c in run.channels[shape] if c.senders != c.receivers):
                    pairs = run.program.chips(groups, np.array(channel.senders)).size
                    expected[permutes.wire_bytes(module, run, channel), pairs] += 1
    assert found == expected and found


def test_counting_everything_takes_no_less_than_the_links_alone(schedule):
    assert permutes.estimate(schedule._module).seconds >= schedule.cost.seconds * (1 - 1e-9)


def test_a_written_out_ring_costs_its_hops_its_sums_and_its_permutes():
    schedule, shard = ring(5, 1000), 4000
    found = permutes.estimate(schedule._module)
    # A permute reads and writes a shard; the sum reads two and writes one.
    assert found.hbm_bytes == 4 * 5 * shard
    parts = {"links": 4 * shard / 1e9, "latency": 4 * (1e-6 + 3e-6), "memory": 20 * shard / 1e10}
    assert found.busy == pytest.approx(parts)
    assert found.seconds == pytest.approx(sum(parts.values()))
    assert schedule.cost.memory_seconds == pytest.approx(parts["memory"])


def test_a_looped_ring_also_packs_and_unpacks():
    rounds = UNROLLED_ROUNDS + 1
    # Each round has four more passes than when written out, and the result is cut out at the end.
    assert permutes.estimate(ring(rounds + 1, 1000)._module).hbm_bytes == (9 * rounds + 2) * 4000


def test_one_permute_pays_for_a_whole_collective():
    assert permutes.estimate(ring(2, 1)._module).busy["latency"] == pytest.approx(1e-6 + 7e-6)


def test_a_short_message_is_padded_to_its_permute():
    # Two messages to the right share a permute, and a routed one shares a link with the shorter.
    line = Topology.torus((4,), wrap=False, bandwidth=4.0, latency=0.0)
    sends = [Send(0, 1, 0, 8), Send(2, 3, 0, 1), Send(1, 3, 1, 2)]
    module = Schedule.from_rounds(AllReduce((8,)), line, [sends])._module
    assert permutes.estimate(module).busy["links"] == pytest.approx(8 + 1)


def test_nothing_to_move_takes_no_time():
    alone = compiled(AllReduce((9,), axes=()), Topology.torus((4,), **RATES, **FIXED))
    assert permutes.estimate(alone._module).seconds == 0


def test_a_collective_without_a_program_is_priced_elsewhere():
    native = pipeline.run(ring(4, 1000)._module, ["native"])
    given = Estimate(5.0, 11, {"arithmetic": 4.0})
    found = permutes.estimate(native, lambda op: given)
    assert (replace(found, busy={}), found.limited_by) == (Estimate(5.0, 11), "arithmetic")
    assert permutes.estimate(native).busy["links"] == pytest.approx(3 * 4000 / 2 / 1e9)
