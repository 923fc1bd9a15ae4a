"""The unfused PyTorch interpreter of ONNX graphs."""

import numpy as np
import pytest
import torch

from engines.backends.torch.interpreter import OnnxInterpreter
from engines.backends.torch.operators import OPERATORS
from engines.graph.builder import GraphBuilder
from sdk import BackendError
from sdk.pixel_formats.array import ArrayFormat
from sdk.pixel_formats.base import make_image_spec
from tests.support.programs import build_program, generate_inputs


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float16"])
def test_interpreter_never_reads_a_value_from_the_device(tiny_model_path, rng, dtype):
    """That would stall the stream, and fail a CUDA graph's capture. Meta tensors have no values to read."""
    pixel_format, sizes = ArrayFormat(np.dtype(dtype), 4, bgr=True, alpha="soft"), {"height": 5, "width": 7}
    for step in build_program(tiny_model_path, pixel_format, "fp16", 0.5, True).steps:
        inputs = {name: torch.tensor(array).to("meta") for name, array in generate_inputs(step, sizes, rng).items()}
        outputs = OnnxInterpreter(step.graph, torch.device("meta"))(inputs)
        assert {name: t.shape for name, t in outputs.items()} == {n: s.shape(sizes) for n, s in step.outputs.items()}


def test_gather_takes_a_table_of_run_time_indices(rng):
    values, indices = rng.random((1, 2, 5, 3)), rng.integers(5, size=(4, 2), dtype=np.int32)
    actual = OPERATORS["Gather"](torch.tensor(values), torch.tensor(indices), axis=2)
    np.testing.assert_array_equal(actual, values.take(indices, axis=2))


def test_interpreter_names_an_unsupported_operator():
    graph = GraphBuilder("unsupported")
    graph.add_output(graph.add_node("Hardmax", graph.add_input(make_image_spec("image"))), make_image_spec("result"))
    with pytest.raises(BackendError, match="Hardmax"):
        OnnxInterpreter(graph.build(), torch.device("cpu"))
