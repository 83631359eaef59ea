"""Converters for softmax and the normalisations."""

import functools
import math
from typing import Any

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.errors import Unsupported
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.ops.arguments import one_axis


def _softmax(op: Any, site: Site, *, axis: int | None = None) -> Any:
    x = site[0]
    if site.opset >= 13:
        return op(x, axis=-1 if axis is None else axis)
    # Older opsets normalise over all axes from `axis` on.
    first = one_axis(1 if axis is None else axis, x.ndim)
    return op(x.reshape(*x.shape[:first], math.prod(x.shape[first:]))).reshape(x.shape)


converts("Softmax")(functools.partial(_softmax, ops.softmax))
converts("LogSoftmax")(functools.partial(_softmax, ops.log_softmax))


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
    x = site[0]
    result = (
        ops.layer_norm(x, normalized_shape=x.shape[one_axis(axis, x.ndim) :], eps=epsilon) * site[1]
    )
    return result if site[2] is None else result + site[2]


@converts("BatchNormalization")
def _batch_normalization(
    site: Site,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    # Before opset 14, a node says that it trains by having more outputs.
    if training_mode or site.outputs > 1 or not spatial:
        raise Unsupported("only inference with one statistic for each channel is supported")
    wide = dtypes.promote(*(value.dtype for value in site.inputs if value is not None))
    x, scale, bias, mean, variance = (
        v if v.dtype == wide else v.astype(wide) for v in map(site.__getitem__, range(5))
    )
    result = ops.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
    return result if wide == site[0].dtype else result.astype(site[0].dtype)
