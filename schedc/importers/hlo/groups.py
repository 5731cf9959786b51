"""Who takes part in a collective, from each way in which XLA spells it."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal, NamedTuple

import numpy as np

from schedc.importers.hlo.text import NotUnderstoodError
from schedc.support import limits

Mode = Literal["replicas", "partitions", "replicas and all partitions", "devices"]
"""What the numbers in the groups stand for: XLA's CollectiveOpGroupMode."""

_N = r"[0-9]{1,9}"
_LIST = r"[0-9,\s]*"
_IOTA = rf"\[({_LIST})\](?:T\(({_LIST})\))?"
_EXPLICIT = re.compile(rf"\{{\s*(?:\{{{_LIST}\}}[,\s]*)*+\}}")
_RESHAPED = re.compile(rf"\[({_N}),\s*({_N})\]<={_IOTA}")
_MESH = re.compile(r"mesh\[([^\]]*)\](?:,\s*device_ids=\((.*?)\))?\s*\{([^}]*)\}")
_AXIS = r"""\s*('[^']*'|[\w.\-]+)"""
_DEVICES_IN_A_SLICE = 100_000
"""Between slices, device d of slice s (from 1) is number s * 100,000 + d."""


@dataclass(frozen=True, eq=False)
class Groups:
    """One row of devices for each group, filled up with -1; or with `pairs`, for each message of
    a permute. Devices are places in the program's mesh, slice after slice."""

    rows: np.ndarray
    pairs: bool = False


class Devices(NamedTuple):
    """How many the program runs on. Replicas and partitions count those of one slice."""

    replicas: int
    partitions: int
    slices: int

    @property
    def in_a_slice(self) -> int:
        return self.replicas * self.partitions


def spelling(text: str) -> str:
    """The groups or pairs with which this text starts."""
    for pattern in _EXPLICIT, _RESHAPED, _MESH:
        if found := pattern.match(text):
            return found[0]
    raise NotUnderstoodError(f"its groups are spelt in an unknown way: {text.split(', ')[0]:.60}")


def numbers(spelt: str) -> np.ndarray:
    """A row for each group of a `spelling`. `{}`, which means everyone, has none."""
    try:
        if found := _RESHAPED.fullmatch(spelt):
            return _iota(found[3], found[4]).reshape(int(found[1]), int(found[2]))
        if found := _MESH.fullmatch(spelt):
            return _along_mesh(*found.groups())
        return _padded([_integers(row) for row in re.findall(rf"\{{({_LIST})\}}", spelt[1:])])
    except (ValueError, KeyError, OverflowError):
        raise NotUnderstoodError(f"its groups do not add up: {spelt:.60}") from None


def named_mesh(spelt: str) -> tuple[tuple[str, int], ...]:
    """The program's own mesh, if the groups are spelt with it and not with one of XLA's making."""
    found = _MESH.fullmatch(spelt)
    if not found or found[2] or "axis_0" in found[1]:
        return ()
    return tuple(_axes(found[1]).items())


def within_slices(spelt: str, mode: Mode, devices: Devices, *, pairs: bool) -> Groups:
    rows, (replicas, partitions, slices) = numbers(spelt), devices
    grid = np.arange(slices * devices.in_a_slice).reshape(slices, replicas, partitions)
    # For each copy of the groups, the devices that each number stands for.
    meaning = {
        "replicas": grid.transpose(0, 2, 1).reshape(-1, replicas, 1),
        "partitions": grid.reshape(-1, partitions, 1),
        "replicas and all partitions": grid,
        "devices": grid.reshape(slices, -1, 1),
    }[mode]
    _, among, each = meaning.shape
    if not rows.size:
        rows = np.empty((0, 2), int) if pairs else np.arange(among)[None]
    _check(rows, among, pairs)
    members = np.where(rows[..., None] < 0, -1, meaning[:, rows])
    return Groups(members.reshape(-1, rows.shape[1] * each), pairs)


