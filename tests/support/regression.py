"""Linear regression on eight chips, whose final losses are known from numpy simulations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import schedc.jax
import schedc.optax


@functools.cache
def data():
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((20000, 100)), rng.standard_normal(100)
    y = x @ weights + 0.5 * rng.standard_normal(20000)
    return x.astype("float32"), y.astype("float32")


def loss(weights, batch):
    return jnp.mean(jnp.square(batch[0] @ weights - batch[1]))


def make_step(tx, mesh, state_specs, loss=loss, rows=None, **options):
    """Parameters have a row per chip, so that one step serves local SGD too."""
    axes = mesh.axis_names

    def step(params, state, batch):
        own = jax.tree.map(lambda rows: rows[0], params)
        updates, state = tx.update(schedc.jax.local_grad(loss, axes)(own, batch), state, own)
        return optax.apply_updates(params, updates), state

    specs = P(rows or axes), state_specs
    return jax.jit(
        jax.shard_map(step, mesh=mesh, in_specs=(*specs, P(axes)), out_specs=specs, **options)
    )


def run(step, params, state, batch, steps):
    for _ in range(steps):
        params, state = jax.block_until_ready(step(params, state, batch))
    return params, state


def final_loss(tx, mesh):
    """After 60 steps from zero."""
    with jax.set_mesh(mesh):
        state = tx.init(jnp.zeros(100))
        batch = jax.device_put(data(), P(mesh.axis_names))
        step = make_step(tx, mesh, schedc.optax.state_specs(state))
        start = jax.device_put(np.zeros((8, 100), "float32"), P(mesh.axis_names))
        weights = np.asarray(run(step, start, state, batch, 60)[0], "float64")
    return np.mean(np.square(data()[0] @ weights[0] - data()[1]))
