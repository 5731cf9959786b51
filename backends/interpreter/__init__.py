"""The reference meaning of the IR: any well-formed module, run in numpy on all chips at once."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from schedc.backends.interpreter.arrays import checked, checked_state, junk
from schedc.backends.interpreter.machine import Allocation, Machine, enforce_room, table_of
from schedc.backends.interpreter.player import Player
from schedc.codecs.state import State, checked_tree, init_state, state_types
from schedc.ir import dtypes
from schedc.ir.analysis.explicit import Send, flatten, input_starts
from schedc.ir.module import Module
from schedc.ir.program import ADD, Program
from schedc.ir.reference import COMBINERS
from schedc.ir.specs import Reduction
from schedc.ir.text.printer import op_text
from schedc.support.errors import SchedcError


def made_up(module: Module, seed: int = 0) -> Any:
    """Inputs of small whole numbers, whose sums and products can be checked by eye."""
    chips, random = len(module.topology.chips), np.random.default_rng(seed)
    arrays = []
    for spec in module.specs:
        multiplies = getattr(spec, "op", None) == "prod"
        least, most = (0, 1) if spec.dtype == "bool" else (1, 2 if multiplies else 9)
        numbers = random.integers(least, most + 1, (chips, *spec.shape), np.int8)
        arrays.append(numbers.astype(dtypes.to_numpy(spec.dtype)))
    return arrays if module.listed else arrays[0]


def input_types(module: Module) -> Any:
    """The shape and dtype of one chip's input, or a list of those."""
    types = [(spec.shape, dtypes.to_numpy(spec.dtype)) for spec in module.specs]
    return types if module.listed else types[0]


def _checked_inputs(module: Module, inputs: Any) -> list[np.ndarray]:
    """One array for each spec."""
    chips = len(module.topology.chips)
    arrays = checked_tree(checked, "inputs", inputs, (chips,), input_types(module))
    return arrays if module.listed else [arrays]


@lru_cache(maxsize=4)
def _allocations(module: Module) -> list[Allocation]:
    """One for each stage. They are remembered, since a training loop steps one module often."""
    return [Allocation(stage) for stage in module.stages()]


def step(module: Module, inputs: Any, state: Any = None) -> tuple[Any, State | None]:
    """Inputs and outputs have one leading row per live chip, and are lists if the specs are.

    Without a `state` the step is the first; a module that needs none then returns None for it.
    Neither argument is changed.
    """
    if state is not None:
        state = checked_state(state, len(module.topology.chips), state_types(module))
    taken = 0 if state is None else int(state.step[0])
    allocation = _allocations(module)[bisect_right([until for until, _ in module.warmup], taken)]
    enforce_room(allocation.peak_bytes)
    try:
        arrays = _checked_inputs(module, inputs)
        if state is None and module.stateful:
            state = init_state(module)
        machine = Machine(allocation, arrays, state)
        for _ in machine.run():
            pass
        following = state and machine.kept_state()._replace(step=state.step + 1)
        outputs = [
            machine.take(name).reshape(machine.chips, *spec.result_shape(module.topology))
            for spec, name in zip(module.specs, allocation.module.body.outputs, strict=True)
        ]
    except MemoryError as error:
        raise SchedcError(
            f"this machine has too little memory for the {allocation.peak_bytes:,} bytes of the "
            "chips' buffers; run a smaller shape or fewer chips"
        ) from error
    return outputs if module.listed else outputs[0], following


class Frame(NamedTuple):
    """What the chips hold after one round or op."""

    title: str
    """Such as "start", "round 3" or an op's text."""
    round: int | None
    """0 at the start, and None for an op."""
    sends: list[Send]
    buffers: np.ndarray
    """One row per live chip: its flat buffer, scratch included, or the op's value."""


def trace(module: Module, inputs: Any) -> Iterator[Frame]:
    """The frames of the first step. Bad inputs raise at once.

    Rounds are those of the explicit view, less the empty ones. They hold partial results in the
    type in which those travel, and leave out a mean's division.
    """
    arrays = _checked_inputs(module, inputs)
    try:
        program = flatten(module)
    except SchedcError:
        allocation = Allocation(next(module.stages()), fused=False)
        enforce_room(allocation.peak_bytes)
        return _by_op(Machine(allocation, arrays, init_state(module) if module.stateful else None))
    return _by_round(module, program, _first_buffers(module, program, arrays[0]))


def _by_op(machine: Machine) -> Iterator[Frame]:
    held: dict[str, np.ndarray] = {}
    for op in machine.run():
        # An error is worked out with the op that loses it, and may be freed before its turn.
        for ready in op, *machine.module.body.errors(op.name):
            if ready.name not in held:
                held[ready.name] = machine.value(ready.name).copy()
        yield Frame(op_text(op), None, [], held.pop(op.name))


def _first_buffers(module: Module, program: Program, x: np.ndarray) -> np.ndarray:
    topology, (spec,) = module.topology, module.specs
    carried = (module.body.collectives or module.body.ops)[0].name
    dtype = dtypes.to_numpy(module.types[carried].dtype)
    enforce_room(2 * topology.size * program.extent * dtype.itemsize)
    buffers = junk((topology.size, program.extent), dtype).copy()
    for chip, first, row in zip(topology.chips, input_starts(spec, topology), x, strict=True):
        buffers[chip, first : first + spec.size] = row.ravel()
    return buffers


def _by_round(module: Module, program: Program, buffers: np.ndarray) -> Iterator[Frame]:
    (spec,), live, chips = module.specs, list(module.topology.chips), np.arange(len(buffers))
    combine = COMBINERS[spec.combiner if isinstance(spec, Reduction) else "sum"]
    player = Player(table_of(program), [chips], buffers, chips * program.extent, 1, combine)
    yield Frame("start", 0, [], buffers[live])
    for number, entries in program.by_round():
        with np.errstate(all="ignore"):
            player.play(number)
        sends = [
            Send(src, dst, start, stop, flags == ADD, None if to == start else to)
            for _, src, dst, start, stop, to, flags in entries.tolist()
        ]
        yield Frame(f"round {number}", number, sends, buffers[live])
