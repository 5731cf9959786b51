"""The exchange of `value_and_grad`, its micro-batches, and each replica's own gradients."""

import re
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import transformer
from jax import P, lax
from jax.sharding import AxisType
from meshes import collectives, mesh_of, normal
from sweeps import sweep
from transformer import crossing, placed

from schedc import SchedcError, SchedcWarning
from schedc.jax import replica_mean, replica_value_and_grad, value_and_grad

pytestmark = pytest.mark.usefixtures("quick_code")

SPECS = {"w": P("fsdp"), "b": P()}
PARAMS = {"w": normal(64, 48) / 8, "b": normal(48, seed=1)}
EXAMPLES = P(("data", "fsdp"))
MASK = (np.arange(16) % 5 > 1) & (np.arange(16) > 3)
BATCH = {"x": normal(16, 64, seed=2), "mask": MASK.astype("float32")}
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


@pytest.fixture
def mesh():
    with jax.set_mesh(made := mesh_of(data=2, fsdp=2)):
        yield made


def errors(params, batch):
    return jnp.square(jnp.tanh(batch["x"] @ params["w"] + params["b"])).sum(-1)


def loss(params, batch):
    return errors(params, batch).mean()


def masked_loss(params, batch):
    return (errors(params, batch) * batch["mask"]).sum() / batch["mask"].sum()


def inputs(mesh):
    return placed(PARAMS, SPECS, mesh), placed(BATCH, EXAMPLES, mesh)


def assert_close(found, exact, tolerance=1e-5):
    assert jax.tree.structure(found) == jax.tree.structure(exact)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(exact), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, atol=tolerance * np.abs(np.asarray(b)).max())


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape", [{"data": 4}, {"data": 2, "fsdp": 2}, {"data": 2, "fsdp": 2, "model": 2}], ids=len
)
def test_a_transformer_trains_with_a_quarter_of_the_bytes(shape):
    mesh, tx = mesh_of(**shape), transformer.optimiser()
    specs = transformer.specs_for(mesh)
    params = placed(transformer.init(), specs, mesh)
    batch = placed(transformer.tokens(), P(transformer.examples_on(mesh)), mesh)
    gradients = value_and_grad(transformer.loss_on(mesh), "data", specs, compression="int8")
    state = tx.init(params)
    step = transformer.make_step(gradients, tx).lower(params, state, batch).compile()

    sent, replicas = crossing(step, mesh), shape["data"]
    on_a_chip = sum(x.addressable_shards[0].data.size for x in jax.tree.leaves(params))
    assert sum(sent.values()) <= 0.3 * 4 * on_a_chip * 2 * (replicas - 1) / replicas
    assert sum(sent.values()) - sent["u8"] <= 2 * 4 * (params["layers"]["norm"].size + 4)

    values = []
    for _ in range(8):
        params, state = jax.device_put((params, state), step.input_shardings[0][:2])
        params, state, value = jax.block_until_ready(step(params, state, batch))
        values.append(float(value))
    assert values[-1] < 0.8 * values[0]


@sweep(
    ("types", "micro_batches"),
    [((AUTO, AUTO), 2), ((EXPLICIT, EXPLICIT), 2), ((EXPLICIT, AUTO), 1)],
    ids=["auto", "explicit", "both"],
)
def test_values_gradients_and_aux_are_those_of_jax(types, micro_batches):
    def with_aux(params, batch, scale, *, step):
        aux = {
            "each": errors(params, batch),
            "across": batch["x"][:, :3].T,
            "mean": (batch["x"].T * batch["mask"]).sum(1) / batch["mask"].sum(),
            "count": jnp.sum(batch["mask"] > 0),
            "total": batch["mask"].sum(),
            "worst": errors(params, batch).max(),
            "any": (batch["mask"] > 0).any(),
            "step": step + 1,
        }
        return scale * masked_loss(params, batch), aux

    exact = jax.value_and_grad(with_aux, has_aux=True)(PARAMS, BATCH, 3.0, step=jnp.int32(4))
    mesh = mesh_of(types, data=2, fsdp=2)
    options = {"weights": lambda batch: batch["mask"].sum(), "micro_batches": micro_batches}

    def replicated(params, *others, **keywords):
        if types[1] == EXPLICIT:
            params = jax.sharding.reshard(params, P())
        return with_aux(params, *others, **keywords)

    with jax.set_mesh(mesh):
        ours = jax.jit(value_and_grad(replicated, "data", SPECS, has_aux=True, **options))
        found = ours(*inputs(mesh), 3.0, step=jnp.int32(4))
    assert_close(found, exact)
    assert found[1]["w"].sharding.is_equivalent_to(jax.NamedSharding(mesh, P("fsdp")), 2)


