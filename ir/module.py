"""A module: a request, and the program that answers it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from schedc.ir import dtypes
from schedc.ir.codec import Codec, Compressor, LowRank
from schedc.ir.device.fused import Tiling
from schedc.ir.inference import Type, infer_all
from schedc.ir.ops import Collective, Concat, Error, Op, Pad, Slice, upstream
from schedc.ir.program import Program
from schedc.ir.region import Region
from schedc.ir.specs import Fused, Spec
from schedc.support.errors import SchedcError
from schedc.topology.topology import Axes, Topology


class Keep(NamedTuple):
    """Store `value` as the state `kind` of spec `index`, with zeros for what is not finite."""

    kind: str
    spec: int
    value: str


@dataclass(frozen=True)
class Body:
    """Ops in an order that defines before use, one output per spec, and the state to keep.

    State that is not kept stays as it was. `kernels` change no meaning: they say which ops the
    Pallas backend carries out together.
    """

    ops: tuple[Op, ...]
    outputs: tuple[str, ...]
    keeps: tuple[Keep, ...] = ()
    kernels: tuple[Region, ...] = ()

    def __getitem__(self, name: str) -> Op:
        return self.by_name[name]

    @property
    def collectives(self) -> list[Collective]:
        return [op for op in self.ops if isinstance(op, Collective)]

    @cached_property
    def results(self) -> tuple[str, ...]:
        """The values that leave the body: outputs, then kept state."""
        return (*self.outputs, *(keep.value for keep in self.keeps))

    @cached_property
    def leaving(self) -> frozenset[str]:
        return frozenset(self.results)

    @cached_property
    def kept(self) -> dict[tuple[str, int], str]:
        """The value that is kept for each kind of state and each spec."""
        return {(kind, index): value for kind, index, value in self.keeps}

    @property
    def live(self) -> tuple[Op, ...]:
        """The ops that the results depend on."""
        return self.behind(*self.results)

    def behind(self, *values: str) -> tuple[Op, ...]:
        """The ops that these values depend on, their own included, in order."""
        needed = upstream(self.by_name, *values)
        return tuple(op for op in self.ops if op.name in needed)

    def inside(self, region: Region) -> list[Op]:
        before = {op.name for op in self.behind(region.operand)}
        return [op for op in self.behind(region.result) if op.name not in before]

    @cached_property
    def users(self) -> dict[str, list[Op]]:
        """The ops that read each value, once per operand."""
        users: dict[str, list[Op]] = {op.name: [] for op in self.ops}
        for op in self.ops:
            for arg in op.args:
                users[arg].append(op)
        return users

    def sole_user(self, value: str) -> Op | None:
        """The op that reads a value, if nothing else does and the value stays in the body."""
        users = self.users[value]
        return users[0] if len(users) == 1 and value not in self.leaving else None

    def errors(self, value: str) -> list[Op]:
        """The ops that take what the op of this value loses."""
        return [user for user in self.users[value] if isinstance(user, Error)]

    @cached_property
    def by_name(self) -> dict[str, Op]:
        return {op.name: op for op in self.ops}


@dataclass(frozen=True)
class Compression:
    """What the user asked for. `axes=None` compresses along every axis."""

    codec: Compressor
    error_feedback: bool = False
    axes: Axes | None = None


@dataclass(frozen=True)
class Module:
    """`listed` says that the specs came as a list, so that inputs and outputs are lists too.

    Each pair in `warmup` is a step and the body that runs before that step, in place of `body`.
    A fused spec stands alone, with an empty body: its algorithm or its kernel's `tiling` says all.
    """

    topology: Topology
    specs: tuple[Spec, ...]
    body: Body
    algorithm: str = "custom"
    programs: tuple[Program, ...] = ()
    compression: Compression | None = None
    warmup: tuple[tuple[int, Body], ...] = ()
    listed: bool = False
    backend: str = "ppermute"
    tiling: Tiling | None = None

    @property
    def fused(self) -> bool:
        return any(isinstance(spec, Fused) for spec in self.specs)

    @property
    def title(self) -> str:
        what = self.specs[0] if len(self.specs) == 1 else f"{len(self.specs)} collectives"
        return f"{what} on {self.topology}"

    def program(self, op: Collective) -> Program | None:
        """The op's step program, once it has one."""
        return None if op.program is None else self.tables[op.program]

    def compressed_axes(self, axes: Axes) -> Axes:
        """Those of these axes along which the user asked for compression."""
        chosen = self.compression.axes if self.compression else None
        axes = tuple(axis for axis in axes if chosen is None or axis in chosen)
        # Failed chips can leave nobody to send to along them.
        return axes if self.topology.groups(axes).shape[1] > 1 else ()

    @cached_property
    def types(self) -> dict[str, Type]:
        """The type of each value of `body`. Raises if an op is ill-formed."""
        return infer_all(self, self.body.ops)

    def width(self, op: Collective) -> int:
        """The elements in the op's data slots: its operand or its result, whichever is longer."""
        return max(self.types[op.args[0]].size, self.types[op.name].size)

    @cached_property
    def columns(self) -> dict[str, list[int]]:
        """For each op that cuts or joins rows: where each operand starts, and the last ends."""
        return {
            op.name: list(accumulate((self.types[x].size // op.rows for x in op.args), initial=0))
            for op in self.body.ops
            if isinstance(op, Slice | Pad | Concat)
        }

    @cached_property
    def finish_rounds(self) -> dict[str, int]:
        """The round by the end of which each value exists. Local ops take no round, and a
        collective without `after` starts as soon as it can."""
        done: dict[str, int] = {}
        for op in self.body.ops:
            done[op.name] = max((done[arg] for arg in op.args), default=0)
            if isinstance(op, Collective):
                program = self.program(op)
                after = done[op.name] if op.after is None else op.after
                done[op.name] = after + (program.rounds if program else 1)
        return done

    def scheduled(self) -> list[tuple[Collective, Program, int]]:
        """Each collective with its program and the number of rounds before its first."""
        timed = []
        for op in self.body.collectives:
            if (program := self.program(op)) is None:
                raise SchedcError(
                    f"%{op.name} = {op.opcode} has no step program, so no rounds; "
                    "run the remaining passes first"
                )
            timed.append((op, program, self.finish_rounds[op.name] - program.rounds))
        return timed

    def stages(self) -> Iterator[Module]:
        """A module without warm-up for each body, in the order in which they run."""
        for _, body in self.warmup:
            yield replace(self, body=body, warmup=())
        yield replace(self, warmup=()) if self.warmup else self

    def pruned(self) -> Module:
        """Less the programs that no op uses."""
        used = {op.program for stage in self.stages() for op in stage.body.collectives}
        return replace(self, programs=tuple(p for p in self.programs if p.name in used))

    def state_type(self, kind: str, index: int) -> Type | None:
        """The type of one piece of state, or None if this module's compression has no such."""
        if self.compression is None or not 0 <= index < len(self.specs):
            return None
        spec, codec = self.specs[index], self.compression.codec
        dtype = dtypes.widened(spec.dtype)
        match kind, codec:
            case "residual", _ if self.compression.error_feedback:
                return Type(dtype, spec.size)
            case "momentum", Codec() if codec.momentum_decay:
                return Type(dtype, spec.size)
            case "basis", LowRank() if matrix := codec.matrix(spec.shape):
                return Type(dtype, matrix[1] * codec.rank)
        return None

    @property
    def stateful(self) -> bool:
        """Whether a step depends on the ones before it, be it only through random keys."""
        if self.compression is None:
            return False
        codec = self.compression.codec
        stateless = isinstance(codec, Codec) and not (codec.stochastic or codec.momentum_decay)
        return self.compression.error_feedback or bool(self.warmup) or not stateless

    @cached_property
    def tables(self) -> dict[str, Program]:
        """The programs by name."""
        return {program.name: program for program in self.programs}
