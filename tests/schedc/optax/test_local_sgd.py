import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from meshes import mesh_of, normal, on_rows
from regression import final_loss, make_step, run

from schedc import SchedcError
from schedc.optax import all_reduce, local_sgd, state_specs

pytestmark = pytest.mark.usefixtures("quick_code")

TARGETS = normal(4, 300)


def distance(weights, targets):
    """Its gradient is weights - targets."""
    return jnp.square(weights - targets[0]).sum() / 2


def trainer(tx, mesh, dtype="float32", **options):
    """The step, and the first parameters and state."""
    with jax.set_mesh(mesh):
        state = tx.init(jnp.zeros(300, dtype))
    step = make_step(tx, mesh, state_specs(state), distance, **options)
    return step, jnp.zeros((4, 300), dtype), state


@pytest.mark.parametrize(("every", "expected"), [(10, 0.247335), (1, 0.247179)])
@pytest.mark.slow
def test_linear_regression_ends_at_the_known_loss(every, expected):
    tx = local_sgd(optax.sgd(0.05), "data", every)
    assert final_loss(tx, mesh_of(data=8)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("check_vma", [True, False])
def test_an_outer_optimiser_gives_diloco(check_vma):
    tx = local_sgd(optax.sgd(0.1, 0.5), "data", 3, outer=optax.sgd(0.7, 0.9, nesterov=True))
    step, params, state = trainer(tx, mesh_of(data=4), check_vma=check_vma)
    weights, inner, anchor, outer = np.zeros((4, 300)), 0, np.zeros(300), 0
    for number in range(1, 8):
        inner = 0.5 * inner + weights - TARGETS
        weights = weights - 0.1 * inner
        if number % 3 == 0:
            change = anchor - weights.mean(0)
            outer = 0.9 * outer + change
            anchor = anchor - 0.7 * (change + 0.9 * outer)
            weights = np.tile(anchor, (4, 1))
        params, state = step(params, state, TARGETS)
        np.testing.assert_allclose(params, weights, atol=1e-5)


def test_compressed_averages_lose_nothing_in_the_end():
    tx = local_sgd(optax.sgd(0.1), "data", 2, compression="topk(fraction=0.2)")
    step, params, state = trainer(tx, mesh_of(data=4))
    params, state = run(step, params, state, TARGETS, 2)
    sent_and_kept = params[0] - state.residual.mean(0)
    np.testing.assert_allclose(sent_and_kept, (1 - 0.9**2) * TARGETS.mean(0), atol=1e-6)
    assert np.count_nonzero(np.abs(params[0]) > 1e-6) <= 4 * 60


def test_bfloat16_parameters_meet_exactly():
    tx = local_sgd(optax.adam(0.3), "data", 3)
    params, _ = run(*trainer(tx, mesh_of(data=4), "bfloat16"), TARGETS, 6)
    assert params.dtype == jnp.bfloat16
    assert (params == params[0]).all()


def collectives_in(jaxpr, branch=()):
    """For each collective, the branches of `cond` that it lies in."""
    for equation in jaxpr.eqns:
        if equation.primitive.name.startswith(("psum", "ppermute", "all_")):
            yield branch
        for number, inner in enumerate(jax.extend.core.jaxprs_in_params(equation.params)):
            yield from collectives_in(
                inner, branch + (number,) * (equation.primitive.name == "cond")
            )


@pytest.mark.parametrize("codec", [None, "sign"])
def test_chips_communicate_only_on_every_third_step(codec):
    step, params, state = trainer(
        local_sgd(optax.sgd(0.1), "data", 3, None, codec), mesh_of(data=4)
    )
    branches = {found[:1] for found in collectives_in(step.trace(params, state, TARGETS).jaxpr)}
    assert branches == {(1,)}
    assert " conditional(" in step.lower(params, state, TARGETS).compile().as_text()
    poisoned, reached = TARGETS.copy(), []
    poisoned[0] = np.nan
    for _ in range(3):
        params, state = step(params, state, poisoned)
        reached.append(bool(np.isnan(params[1]).any()))
    assert reached == [False, False, True]


@pytest.mark.slow
def test_it_nests_round_an_all_reduce_along_another_axis():
    inner = optax.chain(all_reduce("data", "topk(fraction=1.0)"), optax.sgd(0.1))
    tx, mesh = local_sgd(inner, "slice", 2), mesh_of(slice=2, data=2)
    step, params, state = trainer(tx, mesh, rows="slice")
    assert state_specs(state).inner[0].residual == P("slice", "data")
    with pytest.warns(match="times the bytes"):
        params, state = step(params[:2], state, TARGETS)
    np.testing.assert_allclose(params, 0.1 * TARGETS.reshape(2, 2, -1).mean(1), atol=1e-6)
    params, state = step(params, state, TARGETS)
    np.testing.assert_allclose(params[1], 0.19 * TARGETS.mean(0), atol=1e-6)
    with pytest.raises(SchedcError, match="parameters vary along data"):
        run(*trainer(tx, mesh), TARGETS, 1)


def test_misuse_is_refused_with_the_way_out():
    mesh = mesh_of(data=4)
    tx = local_sgd(optax.sgd(0.1), "data", 2, mesh=mesh)
    with pytest.raises(SchedcError, match="every must be a whole number of at least 1"):
        local_sgd(optax.sgd(0.1), "data", 0)
    with pytest.raises(SchedcError, match="outer must be an optimiser"):
        local_sgd(optax.sgd(0.1), "data", 2, 0.7)
    with pytest.raises(SchedcError, match=r"update\(gradients, state, params\)"):
        on_rows(lambda x: tx.update(x, tx.init(x)), mesh)(TARGETS)
    with pytest.raises(SchedcError, match="without a leading row"):
        make_step(tx, mesh, P("data"), distance)(TARGETS, tx.init(TARGETS), TARGETS)
    with pytest.raises(SchedcError, match=r"P\(\).*state_specs"):
        make_step(tx, mesh, P(), distance)(TARGETS, tx.init(TARGETS[0]), TARGETS)


@pytest.mark.parametrize("starts", [np.ones(4), np.arange(4)])
def test_it_starts_from_the_parameters_of_its_first_step(starts):
    tx = local_sgd(optax.sgd(0.0), "data", 2, outer=optax.sgd(1.0, 0.9 * (np.ptp(starts) == 0)))
    step, params, state = trainer(tx, mesh_of(data=4))
    params, _ = run(step, params + starts[:, None], state, TARGETS, 4)
    np.testing.assert_array_equal(params, starts.mean())


def test_parameters_without_rows_are_refused_where_jax_does_not_check():
    tx = local_sgd(optax.sgd(0.1), "data", 2, mesh=(mesh := mesh_of(data=4)))
    state = tx.init(TARGETS[0])
    specs = P(), state_specs(state)
    layout = {"in_specs": (P("data"), *specs), "out_specs": specs, "check_vma": False}
    step = jax.shard_map(lambda x, w, state: tx.update(x[0], state, w), mesh=mesh, **layout)
    with pytest.raises(SchedcError, match="checkpoint would hold only one chip's"):
        jax.jit(step)(TARGETS, TARGETS[0], state)


def test_frozen_infinities_and_integers_stay_as_they_are():
    frozen = {"mask": np.float32([0, -np.inf]), "table": np.int32([3, 2**30 + 1])}
    labels = {"w": "trained", "mask": "frozen", "table": "frozen"}
    inner = optax.partition({"trained": optax.sgd(1.0), "frozen": optax.set_to_zero()}, labels)
    tx = local_sgd(inner, "data", 1, compression="sign")

    def step(gradient):
        params = jax.tree.map(jnp.asarray, frozen | {"w": np.zeros(2, "float32")})
        updates, _ = tx.update(dict.fromkeys(params, gradient), tx.init(params), params)
        return optax.apply_updates(params, updates)

    found = jax.jit(jax.vmap(step, axis_name="data"))(np.float32([[1, 1], [3, 3]]))
    for name, expected in (frozen | {"w": [-2, -2]}).items():
        np.testing.assert_array_equal(found[name], [expected] * 2)


def test_a_leaf_without_a_gradient_is_named():
    tx, params = local_sgd(optax.sgd(1.0), "data", 1), {"w": TARGETS, "table": TARGETS}

    def update(params):
        return tx.update(params | {"table": None}, tx.init(params), params)

    with pytest.raises(SchedcError, match=r"params\['table'\] has no gradient"):
        jax.vmap(update, axis_name="data")(params)
