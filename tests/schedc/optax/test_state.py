"""Per-chip state through `shard_map` and through checkpoints."""

import pickle
import warnings
from contextlib import nullcontext
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import stored_training
from jax import P, lax
from meshes import mesh_of, normal, on_rows, opcodes
from regression import make_step, run

from schedc import SchedcError, SchedcWarning
from schedc.optax import all_reduce, local_sgd, state_specs

pytestmark = pytest.mark.usefixtures("quick_code")

SAVED = Path(__file__).parent / "saved"
TARGETS = normal(4, 24, 20)
ZERO = np.zeros((24, 20), "float32")
START = np.zeros((4, 24, 20), "float32")


def distance(weights, targets):
    return jnp.square(weights - targets[0]).sum() / 2


def top_k(**options):
    return optax.chain(all_reduce("data", "topk(k=20)", **options), optax.sgd(0.1))


def expected_after(steps):
    """Top-k with error feedback, in numpy."""
    weights, residuals = ZERO.ravel(), 0
    for _ in range(steps):
        owed = residuals + weights - TARGETS.reshape(4, -1)
        sent = np.where(np.abs(owed) >= np.sort(np.abs(owed))[:, -20:-19], owed, 0)
        weights, residuals = weights - 0.1 * sent.mean(0), owed - sent
    return weights.reshape(ZERO.shape)


def through_a_file(tree):
    return pickle.loads(pickle.dumps(jax.device_get(tree)))


def assert_resumes(step, state):
    params, state = through_a_file(run(step, START, state, TARGETS, 3))
    params, _ = run(step, params, state, TARGETS, 3)
    np.testing.assert_allclose(params, np.broadcast_to(expected_after(6), START.shape), atol=1e-6)


@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "spec", ["state_specs", pytest.param(P("data"), marks=pytest.mark.slow), P()], ids=str
)
def test_no_spec_loses_a_residual_at_a_checkpoint(spec, check_vma):
    mesh = mesh_of(data=4)
    tx = top_k(mesh=mesh)
    state = tx.init(ZERO)
    specs = state_specs(state) if spec == "state_specs" else spec
    warnings.simplefilter("error", SchedcWarning)
    with (
        pytest.warns(SchedcWarning, match="gathers.*state_specs") if spec == P() else nullcontext()
    ):
        assert_resumes(make_step(tx, mesh, specs, distance, check_vma=check_vma), state)


def test_init_finds_the_mesh_and_puts_each_row_on_its_chip():
    mesh = mesh_of(model=2, data=4)
    with jax.set_mesh(mesh):
        from_context = top_k().init(ZERO), jax.jit(top_k().init)(ZERO)
    placed = jax.device_put(ZERO, jax.NamedSharding(mesh, P()))
    for state in *from_context, top_k().init(placed), top_k(mesh=mesh).init(ZERO):
        assert state[0].residual.shape == (4, 24, 20)
        assert state[0].residual.addressable_shards[0].data.shape == (1, 24, 20)
    with pytest.raises(SchedcError, match="axis 'data' is not in the mesh"):
        top_k(mesh=mesh_of(batch=2)).init(ZERO)


@pytest.mark.slow
def test_init_without_a_mesh_assumes_every_device_and_still_works():
    state = top_k().init(ZERO)
    assert len(state[0].residual) == jax.device_count()
    with pytest.warns(SchedcWarning, match="handed 16 rows.*pass mesh="):
        assert_resumes(make_step(top_k(), mesh_of(data=4), state_specs(state), distance), state)


@pytest.mark.slow
def test_a_mesh_of_explicit_axes():
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        state, (start, targets) = top_k().init(ZERO), jax.device_put((START, TARGETS), P("data"))
        step = make_step(top_k(), mesh, state_specs(state), distance)
        params, _ = run(step, start, state, targets, 3)
    np.testing.assert_allclose(np.asarray(params)[0], expected_after(3), atol=1e-6)