def across_slices(target: str) -> tuple[np.ndarray, np.ndarray]:
    """The slice and the device of each member of each group of an `_xla_megascale_target`.

    That lists groups or pairs, or is a product: `{1,2}x{0:15}` joins each device to its twins.
    """
    try:
        if product := re.fullmatch(r"\{([\d,:\s]+)\}x\{([\d,:\s]+)\}", target):
            slices, devices = map(_ranges, product.groups())
            _require_few(len(slices) * len(devices))
            rows = devices[:, None] + slices * _DEVICES_IN_A_SLICE
        else:
            rows = numbers(spelling(target.replace("->", ",")))
        if not rows.size or (rows[rows >= 0] < _DEVICES_IN_A_SLICE).any():
            raise ValueError
    except (ValueError, OverflowError):
        raise NotUnderstoodError(f"its target is spelt in an unknown way: {target:.60}") from None
    return rows // _DEVICES_IN_A_SLICE - 1, rows % _DEVICES_IN_A_SLICE


def between_slices(target: str, devices: Devices, *, pairs: bool) -> Groups:
    slices, members = across_slices(target)
    if members[slices >= 0].max() >= (each := devices.in_a_slice):
        raise NotUnderstoodError(f"its target names a device past the {each} of a slice")
    rows = np.where(slices >= 0, slices * each + members, -1)
    _check(rows, devices.slices * each, pairs)
    return Groups(rows, pairs)


def _check(rows: np.ndarray, among: int, pairs: bool) -> None:
    if rows.max(initial=0) >= among:
        raise NotUnderstoodError(f"its groups name number {rows.max()}, and there are {among}")
    if pairs and (rows.shape[1] != 2 or (rows < 0).any()):
        raise NotUnderstoodError("its pairs are not all pairs")
    if not pairs and len(np.unique(rows[rows >= 0])) < (rows >= 0).sum():
        raise NotUnderstoodError("its groups name a device twice")


def _along_mesh(axes: str, device_ids: str | None, along: str) -> np.ndarray:
    """`'x':(2)4` is the part of axis x that has length 4, after a part of length 2."""
    lengths = _axes(axes)
    _require_few(size := math.prod(lengths.values()))
    places = np.arange(size)
    points = dict(zip(lengths, np.unravel_index(places, tuple(lengths.values())), strict=True))
    member, members = np.zeros(size, int), 1
    for quoted, before, part in re.findall(rf"{_AXIS}(?::\(({_N})\)({_N}))?", along):
        name = quoted.strip("'")
        length = int(part or lengths[name])
        if not length or not int(before or 1) or lengths[name] % (int(before or 1) * length):
            raise ValueError
        stride = lengths[name] // int(before or 1) // length
        digit = points[name] // stride % length
        points[name] = points[name] - digit * stride
        member, members = member * length + digit, members * length
    if iota := re.fullmatch(_IOTA, device_ids or ""):
        places = _iota(*iota.groups())
    elif device_ids:
        places = np.array(_integers(device_ids))
    order = np.lexsort((member, *reversed(points.values())))
    return places.reshape(size)[order].reshape(-1, members)


def _axes(text: str) -> dict[str, int]:
    return {name.strip("'"): int(n) for name, n in re.findall(rf"{_AXIS}=({_N})", text)}


def _iota(dims: str, order: str | None) -> np.ndarray:
    shape = _integers(dims)
    _require_few(size := math.prod(shape))
    grid = np.arange(size).reshape(shape)
    return (grid.transpose(_integers(order)) if order else grid).ravel()


def _padded(rows: list[list[int]]) -> np.ndarray:
    rows = [row for row in rows if row]
    _require_few(len(rows) * max(map(len, rows), default=0) // 64)
    return np.array([*zip_longest(*rows, fillvalue=-1)], int).T.copy()


def _ranges(text: str) -> np.ndarray:
    """`0:3,8` is 0, 1, 2, 3 and 8."""
    ends = [_integers(part.replace(":", ",")) for part in text.split(",")]
    if not all(len(pair) in (1, 2) for pair in ends):
        raise ValueError
    _require_few(sum(abs(pair[-1] - pair[0]) for pair in ends))
    return np.concatenate([np.arange(pair[0], pair[-1] + 1) for pair in ends])


def _integers(text: str) -> list[int]:
    return [int(word) for word in text.replace(",", " ").split()]


def _require_few(devices: int) -> None:
    if devices > limits.CHIPS:
        raise NotUnderstoodError(f"its groups are past the limit of {limits.CHIPS:,} devices")
