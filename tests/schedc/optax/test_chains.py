"""The transformations among optax's own: masks, skipped steps, further arguments, odd leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from meshes import mesh_of, normal, on_rows
from sweeps import sweep

from schedc import SchedcError, SchedcWarning
from schedc.jax import replica_value_and_grad
from schedc.optax import (
    all_reduce,
    diloco,
    local_sgd,
    replica_mean,
    replica_params,
    state_specs,
)

pytestmark = pytest.mark.usefixtures("quick_code")

SGD = optax.sgd(1.0)
SPECS = {"w": P("fsdp"), "b": P()}
ZEROS = {"w": np.zeros((32, 64), "float32"), "b": np.zeros(6, "float32")}
ROWS = {name: normal(2, *x.shape) for name, x in ZEROS.items()}
LABELS = {"w": "w", "b": "b"}
LARGE = np.int32(123456789)


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(mesh := mesh_of(data=2, fsdp=2)):
        yield mesh


def first_step(tx, params, rows, **extra):
    def step(params, state, rows):
        updates, state = tx.update(rows, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return jax.jit(step)(params, tx.init(params), rows)


def plain(specs=None, **options):
    return diloco(SGD, "data", specs, **{"every": 1, "outer": SGD} | options)


@pytest.mark.parametrize(
    "name", ["replica_mean", "all_reduce", pytest.param("diloco", marks=pytest.mark.slow)]
)
def test_a_step_that_is_not_finite_in_one_leaf_leaves_no_trace(name):
    codec, broken = "topk(fraction=0.1, momentum=0.5)", ROWS | {"b": ROWS["b"].copy()}
    broken["b"][1, 3] = np.inf
    if name == "all_reduce":
        tx = all_reduce("data", codec)
        specs = state_specs(tx.init(ZEROS))
        update = jax.shard_map(
            lambda rows, state, _: tx.update(jax.tree.map(lambda x: x[0], rows), state),
            in_specs=(P("data"), specs, P()),
            out_specs=(P(), specs),
        )
    else:
        tx = replica_mean("data", SPECS, compression=codec)
        tx = plain(SPECS, compression=codec) if name == "diloco" else tx
        update = tx.update
    update = jax.jit(update)
    before = jax.device_get(update(ROWS, tx.init(ZEROS), ZEROS)[1])
    updates, after = update(broken, before, ZEROS)
    assert not np.isfinite(updates["b"]).all()
    assert np.any(getattr(before, "mean", before).residual["w"])
    jax.tree.map(np.testing.assert_array_equal, after, before)


def test_fp8_state_and_exact_leaves_go_through_no_codec():
    history = np.stack([np.geomspace(0.01, 100, 2048, dtype="float32")] * 2)
    rows = {"_overwrite_with_gradient": {"amax": history}, "mine": history, "w": history}
    mask = {"_overwrite_with_gradient": False, "mine": True, "w": False}
    tx = replica_mean("data", compression="int8", exact=mask)
    means, _ = tx.update(rows, tx.init(jax.tree.map(lambda x: x[0], rows)))
    np.testing.assert_array_equal(means["_overwrite_with_gradient"]["amax"], history[0])
    np.testing.assert_array_equal(means["mine"], history[0])
    assert not np.array_equal(means["w"], history[0])
    with pytest.raises(SchedcError, match="exact must be a tree like the parameters"):
        tx.update({"w": history}, tx.init({"w": history[0]}))


def descent(specs, **options):
    return optax.chain(replica_mean("data", specs, **options), SGD)


@pytest.mark.parametrize("make", [descent, plain])
def test_partition_and_masked_take_the_specs_of_all_parameters(make):
    parts = optax.partition({"w": make(SPECS), "b": make(SPECS, compression="sign")}, LABELS)
    masks = [{"w": own, "b": not own} for own in (True, False)]
    for tx in parts, optax.chain(*(optax.masked(make(SPECS), mask) for mask in masks)):
        params, state = first_step(tx, ZEROS, ROWS)
        for name, rows in ROWS.items():
            np.testing.assert_allclose(params[name], -rows.mean(0), atol=1e-6)
        if make is plain:
            np.testing.assert_array_equal(replica_params(params, state)["b"][1], params["b"])


@pytest.mark.parametrize("make", [descent, plain])
def test_a_partition_that_would_give_a_parameter_rows_is_refused(make):
    def beside(other):
        return optax.partition({"w": make(SPECS), "b": other}, LABELS)

    with pytest.raises(SchedcError, match=r"for 'b' in optax\.partition.*grow rows"):
        first_step(beside(optax.set_to_zero()), ZEROS, ROWS)
    first_row = optax.stateless(lambda rows, _: jax.tree.map(lambda x: x[0], rows))
    params, state = first_step(beside(first_row), ZEROS, ROWS)
    np.testing.assert_array_equal(params["b"], ROWS["b"][0])
    if make is plain:
        np.testing.assert_array_equal(replica_params(params, state)["b"], [params["b"]] * 2)


@pytest.mark.parametrize(
    "tx",
    [
        replica_mean("data", SPECS, compression="sign"),
        all_reduce("data", "sign"),
        diloco(optax.adam(0.1), "data", SPECS, every=2, compression="powersgd"),
        local_sgd(optax.adam(0.1), "data", 2, compression="sign"),
    ],
)
def test_tree_map_params_finds_what_is_like_the_parameters(tx):
    mapped = optax.tree_map_params(tx, lambda _, spec: spec, tx.init(ZEROS), SPECS)
    assert getattr(mapped, "mean", mapped).residual == SPECS


def test_diloco_weighs_its_replicas():
    params, _ = first_step(plain(), 0.0, jnp.array([1.0, 5.0]), weights=jnp.array([3, 1]))
    assert params == -2


def test_the_outer_optimiser_gets_further_arguments():
    outer = optax.chain(SGD, optax.contrib.reduce_on_plateau())
    params, state = first_step(plain(outer=outer), 0.0, jnp.array([1.0, 5.0]), value=jnp.float32(7))
    assert (params, state.outer[1].best_value) == (-3, 7)

    tx = local_sgd(SGD, "data", 1, outer)

    def update(x):
        return tx.update(x, tx.init(0 * x), 0 * x, value=x)[1].outer[1].best_value

    with jax.set_mesh(line := mesh_of(data=2)):
        np.testing.assert_array_equal(on_rows(update, line)(jnp.array([1.0, 5.0])), [[3], [3]])


@pytest.mark.parametrize("name", ["diloco", "local_sgd"])
def test_the_inner_optimiser_of_each_replica_watches_its_own_loss(name):
    inner = optax.chain(SGD, optax.contrib.reduce_on_plateau(factor=0.5, patience=1))
    tx = diloco(inner, "data", every=3) if name == "diloco" else local_sgd(inner, "data", 3)

    def scales(ones, falls):
        start = jnp.float32(0) if name == "diloco" else 0 * ones
        state = tx.init(start)
        for value in ones, ones - falls:
            _, state = tx.update(ones, state, start, value=value)
        return state.inner[1].scale

    with jax.set_mesh(line := mesh_of(data=2)):
        run = jax.jit(scales) if name == "diloco" else on_rows(scales, line)
        assert np.ravel(run(np.ones(2, "float32"), np.float32([0.5, 0]))).tolist() == [1, 0.5]


def test_a_line_search_on_each_chip_needs_check_vma_off():
    tx = local_sgd(optax.chain(SGD, optax.scale_by_backtracking_linesearch(3)), "data", 3)

    def step(x):
        value, gradient = jax.value_and_grad(bowl := lambda p: (p - x) ** 2 / 2)(0 * x)
        return tx.update(
            gradient, tx.init(0 * x), 0 * x, value=value, grad=gradient, value_fn=bowl
        )[0]

    with jax.set_mesh(line := mesh_of(data=2)):
        with pytest.raises(SchedcError, match="check_vma=False"):
            on_rows(step, line)(np.float32([1, 5]))
        assert on_rows(step, line, check_vma=False)(np.float32([1, 5])).tolist() == [1, 5]


def test_the_float0_gradient_of_an_integer_counts_as_zero():
    def zeros(*shape):
        return np.zeros(shape, jax.float0)

    for tx in diloco(SGD, "data", every=1), replica_mean("data", compression="sign"):
        assert first_step(tx, LARGE, zeros(2))[0] == LARGE
    for tx in local_sgd(SGD, "data", 1), all_reduce("data", "sign"):

        def step(x, tx=tx):
            return optax.apply_updates(x, tx.update(zeros(), tx.init(x), x)[0])

        with jax.set_mesh(line := mesh_of(data=2)):
            np.testing.assert_array_equal(on_rows(step, line)(np.full(2, LARGE)), [LARGE] * 2)


def test_an_eager_step_takes_parameters_from_before_the_mesh():
    with jax.set_mesh(None):
        tx, start = plain(), jnp.zeros(2)
    assert tx.update(np.eye(2, dtype="float32"), tx.init(start), start)[0].tolist() == [-0.5] * 2


def test_diloco_passes_the_strict_checks_of_jax():
    tx, params = plain(every=2), np.zeros(3, "float32")
    gradients = replica_value_and_grad(lambda w, x: w @ x[0], "data", param_rows=True)
    state, x = tx.init(params), normal(2, 3)
    with jax.checking_leaks(), jax.numpy_rank_promotion("raise"):
        _, rows = jax.jit(lambda p, s: gradients(replica_params(p, s), x))(params, state)
    np.testing.assert_array_equal(rows, x)


def test_float16_parameters_get_means_of_their_own_type():
    tx = optax.chain(replica_mean("data"), optax.apply_if_finite(optax.sgd(1.0, 0.5), 3))
    params, _ = first_step(tx, np.float16(0), np.float32([120000, 0]))
    assert params == -60000


def test_a_frozen_integer_stays_as_it_is():
    frozen = optax.set_to_zero()
    for tx in diloco(frozen, "data", every=1), optax.chain(replica_mean("data"), frozen):
        assert first_step(tx, LARGE, np.zeros(2, "int32"))[0] == LARGE
    np.testing.assert_array_equal(replica_params(LARGE, plain().init(LARGE)), [LARGE] * 2)
    for tx in local_sgd(frozen, "data", 1), optax.chain(all_reduce("data"), frozen):

        def step(x, tx=tx):
            return optax.apply_updates(x, tx.update(0 * x, tx.init(x), x)[0])

        with jax.set_mesh(line := mesh_of(data=2)):
            np.testing.assert_array_equal(on_rows(step, line)(np.full(2, LARGE)), [LARGE] * 2)


@pytest.mark.parametrize("make", [descent, plain])
@sweep(
    "clip",
    [
        optax.clip_by_global_norm(1.0),
        optax.clip_by_block_rms(1.0),
        optax.normalize_by_update_norm(),
    ],
)
def test_a_norm_of_all_rows_is_refused(make, clip):
    tx = optax.chain(clip, make(SPECS))
    for update in jax.jit(tx.update), tx.update:
        with pytest.raises(SchedcError, match="norm is taken of all replicas' rows"):
            update(ROWS, tx.init(ZEROS), ZEROS)


def test_what_treats_each_row_by_itself_may_come_first():
    tx = optax.chain(optax.clip(0.5), descent(SPECS))
    for params, _ in first_step(tx, ZEROS, ROWS), tx.update(ROWS, tx.init(ZEROS)):
        np.testing.assert_allclose(params["b"], -ROWS["b"].clip(-0.5, 0.5).mean(0), atol=1e-6)


def assert_gives_means(tx, given, rows):
    state = tx.init(jax.tree.map(lambda x: x[0], rows))
    for update in jax.jit(tx.update), tx.update:
        means, _ = update(given, state)
        for name, x in rows.items():
            np.testing.assert_allclose(means[name], x.mean(0), atol=1e-6)


def test_a_norm_that_is_only_recorded_may_come_first():
    record = optax.GradientTransformation(lambda _: 0.0, lambda x, *_: (x, optax.tree.norm(x)))
    assert_gives_means(optax.chain(record, replica_mean("data")), ROWS, ROWS)


def test_the_norm_of_another_leaf_may_come_first():
    rows = {"w": normal(2, 2, 6), "b": ROWS["b"]}  # The mean of w has the shape of b's rows.
    parts = (replica_mean("data"), "w"), (optax.clip_by_global_norm(99), "w")
    masked = [
        optax.masked(tx, {name: name == own for name in rows})
        for tx, own in (*parts, (replica_mean("data"), "b"))
    ]
    assert_gives_means(optax.chain(*masked), rows, rows)


def test_what_changes_the_tree_may_come_first():
    unwrap = optax.stateless(lambda boxed, _: boxed.inner_state)
    assert_gives_means(optax.chain(unwrap, replica_mean("data")), optax.MaskedState(ROWS), ROWS)


def test_an_exchange_with_all_its_rows_may_come_before_another(mesh):
    tx = optax.chain(all_reduce("fsdp", "topk(fraction=1)", mesh=mesh), all_reduce("data"))
    update = jax.shard_map(tx.update, in_specs=P(), out_specs=P(), check_vma=False)
    with pytest.warns(SchedcWarning):
        means, _ = jax.jit(update)(ROWS["b"], tx.init(ROWS["b"]))
    np.testing.assert_allclose(means, ROWS["b"], atol=1e-6)


@pytest.mark.parametrize("codec", [None, "sign"])
def test_state_may_come_before_an_exchange_only_for_other_leaves(codec):
    def first_step_of(*parts):
        tx = optax.chain(*parts)
        specs = P(), state_specs(tx.init(ZEROS))
        update = jax.shard_map(tx.update, in_specs=specs, out_specs=specs, check_vma=False)
        return jax.eval_shape(update, ZEROS, tx.init(ZEROS))

    def only(own, tx):
        return optax.masked(tx, {name: name == own for name in ZEROS})

    trained = only("w", optax.chain(all_reduce("fsdp", codec), optax.adam(0.1)))
    first_step_of(trained, only("b", all_reduce("data", codec)))
    with pytest.raises(SchedcError, match="keeps state of each chip's own"):
        first_step_of(trained, only("w", all_reduce("data", codec)))


def test_an_eager_chain_may_begin_with_what_cannot_be_traced():
    halved = optax.stateless(lambda rows, _: rows / 2 if rows.max() > 1 else rows)
    tx = optax.chain(halved, replica_mean("data"))
    assert tx.update(jnp.array([1.0, 5.0]), tx.init(0.0))[0] == 1.5


def test_diloco_refuses_gradients_at_the_shared_parameters():
    tx = plain(every=2)
    step = jax.jit(lambda p, state: tx.update(p - jnp.ones(2), state, p))
    with pytest.raises(SchedcError, match=r"take them at schedc\.optax\.replica_params"):
        step(0.0, tx.init(0.0))


def test_params_may_hold_functions_as_an_equinox_model_does():
    tx, rows = replica_mean("data"), {"b": ROWS["b"], "activation": None}
    params = {"b": ZEROS["b"], "activation": jax.nn.relu}
    means, _ = tx.update(rows, tx.init(params | {"activation": None}), params)
    np.testing.assert_allclose(means["b"], ROWS["b"].mean(0), atol=1e-6)
