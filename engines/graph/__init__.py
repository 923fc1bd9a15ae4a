"""ONNX graph construction and rewriting. Imports no inference runtime."""
