"""Price what the TPU compiler makes of known programs, with no TPU. `make tpu-check` runs this.

Give names of `CHECKS` to run only those.
"""

import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import schedc
from schedc import tpu
from schedc.tpu import compile_for_tpu

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

SLICES = (("v5p:2x2x4", 1, (4, 4)), ("v6e:4x4", 1, (4, 4)), ("tpu7x:2x2x1", 1, (2, 4)))
SLICES += (("v5e:2x2", 2, (2, 4)),)
MESHES = (("v5p:4x4x4", (4, 16)), ("v5e:2x4", (8,)), ("v6e:4x8", (2, 16)), ("tpu7x:2x2x2", (4, 4)))
OVERLAP = {
    "xla_enable_async_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
}


def devices_of(name, slices=1):
    from jax.experimental import topologies

    keywords = {"num_slices": slices} if slices > 1 else {}
    return topologies.get_topology_desc(name, "tpu", **keywords).devices


def mesh_of(name, shape, slices=1):
    import jax
    from jax.experimental import mesh_utils

    devices = devices_of(name, slices)
    if slices > 1:
        grid = np.reshape(devices, shape)
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return jax.sharding.Mesh(grid, ("a", "b")[: len(shape)])


def counts():
    """Counts and bytes, read from the text alone, against the programs' source."""
    from priced_programs import PROGRAMS, lowered, sent

    for name, slices, shape in SLICES:
        mesh, topology = mesh_of(name, shape, slices), schedc.Topology.tpu(name, slices)
        for program in PROGRAMS:
            step, expected = lowered(program, mesh)
            priced = schedc.price(step.compile().as_text(), topology)
            right = sent(priced) == expected and not priced.unpriced
            yield f"{topology}: {program.__name__}", right or f"{sent(priced)}, not {expected}"


def overlapped():
    """XLA writes a gather that overlaps with compute several times."""
    import jax

    mesh = mesh_of("v5p:2x2x4", (4, 4))

    def shaped(rows, *axes):
        sharding = jax.NamedSharding(mesh, jax.P(axes))
        return jax.ShapeDtypeStruct((rows, 4096), "bfloat16", sharding=sharding)

    def step(weights, x):
        for layer in weights:
            x = jax.lax.with_sharding_constraint(jax.numpy.tanh(x @ layer), batch.sharding)
        return x

    batch = shaped(2**15, "a", "b")
    text = jax.jit(step).lower([shaped(4096, "b")] * 3, batch).compile(OVERLAP).as_text()
    found = [(c.kind, c.count, c.result_bytes) for c in schedc.price(text, "v5p:2x2x4").collectives]
    written = text.count(" all-gather(")
    right = found == [("all_gather", 1, 2 * 4096**2)] * 3 and written > 3
    yield f"v5p:2x2x4: three gathers, written {written} times", right or str(found)


def kernels():
    """What a kernel sends is not in the HLO."""
    topology = schedc.Topology.tpu("v5e:2x2")
    schedule = schedc.compile(schedc.AllReduce((2**16,)), topology, backend="pallas")
    listed = schedc.price(compile_for_tpu(schedule).hlo, topology).unpriced
    yield "v5e:2x2: a kernel is listed as unpriced", len(listed) == 1 or str(listed)


def placements():
    """A shift is priced by where each device lies, so it shows any that is assumed wrongly."""
    import jax
    from hlo_text import all_reduce, module, permute

    for name, shape in MESHES:
        mesh = mesh_of(name, shape)
        size, lengths = mesh.size, dict(mesh.shape)
        shift = permute([(i, (i + 1) % size) for i in range(size)], 2**20)
        groups = f"[{size // shape[-1]},{shape[-1]}]<=[{size}]"
        text = module(shift, all_reduce(groups, 2**20), header=f"num_partitions={size}")
        real, assumed = (schedc.price(text, name, mesh=given) for given in (mesh, lengths))
        same = real.collectives == assumed.collectives and "coordinates" in str(real.assumptions)
        yield f"{name}: the mesh {shape} lies as assumed", same or "it does not"
        best, names = assumed.assignments[0], {"jax": jax, "np": np}
        with mock.patch.object(jax, "devices", return_value=devices_of(name)):
            exec(best.code, names)
        seconds = schedc.price(text, name, mesh=names["mesh"]).seconds
        yield f"{name}: the pasted mesh has its price", np.isclose(seconds, best.seconds) or seconds


CHECKS = {check.__name__: check for check in (counts, overlapped, kernels, placements)}


def main(names: list[str]) -> int:
    print("## Pricing the TPU compiler's HLO\n")
    if importlib.util.find_spec("libtpu") is None:
        print("Not run, because libtpu is not installed here. `make tpu-check` installs it.")
        return 2
    os.environ.update(tpu.SETTINGS)
    print("| case | check |\n|---|---|")
    passed = True
    for check in [CHECKS[name] for name in names or CHECKS]:
        for case, result in check():
            right = isinstance(result, bool | np.bool_)
            print(f"| {case} | {'ok' if right else f'FAILED: {result}'} |", flush=True)
            passed = passed and right
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
