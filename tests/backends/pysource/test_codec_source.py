import linecache
import math
import runpy
import subprocess
import sys
from dataclasses import dataclass
from math import floor
from typing import Any, ClassVar

import ml_dtypes
import numpy as np
import plugins
import pytest
from numpy.typing import ArrayLike

from schedc.backends.pysource.codec_source import KernelSource
from schedc.backends.pysource.function_text import imports_for, literal
from schedc.codecs import arithmetic
from schedc.ir.codec import Codec, register
from schedc.support.errors import SchedcError

ROWS = np.linspace(-3, 3, 24, dtype="float32").reshape(2, 12)
OFFSET = 128


def build(xp: Any, x: "ArrayLike", offset: int = OFFSET) -> np.ndarray:
    shifted: ArrayLike = x + offset  # Bytes have no sign.
    return xp.clip(shifted, 0, 255).astype("uint8")


@dataclass(frozen=True)
class Fixed(Codec):
    name = "fixed"
    steps: int = 16
    gain: ClassVar[float] = 1.0

    @property
    def scale(self) -> float:
        return math.sqrt(self.steps**2) * self.gain

    @staticmethod
    def nearest(xp: Any, x: Any) -> Any:
        return xp.round(x)

    def encode(self, xp: Any, x: Any, noise: Any) -> Any:
        return build(xp, self.nearest(xp, x * self.scale))

    def decode(self, xp: Any, payload: Any, length: int) -> Any:
        return (payload.astype("float32") - OFFSET) / self.scale


@dataclass(frozen=True)
class Negated(Fixed):
    name = "negated"
    label: str = '"""\nraise SystemExit'

    def encode(self, xp, x, noise):
        return super().encode(xp, -x, noise)

    def decode(self, xp, payload, length):
        return -Fixed.decode(self, xp, payload, length)


def copies(*codecs, reserved=()):
    source = KernelSource(reserved)
    names = [source.codec(codec) for codec in codecs]
    return list(map(source.loaded, names)), source.text()


def assert_same(copy, codec):
    payload = codec.encode(np, ROWS, None)
    np.testing.assert_array_equal(copy.encode(np, ROWS, None), payload)
    np.testing.assert_array_equal(copy.decode(np, payload, 12), codec.decode(np, payload, 12))


def test_a_function_comes_with_those_it_calls_and_no_others():
    source = KernelSource()
    copy = source.loaded(source.function(arithmetic.noise))
    assert set(copy.__globals__) == {"__builtins__", "Any", "noise", "mix"}
    assert np.array_equal(copy(np, 3, np.arange(9)), arithmetic.noise(np, 3, np.arange(9)))


def test_codecs_keep_their_fields_bases_properties_and_constants():
    codecs = Fixed(), Negated(steps=4), Fixed(steps=8)
    for copy, codec in zip(copies(*codecs)[0], codecs, strict=True):
        assert_same(copy, codec)


def test_codecs_that_print_alike_get_a_copy_each():
    @dataclass(frozen=True)
    class Levelled(Fixed):
        name = "levelled"
        table: Any = None

        @property
        def scale(self):
            return float(self.table["levels"][1000])

    with plugins.forgotten():
        tables = ({"levels": np.insert(np.zeros(2000), 1000, scale)} for scale in (4, 16))
        codecs = [register(Levelled)(table=table) for table in tables]
    assert str(codecs[0]) == str(codecs[1])
    for copy, codec in zip(copies(*codecs)[0], codecs, strict=True):
        assert_same(copy, codec)


def test_comments_stay_and_annotations_need_no_imports():
    _, text = copies(Fixed())
    assert "def build(xp: Any, x: Any, offset: int = DEFAULT_offset) -> Any:" in text
    assert "shifted: Any = x + offset  # Bytes have" in text
    assert "import" not in text


@pytest.mark.parametrize("annotation", ["callable | None", "'int' | None", "int[...]", "Missing"])
def test_an_annotation_that_was_never_evaluated_does_no_harm(annotation, tmp_path):
    file = tmp_path / "lazy.py"
    file.write_text(
        "from __future__ import annotations\n"
        f"def twice(x: {annotation}, y: {annotation} = 0) -> {annotation}:\n    return 2 * x + y\n"
    )
    source = KernelSource()
    assert source.loaded(source.function(runpy.run_path(str(file))["twice"]))(3) == 6


def test_copies_leave_the_modules_own_names_alone():
    (copy,), text = copies(Negated(), reserved=["build", "OFFSET", "Fixed"])
    assert "def build(" not in text
    assert "class Fixed:" not in text
    assert_same(copy, Negated())


def test_a_codec_defined_in_a_function_takes_its_surroundings_along():
    gain = 3

    def amplified(x):
        return x * gain

    class Local(Fixed):
        def encode(self, xp, x, noise):
            return super().encode(xp, amplified(x), noise)

    assert_same(copies(Local())[0][0], Local())


