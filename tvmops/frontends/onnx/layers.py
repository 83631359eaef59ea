"""Converters for products, windows, reductions and normalisation."""

import functools
import math
from typing import Any

import numpy as np

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.errors import BadValue, Unsupported
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.graph.graph import constant
from tvmops.ops.arguments import many_axes, one_axis
from tvmops.ops.windows import padding_pairs


@converts("MatMul")
def _matmul(site: Site) -> Any:
    return ops.matmul(site[0], site[1])


@converts("Gemm")
def _gemm(
    site: Site, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Any:
    if not site[0].ndim == site[1].ndim == 2:
        raise BadValue(f"it multiplies matrices, not {site[0].spec} and {site[1].spec}")
    a, b, c = site[0].T if transA else site[0], site[1], site[2]
    if (
        transB
        and alpha == beta == 1
        and c is not None
        and c.shape == b.shape[:1]
        and c.dtype in dtypes.FLOATS
    ):
        return ops.linear(a, b, c)
    result = a @ (b.T if transB else b)
    result = result if alpha == 1 else result * alpha
    if c is not None and beta != 0:
        result = result + (c if beta == 1 else c * beta)
    return result.astype(a.dtype)


@converts("Einsum")
def _einsum(site: Site, *, equation: str) -> Any:
    return ops.einsum(*site.inputs, equation=equation)


def _of_rank(x: Any, *choices: Any) -> Any:
    """Of the operators for one, two and three spatial axes, the one for `x`."""
    if not 3 <= x.ndim <= 5:
        raise Unsupported(f"windows have 1 to 3 axes, but its input has shape {x.shape}")
    return choices[x.ndim - 3]


def _window(
    x: Any, kernel: Any, strides: Any, dilations: Any, pads: Any, auto_pad: str
) -> dict[str, Any]:
    rank = x.ndim - 2
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads if pads and auto_pad == "NOTSET" else (0,) * 2 * rank
    padding = tuple(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
        padding = padding_pairs("same", x.shape[2:], spans, strides)
        padding = padding if auto_pad == "SAME_UPPER" else tuple((b, a) for a, b in padding)
    elif auto_pad not in ("NOTSET", "VALID"):
        raise BadValue(f"auto_pad {auto_pad!r} is not one of ONNX's")
    return {"stride": strides, "dilation": dilations, "padding": padding}


@converts("Conv")
def _conv(
    site: Site,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    op = _of_rank(site[0], ops.conv1d, ops.conv2d, ops.conv3d)
    window = _window(site[0], _kernel(site[1], kernel_shape), strides, dilations, pads, auto_pad)
    return op(site[0], site[1], site[2], groups=group, **window)


@converts("ConvTranspose")
def _conv_transpose(
    site: Site,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = 0,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    if auto_pad.startswith("SAME"):
        raise Unsupported(f"auto_pad {auto_pad} is not supported; give pads")
    op = _of_rank(site[0], ops.conv_transpose1d, ops.conv_transpose2d, ops.conv_transpose3d)
    window = _window(site[0], _kernel(site[1], kernel_shape), strides, dilations, pads, auto_pad)
    return op(site[0], site[1], site[2], groups=group, output_padding=output_padding, **window)


def _kernel(weight: Any, kernel_shape: Any) -> Any:
    if kernel_shape not in (None, kernel := weight.shape[2:]):
        raise BadValue(f"kernel_shape {kernel_shape} is not that of the weight, {kernel}")
    return kernel


@converts("MaxPool")
def _max_pool(
    site: Site,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
) -> Any:
    """`storage_order` concerns only the indices, an output that is refused."""
    op = _of_rank(site[0], ops.max_pool1d, ops.max_pool2d, ops.max_pool3d)
    window = _window(site[0], kernel_shape, strides, dilations, pads, auto_pad)
    return op(site[0], kernel_size=kernel_shape, ceil_mode=bool(ceil_mode), **window)


@converts("AveragePool")
def _average_pool(
    site: Site,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    op = _of_rank(site[0], ops.avg_pool1d, ops.avg_pool2d, ops.avg_pool3d)
    window = _window(site[0], kernel_shape, strides, dilations, pads, auto_pad)
    modes = {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
    return op(site[0], kernel_size=kernel_shape, **modes, **window)


@converts("GlobalAveragePool")
def _global_average_pool(site: Site) -> Any:
    return site[0].mean(axis=tuple(range(2, site[0].ndim)), keepdims=True)


@converts("GlobalMaxPool")
def _global_max_pool(site: Site) -> Any:
    return ops.global_max_pool(site[0])


@converts("CumSum")
def _cumulative_sum(site: Site, *, exclusive: int = 0, reverse: int = 0) -> Any:
    (axis,) = site.integers(1, "axis") or ()
    axis = one_axis(axis, site[0].ndim)
    x = ops.flip(site[0], axis=axis) if reverse else site[0]
    if exclusive:
        shifted = ops.pad(x, pad_width=tuple((int(n == axis), 0) for n in range(x.ndim)))
        x = ops.slice(shifted, starts=(0,), stops=(-1,), axes=(axis,))
    totals = ops.cumsum(x, axis=axis).astype(x.dtype)
    return ops.flip(totals, axis=axis) if reverse else totals


def _euclidean_norm(x: Any, *, axis: Any, keepdims: bool) -> Any:
    x = x.astype(dtypes.arithmetic(x.dtype) if x.dtype in dtypes.FLOATS else "float64")
    return ops.sqrt((x * x).sum(axis, keepdims))


def _reduce(
    op: Any, site: Site, *, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    x, given = site[0], site.integers(1, "axes", axes)
    if not given and noop_with_empty_axes:
        return ops.abs(x) if op is _euclidean_norm else x
    chosen = many_axes(given or None, x.ndim)
    if op in (ops.max, ops.min) and not math.prod(x.shape[n] for n in chosen):
        identity = np.array(dtypes.extremes(x.dtype)[op is ops.min], dtypes.NUMPY[x.dtype])
        return ops.broadcast_to(constant(identity), shape=x.sum(chosen, bool(keepdims)).shape)
    return op(x, axis=chosen, keepdims=bool(keepdims)).astype(x.dtype)


def _arg(
    op: Any, site: Site, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Any:
    x = ops.flip(site[0], axis=axis) if select_last_index else site[0]
    found = op(x, axis=axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


for _name, _op in {"Mean": ops.mean, "Sum": ops.sum, "Max": ops.max, "Min": ops.min}.items():
    converts(f"Reduce{_name}")(functools.partial(_reduce, _op))
converts("ReduceProd")(functools.partial(_reduce, ops.prod))
converts("ReduceL2")(functools.partial(_reduce, _euclidean_norm))
converts("ArgMax")(functools.partial(_arg, ops.argmax))
converts("ArgMin")(functools.partial(_arg, ops.argmin))


def _softmax(op: Any, site: Site, *, axis: int | None = None) -> Any:
    x = site[0]
    if site.opset >= 13:
        return op(x, axis=-1 if axis is None else axis)
    # Older opsets normalise over all axes from `axis` on.
    first = one_axis(1 if axis is None else axis, x.ndim)
    return op(x.reshape(*x.shape[:first], math.prod(x.shape[first:]))).reshape(x.shape)


converts("Softmax")(functools.partial(_softmax, ops.softmax))
converts("LogSoftmax")(functools.partial(_softmax, ops.log_softmax))


@converts("InstanceNormalization")
def _instance_normalization(site: Site, *, epsilon: float = 1e-5) -> Any:
    return ops.instance_norm(site[0], site[1], site[2], eps=epsilon)


@converts("RMSNormalization")
def _rms_normalization(
    site: Site, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    shape = site[0].shape[one_axis(axis, site[0].ndim) :]
    return (
        ops.rms_norm(site[0], normalized_shape=shape, eps=epsilon).astype(site[1].dtype) * site[1]
    )


@converts("LayerNormalization")
def _layer_normalization(
    site: Site, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    """Half types are normalised in float32 anyway, which is what `stash_type` asks for."""
    x = site[0]
    result = (
        ops.layer_norm(x, normalized_shape=x.shape[one_axis(axis, x.ndim) :], eps=epsilon) * site[1]
    )
    return result if site[2] is None else result + site[2]


@converts("BatchNormalization")
def _batch_normalization(
    site: Site,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Any:
    # Before opset 14, a node says that it trains by having more outputs.
    if training_mode or site.outputs > 1 or not spatial:
        raise Unsupported("only inference with one statistic for each channel is supported")
    wide = dtypes.promote(*(value.dtype for value in site.inputs if value is not None))
    x, scale, bias, mean, variance = (
        v if v.dtype == wide else v.astype(wide) for v in map(site.__getitem__, range(5))
    )
    result = ops.batch_norm(x, mean, variance, scale, bias, eps=epsilon)
    return result if wide == site[0].dtype else result.astype(site[0].dtype)
