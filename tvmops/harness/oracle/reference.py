"""The value of a graph in float64, from its expressions and without any compiled code."""

from collections.abc import Callable, Sequence

import numpy as np

from tvmops.core.errors import Unsupported
from tvmops.graph.evaluation import evaluate_scope
from tvmops.graph.graph import Graph, Node, Value
from tvmops.graph.scopes import ScopeNode
from tvmops.harness.oracle.comparison import widened
from tvmops.ir.evaluate import evaluate_over
from tvmops.ir.expr import producers
from tvmops.runtime.arrays import Array


def all_values(
    graph: Graph, arrays: Sequence[Array], disturb: Callable[[Array], Array] = np.asarray
) -> dict[Value, Array]:
    """Every value of the graph. Each tensor passes through `disturb` when it is made."""
    values = {v: disturb(widened(a)) for v, a in zip(graph.arguments.values(), arrays, strict=True)}
    for value in [*graph.ends, *(v for node in graph.nodes for v in node.operands)]:
        if value.array is not None:
            values[value] = value.array
    for node in graph.nodes:
        operands = [None if value is None else values[value] for value in node.inputs]
        values.update(zip(node.outputs, _outputs(node, operands, disturb)))
    return values


def evaluated(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """The outputs, then the new state."""
    values = all_values(graph, arrays)
    return [widened(values[end]) for end in graph.ends]


def _outputs(
    node: Node, operands: list[Array | None], disturb: Callable[[Array], Array]
) -> list[Array]:
    if isinstance(node, ScopeNode):
        return list(map(disturb, evaluate_scope(node, operands)))
    definition = node.definition
    arrays = {t: a for t, a in zip(definition.inputs, operands) if t is not None and a is not None}
    for tensor in producers(definition.outputs):
        if tensor.body is not None:
            arrays[tensor] = disturb(evaluate_over(tensor.body, tensor.axes, arrays, tensor.shape))
        elif tensor not in arrays:
            raise Unsupported(f"{node.op.name} has no expression to evaluate")
    return [arrays[tensor] for tensor in definition.outputs]
