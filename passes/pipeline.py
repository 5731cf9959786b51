"""The passes by name, and running them with a check after each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from schedc.ir.check import check
from schedc.ir.module import Module
from schedc.passes.canonicalise import canonicalise
from schedc.passes.combine import combine
from schedc.passes.compress import compress
from schedc.passes.decompose import decompose
from schedc.passes.feedback import feedback
from schedc.passes.kernel.arrange import arrange
from schedc.passes.kernel.outline import outline
from schedc.passes.lower import lower
from schedc.passes.native import native
from schedc.passes.schedule import schedule
from schedc.passes.simplify import simplify
from schedc.support.errors import SchedcError, one_of

Pass = Callable[[Module], Module]

_ORDER = canonicalise, compress, combine, decompose, feedback, lower, simplify, schedule
PIPELINE = tuple(step.__name__ for step in _ORDER)
"""What `compile` runs."""
PASSES: dict[str, Pass] = {step.__name__: step for step in (*_ORDER, native, arrange, outline)}


def stages(module: Module, names: Iterable[str] = PIPELINE) -> Iterator[tuple[str, Module]]:
    """The name of each pass, and the module after it."""
    for name in names:
        one_of("pass", name, PASSES)
        module = PASSES[name](module)
        try:
            check(module)
        except SchedcError as error:
            raise SchedcError(f"pass {name} left the module ill-formed: {error}") from error
        yield name, module


def run(module: Module, names: Iterable[str] = PIPELINE) -> Module:
    return [module, *(after for _, after in stages(module, names))][-1]
