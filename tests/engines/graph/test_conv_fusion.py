import numpy as np
import pytest
import torch

from engines.backends.onnxruntime.cpu import OnnxRuntimeCpuBackend
from engines.backends.torch.interpreter import OnnxInterpreter
from engines.graph.builder import GraphBuilder
from engines.graph.conv_fusion import fuse_conv_activations
from sdk.pixel_formats.base import make_image_spec


@pytest.mark.parametrize(
    ("activation", "operands", "attributes"),
    [("Relu", [], {}), ("LeakyRelu", [], {"alpha": 0.2}), ("PRelu", [[[[0.1]], [[-2.0]], [[3.0]]]], {})],
)
def test_fuse_conv_activations_skips_a_convolution_with_other_consumers(rng, activation, operands, attributes):
    graph = GraphBuilder("features")

    def add_activation(tensor):
        return graph.add_node(activation, tensor, *operands, **attributes)

    first = graph.add_node("Conv", graph.add_input(make_image_spec("image")), rng.normal(size=(3, 3, 1, 1)))
    shared = graph.add_node("Conv", add_activation(first), rng.normal(size=(3, 3, 1, 1)), rng.normal(size=3))
    graph.add_output(graph.add_node("Add", add_activation(shared), shared), make_image_spec("sum"))
    model, image = graph.build(), rng.random((1, 3, 5, 7), np.float32)
    assert [node.op_type for node in fuse_conv_activations(model.graph)][:3] == [
        f"Conv{activation}",
        "Conv",
        activation,
    ]
    actual = OnnxInterpreter(model, torch.device("cpu"))({"image": torch.tensor(image)})["sum"]
    expected = OnnxRuntimeCpuBackend().compile_function(model, "fp32")({"image": image})["sum"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
