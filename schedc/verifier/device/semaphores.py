"""That chips are wired alike, and that on endless rings each semaphore's frame has one wait."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from schedc.ir.device import kernel as device
from schedc.ir.device.kernel import ARRIVED, CREDIT, LOADED, SENT, STORED, Kernel, Ring
from schedc.topology.topology import Topology
from schedc.verifier.verdict import Counterexample, RefutedError

# Time as one frame sees it.
#
# An instruction in step s that names shift `k * turn + c` touches frame `(n + k) * turn + c` in
# tick n. So the frames of class c all have the same history, one tick apart, in which that
# instruction comes at step `s - k * steps`, and works on the stripe that is `k + lag` behind the
# frame.


class Moment(NamedTuple):
    """A place in a chip's program order: a step, a field of it, and an instruction of that."""

    step: int
    field: int
    number: int

    def later(self, steps: int) -> Moment:
        return Moment(self.step + steps, self.field, self.number)


class Use(NamedTuple):
    """An instruction's use of a frame of class `kind`, which is `ticks` ahead of its own tick."""

    kind: int
    ticks: int
    moment: Moment


def use(kernel: Kernel, ring: Ring, shift: int, at: Moment) -> Use:
    ticks, kind = divmod(shift, ring.turn)
    return Use(kind, ticks, at.later(-ticks * kernel.steps))


def instructions(kernel: Kernel, field: str) -> Iterator[tuple[int, Moment, Any]]:
    """Each role's instructions in one field of its steps, with their moments in the tick."""
    index = device.Step._fields.index(field)
    for role, (_, _, steps) in enumerate(kernel.roles):
        for count, step in enumerate(steps):
            for number, instruction in enumerate(step[index]):
                yield role, Moment(count, index, number), instruction


def fault(kind: str, kernel: Kernel, role: int, message: str) -> RefutedError:
    """Every chip of a role has the fault. This names the first, by its row."""
    chip = int(kernel.players[role][0])
    return RefutedError(Counterexample(kind, f"in the kernel, chip {chip} {message}", chip))


# That the chips of a role are wired alike, and that none is touched before it has entered.
#
# A port takes the chips of one role one to one onto those of another. Whatever holds between roles
# then holds between chips, so the rest of the proof speaks of roles.


class End(NamedTuple):
    """The far end of a port: its role, and its port that leads back, or -1."""

    role: int
    back: int


Wiring = dict[tuple[int, int], End]
"""By role and port."""


def wired(topology: Topology, kernel: Kernel) -> Wiring:
    greetings = [(role, port) for role, (ports, _, _) in enumerate(kernel.roles) for port in ports]
    sends = {(role, send.port) for role, _, send in instructions(kernel, "sends")}
    signals = {(role, signal.port) for role, _, signal in instructions(kernel, "signals")}
    touches = sends | signals
    wiring = {key: _end(topology, kernel, *key) for key in sorted({*greetings, *touches})}
    greeted, greeters = Counter(wiring[key].role for key in greetings), set(greetings)
    for role, (_, awaited, _) in enumerate(kernel.roles):
        if awaited != greeted[role]:
            kind = "deadlock" if awaited > greeted[role] else "semaphore"
            message = f"waits for {awaited} signals at its barrier, and gets {greeted[role]}"
            raise fault(kind, kernel, role, message)
    for role, at, given in (*instructions(kernel, "sends"), *instructions(kernel, "signals")):
        lag = given.counts[0][0] if isinstance(given, device.Send) else 0
        if at.later(lag * kernel.steps).step < kernel.meets:
            raise fault("race", kernel, role, f"touches port {given.port} before its barrier")
    for role, port in sorted(touches):
        if wiring[role, port] not in greeters:
            message = f"touches its peer at port {port}, which may not have entered the kernel"
            raise fault("race", kernel, role, message)
    for role, port in greetings:
        # It awaits that peer's credit or message before it leaves, and those follow the barrier.
        if wiring[role, port] not in touches:
            message = f"may greet port {port} for its next call while that waits for this one"
            raise fault("semaphore", kernel, role, message)
    return wiring


