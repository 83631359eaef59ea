"""Reads ONNX files: their structure, their weights and the sizes of their inputs."""
