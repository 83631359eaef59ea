"""Converters for convolutions and Col2Im, and how ONNX describes a sliding window."""

import math
from typing import Any

from tvmops import ops
from tvmops.core.dims.conditions import assume, same_shape
from tvmops.core.dims.size import maximum
from tvmops.core.errors import BadValue, Unsupported
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.operands import counting, filled, require_shape
from tvmops.frontends.onnx.operators.padding import padded
from tvmops.ops.arguments import per_axis
from tvmops.ops.windows import Sliding, padding_pairs, sliding


def of_rank(x: Any, *choices: Any) -> Any:
    """Of the operators for one, two and three spatial axes, the one for `x`."""
    if not 3 <= x.ndim <= 5:
        raise Unsupported(f"windows have 1 to 3 axes, but its input has shape {x.shape}")
    return choices[x.ndim - 3]


def window_options(
    sizes: Any, kernel: Any, strides: Any, dilations: Any, pads: Any, auto_pad: str
) -> dict[str, Any]:
    rank, auto_pad = len(sizes), auto_pad or "NOTSET"
    for name, given in ("kernel_shape", kernel), ("strides", strides), ("dilations", dilations):
        if given and len(given) != rank:
            raise BadValue(f"{name} {tuple(given)} must have one entry for each of {rank} axes")
    strides, dilations = strides or (1,) * rank, dilations or (1,) * rank
    pads = pads if pads and auto_pad == "NOTSET" else (0,) * 2 * rank
    padding = tuple(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
        padding = padding_pairs("same", sizes, spans, strides)
        padding = padding if auto_pad == "SAME_UPPER" else tuple((b, a) for a, b in padding)
    elif auto_pad not in ("NOTSET", "VALID"):
        raise BadValue(f"auto_pad {auto_pad!r} is not one of ONNX's")
    return {"stride": strides, "dilation": dilations, "padding": padding}


def window_over(
    sizes: Any,
    kernel: Any,
    strides: Any,
    dilations: Any,
    pads: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Sliding:
    options = window_options(sizes, kernel, strides, dilations, pads, auto_pad)
    return sliding(sizes, kernel, ceil_mode=bool(ceil_mode), **options)


def kernel_of(weight: Any, kernel_shape: Any) -> Any:
    kernel = weight.shape[2:]
    if kernel_shape is not None and not same_shape(kernel_shape, kernel):
        raise BadValue(f"kernel_shape {kernel_shape} is not that of the weight, {kernel}")
    return kernel


def tap_positions(window: Sliding) -> list[Any]:
    """For each axis, a table of where each tap falls in each window, with a row for each tap."""

    def coordinates(shape: tuple[int, ...]) -> list[Any]:
        flat = counting(math.prod(shape))
        return [flat // math.prod(shape[n + 1 :]) % size for n, size in enumerate(shape)]

    taps = [tap[:, None] for tap in coordinates(window.kernel)]
    return window.positions(coordinates(window.outputs), taps)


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
    op = of_rank(site[0], ops.conv1d, ops.conv2d, ops.conv3d)
    kernel = kernel_of(site[1], kernel_shape)
    window = window_options(site[0].shape[2:], kernel, strides, dilations, pads, auto_pad)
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
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    x, weight, bias = site[0], site[1], site[2]
    op = of_rank(x, ops.conv_transpose1d, ops.conv_transpose2d, ops.conv_transpose3d)
    sizes, kernel = x.shape[2:], kernel_of(weight, kernel_shape)
    window = window_options(sizes, kernel, strides, dilations, pads, auto_pad)
    extras = per_axis("output_padding", output_padding or 0, len(sizes), least=0)
    if not output_shape and not auto_pad.startswith("SAME"):
        return op(x, weight, bias, groups=group, output_padding=extras, **window)

    steps, gaps = window["stride"], window["dilation"]
    wanted = output_shape[-len(sizes) :] if output_shape else [n * s for n, s in zip(sizes, steps)]
    crops, shortfalls = [], []
    for n, k, step, gap, extra, count in zip(
        sizes, kernel, steps, gaps, extras, wanted, strict=True
    ):
        spare = (n - 1) * step + (k - 1) * gap + 1 + extra - count
        crop = maximum(0, spare)
        pair = crop // 2, crop - crop // 2
        crops.append(pair if auto_pad == "SAME_UPPER" else pair[::-1])
        shortfalls.append((0, crop - spare))
    window |= {"padding": tuple(crops), "groups": group, "output_padding": extras}
    if not any(after for _, after in shortfalls):
        return op(x, weight, bias, **window)
    # No input reaches the end of so long an output, which then holds only the bias.
    y = padded(op(x, weight, **window), [(0, 0), (0, 0), *shortfalls])
    require_shape("B", bias, y.shape[1:2])
    return y if bias is None else y + bias.reshape(-1, *[1] * len(sizes))


@converts("Col2Im")
def _columns_to_image(
    site: Site, *, dilations: Any = None, pads: Any = None, strides: Any = None
) -> Any:
    x, sizes = site[0], site.sizes(1, "image shape") or ()
    window = window_over(sizes, site.integers(2, "block shape"), strides, dilations, pads)
    taps, blocks = math.prod(window.kernel), math.prod(window.outputs)
    require_shape("its input", x, (None, None, blocks))
    if not assume(x.shape[1] % taps, "==", 0):
        raise BadValue(f"axis 1 of {x.spec} does not hold whole blocks of {taps} elements")
    leading, targets, extents = (x.shape[0], x.shape[1] // taps), filled((), "int64"), []
    for positions, size, (before, after) in zip(tap_positions(window), sizes, window.pads):
        extents.append(before + size + after)
        targets = targets * extents[-1] + positions + before
    blank = filled((*leading, math.prod(extents)), x.dtype)
    columns = x.reshape(*leading, taps * blocks)
    image = ops.index_add(blank, targets.reshape(-1), columns, axis=2)
    crops = [(-before, -after) for before, after in window.pads]
    return padded(image.reshape(*leading, *extents), [(0, 0), (0, 0), *crops])
