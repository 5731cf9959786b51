from dataclasses import replace

import pytest
from kernels import only_kernel, tuned

from schedc import AllGather, AllReduce, Topology
from schedc.cost.cores import CORES
from schedc.cost.kernel import simulate
from schedc.ir.region import Tuning

CORE = CORES["v5p"]
INSTANT = replace(CORE, clock=1e30)


def timed(spec, topology, tuning, core=CORE, compression=None):
    kernel = only_kernel(tuned(spec, topology, tuning, compression))[1]
    return simulate(kernel, topology, core)


def test_without_overlap_each_stripe_pays_the_latency():
    pair, spec = Topology.torus((2,), bandwidth=1e9, latency=1e-4), AllGather((100 * 64 * 128,))
    wire = 64 * 512 / 1e9
    series, overlapped = (timed(spec, pair, Tuning(64, 1, reach), INSTANT) for reach in (1, 6))
    assert series.seconds == pytest.approx(100 * (wire + 1e-4), rel=0.05)
    assert series.limited_by == "latency"
    assert overlapped.seconds == pytest.approx(100 * wire, rel=0.1)
    assert overlapped.busy["links"] == pytest.approx(100 * wire)


@pytest.mark.parametrize("tuning", [Tuning(32, 1, 2), Tuning(64, 3, 3, 0, 3), Tuning(8, 2, 1)])
def test_repeating_the_full_ticks_agrees_with_playing_them_all(tuning, monkeypatch):
    spec, grid = AllReduce((2**23,)), Topology.tpu("v5e:2x4")
    repeated = timed(spec, grid, tuning).seconds
    monkeypatch.setattr("schedc.cost.kernel.STEADY_STEPS", 10**9)
    assert timed(spec, grid, tuning).seconds == pytest.approx(repeated, rel=0.01)


def test_slow_memory_and_a_slow_core_are_named():
    spec, tuning = AllReduce((2**24,)), Tuning(256, 1, 3)
    slow = timed(spec, Topology.torus((4,), hbm=1e10), tuning)
    assert slow.limited_by == "memory"
    assert slow.seconds == pytest.approx(2 * spec.nbytes / 1e10, rel=0.05)
    fast_links = Topology.torus((4,), bandwidth=1e12)
    assert timed(spec, fast_links, tuning, CORES["v4"], "int8").limited_by == "arithmetic"
