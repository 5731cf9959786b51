import json
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import pytest
from hlo_text import GLOBAL, all_reduce, between_slices, module
from shell import ok, refusal

from schedc import pricing
from schedc.support import limits

EVIL = "<script>alert(1)</script>&"
STEP = module(
    all_reduce("[2,4]<=[8]", 2**20)
    + f', metadata={{op_name="{EVIL}" source_file="<img src=x>\\033.py" source_line=3}}',
    f"%odd = f32[8] gossip(%x), replica_groups={{}}, {GLOBAL}",
).replace("jit_step", "<b>step")


@pytest.fixture(autouse=True)
def step(folder):
    Path("step.hlo").write_text(STEP)


def test_the_table_says_what_is_left_out_and_assumed():
    out = " ".join(ok("price step.hlo -t v5e:2x4 --what-if v6e-8").out.split())
    for words in (
        *(
            "1 collective with",
            "and 1 unpriced",
            "at least",
            "odd no line gossip",
            "keep XLA's",
            "v6e:2x4",
        ),
        *("jax.make_mesh", "guessed from the groups"),
    ):
        assert words in out
    assert "\033" not in out


def test_json_has_every_figure():
    data = ok("price - -t 2x4 --mesh 'data=2, model=4' --json --what-if 8", stdin=STEP).json
    (collective,) = data["collectives"]
    assert data["seconds"] == collective["seconds"] == pytest.approx(2e-6 + 0.75 * 2**22 / 90e9)
    assert (collective["mesh_axes"], collective["op_name"]) == (["model"], EVIL)
    assert collective["compressed"]["call"].startswith("schedc.jax.psum(x, 'model'")
    assert [u["name"] for u in data["unpriced"]] == ["odd"]
    assert (data["step"]["exposed_seconds"], data["step"]["most"]) == (data["seconds"], None)
    assert data["what_if"][0]["seconds"] > data["seconds"]


def test_the_trace_has_the_core_and_the_links():
    data = ok("price step.hlo -t 2x4 --json --trace step.json").json
    events = json.loads(Path("step.json").read_text())["traceEvents"]
    lanes = {e["tid"]: e["args"]["name"] for e in events if e["ph"] == "M"}
    spans = {(lanes[e["tid"]], e["name"]): e["dur"] for e in events if e["ph"] == "X"}
    each = pytest.approx(data["seconds"] * 1e6, abs=1e-3)
    assert spans == {("core", "wait for ar"): each, ("links along y", "ar"): each}


def test_the_rates_that_are_given_hold_for_a_what_if_too():
    sends = between_slices("ALL_REDUCE", '"{1,2}x{0:3}"', "f32[1000000]", "f32[1000000]")
    Path("two.hlo").write_text(module(*sends, header="num_partitions=4"))
    command = "price two.hlo -t v6e:2x2 --slices 2 --dcn-bandwidth 12.5GB/s --what-if v5e:2x2"
    assert ok(f"{command} --json").json["what_if"][0]["lower_bound"] == pytest.approx(4e6 / 12.5e9)
    assert "v5e:2x2: 12.5 GB/s along slice" in ok(command).out


@pytest.mark.parametrize(
    ("other", "rates"),
    [("v5p:2x2x2", "v5p:2x2x2: 90 GB/s along x, y, z"), ("v6e-8", "v6e:2x4: 1 GB/s along x; 2 GB")],
)
def test_a_rate_for_each_axis_holds_for_a_what_if_of_as_many_axes(other, rates):
    out = ok(f"price step.hlo -t v5e:2x4 --bandwidth 1GB/s,2GB/s --what-if {other}").out
    assert rates in " ".join(out.split())


def test_each_topology_is_priced_once_for_the_table_and_the_page():
    with mock.patch.object(pricing, "place", wraps=pricing.place) as place:
        ok("price step.hlo -t 2x4 --what-if 8 --html step.html")
    assert place.call_count == 2


def test_names_from_the_file_stay_text_in_the_page():
    tags, texts = set(), []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.add(tag)
            texts.extend(value for _, value in attributes)

        def handle_data(self, data):
            texts.append(data)

    ok("price step.hlo -t 2x4 --html step.html")
    Reader().feed(Path("step.html").read_text("utf-8"))
    assert tags.isdisjoint({"script", "img"})
    assert {"Waiting by mesh axis", "Timeline", "<b>step on 2x4 torus"} <= set(texts)
    assert any(EVIL in text for text in texts)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.hlo -t 8", "cannot read missing.hlo"),
        ("ring.sched -t 8", "ring.sched: this is not HLO text"),
        ("step.hlo -t 8 --mesh a=2,a=4", "name each axis once"),
        ("step.hlo -t 8 --what-if v5p-128", "has 64 chips"),
        ("step.hlo -t 8 --html step.hlo", "also an input"),
        ("step.hlo -t 8 --trace step.hlo", "also an input"),
        ("step.hlo -t 8 --taken 0.5", "has no conditional"),
        ("step.hlo -t 8 --trips many", "cannot read 'many'"),
        ("step.hlo -t 8 --flops 0", "--flops must be"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    assert message in refusal(f"price {arguments}")


def test_a_file_past_the_limit_is_refused_unread():
    with open("huge.hlo", "wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    assert "past the limit" in refusal("price huge.hlo -t 8")
