"""Seeded edits of device programs, judged by the verifier and by a replay of their own.

python tests/support/device_mutants.py [MUTANTS]
"""

import random
import sys
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache

import numpy as np
from kernels import only_kernel, tuned

import schedc
from schedc import Topology
from schedc.ir.region import Tuning
from schedc.testing.assertions import reference
from schedc.verifier import device

CASES = [
    (schedc.AllReduce, Topology.torus((2,)), Tuning(8, 1, 1)),
    (schedc.AllReduce, Topology.torus((3,)), Tuning(8, 1, 2)),
    (schedc.AllReduce, Topology.torus((2, 2)), Tuning(8, 2, 2, 3, 2)),
    (schedc.AllReduce, Topology.torus((3,), wrap=False), Tuning(8, 3, 3)),
    (schedc.ReduceScatter, Topology.torus((4,)), Tuning(8, 2, 2)),
    (schedc.AllGather, Topology.torus((3,), wrap=False), Tuning(8, 2, 1, 0, 2, 2)),
    (schedc.AllToAll, Topology.torus((3,), wrap=False), Tuning(8, 1, 2)),
    (schedc.Broadcast, Topology.torus((2, 2)), Tuning(8, 2, 3)),
    (schedc.AllReduce, Topology.torus((3,), wrap=False), Tuning(128, 2, 2, 4, unrolled=1)),
    (schedc.Broadcast, Topology.torus((3,)), Tuning(256, 2, 1, unrolled=2)),
]
COMBINE = {"sum": int.__add__, "max": max, "min": min}


@cache
def original(number):
    kind, topology, tuning = CASES[number]
    schedule = tuned(kind((12 * 2**14,), "int32"), topology, tuning, pattern=number % 2 - 1)
    return schedule.spec, *only_kernel(schedule)


class FaultError(Exception):
    pass


