"""Replicas that are proved identical stay so, whatever XLA fuses into the emitted code."""

import jax
import numpy as np
import pytest
from emitted import load
from meshes import mesh_of, on_rows

import schedc
from schedc import AllReduce, Send, Topology


def butterfly(spec):
    rounds = [[Send(chip, chip ^ bit, 0, spec.size, True) for chip in range(4)] for bit in (1, 2)]
    return schedc.Schedule.from_rounds(spec, Topology.torus((2, 2)), rounds)


@pytest.mark.parametrize("op", ["sum", "mean"])
def test_the_callers_product_is_rounded_before_a_chip_adds_it(op):
    schedule = butterfly(AllReduce((1024,), op=op))
    per_device = load(schedule).per_device
    x = np.random.default_rng(0).standard_normal((4, 1024), "float32")
    x[0, :3] = np.inf, -np.inf, np.nan
    y = jax.jit(on_rows(lambda x: per_device(0.3 * x), mesh_of(x=2, y=2)))(x)
    np.testing.assert_array_equal(y, schedule.run(0.3 * x))


def test_the_emitted_code_is_still_proved_identical():
    schedule = butterfly(AllReduce((1024,)))
    mesh = jax.sharding.AbstractMesh((2, 2), ("x", "y"))
    verdict = schedc.verify_function(load(schedule).per_device, schedule.spec, mesh)
    assert (verdict.status, verdict.identical) == ("proved", True)
