"""The explicit view: a whole schedule as sends between flat buffers, and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from operator import index
from typing import Any, NamedTuple

import numpy as np

from schedc.ir import ops
from schedc.ir.analysis.placement import Place, Places
from schedc.ir.builder import from_specs, rewrite
from schedc.ir.module import Module
from schedc.ir.program import ADD, DST, ROUND, SRC, START, STOP, TO, WRITE, Program
from schedc.ir.specs import SPECS, AllGather, ReduceScatter, Spec
from schedc.support import limits
from schedc.support.errors import SchedcError
from schedc.topology.topology import Topology

KERNEL_CELLS = 1024
"""Up to this many cells, a kernel keeps the proportions of a table's ranges."""
MOST_CUTS = 2**14


class Send(NamedTuple):
    """Read [start:stop] on chip `src` as it stood when the round began. Add it to (`reduce`) or
    write it over the same range on chip `dst`, or the range that begins at `to`."""

    src: int
    dst: int
    start: int
    stop: int
    reduce: bool = False
    to: int | None = None


def input_starts(spec: Spec, topology: Topology) -> np.ndarray:
    """Where each live chip's input lies in its buffer: in its own shard, if it is gathered."""
    own = topology.positions(spec.axes_in(topology))
    return own * spec.size if isinstance(spec, AllGather) else np.zeros_like(own)


def width(spec: Spec, topology: Topology) -> int:
    """The elements of the flat buffer that are not scratch."""
    return max(spec.size, math.prod(spec.result_shape(topology)))


def spec_of(op: ops.Collective, dtype: str, size: int) -> Spec:
    """The spec that asks for this op on a flat operand."""
    settings = {name: getattr(op, name) for name in ("op", "root") if hasattr(op, name)}
    return SPECS[op.opcode]((size,), dtype, axes=op.axes, **settings)


def from_program(spec: Spec, topology: Topology, program: Program, algorithm: str) -> Module:
    """The module in which one step program carries out the whole spec."""
    module = from_specs([spec], topology, algorithm)
    using: dict[str, Any] = {"program": program.name, "after": 0}
    if spec.size:
        body = module.body
        steps = [replace(op, **using) if isinstance(op, ops.Collective) else op for op in body.ops]
    else:
        body = rewrite(module, lambda _, op: op.args[0] if isinstance(op, ops.Collective) else None)
        if not len(program.table):
            return replace(module, body=body)
        # With no data, sends can only move scratch. They still take time, need links and can race.
        scratch = ops.Pad((body.ops[0].name,), "scratch", length=program.slots)
        idle = ops.AllReduce(("scratch",), "idle", axes=spec.axes_in(topology), **using)
        steps = [*body.ops, scratch, idle]
    return replace(module, body=replace(body, ops=tuple(steps)), programs=(program,))


def from_rounds(spec: Spec, topology: Topology, rounds: Iterable[Iterable[Send]]) -> Module:
    return from_program(spec, topology, program_of(spec, topology, rounds), "custom")


