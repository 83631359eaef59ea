"""Turns a call on a SciPy sparse matrix into one on the three arrays of its CSR form."""

import sys
from collections.abc import Sequence
from typing import Any

from tvmops.core.dims.size import Dim
from tvmops.core.errors import BadType, BadValue
from tvmops.core.spec import Spec
from tvmops.graph import routes
from tvmops.runtime.arrays import Array

_ENTRIES = Dim("entries", typical=1 << 14)


def is_sparse(value: object) -> bool:
    """A caller who holds such a matrix has imported SciPy, so tvmops need not."""
    scipy_sparse = sys.modules.get("scipy.sparse")
    return scipy_sparse is not None and bool(scipy_sparse.issparse(value))


def call_with_sparse(op: Any, tensors: Sequence[Any], **options: Any) -> Any:
    """Inside a trace, the matrix becomes a constant. `options` are `out` and `req`."""
    operators = routes.built_in()
    matrix, *more = filter(is_sparse, tensors)
    if op is not operators["matmul"] and op is not operators["to_dense"]:
        raise BadType(
            f"{op.name}: only matmul takes a sparse matrix; convert it with ops.to_dense first"
        )
    if more:
        raise BadType(f"{op.name}: only one side may be sparse; convert one with ops.to_dense")
    arrays = _csr_arrays(op.name, matrix)
    options["columns"] = matrix.shape[1]
    if op is operators["to_dense"]:
        return operators["csr_to_dense"](*arrays, **options)
    if matrix is tensors[0]:
        return operators["csr_matmul"](*arrays, tensors[1], **options)
    return operators["matmul_csr"](tensors[0], *arrays, **options)


def with_open_entries(op: Any, specs: tuple[Spec | None, ...]) -> tuple[Spec | None, ...]:
    """For an eager call, so that one program serves matrices with any number of entries."""
    names = op.signature.tensors
    if not op.is_built_in or "indptr" not in names:
        return specs
    data, indices = (specs[names.index(name)] for name in ("data", "indices"))
    if data is None or indices is None or data.shape != indices.shape or len(data.shape) != 1:
        return specs
    return tuple(
        Spec([_ENTRIES], spec.dtype) if spec and name in ("data", "indices") else spec
        for name, spec in zip(names, specs)
    )


def _csr_arrays(owner: str, matrix: Any) -> tuple[Array, Array, Array]:
    if matrix.format != "csr":
        raise BadType(
            f"{owner}: a sparse matrix must be in CSR form, not {matrix.format.upper()}; "
            "convert it with .tocsr()"
        )
    if matrix.ndim != 2:
        raise BadValue(f"{owner}: a sparse matrix must have two axes; use .reshape(1, -1).tocsr()")
    rows, indptr = matrix.shape[0], matrix.indptr
    if indptr.shape != (rows + 1,) or not 0 <= indptr[-1] <= len(matrix.data):
        raise BadValue(
            f"{owner}: the sparse matrix is malformed; its indptr must hold {rows + 1} numbers "
            f"and end at {len(matrix.data)} or less"
        )
    # SciPy allows spare room after the last entry.
    return matrix.data[: indptr[-1]], matrix.indices[: indptr[-1]], indptr
