from schedc import AllReduce, Topology
from schedc.jax import schedules


def test_the_fixed_costs_decide_whether_permutes_beat_xla():
    def better(**costs):
        uneven = Topology.torus((2, 4), bandwidth=(1e9, 90e9), **costs)
        return schedules.better_algorithm([AllReduce((2**22,))], uneven)

    assert better() is not None
    assert better(permute_overhead=1e-2) is None
