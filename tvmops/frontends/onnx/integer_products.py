"""Converters for products and convolutions of quantised tensors.

Their integers are multiplied as floats, for which CPUs and GPUs have the quickest instructions. That
is exact, in any order, so long as the sum of the terms' sizes fits in the float's significand.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from tvmops import ops
from tvmops.core.errors import BadType
from tvmops.frontends.onnx.converters import CONVERTERS, Narrow, Site, converts
from tvmops.frontends.onnx.narrow import numbers, type_of
from tvmops.frontends.onnx.private import as_type, widened
from tvmops.frontends.onnx.quantization import quantized, spread
from tvmops.graph.graph import constant
from tvmops.ops.broadcasting import broadcast_shape
from tvmops.runtime.arrays import Array

_EXACT_IN_FLOAT32 = 1 << 24
_LARGEST_FACTOR = 255
_MOST_BLOCKS = 8
"""Each block is a kernel. A sum that needs more is taken in float64."""


def _require_bytes(*tensors: Any) -> None:
    for x in tensors:
        if x is not None and x.dtype not in ("int8", "uint8"):
            raise BadType(f"its factors and zero points must be int8 or uint8, not {x.dtype}")


def _centred(x: Any, zero_point: Any, dtype: str) -> Any:
    return as_type(x, dtype) - (0 if zero_point is None else as_type(zero_point, dtype))


def _as_int32(sums: Any) -> Any:
    """A sum past 32 bits wraps, as it would in an integer accumulator."""
    return (sums.astype("int64") if sums.dtype == "float64" else sums).astype("int32")


def _weight_sizes(site: Site, weight: int, zero_point: int) -> Array | None:
    """Bounds on the sizes of the weights less their zero point, if both are constants."""
    values = site.constant(weight)
    centre = np.zeros(1) if site[zero_point] is None else site.constant(zero_point)
    if values is None or centre is None or not centre.size:
        return None
    wide = values.astype("int16")
    sizes: Array = np.maximum(abs(wide - int(centre.min())), abs(wide - int(centre.max())))
    return sizes


def _exact_step(depth: int, sizes: Array | None) -> int | None:
    """How many terms float32 can add exactly, if a few such blocks cover the `depth`."""
    for blocks in range(1, _MOST_BLOCKS + 1):
        step = max(1, -(-depth // blocks))
        most = step * _LARGEST_FACTOR
        if sizes is not None and sizes.size:
            starts = range(0, depth, step)
            most = max(sizes[..., k : k + step, :].sum(-2, "int64").max() for k in starts)
        if most * _LARGEST_FACTOR <= _EXACT_IN_FLOAT32:
            return step
    return None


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
        return given.astype("int32") + shift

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
        left = _centred(a, _for_rows(a_zero, a), "float32")
        sums = left @ _centred(b, _for_columns(b_zero, b), "float32")
    else:
        sums = _exact_matmul(*_factors(site, (0, 2, 3, 5)))
    return _requantized(sums, _for_rows(a_scale, a), _for_columns(b_scale, b), site)


def _exact_convolution(site: Site, places: tuple[int, int, int, int], **window: Any) -> Any:
    """`places` say which inputs are the data, its zero point, the weight and its zero point."""
    x, x_zero, weight, w_zero = (site[n] for n in places)
    _require_bytes(x, x_zero, weight, w_zero)
    sizes, depth = _weight_sizes(site, *places[2:]), math.prod(weight.shape[1:])
    sizes = None if sizes is None else sizes.reshape(weight.shape[0], depth).T
    # In float32 a larger window could be given to Winograd's algorithm, which rounds.
    pointwise = depth == weight.shape[1]
    dtype = "float32" if pointwise and _exact_step(depth, sizes) == depth else "float64"
    factors = [
        _centred(x, None if x_zero is None else x_zero.reshape(()), dtype),
        _centred(weight, None if w_zero is None else spread(w_zero, weight, 0), dtype),
    ]
    convolve = CONVERTERS["Conv"].function
    return _as_int32(convolve(dataclasses.replace(site, inputs=factors), **window))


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
    sums = _exact_convolution(
        site,
        (0, 2, 3, 5) if requantize else (0, 2, 1, 3),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if not requantize:
        return sums
    if site[8] is not None:
        sums = sums + spread(site[8], sums, 1)
    return _requantized(sums, site[1].reshape(()), spread(site[4], sums, 1), site)


converts("ConvInteger")(functools.partial(_convolution, False))
converts("QLinearConv")(functools.partial(_convolution, True))
