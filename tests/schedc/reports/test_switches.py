"""Switches on the page and in `explain`."""

import itertools

import numpy as np
import pytest
from switched import boxes, fat_tree

import schedc
from schedc import AllReduce, Topology
from schedc.reports import page
from schedc.reports.page import layout
from schedc.reports.page.film import film
from schedc.reports.wording import described

WHOLE = [
    Topology.switch(8),
    Topology.gpu("dgx-h100", 3),
    Topology.tpu("v5e:2x4", slices=3),
    Topology.tpu("v5p:2x2x2", slices=2),
    fat_tree(4, 4, 2),
    boxes([3, 2], planes=2),
]


@pytest.mark.parametrize("topology", WHOLE, ids=str)
def test_each_port_is_drawn_once_in_place_of_the_links_that_share_it(topology):
    drawn = layout.lay_out(topology)
    ends = sorted((wire.src.chip, wire.dst.chip) for wire in drawn.wires)
    assert ends == [wire[:2] for wire in topology.wiring.wires]
    assert drawn.chips == list(topology.chips)
    for chip, switch in itertools.product(drawn.nodes, drawn.switches):
        apart = chip.at - switch.at
        assert max(abs(apart.real), abs(apart.imag)) > layout.CHIP / 2 + switch.radius


def test_of_many_slices_one_group_is_drawn_round_its_switch():
    drawn = layout.lay_out(Topology.tpu("v5p:4x4x4", slices=16))
    assert len(drawn.switches) == 1
    assert sum(drawn.switches[0] in wire for wire in drawn.wires) == 2 * 16


def test_a_port_shows_all_that_its_chip_sends():
    topology = Topology.switch(4, bandwidth=1e9, latency=0)
    schedule = schedc.compile(AllReduce((1000,)), topology, algorithm="breadth_first")
    played = film(schedule._module, page.pairs(layout.lay_out(topology), topology))
    np.testing.assert_allclose(played.nbytes, np.full((2, 8), 3000))
    np.testing.assert_allclose(played.load, 1)
    assert "switch 0" in schedule._repr_html_()


def test_the_network_is_described_by_its_ports():
    assert described(Topology.gpu("dgx-a100", 2)) == (
        "16 chips, 3 switches, 64 one-way ports of 25 GB/s to 300 GB/s, "
        "1 µs to 5 µs from port to port"
    )
    assert "16 one-way trunks of 50 GB/s" in described(fat_tree(4, 4, 2, trunk=50e9))
