"""Proves a device program, for any number of stripes and any order in which DMAs finish.

Think of every ring as endless, with a new frame for each frame number. The proof has two halves.
On endless rings each cell is written once and each semaphore awaited once, so order and data flow
can be read off one stripe. And the real rings behave as endless ones, because each frame is known
to be finished with before the next that shares its memory is touched. Ticks are all alike, so both
halves are arithmetic on lags and shifts, in which the number of stripes does not appear, except
that a kernel of one tick may never reuse a ring.
"""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from schedc.ir.analysis.flow import Striping
from schedc.ir.device import kernel as device
from schedc.ir.device.kernel import INBOX, INPUT, OUTBOX, OUTPUT, Expression, Kernel, Place, Step
from schedc.ir.device.wire import cell_format, row_multiple
from schedc.verifier.device.dataflow import check_dataflow
from schedc.verifier.device.reuse import check_reuse
from schedc.verifier.device.semaphores import matched, wired
from schedc.verifier.verdict import Counterexample, RefutedError

_SEMAPHORES = {device.LOADED, device.STORED, device.SENT, device.ARRIVED, device.CREDIT}


def check_shape(found: Striping, kernel: Kernel) -> None:
    rows, buffers = found.region.tuning.rows, kernel.buffers
    stated = kernel.operand, kernel.result, kernel.stripes, kernel.codec
    _require(stated == (found.operand, found.result, found.stripes, found.codec), "other arrays")
    _require({INPUT, OUTPUT, INBOX, OUTBOX} <= set(buffers), "a buffer missing")
    _require(set(kernel.semaphores) == _SEMAPHORES, "other semaphores")
    _require(_SEMAPHORES.isdisjoint(buffers), "a buffer named as a semaphore")
    rings = [*kernel.semaphores.values(), *(buffer.ring for buffer in buffers.values())]
    _require(min(map(min, rings)) > 0, "an empty ring")
    for name, side in (INPUT, found.operand), (OUTPUT, found.result):
        _require(buffers[name][2:] == (rows, side.dtype), f"a wrong {name}")
    _require(buffers[INBOX][2:] == buffers[OUTBOX][2:], "boxes of two formats")
    dtypes = {found.module.types[op.name].dtype for op in found.inner} - {"uint8"}
    _require(rows % row_multiple(found.codec, {found.operand.dtype, *dtypes}) == 0, "split tiles")
    _require(0 <= kernel.meets < (kernel.lags + 1) * kernel.steps, "a barrier outside its loop")
    chips, roles = len(found.module.topology.chips), len(kernel.roles)
    _require(len(kernel.cast) == len(kernel.peers) == len(kernel.cells) == chips, "other chips")
    _require(set(kernel.cast.tolist()) == set(range(roles)), "a role without chips")
    ordered = np.sort(kernel.cells, axis=1) == np.arange(kernel.cells.shape[1])
    _require(ordered.all(), "cells that are not each used once")
    for reads, writes, results in kernel.formulas:
        _require({*reads, *writes} <= set(buffers), "a formula on an unknown buffer")
        _require({INPUT, INBOX}.isdisjoint(writes), "a formula that writes where DMAs land")
        _require(len(writes) == len(results), "a formula with results left over")
        for name, result in zip(writes, results, strict=True):
            made = _format(kernel, rows, reads, result)
            _require(made == buffers[name][2:], f"a formula whose result does not fit {name}")
    for role in kernel.roles:
        _require(len(role.steps) == kernel.steps > 0, "roles of different lengths")
        for step in role.steps:
            _check_step(kernel, step)


def _format(kernel: Kernel, rows: int, reads: tuple[str, ...], made: Expression) -> tuple[int, str]:
    if not isinstance(made, int):
        for argument in made.arguments:
            _format(kernel, rows, reads, argument)
        return cell_format(kernel.codec, made.function.dtype, rows)
    _require(0 <= made < len(reads), "a formula that lacks an operand")
    return kernel.buffers[reads[made]][2:]


def _check_step(kernel: Kernel, step: Step) -> None:
    def inside(name: str, place: Place, count: int = 1) -> None:
        fits = 0 <= place.cell <= kernel.buffers[name].cells - count
        _require(fits, f"cell {place.cell} outside its {name}")

    lags = [take.behind for take in step.takes] + [signal.ahead for signal in step.signals]
    sides = (INPUT, kernel.operand, step.loads), (OUTPUT, kernel.result, step.stores)
    for name, side, copies in sides:
        _require(all(a.lag <= b.lag for a, b in pairwise(copies)), "copies out of order")
        for lag, cell, place, _ in copies:
            _require(0 <= cell < side.shards * side.cells, f"cell {cell} outside its stripe")
            inside(name, place)
            lags.append(lag)
    waits = [(name, wait) for done, name in device.POSTS.items() for wait in getattr(step, done)]
    for name, wait in waits:
        inside(name, Place(0, 0), sum(count for _, count in wait.counts))
    for counts in [wait.counts for _, wait in waits] + [send.counts for send in step.sends]:
        ascends = all(a[0] < b[0] for a, b in pairwise(counts))
        _require(ascends and all(count > 0 for _, count in counts), "cells out of order")
        lags += [lag for lag, _ in counts]
    for send in step.sends:
        _require(send.counts, "an empty message")
        inside(OUTBOX, send.source, sum(count for _, count in send.counts))
        inside(INBOX, send.target, sum(count for _, count in send.counts))
    _require(all(a[:2] <= b[:2] for a, b in pairwise(step.computes)), "formulas out of order")
    for number, lag, operands, targets in step.computes:
        _require(0 <= number < len(kernel.formulas), "an unknown formula")
        reads, writes, _ = kernel.formulas[number]
        _require((len(operands), len(targets)) == (len(reads), len(writes)), "operands left over")
        for name, place in zip((*reads, *writes), (*operands, *targets), strict=True):
            inside(name, place)
        lags.append(lag)
    _require(all(0 <= lag <= kernel.lags for lag in lags), "a lag outside its loop")


def _require(holds: object, what: str) -> None:
    if not holds:
        raise RefutedError(Counterexample("ill-formed", f"the kernel has {what}"))


def prove(found: Striping, kernel: Kernel) -> Counterexample | None:
    """What is wrong with the kernel as the code for this region, or None if it is proved.

    The rules are sufficient, not necessary: a program that is safe for some subtler reason fails.
    """
    try:
        check_shape(found, kernel)
        order = matched(kernel, wired(found.module.topology, kernel))
        check_dataflow(found, order)
        check_reuse(order)
    except RefutedError as refuted:
        return refuted.counterexample
    return None
