"""Random kernels whose branches data decides, each with a reference that has a `where` for each.

    python tests/support/random_branches.py START COUNT

Most kernels have a slip. The interpreter runs those that are proved, on inputs that go many ways.
"""

import random
import sys
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import schedc

ROWS = 4
X = jax.ShapeDtypeStruct((ROWS, 128), "float32")


def statements(rng, depth):
    """A store is its buffer, first row, rows, source and factor. A branch is a row and two ways."""
    listed = []
    for _ in range(rng.randint(depth == 2, 2)):
        if depth and rng.random() < 0.7:
            listed.append([rng.randrange(ROWS), *(statements(rng, depth - 1) for _ in range(2))])
        else:
            rows = rng.choice([1, 2, ROWS])
            first, source = rng.randint(0, ROWS - rows), rng.randrange(3)
            listed.append((rng.randint(1, 2), first, rows, source, rng.randint(2, 5)))
    return listed


def with_a_slip(rng, listed):
    if not listed:
        return statements(rng, 0)
    at = rng.randrange(len(listed))
    if isinstance(old := listed[at], tuple):
        new = statements(rng, 0)
    else:
        row, yes, no = old
        slips = [row, no, yes], [(row + 1) % ROWS, yes, no], [row, with_a_slip(rng, yes), no]
        new = rng.choice([yes, *([slip] for slip in slips)])
    return [*listed[:at], *new, *listed[at + 1 :]]


def in_a_kernel(listed, starts_blank):
    def run(refs, listed):
        for statement in listed:
            if isinstance(statement, tuple):
                buffer, first, rows, source, factor = statement
                refs[buffer][first : first + rows] = factor * refs[source][:rows]
            else:
                row, *ways = statement
                lax.cond(refs[0][row, 0] > 0, *(lambda way=way: run(refs, way) for way in ways))

    def kernel(x_ref, y_ref, scratch):
        for ref in (y_ref, scratch)[: 2 - starts_blank]:
            ref[...] = x_ref[...]
        run((x_ref, y_ref, scratch), listed)

    scratch, interpret = [pltpu.VMEM(X.shape, X.dtype)], pltpu.InterpretParams()
    return pl.pallas_call(kernel, X, scratch_shapes=scratch, interpret=interpret)


def with_wheres(listed, arrays):
    arrays = list(arrays)
    for statement in listed:
        if isinstance(statement, tuple):
            buffer, first, rows, source, factor = statement
            part = factor * arrays[source][:rows]
            arrays[buffer] = lax.dynamic_update_slice(arrays[buffer], part, (first, 0))
        else:
            row, *ways = statement
            pairs = zip(*(with_wheres(way, arrays) for way in ways), strict=True)
            arrays = [a if a is b else jnp.where(arrays[0][row, 0] > 0, a, b) for a, b in pairs]
    return arrays


def campaign(seeds):
    """A tally of the verdicts, by whether there is a slip. Fails if a run contradicts one."""
    tally = Counter()
    for seed in seeds:
        rng, numbers = random.Random(seed), np.random.default_rng(seed)
        listed, slip = statements(rng, 2), rng.choice(["none", "edit", "edit", "blank"])
        kernel = in_a_kernel(
            with_a_slip(rng, listed) if slip == "edit" else listed, slip == "blank"
        )

        def reference(x, listed=listed):
            return with_wheres(listed, [x] * 3)[1]

        verdict = schedc.verify_equivalent(kernel, reference, X)
        assert slip != "none" or verdict, seed
        both = jax.jit(lambda x, kernel=kernel: jnp.allclose(kernel(x), reference(x)))
        for signs in np.ndindex(*[2] * ROWS) if verdict else ():
            x = (numbers.random(X.shape) + 1) * (2 * np.array(signs)[:, None] - 1)
            assert both(x.astype("float32")), seed
        tally[slip, verdict.status] += 1
    return tally


if __name__ == "__main__":
    start, count = map(int, sys.argv[1:])
    print(sorted(campaign(range(start, start + count)).items()))
