"""What a model says of itself and of its inputs and outputs, under ONNX Runtime's names."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx
from onnx import TensorProto, helper

from tvmops.core import dtypes
from tvmops.core.dims.size import is_open
from tvmops.core.spec import Spec

_NO_VERSION = (1 << 63) - 1


@dataclass(frozen=True)
class NodeArg:
    """`type` reads as `tensor(float)`. An open size is its name, or None if it has none."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def model_metadata(model: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        model.producer_name,
        model.graph.name,
        model.graph.doc_string,
        model.domain,
        model.doc_string,
        model.model_version if model.HasField("model_version") else _NO_VERSION,
        {entry.key: entry.value for entry in model.metadata_props},
    )


def node_arg(
    value: onnx.ValueInfoProto, dims: Mapping[str, int], built: Spec | None = None
) -> NodeArg:
    """What the model does not declare of a tensor comes from its spec as `built`."""
    declared = value.type
    if declared.HasField("optional_type"):
        declared = declared.optional_type.elem_type
    shape = [_size(axis, dims) for axis in declared.tensor_type.shape.dim]
    if built is None:
        return NodeArg(value.name, _type_name(value.type), shape)
    if len(shape) != len(built.shape):
        shape = [getattr(size, "name", None) for size in built.shape]
    shape = [own if is_open(size) else size for own, size in zip(shape, built.shape)]
    kind = helper.np_dtype_to_tensor_dtype(dtypes.NUMPY[built.dtype])
    return NodeArg(value.name, f"tensor({_element_name(kind)})", shape)


def _size(axis: onnx.TensorShapeProto.Dimension, dims: Mapping[str, int]) -> int | str | None:
    if axis.HasField("dim_value"):
        return axis.dim_value if axis.dim_value >= 0 else None
    given = dims.get(axis.dim_param)
    return axis.dim_param or None if given is None or is_open(given) else int(given)


def _type_name(declared: onnx.TypeProto) -> str:
    match declared.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(declared.optional_type.elem_type)})"
        case "map_type":
            pair = declared.map_type
            return f"map({_element_name(pair.key_type)},{_type_name(pair.value_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({_element_name(declared.sparse_tensor_type.elem_type)})"
    return f"tensor({_element_name(declared.tensor_type.elem_type)})"


def _element_name(kind: int) -> str:
    known = kind in TensorProto.DataType.values()
    return str(TensorProto.DataType.Name(kind)).lower() if known else "undefined"
