"""From a region's tables to the work that each role does for one stripe.

    1 -> 0 add 0                   role 1: send(input[0])
    2 -> 0 add 0           =>      role 2: send(input[0])
    0 -> 1 write 0                 role 0: held = input[0] + inbox + inbox; send(held); ...

Rounds and in-place updates give way to values. Whatever is used once is fused into its user.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from schedc.ir.analysis.flow import PAYLOAD, Function, Striping, follow
from schedc.ir.device.kernel import Call, Expression
from schedc.support.errors import SchedcError
from schedc.topology.links import Shifts

MOST_OPERANDS = 4
"""Longer sums go through a held value, which keeps the formulas few."""
MOST_MESSAGES = 150_000
"""The most cells that the roles may send for one stripe. Each is timed in Python."""


@dataclass(eq=False, slots=True)
class Value:
    """A cell of the input, the result of a function, or what a chip received."""

    chip: int
    dtype: str
    function: Function | None = None
    operands: tuple[Value, ...] = ()
    cell: int = -1
    uses: int = 0


@dataclass(eq=False, slots=True)
class Task:
    """Fill a cell: of a message to `port` of a chip that plays `receiver`, of the output at
    `cell`, or else a held one. An operand is a cell of the input, or the task that filled it."""

    role: int
    dtype: str
    expression: Expression
    operands: tuple[Task | int, ...]
    sends: bool = False
    port: int = -1
    receiver: int = -1
    back: int = -1
    """The receiver's port to the sender."""
    cell: int = -1
    readers: list[Task] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Work:
    """`tasks` come after those that they read. The arrays are those of a `Kernel`, and `rates`
    has the bandwidth of each role's ports."""

    found: Striping
    tasks: list[Task]
    rates: list[list[float]]
    cast: np.ndarray
    peers: np.ndarray
    cells: np.ndarray

    @cached_property
    def hops_left(self) -> dict[Task, int]:
        hops: dict[Task, int] = {}
        for task in reversed(self.tasks):
            hops[task] = task.sends + max(map(hops.__getitem__, task.readers), default=0)
        return hops

    @cached_property
    def hops(self) -> int:
        return max(self.hops_left.values())

    @cached_property
    def longest_first(self) -> list[Task]:
        """The tasks with the most hops still to go first, and each after those that it reads."""
        return sorted(self.tasks, key=self.hops_left.__getitem__, reverse=True)

    @cached_property
    def loads(self) -> Counter[tuple[int, int]]:
        """The cells that each role sends by each port."""
        return Counter((task.role, task.port) for task in self.tasks if task.sends)

    @cached_property
    def bottlenecks(self) -> set[tuple[int, float]]:
        """For each link, the hops before its first cell plus those after its last, and its share
        of the busiest link's time."""
        done: dict[Task | int, int] = {}
        ends: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
        for task in self.tasks:
            done[task] = task.sends + max(done.get(operand, 0) for operand in task.operands)
            ends[task.role, task.port].append((done[task] - 1, self.hops_left[task] - 1))
        return {
            (sum(map(min, zip(*ends[r, p], strict=True))), n / self.rates[r][p] / self.longest_load)
            for (r, p), n in self.loads.items()
        }

    @cached_property
    def longest_load(self) -> float:
        """The seconds of the busiest link, if a cell were a byte."""
        return max((load / self.rates[r][p] for (r, p), load in self.loads.items()), default=0)


def tasks(found: Striping) -> Work:
    topology = found.module.topology
    groups = topology.groups(found.axes) if found.alike else np.array([topology.chips])
    shifts = _shared_shifts(found) if found.alike else None
    if shifts:
        groups = topology.groups(found.collectives[0].axes)
    results = follow(found, _Values(found.operand.dtype), groups[0].tolist(), shifts is not None)
    return _Splitter(found, groups, shifts).run(results)


def enforce_sends(count: int) -> None:
    if count > MOST_MESSAGES:
        raise SchedcError(f"a stripe takes {count:,} sends, past the limit of {MOST_MESSAGES:,}")


def _shared_shifts(found: Striping) -> Shifts | None:
    """The shifts under which every chip does as every other, if the whole region has such."""
    kinds = {
        (op.axes, program.shifts)
        for op, program in zip(found.collectives, found.programs, strict=True)
    }
    moves = {op.opcode for op in found.inner} & {"pad", "slice", "concat", "transpose", "fold"}
    return found.programs[0].shifts if len(kinds) == 1 and not moves else None


@dataclass(frozen=True)
class _Values:
    dtype: str

    def source(self, chip: int, cell: int) -> Value:
        return Value(chip, self.dtype, cell=cell)

    def apply(self, chip: int, function: Function, *operands: Value) -> Value:
        return Value(chip, function.dtype, function, operands)

    def move(self, src: int, dst: int, value: Value) -> Value:
        return Value(dst, value.dtype, None, (value,))


