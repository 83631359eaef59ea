"""The nine classifiers that ship in the onnx package as graphs without their weights."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

FOLDER = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
TITLES = {
    "bvlc_alexnet": "AlexNet",
    "densenet121": "DenseNet-121",
    "inception_v1": "Inception v1",
    "inception_v2": "Inception v2",
    "resnet50": "ResNet-50 v1",
    "shufflenet": "ShuffleNet",
    "squeezenet": "SqueezeNet",
    "vgg19": "VGG-19",
    "zfnet512": "ZFNet-512",
}
_GAINS = {("BatchNormalization", 1), ("BatchNormalization", 4), ("Mul", 1)}


def as_shipped(name):
    """Nearly every weight is 0.02, so all channels are alike and all classes equally likely."""
    return onnx.load(FOLDER / f"light_{name}.onnx")


def with_random_weights(name):
    """The graph with seeded weights, up to its logits, so that any wrong layer shows in them."""
    model, rng = as_shipped(name), np.random.default_rng(0)
    graph = model.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    shapes = {name: array.shape for name, array in stored.items() if array.dtype == "float32"}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            shapes[node.output[0]] = tuple(stored.pop(node.input[0]))
    roles = {}
    for node in reversed(nodes):
        passes_on = node.op_type in ("Reshape", "Unsqueeze")
        for place, operand in enumerate(node.input):
            roles[operand] = roles[node.output[0]] if passes_on else (node.op_type, place)
    (image,) = (v for v in graph.input if v.name in roles.keys() - stored.keys() - shapes.keys())
    last = nodes.pop().input[0] if nodes[-1].op_type == "Softmax" else nodes[-1].output[0]
    result = helper.make_tensor_value_info(last, onnx.TensorProto.FLOAT, None)
    filled = helper.make_model(
        helper.make_graph(nodes, name, [image], [result]),
        ir_version=10,
        opset_imports=model.opset_import,
    )
    for key in sorted(roles.keys() & (stored.keys() | shapes.keys())):
        array = _drawn(rng, shapes[key], roles[key]) if key in shapes else stored[key]
        filled.graph.initializer.append(numpy_helper.from_array(array, key))
    return filled


def _drawn(rng, shape, role):
    """Filters keep the size of the signal through a ReLU, as in He's initialisation."""
    inputs = math.prod(np.trim_zeros(np.array(shape) - 1, "f")[1:] + 1)
    reach = math.sqrt(6 / inputs) if role in (("Conv", 1), ("Gemm", 1)) else 0.1
    array = rng.random(shape, "float32")
    array *= 2 * reach
    array += (role in _GAINS) - reach
    return array
