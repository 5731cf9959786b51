"""The names, defaults and arguments of the built-in codecs."""

import math
from dataclasses import InitVar, dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
import plugins
import pytest

import schedc
from schedc.codecs import QSGD, Codec, Int8, PowerSGD, TopK, register
from schedc.ir.codec import require_storable, resolve
from schedc.support.errors import SchedcError


@pytest.mark.parametrize(
    ("name", "recompress", "feedback"),
    [
        *((name, True, False) for name in ("bf16", "fp8", "int8", "int4")),
        *((name, False, False) for name in ("qsgd", "terngrad")),
        *((name, False, True) for name in ("sign", "topk")),
        ("powersgd", None, True),
    ],
)
def test_defaults_and_text_round_trip(name, recompress, feedback):
    codec = resolve(name)
    assert (getattr(codec, "recompress", None), codec.error_feedback) == (recompress, feedback)
    assert resolve(str(codec)) == codec


def test_numpy_numbers_print_as_plain_ones():
    for codec in Int8(np.int64(32)), TopK(fraction=np.float32(0.5)), PowerSGD(np.int32(2)):
        assert resolve(str(codec)) == codec


def test_the_main_argument_comes_first():
    assert (Int8(32).block, QSGD(7).levels, TopK(5).k, PowerSGD(2).rank) == (32, 7, 5, 2)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("topk(k=0)", "k must be a whole number of at least 1, not 0"),
        ("topk(k=0.01)", "k must be a whole number"),
        ("topk(fraction=0)", "fraction must be a finite number, above zero"),
        ("topk(fraction=5)", "at most 1, not 5"),
        ("topk(fraction=half)", "fraction must be"),
        ("topk(k=1, fraction=0.5)", "give one"),
        ("topk(k=1, warmup=4)", "give fraction"),
        ("topk(momentum=1)", "below 1"),
        ("topk(warmup=-1)", "warmup must be"),
        ("powersgd(rank=-1)", "rank must be a whole number of at least 1, not -1"),
        ("powersgd(start=-1)", "start must be"),
        ("powersgd(recompress=true)", "unknown powersgd argument"),
        ("int8(block=0)", "block must be"),
        ("int8(block=1000000000000000000000000)", "past the limit"),
        ("bf16(recompress=no)", "true or false"),
        ("qsgd(levels=0)", "levels must be"),
        ("qsgd(levels=40000)", "at most 32767"),
        ("qsgd(norm=l1)", "unknown norm"),
    ],
)
def test_bad_arguments_are_refused(text, words):
    with pytest.raises(SchedcError, match=words):
        resolve(text)


def test_feedback_is_objected_to_only_where_it_diverges():
    for text in "terngrad(recompress=true)", "qsgd(levels=1)", "qsgd(norm=l2)":
        assert "error_feedback" in resolve(text).feedback_objection()
    for text in "terngrad", "qsgd(recompress=true)", "sign(recompress=true)", "int4":
        assert resolve(text).feedback_objection() is None


def test_recompressing_divides_k_among_the_chunks():
    assert TopK(k=80).for_chunk(125, 1000).k == 10
    assert TopK(k=2).for_chunk(125, 1000).k == 1
    assert TopK(fraction=0.08).for_chunk(125, 1000).payload_bytes(125) == 80


def test_warm_up_passes_through_the_densities_above_the_last():
    def stages(**arguments):
        return [(step, codec.fraction) for step, codec in TopK(**arguments).warmup_stages()]

    assert stages(fraction=0.001, warmup=8) == [(2, 0.25), (4, 0.0625), (6, 1 / 64), (8, 1 / 256)]
    assert stages(fraction=0.05, warmup=5) == [(2, 0.25), (5, 0.0625)]
    assert stages(fraction=0.001, warmup=1) == [(1, 0.25)]
    assert stages(fraction=0.5, warmup=8) == stages(fraction=0.001) == []
    assert PowerSGD(start=3).warmup_stages() == ((3, None),)


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Stepped(Codec):
    """Whole numbers of a step, which is the last number in `steps`, or 1 for None and inf."""

    steps: Any = 0.125
    block: int | None = None
    step: float = field(init=False)

    name = "stepped"

    def __post_init__(self):
        last = float(np.ravel(math.inf if self.steps is None else self.steps)[-1])
        object.__setattr__(self, "step", last if math.isfinite(last) else 1.0)

    def encode(self, xp, x, noise):
        return xp.floor(x / self.step).astype("uint8")

    def decode(self, xp, payload, length):
        return payload.astype("float32") * self.step


