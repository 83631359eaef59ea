"""Turns a product of two dequantised tensors into one of their 8-bit codes, scaled afterwards.

    (float(a) * s) @ (float(b) * t)    becomes    float(int32(a) @ int32(b)) * (s * t)

A model in ONNX's QDQ format spells every quantised layer so. The integer sums are exact. Where the
result is quantised again, its scale joins theirs, as in QLinearConv. A max pool runs on the codes.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvmops import ops
from tvmops.compiler.rewrites.centred_products import centred_matmul, convolution_as_floats
from tvmops.core.dims.size import at_most
from tvmops.graph.graph import Graph, Node, Value, constant
from tvmops.runtime.arrays import Array

_CONVOLUTIONS = {ops.conv1d: 3, ops.conv2d: 4, ops.conv3d: 5}
_MOST_TERMS = (1 << 31) // 255**2
"""So that no sum overflows."""
_MAX_POOLS = ops.max_pool1d, ops.max_pool2d, ops.max_pool3d
_SCALES = (2.0**-40, 2.0**40)
"""Within these, no order of the multiplications overflows or underflows."""


@dataclass(frozen=True)
class _Dequantized:
    """(codes - zero) * scale, where the last two are constants of the rank of the codes."""

    codes: Value
    zero: Array
    scale: Array

    def varies_only_along(self, axis: int | None) -> bool:
        return all(
            p.size == (1 if axis is None else p.shape[axis]) for p in (self.zero, self.scale)
        )

    @property
    def centre(self) -> Value | None:
        return constant(self.zero.astype(self.codes.dtype).ravel()) if self.zero.any() else None

    def transposed(self) -> "_Dequantized":
        return _Dequantized(self.codes.T, self.zero.T, self.scale.T)


@dataclass(frozen=True)
class _ScaledSums:
    sums: Value
    scale: Array
    biases: list[Value]

    def over(self, step: float) -> Value:
        result: Value = self.sums * constant(np.asarray(self.scale / step, "float32"))
        return sum((bias if step == 1 else bias / step for bias in self.biases), result)


def multiply_codes(graph: Graph) -> Graph:
    made: dict[Value, _ScaledSums] = {}

    def rule(node: Node) -> Sequence[Value]:
        if product := _on_codes(node):
            made[result := product.over(1)] = product
            return [result]
        return _pooled(node) or _rounded(node, made) or node.outputs

    return graph.rewritten(rule)


def _pooled(node: Node) -> list[Value] | None:
    """Unless a window might hold nothing but padding."""
    x = _dequantized(node.operands[0]) if node.op in _MAX_POOLS else None
    if x is None or not x.varies_only_along(None) or np.max(node.attrs["dilation"]) > 1:
        return None
    padding = node.attrs["padding"]
    sides = padding if isinstance(padding, tuple) else () if isinstance(padding, str) else [padding]
    if not all(type(n) is int and n < np.min(node.attrs["kernel_size"]) for n in _flat(sides)):
        return None
    pool: Any = node.op
    codes = pool(x.codes, **node.attrs)
    return [(codes.astype("float32") - constant(x.zero)) * constant(x.scale)]


def _flat(sides: Sequence[Any]) -> list[Any]:
    return [n for side in sides for n in (side if isinstance(side, tuple) else [side])]


def _rounded(node: Node, made: Mapping[Value, _ScaledSums]) -> list[Value] | None:
    """The steps of a quantisation, without its division."""
    parts = _made_by(node.operands[0], ops.divide) if node.op is ops.round else []
    step = _constant(parts[1]) if parts else None
    if step is None or step.size != 1 or not _SCALES[0] < step.item() < _SCALES[1]:
        return None
    (source,) = _made_by(parts[0], ops.relu) or parts[:1]
    if source.spec != node.outputs[0].spec:
        return None
    if source in made:
        steps = made[source].over(step.item())
    elif (x := _dequantized(source)) and (x.scale == step.item()).all():
        steps = x.codes.astype("float32") - constant(x.zero)
    else:
        return None
    return [ops.round(steps if source is parts[0] else ops.relu(steps))]


def _on_codes(node: Node) -> _ScaledSums | None:
    if node.op not in (ops.matmul, ops.linear, *_CONVOLUTIONS):
        return None
    x, weight = map(_dequantized, node.operands[:2])
    if x is None or weight is None or not x.varies_only_along(None):
        return None
    if node.outputs[0].dtype != "float32" or not node.outputs[0].size:
        return None
    if node.op in _CONVOLUTIONS:
        terms, rank = math.prod(weight.codes.shape[1:]), _CONVOLUTIONS[node.op]
        if not (x.codes.ndim == rank and weight.varies_only_along(0) and 0 < terms <= _MOST_TERMS):
            return None
        sums = convolution_as_floats(x.codes, x.centre, weight.codes, weight.centre, **node.attrs)
        by_filter = (-1, *[1] * (rank - 2))
    else:
        weight = weight.transposed() if node.op is ops.linear else weight
        matrix = weight.codes.ndim > 1 and weight.varies_only_along(-1)
        if not (matrix and x.codes.shape[-1] and at_most(x.codes.shape[-1], _MOST_TERMS)):
            return None
        sums = centred_matmul(x.codes, x.centre, weight.codes, weight.centre).astype("float32")
        by_filter = (-1,)
    scale = (x.scale.item() * weight.scale.astype("float64")).reshape(by_filter)
    return _ScaledSums(sums, scale, [bias.reshape(by_filter) for bias in node.operands[2:]])


def _made_by(value: Value, op: Any) -> list[Value]:
    return value.node.operands if value.node is not None and value.node.op is op else []


def _dequantized(value: Value) -> _Dequantized | None:
    if value.ndim == 2 and (source := _made_by(value, ops.transpose)):
        assert value.node is not None
        found = _dequantized(source[0]) if value.node.attrs["axes"] in (None, (1, 0)) else None
        return found and found.transposed()
    if value.dtype != "float32" or not (factors := _made_by(value, ops.multiply)):
        return None
    steps, *subtracted = _made_by(factors[0], ops.subtract) or factors[:1]
    (codes,) = _made_by(steps, ops.cast) or [steps]
    if codes.dtype not in ("int8", "uint8") or (steps.spec, factors[0].spec) != (value.spec,) * 2:
        return None
    scale = _constant(factors[1])
    zero = _constant(subtracted[0]) if subtracted else np.zeros(())
    if scale is None or zero is None or not ((_SCALES[0] < scale) & (scale < _SCALES[1])).all():
        return None
    limits = np.iinfo(codes.dtype)
    if (zero != zero.round().clip(limits.min, limits.max)).any():
        return None
    zero, scale = (np.array(p, "float32", ndmin=codes.ndim) for p in (zero, scale))
    return _Dequantized(codes, zero, scale)


def _constant(value: Value) -> Array | None:
    """Its array, if it is a constant, perhaps reshaped or made a float32."""
    sources = _made_by(value, ops.reshape)
    sources = sources or (_made_by(value, ops.cast) if value.dtype == "float32" else [])
    array = _constant(sources[0]) if sources else value.array
    return None if array is None else array.astype("float32").reshape(value.shape)
