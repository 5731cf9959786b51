"""The arrays in an HLO shape, and their bytes."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

from schedc.importers.hlo.text import Instruction, items
from schedc.support import limits


class NotUnderstoodError(Exception):
    """Why one instruction cannot be priced. The rest of the program still can."""


class Array(NamedTuple):
    dtype: str
    nbytes: int


def arrays(shape: str) -> list[Array]:
    """Those of a tuple at any depth. A dynamic length counts as its bound."""
    listed = re.findall(r"\b([a-z]\w*)\[([^\]]*)\]", shape)
    return [_array(dtype, lengths) for dtype, lengths in listed if dtype != "token"]


def result_arrays(instruction: Instruction) -> list[Array]:
    """What an op gives when it is done, or for a send, what it sends.

    The shape of a start is (operands, results, bookkeeping), but an all-reduce's usually has
    only a result for each operand.
    """
    shape, opcode = instruction.shape, instruction.opcode
    if not shape.startswith("("):
        return arrays(shape)
    if not (parts := list(items(shape[1:]))) or shape.count("(") != shape.count(")"):
        raise NotUnderstoodError(f"the brackets of its shape do not match: {shape:.60}")
    if opcode in ("send", "recv"):
        return arrays(parts[0])
    plain = opcode == "all-reduce-start" and len(parts) == len(instruction.operands)
    plain = plain and not parts[0].startswith("(")
    if opcode.endswith("-start") and not plain and len(parts) > 1:
        return arrays(parts[1])
    return arrays(shape)


def _array(dtype: str, lengths: str) -> Array:
    width = re.fullmatch(r"(?:[sufc]|bf)(\d{1,3})(?:e\w+)?", dtype)
    sizes = [length.strip().removeprefix("<=") for length in lengths.split(",") if length]
    known = all(re.fullmatch(r"[0-9]{1,18}", size) for size in sizes)
    if not (known and (width or dtype == "pred")) or math.prod(map(int, sizes)) > limits.ELEMENTS:
        raise NotUnderstoodError(f"the size of {dtype}[{lengths:.60}] is not known")
    bits = math.prod(map(int, sizes)) * (int(width[1]) if width else 8)
    return Array(dtype, -(-bits // 8))