CELL = """
class InCell(Fixed):
\tdef encode(self, xp, x, noise):
# A comment in column 0.
\t\treturn super().encode(xp, 2 * x, noise)
"""


def test_a_codec_from_a_notebook_cell_is_copied(monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, CELL.splitlines(True), "<cell>"))
    namespace = {"Fixed": Fixed}
    exec(compile(CELL, "<cell>", "exec"), namespace)
    assert_same(copies(namespace["InCell"]())[0][0], namespace["InCell"]())


def test_a_codec_without_source_is_refused():
    namespace = {"Fixed": Fixed}
    exec(compile(CELL, "<typed in>", "exec"), namespace)
    with pytest.raises(SchedcError, match=r"source of InCell\.encode cannot be read.*in a file"):
        copies(namespace["InCell"]())


def test_a_default_keeps_the_value_that_it_had_when_it_was_defined():
    codecs = []
    for gain in 2, 5:

        class Swept(Fixed):
            def encode(self, xp, x, noise, gain=gain, *, shift=gain + 1):
                return build(xp, x * gain + shift)

        codecs.append(Swept())
    for copy, codec in zip(copies(*codecs)[0], codecs, strict=True):
        assert_same(copy, codec)


def test_a_copy_never_takes_the_name_of_a_variable():
    to_bytes = build

    class Shadows(Fixed):
        def encode(self, xp, x, noise):
            build = 2 * x
            return to_bytes(xp, build)

    assert_same(copies(Shadows())[0][0], Shadows())


TABLE = np.linspace(-1, 1, 256).astype(ml_dtypes.bfloat16)
THIRD, NARROW = np.float64(1 / 3), {"type": np.dtype(ml_dtypes.float8_e4m3fn)}


class UsesLibraries(Fixed):
    weights = np.arange(3, dtype="float32")

    def encode(self, xp, x, noise):
        import operator

        scaled = operator.mul(x * THIRD, math.ceil(2.5) + floor(self.weights[2]))
        return scaled.astype(NARROW["type"]).astype(ml_dtypes.float8_e5m2).view(np.uint8)

    def decode(self, xp, payload, length):
        return (xp.asarray(TABLE)[payload] * (lambda THIRD: THIRD)(THIRD * 2)).astype("float32")


@pytest.mark.parametrize("reserved", [(), ("math", "THIRD", "TABLE", "ml_dtypes")])
def test_libraries_their_types_and_arrays_come_along(reserved):
    assert_same(copies(UsesLibraries(), reserved=reserved)[0][0], UsesLibraries())


def test_source_that_was_edited_after_its_import_is_refused(tmp_path):
    (path := tmp_path / "mine.py").write_text(CELL)
    codec = runpy.run_path(str(path), {"Fixed": Fixed})["InCell"]()
    path.write_text(CELL.replace("2 * x", "3 * x"))
    with pytest.raises(SchedcError, match="computes something else; import it again"):
        copies(codec)


class UsesOwnModule(Fixed):
    def encode(self, xp, x, noise):
        return arithmetic.finite(xp, x)


class Imports(Fixed):
    def encode(self, xp, x, noise):
        from schedc import codecs

        return codecs


class Lambda(Fixed):
    nearest = staticmethod(lambda xp, x: x)


class HoldsObject(Fixed):
    scale = object()


@pytest.mark.parametrize(
    ("codec", "message"),
    [
        (UsesOwnModule, r"UsesOwnModule\.encode uses 'arithmetic', but .* nothing of yours"),
        (Imports, "imports schedc"),
        (Lambda, "is a lambda"),
        (HoldsObject, "'scale' is a object"),
    ],
)
def test_what_cannot_be_copied_is_named(codec, message):
    with pytest.raises(SchedcError, match=message):
        copies(codec())


@pytest.mark.parametrize(
    "value", [None, True, -3, 0.1, -math.inf, 'a"\\\n', "é😀\u2028", (1,), [(), {"a": 2.0}]]
)
def test_a_literal_reads_back_from_one_line(value):
    assert eval(literal(value)) == value
    assert len(literal(value).splitlines()) == 1


def test_the_text_passes_ruff():
    _, text = copies(Fixed(), Negated(label="plain"))
    text = f"{imports_for(text)}\n\n{text}"
    for command in ["check"], ["format", "--check"]:
        ruff = [sys.executable, "-m", "ruff", *command, "--isolated", "--line-length=100", "-"]
        assert subprocess.run(ruff, input=text + "\n", text=True).returncode == 0


NO_ROWS, TURNS = np.zeros((0, 3)), np.exp([0.5j, 2j])


def halved(x):
    return x / 2


def applied(x, halved=halved):
    return halved(x)


def test_empty_and_complex_constants_and_a_default_of_its_parameters_name_are_copied():
    class Unusual(Fixed):
        def encode(self, xp, x, noise):
            return super().encode(xp, applied(x) * NO_ROWS.shape[-1] * TURNS[1].imag, noise)

    (copy,), _ = copies(Unusual())
    assert_same(copy, Unusual())
