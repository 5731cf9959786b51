import json

import jax
import numpy as np
import pytest
from shell import ok, refusal

from schedc import Topology, calibration

BANDWIDTH, LATENCY, PERMUTE, COLLECTIVE, HBM = 2e7, 1e-4, 3e-5, 7e-5, 1e10
FLOPS = 3e10


def calibrated(monkeypatch, topology, ports=1, turns=1, crowding=1, collective=1):
    """On a made-up network, where a step's time follows from the ops that it traces to."""
    (length,), (wraps,) = topology.dims, topology.wrap

    def seconds(self, step, nbytes, arrays=1):
        given = [jax.ShapeDtypeStruct((nbytes // 4,), "float32")] * arrays
        traced = str(jax.make_jaxpr(step, axis_env=[("x", length)])(given))
        if "dot_general" in traced:
            return calibration.Seconds(0, 2 * (nbytes // 4) ** 1.5 / FLOPS)
        memory, link = 2 * nbytes * arrays / HBM, nbytes / BANDWIDTH
        if "psum" in traced:
            rest = COLLECTIVE + (length // 2 if ports == 2 else 1) * LATENCY + memory
            link *= 2 * (1 - 1 / length) / (ports if wraps and length > 2 else 1)
            return calibration.Seconds(rest + link, rest + link * collective)
        if "ppermute" in traced:
            rest, link = LATENCY + arrays * PERMUTE + memory, link * max(arrays / ports, 1)
            slower = turns if "(0, 1), (1, 0)" in traced else crowding ** (arrays - 1)
            return calibration.Seconds(rest + link, rest + link * slower)
        return calibration.Seconds(2.5 * nbytes / HBM, 1)

    monkeypatch.setattr(calibration.Clock, "seconds", seconds)
    profile = calibration.measure(*calibration.find(topology), 2**24, lambda text: None)
    return profile, topology.with_profile(profile)


def test_the_figures_of_a_known_ring_are_found_again(monkeypatch):
    _, found = calibrated(monkeypatch, Topology.torus((4,)), ports=2)
    figures = *found.bandwidth, *found.latency, *found.fixed_costs, found.hbm
    assert figures == pytest.approx((BANDWIDTH, LATENCY, COLLECTIVE, PERMUTE, HBM), rel=0.12)
    assert found.flops == pytest.approx(FLOPS)
    assert not found.is_switched("x")
    assert np.array(found.slowdowns)[0, :, 1:] == pytest.approx(1, rel=0.01)


def test_the_slowdowns_of_a_known_switch_are_found_again(monkeypatch):
    slow = {"turns": 1.9, "crowding": 1.3, "collective": 1.1}
    _, found = calibrated(monkeypatch, Topology.switch(4), **slow)
    (curve,) = found.slowdowns
    assert [row.bytes for row in curve] == [2**14, 2**16, 2**18, 2**20, 2**22]
    for row in curve:
        assert row[1:] == pytest.approx((1, 1.3, 1.9, 1.1), rel=0.02)


@pytest.mark.parametrize("topology", [Topology.torus((4,)), Topology.torus((2,))], ids=str)
def test_two_permutes_through_one_port_are_not_counted_twice(monkeypatch, topology):
    _, found = calibrated(monkeypatch, topology)
    assert found.is_switched("x") == (topology.size > 2)
    assert [row.together for row in found.slowdowns[0]] == pytest.approx([1] * 5, rel=0.02)


def test_a_tpu_with_one_port_stays_a_torus_whose_permutes_take_turns(monkeypatch):
    profile, _ = calibrated(monkeypatch, Topology.torus((4,)))
    tpu = Topology.tpu("v5p:4x4x4").with_profile(profile)
    assert not tpu.has_switches and tpu.slowdowns[1:] == ((), ())
    assert tpu.slowdowns[0][-1].together == pytest.approx(2, rel=0.02)


@pytest.mark.slow
def test_the_command_shows_progress_and_writes_a_profile(tmp_path):
    path = tmp_path / "profile.json"
    result = ok(f"calibrate -t 2x2 --max-size 16KiB -o {path}")
    assert "axis y (2 of 2): all_reduce" in result.err and "describes no network" in result.err
    written = json.loads(path.read_text())
    assert (written["schedc_profile"], list(written["axes"])) == (1, ["x", "y"])
    rates = tuple(axis["bandwidth"] for axis in written["axes"].values())
    assert Topology.tpu("v5e:4x4").with_profile(path).bandwidth == rates


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-t 1", "nothing to measure"),
        ("-t 16x16", "JAX finds 64 cpu devices"),
        ("-t 4 --without-link 0-1", "none to measure along"),
        ("--processes 4", "give all three"),
        ("--coordinator nowhere --processes 2 --process-id 0", "as an address"),
        ("--max-size 1", "from 1KiB"),
    ],
)
def test_bad_input_is_refused(arguments, message, tmp_path):
    assert message in refusal(f"calibrate -o {tmp_path}/profile.json {arguments}")
