"""Calls and loops.

The proof does not look into a codec's kernels: jitted functions named `schedc_encode` and
`schedc_decode`. The name only says where to look. The call counts if its jaxpr is the one that the
requested codec gives at those shapes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from schedc.importers.jaxpr import versions
from schedc.importers.jaxpr.equations import (
    CALLS,
    Equation,
    called,
    expanded,
    has_refs,
    rule,
    type_name,
)
from schedc.importers.jaxpr.layout import concatenated, read
from schedc.importers.jaxpr.reader import CORE, Reader, as_table, is_table, shape_of
from schedc.ir.device import trace as steps
from schedc.ir.device.trace import Window, on_chip

PASSES = 500_000
ENCODE, DECODE = "schedc_encode", "schedc_decode"


@rule("copy stop_gradient optimization_barrier")
@rule("pvary pcast preduced", "axes to")
@rule("vary_unreduced_cast vary_unreduced_cast_p reduced_vary_cast reduced_vary_cast_p", "axes")
@rule("reshard mesh_cast", "dst_sharding concrete_mesh reduction_order")
@rule("xla_metadata_value", "xla_metadata_kvs")
@rule("sharding_constraint layout_constraint", "context_mesh layout unconstrained_dims")
@rule("device_put", "copy_semantics devices srcs")
@rule("name", "name")
@rule("with_memory_space_constraint", "memory_space")
def _identity(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    return given[: len(equation.made)]


@rule("delay")
@rule("trace_value", "label")
@rule(
    "debug_print debug_callback",
    "callback effect partitioned fmt ordered in_tree static_args np_printoptions has_placeholders "
    "logging_record",
)
def _nothing(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    return None if equation.made else []


@rule("check", "debug err_tree")
def _check(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    if is_table(given[0]) and reader.first_with(given[0]) is not None:
        raise reader.unreadable("a check fails, which may halt the chip")
    return []


@rule(
    "jit",
    "jaxpr name inline keep_unused ctx_mesh compiler_options_kvs donated_invars in_layouts "
    "in_shardings out_layouts out_shardings",
)
@rule("remat2 checkpoint", "jaxpr differentiated policy prevent_cse")
@rule("closed_call core_call eval_jaxpr", "call_jaxpr name")
@rule("xla_metadata_call", "jaxpr xla_metadata ad_metadata")
@rule("compute_on", "jaxpr compute_type is_async out_memory_spaces compiler_options_json")
@rule("custom_jvp_call", "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros")
@rule("custom_vjp_call", "call_jaxpr bwd fwd_jaxpr_thunk num_consts out_trees symbolic_zeros")
@rule("remat_opt", "fwd_jaxpr fun_jaxpr_thunk num_consts num_res")
@rule("custom_vmap_call", "call rule in_tree out_tree")
def _call(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    if equation.params.get("name") in (ENCODE, DECODE) and reader.purpose == "collective":
        return _codec(reader, equation, given)
    return reader.run(reader.body(called(equation.eqn)), given)


@rule("schedc_collective", "function model types")
def _deferred(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    """A call of `schedc.jax` on a TPU's mesh, which waits for the devices before it is traced."""
    if equation.parsed is None:
        axes = [axis for axis in reader.axes.items() if axis[0] != CORE]
        function = partial(equation.params["function"], None)
        avals = [v.aval for v in equation.eqn.invars]
        with equation.eqn.ctx.manager:
            equation.parsed = jax.make_jaxpr(function, axis_env=axes)(*avals)
    return reader.run(reader.body(equation.parsed), given)


