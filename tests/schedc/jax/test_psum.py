"""The stand-ins against `jax.lax`: the same values, types and replication."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType
from meshes import mesh_of, normal, on_rows

import schedc.jax

pytestmark = pytest.mark.usefixtures("quick_code")

psum = partial(schedc.jax.psum, algorithm="torus")
pmean = partial(schedc.jax.pmean, algorithm="torus")
psum_scatter = partial(schedc.jax.psum_scatter, algorithm="torus")
all_gather = partial(schedc.jax.all_gather, algorithm="torus")
THEIRS = {psum: lax.psum, pmean: lax.pmean, psum_scatter: lax.psum_scatter}
THEIRS[all_gather] = lax.all_gather

checks = pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=pytest.mark.slow)])


def assert_close(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        inexact = jnp.issubdtype(a.dtype, jnp.inexact)
        tolerance = max(1e-5, float(jnp.finfo(a.dtype).eps)) if inexact else 0
        a, b = (np.asarray(v).astype("complex128") for v in (a, b))
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * np.abs(b).max(initial=0))


def assert_stands_in(case, check_vma, ours=psum, x=None, shape=None):
    """`case(collective, x)` gives the same with ours as with JAX's, and of the same type."""
    mesh = mesh_of(**(shape or {"x": 3}))
    x = normal(mesh.size, 6) if x is None else x
    types = []

    def both(x):
        results = case(ours, x), case(THEIRS[ours], x)
        types.extend(jax.tree.map(jax.typeof, result) for result in results)
        return jax.tree.map(jnp.asarray, results)

    assert_close(*on_rows(both, mesh, check_vma=check_vma)(x))
    assert types[0] == types[1]


def loss(f, x):
    return jnp.sin(f(x * x, "x")).sum()


def with_scan(f, x):
    return lax.scan(lambda total, row: (total + f(row, "x"), None), jnp.zeros(3), x.reshape(2, 3))[
        0
    ]


CASES = {
    "plain": lambda f, x: f(x, "x"),
    "scalar": lambda f, x: f(x[0], "x"),
    "list of axes": lambda f, x: f(x, ["x"]),
    "grad": lambda f, x: jax.grad(partial(loss, f))(x),
    "second-order grad": lambda f, x: jax.grad(lambda v: jax.grad(partial(loss, f))(v)[0])(x),
    "hessian": lambda f, x: jax.hessian(partial(loss, f))(x),
    "jvp": lambda f, x: jax.jvp(lambda v: f(v, "x"), (x,), (x * x,)),
    "transpose": lambda f, x: jax.linear_transpose(lambda v: f(v, "x"), x)(lax.psum(x, "x")),
    "remat": lambda f, x: jax.grad(jax.checkpoint(partial(loss, f)))(x),
    "vmap": lambda f, x: jax.vmap(lambda v: f(v, "x"), 1, 1)(x.reshape(2, 3)),
    "scan": with_scan,
    "grad of scan": lambda f, x: jax.grad(lambda v: jnp.sin(with_scan(f, v)).sum())(x),
    "cond": lambda f, x: lax.cond(
        lax.pmax(x[0], "x") > -9, lambda: f(x, "x"), lambda: jnp.zeros(6)
    ),
    "jit": lambda f, x: jax.jit(lambda v: f(v, "x"))(x),
    "pytree": lambda f, x: f({"a": x, "b": [x.reshape(2, 3), None, x > 0, 2.5], "c": ()}, "x"),
    "grad of pytree": lambda f, x: jax.grad(lambda v: jnp.sin(f((v, v > 0, v), "x")[0]).sum())(x),
    "replicated input": lambda f, x: f(lax.pmax(x, "x"), "x"),
    "weak type": lambda f, x: f(jnp.where(x > 0, 1.0, 2.0), "x"),
    "empty": lambda f, x: f((x[:0], x), "x"),
    "empty tree": lambda f, x: f({}, "x"),
    "no axes": lambda f, x: f(x, ()),
    "constants": lambda f, x: f((1, np.ones(2, "float32")), "x"),
}


@checks
@pytest.mark.parametrize("case", CASES)
def test_psum_stands_in(case, check_vma):
    assert_stands_in(CASES[case], check_vma)


@checks
@pytest.mark.parametrize("case", ["plain", "grad", "jvp", "pytree", "no axes", "constants"])
def test_pmean_stands_in(case, check_vma):
    assert_stands_in(CASES[case], check_vma, pmean)


@pytest.mark.parametrize("ours", [psum, pmean], ids=["psum", "pmean"])
def test_every_type_comes_back_as_from_lax(ours):
    types = "bfloat16", "float16", "complex64", "int8", "uint8", "int32", "uint32", "bool"
    x = np.abs(normal(3, 6)) * 40
    assert_stands_in(
        lambda f, x: f([x.astype(t) for t in (*types, "float8_e5m2")], "x"), True, ours, x
    )


def test_64_bit_types_work_with_x64():
    with jax.enable_x64():
        x = normal(3, 6).astype("float64") * 2**40
        assert_stands_in(lambda f, x: f([x, x.astype("int64")], "x"), True, pmean, x)


