"""Pooling whose windows follow from the size of the output."""

import math
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dims.size import divides, exact_quotient, is_open
from tvmops.core.dtypes import FLOATS, NUMBERS
from tvmops.core.errors import BadValue
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import at_least, common_float, shape_of, shown
from tvmops.ops.pooling import average_pool
from tvmops.ops.reductions import greatest, mean, reduce
from tvmops.ops.windows import sliding, spatial_sizes

OutputSize = int | tuple[int | None, ...]
_GLOBAL_SAMPLES = (Sample((2, 19, 5, 7)), Sample((3, 2, 37)), Sample((1, 3, 2, 3, 5)))


def _image_axes(x: te.Tensor) -> tuple[int, ...]:
    if x.ndim < 2 or not at_least(1, *shape_of(x)[2:]):
        raise BadValue(
            f"x must have a batch axis, channels and no empty axis after them, not shape {shown(x)}"
        )
    return tuple(range(2, x.ndim))


@op(
    reference=lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    samples=_GLOBAL_SAMPLES,
    dtypes=FLOATS,
)
def global_avg_pool(x: te.Tensor) -> te.Tensor:
    """The average over all axes after the batch and the channels, which are kept with size 1."""
    common_float(x)
    return mean(x, axis=_image_axes(x), keepdims=True)


@op(
    reference=lambda x: x.max(tuple(range(2, x.ndim)), keepdims=True),
    samples=_GLOBAL_SAMPLES,
    dtypes=NUMBERS,
)
def global_max_pool(x: te.Tensor) -> te.Tensor:
    """The maximum over all axes after the batch and the channels, which are kept with size 1."""
    return reduce(greatest, x, _image_axes(x), keepdims=True)


def _numpy_adaptive_average(x: Any, output_size: OutputSize) -> Any:
    for axis, wanted in zip((-2, -1), np.broadcast_to(np.array(output_size), 2)):
        size = x.shape[axis]
        count = wanted or size
        windows = [
            range(n * size // count, math.ceil((n + 1) * size / count)) for n in range(count)
        ]
        x = np.stack([x.take(window, axis).mean(axis) for window in windows], axis)
    return x


@op(
    reference=_numpy_adaptive_average,
    samples=[
        Sample((2, 3, 7, 19), output_size=(3, 5)),
        Sample((1, 5, 6, 9), output_size=3),
        Sample((3, 4, 5), output_size=(None, 7)),
    ],
    dtypes=FLOATS,
)
def adaptive_avg_pool2d(x: te.Tensor, *, output_size: OutputSize) -> te.Tensor:
    """Averages of windows that cover the image evenly. A size of None keeps that of the input."""
    dtype, sizes = common_float(x), spatial_sizes(x, 2)
    given = output_size if isinstance(output_size, tuple) else (output_size,) * 2
    if len(given) != 2 or not at_least(1, *(n for n in given if n is not None)):
        raise BadValue(f"output_size must be one or 2 numbers of at least 1, not {output_size}")
    if not at_least(1, *sizes):
        raise BadValue(f"there is nothing to average in shape {shown(x)}")
    counts = [n or size for n, size in zip(given, sizes)]
    if all(map(divides, counts, sizes)):
        kernel = tuple(size // count for size, count in zip(sizes, counts))
        return average_pool(x, sliding(sizes, kernel, kernel, 0, 1), count_include_pad=True)

    def window(n: int, output: Any) -> tuple[Any, Any]:
        """Its start and its length."""
        start = output * sizes[n] // counts[n]
        return start, ((output + 1) * sizes[n] + counts[n] - 1) // counts[n] - start

    def longest(n: int) -> Any:
        if not is_open(sizes[n]) and not is_open(counts[n]):
            return max(window(n, output)[1] for output in range(counts[n]))
        return exact_quotient(sizes[n], counts[n]) or (sizes[n] - 1) // counts[n] + 2

    taps = [te.reduce_axis((0, longest(n)), "tap") for n in range(2)]

    def total(*i: Any) -> Any:
        positions, inside = [], []
        for n, tap in enumerate(taps):
            start, length = window(n, i[n - 2].astype("int64"))
            positions.append(start + tap)
            # The second test follows from the first, but lets the read be proved in range.
            inside += [tap < length, positions[n] < sizes[n]]
        seen = te.if_then_else(te.all(*inside), x(*i[:-2], *positions), tirx.const(0, dtype))
        return te.sum(seen, axis=taps)

    sums, wide = te.compute((*shape_of(x)[:-2], *counts), total), dtypes.arithmetic(dtype)

    def average(*i: Any) -> Any:
        area: Any = math.prod(window(n, i[n - 2].astype("int64"))[1] for n in range(2))
        return (sums(*i).astype(wide) / area.astype(wide)).astype(dtype)

    return te.compute(sums.shape, average)
