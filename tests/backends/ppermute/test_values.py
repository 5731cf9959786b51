"""Emitted code gives what the interpreter gives: bit for bit, unless a test names a tolerance."""

import re

import jax
import networkx as nx
import numpy as np
import pytest
from emitted import assert_alike, assert_runs_as_interpreted, built, compiled, inputs_for, load
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from sweeps import sweep

import schedc
from schedc import AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter, Topology
from schedc.backends import ppermute
from schedc.backends.ppermute import scope
from schedc.functions import verify_source
from schedc.ir import ops
from schedc.ir.builder import from_specs

NARROW = ["float32", "bfloat16", "float16", "complex64", "int32", "uint8", "bool"]
ROUNDING = {"bfloat16": 2**-5, "float16": 2**-8, "float32": 1e-6, "complex64": 1e-5}


@st.composite
def schedules(draw):
    dims = draw(st.sampled_from([(3,), (2, 2), (5,), (2, 3), (4, 2), (3, 1, 2), (1,)]))
    topology = Topology.torus(dims, wrap=[draw(st.booleans()) for _ in dims])
    axes = tuple(draw(st.permutations(topology.names)))[: draw(st.integers(1, len(dims)))]
    members, dtype = topology.group_size(axes), draw(st.sampled_from(NARROW))
    shape = (members * draw(st.integers(1, 2)), draw(st.sampled_from([7, 1, 128])))
    op = draw(st.sampled_from(["sum", "mean", "prod", *["max", "min"] * (dtype != "complex64")]))
    choices = [
        AllReduce(draw(st.sampled_from([(61,), (), (8, 384)])), dtype, op=op, axes=axes),
        ReduceScatter(shape, dtype, op=op, axes=axes),
        AllGather(shape, dtype, axes=axes),
        AllToAll(shape, dtype, axes=axes),
        Broadcast(shape, dtype, axes=axes, root=draw(st.integers(0, members - 1))),
    ]
    algorithm = draw(st.sampled_from(schedc.algorithms()))
    try:
        return compiled(draw(st.sampled_from(choices)), topology, algorithm=algorithm)
    except schedc.SchedcError as error:
        assert not isinstance(error, schedc.NotProvedError)
        reject()


