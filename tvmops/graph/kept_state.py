"""Turns pairs of an input and an output into state that a program keeps between its runs.

    present = concat(past, k)    becomes    cache[:, past:total] = k;  present = cache[:, :total]

A pair that grows lies in a buffer with spare room along that axis. An empty input tells its length
and the room. The graph that results is an ordinary one, which updates those buffers.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tvmops.core.dims.conditions import Condition
from tvmops.core.dims.size import Dim, at, at_most, dims_in, maximum
from tvmops.core.errors import BadType, BadValue, Unsupported, nearest_or_some
from tvmops.core.spec import Shape, Spec
from tvmops.graph.definition import Definition, internal
from tvmops.graph.graph import Graph, Node, Value
from tvmops.graph.resizing import conditions_of, decided_dims, dims_within, with_sizes_of
from tvmops.graph.scopes import ScopeNode
from tvmops.ir.expr import Tensor
from tvmops.ir.rewrite import element, reduction_in
from tvmops.ir.scalar import select
from tvmops.runtime.arrays import Array
from tvmops.runtime.shapes import Binding, readings
from tvmops.runtime.stateful import Growth, KeptState, along_axis

State = bool | Mapping[str, str] | None
"""True pairs inputs and outputs by their names. A dict gives each input its output."""

_SIDES = re.compile(r"past_key_values|present_key_values|past|present", re.IGNORECASE)


def keep_state(graph: Graph, state: State) -> tuple[Graph, KeptState | None]:
    """The inputs of the new graph are those that remain, any empty one, and then the buffers."""
    if not (pairs := _pairs(graph, state)):
        return graph, None
    axes = {name: _growing_axis(graph, name, output) for name, output in pairs.items()}
    growth = _growth(graph, pairs, axes)
    arguments = {name: value for name, value in graph.arguments.items() if name not in pairs}
    if growth:
        sizes = Spec((growth.length, growth.spare, 0), "uint8")
        arguments[_unused("state", graph.arguments)] = Value(sizes)
    known = {reading.dim for reading in readings([v.shape for v in arguments.values()])}
    new: dict[Value, Value] = {}
    for name, axis in axes.items():
        old = graph.arguments[name]
        if unknown := sorted(repr(dim.name) for dim in dims_in(old.shape) - known):
            raise BadValue(
                f"no other input tells the size {unknown[0]} of the state {name!r}; "
                "give it a number in dims="
            )
        if growth is None or axis is None:
            arguments[name] = old
        else:
            arguments[name] = Value(Spec(along_axis(old.shape, axis, growth.capacity), old.dtype))
            new[old] = _first(arguments[name], old.shape)

    updates: dict[str, Value] = {}

    def grow(name: str, present: Value) -> Value:
        axis = axes[name]
        assert axis is not None
        updates[name] = _written(arguments[name], present, axis)
        return _first(updates[name], present.shape)

    ends = {name: _source(graph.results[output]) for name, output in pairs.items()}
    makers = {end: name for name, end in ends.items() if axes[name] is not None}
    for node in graph.nodes:
        moved = node.with_inputs([None if v is None else new.get(v, v) for v in node.inputs])
        for old, made in zip(node.outputs, moved.outputs):
            new[old] = grow(makers[old], made) if old in makers else made
    for name, end in ends.items():
        if axes[name] is None:
            updates[name] = new.get(end, end)
        elif name not in updates:
            grow(name, new.get(end, end))
    results = {n: new.get(v, v) for n, v in graph.results.items() if n not in pairs.values()}
    labels = {name: classes for name, classes in graph.labels.items() if name in results}
    kept = Graph(arguments, results, {name: updates[name] for name in pairs}, labels=labels)
    whole = Graph(arguments, {name: new.get(v, v) for name, v in graph.results.items()})
    return with_sizes_of(whole, kept, _appending(graph, growth)), KeptState(axes, growth)


def in_buffers(graph: Graph, kept: KeptState | None, arrays: Sequence[Array]) -> list[Array]:
    """Inputs of `graph`, as those of the graph that `keep_state` makes of it."""
    assert kept is not None
    given, growth = dict(zip(graph.inputs, arrays)), kept.growth
    result = [array for name, array in given.items() if name not in kept.axes]
    if growth is None:
        return result + [given[name] for name in kept.axes]
    values = Binding({n: s.shape for n, s in graph.inputs.items()}, (), ())(
        [a.shape for a in arrays]
    )
    length, capacity = values[growth.length.name], at(growth.needed, values) + 1
    result.append(np.zeros((length, 1, 0), "uint8"))
    for name, axis in kept.axes.items():
        room = [(0, (capacity - length) * (n == axis)) for n in range(given[name].ndim)]
        result.append(given[name] if axis is None else np.pad(given[name], room))
    return result


def _pairs(graph: Graph, state: State) -> dict[str, str]:
    if state is True:
        outputs = {_SIDES.sub("*", n).lower(): n for n in graph.outputs if "present" in n.lower()}
        inputs = {n: _SIDES.sub("*", n).lower() for n in graph.inputs if "past" in n.lower()}
        state = {name: outputs[key] for name, key in inputs.items() if key in outputs}
        if not state:
            raise BadValue(
                "no input named 'past' has an output named 'present' in the same way; "
                "name the pairs, as in state={'h': 'new_h'} or --state h=new_h"
            )
    if not isinstance(state, Mapping | bool | None):
        raise BadType(f"state is True, or a dict from inputs to outputs, not {state!r:.60}")
    pairs = dict(state) if isinstance(state, Mapping) else {}
    for names, side, given in (
        (pairs, "input", graph.inputs),
        (pairs.values(), "output", graph.outputs),
    ):
        for name in names:
            if not isinstance(name, str) or name not in given:
                hint = nearest_or_some(name, given, f"{side}s")
                raise BadValue(f"state names {name!r}, which is no {side} of the graph{hint}")
    if pairs and graph.updates:
        raise Unsupported(
            f"the graph updates {next(iter(graph.updates))!r}, so it cannot keep state"
        )
    if pairs and {*graph.outputs} <= {*pairs.values()}:
        raise BadValue("every output would be state, so a run would give nothing; add another")
    return pairs


def _growing_axis(graph: Graph, name: str, output: str) -> int | None:
    old, new = graph.inputs[name], graph.outputs[output]
    axes = [n for n, (a, b) in enumerate(zip(old.shape, new.shape)) if a != b]
    pair = f"input {name!r} is {old} and output {output!r} is {new}"
    if old.dtype != new.dtype or len(old.shape) != len(new.shape) or len(axes) > 1:
        raise BadValue(f"state may change its size along one axis only, but {pair}")
    for axis in axes:
        if not isinstance(length := old.shape[axis], Dim) or length.min:
            remedy = (
                f"let {length.name!r} start at 0, as in --dim {length.name}=0..{length.max}"
                if isinstance(length, Dim)
                else f"leave axis {axis} open: do not fix its size, or make the model again with "
                "a dynamic axis there"
            )
            raise BadValue(
                f"state that grows needs a Dim from 0 for its length, but {pair}; {remedy}"
            )
    return axes[0] if axes else None


def _growth(
    graph: Graph, pairs: Mapping[str, str], axes: Mapping[str, int | None]
) -> Growth | None:
    lengths = {
        (graph.inputs[name].shape[axis], graph.outputs[pairs[name]].shape[axis]): name
        for name, axis in axes.items()
        if axis is not None
    }
    if not lengths:
        return None
    (before, after), *others = lengths
    if others:
        first, second, *_ = (f"{name!r} goes from {a} to {b}" for (a, b), name in lengths.items())
        raise Unsupported(f"all state must grow alike, but {first} and {second}; use one Dim")
    assert isinstance(before, Dim)
    if dims_in(after) & {*decided_dims(graph)}:
        raise Unsupported(f"the data decides the length {after} of the state, which it must not")
    for name, axis in axes.items():
        if before in dims_in([n for k, n in enumerate(graph.inputs[name].shape) if k != axis]):
            raise Unsupported(f"the state {name!r} has the length {before} on an axis that stays")
    spare = Dim(_unused("spare", [dim.name for dim in dims_within(graph)]), typical=1)
    needed = after if at_most(before, after) else maximum(before, after)
    return Growth(before, after, needed, spare)


def _appending(graph: Graph, growth: Growth | None) -> list[Condition]:
    """GroupQueryAttention takes a cache that is longer than it is told for one with room to spare,
    and writes over it. State that grows has none, so the length it is told must be the greatest."""
    if growth is None:
        return []
    return [
        Condition(c.left, "==", c.right, "appending to the state")
        for c in conditions_of(graph)
        if c.relation == "<=" and growth.length in dims_in(c.right) - dims_in(c.left)
        if growth.following == maximum(growth.length, c.left)
    ]


def _unused(name: str, taken: Collection[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _source(value: Value) -> Value:
    """Before any nodes that only hand it on."""
    while (node := value.node) is not None and not isinstance(node, ScopeNode):
        made = node.definition.outputs[value.position]
        pairs = zip(filter(None, node.definition.inputs), node.operands)
        alike = [(leaf, given) for leaf, given in pairs if leaf.shape == made.shape]
        copied = [given for leaf, given in alike if made is leaf or made.body is leaf[made.axes]]
        if not copied:
            break
        value = copied[0]
    return value


def _first(whole: Value, shape: Shape) -> Value:
    leaf = Tensor.leaf("x", whole.shape, whole.dtype)
    definition = Definition((leaf,), (Tensor.compute(shape, lambda *i: leaf[i]),), (), False)
    return Node(internal("read_state"), (whole,), {}, definition).outputs[0]


def _written(whole: Value, present: Value, axis: int) -> Value:
    """`whole` with `present` at its start. The two are one tensor, to show what stays as it was."""
    node, old = present.node, Tensor.leaf("\0state", whole.shape, whole.dtype)
    part = Tensor.leaf("x", present.shape, present.dtype)
    inputs, definition = (present,), Definition((part,), (), (), False)
    if node is not None and not isinstance(node, ScopeNode) and node.definition.decides is None:
        inputs, definition = node.inputs, node.definition  # type: ignore[assignment]
        part = definition.outputs[present.position]
    plain = part.body is not None and reduction_in(part.body) is None
    new = Tensor.compute(
        whole.shape,
        lambda *i: select(
            i[axis] < part.shape[axis], element(part, i) if plain else part[i], old[i]
        ),
    )
    definition = dataclasses.replace(
        definition, inputs=(*definition.inputs, old), outputs=(new,), updates=()
    )
    return Node(internal("write_state"), (*inputs, whole), {}, definition).outputs[0]
