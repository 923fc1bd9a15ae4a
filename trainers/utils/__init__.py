"""Distributed execution, warm starts and quantization noise."""
