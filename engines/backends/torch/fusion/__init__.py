"""CUDA kernels that each compute several ONNX nodes, compiled at run time by NVRTC."""
