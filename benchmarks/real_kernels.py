"""A verdict and a time for each published kernel of tpu-inference 0.32.0 and tokamax 0.0.18.

    python benchmarks/real_kernels.py DIRECTORY [WORD...]

DIRECTORY is where both were installed without their dependencies. Words pick cases by their titles.
"""

import importlib
import logging
import math
import sys
import time
import types
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

import schedc

CHIPS, TOKENS, HIDDEN, INNER, EXPERTS, TOP = 8, 256, 1024, 512, 32, 4
BF16, FP8 = jnp.bfloat16, jnp.float8_e4m3fn
ROUTINGS = {
    "balanced": lambda token, choice: (token * TOP + choice) % EXPERTS,
    "all to the same experts": lambda token, choice: choice + 0 * token,
    "one expert with none": lambda token, choice: 1 + (token * TOP + choice) % (EXPERTS - 1),
}


def stand_in(name, **members):
    """For a module that would import a whole serving stack."""
    vars(sys.modules.setdefault(name, types.ModuleType(name))).update(members)


def imported(name):
    """One file, without the `__init__` of the packages above it."""
    *packages, _ = name.split(".")
    for end in range(1, len(packages) + 1):
        stand_in(".".join(packages[:end]), __path__=[str(Path(sys.argv[1], *packages[:end]))])
    return importlib.import_module(name)


def tpus(kind, **axes):
    auto, device = (AxisType.Auto,) * len(axes), AbstractDevice(kind, 1, "tpu")
    return AbstractMesh(tuple(axes.values()), tuple(axes), auto, abstract_device=device)


def array(mesh, spec, *shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))


def gates(routing, dtype=BF16, tokens=TOKENS):
    scores, token = np.zeros((tokens, EXPERTS), dtype), np.arange(tokens)
    for choice in range(TOP):
        scores[token, ROUTINGS[routing](token, choice)] = 2 * TOP - choice
    return scores


def all_gather_matmul(columns):
    kernels, mesh = (
        imported("tpu_inference.kernels.collectives.all_gather_matmul"),
        tpus("TPU v6 lite", x=CHIPS),
    )
    kernel = partial(kernels.all_gather_matmul, mesh=mesh, axis_name="x", bn=columns)
    x, w = array(mesh, P("x"), 2048, 8192), array(mesh, P(None, "x"), 8192, 28672)
    return schedc.verify_equivalent(kernel, jnp.matmul, x, w)


def fused_moe(routing):
    stand_in("tpu_inference.logger", init_logger=logging.getLogger)
    kernels = imported("tpu_inference.kernels.fused_moe.v1.kernel")
    mesh, split = tpus("TPU v6 lite", data=1, model=CHIPS), P("model")
    sizes = {"bt": 32, "bf": 256, "bd1": 512, "bd2": 512}
    sizes |= {f"{name}c": size for name, size in sizes.items()}
    shapes = (TOKENS, HIDDEN), (EXPERTS, 2, HIDDEN, INNER), (EXPERTS, INNER, HIDDEN)
    return schedc.verify_safe(
        lambda x, up, down, gates: kernels.fused_ep_moe(mesh, x, up, down, gates, TOP, **sizes),
        *(array(mesh, split, *shape) for shape in shapes),
        gates(routing),
    )


def fused_moe_rs(module, routing):
    def chips_along(mesh, axes):
        return math.prod(mesh.shape[a] for a in jax.tree.leaves(axes))

    names = types.SimpleNamespace(MLP_DATA="data", MLP_TENSOR="model", EXPERT="expert")
    stand_in("tpu_inference.layers.common.sharding", ShardingAxisName=names)
    stand_in("tpu_inference.utils", get_mesh_shape_product=chips_along)
    layer, mesh = imported(module).fused_moe_func_rs, tpus("TPU7x", data=1, expert=CHIPS)
    no_scales, options = [None] * 4, (TOP, True, mesh, "silu", "softmax")
    return schedc.verify_safe(
        lambda x, up, down, gates: layer(x, up, down, *no_scales, gates, *options),
        array(mesh, P(), TOKENS, HIDDEN),
        array(mesh, P("expert"), EXPERTS, HIDDEN, 2 * INNER),
        array(mesh, P("expert"), EXPERTS, INNER, HIDDEN),
        gates(routing),
    )


