import numpy as np
import pytest

from schedc import Topology
from schedc.ir import ops
from schedc.ir.program import DST, ROUND, SRC, START, STOP
from schedc.planners.packed import Packing
from schedc.planners.plan import Request


@pytest.mark.parametrize("pieces", [1, 2])
@pytest.mark.parametrize("dims", [(4, 4, 4), (4, 4, 8), (5, 6, 7), (16, 16), (8, 16)])
def test_the_outer_levels_of_a_tree_load_the_links_alike(dims, pieces):
    torus = Topology.torus(dims)
    request = Request(torus, ops.AllGather(axes=torus.names), 2**20, 4)
    program = Packing(pieces, both_ways=True).write(request)
    table = program.table
    offsets = program.shifts.subtract(table[:, DST], table[:, SRC])
    loads = np.zeros((table[:, ROUND].max(), 2 * len(dims)), int)
    links = np.unique(offsets, return_inverse=True)[1]
    np.add.at(loads, (table[:, ROUND] - 1, links), table[:, STOP] - table[:, START])
    from_the_leaves = loads[::-1].cumsum(axis=0)
    assert np.ptp(from_the_leaves, axis=1).max() <= 2 * pieces
    wires = np.minimum(offsets, program.shifts.subtract(0, offsets))
    busiest = np.bincount(wires, table[:, STOP] - table[:, START]).max()
    assert busiest == -(-(torus.size - 1) * pieces // len(dims))