def _end(topology: Topology, kernel: Kernel, role: int, port: int) -> End:
    here = kernel.players[role]
    there = kernel.peers[here, port] if 0 <= port < kernel.peers.shape[1] else -np.ones_like(here)
    if there.min() < 0 or there.max() >= len(kernel.cast):
        raise fault("ill-formed", kernel, role, f"has no port {port}")
    far = int(kernel.cast[there[0]])
    if not np.array_equal(np.sort(there), kernel.players[far]):
        raise fault("ill-formed", kernel, role, f"is not wired as the rest of its role at {port}")
    src, dst = np.array(topology.chips)[[here, there]]
    slice_size = topology.size // topology.dims[0] if topology.dcn_axes else topology.size
    if topology.links.find(src, dst).min() < 0 or (src // slice_size != dst // slice_size).any():
        raise fault("missing link", kernel, role, f"has no link within its slice at port {port}")
    back = np.flatnonzero((kernel.peers[there] == here[:, None]).all(axis=0))
    return End(far, int(back[0]) if len(back) else -1)


# That on endless rings every frame of a semaphore has one wait, for just what is posted to it.
#
# Amounts are compared stripe by stripe, so they agree in the first and last ticks too, when some
# stripes do not exist. Such a wait ends only once all its DMAs have, in whatever order they finish,
# and leaves zero. It also comes in a later step than each of them, so nothing can deadlock.


Key = tuple[int, str, int]
"""A role, a semaphore, and a class of its frames."""


class Order(NamedTuple):
    """`waits` has the wait for each class of frames, as the frame sees it."""

    kernel: Kernel
    wiring: Wiring
    waits: dict[Key, Moment]

    def finish(self, role: int, name: str, shift: int, at: Moment) -> Moment:
        """The wait for what an instruction posts, counted from the instruction's own tick."""
        kind, ticks, _ = use(self.kernel, self.kernel.semaphores[name], shift, at)
        return self.waits[role, name, kind].later(ticks * self.kernel.steps)


class _Entry(NamedTuple):
    """A post or a wait. `amounts` says for which frames it counts, and how much."""

    key: Key
    moment: Moment
    amounts: Counter[Hashable]


def matched(kernel: Kernel, wiring: Wiring) -> Order:
    posts: dict[Key, list[_Entry]] = defaultdict(list)
    for post in _posts(kernel, wiring):
        posts[post.key].append(post)
    waits: dict[Key, Moment] = {}
    for key, moment, wanted in _waits(kernel):
        role, name, _ = key
        where = f"{name} in step {moment.step % kernel.steps}"
        if waits.setdefault(key, moment) != moment:
            raise fault("semaphore", kernel, role, f"waits twice on one frame of {where}")
        given: Counter[Hashable] = sum((post.amounts for post in posts[key]), Counter())
        if given != wanted:
            kind, than = ("deadlock", "more") if wanted - given else ("semaphore", "less")
            raise fault(kind, kernel, role, f"waits for {than} than is posted to {where}")
        if any(post.moment.step >= moment.step for post in posts[key]):
            raise fault("deadlock", kernel, role, f"waits on {where} before its post can start")
    for role, name, _ in sorted(key for key in posts if key not in waits):
        raise fault("semaphore", kernel, role, f"never waits for a post to {name}, which is left")
    return Order(kernel, wiring, waits)


def _stripes(
    kernel: Kernel, role: int, name: str, shift: int, at: Moment, counts: Iterable[tuple[int, int]]
) -> _Entry:
    kind, ticks, moment = use(kernel, kernel.semaphores[name], shift, at)
    return _Entry((role, name, kind), moment, Counter({ticks + lag: n for lag, n in counts}))


def _credits(
    kernel: Kernel, role: int, shift: int, at: Moment, count: int, skipped: tuple[int, int]
) -> _Entry:
    """`skipped` are the ticks that it leaves out at each end of the loop."""
    kind, ticks, moment = use(kernel, kernel.semaphores[CREDIT], shift, at)
    frames = ticks + skipped[0], ticks - skipped[1]
    return _Entry((role, CREDIT, kind), moment, Counter({frames: count}))


def _posts(kernel: Kernel, wiring: Wiring) -> Iterator[_Entry]:
    for field, name in ("loads", LOADED), ("stores", STORED):
        for role, at, copy in instructions(kernel, field):
            yield _stripes(kernel, role, name, copy.done, at, [(copy.lag, 1)])
    for role, at, send in instructions(kernel, "sends"):
        yield _stripes(kernel, role, SENT, send.sent, at, send.counts)
        yield _stripes(kernel, wiring[role, send.port].role, ARRIVED, send.arrived, at, send.counts)
    for role, at, signal in instructions(kernel, "signals"):
        far = wiring[role, signal.port].role
        yield _credits(kernel, far, signal.shift, at, 1, (0, signal.ahead))


def _waits(kernel: Kernel) -> Iterator[_Entry]:
    for name in device.POSTS:
        for role, at, wait in instructions(kernel, name):
            yield _stripes(kernel, role, name, wait.shift, at, wait.counts)
    for role, at, take in instructions(kernel, "takes"):
        yield _credits(kernel, role, take.shift, at, take.credits, (take.behind, 0))
