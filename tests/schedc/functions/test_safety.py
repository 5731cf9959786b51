"""What real kernels use, and the faults that hide there."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from handwritten import HBM, line, meet, neighbours
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from schedc import verify_equivalent, verify_safe

DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR
CHIPS, ROWS = 4, jax.P("x")
ONE_ID = pltpu.CompilerParams(collective_id=0)


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def sharded(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(line(CHIPS), ROWS))


def mapped(body, specs=ROWS):
    return jax.shard_map(body, mesh=line(CHIPS), in_specs=specs, out_specs=ROWS, check_vma=False)


def send(source, target, sent, landed, chip):
    return pltpu.make_async_remote_copy(source, target, sent, landed, device_id=(chip,))


def outcome(verdict):
    return verdict.counterexample.kind if verdict.counterexample else verdict.status


def meet_twice(*peers):
    meet(*peers)

    @partial(pl.run_scoped, again=REGULAR)
    def _(again):
        for peer in peers:
            pl.semaphore_signal(again, 1, device_id=(peer,))
        pl.semaphore_wait(again, len(peers))


def shifted(x):
    def kernel(x_ref, y_ref, sent, landed):
        dma = send(x_ref, y_ref, sent, landed, neighbours()[1])
        dma.start()
        dma.wait()

    return pl.pallas_call(
        kernel, like(*x.shape), in_specs=[HBM], out_specs=HBM, scratch_shapes=[DMA] * 2
    )(x)


def gathered(x):
    def kernel(x_ref, y_ref, local, sent, landed):
        hop, me = pl.program_id(0), lax.axis_index("x")
        pl.when(hop == 0)(lambda: pltpu.async_copy(x_ref, y_ref.at[me], local).wait())
        slot = y_ref.at[(me - hop) % CHIPS]
        pltpu.async_remote_copy(slot, slot, sent, landed.at[hop], (neighbours()[1],)).wait()

    scratch = [DMA, DMA, DMA((CHIPS - 1,))]
    return pl.pallas_call(
        kernel,
        like(CHIPS, *x.shape),
        grid=(CHIPS - 1,),
        in_specs=[HBM],
        out_specs=HBM,
        scratch_shapes=scratch,
    )(x).reshape(-1, x.shape[1])


def summed(x):
    def kernel(x_ref, y_ref, slots, local, sent, landed, room, arrived):
        hop, (left, right) = pl.program_id(0), neighbours()
        here, there = slots.at[hop % 2], slots.at[1 - hop % 2]

        @pl.when(hop == 0)
        def _():
            meet_twice(left, right)
            y_ref[...] = jnp.zeros(x.shape)
            pltpu.async_remote_copy(x_ref, here, sent, landed, (right,)).wait()

        pl.semaphore_signal(room, 1, device_id=(left,))
        fetch = pltpu.async_copy(here, arrived, local)
        pl.semaphore_wait(room, 1)
        onward = pltpu.async_remote_copy(here, there, sent, landed, (right,))
        fetch.wait()
        y_ref[...] += arrived[...]
        onward.wait()

    return pl.pallas_call(
        kernel,
        [like(*x.shape), like(2, *x.shape)],
        grid=(CHIPS,),
        out_specs=[pl.BlockSpec(memory_space=pltpu.VMEM), HBM],
        scratch_shapes=[DMA, DMA, DMA, REGULAR, pltpu.VMEM(x.shape, x.dtype)],
        compiler_params=ONE_ID,
    )(x)[0]


def scattered(x):
    """Half of each shard goes each way round. While one half travels, a pipeline adds the other."""
    x = x.reshape(CHIPS, -1, x.shape[1])
    half, width = x.shape[1] // 2, x.shape[2]
    tile = pl.BlockSpec((half // 2, 128), lambda i, j: (i, j))

    def add(mine, arrived, total):
        total[...] = mine[...] + arrived[...]

    def kernel(x_ref, y_ref, slots, sums, sent, landed, room):
        hop, me, peers = pl.program_id(0), lax.axis_index("x"), neighbours()
        pl.when(hop == 0)(lambda: meet_twice(*peers))
        for way, sign in enumerate((1, -1)):
            rows, onward, back = pl.ds(way * half, half), peers[way], peers[1 - way]
            mine = x_ref.at[(me + sign * (hop + 1)) % CHIPS, rows]
            dma = partial(send, sent=sent.at[way], landed=landed.at[way], chip=onward)
            pipeline = pltpu.emit_pipeline(
                add, grid=(2, width // 128), in_specs=[tile] * 2, out_specs=[tile]
            )
            pl.when(hop == 0)(dma(mine, slots.at[rows]).start)

            @pl.when(hop > 0)
            def _(way=way, rows=rows, mine=mine, dma=dma, back=back, pipeline=pipeline):
                dma(sums.at[rows], slots.at[rows]).wait()
                pipeline(mine, slots.at[rows], sums.at[rows])

                @pl.when(hop < CHIPS - 1)
                def _():
                    pl.semaphore_signal(room.at[way], 1, device_id=(back,))
                    pl.semaphore_wait(room.at[way], 1)
                    dma(sums.at[rows], slots.at[rows]).start()

                pl.when(hop == CHIPS - 1)(lambda: pltpu.sync_copy(sums.at[rows], y_ref.at[rows]))

    return pl.pallas_call(
        kernel,
        [like(*x.shape[1:])] * 3,
        grid=(CHIPS,),
        in_specs=[HBM],
        out_specs=[HBM] * 3,
        scratch_shapes=[DMA((2,)), DMA((2,)), REGULAR((2,))],
        compiler_params=ONE_ID,
    )(x)[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (shifted, lambda x: jnp.roll(x, 128, axis=0)),
        (gathered, lambda x: jnp.tile(x, (CHIPS, 1))),
        (summed, mapped(lambda x: lax.psum(x, "x"))),
        (scattered, lambda x: x.reshape(CHIPS, -1, 256).sum(axis=0)),
    ],
)
def test_the_four_kinds_of_kernel_in_the_pallas_guide(kernel, reference):
    verdict = verify_equivalent(mapped(kernel), reference, sharded(512, 256))
    assert verdict, verdict


def everyone():
    return [(lax.axis_index("x") + n) % CHIPS for n in range(CHIPS)]


def test_a_second_barrier_may_come_before_the_waits():
    def kernel(x_ref, y_ref, sent, landed):
        meet(*everyone())
        slot = y_ref.at[lax.axis_index("x")]
        dmas = [pltpu.async_remote_copy(x_ref, slot, sent, landed, (peer,)) for peer in everyone()]
        meet(*everyone())
        for dma in dmas:
            dma.wait()

    call = pl.pallas_call(
        kernel, like(CHIPS, 8, 128), scratch_shapes=[DMA] * 2, compiler_params=ONE_ID
    )
    assert verify_safe(mapped(call), sharded(32, 128))


def test_a_race_with_the_next_call_is_shown_by_its_events():
    def kernel(x_ref, y_ref, sent, landed):
        meet(*neighbours())
        pltpu.async_remote_copy(x_ref, y_ref, sent, landed, (neighbours()[1],)).wait()

    call = pl.pallas_call(kernel, like(8, 128), scratch_shapes=[DMA] * 2, compiler_params=ONE_ID)
    ring = jax.shard_map(call, mesh=line(6), in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    first, *story = verify_safe(ring, like(8, 128)).counterexample.message.splitlines()
    assert first.startswith("when calls follow each other")
    assert "signal at" in story[0]
    assert "has not yet entered" in story[-1]


def routed(x, gates, fault=None):
    """Each token goes to the chip of its best gate. The counts go first, into the peers' SMEM."""
    tokens, to = len(x), jax.nn.softmax(gates).argmax(axis=1)
    counts = (to[:, None] == jnp.arange(CHIPS)).sum(axis=0)[:, None]

    def kernel(counts_ref, x_ref, y_ref, mine, theirs, inbox, sent, landed):
        me, first = lax.axis_index("x"), 0
        pltpu.sync_copy(counts_ref, mine)
        dmas = [
            pltpu.async_remote_copy(mine.at[n], theirs.at[me], sent, landed.at[0], (n,))
            for n in range(CHIPS)
        ]
        for dma in dmas:
            dma.wait()
        for chip in range(CHIPS):
            rows = mine[chip, 0]
            ends = x_ref.at[pl.ds(first, rows)], inbox.at[me, pl.ds(0, rows)]
            dmas[chip], first = (
                pltpu.async_remote_copy(*ends, sent, landed.at[1], (chip,)),
                first + rows,
            )
        for chip, dma in enumerate(dmas):
            dma.wait_send()
            arrived = inbox.at[
                chip, pl.ds(0, tokens // CHIPS if fault == "even" else theirs[chip, 0])
            ]
            pltpu.make_async_copy(arrived, arrived, landed.at[1]).wait()
        for chip in range(CHIPS):
            is_there = lax.broadcasted_iota("int32", x.shape, 0) < theirs[chip, 0]
            product = jnp.tanh(inbox[chip] @ jnp.ones((128, 128)))
            y_ref[chip] = product if fault == "unmasked" else jnp.where(is_there, product, 0)

    scratch = [
        *[pltpu.SMEM(counts.shape, "int32")] * 2,
        pltpu.VMEM((CHIPS, *x.shape), x.dtype),
        DMA,
        DMA((2,)),
    ]
    return pl.pallas_call(
        kernel, like(CHIPS, *x.shape), in_specs=[HBM] * 2, scratch_shapes=scratch
    )(counts, x[to.argsort()])


@pytest.mark.parametrize(
    ("experts", "fault", "kind"),
    [
        (np.arange(32) % 4, None, "proved"),
        (np.full(32, 2), None, "proved"),
        (np.arange(32) % 3, None, "proved"),
        (np.arange(32) % 4, "even", "proved"),
        (np.arange(32) % 3, "even", "deadlock"),
        (np.arange(32) % 4, "unmasked", "unwritten scratch"),
    ],
)
def test_tokens_are_routed_by_the_gates_that_are_given(experts, fault, kind):
    def function(x, gates):
        return mapped(
            lambda x, gates: routed(
                x, lax.dynamic_slice_in_dim(gates, 8 * lax.axis_index("x"), 8), fault
            ),
            (ROWS, jax.P()),
        )(x, gates)

    gates = np.eye(CHIPS, dtype="float32")[experts]
    assert outcome(verify_safe(function, sharded(32, 128), gates)) == kind
    assert "depends on data" in str(verify_safe(function, sharded(32, 128), like(32, CHIPS)))


@pytest.mark.parametrize(("last", "kind"), [(3, "proved"), (4, "ill-formed")])
def test_prefetched_scalars_pick_the_blocks(last, kind):
    def picked(order, x):
        def kernel(_, x_ref, y_ref):
            y_ref[...] = x_ref[...]

        specs = (
            pl.BlockSpec((8, 128), lambda i, order: (order[i], 0)),
            pl.BlockSpec((8, 128), lambda i, _: (i, 0)),
        )
        grid = pltpu.PrefetchScalarGridSpec(1, (2,), specs[:1], specs[1])
        return pl.pallas_call(kernel, like(16, 128), grid_spec=grid)(order, x)

    def reference(order, x):
        return jnp.concatenate([x[8:16], x[24:]])

    assert (
        outcome(verify_equivalent(picked, reference, np.array([1, last], "int32"), like(32, 128)))
        == kind
    )


@pytest.mark.parametrize(("rows", "kind"), [(16, "proved"), (8, "unwritten scratch")])
def test_refs_may_be_reshaped_and_bitcast(rows, kind):
    def kernel(x_ref, y_ref):
        words = y_ref.bitcast(jnp.uint32).reshape(16, 128)
        words[:rows] = x_ref.bitcast(jnp.uint32).reshape(16, 128)[:rows]

    x = like(2, 16, 128, dtype="bfloat16")
    assert outcome(verify_safe(pl.pallas_call(kernel, x), x)) == kind


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("extra", "kind"), [(0, "proved"), (1, "wrong result")])
def test_a_roll_may_differ_by_chip_and_a_store_may_be_masked(axis, extra, kind):
    def kernel(x_ref, y_ref):
        y_ref[...] = x_ref[...]
        rolled = pltpu.roll(x_ref[...], 3 * lax.axis_index("x") + extra, axis)
        pltpu.store(y_ref, rolled, mask=lax.broadcasted_iota("int32", (8, 128), 0) < 5)

    def reference(x):
        return x.at[:5].set(jnp.roll(x, 3 * lax.axis_index("x"), axis)[:5])

    function = mapped(pl.pallas_call(kernel, like(8, 128)))
    assert outcome(verify_equivalent(function, mapped(reference), sharded(32, 128))) == kind


