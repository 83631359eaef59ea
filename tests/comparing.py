"""Compares a result with a float64 reference, by the harness's rule for one short operator."""

import numpy as np

from tvmops.core.dtypes import FLOATS, HALVES, epsilon
from tvmops.harness.comparison import Rule, mismatch, share_of, widened

__all__ = ["as_tuple", "assert_close", "normal", "widened"]


def assert_close(actual, expected):
    """A half type may have been rounded once on the way."""
    actual, expected, dtype = (
        np.asarray(actual),
        np.asarray(expected),
        np.asarray(actual).dtype.name,
    )
    assert actual.shape == expected.shape
    if dtype not in FLOATS:
        np.testing.assert_array_equal(actual, expected)
        return
    share = epsilon(dtype) if dtype in HALVES else share_of(dtype)
    fault = mismatch(actual, expected.astype("float64"), Rule(share))
    assert not fault, fault


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def normal(rng, *shape):
    return rng.standard_normal(shape, "float32")
