"""Compile a whole training step for two slices of v6e, with no TPU. `make tpu-check` runs this.

The step is that of the tests' transformer. What crosses between slices is read from the HLO.
"""

import importlib.util
import math
import os
import re
import sys
from collections import Counter
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies

import schedc
from schedc.tpu import SETTINGS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import transformer

SLICE, WIDTH = "v6e:2x2", 256
MESHES = {"dcn": 2, "fsdp": 4}, {"dcn": 2, "fsdp": 2, "model": 2}
MOST = 0.3


def compiled(mesh):
    """The step's HLO, and the elements of the parameters on one chip."""
    loss, specs, tx = (
        transformer.loss_on(mesh),
        transformer.specs_for(mesh),
        transformer.optimiser(),
    )
    gradients = schedc.jax.value_and_grad(loss, "dcn", specs, compression="int8")

    def abstract(x, spec):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec))

    params = transformer.init("bfloat16", WIDTH)
    params = jax.tree.map(abstract, params, specs)
    by_shape = {x.shape: x.sharding.spec for x in jax.tree.leaves(params)}
    state = jax.eval_shape(tx.init, params)
    state = jax.tree.map(lambda x: abstract(x, by_shape.get(x.shape, jax.P())), state)
    batch = abstract(transformer.tokens(), jax.P(transformer.examples_on(mesh)))
    with jax.set_mesh(mesh):
        step = transformer.make_step(gradients, tx).lower(params, state, batch).compile()
    on_a_chip = sum(math.prod(x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(params))
    return step.as_text(), on_a_chip


def between_slices(hlo):
    """Bytes by type. The TPU compiler hands all that leaves a slice to the host, in `send`s."""
    sent = Counter()
    for dtype, bits, shape in re.findall(r"= \(([a-z]+(\d*))\[([\d,]*)\].* send\(", hlo):
        sent[dtype] += math.prod(map(int, filter(None, shape.split(",")))) * int(bits or 8) // 8
    return sent


def main():
    print("## A training step on two slices\n")
    if importlib.util.find_spec("libtpu") is None:
        print("Not run, because libtpu is not installed here. `make tpu-check` installs it.")
        return 2
    os.environ.update(SETTINGS)
    jax.config.update("jax_platforms", "cpu")
    devices = topologies.get_topology_desc(SLICE, "tpu", num_slices=2).devices
    devices = sorted(devices, key=lambda device: (device.slice_index, *device.coords))
    print(
        f"A transformer with scan, remat and bfloat16 parameters on 2 x {SLICE}, with "
        '`schedc.jax.value_and_grad(…, compression="int8")`, compiled ahead of time and never run. '
        "Bytes are those that one chip sends to the other slice in a step.\n"
    )
    print("| mesh | 8-bit bytes | other bytes | share of float32 | check |\n" + "|---" * 5 + "|")
    passed = True
    for shape in MESHES:
        mesh = jax.sharding.Mesh(np.reshape(devices, tuple(shape.values())), tuple(shape))
        hlo, elements = compiled(mesh)
        sent = between_slices(hlo)
        narrow, share = sent["u8"] + sent["s8"], sent.total() / (4 * elements)
        sound = narrow >= 0.99 * elements and share <= MOST
        passed &= sound
        figures = f"{narrow:,} | {sent.total() - narrow:,} | {share:.3f}"
        print(f"| {', '.join(shape)} | {figures} | {'ok' if sound else 'FAILED'} |", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
