"""Arrays that hold one value throughout, as in NumPy."""

import numpy as np
from tvm import te

from tvmops.core import dtypes
from tvmops.core.dtypes import ALL
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import dtype_of, literal

_SAMPLES = (Sample((3, 19)), Sample((), dtype="int32"))


@op(
    reference=np.full_like,
    samples=[Sample((3, 19), fill_value=2.5), Sample((5,), fill_value=-7, dtype="int8")],
    dtypes=ALL,
)
def full_like(
    x: te.Tensor, *, fill_value: bool | int | float, dtype: str | None = None
) -> te.Tensor:
    """`fill_value` in the shape of x, and in its dtype unless one is given."""
    stored = dtype_of(x) if dtype is None else dtypes.canonical(dtype)
    value = literal("fill_value", fill_value, stored)
    return te.compute(x.shape, lambda *_: value)


@op(reference=np.zeros_like, samples=_SAMPLES, dtypes=ALL)
def zeros_like(x: te.Tensor, *, dtype: str | None = None) -> te.Tensor:
    """Zeros in the shape of x, and in its dtype unless one is given."""
    return full_like(x, fill_value=0, dtype=dtype)


@op(reference=np.ones_like, samples=_SAMPLES, dtypes=ALL)
def ones_like(x: te.Tensor, *, dtype: str | None = None) -> te.Tensor:
    """Ones in the shape of x, and in its dtype unless one is given."""
    return full_like(x, fill_value=1, dtype=dtype)
