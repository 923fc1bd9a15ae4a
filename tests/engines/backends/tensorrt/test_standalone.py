"""`Upscaler` on a plan with no manifest, on the simulated device."""

import shutil

import numpy as np
import pytest

from engines.backends.tensorrt.backend import TensorRtBackend
from engines.backends.tensorrt.build import build_plan
from engines.graph.builder import GraphBuilder
from engines.graph.program import ProgramStep, ShapeProfile
from engines.graph.tensor_spec import SymbolicDim, TensorSpec
from export.job import export_model
from export.merged import MergedOptions
from sdk import BackendError, ModelError, Upscaler
from sdk.pixel_formats.alpha import upsample_nearest
from tests.support.models import compute_max_abs_error


def write_third_party_plan(path, dtype="float32", channels=3, channels_last=False, sizes=(8, 64, 600), offset=0.0):
    """It repeats each pixel three times, and needs sizes that 4 divides."""
    graph, profile = GraphBuilder("third_party"), ShapeProfile(*({"h": size, "w": size} for size in sizes))

    def make_spec(name, scale):
        dims = SymbolicDim("h").scale_by(scale), SymbolicDim("w").scale_by(scale)
        return TensorSpec(name, np.dtype(dtype), (1, *dims, channels) if channels_last else (1, channels, *dims))

    values = graph.cast(graph.add_input(make_spec("image", 1)), np.float32)
    values = graph.add_node("Transpose", values, perm=[0, 3, 1, 2]) if channels_last else values
    values = graph.add_node("DepthToSpace", graph.add_node("SpaceToDepth", values, blocksize=4), blocksize=4)
    values = graph.add_node("Add", upsample_nearest(graph, values, 3), offset)
    values = graph.add_node("Transpose", values, perm=[0, 2, 3, 1]) if channels_last else values
    graph.add_output(graph.cast(values, dtype), make_spec("y", 3))
    backend = TensorRtBackend(0)
    with backend.gpu.activate():
        path.write_bytes(build_plan(backend.library, ProgramStep(graph.build(), profile), backend.gpu))
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "float16", "channels": 1, "sizes": (8, 16, 24)},
        {"dtype": "uint8", "channels_last": True, "sizes": (24, 24, 24)},
    ],
    ids=["dynamic", "gray fp16 small profile", "static uint8 nhwc"],
)
def test_upscaler_reads_scale_and_layout_from_a_third_party_plan(simulated_gpu, tmp_path, sample_image, options):
    image = sample_image[:37, :, 0] if "channels" in options else sample_image[:37]
    upscaler = Upscaler(write_third_party_plan(tmp_path / "other.plan", **options))
    assert (upscaler.scale, upscaler.info.backend) == (3, "tensorrt")
    assert compute_max_abs_error(upscaler.run(image), image.repeat(3, 0).repeat(3, 1)) <= 1


@pytest.mark.parametrize(("options", "message"), [({"channels": 5}, "C = 1 or 3"), ({"offset": 90.0}, r"\[0, 1\]")])
def test_upscaler_rejects_a_plan_that_is_not_an_upscaler(simulated_gpu, tmp_path, options, message):
    with pytest.raises(ModelError, match=message):
        Upscaler(write_third_party_plan(tmp_path / "other.plan", **options))


def test_lone_plan_needs_the_tensorrt_that_built_it(simulated_gpu, tmp_path):
    path = write_third_party_plan(tmp_path / "other.plan")
    for options in ({"device": "cpu"}, {"backend": "onnxruntime"}):
        with pytest.raises(BackendError, match="runs only on TensorRT"):
            Upscaler(path, **options)
    simulated_gpu.tensorrt.__version__ = "11.5.0"
    with pytest.raises(BackendError, match=r"not compatible.*Build it again"):
        Upscaler(path)


@pytest.mark.slow
def test_merged_plan_runs_alone_and_falls_back_beside_its_manifest(
    simulated_gpu, tiny_model_path, tmp_path, sample_image, caplog
):
    merged = MergedOptions("uint8", (32, 36))
    export_model(str(tiny_model_path), tmp_path / "out", precisions=["fp32"], export_format="plan", merged=merged)
    expected = Upscaler(tiny_model_path, device="cpu", precision="fp32").run(sample_image)
    plan_path = tmp_path / "out" / "tiny.merged.plan"
    for path in (plan_path, shutil.copy(plan_path, tmp_path)):
        upscaler = Upscaler(path)
        assert upscaler.info.stages == ("deterministic",)
        assert compute_max_abs_error(upscaler.run(sample_image), expected) <= 1
    with pytest.raises(ModelError, match=r"inputs \['image', 'deterministic', 'stochastic'\].*--merged"):
        Upscaler(shutil.copy(tmp_path / "out" / "tiny.plan", tmp_path / "fusion.plan"))

    simulated_gpu.tensorrt.__version__ = "11.5.0"
    for options in ({}, {"device": "cpu"}):
        assert compute_max_abs_error(Upscaler(plan_path, precision="fp32", **options).run(sample_image), expected) <= 1
    assert caplog.text.count("tiny.merged.plan cannot be used") == 1
