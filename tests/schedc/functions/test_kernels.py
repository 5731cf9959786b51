"""Pallas kernels with DMAs and semaphores."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from handwritten import HBM, line, meet, ring_kernel
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.all_gather import ag_kernel

from schedc import AllGather, AllReduce, Broadcast, Topology, verify_function, verify_safe

SUM = AllReduce((8, 128))
EVERYONE = 1, 2, 3, 4
"""The steps to the others on a ring of five."""
DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR


def text_at(source):
    path, number = source.rsplit(":", 1)
    with open(path) as file:
        return file.readlines()[int(number) - 1]


def call(kernel, x, *scratch, shape=None, collective_id=0, **options):
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(shape or x.shape, x.dtype),
        scratch_shapes=scratch,
        compiler_params=pltpu.CompilerParams(collective_id=collective_id),
        **options,
    )(x)


def on_five(body):
    return jax.shard_map(body, mesh=line(5), in_specs=jax.P(), out_specs=jax.P(), check_vma=False)


def remote(source, target, sent, landed, chip):
    return pltpu.make_async_remote_copy(source, target, sent, landed, device_id=(chip,))


@pytest.mark.parametrize("chips", [2, 3, 8])
def test_a_ring_with_credits_is_proved(chips):
    verdict = verify_function(ring_kernel, SUM, line(chips), topology=Topology.torus((chips,)))
    assert verdict, verdict
    assert "in whatever order DMAs finish" in str(verdict)


@pytest.mark.slow
def test_that_ring_gives_the_sum_in_jaxs_interpreter():
    mesh, rows = jax.sharding.Mesh(jax.devices()[:3], ("x",)), jax.P("x")
    kernel = partial(ring_kernel, interpret=pltpu.InterpretParams())
    x = np.arange(3 * 8 * 128, dtype="float32").reshape(24, 128)
    y = jax.shard_map(kernel, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)(x)
    np.testing.assert_array_equal(y, np.tile(x.reshape(3, 8, 128).sum(axis=0), (3, 1)))


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize(
    ("fault", "kind", "blamed"),
    [
        ("no barrier", "race", "dma.start()"),
        ("no credits", "race", "dma.start()"),
        ("early credit", "race", "dma.start()"),
        ("credit astray", "race", "dma.start()"),
        ("early read", "race", "dma.start()"),
        ("late wait", "race", "dma.start()"),
        ("waits first", "deadlock", "semaphore_wait(credit"),
        ("spare credit", "semaphore", "semaphore_signal(credit"),
        ("send unawaited", "semaphore", "dma.start()"),
        ("short", "wrong result", "y_ref[...] +="),
        ("wrong slot", "wrong result", "y_ref[...] +="),
        ("uninitialised", "unwritten scratch", "y_ref[...] +="),
        ("past the end", "ill-formed", "dma.start()"),
    ],
)
def test_each_fault_is_refuted_at_its_line(fault, kind, blamed, in_order):
    verdict = verify_function(partial(ring_kernel, fault=fault), SUM, line(5), in_order=in_order)
    assert verdict.counterexample.kind == kind, verdict
    assert blamed in text_at(verdict.counterexample.source)
    assert f"chip {verdict.counterexample.chip}" in verdict.counterexample.message


def jax_all_gather(x, mesh):
    kernel = partial(ag_kernel, axis_name="x", mesh=mesh)
    y = call(kernel, x, (DMA, DMA), (DMA, DMA), shape=(mesh.size, *x.shape))
    return y.reshape(-1, *x.shape[1:])


def test_jaxs_own_all_gather_is_right_just_if_dmas_land_in_order():
    """It has one receive semaphore each way, and nothing holds a sender back. A later DMA can
    satisfy the wait for an earlier one, whose slot is then sent on before it has landed."""
    spec, function = AllGather((16, 128)), partial(jax_all_gather, mesh=line(4))
    fault = verify_function(function, spec, line(4)).counterexample
    assert fault.kind == "race"
    assert "async_remote_copy" in text_at(fault.source)
    verdict = verify_function(function, spec, line(4), in_order=True)
    assert verdict
    assert "assuming that the DMAs from one chip to another leave and land in order" in str(verdict)
    assert verify_function(partial(jax_all_gather, mesh=line(2)), spec, line(2))


def all_pairs(x, early=False, collective_id=0):
    """Everyone sends to everyone, and one semaphore counts all that lands."""

    def kernel(x_ref, y_ref, slots, sent, landed):
        n, me = lax.axis_size("x"), lax.axis_index("x")
        if collective_id is not None:
            meet(*((me + i) % n for i in range(1, n)))
        dmas = [remote(x_ref, slots.at[i - 1], sent, landed, (me + i) % n) for i in range(1, n)]
        for dma in dmas:
            dma.start()
        y_ref[...] = x_ref[...]
        for i, dma in enumerate(dmas):
            dma.wait()
            if early:
                y_ref[...] += slots[i]
        if not early:
            y_ref[...] += slots[...].sum(axis=0)

    slots = pltpu.VMEM((lax.axis_size("x") - 1, *x.shape), x.dtype)
    return call(kernel, x, slots, DMA, DMA, collective_id=collective_id)


def test_a_shared_semaphore_shows_nothing_until_all_of_it_is_awaited():
    assert verify_function(all_pairs, SUM, line(4))
    for in_order in False, True:
        early = verify_function(partial(all_pairs, early=True), SUM, line(4), in_order=in_order)
        assert early.counterexample.kind == "race"


def test_a_kernel_without_a_collective_id_begins_with_a_barrier():
    assert verify_function(partial(all_pairs, collective_id=None), SUM, line(4))


def test_a_dma_must_have_a_link():
    verdict = verify_function(all_pairs, SUM, line(4), topology=Topology.torus((4,)), routed=True)
    assert verdict.counterexample.kind == "missing link"


def relay(x, collective_id=0):
    """Chip 0's input goes down the line. Each chip tells the one before it that it is there."""

    def kernel(x_ref, y_ref, sent, landed):
        n, me = lax.axis_size("x"), lax.axis_index("x")
        barrier = pltpu.get_barrier_semaphore()
        dma = remote(y_ref, y_ref, sent, landed, jnp.minimum(me + 1, n - 1))
        pl.when(me == 0)(lambda: pltpu.sync_copy(x_ref, y_ref))

        @pl.when(me > 0)
        def _():
            pl.semaphore_signal(barrier, 1, device_id={"x": me - 1})
            dma.wait_recv()

        @pl.when(me < n - 1)
        def _():
            pl.semaphore_wait(barrier, 1)
            dma.start()
            dma.wait_send()

    return call(kernel, x, DMA, DMA, in_specs=[HBM], out_specs=HBM, collective_id=collective_id)


