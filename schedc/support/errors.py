"""The errors that bad input raises, and the checks of plain values that raise them."""

from __future__ import annotations

import difflib
import numbers
import operator
import re
import sys
import warnings
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
_OURS = r"schedc\..*|functools|contextlib"
"""Modules that a warning is not blamed on. The last two wrap calls within schedc."""


class SchedcError(Exception):
    """Bad input. The message names the value, the rule and the way out."""


class ParseError(SchedcError):
    """Broken text, with the line and a caret under the column. Both count from 1."""

    def __init__(self, message: str, line: int, column: int, text: str = "") -> None:
        super().__init__(message, line, column, text)
        self.message, self.line, self.column, self.text = message, line, column, text

    def __str__(self) -> str:
        place = f"line {self.line}, column {self.column}: {self.message}"
        if not self.text.strip():
            return place
        first = max(0, self.column - 60)
        shown = self.text[first : first + 100].replace("\t", " ")
        caret = " " * (self.column - 1 - first) + "^"
        return f"{place}\n  {shown}\n  {caret}"


class NotProvedError(SchedcError):
    """A schedule that had to be proved was refuted, or the solver gave up on it."""

    def __init__(self, message: str, verdict: Any = None) -> None:
        super().__init__(message)
        self.verdict = verdict


class SchedcWarning(UserWarning):
    """A request that works, but probably not as its author hopes."""


def warn(message: str) -> None:
    """Issue a `SchedcWarning`, at the line of the user's program that called schedc."""
    frame, level = sys._getframe(), 1
    while frame.f_back and re.fullmatch(_OURS, frame.f_globals.get("__name__", "")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SchedcWarning, stacklevel=level)


def line_of(text: str, number: int) -> str:
    """One line of a text, for a ParseError."""
    return "".join(re.split(r"\r\n?|\n", text, maxsplit=number)[number - 1 : number])


def nearest(name: object, choices: Iterable[str]) -> str:
    """A suggestion to append to a message, or nothing if no choice is close."""
    close = difflib.get_close_matches(str(name).lower(), list(choices), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def listing(numbers: Iterable[int], most: int = 8) -> str:
    """Ascending numbers in short, like "0-3, 7, 9-11"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        elif len(runs) > most:
            break
        else:
            runs.append([number, number])
    shown = [f"{a}" if a == b else f"{a}{', ' if b == a + 1 else '-'}{b}" for a, b in runs[:most]]
    return ", ".join([*shown, "..."] if len(runs) > most else shown)


def unknown(kind: str, name: object, choices: Iterable[str]) -> SchedcError:
    """The error for a name that is not among the choices."""
    known = list(choices)
    return SchedcError(f"unknown {kind} {name!r} (known: {', '.join(known)}){nearest(name, known)}")


def one_of(kind: str, name: object, choices: Collection[str]) -> None:
    """Raise unless `name` is among the choices."""
    if not isinstance(name, str) or name not in choices:
        raise unknown(kind, name, choices)


def instance(what: str, value: Any, cls: type[T], example: str) -> T:
    """`value`, if it is of this class."""
    if not isinstance(value, cls):
        raise SchedcError(f"{what} must be a {cls.__name__}, like {example}, not {value!r:.80}")
    return value


def whole_number(what: str, value: Any, least: int = 0) -> int:
    """`value` as a Python integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise SchedcError(f"{what} must be a whole number of at least {least}, not {value!r:.80}")
    return operator.index(value)


def real_number(what: str, value: Any, *, zero: bool = False) -> float:
    """`value` as a finite float above zero, or from zero up. No quotient of two overflows."""
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    number = value.item() if is_real and hasattr(value, "item") else value
    if not (is_real and 0 <= number < float("inf") and (zero or number > 0)):
        rule = "zero or more" if zero else "above zero"
        raise SchedcError(f"{what} must be a finite number, {rule}, not {value!r:.80}")
    if number > 1e100 or (number < 1e-100 and not zero):
        raise SchedcError(f"{what} must lie between 1e-100 and 1e100, not {value!r:.80}")
    return float(value)


def sequence(what: str, value: Any) -> tuple[Any, ...]:
    """`value` as a tuple. Text and sets are refused: neither is an ordered list of values."""
    if not isinstance(value, str | bytes | set | frozenset):
        try:
            return tuple(value)
        except TypeError:
            pass
    raise SchedcError(f"{what} must be a tuple or a list, not {value!r:.80}")
