"""What runs: buckets, compression, the cache, and when XLA's collective is left in place."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from meshes import collectives, mesh_of, normal, on_rows, opcodes
from sweeps import sweep

import schedc
from schedc import AllReduce, SchedcError, Topology
from schedc.cost import xla
from schedc.ir.codec import REGISTRY
from schedc.jax import all_gather, local_grad, local_value_and_grad, psum, psum_scatter

PERMUTES = {"collective-permute"}


def relative_error(found, exact):
    return np.linalg.norm(np.asarray(found) - exact) / np.linalg.norm(exact)


@sweep("compression", [None, "int8"])
def test_fifty_leaves_take_no_more_collectives_than_one(compression):
    total = on_rows(lambda t: psum(t, "x", None, "torus", compression), mesh_of(x=4), P())
    leaves = [normal(4, 300 + i % 3, seed=i) for i in range(50)]
    one = collectives(total, normal(4, 50 * 384))
    assert 0 < len(collectives(total, leaves)) <= len(one)
    for found, x in zip(total(leaves), leaves, strict=True):
        assert relative_error(found, x.sum(0)) < (0.03 if compression else 1e-6)


def test_int8_sends_bytes_and_replicas_agree():
    total = on_rows(lambda x: psum(x, "x", compression="int8"), mesh_of(x=4))
    x = normal(4, 8192)
    assert {result.split("[")[0] for _, result in collectives(total, x)} <= {"u8", "s8"}
    found = np.asarray(total(x))
    assert (found == found[0]).all()
    assert 0.003 < relative_error(found[0], x.sum(0)) < 0.012


def test_only_floats_are_compressed():
    x = normal(4, 2048)
    tree = {"float": x, "count": (x * 1e6).astype("int32"), "complex": x * (1 + 2j), "flag": x > 0}
    found = on_rows(lambda t: psum(t, "x", compression="int4"), mesh_of(x=4), P())(tree)
    np.testing.assert_array_equal(found["count"], tree["count"].sum(0))
    np.testing.assert_array_equal(found["flag"], tree["flag"].sum(0))
    assert relative_error(found["complex"], tree["complex"].sum(0)) < 1e-6
    assert 0.01 < relative_error(found["float"], x.sum(0)) < 0.3


def test_a_compressed_scatter_and_gather_make_a_sum():
    def total(x):
        options = {"compression": "int8", "tiled": True}
        return all_gather(psum_scatter(x, ("y", "x"), **options), ("y", "x"), **options)

    x = normal(4, 2048)
    assert 0.003 < relative_error(on_rows(total, mesh_of(x=2, y=2))(x)[3], x.sum(0)) < 0.015


def test_the_derivative_of_a_compressed_sum_is_that_of_the_exact_one():
    def slope(f, x):
        return jax.grad(lambda v: (f(v, "x") * jnp.arange(1024)).sum())(x)

    ours = partial(psum, compression="int4")
    found = on_rows(lambda x: (slope(ours, x), slope(lax.psum, x)), mesh_of(x=2))(normal(2, 1024))
    np.testing.assert_array_equal(*found)


def test_an_overflow_on_one_chip_shows_on_all():
    x = normal(4, 2048)
    x[2, 700] = np.inf
    found = on_rows(lambda v: psum(v, "x", compression="int8"), mesh_of(x=4))(x)
    assert not np.isfinite(found[:, 700]).any()


def test_a_schedule_is_compiled_once(monkeypatch):
    compiled, compile_ = [], schedc.compiler.compile_request
    monkeypatch.setattr(
        schedc.compiler, "compile_request", lambda *a, **k: compiled.append(a) or compile_(*a, **k)
    )
    for _ in range(2):
        twice = on_rows(lambda x: psum(psum(x, "x", None, "ring"), "x", None, "ring"), mesh_of(x=2))
        twice.lower(normal(2, 1237))
    assert len(compiled) == 1


def unit():
    return 1.0


@dataclass(frozen=True)
class Rounded(schedc.codecs.Codec):
    name = "rounded"

    def encode(self, xp, x, noise):
        return xp.rint(x / unit()).astype("uint8")

    def decode(self, xp, payload, length):
        return payload.astype("float32") * unit()


def test_a_codecs_helper_may_be_defined_anew(monkeypatch):
    monkeypatch.setitem(REGISTRY, "rounded", Rounded)
    mesh, x = mesh_of(x=2), np.full((2, 2048), 1.25, "float32")

    def means():
        options = {"compression": Rounded(), "mesh": mesh}
        tx = schedc.optax.replica_mean("x", **options)
        return [
            on_rows(lambda v: schedc.jax.pmean(v, "x", compression=Rounded()), mesh, P())(x),
            schedc.jax.replica_mean(x, "x", **options),
            tx.update(x, tx.init(x[0]))[0],
        ]

    def quarter():
        return 0.25

    np.testing.assert_array_equal(means(), 1)
    monkeypatch.setitem(globals(), "unit", quarter)
    np.testing.assert_array_equal(means(), 1.25)


@pytest.mark.parametrize(
    ("topology", "elements", "expected"),
    [
        (None, 2**22, {"all-reduce"}),
        (Topology.tpu("v5p:4x4x4"), 2**24, {"all-reduce"}),
        (Topology.tpu("v5e:2x4"), 16, {"all-reduce"}),
        (Topology.torus((2, 4), bandwidth=(1e9, 90e9), hbm=1e9), 2**22, {"all-reduce"}),
        (Topology.torus((2, 4), bandwidth=(1e9, 90e9)), 2**22, PERMUTES),
        (Topology.torus((2, 4)).without_links([(0, 1)]), 16, PERMUTES),
    ],
    ids=["unknown", "at the bound", "small", "slow memory", "a slow axis", "a failed link"],
)
def test_auto_leaves_a_dense_sum_to_xla_unless_it_gains(topology, elements, expected):
    chips = topology.size if topology else 8
    total = on_rows(lambda x: psum(x, "data", topology), mesh_of(data=chips))
    text = total.lower(jax.ShapeDtypeStruct((chips, elements), "float32")).as_text()
    found = re.findall(r"stablehlo\.(all_reduce|collective_permute)", text)
    assert {name.replace("_", "-") for name in found} == expected


def test_xla_is_modelled_at_the_bandwidth_bound_on_a_cube():
    cube, payload = Topology.torus((4, 4, 4), latency=0, hbm=1e12), 2**26
    bound = 2 * 63 / (64 * 6) * payload / 90e9
    seconds = xla.of_specs([AllReduce((payload // 4,))], cube).seconds
    assert seconds == pytest.approx(bound + 2 * payload / 1e12)


def loss(weights, bias, x):
    return jnp.square(x @ weights + bias).sum(), x.sum()


@pytest.mark.parametrize("check_vma", [True, False])
def test_local_gradients_stay_on_their_chip(check_vma):
    weights, x = normal(5), normal(4, 5, seed=1)

    def step(weights, bias, x):
        (value, _), both = local_value_and_grad(loss, "x", (0, 1), has_aux=True)(weights, bias, x)
        alone, _ = local_grad(loss, "x", argnums=-2, has_aux=True)(weights, bias, x)
        return jax.tree.map(lambda v: v[None], (value, *both, alone))

    specs = {"in_specs": (P(), P(), P("x")), "out_specs": P("x"), "check_vma": check_vma}
    jitted = jax.jit(jax.shard_map(step, mesh=mesh_of(x=4), **specs))
    inner = x @ weights + 1
    expected = inner**2, 2 * inner[:, None] * x, 2 * inner, 2 * inner
    for found, exact in zip(jitted(weights, 1.0, x), expected, strict=True):
        np.testing.assert_allclose(found, exact, rtol=1e-4)
    assert not opcodes(jitted, weights, 1.0, x)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        *[
            (partial(psum, axis_name="x", compression=codec), r"state.*schedc\.optax\.all_reduce")
            for codec in ("topk", "sign", "powersgd", "qsgd", "terngrad")
        ],
        (lambda x: psum(x, "xx"), "axis 'xx' is not bound.*did you mean 'x'"),
        (lambda x: psum(x, ("x", "x")), "twice"),
        (lambda x: psum(x, 0), "a name or a tuple"),
        (lambda x: psum(x, "x", algorithm="tours"), "did you mean 'torus'"),
        (lambda x: psum(x, "x", compression="int7"), "unknown codec"),
        (lambda x: psum(x, "x", 8), "must be a Topology"),
        (lambda x: psum(x, "x", Topology.torus((3,))), "has 3 chips, but the mesh has 4"),
        (lambda x: psum(x, "x", compress_axes="x"), "needs compression"),
        (lambda x: psum_scatter(x, "x", tiled=True), "a multiple of 4 long"),
        (lambda x: psum_scatter(x, "x"), "must be 4 long"),
        (lambda x: psum_scatter(x[0], "x"), "not among 0 dimensions"),
        (lambda x: all_gather(x, "x", axis=2), "not among 2 dimensions"),
        (lambda x: all_gather(x, "x", to="invariant"), "did you mean 'invarying'"),
        (lambda x: local_grad(jnp.sum, "data")(x), "not bound"),
    ],
)
def test_bad_arguments_are_refused_with_the_way_out(call, words):
    with pytest.raises(SchedcError, match=words):
        on_rows(call, mesh_of(x=4))(normal(4, 6))


def test_tracing_in_threads_leaves_the_warning_filters_alone():
    total = on_rows(lambda x: psum(x, "x", compression="int8"), mesh_of(x=2))
    before = list(warnings.filters)
    with ThreadPoolExecutor(3) as pool:
        texts = pool.map(lambda n: total.lower(normal(2, 4099 * n)).as_text(), (1, 2, 3))
    assert all("collective_permute" in text for text in texts)
    assert warnings.filters == before
