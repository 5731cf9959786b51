"""The page's picture and data, without a browser."""

import itertools
import re
from html.parser import HTMLParser

import gallery
import networkx as nx
import numpy as np
import pytest

import schedc
from schedc import AllReduce, Topology
from schedc.backends import interpreter
from schedc.reports import page
from schedc.reports.page import film, holdings, layout

MOVING = [n for n in gallery.PROVED if n not in ("one chip", "empty", "native")]


def tags(markup):
    found = []
    parser = HTMLParser()
    parser.handle_starttag = lambda name, attributes: found.append((name, dict(attributes)))
    parser.feed(markup)
    return found


def played(schedule):
    topology = schedule.topology
    pairs = page.pairs(layout.lay_out(topology), topology)
    return pairs, film.film(schedule._module, pairs)


def followed(schedule, include=None):
    chips = layout.lay_out(schedule.topology).chips
    live = [chip for chip in chips if chip in schedule.topology.chips]
    return holdings.holdings(schedule._module, live, played(schedule)[1].rounds[:, 1], include)


@pytest.mark.parametrize("name", gallery.EVERY_KIND)
def test_every_page_is_small_and_refers_to_nothing_outside(name):
    whole, short = page.full(gallery.subject(name)), gallery.schedule(name)._repr_html_()
    assert len(short) < 60_000
    assert len(whole) < 300_000
    assert "script" not in dict(tags(short))
    for markup in whole, short:
        assert not re.search(r"https?:|url\(|@import", markup)
        assert not any({"src", "href", "onerror"} & set(found) for _, found in tags(markup))


def test_the_notebook_s_styles_touch_nothing_else_in_the_notebook():
    (style,) = re.findall(r"<style>(.*)</style>", gallery.schedule("ring")._repr_html_(), re.S)
    selectors = re.findall(r"([^{}]+)\{", re.sub(r"/\*.*?\*/", "", style))
    assert selectors
    assert all(part.strip().startswith(".schedc") for s in selectors for part in s.split(","))


@pytest.mark.parametrize(
    "topology",
    [
        *map(Topology.torus, [(1,), (2,), (3,), (40,), (2, 2), (3, 1, 5), (5, 2, 3), (2,) * 6]),
        Topology.torus((12,), wrap=False),
        Topology.tpu("v5p:4x4x8_twisted", slices=2, dcn="ring"),
        *map(Topology.from_graph, [nx.hypercube_graph(5), nx.star_graph(20), nx.complete_graph(8)]),
        Topology.from_graph(nx.cycle_graph(5, nx.DiGraph)),
    ],
    ids=str,
)
def test_each_chip_and_link_is_drawn_once_and_no_chips_overlap(topology):
    drawn = layout.lay_out(topology)
    assert [node.chip for node in drawn.nodes] == list(topology.chips)
    ends = sorted((wire.src.chip, wire.dst.chip) for wire in drawn.wires)
    assert ends == sorted(topology.graph().edges)
    for a, b in itertools.combinations(drawn.nodes, 2):
        assert max(abs((a.at - b.at).real), abs((a.at - b.at).imag)) > layout.CHIP


def test_a_pod_is_one_ring_per_axis_through_its_failure():
    drawn = layout.lay_out(Topology.tpu("v5p:16x20x28").without_chips([4000]))
    assert [words for words, _ in drawn.captions] == ["x: 16 chips", "y: 20 chips", "z: 28 chips"]
    assert [node.chip for node in drawn.nodes].count(4000) == 3
    assert len(drawn.wires) == 2 * (16 + 20 + 28)


@pytest.mark.parametrize(
    "topology", [Topology.torus((5000,)), Topology.from_graph(nx.path_graph(600))], ids=str
)
def test_of_a_long_ring_or_a_large_graph_only_the_part_at_the_fault_is_drawn(topology):
    chips = layout.lay_out(topology, focus=[300]).chips
    assert 300 in chips
    assert len(chips) < 50


@pytest.mark.parametrize("name", ["ring", "cube", "graph", "failures", "gather", "pod"])
def test_links_carry_in_each_round_what_the_explicit_view_sends(name):
    schedule = gallery.schedule(name)
    pairs, shown = played(schedule)
    table = schedc.ir.analysis.explicit.flatten(schedule._module).table
    _, src, dst, start, stop, _, _ = table.T
    for (a, b), column in zip(pairs, shown.nbytes.T, strict=True):
        rows = (src == a) & (dst == b)
        by_round = np.bincount(table[rows, 0], 4 * (stop - start)[rows])
        assert column[column > 0].tolist() == by_round[by_round > 0].tolist()


