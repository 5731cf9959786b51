"""The rules of precision, against the values that each type has."""

from itertools import product

import ml_dtypes
import numpy as np

from schedc.verifier.precision import keeps

FLOATS = [name for name in dir(ml_dtypes) if name.startswith("float8_e")] + ["bfloat16", "float16"]


def finite_values(dtype):
    size = np.dtype(dtype).itemsize
    with np.errstate(invalid="ignore"):
        values = np.arange(256**size, dtype=f"u{size}").view(dtype).astype("float64")
    return set(values[np.isfinite(values)].tolist())


def test_a_float_keeps_only_the_types_whose_values_it_has():
    values = {dtype: finite_values(dtype) for dtype in FLOATS}
    for wide, narrow in product(FLOATS, FLOATS):
        assert keeps(wide, narrow) == (values[narrow] <= values[wide]), (wide, narrow)