def test_chips_may_take_different_branches_and_the_time_follows_the_links():
    topology = Topology.torus((4,), wrap=False, bandwidth=1e9, latency=1e-6)
    verdict = verify_function(relay, Broadcast((2**22, 128)), line(4), topology=topology)
    assert verdict.seconds == pytest.approx(1e-6 + 3 * (1e-6 + 2**31 / 1e9), abs=1e-9)


def shift(x, collective_id, met=(-1, 1)):
    """Sends to the last of the chips that it has met: by default, to the right."""

    def kernel(x_ref, y_ref, sent, landed):
        chips = [(lax.axis_index("x") + step) % lax.axis_size("x") for step in met]
        meet(*chips)
        dma = remote(x_ref, y_ref, sent, landed, chips[-1])
        dma.start()
        dma.wait()

    return call(kernel, x, DMA, DMA, in_specs=[HBM], out_specs=HBM, collective_id=collective_id)


def test_the_next_kernels_signal_can_pass_for_this_ones():
    def summed(x, ids):
        total = x
        for collective_id in ids:
            x = shift(x, collective_id)
            total += x
        return total

    assert verify_function(partial(summed, ids=[0, 1, 2, 3]), SUM, line(5))
    shared = verify_function(partial(summed, ids=[0, 0, 0, 0]), SUM, line(5))
    assert "before that chip has entered" in shared.counterexample.message