AUX = {
    "tokens": lambda h: h.reshape(-1, 8),
    "time first": lambda h: h.swapaxes(0, 1).ravel(),
    "two views": lambda h: jnp.concatenate([h, -h]).reshape(-1, 8),
    "sum of means": lambda h: jnp.square(h).mean(0).sum(),
    "sum of each example's mean": lambda h: jnp.square(h).reshape(-1, 8).mean(1).sum(),
    "sums from a jit": jax.jit(lambda h: (jnp.square(h).sum(), (h > 0).sum())),
    "a product": lambda h: h[:, 0, 0] @ h[:, 1, 1],
    "a product of means": lambda h: h.mean(0) @ jnp.ones(8),
    "terms over their count": lambda h: ((h**2 / len(h)).sum(), (h**2 * (1 / h.size)).sum()),
    "terms over their mean": lambda h: (h**2 / (h**2).mean()).sum(),
    "weights that sum to 1": lambda h: (w := h[:, 0, 0] ** 2) / (w.sum() + 1e-9) @ (0 * w + 3),
    "masked terms over their count": lambda h: jnp.where(h > 0, h / len(h), 0).sum(),
    "counts": lambda h: jnp.bincount(h.argmax(1).ravel(), length=8),
    "sums by class": lambda h: jax.ops.segment_sum(h.max(1).ravel(), h.argmax(1).ravel(), 8),
    "length": lambda h: (jnp.int32(len(h)), jnp.float32(h.size)),
    "count without data": lambda h: jnp.ones(len(h)).sum(),
}


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)
def test_aux_of_micro_batches_is_that_of_the_whole_batch(kind):
    def with_aux(w, x):
        h = (x * w).reshape(-1, 8, 8)
        return h.mean(), {name: f(h) for name, f in AUX.items() if kind == AUTO or name == "tokens"}

    with jax.set_mesh(mesh := mesh_of((kind,), data=2)):
        ours = jax.jit(value_and_grad(with_aux, "data", has_aux=True, micro_batches=2))
        found = ours(2.0, placed(BATCH["x"], P("data"), mesh))[0]
    assert_close(found, with_aux(2.0, jnp.asarray(BATCH["x"])))


def chunked(h):
    return lax.scan(lambda total, x: (total + jnp.square(x).sum(), None), 0.0, h)[0]


SCALARS = {
    "terms over their count": lambda h: (h**2 / len(h) + abs(h) / len(h)).sum(),
    "weights from numpy": lambda h: np.full(len(h), 1 / len(h), "float32") @ h[:, 0] ** 2,
    "a softmax of the examples": lambda h: (jax.nn.softmax(0 * h[:, 0]) * h[:, 1] ** 2).sum(),
    "a mean with an epsilon": lambda h: jnp.square(h).sum() / jnp.maximum((h > -9).sum(), 1),
    "a hinge of terms over their count": lambda h: jnp.maximum(h / len(h), 0).sum(),
    "scaled sums": lambda h: -0.5 * jnp.square(h).sum() - abs(h).sum() / 1024,
    "two counts": lambda h: (h > 0).sum() + (h > 1).sum(),
    "a mean times the count": lambda h: jnp.square(h).mean() * len(h),
    "norms": lambda h: (jnp.linalg.norm(h), jnp.sqrt(jnp.vdot(h, h) + jnp.square(h).sum()).copy()),
    "over chunks": lambda h: (chunked(h), chunked(h) / len(h)),
    "a mean of each example's logsumexp": lambda h: jax.nn.logsumexp(h, 1).mean(),
    "over layers": lambda h: chunked(jnp.stack([h, 2 * h])),
    "maxima of layers": lambda h: lax.scan(
        lambda most, k: (jnp.maximum(most, (h * k).max()), (h * k).min()), 0.0, jnp.arange(3.0)
    ),
    "a gradient's size": lambda h: jnp.square(
        jax.grad(lambda h: jnp.take_along_axis(h, h.argmax(1)[:, None], 1).sum())(h)
    ).sum(),
    "from a branch": lambda h: lax.cond(h.max() > -9, lambda: abs(h).sum(), lambda: 0.0),
}


def aux_in_parts(function):
    def with_aux(w, x):
        return (w * x).mean(), function(w * x)

    ours = jax.jit(value_and_grad(with_aux, "data", has_aux=True, micro_batches=4))
    return ours(1.0, BATCH["x"])[0][1]


