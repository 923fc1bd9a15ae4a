"""The whole model as one graph, one plan or a Triton repository."""

import numpy as np
import onnx
import pytest
from google.protobuf import text_format

from engines.backends.onnxruntime.session import import_onnxruntime
from engines.backends.tensorrt.build import build_plan
from engines.backends.tensorrt.library import RTX, TensorRtLibrary
from engines.graph.program import ProgramStep
from export.command import main
from export.merged import MergedOptions, build_merged_graph
from sdk import OptionError, Upscaler
from sdk.loader import resolve_model
from sdk.models.manifest import SizeConstraints
from tests.support.models import compute_max_abs_error, write_tiny_model

FP32_ONLY = "--format", "onnx", "--precision", "fp32"


def run_in_session(graph, image):
    """Run it as another tool would, from its documented tensor names."""
    session = import_onnxruntime().InferenceSession(graph, providers=["CPUExecutionProvider"])
    if session.get_inputs()[0].type == "tensor(uint8)":
        return session.run(["output"], {"input": image[None]})[0][0]
    (result,) = session.run(["output"], {"input": image.transpose(2, 0, 1)[None].astype(np.float32) / 255})
    return result[0].transpose(1, 2, 0) * 255


@pytest.mark.parametrize(
    ("name", "io"), [("fast_x2", "uint8"), pytest.param("dhn_x2", "float32", marks=pytest.mark.slow)]
)
def test_merged_graph_matches_upscaler(sample_image, name, io):
    graph = build_merged_graph(resolve_model(name).model, MergedOptions(io))
    onnx.checker.check_model(graph, full_check=True)
    assert [value.name for value in (*graph.graph.input, *graph.graph.output)] == ["input", "output"]
    expected = Upscaler(name, precision="fp32").run(sample_image)
    assert compute_max_abs_error(run_in_session(graph.SerializeToString(), sample_image), expected) <= 1


@pytest.mark.filterwarnings("ignore:the float32 number")
@pytest.mark.parametrize(
    ("name", "keep_io_types"),
    [("dtsn_x4", False), *(pytest.param(name, True, marks=pytest.mark.slow) for name in ("dtsn_x4", "dhn_x2"))],
)
@pytest.mark.slow
def test_merged_graph_builds_after_onnxconverter_common(name, keep_io_types):
    """vs-mlrt converts a model to FP16 this way."""
    pytest.importorskip(RTX)
    float16, model = pytest.importorskip("onnxconverter_common.float16"), resolve_model(name).model
    graph = float16.convert_float_to_float16(build_merged_graph(model, MergedOptions()), keep_io_types=keep_io_types)
    onnx.checker.check_model(graph, full_check=True)
    library = TensorRtLibrary(RTX)
    network = library.create_builder().create_network(0)
    assert library.trt.OnnxParser(network, library.logger).parse(graph.SerializeToString())
    assert build_plan(library, ProgramStep(graph, model.shape_profile), None)


@pytest.mark.slow
def test_export_refreshes_merged_graph_with_its_options(run_cli, tiny_model_path, tmp_path, sample_image):
    options = "-o", tmp_path / "out", *FP32_ONLY
    assert run_cli(main, tiny_model_path, "--size", "52x40", "--io", "uint8", *options)[0] == 0
    assert run_cli(main, write_tiny_model(tmp_path, scale=3), *options)[0] == 0
    graph = onnx.load(tmp_path / "out" / "tiny.merged.onnx")
    assert [dim.dim_value for dim in graph.graph.output[0].type.tensor_type.shape.dim] == [1, 120, 156, 3]
    assert run_in_session(graph.SerializeToString(), sample_image).shape == (120, 156, 3)


def test_size_must_satisfy_the_models_constraints(tmp_path):
    model = resolve_model(write_tiny_model(tmp_path, sizes=SizeConstraints(multiple=8))).model
    with pytest.raises(OptionError, match=r"480x270.*480x272"):
        build_merged_graph(model, MergedOptions(size=(270, 480)))


@pytest.mark.slow
def test_export_removes_its_stale_merged_plan_and_keeps_the_users(run_cli, tiny_model_path, tmp_path):
    pytest.importorskip(RTX)
    plan_path, options = tmp_path / "tiny.merged.plan", (tiny_model_path, "-o", tmp_path, "--precision", "fp32")
    assert run_cli(main, *options, "--merged", "--format", "plan", "--size", "64x48", "--io", "uint8")[0] == 0
    assert plan_path.stat().st_size > 1000
    assert run_cli(main, *options, "--format", "onnx")[0] == 0
    assert not plan_path.exists()
    plan_path.write_text("built with trtexec")
    assert run_cli(main, *options, "--format", "onnx")[0] == 0
    assert "tiny.merged.plan exists" in run_cli(main, *options, "--format", "plan")[1]
    assert plan_path.read_text() == "built with trtexec"


@pytest.mark.parametrize(
    ("options", "data_type", "dims"),
    [
        ((), "TYPE_FP32", [[1, 3, -1, -1]] * 2),
        (("--io", "uint8", "--size", "52x40"), "TYPE_UINT8", [[1, 40, 52, 3], [1, 80, 104, 3]]),
    ],
)
def test_triton_config_follows_schema_and_graph(
    run_cli, tiny_model_path, tmp_path, sample_image, options, data_type, dims
):
    schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")
    assert run_cli(main, tiny_model_path, "--format", "triton", "-o", tmp_path, *options)[0] == 0
    files = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}
    assert files == {"tiny/config.pbtxt", "tiny/1/model.onnx"}
    config = text_format.Parse((tmp_path / "tiny" / "config.pbtxt").read_text(), schema.ModelConfig())
    assert (config.name, config.platform, config.max_batch_size) == ("tiny", "onnxruntime_onnx", 0)
    tensors = [(t.name, schema.DataType.Name(t.data_type), list(t.dims)) for t in (*config.input, *config.output)]
    assert tensors == [("input", data_type, dims[0]), ("output", data_type, dims[1])]
    actual = run_in_session(tmp_path / "tiny" / "1" / "model.onnx", sample_image)
    assert compute_max_abs_error(actual, Upscaler(tiny_model_path, precision="fp32").run(sample_image)) <= 1


@pytest.mark.slow
def test_triton_export_keeps_an_edited_config(run_cli, tiny_model_path, tmp_path):
    arguments = tiny_model_path, "--format", "triton", "--precision", "fp32", "-o", tmp_path
    assert run_cli(main, *arguments)[0] == 0
    config_path = tmp_path / "tiny" / "config.pbtxt"
    config_path.write_text(edited := config_path.read_text() + "instance_group [ { count: 2 } ]\n")
    assert run_cli(main, *arguments)[0] == 0
    assert "other tensors" in run_cli(main, *arguments, "--io", "uint8")[1]
    assert config_path.read_text() == edited
