"""Reads an ONNX file, and works out the specs of its inputs."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from tvmops.core import dtypes
from tvmops.core.errors import BadFile, BadType, BadValue, Error, Unsupported, suggestion
from tvmops.core.limits import require_memory
from tvmops.core.spec import Spec, as_shape, show_shape
from tvmops.frontends.onnx.converters import NARROW
from tvmops.runtime.arrays import Array

Source = str | os.PathLike[str] | bytes | onnx.ModelProto
_EXAMPLE_SIZES = (1, 128, 224, 224)


@contextlib.contextmanager
def naming(source: Source) -> Iterator[None]:
    """Puts the model's path, if it has one, before the message of any error."""
    try:
        yield
    except Error as error:
        if not isinstance(source, str | os.PathLike):
            raise
        raise type(error)(f"{os.fspath(source)}: {error}") from error.__cause__


@dataclass(frozen=True)
class Model:
    proto: onnx.ModelProto

    def tensor(self, tensor: TensorProto) -> Array:
        """A narrow element type comes as the dtype that ml_dtypes has for it."""
        return read_tensor(tensor)


def read_model(source: Source) -> Model:
    if isinstance(source, onnx.ModelProto):
        return Model(source)
    if not isinstance(source, str | os.PathLike | bytes):
        raise BadType(f"a path or an onnx.ModelProto is needed, not {type(source).__name__}")
    try:
        if isinstance(source, bytes):
            model = onnx.load_model_from_string(source)
        else:
            model = onnx.load(Path(source).expanduser(), format="protobuf")
    except OSError as error:
        raise BadFile(f"cannot be read: {error.strerror}") from error
    except DecodeError:
        raise BadValue("not an ONNX model, or a truncated one; fetch or export it again") from None
    except (onnx.checker.ValidationError, ValueError) as error:
        raise BadValue(f"its external data cannot be read: {error}") from None
    if not model.graph.output or not model.opset_import:
        raise BadValue("not a whole ONNX model: it is empty or truncated; fetch or export it again")
    return Model(model)


def element_type(code: int) -> str:
    try:
        return dtypes.canonical(helper.tensor_dtype_to_np_dtype(code))
    except (KeyError, BadType):
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code
        raise Unsupported(f"element type {name} is not supported") from None


def read_tensor(tensor: TensorProto) -> Array:
    spec = Spec(
        tensor.dims, "uint8" if tensor.data_type in NARROW else element_type(tensor.data_type)
    )
    require_memory(spec.nbytes, f"tensor {tensor.name!r}")
    if tensor.data_location == TensorProto.EXTERNAL:
        raise BadValue(f"the data of tensor {tensor.name!r} was not loaded; pass the model's path")
    try:
        return numpy_helper.to_array(tensor)
    except ValueError:
        raise BadValue(f"tensor {tensor.name!r} does not hold the data of a {spec}") from None


def run_time_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older models list their weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def input_specs(
    graph: onnx.GraphProto, shapes: Mapping[str, Any], dims: Mapping[str, int]
) -> dict[str, Spec]:
    """A size given for a named dimension of one input holds for all inputs that share the name."""
    if not isinstance(shapes, Mapping):
        raise BadType(f"shapes maps the name of an input to its shape, and cannot be {shapes!r}")
    inputs = {value.name: value for value in run_time_inputs(graph)}
    declared = {name: _dimensions(value) for name, value in inputs.items()}
    named = dict(dims)
    for name, given in shapes.items():
        if name not in inputs:
            hint = suggestion(name, inputs) or f"; its inputs are {', '.join(inputs)}"
            raise BadValue(f"there is no input {name!r}{hint}")
        shape, dimensions = as_shape(given), declared[name]
        fixed = [(d, n) for d, n in zip(dimensions or (), shape) if isinstance(d, int)]
        if dimensions is not None and (
            len(dimensions) != len(shape) or any(d != n for d, n in fixed)
        ):
            expected = ", ".join(map(str, dimensions))
            raise BadValue(f"input {name!r} has shape ({expected}), not {show_shape(shape)}")
        named |= {d: n for d, n in zip(dimensions or (), shape) if isinstance(d, str) and d != "?"}
        declared[name] = list(shape)

    specs = {}
    still_open: list[tuple[str, list[int | str]]] = []
    for name, dimensions in declared.items():
        sizes = [named.get(d, d) if isinstance(d, str) else d for d in dimensions or ()]
        if dimensions is None or any(isinstance(size, str) for size in sizes):
            still_open.append((name, sizes if dimensions is not None else ["?"]))
        else:
            specs[name] = Spec(
                map(int, sizes), element_type(inputs[name].type.tensor_type.elem_type)
            )
    if still_open:
        raise BadValue(_open_sizes(still_open))
    return specs


def _dimensions(value: onnx.ValueInfoProto) -> list[int | str] | None:
    if not value.type.HasField("tensor_type"):
        raise Unsupported(f"input {value.name!r} is not a tensor")
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?"
        for d in value.type.tensor_type.shape.dim
    ]


def _open_sizes(inputs: list[tuple[str, list[int | str]]]) -> str:
    listed = ", ".join(f"{name!r} ({', '.join(map(str, sizes))})" for name, sizes in inputs)
    name, sizes = inputs[0]
    example = [_EXAMPLE_SIZES[min(n, 3)] if isinstance(s, str) else s for n, s in enumerate(sizes)]
    subject = "input {} has" if len(inputs) == 1 else "inputs {} have"
    flag = f"--shape {name}={show_shape(example)}"
    return f"{subject.format(listed)} open sizes; give them with {flag}, or with shapes= in Python"
