"""Jaxprs laid out to be run many times: slots for variables, no dead equations, and for each
element-wise primitive what XLA makes of numbers that are known."""

from __future__ import annotations

import dataclasses
import os
import sysconfig
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, cached_property
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import jax
import numpy as np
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
_ON_NUMBERS = {*NUMPY_HAS, "integer_pow", "convert_element_type", "bitcast_convert_type"}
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
    if name == "bitcast_convert_type":
        return (lambda x: x.view(made)) if given.itemsize == made.itemsize else None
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


def rule(primitives: str, parameters: str = "") -> Callable[[Rule], Rule]:
    """Enters the rule of some primitives. `parameters` are those, in any version of JAX, that it
    follows or knows to change no value. With any other, an equation is not followed."""

    def enter(function: Rule) -> Rule:
        for name in primitives.split():
            RULES[name], KNOWN[name] = function, {*parameters.split(), "sharding", "out_sharding"}
        return function

    return enter


_JAX = os.path.join(os.path.dirname(jax.__file__), "_src", "")
_PYTHON = sysconfig.get_path("stdlib")


class Equation:
    """`unknown` lists the parameters that its rule does not know. `parsed` is for the rule to keep
    what it has worked out from the others.

    `function` is what it does to known numbers. If that `may_round`, XLA fuses, reorders and widens
    it, so only what is exact is sure. `on_scalars` is the function, if the equation is on scalars
    and does not round, as the bulk of a kernel's are.
    """

    def __init__(self, eqn: Any, inputs: list[int], outputs: list[int], caller: Caller) -> None:
        self.eqn, self.name, self.params = eqn, eqn.primitive.name, eqn.params
        self.inputs, self.outputs, self.caller = inputs, outputs, caller
        one_or_none = slice(inputs[0], inputs[0] + 1) if inputs else slice(0)
        self.operands = itemgetter(*inputs) if inputs[1:] else itemgetter(one_or_none)
        self.made = [v.aval for v in eqn.outvars]
        self.unknown = sorted(self.params.keys() - KNOWN.get(self.name, self.params))
        if "compiler_params" in self.params:
            self.unknown += versions.unknown_settings(self.params["compiler_params"])
        self.function = None if self.unknown else _function_of(eqn)
        self.may_round = self.name in _ROUNDING and not is_whole(self.made[0].dtype)
        is_quick = self.function and not (self.may_round or self.made[0].shape)
        self.on_scalars = self.function if is_quick else None
        self.is_used = True
        self.parsed: Any = None
        self._bodies: dict[int, Body] = {}

    def body(self, jaxpr: Any, closed: bool = True) -> Body:
        """One of the jaxprs among the parameters. Unless `closed`, its constants are operands."""
        if id(jaxpr) not in self._bodies:
            self._bodies[id(jaxpr)] = Body(jaxpr, self, closed)
        return self._bodies[id(jaxpr)]

    @cached_property
    def parameters(self) -> Hashable:
        return parameters(self.eqn)

    @cached_property
    def is_pure(self) -> bool:
        """Whether its results depend on nothing but its operands, and it does nothing else."""
        knows_its_place = any(
            "axis_name" in eqn.params or eqn.primitive.name in ("program_id", "shard_map")
            for eqn in within(self.eqn)
        )
        has_effects = self.eqn.effects or has_refs(self.eqn) or any(map(is_ref, self.made))
        return not (knows_its_place or has_effects)

    @cached_property
    def source(self) -> str:
        """The innermost line that is not JAX's own, as file:line. Inside a function such as
        `jnp.where`, which JAX caches, tracebacks are those of its first caller."""
        traceback, caller = self.eqn.source_info.traceback, self.caller
        jitted = caller.params["jaxpr"].jaxpr if caller and caller.name == "jit" else None
        is_cached = jitted and _JAX in (jitted.debug_info.func_src_info or "")
        if traceback is not None and not is_cached:
            for code, position in zip(*traceback.raw_frames(), strict=True):
                name = code.co_filename
                is_python = name.startswith(_PYTHON) and "-packages" not in name
                if not (name.startswith(_JAX) or is_python):
                    return f"{name}:{traceback.code_addr2line(code, position)}"
        return caller.source if caller else "an unknown line"


Caller = Equation | None


