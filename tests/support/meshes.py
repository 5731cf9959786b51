"""Running functions on virtual devices, and reading what XLA made of them."""

import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

COLLECTIVES = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"


def mesh_of(types=None, **shape):
    devices = np.reshape(jax.devices()[: math.prod(shape.values())], tuple(shape.values()))
    return Mesh(devices, tuple(shape), axis_types=types or (AxisType.Auto,) * len(shape))


def on_rows(function, mesh, out_specs=None, **options):
    """`function` of one chip's arguments, jitted, for arrays with a row per chip."""
    rows = jax.P(mesh.axis_names)

    def one_row(*arguments):
        results = function(*jax.tree.map(lambda x: x[0], arguments))
        return results if out_specs is not None else jax.tree.map(lambda y: y[None], results)

    out = rows if out_specs is None else out_specs
    return jax.jit(jax.shard_map(one_row, mesh=mesh, in_specs=rows, out_specs=out, **options))


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def collectives(function, *arguments):
    """The (opcode, result type) of each collective in the compiled code."""
    text = function.lower(*arguments).compile().as_text()
    found = re.findall(rf"= (\(.*?\)|\S+) ({COLLECTIVES})(?:-start)?\(", text)
    return [(opcode, result) for result, opcode in found]


def opcodes(function, *arguments):
    return {opcode for opcode, _ in collectives(function, *arguments)}
