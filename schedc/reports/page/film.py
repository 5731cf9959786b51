"""What the drawn links carry, frame by frame, and all else that player.js reads."""

from __future__ import annotations

import base64
import json
import zlib
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from schedc.cost import simulation
from schedc.ir.module import Module
from schedc.ir.program import DST, ROUND, SRC
from schedc.ir.text.printer import to_text
from schedc.reports.page.holdings import Holdings, Output, holdings
from schedc.reports.subject import Subject, phases
from schedc.reports.wording import counted, switch_name
from schedc.topology.topology import Topology
from schedc.topology.wiring import DIRECT

MOST_FRAMES, MOST_CELLS = 600, 120_000
TICKS = 4000
"""Times are whole numbers up to this, which is finer than a screen and deflates well."""
MOST_BLOCK_LINES, MOST_LINES = 40, 1500


class Film(NamedTuple):
    """`pairs` has each link's ends, and `rounds` each frame's first and last. The next three have a
    row for each frame and a column for each link. `load` is the share of the time for which each
    link is held, and after `seconds` the last message has arrived, over any link."""

    pairs: np.ndarray
    rounds: np.ndarray
    nbytes: np.ndarray
    start: np.ndarray
    finish: np.ndarray
    load: np.ndarray
    seconds: float

    def overlapped(self, topology: Topology, seconds: float) -> Film:
        """With the load of a kernel, whose stripes overlap so that no link waits for latency."""
        wires = topology.wiring.wires
        held = self.nbytes.sum(axis=0) / wires.bandwidth[wires.find(*self.pairs.T)]
        return self._replace(load=np.minimum(held / seconds, 1))


