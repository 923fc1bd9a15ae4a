"""Conversions between pixel formats and float RGB, as ONNX graph fragments."""
