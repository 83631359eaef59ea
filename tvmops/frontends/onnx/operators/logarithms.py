"""The converter for Log, and the logarithm of softmax's denominator.

That sum is 1, for the greatest input, and a rest. A small rest is lost if 1 is added to it before
the logarithm is taken, and the loss of a confident classifier with it.
"""

from typing import Any

from tvmops import ops
from tvmops.frontends.onnx.converters import Site, converts
from tvmops.frontends.onnx.operators.operands import as_type, widened
from tvmops.graph.graph import Node, Value
from tvmops.graph.op import Op


def _log_normalizer(shifted: Any, axis: Any, keepdims: bool) -> Any:
    """log(sum(exp(shifted))), where the greatest of each sum's `shifted` is 0."""
    peaks = (shifted == 0).astype(shifted.dtype)
    rest = (ops.exp(shifted) - peaks).sum(axis, keepdims)
    return ops.log1p(rest + (peaks.sum(axis, keepdims) - 1))


def log_softmax(x: Any, *, axis: int = -1) -> Any:
    if not x.size:
        return ops.log_softmax(x, axis=axis)
    wide = widened(x)
    shifted = wide - ops.stop_gradient(wide.max(axis, True))
    return as_type(shifted - _log_normalizer(shifted, axis, True), x.dtype)


def _made_by(op: Op, value: Value) -> Node | None:
    """Casts to the type that it has already are seen through."""
    while value.node and value.node.op is ops.cast and value.node.operands[0].spec == value.spec:
        value = value.node.operands[0]
    return value.node if value.node and value.node.op is op else None


@converts("Log")
def _log(site: Site) -> Any:
    """Models also spell the denominator out: sum(exp(x - max(x)))."""
    if (
        (total := _made_by(ops.sum, site[0]))
        and (powers := _made_by(ops.exp, total.operands[0]))
        and (shift := _made_by(ops.subtract, powers.operands[0]))
        and (peak := _made_by(ops.max, shift.operands[1]))
        and peak.operands[0] is shift.operands[0]
        and peak.attrs == {**total.attrs, "keepdims": True}
    ):
        return as_type(_log_normalizer(widened(powers.operands[0]), **total.attrs), site[0].dtype)
    return ops.log(site[0])
