"""Softmax and normalisation layers, as in `torch.nn.functional`."""

from typing import Any

import numpy as np
from tvm import te

from tvmops.core.dims.conditions import same_shape
from tvmops.core.dtypes import FLOATS, arithmetic
from tvmops.core.errors import BadValue
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import (
    Sizes,
    as_tuple,
    common_float,
    one_axis,
    require_shape,
    shape_of,
    shown,
)
from tvmops.ops.arithmetic import add, multiply, subtract
from tvmops.ops.broadcasting import as_dtype, elementwise, like, widened
from tvmops.ops.functions import exp, log
from tvmops.ops.reductions import greatest, mean, reduce, sum

_SOFTMAX_SAMPLES = (Sample((5, 70)), Sample((2, 9, 19), axis=1), Sample((3,), axis=0))


def scale_and_shift(x: te.Tensor, weight: te.Tensor | None, bias: te.Tensor | None) -> te.Tensor:
    x = x if weight is None else multiply(x, weight)
    return x if bias is None else add(x, bias)


def inverse_deviation(variance: te.Tensor, eps: float) -> te.Tensor:
    return elementwise(lambda v: te.rsqrt(v + like(v, eps)), variance)


def standardize(x: te.Tensor, axes: tuple[int, ...], eps: float) -> te.Tensor:
    """Zero mean and unit variance over `axes`, in at least float32."""
    x = widened(x)
    centred = subtract(x, mean(x, axis=axes, keepdims=True))
    variance = mean(multiply(centred, centred), axis=axes, keepdims=True)
    return multiply(centred, inverse_deviation(variance, eps))


def _numpy_softmax(x: Any, axis: int = -1, dim: int | None = None) -> Any:
    axis = axis if dim is None else dim
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, keepdims=True)


@op(reference=_numpy_softmax, samples=_SOFTMAX_SAMPLES, dtypes=FLOATS)
def softmax(x: te.Tensor, *, axis: int = -1, dim: int | None = None) -> te.Tensor:
    """exp(x), scaled to sum to 1 along `axis`, which PyTorch calls `dim`."""
    common_float(x)
    along = one_axis(axis if dim is None else dim, x.ndim)
    powers = exp(subtract(x, reduce(greatest, x, along, keepdims=True)))
    return multiply(
        powers, elementwise(lambda v: like(v, 1) / v, sum(powers, axis=along, keepdims=True))
    )


def numpy_log_softmax(x: Any, axis: int = -1, dim: int | None = None) -> Any:
    axis = axis if dim is None else dim
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.logaddexp.reduce(shifted, axis, keepdims=True)


def log_normalizer(x: te.Tensor, axis: int) -> tuple[te.Tensor, te.Tensor]:
    """The two terms of logsumexp. Subtracting them in turn keeps small results of large inputs."""
    peak = reduce(greatest, x, axis, keepdims=True)
    return peak, log(sum(exp(subtract(x, peak)), axis=axis, keepdims=True))


@op(reference=numpy_log_softmax, samples=_SOFTMAX_SAMPLES, dtypes=FLOATS)
def log_softmax(x: te.Tensor, *, axis: int = -1, dim: int | None = None) -> te.Tensor:
    """log(softmax(x)) along `axis`, which PyTorch calls `dim`, without underflow on the way."""
    common_float(x)
    peak, rest = log_normalizer(x, one_axis(axis if dim is None else dim, x.ndim))
    return subtract(subtract(x, peak), rest)


def _trailing(
    shape: tuple[int, ...], normalized_shape: Sizes | None, *parameters: Any
) -> tuple[int, ...]:
    given = () if normalized_shape is None else as_tuple(normalized_shape)
    present = [shape_of(p) for p in parameters if p is not None]
    return given or (present[0] if present else shape[-1:])


def _trailing_axes(
    x: te.Tensor, normalized_shape: Sizes | None, weight: te.Tensor | None, bias: te.Tensor | None
) -> tuple[int, ...]:
    trailing = _trailing(shape_of(x), normalized_shape, weight, bias)
    if not trailing or not same_shape(shape_of(x)[-len(trailing) :], trailing):
        raise BadValue(f"the shape of x must end in {trailing}, but is {shown(x)}")
    require_shape("the weight", weight, trailing)
    require_shape("the bias", bias, trailing)
    return tuple(range(-len(trailing), 0))


def _rms_norm(x: Any, weight: Any = None, normalized_shape: Any = None, eps: Any = None) -> Any:
    axes = tuple(range(-len(_trailing(x.shape, normalized_shape, weight)), 0))
    eps = np.finfo(x.dtype).eps if eps is None else eps
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + eps) * (1 if weight is None else weight)


@op(
    reference=_rms_norm,
    samples=[Sample((5, 70), (70,)), Sample((2, 3, 4, 5), normalized_shape=(4, 5), eps=1e-3)],
    dtypes=FLOATS,
)
def rms_norm(
    x: te.Tensor,
    weight: te.Tensor | None = None,
    *,
    normalized_shape: Sizes | None = None,
    eps: float | None = None,
) -> te.Tensor:
    """Unit mean square over the last axes: those of the weight, or else the last one.

    `eps` is by default the machine epsilon of float32, or of float64 for that type.
    """
    dtype = common_float(x, weight)
    axes = _trailing_axes(x, normalized_shape, weight, None)
    eps = float(np.finfo(arithmetic(dtype)).eps) if eps is None else eps
    x = widened(x)
    scale = inverse_deviation(mean(multiply(x, x), axis=axes, keepdims=True), eps)
    return as_dtype(scale_and_shift(multiply(x, scale), weight, None), dtype)


def _layer_norm(
    x: Any, weight: Any = None, bias: Any = None, normalized_shape: Any = None, eps: float = 1e-5
) -> Any:
    axes = tuple(range(-len(_trailing(x.shape, normalized_shape, weight, bias)), 0))
    y = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


@op(
    reference=_layer_norm,
    samples=[
        Sample((5, 70), (70,), (70,)),
        Sample((2, 3, 4, 5), normalized_shape=(4, 5), eps=1e-3),
    ],
    dtypes=FLOATS,
)
def layer_norm(
    x: te.Tensor,
    weight: te.Tensor | None = None,
    bias: te.Tensor | None = None,
    *,
    normalized_shape: Sizes | None = None,
    eps: float = 1e-5,
) -> te.Tensor:
    """Zero mean and unit variance over the last axes: those of the weight, or else the last one."""
    dtype = common_float(x, weight, bias)
    axes = _trailing_axes(x, normalized_shape, weight, bias)
    return as_dtype(scale_and_shift(standardize(x, axes, eps), weight, bias), dtype)
