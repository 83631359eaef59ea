"""Converters for ONNX Runtime's fused layers. They are taken apart, for the compiler to fuse."""

import math
from typing import Any

from tvmops import ops
from tvmops.core.dims.conditions import assume
from tvmops.core.errors import BadValue, Unsupported
from tvmops.frontends.onnx.converters import Site
from tvmops.frontends.onnx.operators.elementwise import hard_sigmoid
from tvmops.frontends.onnx.operators.microsoft.domain import fused, rounded_once, standard
from tvmops.frontends.onnx.operators.operands import as_type, counting, widened
from tvmops.ops.arguments import one_axis

_ACTIVATIONS: dict[str, Any] = {
    "": lambda x: x,
    "Clip": lambda x, least, most: ops.clip(x, least, most),
    "Elu": lambda x, alpha=1.0: ops.elu(x, alpha=alpha),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: hard_sigmoid(x, alpha, beta),
    "HardSwish": lambda x, alpha=1 / 6, beta=0.5: x * hard_sigmoid(x, alpha, beta),
    "LeakyRelu": lambda x, alpha=0.01: ops.leaky_relu(x, negative_slope=alpha),
    "ParametricSoftplus": lambda x, alpha, beta: alpha * ops.softplus(x * beta),
    "Relu": ops.relu,
    "ScaledTanh": lambda x, alpha, beta: alpha * ops.tanh(x * beta),
    "Selu": lambda x, alpha, gamma: gamma * ops.elu(x, alpha=alpha),
    "Sigmoid": ops.sigmoid,
    "Softplus": ops.softplus,
    "Softsign": ops.softsign,
    "Tanh": ops.tanh,
    "ThresholdedRelu": lambda x, alpha=1.0: ops.where(x > alpha, x, 0),
}


def _activation(name: str) -> Any:
    if name not in _ACTIVATIONS:
        raise Unsupported(f"the activation {name!r} is not supported")
    return _ACTIVATIONS[name]


def _plus(x: Any, *others: Any) -> Any:
    """The sum of those that are given, in float32 if they are halves."""
    return sum((widened(other) for other in others if other is not None), start=widened(x))