@pytest.mark.slow
@settings(max_examples=30)
@given(schedules())
def test_rounds_equal_the_interpreter(schedule):
    spec = schedule.spec
    op = getattr(spec, "op", None)
    rounds = op == "mean" or (op == "prod" and spec.dtype in ("complex64", "float16"))
    assert_runs_as_interpreted(schedule._module, ROUNDING[spec.result_dtype] if rounds else 0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@sweep("algorithm", ["naive", "torus"])
def test_every_16_bit_sum_is_rounded(algorithm, dtype):
    topology = Topology.torus((3, 2), wrap=(True, False))
    schedule = compiled(AllReduce((500,), dtype), topology, algorithm=algorithm)
    assert_runs_as_interpreted(schedule._module)


def test_a_float16_mean_does_not_overflow():
    function = compiled(AllReduce((3,), "float16", op="mean"), (8,)).to_jax()
    assert (np.asarray(function(np.full((8, 3), 60000, "float16"))) > 59900).all()


@sweep("dtype", ["float64", "int64", "complex128"])
def test_64_bit_types_keep_their_bits(dtype):
    with jax.enable_x64():
        line = Topology.torus((3,), wrap=False)
        assert_runs_as_interpreted(compiled(AllReduce((10,), dtype), line)._module)


@pytest.mark.skipif(jax.__version__ == "0.11.2", reason="even lax.psum crashes on an empty array")
def test_lists_mix_kinds_types_scalars_and_empty_arrays():
    specs = [
        AllReduce((5, 3)),
        AllReduce((), "bool"),
        AllReduce((0, 4), "int32", op="mean"),
        AllGather((2, 0)),
        ReduceScatter((8,), "bfloat16", accumulate="float32"),
    ]
    assert_runs_as_interpreted(compiled(specs, (2, 2), algorithm="torus")._module)


DGX = nx.MultiGraph(
    [(0, 1), (0, 4), (1, 3), (2, 3), (2, 6), (4, 5), (5, 7), (6, 7)] * 2
    + [(0, 2), (0, 3), (1, 2), (1, 5), (3, 7), (4, 6), (4, 7), (5, 6)]
)
FAST = {"latency": 1e-12}
"""Small payloads are then cut into as many pieces as large ones."""


@sweep(
    ("topology", "algorithm"),
    [
        (Topology.torus((3, 3), **FAST).without_chips([4]), "trees"),
        (Topology.torus((4, 4, 4), **FAST).without_links([(0, 1)]), "trees"),
        (Topology.from_graph(DGX), "trees"),
        (Topology.torus((3, 4), **FAST), "breadth_first"),
        (Topology.torus((2, 4), wrap=False, **FAST), "breadth_first"),
        (Topology.torus((3, 6), **FAST).twisted(((0, 3), (0, 0))), "breadth_first"),
        (Topology.torus((3, 5), **FAST), "colours"),
        (Topology.torus((3, 4)), "low_latency"),
        (Topology.tpu("v5e:2x2", slices=2), "hierarchy"),
        (Topology.torus((4, 6)), "ring"),
        (Topology.torus((20, 2), wrap=False), "torus"),
    ],
    ids=str,
)
def test_irregular_and_long_schedules_equal_the_interpreter(topology, algorithm):
    assert_runs_as_interpreted(compiled(AllReduce((3001,)), topology, algorithm=algorithm)._module)


@sweep(
    ("spec", "compression", "options"),
    [
        (AllReduce((1000,), op="mean"), "int8(block=32)", {"error_feedback": True}),
        (AllReduce((600,), "bfloat16"), "bf16", {"compress_axes": ("y",)}),
        (AllReduce((300,)), "terngrad(recompress=true)", {}),
        (AllReduce((9, 30)), "topk(fraction=0.1, momentum=0.9, warmup=1)", {}),
        ([AllReduce((12, 20)), AllReduce((5,))], "powersgd(rank=2, start=1)", {}),
        (ReduceScatter((6, 50)), "fp8(block=16)", {}),
    ],
    ids=str,
    quick=2,
)
def test_compressed_steps_equal_the_interpreter(spec, compression, options):
    topology = Topology.torus((2, 3), wrap=(True, False))
    schedule = compiled(spec, topology, algorithm="per_axis", compression=compression, **options)
    assert_runs_as_interpreted(schedule._module, tolerance=2e-5, steps=2)


@sweep(
    ("compression", "algorithm"),
    [("int8", "ring"), ("sign", "ring"), ("qsgd(levels=3, block=100, recompress=true)", "trees")],
)
def test_a_long_chunk_is_coded_in_rows_to_the_same_values(monkeypatch, compression, algorithm):
    schedule = compiled(AllReduce((102_400,)), (2,), algorithm=algorithm, compression=compression)
    module, results, lengths = schedule._module, [], []
    for long_row in 2**20, 2**10:
        monkeypatch.setattr(scope, "_LONG_ROW", long_row)
        emitted = load(source := ppermute.emit(module))
        state = [emitted.init_state(seed=7)] if module.stateful else []
        results.append(emitted.build(emitted.make_mesh())(inputs_for(module), *state))
        lengths.append(max(map(int, re.findall(r"= Coder\(\w+, (\d+)", source))))
    assert lengths[0] >= 8 * lengths[1]
    assert_alike(*jax.device_get(results), tolerance=1e-5)  # XLA may sum a block in another order.
    assert verify_source(source)[0]


SPECS = [
    AllReduce((13,)),
    AllReduce((13,), "bfloat16", op="max", axes=("y",)),
    ReduceScatter((6, 1024), axes=("y", "x")),
    AllGather((3,), "float16", axes=("x",)),
    AllToAll((6, 2), "bool"),
    Broadcast((5,), "complex64", root=4),
]


@sweep("spec", SPECS, ids=str, quick=2)
def test_native_steps_equal_the_interpreter(spec):
    schedule = compiled(spec, (2, 3), algorithm="torus")
    x = inputs_for(schedule._module)
    assert_alike(built(schedule.emit("jax", native=True))(x), schedule.run(x), 1e-6)


def test_compressed_native_steps_equal_their_own_interpretation():
    options = {"algorithm": "per_axis", "compression": "int8(block=16)", "error_feedback": True}
    native = compiled(AllReduce((200,)), (2, 3), **options)._native._module
    assert {op.using for op in native.body.collectives} == {ops.NATIVE}
    assert_runs_as_interpreted(native, tolerance=2e-5)


def test_collectives_without_a_program_have_their_reference_meaning():
    topology = Topology.torus((2, 3))
    assert_runs_as_interpreted(from_specs(SPECS, topology, "auto", listed=True), 1e-6)
    uneven = [AllReduce((4,), op="mean", axes=("y",)), Broadcast((4,), axes=("y",), root=1)]
    module = from_specs(uneven, topology.without_chips([1]), "auto", listed=True)
    assert_runs_as_interpreted(module, 1e-6)
