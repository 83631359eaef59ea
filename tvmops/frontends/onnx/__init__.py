"""ONNX models as graphs of our operators."""
