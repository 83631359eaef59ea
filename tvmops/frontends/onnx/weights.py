"""A model's initializers as values. Large ones of 2 or 4 bits stay packed."""

import math
from typing import Any

from onnx import SparseTensorProto, TensorProto
from tvm import te

from tvmops.frontends.onnx.converters import Narrow, as_constant
from tvmops.frontends.onnx.files.reading import Model
from tvmops.frontends.onnx.operators.narrow import INTEGER_RANGES, WIDTHS
from tvmops.frontends.onnx.operators.operands import private_op

_FEWEST_PACKED = 1 << 16
"""Smaller ones may be zero points, whose values a converter reads."""


def weight_of(model: Model, tensor: TensorProto | SparseTensorProto) -> Any:
    if isinstance(tensor, TensorProto) and tensor.data_type in INTEGER_RANGES:
        shape, bits = tuple(tensor.dims), WIDTHS[tensor.data_type]
        packed = model.packed(tensor, bits) if math.prod(shape) >= _FEWEST_PACKED else None
        if packed is not None:
            codes = _unpacked(as_constant(packed, copy=False), shape=shape, bits=bits)
            return Narrow(codes, tensor.data_type)
    return as_constant(model.tensor(tensor), copy=False)


@private_op
def _unpacked(packed: te.Tensor, *, shape: tuple[int, ...], bits: int) -> te.Tensor:
    def element(*i: Any) -> Any:
        place: Any = sum(index * math.prod(shape[n + 1 :]) for n, index in enumerate(i))
        shift = (place % (8 // bits) * bits).astype("int32")
        return (packed(place // (8 // bits)).astype("int32") >> shift & (1 << bits) - 1).astype(
            "uint8"
        )

    return te.compute(shape, element)
