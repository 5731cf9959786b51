import numpy as np
import pytest

import schedc
from schedc import AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter, SchedcError, Topology

TORUS = Topology.torus((2, 3))


def test_types_are_read_as_people_write_them():
    assert AllReduce((2,), "bf16") == AllReduce([2], "bfloat16")
    assert AllReduce(2, np.float16, axes="x") == AllReduce((2,), "float16", axes=("x",))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: AllReduce((4,), "flaot32"), "did you mean 'float32'"),
        (lambda: AllReduce((-1,)), "at least 0"),
        (lambda: AllReduce((4,), op="avg"), "sum, mean, max"),
        (lambda: AllReduce((4,), "complex64", op="max"), "no order"),
        (lambda: AllReduce((4,), axes=("w",)), r"axis 'w' is not in the topology \(axes: x, y\)"),
        (lambda: AllReduce((4,), axes=("x", "x")), "twice"),
        (lambda: AllReduce((4,), "float32", accumulate="float16"), "without loss"),
        (lambda: ReduceScatter((8,)), "pad it to 12"),
        (lambda: AllToAll((4,), axes="y"), "pad it to 6"),
        (lambda: AllGather(()), "scalar"),
        (lambda: Broadcast((4,), root=2, axes="x"), "from 0 to 1"),
    ],
)
def test_bad_specs_are_explained(make, words):
    with pytest.raises(SchedcError, match=words):
        schedc.compile(make(), TORUS)


def test_only_all_reduce_and_broadcast_allow_groups_of_unequal_size():
    topology = Topology.torus((3, 3)).without_chips([4])
    ones = np.ones((8, 1), "float32")
    sums = schedc.compile(AllReduce((1,), axes="y"), topology).run(ones)
    assert sums.ravel().tolist() == [3, 3, 3, 2, 2, 3, 3, 3]
    with pytest.raises(SchedcError, match="unequal size"):
        schedc.compile(AllGather((1,), axes="y"), topology)
