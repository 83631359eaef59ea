"""Operators on the three arrays of a matrix in compressed sparse row (CSR) form.

Row i holds `data[indptr[i]:indptr[i + 1]]`, at the columns in the same part of `indices`. Columns
may come in any order, and repeated ones add up. It is an IndexError if a column is out of range, or
if `indptr` does not rise from 0 to the number of entries.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core.dims.conditions import assume, same_shape
from tvmops.core.dtypes import ALL, FLOATS, INTEGERS
from tvmops.core.errors import BadValue
from tvmops.core.spec import Shape
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import at_least, dtype_of, require_dtype, require_rank, shape_of, shown
from tvmops.ops.broadcasting import elementwise, like, product_dtype
from tvmops.ops.cumulative import cumsum
from tvmops.ops.scattering import checked

_RAGGED = ((7,), np.array([4, 0, 4, 2, 1, 3, 0], "int32"), np.array([0, 0, 3, 4, 4, 7], "int32"))
_ONE_ROW = ((2,), np.array([3, 1]), np.array([0, 2]))
_EMPTY = ((0,), np.array([], "int64"), np.array([0, 0, 0]))
_PRODUCT_TYPES = (*FLOATS, "int32", "int64")


def _sizes(
    data: te.Tensor, indices: te.Tensor, indptr: te.Tensor, columns: int | None
) -> tuple[int, int]:
    """The numbers of rows and of entries."""
    require_rank("data", data, 1, "entries")
    require_dtype("indices", indices, INTEGERS, "integers")
    require_dtype("indptr", indptr, INTEGERS, "integers")
    if not same_shape(shape_of(indices), shape_of(data)):
        raise BadValue(f"indices has shape {shown(indices)}, but data has shape {shown(data)}")
    if indptr.ndim != 1 or not at_least(1, shape_of(indptr)[0]):
        raise BadValue(f"indptr must hold one number more than there are rows, not {shown(indptr)}")
    if columns is not None and not at_least(0, columns):
        raise BadValue(f"columns cannot be negative, as {columns} is")
    return shape_of(indptr)[0] - 1, shape_of(data)[0]


def _boundaries(indptr: te.Tensor, entries: int) -> te.Tensor:
    """`indptr`, checked. A number that is out of order becomes the index -1, to fail the check."""
    rows = shape_of(indptr)[0] - 1

    def boundary(n: Any) -> Any:
        here, before = indptr(n).astype("int64"), indptr(te.max(n - 1, 0)).astype("int64")
        in_order = te.all(
            before <= here,
            te.any(n > 0, tirx.EQ(here, like(here, 0))),
            te.any(n < rows, here >= like(here, entries)),
        )
        return tirx.Select(in_order, here, like(here, -1))

    return checked(te.compute((rows + 1,), boundary), entries + 1)


def _row_of_each(indptr: te.Tensor, entries: int) -> te.Tensor:
    """An entry's row is one less than the number of rows that start at or before it."""
    boundaries, row = _boundaries(indptr, entries), te.reduce_axis((0, shape_of(indptr)[0]))

    def starting_at(n: Any) -> Any:
        return te.sum(tirx.Select(tirx.EQ(boundaries(row), n.astype("int64")), 1, 0), axis=row)

    return elementwise(lambda count: count - 1, cumsum(te.compute((entries,), starting_at)))


def _sum_entries(
    shape: Shape, indptr: te.Tensor, terms: te.Tensor, targets: dict[int, te.Tensor]
) -> te.Tensor:
    """Adds `terms[entry, ...]` into the result, at `targets[axis][entry]` along each given axis."""
    entries = shape_of(terms)[0]
    if not entries:
        # Zeros. Taking them from indptr keeps it checked.
        boundaries = _boundaries(indptr, 0)
        return te.compute(shape, lambda *_: boundaries(0).astype(dtype_of(terms)))
    entry = te.reduce_axis((0, entries))

    def element(*i: Any) -> Any:
        hit = te.all(*(tirx.EQ(at(entry), i[axis].astype("int64")) for axis, at in targets.items()))
        term = terms(entry, *(index for axis, index in enumerate(i) if axis not in targets))
        return te.sum(te.if_then_else(hit, term, like(terms, 0)), axis=entry)

    return te.compute(shape, element)


def _products(data: te.Tensor, dense: te.Tensor, rest: Shape, read: Callable[..., Any]) -> Any:
    """Each entry times what `read` gives for it. They are computed as they are added up."""
    dtype = product_dtype(data, dense)
    return te.compute(
        (*shape_of(data), *rest), lambda *i: data(i[0]).astype(dtype) * read(*i).astype(dtype)
    )


