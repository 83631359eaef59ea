"""Normalisations within each item of a batch, whose channels are on axis 1."""

from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core.dtypes import FLOATS
from tvmops.core.errors import BadValue
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import at_least, common_float, divisible, require_shape, shape_of, shown
from tvmops.ops.broadcasting import as_dtype, elementwise, intrinsic, like, ratio, widened
from tvmops.ops.movement import reshape
from tvmops.ops.normalization import scale_and_shift, standardize


def _channels(x: te.Tensor, least_rank: int) -> int:
    if x.ndim < least_rank:
        raise BadValue(
            f"x must have at least {least_rank} axes (batch, channels, ...), "
            f"but has shape {shown(x)}"
        )
    return shape_of(x)[1]


def _per_channel(x: te.Tensor, weight: te.Tensor | None, bias: te.Tensor | None) -> te.Tensor:
    channels = shape_of(x)[1]
    require_shape("the weight", weight, (channels,))
    require_shape("the bias", bias, (channels,))
    shape = (channels, *[1] * (x.ndim - 2))
    gain, shift = (p if p is None else reshape(p, shape=shape) for p in (weight, bias))
    return scale_and_shift(x, gain, shift)


def _group_norm(
    x: Any, weight: Any = None, bias: Any = None, *, num_groups: int, eps: float = 1e-5
) -> Any:
    groups = x.reshape(len(x), num_groups, -1)
    y = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + eps)
    y = np.moveaxis(y.reshape(x.shape), 1, -1)
    return np.moveaxis(y * (1 if weight is None else weight) + (0 if bias is None else bias), -1, 1)


@op(
    reference=_group_norm,
    samples=[
        Sample((2, 6, 3, 7), (6,), (6,), num_groups=3),
        Sample((3, 38), num_groups=2, eps=1e-3),
        Sample((1, 3, 19), None, (3,), num_groups=1),
    ],
    dtypes=FLOATS,
)
def group_norm(
    x: te.Tensor,
    weight: te.Tensor | None = None,
    bias: te.Tensor | None = None,
    *,
    num_groups: int,
    eps: float = 1e-5,
) -> te.Tensor:
    """Zero mean and unit variance over each group of channels, then a scale and shift."""
    dtype, channels = common_float(x, weight, bias), _channels(x, 2)
    if not divisible(channels, num_groups):
        raise BadValue(
            f"num_groups={num_groups} must divide the {channels} channels of x (shape {shown(x)})"
        )
    batch, _, *space = shape_of(x)
    groups = reshape(x, shape=(batch, num_groups, channels // num_groups, *space))
    y = reshape(standardize(groups, tuple(range(2, groups.ndim)), eps), shape=shape_of(x))
    return as_dtype(_per_channel(y, weight, bias), dtype)


@op(
    reference=lambda x, *affine, eps=1e-5: _group_norm(x, *affine, num_groups=x.shape[1], eps=eps),
    samples=[Sample((2, 3, 4, 9), (3,), (3,)), Sample((2, 5, 19), eps=1e-3)],
    dtypes=FLOATS,
)
def instance_norm(
    x: te.Tensor,
    weight: te.Tensor | None = None,
    bias: te.Tensor | None = None,
    *,
    eps: float = 1e-5,
) -> te.Tensor:
    """Zero mean and unit variance over each channel of each item, then a scale and shift."""
    dtype = common_float(x, weight, bias)
    _channels(x, 3)
    y = standardize(x, tuple(range(2, x.ndim)), eps)
    return as_dtype(_per_channel(y, weight, bias), dtype)


def _local_response_norm(
    x: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Any:
    windows = [x[:, max(0, c - size // 2) : c + (size + 1) // 2] for c in range(x.shape[1])]
    energy = np.stack([(window**2).sum(1) for window in windows], 1)
    return x / (k + alpha / size * energy) ** beta


@op(
    reference=_local_response_norm,
    samples=[
        Sample((2, 7, 3, 5), size=5, alpha=0.5),
        Sample((1, 6, 19), size=2, alpha=0.3, beta=0.6, k=2.0),
        Sample((2, 2, 3), size=7),
    ],
    dtypes=FLOATS,
)
def local_response_norm(
    x: te.Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> te.Tensor:
    """x / (k + alpha * the mean square over `size` neighbouring channels) ** beta.

    Channels past either end count as 0. An even window has one more channel before than after.
    """
    dtype, channels = common_float(x), _channels(x, 3)
    if not at_least(1, size):
        raise BadValue(f"size must be at least 1, not {size}")
    x, step = widened(x), te.reduce_axis((0, size))

    def energy(item: Any, channel: Any, *place: Any) -> Any:
        neighbour = channel + step.var - size // 2
        value = x(item, neighbour, *place)
        inside = te.all(neighbour >= 0, neighbour < channels)
        return te.sum(te.if_then_else(inside, value * value, like(value, 0)), axis=step)

    def damped(value: Any, total: Any) -> Any:
        base = tirx.Add(tirx.Mul(total, ratio(total, alpha, size)), like(total, k))
        if beta == 0.75:  # the usual power, and roots vectorise where pow does not
            return value / (te.sqrt(base) * te.sqrt(te.sqrt(base)))
        return value / intrinsic("pow", base, like(base, beta))

    totals = te.compute(shape_of(x), lambda *indices: energy(*indices))
    return as_dtype(elementwise(damped, x, totals), dtype)
