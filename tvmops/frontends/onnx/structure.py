"""What a model's nodes read and define, and the faults that leave it without a meaning."""

import graphlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx

from tvmops.core.errors import BadValue

# Nothing reads these, and exporters fill them with paths and stack traces in any encoding.
_REMARKS = ("doc_string", "metadata_props", "producer_name", "producer_version", "denotation")
_LONGEST_LISTED = 6


def require_sound(model: onnx.ModelProto) -> None:
    """Refuse names that are not text, a value that is defined twice, and a cycle."""
    for message in parts(model):
        if isinstance(message, onnx.GraphProto):
            inputs, weights = [value.name for value in message.input], weight_names(message)
            _require_once(inputs, "is listed twice as an input")
            _require_once(weights, "names two weights")
            _require_sound_nodes(message.node, {*inputs, *weights})
        elif isinstance(message, onnx.FunctionProto):
            _require_sound_nodes(message.node, set(message.input))


def parts(message: Any) -> Iterator[Any]:
    """Every message in a model, each after those that it holds. No tensor's data is touched."""
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE) or field.name in _REMARKS:
            continue
        value = getattr(message, field.name)
        single = isinstance(value, str | bytes) or hasattr(value, "DESCRIPTOR")
        for each in ([value] if message.HasField(field.name) else ()) if single else value:
            # Protobuf hands over as bytes what is not UTF-8.
            if isinstance(each, bytes):
                raise BadValue(f"it is damaged: {each[:40]!r} is not text; fetch or export it again")
            if not isinstance(each, str):
                yield from parts(each)
    yield message


def weight_names(graph: onnx.GraphProto) -> list[str]:
    return [t.name for t in graph.initializer] + [t.values.name for t in graph.sparse_initializer]


def reads(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and what its subgraphs take from around it."""
    names = list(node.input)
    for attribute in node.attribute:
        for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            own = {*weight_names(graph), *(value.name for value in graph.input)}
            own.update(name for inner in graph.node for name in inner.output)
            used = [name for inner in graph.node for name in reads(inner)]
            names += [name for name in used + [v.name for v in graph.output] if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def _require_sound_nodes(nodes: Sequence[onnx.NodeProto], given: set[str]) -> None:
    made = [name for node in nodes for name in node.output if name]
    _require_once([*given, *made], "is produced twice")
    needs = {name: reads(node) for node in nodes for name in node.output if name}
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        path = " -> ".join(cycle[:_LONGEST_LISTED] + ["..."] * (len(cycle) > _LONGEST_LISTED))
        raise BadValue(
            f"{cycle[0]!r} depends on itself: the nodes form a cycle ({path}); export the model again"
        ) from None


def _require_once(names: Iterable[str], fault: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise BadValue(f"{name!r} {fault}, but a name stands for one value; rename one")
