"""What each collective means, whatever its route. The numpy plan copies these functions.

`x` has one row per chip, and `groups` lists the rows of each group in member order.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


def fold(x: np.ndarray, count: int, combine: np.ufunc) -> np.ndarray:
    """Cut each row into `count` parts, and combine them first to last."""
    parts = x.reshape(len(x), count, x.shape[1] // count)
    total = parts[:, 0].copy()
    for index in range(1, count):
        combine(total, parts[:, index], out=total)
    return total


def embed(x: np.ndarray, groups: Sequence[np.ndarray]) -> np.ndarray:
    """A shard of zeros for each member, but for the chip's own."""
    members = len(groups[0])
    shards = np.zeros((len(x), members, x.shape[1]), x.dtype)
    shards[np.array(groups), np.arange(members)] = x[np.array(groups)]
    return shards.reshape(len(x), -1)


def direct_all_reduce(x: np.ndarray, groups: Sequence[np.ndarray], combine: np.ufunc) -> np.ndarray:
    result = np.empty(x.shape, x.dtype)
    for rows in groups:
        result[rows] = fold(x[rows].reshape(1, -1), len(rows), combine)
    return result


def direct_reduce_scatter(
    x: np.ndarray, groups: Sequence[np.ndarray], combine: np.ufunc
) -> np.ndarray:
    return fold(direct_all_to_all(x, groups), len(groups[0]), combine)


def direct_all_gather(x: np.ndarray, groups: Sequence[np.ndarray]) -> np.ndarray:
    result = np.empty((len(x), len(groups[0]) * x.shape[1]), x.dtype)
    for rows in groups:
        result[rows] = x[rows].ravel()
    return result


def direct_all_to_all(x: np.ndarray, groups: Sequence[np.ndarray]) -> np.ndarray:
    members = len(groups[0])
    shards = x.reshape(len(x), members, x.shape[1] // members)
    result = np.empty(shards.shape, x.dtype)
    for rows in groups:
        for member, row in enumerate(rows):
            result[rows, member] = shards[row]
    return result.reshape(x.shape)


def direct_broadcast(x: np.ndarray, groups: Sequence[np.ndarray], root: int) -> np.ndarray:
    result = np.empty(x.shape, x.dtype)
    for rows in groups:
        result[rows] = x[rows[root]]
    return result
