"""Models from other tools."""

import os

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from spandrel.architectures.Compact import Compact

from engines.backends.onnxruntime.session import import_onnxruntime
from engines.graph.builder import GraphBuilder
from engines.graph.fp16 import convert_to_fp16
from engines.graph.tensor_spec import SymbolicDim, TensorSpec
from export.command import main
from sdk import ModelError, Upscaler
from sdk.conversion.samples import to_float
from sdk.imaging.metrics import compute_psnr
from sdk.imaging.resize import make_lr_hr_pair
from sdk.loader import resolve_model
from sdk.pixel_formats.alpha import upsample_nearest
from tests.support.images import make_scene, warp_scene
from tests.support.models import compute_max_abs_error

FP32_ONLY = "--format", "onnx", "--precision", "fp32"


def build_third_party_graph(*, channels=3, channels_last=False, size=None, multiple=1, fp16=False, attention=False):
    rng, graph = np.random.default_rng(0), GraphBuilder("third_party")
    dtype = np.dtype(np.float32)

    def make_spec(name, scale):
        dims = [scale * length for length in size] if size else [SymbolicDim(f"{name}_h"), SymbolicDim(f"{name}_w")]
        return TensorSpec(
            name, dtype, (SymbolicDim("n"), *dims, channels) if channels_last else (SymbolicDim("n"), channels, *dims)
        )

    image = graph.add_input(make_spec("x", 1))
    image = graph.add_node("Transpose", image, perm=[0, 3, 1, 2]) if channels_last else image
    if multiple > 1:
        image = graph.add_node(
            "DepthToSpace", graph.add_node("SpaceToDepth", image, blocksize=multiple), blocksize=multiple
        )
    features = graph.add_node(
        "Relu", graph.add_node("Conv", image, rng.normal(0, 0.2, (8, channels, 3, 3)), pads=[1] * 4)
    )
    subpixels = graph.add_node("Conv", features, rng.normal(0, 0.02, (4 * channels, 8, 3, 3)), pads=[1] * 4)
    result = graph.add_node(
        "Add", graph.add_node("DepthToSpace", subpixels, blocksize=2, mode="CRD"), upsample_nearest(graph, image, 2)
    )
    if attention:
        result = graph.add_node(
            "Add",
            graph.add_node("Mul", result, 0.5),
            graph.add_node("Mul", graph.add_node("GlobalAveragePool", image), 0.4),
        )
    graph.add_output(
        graph.add_node("Transpose", result, perm=[0, 2, 3, 1]) if channels_last else result, make_spec("y", 2)
    )
    model = convert_to_fp16(graph.build()) if fp16 else graph.build()
    for value, node in ((model.graph.input[0], model.graph.node[0]), (model.graph.output[0], model.graph.node[-1])):
        if fp16:
            value.type.tensor_type.elem_type = node.attribute[0].i = onnx.TensorProto.FLOAT16
    model.opset_import[0].version = 13
    return model


def run_in_session(graph, image):
    session = import_onnxruntime().InferenceSession(graph, providers=["CPUExecutionProvider"])
    result = session.run(None, {session.get_inputs()[0].name: to_float(image)})[0]
    return (result[0].transpose(1, 2, 0).clip(0, 1) * 255).round()


@pytest.fixture
def save_onnx_model(tmp_path):
    def save(**options):
        onnx.save(build_third_party_graph(**options), tmp_path / "third_party.onnx")
        return tmp_path / "third_party.onnx"

    return save


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"channels_last": True},
        {"fp16": True},
        {"size": (24, 32)},
        {"size": (24, 32), "channels_last": True},
        {"multiple": 16},
    ],
)
def test_upscaler_runs_a_third_party_onnx_file(save_onnx_model, sample_image, options):
    expected, path = (
        run_in_session(build_third_party_graph().SerializeToString(), sample_image),
        save_onnx_model(**options),
    )
    fp32_result, default = Upscaler(path, precision="fp32").run(sample_image), Upscaler(path).run(sample_image)
    assert compute_max_abs_error(fp32_result[:-4, :-4], expected[:-4, :-4]) <= 1
    assert compute_psnr(default, fp32_result, 0) > 45
    assert Upscaler(path).run(sample_image[:1, :1]).shape == (2, 2, 3)
    assert [each.name for each in path.parent.iterdir()] == ["third_party.onnx"]


def test_grayscale_model_upscales_luma(save_onnx_model, sample_image):
    gray, upscaler = sample_image[..., 1], Upscaler(save_onnx_model(channels=1), precision="fp32")
    assert (
        compute_max_abs_error(
            upscaler.run(gray),
            run_in_session(build_third_party_graph(channels=1).SerializeToString(), gray[..., None])[..., 0],
        )
        <= 1
    )
    assert np.abs(upscaler.run(sample_image).mean(axis=(0, 1)) - sample_image.mean(axis=(0, 1))).std() < 1


