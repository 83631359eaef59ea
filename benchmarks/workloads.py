"""The graphs that are benchmarked, and for which records are shipped."""

import racing  # noqa: F401  (it puts the examples on the path)
from custom_operators import dense_swish

import tvmops
from tvmops import Spec, ops

MATMUL_SIZES = ((1024, 1024, 1024), (128, 768, 3072), (97, 131, 203))


def matmuls():
    for m, k, n in MATMUL_SIZES:
        a, b, size = Spec((m, k)), Spec((k, n)), f"{m}x{k}x{n}"
        yield f"matmul {size}", tvmops.trace(ops.matmul, a, b)
        yield f"dense_swish {size}", tvmops.trace(dense_swish, a, b, Spec(n))


def models(folder):
    minilm, resnet = folder / "minilm.onnx", folder / "resnet18.onnx"
    yield "MiniLM 1x128", minilm, tvmops.from_onnx(minilm, shapes={"input_ids": (1, 128)})
    yield "ResNet-18 1x3x224x224", resnet, tvmops.from_onnx(resnet)
