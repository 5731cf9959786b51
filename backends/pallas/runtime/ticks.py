"""What runs on the chip: a loop over ticks and steps, which reads its instructions from a table."""

from collections import namedtuple
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from schedc.backends.pallas.runtime.launch import device_at, launch


class Buffer(namedtuple("Buffer", "frames turn cells tiles parts dtype encoded")):
    """A ring of frames in VMEM, which each tick moves on by `turn`. A cell is some tiles, and a
    tile is arrays of `parts` rows of 128: one, unless it is `encoded`."""

    @property
    def rows(self) -> int:
        return int(self.tiles * sum(self.parts))


class Kernel(SimpleNamespace):
    """A collective as one Pallas kernel, which pipelines the stripes of its payload through VMEM.

    Chip c follows `tables[cast[c]]`, and `peers[c]` are the chips at its ports. `shards` counts
    those of the input and of the output, and `semaphores` has each one's frames and turn.
    Each of the `phases` runs some steps of a tick, and has code for some of the `stages`.
    """

    replicated: Any = ()
    """The mesh axes along which a caller has proof that the result is the same."""

    def __init__(self, **fields: Any) -> None:
        def body(axes: Any, *refs: Any) -> None:
            Core(self, axes, *refs).run()

        # JAX then traces the body once, however often the kernel is called.
        super().__init__(body=jax.jit(body, static_argnums=0, inline=True), **fields)

    def __call__(self, chip: Any, x: Any) -> Any:
        inward, outward = self.shards
        size, tile = x.size // inward, 4096 // x.dtype.itemsize
        if size % tile:
            x = jnp.pad(x.reshape(inward, size), ((0, 0), (0, -size % tile)))
        x = x.reshape(-1, 128)
        shard, cell = len(x) // inward, self.buffers["input"].rows
        shape, each = (outward * shard, 128), self.input_cells.shape[1] // inward
        starts = np.hstack([self.input_cells, self.output_cells])
        within = starts % each * cell
        starts = np.where(within < shard, starts // each * shard + within, -1)
        peers = np.where(self.peers < 0, 0, chip.indices[self.peers])
        own = chip.own(np.column_stack([self.cast, self.greets, peers, starts]))
        table = lax.dynamic_index_in_dim(jnp.asarray(self.tables), own[0], keepdims=False)
        in_smem, in_hbm = pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pl.ANY)
        greetings = [
            (chip.indices[row], peers[row, port])
            for row, (_, count, *ports) in enumerate(self.greets)
            for port in ports[:count]
        ]
        typed = jax.typeof(x).manual_axis_type
        typed = typed.update(varying=typed.varying - set(self.replicated))
        y = launch(
            partial(self.body, chip.axes),
            chip.axes,
            greetings,
            *(own, table, x),
            vmem_limit=self.vmem_limit,
            together=self.together,
            out_shape=jax.ShapeDtypeStruct(shape, x.dtype, manual_axis_type=typed),
            in_specs=[in_smem, in_smem, in_hbm],
            out_specs=in_hbm,
            scratch_shapes=self.scratch(),
            cost_estimate=pl.CostEstimate(
                flops=0,
                transcendentals=0,
                bytes_accessed=(inward + outward) * shard * 128 * x.dtype.itemsize,
                remote_bytes_transferred=self.sent_bytes,
            ),
            name=self.name,
        )
        return y.reshape(outward, -1)[:, :size].ravel() if size % tile else y.ravel()

    def scratch(self) -> Any:
        def vmem(buffer: Any, cells: int) -> Any:
            return pltpu.VMEM((-(-cells * buffer.rows // 8) * 8, 128), jnp.dtype(buffer.dtype))

        buffers = {
            name: vmem(ring, ring.frames * ring.cells) for name, ring in self.buffers.items()
        }
        kinds = pltpu.SemaphoreType
        semaphores = {
            name: (kinds.REGULAR if name == "credit" else kinds.DMA)((frames,))
            for name, (frames, _) in self.semaphores.items()
        }
        return [buffers, semaphores, vmem(self.buffers["input"], 1)]


class Core:
    """One chip's part of a kernel. `own` holds its role, its greetings, its peers, and the row
    of HBM at which each cell of the first stripe starts, or -1 if that is past its shard.

    An instruction with lag l works on stripe `tick - l`. Each kind stands in the table by lag, so
    those whose stripe exists are one stretch of it: from lag `low` to before lag `high`.
    """

    def __init__(self, kernel: Any, axes: Any, *refs: Any) -> None:
        self.kernel, self.axes = kernel, axes
        self.own, self.table, x, y, self.buffers, self.semaphores, self.zeros = refs
        self.hbm = {"input": x, "output": y}
        widths = kernel.greets.shape[1], kernel.peers.shape[1], kernel.input_cells.shape[1]
        greets, self.first_peer, inputs, outputs = np.cumsum([1, *widths]).tolist()
        self.greeted, self.greetings, self.first_greeting = range(greets, greets + 3)
        self.first_cell = {"input": inputs, "output": outputs}
        self.shard_rows = x.shape[0] // kernel.shards[0]
        self.stripe_rows = kernel.input_cells.shape[1] // kernel.shards[0] * self.zeros.shape[0]
        self.unrolled = kernel.stripes + kernel.lags == 1

    def run(self) -> None:
        self.barrier = pltpu.get_barrier_semaphore()

        @pl.loop(0, self.own[self.greetings])
        def _(number: Any) -> None:
            peer = self.peer(self.own[self.first_greeting + number])
            pl.semaphore_signal(self.barrier, 1, device_id=peer)

        if self.shard_rows < self.kernel.stripes * self.stripe_rows:
            self.zeros[...] = jnp.zeros(self.zeros.shape, self.zeros.dtype)
        if not self.kernel.meets:
            self.meet()
        pl.loop(0, self.kernel.stripes + self.kernel.lags)(self.tick)

    def meet(self) -> None:
        pl.semaphore_wait(self.barrier, self.own[self.greeted])

    def tick(self, tick: Any) -> None:
        kernel = self.kernel
        self.now = tick
        self.low = jnp.maximum(tick - kernel.stripes + 1, 0)
        self.high = jnp.minimum(tick, kernel.lags) + 1
        self.turned = {}
        for name, ring in (*kernel.buffers.items(), *kernel.semaphores.items()):
            self.turned[name] = lax.rem(tick * ring[1], ring[0]) * self.frame_rows(name)
        for first, stop, stages in kernel.phases:
            pl.loop(first, stop)(partial(self.step, stages))

    def step(self, stages: Any, step: Any) -> None:
        kernel = self.kernel
        count, profile, words = len(kernel.stages), kernel.lags + 2, -(-len(kernel.stages) // 30)
        masks = [self.table[step * words + word] for word in range(words)]
        bounds = kernel.steps * words + step * (count * profile)

        def each(at: Any, width: int, lags: Any, action: Any) -> None:
            first, stop = (self.table[at + lag] for lag in lags)
            pl.loop(first, stop)(lambda number: action(number * width))

        for stage in stages:
            if stage == "barrier":
                pl.when(self.now * kernel.steps + step == kernel.meets)(self.meet)
                continue
            number = kernel.stages.index(stage)
            present = masks[number // 30] & (1 << number % 30) != 0
            pl.when(present)(partial(each, bounds + number * profile, *self.stage(stage)))

    def stage(self, stage: Any) -> Any:
        """The words in each of its instructions, the lags at which they run, and what runs one."""
        always, existing = (0, 1), (self.low, self.high)
        if isinstance(stage, int):
            function, reads, writes = self.kernel.formulas[stage]
            return len(reads + writes), existing, partial(self.compute, function, reads, writes)
        kinds: dict[str, Any] = {
            "loaded": ("wait", always, ["input", "loaded"]),
            "stored": ("wait", always, ["output", "stored"]),
            "sent": ("wait", always, ["outbox", "sent"]),
            "arrived": ("wait", always, ["inbox", "arrived"]),
            "takes": ("take", (0, self.high), []),
            "sends": ("send", always, []),
            "signals": ("signal", (self.low, self.kernel.lags + 1), []),
            "stores": ("copy", existing, ["output", False]),
            "ragged_stores": ("copy", existing, ["output", True]),
            "loads": ("copy", existing, ["input", False]),
            "ragged_loads": ("copy", existing, ["input", True]),
        }
        kind, lags, arguments = kinds[stage]
        names = self.kernel.fields[kind]

        def action(at: Any) -> None:
            """The method gets each field as its index in the table."""
            getattr(self, kind)(*arguments, **{name: at + i for i, name in enumerate(names)})

        return len(names) + ("rows" in names) * (self.kernel.lags + 1), lags, action

    def frame_rows(self, name: str) -> int:
        buffer = self.kernel.buffers.get(name)
        return buffer.cells * buffer.rows if buffer else 1

    def place(self, name: str, at: Any) -> Any:
        """Where the row or semaphore that this word names has turned to."""
        ring = self.kernel.buffers.get(name) or self.kernel.semaphores[name]
        if self.unrolled:
            return self.table[at]
        size, place = ring[0] * self.frame_rows(name), self.table[at] + self.turned[name]
        return lax.select(place >= size, place - size, place)

    def semaphore(self, name: str, at: Any) -> Any:
        return self.semaphores[name].at[self.place(name, at)]

    def peer(self, port: Any) -> Any:
        return device_at(self.axes, self.own[self.first_peer + port])

    def aligned(self, name: str, rows: Any) -> Any:
        buffer = self.kernel.buffers[name]
        tile = 32 // jnp.dtype(buffer.dtype).itemsize
        whole = not isinstance(rows, int) and all(part % tile == 0 for part in buffer.parts)
        return pl.multiple_of(rows, tile) if whole else rows

    def rows(self, name: str, start: Any, count: Any) -> Any:
        return self.buffers[name].at[pl.ds(self.aligned(name, start), self.aligned(name, count))]

    def compute(self, function: Any, reads: Any, writes: Any, at: Any) -> None:
        kernel = self.kernel
        starts = [self.place(name, at + i) for i, name in enumerate((*reads, *writes))]

        def parts(name: str, start: Any, tile: int) -> Any:
            sizes = kernel.buffers[name].parts
            start += tile * sum(sizes)
            return [self.rows(name, start + sum(sizes[:i]), n) for i, n in enumerate(sizes)]

        def load(name: str, start: Any, tile: int) -> Any:
            arrays = [part[...] for part in parts(name, start, tile)]
            return arrays if kernel.buffers[name].encoded else arrays[0]

        for tile in range(kernel.buffers["input"].tiles):
            results = function(*(load(name, starts[i], tile) for i, name in enumerate(reads)))
            for name, start, result in zip(writes, starts[len(reads) :], results, strict=True):
                arrays = result if kernel.buffers[name].encoded else [result]
                for part, array in zip(parts(name, start, tile), arrays, strict=True):
                    part[...] = array

    def stretch(self, at: Any) -> Any:
        """The first of a message's rows whose stripes exist, and how many there are."""
        if self.unrolled:
            return 0, self.table[at + 1]
        first = self.table[at + self.low]
        return first, self.table[at + self.high] - first

    def send(self, port: Any, source: Any, target: Any, sent: Any, arrived: Any, rows: Any) -> None:
        first, count = self.stretch(rows)
        message = pltpu.make_async_remote_copy(
            self.rows("outbox", self.place("outbox", source) + first, count),
            self.rows("inbox", self.place("inbox", target) + first, count),
            self.semaphore("sent", sent),
            self.semaphore("arrived", arrived),
            device_id=self.peer(self.table[port]),
        )
        pl.when(self.unrolled or count > 0)(message.start)

    def wait(self, buffer: str, semaphore: str, done: Any, rows: Any) -> None:
        """A DMA semaphore counts bytes, so one wait for their sum serves several DMAs."""
        count = self.stretch(rows)[1]
        total = self.rows(buffer, 0, count)
        posted = pltpu.make_async_copy(total, total, self.semaphore(semaphore, done))
        pl.when(self.unrolled or count > 0)(posted.wait)

    def take(self, credit: Any, count: Any) -> None:
        pl.semaphore_wait(self.semaphore("credit", credit), self.table[count])

    def signal(self, port: Any, credit: Any) -> None:
        peer = self.peer(self.table[port])
        pl.semaphore_signal(self.semaphore("credit", credit), 1, device_id=peer)

    def copy(self, name: str, ragged: bool, lag: Any, cell: Any, place: Any, done: Any) -> None:
        """Start the DMA of a cell between HBM and the input or the output buffer."""
        stripe = 0 if self.unrolled else self.now - self.table[lag]
        first = self.own[self.first_cell[name] + self.table[cell]]
        here = self.place(name, place)
        done = self.semaphore("loaded" if name == "input" else "stored", done)
        full, there = self.zeros.shape[0], first + stripe * self.stripe_rows

        def move(rows: Any) -> None:
            far = self.hbm[name].at[pl.ds(self.aligned(name, there), self.aligned(name, rows))]
            ends = far, self.rows(name, here, rows)
            pltpu.make_async_copy(*(ends if name == "input" else ends[::-1]), done).start()

        def clear(rows: Any) -> None:
            """Zeros fill the rest of the cell, and so post the bytes that the wait expects."""
            zeros = self.zeros.at[pl.ds(0, self.aligned(name, full - rows))]
            pltpu.make_async_copy(zeros, self.rows(name, here + rows, full - rows), done).start()

        def move_last() -> None:
            left = self.shard_rows - stripe * self.stripe_rows - lax.rem(first, self.shard_rows)
            rows = jnp.clip(left * (first >= 0), 0, full)
            pl.when(rows > 0)(partial(move, rows))
            pl.when(rows < full)(partial(clear, rows))

        if not ragged:
            move(full)
        elif self.kernel.stripes == 1:
            move_last()
        else:
            lax.cond(stripe == self.kernel.stripes - 1, move_last, partial(move, full))
