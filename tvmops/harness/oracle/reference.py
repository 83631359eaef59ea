"""The value of a graph in float64, from its expressions and without any compiled code."""

import weakref
from collections.abc import Callable, Sequence

import numpy as np

from tvmops.core.dtypes import FLOATS
from tvmops.core.errors import Unsupported
from tvmops.core.limits import require_memory
from tvmops.graph.evaluation import evaluate_operator, evaluate_scope
from tvmops.graph.graph import Graph, Node, Value, nodes_behind
from tvmops.graph.scopes import ScopeNode
from tvmops.harness.oracle.comparison import widened
from tvmops.ir.evaluate import evaluate_over
from tvmops.ir.expr import producers
from tvmops.runtime.arrays import Array
from tvmops.runtime.mapped_files import unchanged

_LARGE = 1 << 18
_weights: weakref.WeakKeyDictionary[Graph, dict[Value, Array]] = weakref.WeakKeyDictionary()


def all_values(
    graph: Graph, arrays: Sequence[Array], disturb: Callable[[Array], Array] = np.asarray
) -> dict[Value, Array]:
    """Every value of the graph. Each tensor passes through `disturb` when it is made."""
    values = {v: disturb(widened(a)) for v, a in zip(graph.arguments.values(), arrays, strict=True)}
    for value in [*graph.ends, *(v for node in graph.nodes for v in node.operands)]:
        if value.array is not None:
            values[value] = unchanged(value.array)
    if graph not in _weights:
        _weights[graph] = _large_weights(graph, dict(values))
    values |= _weights[graph]
    for node in graph.nodes:
        if not all(output in values for output in node.outputs):
            operands = [None if value is None else values[value] for value in node.inputs]
            values.update(zip(node.outputs, _outputs(node, operands, disturb)))
    return values


def _large_weights(graph: Graph, given: dict[Value, Array]) -> dict[Value, Array]:
    """Those made of constants, as from codes. Like constants, they are never disturbed."""
    constants, nodes = {value for value in given if value.array is not None}, []
    for node in graph.nodes:
        if node.operands and constants.issuperset(node.operands):
            constants.update(node.outputs)
            nodes += [node] * (sum(output.size for output in node.outputs) >= _LARGE)
    needed = nodes_behind(output for node in nodes for output in node.outputs)
    sizes = (output.size for node in needed for output in node.outputs if output.dtype in FLOATS)
    require_memory(8 * sum(sizes), "holding its weights")
    for node in needed:
        operands = [None if value is None else given[value] for value in node.inputs]
        given.update(zip(node.outputs, _outputs(node, operands, np.asarray)))
    return {output: given[output] for node in nodes for output in node.outputs}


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
    if definition.function is not None:
        return list(map(disturb, evaluate_operator(node, operands)))
    arrays = {t: a for t, a in zip(definition.inputs, operands) if t is not None and a is not None}
    for tensor in producers(definition.outputs):
        if tensor.body is not None:
            arrays[tensor] = disturb(evaluate_over(tensor.body, tensor.axes, arrays, tensor.shape))
        elif tensor not in arrays:
            raise Unsupported(f"{node.op.name} has no expression to evaluate")
    return [arrays[tensor] for tensor in definition.outputs]
