"""Generated lines, laid out as a formatter would, and users' words made safe to stand in them."""

from __future__ import annotations

import base64
import re
import textwrap
import zlib
from collections.abc import Iterable

import numpy as np

from schedc.ir.module import Module

WIDTH = 100
INDENT = "    "

_TOKENS = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[()\[\]{},]""")


def harmless(words: object) -> str:
    """Text that can end neither a comment nor a docstring."""
    return "".join(c if " " <= c <= "~" and c not in '"\\' else "?" for c in str(words))


def comment(words: str) -> list[str]:
    return [f"# {line}" for line in textwrap.wrap(harmless(words), WIDTH - len(INDENT) - 2)]


def docstring(module: Module, notes: str, usage: str) -> str:
    """For the top of an emitted file."""
    notes = f"Written by schedc. {notes}"
    if compression := module.compression:
        feedback = "with" if compression.error_feedback else "without"
        along = f" along {', '.join(compression.axes)}" if compression.axes else ""
        notes = f"Compressed{along} by {compression.codec}, {feedback} error feedback. {notes}"
    paragraphs = f"{module.title}, by {module.algorithm}.", notes
    title, notes = (textwrap.fill(harmless(text), WIDTH - 3) for text in paragraphs)
    return f'"""{title}\n\n{notes}\n\n    {usage}\n"""'


def identifier(words: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", words).strip("_")[:40]


def call(function: str, /, *arguments: object, **keywords: object) -> str:
    """A call, less the keywords whose values are empty."""
    named = [f"{key}={value}" for key, value in keywords.items() if value]
    return f"{function}({', '.join([*map(str, arguments), *named])})"


def deflated(array: np.ndarray) -> str:
    """What the runtime's `inflated` reads. The default level takes four times as long."""
    return base64.b64encode(zlib.compress(array.astype("<i4").tobytes(), level=4)).decode()


def indented(lines: Iterable[str]) -> list[str]:
    return [line and INDENT + line for line in lines]


def exploded(opening: str, items: Iterable[str], closing: str = ")") -> list[str]:
    """A call or a list with one item to a line, at the margin of `opening`."""
    margin = opening[: len(opening) - len(opening.lstrip())]
    return [opening, *(f"{margin}{INDENT}{item}," for item in items), margin + closing]


def block(lines: Iterable[str]) -> str:
    """The lines as text, with the long ones broken at their last brackets."""
    return "\n".join(part for line in lines for part in _fitted(line))


def function(signature: str, lines: Iterable[str]) -> str:
    return block([f"def {signature}:", *indented(lines)])


def _fitted(line: str) -> list[str]:
    if len(line) <= WIDTH or "\n" in line or line.lstrip().startswith(("#", '"""')):
        return [line]
    depth, opening, closing = 0, None, 0
    commas: list[int] = []
    for token in _TOKENS.finditer(line):
        if token[0] in "([{":
            depth += 1
            if depth == 1:
                opening, commas = token.end(), []
        elif token[0] in ")]}":
            depth, closing = depth - 1, token.start()
        elif token[0] == "," and depth == 1:
            commas.append(token.end())
    if opening is None or opening == closing:
        return [line]
    margin = line[: len(line) - len(line.lstrip())]
    is_call = line[opening - 1] == "(" and line[opening - 2] not in " ([="
    first, last = line[:opening], margin + line[closing:]
    inside = [margin + INDENT + line[opening:closing]]
    if commas and (len(inside[0]) > WIDTH or not is_call):
        items = zip([opening, *commas], [*commas, closing], strict=True)
        stripped = [line[start:stop].strip().removesuffix(",") for start, stop in items]
        first, *inside, last = exploded(first, filter(None, stripped), line[closing:])
    return [first, *(part for item in inside for part in _fitted(item)), last]
