"""How many rounds the simulation prepares at once changes no message."""

import numpy as np
import pytest

import schedc
from schedc import AllReduce, AllToAll, Broadcast, Topology
from schedc.cost import simulation


@pytest.mark.parametrize(
    ("spec", "topology", "algorithm"),
    [
        (AllReduce((6000,)), Topology.torus((3, 4), wrap=False), "trees"),
        (AllReduce((6000,)), Topology.torus((3, 3), wrap=False), "ring"),
        (AllToAll((6000,)), Topology.torus((3, 4)), "torus"),
        (Broadcast((2**20,)), Topology.gpu("dgx-h100", 2), "per_axis"),
    ],
    ids=str,
)
def test_one_round_at_a_time_gives_the_same_messages(spec, topology, algorithm, monkeypatch):
    module = schedc.compile(spec, topology, algorithm=algorithm)._module
    together = list(simulation.messages(module))
    monkeypatch.setattr(simulation, "BATCH", 1)
    assert len(together) > 2
    np.testing.assert_equal(list(simulation.messages(module)), together)
