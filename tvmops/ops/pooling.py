"""Pooling, as in `torch.nn.functional`. The stride is the kernel size unless given."""

import functools
import math
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dtypes import FLOATS, NUMBERS
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import Sizes, common_float, dtype_of, shape_of
from tvmops.ops.reductions import greatest
from tvmops.ops.windows import Padding, Sliding, sliding, spatial_sizes


def _window(
    x: te.Tensor,
    rank: int,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool,
) -> Sliding:
    steps = kernel if stride is None else stride
    return sliding(spatial_sizes(x, rank), kernel, steps, padding, dilation, ceil_mode)


def max_pool(x: te.Tensor, window: Sliding) -> te.Tensor:
    rank, taps = len(window.sizes), window.taps()
    fill = tirx.const(dtypes.extremes(dtype_of(x))[0], dtype_of(x))
    return te.compute(
        (*shape_of(x)[:-rank], *window.outputs),
        lambda *i: greatest(
            window.read(x, i[:-rank], window.positions(i[-rank:], taps), fill), axis=taps
        ),
    )


def average_pool(x: te.Tensor, window: Sliding, count_include_pad: bool) -> te.Tensor:
    rank, taps, dtype = len(window.sizes), window.taps(), common_float(x)
    zero, shape = tirx.const(0, dtype), (*shape_of(x)[:-rank], *window.outputs)
    sums = te.compute(
        shape,
        lambda *i: te.sum(
            window.read(x, i[:-rank], window.positions(i[-rank:], taps), zero), axis=taps
        ),
    )

    def counted(n: int, output: Any) -> Any:
        """How many taps of a window fall inside what counts."""
        before, after = window.pads[n] if count_include_pad else (0, 0)
        start, step = output * window.strides[n] - window.pads[n][0], window.dilations[n]
        first = te.max(0, (step - 1 - before - start) // step)
        stop = te.min(window.kernel[n], (window.sizes[n] + after - start + step - 1) // step)
        return te.max(0, stop - first)

    def average(*i: Any) -> Any:
        count: Any = math.prod(counted(n, output) for n, output in enumerate(i[-rank:]))
        wide = dtypes.arithmetic(dtype)
        return (sums(*i).astype(wide) / count.astype(wide)).astype(dtype)

    return te.compute(shape, average)


def _numpy_max_pool(
    rank: int,
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Any:
    window = sliding(
        x.shape[-rank:], kernel_size, stride or kernel_size, padding, dilation, ceil_mode
    )
    fill = dtypes.extremes(x.dtype.name)[0]
    return functools.reduce(np.maximum, (seen for _, seen in window.numpy_taps(x, fill)))


def _numpy_average_pool(
    rank: int,
    x: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    dilation: Sizes = 1,
) -> Any:
    steps = stride or kernel_size
    window = sliding(x.shape[-rank:], kernel_size, steps, padding, dilation, ceil_mode)
    counts = np.pad(np.ones(window.sizes), window.pads, constant_values=count_include_pad)
    unpadded = Sliding(
        counts.shape,
        window.kernel,
        window.strides,
        window.dilations,
        ((0, 0),) * rank,
        window.outputs,
    )
    total = sum(seen for _, seen in window.numpy_taps(x, 0))
    return total / sum(seen for _, seen in unpadded.numpy_taps(counts, 0))


@op(
    reference=functools.partial(_numpy_max_pool, 1),
    samples=[
        Sample((2, 3, 37), kernel_size=3, stride=2, padding=1),
        Sample((3, 22), kernel_size=3, dilation=2, ceil_mode=True),
    ],
    dtypes=NUMBERS,
)
def max_pool1d(
    x: te.Tensor,
    *,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> te.Tensor:
    """The greatest element of each window, or NaN if there is one."""
    return max_pool(x, _window(x, 1, kernel_size, stride, padding, dilation, ceil_mode))


@op(
    reference=functools.partial(_numpy_max_pool, 2),
    samples=[
        Sample((2, 3, 9, 37), kernel_size=3, stride=2, padding=1),
        Sample((3, 10, 11), kernel_size=(2, 3), dilation=(2, 1), ceil_mode=True),
    ],
    dtypes=NUMBERS,
)
def max_pool2d(
    x: te.Tensor,
    *,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> te.Tensor:
    """The greatest element of each window, or NaN if there is one."""
    return max_pool(x, _window(x, 2, kernel_size, stride, padding, dilation, ceil_mode))


@op(
    reference=functools.partial(_numpy_max_pool, 3),
    samples=[
        Sample((2, 2, 4, 5, 7), kernel_size=3, stride=2, padding=1),
        Sample((2, 5, 6, 7), kernel_size=(2, 2, 3), dilation=(1, 2, 1), ceil_mode=True),
    ],
    dtypes=NUMBERS,
)
def max_pool3d(
    x: te.Tensor,
    *,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> te.Tensor:
    """The greatest element of each window, or NaN if there is one."""
    return max_pool(x, _window(x, 3, kernel_size, stride, padding, dilation, ceil_mode))


@op(
    reference=functools.partial(_numpy_average_pool, 1),
    samples=[
        Sample((2, 3, 38), kernel_size=3, stride=2, padding=1, ceil_mode=True),
        Sample((3, 21), kernel_size=4, padding=2, count_include_pad=False),
        Sample((3, 19), kernel_size=3, stride=1, padding=((2, 1),), dilation=2),
    ],
    dtypes=FLOATS,
)
def avg_pool1d(
    x: te.Tensor,
    *,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    dilation: Sizes = 1,
) -> te.Tensor:
    """The average of each window."""
    window = _window(x, 1, kernel_size, stride, padding, dilation, ceil_mode)
    return average_pool(x, window, count_include_pad)


@op(
    reference=functools.partial(_numpy_average_pool, 2),
    samples=[
        Sample((2, 3, 8, 37), kernel_size=3, stride=2, padding=1, ceil_mode=True),
        Sample((3, 9, 11), kernel_size=(2, 3), padding=1, count_include_pad=False, dilation=(1, 2)),
    ],
    dtypes=FLOATS,
)
def avg_pool2d(
    x: te.Tensor,
    *,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    dilation: Sizes = 1,
) -> te.Tensor:
    """The average of each window."""
    window = _window(x, 2, kernel_size, stride, padding, dilation, ceil_mode)
    return average_pool(x, window, count_include_pad)


@op(
    reference=functools.partial(_numpy_average_pool, 3),
    samples=[
        Sample((2, 2, 4, 5, 6), kernel_size=3, stride=2, padding=1, ceil_mode=True),
        Sample((2, 5, 4, 7), kernel_size=(2, 2, 3), padding=1, count_include_pad=False),
    ],
    dtypes=FLOATS,
)
def avg_pool3d(
    x: te.Tensor,
    *,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    dilation: Sizes = 1,
) -> te.Tensor:
    """The average of each window."""
    window = _window(x, 3, kernel_size, stride, padding, dilation, ceil_mode)
    return average_pool(x, window, count_include_pad)