@pytest.mark.parametrize(("rows", "kind"), [(8, "proved"), (9, "race"), (7, "unwritten scratch")])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_two_cores_share_the_hbm(rows, kind):
    make = pltpu.create_tensorcore_mesh if jax.__version_info__ < (0, 11) else pltpu.TensorCoreMesh
    cores = make(axis_name="core", num_cores=2)

    def kernel(x_ref, y_ref, own):
        part = pl.ds(lax.axis_index("core") * (16 - rows), rows)
        pltpu.sync_copy(x_ref.at[part], own)
        own[...] *= 2
        pltpu.sync_copy(own, y_ref.at[part])

    doubled = pl.kernel(
        kernel, like(16, 128), mesh=cores, scratch_types=[pltpu.VMEM((rows, 128), "float32")]
    )
    assert outcome(verify_equivalent(mapped(doubled), lambda x: x + x, sharded(64, 128))) == kind


def blocked_matmul(x, w, semantics):
    def kernel(x_ref, w_ref, y_ref, total):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total[...] = jnp.zeros(total.shape)

        total[...] += x_ref[...] @ w_ref[...]
        y_ref[...] = total[...]

    maps = lambda i, j, k: (i, k), lambda i, j, k: (k, j), lambda i, j, k: (i, j)
    *operands, result = (pl.BlockSpec((128, 128), index_map) for index_map in maps)
    return pl.pallas_call(
        kernel,
        like(len(x), w.shape[1]),
        grid=(pl.cdiv(len(x), 128), 2, pl.cdiv(len(w), 128)),
        in_specs=operands,
        out_specs=result,
        scratch_shapes=[pltpu.VMEM((128, 128), "float32")],
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics.split()),
    )(x, w)


