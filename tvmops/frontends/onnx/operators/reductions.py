"""Converters for reductions and running totals."""

import functools
import math
from collections.abc import Callable
from typing import Any

from tvm import te

from tvmops import ops
from tvmops.core import dtypes
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.operands import as_type, filled, private_op, widened
from tvmops.ops.arguments import many_axes, one_axis, shape_of
from tvmops.ops.broadcasting import elementwise, like, norm_root
from tvmops.ops.reductions import product
from tvmops.ops.scattering import replaced


@private_op
def _cumprod(x: te.Tensor, *, axis: int) -> te.Tensor:
    r = te.reduce_axis((0, shape_of(x)[axis]))

    def element(*i: Any) -> Any:
        factor = x(*replaced(i, axis, r))
        return product(te.if_then_else(r.var <= i[axis], factor, like(x, 1)), axis=r)

    return te.compute(x.shape, element)


def _cumulative(op: Any, neutral: int, site: Site, *, exclusive: int = 0, reverse: int = 0) -> Any:
    (axis,) = site.integers(1, "axis") or ()
    axis = one_axis(axis, site[0].ndim)
    x = ops.flip(site[0], axis=axis) if reverse else site[0]
    if exclusive:
        widths = tuple((int(n == axis), 0) for n in range(x.ndim))
        shifted = ops.pad(x, pad_width=widths, constant_values=neutral)
        x = ops.slice(shifted, starts=(0,), stops=(-1,), axes=(axis,))
    totals = op(x, axis=axis).astype(x.dtype)
    return ops.flip(totals, axis=axis) if reverse else totals


converts("CumSum")(functools.partial(_cumulative, ops.cumsum, 0))
converts("CumProd")(functools.partial(_cumulative, _cumprod, 1))


@converts("LogCumSumExp")
def _log_cumulative_sum_exp(site: Site, *, axis: int = 0) -> Any:
    """Each pass doubles the span of the totals. No single shift would suit every prefix."""
    x = widened(site[0])
    along = one_axis(axis, x.ndim)
    before, span = (slice(None),) * along, 1
    while span < x.shape[along]:
        joined = ops.logaddexp(x[*before, span:], x[*before, :-span])
        x, span = ops.concat(x[*before, :span], joined, axis=along), 2 * span
    return as_type(x, site[0].dtype)


def _real(x: Any) -> Any:
    return widened(x) if x.dtype in dtypes.FLOATS else x.astype("float64")


@private_op
def root(total: te.Tensor, *, p: int = 2) -> te.Tensor:
    """The last step of a p-norm."""
    return elementwise(lambda value: norm_root(value, p), total)


def _euclidean_norm(x: Any, *, axis: Any, keepdims: bool) -> Any:
    x = _real(x)
    return root((x * x).sum(axis, keepdims)) if axis else abs(x)


def _reduce(
    op: Any, site: Site, *, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    x, given = site[0], site.integers(1, "axes", axes)
    # Over no axes, the steps around the reduction, such as a square or a logarithm, still happen.
    chosen = () if not given and noop_with_empty_axes else many_axes(given or None, x.ndim)
    if op in (ops.max, ops.min) and not math.prod(x.shape[n] for n in chosen):
        shape = x.sum(chosen, bool(keepdims)).shape
        return filled(shape, x.dtype, dtypes.extremes(x.dtype)[op is ops.min])
    return op(x, axis=chosen, keepdims=bool(keepdims)).astype(x.dtype)


def _arg(
    op: Any, site: Site, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Any:
    x = ops.flip(site[0], axis=axis) if select_last_index else site[0]
    found = op(x, axis=axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "Sum": ops.sum,
    "Prod": ops.prod,
    "Max": ops.max,
    "Min": ops.min,
    "Mean": lambda x, **over: ops.mean(x, **over) if over["axis"] else x,
    "L1": lambda x, **over: ops.sum(abs(x), **over),
    "L2": _euclidean_norm,
    "SumSquare": lambda x, **over: ops.sum(ops.square(widened(x)), **over),
    "LogSum": lambda x, **over: ops.log(ops.sum(_real(x), **over)),
    "LogSumExp": lambda x, **over: ops.logsumexp(_real(x), **over),
}
for _name, _op in _REDUCTIONS.items():
    converts(f"Reduce{_name}")(functools.partial(_reduce, _op))
converts("ArgMax")(functools.partial(_arg, ops.argmax))
converts("ArgMin")(functools.partial(_arg, ops.argmin))
