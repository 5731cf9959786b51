"""Collectives fused with a matmul, through `compile`."""

import json
import pickle
import re

import jax
import numpy as np
import pytest
from shell import ok, refusal

import schedc
from schedc import AllGatherMatmul, MatmulReduceScatter, SchedcError, Topology
from schedc.driver import fused
from schedc.passes import fuse

KINDS = pytest.mark.parametrize("gathers", [True, False], ids=["gather", "scatter"])
GRID = Topology.torus((2, 3), wrap=False)


def spec_of(gathers, members, tokens, narrow, wide, dtype="float32", **options):
    """`tokens` is each chip's, and `narrow` is the side that travels."""
    if gathers:
        return AllGatherMatmul((tokens, narrow), dtype, columns=wide, **options)
    return MatmulReduceScatter((members * tokens, wide), dtype, columns=narrow, **options)


def operands(spec, topology):
    rng, chips = np.random.default_rng(0), len(topology.chips)
    return [rng.integers(-2, 3, (chips, *s)).astype("float32") for s in (spec.shape, spec.weights)]


def expected(spec, topology, x, w):
    w = w.swapaxes(1, 2) if spec.transposed else w
    result = np.zeros((len(x), *spec.result_shape(topology)), "float32")
    for group in np.searchsorted(topology.chips, topology.groups(spec.axes_in(topology))):
        if spec.gathers:
            result[group] = np.concatenate(x[group]) @ w[group]
        else:
            result[group] = np.split((x[group] @ w[group]).sum(axis=0), len(group))
    return result


def with_tiling(spec, topology, tiling, compression=None):
    head = str(schedc.compile(spec, topology, backend="pallas", compression=compression))
    return schedc.parse(f"{head.split('main')[0]}main fused {tiling}")


@KINDS
@pytest.mark.parametrize(
    ("topology", "options", "algorithm"),
    [
        (GRID, {"axes": ("y", "x"), "transposed": True}, "torus"),
        (GRID, {"axes": "y"}, "per_axis"),
        (GRID.without_chips([1]), {}, "ring"),
    ],
)
def test_rings_xla_and_numpy_multiply_as_numpy_does(gathers, topology, options, algorithm):
    members = 3 if options.get("axes") == "y" else len(topology.chips)
    spec = spec_of(gathers, members, 5, 7, 9, **options)
    schedule, inputs = schedc.compile(spec, topology, algorithm=algorithm), operands(spec, topology)
    names = {}
    exec(schedule.emit("numpy"), names)
    functions = schedule.to_jax(), schedule.to_jax(native=True), names["run"]
    for found in schedule.run(inputs), *(function(*inputs) for function in functions):
        np.testing.assert_array_equal(found, expected(spec, topology, *inputs))