def test_a_ring_through_a_large_torus_loads_the_links_that_it_takes():
    schedule = schedc.compile(AllReduce((288,)), Topology.torus((6, 6, 8)), algorithm="ring")
    taken = {(send.src, send.dst) for send in schedule.rounds()[0]}
    pairs, shown = played(schedule)
    assert (shown.load > 0).tolist() == [(a, b) in taken for a, b in pairs.tolist()]


def test_a_routed_message_loads_every_link_of_its_way():
    _, shown = played(gallery.schedule("naive"))
    assert shown.nbytes.tolist() == [[3 * 20] * 10]


def test_a_one_way_ring_keeps_half_of_the_links_busy_all_the_time():
    pairs, shown = played(gallery.ring(5, 500))
    assert shown.load == pytest.approx([float(b == (a + 1) % 5) for a, b in pairs])


def test_long_schedules_share_frames_but_the_round_of_a_fault_has_its_own(monkeypatch):
    monkeypatch.setattr(film, "MOST_FRAMES", 3)
    schedule = gallery.ring(7, 7)
    rounds = film.film(schedule._module, played(schedule)[0], alone=6).rounds.tolist()
    assert rounds == [[1, 4], [5, 5], [6, 6], [7, 8], [9, 12]]


@pytest.mark.parametrize("name", ["ring", "failures", "dropped", "doubled"])
def test_holdings_are_what_the_interpreter_makes_of_ones(name):
    schedule = gallery.schedule(name)
    size = schedule.spec.size
    frames = interpreter.trace(schedule._module, np.ones((len(schedule.topology.chips), size)))
    expected = [frame.buffers[:, :size].tolist() for frame in frames]
    assert followed(schedule).counts.tolist() == expected


@pytest.mark.parametrize("name", sorted(set(MOVING) - {"scatter", "exchange"}))
def test_in_the_end_every_chip_holds_every_element_whole(name):
    held = followed(gallery.schedule(name))
    assert (held.counts[-1] == held.whole).all()
    assert (held.counts[0] < held.whole).any()


def test_a_reduce_scatter_ends_with_each_shard_whole_on_its_owner_alone():
    held = followed(gallery.schedule("scatter"))
    assert ((held.counts[-1] == 6) == np.eye(6, dtype=bool).repeat(4, axis=1)).all()


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("plane", "element 3"),
        ("scatter", "element 23"),
        ("gather", "element 3 of member 0"),
        ("exchange", "element 5 of member 3"),
    ],
)
def test_the_element_of_a_counterexample_is_followed_from_its_source(name, label):
    held = followed(gallery.schedule(name), holdings.Output(spec=0, chip=5, element=3))
    assert held.labels[held.included] == label
    assert held.counts[-1, 5, held.included] == held.whole[5, held.included]


def test_a_file_shows_its_passes_only_if_they_make_exactly_that_file():
    text = str(schedc.compile(AllReduce((8,)), Topology.torus((4,)), algorithm="ring"))
    names = [stage["name"] for stage in film.stages(schedc.parse(text)._subject())]
    assert names == ["input", *schedc.passes.pipeline.PIPELINE]
    changed = schedc.parse(text.replace("after=3", "after=4"))
    assert [stage["name"] for stage in film.stages(changed._subject())] == ["file"]


def test_the_page_lists_the_phases_that_the_text_leaves_out():
    schedule = schedc.compile(AllReduce((512,)), Topology.torus((2,) * 9), algorithm="per_axis")
    assert "4 more" in schedule.explain()
    phases = page.full(schedule._subject()).split("<h2>Phases")[1]
    assert [name for name, _ in tags(phases)].count("tr") == 1 + 2 * 9


def test_failures_outside_the_picture_are_named():
    broken = Topology.tpu("v5p:8x8x8").without_chips([9, 300]).without_links([(400, 401)])
    note = layout.lay_out(broken).note
    assert "Failed chips outside the picture: 9, 300" in note and "400-401" not in note


def test_the_links_of_a_kernel_are_as_busy_as_its_estimate_says():
    schedule = schedc.compile(AllReduce((2**24,)), Topology.tpu("v5e:2x2"), backend="pallas")
    estimate, load = schedule.estimate(), page._scene(schedule._subject(), 4)[1].load
    assert load.max() == pytest.approx(estimate.busy["links"] / estimate.seconds, rel=0.03)
