"""The backends: those that write source, and the same request lowered for another."""

from __future__ import annotations

import importlib
from dataclasses import replace
from typing import Literal, get_args

from schedc.codecs import Int8
from schedc.driver import kernel_search, search
from schedc.driver.request import request_of
from schedc.driver.search import Choice
from schedc.ir.module import Module
from schedc.planners import ALGORITHMS, packed
from schedc.support.errors import SchedcError

Backend = Literal["ppermute", "pallas"]
"""What a schedule is compiled for."""
Target = Literal["jax", "numpy", "msccl", "pallas"]
"""What it is emitted as. Each names a folder in `backends`, unless `_FOLDERS` names another."""
NAMES = get_args(Target)
_FOLDERS = {"jax": "ppermute", "numpy": "numpy_plan"}
SUFFIXES: dict[str, Target] = {".py": "jax", ".xml": "msccl"}
"""The target that a file's name asks for."""


def emit(module: Module, target: Target) -> str:
    """The source of a proved module. A kernel's takes more than a module: see `kernels`."""
    return importlib.import_module(f"schedc.backends.{_FOLDERS.get(target, target)}").emit(module)


def for_other_backend(module: Module, choice: Choice | None) -> Choice:
    """An algorithm that was asked for by name is kept, as are rounds that schedc did not plan."""
    asked = choice.stages[0][1].algorithm if choice and not choice.candidates else "auto"
    request, algorithm = request_of(module), asked if asked in ALGORITHMS else "auto"
    if module.backend == "pallas":
        return search.lowered(request, algorithm)
    if module.algorithm not in (*ALGORITHMS, packed.NAME):
        return kernel_search.own_rounds(module)
    return kernel_search.lowered(replace(request, compression=module.compression), algorithm)


def require_same_layout(module: Module) -> None:
    """Emitted code must compute what `run` does, and a kernel's int8 has other blocks."""
    is_int8 = module.compression and isinstance(module.compression.codec, Int8)
    if is_int8 and module.backend != "pallas" and kernel_search.compresses_within_slices(module):
        raise SchedcError(
            "this schedule's int8 blocks are neighbouring values, and a kernel's are lanes; "
            'compile with backend="pallas" for that layout, or emit("jax") to keep this one'
        )
