"""Kernels in the project's own simulation of the device level."""

import time

import numpy as np
import yardstick

import schedc
from schedc import AllGather, AllReduce, ReduceScatter, Topology
from schedc.ir.device.kernel import INPUT

MiB = 2**20
DENSE = [
    (AllReduce, "v5p:4x4x4", 256, "1.08"),
    (AllReduce, "v5p:4x4x4", 64, "1.20"),
    (AllReduce, "v5p:4x4x8", 256, "1.08"),
    (AllReduce, "v5p:4x4x8", 64, "1.20"),
    (AllReduce, "v5e:2x4", 256, "1.12"),
    (AllReduce, "v5e:4x4", 256, "1.12"),
    (AllReduce, "v6e:4x4", 256, "1.20"),
    (AllReduce, "v6e:8x8", 256, "1.20"),
    (AllReduce, "v6e:16x16", 256, ""),
    (AllReduce, "v5p:8x8x8", 256, ""),
    (AllReduce, "v4:4x4x4", 256, ""),
    *(
        (kind, name, 256, "")
        for kind in (ReduceScatter, AllGather)
        for name in ("v5p:4x4x4", "v5e:4x4")
    ),
]
INT8 = [("v5e:4x4", "1.65"), ("v5p:4x4x4", "1.25")]
INT8 += [(name, "") for name in ("v5p:4x4x8", "v6e:4x4", "v6e:16x16", "v4:4x4x4")]
SIZES = [2**power for power in range(16, 29)]


def spec_of(kind, topology, nbytes, dtype="float32"):
    """`nbytes` is the larger of a chip's input and output."""
    size = nbytes // (2 if dtype == "bfloat16" else 4)
    return kind((size // len(topology.chips) if kind is AllGather else size,), dtype)


def timed(spec, topology, unit, compression=None):
    """The estimate, the dense bound, the kernel's own seconds, and cells for the table."""
    began = time.process_time()
    schedule = schedc.compile(spec, topology, compression=compression, backend="pallas")
    yardsticks = (time.process_time() - began) / unit
    estimate, (kernel,) = schedule.estimate(), schedule._kernels.programs
    bound = schedc.compile(spec, topology, algorithm="per_axis").cost.lower_bound
    cells = [
        f"{estimate.seconds * 1e6:,.0f}",
        f"{schedule.estimate('xla').seconds * 1e6:,.0f}",
        estimate.limited_by,
        f"{kernel.stripes} x {kernel.cells.shape[1]} x {kernel.buffers[INPUT].rows}",
        f"{kernel.vmem_bytes / MiB:.0f}",
        f"{yardsticks:.1f}",
    ]
    return bound, estimate.seconds - topology.fixed_costs.collective, " | ".join(cells)


def pays_from(name, compression):
    """The least payload from which on the kernel is modelled at least 3% faster than XLA."""
    topology, least = Topology.tpu(name), None
    for nbytes in SIZES[::-2]:
        spec = spec_of(AllReduce, topology, nbytes, "bfloat16")
        schedule = schedc.compile(spec, topology, compression=compression, backend="pallas")
        if 1.03 * schedule.estimate().seconds > schedule.estimate("xla").seconds:
            break
        least = nbytes
    return "never" if least is None else f"{least / MiB:g} MiB"


def int8_error(name):
    topology, spec = Topology.tpu(name), AllReduce((2**20,))
    inputs = np.random.default_rng(0).standard_normal((len(topology.chips), spec.size), "float32")
    found = schedc.compile(spec, topology, compression="int8", backend="pallas").run(inputs)
    exact = inputs.sum(axis=0, dtype="float64")
    assert (found == found[0]).all()
    return np.linalg.norm(found[0] - exact) / np.linalg.norm(exact)


def main() -> None:
    unit = yardstick.seconds()
    columns = "µs | XLA, µs | limited by | stripes x cells x rows | VMEM, MiB | yardsticks |"
    rules = "--:|--:|--:|--:|---|---|--:|--:|"
    print(
        "## Kernels\n\nModelled, by playing each device program with the compiler's bundle counts "
        "([the model](kernels.md#the-model)). Ratios are for the kernel alone; the times in µs add "
        "the fixed cost of a collective. Yardsticks are measured, from spec to proved device "
        f"program, against a target of 30; one took {unit:.2f} s.\n\nDense float32:\n\n"
        f"| collective | slice | MiB | over the bound | target | {columns}\n|---|---|--:|{rules}"
    )
    for kind, name, mib, target in DENSE:
        topology = Topology.tpu(name)
        bound, seconds, cells = timed(spec_of(kind, topology, mib * MiB), topology, unit)
        print(f"| {kind.__name__} | {name} | {mib} | {seconds / bound:.3f} | {target} | {cells} |")
    print(
        "\nAllReduce of 256 MiB of bfloat16 with int8, against the dense bound, which no `psum` "
        f"can beat:\n\n| slice | times faster | target | {columns}\n|---|{rules}"
    )
    for name, target in INT8:
        topology = Topology.tpu(name)
        spec = spec_of(AllReduce, topology, 256 * MiB, "bfloat16")
        bound, seconds, cells = timed(spec, topology, unit, "int8")
        print(f"| {name} | {bound / seconds:.2f} | {target} | {cells} |")
    print(
        "\nThe payload of bfloat16 from which a kernel is at least 3% faster than the model of "
        "XLA, in steps of four; and the relative error of int8 on standard normal inputs, measured "
        "in the interpreter:\n\n| slice | dense | int8 | error of int8 |\n|---|--:|--:|--:|"
    )
    for name in "v5e:4x4", "v5p:4x4x4":
        sizes = " | ".join(pays_from(name, codec) for codec in (None, "int8"))
        print(f"| {name} | {sizes} | {int8_error(name):.2%} |")


if __name__ == "__main__":
    main()
