"""A program that XLA has compiled, read from its optimised HLO."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from schedc.importers.hlo.collectives import Collective, Site, Unpriced
from schedc.importers.hlo.program import Program, program_of
from schedc.importers.hlo.text import WHAT_TO_GIVE, HloModule, cut_short, parse
from schedc.support import files, limits
from schedc.support.errors import SchedcError

_MLIR = re.compile(r"^\s*(?:module\b[^\n]*\{|func\.func\b)|\bstablehlo\.\w+ ", re.MULTILINE)
_BEFORE_PARTITIONING = re.compile(r"Sharding|SPMDFullToShardShape|xla\.sdy\..*")


def read_program(given: Any) -> Program:
    if hasattr(given, "as_text"):
        return from_text(given.as_text() or "")
    if isinstance(given, str) and (not given or re.search(r"[\r\n]|^\W*(HloM|m)odule\s", given)):
        return from_text(given)
    if not isinstance(given, str | os.PathLike):
        raise SchedcError(
            "the program must be a path, HLO text, or what jax.jit(f).lower(*args).compile() "
            f"returns, not {given!r:.80}"
        )
    path = files.as_path(given)
    return _from_folder(path) if os.path.isdir(path) else _from_file(path)


def from_text(text: str) -> Program:
    limits.enforce("characters of HLO", len(text), limits.FILE_BYTES)
    if "HloModule " not in text and _MLIR.search(text, 0, 2**16):
        raise _unoptimised("StableHLO")
    module = parse(text)
    if not module.header:
        if any(module.instructions()):
            raise cut_short("it lacks its first line, which starts with HloModule")
        raise SchedcError(f"this is not HLO text, which starts with HloModule; {WHAT_TO_GIVE}")
    if not module.entry:
        raise cut_short("it ends before its ENTRY computation")
    program = program_of(module)
    if _is_unpartitioned(module, program):
        raise _unoptimised("HLO")
    return program


def _from_file(path: Path) -> Program:
    text = files.read_text(path)
    try:
        return from_text(text)
    except SchedcError as error:
        raise SchedcError(f"{path}: {error}") from None


def _from_folder(folder: Path) -> Program:
    """XLA dumps every function that it compiles. The step is the one that sends most."""
    paths = sorted(folder.rglob("*after_optimizations.txt")) or sorted(folder.glob("*.hlo"))
    if not paths:
        raise SchedcError(
            f"{folder} has no file named *after_optimizations.txt; run the program with "
            f"XLA_FLAGS=--xla_dump_to={folder}, and without a compilation cache"
        )
    programs = {path: _from_file(path) for path in reversed(paths)}

    def traffic(path: Path) -> tuple[float, int]:
        program = programs[path]
        sent = sum(c.runs * max(c.input_bytes, c.result_bytes) for c in program.collectives)
        return sent, program.devices

    chosen, *rest = sorted(programs, key=traffic, reverse=True)
    note = f"Read {chosen.name}"
    if rest:
        note += f", which sends most of the {len(paths)} modules in the folder"
    if others := [p.name for p in rest if programs[p].collectives or programs[p].unpriced]:
        more = ", ..." if len(others) > 4 else ""
        note += f". These communicate too, and can be given by name: {', '.join(others[:4])}{more}"
    return programs[chosen]._replace(notes=(f"{note}.",))


def _is_unpartitioned(module: HloModule, program: Program) -> bool:
    if program.scheduled:
        return False
    silent = not (program.collectives or program.unpriced)
    return any(
        _BEFORE_PARTITIONING.fullmatch(instruction.text("custom_call_target") or "")
        or (silent and re.search(r"\bsharding=", instruction.bare))
        for instruction in module.instructions()
    )


def _unoptimised(language: str) -> SchedcError:
    return SchedcError(
        f"this is unoptimised {language}, which lacks the collectives that XLA adds when it "
        f"compiles; {WHAT_TO_GIVE}"
    )


__all__ = ["Collective", "Program", "Site", "Unpriced", "read_program"]
