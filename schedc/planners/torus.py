"""Per-axis steps in rotated colours, so that every link is busy in every phase.

Colour c starts on axis c, and has a twin that runs the other way round. On a torus with equal
axes this meets the bandwidth bound.
"""

from __future__ import annotations

from schedc.planners import chains
from schedc.planners.per_axis import axis_step
from schedc.planners.plan import Algorithm, Colour, Plan, Request


def plan(request: Request) -> Plan:
    topology, axes = request.topology, request.op.axes
    two_way = any(chains.closes(topology, axis) and topology.length(axis) > 2 for axis in axes)
    directions = (False, True) if two_way else (False,)
    slow = request.compressed if len(request.compressed) < len(axes) else ()
    turning = tuple(axis for axis in axes if axis not in slow)
    share = 1 / (len(turning) * len(directions))
    orders = [turning[first:] + turning[:first] + slow for first in range(len(turning))]
    colours = [
        Colour(tuple(axis_step(request, axis, backward, share) for axis in order), share)
        for order in orders
        for backward in directions
    ]
    return Plan(tuple(colours))


ALGORITHM = Algorithm("torus", plan, chains.TABLES, chains.axes_floor)
