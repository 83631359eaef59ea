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
from tvmops.core.errors import BadValue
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


@dataclass(frozen=True)
class _Axis:
    """`size` elements become `count`. `region` holds the ends of the region of interest."""

    number: int
    size: int
    count: int
    scale: Fraction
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
    has_roi, has_scales, has_sizes = (site[n] is not None and site[n].size > 0 for n in (1, 2, 3))
    if has_scales == has_sizes:
        raise BadValue("it needs either scales or sizes")
    if has_scales:
        targets = _by_scales(x, chosen, site.known(2, "scales"))
    else:
        targets = _by_sizes(x, chosen, site.integers(3, "sizes") or (), keep_aspect_ratio_policy)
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
    # The product is rounded to float32 first, as in ONNX Runtime, so 10 times 0.7 is 7.
    counts = [
        n if s == 1 else int(np.float32(n) * s) for n, s in zip(np.take(x.shape, axes), scales)
    ]
    return [_Axis(a, x.shape[a], int(n), _as_meant(s)) for a, n, s in zip(axes, counts, scales)]


def _as_meant(scale: Any) -> Fraction:
    """A simple ratio that rounds to this float32: 1/3 for 0.33333334."""
    exact = Fraction(float(scale))
    candidates = (exact.limit_denominator(1 << bits) for bits in range(4, 28, 4))
    return next((ratio for ratio in candidates if np.float32(float(ratio)) == scale), exact)


def _by_sizes(x: Any, axes: tuple[int, ...], counts: tuple[int, ...], policy: str) -> list[_Axis]:
    require_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    sizes = [x.shape[axis] for axis in axes]
    if len(counts) != len(axes) or any(m < 0 or (m and not n) for n, m in zip(sizes, counts)):
        raise BadValue(f"sizes {counts} do not suit axes {axes} of {x.spec}")
    scales = [Fraction(m, n) if n else Fraction(1) for n, m in zip(sizes, counts)]
    if policy != "stretch":
        scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
    return [_Axis(a, n, math.floor(n * s + _HALF), s) for a, n, s in zip(axes, sizes, scales)]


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
    require_memory(math.prod(shape) * dtypes.itemsize(dtype), f"a result of shape {shape}")
    if not math.prod(shape):
        return filled(shape, dtype)
    rounds = method.mode != "nearest" and dtype not in dtypes.FLOATS
    if method.mode != "nearest":
        exact = "float64" if dtypes.itemsize(dtype) > 2 else "float32"
        x = as_type(x, exact if rounds else dtypes.arithmetic(dtype))
    outside = []
    # Only the last axis needs gathers, so it has its turn when the image is smallest.
    for axis in sorted(axes, key=lambda a: (1, -a.number) if a.count > a.size else (0, a.number)):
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


def _in_region(axis: _Axis) -> Any:
    first, last = axis.region * (axis.size - 1)
    if axis.count == 1:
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