def _dense(data: Any, indices: Any, indptr: Any, columns: int) -> Any:
    matrix = np.zeros((len(indptr) - 1, columns), data.dtype)
    np.add.at(matrix, (np.repeat(np.arange(len(matrix)), np.diff(indptr)), indices), data)
    return matrix


@op(
    reference=_dense,
    samples=[Sample(*_RAGGED, columns=6), Sample(*_ONE_ROW, columns=4), Sample(*_EMPTY, columns=3)],
    dtypes=ALL,
    indices=["indices", "indptr"],
)
def csr_to_dense(
    data: te.Tensor, indices: te.Tensor, indptr: te.Tensor, *, columns: int
) -> te.Tensor:
    """The CSR matrix with these arrays and that many columns, as a dense array."""
    rows, entries = _sizes(data, indices, indptr, columns)
    targets = {0: _row_of_each(indptr, entries), 1: checked(indices, columns)}
    if dtype_of(data) == "bool":
        counts = elementwise(lambda v: v.astype("int32"), data)
        return elementwise(lambda v: v > 0, _sum_entries((rows, columns), indptr, counts, targets))
    return _sum_entries((rows, columns), indptr, data, targets)


def _csr_matmul(data: Any, indices: Any, indptr: Any, dense: Any, columns: Any = None) -> Any:
    return np.array([data[a:b] @ dense[indices[a:b]] for a, b in itertools.pairwise(indptr)])


@op(
    reference=_csr_matmul,
    samples=[
        Sample(*_RAGGED, (6, 19), columns=6),
        Sample(*_RAGGED, (5,)),
        Sample(*_ONE_ROW, (4, 3)),
        Sample(*_EMPTY, (3, 2)),
    ],
    dtypes=_PRODUCT_TYPES,
    indices=["indices", "indptr"],
)
def csr_matmul(
    data: te.Tensor,
    indices: te.Tensor,
    indptr: te.Tensor,
    dense: te.Tensor,
    *,
    columns: int | None = None,
) -> te.Tensor:
    """The CSR matrix with these arrays, times a dense matrix or vector.

    `columns`, if given, is checked against the rows of `dense`. Only stored entries are multiplied,
    so a NaN in `dense` spreads no further than they take it.
    """
    rows, entries = _sizes(data, indices, indptr, columns)
    if dense.ndim not in (1, 2):
        raise BadValue(f"dense must have one or two axes, but has shape {shown(dense)}")
    depth, *width = shape_of(dense)
    if columns is not None and not assume(columns, "==", depth):
        raise BadValue(
            f"the sparse matrix has {columns} columns, "
            f"but dense has {depth} rows (shape {shown(dense)})"
        )
    terms = _products(data, dense, tuple(width), lambda entry, *j: dense(indices(entry), *j))
    return _sum_entries((rows, *width), indptr, terms, {0: _row_of_each(indptr, entries)})


def _matmul_csr(dense: Any, data: Any, indices: Any, indptr: Any, columns: int) -> Any:
    result = np.zeros((*dense.shape[:-1], columns), np.result_type(dense, data))
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            result[..., indices[entry]] += dense[..., row] * data[entry]
    return result


@op(
    reference=_matmul_csr,
    samples=[
        Sample((3, 5), *_RAGGED, columns=6),
        Sample((5,), *_RAGGED, columns=5),
        Sample((2, 3, 1), *_ONE_ROW, columns=4),
        Sample((3, 2), *_EMPTY, columns=3),
    ],
    dtypes=_PRODUCT_TYPES,
    indices=["indices", "indptr"],
)
def matmul_csr(
    dense: te.Tensor, data: te.Tensor, indices: te.Tensor, indptr: te.Tensor, *, columns: int
) -> te.Tensor:
    """A dense array, times the CSR matrix with these arrays and that many columns."""
    rows, entries = _sizes(data, indices, indptr, columns)
    if not same_shape(shape_of(dense)[-1:], (rows,)):
        raise BadValue(
            f"the sparse matrix has {rows} rows, "
            f"but the last axis of dense does not (shape {shown(dense)})"
        )
    batch, row = shape_of(dense)[:-1], _row_of_each(indptr, entries)
    terms = _products(data, dense, batch, lambda entry, *i: dense(*i, row(entry)))
    return _sum_entries((*batch, columns), indptr, terms, {len(batch): checked(indices, columns)})


@op(reference=np.array, samples=[Sample((3, 5))], dtypes=ALL)
def to_dense(x: te.Tensor) -> te.Tensor:
    """A SciPy CSR matrix as a dense array. An array that is dense already is copied."""
    return elementwise(lambda value: value, x)
