"""Matrix products."""

import math
from typing import Any

import numpy as np
from tvm import te

from tvmops.core.dims.conditions import assume, same_shape
from tvmops.core.dtypes import ALL, FLOATS
from tvmops.core.errors import BadValue
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import common_float, require_rank, require_shape, shape_of, shown
from tvmops.ops.arithmetic import add, multiply
from tvmops.ops.broadcasting import broadcast_indices, broadcast_shape, product_dtype
from tvmops.ops.movement import reshape, transpose


@op(
    reference=np.matmul,
    samples=[
        Sample((13, 21), (21, 37)),
        Sample((2, 1, 5, 7), (3, 7, 18)),
        Sample((9, 33), (33,)),
        Sample((12,), (2, 12, 20)),
        Sample((2, 0), (0, 3)),
    ],
    dtypes=(*FLOATS, "int8", "int32", "int64", "uint8"),
)
def matmul(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """The matrix product over the last two axes; the others are broadcast."""
    left, right, dtype = shape_of(a), shape_of(b), product_dtype(a, b)
    if not left or not right:
        raise BadValue(f"both inputs need an axis, but their shapes are {shown(a)} and {shown(b)}")
    if not assume(left[-1], "==", right[-min(2, b.ndim)]):
        raise BadValue(
            f"a has {left[-1]} columns (shape {shown(a)}), "
            f"but b has {right[-min(2, b.ndim)]} rows (shape {shown(b)})"
        )
    batch = broadcast_shape(left[:-2], right[:-2])
    rows, columns = left[-2:-1], right[-1:] if b.ndim > 1 else ()
    k = te.reduce_axis((0, left[-1]), "k")

    def element(*i: Any) -> Any:
        outer, split = i[: len(batch)], len(batch) + len(rows)
        x = a(*broadcast_indices(left[:-2], outer), *i[len(batch) : split], k)
        y = b(*broadcast_indices(right[:-2], outer), k, *i[split:])
        return te.sum(x.astype(dtype) * y.astype(dtype), axis=k)

    return te.compute((*batch, *rows, *columns), element)


@op(
    reference=lambda x, weight, bias=None: x @ weight.T + (0 if bias is None else bias),
    samples=[Sample((7, 21), (35, 21), (35,)), Sample((2, 3, 8), (5, 8)), Sample((40,), (9, 40))],
    dtypes=FLOATS,
)
def linear(x: te.Tensor, weight: te.Tensor, bias: te.Tensor | None = None) -> te.Tensor:
    """x @ weight.T + bias."""
    common_float(x, weight, bias)
    require_rank("weight", weight, 2, "outputs, inputs")
    outputs, inputs = shape_of(weight)
    if not same_shape(shape_of(x)[-1:], (inputs,)):
        raise BadValue(
            f"the weight expects {inputs} features (shape {shown(weight)}), "
            f"but x has shape {shown(x)}"
        )
    require_shape("bias", bias, (outputs,))
    product = matmul(x, transpose(weight))
    return product if bias is None else add(product, bias)


@op(reference=np.outer, samples=[Sample((5,), (19,)), Sample((2, 3), ())], dtypes=ALL)
def outer(a: te.Tensor, b: te.Tensor) -> te.Tensor:
    """The matrix of every element of a times every element of b. Both are flattened first."""
    rows, columns = math.prod(shape_of(a)), math.prod(shape_of(b))
    return multiply(reshape(a, shape=(rows, 1)), reshape(b, shape=(columns,)))
