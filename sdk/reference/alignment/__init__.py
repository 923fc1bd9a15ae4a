"""Aligns a reference image with the input, in geometry and illumination."""
