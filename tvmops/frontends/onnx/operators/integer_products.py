"""Converters for products and convolutions of quantised tensors."""

import functools
from typing import Any

from tvmops.compiler.rewrites.centred_products import (
    centred_convolution,
    centred_matmul,
    convolution_as_floats,
    suits_floats,
)
from tvmops.core.errors import BadType, BadValue
from tvmops.frontends.onnx.converters import Narrow, Site, converts
from tvmops.frontends.onnx.operators.narrow import numbers, type_of
from tvmops.frontends.onnx.operators.operands import as_type, widened
from tvmops.frontends.onnx.operators.quantization import quantized, spread
from tvmops.frontends.onnx.operators.windows import kernel_of, window_options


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

    A zero point that is known to be 0 is None.
    """
    _require_bytes(*(site[n] for n in places))

    def centre(position: int) -> Any:
        known = site.constant(position)
        return None if known is not None and not known.any() else site[position]

    return site[places[0]], centre(places[1]), site[places[2]], centre(places[3])


def _exact_matmul(a: Any, a_zero: Any, b: Any, b_zero: Any) -> Any:
    return centred_matmul(a, _for_rows(a_zero, a), b, _for_columns(b_zero, b))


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
    w_zero = None if w_zero is None else spread(w_zero, weight, 0)
    in_floats = requantize and suits_floats(weight, group)
    convolve = convolution_as_floats if in_floats else centred_convolution
    sums = convolve(x, x_zero, weight, w_zero, groups=group, **window)
    if not requantize:
        return sums
    if site[8] is not None:
        sums = sums + spread(as_type(site[8], sums.dtype), sums, 1)
    return _requantized(sums, site[1].reshape(()), spread(site[4], sums, 1), site)


converts("ConvInteger")(functools.partial(_convolution, False))
converts("QLinearConv")(functools.partial(_convolution, True))
