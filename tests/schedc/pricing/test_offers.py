"""Each kind of offer, pasted as it is printed, against the op that it replaces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hlo_text import GLOBAL, module
from jax import P, lax

import schedc
from schedc import Topology
from schedc.ir.specs import AllGatherMatmul

SLOW = Topology.torus((2, 2), bandwidth=1e6)
"""Where ppermute code with int8 pays even for small arrays."""
BOTH = "a", "b"


def mesh():
    return jax.sharding.Mesh(np.reshape(jax.devices()[:4], (2, 2)), BOTH)


def mapped(function):
    """Each device gets its own row of each argument, and gives its own row of the result."""

    def per_device(*rows):
        return function(*(row[0] for row in rows))[None]

    return jax.jit(jax.shard_map(per_device, mesh=mesh(), in_specs=P(BOTH), out_specs=P(BOTH)))


def pasted(code, names="x"):
    return eval(f"lambda {names}: {code}", {"schedc": schedc, "jax": jax})


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def assert_close(found, expected, tolerance):
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


OPS = {
    "sum": lambda x: lax.psum(x, "b"),
    "maximum": lambda x: lax.pmax(x, BOTH),
    "gather": lambda x: lax.all_gather(x, "a", axis=1, tiled=True),
    "gather, minor axis first": lambda x: lax.all_gather(x, ("b", "a"), axis=2, tiled=True),
    "scatter": lambda x: lax.psum_scatter(x, BOTH, scatter_dimension=1, tiled=True),
    "exchange": lambda x: lax.all_to_all(x, BOTH, 1, 1, tiled=True),
    "exchange to the front": lambda x: lax.all_to_all(2 * x, BOTH, 2, 0, tiled=True) / 2,
    "exchange to the back": lambda x: lax.all_to_all(x, "b", 0, 2, tiled=True),
}


@pytest.mark.parametrize(
    "name",
    [n if "minor" in n or "front" in n else pytest.param(n, marks=pytest.mark.slow) for n in OPS],
)
def test_an_offer_computes_what_its_op_does(name):
    x, original = normal(4, 8, 16, 32), mapped(OPS[name])
    (op,) = schedc.price(original.lower(x).compile(), SLOW).collectives
    assert op.advice.dense and bool(op.advice.compressed) == (name != "maximum")
    assert_close(mapped(pasted(op.advice.dense.replaces))(x), original(x), 1e-6)
    for offer, tolerance in (op.advice.dense, 1e-6), (op.advice.compressed, 0.03):
        if offer:
            assert_close(mapped(pasted(offer.call))(x), original(x), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sum", "gather, minor axis first", "scatter", "exchange to the back"]
)
def test_a_kernel_that_is_offered_computes_what_its_op_does(name):
    x, original = normal(4, 8, 16, 128), mapped(OPS[name])
    (op,) = schedc.price(original.lower(x).compile(), "v5e:2x2").collectives
    for offer, tolerance in (op.advice.dense, 1e-6), (op.advice.compressed, 0.03):
        assert "backend='pallas'" in offer.call
        assert_close(mapped(pasted(offer.call))(x), original(x), tolerance)


PRODUCTS = {
    "rows": lambda x, w: lax.all_gather(x, BOTH, tiled=True) @ w,
    "columns": lambda x, w: x @ lax.all_gather(w, BOTH, axis=1, tiled=True),
}


def fused_offer(product, x, w):
    compiled = mapped(product).lower(x, w).compile()
    return schedc.price(compiled, "v5e:2x2").collectives[0].advice.fused


@pytest.mark.slow
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_fused_call_computes_the_product_of_its_gather(name):
    x, w = normal(4, 128, 256), normal(4, 256, 128)
    offer = fused_offer(PRODUCTS[name], x, w)
    for code in offer.call, offer.replaces:
        assert_close(mapped(pasted(code, "x, w"))(x, w), mapped(PRODUCTS[name])(x, w), 1e-5)


def test_a_fused_offer_and_its_matmul_take_as_long_as_the_kernel():
    x, w = (jax.ShapeDtypeStruct((4, n, 2048), "float32") for n in (512, 2048))
    spec = AllGatherMatmul((512, 2048), "float32", columns=2048)
    kernel = schedc.compile(spec, "v5e:2x2", backend="pallas").estimate().seconds
    offer = fused_offer(PRODUCTS["rows"], x, w)
    assert offer.pays and offer.seconds + 2 * 2048**3 / 197e12 == pytest.approx(kernel, rel=0.1)


def test_a_gather_along_the_summed_dimension_has_no_fused_call():
    def product(x, w):
        return x @ lax.all_gather(w, BOTH, tiled=True)

    assert fused_offer(product, normal(4, 128, 128), normal(4, 32, 128)) is None


def test_gradients_that_cross_slices_are_offered_value_and_grad():
    def loss(params, batch):
        return jnp.tanh(batch @ params).mean()

    slices = jax.sharding.Mesh(np.array(jax.devices()[:2]), "data")
    batch = jax.device_put(normal(8, 256), jax.NamedSharding(slices, P("data")))
    params, plain = normal(256, 512) / 16, jax.jit(jax.value_and_grad(loss))
    with jax.set_mesh(slices):
        priced = schedc.price(plain.lower(params, batch).compile(), Topology.tpu("v5e:1x1", 2))
        call = max(priced.collectives, key=lambda op: op.seconds).advice.best.call
        assert call.startswith("schedc.jax.value_and_grad(loss, 'data'")
        found = jax.jit(pasted(call, "loss, param_specs")(loss, P()))(params, batch)
        for ours, theirs in zip(found, plain(params, batch), strict=True):
            assert_close(np.ravel(ours), np.ravel(theirs), 0.02)


def test_the_offer_for_a_tuple_counts_the_copies_round_its_kernel():
    shapes, grid = [(2048, 2048), (8, 128), (2048, 6144)], Topology.tpu("v5e:2x2")
    arrays = ", ".join(f"bf16[{a},{b}]" for a, b in shapes)
    line = f"%t = ({arrays}) all-reduce(%x, %x, %x), {GLOBAL}, to_apply=%sum"
    (op,) = schedc.price(module(line, header="num_partitions=4"), grid).collectives
    made = schedc.compile([schedc.AllReduce(s, "bfloat16") for s in shapes], grid, backend="pallas")
    assert op.advice.dense.seconds == pytest.approx(made.estimate().seconds, rel=0.1)
