"""Reads an image between its pixels, for the converters that resample."""

import functools
import math
from typing import Any

from tvm import te, tirx

from tvmops import ops
from tvmops.frontends.onnx.operators.operands import counting, private_op
from tvmops.ops.arguments import dtype_of, shape_of
from tvmops.ops.broadcasting import broadcast_indices, broadcast_shape
from tvmops.ops.reductions import greatest

Taps = tuple[Any, Any]
"""For one axis, the pixels to read and their weights. The first axis of both counts the taps."""


def neighbours(positions: Any, mode: str, stretch: float = 1, slope: float = -0.75) -> Taps:
    """The taps of a linear or cubic filter that is made `stretch` times as wide.

    The pixels are whole floats, and may lie outside the image.
    """
    reach = math.ceil((1 if mode == "linear" else 2) * stretch)
    offsets = counting(2 * reach, positions.dtype).reshape(-1, *[1] * positions.ndim) + (1 - reach)
    before = ops.stop_gradient(ops.floor(positions))
    # Unlike abs, this has a slope where a position is on a pixel.
    distance = (offsets - (positions - before)) * ops.sign(offsets - 0.5)
    if stretch != 1:
        distance = ops.minimum(distance / stretch, 1 if mode == "linear" else 2)
    if mode == "linear":
        return before + offsets, 1 - distance
    near = (distance * (slope + 2) - (slope + 3)) * distance * distance + 1
    far = (distance - 1) * (distance - 2) * (distance - 2) * slope
    return before + offsets, ops.where(distance <= 1, near, far)


def blend(image: Any, items: Any, taps: list[Taps], *, maximum: bool = False) -> Any:
    """The sum, or else the greatest, of the weighted pixels. Those outside the image are 0.

    `image` has a batch axis, channels, and an axis for each of `taps`. Their tables have the shape
    (taps, len(items), *places), up to broadcasting, and the result (len(items), channels, *places).
    """
    tables = [
        table
        for (pixels, weights), size in zip(taps, image.shape[2:], strict=True)
        for table in (ops.clip(pixels, -1, size).astype("int32"), weights)
    ]
    return _blended(image, items, *tables, maximum=maximum)


def _blend(image: te.Tensor, items: te.Tensor, *tables: te.Tensor, maximum: bool) -> te.Tensor:
    batch, channels, *sizes = shape_of(image)
    count, *places = broadcast_shape(*(shape_of(table)[1:] for table in tables))
    taps = [te.reduce_axis((0, shape_of(table)[0]), "tap") for table in tables[::2]]

    def element(*i: Any) -> Any:
        entries = [
            table(taps[n // 2], *broadcast_indices(shape_of(table)[1:], (i[0], *i[2:])))
            for n, table in enumerate(tables)
        ]
        pixels, weight = entries[::2], functools.reduce(tirx.Mul, entries[1::2])
        inside = te.all(*(test for p, n in zip(pixels, sizes) for test in (p >= 0, p < n)))
        # Clamping changes no index that counts, but spares each read a check.
        item, *place = (
            te.max(0, te.min(p, n - 1)) for p, n in zip((items(i[0]), *pixels), (batch, *sizes))
        )
        seen = image(item, i[1], *place)
        term = tirx.Mul(te.if_then_else(inside, seen, tirx.const(0, dtype_of(image))), weight)
        return (greatest if maximum else te.sum)(term, axis=taps)

    return te.compute((count, channels, *places), element)


_blended = private_op(_blend)
