"""What `explain` says, in words and as data."""

import json

import gallery
import pytest
from sweeps import sweep

import schedc
from schedc import AllReduce, Topology
from schedc.cost import bounds
from schedc.ir.builder import from_specs
from schedc.reports import record, text, wording


def flat(schedule):
    return " ".join(schedule.explain().split())


@pytest.mark.parametrize("name", gallery.EVERY_KIND)
def test_every_kind_of_schedule_is_explained_with_its_verdict(name):
    subject, status = gallery.subject(name), gallery.STATUS[name]
    words = text.explain(subject)
    assert f"Verdict\n  {status}" in words
    assert "modelled" in words
    assert all(line.isprintable() for line in words.split("\n"))
    data = json.loads(json.dumps(record.explanation(subject), allow_nan=False))
    assert data["verdict"]["status"] == status
    assert (data["cost"] is None) == (data["unpriced"] is not None)


def test_a_ring_has_two_phases_that_each_send_all_but_one_shard():
    data = record.explanation(gallery.ring(4, 1000)._subject())
    outline = [(p["collective"], p["rounds"], p["mean_bytes_per_chip"]) for p in data["phases"]]
    assert outline == [("reduce_scatter", (1, 3), 3000), ("all_gather", (4, 6), 3000)]
    assert data["cost"]["seconds"] == pytest.approx(6 * (1e-6 + 1000 / 90e9))


def test_a_one_way_ring_is_at_twice_the_bound_and_names_the_cut():
    topology = Topology.torus((8,), latency=0)
    schedule = schedc.compile(AllReduce((2**20,)), topology, algorithm="ring")
    assert "2.000 times the lower bound" in flat(schedule)
    assert schedule._subject().bound.reason in flat(schedule)


def test_a_loaded_schedule_gets_runners_up_and_learns_of_a_faster_one():
    loaded = schedc.parse(str(gallery.ring(8, 2**24)))
    others = record.explanation(loaded._subject())["runners_up"]
    assert {other["algorithm"] for other in others} == {*schedc.algorithms()} - {"auto", "ring"}
    assert "0.50x this time, faster" in flat(loaded)


@sweep(("hbm", "words"), [(None, "pays here"), (1e10, "is too close to call here")])
def test_compression_pays_unless_encoding_costs_more_than_it_saves(hbm, words):
    topology = Topology.torus((4,), hbm=hbm)
    schedule = schedc.compile(AllReduce((2**22,)), topology, compression="bf16", algorithm="torus")
    assert f"Compression {words}" in flat(schedule)
    assert "sends 12 MiB per chip against 24 MiB" in flat(schedule)


def test_ir_without_rounds_says_what_to_do_and_still_has_a_bound():
    assert "schedc opt" in flat(gallery.schedule("unlowered"))
    assert gallery.subject("unlowered").bound.seconds > 0


def test_a_topology_in_two_parts_has_neither_time_nor_bound():
    data = record.explanation(gallery.subject("cut in two"))
    assert (data["cost"], data["bound"], data["runners_up"]) == (None, None, [])


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (wording.seconds(0), "0 s"),
        (wording.seconds(999.7e-6), "1 ms"),
        (wording.seconds(4321), "4,321 s"),
        (wording.size(1000), "1,000 B"),
        (wording.size(3 * 2**27), "384 MiB"),
        (wording.rate(6.25e9), "6.25 GB/s"),
    ],
)
def test_quantities_have_three_digits_and_no_exponent(shown, expected):
    assert shown == expected


def test_a_codec_is_not_blamed_for_a_slow_algorithm():
    spec, topology = schedc.AllReduce((2**20,)), schedc.Topology.torus((3, 3))
    words = schedc.compile(spec, topology, algorithm="ring", compression="bf16").explain()
    best = schedc.compile(spec, topology, compression="bf16").algorithm
    assert f"as the ppermute code by {best}, against" in " ".join(words.split())


def test_the_parts_of_the_time_add_up_and_the_largest_is_named():
    topology = Topology.torus((2,), latency=5e-4, bandwidth=1e9, hbm=1e9, overhead=2e-5)
    schedule = schedc.compile(AllReduce((10**6,)), topology, compression="bf16", algorithm="ring")
    parts = record.explanation(schedule._subject())["parts"]
    assert (parts["links"], parts["overhead"]) == pytest.approx((3e-3, 2e-5))
    assert sum(parts.values()) == pytest.approx(schedule.cost.seconds)
    encoding = wording.seconds(parts["encoding"])
    assert f"3 ms on the links + {encoding} encoding and decoding + 20" in flat(schedule)
    assert "encoding decides" in flat(schedule)


@pytest.mark.parametrize("axes", ["slice", pytest.param(None, marks=pytest.mark.slow)])
def test_between_slices_the_saving_is_that_on_the_slow_links(axes):
    slices = Topology.tpu("v5e:2x2", slices=2)
    schedule = schedc.compile(AllReduce((2**22,)), slices, compression="bf16", compress_axes=axes)
    # Each of four chips exchanges its quarter of 16 MiB: half of it out, and half back.
    assert "sends 2 MiB per chip against 4 MiB along slice" in flat(schedule)


def test_the_rate_of_a_pod_s_links_has_no_exponent():
    module = from_specs([AllReduce((2**26,))], Topology.tpu("v5p:16x20x28"), "auto")
    assert "4,838,400 GB/s" in bounds.lower_bound(module).reason
