"""What any kernel needs round its `pallas_call`: a barrier of its own, and a place to run."""

import os
import zlib
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def launch(
    body: Any,
    axes: Any,
    greetings: Any,
    *operands: Any,
    vmem_limit: int,
    together: int = 0,
    **options: Any,
) -> Any:
    """`pallas_call(body, **options)(*operands)` for a TPU, or in the interpreter if the mesh names
    other devices.

    `greetings` are the pairs of indices along `axes` of which the first signals the barrier of the
    second. The first must not leave the kernel before the second has passed that barrier.
    With `together`, they join groups of so many, and none leaves before all its group have passed.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if not set(axes) <= set(mesh.manual_axes):
        raise ValueError(f"a kernel needs a shard_map over the axes {axes}")
    others = set(mesh.axis_names) - set(mesh.manual_axes)
    on_tpu = mesh.abstract_device is None or "TPU" in str(mesh.abstract_device)
    call = pl.pallas_call(
        body,
        compiler_params=pltpu.CompilerParams(
            collective_id=barrier_id(mesh, axes, greetings, together),
            vmem_limit_bytes=vmem_limit,
            has_side_effects=True,
        ),
        interpret=False if on_tpu else interpreter(mesh, others),
        **options,
    )
    # Whatever the caller has set, a kernel's indices have 32 bits, and may be multiplied by flags.
    call = jax.enable_x64(False)(jax.numpy_dtype_promotion("standard")(call))
    if not others:
        return call(*operands)
    # The compiler cannot partition a kernel, so along the other axes each device runs all of it.
    whole = jax.shard_map(
        call, in_specs=jax.P(), out_specs=jax.P(), axis_names=others, check_vma=False
    )
    result, *_ = jax.tree.leaves(options["out_shape"])
    varying = tuple(sorted(result.manual_axis_type.varying, key=str))
    return jax.lax.pcast(whole(*operands), varying, to="varying")


def device_at(axes: Any, index: Any) -> Any:
    """Within a kernel, the `device_id` of the peer at this index along `axes`.

    Pallas can fill in the mesh's other axes, but under `check_vma` it then fails to lower. And it
    can divide by a length that is no power of two only if the mesh names a TPU.
    """
    lengths, axes = jax.sharding.get_abstract_mesh().shape, list(axes)
    known = {(axis,): jax.lax.axis_index(axis) for axis in lengths if axis not in axes}
    while any(lengths[axis].bit_count() > 1 for axis in axes[1:]):
        length = lengths[last := axes.pop()]
        known[last,], index = jax.lax.rem(index, length), jax.lax.div(index, length)
    return {tuple(axes): index} | known


def barrier_id(mesh: Any, axes: Any, greetings: Any, together: int) -> int:
    """Kernels whose groups stay together can share a barrier if those are the same. Where a group
    is the devices whose numbers differ only in some of ten bits, those bits name it in any process.

    Another kernel gets a number that no other meeting in this process has. It starts from a hash,
    so hosts agree. Emitted modules have only JAX in common, so that holds the record.
    """
    numbers = np.arange(mesh.size).reshape(mesh.axis_sizes)
    along = np.moveaxis(numbers, [*map(mesh.axis_names.index, axes)], range(len(axes)))
    pairs = along.reshape(np.prod(along.shape[: len(axes)]), -1)[np.unique(greetings, axis=0)]
    bits = int(np.bitwise_or.reduce(pairs[:, 0] ^ pairs[:, 1], axis=None))
    if bits < 1024 and together == 2 ** bits.bit_count():
        return 100 + bits
    taken, meeting = vars(pltpu).setdefault("schedc_barriers", {}), pairs.tobytes()
    for number in np.roll(range(1124, 2000), zlib.crc32(meeting) % 876).tolist():
        if taken.setdefault(number, meeting) == meeting:
            return int(number)
    raise ValueError("kernels with different peers need different barriers, and there are 876")


def interpreter(mesh: Any, others: Any) -> Any:
    """Before JAX 0.12, it crashes in a nested `shard_map`, and hangs with no thread to spare."""
    if jax.__version_info__ >= (0, 12):
        return pltpu.InterpretParams()
    if others:
        return Refusal(f"needs all axes manual; add {sorted(others)} to axis_names")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = int(os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or cores or 1)
    if max(threads, jax.local_device_count()) <= mesh.size:
        cure = f"set PJRT_NPROC={2 * mesh.size} before JAX starts"
        return Refusal(f"hangs unless it has more threads than devices; {cure}")
    return pltpu.InterpretParams()


class Refusal(str):
    """As `interpret`, it raises when a kernel is lowered, and leaves it free to be traced."""

    def __bool__(self) -> bool:
        raise ValueError(f"off a TPU, a kernel runs in JAX's interpreter. Before 0.12, that {self}")
