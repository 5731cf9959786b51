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
from schedc.cli.options import option, schedule_in, with_schedule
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


@click.command(cls=options.Command)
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
def run_command(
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
    shown = _Shown(module, chips, as_json)
    inputs = _made_up(module, seed) if given is None else _read(given, module)
    outputs = schedule.run(inputs)
    frames = interpreter.trace(module, inputs) if traced else None
    if as_json:
        record: dict[str, Any] = {"chips": shown.chips}
        record |= {"inputs": shown.data(inputs)} if given is None else {}
        record |= {"outputs": shown.data(outputs)} if output is None else {}
        record |= {"trace": [*map(shown.frame_data, frames)]} if frames else {}
        report(record)
    else:
        if frames:
            all(map(say, shown.traced(frames)))
        elif given is None:
            shown.print("input (made up)", inputs)
        shown.print("output", outputs)
    if output is not None:
        terminal.write(output, _encoded(output, outputs if module.listed else [outputs]))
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


class _Shown:
    """The chips to show, of arrays with a row for every live one."""

    def __init__(self, module: Module, asked: Sequence[int], everything: bool) -> None:
        self.module, live = module, module.topology.chips
        if absent := set(asked) - set(live):
            raise SchedcError(f"--chips: chip {min(absent)} is not a live chip ({listing(live)})")
        self.chips = list(dict.fromkeys(asked) or (live if everything else live[:MOST_CHIPS]))
        self.rows, self.hidden = np.searchsorted(live, self.chips), len(live) - len(self.chips)

    def data(self, arrays: Any) -> Any:
        if self.module.listed:
            return [_plain(array[self.rows]) for array in arrays]
        return _plain(arrays[self.rows])

    def frame_data(self, frame: Frame) -> dict[str, Any]:
        sends = [send._asdict() for send in frame.sends]
        return frame._asdict() | {"sends": sends, "buffers": _plain(frame.buffers[self.rows])}

    def print(self, title: str, arrays: Any) -> None:
        for number, array in enumerate(arrays if self.module.listed else [arrays]):
            heading = f"{title} {number}" if self.module.listed else title
            say(self._table(heading, [_values(array[row]) for row in self.rows]))

    def traced(self, frames: Iterable[Frame]) -> Iterator[str]:
        """What the chips send in each round, and what they hold after it or after each op."""
        spec, topology = self.module.specs[0], self.module.topology
        width = explicit.width(spec, topology)
        unwritten = np.ones((topology.size, MOST_VALUES), bool)
        for chip, first in zip(topology.chips, explicit.input_starts(spec, topology), strict=True):
            unwritten[chip, first : first + spec.size] = False
        for title, number, sends, buffers in frames:
            if number is None:
                yield self._table(title, [_values(buffers[row]) for row in self.rows])
                continue
            sent = defaultdict(list)
            for send in sends:
                sent[send.src].append(send)
                first = send.start if send.to is None else send.to
                unwritten[send.dst, first : first + send.stop - send.start] = False
            places = zip(self.rows, self.chips, strict=True)
            held = [_values(buffers[row], unwritten[chip], width) for row, chip in places]
            yield self._table(title, held, [_sends(sent[chip]) for chip in self.chips])

    def _table(self, title: str, *columns: list[str]) -> str:
        rows = list(zip((f"chip {chip}" for chip in self.chips), *columns, strict=True))
        others = [f"  ... and {counted(self.hidden, 'more chip')}"] if self.hidden else []
        return "\n".join([printable(title), *table(rows, "<" * len(rows[0])), *others])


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


def _values(row: np.ndarray, unwritten: np.ndarray | None = None, width: int | None = None) -> str:
    """Such as "[1, 2.5 | 7, _]", where scratch follows the bar and _ has not been written."""
    words = [
        "_" if unwritten is not None and unwritten[i] else _number(value)
        for i, value in enumerate(row.flat[:MOST_VALUES].tolist())
    ]
    parts = [words] if width is None or width >= len(words) else [words[:width], words[width:]]
    more = f", ... {row.size - len(words):,} more" if row.size > len(words) else ""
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
