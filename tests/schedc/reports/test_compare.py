"""Comparisons, against the alpha-beta formulas."""

import sys

import pytest
from shell import refusal

import schedc
from schedc import AllReduce, SchedcError, Topology
from schedc.codecs import BF16
from schedc.driver.request import make_compression
from schedc.ir.module import Compression
from schedc.reports import compare
from schedc.reports.compare import report, training

ALPHA, BETA = 1e-6, 90e9
SIZES = 3 * 2**10, 3 * 2**18, 3 * 2**26


def compared(topology, algorithms=("naive", "ring"), sizes=SIZES, **codecs):
    specs = [AllReduce((size // 4,)) for size in sizes]
    compressions = {name: Compression(codec) for name, codec in codecs.items()}
    return compare.compare(topology, specs, algorithms, compressions)


def trained(result, compute, every):
    cases = compare.by_backend(result, {"bf16": Compression(BF16())}, SIZES[-1], every_codec=True)
    return training(list(cases), SIZES[-1], compute, every)


def test_naive_gives_way_to_two_way_rings_where_their_formulas_meet():
    # On 3 chips they take alpha + D / beta, and 4 alpha + 2 D / (3 beta).
    first, second = compared(Topology.torus((3,)), ["naive", "torus"]).fastest()
    assert (first.name, second.name) == ("naive", "torus")
    assert first.stop == second.start == pytest.approx(9 * ALPHA * BETA, rel=0.03)
    assert (first.start, second.stop) == (SIZES[0], SIZES[-1])


def test_a_plot_without_matplotlib_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in refusal("compare -t 2 --plot never.png")


def test_a_tie_is_no_crossover():
    assert len(compared(Topology.torus((6,)), ["ring", "per_axis"]).fastest()) == 1


@pytest.mark.parametrize("codec", ["int8", "topk(fraction=0.01)"])
def test_the_figures_are_those_that_compile_gives(codec):
    topology = Topology.tpu("v5e:2x2")
    specs = [AllReduce((256,)), AllReduce((2**24,))]
    result = compare.compare(topology, specs, (), {codec: make_compression(codec, None, None)})
    for compression, curve in (None, result.dense), (codec, result.codecs[0]):
        cost = schedc.compile(specs[1], topology, compression=compression).cost
        assert curve.points[1].seconds == pytest.approx(cost.seconds, rel=0.01)


def test_a_codec_never_pays_on_chips_with_slow_memory():
    result = compared(Topology.torus((3,), hbm=1e10), bf16=BF16())
    assert result.pays(result.codecs[0]) == []
    words = report.text(result, trained(result, 0.01, []))
    assert "never shortens it" in words
    assert "Compression does not pay" in words


def test_local_sgd_divides_the_communication_by_its_steps():
    result = compared(Topology.torus((3,), latency=0), ["torus"], bf16=BF16())
    steps = trained(result, compute=2 / 3 * SIZES[-1] / BETA, every=[4]).steps
    saved = {(step.method, step.every): step.saved for step in steps}
    expected = {("dense", 1): 0, ("bf16", 1): 1 / 4, ("dense", 4): 3 / 8, ("bf16", 4): 7 / 16}
    assert saved == pytest.approx(expected, abs=1e-3)


def test_an_algorithm_that_does_not_apply_is_listed_with_the_reason():
    broken = Topology.torus((4,)).without_links([(0, 1)])
    words = report.text(compared(broken, ["naive", "breadth_first"]), None)
    assert "naive: the hardware does not route round failures" in words
    with pytest.raises(SchedcError, match="none of these algorithms applies"):
        compared(broken, ["naive"])


def test_on_a_large_topology_an_algorithm_that_cannot_lead_is_not_priced(monkeypatch):
    monkeypatch.setattr(compare, "MOST_CHIPS", 8)
    curves = {c.name: c for c in compared(Topology.torus((3, 3)), (), SIZES[-1:]).algorithms}
    assert curves["ring"].points == (None,)
    assert "cannot lead" in curves["ring"].reason
