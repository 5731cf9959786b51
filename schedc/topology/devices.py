"""Which chips of which topology some TPU devices are, by their coordinates.

Devices are duck-typed (`coords`, `core_on_chip`, `slice_index`, `device_kind`), so that nothing
here imports jax.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from schedc.support.errors import SchedcError
from schedc.topology import presets
from schedc.topology.fabric import Fabric, T, with_cores

_KINDS = presets.ALIASES | {"v5lite": "v5e", "v5": "v5p", "v6lite": "v6e", "7": "tpu7x"}
"""The generation of a `device_kind`, written without "TPU" and spaces, where the two differ."""


def machine(devices: Sequence[Any]) -> tuple[str, int, int, np.ndarray]:
    """The name of the devices' slices, their number, the devices of a chip, and where each lies."""
    points = coordinates(devices)
    family = _generation(devices)
    # Whether an axis wraps depends on the whole slice, of which these may be only a part.
    client = getattr(devices[0], "client", None)
    known = points if client is None else np.vstack([points, coordinates(client.devices())])
    origin = known.min(axis=0)
    box = known.max(axis=0) - origin + 1
    used = np.unique(points[:, 0])
    points = np.column_stack([np.searchsorted(used, points[:, 0]), (points - origin)[:, 1:]])
    box[0] = len(used)
    if len(np.unique(points[:, -1])) == 1:
        points[:, -1], box[-1] = 0, 1
    shape = box[1:3] if presets.GENERATIONS[family].rank == 2 and box[3] == 1 else box[1:4]
    chips = np.ravel_multi_index(tuple(points.T), tuple(box))
    return presets.spelt(family, shape), len(used), int(box[-1]), chips


def has_coordinates(device: Any) -> bool:
    return getattr(device, "coords", None) is not None


def coordinates(devices: Sequence[Any]) -> np.ndarray:
    """A row of (slice, x, y, z, core) for each device."""
    seen: dict[tuple[int, ...], Any] = {}
    for device in devices:
        if not has_coordinates(device):
            raise SchedcError(
                f"{device!r:.60} has no coordinates: only TPU devices do; describe other devices "
                f"with Topology.torus(({len(devices)},)) or Topology.from_graph"
            )
        slice_index = getattr(device, "slice_index", None) or 0
        core = getattr(device, "core_on_chip", None) or 0
        point = (slice_index, *(*device.coords, 0, 0)[:3], core)
        if point in seen:
            raise SchedcError(f"{seen[point]} and {device} are in one place; list each device once")
        seen[point] = device
    return np.array(list(seen))


def as_list(devices: Any) -> list[Any]:
    """The devices of a mesh, an array or a list."""
    given = getattr(devices, "devices", devices)
    if isinstance(given, np.ndarray):
        given = list(given.flat)
    if not isinstance(given, list | tuple) or not given:
        raise SchedcError(f"devices must be a list such as jax.devices(), not {devices!r:.80}")
    return list(given)


def _generation(devices: Sequence[Any]) -> str:
    kinds = sorted({str(getattr(device, "device_kind", None)) for device in devices})
    if len(kinds) > 1:
        raise SchedcError(f"the devices are of several kinds ({', '.join(kinds)}); pass one kind")
    kind = re.sub(r"^tpu|\s", "", kinds[0].lower())
    if (family := _KINDS.get(kind, kind)) not in presets.GENERATIONS:
        raise SchedcError(
            f"the wiring of {kinds[0]!r} is not known (known: {', '.join(presets.GENERATIONS)}); "
            "describe it with Topology.torus"
        )
    return family


def by_cores(topology: T) -> T:
    """A TPU slice with a member for each device. A tpu7x chip has two; v4 and v5p fuse theirs."""
    has_two = topology.tpu_name and topology.generation == "tpu7x"
    return with_cores(topology, 2) if has_two else topology


def chips_in(topology: Fabric, devices: Sequence[Any]) -> np.ndarray | None:
    """Each device's chip number, or None unless their coordinates span just this torus."""
    if topology.is_graph or not all(map(has_coordinates, devices)):
        return None
    ranks = [np.unique(line, return_inverse=True)[1] for line in coordinates(devices).T]
    box = [int(rank.max()) + 1 for rank in ranks]
    if [n for n in box if n > 1] != [n for n in topology.dims if n > 1]:
        return None
    return np.ravel_multi_index(ranks, box)
