"""Schedules with a few lines of their text changed: detours through types, folds and codecs."""

import re

import numpy as np
import pytest

import schedc
from schedc import AllReduce, Schedule, Topology

pytestmark = pytest.mark.filterwarnings("ignore::schedc.SchedcWarning")
RING = Topology.torus((4,))


def written(spec, *lines):
    """An AllReduce on two chips, in which %x is the input and `swap` adds both ways."""
    body = "\n".join(lines)
    return schedc.parse(
        f"schedc 1\ntopology torus dims=[2]\nspec all_reduce shape=[2] {spec}\n"
        "program swap members=2 slots=1 {\nround 1\n0 -> 1 add 0\n1 -> 0 add 0\n}\n"
        f"main {{\n%x = input\n{body}\nreturn %y\n}}"
    )


def extremes(dtype):
    if dtype == "bool":
        return np.array([[True, False], [False, False]])
    info = np.finfo(dtype) if dtype.startswith("float") else np.iinfo(dtype)
    return np.array([[info.max, info.min], [info.max - 1, info.min]], dtype)


@pytest.mark.parametrize(
    ("dtype", "detour", "exact"),
    [
        ("bool", "bfloat16", True),
        ("uint8", "bfloat16", True),
        ("int8", "float16", True),
        ("int16", "float32", True),
        ("int32", "float64", True),
        ("uint32", "complex128", True),
        ("float32", "complex64", True),
        ("int16", "float16", False),
        ("int32", "float32", False),
        ("int64", "float64", False),
        ("float64", "complex64", False),
    ],
)
def test_a_detour_through_another_type_is_proved_just_if_it_loses_nothing(dtype, detour, exact):
    there_and_back = f"%a = cast %x dtype={detour}", f"%b = cast %a dtype={dtype}"
    reduced = "%y = all_reduce %b axes=[x] program=swap op=max"
    schedule = written(f"dtype={dtype} op=max", *there_and_back, reduced)
    verdict = schedc.verify(schedule)
    if exact:
        assert verdict and (schedule.run(extremes(dtype)) == extremes(dtype).max(0)).all()
    else:
        assert f"{detour}, which cannot hold {dtype}" in str(verdict)


@pytest.mark.parametrize(
    ("dtype", "op", "wide", "exact"),
    [
        ("int32", "sum", "float64", True),
        ("int32", "min", "float64", True),
        ("int8", "sum", "bfloat16", True),
        ("uint8", "sum", "bfloat16", False),
        ("int32", "prod", "float64", False),
    ],
)
def test_whole_numbers_may_be_combined_as_floats_that_hold_every_result(dtype, op, wide, exact):
    schedule = written(
        f"dtype={dtype} op={op}",
        f"%a = cast %x dtype={wide}",
        f"%b = all_reduce %a axes=[x] program=swap op={op}",
        "%c = cast %b dtype=int64",  # From a float, XLA would clip a sum that has to wrap.
        f"%y = cast %c dtype={dtype}",
    )
    assert bool(schedc.verify(schedule)) == exact
    x = extremes(dtype)
    assert not exact or (schedule.run(x) == getattr(x, op)(0).astype(dtype)).all()


def test_a_scaled_number_is_no_longer_whole():
    lines = "%a = cast %x dtype=float64", "%b = scale %a over=3", "%c = scale %b times=3"
    ending = "%d = cast %c dtype=int32", "%y = all_reduce %d axes=[x] program=swap"
    assert "cannot hold float64" in str(schedc.verify(written("dtype=int32", *lines, *ending)))


@pytest.mark.parametrize("rows", [2, 7])
def test_a_fold_that_multiplies_one_colour_of_a_large_mesh_is_refuted_quickly(rows):
    text = str(schedc.compile(AllReduce((2**22,)), Topology.torus((8, 8, 16)), algorithm="torus"))
    last = list(re.finditer(r"  (%\d+) = reduce_scatter (%\d+)(.*)", text))[-1]
    copies = ", ".join(["%a"] * rows)
    fault = f"%a = reduce_scatter {last[2]}{last[3]}\n%b = concat {copies}\n"
    fault += f"{last[1]} = fold %b rows={rows}"
    verdict = schedc.verify(schedc.parse(text.replace(last[0], fault)), timeout=60)
    assert verdict.counterexample.repeated == list(range(1024))


@pytest.mark.parametrize("op", ["min", "max"])
def test_no_inputs_are_given_for_a_fault_that_changes_no_value(op):
    reduced = f"%a = all_reduce %x axes=[x] program=swap op={op}"
    doubled = written(f"op={op}", reduced, "%y = add %a, %a")
    inputs = schedc.verify(doubled).counterexample.inputs
    assert (doubled.run(inputs) != getattr(inputs, op)(0)).any()
    halved = written(f"op={op}", reduced, "%b = add %a, %a", "%y = scale %b over=2")
    assert schedc.verify(halved).counterexample.inputs is None


def with_header(asked, used, **options):
    """Compiled with one compression, under the header of another."""
    texts = [
        str(schedc.compile(AllReduce((32, 32)), Topology.torus((2, 2)), algorithm="torus", **given))
        for given in ({"compression": asked, **options}, {"compression": used})
    ]
    headers = [re.search("^compression.*", text, re.M)[0] for text in texts]
    assert schedc.verify(schedc.parse(texts[0]))
    return schedc.verify(schedc.parse(texts[1].replace(headers[1], headers[0])))


@pytest.mark.parametrize(
    ("asked", "used"),
    [
        ("topk(k=2)", "topk(k=1)"),
        ("topk(k=2)", "topk(k=3)"),
        ("topk(k=256, recompress=true)", "topk(k=128, recompress=true)"),
        ("topk(fraction=0.1)", "topk(fraction=0.05)"),
        ("topk(fraction=0.01, warmup=4)", "topk(fraction=0.01)"),
        ("topk(fraction=0.01, warmup=8)", "topk(fraction=0.01, warmup=4)"),
        ("int8(block=64)", "int8(block=128)"),
        ("int8(recompress=false)", "int8"),
    ],
)
def test_a_codec_with_other_arguments_than_were_asked_for_is_refuted(asked, used):
    assert with_header(asked, used).counterexample.kind == "codec"


def test_factors_of_another_rank_are_refuted():
    options = {"algorithm": "naive", "compression": "powersgd(rank=2)"}
    header, body = str(schedc.compile(AllReduce((32, 32)), RING, **options)).split("main {")
    body = re.sub(r" : \S+", "", body).replace("rank=2", "rank=1")
    assert "has rank 1" in str(schedc.verify(schedc.parse(header + "main {" + body)))


def test_compression_along_an_axis_that_was_to_stay_exact_is_refuted():
    assert "only along x" in str(with_header("int8", "int8", compress_axes="x"))


def test_a_missing_send_blames_the_chip_whose_data_stops():
    rounds = [[schedc.Send(chip, 0, 0, 1, True)] for chip in (1, 2)]
    rounds += [[schedc.Send(0, chip, 0, 1) for chip in (1, 2, 3)]]
    fault = schedc.verify(Schedule.from_rounds(AllReduce((1,)), RING, rounds)).counterexample
    assert (fault.stops_at, fault.round, fault.missing) == (3, 1, [3])
    assert "On chip 3, the contribution of chip 3 has rested since round 1" in fault.message
