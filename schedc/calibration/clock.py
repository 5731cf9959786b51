"""The devices to measure, and the time of one op on all of them, alike in every process."""

from __future__ import annotations

import math
import os
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from schedc.backends.ppermute import mesh_artifact
from schedc.reports.wording import counted
from schedc.support.errors import SchedcError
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
            f"there is nothing to measure between {described(devices[:1])}; run this on a slice "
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
