"""Reading the collectives out of compiled HLO text, in the order in which they are scheduled."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

_COLLECTIVE = re.compile(
    r"= (?P<result>.*?) (?P<kind>collective-permute|all-to-all|all-gather|all-reduce"
    r"|reduce-scatter|send)(?P<stage>-start|-done)?\((?P<rest>.*)"
)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d\w*)\[([\d,]*)\]")


@dataclass(frozen=True)
class Transfer:
    """A collective op. `nbytes` is the size of its result on one chip; for a send, of its data."""

    kind: str
    dtype: str
    nbytes: int
    pairs: tuple[tuple[int, int], ...] = ()


def transfers(text: str) -> list[Transfer]:
    """Each op once, whether or not it stands in a loop or a branch."""
    found = []
    for match in _COLLECTIVE.finditer(text):
        if match["stage"] == "-done":
            continue
        arrays = _ARRAY.findall(match["result"])
        if match["kind"] in ("collective-permute", "send"):
            arrays = arrays[:1]
        elif match["kind"] == "all-gather" and match["stage"]:
            arrays = arrays[-1:]
        listed = re.search(r"source_target_pairs=\{([\d,{}]*)\}", match["rest"])
        pairs = re.findall(r"(\d+),(\d+)", listed[1]) if listed else []
        nbytes = sum(_nbytes(*array) for array in arrays)
        found.append(
            Transfer(match["kind"], arrays[0][0], nbytes, tuple((int(a), int(b)) for a, b in pairs))
        )
    return found


def permutes_in_flight(text: str) -> int:
    """The most permutes that have started and not finished at any point of the schedule."""
    now = most = 0
    for match in _COLLECTIVE.finditer(text):
        if match["kind"] == "collective-permute":
            now += match["stage"] != "-done"
            most = max(most, now)
            now -= match["stage"] != "-start"
    return most


def asynchronous_bytes(text: str) -> int:
    """The messages of the permutes that are split into a start and a done."""
    starts = [line for line in text.splitlines() if " collective-permute-start(" in line]
    return sum(transfer.nbytes for transfer in transfers("\n".join(starts)))


def has_loops(text: str) -> bool:
    return " while(" in text


def _nbytes(dtype: str, shape: str) -> int:
    width = re.search(r"\d+", dtype)
    elements = math.prod(int(length) for length in shape.split(",") if length)
    return elements * (int(width[0]) if width else 8) // 8
