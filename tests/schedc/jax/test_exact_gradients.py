"""`value_and_grad` gives what JAX's gives, for any loss, and says so where it cannot compress."""

import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import real_models
from jax import P, lax
from jax.experimental import xla_metadata
from jax.sharding import AxisType
from meshes import mesh_of, normal
from random_models import Model
from sweeps import sweep
from transformer import crossing, placed

import schedc
from schedc.jax import value_and_grad

pytestmark = pytest.mark.usefixtures("quick_code")

EXAMPLES, SPECS = P(("data", "fsdp")), {"w": P("fsdp"), "v": P()}
PARAMS = {"w": normal(64, 64) / 8, "v": normal(64, 8, seed=1) / 8}
BATCH = {
    "x": normal(16, 4, 64, seed=2),
    "label": np.arange(64, dtype="int32").reshape(16, 4) ** 2 % 7,
    "mask": (np.arange(4) <= np.arange(16)[:, None] // 5).astype("float32"),
    "table": np.arange(1.0, 9, dtype="float32") ** 2,
}


@pytest.fixture(autouse=True)
def warnings_fail():
    with warnings.catch_warnings():
        warnings.simplefilter("error", schedc.SchedcWarning)
        yield


def assert_equal(found, exact, tolerance=1e-5):
    """Gradients are held against the largest, since some are zero but for rounding."""
    assert jax.tree.structure(found) == jax.tree.structure(exact)
    largest = max(np.abs(x).max() for x in jax.tree.leaves(exact[1]))
    for part, (ours, theirs) in enumerate(zip(found, exact, strict=True)):
        for a, b in zip(*jax.device_get(list(map(jax.tree.leaves, (ours, theirs)))), strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            scale = largest if part else np.abs(b).max()
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)


def hidden(p, b):
    return jnp.tanh(b["x"] @ p["w"])


def entropy(p, b):
    scores = jax.nn.log_softmax(hidden(p, b) @ p["v"])
    return -jnp.take_along_axis(scores, b["label"][..., None], -1)[..., 0]


def balance(p, b):
    gates = jax.nn.softmax(hidden(p, b) @ p["v"])
    return (gates.mean((0, 1)) * jax.nn.one_hot(gates.argmax(-1), 8).mean((0, 1))).sum()


def backward_loop(p, b):
    def backward(saved, g):
        x, w = saved
        add = lambda c: (c[0] + 1, c[1] + x[:, c[0]].T @ g[:, c[0]])  # noqa: E731
        return g @ w.T, lax.while_loop(lambda c: c[0] < 4, add, (0, jnp.zeros_like(w)))[1]

    product = jax.custom_vjp(jnp.matmul)
    product.defvjp(lambda x, w: (x @ w, (x, w)), backward)
    return jnp.sin(product(b["x"], p["w"])).mean()


LOSSES = {
    "tokens": lambda p, b: (entropy(p, b) * b["mask"]).sum() / b["mask"].sum(),
    "summed": lambda p, b: entropy(p, b).sum(),
    "class weights": lambda p, b: jnp.average(entropy(p, b), weights=b["table"][b["label"]]),
    "contrastive": lambda p, b: jax.nn.log_softmax(hidden(p, b)[:, 0] @ b["x"][:, 1].T).trace(),
    "batch norm": lambda p, b: (jax.nn.standardize(hidden(p, b), 0) * b["x"] + 1).mean(),
    "balance": balance,
    "root": lambda p, b: jnp.sqrt(jnp.square(entropy(p, b)).mean()),
    "worst": lambda p, b: entropy(p, b).max(),
    "mixup": lambda p, b: entropy(p, b | {"x": b["x"] + b["x"][::-1]}).mean(),
    "decay": lambda p, b: entropy(p, b).mean() + jnp.square(p["w"]).sum(),
    "penalty": lambda p, b: jnp.square(
        jax.grad(lambda x: entropy(p, b | {"x": x}).sum())(b["x"])
    ).sum(),
    "backward loop": backward_loop,
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_has_the_gradients_of_jax_and_they_have_not_crossed(name):
    exact = jax.jit(jax.value_and_grad(LOSSES[name]))(PARAMS, BATCH)
    with jax.set_mesh(mesh := mesh_of(data=4, fsdp=2)):
        given = placed(PARAMS, SPECS, mesh), placed(BATCH, EXAMPLES, mesh)
        ours = jax.jit(value_and_grad(LOSSES[name], "data", SPECS, rows=True))
        value, rows = jax.device_get(ours(*given))
    assert_equal((value, jax.tree.map(lambda x: x.mean(0), rows)), exact)
    assert (rows["w"][0] != rows["w"][1]).any() or (rows["w"][2] != rows["w"][3]).any()


@sweep("seed", range(24))
def test_random_models_have_the_values_and_gradients_of_jax(seed):
    shape = [{"data": 4, "fsdp": 2}, {"data": 2, "fsdp": 2, "model": 2}][seed // 2 % 2]
    types = ([AxisType.Auto, AxisType.Explicit][seed % 2],) * len(shape)

    def on(mesh, make):
        model = Model(mesh, seed)
        with jax.set_mesh(mesh):
            given = placed((model.params, model.batch), (model.specs, model.examples), mesh)
            return jax.device_get(jax.jit(make(model))(*given, jax.random.key(seed)))

    # On one device, since XLA's own gradient of a sharded grouped convolution can be wrong.
    alone = mesh_of(types, **dict.fromkeys(shape, 1))
    exact = on(alone, lambda m: jax.value_and_grad(m.loss, has_aux=True))
    found = on(
        mesh_of(types, **shape), lambda m: value_and_grad(m.loss, "data", m.specs, has_aux=True)
    )
    assert_equal(found, exact)


def test_any_arguments_serve_as_they_do_in_jax():
    def loss(w, mode, x, special, *, y):
        keep = ~jnp.isin(jnp.arange(16, dtype="uint32"), special)
        return ((x @ w - y) * keep[:, None]).sum() if mode == "sum" else 0.0

    given, y = (PARAMS["w"], "sum", BATCH["x"][:, 0], np.uint32([0, 1])), BATCH["x"][:, 1]
    found = value_and_grad(loss, "data", mesh=mesh_of(data=4))(*given, y=y)
    assert_equal(found, jax.value_and_grad(loss)(*given, y=y))


@pytest.mark.parametrize("argnums", [(2, 1), -1], ids=str)
def test_argnums_chooses_what_is_differentiated(argnums):
    def loss(x, w, v):
        return jnp.tanh(x @ w @ v).sum()

    given = BATCH["x"], PARAMS["w"], PARAMS["v"]
    found = value_and_grad(loss, "data", argnums=argnums, mesh=mesh_of(data=4))(*given)
    assert_equal(found, jax.value_and_grad(loss, argnums)(*given))


def test_a_python_number_is_a_parameter_on_explicit_axes():
    mesh = mesh_of((AxisType.Explicit,), data=4)
    ours = jax.jit(value_and_grad(lambda t, x: (t * x).sum(), "data", mesh=mesh))
    total = BATCH["x"].sum()
    assert_equal(ours(2.0, placed(BATCH["x"], P("data"), mesh)), (2 * total, total))


@pytest.mark.parametrize("outside", [AxisType.Explicit, AxisType.Auto])
def test_rows_stay_on_their_replicas_where_the_axes_change_their_type(outside):
    def product(x, w):
        return jnp.einsum("btd,de->bte", x, w.T, out_sharding=inner)

    if outside == AxisType.Explicit:
        inner, layer = None, jax.sharding.auto_axes(product, out_sharding=EXAMPLES)
    else:
        given = EXAMPLES, P("fsdp")
        inner, layer = EXAMPLES, jax.sharding.explicit_axes(product, in_sharding=given)

    def loss(w, x):
        return jnp.sin(layer(x, 2 * w)).mean()

    mesh = mesh_of((outside,) * 2, data=4, fsdp=2)
    with jax.set_mesh(mesh):
        args = jax.device_put((PARAMS["w"], BATCH["x"]), (P("fsdp"), EXAMPLES))
        compiled = (
            jax.jit(value_and_grad(loss, "data", P("fsdp"), rows=True)).lower(*args).compile()
        )
        value, rows = compiled(*args)
        assert_equal((value, rows.mean(0)), jax.jit(jax.value_and_grad(loss))(*args))
    assert sum(crossing(compiled, mesh).values()) < 16


@sweep(
    "change",
    [
        lambda w: jnp.roll(w, 1, 1),
        lambda w: jnp.tile(w[:, :32], (1, 2)),
        lambda w: lax.dynamic_update_slice(w, 2 * w[:, :4], (0, jnp.int32(5))),
        lambda w: jax.device_put(w, jax.memory.Space.Device),
    ],
)
def test_a_sharded_weight_may_be_sliced_or_moved_on_explicit_axes(change):
    def loss(w, x):
        return jnp.sin(x @ change(w)).mean()

    with jax.set_mesh(mesh_of((AxisType.Explicit,) * 2, data=4, fsdp=2)):
        args = jax.device_put((PARAMS["w"], BATCH["x"]), (P("fsdp"), EXAMPLES))
        found = jax.jit(value_and_grad(loss, "data", micro_batches=2))(*args)
        assert_equal(found, jax.jit(jax.value_and_grad(loss))(*args))


@sweep("types", [(AxisType.Explicit,) * 3, (AxisType.Auto, *[AxisType.Explicit] * 2)])
def test_each_replica_convolves_on_explicit_and_on_mixed_axes(types):
    def loss(w, x, **typed):
        numbers = "NWC", "WIO", "NWC"
        y = lax.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=numbers, **typed)
        return jnp.sin(y).mean()

    w, x, along = normal(3, 64, 8) / 8, normal(32, 4, 64), ("dcn", "data")
    exact = jax.value_and_grad(loss)(w, x)
    with jax.set_mesh(mesh := mesh_of(types, dcn=2, data=2, fsdp=2)):
        typed = partial(loss, out_sharding=P(mesh.explicit_axes))
        args = jax.device_put((w, x), (P(), P(mesh.axis_names)))
        rows = jax.device_get(jax.jit(schedc.jax.replica_value_and_grad(typed, along))(*args))
    assert_equal(jax.tree.map(lambda x: x.mean(0), rows), exact)


def test_rows_of_float16_hold_a_gradient_near_its_largest_value():
    x, w = np.zeros((4, 2), "float16"), np.ones(2, "float16")
    x[0] = 60000
    _, rows = value_and_grad(
        lambda w, x: (w * x).astype("float32").sum(), "data", rows=True, mesh=mesh_of(data=4)
    )(w, x)
    assert rows.mean(0).tolist() == [60000] * 2


def test_examples_are_found_in_a_batch_with_time_first_and_beside_a_table_of_positions():
    distances = np.abs(np.arange(4)[:, None] - np.arange(4))

    def recurrent(p, x):
        return lax.scan(lambda h, u: (jnp.tanh((h + u) @ p["w"]), None), x[0], x)[0].sum()

    def attending(p, x):
        scores = (x @ p["w"]) @ x.swapaxes(1, 2) + p["v"][distances, 0]
        return jnp.square(jax.nn.softmax(scores / 64)).sum()

    with jax.set_mesh(mesh := mesh_of(data=2)):
        by_time = placed(BATCH["x"].swapaxes(0, 1), P(None, "data"), mesh)
        for loss, x in (recurrent, by_time), (attending, placed(BATCH["x"], P("data"), mesh)):
            ours = jax.jit(value_and_grad(loss, "data", rows=True)).lower(PARAMS, x).compile()
            assert crossing(ours, mesh) == {"f32": 4}


ORDER = np.random.default_rng(0).permutation(64)


def with_metadata(w, x):
    if not hasattr(xla_metadata, "xla_metadata_call"):
        pytest.skip("this JAX has no xla_metadata_call")
    return xla_metadata.xla_metadata_call(jnp.matmul, mark="kept")(x, w)


@pytest.mark.parametrize(
    "layer",
    [
        lambda w, x: x @ w[ORDER],
        lambda w, x: x @ jnp.tanh(w[:, ORDER]),
        lambda w, x: x @ (normal(64, 64) @ w / 8),
        lambda w, x: x @ w.at[ORDER[:8]].mul(2.0, unique_indices=True),
        with_metadata,
    ],
)
def test_fixed_tables_and_marked_calls_cost_no_traffic(layer):
    def loss(w, x):
        return jnp.sin(layer(w, x)).mean()

    given = PARAMS["w"], BATCH["x"].reshape(64, 64)
    exact = jax.jit(jax.value_and_grad(loss))(*given)
    with jax.set_mesh(mesh := mesh_of(data=4, fsdp=2)):
        args = jax.device_put(given, (P("fsdp"), EXAMPLES))
        ours = jax.jit(value_and_grad(loss, "data", P("fsdp"), rows=True)).lower(*args)
        value, rows = jax.device_get((compiled := ours.compile())(*args))
    assert_equal((value, rows.mean(0)), exact)
    assert sum(crossing(compiled, mesh).values()) < 16
    assert ("kept" in ours.as_text()) == (layer is with_metadata)


def test_nnx_differentiates_the_variables_that_argnums_names():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model, chosen = (
        nnx.LoRALinear(64, 8, lora_rank=2, rngs=nnx.Rngs(0)),
        nnx.DiffState(1, nnx.LoRAParam),
    )

    def loss(x, model):
        return jnp.tanh(model(x)).mean()

    ours = schedc.nnx.value_and_grad(loss, "data", argnums=chosen, mesh=mesh_of(data=4))
    assert_equal(
        ours(BATCH["x"], model), nnx.value_and_grad(loss, argnums=chosen)(BATCH["x"], model)
    )


def test_nnx_refuses_what_it_would_pass_over():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(64, 8, rngs=nnx.Rngs(0))
    ours = partial(schedc.nnx.value_and_grad, lambda own: own[0](own[1]).sum(), "data")
    with pytest.raises(schedc.SchedcError, match=r"wrap its arrays in nnx\.Param"):
        ours()((model, BATCH["x"]))
    with pytest.raises(schedc.SchedcError, match=r"nnx\.split"):
        ours(micro_batches=2)


def test_an_op_that_cannot_be_followed_is_named_with_its_leaves_and_stays_right():
    def loss(p, b):
        unit = p["w"] @ jnp.linalg.inv(p["w"].T @ p["w"] + jnp.eye(64))
        return entropy(p | {"w": unit}, b).mean()

    ours = jax.jit(value_and_grad(loss, "data", compression="int8", mesh=mesh_of(data=4)))
    words = r"(?s)gradients of params\['w'\] are exact.*test_exact_gradients.py:\d+\n +unit = "
    with pytest.warns(schedc.SchedcWarning, match=words):
        found = ours(PARAMS, BATCH)
    assert_equal(found, jax.jit(jax.value_and_grad(loss))(PARAMS, BATCH))


def test_a_count_of_examples_is_not_blamed_for_the_op_that_it_feeds():
    def routed(experts, x):
        return jnp.square(lax.ragged_dot(x, experts, jnp.bincount(x.argmax(1) % 4, length=4))).sum()

    ours = value_and_grad(routed, "data", compression="int8", mesh=mesh_of(data=4))
    with pytest.warns(schedc.SchedcWarning, match="through `ragged_dot"):
        jax.eval_shape(ours, normal(4, 32, 32), normal(16, 32))


def test_a_batch_that_does_not_divide_stays_right():
    ours = value_and_grad(LOSSES["summed"], "data", compression="int8", mesh=mesh_of(data=3))
    with pytest.warns(schedc.SchedcWarning, match="no gradient is compressed"):
        found = jax.jit(ours)(PARAMS, BATCH)
    assert_equal(found, jax.jit(jax.value_and_grad(LOSSES["summed"]))(PARAMS, BATCH))


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_what_is_no_sum_over_examples_goes_through_no_codec(micro_batches):
    @jax.custom_vjp
    def watched(x, history):
        return x

    watched.defvjp(lambda x, h: (x, jnp.roll(h, 1).at[0].set(abs(x).max())), lambda h, g: (g, h))

    def loss(p, b):
        x = watched(b["x"], p["history"])
        return (x * p["scale"]).mean() + jnp.square(p["unused"]).sum()

    params = {"history": np.full(2048, 1e-4, "float32"), "scale": 1.0, "unused": PARAMS["w"]}
    options = {"compression": "int8", "micro_batches": micro_batches, "mesh": mesh_of(data=4)}
    found = jax.jit(value_and_grad(loss, "data", **options))(params, {"x": BATCH["x"]})
    assert_equal(found, jax.value_and_grad(loss)(params, BATCH))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "splash"),
    [
        ({"data": 2, "fsdp": 2}, False),
        ({"data": 2, "fsdp": 2, "model": 2}, False),
        ({"data": 2, "fsdp": 2}, True),
    ],
    ids=["fsdp", "tensor parallel", "splash"],
)
def test_an_nnx_transformer_changes_one_call_and_sends_a_quarter(shape, splash):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    length = 128 if splash else 16
    with jax.set_mesh(mesh := mesh_of(**shape)):
        model, specs, loss = real_models.nnx_transformer(
            mesh, splash=splash, layers=1, length=length
        )
        batch = placed(real_models.padded_batch(8, length), real_models.examples_on(mesh), mesh)
        ours = partial(schedc.nnx.value_and_grad, loss, "data", specs, has_aux=True)

        def compiled(gradients):
            return (
                jax.jit(lambda m, b: (gradients(m, b), nnx.state(m, nnx.RngCount)))
                .lower(model, batch)
                .compile()
            )

        plain = compiled(nnx.value_and_grad(loss, has_aux=True))
        (exact, counts), (found, own_counts) = plain(model, batch), compiled(ours())(model, batch)
        narrow = compiled(ours(compression="int8"))
    assert_equal(found, exact)
    assert jax.tree.leaves(own_counts) == jax.tree.leaves(counts) and all(jax.tree.leaves(counts))
    assert sum(crossing(narrow, mesh).values()) <= 0.3 * sum(crossing(plain, mesh).values())


