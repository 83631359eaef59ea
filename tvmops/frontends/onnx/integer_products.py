"""Converters for products and convolutions of quantised tensors.

The bytes themselves are multiplied and summed in int32, which wraps. The zero points are taken off
afterwards, by the sums of the other factor.
"""

import functools
import math
from typing import Any

import numpy as np
from tvm import te

from tvmops import ops
from tvmops.core.errors import BadType, BadValue
from tvmops.frontends.onnx.converters import Narrow, Site, converts
from tvmops.frontends.onnx.narrow import numbers, type_of
from tvmops.frontends.onnx.private import as_type, private_op, widened
from tvmops.frontends.onnx.quantization import quantized, spread
from tvmops.frontends.onnx.windows import kernel_of, window_options
from tvmops.graph.graph import constant
from tvmops.ops.arguments import Sizes
from tvmops.ops.broadcasting import broadcast_shape
from tvmops.ops.convolution import convolve
from tvmops.ops.windows import Padding


def _require_bytes(*tensors: Any) -> None:
    for x in tensors:
        if x is not None and x.dtype not in ("int8", "uint8"):
            raise BadType(f"its factors and zero points must be int8 or uint8, not {x.dtype}")


def _centred(x: Any, zero_point: Any) -> Any:
    return as_type(x, "float32") - (0 if zero_point is None else as_type(zero_point, "float32"))


def _for_rows(parameter: Any, a: Any) -> Any:
    return spread(parameter, a, -2) if parameter is not None and parameter.ndim < 2 else parameter


def _for_columns(parameter: Any, b: Any) -> Any:
    return spread(parameter, b, -1) if parameter is not None and parameter.ndim < 2 else parameter


def _factors(site: Site, places: tuple[int, int, int, int]) -> tuple[Any, Any, Any, Any]:
    """The data, its zero point, the weight and its zero point, from the inputs at `places`.

    The weight is given the sign that the data lacks, as x86's quickest instruction needs. The zero
    points are int32, or None where they are known to be 0.
    """
    x, x_zero, weight, w_zero = (site[n] for n in places)
    _require_bytes(x, x_zero, weight, w_zero)
    shift = 0 if weight.dtype != x.dtype else 128 if x.dtype == "int8" else -128
    if shift:
        weight = (weight.astype("int32") + shift).astype("uint8" if shift > 0 else "int8")

    def centre(position: int, shift: int) -> Any:
        known = np.zeros(()) if site[position] is None else site.constant(position)
        if known is not None and (known.astype("int32") == -shift).all():
            return None
        given = constant(np.zeros((), "int32")) if site[position] is None else site[position]
        return given.astype("int32") + shift if shift else given.astype("int32")

    return x, centre(places[1], 0), weight, centre(places[3], shift)


def _exact_matmul(a: Any, a_zero: Any, b: Any, b_zero: Any) -> Any:
    a, b = a.astype("int32"), b.astype("int32")
    sums = a @ b
    # A vector takes the place of a matrix of one row or one column.
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    a_zero, b_zero = _for_rows(a_zero, left), _for_columns(b_zero, right)
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    result = sums.reshape(*batch, left.shape[-2], right.shape[-1])
    if a_zero is not None:
        result = result - a_zero * right.sum(-2, keepdims=True).astype("int32")
    if b_zero is not None:
        totals = left.sum(-1, keepdims=True).astype("int32")
        result = result - b_zero * (totals if a_zero is None else totals - a_zero * a.shape[-1])
    return result.reshape(sums.shape)


@converts("MatMulInteger")
def _matmul_integer(site: Site) -> Any:
    return _exact_matmul(*_factors(site, (0, 2, 1, 3)))


def _requantized(sums: Any, x_scale: Any, w_scale: Any, site: Site) -> Any:
    ratio = widened(x_scale) * widened(w_scale) / widened(site[6]).reshape(())
    zero_point = numbers(site[7]).reshape(())
    return quantized(sums.astype("float32") * ratio, zero_point, type_of(site[7]))


@converts("QLinearMatMul", takes=(Narrow,))
def _qlinear_matmul(site: Site) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero = map(numbers, site.inputs[:6])
    if isinstance(site[0], Narrow) or isinstance(site[3], Narrow):
        left = _centred(a, _for_rows(a_zero, a))
        sums = left @ _centred(b, _for_columns(b_zero, b))
    else:
        sums = _exact_matmul(*_factors(site, (0, 2, 3, 5)))
    return _requantized(sums, _for_rows(a_scale, a), _for_columns(b_scale, b), site)


@private_op
def _integer_convolution(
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


def _exact_convolution(
    x: Any, x_zero: Any, weight: Any, w_zero: Any, groups: int, window: dict[str, Any]
) -> Any:
    """The padding holds the data's zero point, and so adds nothing in the end."""
    fill = constant(np.zeros((), "int32")) if x_zero is None else x_zero.reshape(())
    x, weight = x.astype("int32"), weight.astype("int32")
    sums = _integer_convolution(x, weight, fill, groups=groups, **window)
    filters = weight.reshape(len(weight), math.prod(weight.shape[1:]))
    if x_zero is not None:
        sums = sums - fill * spread(filters.sum(1).astype("int32"), sums, 1)
    if w_zero is None:
        return sums
    ones = ops.ones_like(weight[:groups])
    totals = _integer_convolution(x, ones, fill, groups=groups, **window) - fill * filters.shape[1]
    return sums - spread(w_zero, sums, 1) * ops.repeat(
        totals, repeats=len(weight) // groups, axis=1
    )


def _convolution(
    requantize: bool,
    site: Site,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    x, x_zero, weight, w_zero = _factors(site, (0, 2, 3, 5) if requantize else (0, 2, 1, 3))
    if x.ndim < 3:
        raise BadValue(f"its input needs a batch, channels and positions, but has shape {x.shape}")
    kernel = kernel_of(weight, kernel_shape)
    window = window_options(x.shape[2:], kernel, strides, dilations, pads, auto_pad)
    sums = _exact_convolution(x, x_zero, weight, w_zero, group, window)
    if not requantize:
        return sums
    if site[8] is not None:
        sums = sums + spread(site[8], sums, 1)
    return _requantized(sums, site[1].reshape(()), spread(site[4], sums, 1), site)


converts("ConvInteger")(functools.partial(_convolution, False))
converts("QLinearConv")(functools.partial(_convolution, True))
