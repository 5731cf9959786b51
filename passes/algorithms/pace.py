"""How links of different rates fit into rounds of one length."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from schedc.ir.links import Links

MOST_ROUNDS = 200
LONGEST = 32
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
    with which the busiest link is done first.
    """
    slot, latency = slot_bytes / links.bandwidth, links.latency
    if uniform(links):
        room = max(1, round(min(share / slot[0], load.max())))
        return Pace(np.full(len(links), room), np.ones(len(links), np.int64), slot)
    share = max(share, (load * slot).max() / MOST_ROUNDS)
    # The length that balances latency against filling the pipeline grows with latency's root.
    wanted = latency + share * np.sqrt(latency / max(latency.mean(), 1e-300))
    # Each kind of quick link proposes lengths that its own messages would fill exactly.
    kinds = np.unique(np.column_stack([slot, latency])[load > 0], axis=0)
    least = kinds.sum(axis=1)
    lengths = {
        delay + max(1, round(share * stretch / seconds)) * seconds: None
        for seconds, delay in kinds[least <= share + least.min()][:16].tolist()
        for stretch in (1.0, 0.85, 1.15)
    }

    def finish(length: float) -> float:
        pace = _at(length, slot, latency, wanted)
        return float(((load / pace.room + (load > 0)) * pace.rounds).max() * length)

    pace = _at(min(lengths, key=finish), slot, latency, wanted)
    return replace(pace, rounds=pace.rounds.clip(1, LONGEST))


def uniform(links: Links) -> bool:
    return not (np.ptp(links.bandwidth) or np.ptp(links.latency))


def _at(length: float, slot: np.ndarray, latency: np.ndarray, wanted: np.ndarray) -> Pace:
    """For each link a message of about the `wanted` seconds, or one that is a round or two longer
    if that is far fuller."""
    length *= 1 + 1e-9
    rounds = np.maximum(np.ceil((latency + slot) / length), wanted // length).clip(1, 2**31)
    rounds = rounds + np.arange(3)[:, None]
    room = np.floor((rounds * length - latency) / slot).clip(1, 2**31)
    rate = room / rounds
    fill = (latency + room * slot) / (rounds * length)
    chosen = ((fill >= 0.9) | (rate == rate.max(axis=0))).argmax(axis=0), np.arange(len(slot))
    return Pace(room[chosen].astype(np.int64), rounds[chosen].astype(np.int64), slot)
