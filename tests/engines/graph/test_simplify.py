"""The merged graph that every GPU backend runs."""

import numpy as np
import onnx
import pytest

from engines.backends.onnx_reference import OnnxReferenceBackend
from engines.backends.onnxruntime.cpu import OnnxRuntimeCpuBackend
from engines.graph.builder import GraphBuilder
from engines.graph.simplify import merge_steps, simplify_graph
from engines.graph.static_shapes import set_input_shapes
from sdk import Upscaler
from sdk.models.catalog import list_pretrained_models
from sdk.pixel_formats.alpha import upsample_nearest
from sdk.pixel_formats.array import RGB24, ArrayFormat
from sdk.pixel_formats.base import make_image_spec
from tests.support.models import compute_max_abs_error
from tests.support.programs import NV12, P010, build_program, generate_inputs, join_byte_pairs

SIZES = {"height": 6, "width": 10}
FORMATS = [
    RGB24,
    ArrayFormat(np.dtype("uint16"), 4, bgr=True, alpha="soft"),
    ArrayFormat(np.dtype("float32"), 1, planar=True),
    NV12,
    P010,
]


def run_fp32(graph, inputs):
    return OnnxRuntimeCpuBackend().compile_function(graph, "fp32")(inputs)


@pytest.mark.parametrize("name", list_pretrained_models())
def test_merged_fp16_graph_is_within_one_level_of_fp32_cascade(name, sample_image):
    image, step = sample_image[:20, :24], merge_steps(build_program(name))
    inputs = {name: np.ones(spec.shape({}), spec.dtype) for name, spec in step.inputs.items() if name == "detail"}
    results = OnnxReferenceBackend().compile_function(step.graph, "fp16")(inputs | {"in.pixels": image[None]})
    expected = Upscaler(name, backend="onnxruntime", device="cpu", precision="fp32").run(image)
    assert compute_max_abs_error(results["result.pixels"][0], expected) <= 1


@pytest.mark.parametrize("pixel_format", FORMATS, ids=range(len(FORMATS)))
def test_merge_steps_preserves_every_output(tiny_model_path, rng, pixel_format):
    step = merge_steps(build_program(tiny_model_path, pixel_format, "fp32", 0.5, True))
    onnx.checker.check_model(step.graph, full_check=True)
    inputs = generate_inputs(step, SIZES, rng)
    actual, expected = run_fp32(step.graph, inputs), run_fp32(onnx.load_from_string(step.reference_graph), inputs)
    for name, values in expected.items():
        tolerance = 1e-3 if values.dtype.kind == "f" else 64 if pixel_format is P010 else 1
        assert compute_max_abs_error(join_byte_pairs(actual[name]), join_byte_pairs(values)) <= tolerance


@pytest.mark.parametrize("pixel_format", [RGB24, NV12], ids=["rgb", "nv12"])
@pytest.mark.parametrize("name", ["dtsn_x4", "dhn_x4"])
def test_merged_graph_computes_only_at_input_resolution(name, pixel_format):
    step = merge_steps(build_program(name, pixel_format, "fp16", 0.5))
    graph = set_input_shapes(step.graph, {name: spec.shape(SIZES) for name, spec in step.inputs.items()})
    graph = onnx.shape_inference.infer_shapes(graph).graph
    large = {
        v.name for v in graph.value_info if 4 * SIZES["width"] in (d.dim_value for d in v.type.tensor_type.shape.dim)
    }
    assert large
    assert {node.op_type for node in graph.node if large & set(node.input)} <= {"Transpose", "Cast"}
    assert not {"SpaceToDepth", "Identity"} & {node.op_type for node in graph.node}


def test_simplify_graph_adds_compact_residual_before_the_shuffle(rng):
    graph = GraphBuilder("compact")
    image = graph.add_input(make_image_spec("image"))
    features = graph.add_node("Conv", image, rng.normal(size=(27, 3, 3, 3)), rng.normal(size=27), pads=[1] * 4)
    shuffled = graph.add_node("DepthToSpace", features, blocksize=3, mode="CRD")
    graph.add_output(graph.add_node("Add", shuffled, upsample_nearest(graph, image, 3)), make_image_spec("result", 3))
    simplified, inputs = simplify_graph(graph.build()), {"image": rng.random((1, 3, 4, 5), np.float32)}
    assert [node.op_type for node in simplified.graph.node] == ["Conv", "Gather", "Add", "DepthToSpace"]
    np.testing.assert_allclose(run_fp32(simplified, inputs)["result"], run_fp32(graph.build(), inputs)["result"], 1e-5)
