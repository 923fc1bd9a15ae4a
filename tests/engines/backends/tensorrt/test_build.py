"""Real plans from TensorRT-RTX, which builds without a GPU."""

from dataclasses import replace

import numpy as np
import pytest

from engines.backends.tensorrt.build import build_plan, compute_plan_key
from engines.backends.tensorrt.library import RTX, TensorRtLibrary
from engines.graph.builder import GraphBuilder
from engines.graph.program import ProgramStep, ShapeProfile
from engines.graph.simplify import merge_steps
from sdk import BackendError
from sdk.inference.resizing import Resizer
from sdk.loader import resolve_model
from sdk.models.catalog import list_pretrained_models
from sdk.pixel_formats.array import RGB24, ArrayFormat
from sdk.pixel_formats.base import make_image_spec
from tests.support.programs import NV12, P010, YUV422P10, build_program


@pytest.fixture(scope="module")
def rtx():
    pytest.importorskip(RTX)
    return TensorRtLibrary(RTX)


def assert_plan_holds_weights(rtx, step):
    weight_bytes = sum(len(tensor.raw_data) for tensor in step.graph.graph.initializer)
    assert len(build_plan(rtx, step, None)) > weight_bytes / 2


@pytest.mark.parametrize("name", list_pretrained_models())
@pytest.mark.parametrize("pixel_format", [RGB24, NV12, P010], ids=["rgb", "nv12", "p010"])
def test_build_plan_builds_the_merged_engine_of_every_pretrained_model(rtx, name, pixel_format):
    assert_plan_holds_weights(rtx, merge_steps(build_program(name, pixel_format)))


@pytest.mark.slow
@pytest.mark.parametrize("name", list_pretrained_models())
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_build_plan_builds_every_pretrained_stage(rtx, name, precision):
    model = resolve_model(name).model
    for stage in model.graphs:
        assert_plan_holds_weights(rtx, model.create_step(stage, precision))


@pytest.mark.parametrize(
    "pixel_format",
    [
        ArrayFormat(np.dtype("uint8"), 4, bgr=True, alpha="soft"),
        ArrayFormat(np.dtype("uint16"), 2, alpha="uniform"),
        ArrayFormat(np.dtype("float16"), planar=True),
        ArrayFormat(np.dtype("float32"), 1),
        YUV422P10,
    ],
    ids=range(5),
)
@pytest.mark.slow
def test_build_plan_builds_every_pixel_format_merged_and_apart(rtx, tiny_model_path, pixel_format):
    program = build_program(tiny_model_path, pixel_format, "fp16", 0.5, True)
    for step in (merge_steps(program), program.steps[0], program.steps[-1]):
        assert_plan_holds_weights(rtx, step)


def test_build_plan_builds_a_resizing_program(rtx, tiny_model_path):
    resizer = Resizer.from_sizes((40, 52), (57, 90), 2)
    assert_plan_holds_weights(
        rtx, merge_steps(build_program(tiny_model_path, RGB24, "fp16", 1.0, False, False, resizer))
    )


def test_build_plan_builds_a_static_engine_with_a_reference_residual(rtx):
    step = merge_steps(build_program("dhn_x4", RGB24, "fp16", 0.5, True, True))
    assert_plan_holds_weights(rtx, replace(step, sizes=ShapeProfile(*[step.sizes.opt] * 3)))


@pytest.mark.parametrize(
    ("operator", "operands", "cause"),
    [("Imaginary", [], "[Pp]lugin|Imaginary"), ("Conv", [np.ones((3, 5, 1, 1))], "Kernel weight")],
)
def test_build_plan_reports_the_first_error(rtx, tiny_model_path, operator, operands, cause):
    graph = GraphBuilder("broken")
    result = graph.add_node(operator, graph.add_input(make_image_spec("image")), *operands)
    graph.add_output(result, make_image_spec("result"))
    with pytest.raises(BackendError, match=f"cannot build the broken graph: .*({cause})") as raised:
        build_plan(rtx, ProgramStep(graph.build(), resolve_model(tiny_model_path).model.shape_profile), None)
    assert "cudaError" not in str(raised.value)


def test_compute_plan_key_depends_on_graph_and_profile_only(rtx, tiny_model_path):
    step, repeated, fp32 = (merge_steps(build_program(tiny_model_path, RGB24, p)) for p in ("fp16", "fp16", "fp32"))
    steps = [step, fp32, replace(step, sizes=step.sizes.align_to(2))]
    assert len({compute_plan_key(rtx, each, None) for each in steps}) == len(steps)
    assert compute_plan_key(rtx, step, None) == compute_plan_key(rtx, repeated, None)
