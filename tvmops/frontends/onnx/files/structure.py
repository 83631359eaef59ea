"""Walks all parts of a model, and refuses names that are damaged or stand for two things."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import onnx
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from tvmops.core.errors import BadValue

# Nothing reads these, and exporters fill them with paths and stack traces in any encoding.
_REMARKS = ("doc_string", "metadata_props", "producer_name", "producer_version", "denotation")


def require_sound(model: onnx.ModelProto) -> None:
    for message in parts(model):
        if isinstance(message, onnx.GraphProto):
            _require_once([value.name for value in message.input], "is listed twice as an input")
            _require_once(weight_names(message), "names two weights")


def parts(message: Any) -> Iterator[Any]:
    """Every message in a model, each after those that it holds. No tensor's data is touched."""
    if isinstance(message, onnx.TensorProto):
        fields = [("name", message.name), ("external_data", message.external_data)]
    else:
        kinds = FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_MESSAGE
        fields = [(f.name, value) for f, value in message.ListFields() if f.type in kinds]
    for name, value in fields:
        if name in _REMARKS:
            continue
        for each in [value] if isinstance(value, str | bytes | Message) else value:
            # Protobuf hands over as bytes what is not UTF-8.
            if isinstance(each, bytes):
                raise BadValue(
                    f"it is damaged: {each[:40]!r} is not text; fetch or export it again"
                )
            if not isinstance(each, str):
                yield from parts(each)
    yield message


def weight_names(graph: onnx.GraphProto) -> list[str]:
    return [t.name for t in graph.initializer] + [t.values.name for t in graph.sparse_initializer]


def _require_once(names: Iterable[str], fault: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise BadValue(f"{name!r} {fault}, but a name stands for one value; rename one")
