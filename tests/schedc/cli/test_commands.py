"""`schedc verify`, `opt`, `explain` and `compare`."""

from types import SimpleNamespace

import gallery
import numpy as np
import pytest
import z3
from shell import ok, refusal, run

import schedc


@pytest.mark.parametrize("command", ["verify", "explain"])
def test_the_exit_status_is_the_verdict(command):
    assert "proved: every chip" in ok(f"{command} ring.sched").out
    wrong = run(f"{command} wrong.sched")
    assert wrong.status == 1
    assert "refuted" in wrong.out
    late = run(f"{command} ring.sched --timeout 1ns")
    assert late.status == 1
    assert "unknown" in late.out


def test_a_proof_that_runs_out_of_time_fails_compile_with_1_and_writes_nothing(folder):
    result = run("compile -t 3 --shape 3 --timeout 1ns -o out.sched")
    assert (result.status, result.out) == (1, "")
    assert not (folder / "out.sched").exists()


def test_a_counterexample_as_json():
    # The send of element 1 from chip 0 to chip 1 is dropped, with chip 2's share in it.
    fault = run("verify wrong.sched --json").json["counterexample"]
    assert (fault["element"], fault["missing"], fault["repeated"]) == (1, [0, 2], [])


def test_the_smtlib_script_is_unsatisfiable_in_a_fresh_solver(folder):
    ok("verify ring.sched --smtlib proof.smt2")
    context = z3.Context()
    answers = z3.Z3_eval_smtlib2_string(context.ref(), (folder / "proof.smt2").read_text())
    assert set(answers.split()) == {"unsat"}


def test_a_wrong_schedule_leaves_no_script_that_could_pass_for_a_proof(folder):
    assert "no proof to write" in run("verify wrong.sched --smtlib proof.smt2").err
    assert not (folder / "proof.smt2").exists()


def test_xml_takes_a_payload_and_a_topology():
    gallery.schedule("ring").save("ring.xml")
    ok("verify ring.xml")
    data = ok("explain ring.xml -t 3 --latency 0 --shape 300 --dtype bf16 --json").json
    assert data["cost"]["seconds"] == pytest.approx(4 * 200 / 90e9)
    assert run("verify ring.xml -t 3 --without-link 0-1").status == 1
    assert "are for XML" in refusal("verify ring.sched -t 3")
    assert "give it with -t" in refusal("verify ring.xml --latency 0")


def test_broken_text_is_named_with_its_line_and_column(folder):
    (folder / "bad.sched").write_text("schedc 1\ntopology toros dims=[3]\n")
    assert "bad.sched, line 2, column 10" in refusal("verify bad.sched")
    assert "standard input, line 1" in refusal("opt", stdin=b"\xff\x00")


def test_opt_runs_passes_in_order_through_pipes(folder):
    start = str(gallery.schedule("unlowered"))
    halfway = ok("opt --pass canonicalise --pass decompose --algorithm torus", stdin=start).out
    assert "reduce_scatter" in halfway
    assert "program" not in halfway
    ok("opt - -p lower,simplify,schedule -o done.sched", stdin=halfway.encode("utf-16"))
    spec, topology = gallery.schedule("unlowered").spec, gallery.schedule("unlowered").topology
    expected = str(schedc.compile(spec, topology, algorithm="torus"))
    assert (folder / "done.sched").read_text() == expected
    assert ok("opt -p all --algorithm torus", stdin=start).out == expected
    assert ok("opt -p ALL --algorithm auto", stdin=start).out == str(schedc.compile(spec, topology))
    assert "did you mean 'simplify'" in refusal("opt ring.sched -p simplfy")


@pytest.mark.parametrize(
    "line",
    [
        "opt ring.sched -o ring.sched",
        "opt ring.sched -o link",
        "verify link --smtlib ./ring.sched",
        "explain ring.sched --html ring.sched",
        "run ring.sched -i x.npy -o x.npy",
        "compile -t net.xml --shape 4 -o net.xml",
    ],
)
def test_no_output_replaces_an_input(folder, line):
    (folder / "link").symlink_to("ring.sched")
    (folder / "net.xml").write_text("0 1\n")
    np.save("x.npy", np.ones((3, 3)))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert "also an input" in refusal(line)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_explain_writes_the_page_of_a_wrong_schedule_too(folder):
    assert run("explain wrong.sched --html page.html").status == 1
    assert "refuted, wrong result" in (folder / "page.html").read_text(encoding="utf-8")


