"""`verify_safe` and `verify_equivalent`, on functions of global arrays."""

import dataclasses
from functools import partial
from itertools import pairwise

import fused_mutants
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_programs
import z3
from fused_mutants import Slips, gather_matmul, matmul_scatter
from jax import lax
from jax.experimental import hijax
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.pallas import tpu as pltpu
from shell import ok, run

import schedc
from schedc import testing, verify_equivalent
from schedc.importers.jaxpr import equations, memory


def like(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


X, W = like(256, 512), like(512, 384)


def tiled(x, w, cuts=(0, 128, 200, 512)):
    return sum(x[:, a:b] @ w[a:b] for a, b in reversed(list(pairwise(cuts))))


def softmax_by_halves(x):
    top = jnp.maximum(x[:, :100].max(1), x[:, 100:].max(1))[:, None]
    parts = [jnp.exp(half - top) for half in jnp.split(x, 2, axis=1)]
    return jnp.concatenate(parts, 1) / (parts[0].sum(1) + parts[1].sum(1))[:, None]


def layer_by_tiles(x, w):
    hidden = (jnp.tanh(tiled(x, w[:, a : a + 128])) @ w.T[a : a + 128] for a in (256, 0, 128))
    return sum(hidden)


def noise():
    return lax.rng_uniform(0.0, 1.0, ())


def bf16(x):
    return x.astype("bfloat16").astype("float32")


EQUAL = [
    (tiled, jnp.matmul),
    (lambda x, w: x[:, ::2] @ w[::2] + x[:, 1::2] @ w[1::2], jnp.matmul),
    (lambda x, w: (w.T @ x.T).T, jnp.matmul),
    (lambda x, w: jnp.pad(x, ((0, 0), (0, 9))) @ jnp.pad(w, ((0, 9), (0, 0))), jnp.matmul),
    (lambda x, w: (x / 3) @ w + x @ (w + w), lambda x, w: x @ w * 7 / 3),
    (
        lambda x, w: jnp.einsum("ibk,bkj->bij", x.reshape(-1, 4, 128), w.reshape(4, 128, -1)).sum(
            0
        ),
        jnp.matmul,
    ),
    (lambda x, w: jax.nn.gelu(tiled(x, w)), lambda x, w: jax.nn.gelu(x @ w)),
    (lambda x, w: jnp.sort(tiled(x, w)), lambda x, w: jnp.sort(x @ w)),
    (lambda x, w: softmax_by_halves(x), lambda x, w: jax.nn.softmax(x)),
    (layer_by_tiles, lambda x, w: jnp.tanh(x @ w) @ w.T),
    (lambda x, w: tiled(bf16(x), w), lambda x, w: bf16(x) @ w),
    (lambda x, w: tiled(x, w).astype("bfloat16"), lambda x, w: (bf16(x) @ w).astype("bfloat16")),
]
UNEQUAL = [
    (lambda x, w: {"y": x @ w}, "gives {y: float32[256, 384]}, but"),
    (partial(tiled, cuts=(0, 128, 384)), "lacks the sum of x[0, 384:512] * w[384:512, 0]"),
    (lambda x, w: x @ w + x[:, :8] @ w[:8], "counts the sum of x[0, 0:8] * w[0:8, 0] twice"),
    (lambda x, w: jnp.roll(x, 128, 0) @ w, "holds the sum of x[128, 0:512] * w[0:512, 0]"),
    (lambda x, w: x @ w[::-1], "does not belong there"),
    (lambda x, w: jnp.maximum(x @ w, 0), "`max` of"),
    (lambda x, w: bf16(x) @ w, "rounded to bfloat16"),
    (lambda x, w: (x @ w).astype("int32").astype("float32"), "`cast` of"),
    (lambda x, w: (x @ w).at[200, 300].set(0), "result[200, 300]"),
    (lambda x, w: (x @ w).T, "gives float32[384, 256], but the reference float32[256, 384]"),
]


@pytest.mark.parametrize(("function", "reference"), EQUAL)
def test_the_tiling_of_a_matmul_leaves_no_trace(function, reference):
    verdict = verify_equivalent(function, reference, X, W)
    assert verdict, verdict


@pytest.mark.parametrize(("function", "words"), UNEQUAL)
def test_what_differs_from_the_reference_is_named(function, words):
    named = lambda x, w: function(x, w)  # noqa: E731
    assert words in verify_equivalent(named, jnp.matmul, X, W).counterexample.message


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (jax.nn.sigmoid, lambda x: 1 / (1 + jnp.exp(-x))),
        (jnp.sort, lambda x: jnp.sort(-x)),
        (lambda x: x, bf16),
        (lambda x: jnp.where(x > 0, bf16(x), x), bf16),
        (lambda x: jnp.where(x * x < 0, bf16(x), x), lambda x: x),
        (lambda x: x - bf16(x), lambda x: bf16(x) - x),
        (lambda x: lax.dynamic_slice(x, (jnp.int32(3), 0), x.shape), lambda x: x),
        (lambda x: jax.new_ref(x).bitcast("int32")[...].astype("float32"), lambda x: x),
        (lambda x: x + noise() - noise(), lambda x: x),
        (lambda x: lax.cond(x[0, 0] > 0, noise, noise),) * 2,
    ],
)
def test_what_only_looks_different_or_alike_is_unknown(function, reference):
    assert verify_equivalent(function, reference, X).status == "unknown"


