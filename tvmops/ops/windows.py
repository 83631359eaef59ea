"""The geometry of a sliding window, which convolution and pooling share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te

from tvmops.core.dims.size import maximum, minimum
from tvmops.core.errors import BadValue
from tvmops.core.spec import Shape, show_shape
from tvmops.ops.arguments import Sizes, as_tuple, at_least, per_axis, shape_of

Padding = int | str | tuple[int | tuple[int, int], ...]
"""A number, one for each axis, a (before, after) pair for each axis, "same" or "valid"."""


@dataclass(frozen=True)
class Sliding:
    """All fields have one entry for each spatial axis. `pads` are (before, after)."""

    sizes: Shape
    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: tuple[tuple[int, int], ...]
    outputs: Shape

    def taps(self) -> list[Any]:
        return [te.reduce_axis((0, extent), "tap") for extent in self.kernel]

    def positions(self, outputs: Sequence[Any], taps: Sequence[Any]) -> list[Any]:
        """Where a tap of a window falls in the unpadded input."""
        parts = zip(outputs, taps, self.strides, self.dilations, self.pads)
        return [o * stride + t * dilation - pad[0] for o, t, stride, dilation, pad in parts]

    def read(
        self, x: te.Tensor, leading: Sequence[Any], positions: Sequence[Any], fill: Any
    ) -> Any:
        tests = [test for p, n in zip(positions, self.sizes) for test in (p >= 0, p < n)]
        return te.if_then_else(te.all(*tests), x(*leading, *positions), fill)

    def numpy_taps(self, x: Any, fill: Any) -> Iterator[tuple[Shape, Any]]:
        """For references: each tap, with what it sees in every window."""
        spare = [
            (before, after + stride) for (before, after), stride in zip(self.pads, self.strides)
        ]
        padded: Any = np.pad(x, [(0, 0)] * (x.ndim - len(spare)) + spare, constant_values=fill)
        for tap in np.ndindex(*self.kernel):
            parts = zip(tap, self.dilations, self.strides, self.outputs)
            yield tap, padded[..., *(slice(t * d, t * d + s * n, s) for t, d, s, n in parts)]


def sliding(
    sizes: Shape,
    kernel: Sizes,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool = False,
) -> Sliding:
    rank = len(sizes)
    kernel, strides = per_axis("the kernel size", kernel, rank), per_axis("stride", stride, rank)
    dilations = per_axis("dilation", dilation, rank)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations)]
    pads = padding_pairs(padding, sizes, spans, strides)
    outputs = []
    for size, span, step, (before, after) in zip(sizes, spans, strides, pads):
        count = (size + before + after - span + (step - 1) * ceil_mode) // step + 1
        # The last window must start inside the input or its leading padding.
        starts = maximum((size + before - 1) // step + 1, count - 1)
        outputs.append(minimum(count, starts) if ceil_mode else count)
    if not at_least(1, *outputs):
        raise BadValue(
            f"a window of {show_shape(spans)} does not fit into {show_shape(sizes)} "
            f"with padding {padding}"
        )
    return Sliding(sizes, kernel, strides, dilations, pads, tuple(outputs))


def padding_pairs(
    padding: Padding, sizes: Shape, spans: Sequence[int], strides: Shape
) -> tuple[tuple[int, int], ...]:
    if isinstance(padding, str):
        if padding.lower() not in ("same", "valid"):
            raise BadValue(f"padding must be numbers, 'same' or 'valid', not {padding!r}")
        totals = [maximum(0, (n - 1) // s * s + w - n) for n, w, s in zip(sizes, spans, strides)]
        return tuple((t // 2, t - t // 2) if padding.lower() == "same" else (0, 0) for t in totals)
    given = as_tuple(padding)
    given = given * len(sizes) if len(given) == 1 else given
    pairs = tuple(pad if isinstance(pad, tuple) else (pad, pad) for pad in given)
    if len(pairs) != len(sizes) or not all(at_least(0, *pair) for pair in pairs):
        raise BadValue(
            f"padding must be one or {len(sizes)} sizes or pairs of at least 0, not {padding}"
        )
    return pairs


def spatial_sizes(x: te.Tensor, rank: int) -> Shape:
    if x.ndim not in (rank + 1, rank + 2):
        shape = show_shape(shape_of(x))
        raise BadValue(
            f"x must have a batch axis, channels and {rank} more axes, but has shape {shape}"
        )
    return shape_of(x)[-rank:]
