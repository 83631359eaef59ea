"""Converters for Resize and Upsample, which resample one axis at a time.

Source positions are ratios of integers, so no rounding error can pick the wrong neighbour. Only a
region of interest, which may be data, makes them floats.
"""

import functools
import math
import operator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from tvm import te

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import below, differ, dims_in, is_open, least, maximum, minimum, typical
from tvmops.core.errors import BadValue, NeedsSize
from tvmops.core.limits import require_memory
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.interpolation import neighbours
from tvmops.frontends.onnx.operators.operands import (
    as_type,
    counting,
    filled,
    private_op,
    require_choice,
    require_shape,
)
from tvmops.graph.open_sizes import size_as_value
from tvmops.ops.arguments import many_axes
from tvmops.ops.resizing import SourcePositions, resample

_HALF = Fraction(1, 2)
_CROP = "tf_crop_and_resize"
_TRANSFORMATIONS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn", _CROP,
)  # fmt: skip
_ROUNDINGS = {
    "floor": (Fraction(0), False),
    "ceil": (Fraction(0), True),
    "round_prefer_floor": (-_HALF, True),
    "round_prefer_ceil": (_HALF, False),
}
"""What to add to a position, and whether then to round up."""
_MOST_UNROLLED_TAPS = 4
_EXACT_IN_FLOAT32, _FINEST_OPEN_SCALE = 1 << 24, 1 << 8


@dataclass(frozen=True)
class _Axis:
    """`size` elements become `count`. `region` holds the ends of the region of interest."""

    number: int
    size: int
    count: int
    scale: Any
    """A fraction, or None if it is `count / size` and changes from run to run."""
    region: Any = None


@dataclass(frozen=True)
class _Method:
    mode: str
    transformation: str
    rounding: str | None = None
    """None is the rule of the oldest opsets: down when enlarging, and up when shrinking."""
    antialias: bool = False
    exclude_outside: bool = False
    cubic_slope: float = -0.75
    extrapolation: float = 0


@converts("Upsample")
def _upsample(site: Site, *, mode: str = "nearest", scales: Any = None) -> Any:
    x = site[0]
    given = site.known(1, "scales") if scales is None else scales
    method = _Method("linear" if mode == "bilinear" else mode, "asymmetric")
    return _resized(x, _by_scales(x, tuple(range(x.ndim)), given), method)


@converts("Resize")
def _resize(
    site: Site,
    *,
    antialias: int = 0,
    axes: Any = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Any:
    if site.opset < 11:
        return _upsample(site, mode=mode)
    require_choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, _TRANSFORMATIONS
    )
    require_choice("nearest_mode", nearest_mode, _ROUNDINGS)
    x, chosen = site[0], many_axes(axes or None, site[0].ndim)
    has_roi, has_scales, has_sizes = (site[n] is not None and site[n].size != 0 for n in (1, 2, 3))
    if has_scales == has_sizes:
        raise BadValue("it needs either scales or sizes")
    if has_scales:
        targets = _by_scales(x, chosen, site.known(2, "scales"))
    else:
        targets = _by_sizes(x, chosen, site.sizes(3, "sizes") or (), keep_aspect_ratio_policy)
    transformation = coordinate_transformation_mode
    if transformation == _CROP:
        targets = _with_regions(site, targets) if has_roi else targets
        transformation = "align_corners"  # for the axes that it takes whole
    filtering = bool(antialias), bool(exclude_outside), cubic_coeff_a
    method = _Method(mode, transformation, nearest_mode, *filtering, extrapolation_value)
    return _resized(x, targets, method)


def _by_scales(x: Any, axes: tuple[int, ...], given: Any) -> list[_Axis]:
    scales = np.ravel(np.asarray(given, "float32"))
    if len(scales) != len(axes) or not ((scales > 0) & (scales < 2.0**46)).all():
        raise BadValue(f"it needs {len(axes)} positive scales, not {scales.tolist()}")
    return [
        _Axis(a, x.shape[a], _scaled(x.shape[a], s), _as_meant(s)) for a, s in zip(axes, scales)
    ]


def _scaled(size: int, scale: Any) -> int:
    """The product is rounded to float32 first, as in ONNX Runtime, so 10 times 0.7 is 7."""
    if scale == 1 or not is_open(size):
        return size if scale == 1 else int(np.float32(size) * scale)
    top, bottom = float(scale).as_integer_ratio()
    if bottom > _FINEST_OPEN_SCALE or not assume(size * top, "<=", _EXACT_IN_FLOAT32):
        raise NeedsSize(f"the rounding of {size} times {scale} needs a number for it in dims=")
    return size * top // bottom


