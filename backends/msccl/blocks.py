"""Moves to thread blocks, channels and dependencies, within a runtime's limits.

All blocks take their steps in the one order of the moves, and every dependency points back in it.
So both ends of the first unfinished move are always ready, and the file cannot deadlock even if a
FIFO holds nothing.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from schedc.ir.device import msccl
from schedc.ir.device.moves import DST, NONE, SRC, TICKS, TIME
from schedc.ir.device.msccl import Accesses, Block, Buffers, Gpu, Runtime, Step
from schedc.ir.specs import AllGather
from schedc.support.errors import SchedcError


class LimitError(SchedcError):
    """The moves need more of something than the runtime has."""


def into_blocks(moves: np.ndarray, buffers: Buffers, room: Runtime, *, paired: bool) -> list[Gpu]:
    """With `paired`, one block both sends to and receives from a peer, so they take turns."""
    layout = _Layout(buffers, room, paired)
    rounds = moves[:, TIME] // TICKS
    numbers = np.searchsorted(np.unique(rounds[moves[:, SRC] != moves[:, DST]]), rounds) + 1
    for number, move in zip(numbers.tolist(), moves.tolist(), strict=True):
        _, src, dst, source, base, target, count = move
        for done in range(0, count, msccl.COUNT):
            onto = NONE if base == NONE else base + done
            part = source + done, onto, target + done, min(msccl.COUNT, count - done)
            layout.place(layout.steps(number, src, dst, *part))
    sizes = {buffer: buffers.size(buffer) for buffer in "io"}
    gpus = zip(layout.scratch, layout.blocks, strict=True)
    return [Gpu({**sizes, "s": scratch}, blocks) for scratch, blocks in gpus]


class _Layout:
    def __init__(self, buffers: Buffers, room: Runtime, paired: bool) -> None:
        self.buffers, self.room, self.paired = buffers, room, paired
        self.blocks: list[list[Block]] = [[] for _ in range(buffers.ngpus)]
        self.scratch = [0] * buffers.ngpus
        self.accesses = [Accesses() for _ in range(buffers.ngpus)]
        self.open: dict[tuple[int, int], list[Block]] = {}
        """The newest blocks for moves from one GPU to another: one at each end."""
        self.load: Counter[tuple[int, int]] = Counter()
        self.placed: list[tuple[int, int]] = []
        self.awaited: dict[tuple[int, int, int], int] = {}

    def steps(
        self, number: int, src: int, dst: int, source: int, base: int, target: int, count: int
    ) -> list[Step]:
        """The steps of a move in round `number`: one on each GPU that takes part."""
        # A send names the peer's destination, and a receive the peer's source, as a courtesy.
        operands = *self.locate(src, source, count), *self.locate(dst, target, count), count
        if src == dst:
            return [Step(dst, 0, 0, "cpy" if base == NONE else "re", *operands)]
        send = Step(src, 0, 0, "s", *operands, schedc_round=number)
        if base == NONE:
            return [send, Step(dst, 0, 0, "r", *operands)]
        buffer, offset = self.locate(dst, base, count)
        return [send, Step(dst, 0, 0, "rrc", buffer, offset, *operands[2:])]

    def place(self, steps: list[Step]) -> None:
        src, dst = steps[0].gpu, steps[-1].gpu
        conflicts = [
            self.accesses[step.gpu].conflicts(number, *self.buffers.operands(step))
            for number, step in enumerate(steps, len(self.placed))
        ]
        blocks = self.open.get((src, dst)) or self.connect(src, dst)
        waits = list(map(self.waits, blocks, conflicts))
        if not self.fits(blocks, waits):
            blocks = self.connect(src, dst)
            waits = list(map(self.waits, blocks, conflicts))
        if not self.fits(blocks, waits):
            raise LimitError(
                f"a step between gpus {src} and {dst} waits for more blocks than the limit of "
                f"{self.room.steps_per_block} steps per block allows"
            )
        for block, step, awaited in zip(blocks, steps, waits, strict=True):
            self.append(block, step, awaited)

    def fits(self, blocks: list[Block], waits: list[list[tuple[int, int]]]) -> bool:
        """Whether each block has room for one more step, after a nop for each further wait."""
        lengths = (len(tb.steps) + max(1, len(w)) for tb, w in zip(blocks, waits, strict=True))
        return max(lengths) <= self.room.steps_per_block

    def locate(self, gpu: int, address: int, count: int) -> tuple[str, int]:
        """The buffer and offset of an address. In place, the longer buffer stands for both."""
        whole = "o" if self.buffers.collective is AllGather else "i"
        lap = min(2, address // self.buffers.chunks)
        offset = address - lap * self.buffers.chunks
        if offset + count > msccl.OFFSET:
            raise LimitError(
                f"gpu {gpu} needs a buffer of over {msccl.OFFSET:,} chunks, the limit of an offset"
            )
        if lap == 2:
            self.scratch[gpu] = max(self.scratch[gpu], offset + count)
        return (whole, "o", "s")[lap], offset

    def connect(self, src: int, dst: int) -> list[Block]:
        """New blocks for moves from `src` to `dst`, on the next channel that has room."""
        if src == dst:
            ends = [(src, -1, -1)]
        elif self.paired:
            ends = [(src, dst, dst), (dst, src, src)]
        else:
            ends = [(src, dst, -1), (dst, -1, src)]
        chan = self.open[src, dst][0].chan + 1 if src != dst and (src, dst) in self.open else 0
        while max(self.load[src, chan], self.load[dst, chan]) == msccl.BLOCKS_PER_CHANNEL:
            chan += 1
        steps = f"at the limit of {self.room.steps_per_block} steps per block"
        if chan >= msccl.CHANNELS:
            raise LimitError(
                f"the messages from gpu {src} to gpu {dst} need more than the limit of "
                f"{msccl.CHANNELS} channels, {steps}"
            )
        for gpu, send, recv in ends:
            if len(self.blocks[gpu]) == self.room.blocks_per_gpu:
                raise LimitError(
                    f"gpu {gpu} needs more than the limit of {self.room.blocks_per_gpu} thread "
                    f"blocks per GPU, with a block for each peer and {steps}"
                )
            self.blocks[gpu].append(Block(gpu, len(self.blocks[gpu]), send, recv, chan, []))
            self.load[gpu, chan] += 1
        blocks = [self.blocks[gpu][-1] for gpu, _, _ in ends]
        self.open[src, dst] = blocks
        if self.paired:
            self.open[dst, src] = blocks[::-1]
        return blocks

    def waits(self, block: Block, conflicts: set[int]) -> list[tuple[int, int]]:
        """The last conflicting step of each other block, unless `block` has waited for it."""
        latest = dict(sorted(self.placed[number] for number in conflicts))
        return [
            (tb, s)
            for tb, s in latest.items()
            if tb != block.id and self.awaited.get((block.gpu, block.id, tb), -1) < s
        ]

    def append(self, block: Block, step: Step, waits: list[tuple[int, int]]) -> None:
        gpu, steps = block.gpu, block.steps
        for tb, s in waits:
            if tb > msccl.DEPID:
                raise LimitError(
                    f"gpu {gpu} needs to wait for thread block {tb}, past the limit of "
                    f"{msccl.DEPID} for a depid"
                )
            self.awaited[gpu, block.id, tb] = s
            others = self.blocks[gpu][tb].steps
            others[s] = others[s]._replace(hasdep=1)
        *earlier, (depid, deps) = waits or [(-1, -1)]
        for tb, s in earlier:
            steps.append(Step(gpu, block.id, len(steps), "nop", "i", -1, "o", -1, 0, tb, s))
        self.placed.append((block.id, len(steps)))
        # Without hasdep, the runtimes fuse a run of `re` and give them all the last one's cnt.
        hasdep, s = int(step.type == "re"), len(steps)
        steps.append(step._replace(tb=block.id, s=s, depid=depid, deps=deps, hasdep=hasdep))
