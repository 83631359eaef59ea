"""Folds a batch norm with constant statistics into the constant weights before it.

    batch_norm(conv2d(x, w, b))    becomes    conv2d(x, w * s, (b - mean) * s + shift)

where s = gain / sqrt(variance + eps). The layer may also be `linear`, and must have no other user.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tvmops import ops
from tvmops.graph.graph import Graph, Node, Value, standing_for
from tvmops.graph.registry import built_in


def fold_batch_norm(graph: Graph) -> Graph:
    """The new weights are written as operators on constants, which are folded like any others."""
    uses = Counter([*graph.ends, *(v for n in graph.nodes for v in n.operands)])
    originals = iter(graph.nodes)

    def rule(node: Node) -> Sequence[Value]:
        original = next(originals)
        if (
            node.op is not ops.batch_norm
            or node.attrs["training"]
            or uses[original.operands[0]] > 1
        ):
            return node.outputs
        return _folded(node) or node.outputs

    return graph.rewritten(rule)


def _folded(norm: Node) -> list[Value] | None:
    source, mean, variance, gain, shift = norm.inputs
    assert source is not None and mean is not None and variance is not None
    layer = source.node
    # At any other rank, the axis that is normalised is not that of the layer's filters.
    if layer is None or (layer.op, source.ndim) not in ((ops.conv2d, 4), (ops.linear, 2)):
        return None
    parameters = [*layer.operands[1:], *norm.operands[1:]]
    exact = source.dtype in ("float32", "float64")
    if not exact or any(p.array is None or p.dtype != source.dtype for p in parameters):
        return None
    x, weight, bias = layer.inputs
    assert weight is not None
    scale: Any = (1.0 if gain is None else gain) / ops.sqrt(variance + norm.attrs["eps"])
    offset = (-mean if bias is None else bias - mean) * scale
    scaled = weight * scale.reshape(-1, *[1] * (weight.ndim - 1))
    bias = offset if shift is None else offset + shift
    with standing_for(*layer.origin, *norm.origin):
        return [built_in()[layer.op.name].apply([x, scaled, bias], layer.attrs)]
