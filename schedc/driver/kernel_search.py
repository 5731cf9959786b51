"""Lowering a request for Pallas: what a kernel can do, and the passes that make one."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, replace
from functools import lru_cache
from itertools import islice

from schedc import verifier
from schedc.backends.pallas import codec_text
from schedc.codecs import Int8, Int8Lanes
from schedc.cost.figures import Cost
from schedc.driver import cache, search, tuner
from schedc.driver.search import Choice
from schedc.ir import dtypes, ops, specs
from schedc.ir.builder import from_specs
from schedc.ir.check import check
from schedc.ir.codec import Codec
from schedc.ir.device.wire import DTYPES, TileCodec, row_multiple
from schedc.ir.inference import payload_bytes
from schedc.ir.module import Compression, Module
from schedc.ir.region import LANES, Tuning
from schedc.ir.text.parser import parse
from schedc.ir.text.printer import to_text
from schedc.passes import pipeline
from schedc.passes.kernel.arrange import arrange
from schedc.passes.kernel.stripe import Chooser, Job, own, planned, stripe
from schedc.passes.kernel.tasks import enforce_sends
from schedc.planners import ALGORITHMS, REGISTERED, few_hops, packed
from schedc.planners.network import networks
from schedc.planners.plan import DoesNotApplyError, Request
from schedc.support.errors import SchedcError
from schedc.support.progress import show

MOST_CHIPS = 1024
"""In one slice. Chips without a symmetry are timed and proved one by one."""
STRIPE_BYTES = 2**20
"""The payload for which a named algorithm plans its tables."""
SHORT_HOPS, SHORTEST_HOPS = 400, 5
"""A message is short if its bytes need the links for less time than so many hops take."""
MOST_SLOTS, FEW_SLOTS = 128, 24
"""In a short message's lone stripe, and the same for a quick estimate."""
_SPLIT = pipeline.PIPELINE.index("decompose")
_PASSES = (*pipeline.PIPELINE[:_SPLIT], "outline", *pipeline.PIPELINE[_SPLIT:-1])
"""Those between `arrange` and `stripe`. The pipeline's last, which gives rounds, comes after."""


class NoKernelError(SchedcError):
    """No kernel can carry out a request. `reason` names the limit, in a clause."""

    def __init__(self, title: str, reason: str) -> None:
        super().__init__(title, reason)
        self.title, self.reason = title, reason

    def __str__(self) -> str:
        return f'no kernel for {self.title}: {self.reason}; backend="ppermute" has no such limit'


def lowered(request: Module, algorithm: str = "auto", effort: int = tuner.EFFORT) -> Choice:
    """By any name that `compile` takes. Less `effort` gives a slower kernel sooner."""

    def choose(job: Job) -> tuple[Module, Tuning]:
        show("planning a kernel")
        if algorithm in REGISTERED:
            return _chosen(job, None, tuple(candidates(job, algorithm)), effort)
        theirs = tuple(_registered(job)) if algorithm == "auto" else ()
        return _chosen(job, algorithm, theirs, effort)

    return lowered_by(request, algorithm, choose)


