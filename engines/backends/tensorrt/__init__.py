"""TensorRT 10, 11 and TensorRT-RTX: building plans, caching them, and running them."""
