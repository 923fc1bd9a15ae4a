"""Graphs of many shapes give OpenVINO's result, wherever they are cut."""

import numpy as np
import onnx
import pytest

from engines.backends.openvino import OpenVinoBackend
from engines.backends.winograd.backend import WinogradBackend, partition_program
from engines.graph.builder import GraphBuilder
from engines.graph.tensor_spec import SymbolicDim, TensorSpec

NEAREST = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def make_spec(name, channel_count, scale=1):
    dims = (SymbolicDim(axis).scale_by(scale) for axis in ("height", "width"))
    return TensorSpec(name, np.dtype(np.float32), (1, channel_count, *dims))


class Network(GraphBuilder):
    """Has the input `image`, and `features` of 8 channels."""

    def __init__(self):
        super().__init__("network")
        self.rng = np.random.default_rng(0)
        self.image = self.add_input(make_spec("x", 3))
        self.features = self.add_conv(self.image, 3)

    def add_conv(self, tensor, input_count=8, output_count=8, size=3, **attributes):
        filters = self.rng.normal(0, 1 / size / input_count**0.5, (output_count, input_count, size, size))
        return self.add_node("Conv", tensor, filters, **{"pads": [size // 2] * 4} | attributes)


def build_residual(net):
    residual = net.add_node("Mul", net.add_conv(net.add_node("Relu", net.add_conv(net.features))), 0.2)
    return net.add_node("Add", net.features, residual), 8, 1


def build_dense(net):
    grown = net.add_node("Concat", net.features, net.add_conv(net.features, 8, 5), axis=1)
    return net.add_conv(net.add_node("Slice", grown, [1], [12], [1]), 11, 8, dilations=[2, 2], pads=[2] * 4), 8, 1


def build_nearest_skip(net):
    shuffled = net.add_node("DepthToSpace", net.add_conv(net.features, 8, 12), blocksize=2, mode="CRD")
    return net.add_node("Add", shuffled, net.add_node("Resize", net.image, "", [1.0, 1, 2, 2], **NEAREST)), 3, 2


def build_bicubic_skip(net):
    shuffled = net.add_node("DepthToSpace", net.add_conv(net.features, 8, 12), blocksize=2)
    return net.add_node("Add", net.add_node("Resize", net.image, "", [1.0, 1, 2, 2], mode="cubic"), shuffled), 3, 2


def build_upsampled_convolution(net):
    return net.add_conv(net.add_node("Resize", net.features, "", [1.0, 1, 2, 2], **NEAREST)), 8, 2


def build_unshuffle(net):
    coarse = net.add_conv(net.add_node("SpaceToDepth", net.image, blocksize=2), 12, 32)
    return net.add_node("Add", net.add_node("DepthToSpace", coarse, blocksize=2), net.features), 8, 1


def build_unet(net):
    coarse = net.add_conv(net.add_conv(net.features, strides=[2, 2]))
    fine = net.add_node("ConvTranspose", coarse, net.rng.normal(size=(8, 8, 2, 2)), strides=[2, 2])
    return net.add_conv(net.add_node("Add", fine, net.features)), 8, 1


def build_channel_attention(net):
    weights = net.add_node("Sigmoid", net.add_conv(net.add_node("GlobalAveragePool", net.features), size=1))
    return net.add_conv(net.add_node("Mul", net.features, weights)), 8, 1


def build_reshape(net):
    shape = net.add_node("Shape", net.image, start=2)
    tokens = net.add_node("Softmax", net.add_node("Reshape", net.add_conv(net.features), [1, 8, -1]), axis=1)
    restored = net.add_node("Reshape", tokens, net.add_node("Concat", [1, 8], shape, axis=0))
    return net.add_conv(restored), 8, 1


def build_two_paddings(net):
    padded = net.add_node("Pad", net.features, [0, 0, 1, 1] * 2, mode="edge")
    return net.add_node("Sub", net.add_conv(padded, pads=[0] * 4), net.add_conv(net.features)), 8, 1


def build_reflect_padding(net):
    return net.add_conv(net.add_node("Pad", net.features, [0, 0, 1, 1] * 2, mode="reflect"), pads=[0] * 4), 8, 1


def build_quantized_even_kernel(net):
    grid = 0.02, np.uint8(128)
    levels = net.add_node("DequantizeLinear", net.add_node("QuantizeLinear", net.image, *grid), *grid)
    weights = net.add_node("DequantizeLinear", np.full((8, 3, 4, 4), 127, np.int8), 1e-3, np.int8(0))
    return net.add_conv(net.add_node("Conv", levels, weights, pads=[1, 1, 2, 2])), 8, 1


@pytest.mark.parametrize(
    ("build", "fallback_ops"),
    [
        (build_residual, set()),
        (build_nearest_skip, set()),
        (build_bicubic_skip, {"Resize"}),
        (build_channel_attention, {"GlobalAveragePool", "Conv", "Sigmoid", "Mul"}),
        (build_two_paddings, set()),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (build_dense, set()),
                (build_upsampled_convolution, set()),
                (build_unshuffle, set()),
                (build_unet, {"Conv", "ConvTranspose"}),
                (build_reshape, {"Shape", "Reshape", "Softmax", "Concat"}),
                (build_reflect_padding, {"Pad", "Conv"}),
                (build_quantized_even_kernel, {"Conv", "Constant"}),
            ]
        ),
    ],
)
def test_partition_matches_openvino(rng, create_program, compile_program, build, fallback_ops):
    net = Network()
    tensor, channel_count, scale = build(net)
    net.add_output(tensor, make_spec("y", channel_count, scale))
    program = create_program(net, multiple=2)
    models = partition_program(program).fallback_models
    assert {node.op_type for model in models for node in model.graph.node} - {"Transpose", "Identity"} == fallback_ops

    run, reference = compile_program(program), OpenVinoBackend().compile_function(remove_int8(net.build()), "fp32")
    for size in [(2, 2), (10, 102), (6, 4)]:
        array = rng.random((1, 3, *size), np.float32)
        np.testing.assert_allclose(run(array)["y"], reference({"x": array})["y"], atol=1e-4)


def remove_int8(model):
    """Store int8 weights as float, so that the reference does not saturate on a CPU without VNNI."""
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0].startswith("constant"):
            value = onnx.numpy_helper.from_array(np.full((8, 3, 4, 4), 0.127, np.float32))
            node.CopyFrom(onnx.helper.make_node("Constant", [], node.output, value=value))
    return model


@pytest.mark.parametrize(("size", "is_supported"), [(3, True), (5, False)])
def test_supports_program_requires_mostly_3x3_convolutions(create_program, size, is_supported):
    net = Network()
    net.add_output(net.add_conv(net.add_conv(net.features, 8, 32), 32, 32, size), make_spec("y", 32))
    assert WinogradBackend().supports_program(create_program(net), "fp32") == is_supported
