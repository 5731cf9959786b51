"""The device level: a region as DMAs, semaphores and vector work.

Every chip runs `stripes + lags` ticks, and each tick runs the same steps. An instruction with lag
l works on stripe `tick - l`, and is skipped when there is no such stripe.

Buffers and semaphores are rings of frames. An instruction names a frame by a shift: in tick t it
means frame number `t * turn + shift`, which lives at that number modulo the ring's length.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from schedc.ir.analysis.flow import PAYLOAD, Function, Side
from schedc.ir.codec import Codec
from schedc.ir.device.wire import row_bytes, tile_rows
from schedc.ir.region import LANES
from schedc.support.errors import listing

INPUT, OUTPUT, INBOX, OUTBOX = "input", "output", "inbox", "outbox"
"""The buffers that DMAs reach. The others hold values for the chip itself."""
HELD_PAYLOAD = f"held_{PAYLOAD}"
LOADED, STORED, SENT, ARRIVED, CREDIT = "loaded", "stored", "sent", "arrived", "credit"
"""The semaphores. The last counts signals, and the others bytes."""
POSTS = {LOADED: INPUT, SENT: OUTBOX, STORED: OUTPUT, ARRIVED: INBOX}
"""The buffer whose cells each DMA semaphore counts."""
Stage = str | int
"""A kind of instruction: a field of a step, a formula by its number, or the `BARRIER`."""
BARRIER = "barrier"
COPIES = {"stores": STORED, "ragged_stores": STORED, "loads": LOADED, "ragged_loads": LOADED}
"""The stages that copy, with their semaphores. Only a ragged copy looks for its shard's end."""
PHASES = 4
"""Into so many an unrolled kernel's steps are cut. More would mostly make its code longer."""


class Ring(NamedTuple):
    """`frames` frames, of which each tick moves on by `turn`."""

    frames: int
    turn: int


class Buffer(NamedTuple):
    """A ring in VMEM. A frame has `cells` cells, each of `rows` rows of `dtype`."""

    ring: Ring
    cells: int
    rows: int
    dtype: str

    @property
    def cell_bytes(self) -> int:
        return self.rows * row_bytes(self.dtype)


class Place(NamedTuple):
    """A cell of a buffer that the instruction implies."""

    shift: int
    cell: int


Counts = tuple[tuple[int, int], ...]
"""Pairs of a lag and a number of cells, by ascending lag. In a tick, only the cells whose stripe
exists count; in a message they lie side by side."""


class Copy(NamedTuple):
    """Start a DMA of one cell of a stripe: from HBM to a place in the input buffer, or from one in
    the output buffer to HBM. It posts to frame `done` of its semaphore. Zeros stand for what lies
    past the end of a shard."""

    lag: int
    cell: int
    place: Place
    done: int


class Send(NamedTuple):
    """Start a DMA from the outbox to the inbox of the chip at `port`. It posts to a frame of
    `sent` here once it has read its cells, and to one of `arrived` there."""

    port: int
    source: Place
    target: Place
    counts: Counts
    sent: int
    arrived: int


class Await(NamedTuple):
    """Wait for the bytes of so many cells."""

    shift: int
    counts: Counts


class Signal(NamedTuple):
    """Give a credit to the chip at `port`, except in the last `ahead` ticks."""

    port: int
    shift: int
    ahead: int


class Take(NamedTuple):
    """Wait for so many credits, except in the first `behind` ticks."""

    shift: int
    credits: int
    behind: int


class Call(NamedTuple):
    function: Function
    arguments: tuple[Expression, ...]


Expression = Call | int
"""A number stands for that operand."""


class Formula(NamedTuple):
    """Vector work on one cell of each buffer in `reads`, which fills one of each in `writes`."""

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    results: tuple[Expression, ...]


class Compute(NamedTuple):
    formula: int
    lag: int
    operands: tuple[Place, ...]
    targets: tuple[Place, ...]


