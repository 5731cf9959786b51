"""Folds that can be carried out without their operand, which is many times their result's size."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from schedc.backends.interpreter.rounds import Exchange
from schedc.ir import ops
from schedc.ir.module import Module
from schedc.ir.program import FLAGS, Program

MOST_LABELS = 2**22


def folds_of_payloads(module: Module) -> dict[str, ops.Fold]:
    """For each `decompress` whose payloads can be combined one by one, the op that does so."""
    return {
        source.name: fold
        for source, fold in _sole_readers(module)
        if isinstance(source, ops.Decompress) and module.types[fold.name].size % source.length == 0
    }


def folds_of_gathers(module: Module) -> dict[str, ops.Fold]:
    """For each `all_gather` that with its `fold` reduces the group in member order, that fold."""
    return {
        source.name: fold
        for source, fold in _sole_readers(module)
        if isinstance(source, ops.AllGather)
        and (program := module.program(source))
        and fold.rows == program.members
        and _delivers(program)
    }


def _sole_readers(module: Module) -> Iterator[tuple[ops.Op, ops.Fold]]:
    for op in module.body.ops:
        if isinstance(user := module.body.sole_user(op.name), ops.Fold):
            yield op, user


def _delivers(program: Program) -> bool:
    """Whether the table only copies, and leaves every slot everywhere: seen by moving labels."""
    members, extent = np.arange(program.members), program.extent * program.lanes
    if program.mesh or program.table[:, FLAGS].any() or len(members) * extent > MOST_LABELS:
        return False
    labels = np.arange(program.slots * program.lanes)
    held = np.full((len(members), extent), -1, np.int32)
    held[members[:, None], labels.reshape(len(members), -1)] = labels.reshape(len(members), -1)
    for _ in Exchange(program, members[None], held.ravel(), members * extent, 1, np.add).rounds():
        pass
    return bool((held[:, : len(labels)] == labels).all())