@pytest.mark.parametrize(
    ("rows", "inner", "semantics", "kind"),
    [
        (200, 384, "parallel parallel arbitrary", "proved"),
        (256, 300, "parallel parallel arbitrary", "unwritten scratch"),
        (256, 384, "parallel parallel parallel", "unknown"),
    ],
)
def test_a_grid_with_ragged_blocks_and_parallel_axes(rows, inner, semantics, kind):
    function, likes = (
        partial(blocked_matmul, semantics=semantics),
        (like(rows, inner), like(inner, 256)),
    )
    assert outcome(verify_equivalent(function, jnp.matmul, *likes)) == kind
    assert outcome(verify_safe(function, *likes)) == kind


def test_an_alias_keeps_the_blocks_that_are_not_visited():
    def kernel(x_ref, y_ref):
        y_ref[...] = -x_ref[...]

    block = pl.BlockSpec((8, 128), lambda i: (i, 0))
    call = partial(
        pl.pallas_call, kernel, like(32, 128), grid=(2,), in_specs=[block], out_specs=block
    )
    assert verify_equivalent(
        call(input_output_aliases={0: 0}), lambda x: x.at[:16].multiply(-1), like(32, 128)
    )
    assert outcome(verify_safe(call(), like(32, 128))) == "unwritten scratch"


