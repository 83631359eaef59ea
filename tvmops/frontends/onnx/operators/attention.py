"""Converters for ONNX's own Attention and RotaryEmbedding."""

import math
from typing import Any

from onnx import TensorProto

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.size import at_most, below, is_open
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators import heads
from tvmops.frontends.onnx.operators.operands import counting


@converts("Attention")
def _attention(
    site: Site,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Any:
    """The fused kernel keeps no scores, so a node that gives or caps them is left to its body."""
    query, key, value, mask, past_key, past_value, lengths = map(site.__getitem__, range(7))
    if (past_key is None) != (past_value is None):
        raise BadValue("it needs both past_key and past_value, or neither")
    if past_key is not None and lengths is not None:
        raise BadValue("it cannot have both a past and nonpad_kv_seqlen")
    if min(left_window_size, right_window_size) < -1:
        raise BadValue(f"a window cannot reach {min(left_window_size, right_window_size)} keys")
    wider = softmax_precision == TensorProto.DOUBLE and query.dtype != "float64"
    counts_as_mask = mask is not None and mask.dtype not in ("bool", *dtypes.FLOATS)
    if site.wants(3) or softcap or wider or counts_as_mask or value.dtype != query.dtype:
        return site.expanded()
    if joined := query.ndim != 4:
        query = heads.split_heads(query, q_num_heads)
        key, value = (heads.split_heads(x, kv_num_heads) for x in (key, value))
    key, value = heads.appended(past_key, key), heads.appended(past_value, value)
    queries, keys = query.shape[2], key.shape[2]
    masks = [None if mask is None else _reaching(mask, keys, site.opset)]
    start = 0 if past_key is None else past_key.shape[2]
    if lengths is not None:
        start = heads.for_each_sequence(lengths) - queries
        masks.append(counting(keys) < heads.for_each_sequence(lengths))
    right = 0 if is_causal else right_window_size
    masks += heads.band(queries, keys, start, left_window_size, right)
    result = heads.attend(query, key, value, masks, scale)
    return heads.join_heads(result) if joined else result, key, value


def _reaching(mask: Any, keys: int, opset: int) -> Any:
    """A mask that is too short hides the keys past its end. Opset 23 broadcasts a single column."""
    if not mask.ndim or (opset < 24 and mask.shape[-1] == 1):
        return mask
    if is_open(mask.shape[-1]) and not below(mask.shape[-1], keys):
        return mask  # it is taken to be as long as the keys, which each run checks
    if at_most(keys, mask.shape[-1]):
        return mask
    widths = (*[(0, 0)] * (mask.ndim - 1), (0, keys - mask.shape[-1]))
    hidden = False if mask.dtype == "bool" else -math.inf
    return ops.pad(mask, pad_width=widths, constant_values=hidden)


@converts("RotaryEmbedding")
def _rotary_embedding(
    site: Site, *, interleaved: int = 0, num_heads: int | None = None, rotary_embedding_dim: int = 0
) -> Any:
    x, cos, sin, places = map(site.__getitem__, range(4))
    if places is not None:
        cos, sin = (ops.take(table, places, axis=0) for table in (cos, sin))
    split = x if x.ndim == 4 else heads.split_heads(x, num_heads)
    result = heads.rotated(split, cos, sin, interleaved, rotary_embedding_dim)
    return result if x.ndim == 4 else heads.join_heads(result)
