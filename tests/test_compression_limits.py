"""What compression computes at the edges: the top of float16's range, and XLA's native steps."""

import numpy as np
import pytest
from sweeps import sweep

import schedc

RING = schedc.Topology.torus((8,))


def by_every_backend(schedule, inputs):
    plan = {}
    exec(schedule.emit("numpy"), plan)
    return schedule.run(inputs), plan["run"](inputs), np.asarray(schedule.to_jax()(inputs))


@sweep("codec", ["bf16", "bf16(recompress=false)", "int4"])
@pytest.mark.parametrize(
    "spec", [schedc.AllReduce((512,), "float16", op="mean"), schedc.AllGather((512,), "float16")]
)
@pytest.mark.filterwarnings("ignore::schedc.SchedcWarning")
def test_a_float16_result_that_fits_stays_finite(spec, codec):
    schedule = schedc.parse(str(schedc.compile(spec, RING, compression=codec, algorithm="ring")))
    inputs = np.tile(np.float16([65504, -65504]), (8, 256))
    for outputs in by_every_backend(schedule, inputs):
        np.testing.assert_allclose(outputs[:, :512].astype(float), inputs, rtol=2**-7)


def test_an_infinite_input_and_a_sum_that_overflows_still_show():
    def reduced(op, value):
        spec = schedc.AllReduce((8,), "float16", op=op)
        schedule = schedc.compile(spec, RING, compression="bf16", algorithm="ring")
        with np.errstate(over="ignore"):
            return by_every_backend(schedule, np.full((8, 8), value, "float16"))

    assert np.isinf([*reduced("mean", np.inf), *reduced("sum", 65504)]).all()


def test_native_steps_encode_each_share_once_where_the_table_recompresses():
    spec, codec = schedc.ReduceScatter((8, 256)), schedc.codecs.Int4()
    schedule = schedc.compile(spec, RING, compression=codec, algorithm="ring")
    inputs = np.random.default_rng(0).standard_normal((8, 8, 256)).astype("float32")
    decoded = codec.decode(np, codec.encode(np, inputs.reshape(64, 256), None), 256)
    native = np.asarray(schedule.to_jax(native=True)(inputs)).reshape(8, 256)
    np.testing.assert_allclose(native, decoded.reshape(8, 8, 256).sum(0), atol=1e-5)
    hop_by_hop, exact = schedule.run(inputs).reshape(8, 256), inputs.sum(0)
    assert np.linalg.norm(native - exact) < np.linalg.norm(hop_by_hop - exact)
    assert np.linalg.norm(native - hop_by_hop) > 0.05 * np.linalg.norm(exact)
