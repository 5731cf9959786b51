"""Functions written with `ppermute` and XLA's collectives."""

import subprocess
import sys
from functools import partial

import handwritten
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import z3
from handwritten import butterfly, halving_doubling, line, onward, ring
from jax import lax

import schedc
from schedc import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    ReduceScatter,
    Topology,
    verify_function,
)
from schedc.cost import xla

GRID = jax.sharding.AbstractMesh((2, 4), ("x", "y"))
SUM = AllReduce((64,))


def line_at(source):
    path, number = source.rsplit(":", 1)
    with open(path) as file:
        return path, file.readlines()[int(number) - 1]


def run(function, inputs):
    mesh, rows = jax.sharding.Mesh(jax.devices()[: len(inputs)], ("x",)), jax.P("x")
    mapped = jax.shard_map(lambda x: function(x[0])[None], mesh=mesh, in_specs=rows, out_specs=rows)
    return np.asarray(jax.jit(mapped)(inputs))


@pytest.mark.parametrize("function", [ring, butterfly, halving_doubling])
def test_right_ones_are_proved_and_another_solver_can_check_that(function):
    verdict = verify_function(function, SUM, line(8))
    assert (verdict.status, verdict.identical, verdict.approximate) == ("proved", True, False)
    solver = z3.Solver()
    solver.from_string(verdict.obligations[0].smtlib)
    assert solver.check() == z3.unsat


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        *((ring, f) for f in ("wrong chunk", "narrow", "overwrites", "backwards", "short")),
        *((butterfly, f) for f in ("skips", "repeats", "same bit", "max")),
        *((halving_doubling, f) for f in ("wrong half", "wrong bit")),
    ],
)
def test_a_fault_is_refuted_at_an_element_that_is_wrong_in_jax(function, fault):
    found = verify_function(partial(function, fault=fault), SUM, line(8)).counterexample
    inputs = np.random.default_rng(0).integers(1000, 9999, (8, 64)).astype("float32")
    outputs = run(partial(function, fault=fault), inputs)
    assert found.kind == "wrong result"
    assert outputs[found.chip, found.element] != inputs.sum(axis=0)[found.element]
    assert line_at(found.source)[0] == handwritten.__file__
    assert found.source in found.message


def test_a_counterexample_names_the_chips_and_the_line():
    skips = verify_function(partial(butterfly, fault="skips"), SUM, line(8)).counterexample
    assert (skips.chip, skips.missing, skips.repeated) == (0, [4, 5, 6, 7], [])
    assert "x + across(x, bit)" in line_at(skips.source)[1]
    twice = verify_function(partial(butterfly, fault="same bit"), SUM, line(8)).counterexample
    assert (twice.missing, twice.repeated) == ([4, 5, 6, 7], [0, 1, 2, 3])


def by_ring(x, combine=jnp.add):
    total = x
    for _ in range(lax.axis_size("x") - 1):
        x = onward(x)
        total = combine(total, x)
    return total


def from_root(x, root):
    return lax.psum(jnp.where(lax.axis_index("y") == root, x, 0), "y")


def gathered_by_scan(x):
    _, parts = lax.scan(lambda x, _: (onward(x, -1), x), x, length=lax.axis_size("x"))
    return jnp.roll(parts, lax.axis_index("x"), axis=0).reshape(-1, *x.shape[1:])


def gathered_by_sum(x):
    n = lax.axis_size("x")
    return lax.psum(jnp.zeros((n, *x.shape)).at[lax.axis_index("x")].set(x), "x").reshape(-1, 3)


def doubled_unless_finite(x):
    return jnp.where(jnp.isfinite(x), x, x + x)