def test_explain_adds_the_tpu_compiler_s_figures(monkeypatch):
    assert "is no TPU slice" in refusal("explain ring.sched --tpu")

    def compiler(schedule, native):
        return SimpleNamespace(collectives="all-gather" if native else "permute", hlo="long text")

    monkeypatch.setattr(schedc.tpu, "compile_for_tpu", compiler)
    assert "permute" in ok("explain ring.sched --tpu").out
    assert ok("explain ring.sched --tpu --native --json").json["tpu"] == {
        "collectives": "all-gather"
    }
    assert "only a proved schedule" in run("explain wrong.sched --tpu").err


def test_compare_answers_for_a_step_of_training():
    line = "compare -t 4 --latency 0 --bandwidth 1.5GB/s --algorithms ring --codecs bf16"
    line += " --sizes 4kB --size 1GB --compute 0.5s -H 10"
    words = " ".join(ok(line).out.split())
    assert "Compression pays: at best, bf16 saves 25.0%" in words
    assert "Local SGD at H = 10 saves 45.0%" in words
    data = ok(f"{line} --json").json
    assert data["sizes"] == [4000, 10**9]
    assert data["algorithms"][0]["seconds"] == pytest.approx([4e-6, 1])


def test_compare_gives_advice_for_each_codec_and_its_caveats_once():
    line = "compare -t v5e:2x2 --algorithms ring --codecs bf16,int8 --sizes 1MiB --compute 1ms"
    words = " ".join(ok(line).out.split())
    assert words.count("at 256 MiB: Use ") == 3
    assert words.count("No kernel has run on hardware") == 1


def test_compare_by_default_takes_every_algorithm_and_the_codecs_that_apply():
    data = ok("compare -t 2 --collective all_gather --sizes 1KiB,1MiB --json").json
    assert [curve["name"] for curve in data["algorithms"]] == schedc.algorithms()[:-1]
    assert "int8" in [curve["name"] for curve in data["codecs"]]
    assert ok("compare -t 2 --dtype int32 --sizes 1KiB --json").json["codecs"] == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("arguments", "start"),
    [
        ("-t 3 --plot out.png", b"\x89PNG"),
        pytest.param("-t 1 --plot out.pdf", b"%PDF", marks=pytest.mark.slow),
        (r"-t 3 --sizes 1MB --names '$\no$' --axes '$\no$' --plot out.svg", b"<?xml"),
    ],
)
def test_compare_plots(folder, arguments, start):
    ok(f"compare --algorithms naive,torus --codecs int8 {arguments}")
    assert (folder / arguments.split()[-1]).read_bytes().startswith(start)


def test_compare_takes_auto_and_names_as_people_type_them():
    line = "compare -t 4x4 --algorithms Auto,Per-Axis --sizes 1KiB --codecs none --json"
    best, plain = ok(line).json["algorithms"]
    assert (best["name"], best["algorithm"], plain["name"]) == ("auto", ["low_latency"], "per_axis")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--plot out.gif", ".png"),
        ("--algorithms rign", "did you mean 'ring'"),
        ("--dtype int32 --codecs int8", "compresses floats"),
        ("--compress-axes w", "axis 'w'"),
        ("--sizes 0", "above 0"),
        ("-H 4", "--compute"),
        ("--size 1MB --compute 1ms -H 0", "at least 1"),
        ("--without-links 0-1,0-2", "cut into 2 parts"),
    ],
)
def test_compare_refuses_bad_input(arguments, words):
    assert words in refusal(f"compare -t 3 {arguments}")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("compile -t 3 --shape 3 -o - --html -", "two outputs cannot share"),
        ("explain ring.sched --json --html -", "--json and an output cannot share"),
        ("verify ring.sched --json --smtlib -", "--json and an output cannot share"),
        ("compile -t 3 --shape 3 --axes ''", "--axes: cannot read '' as axes"),
    ],
)
def test_what_would_be_lost_in_silence_is_refused(line, words):
    assert words in refusal(line)
