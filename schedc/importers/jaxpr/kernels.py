"""`pallas_call` and `pl.kernel`: their memory, their grid and their cores."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.dtypes import itemsize_bits

from schedc.importers.jaxpr import versions
from schedc.importers.jaxpr.blocks import Blocks, block_shape, is_plain
from schedc.importers.jaxpr.cells import Cell
from schedc.importers.jaxpr.control import passes
from schedc.importers.jaxpr.dmas import fence, names_a_device
from schedc.importers.jaxpr.equations import Equation, is_ref, rule, within
from schedc.importers.jaxpr.memory import Aliased, Ref
from schedc.importers.jaxpr.reader import CORE, Data, Reader
from schedc.importers.jaxpr.versions import SCALAR, TENSOR
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import Buffer, PerChip, Semaphore

_SPACES: dict[str, Any] = {
    **dict.fromkeys(("vmem", "none", "default"), "vmem"),
    **dict.fromkeys(("any", "hbm"), "hbm"),
    "smem": "smem",
    "semaphore_mem": "semaphore",
}
_KERNEL = "compiler_params cost_estimate debug interpret metadata name"


@dataclass
class _Kernel:
    """It `is_split` if the compiler may share its grid among cores. It `watches_smem` if a DMA or
    a result lies there, so that every access must be recorded. `grid` and `point` lack the axes
    that `vmap` added. Of its `kinds` of core, it is being read for one `kind`. It
    `is_tiled` unless its arrays lie otherwise than a TensorCore's."""

    collective_id: int | None
    watches_smem: bool
    is_tiled: bool
    grid: Sequence[PerChip] = ()
    grid_names: tuple[Any, ...] = ()
    point: list[np.ndarray] = field(default_factory=list)
    core_axes: dict[Any, int] = field(default_factory=lambda: {CORE: 1})
    kinds: Sequence[str] = (TENSOR,)
    kind: str = TENSOR
    stream: Semaphore = field(default_factory=lambda: _hidden("the stream to HBM", "dma_sem"))
    pushed: PerChip = 0
    """The bytes that have been counted on `stream` since the last fence."""
    is_split: bool = False
    communicates: bool = False
    has_own_barrier: bool = False

    @property
    def cores(self) -> int:
        return math.prod(self.core_axes.values())

    @property
    def is_sparse(self) -> bool:
        return self.kind != TENSOR


def _hidden(name: str, dtype: str) -> Semaphore:
    """One that stands for something that the hardware does."""
    return Semaphore(Buffer(name, (), dtype, 0, "semaphore"), 0)


def _space(aval: Any) -> Any:
    return _SPACES.get(versions.memory_of(aval)[0])


def _ref(reader: Reader, aval: Any, name: str, space: Any = None, **fields: Any) -> Ref:
    if (space := space or _space(aval)) is None:
        raise reader.unreadable(f"the memory space {aval.memory_space} is not modelled")
    dtype, shape, kind = str(aval.dtype), tuple(aval.shape), versions.memory_of(aval)[1]
    if space == "semaphore":
        name = f"{name} (semaphore{list(shape) or ''})"
        return Ref(Buffer(name, shape, dtype, 0, space), kind=kind)
    if not isinstance(aval.dtype, np.dtype):
        raise reader.unreadable(f"a buffer of {dtype} is not modelled")
    name = f"{name} ({dtype}{list(shape)} in {space.upper()})"
    itemsize = 4 if dtype == "bool" else itemsize_bits(aval.dtype) / 8
    return Ref(Buffer(name, shape, dtype, itemsize, space, **fields), aval.dtype, kind)


def _scratch(reader: Reader, aval: Any, name: str, cores: int, is_sparse: bool) -> Ref:
    if cores > 1 and _space(aval) == "hbm":
        raise reader.unreadable(f"{name} is scratch in HBM, which the kernel's cores may share")
    return _ref(reader, aval, name, copies=0 if is_sparse else 1)


