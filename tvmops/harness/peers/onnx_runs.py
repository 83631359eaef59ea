"""Runs an ONNX model as it is: in tvmops, whatever its shapes depend on, or in ONNX Runtime."""

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tvmops.core.errors import Unavailable
from tvmops.frontends.onnx.backend import PreparedModel
from tvmops.frontends.onnx.files.cutting import standalone
from tvmops.frontends.onnx.files.external_data import data_file
from tvmops.frontends.onnx.files.reading import Model
from tvmops.frontends.onnx.files.structure import parts
from tvmops.graph.graph import Graph
from tvmops.runtime.arrays import Array
from tvmops.runtime.program import Program


def tvmops_outputs(
    model: Model,
    arrays: Mapping[str, Array],
    build: Callable[[Graph], Program],
    seed: int | None = None,
) -> dict[str, Any]:
    """As `onnx_backend` runs it. Arrays that the model does not take are left out."""
    results = PreparedModel(model, None, build, seed).run(_taken(model, arrays))
    return dict(zip(model.outputs, results))


def onnxruntime_outputs(model: Model, arrays: Mapping[str, Array]) -> dict[str, Any]:
    """Each node is run as it is written. A sequence is a list, and an empty optional is None."""
    session = onnxruntime_session(model, threads=1, optimised=False)
    from onnxruntime import OrtValue

    # Unlike `run`, this takes and gives types that NumPy lacks, such as bfloat16.
    held = {name: np.array(a, order="C", copy=None) for name, a in _taken(model, arrays).items()}
    feed = {
        name: OrtValue.ortvalue_from_numpy_with_onnx_type(
            array.view(f"u{array.itemsize}"), helper.np_dtype_to_tensor_dtype(array.dtype)
        )
        for name, array in held.items()
    }
    names = model.outputs
    try:
        values = dict(zip(names, session.run_with_ort_values(names, feed)))
        found = {name: _array(v) for name, v in values.items() if _holds_numbers(v)}
        if others := [name for name in values if name not in found]:
            found |= zip(others, session.run(others, feed))
    except Exception as error:
        raise _refusal(error) from error
    return {name: found[name] for name in names}


def is_maps(output: Any) -> bool:
    """Whether it is what ZipMap gives: a dict of scores for each item."""
    return isinstance(output, list) and bool(output) and isinstance(output[0], dict)


def as_in_graph(output: Any, labels: Sequence[int | str]) -> Array:
    """Strings as their positions among `labels`, and maps as a matrix with a column for each."""
    if isinstance(output, list):
        rows = [[scores[label] for label in labels] for scores in output]
        return np.array(rows, "float32").reshape(len(rows), len(labels))
    places = {label: n for n, label in enumerate(labels)}
    return np.array([places.get(text, -1) for text in output.flat], "int64").reshape(output.shape)


def onnxruntime_session(model: Model, *, threads: int, optimised: bool) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError:
        raise Unavailable("--vs onnxruntime needs it installed: pip install onnxruntime") from None

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 4
    if not optimised:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    proto = standalone(model)
    if folder := _relocate_external_data(proto, model):
        key = "session.model_external_initializers_file_folder_path"
        settings.add_session_config_entry(key, folder)
    try:
        content = proto.SerializeToString()
        return onnxruntime.InferenceSession(content, settings, ["CPUExecutionProvider"])
    except Exception as error:
        raise _refusal(error) from error


def _relocate_external_data(proto: onnx.ModelProto, model: Model) -> str | None:
    """Names each file by its real path under one folder, as ONNX Runtime follows no link."""
    tensors = [part for part in parts(proto) if isinstance(part, TensorProto)]
    external = [tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL]
    if not external or model.path is None:
        return None
    files = [data_file(tensor, model.path) for tensor in external]
    folder = os.path.commonpath([file.parent for file in files])
    for tensor, file in zip(external, files):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = str(file.relative_to(folder))
    return folder


def _taken(model: Model, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {v.name: arrays[v.name] for v in model.inputs if v.name in arrays}


def _holds_numbers(value: Any) -> bool:
    return bool(
        value.has_value() and value.is_tensor() and value.element_type() != TensorProto.STRING
    )


def _array(value: Any) -> Array:
    size = value.tensor_size_in_bytes()
    content = ctypes.string_at(value.data_ptr(), size) if size else b""
    tensor = TensorProto(dims=value.shape(), data_type=value.element_type(), raw_data=content)
    return numpy_helper.to_array(tensor)


def _refusal(error: Exception) -> Unavailable:
    return Unavailable(f"ONNX Runtime cannot run the model: {error}")
