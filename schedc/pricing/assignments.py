"""The ways to lay the mesh's axes on the physical ones."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, permutations
from typing import NamedTuple

import numpy as np

from schedc.pricing.placement import Placement

MOST_CANDIDATES, _MOST_LISTED = 96, 4096


class _Piece(NamedTuple):
    """A mesh axis takes a factor of a physical one."""

    physical: int
    logical: int
    length: int


@dataclass(frozen=True)
class Assignment:
    """`axes` has the physical axes under each axis of the mesh, and `code` builds that mesh.
    `seconds` is the sum of the collectives' times, and `step_seconds` the whole step's."""

    seconds: float
    step_seconds: float
    axes: dict[str, str]
    code: str


def candidates(placement: Placement) -> Iterator[tuple[Placement, dict[str, str], str]]:
    """Each with the `axes` and the `code` of its `Assignment`. Those that split the fewest physical
    axes come first."""
    topology, mesh = placement.topology, placement.mesh
    found = list(islice(_divisions(topology.dims, mesh.shape, 0), _MOST_LISTED))
    if placement.program.slices > 1 and topology.dcn_axes:
        # The program was partitioned for the axes that cross slices now.
        across = {name for name, axes in placement.layout().items() if topology.names[0] in axes}
        found = [f for f in found if {mesh.names[p.logical] for p in f if not p.physical} == across]
    coords = f"({'d.slice_index, ' if topology.dcn_axes else ''}*d.coords, d.core_on_chip)"
    key = coords if topology.generation else "d.id"
    for pieces in sorted(found, key=len)[:MOST_CANDIDATES]:
        lengths = tuple(piece.length for piece in pieces)
        order = tuple(np.argsort([piece.logical for piece in pieces], kind="stable").tolist())
        chips = np.arange(topology.size).reshape(lengths).transpose(order).reshape(mesh.shape)
        code = (
            f"devices = sorted(jax.devices(), key=lambda d: {key})\n"
            f"grid = np.reshape(devices, {lengths}).transpose({order})\n"
            f"mesh = jax.sharding.Mesh(grid.reshape({mesh.shape}), {mesh.names!r})"
        )
        yield replace(placement, chips=chips), _axes(placement, pieces), code


def _divisions(
    dims: tuple[int, ...], left: tuple[int, ...], axis: int
) -> Iterator[tuple[_Piece, ...]]:
    """Pieces in the order of the chips' numbers. Within a physical axis, the last piece lies on
    neighbours and the earlier ones interleave."""
    if axis == len(dims):
        yield ()
        return
    for factors in sorted(_factors(dims[axis], left), key=len)[:MOST_CANDIDATES]:
        rest = tuple(length // factors.get(logical, 1) for logical, length in enumerate(left))
        for later in _divisions(dims, rest, axis + 1):
            for order in islice(permutations(factors), 6):
                yield (*(_Piece(axis, logical, factors[logical]) for logical in order), *later)


def _factors(length: int, left: tuple[int, ...], first: int = 0) -> Iterator[dict[int, int]]:
    """Ways to share a length among the mesh's axes, of which `left` is still to be placed."""
    if length == 1:
        yield {}
        return
    for logical in range(first, len(left)):
        common = math.gcd(length, left[logical])
        for factor in (n for n in range(common, 1, -1) if common % n == 0):
            for others in _factors(length // factor, left, logical + 1):
                yield {logical: factor, **others}


def _axes(placement: Placement, pieces: tuple[_Piece, ...]) -> dict[str, str]:
    words: dict[int, list[str]] = defaultdict(list)
    for number, piece in enumerate(pieces):
        name = placement.topology.names[piece.physical]
        stride = math.prod(p.length for p in pieces[number + 1 :] if p.physical == piece.physical)
        if piece.length < placement.topology.dims[piece.physical]:
            name = f"{piece.length} of {name}" + (f" ({stride} apart)" if stride > 1 else "")
        words[piece.logical].append(name)
    return {placement.mesh.names[logical]: ", ".join(words[logical]) for logical in sorted(words)}
