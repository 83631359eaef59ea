"""Elementary functions. Integers are first cast to the float type that NumPy would use."""

import math
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core.dtypes import FLOATS
from tvmops.graph.numbers import as_inexact
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample, Uniform
from tvmops.ops.broadcasting import (
    BINARY_SAMPLES,
    UNARY_SAMPLES,
    elementwise,
    external,
    in_floats,
    inexact,
    is_finite,
    like,
    out_of_range,
)

_POSITIVE_SAMPLES = (Sample(Uniform((3, 37), 0.1, 9)), Sample(Uniform((), 1, 2)))
numpy_erf = np.vectorize(math.erf, otypes=["float64"])
_numpy_erfc = np.vectorize(math.erfc, otypes=["float64"])


@op(reference=np.sqrt, samples=_POSITIVE_SAMPLES, dtypes=FLOATS)
def sqrt(x: te.Tensor) -> te.Tensor:
    """The square root."""
    return elementwise(te.sqrt, x, dtype=inexact(x))


@op(reference=np.exp, samples=UNARY_SAMPLES, dtypes=FLOATS)
def exp(x: te.Tensor) -> te.Tensor:
    """e ** x."""
    return elementwise(te.exp, x, dtype=inexact(x))


@op(reference=np.log, samples=_POSITIVE_SAMPLES, dtypes=FLOATS)
def log(x: te.Tensor) -> te.Tensor:
    """The natural logarithm."""
    return elementwise(te.log, x, dtype=inexact(x))


@op(reference=np.tanh, samples=UNARY_SAMPLES, dtypes=FLOATS)
def tanh(x: te.Tensor) -> te.Tensor:
    """The hyperbolic tangent."""
    return elementwise(te.tanh, x, dtype=inexact(x))


@op(reference=numpy_erf, samples=UNARY_SAMPLES, dtypes=FLOATS)
def erf(x: te.Tensor) -> te.Tensor:
    """The error function."""
    return elementwise(te.erf, x, dtype=inexact(x))


@op(reference=_numpy_erfc, samples=UNARY_SAMPLES, dtypes=FLOATS)
def erfc(x: te.Tensor) -> te.Tensor:
    """1 - erf(x), accurate where that is tiny."""
    return in_floats(lambda v: external("erfc", v), x)


@op(reference=lambda x: 1 / np.sqrt(x), samples=_POSITIVE_SAMPLES, dtypes=FLOATS)
def rsqrt(x: te.Tensor) -> te.Tensor:
    """1 / sqrt(x)."""
    return in_floats(te.rsqrt, x)


@op(reference=np.cbrt, samples=[*_POSITIVE_SAMPLES, Sample(Uniform((9,), -9, -0.1))], dtypes=FLOATS)
def cbrt(x: te.Tensor) -> te.Tensor:
    """The real cube root."""
    return in_floats(lambda v: external("cbrt", v), x)


@out_of_range(as_inexact)
@op(reference=np.hypot, samples=BINARY_SAMPLES, dtypes=FLOATS)
def hypot(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """sqrt(a**2 + b**2), without overflow on the way."""
    return in_floats(tirx.hypot, a, b)


@op(reference=np.exp2, samples=UNARY_SAMPLES, dtypes=FLOATS)
def exp2(x: te.Tensor) -> te.Tensor:
    """2 ** x."""
    return in_floats(tirx.exp2, x)


@op(reference=np.expm1, samples=UNARY_SAMPLES, dtypes=FLOATS)
def expm1(x: te.Tensor) -> te.Tensor:
    """exp(x) - 1, accurate near 0."""
    return in_floats(lambda v: external("expm1", v), x)


@op(reference=np.log2, samples=_POSITIVE_SAMPLES, dtypes=FLOATS)
def log2(x: te.Tensor) -> te.Tensor:
    """The logarithm to base 2."""
    return in_floats(tirx.log2, x)


@op(reference=np.log10, samples=_POSITIVE_SAMPLES, dtypes=FLOATS)
def log10(x: te.Tensor) -> te.Tensor:
    """The logarithm to base 10."""
    return in_floats(tirx.log10, x)


@op(reference=np.log1p, samples=[*_POSITIVE_SAMPLES, Sample(Uniform((9,), -0.8, 0))], dtypes=FLOATS)
def log1p(x: te.Tensor) -> te.Tensor:
    """log(1 + x), accurate near 0."""
    return in_floats(tirx.log1p, x)


@out_of_range(as_inexact)
@op(reference=np.logaddexp, samples=BINARY_SAMPLES, dtypes=FLOATS)
def logaddexp(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """log(exp(a) + exp(b)), without overflow on the way."""

    def element(x: Any, y: Any) -> Any:
        # Either order is the same smooth function, so the derivatives are right at a tie too.
        high, low = tirx.Select(x > y, x, y), tirx.Select(x > y, y, x)
        same_infinity = tirx.And(tirx.EQ(x, y), tirx.Not(is_finite(x)))
        gap = tirx.Select(same_infinity, like(x, 0), tirx.Sub(low, high))
        return tirx.Add(high, tirx.log1p(te.exp(gap)))

    return in_floats(element, a, b)
