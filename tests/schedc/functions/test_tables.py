"""Kernels of the kinds that serve models: steered by tables, and with caches kept as bytes."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from handwritten import HBM, line
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from schedc import verify_equivalent, verify_safe

DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def outcome(verdict):
    return verdict.counterexample.kind if verdict.counterexample else verdict.status


def picked(table, x, entry=0):
    def kernel(table_ref, x_ref, y_ref):
        y_ref[...] = x_ref[table_ref[entry]]

    return pl.pallas_call(kernel, like(8, 128), in_specs=[SMEM, pl.BlockSpec()])(table, x)


def by_matmul(tiles):
    hits = (tiles[:, None] == jnp.arange(4)).astype("bfloat16")
    return jnp.matmul(hits.T, hits, preferred_element_type="float32")[0]


@pytest.mark.parametrize(
    "count",
    [
        lambda tiles: jnp.histogram(tiles, 4, (0, 3))[0],
        lambda tiles: jnp.searchsorted(tiles, jnp.arange(1, 4)),
        lambda tiles: jnp.take_along_axis(tiles.reshape(2, 3), tiles[:2, None] + 2, 1)[1],
        by_matmul,
    ],
)
def test_counts_that_are_exact_may_steer_a_kernel(count):
    tiles = np.int32([0, 0, 0, 1, 3, 3])

    def steered(tiles, x):
        return picked(count(tiles).astype("int32"), x)

    assert verify_equivalent(steered, lambda tiles, x: x[3], tiles, like(4, 8, 128))


def test_a_matmul_of_larger_counts_may_round():
    def steered(sizes, x):
        return picked((jnp.eye(2) @ sizes.astype("float32")).astype("int32") - 257, x)

    assert verify_safe(steered, np.int32([257, 0]), like(4, 8, 128)).status == "unknown"


@pytest.mark.parametrize("space", [SMEM, HBM])
@pytest.mark.parametrize(("entry", "status"), [(1, "proved"), (0, "refuted"), (2, "unknown")])
def test_one_kernel_may_fill_part_of_the_table_of_the_next(space, entry, status):
    def plan(table_ref, part):
        part = part if space is HBM else table_ref
        part[0], part[1] = 2, 3
        if space is HBM:
            pltpu.sync_copy(part, table_ref)

    scratch = [pltpu.SMEM((4,), "int32")]
    planned = pl.pallas_call(plan, like(4, dtype="int32"), out_specs=space, scratch_shapes=scratch)
    steered = lambda x: picked(planned(), x, entry)  # noqa: E731
    assert verify_equivalent(steered, lambda x: x[3], like(4, 8, 128)).status == status


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="operands on cores are all in HBM")
@pytest.mark.parametrize(("writes", "status"), [(False, "proved"), (True, "unknown")])
def test_a_kernel_on_cores_may_read_a_table_in_smem(writes, status):
    def kernel(table_ref, x_ref, y_ref):
        core = lax.axis_index("core")
        if writes:
            table_ref[0] = 1
        pltpu.sync_copy(x_ref.at[table_ref[core]], y_ref.at[core])

    def swapped(table, x):
        pin = jax.new_ref if writes else pltpu.with_memory_space_constraint
        table = pin(table, memory_space=pltpu.SMEM)
        cores = pltpu.TensorCoreMesh(axis_name="core", num_cores=2)
        return pl.kernel(kernel, out_type=like(2, 8, 128), mesh=cores)(table, x)

    verdict = verify_equivalent(swapped, lambda _, x: x[::-1], np.int32([1, 0]), like(2, 8, 128))
    assert verdict.status == status


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(("blocks", "status"), [(2, "proved"), (1, "unknown")])
def test_cores_that_share_a_grid_may_write_a_block_that_is_fetched_again(blocks, status, first):
    def kernel(x_ref, y_ref):
        y_ref[...] = x_ref[...]

        @pl.when((pl.program_id(1) == blocks - 1) & (pl.program_id(0) >= first))
        def _():
            x_ref[...] = jnp.zeros_like(x_ref)

    call = pl.pallas_call(
        kernel,
        like(16, 128 * blocks),
        grid=(2, blocks),
        in_specs=[pl.BlockSpec((8, 128), lambda i, j: (0, j))],
        out_specs=pl.BlockSpec((8, 128), lambda i, j: (i, j)),
        compiler_params=pltpu.CompilerParams(("parallel", "arbitrary")),
    )
    for rows in 8, 16:  # One block of 8 rows is the whole operand.
        x = like(rows, 128 * blocks)
        assert verify_equivalent(call, lambda x: jnp.tile(x[:8], (2, 1)), x).status == status


@pytest.mark.parametrize("wrap", [lambda call: call, jax.vmap])
@pytest.mark.parametrize(
    ("carries", "kept", "status"),
    [(False, 1, "proved"), (True, 1, "unknown"), (False, 2, "unknown")],
)
def test_a_result_that_is_dropped_is_scratch_of_each_core(wrap, carries, kept, status):
    def kernel(x_ref, y_ref, spare_ref):
        @pl.when((pl.program_id(0) == 0) | (not carries))
        def _():
            spare_ref[...] = x_ref[...]

        y_ref[...] = spare_ref[...]

    rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
    call = pl.pallas_call(
        kernel,
        [like(16, 128), like(8, 128)],
        grid=(2,),
        in_specs=[rows],
        out_specs=[rows, pl.BlockSpec()],
        compiler_params=pltpu.CompilerParams(("parallel",)),
    )
    x = like(3, 16, 128) if wrap is jax.vmap else like(16, 128)
    assert verify_safe(lambda x: wrap(call)(x)[:kept], x).status == status


@pytest.mark.parametrize(
    ("sent", "stored", "kind", "wanted"),
    [
        (slice(4, 8), 0, DMA, "proved"),
        (slice(4, 8), 1, DMA, "race"),
        (slice(4, 8), 2, DMA, "proved"),
        (slice(8, 12), 0, DMA, "unwritten scratch"),
        (slice(2, 6), 0, DMA, "unknown"),
        (slice(4, 8), 0, REGULAR, "unknown"),
    ],
)
def test_words_may_be_sent_as_bytes(sent, stored, kind, wanted):
    def kernel(x_ref, y_ref, words, semaphore):
        words[1, :2] = x_ref[...]
        dma = pltpu.async_copy(words.at[1].bitcast(jnp.uint8).at[sent], y_ref, semaphore)
        words[1, stored] = x_ref[0]
        dma.wait() if kind is DMA else pl.semaphore_wait(semaphore, 1)

    scratch = [pltpu.VMEM((2, 8, 128), "float32"), kind]
    call = pl.pallas_call(
        kernel, like(4, 128, dtype="uint8"), out_specs=HBM, scratch_shapes=scratch
    )
    assert outcome(verify_safe(call, like(2, 128))) == wanted


@pytest.mark.parametrize(("first", "status"), [(2, "proved"), (4, "unknown")])
def test_a_narrower_view_holds_the_halves_of_each_row_of_words(first, status):
    def kernel(x_ref, y_ref):
        y_ref[...] = x_ref.bitcast(jnp.bfloat16).reshape(2, 8, 128)[1, first : first + 4]

    def plain(x_ref, y_ref):
        y_ref[...] = pltpu.bitcast(x_ref[5:7], jnp.bfloat16)

    calls = (pl.pallas_call(k, like(4, 128, dtype="bfloat16")) for k in (kernel, plain))
    assert verify_equivalent(*calls, like(8, 128)).status == status


def test_all_chips_may_meet_again_and_again_on_one_regular_semaphore():
    """A fast chip's next signal may pass for a slow chip's, but it has seen that chip arrive."""

    def kernel(x_ref, y_ref, met, sent, landed):
        for _ in range(3):
            right = (lax.axis_index("x") + 1) % 4
            pltpu.async_remote_copy(x_ref, y_ref, sent, landed, (right,)).wait()
            for chip in range(4):
                pl.semaphore_signal(met, 1, device_id=(chip,))
            pl.semaphore_wait(met, 4)

    call = pl.pallas_call(kernel, like(8, 128), scratch_shapes=[REGULAR, DMA, DMA])
    mapped = partial(jax.shard_map, mesh=line(4), in_specs=jax.P("x"), out_specs=jax.P("x"))
    x = like(32, 128).update(sharding=jax.NamedSharding(line(4), jax.P("x")))
    assert verify_safe(mapped(call, check_vma=False), x)