@pytest.mark.parametrize(
    ("steps", "wanted"),
    [
        (None, 2),
        (-math.inf, 2),
        (math.nan, 2),
        (np.float32(0.5), 3),
        ([1, 0.25], 3.5),
        ((True, np.float64(0.5)), 3),
        (np.linspace(1, 0.25, 2000, dtype="float32"), 3.5),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_users_arguments_reach_the_run_the_file_and_the_emitted_code(steps, wanted, tmp_path):
    spec, x = schedc.AllReduce((8,)), np.full((2, 8), 1.875, "float32")
    with plugins.forgotten():
        register(Stepped)
        assert schedc.compile(spec, "2", compression=Stepped()).run(x)[0, 0] == 3.75
        schedule, plan = schedc.compile(spec, "2", compression=Stepped(steps)), {}
        schedule.save(tmp_path / "own.sched")
        loaded = schedc.load(tmp_path / "own.sched")
        exec(loaded.emit("numpy"), plan)
        assert loaded == schedule
        assert [run(x)[0, 0] for run in (schedule.run, loaded.run, plan["run"])] == [wanted] * 3


def test_a_file_that_could_not_be_loaded_is_not_saved(tmp_path):
    with plugins.forgotten():
        codec = register(Stepped)(Fraction(1, 2))
        schedule = schedc.compile(schedc.AllReduce((8,)), "2", compression=codec)
        with pytest.raises(SchedcError, match="could not be loaded again"):
            schedule.save(tmp_path / "own.sched")


def test_a_codec_past_the_limit_is_neither_read_nor_saved():
    with plugins.forgotten():
        codec = register(Stepped)([1.0] * 2**18)
        with pytest.raises(SchedcError, match="characters of a codec are past the limit"):
            resolve(str(codec))
        with pytest.raises(SchedcError, match="characters of a codec are past the limit"):
            require_storable(codec)


def test_a_short_text_cannot_ask_for_a_huge_array():
    with pytest.raises(SchedcError, match="cannot read the arguments"):
        resolve("int8(block=array([1], 'U99999999'))")


def test_arguments_that_are_not_fields_are_refused():
    class Plain(Stepped):
        def __init__(self, unit):
            self.unit = unit

    @dataclass(frozen=True)
    class Forgetful(Stepped):
        unit: InitVar[float] = 1.0

    for cls in Plain, Forgetful:
        with plugins.forgotten(), pytest.raises(SchedcError, match="in place of an __init__"):
            register(cls)


def test_arguments_that_print_alike_are_told_apart():
    @dataclass(frozen=True)
    class Gain:
        value: float = field(repr=False)

    @dataclass(frozen=True)
    class Extended(Stepped):
        extra: Any = None

    def table(middle):
        return {"levels": np.insert(np.zeros(2000), 1000, middle)}

    with plugins.forgotten():
        codec = register(Extended)
        for make in Gain, table:
            assert codec(extra=make(1)) == codec(extra=make(1)) != codec(extra=make(2))


@pytest.mark.parametrize(
    ("encode", "words"),
    [
        (lambda self, xp, x, noise: (x.astype("uint8"), x.max()), "must return one array"),
        (lambda self, xp, x, noise: x.reshape(1, -1, 32), "fails on a row of 8 elements"),
    ],
)
def test_a_codec_that_cannot_encode_is_named(encode, words):
    with plugins.forgotten(), pytest.raises(SchedcError, match=f"stepped.* {words}"):
        codec = register(type("Faulty", (Stepped,), {"encode": encode}))()
        schedc.compile(schedc.AllReduce((8,)), "2", compression=codec)
