"""Third-party models, through `Upscaler`."""

import numpy as np
import onnx
import pytest
from onnx import helper

from engines.graph.builder import GraphBuilder
from engines.graph.proto import set_repeated_field
from engines.graph.tensor_spec import SymbolicDim, TensorSpec
from sdk import ModelError, Upscaler
from sdk.conversion import weights_import
from sdk.conversion.samples import to_float
from sdk.pixel_formats.alpha import upsample_nearest
from tests.support.models import compute_max_abs_error


@pytest.fixture
def load_network(tmp_path):
    """Return a function that loads the graph that `add_nodes(builder, input_name)` builds."""

    def load(add_nodes, size=None):
        builder, dtype = GraphBuilder("third_party"), np.dtype(np.float32)
        image = builder.add_input(TensorSpec("x", dtype, (1, 3, *(size or map(SymbolicDim, "hw")))))
        builder.add_output(add_nodes(builder, image), TensorSpec("y", dtype, (1, 3, *map(SymbolicDim, "HW"))))
        onnx.save(builder.build(), tmp_path / "model.onnx")
        return Upscaler(tmp_path / "model.onnx", device="cpu", precision="fp32", tile=24)

    return load


def repeat_pixels(image):
    return image.repeat(2, 0).repeat(2, 1).astype(int)


def add_identity_convolution(builder, tensor, radius):
    kernel = np.eye(3)[..., None, None] * np.pad([[1.0]], radius)
    return builder.add_node("Conv", tensor, kernel)


def test_onnx_import_detects_0_to_255_range(load_network, sample_image):
    upscaler = load_network(lambda builder, image: upsample_nearest(builder, builder.add_node("Add", image, 2.0), 2))
    assert compute_max_abs_error(upscaler.run(sample_image), np.minimum(repeat_pixels(sample_image) + 2, 255)) == 0


@pytest.mark.parametrize(("gain", "offset"), [(255.0, 0.0), (1 / 255, 0.0), (0.5, 0.5), (2.0, -1.0)])
def test_onnx_import_detects_different_input_and_output_ranges(load_network, sample_image, gain, offset):
    def add_nodes(builder, image):
        return upsample_nearest(builder, builder.add_node("Add", builder.add_node("Mul", image, gain), offset), 2)

    assert compute_max_abs_error(load_network(add_nodes).run(sample_image), repeat_pixels(sample_image)) == 0


@pytest.mark.parametrize(("gain", "offset"), [(-1.0, 1.0), (0.0, 0.4), (float("nan"), 0.0)])
def test_onnx_import_rejects_output_unlike_input(load_network, gain, offset):
    def add_nodes(builder, image):
        return upsample_nearest(builder, builder.add_node("Add", builder.add_node("Mul", image, gain), offset), 2)

    with pytest.raises(ModelError, match=r"model.onnx cannot be used.*does not resemble.*\[0, 255\]"):
        load_network(add_nodes)


@pytest.mark.parametrize(
    ("input_radius", "output_radius", "size"), [(7, 0, None), (2, 1, None), (16, 0, None), (3, 1, (40, 48))]
)
def test_onnx_import_pads_network_that_crops(load_network, sample_image, input_radius, output_radius, size):
    def add_nodes(builder, image):
        upsampled = upsample_nearest(builder, add_identity_convolution(builder, image, input_radius), 2)
        return add_identity_convolution(builder, upsampled, output_radius)

    upscaler = load_network(add_nodes, size)
    for image in (sample_image, sample_image[:1, :3]):
        assert compute_max_abs_error(upscaler.run(image), repeat_pixels(image)) == 0


@pytest.mark.parametrize("irregularity", ["unlisted weights", "listed weights", "unsorted", "wrong output shape"])
@pytest.mark.parametrize("opset", [7, 9])
def test_onnx_import_reads_ir_version_3(tmp_path, sample_image, opset, irregularity):
    weights = {"w": np.eye(3, dtype=np.float32)[..., None, None], "s": np.float32([1, 1, 2, 2])}
    upsample = {"inputs": ["c", "s"]} if opset == 9 else {"inputs": ["c"], "scales": [1.0, 1.0, 2.0, 2.0]}
    nodes = [helper.make_node("Conv", ["x", "w"], ["c"]), helper.make_node("Upsample", outputs=["y"], **upsample)]
    shapes = {"x": [1, 3, "h", "w"], "y": [1, 4, 9, 9] if irregularity == "wrong output shape" else None}
    shapes |= {name: array.shape for name, array in weights.items() if irregularity == "listed weights"}
    values = {name: helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, dims) for name, dims in shapes.items()}
    outputs = [values.pop("y")]
    graph = helper.make_graph(nodes[:: -1 if irregularity == "unsorted" else 1], "", list(values.values()), outputs)
    set_repeated_field(graph.initializer, (onnx.numpy_helper.from_array(a, name) for name, a in weights.items()))
    onnx.save(
        helper.make_model(graph, ir_version=3, opset_imports=[helper.make_opsetid("", opset)]), tmp_path / "a.onnx"
    )
    result = Upscaler(tmp_path / "a.onnx", device="cpu", precision="fp32").run(sample_image)
    assert compute_max_abs_error(result, repeat_pixels(sample_image)) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("name", "precision"), [("model.pth", "auto"), ("model.safetensors", "fp32")])
def test_weights_import_matches_pytorch_and_converts_once(tmp_path, sample_image, monkeypatch, name, precision):
    import safetensors.torch
    import torch
    from spandrel.architectures.Compact import Compact

    torch.manual_seed(0)
    network, path = Compact(num_feat=8, num_conv=1, upscale=2), tmp_path / name
    (torch.save if name.endswith("pth") else safetensors.torch.save_file)(network.state_dict(), path)
    expected = network(torch.tensor(to_float(sample_image)))[0].permute(1, 2, 0).clamp(0, 1).mul(255).detach().numpy()
    for _ in range(2):
        upscaler = Upscaler(path, device="cpu", precision=precision)
        assert upscaler.info.model == "model" and np.abs(upscaler.run(sample_image) - expected).mean() < 1
        monkeypatch.setattr(weights_import, "find_spec", lambda name: None)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_weights_import_reports_cause_for_invalid_file(tmp_path):
    (tmp_path / "model.pth").write_text("not weights")
    with pytest.raises(ModelError, match=r"model.pth cannot be converted: .*model.pth"):
        Upscaler(tmp_path / "model.pth")


def test_weights_import_names_missing_extra(tmp_path, monkeypatch):
    (tmp_path / "model.pth").touch()
    monkeypatch.setattr(weights_import, "find_spec", lambda name: None)
    with pytest.raises(ModelError, match=r"\[train\] extra"):
        Upscaler(tmp_path / "model.pth")
