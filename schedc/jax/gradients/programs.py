"""A traced function as a tree of steps that can be analysed, and then run again with changes.

A jaxpr that is called from two places appears twice, since its values may differ in kind there.
"""

from __future__ import annotations

import itertools
import linecache
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax import lax
from jax.experimental import xla_metadata
from jax.extend import source_info_util
from jax.extend.core import Literal

Node = TypeVar("Node", bound=Hashable)
JOINS = {"add", "add_any", "sub", "concatenate", "stack", "pad", "complex"}
"""The ops that are linear in all their operands together."""
CARRIERS = "convert_element_type", "reshape", "squeeze", "broadcast_in_dim", "stop_gradient", "copy"
_REMATS = "remat2", "checkpoint"
_BODIES = {
    **dict.fromkeys(("jit", "scan", "shard_map", "xla_metadata_call", *_REMATS), ("jaxpr",)),
    **dict.fromkeys(("closed_call", "eval_jaxpr"), ("call_jaxpr",)),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), ("call_jaxpr",)),
    "while": ("cond_jaxpr", "body_jaxpr"),
}
_OURS = str(Path(jax.__file__).parent), str(Path(__file__).parents[2])
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")


class Value:
    """A `constant` is what a literal stands for, or an array that the function closed over."""

    def __init__(self, aval: Any, constant: Any = None) -> None:
        self.aval, self.constant = aval, constant
        self.shape: tuple[int, ...] = getattr(aval, "shape", ())
        self.size: int = getattr(aval, "size", 0)
        self.sharding: Any = getattr(aval, "sharding", None)

    @property
    def is_number(self) -> bool:
        """A literal or a numpy array. One of JAX's may be traced, or lie on other hosts."""
        is_array = isinstance(self.aval, jax.core.ShapedArray) and self.aval.dtype != jax.float0
        return is_array and not isinstance(self.constant, jax.Array | None)

    @property
    def is_zero(self) -> bool:
        return self.is_number and not np.any(self.constant)


@dataclass
class Body:
    inputs: list[Value]
    steps: list[Step]
    outputs: list[Value]
    constants: list[Value]


class Step:
    """One equation. `bodies` is empty unless it is a call, a loop, a branch or a `shard_map`."""

    def __init__(
        self, equation: Any, inputs: list[Value], outputs: list[Value], ancestors: tuple[Step, ...]
    ) -> None:
        self.equation, self.name, self.params = equation, equation.primitive.name, equation.params
        self.inputs, self.outputs, self.ancestors = inputs, outputs, ancestors
        self.maps: list[Step] = [outer for outer in ancestors if outer.name == "shard_map"]
        self.bodies: list[Body] = []

    @property
    def given(self) -> list[Value]:
        """The inputs that enter the last body, after a branch's index or a test's constants."""
        return self.inputs[len(self.inputs) - len(self.bodies[-1].inputs) :]

    def carry(self) -> slice:
        """Among a body's inputs. Ranks tell a loop's carry from the rest in every JAX version."""

        def unstacked(outer: list[Value], inner: list[Value]) -> int:
            return sum(len(a.shape) == len(b.shape) for a, b in zip(outer, inner, strict=True))

        body = self.bodies[-1]
        count = unstacked(self.outputs, body.outputs) if self.name in ("scan", "while") else 0
        end = unstacked(self.given, body.inputs)
        return slice(end - count, end)

    def links(self) -> list[tuple[Value, Value]]:
        """The values that become others as they pass a barrier, or enter or leave a body."""
        if not self.bodies:
            is_barrier = self.name == "optimization_barrier"
            return list(zip(self.inputs, self.outputs, strict=True)) if is_barrier else []
        carry, bodies, ends = self.bodies[-1].inputs[self.carry()], self.bodies, []
        if self.name == "while":
            test, *bodies = bodies
            ends.append(([*self.inputs[: self.params["cond_nconsts"]], *carry], test.inputs))
        for body in bodies:
            results = [*carry, *body.outputs[len(carry) :]]
            ends += [(self.given, body.inputs), (body.outputs, carry), (results, self.outputs)]
        return [link for pair in ends for link in zip(*pair, strict=False)]

    def deciders(self) -> list[Value]:
        """The values that pick a branch or end a loop."""
        if self.name == "while":
            return self.bodies[0].outputs
        return self.inputs[:1] if self.name == "cond" else []

    def line(self) -> str:
        tracebacks = (step.equation.source_info.traceback for step in (self, *self.ancestors))
        frames = (frame for traceback in tracebacks if traceback for frame in traceback.frames)
        return user_line((frame.file_name, frame.line_num) for frame in frames)