def test_known_numbers_of_half_a_byte_are_not_bitcast_one_to_a_byte():
    def function(x):
        return x + lax.bitcast_convert_type(jnp.ones((4, 2), jnp.float4_e2m1fn), jnp.uint8)

    assert not verify_equivalent(function, lambda x: x + 2, jax.ShapeDtypeStruct((4,), "uint8"))


def test_an_empty_array_is_not_hidden_by_a_branch_on_data():
    def function(x):
        return lax.cond(x[0, 0] > 0, lambda: lax.empty(x.shape, x.dtype), lambda: x)

    assert schedc.verify_safe(function, X).status == "unknown"


@pytest.mark.parametrize("uses_residuals", [True, False])
def test_a_custom_vjp_that_optimises_remat_runs_the_function_that_jit_keeps(uses_residuals):
    offsets = np.arange(X.shape[-1], dtype="float32")

    def scaled(factor, x):
        def kernel(x_ref, y_ref):
            y_ref[...] = factor * x_ref[...]

        return pl.pallas_call(kernel, X, interpret=True)(x) + offsets

    layer = jax.custom_vjp(partial(scaled, 2))
    layer.defvjp(lambda x: (scaled(3, x), x * x), lambda kept, _: (kept,), optimize_remat=True)

    def function(x):
        y, backward = jax.jit(partial(jax.vjp, layer))(x)
        return y + backward(y)[0] if uses_residuals else y

    def reference(x):
        return offsets + (3 * x + x * x if uses_residuals else 2 * x)

    ones = np.ones(X.shape, "float32")
    assert (jax.jit(function)(ones) == reference(ones)).all()
    assert verify_equivalent(function, reference, X)


def test_a_kernel_is_not_hidden_by_a_primitive_that_is_lowered_to_it():
    broken = pl.pallas_call(lambda x_ref, y_ref: None, X)

    class Wrapped(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
        def __init__(self, aval, inner):
            self.in_avals, self.out_aval, self.params = (aval,), aval, {"inner": inner}
            super().__init__()

        def expand(self, x):
            return self.params["inner"](x)

    partitioned = custom_partitioning(lambda x: x)
    partitioned.def_partition(
        lambda mesh, given, made: (mesh, broken, made.sharding, (given[0].sharding,)),
        sharding_rule="i j -> i j",
    )
    assert schedc.verify_safe(lambda x: Wrapped(jax.typeof(x), jnp.sin)(x), X)
    assert schedc.verify_safe(lambda x: Wrapped(jax.typeof(x), broken)(x), X).status == "unknown"
    assert schedc.verify_safe(partitioned, X).status == "unknown"


def test_two_draws_of_bits_in_a_branch_on_data_are_not_equal():
    def kernel(x_ref, y_ref):
        bits = partial(pltpu.prng_random_bits, X.shape)
        first, second = (lax.cond(x_ref[0, 0] > 0, bits, lambda: ~bits()) for _ in range(2))
        y_ref[...] = first.astype("float32") - second.astype("float32")

    assert verify_equivalent(pl.pallas_call(kernel, X), jnp.zeros_like, X).status == "unknown"


def test_a_known_number_that_is_stored_over_data_in_smem_counts():
    def kernel(x_ref, y_ref):
        x_ref[0] = 3.0
        y_ref[...] = x_ref[...]

    call = pl.pallas_call(kernel, like(2), in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM)])
    assert not verify_equivalent(call, lambda x: x, like(2))


