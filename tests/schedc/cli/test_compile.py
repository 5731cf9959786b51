"""`schedc compile`: its options mean what the API's arguments do."""

import json
from pathlib import Path

import networkx as nx
import pytest
from shell import ok, refusal

import schedc
from schedc import AllReduce, Broadcast, ReduceScatter, Topology

torus = Topology.torus


def compiled(arguments):
    return schedc.parse(ok(f"compile {arguments} -o -").out)


@pytest.mark.parametrize(
    ("arguments", "topology"),
    [
        *((text, torus((2, 3))) for text in ["2x3", "2X3", "2\N{MULTIPLICATION SIGN}3", "2,3"]),
        ("3x3 --no-wrap", torus((3, 3), wrap=False)),
        ("3x3 --no-wrap y", torus((3, 3), wrap=(True, False))),
        ("3x3 --names a,b --wrap b", torus((3, 3), names=("a", "b"), wrap=(False, True))),
        ("V5E-8 --wrap", Topology.tpu("v5e:2x4", wrap=True)),
        ("7x:2x2x1", Topology.tpu("tpu7x-8")),
        ("tpu7x-8 --cores --no-wrap", Topology.tpu("tpu7x-8", cores=True)),
        ("tpu7x-8 --cores --no-wrap core", Topology.tpu("tpu7x-8", cores=True)),
        ("tpu7x-8 --cores --wrap", Topology.tpu("tpu7x-8", cores=True, wrap=True)),
        ("DGX-H100:4 --dcn-bandwidth 200Gb/s", Topology.gpu("dgx-h100", 4, dcn_bandwidth=25e9)),
        ("switch:8 --bandwidth 1GB/s", Topology.switch(8, bandwidth=1e9)),
        ("v5e-4 --slices 4 --no-wrap", Topology.tpu("v5e-4", 4)),
        ("v5e-4 --slices 4 --dcn ring", Topology.tpu("v5e-4", 4, dcn="ring")),
        ("v4:4x4x8_twisted", Topology.tpu("v4:4x4x8_twisted")),
        (
            "2x2 --bandwidth 1GB/s,2e9 --latency 3us --overhead 5us --hbm 1TB/s",
            torus((2, 2), bandwidth=(1e9, 2e9), latency=3e-6, overhead=5e-6, hbm=1e12),
        ),
        (
            "v5e:2x2 --slices 3 --dcn-bandwidth 80Gbit/s --dcn-latency 1ms --no-wrap slice",
            Topology.tpu("v5e:2x2", 3, dcn_bandwidth=1e10, dcn_latency=1e-3, wrap=[False] * 3),
        ),
        (
            "4x4 --without-link 0-1 --without-links 2-3,4-5 --without-chip 7 --without-chips 14-15",
            torus((4, 4)).without_links([(0, 1), (2, 3), (4, 5)]).without_chips([7, 14, 15]),
        ),
    ],
)
def test_topologies(arguments, topology):
    assert compiled(f"-t {arguments} --shape 0").topology == topology


def test_a_node_of_a_file_is_named_as_a_switch(folder):
    (folder / "net").write_text("a hub\nb hub\nc hub\n")
    assert compiled("-t net --switch hub --shape 4").topology.chips == (0, 1, 2)


def test_options_come_before_a_profile(folder):
    axes = {"x": {"length": 4, "bandwidth": 2e7, "latency": 1e-4}}
    costs = {"collective_overhead": 0, "permute_overhead": 0}
    (folder / "rates").write_text(json.dumps({"schedc_profile": 1, "axes": axes, **costs}))
    graph = compiled("-t 4 --profile rates --latency 3us --shape 4").topology.graph()
    assert graph.edges[0, 1] == {"bandwidth": 2e7, "latency": 3e-6}


def test_a_graph_file_takes_default_rates_from_the_options(folder):
    (folder / "net").write_text("0 1\n1 2 bandwidth=5e9\n")
    graph = compiled("-t net --bandwidth 2GB/s --shape 4").topology.graph()
    assert nx.get_edge_attributes(graph.to_undirected(), "bandwidth") == {(0, 1): 2e9, (1, 2): 5e9}


@pytest.mark.parametrize(
    ("arguments", "spec"),
    [
        ("--size 1KiB --dtype bf16 --compression none", AllReduce((512,), "bfloat16")),
        ("--shape scalar --op MAX --axes y", AllReduce((), op="max", axes=("y",))),
        ("--shape 4 --dtype f16 --accumulate f32", AllReduce((4,), "f16", accumulate="f32")),
        ("--size 1kB --collective reduce-scatter", ReduceScatter((252,))),
        ("--shape 2x2 --collective Broadcast --root 3", Broadcast((2, 2), root=3)),
        ("--shape 2 --shape 3x4", [AllReduce((2,)), AllReduce((3, 4))]),
        ("--size 16KiB --compression 'powersgd(rank=2)'", AllReduce((64, 64))),
    ],
)
def test_specs(arguments, spec):
    assert compiled(f"-t 2x2 --algorithm torus {arguments}").spec == spec


