"""What the compiler knows of a codec, and the names under which codecs are stored."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from schedc.support import limits
from schedc.support.errors import SchedcError, one_of, unknown

LONG_ROW = 2**20
"""Past this many elements, it is quicker to load JAX and trace a codec than to run it."""


@dataclass(frozen=True)
class Compressor:
    """Anything that `compression=` takes. Its fields are its arguments: numbers, text, booleans,
    None, and sequences or numpy arrays of those."""

    name: ClassVar[str]
    error_feedback: ClassVar[bool] = False
    """Whether error feedback is on unless the user says otherwise."""
    scale_free: ClassVar[bool] = False
    """Whether halving the input halves the result, so that a mean may divide before it sums."""

    def feedback_objection(self) -> str | None:
        """Why error feedback would diverge with these arguments, if it would."""
        return None

    def warmup_stages(self) -> tuple[tuple[int, Self | None], ...]:
        """Pairs of a step and what is used before that step (None: no compression), in order."""
        return ()

    def __str__(self) -> str:
        """The name with every argument, so that a stored schedule outlives a change of default."""
        return self._text

    @cached_property
    def _text(self) -> str:
        fields = sorted(dataclasses.fields(self), key=lambda field: field.kw_only is True)
        arguments = [
            f"{field.name}={_written(value)}"
            for field in fields
            if field.init
            if (value := getattr(self, field.name)) is not None or field.default is not None
        ]
        return f"{self.name}({', '.join(arguments)})"


@dataclass(frozen=True)
class Codec(Compressor):
    """A lossy map from rows of float32 to rows of bytes, and back.

    Subclass it as a frozen dataclass with a `name`, `encode` and `decode`, which get numpy or
    jax.numpy as `xp`. `emit` copies their source, with the functions, constants and numpy arrays
    that they use. `schedc.testing.assert_codec` checks a codec.
    """

    recompress: bool = dataclasses.field(default=False, kw_only=True)
    """Compress partial sums for each hop, rather than each chip's input once."""

    stochastic: ClassVar[bool] = False
    """Whether `encode` uses its noise."""
    shared_noise: ClassVar[bool] = False
    """Whether all rows of a step get the same noise, on every chip and for every hop."""
    per_tensor: ClassVar[bool] = False
    """Whether the arguments refer to a whole tensor, so that tensors cannot share a payload."""

    def encode(self, xp: Any, x: Any, noise: Any) -> Any:
        """float32[rows, length] to uint8[rows, bytes]. `noise` is uniform in [0, 1) and shaped
        like `x` if the codec is stochastic, and None otherwise."""
        raise NotImplementedError

    def decode(self, xp: Any, payload: Any, length: int) -> Any:
        """uint8[rows, bytes] to float32[rows, length]."""
        raise NotImplementedError

    def payload_bytes(self, length: int) -> int:
        """The bytes that a row of `length` elements encodes to. By default, found by trying."""

        def payload(xp: Any) -> Any:
            row = xp.ones((1, length), "float32")
            encoded = self.encode(xp, row, row / 2 if self.stochastic else None)
            if getattr(encoded, "ndim", None) != 2:
                raise SchedcError(f"encode of {self} must return one array of uint8[rows, bytes]")
            return encoded

        if length > LONG_ROW:
            import jax

            with suppress(Exception):  # A codec may run with numpy alone.
                return int(jax.eval_shape(lambda: payload(jax.numpy)).shape[1])
        return int(payload(np).shape[1])

    @property
    def alignment(self) -> int:
        """Chunks start at multiples of this many elements of a tensor, which keeps blocks whole."""
        block = getattr(self, "block", 1)
        return int(block) if isinstance(block, int | float | np.integer) and block >= 1 else 1

    @property
    def momentum_decay(self) -> float:
        """The decay of momentum correction, or 0 for none."""
        return 0.0

    def for_chunk(self, length: int, total: int) -> Self:
        """The codec for a chunk of `length` elements out of a tensor of `total`."""
        return self


@dataclass(frozen=True)
class LowRank(Compressor):
    """A compressor that AllReduces the two thin factors of each matrix, and has no payload."""

    rank: int = 4

    scale_free = True

    def matrix(self, shape: tuple[int, ...]) -> tuple[int, int] | None:
        """The rows and columns that a tensor is seen as, or None if factors would not pay."""
        cut = self.cut(shape)
        rows, columns = int(np.prod(shape[:cut])), int(np.prod(shape[cut:]))
        return (rows, columns) if 2 * self.rank * (rows + columns) < rows * columns else None

    def cut(self, shape: tuple[int, ...]) -> int:
        """How many leading dimensions make the matrix's rows."""
        return 1


REGISTRY: dict[str, type[Compressor]] = {}

C = TypeVar("C", bound=type[Compressor])


