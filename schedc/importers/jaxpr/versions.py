"""What differs between the versions of JAX, from 0.10 to 0.12, or may in the next."""

from __future__ import annotations

import dataclasses
import importlib.util
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.experimental.xla_metadata import set_xla_metadata

_SETTINGS = (
    "dimension_semantics collective_id skip_device_barrier has_side_effects allow_input_fusion "
    "vmem_limit_bytes flags internal_scratch_in_bytes serialization_format disable_bounds_checks "
    "disable_semaphore_checks allow_collective_id_without_custom_barrier shape_invariant_numerics "
    "use_tc_tiling_on_sc needs_layout_passes fuse_transposed_lhs_in_matmul opt_level"
)
"""Those of a kernel that the reader either follows or knows to change no value."""
_CHIPS = {"v4": "TPU_V4", "v5e": "TPU_V5E", "v5p": "TPU_V5P", "v6e": "TPU_V6E", "tpu7x": "TPU_7X"}
_HOMES = "jax._src.tpu_info", "jax._src.pallas.mosaic.tpu_info"
_INFO: Any = importlib.import_module(next(filter(importlib.util.find_spec, _HOMES)))
"""Pallas's table of chips. To import the rest of Pallas takes longer than most proofs do."""
_REGISTRIES: dict[object, Any] = {None: _INFO.registry}
"""Pallas's own, and one for each proof under way: tracing a function may compile and prove more."""


def unknown_settings(settings: Any) -> list[str]:
    """Of a kernel's `compiler_params`, those that are set and that the reader does not know of."""
    fields = dataclasses.fields(settings) if dataclasses.is_dataclass(settings) else ()
    changed = (field.name for field in fields if getattr(settings, field.name) != field.default)
    return [name for name in changed if name not in _SETTINGS.split()]


def scan_operands(params: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def decrements(params: Any, leaves: list[Any]) -> Any:
    """Whether a wait takes what it waits for. `leaves` follow the amount among its arguments."""
    return params["decrement"] if "decrement" in params else leaves[0]


def opened(closed: Any) -> tuple[Any, list[Any], list[Any]]:
    """A jaxpr, the values of its first variables, and all the variables that it is given."""
    jaxpr = getattr(closed, "jaxpr", closed)
    return jaxpr, list(getattr(closed, "consts", ())), [*jaxpr.constvars, *jaxpr.invars]


def pending(spec: Any) -> Any:
    """The combiner that an unreduced array still waits for."""
    return spec.unreduced_kind.name if hasattr(spec, "unreduced_kind") else "sum"


def own_grid_names(mapping: Any) -> tuple[Any, ...]:
    """Without the axes that `vmap` put in front, which only some versions list."""
    return tuple(mapping.grid_names or ())[len(mapping.vmapped_dims) - len(mapping.grid) :]


def is_transformed(mapping: Any) -> bool:
    """Whether a block is seen in another layout than its array's."""
    return bool(getattr(mapping, "transforms", ()))


TENSOR, VECTOR, SCALAR = "tc", "sc_vector_subcore", "sc_scalar_subcore"
"""The kinds of core, as memory spaces name them."""
_KINDS = {"TensorCoreMesh": TENSOR, "VectorSubcoreMesh": VECTOR, "ScalarSubcoreMesh": SCALAR}
DROPS_CORES = jax.__version_info__ < (0, 12, 2)
"""JAX 0.10 ignores the core axes of a device id, between subcores of one kind. 0.12.2 does not."""


class OnCores(NamedTuple):
    """A kernel's jaxpr for each kind of core, and the lengths of their mesh. Where both kinds of a
    SparseCore run, the scalar subcore counts as the last of its subcores."""

    jaxprs: dict[str, Any]
    axes: dict[Any, int]

    @property
    def cores(self) -> int:
        return math.prod(self.axes.values())


def on_cores(eqn: Any) -> OnCores | None:
    """That of a `core_map` or a `pl.kernel`."""
    params = eqn.params
    if eqn.primitive.name not in ("core_map", "mpmd_map") or params.get("external_meshes"):
        return None
    meshes = params.get("meshes") or [params["mesh"]]
    kinds = [_KINDS.get(type(mesh).__name__, "") for mesh in meshes]
    if not all(kinds) or (kinds[1:] and sorted(kinds) != [SCALAR, VECTOR]):
        return None
    axes = dict(max((mesh.shape for mesh in meshes), key=len))
    axes[list(axes)[-1]] += len(meshes) - 1
    return OnCores(dict(zip(kinds, params.get("jaxprs") or [params["jaxpr"]], strict=True)), axes)


def memory_of(aval: Any) -> tuple[str, str]:
    """The name of a memory space, and the kind of core that has it, if that is given."""
    space, _, kind = str(getattr(aval, "memory_space", "")).lower().partition("@")
    return space, kind


def written(jaxpr: Any) -> set[int]:
    """The numbers of the refs that, by its effects, it does more than read."""
    refs = {getattr(e, "input", None) for e in jaxpr.effects if type(e).__name__ != "ReadEffect"}
    return {number for number, variable in enumerate(opened(jaxpr)[2]) if variable in refs}


class _AnyDevice(defaultdict[str, Any]):
    """To ask which devices there are would start JAX's backend, and a proof needs none."""

    def __contains__(self, kind: object) -> bool:
        return True


@contextmanager
def as_for_a_tpu(generation: str) -> Iterator[None]:
    """Lets Pallas, which asks the mesh's devices for their tiles, trace on any devices."""
    chip = partial(_INFO.get_tpu_info_for_chip, getattr(_INFO.ChipVersion, _CHIPS[generation]), 1)
    _REGISTRIES[chip] = _AnyDevice(lambda: chip, _REGISTRIES[None])
    _use_latest_registry()
    try:
        with set_xla_metadata(traced_for=generation):  # JAX keeps traces apart by this.
            yield
    finally:
        del _REGISTRIES[chip]
        _use_latest_registry()


def _use_latest_registry() -> None:
    *_, _INFO.registry = _REGISTRIES.values()
    _INFO.get_tpu_info.cache_clear()


def vmem_of(mesh: Any) -> tuple[str, int]:
    """The chip that a mesh's kernels are traced for, and the bytes of VMEM of one of its cores."""
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if mesh else nullcontext():
        info = _INFO.get_tpu_info()
    return f"TPU {info.chip_version}", info.vmem_capacity_bytes
