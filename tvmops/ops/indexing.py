"""Operators that read at positions given as data. A position out of range is an IndexError."""

from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core.dtypes import ALL, INTEGERS
from tvmops.graph.op import op
from tvmops.graph.samples import Sample, Uniform
from tvmops.ops.arguments import dtype_of, one_axis, require_dtype, shape_of
from tvmops.ops.broadcasting import like
from tvmops.ops.movement import reshape


def from_either_end(index: Any, size: int) -> Any:
    """A negative index counts from the end. One out of range stays as it is, to be reported."""
    if dtype_of(index).startswith("u"):
        return index
    index = index.astype("int64")
    return tirx.Select(te.all(index < like(index, 0), index >= -size), index + size, index)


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
