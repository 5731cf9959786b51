"""A sum that is wider than its result is rounded before it is gathered, to the same bits."""

import pytest
from emitted import assert_alike, assert_runs_as_interpreted, inputs_for

import schedc
from schedc import AllReduce, Topology
from schedc.backends import ppermute
from schedc.functions import verify_source

GRID = Topology.torus((3, 2))


def widened(spec):
    return AllReduce(spec.shape, "float32", op=spec.op)


@pytest.mark.parametrize("algorithm", ["ring", "per_axis", "torus"])
@pytest.mark.parametrize(
    "spec",
    [
        AllReduce((6000,), "bfloat16", op="mean"),
        AllReduce((6001,), "float16", accumulate="float32"),
    ],
    ids=str,
)
def test_only_the_scatter_is_wide(spec, algorithm):
    schedule = schedc.compile(spec, GRID, algorithm=algorithm)
    wide = schedc.compile(widened(spec), GRID, algorithm=algorithm)
    assert schedule.cost.bytes_per_chip == 0.75 * wide.cost.bytes_per_chip
    x = inputs_for(schedule._module)
    assert_alike(schedule.run(x), wide.run(x.astype("float32")).astype(x.dtype))
    assert schedc.verify(schedule).identical


def test_a_bucket_is_rounded_early_only_if_all_its_tensors_end_alike():
    means = [AllReduce((600 + size,), "bfloat16", op="mean") for size in range(9)]
    for specs, gathered in (means, "bfloat16"), ([*means, AllReduce((7,))], "float32"):
        module = schedc.compile(specs, GRID, algorithm="ring")._module
        assert module.types[module.body.collectives[-1].name].dtype == gathered


def test_the_emitted_code_is_right_and_proved():
    schedule = schedc.compile(AllReduce((96,), "bfloat16", op="mean"), GRID, algorithm="per_axis")
    assert_runs_as_interpreted(schedule._module, tolerance=2**-7)
    verdict = verify_source(ppermute.emit(schedule._module))[0]
    assert (verdict.status, verdict.identical) == ("proved", True)
