"""The fused `ppermute` code against XLA's two ops, on one H100 that stands in for a box of eight.

JAX's mock topology compiles for eight GPUs and runs one's part without its messages. So the compute
is measured, and the wait for the links is what `schedc.price` makes of the compiler's schedule.
"""

import os
import statistics
import time

# The autotuner would share its work with the seven processes that do not exist, and wait for them.
os.environ["XLA_FLAGS"] = "--xla_gpu_shard_autotuning=false"

import jax
import jax.numpy as jnp
import numpy as np

import schedc

NARROW, WIDE, CALLS = 8192, 4096, 10
BOX = schedc.Topology.gpu("dgx-h100")


def microseconds(spec: schedc.Spec, native: bool) -> tuple[float, float]:
    """Of compute, and of waiting."""
    module: dict = {}
    exec(schedc.compile(spec, BOX, backend="ppermute").emit("jax", native=native), module)
    mesh, rows = module["make_mesh"](), jax.P("gpu")

    def normal(shape: tuple[int, int]) -> jax.Array:
        shard = np.random.default_rng(0).standard_normal(shape, "float32").astype(jnp.bfloat16)
        whole = mesh.size * shape[0], shape[1]
        return jax.make_array_from_callback(whole, jax.NamedSharding(mesh, rows), lambda _: shard)

    x, w = normal(spec.shape), normal(spec.weights)
    function = jax.shard_map(module["per_device"], mesh=mesh, in_specs=rows, out_specs=rows)
    compiled, seconds = jax.jit(function).lower(x, w).compile(), []
    for _ in range(9):
        began = time.perf_counter()
        jax.block_until_ready([compiled(x, w) for _ in range(CALLS)])
        seconds.append((time.perf_counter() - began) / CALLS)
    return 1e6 * statistics.median(seconds), 1e6 * schedc.price(compiled, BOX).step.exposed_seconds


def main() -> None:
    jax.config.update("jax_mock_gpu_topology", "1x8x1")
    print(f"{jax.devices('gpu')[0].device_kind}: measured compute + modelled waiting, in µs")
    for tokens in 256, 1024, 2048, 4096:
        gather = schedc.AllGatherMatmul((tokens, NARROW), "bfloat16", columns=WIDE)
        scatter = schedc.MatmulReduceScatter((8 * tokens, WIDE), "bfloat16", columns=NARROW)
        for spec in gather, scatter:
            xla, ours = microseconds(spec, native=True), microseconds(spec, native=False)
            print(
                f"{spec.kind}, {tokens} tokens a GPU: XLA {xla[0]:.0f} + {xla[1]:.0f}, "
                f"schedc {ours[0]:.0f} + {ours[1]:.0f}, {sum(xla) / sum(ours):.2f} times as fast"
            )


if __name__ == "__main__":
    main()
