"""A compiled program in the order in which it runs: compute, starts and waits, loops, branches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import zip_longest
from typing import NamedTuple

from schedc.importers.hlo import counts, groups
from schedc.importers.hlo.collectives import DONE, Collective, Place, Reader, Unpriced, rendezvous
from schedc.importers.hlo.text import Computation, HloModule, Instruction, link
from schedc.importers.hlo.work import Work, work_of
from schedc.support import limits

_CALLS = "while", "conditional", "call"
MOST_DEPTH, MOST_INSTRUCTIONS = 100, 20_000_000


class Start(NamedTuple):
    op: Collective


class Wait(NamedTuple):
    """For the oldest start of these that is still open. Loops can give a done several starts."""

    ops: tuple[Collective, ...]


class Loop(NamedTuple):
    """`trips` is None if it depends on data. A call is a loop of one trip."""

    name: str
    source: str | None
    trips: int | None
    body: Block


class Branch(NamedTuple):
    name: str
    source: str | None
    ways: tuple[Block, ...]


class Busy(NamedTuple):
    """`Work` whose time on some chip is known."""

    name: str
    seconds: float


Item = Work | Busy | Start | Wait | Loop | Branch
Block = tuple[Item, ...]


class Program(NamedTuple):
    """`devices` counts all slices. `mesh` has its axes' names and lengths, if the file does.

    Unless it is `scheduled`, `body` has the order of the file, which XLA need not keep.
    """

    name: str
    devices: int
    slices: int
    collectives: tuple[Collective, ...]
    unpriced: tuple[Unpriced, ...]
    body: Block
    scheduled: bool
    mesh: tuple[tuple[str, int], ...] = ()
    notes: tuple[str, ...] = ()


def walk(block: Block) -> Iterator[Item]:
    """Every item, at any depth."""
    for item in block:
        yield item
        if isinstance(item, Loop | Branch):
            yield from walk(item.body if isinstance(item, Loop) else sum(item.ways, ()))


def program_of(module: HloModule) -> Program:
    entry, *callees = computations = link(module)
    depth, copies = {entry: 0}, {entry: 1}
    for callee in callees:
        hosts = [call.caller.host for call in callee.callers]
        depth[callee] = max((depth[host] + 1 for host in hosts), default=0)
        copies[callee] = sum(copies[host] for host in hosts)
    limits.enforce("levels of calls", max(depth.values()), MOST_DEPTH)
    inlined = sum(n * len(computation.instructions) for computation, n in copies.items())
    limits.enforce("instructions, with calls written out,", inlined, MOST_INSTRUCTIONS)
    loops = counts.Loops(computations)
    reader = Reader(module, loops.runs)
    found = {place: reader.read(place) for place in reader.places}
    ops = {place: op for place, op in found.items() if isinstance(op, Collective)}
    return Program(
        module.header.split()[1].rstrip(","),
        reader.devices.slices * reader.devices.in_a_slice,
        reader.devices.slices,
        tuple(ops.values()),
        tuple(item for item in found.values() if isinstance(item, Unpriced)),
        _Order(reader, loops, ops).block(entry),
        "is_scheduled=true" in module.header,
        next(filter(None, map(groups.named_mesh, reader.spellings)), ()),
    )


class _Order:
    def __init__(self, reader: Reader, loops: counts.Loops, ops: dict[Place, Collective]) -> None:
        self.module, self.mentions, self.loops = reader.module, reader.mentions, loops
        self.ops, self.block = ops, cache(self._block)
        self.inside: dict[Instruction, list[Place]] = defaultdict(list)
        """What communicates in an instruction, or in the fusion or asynchronous call that it is."""
        for at, place in self.mentions.items():
            self._hold(at, place)
        self.named: dict[str | None, list[Collective]] = defaultdict(list)
        """The ops of each chain of fusions, and of each meeting of a send with a recv."""
        for place, op in ops.items():
            at = place.instruction
            if name := place.chain or (at.opcode == "send" and rendezvous(at)):
                self.named[name].append(op)
        self.received = {rendezvous(at) for at in self.mentions if at.opcode == "recv"}
        self.ended = {place.chain for place in self.mentions.values() if place.phase == DONE}

    def _hold(self, instruction: Instruction, place: Place) -> None:
        self.inside[instruction].append(place)
        for call in instruction.host.callers:
            if call.caller.opcode.endswith(("fusion", "-start")):
                self._hold(call.caller, place)

    def _block(self, host: Computation) -> Block:
        last = {place.chain: each for each in host for place in self.inside.get(each, ())}
        return tuple(item for each in host for item in self._items(each, last))

    def _items(self, at: Instruction, last: dict[str | None, Instruction]) -> Iterator[Item]:
        """`last` is the last fusion of each chain in this computation."""
        opcode, inside = at.opcode, self.inside.get(at, [])
        if opcode.endswith("-done"):
            # A start may hold several ops, and each of them is awaited.
            begun = map(self._awaited, _starts(at))
            yield from (Wait(sum(alike, ())) for alike in zip_longest(*begun, fillvalue=()))
        elif (opcode in _CALLS or opcode.endswith("-start")) and at.calls and not inside:
            blocks = tuple(self.block(call.callee) for call in at.calls)
            if opcode == "conditional":
                yield Branch(at.name, self.module.source(at), blocks)
            else:
                trips = self.loops.trips(at) if opcode == "while" else 1
                yield Loop(at.name, self.module.source(at), trips, sum(blocks, ()))
        else:
            is_start = opcode.endswith("-start") or opcode == "send"
            for place in (place for place in inside if place in self.ops):
                yield Start(self.ops[place])
                if not (is_start or place.chain):
                    yield Wait((self.ops[place],))
            work = None if is_start and inside else work_of(at, self.mentions)
            # Cycles on nothing but a collective are its wait, which is priced apart.
            alone = inside and not inside[0].chain
            if work and (work.flops or work.hbm_bytes or work.unknown or not alone):
                yield work
            for place in inside:
                unmarked = place.chain not in self.ended and last[place.chain] is at
                if place.chain and (place.phase == DONE or unmarked):
                    yield Wait(tuple(self.named[place.chain]))

    def _awaited(self, start: Instruction) -> list[tuple[Collective, ...]]:
        """A transfer by send and recv ends with the recv, if the file has one."""
        if start.opcode == "recv":
            return [tuple(self.named[rendezvous(start)])]
        if start.opcode == "send" and rendezvous(start) in self.received:
            return []
        return [(self.ops[place],) for place in self.inside[start] if place in self.ops]


def _starts(done: Instruction) -> list[Instruction]:
    """Follows a done's operand back through tuples, and into and out of loops and calls."""
    found: dict[Instruction, None] = {}
    waiting, seen = [(at, counts.Path()) for at in done.inputs[:1]], set()
    while waiting:
        at, path = state = waiting.pop()
        if state in seen or len(path) > MOST_DEPTH:
            continue
        seen.add(state)
        if at.opcode.endswith("-start") or at.opcode in ("send", "recv"):
            found[at] = None
        elif at.opcode == "get-tuple-element":
            waiting += [(x, (at.number("index") or 0, *path)) for x in at.inputs[:1]]
        elif at.opcode == "tuple":  # Without a path, it is a start's own tuple, put together again.
            index = path[0] if path else 0
            waiting += [(x, path[1:]) for x in at.inputs[index : index + 1]]
        elif at.opcode == "parameter":
            for call in at.host.callers:
                with suppress(IndexError, ValueError):
                    waiting.append((call.argument(int(at.operands[0])), path))
                waiting += [(at.host.root, path)] if call.role == "body" else []
        else:
            waiting += [(c.callee.root, path) for c in at.calls if c.role != "condition"]
            waiting += [(x, path) for x in at.inputs[:1]]
    return list(found)