def own_rounds(module: Module) -> Choice:
    """A kernel that runs the tables of a schedule that was not compiled for one."""
    crosses = set(module.topology.dcn_axes).intersection(module.specs[0].axes_in(module.topology))
    if module.compression or len(module.specs) > 1 or crosses:
        raise SchedcError(
            "a kernel can take over the rounds only of one uncompressed collective within a slice; "
            'compile this one with backend="pallas", or emit("jax") for its ppermute code'
        )

    def choose(job: Job) -> tuple[Module, Tuning]:
        # With one pattern, the first guesses are seldom beaten, and an estimate should be quick.
        return _chosen(job, None, (own(module),), tuner.EFFORT // 4)

    request = from_specs(module.specs, module.topology, module.algorithm, listed=module.listed)
    return lowered_by(request, module.algorithm, choose)


def lowered_by(request: Module, algorithm: str, choose: Chooser) -> Choice:
    try:
        stages = tuple(_stages(request, algorithm, choose))
    except SchedcError as error:
        raise NoKernelError(request.title, str(error)) from None
    return Choice(stages, Cost(stages[-1][1]))


def _stages(request: Module, algorithm: str, choose: Chooser) -> Iterator[tuple[str, Module]]:
    _check_request(request)
    codec, wanted, across = _kernel_codec(request), request.compression, request.topology.dcn_axes
    if codec and wanted:
        wanted = replace(wanted, codec=codec)
    module = replace(request, backend="pallas", compression=wanted, algorithm=algorithm)
    yield "input", module
    slow = tuple(axis for axis in across if wanted and axis in (wanted.axes or across))
    if not any(axis in spec.axes_in(module.topology) for axis in slow for spec in module.specs):
        module = arrange(module)
        yield "arrange", module
    # Kernels encode for themselves, which leaves the other passes the axes between slices.
    if codec and wanted:
        module = replace(module, compression=replace(wanted, axes=slow))
    for name in _PASSES:
        if name == "decompose":
            module = replace(module, algorithm=_between_slices(module, algorithm))
        module = pipeline.run(module, [name])
        yield name, module
    named = [algorithm]

    def noted(job: Job) -> tuple[Module, Tuning]:
        pattern, tuning = choose(job)
        named.append(pattern.algorithm)
        return pattern, tuning

    striped = replace(stripe(module, codec, noted), compression=wanted)
    module = replace(striped, algorithm=named[-1] if len(named) > 1 else module.algorithm)
    check(module)
    yield "stripe", module
    yield from pipeline.stages(module, pipeline.PIPELINE[-1:])


def _check_request(request: Module) -> None:
    topology = request.topology
    chips = len(topology.chips) // math.prod(map(topology.length, topology.dcn_axes))
    if chips > MOST_CHIPS:
        raise SchedcError(f"kernels stop at {MOST_CHIPS:,} chips in a slice")
    for spec in request.specs:
        partial = spec.partial_dtype if isinstance(spec, specs.Reduction) else spec.dtype
        if odd := {spec.dtype, partial} - set(DTYPES):
            raise SchedcError(f"kernels take {', '.join(DTYPES)}, not {odd.pop()}")


def _axes_within_slices(module: Module) -> set[str]:
    topology = module.topology
    reached = {axis for spec in module.specs for axis in spec.axes_in(topology)}
    return {a for a in reached if a not in topology.dcn_axes and topology.length(a) > 1}


def compresses_within_slices(module: Module) -> bool:
    wanted, within = module.compression, _axes_within_slices(module)
    return wanted is not None and not within.isdisjoint(wanted.axes or within)


def _kernel_codec(request: Module) -> Codec | None:
    """The codec within a slice, in the layout that a kernel encodes."""
    wanted, topology, within = request.compression, request.topology, _axes_within_slices(request)
    if wanted is None or not compresses_within_slices(request):
        return None
    codec, way_out = wanted.codec, ""
    if topology.dcn_axes:
        way_out = f" (between slices, any will do: compress_axes={topology.dcn_axes[0]!r})"
    if request.stateful:
        raise SchedcError(f"a kernel keeps no state, as {codec.name} would need here{way_out}")
    if type(codec) is Int8 and codec.recompress:
        codec = Int8Lanes(256 if codec.block >= Int8.block else -(-codec.block // 32) * 32)
    if not isinstance(codec, TileCodec) or not codec.recompress:
        raise SchedcError(
            f"a kernel encodes each hop by bf16 or int8, or by a TileCodec, not {codec}{way_out}"
        )
    if not within.issubset(wanted.axes or within):
        raise SchedcError("a kernel compresses along all the axes of a slice, or along none")
    gathered = [spec.axes_in(topology) for spec in request.specs if spec.kind == "all_gather"]
    dense = set(topology.dcn_axes) - set(wanted.axes or topology.dcn_axes)
    if any(map(dense.intersection, gathered)):
        raise SchedcError(
            f"an AllGather across slices can be compressed only between them{way_out}"
        )
    return codec


def _between_slices(module: Module, algorithm: str) -> str:
    """The algorithm for what kernels leave: the one named, or the best for the largest part."""
    left = [op for op in module.body.collectives if not op.using]
    if algorithm in ALGORITHMS or not left:
        return algorithm if algorithm in ALGORITHMS else next(iter(ALGORITHMS))
    op = max(left, key=lambda op: module.types[op.name].nbytes)
    dtype, size = module.types[op.args[0]]
    spec, codec = specs.SPECS[op.opcode]((size,), dtype, axes=op.axes), ops.hop_codec(op)
    alone = from_specs([spec], module.topology, "auto", Compression(codec) if codec else None)
    return search.choose(alone).module.algorithm


@lru_cache(maxsize=64)
def _chosen(
    job: Job, algorithm: str | None, theirs: tuple[Module, ...], effort: int
) -> tuple[Module, Tuning]:
    """The best of a built-in algorithm's patterns and a user's. The search is kept on disk."""

    def searched() -> str:
        ours = [*candidates(job, algorithm)] if algorithm else []
        if algorithm == "auto":
            ours += short_candidates(job) if effort else islice(short_candidates(job, FEW_SLOTS), 1)
        pattern, tuning = tuner.tune(job, [*ours, *theirs], effort)
        return json.dumps([to_text(pattern), astuple(tuning)])

    machine = to_text(from_specs([specs.AllReduce((1,))], job.topology, "auto"))
    coding = job.codec and (codec_text(job.codec), payload_bytes(job.codec, 2**15))
    asked = job.operand, job.before, job.op, job.after, coding
    key = "\n".join([machine, repr((*asked, algorithm, effort)), *map(to_text, theirs)])
    pattern, tuning = json.loads(cache.remembered(key, searched))
    return parse(pattern), Tuning(*tuning)


def candidates(job: Job, algorithm: str) -> Iterator[Module]:
    """The algorithm's patterns. Those of "auto" load the links as lightly as can be."""
    links, request = job.topology.links, _request(job)
    if links.find(links.dst, links.src).min() < 0:
        raise DoesNotApplyError("some links go one way only, and a kernel's credits must come back")
    if isinstance(job.op, ops.AllToAll):
        groups = [network for network, _ in networks(job.topology, job.op.axes)]
        enforce_sends(sum(g.hops(range(g.members))[:, : g.members].sum() for g in groups))
    if algorithm == "auto":
        for packing in packed.packings(job.topology, job.op, job.codec is not None):
            yield planned(packing.algorithm, request)
        return
    try:
        yield planned(ALGORITHMS[algorithm], request)
    except DoesNotApplyError as error:
        raise DoesNotApplyError(f"{algorithm} does not apply: {error}") from None


def short_candidates(job: Job, slots: int = MOST_SLOTS) -> Iterator[Module]:
    """Patterns of fewer hops. Where `few_hops` has none, the shortest try shortest paths."""
    partial = next((op.dtype for op in job.before if isinstance(op, ops.Cast)), job.operand.dtype)
    request, nbytes = _request(job), job.operand.size * dtypes.itemsize(partial)
    links = job.topology.links
    sending, hop = request.cut_seconds * nbytes / request.nbytes, links.latency.max()
    if job.codec or sending > SHORT_HOPS * hop:
        return
    registers = -(-job.operand.size // (row_multiple(None, job.dtypes) * LANES))
    found = few_hops.algorithms(request, registers, nbytes, slots)
    yield from (planned(algorithm, request) for algorithm in found)
    if not found and sending < SHORTEST_HOPS * hop and request.members <= few_hops.MOST_MEMBERS:
        with suppress(SchedcError):
            yield from candidates(job, "low_latency")


def _registered(job: Job) -> Iterator[Module]:
    """The patterns of users' algorithms that "auto" may pick: those proved, with one result."""
    for name in REGISTERED:
        with suppress(SchedcError):
            (pattern,) = candidates(job, name)
            verdict = verifier.verify(pipeline.run(pattern, pipeline.PIPELINE[-1:]))
            if verdict and verdict.identical is not False:
                yield pattern


def _request(job: Job) -> Request:
    """The job for one stripe."""
    itemsize = dtypes.itemsize(job.operand.dtype)
    size = max(job.shards, min(job.operand.size, STRIPE_BYTES // itemsize))
    request = Request(job.topology, job.op, size, itemsize, dtype=job.operand.dtype)
    if not (job.codec and isinstance(job.op, ops.Reducing)):
        return request
    wire = payload_bytes(job.codec, job.codec.alignment) / job.codec.alignment
    return replace(request, compressed=job.op.axes, wire_itemsize=wire)
