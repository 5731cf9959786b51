"""Seeded mutants of compiled schedules, judged by the verifier and by replaying random integers.

python tests/support/mutant_campaign.py [--ir N] [--device N] [--code N] [--fused N] [--skip N]

The options count mutants of IR, of device programs, of emitted code and of kernels with a matmul,
and how many of each to pass over first.
"""

import argparse
import os
import random
from collections import Counter
from dataclasses import replace

import networkx as nx
import numpy as np

import schedc
from schedc import Schedule, Topology
from schedc.ir import ops
from schedc.testing.assertions import reference
from schedc.testing.mutation import mutate

MUTANTS_EACH = 10
REFUTED_ANYWAY = ("race", "missing link", "order")

TOPOLOGIES = [
    Topology.torus((4,)),
    Topology.torus((5,), wrap=False),
    Topology.torus((2, 2)),
    Topology.torus((3, 3)),
    Topology.torus((2, 3), wrap=False),
    Topology.torus((2, 2, 3)),
    Topology.torus((3, 4), wrap=(True, False)),
    Topology.torus((3, 3)).without_chips([4]),
    Topology.torus((2, 4)).without_links([(0, 1)]),
    Topology.from_graph(nx.bull_graph()),
]


def without_hints(module):
    """The same schedule, less all that the verifier must be able to do without."""

    def plain(op):
        if isinstance(op, ops.Collective):
            return replace(op, after=None, phase=None)
        return replace(op, axes=()) if isinstance(op, ops.Fold) else op

    body = replace(module.body, ops=tuple(map(plain, module.body.ops)))
    return replace(module, algorithm="custom", body=body)


def random_schedule(rng):
    while True:
        topology = rng.choice(TOPOLOGIES)
        axes = rng.sample(topology.names, rng.randint(1, len(topology.names)))
        n, size = int(topology.group_sizes(tuple(axes)).min()), rng.randint(1, 90)
        spec = rng.choice(
            [
                *[schedc.AllReduce((size,), "int64", axes=axes)] * 3,
                schedc.AllReduce((size,), "float64", op="mean", axes=axes),
                [schedc.AllReduce((size,), "int64", axes=axes)] * 2,
                schedc.ReduceScatter((n * (size % 7 + 1),), "int64", axes=axes),
                schedc.AllGather((size % 7 + 1,), "int64", axes=axes),
                schedc.AllToAll((n * (size % 7 + 1),), "int64", axes=axes),
                schedc.Broadcast((size,), "int64", root=size % n, axes=axes),
            ]
        )
        try:
            schedule = schedc.compile(spec, topology, algorithm=rng.choice(schedc.algorithms()))
        except schedc.NotProvedError:
            raise
        except schedc.SchedcError:
            continue
        form = rng.choice(["as compiled", "without hints", "explicit"])
        if form == "explicit" and not isinstance(spec, list):
            return form, Schedule.from_rounds(spec, topology, schedule.rounds())
        if form == "without hints":
            return form, Schedule(without_hints(schedule._module))
        return "as compiled", schedule


def is_right(schedule, inputs):
    listed = isinstance(inputs, list)
    specs, outputs = schedule.spec, schedule.run(inputs)
    rows = zip(specs, inputs, outputs, strict=True) if listed else [(specs, inputs, outputs)]
    return all(
        np.allclose(found, reference(spec, schedule.topology, given), rtol=1e-13, atol=0)
        for spec, given, found in rows
    )


def random_integers(schedule, seed):
    rng, chips = np.random.default_rng(seed), len(schedule.topology.chips)

    def draw(spec):
        return rng.integers(2**20, 2**36, (chips, *spec.shape)).astype(spec.dtype)

    listed = isinstance(schedule.spec, list)
    return [draw(spec) for spec in schedule.spec] if listed else draw(schedule.spec)


def judge(mutant, seed):
    """The verdict in a word. Fails if the replay disagrees, or the counterexample is none."""
    verdict, right = schedc.verify(mutant), is_right(mutant, random_integers(mutant, seed))
    report = f"seed {seed}: {verdict}\n{mutant}"
    if verdict:
        assert right, report
        return "proved"
    assert verdict.status == "refuted", report
    fault = verdict.counterexample
    if fault.kind in REFUTED_ANYWAY:
        assert fault.inputs is None, report
    else:
        assert not right, report
        assert not is_right(mutant, fault.inputs), report
    return fault.kind


def campaign(seeds):
    tally = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        form, schedule = random_schedule(rng)
        assert judge(schedule, seed) == "proved"
        for _ in range(MUTANTS_EACH):
            module = mutate(schedule._module, rng)
            level = "op" if module.programs == schedule._module.programs else "table"
            tally[level, form, judge(Schedule(module), seed)] += 1
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for level, count in {"ir": 20_000, "device": 3_000, "code": 1_000, "fused": 2_000}.items():
        parser.add_argument(f"--{level}", type=int, default=count)
    parser.add_argument("--skip", type=int, default=0)
    asked = parser.parse_args()
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
    import code_mutants
    import device_mutants
    import fused_mutants

    def seeds(count):
        return range(asked.skip // MUTANTS_EACH, (asked.skip + count) // MUTANTS_EACH)

    for what, run in {
        "IR": lambda: campaign(seeds(asked.ir)),
        "device programs": lambda: device_mutants.campaign(asked.device, asked.skip),
        "emitted code": lambda: code_mutants.campaign(seeds(asked.code)),
        "fused kernels": lambda: fused_mutants.campaign(
            range(asked.skip, asked.skip + asked.fused)
        ),
    }.items():
        tally = run()
        for key, count in sorted(tally.items()):
            print(count, *key, sep="\t")
        print(f"{tally.total()} mutants of {what}; the replay contradicts no verdict", flush=True)


if __name__ == "__main__":
    main()
