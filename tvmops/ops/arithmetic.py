"""Elementwise arithmetic."""

from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core.dtypes import ALL, FLOATS, NUMBERS, NUMPY, SIGNED, UNSIGNED
from tvmops.core.errors import BadType
from tvmops.graph.numbers import as_float64, as_inexact, as_no_bound
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample, Uniform
from tvmops.ops.arguments import dtype_of
from tvmops.ops.broadcasting import (
    BINARY_SAMPLES,
    UNARY_SAMPLES,
    elementwise,
    external,
    in_floats,
    intrinsic,
    is_finite,
    like,
    out_of_range,
    promoted,
)

_DIVISION_SAMPLES = (*BINARY_SAMPLES, Sample((4, 9), Uniform((9,), 1, 3)))


def _numeric(*tensors: te.Tensor) -> str:
    dtype = promoted(*tensors)
    if dtype == "bool":
        raise BadType("it is not defined for bool; use a logical operator, or cast first")
    return dtype


@op(reference=np.add, samples=BINARY_SAMPLES, dtypes=ALL)
def add(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a + b."""
    return elementwise(
        tirx.Or if promoted(a, b) == "bool" else tirx.Add, a, b, dtype=promoted(a, b)
    )


@op(reference=np.subtract, samples=BINARY_SAMPLES, dtypes=NUMBERS)
def subtract(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a - b."""
    return elementwise(tirx.Sub, a, b, dtype=_numeric(a, b))


@op(reference=np.multiply, samples=BINARY_SAMPLES, dtypes=ALL)
def multiply(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a * b."""
    return elementwise(
        tirx.And if promoted(a, b) == "bool" else tirx.Mul, a, b, dtype=promoted(a, b)
    )


@out_of_range(as_float64)
@op(reference=np.divide, samples=_DIVISION_SAMPLES, dtypes=(*FLOATS, "int32"))
def divide(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a / b. Integers give float64."""
    dtype = promoted(a, b)
    return elementwise(tirx.Div, a, b, dtype=dtype if dtype in FLOATS else "float64")


def _wraps(remainder: Any, divisor: Any) -> Any:
    """Whether C's remainder has the sign of the dividend where Python's has the divisor's."""
    zero = like(divisor, 0)
    return te.any(
        te.all(remainder < zero, divisor > zero), te.all(remainder > zero, divisor < zero)
    )


def _floor_quotient(a: Any, b: Any) -> Any:
    """As NumPy does it: floor(a / b) can be one too high when the division rounds up."""
    remainder = te.fmod(a, b)
    quotient = tirx.Div(a - remainder, b)
    quotient = tirx.nearbyint(tirx.Select(_wraps(remainder, b), quotient - like(a, 1), quotient))
    exact = te.all(tirx.NE(b, like(b, 0)), tirx.NE(quotient, like(a, 0)))
    signed_zero = tirx.copysign(like(a, 0), tirx.Div(a, b))
    return tirx.Select(
        exact,
        quotient,
        tirx.Select(tirx.EQ(b, like(b, 0)), tirx.nearbyint(tirx.Div(a, b)), signed_zero),
    )


def _floor_remainder(a: Any, b: Any) -> Any:
    remainder = te.fmod(a, b)
    zero = like(b, 0)
    # These sums give a zero the sign of b. So would copysign, but its slope there is 0.
    up, down = tirx.Add(remainder, zero), tirx.Mul(tirx.Sub(zero, remainder), like(b, -1))
    return tirx.Select(_wraps(remainder, b), remainder + b, tirx.Select(b > zero, up, down))


@op(reference=np.floor_divide, samples=_DIVISION_SAMPLES, dtypes=NUMBERS)
def floor_divide(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a // b, rounded down. An integer divided by zero is 0."""
    dtype = _numeric(a, b)
    return elementwise(_floor_quotient if dtype in FLOATS else tirx.FloorDiv, a, b, dtype=dtype)


@op(reference=np.remainder, samples=_DIVISION_SAMPLES, dtypes=NUMBERS)
def remainder(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a % b, with the sign of b."""
    dtype = _numeric(a, b)
    return elementwise(_floor_remainder if dtype in FLOATS else tirx.FloorMod, a, b, dtype=dtype)


def _trunc_divide(a: Any, b: Any) -> Any:
    return np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


@op(reference=_trunc_divide, samples=_DIVISION_SAMPLES, dtypes=("float64", *SIGNED, *UNSIGNED))
def trunc_divide(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a / b, rounded towards zero, as in C and ONNX. An integer divided by zero is 0."""
    dtype = _numeric(a, b)
    quotient = elementwise(tirx.Div, a, b, dtype=dtype)
    return elementwise(te.trunc, quotient) if dtype in FLOATS else quotient


@op(
    reference=np.power,
    samples=[Sample(Uniform((3, 17), 0.5, 3), Uniform((17,), 0, 4))],
    dtypes=NUMBERS,
)
def power(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a ** b. An integer to a negative power is rounded towards zero."""
    dtype = _numeric(a, b)
    if dtype in FLOATS:
        return elementwise(lambda x, y: intrinsic("pow", x, y), a, b, dtype=dtype)
    return elementwise(lambda x, y: external("integer_pow", x, y), a, b, dtype=dtype)


@op(reference=np.maximum, samples=BINARY_SAMPLES, dtypes=ALL)
def maximum(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """The greater of each pair, or NaN if either is."""
    return elementwise(tirx.Max, a, b, dtype=promoted(a, b))


@op(reference=np.minimum, samples=BINARY_SAMPLES, dtypes=ALL)
def minimum(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """The lesser of each pair, or NaN if either is."""
    return elementwise(tirx.Min, a, b, dtype=promoted(a, b))


@out_of_range(as_no_bound)
@op(
    reference=lambda x, min=None, max=None: np.clip(x, min, max),
    samples=[Sample((3, 21), Uniform((21,), 0, 1), Uniform((), 2, 3)), Sample((9,), None, ())],
    dtypes=NUMBERS,
)
def clip(x: te.Tensor, min: te.Tensor | None = None, max: te.Tensor | None = None) -> te.Tensor:
    """x limited to the range from `min` to `max`. Either may be left out."""

    def limit(x: te.Tensor, bound: te.Tensor, beyond: Any) -> te.Tensor:
        # At a tie, `maximum` would give x half of the gradient. PyTorch gives it all.
        def element(v: Any, edge: Any) -> Any:
            return tirx.Select(tirx.Or(beyond(v, edge), tirx.NE(edge, edge)), edge, v)

        return elementwise(element, x, bound, dtype=promoted(x, bound))

    x = x if min is None else limit(x, min, tirx.LT)
    return x if max is None else limit(x, max, tirx.GT)


@op(reference=np.negative, samples=UNARY_SAMPLES, dtypes=NUMBERS)
def negative(x: te.Tensor) -> te.Tensor:
    """-x."""
    if _numeric(x) in FLOATS:
        return elementwise(lambda v: v * like(v, -1), x)
    return elementwise(lambda v: tirx.Sub(like(v, 0), v), x)


@op(reference=np.abs, samples=UNARY_SAMPLES, dtypes=ALL)
def abs(x: te.Tensor) -> te.Tensor:
    """|x|."""
    if dtype_of(x) in FLOATS:
        return elementwise(lambda v: intrinsic("fabs", v), x)
    return elementwise(te.abs, x) if dtype_of(x) in SIGNED else x


@op(reference=np.sign, samples=UNARY_SAMPLES, dtypes=NUMBERS)
def sign(x: te.Tensor) -> te.Tensor:
    """-1, 0 or 1, and NaN for NaN."""
    least = 0 if _numeric(x) in UNSIGNED else -1

    def element(v: Any) -> Any:
        rest = tirx.Select(tirx.EQ(v, v), like(v, 0), v)
        return tirx.Select(
            v > like(v, 0), like(v, 1), tirx.Select(v < like(v, 0), like(v, least), rest)
        )

    return elementwise(element, x)


@op(reference=np.round, samples=UNARY_SAMPLES, dtypes=NUMBERS)
def round(x: te.Tensor) -> te.Tensor:
    """The nearest whole number, and the even one at a tie."""
    return elementwise(tirx.nearbyint, x) if dtype_of(x) in FLOATS else x


@op(reference=np.floor, samples=UNARY_SAMPLES, dtypes=NUMBERS)
def floor(x: te.Tensor) -> te.Tensor:
    """The greatest whole number that is not above x."""
    return elementwise(te.floor, x) if dtype_of(x) in FLOATS else x


@op(reference=np.ceil, samples=UNARY_SAMPLES, dtypes=NUMBERS)
def ceil(x: te.Tensor) -> te.Tensor:
    """The least whole number that is not below x."""
    return elementwise(te.ceil, x) if dtype_of(x) in FLOATS else x


@op(reference=np.trunc, samples=UNARY_SAMPLES, dtypes=NUMBERS)
def trunc(x: te.Tensor) -> te.Tensor:
    """x without its fraction."""
    return elementwise(te.trunc, x) if dtype_of(x) in FLOATS else x


@op(reference=np.fmod, samples=_DIVISION_SAMPLES, dtypes=NUMBERS)
def fmod(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """The remainder of a / b with the sign of a, as in C. That of an integer by zero is 0."""
    dtype = _numeric(a, b)
    return elementwise(te.fmod if dtype in FLOATS else tirx.Mod, a, b, dtype=dtype)


@op(reference=np.square, samples=UNARY_SAMPLES, dtypes=NUMBERS)
def square(x: te.Tensor) -> te.Tensor:
    """x * x."""
    return elementwise(lambda v: tirx.Mul(v, v), x, dtype=_numeric(x))


@op(
    reference=np.reciprocal,
    samples=[Sample(Uniform((3, 37), 1, 4)), Sample(Uniform((5,), -3, -0.5))],
    dtypes=(*FLOATS, *SIGNED),
)
def reciprocal(x: te.Tensor) -> te.Tensor:
    """1 / x. As in NumPy, integers stay integers, so only 1 and -1 give anything but 0."""
    return elementwise(lambda v: tirx.Div(like(v, 1), v), x, dtype=_numeric(x))


@out_of_range(as_inexact)
@op(reference=np.copysign, samples=BINARY_SAMPLES, dtypes=FLOATS)
def copysign(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """The magnitude of a, with the sign bit of b."""
    return in_floats(tirx.copysign, a, b)


@op(
    reference=np.nan_to_num,
    samples=[Sample((3, 37), posinf=9.0, neginf=-7.0), Sample((), nan=2.0, posinf=1.0, neginf=0.0)],
    dtypes=ALL,
)
def nan_to_num(
    x: te.Tensor, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> te.Tensor:
    """x with NaN and the infinities replaced; the latter by default with the dtype's extremes."""
    if dtype_of(x) not in FLOATS:
        return x
    ends = np.array([np.inf, 0], NUMPY[dtype_of(x)])  # np.finfo does not know bfloat16
    largest = float(np.nextafter(ends[0], ends[1]))

    def element(v: Any) -> Any:
        above = like(v, largest if posinf is None else posinf)
        below = like(v, -largest if neginf is None else neginf)
        other = tirx.Select(tirx.NE(v, v), like(v, nan), tirx.Select(v > like(v, 0), above, below))
        return tirx.Select(is_finite(v), v, other)

    return in_floats(element, x)
