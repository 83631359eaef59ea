"""Stable sorts, in which a NaN is the greatest value.

An element's rank is the count of those that come before it. A scatter of the positions to their
ranks gives the order, and a gather gives the values.
"""

from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dims.size import is_open, minimum, typical
from tvmops.core.dtypes import ALL, FLOATS
from tvmops.core.errors import BadValue
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import at_least, dtype_of, one_axis, position_dtype, shape_of, shown
from tvmops.ops.broadcasting import elementwise, like
from tvmops.ops.movement import reshape
from tvmops.ops.scattering import replaced

_SHORTEST_ROW, _SHORTEST_CHUNK = 128, 4
"""Below these, to select takes as long as to sort the whole row."""

_SAMPLES = (
    Sample((3, 13)),
    Sample((7, 2, 5), axis=0),
    Sample((67,), axis=0),
    Sample((3, 4), axis=None),
    Sample((2, 0)),
)


def _key(value: Any) -> Any:
    """An integer that orders as `value` does. Both zeros give the same one, and so do all NaNs."""
    if dtype_of(value) not in FLOATS:
        return value.astype("uint8") if dtype_of(value) == "bool" else value
    value = value.astype(dtypes.arithmetic(dtype_of(value)))
    dtype = dtype_of(value).replace("float", "int")
    bits, most = tirx.reinterpret(dtype, value), tirx.max_value(dtype)
    magnitude = bits & most
    signed = tirx.Select(bits < like(bits, 0), like(bits, 0) - magnitude, magnitude)
    return tirx.Select(tirx.NE(value, value), most, signed)


def _order(x: te.Tensor, along: int, count: int, descending: bool = False) -> te.Tensor:
    """The positions of the first `count` elements in sorted order."""
    keys = elementwise(lambda v: tirx.bitwise_not(_key(v)) if descending else _key(v), x)
    length = shape_of(x)[along]
    dtype = position_dtype(length)
    other, source = te.reduce_axis((0, length)), te.reduce_axis((0, length))

    def rank(*i: Any) -> Any:
        mine, theirs = keys(*i), keys(*replaced(i, along, other))
        before = te.any(theirs < mine, te.all(tirx.EQ(theirs, mine), other.var < i[along]))
        return te.sum(tirx.Select(before, tirx.const(1, dtype), tirx.const(0, dtype)), axis=other)

    ranks = te.compute(shape_of(x), rank)

    def position(*i: Any) -> Any:
        hit = tirx.EQ(ranks(*replaced(i, along, source)), i[along].astype(dtype))
        found = source.var.astype("int64")
        return te.sum(tirx.Select(hit, found, like(found, 0)), axis=source)

    return te.compute(replaced(shape_of(x), along, count), position)


def _selected(x: te.Tensor, along: int, count: int, descending: bool) -> te.Tensor:
    """As `_order`. The first `count` lie in the `count` chunks whose own first come first.

    So one pass finds each chunk's first, and only those and the chosen chunks are put in order.
    """
    length, rows = shape_of(x)[along], shape_of(x)
    size = 1 << max(typical(length) // max(typical(count), 1), 1).bit_length() // 2
    if is_open(count) or not count or size < _SHORTEST_CHUNK or typical(length) < _SHORTEST_ROW:
        return _order(x, along, count, descending)
    chunks, within = -(-length // size), te.reduce_axis((0, size))
    taken = minimum(count, chunks)

    def key_at(i: Any, position: Any) -> Any:
        """Past the end it is the last key of all, and there a tie loses too."""
        key = _key(x(*replaced(i, along, position)))
        key = tirx.bitwise_not(key) if descending else key
        return te.if_then_else(position < length, key, tirx.max_value(dtype_of(key)))

    def first_of_chunk(*i: Any) -> Any:
        return te.min(key_at(i, i[along] * size + within), axis=within)

    best = _order(te.compute(replaced(rows, along, chunks), first_of_chunk), along, taken)
    chosen = _gather(best, _order(best, along, taken), along)

    def position_of(i: Any, n: Any) -> Any:
        chunk = te.max(chosen(*replaced(i, along, n // size)), 0)
        return te.min(chunk, chunks - 1) * size + n % size

    keys = te.compute(
        replaced(rows, along, taken * size), lambda *i: key_at(i, position_of(i, i[along]))
    )
    order = _order(keys, along, count)
    return te.compute(shape_of(order), lambda *i: position_of(i, order(*i)))


def _gather(x: te.Tensor, order: te.Tensor, along: int) -> te.Tensor:
    return te.compute(shape_of(order), lambda *i: x(*replaced(i, along, order(*i))))


def _with_axis(x: te.Tensor, axis: int | None) -> tuple[te.Tensor, int]:
    return (reshape(x, shape=(-1,)), 0) if axis is None else (x, one_axis(axis, x.ndim))


@op(reference=lambda x, axis=-1: np.sort(x, axis, kind="stable"), samples=_SAMPLES, dtypes=ALL)
def sort(x: te.Tensor, *, axis: int | None = -1) -> te.Tensor:
    """x in ascending order along `axis`, or flattened if that is None. NaNs come last."""
    x, along = _with_axis(x, axis)
    return _gather(x, _order(x, along, shape_of(x)[along]), along)


@op(reference=lambda x, axis=-1: np.argsort(x, axis, kind="stable"), samples=_SAMPLES, dtypes=ALL)
def argsort(x: te.Tensor, *, axis: int | None = -1) -> te.Tensor:
    """The positions that sort x along `axis`. Equal elements keep their order; NaNs come last."""
    x, along = _with_axis(x, axis)
    return _order(x, along, shape_of(x)[along])


def _topk(x: Any, k: int, axis: int = -1, largest: bool = True, dim: int | None = None) -> Any:
    axis = axis if dim is None else dim
    order = np.argsort(np.flip(x, axis) if largest else x, axis, kind="stable")
    if largest:
        order = x.shape[axis] - 1 - np.flip(order, axis)
    order = np.take(order, np.arange(k), axis)
    return np.take_along_axis(x, order, axis), order


@op(
    reference=_topk,
    samples=[
        Sample((3, 13), k=4),
        Sample((7, 5), k=2, dim=0, largest=False),
        Sample((67,), k=1, axis=0),
        Sample((2, 3), k=0),
        Sample((2, 131), k=3),
    ],
    dtypes=ALL,
)
def topk(
    x: te.Tensor, *, k: int, axis: int = -1, largest: bool = True, dim: int | None = None
) -> tuple[te.Tensor, te.Tensor]:
    """The k greatest or least elements along `axis` (PyTorch's `dim`), and their positions.

    The most extreme comes first, and of equal ones the earlier. A NaN counts as the greatest.
    """
    along = one_axis(axis if dim is None else dim, x.ndim)
    if not (at_least(0, k) and at_least(k, shape_of(x)[along])):
        raise BadValue(
            f"k must be from 0 to {shape_of(x)[along]} (axis {along} of shape {shown(x)}), not {k}"
        )
    order = _selected(x, along, k, descending=largest)
    return _gather(x, order, along), order
