"""AllReduce (sum) of bfloat16[64, 1024] on ring of 32, by ring.

Written by schedc. Variable vN is the value of op N of the schedule's IR.

    y = build(make_mesh())(x)  # x and y have one row for each chip
"""

import base64
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

NAME = "all_reduce_ring"
TOPOLOGY = "ring of 32"
AXES = {"x": 32}
FAILED_CHIPS = []
CHIPS = 32
MESH_SHAPE = {"x": 32}
MESH_AXES = ("x",)
INPUTS = [((64, 1024), "bfloat16")]
COMPILER_OPTIONS = {
    "xla_max_concurrent_async_collective_permutes": 6,
    "xla_vf_vmem_max_outstanding_prefetches": 0,
    "xla_vf_vmem_max_outstanding_evictions": 0,
}

# What `schedc verify` proves of this file.
CLAIM = (
    "schedc 2\n"
    "topology torus dims=[32] names=[x] wrap=true bandwidth=9e+10 latency=1e-06\n"
    "spec all_reduce shape=[64,1024] dtype=bfloat16 op=sum\n"
    "algorithm ring\n"
)


def per_device(x, *, axis_name=MESH_AXES, placement=None):
    """From one chip's input, its output.

    Call it inside `jax.shard_map`. `axis_name` is a mesh axis, or several in mesh order,
    whose index is the chip's row; or else the device at index i plays row `placement[i]`.
    """
    (x,) = check_arguments(x)
    chip = Chip(axis_name, placement)
    return all_reduce_ring(chip, varying(x, chip.row))


def build(mesh):
    """`per_device` on every chip of `mesh`, jitted. Arrays have one row for each chip."""
    return jit_over(mesh, per_device, check_arguments)


def all_reduce_ring(chip, x):
    along_x = Group(chip, "x")
    ring_x = Ring(along_x)

    v0 = x.ravel()

    # Rounds 1 to 31: reduce_scatter along x (%1)
    exchange1 = Exchange(RING32_SCATTER_PLAN, ring_x, 2048, (8, 128), combine=rounded(jnp.add))
    carry1 = exchange1.start(v0)

    def rounds_1_to_31(step, carry1):
        carry1 = exchange1.round(step, carry1)
        return carry1

    carry1 = lax.fori_loop(0, 31, rounds_1_to_31, carry1)
    v1 = own_shard(along_x, exchange1.data(carry1[0]), tile=(8, 128))

    # Rounds 32 to 62: all_gather along x (%2)
    exchange2 = Exchange(RING32_GATHER_PLAN, ring_x, 2048, (8, 128))
    carry2 = exchange2.start(embed(along_x, v1, tile=(8, 128)))

    def rounds_32_to_62(step, carry2):
        carry2 = exchange2.round(step, carry2)
        return carry2

    carry2 = lax.fori_loop(0, 31, rounds_32_to_62, carry2)
    v2 = exchange2.data(carry2[0])
    return v2.reshape(64, 1024)


def check_arguments(x, *, leading=()):
    return (checked("x", x, leading, *INPUTS[0]),)
