"""Compile kernels with the real TPU compiler, and hold the model to the bundles that it makes."""

import importlib.util
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import schedc
from schedc.cost.cores import core_of, formula_cycles
from schedc.ir.device.kernel import INBOX, INPUT, OUTBOX
from schedc.tpu import ask_compiler, compile_for_tpu

SLICES = "v4:4x4x4", "v5e:4x4", "v5p:4x4x4", "v6e:4x4", "tpu7x:2x2x2"
DATA = {
    "dense": (schedc.AllReduce((2**13, 2**13), "float32"), None),
    "int8": (schedc.AllReduce((2**14, 2**13), "bfloat16"), "int8"),
}
ODD_CASES = [
    (schedc.AllGather((3,), "bfloat16"), 1),
    (schedc.ReduceScatter((4, 10**6), "int32", op="max"), 1),
    (schedc.AllReduce((10**6,), op="mean"), 2),
]
MOST_SECONDS, TOLERANCE = 60, 1.25
DUMP = "--xla_jf_dump_llo_text=true --xla_jf_dump_llo_pass_label_regex=final_bundles"


def compiled(schedule: schedc.Schedule) -> tuple[dict, list[int]]:
    """The compiler's answer, and the bundles in the loop of each kind of instruction."""
    request = {"source": schedule.emit("pallas"), "name": schedule.topology.tpu_name}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LIBTPU_INIT_ARGS"] = f"--xla_jf_dump_to={folder} {DUMP}"
        answer = ask_compiler(request | {"slices": 1, "listed": False, "consumed": True})
        (dump,) = Path(folder).glob("*schedc_kernel*[0-9]-final_bundles.txt")
        labels = re.findall(r"(?m)^ *(0x\w+) (LB|PF): (>*)", dump.read_text())
    # A label gives its bundle's number, and a ">" for each loop that holds it.
    marks = [(int(number, 16), kind, len(depth)) for number, kind, depth in labels]
    deepest = 3 if schedule._kernels.programs[0].steps > 1 else 2
    starts = [number for number, kind, depth in marks if (kind, depth) == ("LB", deepest)]
    ends = [number for number, _, depth in marks if depth < deepest]
    return answer, [min(end for end in ends if end > start) - start for start in starts]


def copies(hlo: str, nbytes: int) -> int:
    """The instructions of the entry that only move an array of about the payload's size."""
    moves = re.findall(r"= \w+?(\d+)\[([\d,]+)\]\S* (?:copy|reshape|transpose|pad)\(", hlo)
    sizes = [int(bits) // 8 * math.prod(map(int, shape.split(","))) for bits, shape in moves]
    return sum(2 * size >= nbytes for size in sizes)


def row(name: str, data: str) -> tuple[list[str], list[str]]:
    spec, codec = DATA[data]
    topology = schedc.Topology.tpu(name, cores=True) if "7x" in name else schedc.Topology.tpu(name)
    schedule = schedc.compile(spec, topology, compression=codec, backend="pallas")
    (kernel,), core = schedule._kernels.programs, core_of(topology)
    answer, bundles = compiled(schedule)
    _, _, sent, arrived, *formulas, take, send, signal, _, load = bundles
    hop = [f[:2] for f in kernel.formulas].index(((INPUT, INBOX), (OUTBOX,)))
    pairs = [
        (send + sent + arrived + signal + take, core.send + 3 * core.wait + core.signal),
        (formulas[hop], formula_cycles(core, kernel, kernel.formulas[hop])),
    ]
    if kernel.operand.size % (kernel.operand.cells * kernel.buffers[INPUT].rows * 128) == 0:
        pairs.append((load, core.copy))  # Otherwise its loop also holds the code for a short cell.
    moved = copies(answer["hlo"], spec.nbytes)
    rules = {
        "the payload is copied": moved or answer["scratch"] > 1.01 * spec.nbytes,
        "it compiles slowly": answer["seconds"] > MOST_SECONDS,
        "the model is too low": any(real > TOLERANCE * model for real, model in pairs),
    }
    counts = [f"{real} ({model:.0f})" for real, model in pairs] + [""] * (3 - len(pairs))
    size = f"{kernel.buffers[INPUT].rows * 128:,}"
    cells = [name, data, f"{answer['seconds']:.1f}", str(moved), size, *counts]
    return cells, [fault for fault, broken in rules.items() if broken]


def fused_cases(chips: int) -> Iterator[tuple[schedc.Spec, str | None]]:
    part = 32768 // chips
    for tokens, codec, transposed in (128, None, False), (128, "int8", False), (5, None, True):
        options = {"dtype": "bfloat16", "transposed": transposed}
        yield schedc.AllGatherMatmul((tokens, 8192), columns=part, **options), codec
        yield schedc.MatmulReduceScatter((chips * tokens, part), columns=8192, **options), codec
    yield schedc.AllGatherMatmul((128, 2880), "bfloat16", columns=720), None  # With ragged edges.
    yield schedc.MatmulReduceScatter((chips * 128, 720), "bfloat16", columns=2880), None


def main() -> int:
    print("## Kernels through the TPU compiler\n")
    if importlib.util.find_spec("libtpu") is None:
        print("Not run, because libtpu is not installed here. `make tpu-check` installs it.")
        return 2
    print(
        "Compiled, not run: an AllReduce of a matrix of 256 MiB, float32 dense or bfloat16 with "
        "int8, whose result is then doubled. Bundles are read from the compiler's dumps, with the "
        "model's count in brackets. A message is a send, a credit and their three waits; a hop "
        "adds an arrival to a cell of the input, and with int8 decodes and encodes too; a copy "
        "starts a cell's DMA from HBM.\n"
    )
    print(
        "| slice | data | seconds | copies of the payload | elements in a cell "
        "| message | hop | copy | check |"
    )
    print("|---|---|--:|--:|--:|--:|--:|--:|---|")
    passed = True
    for name in SLICES:
        for data in DATA:
            cells, faults = row(name, data)
            passed = passed and not faults
            verdict = f"FAILED: {'; '.join(faults)}" if faults else "ok"
            print(f"| {' | '.join(cells)} | {verdict} |", flush=True)
    for spec, slices in ODD_CASES:
        schedule = schedc.compile(spec, schedc.Topology.tpu("v5e:2x2", slices), backend="pallas")
        passed = passed and compile_for_tpu(schedule).kernels == len(schedule._kernels.programs)
    print(f"\nOn v5e:2x2, {len(ODD_CASES)} small or ragged cases compile too, one across slices.")
    for name in SLICES:
        topology = schedc.Topology.tpu(name, cores="7x" in name)
        for spec, codec in fused_cases(topology.size):
            schedule = schedc.compile(spec, topology, backend="pallas", compression=codec)
            report = compile_for_tpu(schedule)
            passed = passed and report.kernels == 1 and report.compile_seconds < MOST_SECONDS
    print("On each slice of the table, so do both fused kernels: dense, int8, and with few tokens.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
