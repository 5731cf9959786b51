"""Every report, and every part of one, names the same code for a request."""

import re

import pytest
from hlo_text import GLOBAL, module
from hypothesis import example, given, settings
from hypothesis import strategies as st
from shell import ok

import schedc
from schedc import Topology
from schedc.ir.specs import SPECS
from schedc.jax import schedules
from schedc.reports import page, record
from schedc.reports.advice import NAMES

MACHINES = {
    "-t v5e:2x2": Topology.tpu("v5e:2x2"),
    "-t v6e:2x4": Topology.tpu("v6e:2x4"),
    "-t v4:2x2x1": Topology.tpu("v4:2x2x1"),
    "-t v5e:2x2 --slices 2": Topology.tpu("v5e:2x2", slices=2),
    "-t 2x3 --no-wrap": Topology.torus((2, 3), wrap=False),
    "-t 4 --hbm 500GB/s": Topology.torus((4,), hbm=500e9),
    "-t switch:4 --bandwidth 1GB/s --hbm 50GB/s": Topology.switch(4, bandwidth=1e9, hbm=50e9),
}
requests = given(
    machine=st.sampled_from(list(MACHINES)),
    kind=st.sampled_from(["all_reduce", "reduce_scatter", "all_gather"]),
    elements=st.floats(4, 20).map(lambda power: 24 * round(2**power)),
    codec=st.sampled_from(["int8", None]),
)


def by_explain(schedule):
    subject = schedule._subject()
    data, words = record.explanation(subject), " ".join(schedule.explain().split())
    use, compress = data["backends"]["use"], data["backends"]["compress"]
    assert re.findall(r"Use (XLA's collective|the \w+ \w+)", words) == [NAMES[use]]
    assert (
        ("Compression pays" in words) == compress == bool(data["payoff"] and data["payoff"]["pays"])
    )
    assert ("Compression pays" in page.full(subject)) == compress
    assert not (compress and use == "xla")
    return use, compress


def by_compare(machine, kind, elements, codec):
    request = f"--collective {kind} --shape {elements} --sizes 1KiB --codecs {codec or 'none'}"
    data = ok(f"compare {machine} {request} --compute 1ms --json").json
    case = data["backends"][-1]
    assert (data["training"]["best"] != "dense") == case["compress"]
    return case["use"], case["compress"]


def by_price(topology, spec, codec):
    (elements,) = spec.result_shape(topology)
    extra = "dimensions={0}" if spec.kind == "all_gather" else "dimensions={0}, to_apply=%sum"
    line = f"%op = f32[{elements}] {spec.kind.replace('_', '-')}(%x), {GLOBAL}, {extra}"
    text = module(line, header=f"num_partitions={topology.size}")
    advice = schedc.price(text, topology, mesh=(topology.size,)).collectives[0].advice
    offer = advice.best if codec else advice.dense
    if not (offer and offer.pays):
        return "xla", False
    return "pallas" if "pallas" in offer.call else "ppermute", "int8" in offer.call


def check(machine, kind, elements, codec):
    topology, spec = MACHINES[machine], SPECS[kind]((elements,))
    schedule = schedc.compile(spec, topology, compression=codec)
    answer = by_explain(schedule)
    assert by_compare(machine, kind, elements, codec) == answer
    assert by_price(topology, spec, codec) == answer
    if topology.generation:
        assert (
            by_explain(schedc.compile(spec, topology, compression=codec, backend="pallas"))
            == answer
        )
    if codec and (warning := schedules.loss_warning(schedule._module)):
        assert NAMES[answer[0]] in warning and answer != ("ppermute", True)
    if not codec and answer[0] != "pallas":
        assert (schedules.better_algorithm([spec], topology) is None) == (answer[0] == "xla")


@pytest.mark.parametrize(
    "case",
    [
        ("-t v5e:2x2", "all_reduce", 2**14, "int8"),
        ("-t switch:4 --bandwidth 1GB/s --hbm 50GB/s", "all_gather", 2**20, "int8"),
    ],
)
def test_reports_agree_on_a_loss_and_on_a_gain(case):
    check(*case)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::schedc.SchedcWarning")
@settings(max_examples=25, deadline=None, derandomize=True)
@example(machine="-t v5e:2x2 --slices 2", kind="all_reduce", elements=2**22, codec="int8")
@requests
def test_no_two_reports_disagree(machine, kind, elements, codec):
    check(machine, kind, elements, codec)


def test_a_codec_that_sends_more_and_is_faster_draws_no_warning(recwarn):
    spec, slices = schedc.AllReduce((2**20,)), Topology.tpu("v5e:2x4", slices=2)
    schedc.compile(spec, slices, compression="int8", compress_axes="slice", backend="pallas")
    assert not recwarn.list


def test_rounds_of_one_s_own_are_priced_as_their_own_kernel():
    pairs = [[schedc.Send(chip, chip ^ bit, 0, 2**16, True) for chip in range(4)] for bit in (1, 3)]
    own = schedc.Schedule.from_rounds(schedc.AllReduce((2**16,)), MACHINES["-t v5e:2x2"], pairs)
    shown = record.explanation(own._subject())["backends"]["pallas"]
    assert shown["seconds"] == own.estimate("pallas").seconds


def test_a_registered_algorithm_is_in_explain_and_compare_if_it_is_proved(monkeypatch):
    for name in "ALGORITHMS", "REGISTERED":
        for key in "swap", "wrong":
            monkeypatch.setitem(getattr(schedc.planners, name), key, None)
            del getattr(schedc.planners, name)[key]

    def swap(spec, topology):
        return [[schedc.Send(chip, 1 - chip, 0, spec.size, True) for chip in (0, 1)]]

    schedc.register_algorithm("swap")(swap)
    schedc.register_algorithm("wrong")(lambda spec, topology: [swap(spec, topology)[0][:1]])
    rows = ok("compare -t 2 --sizes 1KiB --codecs none --json").json["algorithms"]
    times = {row["name"]: row["seconds"][0] for row in rows}
    assert times["swap"] == pytest.approx(1e-6 + 1024 / 90e9) and times["wrong"] is None
    ring = schedc.compile(schedc.AllReduce((256,)), Topology.torus((2,)), algorithm="ring")
    assert "swap" in ring.explain().split("Runners-up")[1]
