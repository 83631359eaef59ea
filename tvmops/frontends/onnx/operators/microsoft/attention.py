"""Converters for ONNX Runtime's attention operators."""

from typing import Any

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume
from tvmops.core.dims.size import at_most
from tvmops.core.errors import BadValue, Unsupported
from tvmops.frontends.onnx.converters import Site
from tvmops.frontends.onnx.operators import heads
from tvmops.frontends.onnx.operators.microsoft.domain import fused, refuse_inputs
from tvmops.frontends.onnx.operators.microsoft.quantized import scaled_product
from tvmops.frontends.onnx.operators.operands import as_type, counting, table, widened

_HIDDEN = -10000.0


@fused("Attention", inputs=(2, 7))
def _attention(
    site: Site,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _HIDDEN,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Any = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
) -> Any:
    """`rotary_embedding_dim` and the last input matter only to the modes that are refused."""
    _require_plain(do_rotary, past_present_share_buffer)
    x, weights, bias, mask, past, added = map(site.__getitem__, range(6))
    projected = widened(x) @ widened(weights)
    projected = as_type(projected if bias is None else projected + widened(bias), x.dtype)
    query, key, value = (
        heads.split_heads(part, num_heads) for part in _in_three(projected, qkv_hidden_sizes)
    )
    options = mask_filter_value, scale, unidirectional
    return _self_attention(site, query, key, value, past, mask, added, *options)


@fused("QAttention", inputs=(5, 9))
def _quantized_attention(
    site: Site,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = _HIDDEN,
    past_present_share_buffer: int = 0,
    scale: float = 0,
    unidirectional: int = 0,
) -> Any:
    _require_plain(do_rotary, past_present_share_buffer)
    projected = scaled_product(site, site[0], site[1], site[3], site[4], site[6], site[7], site[2])
    query, key, value = (heads.split_heads(part, num_heads) for part in _in_three(projected))
    options = mask_filter_value, scale, unidirectional
    return _self_attention(site, query, key, value, site[8], site[5], None, *options)


def _require_plain(rotary: int, shared: int) -> None:
    if rotary or shared:
        name = "do_rotary" if rotary else "past_present_share_buffer"
        raise Unsupported(f"{name} is not supported; optimise the model for a CPU")


def _in_three(x: Any, sizes: Any = None) -> tuple[Any, ...]:
    """The parts of the last axis that belong to the queries, the keys and the values."""
    sizes = sizes or (x.shape[-1] // 3,) * 3
    if len(sizes) != 3 or sum(sizes) != x.shape[-1] or min(sizes) < 1:
        raise BadValue(f"{x.shape[-1]} features are not queries, keys and values of {sizes}")
    return tuple(ops.split(x, indices_or_sections=(sizes[0], sizes[0] + sizes[1]), axis=-1))


def _self_attention(site: Site, query: Any, key: Any, value: Any, past: Any, *rest: Any) -> Any:
    """Its cache has the keys and the values in one tensor."""
    start = 0 if past is None else past.shape[3]
    if past is not None:
        key, value = heads.appended(past[0], key), heads.appended(past[1], value)
    result = _attend(query, key, value, start, *rest)
    return (result, ops.stack(key, value)) if site.wants(1) else result


def _attend(
    query: Any,
    key: Any,
    value: Any,
    start: int,
    mask: Any,
    added: Any,
    hidden: float,
    scale: float,
    causal: int,
) -> Any:
    """Padding adds a finite number to its scores, so a query that sees no key averages them."""
    (batch, _, queries, _), keys = query.shape, key.shape[2]
    masks = [added]
    if mask is not None:
        penalty = table(hidden, dtypes.arithmetic(query.dtype))
        masks.append(ops.where(_unpadded(mask, batch, keys), 0.0, penalty))
    if causal and not at_most(queries, 1):
        if keys != start + queries:  # a lone query would see all keys
            assume(2, "<=", queries)
        masks += heads.band(queries, keys, start, right=0)
    return heads.join_heads(heads.attend(query, key, value, masks, scale or None))


def _unpadded(mask: Any, batch: int, keys: int) -> Any:
    if mask.ndim in (2, 3):
        return (mask > 0)[:, None, None] if mask.ndim == 2 else (mask > 0)[:, None]
    if mask.ndim != 1:
        raise Unsupported(f"a mask of shape {mask.shape} is not supported; give it 1 to 3 axes")
    if mask.size not in (2 * batch, 3 * batch + 2) and not assume(mask.size, "==", batch):
        raise BadValue(f"a mask of {mask.size} lengths does not suit a batch of {batch}")
    places = counting(keys)
    before_end = places < heads.for_each_sequence(mask[:batch])
    if mask.size != 2 * batch:
        return before_end
    return before_end & (places >= heads.for_each_sequence(mask[batch:]))


@fused("MultiHeadAttention", inputs=(1, 10))
def _multi_head_attention(
    site: Site,
    *,
    num_heads: int,
    mask_filter_value: float = _HIDDEN,
    scale: float = 0,
    unidirectional: int = 0,
) -> Any:
    refuse_inputs(site, {8: "past_sequence_length", 9: "cache_indirection"})
    query, key, value, bias, mask, added, past_key, past_value = map(site.__getitem__, range(8))
    if query.ndim == 5:
        query, key, value = (query[:, :, :, n].reshape(*query.shape[:2], -1) for n in range(3))
    elif key is not None and key.ndim == 5:
        key, value = (key[:, :, :, n].reshape(*key.shape[:2], -1) for n in range(2))
    if key is None or value is None or (past_key is None) != (past_value is None):
        raise BadValue("it needs keys and values, and a past of both or of neither")
    width = query.shape[-1]
    shifts = [None] * 3 if bias is None else _in_three(bias, (width, width, bias.size - 2 * width))
    # Keys and values that come split are those of a cache, which have had their bias.
    query, key, value = (
        x if x.ndim == 4 else heads.split_heads(x if shift is None else x + shift, num_heads)
        for x, shift in zip((query, key, value), shifts)
    )
    start = 0 if past_key is None else past_key.shape[2]
    key, value = heads.appended(past_key, key), heads.appended(past_value, value)
    options = mask_filter_value, scale, unidirectional
    return _attend(query, key, value, start, mask, added, *options), key, value


@fused("RotaryEmbedding", inputs=(4, 4))
def _rotary_embedding(
    site: Site,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Any:
    if is_packed_batching or scale != 1:
        raise Unsupported("is_packed_batching and a scale other than 1 are not supported")
    x, places, cos, sin = map(site.__getitem__, range(4))
    count = num_heads or x.shape[-1] // (2 * cos.shape[1])
    split = x if x.ndim == 4 else heads.split_heads(x, count)
    if places.ndim < 2:  # the first position of every sequence
        places = places.reshape(1, 1) + counting(split.shape[2])
    pairs = rotary_embedding_dim // 2
    if 0 < pairs < cos.shape[1] == split.shape[3] // 2:
        # ONNX Runtime reads tables of half a head as if their rows held only the pairs that turn.
        cos, sin = (t.reshape(-1)[: len(t) * pairs].reshape(len(t), pairs) for t in (cos, sin))
    cos, sin = (ops.take(table, places, axis=0) for table in (cos, sin))
    result = heads.rotated(split, cos, sin, interleaved, rotary_embedding_dim)
    return result if x.ndim == 4 else heads.join_heads(result)
