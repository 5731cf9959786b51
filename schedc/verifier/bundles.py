"""One proof for all the tensors that share a bucket.

Say that input i is cast, padded and laid at column c of a concat, and that output i is cut from
column c of a later value, and scaled or cast. Casts and scales act on each element alone, and a
collective on each column alone. So if the later value is the collective of the concat, whatever
that holds, then output i is the collective of input i. The first is a claim about a module with
one spec, which is proved like any other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from schedc.ir import ops, specs
from schedc.ir.builder import rows_of
from schedc.ir.module import Body, Module

FEWEST = 8
"""Fewer tensors are as quickly proved one by one."""


class _End(NamedTuple):
    """A tensor lies at `column` of `value`, with these casts and scales in between."""

    value: str
    column: int
    between: tuple[ops.Op, ...]


def bundles(module: Module) -> Iterator[tuple[Module, list[int]]]:
    """Modules of one spec, each with the specs whose claims follow from its own."""
    if module.stateful or len(module.specs) < FEWEST:
        return
    entries = dict(_entries(module))
    alike: dict[tuple[specs.Spec, _End, _End], list[int]] = defaultdict(list)
    for index, entry in entries.items():
        spec = module.specs[index]
        leaving = _exit(module, module.body.outputs[index], rows_of(spec, module.topology)[1])
        if leaving.column == entry.column:
            whole = replace(spec, shape=(module.types[entry.value].size,))
            alike[whole, entry._replace(column=0), leaving._replace(column=0)].append(index)
    for ends, indices in alike.items():
        if len(indices) >= FEWEST and (bundle := _bundle(module, *ends)):
            yield bundle, indices


def _entries(module: Module) -> Iterator[tuple[int, _End]]:
    """Where inputs lie in concats that have the rows of their collectives."""
    body = module.body
    for concat in (op for op in body.ops if isinstance(op, ops.Concat)):
        column = 0
        for arg in concat.args:
            op = body[arg]
            between: list[ops.Op] = []
            while isinstance(op, ops.Cast | ops.Scale) or _pads(op, concat.rows):
                if not isinstance(op, ops.Pad):
                    between.insert(0, replace(op, args=(), name=""))
                op = body[op.args[0]]
            if (
                isinstance(op, ops.Input)
                and rows_of(module.specs[op.index], module.topology)[0] == concat.rows
            ):
                yield op.index, _End(concat.name, column, tuple(between))
            column += module.types[arg].size // concat.rows


def _pads(op: ops.Op, rows: int) -> bool:
    return isinstance(op, ops.Pad) and op.rows == rows


def _exit(module: Module, output: str, rows: int) -> _End:
    op, column = module.body[output], 0
    between: list[ops.Op] = []
    while isinstance(op, ops.Cast | ops.Scale) or (isinstance(op, ops.Slice) and op.rows == rows):
        if isinstance(op, ops.Slice):
            column += op.start
        else:
            between.insert(0, replace(op, args=(), name=""))
        op = module.body[op.args[0]]
    return _End(op.name, column, tuple(between))


def _bundle(module: Module, spec: specs.Spec, entry: _End, leaving: _End) -> Module | None:
    """The ops from the concat to the later value; or None if anything else feeds that."""
    needed = {leaving.value}
    shared: list[ops.Op] = []
    for op in reversed(module.body.ops):
        if op.name in needed and op.name != entry.value:
            if not op.args:
                return None
            shared.insert(0, op)
            needed.update(op.args)
    rows_in, rows_out = rows_of(spec, module.topology)
    columns, size = spec.size // rows_in, module.types[leaving.value].size
    if not columns or size % rows_out or size < columns * rows_out:
        return None
    cut = ops.Slice(start=0, stop=columns, rows=rows_out)
    before = _chained([ops.Input(index=0), *entry.between], None, entry.value)
    after = _chained([cut, *leaving.between], leaving.value, "the output")
    body = Body((*before, *shared, *after), ("the output",))
    return replace(module, specs=(spec,), body=body, listed=False)


def _chained(chain: list[ops.Op], operand: str | None, result: str) -> Iterator[ops.Op]:
    """Each op reading the one before. No value of a module has a space in its name."""
    for step, op in enumerate(chain, 1):
        name = result if step == len(chain) else f"{result} {step}"
        yield replace(op, name=name, args=() if operand is None else (operand,))
        operand = name
