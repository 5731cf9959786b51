"""The plan stands alone, reads well, and equals the interpreter bit for bit."""

import ast
import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
from plain_numpy import CASES, GRID, TORUS, assert_same_bits, lowered, whole_inputs

from schedc import AllGather, AllReduce, Send, Topology
from schedc.backends import interpreter, numpy_plan
from schedc.codecs.state import init_state
from schedc.ir.analysis.explicit import from_program, from_rounds
from schedc.ir.codec import resolve
from schedc.ir.module import Compression
from schedc.ir.program import WRITE, Program
from schedc.passes.pipeline import PIPELINE
from schedc.topology.links import Shifts

pytestmark = pytest.mark.filterwarnings("error")

COMPRESSIONS = [
    Compression(resolve(text), feedback, axes)
    for text, feedback, axes in [
        ("int8(block=4)", False, None),
        ("fp8(block=4)", True, ("y",)),
        ("qsgd(block=4, recompress=true)", True, None),
        ("terngrad(block=5)", False, None),
        ("sign", True, ("x",)),
        ("topk(fraction=0.02, momentum=0.9, warmup=2)", True, None),
        ("powersgd(rank=2, start=1)", True, None),
    ]
]
MODEL = [AllReduce((20, 15), op="mean"), AllReduce((7,), "bfloat16"), AllReduce((0,))]


def loaded(module):
    namespace = {}
    exec(numpy_plan.emit(module), namespace)
    return namespace


def random_inputs(spec, topology, seed=0):
    x = whole_inputs(spec, topology, seed)
    scale = np.random.default_rng(seed).standard_normal(x.shape)
    return (x * scale).astype(x.dtype) if "float" in spec.dtype else x


def assert_agrees(module):
    x = random_inputs(module.specs[0], module.topology)
    before, output = x.copy(), loaded(module)["run"](x)
    assert_same_bits(output, interpreter.step(module, x)[0])
    assert_same_bits(x, before)
    assert not np.shares_memory(output, x)


@pytest.mark.parametrize("algorithm", ["naive", "ring", "torus", "unlowered"])
@pytest.mark.parametrize(("spec", "topology"), CASES, ids=str)
def test_dense_plans(spec, topology, algorithm):
    assert_agrees(lowered(spec, topology, algorithm, PIPELINE * (algorithm != "unlowered")))


def test_a_mesh_program_with_scratch_failed_chips_and_unequal_groups():
    topology = Topology.torus((2, 2)).without_chips([1])
    rounds = [
        [Send(2, 3, 0, 4, True), Send(3, 2, 0, 4, to=4)],
        [],
        [Send(2, 2, 4, 8, True, 0)],
    ]
    assert_agrees(from_rounds(AllReduce((4,), op="mean", axes="y"), topology, rounds))


def test_a_mesh_program_whose_last_chip_has_failed():
    topology = Topology.torus((3,)).without_chips([2])
    module = from_rounds(
        AllReduce((1,)), topology, [[Send(0, 1, 0, 1, True), Send(1, 0, 0, 1, True)]]
    )
    assert loaded(module)["run"]([[1], [2]]).tolist() == [[3], [3]]


def test_twisted_shifts():
    shifts = Shifts((2, 4), ((0, 2), (0, 0)), (0, 3, 1, 2, 7, 6, 5, 4))
    table = [(hop, hop - 1, hop, 0, 1, 0, WRITE) for hop in range(1, 8)]
    program = Program("walk", 8, 1, table, shifts, routed=True)
    assert_agrees(from_program(AllGather((3,)), Topology.torus((8,)), program, "custom"))


@pytest.mark.parametrize("specs", [MODEL, AllReduce((20, 15), "float64")], ids=["list", "one"])
@pytest.mark.parametrize("compression", COMPRESSIONS, ids=lambda c: c.codec.name)
def test_compressed_plans_and_their_state(compression, specs):
    module = lowered(specs, TORUS, "torus", compression=compression)
    plan, state = loaded(module), init_state(module, seed=5)
    inputs = [random_inputs(spec, TORUS) for spec in module.specs]
    inputs = inputs if module.listed else inputs[0]
    jax.tree.map(assert_same_bits, plan["run"](inputs), interpreter.step(module, inputs)[0])
    assert ("step" in plan) == module.stateful
    if module.stateful:
        own = plan["init_state"](5)
        for _ in range(3):
            outputs, own = plan["step"](inputs, own)
            wanted, state = interpreter.step(module, inputs, state)
            jax.tree.map(assert_same_bits, (outputs, own._asdict()), (wanted, state._asdict()))