def added_in_blocks(x, index_map):
    def kernel(a, b, y):
        y[...] = a[...] + b[...]

    block = pl.BlockSpec((8, 128), lambda i, j: (i, j))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(4, 2),
        in_specs=[block, pl.BlockSpec((8, 128), index_map)],
        out_specs=block,
    )(x, lax.ppermute(x, "x", [(0, 1), (1, 0)]))


def test_blocks_that_pallas_moves():
    spec = AllReduce((32, 256))
    assert verify_function(partial(added_in_blocks, index_map=lambda i, j: (i, j)), spec, line(2))
    wrong = verify_function(partial(added_in_blocks, index_map=lambda i, j: (i, 0)), spec, line(2))
    assert wrong.counterexample.element == 128


def by_columns(x, overlap):
    """Two local DMAs at once, on columns whose hulls meet."""

    def kernel(x_ref, y_ref, done):
        halves = [pl.ds(0, 128 + overlap), pl.ds(128, 128)]
        dmas = [pltpu.async_copy(x_ref.at[:, half], y_ref.at[:, half], done) for half in halves]
        for dma in dmas:
            dma.wait()

    return call(kernel, x, DMA, in_specs=[HBM], out_specs=HBM, collective_id=None)


@pytest.mark.parametrize("rows", [8, 2**20])
def test_strided_dmas_race_only_if_they_share_an_element(rows):
    spec = AllReduce((rows, 256), axes=())
    assert verify_function(partial(by_columns, overlap=0), spec, line(2))
    assert (
        verify_function(partial(by_columns, overlap=1), spec, line(2)).counterexample.element == 128
    )


def test_counters_in_smem_are_followed():
    def kernel(x_ref, y_ref, count):
        count[0] = 0

        @pl.loop(0, lax.axis_index("x") + 2)
        def _(i):
            @pl.when(count[0] < 2)
            def _():
                y_ref[pl.ds(count[0] * 4, 4)] = x_ref[pl.ds(i * 4, 4)]

            count[0] += 1

    def copied(x):
        return call(kernel, x, pltpu.SMEM((1,), jnp.int32), collective_id=None)

    assert verify_function(copied, AllReduce((8, 128), axes=()), line(3))


def test_a_wait_that_jax_takes_for_pure_is_not_dropped():
    def kernel(x_ref, y_ref):
        y_ref[...] = x_ref[...]
        pl.run_scoped(lambda semaphore: pl.semaphore_wait(semaphore, 1), REGULAR)

    verdict = verify_function(lambda x: call(kernel, x, collective_id=None), SUM, line(1))
    assert verdict.counterexample.kind == "deadlock"


def test_a_false_hint_is_refuted():
    def kernel(x_ref, y_ref):
        y_ref[pl.ds(pl.multiple_of(lax.axis_index("x") + 4, 8), 4)] = x_ref[4:]

    verdict = verify_function(lambda x: call(kernel, x, collective_id=None), SUM, line(1))
    assert "says that 4 is a multiple of 8" in verdict.counterexample.message


def _on_data(x_ref, y_ref, semaphore):
    pl.when(x_ref[0, 0] > 0)(lambda: pl.semaphore_signal(semaphore, 1))


def _peeks(x_ref, y_ref, semaphore):
    y_ref[...] = x_ref[...] + pl.semaphore_read(semaphore)


def _narrows(x_ref, y_ref, semaphore):
    y_ref.bitcast(jnp.bfloat16)[:3] = x_ref.bitcast(jnp.bfloat16)[:3]