def _named(jaxpr: Any) -> list[tuple[Any, str]]:
    """The type and the name of each of a kernel's arguments."""
    variables, names = versions.opened(jaxpr)[2], jaxpr.debug_info.arg_names or ()
    if len(names) != len(variables) or not all(names):
        names = [f"ref {number}" for number in range(len(variables))]
    return [(variable.aval, name) for variable, name in zip(variables, names, strict=True)]


@contextmanager
def _entered(reader: Reader, equation: Equation, refs: Sequence[Ref]) -> Iterator[_Kernel]:
    """A kernel that reaches other chips, and has no barrier of its own, is given one of all."""
    settings, trace = equation.params["compiler_params"], reader.trace
    if reader.kernel or (settings is not None and not hasattr(settings, "collective_id")):
        raise reader.unreadable("a kernel is not one for a TPU")
    if not reader.active.all() and any(map(names_a_device, within(equation.eqn))):
        raise reader.unreadable("only some chips call a kernel that communicates; branch inside it")
    if equation.parsed is None:
        dmas = (eqn for eqn in within(equation.eqn) if eqn.primitive.name == "dma_start")
        equation.parsed = any(_space(v.aval) == "smem" for eqn in dmas for v in eqn.invars)
    is_tiled = getattr(settings, "use_tc_tiling_on_sc", None) in (None, True)
    kernel = _Kernel(getattr(settings, "collective_id", None), equation.parsed, is_tiled)
    has_effects = getattr(settings, "has_side_effects", False)
    is_kept = has_effects is True or str(has_effects).endswith(".SIDE_EFFECTING")
    buffers = tuple(dict.fromkeys(ref.buffer for ref in refs))
    entry = reader.record(steps.Enter(buffers, True, is_kept)).value
    reader.kernel = kernel
    yield kernel
    reader.kernel = None
    reader.record(steps.Leave(buffers, kernel=True))
    skips = kernel.collective_id is not None or getattr(settings, "skip_device_barrier", False)
    if skips or kernel.has_own_barrier or not kernel.communicates:
        trace.takers[trace.steps.index(steps.Barrier(), entry)] = ~reader.everyone


def _origin(reader: Reader, value: Data) -> int:
    """The array that a value was cut from. XLA may give equal cuts one buffer."""
    number = value.value
    while isinstance(reader.trace.steps[number], steps.Read):
        (number,) = reader.trace.operands[number]
    return number