@rule("call_hi_primitive", "_prim")
def _of_hijax(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    equation.parsed = equation.parsed or expanded(equation.eqn)
    return equation.parsed and reader.run(reader.body(equation.parsed), given)


@rule("platform_index", "platforms")
def _platform(reader: Reader, equation: Equation, given: list[Any]) -> list[Any] | None:
    """Of code that differs by platform, that for a TPU is proved."""
    platforms = equation.params["platforms"]
    fitting = [n for n, names in enumerate(platforms) if names is None or "tpu" in names]
    return [np.array(fitting[:1], np.int32)] if fitting else None


def passes(
    reader: Reader, numbers: Iterable[int], expected: int, in_turn: bool = False
) -> Iterator[int]:
    """The passes of a loop, which XLA may be sure to run `in_turn`. One that is on course to go
    past the limits is ended early."""
    before, ends = reader.spent() if expected > 16 else 0, [len(reader.trace.steps)]
    if in_turn:
        reader.trace.loops.append(ends)
    for done, number in enumerate(numbers):
        if max(done, expected) > PASSES:
            raise reader.unreadable(f"a loop runs past the limit of {PASSES:,} passes")
        if done and not done % 16:
            ahead = (reader.spent() - before) / done * max(0, expected - done)
            reader.check_limits(0.8 * ahead)
        yield number
        ends.append(len(reader.trace.steps))


def _keeps_its_kernels(reader: Reader, equation: Equation, body: Any, constants: int) -> bool:
    """XLA may take a kernel out of a loop, if its operands are the same in every pass."""
    if equation.parsed is None:
        changes = [number >= constants for number in range(len(body.in_avals))]
        equation.parsed = not reader.kernel and _changing(body, changes) is not None
    return equation.parsed


def _changing(closed: Any, inputs: list[bool]) -> list[bool] | None:
    """Which results depend on the inputs that are marked. None if some kernel does not. The last
    operands of a call, a branch or a loop are those of its body."""
    jaxpr, _, variables = versions.opened(closed)
    changing = set(map(id, itertools.compress(variables[::-1], inputs[::-1])))
    for eqn in jaxpr.eqns:
        given = [id(variable) in changing for variable in eqn.invars]
        made: list[bool] | None = [any(given)] * len(eqn.outvars)
        if eqn.primitive.name in (*CALLS, "shard_map"):
            made = _changing(called(eqn), given)
        elif eqn.primitive.name in ("cond", "scan", "while"):
            if any(_changing(body, given) is None for body in jaxprs_in_params(eqn.params)):
                return None
        elif not any(given) and has_refs(eqn):
            return None
        if made is None:
            return None
        changing.update(map(id, itertools.compress(eqn.outvars, made)))
    return [id(variable) in changing for variable in jaxpr.outvars]


@rule("multiple_of", "values")
def _multiple_of(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    """The compiler takes this on trust, and addresses something else if it is false."""
    factor, *others = equation.params["values"]
    if not (others or equation.made[0].shape) and isinstance(given[0], np.ndarray):
        index = reader.number(given[0], "an index")
        if (chip := reader.first_with(index % factor != 0)) is not None:
            what = f"says that {on_chip(index, chip)} is a multiple of {factor}"
            raise reader.ill_formed(chip, what)
    return given


@rule("while", "body_jaxpr body_nconsts cond_jaxpr cond_nconsts")
def _while(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    params = equation.params
    test, body = reader.body(params["cond_jaxpr"]), reader.body(params["body_jaxpr"])
    first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = given[last:]
    in_turn = _keeps_its_kernels(reader, equation, params["body_jaxpr"], params["body_nconsts"])
    return repeated(
        reader,
        passes(reader, itertools.count(), _expected_passes(reader, equation, carry), in_turn),
        lambda carry: reader.run(test, given[:first] + carry)[0],
        lambda carry: reader.run(body, given[first:last] + carry),
        carry,
    )


def repeated(
    reader: Reader,
    turns: Iterable[int],
    test: Callable[[list[Any]], Any],
    body: Callable[[list[Any]], list[Any]],
    carry: list[Any],
) -> list[Any]:
    """Each chip goes on for as long as its own test holds."""
    entered = reader.active
    for _ in turns:
        going = reader.number(test(carry), "the end of a loop")
        if type(going) is not int:
            still = reader.active & (going != 0)
            going = np.count_nonzero(still)
            if going < np.count_nonzero(reader.active):
                reader.active = still
        if not going:
            break
        active, new = reader.active, body(carry)
        if active is not entered:
            reader.active = entered
            new = [reader.merged(active, cases) for cases in zip(carry, new, strict=True)]
            reader.active = active
        carry = new
    reader.active = entered
    return carry


def _expected_passes(reader: Reader, equation: Equation, carry: list[Any]) -> int:
    """For a `fori_loop`, which carries its counter and its end, how often it runs. Otherwise 0."""
    jaxpr = equation.params["cond_jaxpr"].jaxpr
    counts = len(jaxpr.eqns) == 1 and list(jaxpr.eqns[0].invars) == list(jaxpr.invars[:2])
    if not (counts and "fori" in (jaxpr.debug_info.func_src_info or "")):
        return 0
    counter, end = (reader.number(value, "the end of a loop") for value in carry[:2])
    left = end - counter
    return left if type(left) is int else int(left[reader.active].max())


@rule("scan", "jaxpr length reverse unroll num_carry num_consts ft_in ft_out")
def _scan(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    params = equation.params
    body, length = reader.body(params["jaxpr"]), params["length"]
    first, carried = versions.scan_operands(params)
    carry, order = given[first : first + carried], range(length)[:: -1 if params["reverse"] else 1]
    scanned = [x if (table := as_table(x)) is None else table for x in given[first + carried :]]
    outputs = []
    in_turn = params["unroll"] == 1 and _keeps_its_kernels(reader, equation, params["jaxpr"], first)
    for number in passes(reader, order, length, in_turn):
        made = reader.run(body, given[:first] + carry + [_row(reader, x, number) for x in scanned])
        carry = made[:carried]
        outputs.append(made[carried:])
    for number, aval in enumerate(equation.made[carried:]):
        rows = [made[number] for made in outputs[:: order.step]]
        carry.append(concatenated(reader, rows, aval.shape, aval.dtype, 0))
    return carry


def _row(reader: Reader, value: Any, number: int) -> Any:
    if is_table(value):
        return value[:, number]
    size = math.prod(value.shape[1:])
    return read(reader, value, Window(number * size, size), value.shape[1:])


class Coding(NamedTuple):
    """One way to encode an array of some shape, as `rows` payloads that each stand alone."""

    format: Hashable
    rows: int
    encode: Callable[..., Any]
    decode: Callable[..., Any]


Codings = Callable[[tuple[int, ...]], Iterable[Coding]]
"""The ways in which the requested codec encodes float32 of a shape."""


def _codec(reader: Reader, equation: Equation, given: list[Any]) -> list[Any]:
    name, avals = equation.params["name"], equation.made
    if reader.codings is None:
        return reader.not_followed(equation, given, "a codec is used; name it in `compression=`")
    if (key := (name, called(equation.eqn))) not in reader.recognised:
        reader.recognised[key] = _recognised(reader, equation, given)
    if (coding := reader.recognised[key]) is None:
        what = f"`{name}` is not the code of the codec that was asked for"
        return reader.not_followed(equation, given, what)
    if name == DECODE:
        decode = steps.Decode(coding.format, coding.rows)
        return [reader.record(decode, given, avals[0].shape, avals[0].dtype)]
    widths = tuple(aval.size // coding.rows for aval in avals)
    dtypes = tuple(type_name(aval.dtype) for aval in avals)
    encode = steps.Encode(coding.format, coding.rows, widths, dtypes, random=bool(given[1:]))
    payloads = reader.record(encode, given[:1], (coding.rows * sum(widths),))
    starts = itertools.accumulate((aval.size for aval in avals), initial=0)
    return [
        reader.record(steps.Read(Window(start, aval.size)), [payloads], aval.shape, aval.dtype)
        for start, aval in zip(starts, avals, strict=False)
    ]


def _recognised(reader: Reader, equation: Equation, given: list[Any]) -> Coding | None:
    encodes = equation.params["name"] == ENCODE
    shapes = [jax.ShapeDtypeStruct(shape_of(x), x.dtype) for x in given]
    plain = shapes if encodes else equation.made
    if not plain or plain[0].dtype != np.float32 or not plain[0].size:
        return None
    found = reader.outlines.of(called(equation.eqn))
    for coding in reader.codings(plain[0].shape):
        try:
            wanted = jax.make_jaxpr(coding.encode if encodes else coding.decode)(*shapes)
        except Exception:  # The codec does not take these shapes, so this is not its code.
            continue
        if reader.outlines.of(wanted) == found:
            return coding
    return None
