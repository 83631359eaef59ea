"""The diagonals of matrices, and the triangles on either side of them, as in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core.dims.size import greatest, is_open, maximum, minimum
from tvmops.core.dtypes import ALL
from tvmops.core.errors import BadValue
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import dtype_of, many_axes, shape_of
from tvmops.ops.movement import broadcast_to

_TRIANGLE_SAMPLES = (Sample((5, 19)), Sample((2, 7, 4), k=-2), Sample((6,), k=1))


def _triangle(x: te.Tensor, k: int, keeps: Callable[[Any], Any]) -> te.Tensor:
    """`keeps` is told how far above diagonal k an element is."""
    if not x.ndim:
        raise BadValue("x must have at least one axis, but is a scalar")
    if x.ndim == 1:
        x = broadcast_to(x, shape=shape_of(x) * 2)
    rows, columns = shape_of(x)[-2:]
    k = k if is_open(k) else max(-greatest(rows), min(k, greatest(columns)))
    zero = tirx.const(0, dtype_of(x))
    return te.compute(x.shape, lambda *i: te.if_then_else(keeps(i[-1] - i[-2] - k), x(*i), zero))


@op(reference=np.tril, samples=_TRIANGLE_SAMPLES, dtypes=ALL)
def tril(x: te.Tensor, *, k: int = 0) -> te.Tensor:
    """x with zeros above diagonal k of its last two axes. A vector stands for equal rows."""
    return _triangle(x, k, lambda height: height <= 0)


@op(reference=np.triu, samples=_TRIANGLE_SAMPLES, dtypes=ALL)
def triu(x: te.Tensor, *, k: int = 0) -> te.Tensor:
    """x with zeros below diagonal k of its last two axes. A vector stands for equal rows."""
    return _triangle(x, k, lambda height: height >= 0)


@op(
    reference=np.diagonal,
    samples=[
        Sample((7, 19), offset=2),
        Sample((4, 3, 6), offset=-3, axis1=-1, axis2=0),
        Sample((3, 4), offset=5),
    ],
    dtypes=ALL,
)
def diagonal(x: te.Tensor, *, offset: int = 0, axis1: int = 0, axis2: int = 1) -> te.Tensor:
    """The elements at i along `axis1` and i + offset along `axis2`, as a new last axis."""
    shape, (rows, columns) = shape_of(x), many_axes((axis1, axis2), x.ndim)
    skipped = {rows: maximum(0, -offset), columns: maximum(0, offset)}
    starts = {n: minimum(count, shape[n]) for n, count in skipped.items()}
    length = minimum(*(shape[n] - start for n, start in starts.items()))
    others = [n for n in range(x.ndim) if n not in starts]

    def element(*i: Any) -> Any:
        where = dict(zip(others, i)) | {n: i[-1] + starts[n] for n in starts}
        return x(*(where[n] for n in range(x.ndim)))

    return te.compute((*(shape[n] for n in others), length), element)
