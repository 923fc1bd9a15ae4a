"""Training on the user's pairs and networks, through to a deployed model."""

import tomllib
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from spandrel.architectures.Compact import Compact
from spandrel.architectures.SPAN import SPAN

from export.job import export_model
from sdk import InputError, ModelError, OptionError, Upscaler
from sdk.conversion.samples import SAMPLE_IMAGE_DIRECTORY
from sdk.image_io.reader import read_rgb
from sdk.imaging.resize import make_lr_hr_pair
from tests.support.presets import write_small_preset
from trainers.data.batches import to_image, to_tensor
from trainers.job import train_stage
from trainers.storage.weights import load_weights

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "custom_network"


def assert_export_matches_network(run_directory, image):
    network = load_weights(run_directory / "deterministic.safetensors").network
    model = export_model(str(run_directory), run_directory / "deployed", precisions=["fp32"])
    with Upscaler(model.path) as upscaler:
        actual = upscaler.run(image)
    expected = to_image(network(to_tensor([image], torch.device("cpu")))[0])
    assert np.abs(actual.astype(int) - expected).max() <= 1


@pytest.fixture
def div2k_directory(tmp_path):
    """Pairs whose inputs are blurred."""
    for index, path in enumerate(sorted(SAMPLE_IMAGE_DIRECTORY.glob("*.png"))[:4]):
        low_resolution, ground_truth = make_lr_hr_pair(read_rgb(path), 2)
        for name, image in ((f"HR/{index}", ground_truth), (f"LR/X2/{index}x2", cv2.blur(low_resolution, (3, 3)))):
            (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(tmp_path / "data" / f"{name}.png")
    return tmp_path / "data"


@pytest.mark.slow
def test_paired_data_trains_and_exports(div2k_directory, tmp_path, sample_image):
    options = {"preset": write_small_preset(tmp_path), "scale": 2, "steps": 250}
    run_directory = tmp_path / "run"
    train_stage(
        "deterministic",
        div2k_directory / "HR",
        run_directory,
        low_resolution_directory=div2k_directory / "LR",
        **options,
    )
    image = to_tensor([sample_image], torch.device("cpu"))
    result = load_weights(run_directory / "deterministic.safetensors").network(image)
    bilinear = torch.nn.functional.interpolate(image, scale_factor=2, mode="bilinear")
    assert result.diff().abs().mean() > 1.03 * bilinear.diff().abs().mean(), "the network has learned to deblur"
    assert_export_matches_network(run_directory, sample_image)


def test_train_stage_rejects_directory_with_both_resolutions(div2k_directory, tmp_path):
    with pytest.raises(InputError, match="--low-resolution"):
        train_stage("deterministic", div2k_directory, tmp_path / "run", preset=write_small_preset(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["compact", "gray_compact", "span"])
def test_third_party_weights_fine_tune_and_export(tmp_path, sample_image, architecture):
    torch.manual_seed(0)
    channels = 1 if architecture == "gray_compact" else 3
    if architecture == "span":
        network = SPAN(num_in_ch=3, num_out_ch=3, feature_channels=8, upscale=2)
    else:
        network = Compact(num_in_ch=channels, num_out_ch=channels, num_feat=8, num_conv=2, upscale=2)
    torch.save({"params_ema": network.state_dict()}, path := tmp_path / "model.pth")
    with pytest.raises(OptionError, match="has scale 2"):
        train_stage("all", SAMPLE_IMAGE_DIRECTORY, tmp_path / "run", init=str(path), scale=4)
    for _ in range(2):  # The second call restores the checkpoint.
        train_stage("all", SAMPLE_IMAGE_DIRECTORY, tmp_path / "run", init=str(path), steps=3)

    weights = load_weights(tmp_path / "run" / "deterministic.safetensors")
    key, original = next(iter(network.state_dict().items()))
    assert (
        weights.header.scale == 2 and 0 < (weights.network.state_dict()[f"network.{key}"] - original).abs().max() < 1e-3
    )
    assert_export_matches_network(tmp_path / "run", sample_image if channels == 3 else sample_image[..., [1, 1, 1]])


@pytest.mark.slow
def test_plugin_network_trains_and_exports(tmp_path, monkeypatch, sample_image):
    project = tomllib.loads((EXAMPLE_DIRECTORY / "pyproject.toml").read_text())["project"]
    (metadata := tmp_path / "site" / "sr_espcn-0.1.0.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    (metadata / "entry_points.txt").write_text(
        "".join(f"[{group}]\nespcn = {points['espcn']}\n" for group, points in project["entry-points"].items())
    )
    with monkeypatch.context() as installed:
        installed.syspath_prepend(EXAMPLE_DIRECTORY)
        installed.syspath_prepend(metadata.parent)
        train_stage(
            "all", SAMPLE_IMAGE_DIRECTORY, tmp_path / "run", preset=EXAMPLE_DIRECTORY / "espcn.toml", scale=2, steps=3
        )
        assert_export_matches_network(tmp_path / "run", sample_image)
    with pytest.raises(ModelError, match="Install the package that provides it"):
        load_weights(tmp_path / "run" / "deterministic.safetensors")


def test_plugin_name_cannot_import_a_module(tmp_path):
    (path := tmp_path / "plugin.toml").write_text(
        '[deterministic]\nnetwork = { kind = "plugin", name = "torch.nn:Identity" }'
    )
    with pytest.raises(ModelError, match=r"not in the entry point group sr_sdk\.networks"):
        train_stage("deterministic", SAMPLE_IMAGE_DIRECTORY, tmp_path, preset=path)
