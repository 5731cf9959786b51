"""Which chip of which topology each device of a mesh is."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from schedc.jax.axes import Names
from schedc.support.errors import SchedcError, listing, unknown
from schedc.topology import devices as hardware
from schedc.topology.fabric import part_of
from schedc.topology.topology import Axes, Topology, locate

Shape = Mapping[Hashable, int]
"""The length of each axis of a mesh, in the mesh's order."""


@dataclass(frozen=True)
class Placement:
    """A schedule on `topology`, along its `axes`, as the mesh axes `span` carry it out.

    As a rule the topology is that of one group, and every group runs the same schedule.
    """

    topology: Topology
    span: Names
    indices: tuple[int, ...]
    """For each live chip, the row-major index of its device along `span`."""
    members: tuple[int, ...]
    """For each member of a group in the schedule, its index along the axes that the user named."""
    axes: Axes | None = None
    assumed: bool = False
    """Whether the topology is only a guess, from the mesh's shape."""
    doubt: str | None = None
    """Why neighbours in the schedule may not be neighbours on the wire."""
    extents: tuple[tuple[str, Axes], ...] = ()
    """For each mesh axis that the user named, the axes of the topology that it runs along."""

    def topology_axes(self, names: Axes | None) -> Axes | None:
        """Axes of the topology or of the mesh, as the former. A name of both is the topology's."""
        if names is None:
            return None
        meanings = dict(self.extents) | {axis: (axis,) for axis in self.topology.names}
        if missing := [name for name in names if name not in meanings]:
            raise unknown("axis in compress_axes", missing[0], meanings)
        return tuple(dict.fromkeys(axis for name in names for axis in meanings[name]))


def place(
    along: Names, shape: Shape, topology: Topology | None, devices: np.ndarray | None = None
) -> Placement:
    """For a collective along these mesh axes. `devices` are the mesh's, if they are known."""
    if devices is not None and all(map(hardware.has_coordinates, devices.flat)):
        if topology is None:
            try:
                whole, chips = locate(list(devices.flat))
            except SchedcError as error:
                doubt = f"the mesh's shape stands in for the topology, because {error}"
                return _assumed(along, shape, doubt)
            return _among(along, shape, whole, chips)
        first_group = devices[tuple(slice(None) if axis in along else 0 for axis in shape)]
        for members in topology, hardware.by_cores(topology):
            for covered, part in (shape, devices), (_only(shape, along), first_group):
                if (found := hardware.chips_in(members, list(np.ravel(part)))) is not None:
                    return _among(along, covered, members, found)
    if topology is None:
        return _assumed(along, shape)
    return _among(along, *_by_position(along, shape, topology))


def in_groups(along: Names, shape: Shape, groups: Sequence[Sequence[int]]) -> Placement:
    """For equal `axis_index_groups`. Each is taken for a ring, in the order of its indices."""
    own = _only(shape, along)
    devices = _groups(np.arange(math.prod(own.values())).reshape(tuple(own.values())), own, along)
    indices = devices[0][np.array(groups)]
    rings = Topology.torus(indices.shape, names=["group", "member"])
    return Placement(
        rings,
        span=tuple(own),
        indices=tuple(indices.ravel().tolist()),
        members=tuple(range(indices.shape[1])),
        axes=("member",),
        assumed=True,
        extents=tuple((str(axis), ("member",)) for axis in along),
    )


def _by_position(
    along: Names, shape: Shape, topology: Topology
) -> tuple[Shape, Topology, np.ndarray]:
    """Without coordinates, go by the names of the axes, or else number the devices row-major."""
    named = _only(shape, topology.names)
    if named == dict(zip(topology.names, topology.dims, strict=True)) and set(along) <= set(named):
        order = [topology.axis(str(axis)) for axis in named]
        return named, topology, np.arange(topology.size).reshape(topology.dims).transpose(order)
    for covered in _only(shape, along), shape:
        if math.prod(covered.values()) == len(topology.chips):
            return covered, topology, np.array(topology.chips)
    if (cores := hardware.by_cores(topology)) is not topology:
        with suppress(SchedcError):
            return _by_position(along, shape, cores)
    raise SchedcError(
        f"the {topology} has {len(topology.chips)} chips, but the mesh has "
        f"{math.prod(shape.values())} devices, {math.prod(shape[axis] for axis in along)} of them "
        f"along {', '.join(map(str, along))}; pass the topology of either, or make the mesh with "
        "schedc.jax.make_mesh(topology)"
    )


def _among(along: Names, shape: Shape, whole: Topology, chips: np.ndarray) -> Placement:
    """`chips` are those of `whole` that the devices along the axes of `shape` are."""
    if dead := sorted(set(chips.flat) & set(whole.failed_chips)):
        raise SchedcError(
            f"the mesh has devices for the failed chips {listing(dead)}; leave them out, as "
            "schedc.jax.make_mesh(topology) does"
        )
    chips = chips.reshape(tuple(shape.values()))
    groups, span = _groups(chips, shape, along), tuple(_only(shape, along))
    indices = _ranking(_groups(chips, shape, span)[0])
    extents = ((str(axis), _extent(whole, _groups(chips, shape, (axis,))[0])) for axis in along)
    placement = Placement(whole, span, indices, _ranking(groups[0]), extents=tuple(extents))
    if groups.shape[1] == len(whole.chips):
        return placement
    points = np.stack(np.unravel_index(groups, whole.dims), axis=-1)
    if not whole.is_regular:
        # The groups differ, and may have to relay through each other.
        axes = _extent(whole, groups[0])
        ordered = groups[:, placement.members]
        if sorted(ordered.tolist()) != whole.groups(axes).tolist():
            raise SchedcError(
                f"the groups along {', '.join(map(str, along))} do not follow the axes of the "
                f"{whole}; make the mesh with schedc.jax.make_mesh(topology)"
            )
        return replace(placement, span=tuple(shape), indices=_ranking(chips.ravel()), axes=axes)
    box = part_of(whole, groups[0])
    misplaced = (
        f"the mesh's groups along {', '.join(map(str, along))} are not all the same box of chips, "
        "so some messages take several hops; make the mesh with schedc.jax.make_mesh"
    )
    if box is None:
        return _assumed(along, shape, misplaced)
    offsets = points - points.min(axis=1, keepdims=True)
    doubt = misplaced if (offsets != offsets[0]).any() else None
    return replace(placement, topology=box, doubt=doubt)


def _extent(topology: Topology, chips: np.ndarray) -> Axes:
    """The axes along which these chips differ."""
    lines = np.unravel_index(chips, topology.dims)
    return tuple(name for name, line in zip(topology.names, lines, strict=True) if np.ptp(line))


def _assumed(along: Names, shape: Shape, doubt: str | None = None) -> Placement:
    own = _only(shape, along)
    torus = Topology.torus(tuple(own.values()), names=[str(axis) for axis in own])
    return replace(_among(along, own, torus, np.arange(torus.size)), assumed=True, doubt=doubt)


def _only(shape: Shape, axes: Names) -> Shape:
    return {axis: length for axis, length in shape.items() if axis in axes}


def _groups(chips: np.ndarray, shape: Shape, along: Names) -> np.ndarray:
    """A row for each group, with its members in the order in which `along` counts them."""
    inner = [list(shape).index(axis) for axis in along]
    moved = np.moveaxis(chips, inner, range(-len(inner), 0))
    return moved.reshape(-1, math.prod(shape[axis] for axis in along))


def _ranking(chips: np.ndarray) -> tuple[int, ...]:
    return tuple(np.argsort(chips).tolist())