def _moved_up(x, **options):
    def kernel(x_ref, y_ref):
        y_ref[...] = x_ref[...]

    below, here = (pl.BlockSpec((8, 128), lambda i, n=n: (i + n, 0)) for n in (1, 0))
    options.update(in_specs=[below], out_specs=here, input_output_aliases={0: 0})
    return pl.pallas_call(kernel, like(32, 128), grid=(3,), **options)(x)


def _doubled_in_place(x, **options):
    def kernel(x_ref, y_ref):
        y_ref[...] = x_ref[...] = 2 * x_ref[...]

    first, each = (pl.BlockSpec((8, 128), lambda i, n=n: (i * n, 0)) for n in (0, 1))
    options.update(in_specs=[first], out_specs=each)
    return pl.pallas_call(kernel, like(16, 128), grid=(2,), **options)(x)


@pytest.mark.parametrize(
    ("semantics", "status"), [("arbitrary", "proved"), ("parallel", "unknown")]
)
@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (_moved_up, lambda x: x.at[:24].set(x[8:])),
        (_doubled_in_place, lambda x: jnp.concatenate([2 * x[:8], 4 * x[:8]])),
    ],
)
def test_no_operand_links_the_points_of_a_parallel_axis(function, reference, semantics, status):
    settings = pltpu.CompilerParams(dimension_semantics=[semantics])
    function = partial(function, compiler_params=settings)
    assert verify_equivalent(function, reference, like(32, 128)).status == status


