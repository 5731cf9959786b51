"""Proving, once for its group, that a step program keeps the contract of the op that uses it.

Every slot's claim stands alone, so all share one real `x{m}` for member m's input at the position
that the contract asks for. Anything else, such as another element or scratch, is a fresh real.
"""

from __future__ import annotations

import random
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, pairwise, starmap
from operator import eq
from typing import NamedTuple, assert_never

from schedc.ir import ops
from schedc.ir.module import Module
from schedc.ir.program import Program
from schedc.topology.topology import Axes
from schedc.verifier.solver import Solver, declared, total
from schedc.verifier.tables.replay import ENCODED, Replay, Value


class Duty(NamedTuple):
    """Places [start:stop] of a member's buffer must end as the combination of the places that lie
    `shift` further on in the initial buffers of the members `sources`."""

    start: int
    stop: int
    sources: range
    shift: int = 0


def duty_at(op: ops.Collective, member: int, members: int, width: int, place: int) -> Duty:
    """The contract for one place of the result, in buffers of `width` that hold shards in place."""
    shard = width // members
    match op:
        case ops.AllGather() | ops.AllToAll():
            source = place // shard
            shift = (member - source) * shard if isinstance(op, ops.AllToAll) else 0
            return Duty(source * shard, (source + 1) * shard, range(source, source + 1), shift)
        case ops.AllReduce():
            return Duty(0, width, range(members))
        case ops.ReduceScatter():
            return Duty(member * shard, (member + 1) * shard, range(members))
        case ops.Broadcast(root=root):
            return Duty(0, width, range(root, root + 1))
    assert_never(op)


def live_groups(module: Module, axes: Axes) -> list[list[int]]:
    """The rows of `Topology.groups`, without what fills them up."""
    return [[chip for chip in row if chip >= 0] for row in module.topology.groups(axes).tolist()]


STRAY = -1
MOST_FAULTS = 24
"""Wrong cells to follow to an output, before searching the whole mesh."""
Cell = tuple[int, int, int]
"""A member, and the start and the stop of a range of its slots."""


class _Goal(NamedTuple):
    """`node`, plus the errors of these encodings, is the sum of the inputs of `sources`."""

    node: int
    errors: tuple[int, ...]
    group: int
    sources: range


class Lemmas:
    """The lemma of each op, proved once for all the ops that use a program in the same way."""

    def __init__(self, solver: Solver) -> None:
        self.solver = solver
        self._replays: dict[str, Replay] = {}
        self._lemmas: dict[object, Lemma] = {}

    def of(self, module: Module, op: ops.Collective) -> Lemma | None:
        if (program := module.program(op)) is None:
            return None
        banks = bool(module.body.errors(op.name))
        commutes = isinstance(op, ops.AllReduce) and op.op == "sum"
        root = op.root if isinstance(op, ops.Broadcast) else None
        use = program.name, op.opcode, root, program.mesh and op.axes, banks, commutes
        if use not in self._lemmas:
            if program.name not in self._replays:
                self._replays[program.name] = Replay(program, self.solver.check_clock)
            groups = live_groups(module, op.axes) if program.mesh else [[*range(program.members)]]
            replay = self._replays[program.name]
            self._lemmas[use] = Lemma(op, program, replay, groups, banks, self.solver)
        return self._lemmas[use]


