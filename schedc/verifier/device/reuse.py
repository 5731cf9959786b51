"""That the real rings behave as endless ones.

Whoever writes a frame of a buffer, or posts to one of a semaphore, must know that all the earlier
frames in the same memory are finished with. A chip knows its own past, up to the DMAs that it has
awaited. It knows a peer's past up to the last signal of that peer's that it has taken. Credits are
the only evidence used, since they alone are given in every tick, whichever stripes exist.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from schedc.ir.device import kernel as device
from schedc.ir.device.kernel import ARRIVED, CREDIT, LOADED, SENT, STORED, Kernel, Ring
from schedc.verifier.device.semaphores import Moment, Order, fault, instructions, use


class _Access(NamedTuple):
    """A chip that plays `role` starts it at `start`: in its own memory, or that at `port`. Its
    owner knows that it is over at `end`. Both count from the tick of the instruction."""

    role: int
    port: int | None
    ring: str
    shift: int
    writes: bool
    start: Moment
    end: Moment


def check_reuse(order: Order) -> None:
    kernel, wiring, _ = order
    rings = kernel.semaphores | {name: buffer.ring for name, buffer in kernel.buffers.items()}
    accesses = list(_accesses(order))
    if kernel.is_unrolled:
        # In one tick, a ring that has room for all the shifts that name it never reuses a frame.
        shifts = {name: [a.shift for a in accesses if a.ring == name] or [0] for name in rings}
        reused = {n for n, some in shifts.items() if max(some) - min(some) >= rings[n].frames}
        accesses = [access for access in accesses if access.ring in reused]
    last: dict[tuple[int, str], dict[int, Moment]] = defaultdict(dict)
    for role, port, name, shift, _, _, end in accesses:
        kind, _, moment = use(kernel, rings[name], shift, end)
        ends = last[role if port is None else wiring[role, port].role, name]
        ends[kind] = max(moment, ends.get(kind, moment))
    free = {key: _freed(kernel, rings[key[1]], ends) for key, ends in last.items()}
    credits = _credits(order)
    for role, port, name, shift, _, start, _ in (access for access in accesses if access.writes):
        kind, _, moment = use(kernel, rings[name], shift, start)
        owner, known = role, [moment]
        if port is not None:
            owner = wiring[role, port].role
            known = [_latest(kernel, *pair, moment) for pair in credits[wiring[role, port]]]
        if not known or free[owner, name][kind] >= max(known):
            whose = "its own" if port is None else f"port {port}'s"
            verb = "posts to" if name in kernel.semaphores else "writes"
            message = f"{verb} a frame of {whose} {name} in step {start.step}"
            raise fault("race", kernel, role, f"{message}, while its last use may be under way")


def _freed(kernel: Kernel, ring: Ring, ends: dict[int, Moment]) -> dict[int, Moment]:
    """For each class of frames, the end of the earlier frames that share a frame's memory."""
    freed: dict[int, Moment] = {}
    latest: dict[int, Moment] = {}
    for frame in range(-math.lcm(*ring), ring.turn):
        ticks, kind = divmod(frame, ring.turn)
        if kind in ends:
            end = ends[kind].later(ticks * kernel.steps)
            freed[kind] = latest.get(frame % ring.frames, end)
            latest[frame % ring.frames] = max(freed[kind], end)
    return freed


def _credits(order: Order) -> dict[tuple[int, int], list[tuple[Moment, Moment]]]:
    """By the role and port that they leave by, each signal and the wait that takes it."""
    pairs = defaultdict(list)
    for role, at, (port, shift, _) in instructions(order.kernel, "signals"):
        taken = order.finish(order.wiring[role, port].role, CREDIT, shift, at)
        pairs[role, port].append((at, taken))
    return pairs


def _latest(kernel: Kernel, signal: Moment, taken: Moment, now: Moment) -> Moment:
    """The last tick's signal that has been taken by now."""
    steps = (now.step - taken.step) // kernel.steps * kernel.steps
    return signal.later(steps if taken.later(steps) < now else steps - kernel.steps)


def _accesses(order: Order) -> Iterator[_Access]:
    kernel, wiring, _ = order
    for field, name in ("loads", LOADED), ("stores", STORED):
        for role, at, copy in instructions(kernel, field):
            end = order.finish(role, name, copy.done, at)
            yield _Access(role, None, device.POSTS[name], copy.place.shift, name == LOADED, at, end)
            yield _Access(role, None, name, copy.done, True, at, end)
    for role, at, (number, _, operands, targets) in instructions(kernel, "computes"):
        reads, writes, _ = kernel.formulas[number]
        for names, places in (reads, operands), (writes, targets):
            for name, place in zip(names, places, strict=True):
                yield _Access(role, None, name, place.shift, places is targets, at, at)
    for role, at, (port, source, target, _, sent, arrived) in instructions(kernel, "sends"):
        end = order.finish(role, SENT, sent, at)
        yield _Access(role, None, device.OUTBOX, source.shift, False, at, end)
        yield _Access(role, None, SENT, sent, True, at, end)
        end = order.finish(wiring[role, port].role, ARRIVED, arrived, at)
        yield _Access(role, port, device.INBOX, target.shift, True, at, end)
        yield _Access(role, port, ARRIVED, arrived, True, at, end)
    for role, at, (port, shift, _) in instructions(kernel, "signals"):
        end = order.finish(wiring[role, port].role, CREDIT, shift, at)
        yield _Access(role, port, CREDIT, shift, True, at, end)
