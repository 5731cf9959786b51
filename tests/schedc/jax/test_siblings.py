"""`all_to_all`, `pmax`, `pmin`, index groups, buckets, backends and compressed cotangents."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from meshes import collectives, mesh_of, normal, on_rows, opcodes

from schedc import SchedcError, SchedcWarning, Topology
from schedc.jax import all_gather, all_to_all, pmax, pmean, pmin, psum, psum_scatter, replica_mean

pytestmark = pytest.mark.usefixtures("quick_code")

OURS = {"backend": "ppermute"}
GROUPS = [[3, 0], [1, 2]]


def relative_error(found, exact):
    return np.linalg.norm(np.asarray(found) - exact) / np.linalg.norm(exact)


def assert_pairs_equal(pairs, x, mesh, **options):
    """`pairs` gives ours and lax's, from one chip's array."""

    def typed(x):
        found = pairs(x)
        for ours, theirs in found:
            assert jax.typeof(ours) == jax.typeof(theirs)
        return jax.tree.map(lambda y: y + 0 * x.ravel()[0].astype(y.dtype), found)

    for ours, theirs in on_rows(typed, mesh, **options)(x):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_all_to_all_and_its_derivatives_are_those_of_lax():
    def pairs(x):
        cases = [
            (("y", "x"), 0, 1, True),
            ("x", 2, 0, False),
            (("x", "y"), 1, 1, True),
            ("y", 2, 2, False),
        ]

        def results(f):
            moved = [f(x, *where, tiled=tiled) for *where, tiled in cases]
            slope = jax.grad(lambda v: (f(v, "x", 0, 1, tiled=True).ravel() * jnp.arange(64)).sum())
            return *moved, slope(x), jax.jvp(lambda v: f(v, "y", 2, 1), (x,), (x**2,))[1]

        return list(zip(results(partial(all_to_all, **OURS)), results(lax.all_to_all), strict=True))

    assert_pairs_equal(pairs, normal(4, 4, 8, 2), mesh_of(x=2, y=2))


def test_pmax_and_pmin_are_those_of_lax():
    def pairs(x):
        whole = (100 * x).astype("int32")
        return [
            (pmax(x, "x", **OURS), lax.pmax(x, "x")),
            (pmin(whole, "x", **OURS), lax.pmin(whole, "x")),
            (pmax(x, "x"), lax.pmax(x, "x")),
        ]

    assert_pairs_equal(pairs, normal(3, 7), mesh_of(x=3))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    ("groups", "backend"), [(GROUPS, "auto"), (GROUPS, "ppermute"), ([[2], [0, 3, 1]], "auto")]
)
def test_each_index_group_has_a_result_of_its_own(groups, backend, check_vma):
    options = {"axis_name": ("y", "x"), "axis_index_groups": groups, "backend": backend}

    def reduced(x):
        slope = jax.grad(lambda v: (psum(v, **options) * x).sum())(x)
        return psum(x, **options), pmean(x, **options), pmax(x, **options), slope

    x, devices = normal(4, 5), np.array([0, 2, 1, 3])
    found = on_rows(reduced, mesh_of(x=2, y=2), check_vma=check_vma)(x)
    for results, reduce in zip(found, (np.sum, np.mean, np.max, np.sum), strict=True):
        for rows in (devices[group] for group in groups):
            assert np.allclose(np.asarray(results)[rows], reduce(x[rows], axis=0), atol=1e-6)


@pytest.mark.parametrize("jitted", [True, False])
def test_index_groups_take_every_kind_of_leaf_in_one_all_reduce(jitted):
    def reduced(x):
        whole, options = (9 * x).astype("int32"), {"axis_name": "x", "axis_index_groups": GROUPS}
        assert psum(1, **options) == 2
        return *psum((x > 0, x[:, :0]), **options), pmean(whole, **options), pmin(whole, **options)

    mapped = jax.shard_map(reduced, mesh=mesh_of(x=4), in_specs=jax.P("x"), out_specs=jax.P("x"))
    x = normal(4, 5)
    count, empty, mean, least = (jax.jit(mapped) if jitted else mapped)(x)
    whole = (9 * x[[3, 0]]).astype("int32")
    np.testing.assert_array_equal(count[0], (x[[3, 0]] > 0).sum(0))
    np.testing.assert_array_equal([mean[0], least[3]], [whole.mean(0), whole.min(0)])
    assert empty.shape == (4, 0)
    assert opcodes(jax.jit(mapped), x) == {"all-reduce"}


def test_the_other_collectives_take_index_groups_as_lax_does():
    options = {"axis_name": "x", "axis_index_groups": GROUPS, "tiled": True}

    def pairs(x):
        where = {"split_axis": 0, "concat_axis": 1}
        return [
            (all_gather(x, **options, **OURS), lax.all_gather(x, **options)),
            (psum_scatter(x, **options, **OURS), lax.psum_scatter(x, **options)),
            (all_to_all(x, **options, **where, **OURS), lax.all_to_all(x, **options, **where)),
        ]

    assert_pairs_equal(pairs, normal(4, 4, 3), mesh_of(x=4))


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (all_gather, lax.all_gather, {}),
        (psum_scatter, lax.psum_scatter, {}),
        (all_to_all, lax.all_to_all, {"split_axis": 0, "concat_axis": 1}),
    ],
    ids=["all_gather", "psum_scatter", "all_to_all"],
)
def test_cotangents_travel_as_bytes_on_request(ours, theirs, options):
    def both_ways(f):
        def run(x):
            y, back = jax.vjp(partial(f, axis_name="x", tiled=True, **options), x)
            return y, *back(jnp.sin(lax.axis_index("x") + jnp.arange(y.size)).reshape(y.shape))

        return on_rows(run, mesh_of(x=2))

    x = normal(2, 8, 256)
    narrow = both_ways(partial(ours, compression="int8", backward_compression="int8"))
    assert {result[:2] for _, result in collectives(narrow, x)} == {"u8"}
    for found, exact in zip(narrow(x), both_ways(theirs)(x), strict=True):
        assert 0.001 < relative_error(found, exact) < 0.01


def test_all_to_all_leaves_small_arrays_and_integers_exact():
    tree = {"gates": normal(2, 2, 100), "places": np.arange(8192, dtype="int32").reshape(2, 2, -1)}
    found = on_rows(lambda t: all_to_all(t, "x", 0, 0, compression="int4"), mesh_of(x=2))(tree)
    for name, x in tree.items():
        np.testing.assert_array_equal(found[name], x.swapaxes(0, 1))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (psum, lax.psum),
        (partial(psum_scatter, tiled=True), partial(lax.psum_scatter, tiled=True)),
        (all_gather, lax.all_gather),
    ],
    ids=["psum", "psum_scatter", "all_gather"],
)
def test_buckets_change_no_value(ours, theirs):
    def pairs(x):
        tree = [x[:2], x[2:8].astype("bfloat16"), x[:, :3], x.T[:4], x[:6, 0]]
        return list(zip(ours(tree, "x", bucket_bytes=100, **OURS), theirs(tree, "x"), strict=True))

    assert_pairs_equal(pairs, normal(2, 8, 7), mesh_of(x=2))


def test_a_bucket_waits_only_for_its_own_leaves_and_blocks_span_no_two():
    leaves = [scale * normal(2, 1000) for scale in (1, 1e-6, 1, 1e-6)]

    def total(chosen):
        options = {"compression": "int8", "bucket_bytes": 8192}
        return on_rows(lambda t: psum(t, "x", **options)[chosen], mesh_of(x=2), jax.P())

    first, every = (len(collectives(total(chosen), leaves)) for chosen in (0, slice(None)))
    assert every == 2 * first
    for found, x in zip(total(slice(None))(leaves), leaves, strict=True):
        assert relative_error(found, x.sum(0)) < 0.01


def test_a_small_bias_beside_large_weights_travels_dense_without_a_warning():
    warnings.simplefilter("error", SchedcWarning)

    def total(weights, bias):
        return psum((weights, bias), "x", compression="int8")

    specs = {"in_specs": (jax.P("x", "y"), jax.P("x")), "out_specs": (jax.P(None, "y"), jax.P())}
    weights, bias = normal(2, 4096), normal(2, 3)
    _, found = jax.jit(jax.shard_map(total, mesh=mesh_of(x=2, y=2), **specs))(weights, bias)
    np.testing.assert_allclose(found[0], bias.sum(0), rtol=1e-6)


def test_backend_xla_keeps_xlas_collective_where_auto_would_not():
    damaged = Topology.torus((2, 2)).without_links([(0, 1)])
    total = on_rows(lambda x: psum(x, "x", damaged, backend="xla"), mesh_of(x=4))
    assert opcodes(total, normal(4, 16)) == {"all-reduce"}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (partial(psum, axis_index_groups=[[0, 1], [1, 2]]), "each index from 0 to 3 once"),
        (partial(psum, axis_index_groups=[0, 1, 2, 3]), "a group must be a tuple or a list"),
        (partial(all_gather, axis_index_groups=[[0], [1, 2, 3]]), "make them equal"),
        (partial(all_gather, axis_index_groups=GROUPS, to="invarying"), "to='varying'"),
        (partial(psum, topology=Topology.torus((4,)), axis_index_groups=GROUPS), "no topology"),
        (partial(psum, backend="xla", compression="int8"), "drop compression"),
        (partial(psum, compression="int8", compress_axes="z"), "unknown axis in compress_axes 'z'"),
        (partial(all_gather, backward_compression="sign"), "carries state"),
        (partial(all_to_all, split_axis=0, concat_axis=0, tiled=True), "a multiple of 4"),
        (partial(all_to_all, split_axis=0, concat_axis=1), "concat_axis=1 is not among 1"),
        (lambda x, a: jax.grad(lambda v: pmax(v, a).sum())(x), "stop_gradient"),
    ],
)
def test_bad_arguments_are_refused_with_the_way_out(call, words):
    with pytest.raises(SchedcError, match=words):
        on_rows(lambda x: call(x, "x"), mesh_of(x=4))(normal(4, 6))


@pytest.mark.slow
def test_every_call_reaches_a_pallas_kernel():
    options = {"axis_name": "x", "backend": "pallas"}

    def everything(x):
        gather = partial(all_gather, backward_compression="bf16", tiled=True, **options)
        return (
            pmax(x, **options),
            psum_scatter(x, tiled=True, **options),
            all_to_all(x, split_axis=0, concat_axis=0, tiled=True, **options),
            psum(x, axis_index_groups=GROUPS, **options),
            jax.value_and_grad(lambda v: gather(v).sum())(x),
        )

    traced = jax.make_jaxpr(on_rows(everything, mesh_of(x=4)))(normal(4, 2**16))
    assert str(traced).count("pallas_call[") == 6


@pytest.mark.slow
def test_a_kernel_averages_rows_and_has_a_derivative():
    def mean(rows):
        options = {"compression": "int8", "backend": "pallas", "mesh": mesh_of(data=2)}
        return replica_mean(rows, "data", **options)

    rows = normal(2, 2**16)
    found, slope = jax.jit(lambda x: jax.jvp(mean, (x,), (x,)))(rows)
    assert 0.003 < relative_error(found, rows.mean(0)) < 0.02
    assert relative_error(slope, rows.mean(0)) < 1e-6
