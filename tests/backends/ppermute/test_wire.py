"""What emitted code really sends, read from its jaxpr and its compiled HLO."""

from collections import Counter

import jax
import pytest
from emitted import compiled, inputs_for, primitives
from sweeps import sweep

from schedc import AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter, Topology, tpu

COLLECTIVES = {"ppermute", "psum", "psum_invariant", "pmax", "pmin", "pbroadcast"} | {
    *("all_gather", "all_gather_invariant", "all_to_all", "reduce_scatter", "ragged_all_to_all")
}


def arguments(schedule):
    x = inputs_for(schedule._module)
    return (x, schedule.init_state()) if schedule._module.stateful else (x,)


def collectives(schedule, native=False):
    equations = primitives(schedule.to_jax(native=native), *arguments(schedule))
    return {equation.primitive.name for equation in equations} & COLLECTIVES


def transfers(schedule, native=False):
    lowered = schedule.to_jax(native=native).lower(*arguments(schedule))
    return tpu.read_transfers(lowered.compile().as_text())


@sweep("kind", [AllReduce, ReduceScatter, AllGather, AllToAll, Broadcast], quick=2)
def test_rounds_hold_only_ppermute_and_export_for_tpu(kind):
    schedule = compiled(kind((6, 2)), Topology.torus((3, 2), wrap=(True, False)))
    assert collectives(schedule) == {"ppermute"}
    exported = jax.export.export(schedule.to_jax(), platforms=["tpu"])(*arguments(schedule))
    assert exported.platforms == ("tpu",)
    assert "stablehlo.collective_permute" in exported.mlir_module()


@pytest.mark.parametrize(
    ("op", "compression", "expected"),
    [("sum", None, "reduce_scatter"), ("max", None, "all_to_all"), ("sum", "int8", "all_to_all")],
)
def test_native_steps_are_xlas_own(op, compression, expected):
    schedule = compiled(
        AllReduce((512,), op=op), (2, 2), algorithm="per_axis", compression=compression
    )
    assert collectives(schedule, native=True) == {expected, "all_gather"}


@sweep(
    "compression",
    [
        *(None, "bf16", "fp8", "int8", "int4", "sign", "qsgd", "terngrad"),
        *("topk(fraction=0.01)", "topk(k=64, recompress=true)", "powersgd(rank=2)"),
    ],
    quick=2,
)
def test_the_bytes_in_the_hlo_are_those_of_the_cost_model(compression):
    schedule = compiled(AllReduce((50, 101)), (4,), algorithm="ring", compression=compression)
    sent = transfers(schedule)
    assert {transfer.kind for transfer in sent} == {"collective-permute"}
    assert sum(transfer.nbytes for transfer in sent) == schedule.cost.bytes_per_chip


def most_sent(schedule):
    sent = Counter()
    for transfer in transfers(schedule):
        sent.update({source: transfer.nbytes for source, _ in transfer.pairs})
    return max(sent.values())


@sweep("compression", [None, "int8", "sign", "topk(fraction=0.01)"])
@sweep(("algorithm", "wrap"), [("torus", True), ("per_axis", False)])
def test_rings_and_lines_send_no_more_than_the_cost_model_counts(algorithm, wrap, compression):
    topology = Topology.torus((2, 3), wrap=wrap)
    spec = AllReduce((50, 101))
    schedule = compiled(spec, topology, algorithm=algorithm, compression=compression)
    assert most_sent(schedule) == schedule.cost.bytes_per_chip


@pytest.mark.slow
def test_an_irregular_table_pads_messages_only_to_the_longest_of_their_ppermute():
    schedule = compiled(AllReduce((5040,)), Topology.torus((2, 4), wrap=False), algorithm="trees")
    messages = Counter()
    for number, sends in enumerate(schedule.rounds()):
        for send in sends:
            messages[number, send.src, send.dst] += 4 * (send.stop - send.start)
    for transfer in transfers(schedule):
        longest = {
            max(messages[number, *pair] for pair in transfer.pairs)
            for number in range(schedule.cost.rounds)
        }
        assert transfer.nbytes in longest
    assert most_sent(schedule) >= schedule.cost.bytes_per_chip


def test_int8_on_a_ring_of_8_sends_at_most_027_of_the_bytes():
    schedule = compiled(AllReduce((8192,)), (8,), algorithm="ring", compression="int8(block=128)")
    sent = transfers(schedule)
    assert {transfer.dtype for transfer in sent} == {"u8"}
    assert sum(transfer.nbytes for transfer in sent) <= 0.27 * 2 * 7 / 8 * 4 * 8192


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_floats_are_not_widened(dtype):
    schedule = compiled(AllReduce((64,), dtype), (4,), algorithm="ring")
    assert sum(transfer.nbytes for transfer in transfers(schedule)) == 2 * 3 * 16 * 2
    gather = compiled(AllGather((64,), dtype), (4,), algorithm="ring")
    assert [transfer.dtype for transfer in transfers(gather, native=True)] == ["u16"]


@pytest.mark.slow
def test_many_writes_to_one_output_do_not_make_xla_log_an_error(capfd):
    slow_x = Topology.torus((2, 2, 4), bandwidth=(2e7, 1e8, 1e8))
    schedule = compiled(AllReduce((60000,)), slow_x, algorithm="hierarchy")
    assert schedule.emit("jax").count(".write(") > 50
    transfers(schedule)
    assert "simplification loop" not in capfd.readouterr().err
