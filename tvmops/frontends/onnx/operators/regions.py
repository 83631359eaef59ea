"""Converters that pool regions of interest: RoiAlign and MaxRoiPool.

Where the data decides how many samples a bin has, loops take them a few at a time, for as long as
the largest bin needs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvmops import ops
from tvmops.core.dims.conditions import assume
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.interpolation import Taps, blend, neighbours
from tvmops.frontends.onnx.operators.operands import (
    as_type,
    counting,
    filled,
    require_choice,
    require_shape,
    widened,
    within,
)
from tvmops.graph.control_flow import while_loop


@dataclass(frozen=True)
class _Samples:
    """Along one axis. The bins need `counts` steps, and never more than `most`."""

    counts: Any
    most: int
    taps: Callable[[Any], Taps]
    """Those of one step. Past a bin's last step they must leave its result as it is."""


@converts("RoiAlign")
def _roi_align(
    site: Site,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Any:
    usual = "half_pixel" if site.opset >= 16 else "output_half_pixel"
    given, mode = coordinate_transformation_mode, mode.lower()
    transformation = usual if given is None else given
    require_choice(
        "coordinate_transformation_mode", transformation, ("half_pixel", "output_half_pixel")
    )
    require_choice("mode", mode, ("avg", "max"))
    if sampling_ratio < 0:
        raise BadValue(f"sampling_ratio must be at least 0, not {sampling_ratio}")
    x, bins, centred = (
        widened(site[0]),
        (output_height, output_width),
        transformation == "half_pixel",
    )
    shape = _result_shape(x, site[1], 4, bins)
    require_shape("batch_indices", site[2], shape[:1])
    if not math.prod(shape):
        return filled(shape, site[0].dtype)
    corners = (widened(site[1]) * spatial_scale - 0.5 * centred)[:, :, None, None]
    axes = []
    for n, size in enumerate(x.shape[2:]):
        start, length = corners[:, 1 - n], corners[:, 3 - n] - corners[:, 1 - n]
        width = (length if centred else ops.maximum(length, 1)) / bins[n]
        starts = start + _bin_numbers(bins, n, x.dtype) * width
        axes.append(_aligned(starts, width, size, sampling_ratio, mode == "avg"))
    items = within(site[2], size=x.shape[0])
    if sampling_ratio:
        y = blend(x, items, [axis.taps(0) for axis in axes], maximum=mode == "max")
    else:
        y = _pool(x, items, axes, shape, mode == "max")
    return as_type(y, site[0].dtype)


def _aligned(starts: Any, width: Any, size: int, ratio: int, average: bool) -> _Samples:
    """A step takes all samples if `ratio` gives their number, and otherwise one."""
    count = ratio or ops.stop_gradient(ops.ceil(width))
    shares = ratio or ops.maximum(count, 1)
    spacing, first = width / shares, 0
    if not ratio:
        # Samples are over half a pixel apart, and one outside the image stands for all there.
        skipped = ops.floor((-1 - starts) / ops.maximum(spacing, 0.5)) - 1
        first = ops.stop_gradient(ops.clip(skipped, 0, shares - 1))

    def taps(step: Any) -> Taps:
        numbers = counting(ratio or 1, starts.dtype).reshape(-1, 1, 1, 1) + first + step
        positions = starts + (ops.minimum(numbers, shares - 1) + 0.5) * spacing
        counts = (
            (positions >= -1)
            & (positions <= size)
            & ((numbers < count) if average else (count > 0))
        )
        pixels, weights = neighbours(ops.clip(positions, 0, size - 1), "linear")
        tables = ops.where(counts, pixels, -1), weights / shares if average else weights
        pixels, weights = (table.reshape(-1, *starts.shape) for table in tables)
        return pixels, weights

    return _Samples(count - first, 2 * size + 8, taps)


@converts("MaxRoiPool")
def _max_roi_pool(site: Site, *, pooled_shape: Any, spatial_scale: float = 1.0) -> Any:
    x, rois = widened(site[0]), ops.stop_gradient(widened(site[1]))
    shape = _result_shape(x, rois, 5, pooled_shape)
    if not math.prod(shape):
        return filled(shape, site[0].dtype)
    scaled = rois[:, 1:, None, None] * spatial_scale
    corners = ops.trunc(scaled + ops.copysign(0.5, scaled))  # ties go away from zero
    axes = []
    for n, size in enumerate(x.shape[2:]):
        start, numbers = corners[:, 1 - n], _bin_numbers(pooled_shape, n, x.dtype)
        width = ops.maximum(corners[:, 3 - n] - start + 1, 1) / pooled_shape[n]
        ends = ops.floor(numbers * width), ops.ceil((numbers + 1) * width)
        first, stop = (ops.clip(start + end, 0, size) for end in ends)
        axes.append(_whole_pixels(first, stop, size))
    items = within(rois[:, 0].astype("int64"), size=x.shape[0])
    return as_type(_pool(x, items, axes, shape, True), site[0].dtype)


def _whole_pixels(first: Any, stop: Any, size: int) -> _Samples:
    """A step takes two pixels. An empty bin reads outside the image, and so gives 0."""

    def taps(step: Any) -> Taps:
        wanted = first + step * 2 + counting(2, first.dtype).reshape(-1, 1, 1, 1)
        pixels = ops.where(stop > first, ops.minimum(wanted, stop - 1), -1)
        return pixels, ops.ones_like(pixels)

    return _Samples((stop - first) / 2, -(-size // 2), taps)


def _result_shape(x: Any, rois: Any, columns: int, bins: Sequence[int]) -> tuple[int, ...]:
    require_shape("X", x, (None,) * 4)
    require_shape("rois", rois, (None, columns))
    if len(bins) != 2 or not all(assume(1, "<=", size) for size in (*bins, *x.shape[2:])):
        raise BadValue(f"it cannot pool images of shape {x.shape[2:]} to {tuple(bins)}")
    return rois.shape[0], x.shape[1], *bins


def _bin_numbers(bins: Sequence[int], axis: int, dtype: str) -> Any:
    return counting(bins[axis], dtype).reshape((-1, 1) if axis == 0 else (1, -1))


def _pool(x: Any, items: Any, axes: list[_Samples], shape: tuple[int, ...], maximum: bool) -> Any:
    def fold(total: Any, taps: list[Taps]) -> Any:
        if len(taps) == len(axes):
            found = blend(x, items, taps, maximum=maximum)
            return ops.maximum(total, found) if maximum else total + found
        axis = axes[len(taps)]
        steps = ops.clip(ops.nan_to_num(axis.counts).max(), 1, axis.most)

        def advance(step: Any, total: Any) -> Any:
            return step + 1, fold(total, [*taps, axis.taps(step.astype(x.dtype))])

        start = filled((), "int32"), total
        return while_loop(lambda step, _: step < steps, advance, start, max_steps=axis.most)[1]

    return fold(filled(shape, x.dtype, -math.inf if maximum else 0), [])
