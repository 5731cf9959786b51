"""Device programs as Pallas source. docs/kernels.md describes what comes out."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from operator import itemgetter
from typing import Any

import numpy as np

from schedc.backends.pysource.artifact import Callee, Supplement
from schedc.backends.pysource.codec_source import KernelSource
from schedc.backends.pysource.function_text import definitions_in, literal
from schedc.backends.pysource.lines import INDENT, WIDTH, block, call, deflated
from schedc.ir.codec import Codec
from schedc.ir.device import kernel as device
from schedc.ir.device.kernel import INBOX, OUTBOX, POSTS, Expression, Formula, Kernel, Place, Step
from schedc.ir.device.wire import SPILL_BYTES, TileCodec
from schedc.ir.module import Module

# A role's instructions as the flat table of words that the runtime's `Core` reads.
#
#     masks    for each step, a bit for each stage that it has
#     bounds   for each step, stage and lag, the index of the first instruction of that lag or later
#     words    the instructions; number n of a stage starts at word n * the stage's width


MASK_BITS = 30
FIELDS = {
    "wait": ("done", "rows"),
    "take": ("credit", "count"),
    "send": ("port", "source", "target", "sent", "arrived", "rows"),
    "signal": ("port", "credit"),
    "copy": ("lag", "cell", "place", "done"),
}
"""The words of each kind of instruction, by which the runtime reads them too. `rows` has a word for
each lag and one more. A formula's words are the places of its cells."""


def smem_bytes(kernel: Kernel) -> int:
    """At most, without building the tables."""
    profile, stages = kernel.lags + 2, len(kernel.stages)

    def words(step: Step) -> int:
        profiled = len(step.sends) + 8
        places = sum(len(c.operands) + len(c.targets) for c in step.computes)
        others = 4 * (len(step.loads) + len(step.stores)) + 2 * len(step.signals)
        return stages * (profile + 7) + profiled * (profile + 5) + places + others

    longest = max(sum(map(words, role.steps)) for role in kernel.roles)
    return 4 * (longest + kernel.peers.shape[1] + 2 * kernel.cells.shape[1])


