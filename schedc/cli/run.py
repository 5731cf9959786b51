"""`schedc run`: the arrays that it reads, makes up and writes, and the run as lines to read."""

from __future__ import annotations

import io
import json
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import click
import numpy as np

from schedc.backends import interpreter
from schedc.backends.interpreter import Frame
from schedc.cli import options, terminal
from schedc.cli.inputs import schedule_in, with_schedule
from schedc.cli.options import option
from schedc.cli.terminal import NOT_PROVED, complain, report, say
from schedc.ir import dtypes
from schedc.ir.analysis import explicit
from schedc.ir.analysis.explicit import Send
from schedc.ir.module import Module
from schedc.reports.wording import counted, printable, table
from schedc.schedule import verify
from schedc.support import files, limits
from schedc.support.errors import SchedcError, listing

MOST_MADE_UP = 2**30
"""Bytes. Nobody reads more, and a schedule for a pod would fill any machine."""
MOST_CHIPS, MOST_VALUES, MOST_SENDS = 8, 12, 3
_DAMAGE = ValueError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error


@click.command("run", cls=options.Command)
@option(
    "-i",
    "--input",
    "given",
    metavar="FILE",
    help="One row per chip: .npy, .npz for a list, or JSON. By default, small random numbers.",
)
@option("-o", "--output", metavar="FILE", help="Write the outputs as .npy or .npz.")
@option("--trace", "traced", is_flag=True, help="Show each round.")
@option(
    "--chips",
    type=options.numbers,
    repeatable=True,
    help=f"The chips to show, such as 0-3,7; by default, the first {MOST_CHIPS}.",
)
@option("--seed", type=click.IntRange(0), default=0, metavar="N", help="For the made-up inputs.")
@options.timeout
@options.as_json
@with_schedule
def command(
    given: str | None,
    output: str | None,
    traced: bool,
    chips: tuple[int, ...],
    seed: int,
    timeout: float | None,
    as_json: bool,
    **source: Any,
) -> int:
    """Interpret a schedule in numpy, right or wrong."""
    terminal.check([output], [given, source["file"]], source["wiring"])
    schedule = schedule_in(**source)
    module = schedule._module
    if module.fused:
        raise SchedcError("a fused schedule takes x and w; in Python, call its run((x, w))")
    suffixes = [".npz"] if len(module.specs) > 1 else [".npy", ".npz"]
    if output is not None and Path(output).suffix.lower() not in suffixes:
        raise SchedcError(f"cannot write these outputs to {output!r}; end it in {suffixes[0]}")
    shown = _shown(module, chips, as_json)
    inputs = _made_up(module, seed) if given is None else _read(given, module)
    results = _listed(module, schedule.run(inputs))
    frames = interpreter.trace(module, inputs) if traced else None
    if as_json:
        made_up = {"inputs": _listed(module, inputs)} if given is None else {}
        report(_record(module, made_up | ({} if output else {"outputs": results}), frames, shown))
    else:
        if frames:
            all(map(say, _traced(module, frames, shown)))
        elif given is None:
            _show(module, "input (made up)", _listed(module, inputs), shown)
        _show(module, "output", results, shown)
    if output is not None:
        terminal.write(output, _encoded(output, results))
    if verdict := verify(schedule, timeout=timeout):
        return 0
    complain(f"warning: this schedule is not proved ({verdict.status}); see `schedc verify`")
    return NOT_PROVED


def _made_up(module: Module, seed: int) -> Any:
    nbytes = len(module.topology.chips) * sum(spec.nbytes for spec in module.specs)
    way_out = "give --input, or compile a smaller shape"
    limits.enforce("bytes of made-up inputs", nbytes, MOST_MADE_UP, way_out)
    return interpreter.made_up(module, seed)


def _read(given: str, module: Module) -> Any:
    """The inputs in a .npy, .npz or .json file, or in JSON given in place of a file's name."""
    is_json = given.lstrip().startswith("[")
    if is_json or given.lower().endswith(".json"):
        try:
            return json.loads(given if is_json else files.read_text(given))
        except (ValueError, RecursionError) as error:
            raise SchedcError(
                f"cannot read {'--input' if is_json else given} as JSON ({error}); write a row for "
                "each chip, like [[1,2],[3,4]]"
            ) from error
    if len(found := _from_numpy(given)) != len(module.specs):
        raise SchedcError(
            f"{given} must hold one array for each of the schedule's tensors, which is "
            f"{len(module.specs)}, not {len(found)}; write it with numpy.savez(path, *arrays)"
        )
    # numpy saves bfloat16 as pairs of raw bytes.
    arrays = [a.view(dtypes.to_numpy("bfloat16")) if a.dtype == "V2" else a for a in found]
    return arrays if module.listed else arrays[0]


def _from_numpy(path: str) -> list[np.ndarray]:
    try:
        found = np.load(files.as_path(path), mmap_mode="r", allow_pickle=False)
        if isinstance(found, np.ndarray):
            return [np.asarray(found)]
        with found:
            unpacked = sum(member.file_size for member in found.zip.infolist())
            limits.enforce(f"bytes in {path}", unpacked, limits.INTERPRETER_BYTES)
            if all(name.startswith("arr_") for name in found):
                found.files.sort(key=lambda name: (len(name), name))
            return [np.asarray(array) for array in found.values()]
    except OSError as error:
        raise SchedcError(f"cannot read {path}: {error.strerror or error}") from error
    except (*_DAMAGE, MemoryError) as error:  # numpy allocates what a member's header promises.
        raise SchedcError(
            f"{path} is truncated or of another kind, and not a whole .npy or .npz file of numbers "
            "(pickled objects are never read); write it with numpy.save"
        ) from error


