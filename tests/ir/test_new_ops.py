"""An op that is added and not handled fails mypy wherever ops get their meaning."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from schedc.ir import ops

ROOT = Path(__file__).parents[2]
NEW_OPS = """
class Reverse(_Op, opcode="reverse"):
    pass


class Scan(_Collective, opcode="scan"):
    pass


"""
EVERY_OP = {
    "ir/inference.py",
    "backends/interpreter/plan.py",
    "backends/ppermute/scope.py",
    "verifier/symbolic/element_paths.py",
}
MUST_KNOW = {
    "Reverse": {*EVERY_OP, "verifier/concrete/element_history.py", "reports/page/holdings.py"},
    "Scan": {*EVERY_OP, "verifier/tables/lemmas.py", "ir/ops.py"},
}


@pytest.fixture(scope="module")
def complaints(tmp_path_factory):
    """mypy's errors, as (file, message), about the package with two more ops."""
    source = Path(ops.__file__).read_text()
    source = source.replace("\nSource = ", f"{NEW_OPS}Source = ")
    source = source.replace("\nRearranging = ", "\nRearranging = Reverse | ")
    source = source.replace("\nCollective = ", "\nCollective = Scan | ")
    shadow = tmp_path_factory.mktemp("new_ops") / "ops.py"
    shadow.write_text(source)
    # Without the types of jax and numpy, mypy takes a few seconds.
    quick = "--no-site-packages", "--ignore-missing-imports", f"--cache-dir={shadow.parent}"
    command = "mypy", "--output=json", *quick, "--shadow-file", "schedc/ir/ops.py", shadow
    run = subprocess.run([sys.executable, "-m", *command], cwd=ROOT, capture_output=True, text=True)
    errors = map(json.loads, run.stdout.splitlines())
    return [(error["file"].removeprefix("schedc/"), error["message"]) for error in errors]


@pytest.mark.slow
@pytest.mark.parametrize("op", MUST_KNOW)
def test_mypy_names_every_file_that_must_learn_a_new_op(complaints, op):
    assert MUST_KNOW[op] <= {file for file, message in complaints if op in message}


def test_every_op_class_is_in_the_union():
    classes = {cls for cls in vars(ops).values() if getattr(cls, "opcode", None)}
    assert classes == set(ops.OPS.values())
