"""Emitted code numbers the chips as its schedule does. A user's mesh may hold them in any order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from schedc.jax.axes import Names


@dataclass(frozen=True)
class Relabelled:
    """Stands in for `jax.lax` in an emitted module. Chip i is at `indices[i]` along `span`."""

    span: Names
    indices: tuple[int, ...]

    AXIS: ClassVar[str] = "all chips"
    """The one axis that the module is told of."""

    def axis_size(self, axis_name: Any) -> int:
        return len(self.indices)

    def axis_index(self, axis_name: Any) -> Any:
        index = lax.axis_index(self.span)
        if list(self.indices) == sorted(self.indices):
            return index
        return jnp.asarray(np.argsort(self.indices), jnp.int32)[index]

    def ppermute(self, x: Any, axis_name: Any, perm: Sequence[tuple[int, int]]) -> Any:
        pairs = [(self.indices[src], self.indices[dst]) for src, dst in perm]
        if set(self.span) <= set(jax.sharding.get_abstract_mesh().manual_axes):
            return lax.ppermute(x, self.span, pairs)
        # Under vmap, ppermute takes only one axis, and only if everyone sends.
        senders = np.full(len(self.indices), -1, np.int32)
        senders[[dst for _, dst in pairs]] = [src for src, _ in pairs]
        sender = jnp.asarray(senders)[lax.axis_index(self.span)]
        everyone = x[None]
        for axis in reversed(self.span):
            everyone = lax.all_gather(everyone, axis, tiled=True)
        return jnp.where(sender < 0, jnp.zeros_like(x), everyone[sender])

    def __getattr__(self, name: str) -> Any:
        return getattr(lax, name)
