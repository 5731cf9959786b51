"""`assert_codec` against right and wrong codecs, and noise that chips and decoders share."""

from dataclasses import dataclass

import numpy as np
import plugins
import pytest
from sweeps import sweep

import schedc
from schedc import AllReduce, Topology
from schedc.codecs import Codec, SeededCodec
from schedc.ir.codec import REGISTRY
from schedc.testing import assert_codec


@sweep("name", dict.fromkeys(["int8", "powersgd", *REGISTRY]), quick=2)
def test_built_in_codecs_keep_the_contract(name):
    assert_codec(name)


@pytest.mark.slow
def test_the_guides_codec_does_and_is_the_standard_e2m1():
    import ml_dtypes

    with plugins.example() as example:
        assert_codec("fp4")
    codec, x = example.FP4(), np.linspace(-5.9, 5.9, 32, dtype="float32")[None]
    wanted = x.astype(ml_dtypes.float4_e2m1fn).astype("float32")
    np.testing.assert_array_equal(codec.decode(np, codec.encode(np, x / 64, None), 32), wanted / 64)


@dataclass(frozen=True)
class Whole(Codec):
    name = "whole"

    def encode(self, xp, x, noise):
        return x.view("uint8")

    def decode(self, xp, payload, length):
        return payload.view("float32")


class MixesRows(Whole):
    def encode(self, xp, x, noise):
        return (x * len(x)).view("uint8")


class HidesNaN(Whole):
    def encode(self, xp, x, noise):
        return xp.nan_to_num(x).view("uint8")


class DividesByZero(Whole):
    def encode(self, xp, x, noise):
        return (x / xp.abs(x).max(axis=1, keepdims=True)).view("uint8")


class EvenOnly(Whole):
    def encode(self, xp, x, noise):
        return x.reshape(len(x), -1, 2).reshape(x.shape).view("uint8")


class Boasts(Whole):
    def payload_bytes(self, length):
        return length


class OnlyNumpy(Whole):
    def encode(self, xp, x, noise):
        return np.ascontiguousarray(x).view("uint8")


class DiffersInJax(Whole):
    def encode(self, xp, x, noise):
        return (x * (1 if xp is np else 1.001)).view("uint8")


class HidesNaNInJax(Whole):
    def encode(self, xp, x, noise):
        return (x if xp is np else xp.nan_to_num(x)).view("uint8")


class Wide(Whole):
    def decode(self, xp, payload, length):
        return payload.view("float32").astype("float64")


@pytest.mark.parametrize(
    ("codec", "told"),
    [
        (MixesRows, "beside other rows"),
        (HidesNaN, "NaN or inf must"),
        (DividesByZero, "all zeros"),
        (EvenOnly, "rows of 5: it raises ValueError"),
        (Boasts, r"uint8\[8, 20\], but payload_bytes says uint8\[8, 5\]"),
        (OnlyNumpy, "TracerArrayConversionError"),
        (DiffersInJax, "JAX encodes to other values"),
        (HidesNaNInJax, "under JAX, a row with NaN or inf decodes to finite"),
        (Wide, "decode gives float64"),
    ],
)
def test_each_breach_of_the_contract_is_named(codec, told):
    with pytest.raises(AssertionError, match=told):
        assert_codec(codec())


@dataclass(frozen=True)
class RandomK(SeededCodec):
    name = "random_k"

    def places(self, xp, noise):
        return xp.argsort(noise, axis=1, stable=True)[:, : -(-noise.shape[1] // 8)]

    def pack(self, xp, x, noise):
        kept = xp.take_along_axis(x, self.places(xp, noise), axis=1)
        return (kept + 0 * x.sum(axis=1, keepdims=True)).view("uint8")

    def unpack(self, xp, payload, noise):
        chosen = self.places(xp, noise)[..., None] == xp.arange(noise.shape[1])
        return xp.where(chosen, payload.copy().view("float32")[..., None], 0).sum(axis=1)


@pytest.mark.slow
def test_a_seeded_codec_keeps_the_contract():
    assert_codec(RandomK())


@sweep(("recompress", "algorithm"), [(False, "ring"), (True, "ring"), (True, "swing")])
def test_with_shared_noise_random_k_gives_exact_sums_at_new_places(recompress, algorithm):
    x = np.random.default_rng(0).integers(1, 9, (4, 256)).astype("float32")
    with plugins.example():
        codec = schedc.codecs.register(RandomK)(recompress=recompress)
        ring = Topology.torus((4,))
        schedule = schedc.compile(AllReduce((256,)), ring, compression=codec, algorithm=algorithm)
        first, state = schedule.step(x, schedule.init_state())
        second, plan = schedule.step(x, state)[0], {}
        exec(schedule.emit("numpy"), plan)
        for found in plan["step"](x, state)[0], schedule.to_jax()(x, state)[0]:
            np.testing.assert_array_equal(found, second)
    for y in first, second:
        kept = y[0] != 0
        assert kept.sum() == 32 and (y[:, kept] == x.sum(0)[kept]).all()
    assert (first != second).any()


def test_the_bytes_of_a_long_row_are_found_without_encoding_it():
    assert Whole().payload_bytes(2**30) == 2**32
    assert OnlyNumpy().payload_bytes(2**21) == 2**23
