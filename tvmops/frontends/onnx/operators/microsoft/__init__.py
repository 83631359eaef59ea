"""The operators of com.microsoft that ONNX Runtime's optimisers and quantisers write."""