@pytest.mark.filterwarnings("error::schedc.SchedcWarning")
def test_a_sum_is_told_from_a_mean_however_they_are_written(mesh):
    def metrics(h):
        return {name: function(h) for name, function in SCALARS.items()}

    assert_close(aux_in_parts(metrics), jax.jit(metrics)(BATCH["x"]))


@pytest.mark.parametrize(
    "function",
    [
        lambda h: abs(h).sum() + abs(h).mean(),
        lambda h: abs(h).sum() ** 0.3,
        lambda h: sum(h[:, 0]),
        lambda h: h.sum() / jnp.array(h.shape).prod(),
        lambda h: h.max() - h.min(),
        jax.nn.logsumexp,
        lambda h: jnp.log(abs(h).sum()),
    ],
    ids=["sum and mean", "power", "Python loop", "shape as array", "range", "logsumexp", "log"],
)
def test_aux_that_is_neither_a_sum_nor_a_mean_warns(mesh, function):
    with pytest.warns(SchedcWarning, match="aux is the mean of the micro-batches' results"):
        aux_in_parts(function)


@pytest.mark.filterwarnings("error::schedc.SchedcWarning")
def test_a_loss_that_takes_only_a_micro_batch_has_its_sums_and_means(mesh):
    def metrics(h):
        return abs(h).sum(), abs(h).mean(0).sum(), (h > 0).sum(1).sum(), h.max()

    assert_close(aux_in_parts(lambda h: metrics(h.reshape(4, 64))), jax.jit(metrics)(BATCH["x"]))


def test_the_largest_of_some_counts_is_refused(mesh):
    with pytest.raises(SchedcError, match="cannot be put together"):
        aux_in_parts(lambda h: (h > 0).sum(0).max())


@pytest.mark.filterwarnings("error::schedc.SchedcWarning")
def test_a_masked_mean_without_weights_warns(mesh):
    def in_parts(function, **options):
        jax.eval_shape(value_and_grad(function, "data", micro_batches=2, **options), PARAMS, BATCH)

    with pytest.warns(SchedcWarning, match=r"(?s)pass weights=.*/ batch\[.mask.\]\.sum"):
        in_parts(masked_loss)
    in_parts(masked_loss, weights=lambda batch: batch["mask"].sum())
    in_parts(lambda p, b: lax.map(partial(masked_loss, p), b).mean() / abs(b["x"]).max())


