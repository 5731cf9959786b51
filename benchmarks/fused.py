"""Fused kernels against their floor, and beside tpu-inference 0.32.0's `all_gather_matmul`.

    python benchmarks/fused.py [DIRECTORY]

DIRECTORY is where tpu-inference was installed without its dependencies. Both kernels are timed by
one model, which replays what the verifier reads from their code and knows neither.
"""

import heapq
import itertools
import math
import os
import sys
import time
from collections import defaultdict
from functools import partial

import jax
import numpy as np
import real_kernels
import yardstick
from jax import P

import schedc
from schedc.cost.cores import COPY_SECONDS, core_of
from schedc.cost.fused import floor, matmul_cycles
from schedc.functions.programs import read
from schedc.importers.jaxpr import trace_global
from schedc.ir.device import trace as steps
from schedc.ir.device.fused import Job
from schedc.verifier.functions.events import Post, Wait
from schedc.verifier.solver import Solver

WIDTH = 8192
CASES = [
    ("v5e:2x4", 2048, 32768, None),
    ("v5p:2x2x2", 2048, 32768, None),
    ("v6e:2x4", 2048, 32768, None),
    ("v6e:2x4", 2048, 28672, None),
    ("v6e:4x4", 8192, 32768, None),
    ("v6e:4x4", 8192, 32768, "int8"),
    ("v5p:4x4x4", 8192, 32768, None),
    ("v5p:4x4x4", 8192, 28672, None),
    ("v5p:4x4x4", 2048, 32768, None),
]


def replayed(function, args, topology):
    """A core works in order. Each directed pair of chips, and each chip's HBM, serves in turn."""
    jaxpr, _ = trace_global(function, args)
    events = read(jaxpr, topology.chips, Solver(math.inf), "equivalence")
    trace, core, hop = events.trace, core_of(topology), topology.latency[0]
    dots = np.zeros((len(trace.steps), trace.chips))
    for at, step in enumerate(trace.steps):
        if isinstance(step, steps.Fold) and len(trace.operands[at]) == 2:
            dots[at, trace.takers[at]] = matmul_cycles(core, *step.lengths) / core.clock
    dots = dots.cumsum(axis=0)
    free, counts, agenda, tickets = defaultdict(float), defaultdict(int), [], itertools.count()

    def moved(resource, begins, seconds):
        free[resource] = max(free[resource], begins) + seconds
        return free[resource]

    def chip(number):
        """Yields the time at which it goes on, or the semaphore for which it waits."""
        now = done = left = 0.0
        for event in events.of_chip[number]:
            now, done = now + dots[event.at, number] - done, dots[event.at, number]
            if isinstance(event, Wait):
                now = yield now
                while counts[event.counter] < event.amount:
                    now = yield event.counter
                counts[event.counter] -= event.amount
                now += core.wait / core.clock
            elif isinstance(event, Post):
                step, far = trace.steps[event.at], event.counter.owner != number
                if event.kind == "signal":
                    left = now = now + core.signal / core.clock
                elif event.kind == "leaves" or step.sent is None:
                    now = yield now + (core.send if step.sent else core.copy) / core.clock
                    spaces = [step.source.buffer.space, step.target.buffer.space]
                    left = moved(number, now, spaces.count("hbm") * event.amount / topology.hbm)
                    if event.link is None:
                        left += COPY_SECONDS
                    else:
                        seconds = event.amount / topology.bandwidth[0]
                        left = moved((number, event.link), now, seconds)
                heapq.heappush(agenda, (left + hop * far, next(tickets), None, event))
        yield now

    chips, waiting, now = [chip(number) for number in range(trace.chips)], {}, 0.0
    agenda += [(0.0, next(tickets), number, "start") for number in range(trace.chips)]
    while agenda:
        now, _, number, post = heapq.heappop(agenda)
        if number is None:
            counts[post.counter] += post.amount
            if (number := waiting.pop(post.counter, None)) is None:
                continue
        try:
            wish = chips[number].send(None if post == "start" else now)
        except StopIteration:
            continue
        if isinstance(wish, float):
            heapq.heappush(agenda, (wish, next(tickets), number, None))
        else:
            waiting[wish] = number
    return now


def ours(spec, topology, compression, unit):
    """The replayed seconds, with those of any padding, and the yardsticks to compile and prove."""
    began = time.process_time()
    schedule = schedc.compile(spec, topology, backend="pallas", compression=compression)
    yardsticks = (time.process_time() - began) / unit
    mesh = real_kernels.tpus("TPU v6 lite", **dict(zip(topology.names, topology.dims, strict=True)))
    split = P(topology.names)
    function = jax.shard_map(
        schedule._artifact().per_device, mesh=mesh, in_specs=split, out_specs=split
    )
    shapes = [(topology.size * rows, columns) for rows, columns in (spec.shape, spec.weights)]
    args = [jax.ShapeDtypeStruct(shape, real_kernels.BF16) for shape in shapes]
    estimate = schedule.estimate().seconds - topology.fixed_costs.collective
    padding = estimate - schedule._fusion.program.seconds
    return replayed(function, args, topology) + padding, yardsticks


def theirs(topology, tokens, hidden):
    """On a ring of the chips' links, with the faster of two block sizes."""
    kernels = real_kernels.imported("tpu_inference.kernels.collectives.all_gather_matmul")
    mesh, part = real_kernels.tpus("TPU v6 lite", x=topology.size), hidden // topology.size
    x = real_kernels.array(mesh, P("x"), tokens, WIDTH)
    w = real_kernels.array(mesh, P(None, "x"), WIDTH, hidden)
    kernel = partial(kernels.all_gather_matmul, mesh=mesh, axis_name="x")
    blocks = [columns for columns in (part, part // 4) if columns == part or columns % 256 == 0]
    return min(replayed(partial(kernel, bn=columns), (x, w), topology) for columns in blocks)


def main(cases):
    os.environ["SCHEDC_CACHE_DIR"] = ""
    unit = yardstick.seconds()
    print("## Fused kernels\n")
    print(
        f"Modelled: bfloat16 through a layer of {WIDTH:,} by the hidden size. Times are in µs, "
        "without the launch. Compiling and proving is measured, in yardsticks.\n"
    )
    print("| slice | tokens | hidden | floor | gather | scatter | tpu-inference | yardsticks |")
    print("|---" + "|--:" * 7 + "|")
    for name, tokens, hidden, compression in cases:
        topology = schedc.Topology.tpu(name)
        chips = topology.size
        specs = (
            schedc.AllGatherMatmul((tokens // chips, WIDTH), "bf16", columns=hidden // chips),
            schedc.MatmulReduceScatter((tokens, hidden // chips), "bf16", columns=WIDTH),
        )
        least = floor(Job(specs[0], topology)).seconds
        times, efforts = zip(*(ours(s, topology, compression, unit) for s in specs), strict=True)
        if sys.argv[1:] and not compression:
            times += (theirs(topology, tokens, hidden),)
        cells = [f"{t * 1e6:.0f} ({t / least:.3f})" for t in times] + [""] * (3 - len(times))
        row = [f"{name} {compression or ''}".strip(), f"{tokens:,}", f"{hidden:,}"]
        print(f"| {' | '.join([*row, f'{least * 1e6:.0f}', *cells])} | {max(efforts):.0f} |")


if __name__ == "__main__":
    main(CASES)
