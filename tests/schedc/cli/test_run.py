"""`schedc run`."""

import re

import gallery
import ml_dtypes
import numpy as np
import pytest
from shell import ok, refusal, run
from sweeps import sweep

WORKED = "[[1,2,3],[3,2,1],[5,3,1]]"


def test_the_trace_of_the_worked_example():
    ok("compile -t 3 --shape 3 --op mean --algorithm ring -o mean.sched")
    out = ok(f"run mean.sched --trace --input {WORKED}").out
    titles, bodies = re.findall(r"(?m)^\w.*", out), re.split(r"(?m)^\w.*\n", out)[1:]
    assert titles == ["start", "round 1", "round 2", "round 3", "round 4", "output"]
    assert bodies[1].splitlines() == [
        "  chip 0  [1, 5, 3]  sent element 2 to chip 1, which added it",
        "  chip 1  [3, 2, 4]  sent element 0 to chip 2, which added it",
        "  chip 2  [8, 3, 1]  sent element 1 to chip 0, which added it",
    ]
    assert re.findall(r"\[.*\]", bodies[2]) == ["[9, 5, 3]", "[3, 7, 4]", "[8, 3, 5]"]
    assert bodies[4].count("[9, 7, 5]") == bodies[5].count("[3, 2.33, 1.67]") == 3


@sweep("name", sorted(set(gallery.STATUS) - {"pod", "twisted"}))
def test_every_kind_of_schedule_is_traced_on_made_up_inputs(name):
    status, out, _ = run("run - --trace", stdin=str(gallery.schedule(name)))
    assert status == (name not in gallery.PROVED)
    assert "\noutput" in out
    assert all(line.isprintable() and len(line) < 400 for line in out.split("\n"))


def test_made_up_inputs_are_reported_with_their_sum():
    data = ok("run ring.sched --json --trace").json
    assert data["outputs"] == [np.sum(data["inputs"], axis=0).tolist()] * 3
    assert data["trace"][-1]["buffers"] == data["outputs"]
    assert ok("run ring.sched --json --seed 1").json["inputs"] != data["inputs"]


def test_json_stays_valid_with_nan_and_complex_numbers():
    ok("compile -t 2 --shape 1 --dtype complex64 -o c.sched")
    np.save("x.npy", np.array([[1 + 2j], [complex("inf")]], "complex64"))
    assert ok("run c.sched -i x.npy --json").json["outputs"][0] == [["inf", 2]]


def test_chips_are_shown_by_their_own_numbers():
    gallery.schedule("failures").save("f.sched")
    assert re.findall(r"chip \d", ok("run f.sched --chips 8").out) == ["chip 8"] * 2
    assert "chip 4 is not a live chip" in refusal("run f.sched --chips 3-5")


@pytest.mark.parametrize("dtype", ["float32", "int8", "bfloat16"])
def test_npy_in_and_out(dtype):
    x = np.arange(-6, 6).reshape(3, 2, 2)
    np.save("x.npy", x.astype(getattr(ml_dtypes, dtype, dtype)))
    ok(f"compile -t 3 --shape 2x2 --dtype {dtype} -o s.sched")
    ok("run s.sched --input x.npy --output y.npy")
    y = np.load("y.npy")
    assert y.dtype == ("float32" if dtype == "bfloat16" else dtype)
    assert y.tolist() == [x.sum(0).tolist()] * 3


def test_a_list_of_tensors_travels_in_an_npz():
    xs = [np.full((2, n), n, "float32") for n in range(1, 13)]
    np.savez("x.npz", *xs)
    ok("compile -t 2 -o s.sched " + " ".join(f"--shape {n}" for n in range(1, 13)))
    ok("run s.sched -i x.npz -o y.npz")
    with np.load("y.npz") as ys:
        assert [y.tolist() for y in ys.values()] == [(2 * x).tolist() for x in xs]
    assert "end it in .npz" in refusal("run s.sched -i x.npz -o y.npy")
    assert "1, not 12" in refusal("run ring.sched -i x.npz")


def test_a_wrong_schedule_runs_and_says_that_it_is_wrong():
    result = run(f"run wrong.sched -i {WORKED} -o y.npy")
    assert result.status == 1
    assert "refuted" in result.err
    assert np.load("y.npy").tolist() != [[9, 7, 5]] * 3


class Bomb:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_pickles_are_never_loaded(folder):
    np.save("x.npy", np.array([Bomb()]), allow_pickle=True)
    assert "pickled objects are never read" in refusal("run ring.sched -i x.npy")
    assert not (folder / "unpickled").exists()


@pytest.mark.parametrize("length", [0, 3, 40, 140])
@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_a_truncated_array_is_refused(folder, name, length):
    (np.save if name == "x.npy" else np.savez)(name, np.ones((3, 3)))
    (folder / name).write_bytes((folder / name).read_bytes()[:length])
    assert "not a whole .npy or .npz" in refusal(f"run ring.sched -i {name}")


@pytest.mark.parametrize(
    ("source", "words"),
    [("[1,2,3]", "shape (3, 3)"), ("[[1,2", "as JSON"), ("absent.npy", "No such file")],
)
def test_bad_inputs_name_the_cause(source, words):
    assert words in refusal(f"run ring.sched -i {source}")


def test_inputs_too_large_to_make_up_are_refused_at_once():
    gallery.schedule("pod").save("pod.sched")
    assert "give --input" in refusal("run pod.sched")
