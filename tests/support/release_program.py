"""A program written against release 0.1.0. tests/golden/release has what it gave there.

`python release_program.py FOLDER`, with a release on the path, records that. Never record over the
files of an earlier release, and never adapt this program to a later one.
"""

import contextlib
import importlib
import inspect
import json
import pickle
import sys
import tempfile
from pathlib import Path

import click
import ml_dtypes  # noqa: F401 (it teaches numpy "bfloat16")
import networkx as nx
import numpy as np
import shell

import schedc
from schedc import AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter, Send, Topology

MODULES = "schedc", "schedc.codecs", "schedc.jax", "schedc.optax", "schedc.testing", "schedc.tpu"
COMMANDS = [
    "compile -t v5p:2x2x2 --size 1MiB --algorithm torus -o a.sched -o a.py --json",
    "compile -t v5e:2x2 --slices 2 --shape 64x64 --compression int8 --compress-axes slice --json",
    "compile -t 2x3 --shape 60 --algorithm per_axis --dump stages -o b.xml",
    "compile -t 3x3 --without-link 1-2 --without-chip 8 --shape 99 --html page.html",
    "verify a.sched --smtlib proof.smt2 --json",
    "verify b.xml --json",
    "explain a.sched --html a.html --json",
    "opt stages/00-input.sched --pass canonicalise --pass decompose",
    "opt stages/00-input.sched --pass all --algorithm ring -o c.sched",
    "opt a.sched --pass all --pass native",
    "run c.sched --json",
    "compare -t 2x2 --size 1MB --compute 50ms --local-steps 4,16 --json",
]


def used(topology):
    """The topology, with all that it remembers once it has been compiled for."""
    schedc.compile(AllReduce((24,)), topology).explain()
    return topology


def topologies():
    graph = nx.cycle_graph(5)
    graph.add_edge(0, 2, bandwidth=1e9, latency=3e-6)
    return {
        "torus": used(Topology.torus((3, 2), wrap=(True, False), names=("a", "b"), hbm=1e12)),
        "slices": used(Topology.tpu("v5e:2x2", slices=2)),
        "twisted": Topology.tpu("v4:4x4x8_twisted"),
        "failures": used(Topology.torus((3, 3)).without_links([(0, 1)]).without_chips([8])),
        "graph": used(Topology.from_graph(graph)),
    }


def specs():
    return [
        AllReduce((4, 5), "bfloat16", op="mean", accumulate="float32"),
        ReduceScatter((12,), op="max", axes="x"),
        AllGather((3,), "int32"),
        AllToAll((12,)),
        Broadcast((7,), root=1),
    ]


def schedules():
    grid, matrix = Topology.torus((3, 2)), AllReduce((32, 32))
    swap = [Send(0, 1, 0, 4, reduce=True), Send(1, 0, 0, 4, reduce=True)]
    found = {
        "list": schedc.compile(specs(), grid, algorithm="torus"),
        "own": schedc.Schedule.from_rounds(AllReduce((4,)), Topology.torus((2,)), [swap]),
    }
    for name, topology in topologies().items():
        if name != "twisted":
            found[name] = schedc.compile(AllReduce((99,)), topology)
    for codec in "int8", "qsgd", "topk(fraction=0.01, momentum=0.5, warmup=2)", "powersgd(rank=2)":
        found[codec] = schedc.compile(
            matrix, Topology.torus((2, 2)), algorithm="per_axis", compression=codec
        )
    return found


def inputs(schedule):
    """Small whole numbers, whose sums are exact."""
    rng, listed = np.random.default_rng(0), isinstance(schedule.spec, list)
    arrays = [
        rng.integers(9, size=(len(schedule.topology.chips), *spec.shape)).astype(spec.dtype)
        for spec in (schedule.spec if listed else [schedule.spec])
    ]
    return arrays if listed else arrays[0]


def two_steps(schedule):
    """The state after one step, and the outputs of the next."""
    _, state = schedule.step(inputs(schedule), schedule.init_state(seed=5))
    return state, schedule.step(inputs(schedule), state)[0]


def optax_states():
    import jax
    import optax

    import schedc.optax

    both = (
        schedc.optax.all_reduce("data", "powersgd(rank=2)", seed=3),
        schedc.optax.local_sgd(optax.sgd(0.1), "data", 2, compression="topk(k=20)"),
    )
    with jax.set_mesh(schedc.jax.make_mesh(Topology.torus((4,), names=("data",)))):
        return [jax.device_get(tx.init({"w": np.ones((24, 20), "float32")})) for tx in both]


def objects():
    """What a user stores: schedules as text, and training state."""
    found = schedules()
    return {
        "texts": {name: str(schedule) for name, schedule in found.items()},
        "steps": {name: two_steps(schedule) for name, schedule in found.items()},
        "optax": optax_states(),
    }


def signatures():
    """The parameters of every public function, class and method, as [name, kind, default]."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = found[f"{module.__name__}.{name}"] = getattr(module, name)
            for member in dir(value) if inspect.isclass(value) else ():
                if not member.startswith("_") and not hasattr(Exception, member):
                    found[f"{module.__name__}.{name}.{member}"] = getattr(value, member)
    return {name: _parameters(value) for name, value in found.items()}


def _parameters(value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
    ]


def flags():
    """The spellings of each command's options."""
    group = next(v for v in vars(schedc.cli).values() if isinstance(v, click.Group))
    return {
        name: sorted(
            flag
            for p in group.get_command(None, name).params
            for flag in (*p.opts, *p.secondary_opts)
            if flag[0] == "-"
        )
        for name in group.list_commands(None)
    }


def commands():
    """For each command line, its exit status and the keys of its JSON."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        results = {line: shell.run(line) for line in COMMANDS}
    return {
        line: [result.status, sorted(set(_keys(result.json))) if "--json" in line else []]
        for line, result in results.items()
    }


def _keys(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}{key}"
            yield from _keys(item, f"{path}{key}.")
    elif isinstance(value, list):
        for item in value:
            yield from _keys(item, path)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, value in objects().items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
    for record in signatures, flags, commands:
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record().items())
        (folder / f"{record.__name__}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