def with_backward(rule):
    """The identity, whose cotangent `g` becomes `rule(x, g)`."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, x), lambda x, g: (rule(x, g),))
    return identity


def with_side_loss(value, side):
    """`value`, with the gradients of `value + side`."""
    attached = jax.custom_vjp(lambda value, side: value)
    attached.defvjp(lambda value, side: (value, None), lambda _, g: (g, jnp.float32(1)))
    return attached(value, side)


DECAYED = with_backward(lambda w, g: g + 0.1 * w)
NORMED = with_backward(lambda _, g: g / (jnp.linalg.norm(g, axis=1, keepdims=True) + 1))
CLIPPED = with_backward(lambda _, g: g.clip(-0.01, 0.01))
BACKWARD_RULES = {
    # A micro-batch's activations have the parameter's shape.
    "clipped": lambda p, b: jnp.cos(CLIPPED(b["x"][:, :4] @ p["w"][:4])).sum(1).mean(),
    "a sum that starts from 0 * x": lambda p, b: jnp.cos(
        with_backward(lambda x, g: 0 * x + g)(b["x"] @ p["w"])
    ).mean(),
    "decay": lambda p, b: loss(jax.tree.map(DECAYED, p), b),
    "a side loss": lambda p, b: with_side_loss(loss(p, b), jnp.sin(b["x"] @ p["w"]).mean()),
    "only a side loss": lambda p, b: with_side_loss(p["b"].sum(), jnp.sin(b["x"] @ p["w"]).mean()),
    "each example's norm": lambda p, b: jnp.sin(NORMED(b["x"] @ p["w"])).sum(1).mean(),
}


@pytest.mark.filterwarnings("error::schedc.SchedcWarning")
@pytest.mark.parametrize("name", BACKWARD_RULES)
def test_micro_batches_keep_the_gradients_of_a_custom_vjp(mesh, name):
    ours = jax.jit(value_and_grad(own := BACKWARD_RULES[name], "data", micro_batches=4))
    assert_close(ours(PARAMS, BATCH), jax.jit(jax.value_and_grad(own))(PARAMS, BATCH))


@pytest.mark.parametrize("rule", [lambda g: g.clip(-0.1, 0.1), lambda g: g / jnp.linalg.norm(g)])
def test_a_bounded_gradient_of_a_parameter_is_the_mean_over_micro_batches(mesh, rule):
    def bounded(params, x):
        return loss(jax.tree.map(with_backward(lambda _, g: rule(g)), params), {"x": x})

    parts = BATCH["x"].reshape(4, 4, -1)
    each = jax.jit(jax.vmap(jax.value_and_grad(bounded), (None, 1)))(PARAMS, parts)
    with pytest.warns(SchedcWarning, match=r"not linear in its cotangent(.|\n)*test_row_gradients"):
        found = jax.jit(value_and_grad(bounded, "data", micro_batches=4))(PARAMS, BATCH["x"])
    assert_close(found, jax.tree.map(lambda x: np.asarray(x).mean(0), each))


def test_a_summed_loss_clips_the_cotangents_of_the_whole_batch(mesh):
    def summed(w, x):
        return jnp.sin(CLIPPED(x @ w)).sum() / 50

    found = jax.jit(value_and_grad(summed, "data", micro_batches=4))(PARAMS["w"], BATCH["x"])[1]
    assert_close(4 * found, jax.grad(summed)(PARAMS["w"], BATCH["x"]))


@pytest.mark.filterwarnings("error::schedc.SchedcWarning")
def test_flax_s_fp8_state_is_that_of_the_whole_batch(mesh):
    linen = pytest.importorskip("flax.linen")
    layer = linen.Dense(8, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    variables = jax.jit(layer.init)(jax.random.key(0), x := BATCH["x"])

    def narrow(variables, x):
        return jnp.square(layer.apply(variables, x)).mean()

    found = jax.jit(value_and_grad(narrow, "data", micro_batches=2))(variables, x)
    assert_close(found, jax.jit(jax.value_and_grad(narrow))(variables, x))


def test_a_term_for_each_example_beside_a_mean_warns(mesh):
    ours = value_and_grad(lambda w, x: DECAYED(x @ w).mean(), "data", micro_batches=4)
    with pytest.warns(SchedcWarning, match="may differ from the whole batch's"):
        jax.eval_shape(ours, PARAMS["w"], BATCH["x"])


def test_gamma_variates_differ_between_micro_batches(mesh):
    def mixed(w, x, key):
        return (w * x).sum(), jax.random.gamma(key, 2.0, x.shape)

    ours = jax.jit(value_and_grad(mixed, "data", has_aux=True, micro_batches=2))
    assert len(np.unique(ours(1.0, BATCH["mask"], jax.random.key(0))[0][1])) == 16


def test_micro_batches_draw_sharded_numbers_under_strict_promotion():
    def noisy(w, x, key):
        noise = jax.random.normal(key, x.shape, out_sharding=P("data"))
        return (w * x).sum().astype("bfloat16"), noise

    with jax.set_mesh(mesh := mesh_of((EXPLICIT,), data=2)), jax.numpy_dtype_promotion("strict"):
        ours = jax.jit(value_and_grad(noisy, "data", has_aux=True, micro_batches=2))
        (_, noise), found = ours(1.0, placed(BATCH["mask"], P("data"), mesh), jax.random.key(0))
    assert (len(np.unique(noise)), found) == (16, MASK.sum() / 2)


def test_leaves_that_get_no_gradient_may_have_specs(mesh):
    def picked(model, x):
        return model["act"](x[:, model["order"]] @ model["w"]).mean()

    others = {"act": jnp.tanh, "order": np.arange(64)[::-1]}
    model, specs = others | {"w": PARAMS["w"]}, {"act": P(), "order": P(), "w": P("fsdp")}
    exact = jax.grad(lambda w: picked(others | {"w": w}, BATCH["x"]))(PARAMS["w"])
    _, whole = value_and_grad(picked, "data", specs)(model, BATCH["x"])
    _, rows = replica_value_and_grad(picked, "data", specs)(model, BATCH["x"])
    assert whole["act"] is whole["order"] is rows["act"] is rows["order"] is None
    assert_close([whole["w"], rows["w"].mean(0)], [exact] * 2)
    with pytest.raises(SchedcError, match=r"params\['order'\] is no float.*further argument"):
        replica_value_and_grad(picked, "data", param_rows=True)(model, BATCH["x"])


def test_a_replica_without_tokens_counts_for_nothing():
    mesh = mesh_of(data=4)
    _, rows = jax.jit(replica_value_and_grad(masked_loss, "data", mesh=mesh))(PARAMS, BATCH)
    assert np.isnan(rows["w"][0]).all()
    found = replica_mean(rows, "data", weights=MASK.reshape(4, -1).sum(1))
    assert_close(found, jax.grad(masked_loss)(PARAMS, BATCH))


@pytest.mark.parametrize("types", [(AUTO,) * 2, (EXPLICIT,) * 2], ids=["auto", "explicit"])
def test_a_model_may_name_the_data_axis_and_the_first_half_sends_nothing(types):
    mesh = mesh_of(types, data=2, fsdp=2)
    pin = jax.sharding.reshard if types[0] == EXPLICIT else lax.with_sharding_constraint

    @jax.custom_vjp
    def pinned(x):
        return pin(x, EXAMPLES)

    pinned.defvjp(lambda x: (pinned(x), None), lambda _, x: (pin(x, EXAMPLES),))

    def named(params, batch):
        layer = jax.jit(jax.checkpoint(lambda x, _: (pinned(jnp.tanh(x)), None)))
        hidden = pinned(batch["x"] @ pin(params["w"], P()) + params["b"])
        return (jnp.square(lax.scan(layer, hidden, length=1)[0]).sum(-1) + 0 * batch["mask"]).mean()

    with jax.set_mesh(mesh):
        rows = jax.jit(replica_value_and_grad(named, "data", SPECS)).lower(*inputs(mesh)).compile()
        assert not crossing(rows, mesh)
        values, gradients = rows(*inputs(mesh))
    assert gradients["w"].addressable_shards[0].data.shape == (1, 32, 48)
    second_half = jax.tree.map(lambda x: x[8:], BATCH)
    found = jax.tree.map(lambda x: np.asarray(x)[1], (values, gradients))
    assert_close(found, jax.value_and_grad(loss)(PARAMS, second_half))


def test_a_line_that_cannot_be_mended_is_shown(mesh):
    def mapped(params, batch):
        x = jax.shard_map(jnp.sin, in_specs=EXAMPLES, out_specs=EXAMPLES)(batch["x"])
        return loss(params, {"x": x})

    with pytest.raises(SchedcError, match=r"test_row_gradients.py:\d+\n +x = jax.shard_map\("):
        replica_value_and_grad(mapped, "data", SPECS)(PARAMS, BATCH)

    def resharded(params, batch):
        return jax.sharding.reshard(batch["x"], P("data")).sum()

    line = r"py:\d+\n +return jax.sharding.reshard\("
    with jax.set_mesh(mesh_of((EXPLICIT,), data=8)), pytest.raises(SchedcError, match=line):
        replica_value_and_grad(resharded, "data")(PARAMS, BATCH)


def test_replicas_share_a_draw_that_is_not_for_examples_on_explicit_axes():
    def noisy(w, x):
        return (w * x).sum(), (jax.random.uniform(jax.random.key(6)), "a name")

    with jax.set_mesh(mesh := mesh_of((EXPLICIT,), data=2)):
        ours = replica_value_and_grad(noisy, "data", has_aux=True)
        draws, name = ours(1.0, placed(BATCH["x"], P("data"), mesh))[0][1]
    assert (draws.tolist(), name) == ([jax.random.uniform(jax.random.key(6))] * 2, "a name")


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_random_numbers_differ_by_replica_and_micro_batch(mesh, make_key):
    def noisy(params, batch, key):
        for_each = jax.random.uniform(jax.random.key(5), batch["mask"].shape)
        draws = jax.random.uniform(key), jax.random.uniform(jax.random.key(6))
        return params["b"].sum(), (for_each, *(x + 0 * batch["mask"] for x in draws))

    ours = jax.jit(replica_value_and_grad(noisy, "data", has_aux=True, micro_batches=2))
    first, again, other = (ours(PARAMS, BATCH, make_key(seed))[0][1] for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert [len(np.unique(x)) for x in first] == [16, 4, 1]
    assert len(np.unique([first[1], other[1]])) == 8


def test_a_recomputation_draws_what_the_forward_pass_drew(mesh):
    def dropped(w, x, key):
        kept = jax.checkpoint(lambda w: w * jax.random.bernoulli(key, 0.5, x.shape))(w)
        return (kept * x).sum(), kept

    for function in value_and_grad, replica_value_and_grad:
        ours = jax.jit(function(dropped, "data", has_aux=True, micro_batches=2))
        (_, kept), gradient = ours(np.ones(64, "float32"), BATCH["x"], jax.random.key(0))
        kept = np.reshape(kept, (16, 64))
        assert len(np.unique(kept, axis=0)) == 16
        assert_close(np.reshape(gradient, (-1, 64)).sum(0), (kept * BATCH["x"]).sum(0) / 2)


def test_a_shard_map_in_the_model_gives_each_replica_its_own_gradient():
    def routed(w, x):
        swap = partial(lax.all_to_all, axis_name="fsdp", split_axis=1, concat_axis=1, tiled=True)
        mapped = jax.shard_map(swap, in_specs=P("fsdp"), out_specs=P("fsdp"), check_vma=False)
        return jnp.tanh(mapped(x * w)).mean()

    with jax.set_mesh(mesh_of(data=4, fsdp=2)):
        rows = jax.jit(replica_value_and_grad(routed, "data"))(1.0, BATCH["x"])[1]
    parts = BATCH["x"].reshape(4, -1)
    assert_close(np.asarray(rows), (parts / np.cosh(parts) ** 2).mean(1))


def doubled_up_to(limit):
    return lax.while_loop(lambda n: n < lax.stop_gradient(limit), lambda n: 2 * n, 1.0)


HARD_TO_TYPE = {
    "cond": lambda h, w: lax.cond(h.sum() > 0, lambda: 2 * h, lambda: -h),
    "while": lambda h, w: h / doubled_up_to(abs(h).sum()),
    "kron": lambda h, w: h @ jnp.kron(w[:2, :2], w[2:6, 2:6]),
    "stack": lambda h, w: jnp.stack([h, jnp.ones_like(h)], 1),
    "search": lambda h, w: h * jnp.searchsorted(jnp.arange(4.0), h.sum()),
    "solve": lambda h, w: h * jax.scipy.sparse.linalg.cg(lambda v: v @ w @ w.T + v, w[0])[0],
}


@sweep("types", [(EXPLICIT,) * 3, (AUTO, EXPLICIT, EXPLICIT)], ids=["explicit", "mixed"])
@sweep("name", HARD_TO_TYPE)
def test_a_replica_runs_what_vmap_cannot_type_on_explicit_axes(name, types):
    def own(w, x):
        return jnp.sin(HARD_TO_TYPE[name](x @ w, w)).mean()

    w, x = normal(8, 8) / 4, normal(4, 4, 8, seed=1)
    exact = jax.jit(jax.vmap(jax.value_and_grad(own), (None, 0)))(w, x)
    with jax.set_mesh(mesh := mesh_of(types, dcn=2, data=2, fsdp=2)):
        args = jax.device_put((w, x.reshape(16, 8)), (P(), P(mesh.axis_names)))
        rows = jax.jit(replica_value_and_grad(own, ("dcn", "data"))).lower(*args).compile()
        assert_close(jax.device_get(rows(*args)), exact)
    # Where an Auto axis comes before an Explicit one, the batch itself has to move.
    assert crossing(rows, mesh).get("f32", 0) < (w.nbytes if AUTO in types else 1)


@sweep("check_vma", [True, False])
@sweep("manual", [{"fsdp"}, {"data", "fsdp"}], quick=2)
@sweep("kind", [EXPLICIT, AUTO], ids=str)
def test_a_replica_s_shard_map_may_loop_and_leave_axes_to_xla(kind, manual, check_vma):
    def ring(x, w):
        def turn(_, y):
            return lax.ppermute(
                lax.cond(y.sum() > 0, jnp.sin, jnp.tanh, y * w), "fsdp", [(0, 1), (1, 0)]
            )

        return lax.fori_loop(0, 2, turn, x)

    def own(w, x):
        how = {"axis_names": manual, "check_vma": check_vma}
        return jax.shard_map(ring, in_specs=(P("fsdp"), P()), out_specs=P("fsdp"), **how)(
            x, w
        ).sum()

    def on_chip(w, y):
        for _ in range(2):
            y = lax.cond(y.sum() > 0, jnp.sin, jnp.tanh, y * w)
        return y.sum()

    exact = jax.jit(jax.vmap(jax.grad(on_chip), (None, 0)))(0.5, BATCH["x"].reshape(8, -1))
    with jax.set_mesh(mesh := mesh_of((kind,) * 2, data=4, fsdp=2)):
        rows = jax.jit(replica_value_and_grad(own, "data"))(0.5, placed(BATCH["x"], EXAMPLES, mesh))
    assert_close(np.asarray(rows[1]), np.reshape(exact, (4, 2)).sum(1))


def convolved(w, x, groups):
    how = {"dimension_numbers": ("NWC", "WIO", "NWC"), "feature_group_count": groups}
    return lax.conv_general_dilated(x * w.mean(), w[:, : 16 // groups], (2,), "SAME", **how)


@sweep(
    "op",
    [
        partial(convolved, groups=1),
        partial(convolved, groups=4),
        lambda w, x: lax.top_k(x @ w[0], 2)[0],
        lambda w, x: abs(jnp.fft.rfft(x @ w[0]) + 1),
    ],
    quick=2,
)
def test_replicas_convolve_and_transform_without_traffic(op):
    def own(w, x):
        return jnp.sin(op(w, x)).mean()

    w, x, spec = normal(3, 16, 32) / 4, normal(4, 4, 8, 16, seed=1), P(None, "fsdp")
    exact = jax.jit(lambda: lax.map(partial(jax.value_and_grad(own), w), x))()
    with jax.set_mesh(mesh := mesh_of(data=4, fsdp=2)):
        args = jax.device_put((w, x.reshape(16, 8, 16)), (spec, EXAMPLES))
        rows = jax.jit(replica_value_and_grad(own, "data", spec)).lower(*args).compile()
        assert_close(jax.device_get(rows(*args)), exact)
    assert not crossing(rows, mesh)


@sweep("groups", [16, 2, 1])
def test_a_replica_s_convolution_counts_once_beside_an_idle_axis(groups):
    def own(w, x, **typed):
        how = {"dimension_numbers": ("NWC", "WIO", "NWC"), "feature_group_count": groups}
        return jnp.sin(lax.conv_general_dilated(x, w, (1,), "SAME", **how, **typed)).mean()

    w, x = normal(3, 16 // groups, 16) / 4, normal(32, 4, 16, seed=1)
    exact = jax.jit(jax.grad(own))(w, x)
    with jax.set_mesh(mesh_of((EXPLICIT,) * 3, data=2, fsdp=2, model=2)):
        ours = jax.jit(replica_value_and_grad(partial(own, out_sharding=EXAMPLES), "data"))
        _, rows = ours(*jax.device_put((w, x), (P(), EXAMPLES)))
    assert_close(np.asarray(rows).mean(0), exact)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_collective_along_the_replicas_is_refused(mesh, check_vma):
    @jax.shard_map(in_specs=(P(), P("fsdp")), out_specs=P(), check_vma=check_vma)
    def shared(w, x):
        return lax.pmean(lax.pcast((w * x).mean(), "data", to="varying"), mesh.axis_names)

    with pytest.raises(SchedcError, match=r"(?s)would mix the replicas.*lax\.pmean"):
        replica_value_and_grad(shared, "data")(1.0, BATCH["x"])


def test_an_op_that_vmap_refuses_is_a_clear_error(mesh):
    def on_host(w, x):
        return (w * jax.pure_callback(np.sin, jax.typeof(x), x)).sum()

    with pytest.raises(SchedcError, match=r"use schedc.jax.value_and_grad.*vmap_method"):
        replica_value_and_grad(on_host, "data")(1.0, BATCH["x"])


def test_a_replica_keeps_its_logits():
    def entropy(table, tokens):
        hidden = lax.with_sharding_constraint(table[tokens[:, :-1]], EXAMPLES)
        return -jnp.take_along_axis(hidden @ table.T, tokens[:, 1:, None], -1).mean()

    with jax.set_mesh(mesh := mesh_of(data=4, fsdp=2)):
        table = placed(normal(4096, 64), P("fsdp"), mesh)
        tokens = placed(np.zeros((32, 257), "int32"), EXAMPLES, mesh)
        rows = jax.jit(replica_value_and_grad(entropy, "data", P("fsdp")))
        assert not crossing(rows.lower(table, tokens).compile(), mesh)


def test_micro_batches_exchange_once(mesh):
    def compiled(count):
        ours = value_and_grad(loss, "data", SPECS, compression="int8", micro_batches=count)
        return jax.jit(ours).lower(*inputs(mesh)).compile()

    once, four_times = compiled(1), compiled(4)
    assert crossing(four_times, mesh)["u8"] == crossing(once, mesh)["u8"]
    assert not re.search(r"u8\S* collective-permute.*op_name=\S*while", four_times.as_text())
    found, exact = four_times(*inputs(mesh)), jax.value_and_grad(loss)(PARAMS, BATCH)
    assert_close(found, exact, 0.02)
    assert_close(found[1]["b"], exact[1]["b"])


def test_chips_that_hold_the_same_shard_each_send_a_part():
    mesh, rows = mesh_of(dcn=2, data=4), normal(2, 64, 128)
    mean = jax.jit(lambda x: replica_mean(x, "dcn", compression="int8", mesh=mesh))
    step = mean.lower(placed(rows, P("dcn"), mesh)).compile()
    assert crossing(step, mesh) == {"u8": 64 * 128 / 4 * (1 + 4 / 128)}
    assert_close(step(placed(rows, P("dcn"), mesh)), rows.mean(0), 0.02)


def test_replicas_may_lie_along_two_axes_in_any_order():
    mesh = mesh_of(a=2, fsdp=2, b=2)
    ours = jax.jit(value_and_grad(loss, ("b", "a"), SPECS, backend="ppermute", mesh=mesh))
    assert "collective-permute" in dict(collectives(ours, PARAMS, BATCH))
    assert_close(ours(PARAMS, BATCH), jax.value_and_grad(loss)(PARAMS, BATCH))


def test_specs_that_would_gather_the_parameters_warn(mesh):
    with pytest.warns(SchedcWarning, match=r"params\['w'\] is sharded along fsdp"):
        replica_value_and_grad(loss, "data", P())(*inputs(mesh))
    warnings.simplefilter("error", SchedcWarning)
    jax.eval_shape(value_and_grad(loss, "data", SPECS, compression="int8"), *inputs(mesh))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"param_specs": {"w": P()}}, r"no spec for params\['b'\]; give"),
        ({"param_specs": SPECS | {"c": P()}}, r"no parameter for param_specs\['c'\]; drop"),
        ({"param_specs": SPECS | {"w": "fsdp"}}, r"param_specs\['w'\] must be a PartitionSpec"),
        ({"param_specs": SPECS | {"w": P("fsdb")}}, r"of params\['w'\] is not in the mesh.*'fsdp'"),
        ({"param_specs": SPECS | {"w": EXAMPLES}}, r"params\['w'\] is split along 'data'.*take"),
        ({"param_specs": P(None, "fsdp")}, r"more entries than params\['b'\]"),
        ({"params": PARAMS | {"w": normal(63, 48)}}, r"params\['w'\].*2 does not divide 63"),
        ({"axis_name": "dta"}, "not in the mesh.*did you mean 'data'"),
        ({"batch": BATCH | {"mask": MASK[8:]}}, r"batch\['mask'\].*dimension 0 16, as elsewhere"),
        ({"rows": True, "compression": "int8"}, "give compression there"),
        ({"argnums": 2}, "2 arguments are positional"),
        ({"argnums": (0, -2)}, "each once"),
        ({"batch": 3}, "no array to split"),
        ({"micro_batches": 3}, r"batch\['mask'\].*a multiple of 6"),
        ({"compression": "sign"}, "schedc.optax.replica_mean"),
        ({"weights": np.ones(2)}, "a function of the batch"),
        ({"weights": lambda batch: batch["mask"]}, "sum it"),
        ({"backend": "palas"}, "did you mean 'pallas'"),
        ({"bucket_bytes": 0}, "at least 1"),
        ({"fun": lambda p, b: (loss(p, b), b["mask"].argmax()), "has_aux": True}, "aux is a int32"),
    ],
)
def test_bad_input_names_the_leaf_and_the_way_out(mesh, change, words):
    given = {"fun": loss, "axis_name": "data", "param_specs": SPECS, "micro_batches": 2} | change
    params, batch = given.pop("params", PARAMS), given.pop("batch", BATCH)
    with pytest.raises(SchedcError, match=words):
        jax.eval_shape(value_and_grad(**given), params, batch)


def test_calls_in_the_wrong_place_say_where_they_belong():
    mesh, ours = mesh_of(data=2), value_and_grad(loss, "data")
    with pytest.raises(SchedcError, match=r"no mesh.*set_mesh"):
        ours(PARAMS, BATCH)
    with pytest.raises(SchedcError, match=r"for plain jit.*local_grad"):
        jax.jit(jax.shard_map(ours, mesh=mesh, in_specs=P(), out_specs=P()))(PARAMS, BATCH)
    with pytest.raises(SchedcError, match=r"rows\['b'\] has shape \(48,\).*rows=True"):
        replica_mean(PARAMS, "data", mesh=mesh)
    two_arrays = replica_value_and_grad(lambda w, x, y: (x @ w - y).sum(), "data", mesh=mesh)
    with pytest.raises(SchedcError, match=r"args\[0\] has a row for each.*\(params, \(x, y\)\)"):
        two_arrays(PARAMS["w"], BATCH["x"], normal(16, 48))