def table(kernel: Kernel, role: device.Role) -> list[int]:
    stages, profile = len(kernel.stages), kernel.lags + 2
    masks_each = -(-stages // MASK_BITS)
    first_bound = kernel.steps * masks_each
    words = [0] * (first_bound + kernel.steps * stages * profile)
    for number, step in enumerate(role.steps):
        for name, some in kernel.by_stage(step).items():
            stage, instructions = kernel.stages.index(name), [_coded(kernel, name, i) for i in some]
            words[number * masks_each + stage // MASK_BITS] |= 1 << stage % MASK_BITS
            width = len(instructions[0][1])
            words += [0] * (-len(words) % width)
            at = first_bound + (number * stages + stage) * profile
            counts = [(lag, 1) for lag, _ in instructions]
            words[at : at + profile] = kernel.summed(counts, len(words) // width)
            words += [word for _, each in sorted(instructions, key=itemgetter(0)) for word in each]
    return words


def _coded(kernel: Kernel, stage: Any, instruction: Any) -> tuple[int, list[int]]:
    """The lag by which the runtime finds it, and its words."""

    def frame(semaphore: str, shift: int) -> int:
        return shift % kernel.semaphores[semaphore].frames

    def address(name: str, place: Place) -> int:
        ring, cells, rows, _ = kernel.buffers[name]
        return (place.shift % ring.frames * cells + place.cell) * rows

    def rows(name: str, counts: device.Counts) -> list[int]:
        return [cells * kernel.buffers[name].rows for cells in kernel.summed(counts)]

    match instruction:
        case device.Await(shift, counts):
            return 0, _words("wait", rows(POSTS[stage], counts), done=frame(stage, shift))
        case device.Compute(_, lag, operands, targets):
            reads, writes, _ = kernel.formulas[stage]
            return lag, list(map(address, (*reads, *writes), (*operands, *targets)))
        case device.Take(shift, count, behind):
            return behind, _words("take", credit=frame(device.CREDIT, shift), count=count)
        case device.Send(port, source, target, counts, sent, arrived):
            ends = {"source": address(OUTBOX, source), "target": address(INBOX, target)}
            posts = {"sent": frame(device.SENT, sent), "arrived": frame(device.ARRIVED, arrived)}
            return 0, _words("send", rows(INBOX, counts), port=port, **ends, **posts)
        case device.Signal(port, shift, ahead):
            return kernel.lags - ahead, _words(
                "signal", port=port, credit=frame(device.CREDIT, shift)
            )
    lag, cell, place, done = instruction
    semaphore = device.COPIES[stage]
    place, done = address(POSTS[semaphore], place), frame(semaphore, done)
    return lag, _words("copy", lag=lag, cell=cell, place=place, done=done)


def _words(kind: str, rows: Sequence[int] = (), **fields: int) -> list[int]:
    return [*(fields[name] for name in FIELDS[kind] if name != "rows"), *rows]


_INFIX = {"sum": "+", "prod": "*"}
_CALLED = {"max": "jnp.maximum", "min": "jnp.minimum"}


def supplement(module: Module, kernels: Sequence[Mapping[str, Kernel]]) -> Supplement:
    """`kernels` has, for each of the stages, the kernel that gives each region's result."""
    texts: dict[str, str] = {}
    bodies, number = [], 0
    for stage, by_result in zip(module.stages(), kernels, strict=True):
        functions = {}
        for result, kernel in by_result.items():
            functions[result], number = f"KERNEL_{number}", number + 1
            texts |= _kernel(functions[result], kernel)
        bodies.append(Callee(functions, {op.name: n for n, op in enumerate(stage.body.ops)}))
    runtime = _runtime("launch") | _runtime("ticks") if texts else {}
    for codec in {k.codec for by_result in kernels for k in by_result.values() if k.codec}:
        runtime |= codec_text(codec)  # A module has at most one.
    texts = runtime | texts
    return Supplement(tuple(texts.values()), tuple(texts), tuple(bodies))


@cache
def _runtime(file: str) -> dict[str, str]:
    return definitions_in(f"pallas/runtime/{file}.py")


def codec_text(codec: Codec) -> dict[str, str]:
    """By name, the source of `schedc_encode` and `schedc_decode`, the codec's code for one tile.
    It stands in a scope of its own, so that no helper's name can clash with the module's."""
    assert isinstance(codec, TileCodec)
    source = KernelSource()
    encode, decode = map(source.function, (type(codec).encode_tile, type(codec).decode_tile))
    fields = call("SimpleNamespace", **{key: literal(v) for key, v in asdict(codec).items()})
    bound = [
        f"given = {fields}, jnp, pltpu.bitcast",
        f"return partial({encode}, *given), partial({decode}, *given)",
    ]
    body = [source.text().replace("\n\n\n", "\n\n"), "", *bound]
    texts = {"tile_codec": "def tile_codec():\n" + textwrap.indent("\n".join(body), INDENT)}
    for number, name in enumerate(["schedc_encode", "schedc_decode"]):
        texts[name] = (
            f"@jax.jit\ndef {name}(*arrays):\n{INDENT}return tile_codec()[{number}](*arrays)"
        )
    return texts


def _kernel(name: str, kernel: Kernel) -> dict[str, str]:
    functions = {f"{name.lower()}_formula_{n}": f for n, f in enumerate(kernel.formulas)}
    formulas = [f"({key}, {literal(f.reads)}, {literal(f.writes)})" for key, f in functions.items()]
    greets = [[role.greeted, len(role.greets), *role.greets] for role in kernel.roles]
    words = [table(kernel, role) for role in kernel.roles]
    fields = {
        "name": literal(f"schedc_{name.lower()}"),
        "shards": (kernel.operand.shards, kernel.result.shards),
        "stripes": kernel.stripes,
        "lags": kernel.lags,
        "steps": kernel.steps,
        "stages": literal(kernel.stages),
        "phases": literal([(steps.start, steps.stop, stages) for steps, stages in kernel.phases]),
        "meets": kernel.meets,
        "together": kernel.together,
        "fields": literal(FIELDS),
        "buffers": "{" + ", ".join(_buffers(kernel)) + "}",
        "semaphores": literal({key: tuple(ring) for key, ring in kernel.semaphores.items()}),
        "formulas": f"[{', '.join(formulas)}]",
        "sent_bytes": kernel.sent_bytes,
        "vmem_limit": kernel.vmem_bytes + SPILL_BYTES,
    }
    arrays = {
        "cast": kernel.cast,
        "greets": filled_up(greets)[kernel.cast],
        "peers": kernel.peers,
        "input_cells": kernel.cells_of(kernel.operand),
        "output_cells": kernel.cells_of(kernel.result),
        "tables": filled_up(words),
    }
    lines = [block([f"{INDENT}{key}={value},"]) for key, value in fields.items()]
    lines += [line for key, array in arrays.items() for line in array_lines(key, array)]
    texts = {key: _formula(key, formula) for key, formula in functions.items()}
    return texts | {name: "\n".join([f"{name} = Kernel(", *lines, ")"])}


def _buffers(kernel: Kernel) -> Iterator[str]:
    """A codec with blocks has each tile done by itself, so that it stays in registers."""
    rows = kernel.buffers[device.INPUT].rows
    codec = kernel.codec if isinstance(kernel.codec, TileCodec) else None
    tile = codec.tile_height(rows) if codec else rows
    for name, (ring, cells, _, dtype) in kernel.buffers.items():
        encoded = bool(codec) and name in (INBOX, OUTBOX, device.HELD_PAYLOAD)
        parts = codec.tile_parts(tile) if codec and encoded else (tile,)
        buffer = call("Buffer", *ring, cells, rows // tile, parts, literal(dtype), encoded)
        yield f"{literal(name)}: {buffer}"


def _formula(name: str, formula: Formula) -> str:
    operands = [f"{read.split('_')[0]}{number}" for number, read in enumerate(formula.reads)]
    results = [_expression(result, operands, bare=True) for result in formula.results]
    head = f"def {name}({', '.join(operands)}):"
    return block([head, f"{INDENT}return [{', '.join(results)}]"])


def _expression(expression: Expression, operands: list[str], bare: bool) -> str:
    """An encoded tile is a sequence of arrays, and any other is one. An expression may be `bare`
    of parentheses where it is an item or an argument."""
    if isinstance(expression, int):
        return operands[expression]
    function, arguments = expression
    name, dtype, divisor = function
    is_call = name == "encode" or name in _CALLED
    x, *others = (_expression(argument, operands, is_call) for argument in arguments)
    match name:
        case "cast":
            return f"{x}.astype({literal(dtype)})"
        case "encode":
            return f"schedc_encode({x})"
        case "decode":
            return f"schedc_decode(*{x})"
        case "scale":
            scaled = f"* {1 / divisor}" if function.multiplies else f"/ {divisor}"
            if dtype == "float32":
                return f"{x} {scaled}" if bare else f"({x} {scaled})"
            return f'({x}.astype("float32") {scaled}).astype({literal(dtype)})'
    if name in _CALLED:
        return call(_CALLED[name], x, *others)
    text = f"{x} {_INFIX[name]} {others[0]}"
    return text if bare else f"({text})"


def filled_up(rows: list[list[int]]) -> np.ndarray:
    longest = max(map(len, rows))
    return np.array([row + [0] * (longest - len(row)) for row in rows])


def array_lines(key: str, array: np.ndarray) -> list[str]:
    """What the runtime's `inflated` reads, or for a few numbers the numbers."""
    plain = f'{INDENT}{key}=np.array({array.tolist() if array.size < 30 else ""}, "int32"),'
    if array.size < 30 and len(plain) <= WIDTH:
        return [plain]
    text = deflated(array)
    room = WIDTH - 2 * len(INDENT) - 3
    lines = [f'{INDENT * 2}"{text[at : at + room]}"' for at in range(0, len(text), room)]
    lines[-1] += ","
    return [f"{INDENT}{key}=inflated(", f"{INDENT * 2}{array.shape},", *lines, f"{INDENT}),"]
