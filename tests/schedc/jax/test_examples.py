import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from meshes import collectives, mesh_of

import schedc

EXAMPLES = Path(__file__).parents[3] / "examples"


def printed_rows(example, capsys):
    runpy.run_path(str(EXAMPLES / example), run_name="__main__")
    return [line.split() for line in capsys.readouterr().out.splitlines()[1:]]


@pytest.mark.slow
def test_linear_regression_prints_the_known_losses_and_true_bytes(capsys):
    found = [[*map(float, row[-4:])] for row in printed_rows("linear_regression.py", capsys)[:3]]
    # Each of 8 workers, in 60 steps, sends 14 shards of 13 floats or 7 payloads of 80 bytes.
    dense, sparse = [48000, 480 * 14 * 52], [4800, 480 * 7 * 80]
    expected = [[0.247179] * 2 + dense, [0.246605] * 2 + sparse, [12.390879] * 2 + sparse]
    np.testing.assert_allclose(found, expected, rtol=5e-6)


@pytest.mark.slow
def test_the_custom_codec_beats_int8_on_heavy_tails_in_both_backends(capsys):
    rows = printed_rows("custom_codec.py", capsys)
    int8, mulaw = (np.array([float(cell.rstrip("%")) for cell in row[-2:]]) for row in rows)
    assert (mulaw > 0).all() and (mulaw < int8).all()


@pytest.mark.slow
def test_digits_trains_as_well_with_one_percent_of_the_gradients():
    # With no error feedback, or no communication, the loss stays above 0.2.
    accuracy, loss = runpy.run_path(str(EXAMPLES / "digits.py"))["train"]("topk(fraction=0.01)", 1)
    assert accuracy >= 96.5
    assert loss < 0.09


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("dense", {("all-reduce", "f32")}),
        ("int8", {("collective-permute", "u8")}),
        ("topk(fraction=0.01)", {("collective-permute", "u8")}),
        ("powersgd(rank=2)", {("collective-permute", "f32")}),
    ],
)
@pytest.mark.slow
def test_the_digits_step_holds_no_other_all_reduce(method, expected):
    digits, mesh = runpy.run_path(str(EXAMPLES / "digits.py")), mesh_of(data=8)
    tx = digits["optimiser"](method, mesh, 0)
    params = digits["first_params"](np.random.default_rng(0))
    state, batch = tx.init(params), (np.zeros((128, 64), "float32"), np.zeros(128, "int32"))
    found = collectives(digits["make_step"](tx, mesh, state, local=False), params, state, batch)
    assert {(opcode, result.lstrip("(").split("[")[0]) for opcode, result in found} == expected
    assert method != "dense" or len(found) == 1


@pytest.mark.slow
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


@pytest.mark.parametrize("wrong", [False, True])
@pytest.mark.slow
def test_the_slice_example_tries_a_kernel_before_it_times_one(wrong, monkeypatch, capsys):
    if wrong:
        monkeypatch.setattr(schedc.Schedule, "to_jax", lambda *_, **__: jax.jit(lambda x: 2 * x))
    monkeypatch.setattr(
        sys, "argv", ["on_a_slice.py", "--topology", "v5e:1x2", "--backend", "pallas"]
    )
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(EXAMPLES / "on_a_slice.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert (ended.value.code, printed.count("kernel: right")) == ((1, 0) if wrong else (0, 2))
    assert "measured ms" not in printed
