"""Modules as text, in the format that docs/formats.md describes."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

from schedc.ir import ops
from schedc.ir.module import Module
from schedc.ir.program import Program, move_text
from schedc.topology.topology import Topology

FORMAT_VERSION = 2
CONSTANTS = {"true": True, "false": False, "none": None}
WORD = r"[A-Za-z_][A-Za-z0-9_]*"


def head_lines(module: Module) -> list[str]:
    """The first lines of the text, which say what was asked for."""
    lines = [f"schedc {FORMAT_VERSION}", *_topology(module.topology)]
    lines += [f"spec {spec.kind}{_attributes(spec, 'dtype', 'op')}" for spec in module.specs]
    if module.listed:
        lines.append("listed")
    lines.append(f"algorithm {_literal(module.algorithm)}")
    if module.backend != "ppermute":
        lines.append(f"backend {module.backend}")
    if module.compression:
        lines.append(f"compression{_attributes(module.compression, 'error_feedback')}")
    return lines


def to_text(module: Module) -> str:
    lines = head_lines(module)
    if module.fused:
        tiling = _attributes(module.tiling) if module.tiling else ""
        return "\n".join([*lines, "", f"main fused{tiling}", ""])
    for program in module.programs:
        lines += ["", *_program(program)]
    titles = [*(f"warmup until={until}" for until, _ in module.warmup), "main"]
    for title, stage in zip(titles, module.stages(), strict=True):
        lines += ["", title + " {", *_body(stage), "}"]
    return "\n".join(lines) + "\n"


def op_text(op: ops.Op) -> str:
    """One op, without its type."""
    operands = ",".join(f" %{arg}" for arg in op.args)
    return f"%{op.name} = {op.opcode}{operands}{_attributes(op)}"


def _topology(topology: Topology) -> Iterator[str]:
    fields: dict[str, Any] = {"chips": topology.size}
    if not topology.is_graph:
        fields = {"dims": topology.dims, "names": topology.names}
        for name in "wrap", "bandwidth", "latency":
            values = getattr(topology, name)
            fields[name] = values if len(set(values)) > 1 else values[0]
    shared = "overhead", "hbm", "twist", "failed_links", "failed_chips", "tpu_name"
    for name in "joins", "switches", *shared, "slowdowns":
        if getattr(topology, name):
            fields[name] = getattr(topology, name)
    for name in "part_of", "collective_overhead", "permute_overhead":
        if getattr(topology, name) is not None:
            fields[name] = getattr(topology, name)
    if topology.edges is None:
        yield f"topology torus{_pairs(fields)}"
        return
    yield f"topology graph{_pairs(fields)} {{"
    for src, dst, bandwidth, latency in topology.edges:
        yield f"  {src} -> {dst}{_pairs({'bandwidth': bandwidth, 'latency': latency})}"
    yield "}"


def _program(program: Program) -> Iterator[str]:
    fields: dict[str, Any] = {"members": program.members, "slots": program.slots}
    if shifts := program.shifts:
        fields |= {"shifts": shifts.dims, "twist": shifts.twist, "order": shifts.order}
    fields |= {"mesh": program.mesh, "routed": program.routed}
    yield f"program {program.name}{_pairs({k: v for k, v in fields.items() if v})} {{"
    for number, entries in program.by_round():
        yield f"  round {number}"
        for _, src, dst, *move in entries.tolist():
            yield f"    {src} -> {dst} {move_text(*move)}"
    yield "}"


def _body(module: Module) -> Iterator[str]:
    for op in module.body.ops:
        yield f"  {op_text(op)} : {module.types[op.name]}"
    for region in module.body.kernels:
        yield f"  kernel %{region.operand} -> %{region.result}{_attributes(region.tuning)}"
    for kind, index, value in module.body.keeps:
        yield f"  keep %{value}{_pairs({'kind': kind, 'index': index})}"
    yield "  return " + ", ".join(f"%{name}" for name in module.body.outputs)


def _attributes(item: Any, *always: str) -> str:
    """The fields of a dataclass that differ from their defaults."""
    fields = [field for field in dataclasses.fields(item) if field.name not in ("name", "args")]
    shown = [f.name for f in fields if f.name in always or getattr(item, f.name) != f.default]
    return _pairs({name: getattr(item, name) for name in shown})


def _pairs(fields: dict[str, Any]) -> str:
    return "".join(f" {key}={_literal(value)}" for key, value in fields.items())


def _literal(value: Any) -> str:
    match value:
        case None | bool():
            return str(value).lower()
        case int():
            return str(value)
        case float():
            return f"{value:g}" if float(f"{value:g}") == value else repr(value)
        case tuple():
            return f"[{','.join(map(_literal, value))}]"
        case str() if re.fullmatch(WORD, value) and value not in CONSTANTS:
            return value
    return json.dumps(str(value))