def test_zero_times_infinity_is_not_zero():
    def status(function, reference):
        return verify_equivalent(function, reference, like(8, 8)).status

    def masked(x):
        return x + jnp.where(jnp.tri(8) > 0, 0, -jnp.inf)

    def padded(x, fill):
        left = jnp.pad(x, ((0, 0), (0, 4)), constant_values=fill)
        return left @ jnp.pad(x, ((0, 4), (0, 0)))

    assert status(lambda x: x + jnp.triu(jnp.full((8, 8), -jnp.inf), 1), masked) == "proved"
    assert status(lambda x: x + (1 - jnp.tri(8)) * -jnp.inf, masked) == "unknown"
    assert status(lambda x: x + jnp.inf - jnp.inf, lambda x: x) == "unknown"
    assert status(partial(padded, fill=5), lambda x: x @ x) == "proved"
    assert status(partial(padded, fill=jnp.nan), lambda x: x @ x) == "unknown"


@pytest.mark.parametrize("op", [jnp.multiply, jnp.add])
def test_the_rounding_of_constants_counts(op):
    steps = np.float32([1.1, 2.3])
    rounded = lambda x: op(x, bf16(jnp.asarray(steps)))  # noqa: E731
    assert verify_equivalent(rounded, lambda x: rounded(x), like(2))
    assert "rounded to bfloat16" in str(verify_equivalent(rounded, lambda x: op(x, steps), like(2)))


def test_complex_numbers_are_not_taken_for_real_ones():
    wide = partial(lax.convert_element_type, new_dtype="complex64")
    assert not verify_equivalent(lambda x: jnp.sqrt(wide(x)), lambda x: wide(jnp.sqrt(x)), X)
    z = np.complex64([1j, 2])
    assert (
        verify_equivalent(lambda z: z * 1j * 1j, jnp.negative, like(2, dtype=z.dtype)).status
        != "refuted"
    )
    assert not verify_equivalent(jnp.exp, lambda z: jnp.exp(z)[::-1], z)


def test_the_gradient_of_whole_numbers_is_a_result_like_any_other():
    gradient = jax.grad(lambda n: n.sum() * 1.0, allow_int=True)
    assert verify_equivalent(gradient, gradient, like(4, dtype="int32"))


def test_four_bits_wrap_before_a_matmul():
    dot, q = partial(lax.dot, preferred_element_type="float32"), like(8, 256, dtype="int4")
    assert not verify_equivalent(lambda q, x: dot(q + q, x), lambda q, x: 2 * dot(q, x), q, X)


def test_a_store_counts_in_smem_that_is_too_large_to_follow(monkeypatch):
    def kernel(x_ref, y_ref):
        x_ref[0] = 3.0
        y_ref[...] = jnp.full(1, x_ref[0])

    monkeypatch.setattr(memory, "TABLE_ELEMENTS", 1)
    call = pl.pallas_call(kernel, like(1), in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM)])
    assert not verify_equivalent(call, lambda x: x[:1], like(2))


@pytest.mark.parametrize("promise", ["indices_are_sorted", "unique_indices"])
@pytest.mark.parametrize(("rows", "status"), [([0, 2, 3], "proved"), ([3, 0, 0], "unknown")])
def test_what_is_promised_of_indices_must_be_true(promise, rows, status):
    def added(x, **promises):
        return x.at[np.array(rows)].add(x[:3], **promises)

    assert verify_equivalent(partial(added, **{promise: True}), added, X).status == status


def test_a_division_by_zero_and_its_logarithm_do_not_cancel():
    def status(function, reference):
        return verify_equivalent(function, reference, like(8)).status

    def weighted(function, padding, x):
        return jnp.sum(jnp.pad(x, padding) * function(jnp.pad(x, padding)))

    assert status(lambda x: x + (x / 0 - x / 0), lambda x: x) == "unknown"
    assert status(partial(weighted, jnp.log, 2), partial(weighted, jnp.log, 0)) == "unknown"
    assert status(partial(weighted, jnp.exp, 2), partial(weighted, jnp.exp, 0)) == "proved"


@pytest.mark.parametrize("function", [jnp.copysign, jnp.divide, lambda x, y: jnp.arctan2(y, x)])
def test_a_constant_zero_keeps_its_sign(function):
    def given(*zeros):
        return lambda x: function(x, np.float32(zeros))

    assert verify_equivalent(given(0.0, -0.0), given(0.0, -0.0), like(2))
    assert not verify_equivalent(given(0.0, -0.0), given(0.0, 0.0), like(2))