def _as_meant(scale: Any) -> Fraction:
    """A simple ratio that rounds to this float32: 1/3 for 0.33333334."""
    exact = Fraction(float(scale))
    candidates = (exact.limit_denominator(1 << bits) for bits in range(4, 28, 4))
    return next((ratio for ratio in candidates if np.float32(float(ratio)) == scale), exact)


def _by_sizes(x: Any, axes: tuple[int, ...], counts: tuple[int, ...], policy: str) -> list[_Axis]:
    require_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    sizes = [x.shape[axis] for axis in axes]
    if len(counts) != len(axes) or any(below(m, 0) or (m and not n) for n, m in zip(sizes, counts)):
        raise BadValue(f"sizes {counts} do not suit axes {axes} of {x.spec}")
    if dims_in([sizes, counts]):
        if policy != "stretch":
            raise NeedsSize(f"the policy {policy} needs numbers for {sizes} and {counts} in dims=")
        return [_Axis(a, n, m, _ratio(m, n)) for a, n, m in zip(axes, sizes, counts)]
    scales = [Fraction(m, n) if n else Fraction(1) for n, m in zip(sizes, counts)]
    if policy != "stretch":
        scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
    return [_Axis(a, n, math.floor(n * s + _HALF), s) for a, n, s in zip(axes, sizes, scales)]


def _ratio(count: int, size: int) -> Fraction | None:
    """If it is the same at all sizes."""
    ratio = Fraction(typical(count), typical(size)) if typical(size) else Fraction(1)
    return ratio if ratio and count * ratio.denominator == size * ratio.numerator else None


def _with_regions(site: Site, axes: list[_Axis]) -> list[_Axis]:
    require_shape("roi", site[1], (2 * len(axes),))
    fixed, regions = site.constant(1), site[1].astype("float64").reshape(2, -1)

    def is_whole(n: int) -> bool:
        # A single output lies in the middle of its region, and not at a corner.
        ends = None if fixed is None else fixed[n :: len(axes)].tolist()
        return ends == [0, 1] and (axes[n].count > 1 or axes[n].size == 1)

    return [
        a if is_whole(n) else _Axis(a.number, a.size, a.count, a.scale, regions[:, n])
        for n, a in enumerate(axes)
    ]


def _resized(x: Any, axes: list[_Axis], method: _Method) -> Any:
    require_choice("mode", method.mode, ("nearest", "linear", "cubic"))
    counts = {axis.number: axis.count for axis in axes}
    shape, dtype = tuple(counts.get(n, size) for n, size in enumerate(x.shape)), x.dtype
    require_memory(least(math.prod(shape)) * dtypes.itemsize(dtype), f"a result of shape {shape}")
    if not math.prod(shape):
        return filled(shape, dtype)
    rounds = method.mode != "nearest" and dtype not in dtypes.FLOATS
    if method.mode != "nearest":
        exact = "float64" if dtypes.itemsize(dtype) > 2 else "float32"
        x = as_type(x, exact if rounds else dtypes.arithmetic(dtype))
    outside = []
    # Only the last axis needs gathers, so it has its turn when the image is smallest.
    growing = {axis.number for axis in axes if typical(axis.count) > typical(axis.size)}
    for axis in sorted(
        axes, key=lambda a: (1, -a.number) if a.number in growing else (0, a.number)
    ):
        if axis.region is None:
            x = _along_line(x, axis, method)
            continue
        positions = _in_region(axis)
        x = _at_positions(x, axis, positions, method)
        outside.append(_along(x, axis, ~((positions >= 0) & (positions <= axis.size - 1))))
    x = as_type(ops.round(x) if rounds else x, dtype)
    if not outside:
        return x
    fill = as_type(filled((), "float32", method.extrapolation), dtype)
    return ops.where(functools.reduce(operator.or_, outside), fill, x)


def _line(axis: _Axis, transformation: str) -> tuple[Fraction, Fraction]:
    """Output n lies at n * step + start in the input."""
    step = 1 / axis.scale
    if transformation == "align_corners":
        return Fraction(axis.size - 1, max(1, axis.count - 1)), Fraction(0)
    if transformation == "asymmetric" or (transformation, axis.count) == ("pytorch_half_pixel", 1):
        return step, Fraction(0)
    if transformation == "tf_half_pixel_for_nn":
        return step, step / 2
    spare = axis.size - axis.count * step if transformation == "half_pixel_symmetric" else 0
    return step, (step - 1 + spare) / 2


def _has_open_line(axis: _Axis, transformation: str) -> bool:
    if axis.scale is None or not dims_in((axis.size, axis.count)):
        return axis.scale is None
    if transformation == "pytorch_half_pixel":
        return bool(axis.scale.denominator > 1)  # or else a count of 1 has a scale of 1
    return transformation in ("align_corners", "half_pixel_symmetric")


