"""Proved, and if wished compressed, stand-ins for the collectives of `jax.lax`."""

from schedc.jax.collectives import all_gather, pmean, psum, psum_scatter
from schedc.jax.gradients import local_grad, local_value_and_grad
from schedc.jax.mesh import make_mesh

__all__ = [
    "all_gather",
    "local_grad",
    "local_value_and_grad",
    "make_mesh",
    "pmean",
    "psum",
    "psum_scatter",
]
