"""Measuring the devices at hand, for a profile. This imports jax."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
from jax import lax

from schedc.calibration.clock import Clock, Progress, Seconds, Step, described
from schedc.cost import xla
from schedc.cost.estimate import Estimate
from schedc.ir.specs import AllReduce
from schedc.reports.wording import flop_rate, rate, seconds, size, table, times
from schedc.topology.profile import AxisRates, Curve, Profile, Slowdown, Timing
from schedc.topology.topology import Topology

TINY, FIRST, GROWTH = 64, 2**14, 4
SLOW = 0.1
"""Seconds for one message, past which no larger one is tried."""
_BLOCK, _PASSES = 128, 2.5
"""`_quantise` reads and writes an array of 32 bits, and one of 8."""
_MATRICES = {"cpu": (512, "float32"), "tpu": (8192, "bfloat16")}
"""Large enough to hide their memory traffic, and in the type that models use there."""


def measure(
    topology: Topology, mesh: jax.sharding.Mesh, most_bytes: int, progress: Progress
) -> Profile:
    """Every process of the mesh calls this, and each gets the same profile.

    The last of an axis's timings is an AllReduce to which nothing is fitted.
    """
    clock, timings = Clock(mesh), []
    names = [name for name in topology.names if topology.length(name) > 1]
    progress("memory")
    swept = most_bytes // (4 * _BLOCK) * 4 * _BLOCK
    hbm = _PASSES * swept / clock.seconds(_quantise, swept).best
    progress("matmuls")
    side, dtype = _MATRICES.get(mesh.devices.flat[0].platform, _MATRICES["tpu"])
    flops = 2 * side**3 / clock.seconds(partial(_square, side, dtype), 4 * side**2).mean

    def along(name: str) -> Ladder:
        def timed(op: str, step: Step, nbytes: int, arrays: int = 1) -> Seconds:
            progress(
                f"axis {name} ({names.index(name) + 1} of {len(names)}): {op}, {nbytes:,} bytes"
            )
            seconds = clock.seconds(step, nbytes, arrays)
            timings.append(Timing(name, op, nbytes, seconds.mean))
            return seconds

        def reduce(xs: list[jax.Array]) -> list[jax.Array]:
            return [lax.psum(xs[0], name)]

        def rung(nbytes: int) -> Rung:
            return Rung(
                nbytes,
                timed("permute", _shifts(topology, name), nbytes),
                timed("two permutes", _shifts(topology, name), nbytes, 2),
                timed("swap", _swaps(topology, name), nbytes),
                timed("all_reduce", reduce, nbytes),
            )

        tiny, rungs = rung(TINY), [rung(min(FIRST, most_bytes))]
        while rungs[-1].one.best < SLOW and rungs[-1].nbytes < most_bytes:
            rungs.append(rung(min(rungs[-1].nbytes * GROWTH, most_bytes)))
        timed("all_reduce", reduce, rungs[-1].nbytes // 32 * 12)
        return Ladder(tiny, rungs)

    ladders = {name: along(name) for name in names}
    return replace(profile(topology, ladders, hbm, described(mesh), tuple(timings)), flops=flops)


def _square(side: int, dtype: str, xs: list[jax.Array]) -> list[jax.Array]:
    matrix = xs[0].reshape(side, side).astype(dtype)
    return [(matrix @ matrix).astype(xs[0].dtype).ravel()]


def _quantise(xs: list[jax.Array]) -> list[jax.Array]:
    """The model prices a codec as memory traffic, so memory is timed on such work."""
    blocks = xs[0].reshape(-1, _BLOCK)
    scales = abs(blocks).max(axis=1, keepdims=True) / 127 + 1
    codes, scales = lax.optimization_barrier(((blocks / scales).round().astype("int8"), scales))
    return [(codes * scales).ravel()]


def _shifts(topology: Topology, name: str) -> Step:
    """The first array goes to the next chip along the axis, and a second to the one before."""
    length = topology.length(name)
    senders = range(length if topology.wrap[topology.axis(name)] else length - 1)
    onward = [(chip, (chip + 1) % length) for chip in senders]
    ways = onward, [(b, a) for a, b in onward]
    return lambda xs: [lax.ppermute(x, name, pairs) for x, pairs in zip(xs, ways, strict=False)]


def _swaps(topology: Topology, name: str) -> Step:
    pairs = [(chip, chip ^ 1) for chip in range(topology.length(name) // 2 * 2)]
    return lambda xs: [lax.ppermute(xs[0], name, pairs)]


# A chain of tiny permutes takes latency + permute_overhead a step, and with two at once, one
# permute_overhead more. A tiny AllReduce gives collective_overhead, and the largest permute gives
# the bandwidth. If two of those at once, to either side, take twice as long as one, the chip has
# one port for both. All of that comes from the best times; what the mean times add to it is the
# slowdowns.


_SHARING = 1.5


class Rung(NamedTuple):
    """Arrays of one size: in one permute, in two to either side, swapped by pairs, and summed."""

    nbytes: int
    one: Seconds
    two: Seconds
    swap: Seconds
    reduction: Seconds


class Ladder(NamedTuple):
    tiny: Rung
    rungs: list[Rung]


def profile(
    topology: Topology,
    ladders: Mapping[str, Ladder],
    hbm: float,
    devices: str,
    timings: tuple[Timing, ...],
) -> Profile:
    tinies = {name: ladder.tiny for name, ladder in ladders.items()}
    permute = min(min(max(t.two.best - t.one.best, 0.0), t.one.best) for t in tinies.values())
    axes = {
        name: _rates(topology.length(name), ladder, permute, hbm)
        for name, ladder in ladders.items()
    }
    fixed = (t.reduction.best - axes[n].latency * _hops(topology, n) for n, t in tinies.items())
    linear = Profile(devices, axes, max(min(fixed), 0.0), permute, hbm, timings)
    at_best = topology.with_profile(linear)
    slowed = {
        name: replace(rates, slowdowns=_slowdowns(at_best, name, ladders[name], rates, hbm))
        for name, rates in axes.items()
    }
    return replace(linear, axes=slowed)


def all_reduce(topology: Topology, name: str, nbytes: int) -> Estimate:
    """The model of the collective that calibration times."""
    return xla.of_specs([AllReduce((nbytes // 4,), axes=(name,))], topology)


def _rates(length: int, ladder: Ladder, permute: float, hbm: float) -> AxisRates:
    fixed, (nbytes, one, two, *_) = ladder.tiny.one.best, ladder.rungs[-1]
    # The model adds the fixed costs and the memory traffic, so they are no part of the link's time.
    on_the_link = max(one.best - fixed - 2 * nbytes / hbm, one.best / 4)
    one_port = length > 2 and two.best > _SHARING * one.best
    return AxisRates(length, nbytes / on_the_link, fixed - permute, one_port)


def _slowdowns(at_best: Topology, name: str, ladder: Ladder, rates: AxisRates, hbm: float) -> Curve:
    # In a ring of two, both permutes take the same link.
    shared = rates.one_port or (rates.length == 2 and at_best.wrap[at_best.axis(name)])

    def of_permutes(seconds: Seconds, nbytes: int, count: int = 1) -> float:
        each = at_best.fixed_costs.permute + 2 * nbytes / hbm
        links = nbytes / rates.bandwidth * (count if shared else 1)
        return _factor(seconds.mean, rates.latency + count * each, links)

    def row(rung: Rung) -> Slowdown:
        modelled = all_reduce(at_best, name, rung.nbytes)
        links = modelled.busy["links"]
        return Slowdown(
            rung.nbytes,
            of_permutes(rung.one, rung.nbytes),
            of_permutes(rung.two, rung.nbytes, 2),
            of_permutes(rung.swap, rung.nbytes),
            _factor(rung.reduction.mean, modelled.seconds - links, links),
        )

    return tuple(map(row, ladder.rungs))


def _factor(measured: float, rest: float, links: float) -> float:
    return round(max((measured - rest) / links, 1.0), 3)


def _hops(topology: Topology, name: str) -> int:
    """Between the furthest two chips along an axis."""
    if topology.join(name) != "neighbours":
        return 1
    length = topology.length(name)
    return length // 2 if topology.wrap[topology.axis(name)] else length - 1


def summary(profile: Profile, topology: Topology) -> str:
    fixed = (
        f"  A collective costs {seconds(profile.collective_overhead)} and a ppermute "
        f"{seconds(profile.permute_overhead)}. Memory runs at {rate(profile.hbm or 0)}, and "
        f"matmuls at {flop_rate(profile.flops or 0)}."
    )
    return "\n".join(
        [
            f"Measured on {profile.devices}",
            *_axes(profile, topology.with_profile(profile)),
            fixed,
            "",
            "Mean time on the links, over what the bytes need",
            *_slowdown_lines(profile),
        ]
    )


def _axes(profile: Profile, measured: Topology) -> list[str]:
    rows = [["axis", "length", "bandwidth", "latency", "", "AllReduce of", "measured", "modelled"]]
    for name, rates in profile.axes.items():
        *_, check = (timing for timing in profile.timings if timing.axis == name)
        modelled = all_reduce(measured, name, check.bytes).seconds
        rows.append(
            [
                *(name, str(rates.length), rate(rates.bandwidth), seconds(rates.latency)),
                "one port" if rates.one_port else "",
                *(size(check.bytes), seconds(check.seconds), seconds(modelled)),
            ]
        )
    return table(rows, "<>>><>>>")


def _slowdown_lines(profile: Profile) -> list[str]:
    head = ["axis", "size", "one ppermute", "two at once", "a swap", "AllReduce"]
    rows = [
        [name, size(nbytes), *map(times, factors)]
        for name, rates in profile.axes.items()
        for nbytes, *factors in rates.slowdowns
    ]
    return table([head, *rows], "<>>>>>")