def register(cls: C) -> C:
    """Make a codec class known by its `name`. Works as a decorator."""
    if not (isinstance(cls, type) and issubclass(cls, Codec | LowRank)):
        raise SchedcError(f"{cls!r} is not a codec; derive it from schedc.codecs.Codec")
    name = getattr(cls, "name", None)
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
        raise SchedcError(f"{cls.__name__} needs a lower-case name, like name = 'my_codec'")
    if issubclass(cls, Codec) and (cls.encode is Codec.encode or cls.decode is Codec.decode):
        raise SchedcError(f"{cls.__name__} must define encode and decode")
    if set(inspect.signature(cls).parameters) != set(_argument_names(cls)):
        raise SchedcError(
            f"{cls.__name__} must be a @dataclass(frozen=True) with its arguments as fields, in "
            "place of an __init__ or an InitVar"
        )
    holder = REGISTRY.get(name, cls)
    # Running a definition again, as a notebook does, may replace the class that it made before.
    if (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__):
        raise SchedcError(f"the name {name!r} belongs to {holder.__name__}; choose another")
    # Plans and proofs are remembered by codec. A dataclass's own methods may skip an argument,
    # and fail on a list or an array.
    cls.__eq__, cls.__hash__ = _same, _hash  # type: ignore[assignment, method-assign]
    REGISTRY[name] = cls
    return cls


def _argument_names(cls: type[Compressor]) -> list[str]:
    return [field.name for field in dataclasses.fields(cls) if field.init]


def _same(codec: Compressor, other: Any) -> bool:
    if type(codec) is not type(other) or codec._text != other._text:
        return False
    names = _argument_names(type(codec))
    return all(_alike(getattr(codec, name), getattr(other, name)) for name in names)


def _alike(a: Any, b: Any) -> bool:
    """For values with one text, since the `repr` of an object or a dict's array may omit much."""
    if a is b or type(a) in (int, float, str):
        return True
    if isinstance(a, dict):
        return all(map(_alike, a.items(), b.items()))
    if isinstance(a, list | tuple):
        return all(map(_alike, a, b))
    a, b = np.asarray(a), np.asarray(b)
    return np.array_equal(a[a == a], b[b == b])  # NaN is no difference.


def _hash(codec: Compressor) -> int:
    return hash(codec._text)


def resolve(compression: Any) -> Compressor:
    """A registered compressor, given as itself or as text such as "int8(block=128)"."""
    if isinstance(compression, Compressor):
        if REGISTRY.get(getattr(compression, "name", "")) is not type(compression):
            name = type(compression).__name__
            raise SchedcError(f"{name} is not registered; call schedc.codecs.register({name})")
        return compression
    match = isinstance(compression, str) and re.fullmatch(r"(\w+)\s*(\(.*\))?", compression.strip())
    if not match:
        raise SchedcError(f"cannot read {compression!r:.80} as a codec such as int8(block=128)")
    limits.enforce("characters of a codec", len(compression), limits.CODEC_TEXT)
    cls = REGISTRY.get(match[1].lower())
    if cls is None:
        error = str(unknown("codec", match[1], REGISTRY))
        error += "" if error.endswith("?") else "."
        raise SchedcError(f"{error} A codec of your own needs schedc.codecs.register, or --plugin.")
    arguments = _arguments(match[2] or "()", compression)
    for key in arguments:
        one_of(f"{cls.name} argument", key, _argument_names(cls))
    try:
        return cls(**arguments)
    except (TypeError, ValueError) as error:
        raise SchedcError(f"cannot make the codec {compression!r:.80}: {error}") from error


def require_storable(codec: Compressor) -> None:
    """Raise unless its text gives it back, which a stored schedule relies on."""
    limits.enforce("characters of a codec", len(str(codec)), limits.CODEC_TEXT)
    with suppress(SchedcError):
        if resolve(str(codec)) == codec:
            return
    raise SchedcError(
        f"{codec} could not be loaded again; let its arguments be numbers, text, booleans, None, "
        "and sequences or numpy arrays of those, and let __post_init__ leave them as they are"
    )


def _written(value: Any) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    elif hasattr(type(value), "__array__"):
        array = np.asarray(value)
        return f"array({array.tolist()}, {array.dtype.name!r})"
    if type(value) in (list, tuple):
        items = ", ".join(map(_written, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return str(value).lower() if isinstance(value, bool | None) else repr(value)


class _Literals(ast.NodeTransformer):
    """Makes constants of what `_written` has beyond Python's literals, and text of other words."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        words = {"true": True, "false": False, "none": None, "inf": math.inf, "nan": math.nan}
        return ast.Constant(words.get(node.id.lower(), node.id))

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) != "array":
            return node
        items, dtype = (ast.literal_eval(self.visit(argument)) for argument in node.args)
        is_numeric = np.dtype(dtype).itemsize <= 16  # "U999999999" would take gigabytes.
        return ast.Constant(np.array(items, dtype)) if is_numeric else node  # type: ignore[arg-type]


def _arguments(text: str, whole: str) -> dict[str, Any]:
    """Keyword arguments in their parentheses, read as literals and never run."""
    with suppress(SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        call = ast.parse(f"f{text}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args:
            read = _Literals().visit
            return {str(key.arg): ast.literal_eval(read(key.value)) for key in call.keywords}
    raise SchedcError(f"cannot read the arguments of {whole!r:.80}; name each, like topk(k=10)")
