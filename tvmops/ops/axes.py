"""Operators that add, drop or reorder axes, as in NumPy."""

import numpy as np
from tvm import te

from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import differ
from tvmops.core.dtypes import ALL
from tvmops.core.errors import BadValue
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import Axes, Sizes, many_axes, one_axis, require_fixed, shape_of, shown
from tvmops.ops.movement import reshape, transpose


@op(
    reference=np.squeeze,
    samples=[Sample((1, 3, 1, 19)), Sample((1, 5, 1), axis=-1), Sample((1, 1), axis=(0, 1))],
    dtypes=ALL,
)
def squeeze(x: te.Tensor, *, axis: Axes = None) -> te.Tensor:
    """x without the given axes of size 1; by default without all of them."""
    shape = shape_of(x)
    ones = [n for n, size in enumerate(shape) if not differ(size, 1)]
    if axis is None:
        require_fixed("without axis=, a size that may be 1", [shape[n] for n in ones])
    dropped = ones if axis is None else sorted(many_axes(axis, x.ndim))
    for n in dropped:
        if not assume(shape[n], "==", 1):
            raise BadValue(f"axis {n} of shape {shown(x)} does not have size 1")
    return reshape(x, shape=tuple(size for n, size in enumerate(shape) if n not in dropped))


@op(
    reference=np.expand_dims,
    samples=[Sample((3, 19), axis=1), Sample((5,), axis=(-1, 0)), Sample((), axis=0)],
    dtypes=ALL,
)
def expand_dims(x: te.Tensor, *, axis: Sizes) -> te.Tensor:
    """x with new axes of size 1, at the given positions of the result."""
    shape = list(shape_of(x))
    for n in sorted(many_axes(axis, x.ndim + (1 if isinstance(axis, int) else len(axis)))):
        shape.insert(n, 1)
    return reshape(x, shape=tuple(shape))


@op(reference=np.swapaxes, samples=[Sample((3, 4, 19), axis1=0, axis2=-1)], dtypes=ALL)
def swapaxes(x: te.Tensor, *, axis1: int, axis2: int) -> te.Tensor:
    """x with two axes exchanged."""
    a, b = one_axis(axis1, x.ndim), one_axis(axis2, x.ndim)
    return transpose(x, axes=tuple({a: b, b: a}.get(n, n) for n in range(x.ndim)))


@op(
    reference=np.moveaxis,
    samples=[
        Sample((3, 4, 19), source=-1, destination=0),
        Sample((2, 3, 4, 5), source=(0, 1), destination=(-1, 1)),
    ],
    dtypes=ALL,
)
def moveaxis(x: te.Tensor, *, source: Sizes, destination: Sizes) -> te.Tensor:
    """x with the `source` axes at the `destination` positions. The others keep their order."""
    moved, places = many_axes(source, x.ndim), many_axes(destination, x.ndim)
    if len(moved) != len(places):
        raise BadValue(f"source {source} and destination {destination} must be equally long")
    order = [n for n in range(x.ndim) if n not in moved]
    for place, axis in sorted(zip(places, moved)):
        order.insert(place, axis)
    return transpose(x, axes=tuple(order))
