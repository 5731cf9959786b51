"""Finite checks of the tables themselves: links exist, writes do not race, ops keep their order."""

from __future__ import annotations

import numpy as np

from schedc.ir import ops
from schedc.ir.cells import Cells
from schedc.ir.module import Module
from schedc.ir.program import ADD, DST, FLAGS, ROUND, SRC, TO, Program
from schedc.ir.timeline import finish_rounds
from schedc.ir.topology import Topology
from schedc.verifier.verdict import Counterexample, RefutedError


def check_structure(module: Module) -> None:
    done = finish_rounds(module)
    seen = set()
    for op in module.body.collectives:
        if (program := module.program(op)) is None:
            continue
        after, ready = done[op.name] - program.rounds, done[op.args[0]]
        if after < ready:
            message = (
                f"%{op.name} = {op.opcode} starts in round {after + 1} and races with its operand "
                f"%{op.args[0]}, which is not ready until round {ready} ends"
            )
            raise RefutedError(Counterexample("order", message, round=after + 1))
        if (program.name, op.axes) not in seen:
            seen.add((program.name, op.axes))
            _check_links(module.topology, op, program, after)
            _check_races(module, op, program, after)


def _check_links(topology: Topology, op: ops.Collective, program: Program, after: int) -> None:
    table, links = program.table, topology.links
    routes = program.routed and not topology.has_failures
    if routes and topology.edges is None:
        return
    # Entries with one offset, or one pair of members, use the same links over all their runs.
    src, dst = table[:, SRC], table[:, DST]
    kinds = program.shifts.subtract(dst, src) if program.shifts else src * program.members + dst
    rows = np.sort(np.unique(kinds, return_index=True)[1])
    groups = topology.groups(op.axes)
    senders, receivers = program.chips(groups, src[rows]), program.chips(groups, dst[rows])
    dead = np.isin(senders, topology.failed_chips) | np.isin(receivers, topology.failed_chips)
    missing = dead | ((links.find(senders, receivers) < 0) & (senders != receivers))
    if routes and missing.any():
        missing &= links.parts[senders] != links.parts[receivers]
        for chip in np.unique(receivers[missing]).tolist():
            missing &= (receivers != chip) | np.isinf(links.hops_to(chip))[senders]
    if not missing.any():
        return
    row, run = np.argwhere(missing)[0]
    a, b, number = (
        int(senders[row, run]),
        int(receivers[row, run]),
        after + int(table[rows[row], ROUND]),
    )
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
    cells = Cells.of(program)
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
