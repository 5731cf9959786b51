"""Put the requested compression into each collective.

Compressing once and low-rank factors are spelt out here. Recompression only marks the op with its
codec, since where the hops are is not known before decomposing.

    %1 = all_reduce %0 axes=[x]

becomes

    %1 = compress %0 codec=sign length=256
    %2 = all_gather %1 axes=[x]
    %3 = decompress %2 codec=sign length=256
    %4 = fold %3 rows=4 axes=[x]
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from schedc.ir import ops
from schedc.ir.builder import Builder, rewrite
from schedc.ir.check import Level, contract, level_of
from schedc.ir.codec import Codec, Compressor, LowRank
from schedc.ir.module import Body, Keep, Module
from schedc.passes.decompose import around_fast_axes
from schedc.support.errors import SchedcError
from schedc.topology.topology import Axes


@contract(needs=Level.REQUESTED, gives=Level.COMPRESSED)
def compress(module: Module) -> Module:
    if module.compression is None:
        return module
    codec = module.compression.codec
    if not _is_as_requested(module):
        if level_of(module) < Level.COMPRESSED:
            raise SchedcError(
                "pass compress cannot take this module; its collectives have been split up "
                "without their compression; run compress before combine and decompose"
            )
        return module
    warmup = tuple((until, _stage(module, early)) for until, early in codec.warmup_stages())
    return replace(module, body=_stage(module, codec), warmup=warmup)


def _is_as_requested(module: Module) -> bool:
    plain = ops.Input | ops.Cast | ops.Scale | ops.Collective
    return (
        not module.warmup
        and all(isinstance(op, plain) for op in module.body.ops)
        and not any(op.using or op.program or ops.hop_codec(op) for op in module.body.collectives)
    )


def _stage(module: Module, codec: Compressor | None) -> Body:
    def rule(builder: Builder, op: ops.Op) -> str | None:
        if not isinstance(op, ops.Collective) or not (slow := module.compressed_axes(op.axes)):
            return None
        tensor = _Tensor(builder, op, _spec_index(builder, op.args[0]))
        match codec:
            case LowRank():
                return tensor.low_rank(codec)
            case Codec():
                return tensor.encoded(codec, slow)
        return None

    return rewrite(module, rule)


def _spec_index(builder: Builder, value: str) -> int:
    while not isinstance(op := builder.ops[value], ops.Input):
        if len(op.args) != 1:
            raise SchedcError(f"cannot compress a collective of {op.opcode}; compress first")
        value = op.args[0]
    return op.index


@dataclass(frozen=True)
class _Tensor:
    """The collective of spec `index`."""

    builder: Builder
    op: ops.Collective
    index: int

    def encoded(self, codec: Codec, slow: Axes) -> str:
        builder, value = self.builder, self.unscaled()
        if decay := codec.momentum_decay:
            operands = value, self.state("momentum")
            value = momentum = builder.add(ops.Apply(operands, function="momentum", decay=decay))
        op = replace(self.op, args=(self.with_residual(value),))
        first = len(builder.ops)
        if isinstance(op, ops.Reducing) and codec.recompress:
            result = builder.add(replace(op, codec=codec))
        else:
            once = partial(self.once, codec)
            result = around_fast_axes(builder, op, slow, codec.alignment, once, builder.add)
        if decay:
            sent = self.own_share(first) or result
            masked = builder.add(ops.Apply((momentum, sent), function="mask"))
            builder.keeps.append(Keep("momentum", self.index, masked))
        return result

    def once(self, codec: Codec, op: ops.Collective) -> str:
        """Each chip compresses its operand, the tensor or a shard of it, a single time. Whoever
        needs a sum decodes the payloads and adds them in member order."""
        builder, (value,) = self.builder, op.args
        members = builder.module.topology.group_size(op.axes)
        length = builder.size(value) // ops.rows(op, builder.module.topology)[0]
        carrier = ops.AllGather if ops.replicates(op) else ops.AllToAll
        codec = codec.for_chunk(length, builder.size(self.op.args[0]))
        decoded = builder.through_payloads(
            value, codec, length, lambda sent: builder.add(carrier((sent,), axes=op.axes))
        )
        if isinstance(op, ops.AllGather | ops.AllToAll):
            return decoded
        return builder.add(ops.Fold((decoded,), rows=members, axes=op.axes))

    def own_share(self, first: int) -> str | None:
        """What the chip itself sent, if an op from `first` on compressed its whole tensor."""
        builder = self.builder
        for op in list(builder.ops.values())[first:]:
            if isinstance(op, ops.Compress) and op.length == builder.size(self.op.args[0]):
                dtype = builder.types[op.args[0]].dtype
                own = ops.Decompress((op.name,), codec=op.codec, length=op.length, dtype=dtype)
                return builder.add(own)
        return None

    def low_rank(self, codec: LowRank) -> str | None:
        """PowerSGD (Vogels, Karimireddy and Jaggi, 2019), with a warm start."""
        builder, rank = self.builder, codec.rank
        if codec.matrix(builder.module.specs[self.index].shape) is None:
            return None

        def apply(function: str, *operands: str) -> str:
            return builder.add(ops.Apply(operands, function=function, rank=rank))

        def summed(value: str) -> str:
            return builder.add(replace(self.op, args=(value,)))

        matrix, basis = self.with_residual(self.unscaled()), self.state("basis")
        left = apply("orthogonalise", summed(apply("project", matrix, basis)))
        right = summed(apply("coproject", matrix, left))
        builder.keeps.append(Keep("basis", self.index, apply("warm_start", right, basis)))
        return builder.add(ops.Expand((matrix, left, right), rank=rank, axes=self.op.axes))

    def unscaled(self) -> str:
        """The operand before a mean scales it down, since state is kept in the inputs' units."""
        operand = self.builder.ops[self.op.args[0]]
        return operand.args[0] if isinstance(operand, ops.Scale) else operand.name

    def with_residual(self, value: str) -> str:
        """An unscaled value with its residual, scaled as the operand was."""
        builder, operand = self.builder, self.builder.ops[self.op.args[0]]
        if builder.module.state_type("residual", self.index):
            value = builder.add(ops.Add((value, self.state("residual"))))
        if isinstance(operand, ops.Scale):
            value = builder.add(replace(operand, args=(value,)))
        return value

    def state(self, kind: str) -> str:
        return self.builder.add(ops.State(kind=kind, index=self.index))
