"""Which dimensions of a program's values count examples.

They start at dimension 0 of its data, and wherever a sharding names the replicas' axis, and are
followed from op to op. A mistake here costs traffic and never changes a gradient.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import jax

from schedc.jax.axes import named_in, splits
from schedc.jax.gradients.programs import Graph, Program, Step, Value
from schedc.jax.gradients.replicas import Replicas

Dimension = tuple[Value, int]
Pairs = Iterable[tuple[int, int]]


def of(program: Program, gradients: Sequence[Value], replicas: Replicas) -> dict[Value, set[int]]:
    """For each value that has them, the dimensions that count examples."""
    edges = [edge for step in program.steps for edge in _edges(step)]
    graph = Graph((source, target) for source, target, _ in edges)
    sure = Graph((source, target) for source, target, is_sure in edges if is_sure)
    # What ends as a dimension of a gradient counts features, even if it is as long as the batch.
    features = sure.before((x, d) for x in gradients for d in range(len(x.shape)))

    # What a scan goes along counts time, as in a batch that is laid out with time first.
    alike = Graph(
        (a, b) for a, b, is_sure in edges if is_sure and a[0].shape[a[1]] == b[0].shape[b[1]]
    )
    links = (link for step in program.steps if step.name == "scan" for link in step.links())
    scanned = alike.before((xs, 0) for xs, x in links if len(xs.shape) > len(x.shape))

    starts = [(x, int((x, 0) in scanned)) for x in program.body.constants]
    starts = [(x, d) for x, d in starts if x.shape[d:] and x.shape[d] % replicas.count == 0]
    # Beside a traced batch, a fixed array is a table that every replica has, such as of indices.
    traced = [(x, d) for x, d in starts if isinstance(x.constant, jax.core.Tracer)]
    cuts = ((step, cut) for step in program.steps for cut in summed(step) if step.outputs[0].shape)
    sums = {(step.inputs[index], d) for step, cut in cuts for index, d in cut.items()}
    by_length = defaultdict(list)
    for x, d in traced if sums & graph.after(traced, features) else starts:
        by_length[x.shape[d]].append((x, d))
    guesses = [graph.after(alike, features) for alike in by_length.values()]
    stated = graph.after(_stated(program, replicas.along), features)

    found: dict[Value, set[int]] = {}
    for dimensions in stated, *sorted(guesses, key=_elements, reverse=True):
        # A table of positions reaches the same values as the batch, along another dimension.
        rivals = sum(value in found and d not in found[value] for value, d in dimensions)
        if 2 * rivals < len(dimensions):
            for value, d in dimensions:
                found.setdefault(value, set()).add(d)
    return found


def strides(program: Program, batch: Iterable[Value]) -> dict[Dimension, int]:
    """The dimensions that count the batch's examples, each with the places that one example takes
    in it: several, once it is flattened with a later dimension."""
    found = {(x, 0): 1 for x in batch}
    following, reshapes = defaultdict(list), defaultdict(list)
    for step in program.steps:
        if step.name == "reshape" and not step.params["dimensions"]:
            reshapes[step.inputs[0]].append(step.outputs[0])
        else:
            for source, target, _ in _edges(step):
                following[source].append(target)
    waiting = list(found)
    while waiting:
        x, d = source = waiting.pop()
        reached = dict.fromkeys(following[source], found[source])
        apart = found[source] * math.prod(x.shape[d + 1 :])
        for y in reshapes[x]:
            for e, length in enumerate(y.shape):
                if (inner := math.prod(y.shape[e + 1 :])) <= apart < inner * length:
                    reached[y, e] = apart // inner
        waiting += [target for target in reached if target not in found]
        found.update((target, n) for target, n in reached.items() if target not in found)
    return found


def _elements(dimensions: set[Dimension]) -> int:
    return sum(value.size for value in {value for value, _ in dimensions})


def _stated(program: Program, along: tuple[str, ...]) -> Iterator[Dimension]:
    typed = [*program.body.constants, *(value for step in program.steps for value in step.outputs)]
    specs = [(value, value.sharding) for value in typed]
    for step in program.steps:
        if step.name == "sharding_constraint":
            specs.append((step.outputs[0], step.params["sharding"]))
        if step.name == "shard_map":
            specs += zip(step.outputs, step.params["out_specs"], strict=True)
    for value, spec in specs:
        yield from ((value, d) for d, x in enumerate(splits(spec)) if {*along} & {*named_in(x)})


def _edges(step: Step) -> Iterator[tuple[Dimension, Dimension, bool]]:
    """Each dimension of an operand with the one that it becomes, and whether that is sure."""
    if links := step.links():
        for source, target in links:
            stacked = len(target.shape) - len(source.shape)
            for d in range(max(0, -stacked), len(source.shape)):
                yield (source, d), (target, d + stacked), True
        return
    for index, source in enumerate(step.inputs):
        for target in step.outputs if source.shape else ():
            pairs = _known(step, index, source.shape, target.shape)
            is_sure = pairs is not None or (len(step.outputs) == 1 and "jaxpr" not in step.params)
            for d, e in _guessed(source.shape, target.shape) if pairs is None else pairs:
                is_alike = source.shape[d] == target.shape[e] or step.name == "reshape"
                if is_alike or source.shape[d] > 1:
                    yield (source, d), (target, e), is_sure and is_alike


def _guessed(before: tuple[int, ...], after: tuple[int, ...]) -> Pairs:
    """Most ops keep their dimensions. For one that changes the rank, lengths are all there is."""
    if len(before) == len(after):
        return ((d, d) for d in range(len(before)))
    return [(0, 0)] if after[:1] == before[:1] else []


def _known(step: Step, index: int, before: tuple[int, ...], after: tuple[int, ...]) -> Pairs | None:
    params, rank = step.params, len(before)
    numbers: Any = params.get("dimension_numbers")
    match step.name:
        case "transpose":
            return zip(params["permutation"], range(rank), strict=True)
        case "broadcast_in_dim":
            return enumerate(params["broadcast_dimensions"])
        case "reshape":
            return _reshaped(before, params["dimensions"] or range(rank), after)
        case "squeeze":
            return _dropping(rank, params["dimensions"])
        case "unstack":
            return _dropping(rank, [params["axis"]])
        case "stack":
            return enumerate(_others(len(after), [params["axis"]]))
        case "dot_general":
            contracted, batched = numbers
            free = _others(rank, (*contracted[index], *batched[index]))
            first = len(after) - len(free) if index else len(batched[0])
            places = *range(len(batched[0])), *range(first, first + len(free))
            return zip((*batched[index], *free), places, strict=True)
        case "conv_general_dilated":
            return [(numbers[index][0], numbers.out_spec[index])]
        case "gather":
            return _gathered(step, index)
        case name if name.startswith("scatter") and index:
            return _scattered(step, index)
    if "axes" in params and len(after) == rank - len(params["axes"]):
        return _dropping(rank, params["axes"])
    return None


def _others(rank: int, taken: Collection[int]) -> list[int]:
    return [d for d in range(rank) if d not in taken]


def _dropping(rank: int, dropped: Collection[int]) -> Pairs:
    return ((d, e) for e, d in enumerate(_others(rank, dropped)))


def _reshaped(before: tuple[int, ...], order: Sequence[int], after: tuple[int, ...]) -> Pairs:
    """Dimensions that have as many elements outside them stay the same one."""
    outside = {math.prod(after[:e]): e for e in range(len(after)) if after[e] > 1}
    for place, d in enumerate(order):
        count = math.prod(before[other] for other in order[:place])
        if before[d] > 1 and count in outside:
            yield d, outside[count]


def _gathered(step: Step, index: int) -> Pairs:
    numbers, (operand, _) = step.params["dimension_numbers"], step.inputs
    shape = step.outputs[0].shape
    lookups = _others(len(shape), numbers.offset_dims)
    if index:
        return enumerate(lookups)
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    pairs = list(zip(_others(len(operand.shape), gone), numbers.offset_dims, strict=True))
    shared = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    pairs += [(d, lookups[e]) for d, e in shared]
    # As many rows as there were, in another order, as in mixup.
    is_shuffle = 0 in numbers.collapsed_slice_dims and lookups[:1] == [0]
    return [*pairs, (0, 0)] if is_shuffle and operand.shape == shape else pairs


def _scattered(step: Step, index: int) -> Pairs:
    numbers, (operand, _, updates) = step.params["dimension_numbers"], step.inputs
    shared = zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    if index == 1:
        return shared
    lookups = _others(len(updates.shape), numbers.update_window_dims)
    gone = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = zip(numbers.update_window_dims, _others(len(operand.shape), gone), strict=True)
    return [*windows, *((lookups[d], e) for d, e in shared)]


def free(step: Step, index: int) -> dict[int, int]:
    """Of a product's or a lookup's operand, the dimensions along which the other is not needed in
    parts, with their places in the result."""
    numbers = step.params["dimension_numbers"]
    if step.name == "gather":
        shared = numbers.start_indices_batching_dims if index else range(len(step.inputs[0].shape))
    else:
        shared = numbers[1][index]
    pairs = _known(step, index, step.inputs[index].shape, step.outputs[0].shape) or ()
    return {d: e for d, e in pairs if d not in shared}


def summed(step: Step) -> list[dict[int, int]]:
    """The dimensions that a step sums over, each as its number in every operand that has it."""
    numbers: Any = step.params.get("dimension_numbers")
    match step.name:
        case "reduce_sum":
            return [{0: d} for d in step.params["axes"]]
        case "dot_general":
            return [{0: left, 1: right} for left, right in zip(*numbers[0], strict=True)]
        case "conv_general_dilated" if step.params["feature_group_count"] == 1:
            return [{0: numbers.lhs_spec[1], 1: numbers.rhs_spec[1]}]
        case "scatter-add":
            lookups = enumerate(_others(len(step.inputs[2].shape), numbers.update_window_dims))
            return [
                {1: d, 2: e} for d, e in lookups if d not in numbers.scatter_indices_batching_dims
            ]
    return []