@fused("FusedConv", inputs=(2, 4))
@rounded_once
def _fused_conv(
    site: Site,
    *,
    activation: str = "",
    activation_params: Any = (),
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    window = {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": strides}
    result = standard(
        site, "Conv", *site.inputs[:3], group=group, kernel_shape=kernel_shape, **window
    )
    return _activation(activation)(_plus(result, site[3]), *activation_params)


@fused("FusedGemm", inputs=(2, 3))
@rounded_once
def _fused_gemm(
    site: Site,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Any:
    result = standard(
        site, "Gemm", *site.inputs, alpha=alpha, beta=beta, transA=transA, transB=transB
    )
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activation(activation)(result, **{k: v for k, v in given.items() if v is not None})


@fused("FusedMatMul", "TransposeMatMul", inputs=(2, 2))
@rounded_once
def _fused_matmul(
    site: Site,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    def turned(x: Any, batch: int, matrix: int) -> Any:
        x = ops.moveaxis(x, source=0, destination=-2) if batch else x
        return ops.swapaxes(x, axis1=-2, axis2=-1) if matrix and x.ndim > 1 else x

    result = turned(site[0], transBatchA, transA) @ turned(site[1], transBatchB, transB)
    return result if alpha == 1 else result * alpha


@fused("Gelu", inputs=(1, 1))
def _gelu(site: Site) -> Any:
    return ops.gelu(site[0])


@fused("BiasGelu", inputs=(2, 2))
@rounded_once
def _bias_gelu(site: Site) -> Any:
    return ops.gelu(site[0] + site[1])


@fused("FastGelu", inputs=(1, 2))
@rounded_once
def _fast_gelu(site: Site) -> Any:
    return ops.gelu(_plus(site[0], site[1]), approximate="tanh")


@fused("QuickGelu", inputs=(1, 1))
@rounded_once
def _quick_gelu(site: Site, *, alpha: float = 1.702) -> Any:
    return ops.silu(site[0]) if alpha == 1 else site[0] * ops.sigmoid(site[0] * alpha)


@fused("BiasSoftmax", inputs=(2, 2))
@rounded_once
def _bias_softmax(site: Site, *, is_inner_broadcast: int, axis: int = 1) -> Any:
    """Each row of the bias serves neighbouring rows of the data, or else the bias is tiled."""
    x, bias = site[0], site[1]
    width = math.prod(x.shape[one_axis(axis, x.ndim) :])
    if not x.size:
        return x
    rows = bias.size // width
    shape = (rows, -1, width) if is_inner_broadcast else (-1, rows, width)
    bias = bias.reshape([1 if size == -1 else size for size in shape])
    return ops.softmax(x.reshape(shape) + bias).reshape(x.shape)


def _inverse_deviation(x: Any, axes: Any, epsilon: float) -> Any:
    return ops.rsqrt((x * x).mean(axes, keepdims=True) + epsilon)


@fused("SimplifiedLayerNormalization", inputs=(2, 2), domain="")
def _simplified_layer_normalization(
    site: Site, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    """ONNX Runtime writes it in ONNX's own domain. It is RMSNormalization by an older name."""
    x, first = widened(site[0]), one_axis(axis, site[0].ndim)
    result = ops.rms_norm(x, normalized_shape=x.shape[first:], eps=epsilon) * widened(site[1])
    inverse = _inverse_deviation(x, tuple(range(first, x.ndim)), epsilon)
    return as_type(result, site[1].dtype), inverse


@fused("SkipLayerNormalization", inputs=(3, 5))
def _skip_layer_normalization(site: Site, *, epsilon: float = 1e-12) -> Any:
    # With the bias first, the sum is the epilogue of the product that made the input.
    total, dtype = _plus(site[0], site[4], site[1]), site[0].dtype
    mean = total.mean(-1, keepdims=True)
    result = _plus(ops.layer_norm(total, eps=epsilon) * widened(site[2]), site[3])
    inverse = _inverse_deviation(total - mean, -1, epsilon)
    return as_type(result, dtype), mean, inverse, as_type(total, dtype)


@fused("SkipSimplifiedLayerNormalization", inputs=(3, 4))
def _skip_simplified_layer_normalization(site: Site, *, epsilon: float = 1e-12) -> Any:
    total, dtype = _plus(site[0], site[3], site[1]), site[0].dtype
    inverse = _inverse_deviation(total, -1, epsilon)
    result = ops.rms_norm(total, eps=epsilon) * widened(site[2])
    return as_type(result, dtype), ops.zeros_like(inverse), inverse, as_type(total, dtype)


@fused("EmbedLayerNormalization", inputs=(7, 9))
def _embed_layer_normalization(
    site: Site, *, epsilon: float = 1e-12, mask_index_type: int = 1
) -> Any:
    """`mask_index_type` says only whether the second output is used."""
    tokens, segments, words, places, kinds, gain, shift, mask, order = map(
        site.__getitem__, range(9)
    )
    if tokens.ndim != 2 or (order is None and not assume(tokens.shape[1], "<=", len(places))):
        raise BadValue(f"tokens of shape {tokens.shape} do not suit {len(places)} positions")
    order = counting(tokens.shape[1]) if order is None else order
    kind = None if segments is None else ops.take(kinds, segments, axis=0)
    total = _plus(ops.take(words, tokens, axis=0), ops.take(places, order, axis=0), kind)
    lengths = (ops.zeros_like(tokens) if mask is None else mask == 1).sum(1).astype("int32")
    result = _plus(ops.layer_norm(total, eps=epsilon) * widened(gain), shift)
    return as_type(result, words.dtype), lengths, as_type(total, words.dtype)
