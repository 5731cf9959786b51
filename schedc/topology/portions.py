"""A box within a torus, and the cores within its chips, as topologies of their own."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TypeVar

import numpy as np

from schedc.support.errors import SchedcError
from schedc.topology.fabric import Fabric

T = TypeVar("T", bound=Fabric)

CORE_SPEEDUP = 6
"""An assumption: how much faster than a link between chips two cores of one chip are joined."""


def part_of(whole: T, chips: np.ndarray) -> T | None:
    """The torus that some chips of a healthy one form, or None unless they are an evenly spaced
    box. Its chips are these, in ascending order."""
    if len(chips) == whole.size:
        return whole
    lines = [np.unique(line) for line in np.unravel_index(chips, whole.dims)]
    gaps = [np.unique(np.diff(line)).tolist() or [1] for line in lines]
    dims = tuple(map(len, lines))
    if math.prod(dims) != len(chips) or any(len(gap) > 1 for gap in gaps):
        return None
    plain = np.array([whole.join(name) == "neighbours" for name in whole.names])
    strides = np.where(plain, np.ravel(gaps), 1)
    wrap = np.array(whole.wrap) & (strides * dims == whole.dims) | ~plain
    twist = whole.twist
    if twist:
        moves = np.array(twist) != 0
        if (np.array(dims) != whole.dims)[moves.any(axis=0) | moves.any(axis=1)].any():
            twist, wrap = (), wrap & ~moves.any(axis=1)
    # A step of several hops shares its links with the groups that lie in between.
    return replace(
        whole,
        dims=dims,
        wrap=tuple(wrap.tolist()),
        bandwidth=tuple(np.divide(whole.bandwidth, strides).tolist()),
        latency=tuple(np.multiply(whole.latency, strides).tolist()),
        twist=twist,
        joins=whole.joins if (~plain & (np.array(dims) > 1)).any() else (),
        tpu_name=None,
        part_of=whole.generation,
    )


def filled(whole: T, chips: np.ndarray) -> T:
    """As `part_of`, for the chips of some devices. Raises unless they are such a box."""
    if (box := part_of(whole, chips)) is None:
        spanned = "x".join(str(len(set(line))) for line in np.unravel_index(chips, whole.dims))
        raise SchedcError(
            f"these {len(chips)} devices do not fill an evenly spaced box of {spanned} in the "
            f"{whole}; pass every device of the slice, and drop chips with without_chips"
        )
    return box


def with_cores(chips: T, cores: int) -> T:
    """The same machine with a member for each device. Cores share their chip's links and memory."""
    if cores in (1, chips.cores):
        return chips
    rank = len(chips.dims)
    each = range(cores)
    return replace(
        chips,
        dims=(*chips.dims, cores),
        names=(*chips.names, "core"),
        wrap=(*chips.wrap, False),
        bandwidth=(*(b / cores for b in chips.bandwidth), CORE_SPEEDUP * max(chips.bandwidth)),
        latency=(*chips.latency, min(chips.latency)),
        hbm=None if chips.hbm is None else chips.hbm / cores,
        twist=chips.twist and (*((*row, 0) for row in chips.twist), (0,) * (rank + 1)),
        joins=chips.joins and (*chips.joins, "neighbours"),
        slowdowns=chips.slowdowns and (*chips.slowdowns, ()),
        failed_chips=tuple(chip * cores + core for chip in chips.failed_chips for core in each),
        failed_links=tuple(
            sorted((a * cores + k, b * cores + k) for a, b in chips.failed_links for k in each)
        ),
    )
