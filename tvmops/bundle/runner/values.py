"""A bundle's arrays, which are stored or made from a seed, and their comparison."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tvmops.core.tolerance import Array, Tolerance, relative_error

_PERIOD = 1_000_003
"""A longer array repeats after this prime, which no row's length divides."""


def storage(dtype: str) -> np.dtype[Any]:
    """NumPy alone has no bfloat16, so that is held as its bits."""
    return np.dtype("uint16" if dtype == "bfloat16" else dtype)


def array_of(entry: dict[str, Any], payload: Path) -> Array:
    dtype, size = entry["dtype"], entry["size"]
    if "file" in entry:
        return np.fromfile(payload / entry["file"], storage(dtype))
    # NumPy keeps this generator's stream the same in all its versions.
    low, high = entry["range"]
    drawn = np.random.RandomState(entry["seed"]).uniform(low, high, min(size, _PERIOD))
    array = np.resize(_narrowed(drawn, dtype), size)
    if entry.get("sorted"):
        array.sort()
    if entry["special"]:
        array[[size // 2, size - 1, 0]] = _narrowed(np.array([np.inf, -np.inf, np.nan]), dtype)
    return array


def widened(array: Array, dtype: str) -> Array:
    if dtype == "bfloat16":
        array = (array.astype("uint32") << 16).view("float32")
    with np.errstate(invalid="ignore"):
        return array.astype("float64") if "float" in dtype else array


def departure(actual: Array, expected: Array, tolerance: Tolerance) -> str:
    """What is wrong, if anything is."""
    wrong = tolerance.exceeded(actual, expected)
    if not wrong.any():
        return ""
    first = wrong.argmax()
    values = f"{actual[first].item()!r} for {expected[first].item()!r}"
    return f"{wrong.sum()} of {wrong.size} elements differ, such as {values}"


def checked(
    output: dict[str, Any], read: Callable[[int, int], Array], payload: Path
) -> tuple[float, str]:
    """`read` gives a stretch of the result. Of a large one, only some stretches are expected.

    `absolute` is the loosest bound of any element, and `each` has their own, if they differ.
    """
    parts = [read(start, stop)[::step] for start, stop, step in output["stretches"]]
    actual = widened(np.concatenate(parts), output["dtype"])
    expected = array_of(output["expected"], payload)
    own = array_of(output["each"], payload) if output["each"] else output["absolute"]
    tolerance = Tolerance(output["relative"], own)
    return relative_error(actual, expected), departure(actual, expected, tolerance)


def _narrowed(values: Array, dtype: str) -> Array:
    if dtype == "bfloat16":
        return np.asarray(values.astype("float32").view("uint32") >> 16, "uint16")
    return np.asarray(values if "float" in dtype else np.floor(values), dtype)
