"""What each codec does to values, in numpy and under XLA."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from both_backends import gaussian

from schedc.backends.pysource.codec_source import KernelSource
from schedc.codecs import BF16, FP8, QSGD, Int4, Int8, Sign, TernGrad, TopK
from schedc.codecs.blocks import pack, packed_bytes, unpack

EXACT_IN_JAX = [BF16(), FP8(), Int8(), Int4(block=32), QSGD(), QSGD(300), TernGrad(), TopK(k=5)]
CODECS = [*EXACT_IN_JAX, Sign(), QSGD(norm="l2")]
every_codec = pytest.mark.parametrize("codec", CODECS, ids=str)


def round_trip(codec, x, xp=np):
    def there_and_back(x, noise):
        return codec.decode(xp, codec.encode(xp, x, noise), x.shape[1])

    noise = np.random.default_rng(1).random(x.shape, np.float32) if codec.stochastic else None
    with np.errstate(all="ignore"):
        return np.asarray((there_and_back if xp is np else jax.jit(there_and_back))(x, noise))


@pytest.mark.parametrize("bits", [1, 2, 3, 4, 5, 7, 8, 10, 16, 32])
@pytest.mark.parametrize("count", [1, 7, 64])
def test_packing_keeps_every_bit_and_wastes_under_a_byte_a_plane(bits, count):
    codes = np.random.default_rng(0).integers(2**bits, size=(3, count), dtype=np.uint32)
    payload = pack(np, codes, bits)
    assert payload.shape == (3, packed_bytes(count, bits))
    assert 0 <= payload.shape[1] - count * bits / 8 < (bits % 8).bit_count() + 1e-9
    np.testing.assert_array_equal(unpack(np, payload, count, bits), codes)


@every_codec
@pytest.mark.parametrize("length", [1, 7, 128, 129, 1000])
def test_payloads_are_bytes_of_the_stated_length(codec, length):
    x = gaussian(3, length)
    payload = codec.encode(np, x, np.full_like(x, 0.5) if codec.stochastic else None)
    assert (payload.dtype, payload.shape) == (np.uint8, (3, codec.payload_bytes(length)))
    decoded = codec.decode(np, payload, length)
    assert (decoded.dtype, decoded.shape) == (np.float32, x.shape)


def test_payloads_are_really_packed():
    scales = 4 * 10
    sizes = {
        BF16(): 2560,
        FP8(): 1280 + scales,
        Int8(): 1280 + scales,
        Int4(): 640 + scales,
        QSGD(levels=15): 800 + scales,
        TernGrad(): 320 + scales,
        Sign(): 160 + scales,
        TopK(k=10): 80,
        TopK(fraction=0.05): 512,
    }
    assert {codec: codec.payload_bytes(1280) for codec in sizes} == sizes


@every_codec
def test_xla_agrees_with_numpy_on_awkward_blocks(codec):
    x = gaussian(6, 300)
    x[0] = 0
    x[1, 3], x[2, 200], x[3, 299] = np.nan, np.inf, -np.inf
    x[4] = np.round(x[4])
    ours, theirs = round_trip(codec, x), round_trip(codec, x, jnp)
    np.testing.assert_allclose(theirs, ours, rtol=0 if codec in EXACT_IN_JAX else 1e-6)
    assert not ours[0].any()
    assert not np.isfinite(ours[[1, 2, 3], [3, 200, 299]]).any()
    assert np.isfinite(ours[4:]).all()


@every_codec
def test_rows_do_not_affect_each_other_whatever_their_layout(codec):
    x = np.asfortranarray(gaussian(4, 150))
    np.testing.assert_allclose(round_trip(codec, x)[:1], round_trip(codec, x[:1].copy()), rtol=1e-6)


@every_codec
@pytest.mark.parametrize("power", [-100, 100])
def test_huge_and_tiny_values_keep_their_precision(codec, power):
    x, factor = gaussian(2, 256), np.float32(2.0**power)
    np.testing.assert_array_equal(round_trip(codec, x * factor), round_trip(codec, x) * factor)


@pytest.mark.parametrize("codec", [FP8(), Int8(), Int4(), QSGD(), TernGrad(), Sign()], ids=str)
def test_the_largest_float_stays_finite(codec):
    x = np.full((1, 2), np.finfo(np.float32).max)
    np.testing.assert_allclose(round_trip(codec, x), x, rtol=1e-6)


@every_codec
def test_copied_source_gives_the_same_bytes(codec):
    source = KernelSource()
    copy = source.loaded(source.codec(codec))
    x, noise = gaussian(2, 200), np.full((2, 200), 0.3, np.float32) if codec.stochastic else None
    payload = copy.encode(np, x, noise)
    np.testing.assert_array_equal(payload, codec.encode(np, x, noise))
    np.testing.assert_array_equal(copy.decode(np, payload, 200), codec.decode(np, payload, 200))


def test_bf16_is_the_standard_rounding():
    bits = np.random.default_rng(0).integers(2**32, size=(2, 50_000), dtype=np.uint32)
    bits[1] = bits[1] & 0xFFFF0000 | 0x8000
    bits[0, :2] = 0x7F800001, 0xFFFFFFFF
    x = bits.view(np.float32)
    with np.errstate(invalid="ignore"):
        expected = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(round_trip(BF16(), x), expected)


def test_fp8_is_the_standard_e4m3():
    grid = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    ties = (grid[1:] + grid[:-1]) / 2
    x = np.concatenate([grid, ties, ties * 1.001, -ties * 0.999])[None]
    expected = x.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    np.testing.assert_array_equal(round_trip(FP8(block=1024), x), expected)


@pytest.mark.parametrize(
    ("codec", "percent"),
    [(BF16(), 0.166), (Int8(32), 0.535), (Int8(), 0.647), (Int8(256), 0.697), (FP8(), 2.57)],
    ids=str,
)
def test_gaussian_error_is_that_of_rounding_to_nearest(codec, percent):
    x = gaussian(1, 2**18)
    error = np.linalg.norm(round_trip(codec, x) - x) / np.linalg.norm(x)
    assert 100 * error == pytest.approx(percent, rel=0.01)


def test_int4_has_seven_levels_on_each_side():
    x = np.array([[14, -14, 2.9, 3.1, -0.9, 0]], np.float32)
    np.testing.assert_allclose(round_trip(Int4(), x), [[14, -14, 2, 4, 0, 0]], rtol=1e-6)


def test_sign_uses_the_mean_magnitude_of_each_block_and_of_a_short_last_one():
    x = np.array([[1, -2, 3, -6, -1, 9]], np.float32)
    np.testing.assert_array_equal(round_trip(Sign(block=4), x), [[3, -3, 3, -3, -5, 5]])


@pytest.mark.parametrize("codec", [QSGD(), QSGD(2), QSGD(norm="l2"), TernGrad()], ids=str)
def test_random_rounding_averages_to_the_input(codec):
    x = np.repeat(gaussian(1, 50), 1000, axis=0)
    sweep = np.broadcast_to((np.arange(1000, dtype=np.float32)[:, None] + 0.5) / 1000, x.shape)
    decoded = codec.decode(np, codec.encode(np, x, sweep), 50)
    np.testing.assert_allclose(decoded.mean(axis=0, dtype=float), x[0], atol=2e-3)
    assert len(np.unique(decoded)) <= 2 * codec.highest() + 1


@pytest.mark.parametrize("xp", [np, jnp])
def test_top_k_goes_by_magnitude_and_then_by_place(xp):
    x = np.array([[1, -9, 2, 2, -2, 5], [1, 1, 1, 1, 1, 1]], np.float32)
    expected = [[0, -9, 2, 0, 0, 5], [1, 1, 1, 0, 0, 0]]
    np.testing.assert_array_equal(round_trip(TopK(k=3), x, xp), expected)


def test_top_k_sends_at_least_one_element_and_at_most_all():
    x = gaussian(1, 20)
    assert np.count_nonzero(round_trip(TopK(fraction=1e-6), x)) == 1
    np.testing.assert_array_equal(round_trip(TopK(k=1000), x), x)


@every_codec
def test_any_bytes_decode(codec):
    payload = np.random.default_rng(0).integers(256, size=(2, codec.payload_bytes(99)), dtype="u1")
    with np.errstate(all="ignore"):
        assert codec.decode(np, payload, 99).shape == (2, 99)
