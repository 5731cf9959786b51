"""What the drawn links carry, frame by frame, and all else that player.js reads."""

from __future__ import annotations

import base64
import itertools
import json
import zlib
from typing import Any, NamedTuple

import numpy as np

from schedc.cost import simulation
from schedc.cost.simulation import Messages
from schedc.ir.module import Module
from schedc.ir.program import ROUND
from schedc.ir.text.printer import to_text
from schedc.reports.page.holdings import Holdings, Output, holdings
from schedc.reports.subject import Subject, phases
from schedc.reports.wording import counted, switch_name
from schedc.topology.links import Shifts
from schedc.topology.topology import Topology
from schedc.topology.wiring import DIRECT, Wiring

MOST_FRAMES, MOST_CELLS = 600, 120_000
TICKS = 4000
"""Times are whole numbers up to this, which is finer than a screen and deflates well."""
MOST_BLOCK_LINES, MOST_LINES = 60, 1500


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
    links = module.topology.wiring.wires
    rounds = _frames(module, min(MOST_FRAMES, MOST_CELLS // max(len(pairs), 1)), alone)
    shape = len(rounds), len(pairs)
    nbytes, start, finish = np.zeros(shape), np.full(shape, np.inf), np.zeros(shape)
    busy, seconds = np.zeros(len(pairs)), 0.0
    columns = np.full(len(links) + 1, -1)
    columns[links.find(*pairs.T)] = np.arange(len(pairs))
    stand_ins = _stand_ins(module, pairs)
    for batch in simulation.messages(module, folded=stand_ins is not None):
        frame = np.searchsorted(rounds[:, 1], batch.round)
        seconds = max(seconds, float(batch.finish.max()))
        if stand_ins is not None and (batch.src == 0).all():
            which, column = np.nonzero(batch.dst[:, None] == stand_ins)
            carried, held = batch.nbytes[which], (batch.finish - batch.start)[which]
        else:
            uses = _uses(batch, module.topology.wiring)
            which, wire, carried, held = (values[columns[uses[1]] >= 0] for values in uses)
            column = columns[wire]
        np.add.at(nbytes[frame], column, carried)
        np.minimum.at(start[frame], column, batch.start[which])
        np.maximum.at(finish[frame], column, batch.finish[which])
        np.add.at(busy, column, held)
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


def _stand_ins(module: Module, pairs: np.ndarray) -> np.ndarray | None:
    """Where every chip does the same, the neighbour of chip 0 that stands for each link."""
    topology = module.topology
    same = all(program.shifts for _, program, _ in module.scheduled())
    if not same or not topology.is_regular or topology.has_switches or topology.size <= 256:
        return None
    return Shifts(topology.dims, topology.twist).subtract(pairs[:, 1], pairs[:, 0])


def _uses(batch: Messages, wiring: Wiring) -> tuple[np.ndarray, ...]:
    """For each message and each wire that it takes: their numbers, the bytes, and the seconds."""
    shares = wiring.resources(batch.src, batch.dst).shares.tocoo()
    which, wire, carried = shares.row, shares.col, shares.data * batch.nbytes[shares.row]
    whole, passing = (batch.finish - batch.start)[which], carried / wiring.wires.bandwidth[wire]
    return which, wire, carried, np.where(wiring.switch_ends[wire] == DIRECT, whole, passing)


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
            for first, stop in itertools.pairwise([*kept, len(labels)])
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
    lines: list[str] = []
    for inside, run in itertools.groupby(to_text(module).splitlines(), _is_table_line):
        block = list(run)
        if inside and len(block) > MOST_BLOCK_LINES:
            left_out = counted(len(block) - MOST_BLOCK_LINES // 2, "more line")
            block[MOST_BLOCK_LINES // 2 :] = [f"    # ... {left_out}"]
        lines += block
    return _cut(lines)


def _cut(lines: list[str]) -> str:
    if len(lines) > MOST_LINES:
        kept = MOST_LINES // 2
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
