"""What a compressed schedule carries from one step to the next.

Emitted code holds copies of the functions that take no module.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from schedc.codecs.arithmetic import finite, initial_basis
from schedc.ir import dtypes
from schedc.ir.module import Module, Type
from schedc.support.errors import SchedcError


class State(NamedTuple):
    """A pytree of arrays, each with one leading row per chip. Users store it: keep the layout."""

    residual: Any
    """Shaped like the inputs and in their units; zero without error feedback."""
    step: Any
    """int32: the number of steps taken."""
    seed: Any
    """uint32: with `step`, the key of all random rounding."""
    memory: dict[str, Any]
    """Flat arrays named "momentum0", "basis3" and so on, by kind and spec."""


def memory_types(module: Module) -> dict[str, Type]:
    """The keys of `State.memory`, and the type of one chip's row of each."""
    return {
        f"{kind}{index}": kept
        for index in range(len(module.specs))
        for kind in ("momentum", "basis")
        if (kept := module.state_type(kind, index))
    }


def state_types(module: Module) -> dict[str, Any]:
    """A state's fields, with the shape and dtype of one chip's row in place of each array."""
    residuals = [(spec.shape, dtypes.widened(spec.dtype)) for spec in module.specs]
    return {
        "residual": residuals if module.listed else residuals[0],
        "step": ((), "int32"),
        "seed": ((), "uint32"),
        "memory": {key: ((size,), dtype) for key, (dtype, size) in memory_types(module).items()},
    }


def init_state(module: Module, seed: int = 0) -> State:
    try:
        return first_state(seed, len(module.topology.chips), state_types(module))
    except (MemoryError, ValueError) as error:
        raise SchedcError(
            f"the state of all {len(module.topology.chips):,} chips does not fit in this "
            f"machine's memory ({error}); use smaller shapes or fewer chips"
        ) from error


def checked_seed(seed: int) -> int:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise SchedcError(f"seed must be a whole number from 0 to 2^32 - 1, not {seed!r}")
    return int(seed)


def first_state(seed: int, chips: int, types: dict[str, Any]) -> State:
    def zeros(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: zeros(item) for key, item in part.items()}
        if isinstance(part, list):
            return [zeros(item) for item in part]
        return np.zeros((chips, *part[0]), part[1])

    state = State(**zeros(types))
    state.seed[:] = checked_seed(seed)
    for key, rows in state.memory.items():
        if key.startswith("basis"):
            rows[:] = initial_basis(np, seed, int(key.removeprefix("basis")), rows.shape[1])
    return state


def stored(state: State, kind: str, index: int) -> Any:
    """The residual, momentum or basis of one input."""
    if kind != "residual":
        return state.memory[f"{kind}{index}"]
    return state.residual[index] if isinstance(state.residual, list) else state.residual


def keeping(xp: Any, state: State, kept: list[tuple[str, int, Any]]) -> State:
    """The state with these values, each with its kind and its input, in place of the old ones."""
    listed = isinstance(state.residual, list)
    residuals, memory = list(state.residual) if listed else [state.residual], dict(state.memory)
    for kind, index, value in kept:
        if kind == "residual":
            residuals[index] = finite(xp, value).reshape(residuals[index].shape)
        else:
            memory[f"{kind}{index}"] = finite(xp, value)
    return state._replace(residual=residuals if listed else residuals[0], memory=memory)


def checked_tree(check: Any, what: str, given: Any, leading: Any, types: Any) -> Any:
    """`check` of an array, or of each in a list or dict. `types` has their (shape, dtype)."""
    if isinstance(types, tuple):
        return check(what, given, leading, *types)
    if isinstance(types, list):
        fits = isinstance(given, list | tuple) and len(given) == len(types)
        keys, wanted = list(range(len(types))), f"a list of {len(types)}, one array for each spec"
    else:
        fits = hasattr(given, "keys") and set(given) == set(types)
        keys, wanted = list(types), f"a dict with the keys {list(types)}, as from init_state()"
    if not fits:
        raise SchedcError(f"{what} must be {wanted}, not {described(given)}")
    items = [check(f"{what}[{key!r}]", given[key], leading, *types[key]) for key in keys]
    return items if isinstance(types, list) else dict(zip(keys, items, strict=True))


def described(value: Any) -> str:
    if hasattr(value, "keys"):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    if hasattr(value, "shape"):
        return f"an array of shape {value.shape}"
    return "None" if value is None else f"a {type(value).__name__}"
