"""Kernels with a tuning of the test's own choice, such as small cells for many stripes."""

from hypothesis import strategies as st

from schedc import Schedule
from schedc.driver import kernel_search
from schedc.driver.request import make_compression, make_request
from schedc.ir.region import Tuning


def tuned(spec, topology, tuning, compression=None, pattern=-1, short=False):
    """`pattern` picks one of those that `auto` would time, or with `short` of those of few hops."""

    def choose(job):
        found = list(kernel_search.short_candidates(job)) if short else []
        found = found or list(kernel_search.candidates(job, "auto"))
        return found[pattern % len(found)], tuning

    request = make_request(spec, topology, make_compression(compression, None, None))
    return Schedule(kernel_search.lowered_by(request, "auto", choose).module)


def only_kernel(schedule):
    """The region taken apart, and its device program."""
    ((pair,),) = (stage.values() for stage in schedule._kernels.by_stage)
    return pair


@st.composite
def tunings(draw, rows=16):
    steps = draw(st.integers(1, 4))
    every = draw(st.sampled_from([n for n in range(steps + 1) if not n or steps % n == 0]))
    reach, patience, lead = (draw(st.integers(*ends)) for ends in [(1, 3), (0, 4), (1, 2)])
    return Tuning(
        rows, steps, reach, patience, every, lead, 0 if every else draw(st.integers(0, 2))
    )
