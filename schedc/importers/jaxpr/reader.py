"""Runs a jaxpr for all chips at once. Indices are worked out; what data undergoes is recorded.

Numbers that are known are numpy arrays, called tables. A table has one more dimension than its
variable: the first, with a row for each chip or one for all. Along any other dimension it may be
broadcast, and so take no room.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import jax
import numpy as np

from schedc.importers.jaxpr.equations import (
    FALLBACKS,
    RULES,
    Body,
    Equation,
    Outlines,
    Rule,
    is_whole,
    type_name,
)
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import Buffer, Pattern, PerChip, Primitive, Step, Trace

TABLE_ELEMENTS = 2**25
"""The most elements of a table, for all chips together."""
Shape = tuple[int, ...]


class Data(NamedTuple):
    """A value of the trace. `reason` says why nothing is known of it, if that is so, and
    `unwritten` names the memory that it comes from, if that was never written.

    If some of its elements are known, `guesses` has it with 0 for the others, and with 1.
    """

    value: int
    shape: Shape
    dtype: Any
    reason: str | None = None
    unwritten: str | None = None
    guesses: tuple[np.ndarray, ...] = ()


@dataclass(frozen=True)
class Ramp:
    """Numbers that count up from `first` along one long axis. `first` has one for each chip.

    With a `count`, they are booleans: whether the numbers lie in `range(count)`, or, unless
    `inside`, whether they do not.
    """

    shape: Shape
    dtype: Any
    axis: int
    first: np.ndarray
    count: Any = None
    inside: bool = True


def is_table(value: Any) -> bool:
    return type(value) is np.ndarray


def shape_of(value: Any) -> Shape:
    return value.shape[1:] if type(value) is np.ndarray else value.shape


def compact(table: np.ndarray) -> np.ndarray:
    """With length 1 where it is broadcast."""
    if all(table.strides[1:]):
        return table
    return table[:, *[slice(None if stride else 1) for stride in table.strides[1:]]]


def is_fill(value: Any) -> bool:
    """Whether it is a table with one number for each chip."""
    return is_table(value) and compact(value).size == len(value)


def are_counted(dtype: Any, *values: Any) -> bool:
    """Whether they hold only zeros and ones, whose sums in this type are exact in any order."""
    return dtype == np.float32 and all(
        is_table(x) and x[0].size < 2**24 and np.isin(compact(x), (0, 1)).all() for x in values
    )


def spread(table: np.ndarray, shape: Shape) -> np.ndarray:
    """Broadcast to a shape of its own rank, or to any if it is a fill."""
    if table.shape[1:] == shape:
        return table
    if (table := compact(table)).size == len(table):
        table = table.reshape(len(table), *[1] * len(shape))
    return np.broadcast_to(table, (len(table), *shape))


def as_table(value: Any) -> Any:
    """None for data, and for what would be too large."""
    if not isinstance(value, Ramp):
        return value if is_table(value) else None
    length = value.shape[value.axis]
    if np.broadcast(value.first, value.count).size * length > TABLE_ELEMENTS:
        return None
    line = value.first[:, None] + np.arange(length)
    if value.count is not None:
        line = ((line >= 0) & (line < value.count[:, None])) == value.inside
    lengths = (length if axis == value.axis else 1 for axis in range(len(value.shape)))
    return spread(line.astype(value.dtype).reshape(len(line), *lengths), value.shape)


def flat_table(value: Any) -> Any:
    """With each chip's elements in a row. None for data, and for what would be too large."""
    if (table := as_table(value)) is None or table.size > max(TABLE_ELEMENTS, compact(table).size):
        return None
    return table.reshape(len(table), table.size // len(table))


def bits_of(table: np.ndarray) -> np.ndarray:
    """For a comparison in which `-0.0` is not `0.0`."""
    return table.view(f"u{table.itemsize}" if table.itemsize <= 8 else f"V{table.itemsize}")


def joined_rows(table: np.ndarray) -> np.ndarray:
    """With one row, if all chips have the same."""
    return table[:1] if (bits_of(table) == bits_of(table[:1])).all() else table


def pattern_of(table: np.ndarray) -> Pattern | None:
    """The table by stretches over which it changes on no chip. None if there are too many."""
    varying = max((axis for axis, n in enumerate(compact(table).shape) if n > 1), default=0)
    lead = table[tuple(slice(None if axis <= varying else 1) for axis in range(table.ndim))]
    if not 0 < lead.size <= TABLE_ELEMENTS:
        return None
    flat = lead.reshape(len(table), -1)
    bits = bits_of(flat)
    first = np.flatnonzero(np.append(True, (bits[:, 1:] != bits[:, :-1]).any(axis=0)))
    cuts = np.append(first, flat.shape[1]) * (table.size // lead.size)
    return Pattern(cuts[None], flat[:, first]) if len(first) <= STRETCHES else None


EQUATIONS = 20_000_000
"""The most equations that are run, with every pass of a loop counted."""
STEPS = 1_500_000
CHIP_STEPS = 60_000_000
"""The most steps in a trace, and the most that all chips take together."""
EVENTS = 3_000_000
"""The most DMAs, signals and waits on all chips together."""
STRETCHES = 2**16
"""The most stretches of equal numbers in a constant or a mask that meets data."""
_PACKING = ("concatenate", "all_gather", "reshape", "broadcast_in_dim", "squeeze", "slice")
CORE = "the chip's cores"
"""The axis that is added to the mesh where kernels run on several cores."""

Purpose = Literal["collective", "equivalence", "safety"]


class UnreadableError(Exception):
    """The function does something that cannot be followed. The message says what and where."""


class DependsOnDataError(UnreadableError):
    """Control or an address depends on numbers that are not known."""


class IllFormedError(Exception):
    """A kernel reaches past a buffer or past the mesh, gives the compiler a false hint, or is
    steered by memory that was never written. `trace` is what was read until then."""

    def __init__(self, kind: str, message: str, chip: int, source: str, trace: Trace) -> None:
        super().__init__(message)
        self.kind, self.chip, self.source, self.trace = kind, chip, source, trace


@dataclass
class Reader:
    """`active` marks the chips that reach the current equation. What others hold is meaningless.

    With `trusts_floats`, arithmetic on known floats is worked out even where it rounds. If it
    `goes_every_way`, it takes each of the branches that data decides among.
    """

    trace: Trace
    axes: Mapping[Any, int]
    check_clock: Callable[[], None]
    purpose: Purpose
    codings: Any
    trusts_floats: bool
    goes_every_way: bool

    def __post_init__(self) -> None:
        self.chips, self.most_steps = self.trace.chips, min(STEPS, CHIP_STEPS // self.trace.chips)
        self.everyone = self.active = np.ones(self.chips, bool)
        points = np.indices(tuple(self.axes.values()), np.int32).reshape(len(self.axes), self.chips)
        self.coordinates = dict(zip(self.axes, points, strict=True))
        self.equation: Equation | None = None
        """The innermost that is being run and has a line of its own."""
        self.body = cache(Body)
        self.equations_run = self.events = self._next_check = 0
        self.mesh: Any = None
        self.kernel: Any = None
        self.overwritten: list[Any] | None = None
        """In a branch that data decides, what each store has replaced."""
        self.barriers: dict[Any, Buffer] = {}
        self.outlines, self.recognised = Outlines(), dict[Any, Any]()
        self._sliced: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
        """The tables that come from a dynamic slice, by their `id`."""

    def run(self, body: Body, arguments: Sequence[Any]) -> list[Any]:
        slots, outer = body.slots.copy(), self.equation
        for slot, argument in zip(body.inputs, arguments, strict=True):
            slots[slot] = argument
        self.equations_run += len(body.equations) + 1
        if self.equations_run > self._next_check:
            self._next_check = self.equations_run + 10_000
            self.check_limits()
        for equation in body.equations:
            given = equation.operands(slots)
            if equation.on_scalars is not None:
                for operand in given:
                    if type(operand) is not np.ndarray:
                        break
                else:
                    try:
                        slots[equation.outputs[0]] = equation.on_scalars(*given)
                        continue
                    except ZeroDivisionError:
                        pass
            self.equation = equation if body.has_lines and equation.source else outer
            made = self._follow(equation, list(given))
            for slot, value in zip(equation.outputs, made, strict=True):
                slots[slot] = value
        self.equation = outer
        return [slots[slot] for slot in body.outputs]

    def _follow(self, equation: Equation, given: list[Any]) -> Sequence[Any]:
        name, rule, before = equation.name, RULES.get(equation.name), (self.equation, self.active)
        if equation.unknown:
            what = f"`{name}` has the parameter `{equation.unknown[0]}`, which is not known"
            return self.not_followed(equation, given, what)
        if equation.sees_parts:
            what = f"`{name}` works on each part of an unreduced array, and the parts are XLA's"
            if self.purpose != "safety":
                raise self.unreadable(what)
            return self.not_followed(equation, given, what)
        try:
            made = rule(self, equation, given) if rule else None
        except DependsOnDataError as error:
            # A pure primitive that is steered by data is still a function of its operands.
            if self.purpose == "collective" or not equation.is_pure:
                raise
            self.equation, self.active = before
            return self.not_followed(equation, given, str(error).split(", ", 1)[1])
        if made is None:
            return self.not_followed(equation, given, f"`{name}` is not followed")
        if not (made and getattr(equation.made[0], "shape", ())):
            return made
        if rule and name in _PACKING and self.purpose != "collective" and isinstance(made[0], Data):
            made = [self._partly_known(rule, equation, given, made[0])]
        tables = [x for x in made if is_table(x) and not is_fill(x)]
        if tables and (name in ("dynamic_slice", "gather") or self._any_sliced(given)):
            self._sliced.update((id(table), table) for table in tables)
        return made

    def _partly_known(self, rule: Rule, equation: Equation, given: list[Any], made: Data) -> Any:
        """Numbers that steer may travel in one array with data, and be cut out of it again."""

        def guessed(x: Any, number: int) -> Any:
            if not isinstance(x, Data):
                return x
            return x.guesses[number] if x.guesses else spread(np.array([number], x.dtype), x.shape)

        is_small = made.dtype == np.int32 and self.chips * math.prod(made.shape) <= TABLE_ELEMENTS
        if not (is_small and any(x.guesses if type(x) is Data else not is_fill(x) for x in given)):
            return made
        tries = (rule(self, equation, [guessed(x, number) for x in given]) for number in range(2))
        zeros, ones = (results and results[0] for results in tries)
        if not (isinstance(zeros, np.ndarray) and isinstance(ones, np.ndarray)):
            return made
        return zeros if (zeros == ones).all() else Data(*made[:3], guesses=(zeros, ones))

    def _any_sliced(self, values: Sequence[Any]) -> bool:
        return any(is_table(x) and x.ndim > 1 and id(x) in self._sliced for x in values)

    @property
    def source(self) -> str:
        return self.equation.source if self.equation else "the function's outermost level"

    def unreadable(self, what: str) -> UnreadableError:
        return UnreadableError(f"at {self.source}, {what}")

    def ill_formed(self, chip: int, what: str, kind: str = "ill-formed") -> IllFormedError:
        name, source = self.trace.names[chip], self.source
        return IllFormedError(kind, f"at {source}, chip {name} {what}", name, source, self.trace)

    def not_followed(self, equation: Equation, given: list[Any], what: str) -> list[Data]:
        """Results of which only the operands are known. An effect spoils everything."""
        if not equation.is_pure:
            raise self.unreadable(what)
        operands, results, name = list(map(self.data, given)), [], equation.name
        if self.kernel and equation.differs_in_kernels:
            name = f"Mosaic's {name}"
            what += "; in a kernel, ties and indices out of range may go otherwise than in XLA"
        types, why = tuple((x.shape, x.dtype) for x in operands), f"at {self.source}, {what}"
        fallback = self.purpose == "equivalence" and FALLBACKS.get(name)
        is_plain = not equation.unknown and all(all(x.shape) for x in (*operands, *equation.made))
        if fallback and is_plain and (made := fallback(self, equation, operands, why)):
            return [value._replace(reason=why) for value in made]
        for number, aval in enumerate(equation.made):
            call = steps.Call(Primitive(name, (equation.parameters, types, number)), why)
            results.append(self.record(call, operands, aval.shape, aval.dtype)._replace(reason=why))
        return results

    def is_sure(self, dtype: Any) -> bool:
        """Whether arithmetic on known numbers of this type is worked out."""
        return is_whole(dtype) or (self.trusts_floats and isinstance(dtype, np.dtype))

    def evaluated(self, equation: Equation, given: list[Any], is_exact: bool = False) -> Any:
        """What JAX itself makes of known operands, where that cannot depend on the machine."""
        tables, avals = list(map(as_table, given)), equation.made
        is_sure = is_exact or all(self.is_sure(x.dtype) for x in given + avals)
        if not (is_sure and all(map(is_table, tables))):
            return None
        rows = max(map(len, tables))
        if rows * max(math.prod(shape_of(x)) for x in tables + avals) > TABLE_ELEMENTS:
            return None
        primitive = equation.eqn.primitive
        params = {k: None if "sharding" in k else v for k, v in equation.params.items()}
        try:
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                operands = ([table[row % len(table)] for table in tables] for row in range(rows))
                made = [primitive.bind(*given, **params) for given in operands]
        except Exception:  # It has no meaning outside a kernel.
            return None
        made = made if primitive.multiple_results else [[result] for result in made]
        return [np.stack(column) for column in zip(*made, strict=True)]

    def spent(self) -> float:
        """The share of the limits that is used up."""
        recorded = len(self.trace.steps) / self.most_steps
        return max(self.equations_run / EQUATIONS, recorded, self.events / EVENTS)

    def check_limits(self, expected: float = 0) -> None:
        self.check_clock()
        if self.spent() + expected > 1:
            raise self.unreadable(
                f"the function runs past the limit of {EQUATIONS:,} equations, of {EVENTS:,} DMAs, "
                f"signals and waits, or of {self.most_steps:,} steps on data for {self.chips} chips"
            )

    def record(
        self, step: Step, given: Iterable[Any] = (), shape: Shape | None = None, dtype: Any = None
    ) -> Data:
        """Adds a step to the trace. By default, what it gives is like its first operand."""
        trace, operands = self.trace, [x if type(x) is Data else self.data(x) for x in given]
        if operands:
            shape = operands[0].shape if shape is None else shape
            dtype = operands[0].dtype if dtype is None else dtype
        trace.steps.append(step)
        trace.takers.append(self.active)
        trace.sources.append(self.source)
        trace.operands.append(tuple([operand.value for operand in operands]))
        trace.sizes.append(math.prod(shape or ()))
        trace.dtypes.append(type_name(dtype))
        if isinstance(step, steps.Synchronisation):
            self.events += int(np.count_nonzero(self.active))
        if not len(trace.steps) % 4096:
            self.check_limits()
        return Data(len(trace.steps) - 1, shape or (), dtype)

    def opaque(self, like: Any, what: str) -> Data:
        reason = f"at {self.source}, {what}"
        made = self.record(steps.Opaque(reason), (), shape_of(like), like.dtype)
        return made._replace(reason=reason)

    def data(self, value: Any) -> Data:
        """As a value of the trace."""
        if isinstance(value, Data):
            return value
        shape, dtype = shape_of(value), value.dtype
        if self.purpose == "safety":
            return self.record(steps.Opaque(""), (), shape, dtype)
        if is_fill(table := as_table(value)):
            pattern: Any = Pattern(np.array([[0, math.prod(shape)]]), compact(table).reshape(-1, 1))
        elif table is None or (pattern := pattern_of(table)) is None:
            return self.opaque(value, "a constant is too large or strange; pass it as an argument")
        return self.record(steps.Constant(pattern), (), shape, dtype)

    def number(self, value: Any, what: str) -> PerChip:
        """A scalar on which control or an address depends."""
        if type(value) is not np.ndarray:
            if isinstance(value, Data) and value.unwritten:
                what = f"takes {what} from {value.unwritten}, where nothing was written"
                raise self.ill_formed(int(self.active.argmax()), what, "unwritten scratch")
            why = f" ({value.reason})" if isinstance(value, Data) and value.reason else ""
            raise DependsOnDataError(f"at {self.source}, {what} depends on data{why}")
        return int(value.item()) if len(value) == 1 else value.astype(np.int64).ravel()

    @contextmanager
    def only(self, chips: np.ndarray) -> Iterator[None]:
        """Lets some of the active chips go on alone."""
        entered, self.active = self.active, chips
        yield
        self.active = entered

    def first_with(self, fault: Any) -> int | None:
        """The first active chip for which a condition holds, or holds anywhere in its table."""
        if fault is False or not np.count_nonzero(fault):
            return None
        is_deep = is_table(fault) and fault.ndim > 1
        faulty = self.active & (fault.reshape(len(fault), -1).any(1) if is_deep else fault)
        return int(faulty.argmax()) if np.count_nonzero(faulty) else None

    def doubted(self, value: Any, outside: Any, *operands: Any) -> Any:
        """The result of an index that is out of range on some chips. JAX clamps or drops it, but
        where XLA has joined the op with a dynamic slice, that is lost."""
        matters = self._any_sliced(operands) if is_table(value) else self.purpose != "safety"
        if not matters or self.first_with(outside) is None:
            return value
        why = f"at {self.source}, an index is out of range, and XLA may not clamp it"
        return self.record(steps.Doubt(why, self.everyone & outside), [value])._replace(reason=why)

    def merged(self, which: Any, cases: Sequence[Any]) -> Any:
        """On each chip, the case that `which` names."""
        if all(case is cases[0] for case in cases):
            return cases[0]
        shape, tables = shape_of(cases[0]), list(map(as_table, cases))
        if not all(map(is_table, tables)):
            pattern = Pattern(np.array([[0, math.prod(shape)]]), which.astype(int)[:, None])
            return self.record(steps.Choose(pattern), cases)
        chosen, which = compact(tables[0]), which.reshape(-1, *[1] * len(shape))
        for number, table in enumerate(tables[1:], 1):
            chosen = np.where(which == number, compact(table), chosen)
        return spread(chosen, shape)
