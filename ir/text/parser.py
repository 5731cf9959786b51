"""IR text to modules. Reading runs no code, and gives a well-formed module or a SchedcError."""

from __future__ import annotations

import dataclasses
import re
import typing
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from schedc.ir import ops
from schedc.ir.check import check, check_body, check_compression
from schedc.ir.device.fused import Tiling
from schedc.ir.inference import BadPartError
from schedc.ir.module import Body, Compression, Keep, Module
from schedc.ir.program import ADD, BANK, ENCODE, WRITE, Program
from schedc.ir.region import BACKENDS, Region, Tuning
from schedc.ir.specs import FUSED, SPECS, Spec
from schedc.ir.text.printer import FORMAT_VERSION, WORD
from schedc.ir.text.scanner import Line
from schedc.support import limits
from schedc.support.errors import SchedcError, one_of, whole_number
from schedc.topology import presets
from schedc.topology.links import DEFAULT_BANDWIDTH, DEFAULT_LATENCY, Shifts, Twist, merged
from schedc.topology.profile import only_swaps, read_curves
from schedc.topology.topology import Topology

_INTS = tuple[int, ...]
_RATES = float | tuple[float, ...]
_ANY_TOPOLOGY = {
    "overhead": float,
    "collective_overhead": float,
    "permute_overhead": float,
    "slowdowns": tuple[tuple[tuple[int | float, ...], ...], ...],
    "swap_slowdown": float,
    "hbm": float,
    "failed_links": Twist,
    "failed_chips": _INTS,
}
_TORUS = {
    "dims": _INTS,
    "names": tuple[str, ...],
    "wrap": bool | tuple[bool, ...],
    "bandwidth": _RATES,
    "latency": _RATES,
    "twist": Twist,
    "joins": tuple[str, ...],
    "tpu_name": str,
    "part_of": str,
}
_PROGRAM = {
    "members": int,
    "slots": int,
    "mesh": bool,
    "routed": bool,
    "shifts": _INTS,
    "twist": Twist,
    "order": _INTS,
}
_STATEMENTS = ("spec", "listed", "algorithm", "backend", "compression", "program", "warmup", "main")
_hints = cache(typing.get_type_hints)

# Entries as the printer writes them. Other spellings take the slower way, which can explain.
_N = "([0-9]{1,18})"
_PLAIN_ENTRY = re.compile(rf" *{_N} -> {_N} (add|write) {_N}:{_N}(?: to {_N})?")


def parse(text: str) -> Module:
    if not isinstance(text, str):
        raise SchedcError(f"expected IR text, not {type(text).__name__}; for a file use load")
    limits.enforce("characters", len(text), limits.FILE_BYTES)
    return _Parser(text).module()


def parse_head(text: str) -> Module:
    """From the lines before the programs, a module that has no body."""
    return _Parser(text).module(head_only=True)


