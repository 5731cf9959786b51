import random
from dataclasses import replace

import numpy as np
import pytest
from device_mutants import CASES, campaign, edited, original, replayed_fault, with_role
from kernels import only_kernel, tuned

import schedc
from schedc import AllReduce, Broadcast, Topology
from schedc.driver import kernels
from schedc.ir.device.kernel import Call, Place, Ring
from schedc.ir.region import Tuning
from schedc.verifier import device

SPEC, RING = AllReduce((2**18,), "int32"), Topology.torus((4,))
FOUND, KERNEL = only_kernel(tuned(SPEC, RING, Tuning(8, 2, 2), pattern=0))


def without(field):
    return edited(KERNEL, field, lambda found: found[1:])


def changed(field, **changes):
    def change(found):
        new = {name: how(getattr(found[-1], name)) for name, how in changes.items()}
        return *found[:-1], found[-1]._replace(**new)

    return edited(KERNEL, field, change)


def everywhere(kernel, field, change):
    for step in range(kernel.steps):
        kernel = edited(kernel, field, change, step=step)
    return kernel


def with_frames(name, frames):
    ring = KERNEL.semaphores[name]._replace(frames=frames)
    return replace(KERNEL, semaphores=KERNEL.semaphores | {name: ring})


def early_credits():
    """Each is given a tick before the reads that it speaks for, and still taken in full."""
    turn = KERNEL.semaphores["credit"].turn
    kernel = everywhere(KERNEL, "signals", lambda all: [s._replace(ahead=s.ahead + 1) for s in all])
    kernel = everywhere(
        kernel,
        "takes",
        lambda all: [t._replace(shift=t.shift - turn, behind=t.behind + 1) for t in all],
    )
    return replace(kernel, semaphores=with_frames("credit", 16).semaphores)


FAULTS = {
    "a missing receive wait": (lambda: without("arrived"), "semaphore"),
    "a missing send wait": (lambda: without("sent"), "semaphore"),
    "a missing wait for a load": (lambda: without("loaded"), "semaphore"),
    "a missing wait for a store": (lambda: without("stored"), "semaphore"),
    "a missing credit": (lambda: without("signals"), "deadlock"),
    "a credit that is not taken": (lambda: without("takes"), "semaphore"),
    "no credits at all": (
        lambda: everywhere(everywhere(KERNEL, "takes", lambda _: ()), "signals", lambda _: ()),
        "race",
    ),
    "no entry barrier": (lambda: with_role(KERNEL, 0, greets=(), greeted=0), "race"),
    "a credit returned early": (early_credits, "race"),
    "one credit too many": (lambda: edited(KERNEL, "signals", lambda s: (*s, s[0])), "semaphore"),
    "two slots on one semaphore": (lambda: with_frames("arrived", 1), "race"),
    "a wrong offset in HBM": (lambda: changed("loads", cell=lambda c: c ^ 1), "wrong result"),
    "a wrong offset in the inbox": (
        lambda: changed("sends", target=lambda place: Place(place.shift, 0)),
        "race or unwritten scratch",
    ),
    "a wrong lag": (lambda: changed("computes", lag=lambda lag: lag + 1), "unwritten scratch"),
    "a wrong port": (lambda: changed("sends", port=lambda port: 1 - port), "wrong result"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_kind_of_fault_is_refuted_and_is_a_real_one(name):
    make, kind = FAULTS[name]
    assert device.prove(FOUND, KERNEL) is None
    assert device.prove(FOUND, make()).kind in kind.split(" or ")
    assert any(replayed_fault(SPEC, RING, make(), random.Random(seed)) for seed in range(8))


def shrunk(kernel, name):
    if name in kernel.semaphores:
        return replace(kernel, semaphores=kernel.semaphores | {name: Ring(1, kernel.steps)})
    buffer = kernel.buffers[name]._replace(ring=Ring(1, kernel.steps))
    return replace(kernel, buffers=kernel.buffers | {name: buffer})


@pytest.mark.parametrize(
    "break_it",
    [
        lambda kernel: shrunk(kernel, "outbox"),
        lambda kernel: shrunk(kernel, "arrived"),
        lambda kernel: replace(kernel, meets=kernel.meets + 1),
    ],
)
def test_without_credits_nothing_may_be_reused_or_sent_before_the_barrier(break_it):
    pair = Topology.torus((2,))
    schedule = tuned(Broadcast((2**13,), "int32"), pair, Tuning(8, 8, 2, unrolled=2), pattern=0)
    found, kernel = only_kernel(schedule)
    assert device.prove(found, kernel) is None
    assert device.prove(found, break_it(kernel)).kind == "race"
    replays = (random.Random(seed) for seed in range(16))
    assert any(replayed_fault(schedule.spec, pair, break_it(kernel), rng) for rng in replays)


@pytest.mark.parametrize("number", range(len(CASES)))
def test_what_the_passes_make_is_proved_and_replays_right(number):
    spec, found, kernel = original(number)
    assert device.prove(found, kernel) is None
    assert replayed_fault(spec, found.module.topology, kernel, random.Random(0)) is None


def test_the_order_of_a_sum_is_that_of_the_tables():
    def swapped(result):
        return Call(result.function, result.arguments[::-1]) if isinstance(result, Call) else result

    formulas = [f._replace(results=tuple(map(swapped, f.results))) for f in KERNEL.formulas]
    assert device.prove(FOUND, replace(KERNEL, formulas=tuple(formulas))).kind == "wrong result"


def test_a_dma_to_a_chip_that_is_no_neighbour_is_refuted():
    peers = KERNEL.peers.copy()
    peers[:, 0] = [2, 3, 0, 1]
    assert device.prove(FOUND, replace(KERNEL, peers=peers)).kind == "missing link"


def test_a_fault_in_one_of_several_groups_is_found():
    spec = AllReduce((2**18,), "int32", axes="y")
    found, kernel = only_kernel(tuned(spec, Topology.torus((2, 4)), Tuning(8, 2, 2), pattern=0))
    cells = kernel.cells.copy()
    cells[6] = np.roll(cells[6], 1)
    assert device.prove(found, kernel) is None
    assert device.prove(found, replace(kernel, cells=cells)).chip >= 4


@pytest.mark.slow
def test_no_mutant_gets_a_false_proof():
    tally = campaign(160)
    assert tally["refuted", "fails"] > 60
    assert tally["proved", "runs"] > 20


def test_compile_refuses_what_a_faulty_pass_makes(monkeypatch):
    right = kernels.device_program
    monkeypatch.setattr(kernels, "device_program", lambda s: edited(right(s), "sent", lambda _: ()))
    with pytest.raises(schedc.NotProvedError, match="never waits for a post to sent"):
        schedc.compile(AllReduce((1024,)), Topology.torus((2,)), backend="pallas")