def test_a_token_is_no_array():
    assert "token" in verify_equivalent(lambda x: lax.create_token(), abs, like(2)).notes[0]
    assert schedc.verify_safe(lambda x: lax.create_token(), like(2)).status == "unknown"
    with pytest.raises(schedc.SchedcError, match="must be an array"):
        schedc.verify_safe(lambda token: 0, lax.create_token())


def test_whole_numbers_wrap():
    x = like(4, 8, dtype="int8")
    assert verify_equivalent(lambda x: x + x + x, lambda x: 3 * x, x)
    wide = verify_equivalent(lambda x: (2 * x).astype("int32"), lambda x: 2 * x.astype("int32"), x)
    assert wide.status == "refuted"


@pytest.mark.parametrize(
    "op", [partial(jnp.max, axis=0), lambda x: jnp.maximum(x[0], x[1]), jnp.sort]
)
def test_what_compares_whole_numbers_sees_whether_they_have_wrapped(op):
    narrow, x = partial(lax.convert_element_type, new_dtype="int8"), like(4, 8, dtype="int32")
    assert not verify_equivalent(lambda x: op(narrow(x)), lambda x: narrow(op(x)), x)


def test_another_solver_can_check_the_sums():
    (obligation,) = verify_equivalent(tiled, jnp.matmul, X, W).obligations
    solver = z3.Solver()
    solver.from_string(obligation.smtlib)
    assert "(- x3 x2)" in obligation.smtlib
    assert solver.check() == z3.unsat


@pytest.mark.parametrize("kernel", [gather_matmul, matmul_scatter])
def test_a_fused_ring_is_proved_whatever_the_size_of_its_blocks(kernel):
    function, likes = fused_mutants.case(kernel, 4, 2, Slips(), side=2**14)
    verdict = verify_equivalent(function, jnp.matmul, *likes, topology=schedc.Topology.torus((4,)))
    assert "which does not fit in the 64 MiB of a TPU v5p core" in str(verdict)
    assert verdict


def test_a_counterexample_names_the_block_the_chip_and_the_line():
    def spoiled(x, w, slips):
        return gather_matmul(x, jnp.where(lax.axis_index("x") == 2, w.at[:8].set(0), w), slips)

    mesh, rows, columns = fused_mutants.line(3), jax.P("x"), jax.P(None, "x")
    function = jax.shard_map(
        partial(spoiled, slips=Slips()),
        mesh=mesh,
        in_specs=(rows, columns),
        out_specs=columns,
        check_vma=False,
    )
    likes = fused_mutants.case(gather_matmul, 3, 2, Slips())[1]
    fault = verify_equivalent(function, jnp.matmul, *likes).counterexample
    assert fault.message.startswith("result[0:24, 16:24] on chip 2 is wrong")
    assert "lacks the sum of x[0, 0:8] * w[0:8, 16]" in fault.message
    assert fault.source.startswith(fused_mutants.__file__)


def test_a_sample_of_fused_mutants():
    tally = fused_mutants.campaign(range(8))
    assert sum(n for (_, word, _), n in tally.items() if word not in ("proved", "unknown")) >= 7


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 300), marks=pytest.mark.slow)])
def test_random_programs_that_are_proved_are_right(seeds, quick_code):
    tally = random_programs.campaign(seeds)
    assert min(tally[kind, "proved"] for kind in ("collective", "matmul")) > len(seeds) / 10


def test_a_parameter_that_is_not_known_is_not_passed_over(monkeypatch):
    def mirrored(x):
        return x[::-1][::-1]

    assert verify_equivalent(mirrored, lambda x: x, X)
    monkeypatch.setitem(equations.KNOWN, "rev", {"another"})
    assert "has the parameter `dimensions`" in str(verify_equivalent(mirrored, lambda x: x, X))


def test_a_compiler_setting_that_is_not_known_is_not_passed_over():
    newer = dataclasses.make_dataclass(
        "Settings", [("collective_id", int, 0), ("reorders", bool, False)]
    )

    def copy(x_ref, y_ref):
        y_ref[...] = x_ref[...]

    def copied(x):
        return pl.pallas_call(copy, like(*x.shape), compiler_params=pltpu.CompilerParams())(x)

    (eqn,) = jax.make_jaxpr(copied)(X).eqns
    for settings, unknown in (newer(), []), (newer(reorders=True), ["reorders"]):
        changed = eqn.replace(params={**eqn.params, "compiler_params": settings})
        assert equations.Equation(changed, [], [], None).unknown == unknown


