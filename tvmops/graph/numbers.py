"""The type that a Python number takes when it stands for a tensor.

As in NumPy 2 a number is weak: the arrays beside it decide. Where there are none to do so, as in
`where(mask, 0.1, 0.2)`, the result is float32, and in a trace it stays weak, through
`Value.in_float64`.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tvmops.core import dtypes
from tvmops.graph.graph import Value
from tvmops.ir.expr import topological
from tvmops.runtime.arrays import Array
from tvmops.runtime.program import scalar_array

NUMBERS = (bool, int, float)
OutOfRange = Callable[[str, int, str], Array | None]
"""Takes a tensor's name, an integer given for it, and the dtype in which that does not fit. It
gives what stands for the integer, or None to have it refused."""

_SINGLE = np.finfo("float32")


class WeakArray(np.ndarray[Any, Any]):
    """The result of an eager call inside a trace, which is weak as a traced value would be."""

    in_float64: Callable[[], Array] | None = None


def weakened(result: Any, in_float64: Callable[[], Any]) -> Any:
    """`result`, or each of a tuple, knowing how to make it again in float64."""
    if isinstance(result, tuple):
        return tuple(weakened(each, lambda n=n: in_float64()[n]) for n, each in enumerate(result))  # type: ignore[misc]
    if not isinstance(result, Value | np.ndarray) or result.dtype != "float32":
        return result
    weak = result if isinstance(result, Value) else result.view(WeakArray)
    weak.in_float64 = in_float64
    return weak


def dtypes_beside(data: Sequence[Any]) -> list[str]:
    beside = [dtypes.canonical(t.dtype) for t in data if hasattr(t, "dtype")]
    return [*beside, "float32"] if is_untyped(data) else beside


def as_array(
    number: float, name: str, beside: list[str], out_of_range: OutOfRange | None = None
) -> Array:
    dtype = dtypes.of_scalar(number, beside)
    if out_of_range and beside and not fits(number, dtype):
        stand_in = out_of_range(name, int(number), dtype)
        if stand_in is not None:
            return stand_in
    return scalar_array(number, dtype)


def fits(number: float, dtype: str) -> bool:
    least, greatest = dtypes.extremes(dtype)
    return dtype not in dtypes.INTEGERS or least <= number <= greatest


def is_untyped(data: Sequence[Any]) -> bool:
    """Whether there is a Python float, and no array of numbers to give it a type."""
    return any(type(t) is float for t in data) and not _strong_dtypes(data, weak_too=True)


def stays_weak(data: Sequence[Any]) -> bool:
    """Whether a float result owes its type to Python floats alone."""
    return any(type(t) is float or _is_weak(t) for t in data) and not _strong_dtypes(data)


def meets_float64(data: Sequence[Any]) -> bool:
    if not any(map(_is_weak, data)):
        return False
    return dtypes.promote("float32", *_strong_dtypes(data)) == "float64"


def in_float64(tensor: Any) -> Any:
    """A Python float or a weak value as float64. Anything else stays."""
    if type(tensor) is float:
        return np.array(tensor)
    if not _is_weak(tensor):
        return tensor

    def unmade(weak: Any) -> list[Any]:
        operands = weak.node.operands if isinstance(weak, Value) and weak.node else ()
        return [value for value in operands if _is_weak(value)]

    # Each is made once. Taken from the first, a long chain costs no stack.
    chain: Iterable[Any] = topological([tensor], unmade) if isinstance(tensor, Value) else [tensor]
    return [weak.in_float64() for weak in chain][-1]


def beyond_float32(number: Any) -> bool:
    """Whether float32 would make an infinity of it, or lose digits to underflow."""
    if type(number) is not float or not number or not math.isfinite(number):
        return False
    return not float(_SINGLE.tiny) <= abs(number) <= float(_SINGLE.max)


def _is_weak(tensor: Any) -> bool:
    return isinstance(tensor, Value | WeakArray) and tensor.in_float64 is not None


def _strong_dtypes(data: Sequence[Any], weak_too: bool = False) -> list[str]:
    typed = [t for t in data if hasattr(t, "dtype") and (weak_too or not _is_weak(t))]
    return [dtype for t in typed if (dtype := dtypes.canonical(t.dtype)) != "bool"]


def by_sign(name: str, number: int, dtype: str) -> Array:
    """For comparisons and truth, all that counts is on which side of the range it lies."""
    return np.array(math.inf if number > 0 else -math.inf)


def as_float64(name: str, number: int, dtype: str) -> Array:
    return scalar_array(number, "float64")


def as_inexact(name: str, number: int, dtype: str) -> Array:
    """For a function that computes integers in the least float type that holds them."""
    return scalar_array(number, dtypes.promote(dtype, "float16"))


def as_no_bound(name: str, number: int, dtype: str) -> Array | None:
    """A `min` below the range, or a `max` above it, limits nothing."""
    if name != ("max" if number > 0 else "min"):
        return None
    return scalar_array(dtypes.extremes(dtype)[number > 0], dtype)
