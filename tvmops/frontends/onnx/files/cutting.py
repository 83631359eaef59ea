"""Makes values inside a model its outputs, without changing or copying its `ModelProto`.

A model that is cut takes the inputs of the whole model, so the same feed serves both.
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx

from tvmops.core.errors import BadType, BadValue, Unsupported, suggestion
from tvmops.core.wording import listed_names, quoted
from tvmops.frontends.onnx.files.input_specs import run_time_inputs
from tvmops.frontends.onnx.files.reading import Model, element_type
from tvmops.frontends.onnx.files.structure import weight_names
from tvmops.frontends.onnx.ordering import live_nodes, names_read, node_label, subgraphs


def cut(model: Model, outputs: str | Iterable[str]) -> Model:
    names = _checked(outputs)
    known = dict.fromkeys(_names_in(model.proto.graph))
    for name in names:
        if name not in known:
            raise BadValue(_why_no_value(model.proto, name, known))
    return dataclasses.replace(model, chosen=tuple(names))


def without_unusable(model: Model, shaped: Collection[str]) -> Model:
    """Leaves out the unneeded inputs that no graph could take. `shaped` have a given shape."""
    spare = unneeded_inputs(model)
    inputs = (value for value in model.proto.graph.input if value.name in spare)
    return without_inputs(model, [v.name for v in inputs if not _is_plain(v, v.name in shaped)])


def unneeded_inputs(model: Model) -> set[str]:
    """Those on which no output of a cut model depends."""
    if model.chosen is None:
        return set()
    nodes = live_nodes(model.proto.graph.node, model.outputs)
    read = {*model.outputs, *(name for node in nodes for name in names_read(node))}
    return {value.name for value in run_time_inputs(model.proto.graph)} - read


def without_inputs(model: Model, names: Iterable[str]) -> Model:
    return dataclasses.replace(model, left_out=model.left_out.union(names))


def standalone(model: Model) -> onnx.ModelProto:
    """A copy for another runtime. If the model is cut, it has only the nodes that are needed."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    if model.chosen is None:
        return proto
    graph = proto.graph
    made = {name for node in live_nodes(graph.node, model.outputs) for name in node.output if name}
    for n in reversed(range(len(graph.node))):
        if made.isdisjoint(graph.node[n].output):
            del graph.node[n]
    declared = {value.name: value for value in (*model.proto.graph.output, *model.inputs)}
    del graph.input[:], graph.output[:], graph.value_info[:]
    graph.input.extend(model.inputs)
    graph.output.extend(
        declared.get(name, onnx.ValueInfoProto(name=name)) for name in model.outputs
    )
    return proto


def _checked(outputs: object) -> list[str]:
    if isinstance(outputs, str):
        return [outputs]
    if not isinstance(outputs, Iterable) or isinstance(outputs, bytes | set | frozenset):
        raise BadType(f"outputs is a list of names, in order, not {type(outputs).__name__}")
    names: dict[str, None] = {}
    for name in outputs:
        if not isinstance(name, str):
            raise BadType(f"outputs holds the names of values, not {type(name).__name__}")
        if name in names:
            raise BadValue(f"outputs names {quoted(name)} twice, but a graph gives each value once")
        names[str(name)] = None
    if not names:
        raise BadValue("outputs is empty; name a value, or pass None for the model's own outputs")
    return list(names)


def _names_in(graph: onnx.GraphProto) -> list[str]:
    made = [name for node in graph.node for name in node.output if name]
    return [*made, *(value.name for value in graph.input), *weight_names(graph)]


def _nested_names(nodes: Sequence[onnx.NodeProto]) -> Iterator[str]:
    """Of the values and the nodes in their subgraphs, at any depth."""
    for graph in (graph for node in nodes for graph in subgraphs(node)):
        yield from (*_names_in(graph), *(node.name for node in graph.node))
        yield from _nested_names(graph.node)


def _why_no_value(model: onnx.ModelProto, name: str, known: Collection[str]) -> str:
    if not name:
        return "the name of an output cannot be empty"
    nodes = model.graph.node
    for node in nodes:
        if node.name == name:
            return f"{quoted(name)} is a node ({node.op_type}), not a value; {_instead(node)}"
    for node in nodes:
        if name in _nested_names([node]):
            place = f"inside a subgraph of {node_label(node)}"
            return (
                f"{quoted(name)} exists only {place}, so it cannot be an output; {_instead(node)}"
            )
    for function in model.functions:
        own = (each for node in function.node for each in (node.name, *node.output))
        if name in (*function.input, *own, *_nested_names(function.node)):
            return (
                f"{quoted(name)} exists only inside the function {quoted(function.name)}, so it "
                "cannot be an output; inline that first, with onnx.inliner.inline_local_functions"
            )
    hint = suggestion(name, known) or (
        f"; name an input, a weight or a node's output, such as {listed_names(known)}"
    )
    return f"there is no value {quoted(name)}{hint}"


def _instead(node: onnx.NodeProto) -> str:
    return f"ask for that node's output {listed_names(filter(None, node.output), ' or ')}"


def _is_plain(value: onnx.ValueInfoProto, shaped: bool) -> bool:
    """Whether it is a tensor of a known rank, and of a type that graphs have."""
    try:
        element_type(value.type.tensor_type.elem_type)
    except Unsupported:
        return False
    return shaped or value.type.tensor_type.HasField("shape")
