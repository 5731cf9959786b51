"""What an algorithm is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from schedc.cost.bounds import Job, cut_bound
from schedc.ir import ops
from schedc.ir.program import Program
from schedc.support.errors import SchedcError
from schedc.topology.topology import Axes, Topology


class DoesNotApplyError(SchedcError):
    """Raised by an algorithm that has no answer for a request, so that `auto` passes it over.

    The message says why, in a clause such as "its chips must be a power of two".
    """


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
    dtype: str = "float32"

    @property
    def members(self) -> int:
        """The size of the largest group."""
        return self.topology.groups(self.op.axes).shape[1]

    @property
    def ragged(self) -> bool:
        """Whether failed chips leave groups of unequal size."""
        return bool(self.topology.groups(self.op.axes)[:, -1].min() < 0)

    @property
    def nbytes(self) -> float:
        """The operand's bytes in the narrowest format in which it travels."""
        return self.size * min(self.itemsize, self.wire_itemsize or self.itemsize)

    @property
    def shards(self) -> int:
        """How many shards the op's data has: one for each member, or one in all."""
        return self.members if ops.has_shards(self.op) else 1

    @property
    def whole_bytes(self) -> float:
        """The bytes in all of the shards."""
        return self.nbytes * (self.members if isinstance(self.op, ops.AllGather) else 1)

    @property
    def most_pieces(self) -> int:
        """The pieces per shard past which padding them to one length could cost over 1%."""
        codec = ops.hop_codec(self.op)
        shard = self.size // (1 if isinstance(self.op, ops.AllGather) else self.shards)
        return max(1, shard // (100 * (codec.alignment if codec else 1)))

    @property
    def cut_seconds(self) -> float:
        """The bandwidth bound."""
        return cut_bound(Job.of(self.topology, self.op), self.nbytes).seconds

    @property
    def may_gather(self) -> bool:
        """Whether this is an AllReduce that can gather whole inputs. With a codec, that would be
        compressing once, where the user asked to recompress."""
        return isinstance(self.op, ops.AllReduce) and not self.compressed

    def along(self, axes: Axes, share: float = 1.0) -> Request:
        """The same op along some of its axes, with a share of the payload."""
        return replace(self, op=replace(self.op, axes=axes), size=max(1, int(self.size * share)))

    def scattering(self) -> Request:
        """For an AllReduce, the ReduceScatter that is its first half; otherwise the same."""
        if not isinstance(self.op, ops.AllReduce):
            return self
        op = ops.ReduceScatter(axes=self.op.axes, op=self.op.op, codec=self.op.codec)
        return replace(self, op=op)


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
    which a ReduceScatter takes them. `phases` has the phase of each op that they become; by
    default these count up from 0."""

    steps: tuple[Step, ...]
    share: float = 1.0
    phases: tuple[int, ...] = ()


@dataclass(frozen=True)
class Plan:
    """`form` says how an AllReduce uses the steps; other collectives take each as their own kind.

    scatter   ReduceScatter step by step, then AllGather back
    gather    AllGather and add up locally, step by step
    whole     AllReduce step by step

    Only the first can compress each hop. `written` has the tables, by the opcode of the op that
    uses each, of a plan that needs no writer.
    """

    colours: tuple[Colour, ...]
    form: Literal["scatter", "gather", "whole"] = "scatter"
    written: Mapping[str, Program] = field(default_factory=dict, compare=False)


TableWriter = Callable[[Request], Program]
"""Writes the table for one step, whose op has `using` and `pieces`."""


@dataclass(frozen=True)
class Algorithm:
    """`plan` and the writers in `tables` may raise DoesNotApplyError.

    `floor` is a time that the plan cannot beat, cheap to find, by which `auto` skips it.
    """

    name: str
    plan: Callable[[Request], Plan]
    tables: Mapping[str, TableWriter] = field(default_factory=dict)
    floor: Callable[[Request], float] = lambda request: 0.0
