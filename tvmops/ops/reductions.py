"""Reductions over axes, as in NumPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dtypes import ALL, FLOATS, NUMBERS, UNSIGNED
from tvmops.core.errors import BadValue
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample, Uniform
from tvmops.ops.arguments import (
    Axes,
    at_least,
    dtype_of,
    many_axes,
    one_axis,
    position_dtype,
    shape_of,
    shown,
)
from tvmops.ops.broadcasting import elementwise, like
from tvmops.ops.movement import reshape

REDUCTION_SAMPLES = (
    Sample((5, 70), axis=-1),
    Sample((19, 3, 35), axis=0, keepdims=True),
    Sample((3, 4, 5), axis=(0, 2)),
    Sample((6, 7)),
)
_ARG_SAMPLES = tuple(s for s in REDUCTION_SAMPLES if not isinstance(s.attrs.get("axis"), tuple))
_TRUTH_SAMPLES = (*REDUCTION_SAMPLES, Sample((37, 2), axis=1), Sample((3, 0), axis=1))
least = te.comm_reducer(lambda a, b: tirx.Min(a, b), lambda dtype: _bound(dtype, 1), name="least")
greatest = te.comm_reducer(
    lambda a, b: tirx.Max(a, b), lambda dtype: _bound(dtype, 0), name="greatest"
)
product = te.comm_reducer(
    lambda a, b: tirx.Mul(a, b), lambda dtype: tirx.const(1, str(dtype)), name="product"
)


def _bound(dtype: Any, side: int) -> Any:
    return tirx.const(dtypes.extremes(str(dtype))[side], str(dtype))


def reduce(
    reducer: Callable[..., Any],
    x: te.Tensor,
    axis: Axes,
    keepdims: bool,
    term: Callable[[Any, list[Any]], Any] = lambda value, indices: value,
) -> te.Tensor:
    """`reducer` over the given axes, of `term` of each element and its indices."""
    shape, axes = shape_of(x), many_axes(axis, x.ndim)
    if not axes:
        return te.compute(shape, lambda *indices: term(x(*indices), list(indices)))
    inner = {n: te.reduce_axis((0, shape[n])) for n in sorted(axes)}
    kept = [n for n in range(x.ndim) if keepdims or n not in inner]

    def element(*indices: Any) -> Any:
        where = dict(zip(kept, indices)) | {n: axis.var for n, axis in inner.items()}
        place = [where[n] for n in range(x.ndim)]
        return reducer(term(x(*place), place), axis=list(inner.values()))

    return te.compute([1 if n in inner else shape[n] for n in kept], element)


def count(x: te.Tensor, axis: Axes) -> int:
    """How many elements go into each result."""
    return math.prod(shape_of(x)[n] for n in many_axes(axis, x.ndim))


def accumulator(x: te.Tensor) -> str:
    """NumPy sums integers and bools in 64 bits."""
    dtype = dtype_of(x)
    return dtype if dtype in FLOATS else "uint64" if dtype in UNSIGNED else "int64"


def _require_elements(x: te.Tensor, axis: Axes) -> None:
    if not at_least(1, *(shape_of(x)[n] for n in many_axes(axis, x.ndim))):
        raise BadValue(f"there is nothing to choose from along axis {axis} of shape {shown(x)}")


@op(reference=np.sum, samples=[*REDUCTION_SAMPLES, Sample((3, 0), axis=1)], dtypes=ALL)
def sum(x: te.Tensor, *, axis: Axes = None, keepdims: bool = False) -> te.Tensor:
    """The sum. Integers and bools give 64-bit integers."""
    return reduce(te.sum, x, axis, keepdims, lambda value, _: value.astype(accumulator(x)))


@op(
    reference=np.prod,
    samples=[
        Sample(Uniform((5, 19), 0.8, 1.3), axis=-1),
        Sample((3, 2, 35), axis=0, keepdims=True),
        Sample((2, 4, 3), axis=(0, 2)),
        Sample((2, 3)),
        Sample((3, 0), axis=1),
    ],
    dtypes=ALL,
)
def prod(x: te.Tensor, *, axis: Axes = None, keepdims: bool = False) -> te.Tensor:
    """The product. Integers and bools give 64-bit integers."""
    return reduce(product, x, axis, keepdims, lambda value, _: value.astype(accumulator(x)))


@op(reference=np.any, samples=_TRUTH_SAMPLES, dtypes=ALL)
def any(x: te.Tensor, *, axis: Axes = None, keepdims: bool = False) -> te.Tensor:
    """Whether some element is not zero. False if there are none."""
    return reduce(greatest, x, axis, keepdims, lambda value, _: value.astype("bool"))


@op(reference=np.all, samples=_TRUTH_SAMPLES, dtypes=ALL)
def all(x: te.Tensor, *, axis: Axes = None, keepdims: bool = False) -> te.Tensor:
    """Whether no element is zero. True if there are none."""
    return reduce(least, x, axis, keepdims, lambda value, _: value.astype("bool"))


@op(reference=np.mean, samples=REDUCTION_SAMPLES, dtypes=NUMBERS)
def mean(x: te.Tensor, *, axis: Axes = None, keepdims: bool = False) -> te.Tensor:
    """The average. Integers give float64."""
    dtype = dtype_of(x) if dtype_of(x) in FLOATS else "float64"
    total = reduce(te.sum, x, axis, keepdims, lambda v, _: v.astype(dtypes.arithmetic(dtype)))
    return elementwise(lambda v: tirx.Div(v, like(v, count(x, axis))).astype(dtype), total)


@op(reference=np.max, samples=REDUCTION_SAMPLES, dtypes=ALL)
def max(x: te.Tensor, *, axis: Axes = None, keepdims: bool = False) -> te.Tensor:
    """The greatest element, or NaN if there is one."""
    _require_elements(x, axis)
    return reduce(greatest, x, axis, keepdims)


@op(reference=np.min, samples=REDUCTION_SAMPLES, dtypes=ALL)
def min(x: te.Tensor, *, axis: Axes = None, keepdims: bool = False) -> te.Tensor:
    """The least element, or NaN if there is one."""
    _require_elements(x, axis)
    return reduce(least, x, axis, keepdims)


def _first(
    extreme: Callable[..., Any], x: te.Tensor, axis: int | None, keepdims: bool
) -> te.Tensor:
    """The least position that holds the extreme. Unlike a running argmax, any order finds it."""
    if axis is None:
        found = _first(extreme, reshape(x, shape=(-1,)), 0, False)
        return reshape(found, shape=(1,) * x.ndim) if keepdims else found
    along, best = one_axis(axis, x.ndim), extreme(x, axis=axis, keepdims=True)
    dtype = position_dtype(shape_of(x)[along])

    def position(value: Any, indices: list[Any]) -> Any:
        wanted = best(*indices[:along], 0, *indices[along + 1 :])
        hit = tirx.Or(tirx.EQ(value, wanted), tirx.NE(value, value))
        return tirx.Select(hit, indices[along].astype(dtype), _bound(dtype, 1))

    return elementwise(lambda v: v.astype("int64"), reduce(least, x, axis, keepdims, position))


@op(reference=np.argmax, samples=_ARG_SAMPLES, dtypes=ALL)
def argmax(x: te.Tensor, *, axis: int | None = None, keepdims: bool = False) -> te.Tensor:
    """The first position of the greatest element. A NaN counts as the greatest."""
    return _first(max, x, axis, keepdims)


@op(reference=np.argmin, samples=_ARG_SAMPLES, dtypes=ALL)
def argmin(x: te.Tensor, *, axis: int | None = None, keepdims: bool = False) -> te.Tensor:
    """The first position of the least element. A NaN counts as the least."""
    return _first(min, x, axis, keepdims)
