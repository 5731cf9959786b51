"""The calibrated model against the clock: processes over gloo, each behind a slow port.

Runs itself again in a network namespace of its own, with a bridge and a namespace for each process
inside that. Needs Linux, `unshare`, `nsenter`, `ip` and `tc`, and root or user namespaces.
"""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import combinations, product
from pathlib import Path

import slow_link
from slow_link import PROCESSES

TOLERANCE, REPEATS = 0.15, 20
PORTS = (50, 16), (200, 128)
"""Mbit/s, and the kB that a port lets through at once after a rest."""
ADDRESSES = [f"10.77.0.{rank + 1}" for rank in range(PROCESSES)]
ALGORITHMS = ("ring", "torus", "colours", "naive", "auto")
ELEMENTS = {None: 6_000, "int8": 15_000}
"""For each codec and Mbit/s. Calibration's messages are powers of two."""
CASES = [*product(ELEMENTS, ALGORITHMS), (None, "lax.psum")]


def worker(rank, profile, rate):
    """Time each case. The first process prints names, modelled and measured seconds as JSON."""
    import jax
    import numpy as np

    import schedc.jax
    from schedc.calibration import join

    join(f"{ADDRESSES[0]}:29501", PROCESSES, rank)
    topology = schedc.Topology.switch(PROCESSES).with_profile(profile)
    mesh = schedc.jax.make_mesh(topology)
    specs = {"mesh": mesh, "in_specs": jax.P("x"), "out_specs": jax.P("x")}
    psum = jax.jit(jax.shard_map(lambda x: jax.lax.psum(x, "x"), **specs))

    def rows(elements):
        own = np.random.default_rng(rank).standard_normal((1, elements), "float32")
        return jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("x")), own)

    def prepared(codec, algorithm):
        ours, elements = algorithm in ALGORITHMS, ELEMENTS[codec] * rate
        options = {"algorithm": algorithm, "compression": codec} if ours else {}
        schedule = schedc.compile(schedc.AllReduce((elements,)), topology, **options)
        function, x = schedule.to_jax(mesh) if ours else psum, rows(elements)
        name = f"`{algorithm}`" + (f": `{schedule.algorithm}`" if algorithm == "auto" else "")
        modelled = schedule.estimate("ppermute" if ours else "xla").seconds
        return function.lower(x).compile(), x, name, modelled

    cases, token = [prepared(*case) for case in CASES], rows(1)
    clocks = [[] for _ in cases]
    # The cases take turns, so that a busy spell on the machine falls on all of them.
    for _, (case, clock) in product(range(REPEATS), zip(cases, clocks, strict=True)):
        jax.block_until_ready(psum(token))
        began = time.perf_counter()
        jax.block_until_ready(case[0](case[1]))
        jax.block_until_ready(psum(token))
        clock.append(time.perf_counter() - began)
    if rank == 0:
        timed = zip(cases, map(statistics.fmean, clocks), strict=True)
        print(json.dumps([(name, modelled, mean) for (*_, name, modelled), mean in timed]))
    jax.distributed.shutdown()


def run(*words):
    subprocess.run([*map(str, words)], check=True)


@contextmanager
def machines(rate, burst):
    """For each process, the words that run a command behind its port."""
    bucket = ["root", "tbf", "rate", f"{rate}mbit", "burst", f"{burst}kb", "latency", "400ms"]
    run("ip", "link", "add", f"switch{rate}", "up", "type", "bridge")
    hold = ["unshare", "--net", "--uts", "sh", "-c", "echo; exec cat"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holders = [subprocess.Popen(hold, **pipes) for _ in ADDRESSES]
    try:
        prefixes = []
        for rank, (holder, address) in enumerate(zip(holders, ADDRESSES, strict=True)):
            if not holder.stdout.readline():
                sys.exit("could not make a namespace for each process")
            inside, port = (
                ["nsenter", "-t", str(holder.pid), "--net", "--uts"],
                f"port{rank}at{rate}",
            )
            run("ip", "link", "add", port, "type", "veth", "peer", "eth0", "netns", holder.pid)
            run("ip", "link", "set", port, "master", f"switch{rate}", "up")
            run("tc", "qdisc", "add", "dev", port, *bucket)
            # Gloo listens where the host's name resolves.
            run(*inside, sys.executable, "-c", f"import socket; socket.sethostname({address!r})")
            run(*inside, "ip", "address", "add", f"{address}/24", "dev", "eth0")
            run(*inside, "ip", "link", "set", "lo", "up")
            run(*inside, "ip", "link", "set", "eth0", "up")
            run(*inside, "tc", "qdisc", "add", "dev", "eth0", *bucket)
            prefixes.append(inside)
        yield prefixes
    finally:
        for holder in holders:
            holder.kill()


def measured(rate, burst):
    """What `calibrate` prints, and the modelled and measured seconds of each case."""
    with machines(rate, burst) as prefixes, tempfile.TemporaryDirectory() as folder:

        def everywhere(*words):
            """Python with these words and then the rank, behind each port."""
            commands = ([*p, sys.executable, *words, rank] for rank, p in enumerate(prefixes))
            return slow_link.run_together(commands)

        profile = Path(folder, "profile.json")
        group = "--coordinator", f"{ADDRESSES[0]}:29500", "--processes", PROCESSES, "--process-id"
        summary = everywhere("-m", "schedc", "calibrate", "-o", profile, *group)
        *_, figures = everywhere(__file__, "behind-a-port", profile, rate)
    return summary, json.loads(figures)


def isolated():
    print(
        f"Measured: {PROCESSES} processes on {os.cpu_count()} CPU cores, over gloo. Each is in a "
        "network namespace of its own, joined to a bridge by a port with a token bucket each way. "
        "`schedc calibrate` runs there first, and its summary is shown. Then each AllReduce of "
        f"float32 runs {REPEATS} times between barriers. The clock is the mean, since single runs "
        "of an algorithm that sends both ways differ by up to half. The model is `estimate` on "
        f"`Topology.switch({PROCESSES})` with that profile. Calibration used none of these sizes."
    )
    for rate, burst in PORTS:
        summary, figures = measured(rate, burst)
        print(f"\nPorts of {rate} Mbit/s, with bursts of {burst} kB:\n")
        print("```text", *summary, "```\n", sep="\n")
        report(rate, figures)


def report(rate, rows):
    print("| elements | data | algorithm | clock, ms | model, ms | model / clock |")
    print("|--:|---|---|--:|--:|--:|")
    for (codec, _), (name, model, clock) in zip(CASES, rows, strict=True):
        times = f"{clock * 1e3:.0f} | {model * 1e3:.0f} | {model / clock:.2f}"
        print(f"| {ELEMENTS[codec] * rate:,} | {codec or 'dense'} | {name} | {times} |")
    figures = [row[1:] for row in rows]
    close = sum(abs(model / clock - 1) <= TOLERANCE for model, clock in figures)
    ordered = sorted(figures, key=lambda pair: pair[1])
    apart = [(a, b) for a, b in combinations(ordered, 2) if b[1] > a[1] * (1 + TOLERANCE)]
    agreed = sum(faster[0] < slower[0] for faster, slower in apart)
    print(
        f"\n{close} of {len(figures)} are within {TOLERANCE:.0%}. Of the {len(apart)} pairs that "
        f"the clock puts more than that apart, the model ranks {agreed} alike."
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["behind-a-port", profile, rate, rank] if socket.gethostname() in ADDRESSES:
            worker(int(rank), profile, int(rate))
        case _:
            slow_link.main("A calibrated model against the clock", isolated, None)
