"""Converters for operators that read at positions given as data."""

import math
from typing import Any

from tvm import te

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.size import below, dims_in
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.codes import moves
from tvmops.frontends.onnx.operators.operands import counting, private_op, resolved, within
from tvmops.ops.arguments import one_axis, shape_of


@private_op
def _take_within(x: te.Tensor, indices: te.Tensor, *, axis: int) -> te.Tensor:
    shape, end = shape_of(x), axis + indices.ndim

    def element(*i: Any) -> Any:
        position = te.min(te.max(indices(*i[axis:end]).astype("int64"), 0), shape[axis] - 1)
        return x(*i[:axis], position, *i[end:])

    return te.compute((*shape[:axis], *shape_of(indices), *shape[axis + 1 :]), element)


@moves("Gather")
def _gather(site: Site, *, axis: int = 0) -> Any:
    """Positions from a constant, such as a stretch of position ids, are checked once."""
    x, indices = site[0], site[1]
    if dims_in(indices.shape) and (all_of := site.knowledge.moved_from(indices)) is not None:
        along = one_axis(axis, x.ndim)
        if all_of.size and all_of.min() >= 0 and below(int(all_of.max()), x.shape[along]):
            return _take_within(x, indices, axis=along)
    return ops.take(x, indices, axis=axis)


@moves("GatherElements")
def _gather_elements(site: Site, *, axis: int = 0) -> Any:
    x, indices = site[0], site[1]
    along = one_axis(axis, x.ndim)
    lines = [slice(None) if n == along else slice(size) for n, size in enumerate(indices.shape)]
    return ops.take_along_axis(x[tuple(lines)], indices, axis=along)


def as_rows(x: Any, indices: Any, batch_dims: int = 0) -> tuple[Any, Any]:
    """x with the axes that rows of `indices` address made one, and the positions along that."""
    depth, batch = indices.shape[-1], x.shape[:batch_dims]
    if not 0 <= batch_dims < indices.ndim or indices.shape[:batch_dims] != batch:
        raise BadValue(f"{x.spec} and its indices, {indices.spec}, do not share {batch_dims} axes")
    if batch_dims + depth > x.ndim:
        raise BadValue(f"its indices name {batch_dims + depth} axes of {x.spec}")
    flat: Any = 0
    if batch_dims or not depth:
        rest = indices.ndim - 1 - batch_dims
        items = counting(math.prod(batch)).reshape((*batch, *[1] * rest))
        flat = ops.broadcast_to(items, shape=indices.shape[:-1])
    end = batch_dims + depth
    for n, size in enumerate(x.shape[batch_dims:end]):
        flat = flat * size + resolved(indices[..., n], size)
    return x.reshape(math.prod(x.shape[:end]), *x.shape[end:]), flat


@moves("GatherND")
def _gather_nd(site: Site, *, batch_dims: int = 0) -> Any:
    return ops.take(*as_rows(site[0], site[1], batch_dims), axis=0)


@converts("OneHot")
def _one_hot(site: Site, *, axis: int = -1) -> Any:
    """An index out of range is no error here: it switches nothing on."""
    indices, values = site[0], site[2]
    (depth,) = site.integers(1, "depth") or ()
    if depth < 0 or values.shape != (2,):
        raise BadValue(f"it needs a depth of at least 0 and 2 values, not {depth}, {values.spec}")
    along = one_axis(axis, indices.ndim + 1)
    chosen = ops.expand_dims(indices.astype("int64"), axis=along)
    if indices.dtype not in dtypes.UNSIGNED:
        chosen = ops.where(chosen < 0, chosen + depth, chosen)
    return ops.where(chosen == counting(depth, trailing=indices.ndim - along), values[1], values[0])


@converts("Trilu")
def _trilu(site: Site, *, upper: int = 1) -> Any:
    x = site[0]
    if site[1] is None or site.constant(1) is not None:
        (diagonal,) = site.integers(1, "diagonal") or (0,)
        return (ops.triu if upper else ops.tril)(x, k=diagonal)
    if x.ndim < 2:
        raise BadValue(f"it needs matrices, not {x.spec}")
    heights, k = counting(x.shape[-1]) - counting(x.shape[-2], trailing=1), site[1].reshape(())
    return ops.where(heights >= k if upper else heights <= k, x, ops.zeros_like(x))


@converts("ReverseSequence")
def _reverse_sequence(site: Site, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    x = site[0]
    if {batch_axis, time_axis} != {0, 1}:
        raise BadValue(f"its axes must be 0 and 1, not {batch_axis} and {time_axis}")
    if x.ndim < 2 or site[1].shape != (x.shape[batch_axis],):
        raise BadValue(f"{site[1].spec} does not hold a length for each sequence of {x.spec}")
    steps = x.shape[time_axis]
    lengths = within(site[1], size=steps + 1).reshape(x.shape[batch_axis], 1)
    times = counting(steps)
    sources = ops.where(times < lengths, lengths - 1 - times, times)
    sources = (sources.T if batch_axis else sources).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    return ops.take_along_axis(x, sources, axis=time_axis)
