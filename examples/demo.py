"""Compile and prove an AllReduce for a v5p 4x4x4 slice, and hold it against `lax.psum`."""

import os
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=64"
os.environ["PJRT_NPROC"] = "64"  # A thread per virtual device, however few cores there are.

import jax
import numpy as np

import schedc

topology = schedc.Topology.tpu("v5p:4x4x4")
schedule = schedc.compile(schedc.AllReduce((384, 1024)), topology)
print(schedule.explain(), end="\n\n")

# Whole numbers, so that every order of adding gives the same floats.
inputs = np.random.default_rng(0).integers(-99, 100, (64, 384, 1024)).astype("float32")
mesh, rows = jax.sharding.Mesh(jax.devices(), "chips"), jax.P("chips")
psum = jax.shard_map(lambda x: jax.lax.psum(x, "chips"), mesh=mesh, in_specs=rows, out_specs=rows)
expected = np.asarray(jax.jit(psum)(inputs))

np.testing.assert_array_equal(schedule.run(inputs), expected)
print("numpy interpreter: equals lax.psum")
np.testing.assert_array_equal(schedule.to_jax()(inputs), expected)
print("emitted JAX on 64 virtual devices: equals lax.psum")

module = Path("build/all_reduce_v5p_4x4x4.py")
module.parent.mkdir(exist_ok=True)
schedule.save(module)
print(f"wrote {module}")