def film(module: Module, pairs: np.ndarray, alone: int | None = None) -> Film:
    """The round `alone` shares no frame."""
    wiring, wires = module.topology.wiring, module.topology.wiring.wires
    rounds = _frames(module, min(MOST_FRAMES, MOST_CELLS // max(len(pairs), 1)), alone)
    shape = len(rounds), len(pairs)
    nbytes, start, finish = np.zeros(shape), np.full(shape, np.inf), np.zeros(shape)
    busy, seconds = np.zeros(len(pairs)), 0.0
    folded = not module.topology.has_switches and bool(simulation.folding(module))
    drawn = wires.find(*pairs.T)
    played = _stand_ins(module)[drawn] if folded else drawn
    messages = simulation.messages(module, folded=folded)
    for frame, batches in groupby(messages, lambda batch: rounds[:, 1].searchsorted(batch.round)):
        columns = zip(*(batch[1:] for batch in batches), strict=True)
        src, dst, sent, began, arrived = map(np.concatenate, columns)
        shares = wiring.resources(src, dst).shares[:, played].tocoo()
        message, column, wire = shares.row, shares.col, drawn[shares.col]
        carried = shares.data * sent[message]
        np.add.at(nbytes[frame], column, carried)
        np.minimum.at(start[frame], column, began[message])
        np.maximum.at(finish[frame], column, arrived[message])
        whole, passing = (arrived - began)[message], carried / wires.bandwidth[wire]
        np.add.at(busy, column, np.where(wiring.switch_ends[wire] == DIRECT, whole, passing))
        seconds = max(seconds, float(arrived.max()))
    load = busy / (seconds or 1)
    return Film(pairs, rounds, nbytes, np.minimum(start, finish), finish, load, seconds)


def _frames(module: Module, most: int, alone: int | None) -> np.ndarray:
    numbers = [after + program.table[:, ROUND] for _, program, after in module.scheduled()]
    active = np.unique(np.concatenate([np.empty(0, np.int64), *numbers]))
    cuts = np.arange(0, len(active), -(-len(active) // most) or 1)
    if alone in active:
        at = np.searchsorted(active, alone or 0)
        cuts = np.setdiff1d(np.union1d(cuts, [at, at + 1]), [len(active)])
    return np.column_stack([active[cuts], active[np.append(cuts, len(active))[1:] - 1]])


def _stand_ins(module: Module) -> np.ndarray:
    """Where only the first chip is played: for each link, that chip's with the same offset."""
    links = module.topology.links
    stand_ins = np.arange(len(links))
    for op, program, _ in module.scheduled():
        assert program.shifts
        groups, table = module.topology.groups(op.axes), program.table
        for offset in np.unique(program.shifts.subtract(table[:, DST], table[:, SRC])):
            alike = links.find(*program.chips(groups, np.array([0, offset])))
            stand_ins[alike] = alike.min()
    return stand_ins


def packed(subject: Subject, chips: list[int], film: Film | None) -> str:
    module, fault = subject.module, subject.verdict.counterexample
    data: dict[str, Any] = {"stages": stages(subject), "frames": []}
    if film and len(film.rounds):
        output = None
        # The element of a race counts in a buffer.
        if fault and fault.kind != "race" and fault.chip is not None and fault.element is not None:
            output = Output(fault.spec, fault.chip, fault.element)
        held = holdings(module, chips, film.rounds[:, 1], output)
        data |= {
            "frames": _captions(module, film),
            "links": _links(module.topology, film),
            "chips": chips,
            "held": held and _cells(held),
            "fault": fault and {"chip": fault.chip, "round": fault.round},
        }
    text = json.dumps(data, separators=(",", ":"), default=lambda array: array.tolist())
    return base64.b64encode(zlib.compress(text.encode())).decode()


def _links(topology: Topology, film: Film) -> dict[str, Any]:
    """Arrays of frames by links are flat, and sizes are numbers into `sizes`."""
    wires, pairs = topology.wiring.wires, film.pairs.tolist()
    sizes, which = np.unique(np.append(0, film.nbytes).round(), return_inverse=True)
    start, finish = (np.rint(t * TICKS / (film.seconds or 1)) for t in (film.start, film.finish))
    return {
        "pairs": [[n if n < topology.size else switch_name(topology, n) for n in p] for p in pairs],
        "lanes": [_lane(topology, *pair) for pair in pairs],
        "bandwidth": wires.bandwidth[wires.find(*film.pairs.T)],
        "load": film.load.round(3),
        "sizes": sizes,
        "size": which[1:],
        "start": start.astype(int).ravel(),
        "length": (finish - start).astype(int).ravel(),
        "tick": film.seconds / TICKS,
        "ticks": TICKS,
    }


def _captions(module: Module, film: Film) -> list[dict[str, Any]]:
    outline = phases(module)
    found = []
    for first, last in film.rounds.tolist():
        now = [p for p in outline if p.rounds and p.rounds[0] <= last and first <= p.rounds[1]]
        kinds = list(dict.fromkeys(phase.collective for phase in now))
        words = dict.fromkeys(f"{phase.collective} along {phase.along}" for phase in now)
        about = "; ".join(words) if len(words) < 3 else ", ".join(kinds)
        kind = kinds[0] if len(kinds) == 1 else "mixed"
        found.append({"first": first, "last": last, "kind": kind, "about": about})
    return found


def _cells(held: Holdings) -> dict[str, Any]:
    """Neighbouring samples with one history become one cell, if that leaves only a few."""
    labels, counts, whole, blamed = held
    differs = (counts[:, :, 1:] != counts[:, :, :-1]).any(axis=(0, 1))
    kept = np.flatnonzero(np.append(True, differs))
    if len(labels) <= 16 or len(kept) > 16:
        kept = np.arange(len(labels))
    flat = counts[:, :, kept].reshape(len(counts), -1)
    changes = []
    for before, after in zip([flat[0] * 0, *flat], flat, strict=False):
        (where,) = np.nonzero(before != after)
        changes.append({"skip": np.diff(where, prepend=0), "count": after[where]})
    return {
        "labels": [
            " to ".join(dict.fromkeys([labels[first], labels[stop - 1]]))
            for first, stop in pairwise([*kept, len(labels)])
        ],
        "whole": whole[:, kept].ravel(),
        "changes": changes,
        "blamed": None if blamed is None else np.searchsorted(kept, blamed, side="right") - 1,
    }


def stages(subject: Subject) -> list[dict[str, str]]:
    """The IR after each pass, or else as it was given."""
    modules = subject.stages or [("file", subject.module)]
    found = [{"name": name, "text": _shortened(module)} for name, module in modules]
    if subject.kernel:
        found.append({"name": "device", "text": _cut(subject.kernels.text().splitlines())})
    return found


def _shortened(module: Module) -> str:
    """The text, without the middle of long tables."""
    runs = groupby(to_text(module).splitlines(), _is_table_line)
    parts = (_cut([*run], MOST_BLOCK_LINES) if table else "\n".join(run) for table, run in runs)
    return _cut("\n".join(parts).splitlines())


def _cut(lines: list[str], most: int = MOST_LINES) -> str:
    if len(lines) > most:
        kept = most // 2
        lines[kept:-kept] = [f"  # ... {counted(len(lines) - 2 * kept, 'more line')}"]
    return "\n".join(lines)


def _is_table_line(line: str) -> bool:
    return line.startswith("  ") and not line.startswith(("  %", "  keep", "  return"))


def _lane(topology: Topology, src: int, dst: int) -> str:
    """A link's axis and direction, by which the timeline groups them."""
    if max(src, dst) >= topology.size:
        return "to switch" if src < topology.size else "from switch"
    if topology.is_graph:
        return ""
    steps = np.subtract(np.unravel_index(dst, topology.dims), np.unravel_index(src, topology.dims))
    # A link that wraps round a twisted axis also moves along the untwisted ones.
    axis = max(np.flatnonzero(steps), key=lambda a: bool(topology.twist) and any(topology.twist[a]))
    up = steps[axis] == 1 or (steps[axis] == 1 - topology.dims[axis] and topology.dims[axis] > 2)
    return f"{topology.names[axis]} {'+' if up else '-'}"
