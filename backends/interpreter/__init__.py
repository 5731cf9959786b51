"""The reference meaning of the IR: any well-formed module, run in numpy on all chips at once."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from schedc.backends.interpreter.arrays import checked, checked_state, junk
from schedc.backends.interpreter.plan import RUNTIME, Plan
from schedc.backends.interpreter.player import Player, Table
from schedc.backends.pysource.codec_source import KernelSource
from schedc.codecs.state import State, checked_tree, init_state, state_types
from schedc.ir import dtypes, ops
from schedc.ir.analysis.explicit import Send, flatten, input_starts
from schedc.ir.analysis.placement import folded, folds_of_payloads
from schedc.ir.module import Module
from schedc.ir.program import ADD, DST, FLAGS, SRC, Program
from schedc.ir.reference import COMBINERS
from schedc.ir.specs import Reduction
from schedc.ir.text.printer import op_text
from schedc.support import limits
from schedc.support.errors import SchedcError

MOST_LABELS = 2**22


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


def _checked_inputs(module: Module, inputs: Any) -> Any:
    chips = len(module.topology.chips)
    return checked_tree(checked, "inputs", inputs, (chips,), input_types(module))


def _enforce_room(nbytes: int) -> None:
    way_out = "run a smaller shape or fewer chips, or use to_jax()"
    limits.enforce("bytes for the interpreter", nbytes, limits.INTERPRETER_BYTES, way_out)


def _table(module: Module, program: Program) -> Table:
    """A failed chip, which only a wrong program uses, neither sends nor receives."""
    entries, shifts, failed = program.table, program.shifts, module.topology.failed_chips
    if program.mesh and failed:
        entries = entries[~np.isin(entries[:, [SRC, DST]], failed).any(axis=1)]
    grid = (shifts.dims, shifts.twist, shifts.order) if shifts else ()
    return Table(entries, program.slots, *grid)


def _planned(module: Module, folds: dict[str, ops.Fold]) -> tuple[Plan, dict[str, Any]]:
    """A body's plan, and the values of the names in it. No source is needed of a codec."""
    topology, top = module.topology, KernelSource()
    objects: dict[Any, str] = {}
    plan = Plan(module, folds, top, lambda item: objects.setdefault(item, f"_{len(objects)}"))
    _enforce_room(plan.peak_bytes)
    names = {name: value for file in RUNTIME for name, value in vars(file).items()}
    names.update(DIMS=topology.dims, CHIPS=np.array(topology.chips))
    for item, name in objects.items():
        names[name] = _table(module, item) if isinstance(item, Program) else item
    exec("\n".join(top.tables()), names)
    return plan, names


def _delivers(module: Module, program: Program) -> bool:
    """Whether the table only copies, and leaves every slot everywhere. It moves labels."""
    members, extent = np.arange(program.members), program.extent * program.lanes
    if program.mesh or program.table[:, FLAGS].any() or len(members) * extent > MOST_LABELS:
        return False
    labels = np.arange(program.slots * program.lanes).reshape(len(members), -1)
    held = np.full((len(members), extent), -1, np.int32)
    held[members[:, None], labels] = labels
    Player(_table(module, program), [members], held, members * extent, 1).play()
    return bool((held[:, : labels.size] == labels.ravel()).all())


@lru_cache(maxsize=4)
def _compiled(whole: Module, stage: int) -> tuple[CodeType, dict[str, Any], int]:
    """A stage's code, its names and its bytes. They are remembered for the next step."""
    module = next(islice(whole.stages(), stage, None))
    folds = folds_of_payloads(module)
    # What is gathered only to be folded need not be stored by every chip.
    delivers = cache(partial(_delivers, module))
    for source, fold in folded(module):
        program = isinstance(source, ops.AllGather) and module.program(source)
        if program and fold.rows == program.members and delivers(program):
            folds[source.name] = fold
    plan, names = _planned(module, folds)
    lines = [line for name, own in plan.lines.items() for line in own + plan.freed[name]]
    return compile("\n".join([*lines, *plan.ending]), "<plan>", "exec"), names, plan.peak_bytes


def step(module: Module, inputs: Any, state: Any = None) -> tuple[Any, State | None]:
    """Inputs and outputs have one leading row per live chip, and are lists if the specs are.

    Without a `state` the step is the first; a module that needs none then returns None for it.
    Neither argument is changed.
    """
    if state is not None:
        state = checked_state(state, len(module.topology.chips), state_types(module))
    taken = 0 if state is None else int(state.step[0])
    stage = bisect_right([until for until, _ in module.warmup], taken)
    code, names, nbytes = _compiled(module, stage)
    try:
        if state is None and module.stateful:
            state = init_state(module)
        variables = {"inputs": _checked_inputs(module, inputs), "state": state}
        with np.errstate(all="ignore"):
            exec(code, names, variables)
    except MemoryError as error:
        raise SchedcError(
            f"this machine has too little memory for the {nbytes:,} bytes of the "
            "chips' buffers; run a smaller shape or fewer chips"
        ) from error
    return variables["y"], state and variables.get("kept", state)._replace(step=state.step + 1)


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
    inputs = _checked_inputs(module, inputs)
    try:
        program = flatten(module)
    except SchedcError:
        plan, names = _planned(next(module.stages()), {})
        names.update(inputs=inputs, state=init_state(module) if module.stateful else None)
        return _by_op(plan, names)
    x = inputs[0] if module.listed else inputs
    return _by_round(module, program, _first_buffers(module, program, x))


def _by_op(plan: Plan, names: dict[str, Any]) -> Iterator[Frame]:
    body, held = plan.module.body, dict[str, np.ndarray]()
    for op in body.ops:
        with np.errstate(all="ignore"):
            exec("\n".join(plan.lines[op.name]), names)
        # An error is worked out with the op that loses it, and may be freed before its turn.
        for ready in op, *body.errors(op.name):
            if ready.name not in held:
                held[ready.name] = eval(plan.value(ready.name), names).copy()
        exec("\n".join(plan.freed[op.name]), names)
        yield Frame(op_text(op), None, [], held.pop(op.name))


def _first_buffers(module: Module, program: Program, x: np.ndarray) -> np.ndarray:
    topology, (spec,) = module.topology, module.specs
    carried = (module.body.collectives or module.body.ops)[0].name
    dtype = dtypes.to_numpy(module.types[carried].dtype)
    _enforce_room(2 * topology.size * program.extent * dtype.itemsize)
    buffers = junk((topology.size, program.extent), dtype).copy()
    for chip, first, row in zip(topology.chips, input_starts(spec, topology), x, strict=True):
        buffers[chip, first : first + spec.size] = row.ravel()
    return buffers


def _by_round(module: Module, program: Program, buffers: np.ndarray) -> Iterator[Frame]:
    (spec,), live, chips = module.specs, list(module.topology.chips), np.arange(len(buffers))
    combine = COMBINERS[spec.combiner if isinstance(spec, Reduction) else "sum"]
    player = Player(_table(module, program), [chips], buffers, chips * program.extent, 1, combine)
    yield Frame("start", 0, [], buffers[live])
    for number, entries in program.by_round():
        with np.errstate(all="ignore"):
            player.play(number)
        sends = [
            Send(src, dst, start, stop, flags == ADD, None if to == start else to)
            for _, src, dst, start, stop, to, flags in entries.tolist()
        ]
        yield Frame(f"round {number}", number, sends, buffers[live])
