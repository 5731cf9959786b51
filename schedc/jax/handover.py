"""Whether a collective is better left to XLA, by the estimates of both."""

from __future__ import annotations

from collections.abc import Sequence

from schedc.cost import permutes, xla
from schedc.driver import search
from schedc.driver.request import make_request
from schedc.ir.module import Module
from schedc.ir.specs import Spec
from schedc.topology.topology import Topology


def better_algorithm(specs: Sequence[Spec], topology: Topology) -> str | None:
    """The algorithm whose ppermutes beat XLA's collective, if any, when their fixed costs and
    their memory traffic are counted."""
    if not topology.is_regular:
        return "auto"
    long = [name for name in topology.names if topology.length(name) > 1]
    balanced = len({(topology.length(name), topology.axis_rate(name)) for name in long}) <= 1
    if balanced and all(topology.wrap[topology.axis(name)] for name in long):
        return None  # Rotated rings are at the bound, so no search can gain.
    best = search.choose(make_request(specs, topology)).module
    gains = permutes.estimate(best).seconds < xla_seconds(specs, topology)
    return best.algorithm if gains else None


def loss_warning(module: Module) -> str | None:
    """For compressed ppermutes within a TPU slice that lose both precision and time."""
    topology = module.topology
    axes = {axis for spec in module.specs for axis in spec.axes_in(topology)}
    if not (topology.generation and topology.is_regular) or axes.intersection(topology.dcn_axes):
        return None
    ours, theirs = permutes.estimate(module).seconds, xla_seconds(module.specs, topology)
    if ours <= theirs:
        return None
    return (
        f"compressed ppermute code is modelled at {ours / theirs:.1f} times the time of XLA's "
        f"dense collective on the {topology}; drop the compression, or use int8 with "
        "backend='pallas'. backend='ppermute' keeps this code without the warning"
    )


def xla_seconds(specs: Sequence[Spec], topology: Topology) -> float:
    return xla.of_specs(specs, topology).seconds
