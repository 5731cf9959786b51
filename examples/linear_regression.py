"""Linear regression on eight workers that send a tenth of their gradients.

Top-k alone stalls, since small entries are never sent. With error feedback they pile up in a
residual until they are, and the loss is as good as with whole gradients.
"""

import os

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")

import numpy as np

import schedc

WORKERS, ROWS, FEATURES = 8, 20_000, 100
STEPS, RATE, K = 60, 0.05, 10

rng = np.random.default_rng(0)
X = rng.standard_normal((ROWS, FEATURES))
y = X @ rng.standard_normal(FEATURES) + 0.5 * rng.standard_normal(ROWS)


def gradients(weights):
    """One row for each worker: the gradient of the mean squared error on its shard."""
    errors = (X @ weights - y).reshape(WORKERS, -1)
    shards = X.reshape(WORKERS, -1, FEATURES)
    return (2 / errors.shape[1] * np.einsum("wrf,wr->wf", shards, errors)).astype(np.float32)


def final_loss(step, state):
    weights = np.zeros(FEATURES)
    for _ in range(STEPS):
        mean, state = step(gradients(weights), state)
        weights -= RATE * np.asarray(mean)[0]
    return np.mean((X @ weights - y) ** 2)


def jax_step(schedule, stateful):
    """Emitted code takes a state only if it needs one."""
    function = schedule.to_jax()
    return function if stateful else lambda x, state: (function(x), state)


def main():
    spec = schedc.AllReduce((FEATURES,), "float32", op="mean")
    ring = schedc.Topology.torus((WORKERS,))
    print(f"{'method':28}{'loss, numpy':>12}{'loss, JAX':>12}{'values':>8}{'bytes':>8}")
    for method, compression, feedback in [
        ("dense", None, False),
        ("top-k with error feedback", f"topk(k={K})", True),
        ("top-k without", f"topk(k={K})", False),
    ]:
        schedule = schedc.compile(
            spec, ring, algorithm="ring", compression=compression, error_feedback=feedback
        )
        in_numpy = final_loss(schedule.step, schedule.init_state())
        in_jax = final_loss(jax_step(schedule, feedback), schedule.init_state())
        values = STEPS * WORKERS * (K if compression else FEATURES)
        sent = STEPS * WORKERS * schedule.cost.bytes_per_chip
        print(f"{method:28}{in_numpy:12.6f}{in_jax:12.6f}{values:8}{sent:8}")
    print("\nValues are those that the workers contribute. Bytes are all that cross a link:")
    print("they include indices, padding, and the forwarding of other workers' payloads.")


if __name__ == "__main__":
    main()
