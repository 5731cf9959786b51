"""A fused spec as a standalone module: a kernel, `ppermute` code, XLA's two ops, or numpy."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from schedc.backends import pallas, ppermute
from schedc.backends.ppermute.scope import RUNTIME
from schedc.backends.pysource.function_text import imports_for, literal, needed_by
from schedc.backends.pysource.lines import INDENT, WIDTH, block, harmless, indented
from schedc.codecs import Int8Lanes
from schedc.ir.device.fused import FusedProgram, Instruction, Job, rings
from schedc.ir.device.wire import SPILL_BYTES
from schedc.ir.module import Module

_RUNTIME = "pallas/runtime/launch.py", "fused/runtime.py", *RUNTIME
_INTERFACE = '''\
def per_device(x, w, *, axis_name=GROUP_AXES, devices=None, blocks=BLOCKS):
    """From one chip's `x` and `w`, its result. Call it inside `jax.shard_map`.

    `axis_name` has the mesh axes of a group, in mesh order. Chip c of the group is the device at
    index `devices[c]` along them, by default c, and owns block `blocks[c]` of the tokens.
    """
    x, w = check_arguments(x, w)
    axes = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if lax.axis_size(axes) != len(BLOCKS):
        raise ValueError(f"{{NAME}} needs {{len(BLOCKS)}} devices along {{axes}}")
    x, w = varying((x, w), lax.axis_index(axes))
    devices, blocks = np.array(range(len(BLOCKS)) if devices is None else devices), np.array(blocks)
{body}


def build(mesh):
    """`per_device` on every chip of `mesh`, jitted. Arrays have one row for each chip."""
    return jit_over(mesh, per_device, check_arguments)


def check_arguments(x, w, *, leading=()):
{wide}    return checked("x", x, leading, *INPUTS[0]), checked("w", w, leading, *INPUTS[1])'''
_NUMPY = '''\
def run(x, w, wire=lambda piece: piece):
    """The results for `x` and `w`, which have a row for each chip. `wire` may change a message."""
    x, w = np.asarray(x), np.asarray(w)
    for name, array, shape in zip("xw", (x, w), SHAPES, strict=True):
        if array.shape != shape:
            raise ValueError(f"{{name}} must have the shape {{shape}}, not {{array.shape}}")
    x, w = x.astype(DTYPE), w.astype(DTYPE){transpose}
    chips = AllChips(GROUP_SHAPE, np.array(BLOCKS), wire)
    results = [{function}(chips, x[group], w[group], RINGS) for group in GROUPS]
    return np.concatenate(results)[np.argsort(np.ravel(GROUPS))]'''


def kernel_source(module: Module, program: FusedProgram) -> str:
    body = ["return KERNEL(x, w, axes, devices, blocks)"]
    codec = pallas.codec_text(Int8Lanes()).values() if program.job.int8 else ()
    return _jax_source(module, program.job, body, "\n\n\n".join([*codec, _kernel(program)]))


def rings_source(module: Module, job: Job) -> str:
    body = [
        f"chip = OneChip({job.shape}, axes, devices, blocks)",
        f"return {_function(job)}(chip, x, w{'.T' * job.spec.transposed}, RINGS)",
    ]
    return _jax_source(module, job, body, block([f"RINGS = {rings(job, module.algorithm)}"]))


def native_source(module: Module, job: Job) -> str:
    ops = "lax.all_gather(x, {0}) @ {1}" if job.spec.gathers else "lax.psum_scatter(x @ {1}, {0})"
    how = "axes, tiled=True, axis_index_groups=None if order == sorted(order) else [order]"
    body = ["order = devices[np.argsort(blocks)].tolist()"]
    body.append("return " + ops.format(how, "w" + ".T" * job.spec.transposed))
    return _jax_source(module, job, body, "")


def numpy_source(module: Module, job: Job, algorithm: str) -> str:
    spec, chips = job.spec, job.topology.chips
    constants = {
        "SHAPES": [(len(chips), *shape) for shape in (spec.shape, spec.weights)],
        "GROUPS": np.searchsorted(chips, job.topology.groups(job.axes)).tolist(),
        "GROUP_SHAPE": job.shape,
        "BLOCKS": _blocks(job),
        "RINGS": rings(job, algorithm),
    }
    library = "ml_dtypes" if spec.dtype == "bfloat16" else "np"
    transpose = ".swapaxes(1, 2)" if spec.transposed else ""
    own = _NUMPY.format(function=_function(job), transpose=transpose)
    code = "\n\n\n".join([own, *needed_by(own, *_RUNTIME)])
    named = f"DTYPE = {library}.{spec.dtype}\n{ppermute.assignments(constants)}"
    head = _docstring(module, "y = run(x, w)"), imports_for(f"{named}\n{code}"), named
    return "\n\n".join(head) + f"\n\n\n{code}\n"


def _jax_source(module: Module, job: Job, body: list[str], data: str) -> str:
    spec, topology = job.spec, job.topology
    constants = {"NAME": spec.kind, **ppermute.mesh_constants(topology)}
    mesh: Any = constants["MESH_AXES"]
    axes = mesh if topology.failed_chips else tuple(mesh[topology.axis(a)] for a in job.axes)
    constants |= {
        "GROUP_AXES": axes,
        "BLOCKS": _blocks(job),
        "INPUTS": [(shape, spec.dtype) for shape in (spec.shape, spec.weights)],
        "COMPILER_OPTIONS": {},
    }
    wide = f'{INDENT}require_x64("float64")\n' if spec.dtype == "float64" else ""
    own = _INTERFACE.format(body=block(indented(body)), wide=wide)
    code = "\n\n\n".join([own, *needed_by(f"{own}\n{data}\nmake_mesh", *_RUNTIME), data]).rstrip()
    head = [
        _docstring(module, "y = build(make_mesh())(x, w)"),
        imports_for(code),
        ppermute.assignments(constants),
        ppermute.claim(module),
    ]
    return "\n\n".join(head) + f"\n\n\n{code}\n"


def _docstring(module: Module, usage: str) -> str:
    title = textwrap.fill(harmless(f"{module.title}."), WIDTH - 3)
    return f'"""{title}\n\nWritten by schedc. Arrays have a row for each chip.\n\n    {usage}\n"""'


def _function(job: Job) -> str:
    return "gather_and_multiply" if job.spec.gathers else "multiply_and_scatter"


def _blocks(job: Job) -> tuple[int, ...]:
    """The block of each chip of a group. The spec may count its axes in another order."""
    return tuple(np.argsort(job.topology.groups(job.spec.axes_in(job.topology))[0]).tolist())


def _kernel(program: FusedProgram) -> str:
    job, tiling = program.job, program.tiling
    counts = Counter(step.kind for role in program.roles for step in role)
    kinds = [kind for kind, _ in counts.most_common()]
    tables = zip_longest(*(_table(role, kinds) for role in program.roles), fillvalue=0)
    fields = {
        "name": f"schedc_{job.spec.kind}",
        "gathers": job.spec.gathers,
        "transposed": job.spec.transposed,
        "cuts": {name: array.cuts for name, array in job.arrays(tiling).items()},
        "group": tiling.group,
        "fold": tiling.fold,
        "burst": tiling.burst,
        "slots": tiling.slots,
        "buffers": {name: tuple(held) for name, held in job.buffers(tiling, program.pool).items()},
        "semaphores": program.semaphores,
        "vmem_limit": job.vmem_bytes(tiling, program.pool) + SPILL_BYTES,
        "kinds": kinds,
    }
    arrays = {
        "cast": program.cast,
        "frames": program.frames,
        "links": program.links,
        "layouts": program.layouts.ravel(),
        "tables": np.transpose(list(tables)),
    }
    lines = [block([f"{INDENT}{key}={literal(value)},"]) for key, value in fields.items()]
    lines.append(f"{INDENT}codec={'(schedc_encode, schedc_decode)' if job.int8 else None},")
    lines += [line for key, array in arrays.items() for line in pallas.array_lines(key, array)]
    return "\n".join(["KERNEL = FusedKernel(", *lines, ")"])


def _table(role: Sequence[Instruction], kinds: list[Any]) -> list[int]:
    """Where each instruction starts, and then each one once: its kind and its operands."""
    starts: dict[Instruction, int] = {}
    words: list[int] = []
    for step in dict.fromkeys(role):
        starts[step] = len(role) + len(words)
        words += kinds.index(step.kind), *step.operands
    return [*(starts[step] for step in role), *words]
