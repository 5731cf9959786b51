"""Stand-ins for TPU devices, listed as JAX lists them: cores fastest, then x, y, z and slices."""

from dataclasses import dataclass, field
from itertools import product
from types import SimpleNamespace


@dataclass(frozen=True)
class FakeTpu:
    coords: tuple
    device_kind: str
    core_on_chip: int = 0
    slice_index: int | None = None
    platform: str = "tpu"
    client: object = field(default=None, compare=False, repr=False)


def tpus(kind, dims, *, cores=1, slices=1):
    x, y, z = (*dims, 1)[:3]
    found = []
    client = SimpleNamespace(devices=lambda: list(found))
    for s, k, j, i, core in product(*map(range, (slices, z, y, x, cores))):
        found.append(FakeTpu((i, j, k), kind, core, s if slices > 1 else None, client=client))
    return list(found)
