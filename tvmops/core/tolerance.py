"""How far a result may be from what is expected."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from tvmops.core import dtypes

Array = np.ndarray[Any, Any]
_TOLERANCE = 1e-4


def tolerance_for(names: Iterable[str]) -> float:
    """The share of the largest value by which work in these dtypes may differ from a peer's."""
    return max([_TOLERANCE, *(8 * dtypes.epsilon(name) for name in names if name in dtypes.HALVES)])


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference, as a share of the largest finite expected value.

    It is infinite if the two disagree on an integer, a NaN or an infinity.
    """
    if actual.shape != expected.shape:
        return math.inf
    if actual.dtype.name not in dtypes.FLOATS:
        return 0.0 if np.array_equal(actual, expected) else math.inf
    with np.errstate(over="ignore"):
        rounded = expected.astype(actual.dtype)
    finite = np.isfinite(rounded)
    if not finite.all():
        if not np.array_equal(actual[~finite], rounded[~finite], equal_nan=True):
            return math.inf
        actual, expected = actual[finite], expected[finite]
    expected = expected.astype("float64", copy=False)
    worst = float(np.abs(actual.astype("float64") - expected).max(initial=0))
    return math.inf if math.isnan(worst) else worst / float(np.abs(expected).max(initial=0) or 1)
