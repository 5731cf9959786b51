"""Faults that users of other tools have met, in both backends."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
from both_backends import (
    assert_identical_replicas,
    compiled,
    gaussian,
    in_both,
    relative_error,
    run,
    stepper,
)
from plain_numpy import assert_same_bits
from sweeps import sweep

import schedc
from schedc import AllReduce

CODECS = [
    *("int8", "topk(k=9, momentum=0.9)", "bf16", "fp8", "int4", "sign", "sign(recompress=true)"),
    *("qsgd", "terngrad", "topk(k=9, recompress=true)", "powersgd(rank=2)"),
]
every_codec = sweep("codec", CODECS, quick=2)


def with_feedback(codec, spec=None):
    return compiled(spec or AllReduce((20, 30)), (3,), codec, error_feedback=True)


@in_both
@every_codec
def test_zeros_stay_zeros(codec, backend):
    schedule = with_feedback(codec)
    step = stepper(schedule, backend)
    outputs, state = step(np.zeros((3, 20, 30), np.float32), schedule.init_state())
    assert not outputs.any() and not state.residual.any()
    outputs, _ = step(gaussian(3, 20, 30), state)
    assert np.isfinite(outputs).all() and outputs.any()


@in_both
@every_codec
@sweep("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_value_that_is_not_finite_shows_once_and_poisons_nothing(bad, codec, backend):
    schedule, x = with_feedback(codec), gaussian(3, 20, 30)
    step, spoilt = stepper(schedule, backend), x.copy()
    spoilt[1, 7, 11] = bad
    outputs, state = step(spoilt, schedule.init_state())
    assert not np.isfinite(outputs[:, 7, 11]).any()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))
    outputs, _ = step(x, state)
    assert np.isfinite(outputs).all() and outputs.any()


@in_both
@sweep("codec", ["bf16", "int8", "sign", "topk(fraction=1)", "powersgd(rank=1)"], quick=2)
def test_a_float16_mean_does_not_overflow(codec, backend):
    schedule = compiled(AllReduce((32, 32), "float16", op="mean"), (8,), codec)
    outputs, state = stepper(schedule, backend)(
        np.full((8, 32, 32), 10_000, np.float16), schedule.init_state()
    )
    assert (outputs.dtype, state.residual.dtype) == (np.float16, np.float32)
    np.testing.assert_allclose(outputs, 10_000, rtol=0.01)


@sweep(
    ("codec", "backend"),
    [*((codec, "numpy") for codec in CODECS), *((c, "jax") for c in ("int4", "sign", "topk(k=9)"))],
    quick=11,
)
def test_awkward_lengths_and_an_empty_tensor_on_three_chips(codec, backend):
    if backend == "jax" and jax.__version__ == "0.11.2":
        pytest.skip("even lax.psum crashes on an empty array")
    shapes = (), (1,), (7,), (0, 4), (129,)
    schedule = with_feedback(codec, tuple(map(AllReduce, shapes)))
    inputs = [gaussian(3, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    outputs, state = stepper(schedule, backend)(inputs, schedule.init_state())
    for x, output, residual in zip(inputs, outputs, state.residual, strict=True):
        assert output.shape == residual.shape == x.shape
        np.testing.assert_allclose(output[0] + residual.sum(0), x.sum(0), atol=1e-5)
        assert_identical_replicas(output)


@in_both
def test_blocks_never_span_tensors(backend):
    inputs = [gaussian(3, 70) * np.float32(scale) for scale in (1e6, 1e-6, 1)]
    outputs = run(compiled((AllReduce((70,)),) * 3, (3,), "int8"), backend, inputs)
    for x, output in zip(inputs, outputs, strict=True):
        assert relative_error(output[0], x.sum(0)) < 0.02


@in_both
@sweep("shapes", [[(50,), (9,)], [(20, 30), (40, 12)], [(20, 30), (9,)]], ids=str)
def test_powersgd_takes_only_vectors_or_only_matrices(shapes, backend):
    """Its rank is above that of the matrices, where Gram-Schmidt would be far off."""
    schedule = compiled(tuple(map(AllReduce, shapes)), (3,), "powersgd(rank=2)")
    inputs = [
        gaussian(3, shape[0], *[1] * len(shape[1:])) * gaussian(*shape[1:], seed=1)
        for shape in shapes
    ]
    for x, output in zip(inputs, run(schedule, backend, inputs), strict=True):
        assert relative_error(output[0], x.sum(0)) < 1e-5


@in_both
def test_top_k_keeps_large_negative_values(backend):
    x = np.array([[1, -9, 2], [-7, 3, 0], [0, 1, -5]], np.float32)
    outputs = run(compiled(AllReduce((3,)), (3,), "topk(k=1)"), backend, x)
    assert outputs.tolist() == [[-7, -9, -5]] * 3


@in_both
@every_codec
def test_a_restored_state_resumes_bit_for_bit(codec, backend):
    schedule, batches = with_feedback(codec), gaussian(4, 3, 20, 30)
    step, state = stepper(schedule, backend), schedule.init_state(seed=9)
    for x in batches[:2]:
        _, state = step(x, state)
    restored = pickle.loads(pickle.dumps(state))
    assert step(batches[2], state)[0].tobytes() != run(schedule, backend, batches[2]).tobytes()
    for x in batches[2:]:
        (wanted, state), (outputs, restored) = step(x, state), step(x, restored)
        jax.tree.map(assert_same_bits, (outputs, restored), (wanted, state))


@in_both
@pytest.mark.parametrize("name", ["powersgd", "qsgd", "topk"])
def test_states_saved_by_the_first_release_still_resume(name, backend):
    """These files stand for users' checkpoints. Never write them again."""
    saved = json.loads((Path(__file__).parent / "golden" / "states" / f"{name}.json").read_text())
    schedule = schedc.parse("\n".join(saved["schedule"]))
    fresh = schedule.init_state()
    state = jax.tree.map(
        lambda like, stored: np.array(stored, like.dtype), fresh, type(fresh)(**saved["state"])
    )
    for inputs, wanted in zip(saved["inputs"], saved["outputs"], strict=True):
        outputs, state = stepper(schedule, backend)(np.array(inputs, np.float32), state)
        np.testing.assert_allclose(outputs[0], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("spec", "options", "words"),
    [
        (AllReduce((8,), "int32"), {"compression": "int8"}, "compresses floats, not int32"),
        (AllReduce((8,), op="max"), {"compression": "bf16"}, "sum and mean, not max"),
        (AllReduce((8,), op="min"), {"compression": "sign"}, "sum and mean, not min"),
        (AllReduce((8,)), {"compression": "topk(k=0)"}, "k must be .* at least 1, not 0"),
        (AllReduce((8,)), {"compression": "powersgd(rank=-2)"}, "rank must be .* not -2"),
        *(
            (AllReduce((8,)), {"compression": codec, "error_feedback": True}, "diverges")
            for codec in ("terngrad(recompress=true)", "qsgd(levels=1)", "qsgd(norm=l2)")
        ),
    ],
)
def test_requests_that_cannot_work_are_refused(spec, options, words):
    with pytest.raises(schedc.SchedcError, match=words):
        schedc.compile(spec, schedc.Topology.torus((4,)), **options)
