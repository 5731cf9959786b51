"""Branches. Chips that go different ways take turns.

Where data decides, every way is taken and undone again, and then a select picks among their results
and among what they stored. That is right as long as none communicates.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from schedc.importers.jaxpr import refs
from schedc.importers.jaxpr.cells import Cell
from schedc.importers.jaxpr.dmas import names_a_device
from schedc.importers.jaxpr.elementwise import select
from schedc.importers.jaxpr.equations import Body, Equation, rule, within
from schedc.importers.jaxpr.reader import (
    Data,
    DependsOnDataError,
    IllFormedError,
    Reader,
    shape_of,
)
from schedc.importers.jaxpr.refs import Held
from schedc.ir.device import trace as steps


@rule("cond", "branches branches_platforms")
def _cond(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    branches = equation.params["branches"]
    try:
        index = reader.number(given[0], "a branch")
    except DependsOnDataError as error:
        if not reader.goes_every_way or equation.is_pure:
            raise
        return _every_way(reader, equation, given, error)
    if type(index) is int:
        body = reader.body(branches[min(max(index, 0), len(branches) - 1)])
        return reader.run(body, given[1:]) if body.equations or body.outputs else []
    index, entered = np.minimum(np.maximum(index, 0), len(branches) - 1), reader.active
    taken = np.flatnonzero(np.bincount(index[entered])).tolist()
    results = []
    for number in taken:
        body = reader.body(branches[number])
        if body.equations or body.outputs:
            reader.active = entered if len(taken) == 1 else entered & (index == number)
            results.append(reader.run(body, given[1:]))
    reader.active = entered
    return [reader.merged(np.searchsorted(taken, index), x) for x in zip(*results, strict=True)]


def _every_way(
    reader: Reader, equation: Equation, given: list[Any], error: DependsOnDataError
) -> list[Any]:
    (index, *operands), trace, first = given, reader.trace, len(reader.trace.steps)
    if Cell in map(type, operands) or any(map(names_a_device, within(equation.eqn))):
        raise error
    trace.forks.append(reader.source)
    outer, bodies = reader.overwritten, map(reader.body, equation.params["branches"])
    results, ways = zip(*(_tried(reader, body, operands) for body in bodies), strict=True)
    for step in trace.steps[first:]:
        exchanges = isinstance(step, steps.Exchange) and getattr(step, "kind", "") != "assemble"
        if exchanges or (reader.kernel and isinstance(step, steps.Synchronisation)):
            raise error
    # The places that different ways write may overlap, so each way is asked about them all.
    before, after = _held(reader, itertools.chain(*ways)), []
    for stores in ways:
        _store(reader, stores)
        after.append(_held(reader, before))
        _store(reader, before)
    reader.overwritten, index = outer, _uncast(reader, index, len(ways))
    for (view, chips, _), *cases in zip(before, *after, strict=True):
        with reader.only(chips):
            refs.store(reader, view, _picked(reader, index, [case.value for case in cases]))
    return [_picked(reader, index, list(cases)) for cases in zip(*results, strict=True)]


def _tried(reader: Reader, body: Body, operands: list[Any]) -> tuple[list[Any], list[Held]]:
    """The results of one way, and what it leaves in the refs that it is given, which is undone."""
    where, theirs, reader.overwritten = reader.source, set(map(id, operands)), []
    try:
        made = reader.run(body, operands)
    except IllFormedError as fault:
        raise DependsOnDataError(f"at {where}, data decides a branch in which, {fault}") from None
    olds = [old for old in reader.overwritten if id(old.view.ref) in theirs]
    left, reader.overwritten = _held(reader, olds), None
    _store(reader, olds[::-1])
    return made, left


def _held(reader: Reader, places: Iterable[Held]) -> list[Held]:
    """What each of these places holds now."""
    found = []
    for view, chips, like in {held.place: held for held in places}.values():
        with reader.only(chips):
            found.append(Held(view, chips, refs.load(reader, view, shape_of(like))))
    return found


def _store(reader: Reader, stores: list[Held]) -> None:
    for view, chips, value in stores:
        with reader.only(chips):
            refs.store(reader, view, value)


def _uncast(reader: Reader, index: Data, ways: int) -> Data:
    """JAX makes a number of a condition, which a `where` in the reference would not."""
    trace = reader.trace
    if ways == 2 and getattr(trace.steps[index.value], "operation", None) == "cast":
        (condition,) = trace.operands[index.value]
        if trace.dtypes[condition] == "bool":
            return Data(condition, (), np.dtype(bool))
    return index


def _picked(reader: Reader, index: Data, cases: list[Any]) -> Any:
    if all(case is cases[0] for case in cases):
        return cases[0]
    reason = f"at {reader.source}, data decides a branch"
    return select(reader, index, cases, shape_of(cases[0]))._replace(reason=reason)
