"""Each spec's result by numpy's own means, and modules to hold against it.

`expected` works from coordinates alone. `schedc.testing` asks the topology for its groups, as the
code under test does, and so would share a fault in them.
"""

import numpy as np

from schedc import AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter, Topology
from schedc.ir import dtypes
from schedc.ir.builder import from_specs
from schedc.passes import pipeline

REDUCE = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min, "prod": np.prod}

GRID = Topology.torus((3, 2, 2), wrap=(False, True, True))
TORUS = Topology.torus((3, 4))
CASES = [
    (AllReduce((5, 7)), TORUS),
    (AllReduce((), "int8", op="prod"), TORUS),
    (AllReduce((0, 3)), TORUS),
    (AllReduce((50,), "bfloat16", op="max", axes=("z", "x")), GRID),
    (AllReduce((50,), "float16", op="mean"), GRID),
    (AllReduce((9,), "bool"), GRID),
    (AllReduce((9,), "int32", op="mean", axes="y"), TORUS),
    (AllReduce((9,), "complex64", op="mean"), TORUS),
    (AllReduce((7,), "float64", op="min"), Topology.torus((1,))),
    (ReduceScatter((24, 5), axes=("y", "x")), TORUS),
    (ReduceScatter((12,), "bfloat16", accumulate="float32"), GRID),
    (AllGather((2, 3), "uint8"), GRID),
    (AllGather((5,), axes=("y", "x")), TORUS),
    (AllToAll((12, 3), "int64"), GRID),
    (AllToAll((8,), axes="y"), TORUS),
    (Broadcast((11,), root=7), GRID),
]


def lowered(specs, topology, algorithm, passes=pipeline.PIPELINE, compression=None):
    listed = isinstance(specs, list)
    request = from_specs(specs if listed else [specs], topology, algorithm, compression, listed)
    return pipeline.run(request, passes)


def whole_inputs(spec, topology, seed=0):
    """Small whole numbers, whose sums are exact in every type."""
    x = np.random.default_rng(seed).integers(1, 9, (len(topology.chips), *spec.shape))
    x = x % 2 if spec.dtype == "bool" else x + 2j * x[::-1] if "complex" in spec.dtype else x
    return x.astype(dtypes.to_numpy(spec.dtype))


def expected(spec, topology, x):
    if spec.dtype in dtypes.FLOATS:
        x = x.astype(np.float64)
    names, axes = topology.names, spec.axes_in(topology)
    points = np.transpose(np.unravel_index(topology.chips, topology.dims)).tolist()
    inner = [[point[names.index(axis)] for axis in axes] for point in points]
    outer = [[c for name, c in zip(names, p, strict=True) if name not in axes] for p in points]
    results = []
    for row in range(len(points)):
        group = [other for other in range(len(points)) if outer[other] == outer[row]]
        group.sort(key=inner.__getitem__)
        n, own = len(group), group.index(row)
        match spec:
            case AllReduce():
                results.append(REDUCE[spec.op](x[group], axis=0))
            case ReduceScatter():
                results.append(np.split(REDUCE[spec.op](x[group], axis=0), n)[own])
            case AllGather():
                results.append(np.concatenate(x[group]))
            case AllToAll():
                results.append(np.concatenate([np.split(y, n)[own] for y in x[group]]))
            case Broadcast():
                results.append(x[group[spec.root]])
    return np.array(results).astype(dtypes.to_numpy(spec.result_dtype))


def assert_same_bits(actual, wanted):
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
    assert actual.tobytes() == wanted.tobytes()