def test_nnx_advances_statistics_and_the_rngs_of_other_arguments():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def loss(model, x, rngs):
        return jnp.tanh(nnx.Dropout(0.5)(model(x), rngs=rngs)).mean()

    def two_steps(gradients):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(64, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs))
        step = nnx.jit(gradients)
        first, second = (step(model, BATCH["x"], rngs) for _ in range(2))
        return (
            first[0],
            second[0],
            nnx.state((model, rngs), nnx.Any(nnx.BatchStat, nnx.RngCount)),
        ), second[1]

    ours = schedc.nnx.value_and_grad(loss, "data", mesh=mesh_of(data=4))
    assert_equal(two_steps(ours), two_steps(nnx.value_and_grad(loss)))


def test_nnx_keeps_an_array_that_moves_from_one_variable_to_another():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(64, 8, rngs=nnx.Rngs(0))
    last, current = nnx.BatchStat(jnp.zeros(())), nnx.BatchStat(jnp.ones(()))

    def loss(model, x, last, current):
        last.set_value(current.get_value())
        current.set_value(x.max())
        return model(x).mean()

    schedc.nnx.value_and_grad(loss, "data", mesh=mesh_of(data=4))(model, BATCH["x"], last, current)
    assert (last[...], current[...]) == (1, BATCH["x"].max())


