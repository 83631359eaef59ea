"""Operators that extend an array past its ends, or repeat it, as in NumPy."""

from typing import Any

import numpy as np
from tvm import te

from tvmops.core.dims.size import at_most, is_open, maximum, minimum
from tvmops.core.dtypes import ALL
from tvmops.core.errors import BadValue
from tvmops.core.spec import as_shape
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import (
    Axes,
    Sizes,
    as_tuple,
    at_least,
    dtype_of,
    literal,
    one_axis,
    shape_of,
    shown,
)
from tvmops.ops.movement import reshape

Widths = int | tuple[int | tuple[int, ...], ...]
Number = bool | int | float
Fills = Number | tuple[Number | tuple[Number, ...], ...]
_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def _sides(name: str, given: Widths | Fills, rank: int) -> Any:
    """A (before, after) pair for each axis."""
    try:
        np.shape(given)  # refuses ragged tuples
        return np.broadcast_to(np.array(given, object), (rank, 2)).tolist()
    except ValueError:
        raise BadValue(
            f"{name} must be a number, a (before, after) pair or {rank} such pairs, not {given}"
        ) from None


def _folded(position: Any, size: int, mode: str) -> Any:
    """The element that stands at a position which may be outside the array."""
    if mode == "wrap":
        return position % maximum(size, 1)
    if mode != "edge" and not at_most(size, 1):
        mirror = 2 * size - (2 if mode == "reflect" else 1)
        position %= maximum(mirror if mode == "reflect" else 2 * size, 1)
        # A mirrored position is in range already, but only the clamp below proves that.
        position = te.min(position, mirror - position)
    return te.max(0, te.min(position, size - 1))


@op(
    reference=np.pad,
    samples=[
        Sample((3, 19), pad_width=((1, 0), (2, 3))),
        Sample((4, 5), pad_width=(1, 2), constant_values=((1, 2), (3, 0))),
        Sample((3, 17), pad_width=((0, 0), (2, 1)), mode="edge"),
        Sample((2, 4, 9), pad_width=((0, 0), (3, 1), (2, 5)), mode="reflect"),
        Sample((2, 5), pad_width=(3, 6), mode="symmetric"),
        Sample((3, 7), pad_width=((2, 1), (0, 4)), mode="wrap"),
    ],
    dtypes=ALL,
)
def pad(
    x: te.Tensor, *, pad_width: Widths, mode: str = "constant", constant_values: Fills = 0
) -> te.Tensor:
    """x with more elements before and after each axis.

    `pad_width` and `constant_values` are one number, one (before, after) pair, or a pair for each
    axis. The modes extend 1 2 3 with: "constant" 0 0, "edge" 3 3, "reflect" 2 1, "symmetric" 3 2,
    and "wrap" 1 2.
    """
    shape, widths = shape_of(x), _sides("pad_width", pad_width, x.ndim)
    fills = _sides("constant_values", constant_values, x.ndim)
    if mode not in _MODES:
        raise BadValue(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
    if not all(at_least(0, *pair) for pair in widths):
        raise BadValue(f"pad_width {pad_width} has a negative size; crop with slice")
    if mode != "constant" and constant_values != 0:
        raise BadValue(f"constant_values applies to mode 'constant', not {mode!r}")
    needed = (minimum(sum(pair), 1) for pair in widths)
    if mode != "constant" and not all(map(at_least, needed, shape)):
        raise BadValue(f"mode {mode!r} cannot extend an empty axis of shape {shown(x)}")

    def element(*i: Any) -> Any:
        positions = [index - before for index, (before, _) in zip(i, widths)]
        if mode != "constant":
            parts = zip(positions, shape, widths)
            return x(*(_folded(p, size, mode) if any(pair) else p for p, size, pair in parts))
        # Later axes are padded last, so their constants fill the corners.
        value = x(*positions)
        for position, size, pair in zip(positions, shape, fills):
            for inside, fill in zip((position >= 0, position < size), pair):
                value = te.if_then_else(
                    inside, value, literal("constant_values", fill, dtype_of(x))
                )
        return value

    return te.compute(as_shape(size + sum(pair) for size, pair in zip(shape, widths)), element)


@op(
    reference=lambda x, reps: np.tile(x, reps),
    samples=[Sample((3, 7), reps=3), Sample((2, 19), reps=(2, 3, 1)), Sample((3,), reps=0)],
    dtypes=ALL,
)
def tile(x: te.Tensor, *, reps: Sizes) -> te.Tensor:
    """Copies of all of x, `reps` of them along each of the last axes."""
    counts = as_tuple(reps)
    if not at_least(0, *counts):
        raise BadValue(f"reps must be at least 0, not {reps}")
    extra = len(counts) - x.ndim
    shape, counts = (1,) * extra + shape_of(x), (1,) * -extra + counts
    return te.compute(
        as_shape(size * count for size, count in zip(shape, counts)),
        lambda *i: x(*[index % (size or 1) for index, size in zip(i, shape)][max(0, extra) :]),
    )


@op(
    reference=np.repeat,
    samples=[Sample((3, 19), repeats=2, axis=0), Sample((2, 5), repeats=3)],
    dtypes=ALL,
)
def repeat(x: te.Tensor, *, repeats: int, axis: int | None = None) -> te.Tensor:
    """Each element `repeats` times in a row along `axis`, or in the flattened array."""
    if not at_least(0, repeats):
        raise BadValue(f"repeats must be at least 0, not {repeats}")
    if axis is None or not x.ndim:
        x = reshape(x, shape=(-1,))
    along = one_axis(axis or 0, x.ndim)
    return te.compute(
        as_shape(size * repeats if n == along else size for n, size in enumerate(shape_of(x))),
        lambda *i: x(*i[:along], i[along] // (repeats or 1), *i[along + 1 :]),
    )


@op(
    reference=np.roll,
    samples=[
        Sample((3, 19), shift=4, axis=1),
        Sample((4, 5, 6), shift=(-1, 13), axis=(0, 2)),
        Sample((3, 7), shift=-2),
    ],
    dtypes=ALL,
)
def roll(x: te.Tensor, *, shift: Sizes, axis: Axes = None) -> te.Tensor:
    """x moved forwards along the axes, or as if flattened. What leaves one end enters the other."""
    shape = shape_of(x)
    if axis is None:
        return reshape(roll(reshape(x, shape=(-1,)), shift=shift, axis=0), shape=shape)
    try:
        moves = np.stack(np.broadcast_arrays(shift, axis), -1).reshape(-1, 2).tolist()
    except ValueError:
        raise BadValue(f"shift {shift} and axis {axis} must be equally long") from None
    totals = [0] * x.ndim
    for by, along in moves:
        totals[one_axis(along, x.ndim)] += by
    if totals and totals[-1] and is_open(shape[-1]):
        x, totals[-1] = _rolled_rows(x, totals[-1]), 0
    sizes = [size or 1 for size in shape]
    return te.compute(
        shape, lambda *i: x(*((index + -by % n) % n for index, by, n in zip(i, totals, sizes)))
    )


def _rolled_rows(x: te.Tensor, by: int) -> te.Tensor:
    """In two runs, as a remainder by an open size would be worked out for each element."""
    length = shape_of(x)[-1]
    cut = minimum(maximum(by % length, 0), length)
    return te.compute(
        x.shape,
        lambda *i: te.if_then_else(
            i[-1] < cut, x(*i[:-1], i[-1] + (length - cut)), x(*i[:-1], i[-1] - cut)
        ),
    )