def tokamax_fused_moe(routing):
    layer, mesh = imported("tokamax._src.ops.experimental.fused_moe.layer"), tpus("TPU7x", d=CHIPS)
    split = partial(array, mesh, P("d"))
    return schedc.verify_safe(
        partial(layer.fused_ep_moe_v2, mesh=mesh, capacity=128, topk=TOP, renormalize=True),
        split(2 * TOKENS, HIDDEN),
        split(EXPERTS, HIDDEN, 2 * INNER, dtype=FP8),
        split(EXPERTS, INNER, HIDDEN, dtype=FP8),
        split(EXPERTS, 2 * INNER, dtype="float32"),
        split(EXPERTS, HIDDEN, dtype="float32"),
        gates(routing, "float32", 2 * TOKENS),
    )


def sparse_core_gather(rows=2048):
    gather = imported("tpu_inference.kernels.sparse_core.ragged_gather_v2").ragged_gather_v2
    mesh, order = tpus("TPU7x", x=1), np.random.default_rng(0).permutation(rows).astype("int32")
    kernel = jax.shard_map(gather, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)
    x, ends = array(mesh, P(), rows, 4096, dtype="float32"), np.int32([[0], [rows]])
    return schedc.verify_equivalent(kernel, lambda x, order, *_: x[order], x, order, *ends)


def sparse_core_reduce_scatter():
    kernels, mesh = (
        imported("tpu_inference.kernels.collectives.hierrs_sc.wrapper"),
        tpus("TPU7x", x=CHIPS),
    )
    mapped = partial(jax.shard_map, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    kernel = mapped(lambda x: kernels.hierarchical_reduce_scatter_local(x, CHIPS))
    x = array(mesh, P("x"), CHIPS * 256, 4096, dtype="float32")
    return schedc.verify_equivalent(
        kernel, mapped(lambda x: jax.lax.psum_scatter(x, "x", tiled=True)), x
    )


ROUTED = {
    "tpu-inference `fused_moe`": fused_moe,
    "tpu-inference `fused_moe_rs`": partial(
        fused_moe_rs, "tpu_inference.kernels.experimental.fused_moe.fused_moe_rs"
    ),
    "tokamax `fused_moe_rs`": partial(
        fused_moe_rs, "tokamax._src.ops.experimental.fused_moe_rs.fused_moe_rs"
    ),
    "tokamax `fused_moe`": tokamax_fused_moe,
}
CASES = {
    "tpu-inference `all_gather_matmul`, equal to `x @ w`": partial(all_gather_matmul, 3584),
    "the same, with a block that does not divide its shard": partial(all_gather_matmul, 1024),
    **{
        f"{title}, {routing}": partial(case, routing)
        for title, case in ROUTED.items()
        for routing in ROUTINGS
    },
    "tpu-inference's gather on the SparseCore, equal to `x[rows]`": sparse_core_gather,
    "its ReduceScatter there, equal to `psum_scatter`": sparse_core_reduce_scatter,
}


def main():
    stand_in("tokamax._src.config")
    stand_in(
        "tokamax._src.ops.gmm_v2", __path__=[str(Path(sys.argv[1], "tokamax/_src/ops/gmm_v2"))]
    )
    print("| kernel | CPU seconds | verdict |\n|---|--:|---|")
    for title, case in CASES.items():
        if all(word in title for word in sys.argv[2:]):
            began = time.process_time()
            verdict = str(case()).splitlines()[0].replace(f"{Path(sys.argv[1]).absolute()}/", "")
            print(f"| {title} | {time.process_time() - began:.1f} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
