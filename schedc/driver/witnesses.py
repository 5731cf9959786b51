"""Trying a counterexample's inputs in the interpreter, which the verifier may not import."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from schedc.backends import interpreter
from schedc.driver.request import request_of
from schedc.ir import dtypes
from schedc.ir.module import Module
from schedc.support.errors import SchedcError
from schedc.verifier import Verdict


def with_tried_inputs(module: Module, verdict: Verdict) -> Verdict:
    """The verdict, whose counterexample gives only inputs on which `run` is really wrong."""
    fault = verdict.counterexample
    if fault is None or fault._make_inputs is None:
        return verdict
    tried = partial(_first_that_shows, module, fault._make_inputs)
    return replace(verdict, counterexample=replace(fault, _make_inputs=tried))


def _first_that_shows(module: Module, proposed: Callable[[], Any]) -> Any:
    """The verifier counts contributions, and a stray op can hide a count from its inputs."""
    inputs = proposed()
    try:
        if _shows(module, inputs):
            return inputs
        inputs = interpreter.made_up(module)
        return inputs if _shows(module, inputs) else None
    except SchedcError:  # Too large to run.
        return None


def _shows(module: Module, inputs: Any) -> bool:
    """Whether `run` differs from the bare collectives by more than another order of sums would."""
    bare = request_of(module, dense=True)
    with np.errstate(all="ignore"):
        found, wanted = (interpreter.step(each, inputs)[0] for each in (module, bare))
        pairs = zip(found, wanted, strict=True) if module.listed else [(found, wanted)]
        return any(_differ(a, b) for a, b in pairs)


def _differ(found: np.ndarray, wanted: np.ndarray) -> bool:
    import ml_dtypes  # Slow to load.

    if wanted.dtype.name not in dtypes.FLOATS + dtypes.COMPLEX:
        return not np.array_equal(found, wanted)
    rounding = min(float(ml_dtypes.finfo(wanted.dtype).eps) * 2 * math.sqrt(len(wanted)), 0.25)
    wide = np.result_type(np.float32, "f4" if wanted.itemsize == 2 else wanted.dtype)
    return not np.allclose(found.astype(wide), wanted.astype(wide), rounding, 0, equal_nan=True)
