"""The source itself. To renew the golden files, run this file as a script."""

import ast
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from schedc import AllReduce, Topology, compile
from schedc.backends.ppermute import emit, scope
from schedc.backends.pysource.function_text import definitions_in, names_in

GOLDEN = Path(__file__).with_name("golden")


def examples():
    half_wrapped = Topology.torus((3, 2), wrap=(True, False))
    mean = AllReduce((48, 128), op="mean")
    lossy = {"compression": "int8", "error_feedback": True}
    return {
        "torus": compile(AllReduce((12, 1024)), Topology.torus((3,)), algorithm="torus"),
        "int8": compile(mean, half_wrapped, algorithm="per_axis", **lossy),
        "loop": compile(AllReduce((64, 1024), "bf16"), Topology.torus((32,)), algorithm="ring"),
    }


def own_part(source):
    """What precedes the copy of the runtime."""
    return source.split("\n\ndef make_mesh(")[0]


@pytest.mark.parametrize("name", ["torus", "int8", "loop"])
def test_the_text_is_the_golden_one(name):
    assert own_part(examples()[name].emit("jax")) == (GOLDEN / f"{name}.py").read_text()


def test_the_text_passes_ruff(tmp_path):
    broken = Topology.torus((3, 3), latency=1e-12).without_chips([4])
    tensors = [AllReduce((64, 64)), AllReduce((5,)), AllReduce((), "float16")]
    schedules = [
        *examples().values(),
        compile(AllReduce((999,)), broken, algorithm="trees"),
        compile(AllReduce((2**20,)), Topology.torus((20, 3, 4)), algorithm="torus"),
        compile(tensors, Topology.torus((2, 2)), compression="powersgd(rank=1, start=2)"),
        compile(tensors, Topology.torus((2, 2)), compression="qsgd(recompress=true)"),
    ]
    sources = [schedule.emit("jax") for schedule in schedules]
    sources += [schedule.emit("jax", native=True) for schedule in examples().values()]
    for compression in None, "int8":
        options = {"backend": "pallas", "compression": compression}
        sources.append(compile(AllReduce((2**16,), op="mean"), "v5e:2x2", **options).emit("pallas"))
    for number, source in enumerate(sources):
        (tmp_path / f"module{number}.py").write_text(source)
    for command in ["check", "--select=E,F,W,I,B,UP,SIM,C4,RUF,PIE"], ["format", "--diff"]:
        options = ["--isolated", "--no-cache", "--line-length=100", "--target-version=py311"]
        ruff = [sys.executable, "-m", "ruff", *command, *options, str(tmp_path)]
        assert subprocess.run(ruff).returncode == 0


def test_a_module_carries_only_the_runtime_that_it_uses():
    tree = ast.parse(examples()["torus"].emit("jax"))
    defined = {node.name for node in tree.body if hasattr(node, "name")}
    assert {"Ring", "Shards"} <= defined
    assert not defined & {"Exchange", "Coder", "State", "all_gather"}
    assert {"Exchange", "Coder", "State", "all_gather"} <= set(definitions_in(*scope.RUNTIME))


ALONE = """
import sys
sys.modules["schedc"] = None
import numpy as np, emitted
x = np.ones((6, 48, 128), "float32")
y, state = emitted.build(emitted.make_mesh())(x, emitted.init_state())
assert np.allclose(y, 1) and state.step.tolist() == [1] * 6
"""


@pytest.mark.slow
def test_a_module_runs_in_a_process_without_schedc(tmp_path):
    source = examples()["int8"].emit("jax")
    imports = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Import | ast.ImportFrom)]
    packages = {getattr(node, "module", node.names[0].name).split(".")[0] for node in imports}
    assert packages - sys.stdlib_module_names == {"jax", "numpy"}
    (tmp_path / "emitted.py").write_text(source)
    subprocess.run([sys.executable, "-c", ALONE], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    "names", [('"""+exit()+"""', "\\"), ("a b", "a-b"), ("é", "'), exit(), ('"), ("class", "{0}")]
)
def test_users_names_stay_inside_strings_and_comments(names):
    from emitted import assert_runs_as_interpreted

    topology = Topology.torus((2, 2), names=names)
    module = compile(AllReduce((8,)), topology, algorithm="per_axis")._module
    module = replace(module, algorithm=f"{names[0]}\nexit()\r\\")
    assert "exit" not in names_in(emit(module))
    assert_runs_as_interpreted(module)


EMIT = """
import schedc
mesh = schedc.Topology.torus((3, 3), latency=1e-12).without_links([(0, 1)])
print(schedc.compile(schedc.AllReduce((9999,)), mesh, compression="qsgd").emit("jax"))
"""


@pytest.mark.slow
def test_every_host_writes_the_same_text_without_importing_jax():
    command = [sys.executable, "-c", EMIT + "import sys; assert 'jax' not in sys.modules"]
    texts = {
        subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": s}) for s in "12"
    }
    assert len(texts) == 1


if __name__ == "__main__":
    for name, schedule in examples().items():
        (GOLDEN / f"{name}.py").write_text(own_part(schedule.emit("jax")))
