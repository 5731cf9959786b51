"""What a fused module copies: the kernel, and the rings that JAX and numpy play."""

import itertools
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
from schedc.backends.ppermute.runtime.groups import blank, lookup, varying


class FusedKernel(SimpleNamespace):
    """A matmul and its collective as one Pallas kernel.

    A block is one chip's tokens. Its narrow side travels, cut into stripes of columns, and its wide
    side stays in VMEM, a panel of rows at a time. Chip c follows `tables[cast[c]]`, in which place
    p stands for chip `frames[c, p]`. A table lists where its instructions start, and each
    of those is a number in `kinds` followed by its operands.

    DMAs move whole tiles, so `cuts` part the rows and the columns of each array in HBM: the first
    piece is used where it lies, and XLA pads the ragged edges. So that a block of under 8 rows does
    not travel padded, each of its stripes is cut into `fold` parts, which lie below each other.
    """

    def __call__(self, x: Any, w: Any, axes: Any, devices: Any, blocks: Any) -> Any:
        """Chip c is the device at index `devices[c]` along `axes`, and owns block `blocks[c]`."""
        chips, tokens = len(self.cast), self.cuts["narrow"][1][-1]
        inward, outward = (1, chips) if self.gathers else (chips, 1)
        source, target = ("narrow", "wide") if self.gathers else ("wide", "narrow")
        rows, wanted = len(x) // inward, w.shape[0 if self.transposed else 1]
        fold, part = self.fold, self.buffers["pool"][0][2]
        if self.gathers and fold > 1:
            x = with_zeros(x, (tokens // fold, fold * self.cuts["narrow"][2][-1]))
            x = x.reshape(len(x), -1, fold, part).transpose(2, 0, 1, 3).reshape(tokens, -1)
        x = x.reshape(inward, -1, x.shape[1])
        inputs = {source: pieces(x, self.cuts[source]), "weights": pieces(w, self.cuts["weights"])}
        _, kept, *edge = self.cuts[target][-1]
        widths = [wanted, edge[0] - kept] if edge else [kept]
        each = np.column_stack([blocks[self.frames], devices[self.frames], self.cast])
        own = lookup(each[np.argsort(devices)].astype("int32"), lax.axis_index(axes))
        tables = own, lookup(self.tables, own[-1]), jnp.asarray(self.layouts)
        operands = varying((*tables, inputs))
        in_smem, in_hbm = pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pl.ANY)
        record = jax.typeof(operands[0]).manual_axis_type
        held = {name: pltpu.VMEM(shape, jnp.dtype(t)) for name, (shape, t) in self.buffers.items()}
        result = partial(jax.ShapeDtypeStruct, dtype=x.dtype, manual_axis_type=record)
        y, *edges = launch(
            lambda *refs: FusedCore(self, axes, *refs).run(),
            axes,
            devices[self.links],
            *operands,
            vmem_limit=self.vmem_limit,
            together=chips,
            out_shape=[result((outward, tokens, width)) for width in widths],
            in_specs=[in_smem, in_smem, in_smem, jax.tree.map(lambda _: in_hbm, inputs)],
            out_specs=[in_hbm] * len(widths),
            scratch_shapes=[
                held,
                pltpu.SemaphoreType.DMA((self.semaphores,)),
                pltpu.SemaphoreType.REGULAR((self.slots,)),
                pltpu.SMEM((self.buffers["wide"][0][0],), jnp.int32),
            ],
            cost_estimate=pl.CostEstimate(
                flops=2 * chips * tokens * w.size,
                transcendentals=0,
                bytes_accessed=(x.size + w.size + outward * tokens * wanted) * x.dtype.itemsize,
            ),
            name=self.name,
        )
        if edges and kept < wanted:
            y = lax.dynamic_update_slice(y, edges[0][..., : wanted - kept], (0, 0, kept))
        if not self.gathers and fold > 1:
            y = y.reshape(fold, 8 // fold, -1, part).transpose(1, 2, 0, 3).reshape(1, 8 // fold, -1)
        return y[:, :rows, :wanted].reshape(-1, wanted)


def pieces(x: Any, cuts: Any) -> Any:
    """Row by row. The first is `x` itself, if that is large enough."""
    return [
        x
        if all(start == 0 and stop <= n for (start, stop), n in zip(spans, x.shape, strict=True))
        else with_zeros(x[tuple(slice(*span) for span in spans)], np.diff(spans).ravel().tolist())
        for spans in itertools.product(*map(itertools.pairwise, cuts))
    ]


def with_zeros(x: Any, shape: Any) -> Any:
    padding = [(0, wanted - length) for wanted, length in zip(shape, x.shape, strict=True)]
    return x if x.shape == tuple(shape) else jnp.pad(x, padding)


class FusedCore:
    """One chip's part of a kernel. `own` holds the block at each place, then the device at each,
    and last its role. Most methods are instructions; the barrier is the slot None."""

    def __init__(self, kernel: Any, axes: Any, *refs: Any) -> None:
        self.kernel, self.axes = kernel, axes
        self.own, self.table, self.layouts, inputs, *others = refs
        *results, self.buffers, self.semaphores, self.credits, self.sums = others
        self.arrays = {**inputs, "wide" if kernel.gathers else "narrow": results}
        self.pool, self.tiles, self.wide = (self.buffers[key] for key in ("pool", "tiles", "wide"))
        self.barrier, self.zeros = pltpu.get_barrier_semaphore(), self.wide.shape[0] - 1

    def run(self) -> None:
        pl.loop(0, self.table[0])(self.step)  # The first instruction starts where the list ends.

    def step(self, number: Any) -> None:
        at = self.table[number]
        kind = self.table[at]

        def carry_out(low: int, high: int) -> None:
            if high - low > 1:
                middle = (2 * low + high + 1) // 3  # The commonest kinds come first.
                pl.when(kind < middle)(partial(carry_out, low, middle))
                pl.when(kind >= middle)(partial(carry_out, middle, high))
            else:
                action, variant, words = self.kernel.kinds[low]
                getattr(self, action)(*variant, *(self.table[at + i] for i in range(1, words + 1)))

        carry_out(0, len(self.kernel.kinds))

    def peer(self, place: Any) -> Any:
        return device_at(self.axes, self.own[len(self.kernel.cast) + place])

    def release(self, slot: Any, *places: Any) -> None:
        for place in places:
            semaphore = self.barrier if slot is None else self.credits.at[slot]
            pl.semaphore_signal(semaphore, 1, device_id=self.peer(place))

    def claim(self, slot: Any, neighbours: Any) -> None:
        pl.semaphore_wait(self.barrier if slot is None else self.credits.at[slot], neighbours)

    def send(self, at: Any, count: Any, to: Any, place: Any, sent: Any, landed: Any) -> None:
        ends = self.pool.at[pl.ds(at, count)], self.pool.at[pl.ds(to, count)]
        posts = self.semaphores.at[sent], self.semaphores.at[landed]
        pltpu.make_async_remote_copy(*ends, *posts, device_id=self.peer(place)).start()

    def wait(self, buffer: str, count: Any, semaphore: Any) -> None:
        blocks = self.buffers[buffer].at[pl.ds(0, count)]
        pltpu.make_async_copy(blocks, blocks, self.semaphores.at[semaphore]).wait()

    def copy(self, array: str, part: Any, near: Any, inwards: bool, post: Any) -> None:
        """Between `near` and that part of an array, which is cut into parts of its shape."""

        def start(far: Any, there: Any, here: Any) -> None:
            ends = (far.at[there], near.at[here]) if inwards else (near.at[here], far.at[there])
            pltpu.make_async_copy(*ends, self.semaphores.at[post]).start()

        sides = itertools.product(*map(overlaps, part, near.shape, self.kernel.cuts[array]))
        for far, ways in zip(self.arrays[array], sides, strict=True):
            for way in itertools.product(*ways):
                (*_, in_rows, in_columns), there, here = zip(*way, strict=True)
                pl.when(in_rows & in_columns)(partial(start, far, there, here))

    def load_tile(self, tile: Any, stripe: Any, band: Any, semaphore: Any) -> None:
        where = (stripe, band) if self.kernel.gathers != self.kernel.transposed else (band, stripe)
        self.copy("weights", where, self.tiles.at[tile], True, semaphore)

    def load_own(self, at: Any, row: Any, stripe: Any, post: Any, inwards: bool = True) -> None:
        near = self.buffers.get("own", self.pool).at[pl.ds(at, 1)]
        self.copy("narrow", (0, row, stripe), near, inwards, post)

    def store_own(self, at: Any, row: Any, stripe: Any, post: Any) -> None:
        self.load_own(at, row, stripe, post, inwards=False)

    def move_wide(self, at: Any, count: Any, layout: Any, row: Any, band: Any, post: Any) -> None:
        gathers, burst = self.kernel.gathers, self.kernel.burst

        def move(block: Any, offset: Any) -> None:
            near = self.buffers.get("stage", self.wide).at[pl.ds(at + offset, burst)]
            self.copy("wide", (block, row, band), near, not gathers, post)

        def move_one(i: Any) -> None:
            place = self.layouts[layout + i]
            move(self.own[place], i if gathers else place)

        if burst > 1:
            move(0, 0)
        else:
            pl.loop(0, count)(move_one)

    def position(self, entry: Any) -> Any:
        """In a bank of the wide side. If one DMA moves it all, the blocks lie as they do in HBM."""
        return self.own[self.layouts[entry]] if self.kernel.burst > 1 else self.layouts[entry]

    def clear(self) -> None:
        """`sums` says where each block's sum stands: before its first product, in the zeros."""
        self.wide[self.zeros] = jnp.zeros(self.wide.shape[1:], jnp.float32)

        @pl.loop(0, self.zeros)
        def _(block: Any) -> None:
            self.sums[block] = self.zeros

    def pack_own(self, slot: Any, at: Any) -> None:
        self.put(at, self.buffers["own"][slot])

    def accumulate(self, at: Any, count: Any, layout: Any, bank: Any, tile: Any, *end: Any) -> None:
        """Products of a gather. With an `end`, the sums are complete and go there in the stage."""
        group, stage = self.kernel.group, self.buffers["stage"]

        @pl.loop(0, count, step=group)
        def _(first: Any) -> None:
            products = self.products([self.get(at + first + i) for i in range(group)], tile)
            for i, product in enumerate(products):
                block = bank + self.position(layout + first + i)
                total = self.wide[self.sums[block]] + product
                if end:
                    where = block - bank if self.kernel.burst > 1 else end[0] + i
                    stage[where], self.sums[block] = total.astype(stage.dtype), self.zeros
                else:
                    self.wide[block], self.sums[block] = total, block

    def add_up(self, multiplies: bool, final: bool, goes_on: bool, *operands: Any) -> None:
        """Partial sums of a scatter. Beside a product, the matrix unit hides the adding."""
        at, count, layout, bank, tile, *inputs = operands
        group = self.kernel.group if multiplies else 1

        @pl.loop(0, count, step=group)
        def _(first: Any) -> None:
            terms = [[self.get(start + first + i) for start in inputs] for i in range(group)]
            if multiplies:
                places = [self.position(layout + first + i) for i in range(group)]
                products = self.products([self.wide[bank + place] for place in places], tile)
                terms = [[product, *more] for product, more in zip(products, terms, strict=True)]
            for i, (total, *more) in enumerate(terms):
                more += [self.buffers["own"][at]] if goes_on else []
                total = sum((term.astype(jnp.float32) for term in more), total.astype(jnp.float32))
                if final:
                    self.buffers["own"][at] = total.astype(self.tiles.dtype)
                else:
                    self.put(at + first + i, total)

    def products(self, blocks: Any, tile: Any) -> Any:
        """One product for all the blocks, since few rows would leave the matrix unit idle."""
        kernel, weights = self.kernel, self.tiles[tile]
        if kernel.fold > 1:  # Single rows can be moved only in 32 bits.
            parts = [cut(block.astype(jnp.float32), kernel.fold) for block in blocks]
            blocks = [jnp.concatenate(p, axis=1) if kernel.gathers else p[0] for p in parts]
        tokens, sides = jnp.concatenate(blocks).astype(weights.dtype), (1, int(kernel.transposed))
        how = {"precision": precision_for(weights.dtype), "preferred_element_type": jnp.float32}
        products = cut(jnp.tensordot(tokens, weights, sides, **how), len(blocks))
        if kernel.fold > 1 and kernel.gathers:
            zeros = jnp.zeros((8 - len(blocks[0]), products[0].shape[1]), jnp.float32)
            return [jnp.concatenate([rows, zeros]) for rows in products]
        if kernel.fold > 1:
            return [with_columns(rows, self.pool.shape[2]) for rows in products]
        return products

    def get(self, at: Any) -> Any:
        if not self.kernel.codec:
            return self.pool[at]
        rows = self.pool.shape[1] - 8
        scales = jnp.concatenate([self.pool[at, rows + i : rows + i + 1] for i in range(8)], axis=1)
        tiles = self.kernel.codec[1](with_columns(self.pool[at, :rows], 8 * 128), scales)
        return with_columns(with_columns(tiles, 128), self.buffers["own"].shape[2])

    def put(self, at: Any, block: Any) -> None:
        """An encoded block is 8 tiles of 128 lanes: their codes, then a row of scales each."""
        if not self.kernel.codec:
            self.pool[at] = block.astype(self.pool.dtype)
            return
        rows, tiles = self.pool.shape[1] - 8, with_columns(with_columns(block, 128), 8 * 128)
        codes, scales = self.kernel.codec[0](tiles.astype(jnp.float32))
        self.pool[at, :rows] = with_columns(codes, 128)
        for i in range(8):
            self.pool[at, rows + i : rows + i + 1] = scales[:, i * 128 : (i + 1) * 128]


def precision_for(dtype: Any) -> Any:
    """At least JAX's default. A kernel has only two, and for bfloat16 only the first."""
    asked = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined, unused-ignore]
    is_rough = dtype == "bfloat16" or asked in (None, "default", "bfloat16", "BF16_BF16_F32")
    return lax.Precision.DEFAULT if is_rough else lax.Precision.HIGHEST


def with_columns(x: Any, columns: int) -> Any:
    """Whole registers, stacked into fewer columns or set side by side in more."""
    if columns > x.shape[1]:
        return jnp.concatenate(cut(x, columns // x.shape[1]), axis=1)
    return jnp.concatenate([x[:, at : at + columns] for at in range(0, x.shape[1], columns)])


def cut(x: Any, parts: int) -> Any:
    rows = len(x) // parts
    return [x[i * rows : (i + 1) * rows] for i in range(parts)]


def overlaps(number: Any, size: int, cuts: Any) -> Any:
    """For each piece of a side, the ways in which part `number` may meet it: whether it does, where
    in the piece, and where in the part."""
    if len(cuts) == 2:
        yield [(True, pl.ds(pl.multiple_of(number * size, size), size), slice(None))]
        return
    for start, stop in itertools.pairwise(cuts):
        inside = range(-(-start // size), stop // size)
        ways: list[Any] = []
        if inside:
            there = pl.ds(pl.multiple_of(number * size - start, int(np.gcd(size, start))), size)
            ways.append(((inside.start <= number) & (number < inside.stop), there, slice(None)))
        for part in sorted({start // size, (stop - 1) // size}.difference(inside)):
            low, high = max(start, part * size), min(stop, (part + 1) * size)
            there, here = (pl.ds(low - origin, high - low) for origin in (start, part * size))
            ways.append((number == part, there, here))
        yield ways


def gather_and_multiply(chips: Any, x: Any, w: Any, rings: Any) -> Any:
    """`rings` has stretches of a block's rows, each with the axes that it goes round, and which
    way. `chips` is `OneChip` or `AllChips`."""
    tokens = x.shape[-2]
    y = chips.blank(x, len(chips.blocks) * tokens, w.shape[-1])

    def in_step(piece: Any) -> Any:
        """Left alone, XLA sends on far ahead of the products, or merges them into one that waits
        for every piece. Either way little overlaps."""
        nonlocal y, w
        piece, y, w = chips.together((piece, y, w))
        return piece

    def arrivals(start: int, stop: int, laps: Any) -> Any:
        held = x[..., start:stop, :]
        yield held, chips.blocks[:, None] * tokens + start
        for senders, owners in visits(chips, laps):
            pieces = [held]
            for blocks in owners[1:]:
                pieces.append(in_step(chips.shift(pieces[-1], senders)))
                yield pieces[-1], blocks * tokens + start
            held = chips.xp.concatenate(pieces, axis=-2)

    for step in itertools.zip_longest(*(arrivals(*ring) for ring in rings)):
        for piece, starts in filter(None, step):
            y = chips.put(y, starts, chips.dot(piece, w).astype(x.dtype))
    return y


def multiply_and_scatter(chips: Any, x: Any, w: Any, rings: Any) -> Any:
    """The gather backwards. Sums travel in the input's type, and are added in a wider one."""
    tokens, results = x.shape[-2] // len(chips.blocks), []
    for start, stop, laps in rings:

        def total(blocks: Any, sums: Any, start: int = start, rows: int = stop - start) -> Any:
            nonlocal w
            (w,) = chips.together((w,))  # Or XLA may merge the products, and send only afterwards.
            product = chips.dot(chips.take(x, blocks * tokens + start, rows), w)
            return sum((term.astype(product.dtype) for term in sums), product).astype(x.dtype)

        received: list[Any] = []
        for senders, owners in reversed(list(visits(chips, laps))):
            parts = [chips.xp.split(sums, len(owners), axis=-2) for sums in received]
            arrived: list[Any] = []
            for step in range(len(owners) - 1, 0, -1):
                leaving = total(owners[step], [*(part[step] for part in parts), *arrived])
                arrived = [chips.shift(leaving, np.argsort(senders))]
            received = [*(part[0] for part in parts), *arrived]
        results.append(total(chips.blocks[:, None], received))
    return chips.xp.concatenate(results, axis=-2)


def visits(chips: Any, laps: Any) -> Any:
    """For each lap of a gather: whom each chip receives from, and the blocks that it has in hand
    at the start and after each step."""
    grid, held = np.arange(len(chips.blocks)).reshape(chips.shape), chips.blocks[:, None]
    for axis, way in laps:
        senders, owners = np.roll(grid, way, axis).ravel(), [held]
        while len(owners) < chips.shape[axis]:
            owners.append(owners[-1][senders])
        yield senders, owners
        held = np.hstack(owners)


class OneChip:
    """Inside `shard_map`. Chip c is device `devices[c]` along `axes`, and owns `blocks[c]`."""

    xp, together = jnp, staticmethod(lax.optimization_barrier)

    def __init__(self, shape: Any, axes: Any, devices: Any, blocks: Any) -> None:
        self.shape, self.axes, self.devices, self.blocks = shape, axes, devices, blocks
        self.index = lax.axis_index(axes)

    def own(self, table: Any) -> Any:
        return lookup(table[np.argsort(self.devices)].astype("int32"), self.index)

    def shift(self, piece: Any, senders: Any) -> Any:
        pairs = zip(self.devices[senders].tolist(), self.devices.tolist(), strict=True)
        return lax.ppermute(piece, self.axes, list(pairs))

    def dot(self, x: Any, w: Any) -> Any:
        return jnp.dot(
            x, w, preferred_element_type="float64" if x.dtype == "float64" else "float32"
        )

    def blank(self, like: Any, rows: int, columns: int) -> Any:
        return blank(rows * columns, like).reshape(rows, columns)

    def take(self, x: Any, starts: Any, rows: int) -> Any:
        return jnp.concatenate([lax.dynamic_slice_in_dim(x, at, rows) for at in self.own(starts)])

    def put(self, y: Any, starts: Any, piece: Any) -> Any:
        for at, block in zip(self.own(starts), jnp.split(piece, starts.shape[1]), strict=True):
            y = lax.dynamic_update_slice_in_dim(y, block, at, 0)
        return y


class AllChips:
    """In numpy, where an array has a row for each chip. `wire` may change what is sent."""

    xp, together = np, tuple

    def __init__(self, shape: Any, blocks: Any, wire: Any) -> None:
        self.shape, self.blocks, self.wire = shape, blocks, wire

    def shift(self, piece: Any, senders: Any) -> Any:
        return self.wire(piece)[senders]

    def dot(self, x: Any, w: Any) -> Any:
        wide = "float64" if x.dtype == "float64" else "float32"
        return x.astype(wide) @ w.astype(wide)

    def blank(self, like: Any, rows: int, columns: int) -> Any:
        return np.zeros((len(like), rows, columns), like.dtype)

    def rows(self, starts: Any, count: int) -> Any:
        chips = np.arange(len(starts))[:, None]
        return chips, (starts[..., None] + np.arange(count)).reshape(len(starts), -1)

    def take(self, x: Any, starts: Any, rows: int) -> Any:
        return x[self.rows(starts, rows)]

    def put(self, y: Any, starts: Any, piece: Any) -> Any:
        y[self.rows(starts, piece.shape[1] // starts.shape[1])] = piece
        return y
