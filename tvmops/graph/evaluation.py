"""Evaluates a whole graph with NumPy in float64, as the oracle for its compiled program."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvmops.core import dtypes
from tvmops.core.dims.conditions import bounds_of
from tvmops.core.errors import BadIndex, TooManySteps
from tvmops.graph.graph import Graph, Node, Value
from tvmops.graph.resizing import conditions_of, is_open_graph, resized, sizes_given
from tvmops.graph.scopes import Loop, ScopeNode
from tvmops.ir.bounds import NO_FAULT
from tvmops.ir.evaluate import evaluate
from tvmops.ir.tvm_evaluation import evaluate_function
from tvmops.runtime.arrays import Array
from tvmops.runtime.mapped_files import unchanged


def evaluate_graph(graph: Graph, inputs: Sequence[Any]) -> list[Array]:
    """Its results, then the new values of its state. Every float is a float64.

    It raises what the program would, for an index out of range or a loop past `max_steps`.
    """
    return _evaluated(fixed_for(graph, inputs), inputs)


def fixed_for(graph: Graph, inputs: Sequence[Any]) -> Graph:
    """Without open sizes: at those that these inputs have, and that their values decide."""
    return resized(graph, sizes_for(graph, inputs)) if is_open_graph(graph) else graph


def sizes_for(graph: Graph, inputs: Sequence[Any]) -> dict[str, int]:
    values, conditions = sizes_given(graph, inputs), conditions_of(graph)
    for node in graph.nodes:
        if (dim := node.definition.decides) is not None:
            part = resized(Graph(graph.arguments, {dim.name: node.operands[0]}), values)
            values[dim.name] = int(_evaluated(part, inputs)[0])
            for condition in (*bounds_of(dim, dim), *conditions):
                if dim in condition.dims and {d.name for d in condition.dims} <= values.keys():
                    condition.require(values)
    return values


def _evaluated(graph: Graph, inputs: Sequence[Any]) -> list[Array]:
    known = dict(zip(graph.arguments.values(), map(_widened, inputs), strict=True))

    def array(value: Value) -> Array:
        return known[value] if value.array is None else _widened(unchanged(value.array))

    for node in graph.nodes:
        given: list[Any] = [None if value is None else array(value) for value in node.inputs]
        outputs = (
            evaluate_scope(node, given)
            if isinstance(node, ScopeNode)
            else evaluate_operator(node, given)
        )
        known.update(zip(node.outputs, outputs, strict=True))
    return [array(value) for value in graph.ends]


def evaluate_scope(node: ScopeNode, inputs: Sequence[Any]) -> list[Array]:
    """The outputs of a loop or a branch."""
    form, (control, *passed) = node.form, inputs
    if isinstance(form, Loop):
        return _loop(form, control, list(map(_widened, passed)))
    return _evaluated(form.if_true if control else form.if_false, passed)


def _widened(given: Any) -> Array:
    array = np.asarray(given)
    return array.astype("float64", copy=False) if array.dtype.name in dtypes.FLOATS else array


def evaluate_operator(node: Node, given: Sequence[Any]) -> list[Array]:
    definition = node.definition
    if definition.function is not None:
        return evaluate_function(definition.function, given)
    leaves = {leaf: array for leaf, array in zip(definition.inputs, given) if leaf is not None}
    results = evaluate([*definition.outputs, *(c.fault for c in definition.checks)], leaves)
    for check, fault in zip(definition.checks, results[len(definition.outputs) :]):
        if fault != NO_FAULT:
            raise BadIndex(node.blamed(check.message.replace("{index}", str(fault))))
    return results[: len(definition.outputs)]


def _loop(loop: Loop, count: Array | None, passed: list[Array]) -> list[Array]:
    end = loop.carried + loop.sequences
    carried, sequences, captured = passed[: loop.carried], passed[loop.carried : end], passed[end:]
    specs = loop.specs[loop.carried : len(loop.body.ends)]
    stacks = [_widened(np.zeros(spec.shape, dtypes.NUMPY[spec.dtype])) for spec in specs]

    def step(row: int) -> None:
        results = _evaluated(loop.body, [*carried, *(x[row] for x in sequences), *captured])
        carried[:] = results[: loop.carried]
        for stack, result in zip(stacks, results[loop.carried :]):
            stack[row] = result

    if loop.condition is None:
        rows = range(loop.limit or 0)[: None if count is None else int(count)]
        for row in reversed(rows) if loop.reverse else rows:
            step(row)
        return [*carried, *stacks]
    steps = 0
    while _evaluated(loop.condition, [*carried, *captured])[0]:
        if steps == loop.limit:
            raise TooManySteps(loop.overrun)
        step(steps)
        steps += 1
    return [*carried, *stacks, np.array(steps, "int64")]
