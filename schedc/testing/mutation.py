"""Small random edits to a module, of the sort that a broken pass or a slip of the hand makes."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from random import Random

import numpy as np

from schedc.ir import ops
from schedc.ir.check import check
from schedc.ir.module import Module
from schedc.ir.program import ADD, BANK, DST, ENCODE, FLAGS, ROUND, SRC, START, STOP, TO
from schedc.support.errors import SchedcError

ATTEMPTS = 200


def mutate(module: Module, rng: Random) -> Module:
    """A well-formed module with one edit. One that offers nothing to edit is only renamed."""
    edits = [edit_op, edit_table] if module.programs else [edit_op]
    edit = rng.choice(edits)
    for attempt in range(ATTEMPTS):
        with suppress(SchedcError):
            mutant = (edit if attempt < ATTEMPTS // 2 else rng.choice(edits))(module, rng)
            if mutant != module:
                check(mutant)
                return mutant
    return replace(module, algorithm=f"{module.algorithm}_mutant")


def edit_table(module: Module, rng: Random) -> Module:
    program = rng.choice(module.programs)
    if not len(program.table):
        return module
    table, row, step = program.table.copy(), rng.randrange(len(program.table)), rng.choice((-1, 1))
    entry = table[row]
    length = entry[STOP] - entry[START]
    kinds = "drop", "double", "flags", "round", "end", "chunk", "source", "to", "length"
    match rng.choice(kinds):
        case "drop":
            table = np.delete(table, row, axis=0)
        case "double":
            table = np.insert(table, row, entry, axis=0)
            table[row, ROUND] += rng.randrange(2)
        case "flags":
            entry[FLAGS] ^= rng.choice((ADD, BANK, ENCODE | BANK) if program.lossy else (ADD,))
        case "round":
            entry[ROUND] += step
        case "end":
            entry[rng.choice((SRC, DST))] = rng.randrange(program.members)
        case "chunk":
            entry[[START, STOP, TO]] += step * length
        case "source":
            entry[[START, STOP]] += step * rng.choice((1, length))
        case "to":
            entry[TO] += step * rng.choice((1, length))
        case "length":
            entry[STOP] += step
    edited = replace(program, table=table)
    return replace(module, programs=tuple(edited if p is program else p for p in module.programs))


def edit_op(module: Module, rng: Random) -> Module:
    body = module.body
    number = rng.randrange(len(body.ops) + len(body.results))
    if number < len(body.ops):
        edited = list(body.ops)
        edited[number] = _edited(module, edited[number], rng)
        return replace(module, body=replace(body, ops=tuple(edited)))
    results = list(body.results)
    number -= len(body.ops)
    results[number] = _lookalike(module, results[number], None, rng)
    count = len(body.outputs)
    keeps = [keep._replace(value=v) for keep, v in zip(body.keeps, results[count:], strict=True)]
    if number >= count and rng.randrange(2):
        del keeps[number - count]
    return replace(module, body=replace(body, outputs=tuple(results[:count]), keeps=tuple(keeps)))


def _edited(module: Module, op: ops.Op, rng: Random) -> ops.Op:
    names, step = module.topology.names, rng.choice((-1, 1))
    options: list[dict[str, object]] = [{}]
    if op.args:
        args, which = list(op.args), rng.randrange(len(op.args))
        args[which] = _lookalike(module, args[which], op.name, rng)
        options += [{"args": tuple(args)}, {"args": _shuffled(op.args, rng)}]
    if isinstance(op, ops.Collective | ops.Fold | ops.Scale | ops.Embed | ops.Expand):
        options.append({"axes": _shuffled(names, rng)[: len(op.axes) or 1]})
    if isinstance(op, ops.Reducing | ops.Fold):
        options.append({"op": rng.choice(ops.COMBINERS)})
    if isinstance(op, ops.Collective) and op.program:
        options.append({"after": (op.after or 0) + step})
        options.append({"program": rng.choice(module.programs).name})
    match op:
        case ops.Slice():
            step *= rng.choice((1, op.stop - op.start))
            options.append({"start": op.start + step, "stop": op.stop + step})
        case ops.Transpose():
            options += [{"order": _shuffled(op.order, rng)}, {"shape": _shuffled(op.shape, rng)}]
        case ops.Scale():
            options.append({"over": 2 * op.over})
        case ops.Broadcast():
            options.append({"root": op.root + step})
        case ops.Input() | ops.State():
            options.append({"index": op.index + step})
    return replace(op, **rng.choice(options))  # type: ignore[arg-type]


def _lookalike(module: Module, value: str, before: str | None, rng: Random) -> str:
    """A value of the same type that is defined before the op named `before`."""
    names = list(module.types)
    earlier = names if before is None else names[: names.index(before)]
    return rng.choice([name for name in earlier if module.types[name] == module.types[value]])


def _shuffled(items: tuple, rng: Random) -> tuple:
    return tuple(rng.sample(items, len(items)))
