"""Circular and hyperbolic functions, and their inverses. Angles are in radians."""

import numpy as np
from tvm import te, tirx

from tvmops.core.dtypes import FLOATS
from tvmops.graph.numbers import as_inexact
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample, Uniform
from tvmops.ops.broadcasting import BINARY_SAMPLES, UNARY_SAMPLES, in_floats, out_of_range

_WITHIN_ONE = (Sample(Uniform((3, 37), -0.9, 0.9)), Sample(Uniform((), -0.5, 0.5)))


@op(reference=np.sin, samples=UNARY_SAMPLES, dtypes=FLOATS)
def sin(x: te.Tensor) -> te.Tensor:
    """The sine."""
    return in_floats(tirx.sin, x)


@op(reference=np.cos, samples=UNARY_SAMPLES, dtypes=FLOATS)
def cos(x: te.Tensor) -> te.Tensor:
    """The cosine."""
    return in_floats(tirx.cos, x)


@op(reference=np.tan, samples=[*_WITHIN_ONE, Sample(Uniform((9,), 2, 4))], dtypes=FLOATS)
def tan(x: te.Tensor) -> te.Tensor:
    """The tangent."""
    return in_floats(tirx.tan, x)


@op(reference=np.arcsin, samples=_WITHIN_ONE, dtypes=FLOATS)
def arcsin(x: te.Tensor) -> te.Tensor:
    """The inverse sine, from -pi/2 to pi/2."""
    return in_floats(tirx.asin, x)


@op(reference=np.arccos, samples=_WITHIN_ONE, dtypes=FLOATS)
def arccos(x: te.Tensor) -> te.Tensor:
    """The inverse cosine, from 0 to pi."""
    return in_floats(tirx.acos, x)


@op(reference=np.arctan, samples=UNARY_SAMPLES, dtypes=FLOATS)
def arctan(x: te.Tensor) -> te.Tensor:
    """The inverse tangent, from -pi/2 to pi/2."""
    return in_floats(tirx.atan, x)


@out_of_range(as_inexact)
@op(reference=np.arctan2, samples=BINARY_SAMPLES, dtypes=FLOATS)
def arctan2(y: te.Tensor, x: te.Tensor) -> te.Tensor:
    """The angle of the point (x, y), from -pi to pi."""
    return in_floats(tirx.atan2, y, x)


@op(reference=np.sinh, samples=UNARY_SAMPLES, dtypes=FLOATS)
def sinh(x: te.Tensor) -> te.Tensor:
    """The hyperbolic sine."""
    return in_floats(tirx.sinh, x)


@op(reference=np.cosh, samples=UNARY_SAMPLES, dtypes=FLOATS)
def cosh(x: te.Tensor) -> te.Tensor:
    """The hyperbolic cosine."""
    return in_floats(tirx.cosh, x)


@op(reference=np.arcsinh, samples=UNARY_SAMPLES, dtypes=FLOATS)
def arcsinh(x: te.Tensor) -> te.Tensor:
    """The inverse hyperbolic sine."""
    return in_floats(tirx.asinh, x)


@op(reference=np.arccosh, samples=[Sample(Uniform((3, 37), 1.2, 9))], dtypes=FLOATS)
def arccosh(x: te.Tensor) -> te.Tensor:
    """The inverse hyperbolic cosine, which is NaN below 1."""
    return in_floats(tirx.acosh, x)


@op(reference=np.arctanh, samples=_WITHIN_ONE, dtypes=FLOATS)
def arctanh(x: te.Tensor) -> te.Tensor:
    """The inverse hyperbolic tangent."""
    return in_floats(tirx.atanh, x)
