"""Give each op its rounds.

The steps of one phase start together, so that colours overlap and no link serves a later phase of
one colour before an earlier phase of another.

    %1 = reduce_scatter %0 axes=[x] phase=0 program=scatter  # Two rounds
    %2 = all_gather %1 axes=[x] phase=1 program=gather

becomes

    %1 = reduce_scatter %0 axes=[x] program=scatter after=0
    %2 = all_gather %1 axes=[x] program=gather after=2
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate

from schedc.ir import ops
from schedc.ir.builder import map_stages
from schedc.ir.check import Level, contract
from schedc.ir.module import Body, Module


@contract(needs=Level.LOWERED, gives=Level.SCHEDULED)
def schedule(module: Module) -> Module:
    return map_stages(module, _scheduled)


def _scheduled(module: Module) -> Body:
    rounds: dict[int, int] = defaultdict(int)
    for op in module.body.collectives:
        if op.phase is not None and (program := module.program(op)):
            rounds[op.phase] = max(rounds[op.phase], program.rounds)
    phases = sorted(rounds)
    opens = dict(zip(phases, accumulate((rounds[p] for p in phases), initial=0), strict=False))
    done: dict[str, int] = {}
    timed = []
    for step in module.body.ops:
        done[step.name] = max((done[arg] for arg in step.args), default=0)
        if isinstance(step, ops.Collective) and (program := module.program(step)):
            earliest = max(done[step.name], 0 if step.phase is None else opens[step.phase])
            after = earliest if step.after is None else step.after
            done[step.name] = after + program.rounds
            step = replace(step, phase=None, after=after)
        timed.append(step)
    return replace(module.body, ops=tuple(timed))