class Replay:
    """One run on whole numbers, one to a cell. A DMA reads, and later writes, when chance says.

    `haste` is how much likelier than a chip's next instruction that is.
    """

    def __init__(self, kernel, inputs, rng, haste):
        self.kernel, self.inputs, self.rng, self.haste = kernel, inputs, rng, haste
        self.stripes = inputs.shape[2]
        shape = len(inputs), kernel.result.shards, self.stripes, kernel.result.cells
        self.outputs = np.full(shape, -1)
        self.memory, self.counts = defaultdict(lambda: -(10**15)), Counter()
        self.flying, self.entered = [], set()

    def run(self):
        programs = {chip: self.program(chip) for chip in range(len(self.inputs))}
        blocked = dict.fromkeys(programs, (None, 0))
        speed = {chip: self.rng.choice([0.01, 1, 100]) for chip in programs}
        while programs or self.flying:
            ready = [c for c in programs if self.counts[blocked[c][0]] >= blocked[c][1]]
            if not ready and not self.flying:
                raise FaultError("deadlock")
            weights = [speed[chip] for chip in ready] + [self.haste] * len(self.flying)
            (pick,) = self.rng.choices([*ready, *self.flying], weights)
            if not isinstance(pick, int):
                if next(pick, True):
                    self.flying.remove(pick)
                continue
            self.counts[blocked[pick][0]] -= blocked[pick][1]
            blocked[pick] = next(programs[pick], None)
            if blocked[pick] is None:
                del programs[pick]
        if any(self.counts.values()):
            raise FaultError("a semaphore is left")
        return self.outputs

    def peer(self, chip, port, touches=True):
        peers = self.kernel.peers[chip]
        if not 0 <= port < len(peers) or peers[port] < 0:
            raise FaultError("no such port")
        if touches and peers[port] not in self.entered:
            raise FaultError("a chip is touched before it has entered")
        return int(peers[port])

    def dma(self, read, write, *posts):
        values = read()
        self.counts[posts[0]] += len(values) * (len(posts) > 1)
        yield False
        write(values)
        self.counts[posts[-1]] += len(values)

    def program(self, chip):
        kernel = self.kernel
        role = kernel.roles[kernel.cast[chip]]
        self.entered.add(chip)
        for port in role.greets:
            self.counts[self.peer(chip, port, touches=False), "barrier"] += 1
        for tick in range(self.stripes + kernel.lags):
            for number, step in enumerate(role.steps, tick * kernel.steps):
                if number == kernel.meets:
                    yield (chip, "barrier"), role.greeted
                yield from self.step(chip, tick, step)

    def step(self, chip, tick, step):
        kernel, memory = self.kernel, self.memory

        def frame(owner, name, shift):
            frames, turn = kernel.semaphores.get(name) or kernel.buffers[name].ring
            return owner, name, (tick * turn + shift) % frames

        def cell(owner, name, place, offset=0):
            if not 0 <= place.cell + offset < kernel.buffers[name].cells:
                raise FaultError("out of bounds")
            return *frame(owner, name, place.shift), place.cell + offset

        def live(lag):
            return 0 <= tick - lag < self.stripes

        def offsets(counts):
            lags = [lag for lag, count in counts for _ in range(count)]
            return [offset for offset, lag in enumerate(lags) if live(lag)]

        def in_hbm(side, copy):
            shard, number = divmod(kernel.cells_of(side)[chip, copy.cell], side.cells)
            return chip, shard, tick - copy.lag, number

        def reader(keys):
            return lambda: [memory[key] for key in keys]

        def writer(keys):
            return lambda values: memory.update(zip(keys, values, strict=True))

        def value(expression, operands):
            if isinstance(expression, int):
                return operands[expression]
            return COMBINE[expression.function.name](*(value(e, operands) for e in expression[1]))

        for name in "loaded", "stored", "sent", "arrived":
            for wait in getattr(step, name):
                yield frame(chip, name, wait.shift), len(offsets(wait.counts))
        for number, _, operands, targets in (c for c in step.computes if live(c.lag)):
            reads, writes, results = kernel.formulas[number]
            given = [memory[cell(chip, *pair)] for pair in zip(reads, operands, strict=True)]
            for name, place, result in zip(writes, targets, results, strict=True):
                memory[cell(chip, name, place)] = value(result, given)
            yield None, 0
        for take in (take for take in step.takes if tick >= take.behind):
            yield frame(chip, "credit", take.shift), take.credits
        for send in (send for send in step.sends if offsets(send.counts)):
            peer, live_cells = self.peer(chip, send.port), offsets(send.counts)
            read = reader([cell(chip, "outbox", send.source, o) for o in live_cells])
            write = writer([cell(peer, "inbox", send.target, o) for o in live_cells])
            posts = frame(chip, "sent", send.sent), frame(peer, "arrived", send.arrived)
            self.flying.append(self.dma(read, write, *posts))
        for port, shift, ahead in step.signals:
            if tick < self.stripes + kernel.lags - ahead:
                self.counts[frame(self.peer(chip, port), "credit", shift)] += 1
                yield None, 0
        for copy in (copy for copy in step.stores if live(copy.lag)):

            def store(values, at=in_hbm(kernel.result, copy)):  # noqa: B008
                self.outputs[at] = values[0]

            read = reader([cell(chip, "output", copy.place)])
            self.flying.append(self.dma(read, store, frame(chip, "stored", copy.done)))
        for copy in (copy for copy in step.loads if live(copy.lag)):
            given = [int(self.inputs[in_hbm(kernel.operand, copy)])]
            write = writer([cell(chip, "input", copy.place)])
            self.flying.append(self.dma(given.copy, write, frame(chip, "loaded", copy.done)))