@pytest.mark.parametrize(
    ("kernel", "words"),
    [(_on_data, "depends on data"), (_peeks, "`semaphore_read`"), (_narrows, "within a row")],
)
def test_what_is_not_modelled_is_unknown(kernel, words):
    verdict = verify_function(lambda x: call(kernel, x, REGULAR, collective_id=None), SUM, line(1))
    assert verdict.status == "unknown"
    assert words in verdict.notes[0]


def test_a_pipeline_is_traced_as_for_a_tpu():
    def body(x_ref, y_ref):
        y_ref[...] = x_ref[...]

    def copied(x):
        block = pl.BlockSpec((8, 128), lambda i: (i, 0))
        kernel = pltpu.emit_pipeline(body, grid=(4,), in_specs=[block], out_specs=[block])
        return call(kernel, x, in_specs=[HBM], out_specs=HBM, collective_id=None)

    spec, tpu = AllReduce((32, 128)), jax.sharding.AbstractDevice("TPU v5p", 1, "tpu")
    assert verify_function(copied, spec, line(1))
    assert verify_function(
        copied, spec, jax.sharding.AbstractMesh((1,), ("x",), abstract_device=tpu)
    )


def _copy(x_ref, y_ref):
    y_ref[...] = x_ref[...]


def test_a_block_with_as_many_elements_as_its_array_need_not_be_all_of_it():
    block = pl.BlockSpec((256, 128), lambda i: (0, 0))
    copied = partial(call, _copy, grid=(1,), in_specs=[block], out_specs=block)
    assert verify_function(copied, AllReduce((128, 256)), line(1)).status == "refuted"


@pytest.mark.parametrize(
    ("between", "status"),
    [
        (lambda x: call(_copy, x, collective_id=None), "refuted"),
        (lambda x: [all_pairs(x, collective_id=None), x][1], "refuted"),
        (lambda x: [all_pairs(x, collective_id=1), x][1], "refuted"),
        (lambda x: all_pairs(x, collective_id=None), "proved"),
    ],
)
def test_a_kernel_that_is_local_or_dead_is_no_barrier(between, status):
    def shifted(x):
        return shift(between(x), collective_id=0)

    mapped = on_five(shifted)
    assert verify_safe(mapped, jax.ShapeDtypeStruct((8, 128), "float32")).status == status


@pytest.mark.parametrize(("linked", "status"), [(True, "proved"), (False, "unknown")])
def test_a_kernel_on_other_data_may_be_moved_and_is_no_barrier(linked, status):
    def alternating(x, y):
        for _ in range(2):
            x = shift(y if linked else x, collective_id=0)
            y = all_pairs(x if linked else y, collective_id=None)
        return x, y

    mapped = on_five(alternating)
    assert verify_safe(mapped, *[jax.ShapeDtypeStruct((8, 128), "float32")] * 2).status == status


@pytest.mark.parametrize(("unroll", "status"), [(1, "proved"), (True, "unknown")])
def test_the_passes_of_a_loop_keep_their_order(unroll, status):
    def step(_, x):
        return None, all_pairs(shift(x, collective_id=0), collective_id=None)

    def scanned(rows):
        return lax.scan(step, None, rows, unroll=unroll)[1]

    mapped = on_five(scanned)
    assert verify_safe(mapped, jax.ShapeDtypeStruct((3, 8, 128), "float32")).status == status


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(("changes", "status"), [(True, "proved"), (False, "unknown")])
def test_a_kernel_that_is_alike_in_every_pass_may_leave_its_loop(changes, status, is_nested):
    @jax.jit
    def step(x, y):
        def add(_, x):
            return x + all_pairs(x if changes else y, collective_id=None)

        return shift(lax.fori_loop(0, 2, add, x) if is_nested else add(0, x), collective_id=0)

    mapped = on_five(lambda y: lax.fori_loop(0, 3, lambda _, x: step(x, y), y))
    assert verify_safe(mapped, jax.ShapeDtypeStruct((8, 128), "float32")).status == status