RIGHT = [
    (lambda x: lax.psum(x, ("x", "y")), AllReduce((5,), "int64")),
    (lambda x: lax.psum(lax.psum(x, "y"), "x"), AllReduce((), "complex64")),
    (lambda x: lax.pmean(x, "y"), AllReduce((5,), "int32", op="mean", axes="y")),
    (lambda x: lax.psum(x, "y") * 0.25, AllReduce((5,), op="mean", axes="y")),
    (lambda x: lax.pmax(x, "x"), AllReduce((5,), op="max", axes="x")),
    (lambda x: lax.all_gather(x, "y").prod(axis=0), AllReduce((5,), op="prod", axes="y")),
    (lambda x: lax.psum(x, "y"), AllReduce((5,), "bool", axes="y")),
    (lambda x: by_ring(x, jnp.minimum), AllReduce((5,), "bool", op="min", axes="x")),
    (lambda x: lax.psum_scatter(x, "y", tiled=True), ReduceScatter((8, 3), axes="y")),
    (lambda x: lax.all_gather(x, ("y", "x"), tiled=True), AllGather((2, 3), axes=("y", "x"))),
    (lambda x: lax.all_to_all(x, "y", 0, 0, tiled=True), AllToAll((8, 3), axes="y")),
    (partial(from_root, root=2), Broadcast((5,), root=2, axes="y")),
    (lambda x: lax.psum(doubled_unless_finite(x / 3), "y") * 3, AllReduce((5,), axes="y")),
    (gathered_by_scan, AllGather((2, 3), axes="x")),
    (gathered_by_sum, AllGather((2, 3), axes="x")),
    (
        lambda x: lax.psum(x.astype("float32"), "y").astype(x.dtype),
        AllReduce((5,), "bf16", axes="y"),
    ),
    (lambda xs: lax.psum(xs, "x"), [AllReduce((5,), axes="x"), AllReduce((0, 2), axes="x")]),
]
WRONG = [
    (lambda x: lax.psum(x, "y"), AllReduce((5,)), "lacks the contribution of chips 4-7"),
    (lambda x: lax.psum(x, ("x", "y")), AllReduce((5,), axes="y"), "holds element 0 of chip"),
    (lambda x: lax.psum(x, "y") / 8, AllReduce((5,), op="mean", axes="y"), "1/2 times"),
    (lambda x: lax.psum(x, "x") + 1, AllReduce((5,), axes="x"), "the constant 1.0"),
    (lambda x: lax.psum(x, "x")[::-1], AllReduce((5,), axes="x"), "holds element 4"),
    (lambda x: lax.pmin(x, "x"), AllReduce((5,), op="max", axes="x"), "combined by min"),
    (lambda x: jnp.maximum(lax.pmax(x, "x"), 0), AllReduce((5,), op="max", axes="x"), "constant 0"),
    (
        lambda x: lax.psum(x, "x"),
        AllReduce((5,), "bf16", axes="x", accumulate="f32"),
        "in bfloat16",
    ),
    (lambda x: lax.psum(x.astype("int32"), "x") * 1.0, AllReduce((5,), axes="x"), "in int32"),
    (lambda x: lax.all_gather(x, ("y", "x"), tiled=True), AllGather((2,)), "chip 4's input"),
    (lambda x: lax.all_gather(x, "x"), AllGather((2,), axes="x"), "should get float32[4]"),
    (lambda x: (x, x), AllReduce((2,), axes=()), "gives (float32[2], float32[2])"),
    (partial(from_root, root=1), Broadcast((5,), root=2, axes="y"), "chip 2"),
    (
        lambda x: lax.psum(x, "x") + 0 * lax.empty((5,), "float32"),
        AllReduce((5,), axes="x"),
        "nothing was written",
    ),
]


@pytest.mark.parametrize(("function", "spec"), RIGHT)
def test_every_collective_and_reduction(function, spec):
    verdict = verify_function(function, spec, GRID)
    assert verdict, verdict


@pytest.mark.parametrize(("function", "spec", "words"), WRONG)
def test_what_is_wrong_is_said(function, spec, words):
    assert words in verify_function(function, spec, GRID).counterexample.message


def test_sums_in_different_orders_are_right_but_not_identical():
    verdict = verify_function(by_ring, SUM, line(3))
    assert (verdict.status, verdict.identical) == ("proved", False)


