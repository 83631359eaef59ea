"""Converters for weights of 2, 4 or 8 bits, with a scale and a zero point for each block."""

import math
from typing import Any

from tvm import te, tirx

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.conditions import assume
from tvmops.core.errors import BadType, BadValue, Unsupported
from tvmops.frontends.onnx.converters import Narrow, Site
from tvmops.frontends.onnx.operators.microsoft.domain import fused, standard
from tvmops.frontends.onnx.operators.operands import as_type, private_op, widened
from tvmops.ops.arguments import dtype_of, one_axis, shape_of
from tvmops.ops.broadcasting import intrinsic, like

_IN_BYTES = 4
"""The `accuracy_level` that allows activations of 8 bits."""
_BLOCK = 16
"""So many activations share a scale. In blocks of 32, a decoder's logits err a quarter more."""


@fused("MatMulNBits", inputs=(3, 6))
def _matmul_in_few_bits(
    site: Site,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Any:
    x, packed, scales, zeros, groups, bias = map(site.__getitem__, range(6))
    if bits not in (2, 4, 8) or weight_prepacked:
        raise Unsupported(f"weights must have 2, 4 or 8 bits, not {bits}, and not be prepacked")
    blocks = -(-K // block_size)
    if packed.size * 8 != N * blocks * block_size * bits:
        raise BadValue(f"weights of shape {packed.shape} are not {N}x{K} in blocks of {block_size}")
    parts = packed.reshape(N, -1), scales.reshape(N, blocks)
    zeros = None if zeros is None else zeros.reshape(N, -1)
    weights = _dequantized(*parts, zeros, groups, bits=bits, block=block_size, length=K)
    if accuracy_level != _IN_BYTES:
        return ops.linear(x, as_type(weights, x.dtype), bias)
    if x.ndim < 1 or not assume(x.shape[-1], "==", K):
        raise BadValue(f"an input of shape {x.shape} does not have {K} features")
    result = _product_in_bytes(widened(x), weights, block=math.gcd(block_size, _BLOCK))
    return as_type(result if bias is None else result + widened(bias), x.dtype)


@fused("GatherBlockQuantized", inputs=(3, 4), takes=(Narrow,))
def _gather_block_quantized(
    site: Site,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Any:
    codes, indices, scales, zeros = map(site.__getitem__, range(4))
    if isinstance(codes, Narrow):
        options = {"axis": quantize_axis, "block_size": block_size}
        table = standard(site, "DequantizeLinear", codes, scales, zeros, **options)
        return ops.take(table, indices, axis=gather_axis)
    if codes.dtype != "uint8" or bits not in (2, 4, 8):
        raise BadType(f"its data must be int4, uint4, or bytes of codes, not {codes.dtype}")
    if one_axis(quantize_axis, codes.ndim) != codes.ndim - 1:
        raise Unsupported("bytes of codes must be quantised along their last axis")
    outer, length = codes.shape[:-1], codes.shape[-1] * 8 // bits
    if scales.shape != (wanted := (*outer, -(-length // block_size))):
        raise BadValue(f"its scales must have shape {wanted}, not {scales.shape}")
    rows = [None if x is None else x.reshape(-1, x.shape[-1]) for x in (codes, scales, zeros)]
    table = _dequantized(*rows, bits=bits, block=block_size, length=length)
    return as_type(ops.take(table.reshape(*outer, length), indices, axis=gather_axis), scales.dtype)


@private_op
def _dequantized(
    packed: te.Tensor,
    scales: te.Tensor,
    zeros: te.Tensor | None = None,
    groups: te.Tensor | None = None,
    *,
    bits: int,
    block: int,
    length: int,
) -> te.Tensor:
    """Rows of `length` floats. Zero points that are bytes are packed as the codes are."""
    wide, per_byte = dtypes.arithmetic(dtype_of(scales)), 8 // bits
    in_bytes = zeros is not None and dtype_of(zeros) == "uint8"
    wanted = -(-shape_of(scales)[1] // (per_byte if in_bytes else 1))
    if zeros is not None and shape_of(zeros)[1] != wanted:
        raise BadValue(f"a row needs zero points of size {wanted}, not {shape_of(zeros)[1]}")

    def code(rows: te.Tensor, row: Any, place: Any) -> Any:
        byte = rows(row, place // per_byte).astype("int32")
        return (byte >> (place % per_byte * bits).astype("int32") & (1 << bits) - 1).astype(wide)

    def element(row: Any, place: Any) -> Any:
        number = place // block if groups is None else groups(place)
        if zeros is None:
            zero = tirx.const(1 << bits - 1, wide)
        else:
            zero = code(zeros, row, number) if in_bytes else zeros(row, number).astype(wide)
        return (code(packed, row, place) - zero) * scales(row, number).astype(wide)

    return te.compute((shape_of(packed)[0], length), element)


@private_op
def _product_in_bytes(x: te.Tensor, weights: te.Tensor, *, block: int) -> te.Tensor:
    """x @ weights.T, with each block of x rounded to 127 steps of its largest size."""
    outer, length = shape_of(x)[:-1], shape_of(weights)[1]
    assume(shape_of(x)[-1], "==", length)
    within, k = te.reduce_axis((0, block)), te.reduce_axis((0, length))

    def largest(*i: Any) -> Any:
        place = i[-1] * block + within
        place = te.min(place, length - 1) if length % block else place
        return te.max(intrinsic("fabs", x(*i[:-1], place)), axis=within)

    sizes = te.compute((*outer, -(-length // block)), largest)
    scales = te.compute(shape_of(sizes), lambda *i: sizes(*i) / like(sizes(*i), 127))

    def rounded(*i: Any) -> Any:
        return intrinsic("nearbyint", x(*i) / scales(*i[:-1], i[-1] // block)).astype("int8")

    codes = te.compute((*outer, length), rounded)

    def element(*i: Any) -> Any:
        data = codes(*i[:-1], k).astype(dtype_of(x)) * scales(*i[:-1], k // block)
        return te.sum(data * weights(i[-1], k), axis=k)

    return te.compute((*outer, shape_of(weights)[0]), element)


def _as_if_unrounded(grad: Any, out: Any, x: Any, weights: Any, *, block: int) -> Any:
    rows = [each.reshape(-1, each.shape[-1]) for each in (grad, x)]
    return grad @ weights, rows[0].T @ rows[1]


_product_in_bytes.gradient(_as_if_unrounded, surrogate=True)
