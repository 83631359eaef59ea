"""Converters that sample an image on a grid: GridSample, AffineGrid and DeformConv."""

import math
from typing import Any

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import below, maximum
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.interpolation import Taps, blend, neighbours
from tvmops.frontends.onnx.operators.operands import (
    as_type,
    counting,
    require_choice,
    require_shape,
    widened,
)
from tvmops.frontends.onnx.operators.windows import kernel_of, tap_positions, window_over

_MODES = ("nearest", "linear", "cubic", "bilinear", "bicubic")
_MARGIN = 3
"""No filter reaches the image from this far outside it."""


@converts("GridSample")
def _grid_sample(
    site: Site, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Any:
    require_choice("mode", mode, _MODES)
    require_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    x, sizes = site[0], site[0].shape[2:]
    if not sizes or not all(assume(1, "<=", size) for size in sizes):
        raise BadValue(f"X must have a batch axis, channels and pixels, not shape {x.shape}")
    require_shape("grid", site[1], (x.shape[0], *[None] * len(sizes), len(sizes)))
    grid, mode = widened(site[1]), mode.removeprefix("bi")
    # The grid names the last axis first.
    taps = [
        _grid_taps(grid[..., -1 - n], size, mode, padding_mode, bool(align_corners))
        for n, size in enumerate(sizes)
    ]
    if mode == "nearest":  # integers are copied exactly
        dtype = "uint8" if x.dtype == "bool" else dtypes.arithmetic(x.dtype)
    else:
        dtype = dtypes.arithmetic(x.dtype) if x.dtype in dtypes.FLOATS else "float64"
    taps = [(pixels, as_type(weights, dtype)) for pixels, weights in taps]
    return as_type(blend(as_type(x, dtype), counting(x.shape[0]), taps), x.dtype)


def _grid_taps(grid: Any, size: int, mode: str, padding: str, align_corners: bool) -> Taps:
    def padded(places: Any) -> Any:
        if padding == "zeros":
            return ops.clip(places, -_MARGIN, size + _MARGIN)
        low, span = (0, int(size) - 1) if align_corners else (-0.5, int(size))
        if padding == "reflection" and span:
            phase = abs(places - low) % (2 * span)
            places = ops.where(phase > span, 2 * span - phase, phase) + low
        return ops.hardtanh(places, min_val=0, max_val=size - 1)  # no slope at the edge itself

    positions = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    if mode == "nearest":
        pixels = ops.round(padded(positions))[None]
        return pixels, ops.ones_like(pixels)
    if mode == "linear" or padding == "zeros":
        return neighbours(padded(positions), mode)
    # A cubic filter reaches past the edge from inside, so the padding applies to each tap.
    if padding == "border":
        positions = ops.clip(positions, -_MARGIN, size + _MARGIN)
    pixels, weights = neighbours(positions, mode)
    return padded(pixels), weights


@converts("AffineGrid")
def _affine_grid(site: Site, *, align_corners: int = 0) -> Any:
    shape, theta = site.sizes(1, "size") or (), widened(site[0])
    if len(shape) not in (4, 5) or any(below(size, 0) for size in shape):
        raise BadValue(f"size must be the shape of a batch of images or volumes, not {shape}")
    rank = len(shape) - 2
    require_shape("theta", theta, (shape[0], rank, rank + 1))
    theta = theta.reshape(shape[0], *[1] * rank, rank, rank + 1)
    grid = theta[..., rank]
    for n, size in enumerate(reversed(shape[2:])):
        centred = counting(size, theta.dtype) * 2 - (size - 1)
        line = centred / (maximum(1, size - 1) if align_corners else size)
        grid = grid + theta[..., n] * line.reshape(size, *[1] * (n + 1))
    return as_type(grid, site[0].dtype)


@converts("DeformConv")
def _deformable_convolution(
    site: Site,
    *,
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    offset_group: int = 1,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    """Samples what each tap of each window sees, and multiplies those columns by the filters."""
    x, weight = widened(site[0]), widened(site[1])
    window = window_over(x.shape[2:], kernel_of(weight, kernel_shape), strides, dilations, pads)
    (batch, channels, *sizes), filters, taps = x.shape, len(weight), math.prod(window.kernel)
    if (
        min(group, offset_group) < 1
        or channels % group
        or filters % group
        or channels % offset_group
    ):
        raise BadValue(
            f"group={group} and offset_group={offset_group} do not suit {channels} channels "
            f"and {filters} filters"
        )
    require_shape("W", weight, (filters, channels // group, *window.kernel))
    require_shape("offset", site[2], (batch, offset_group * taps * len(sizes), *window.outputs))
    require_shape("B", site[3], (filters,))
    require_shape("mask", site[4], (batch, offset_group * taps, *window.outputs))
    items, places = batch * offset_group, math.prod(window.outputs)
    offsets = widened(site[2]).reshape(items, taps, len(sizes), places)
    positions = [
        ops.clip(offsets[:, :, n] + regular.astype(x.dtype), -_MARGIN, size + _MARGIN)
        for n, (regular, size) in enumerate(zip(tap_positions(window), sizes))
    ]
    images = x.reshape(items, channels // offset_group, *sizes)
    columns = blend(images, counting(items), [neighbours(p, "linear") for p in positions])
    if site[4] is not None:
        columns = columns * widened(site[4]).reshape(items, 1, taps, places)
    depth = channels // group * taps
    y = weight.reshape(group, filters // group, depth) @ columns.reshape(
        batch, group, depth, places
    )
    y = y.reshape(batch, filters, places)
    y = y if site[3] is None else y + widened(site[3])[:, None]
    return as_type(y.reshape(batch, filters, *window.outputs), site[0].dtype)
