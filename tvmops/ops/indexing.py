"""Operators that read at positions given as data. A position out of range is an IndexError."""

from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume
from tvmops.core.dtypes import ALL, INTEGERS
from tvmops.core.errors import BadValue
from tvmops.core.spec import Shape
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample, Uniform
from tvmops.ops.arguments import (
    at_least,
    dtype_of,
    one_axis,
    require_dtype,
    require_rank,
    shape_of,
    shown,
)
from tvmops.ops.broadcasting import broadcast_indices, broadcast_shape, like
from tvmops.ops.movement import reshape


def from_either_end(index: Any, size: int) -> Any:
    """A negative index counts from the end. One out of range stays as it is, to be reported."""
    if dtype_of(index).startswith("u"):
        return index
    index = index.astype("int64")
    return tirx.Select(te.all(index < like(index, 0), index >= -size), index + size, index)


def fits_inside(shape: Shape, room: Shape, free_axis: int | None = None) -> bool:
    """Whether it can be of that rank and nowhere longer, which is then assumed."""
    pairs = (pair for n, pair in enumerate(zip(shape, room)) if n != free_axis)
    return len(shape) == len(room) and all(assume(n, "<=", most) for n, most in pairs)


@op(
    reference=lambda x, indices, axis=None: np.take(x, indices, axis),
    samples=[
        Sample((7, 19), Uniform((2, 3), -7, 7, "int64"), axis=0),
        Sample((3, 9), Uniform((21,), 0, 9, "int32"), axis=1),
        Sample((3, 4), Uniform((), 0, 12, "uint8")),
    ],
    dtypes=ALL,
    indices=["indices"],
)
def take(x: te.Tensor, indices: te.Tensor, *, axis: int | None = None) -> te.Tensor:
    """The elements at `indices` along `axis`, or of the flattened array."""
    require_dtype("indices", indices, INTEGERS, "integers")
    if axis is None:
        x, axis = x if x.ndim == 1 else reshape(x, shape=(-1,)), 0
    along, shape = one_axis(axis, x.ndim), shape_of(x)
    end = along + indices.ndim

    def element(*i: Any) -> Any:
        return x(*i[:along], from_either_end(indices(*i[along:end]), shape[along]), *i[end:])

    return te.compute((*shape[:along], *shape_of(indices), *shape[along + 1 :]), element)


@op(
    reference=lambda x, indices, axis=-1: np.take_along_axis(x, indices, axis),
    samples=[
        Sample((3, 9), Uniform((3, 21), -9, 9, "int64")),
        Sample((5, 1, 19), Uniform((2, 3, 1), 0, 5, "int32"), axis=0),
        Sample((3, 4), Uniform((7,), 0, 12, "uint8"), axis=None),
    ],
    dtypes=ALL,
    indices=["indices"],
)
def take_along_axis(x: te.Tensor, indices: te.Tensor, *, axis: int | None = -1) -> te.Tensor:
    """From each line of x along `axis`, the elements that the same line of `indices` names.

    The other axes are broadcast. A negative index counts from the end. None flattens x.
    """
    require_dtype("indices", indices, INTEGERS, "integers")
    if axis is None:
        x, axis = reshape(x, shape=(-1,)), 0
    along, shape = one_axis(axis, x.ndim), shape_of(x)
    require_rank("indices", indices, x.ndim, "as many as x")

    def element(*i: Any) -> Any:
        place, index = (
            broadcast_indices(shape, i),
            indices(*broadcast_indices(shape_of(indices), i)),
        )
        place[along] = from_either_end(index, shape[along])
        return x(*place)

    lines = (*shape[:along], 1, *shape[along + 1 :])
    return te.compute(broadcast_shape(lines, shape_of(indices)), element)


def _numpy_gather(x: Any, index: Any, axis: int = 0, dim: int | None = None) -> Any:
    place = list(np.indices(index.shape))
    place[axis if dim is None else dim] = index
    return x[*place]


@op(
    reference=_numpy_gather,
    samples=[
        Sample((7, 19), Uniform((3, 19), 0, 7, "int64")),
        Sample((3, 4, 9), Uniform((2, 4, 21), 0, 9, "int32"), dim=-1),
    ],
    dtypes=ALL,
    indices=["index"],
)
def gather(x: te.Tensor, index: te.Tensor, *, axis: int = 0, dim: int | None = None) -> te.Tensor:
    """As `torch.gather`: out[i, j] = x[index[i, j], j] for axis 0, which PyTorch calls `dim`.

    Unlike `take_along_axis`, it does not broadcast, and a negative index is out of range.
    """
    require_dtype("index", index, INTEGERS, "integers")
    along = one_axis(axis if dim is None else dim, x.ndim)
    require_rank("index", index, x.ndim, "as many as x")
    if not fits_inside(shape_of(index), shape_of(x), along):
        raise BadValue(
            f"index (shape {shown(index)}) is larger than x (shape {shown(x)}) outside axis {along}"
        )
    return te.compute(shape_of(index), lambda *i: x(*i[:along], index(*i), *i[along + 1 :]))


@op(
    reference=lambda indices, weight: weight[indices],
    samples=[
        Sample(Uniform((2, 5), 0, 7, "int64"), (7, 19)),
        Sample(Uniform((), 0, 3, "int32"), (3, 33)),
    ],
    dtypes=ALL,
    indices=["indices"],
)
def embedding(indices: te.Tensor, weight: te.Tensor) -> te.Tensor:
    """The rows of `weight` that `indices` name. As in PyTorch, a negative one is out of range."""
    require_dtype("indices", indices, INTEGERS, "integers")
    require_rank("weight", weight, 2, "rows, features")
    shape = (*shape_of(indices), shape_of(weight)[1])
    return te.compute(shape, lambda *i: weight(indices(*i[:-1]), i[-1]))


@op(
    reference=lambda indices, num_classes, dtype="int64": np.eye(num_classes, dtype=dtype)[indices],
    samples=[
        Sample(Uniform((2, 5), 0, 19), num_classes=19),
        Sample(Uniform((21,), 0, 3), num_classes=3, dtype="float32"),
        Sample(Uniform((), 0, 1), num_classes=1, dtype="bool"),
    ],
    dtypes=("int64", "int32", "int8", "uint8", "uint64"),
    indices=["indices"],
)
def one_hot(indices: te.Tensor, *, num_classes: int, dtype: str = "int64") -> te.Tensor:
    """A new last axis with 1 at each index and 0 elsewhere. A negative one is out of range."""
    require_dtype("indices", indices, INTEGERS, "integers")
    if not at_least(1, num_classes):
        raise BadValue(f"num_classes must be at least 1, not {num_classes}")
    # Reading a tensor at the index, rather than only comparing it, is what gets its range checked.
    classes = te.compute((num_classes,), lambda n: n)
    return te.compute(
        (*shape_of(indices), num_classes),
        lambda *i: tirx.EQ(classes(indices(*i[:-1])), i[-1]).astype(dtypes.canonical(dtype)),
    )
