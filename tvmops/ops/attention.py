"""Attention, as in `torch.nn.functional`."""

import math
from typing import Any

import numpy as np
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.dims.conditions import same_shape
from tvmops.core.dims.size import is_open, maximum
from tvmops.core.dtypes import FLOATS
from tvmops.core.errors import BadValue
from tvmops.core.spec import show_shape
from tvmops.graph.registry import op
from tvmops.graph.samples import Sample
from tvmops.ops.arguments import (
    common_float,
    divisible,
    dtype_of,
    literal,
    require_dtype,
    shape_of,
    shown,
)
from tvmops.ops.arithmetic import multiply, subtract
from tvmops.ops.axes import swapaxes
from tvmops.ops.broadcasting import broadcast_indices, broadcasts_to, elementwise, like
from tvmops.ops.functions import exp
from tvmops.ops.linalg import matmul
from tvmops.ops.padding import repeat
from tvmops.ops.reductions import greatest, reduce


def _share_heads(name: str, x: te.Tensor, query: te.Tensor) -> te.Tensor:
    """x with each head repeated for all the query heads of its group."""
    if min(x.ndim, query.ndim) < 3 or not divisible(shape_of(query)[-3], shape_of(x)[-3]):
        raise BadValue(
            f"with enable_gqa, the heads (axis -3) of {name} (shape {shown(x)}) "
            f"must divide those of query (shape {shown(query)})"
        )
    return repeat(x, repeats=shape_of(query)[-3] // shape_of(x)[-3], axis=-3)


def _scale(given: float | None, features: int, dtype: str) -> Any:
    if given is None and is_open(features):
        return te.rsqrt(literal("features", features, dtype))
    return literal("scale", features**-0.5 if given is None else given, dtype)


def _masked_scores(
    products: te.Tensor, mask: te.Tensor | None, is_causal: bool, scale: Any
) -> te.Tensor:
    shape, wide = shape_of(products), dtypes.arithmetic(dtype_of(products))
    if mask is not None and not broadcasts_to(shape_of(mask), shape):
        raise BadValue(
            f"attn_mask (shape {shown(mask)}) cannot be broadcast to the "
            f"scores (shape {show_shape(shape)})"
        )

    def penalty(allowed: Any) -> Any:
        return tirx.Select(allowed, tirx.const(0, wide), tirx.const(-math.inf, wide))

    def element(*i: Any) -> Any:
        score = tirx.Mul(products(*i).astype(wide), scale)
        if mask is not None:
            entry = mask(*broadcast_indices(shape_of(mask), i))
            score += penalty(entry) if dtype_of(mask) == "bool" else entry.astype(wide)
        return score + penalty(i[-1] <= i[-2]) if is_causal else score

    return te.compute(shape, element)


def _softmax_or_zeros(scores: te.Tensor) -> te.Tensor:
    """Softmax of each row, except that a row of nothing but -inf gives zeros."""

    def replace(x: te.Tensor, old: float, new: float) -> te.Tensor:
        return elementwise(lambda v: tirx.Select(tirx.EQ(v, like(v, old)), like(v, new), v), x)

    powers = exp(subtract(scores, replace(reduce(greatest, scores, -1, True), -math.inf, 0)))
    totals = replace(reduce(te.sum, powers, -1, True), 0, 1)
    return multiply(powers, elementwise(lambda v: like(v, 1) / v, totals))


def _numpy_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if enable_gqa:
        key, value = (np.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores + (
            np.where(attn_mask, 0, -np.inf) if attn_mask.dtype == bool else attn_mask
        )
    if is_causal:
        scores = scores + np.triu(np.full(scores.shape[-2:], -np.inf), 1)
    with np.errstate(invalid="ignore"):
        powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    blind = (scores == -np.inf).all(-1, keepdims=True)
    return np.where(blind, 0, powers / powers.sum(-1, keepdims=True)) @ value


@op(
    reference=_numpy_attention,
    samples=[
        Sample((2, 2, 5, 7), (2, 2, 9, 7), (2, 2, 9, 3)),
        Sample((4, 5, 6), (2, 7, 6), (2, 7, 3), is_causal=True, enable_gqa=True),
        Sample((2, 3, 5), (1, 19, 5), (1, 19, 4), (3, 19), scale=0.3),
        Sample((2, 4, 5), (2, 6, 5), (2, 6, 3), np.tri(4, 6, -1, dtype=bool)),
    ],
    dtypes=FLOATS,
)
def scaled_dot_product_attention(
    query: te.Tensor,
    key: te.Tensor,
    value: te.Tensor,
    attn_mask: te.Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> te.Tensor:
    """softmax(query @ key.T * scale + mask) @ value, over the last two axes.

    A bool mask is true where a query may attend to a key; a float mask is added. `is_causal` also
    hides from query i the keys after i. A query that may attend to nothing gives zeros. `scale` is
    1 / sqrt(features) unless given. With `enable_gqa`, groups of query heads share a key and value.
    """
    dtype = common_float(query, key, value)
    shapes = f"query, key and value have shapes {shown(query)}, {shown(key)} and {shown(value)}"
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise BadValue(f"each input needs axes for positions and features, but {shapes}")
    features = shape_of(query)[-1]
    if not same_shape(shape_of(key)[-2:], (shape_of(value)[-2], features)):
        raise BadValue(f"key must have the positions of value and the features of query; {shapes}")
    if attn_mask is not None:
        require_dtype("attn_mask", attn_mask, ("bool", "float32", dtype), f"bools or {dtype}")
    if enable_gqa:
        key, value = _share_heads("key", key, query), _share_heads("value", value, query)
    factor = _scale(scale, maximum(1, features), dtypes.arithmetic(dtype))
    products = matmul(query, swapaxes(key, axis1=-2, axis2=-1))
    weights = _softmax_or_zeros(_masked_scores(products, attn_mask, is_causal, factor))
    return elementwise(lambda v: v.astype(dtype), matmul(weights, value))