@pytest.mark.slow
def test_gradients_that_an_explicit_axis_shards_keep_their_sharding():
    mesh = jax.make_mesh((4, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)
    tx = top_k()
    with jax.set_mesh(mesh):
        state = tx.init(jnp.zeros(ZERO.shape, out_sharding=P(None, "model")))
        layout = {"in_specs": P("data"), "out_specs": (P(), P("data")), "axis_names": {"data"}}
        gradients = jax.device_put(-TARGETS.reshape(-1, 20), P("data", "model"))
        updates, _ = jax.jit(jax.shard_map(tx.update, **layout))(gradients, state)
    assert updates.sharding.spec == P(None, "model")
    np.testing.assert_allclose(updates, expected_after(1), atol=1e-6)


def test_a_momentum_that_an_explicit_axis_shards_keeps_its_sharding():
    tx, rows = all_reduce("data", "topk(k=20, momentum=0.5)"), P("data", None, "model")
    layout = {"in_specs": P("data"), "out_specs": (P(), P("data")), "axis_names": {"data"}}
    with jax.set_mesh(mesh_of((jax.sharding.AxisType.Explicit,) * 2, data=4, model=2)):
        state = tx.init(ZERO)._replace(momentum=jax.device_put(START, rows))
        gradients = jax.device_put(TARGETS.reshape(-1, 20), P("data", "model"))
        _, state = jax.eval_shape(jax.shard_map(tx.update, **layout), gradients, state)
    assert state.momentum.sharding.spec == rows


def whole_run(targets):
    tx = top_k()

    def step(carry, _):
        updates, state = tx.update(carry[0] - targets, carry[1])
        return (carry[0] + updates, state), None

    return lax.scan(step, (ZERO, tx.init(ZERO)), length=4)[0][0]


@pytest.mark.slow
def test_a_whole_run_inside_shard_map_or_vmap_needs_no_specs():
    found = on_rows(whole_run, mesh_of(data=4), P())(TARGETS)
    np.testing.assert_allclose(found, expected_after(4), atol=1e-6)
    found = jax.vmap(whole_run, axis_name="data")(TARGETS)
    np.testing.assert_allclose(found[2], expected_after(4), atol=1e-6)


@pytest.mark.parametrize("mapped", [jax.pmap, pytest.param(jax.vmap, marks=pytest.mark.slow)])
@pytest.mark.parametrize("local", [False, True])
def test_pmap_and_vmap_hand_each_chip_its_row(mapped, local):
    mesh = mesh_of(data=4)
    tx = local_sgd(optax.sgd(0.1), "data", 2, mesh=mesh) if local else top_k(mesh=mesh)

    def step(weights, state, targets):
        updates, state = tx.update(weights - targets, state, weights)
        return weights + updates, state

    params, _ = run(
        mapped(step, axis_name="data"), START, through_a_file(tx.init(ZERO)), TARGETS, 2
    )
    expected = 0.19 * TARGETS.mean(0) if local else expected_after(2)
    np.testing.assert_allclose(np.asarray(params)[3], expected, atol=1e-6)


@pytest.mark.parametrize("codec", ["int8", "terngrad"])
def test_a_codec_with_nothing_per_chip_takes_any_spec_at_no_cost(codec):
    mesh = mesh_of(data=4)
    tx = all_reduce("data", codec, mesh=mesh)
    step = make_step(tx, mesh, P(), distance)
    first, state = step(START, tx.init(ZERO), TARGETS)
    assert opcodes(step, START, state, TARGETS) == {"collective-permute"}
    assert np.array_equal(first, step(START, state, TARGETS)[0]) == (codec == "int8")


@pytest.mark.parametrize("local", [False, True])
def test_state_that_is_not_the_chips_own_gives_nan_for_good(local):
    mesh = mesh_of(data=4)
    tx = local_sgd(optax.sgd(0.1), "data", 5, mesh=mesh) if local else top_k(mesh=mesh)
    step = make_step(tx, mesh, P("data"), distance)
    params, state = through_a_file(step(START, tx.init(ZERO), TARGETS))
    only_the_first = jax.tree.map(lambda rows: rows[[0, 0, 0, 0]], state)
    _, a_step_later = step(params, only_the_first, TARGETS)
    assert np.isnan(step(params, a_step_later, TARGETS)[0][1]).any()
    fewer_chips = make_step(tx, mesh_of(data=2), P("data"), distance)
    with pytest.raises(SchedcError, match=r"resize_state\(state, 2\)"):
        fewer_chips(params[:2], state, TARGETS[:2])


@pytest.mark.filterwarnings("ignore:each of the")
def test_a_state_of_every_device_is_refused_on_fewer_once_it_has_been_used():
    state, count = top_k().init(ZERO), jax.device_count()
    stamps = np.stack([np.arange(count), np.full(count, count)], axis=1).astype("int32")
    used = state[0]._replace(owner={"data": stamps}), state[1]
    step = make_step(top_k(), mesh_of(data=2), P("data"), distance)
    with pytest.raises(Exception, match=r"resize_state\(state, 2\)"):
        run(step, START[:2], used, TARGETS[:2], 1)
    assert np.isfinite(run(step, START[:2], state, TARGETS[:2], 1)[0]).all()


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: top_k().init(ZERO[:3]), r"needs a residual of shape \(24, 20\)"),
        (lambda: top_k().init({"w": ZERO}), "another tree|needs a residual"),
        (lambda: (all_reduce("data", "powersgd").init(ZERO), ()), "needs no basis"),
        (lambda: (top_k().init(ZERO)[0]._asdict(), ()), "must be the AllReduceState"),
    ],
)
def test_the_state_of_something_else_is_refused(other, words):
    mesh = mesh_of(data=4)
    with jax.set_mesh(mesh), pytest.raises(SchedcError, match=words):
        make_step(top_k(), mesh, P("data"), distance)(START, other(), TARGETS)


