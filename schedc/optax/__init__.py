"""Gradient exchange as optax transformations, for the codecs that keep state."""

from importlib.util import find_spec

if find_spec("optax") is None:
    raise ModuleNotFoundError(
        "schedc.optax needs optax; install it with: pip install 'schedc[optax]'", name="optax"
    )

from schedc.optax.averaging import AllReduceState, all_reduce
from schedc.optax.local import LocalSGDState, local_sgd
from schedc.optax.rows import state_specs

__all__ = ["AllReduceState", "LocalSGDState", "all_reduce", "local_sgd", "state_specs"]