class _Parser:
    def __init__(self, text: str) -> None:
        self.lines = re.split(r"\r\n|\r|\n", text.removeprefix("\N{BYTE ORDER MARK}"))
        self.rest = enumerate(self.lines, 1)
        lines = (Line(text, number) for number, text in self.rest)
        self.statements = (line for line in lines if line.at < len(line.text))
        """The rest of the lines that are not blank."""

    def next(self, wanted: str) -> Line:
        if line := next(self.statements, None):
            return line
        raise self.ended(wanted)

    def ended(self, wanted: str) -> SchedcError:
        last = Line(self.lines[-1], len(self.lines))
        return last.error(f"the text ends before {wanted}; is it cut short?", len(last.text))

    def block(self, opening: Line) -> Iterator[Line]:
        opening.expect(r"\{", "'{'")
        opening.end()
        while not (line := self.next(f"the '}}' for line {opening.number}")).accept(r"\}"):
            yield line
        line.end()

    def module(self, head_only: bool = False) -> Module:
        self.version()
        module = Module(self.topology(), (), Body((), ()))
        statements = _STATEMENTS[: _STATEMENTS.index("program") if head_only else None]
        seen: set[str] = set()
        for line in self.statements:
            statement = line.choice("statement", statements)
            if statement in seen and statement in ("algorithm", "backend", "compression"):
                raise line.error(f"{statement} is given twice", line.indent)
            if "warmup" in seen and statement not in ("warmup", "main"):
                raise line.error(f"{statement} must come before the warm-up", line.indent)
            seen.add(statement)
            with line.blamed():
                module = replace(module, **self.statement(statement, line, module))
                line.end()
                if statement == "main" and not module.fused:
                    check(module)
            if statement == "main":
                for line in self.statements:
                    line.expect(r"\Z", "nothing after the main block")
                return module
        if not (head_only and module.specs):
            raise self.ended("a spec" if head_only else "the main block")
        return module

    def version(self) -> None:
        line = self.next(f"its first line, 'schedc {FORMAT_VERSION}'")
        line.expect(r"schedc\b", f"'schedc {FORMAT_VERSION}', the first line of IR text")
        at, version = line.at, line.integer("the format version")
        if version > FORMAT_VERSION:
            raise line.error(
                f"format version {version} is newer than this schedc, which reads up to version "
                f"{FORMAT_VERSION}; upgrade schedc",
                at,
            )
        if version < 1:
            raise line.error("format versions start at 1", at)
        line.end()

    def statement(self, statement: str, line: Line, module: Module) -> dict[str, Any]:
        """The fields of the module that a statement changes."""
        match statement:
            case "main" | "warmup" if module.fused:
                if module.listed or module.programs or statement == "warmup":
                    raise SchedcError("a fused spec stands alone, with no program or warm-up")
                line.expect(r"fused\b", "'fused'")
                return {"tiling": _instance(Tiling, line) if module.backend == "pallas" else None}
            case "spec":
                kinds = SPECS | FUSED
                spec: Spec = _instance(kinds[line.choice("collective", kinds)], line)
                spec.result_shape(module.topology)
                listed = module.listed or bool(module.specs)
                return {"specs": (*module.specs, spec), "listed": listed}
            case "listed":
                return {"listed": True}
            case "algorithm":
                at, name = line.at, line.value()
                if not isinstance(name, str):
                    raise line.error("the algorithm is a word or quoted text", at)
                return {"algorithm": name}
            case "backend":
                return {"backend": line.choice("backend", BACKENDS)}
            case "compression":
                compression = _instance(Compression, line)
                for spec in module.specs:
                    check_compression(compression, spec, module.topology)
                return {"compression": compression}
            case "program":
                program = self.program(line)
                if program.name in module.tables:
                    raise SchedcError(f"program {program.name} is defined twice")
                return {"programs": (*module.programs, program)}
            case "warmup":
                until = line.attributes({"until": int}, "until")["until"]
                return {"warmup": (*module.warmup, (until, self.body(line, module)))}
        return {"body": self.body(line, module)}

    def topology(self) -> Topology:
        line = self.next("the topology")
        line.expect(r"topology\b", "'topology'")
        is_graph = line.choice("kind of topology", ("torus", "graph")) == "graph"
        hints = _ANY_TOPOLOGY | ({"chips": int, "switches": int} if is_graph else _TORUS)
        fields = line.attributes(hints, "chips" if is_graph else "dims")
        links, chips = fields.pop("failed_links", ()), fields.pop("failed_chips", ())
        twist, tpu_name = fields.pop("twist", ()), fields.pop("tpu_name", None)
        part_of, joins = fields.pop("part_of", None), fields.pop("joins", ())
        curves, swap = fields.pop("slowdowns", ()), fields.pop("swap_slowdown", None)
        with line.blamed():
            if is_graph:
                switches = whole_number("switches", fields.pop("switches", 0))
                limits.enforce("switches", switches, limits.CHIPS)
                topology = Topology.torus((fields.pop("chips"),), wrap=False, **fields)
                edges = merged(_edge(entry, topology.size, switches) for entry in self.block(line))
                topology = replace(topology, edges=edges, switches=switches)
            else:
                line.end()
                if tpu_name is not None:
                    presets.shape_of(tpu_name)
                if part_of is not None:
                    one_of("TPU generation", part_of, presets.GENERATIONS)
                topology = Topology.torus(**fields).twisted(twist).joined(joins)
                topology = replace(topology, tpu_name=tpu_name, part_of=part_of)
            curves = curves or [only_swaps(swap)] * len(topology.dims)
            topology = replace(topology, slowdowns=read_curves(curves, topology.dims))
            return (topology.without_links(links) if links else topology).without_chips(chips)

    def program(self, opening: Line) -> Program:
        name = opening.expect(WORD, "the program's name")
        fields = opening.attributes(_PROGRAM, "members", "slots")
        twist, order = fields.pop("twist", ()), fields.pop("order", ())
        if "shifts" in fields:
            fields["shifts"] = Shifts(fields["shifts"], twist, order)
        elif twist or order:
            raise SchedcError("twist and order belong to shifts, which this program lacks")
        opening.expect(r"\{", "'{'")
        opening.end()
        rows, numbers = self.entries(opening)
        try:
            return Program(name, table=rows, **fields)
        except BadPartError as error:
            number = numbers[int(error.part)]
            raise Line(self.lines[number - 1], number).error(str(error)) from error

    def entries(self, opening: Line) -> tuple[list[int], list[int]]:
        """A flat table, and the line of each of its rows."""
        rows: list[int] = []
        numbers: list[int] = []
        current = 0
        for number, text in self.rest:
            if current and (plain := _PLAIN_ENTRY.fullmatch(text)):
                src, dst, action, start, stop, to = plain.groups()
                rows += current, int(src), int(dst), int(start), int(stop), int(to or start)
                rows.append(ADD if action == "add" else WRITE)
            elif (line := Line(text, number)).at == len(text):
                continue
            elif line.accept(r"\}"):
                line.end()
                return rows, numbers
            elif line.accept(r"round\b"):
                at, following = line.at, line.integer("the round's number")
                if following <= current:
                    raise line.error(f"rounds ascend from 1; this must be above {current}", at)
                line.end()
                current = following
                continue
            elif current:
                rows += current, *_entry(line)
            else:
                raise line.error("expected 'round 1' before the first entry")
            numbers.append(number)
            if len(numbers) > limits.SENDS:
                limits.enforce("sends", len(numbers), limits.SENDS)
        raise self.ended(f"the '}}' for line {opening.number}")

    def body(self, opening: Line, module: Module) -> Body:
        found: list[ops.Op] = []
        keeps: list[Keep] = []
        kernels: list[Region] = []
        outputs = None
        lines: dict[str, Line] = {}
        stated: dict[str, tuple[int, str]] = {}
        last = opening
        for last in self.block(opening):
            if outputs is not None:
                raise last.error("nothing may follow return")
            if last.accept(r"return\b"):
                outputs = last.names()
            elif last.accept(r"kernel\b"):
                kernels.append(_region(last, module))
            elif last.accept(r"keep\b"):
                value, state = last.name(), last.attributes({"kind": str, "index": int}, "kind")
                keeps.append(Keep(state["kind"], state.get("index", 0), value))
            else:
                name = last.name()
                last.expect("=", "'='")
                cls = ops.OPS[last.choice("op", ops.OPS)]
                found.append(_instance(cls, last, name=name, args=last.names()))
                lines[name] = last
                if last.accept(":"):
                    stated[name] = last.at, last.expect(r"\w+\[\d+\]", "a type, like int8[4]")
            last.end()
        if outputs is None:
            raise last.error("the block must end with return", last.indent)
        body = Body(tuple(found), outputs, tuple(keeps), tuple(kernels))
        stage = replace(module, body=body)
        with last.blamed():
            try:
                for name, (at, written) in stated.items():
                    if written != (inferred := str(stage.types[name])):
                        raise lines[name].error(f"%{name} is {inferred}, not {written}", at)
                check_body(stage)
            except BadPartError as error:
                line = lines[str(error.part)]
                raise line.error(str(error), line.indent) from error
        return body