class _Call:
    """Refs are in the kernel's order: tables, operands, results and scratch. Results that are
    `dropped` serve as scratch."""

    def __init__(self, reader: Reader, equation: Equation, bounds: Iterator[Any]) -> None:
        self.reader, self.equation = reader, equation
        mapping = equation.params["grid_mapping"]
        self.lengths = [
            n if isinstance(n, int) else reader.number(next(bounds), "a grid's length")
            for n in mapping.grid
        ]
        self.grid = [int((n * reader.active).max()) for n in self.lengths]
        self.own_axes = [n for n in range(len(self.grid)) if n not in mapping.vmapped_dims]
        self.tables = mapping.num_index_operands
        self.operands = self.tables + mapping.num_inputs
        self.scratch = self.operands + len(equation.made)
        self.dropped = {n for n, used in enumerate(equation.used, self.operands) if not used}
        self.dropped -= {self.operands + n for _, n in equation.params["input_output_aliases"]}
        self.mappings = dict(enumerate(mapping.block_mappings, self.tables))
        self.blocks: dict[int, Blocks] = {}
        aliases = equation.params["input_output_aliases"]
        self.aliases = {self.operands + result: operand for operand, result in aliases}
        self.refs = [
            _ref(reader, aval, name, copies=1 if self.is_whole(number) else 2)
            for number, (aval, name) in enumerate(_named(equation.params["jaxpr"]))
        ]
        for result, operand in self.aliases.items():
            pair = self.refs[operand], self.refs[result]
            spaces = tuple(ref.buffer.space for ref in pair)
            if spaces == ("hbm", "hbm"):
                self.refs[operand] = self.refs[result]
            elif spaces[0] == "hbm":
                self.refs[operand].is_pipelined = True
            elif spaces[1] == "hbm" or self.is_whole(operand) != self.is_whole(result):
                raise reader.unreadable("an alias joins arrays that are not moved alike")
            elif self.is_whole(result):
                first, second = (Aliased(x.buffer, x.dtype) for x in pair)
                first.twin, second.twin = second, first
                self.refs[operand], self.refs[result] = first, second

    def is_whole(self, number: int) -> bool:
        """Whether a ref is all of its array, at every point of the grid."""
        if (mapping := self.mappings.get(number)) is None:
            return True
        at_zero = all(getattr(v, "val", 1) == 0 for v in mapping.index_map_jaxpr.jaxpr.outvars)
        fits = list(mapping.array_aval.shape) == block_shape(mapping)
        return at_zero and fits and is_plain(mapping)

    def bring_in(self, given: list[Any]) -> None:
        reader, equation = self.reader, self.equation
        origins = [_origin(reader, x) for x in given if isinstance(x, Data)]
        for number, value in enumerate([*given, *equation.made]):
            ref, is_operand = self.refs[number], number < self.operands
            if ref.buffer.space == "semaphore":
                raise reader.unreadable("a semaphore is passed from one kernel to another")
            if not self.is_whole(number):
                if number in self.aliases:
                    value = given[self.aliases[number]]
                elif not is_operand:
                    value = reader.record(steps.Blank(), (), value.shape, value.dtype)
                self.blocks[number] = Blocks(reader, ref, self.mappings[number], value)
            elif is_operand:
                # Whoever else reads an empty array counts on nothing.
                is_empty = isinstance(value, Data) and value.unwritten
                is_alone = is_empty and origins.count(_origin(reader, value)) == 1
                is_own = is_alone or number in self.aliases.values()
                # What XLA is told to keep in VMEM or SMEM is not copied for the kernel either.
                kept_in = _space(equation.eqn.invars[number - len(given)].aval)
                ref.is_lent = ref.buffer.space in ("hbm", kept_in) and not is_own
                ref.bring_in(reader, value)
            reader.kernel.watches_smem |= ref.buffer.space == "smem" and not is_operand
        for result, operand in self.aliases.items():
            if operand in self.blocks:
                if self.blocks[operand].counts != self.blocks[result].counts:
                    raise reader.unreadable("an alias joins arrays that are not moved alike")
                self.blocks[operand].alias = self.blocks[result]
                self.blocks[operand].owners = self.blocks[result].owners

    def reaching(self, point: Sequence[int]) -> np.ndarray:
        """The chips whose grid has this point."""
        chips = self.reader.active
        for index, length in zip(point, self.lengths, strict=True):
            if type(length) is not int or index >= length:
                chips = chips & (index < length)
        return chips

    def run(self, kernel: _Kernel, parallel: list[int]) -> None:
        reader, body = self.reader, self.reader.body(self.equation.params["jaxpr"])
        points, tables, last_share = math.prod(self.grid), self.refs[: self.tables], None
        fetched = [blocks for n, blocks in self.blocks.items() if parallel and n < self.operands]
        maps = [blocks.index_map for blocks in self.blocks.values()]
        numbered = enumerate(tables, len(self.grid))
        steering = [table for n, table in numbered if any(m.inputs[n] in m.live for m in maps)]
        for number in passes(reader, range(points), points):
            point = list(map(int, np.unravel_index(number, self.grid))) if self.grid else []
            indices = [np.array([index], np.int32) for index in point]
            kernel.point = [indices[axis] for axis in self.own_axes]
            share = tuple(point[axis] for axis in parallel)
            if last_share not in (None, share):
                self._change_cores(reader)
            is_first, last_share = share != last_share, share
            if not (chips := self.reaching(point)).any():
                continue
            with reader.only(chips):
                for n, blocks in self.blocks.items():
                    blocks.move([*indices, *tables], n in self.dropped or share, n >= self.operands)
                reader.run(body, self.refs)
            for blocks in fetched:
                blocks.check_held(share, is_first)
            if any(table.was_written for table in steering):
                raise reader.unreadable(
                    "the kernel writes a table that an index map reads, and Pallas picks blocks "
                    "before the body has run"
                )
        whole = (ref for n, ref in enumerate(self.refs[: self.operands]) if n not in self.blocks)
        if parallel and any(ref.was_written for ref in whole):
            raise reader.unreadable("cores that share the grid write to a whole operand")

    def _change_cores(self, reader: Reader) -> None:
        """The next point may fall to another core, which has memory of its own."""
        for n, ref in enumerate(self.refs):
            if ref.buffer.space != "semaphore" and (n >= self.scratch or n in self.dropped):
                ref.forget(reader, "another core may have run the grid's earlier points")
            elif n not in self.blocks and self.operands <= n < self.scratch:
                raise reader.unreadable(f"cores that share the grid may write {ref.buffer.name}")

    def result(self, number: int) -> Any:
        reader, ref = self.reader, self.refs[number]
        if ref.buffer.space == "hbm":
            return ref.contents(reader)
        made = self.equation.made[number - self.operands]
        chips = self.reaching([0] * len(self.grid))
        cases = []
        if not chips[reader.active].all():
            doubt = f"at {reader.source}, a grid is empty, and Pallas may write blocks all the same"
            blank = steps.Blank(doubt if number in self.aliases else None)
            cases.append(reader.record(blank, (), made.shape, made.dtype))
        if chips.any():
            with reader.only(chips):
                blocks = self.blocks.get(number)
                cases.append(blocks.result() if blocks else ref.contents(reader))
        return reader.merged(chips, cases)


