"""Activation functions, as in `torch.nn.functional`.

Whether a comparison is strict decides the gradient at a kink. Each is chosen to give PyTorch's.
"""

import math
from typing import Any, Literal

import numpy as np
from tvm import te, tirx

from tvmops.core.dims.conditions import same_shape
from tvmops.core.dtypes import FLOATS, INTEGERS, NUMBERS, SIGNED, extremes
from tvmops.core.errors import BadValue
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample, Uniform
from tvmops.ops.arguments import common_float, divisible, dtype_of, one_axis, shape_of, shown
from tvmops.ops.arithmetic import multiply
from tvmops.ops.broadcasting import (
    UNARY_SAMPLES,
    elementwise,
    external,
    in_floats,
    inexact,
    intrinsic,
    like,
)
from tvmops.ops.functions import numpy_erf
from tvmops.ops.movement import reshape, slice

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_WIDE_SAMPLES = (*UNARY_SAMPLES, Sample(Uniform((41,), -8, 8)))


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


@op(
    reference=lambda x, min_val=-1, max_val=1: np.clip(x, min_val, max_val).astype(x.dtype),
    samples=[*UNARY_SAMPLES, Sample((41,), min_val=-0.5, max_val=2.0)],
    dtypes=(*FLOATS, *SIGNED),
)
def hardtanh(x: te.Tensor, *, min_val: float = -1.0, max_val: float = 1.0) -> te.Tensor:
    """x limited to a range. Unlike that of `clip`, its gradient at either limit is 0."""
    if not min_val <= max_val:
        raise BadValue(f"min_val={min_val} must not be greater than max_val={max_val}")

    def limited(v: Any, low: float, high: float) -> Any:
        floor, ceiling = like(v, low), like(v, high)
        return tirx.Select(v <= floor, floor, tirx.Select(v >= ceiling, ceiling, v))

    if dtype_of(x) not in INTEGERS:
        return in_floats(lambda v: limited(v, min_val, max_val), x)
    least, greatest = extremes(dtype_of(x))
    limits = [int(min(max(limit, least), greatest)) for limit in (min_val, max_val)]
    return elementwise(lambda v: limited(v, *limits), x)


@op(reference=lambda x: np.clip(x, 0, 6), samples=_WIDE_SAMPLES, dtypes=NUMBERS)
def relu6(x: te.Tensor) -> te.Tensor:
    """min(max(x, 0), 6)."""
    return hardtanh(x, min_val=0, max_val=6)


def leaky(v: Any, slope: Any) -> Any:
    return tirx.Select(v > like(v, 0), v, tirx.Mul(v, slope))


@op(
    reference=lambda x, negative_slope=0.01: np.where(x > 0, x, x * negative_slope),
    samples=[*UNARY_SAMPLES, Sample((41,), negative_slope=1.5)],
    dtypes=FLOATS,
)
def leaky_relu(x: te.Tensor, *, negative_slope: float = 0.01) -> te.Tensor:
    """x where it is positive, and `negative_slope` times x elsewhere."""
    return in_floats(lambda v: leaky(v, like(v, negative_slope)), x)


def _prelu(x: Any, weight: Any) -> Any:
    slope = weight.item() if weight.size == 1 else np.expand_dims(weight, (*range(1, x.ndim - 1),))
    return np.where(x > 0, x, x * slope)


@op(
    reference=_prelu,
    samples=[Sample((2, 3, 19), (3,)), Sample((4, 21), (21,)), Sample((9,), (1,)), Sample((), ())],
    dtypes=FLOATS,
)
def prelu(x: te.Tensor, weight: te.Tensor) -> te.Tensor:
    """`leaky_relu` with a learnt slope: one in all, or one for each channel, which is axis 1."""
    common_float(x, weight)
    if shape_of(weight) in ((), (1,)):
        return in_floats(leaky, x, reshape(weight, shape=()))
    if not same_shape(shape_of(weight), shape_of(x)[1:2]):
        raise BadValue(
            f"the weight (shape {shown(weight)}) must hold one slope, "
            f"or one for each channel on axis 1 of x (shape {shown(x)})"
        )
    return in_floats(leaky, x, reshape(weight, shape=(*shape_of(weight), *[1] * (x.ndim - 2))))


def _exponential(v: Any, alpha: float, exponent: Any) -> Any:
    return tirx.Select(v > like(v, 0), v, tirx.Mul(external("expm1", exponent), like(v, alpha)))


@op(
    reference=lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)),
    samples=[*UNARY_SAMPLES, Sample((41,), alpha=0.3)],
    dtypes=FLOATS,
)
def elu(x: te.Tensor, *, alpha: float = 1.0) -> te.Tensor:
    """x where it is positive, and alpha * (exp(x) - 1) elsewhere."""
    return in_floats(lambda v: _exponential(v, alpha, v), x)


@op(
    reference=lambda x: _SELU_SCALE * np.where(x > 0, x, _SELU_ALPHA * np.expm1(x)),
    samples=UNARY_SAMPLES,
    dtypes=FLOATS,
)
def selu(x: te.Tensor) -> te.Tensor:
    """`elu`, scaled so that it preserves zero mean and unit variance."""
    return in_floats(lambda v: _exponential(v, _SELU_ALPHA, v) * like(v, _SELU_SCALE), x)


