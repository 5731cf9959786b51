"""Kernels on the SparseCore, whose subcores each have their own memory and share the HBM."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from handwritten import line
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import tpu_sc as plsc

from schedc import verify_equivalent, verify_safe
from schedc.importers.jaxpr import versions

DMA, LANES, CORES, SUBCORES = pltpu.SemaphoreType.DMA, 8, 2, 4
ROWS = CORES * SUBCORES * LANES
TABLE = jax.ShapeDtypeStruct((ROWS, 16), "float32")
SHUFFLE = np.random.default_rng(0).permutation(ROWS).astype("int32")
SCRATCH = [pltpu.VMEM((LANES,), "int32"), pltpu.VMEM((LANES, 16), "float32"), DMA]


def subcores():
    return plsc.VectorSubcoreMesh(
        core_axis_name="core", subcore_axis_name="subcore", num_cores=CORES, num_subcores=SUBCORES
    )


def on_subcores(kernel, *arrays, results=TABLE, scratch=SCRATCH, **options):
    return pl.kernel(kernel, results, mesh=subcores(), scratch_types=scratch, **options)(*arrays)


def share(axes=("core", "subcore")):
    return pl.ds(LANES * lax.axis_index(axes), LANES)


def outcome(verdict):
    return verdict.counterexample.kind if verdict.counterexample else verdict.status


def looked_up(x, rows, fault=None, listed_in=lambda ref: ref):
    def kernel(x_ref, rows_ref, y_ref, listed, held, semaphore):
        own = share("subcore") if fault == "cores alike" else share()
        pltpu.sync_copy(rows_ref.at[share("subcore") if fault == "list" else own], listed)
        dma = pltpu.async_copy(x_ref.at[listed_in(listed)], held, semaphore)
        if fault == "list overwritten":
            listed[...] = jnp.zeros_like(listed)
        if fault != "late wait":
            dma.wait()
        pltpu.sync_copy(held, y_ref.at[own])
        if fault == "late wait":
            dma.wait()

    return on_subcores(kernel, x, rows)


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (None, "proved"),
        ("list", "wrong result"),
        ("cores alike", "race"),
        ("late wait", "race"),
        ("list overwritten", "race"),
    ],
)
def test_a_dma_gathers_the_rows_that_a_ref_lists(fault, kind):
    function = partial(looked_up, fault=fault)
    assert outcome(verify_equivalent(function, lambda x, rows: x[rows], TABLE, SHUFFLE)) == kind


def test_a_list_in_a_register_outlives_its_ref():
    function = partial(looked_up, fault="list overwritten", listed_in=lambda ref: ref[...])
    assert verify_equivalent(function, lambda x, rows: x[rows], TABLE, SHUFFLE)


def test_listed_rows_must_be_known_and_within_the_array():
    assert "takes 1 from index 64" in str(verify_safe(looked_up, TABLE, SHUFFLE + 1))
    unknown = jax.ShapeDtypeStruct((ROWS,), "int32")
    assert "an index depends on data" in str(verify_safe(looked_up, TABLE, unknown))


def test_a_scatter_needs_rows_that_differ():
    def kernel(x_ref, rows_ref, y_ref, listed, held, semaphore):
        pltpu.sync_copy((rows_ref.at[share()], x_ref.at[share()]), (listed, held))
        pltpu.async_copy(held, y_ref.at[listed], semaphore).wait()

    scattered = partial(on_subcores, kernel)
    assert verify_equivalent(scattered, lambda x, rows: x[jnp.argsort(rows)], TABLE, SHUFFLE)
    twice = np.append(SHUFFLE[:-1], SHUFFLE[0])
    assert outcome(verify_safe(scattered, TABLE, twice)) == "race"


def test_a_count_steers_from_a_vector_that_is_otherwise_unwritten():
    def kernel(x_ref, count_ref, y_ref, count, held, semaphore, lane):
        pltpu.sync_copy(count_ref, count.at[:1])

        @pl.loop(0, count[...][lane])
        def _(column):
            part = share(), pl.ds(8 * column, 8)
            pltpu.sync_copy(x_ref.at[part], y_ref.at[part])

    def verdict(count, lane=0):
        return verify_safe(
            partial(on_subcores, partial(kernel, lane=lane)), TABLE, np.int32([count])
        )

    found = [outcome(verdict(count)) for count in (1, 2, 3)]
    assert found == ["unwritten scratch", "proved", "ill-formed"]
    assert verdict(2, lane=1).status == "unknown"


@pytest.mark.parametrize(
    ("read", "written", "is_apart"),
    [
        (lambda row: row, lambda row: row, True),
        (lambda row: (row + 1) % LANES, lambda row: row, False),
        (lambda row: row, lambda row: row // 2, False),
        (lambda row: jnp.where(lax.axis_index("subcore") == 3, 0, row), lambda row: row, False),
    ],
)
def test_the_passes_of_a_parallel_loop_keep_apart(read, written, is_apart):
    def kernel(x_ref, y_ref, listed, held, semaphore):
        pltpu.sync_copy(x_ref.at[share()], held)

        @plsc.parallel_loop(0, LANES, carry=jnp.float32(1))
        def _(row, factor):
            held[written(row)] = factor * held[read(row)]
            return factor + 1

        pltpu.sync_copy(held, y_ref.at[share()])

    factors = np.tile(np.arange(1, LANES + 1, dtype="float32"), ROWS // LANES)[:, None]
    verdict = verify_equivalent(partial(on_subcores, kernel), lambda x: factors * x, TABLE)
    assert verdict if is_apart else "touches what another writes in held" in str(verdict)


@pytest.mark.parametrize(
    ("meets", "partner", "kind"), [(True, 1, "proved"), (False, 1, "race"), (True, 4, "race")]
)
def test_a_barrier_holds_the_subcores_of_one_core(meets, partner, kind):
    def kernel(x_ref, y_ref, passed_ref, listed, held, semaphore):
        pltpu.sync_copy(x_ref.at[share()], passed_ref.at[share()])
        if meets:
            plsc.subcore_barrier()
        theirs = pl.ds(LANES * (lax.axis_index(("core", "subcore")) ^ partner), LANES)
        pltpu.sync_copy(passed_ref.at[theirs], y_ref.at[share()])

    def swapped(x):
        return on_subcores(kernel, x, results=[TABLE] * 2)[0]

    rows = np.arange(ROWS) ^ LANES * partner
    assert outcome(verify_equivalent(swapped, lambda x: x[rows], TABLE)) == kind


def test_its_memory_does_not_count_as_a_tensor_core_s():
    assert "VMEM" not in str(verify_safe(looked_up, TABLE, SHUFFLE))


def test_bits_are_followed_through_bitcasts_of_refs_and_of_indices():
    def kernel(x_ref, rows_ref, y_ref, listed, held, semaphore):
        pltpu.sync_copy(rows_ref.at[share()], listed)
        rows = plsc.bitcast(plsc.bitcast(listed[...], jnp.uint32) // 2, jnp.int32)
        pltpu.async_copy(x_ref.bitcast(jnp.int32).at[rows], held, semaphore).wait()
        pltpu.sync_copy(held, y_ref.bitcast(jnp.int32).at[share()])

    scratch = [SCRATCH[0], pltpu.VMEM((LANES, 16), "int32"), DMA]
    function = partial(on_subcores, kernel, scratch=scratch)
    assert verify_equivalent(function, lambda x, rows: x[rows // 2], TABLE, SHUFFLE)
    assert not verify_equivalent(function, lambda x, rows: x[rows], TABLE, SHUFFLE)


def passed_on(x, fault):
    """Scalar subcores send their halves to the next chip, where the vector subcores double them."""
    scalar = plsc.ScalarSubcoreMesh(axis_name="core", num_cores=CORES)

    def sends(x_ref, y_ref, landing, sent, landed, ready):
        half = pl.ds(lax.axis_index("core") * ROWS // 2, ROWS // 2)
        peer = {"x": (lax.axis_index("x") + 1) % 2}
        dma = pltpu.async_remote_copy(x_ref.at[half], landing.at[half], sent, landed, peer)
        first, second = dma.wait_recv, dma.wait_send
        (second if fault == "early" else first)()
        for subcore in range(SUBCORES - (fault == "forgotten")):
            where = {"core": 1 - lax.axis_index("core")} if fault == "other core" else {}
            pl.semaphore_signal(ready, device_id={**where, "subcore": subcore})
        (first if fault == "early" else second)()

    def doubles(x_ref, y_ref, landing, sent, landed, ready):
        pl.semaphore_wait(ready)

        @partial(pl.run_scoped, held=SCRATCH[1])
        def _(held):
            pltpu.sync_copy(landing.at[share()], held)
            held[...] *= 2
            pltpu.sync_copy(held, y_ref.at[share()])

    vector = subcores()
    scratch = [DMA(()) @ scalar, DMA(()) @ scalar, pltpu.SemaphoreType.REGULAR(()) @ vector]
    meshes = [scalar, vector]
    return pl.kernel([sends, doubles], [TABLE] * 2, mesh=meshes, scratch_types=scratch)(x)[0]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(None, "proved"), ("early", "race"), ("other core", "race"), ("forgotten", "deadlock")],
)
def test_scalar_subcores_communicate_for_the_vector_subcores(fault, kind):
    mesh, rows = line(2), jax.P("x")
    mapped = partial(jax.shard_map, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    x = jax.ShapeDtypeStruct((2 * ROWS, 16), "float32", sharding=jax.NamedSharding(mesh, rows))
    reference = mapped(lambda x: 2 * lax.ppermute(x, "x", [(0, 1), (1, 0)]))
    assert outcome(verify_equivalent(mapped(partial(passed_on, fault=fault)), reference, x)) == kind


def _scattered(source, ref, listed, semaphore):
    pltpu.async_copy(source, ref.at[listed], semaphore).wait()


def _pushed(source, ref, listed, semaphore, wait):
    if "src_sem" not in inspect.signature(pltpu.make_async_copy).parameters:
        pytest.skip("this JAX has no source semaphore for a local DMA")
    dma = pltpu.make_async_copy(source, ref.at[share()], src_sem=semaphore)
    dma.start()
    getattr(dma, wait)()


@pytest.mark.parametrize(
    ("write", "read_back"),
    [
        (_scattered, "race"),
        (partial(_pushed, wait="wait_read"), "race"),
        (partial(_pushed, wait="wait"), "proved"),
    ],
)
def test_a_push_has_landed_only_after_a_fence_or_the_kernel(write, read_back):
    def kernel(x_ref, rows_ref, y_ref, listed, held, semaphore, reads):
        pltpu.sync_copy((rows_ref.at[share()], x_ref.at[share()]), (listed, held))
        write(held, y_ref, listed, semaphore)
        pltpu.sync_copy((y_ref if reads else x_ref).at[share()], held)

    def verdict(reads):
        function, rows = partial(kernel, reads=reads), np.arange(ROWS, dtype="int32")
        return verify_equivalent(partial(on_subcores, function), lambda x, rows: x, TABLE, rows)

    assert verdict(reads=False)
    assert outcome(verdict(reads=True)) == read_back


def _awaited_as_a_read(x_ref, y_ref, listed, held, semaphore):
    pltpu.sync_copy(x_ref.at[share()], held)
    pltpu.async_copy(held, y_ref.at[share()], semaphore)
    pltpu.make_async_copy(x_ref.at[share()], held, semaphore).wait()


def _through_hbm(x_ref, y_ref, *_):
    @partial(pl.run_scoped, between=pltpu.HBM((LANES, 16), "float32"))
    def _(between):
        pltpu.sync_copy(x_ref.at[share()], between)
        pltpu.sync_copy(between, y_ref.at[share()])


def _scoped_in_each_pass(x_ref, y_ref, listed, held, semaphore):
    def copy(row, between):
        between[...] = held[row]
        held[row] = between[...]

    pltpu.sync_copy(x_ref.at[share()], held)
    scoped = pltpu.VMEM((16,), "float32")
    plsc.parallel_loop(0, LANES)(lambda row: pl.run_scoped(partial(copy, row), scoped))
    pltpu.sync_copy(held, y_ref.at[share()])


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (_awaited_as_a_read, "may ignore the semaphore"),
        (_through_hbm, "cores may share"),
        (_scoped_in_each_pass, "signal or allocate"),
    ],
)
def test_what_hangs_on_the_compiler_is_unknown(kernel, words):
    verdict = verify_safe(partial(on_subcores, kernel), TABLE)
    assert verdict.status == "unknown" and words in str(verdict)


@pytest.mark.parametrize(("is_tiled", "status"), [(None, "proved"), (False, "unknown")])
def test_only_a_tensor_core_s_tiles_pack_rows_into_words(is_tiled, status):
    def kernel(x_ref, y_ref):
        pltpu.sync_copy(*(ref.bitcast(jnp.int32).at[share()] for ref in (x_ref, y_ref)))

    x = jax.ShapeDtypeStruct((2 * ROWS, 16), "bfloat16")
    settings = pltpu.CompilerParams(use_tc_tiling_on_sc=is_tiled)
    function = partial(on_subcores, kernel, results=x, scratch=[], compiler_params=settings)
    assert verify_equivalent(function, lambda x: x, x).status == status


@pytest.mark.parametrize(("drops", "status"), [(False, "proved"), (True, "unknown")])
def test_a_subcore_signals_its_like_only_if_jax_passes_its_name_on(drops, status, monkeypatch):
    def kernel(x_ref, y_ref, semaphore):
        pl.semaphore_signal(semaphore, device_id={"subcore": lax.axis_index("subcore") ^ 1})
        pl.semaphore_wait(semaphore)
        pltpu.sync_copy(x_ref.at[share()], y_ref.at[share()])

    monkeypatch.setattr(versions, "DROPS_CORES", drops)
    function = partial(on_subcores, kernel, scratch=[pltpu.SemaphoreType.REGULAR])
    assert verify_safe(function, TABLE).status == status


def test_cores_count_toward_a_limit():
    mesh = jax.sharding.AbstractMesh((512,), ("x",))
    every = partial(plsc.VectorSubcoreMesh, core_axis_name="core", subcore_axis_name="subcore")

    def function(x):
        return pl.kernel(lambda x_ref, y_ref: None, TABLE, mesh=every())(x)

    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
    )
    assert "cores are past the limit of 8,192" in str(verify_safe(mapped, TABLE))
