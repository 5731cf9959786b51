"""`price` against the clock: a transformer's whole step over gloo, after calibration.

Each process is behind a slow port of its own, as in ports.py, and needs the same tools.
"""

import json
import os
import socket
import statistics
import sys
import time
from pathlib import Path

import slow_link
from ports import ADDRESSES, machines
from slow_link import PROCESSES

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

TOLERANCE, REPEATS = 0.2, 8
RATES, BURST = (20, 50, 125), 16
"""Mbit/s, and the kB that a port lets through at once after a rest."""
MESHES = {"data": 4}, {"data": 2, "fsdp": 2}
WIDTH, EXAMPLES, LARGEST_MESSAGE = 160, 128, 2**20


def prepared(axes):
    """A compiled step of Adam on this mesh, and its arguments."""
    import jax
    import optax
    import transformer

    mesh = jax.make_mesh((*axes.values(),), (*axes,), (jax.sharding.AxisType.Auto,) * len(axes))

    def placed(x, spec):
        return jax.make_array_from_callback(x.shape, jax.NamedSharding(mesh, spec), x.__getitem__)

    params = jax.tree.map(placed, transformer.init("float32", WIDTH), transformer.specs_for(mesh))
    batch = placed(transformer.tokens(EXAMPLES), jax.P(transformer.examples_on(mesh)))
    tx = optax.adam(1e-3)
    step = transformer.make_step(jax.value_and_grad(transformer.loss_on(mesh)), tx)
    with jax.set_mesh(mesh):
        arguments = params, tx.init(params), batch
        return step.lower(*arguments).compile(), arguments


def worker(rank):
    """The first process prints, for each mesh, the clock and the model's step and compute."""
    import jax
    from jax.experimental.multihost_utils import sync_global_devices

    import schedc
    from schedc import calibration

    calibration.join(f"{ADDRESSES[0]}:29502", PROCESSES, rank)
    topology, mesh = calibration.find(None)
    profile = calibration.measure(topology, mesh, LARGEST_MESSAGE, lambda text: None)
    cases = [(*prepared(axes), []) for axes in MESHES]
    # The meshes take turns, so that a busy spell on the machine falls on both.
    for step, arguments, times in cases * (1 + REPEATS):
        sync_global_devices("before")
        began = time.perf_counter()
        jax.block_until_ready(step(*arguments))
        sync_global_devices("after")
        times.append(time.perf_counter() - began)
    rows = []
    for step, _, times in cases:
        model = schedc.price(step, topology.with_profile(profile)).step
        rows.append((statistics.fmean(times[1:]), model.seconds, model.compute_seconds))
    print(json.dumps(rows))
    jax.distributed.shutdown()


def isolated():
    print(
        f"Measured: {PROCESSES} processes on {os.cpu_count()} CPU cores train the transformer of "
        f"`tests/support/transformer.py`, {WIDTH} wide, over gloo. At each rate they calibrate "
        f"first, which never sees the model. The clock is the mean of {REPEATS} steps.\n"
    )
    print("| Mbit/s | mesh | clock, ms | model, ms | of it compute | model / clock |")
    print("|--:|---|--:|--:|--:|--:|")
    close = alike = 0
    for rate in RATES:
        with machines(rate, BURST) as prefixes:
            worker = sys.executable, __file__, "behind-a-port"
            *_, line = slow_link.run_together([*p, *worker, n] for n, p in enumerate(prefixes))
        first, second = rows = json.loads(line)
        for axes, (clock, model, compute) in zip(MESHES, rows, strict=True):
            mesh = ", ".join(f"{name}={length}" for name, length in axes.items())
            times = " | ".join(f"{seconds * 1e3:.0f}" for seconds in (clock, model, compute))
            print(f"| {rate} | {mesh} | {times} | {model / clock:.2f} |", flush=True)
            close += abs(model / clock - 1) <= TOLERANCE
        alike += (first[0] < second[0]) == (first[1] < second[1])
    print(
        f"\n{close} of {len(RATES) * len(MESHES)} are within {TOLERANCE:.0%}. The model ranks the "
        f"meshes as the clock does at {alike} of {len(RATES)} rates."
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["behind-a-port", rank] if socket.gethostname() in ADDRESSES:
            worker(int(rank))
        case _:
            slow_link.main("A whole step against the clock", isolated, None)