STORED = {
    "momentum": lambda: optax.chain(all_reduce("data", "topk(k=20, momentum=0.5)"), optax.sgd(0.1)),
    "powersgd": lambda: optax.chain(all_reduce("data", "powersgd(rank=2)", seed=3), optax.sgd(0.1)),
    "local": lambda: local_sgd(optax.sgd(0.1, 0.5), "data", 2, optax.sgd(0.7, 0.9), "topk(k=20)"),
}


@pytest.mark.parametrize("name", STORED)
def test_a_state_saved_by_the_first_release_resumes(name):
    """Each file has the arrays after 3 steps, and the parameters after 6. Never remake one."""
    mesh, tx, saved = mesh_of(data=4), STORED[name](), np.load(SAVED / f"{name}.npz")
    with jax.set_mesh(mesh):
        fresh = tx.init(ZERO)
    state = jax.tree.map_with_path(
        lambda path, _: saved[f"state{jax.tree_util.keystr(path)}"], fresh
    )
    assert len(jax.tree.leaves(state)) == len(saved.files) - 2
    step = make_step(tx, mesh, state_specs(fresh), distance)
    params, _ = run(step, saved["params"], state, TARGETS, 3)
    np.testing.assert_allclose(params, saved["final"], atol=1e-5)


@pytest.mark.parametrize("name", stored_training.TRANSFORMATIONS)
def test_a_state_pickled_by_the_first_release_resumes(name):
    """The state of `all_reduce` has PowerSGD's "first" view. Never remake a file."""
    saved, final = pickle.loads((SAVED / f"{name}.pickle").read_bytes())
    params, _ = stored_training.three_steps(name, saved)
    np.testing.assert_allclose(params["w"], final["w"], atol=1e-4)


def test_a_new_state_of_powersgd_has_the_square_view():
    state = all_reduce("data", "powersgd(rank=2)", mesh=mesh_of(data=2)).init(normal(12, 8, 64))
    assert state.basis.shape == (2, 64 * 2)