def test_resolve_model_analyzes_a_file_once(save_onnx_model, monkeypatch):
    path = save_onnx_model()
    path.with_suffix(".json").write_text('{"author": "someone"}')
    first = resolve_model(path).model
    monkeypatch.setattr("sdk.conversion.analysis.build_manifest", None)
    assert resolve_model(path).model == first


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.slow
def test_upscaler_blends_tiles_of_a_global_attention_network(save_onnx_model, dtype):
    ramp = np.add.outer(np.linspace(0.1, 0.5, 200), np.linspace(0, 0.4, 230))
    max_value = 1 if dtype == np.float32 else np.iinfo(dtype).max
    upscaler = Upscaler(save_onnx_model(attention=True), tile=64, precision="fp32")
    result = upscaler.run((ramp * max_value).astype(dtype)) / max_value * 255
    steps = [np.abs(np.diff(result[8:-8:2, 8:-8:2], axis=axis)).max() for axis in (0, 1)]
    assert max(steps) <= 3
    assert (
        np.ptp(
            result
            - Upscaler(save_onnx_model(attention=True), tile=0).run((ramp * max_value).astype(dtype)) / max_value * 255
        )
        > 20
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"words", "not an ONNX model"),
        (b"", "not an ONNX model"),
        (build_third_party_graph().SerializeToString()[:900], "not an ONNX model"),
        (build_third_party_graph(channels=5).SerializeToString(), "one or three channels"),
        (resolve_model("dtsn_x4").model.graphs["fusion"]["fp32"], "3 inputs.*manifest"),
    ],
    ids=range(5),
)
def test_upscaler_rejects_a_file_that_is_not_an_upscaler(tmp_path, data, message):
    (tmp_path / "a.onnx").write_bytes(data)
    with pytest.raises(ModelError, match=message):
        Upscaler(tmp_path / "a.onnx")


@pytest.mark.parametrize("name", ["third_party.pth", "third_party.safetensors"])
@pytest.mark.slow
def test_command_imports_weights_through_spandrel(run_cli, tmp_path, sample_image, name):
    torch.manual_seed(0)
    network, path = Compact(num_feat=16, num_conv=2, upscale=3), tmp_path / name
    state = network.state_dict()
    torch.save({"params_ema": state}, path) if name.endswith("pth") else safetensors.torch.save_file(state, path)
    assert run_cli(main, path, "-o", tmp_path / "out", "--format", "onnx", "--precision", "int8")[0] == 0
    expected = (
        (network(torch.tensor(to_float(sample_image)))[0].permute(1, 2, 0).clamp(0, 1) * 255).round().detach().numpy()
    )
    assert (
        compute_max_abs_error(
            Upscaler(tmp_path / "out" / "third_party.onnx", precision="fp32").run(sample_image), expected
        )
        <= 1
    )
    assert (
        resolve_model(tmp_path / "out" / "third_party.onnx")
        .model.manifest.stages["deterministic"]
        .verified["int8"]
        .psnr
        > 45
    )


def test_command_never_executes_a_pickle(run_cli, tmp_path):
    class MaliciousPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save({"params": MaliciousPayload()}, tmp_path / "a.pt")
    torch.save({"weight": torch.zeros(3)}, tmp_path / "b.pth")
    assert "never loaded" in run_cli(main, tmp_path / "a.pt", "-o", tmp_path)[1]
    assert "does not know the network" in run_cli(main, tmp_path / "b.pth", "-o", tmp_path)[1]
    assert {path.name for path in tmp_path.iterdir()} == {"a.pt", "b.pth"}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.slow
def test_use_puts_a_third_party_network_into_the_cascade(
    run_cli, save_onnx_model, tiny_model_path, tmp_path, sample_image, channels
):
    path = save_onnx_model(channels=channels)
    assert run_cli(main, tiny_model_path, "--use", f"deterministic={path}", "-o", tmp_path / "out", *FP32_ONLY)[0] == 0
    stages = Upscaler(tmp_path / "out" / "tiny.onnx").explain(sample_image).stages
    assert (
        len(stages) == 3
        and compute_max_abs_error(stages["deterministic"], Upscaler(path, precision="fp32").run(sample_image)) <= 1
    )


@pytest.mark.slow
def test_use_adapts_an_rgb_network_to_dhn(run_cli, tmp_path):
    assert run_cli(main, "dhn_x4", "--use", "ihn=fast_x4", "-o", tmp_path, *FP32_ONLY)[0] == 0
    upscaler, (low_resolution, ground_truth) = Upscaler(tmp_path / "dhn_x4.onnx"), make_lr_hr_pair(make_scene(), 4)
    assert (
        compute_max_abs_error(
            upscaler.run(low_resolution[..., 1]), Upscaler("fast_x4", precision="fp32").run(low_resolution[..., 1])
        )
        <= 1
    )
    assert (
        compute_psnr(upscaler.run(low_resolution, references=[warp_scene(ground_truth)]), ground_truth, 4)
        > compute_psnr(upscaler.run(low_resolution), ground_truth, 4) + 2.5
    )


@pytest.mark.slow
def test_onnx_import_on_the_cpu_never_calls_the_gpu_driver(tmp_path, sample_image, monkeypatch):
    monkeypatch.setattr("engines.cuda.driver.get_device_count", lambda: pytest.fail("a broken driver would raise here"))
    (path := tmp_path / "bare.onnx").write_bytes(resolve_model("fast_x2").model.graphs["deterministic"]["fp32"])
    assert len(Upscaler(path, device="cpu").run(sample_image)) == 2 * len(sample_image)
