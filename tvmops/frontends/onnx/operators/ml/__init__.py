"""The converters of the domain ai.onnx.ml: what scikit-learn and the boosting libraries write."""
