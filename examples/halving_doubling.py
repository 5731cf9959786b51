"""An algorithm of your own: recursive halving and doubling, proved, priced and emitted as JAX."""

import schedc
from schedc import Send


def halving_doubling(chips, size):
    """Partners swap halves of what is left to sum, and then the same sends run backwards."""
    spans, halving = [(0, size)] * chips, []
    for bit in (1 << k for k in range(chips.bit_length() - 1)):
        spans = [
            ((start + stop) // 2, stop) if chip & bit else (start, (start + stop) // 2)
            for chip, (start, stop) in enumerate(spans)
        ]
        halving.append([Send(chip ^ bit, chip, *spans[chip], reduce=True) for chip in range(chips)])
    doubling = [[Send(s.dst, s.src, s.start, s.stop) for s in sends] for sends in halving[::-1]]
    return halving + doubling


spec, topology = schedc.AllReduce((2**20,)), schedc.Topology.torus((2, 2, 2, 2))
schedule = schedc.Schedule.from_rounds(spec, topology, halving_doubling(16, spec.size))
print(schedc.verify(schedule))
print(schedule.cost)
print(f"{len(schedule.emit('jax').splitlines())} lines of JAX")
