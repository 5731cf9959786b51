"""Assertions: a schedule by proof and against plain numpy, and a codec against its contract."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from schedc.backends.pysource.codec_source import KernelSource
from schedc.compiler import compile
from schedc.functions import verify_equivalent, verify_function, verify_safe
from schedc.ir import dtypes, specs
from schedc.ir.codec import Codec, Compressor, resolve
from schedc.ir.reference import COMBINERS
from schedc.schedule import Schedule, verify
from schedc.support.errors import SchedcError
from schedc.topology.topology import Topology

RUN_BYTES = 2**28
"""Past this many bytes of buffers, the proof has to do."""


def assert_correct(
    schedule: Schedule | Callable[..., Any],
    spec: Any = None,
    mesh: Any = None,
    *,
    seed: int = 0,
    **options: Any,
) -> None:
    """Raise AssertionError, with the counterexample, unless the schedule is proved.

    An exact schedule of modest size must also give numpy's own result on random inputs. In place
    of a schedule this takes a function, with the arguments of `schedc.verify_function`.
    """
    __tracebackhide__ = True
    if callable(schedule):
        if not (verdict := verify_function(schedule, spec, mesh, **options)):
            raise AssertionError(str(verdict))
        return
    if spec is not None or mesh is not None or options:
        raise SchedcError("a schedule knows its spec and its topology; those are for a function")
    if not (verdict := verify(schedule)):
        raise AssertionError(str(verdict))
    module, rng = schedule._module, np.random.default_rng(seed)
    if module.fused:
        return
    widest = max(value.nbytes for value in module.types.values())
    if verdict.approximate or widest * len(module.topology.chips) > RUN_BYTES:
        return
    inputs = [exact_inputs(spec, module.topology, rng) for spec in module.specs]
    outputs = schedule.run(inputs) if module.listed else [schedule.run(inputs[0])]
    for spec, given, found in zip(module.specs, inputs, outputs, strict=True):
        wanted = reference(spec, module.topology, given)
        if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
            raise AssertionError(f"{spec} gave {found.dtype}{list(found.shape)}")
        is_mean = isinstance(spec, specs.Reduction) and spec.op == "mean"
        rounding = 2.0 ** (-6 if found.itemsize == 2 else -20) if is_mean else 0
        np.testing.assert_allclose(found.astype(complex), wanted.astype(complex), rtol=rounding)


def assert_safe(fn: Callable[..., Any], *args: Any, **options: Any) -> None:
    """Raise AssertionError, with the verdict, unless `schedc.verify_safe` proves the function."""
    __tracebackhide__ = True
    if not (verdict := verify_safe(fn, *args, **options)):
        raise AssertionError(str(verdict))


def assert_equivalent(
    fn: Callable[..., Any], reference: Callable[..., Any], *args: Any, **options: Any
) -> None:
    """Raise AssertionError, with the verdict, unless `schedc.verify_equivalent` proves them."""
    __tracebackhide__ = True
    if not (verdict := verify_equivalent(fn, reference, *args, **options)):
        raise AssertionError(str(verdict))


def assert_codec(codec: Compressor | str, *, seed: int = 0) -> None:
    """Raise AssertionError unless a codec keeps the contract that schedules rely on.

    It takes rows of any length, each on its own, and lets NaN and inf show. `payload_bytes` is
    true, and numpy, JAX and the emitted code agree. How large its errors are is not checked.

    Args:
        codec: A codec, or the name of a registered one, such as "int8(block=32)".
        seed: Of the random rows.
    """
    __tracebackhide__ = True
    if not isinstance(codec, Codec):
        codec = resolve(codec)
    rng = np.random.default_rng(seed)
    if not isinstance(codec, Codec):
        return _assert_low_rank(codec, rng)
    block = min(codec.alignment, 2**15)
    for length in dict.fromkeys([2 * block + 3, 1, 2, block, 1000]):
        try:
            with np.errstate(all="ignore"):
                _assert_rows(codec, length, rng)
        except Exception as error:
            why = error if isinstance(error, AssertionError) else f"it raises {error!r}"
            raise AssertionError(f"{codec}, on rows of {length}: {why}") from error


def _assert_rows(codec: Codec, length: int, rng: np.random.Generator) -> None:
    import jax

    sizes = np.array([1, 1, 1e-3, 1e3, 0, 1, 1, 1], "float32")[:, None]
    x = rng.standard_normal((8, length), "float32") * sizes
    x[[5, 6, 7], rng.integers(length, size=3)] = np.nan, np.inf, -np.inf
    noise = rng.random(x.shape, "float32")

    def both_ways(coder: Any, xp: Any, x: Any, noise: Any) -> tuple[Any, Any]:
        payload = coder.encode(xp, x.copy(), noise if codec.stochastic else None)
        _require_type("encode", payload, "uint8", len(x), codec.payload_bytes(length))
        decoded = coder.decode(xp, payload.copy(), length)
        _require_type("decode", decoded, "float32", len(x), length)
        return payload, decoded

    payload, decoded = both_ways(codec, np, x, noise)
    shown = ~np.isfinite(decoded).all(axis=1)
    _require(not shown[:5].any(), "finite values decode to NaN or inf (one row is all zeros)")
    _require(shown[5:].all(), "a row with NaN or inf must decode to something that is not finite")
    alone = [both_ways(codec, np, x[[row]], noise[[row]])[1][0] for row in range(len(x))]
    _require(_agree(np.array(alone), decoded), "a row decodes differently beside other rows")
    source = KernelSource()
    copy = source.loaded(source.codec(codec))
    copied = both_ways(copy, np, x, noise)[1]
    _require(np.array_equal(copied, decoded, equal_nan=True), "its emitted copy gives other values")

    def in_jax(x: Any, noise: Any, payload: Any) -> tuple[Any, Any]:
        own = both_ways(copy, jax.numpy, x, noise)[1]
        return own, codec.decode(jax.numpy, payload, length)

    own, of_numpy = map(np.asarray, jax.jit(in_jax)(x, noise, payload))
    _require(_agree(of_numpy, decoded), "JAX decodes numpy's payload to other values")
    _require(
        not np.isfinite(own[5:]).all(axis=1).any(),
        "under JAX, a row with NaN or inf decodes to finite values. XLA's max of floats may skip a "
        'NaN; that of their bits does not: xp.abs(x).view("int32").max(axis).view("float32")',
    )
    # A last bit of difference may tip a value over to the next level.
    _require(_agree(own, decoded, share=0.998), "JAX encodes to other values than numpy")


def _assert_low_rank(codec: Compressor, rng: np.random.Generator) -> None:
    """It has no rows and no payload, so a whole schedule stands in. JAX would need devices."""
    spec = specs.AllReduce((8 * getattr(codec, "rank", 1) + 3,) * 2)
    schedule = compile(spec, Topology.torus((2,)), compression=codec)
    x, plan = rng.standard_normal((2, *spec.shape), "float32"), dict[str, Any]()
    exec(schedule.emit("numpy"), plan)
    _require(_agree(plan["run"](x)[0], schedule.run(x)[0]), f"emitted {codec} gives other values")
    x[0, 0, 0] = np.nan
    _require(np.isnan(schedule.run(x)).any(), f"{codec} hides a NaN")


def _agree(found: np.ndarray, wanted: np.ndarray, share: float = 1) -> bool:
    """Whether this share of the values is the same but for rounding, as seen from its row."""
    finite = np.isfinite(wanted)
    room = 1e-5 * np.abs(wanted, where=finite, out=np.zeros_like(wanted)).max(axis=1, keepdims=True)
    same = np.where(finite, np.abs(found - wanted) <= room, ~np.isfinite(found))
    return bool(same.mean() >= share)


def _require_type(method: str, array: Any, dtype: str, *shape: int) -> None:
    source = "payload_bytes says" if method == "encode" else "it must give"
    found, wanted = f"{array.dtype}{list(array.shape)}", f"{dtype}{list(shape)}"
    _require(found == wanted, f"{method} gives {found}, but {source} {wanted}")


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def exact_inputs(spec: specs.Spec, topology: Topology, rng: np.random.Generator) -> np.ndarray:
    """Random whole numbers, few or small enough that no order of combining them rounds."""
    shape = len(topology.chips), *spec.shape
    op = spec.combiner if isinstance(spec, specs.Reduction) else "max"
    room = 127 if dtypes.itemsize(spec.dtype) <= 2 else 2**20
    if op == "prod":
        values = rng.choice([-1, 1], shape) * (1 + (rng.random(shape) < 0.3) * _few(shape, 6, rng))
    elif op == "sum":
        values = rng.integers(0, max(1, room // shape[0]) + 1, shape) * _few(shape, room, rng)
    else:
        values = rng.integers(0, room, shape)
    if spec.dtype == "bool":
        values = values % 2
    elif spec.dtype in dtypes.COMPLEX:
        values = values * rng.choice([1, 1j], shape)
    return np.asarray(values).astype(dtypes.to_numpy(spec.dtype))


def reference(spec: specs.Spec, topology: Topology, inputs: np.ndarray) -> np.ndarray:
    """What a spec means, in plain numpy."""
    chips, result = np.array(topology.chips), dtypes.to_numpy(spec.result_dtype)
    outputs = np.empty((len(chips), *spec.result_shape(topology)), result)
    for group in topology.groups(spec.axes_in(topology)):
        rows = np.searchsorted(chips, group[group >= 0])
        block, n = inputs[rows], len(rows)
        match spec:
            case specs.Reduction():
                wide = np.float64 if spec.dtype in dtypes.FLOATS else spec.working_dtype
                total = COMBINERS[spec.combiner].reduce(block.astype(wide), dtype=wide)
                total = total / n if spec.op == "mean" else total
                scatters = isinstance(spec, specs.ReduceScatter)
                outputs[rows] = np.split(total, n) if scatters else total
            case specs.AllGather():
                outputs[rows] = np.concatenate(block)
            case specs.AllToAll():
                outputs[rows] = [np.concatenate(parts) for parts in np.split(block, n, axis=1)]
            case specs.Broadcast():
                outputs[rows] = block[spec.root]
    return outputs


def _few(shape: tuple[int, ...], most: int, rng: np.random.Generator) -> np.ndarray:
    """A mask that is true on at most `most` chips for each element."""
    return rng.random(shape).argsort(axis=0) < most
