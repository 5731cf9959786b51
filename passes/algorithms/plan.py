"""What an algorithm is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from schedc.ir import ops
from schedc.ir.errors import SchedcError
from schedc.ir.program import Program
from schedc.ir.topology import Axes, Topology


class DoesNotApplyError(SchedcError):
    """An algorithm has no answer for a request. The message says why, in a clause."""


@dataclass(frozen=True)
class Request:
    """One collective op, whose operand has `size` elements of `itemsize` bytes.

    If `op.codec` compresses each hop, an element takes about `wire_itemsize` bytes along the
    `compressed` axes. Steps along those are moved behind the others.
    """

    topology: Topology
    op: ops.Collective
    size: int
    itemsize: int
    compressed: Axes = ()
    wire_itemsize: float = 0.0

    @property
    def members(self) -> int:
        """The size of the largest group."""
        return self.topology.groups(self.op.axes).shape[1]

    @property
    def nbytes(self) -> float:
        """The operand's bytes in the narrowest format in which it travels."""
        return self.size * min(self.itemsize, self.wire_itemsize or self.itemsize)


@dataclass(frozen=True)
class Step:
    """One collective along `axes`, by the table writer named `using`.

    Each shard is cut into `pieces` slots; so is the whole operand of an AllReduce or Broadcast.
    """

    axes: Axes
    using: str
    pieces: int = 1


@dataclass(frozen=True)
class Colour:
    """A share of the payload, with steps that cover each of the op's axes once, in the order in
    which a ReduceScatter takes them. It starts `delay` phases late."""

    steps: tuple[Step, ...]
    share: float = 1.0
    delay: int = 0


@dataclass(frozen=True)
class Plan:
    """`form` says how an AllReduce uses the steps; other collectives take each as their own kind.

    scatter   ReduceScatter step by step, then AllGather back
    gather    AllGather and add up locally, step by step
    whole     AllReduce step by step, which cannot compress each hop
    """

    colours: tuple[Colour, ...]
    form: Literal["scatter", "gather", "whole"] = "scatter"


TableWriter = Callable[[Topology, ops.Collective], Program]


@dataclass(frozen=True)
class Algorithm:
    """`plan` and the writers in `tables` may raise DoesNotApplyError.

    `floor` is a time that the plan cannot beat, cheap to find, by which `auto` skips it.
    """

    name: str
    summary: str
    plan: Callable[[Request], Plan]
    tables: Mapping[str, TableWriter] = field(default_factory=dict)
    floor: Callable[[Request], float] = lambda request: 0.0
