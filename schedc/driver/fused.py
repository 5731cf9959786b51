"""A fused spec's way down: the search for a tiling, the device program, its code and the proof."""

from __future__ import annotations

import bisect
import heapq
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from schedc import functions
from schedc.backends import fused as source
from schedc.backends.pysource.artifact import Artifact
from schedc.codecs import Int8, Int8Lanes
from schedc.cost import fused as cost
from schedc.cost.cores import SEMAPHORES, SMEM_BYTES, core_of
from schedc.cost.estimate import Estimate
from schedc.driver.cache import remembered
from schedc.ir.device.fused import (
    INT8_TILES,
    RINGS,
    STRIPED,
    SUBLANES,
    FusedProgram,
    Job,
    Tiling,
    rounded_up,
)
from schedc.ir.device.wire import SPILL_BYTES
from schedc.ir.module import Module
from schedc.ir.region import LANES
from schedc.ir.specs import Fused
from schedc.ir.text.printer import head_lines
from schedc.passes.fuse import FETCHES, fuse
from schedc.planners.stripes import Group, slot_size
from schedc.support.errors import SchedcError, unknown
from schedc.verifier.verdict import Counterexample, Verdict

MOST_CHIPS = 256
MOST_ROWS, MOST_WIDTH, MOST_GROUP = 1024, 4096, 64
"""Of one product, whose code the TPU compiler unrolls."""
BAND_TOKENS = 4096
"""Bands are tried if VMEM cannot hold the wide side of so many."""
EFFORT = 25_000
"""The instructions that a search may schedule for 8 chips, over all the tilings that it tries."""
SAMPLE = 64
"""The stripes that suffice to time a tiling."""
LONG = 6000
"""The order of more instructions than this is improved only twice."""
INSTRUCTION_BYTES = 16
"""Of SMEM, with room to spare in a long table, where most instructions recur."""
STARTS, FINALISTS, MOST_SLOTS = 6, 3, 64
SURCHARGE = 5e-6
"""The share of a kernel's time that the search pays for one instruction fewer on each chip. Long
tables take long to prove, and finding an instruction's code costs cycles that the model lacks."""
MOST_PARTS = 2**18
"""The proof follows each part of a folded stripe from each chip to each other: up to so many."""
SLACK = 1.1
"""A tiling is timed unless it is likely to take this many times as long as the fastest."""
_INT8_UNIT = INT8_TILES * 32 * LANES
"""The fewest values in an encoded block: the codes of each tile must fill whole registers."""


def lowered(request: Module, algorithm: str, backend: str) -> Module:
    """With the algorithm, or for a kernel the tiling, that is fastest in the model."""
    named = algorithm if algorithm != "auto" else STRIPED if backend == "pallas" else RINGS[0]
    module = replace(request, backend=backend, algorithm=named, tiling=None)
    job = job_of(module)
    if backend == "pallas":
        key = "\n".join(head_lines(module))
        found = remembered(key, lambda: json.dumps(astuple(_Search(job).best())))
        return replace(module, tiling=Tiling(*json.loads(found)))
    if algorithm == "auto":
        return replace(module, algorithm=min(RINGS, key=lambda a: cost.of_rings(job, a).seconds))
    return module


def job_of(module: Module) -> Job:
    """Raises unless the module's backend can serve it."""
    spec, topology, compression = module.specs[0], module.topology, module.compression
    assert isinstance(spec, Fused)
    algorithms = (STRIPED,) if module.backend == "pallas" else RINGS
    if module.algorithm not in algorithms:
        raise unknown(f"algorithm for a fused {module.backend} call:", module.algorithm, algorithms)
    job = Job(spec, topology)
    spec.result_shape(topology)
    topology.require_connected(job.axes)
    if not job.axes or (topology.failed_chips and job.members < len(topology.chips)):
        raise SchedcError(f"{module.title} needs an axis, and round failed chips all of them")
    if compression:
        codec = compression.codec
        everywhere = set(job.axes) <= set(compression.axes or job.axes)
        served = module.backend == "pallas" and everywhere and not compression.error_feedback
        if not (served and isinstance(codec, Int8 | Int8Lanes)):
            raise SchedcError(
                'a fused call compresses only as a kernel, with backend="pallas" and "int8", along '
                "all its axes and without error feedback; for other codecs compile the collective"
            )
        job = replace(job, int8=codec.block)
    if module.backend == "pallas" and (reason := _unserved(job)):
        raise SchedcError(f'no kernel for {module.title}: {reason}; use backend="ppermute"')
    return job


