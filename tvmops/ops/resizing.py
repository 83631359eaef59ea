"""Resampling, as in `torch.nn.functional.interpolate`, one axis at a time.

A source position is a ratio of integers, so no rounding error can pick the wrong neighbour.
"""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import differ, gcd, greatest, is_open, maximum
from tvmops.core.dtypes import FLOATS
from tvmops.core.errors import BadValue
from tvmops.core.spec import Shape, as_shape
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import (
    Sizes,
    at_least,
    common_float,
    dtype_of,
    literal,
    per_axis,
    require_fixed,
    shape_of,
    shown,
)
from tvmops.ops.broadcasting import as_dtype, like

Scales = float | tuple[float, ...]
Ratio = tuple[int, int]
_MODES = ("nearest", "nearest-exact", "linear", "cubic")
_SPELLINGS = {"bilinear": ("linear", 2), "trilinear": ("linear", 3), "bicubic": ("cubic", 2)}
_CUBIC = -0.75
"""The slope of Keys' kernel at distance 1, as PyTorch and OpenCV choose it."""
_LARGEST_DENOMINATOR = 1 << 26
"""Recovers 17/10 from 1.7, and comes within about one float64 rounding of any other scale."""


@dataclass(frozen=True)
class SourcePositions:
    """Output n of `count` lies at (n * step + start) / denominator in the input."""

    count: int
    step: int
    start: int
    denominator: int

    def numerator(self, output: Any) -> Any:
        return output.astype("int64") * self.step + self.start


def positions(
    size: int, count: int, scale: Ratio, mode: str, align_corners: bool
) -> SourcePositions:
    outputs, inputs = scale
    if align_corners:
        return SourcePositions(count, size - 1, 0, maximum(1, count - 1))
    start = {"nearest": 0, "nearest-exact": inputs}.get(mode, inputs - outputs)
    return SourcePositions(count, 2 * inputs, start, 2 * outputs)


def _neighbour_weights(mode: str, t: Any) -> list[Any]:
    """For a position that is `t` past an element: of that one and the next, or of four about it."""
    one = like(t, 1)
    if mode == "linear":
        return [one - t, t]
    a, s = like(t, _CUBIC), one - t
    near = [one + ((a + like(t, 2)) * d - (a + like(t, 3))) * d * d for d in (t, s)]
    return [a * t * s * s, *near, a * s * t * t]


def resample(x: te.Tensor, axis: int, where: SourcePositions, mode: str) -> te.Tensor:
    """Interpolation gives the type of arithmetic, so that half types are rounded only once."""
    shape, wide = shape_of(x), dtypes.arithmetic(dtype_of(x))
    result = as_shape((*shape[:axis], where.count, *shape[axis + 1 :]))

    def numerator(output: Any) -> Any:
        return te.max(where.numerator(output), 0) if mode == "linear" else where.numerator(output)

    def neighbour(i: tuple[Any, ...], offset: int) -> Any:
        position = numerator(i[axis]) // where.denominator + offset
        return x(*i[:axis], te.max(0, te.min(position, shape[axis] - 1)), *i[axis + 1 :])

    def past(output: Any) -> Any:
        remainder = (numerator(output) % where.denominator).astype(wide)
        return remainder / like(remainder, where.denominator)

    def weight(tap: int) -> te.Tensor:
        return te.compute((where.count,), lambda n: _neighbour_weights(mode, past(n))[tap])

    if mode.startswith("nearest"):
        return te.compute(result, lambda *i: neighbour(i, 0))
    offsets = (0, 1) if mode == "linear" else (-1, 0, 1, 2)
    weights = [weight(tap) for tap in range(len(offsets))]

    def element(*i: Any) -> Any:
        terms = [neighbour(i, n).astype(wide) * w(i[axis]) for n, w in zip(offsets, weights)]
        return functools.reduce(tirx.Add, terms)

    return te.compute(result, element)


