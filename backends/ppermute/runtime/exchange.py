"""A step program as tables, carried out one round at a time. The round may be a loop's counter."""

import base64
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from schedc.backends.ppermute.runtime.groups import put, take, varying


class Plan:
    """Rounds of moves (round, sender, receiver, channel, start, to, length, flags), in slots.

    A channel is one `ppermute`, and its message is the sender's moves end to end. Rounds of the
    same entry in `shapes` share their channels, and so their code. Flags are 1 to add, 2 to encode
    and 4 to keep the error of that. Without `members`, the moves are those of shard 0 on a ring.
    """

    def __init__(self, slots: int, shapes: Any, moves: Any, members: Any = None) -> None:
        number, src, dst, channel, start, to, length, flags = np.array(moves, "int64").T
        self.numbers, step = np.unique(number, return_inverse=True)
        self.slots, self.shapes, self.shifted = slots, np.array(shapes), members is None
        self.members, self.width = members or 1, int(channel.max()) + 1
        self.window, self.flags = int(length.max()), set(flags.tolist())
        self.slack = self.window - int(length.min())
        self.extent = int(max(slots, (np.maximum(start, to) + self.window).max()))

        places = len(self.numbers) * self.members
        message = (step * self.members + src % self.members) * self.width + channel
        order, self.first_out = sorted_by(message, places * self.width)
        ends = np.cumsum(np.append(0, length[order]))
        offset = np.empty_like(length)
        offset[order] = ends[:-1] - ends[self.first_out[message[order]]]
        self.outgoing = np.column_stack([src, start, offset, length, flags])[order]

        shape = self.shapes[step]
        self.sizes = np.zeros((shape.max() + 1, self.width), int)
        np.maximum.at(self.sizes, (shape, channel), offset + length)
        offset += (self.sizes.cumsum(axis=1) - self.sizes)[shape, channel]
        order, self.first_in = sorted_by(step * self.members + dst % self.members, places)
        self.incoming = np.column_stack([dst, to, offset, length, flags])[order]

        self.channels: Any = [{} for _ in self.sizes]
        most = np.diff(self.first_out)[message]
        order, first = sorted_by(shape * self.width + channel, self.sizes.size)
        for key in np.flatnonzero(self.sizes).tolist():
            own = order[first[key] : first[key + 1]]
            senders, distinct = np.unique(src[own], return_index=True)
            pairs = senders, dst[own][distinct]
            entry = pairs, int(self.sizes.flat[key]), int(most[own].max()), flags[own[0]] & 2
            self.channels[key // self.width][key % self.width] = entry


def sorted_by(keys: Any, count: int) -> Any:
    """The order that sorts `keys` and keeps ties, and where each of 0 to `count` starts in it."""
    order = np.argsort(keys, kind="stable")
    return order, np.searchsorted(keys[order], np.arange(count + 1))


def inflated(shape: Any, text: str) -> Any:
    """An array of int32, from its bytes deflated and in base 64."""
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i4").reshape(shape)


class Exchange:
    """One op that follows `plan` in a group or a ring, with `unit` elements to a slot.

    A round packs a message for each channel, sends them all at once, and then applies what
    arrived in the order of the plan. Its carry is the buffer, and the errors kept so far.
    """

    def __init__(
        self, plan: Any, peers: Any, unit: int, tile: Any, combine: Any = None, coder: Any = None
    ) -> None:
        self.plan, self.peers, self.unit, self.tile = plan, peers, unit, tile
        self.combine, self.coder = combine, coder
        self.rows = unit // int(np.prod(tile))
        self.member = 0 if plan.shifted else peers.position
        self.point = peers.point if plan.shifted else None
        self.slots = plan.slots * (peers.group.size if plan.shifted else 1)
        tables = plan.outgoing, plan.first_out, plan.incoming, plan.first_in
        self.outgoing, self.first_out, self.incoming, self.first_in = (
            jnp.asarray(table.reshape(-1), "int32") for table in tables
        )

    def start(self, data: Any, *, errors: bool = False) -> Any:
        scratch = (self.plan.extent - self.plan.slots) * self.unit
        buffer = jnp.pad(data, (0, scratch)).reshape(-1, *self.tile)
        return buffer, jnp.zeros_like(buffer) if errors else None

    def data(self, buffer: Any) -> Any:
        return buffer[: self.slots * self.rows].reshape(-1)

    def round(self, step: Any, carry: Any) -> Any:
        plan, place = self.plan, step * self.plan.members + self.member
        arrivals = np.diff(plan.first_in).reshape(-1, plan.members)

        def delivery(shape: int, size: int) -> Any:
            return lambda carry: self.deliver(step, place, plan.channels[shape], size, *carry)

        if isinstance(step, int) or len(plan.channels) == 1:
            shape = plan.shapes[step] if isinstance(step, int) else 0
            inbox, errors = delivery(shape, plan.sizes[shape].sum())(carry)
        else:
            size = plan.sizes.sum(axis=1).max()
            deliveries = [delivery(shape, size) for shape in range(len(plan.channels))]
            inbox, errors = lax.switch(jnp.asarray(plan.shapes)[step], deliveries, carry)

        def apply(inbox: Any, buffer: Any, slot: Any, offset: Any, length: Any, flags: Any) -> Any:
            modes = {flag & 1 for flag in plan.flags}
            add = flags & 1 if len(modes) > 1 else max(modes)
            return self.copy(inbox, offset, buffer, slot, length, add)

        counts = arrivals[step] if isinstance(step, int) else arrivals
        span = take(self.first_in, place, 2)
        least, most = counts.min(), counts.max()
        return self.each(self.incoming, span, least, most, apply, inbox, carry[0]), errors

    def deliver(
        self, step: Any, place: Any, channels: Any, size: int, buffer: Any, errors: Any
    ) -> Any:
        """What arrives on all channels, end to end, and the errors after this round."""
        arrived = []
        for channel, (pairs, slots, most, encoded) in channels.items():
            span = take(self.first_out, place * self.plan.width + channel, 2)
            ends = [end[0] for end in pairs] if self.plan.shifted else pairs
            message = self.pack(buffer, span, slots, most)
            if encoded:
                payload = self.encode(step, message, span, slots, most)
                if errors is not None:
                    lost = message - self.coder.decode(payload, self.tile)
                    errors = self.bank(errors, lost, span, most)
                arrived.append(self.coder.decode(self.peers.permute(payload, *ends), self.tile))
            else:
                arrived.append(self.peers.permute(message, *ends))
        return self.padded(jnp.concatenate(arrived), size), errors

    def pack(self, buffer: Any, span: Any, slots: int, most: int, rows: Any = None) -> Any:
        rows = rows or self.rows
        if most == 1:
            return take(
                buffer, self.move(self.outgoing, span[0], self.point)[0] * rows, slots * rows
            )

        # What a move writes past its end, the next one overwrites, or nobody reads.
        def append(buffer: Any, message: Any, slot: Any, offset: Any, length: Any, _: Any) -> Any:
            offset = offset if length is None else jnp.where(length, offset, slots)
            return put(message, offset * rows, take(buffer, slot * rows, self.plan.window * rows))

        shape = (slots + self.plan.window) * rows, *buffer.shape[1:]
        message = varying(jnp.zeros(shape, buffer.dtype), buffer, span)
        return self.each(self.outgoing, span, 0, most, append, buffer, message)[: slots * rows]

    def encode(self, step: Any, message: Any, span: Any, slots: int, most: int) -> Any:
        every_slot = jnp.arange(self.slots + self.plan.extent - self.plan.slots, dtype="int32")
        origins = self.pack(varying(every_slot, message), span, slots, most, rows=1)
        elements = origins[:, None] * self.unit + jnp.arange(self.unit)
        return self.coder.encode(message, jnp.asarray(self.plan.numbers)[step], elements)

    def bank(self, errors: Any, lost: Any, span: Any, most: int) -> Any:
        lost = self.padded(lost, len(lost) // self.rows)

        def keep(lost: Any, errors: Any, slot: Any, offset: Any, length: Any, flags: Any) -> Any:
            kept = jnp.where(flags & 4, self.plan.window if length is None else length, 0)
            return self.copy(lost, offset, errors, slot, kept, 1, jnp.add)

        return self.each(self.outgoing, span, 0, most, keep, lost, errors)

    def padded(self, message: Any, slots: int) -> Any:
        """The message in `slots` slots, and room to read a whole window at its last move."""
        spare = (slots + self.plan.slack) * self.rows - len(message)
        return jnp.pad(message, [(0, spare), *[(0, 0)] * len(self.tile)]) if spare else message

    def move(self, table: Any, index: Any, point: Any) -> Any:
        shift, slot, offset, length, flags = take(table, index * 5, 5)
        if self.plan.shifted:
            slot += self.peers.member(-shift, point).astype("int32") * self.plan.slots
        return slot, offset, length, flags

    def each(
        self, table: Any, span: Any, least: int, most: int, visit: Any, source: Any, target: Any
    ) -> Any:
        """Visit the moves [span[0]:span[1]], of which there are from `least` to `most`.

        A length of None stands for the whole window, and 0 for a move that this chip lacks.
        """

        def visit_move(index: Any, given: Any, target: Any, may_be_absent: bool = False) -> Any:
            table, span, point, source = given
            slot, offset, length, flags = self.move(table, index, point)
            if may_be_absent:
                length = jnp.where(index < span[1], length, 0)
            elif not self.plan.slack:
                length = None
            return visit(source, target, slot, offset, length, flags)

        @jax.custom_jvp
        def own_moves(given: Any, target: Any) -> Any:
            first, stop = given[1]
            return lax.fori_loop(first, stop, lambda at, held: visit_move(at, given, held), target)

        # JAX can run a loop backwards only if its length is fixed.
        def most_moves(given: Any, target: Any) -> Any:
            def step(index: Any, held: Any) -> Any:
                return visit_move(given[1][0] + index, given, held, True)

            return lax.fori_loop(0, int(most), step, target)

        own_moves.defjvp(lambda primals, tangents: jax.jvp(most_moves, primals, tangents))
        given = table, span, self.point, source
        if most > 2:
            return own_moves(given, target)
        for index in range(most):
            target = visit_move(span[0] + index, given, target, index >= least)
        return target

    def copy(
        self,
        source: Any,
        start: Any,
        target: Any,
        to: Any,
        length: Any,
        add: Any,
        combine: Any = None,
    ) -> Any:
        """Write or add `length` slots. Shapes are static, so a whole window is read and masked."""
        rows = self.plan.window * self.rows
        new, old = take(source, start * self.rows, rows), take(target, to * self.rows, rows)
        if not isinstance(add, int):
            new = jnp.where(add, self.combine(old, new), new)
        elif add:
            new = (combine or self.combine)(old, new)
        if length is not None:
            wanted = lax.broadcasted_iota("int32", new.shape, 0) < length * self.rows
            new = jnp.where(wanted, new, old)
        return put(target, to * self.rows, new)
