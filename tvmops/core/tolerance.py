"""The one rule for how far a result may be from what is expected. It needs only NumPy.

    |actual - expected| <= epsilon(dtype) * |expected| + share * scale

Integers must be equal, and so must NaNs and infinities. `scale` is the largest finite expected
value, or the size of the terms where those cancel. An operator's `share` grows with its longest
sum: a float32 product over 1,024 terms has (16 + sqrt(1024)) epsilons, or 5.7e-6.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

Array = np.ndarray[Any, Any]
Nudge = Callable[[Array], Array]
_Key = TypeVar("_Key")

EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}
_TINIEST = {"float16": 2.0**-24, "bfloat16": 2.0**-133, "float32": 2.0**-149, "float64": 5e-324}
_ROUNDINGS = 16
REORDERED_SHARE = 2e-5
"""The bound of the numerical contract, in float32, on algorithms that do other arithmetic."""
_PEER_SHARE, _PEER_HALF_ROUNDINGS = 1e-4, 8
_NUDGE = 2.0**-33
_JUMP = 1e4
"""A response this many times larger than all values is a step or a broken tie, not a slope."""


class Tolerance(NamedTuple):
    """An error may be `relative * |expected| + absolute`."""

    relative: float = 0.0
    absolute: float | Array = 0.0

    @staticmethod
    def of(dtype: str, share: float, scale: float | Array) -> "Tolerance":
        return Tolerance(EPSILON[dtype], share * scale + _TINIEST[dtype])

    def exceeded(self, actual: Array, expected: Array) -> Array:
        """Whether each element is wrong. Floats come as float64."""
        if actual.dtype.kind != "f":
            return np.asarray(actual != expected)
        with np.errstate(all="ignore"):
            return np.asarray(~np.isclose(actual, expected, self.relative, self.absolute, True))


def share_of(dtype: str, length: int = 0) -> float:
    """Of one operator that sums `length` terms. The half types are computed in float32."""
    return min(EPSILON[dtype], EPSILON["float32"]) * (_ROUNDINGS + math.sqrt(length))


def peer_share(dtypes: Iterable[str]) -> float:
    """Beside another product's result, which has errors of its own that are not known."""
    halves = [EPSILON[name] for name in dtypes if EPSILON.get(name, 0) > EPSILON["float32"]]
    return max(_PEER_SHARE, _PEER_HALF_ROUNDINGS * max(halves, default=0))


def largest(values: Array) -> float:
    """Of the magnitudes that are finite."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def overflowed(expected: Array, dtype: np.dtype[Any]) -> Array:
    """In float64, and infinite where `dtype` cannot hold it."""
    with np.errstate(all="ignore"):
        rounded, wide = expected.astype(dtype), expected.astype("float64", copy=False)
        return np.where(np.isinf(rounded), np.copysign(np.inf, wide), wide)


def term_sizes(
    values: Callable[[Nudge], Mapping[_Key, Array]], each: bool = False
) -> dict[_Key, float | Array]:
    """How far each value moves when all before it are off by a small relative error, per unit.

    That is the size of the terms behind it, which is more than its own where they cancel. `values`
    evaluates them in float64, and passes each intermediate through its argument. With `each`, every
    element has its own size, so that one beside a pole does not excuse all others.
    """
    rng = np.random.default_rng(0)

    def nudged(array: Array) -> Array:
        if array.dtype != "float64":
            return array
        return np.asarray(array * (1 + _NUDGE * rng.choice((-1, 1), array.shape)))

    exact = {key: array for key, array in values(np.asarray).items() if array.dtype == "float64"}
    sizes = {key: np.zeros(array.shape) for key, array in exact.items()}
    steepest = _JUMP * max(map(largest, exact.values()), default=0)
    for _ in range(3):
        moved = values(nudged)
        for key, array in exact.items():
            if moved[key] is array:
                continue
            with np.errstate(invalid="ignore"):
                slopes = np.asarray(np.abs(moved[key] - array) / _NUDGE)
            sizes[key] = np.fmax(sizes[key], np.where(each | (slopes < steepest), slopes, 0))
    # A nudge may miss an element by chance, so none gets less than the usual size.
    return {
        key: np.maximum(size, np.median(size)) if each else float(size.max(initial=0))
        for key, size in sizes.items()
    }


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference, as a share of the largest finite expected value.

    This is the `error` of records and reports. It is infinite if the two disagree on an integer, a
    NaN or an infinity.
    """
    if actual.shape != expected.shape:
        return math.inf
    if actual.dtype.name not in EPSILON:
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