class Step(NamedTuple):
    """A chip does these in the order of the fields. `computes` ascend by formula and lag, and
    copies by lag.
    """

    loaded: tuple[Await, ...] = ()
    sent: tuple[Await, ...] = ()
    stored: tuple[Await, ...] = ()
    arrived: tuple[Await, ...] = ()
    computes: tuple[Compute, ...] = ()
    takes: tuple[Take, ...] = ()
    sends: tuple[Send, ...] = ()
    signals: tuple[Signal, ...] = ()
    stores: tuple[Copy, ...] = ()
    loads: tuple[Copy, ...] = ()


class Role(NamedTuple):
    """What some chips do. On entry each signals the barrier of the chips at the ports `greets`,
    and waits for `greeted` signals on its own."""

    greets: tuple[int, ...]
    greeted: int
    steps: tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class Kernel:
    """`cast`, `peers` and `cells` have a row for each live chip, and name chips by that row.

    `cast[c]` is the role that chip c plays, and `peers[c, p]` the chip at its port p, or -1.
    Where a role copies cell u of a stripe, chip c copies cell `cells[c, u]`, unless the array is
    only the chip's own shard. That is how all the chips of a torus share one role.
    A chip waits at its barrier on entry, or with `meets` just before the sends of that step of
    the whole run, so that its first loads overlap with the wait.
    `together` counts the chips of a group, if each one's result needs the input of all.
    """

    operand: Side
    result: Side
    stripes: int
    lags: int
    codec: Codec | None
    buffers: dict[str, Buffer]
    semaphores: dict[str, Ring]
    formulas: tuple[Formula, ...]
    roles: tuple[Role, ...]
    cast: np.ndarray
    peers: np.ndarray
    cells: np.ndarray
    meets: int = 0
    together: int = 0

    @property
    def steps(self) -> int:
        return len(self.roles[0].steps)

    @property
    def is_unrolled(self) -> bool:
        return self.stripes + self.lags == 1

    @cached_property
    def stages(self) -> list[Stage]:
        """In the order in which a step does them."""
        formulas = range(len(self.formulas))
        return [*POSTS, *formulas, "takes", BARRIER, "sends", "signals", *COPIES]

    def by_stage(self, step: Step) -> dict[Stage, Sequence[Any]]:
        """A step's instructions, in the stages that it has."""
        found: dict[Stage, Any] = {field: some for field, some in step._asdict().items() if some}
        for compute in found.pop("computes", ()):
            found.setdefault(compute.formula, []).append(compute)
        for field, cells in self.ragged.items():
            for copy in found.pop(field, ()):
                found.setdefault("ragged_" * cells[copy.cell] + field, []).append(copy)
        return found

    @cached_property
    def ragged(self) -> dict[str, list[bool]]:
        """For loads and for stores, the cells whose copies are ragged; nothing if shards are whole
        stripes. With credits all are, since every step would test for a second stage."""
        tile, found = tile_rows(self.operand.dtype), {}
        for field, side in ("loads", self.operand), ("stores", self.result):
            whole = -(-side.size // (tile * LANES)) * tile // self.buffers[INPUT].rows
            if whole < self.stripes * side.cells:
                short = self.cells_of(side) % side.cells >= whole * self.is_unrolled
                found[field] = short.any(axis=0).tolist()
        return found

    @cached_property
    def phases(self) -> list[tuple[range, list[Stage]]]:
        """Stretches of steps, each a loop that tests only for the stages that some role has there.
        An unrolled kernel's steps are so short that the other tests would outlast their work."""
        length, phases = -(-self.steps // (PHASES if self.is_unrolled else 1)), []
        for first in range(0, self.steps, length):
            steps = range(self.steps)[first : first + length]
            used = {s for role in self.roles for n in steps for s in self.by_stage(role.steps[n])}
            if self.meets and self.meets % self.steps in steps:
                used.add(BARRIER)
            phases.append((steps, [stage for stage in self.stages if stage in used]))
        return phases

    def summed(self, amounts: Iterable[tuple[int, Any]], first: int = 0) -> list[Any]:
        """For each lag and one past the last, `first` plus the amounts of the lags before it."""
        by_lag = [first] + [0] * (self.lags + 1)
        for lag, amount in amounts:
            by_lag[lag + 1] += amount
        return list(accumulate(by_lag))

    def cells_of(self, side: Side) -> np.ndarray:
        """For each chip, the cells of the operand or the result that its role's copies mean."""
        count = side.shards * side.cells
        if count == self.cells.shape[1]:
            return self.cells
        return np.tile(np.arange(count), (len(self.cells), 1))

    @property
    def vmem_bytes(self) -> int:
        """The rings, and a cell of zeros."""
        rings = sum(b.ring.frames * b.cells * b.cell_bytes for b in self.buffers.values())
        return rings + self.buffers[INPUT].cell_bytes

    @property
    def sent_bytes(self) -> int:
        """The most that a chip sends."""
        sends = ([send for step in role.steps for send in step.sends] for role in self.roles)
        cells = max(sum(n for send in some for _, n in send.counts) for some in sends)
        return self.stripes * cells * self.buffers[OUTBOX].cell_bytes

    @cached_property
    def players(self) -> list[np.ndarray]:
        """The chips of each role."""
        return [np.flatnonzero(self.cast == role) for role in range(len(self.roles))]


def to_text(kernel: Kernel) -> str:
    lines = [f"kernel stripes={kernel.stripes} lags={kernel.lags} steps={kernel.steps}"]
    lines[0] += f" meets={kernel.meets}" if kernel.meets else ""
    for name, ((frames, turn), cells, rows, dtype) in kernel.buffers.items():
        lines.append(f"buffer {name} frames={frames} turn={turn} : {dtype}[{cells}, {rows}, 128]")
    for name, (frames, turn) in kernel.semaphores.items():
        lines.append(f"semaphore {name} frames={frames} turn={turn}")
    for number, (role, chips) in enumerate(zip(kernel.roles, kernel.players, strict=True)):
        peers = [peer for peer in kernel.peers[chips[0]].tolist() if peer >= 0]
        lines += ["", f"role {number} {{  # chips {listing(chips)}; the first one's peers: {peers}"]
        lines.append(f"  barrier greets={list(role.greets)} greeted={role.greeted}")
        for count, step in enumerate(role.steps):
            lines += [f"  step {count}", *(f"    {line}" for line in _step(kernel, step))]
        lines.append("}")
    return "\n".join(lines) + "\n"


def _step(kernel: Kernel, step: Step) -> Iterator[str]:
    for name in POSTS:
        yield from (f"await {name}[{w.shift:+}] {_counts(w.counts)}" for w in getattr(step, name))
    for number, lag, operands, targets in step.computes:
        reads, writes, results = kernel.formulas[number]
        cells = list(map(_place, reads, operands))
        values = ", ".join(_expression(result, cells) for result in results)
        yield f"{', '.join(map(_place, writes, targets))} = {values} lag={lag}"
    for shift, count, behind in step.takes:
        yield f"take {count} of credit[{shift:+}] behind={behind}"
    for port, source, target, counts, sent, arrived in step.sends:
        ends = f"{_place(OUTBOX, source)} -> port {port} {_place(INBOX, target)}"
        yield f"send {ends} {_counts(counts)} posts=sent[{sent:+}],arrived[{arrived:+}]"
    for port, shift, ahead in step.signals:
        yield f"signal port {port} credit[{shift:+}] ahead={ahead}"
    for lag, cell, place, done in step.stores:
        yield f"store {_place(OUTPUT, place)} -> y[{cell}] lag={lag} posts=stored[{done:+}]"
    for lag, cell, place, done in step.loads:
        yield f"load x[{cell}] -> {_place(INPUT, place)} lag={lag} posts=loaded[{done:+}]"


def _place(buffer: str, place: Place) -> str:
    return f"{buffer}[{place.shift:+}][{place.cell}]"


def _counts(counts: Counts) -> str:
    return "cells_by_lag={" + ", ".join(f"{lag}: {count}" for lag, count in counts) + "}"


def _expression(expression: Expression, cells: list[str]) -> str:
    if isinstance(expression, int):
        return cells[expression]
    (name, dtype, divisor), arguments = expression
    settings = {"cast": [dtype], "scale": [f"1/{divisor:g}"]}.get(name, [])
    return f"{name}({', '.join([*(_expression(a, cells) for a in arguments), *settings])})"
