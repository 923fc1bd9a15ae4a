"""A CPU backend that compiles convolutional networks to SIMD kernels, with Winograd's algorithm for 3×3 filters.

`lowering` turns ONNX nodes into a dataflow graph of pixels, `partition` leaves the other nodes to OpenVINO, `schedule`
fuses the dataflow graph into `kernels`, `jit` compiles and caches those, and `runtime` calls them.
"""