def total(x):
    return lax.psum(x, "x")


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: total(jnp.sin(x)), "`sin` is not followed"),
        (lambda x: total(x) + 0 * jnp.exp(x), "`exp` is not followed"),
        (lambda x: lax.cond(x[0] > 0, total, total, x), "a branch depends on data"),
        (
            lambda x: lax.fori_loop(0, x[0].astype(int), lambda _, y: -y, total(x)),
            "depends on data",
        ),
        (lambda x: lax.dynamic_slice(total(x), [x[0].astype(int)], [64]), "depends on data"),
        (lambda x: total(jnp.where(x == 12345, 0, x)), "a select depends on data"),
        (lambda x: total(jnp.where(jnp.isfinite(x), x, 0)), "a value's bits"),
        (lambda x: total(jnp.where(jnp.isfinite(x), x, x - x)), "a select depends on data"),
        (lambda x: total(x.view("int32")).view("float32"), "a value's bits"),
        (lambda x: total(x) + onward(x) - onward(x), "cancels"),
        (lambda x: total(x) + 2.0**60 - 2.0**60, "no input was found"),
        (lambda x: total(x) if x[0] > 0 else x, "Python's own control"),
        (lambda x: lax.cond(lax.axis_index("x") > 0, onward, lambda y: y, x), "only some chips"),
        (lambda x: jax.pure_callback(np.copy, jax.typeof(x), total(x)), "`pure_callback`"),
    ],
)
def test_what_cannot_be_followed_is_unknown(function, words):
    verdict = verify_function(function, SUM, line(4))
    assert verdict.status == "unknown"
    assert words in verdict.notes[0]


def test_a_clamp_that_xla_may_lose_is_not_relied_on():
    """Under jit on JAX 0.10, the second slice of `nested` starts at element 3."""

    def clamped(x):
        return lax.dynamic_slice(x, [3 + 0 * lax.axis_index("x")], [64])

    def nested(x):
        return clamped(lax.dynamic_slice(jnp.tile(x, 3), [64 * (lax.axis_index("x") % 2)], [64]))

    assert verify_function(lambda x: clamped(total(x)), SUM, line(4)).status == "unknown"
    assert "may not clamp" in verify_function(lambda x: nested(total(x)), SUM, line(4)).notes[0]
    assert verify_function(nested, SUM, line(4)).status == "refuted"


def test_a_ppermute_over_axes_out_of_order_is_unknown():
    def swapped(x):
        return lax.ppermute(x, ("y", "x"), [(i, i) for i in range(8)])

    assert "mesh's order" in str(verify_function(swapped, AllReduce((4,), axes=()), GRID))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("fault", [None, "backwards"])
def test_a_terabyte_costs_no_more_than_its_tables(axis, fault):
    function = partial(ring, axis=axis, fault=fault)
    verdict = verify_function(function, AllReduce((2**19 + 8, 2**19 + 24)), line(8), timeout=60)
    assert verdict.status == ("refuted" if fault else "proved")


def in_tile_order(x, back=(0, 2, 1, 3)):
    rows, columns = x.shape[0] // 8, x.shape[1] // 128
    tiles = x.reshape(rows, 8, columns, 128).transpose(0, 2, 1, 3).ravel()
    summed = ring(jnp.pad(tiles, (0, 4000)))[: x.size]
    return summed.reshape(rows, columns, 8, 128).transpose(back).reshape(x.shape)


def test_a_layout_is_followed_there_and_back():
    spec = AllReduce((2**15, 2**14))
    assert verify_function(in_tile_order, spec, line(4), timeout=60)
    wrong = verify_function(partial(in_tile_order, back=(0, 1, 2, 3)), spec, line(4), timeout=60)
    assert "holds element" in wrong.counterexample.message


def test_one_wrong_element_in_a_billion_is_found():
    def almost(x):
        spoiled = (lax.iota("int32", x.size) == 987_654_321) & (lax.axis_index("x") == 2)
        return total(jnp.where(spoiled, 0, x))

    found = verify_function(almost, AllReduce((10**9,)), line(4)).counterexample
    assert (found.element, found.missing) == (987_654_321, [2])


def test_limits_give_unknown():
    def long(x, passes):
        return lax.fori_loop(0, passes(), lambda _, y: onward(y), total(x))

    for passes in lambda: 4 * 10**8, lambda: 4 * 10**8 + 0 * lax.axis_size("x") * jnp.int32(1):
        assert (
            "limit"
            in verify_function(partial(long, passes=passes), SUM, line(4), timeout=20).notes[0]
        )
    assert "limit of 1,024" in verify_function(total, SUM, line(2048)).notes[0]
    assert "timed out" in verify_function(ring, SUM, line(4), timeout=0).notes[0]