def _transposing(x_ref, y_ref, cursor, other, done):
    pltpu.sync_copy(x_ref, other)


def _awaited_otherwise(x_ref, y_ref, cursor, other, done):
    pltpu.async_copy(x_ref.at[:8, :64], y_ref.at[:8, :64], done)
    pltpu.make_async_copy(other.at[:4], other.at[:4], done).wait()


def _steered_by_nothing(x_ref, y_ref, cursor, other, done):
    y_ref[pl.ds(cursor[0] * 8, 8)] = x_ref[:8]


def _guarded_by_data(x_ref, y_ref, cursor, other, done):
    y_ref[...] = jnp.where(x_ref[...] > 0, y_ref[...], 0)


def _sorting(x_ref, y_ref, cursor, other, done):
    y_ref[...] = jnp.sort(x_ref[...]).cumsum(axis=0)


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        (_transposing, "ill-formed"),
        (_awaited_otherwise, "unknown"),
        (_steered_by_nothing, "unwritten scratch"),
        (_guarded_by_data, "unknown"),
        (_sorting, "proved"),
    ],
)
def test_shapes_and_memory_that_was_never_written(kernel, kind):
    scratch = [pltpu.SMEM((1,), "int32"), pltpu.VMEM((256, 128), "float32"), DMA]
    call = pl.pallas_call(kernel, like(128, 256), scratch_shapes=scratch)
    assert outcome(verify_safe(call, like(128, 256))) == kind


@pytest.mark.parametrize(
    ("rows", "blocks", "status"), [(24, 3, "proved"), (28, 4, "unknown"), (24, 4, "refuted")]
)
def test_a_pipeline_may_copy_the_padding_of_its_last_tile_but_no_more(rows, blocks, status):
    def double(x_ref, y_ref):
        y_ref[...] = 2 * x_ref[...]

    def kernel(x_ref, y_ref):
        tile = pl.BlockSpec((8, 128), lambda i: (i, 0))
        pltpu.emit_pipeline(double, grid=(blocks,), in_specs=[tile], out_specs=[tile])(x_ref, y_ref)

    x = like(rows, 128)
    call = pl.pallas_call(kernel, x, in_specs=[HBM], out_specs=HBM)
    assert verify_safe(call, x).status == status


@pytest.mark.parametrize(
    ("stride", "step", "status"),
    [(4, 8, "proved"), (3, 8, "refuted"), (6, 8, "unknown"), (4, 4, "unknown")],
)
def test_blocks_that_are_placed_by_elements_may_overlap_if_only_read(stride, step, status):
    def kernel(x_ref, y_ref):
        y_ref[...] = x_ref[...]

    def windows(every):
        return pl.BlockSpec((pl.Element(8), pl.Element(128)), lambda i: (every * i, 0))

    specs = {"in_specs": [windows(stride)], "out_specs": windows(step)}
    function = pl.pallas_call(kernel, like(24, 128), grid=(3,), **specs)
    verdict = verify_equivalent(
        function, lambda x: jnp.concatenate([x[:8], x[4:12], x[8:]]), like(16, 128)
    )
    assert verdict.status == status
