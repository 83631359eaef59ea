"""Walks the nodes of an ONNX graph, subgraph or function, and hands each to its converter."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper

from tvmops.core.errors import BadType, BadValue, Error, Unsupported
from tvmops.frontends.onnx.converters import (
    CONVERTERS,
    Padded,
    Site,
    describe,
    full_name,
    values_in,
)
from tvmops.frontends.onnx.files.reading import Model
from tvmops.frontends.onnx.folding import Knowledge
from tvmops.frontends.onnx.operators.operands import window
from tvmops.frontends.onnx.ordering import (
    live_nodes,
    names_read,
    node_label,
    opsets_of,
    origin_of,
    standard_domain,
    subgraphs,
)
from tvmops.frontends.onnx.schemas import body_of, has_body, require_valid, schema_of
from tvmops.frontends.onnx.support import Support
from tvmops.frontends.onnx.weights import weight_of
from tvmops.graph import state
from tvmops.graph.graph import Value, standing_for

_MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)


def walk(
    model: Model, support: Support, knowledge: Knowledge, inputs: Mapping[str, Any]
) -> dict[str, Any]:
    """The model's outputs by name. `inputs` may also stand in for initializers."""
    root = _Frame(model, support, knowledge, opsets_of(model.proto))
    with state.recording():
        results = root.graph(model.proto.graph, inputs, model.outputs, True)
    knowledge.unread = list  # or a cycle would keep the parsed model, with a copy of its weights
    return dict(zip(model.outputs, results))


def trimmed(padded: Padded, knowledge: Knowledge) -> Value:
    (count,) = knowledge.elements(padded.count, "the size of its input")
    if count is None:
        count = knowledge.decided(padded.count, padded.name, padded.value.shape[padded.axis])
    result: Value = window(padded.value, axis=padded.axis, length=count)
    return result


@dataclass(frozen=True)
class _Missing:
    """An output that its converter does not give."""

    node: onnx.NodeProto
    position: int