def program_of(spec: Spec, topology: Topology, rounds: Iterable[Iterable[Send]]) -> Program:
    """The rounds as one table over the mesh, with one element to a slot."""
    rows: list[int] = []
    number = 0
    send: Any = rounds
    try:
        for number, sends in enumerate(rounds, 1):
            send = sends
            for send in sends:
                src, dst, start, stop, reduce, to = send if len(send) == 6 else Send(*send)
                if reduce not in (True, False, None):
                    raise TypeError("reduce is True or False")
                to = index(start if to is None else to)
                rows += number, index(src), index(dst), index(start), index(stop), to
                rows.append(ADD if reduce else WRITE)
                if len(rows) > 7 * limits.SENDS:
                    limits.enforce("sends", len(rows) // 7, limits.SENDS)
            limits.enforce("rounds", number, limits.ROUNDS)
        table = np.array(rows, np.int64).reshape(-1, 7)
    except (TypeError, ValueError) as error:
        raise SchedcError(
            "rounds must be lists of Send(src, dst, start, stop, reduce, to) with whole numbers; "
            f"round {number or 1} fails at {send!r:.200}: {error}"
        ) from error
    except OverflowError:
        raise SchedcError(f"a send reaches past the limit of {limits.ELEMENTS:,}") from None
    # An empty send does nothing. One with a bad chip or place stays, to be refused with the rest.
    valid = (table >= 0).all(axis=1) & (table[:, [SRC, DST]] < topology.size).all(axis=1)
    table = table[~valid | (table[:, START] != table[:, STOP])]
    slots = max(1, width(spec, topology))
    return Program("rounds", topology.size, slots, table, mesh=True, routed=True)


def passes_neighbours(program: Program, topology: Topology) -> bool:
    """Whether a table over these chips joins two that have no link."""
    src, dst = program.table[:, SRC], program.table[:, DST]
    return bool(((src != dst) & (topology.links.find(src, dst) < 0)).any())


def for_kernel(program: Program, shards: int, topology: Topology) -> Program:
    """A table over these chips in few slots, and with sends to neighbours only."""
    program = in_cells(program, shards, KERNEL_CELLS)
    if passes_neighbours(program, topology):
        program = _relayed(program, topology)
    return replace(program, routed=False)


def _relayed(program: Program, topology: Topology) -> Program:
    """The same result bit for bit, with the chips on each route passing its message on.

    A round becomes as many as its longest route has hops. All but the last of them write only
    scratch, so the last still reads what the round read, and adds in the same order.
    """
    links, rows, done = topology.links, [], 0
    for _, entries in program.by_round():
        paths = [links.route(src, dst) for src, dst in entries[:, [SRC, DST]].tolist()]
        last = done + max(1, *map(len, paths))
        free = [program.extent] * topology.size
        for entry, path in zip(entries.tolist(), paths, strict=True):
            _, src, dst, start, stop, to, flags = entry
            for number, relay in enumerate(links.dst[path[:-1]].tolist(), done + 1):
                rows.append((number, src, relay, start, stop, free[relay], WRITE))
                src, start, stop = relay, free[relay], free[relay] + stop - start
                free[relay] = stop
            rows.append((last, src, dst, start, stop, to, flags))
        limits.enforce("sends, with those of relays,", len(rows), limits.SENDS)
        done = last
    return replace(program, table=np.array(rows))


def recut(program: Program, place: Callable[[Any], Any]) -> Program:
    """The table with every bound of a range moved to its `place`."""
    table = program.table.copy()
    table[:, [START, STOP, TO]] = place(table[:, [START, STOP, TO]])
    return replace(program, slots=int(place(program.slots)), table=table)


def in_cells(program: Program, shards: int, most: float) -> Program:
    """The table in as few slots as keep the proportions of its ranges. If those are more than
    `most`, whatever always moves together becomes one slot."""
    shard = program.slots // shards
    grain = np.gcd.reduce(program.table[:, [START, STOP, TO]], axis=None, initial=shard)
    if program.slots // grain <= most:
        return recut(program, lambda at: at // grain)
    moves = np.unique(program.table[:, [START, STOP, TO]], axis=0)
    moves = np.vstack([moves, *([0, shard, number * shard] for number in range(shards))])
    start, stop, to = moves.T
    cuts, count = np.unique([start, stop, to, to + stop - start]), 0
    while len(cuts) > count:
        count, found = len(cuts), [cuts]
        limits.enforce("different ranges in the rounds", count, MOST_CUTS)
        for first, last, there in moves[start != to].tolist():
            for a, b in (first, there), (there, first):
                found.append(cuts[slice(*cuts.searchsorted([a, a + last - first]))] + b - a)
        cuts = np.unique(np.concatenate(found))
    return recut(program, cuts.searchsorted)


def to_rounds(module: Module) -> list[list[Send]]:
    program = flatten(module)
    rounds: list[list[Send]] = [[] for _ in range(program.rounds)]
    for number, src, dst, start, stop, to, flags in program.table.tolist():
        moved = None if to == start else to
        rounds[number - 1].append(Send(src, dst, start, stop, flags == ADD, moved))
    return rounds


def flatten(module: Module) -> Program:
    """The whole schedule as one program over the mesh, with one element to a slot.

    Casts and a mean's division are left out. Local ops become rounds of local copies.
    """
    if module.compression or len(module.specs) > 1:
        raise SchedcError(
            "only an uncompressed schedule of one spec has explicit rounds; print it to see its IR"
        )
    return _Flattener(module).run()


def _limit(sends: int) -> None:
    limits.enforce("explicit sends", sends, limits.SENDS, "print the schedule instead")


class _Flattener:
    """Collects entries under keys (round, step): step 0 communicates, later steps are local."""

    def __init__(self, module: Module) -> None:
        self.module, self.topology, self.spec = module, module.topology, module.specs[0]
        self.placement = Places(module, typeless=True)
        self.chips = np.array(self.topology.chips)
        self.width = width(self.spec, self.topology)
        self.blocks: list[tuple[int, np.ndarray]] = []
        self.count = 0
        self.bases = self.lay_out()

    def lay_out(self) -> list[int]:
        """Buffers end to end. One may stand first, where the input arrives, and save a copy."""
        body, placement = self.module.body, self.placement
        inputs = [op.name for op in body.ops if isinstance(op, ops.Input)]
        first = placement.places[inputs[0]].buffer if len(inputs) == 1 else None
        if isinstance(self.spec, AllGather):
            alone = [op.opcode for op in body.ops] == ["input", "all_gather"]
            first = placement.data[body.ops[1].name].buffer if alone else None
        end = self.width if first is None else max(self.width, placement.buffers[first].size)
        bases = []
        for number, buffer in enumerate(placement.buffers):
            bases.append(0 if number == first else end)
            end += 0 if number == first else buffer.size
        return bases

    def run(self) -> Program:
        module, places = self.module, self.placement.places
        timed = {op.name: (program, after) for op, program, after in module.scheduled()}
        done = module.finish_rounds
        arrives = input_starts(self.spec, self.topology)
        depth: dict[str, int] = {}
        starts: dict[str, np.ndarray] = {}
        for op in module.body.ops:
            ready = max((done[arg] for arg in op.args), default=0)
            step = max((depth[arg] for arg in op.args if done[arg] == ready), default=0)
            starts[op.name] = at = self.start(places[op.name])
            operands = [starts[arg] for arg in op.args]
            if isinstance(op, ops.Collective):
                entry = self.start(self.placement.entry[op.name])
                self.copy((ready, step + 1), operands[0], entry, module.types[op.args[0]].size)
                self.communicate(op, *timed[op.name])
                step = 0 if done[op.name] > ready else step + 1
            elif isinstance(op, ops.Input):
                if len(module.body.ops) == 2 and isinstance(self.spec, AllGather) and timed:
                    starts[op.name] = arrives
                else:
                    step += self.copy((0, 1), arrives, at, self.spec.size)
            elif op.name not in self.placement.views:
                step = self.local(op, ready, step, operands, at)
            depth[op.name] = step
        (output,) = module.body.outputs
        size = module.types[output].size
        own = self.topology.positions(self.spec.axes_in(self.topology))
        leaves = own * size if isinstance(self.spec, ReduceScatter) else np.zeros_like(own)
        self.copy((max(done.values()), max(depth.values()) + 1), starts[output], leaves, size)
        return self.program(routed=any(program.routed for program, _ in timed.values()))

    def local(
        self, op: ops.Local, ready: int, step: int, operands: list[np.ndarray], at: np.ndarray
    ) -> int:
        """Emit a local op after `step`, and return its last step."""
        size, *sizes = (self.module.types[value].size for value in (op.name, *op.args))
        count = math.prod(op.shape) if isinstance(op, ops.Transpose) else getattr(op, "rows", 1)
        _limit(count * len(self.chips))
        key, rows, length = (ready, step + 1), np.arange(count)[:, None], size // count
        match op:
            case ops.Pad() | ops.Slice() | ops.Concat():
                first = op.start if isinstance(op, ops.Slice) else 0
                for source, part in zip(operands, sizes, strict=True):
                    sources = source + first + rows * (part // count)
                    self.copy(key, sources, at + rows * length, min(part // count, length))
                    at = at + part // count
            case ops.Transpose():
                sources = operands[0] + op.sources()[rows] * length
                self.copy(key, sources, at + rows * length, length)
            case ops.Fold() | ops.Add():
                if isinstance(op, ops.Fold):
                    operands = [operands[0] + row * size for row in range(op.rows)]
                self.copy(key, operands[0], at, size)
                for other in operands[1:]:
                    self.copy((ready, step + 2), other, at, size, ADD)
                return step + 2
            case _:
                raise SchedcError(f"%{op.name} = {op.opcode} cannot be written as explicit sends")
        return step + 1

    def communicate(self, op: ops.Collective, program: Program, after: int) -> None:
        groups = self.topology.groups(op.axes)
        self.reserve(len(program.table) * (1 if program.mesh else len(groups) * program.lanes))
        number, src, dst, start, stop, to, flags = program.table.T
        unit = program.unit(self.module.width(op))
        base = np.zeros(self.topology.size, np.int64)
        base[self.chips] = self.start(self.placement.data[op.name])
        senders, receivers = program.chips(groups, src), program.chips(groups, dst)
        lane = np.arange(senders.shape[1]) % program.lanes * program.slots
        first = base[senders] + (start[:, None] + lane) * unit
        target = base[receivers] + (to[:, None] + lane) * unit
        length = ((stop - start) * unit)[:, None]
        columns = (number + after)[:, None], senders, receivers, first, first + length, target
        # Sends of one entry go to different places, so listing them by sender changes no sum.
        order = np.argsort(senders, axis=1)
        arrays = np.broadcast_arrays(*columns, flags[:, None])
        self.append(0, [np.take_along_axis(column, order, axis=1) for column in arrays])

    def copy(
        self, key: tuple[int, int], source: Any, target: Any, length: int, flags: int = WRITE
    ) -> bool:
        """A local copy on every chip, unless it would move nothing."""
        if length == 0 or (flags == WRITE and np.array_equal(source, target)):
            return False
        self.reserve(np.broadcast(source, target).size)
        chips = self.chips
        self.append(key[1], [key[0], chips, chips, source, source + length, target, flags])
        return True

    def start(self, at: Place) -> np.ndarray:
        return self.bases[at.buffer] + at.offsets(self.topology)

    def reserve(self, sends: int) -> None:
        self.count += sends
        _limit(self.count)

    def append(self, step: int, columns: list[Any]) -> None:
        self.blocks.append((step, np.stack(np.broadcast_arrays(*columns), -1).reshape(-1, 7)))

    def program(self, routed: bool) -> Program:
        table = np.concatenate([np.empty((0, 7), np.int64), *(rows for _, rows in self.blocks)])
        steps = np.repeat([s for s, _ in self.blocks], [len(rows) for _, rows in self.blocks])
        stride = int(steps.max(initial=0)) + 1
        keys = table[:, ROUND] * stride + steps.astype(np.int64)
        local = np.unique(keys[steps > 0])
        table[:, ROUND] += np.searchsorted(local, keys, side="right")
        slots = max(1, self.width)
        return Program("rounds", self.topology.size, slots, table, mesh=True, routed=routed)
