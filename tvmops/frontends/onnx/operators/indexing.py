"""Converters for operators that read at positions given as data."""

import dataclasses
import math
from typing import Any

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.conditions import same_shape
from tvmops.core.dims.size import below, dims_in
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.codes import moves
from tvmops.frontends.onnx.operators.operands import counting, resolved, window, within
from tvmops.graph.graph import Node
from tvmops.ops.arguments import one_axis


@moves("Gather")
def _gather(site: Site, *, axis: int = 0) -> Any:
    """Positions from a constant, such as a stretch of position ids, are checked once."""
    x, indices = site[0], site[1]
    taken = ops.take(x, indices, axis=axis)
    source = site.knowledge.moved_from(indices) if dims_in(indices.shape) else None
    listed = None if source is None else site.knowledge.constant(source)
    if listed is None or listed.min(initial=0) < 0:
        return taken
    if not below(int(listed.max(initial=0)), x.shape[axis]):
        return taken
    node = taken.node
    unchecked = dataclasses.replace(node.definition, checks=())
    return Node(node.op, node.inputs, node.attrs, unchecked).outputs[0]


@moves("GatherElements")
def _gather_elements(site: Site, *, axis: int = 0) -> Any:
    x, indices = site[0], site[1]
    along = one_axis(axis, x.ndim)
    if dims_in([x.shape, indices.shape]) and x.ndim == indices.ndim:
        for n, size in enumerate(indices.shape):
            x = x if n == along or x.shape[n] == size else window(x, axis=n, length=size)
        return ops.take_along_axis(x, indices, axis=along)
    lines = [slice(None) if n == along else slice(size) for n, size in enumerate(indices.shape)]
    return ops.take_along_axis(x[tuple(lines)], indices, axis=along)


def as_rows(x: Any, indices: Any, batch_dims: int = 0) -> tuple[Any, Any]:
    """x with the axes that rows of `indices` address made one, and the positions along that."""
    depth, batch = int(indices.shape[-1]), x.shape[:batch_dims]
    if not 0 <= batch_dims < indices.ndim or not same_shape(indices.shape[:batch_dims], batch):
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
    (depth,) = site.sizes(1, "depth") or ()
    if below(depth, 0) or not same_shape(values.shape, (2,)):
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
    if x.ndim < 2 or not same_shape(site[1].shape, (x.shape[batch_axis],)):
        raise BadValue(f"{site[1].spec} does not hold a length for each sequence of {x.spec}")
    steps = x.shape[time_axis]
    lengths = within(site[1], size=steps + 1).reshape(x.shape[batch_axis], 1)
    times = counting(steps)
    sources = ops.where(times < lengths, lengths - 1 - times, times)
    sources = (sources.T if batch_axis else sources).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    return ops.take_along_axis(x, sources, axis=time_axis)
