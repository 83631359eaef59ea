"""Converters for elementwise operators."""

import functools
from typing import Any

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.errors import Unsupported
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.reading import element_type

_DIRECT = {
    "Abs": ops.abs, "Add": ops.add, "And": ops.bitwise_and, "Equal": ops.equal, "Erf": ops.erf,
    "Exp": ops.exp, "Greater": ops.greater, "GreaterOrEqual": ops.greater_equal, "Less": ops.less,
    "LessOrEqual": ops.less_equal, "Log": ops.log, "Mul": ops.multiply, "Neg": ops.negative,
    "Not": ops.invert, "Or": ops.bitwise_or, "Relu": ops.relu, "Round": ops.round,
    "Sigmoid": ops.sigmoid, "Sign": ops.sign, "Sqrt": ops.sqrt, "Sub": ops.subtract,
    "Tanh": ops.tanh, "Where": ops.where, "Xor": ops.bitwise_xor,
    "Ceil": ops.ceil, "Cos": ops.cos, "Floor": ops.floor, "HardSwish": ops.hardswish,
    "IsNaN": ops.isnan, "Mish": ops.mish, "Reciprocal": ops.reciprocal, "Sin": ops.sin,
    "Softplus": ops.softplus,
}  # fmt: skip

for _name, _op in _DIRECT.items():
    converts(_name)(functools.partial(lambda op, site: op(*site.inputs), _op))
for _name, _op in {"Max": ops.maximum, "Min": ops.minimum, "Sum": ops.add}.items():
    converts(_name)(functools.partial(lambda op, site: functools.reduce(op, site.inputs), _op))


@converts("Dropout")
def _dropout(site: Site, *, ratio: float = 0.5, seed: int = 0) -> Any:
    if site.known(2, "training mode"):
        raise Unsupported("training mode is not supported")
    return site[0]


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


@converts("PRelu")
def _prelu(site: Site) -> Any:
    """Its slope is broadcast from the last axis, where that of `ops.prelu` follows the channels."""
    return ops.where(site[0] < 0, site[0] * site[1], site[0])


@converts("Elu")
def _elu(site: Site, *, alpha: float = 1.0) -> Any:
    return ops.elu(site[0], alpha=alpha)


@converts("HardSigmoid")
def _hard_sigmoid(site: Site, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return ops.clip(site[0] * alpha + beta, 0, 1)


@converts("Mod")
def _mod(site: Site, *, fmod: int = 0) -> Any:
    return (ops.fmod if fmod else ops.remainder)(site[0], site[1])


@converts("Cast")
def _cast(site: Site, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    """The other two attributes concern only 8-bit floats, which are refused."""
    return site[0].astype(element_type(to))


@converts("CastLike")
def _cast_like(site: Site, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return site[0].astype(site[1].dtype)
