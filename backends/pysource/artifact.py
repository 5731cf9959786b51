"""Emitted JAX source with what callers need to know of it, so that none has to search the text."""

from __future__ import annotations

import hashlib
import linecache
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from schedc.support.errors import SchedcError


class Callee(NamedTuple):
    """For one body: the function of a chip and a flat array that gives each `using=kernel` value,
    and each op's number in the body that this one was collapsed from."""

    functions: Mapping[str, str]
    numbers: Mapping[str, int]


@dataclass(frozen=True)
class Supplement:
    """`definitions` define `names`, and `bodies` go with `module.stages()`."""

    definitions: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    bodies: tuple[Callee, ...] = ()


@dataclass(frozen=True)
class Artifact:
    """A standalone module. Its functions come from running `source`, so the text is what runs.

    `x64` says that it needs `jax_enable_x64`.
    """

    source: str = field(repr=False)
    x64: bool = False

    @property
    def per_device(self) -> Callable[..., Any]:
        return self._namespace["per_device"]

    @property
    def build(self) -> Callable[[Any], Any]:
        return self._namespace["build"]

    @property
    def make_mesh(self) -> Callable[..., Any]:
        return self._namespace["make_mesh"]

    @cached_property
    def _namespace(self) -> dict[str, Any]:
        source = self.source
        name = f"<schedc {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        # The text cannot import schedc, so it raises ValueError; here that is a SchedcError too.
        namespace = {"__name__": __name__, "ValueError": EmittedError}
        exec(compile(source, name, "exec", dont_inherit=True), namespace)
        return namespace


class EmittedError(SchedcError, ValueError):
    """Bad input to emitted code."""
