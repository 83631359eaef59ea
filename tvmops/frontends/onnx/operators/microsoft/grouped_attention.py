"""The converter for GroupQueryAttention, whose cache is filled to a length given at run time."""

import math
from typing import Any

from tvm import te, tirx

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume, same_shape
from tvmops.core.dims.size import differ, maximum
from tvmops.core.errors import BadValue, Unsupported
from tvmops.frontends.onnx.converters import Site
from tvmops.frontends.onnx.operators import heads
from tvmops.frontends.onnx.operators.microsoft.domain import fused, refuse_inputs
from tvmops.frontends.onnx.operators.operands import counting, private_op, within
from tvmops.graph.open_sizes import size_as_value
from tvmops.ops.arguments import shape_of, shown
from tvmops.ops.broadcasting import broadcast_indices, broadcasts_to, like


@fused("GroupQueryAttention", inputs=(7, 17))
def _group_query_attention(
    site: Site,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0,
) -> Any:
    """`qk_norm_epsilon` belongs to inputs that are refused. ONNX Runtime saves every default."""
    refuse_inputs(site, {14: "q_norm_weight", 15: "k_norm_weight", 16: "query_seqlens"})
    if {k_quant_type, v_quant_type} != {"NONE"} or sliding_window_cache or qk_output:
        raise Unsupported("a quantised or sliding cache and qk_output are not supported")
    if site[1] is None:
        packed = heads.split_heads(site[0], num_heads + 2 * kv_num_heads)
        cuts = num_heads, num_heads + kv_num_heads
        query, key, value = ops.split(packed, indices_or_sections=cuts, axis=1)
    else:
        query = heads.split_heads(site[0], num_heads)
        key, value = (heads.split_heads(site[n], kv_num_heads) for n in (1, 2))
    (total,), queries = site.sizes(6, "total_sequence_length") or (), query.shape[2]
    cached = 0 if site[3] is None else site[3].shape[2]
    fits = assume(queries, "<=", total) and assume(total, "<=", cached + queries)
    if not (fits and assume(queries, "==", key.shape[2])):
        raise BadValue(
            f"{cached} cached and {key.shape[2]} new keys for {queries} queries "
            f"do not make a total_sequence_length of {total}"
        )
    room, lengths = maximum(total, cached), heads.for_each_sequence(site[5]) + 1
    # A first prompt may be padded on the right. Later tokens end at each sequence's own length.
    start: Any = 0
    if total != queries and site[3] is not None:
        start = lengths - queries
        if not differ(total, queries):
            start = ops.where(size_as_value(total - queries) == 0, 0, start)
        start = within(start, size=total - queries + 1)
    if do_rotary:
        places = site[9]
        if places is None:
            places = (counting(queries) + start).reshape(-1, queries)
        cos, sin = (ops.take(site[n], places, axis=0) for n in (7, 8))
        query, key = (
            heads.rotated(x, cos, sin, rotary_interleaved, 2 * cos.shape[-1]) for x in (query, key)
        )
    present = _written(site[3], key, start, room), _written(site[4], value, start, room)
    key, value = (cache[:, :, :total] for cache in present)
    left = local_window_size - 1 if local_window_size > 0 else -1
    masks = [counting(total) < lengths]
    masks += heads.band(queries, total, start, left, 0 if causal else -1)
    masks += [] if site[10] is None else [site[10][..., :total]]
    sinks = site[11][:, None, None] if site[11] is not None else 0 if smooth_softmax == 1 else None
    if softcap or sinks is not None:
        result = _attend_softly(query, key, value, heads.one_mask(masks), scale, softcap, sinks)
    else:
        result = heads.attend(query, key, value, masks, scale or None)
    return heads.join_heads(result), *present


def _written(past: Any, new: Any, start: Any, room: int) -> Any:
    """A cache of `room` positions: the past up to `start`, then the new ones, and then zeros."""
    count = new.shape[2]
    if isinstance(start, int):
        return ops.pad(new, pad_width=((0, 0), (0, 0), (0, room - count), (0, 0)))
    return _spliced(past, new, start, room=room)


@private_op
def _spliced(past: te.Tensor, new: te.Tensor, start: te.Tensor, *, room: int) -> te.Tensor:
    (batch, heads, count, features), cached = shape_of(new), shape_of(past)[2]
    if not same_shape((batch, heads, cached, features), shape_of(past)) or past.dtype != new.dtype:
        raise BadValue(f"a cache of shape {shown(past)} cannot take keys of shape {shown(new)}")
    if not broadcasts_to(shape_of(start), (batch, 1, 1, 1)):
        raise BadValue(f"a batch of {batch} cannot have {shape_of(start)[0]} lengths")

    def element(*i: Any) -> Any:
        place = i[2] - start(*broadcast_indices(shape_of(start), i))
        fresh = new(i[0], i[1], place, i[3])
        later = tirx.Select(te.all(place >= 0, place < count), fresh, like(fresh, 0))
        return tirx.Select(te.all(i[2] < cached, place < 0), past(*i), later)

    return te.compute((batch, heads, room, features), element)


def _attend_softly(
    query: Any, key: Any, value: Any, mask: Any, scale: float, cap: float, sinks: Any
) -> Any:
    """With scores that level off at `cap`, and one more score for each head that has no value."""
    dtype, wide, repeats = (
        query.dtype,
        dtypes.arithmetic(query.dtype),
        query.shape[1] // key.shape[1],
    )
    key, value = (ops.repeat(x.astype(wide), repeats=repeats, axis=1) for x in (key, value))
    scores = query.astype(wide) @ key.transpose(0, 1, 3, 2) * (scale or query.shape[3] ** -0.5)
    scores = ops.tanh(scores / cap) * cap if cap else scores
    scores = ops.where(mask, scores, -math.inf) if mask.dtype == "bool" else scores + mask
    top = scores.max(-1, keepdims=True)
    top = ops.where(top == -math.inf, 0, top) if sinks is None else ops.maximum(top, sinks)
    powers = ops.exp(scores - top)
    total = powers.sum(-1, keepdims=True)
    total = ops.maximum(total, 1) if sinks is None else total + ops.exp(sinks - top)
    return (powers / total @ value).astype(dtype)
