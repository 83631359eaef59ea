"""A user's operator. `pytest` in this folder checks it everywhere, as does

tvmops check my_ops.py --target all
"""

import numpy as np
from tvm import te

import tvmops
from tvmops import Sample


def numpy_soft_cap(x, limit=30.0):
    return limit * np.tanh(x / limit)


@tvmops.op(
    reference=numpy_soft_cap,
    samples=[Sample((4, 33)), Sample((7,), limit=0.5)],
    dtypes=["float32", "float16"],
)
def soft_cap(x: te.Tensor, *, limit: float = 30.0) -> te.Tensor:
    """x, bent smoothly to stay within -limit and limit."""
    bound = te.const(limit, str(x.dtype))
    return te.compute(x.shape, lambda *i: bound * te.tanh(x(*i) / bound))
