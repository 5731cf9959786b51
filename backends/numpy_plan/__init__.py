"""A proved module as a standalone Python file that needs only numpy: the lines that the
interpreter runs, with a copy of the functions that they reach."""

from __future__ import annotations

import textwrap
from functools import partial
from typing import Any

import numpy as np

from schedc.backends.interpreter import input_types
from schedc.backends.interpreter.plan import RUNTIME, Plan
from schedc.backends.pysource import lines
from schedc.backends.pysource.codec_source import KernelSource
from schedc.backends.pysource.function_text import definitions_in, imports_for, literal, needed_by
from schedc.backends.pysource.lines import INDENT, WIDTH, block, comment, docstring, identifier
from schedc.codecs import state
from schedc.ir import ops
from schedc.ir.analysis.placement import folds_of_payloads
from schedc.ir.codec import Codec
from schedc.ir.module import Module
from schedc.ir.program import Program, move_text

_OWN_NAMES = "run", "step", "init_state", "DIMS", "CHIPS", "INPUTS", "STATE"

_STEPPING = '''def init_state(seed=0):
    return first_state(seed, len(CHIPS), STATE)


def step(inputs, state):
    """The outputs, and the state for the next step."""
    state = checked_state(state, len(CHIPS), STATE)
    body = [{bodies}][np.searchsorted({ends}, state.step[0], "right")]
    outputs, kept = body(inputs, state)
    return outputs, kept._replace(step=state.step + 1)


def run(inputs):
    """One step from a fresh state."""
    return step(inputs, init_state())[0]'''


def emit(module: Module) -> str:
    """Source that defines `run(inputs)`, and with state `init_state(seed)` and `step`."""
    topology, top = module.topology, KernelSource([*_OWN_NAMES, *definitions_in(*RUNTIME)])
    names = [top.fresh(f"warm_up_{until}") for until, _ in module.warmup]
    names.append(top.fresh("main_step") if module.stateful else "run")
    stages = zip(names, module.stages(), strict=True)
    functions = [_function(name, stage, top) for name, stage in stages]
    chips = f"np.arange({topology.size})"
    if topology.failed_chips:
        chips = f"np.delete({chips}, {list(topology.failed_chips)})"
    constants = [
        *comment(f"The axes are {', '.join(topology.names)}."),
        f"DIMS = {topology.dims}",
        f"CHIPS = {chips}",
        f"INPUTS = {literal(input_types(module), _dtype_text)}",
    ]
    if module.stateful:
        constants.append(f"STATE = {literal(state.state_types(module))}")
        ends = [until for until, _ in module.warmup]
        functions.append(block(_STEPPING.format(bodies=", ".join(names), ends=ends).split("\n")))
    own = "\n\n\n".join([block(constants), *top.tables(), *functions])
    notes = "It runs in numpy, on all chips at once."
    header = docstring(module, notes, "y = run(x)  # x and y have one row for each live chip")
    code = "\n\n\n".join(filter(None, [*needed_by(own, *RUNTIME), top.text(), own]))
    return f"{header}\n\n{imports_for(code)}\n\n\n{code}\n"


def _dtype_text(value: Any) -> str | None:
    if not isinstance(value, np.dtype):
        return None
    return "ml_dtypes.bfloat16" if value.name == "bfloat16" else literal(value.name)


def _function(name: str, module: Module, top: KernelSource) -> str:
    plan = Plan(module, folds_of_payloads(module), top, partial(_reference, top))
    body = ['inputs = checked_tree(checked, "inputs", inputs, (len(CHIPS),), INPUTS)']
    done = module.finish_rounds
    for op in module.body.ops:
        if isinstance(op, ops.Collective) and (program := module.program(op)):
            first, last = done[op.name] - program.rounds + 1, done[op.name]
            rounds = f"Rounds {first} to {last}" if first < last else f"Round {last}"
            along = " and ".join(op.axes) or "no axis"
            body += ["", *comment(f"{rounds}: {type(op).__name__} along {along}")]
        body += plan.lines[op.name] + plan.freed[op.name]
    body += ["", *plan.ending, "return y, kept" if module.stateful else "return y"]
    signature = f"{name}(inputs, state)" if module.stateful else f"{name}(inputs)"
    return '@np.errstate(all="ignore")\n' + lines.function(signature, body)


def _reference(top: KernelSource, item: Codec | Program | np.dtype) -> str:
    if isinstance(item, Program):
        return top.table(f"{identifier(item.name)}_table", _table(item))
    return top.codec(item) if isinstance(item, Codec) else str(_dtype_text(item))


def _table(program: Program) -> str:
    """A call of the runtime's `program`, on several lines."""
    rounds = []
    for number, entries in program.by_round():
        # Lines break only between moves.
        moves = (f"{src}->{dst} {move_text(*move)}" for _, src, dst, *move in entries.tolist())
        rounds.append(f"round {number}: " + ", ".join(move.replace(" ", "\0") for move in moves))
    arguments = [_long_string(rounds), f"slots={program.slots}"]
    if shifts := program.shifts:
        arguments.append(f"dims={shifts.dims}")
        if shifts.twist:
            arguments.append(f"twist={shifts.twist}")
        if order := " ".join(map(str, shifts.order)):
            arguments.append(f"order={_long_string([order])}")
    return "\n".join(lines.exploded("program(", arguments))


def _long_string(paragraphs: list[str]) -> str:
    wrapper = textwrap.TextWrapper(WIDTH, INDENT, INDENT * 2, break_on_hyphens=False)
    text = [wrapper.fill(paragraph).replace("\0", " ") for paragraph in paragraphs]
    return "\n".join(['"""', *text, INDENT + '"""'])
