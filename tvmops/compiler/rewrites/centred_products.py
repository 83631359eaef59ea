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
from tvmops.ops.arguments import Sizes
from tvmops.ops.broadcasting import broadcast_shape
from tvmops.ops.convolution import convolve
from tvmops.ops.windows import Padding


def _wide(*tensors: Any) -> list[Any]:
    return [None if x is None else x.astype("int32") for x in tensors]


def _total(x: Any, axis: int) -> Any:
    return x.sum(axis, keepdims=True).astype("int32")


def centred_matmul(a: Any, a_zero: Any, b: Any, b_zero: Any) -> Any:
    """`a_zero` may vary along the rows, and `b_zero` along the columns."""
    a, a_zero, b, b_zero = _wide(a, a_zero, b, b_zero)
    sums = a @ b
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
    x, x_zero, weight, w_zero = _wide(x, x_zero, weight, w_zero)
    fill = constant(np.zeros((), "int32")) if x_zero is None else x_zero.reshape(())
    sums = _convolution(x, weight, fill, **window)
    depth, by_filter = math.prod(weight.shape[1:]), (-1, *[1] * (x.ndim - 2))
    if x_zero is not None:
        sums = sums - fill * _total(weight.reshape(len(weight), depth), 1).reshape(by_filter)
    if w_zero is None:
        return sums
    groups = window["groups"]
    totals = _convolution(x, ops.ones_like(weight[:groups]), fill, **window) - fill * depth
    repeated = ops.repeat(totals, repeats=len(weight) // groups, axis=1)
    return sums - w_zero.reshape(by_filter) * repeated
