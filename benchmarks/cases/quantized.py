"""Image classifiers as ONNX Runtime's static quantiser writes them."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from fetch_models import fetch

TITLES = {"resnet18": "ResNet-18", "resnet50": "ResNet-50", "mobilenetv2": "MobileNetV2"}
_CALIBRATION_IMAGES = 4


def quantized(folder, name, form="QDQ", reduce_range=False):
    """uint8 activations, and int8 weights with a scale for each filter. `form` may be QOperator."""
    from onnxruntime import quantization

    path = folder / f"{name}_{form.lower()}{'_7bit' * reduce_range}.onnx"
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
            reduce_range=reduce_range,
            activation_type=quantization.QuantType.QUInt8,
        )
    return path
