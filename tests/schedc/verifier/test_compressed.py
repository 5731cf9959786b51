import random
import re

import numpy as np
import pytest

import schedc
from schedc import AllReduce, Schedule, Topology
from schedc.testing.mutation import mutate

pytestmark = pytest.mark.filterwarnings("ignore::schedc.SchedcWarning")

TEXT = """schedc 1
topology torus dims=[3]
spec all_reduce shape=[384]
compression codec=int8 error_feedback=true
program scatter members=3 slots=1 shifts=[3] {
  round 1
    1 -> 2 add 0 encoded banked
  round 2
    2 -> 0 add 0 encoded banked
}
program gather members=3 slots=1 shifts=[3] {
  round 1
    0 -> 1 write 0
  round 2
    1 -> 2 write 0
}
main {
  %x = input
  %old = state kind=residual
  %v = add %x, %old
  %shard = reduce_scatter %v axes=[x] program=scatter codec=int8
  %payload = compress %shard codec=int8 length=128
  %all = all_gather %payload axes=[x] program=gather
  %y = decompress %all codec=int8 length=128
  %hops = error %shard
  %own = error %payload
  %placed = embed %own axes=[x]
  %new = add %hops, %placed
  keep %new kind=residual
  return %y
}
"""


def verdict_with(*edits, text=TEXT):
    for old, new in edits:
        assert old in text
        text = text.replace(old, new, 1)
    return schedc.verify(schedc.parse(text))


def test_a_lossy_op_that_nothing_uses_leaves_the_result_exact():
    text = str(schedc.compile(AllReduce((8,)), Topology.torus((2,))))
    unused = "  return", "  %unused = compress %0 codec=bf16 length=8\n  return"
    verdict = verdict_with(unused, text=text)
    assert (verdict.status, verdict.approximate) == ("proved", False)


def test_the_verdict_says_that_the_result_is_approximate():
    verdict = verdict_with()
    assert (verdict.status, verdict.identical, verdict.approximate) == ("proved", True, True)
    assert "approximate" in str(verdict)


@pytest.mark.parametrize(
    ("edit", "kind", "words"),
    [
        (("keep %new", "keep %hops"), "residual", "error of %payload is lost"),
        (("encoded banked", "encoded"), "residual", "error of %shard is lost"),
        (("reduce_scatter %v", "reduce_scatter %x"), "residual", "old residual .* is missing"),
        (("%v = add %x, %old", "%u = add %x, %old\n%v = add %u, %old"), "residual", "twice"),
        (("keep %new", "%two = add %new, %placed\nkeep %two"), "residual", "counted too often"),
        (("  keep %new kind=residual\n", ""), "residual", "lost"),
        (("%all codec=int8", "%all codec=fp8"), "codec", "in int8.* as 128 elements in fp8"),
        (("compression codec=int8", "compression codec=fp8"), "codec", "fp8 was asked for"),
    ],
    ids=[
        "the owner's residual is dropped",
        "a hop's residual is dropped",
        "the old residual is never added",
        "the old residual is added twice",
        "an error is kept twice",
        "no residual is kept",
        "a payload is decoded with the wrong codec",
        "another codec is used",
    ],
)
def test_faults_of_compression_are_refuted(edit, kind, words):
    fault = verdict_with(edit).counterexample
    assert fault.kind == kind
    assert re.search(words, str(fault))


def test_an_owner_that_keeps_its_uncompressed_shard_is_refuted():
    text = TEXT.replace("error_feedback=true", "").replace("  keep %new kind=residual\n", "")
    text = text.replace("  %old = state kind=residual\n  %v = add %x, %old\n", "").replace(
        "%v", "%x"
    )
    assert verdict_with(text=text)
    edit = "return %y", "%mine = add %y, %placed\nreturn %mine"
    fault = verdict_with(edit, text=text).counterexample
    outputs = schedc.parse(text.replace(*edit)).run(fault.inputs)
    assert (fault.kind, (outputs != outputs[0]).any()) == ("replicas", True)


@pytest.mark.parametrize(
    ("pattern", "new", "words"),
    [
        (r"(= apply) %\d+( function=orthogonalise)", r"\1 %4\2", "factor P"),
        (r"(= expand %\d+, %\d+), %\d+", r"\1, %8", "basis|factor Q"),
        (r"(keep) %\d+( kind=basis)", r"\1 %8\2", "may differ between chips"),
        (r"(keep) %\d+( kind=residual)", r"\1 %1\2", "lost"),
    ],
)
def test_powersgd_needs_both_sums_a_shared_basis_and_its_residual(pattern, new, words):
    spec, topology = AllReduce((12, 12)), Topology.torus((3,))
    text = str(schedc.compile(spec, topology, algorithm="ring", compression="powersgd(rank=1)"))
    broken = re.sub(pattern, new, text)
    assert re.search(words, str(schedc.verify(schedc.parse(broken)).counterexample))


def behaves(schedule):
    """Close to the sum, the same on all chips, and with nothing lost over two steps."""
    inputs = np.random.default_rng(0).normal(size=(2, 6, schedule.spec.size)).astype("float32")
    state, sent = schedule.init_state(), 0
    for step in inputs:
        outputs, state = schedule.step(step, state)
        if (outputs != outputs[0]).any() or not np.allclose(outputs, step.sum(0), atol=0.2):
            return False
        sent = sent + outputs[0]
    return np.allclose(sent + state.residual.sum(0), inputs.sum((0, 1)), rtol=0, atol=1e-5)


@pytest.mark.parametrize("recompress", ["true", "false"])
@pytest.mark.parametrize("axes", [None, pytest.param("y", marks=pytest.mark.slow)])
def test_no_mutant_that_misbehaves_is_proved(recompress, axes):
    schedule = schedc.compile(
        AllReduce((190,)),
        Topology.torus((2, 3), wrap=(True, recompress == "true")),
        algorithm="torus",
        compression=f"int8(block=4, recompress={recompress})",
        error_feedback=True,
        compress_axes=axes,
    )
    assert behaves(schedule)
    for seed in range(25):
        mutant = Schedule(mutate(schedule._module, random.Random(seed)))
        verdict = schedc.verify(mutant)
        assert verdict.status != "unknown"
        assert not verdict or behaves(mutant), str(mutant)


@pytest.mark.parametrize(
    ("dims", "spec"),
    [
        ((2, 3, 4, 5), schedc.ReduceScatter((120, 2268), axes=("z", "w", "y", "x"))),
        ((2, 4, 4, 4), schedc.ReduceScatter((128, 6144), axes=("z", "x", "w", "y"))),
    ],
    ids=str,
)
def test_colours_that_cut_across_the_shards_of_a_compressed_axis_are_proved_quickly(dims, spec):
    options = {"algorithm": "torus", "compression": "sign", "compress_axes": "x", "timeout": 20}
    assert schedc.verify(schedc.compile(spec, Topology.torus(dims), **options), 20).approximate
