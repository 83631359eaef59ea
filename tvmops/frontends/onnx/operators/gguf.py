"""The converter for DequantizePacked: GGUF's block formats.

A decoder takes the bytes as int32, a block in each row, and gives a row of float32 for each.
"""

import functools
import json
import math
from collections.abc import Callable
from importlib import resources
from typing import Any

import numpy as np
from onnx import TensorProto

from tvmops import ops
from tvmops.core import dtypes
from tvmops.core.errors import BadType, BadValue, Unsupported
from tvmops.core.spec import as_shape
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.files.reading import element_type
from tvmops.frontends.onnx.operators.casts import reinterpret
from tvmops.frontends.onnx.operators.operands import as_type
from tvmops.graph.graph import constant
from tvmops.runtime.arrays import Array

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def _fields(words: Any, bits: int, run: int = 1, width: int = 8) -> Any:
    """From each `run` of words, all the lowest fields of `bits` bits, then the next, and so on."""
    shifts = np.arange(width // bits, dtype="int32")[:, None] * bits
    planes = ops.right_shift(words.reshape(len(words), -1, 1, run), shifts)
    return (planes & (1 << bits) - 1).reshape(len(words), -1)


def _joined(parts: Any, count: int = 2, bits: int = 8) -> Any:
    """Every `count` fields as one little-endian word."""
    shifted = (ops.left_shift(parts[:, n::count], n * bits) for n in range(count))
    return functools.reduce(ops.bitwise_or, shifted)


def _as_half(words: Any) -> Any:
    return reinterpret(words.astype("uint16"), dtype="float16").astype("float32")


def _half(b: Any, at: int = 0) -> Any:
    return _as_half(_joined(b[:, at : at + 2]))


def _signed(b: Any) -> Any:
    return (b ^ 128) - 128


def _by_group(op: Any, values: Any, groups: Any) -> Any:
    """`op` of each value and the entry for its group. The groups of a block are equally long."""
    values = as_type(values, "float32").reshape(*groups.shape, -1)
    return op(values, as_type(groups, "float32")[..., None]).reshape(len(values), -1)


def _scaled(values: Any, scales: Any) -> Any:
    return _by_group(ops.multiply, values, scales)


def _affine(values: Any, scales: Any, minima: Any) -> Any:
    return _by_group(ops.subtract, _scaled(values, scales), minima)


def _looked_up(table: Any, indices: Any) -> Any:
    entries = ops.take(constant(np.asarray(table, "float32")), indices, axis=0)
    return entries.reshape(len(indices), -1)


def _five_bits(b: Any, at: int) -> Any:
    return _fields(b[:, at + 4 :], 4, 16) + 16 * _fields(b[:, at : at + 4], 1)


def _q2_k(b: Any) -> Any:
    scales, minima = _scaled(b[:, :16] & 15, _half(b, 80)), _scaled(b[:, :16] // 16, _half(b, 82))
    return _affine(_fields(b[:, 16:80], 2, 32), scales, minima)


def _q3_k(b: Any) -> Any:
    scales = _fields(b[:, 96:104], 4, 8) + 16 * _fields(b[:, 104:108], 2, 4) - 32
    values = _fields(b[:, 32:96], 2, 32) + 4 * _fields(b[:, :32], 1, 32) - 4
    return _scaled(values, _scaled(scales, _half(b, 108)))


def _with_six_bit_scales(b: Any, values: Any) -> Any:
    """The last four scales and minima borrow the top bits of the first four's bytes."""
    scales, minima = (
        _scaled(ops.concat(own & 63, low + own // 64 * 16, axis=1), _half(b, at))
        for own, low, at in ((b[:, 4:8], b[:, 12:16] & 15, 0), (b[:, 8:12], b[:, 12:16] // 16, 2))
    )
    return _affine(values, scales, minima)


def _q5_k(b: Any) -> Any:
    return _with_six_bit_scales(b, _fields(b[:, 48:], 4, 32) + 16 * _fields(b[:, 16:48], 1, 32))


def _q6_k(b: Any) -> Any:
    values = _fields(b[:, :128], 4, 64) + 16 * _fields(b[:, 128:192], 2, 32) - 32
    return _scaled(values, _scaled(_signed(b[:, 192:208]), _half(b, 208)))


def _q8_k(b: Any) -> Any:
    return _scaled(_signed(b[:, 4:260]), reinterpret(_joined(b[:, :4], 4), dtype="float32"))


def _iq4_xs(b: Any) -> Any:
    scales = _fields(b[:, 4:8], 4) + 16 * _fields(b[:, 2:4], 2) - 32
    return _scaled(_looked_up(_NONLINEAR, _fields(b[:, 8:], 4, 16)), _scaled(scales, _half(b)))


def _tq1_0(b: Any) -> Any:
    """A byte is a fraction of 256, whose leading digits in base 3 are the values."""
    parts = [
        (b[:, None, start:stop] * 3 ** np.arange(digits, dtype="int32")[:, None] & 255) * 3 // 256
        for start, stop, digits in ((0, 32, 5), (32, 48, 5), (48, 52, 4))
    ]
    values = ops.concat(*(part.reshape(len(b), -1) for part in parts), axis=1)
    return _scaled(values - 1, _half(b, 52))


def _mxfp4(b: Any) -> Any:
    scales = _looked_up(2.0 ** np.arange(-128, 128), b[:, :1])
    return _scaled(_looked_up(_TWICE_FLOAT4, _fields(b[:, 1:], 4, 16)), scales)


def _nvfp4(b: Any) -> Any:
    """Its scales are float8e4m3 without a sign, in which the code of NaN means 0."""
    exponent, fraction = np.divmod(np.arange(256) & 127, 8)
    halves = np.where(exponent, (8 + fraction) * 2.0**exponent, 2 * fraction) / 2**11
    halves[127] = 0
    return _scaled(_looked_up(_TWICE_FLOAT4, _fields(b[:, 4:], 4, 8)), _looked_up(halves, b[:, :4]))


@functools.cache
def _codebook(name: str) -> Array:
    text = resources.files(__package__).joinpath("gguf_codebooks.json").read_text()
    book = json.loads(text)["codebooks"][name]
    packed = np.frombuffer(bytes.fromhex(book["entries"]), "uint8")
    levels = packed[:, None] >> np.arange(0, 8, book["bits"]) & (1 << book["bits"]) - 1
    entries: Array = np.take(book["levels"], levels).reshape(-1, book["width"])
    return entries


def _eighth_sign(sevens: Any) -> Any:
    """Seven sign bits, and one more that makes the count of minus signs even."""
    codes = np.arange(128, dtype="int32")
    return ops.take(constant(codes + 128 * (np.bitwise_count(codes) & 1).astype("int32")), sevens)


def _from_codebook(name: str, indices: Any, signs: Any, scales: Any) -> Any:
    sizes = _scaled(_looked_up(_codebook(name), indices), scales)
    return ops.where(_fields(signs, 1) == 1, -sizes, sizes)


def _odd(b: Any, codes: Any, unit: float = 1) -> Any:
    """The block's scale times 1, 3, 5, ... units."""
    return _scaled(2 * codes + 1, _half(b)) * unit


def _tiny(name: str, b: Any, indices: Any, words: Any, unit: float) -> Any:
    """Each word holds the signs of four runs of eight values, and then their scale."""
    scales = _odd(b, ops.right_shift(words, 28) & 15, unit)
    return _from_codebook(name, indices, _eighth_sign(_fields(words, 7, width=28)), scales)


def _iq2_xxs(b: Any) -> Any:
    groups = b[:, 2:].reshape(len(b), 8, 2, 4)
    indices, rest = (groups[:, :, n].reshape(len(b), 32) for n in (0, 1))
    return _tiny("iq2xxs", b, indices, _joined(rest, 4), 1 / 8)


def _iq2_xs(b: Any) -> Any:
    words, scales = _joined(b[:, 2:66]), _odd(b, _fields(b[:, 66:], 4), 1 / 8)
    return _from_codebook("iq2xs", words & 511, _eighth_sign(words // 512), scales)


def _iq2_s(b: Any) -> Any:
    indices = b[:, 2:34] + 256 * _fields(b[:, 66:74], 2)
    return _from_codebook("iq2s", indices, b[:, 34:66], _odd(b, _fields(b[:, 74:], 4), 1 / 8))


def _iq3_s(b: Any) -> Any:
    indices = b[:, 2:66] + 256 * _fields(b[:, 66:74], 1)
    return _from_codebook("iq3s", indices, b[:, 74:106], _odd(b, _fields(b[:, 106:], 4)))


def _nudged(indices: Any, downwards: Any, scales: Any) -> Any:
    shifts = ops.where(downwards != 0, -0.125, 0.125)
    return _scaled(_by_group(ops.add, _looked_up(_codebook("iq1s"), indices), shifts), scales)


def _iq1_s(b: Any) -> Any:
    words = _joined(b[:, 34:])
    indices = b[:, 2:34] + 256 * _fields(words, 3, width=12)
    return _nudged(indices, words & 0x8000, _odd(b, words // 4096 & 7))


def _iq1_m(b: Any) -> Any:
    """The block's scale is spread over the top bits of the four words of small scales."""
    words, high = _joined(b[:, 48:]), _fields(b[:, 32:48], 4)
    scale = _as_half(_joined(words // 4096, 4, bits=4))
    scales = _scaled(2 * _fields(words, 3, width=12) + 1, scale)
    return _nudged(b[:, :32] + 256 * (high & 7), high & 8, scales)


_FORMATS: dict[str, tuple[int, int, Callable[[Any], Any]]] = {
    "q1_0": (128, 18, lambda b: _scaled(2 * _fields(b[:, 2:], 1) - 1, _half(b))),
    "q2_0": (64, 18, lambda b: _scaled(_fields(b[:, 2:], 2) - 1, _half(b))),
    "q4_0": (32, 18, lambda b: _scaled(_fields(b[:, 2:], 4, 16) - 8, _half(b))),
    "q4_1": (32, 20, lambda b: _scaled(_fields(b[:, 4:], 4, 16), _half(b)) + _half(b, 2)),
    "q5_0": (32, 22, lambda b: _scaled(_five_bits(b, 2) - 16, _half(b))),
    "q5_1": (32, 24, lambda b: _scaled(_five_bits(b, 4), _half(b)) + _half(b, 2)),
    "q8_0": (32, 34, lambda b: _scaled(_signed(b[:, 2:]), _half(b))),
    "q8_1": (32, 36, lambda b: _scaled(_signed(b[:, 4:]), _half(b))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b: _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32))),
    "q5_k": (256, 176, _q5_k),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, _q8_k),
    "iq1_s": (256, 50, _iq1_s),
    "iq1_m": (256, 56, _iq1_m),
    "iq2_xxs": (256, 66, _iq2_xxs),
    "iq2_xs": (256, 74, _iq2_xs),
    "iq2_s": (256, 82, _iq2_s),
    "iq3_xxs": (256, 98, lambda b: _tiny("iq3xxs", b, b[:, 2:66], _joined(b[:, 66:], 4), 1 / 4)),
    "iq3_s": (256, 110, _iq3_s),
    "iq4_nl": (32, 18, lambda b: _looked_up(_NONLINEAR, _fields(b[:, 2:], 4, 16)) * _half(b)),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b: _scaled(_fields(b[:, :64], 2, 32) - 1, _half(b, 64))),
    "mxfp4": (32, 17, _mxfp4),
    "nvfp4": (64, 36, _nvfp4),
}
"""The elements and the bytes in a block, and its decoder."""


@converts("DequantizePacked")
def _dequantize_packed(
    site: Site, *, format: str, shape: Any, output_dtype: int = TensorProto.FLOAT
) -> Any:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in _FORMATS:
        raise Unsupported(f"format {format!r} is not gguf: and one of {', '.join(_FORMATS)}")
    (elements, size, decode), shape = _FORMATS[name], as_shape(shape)
    if (dtype := element_type(output_dtype)) not in dtypes.FLOATS:
        raise BadType(f"output_dtype must be a float type, not {dtype}")
    if not shape or shape[-1] % elements:
        raise BadValue(f"the rows of shape {shape} are not made of blocks of {elements} elements")
    x, blocks = site[0], math.prod(shape) // elements
    if (x.shape, x.dtype) != ((blocks * size,), "uint8"):
        raise BadValue(f"shape {shape} takes {blocks * size} bytes as {format}, not {x.spec}")
    values = decode(x.reshape(blocks, size).astype("int32")) if blocks else x
    return as_type(values, dtype).reshape(shape)
