"""Data-parallel training with compressed gradients, on 8 virtual devices.

    python examples/digits.py                       # dense, top-k and local SGD
    python examples/digits.py int8 sign --seeds 5

A 64-64-10 ReLU network learns scikit-learn's digits: 600 steps of SGD at 0.2, with batches of 16
on each device. Needs optax and scikit-learn. Virtual devices show values, never speed.
"""

import argparse
import functools
import os

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")
os.environ.setdefault("PJRT_NPROC", "32")  # With fewer threads, queued steps can deadlock.

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

import schedc.jax
import schedc.optax

CHIPS, BATCH, STEPS, RATE, TRAINING_ROWS = 8, 16, 600, 0.2, 1440


@functools.cache
def dataset():
    """Images and labels to train on, and others to test on."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    parts = np.split(order, [TRAINING_ROWS])
    return [((images[part] / 16).astype("float32"), labels[part]) for part in parts]


def first_params(rng):
    """He initialisation."""
    return [
        {"w": jnp.float32(rng.standard_normal((m, n)) * (2 / m) ** 0.5), "b": jnp.zeros(n)}
        for m, n in ((64, 64), (64, 10))
    ]


def logits(params, images):
    hidden, output = params
    return jax.nn.relu(images @ hidden["w"] + hidden["b"]) @ output["w"] + output["b"]


def loss(params, batch):
    images, labels = batch
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, images), labels).mean()


def optimiser(method, mesh, seed):
    """`method` is "dense", a codec, or "local8" for local SGD that averages every 8 steps."""
    if method.startswith("local") and method[5:].isdigit():
        return schedc.optax.local_sgd(optax.sgd(RATE), "data", every=int(method[5:]), mesh=mesh)
    codec = None if method == "dense" else method
    return optax.chain(
        schedc.optax.all_reduce("data", codec, mesh=mesh, seed=seed), optax.sgd(RATE)
    )


def make_step(tx, mesh, state, *, local):
    """The training step. Under local SGD the chips' parameters differ, so each has a row."""
    specs = jax.P("data") if local else jax.P(), schedc.optax.state_specs(state)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(*specs, jax.P("data")), out_specs=specs)
    def step(params, state, batch):
        own = jax.tree.map(lambda rows: rows[0], params) if local else params
        gradients = schedc.jax.local_grad(loss, "data")(own, batch)
        updates, state = tx.update(gradients, state, own)
        return optax.apply_updates(params, updates), state

    return step


def train(method, seeds):
    """The test accuracy in per cent and the training loss, as means over the seeds."""
    mesh = schedc.jax.make_mesh(schedc.Topology.torus((CHIPS,), names=["data"]))
    (images, labels), (test_images, test_labels) = dataset()
    shard, local, step, scores = TRAINING_ROWS // CHIPS, method.startswith("local"), None, []
    for seed in range(seeds):
        rng, tx = np.random.default_rng(seed), optimiser(method, mesh, seed)
        params = first_params(rng)
        state = tx.init(params)
        step = step or make_step(tx, mesh, state, local=local)
        if local:
            params = jax.tree.map(lambda x: jnp.broadcast_to(x, (CHIPS, *x.shape)), params)
        for _ in range(STEPS):
            rows = (rng.integers(shard, size=(CHIPS, BATCH)) + shard * np.c_[:CHIPS]).ravel()
            params, state = jax.block_until_ready(step(params, state, (images[rows], labels[rows])))
        params = jax.tree.map(lambda x: x.mean(0) if local else x, jax.device_get(params))
        right = logits(params, test_images).argmax(axis=1) == test_labels
        scores.append((100 * right.mean(), loss(params, (images, labels))))
    return np.mean(scores, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = ["dense", "topk(fraction=0.01)", "local8"]
    parser.add_argument("methods", nargs="*", default=default, help=optimiser.__doc__)
    parser.add_argument("--seeds", type=int, default=1, help="how many runs to average")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    print(f"{'method':24}{'test accuracy':>14}{'training loss':>15}")
    for method in arguments.methods:
        try:
            accuracy, final = train(method, arguments.seeds)
        except schedc.SchedcError as error:
            parser.error(str(error))
        print(f"{method:24}{accuracy:13.1f}%{final:15.4f}", flush=True)


if __name__ == "__main__":
    main()