@rule("pallas_call", f"{_KERNEL} jaxpr grid_mapping input_output_aliases mesh out_avals")
def _pallas_call(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    mapping, settings = equation.params["grid_mapping"], equation.params["compiler_params"]
    if equation.params["mesh"] or any(is_ref(v.aval) for v in equation.eqn.invars):
        raise reader.unreadable("a `pallas_call` is given refs or a mesh of cores")
    count, call = mapping.num_dynamic_grid_bounds, _Call(reader, equation, iter(given))
    if any(reader.first_with(length < 0) is not None for length in call.lengths):
        raise reader.unreadable("a kernel's grid has a negative length")
    kinds = zip(call.own_axes, getattr(settings, "dimension_semantics", None) or (), strict=False)
    shared = (n for n, kind in kinds if "arbitrary" not in str(kind).lower())
    parallel = [n for n in (*mapping.vmapped_dims, *shared) if call.grid[n] > 1]
    device = reader.mesh and reader.mesh.abstract_mesh.abstract_device
    if device and device.device_kind.startswith("TPU") and device.num_cores == 1:
        parallel = []
    with _entered(reader, equation, call.refs) as kernel:
        kernel.grid, kernel.is_split = [call.lengths[n] for n in call.own_axes], bool(parallel)
        kernel.grid_names = versions.own_grid_names(mapping)
        call.bring_in(given[count:])
        reader.record(steps.Barrier())
        call.run(kernel, parallel)
        return [call.result(number) for number in range(call.operands, call.scratch)]


@rule("core_map", f"{_KERNEL} jaxpr mesh debug_info")
@rule("mpmd_map", f"{_KERNEL} jaxprs meshes external_meshes input_output_aliases out_avals")
def _on_cores(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    """`core_map` and `pl.kernel`. Each core has its own scratch, and all share the HBM."""
    if (found := versions.on_cores(equation.eqn)) is None:
        raise reader.unreadable("a kernel runs on TensorCores and others, or on none of a TPU's")
    if not reader.active.all():
        raise reader.unreadable("only some chips call a kernel on cores; branch inside it")
    (jaxpr, *_), cores, is_sparse = found.jaxprs.values(), found.cores, TENSOR not in found.jaxprs
    arrays, refs = len(given) + len(equation.made), list[Any]()
    for number, (aval, name) in enumerate(_named(jaxpr)):
        if not is_ref(aval):
            refs.append(given[number])
        elif number >= arrays or (number < len(given) and _space(aval) == "smem"):
            refs.append(_scratch(reader, aval, name, cores, is_sparse))
        elif _space(aval) == "hbm" or aval.memory_space is None:
            refs.append(_ref(reader, aval, name, "hbm", is_shared=cores > 1))
        else:
            raise reader.unreadable(f"{name}, an array of a kernel on cores, is not in HBM")
    aliases = dict(equation.params.get("input_output_aliases", {}))
    for operand, result in aliases.items():
        refs[operand] = refs[len(given) + result]
    cells = [(value, n) for n, value in enumerate(given) if isinstance(value, Cell)]
    if cores not in (1, reader.trace.cores) or len({id(cell) for cell, _ in cells}) < len(cells):
        raise reader.unreadable("kernels differ in their cores, or one is given a ref twice")
    with _entered(reader, equation, [ref for ref in refs if isinstance(ref, Ref)]) as kernel:
        kernel.core_axes, kernel.kinds = found.axes, list(found.jaxprs)
        kernel.watches_smem |= is_sparse  # The passes of its loops may race.
        written = set().union(*map(versions.written, found.jaxprs.values()))
        for number, (value, ref) in enumerate(zip(given, refs, strict=False)):
            if isinstance(ref, Ref):
                is_cell = isinstance(value, Cell)
                is_own = number in aliases or (is_cell and number in written)
                ref.is_lent = ref.buffer.space != "hbm" or not is_own
                ref.bring_in(reader, value.value if is_cell else value)
        reader.record(steps.Barrier())
        if len(kernel.kinds) > 1:  # The scalar subcore starts the others.
            join_cores(reader, list(found.axes.values())[-1])
        for kernel.kind, own in found.jaxprs.items():
            with reader.only(_running(reader, kernel)):
                reader.run(reader.body(own, closed=False), refs)
        fence(reader)
        join_cores(reader, cores)  # A kernel ends on a chip when it has on all of its cores.
        for cell, number in cells:
            cell.value = refs[number].contents(reader)
        return [ref.contents(reader) for ref in refs[len(given) : arrays]]


def _running(reader: Reader, kernel: _Kernel) -> np.ndarray:
    """The cores of the kind that is being read."""
    if len(kernel.kinds) == 1:
        return reader.active
    *_, subcores = kernel.core_axes.values()
    is_scalar = reader.coordinates[CORE] % subcores == subcores - 1
    return is_scalar if kernel.kind == SCALAR else ~is_scalar


def join_cores(reader: Reader, cores: int) -> None:
    """Each run of so many cores waits until all of them are here. The news goes twice as far in
    each round."""
    chips = np.arange(reader.chips)
    for number in range((cores - 1).bit_length()):
        end = _hidden("the meeting of the cores", "semaphore")
        reader.record(steps.Signal(end, chips // cores * cores + (chips + 2**number) % cores, 1))
        reader.record(steps.Wait(end, 1))


@rule("run_scoped", "jaxpr collective_axes ref_transforms")
def _run_scoped(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    jaxpr, transforms = equation.params["jaxpr"], equation.params["ref_transforms"]
    if reader.kernel is None or equation.params["collective_axes"] or any(transforms):
        return None
    scoped = versions.opened(jaxpr)[2][len(given) :]
    name, kernel = f"the scoped ref of {reader.source}", reader.kernel
    refs = [_scratch(reader, v.aval, name, kernel.cores, kernel.is_sparse) for v in scoped]
    buffers = tuple(ref.buffer for ref in refs)
    reader.record(steps.Enter(buffers, kernel=False))
    results = reader.run(reader.body(jaxpr, closed=False), [*given, *refs])
    reader.record(steps.Leave(buffers, kernel=False))
    return results


@rule("get_barrier_semaphore", "tag")
def _barrier_semaphore(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    """Kernels with one `collective_id` or tag share it, and it is there before they begin."""
    if (key := equation.params.get("tag")) is None and reader.kernel:
        key = reader.kernel.collective_id
    if key is None:
        raise reader.unreadable("the barrier semaphore is used without a collective_id")
    reader.kernel.has_own_barrier = True
    buffer = Buffer("the barrier semaphore", (), "barrier", 0, "semaphore")
    return [Ref(reader.barriers.setdefault(key, buffer))]


@rule("program_id num_programs", "axis")
def _program_id(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    axis = equation.params["axis"]
    if equation.name == "program_id":
        return [reader.kernel.point[axis]]
    return [np.array(reader.kernel.grid[axis], np.int32, ndmin=1)]
