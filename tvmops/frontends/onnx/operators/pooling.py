"""Converters for pools, and for MaxUnpool."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from tvmops import ops
from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import is_open, maximum
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.operands import (
    as_type,
    filled,
    private_op,
    require_choice,
    require_shape,
    widened,
    within,
)
from tvmops.frontends.onnx.operators.reductions import root
from tvmops.frontends.onnx.operators.windows import of_rank, window_options, window_over
from tvmops.ops.arguments import literal, shape_of
from tvmops.ops.windows import Sliding, sliding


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
    require_choice("storage_order", storage_order, (0, 1))
    op = of_rank(site[0], ops.max_pool1d, ops.max_pool2d, ops.max_pool3d)
    window = window_options(site[0].shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    y = op(site[0], kernel_size=kernel_shape, ceil_mode=bool(ceil_mode), **window)
    if not site.wants(1):
        return y
    geometry = sliding(site[0].shape[2:], kernel_shape, ceil_mode=bool(ceil_mode), **window)
    return y, _maxima(
        site[0], y, geometry=dataclasses.astuple(geometry), by_columns=bool(storage_order)
    )


def _find_maxima(x: te.Tensor, pooled: te.Tensor, *, geometry: Any, by_columns: bool) -> te.Tensor:
    """Where in the flattened x each window first has its maximum, or -1 if it is all padding."""
    window = Sliding(*geometry)
    taps, sizes, plane = window.taps(), window.sizes, math.prod(window.sizes)
    by_rows = [math.prod(sizes[n + 1 :]) for n in range(len(sizes))]
    nowhere = literal("plane", plane, "int64")

    def first(*i: Any) -> Any:
        positions = window.positions(i[2:], taps)
        seen = x(*i[:2], *positions)
        flat = sum(p.astype("int64") * stride for p, stride in zip(positions, by_rows))
        found = tirx.Select(te.any(tirx.EQ(seen, pooled(*i)), tirx.NE(seen, seen)), flat, nowhere)
        inside = te.all(*(test for p, n in zip(positions, sizes) for test in (p >= 0, p < n)))
        return te.min(te.if_then_else(inside, found, nowhere), axis=taps)

    firsts = te.compute(shape_of(pooled), first)

    def index(*i: Any) -> Any:
        place = firsts(*i)
        if by_columns:
            place = sum(
                place // by_rows[n] % size * math.prod(sizes[:n]) for n, size in enumerate(sizes)
            )
        start = (i[0].astype("int64") * shape_of(x)[1] + i[1]) * plane
        return tirx.Select(firsts(*i) < nowhere, start + place, tirx.const(-1, "int64"))

    return te.compute(shape_of(pooled), index)


_maxima = private_op(_find_maxima)


@converts("MaxUnpool")
def _max_unpool(site: Site, *, kernel_shape: Any, pads: Any = None, strides: Any = None) -> Any:
    x, shape = site[0], site.sizes(2, "output shape")
    require_shape("I", site[1], x.shape)
    if shape is None:
        window = window_options(x.shape[2:], kernel_shape, strides, None, pads, "NOTSET")
        parts = zip(x.shape[2:], kernel_shape, window["stride"], window["padding"], strict=True)
        shape = (*x.shape[:2], *((n - 1) * step + k - sum(pair) for n, k, step, pair in parts))
    if len(shape) != x.ndim or not all(assume(0, "<=", size) for size in shape):
        raise BadValue(f"it cannot unpool {x.spec} to shape {shape}")
    blank = filled((math.prod(shape),), x.dtype)
    places = within(site[1].reshape(-1), size=blank.size)
    return ops.scatter(blank, places, x.reshape(-1), axis=0).reshape(shape)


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
    op = of_rank(site[0], ops.avg_pool1d, ops.avg_pool2d, ops.avg_pool3d)
    window = window_options(site[0].shape[2:], kernel_shape, strides, dilations, pads, auto_pad)
    if ceil_mode and count_include_pad and max(window["dilation"]) > 1:
        # ONNX's text leaves open whether what the last window overhangs counts as padding. Its
        # tests, which have only dilated windows that do, say yes. PyTorch has no such windows, and
        # the plain ones that it exports need a no.
        sizes = site[0].shape[2:]
        return whole_averages(site[0], sliding(sizes, kernel_shape, ceil_mode=True, **window))
    modes = {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
    return op(site[0], kernel_size=kernel_shape, **modes, **window)


def whole_averages(x: Any, window: Sliding) -> Any:
    """Each window's sum over the count of all its taps, even those past the padding."""
    op = of_rank(x, ops.avg_pool1d, ops.avg_pool2d, ops.avg_pool3d)
    reach = window.positions([n - 1 for n in window.outputs], [k - 1 for k in window.kernel])
    ends = zip(window.pads, reach, window.sizes)
    padding = tuple((before, maximum(0, last + 1 - size)) for (before, _), last, size in ends)
    return op(
        x,
        kernel_size=window.kernel,
        stride=window.strides,
        dilation=window.dilations,
        padding=padding,
    )


@converts("GlobalAveragePool")
def _global_average_pool(site: Site) -> Any:
    return site[0].mean(axis=tuple(range(2, site[0].ndim)), keepdims=True)


@converts("GlobalMaxPool")
def _global_max_pool(site: Site) -> Any:
    """As one window, so that the first of equals takes the gradient, as in MaxPool."""
    x, pooled = site[0], ops.global_max_pool(site[0])
    if is_open(pixels := math.prod(x.shape[2:])):
        return pooled
    return ops.max_pool1d(x.reshape(*x.shape[:2], pixels), kernel_size=pixels).reshape(pooled.shape)


@converts("LpPool")
def _lp_pool(
    site: Site,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    p: int = 2,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    x = widened(site[0])
    w = window_over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    norms = _norm(x, p, lambda powers: whole_averages(powers, w) * math.prod(w.kernel))
    return as_type(norms, site[0].dtype)


@converts("GlobalLpPool")
def _global_lp_pool(site: Site, *, p: int = 2) -> Any:
    x, axes = widened(site[0]), tuple(range(2, site[0].ndim))
    if not x.size:
        return site[0].sum(axes, True)
    # Dividing by the largest keeps the powers in range.
    largest = ops.stop_gradient(abs(x).max(axes, True))
    unit = ops.where(ops.isfinite(largest) & (largest > 0), largest, 1)
    return as_type(_norm(x / unit, p, lambda powers: powers.sum(axes, True)) * unit, site[0].dtype)


def _norm(x: Any, p: int, total: Callable[[Any], Any]) -> Any:
    if p <= 0:
        raise BadValue(f"p must be positive, not {p}")
    if p == 1:
        return total(abs(x))
    return root(total(x * x if p == 2 else abs(x) ** p), p=p)