def test_links_are_checked_and_priced():
    topology, spec = Topology.torus((8,), bandwidth=1e9, latency=1e-6), AllReduce((8000,))
    verdict = verify_function(ring, spec, line(8), topology=topology)
    assert verdict.seconds == pytest.approx(14 * (1e-6 + 4000 / 1e9))
    assert verify_function(ring, spec, line(8)).seconds is None
    broken = verify_function(ring, spec, line(8), topology=topology.without_links([(2, 3)]))
    assert (broken.counterexample.kind, broken.counterexample.link) == ("missing link", (2, 3))
    assert "ppermute" in line_at(broken.counterexample.source)[1]
    far = verify_function(butterfly, spec, line(8), topology=topology)
    assert far.counterexample.kind == "missing link"
    routed = verify_function(butterfly, spec, line(8), topology=topology, routed=True)
    direct = verify_function(
        butterfly, spec, line(8), topology=Topology.torus((2, 2, 2), bandwidth=1e9)
    )
    assert routed.seconds > direct.seconds > 3 * 32000 / 2e9


def test_xlas_own_collective_is_priced_as_xlas():
    topology, spec = Topology.torus((2, 4)), AllReduce((2**20,))
    verdict = verify_function(lambda x: lax.psum(x, ("x", "y")), spec, GRID, topology=topology)
    assert verdict.seconds == pytest.approx(xla.of_specs([spec], topology).seconds)


