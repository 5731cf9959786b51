"""A codec of your own, in one class: the mu-law companding of telephone audio.

Its 255 levels crowd round zero, which suits values with heavy tails. The schedule is proved,
priced, stored and emitted like one with a built-in codec.
"""

import os

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")

from dataclasses import dataclass

import numpy as np

import schedc


@schedc.codecs.register
@dataclass(frozen=True)
class MuLaw(schedc.codecs.Codec):
    """One byte for each element, then the row's largest magnitude in four."""

    mu: float = 255.0

    name = "mulaw"

    def encode(self, xp, x, noise):
        peak = xp.abs(x).max(axis=1, keepdims=True)
        share = xp.abs(x) / xp.where(peak > 0, peak, 1)
        level = xp.rint(127 * xp.log1p(self.mu * share) / xp.log1p(self.mu))
        codes = (xp.sign(x) * level).astype("int8")
        return xp.concatenate([codes.view("uint8"), peak.view("uint8")], axis=1)

    def decode(self, xp, payload, length):
        codes = payload[:, :length].view("int8").astype("float32")
        peak = payload[:, length:].view("float32")
        share = xp.expm1(xp.abs(codes) / 127 * xp.log1p(self.mu)) / self.mu
        return (xp.sign(codes) * share * peak).astype("float32")


def main():
    spec, ring = schedc.AllReduce((8192,)), schedc.Topology.torus((8,))
    x = np.random.default_rng(0).standard_t(3, (8, 8192)).astype(np.float32)
    exact = x.sum(axis=0)
    print(f"{'codec':24}{'bytes per chip':>15}{'error, numpy':>14}{'error, JAX':>12}")
    for codec in "int8(block=1024)", "mulaw(recompress=true)":
        schedule = schedc.compile(spec, ring, algorithm="ring", compression=codec)
        in_numpy, in_jax = (
            np.linalg.norm(np.asarray(run(x))[0] - exact) / np.linalg.norm(exact)
            for run in (schedule.run, schedule.to_jax())
        )
        print(f"{codec:24}{schedule.cost.bytes_per_chip:15}{in_numpy:14.2%}{in_jax:12.2%}")


if __name__ == "__main__":
    main()
