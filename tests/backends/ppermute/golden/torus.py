"""AllReduce (sum) of float32[12, 1024] on ring of 3, by torus.

Written by schedc. Variable vN is the value of op N of the schedule's IR.

    y = build(make_mesh())(x)  # x and y have one row for each chip
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

NAME = "all_reduce_torus"
TOPOLOGY = "ring of 3"
AXES = {"x": 3}
FAILED_CHIPS = []
CHIPS = 3
MESH_SHAPE = {"x": 3}
MESH_AXES = ("x",)
INPUTS = [((12, 1024), "float32")]
COMPILER_OPTIONS = {
    "xla_max_concurrent_async_collective_permutes": 6,
    "xla_vf_vmem_max_outstanding_prefetches": 0,
    "xla_vf_vmem_max_outstanding_evictions": 0,
}

# What `schedc verify` proves of this file.
CLAIM = (
    "schedc 2\n"
    "topology torus dims=[3] names=[x] wrap=true bandwidth=9e+10 latency=1e-06\n"
    "spec all_reduce shape=[12,1024] dtype=float32 op=sum\n"
    "algorithm torus\n"
)


def per_device(x, *, axis_name=MESH_AXES, placement=None):
    """From one chip's input, its output.

    Call it inside `jax.shard_map`. `axis_name` is a mesh axis, or several in mesh order,
    whose index is the chip's row; or else the device at index i plays row `placement[i]`.
    """
    (x,) = check_arguments(x)
    chip = Chip(axis_name, placement)
    return all_reduce_torus(chip, varying(x, chip.row))


def build(mesh):
    """`per_device` on every chip of `mesh`, jitted. Arrays have one row for each chip."""
    return jit_over(mesh, per_device, check_arguments)


def all_reduce_torus(chip, x):
    along_x = Group(chip, "x")
    ring_x = Ring(along_x)

    v0 = x.ravel()

    # Rounds 1 to 2: reduce_scatter along x (%3, %5)
    shards3 = Shards(ring_x, 2048, tile=(8, 128))
    shards5 = Shards(ring_x, 2048, start=6144, tile=(8, 128))
    # Round 1
    part3_1 = shards3.read(v0, 1) + ring_x.send(shards3.read(v0, -1), 1)
    part5_1 = shards5.read(v0, -1) + ring_x.send(shards5.read(v0, 1), -1)
    # Round 2
    part3_2 = shards3.read(v0, 0) + ring_x.send(part3_1, 1)
    part5_2 = shards5.read(v0, 0) + ring_x.send(part5_1, -1)
    v3 = part3_2.ravel()
    v5 = part5_2.ravel()

    # Rounds 3 to 4: all_gather along x (%4, %6)
    v7 = blank(12288, like=v3)
    shards4 = Shards(ring_x, 2048, tile=(8, 128))
    part4_1 = shards4.tiled(v3)
    v7 = shards4.write(v7, part4_1, 0)
    shards6 = Shards(ring_x, 2048, start=6144, tile=(8, 128))
    part6_1 = shards6.tiled(v5)
    v7 = shards6.write(v7, part6_1, 0)
    # Round 3
    part4_2 = ring_x.send(part4_1, 1)
    v7 = shards4.write(v7, part4_2, -1)
    part6_2 = ring_x.send(part6_1, -1)
    v7 = shards6.write(v7, part6_2, 1)
    # Round 4
    part4_3 = ring_x.send(part4_2, 1)
    v7 = shards4.write(v7, part4_3, 1)
    part6_3 = ring_x.send(part6_2, -1)
    v7 = shards6.write(v7, part6_3, -1)
    return v7.reshape(12, 1024)


def check_arguments(x, *, leading=()):
    return (checked("x", x, leading, *INPUTS[0]),)
