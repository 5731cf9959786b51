"""Compiles an emitted module for a slice. It is run as a script: libtpu cannot be unloaded, and
may end its process. The request comes as JSON on stdin, and the answer goes to a file."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import jax
from jax.experimental import topologies


def slice_devices(name: str, slices: int) -> list[Any]:
    options: dict[str, Any] = {"num_slices": slices} if slices > 1 else {}
    if name.startswith("v4"):
        options["chip_config_name"] = "megacore"
    if name.endswith((":1x1", ":1x1x1")):
        options["chips_per_host_bounds"] = (1, 1, 1)
    if name.endswith("_twisted"):
        options["wrap"] = (True, True, True)
    return list(topologies.get_topology_desc(name, "tpu", **options).devices)


def compiled(request: dict[str, Any]) -> dict[str, Any]:
    emitted: dict[str, Any] = {"__name__": "emitted"}
    exec(compile(request["source"], "<emitted>", "exec"), emitted)
    mesh = emitted["make_mesh"](slice_devices(request["name"], request["slices"]))
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(mesh.axis_names))

    def abstract(shape: tuple[int, ...], dtype: Any) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=rows)

    inputs = [abstract((mesh.size, *shape), dtype) for shape, dtype in emitted["INPUTS"]]
    arguments: list[Any] = [inputs if request["listed"] else inputs[0]]
    if request.get("fused"):
        arguments = inputs
    if "init_state" in emitted:
        state = emitted["init_state"]()
        arguments.append(jax.tree.map(lambda leaf: abstract(leaf.shape, leaf.dtype), state))
    function = emitted["build"](mesh)
    if request.get("consumed"):
        # As within a step, where the array has its own shape and something reads the result.
        ((shape, dtype),), spec = emitted["INPUTS"], rows.spec
        arguments = [abstract((mesh.size * shape[0], *shape[1:]), dtype)]
        step = jax.shard_map(
            lambda x: 2 * emitted["per_device"](x), mesh=mesh, in_specs=spec, out_specs=spec
        )
        function = jax.jit(step)
    start = time.perf_counter()
    executable = function.lower(*arguments).compile()
    return {
        "seconds": time.perf_counter() - start,
        "hlo": executable.as_text(),
        "accessed": float(executable.cost_analysis().get("bytes accessed", 0)),
        "scratch": executable.memory_analysis().temp_size_in_bytes,
        "places": [(getattr(d, "slice_index", 0), *d.coords) for d in mesh.devices.flat],
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(compiled(json.load(sys.stdin))), "utf-8")