def _region(line: Line, module: Module) -> Region:
    if module.backend != "pallas":
        raise line.error("a kernel needs the statement 'backend pallas'", line.indent)
    operand = line.name()
    line.expect("->", "'->'")
    result = line.name()
    with line.blamed():
        return Region(operand, result, _instance(Tuning, line))


def _entry(line: Line) -> tuple[int, ...]:
    src, dst = _ends(line)
    flags = ADD if line.choice("action", ("add", "write")) == "add" else WRITE
    start = line.integer("the first slot")
    stop = line.integer("the slot to stop at") if line.accept(":") else start + 1
    to = line.integer("the target slot") if line.accept(r"to\b") else start
    if line.accept(r"encoded\b"):
        flags |= ENCODE
    if line.accept(r"banked\b"):
        flags |= BANK
    line.end()
    return src, dst, start, stop, to, flags


def _edge(line: Line, chips: int, switches: int) -> tuple[int, int, float, float]:
    src, dst = _ends(line)
    if max(src, dst) >= chips + switches:
        others = f", and switches on to {chips + switches - 1}" if switches else ""
        raise line.error(f"chips run from 0 to {chips - 1}{others}", line.indent)
    rates = {"bandwidth": DEFAULT_BANDWIDTH, "latency": DEFAULT_LATENCY}
    rates |= line.attributes(dict.fromkeys(rates, float))
    line.end()
    return src, dst, rates["bandwidth"], rates["latency"]


def _ends(line: Line) -> tuple[int, int]:
    src = line.integer("the sender")
    line.expect("->", "'->'")
    return src, line.integer("the receiver")


def _instance(cls: type, line: Line, **given: Any) -> Any:
    """A dataclass, from the attributes that follow on the line."""
    fields = [field for field in dataclasses.fields(cls) if field.name not in given]
    required = [field.name for field in fields if field.default is dataclasses.MISSING]
    hints = {field.name: _hints(cls)[field.name] for field in fields}
    return cls(**given, **line.attributes(hints, *required))