@pytest.mark.slow
@KINDS
def test_a_kernel_that_reuses_every_buffer_is_right_in_the_interpreter(gathers):
    line = Topology.torus((4,), wrap=False)
    spec = spec_of(gathers, 4, 21, 300, 130)
    schedule = with_tiling(spec, line, "rows=8 width=128 slots=2 tiles=2 banks=2 group=2 bands=2")
    inputs = operands(spec, line)
    np.testing.assert_array_equal(schedule.to_jax()(*inputs), expected(spec, line, *inputs))


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize(("narrow", "transposed"), [(256, True), (100, False)])
def test_a_ragged_side_is_padded_to_whole_tiles_for_the_dmas(gathers, narrow, transposed):
    pair, spec = Topology.torus((2,)), spec_of(gathers, 2, 16, narrow, 150, transposed=transposed)
    schedule = with_tiling(spec, pair, "rows=8 width=128 slots=2 tiles=2 group=2")
    inputs = operands(spec, pair)
    np.testing.assert_array_equal(schedule.to_jax()(*inputs), expected(spec, pair, *inputs))
    program = schedule._fusion.program
    buffers = program.job.buffers(program.tiling, program.pool).values()
    assert {(buffer.shape[1] % 8, buffer.shape[2] % 128) for buffer in buffers} == {(0, 0)}
    assert "padding" in schedule.explain()


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize(("narrow", "wide", "transposed"), [(400, 406, False), (384, 432, True)])
def test_only_the_edges_of_large_arrays_are_padded(gathers, narrow, wide, transposed):
    pair, spec = Topology.torus((2,)), spec_of(gathers, 2, 64, narrow, wide, transposed=transposed)
    schedule = with_tiling(spec, pair, "rows=32 width=256 slots=2 tiles=2 bands=2")
    inputs = operands(spec, pair)
    np.testing.assert_array_equal(schedule.to_jax()(*inputs), expected(spec, pair, *inputs))
    assert schedc.verify(schedule)
    function = schedule.to_jax(jax.sharding.AbstractMesh(pair.dims, pair.names))
    text = jax.export.export(function, platforms=["tpu"])(*inputs).mlir_module()
    padded = re.findall(r"stablehlo.pad.*-> tensor<(\d+)x(\d+)x", text)
    assert max(min(map(int, shape)) for shape in padded) <= 128


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize(("tokens", "rows", "transposed"), [(1, 1, False), (3, 4, True)])
def test_few_tokens_travel_folded_and_not_padded(gathers, tokens, rows, transposed):
    line = Topology.torus((3,), wrap=False)
    spec = spec_of(gathers, 3, tokens, 1100, 130, "bfloat16", transposed=transposed)
    schedule = with_tiling(spec, line, f"rows={rows} width=1024 slots=1 tiles=1 group=3")
    x, w = operands(spec, line)
    inputs = x * (np.arange(x.shape[2]) % 19 == 0), w  # Sums that bfloat16 holds exactly.
    found = schedule.to_jax()(*(array.astype("bfloat16") for array in inputs))
    np.testing.assert_array_equal(found, expected(spec, line, *inputs))
    program = schedule._fusion.program
    assert program.job.buffers(program.tiling, 1)["pool"].shape == (1, 8, rows * 128)
    assert schedc.verify(schedule)


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize(("tokens", "rows", "wide"), [(21, 8, 130), (64, 32, 406)])
def test_one_dma_moves_the_wide_side_of_all_blocks_in_their_own_order(gathers, tokens, rows, wide):
    square = Topology.torus((2, 2))
    spec = spec_of(gathers, 4, tokens, 256, wide, axes=("y", "x"))
    cut = f"rows={rows} width=128 slots=2 tiles=2 banks=2 group=2 bands=2"
    schedule, inputs = with_tiling(spec, square, f"{cut} burst=4"), operands(spec, square)
    np.testing.assert_array_equal(schedule.to_jax()(*inputs), expected(spec, square, *inputs))
    assert schedc.verify(schedule)
    assert "burst is 1 or 4" in str(schedc.verify(with_tiling(spec, square, f"{cut} burst=2")))


@pytest.mark.slow
@KINDS
def test_few_tokens_on_many_chips_do_not_wait_for_a_dma_for_each_block(gathers):
    request = schedc.compile(spec_of(gathers, 64, 1, 8, 8), "v5p:4x4x4")._module
    request = fused.replace(request, specs=(spec_of(gathers, 64, 8, 8192, 512, "bfloat16"),))
    program = schedc.Schedule(fused.lowered(request, "auto", "pallas"))._fusion.program
    assert program.seconds < 1.1 * (2 * 512 * 8192 * 512 / (2**17 * 1.75e9) + 7e-6)


@KINDS
def test_two_tokens_a_chip_take_less_than_eight_would_on_the_links(gathers):
    spec = spec_of(gathers, 4, 2, 4096, 128, "bfloat16")
    slow = Topology.torus((4,), bandwidth=1e9)
    seconds = schedc.compile(spec, slow, backend="pallas").estimate().seconds
    assert 1 < seconds / (3 * 2 * 4096 * 2 / 2e9) < 2


@pytest.mark.parametrize(("tokens", "width"), [(5, 256), (4, 384)])
def test_a_fold_that_cannot_hold_the_tokens_in_whole_tiles_is_refuted(tokens, width):
    spec, pair = spec_of(True, 2, tokens, 384, 128), Topology.torus((2,))
    edited = with_tiling(spec, pair, f"rows=4 width={width} slots=1 tiles=1")
    assert "under 8 rows" in str(schedc.verify(edited).counterexample)


@pytest.mark.slow
@KINDS
def test_a_ragged_layer_takes_little_more_than_reading_its_weights(gathers):
    spec = spec_of(gathers, 4, 16, 2880, 7392, "bfloat16")
    seconds = schedc.compile(spec, "v5e:2x2", backend="pallas").estimate().seconds
    assert 1 < seconds / (2 * 2880 * 7392 / 819e9) < 1.3


@KINDS
@pytest.mark.parametrize(("tiles", "loads"), [(2, 12), (3, 3)])
def test_weights_that_fit_are_read_once_for_all_panels(gathers, tiles, loads):
    tiling = f"rows=8 width=128 slots=2 tiles={tiles}"
    schedule = with_tiling(spec_of(gathers, 2, 32, 384, 128), Topology.torus((2,)), tiling)
    (steps,) = schedule._fusion.program.roles
    assert sum(step.action == "load_tile" for step in steps) == loads
    assert schedc.verify(schedule)