class _Splitter:
    """With shifts there is one role: it does for shard `c - m` what member m does for shard 0."""

    def __init__(self, found: Striping, groups: np.ndarray, shifts: Shifts | None) -> None:
        self.found, self.groups, self.shifts = found, groups, shifts
        self.member = {chip: member for member, chip in enumerate(groups[0].tolist())}
        self.width = max(side.shards * side.cells for side in (found.operand, found.result))
        self.pieces = self.width // len(self.member) if shifts else self.width
        self.ports: list[dict[int, int]] = [{} for _ in range(1 if shifts else len(self.member))]
        self.tasks: list[Task] = []
        self.fused: dict[Value, tuple[Expression, tuple[Task | int, ...]]] = {}

    def run(self, results: dict[int, list[Value | None]]) -> Work:
        outputs = []
        for chip, cells in results.items():
            if self.shifts and self.member[chip] and len(cells) < self.width:
                continue  # Only its owner ends with shard 0.
            for cell, value in enumerate(cells[: self.pieces]):
                if value is None:
                    raise SchedcError(f"nothing fills cell {cell} of chip {chip}")
                outputs.append((self.own_cell(chip, cell), value))
        for value in _in_order([value for _, value in outputs]):
            self.fused[value] = self.fuse(value)
        for cell, value in outputs:
            self.task(value).cell = cell
        return self.work()

    def own_cell(self, chip: int, cell: int) -> int:
        return cell + self.member[chip] * self.pieces if self.shifts else cell

    def role(self, chip: int) -> int:
        return 0 if self.shifts else self.member[chip]

    def port(self, here: int, there: int) -> int:
        a, b, ports = self.member[here], self.member[there], self.ports[self.role(here)]
        return ports.setdefault(int(self.shifts.subtract(b, a)) if self.shifts else b, len(ports))

    def fuse(self, value: Value) -> tuple[Expression, tuple[Task | int, ...]]:
        if not value.operands:
            return 0, (self.own_cell(value.chip, value.cell),)
        if value.function is None:
            (sent,) = value.operands
            task = self.task(sent)
            task.port, task.receiver = self.port(sent.chip, value.chip), self.role(value.chip)
            task.sends, task.back = True, self.port(value.chip, sent.chip)
            return 0, (task,)
        while sum(len(self.fused[part][1]) for part in value.operands) > MOST_OPERANDS:
            widest = max(value.operands, key=lambda part: len(self.fused[part][1]))
            self.fused[widest] = 0, (self.task(widest),)
        arguments = []
        operands: tuple[Task | int, ...] = ()
        for part in value.operands:
            expression, more = self.fused[part]
            arguments.append(renumbered(expression, len(operands)))
            operands += more
        self.fused[value] = Call(value.function, tuple(arguments)), operands
        return self.fused[value] if value.uses == 1 else (0, (self.task(value),))

    def task(self, value: Value) -> Task:
        task = Task(self.role(value.chip), value.dtype, *self.fused[value])
        for operand in task.operands:
            if isinstance(operand, Task):
                operand.readers.append(task)
        self.tasks.append(task)
        return task

    def work(self) -> Work:
        topology, shifts, members = self.found.module.topology, self.shifts, len(self.member)
        sends = [task for task in self.tasks if task.sends]
        enforce_sends(len(sends))
        if len({task.dtype for task in sends}) > 1 or (
            self.found.codec and sends and sends[0].dtype != PAYLOAD
        ):
            raise SchedcError("a kernel sends everything in one format")
        rows = np.searchsorted(topology.chips, self.groups)
        cast = np.zeros(len(topology.chips), np.int64)
        peers = np.full((len(cast), max(map(len, self.ports))), -1)
        cells = np.tile(np.arange(self.width), (len(cast), 1))
        everyone = np.arange(members)
        if shifts:
            peers[rows] = rows[:, shifts.add(everyone[:, None], np.array(list(self.ports[0])))]
            first = shifts.subtract(everyone[:, None], everyone) * self.pieces
            cells[rows] = (first[..., None] + np.arange(self.pieces)).reshape(members, -1)
        else:
            cast[rows] = everyone
            for member, ports in enumerate(self.ports):
                peers[rows[:, member], : len(ports)] = rows[:, list(ports)]
        return Work(self.found, self.tasks, self.rates(rows[0], peers), cast, peers, cells)

    def rates(self, rows: np.ndarray, peers: np.ndarray) -> list[list[float]]:
        topology = self.found.module.topology
        chips, links, rates = np.array(topology.chips), topology.links, []
        for row, ports in zip(rows, self.ports, strict=False):
            there = chips[peers[row, : len(ports)]]
            if len(ports) and (found := links.find(chips[row], there)).min() < 0:
                raise SchedcError(
                    f"chips {chips[row]} and {there[found.argmin()]} exchange data, and a kernel's "
                    "DMAs and credits need a link each way between them"
                )
            rates.append(links.bandwidth[found].tolist() if len(ports) else [])
        return rates


def renumbered(expression: Expression, by: int) -> Expression:
    if isinstance(expression, int):
        return expression + by
    arguments = tuple(renumbered(argument, by) for argument in expression.arguments)
    return Call(expression.function, arguments)


def _in_order(results: list[Value]) -> list[Value]:
    """The values behind the results, each after its operands, with their uses counted."""
    order: list[Value] = []
    stack = [(value, False) for value in reversed(results)]
    while stack:
        value, finished = stack.pop()
        if finished:
            order.append(value)
            continue
        value.uses += 1
        if value.uses == 1:
            stack.append((value, True))
            stack += [(operand, False) for operand in reversed(value.operands)]
    return order
