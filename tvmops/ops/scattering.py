"""Operators that write at positions given as data. A position out of range is an IndexError."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core.dtypes import ALL, INTEGERS, NUMBERS
from tvmops.core.errors import BadType, BadValue
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample, Uniform
from tvmops.ops.arguments import dtype_of, one_axis, require_dtype, require_shape, shape_of, shown
from tvmops.ops.broadcasting import elementwise, like
from tvmops.ops.indexing import fits_inside, from_either_end
from tvmops.ops.movement import broadcast_to, reshape
from tvmops.ops.reductions import greatest


def checked(positions: te.Tensor, size: int) -> te.Tensor:
    """`positions` as int64, with an IndexError for any that is not from 0 up to `size`.

    Only reads are checked, so they are read from a table of 0, 1, 2, ... that is never stored.
    """
    table = te.compute((size,), lambda n: n.astype("int64"))
    return elementwise(lambda position: table(position), positions)


def replaced(indices: Any, axis: int, index: Any) -> tuple[Any, ...]:
    return (*indices[:axis], index, *indices[axis + 1 :])


def _targets(
    x: te.Tensor, indices: te.Tensor, updates: te.Tensor, axis: int | None, dim: int | None
) -> tuple[int, te.Tensor]:
    """The axis, and the positions along it, counted from its start."""
    given = axis if dim is None else dim
    if given is None:
        raise BadType("attribute 'axis' is required")
    require_dtype("indices", indices, INTEGERS, "integers")
    require_dtype("updates", updates, [dtype_of(x)], f"{dtype_of(x)} as x does")
    along = one_axis(given, x.ndim)
    size = shape_of(x)[along]
    return along, checked(elementwise(lambda index: from_either_end(index, size), indices), size)


def _for_each_index(x: te.Tensor, indices: te.Tensor, updates: te.Tensor, along: int) -> te.Tensor:
    """`updates`, with one for each index, once it is clear that the shapes fit."""
    shape = shape_of(indices)
    if not fits_inside(shape, shape_of(x), along):
        raise BadValue(
            f"indices (shape {shown(indices)}) must have the rank of x (shape {shown(x)}), "
            f"and be no longer than it outside axis {along}"
        )
    if not updates.ndim:
        return broadcast_to(updates, shape=shape)
    if not fits_inside(shape, shape_of(updates)):
        raise BadValue(
            f"updates (shape {shown(updates)}) must hold a value for each of the indices "
            f"(shape {shown(indices)}), or be one number"
        )
    return updates


def _collect(
    x: te.Tensor,
    targets: te.Tensor,
    along: int,
    reducer: Callable[..., Any],
    value: Callable[..., Any],
    identity: Any,
) -> te.Tensor:
    """For each element of x, the fold of `value` over the places in `targets` that name it."""
    shape = shape_of(targets)
    r = te.reduce_axis((0, shape[along]))

    def element(*i: Any) -> Any:
        source = replaced(i, along, r.var)
        covered = [index < size for index, size in zip(source, shape)]
        hit = te.all(*covered, tirx.EQ(targets(*source), i[along].astype("int64")))
        return reducer(te.if_then_else(hit, value(*source), identity), axis=r)

    return te.compute(shape_of(x), element)


def _one_by_one(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def reference(x: Any, indices: Any, updates: Any, axis: Any = None, dim: Any = None) -> Any:
        along, result = (axis if dim is None else dim) % x.ndim, x.copy()
        for source in np.ndindex(indices.shape):
            target = replaced(source, along, indices[source])
            result[target] = combine(result[target], updates[source if updates.ndim else ()])
        return result

    return reference


@op(
    reference=_one_by_one(lambda old, new: new),
    samples=[
        Sample((3, 7), np.array([[6, 0, 2], [1, 5, 3], [4, 2, 0]]), (3, 3), axis=1),
        Sample((5, 4), np.array([[4, 0, 1], [2, 3, 0]], "int32"), (3, 5), dim=0),
        Sample((19,), np.array([18, 3, 7], "uint8"), (), axis=-1),
    ],
    dtypes=ALL,
    indices=["indices"],
)
def scatter(
    x: te.Tensor,
    indices: te.Tensor,
    updates: te.Tensor,
    *,
    axis: int | None = None,
    dim: int | None = None,
) -> te.Tensor:
    """A copy of x with updates written along `axis`, which PyTorch calls `dim`.

    For axis 0, `out[indices[i, j], j] = updates[i, j]`. Of several writes to one place, the last
    wins. A negative index counts from the end.
    """
    along, targets = _targets(x, indices, updates, axis, dim)
    updates = _for_each_index(x, indices, updates, along)
    nothing = tirx.min_value("int64")
    last = _collect(x, targets, along, greatest, lambda *i: i[along].astype("int64"), nothing)

    def element(*i: Any) -> Any:
        return te.if_then_else(last(*i) >= 0, updates(*replaced(i, along, last(*i))), x(*i))

    return te.compute(shape_of(x), element)


@op(
    reference=_one_by_one(np.add),
    samples=[
        Sample((3, 7), Uniform((3, 11), 0, 7, "int64"), (3, 11), axis=1),
        Sample((5, 19), Uniform((4, 17), 0, 5, "int32"), (6, 18), dim=0),
        Sample((4,), Uniform((0,), 0, 4, "int64"), (0,), axis=0),
    ],
    dtypes=NUMBERS,
    indices=["indices"],
)
def scatter_add(
    x: te.Tensor,
    indices: te.Tensor,
    updates: te.Tensor,
    *,
    axis: int | None = None,
    dim: int | None = None,
) -> te.Tensor:
    """A copy of x with updates added along `axis`, which PyTorch calls `dim`.

    For axis 0, `out[indices[i, j], j] += updates[i, j]`. A negative index counts from the end.
    """
    require_dtype("x", x, NUMBERS, "numbers")
    along, targets = _targets(x, indices, updates, axis, dim)
    updates = _for_each_index(x, indices, updates, along)
    return elementwise(tirx.Add, x, _collect(x, targets, along, te.sum, updates, like(x, 0)))


def _index_add(x: Any, indices: Any, updates: Any, axis: Any = None, dim: Any = None) -> Any:
    along, result = (axis if dim is None else dim) % x.ndim, x.copy()
    np.add.at(np.moveaxis(result, along, 0), indices.reshape(-1), np.moveaxis(updates, along, 0))
    return result


@op(
    reference=_index_add,
    samples=[
        Sample((5, 19), Uniform((9,), 0, 5, "int64"), (9, 19), axis=0),
        Sample((2, 4, 3), Uniform((5,), 0, 4, "int32"), (2, 5, 3), dim=1),
        Sample((3, 7), Uniform((4,), 0, 7, "int64"), (3, 4), axis=-1),
    ],
    dtypes=NUMBERS,
    indices=["indices"],
)
def index_add(
    x: te.Tensor,
    indices: te.Tensor,
    updates: te.Tensor,
    *,
    axis: int | None = None,
    dim: int | None = None,
) -> te.Tensor:
    """A copy of x with whole slices added along `axis`, which PyTorch calls `dim`.

    For axis 0, `out[indices[i]] += updates[i]`. A negative index counts from the end.
    """
    require_dtype("x", x, NUMBERS, "numbers")
    if indices.ndim > 1:
        raise BadValue(f"indices must have one axis, but has shape {shown(indices)}")
    along, targets = _targets(x, reshape(indices, shape=(-1,)), updates, axis, dim)
    (count,) = shape_of(targets)
    require_shape("updates", updates, replaced(shape_of(x), along, count))
    r = te.reduce_axis((0, count))

    def total(*i: Any) -> Any:
        hit = tirx.EQ(targets(r), i[along].astype("int64"))
        return te.sum(te.if_then_else(hit, updates(*replaced(i, along, r)), like(x, 0)), axis=r)

    return elementwise(tirx.Add, x, te.compute(shape_of(x), total))
