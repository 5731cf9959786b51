"""Times that no schedule can beat."""

from __future__ import annotations

from dataclasses import dataclass

from schedc.ir.module import Module


@dataclass(frozen=True)
class Bound:
    """`reason` is the certificate, in words: the cut, or the two chips that are furthest apart."""

    seconds: float
    reason: str


def lower_bound(module: Module) -> Bound:
    links = module.topology.links
    if not module.body.collectives:
        return Bound(0.0, "nothing has to move")
    return Bound(float(links.latency.min()), "some message crosses a link")
