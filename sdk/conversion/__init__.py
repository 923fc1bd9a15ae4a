"""Converts ONNX graphs to a verified model."""
