"""A graph at other sizes, and with its `Dim`s made as tight as its conditions allow.

    x[n] + y[m][:512]    becomes    x[n] + y[n][:512], with n at most 512

No operator's Python runs again.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tvmops.core.dims.conditions import Condition, bounds_of, solve, undecided
from tvmops.core.dims.size import LARGEST, Dim, Values, at, is_open, sizes_in
from tvmops.core.spec import spec_at
from tvmops.graph.definition import Definition
from tvmops.graph.graph import Graph, Node, Value
from tvmops.graph.open_sizes import tied
from tvmops.graph.scopes import Loop, ScopeNode, at_every_depth
from tvmops.ir.expr import producers
from tvmops.ir.resizing import Resizing
from tvmops.runtime.shapes import Binding, dims_of


def conditions_of(graph: Graph) -> tuple[Condition, ...]:
    nodes = at_every_depth(graph.nodes)
    return undecided(condition for node in nodes for condition in node.conditions)


def decided_dims(graph: Graph) -> list[Dim]:
    """Those that the data decides, in the order in which a run finds them."""
    return [dim for node in graph.nodes if (dim := node.definition.decides) is not None]


def input_dims(graph: Graph) -> list[Dim]:
    return dims_of(spec.shape for spec in graph.inputs.values())


def dims_within(graph: Graph) -> list[Dim]:
    """All that it mentions, at any depth. Those of one name count apart if their bounds differ."""
    found: list[object] = [spec.shape for spec in graph.inputs.values()]
    for node in at_every_depth(graph.nodes):
        definition = node.definition
        found += [*(v.shape for v in node.outputs), *node.attrs.values(), definition.decides]
        found += [(condition.left, condition.right) for condition in definition.conditions]
        found += [tuple(tensor.dims) for tensor in producers(definition.outputs) if tensor.dims]
        if isinstance(node, ScopeNode) and isinstance(node.form, Loop):
            found.append(node.form.limit)
    return list({d.key: d for size in sizes_in(found) for d in sorted(size.dims, key=str)}.values())


def is_open_graph(graph: Graph) -> bool:
    return bool(input_dims(graph) or decided_dims(graph))


def accepts(graph: Graph, values: Values) -> bool:
    """Whether a run may start with these values of its inputs' `Dim`s."""
    dims, shapes = input_dims(graph), (spec.shape for spec in graph.inputs.values())
    on_entry = (c for c in conditions_of(graph) if c.dims <= {*dims})
    return (
        all(dim.min <= values[dim.name] <= dim.max for dim in dims)
        and all(size >= 0 for shape in shapes for size in at(shape, values))
        and all(condition.at(values).is_proven for condition in on_entry)
    )


def sizes_given(graph: Graph, inputs: Sequence[Any]) -> dict[str, int]:
    """The values of its inputs' `Dim`s, checked as a run would."""
    dims, shapes = input_dims(graph), {name: spec.shape for name, spec in graph.inputs.items()}
    on_entry = (c for c in conditions_of(graph) if c.dims <= {*dims})
    return Binding(shapes, dims, on_entry)([np.shape(array) for array in inputs])


def at_typical_sizes(graph: Graph) -> Graph:
    return resized(graph, {dim.name: dim.typical for dim in input_dims(graph)})


def settled(
    graph: Graph, assumed: Iterable[Condition] = (), decided: Sequence[Value] = ()
) -> Graph:
    """`assumed` are conditions that it must check, and `decided` the results of `decide`."""
    if decided:
        graph = _with_ties(graph, decided, ())
    nodes = list(at_every_depth(graph.nodes))
    shapes = [
        *(s.shape for s in graph.inputs.values()),
        *(v.shape for n in nodes for v in n.outputs),
    ]
    sizes = sizes_in([*shapes, *(tuple(node.attrs.values()) for node in nodes)])
    found = decided_dims(graph)
    dims = [*{d.key: d for size in sizes for d in sorted(size.dims, key=str)}.values(), *found]
    if not dims:
        return graph
    assumed = list(assumed)
    values = solve(dims, [*conditions_of(graph), *assumed], [dim.name for dim in found])
    if any(values[dim.name] is not dim for dim in dims):
        graph = resized(graph, values)
    assumed = [condition.at(values) for condition in assumed]
    assumed += [c for dim in dims for c in bounds_of(dim, values[dim.name]) if c.right != LARGEST]
    rest = _unchecked(graph, assumed)
    return _with_ties(graph, (), rest) if rest else graph


def with_sizes_of(model: Graph, graph: Graph, assumed: Iterable[Condition] = ()) -> Graph:
    """`graph`, made from the values of `model`, with all of its conditions and decisions."""
    lost = _unchecked(graph, [*conditions_of(model), *assumed])
    decisions = [node.outputs[0] for node in model.nodes if node.definition.decides is not None]
    return _with_ties(graph, decisions, lost) if decisions or lost else graph


def _unchecked(graph: Graph, conditions: Iterable[Condition]) -> list[Condition]:
    kept = {(c.relation, c.right - c.left) for c in conditions_of(graph)}
    return [c for c in undecided(conditions) if (c.relation, c.right - c.left) not in kept]


def _with_ties(graph: Graph, decided: Sequence[Value], conditions: Sequence[Condition]) -> Graph:
    results = {name: tied(value, decided, conditions) for name, value in graph.results.items()}
    return Graph(graph.arguments, results, graph.updates, labels=graph.labels)


def resized(graph: Graph, values: Values) -> Graph:
    """With these numbers or sizes in place of its `Dim`s. A condition that they break stays."""
    resizing, definitions = Resizing(values), dict[Definition, Definition]()

    def definition_of(node: Node) -> Definition:
        old = node.definition
        if old not in definitions:
            tensors = producers([*old.outputs, *filter(None, old.inputs)])
            closed = not (old.conditions or old.decides or any(t.dims for t in tensors))
            definitions[old] = old if closed else _definition(node, resizing, values)
        return definitions[old]

    def whole(graph: Graph) -> Graph:
        new = {v: Value(spec_at(v.spec, values)) for v in graph.arguments.values()}
        for node in graph.nodes:
            inputs = tuple(None if v is None else new.get(v, v) for v in node.inputs)
            made: Node
            if isinstance(node, ScopeNode):
                form = node.form.changed(whole)
                if isinstance(form, Loop):
                    form = dataclasses.replace(form, limit=at(form.limit, values))
                made = ScopeNode(form, inputs)
            else:
                attrs = {name: at(value, values) for name, value in node.attrs.items()}
                made = Node(node.op, inputs, attrs, definition_of(node))
            made.origin = node.origin
            new.update(zip(node.outputs, made.outputs, strict=True))
        parts = graph.arguments, graph.results, graph.updates
        ends = ({name: new.get(v, v) for name, v in part.items()} for part in parts)
        return Graph(*ends, labels=graph.labels)

    return whole(graph)


def _definition(node: Node, resizing: Resizing, values: Values) -> Definition:
    old = node.definition
    outputs = list(map(resizing.tensor, old.outputs))
    return dataclasses.replace(
        old,
        inputs=tuple(leaf and resizing.tensor(leaf) for leaf in old.inputs),
        outputs=tuple(outputs),
        checks=tuple(check.resized(resizing, values) for check in old.checks),
        conditions=undecided(condition.at(values) for condition in old.conditions),
        decides=decides if is_open(decides := at(old.decides, values)) else None,
    )
