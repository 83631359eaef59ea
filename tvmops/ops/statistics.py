"""Reductions that take two passes: one for a centre or a peak, and one relative to it."""

from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core.dims.size import is_open
from tvmops.core.dtypes import FLOATS, NUMBERS, arithmetic
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import Axes, dtype_of, many_axes, shape_of
from tvmops.ops.arithmetic import add, square, subtract
from tvmops.ops.broadcasting import as_dtype, elementwise, inexact, is_finite, like, norm_root
from tvmops.ops.functions import exp, log
from tvmops.ops.movement import reshape
from tvmops.ops.reductions import REDUCTION_SAMPLES, count, greatest, mean, reduce, sum

_SPREAD_SAMPLES = (*REDUCTION_SAMPLES, Sample((4, 21), axis=1, ddof=1))


def _spread_dtype(x: te.Tensor) -> str:
    return dtype_of(x) if dtype_of(x) in FLOATS else "float64"


def _variance(x: te.Tensor, axis: Axes, ddof: float, keepdims: bool) -> te.Tensor:
    x = as_dtype(x, arithmetic(_spread_dtype(x)))
    total = sum(
        square(subtract(x, mean(x, axis=axis, keepdims=True))), axis=axis, keepdims=keepdims
    )
    terms = count(x, axis)

    def freedom(value: Any) -> Any:
        if is_open(terms) or is_open(ddof):
            return te.max(like(value, terms) - like(value, ddof), like(value, 0))
        return like(value, max(terms - ddof, 0))

    return elementwise(lambda v: tirx.Div(v, freedom(v)), total)


@op(reference=np.var, samples=_SPREAD_SAMPLES, dtypes=NUMBERS)
def var(x: te.Tensor, *, axis: Axes = None, ddof: float = 0, keepdims: bool = False) -> te.Tensor:
    """The squared deviations from the mean, summed and divided by their count less `ddof`.

    Integers give float64.
    """
    return as_dtype(_variance(x, axis, ddof, keepdims), _spread_dtype(x))


@op(reference=np.std, samples=_SPREAD_SAMPLES, dtypes=NUMBERS)
def std(x: te.Tensor, *, axis: Axes = None, ddof: float = 0, keepdims: bool = False) -> te.Tensor:
    """The square root of `var`. As in PyTorch, its gradient is 0 where all elements are equal."""
    return as_dtype(elementwise(norm_root, _variance(x, axis, ddof, keepdims)), _spread_dtype(x))


@op(
    reference=lambda x, axis=None, keepdims=False: np.logaddexp.reduce(x, axis, keepdims=keepdims),
    samples=[*REDUCTION_SAMPLES, Sample((3, 0), axis=1)],
    dtypes=FLOATS,
)
def logsumexp(x: te.Tensor, *, axis: Axes = None, keepdims: bool = False) -> te.Tensor:
    """log(sum(exp(x))), without overflow on the way. Of no elements it is minus infinity."""
    x = as_dtype(x, inexact(x))
    peak = reduce(greatest, x, axis, keepdims=True)
    # An infinite peak would be subtracted from itself, and needs no shift anyway.
    shift = elementwise(lambda v: tirx.Select(is_finite(v), v, like(v, 0)), peak)
    result = add(log(sum(exp(subtract(x, shift)), axis=axis, keepdims=True)), shift)
    dropped = () if keepdims else many_axes(axis, x.ndim)
    return reshape(
        result, shape=tuple(n for k, n in enumerate(shape_of(result)) if k not in dropped)
    )
