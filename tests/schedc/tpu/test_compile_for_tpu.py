"""A script stands in for the TPU compiler here. `make tpu-check` runs the real one."""

import importlib.util
import json
import os
import shutil

import pytest

from schedc import AllReduce, SchedcError, Topology, compile, tpu
from schedc.tpu import compile_for_tpu

HLO = """
ENTRY %main (x: f32[1,256]) -> f32[1,256] {
  %a = (f32[8,16]{1,0:T(8,128)S(1)}, f32[8,16]{1,0}, u32[]{:S(2)}, u32[]{:S(2)}) \
collective-permute-start(%x), channel_id=1, source_target_pairs={{0,1},{1,0}}
  %b = (u8[64]{0}, u8[64]{0}, u32[], u32[]) collective-permute-start(%y), \
source_target_pairs={{0,PARTNER}}, metadata={op_name="ppermute"}
  %c = f32[8,16]{1,0} collective-permute-done(%a)
  %d = u8[64]{0} collective-permute-done(%b)
  %e = u8[64]{0} collective-permute(%d), source_target_pairs={{2,3}}
  ROOT %f = (bf16[2]{0}, bf16[2]{0}) all-to-all(%g, %h), replica_groups={{0,1},{2,3}}
}
"""
STAND_IN = """
import json, os, sys
from pathlib import Path
here = Path(__file__).parent
seen = {"request": json.load(sys.stdin), "env": dict(os.environ)}
(here / "seen.json").write_text(json.dumps(seen))
Path(sys.argv[1]).write_text((here / "answer.json").read_text())
"""


def schedule(topology=None):
    return compile(AllReduce((256,)), topology or Topology.tpu("v5e:2x2"), algorithm="per_axis")


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    """Installs a stand-in, and returns a function that reads what it was given."""

    def install(script=STAND_IN, partner=2):
        answer = {"seconds": 2, "accessed": 10240, "scratch": 512}
        answer["hlo"] = HLO.replace("PARTNER", str(partner))
        answer["places"] = [(0, 0, 0, 0), (0, 0, 1, 0), (0, 1, 0, 0), (0, 1, 1, 0)]
        (tmp_path / "answer.json").write_text(json.dumps(answer))
        (tmp_path / "child.py").write_text(script)
        (tmp_path / "libtpu.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(tpu, "CHILD", tmp_path / "child.py")
        return lambda: json.loads((tmp_path / "seen.json").read_text())

    return install


def test_the_figures_come_from_the_hlo(compiler):
    compiler()
    report = compile_for_tpu(schedule())
    assert report.collectives == {"collective-permute": 3, "all-to-all": 1}
    assert report.permutes_in_flight == 2
    assert report.wire_types == ("f32", "u8", "bf16")
    assert (report.traffic, report.scratch) == (10, 0.5)
    assert report.net_traffic == 10 - 2 * (512 + 64) / 1024
    assert report.neighbours_only
    assert "compiled, not run" in str(report)


def test_a_pair_across_a_diagonal_is_noticed(compiler):
    compiler(partner=3)
    assert "some are routed" in str(compile_for_tpu(schedule()))


def test_the_child_never_asks_the_metadata_server(compiler, monkeypatch):
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "0")
    seen, two_slices = compiler(), schedule(Topology.tpu("v5e:2x2", slices=2))
    compile_for_tpu(two_slices, native=True)
    assert seen()["env"]["TPU_SKIP_MDS_QUERY"] == "1"
    assert (seen()["request"]["name"], seen()["request"]["slices"]) == ("v5e:2x2", 2)
    assert seen()["request"]["source"] == two_slices.emit("jax", native=True)


def test_the_child_runs_under_whichever_unshare_is_allowed(compiler, monkeypatch, tmp_path):
    unshare = tmp_path / "unshare"
    unshare.write_text('#!/bin/sh\n[ "$1" = -rn ] || exit 1\nshift\nUNSHARED=yes exec "$@"\n')
    unshare.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    seen = compiler()
    compile_for_tpu(schedule())
    assert seen()["env"]["UNSHARED"] == "yes"
    monkeypatch.setattr(shutil, "which", lambda _: None)
    compile_for_tpu(schedule())
    assert "UNSHARED" not in seen()["env"]


def test_a_failing_compiler_is_quoted(compiler):
    compiler("raise MemoryError('out of HBM')")
    with pytest.raises(SchedcError, match=r"(?s)failed for v5e:2x2.*out of HBM"):
        compile_for_tpu(schedule())


def test_a_missing_libtpu_is_named(monkeypatch):
    proved = schedule()
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(SchedcError, match=r"not installed.*jax\[tpu\]"):
        compile_for_tpu(proved)


def test_a_topology_that_is_no_slice_is_refused():
    with pytest.raises(SchedcError, match="2x2 torus is no TPU slice"):
        compile_for_tpu(schedule(Topology.torus((2, 2))))


def test_a_large_v5e_slice_that_lacks_a_chip_is_refused_with_the_reason(compiler):
    compiler()
    spec = AllReduce((256,))
    with pytest.raises(SchedcError, match="v5e slice of 32 or more chips"):
        compile_for_tpu(compile(spec, Topology.tpu("v5e:4x8").without_chips([20])))
    assert compile_for_tpu(compile(spec, Topology.tpu("v5e:4x4").without_chips([5])))


def test_a_kernel_goes_to_the_compiler_as_pallas(compiler):
    seen = compiler()
    spec, topology = AllReduce((2**20,)), Topology.tpu("v5e:2x2")
    report = compile_for_tpu(compile(spec, topology, backend="pallas", compression="int8"))
    assert "pl.pallas_call(" in seen()["request"]["source"]
    assert report.wire_types[0] == "s8"