def _targets(sizes: Shape, size: Sizes | None, factor: Scales | None) -> list[tuple[int, Ratio]]:
    """For each axis, its new size and the scale by which positions are mapped."""
    if size is not None and factor is None:
        pairs = zip(sizes, per_axis("size", size, len(sizes)))
        return [(m, (m // gcd(m, n), n // gcd(m, n))) for n, m in pairs]
    if size is not None or factor is None:
        raise BadValue("give either size or scale_factor")
    scales = factor if isinstance(factor, tuple) else (factor,) * len(sizes)
    require_fixed("scale_factor", scales)
    targets = [_scaled(n, s) for n, s in zip(sizes, scales) if 0 < greatest(n) * s < math.inf]
    if not len(targets) == len(scales) == len(sizes) or not at_least(1, *(m for m, _ in targets)):
        raise BadValue(
            f"scale_factor must be one or {len(sizes)} numbers that leave each axis at least one "
            f"element, not {factor}"
        )
    return targets


def _scaled(size: int, scale: float) -> tuple[int, Ratio]:
    """PyTorch rounds `size * scale` down in floats. An open size takes a ratio that agrees."""
    p, q = Fraction(scale).limit_denominator(_LARGEST_DENOMINATOR).as_integer_ratio()
    if not is_open(size):
        return math.floor(size * scale), (p, q)
    error = Fraction(scale) * q - p  # of q * scale, which should be the whole number p
    if error < -p * 2.0**-54 and q <= greatest(size):
        require_fixed(f"with scale_factor={scale}, which rounds unevenly, the input's size", size)
    assume(size, "<=", int(1 / (abs(error) + p * 2.0**-52)))
    return size * p // q, (p, q)


def _unless_same_size(x: te.Tensor, resampled: te.Tensor, axis: int) -> te.Tensor:
    """x itself in a run whose sizes make the two equally long."""
    size, count = shape_of(x)[axis], shape_of(resampled)[axis]
    if differ(size, count):
        return resampled
    same = tirx.EQ(literal("size", size, "int64"), literal("size", count, "int64"))

    def element(*i: Any) -> Any:
        copied = x(*i).astype(dtype_of(resampled))
        return te.if_then_else(te.all(same, i[axis] < size), copied, resampled(*i))

    return te.compute(resampled.shape, element)


def _numpy_kernel(distance: Any, mode: str) -> Any:
    if mode.endswith("linear"):
        return 1 - distance
    near = np.polyval([_CUBIC + 2, -_CUBIC - 3, 0, 1], distance)
    return np.where(distance <= 1, near, _CUBIC * np.polyval([1, -5, 8, -4], distance))


def _numpy_resize(
    x: Any,
    size: Sizes | None = None,
    scale_factor: Scales | None = None,
    mode: str = "nearest",
    align_corners: bool | None = False,
) -> Any:
    given = np.broadcast_to(np.array(scale_factor if size is None else size), x.ndim - 2)
    for axis in reversed(range(2, x.ndim)):
        n = x.shape[axis]
        extent = given[axis - 2] * (n if size is None else 1)
        outputs = np.arange(int(extent))
        centres = (outputs + 0.5 * (mode != "nearest")) * n / extent
        if len(outputs) == n and (extent == n or align_corners or mode.endswith("linear")):
            continue
        if mode.startswith("nearest"):
            x = x.take(centres.astype(int), axis, mode="clip")
            continue
        source = outputs * (n - 1) / max(1, len(outputs) - 1) if align_corners else centres - 0.5
        source = np.maximum(source, 0) if mode.endswith("linear") else source
        taps = np.floor(source)[:, None] + ((0, 1) if mode.endswith("linear") else (-1, 0, 1, 2))
        seen = np.moveaxis(x, axis, -1).take(taps.astype(int), -1, mode="clip")
        x = np.moveaxis((seen * _numpy_kernel(abs(taps - source[:, None]), mode)).sum(-1), -1, axis)
    return x


@op(
    reference=_numpy_resize,
    samples=[
        Sample((2, 3, 4, 9), scale_factor=2),
        Sample((1, 2, 19), size=7, mode="nearest-exact"),
        Sample((1, 3, 5, 7), size=(3, 19), mode="bilinear"),
        Sample((2, 2, 11), scale_factor=1.7, mode="linear"),
        Sample((1, 2, 3, 4, 5), size=(4, 1, 9), mode="trilinear", align_corners=True),
        Sample((1, 2, 7, 6), scale_factor=(0.75, 2.5), mode="bicubic"),
    ],
    dtypes=FLOATS,
)
def resize(
    x: te.Tensor,
    *,
    size: Sizes | None = None,
    scale_factor: Scales | None = None,
    mode: str = "nearest",
    align_corners: bool | None = False,
) -> te.Tensor:
    """x resampled along the axes after the first two, to `size` or by `scale_factor`.

    The modes are "nearest" and "nearest-exact", for any dtype, and "linear" and "cubic", which may
    be spelt "bilinear", "trilinear" and "bicubic". `align_corners` maps the centres of the first
    and last elements onto each other, rather than their outer edges. There is no antialiasing.
    """
    sizes = shape_of(x)[2:]
    if not sizes or not at_least(1, *sizes):
        raise BadValue(
            f"x must have a batch axis, channels and more axes that are not empty, not {shown(x)}"
        )
    kind, rank = _SPELLINGS.get(mode, (mode, len(sizes)))
    if kind not in _MODES:
        raise BadValue(f"mode must be one of {', '.join((*_MODES, *_SPELLINGS))}, not {mode!r}")
    if rank != len(sizes):
        raise BadValue(f"mode {mode!r} needs {rank + 2} axes, but x has shape {shown(x)}")
    if kind.startswith("nearest") and align_corners:
        raise BadValue(f"align_corners applies to linear and cubic modes, not to {mode!r}")
    dtype = dtype_of(x) if kind.startswith("nearest") else common_float(x)
    for n, (count, scale) in reversed(list(enumerate(_targets(sizes, size, scale_factor)))):
        # PyTorch's linear modes copy an axis that keeps its size, whatever the scale.
        copies = kind == "linear" or size is not None or scale == (1, 1) or align_corners
        if copies and count == sizes[n]:
            continue
        y = resample(x, n + 2, positions(sizes[n], count, scale, kind, bool(align_corners)), kind)
        x = _unless_same_size(x, y, n + 2) if copies and not kind.startswith("nearest") else y
    return as_dtype(x, dtype)
