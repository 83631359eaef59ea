"""Converters for matrix products."""

from typing import Any

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.conditions import same_shape
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.operands import widened
from tvmops.ops.broadcasting import broadcast_shape


@converts("MatMul")
def _matmul(site: Site) -> Any:
    return ops.matmul(site[0], site[1])


@converts("Gemm")
def _gemm(
    site: Site, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Any:
    a, b, c = site[0], site[1], site[2]
    if b.ndim != 2 or not a.ndim or (a.ndim != 2 and site.opset < 29):
        raise BadValue(f"it multiplies matrices, not {a.spec} and {b.spec}")
    if transA and a.ndim > 1:
        a = a.transpose(*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)
    if (
        transB
        and alpha == beta == 1
        and c is not None
        and c.shape == b.shape[:1]
        and c.dtype in dtypes.FLOATS
    ):
        return ops.linear(a, b, c)
    result = widened(a) @ widened(b.T if transB else b)
    result = result if alpha == 1 else result * alpha
    if c is not None and beta != 0:
        if not same_shape(broadcast_shape(c.shape, result.shape), result.shape):
            raise BadValue(f"C, {c.spec}, cannot be broadcast to the product, {result.spec}")
        result = result + (widened(c) if beta == 1 else widened(c) * beta)
    return result.astype(a.dtype)


@converts("Einsum")
def _einsum(site: Site, *, equation: str) -> Any:
    return ops.einsum(*site.inputs, equation=equation)
