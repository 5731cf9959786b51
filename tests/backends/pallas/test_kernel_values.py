"""Emitted kernels in JAX's TPU interpreter, which takes seconds for each."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kernels import only_kernel, tuned, tunings

import schedc
from schedc import AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter, Topology
from schedc.ir.codec import REGISTRY
from schedc.ir.region import Tuning
from schedc.testing.assertions import reference

SMALL = [
    Topology.torus((3,)),
    Topology.torus((3,), wrap=False),
    Topology.torus((2, 2)),
    Topology.torus((2, 2)).without_chips([1]),
]


def whole_numbers(spec, topology):
    shape = len(topology.chips), *spec.shape
    return np.random.default_rng(0).integers(-7, 8, shape).astype(jax.numpy.dtype(spec.dtype))


def overflowing(make, topology, tuning, compression=None, pattern=-1):
    """A schedule with more stripes than are in flight, the last of them ragged."""
    _, kernel = only_kernel(tuned(make(1), topology, tuning, compression, pattern))
    size = (kernel.lags + 2) * kernel.operand.cells * tuning.rows * 128 + 1029
    schedule = tuned(make(size), topology, tuning, compression, pattern)
    assert tuning.unrolled or only_kernel(schedule)[1].stripes > kernel.lags + 2
    return schedule


def assert_exact(schedule):
    inputs = whole_numbers(schedule.spec, schedule.topology)
    found = np.asarray(schedule.to_jax()(inputs))
    # XLA divides by multiplying with the reciprocal, which may change a float32 mean's last bit.
    divides = getattr(schedule.spec, "op", "") == "mean" and found.dtype == np.float32
    np.testing.assert_allclose(
        found.astype("float64"), schedule.run(inputs).astype("float64"), rtol=2**-23 * divides
    )
    np.testing.assert_allclose(
        found.astype("float32"),
        reference(schedule.spec, schedule.topology, inputs).astype("float32"),
        rtol=2**-8 * (getattr(schedule.spec, "op", "") == "mean"),
    )


@pytest.mark.slow
@settings(max_examples=5)
@given(st.data(), st.sampled_from(SMALL), tunings(), st.integers(0, 3))
def test_a_kernel_equals_the_interpreter(data, topology, tuning, pattern):
    dtype, n = data.draw(st.sampled_from(["float32", "bfloat16", "int32"])), len(topology.chips)
    op = data.draw(st.sampled_from(["sum", "mean", "max", "min"]))
    makers = [
        lambda size: AllReduce((size,), dtype, op=op),
        lambda size: ReduceScatter((n, size), dtype, op=op),
        lambda size: AllGather((size,), dtype),
        lambda size: AllToAll((n, size), dtype),
        lambda size: Broadcast((size,), dtype, root=1),
    ]
    assert_exact(overflowing(data.draw(st.sampled_from(makers)), topology, tuning, None, pattern))


@pytest.mark.slow
def test_sixteen_chips_sum_exactly():
    tuning, grid = Tuning(8, 8, 1, 0, 8), Topology.tpu("v5e:4x4")
    assert_exact(overflowing(lambda size: AllReduce((size,), "int32"), grid, tuning, pattern=1))


@pytest.mark.slow
@pytest.mark.parametrize("codec, rows, error", [("int8(block=32)", 64, 0.015), ("bf16", 16, 0.004)])
def test_with_a_codec_replicas_are_identical_and_as_the_interpreter_says(codec, rows, error):
    line = Topology.torus((3,), wrap=False)
    schedule = overflowing(lambda n: AllReduce((n,), op="mean"), line, Tuning(rows, 3), codec, 0)
    inputs = np.random.default_rng(0).standard_normal((3, *schedule.spec.shape), "float32")
    inputs[1, 5] = np.inf
    found, wanted = np.asarray(schedule.to_jax()(inputs)), schedule.run(inputs)
    np.testing.assert_array_equal(found, np.tile(found[0], (3, 1)))
    finite = np.isfinite(wanted[0])
    np.testing.assert_array_equal(np.isfinite(found[0]), finite)
    assert not finite[5]
    assert (~finite).sum() <= 32
    found, wanted, exact = found[0, finite], wanted[0, finite], inputs.mean(axis=0)[finite]
    # A CPU may fuse a decoding with its sum, which now and then tips a value to the next level.
    assert np.isclose(found, wanted, rtol=1e-5, atol=1e-6).mean() > 0.999
    assert 0 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < error


@pytest.mark.slow
def test_a_list_of_tensors_over_some_axes():
    specs = [AllReduce(shape, axes="y") for shape in [(8, 256), (5, 3), ()]]
    topology = Topology.torus((2, 2))
    inputs = [whole_numbers(spec, topology) for spec in specs]
    outputs = schedc.compile(specs, topology, backend="pallas").to_jax()(inputs)
    for spec, found, given_ in zip(specs, outputs, inputs, strict=True):
        np.testing.assert_array_equal(found, reference(spec, topology, given_))


@pytest.mark.slow
def test_slices_have_kernels_inside_and_a_codec_with_state_between():
    topology, spec = Topology.tpu("v5e:1x2", slices=2), AllReduce((5000,))
    schedule = schedc.compile(
        spec,
        topology,
        backend="pallas",
        compression="qsgd",
        compress_axes="slice",
        error_feedback=True,
    )
    assert len(schedule._kernels.programs) == 2
    inputs, state = whole_numbers(spec, topology), schedule.init_state(3)
    (found, kept), (wanted, owed) = schedule.to_jax()(inputs, state), schedule.step(inputs, state)
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    np.testing.assert_allclose(kept.residual, owed.residual, atol=1e-4)


def test_a_users_rounds_run_as_a_kernel_from_a_standalone_file():
    chunks, line = [(0, 4), (4, 7), (7, 10)], Topology.torus((3,))
    rounds = [
        [schedc.Send(i, (i + 1) % 3, *chunks[(i - r) % 3], reduce=r < 2) for i in range(3)]
        for r in range(4)
    ]
    source = schedc.Schedule.from_rounds(AllReduce((10,)), line, rounds).emit("pallas")
    assert "import schedc" not in source
    assert "ppermute(" not in source.split("class Chip")[0]
    exec(source, module := {})
    inputs = whole_numbers(AllReduce((10,)), line)
    found = module["build"](module["make_mesh"]())(inputs)
    np.testing.assert_array_equal(found, np.tile(inputs.sum(axis=0), (3, 1)))


def in_steps(xp, x, step):
    return xp.round(x / step)


@dataclass(frozen=True)
class Stepped(schedc.codecs.TileCodec):
    """Whole multiples of `step`, which bfloat16 holds exactly up to 256."""

    step: float = 0.5

    name = "stepped"
    tile_dtype = "bfloat16"

    def encode(self, xp, x, noise):
        return (in_steps(xp, x, self.step).view("uint32") >> 16).astype("uint16").view("uint8")

    def decode(self, xp, payload, length):
        return (payload.view("uint16").astype("uint32") << 16).view("float32") * self.step

    def encode_tile(self, jnp, bitcast, tile):
        return (in_steps(jnp, tile, self.step).astype(jnp.bfloat16),)

    def decode_tile(self, jnp, bitcast, counts):
        return counts.astype(jnp.float32) * self.step


def test_a_kernels_codec_is_one_class(monkeypatch):
    monkeypatch.setitem(REGISTRY, Stepped.name, Stepped)
    spec, pair = AllReduce((4096,)), Topology.torus((2,))
    schedule = schedc.compile(spec, pair, backend="pallas", compression=Stepped(0.25))
    inputs = np.random.default_rng(0).uniform(-9, 9, (2, 4096)).astype("float32")
    found = np.asarray(schedule.to_jax()(inputs))
    np.testing.assert_array_equal(found, schedule.run(inputs))
    assert (found % 0.25 == 0).all()
    assert abs(found - inputs.sum(axis=0)).max() <= 0.25
