"""Classifiers as ONNX Runtime's static quantiser writes them, and a product of 4-bit weights."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from fetch_models import fetch
from onnx import TensorProto, helper, numpy_helper
from tvm import te

import tvmops

TITLES = {"resnet18": "ResNet-18", "resnet50": "ResNet-50", "mobilenetv2": "MobileNetV2"}
_CALIBRATION_IMAGES = 4


def quantized(folder, name, form="QDQ"):
    """uint8 activations, and int8 weights with a scale for each filter. `form` may be QOperator."""
    from onnxruntime import quantization

    path = folder / f"{name}_{form.lower()}.onnx"
    if path.exists():
        return path
    shape = _CALIBRATION_IMAGES, 1, 3, 224, 224
    feeds = ({"image": x} for x in np.random.default_rng(1).standard_normal(shape, "float32"))
    with tempfile.TemporaryDirectory() as scratch:
        folded = Path(scratch, "folded.onnx")
        quantization.quant_pre_process(*fetch(folder, [name]), folded, skip_symbolic_shape=True)
        quantization.quantize_static(
            folded,
            path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            quantization.QuantFormat[form],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    return path


@tvmops.op
def linear_in_4_bits(x, packed, scales):
    """As a user might write it."""
    k = te.reduce_axis((0, x.shape[1]))

    def element(i, j):
        code = (packed[j, k // 2].astype("int32") >> (k % 2 * 4)) & 15
        return te.sum(x[i, k] * ((code - 8).astype("float32") * scales[j, k // 32]), axis=k)

    return te.compute((x.shape[0], packed.shape[0]), element)


def four_bit_products(rows, n, k):
    """An input, and the graphs of one product: written in TE, and imported as MatMulNBits."""
    rng = np.random.default_rng(0)
    x, scales = rng.standard_normal((rows, k), "float32"), rng.random((n, k // 32), "float32")
    packed = rng.integers(0, 256, (n, k // 2), "uint8")
    options = {"domain": "com.microsoft", "K": k, "N": n, "bits": 4, "block_size": 32}
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", ["x", "w", "s"], ["y"], **options)],
        "product",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)],
        [helper.make_empty_tensor_value_info("y")],
        [*map(numpy_helper.from_array, (packed.reshape(n, -1, 16), scales), "ws")],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    imported = tvmops.from_onnx(helper.make_model(graph, opset_imports=opsets))
    return x, tvmops.trace(lambda x: linear_in_4_bits(x, packed, scales), x), imported
