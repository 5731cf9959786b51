"""What a schedule costs in the model."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from schedc.cost import bounds, permutes, progress, simulation
from schedc.ir.module import Module
from schedc.ir.program import DST, ROUND, SRC


@dataclass(frozen=True, repr=False)
class Cost:
    """Modelled figures for one step, after any warm-up. Each is worked out when first read."""

    _module: Module

    @cached_property
    def seconds(self) -> float:
        """The alpha-beta time, plus the topology's overhead and the time to encode and decode."""
        return self._parts["links"] + self._parts["overhead"] + self._parts["encoding"]

    @cached_property
    def memory_seconds(self) -> float:
        """The time for the emitted code's other memory traffic, which `seconds` leaves out."""
        return self._in_memory(permutes.memory_bytes(self._module))

    @cached_property
    def lower_bound(self) -> float:
        """Seconds that no schedule can beat, for this collective and wire format."""
        return bounds.lower_bound(self._module).seconds

    @cached_property
    def rounds(self) -> int:
        """The rounds with traffic."""
        busy: set[int] = set()
        for _, program, after in self._module.scheduled():
            table = program.table
            busy.update((after + table[table[:, SRC] != table[:, DST], ROUND]).tolist())
        return len(busy)

    @cached_property
    def bytes_per_chip(self) -> int:
        """The most that any chip sends, with scales, indices and the padding of shards."""
        return round(progress.sent_bytes(self._module).max())

    @cached_property
    def _parts(self) -> dict[str, float]:
        """The seconds on the links include their latency."""
        module = self._module
        if not self.rounds:
            return dict.fromkeys(("links", "encoding", "overhead"), 0.0)
        coding = self._in_memory(progress.codec_bytes(module)) if module.compression else 0.0
        links, overhead = simulation.seconds(module), module.topology.overhead
        return {"links": links, "encoding": coding, "overhead": overhead}

    def __repr__(self) -> str:
        names = "seconds", "memory_seconds", "lower_bound", "rounds", "bytes_per_chip"
        return f"Cost({', '.join(f'{name}={getattr(self, name):.6g}' for name in names)})"

    def _in_memory(self, nbytes: float) -> float:
        hbm = self._module.topology.hbm
        return 0.0 if hbm is None else nbytes / hbm
