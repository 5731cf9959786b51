"""Which form each body gets."""

import schedc
from schedc import AllReduce, ReduceScatter, Topology
from schedc.ir.device.permutes import PermuteBody, Span, Tabled, Travelling, View


def form_of(spec, topology, algorithm):
    return PermuteBody(schedc.compile(spec, topology, algorithm=algorithm)._module)


def outline(body):
    """Each op by its name, and each span with the kind of each of its runs."""
    return [
        (s.start, s.stop, s.style, {run.op.name: type(run) for run, _ in s.runs})
        if isinstance(s, Span)
        else s.name
        for s in body.statements
    ]


def test_the_colours_of_a_short_ring_share_their_input_and_output():
    body = form_of(AllReduce((12, 1024)), Topology.torus((3,)), "torus")
    scatter = 0, 2, "written", {"3": Travelling, "5": Travelling}
    gather = 2, 4, "written", {"4": Travelling, "6": Travelling}
    assert outline(body) == ["0", scatter, "3", "5", gather, "4", "6", "7"]
    assert list(body.computed) == ["0"]
    assert [body.runs[name].view for name in "56"] == [View("0", 6144), View("7", 6144)]


def test_a_sum_that_only_the_next_axis_reads_is_left_as_terms():
    body = form_of(ReduceScatter((9,)), Topology.torus((3, 3)), "per_axis")
    first, second = (0, 2, "written", {"1": Travelling}), (2, 4, "written", {"2": Travelling})
    assert outline(body) == ["0", first, "1", second, "2"]
    assert [run.leaves_terms for run in body.runs.values()] == [True, False]


def test_a_line_runs_from_a_table():
    body = form_of(ReduceScatter((4,)), Topology.torus((4,), wrap=False), "per_axis")
    assert outline(body) == ["0", (0, 3, "unrolled", {"1": Tabled}), "1"]


def test_a_long_ring_is_a_loop():
    body = form_of(ReduceScatter((18,)), Topology.torus((18,)), "ring")
    assert outline(body) == ["0", (0, 17, "loop", {"1": Tabled}), "1"]