@op(
    reference=lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x / alpha)),
    samples=[*UNARY_SAMPLES, Sample((41,), alpha=0.3)],
    dtypes=FLOATS,
)
def celu(x: te.Tensor, *, alpha: float = 1.0) -> te.Tensor:
    """x where it is positive, and alpha * (exp(x / alpha) - 1) elsewhere."""
    if alpha == 0:
        raise BadValue("alpha must not be 0")
    return in_floats(lambda v: _exponential(v, alpha, tirx.Div(v, like(v, alpha))), x)


@op(reference=lambda x: x / (1 + np.exp(-x)), samples=_WIDE_SAMPLES, dtypes=FLOATS)
def silu(x: te.Tensor) -> te.Tensor:
    """x * sigmoid(x), also known as swish."""
    return in_floats(lambda v: v * te.sigmoid(v), x)


def soft_positive_part(v: Any) -> Any:
    """log(1 + exp(v)). Each side is the whole smooth function, so the slope at 0 is 1/2."""
    positive = v > like(v, 0)
    rest = tirx.log1p(te.exp(tirx.Select(positive, -v, v)))
    return tirx.Select(positive, v, like(v, 0)) + rest


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return np.where(x * beta > threshold, x, np.logaddexp(x * beta, 0) / beta)


@op(
    reference=_softplus,
    samples=[*_WIDE_SAMPLES, Sample((41,), beta=2.5), Sample(Uniform((9,), 2, 3), threshold=1.0)],
    dtypes=FLOATS,
)
def softplus(x: te.Tensor, *, beta: float = 1.0, threshold: float = 20.0) -> te.Tensor:
    """log(1 + exp(beta * x)) / beta, or just x where beta * x is above `threshold`."""
    if beta == 0:
        raise BadValue("beta must not be 0")

    def element(v: Any) -> Any:
        scaled = v * like(v, beta)
        smooth = soft_positive_part(scaled) / like(v, beta)
        return tirx.Select(scaled > like(v, threshold), v, smooth)

    return in_floats(element, x)


@op(reference=lambda x: -np.logaddexp(0, -x), samples=_WIDE_SAMPLES, dtypes=FLOATS)
def logsigmoid(x: te.Tensor) -> te.Tensor:
    """log(sigmoid(x)), without underflow on the way."""
    return in_floats(lambda v: -soft_positive_part(-v), x)


@op(reference=lambda x: x * np.tanh(np.logaddexp(x, 0)), samples=_WIDE_SAMPLES, dtypes=FLOATS)
def mish(x: te.Tensor) -> te.Tensor:
    """x * tanh(softplus(x))."""
    return in_floats(lambda v: v * te.tanh(soft_positive_part(v)), x)


@op(reference=lambda x: x / (1 + np.abs(x)), samples=UNARY_SAMPLES, dtypes=FLOATS)
def softsign(x: te.Tensor) -> te.Tensor:
    """x / (1 + |x|)."""
    return in_floats(lambda v: v / (like(v, 1) + intrinsic("fabs", v)), x)


def _ramp(v: Any) -> Any:
    rising = tirx.Select(v >= like(v, 3), like(v, 1), (v + like(v, 3)) / like(v, 6))
    return tirx.Select(v <= like(v, -3), like(v, 0), rising)


@op(reference=lambda x: np.clip(x + 3, 0, 6) / 6, samples=_WIDE_SAMPLES, dtypes=FLOATS)
def hardsigmoid(x: te.Tensor) -> te.Tensor:
    """0 up to -3, 1 from 3, and a straight line between."""
    return in_floats(_ramp, x)


@op(reference=lambda x: x * np.clip(x + 3, 0, 6) / 6, samples=_WIDE_SAMPLES, dtypes=FLOATS)
def hardswish(x: te.Tensor) -> te.Tensor:
    """x * hardsigmoid(x)."""
    return in_floats(lambda v: v * _ramp(v), x)


def _glu(x: Any, axis: int = -1, dim: int | None = None) -> Any:
    values, gates = np.split(x, 2, axis if dim is None else dim)
    return values / (1 + np.exp(-gates))


@op(reference=_glu, samples=[Sample((3, 38)), Sample((2, 6, 19), axis=1)], dtypes=FLOATS)
def glu(x: te.Tensor, *, axis: int = -1, dim: int | None = None) -> te.Tensor:
    """The first half along `axis`, which PyTorch calls `dim`, times the sigmoid of the second."""
    common_float(x)
    along = one_axis(axis if dim is None else dim, x.ndim)
    half = shape_of(x)[along] // 2
    if not divisible(shape_of(x)[along], 2):
        raise BadValue(f"axis {along} of shape {shown(x)} must have an even size, to be halved")
    values, gates = (slice(x, starts=(n,), stops=(n + half,), axes=along) for n in (0, half))
    return multiply(values, sigmoid(gates))