@pytest.mark.parametrize(
    ("kernels", "status"),
    [
        (lambda x: shift(all_pairs(x), collective_id=0), "proved"),
        (lambda x: all_pairs(shift(x, collective_id=0)), "refuted"),
        (lambda x: (all_pairs(x), shift(x, collective_id=0)), "unknown"),
        (lambda x: [all_pairs(x + n) for n in range(8)], "proved"),
        (lambda x: (shift(x, 1), [all_pairs(x + n) for n in range(8)]), "proved"),
        (lambda x: [shift(x[:n], 0, EVERYONE) for n in range(1, 7)], "proved"),
        (lambda x: [all_pairs(shift(x, 0), collective_id=None) for _ in range(5)], "unknown"),
        (lambda x: [all_pairs(shift(x, 0, met)) for met in [EVERYONE] * 4 + [(-1, 1)]], "refuted"),
    ],
)
def test_kernels_with_one_id_that_share_no_data_may_swap_places(kernels, status):
    mapped = on_five(lambda x: kernels(all_pairs(x, collective_id=None)))
    assert verify_safe(mapped, jax.ShapeDtypeStruct((8, 128), "float32")).status == status


@pytest.mark.parametrize(
    ("steps", "status"), [([1, 1, 2, 2], "proved"), ([1, 1, 2], "proved"), ([1, 2], "refuted")]
)
def test_a_kernel_on_other_data_may_keep_the_calls_of_one_apart(steps, status):
    def halos(x):
        return [shift(x, number, (-step, step)) for number, step in enumerate(steps)]

    mapped = jax.shard_map(
        halos, mesh=line(16), in_specs=jax.P(), out_specs=jax.P(), check_vma=False
    )
    assert verify_safe(mapped, jax.ShapeDtypeStruct((8, 128), "float32")).status == status


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_kernel_that_only_joins_its_cores_is_no_barrier_of_chips():
    make = pltpu.create_tensorcore_mesh if jax.__version_info__ < (0, 11) else pltpu.TensorCoreMesh
    cores, x = make(axis_name="core", num_cores=2), jax.ShapeDtypeStruct((8, 128), "float32")

    def kernel(x_ref, y_ref, met):
        core = lax.axis_index("core")
        pl.semaphore_signal(met, 1, core_index=1 - core)
        pl.semaphore_wait(met, 1)
        pltpu.sync_copy(x_ref.at[pl.ds(4 * core, 4)], y_ref.at[pl.ds(4 * core, 4)])

    copied = pl.kernel(kernel, out_type=x, mesh=cores, scratch_types=[REGULAR])
    assert verify_safe(on_five(copied), x)
    verdict = verify_safe(on_five(lambda x: shift(copied(x), collective_id=0)), x)
    assert "reaches no other chip" in verdict.notes[0]


def test_an_index_map_may_not_read_what_the_kernel_writes():
    def kernel(cursor, x_ref, y_ref):
        y_ref[...] = x_ref[...]
        cursor[0] += 1

    def copied(x):
        moving = pl.BlockSpec((4, 128), lambda i, cursor: (cursor[0], 0))
        grid = pltpu.PrefetchScalarGridSpec(
            1, (2,), [moving], pl.BlockSpec((4, 128), lambda i, _: (i, 0))
        )
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), grid_spec=grid)(
            jnp.zeros(1, "int32"), x
        )

    assert "an index map reads" in verify_function(copied, SUM, line(1)).notes[0]


def test_a_dma_cannot_leave_its_slice():
    def kernel(x_ref, y_ref, sent, landed):
        other = {"slice": 1 - lax.axis_index("slice")}
        pltpu.async_remote_copy(x_ref, y_ref, sent, landed, other).wait()
        y_ref[...] += x_ref[...]

    slices = Topology.tpu("v5e:2x2", slices=2)
    mesh, spec = (
        jax.sharding.AbstractMesh(slices.dims, slices.names),
        AllReduce((8, 128), axes="slice"),
    )
    verdict = verify_function(
        lambda x: call(kernel, x, DMA, DMA, collective_id=None), spec, mesh, topology=slices
    )
    assert "another slice" in verdict.counterexample.message
