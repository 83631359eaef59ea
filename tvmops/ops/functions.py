"""Elementary functions. Integers are first cast to the float type that NumPy would use."""

import math

import numpy as np
from tvm import te

from tvmops.core.dtypes import FLOATS
from tvmops.graph.op import op
from tvmops.graph.samples import Sample, Uniform
from tvmops.ops.broadcasting import UNARY_SAMPLES, elementwise, inexact

POSITIVE_SAMPLES = (Sample(Uniform((3, 37), 0.1, 9)), Sample(Uniform((), 1, 2)))
numpy_erf = np.vectorize(math.erf, otypes=["float64"])


@op(reference=np.sqrt, samples=POSITIVE_SAMPLES, dtypes=FLOATS)
def sqrt(x: te.Tensor) -> te.Tensor:
    """The square root."""
    return elementwise(te.sqrt, x, dtype=inexact(x))


@op(reference=np.exp, samples=UNARY_SAMPLES, dtypes=FLOATS)
def exp(x: te.Tensor) -> te.Tensor:
    """e ** x."""
    return elementwise(te.exp, x, dtype=inexact(x))


@op(reference=np.log, samples=POSITIVE_SAMPLES, dtypes=FLOATS)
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
