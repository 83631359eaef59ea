"""Converters for matrix products."""

from typing import Any

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site, converts


@converts("MatMul")
def _matmul(site: Site) -> Any:
    return ops.matmul(site[0], site[1])


@converts("Gemm")
def _gemm(
    site: Site, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Any:
    if not site[0].ndim == site[1].ndim == 2:
        raise BadValue(f"it multiplies matrices, not {site[0].spec} and {site[1].spec}")
    a, b, c = site[0].T if transA else site[0], site[1], site[2]
    if (
        transB
        and alpha == beta == 1
        and c is not None
        and c.shape == b.shape[:1]
        and c.dtype in dtypes.FLOATS
    ):
        return ops.linear(a, b, c)
    result = a @ (b.T if transB else b)
    result = result if alpha == 1 else result * alpha
    if c is not None and beta != 0:
        result = result + (c if beta == 1 else c * beta)
    return result.astype(a.dtype)


@converts("Einsum")
def _einsum(site: Site, *, equation: str) -> Any:
    return ops.einsum(*site.inputs, equation=equation)
