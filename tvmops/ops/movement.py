"""Operators that only move elements. Inside a graph they cost nothing: their users read through."""

import builtins
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core.dims.conditions import assume, same_shape
from tvmops.core.dims.size import greatest
from tvmops.core.dims.spans import span_of
from tvmops.core.dtypes import ALL
from tvmops.core.errors import BadValue
from tvmops.core.spec import as_shape, show_shape
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import (
    Axes,
    Sizes,
    divisible,
    many_axes,
    one_axis,
    require_fixed,
    shape_of,
    shown,
)
from tvmops.ops.broadcasting import broadcast_indices, broadcasts_to, promoted

Bounds = tuple[int | None, ...]
_MOST_PARTS, _GROUP = 128, 32
"""More parts are joined in groups first: LLVM's time grows faster than a kernel's size."""


@op(
    reference=lambda x, shape: x.reshape(shape),
    samples=[
        Sample((6, 4), shape=(2, -1, 3)),
        Sample((1,), shape=()),
        Sample((0, 4), shape=(2, 0)),
    ],
    dtypes=ALL,
)
def reshape(x: te.Tensor, *, shape: Sizes) -> te.Tensor:
    """The same elements in another shape. One size may be -1, to be worked out."""
    old, given = shape_of(x), shape if isinstance(shape, tuple | list) else (shape,)
    size, known = math.prod(old), math.prod(n for n in given if n != -1)
    new = tuple(size // known if n == -1 and known else n for n in given)
    negative = any(greatest(n) < 0 for n in new)
    if given.count(-1) > 1 or negative or not assume(math.prod(new), "==", size):
        raise BadValue(f"shape {shown(x)} has {size} elements, which do not fill {given}")

    def element(*indices: Any) -> Any:
        position = tirx.const(0, "int64")
        for index, extent in zip(indices, new):
            position = position * extent + index
        steps = [math.prod(old[n + 1 :]) or 1 for n in range(len(old))]
        return x(*(position // step % (extent or 1) for step, extent in zip(steps, old)))

    return te.compute(new, element)


@op(
    reference=lambda x, axes=None: np.transpose(x, axes),
    samples=[Sample((19, 35)), Sample((2, 3, 4, 5), axes=(0, 2, 3, 1))],
    dtypes=ALL,
)
def transpose(x: te.Tensor, *, axes: tuple[int, ...] | None = None) -> te.Tensor:
    """x with its axes in the given order; by default reversed."""
    order = tuple(reversed(range(x.ndim))) if axes is None else many_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise BadValue(f"axes {axes} must name each axis of shape {shown(x)}")
    shape = [shape_of(x)[n] for n in order]
    return te.compute(shape, lambda *i: x(*(i[order.index(n)] for n in range(x.ndim))))


def _slices(rank: int, starts: Bounds, stops: Bounds, steps: Bounds | None, axes: Axes) -> Any:
    chosen = many_axes(tuple(range(len(starts))) if axes is None else axes, rank)
    steps = (1,) * len(starts) if steps is None else steps
    if not len(starts) == len(stops) == len(steps) == len(chosen) or 0 in steps:
        raise BadValue("starts, stops, steps and axes must be equally long, and no step may be 0")
    cuts = dict(zip(chosen, map(builtins.slice, starts, stops, steps)))
    return tuple(cuts.get(n, builtins.slice(None)) for n in range(rank))


@op(
    reference=lambda x, starts, stops, steps=None, axes=None: x[
        _slices(x.ndim, starts, stops, steps, axes)
    ],
    samples=[
        Sample((5, 40), starts=(1, 3), stops=(4, None), steps=(1, 2)),
        Sample((3, 25), starts=(-2,), stops=(2,), steps=(-1,), axes=(1,)),
    ],
    dtypes=ALL,
)
def slice(
    x: te.Tensor, *, starts: Bounds, stops: Bounds, steps: Bounds | None = None, axes: Axes = None
) -> te.Tensor:
    """x[start:stop:step] along each of `axes`, by default the first ones, by Python's rules."""
    cuts = _slices(x.ndim, starts, stops, steps, axes)
    spans = list(map(span_of, cuts, shape_of(x)))
    steps = tuple(1 if span.length in (0, 1) else span.step for span in spans)
    return te.compute(
        [span.length for span in spans],
        lambda *indices: x(*(i * step + s.start for i, s, step in zip(indices, spans, steps))),
    )


@op(reference=np.flip, samples=[Sample((3, 21)), Sample((4, 5, 6), axis=(0, 1))], dtypes=ALL)
def flip(x: te.Tensor, *, axis: Axes = None) -> te.Tensor:
    """x with the order along the given axes reversed; by default along all."""
    axes = many_axes(axis, x.ndim)
    ends = (None,) * len(axes)
    return slice(x, starts=ends, stops=ends, steps=(-1,) * len(axes), axes=axes)


@op(reference=np.broadcast_to, samples=[Sample((3, 1), shape=(2, 3, 17))], dtypes=ALL)
def broadcast_to(x: te.Tensor, *, shape: Sizes) -> te.Tensor:
    """x repeated along new leading axes and along its axes of size 1."""
    new = as_shape(shape)
    if not broadcasts_to(shape_of(x), new):
        raise BadValue(f"shape {shown(x)} cannot be broadcast to {show_shape(new)}")
    return te.compute(new, lambda *indices: x(*broadcast_indices(shape_of(x), indices)))


@op(
    reference=lambda *xs, axis=0: np.concatenate(xs, axis),
    samples=[Sample((2, 19), (0, 19), (3, 19)), Sample((3, 5), (3, 33), (3, 1), axis=-1)],
    dtypes=ALL,
)
def concat(*xs: te.Tensor, axis: int = 0) -> te.Tensor:
    """The inputs, one after another along `axis`."""
    if not xs:
        raise BadValue("it needs at least one input")
    along, dtype = one_axis(axis, xs[0].ndim), promoted(*xs)
    others = [(*shape_of(x)[:along], x.ndim, *shape_of(x)[along + 1 :]) for x in xs]
    for n, other in enumerate(others):
        if not same_shape(others[0], other):
            raise BadValue(f"shapes {_first_and(xs, n)} differ outside axis {axis}")
    parts = [x for x in xs if shape_of(x)[along]] or xs[:1]
    if len(parts) > _MOST_PARTS:
        groups = (parts[n : n + _GROUP] for n in range(0, len(parts), _GROUP))
        joined = (_joined(group, along, dtype) for group in groups)
        return concat(*joined, axis=along)
    return _joined(parts, along, dtype)


def _joined(parts: Sequence[te.Tensor], along: int, dtype: str) -> te.Tensor:
    starts = [0, *itertools.accumulate(shape_of(x)[along] for x in parts)]

    def pick(indices: Sequence[Any], first: int, stop: int) -> Any:
        if stop - first == 1:
            place = (*indices[:along], indices[along] - starts[first], *indices[along + 1 :])
            return parts[first](*place).astype(dtype)
        middle = (first + stop) // 2
        sides = pick(indices, first, middle), pick(indices, middle, stop)
        return te.if_then_else(indices[along] < starts[middle], *sides)

    shape = (*shape_of(parts[0])[:along], starts[-1], *shape_of(parts[0])[along + 1 :])
    return te.compute(shape, lambda *indices: pick(indices, 0, len(parts)))


@op(
    reference=lambda *xs, axis=0: np.concatenate(xs, axis),
    samples=[Sample((2, 19), (3, 19)), Sample((3, 5), (7,), axis=None)],
    dtypes=ALL,
)
def concatenate(*xs: te.Tensor, axis: int | None = 0) -> te.Tensor:
    """NumPy's name for `concat`. With `axis=None` the inputs are flattened first."""
    if axis is None:
        return concat(*(reshape(x, shape=(-1,)) for x in xs))
    return concat(*xs, axis=axis)


@op(
    reference=lambda *xs, axis=0: np.stack(xs, axis),
    samples=[Sample((2, 19), (2, 19), (2, 19)), Sample((3, 5), (3, 5), axis=-1), Sample((), ())],
    dtypes=ALL,
)
def stack(*xs: te.Tensor, axis: int = 0) -> te.Tensor:
    """The inputs, which have one shape, side by side along a new axis."""
    if not xs:
        raise BadValue("it needs at least one input")
    for n, x in enumerate(xs):
        if not same_shape(shape_of(xs[0]), shape_of(x)):
            raise BadValue(f"the inputs must have one shape, not {_first_and(xs, n)}")
    shape, along = shape_of(xs[0]), one_axis(axis, xs[0].ndim + 1)
    return concat(*(reshape(x, shape=(*shape[:along], 1, *shape[along:])) for x in xs), axis=along)


@op(
    reference=np.split,
    samples=[
        Sample((6, 19), indices_or_sections=3),
        Sample((3, 25), indices_or_sections=(2, -4, 30), axis=-1),
    ],
    dtypes=ALL,
)
def split(x: te.Tensor, *, indices_or_sections: Sizes, axis: int = 0) -> tuple[te.Tensor, ...]:
    """A tuple of the pieces of x: so many equal ones, or those between the given positions."""
    size, cuts = shape_of(x)[one_axis(axis, x.ndim)], indices_or_sections
    if not isinstance(cuts, tuple):
        require_fixed("the number of sections", cuts)
        if not divisible(size, cuts):
            raise BadValue(f"axis {axis} of shape {shown(x)} has no {cuts} equal sections")
        cuts = tuple(size // cuts * n for n in range(1, cuts))
    return tuple(
        slice(x, starts=(start,), stops=(stop,), axes=axis)
        for start, stop in itertools.pairwise((0, *cuts, size))
    )


def _first_and(xs: tuple[te.Tensor, ...], odd: int) -> str:
    """Two shapes tell the fault, however many inputs there are."""
    return f"{shown(xs[0])}, {shown(xs[odd])}" + f" (inputs 0 and {odd})" * (len(xs) > 2)
