"""Products of traced 8-bit tensors, each less its zero point, in int32, which wraps.

    (a - zero) @ b    becomes    a @ b - zero * sum(b, axis=0)

The bytes themselves are multiplied, so that a template can see that they are bytes. The zero points
are taken off afterwards, by the sums of the other factor. One that is None is 0.
"""

import math
from typing import Any

import numpy as np
from tvm import te

from tvmops import ops
from tvmops.graph.graph import constant
from tvmops.graph.op import Op
from tvmops.ir.ranges import SMALL_WEIGHTS
from tvmops.ops.arguments import Sizes
from tvmops.ops.broadcasting import broadcast_shape
from tvmops.ops.convolution import convolve
from tvmops.ops.windows import Padding

_FEWEST_FILTERS = 8
"""Narrower groups, such as depthwise filters, are quicker in floats."""
_MOST_EXACT_TERMS = (1 << 24) // 255**2


def _wide(*tensors: Any) -> list[Any]:
    return [None if x is None else x.astype("int32") for x in tensors]


def _clamp(x: te.Tensor, *, lo: int, hi: int) -> te.Tensor:
    return te.compute(x.shape, lambda *i: te.min(te.max(x(*i).astype("int32"), lo), hi))


_clamped = Op(_clamp, "small_weights")


def _showing_range(weights: Any) -> Any:
    """As int32. A clamp that changes nothing tells a template of constants that have 7 bits."""
    source = weights
    while source.node is not None and source.node.op in (ops.transpose, ops.reshape):
        source = source.node.operands[0]
    if source.array is not None and source.size:
        bounds = SMALL_WEIGHTS[weights.dtype]
        if bounds.lo <= source.array.min() and source.array.max() <= bounds.hi:
            return _clamped(weights, lo=bounds.lo, hi=bounds.hi)
    return weights.astype("int32")


def _total(x: Any, axis: int) -> Any:
    return x.sum(axis, keepdims=True).astype("int32")


def centred_matmul(a: Any, a_zero: Any, b: Any, b_zero: Any) -> Any:
    """`a_zero` may vary along the rows, and `b_zero` along the columns."""
    factor, (a, a_zero, b, b_zero) = _showing_range(b), _wide(a, a_zero, b, b_zero)
    sums = a @ factor
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    result = sums.reshape(*batch, left.shape[-2], right.shape[-1])
    if a_zero is not None:
        result = result - a_zero * _total(right, -2)
    if b_zero is not None:
        totals = _total(left, -1)
        result = result - b_zero * (totals if a_zero is None else totals - a_zero * a.shape[-1])
    return result.reshape(sums.shape)


def _convolve(
    x: te.Tensor,
    weight: te.Tensor,
    fill: te.Tensor,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
) -> te.Tensor:
    return convolve(x.ndim - 2, x, weight, None, stride, padding, dilation, groups, fill())


_convolution = Op(_convolve, "integer_convolution")


def centred_convolution(x: Any, x_zero: Any, weight: Any, w_zero: Any, **window: Any) -> Any:
    """`x` has a batch axis and one zero point, which pads it. Each filter may have its own."""
    factor, (x, x_zero, weight, w_zero) = _showing_range(weight), _wide(x, x_zero, weight, w_zero)
    fill = constant(np.zeros((), "int32")) if x_zero is None else x_zero.reshape(())
    sums = _convolution(x, factor, fill, **window)
    depth, by_filter = math.prod(weight.shape[1:]), (-1, *[1] * (x.ndim - 2))
    if x_zero is not None:
        sums = sums - fill * _total(weight.reshape(len(weight), depth), 1).reshape(by_filter)
    if w_zero is None:
        return sums
    groups = window["groups"]
    totals = _convolution(x, ops.ones_like(weight[:groups]), fill, **window) - fill * depth
    repeated = ops.repeat(totals, repeats=len(weight) // groups, axis=1)
    return sums - w_zero.reshape(by_filter) * repeated


def suits_floats(weight: Any, groups: int) -> bool:
    narrow = len(weight) // groups < _FEWEST_FILTERS
    return narrow and 0 < math.prod(weight.shape[1:]) <= _MOST_EXACT_TERMS


def convolution_as_floats(x: Any, x_zero: Any, weight: Any, w_zero: Any, **window: Any) -> Any:
    """The same sums in float32. Narrow groups add them up so, which is exact too."""
    if not suits_floats(weight, window["groups"]):
        return centred_convolution(x, x_zero, weight, w_zero, **window).astype("float32")
    x, weight = x.astype("int32").astype("float32"), weight.astype("float32")
    if w_zero is not None:
        weight = weight - w_zero.astype("float32").reshape(-1, *[1] * (x.ndim - 1))
    if x_zero is None:
        return _convolution(x, weight, constant(np.zeros((), "float32")), **window)
    fill, totals = x_zero.astype("float32").reshape(()), weight.reshape(len(weight), -1).sum(1)
    return _convolution(x, weight, fill, **window) - (fill * totals).reshape(
        -1, *[1] * (x.ndim - 2)
    )
