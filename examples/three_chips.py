"""An AllReduce on a ring of three chips, round by round."""

import numpy as np

import schedc

topology = schedc.Topology.torus((3,))
inputs = np.array([[1, 2, 3], [3, 2, 1], [5, 3, 1]], "float32")
schedule = schedc.compile(schedc.AllReduce((3,)), topology, algorithm="ring")

rounds = schedule.rounds()
for number, sends in enumerate(rounds, 1):
    # The first rounds alone are a schedule too: a wrong one, which `run` is glad to show.
    held = schedc.Schedule.from_rounds(schedule.spec, topology, rounds[:number]).run(inputs)
    print(f"round {number}")
    for send in sends:
        action = "adds" if send.reduce else "keeps"
        print(f"  chip {send.src} sends element {send.start} to chip {send.dst}, which {action} it")
    print("  the chips hold", *held.astype(int).tolist())

mean = schedc.compile(schedc.AllReduce((3,), op="mean"), topology, algorithm="ring")
print("the mean is", ", ".join(f"{value:.2f}" for value in mean.run(inputs)[0]))
