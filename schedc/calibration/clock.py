"""Timing one op on every device of a mesh, so that all processes see the same figure."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from schedc.calibration.devices import are_virtual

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
