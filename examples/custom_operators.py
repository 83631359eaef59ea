"""Operators as a user writes them: plain TE, with no schedule and no gradient.

    python -m tvmops.tune examples/custom_operators.py:dense_swish \\
        --shape 128x768 --shape 768x3072 --shape 3072
"""

import numpy as np
from tvm import te

import tvmops
from tvmops import Sample


def numpy_swish(x, beta=1.0):
    return x / (1 + np.exp(-beta * x))


@tvmops.op(reference=numpy_swish, samples=[Sample((4, 33)), Sample((7,), beta=2.0)])
def swish(x: te.Tensor, *, beta: float = 1.0) -> te.Tensor:
    """x * sigmoid(beta * x)."""
    slope = te.const(beta, str(x.dtype))
    return te.compute(x.shape, lambda *i: x(*i) * te.sigmoid(slope * x(*i)))


@tvmops.op(reference=lambda x, w, b: numpy_swish(x @ w + b), samples=[Sample((5, 7), (7, 9), (9,))])
def dense_swish(x: te.Tensor, w: te.Tensor, b: te.Tensor) -> te.Tensor:
    """A matrix product, a bias and an activation, which become one kernel."""
    k = te.reduce_axis((0, x.shape[1]))
    sums = te.compute((x.shape[0], w.shape[1]), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k))
    return swish(te.compute(sums.shape, lambda i, j: sums[i, j] + b[j]))


@tvmops.op
def product(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """a @ b."""
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute((a.shape[0], b.shape[1]), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k))


@tvmops.op
def strided_conv(x: te.Tensor, w: te.Tensor, *, stride: int = 2) -> te.Tensor:
    """An NCHW convolution with a square window and half of it as padding."""
    batch, channels, height, width = map(int, x.shape)
    filters, _, size, _ = map(int, w.shape)
    pad = size // 2
    padded = te.compute(
        (batch, channels, height + 2 * pad, width + 2 * pad),
        lambda n, c, i, j: te.if_then_else(
            te.all(i >= pad, i < height + pad, j >= pad, j < width + pad),
            x[n, c, i - pad, j - pad],
            te.const(0, str(x.dtype)),
        ),
    )
    c, r, s = (te.reduce_axis((0, extent)) for extent in (channels, size, size))
    rows, columns = ((extent + 2 * pad - size) // stride + 1 for extent in (height, width))
    return te.compute(
        (batch, filters, rows, columns),
        lambda n, f, i, j: te.sum(
            padded[n, c, i * stride + r, j * stride + s] * w[f, c, r, s], axis=[c, r, s]
        ),
    )
