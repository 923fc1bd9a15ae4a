"""Files that users stored with earlier versions still open and resume."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
import safetensors.torch
import torch

from engines.backends.tensorrt.build import compute_plan_key
from sdk import ReferenceLibrary, Upscaler, upscale_video
from sdk.commands import upscale
from sdk.image_io.reader import read_rgb
from sdk.imaging.resize import resize_bicubic
from sdk.loader import resolve_model
from tests.support.models import compute_max_abs_error
from trainers import command as train
from trainers.storage.weights import load_weights

FIXTURES = Path(__file__).parent / "fixtures" / "v1"
MODEL_PATH = FIXTURES / "model" / "tiny.onnx"
KEYS = json.loads((FIXTURES / "keys.json").read_text())


@pytest.fixture
def copy_fixture(tmp_path):
    return lambda name: Path(shutil.copytree(FIXTURES / name, tmp_path / "copy"))


@pytest.fixture(scope="module")
def upscaler():
    return Upscaler(MODEL_PATH, device="cpu", precision="fp32")


def test_exported_model_gives_stored_result(upscaler):
    result = upscaler.run(read_rgb(FIXTURES / "batch" / "in.png"))
    assert compute_max_abs_error(result, read_rgb(FIXTURES / "batch" / "results" / "in.png")) <= 1


def test_fingerprint_is_unchanged(upscaler):
    assert upscaler.fingerprint == KEYS["fingerprint"]


def test_plan_key_is_unchanged():
    build_info = {"library": "tensorrt", "version": "11.4.0", "system": "Linux x86_64", "gpu": "Simulated GPU (SM 8.9)"}
    step = resolve_model(MODEL_PATH).model.create_step("fusion", "fp16")
    assert compute_plan_key(SimpleNamespace(get_build_info=lambda gpu: build_info), step, None) == KEYS["plan"]


@pytest.mark.parametrize("path", sorted((FIXTURES / "weights").iterdir()), ids=lambda path: path.stem)
def test_weights_give_stored_output(path):
    tensors = safetensors.torch.load_file(FIXTURES / "network_outputs.safetensors")
    inputs = [tensors[name] for name in sorted(tensors) if name.startswith(f"{path.stem}.input")]
    torch.testing.assert_close(
        load_weights(path).network(*inputs), tensors[f"{path.stem}.output"], atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "stage"), [("soap", "deterministic"), ("adam", "deterministic"), ("gan", "stochastic")]
)
def test_checkpoint_resumes(copy_fixture, run_cli, vgg, name, stage):
    directory = copy_fixture(f"runs/{name}")
    weights_path = directory / f"{stage}.safetensors"
    interrupted = load_weights(weights_path).network.state_dict()
    options = "--stage", stage, "--data", FIXTURES / "images", "--preset", directory / "preset.toml", "-o", directory
    status, output = run_cli(train.main, *options)
    assert status == 0 and "resuming after 2 steps" in output, output
    resumed = load_weights(weights_path)
    assert resumed.header.steps == 6
    assert any(not torch.equal(tensor, interrupted[key]) for key, tensor in resumed.network.state_dict().items())


def test_reference_index_finds_moved_images_without_reading_them_again(copy_fixture, tmp_path):
    directory, library = copy_fixture("images"), ReferenceLibrary(shutil.copy(FIXTURES / "photos.index", tmp_path))
    assert len(library) == 2
    update = library.update(directory)
    assert (update.added, update.moved) == (0, 2)
    assert library.find(resize_bicubic(read_rgb(directory / "1.jpg"), 0.5), 1) == [directory / "1.jpg"]


def test_batch_journal_marks_result_as_done(copy_fixture, run_cli):
    directory = copy_fixture("batch")
    options = "-o", directory / "results", "-m", MODEL_PATH, "--precision", "fp32", "--device", "cpu"
    status, output = run_cli(upscale.main, directory / "in.png", *options)
    assert status == 0 and "1 already done" in output, output


def test_interrupted_video_job_resumes(copy_fixture, upscaler, monkeypatch):
    versions = {name: tuple(map(int, text.split("."))) for name, text in KEYS["av_library_versions"].items()}
    monkeypatch.setattr(av, "library_versions", versions)  # Segments of another FFmpeg are deliberately not resumed.
    directory, progress = copy_fixture("video"), []
    upscale_video(
        directory / "in.mp4", directory / "out.mp4", upscaler=upscaler, progress=lambda done, _: progress.append(done)
    )
    assert (progress[0], progress[-1]) == (16, 40)
    with av.open(directory / "in.mp4") as source, av.open(directory / "out.mp4") as result:
        for frame, actual in zip(source.decode(video=0), result.decode(video=0), strict=True):
            assert actual.time == frame.time
            assert np.abs(actual.to_ndarray().astype(int) - upscaler.run(frame).to_ndarray()).mean() < 4
    assert sorted(path.name for path in directory.iterdir()) == ["in.mp4", "out.mp4"]
