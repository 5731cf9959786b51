"""Reading one line of IR text: words, values and attributes, with errors that point."""

from __future__ import annotations

import json
import math
import re
import types
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from schedc.ir import codec
from schedc.ir.text.printer import CONSTANTS, WORD
from schedc.support.errors import ParseError, SchedcError, unknown

_SPACE = re.compile(r"\s*(?:#.*)?")
_NUMBER = r"-?[0-9]{1,20}(\.[0-9]{0,30})?([eE][-+]?[0-9]{1,3})?(?![\w.])"
_STRING = r'"(?:[^"\\]|\\.)*+"'


class Line:
    """A cursor over one line. Spaces and a trailing comment are skipped."""

    def __init__(self, text: str, number: int) -> None:
        self.text, self.number, self.at = text, number, 0
        self._advance(0)
        self.indent = self.at

    def error(self, message: str, at: int | None = None) -> ParseError:
        return ParseError(message, self.number, 1 + (self.at if at is None else at), self.text)

    @contextmanager
    def blamed(self, at: int | None = None) -> Iterator[None]:
        """Give errors that are raised inside the place `at`; by default, the line's start."""
        try:
            yield
        except ParseError:
            raise
        except SchedcError as error:
            raise self.error(str(error), self.indent if at is None else at) from error

    def accept(self, pattern: str) -> str | None:
        match = re.compile(pattern).match(self.text, self.at)
        if match:
            self._advance(match.end())
        return match[0] if match else None

    def expect(self, pattern: str, what: str) -> str:
        if (found := self.accept(pattern)) is None:
            rest = self.text[self.at :].split()
            seen = repr(rest[0][:40]) if rest else "the end of the line"
            raise self.error(f"expected {what}, found {seen}")
        return found

    def end(self) -> None:
        self.expect(r"\Z", "the end of the line")

    def choice(self, what: str, choices: typing.Collection[str]) -> str:
        at, word = self.at, self.expect(WORD, f"a {what} ({', '.join(choices)})")
        if word not in choices:
            raise self.error(str(unknown(what, word, choices)), at)
        return word

    def integer(self, what: str) -> int:
        return int(self.expect(r"[0-9]{1,18}(?!\w)", f"{what}, a whole number"))

    def name(self) -> str:
        return self.expect(r"%[A-Za-z0-9_.]+", "a value such as %0")[1:]

    def names(self) -> tuple[str, ...]:
        found = [self.name()] if self.text.startswith("%", self.at) else []
        while found and self.accept(","):
            found.append(self.name())
        return tuple(found)

    def value(self, depth: int = 0) -> Any:
        at = self.at
        if depth < 3 and self.accept(r"\["):
            items: list[Any] = []
            while not self.accept(r"\]"):
                if items:
                    self.expect(",", "',' or ']'")
                items.append(self.value(depth + 1))
            return tuple(items)
        if number := self.accept(_NUMBER):
            return int(number) if number.lstrip("-").isdigit() else float(number)
        if string := self.accept(_STRING):
            try:
                return json.loads(string)
            except ValueError:
                raise self.error("this quoted text has a bad escape or character", at) from None
        word = self.expect(WORD, "a number, a word, quoted text or a [list]")
        return CONSTANTS.get(word, word)

    def attributes(self, hints: Mapping[str, Any], *required: str) -> dict[str, Any]:
        """`key=value` pairs, whose values must have the types in `hints`."""
        found: dict[str, Any] = {}
        while re.compile(WORD).match(self.text, self.at):
            at, key = self.at, self.choice("attribute", hints)
            if key in found:
                raise self.error(f"{key} is given twice", at)
            self.expect("=", f"'=' after {key}")
            with self.blamed(self.at):
                found[key] = _converted(key, self.value(), hints[key])
        for key in required:
            if key not in found:
                raise self.error(f"{key}= is missing")
        return found

    def _advance(self, to: int) -> None:
        space = _SPACE.match(self.text, to)
        self.at = space.end() if space else to


def _converted(key: str, value: Any, hint: Any) -> Any:
    options = typing.get_args(hint) if isinstance(hint, types.UnionType) else (hint,)
    for option in options:
        if typing.get_origin(option) is tuple and isinstance(value, tuple):
            return tuple(_converted(key, item, typing.get_args(option)[0]) for item in value)
        if option in (codec.Codec, codec.Compressor) and isinstance(value, str):
            if isinstance(made := codec.resolve(value), option):
                return made
        elif option is float and type(value) in (int, float) and math.isfinite(value):
            return float(value)
        elif option is type(value):
            return value
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "a name"}
    kind = "a [list]" if typing.get_origin(options[0]) else words.get(options[0], "a codec")
    raise SchedcError(f"{key} takes {kind} here, not {value!r}")