def test_compression_options_reach_the_compiler():
    options = "--algorithm per-axis --compression int8 --error-feedback --compress-axes x"
    assert compiled(f"-t 2x2 --shape 4096 {options}") == schedc.compile(
        AllReduce((4096,)),
        torus((2, 2)),
        algorithm="per_axis",
        compression="int8",
        error_feedback=True,
        compress_axes=("x",),
    )


def test_each_output_is_written_as_its_suffix_says(folder):
    line = "compile -t 3 --shape 3 --algorithm ring -o a.sched -o a.py -o a.XML --native"
    result, ring = ok(f"{line} --dump passes --html a.html"), schedc.load("ring.sched")
    assert result.out == ring.explain() + "\n"
    assert schedc.load("a.sched") == ring
    assert (folder / "a.py").read_text() == ring.emit("jax", native=True)
    assert (folder / "a.XML").read_text() == ring.emit("msccl")
    assert (folder / "a.html").read_text().startswith("<!doctype html>")
    assert schedc.load(max((folder / "passes").iterdir())) == ring
    assert ok("compile -t 3 --shape 3 --algorithm ring --emit numpy").out == ring.emit("numpy")


def test_json_has_the_cost():
    cost = ok("compile -t 4 --size 4000 --algorithm ring --json").json["cost"]
    assert (cost["rounds"], cost["bytes_per_chip"]) == (6, 6000)


@pytest.mark.filterwarnings("default")
def test_a_warning_is_one_plain_line():
    result = ok("compile -t 8 --shape 64 --algorithm ring --compression 'topk(fraction=0.9)'")
    assert result.err.startswith("schedc: warning: topk")
    assert result.err.count("\n") == 1


def test_an_output_that_cannot_be_made_leaves_the_others_as_they_were(folder):
    before = (folder / "ring.sched").read_text()
    refusal("compile -t 2 --shape 999 --compression int8 -o ring.sched -o ring.xml")
    assert (folder / "ring.sched").read_text() == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-t 2x2", "--shape 1024x1024 or as --size"),
        ("-t 2x2 --shape 4 --size 4", "not both"),
        ("-t 2x2 --size 4parsecs", "--size: cannot read '4parsecs'"),
        ("-t 2x2 --size 1e40", "past the limit"),
        ("--shape 4", "--topology"),
        ("-t 2x0 --shape 4", "at least 1, not 0"),
        ("-t 4x4.5 --shape 4", "as a topology"),
        ("-t mesh --shape 4", "as a topology"),
        ("-t '' --shape 4", "as a topology"),
        ("-t mesh.json --shape 4", "cannot read mesh.json"),
        ("-t v5pp:2x2x2 --shape 4", "did you mean 'v5p'"),
        ("-t 2x2 --shape 4 --algorithm tours", "did you mean 'torus'"),
        ("-t 2x2 --shape 4 --collective allreduse", "did you mean 'all_reduce'"),
        ("-t 2x2 --shape 4 --dtype flaot32", "did you mean 'float32'"),
        ("-t 2x2 --shape 4 --compression topp", "did you mean 'topk'"),
        ("-t 2x2 --shpae 4", "--shape"),
        ("-t 2x2 --shape 4 --root 1", "--root is for broadcast"),
        ("-t 2x2 --shape 4 --collective all_gather --op sum", "--op is for all_reduce and"),
        ("-t 2x2 --shape 4 --slices 2", "needs a TPU name"),
        ("-t v5e-4 --shape 4 --slices 0", "at least 1, not 0"),
        ("-t v5e-4 --shape 4 --dcn-latency 1ms", "needs --slices"),
        ("-t dgx-a100 --shape 4 --dcn-latency 1ms", "boxes of 2 or more"),
        ("-t switch:4 --shape 4 --wrap", "is for a torus"),
        ("-t net.csv --shape 4 --names a", "--names is for axes"),
        ("-t net.csv --shape 4 --latency 1us,2us", "give one value"),
        ("-t 2x2 --shape 4 --no-wrap w", "axis 'w' is not in the topology"),
        ("-t 2x2 --shape 4 --wrap --no-wrap x", "both cover axis 'x'"),
        ("-t 2x2 --shape 4 --without-link 0-3", "have no link"),
        ("-t 2x2 --shape 4 --native", "-o all_reduce.py"),
        ("-t 2x2 --shape 4 -o out.txt", ".sched (IR)"),
        ("-t 2x2 --shape 4 -o nowhere/a.sched", "no folder nowhere"),
        ("-t 2x2 --shape 4 -o a.py --html ./a.py", "also another output"),
        ("-t 2x2 --shape 4 -o - --json", "cannot share"),
    ],
)
def test_bad_input_names_the_cause(arguments, words):
    assert words in refusal(f"compile {arguments}")


@pytest.mark.parametrize(
    ("name", "topology"), [("4", Topology.torus((4,))), ("v5e-4", Topology.tpu("v5e:2x2"))]
)
def test_a_file_does_not_hide_lengths_or_a_tpu_name(name, topology):
    Path(name).write_text("0 1\n")
    assert schedc.compile(schedc.AllReduce((8,)), name).topology == topology
    assert schedc.compile(schedc.AllReduce((8,)), f"./{name}").topology.is_graph
    ok(f"compile -t {name} --shape 8 --emit sched -o {name}")
    assert schedc.load(name).topology == topology
