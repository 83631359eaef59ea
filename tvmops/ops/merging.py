"""Elementwise operators over any number of inputs, which are broadcast together."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core.dtypes import ALL, FLOATS, NUMBERS, arithmetic
from tvmops.core.errors import BadValue
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arithmetic import add, maximum
from tvmops.ops.broadcasting import as_dtype, elementwise, like, promoted

_SAMPLES = (Sample((3, 37), (3, 37), (3, 37)), Sample((2, 1, 19), (4, 1), (), (19,)), Sample((5,)))


def _common(xs: Sequence[te.Tensor]) -> str:
    if not xs:
        raise BadValue("it needs at least one input")
    return promoted(*xs)


def _fold(combine: Callable[..., Any], xs: Sequence[te.Tensor], dtype: str) -> te.Tensor:
    """As a balanced tree, in `dtype` from the start, so that narrow inputs do not overflow."""
    if len(xs) == 1:
        return as_dtype(xs[0], dtype)
    middle = (len(xs) + 1) // 2
    return combine(_fold(combine, xs[:middle], dtype), _fold(combine, xs[middle:], dtype))


@op(reference=lambda *xs: functools.reduce(np.add, xs), samples=_SAMPLES, dtypes=ALL)
def add_n(*xs: te.Tensor) -> te.Tensor:
    """The sum of the inputs, added pairwise."""
    return _fold(add, xs, _common(xs))


@op(reference=lambda *xs: np.mean(np.broadcast_arrays(*xs), 0), samples=_SAMPLES, dtypes=NUMBERS)
def mergeavg(*xs: te.Tensor) -> te.Tensor:
    """The average of the inputs. Integers give float64."""
    dtype = _common(xs) if _common(xs) in FLOATS else "float64"
    total = _fold(add, xs, arithmetic(dtype))
    return elementwise(lambda v: tirx.Div(v, like(v, len(xs))).astype(dtype), total)


@op(reference=lambda *xs: np.max(np.broadcast_arrays(*xs), 0), samples=_SAMPLES, dtypes=ALL)
def mergemax(*xs: te.Tensor) -> te.Tensor:
    """The greatest of the inputs, or NaN if one is."""
    return _fold(maximum, xs, _common(xs))