def test_a_real_mesh_will_do():
    assert verify_function(ring, SUM, jax.make_mesh((4,), ("x",)))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"fn": 3}, "fn must be a function"),
        ({"spec": "all_reduce"}, "spec must be a Spec"),
        ({"spec": []}, "at least one"),
        ({"spec": AllReduce((4,), axes="w")}, "axis 'w'"),
        ({"spec": ReduceScatter((6,))}, "do not divide"),
        ({"mesh": (4,)}, "mesh must be a JAX mesh"),
        ({"topology": Topology.torus((3,))}, "4 devices"),
        ({"timeout": -1}, "timeout"),
        ({"in_order": "yes"}, "in_order"),
        ({"fn": lambda x: lax.psum(x, "w")}, "the function fails on one chip's float32"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(schedc.SchedcError, match=words):
        verify_function(**{"fn": total, "spec": SUM, "mesh": line(4), **arguments})


def test_importing_schedc_imports_neither_jax_nor_z3():
    code = "import sys, schedc; schedc.verify_function; assert not {'jax', 'z3'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_proof_without_kernels_needs_neither_pallas_nor_a_backend():
    code = """import sys, jax, schedc
mesh = jax.sharding.AbstractMesh((8,), ("x",))
assert schedc.verify_function(lambda x: jax.lax.psum(x, "x"), schedc.AllReduce((4,)), mesh)
assert "jax.experimental.pallas" not in sys.modules
jax.config.update("jax_num_cpu_devices", 3)  # Too late, once there is a backend.
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_sum_may_not_be_narrowed_before_it_is_divided():
    spec = AllReduce((1,), "float16", op="mean", accumulate="float32")
    assert verify_function(
        lambda x: (total(x.astype("float32")) / 4).astype(x.dtype), spec, line(4)
    )
    early = verify_function(lambda x: total(x.astype("float32")).astype(x.dtype) / 4, spec, line(4))
    assert "through float16" in early.counterexample.message


def test_zero_times_a_float_is_not_zero():
    def masked(x):
        return total(x * (lax.axis_index("x") == 0))

    assert "NaN" in verify_function(masked, Broadcast((4,)), line(4)).notes[0]
    assert verify_function(masked, Broadcast((4,), "int32"), line(4))


def test_a_ppermute_to_a_member_that_is_not_there():
    def past(x):
        return total(lax.ppermute(x, "x", [(i, i + 1) for i in range(4)]))

    assert "member 4 of 4" in verify_function(past, SUM, line(4)).counterexample.message


@pytest.mark.parametrize("perm", [[(0,), (1,), (1,), (0,)], [(0, 1.5), (1, 0)]])
def test_a_ppermute_needs_pairs_of_whole_numbers(perm):
    verdict = verify_function(lambda x: x + lax.ppermute(x, "x", perm), SUM, line(2))
    assert "no two members" in verdict.counterexample.message


def me():
    return lax.axis_index("x")


def own_shard(x):
    return lax.dynamic_slice(total(x), (2 * me(),), (2,))


@pytest.mark.parametrize(
    ("function", "spec"),
    [
        (
            lambda x: lax.dynamic_slice(total(x), [jnp.ceil(me() * 14 / 7).astype(int)], [2]),
            ReduceScatter((8,)),
        ),
        (lambda x: own_shard(x).at[me() + 2].set(0), ReduceScatter((8,))),
        (
            lambda x: jnp.take(own_shard(x), jnp.array([0, 1]) * (me() + 1), mode="clip"),
            ReduceScatter((8,)),
        ),
        (lambda x: total((x * 2).astype("float32")) / 8, AllReduce((8,), "uint8", op="mean")),
        (
            lambda x: ((x * 2).astype(bool).astype(int) - x).astype(bool),
            AllGather((2,), "bool", axes=()),
        ),
    ],
)
def test_what_xla_rounds_wraps_or_clamps_otherwise_is_not_proved(function, spec):
    assert not verify_function(function, spec, line(4))


@pytest.mark.parametrize(
    "holds_in_numpy",
    [
        lambda me: (me + 1) * 2.0**-140 > 0,
        lambda me: (me + 1) * 2.0**-100 * 2.0**-40 > 0,
        lambda me: jnp.sign(me * -0.0).view("int32") == 0,
    ],
)
def test_nothing_is_steered_by_a_subnormal_number_or_the_sign_of_a_zero(holds_in_numpy):
    def function(x):
        return jnp.where(holds_in_numpy(lax.axis_index("x")), total(x), 0)

    assert verify_function(function, AllReduce((4,)), line(4)).status == "unknown"


def test_the_share_of_a_mean_is_not_rounded_on_its_way():
    def mean(x, dtype):
        share = 1 / (lax.axis_index("x") * 0 + 3).astype("float32")
        return total(x) * share.astype(dtype).astype("float32")

    spec = AllReduce((4,), op="mean")
    assert verify_function(partial(mean, dtype="float32"), spec, line(3))
    assert not verify_function(partial(mean, dtype="bfloat16"), spec, line(3))


def test_the_proof_holds_with_and_without_check_vma():
    def gradient(x):
        return jax.grad(lambda w: lax.pmean((w * x).sum(), "x"))(jnp.zeros(8))

    verdict = partial(verify_function, gradient, AllReduce((8,), op="mean"), line(4))
    found = [verdict(check_vma=setting).status for setting in (True, False, None)]
    assert found == ["proved", "refuted", "refuted"]


@pytest.mark.parametrize(("divisor", "identical"), [(2, True), (3, False)])
def test_a_product_that_xla_may_fuse_into_a_sum_is_not_identical(divisor, identical):
    def function(x):
        x = x / divisor
        return (x + onward(x)) * divisor

    verdict = verify_function(function, SUM, line(2))
    assert (verdict.status, verdict.identical) == ("proved", identical)


@pytest.mark.parametrize(
    ("dtype", "summed", "accumulate", "status"),
    [
        ("uint8", "uint8", None, "unknown"),
        ("int16", "int16", None, "unknown"),
        ("uint8", "uint8", "uint8", "proved"),
        ("uint8", "int16", None, "proved"),
        ("int8", "int32", None, "proved"),
        ("int32", "int32", None, "proved"),
    ],
)
def test_a_mean_of_short_integers_is_proved_only_with_room_for_their_sum(
    dtype, summed, accumulate, status
):
    spec = AllReduce((8,), dtype, op="mean", accumulate=accumulate)
    mesh = jax.sharding.AbstractMesh((4,), ("x",))
    verdict = schedc.verify_function(lambda x: lax.pmean(x.astype(summed), "x"), spec, mesh)
    assert verdict.status == status, verdict
