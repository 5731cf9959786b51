"""JAX's `reduced` and `unreduced` types, with which a program itself keeps partial sums."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, reshard
from meshes import mesh_of, normal
from sweeps import sweep
from transformer import crossing

import schedc

pytestmark = pytest.mark.usefixtures("quick_code")

EXAMPLES, REDUCED = P(("data", "fsdp")), P(reduced={"data", "fsdp"})


@pytest.fixture(autouse=True)
def mesh():
    mesh = mesh_of((AxisType.Explicit,) * 2, data=4, fsdp=2)
    with jax.set_mesh(mesh), warnings.catch_warnings():
        warnings.simplefilter("error", schedc.SchedcWarning)
        yield mesh


def plain(w, x):
    return jnp.sin(x @ w).mean()


def scanned(w, x):
    w = reshard(w, REDUCED)
    return jnp.sin(lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=2)[0]).mean()


def gathered_by_hand(w, x):
    @jax.shard_map(in_specs=P("fsdp"), out_specs=REDUCED)
    def gathered(w):
        return lax.pcast(lax.all_gather(w, "fsdp", tiled=True, to="reduced"), "data", to="reduced")

    return plain(gathered(w), x)


def partial_activations(w, x):
    parts = jnp.dot(reshard(x, P("data", "fsdp")), w, out_sharding=P("data", unreduced={"fsdp"}))
    return jnp.sin(reshard(parts, EXAMPLES)).mean()


LOSSES = {
    "given": (plain, REDUCED),
    "within": (lambda w, x: plain(reshard(w, REDUCED), x), P("fsdp")),
    "by hand": (gathered_by_hand, P("fsdp")),
    "activations": (partial_activations, P("fsdp")),
    "scanned": (scanned, P("fsdp")),
}


def assert_gradient(mesh, name, make, most_across=16):
    loss, spec = LOSSES[name]
    args = jax.device_put((normal(64, 64) / 8, normal(32, 64)), (spec, EXAMPLES))
    exact = jax.jit(lambda *args: reshard(jax.grad(loss)(*args), P()))(*args)
    compiled = jax.jit(make(loss, "data")).lower(*args).compile()
    np.testing.assert_allclose(np.mean(jax.device_get(compiled(*args)[1]), 0), exact, atol=1e-7)
    assert sum(crossing(compiled, mesh).values()) < most_across


@pytest.mark.parametrize("name", LOSSES)
def test_the_parts_of_an_unreduced_gradient_are_its_rows(mesh, name):
    assert_gradient(mesh, name, partial(schedc.jax.value_and_grad, rows=True))


@sweep("name", LOSSES)
def test_micro_batches_add_those_rows_up(mesh, name):
    assert_gradient(mesh, name, partial(schedc.jax.value_and_grad, rows=True, micro_batches=2))


@sweep("name", ["within", "given", "activations"])
def test_a_replica_is_reduced_along_the_other_axes_alone(mesh, name):
    assert_gradient(mesh, name, schedc.jax.replica_value_and_grad)


def total(ops, x, **options):
    return ops.psum(x, ("data", "fsdp"), **options)


def in_two_steps(ops, x, **options):
    return lax.psum(ops.psum(x, "data", **options), "fsdp")


def scattered(ops, x, **options):
    part = ops.psum_scatter(lax.psum(x, "fsdp"), "data", tiled=True, **options)
    return lax.all_gather(part, "data", tiled=True, to="invarying")


@pytest.mark.parametrize("collective", [total, in_two_steps, scattered])
def test_a_sum_of_unreduced_parts_is_compressed(mesh, collective):
    def compiled(ops, **options):
        @jax.shard_map(in_specs=EXAMPLES, out_specs=P())
        def summed(x):
            return collective(ops, lax.pcast(x, ("data", "fsdp"), to="unreduced"), **options)

        return jax.jit(jax.value_and_grad(lambda x: (summed(x) ** 2).mean())).lower(x).compile()

    x = jax.device_put(normal(512, 64), EXAMPLES)
    ours = compiled(schedc.jax, compression="int8")
    for found, exact in zip(ours(x), compiled(lax)(x), strict=True):
        np.testing.assert_allclose(found, exact, atol=0.03 * np.abs(exact).max())
    assert crossing(ours, mesh)["u8"] > 0


def test_a_gather_to_reduced_is_compressed_both_ways(mesh):
    def compiled(ops, **options):
        @jax.shard_map(in_specs=(P("data"), P("data")), out_specs=P("data"))
        def layer(w, x):
            whole = ops.all_gather(w, "data", tiled=True, to="reduced", **options)
            assert jax.typeof(whole).manual_axis_type.reduced == {"data"}
            return x @ whole

        return jax.jit(jax.grad(lambda *args: (layer(*args) ** 2).mean())).lower(*args).compile()

    args = jax.device_put((normal(64, 64), normal(32, 64, seed=1)), P("data"))
    ours = compiled(schedc.jax, compression="int8", backward_compression="int8")
    exact = compiled(lax)(*args)
    np.testing.assert_allclose(ours(*args), exact, atol=0.03 * np.abs(exact).max())
    assert set(crossing(ours, mesh)) == {"u8"}


def test_gathers_keep_the_types_of_other_axes():
    gather = partial(schedc.jax.all_gather, tiled=True, compression="int8")

    @jax.shard_map(in_specs=EXAMPLES, out_specs=(REDUCED, P("data")))
    def both(x):
        parts = gather(lax.pcast(x, "fsdp", to="unreduced"), "data")
        whole = gather(gather(x, "fsdp", to="reduced"), "data", to="reduced")
        return whole, lax.psum(parts, "fsdp")

    whole, summed = jax.device_get(jax.jit(both)(jax.device_put(normal(8, 256), EXAMPLES)))
    np.testing.assert_allclose(whole, normal(8, 256), atol=0.05)
    np.testing.assert_allclose(summed[:4], normal(8, 256).reshape(4, 2, -1).sum(1), atol=0.05)


def test_an_array_may_be_reduced_along_an_axis_that_is_not_manual():
    @jax.jit
    @jax.shard_map(in_specs=P("data"), out_specs=P(), axis_names={"data"})
    def summed(x):
        y = schedc.jax.psum(reshard(x, P(reduced={"fsdp"})), "data", compression="int8")
        assert jax.typeof(y).sharding.spec.reduced == {"fsdp"}
        return reshard(y, P())

    x = jax.device_put(normal(4, 1024), P("data"))
    if jax.__version_info__ < (0, 12):
        with pytest.raises(schedc.SchedcError, match="must be manual too"):
            summed(x)
    else:
        np.testing.assert_allclose(summed(x)[0], normal(4, 1024).sum(0), atol=0.1)


@pytest.mark.parametrize("spec", [P("data"), P(("data", "fsdp"))], ids=str)
def test_a_shard_map_without_check_vma_may_leave_an_axis_explicit(spec):
    def both(ops, **options):
        def first_product(x):
            x, w = jax.sharding.reshard(x, P()), jnp.eye(8)[::-1]
            if ops is lax:  # JAX 0.11 cannot transpose its own `all_gather` here.
                return lax.psum(x * (lax.axis_index("data") == 0), "data") @ w
            return ops.all_gather_matmul(x, w, "data", **options)[: len(x)]

        @jax.shard_map(
            in_specs=P("data"), out_specs=P("data"), axis_names={"data"}, check_vma=False
        )
        def mixed(x):
            swapped = ops.all_to_all(x, "data", 0, 0, tiled=True, **options)
            return x * ops.psum(swapped, "data", **options) + first_product(x)

        return jax.jit(jax.value_and_grad(lambda x: jnp.sin(mixed(x)).sum()))(x)

    x = jax.device_put(normal(32, 8), spec)
    for found, exact in zip(both(schedc.jax, backend="ppermute"), both(lax), strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-4)


def test_parts_of_a_sum_cannot_be_added_in_groups():
    @jax.shard_map(in_specs=P("data"), out_specs=P("data"))
    def in_groups(x):
        parts = lax.pcast(x, "data", to="unreduced")
        return schedc.jax.psum(parts, "data", axis_index_groups=[[0, 1], [2, 3]])

    with pytest.raises(schedc.SchedcError, match="whole axes"):
        jax.jit(in_groups)(jax.device_put(normal(4), P("data")))


def test_a_replica_may_slice_where_the_axes_are_auto(mesh):
    def sliced(w, x):
        return plain(lax.dynamic_slice_in_dim(w, jnp.int32(3), 8, 1), x)

    args = jax.device_put((normal(64, 64) / 8, normal(32, 64)), (P(), EXAMPLES))
    loss = jax.sharding.auto_axes(sliced, out_sharding=P())
    _, rows = jax.device_get(jax.jit(schedc.jax.replica_value_and_grad(loss, "data"))(*args))
    np.testing.assert_allclose(rows.mean(0), jax.jit(jax.grad(loss))(*args), atol=1e-7)
