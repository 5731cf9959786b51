"""`state.State` for emitted modules, which import only numpy. Both emitters copy this text."""

from typing import Any


class State(tuple):
    """A named tuple of arrays, and so a pytree, that one step hands to the next."""

    _fields = ("residual", "step", "seed", "memory")
    residual = property(lambda self: self[0])
    step = property(lambda self: self[1])
    seed = property(lambda self: self[2])
    memory = property(lambda self: self[3])

    def __new__(cls, residual: Any, step: Any, seed: Any, memory: Any) -> Any:
        return super().__new__(cls, (residual, step, seed, memory))

    def __getnewargs__(self) -> Any:
        return tuple(self)

    def _asdict(self) -> Any:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, **changes: Any) -> Any:
        return type(self)(**self._asdict() | changes)
