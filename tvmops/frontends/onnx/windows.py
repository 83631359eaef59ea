"""Converters for convolutions and pools."""

from typing import Any

from tvmops import ops
from tvmops.core.errors import BadValue, Unsupported
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.ops.windows import padding_pairs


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