class Body:
    """`slots` has the constants in place, and room for every other variable."""

    def __init__(self, given: Any, caller: Caller, closed: bool = True) -> None:
        jaxpr, consts, variables = versions.opened(given)
        consts = consts if closed else []
        self.slots: list[Any] = []
        self._slot_of: dict[Any, int] = {}
        self.inputs = [self._slot(v) for v in variables]
        for variable, value in zip(variables, consts, strict=False):
            self.slots[self.inputs.pop(0)] = constant(value, variable.aval)
        self.outputs = [self._slot(v) for v in jaxpr.outvars]
        live, self.equations = set(self.outputs), []
        for eqn in reversed(jaxpr.eqns):
            outputs = [self._slot(v) for v in eqn.outvars]
            if eqn.effects or live.intersection(outputs) or has_refs(eqn):
                inputs = [self._slot(v) for v in eqn.invars]
                self.equations.append(Equation(eqn, inputs, outputs, caller))
                self.equations[-1].is_used = not live.isdisjoint(outputs)
                live.update(inputs)
        self.equations.reverse()
        self._live = live

    def reads(self, number: int) -> bool:
        return self.inputs[number] in self._live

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


def within(eqn: Any) -> Iterator[Any]:
    """The equation, and all that it holds."""
    yield eqn
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from within(inner)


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


_CALLS = {"jit", "remat2", "checkpoint", "closed_call", "core_call"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}


def called(eqn: Any) -> Any:
    """The jaxpr that an equation merely calls."""
    return next(eqn.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in eqn.params)


class _Number(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    data: bytes


def outline(closed: Any) -> tuple[Any, ...]:
    """What a jaxpr computes, without its calls, its names and its types' mesh axes."""
    lines: list[Any] = []

    def number(value: Any, aval: Any) -> Any:
        table = constant(value, aval)
        return object() if table is aval else _Number(aval.dtype, aval.shape, table.tobytes())

    def walk(closed: Any, arguments: list[Any]) -> list[Any]:
        jaxpr, consts, variables = versions.opened(closed)
        fixed = [number(c, v.aval) for c, v in zip(consts, variables, strict=False)]
        known = dict(zip(variables, (*fixed, *arguments), strict=True))

        def read(v: Any) -> Any:
            return number(v.val, v.aval) if isinstance(v, Literal) else known[v]

        for eqn in jaxpr.eqns:
            made = given = [read(v) for v in eqn.invars]
            name = eqn.primitive.name.removesuffix("_invariant")
            casts = name == "convert_element_type"
            if name in _CALLS:
                made = walk(called(eqn), given)
            elif casts and type(given[0]) is _Number:  # JAX folds this in some contexts only.
                made = [number(np.frombuffer(given[0].data, given[0].dtype), eqn.outvars[0].aval)]
            elif casts and eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype:
                pass
            elif name not in ("pvary", "pcast"):
                lines.append((name, parameters(eqn), tuple(given)))
                made = [(len(lines), number) for number in range(len(eqn.outvars))]
            known.update(zip(eqn.outvars, made, strict=True))
        return [read(v) for v in jaxpr.outvars]

    _, consts, variables = versions.opened(closed)
    results = walk(closed, list(range(len(variables) - len(consts))))
    types = tuple((getattr(v.aval, "dtype", None), v.aval.shape) for v in variables[len(consts) :])
    return (types, *lines, tuple(results))


def parameters(eqn: Any) -> Hashable:
    """Equal for two equations only if their parameters mean the same."""
    given = [(key, value) for key, value in eqn.params.items() if value is not None]
    kept = [(key, value) for key, value in given if "sharding" not in key and key != "check_vma"]
    return tuple(sorted([(key, _comparable(value)) for key, value in kept]))


def _comparable(value: Any) -> Any:
    if value is None or isinstance(value, int | str | np.dtype):
        return value
    if isinstance(value, tuple):
        is_plain = not value or type(value[0]) in (int, tuple)  # Shapes, axes and pairs of chips.
        return value if is_plain else tuple(map(_comparable, value))
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return outline(value)
    if hasattr(value, "weak_type") and not hasattr(value, "__array__"):  # The type of an array.
        return repr(getattr(value, "memory_space", "")), value.shape, value.dtype
    if dataclasses.is_dataclass(value):
        fields = (f.name for f in dataclasses.fields(value) if "debug" not in f.name)
        return type(value), *(_comparable(getattr(value, name)) for name in fields)
    if isinstance(value, float | np.generic):
        return repr(value)
    return value if isinstance(value, Hashable) else object()
