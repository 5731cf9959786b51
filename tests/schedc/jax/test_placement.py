"""Messages go between neighbours on the wire, whatever the order of the mesh."""

import json
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fake_tpus import tpus
from jax import lax
from meshes import collectives, mesh_of, normal, on_rows, opcodes
from sweeps import sweep
from transformer import crossing

import schedc.optax
from schedc import SchedcError, SchedcWarning, Topology
from schedc.jax import all_gather, axes, make_mesh, psum, psum_scatter, schedules
from schedc.jax.placement import place


@pytest.fixture
def pretend(monkeypatch):
    """Makes the virtual devices of a mesh pass for these TPUs, in the same order."""

    def use(devices):
        def placed(along, shape, topology, real):
            return place(along, shape, topology, np.reshape(np.array(devices), real.shape))

        monkeypatch.setattr(axes, "on_tpu", lambda: True)
        monkeypatch.setattr(schedules, "place", placed)

    return use


def pairs_of(function, x):
    """The (source, target) of every permute, as places in the flattened mesh."""
    text = function.lower(x).as_text()
    found = re.findall(r"source_target_pairs = dense<(\[.*?\])>", text)
    return {tuple(pair) for pairs in found for pair in json.loads(pairs)}


def hops(devices, pairs):
    return {int(np.abs(np.subtract(devices[a].coords, devices[b].coords)).sum()) for a, b in pairs}


def shuffled(devices):
    return [devices[i] for i in np.random.default_rng(0).permutation(len(devices))]


def all_three(axes, **options):
    """Ours, then those of lax."""

    def run(x):
        tiled = {"tiled": True}
        ours = psum(x, axes, **options), psum_scatter(x, axes, **tiled, **options)
        theirs = lax.psum(x, axes), lax.psum_scatter(x, axes, **tiled), lax.all_gather(x, axes)
        return (*ours, all_gather(x, axes, **options)), theirs

    return run


