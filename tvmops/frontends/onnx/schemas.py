"""What the standard says of a node: its inputs, their types, and its function body."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx
from onnx import TensorProto, helper
from onnx.defs import OpSchema

from tvmops.core.errors import BadType, BadValue, Unsupported
from tvmops.frontends.onnx.converters import Items, Labels, Narrow, describe, kind_of
from tvmops.frontends.onnx.ordering import node_label
from tvmops.graph.graph import Value

OLDEST_OPSET = 7
Schema = Any
"""An `OpSchema`. ONNX's type stubs leave out all that concerns function bodies."""
# Runtimes disagree on what any value but 0 and 1 would mean for these.
_FLAGS = {"allowzero", "ceil_mode", "count_include_pad", "fmod", "keepdims", "periodic"}
# ONNX Runtime had these before the standard did, and its optimiser writes them in older opsets.
_EARLY = {"LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu"}


@functools.cache
def schema_of(domain: str, op_type: str, opset: int) -> Schema:
    return (
        onnx.defs.get_schema(op_type, opset, domain)
        if 0 < opset < 1 << 31 and onnx.defs.has(op_type, opset, domain)
        else None
    )


def require_opset(node: onnx.NodeProto, opset: int) -> None:
    """An older opset will do for an operator that was still the same in the oldest that we read."""
    op_type, newest = node.op_type, onnx.defs.onnx_opset_version()
    then, oldest = (schema_of("", op_type, n) for n in (opset, OLDEST_OPSET))
    unchanged = then and oldest and then.since_version == oldest.since_version
    if opset > newest or (opset < OLDEST_OPSET and not unchanged):
        raise Unsupported(
            f"opset {opset} is not supported; convert the model to one from {OLDEST_OPSET} to "
            f"{newest} with onnx.version_converter"
        )
    if then is None and onnx.defs.has(op_type) and op_type not in _EARLY:
        raise BadValue(
            f"{node_label(node)}: opset {opset} has no {op_type}; "
            "export the model with a newer opset"
        )


def has_body(schema: Schema) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def require_valid(
    schema: Schema, attributes: Sequence[onnx.AttributeProto], inputs: Sequence[Any]
) -> None:
    given = [value is not None for value in inputs]
    if not all(given[: schema.min_input]) or not schema.min_input <= len(given) <= schema.max_input:
        optional = OpSchema.FormalParameterOption.Optional
        leading = zip(schema.inputs, given[: schema.min_input])
        left_out = [formal for formal, present in leading if not present]
        if not left_out or any(formal.option != optional for formal in left_out):
            raise BadValue(f"it cannot have {sum(given)} inputs")
    declared = schema.attributes
    for attribute in attributes:
        if attribute.name not in declared:
            raise BadValue(f"it has no attribute {attribute.name} in this opset")
        if attribute.name in _FLAGS and attribute.i not in (0, 1):
            raise BadValue(f"attribute {attribute.name} must be 0 or 1, not {attribute.i}")
        if attribute.type != declared[attribute.name].type.value:
            raise BadType(
                f"attribute {attribute.name} must be {declared[attribute.name].type.name}"
            )
    _require_types(schema.inputs, inputs)


def _require_types(formals: Sequence[OpSchema.FormalParameter], inputs: Sequence[Any]) -> None:
    """Our operators would promote what the standard forbids. One type of floats is let through for
    another, as runtimes differ on those and the meaning is plain. Integers could wrap."""
    bound: dict[str, Any] = {}
    for n, tensor in enumerate(inputs):
        if not isinstance(tensor, Value | Narrow | Labels):
            continue
        formal = formals[min(n, len(formals) - 1)]
        name = TensorProto.DataType.Name(kind_of(tensor)).lower()
        if _family(name) not in {_family(_element(each)) for each in formal.types}:
            raise BadType(f"its input {formal.name} cannot be {describe(tensor)} in this opset")
        first = bound.setdefault(formal.type_str, tensor) if formal.is_homogeneous else tensor
        if kind_of(first) != kind_of(tensor) and not formal.type_str.startswith("tensor("):
            raise BadType(
                f"its inputs must have one type, but are {describe(first)} and {describe(tensor)}"
            )


def _family(type_name: str) -> str:
    return "float" if "float" in type_name or type_name == "double" else type_name


def _element(type_name: str) -> str:
    """The "int8" of "optional(tensor(int8))"."""
    return type_name.rpartition("(")[2].rstrip(")")


def body_of(
    schema: Schema, node: onnx.NodeProto, inputs: Sequence[Any], opset: int
) -> onnx.FunctionProto:
    """The standard's definition of the node by other operators, with its attributes' defaults."""
    dependent = schema.has_context_dependent_function
    versions = (
        schema.context_dependent_function_opset_versions
        if dependent
        else schema.function_opset_versions
    )
    version = max((v for v in versions if v <= opset), default=min(versions))
    if dependent:
        types = [_type_of(each).SerializeToString() for each in inputs]
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise BadValue(str(error)) from None
    else:
        text = schema.get_function_with_opset_version(version)
    body: onnx.FunctionProto = onnx.FunctionProto.FromString(text)
    if not body.node:
        raise Unsupported("the standard defines no function for these attributes and types")
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    body.attribute_proto.extend(default for default in defaults if default.type)
    return body


def _type_of(thing: Any) -> onnx.TypeProto:
    if isinstance(thing, Items) and thing.items:
        return helper.make_sequence_type_proto(
            helper.make_tensor_type_proto(kind_of(thing.items[0]), None)
        )
    if not isinstance(thing, Value | Narrow):
        return onnx.TypeProto()
    shape = thing.codes.shape if isinstance(thing, Narrow) else thing.shape
    return helper.make_tensor_type_proto(kind_of(thing), shape)