def _unserved(job: Job) -> str | None:
    topology = job.topology
    if job.spec.dtype not in ("bfloat16", "float32"):
        return f"a kernel multiplies bfloat16 or float32, not {job.spec.dtype}"
    if not 2 <= job.members <= MOST_CHIPS:
        return f"a kernel serves groups of 2 to {MOST_CHIPS} chips, not {job.members:,}"
    if not topology.is_regular:
        return "a kernel needs a grid or a torus in which nothing has failed"
    for axis in job.axes:
        if axis in topology.dcn_axes or topology.is_switched(axis):
            return f"a DMA reaches only neighbours, and axis {axis!r} crosses a switch or slices"
    if 0 < job.int8 < 32:
        return f"at least 32 values share a scale, not {job.int8}"
    return None


@dataclass(frozen=True, eq=False)
class Fusion:
    """A lowered module, and all that is made from it."""

    module: Module
    job: Job

    @cached_property
    def program(self) -> FusedProgram:
        tiling, group = self.module.tiling, Group(self.job)
        assert tiling is not None
        if not (reason := _misfit(self.job, group, tiling)):
            program = fuse(self.job, group, tiling)
            if not (reason := _past(program.smem_bytes, "bytes of SMEM", SMEM_BYTES)):
                return program
        raise SchedcError(f"no kernel for {self.module.title}: {reason}")

    @cached_property
    def estimate(self) -> Estimate:
        if self.module.tiling:
            return cost.of_kernel(self.program)
        return cost.of_rings(self.job, self.module.algorithm)

    @cached_property
    def artifact(self) -> Artifact:
        if self.module.tiling:
            return Artifact(source.kernel_source(self.module, self.program))
        return Artifact(source.rings_source(self.module, self.job))

    @cached_property
    def native(self) -> Artifact:
        return Artifact(source.native_source(self.module, self.job))

    @cached_property
    def in_numpy(self) -> Artifact:
        """numpy plays rings, also for a kernel."""
        algorithm = RINGS[-1] if self.module.tiling else self.module.algorithm
        return Artifact(source.numpy_source(self.module, self.job, algorithm))

    def run(self, x: Any, w: Any) -> Any:
        """With int8 the error is as large as the kernel's, but other values share a scale."""

        def coded(piece: Any) -> Any:
            flat, codec = piece.reshape(len(piece), -1).astype("float32"), Int8(self.job.int8)
            decoded = codec.decode(np, codec.encode(np, flat, None), flat.shape[1])
            return decoded.reshape(piece.shape).astype(piece.dtype)

        return self.in_numpy._namespace["run"](x, w, *[coded] * bool(self.job.int8))

    def verdict(self, timeout: float | None) -> Verdict:
        """On the emitted text. The caller's settings of JAX are meant for the caller's code."""
        import jax

        try:
            text = self.artifact.source
        except SchedcError as error:
            return Verdict("refuted", counterexample=Counterexample("ill-formed", str(error)))
        with jax.default_matmul_precision(None), jax.transfer_guard("allow"):
            verdict, _ = functions.verify_source(text, timeout=timeout)
        note = "with int8 the kernel is proved safe, and its values are not proved"
        return replace(verdict, notes=(*verdict.notes, note)) if self.job.int8 else verdict


def _misfit(job: Job, group: Group, tiling: Tiling) -> str | None:
    """The limit that a tiling is past, if any."""
    if group.size % tiling.group or tiling.group > MOST_GROUP or tiling.passes > 64:
        return f"group must divide {group.size}, up to {MOST_GROUP}; passes go up to 64"
    if tiling.burst not in (1, group.size):
        return f"burst is 1 or {group.size}"
    if tiling.fold > 1 and (job.tokens > tiling.rows or tiling.width % (tiling.fold * LANES)):
        return "under 8 rows must hold all the tokens, and 1,024 must divide rows x width"
    values = tiling.rows * tiling.width
    codable = range(_INT8_UNIT, job.int8 * INT8_TILES * LANES + 1, _INT8_UNIT)
    if job.int8 and (tiling.fold > 1 or values not in codable):
        return f"int8 cannot code a block of {values:,} values"
    blocks, messages = slot_size(group, job.spec.gathers, tiling.piece, tiling.group)
    vmem = job.vmem_bytes(tiling, max(tiling.slots, 2) * blocks) + SPILL_BYTES
    semaphores = tiling.slots * (messages + 3) + tiling.tiles + FETCHES + 1
    return (
        _past(vmem, "bytes of VMEM", core_of(job.topology).vmem_bytes)
        or _past(semaphores, "semaphores", SEMAPHORES)
        or _past(INSTRUCTION_BYTES * _instructions(job, group, tiling), "bytes of SMEM", SMEM_BYTES)
    )


def _past(needed: int, what: str, limit: int) -> str | None:
    return f"it needs {needed:,} {what}, and a chip has {limit:,}" if needed > limit else None