@pytest.mark.slow
@KINDS
def test_int8_errs_by_about_a_step_in_the_kernel_and_in_numpy(gathers):
    pair, spec = Topology.torus((2,)), spec_of(gathers, 2, 60, 1000, 128)
    schedule = with_tiling(spec, pair, "rows=64 width=512 slots=1 tiles=1 group=2", "int8")
    x, w = (np.random.default_rng(1).standard_normal(a.shape, "f") for a in operands(spec, pair))
    exact = expected(spec, pair, x, w)
    for found in schedule.to_jax()(x, w), schedule.run((x, w)):
        assert 1e-3 < np.linalg.norm(found - exact) / np.linalg.norm(exact) < 1.2e-2
    assert schedc.verify(schedule).approximate


@KINDS
@pytest.mark.parametrize(
    ("topology", "tiling"),
    [
        (GRID, "slots=1 tiles=1 group=3 piece=2"),
        (Topology.torus((4, 2)), "slots=2 tiles=3 banks=2 piece=4"),
        (GRID, "slots=2 tiles=1 group=2 burst=6"),
        (Topology.torus((2, 2)), "slots=4 tiles=2 banks=2 bands=3"),
        pytest.param(Topology.torus((5,)), "slots=2 tiles=1 group=5", marks=pytest.mark.slow),
        pytest.param(Topology.torus((6, 3)), "slots=3 tiles=2 group=2", marks=pytest.mark.slow),
        pytest.param(Topology.tpu("v4:2x4x4"), "slots=2 tiles=2 group=4", marks=pytest.mark.slow),
    ],
)
def test_any_tiling_of_any_grid_or_torus_is_proved(gathers, topology, tiling):
    spec = spec_of(gathers, topology.size, 16, 384, 384, "bfloat16")
    assert schedc.verify(with_tiling(spec, topology, f"rows=8 width=128 {tiling}"))


@KINDS
@pytest.mark.parametrize("lost", ["claim", "wait", "accumulate add_up"])
def test_compile_refuses_a_kernel_that_lacks_an_instruction(gathers, lost, monkeypatch):
    def faulty(*arguments):
        program = fuse.fuse(*arguments)
        (steps,) = map(list, program.roles)
        steps.remove(next(s for s in steps if s.action in lost.split() and None not in s.variant))
        return fused.replace(program, roles=(tuple(steps),))

    tiling = fused.Tiling(8, 128, 1, 1)
    monkeypatch.setattr(fused._Search, "best", lambda self: tiling)
    monkeypatch.setattr(fused, "fuse", faulty)
    with pytest.raises(schedc.NotProvedError, match="refuted"):
        schedc.compile(spec_of(gathers, 2, 8, 256, 128), Topology.torus((2,)), backend="pallas")


@KINDS
@pytest.mark.parametrize("compression", [None, "int8"])
def test_a_kernel_lowers_for_a_tpu(gathers, compression):
    spec = spec_of(gathers, 2, 128, 256, 200, "bfloat16", axes="y", transposed=gathers)
    schedule = schedc.compile(spec, "v5e:2x2", backend="pallas", compression=compression)
    function = schedule.to_jax(jax.sharding.AbstractMesh((2, 2), ("x", "y")))
    shapes = [jax.ShapeDtypeStruct((4, *s), "bfloat16") for s in (spec.shape, spec.weights)]
    assert (
        "tpu_custom_call" in jax.export.export(function, platforms=["tpu"])(*shapes).mlir_module()
    )


@pytest.mark.slow
@KINDS
def test_a_layer_takes_little_more_than_its_links_do(gathers):
    spec = spec_of(gathers, 8, 256, 8192, 4096, "bfloat16")
    schedule = schedc.compile(spec, "v6e:2x4", backend="pallas")
    links = 7 * 256 * 8192 * 2 / (2 * 90e9)
    assert schedule.cost.lower_bound == pytest.approx(links)
    assert links < schedule.estimate().seconds < 1.1 * links
    assert schedule.estimate("xla").seconds > links + 2 * 2048 * 8192 * 4096 / 918e12


@pytest.mark.slow
def test_a_long_table_fits_smem_since_its_instructions_recur():
    spec = spec_of(False, 8, 1536, 16384, 6656, "bfloat16")
    head = str(schedc.compile(spec_of(False, 8, 8, 128, 128), "v4:2x2x2", backend="pallas"))
    request = fused.replace(schedc.parse(head)._module, specs=(spec,))
    program = schedc.Schedule(fused.lowered(request, "auto", "pallas"))._fusion.program
    assert len(program.roles[0]) > 30_000
    assert program.seconds < 1.06 * 2 * 12288 * 16384 * 6656 / (2**17 * 1.05e9)


