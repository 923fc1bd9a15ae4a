"""Runs ONNX graphs on a device. Knows nothing of super-resolution."""
