"""Regions: the stretches of a body that each run as one Pallas kernel."""

from __future__ import annotations

from dataclasses import dataclass

from schedc.support.errors import SchedcError

BACKENDS = ("ppermute", "pallas")
LANES = 128
"""The elements in a row of a TPU's vector memory."""

_RANGES = {
    "rows": (8, 2048),
    "steps": (1, 256),
    "reach": (1, 16),
    "patience": (0, 1024),
    "credit_every": (0, 256),
    "lead": (1, 256),
    "unrolled": (0, 2),
}


@dataclass(frozen=True)
class Tuning:
    """How a region is pipelined. Only `rows` bears on the result.

    The payload is cut into stripes, and a stripe into cells. A kernel takes in one stripe in each
    tick, and in each step of a tick it sends at most one message down each link.
    """

    rows: int
    """The rows of `LANES` elements in a cell."""
    steps: int = 1
    """The steps in a tick."""
    reach: int = 2
    """The steps from sending a message to reading it. From 2 up, another hides its latency."""
    patience: int = 0
    """The steps for which a cell that was sent early may lie unread."""
    credit_every: int = 1
    """The steps from one credit to the next, or 0 for those of a tick."""
    lead: int = 1
    """The steps that a copy from or to HBM is given."""
    unrolled: int = 0
    """From 1, a lone stripe runs in one tick, without credits, in as many steps as it takes; the
    busiest link has cells for `steps` of them. With 1 no VMEM serves twice, which spares waits."""

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            if not least <= getattr(self, name) <= most:
                raise SchedcError(f"{name} runs from {least} to {most}, not {getattr(self, name)}")
        if self.rows % 8 or self.steps % (self.credit_every or 1):
            raise SchedcError("8 must divide rows, and credit_every must divide steps")


@dataclass(frozen=True)
class Region:
    """The ops after `operand`, up to and with `result`. A pass that renames values drops it."""

    operand: str
    result: str
    tuning: Tuning