def test_a_scatter_whose_weights_have_too_many_rows_for_vmem_takes_them_in_bands():
    spec = spec_of(False, 4, 8, 128, 2**15, "bfloat16")  # A tile of them all would take half.
    seconds = schedc.compile(spec, "v4:2x2x1", backend="pallas").estimate().seconds
    assert seconds < 3 * 2 * 128 * 128 * 2**15 / (2**17 * 1.05e9)


@pytest.mark.parametrize("backend", ["pallas", "ppermute"])
def test_a_schedule_comes_back_from_its_file_and_its_pickle(backend, tmp_path):
    schedule = schedc.compile(spec_of(True, 4, 8, 256, 128), "v5e:2x2", backend=backend)
    schedule.save(tmp_path / "layer.sched")
    for loaded in schedc.load(tmp_path / "layer.sched"), pickle.loads(pickle.dumps(schedule)):
        assert loaded == schedule
        assert loaded.emit("pallas") == schedule.emit("pallas")


def test_a_stored_tiling_of_a_ragged_shape_opens_and_is_proved():
    stored = """schedc 2
topology torus dims=[2,2] names=[x,y] wrap=false bandwidth=4.5e+10 latency=1e-06 hbm=8.19e+11
spec all_gather_matmul shape=[24,300] dtype=float32 columns=200
algorithm striped
backend pallas

main fused rows=8 width=128 slots=9 tiles=9 banks=2 bands=1 group=4 piece=1 lead=5 passes=6
"""
    assert schedc.verify(schedc.parse(stored))


def test_a_tiling_that_does_not_fit_is_refuted():
    edited = with_tiling(spec_of(True, 6, 8, 128, 128), GRID, "rows=8 width=128 slots=999 tiles=1")
    assert "semaphores, and a chip has 400" in str(schedc.verify(edited).counterexample)


@pytest.mark.parametrize(
    ("spec", "topology", "options", "limit"),
    [
        (spec_of(False, 256, 8, 128, 128), "v4:4x8x8", {"compression": "int8"}, "bytes of VMEM"),
        (spec_of(True, 8, 2**20, 8192, 4096), "v4:2x2x2", {}, "bytes of SMEM"),
        (spec_of(True, 8, 8, 128, 128), Topology.tpu("v5e:2x2", 2), {}, "crosses a switch"),
        (spec_of(True, 512, 8, 128, 128), "v5p:8x8x8", {}, "2 to 256 chips"),
        (spec_of(True, 6, 8, 128, 128), GRID.without_links([(0, 1)]), {}, "nothing has failed"),
        (spec_of(True, 6, 8, 128, 128, "float16"), GRID, {}, "bfloat16 or float32"),
        (spec_of(True, 6, 8, 128, 128), GRID, {"compression": "fp8"}, "int8"),
        (spec_of(False, 5, 1, 128, 128), GRID, {}, "do not divide 5"),
        ([spec_of(True, 6, 8, 128, 128)], GRID, {}, "by itself"),
    ],
)
def test_what_no_kernel_serves_is_refused_by_its_limit(spec, topology, options, limit):
    with pytest.raises(SchedcError, match=limit):
        schedc.compile(spec, topology, backend="pallas", **options)


def test_the_command_line_compiles_explains_and_verifies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layer = "compile -t v5e:2x2 --collective matmul-reduce-scatter --shape 64x256 --backend pallas"
    explained = ok(f"{layer} --columns 384 -o layer.sched -o layer.py").out
    assert "MatmulReduceScatter of float32[64, 256] @ [256, 384] on v5e:2x2" in explained
    assert ok("explain layer.sched").out == explained
    backends = json.loads(ok("explain layer.sched --json").out)["backends"]
    assert backends["floor"]["seconds"] < backends["pallas"]["seconds"]
    assert ok("verify layer.sched").out.startswith("proved")
    assert ok("verify layer.py").out.startswith("proved")
    assert "--columns" in refusal(layer)
    assert "fused" in refusal("run layer.sched")


def test_a_second_compile_reads_the_cache_unless_it_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("SCHEDC_CACHE_DIR", str(tmp_path))
    spec, proofs, prove = spec_of(True, 4, 8, 256, 128), [], fused.Fusion.verdict
    monkeypatch.setattr(fused.Fusion, "verdict", lambda *a: proofs.append(a) or prove(*a))
    first = schedc.compile(spec, "v5e:2x2", backend="pallas")
    with monkeypatch.context() as without:
        without.delattr(fused._Search, "best")
        assert (schedc.compile(spec, "v5e:2x2", backend="pallas"), len(proofs)) == (first, 1)
    for entry in tmp_path.iterdir():
        entry.write_text(entry.read_text().replace("[", "[ "))
    assert (schedc.compile(spec, "v5e:2x2", backend="pallas"), len(proofs)) == (first, 2)
