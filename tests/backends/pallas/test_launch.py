"""Where an emitted kernel lowers and runs, and which barrier it gets."""

import math
import os
import re
import subprocess
import sys

import jax
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import schedc
from schedc.backends.pallas.runtime import launch


def for_tpu(function, like):
    return jax.export.export(function, platforms=["tpu"])(like).mlir_module()


@pytest.mark.parametrize("size", [1000, pytest.param(2**25, marks=pytest.mark.slow)])
@pytest.mark.parametrize("y", [2, 3])
def test_an_emitted_kernel_lowers_on_a_plain_abstract_mesh(size, y):
    schedule = schedc.compile(schedc.AllReduce((size,)), f"2x{y}", backend="pallas")
    exec(schedule.emit("pallas"), module := {})
    function = module["build"](AbstractMesh((2, y), ("x", "y")))
    assert "tpu_custom_call" in for_tpu(function, jax.ShapeDtypeStruct((2 * y, size), "float32"))


@pytest.mark.parametrize("manual", [{"data", "model"}, {"model"}])
def test_a_kernel_along_one_axis_lowers_whether_or_not_the_other_is_manual(manual):
    mesh = AbstractMesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)

    def layer(_, x):
        part = schedc.jax.psum_scatter(x, "model", tiled=True, backend="pallas")
        return jax.numpy.tile(part, (2, 1))

    summed = jax.shard_map(
        lambda x: schedc.jax.psum(jax.lax.fori_loop(0, 2, layer, x), "model", backend="pallas"),
        mesh=mesh,
        in_specs=jax.P("model"),
        out_specs=jax.P(),
        axis_names=manual,
    )
    like = jax.ShapeDtypeStruct((16, 128), "float32", sharding=NamedSharding(mesh, jax.P("model")))
    assert "tpu_custom_call" in for_tpu(jax.jit(summed), like)


def test_meetings_whose_hashes_collide_get_different_barriers(monkeypatch):
    monkeypatch.setattr(launch.zlib, "crc32", lambda meeting: 5)
    mesh = AbstractMesh((3,), ("x",))

    def barriers():
        return [launch.barrier_id(mesh, ["x"], [(0, peer)], 0) for peer in (1, 2)]

    first, second = barriers()
    assert first != second
    assert barriers() == [first, second]


def test_groups_that_stay_together_have_a_barrier_that_no_process_gives_to_others(monkeypatch):
    def barrier(shape, axes):
        monkeypatch.setitem(vars(launch.pltpu), "schedc_barriers", {})  # As in a new process.
        mesh = AbstractMesh(shape, tuple("xyz"[: len(shape)]))
        chips = math.prod(mesh.shape[axis] for axis in axes)
        return launch.barrier_id(mesh, axes, [(n, (n + 1) % chips) for n in range(chips)], chips)

    groups = ["x", "y", "z", "xy", "xz", "yz", "xyz"]
    assert len({barrier((4, 16, 16), axes) for axes in groups}) == len(groups)
    assert barrier((4, 16, 16), "zy") == barrier((4, 256), "y") == 100 + 255
    assert barrier((2, 3), "x") >= 1124  # The pairs (0, 3), (1, 4) and (2, 5).


@pytest.mark.parametrize("kind", [schedc.AllGather, schedc.Broadcast])
def test_a_broadcast_whose_root_may_leave_early_shares_no_groups_barrier(kind):
    schedule = schedc.compile(kind((1024,)), "v5e:2x4", backend="pallas")
    exec(schedule.emit("pallas"), module := {})
    function = module["build"](AbstractMesh((2, 4), ("x", "y")))
    text = str(jax.make_jaxpr(function)(jax.ShapeDtypeStruct((8, 1024), "float32")))
    assert ("collective_id=107" in text) == (kind is schedc.AllGather)


def test_kernels_share_a_barrier_only_if_the_same_chips_meet():
    def step(x):
        for axis in "x", "y", "x":
            x = schedc.jax.psum(x * jax.lax.axis_index(axis), axis, backend="pallas")
        return x

    mesh = AbstractMesh((2, 2), ("x", "y"))
    mapped = jax.shard_map(step, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    text = str(jax.make_jaxpr(mapped)(jax.ShapeDtypeStruct((8, 128), "float32")))
    assert len(set(re.findall(r"collective_id=(\d+)", text))) == 2


@pytest.mark.slow
def test_with_no_thread_to_spare_the_interpreter_runs_or_names_the_cure():
    code = (
        "import numpy, schedc as s; k = s.compile(s.AllReduce((2**16,)), 'v5e:2x2', "
        "backend='pallas'); print(numpy.asarray(k.to_jax()(numpy.ones((4, 2**16), 'f')))[:, 0])"
    )
    few = {"PJRT_NPROC": "2", "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    run = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | few, capture_output=True, timeout=200
    )
    assert b"[4. 4. 4. 4.]" in run.stdout or b"set PJRT_NPROC=8" in run.stderr


def test_a_replicated_result_needs_nothing_after_the_kernel():
    def summed(x):
        return schedc.jax.psum(x, "x", backend="pallas")

    mapped = jax.shard_map(
        summed,
        mesh=AbstractMesh((2,), ("x",), (AxisType.Auto,)),
        in_specs=jax.P("x"),
        out_specs=jax.P(),
    )
    text = str(jax.make_jaxpr(mapped)(jax.ShapeDtypeStruct((2048,), "float32")))
    assert "schedc_retyped" not in text
