"""Any table of sends, right or wrong, does what one send after another would."""

import numpy as np
import pytest
from plain_numpy import TORUS, assert_same_bits, lowered, whole_inputs

from schedc import AllGather, AllReduce, SchedcError, Send, Topology, codecs
from schedc.backends.interpreter import step, trace
from schedc.ir.analysis.explicit import from_rounds, to_rounds
from schedc.ir.module import Compression

RING = Topology.torus((3,))


def one_by_one(rounds, x):
    held = x.copy()
    for sends in rounds:
        before = held.copy()
        for src, dst, start, stop, reduce, to in sends:
            target = held[dst, start if to is None else to :][: stop - start]
            target[:] = target + before[src, start:stop] if reduce else before[src, start:stop]
    return held


def random_rounds(rng, chips, slots, unit):
    def send():
        length = rng.choice([1, 1, 2, slots // 2])
        src, dst = rng.integers(chips, size=2)
        start, to = rng.integers(slots - length + 1, size=2) * unit
        return Send(src, dst, start, start + length * unit, rng.random() < 0.7, to)

    return [[send() for _ in range(rng.choice([0, 1, 5, 60]))] for _ in range(6)]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("slots", "unit"), [(4, 1), (200, 1), (30, 3), (8, 1100)])
def test_reads_see_the_start_of_the_round_and_writes_land_in_list_order(slots, unit, seed):
    rng = np.random.default_rng(seed)
    rounds = random_rounds(rng, 5, slots, unit)
    x = rng.standard_normal((5, slots * unit), np.float32)
    module = from_rounds(AllReduce((slots * unit,)), Topology.torus((5,)), rounds)
    assert_same_bits(step(module, x)[0], one_by_one(rounds, x))


def test_more_sends_in_a_round_than_one_batch_holds():
    size = 80_000
    shuffle = np.random.default_rng(0).permutation(size)
    rounds = [[Send(0, 0, i, i + 1, True, to) for to, i in enumerate(shuffle.tolist())]]
    x = np.arange(size, dtype=np.float32)[None]
    output = step(from_rounds(AllReduce((size,)), Topology.torus((1,)), rounds), x)[0]
    assert_same_bits(output, x + x[:, shuffle])


def test_scratch_is_repeatable_noise():
    module = from_rounds(AllReduce((2,)), RING, [[Send(c, c, 5, 7, to=0) for c in range(3)]])
    first, second = (step(module, np.zeros((3, 2)))[0] for _ in range(2))
    assert first.min() >= 3 and len(np.unique(first)) == 6
    assert_same_bits(first, second)


def test_rows_skip_failed_chips_and_those_send_nothing():
    topology = Topology.torus((4,)).without_chips([1])
    x = np.array([[100, 0], [200, 0], [300, 0]])
    sound = [Send(3, 2, 0, 1, True)]
    assert step(from_rounds(AllReduce((2,)), topology, [sound]), x)[0][:, 0].tolist() == [
        *(100, 500, 300)
    ]
    wrong = from_rounds(AllReduce((2,)), topology, [[*sound, Send(3, 1, 0, 1)], [Send(1, 0, 0, 1)]])
    assert step(wrong, x)[0][:, 0].tolist() == [100, 500, 300]
    assert_same_bits(list(trace(wrong, x))[-1].buffers, step(wrong, x)[0])


def test_the_trace_of_the_worked_example():
    module = lowered(AllReduce((3,), "int32"), RING, "ring")
    frames = list(trace(module, [[1, 2, 3], [3, 2, 1], [5, 3, 1]]))
    assert [frame.round for frame in frames] == [0, 1, 2, 3, 4]
    assert frames[0].buffers.tolist() == [[1, 2, 3], [3, 2, 1], [5, 3, 1]]
    assert [(send.src, send.start) for send in frames[1].sends] == [(0, 2), (1, 0), (2, 1)]
    assert frames[2].buffers.diagonal().tolist() == [9, 7, 5]
    assert frames[4].buffers.tolist() == [[9, 7, 5]] * 3


@pytest.mark.parametrize("algorithm", ["naive", "ring", "torus"])
@pytest.mark.parametrize("spec", [AllReduce((29,), "bool"), AllGather((3,))], ids=str)
def test_a_trace_shows_the_explicit_rounds_and_ends_with_the_outputs(spec, algorithm):
    module, x = lowered(spec, TORUS, algorithm), whole_inputs(spec, TORUS)
    frames, (output, _) = list(trace(module, x)), step(module, x)
    assert [frame.sends for frame in frames[1:]] == [r for r in to_rounds(module) if r]
    assert_same_bits(frames[-1].buffers[:, : output.shape[1]], output)


@pytest.mark.parametrize("codec", [codecs.TopK(k=2), codecs.Int4(4)], ids=str)
def test_without_explicit_rounds_the_trace_goes_op_by_op(codec):
    module = lowered(AllReduce((12,)), RING, "ring", compression=Compression(codec, True))
    x = np.random.default_rng(0).standard_normal((3, 12), np.float32)
    values = {f.title.split()[0][1:]: f.buffers for f in trace(module, x)}
    output, state = step(module, x)
    assert list(values) == [op.name for op in module.body.ops]
    assert_same_bits(values[module.body.outputs[0]], output)
    assert_same_bits(values[module.body.keeps[0].value], state.residual)


def test_a_trace_refuses_bad_inputs_before_its_first_frame():
    with pytest.raises(SchedcError, match="shape"):
        trace(lowered(AllReduce((3,)), RING, "ring"), [1, 2, 3])
