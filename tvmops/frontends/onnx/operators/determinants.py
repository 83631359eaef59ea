"""The converter for Det: Gaussian elimination with partial pivoting, a column in each round."""

import math
from typing import Any

from tvmops import ops
from tvmops.core.dims.conditions import assume
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.operands import as_type, counting, filled
from tvmops.graph.control_flow import scan


def _eliminate(state: tuple[Any, Any], k: Any) -> tuple[tuple[Any, Any], None]:
    matrices, product = state
    rows = counting(matrices.shape[1], trailing=1)
    column = ops.take(matrices, k, axis=2)[..., None]
    best = ops.where(rows >= k, abs(column), -1).argmax(1, True)
    pivot_row = ops.take_along_axis(matrices, best, axis=1)
    pivot = ops.take_along_axis(column, best, axis=1)
    # Row k is never read again, so half of the swap is enough.
    swapped = ops.where(rows == best, ops.take(matrices, k, axis=1)[:, None], matrices)
    factors = ops.take(swapped, k, axis=2)[..., None] / ops.where(pivot == 0, 1, pivot)
    reduced = ops.where(rows > k, swapped - factors * pivot_row, swapped)
    return (reduced, product * ops.where(best == k, pivot, -pivot)), None


@converts("Det")
def _det(site: Site) -> Any:
    """In float64, since a product of pivots may leave float32's range on its way."""
    x = site[0]
    if x.ndim < 2 or not assume(x.shape[-1], "==", x.shape[-2]):
        raise BadValue(f"it needs square matrices, not {x.spec}")
    *batch, size, _ = x.shape
    matrices = as_type(x, "float64").reshape(math.prod(batch), size, size)
    product: Any = filled((matrices.shape[0], 1, 1), "float64", 1)
    if x.size:
        (_, product), _ = scan(_eliminate, (matrices, product), counting(size))
    return as_type(product.reshape(batch), x.dtype)