@checks
@pytest.mark.parametrize("axes", ["x", "y", "one", ("x", "y"), ("y", "x"), ("y", "one", "x")])
def test_axes_in_any_order_and_of_any_length(axes, check_vma):
    def case(f, x):
        # Leaves that vary along different axes must not share a bucket.
        apart = (lax.pmax(x, "y"), lax.pmax(x, "x")) if isinstance(axes, str) else ()
        return f((x, *apart), axes)

    assert_stands_in(case, check_vma, psum, None, {"x": 3, "one": 1, "y": 2})


@pytest.mark.parametrize(
    ("axes", "check_vma"),
    [(("y", "x"), True), pytest.param(("x", "y"), True, marks=pytest.mark.slow), ("y", False)],
    ids=str,
)
@pytest.mark.parametrize(
    ("ours", "options"),
    [
        (psum_scatter, {"tiled": True}),
        (psum_scatter, {"tiled": True, "scatter_dimension": 1}),
        (all_gather, {"axis": 1}),
        (all_gather, {"tiled": True, "axis": -1, "to": "invarying"}),
    ],
)
def test_scatter_and_gather_order_members_as_lax_does(ours, options, axes, check_vma):
    def case(f, x):
        tree = x, x.astype("int32")
        return f(tree, axes, **options), jax.grad(lambda v: (f(v, axes, **options) ** 2).sum())(x)

    assert_stands_in(case, check_vma, ours, normal(6, 6, 12) * 9, {"x": 3, "y": 2})


def test_an_untiled_scatter_drops_the_dimension():
    assert_stands_in(lambda f, x: f(x.reshape(2, 3), "x", scatter_dimension=1), True, psum_scatter)


def test_a_sum_of_python_numbers_stays_static():
    sizes = []
    on_rows(lambda x: sizes.append(psum(1, "x")) or x, mesh_of(x=3))(normal(3, 1))
    assert sizes == [3]
    assert not isinstance(sizes[0], jax.core.Tracer)


@checks
def test_eager_and_differentiated_from_outside(check_vma):
    def total(f, x):
        specs = {"in_specs": P("x"), "out_specs": P(), "check_vma": check_vma}
        return jnp.sin(jax.shard_map(lambda v: f(v, "x"), mesh=mesh_of(x=2), **specs)(x)).sum()

    x = normal(2, 6)
    assert_close(*(jax.value_and_grad(partial(total, f))(x) for f in (psum, lax.psum)))


@pytest.mark.parametrize("axes", ["i", ("i", "j"), ("j", "x", "i")])
@pytest.mark.parametrize("algorithm", ["ring", pytest.param("naive", marks=pytest.mark.slow)])
def test_axes_of_vmap(axes, algorithm):
    def case(f, x):
        f = partial(schedc.jax.psum, algorithm=algorithm) if f is psum else f
        return jax.vmap(jax.vmap(lambda v: f(v, axes), axis_name="j"), axis_name="i")(x)

    assert_stands_in(case, False, psum, normal(2, 3, 2, 4), {"x": 2})


def test_vmap_and_pmap_need_no_mesh():
    x, line = normal(4, 9), schedc.Topology.torus((4,), wrap=False)
    expected = jnp.broadcast_to(x.sum(0), x.shape)
    assert_close(jax.vmap(lambda v: psum(v, "i", line), axis_name="i")(x), expected)
    assert_close(jax.pmap(lambda v: psum(v, "i"), axis_name="i")(x), expected)


@checks
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("manual", [{"x"}, {"x", "y"}], ids=["partly manual", "manual"])
@pytest.mark.parametrize("ours", [psum, all_gather], ids=["sum", "gather"])
def test_every_kind_of_mesh(ours, manual, kind, check_vma):
    mesh = mesh_of((kind, kind), x=2, y=2)
    x = jax.device_put(normal(8, 6), jax.NamedSharding(mesh, P("x", "y")))
    spec, types = P("x", "y") if "y" in manual else P("x"), []
    options = {} if ours is psum else {"tiled": True}

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec, axis_names=manual, check_vma=check_vma)
    def both(v):
        results = ours(v, "x", **options), THEIRS[ours](v, "x", **options)
        types.extend(map(jax.typeof, results))
        return results

    assert_close(*both(x))
    assert types[0] == types[1]


def test_bfloat16_is_as_accurate_as_with_lax():
    x = jnp.asarray(normal(8, 4096), "bfloat16")
    exact = np.asarray(x, "float64").sum(0)
    both = on_rows(
        lambda v: (schedc.jax.psum(v, "x", None, "ring"), lax.psum(v, "x")), mesh_of(x=8)
    )
    ours, theirs = (np.linalg.norm(np.asarray(y[0], "float64") - exact) for y in both(x))
    assert ours <= 1.01 * theirs


@pytest.mark.parametrize("algorithm", ["auto", "ring"])
def test_a_float16_mean_that_fits_does_not_overflow(algorithm):
    mean = on_rows(lambda v: schedc.jax.pmean(v, "x", algorithm=algorithm), mesh_of(x=8), P())
    assert mean(np.full((8, 3), 10000, "float16")).tolist() == [10000] * 3
