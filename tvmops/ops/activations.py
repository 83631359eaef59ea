"""Activation functions, as in `torch.nn.functional`."""

import math
from typing import Any, Literal

import numpy as np
from tvm import te, tirx

from tvmops.core.dtypes import FLOATS, NUMBERS
from tvmops.graph.op import op
from tvmops.graph.samples import Sample
from tvmops.ops.broadcasting import UNARY_SAMPLES, elementwise, external, inexact, like
from tvmops.ops.functions import numpy_erf

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@op(reference=lambda x: np.maximum(x, 0), samples=UNARY_SAMPLES, dtypes=NUMBERS)
def relu(x: te.Tensor) -> te.Tensor:
    """max(x, 0). Its gradient at 0 is 0."""
    return elementwise(lambda v: tirx.Select(v <= like(v, 0), like(v, 0), v), x)


@op(reference=lambda x: np.exp(-np.logaddexp(0, -x)), samples=UNARY_SAMPLES, dtypes=FLOATS)
def sigmoid(x: te.Tensor) -> te.Tensor:
    """1 / (1 + exp(-x))."""
    return elementwise(te.sigmoid, x, dtype=inexact(x))


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(_GELU_SLOPE * (x + _GELU_CUBIC * x**3)))
    return x / 2 * (1 + numpy_erf(x / math.sqrt(2)))


@op(reference=_gelu, samples=[*UNARY_SAMPLES, Sample((40,), approximate="tanh")], dtypes=FLOATS)
def gelu(x: te.Tensor, *, approximate: Literal["none", "tanh"] = "none") -> te.Tensor:
    """x times the standard normal distribution function of x."""

    def by_tanh(v: Any) -> Any:
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
        return v * te.sigmoid(
            v * (v * v * like(v, _GELU_CUBIC) + like(v, 1)) * like(v, 2 * _GELU_SLOPE)
        )

    function = by_tanh if approximate == "tanh" else lambda v: external("gelu", v)
    return elementwise(function, x, dtype=inexact(x))
