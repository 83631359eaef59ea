"""Fetch MiniLM and ResNet-18 from Hugging Face, as ONNX files in a folder.

    python examples/fetch_models.py [FOLDER]

MiniLM is Xenova/all-MiniLM-L6-v2. ResNet-18 is assembled here, batch norms and all, from the
weights of timm/resnet18.a1_in1k, so PyTorch is not needed. Both are under the Apache 2.0 licence.
"""

import shutil
import sys
from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file


def resnet18(weights):
    nodes = []

    def node(op_type, inputs, name, **attributes):
        nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def conv_norm(x, conv, norm, stride):
        pad = weights[f"{conv}.weight"].shape[-1] // 2
        x = node("Conv", [x, f"{conv}.weight"], conv, strides=[stride] * 2, pads=[pad] * 4)
        parameters = ("weight", "bias", "running_mean", "running_var")
        return node("BatchNormalization", [x, *(f"{norm}.{p}" for p in parameters)], norm)

    x = node("Relu", [conv_norm("image", "conv1", "bn1", 2)], "relu")
    x = node("MaxPool", [x], "pool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{n}" for layer in (1, 2, 3, 4) for n in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = conv_norm(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1)
        y = conv_norm(node("Relu", [y], f"{block}.relu1"), f"{block}.conv2", f"{block}.bn2", 1)
        if shrinks:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = node("Relu", [node("Add", [y, x], f"{block}.add")], f"{block}.relu2")
    x = node("Flatten", [node("GlobalAveragePool", [x], "average")], "features")
    node("Gemm", [x, "fc.weight", "fc.bias"], "logits", transB=1)

    used = {name for each in nodes for name in each.input}
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 1000])],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if name in used],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])


def fetch(folder):
    folder.mkdir(parents=True, exist_ok=True)
    minilm, resnet = folder / "minilm.onnx", folder / "resnet18.onnx"
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), minilm)
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    onnx.save(resnet18(weights), resnet)
    return minilm, resnet


if __name__ == "__main__":
    print(*fetch(Path(sys.argv[1] if len(sys.argv) > 1 else "models")), sep="\n")
