"""Graph rewrites for the CPU."""

import numpy as np
import onnx
import pytest

from engines.backends.openvino import OpenVinoBackend
from engines.graph.builder import GraphBuilder
from engines.graph.merge import merge_program
from engines.graph.program import Program, ProgramStep
from engines.graph.rewrite import optimize_for_cpu
from sdk.inference.programs import Cascade, UpscaleProgramBuilder
from sdk.loader import resolve_model
from sdk.pixel_formats.alpha import upsample_nearest
from sdk.pixel_formats.array import RGB24, ArrayFormat
from sdk.pixel_formats.base import make_image_spec
from tests.support.models import compute_max_abs_error


def merge_and_optimize(program):
    merged = merge_program(program)
    optimize_for_cpu(merged.graph)
    return merged


@pytest.mark.parametrize(("detail", "shuffle_count"), [(1, 1), (0.5, 2)])
def test_optimize_for_cpu_cancels_shuffles_between_stages(detail, shuffle_count):
    merged = merge_and_optimize(
        UpscaleProgramBuilder(Cascade(resolve_model("dtsn_x4").model, detail), RGB24).build_program("fp32")
    )
    onnx.checker.check_model(merged, full_check=True)
    operators = [node.op_type for node in merged.graph.node]
    assert (operators.count("DepthToSpace"), operators.count("SpaceToDepth")) == (shuffle_count, 0)


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize(
    "pixels", [ArrayFormat(np.dtype("uint8"), 1), ArrayFormat(np.dtype("uint8"), 4, True, alpha="soft")]
)
def test_optimize_for_cpu_preserves_results(rng, scale, pixels):
    pack = Cascade(resolve_model("dtsn_x4").model, 0).build_preprocess_step(pixels)
    stage, finish = GraphBuilder("shuffle"), GraphBuilder("finish")
    subpixels = stage.add_node(
        "Conv", stage.add_input(make_image_spec("image")), rng.normal(0.3, 0.3, (3 * scale**2, 3, 1, 1))
    )
    stage.add_output(stage.add_node("DepthToSpace", subpixels, blocksize=scale), make_image_spec("upscaled", scale))
    alpha = (
        None
        if pixels.alpha == "none"
        else upsample_nearest(finish, finish.add_input(make_image_spec("alpha", 1, 1)), scale)
    )
    pixels.add_pack_nodes(finish, finish.add_input(make_image_spec("upscaled", scale)), alpha, "result", scale)
    program = Program((pack, *(ProgramStep(graph.build(), pack.sizes) for graph in (stage, finish))))
    sizes = {"height": 6, "width": 10}
    feed = {name: rng.integers(256, size=spec.shape(sizes), dtype=np.uint8) for name, spec in program.inputs.items()}
    expected, actual = (
        OpenVinoBackend().compile_function(make(program), "fp32")(feed) for make in (merge_program, merge_and_optimize)
    )
    assert all(
        compute_max_abs_error(expected[name], actual[name]) <= 1 and (expected[name] == actual[name]).mean() > 0.99
        for name in expected
    )
    assert "Round" not in {node.op_type for node in merge_and_optimize(program).graph.node}
