"""Converters for ONNX Runtime's quantised operators, in terms of ONNX's own."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tvmops import ops
from tvmops.core import dtypes
from tvmops.frontends.onnx.converters import Narrow, Site
from tvmops.frontends.onnx.operators.microsoft.domain import fused, standard
from tvmops.frontends.onnx.operators.operands import as_type, table, widened
from tvmops.frontends.onnx.operators.pooling import whole_averages
from tvmops.frontends.onnx.operators.windows import window_over
from tvmops.graph.graph import constant


def _linear(op_type: str, site: Site, *, axis: int = 1) -> Any:
    return standard(site, op_type, *site.inputs, axis=axis)


for _name in ("QuantizeLinear", "DequantizeLinear"):
    fused(_name, inputs=(2, 3), takes=(Narrow,))(functools.partial(_linear, _name))


def scaled_product(
    site: Site, a: Any, b: Any, a_scale: Any, b_scale: Any, a_zero: Any, b_zero: Any, bias: Any
) -> Any:
    """The product of two quantised matrices, in floats."""
    sums = standard(site, "MatMulInteger", a, b, a_zero, b_zero)
    wide = dtypes.arithmetic(a_scale.dtype)
    result = sums.astype(wide) * (widened(a_scale) * widened(b_scale))
    return as_type(result if bias is None else result + widened(bias), a_scale.dtype)


def dynamic_product(site: Site, a: Any, b: Any, scale: Any, zero: Any, bias: Any) -> Any:
    """The product of floats, rounded to bytes over their own range, and a quantised matrix."""
    codes, a_scale, a_zero = standard(site, "DynamicQuantizeLinear", a)
    return scaled_product(site, codes, b, a_scale, scale, a_zero, zero, bias)


@fused("MatMulIntegerToFloat", inputs=(4, 7))
def _matmul_integer_to_float(site: Site) -> Any:
    return scaled_product(site, *map(site.__getitem__, range(7)))


@fused("DynamicQuantizeMatMul", inputs=(3, 5))
def _dynamic_quantize_matmul(site: Site) -> Any:
    return dynamic_product(site, *map(site.__getitem__, range(5)))


@fused("QGemm", inputs=(6, 9))
def _gemm(site: Site, *, alpha: float = 1, transA: int = 0, transB: int = 0) -> Any:
    a, b = site[0].T if transA else site[0], site[3].T if transB else site[3]
    sums = standard(site, "MatMulInteger", a, b, site[2], site[5])
    sums = (sums if site[6] is None else sums + site[6]).astype("float32")
    scale = alpha * site[1] * site[4]
    if site[7] is None:
        return sums * scale
    return standard(site, "QuantizeLinear", sums * (scale / site[7]), _one(), _zero(site[8], a))


def _one() -> Any:
    return table(1, "float32")


def _zero(given: Any, like: Any) -> Any:
    """A zero point also tells the result's type, which is otherwise that of the input."""
    return constant(np.zeros((), like.dtype)) if given is None else given


def _real(site: Site, first: int) -> Any:
    """The floats that three inputs from `first` on stand for."""
    return standard(site, "DequantizeLinear", site[first], site[first + 1], site[first + 2])


def _rounded(site: Site, result: Any, first: int) -> Any:
    """Quantised by the scale and the zero point from `first` on."""
    return standard(site, "QuantizeLinear", result, site[first], _zero(site[first + 1], site[0]))


@fused("QLinearAdd", inputs=(7, 8))
def _add(site: Site) -> Any:
    return _rounded(site, _real(site, 0) + _real(site, 3), 6)


@fused("QLinearMul", inputs=(7, 8))
def _multiply(site: Site) -> Any:
    return _rounded(site, _real(site, 0) * _real(site, 3), 6)


@fused("QLinearSigmoid", inputs=(4, 5))
def _sigmoid(site: Site) -> Any:
    return _rounded(site, ops.sigmoid(_real(site, 0)), 3)


@fused("QLinearLeakyRelu", inputs=(4, 5))
def _leaky_relu(site: Site, *, alpha: float = 0.01) -> Any:
    return _rounded(site, ops.leaky_relu(_real(site, 0), negative_slope=alpha), 3)


@fused("QLinearSoftmax", inputs=(5, 5))
def _softmax(site: Site, *, opset: int, axis: int = -1) -> Any:
    x = _real(site, 0)
    if opset >= 13:
        return _rounded(site, ops.softmax(x, axis=axis), 3)
    return _rounded(site, ops.softmax(standard(site, "Flatten", x, axis=axis)).reshape(x.shape), 3)


@fused("QLinearConcat", inputs=(5, math.inf))
def _concat(site: Site, *, axis: int) -> Any:
    parts = (_real(site, first) for first in range(2, len(site.inputs), 3))
    return standard(site, "QuantizeLinear", ops.concat(*parts, axis=axis), site[0], site[1])


def _pooled(site: Site, channels_last: int, pool: Callable[[Any], Any]) -> Any:
    result = pool(ops.moveaxis(_real(site, 0), source=-1 if channels_last else 1, destination=1))
    return _rounded(site, ops.moveaxis(result, source=1, destination=-1 if channels_last else 1), 3)


@fused("QLinearGlobalAveragePool", inputs=(5, 5))
def _global_average_pool(site: Site, *, channels_last: int = 0) -> Any:
    return _pooled(site, channels_last, functools.partial(standard, site, "GlobalAveragePool"))


@fused("QLinearAveragePool", inputs=(4, 5))
def _average_pool(
    site: Site,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    """Unlike AveragePool, it counts as padding what the last window overhangs."""
    window = {"kernel_shape": kernel_shape, "auto_pad": auto_pad, "pads": pads, "strides": strides}

    def pool(x: Any) -> Any:
        if not count_include_pad:
            return standard(site, "AveragePool", x, ceil_mode=ceil_mode, **window)
        sizes = x.shape[2:]
        return whole_averages(
            x, window_over(sizes, kernel_shape, strides, None, pads, auto_pad, ceil_mode)
        )

    return _pooled(site, channels_last, pool)
