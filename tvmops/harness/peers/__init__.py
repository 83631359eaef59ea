"""Comparisons with ONNX Runtime."""
