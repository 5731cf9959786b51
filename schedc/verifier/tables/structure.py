"""Finite checks of the tables themselves: links exist, writes do not race, ops keep their order."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from schedc.ir import ops
from schedc.ir.inference import require
from schedc.ir.module import Module
from schedc.ir.program import ADD, DST, FLAGS, ROUND, SRC, TO, Program
from schedc.support.errors import SchedcError
from schedc.topology.topology import Topology
from schedc.verifier.verdict import Counterexample, RefutedError

_BATCH = 2**20
"""Sends whose links are looked up at once."""


def check_structure(module: Module, check_clock: Callable[[], None]) -> None:
    done = module.finish_rounds
    seen = set()
    for op in module.body.collectives:
        if op.using == ops.NATIVE:
            _check_native(module.topology, op)
        program = module.program(op)
        after, ready = done[op.name] - (program.rounds if program else 1), done[op.args[0]]
        if after < ready:
            message = (
                f"%{op.name} = {op.opcode} starts in round {after + 1} and races with its operand "
                f"%{op.args[0]}, which is not ready until round {ready} ends"
            )
            raise RefutedError(Counterexample("order", message, round=after + 1))
        if program and (program.name, op.axes) not in seen:
            seen.add((program.name, op.axes))
            for rows in _distinct_entries(module.topology, op, program):
                check_clock()
                _check_links(module.topology, op, program, rows, after)
            _check_races(module, op, program, after)


def _check_native(topology: Topology, op: ops.Collective) -> None:
    """XLA picks its own links, so all must work."""
    try:
        require(not topology.has_failures, "the hardware does not route round failures")
        topology.require_connected(op.axes)
    except SchedcError as error:
        message = f"%{op.name} = {op.opcode} is left to XLA, but {error}"
        raise RefutedError(Counterexample("missing link", message)) from None


def _distinct_entries(topology: Topology, op: ops.Collective, program: Program) -> list[np.ndarray]:
    """Batches of the rows that stand for all: entries with one offset, or one pair of members,
    use the same links over all their runs."""
    if program.routed and topology.is_regular:
        return []
    src, dst = program.table[:, SRC], program.table[:, DST]
    kinds = program.shifts.subtract(dst, src) if program.shifts else src * program.members + dst
    rows = np.sort(np.unique(kinds, return_index=True)[1])
    step = _BATCH if program.mesh else _BATCH // (len(topology.groups(op.axes)) * program.lanes)
    return [rows[first : first + step] for first in range(0, len(rows), step)]


def _check_links(
    topology: Topology, op: ops.Collective, program: Program, rows: np.ndarray, after: int
) -> None:
    table, links, groups = program.table, topology.links, topology.groups(op.axes)
    routes = program.routed and not topology.has_failures
    senders, receivers = (program.chips(groups, table[rows, end]) for end in (SRC, DST))
    dead = np.isin(senders, topology.failed_chips) | np.isin(receivers, topology.failed_chips)
    missing = dead | ((links.find(senders, receivers) < 0) & (senders != receivers))
    if routes and missing.any():
        missing &= links.parts[senders] != links.parts[receivers]
        for chip in np.unique(receivers[missing]).tolist():
            missing &= (receivers != chip) | np.isinf(links.hops_to(chip))[senders]
    if not missing.any():
        return
    row, run = np.argwhere(missing)[0]
    a, b = int(senders[row, run]), int(receivers[row, run])
    number = after + int(table[rows[row], ROUND])
    if dead[row, run]:
        why = f"chip {a if a in topology.failed_chips else b} has failed"
    elif (min(a, b), max(a, b)) in topology.failed_links:
        why = "their link has failed"
    elif routes:
        why = "no path leads there"
    elif topology.has_failures:
        why = "they have no link, and the hardware does not route round failures"
    else:
        why = f"they have no link, and program {program.name} is not marked routed"
    message = f"in round {number} chip {a} sends to chip {b}, but {why}"
    raise RefutedError(Counterexample("missing link", message, a, round=number, link=(a, b)))


def _check_races(module: Module, op: ops.Collective, program: Program, after: int) -> None:
    if len(table := program.table) < 2:
        return
    cells = program.cells
    first, stop = (cells.written + table[:, [ROUND]] * len(cells.start)).T
    order = np.argsort(first, kind="stable")
    first, stop, adds = first[order], stop[order], table[order, FLAGS] & ADD > 0
    touched = np.maximum.accumulate(stop)[:-1]
    written = np.maximum.accumulate(np.where(adds, 0, stop))[:-1]
    clashes = np.flatnonzero(first[1:] < np.where(adds[1:], written, touched))
    if not len(clashes):
        return
    later = int(clashes[0]) + 1
    earlier = np.argmax((stop[:later] > first[later]) & ~(adds[:later] & adds[later]))
    one, other = table[order[earlier]], table[order[later]]
    members = np.array([one[SRC], other[SRC], other[DST]])
    a, b, chip = program.chips(module.topology.groups(op.axes), members)[:, 0].tolist()
    number, element = after + int(other[ROUND]), int(other[TO]) * program.unit(module.width(op))
    message = (
        f"in round {number} the sends from chips {a} and {b} both target element {element} on "
        f"chip {chip}; two sends of a round may share a place only if both add"
    )
    raise RefutedError(Counterexample("race", message, chip, element, round=number, link=(b, chip)))
