"""Converters for elementwise operators."""

import functools
from typing import Any

from tvm import te

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Narrow, Site, converts
from tvmops.frontends.onnx.operators.narrow import numbers
from tvmops.frontends.onnx.operators.operands import as_type, private_op, widened
from tvmops.ops.activations import leaky
from tvmops.ops.broadcasting import elementwise

_DIRECT = {
    "Abs": ops.abs, "Add": ops.add, "And": ops.bitwise_and, "Equal": ops.equal,
    "Exp": ops.exp, "Greater": ops.greater, "GreaterOrEqual": ops.greater_equal, "Less": ops.less,
    "LessOrEqual": ops.less_equal, "Mul": ops.multiply, "Neg": ops.negative,
    "Not": ops.invert, "Or": ops.bitwise_or, "Relu": ops.relu, "Round": ops.round,
    "Sigmoid": ops.sigmoid, "Sign": ops.sign, "Sqrt": ops.sqrt, "Sub": ops.subtract,
    "Tanh": ops.tanh, "Where": ops.where, "Xor": ops.bitwise_xor,
    "Ceil": ops.ceil, "Cos": ops.cos, "Floor": ops.floor, "HardSwish": ops.hardswish,
    "Mish": ops.mish, "Reciprocal": ops.reciprocal, "Sin": ops.sin,
    "Softplus": ops.softplus, "Softsign": ops.softsign, "Expm1": ops.expm1, "Log1p": ops.log1p,
    "Tan": ops.tan, "Acos": ops.arccos, "Asin": ops.arcsin, "Atan": ops.arctan, "Cosh": ops.cosh,
    "Sinh": ops.sinh, "Acosh": ops.arccosh, "Asinh": ops.arcsinh, "Atanh": ops.arctanh,
    "BitwiseAnd": ops.bitwise_and, "BitwiseOr": ops.bitwise_or, "BitwiseXor": ops.bitwise_xor,
    "BitwiseNot": ops.invert,
}  # fmt: skip

for _name, _op in _DIRECT.items():
    converts(_name)(functools.partial(lambda op, site: op(*site.inputs), _op))
for _name, _op in {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}.items():
    converts(_name)(functools.partial(lambda op, site: functools.reduce(op, site.inputs), _op))


@converts("Div")
def _div(site: Site) -> Any:
    return (ops.divide if site[0].dtype in dtypes.FLOATS else ops.trunc_divide)(site[0], site[1])


@converts("Pow")
def _pow(site: Site) -> Any:
    base, exponent = site[0], site[1]
    if base.dtype in dtypes.FLOATS and exponent.dtype not in dtypes.FLOATS:
        exponent = exponent.astype(dtypes.arithmetic(base.dtype))
    return ops.power(base, exponent).astype(base.dtype)


@converts("Clip")
def _clip(site: Site, *, min: float | None = None, max: float | None = None) -> Any:
    return ops.clip(site[0], site[1] if min is None else min, site[2] if max is None else max)


@converts("Gelu")
def _gelu(site: Site, *, approximate: str = "none") -> Any:
    return ops.gelu(site[0], approximate=approximate)


@converts("LeakyRelu")
def _leaky_relu(site: Site, *, alpha: float = 0.01) -> Any:
    return ops.leaky_relu(site[0], negative_slope=alpha)


@private_op
def _rectified(x: te.Tensor, slope: te.Tensor) -> te.Tensor:
    return elementwise(leaky, x, slope)


@converts("PRelu")
def _prelu(site: Site) -> Any:
    """Its slope is broadcast from the last axis, where that of `ops.prelu` follows the channels."""
    return _rectified(site[0], site[1])


@converts("Elu")
def _elu(site: Site, *, alpha: float = 1.0) -> Any:
    return ops.elu(site[0], alpha=alpha)


def hard_sigmoid(x: Any, alpha: float, beta: float) -> Any:
    """As PyTorch's, and unlike `clip`, it has no slope at its corners."""
    return ops.hardtanh(x * alpha + beta, min_val=0, max_val=1)


@converts("HardSigmoid")
def _hard_sigmoid(site: Site, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return hard_sigmoid(site[0], alpha, beta)


@converts("Mod")
def _mod(site: Site, *, fmod: int = 0) -> Any:
    return (ops.fmod if fmod else ops.remainder)(site[0], site[1])


@converts("Erf")
def _erf(site: Site) -> Any:
    """Before opset 13 it also takes integers, and keeps their type."""
    return as_type(ops.erf(site[0]), site[0].dtype)


@converts("Mean")
def _mean(site: Site) -> Any:
    return ops.mergeavg(*site.inputs)


@converts("Celu")
def _celu(site: Site, *, alpha: float = 1.0) -> Any:
    return ops.celu(site[0], alpha=alpha)


@converts("Selu")
def _selu(
    site: Site, *, alpha: float = 1.67326319217681885, gamma: float = 1.05070102214813232
) -> Any:
    return as_type(ops.elu(widened(site[0]), alpha=alpha) * gamma, site[0].dtype)


@converts("Swish")
def _swish(site: Site, *, alpha: float = 1.0) -> Any:
    x = widened(site[0])
    return as_type(ops.silu(x) if alpha == 1 else x * ops.sigmoid(x * alpha), site[0].dtype)


@converts("Shrink")
def _shrink(site: Site, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    """The function body would round both attributes to the type of an integer input."""
    x = widened(site[0])
    shrunk = ops.where(x < -lambd, x + bias, ops.where(x > lambd, x - bias, 0))
    return as_type(shrunk, site[0].dtype)


@converts("BitShift")
def _bit_shift(site: Site, *, direction: str) -> Any:
    if direction not in ("LEFT", "RIGHT"):
        raise BadValue(f"direction must be LEFT or RIGHT, not {direction!r}")
    return (ops.left_shift if direction == "LEFT" else ops.right_shift)(site[0], site[1])


@converts("IsNaN", takes=(Narrow,))
def _is_nan(site: Site) -> Any:
    return ops.isnan(numbers(site[0]))


@converts("IsInf", takes=(Narrow,))
def _is_inf(site: Site, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    x = numbers(site[0])
    return ops.isinf(x) & ops.where(x < 0, bool(detect_negative), bool(detect_positive))
