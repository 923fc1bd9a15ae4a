"""Every example, run as its first lines say."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sdk.conversion.samples import SAMPLE_IMAGE_DIRECTORY
from sdk.imaging.metrics import compute_psnr
from sdk.imaging.resize import make_lr_hr_pair, resize_bicubic
from tests.support.images import make_scene, warp_scene
from tests.support.models import compute_max_abs_error
from tests.support.video import BARS, make_color_bars, read_bar_colors, read_clip, write_clip

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path):
    def run(name, *arguments):
        program = ["bash" if name.endswith(".sh") else sys.executable, EXAMPLES / name, *arguments]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        return subprocess.check_output(program, cwd=tmp_path, env=os.environ | {"PATH": path}, text=True)

    return run


@pytest.mark.parametrize(("name", "output"), [("opencv_capture.py", "out.avi"), ("pyav_pipeline.py", "out.mp4")])
def test_video_examples_upscale_every_frame(run_example, tmp_path, name, output):
    run_example(name, write_clip(tmp_path / "in.mp4"), output)
    result = read_clip(tmp_path / output)
    assert (result.indices, result.frames[0].width) == (list(range(12)), 192)


def test_ffmpeg_pipe_example_upscales_clip(run_example, tmp_path):
    assert shutil.which("ffmpeg"), "install ffmpeg"
    run_example(
        "ffmpeg_pipe.sh",
        write_clip(tmp_path / "in.mp4", [make_color_bars()] * 5, tags={"colorspace": 6}, audio="aac"),
        "a.mp4",
    )
    result = read_clip(tmp_path / "a.mp4")
    assert (len(result.frames), result.frames[0].width, result.codecs) == (5, 384, ["h264", "aac"])
    assert compute_max_abs_error(read_bar_colors(result.frames[2]), BARS) < 6


def test_reference_example_uses_references(run_example, tmp_path):
    small, truth = make_lr_hr_pair(make_scene(), 4)
    (tmp_path / "photos").mkdir()
    for name, image in {
        "small.png": small,
        "photos/near.png": warp_scene(truth),
        "photos/far.png": make_scene(1),
    }.items():
        Image.fromarray(image).save(tmp_path / name)
    assert "near.png gave" in run_example("reference_photos.py", "small.png", "photos", "out.png")
    assert (
        compute_psnr(np.asarray(Image.open(tmp_path / "out.png")), truth, 4)
        > compute_psnr(resize_bicubic(small, 4), truth, 4) + 3
    )


def test_train_and_deploy_example_upscales_image(run_example, tmp_path, sample_image):
    small, truth = make_lr_hr_pair(sample_image, 4)
    Image.fromarray(small).save(tmp_path / "small.png")
    run_example("train_and_deploy.sh", SAMPLE_IMAGE_DIRECTORY, "small.png", "out.png", "20")
    assert (
        compute_psnr(np.asarray(Image.open(tmp_path / "out.png")), truth, 0)
        > compute_psnr(resize_bicubic(small, 4), truth, 0) - 0.5
    )
