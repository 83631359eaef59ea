"""Converters for reductions and running totals."""

import functools
import math
from typing import Any

import numpy as np

from tvmops import ops
from tvmops.core import dtypes
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.graph.graph import constant
from tvmops.ops.arguments import many_axes, one_axis


@converts("CumSum")
def _cumulative_sum(site: Site, *, exclusive: int = 0, reverse: int = 0) -> Any:
    (axis,) = site.integers(1, "axis") or ()
    axis = one_axis(axis, site[0].ndim)
    x = ops.flip(site[0], axis=axis) if reverse else site[0]
    if exclusive:
        shifted = ops.pad(x, pad_width=tuple((int(n == axis), 0) for n in range(x.ndim)))
        x = ops.slice(shifted, starts=(0,), stops=(-1,), axes=(axis,))
    totals = ops.cumsum(x, axis=axis).astype(x.dtype)
    return ops.flip(totals, axis=axis) if reverse else totals


def _euclidean_norm(x: Any, *, axis: Any, keepdims: bool) -> Any:
    x = x.astype(dtypes.arithmetic(x.dtype) if x.dtype in dtypes.FLOATS else "float64")
    return ops.sqrt((x * x).sum(axis, keepdims))


def _reduce(
    op: Any, site: Site, *, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    x, given = site[0], site.integers(1, "axes", axes)
    if not given and noop_with_empty_axes:
        return ops.abs(x) if op is _euclidean_norm else x
    chosen = many_axes(given or None, x.ndim)
    if op in (ops.max, ops.min) and not math.prod(x.shape[n] for n in chosen):
        identity = np.array(dtypes.extremes(x.dtype)[op is ops.min], dtypes.NUMPY[x.dtype])
        return ops.broadcast_to(constant(identity), shape=x.sum(chosen, bool(keepdims)).shape)
    return op(x, axis=chosen, keepdims=bool(keepdims)).astype(x.dtype)


def _arg(
    op: Any, site: Site, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Any:
    x = ops.flip(site[0], axis=axis) if select_last_index else site[0]
    found = op(x, axis=axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


for _name, _op in {"Mean": ops.mean, "Sum": ops.sum, "Max": ops.max, "Min": ops.min}.items():
    converts(f"Reduce{_name}")(functools.partial(_reduce, _op))
converts("ReduceProd")(functools.partial(_reduce, ops.prod))
converts("ReduceL2")(functools.partial(_reduce, _euclidean_norm))
converts("ArgMax")(functools.partial(_arg, ops.argmax))
converts("ArgMin")(functools.partial(_arg, ops.argmin))
