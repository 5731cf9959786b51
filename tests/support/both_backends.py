"""Compressed schedules behind one interface, in the interpreter or in emitted JAX."""

from functools import cache

import emitted
import jax
import numpy as np
import pytest

in_both = pytest.mark.parametrize("backend", ["numpy", "jax"])


@cache
def compiled(spec, dims, compression, algorithm="per_axis", **options):
    """A tuple of specs stands for a list."""
    spec = list(spec) if isinstance(spec, tuple) else spec
    return emitted.compiled(spec, dims, algorithm=algorithm, compression=compression, **options)


@cache
def stepper(schedule, backend):
    """A function like `schedule.step`."""
    if backend == "numpy":
        return schedule.step
    function, stateful = schedule.to_jax(), "def init_state(" in schedule.emit("jax")

    def step(x, state):
        return jax.tree.map(np.asarray, function(x, state) if stateful else (function(x), state))

    return step


def run(schedule, backend, x):
    return stepper(schedule, backend)(x, schedule.init_state())[0]


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def relative_error(actual, exact):
    return np.linalg.norm(np.asarray(actual, float) - exact) / np.linalg.norm(exact)


def assert_identical_replicas(outputs):
    assert len({row.tobytes() for row in outputs}) == 1
