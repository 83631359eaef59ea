"""Comparisons, logical and bitwise operators, selection and casts."""

from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dtypes import ALL, FLOATS, INTEGERS
from tvmops.core.errors import BadType
from tvmops.core.spec import Spec
from tvmops.graph.numbers import by_sign
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample, Uniform
from tvmops.ops.arguments import dtype_of
from tvmops.ops.broadcasting import (
    BINARY_SAMPLES,
    UNARY_SAMPLES,
    elementwise,
    is_finite,
    out_of_range,
    promoted,
)

_BITS = (*INTEGERS, "bool")
_SHIFT_SAMPLES = (*BINARY_SAMPLES, Sample((3, 21), Uniform((21,), 0, 70)))


def _compare(relation: Any, a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """uint64 and a signed type have only float64 in common, which would round them."""
    if promoted(a, b) != "float64" or not {dtype_of(a), dtype_of(b)} <= set(INTEGERS):
        return elementwise(relation, a, b, dtype=promoted(a, b))

    def element(x: Any, y: Any) -> Any:
        negative = (x if dtype_of(y) == "uint64" else y) < 0
        roughly, exactly = (relation(x.astype(t), y.astype(t)) for t in ("float64", "uint64"))
        return tirx.Select(negative, roughly, exactly)

    return elementwise(element, a, b)


@out_of_range(by_sign)
@op(reference=np.equal, samples=BINARY_SAMPLES, dtypes=ALL)
def equal(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a == b."""
    return _compare(tirx.EQ, a, b)


@out_of_range(by_sign)
@op(reference=np.not_equal, samples=BINARY_SAMPLES, dtypes=ALL)
def not_equal(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a != b, which is true for a NaN."""
    return _compare(tirx.NE, a, b)


@out_of_range(by_sign)
@op(reference=np.less, samples=BINARY_SAMPLES, dtypes=ALL)
def less(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a < b."""
    return _compare(tirx.LT, a, b)


@out_of_range(by_sign)
@op(reference=np.less_equal, samples=BINARY_SAMPLES, dtypes=ALL)
def less_equal(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a <= b."""
    return _compare(tirx.LE, a, b)


@out_of_range(by_sign)
@op(reference=np.greater, samples=BINARY_SAMPLES, dtypes=ALL)
def greater(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a > b."""
    return less(b, a)


@out_of_range(by_sign)
@op(reference=np.greater_equal, samples=BINARY_SAMPLES, dtypes=ALL)
def greater_equal(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a >= b."""
    return less_equal(b, a)


def _bits(*tensors: te.Tensor) -> str:
    dtype = promoted(*tensors)
    if dtype not in _BITS:
        raise BadType(f"it needs integers or bools, not {dtype}")
    return dtype


@op(reference=np.bitwise_and, samples=BINARY_SAMPLES, dtypes=_BITS)
def bitwise_and(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a & b."""
    return elementwise(tirx.BitwiseAnd, a, b, dtype=_bits(a, b))


@op(reference=np.bitwise_or, samples=BINARY_SAMPLES, dtypes=_BITS)
def bitwise_or(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a | b."""
    return elementwise(tirx.BitwiseOr, a, b, dtype=_bits(a, b))


@op(reference=np.bitwise_xor, samples=BINARY_SAMPLES, dtypes=_BITS)
def bitwise_xor(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a ^ b."""
    return elementwise(tirx.BitwiseXor, a, b, dtype=_bits(a, b))


@op(reference=np.invert, samples=UNARY_SAMPLES, dtypes=_BITS)
def invert(x: te.Tensor) -> te.Tensor:
    """~x."""
    return elementwise(tirx.Not if _bits(x) == "bool" else tirx.BitwiseNot, x)


def _integers(*tensors: te.Tensor) -> str:
    dtype = promoted(*tensors)
    if dtype not in INTEGERS:
        raise BadType(f"it needs integers, not {dtype}; convert them with cast")
    return dtype


@op(reference=np.left_shift, samples=_SHIFT_SAMPLES, dtypes=INTEGERS)
def left_shift(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a << b. A count that is negative, or the width or more, gives 0."""
    return elementwise(tirx.LShift, a, b, dtype=_integers(a, b))


@op(reference=np.right_shift, samples=_SHIFT_SAMPLES, dtypes=INTEGERS)
def right_shift(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a >> b, keeping the sign. A count that is negative, or the width or more, gives 0 or -1."""
    return elementwise(tirx.RShift, a, b, dtype=_integers(a, b))


@out_of_range(by_sign)
@op(reference=np.logical_and, samples=BINARY_SAMPLES, dtypes=ALL)
def logical_and(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """Whether neither is zero."""
    return elementwise(tirx.And, a, b, dtype="bool")


@out_of_range(by_sign)
@op(reference=np.logical_or, samples=BINARY_SAMPLES, dtypes=ALL)
def logical_or(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """Whether either is not zero."""
    return elementwise(tirx.Or, a, b, dtype="bool")


@out_of_range(by_sign)
@op(reference=np.logical_xor, samples=BINARY_SAMPLES, dtypes=ALL)
def logical_xor(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """Whether exactly one is zero."""
    return elementwise(tirx.NE, a, b, dtype="bool")


@op(reference=np.logical_not, samples=UNARY_SAMPLES, dtypes=ALL)
def logical_not(x: te.Tensor) -> te.Tensor:
    """Whether x is zero."""
    return elementwise(tirx.Not, x, dtype="bool")


@op(reference=np.isnan, samples=UNARY_SAMPLES, dtypes=ALL)
def isnan(x: te.Tensor) -> te.Tensor:
    """Whether x is a NaN."""
    return not_equal(x, x)


@op(reference=np.isfinite, samples=UNARY_SAMPLES, dtypes=ALL)
def isfinite(x: te.Tensor) -> te.Tensor:
    """Whether x is neither infinite nor a NaN."""
    return elementwise(is_finite if dtype_of(x) in FLOATS else lambda _: tirx.const(True), x)


@op(reference=np.isinf, samples=UNARY_SAMPLES, dtypes=ALL)
def isinf(x: te.Tensor) -> te.Tensor:
    """Whether x is an infinity of either sign."""
    return logical_not(logical_or(isfinite(x), isnan(x)))


@op(
    reference=np.where,
    samples=[Sample(Spec((3, 21), "bool"), (3, 21), (21,)), Sample(Spec((4, 1), "bool"), (), (5,))],
    dtypes=ALL,
    indices=["condition"],
)
def where(condition: te.Tensor, a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a where the condition is not zero, and b elsewhere."""
    dtype = promoted(a, b)

    def element(test: Any, x: Any, y: Any) -> Any:
        return tirx.Select(test.astype("bool"), x.astype(dtype), y.astype(dtype))

    return elementwise(element, condition, a, b)


@op(
    reference=lambda x, dtype: x.astype(dtypes.NUMPY[dtype]),
    samples=[
        Sample(Uniform((3, 21), 0, 100), dtype=dtype) for dtype in ("float32", "int32", "bool")
    ],
    dtypes=ALL,
)
def cast(x: te.Tensor, *, dtype: str) -> te.Tensor:
    """x as another dtype. A float beyond an integer type's range saturates, and a NaN becomes 0."""
    return elementwise(lambda v: v.astype(dtypes.canonical(dtype)), x)


@op(reference=np.copy, samples=UNARY_SAMPLES, dtypes=ALL)
def copy(x: te.Tensor) -> te.Tensor:
    """x, bit for bit."""
    return x