def replayed_fault(spec, topology, kernel, rng):
    """What goes wrong with few stripes or many, and DMAs that are quick, slow or either."""
    many = min(2 * kernel.lags + 5, kernel.stripes)
    for stripes, haste in (
        (1, 1),
        (min(2, many), 1e-4),
        (many, 1e-4),
        (many, 1),
        (many, 1e4),
        (many, 1e-4),
    ):
        shape = len(topology.chips), kernel.operand.shards, stripes, kernel.operand.cells
        inputs = np.random.default_rng(rng.getrandbits(32)).integers(2**40, size=shape)
        flat = inputs.reshape(len(inputs), -1)
        wanted = reference(replace(spec, shape=flat.shape[1:], dtype="int64"), topology, flat)
        try:
            if (Replay(kernel, inputs, rng, haste).run().reshape(wanted.shape) != wanted).any():
                return "wrong result"
        except (FaultError, IndexError, ValueError) as fault:
            return str(fault)
    return None


def edited(kernel, field, change, role=0, step=None):
    """The kernel with `change` made to one field of a step: by default, the first that has any."""
    steps = list(kernel.roles[role].steps)
    if step is None:
        step = next(number for number, found in enumerate(steps) if getattr(found, field))
    steps[step] = steps[step]._replace(**{field: tuple(change(getattr(steps[step], field)))})
    return with_role(kernel, role, steps=tuple(steps))


def with_role(kernel, role, **changes):
    roles = list(kernel.roles)
    roles[role] = roles[role]._replace(**changes)
    return replace(kernel, roles=tuple(roles))


def nudged(item, rng):
    """With one of the numbers in it a little off."""
    if isinstance(item, int):
        return item + rng.choice([-2, -1, -1, 1, 1, 2])
    at = rng.randrange(len(item))
    parts = (*item[:at], nudged(item[at], rng), *item[at + 1 :])
    return item._make(parts) if hasattr(item, "_make") else parts


def mutate(kernel, rng):
    role, kind = rng.randrange(len(kernel.roles)), rng.random()
    if kind < 0.25:
        name = rng.choice([*kernel.semaphores, *kernel.buffers])
        ring = kernel.semaphores.get(name) or kernel.buffers[name].ring
        ring = ring._replace(frames=max(1, nudged(ring.frames, rng)))
        if name in kernel.semaphores:
            return replace(kernel, semaphores=kernel.semaphores | {name: ring})
        buffer = kernel.buffers[name]._replace(ring=ring)
        return replace(kernel, buffers=kernel.buffers | {name: buffer})
    if kind < 0.27:
        return replace(kernel, meets=nudged(kernel.meets, rng))
    greets, greeted, steps = kernel.roles[role]
    if kind < 0.3:
        return with_role(kernel, role, greets=greets[rng.randint(0, 1) :], greeted=greeted - 1)
    filled = [(n, field) for n, step in enumerate(steps) for field in step._fields]
    number, field = rng.choice([(n, field) for n, field in filled if getattr(steps[n], field)])
    found = list(getattr(steps[number], field))
    at = rng.randrange(len(found))
    chosen = found.pop(at)
    if kind < 0.4:
        return edited(kernel, field, lambda _: found, role, number)
    if kind < 0.65:
        found[at:at] = [chosen, chosen] if kind < 0.45 else [nudged(chosen, rng)]
        return edited(kernel, field, lambda _: found, role, number)
    # Moved to another step of the tick, where its frames and its stripe are still the same.
    kernel = edited(kernel, field, lambda _: found, role, number)
    return edited(
        kernel, field, lambda old: sorted([*old, chosen]), role, rng.randrange(len(steps))
    )


def campaign(count, seed=0):
    """How many mutants got each pair of verdicts. No proved one may fail its replay."""
    tally = Counter()
    for number in range(seed, seed + count):
        rng = random.Random(number)
        spec, found, kernel = original(number % len(CASES))
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            kernel = mutate(kernel, rng)
        fault = replayed_fault(spec, found.module.topology, kernel, rng)
        proved = device.prove(found, kernel) is None
        assert not (proved and fault), f"mutant {number} is proved, and its replay says: {fault}"
        tally["proved" if proved else "refuted", "fails" if fault else "runs"] += 1
    return tally


if __name__ == "__main__":
    for (verdict, replay), total in sorted(campaign(int([*sys.argv, 3000][1])).items()):
        print(f"{total:6} device programs: {verdict}, and the replay {replay}")
