"""Converters that change the element type."""

from typing import Any

from onnx import TensorProto
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.errors import BadType, Unsupported
from tvmops.frontends.onnx.converters import Labels, Narrow, Site, converts
from tvmops.frontends.onnx.operators.narrow import (
    WIDTHS,
    ElementType,
    converted,
    named_type,
    show_type,
    type_of,
)
from tvmops.frontends.onnx.operators.operands import private_op
from tvmops.ops.arguments import dtype_of
from tvmops.ops.broadcasting import elementwise


@converts("Cast", takes=(Narrow, Labels))
def _cast(site: Site, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    if isinstance(site[0], Labels):
        if to != TensorProto.STRING:
            raise Unsupported("reading numbers from strings is not supported")
        return site[0]
    return converted(site[0], named_type(to), bool(saturate), round_mode)


@converts("CastLike", takes=(Narrow,))
def _cast_like(site: Site, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return converted(site[0], type_of(site[1]), bool(saturate), round_mode)


@private_op
def reinterpret(x: te.Tensor, *, dtype: str) -> te.Tensor:
    """The same bits as another type of the same width."""
    if "bool" in (dtype, dtype_of(x)):
        return elementwise(lambda v: v, x, dtype=dtype)
    return elementwise(lambda v: tirx.reinterpret(dtype, v), x)


def _width(kind: ElementType) -> int:
    return 8 * dtypes.itemsize(kind) if isinstance(kind, str) else WIDTHS[kind]


@converts("BitCast", takes=(Narrow,))
def _bit_cast(site: Site, *, to: int) -> Any:
    old, new = type_of(site[0]), named_type(to)
    if _width(old) != _width(new):
        raise BadType(f"{show_type(old)} and {show_type(new)} differ in width; use Cast")
    bits = site[0] if isinstance(old, str) else site[0].codes
    if isinstance(new, str):
        return reinterpret(bits, dtype=new)
    return Narrow(reinterpret(bits, dtype="uint8"), new)
