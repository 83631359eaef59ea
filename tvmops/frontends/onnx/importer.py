"""`from_onnx`: walks a model's nodes, and hands each to its converter."""

import functools
import inspect
from collections import Counter
from collections.abc import Mapping
from typing import Any

import onnx
from onnx import AttributeProto, helper

from tvmops.core.errors import BadValue, Error, Unsupported
from tvmops.frontends.onnx import elementwise, layers, movement  # noqa: F401  (they register)
from tvmops.frontends.onnx.converters import CONVERTERS, Site
from tvmops.frontends.onnx.reading import Source, input_specs, naming, read_model, read_tensor
from tvmops.graph.graph import Graph, Value, constant
from tvmops.ir.expr import topological

_STANDARD = ("", "ai.onnx")
_OLDEST_OPSET = 7


def from_onnx(model: Source, *, shapes: Mapping[str, Any] | None = None) -> Graph:
    """The graph of an ONNX model, given as a path, bytes or an `onnx.ModelProto`.

    `shapes` gives the shapes of inputs that have open sizes. A size for a named dimension holds
    for every input that shares the name. Whatever is not supported is refused, never skipped.
    """
    with naming(model):
        return _convert(read_model(model), shapes or {})


def _convert(model: onnx.ModelProto, shapes: Mapping[str, Any]) -> Graph:
    graph = model.graph
    opset = next((entry.version for entry in model.opset_import if entry.domain in _STANDARD), 0)
    makers = {name: n for n, node in enumerate(graph.node) for name in node.output if name}
    order = topological(
        [makers[value.name] for value in graph.output if value.name in makers],
        lambda n: [makers[name] for name in graph.node[n].input if name in makers],
    )
    nodes = [graph.node[n] for n in order]
    _require_supported(nodes, opset)
    arguments = {name: Value(spec) for name, spec in input_specs(graph, shapes).items()}
    weights, values = {tensor.name: tensor for tensor in graph.initializer}, dict(arguments)

    def value_of(name: str) -> Value:
        if name not in values and name in weights:
            values[name] = constant(read_tensor(weights[name]))
        if name not in values:
            if name not in makers:
                raise BadValue(f"nothing produces {name!r}")
            maker = graph.node[makers[name]]
            if maker.output[0] not in values:
                raise BadValue(f"{name!r} depends on itself")
            raise Unsupported(
                f"output {list(maker.output).index(name)} of {maker.op_type} is not supported"
            )
        return values[name]

    for node in nodes:
        inputs = [value_of(name) if name else None for name in node.input]
        site = Site(inputs, opset, sum(map(bool, node.output)))
        results = _convert_node(node, site)
        values.update(zip(node.output, results if isinstance(results, tuple) else (results,)))
    return Graph(arguments, {value.name: value_of(value.name) for value in graph.output})


def _convert_node(node: onnx.NodeProto, site: Site) -> Any:
    where = f"node {node.name or node.output[0]!r} ({node.op_type})"
    try:
        schema = onnx.defs.get_schema(node.op_type, site.opset)
        given = [value is not None for value in site.inputs]
        if (
            not all(given[: schema.min_input])
            or not schema.min_input <= len(given) <= schema.max_input
        ):
            raise BadValue(f"it cannot have {sum(given)} inputs")
        return CONVERTERS[node.op_type](site, **{a.name: _attribute(a) for a in node.attribute})
    except Error as error:
        raise type(error)(f"{where}: {error}") from error.__cause__
    except (ArithmeticError, LookupError, TypeError, ValueError, onnx.defs.SchemaError) as error:
        raise BadValue(f"{where} is malformed: {error}") from error


def _attribute(attribute: AttributeProto) -> Any:
    if attribute.type == AttributeProto.TENSOR:
        return read_tensor(attribute.t)
    value = helper.get_attribute_value(attribute)
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return tuple(value) if isinstance(value, list) else value


@functools.cache
def _attribute_names(op_type: str) -> frozenset[str]:
    return frozenset(inspect.signature(CONVERTERS[op_type]).parameters) - {"site"}


def _require_supported(nodes: list[onnx.NodeProto], opset: int) -> None:
    refused: Counter[str] = Counter()
    for node in nodes:
        if node.domain not in _STANDARD:
            refused[f"{node.domain}.{node.op_type}"] += 1
        elif node.op_type not in CONVERTERS:
            refused[node.op_type] += 1
        elif unknown := {a.name for a in node.attribute} - _attribute_names(node.op_type):
            refused[f"{node.op_type} with attribute {' and '.join(sorted(unknown))}"] += 1
    if refused:
        listed = [name if n == 1 else f"{name} ({n} nodes)" for name, n in sorted(refused.items())]
        raise Unsupported(f"unsupported ONNX nodes: {', '.join(listed)}")
    newest = onnx.defs.onnx_opset_version()
    if nodes and not _OLDEST_OPSET <= opset <= newest:
        raise Unsupported(
            f"opset {opset} is not supported; use one from {_OLDEST_OPSET} to {newest}"
        )
