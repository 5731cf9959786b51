"""The interpreter's time and memory, against a plain numpy sum and broadcast."""

import time
import tracemalloc
from collections.abc import Callable

import numpy as np

import schedc

ELEMENTS = 2**20
REPEATS = 5
MESHES = {
    "4x4x4": schedc.Topology.torus((4, 4, 4)),
    "8x8 without wraparound": schedc.Topology.torus((8, 8), wrap=False),
}


def plain(x: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x.sum(0), x.shape).copy()


def seconds(run: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> float:
    start = time.perf_counter()
    run(x)
    return time.perf_counter() - start


def peak_bytes(schedule: schedc.Schedule, x: np.ndarray) -> int:
    tracemalloc.start()
    output = schedule.run(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (output == x.sum(0)).all()
    return peak


def main() -> None:
    x = np.random.default_rng(0).integers(-99, 99, (64, ELEMENTS), np.int8).astype(np.float32)
    print("## The numpy interpreter\n")
    print(
        "`schedule.run` of a float32 AllReduce on 64 chips of 4 MiB, against "
        f"`np.broadcast_to(x.sum(0), x.shape).copy()`; each is the best of {REPEATS} runs taken in "
        "turn. Memory is the peak that `tracemalloc` sees, output too, over the input's size.\n"
    )
    print("| mesh | algorithm | ms | time / numpy (target: 6) | memory / input (target: 3) |")
    print("|---|---|---|---|---|")
    for mesh, topology in MESHES.items():
        for algorithm in schedc.algorithms():
            if algorithm == "auto":
                continue
            try:
                spec = schedc.AllReduce((ELEMENTS,))
                schedule = schedc.compile(spec, topology, algorithm=algorithm)
            except schedc.NotProvedError:
                raise
            except schedc.SchedcError:
                continue
            memory = peak_bytes(schedule, x) / x.nbytes
            times = [(seconds(schedule.run, x), seconds(plain, x)) for _ in range(REPEATS)]
            ours, theirs = np.min(times, axis=0)
            print(
                f"| {mesh} | {algorithm} | {ours * 1e3:.0f} | {ours / theirs:.1f} | {memory:.2f} |"
            )


if __name__ == "__main__":
    main()
