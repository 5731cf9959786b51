"""How links of different rates fit into rounds of one length."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from schedc.ir.links import Links

LONGEST = 64
"""The most rounds that a message is planned to take, however slow its link."""


@dataclass(frozen=True, eq=False)
class Pace:
    """For each link, the most slots in a message, the rounds that it takes, and a slot's time."""

    room: np.ndarray
    rounds: np.ndarray
    slot_seconds: np.ndarray

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pace) and np.array_equal(
            [self.room, self.rounds], [other.room, other.rounds]
        )


def pace_for(links: Links, slot_bytes: float, load: np.ndarray, share: float) -> Pace:
    """A pace for links that carry `load` slots, with messages of about `share` seconds.

    Rates seldom divide evenly, so it tries round lengths near the one asked for, and takes the one
    that leaves the busiest link the least idle time.
    """
    slot, latency = slot_bytes / links.bandwidth, links.latency
    # Each kind of link proposes the lengths that its own messages would fill exactly.
    kinds = np.unique(np.column_stack([slot, latency])[load > 0], axis=0)
    kinds = kinds[(kinds[:, 0] <= max(share, kinds[0, 0])).nonzero()[0][:16]]
    lengths = {
        delay + max(1, round(share * stretch / seconds)) * seconds: None
        for seconds, delay in kinds.tolist()
        if delay <= 2 * kinds[:, 1].min() + share
        for stretch in ((1.0,) if uniform(links) else (1.0, 0.85, 1.15))
    }

    def finish(length: float) -> float:
        pace = _at(length, slot, latency)
        return float(((load / pace.room + (load > 0)) * pace.rounds).max() * length)

    return _at(min(lengths, key=finish), slot, latency)


def uniform(links: Links) -> bool:
    return not (np.ptp(links.bandwidth) or np.ptp(links.latency))


def _at(length: float, slot: np.ndarray, latency: np.ndarray) -> Pace:
    """Each link's shortest message, unless one that is a round or two longer is far fuller."""
    length *= 1 + 1e-9
    rounds = np.ceil((latency + slot) / length) + np.arange(3)[:, None]
    room = np.floor((rounds * length - latency) / slot).clip(1, 2**31)
    rate = room / rounds
    fill = (latency + room * slot) / (rounds * length)
    chosen = ((fill >= 0.9) | (rate == rate.max(axis=0))).argmax(axis=0), np.arange(len(slot))
    return Pace(room[chosen].astype(int), rounds[chosen].clip(1, LONGEST).astype(int), slot)
