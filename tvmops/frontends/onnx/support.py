"""Decides what converts each node of a model, and lists the kinds of nodes that nothing does."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import onnx

from tvmops.core.errors import BadType, BadValue, Unsupported
from tvmops.core.wording import listed
from tvmops.frontends.onnx import operators  # noqa: F401  (they register)
from tvmops.frontends.onnx.converters import CONVERTERS, full_name
from tvmops.frontends.onnx.files.reading import Model
from tvmops.frontends.onnx.ordering import (
    live_nodes,
    node_label,
    opsets_of,
    standard_domain,
    subgraphs,
)
from tvmops.frontends.onnx.schemas import has_body, require_opset, schema_of

Custom = Mapping[str, Callable[..., Any]]
_MOST_NODES, _DEEPEST = 1_000_000, 64
_LONGEST_REFUSAL = 280
"""In characters. The list tells how much a model lacks, so it gets more room than others."""


class Support:
    """In order: the user's operator, the model's own function, our converter, the schema's body.

    Making one refuses a model with a node that has none of these.
    """

    def __init__(self, model: Model, custom: Custom | None) -> None:
        if custom is not None and not (
            isinstance(custom, Mapping)
            and all(isinstance(name, str) and callable(op) for name, op in custom.items())
        ):
            raise BadType("custom maps a node's type, such as 'com.example.Swish', to an operator")
        self._custom = {name.replace("::", "."): op for name, op in (custom or {}).items()}
        self._functions = {(f.domain, f.name, f.overload): f for f in model.proto.functions}
        self._sizes: dict[int, int] = {}
        self._refused: Counter[str] = Counter()
        self._first_refused = ""
        self._survey(model.proto.graph.node, model.outputs, opsets_of(model.proto), 0)
        if self._refused:
            counted = sorted(self._refused.items())
            kinds = (name if n == 1 else f"{name} ({n} nodes)" for name, n in counted)
            raise Unsupported(
                f"unsupported ONNX nodes: {listed(kinds, most=_LONGEST_REFUSAL)}; "
                f"{'the first' if self._refused.total() > 1 else 'it'} is {self._first_refused}"
                f"{_advice(self._refused)}"
            )

    def custom(self, node: onnx.NodeProto) -> Callable[..., Any] | None:
        name = full_name(node.domain, node.op_type)
        return self._custom.get(name) or self._custom.get(node.op_type)

    def function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    def _survey(
        self, nodes: Any, outputs: Iterable[str], opsets: Mapping[str, int], depth: int
    ) -> int:
        """Gives the count of nodes once all functions are expanded."""
        if depth > _DEEPEST:
            raise BadValue(f"a function calls itself, or functions nest over {_DEEPEST} deep")
        size = 0
        for node in live_nodes(nodes, outputs):
            size += 1
            for graph in subgraphs(node):
                size += self._survey(graph.node, (o.name for o in graph.output), opsets, depth + 1)
            if self.custom(node):
                continue
            if function := self.function(node):
                if id(function) not in self._sizes:
                    inner = {**opsets, **opsets_of(function)}
                    found = self._survey(function.node, function.output, inner, depth + 1)
                    self._sizes[id(function)] = found
                size += self._sizes[id(function)]
            elif refusal := _refusal(node, opsets):
                self._refused[refusal] += 1
                self._first_refused = self._first_refused or node_label(node)
        if size > _MOST_NODES:
            raise Unsupported(f"it has over {_MOST_NODES:,} nodes, with its functions expanded")
        return size


def _refusal(node: onnx.NodeProto, opsets: Mapping[str, int]) -> str | None:
    if not all(isinstance(text, str) for text in (node.domain, node.op_type)):
        raise BadValue(f"the type of a node is not text: {node.op_type!r}")
    domain, name = standard_domain(node.domain), full_name(node.domain, node.op_type)
    schema = schema_of(domain, node.op_type, opsets.get(domain, 0))
    if name in CONVERTERS:
        handled = _attribute_names(name)
    elif schema is not None and has_body(schema):
        handled = frozenset(schema.attributes)
    else:
        return name
    if unknown := {str(attribute.name) for attribute in node.attribute} - handled:
        return f"{name} with attribute {listed(sorted(unknown), ' and ')}"
    if not domain:
        require_opset(node, opsets.get("", 0))
    return None


@functools.cache
def _attribute_names(name: str) -> frozenset[str]:
    parameters = inspect.signature(CONVERTERS[name].function).parameters.values()
    return frozenset(p.name for p in parameters if p.kind == p.KEYWORD_ONLY)


def _advice(refused: Iterable[str]) -> str:
    if any(name.startswith("com.microsoft.nchwc.") for name in refused):
        return "; they are for one CPU's layout, so save the model at ORT_ENABLE_EXTENDED instead"
    if any("." in name and not name.startswith("ai.onnx") for name in refused):
        return "; map a node of your own to an operator with custom="
    return ""
