"""A time that cannot be beaten, and the job that it is for."""

from __future__ import annotations

from dataclasses import dataclass

from schedc.ir import ops
from schedc.ir.topology import Axes, Topology


@dataclass(frozen=True)
class Bound:
    """`reason` is the certificate, in words: the cut, or the two chips that are furthest apart."""

    seconds: float
    reason: str


NOTHING = Bound(0.0, "nothing has to move")


@dataclass(frozen=True)
class Job:
    """A collective of any size. `kind` is its opcode."""

    topology: Topology
    kind: str
    axes: Axes
    root: int = 0

    @staticmethod
    def of(topology: Topology, op: ops.Collective) -> Job:
        return Job(topology, op.opcode, op.axes, op.root if isinstance(op, ops.Broadcast) else 0)


def highest(*bounds: Bound) -> Bound:
    """The first that no other exceeds by more than rounding."""
    most = max(bound.seconds for bound in (NOTHING, *bounds))
    return next(bound for bound in (NOTHING, *bounds) if bound.seconds >= most * (1 - 1e-12))