def _instructions(job: Job, group: Group, tiling: Tiling) -> int:
    """On one chip, at most. Each message is sent and awaited, and may need a sum of its own."""
    _, messages = slot_size(group, job.spec.gathers, tiling.piece, tiling.group)
    products = group.size // tiling.group
    each = 3 * messages + products + 8
    return job.panels(tiling) * (job.stripes(tiling) * each + 2 * products)


class _Point(NamedTuple):
    """What the search varies. Slots then fill VMEM, each with `share` tiles."""

    rows: int
    width: int
    banks: int
    bands: int
    piece: int
    share: float


class _Search:
    """Times the tiling that a rough formula likes best, queues its neighbours, and so on."""

    def __init__(self, job: Job) -> None:
        self.job, self.group, self.core = job, Group(job), core_of(job.topology)
        self.choices, self.timed = _choices(job, self.group), dict[Tiling, float]()
        self.effort = EFFORT * max(job.members / 8, 1) ** (2 / 3)

    def best(self) -> Tiling:
        *cuts, pieces, _ = self.choices
        queue: list[tuple[float, _Point, Tiling]] = []
        for cut in itertools.product(*cuts):
            points = (_Point._make((*cut, piece, share)) for piece in pieces for share in (1, 0.25))
            queue += sorted(self.guessed(points))[:1]
        if not queue:
            title = f"{self.job.spec} on {self.job.topology}"
            raise SchedcError(f"no kernel for {title}: {self.refusal()}; use smaller matrices")
        queue, seen = sorted(queue)[:STARTS], set[float]()
        while queue and self.effort > 0 and queue[0][0] < SLACK * min(seen, default=math.inf):
            _, point, tiling = heapq.heappop(queue)
            if (seconds := self.sampled(tiling)) not in seen:  # Of those that tie, one is followed.
                for near in self.guessed(self.neighbours(point), seconds / self.guess(tiling)):
                    heapq.heappush(queue, near)
                seen.add(seconds)
        # The lead can change the ranking, so the effort that is left goes to the runners-up.
        for good in sorted(self.timed, key=self.sampled)[:FINALISTS]:
            for share in 0.125, 0.25, 1, 2:
                self.sampled(replace(good, lead=math.ceil(share * good.slots)))
            if self.effort <= 0:
                break
        # A matrix unit with time to spare need not wait for as many blocks as fill it.
        best = min(self.timed, key=self.sampled)
        half = replace(best, group=best.group // math.gcd(best.group, 2))
        best = min(best, half, key=self.sampled)
        if self.job.panels(best) == 1:  # Over many, a burst gains little and is slower to prove.
            best = min(best, replace(best, burst=self.group.size), key=self.sampled)
        return replace(best, passes=6 if _instructions(self.job, self.group, best) < LONG else 2)

    def guessed(self, points: Iterable[_Point], error: float = 1) -> list[Any]:
        """For each that fits: its likely time, the point and its tiling."""
        fitted = ((point, self.fitted(point)) for point in points)
        return [(error * self.guess(tiling), point, tiling) for point, tiling in fitted if tiling]

    def sampled(self, tiling: Tiling) -> float:
        """The time, which is infinite unless it fits. Of many panels, the first stand for all."""
        job, panels = self.job, self.job.panels(tiling)
        if tiling not in self.timed and not _misfit(job, self.group, tiling):
            first = min(panels, max(tiling.banks, SAMPLE // job.stripes(tiling)))
            program = fuse(job, self.group, tiling, first)
            self.timed[tiling] = self.charged(tiling, program.seconds * panels / first)
            self.effort -= sum(map(len, program.roles))
        return self.timed.get(tiling, math.inf)

    def neighbours(self, point: _Point) -> Iterator[_Point]:
        for name, value, values in zip(point._fields, point, self.choices, strict=True):
            at = values.index(value)
            yield from (point._replace(**{name: near}) for near in values[max(at - 1, 0) : at + 2])

    def tiling(self, point: _Point, slots: int) -> Tiling:
        (rows, width, banks, bands, piece, share), chips = point, self.group.size
        sizes = [size for size in range(1, min(chips, MOST_GROUP) + 1) if chips % size == 0]
        group = next((size for size in sizes if size * rows >= self.core.mxu_size), sizes[-1])
        stripes, panels = -(-self.job.narrow // width), -(-self.job.tokens // rows) * bands
        slots, banks = min(slots, panels * stripes), min(banks, panels)
        tiles, lead = min(stripes * bands, max(2, round(share * slots))), math.ceil(slots / 2)
        cut = rows, width, slots, tiles, banks, bands, group, piece
        return Tiling(*cut, lead, passes=2)

    def fitted(self, point: _Point) -> Tiling | None:
        """With the most slots that fit, and then with more tiles in the room that is left."""

        def last(make: Callable[[int], Tiling], counts: range) -> Tiling | None:
            past = bisect.bisect(counts, False, key=lambda n: bool(_misfit(job, group, make(n))))
            return make(counts[past - 1]) if past else None

        job, group, fold = self.job, self.group, SUBLANES // point.rows
        if fold > 1 and group.size**2 * fold * job.narrow > MOST_PARTS * point.width:
            return None
        if tiling := last(lambda slots: self.tiling(point, slots), range(1, MOST_SLOTS + 1)):
            more = range(tiling.tiles, min(job.tiles(tiling), MOST_SLOTS) + 1)
            return last(lambda tiles: replace(tiling, tiles=tiles), more) or tiling
        return None

    def refusal(self) -> str:
        """The limit that some tiling comes nearest to: SMEM, if one fits VMEM."""
        points = map(_Point._make, itertools.product(*self.choices[:-1], [1]))
        tilings = (self.tiling(point, 1) for point in points if point.rows >= SUBLANES)
        reasons = [str(_misfit(self.job, self.group, tiling)) for tiling in tilings]
        return min(reasons, key=lambda why: ("SMEM" not in why, "VMEM" not in why, len(why), why))

    def guess(self, tiling: Tiling) -> float:
        """Each stripe at the pace of what binds, and the time to fill and drain the pipeline."""
        job, core, chips, lines = self.job, self.core, self.group.size, self.group.lines
        _, messages = slot_size(self.group, job.spec.gathers, tiling.piece, tiling.group)
        buffers, hbm = job.buffers(tiling, 1), job.topology.hbm or math.inf
        block = buffers["pool"].block_bytes / lines[0].bandwidth
        tile, wide = (buffers[name].block_bytes / hbm for name in ("tiles", "wide"))
        product = cost.block_cycles(core, job, tiling, True, 1) / core.clock
        work = chips * product + (messages + len(lines) + 3) * (core.send + core.wait) / core.clock
        links = (chips - 1) * block / len(self.group.links[0])
        reads = 1 if tiling.tiles < job.tiles(tiling) else tiling.bands / job.panels(tiling)
        memory = reads * tile + chips * wide / job.stripes(tiling)
        # A stripe holds its slot until its blocks have crossed, and in a scatter its tile for much
        # of that time.
        hops = (self.group.colours[0].messages[-1].round + 2) * lines[0].latency
        held = (chips + tiling.piece * len(lines)) / 2 * block + hops + work
        used = tile + work + (0 if job.spec.gathers else held / 2)
        buffered = max(held / tiling.slots, reads * used / tiling.tiles)
        # The pipeline fills for each panel, unless a second bank hides most of that.
        fills = 1 + (job.panels(tiling) - 1) / tiling.banks**2
        seconds = job.panels(tiling) * job.stripes(tiling) * max(work, links, memory, buffered)
        seconds += fills * (tile + wide + tiling.piece * (block + product) / 2)
        return self.charged(tiling, seconds)

    def charged(self, tiling: Tiling, seconds: float) -> float:
        seconds += cost.padding_bytes(self.job, tiling) / (self.job.topology.hbm or math.inf)
        return seconds * (1 + SURCHARGE * _instructions(self.job, self.group, tiling))


def _choices(job: Job, group: Group) -> list[list[Any]]:
    """For each field of a point, in rising order. The cuts leave little or nothing to pad."""
    widths = _lengths(job.narrow, LANES, MOST_WIDTH)
    units = {_INT8_UNIT // math.gcd(_INT8_UNIT, width) if job.int8 else 1 for width in widths}
    rows = {n for unit in units for n in _lengths(job.tokens, math.lcm(SUBLANES, unit), MOST_ROWS)}
    for few in (n for n in (1, 2, 4) if n >= job.tokens and not job.int8):
        rows.add(few)
        widths |= _lengths(job.narrow, SUBLANES // few * LANES, MOST_WIDTH)
    columns = core_of(job.topology).vmem_bytes // BAND_TOKENS // (4 if job.spec.gathers else 2)
    cuts = sorted(_lengths(job.wide, LANES, 4 * columns))[-4:] if job.wide > columns else []
    bands = {1, *(-(-job.wide // band) for band in cuts)}
    longest = max(message.blocks for colour in group.colours for message in colour.messages)
    pieces = {-(-longest // 2**n) for n in range(longest.bit_length() + 1)}
    choices: Any = rows, widths, (1, 2), bands, pieces, (0.125, 0.25, 0.5, 1)
    return [sorted(values) for values in choices]


def _lengths(total: int, unit: int, most: int) -> set[int]:
    """Multiples of `unit` that divide `total`, or cut it into 1, 2, 4, ... nearly equal parts."""
    whole = rounded_up(total, unit)
    exact = [length for length in range(unit, min(whole, most) + 1, unit) if whole % length == 0]
    halved = [rounded_up(-(-total // 2**cuts), 2 * unit) for cuts in range(total.bit_length())]
    return {*exact, *(length for length in halved if length <= most)}
