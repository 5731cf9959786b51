"""Jaxprs laid out to be run many times: slots for variables, no dead equations, and for each
element-wise primitive what XLA makes of numbers that are known."""

from __future__ import annotations

import dataclasses
import os
import sysconfig
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, cached_property, partial
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.dtypes import itemsize_bits
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from schedc.importers.jaxpr import versions

Function = Callable[..., np.ndarray]


def _remainder(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Raises for a divisor of zero, which the reader must then look into."""
    if np.count_nonzero(b) < b.size:
        raise ZeroDivisionError
    return np.fmod(a, b)


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    if which.dtype == bool:
        return np.where(which, cases[-1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = np.where(which >= number, case, chosen)
    return chosen


def _shifted_as(kind: str) -> Function:
    def shift(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        dtype = f"{kind}{a.itemsize}"
        return (a.astype(dtype) >> b.astype(dtype)).astype(a.dtype)

    return shift


_ANY_TYPE: dict[str, Function] = {
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "floor": np.floor,
    "ceil": np.ceil,
    "is_finite": np.isfinite,
    "select_n": _select,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
}
_WHOLE: dict[str, Function] = {
    "div": lambda a, b: (a - _remainder(a, b)) // b,
    "rem": _remainder,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "square": np.square,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": _shifted_as("i"),
    "shift_right_logical": _shifted_as("u"),
    "population_count": lambda x: np.bitwise_count(x.astype(f"u{x.itemsize}")).astype(x.dtype),
}
NUMPY_HAS = (*_ANY_TYPE, *_WHOLE)
SHIFTS = "shift_left", "shift_right_arithmetic", "shift_right_logical"
BITCASTS = "bitcast", "bitcast_convert_type"
_ON_NUMBERS = {*NUMPY_HAS, *BITCASTS, "integer_pow", "convert_element_type"}
_ROUNDING = ("add", "add_any", "sub", "mul", "div", "convert_element_type")


def _function_of(eqn: Any) -> Function | None:
    """What the equation does to arrays that broadcast, if numpy is sure to agree with XLA."""
    name = eqn.primitive.name
    if name not in _ON_NUMBERS:
        return None
    given, made = eqn.invars[-1].aval.dtype, eqn.outvars[0].aval.dtype
    if not all(isinstance(t, np.dtype) and "int4" not in type_name(t) for t in (given, made)):
        return None
    whole = given.kind in "iub"
    if name == "convert_element_type":
        truncates = made.kind in "iu" and not whole
        return _truncating(made) if truncates else methodcaller("astype", made, copy=False)
    if name in BITCASTS:
        return (lambda x: x.view(made)) if itemsize_bits(given) == itemsize_bits(made) else None
    if name == "integer_pow":
        return (lambda x: x ** eqn.params["y"]) if whole and eqn.params["y"] >= 0 else None
    if name == "mul" and given != made:
        return None
    if name == "div" and not whole:
        return np.divide
    return _ANY_TYPE.get(name) or (_WHOLE.get(name) if whole else None)


def _truncating(dtype: np.dtype) -> Function:
    limits = np.iinfo(dtype)
    top = np.nextafter(limits.max + 1.0, 0)
    return lambda x: np.clip(np.nan_to_num(x.real.astype(float)), limits.min, top).astype(dtype)


@cache
def type_name(dtype: Any) -> str:
    """numpy is slow to say it."""
    return str(dtype)


def is_whole(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "iub"


Rule = Callable[[Any, "Equation", list[Any]], Sequence[Any] | None]
"""From the reader, an equation and its operands, its results. None if it cannot be followed."""
RULES: dict[str, Rule] = {}
KNOWN: dict[str, set[str]] = {}
FALLBACKS: dict[str, Callable[[Any, Equation, list[Any], str], Any]] = {}
"""Rules that still say something where a primitive is not followed, for the reason they get."""


def rule(primitives: str, parameters: str = "") -> Callable[[Rule], Rule]:
    """Enters the rule of some primitives. `parameters` are those, in any version of JAX, that it
    follows or knows to change no value. With any other, an equation is not followed."""

    def enter(function: Rule) -> Rule:
        for name in primitives.split():
            RULES[name], KNOWN[name] = function, {*parameters.split(), "sharding", "out_sharding"}
        return function

    return enter


CALLS = {"jit", "remat2", "checkpoint", "closed_call", "core_call"}
CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
CALLS |= {"eval_jaxpr", "xla_metadata_call", "compute_on"}
_HIJAX = "call_hi_primitive"
_JAX = os.path.join(os.path.dirname(jax.__file__), "_src", "")
_PYTHON = sysconfig.get_path("stdlib")
_VARYING = {"program_id", "num_programs", "shard_map", "empty", "empty2"}
_VARYING |= {"rng_uniform", "prng_random_bits", "pallas_call", "mpmd_map"}
_VARYING |= {"call_exported", "custom_partitioning", "tpu_custom_call"}
"""JAX lists no effect for these, yet they draw on more than their operands, or run unseen code."""


def _is_pure(eqn: Any) -> bool:
    inner = list(within(eqn))
    varies = any("axis_name" in e.params or e.primitive.name in _VARYING for e in inner)
    varies = varies or any(map(_sees_parts, inner[1:]))
    has_effects = eqn.effects or has_refs(eqn) or any(is_ref(v.aval) for v in eqn.outvars)
    of_hijax = (expanded(e) for e in inner if e.primitive.name.startswith(_HIJAX))
    return not (varies or has_effects or None in of_hijax)


def expanded(eqn: Any) -> Any:
    """What a primitive of hijax does, as a jaxpr. None unless that is pure."""
    try:
        with eqn.ctx.manager:
            expand = jax.make_jaxpr(partial(eqn.primitive.to_lojax, **eqn.params))
            closed = expand(*(v.aval for v in eqn.invars))
    except Exception:  # It needs the axes or the grid that it stands in.
        return None
    return closed if all(map(_is_pure, closed.eqns)) else None


_MOVES = "reshape squeeze transpose broadcast_in_dim slice split unstack concatenate stack copy"
_ON_WHOLES = {*_MOVES.split(), "reshard", "sharding_constraint", "stop_gradient", "name"}
_ON_WHOLES |= {*CALLS, "cond", "scan", "while", "optimization_barrier", "dynamic_slice"}
_LINEAR = ("add", "add_any", "sub", "neg", "mul", "div", "reduce_sum", "convert_element_type")


def _sees_parts(eqn: Any) -> bool:
    """An unreduced array is followed as the sum that it stands for, but XLA applies an op to each
    chip's part. Only a move, or what is linear and rounds no further, gives the same."""
    for variable in eqn.invars:
        spec = getattr(getattr(variable.aval, "sharding", None), "spec", None)
        if spec is None or not spec.unreduced or eqn.primitive.name in _ON_WHOLES:
            continue
        if eqn.primitive.name not in _LINEAR or versions.pending(spec) != "sum":
            return True
        given, made = variable.aval.dtype, eqn.outvars[0].aval.dtype
        if is_whole(given) or is_whole(made):
            return given != made or eqn.primitive.name == "div"
        return given != made and made.itemsize <= given.itemsize
    return False


class Equation:
    """`unknown` lists the parameters that its rule does not know. `parsed` is for the rule to keep
    what it has worked out from the others.

    `function` is what it does to known numbers. If that `may_round`, XLA fuses, reorders and widens
    it, so only what is exact is sure. `on_scalars` is the function, if the equation is on scalars
    that are whole, as the bulk of a kernel's are.
    """

    def __init__(self, eqn: Any, inputs: list[int], outputs: list[int], used: list[bool]) -> None:
        self.eqn, self.name, self.params = eqn, eqn.primitive.name, eqn.params
        self.inputs, self.outputs, self.used = inputs, outputs, used
        one_or_none = slice(inputs[0], inputs[0] + 1) if inputs else slice(0)
        self.operands = itemgetter(*inputs) if inputs[1:] else itemgetter(one_or_none)
        self.made = [v.aval for v in eqn.outvars]
        self.unknown = sorted(self.params.keys() - KNOWN.get(self.name, self.params))
        if "compiler_params" in self.params:
            self.unknown += versions.unknown_settings(self.params["compiler_params"])
        self.sees_parts = _sees_parts(eqn)
        self.function = None if self.unknown or self.sees_parts else _function_of(eqn)
        self.may_round = self.name in _ROUNDING and not is_whole(self.made[0].dtype)
        is_quick = self.function and not (self.may_round or self.made[0].shape)
        is_quick = is_quick and is_whole(eqn.invars[-1].aval.dtype)
        if is_quick and self.name in SHIFTS:
            is_quick = 0 <= getattr(eqn.invars[1], "val", -1) < 8 * self.made[0].dtype.itemsize
        self.on_scalars = self.function if is_quick else None
        self.parsed: Any = None

    @cached_property
    def parameters(self) -> Hashable:
        return Outlines().parameters(self.eqn)

    @cached_property
    def is_pure(self) -> bool:
        """Whether its results depend on nothing but its operands, and it does nothing else."""
        return _is_pure(self.eqn)

    @cached_property
    def differs_in_kernels(self) -> bool:
        """Mosaic breaks ties otherwise than XLA, and neither clamps nor fills a lookup."""
        names = "argmax", "argmin", "top_k", "approx_top_k", "gather"
        return any(eqn.primitive.name in names for eqn in within(self.eqn))

    @cached_property
    def source(self) -> str:
        """The innermost line that is not JAX's own, as file:line, if its traceback has one."""
        if (traceback := self.eqn.source_info.traceback) is not None:
            for code, position in zip(*traceback.raw_frames(), strict=True):
                if _is_users(code.co_filename):
                    return f"{code.co_filename}:{traceback.code_addr2line(code, position)}"
        return ""


@cache
def _is_users(file: str) -> bool:
    return not (file.startswith(_JAX) or (file.startswith(_PYTHON) and "-packages" not in file))


def _is_library(jaxpr: Any) -> bool:
    """Whether it is a function such as `jnp.where`, which JAX traces once for all its callers."""
    about = jaxpr.debug_info
    return about.traced_for == "jit" and _JAX in (about.func_src_info or "")


class Body:
    """`slots` has the constants in place, and room for every other variable. Unless it is `closed`,
    its constants are operands."""

    def __init__(self, given: Any, closed: bool = True) -> None:
        jaxpr, consts, variables = versions.opened(given)
        self.has_lines = not _is_library(jaxpr)
        self.slots: list[Any] = []
        self._slot_of: dict[Any, int] = {}
        self.inputs = [self._slot(v) for v in variables]
        for variable, value in zip(variables, consts if closed else (), strict=False):
            self.slots[self.inputs.pop(0)] = constant(value, variable.aval)
        self.outputs = [self._slot(v) for v in jaxpr.outvars]
        self.live, self.equations = set(self.outputs), []
        for eqn in reversed(jaxpr.eqns):
            outputs = [self._slot(v) for v in eqn.outvars]
            used = [slot in self.live for slot in outputs]
            if any(used) or eqn.effects or has_refs(eqn):
                inputs = [self._slot(v) for v in eqn.invars]
                self.equations.append(Equation(eqn, inputs, outputs, used))
                self.live.update(inputs)
        self.equations.reverse()

    def _slot(self, variable: Any) -> int:
        if isinstance(variable, Literal):
            self.slots.append(constant(variable.val, variable.aval))
            return len(self.slots) - 1
        if variable not in self._slot_of:
            self._slot_of[variable] = len(self.slots)
            self.slots.append(None)
        return self._slot_of[variable]


def is_ref(aval: Any) -> bool:
    return hasattr(aval, "inner_aval")


def within(*equations: Any) -> Iterator[Any]:
    """These, and all that they hold, each once."""
    pending, seen = list(equations), set()
    for eqn in pending:
        yield eqn
        for jaxpr in jaxprs_in_params(eqn.params):
            pending += () if jaxpr in seen else jaxpr.eqns
            seen.add(jaxpr)


def has_refs(eqn: Any) -> bool:
    """JAX lists no effect for what happens to a ref that is made within the equation."""
    return any(is_ref(v.aval) for inner in within(eqn) for v in inner.invars)


def least_work(jaxpr: Any) -> int:
    """The equations that are sure to be run, from the loops whose length is written in them."""
    work = len(jaxpr.eqns) + 1
    for eqn in jaxpr.eqns:
        if eqn.primitive.name not in ("cond", "while"):
            times = eqn.params["length"] if eqn.primitive.name == "scan" else 1
            work += times * sum(map(least_work, jaxprs_in_params(eqn.params)))
    return work


def constant(value: Any, aval: Any) -> Any:
    """A table. For a key, a ref or a tracer of an enclosing trace, all that is known: its type."""
    is_array = isinstance(aval, jax.core.ShapedArray) and isinstance(aval.dtype, np.dtype)
    if not is_array or isinstance(value, jax.core.Tracer):
        return aval
    return np.asarray(value).astype(aval.dtype, copy=False)[None]


def called(eqn: Any) -> Any:
    """The jaxpr that an equation merely calls."""
    keys = "jaxpr", "call_jaxpr", "call", "fwd_jaxpr"
    return next(eqn.params[key] for key in keys if key in eqn.params)


class _Number(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    data: bytes


def _number(value: Any, aval: Any) -> Any:
    table = constant(value, aval)
    return object() if table is aval else _Number(aval.dtype, aval.shape, table.tobytes())


class Outlines:
    """What jaxprs compute, without their calls, their names and their types' mesh axes."""

    def __init__(self) -> None:
        self._made: dict[Any, tuple[Any, ...]] = {}

    def of(self, closed: Any) -> tuple[Any, ...]:
        if closed not in self._made:
            _, consts, variables = versions.opened(closed)
            avals = [v.aval for v in variables[len(consts) :]]
            lines: list[Any] = [tuple((getattr(a, "dtype", None), a.shape) for a in avals)]
            results = self._walk(closed, list(range(len(avals))), lines)
            self._made[closed] = *lines, tuple(results)
        return self._made[closed]

    def _walk(self, closed: Any, arguments: list[Any], lines: list[Any]) -> list[Any]:
        jaxpr, consts, variables = versions.opened(closed)
        fixed = [_number(c, v.aval) for c, v in zip(consts, variables, strict=False)]
        known = dict(zip(variables, (*fixed, *arguments), strict=True))

        def read(v: Any) -> Any:
            return _number(v.val, v.aval) if isinstance(v, Literal) else known[v]

        for eqn in jaxpr.eqns:
            made = given = [read(v) for v in eqn.invars]
            name = eqn.primitive.name.removesuffix("_invariant")
            casts, inner = name == "convert_element_type", called(eqn) if name in CALLS else None
            if inner and not _is_library(getattr(inner, "jaxpr", inner)):
                made = self._walk(inner, given, lines)
            elif casts and type(given[0]) is _Number:  # JAX folds this in some contexts only.
                made = [_number(np.frombuffer(given[0].data, given[0].dtype), eqn.outvars[0].aval)]
            elif casts and eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype:
                pass
            elif name not in ("pvary", "pcast"):
                lines.append((name, self.of(inner) if inner else self.parameters(eqn), *given))
                made = [(len(lines), number) for number in range(len(eqn.outvars))]
            known.update(zip(eqn.outvars, made, strict=True))
        return [read(v) for v in jaxpr.outvars]

    def parameters(self, eqn: Any) -> Hashable:
        """Equal for two equations only if their parameters mean the same."""
        kept = [
            (key, self._comparable(value))
            for key, value in eqn.params.items()
            if value is not None and "sharding" not in key and key != "check_vma"
        ]
        return tuple(sorted(kept))

    def _comparable(self, value: Any) -> Any:
        if value is None or isinstance(value, int | str | np.dtype):
            return value
        if isinstance(value, tuple):
            is_plain = not value or type(value[0]) in (int, tuple)  # Shapes, axes, pairs of chips.
            return value if is_plain else tuple(map(self._comparable, value))
        if isinstance(value, Jaxpr | ClosedJaxpr):
            return self.of(value)
        if hasattr(value, "weak_type") and not hasattr(value, "__array__"):  # The type of an array.
            return repr(getattr(value, "memory_space", "")), value.shape, value.dtype
        if dataclasses.is_dataclass(value):
            fields = (f.name for f in dataclasses.fields(value) if "debug" not in f.name)
            return type(value), *(self._comparable(getattr(value, name)) for name in fields)
        if isinstance(value, float | np.generic):
            return repr(value)
        return value if isinstance(value, Hashable) else object()