@dataclass(frozen=True, eq=False)
class _Frame:
    """The names of one graph or one call of a function. A subgraph also sees its parent's."""

    model: Model
    support: Support
    knowledge: Knowledge
    opsets: Mapping[str, int]
    standard: bool = False
    """Whether the nodes are those of a schema's body, which need no checking."""
    outermost: bool = False
    parent: _Frame | None = None
    values: dict[str, Any] = field(default_factory=dict)
    weights: Mapping[str, Any] = field(default_factory=dict)

    def graph(
        self,
        graph: onnx.GraphProto,
        inputs: Mapping[str, Any],
        outputs: Sequence[str],
        outermost: bool = False,
    ) -> list[Any]:
        weights = {tensor.name: tensor for tensor in graph.initializer}
        weights |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        inner = dataclasses.replace(
            self, outermost=outermost, parent=self, values=dict(inputs), weights=weights
        )
        return inner._run(graph.node, outputs)

    def _run(self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[Any]:
        live = live_nodes(nodes, outputs)
        last_read = {name: n for n, node in enumerate(live) for name in names_read(node)}
        last_read |= dict.fromkeys(filter(None, outputs), len(live))
        for position, node in enumerate(live):
            if self.outermost:
                self.knowledge.unread = functools.partial(self._unread, last_read, position)
            results = self._node(node, [name in last_read for name in node.output])
            for n, name in enumerate(node.output):
                if name in self.values or name in self.weights:
                    raise BadValue(f"{name!r} is produced twice, again by {node_label(node)}")
                if name:
                    missing = _Missing(node, n)
                    given = results[n] if n < len(results) else None
                    self.values[name] = missing if given is None else given
        return [self._value(name) if name else None for name in outputs]

    def _unread(self, last_read: Mapping[str, int], position: int) -> list[Value]:
        things = (thing for n, thing in self.values.items() if last_read.get(n, -1) >= position)
        return [value for thing in things for value in values_in(thing)]

    def _value(self, name: str) -> Any:
        if name not in self.values:
            if name in self.weights:
                self.values[name] = weight_of(self.model, self.weights[name])
            elif self.parent is None:
                raise BadValue(f"nothing produces {name!r}")
            else:
                return self.parent._value(name)
        if isinstance(value := self.values[name], _Missing):
            raise Unsupported(
                f"output {value.position} of {node_label(value.node)} is not supported"
            )
        return value

    def _node(self, node: onnx.NodeProto, used: Sequence[bool]) -> tuple[Any, ...]:
        where = node_label(node)
        # The nodes of a schema's body are no user's.
        named = contextlib.nullcontext() if self.standard else standing_for(origin_of(node))
        try:
            with self.knowledge.converting(where), named:
                inputs = [self._trimmed(self._value(n)) if n else None for n in node.input]
                results = self._convert(node, inputs, used)
                results = results if isinstance(results, tuple | list) else (results,)
                return tuple(map(self._simplified, results))
        except Error as error:
            if self.standard:
                raise
            raise type(error)(f"{where}: {error}") from error.__cause__
        except _MALFORMED as error:
            raise BadValue(f"{where} is malformed: {error}") from error

    def _simplified(self, result: Any) -> Any:
        simplified = [self.knowledge.simplified(value) for value in values_in(result)]
        return simplified[0] if isinstance(result, Value) else result

    def _convert(self, node: onnx.NodeProto, inputs: list[Any], used: Sequence[bool]) -> Any:
        if not self.standard and (op := self.support.custom(node)):
            return _call_custom(op, inputs, self._attributes(node))
        if not self.standard and (function := self.support.function(node)):
            return self._call(function, node, inputs, used, False)
        domain, name = standard_domain(node.domain), full_name(node.domain, node.op_type)
        opset = self.opsets.get(domain, 0)
        schema = schema_of(domain, node.op_type, opset)
        if schema is not None and not self.standard:
            require_valid(schema, node.attribute, inputs)

        def expanded() -> tuple[Any, ...]:
            if schema is None or not has_body(schema):
                raise Unsupported(f"{name} is not supported in this form")
            return self._call(body_of(schema, node, inputs, opset), node, inputs, used, True)

        if (converter := CONVERTERS.get(name)) is None:
            return expanded()
        for n, each in enumerate(inputs):
            if each is not None and not isinstance(each, (Value, *converter.takes)):
                raise Unsupported(f"its input {n} cannot be {describe(each)}")
        named = list(map(bool, node.output))
        site = Site(node.op_type, inputs, opset, used, named, self.knowledge, expanded)
        return converter.function(site, **self._attributes(node))

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Any],
        used: Sequence[bool],
        standard: bool,
    ) -> tuple[Any, ...]:
        if len(inputs) > len(function.input):
            raise BadValue(f"it has {len(inputs)} inputs, but takes {len(function.input)}")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        opsets = {**self.opsets, **opsets_of(function)}
        inner = _Frame(self.model, self.support, self.knowledge, opsets, standard, values=values)
        attributes = {a.name: a for a in (*function.attribute_proto, *node.attribute)}
        nodes = [_bound(each, attributes) for each in function.node]
        outputs = [name if wanted else "" for name, wanted in zip(function.output, used)]
        return tuple(inner._run(nodes, outputs))

    def _trimmed(self, value: Any) -> Any:
        return trimmed(value, self.knowledge) if isinstance(value, Padded) else value

    def _attributes(self, node: onnx.NodeProto) -> dict[str, Any]:
        return {attribute.name: self._attribute(attribute) for attribute in node.attribute}

    def _attribute(self, attribute: AttributeProto) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
                return self.model.tensor(value)
            if isinstance(value, onnx.GraphProto):
                return functools.partial(self._subgraph, value)
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        value = helper.get_attribute_value(attribute)
        return tuple(map(plain, value)) if isinstance(value, list) else plain(value)

    def _subgraph(self, graph: onnx.GraphProto, *inputs: Any) -> list[Any]:
        names = [value.name for value in graph.input]
        if len(inputs) > len(names):
            raise BadValue(f"its subgraph takes {len(names)} inputs, but gets {len(inputs)}")
        outputs = [value.name for value in graph.output]
        return list(map(self._trimmed, self.graph(graph, dict(zip(names, inputs)), outputs)))


def _bound(node: onnx.NodeProto, given: Mapping[str, AttributeProto]) -> onnx.NodeProto:
    """A copy of a function's node, with the caller's attributes in place of references to them."""
    bound = onnx.NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for attribute in node.attribute:
        source = given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            bound.attribute.append(source)
            bound.attribute[-1].name = attribute.name
    for graph in subgraphs(bound):
        for inner in graph.node:
            inner.CopyFrom(_bound(inner, given))
    return bound


def _call_custom(op: Callable[..., Any], inputs: list[Any], attributes: dict[str, Any]) -> Any:
    result = op(*inputs, **{name: _hashable(value) for name, value in attributes.items()})
    results = result if isinstance(result, tuple | list) else (result,)
    if not all(isinstance(each, Value) for each in results):
        raise BadType(f"its custom operator must give traced values, not {type(result).__name__}")
    return results


def _hashable(value: Any) -> Any:
    """An operator's attributes are numbers, text and tuples."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value
