"""PyTorch as a backend. It runs the ONNX graphs, so no network is defined twice."""
