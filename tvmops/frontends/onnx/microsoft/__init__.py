"""The operators of the domain com.microsoft that ONNX Runtime's optimisers and quantisers write."""

from tvmops.frontends.onnx.microsoft import (  # noqa: F401  (they register)
    attention,
    fusions,
    grouped_attention,
    quantized,
)
