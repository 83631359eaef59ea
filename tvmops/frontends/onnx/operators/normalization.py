"""Converters for softmax and the normalisations."""

import functools
import math
from typing import Any

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.files.reading import element_type
from tvmops.frontends.onnx.operators.logarithms import log_softmax
from tvmops.frontends.onnx.operators.operands import as_type, counting, widened
from tvmops.ops.arguments import one_axis


def _softmax(op: Any, site: Site, *, axis: int | None = None) -> Any:
    x = site[0]
    if site.opset >= 13:
        return op(x, axis=-1 if axis is None else axis)
    # Older opsets normalise over all axes from `axis` on.
    first = one_axis(1 if axis is None else axis, x.ndim)
    return op(x.reshape(*x.shape[:first], math.prod(x.shape[first:]))).reshape(x.shape)


def _hardmax(x: Any, *, axis: int = -1) -> Any:
    along = one_axis(axis, x.ndim)
    if not x.size:
        return x
    places = counting(x.shape[along], trailing=x.ndim - 1 - along)
    return (places == x.argmax(along, True)).astype(x.dtype)


converts("Hardmax")(functools.partial(_softmax, _hardmax))
converts("Softmax")(functools.partial(_softmax, ops.softmax))
converts("LogSoftmax")(functools.partial(_softmax, log_softmax))


@converts("InstanceNormalization")
def _instance_normalization(site: Site, *, epsilon: float = 1e-5) -> Any:
    return ops.instance_norm(site[0], site[1], site[2], eps=epsilon)


@converts("RMSNormalization")
def _rms_normalization(
    site: Site, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    shape = site[0].shape[one_axis(axis, site[0].ndim) :]
    return (
        ops.rms_norm(site[0], normalized_shape=shape, eps=epsilon).astype(site[1].dtype) * site[1]
    )


@converts("LayerNormalization")
def _layer_normalization(
    site: Site, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    """Half types are normalised in float32 anyway, which is what `stash_type` asks for."""
    x, first = site[0], one_axis(axis, site[0].ndim)
    result = ops.layer_norm(x, normalized_shape=x.shape[first:], eps=epsilon) * site[1]
    result = result if site[2] is None else result + site[2]
    if not (site.wants(1) or site.wants(2)):
        return result
    wide, axes, stash = widened(x), tuple(range(first, x.ndim)), element_type(stash_type)
    inverse_deviation = ops.rsqrt(ops.var(wide, axis=axes, keepdims=True) + epsilon)
    return result, as_type(wide.mean(axes, True), stash), as_type(inverse_deviation, stash)


@converts("GroupNormalization")
def _group_normalization(
    site: Site, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    """Before opset 21, the scale and the bias have an entry for each group."""
    x, affine = site[0], [site[1], site[2]]
    if site.opset < 21 and site[1].shape == (num_groups,):
        affine = [ops.repeat(each, repeats=x.shape[1] // num_groups) for each in affine]
    return ops.group_norm(x, *affine, num_groups=num_groups, eps=epsilon)


@converts("MeanVarianceNormalization")
def _mean_variance_normalization(
    site: Site, *, axes: Any = (0, 2, 3), epsilon: float = 1e-9
) -> Any:
    """The older function bodies subtract two squares, which cancels where the mean is large."""
    x = widened(site[0])
    deviation = ops.std(x, axis=axes or None, keepdims=True)
    return as_type((x - x.mean(axes or None, True)) / (deviation + epsilon), site[0].dtype)


@converts("LpNormalization")
def _lp_normalization(site: Site, *, axis: int = -1, p: int = 2) -> Any:
    if p not in (1, 2):
        raise BadValue(f"p must be 1 or 2, not {p}")
    x = widened(site[0])
    total = (abs(x) if p == 1 else x * x).sum(axis, True)
    divisor = ops.where(total == 0, 1, total)
    scaled = x / (divisor if p == 1 else ops.sqrt(divisor))
    return as_type(ops.where(total == 0, 0, scaled), site[0].dtype)


@converts("BatchNormalization")
def _batch_normalization(
    site: Site,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    wide = dtypes.promote(*(value.dtype for value in site.inputs if value is not None))
    x, scale, bias, mean, variance = (as_type(site[n], wide) for n in range(5))
    if not spatial or x.ndim == 1:  # each place in an item is then a channel
        x = x.reshape(x.shape[0], math.prod(x.shape[1:]))
        scale, bias, mean, variance = (v.reshape(v.size) for v in (scale, bias, mean, variance))
    statistics: list[Any] = []
    # Before opset 14, a node says that it trains by naming more outputs.
    if training_mode or (site.opset < 14 and any(site.named[1:])):
        x, scale, bias, mean, variance = map(widened, (x, scale, bias, mean, variance))
        axes = (0, *range(2, x.ndim))
        batch = x.mean(axes), ops.var(x, axis=axes)
        running = [o * momentum + n * (1 - momentum) for o, n in zip((mean, variance), batch)]
        statistics = [as_type(v, site[3].dtype).reshape(site[3].shape) for v in (*running, *batch)]
        mean, variance = batch
    result = as_type(ops.batch_norm(x, mean, variance, scale, bias, eps=epsilon), site[0].dtype)
    return result if result.shape == site[0].shape else result.reshape(site[0].shape), *statistics
