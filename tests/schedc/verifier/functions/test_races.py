"""The check for races and deadlocks, against trying every order of a small kernel's moves."""

import random
from collections import Counter

import numpy as np
import pytest

from schedc.ir.device import trace as steps
from schedc.ir.device.trace import Buffer, Place, Semaphore, Trace, Window
from schedc.verifier.functions.events import Events, complete_run
from schedc.verifier.functions.races import check_order
from schedc.verifier.verdict import RefutedError, UndecidedError

CHIPS, CELLS = 3, 4
MEMORY = Buffer("memory", (CELLS,), "int8", 1, "vmem")
SEMAPHORES = Buffer("semaphores", (5,), "dma_sem", 0, "semaphore")


def random_programs(rng):
    """Every post gets a wait somewhere later. Semaphores are few, so that posts share them."""
    programs, owed = [[] for _ in range(CHIPS)], []
    for _ in range(rng.randint(3, 8)):
        chip, other = rng.sample(range(CHIPS), 2)
        kind = rng.choice(["dma", "dma", "signal", "signal", "load", "store"])
        if kind == "dma":
            sent, landed = rng.randrange(2), rng.randrange(2, 4)
            programs[chip].append((kind, *rng.sample(range(CELLS), 2), other, sent, landed))
            owed += [(chip, sent), (other, landed)]
        elif kind == "signal":
            programs[chip].append((kind, other, 4))
            owed.append((other, 4))
        else:
            programs[chip].append((kind, rng.randrange(CELLS)))
        while owed and rng.random() < 0.7:
            waiter, semaphore = owed.pop(rng.randrange(len(owed)))
            programs[waiter].append(("wait", semaphore))
    for waiter, semaphore in owed:
        programs[waiter].insert(rng.randint(0, 12), ("wait", semaphore))
    return programs


def trace_of(programs):
    listed = [(None, steps.Enter((MEMORY, SEMAPHORES), kernel=True)), (None, steps.Barrier())]
    for chip, program in enumerate(programs):
        for move in program:
            match move:
                case "dma", source, target, peer, sent, landed:
                    places = (Place(MEMORY, Window(cell, 1)) for cell in (source, target))
                    semaphores = (Semaphore(SEMAPHORES, number) for number in (sent, landed))
                    step = steps.Copy(*places, peer, *semaphores)
                case "signal", peer, number:
                    step = steps.Signal(Semaphore(SEMAPHORES, number), peer, 1)
                case "wait", number:
                    step = steps.Wait(Semaphore(SEMAPHORES, number), 1)
                case "load", cell:
                    step = steps.Load(MEMORY, Window(cell, 1))
                case "store", cell:
                    step = steps.Store(MEMORY, Window(cell, 1))
            listed.append((chip, step))
    listed.append((None, steps.Leave((MEMORY, SEMAPHORES), kernel=True)))
    takers = [np.array([c in (chip, None) for chip in range(CHIPS)]) for c, _ in listed]
    return Trace(tuple(range(CHIPS)), [step for _, step in listed], takers, [""] * len(listed))


def by_verifier(programs, in_order):
    events = Events(trace_of(programs), lambda: None)
    try:
        check_order(events, complete_run(events)[0], in_order)
    except RefutedError as error:
        return error.counterexample.kind
    except UndecidedError:
        return "unknown"
    return "proved"


def by_every_order(programs, in_order):
    """A state is each chip's place, and the ends of DMAs that are under way, as (sender, its move,
    whether it writes). The semaphores follow from those."""

    def end(sender, move, writes):
        _, source, target, peer, sent, landed = programs[sender][move]
        return (peer, target, landed) if writes else (sender, source, sent)

    def link(sender, move, writes):
        return sender, programs[sender][move][3], writes

    def count(chip, number, places, flying):
        total = -programs[chip][: places[chip]].count(("wait", number))
        for sender, place in enumerate(places):
            for i, move in enumerate(programs[sender][:place]):
                total += move == ("signal", chip, number)
                for half in [(sender, i, False), (sender, i, True)] if move[0] == "dma" else ():
                    total += half not in flying and end(*half)[::2] == (chip, number)
        return total

    seen, states, found = set(), [((0,) * CHIPS, frozenset())], "proved"
    while states:
        if (state := states.pop()) in seen:
            continue
        seen.add(state)
        (places, flying), onward = state, []
        accesses = [(*end(*half)[:2], half[2], link(*half)) for half in flying]
        for half in flying:
            if not (in_order and any(link(*h) == link(*half) and h < half for h in flying)):
                onward.append((places, flying - {half}))
        for chip, place in enumerate(places):
            for kind, first, *_ in programs[chip][place : place + 1]:
                if kind in ("load", "store"):
                    accesses.append((chip, first, kind == "store", None))
                if kind != "wait" or count(chip, first, places, flying):
                    started = {(chip, place, w) for w in (False, True) if kind == "dma"}
                    onward.append(
                        ((*places[:chip], place + 1, *places[chip + 1 :]), flying | started)
                    )
        for i, (*cell, writes, way) in enumerate(accesses):
            for *other, too, other_way in accesses[:i]:
                if cell == other and (writes or too) and not (in_order and way == other_way):
                    found = "race"
        if not onward and places != tuple(map(len, programs)):
            return "deadlock"
        states += onward
    return found


@pytest.mark.parametrize("in_order", [False, True])
def test_the_verdict_is_that_of_trying_every_order(in_order, seeds=range(250)):
    tally = Counter()
    for seed in seeds:
        programs = random_programs(random.Random(seed))
        verdict = by_verifier(programs, in_order)
        assert verdict in ("unknown", by_every_order(programs, in_order)), programs
        tally[verdict] += 1
    assert min(tally["proved"], tally["race"], tally["deadlock"]) > 5
    assert tally["unknown"] < len(seeds) / 50
