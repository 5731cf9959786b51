import runpy
import sys
from pathlib import Path

import jax
import pytest

import schedc

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_digits_trains_as_well_with_one_percent_of_the_gradients():
    # With no error feedback, or no communication, the loss stays above 0.2.
    accuracy, loss = runpy.run_path(str(EXAMPLES / "digits.py"))["train"]("topk(fraction=0.01)", 1)
    assert accuracy >= 96.5
    assert loss < 0.09


@pytest.mark.parametrize("wrong", [False, True])
def test_the_command_for_a_slice_tells_right_values_from_wrong(wrong, monkeypatch, capsys):
    if wrong:
        monkeypatch.setattr(schedc.Schedule, "to_jax", lambda *_, **__: jax.jit(lambda x: 4 * x))
    arguments = "--topology", "v5e-4", "--algorithm", "per_axis", "--mib", "0.02"
    monkeypatch.setattr(sys, "argv", ["on_a_slice.py", *arguments])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(EXAMPLES / "on_a_slice.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert (ended.value.code, printed.count("WRONG")) == ((1, 4) if wrong else (0, 0))
    assert "the times mean nothing" in printed
