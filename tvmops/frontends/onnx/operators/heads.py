"""What the attention operators of ONNX and of ONNX Runtime share: heads, masks and rotations."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume, same_shape
from tvmops.core.dims.size import at_most
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.operators.operands import counting
from tvmops.graph.graph import Value, constant


def split_heads(x: Any, heads: int | None) -> Any:
    """From [batch, position, heads * features] to [batch, head, position, feature]."""
    if x.ndim != 3 or heads is None or heads < 1 or not assume(x.shape[2] % heads, "==", 0):
        raise BadValue(f"an input of shape {x.shape} cannot be split into {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(0, 2, 1, 3)


def join_heads(x: Any) -> Any:
    batch, heads, length, features = x.shape
    return x.transpose(0, 2, 1, 3).reshape(batch, length, heads * features)


def appended(past: Any, new: Any) -> Any:
    """A cache of keys or values, with the new positions at its end."""
    return new if past is None else ops.concat(past, new, axis=2)


def for_each_sequence(numbers: Any) -> Any:
    """A number for each entry of the batch, to be broadcast against the scores."""
    return numbers.astype("int64").reshape(numbers.size, 1, 1, 1)


def band(queries: int, keys: int, start: Any, left: int = -1, right: int = -1) -> list[Any]:
    """Masks that let query i see `left` keys before key `start + i` and `right` keys after it.

    -1 is no bound. A `start` that is known makes tests of positions, by which tiles are skipped.
    """
    if not isinstance(start, Value):
        every = ops.broadcast_to(constant(np.array(True)), shape=(queries, keys))
        forgets = left >= 0 and not at_most(start + queries - 1, left)
        lower = [ops.triu(every, k=start - left)] if forgets else []
        hides = right >= 0 and not at_most(keys - 1, start + right)
        return lower + ([ops.tril(every, k=start + right)] if hides else [])
    ahead = counting(keys) - counting(queries)[:, None] - start
    return [ahead >= -left] * (left >= 0) + [ahead <= right] * (right >= 0)


def one_mask(masks: Sequence[Any]) -> Any:
    """All of them together, or None. Each is None, bools that allow a key, or floats to add."""
    given = [mask for mask in masks if mask is not None]
    tests, terms = ([m for m in given if (m.dtype == "bool") == kind] for kind in (True, False))
    allowed = functools.reduce(ops.bitwise_and, tests) if tests else None
    if not terms:
        return allowed
    total = functools.reduce(ops.add, terms)
    return total if allowed is None else ops.where(allowed, total, -math.inf)


def attend(query: Any, key: Any, value: Any, masks: Sequence[Any], scale: float | None) -> Any:
    return ops.scaled_dot_product_attention(
        query, key, value, one_mask(masks), scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )


def rotated(x: Any, cos: Any, sin: Any, interleaved: int, width: int = 0) -> Any:
    """Turns pairs among the first `width` features of each head, or among all of them.

    `x` has its heads split, and the angles are [batch, position, pair].
    """
    width, wide = width or x.shape[3], dtypes.arithmetic(x.dtype)
    paired = cos.ndim == 3 and same_shape(cos.shape, sin.shape)
    if not (paired and assume(2 * cos.shape[2], "==", width) and assume(width, "<=", x.shape[3])):
        raise BadValue(
            f"cosines of shape {cos.shape} and sines of shape {sin.shape} cannot "
            f"turn {width} of a head's {x.shape[3]} features"
        )
    # With each pair on an axis of its own, a flip brings every feature its partner.
    axis = 4 if interleaved else 3
    shape = (width // 2, 2) if interleaved else (2, width // 2)
    pairs = x[..., :width].reshape(*x.shape[:3], *shape).astype(wide)
    cos, sin = (ops.expand_dims(angles[:, None].astype(wide), axis=axis) for angles in (cos, sin))
    signs = constant(np.array([-1, 1], wide).reshape(2, *[1] * (4 - axis)))
    turned = pairs * cos + ops.flip(pairs, axis=axis) * (sin * signs)
    turned = turned.reshape(*x.shape[:3], width).astype(x.dtype)
    return turned if width == x.shape[3] else ops.concat(turned, x[..., width:], axis=3)
