"""The 8-, 6-, 4- and 2-bit types: the bits of a number, and the number that bits stand for."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto
from tvm import te, tirx

from tvmops.core import dtypes
from tvmops.core.errors import BadValue
from tvmops.frontends.onnx.converters import Narrow
from tvmops.frontends.onnx.files.reading import element_type
from tvmops.frontends.onnx.operators.operands import as_type, private_op
from tvmops.ops.arguments import dtype_of
from tvmops.ops.broadcasting import elementwise, intrinsic, is_finite, like


@dataclass(frozen=True)
class Minifloat:
    """A sign bit, an exponent and a fraction. `largest`, `nan` and `infinity` are codes."""

    bits: int
    fraction: int
    bias: int
    largest: int
    nan: int | None = None
    infinity: int | None = None

    @property
    def sign(self) -> int:
        return 1 << (self.bits - 1)


_MINIFLOATS: dict[int, Minifloat] = {
    TensorProto.FLOAT8E4M3FN: Minifloat(8, 3, 7, 0x7E, nan=0x7F),
    TensorProto.FLOAT8E4M3FNUZ: Minifloat(8, 3, 8, 0x7F, nan=0x80),
    TensorProto.FLOAT8E5M2: Minifloat(8, 2, 15, 0x7B, nan=0x7E, infinity=0x7C),
    TensorProto.FLOAT8E5M2FNUZ: Minifloat(8, 2, 16, 0x7F, nan=0x80),
    TensorProto.FLOAT6E2M3: Minifloat(6, 3, 1, 0x1F),
    TensorProto.FLOAT6E3M2: Minifloat(6, 2, 3, 0x1F),
    TensorProto.FLOAT4E2M1: Minifloat(4, 1, 1, 0x7),
}
INTEGER_RANGES: dict[int, tuple[int, int]] = {
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT2: (-2, 1),
    TensorProto.UINT2: (0, 3),
}
WIDTHS: dict[int, int] = {
    TensorProto.FLOAT8E8M0: 8,
    **{kind: form.bits for kind, form in _MINIFLOATS.items()},
    **{kind: (high - low).bit_length() for kind, (low, high) in INTEGER_RANGES.items()},
}

ElementType = str | int
"""An element type: the name of one of ours, or ONNX's code for a narrow one."""


def named_type(code: int) -> ElementType:
    return code if code in WIDTHS else element_type(code)


def type_of(x: Any) -> ElementType:
    kind: ElementType = x.kind if isinstance(x, Narrow) else x.dtype
    return kind


def show_type(kind: ElementType) -> str:
    return kind if isinstance(kind, str) else str(TensorProto.DataType.Name(kind)).lower()


def numbers(x: Any) -> Any:
    """A narrow tensor as int8 or float32, which is exact. Any other stays as it is."""
    return _decode(x.codes, kind=x.kind) if isinstance(x, Narrow) else x


def converted(x: Any, kind: ElementType, saturate: bool = True, round_mode: str = "up") -> Any:
    """What ONNX's Cast gives."""
    if isinstance(kind, str):
        return numbers(x).astype(kind)
    if round_mode not in ("up", "down", "nearest"):
        raise BadValue(f"round_mode must be up, down or nearest, not {round_mode!r}")
    x = numbers(x)
    if kind not in INTEGER_RANGES or x.dtype in dtypes.FLOATS:
        x = as_type(x, dtypes.promote(x.dtype, "float32"))
    return Narrow(_encode(x, kind=kind, saturate=saturate, round_mode=round_mode), kind)


@private_op
def _decode(codes: te.Tensor, *, kind: int) -> te.Tensor:
    def element(code: Any) -> Any:
        code = code & like(code, (1 << WIDTHS[kind]) - 1)
        if kind in INTEGER_RANGES:
            low, high = INTEGER_RANGES[kind]
            return tirx.Select(code > high, code + 2 * low, code).astype("int8")
        return _from_minifloat(code, _MINIFLOATS[kind]) if kind in _MINIFLOATS else _power(code)

    return elementwise(element, codes, dtype="int32")


def _power(code: Any) -> Any:
    """float8e8m0 is float32's exponent, except that 0 stands for 2**-127 and 255 for NaN."""
    extreme = tirx.Or(tirx.EQ(code, 0), tirx.EQ(code, 255))
    return tirx.reinterpret("float32", code << 23 | tirx.Select(extreme, 1 << 22, 0))


