"""Convolution, as in `torch.nn.functional`."""

from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core.dims.conditions import assume
from tvmops.core.dtypes import FLOATS
from tvmops.core.errors import BadValue
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import (
    Sizes,
    common_float,
    divisible,
    require_rank,
    require_shape,
    shape_of,
    shown,
)
from tvmops.ops.windows import Padding, sliding, spatial_sizes


def convolve(
    rank: int,
    x: te.Tensor,
    weight: te.Tensor,
    bias: te.Tensor | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    fill: Any = None,
) -> te.Tensor:
    """The padding holds zeros, or `fill`, which also allows integers."""
    fill = tirx.const(0, common_float(x, weight, bias)) if fill is None else fill
    sizes = spatial_sizes(x, rank)
    require_rank("the weight", weight, rank + 2, "filters, channels per group, and the window")
    filters, per_group, *kernel = shape_of(weight)
    *batch, channels = shape_of(x)[:-rank]
    if not divisible(filters, groups):
        raise BadValue(f"groups={groups} does not divide the {filters} filters")
    if not assume(channels, "==", per_group * groups):
        raise BadValue(
            f"the weight expects {per_group * groups} input channels (shape {shown(weight)}, "
            f"groups={groups}), but x has {channels} (shape {shown(x)})"
        )
    require_shape("the bias", bias, (filters,))
    window = sliding(sizes, tuple(kernel), stride, padding, dilation)
    channel, taps = te.reduce_axis((0, per_group), "channel"), window.taps()

    def element(*i: Any) -> Any:
        *item, which = i[:-rank]
        source = which // (filters // groups or 1) * per_group + channel
        seen = window.read(x, (*item, source), window.positions(i[-rank:], taps), fill)
        return te.sum(seen * weight(which, channel, *taps), axis=[channel, *taps])

    sums = te.compute((*batch, filters, *window.outputs), element)
    return (
        sums if bias is None else te.compute(sums.shape, lambda *i: sums(*i) + bias(i[len(batch)]))
    )


def numpy_convolve(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Any:
    rank = weight.ndim - 2
    window = sliding(x.shape[-rank:], weight.shape[2:], stride, padding, dilation)
    total: Any = 0
    for tap, seen in window.numpy_taps(x, 0):
        grouped = seen.reshape(
            *x.shape[: -rank - 1], groups, weight.shape[1], np.prod(window.outputs)
        )
        total = (
            total
            + weight[..., *tap].reshape(groups, len(weight) // groups, weight.shape[1]) @ grouped
        )
    total = total.reshape(*x.shape[: -rank - 1], len(weight), *window.outputs)
    return total if bias is None else total + bias.reshape(-1, *[1] * rank)


@op(
    reference=numpy_convolve,
    samples=[
        Sample((2, 3, 21), (19, 3, 3), (19,), padding=1),
        Sample((1, 4, 23), (6, 2, 4), stride=2, padding=((3, 0),), dilation=2, groups=2),
        Sample((5, 18), (5, 1, 4), (5,), padding="same", groups=5),
    ],
    dtypes=FLOATS,
)
def conv1d(
    x: te.Tensor,
    weight: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> te.Tensor:
    """Cross-correlation of x (NCW) with filters (OIW). Padding may be (before, after) pairs."""
    return convolve(1, x, weight, bias, stride, padding, dilation, groups)


@op(
    reference=numpy_convolve,
    samples=[
        Sample((2, 3, 9, 8), (20, 3, 3, 3), (20,), padding=1),
        Sample(
            (1, 4, 11, 10),
            (6, 2, 3, 2),
            stride=(2, 1),
            padding=((1, 0), (2, 1)),
            dilation=(1, 2),
            groups=2,
        ),
        Sample((1, 5, 7, 19), (5, 1, 3, 3), (5,), padding="same", groups=5),
        Sample((6, 5, 5), (7, 6, 1, 1)),
    ],
    dtypes=FLOATS,
)
def conv2d(
    x: te.Tensor,
    weight: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> te.Tensor:
    """Cross-correlation of x (NCHW) with filters (OIHW). Padding may be (before, after) pairs."""
    return convolve(2, x, weight, bias, stride, padding, dilation, groups)


@op(
    reference=numpy_convolve,
    samples=[
        Sample((2, 2, 3, 4, 5), (7, 2, 2, 3, 3), (7,), padding=1),
        Sample(
            (4, 5, 4, 7),
            (6, 2, 2, 1, 3),
            stride=(2, 1, 2),
            padding=((1, 0), 0, (2, 1)),
            dilation=(1, 1, 2),
            groups=2,
        ),
    ],
    dtypes=FLOATS,
)
def conv3d(
    x: te.Tensor,
    weight: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> te.Tensor:
    """Cross-correlation of x (NCDHW) with filters (OIDHW). Padding may be (before, after) pairs."""
    return convolve(3, x, weight, bias, stride, padding, dilation, groups)
