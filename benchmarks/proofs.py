"""Time and memory to compile and prove, against the number of chips."""

import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable

import schedc
from schedc import AllReduce, Schedule, Send, Topology

SPEC = AllReduce((2**26,))


def compiled(topology: Topology, algorithm: str) -> Callable[[], object]:
    return lambda: schedc.compile(SPEC, topology, algorithm=algorithm)


def explicit_ring(n: int) -> Callable[[], object]:
    def build_and_prove() -> None:
        rounds = [
            [Send(i, (i + 1) % n, (i - r) % n, (i - r) % n + 1, r < n - 1) for i in range(n)]
            for r in range(2 * (n - 1))
        ]
        if not schedc.verify(Schedule.from_rounds(AllReduce((n,)), Topology.torus((n,)), rounds)):
            raise AssertionError("a right ring was not proved")

    return build_and_prove


CASES = [
    *(
        (f"`torus` on v5p {shape}", chips, compiled(Topology.tpu(f"v5p:{shape}"), "torus"), target)
        for shape, chips, target in [
            ("4x4x4", 64, ""),
            ("8x8x8", 512, ""),
            ("16x16x16", 4096, ""),
            ("16x20x28", 8960, "3"),
        ]
    ),
    ("`ring` on 8x8x8", 512, compiled(Topology.torus((8, 8, 8)), "ring"), "3"),
    ("`ring` on 16x20x28", 8960, compiled(Topology.torus((16, 20, 28)), "ring"), ""),
    ("a ring as 130,560 explicit sends", 256, explicit_ring(256), "3"),
    ("a ring as 2,095,104 explicit sends", 1024, explicit_ring(1024), ""),
]


def measure(number: int) -> dict[str, float]:
    began = time.perf_counter()
    CASES[number][2]()
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3}


def main() -> None:
    import yardstick

    unit = yardstick.seconds()
    print("## Compiling and proving\n")
    print(
        "Measured: an AllReduce from spec to verdict, each in a fresh process, which also imports "
        "z3. The yardstick is one z3 query over the whole mesh for per-axis rings on 128 chips "
        f"(`benchmarks/yardstick.py`); it took {unit:.2f} s.\n"
    )
    print(
        "| schedule | chips | seconds | yardsticks | target | peak MB |\n|---|--:|--:|--:|--:|--:|"
    )
    for number, (title, chips, _, target) in enumerate(CASES):
        # A shell in between gives the case a peak of its own, not this process's.
        command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, __file__, str(number)]
        found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        figures = f"{found['seconds']:.2f} | {found['seconds'] / unit:.2f} | {target}"
        print(f"| {title} | {chips} | {figures} | {found['MB']:.0f} |")


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1])))) if sys.argv[1:] else main()
