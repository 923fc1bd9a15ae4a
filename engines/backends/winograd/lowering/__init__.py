"""ONNX operators as dataflow nodes. A rule raises `UnsupportedNodeError` to leave its node to OpenVINO."""
