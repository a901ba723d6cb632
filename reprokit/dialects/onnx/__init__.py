"""The ONNX dialect. Its nodes and rules never import the `onnx` package; only reading and writing `.onnx` does."""
