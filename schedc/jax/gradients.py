"""Gradients that stay on their chip.

Inside `shard_map`, `jax.grad` with respect to replicated parameters sums over the chips with an
all-reduce of XLA's. Reducing that again would communicate twice and count every chip N times.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from schedc.jax import axes


def local_grad(
    fun: Callable[..., Any], axis_name: Any, argnums: int | Sequence[int] = 0, **options: Any
) -> Callable[..., Any]:
    """As `jax.grad`, whose keywords it takes, but each chip gets the gradient of its own loss."""
    return _local(jax.grad(fun, argnums, **options), axes.names(axis_name), argnums)


def local_value_and_grad(
    fun: Callable[..., Any], axis_name: Any, argnums: int | Sequence[int] = 0, **options: Any
) -> Callable[..., Any]:
    """As `jax.value_and_grad`, but each chip gets its own loss and the gradient of that."""
    return _local(jax.value_and_grad(fun, argnums, **options), axes.names(axis_name), argnums)


def _local(
    differentiated: Callable[..., Any], along: axes.Names, argnums: int | Sequence[int]
) -> Callable[..., Any]:
    chosen = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)

    @functools.wraps(differentiated)
    def local(*args: Any, **kwargs: Any) -> Any:
        axes.size(along)
        cast = [
            axes.as_varying(arg, along) if i in chosen or i - len(args) in chosen else arg
            for i, arg in enumerate(args)
        ]
        return differentiated(*cast, **kwargs)

    return local
