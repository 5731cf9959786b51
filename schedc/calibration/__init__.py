"""Measuring the devices at hand, for a profile. This imports jax."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax

from schedc.calibration.clock import Clock, Progress, Seconds, Step, described
from schedc.cost import xla
from schedc.cost.estimate import Estimate
from schedc.ir.specs import AllReduce
from schedc.reports.wording import flop_rate, rate, seconds, size, table, times
from schedc.topology.profile import AxisRates, Profile, Slowdown
from schedc.topology.topology import Topology

TINY, FIRST, GROWTH = 64, 2**14, 4
_OPS = "permute", "two permutes", "swap", "all_reduce"
SLOW = 0.1
"""Seconds for one message, past which no larger one is tried."""
_SHARING = 1.5
"""Two permutes that take this much longer than one share a port."""
_BLOCK, _PASSES = 128, 2.5
"""`_quantise` reads and writes an array of 32 bits, and one of 8."""
_MATRICES = {"cpu": (512, "float32"), "tpu": (8192, "bfloat16")}
"""Large enough to hide their memory traffic, and in the type that models use there."""


class Rung(NamedTuple):
    """Arrays of one size: in one permute, in two to either side, swapped by pairs, and summed."""

    nbytes: int
    one: Seconds
    two: Seconds
    swap: Seconds
    reduction: Seconds


def measure(
    topology: Topology, mesh: jax.sharding.Mesh, most_bytes: int, progress: Progress
) -> Profile:
    """Every process of the mesh calls this, and each gets the same profile.

    The last of an axis's timings is an AllReduce to which nothing is fitted.
    """
    clock = Clock(mesh)
    names = [name for name in topology.names if topology.length(name) > 1]
    progress("memory")
    swept = most_bytes // (4 * _BLOCK) * 4 * _BLOCK
    hbm = _PASSES * swept / clock.seconds(_quantise, swept).best
    progress("matmuls")
    side, dtype = _MATRICES.get(mesh.devices.flat[0].platform, _MATRICES["tpu"])
    flops = 2 * side**3 / clock.seconds(partial(_square, side, dtype), 4 * side**2).mean
    timings: list[dict[str, Any]] = []

    def timed(name: str, op: str, nbytes: int) -> Seconds:
        progress(f"axis {name} ({names.index(name) + 1} of {len(names)}): {op}, {nbytes:,} bytes")
        taken = clock.seconds(_step(topology, name, op), nbytes, 2 if op == "two permutes" else 1)
        timings.append({"axis": name, "op": op, "bytes": nbytes, "seconds": taken.mean})
        return taken

    ladders: dict[str, list[Rung]] = {name: [] for name in names}
    for name, rungs in ladders.items():
        nbytes = TINY
        while len(rungs) < 2 or (rungs[-1].one.best < SLOW and rungs[-1].nbytes < most_bytes):
            rungs.append(Rung(nbytes, *(timed(name, op, nbytes) for op in _OPS)))
            nbytes = min(max(nbytes * GROWTH, FIRST), most_bytes)
        timed(name, "all_reduce", rungs[-1].nbytes // 32 * 12)
    fitted = _fitted(topology, ladders, hbm)
    return replace(
        fitted, devices=described([*mesh.devices.flat]), timings=(*timings,), flops=flops
    )


def _square(side: int, dtype: str, xs: list[jax.Array]) -> list[jax.Array]:
    matrix = xs[0].reshape(side, side).astype(dtype)
    return [(matrix @ matrix).astype(xs[0].dtype).ravel()]


def _quantise(xs: list[jax.Array]) -> list[jax.Array]:
    """The model prices a codec as memory traffic, so memory is timed on such work."""
    blocks = xs[0].reshape(-1, _BLOCK)
    scales = abs(blocks).max(axis=1, keepdims=True) / 127 + 1
    codes, scales = lax.optimization_barrier(((blocks / scales).round().astype("int8"), scales))
    return [(codes * scales).ravel()]


def _step(topology: Topology, name: str, op: str) -> Step:
    """The first array goes to the next chip along the axis, and a second to the one before."""
    if op == "all_reduce":
        return lambda xs: [lax.psum(xs[0], name)]
    length = topology.length(name)
    senders = range(length if topology.wrap[topology.axis(name)] else length - 1)
    onward = [(chip, (chip + 1) % length) for chip in senders]
    if op == "swap":
        onward = [(chip, chip ^ 1) for chip in range(length // 2 * 2)]
    ways = onward, [(b, a) for a, b in onward]
    return lambda xs: [lax.ppermute(x, name, pairs) for x, pairs in zip(xs, ways, strict=False)]


def _fitted(topology: Topology, ladders: dict[str, list[Rung]], hbm: float) -> Profile:
    """A tiny permute takes latency + permute_overhead, and two at once take one permute_overhead
    more. A tiny AllReduce gives collective_overhead, and the largest permute the bandwidth. If two
    of those at once, to either side, take twice as long as one, the chip has one port for both.

    All of that comes from the best times; what the mean times add to it is the slowdowns.
    """
    tinies = (rungs[0] for rungs in ladders.values())
    permute = min(min(max(t.two.best - t.one.best, 0.0), t.one.best) for t in tinies)
    axes, overheads = {}, []
    for name, (tiny, *_, large) in ladders.items():
        length, fixed, one = topology.length(name), tiny.one.best, large.one.best
        # The model adds the fixed costs and the memory traffic, so the link's time leaves them out.
        on_the_link = max(one - fixed - 2 * large.nbytes / hbm, one / 4)
        one_port = length > 2 and large.two.best > _SHARING * one
        axes[name] = AxisRates(length, large.nbytes / on_the_link, fixed - permute, one_port)
        overheads.append(tiny.reduction.best - axes[name].latency * _hops(topology, name))
    linear = Profile("", axes, max(min(overheads), 0.0), permute, hbm)
    at_best = topology.with_profile(linear)

    def slowdown(name: str, rung: Rung) -> Slowdown:
        rates, nbytes = axes[name], rung.nbytes
        # In a ring of two, both permutes take the same link.
        shared = rates.one_port or (rates.length == 2 and at_best.wrap[at_best.axis(name)])
        each, link = permute + 2 * nbytes / hbm, nbytes / rates.bandwidth
        modelled = _all_reduce(at_best, name, nbytes)
        summing = modelled.busy["links"]
        return Slowdown(
            nbytes,
            _factor(rung.one.mean, rates.latency + each, link),
            _factor(rung.two.mean, rates.latency + 2 * each, 2 * link if shared else link),
            _factor(rung.swap.mean, rates.latency + each, link),
            _factor(rung.reduction.mean, modelled.seconds - summing, summing),
        )

    slowed = {
        name: replace(axes[name], slowdowns=tuple(slowdown(name, rung) for rung in rungs[1:]))
        for name, rungs in ladders.items()
    }
    return replace(linear, axes=slowed)


def _all_reduce(topology: Topology, name: str, nbytes: int) -> Estimate:
    """The model of the collective that calibration times."""
    return xla.of_specs([AllReduce((nbytes // 4,), axes=(name,))], topology)


def _factor(measured: float, rest: float, links: float) -> float:
    return round(max((measured - rest) / links, 1.0), 3)


def _hops(topology: Topology, name: str) -> int:
    """Between the furthest two chips along an axis."""
    if topology.join(name) != "neighbours":
        return 1
    length = topology.length(name)
    return length // 2 if topology.wrap[topology.axis(name)] else length - 1


def summary(profile: Profile, topology: Topology) -> str:
    measured = topology.with_profile(profile)
    axes = [["axis", "length", "bandwidth", "latency", "", "AllReduce of", "measured", "modelled"]]
    slowdowns = [["axis", "size", "one ppermute", "two at once", "a swap", "AllReduce"]]
    for name, rates in profile.axes.items():
        *_, check = (timing for timing in profile.timings if timing["axis"] == name)
        modelled = _all_reduce(measured, name, check["bytes"]).seconds
        link = rate(rates.bandwidth), seconds(rates.latency), "one port" if rates.one_port else ""
        checked = size(check["bytes"]), seconds(check["seconds"]), seconds(modelled)
        axes.append([name, str(rates.length), *link, *checked])
        slowdowns += [[name, size(row.bytes), *map(times, row[1:])] for row in rates.slowdowns]
    lines = [
        f"Measured on {profile.devices}",
        *table(axes, "<>>><>>>"),
        f"  A collective costs {seconds(profile.collective_overhead)} and a ppermute "
        f"{seconds(profile.permute_overhead)}. Memory runs at {rate(profile.hbm or 0)}, and "
        f"matmuls at {flop_rate(profile.flops or 0)}.",
        "\nMean time on the links, over what the bytes need",
        *table(slowdowns, "<>>>>>"),
    ]
    return "\n".join(lines)
