"""Measuring the devices at hand, alike in every process, for a profile. This imports jax."""

from __future__ import annotations

import math
import os
import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from schedc.backends.ppermute import mesh_artifact
from schedc.cost import xla
from schedc.cost.estimate import Estimate
from schedc.ir.specs import AllReduce
from schedc.reports.wording import counted, flop_rate, rate, seconds, size, table, times
from schedc.support.errors import SchedcError
from schedc.topology.profile import AxisRates, Profile, Slowdown
from schedc.topology.topology import Topology

Progress = Callable[[str], None]


def join(
    coordinator: str, processes: int, process_id: int, progress: Progress = lambda text: None
) -> None:
    """Wait for the other processes. The first listens at the coordinator's address alone."""
    if not re.fullmatch(r"\S+:[0-9]{1,5}", coordinator):
        raise SchedcError(f"cannot read {coordinator!r} as an address; write it like 10.0.0.1:1234")
    if not 0 <= process_id < processes:
        raise SchedcError(f"process {process_id} is not among {processes} processes; count from 0")
    if jax.distributed.is_initialized():
        return
    progress(f"waiting for {processes} processes at {coordinator}")
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes=processes,
            process_id=process_id,
            coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS", coordinator),
            cluster_detection_method="deactivate",
        )
    except (RuntimeError, ValueError) as error:
        raise SchedcError(f"cannot join the processes at {coordinator}: {error}") from error


def find(topology: Topology | None) -> tuple[Topology, jax.sharding.Mesh]:
    """Without a topology: the slices that TPUs form, or else a switch in and between processes."""
    devices = jax.devices()
    topology = topology or _wiring(devices)
    if not topology.is_regular:
        raise SchedcError(
            f"a profile has rates for axes, and the {topology} has none to measure along; leave "
            "out -t, or give a torus, a switch or a TPU name"
        )
    if topology.size < 2:
        raise SchedcError(
            f"there is nothing to measure on {described(devices[:1])}; run this on a slice "
            "or a box of GPUs, or in several processes with --coordinator"
        )
    if topology.size > len(devices) or (jax.process_count() > 1 and topology.size < len(devices)):
        raise SchedcError(
            f"the {topology} has {topology.size} chips, but JAX finds {described(devices)}; "
            "leave out -t to measure those"
        )
    return topology, mesh_artifact(topology).make_mesh(devices)


def are_virtual(mesh: jax.sharding.Mesh) -> bool:
    return not mesh.is_multi_process and mesh.devices.flat[0].platform == "cpu"


def described(devices: Sequence[Any]) -> str:
    processes = len({device.process_index for device in devices})
    count = counted(len(devices), f"{devices[0].device_kind} device")
    return f"{count} in {processes} process{'es' if processes > 1 else ''}"


def _wiring(devices: list[Any]) -> Topology:
    if devices[0].platform == "tpu":
        return Topology.from_devices(devices)
    boxes = jax.process_count()
    if boxes in (1, len(devices)) or len(devices) % boxes:
        return Topology.switch(len(devices))
    grid = Topology.torus((boxes, len(devices) // boxes), names=("box", "gpu"))
    return grid.joined(("network", "switch"))


ENOUGH = 0.05
"""Seconds for which an op is repeated within one call, which hides the cost of the call."""
REPEATS, MOST_REPEATS, PRECISION, PATIENCE = 5, 48, 0.02, 6.0
"""Calls are repeated further until the standard error of their mean is `PRECISION` of it, or they
have taken `PATIENCE` seconds in all. Virtual devices are not worth that wait."""
_MOST_TRIPS = 2000

Step = Callable[[Any], Any]


class Seconds(NamedTuple):
    best: float
    mean: float


class Clock:
    def __init__(self, mesh: jax.sharding.Mesh) -> None:
        self.mesh, self.rows = mesh, jax.P(mesh.axis_names)
        self.patience = 0.0 if are_virtual(mesh) else PATIENCE
        self._largest = self._everywhere(lambda x: lax.pmax(x, mesh.axis_names), self.rows)

    def seconds(self, step: Step, nbytes: int, arrays: int = 1) -> Seconds:
        """The time of `step`, a function from each device's list of arrays to the next such list.

        Each call counts with its slowest process.
        """

        def repeated(trips: Any, xs: Any) -> Any:
            return lax.fori_loop(0, trips, lambda _, xs: step(xs), xs)

        function = self._everywhere(repeated, (jax.P(), self.rows))
        xs = [self._filled(nbytes // 4, 0.0) for _ in range(arrays)]

        def timed(trips: int) -> float:
            self._agreed(0.0)
            began = time.perf_counter()
            jax.block_until_ready(function(np.int32(trips), xs))
            return self._agreed(time.perf_counter() - began)

        timed(0)  # This compiles.
        trips = 2
        while (first := timed(trips)) < ENOUGH / 2 and trips < _MOST_TRIPS:
            trips = min(_MOST_TRIPS, math.ceil(trips * ENOUGH / first))
        calls = [first]
        while not _enough(calls, self.patience):
            calls.append(timed(trips))
        return Seconds(min(calls) / trips, statistics.fmean(calls) / trips)

    def _agreed(self, value: float) -> float:
        """The largest of the processes' values. No process returns before all have called."""
        return float(self._largest(self._filled(1, value)).addressable_data(0)[0])

    def _filled(self, length: int, value: float) -> Any:
        sharding = jax.NamedSharding(self.mesh, self.rows)
        shard = np.full(length, value, np.float32)
        return jax.make_array_from_callback((self.mesh.size * length,), sharding, lambda _: shard)

    def _everywhere(self, function: Callable[..., Any], in_specs: Any) -> Any:
        specs: dict[str, Any] = {"in_specs": in_specs, "out_specs": self.rows}
        return jax.jit(jax.shard_map(function, mesh=self.mesh, check_vma=False, **specs))


def _enough(calls: list[float], patience: float) -> bool:
    if len(calls) < REPEATS:
        return False
    error = statistics.stdev(calls) / math.sqrt(len(calls)) / statistics.fmean(calls)
    return error < PRECISION or len(calls) == MOST_REPEATS or sum(calls) > patience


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
    axes = {}
    for name, (tiny, *_, large) in ladders.items():
        length, fixed, one = topology.length(name), tiny.one.best, large.one.best
        # The model adds the fixed costs and the memory traffic, so the link's time leaves them out.
        on_the_link = max(one - fixed - 2 * large.nbytes / hbm, one / 4)
        one_port = length > 2 and large.two.best > _SHARING * one
        axes[name] = AxisRates(length, large.nbytes / on_the_link, fixed - permute, one_port)
    linear = Profile("", axes, 0.0, permute, hbm)
    hops = partial(_all_reduce, topology.with_profile(linear), nbytes=TINY)
    beyond = (ladders[name][0].reduction.best - hops(name).busy["latency"] for name in axes)
    linear = replace(linear, collective_overhead=max(min(beyond), 0.0))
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