@dataclass
class Lemma:
    """Whether a table keeps an op's contract for `groups`, in its own numbering of members.

    `faults` samples the wrong cells. `identical`: a group's members add in the same order.
    """

    op: ops.Collective
    program: Program
    replay: Replay
    groups: list[list[int]]
    banks: bool
    solver: Solver

    def __post_init__(self) -> None:
        # A wrong table can have a goal for every pair of members, so look for faults on the way.
        self.faults: list[Cell] = []
        goals: dict[_Goal, bool] = {}
        is_plausible = self.screen()
        for cell, goal in self.goals():
            if (plausible := goals.get(goal)) is None:
                goals[goal] = plausible = is_plausible(goal)
            if not plausible:
                self.faults.append(cell)
                if len(self.faults) == MOST_FAULTS:
                    break
        self.holds = not self.faults and self.proves(list(goals))
        self.identical = self.holds and isinstance(self.op, ops.AllReduce) and self.same()

    def duties(self, member: int, members: int) -> Iterator[Duty]:
        """All those of one member of a group; with shifts, all those for shard 0."""
        op, slots, width = self.op, self.program.slots, self.program.slots * self.program.lanes
        step = width if isinstance(op, ops.Reducing | ops.Broadcast) else width // members
        duties = (duty_at(op, member, members, width, place) for place in range(0, slots, step))
        return (duty for duty in duties if duty.start < slots)

    def goals(self) -> Iterator[tuple[Cell, _Goal]]:
        """A twin's goals are those of the member before it, so they matter only as `faults`."""
        runs, lossy, check_clock = self.replay.runs, self.program.lossy, self.solver.check_clock
        for number, group in enumerate(self.groups):
            for place, member in enumerate(group):
                check_clock()
                if member in self.twins and not self.faults:
                    continue
                for first, last, sources, shift in self.duties(place, len(group)):
                    for start, stop, value in runs(member, first, last):
                        node = value[0] if value[1] == shift else STRAY
                        if not lossy:
                            yield (member, start, stop), _Goal(node, (), number, sources)
                            continue
                        for slot, end in self.alike(start, stop):
                            check_clock()
                            errors = self.errors(value, slot, group)
                            yield (member, slot, end), _Goal(node, errors, number, sources)

    @cached_property
    def twins(self) -> set[int]:
        """The members that have the duties of the one before them, and end with its very values."""
        twins = set()
        for group in self.groups if ops.replicates(self.op) else ():
            ends = (self.replay.pieces(member, 0, self.program.slots) for member in group)
            twins |= set(compress(group[1:], starmap(eq, pairwise(ends))))
        return twins

    def alike(self, start: int, stop: int) -> Iterable[tuple[int, int]]:
        """A run of one value, cut into ranges whose slots have the same errors."""
        slots = self.banked_slots
        inside = slots[bisect_left(slots, start) : bisect_left(slots, stop)]
        return pairwise(sorted({start, stop, *inside, *(slot + 1 for slot in inside)}))

    @cached_property
    def banked_slots(self) -> list[int]:
        return sorted(self.replay.banked) if self.banks else []

    def errors(self, value: Value, slot: int, group: list[int]) -> tuple[int, ...]:
        """The encodings whose errors make up for a slot: the group's banked ones, or its own."""
        if not self.banks:
            return self.replay.encodings(value[0])
        members, banked = set(group), self.replay.banked.get(slot, ())
        return tuple(STRAY if shift else node for by, (node, shift) in banked if by in members)

    def proves(self, goals: list[_Goal]) -> bool:
        """Over the reals. A chain of additions is one long sum, and equal sums share a name."""
        replay, n = self.replay, self.replay.members
        left, right, skew = replay.left, replay.right, replay.skew
        names = {member: f"x{member}" for member in range(n)} | {STRAY: "stray"}
        reals = dict.fromkeys(names.values())

        def written(top: int, errors: Iterable[int] = ()) -> str:
            found, waiting = list(map(error, errors)), [top]
            while waiting:
                if (node := waiting.pop()) in names:
                    found.append(names[node])
                elif right[node] == ENCODED:
                    found.append(f"(- {error(node)})")
                    waiting.append(left[node])
                else:
                    waiting += left[node], STRAY if skew[node] else right[node]
            return total(sorted(found))

        def error(node: int) -> str:
            name = "stray" if node == STRAY else f"e{node}"
            reals[name] = None
            return name

        sums: dict[str, str] = {}
        for node, count in enumerate(_uses(replay, (goal.node for goal in goals))):
            if node >= n and count > 1:
                names[node] = sums.setdefault(written(node), f"n{node}")
        lines = [f"(define-fun {name} () Real {text})" for text, name in sums.items()]
        for number, group in enumerate(self.groups):
            lines.append(f"(define-fun all{number} () Real {total(f'x{m}' for m in group)})")
        claims: dict[str, None] = {}
        for node, errors, number, sources in goals:
            wanted = f"all{number}" if len(sources) > 1 else f"x{self.groups[number][sources[0]]}"
            claims[f"(= {written(node, errors)} {wanted})"] = None
        claim = f"program {self.program.name} is a correct {self.op.opcode} for its members"
        if self.program.lossy:
            claim += f", less errors that are each {'banked' if self.banks else 'counted'} once"
        return self.solver.refute(claim, "QF_LRA", declared(reals, "Real") + lines, claims) is None

    def screen(self) -> Callable[[_Goal], bool]:
        """A test of goals on random numbers. It shows where to look, and proves nothing."""
        replay, draw, prime = self.replay, random.Random(0).getrandbits, 2**61 - 31
        values = [draw(60) for _ in range(replay.members)]
        errors = {STRAY: draw(60)}
        for node in range(replay.members, len(replay.left)):
            if (right := replay.right[node]) == ENCODED:
                other = -errors.setdefault(node, draw(60))
            else:
                other = errors[STRAY] if replay.skew[node] else values[right]
            values.append((values[replay.left[node]] + other) % prime)
        sums = [sum(values[member] for member in group) for group in self.groups]

        def is_plausible(goal: _Goal) -> bool:
            node, kept, number, sources = goal
            wanted = sums[number] if len(sources) > 1 else values[self.groups[number][sources[0]]]
            found = values[node] + sum(errors[encoding] for encoding in kept)
            return node != STRAY and (found - wanted) % prime == 0

        return is_plausible

    def same(self) -> bool:
        """Floats do not associate, so this uses an uninterpreted op. Only addition commutes."""
        replay, solver, pairs = self.replay, self.solver, dict[tuple[int, int], None]()
        for group in self.groups:
            for one, other in pairwise([m for m in group if m not in self.twins or m == group[-1]]):
                solver.check_clock()
                for start, stop, (a, _) in replay.runs(one, 0, self.program.slots):
                    for _, _, (b, _) in replay.runs(other, start, stop):
                        pairs[a, b] = None
        uses = _uses(replay, (node for pair in pairs if pair[0] != pair[1] for node in pair))
        defined = [node for node, count in enumerate(uses) if count]
        nodes = dict.fromkeys([*defined, *(node for pair in pairs for node in pair)])
        lines = ["(declare-sort Float 0)", "(declare-fun op (Float Float) Float)"]
        lines += declared((f"n{node}" for node in nodes), "Float")
        for node in (node for node in defined if node >= replay.members):
            x, y = f"n{replay.left[node]}", f"n{replay.right[node]}"
            commutes = isinstance(self.op, ops.Reducing) and self.op.op == "sum"
            swapped = f" (op {y} {x})" if commutes else ""
            lines.append(f"(assert (= n{node} (op {x} {y}){swapped}))")
        claim = f"all members of program {self.program.name} end with the same expression tree"
        return solver.refute(claim, "QF_UF", lines, (f"(= n{a} n{b})" for a, b in pairs)) is None


def _uses(replay: Replay, roots: Iterable[int]) -> list[int]:
    """How many roots, and nodes under them, have each node as an operand."""
    left, right = replay.left, replay.right
    uses = [0] * len(left)
    for root in roots:
        if root != STRAY:
            uses[root] += 1
    for node in range(len(left) - 1, replay.members - 1, -1):
        if uses[node]:
            uses[left[node]] += 1
            if right[node] != ENCODED:
                uses[right[node]] += 1
    return uses
