"""Transposed convolution, as in `torch.nn.functional`, without multiplying by inserted zeros.

Input `i` reaches output `i * stride + tap * dilation - before`. So each phase of the output, which
is its position modulo the stride, is an ordinary convolution over the taps that reach it. Phases
with equally many taps are computed together, as if they were more filters: an axis has at most two
such bands, whatever its stride. A last stage interleaves the phases.

As in a padded convolution, a weight that is not finite also meets the zeros around the input.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import maximum
from tvmops.core.dims.spans import Span
from tvmops.core.dtypes import FLOATS
from tvmops.core.errors import BadValue
from tvmops.core.spec import Shape, show_shape
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import (
    Sizes,
    at_least,
    common_float,
    divisible,
    per_axis,
    require_fixed,
    require_rank,
    require_shape,
    shape_of,
    shown,
)
from tvmops.ops.windows import Padding, padding_pairs, spatial_sizes


@dataclass(frozen=True)
class _Spread:
    """One spatial axis. Its stride is `unit * period`, and its dilation `unit * gap`.

    Tap `phase + j * period` takes input `step - j * gap` to the position
    `unit * (step * period + phase * gap)` of the output before it is cropped.
    """

    size: int
    kernel: int
    unit: int
    period: int
    gap: int
    before: int
    outputs: int

    def bands(self) -> list[range]:
        """Runs of phases with equally many taps. A phase that no tap reaches is in none."""
        longer, reached = self.kernel % self.period, min(self.kernel, self.period)
        return [band for band in (range(longer), range(longer, reached)) if band]

    def taps(self, band: range) -> int:
        return len(range(band.start, self.kernel, self.period))

    def steps(self) -> Span:
        """Those that the output needs."""
        stride, lag = self.unit * self.period, (self.period - 1) * self.gap // self.period
        first = self.before // stride - lag
        return Span(first, (self.before + self.outputs - 1) // stride + 1 - first)

    def locate(self, output: Any) -> tuple[Any, Any, Any]:
        """Whether any phase holds an output, which one, and where among `steps`."""
        position = (output + self.before) // self.unit
        phase = position * pow(self.gap, -1, self.period) % self.period
        step = position // self.period - phase * self.gap // self.period
        return ((output + self.before) % self.unit).equal(0), phase, step - self.steps().start


def spreads(
    sizes: Shape, kernel: Shape, stride: Sizes, padding: Padding, extra: Sizes, dilation: Sizes
) -> list[_Spread]:
    rank, axes = len(sizes), []
    kernel, strides = per_axis("the kernel size", kernel, rank), per_axis("stride", stride, rank)
    dilations = per_axis("dilation", dilation, rank)
    require_fixed("the kernel size, stride or dilation", (kernel, strides, dilations))
    extras = per_axis("output_padding", extra, rank, least=0)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
    pads = padding_pairs(padding, sizes, spans, strides)
    for n, (size, step, (before, after)) in enumerate(zip(sizes, strides, pads)):
        if not at_least(extras[n] + 1, max(step, dilations[n])):
            raise BadValue(f"output_padding={extra} must be less than the stride or the dilation")
        full = (size - 1) * step + spans[n] + extras[n]
        outputs = full - before - after
        if isinstance(padding, str) and padding.lower() == "same":
            before, outputs = maximum(0, full - size * step) // 2, size * step
        if not at_least(1, outputs, size):
            raise BadValue(
                f"an input of {show_shape(sizes)} with padding {padding} leaves no output"
            )
        unit = math.gcd(step, dilations[n])
        axes.append(
            _Spread(size, kernel[n], unit, step // unit, dilations[n] // unit, before, outputs)
        )
    return axes


def _convolve_phases(
    x: te.Tensor, weight: te.Tensor, groups: int, axes: Sequence[_Spread], bands: Sequence[range]
) -> te.Tensor:
    """One band of each axis. The result's axes are the batch, the phases, filters and the steps."""
    rank, (channels, per_group) = len(axes), shape_of(weight)[:2]
    batch, zero = shape_of(x)[: -rank - 1], tirx.const(0, common_float(x))
    channel = te.reduce_axis((0, channels // groups), "channel")
    taps = [te.reduce_axis((0, axis.taps(band)), "tap") for axis, band in zip(axes, bands)]

    def element(*i: Any) -> Any:
        item, phases, which = i[: len(batch)], i[len(batch) : -rank - 1], i[-rank - 1]
        source = which // (per_group or 1) * (channels // groups) + channel
        positions, window, inside = [], [], []
        for axis, band, phase, step, tap in zip(axes, bands, phases, i[-rank:], taps):
            # Taking the taps from last to first makes the window slide forwards, as usual.
            j = axis.taps(band) - 1 - tap
            positions.append(step + axis.steps().start - j * axis.gap)
            window.append(band.start + phase + j * axis.period)
            inside += [positions[-1] >= 0, positions[-1] < axis.size]
        seen = te.if_then_else(te.all(*inside), x(*item, source, *positions), zero)
        factor = weight(source, which % (per_group or 1), *window)
        return te.sum(tirx.Mul(seen, factor), axis=[channel, *taps])

    steps = [axis.steps().length for axis in axes]
    return te.compute((*batch, *map(len, bands), per_group * groups, *steps), element)


def _convolve_transposed(
    rank: int,
    x: te.Tensor,
    weight: te.Tensor,
    bias: te.Tensor | None,
    stride: Sizes,
    padding: Padding,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> te.Tensor:
    dtype, sizes = common_float(x, weight, bias), spatial_sizes(x, rank)
    require_rank("the weight", weight, rank + 2, "channels, filters per group, and the window")
    expected, per_group, *kernel = shape_of(weight)
    *batch, channels = shape_of(x)[:-rank]
    if not assume(channels, "==", expected):
        raise BadValue(
            f"the weight expects {expected} input channels (shape {shown(weight)}), "
            f"but x has {channels} (shape {shown(x)})"
        )
    if not divisible(channels, groups):
        raise BadValue(f"groups={groups} does not divide the {channels} input channels")
    require_shape("the bias", bias, (per_group * groups,))
    axes = spreads(sizes, tuple(kernel), stride, padding, output_padding, dilation)
    stages = {
        bands: _convolve_phases(x, weight, groups, axes, bands)
        for bands in itertools.product(*(axis.bands() for axis in axes))
    }

    def interleave(*i: Any) -> Any:
        *item, which = i[:-rank]
        reached, phases, steps = zip(*(axis.locate(o) for axis, o in zip(axes, i[-rank:])))
        value = tirx.const(0, dtype)
        for bands, stage in stages.items():
            within = [phase - band.start for phase, band in zip(phases, bands)]
            tests = [test for p, band in zip(within, bands) for test in (p >= 0, p < len(band))]
            found = stage(*item, *within, which, *steps)
            value = te.if_then_else(te.all(*reached, *tests), found, value)
        return value if bias is None else value + bias(which)

    return te.compute((*batch, per_group * groups, *(axis.outputs for axis in axes)), interleave)


def _numpy_convolve_transposed(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Any:
    """Adds each tap's share to the places that it reaches, and crops."""
    rank, (channels, per_group) = weight.ndim - 2, weight.shape[:2]
    batch, sizes = x.shape[: -rank - 1], np.array(x.shape[-rank:])
    strides, dilations = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
    full = (sizes - 1) * strides + (np.array(weight.shape[2:]) - 1) * dilations + 1 + output_padding
    total: Any = np.zeros((*batch, per_group * groups, *(full + strides)), x.dtype)
    grouped = x.reshape(*batch, groups, channels // groups, sizes.prod())
    for tap in np.ndindex(*weight.shape[2:]):
        share = weight[..., *tap].reshape(groups, channels // groups, per_group).mT @ grouped
        places = map(slice, tap * dilations, tap * dilations + sizes * strides, strides)
        total[..., *places] += share.reshape(*batch, per_group * groups, *sizes)
    if padding == "same":
        starts = np.maximum(full - sizes * strides, 0) // 2
        stops = starts + sizes * strides
    else:
        pads = padding_pairs(0 if padding == "valid" else padding, x.shape[-rank:], (), ())
        starts, after = np.transpose(pads)
        stops = full - after
    total = total[..., *map(slice, starts, stops)]
    return total if bias is None else total + bias.reshape(-1, *[1] * rank)


@op(
    reference=_numpy_convolve_transposed,
    samples=[
        Sample((2, 3, 11), (3, 19, 3), (19,), stride=2, padding=1, output_padding=1),
        Sample((1, 4, 9), (4, 3, 4), stride=3, padding=((3, 0),), groups=2, dilation=2),
        Sample((5, 7), (5, 1, 2), (5,), stride=4, padding="same", groups=5, dilation=2),
    ],
    dtypes=FLOATS,
)
def conv_transpose1d(
    x: te.Tensor,
    weight: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> te.Tensor:
    """The transpose of `conv1d`, for x (NCW) and filters (IOW).

    Padding crops the output, and may be (before, after) pairs. "same" gives size * stride outputs.
    """
    return _convolve_transposed(
        1, x, weight, bias, stride, padding, output_padding, groups, dilation
    )


@op(
    reference=_numpy_convolve_transposed,
    samples=[
        Sample((2, 3, 4, 5), (3, 7, 4, 4), (7,), stride=2, padding=1),
        Sample(
            (1, 4, 5, 3),
            (4, 3, 3, 2),
            stride=(2, 3),
            padding=((1, 0), (2, 1)),
            output_padding=(1, 2),
            groups=2,
            dilation=(1, 2),
        ),
        Sample((3, 4, 7), (3, 5, 3, 2), (5,), padding="same"),
    ],
    dtypes=FLOATS,
)
def conv_transpose2d(
    x: te.Tensor,
    weight: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> te.Tensor:
    """The transpose of `conv2d`, for x (NCHW) and filters (IOHW).

    Padding crops the output, and may be (before, after) pairs. "same" gives size * stride outputs.
    """
    return _convolve_transposed(
        2, x, weight, bias, stride, padding, output_padding, groups, dilation
    )


@op(
    reference=_numpy_convolve_transposed,
    samples=[
        Sample((2, 3, 2, 3, 4), (3, 5, 2, 2, 2), (5,), stride=2),
        Sample(
            (4, 3, 2, 5),
            (4, 1, 2, 1, 3),
            stride=(1, 2, 2),
            padding=(1, 0, (0, 1)),
            output_padding=(0, 1, 0),
            groups=2,
            dilation=(2, 1, 1),
        ),
    ],
    dtypes=FLOATS,
)
def conv_transpose3d(
    x: te.Tensor,
    weight: te.Tensor,
    bias: te.Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> te.Tensor:
    """The transpose of `conv3d`, for x (NCDHW) and filters (IODHW).

    Padding crops the output, and may be (before, after) pairs. "same" gives size * stride outputs.
    """
    return _convolve_transposed(
        3, x, weight, bias, stride, padding, output_padding, groups, dilation
    )
