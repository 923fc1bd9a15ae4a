import os

import numpy as np
import pytest
from hypothesis import settings

from engines.cuda import driver
from engines.utils.files import CACHE_VARIABLE
from sdk.conversion.samples import SAMPLE_IMAGE_DIRECTORY
from sdk.image_io.reader import read_rgb
from tests.support.models import write_tiny_model
from tests.support.presets import write_small_preset

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not driver.get_device_count():
        (pytest.fail if os.environ.get("SR_SDK_REQUIRE_GPU") else pytest.skip)("there is no NVIDIA GPU")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv(CACHE_VARIABLE, str(directory))
    return directory


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def sample_image():
    """40×52, of a dog's face."""
    return read_rgb(SAMPLE_IMAGE_DIRECTORY / "dog.png")[30:70, 35:87].copy()


@pytest.fixture(scope="session")
def tiny_model_path(tmp_path_factory):
    """The path of a ×2 cascade with random weights, which is fast to run."""
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def vgg_file(tmp_path_factory):
    """VGG-16's shape with random weights, so that no test downloads it."""
    import safetensors.torch
    import torch

    from sdk.torch_utils.perceptual import build_vgg_layers

    torch.manual_seed(0)
    features = torch.nn.Sequential(*build_vgg_layers().values())
    for weight in features.parameters():
        torch.nn.init.kaiming_normal_(weight) if weight.ndim > 1 else torch.nn.init.zeros_(weight)
    path = tmp_path_factory.mktemp("vgg") / "vgg.safetensors"
    safetensors.torch.save_file({f"features.{key}": value for key, value in features.state_dict().items()}, path)
    return path


@pytest.fixture
def vgg(vgg_file, monkeypatch):
    monkeypatch.setenv("SR_SDK_VGG16", str(vgg_file))
    return vgg_file


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs a command's `main` in this process, and returns its exit status and output."""
    import logging

    def run(main, *arguments):
        monkeypatch.setattr("sys.argv", ["sr", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        printed, code = "".join(capsys.readouterr()), exit_info.value.code
        return (1, printed + code) if isinstance(code, str) else (code or 0, printed)

    yield run
    for package in ("engines", "sdk", "trainers", "export"):
        logging.getLogger(package).handlers = []


@pytest.fixture(scope="session")
def trained_run_directory(tmp_path_factory, vgg_file):
    """The directory of a small ×4 run, with every stage trained for a few steps."""
    from trainers.job import train_stage

    directory = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SR_SDK_VGG16", str(vgg_file))
        train_stage("all", SAMPLE_IMAGE_DIRECTORY, directory / "mine", preset=write_small_preset(directory))
    return directory / "mine"