@pytest.mark.parametrize("number", [2, 0.5])
def test_equinox_numbers_get_no_gradient_and_aux_may_hold_names_and_functions(number):
    eqx = pytest.importorskip("equinox")

    class Scaled(eqx.Module):
        w: jax.Array
        scale: float

    def loss(model, x):
        return (x @ model.w).mean() * model.scale, ("train", jnp.tanh)

    given = Scaled(jnp.asarray(PARAMS["v"]), number), BATCH["x"]
    (_, aux), found = value_and_grad(loss, "data", has_aux=True, mesh=mesh_of(data=4))(*given)
    assert aux == ("train", jnp.tanh) and found.scale is None
    np.testing.assert_allclose(found.w, eqx.filter_grad(loss, has_aux=True)(*given)[0].w, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [{"data": 4}, {"data": 2, "fsdp": 2}], ids=len)
def test_a_linen_resnet_with_batch_norm(shape):
    pytest.importorskip("flax.linen", exc_type=ImportError)
    step, *given, batch = real_models.linen_resnet()
    exact = jax.jit(partial(step, jax.value_and_grad))(*given, batch)
    with jax.set_mesh(mesh := mesh_of(**shape)):
        given = *placed(given, P(), mesh), placed(batch, P(tuple(shape)), mesh)
        ours = partial(value_and_grad, axis_name="data")
        assert_equal(jax.jit(partial(step, ours))(*given), exact)
        functions = partial(ours, compression="int8"), jax.value_and_grad
        narrow, plain = (
            crossing(jax.jit(partial(step, f)).lower(*given).compile(), mesh) for f in functions
        )
    assert narrow["u8"] and narrow["f32"] < 0.25 * plain["f32"]


@pytest.mark.slow
def test_an_equinox_model():
    eqx = pytest.importorskip("equinox")
    model, loss = real_models.equinox_model()
    given = model, real_models.padded_batch(), jax.random.key(1)
    exact = eqx.filter_jit(eqx.filter_value_and_grad(loss))(*given)
    value, rows = eqx.filter_jit(value_and_grad(loss, "data", rows=True, mesh=mesh_of(data=4)))(
        *given
    )
    assert_equal((value, jax.tree.map(lambda x: x.mean(0), rows)), exact)
    assert all((x[0] != x[1]).any() for x in jax.device_get(jax.tree.leaves(rows)))