def test_a_plans_state_is_a_pytree_and_is_checked():
    module = lowered(AllReduce((20, 15)), TORUS, "ring", compression=COMPRESSIONS[-1])
    plan, x = loaded(module), random_inputs(module.specs[0], TORUS)
    state = plan["step"](x, plan["init_state"]())[1]
    assert len(jax.tree.leaves(state)) == 3 + len(state.memory)
    assert_same_bits(plan["step"](x, state._asdict())[0], plan["step"](x, state)[0])
    with pytest.raises(ValueError, match=r"state\.memory must be"):
        plan["step"](x, state._replace(memory={"basis9": x}))
    with pytest.raises(ValueError, match="seed must be a whole number"):
        plan["init_state"](1.5)
    with pytest.raises(ValueError, match="float32 cannot hold"):
        plan["run"](np.full(x.shape, 1e300))


def test_bad_inputs_raise():
    run = loaded(lowered(AllReduce((2,), "int8"), Topology.torus((2,)), "ring"))["run"]
    assert run([[1, 2], [3, 4]]).tolist() == [[4, 6]] * 2
    for inputs in [1, 2, 3, 4], [[1.5, 2], [3, 4]], [[300, 2], [3, 4]]:
        with pytest.raises(ValueError, match=r"shape|cannot hold"):
            run(inputs)


def awkwardly_named():
    names = '"""; raise SystemExit #\\', "\N{GREEK SMALL LETTER ALPHA}" * 200, "'"
    module = lowered(AllReduce((9,)), Topology.torus((2, 2, 2), names=names), "torus")
    return replace(module, algorithm='"""\nraise SystemExit\r"""')


def test_names_cannot_break_out_of_comments():
    assert_agrees(awkwardly_named())
    assert numpy_plan.emit(awkwardly_named()).isascii()


def test_plans_are_clean_under_ruff_and_import_only_numpy(tmp_path):
    modules = [
        awkwardly_named(),
        *(lowered(spec, topology, "torus") for spec, topology in CASES),
        lowered(AllReduce((64,)), Topology.torus((8, 8)), "ring"),
        *(lowered(MODEL, GRID, "torus", compression=compression) for compression in COMPRESSIONS),
    ]
    for number, module in enumerate(modules):
        source = numpy_plan.emit(module)
        (tmp_path / f"plan{number}.py").write_text(source)
        imports = [
            n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Import | ast.ImportFrom)
        ]
        packages = {getattr(node, "module", node.names[0].name).split(".")[0] for node in imports}
        assert packages - sys.stdlib_module_names - {"ml_dtypes"} == {"numpy"}
    options = "--isolated", "--no-cache", "--line-length=100", str(tmp_path)
    for command in ("check", "--select=E,F,W,I,B,UP,SIM,C4,RUF"), ("format", "--diff"):
        ruff = [sys.executable, "-m", "ruff", *command, *options]
        result = subprocess.run(ruff, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout


def test_phases_are_commented_in_the_order_of_their_rounds():
    source = numpy_plan.emit(lowered(AllReduce((12,)), TORUS, "per_axis"))
    phases = [line.strip() for line in source.splitlines() if "# Rounds " in line]
    assert [phase.split(":")[1].split()[0] for phase in phases] == [
        *("ReduceScatter", "ReduceScatter", "AllGather", "AllGather")
    ]
    assert phases[0].startswith("# Rounds 1 to") and " to 10: " in phases[-1]


def test_a_pod_takes_little_more_text_than_a_cube():
    cube, pod = (
        len(numpy_plan.emit(lowered(AllReduce((2**26,)), Topology.torus(dims), "torus")))
        for dims in [(4, 4, 4), (16, 20, 28)]
    )
    assert pod < 3 * cube
