"""Well-formedness, how far a module is lowered, and what a pass needs and gives of that.

Whether a module is right is for the verifier.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Concatenate, ParamSpec

from schedc.ir import dtypes, ops, specs
from schedc.ir.codec import Codec, LowRank
from schedc.ir.inference import BadPartError, require
from schedc.ir.module import Compression, Module, Type
from schedc.support import limits
from schedc.support.errors import SchedcError
from schedc.topology.topology import Topology

Options = ParamSpec("Options")
Pass = Callable[Concatenate[Module, Options], Module]


class Level(IntEnum):
    """A collective that is left to XLA or to a kernel needs neither a program nor rounds."""

    REQUESTED = 0
    """Any well-formed module."""
    COMPRESSED = 1
    """The compression that was asked for stands in the body."""
    DECOMPOSED = 2
    """Each collective says which table it is `using`."""
    LOWERED = 3
    """Each collective has its `program`."""
    SCHEDULED = 4
    """Each collective says `after` which round it starts."""


def level_of(module: Module) -> Level:
    """The highest level that the module is at."""
    return min((Level(missed - 1) for missed, *_ in _shortfalls(module)), default=max(Level))


def _require_level(module: Module, level: Level, context: str) -> None:
    """Raise a SchedcError that says what keeps the module below `level`, and which pass helps."""
    if level > Level.REQUESTED and (lacking := min(_shortfalls(module), default=None)):
        missed, what, step = lacking
        if missed <= level:
            raise SchedcError(f"{context}it is not {missed.name.lower()}: {what}; run {step} first")


def contract(
    *, needs: Level, gives: Level | None = None
) -> Callable[[Pass[Options]], Pass[Options]]:
    """Make a pass refuse a module below `needs`, and hold its result to `gives`, or else `needs`.

    What is already past a pass goes through it unchanged.
    """

    def decorate(function: Pass[Options]) -> Pass[Options]:
        @functools.wraps(function)
        def checked(module: Module, /, *args: Options.args, **kwargs: Options.kwargs) -> Module:
            _require_level(module, needs, f"pass {function.__name__} cannot take this module; ")
            result = function(module, *args, **kwargs)
            _require_level(result, gives or needs, f"pass {function.__name__} did not do its job; ")
            return result

        return checked

    return decorate


def _shortfalls(module: Module) -> Iterator[tuple[Level, str, str]]:
    """Levels that the module misses, each with the reason and the pass that gives it."""
    coded = any(isinstance(op, ops.Coding) or ops.hop_codec(op) for op in module.body.ops)
    if not coded and any(_is_compressible(module, spec) for spec in module.specs):
        yield Level.COMPRESSED, "no op uses its codec", "compress"
    for stage in module.stages():
        for op in stage.body.collectives:
            if op.using in (ops.NATIVE, ops.KERNEL):
                continue
            name = f"%{op.name} = {op.opcode}"
            if op.program is None and op.using is None:
                yield Level.DECOMPOSED, f"{name} names no table", "decompose"
            elif op.program is None:
                yield Level.LOWERED, f"{name} has no program", "lower"
            elif op.after is None:
                yield Level.SCHEDULED, f"{name} has no rounds", "schedule"


def _is_compressible(module: Module, spec: specs.Spec) -> bool:
    if (compression := module.compression) is None or not spec.size:
        return False
    if isinstance(compression.codec, LowRank) and compression.codec.matrix(spec.shape) is None:
        return False
    return bool(module.compressed_axes(spec.axes_in(module.topology)))


def check(module: Module) -> None:
    """Raise a SchedcError that names the first broken rule."""
    require(module.specs, "a module needs at least one spec")
    require(module.listed or len(module.specs) == 1, "several specs must be a list")
    require(len(module.tables) == len(module.programs), "two programs have the same name")
    steps = [0, *(until for until, _ in module.warmup)]
    require(steps == sorted(set(steps)), "warm-up stages must end at ascending steps above 0")
    require(steps[-1] < 2**31, "a warm-up must end before step 2^31")
    require(module.compression or not module.warmup, "only compression has a warm-up")
    for spec in module.specs:
        spec.result_shape(module.topology)
        if module.compression:
            check_compression(module.compression, spec, module.topology)
    for stage in module.stages():
        check_body(stage)


def check_compression(compression: Compression, spec: specs.Spec, topology: Topology) -> None:
    codec = compression.codec
    topology.groups(compression.axes or ())
    if spec.dtype not in dtypes.FLOATS:
        raise SchedcError(f"{codec.name} compresses floats, not {spec.dtype}; drop compression")
    if isinstance(spec, specs.Reduction) and spec.combiner != "sum":
        raise SchedcError(f"compression works for sum and mean, not {spec.op}; drop compression")
    if isinstance(spec, specs.Broadcast):
        raise SchedcError(
            "Broadcast cannot be compressed; AllReduce, ReduceScatter, AllGather and AllToAll can"
        )
    if not isinstance(spec, specs.AllReduce) and (not isinstance(codec, Codec) or codec.per_tensor):
        raise SchedcError(
            f"{codec.name} is for AllReduce alone; for {type(spec).__name__} use a block "
            "quantiser such as int8"
        )
    if isinstance(spec, specs.AllToAll) and compression.error_feedback:
        raise SchedcError(
            "AllToAll adds nothing up, so an error cannot be made good in a later step; "
            "pass error_feedback=False"
        )
    if isinstance(codec, LowRank) and compression.axes is not None:
        along = [axis for axis in spec.axes_in(topology) if topology.length(axis) > 1]
        if not set(along) <= set(compression.axes):
            raise SchedcError(f"{codec.name} compresses along every axis; drop compress_axes")
    if compression.error_feedback and (objection := codec.feedback_objection()):
        raise SchedcError(f"error feedback diverges with {codec}: {objection}")
    if isinstance(codec, Codec) and codec.momentum_decay and not compression.error_feedback:
        raise SchedcError("momentum correction needs error feedback; drop error_feedback=False")


def check_body(module: Module) -> None:
    """Check `module.body` alone."""
    body, types = module.body, module.types
    for op in body.collectives:
        try:
            _check_collective(module, op)
        except SchedcError as error:
            raise BadPartError(f"%{op.name} = {op.opcode}: {error}", op.name) from error
    for name in body.results:
        require(name in types, f"%{name} is not defined")
    wanted = len(module.specs)
    require(len(body.outputs) == wanted, f"{wanted} specs need {wanted} values to return")
    for spec, name in zip(module.specs, body.outputs, strict=True):
        result = Type(spec.result_dtype, math.prod(spec.result_shape(module.topology)))
        require(types[name] == result, f"%{name} is {types[name]}, but {spec} gives {result}")
    require(len(body.kept) == len(body.keeps), "state is kept twice")
    for kind, index, name in body.keeps:
        state = module.state_type(kind, index)
        require(state, f"the compression keeps no {kind} for spec {index}")
        require(types[name] == state, f"%{name} is {types[name]}, but the {kind} is {state}")


def _check_collective(module: Module, op: ops.Collective) -> None:
    topology = module.topology
    counts = op.after or 0, op.phase or 0, op.pieces - 1
    require(min(counts) >= 0, "after and phase count from 0, and pieces from 1")
    limits.enforce("rounds or pieces", max(counts), limits.ROUNDS)
    if op.after is not None:
        require(op.phase is None, "an op has either `phase` or `after`")
        has_rounds = op.program or op.using in (ops.NATIVE, ops.KERNEL)
        require(has_rounds, "only an op with a `program` can start `after` a round")
    codec = ops.hop_codec(op)
    if codec:
        require(module.types[op.name].dtype in ("float32", "float64"), "a codec needs float32")
        require(op.using != ops.NATIVE, "XLA's collectives cannot compress each hop")
    if op.program is None:
        return
    require(op.program in module.tables, f"there is no program {op.program!r}")
    require(op.using is None, "an op has either `using` or `program`")
    program = module.tables[op.program]
    members = topology.size if program.mesh else topology.group_size(op.axes)
    require(program.members == members, f"it has {members} members, not {program.members}")
    sharded = isinstance(op, ops.ReduceScatter | ops.AllGather)
    require(sharded or not program.shifts, "only shards can be shifted")
    if not program.shifts and ops.has_shards(op):
        shards = topology.group_size(op.axes)
        require(program.slots % shards == 0, f"{program.slots} slots do not make {shards} shards")
    slots, width = program.slots * program.lanes, module.width(op)
    require(width > 0 and width % slots == 0, f"{width} elements do not fill {slots} equal slots")
    limits.enforce("elements", program.extent * program.unit(width), limits.VALUE_ELEMENTS)
    require(codec or not program.lossy, f"{program.name} encodes, so the op needs a codec")
    require(isinstance(op, ops.ReduceScatter) or not codec, "only reduce_scatter can encode hops")
