"""Image operations in NumPy and OpenCV."""
