"""Converters between real numbers and their linear quantisation."""

from typing import Any

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.dims.conditions import same_shape
from tvmops.core.dims.size import is_open
from tvmops.core.errors import BadType, BadValue
from tvmops.frontends.onnx.converters import Narrow, Site, converts
from tvmops.frontends.onnx.files.reading import element_type
from tvmops.frontends.onnx.operators.narrow import (
    INTEGER_RANGES,
    ElementType,
    converted,
    named_type,
    numbers,
    show_type,
    type_of,
)
from tvmops.frontends.onnx.operators.operands import as_type, widened
from tvmops.ops.arguments import one_axis


def spread(parameter: Any, x: Any, axis: int, block_size: int = 0) -> Any:
    """A scale or zero point for the whole of x, for an axis or for blocks, to broadcast with x."""
    if parameter.size == 1:
        return parameter.reshape(())
    along = one_axis(axis, x.ndim)
    size, after = x.shape[along], x.shape[along + 1 :]
    if block_size < 0:
        raise BadValue(f"block_size must be at least 0, not {block_size}")
    wanted = (*x.shape[:along], -(-size // block_size), *after) if block_size else (size,)
    if not same_shape(parameter.shape, wanted):
        raise BadValue(
            f"a scale or zero point for axis {axis} of {x.spec} must be one number "
            f"or have shape {wanted}, not {parameter.shape}"
        )
    if not block_size:
        return parameter.reshape(size, *[1] * len(after))
    repeated = ops.repeat(
        parameter, repeats=block_size if is_open(size) else min(block_size, size), axis=along
    )
    return ops.slice(repeated, starts=(0,), stops=(size,), axes=(along,))


def quantized(steps: Any, zero_point: Any, kind: ElementType, saturate: bool = True) -> Any:
    """The nearest code to a real number of `steps` from the zero point, within its type's range."""
    steps = widened(steps)
    limits: tuple[float, float] | None
    if isinstance(kind, int):
        limits = INTEGER_RANGES.get(kind)
    elif kind in dtypes.INTEGERS:
        limits = dtypes.extremes(kind)
    else:
        raise BadType(f"it cannot quantise to {kind}")
    # Rounding comes first: a tie would go the other way after an odd zero point.
    steps = ops.round(steps) if limits else steps
    if zero_point is not None:
        steps = steps + as_type(zero_point, steps.dtype)
    return converted(ops.clip(steps, *limits) if limits else steps, kind, saturate)


@converts("QuantizeLinear", takes=(Narrow,))
def _quantize_linear(
    site: Site,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    x, scale, zero_point = map(numbers, (site[0], site[1], site[2]))
    kind = named_type(output_dtype) if output_dtype else "uint8"
    if zero_point is not None:
        if output_dtype and kind != type_of(site[2]):
            raise BadType(
                f"output_dtype is {show_type(kind)}, "
                f"but the zero point is {show_type(type_of(site[2]))}"
            )
        kind, zero_point = type_of(site[2]), spread(zero_point, x, axis, block_size)
    dtype = element_type(precision) if precision else dtypes.promote(x.dtype, scale.dtype)
    steps = as_type(x, dtype) / spread(as_type(scale, dtype), x, axis, block_size)
    return quantized(steps, zero_point, kind, bool(saturate))


@converts("DequantizeLinear", takes=(Narrow,))
def _dequantize_linear(
    site: Site, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Any:
    x, scale, zero_point = map(numbers, (site[0], site[1], site[2]))
    steps = as_type(x, "float32")
    if zero_point is not None:
        steps = steps - spread(as_type(zero_point, "float32"), x, axis, block_size)
    result = steps * spread(widened(scale), x, axis, block_size)
    dtype = element_type(output_dtype) if output_dtype else scale.dtype
    if dtype not in dtypes.FLOATS:
        raise BadType(f"its output must be of floats, not {dtype}")
    return as_type(result, dtype)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize_linear(site: Site) -> Any:
    x = site[0]
    # The range always holds 0, which is also the whole range of no elements.
    low, high = (ops.minimum(x.min(), 0), ops.maximum(x.max(), 0)) if x.size else (x.sum(),) * 2
    scale = ops.where(low == high, 1, (high - low) / 255)
    zero_point = quantized(-low / scale, None, "uint8")
    return quantized(x / scale, zero_point, "uint8"), scale, zero_point
