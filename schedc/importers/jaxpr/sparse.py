"""What only the SparseCore has: loops whose passes overlap, and a barrier of subcores."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from schedc.importers.jaxpr.control import passes, repeated
from schedc.importers.jaxpr.equations import Equation, rule
from schedc.importers.jaxpr.kernels import join_cores
from schedc.importers.jaxpr.reader import Reader
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import Buffer, Window

_Access = tuple[int, int, Window, bool]
"""A pass of a loop, a step, what it touches, and whether it writes."""


@rule("barrier")
def _barrier(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    if not (reader.kernel and len(reader.kernel.core_axes) == 2 and reader.active.all()):
        return None
    join_cores(reader, list(reader.kernel.core_axes.values())[-1])
    return []


@rule("parallel_loop", "jaxpr tree unroll")
def _parallel_loop(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    """It is run in order, which is right if no pass touches what another writes."""
    lower, upper, step, constants, carry = equation.params["tree"].unflatten(given)
    first, last, gap = (reader.number(x, "the end of a loop") for x in (lower, upper, step))
    if not (reader.kernel and reader.kernel.is_sparse) or reader.first_with(gap <= 0) is not None:
        return None
    body, ends = reader.body(equation.params["jaxpr"], closed=False), [len(reader.trace.steps)]

    def one_pass(held: list[Any]) -> list[Any]:
        made = reader.run(body, [*constants, *held])
        ends.append(len(reader.trace.steps))
        return [held[0] + step, *made]

    turns = passes(reader, itertools.count(), int(np.max((last - first) // gap * reader.active)))
    _, *carry = repeated(reader, turns, lambda held: held[0] < upper, one_pass, [lower, *carry])
    for buffer, accesses in _accesses(reader, ends).items():
        if any(writes for *_, writes in accesses):
            _check_apart(reader, buffer, accesses)
    return carry


def _accesses(reader: Reader, ends: list[int]) -> dict[Buffer, list[_Access]]:
    found: dict[Buffer, list[_Access]] = defaultdict(list)
    for number, (start, stop) in enumerate(itertools.pairwise(ends)):
        for at, step in enumerate(reader.trace.steps[start:stop], start):
            if isinstance(step, steps.Signal | steps.Wait | steps.Enter):
                raise reader.unreadable("the passes of a `parallel_loop` wait, signal or allocate")
            if isinstance(step, steps.Load | steps.Store):
                found[step.buffer].append((number, at, step.window, type(step) is steps.Store))
            elif isinstance(step, steps.Copy):
                for place, writes in (step.source, False), (step.target, True):
                    found[place.buffer].append((number, at, place.window, writes))
    return found


def _check_apart(reader: Reader, buffer: Buffer, accesses: list[_Access]) -> None:
    for listed in _on_each_core(reader, accesses):
        elements = [window.elements() for _, _, window, _ in listed]
        counts = list(map(len, elements))
        numbers, _, _, writes = zip(*listed, strict=True)
        order = np.argsort(touched := np.concatenate(elements), kind="stable")
        touched, by = touched[order], np.repeat(numbers, counts)[order]
        shared = touched[1:][(touched[1:] == touched[:-1]) & (by[1:] != by[:-1])]
        if np.isin(shared, touched[np.repeat(writes, counts)[order]]).any():
            what = f"a pass of a `parallel_loop` touches what another writes in {buffer.name}"
            raise reader.unreadable(f"{what}, and the compiler may run them in any order")


def _on_each_core(reader: Reader, accesses: list[_Access]) -> Iterator[list[_Access]]:
    """Where all touch the same places, one stands for all."""
    windows = (window for _, _, window, _ in accesses)
    if all(type(window.start) is int and type(window.size) is int for window in windows):
        yield accesses
        return
    for core in np.flatnonzero(reader.active).tolist():
        taken = (access for access in accesses if reader.trace.takers[access[1]][core])
        if own := [(number, at, window.on(core), writes) for number, at, window, writes in taken]:
            yield own
