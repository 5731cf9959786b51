"""The program's mesh: as the user gave it, or as its groups suggest."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from schedc.importers.hlo import Program
from schedc.importers.hlo.groups import Groups
from schedc.support import limits
from schedc.support.errors import SchedcError, whole_number

_TELLING_SHARE = 0.1
"""Permutes with less of the traffic are XLA's own halo exchanges, and say nothing of the mesh."""


@dataclass(frozen=True)
class Mesh:
    """`devices` are JAX's, in the mesh's order, if they are known."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    devices: tuple[Any, ...] = ()
    guessed: bool = False

    def __str__(self) -> str:
        return ", ".join(f"{name}={n}" for name, n in zip(self.names, self.shape, strict=True))


def mesh_for(program: Program, given: Any, compiled: Any = None) -> Mesh:
    """The mesh that was given, or else the compiled function's, the file's, or a guess."""
    if given is None:
        stated = [*map(_read, _meshes_of(compiled)), _read(dict(program.mesh))]
        whole = (mesh for mesh in stated if mesh.shape and math.prod(mesh.shape) == program.devices)
        return next(whole, None) or _guess(program)
    mesh = _read(given)
    if not mesh.shape or math.prod(mesh.shape) != program.devices:
        raise SchedcError(
            f"the mesh ({mesh}) has {math.prod(mesh.shape):,} devices, but {program.name} runs on "
            f"{program.devices:,}; give the mesh that it was compiled for, with all its slices"
        )
    return mesh


def _read(given: Any) -> Mesh:
    lengths = getattr(given, "shape", given)
    if isinstance(given, tuple | list):
        lengths = dict(zip(_unnamed(len(given)), given, strict=True))
    if not isinstance(lengths, Mapping):
        raise SchedcError(
            "mesh must be a jax.sharding.Mesh, or its axes like {'data': 4, 'fsdp': 16}, "
            f"not {given!r:.80}"
        )
    limits.enforce("mesh axes", len(lengths), 2 * limits.AXES)
    shape = tuple(whole_number(f"the length of {name!r}", n, 1) for name, n in lengths.items())
    devices: tuple[Any, ...] = ()
    with suppress(AttributeError, ValueError):  # An AbstractMesh raises the second.
        devices = tuple(given.devices.flat)
    return Mesh(tuple(map(str, lengths)), shape, devices)


def _meshes_of(compiled: Any) -> list[Any]:
    if not hasattr(compiled, "input_shardings"):
        return []
    import jax

    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    return [sharding.mesh for sharding in shardings if hasattr(sharding, "mesh")][:1]


def _guess(program: Program) -> Mesh:
    """An axis starts wherever a group's stride does. The busiest groups are believed first."""
    traffic: Counter[Groups] = Counter()
    for collective in program.collectives:
        traffic[collective.groups] += collective.runs * collective.result_bytes
    strides = {1, program.devices // program.slices, program.devices}
    least = _TELLING_SHARE * traffic.total()
    for groups, nbytes in traffic.most_common():
        if len(groups.rows) and (not groups.pairs or nbytes >= least):
            both = sorted(strides | _strides(_first_group(groups, program.devices)))
            if all(larger % smaller == 0 for smaller, larger in pairwise(both)):
                strides = set(both)
    shape = tuple(a // b for a, b in pairwise(sorted(strides, reverse=True))) or (1,)
    return Mesh(_unnamed(len(shape)), shape, guessed=True)


def _first_group(groups: Groups, devices: int) -> np.ndarray:
    """For a permute, the devices that its messages join to the first sender."""
    if not groups.pairs:
        return np.sort(groups.rows[0][groups.rows[0] >= 0])
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    messages = coo_matrix((np.ones(len(groups.rows)), groups.rows.T), (devices, devices))
    labels = connected_components(messages, directed=False)[1]
    return np.flatnonzero(labels == labels[groups.rows[0, 0]])


def _strides(members: np.ndarray) -> set[int]:
    """Where the axes that an ascending group spans start and end. Empty if it is irregular."""
    found: set[int] = set()
    while len(members) > 1:
        steps = np.diff(members)
        length = int(np.append(steps != steps[0], True).argmax()) + 1
        if len(members) % length or (np.diff(members.reshape(-1, length)) != steps[0]).any():
            return set()
        found |= {int(steps[0]), int(steps[0]) * length}
        members = members[::length]
    return found


def _unnamed(count: int) -> tuple[str, ...]:
    return tuple(f"axis{number}" for number in range(count))