def _open_positions(axis: _Axis, method: _Method) -> Any:
    """`_line` for open sizes. One division of whole numbers keeps every tie exact."""
    size, count, transformation = axis.size, axis.count, method.transformation
    if axis.scale is None and (method.antialias or transformation == "tf_half_pixel_for_nn"):
        raise NeedsSize(f"this kind of resizing needs numbers for {size} and {count} in dims=")
    more, fewer = (count, size) if axis.scale is None else axis.scale.as_integer_ratio()
    step, start, denominator = 2 * fewer, fewer - more, 2 * more
    if transformation == "align_corners":
        step, start, denominator = size - 1, 0, maximum(1, count - 1)
    elif transformation == "asymmetric":
        start = 0
    elif transformation == "pytorch_half_pixel":
        start *= minimum(count - 1, 1)
    elif transformation == "half_pixel_symmetric":
        start += size * more - count * fewer
    return (counting(count) * step + start).astype("float64") / denominator


def _in_region(axis: _Axis) -> Any:
    first, last = axis.region * (axis.size - 1)
    if int(axis.count) == 1:
        return ((first + last) / 2).reshape(1)
    # In this order the ends come out exactly, so that neither falls outside the input.
    outputs = counting(axis.count, "float64")
    return (first * (axis.count - 1 - outputs) + last * outputs) / (axis.count - 1)


def _rounding(axis: _Axis, method: _Method) -> tuple[Fraction, bool]:
    return _ROUNDINGS[method.rounding or ("ceil" if axis.scale < 1 else "floor")]


def _resample(
    x: te.Tensor, *, axis: int, count: int, step: int, start: int, denominator: int, mode: str
) -> te.Tensor:
    return resample(x, axis, SourcePositions(count, step, start, denominator), mode)


_resampled = private_op(_resample)


def _along_line(x: Any, axis: _Axis, method: _Method) -> Any:
    """The usual cases compute their indices, which lets the compiler see runs in them."""
    if axis.count == axis.size and axis.scale == 1:
        return x
    if _has_open_line(axis, method.transformation):
        resampled = _at_positions(x, axis, _open_positions(axis, method), method)
        if axis.scale is not None or method.mode == "nearest" or differ(axis.size, axis.count):
            return resampled
        # A weight of 0 would turn the neighbours of an infinity into NaN.
        copied = ops.take(x, ops.minimum(counting(axis.count), axis.size - 1), axis=axis.number)
        return ops.where(size_as_value(axis.size - axis.count) == 0, copied, resampled)
    step, start = _line(axis, method.transformation)
    blurs = method.antialias and axis.scale < 1
    if method.mode == "cubic" or (method.mode == "linear" and blurs):
        positions = counting(axis.count, "float64") * float(step) + float(start)
        return _at_positions(x, axis, positions, method)
    if method.mode == "nearest":
        shift, upwards = _rounding(axis, method)
        numerator = (math.ceil if upwards else math.floor)((start + shift) * step.denominator)
        start = Fraction(numerator + upwards * (step.denominator - 1), step.denominator)
    common = math.lcm(step.denominator, start.denominator)
    line = {"step": int(step * common), "start": int(start * common), "denominator": common}
    return _resampled(x, axis=axis.number, count=axis.count, mode=method.mode, **line)


def _at_positions(x: Any, axis: _Axis, positions: Any, method: _Method) -> Any:
    def taken(indices: Any) -> Any:
        return ops.take(x, ops.clip(indices.astype("int64"), 0, axis.size - 1), axis=axis.number)

    if method.mode == "nearest":
        shift, upwards = _rounding(axis, method)
        return taken((ops.ceil if upwards else ops.floor)(positions + float(shift)))
    stretch = max(1.0, float(1 / axis.scale)) if method.antialias else 1.0
    indices, weights = neighbours(positions, method.mode, stretch, method.cubic_slope)
    if method.exclude_outside:
        weights = ops.where((indices >= 0) & (indices < axis.size), weights, 0)
    if method.exclude_outside or stretch > 1:
        totals = weights.sum(axis=0)
        weights = weights / ops.where(totals == 0, 1, totals)
    weights = _along(x, axis, weights.astype(x.dtype))
    if len(indices) > _MOST_UNROLLED_TAPS:
        return (taken(indices) * weights).sum(axis=axis.number)
    return functools.reduce(operator.add, (taken(i) * w for i, w in zip(indices, weights)))


def _along(x: Any, axis: _Axis, table: Any) -> Any:
    """`table`, with its last axis where it is broadcast to that axis of `x`."""
    return table.reshape(*table.shape, *[1] * (x.ndim - axis.number - 1))