def user_line(innermost_first: Iterable[tuple[str, int]]) -> str:
    """The innermost line of the user's own, or else of a library other than JAX and schedc."""
    frames = [frame for frame in innermost_first if not frame[0].startswith(_OURS)]
    for file, number in sorted(frames, key=lambda frame: frame[0].startswith(_INSTALLED)):
        return f"{file}:{number}\n    {linecache.getline(file, number).strip()}"
    return ""


class Graph(Generic[Node]):
    def __init__(self, edges: Iterable[tuple[Node, Node]]) -> None:
        self._after: dict[Node, list[Node]] = defaultdict(list)
        for source, target in edges:
            self._after[source].append(target)

    def after(self, starts: Iterable[Node], avoiding: Collection[Node] = ()) -> set[Node]:
        """These nodes, and all that they lead to."""
        found, waiting = set(), list(starts)
        while waiting:
            node = waiting.pop()
            if node not in found and node not in avoiding:
                found.add(node)
                waiting += self._after.get(node, ())
        return found

    def before(self, ends: Iterable[Node]) -> set[Node]:
        return Graph((b, a) for a, targets in self._after.items() for b in targets).after(ends)


class Program:
    """`function(*arguments)`, traced. The arguments are trees of arrays, or of their types."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        jaxpr, self.types = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self.steps: list[Step] = []
        """Those of every body, in the order in which they start."""
        self.body = self._read(jaxpr, ())
        self.arguments = jax.tree.unflatten(jax.tree.structure(arguments), self.body.inputs)
        self.results = jax.tree.unflatten(jax.tree.structure(self.types), self.body.outputs)

    def flows(self) -> Iterator[tuple[Value, Value, Step]]:
        """Each value with each that is computed from it, and the step that does so."""
        for step in self.steps:
            pairs = step.links() or itertools.product(step.inputs, step.outputs)
            yield from ((source, target, step) for source, target in pairs)

    @cached_property
    def data(self) -> Graph[Value]:
        """What is computed from what. Choosing a branch does not count."""
        return Graph((source, target) for source, target, _ in self.flows())

    def origin(self, value: Value) -> Value:
        """The value before it was cast, reshaped, or passed to or from a `jit`."""
        while value in self._copied:
            value = self._copied[value]
        return value

    def maker(self, value: Value) -> Step | None:
        """The step that computed its origin."""
        return self._makers.get(self.origin(value))

    @cached_property
    def _copied(self) -> dict[Value, Value]:
        return {y: x for x, y, step in self.flows() if step.name in ("jit", *CARRIERS)}

    @cached_property
    def _makers(self) -> dict[Value, Step]:
        return {value: step for step in self.steps for value in step.outputs}

    def _read(self, jaxpr: Any, ancestors: tuple[Step, ...]) -> Body:
        consts, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        values = {v: Value(v.aval, x) for v, x in zip(jaxpr.constvars, consts, strict=True)}
        body = Body([], [], [], list(values.values()))

        def define(variable: Any) -> Value:
            values[variable] = Value(variable.aval)
            return values[variable]

        def use(atom: Any) -> Value:
            return Value(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

        body.inputs += map(define, jaxpr.invars)
        for equation in jaxpr.eqns:
            inputs = list(map(use, equation.invars))
            step = Step(equation, inputs, list(map(define, equation.outvars)), ancestors)
            self.steps.append(step)
            body.steps.append(step)
            inner = [step.params[key] for key in _BODIES.get(step.name, ())]
            inner += step.params["branches"] if step.name == "cond" else ()
            if step.name == "while" and inner[0].out_avals[0].shape:
                continue  # A loop under vmap ends at another time for each element.
            step.bodies += [self._read(each, (step, *ancestors)) for each in inner]
        body.outputs += map(use, jaxpr.outvars)
        return body


class Replay:
    """Runs a program as it was traced, but for the `changed` steps, which a subclass carries out.

    Calls, loops and branches are entered only if they hold such a step, or are listed themselves.
    """

    def __init__(self, program: Program, changed: Iterable[Step]) -> None:
        self.program, self.changed = program, set(changed)
        self.changed |= {outer for step in self.changed for outer in step.ancestors}

    def __call__(self, *arguments: Any) -> Any:
        results = self.run(self.program.body, jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(self.program.types), results)

    def change(self, step: Step, args: list[Any]) -> Sequence[Any]:
        return self.bind(step, *args)

    def passed(self, step: Step, x: Any, source: Value, target: Value) -> Any:
        """`x` on its way along one of the step's links."""
        return x

    def spec(self, step: Step, spec: Any, value: Value) -> Any:
        """A `shard_map`'s spec for a value of its body."""
        return spec

    def place(self, step: Step) -> dict[str, Any]:
        """Where and how a `shard_map` runs."""
        how = {key: step.params[key] for key in ("mesh", "check_vma")}
        return how | {"axis_names": step.params["newly_manual_axes"]}

    def constant(self, value: Value) -> Any:
        return value.constant

    def bind(self, step: Step, *args: Any, **other_params: Any) -> list[Any]:
        primitive = step.equation.primitive
        result = primitive.bind(*args, **primitive.get_bind_params(step.params | other_params))
        return list(result) if primitive.multiple_results else [result]

    def untyped(self, step: Step, *args: Any, **other_params: Any) -> list[Any]:
        """`bind`, without the sharding that types the result on Explicit axes."""
        if step.name != "sharding_constraint":
            other_params |= dict.fromkeys(step.params.keys() & {"sharding", "out_sharding"})
        return self.bind(step, *args, **other_params)

    def run(self, body: Body, args: Sequence[Any]) -> list[Any]:
        known = dict(zip(body.inputs, args, strict=True))

        def read(values: list[Value]) -> list[Any]:
            return [known[value] if value in known else self.constant(value) for value in values]

        for step in body.steps:
            # Profiles and errors keep the user's own lines and scopes.
            source = step.equation.source_info
            names = source_info_util.current_name_stack() + source.name_stack
            context = source_info_util.user_context(source.traceback, name_stack=names)
            with context, step.equation.ctx.manager:
                known.update(zip(step.outputs, self.take(step, read(step.inputs)), strict=True))
        return read(body.outputs)

    def take(self, step: Step, args: list[Any]) -> Sequence[Any]:
        if step not in self.changed:
            return self.bind(step, *args)
        if not step.bodies:
            return self.change(step, args)
        match step.name:
            case "scan" | "while":
                return self._loop(step, args)
            case "shard_map":
                return self._shard_map(step, args)
            case "xla_metadata_call":
                noted = vars(xla_metadata)[step.name]  # It came with JAX 0.12.
                call = partial(self._call, step, step.bodies[0])
                return noted(call, **dict(step.params["xla_metadata"]))(args)
            case "cond":
                branches = [partial(self._call, step, body) for body in step.bodies]
                if platforms := step.params.get("branches_platforms"):
                    pairs = zip(platforms, branches, strict=True)
                    named = {name: f for names, f in pairs for name in names or ["default"]}
                    return lax.platform_dependent(args[1:], **named)
                return lax.switch(args[0], branches, args[1:])
        if step.name in _REMATS and step.params["differentiated"] and step.params["prevent_cse"]:
            # This is how JAX keeps XLA from sharing a recomputation with the forward pass.
            args = lax.optimization_barrier(args)
        return self._call(step, step.bodies[0], args)

    def _pass(self, step: Step, *columns: Sequence[Any]) -> list[Any]:
        return [self.passed(step, *link) for link in zip(*columns, strict=True)]

    def _call(self, step: Step, body: Body, args: list[Any]) -> list[Any]:
        results = self.run(body, self._pass(step, args, step.given, body.inputs))
        return self._pass(step, results, body.outputs, step.outputs)

    def _loop(self, step: Step, args: list[Any]) -> list[Any]:
        body, carry, first = step.bodies[-1], step.carry(), step.params.get("cond_nconsts", 0)
        own = self._pass(step, args[first:], step.given, body.inputs)
        n = len(own[carry])

        def once(carried: list[Any], xs: Sequence[Any]) -> Any:
            results = self.run(body, [*own[: carry.start], *carried, *xs])
            return self._pass(step, results[:n], body.outputs[:n], body.inputs[carry]), results[n:]

        def goes_on(carried: list[Any]) -> Any:
            return self.run(step.bodies[0], [*args[:first], *carried])[0]

        if step.name == "while":
            return lax.while_loop(goes_on, lambda carried: once(carried, ())[0], own[carry])
        options = {key: step.params[key] for key in ("length", "reverse", "unroll")}
        carried, stacked = lax.scan(once, own[carry], own[carry.stop :], **options)
        return [*carried, *self._pass(step, stacked, body.outputs[n:], step.outputs[n:])]

    def _shard_map(self, step: Step, args: list[Any]) -> list[Any]:
        body, params, spec = step.bodies[0], step.params, partial(self.spec, step)
        mapped = jax.shard_map(
            lambda *shards: self._call(step, body, list(shards)),
            in_specs=tuple(map(spec, params["in_specs"], body.inputs)),
            out_specs=list(map(spec, params["out_specs"], body.outputs)),
            **self.place(step),
        )
        return mapped(*args)
