"""Arrays that are made from their shape alone, as in NumPy. Any size may be open."""

from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dims.size import maximum
from tvmops.core.dtypes import ALL
from tvmops.core.errors import BadValue
from tvmops.core.spec import as_shape
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import Sizes, dtype_of, literal, require_fixed

_SAMPLES = (Sample((3, 19)), Sample((), dtype="int32"))
_SHAPE_SAMPLES = (Sample(shape=(3, 19)), Sample(shape=5, dtype="int32"))


def _filled(shape: Any, fill_value: float, dtype: str) -> te.Tensor:
    value = literal("fill_value", fill_value, dtypes.canonical(dtype))
    return te.compute(shape, lambda *_: value)


@op(
    reference=np.full_like,
    samples=[Sample((3, 19), fill_value=2.5), Sample((5,), fill_value=-7, dtype="int8")],
    dtypes=ALL,
)
def full_like(
    x: te.Tensor, *, fill_value: bool | int | float, dtype: str | None = None
) -> te.Tensor:
    """`fill_value` in the shape of x, and in its dtype unless one is given."""
    return _filled(x.shape, fill_value, dtype_of(x) if dtype is None else dtype)


@op(reference=np.zeros_like, samples=_SAMPLES, dtypes=ALL)
def zeros_like(x: te.Tensor, *, dtype: str | None = None) -> te.Tensor:
    """Zeros in the shape of x, and in its dtype unless one is given."""
    return full_like(x, fill_value=0, dtype=dtype)


@op(reference=np.ones_like, samples=_SAMPLES, dtypes=ALL)
def ones_like(x: te.Tensor, *, dtype: str | None = None) -> te.Tensor:
    """Ones in the shape of x, and in its dtype unless one is given."""
    return full_like(x, fill_value=1, dtype=dtype)


def _dtype_for(number: float) -> str:
    return {bool: "bool", float: "float32"}.get(type(number), "int64")


@op(
    reference=np.full,
    samples=[Sample(shape=(3, 19), fill_value=2.5), Sample(shape=5, fill_value=-7, dtype="int8")],
)
def full(*, shape: Sizes, fill_value: bool | int | float, dtype: str | None = None) -> te.Tensor:
    """`fill_value` in that shape. Unless a dtype is given, it is bool, int64 or float32."""
    return _filled(as_shape(shape), fill_value, dtype or _dtype_for(fill_value))


@op(reference=np.zeros, samples=_SHAPE_SAMPLES)
def zeros(*, shape: Sizes, dtype: str = "float32") -> te.Tensor:
    """Zeros in that shape."""
    return _filled(as_shape(shape), 0, dtype)


@op(reference=np.ones, samples=_SHAPE_SAMPLES)
def ones(*, shape: Sizes, dtype: str = "float32") -> te.Tensor:
    """Ones in that shape."""
    return _filled(as_shape(shape), 1, dtype)


@op(
    reference=lambda N, M=None, k=0, dtype="float32": np.eye(N, M, k, dtype),
    samples=[Sample(N=19), Sample(N=3, M=21, k=2, dtype="bool")],
)
def eye(*, N: int, M: int | None = None, k: int = 0, dtype: str = "float32") -> te.Tensor:
    """N rows and M columns, by default as many, with ones on diagonal k and zeros elsewhere."""
    shape, offset = as_shape((N, N if M is None else M)), literal("k", k, "int64")
    return te.compute(
        shape, lambda i, j: tirx.EQ((j - i).astype("int64"), offset).astype(dtypes.canonical(dtype))
    )


def _arange(start: int, stop: int | None = None, step: int = 1, dtype: str = "int64") -> Any:
    return np.arange(*((0, start) if stop is None else (start, stop)), step).astype(dtype)


@op(
    reference=_arange,
    samples=[Sample(start=37), Sample(start=20, stop=-3, step=-2, dtype="float32")],
)
def arange(
    *, start: int, stop: int | None = None, step: int = 1, dtype: str = "int64"
) -> te.Tensor:
    """The whole numbers of Python's `range`: from 0 up to `start`, if there is no `stop`."""
    require_fixed("step", step)
    if not step:
        raise BadValue("step must not be 0")
    start, stop = (0, start) if stop is None else (start, stop)
    first, stride = literal("start", start, "int64"), literal("step", step, "int64")
    return te.compute(
        as_shape(maximum(-((start - stop) // step), 0)),
        lambda n: (first + n.astype("int64") * stride).astype(dtypes.canonical(dtype)),
    )
