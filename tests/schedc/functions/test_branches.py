"""Branches that data decides."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_branches
from handwritten import HBM, line
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from schedc import verify_equivalent, verify_safe

X = jax.ShapeDtypeStruct((16, 128), "float32")
DMA = pltpu.SemaphoreType.DMA


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 80), marks=pytest.mark.slow)])
def test_random_kernels_without_a_slip_are_proved_and_those_proved_are_right(seeds):
    tally = random_branches.campaign(seeds)
    assert tally["none", "proved"] and tally["edit", "refuted"]


def _halved_if_large(x_ref, y_ref):
    def halve(scratch):
        scratch[...] = y_ref[...] / 2
        y_ref[...] = scratch[...]

    y_ref[...] = x_ref[...]
    pl.when(x_ref[...].max() > 8)(lambda: pl.run_scoped(halve, pltpu.VMEM(X.shape, X.dtype)))


@pytest.mark.parametrize(("limit", "status"), [(8, "proved"), (-8, "refuted")])
def test_a_when_is_a_where(limit, status):
    kernel = pl.pallas_call(_halved_if_large, X)
    verdict = verify_equivalent(kernel, lambda x: jnp.where(x.max() > limit, x / 2, x), X)
    assert verdict.status == status


def test_a_switch_picks_among_kernels():
    def scaled(factor):
        def kernel(x_ref, y_ref):
            y_ref[...] = factor * x_ref[...]

        return pl.pallas_call(kernel, X)

    def reference(n, x, factors=(2, 3, 5)):
        return lax.select_n(lax.clamp(0, n, 2), *(factor * x for factor in factors))

    def switched(n, x):
        return lax.switch(n, [scaled(2), scaled(3), scaled(5)], x)

    n = jax.ShapeDtypeStruct((), "int32")
    assert verify_equivalent(switched, reference, n, X)
    assert not verify_equivalent(switched, lambda n, x: reference(n, x, (2, 5, 3)), n, X)


def _maybe_written(x_ref, y_ref, index, semaphore):
    @pl.when(x_ref[0, 0] > 0)
    def _():
        y_ref[...] = x_ref[...]


def _maybe_past_the_end(x_ref, y_ref, index, semaphore):
    y_ref[...], index[0] = x_ref[...], 16

    @pl.when(x_ref[0, 0] > 0)
    def _():
        y_ref[index[0]] = x_ref[0]


def _maybe_another_index(x_ref, y_ref, index, semaphore):
    y_ref[...], index[0] = x_ref[...], 0

    @pl.when(x_ref[0, 0] > 0)
    def _():
        index[0] = 16

    y_ref[index[0]] = x_ref[0]


def _maybe_racing(x_ref, y_ref, index, semaphore):
    dma = pltpu.async_copy(x_ref, y_ref, semaphore)

    @pl.when(x_ref[0, 0] > 0)
    def _():
        y_ref[0] = x_ref[1]

    dma.wait()


def _maybe_awaited(x_ref, y_ref, index, semaphore):
    pl.when(x_ref[0, 0] > 0)(pltpu.async_copy(x_ref, y_ref, semaphore).wait)


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (_maybe_written, "never written may get through"),
        (_maybe_past_the_end, "takes 1 from index 16"),
        (_maybe_another_index, "an index depends on data"),
        (_maybe_racing, "if all such can go every way, on chip 0, chip 0's DMA"),
        (_maybe_awaited, "a branch depends on data"),
    ],
)
def test_a_fault_that_hangs_on_the_branch_is_unknown_until_values_decide(kernel, words):
    function = pl.pallas_call(kernel, X, scratch_shapes=[pltpu.SMEM((1,), "int32"), DMA])
    verdict = verify_safe(function, X)
    assert verdict.status == "unknown" and words in str(verdict)
    values = np.arange(1, 2049, dtype="float32").reshape(X.shape)
    assert {verify_safe(function, x).status for x in (values, -values)} == {"proved", "refuted"}


def _sent_on(x):
    def kernel(x_ref, y_ref, sent, landed):
        peer = ((lax.axis_index("x") + 1) % 2,)
        pltpu.async_remote_copy(x_ref, y_ref, sent, landed, peer).wait()

    return pl.pallas_call(kernel, X, in_specs=[HBM], out_specs=HBM, scratch_shapes=[DMA] * 2)(x)


@pytest.mark.parametrize("exchange", [_sent_on, lambda x: lax.psum(x, "x")])
def test_chips_whose_data_may_differ_must_not_communicate_in_a_branch(exchange):
    def body(x):
        return lax.cond(x[0, 0] > 0, exchange, lambda x: x, x)

    rows = jax.P("x")
    function = jax.shard_map(body, mesh=line(2), in_specs=rows, out_specs=rows, check_vma=False)
    x = jax.ShapeDtypeStruct((32, 128), "float32", sharding=jax.NamedSharding(line(2), rows))
    assert "a branch depends on data" in str(verify_safe(function, x))