def _from_minifloat(code: Any, form: Minifloat) -> Any:
    size = code & (form.sign - 1)
    normal = tirx.reinterpret("float32", (size << (23 - form.fraction)) + ((127 - form.bias) << 23))
    small = size.astype("float32") * like(normal, 2.0 ** (1 - form.bias - form.fraction))
    value = tirx.Select(size < 1 << form.fraction, small, normal)
    if form.nan is not None:
        undefined = tirx.EQ(code, form.nan) if form.nan == form.sign else size > form.largest
        value = tirx.Select(undefined, like(value, np.nan), value)
    if form.infinity is not None:
        value = tirx.Select(tirx.EQ(size, form.infinity), like(value, np.inf), value)
    sign = code >> (form.bits - 1) << 31
    return tirx.reinterpret("float32", tirx.reinterpret("int32", value) | sign)


@private_op
def _encode(x: te.Tensor, *, kind: int, saturate: bool, round_mode: str) -> te.Tensor:
    def element(value: Any) -> Any:
        if kind in _MINIFLOATS:
            return _to_minifloat(value, _MINIFLOATS[kind], saturate).astype("uint8")
        if kind not in INTEGER_RANGES:
            return _to_power(value, saturate, round_mode).astype("uint8")
        if dtype_of(value) in dtypes.FLOATS:
            # ONNX's note on int4 rounds to even and keeps the low bits, which are 0 from 2**62 on.
            fits = intrinsic("fabs", value) < like(value, 2.0**62)
            value = tirx.Select(fits, intrinsic("nearbyint", value), like(value, 0)).astype("int64")
        return value.astype("uint8") & tirx.const((1 << WIDTHS[kind]) - 1, "uint8")

    return elementwise(element, x)


def _bits(value: Any) -> tuple[Any, int, int]:
    """A float's bits as a signed integer, the width of its fraction, and its exponent's bias."""
    info = np.finfo(dtype_of(value))
    return tirx.reinterpret(f"int{info.bits}", value), info.nmant, info.maxexp - 1


def _to_power(value: Any, saturate: bool, round_mode: str) -> Any:
    size = intrinsic("fabs", value)
    # Doubling makes float32's subnormals from 2**-127 normal, so that their exponents can be read.
    tiny = size < like(size, 1)
    bits, digits, bias = _bits(tirx.Select(tiny, size * like(size, 2), size))
    carry = {"up": (1 << digits) - 1, "nearest": 1 << (digits - 1), "down": 0}[round_mode]
    code = ((bits + like(bits, carry)) >> like(bits, digits)).astype("int32") + (127 - bias)
    code = tirx.Min(tirx.Max(code - tiny.astype("int32"), 0), 254 if saturate else 255)
    return tirx.Select(is_finite(value), code, 255)


def _to_minifloat(value: Any, form: Minifloat, saturate: bool) -> Any:
    """Rounds to the nearest, and a tie to the even code."""
    size = intrinsic("fabs", value)
    bits, digits, bias = _bits(size)
    dropped = like(bits, digits - form.fraction)
    half = like(bits, (1 << (digits - form.fraction - 1)) - 1) + (bits >> dropped & like(bits, 1))
    normal = ((bits + half) >> dropped).astype("int32") - ((bias - form.bias) << form.fraction)
    steps = intrinsic("nearbyint", size * like(size, 2.0 ** (form.bias - 1 + form.fraction)))
    code = tirx.Select(size < like(size, 2.0 ** (1 - form.bias)), steps.astype("int32"), normal)
    beyond = form.largest if saturate else form.infinity or form.nan or form.largest
    code = tirx.Select(code > form.largest, beyond, code)
    sign = tirx.Select(_bits(value)[0] < like(bits, 0), form.sign, 0)
    undefined = tirx.NE(value, value)
    if form.nan is None:  # as in ml_dtypes, a NaN then becomes the zero of the other sign
        return tirx.Select(undefined, sign ^ form.sign, code | sign)
    code = tirx.Select(undefined, form.nan, code)
    return tirx.Select(tirx.EQ(code, 0), 0, code | sign) if form.nan == form.sign else code | sign
