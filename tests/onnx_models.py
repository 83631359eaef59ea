"""Small ONNX models, and the comparison of what we make of them with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from comparing import as_tuple, assert_close
from onnx import helper, numpy_helper

import tvmops


class Model:
    """`m.Add(x, array)` adds a node and gives its output's name. An array becomes a weight."""

    def __init__(self, opset=18):
        self.opset, self.nodes, self.inputs, self.weights, self.feed = opset, [], [], [], {}

    def input(self, array, name=None, shape=None):
        name, kind = name or f"x{len(self.inputs)}", helper.np_dtype_to_tensor_dtype(array.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape or array.shape))
        self.feed[name] = array
        return name

    def __getattr__(self, op_type):
        def add(*operands, outputs=1, **attributes):
            names = [f"y{len(self.nodes)}" + "_" * n for n in range(outputs)]
            inputs = list(map(self._name, operands))
            self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
            return names[0]

        return add

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        self.weights.append(numpy_helper.from_array(np.asarray(operand), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def proto(self, *outputs):
        values = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, values, self.weights)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def run(self, *outputs):
        shapes = {name: array.shape for name, array in self.feed.items()}
        graph = tvmops.from_onnx(self.proto(*outputs), shapes=shapes)
        return as_tuple(tvmops.compile(graph)(**self.feed))

    def assert_matches_onnxruntime(self, *outputs, roundings=16):
        expected = run_onnxruntime(self.proto(*outputs).SerializeToString(), self.feed)
        for ours, theirs in zip(self.run(*outputs), expected, strict=True):
            assert ours.dtype == theirs.dtype
            assert_close(ours, theirs, roundings)


def external_tensor(shape, location, kind=onnx.TensorProto.FLOAT, name="w", **entries):
    tensor = onnx.TensorProto(name=name, dims=shape, data_type=kind, data_location="EXTERNAL")
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def hub_snapshot(model, cache, shared=False):
    """Saves a model with external data as huggingface_hub caches one, and gives its path."""
    blobs, folder = cache / "models--a--b/blobs", cache / "models--a--b/snapshots/c0ffee/onnx"
    for each in blobs, folder, cache / "blobs/d2":
        each.mkdir(parents=True)
    options = {"location": "model.onnx_data", "size_threshold": 0}
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, **options)
    for name, digest in ("model.onnx", "d1"), ("model.onnx_data", "d2"):
        (folder / name).rename(blobs / digest)
        (folder / name).symlink_to(f"../../../blobs/{digest}")
    if shared:
        (blobs / "d2").rename(cache / "blobs/d2/d2")
        (blobs / "d2").symlink_to("../../blobs/d2/d2")
    return folder / "model.onnx"


def run_onnxruntime(model, feed):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"]).run(None, feed)
