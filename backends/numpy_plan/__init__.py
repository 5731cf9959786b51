"""A proved module as a standalone Python file that needs only numpy: the interpreter's calls,
printed, with a copy of the functions that they reach."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np

from schedc.backends.interpreter import arrays, input_types, player
from schedc.backends.interpreter.evaluator import Evaluator
from schedc.backends.numpy_plan import runtime
from schedc.backends.pysource import lines
from schedc.backends.pysource.codec_source import KernelSource
from schedc.backends.pysource.function_text import definitions_in, imports_for, literal, needed_by
from schedc.backends.pysource.lines import INDENT, WIDTH, block, comment, docstring, identifier
from schedc.codecs import arithmetic, state
from schedc.ir import ops, reference
from schedc.ir.analysis.placement import folds_of_payloads
from schedc.ir.codec import Codec
from schedc.ir.module import Module
from schedc.ir.program import Program, move_text
from schedc.topology.topology import Axes

_RUNTIME = reference, arithmetic, state, arrays, player, runtime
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
    topology, top = module.topology, KernelSource([*_OWN_NAMES, *definitions_in(*_RUNTIME)])
    names = [top.fresh(f"warm_up_{until}") for until, _ in module.warmup]
    names.append(top.fresh("main_step") if module.stateful else "run")
    stages = zip(names, module.stages(), strict=True)
    functions = [_Printer(stage, top).function(name) for name, stage in stages]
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
    code = "\n\n\n".join(filter(None, [*needed_by(own, *_RUNTIME), top.text(), own]))
    return f"{header}\n\n{imports_for(code)}\n\n\n{code}\n"


def _dtype_text(value: Any) -> str | None:
    if not isinstance(value, np.dtype):
        return None
    return "ml_dtypes.bfloat16" if value.name == "bfloat16" else literal(value.name)


class _Code(str):
    """An expression, as against a string that is an argument."""


class _Printer(Evaluator):
    """The function for one body."""

    def __init__(self, module: Module, top: KernelSource) -> None:
        inputs = [f"inputs[{i}]" for i in range(len(module.specs))] if module.listed else ["inputs"]
        given = _Code("state") if module.stateful else None
        super().__init__(module, folds_of_payloads(module), list(map(_Code, inputs)), given)
        self.top, self.done = top, module.finish_rounds
        self.lines = ['inputs = checked_tree(checked, "inputs", inputs, (len(CHIPS),), INPUTS)']
        self.variables: dict[str, _Code] = {}
        self.live = {op.name for op in module.body.live}
        self.last_reader = {arg: op for op in module.body.ops for arg in op.args}

    def function(self, name: str) -> str:
        module, topology, outputs = self.module, self.module.topology, []
        for number, op in enumerate(module.body.ops):
            if op.name in self.live:
                self.execute(op, number)
        for spec, output in zip(module.specs, module.body.outputs, strict=True):
            shape = len(topology.chips), *spec.result_shape(topology)
            outputs.append(_Code(f"{self.value(output)}.reshape({shape})"))
        self.lines += ["", f"y = {self.text(outputs if module.listed else outputs[0])}"]
        self.lines.append(f"return y, {self.kept_state()}" if self.state else "return y")
        signature = f"{name}(inputs, state)" if self.state else f"{name}(inputs)"
        return '@np.errstate(all="ignore")\n' + lines.function(signature, self.lines)

    def call(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> _Code:
        named = [f"{key}={self.text(value)}" for key, value in keywords.items()]
        return _Code(lines.call(self.text(function), *map(self.text, arguments), *named))

    def text(self, value: Any) -> str:
        def special(item: Any) -> str | None:
            if isinstance(item, _Code):
                return item
            if isinstance(item, Codec):
                return self.top.codec(item)
            if item is np:
                return "np"
            if callable(item):
                name = str(item.__name__)
                return f"np.{name}" if getattr(np, name, None) is item else name
            return _dtype_text(item)

        return str(literal(value, special))

    def value(self, name: str) -> _Code:
        return self.variables[name]

    def store(self, name: str, value: Any) -> None:
        """A result takes over the variable of an operand that is done with, which frees that."""
        body = self.module.body
        op = body.ops[self.number]
        spent = [x for x in op.args if self.last_reader[x] is op and x not in body.results]
        if spent and not body.errors(op.name):
            self.variables[name] = self.value(spent[0])
        else:
            self.variables[name] = _Code(f"v{len(self.variables)}")
        if name in self.live:
            self.lines.append(f"{self.value(name)} = {value}")

    def load(self, name: str, given: Any) -> None:
        self.store(name, self.call(runtime.flat, given))

    def groups(self, axes: Axes) -> _Code:
        numbers = [self.module.topology.axis(axis) for axis in axes]
        groups = lines.call("groups_along", numbers, "DIMS", "CHIPS")
        return _Code(self.top.table(identifier("_".join(["along", *axes])), groups))

    def play(self, op: ops.Collective, program: Program, combine: np.ufunc, coder: Any) -> None:
        x, last = self.value(op.args[0]), self.done[op.name]
        first = last - program.rounds + 1
        rounds = f"Rounds {first} to {last}" if first < last else f"Round {last}"
        along = " and ".join(op.axes) or "no axis"
        self.lines += ["", *comment(f"{rounds}: {type(op).__name__} along {along}")]
        errors = [e.name for e in self.module.body.errors(op.name) if e.name in self.live]
        for error in errors:
            self.store(error, self.lost(op, x) if error == errors[0] else self.value(errors[0]))
        if isinstance(op, ops.AllGather):
            x = self.call(reference.embed, x, self.groups(op.axes))
        mesh = f"[CHIPS.searchsorted(range({program.members}))]"
        players = _Code(self.top.table("mesh", mesh)) if program.mesh else self.groups(op.axes)
        table = _Code(self.top.table(f"{identifier(program.name)}_table", _table(program)))
        reducing = [combine] if isinstance(op, ops.Reducing) else []
        lossy = [coder, *map(self.value, errors[:1])] if coder else []
        x = self.call(runtime.exchange, x, players, table, *reducing, *lossy)
        if isinstance(op, ops.ReduceScatter):
            x = self.call(runtime.own_shard, x, self.groups(op.axes))
        self.store(op.name, x)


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