def test_a_function_is_traced_again_for_another_generation():
    def function(x):
        return x * pltpu.get_tpu_info().generation

    for generation in 5, 6:
        reference = partial(jnp.multiply, generation)
        assert verify_equivalent(function, reference, X, topology=f"v{generation}e:2x2")


def test_a_proof_may_be_asked_for_while_jax_is_tracing():
    def step(x):
        assert verify_equivalent(tiled, jnp.matmul, X, W)
        return x

    jax.make_jaxpr(
        jax.shard_map(step, mesh=fused_mutants.line(2), in_specs=jax.P(), out_specs=jax.P())
    )(X)


@pytest.mark.parametrize("is_abstract", [False, True])
def test_values_are_followed_within_a_mesh(is_abstract):
    def best(x, gates):
        return x[jax.nn.softmax(gates).argmax()]

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if is_abstract else jax.set_mesh(mesh):
        assert verify_equivalent(best, lambda x, _: x[1], X, np.float32([0, 3, 1]))


def test_values_are_followed_only_where_they_are_needed():
    x, half = np.ones((4, 4), "float32"), np.float32(0.5)
    verdict = verify_equivalent(
        lambda x, scale: x * scale, lambda x, scale: x / 2, like(4, 4), half
    )
    assert verdict.notes[0].startswith("only for the given scale and any other arguments,")
    assert "proved: only for the given x," in str(verify_equivalent(jax.nn.relu, lambda x: x, x))
    assert "given" not in str(verify_equivalent(lambda x: x + x, lambda x: 2 * x, x))
    assert verify_equivalent(lambda x: x + x, lambda x: 3 * x, x).status == "refuted"


def test_an_index_from_a_given_float_must_not_hang_on_how_it_is_divided():
    def row(x, length):
        return x[(length / 41).astype(int)]

    def status(length):
        return verify_equivalent(row, lambda x, _: x[1], X, np.float32(length)).status

    assert (status(50), status(41)) == ("proved", "unknown")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((3, jnp.sin, X), "fn must be a function"),
        ((jnp.sin, X), "reference must be a function"),
        ((jnp.sin, jnp.sin, "x"), "must be an array or a jax.ShapeDtypeStruct"),
        ((jnp.matmul, jnp.add, X, X), "the function fails on"),
        ((jnp.add, jnp.matmul, X, X), "the reference fails on"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(schedc.SchedcError, match=words):
        verify_equivalent(*arguments)


def test_the_assertions():
    testing.assert_equivalent(tiled, jnp.matmul, X, W)
    testing.assert_safe(tiled, X, W)
    with pytest.raises(AssertionError, match="lacks the sum"):
        testing.assert_equivalent(partial(tiled, cuts=(0, 8)), jnp.matmul, X, W)
    with pytest.raises(AssertionError, match="nothing was written"):
        testing.assert_safe(lambda x: x @ lax.empty((512, 4), "float32"), X)


FILE = """
import jax
from sizes import SIDE

print("imported")
ARGS = [jax.ShapeDtypeStruct((SIDE, SIDE), "float32")] * 2
def product(x, w): return x[:, :4] @ w[:4] + x[:, 4:] @ w[4:]
def swapped(x, w): return w @ x
def plain(x, w): return x @ w
def made(): return ARGS
"""


def test_the_command_takes_a_function_of_a_file(tmp_path):
    (path := tmp_path / "mine.py").write_text(FILE)
    (tmp_path / "sizes.py").write_text("SIDE = 8")
    assert ok(f"verify {path}:product --json").json["status"] == "proved"
    assert (
        "gives what the reference does"
        in ok(f"verify {path}:product --reference plain --args made").out
    )
    wrong = run(f"verify {path}:swapped --reference plain")
    assert (wrong.status, "is wrong" in wrong.out) == (1, True)
    for line, words in [
        (f"{path}:absent", "has no absent"),
        (f"{path}:product --args SIDE", "list of the function's arguments"),
        (f"{path} --reference plain", "FILE.py:FUNCTION"),
    ]:
        result = run(f"verify {line}")
        assert (result.status, words in result.err) == (2, True)
