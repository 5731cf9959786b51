"""Building and rewriting bodies."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, cast

from schedc.ir import ops
from schedc.ir.codec import Codec, LowRank
from schedc.ir.dtypes import widened
from schedc.ir.inference import MOST_SCALE, infer
from schedc.ir.module import Body, Compression, Keep, Module, Type
from schedc.ir.specs import Broadcast, Reduction, Spec
from schedc.topology.topology import Axes, Topology


class Builder:
    """Appends ops under fresh names. The shorthands leave out ops that would do nothing."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.ops: dict[str, ops.Op] = {}
        self.types: dict[str, Type] = {}
        self.keeps: list[Keep] = []

    def add(self, op: ops.Op) -> str:
        if op.name != (name := str(len(self.ops))):
            op = replace(op, name=name)
        self.types[op.name] = infer(self.module, op, self.types, self.ops)
        self.ops[op.name] = op
        return op.name

    def size(self, value: str) -> int:
        return self.types[value].size

    def cast(self, value: str, dtype: str) -> str:
        same = self.types[value].dtype == dtype
        return value if same else self.add(ops.Cast((value,), dtype=dtype))

    def pad(self, value: str, multiple: int, rows: int = 1) -> str:
        """Pad each row to a multiple of `multiple`."""
        row = self.size(value) // rows
        length = -(-row // multiple) * multiple
        return value if length == row else self.add(ops.Pad((value,), length=length, rows=rows))

    def slice(self, value: str, start: int, stop: int, rows: int = 1) -> str:
        whole = (stop - start) * rows == self.size(value)
        return value if whole else self.add(ops.Slice((value,), start=start, stop=stop, rows=rows))

    def split(self, value: str, lengths: Sequence[int], rows: int = 1) -> list[str]:
        spans = pairwise(accumulate(lengths, initial=0))
        return [self.slice(value, start, stop, rows) for start, stop in spans]

    def concat(self, values: Sequence[str], rows: int = 1) -> str:
        return values[0] if len(values) == 1 else self.add(ops.Concat(tuple(values), rows=rows))

    def end_to_end(
        self, values: Sequence[str], multiple: int, rows: tuple[int, int], run: Callable[[str], str]
    ) -> list[str]:
        """Each value's part of what one collective gives for all of them, padded to a `multiple`
        and joined. `run` adds that collective, and `rows` are its `ops.rows`."""
        rows_in, rows_out = rows
        padded = [self.pad(value, multiple, rows_in) for value in values]
        result = run(self.concat(padded, rows_in))
        parts = self.split(result, [self.size(value) // rows_in for value in padded], rows_out)
        return [
            self.slice(part, 0, self.size(value) // rows_in, rows_out)
            for value, part in zip(values, parts, strict=True)
        ]

    def transpose(self, value: str, shape: Sequence[int], order: Sequence[int]) -> str:
        if list(order) == sorted(order):
            return value
        return self.add(ops.Transpose((value,), shape=tuple(shape), order=tuple(order)))

    def reorder(self, value: str, old: Axes, new: Axes) -> str:
        """Rows that are listed row-major along the axes `old`, listed along `new` instead."""
        lengths = [self.module.topology.length(axis) for axis in old]
        return self.transpose(value, lengths, [old.index(axis) for axis in new])

    def through_payloads(
        self, value: str, codec: Codec, length: int, move: Callable[[str], str]
    ) -> str:
        """Compress rows of `length` elements, move the bytes, and decompress what arrives."""
        payload = self.add(ops.Compress((value,), codec=codec, length=length))
        dtype = self.types[value].dtype
        return self.add(ops.Decompress((move(payload),), codec=codec, length=length, dtype=dtype))

    def copy(self, body: Body, rule: Rule | None = None) -> dict[str, str]:
        """Append a body's ops through `rule`, as `rewrite` describes. Returns their new names."""
        renamed: dict[str, str] = {}
        for op in body.ops:
            if op.args != (args := tuple(renamed[arg] for arg in op.args)):
                op = replace(op, args=args)
            renamed[op.name] = (rule and rule(self, op)) or self.add(op)
        return renamed

    def finish(self, old: Body, renamed: Mapping[str, str]) -> Body:
        """The ops so far, with the outputs and kept state of `old` under their new names."""
        self.keeps += [keep._replace(value=renamed[keep.value]) for keep in old.keeps]
        return self.body([renamed[name] for name in old.outputs])

    def body(self, outputs: Sequence[str]) -> Body:
        return Body(tuple(self.ops.values()), tuple(outputs), tuple(self.keeps))


Rule = Callable[[Builder, ops.Op], str | None]


def rewrite(module: Module, rule: Rule | None = None) -> Body:
    """`module.body` with `rule` applied to each op, in order.

    The rule sees the op under its old name, with its operands already rewritten. It returns the
    value that replaces the op, or None to keep it.
    """
    builder = Builder(module)
    return builder.finish(module.body, builder.copy(module.body, rule))


def map_stages(module: Module, change: Callable[[Module], Body]) -> Module:
    """The module with each of its bodies changed; if none is, the same one, which has its types."""
    *early, last = map(change, module.stages())
    steps = (until for until, _ in module.warmup)
    changed = replace(module, body=last, warmup=tuple(zip(steps, early, strict=True)))
    return module if changed == module else changed


def rewrite_stages(module: Module, rule: Rule) -> Module:
    return map_stages(module, lambda stage: rewrite(stage, rule))


def collective_of(spec: Spec, topology: Topology, value: str) -> ops.Collective:
    """The one op that a spec asks for; for a mean, its sum."""
    attributes: dict[str, Any] = {"axes": spec.axes_in(topology)}
    if isinstance(spec, Reduction):
        attributes["op"] = spec.combiner
    elif isinstance(spec, Broadcast):
        attributes["root"] = spec.root
    return cast(ops.Collective, ops.OPS[spec.kind]((value,), **attributes))


def rows_of(spec: Spec, topology: Topology) -> tuple[int, int]:
    """The `ops.rows` of the op that a spec asks for."""
    return ops.rows(collective_of(spec, topology, ""), topology)


def from_specs(
    specs: Sequence[Spec],
    topology: Topology,
    algorithm: str,
    compression: Compression | None = None,
    listed: bool = False,
) -> Module:
    """The module that every pipeline starts from: one collective per spec, in its casts."""
    empty = Body((), ())
    module = Module(topology, tuple(specs), empty, algorithm, (), compression, listed=listed)
    builder = Builder(module)
    return replace(module, body=builder.body([_stated(builder, i) for i in range(len(specs))]))


def _stated(builder: Builder, index: int) -> str:
    module = builder.module
    spec, topology = module.specs[index], module.topology
    spec.result_shape(topology)
    value = builder.add(ops.Input(index=index))
    if module.compression:
        value = builder.cast(value, widened(spec.dtype))
    elif isinstance(spec, Reduction):
        value = builder.cast(value, spec.working_dtype)
    is_mean = isinstance(spec, Reduction) and spec.op == "mean"
    axes, codec = spec.axes_in(topology), module.compression.codec if module.compression else None
    headroom = 1
    if isinstance(spec, Reduction) and spec.scales_first and (codec is None or codec.scale_free):
        terms = topology.groups(axes).shape[1]
        if isinstance(codec, LowRank):
            terms *= max(codec.matrix(spec.shape) or [1])  # Its products also sum along the matrix.
        headroom = min(1 << (terms - 1).bit_length(), MOST_SCALE)
        value = builder.add(ops.Scale((value,), over=headroom))
    value = builder.add(collective_of(spec, topology, value))
    if is_mean:
        if spec.result_dtype != spec.dtype:
            value = builder.cast(value, spec.result_dtype)
        value = builder.add(ops.Scale((value,), times=headroom, axes=axes))
    in_range = is_mean or not isinstance(spec, Reduction)
    if module.compression and spec.dtype == "float16" and in_range:
        # The exact result fits, so whatever lies past the largest float16 is the codec's error.
        return builder.add(ops.Cast((value,), dtype="float16", saturate=True))
    return builder.cast(value, spec.result_dtype)
