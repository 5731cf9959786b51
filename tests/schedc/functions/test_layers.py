"""What sharded layers are made of: gradients, batched kernels, and work that differs by chip."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from schedc import verify_equivalent, verify_safe

MESH, ROWS = jax.sharding.AbstractMesh((4,), ("x",), (jax.sharding.AxisType.Auto,)), P("x")


def like(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def on_four(body, given=ROWS, made=ROWS, check_vma=False):
    return jax.shard_map(body, mesh=MESH, in_specs=given, out_specs=made, check_vma=check_vma)


def loss(w, x):
    return jnp.mean(jnp.tanh(x @ w) ** 2)


def test_the_gradient_of_gathered_weights():
    def gathered(w, x):
        return lax.pmean(loss(lax.all_gather(w, "x", tiled=True), x), "x")

    sharded = jax.grad(on_four(gathered, made=P(), check_vma=True))
    assert verify_equivalent(sharded, jax.grad(loss), like(16, 8), like(32, 16))


def test_sums_that_are_left_for_later():
    mesh = jax.sharding.AbstractMesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))
    w, x = (like(16, 16).update(sharding=jax.NamedSharding(mesh, spec)) for spec in (P(), ROWS))

    def sharded(w, x):
        specs = P(reduced={"x"}), ROWS
        product = jax.shard_map(lambda w, x: x @ w, mesh=mesh, in_specs=specs, out_specs=ROWS)
        return jnp.mean(jnp.tanh(product(jax.reshard(w, specs[0]), x)) ** 2)

    assert verify_equivalent(jax.grad(sharded), jax.grad(loss), w, x)


@pytest.mark.parametrize(
    ("op", "status"),
    [
        (lambda x: (x + x).T.astype("float32"), "proved"),
        (lambda x: x.astype("int32"), "unknown"),
        (lambda x: x.astype("float16"), "unknown"),
        (lambda x: lax.reduce_precision(x, 8, 0), "unknown"),
    ],
)
def test_the_parts_of_an_unreduced_sum_are_rounded_one_by_one(op, status):
    mesh = jax.sharding.AbstractMesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))
    x = jax.ShapeDtypeStruct((8, 2), "bfloat16", sharding=jax.NamedSharding(mesh, ROWS))

    def summed(spec, x):
        return jax.reshard(op(jnp.einsum("ki,kj->ij", x, x, out_sharding=spec)), P())

    late = partial(summed, P(unreduced={"x"}))
    assert verify_equivalent(late, partial(summed, P()), x).status == status
    assert verify_safe(late, x)


def added_up(x, order, steps, first=0):
    """Adds block `first + i` of `x` to block `order[i]` of the result, which is new if that is."""

    def kernel(order, first, x_ref, y_ref):
        at = pl.program_id(0)
        is_new = (at == 0) | (order[at] != order[jnp.maximum(at - 1, 0)])
        y_ref[...] = jnp.where(is_new, 0, y_ref[...]) + x_ref[...] * pl.num_programs(0)

    source = pl.BlockSpec((8, 128), lambda i, order, first: (first[0] + i, 0))
    target = pl.BlockSpec((8, 128), lambda i, order, first: (order[i], 0))
    grid = pltpu.PrefetchScalarGridSpec(2, (steps,), [source], target)
    call = pl.pallas_call(kernel, like(16, 128), grid_spec=grid)
    return call(jnp.asarray(order), jnp.full(1, first), x) / steps


@pytest.mark.parametrize(("order", "status"), [([0, 0, 1], "proved"), ([0, 1, 1], "refuted")])
def test_a_kernel_under_vmap(order, status):
    def plain(x):
        return jnp.concatenate([x[..., :8, :] + x[..., 8:16, :], x[..., 16:, :]], -2)

    batched = jax.vmap(jax.vmap(partial(added_up, order=order, steps=3)))
    assert verify_equivalent(batched, plain, like(2, 5, 24, 128)).status == status


@pytest.mark.parametrize(("name", "status"), [("row", "proved"), ("column", "refuted")])
def test_the_axes_of_a_grid_keep_their_names_under_vmap(name, status):
    def kernel(x_ref, y_ref):
        y_ref[...] = x_ref[...] * lax.axis_index(name)

    block, grid = pl.BlockSpec((8, 128), lambda i, j: (i, j)), (("row", 2), ("column", 2))
    call = pl.pallas_call(kernel, like(16, 256), grid=grid, in_specs=[block], out_specs=block)
    verdict = verify_equivalent(jax.vmap(call), lambda x: x.at[:, :8].set(0), like(2, 16, 256))
    assert verdict.status == status


def test_the_axis_that_vmap_adds_may_be_shared_among_cores():
    def kernel(x_ref, y_ref, kept):
        y_ref[...], kept[...] = kept[...], x_ref[...]

    call = pl.pallas_call(kernel, like(8, 128), scratch_shapes=[pltpu.VMEM((8, 128), "float32")])
    assert verify_safe(lambda x: jax.vmap(call)(x)[1], like(2, 8, 128)).status == "unknown"


@pytest.mark.parametrize(
    ("steps", "status"),
    [([4, 4, 3, 2], "proved"), ([4, 3, 3, 2], "refuted"), ([4, 4, 3, 0], "refuted")],
)
def test_each_chip_may_have_its_own_grid_and_blocks(steps, status):
    orders, firsts = [[0, 0, 0, 1], [1, 1, 0, 0], [0, 1, 1, 1], [1, 0, 0, 0]], [0, 0, 1, 2]
    weights = np.zeros((4, 2, 4), "float32")
    for chip, first in enumerate(firsts):
        weights[chip, orders[chip][: 4 - first], range(first, 4)] = 1

    def uneven(x):
        tables = orders, steps, firsts
        order, count, first = (jnp.array(table)[lax.axis_index("x")] for table in tables)
        return added_up(x, order, count, first)

    def plain(x):
        return (weights @ x.reshape(4, 4, -1)).reshape(-1, 128)

    assert verify_equivalent(on_four(uneven), plain, like(128, 128)).status == status


@pytest.mark.parametrize(("step", "status"), [(None, "proved"), (0, "unknown"), (1, "unknown")])
def test_only_some_chips_may_call_a_kernel_that_names_no_device(step, status):
    def kernel(x_ref, y_ref, semaphore):
        device = None if step is None else (lax.axis_index("x") ^ step,)
        pl.semaphore_signal(semaphore, 1, device_id=device)
        pl.semaphore_wait(semaphore, 1)
        y_ref[...] = -x_ref[...]

    call = pl.pallas_call(kernel, like(8, 128), scratch_shapes=[pltpu.SemaphoreType.REGULAR])
    some = on_four(lambda x: lax.cond(lax.axis_index("x") < 2, call, lambda x: x, x))
    verdict = verify_equivalent(some, lambda x: x.at[:16].multiply(-1), like(32, 128))
    assert verdict.status == status


SENT = np.array([[1, 0, 2, 1], [0, 3, 0, 1], [2, 1, 1, 0], [1, 0, 0, 2]], "int32")
"""The rows that each chip sends to each."""


def dispatched(x, sent, slip=0, expected=SENT.T):
    chip = lax.axis_index("x")
    first, to = (jnp.cumsum(sent, axis)[chip] - sent[chip] for axis in (1, 0))
    tables = first, sent[chip], to * (1 - slip), jnp.asarray(expected)[chip]
    return lax.ragged_all_to_all(x, jnp.zeros_like(x), *tables, axis_name="x")


@pytest.mark.parametrize("is_known", [False, True])
def test_rows_are_sent_by_the_sizes_that_are_given(is_known):
    rows = [0, 8, 9, 12, 4, 5, 6, 10, 1, 2, 11, 16, 3, 7, 13, 14]

    def sent(x, sizes):
        x = jnp.arange(16.0) if is_known else x
        return on_four(dispatched, (ROWS, P()))(x, sizes)

    def plain(x, sizes):
        return jnp.pad(jnp.arange(16.0) if is_known else x, (0, 1))[np.array(rows)]

    assert verify_equivalent(sent, plain, like(16), SENT)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"slip": 1}, "overlap where they land"),
        ({"slip": -1}, "goes out of bounds"),
        ({"expected": SENT}, "chip 1 expects 0 rows as slice 2, but is sent 1"),
    ],
)
def test_a_ragged_exchange_must_add_up(options, words):
    sent = on_four(partial(dispatched, **options), (ROWS, P()))
    assert words in str(verify_safe(sent, like(16, 8), SENT))


@pytest.mark.parametrize(
    ("sizes", "status"), [([5, 0, 11], "proved"), ([6, 0, 10], "refuted"), ([5, 0, 9], "unknown")]
)
def test_a_matmul_by_groups_and_its_gradient(sizes, status):
    def plain(x, w, sizes):
        return jnp.concatenate([x[:5] @ w[0], x[5:] @ w[2]])

    def with_gradient(product):
        def both(x, w, sizes):
            y, back = jax.vjp(lambda x, w: product(x, w, sizes), x, w)
            return y, back(y)

        return both

    functions = map(with_gradient, (lax.ragged_dot, plain))
    assert (
        verify_equivalent(*functions, like(16, 8), like(3, 8, 4), np.int32(sizes)).status == status
    )


def test_groups_of_columns_are_not_groups_of_rows():
    numbers = lax.RaggedDotDimensionNumbers((((), ()), ((), ())), [1], [0])
    outer = partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)

    def by_rows(x, w, sizes):
        return x[:, :, None] * w[np.array([0, 1, 1, 1]), None]

    assert not verify_equivalent(outer, by_rows, like(4, 4), like(2, 3), np.int32([1, 3]))


@pytest.mark.parametrize(("steps", "status"), [(1, "proved"), (2, "unknown")])
def test_a_check_that_fails_may_halt_the_chip(steps, status):
    def kernel(x_ref, y_ref):
        pl.debug_check(pl.program_id(0) == 0, "there is one step")
        y_ref[...] = x_ref[...]

    call = pl.pallas_call(kernel, like(8, 128), grid=(steps,))
    assert verify_safe(call, like(8, 128)).status == status


@pytest.mark.parametrize(("rows", "kind"), [(16, None), (24, "deadlock"), (8, "semaphore")])
def test_one_wait_for_many_dmas_may_name_more_rows_than_its_ref_has(rows, kind):
    def kernel(x_ref, y_ref, slots, landed):
        for slot in range(2):
            pltpu.async_copy(x_ref, slots.at[slot], landed)
        all_rows = slots.at[0, pl.ds(0, rows + pl.program_id(0))]
        pltpu.make_async_copy(all_rows, all_rows, landed).wait()
        y_ref[...] = slots[1]

    scratch = [pltpu.VMEM((2, 8, 128), "float32"), pltpu.SemaphoreType.DMA]
    call = pl.pallas_call(kernel, like(8, 128), grid=(1,), scratch_shapes=scratch)
    verdict = verify_equivalent(call, lambda x: x, like(8, 128))
    assert verdict.counterexample.kind == kind if kind else verdict


def normed(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def attention(q, k, v):
    return jax.nn.softmax(q @ k.mT) @ v


def ring_attention(q, k, v, rescales=(True, True)):
    top, total, made = jnp.full((len(q), 1), -jnp.inf), 0, 0
    for _ in range(4):
        scores = q @ k.T
        before, top = top, jnp.maximum(top, scores.max(1, keepdims=True))
        weights, factors = (
            jnp.exp(scores - top),
            [jnp.exp(before - top) if x else 1 for x in rescales],
        )
        total = total * factors[0] + weights.sum(1, keepdims=True)
        made = made * factors[1] + weights @ v
        k, v = lax.ppermute((k, v), "x", [(i, (i + 1) % 4) for i in range(4)])
    return made / total


@pytest.mark.parametrize("rescales", [(True, True), (False, True), (True, False)])
def test_ring_attention_must_rescale_both_of_its_sums(rescales):
    ring = on_four(lambda q, k, v: ring_attention(normed(q), normed(k), v, rescales))
    verdict = verify_equivalent(
        ring, lambda q, k, v: attention(normed(q), normed(k), v), *[like(16, 4)] * 3
    )
    assert verdict.status == ("proved" if all(rescales) else "refuted")


def test_a_logsumexp_over_a_sharded_vocabulary():
    def sharded(x):
        top = lax.pmax(x.max(), "x")
        return jnp.log(lax.psum(jnp.exp(x - top).sum(), "x")) + top

    assert verify_equivalent(on_four(sharded, made=P()), jax.nn.logsumexp, like(64))
    assert not verify_equivalent(lambda x: abs(jnp.exp(x) - 1), lambda x: jnp.exp(x) - 1, like(8))


def test_the_time_does_not_double_with_each_layer():
    def layers(x, heads, up, down, summed=lambda x: x):
        for _ in range(6):
            q, k, v = jnp.einsum("sd,dhne->nhse", normed(x), heads)
            x += summed(jnp.einsum("hse,dhe->sd", attention(q, k, v), heads[:, :, 0]))
            x += summed(jax.nn.gelu(normed(x) @ up) @ down)
        return x

    specs = P(), P(None, "x"), P(None, "x"), ROWS
    sharded = on_four(partial(layers, summed=partial(lax.psum, axis_name="x")), specs, P())
    shapes = like(8, 16), like(16, 8, 3, 4), like(16, 32), like(32, 16)
    assert verify_equivalent(sharded, layers, *shapes, timeout=60)


def test_the_gradient_of_a_layer_whose_batch_is_sharded():
    def layer(x, w):
        x += attention(*(normed(x) @ part for part in w[:3]))
        return (x + (jax.nn.silu(normed(x) @ w[3]) * (normed(x) @ w[4])) @ w[5]) ** 2

    def gradient(model):
        return jax.grad(lambda x, w: model(x, w).mean(), 1)

    sharded = on_four(layer, (ROWS, P()), check_vma=True)
    shapes = like(8, 6, 4), [like(4, 4)] * 6
    assert verify_equivalent(gradient(sharded), gradient(layer), *shapes, timeout=60)


@pytest.mark.parametrize(
    ("nothing", "status"),
    [
        (lambda y: 1 / y - 1 / y, "unknown"),
        (lambda y: 0 * jnp.tanh(jnp.sqrt(y)), "unknown"),
        (lambda y: 0 * lax.lgamma(y), "unknown"),
        (lambda y: (1 / y) @ (y - y), "unknown"),
        (lambda y: jnp.log(y).sum() - jnp.log(y[:4]).sum() - jnp.log(y[4:]).sum(), "unknown"),
        (lambda y: jnp.exp(1 / y) * jnp.exp(-(1 / y)) - 1, "unknown"),
        (lambda y: jnp.exp(jnp.log(y) - jnp.inf), "unknown"),
        (lambda y: 0 * lax.rsqrt(y * y), "unknown"),
        (lambda y: 0 * lax.rsqrt(y * y[::-1] + 1), "unknown"),
        (lambda y: 0 / (jnp.exp(y - np.inf * np.ones(8)).sum() + abs(y)), "unknown"),
        (lambda y: 0 / (jnp.exp(jnp.where(np.arange(8) < 4, y, -np.inf)) + abs(y)), "unknown"),
        (lambda y: 0 / jnp.exp(jnp.where(np.arange(8) < 4, y, -np.inf)).sum(), "proved"),
        (lambda y: 0 * normed(y), "proved"),
        (lambda y: 0 * jax.nn.softmax(y), "proved"),
        (lambda y: jnp.exp(y) * jnp.exp(-y) - 1, "proved"),
    ],
)
def test_only_what_is_sure_to_be_finite_cancels(nothing, status):
    def added(x, y):
        return x + nothing(y)

    assert verify_equivalent(added, lambda x, y: x, like(8), like(8)).status == status
    assert verify_equivalent(added, lambda x, y: nothing(y) + x, like(8), like(8))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda q, x: q + q - q, lambda q, x: q),
        (lambda q, x: 3 * q - q[::-1][::-1], lambda q, x: 2 * q),
        (lambda q, x: 2 * q.sum() - q[:4].sum(), lambda q, x: q.sum() + q[4:].sum()),
        (lambda q, x: q * (x + 2) - q, lambda q, x: q * (x + 1)),
        (lambda q, x: q * x + q * x[::-1], lambda q, x: q * (x + x[::-1])),
        (lambda q, x: (q[0] * x).sum(), lambda q, x: q[0] * x.sum()),
        (lambda q, x: abs(jnp.exp(x) / -0.0), lambda q, x: jnp.exp(x) / -0.0),
    ],
)
def test_an_infinity_is_not_a_nan(ours, theirs):
    ours, theirs = (lambda x, y, f=f: f(x / y, x) for f in (ours, theirs))
    at_a_pole = jnp.array([2.0, 1, 1, 1, 1, 1, 1, -1]), jnp.array([0.0, 1, 1, 1, 1, 1, 1, 1])
    assert not np.allclose(ours(*at_a_pole), theirs(*at_a_pole), equal_nan=True)
    assert verify_equivalent(ours, theirs, like(8), like(8)).status == "unknown"


@pytest.mark.parametrize(
    ("dtype", "positive"),
    [("complex64", jnp.exp), ("int8", lambda x: 2 * jnp.pad(x, 2, constant_values=100)[:2])],
)
def test_only_a_real_number_that_is_positive_is_its_own_magnitude(dtype, positive):
    def magnitude(x):
        return abs(positive(x)).astype(dtype)

    assert not verify_equivalent(magnitude, positive, jax.ShapeDtypeStruct((4,), dtype))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x, y: -(x / y), lambda x, y: -x / y),
        (lambda x, y: -(x * jnp.log(y)).sum(), lambda x, y: (-x * jnp.log(y)).sum()),
    ],
)
def test_a_sign_may_move_past_a_pole(ours, theirs):
    assert verify_equivalent(ours, theirs, like(8), like(8))


def test_quotients_may_be_summed_in_any_order():
    def ratio(x, y):
        return -(x / y).mean()

    sharded = on_four(lambda x, y: lax.pmean(ratio(x, y), "x"), made=P(), check_vma=True)
    functions = (jax.value_and_grad(f, (0, 1)) for f in (sharded, ratio))
    assert verify_equivalent(*functions, like(32), like(32))


@pytest.mark.parametrize("shift", [lax.shift_left, lax.shift_right_logical])
@pytest.mark.parametrize("amount", [0, 31, 32, -1, None])
@pytest.mark.parametrize("is_known", [False, True])
def test_a_kernel_may_not_shift_all_bits_out(shift, amount, is_known):
    def shifted(x):
        return x + shift(np.int32(5) if is_known else x, x if amount is None else np.int32(amount))

    def kernel(x_ref, y_ref):
        y_ref[...] = shifted(x_ref[...])

    x = jax.ShapeDtypeStruct((8, 128), "int32")
    status = verify_equivalent(pl.pallas_call(kernel, x), shifted, x).status
    assert status == ("proved" if amount in (0, 31) else "unknown")


ROW_BY_ROW = [
    jnp.sort,
    jnp.argsort,
    partial(jnp.argmax, axis=1),
    partial(jnp.cumsum, axis=1),
    lambda x: lax.top_k(x, 2),
    lambda x: jnp.take_along_axis(x, jnp.argmin(x, 1, keepdims=True), 1),
]


@pytest.mark.parametrize("op", ROW_BY_ROW)
def test_an_op_on_each_row_may_be_sharded_by_rows_alone(op):
    assert verify_equivalent(on_four(op), op, like(8, 12))
    for other in (lambda x: x[::-1], lambda x: x[:, ::-1], lambda x: x.at[7, 11].set(0)):
        assert not verify_equivalent(on_four(lambda x, f=other: op(f(x))), op, like(8, 12))


@pytest.mark.parametrize("op", [partial(jnp.sort, axis=0), partial(jnp.cumsum, axis=0)])
def test_an_op_across_rows_may_not(op):
    assert not verify_equivalent(on_four(op), op, like(8, 12))


@pytest.mark.parametrize(
    "op",
    [
        lambda x, i: jnp.argmax(x, axis=1, keepdims=True),
        lambda x, i: jnp.take_along_axis(x, i, axis=1),
    ],
)
def test_a_kernel_treats_ties_and_indices_out_of_range_otherwise_than_xla(op):
    def kernel(x_ref, i_ref, y_ref):
        y_ref[...] = op(x_ref[...], i_ref[...])

    shapes = like(8, 128), jax.ShapeDtypeStruct((8, 128), "int32")
    call = pl.pallas_call(kernel, jax.eval_shape(op, *shapes))
    assert verify_equivalent(call, op, *shapes).status == "unknown"


@pytest.mark.parametrize(("last", "status"), [(0, "proved"), (1, "unknown")])
def test_no_address_is_taken_from_a_tie_in_a_kernel(last, status):
    def kernel(gates_ref, x_ref, y_ref):
        y_ref[...] = x_ref[jnp.argmax(gates_ref[...], axis=1)[0]]

    gates = np.float32([[1, 0, last]])
    assert (
        verify_safe(pl.pallas_call(kernel, like(8, 128)), gates, like(2, 8, 128)).status == status
    )


@pytest.mark.parametrize(("order", "status"), [(1, "proved"), (-1, "unknown")])
def test_the_gradient_of_lookups_for_all_tokens(order, status):
    def surprise(table, tokens, labels):
        scores = jax.nn.log_softmax(normed(table[tokens]) @ table.T)
        return -jnp.take_along_axis(scores, labels[..., None], -1).mean()

    def shared(table, tokens, labels):
        return lax.pmean(surprise(table, tokens, labels[::order]), "x")

    sharded = on_four(shared, (P(), ROWS, ROWS), P(), check_vma=True)
    tokens = jax.ShapeDtypeStruct((8, 3), "int32")
    functions = map(jax.value_and_grad, (sharded, surprise))
    assert verify_equivalent(*functions, like(50, 4), tokens, tokens).status == status


@pytest.mark.parametrize(
    "op", [jnp.max, jnp.abs, jnp.negative, lambda x: jnp.where(x[0] > 0, x, x[1])]
)
def test_what_rounds_nothing_may_be_done_in_a_narrow_type(op):
    x = jax.ShapeDtypeStruct((8, 8), "bfloat16")
    assert verify_equivalent(
        lambda x: op(x).astype("float32"), lambda x: op(x.astype("float32")), x
    )


def test_a_third_in_a_narrow_type_is_rounded():
    def clipped(dtype, x):
        return jnp.maximum(x.astype(dtype), 1 / 3).astype("float32")

    functions = partial(clipped, "bfloat16"), partial(clipped, "float32")
    assert not verify_equivalent(*functions, jax.ShapeDtypeStruct((8,), "bfloat16"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("rows", "status"), [(8, "proved"), (4, "refuted")])
def test_a_kernel_may_fill_an_empty_ref(rows, status):
    make = pltpu.create_tensorcore_mesh if jax.__version_info__ < (0, 11) else pltpu.TensorCoreMesh

    def copied(x):
        source, target = jax.new_ref(x), jax.empty_ref(jax.typeof(x))

        def kernel():
            pl.debug_check(rows > 0, "there are no rows")
            pltpu.sync_copy(source.at[:rows], target.at[:rows])

        pl.kernel(kernel, mesh=make(axis_name="core", num_cores=1))()
        return jax.freeze(target)

    assert verify_equivalent(copied, lambda x: x, like(8, 128)).status == status


@pytest.mark.parametrize(("shift", "status"), [(0, "proved"), (1, "refuted"), (-1, "refuted")])
def test_an_exponent_may_cancel_in_one_term_of_a_sum(shift, status):
    def first_weight(x, y):
        weights = jnp.exp(x - x[0])
        return (weights.sum() - weights[1:].sum()) * jnp.exp(y)

    verdict = verify_equivalent(
        first_weight, lambda x, y: jnp.exp(y + shift * x[0]), like(4), like(4)
    )
    assert verdict.status == status


@pytest.mark.parametrize(("slip", "status"), [(0, "proved"), (1, "refuted"), (-2, "refuted")])
def test_bands_of_rows_are_compared_at_once_in_whatever_order_they_are_summed(slip, status):
    def block(x, w, top, left):
        thirds = [slice(0, 4), slice(4, 8), slice(8, 12)][:: 1 if top % 8 else -1]
        last = top + 2 + slip * ((top, left) == (8, 4))
        rows = (jnp.concatenate([x[last : last + 2, k], x[top : top + 2, k]]) for k in thirds)
        made = sum(part @ w[k, left : left + 4] for part, k in zip(rows, thirds, strict=True))
        return jnp.roll(made, 2, 0)

    def tiled(x, w):
        y = jnp.zeros((16, 8))
        for top, left in np.ndindex(4, 2):
            y = lax.dynamic_update_slice(y, block(x, w, 4 * top, 4 * left), (4 * top, 4 * left))
        return y

    assert verify_equivalent(tiled, jnp.matmul, like(16, 12), like(12, 8)).status == status


def ring_sum(x, hops=3):
    total = x
    for _ in range(hops):
        x = lax.ppermute(x, "x", [(i, (i + 1) % 4) for i in range(4)])
        total += x
    return total


def test_copies_that_are_summed_in_other_orders_count_as_replicas():
    ours, theirs = on_four(ring_sum, made=P()), on_four(partial(lax.psum, axis_name="x"), made=P())
    assert verify_equivalent(lambda x: ours(x) ** 2, lambda x: theirs(x) ** 2, like(8, 4))


@pytest.mark.parametrize("own", [lambda x: x, lambda x: jnp.full_like(x, lax.axis_index("x"))])
def test_copies_that_differ_are_not_followed_as_replicas(own):
    """XLA may sum each chip's part of its own copy, and hand all chips the same total."""
    claimed, spread = on_four(own, made=P()), on_four(lambda total: total[None], given=P())
    reference = on_four(lambda x: own(x).sum()[None])
    verdict = verify_equivalent(lambda x: spread(claimed(x).sum()), reference, like(32))
    assert verdict.status == "unknown" and "whose copies may differ" in str(verdict)
    assert verify_safe(lambda x: spread(claimed(x).sum()), like(32))


def test_a_result_that_nothing_uses_need_not_be_replicated():
    both = on_four(lambda x: (2 * x, x * x), made=(ROWS, P()))
    assert verify_equivalent(lambda x: both(x)[0], lambda x: x + x, like(8))
