"""Compares any result with a float64 reference, where there is no graph to derive a rule from."""

import ml_dtypes
import numpy as np

from tvmops.core.dtypes import FLOATS
from tvmops.harness.oracle.comparison import widened


def assert_close(actual, expected, roundings=16):
    """Integers are equal. Floats are within `roundings` of the largest finite expected value.

    A half type is allowed one rounding, since it is computed in float32.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if actual.dtype.name not in FLOATS:
        np.testing.assert_array_equal(actual, expected)
        return
    with np.errstate(over="ignore"):
        rounded = expected.astype(actual.dtype).astype("float64")
    expected = np.where(np.isinf(rounded), rounded, expected)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    roundings = 1 if actual.dtype.itemsize == 2 else roundings
    tolerance = roundings * float(ml_dtypes.finfo(actual.dtype).eps) * scale
    np.testing.assert_allclose(widened(actual), expected, rtol=0, atol=tolerance, equal_nan=True)


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def normal(rng, *shape):
    return rng.standard_normal(shape, "float32")