def _encoded(path: str, arrays: list[np.ndarray]) -> bytes:
    """The contents of the file. The format has no bfloat16, so that widens, exactly, to float32."""
    wide = [a.astype(np.float32) if a.dtype.name == "bfloat16" else a for a in arrays]
    save: Any = np.savez if Path(path).suffix.lower() == ".npz" else np.save
    save(buffer := io.BytesIO(), *wide)
    return buffer.getvalue()


def _shown(module: Module, asked: Sequence[int], everything: bool) -> list[int]:
    live = module.topology.chips
    if absent := set(asked) - set(live):
        raise SchedcError(f"--chips: chip {min(absent)} is not a live chip ({listing(live)})")
    return list(dict.fromkeys(asked) or (live if everything else live[:MOST_CHIPS]))


def _listed(module: Module, arrays: Any) -> list[np.ndarray]:
    return list(arrays) if module.listed else [arrays]


def _show(module: Module, title: str, tensors: list[np.ndarray], chips: list[int]) -> None:
    for number, tensor in enumerate(tensors):
        heading = f"{title} {number}" if module.listed else title
        say("\n".join([heading, *_holdings(module, tensor, chips)]))


def _record(
    module: Module,
    tensors: dict[str, list[np.ndarray]],
    frames: Iterator[Frame] | None,
    chips: list[int],
) -> dict[str, Any]:
    rows = np.searchsorted(module.topology.chips, chips)
    record: dict[str, Any] = {"chips": chips}
    for name, listed in tensors.items():
        nested = [_plain(tensor[rows]) for tensor in listed]
        record[name] = nested if module.listed else nested[0]
    if frames:
        record["trace"] = [
            {
                "title": frame.title,
                "round": frame.round,
                "sends": [send._asdict() for send in frame.sends],
                "buffers": _plain(frame.buffers[rows]),
            }
            for frame in frames
        ]
    return record


def _holdings(module: Module, array: np.ndarray, chips: Sequence[int]) -> list[str]:
    """A line for each of these chips, from an array with a row for every live one."""
    rows = [(f"chip {chip}", _values(_row(module, array, chip))) for chip in chips]
    return table(rows, "<<") + _others(module, chips)


def _traced(module: Module, frames: Iterable[Frame], chips: Sequence[int]) -> Iterator[str]:
    """What these chips send in each round, and what they hold after it."""
    spec, topology = module.specs[0], module.topology
    width = explicit.width(spec, topology)
    own = explicit.input_starts(spec, topology)
    unwritten = np.ones((topology.size, MOST_VALUES), bool)
    for chip, first in zip(topology.chips, own, strict=True):
        unwritten[chip, first : first + spec.size] = False
    for frame in frames:
        yield printable(frame.title)
        if frame.round is None:
            yield from _holdings(module, frame.buffers, chips)
            continue
        sent = defaultdict(list)
        for send in frame.sends:
            sent[send.src].append(send)
            first = send.start if send.to is None else send.to
            unwritten[send.dst, first : first + send.stop - send.start] = False
        rows = []
        for chip in chips:
            held = _values(_row(module, frame.buffers, chip), unwritten[chip], width)
            rows.append((f"chip {chip}", held, _sends(sent[chip])))
        yield from table(rows, "<<<") + _others(module, chips)


def _plain(array: np.ndarray) -> Any:
    """Nested lists that JSON can hold: a complex number is a pair, and NaN and inf are text."""
    if array.dtype.kind == "c":
        return _plain(np.stack([array.real, array.imag], axis=-1))
    if array.dtype.kind in "biu":
        return array.tolist()
    wide = array.astype(np.float64)
    values, odd = wide.astype(object), ~np.isfinite(wide)
    values[odd] = wide[odd].astype(str)
    return values.tolist()


def _row(module: Module, array: np.ndarray, chip: int) -> np.ndarray:
    return array[module.topology.chips.index(chip)].reshape(-1)


def _others(module: Module, chips: Sequence[int]) -> list[str]:
    hidden = len(module.topology.chips) - len(chips)
    return [f"  ... and {counted(hidden, 'more chip')}"] if hidden else []


def _values(row: np.ndarray, unwritten: np.ndarray | None = None, width: int | None = None) -> str:
    """Such as "[1, 2.5 | 7, _]", where scratch follows the bar and _ has not been written."""
    words = [
        "_" if unwritten is not None and unwritten[i] else _number(value)
        for i, value in enumerate(row[:MOST_VALUES].tolist())
    ]
    parts = [words] if width is None or width >= len(words) else [words[:width], words[width:]]
    more = f", ... {len(row) - len(words):,} more" if len(row) > len(words) else ""
    return f"[{' | '.join(', '.join(part) for part in parts)}{more}]"


def _number(value: Any) -> str:
    if isinstance(value, int):
        return str(value)
    return f"{value:.3g}" if abs(value) < 999.5 else f"{value:.7g}"


def _sends(sends: list[Send]) -> str:
    more = [f"and {len(sends) - MOST_SENDS:,} more"] if len(sends) > MOST_SENDS else []
    return "; ".join([*map(_send, sends[:MOST_SENDS]), *more])


def _send(send: Send) -> str:
    single = send.stop - send.start == 1
    what = f"element {send.start}" if single else f"elements {send.start}:{send.stop}"
    at = "" if send.to is None else f" at {send.to}"
    if send.src == send.dst:
        return f"{'added' if send.reduce else 'copied'} its {what}{at}"
    return f"sent {what} to chip {send.dst}, which {'added' if send.reduce else 'stored'} it{at}"