def assert_as_lax(function, x):
    for ours, theirs in zip(*function(x), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@sweep(
    ("shape", "axes", "topology"),
    [
        ({"data": 8}, "data", None),
        ({"x": 4, "y": 2}, ("y", "x"), None),
        ({"data": 8}, "data", Topology.tpu("v5e-8")),
    ],
)
def test_a_shuffled_mesh_is_placed_by_coordinates(pretend, shape, axes, topology):
    devices, x = shuffled(tpus("TPU v5 lite", (2, 4))), normal(8, 16)
    pretend(devices)
    run = on_rows(all_three(axes, algorithm="torus", topology=topology), mesh_of(**shape))
    assert hops(devices, pairs_of(run, x)) == {1}
    assert_as_lax(run, x)


def test_each_group_is_placed_in_its_own_box(pretend):
    devices = sorted(
        tpus("TPU v4", (2, 2, 2)), key=lambda d: (d.coords[0] ^ d.coords[2], d.coords[0])
    )
    pretend(devices)
    run, x = on_rows(all_three("data", algorithm="torus"), mesh_of(data=4, model=2)), normal(8, 16)
    assert hops(devices, pairs_of(run, x)) == {1}
    assert_as_lax(run, x)


def test_groups_that_are_no_boxes_are_right_but_warn(pretend):
    pretend(shuffled(tpus("TPU v5 lite", (2, 4))))
    run = on_rows(all_three("data", algorithm="ring"), mesh_of(model=2, data=4))
    with pytest.warns(SchedcWarning, match="several hops"):
        assert_as_lax(run, normal(8, 12))


def test_transformations_and_state_work_when_placed_late(pretend):
    pretend(shuffled(tpus("TPU v5 lite", (2, 2))))
    tx = schedc.optax.all_reduce("x", "topk(k=6)", algorithm="torus")

    def run(x):
        def transformed(f):
            return jax.vmap(jax.value_and_grad(lambda v: jnp.sin(f(v)).sum()), 1, 0)(x)

        ours = *transformed(lambda v: psum(v, "x", None, "ring")), tx.update(x, tx.init(x))[0]
        theirs = *transformed(lambda v: lax.psum(v, "x")), lax.pmean(x, "x")
        assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
        return (*ours, psum(x, "x")), (*theirs, lax.psum(x, "x"))

    with pytest.warns(SchedcWarning, match="times the bytes"):
        assert_as_lax(on_rows(run, mesh_of(x=4)), normal(4, 3, 2))


@sweep(
    ("shape", "axes"),
    [
        ({"x": 2, "y": 3}, "y"),
        ({"y": 3, "x": 2}, ("x", "y")),
        ({"a": 6}, "a"),
        ({"a": 2, "b": 3}, "b"),
    ],
)
@pytest.mark.parametrize("failed", [[], [(0, 1)]], ids=["healthy", "a failed link"])
def test_a_given_topology_is_matched_by_names_or_row_major(shape, axes, failed):
    grid = Topology.torus((2, 3), wrap=False).without_links(failed)
    algorithm = "auto" if failed else "torus"
    run, x = (
        on_rows(all_three(axes, topology=grid, algorithm=algorithm), mesh_of(**shape)),
        normal(6, 6),
    )
    chips = [0, 3, 1, 4, 2, 5] if next(iter(shape)) == "y" else range(6)
    used = {(chips[a], chips[b]) for a, b in pairs_of(run, x)}
    assert used
    assert used <= set(grid.graph().edges)
    assert_as_lax(run, x)


def test_make_mesh_has_the_axes_of_the_topology():
    mesh = make_mesh(Topology.tpu("v5e:2x2", slices=2), jax.devices()[8:])
    assert dict(mesh.shape) == {"slice": 2, "x": 2, "y": 2}
    assert list(mesh.devices.flat) == jax.devices()[8:16]
    with pytest.raises(SchedcError, match="needs 128 devices"):
        make_mesh(Topology.tpu("v5p:4x4x8"))


def test_a_failed_chip_has_no_place_in_the_mesh():
    damaged = Topology.torus((2, 3)).without_chips([4])
    mesh, x = make_mesh(damaged), normal(5, 10)
    assert_as_lax(on_rows(all_three(mesh.axis_names, topology=damaged), mesh), x)
    with pytest.raises(SchedcError, match="devices for the failed chips 4"):
        on_rows(lambda v: psum(v, ("x", "y"), damaged), mesh_of(x=2, y=3))(normal(6, 1))


def test_compress_axes_may_name_an_axis_of_the_mesh(pretend):
    pretend(tpus("TPU v6 lite", (2, 2), slices=2))
    options = {"compression": "int8", "compress_axes": "dcn", "algorithm": "per_axis"}
    total = on_rows(lambda x: psum(x, ("dcn", "data"), **options), mesh_of(dcn=2, data=4))
    assert set(crossing(total.lower(normal(8, 4096)).compile(), mesh_of(dcn=2, data=4))) == {"u8"}
    assert "f32" in {result[:3] for _, result in collectives(total, normal(8, 4096))}


def test_one_slice_has_nothing_to_compress(pretend):
    pretend(tpus("TPU v6 lite", (2, 2)))
    options = {"compression": "int8", "compress_axes": "dcn"}
    total = on_rows(lambda x: psum(x, ("dcn", "data"), **options), mesh_of(dcn=1, data=4))
    assert "ui8" not in total.lower(normal(4, 4096)).as_text()


@pytest.mark.parametrize("kind", ["TPU8i", "TPU v3"])
def test_devices_of_an_unknown_kind_get_xlas_sum_or_the_meshs_shape(pretend, kind):
    pretend(tpus(kind, (2, 2)))
    warnings.simplefilter("error", SchedcWarning)
    x = normal(4, 4096)
    assert opcodes(on_rows(lambda v: psum(v, "x"), mesh_of(x=4)), x) == {"all-reduce"}
    with pytest.warns(SchedcWarning, match=f"shape stands in for the topology.*{kind}"):
        found = on_rows(lambda v: psum(v, "x", compression="bf16"), mesh_of(x=4))(x)
    np.testing.assert_allclose(found[0], x.sum(0), atol=0.1)


def test_a_codec_that_loses_time_within_a_slice_warns_on_tpus(monkeypatch):
    mesh, grid = mesh_of(x=2, y=2), Topology.tpu("v5e:2x2")

    def lower(topology=grid, **options):
        def summed(v):
            return psum(v, ("x", "y"), topology, "per_axis", "int8", **options)

        jax.jit(
            jax.shard_map(summed, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
        ).lower(jnp.ones(2**14))

    warnings.simplefilter("error", SchedcWarning)
    lower()
    monkeypatch.setattr(axes, "on_tpu", lambda: True)
    lower(backend="ppermute")
    lower(Topology.tpu("v5e:2x2", bandwidth=1e6))
    with pytest.warns(SchedcWarning, match=r"times the time of XLA's dense.*Use XLA's collective"):
        lower()


def test_an_abstract_mesh_of_tpus_warns_unless_set_mesh_shows_its_devices(monkeypatch):
    monkeypatch.setattr(axes, "on_tpu", lambda: True)
    mesh = mesh_of(x=2)
    x = jax.device_put(normal(2, 8), jax.NamedSharding(mesh, jax.P("x")))

    def lowered():
        return on_rows(lambda v: psum(v, "x", algorithm="ring"), mesh.abstract_mesh).lower(x)

    with pytest.warns(SchedcWarning, match=r"the mesh is abstract.*jax.set_mesh"):
        lowered()
    warnings.simplefilter("error", SchedcWarning)
    with jax.set_mesh(mesh):
        lowered()
