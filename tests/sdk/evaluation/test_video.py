import json

import numpy as np
import pytest

from sdk.commands.evaluate import main
from sdk.evaluation.video import evaluate_video
from sdk.imaging.resize import resize_bicubic
from tests.support.images import make_scene
from tests.support.video import write_clip


@pytest.fixture
def clip(tmp_path):
    """The left half is static, and the right half differs in every frame."""
    frames = [np.hstack([make_scene(0, 64)[:50, :50], make_scene(seed, 64)[:50, :50]]) for seed in range(1, 6)]
    write_clip(path := tmp_path / "clip.mkv", frames, codec="ffv1")
    return path


def test_evaluate_video_measures_flicker_in_static_regions_only(clip):
    offsets = iter([0, 3, 0, 3])

    def upscale_with_flicker(image):
        return resize_bicubic(image, 2) // 2 + next(offsets)

    scores = evaluate_video(
        clip, {"steady": lambda image: resize_bicubic(image, 2), "flickering": upscale_with_flicker}, 2, frame_count=4
    ).scores
    assert [scores[name]["flicker"] for name in ("steady", "flickering")] == pytest.approx([0, 3], abs=0.01)


def test_evaluate_scores_video_with_and_without_h264(run_cli, clip, tmp_path):
    def get_scores(*arguments):
        status, output = run_cli(main, clip, "-m", "fast_x2", "--json", tmp_path / "scores.json", *arguments)
        assert status == 0 and "flicker" in output
        return json.loads((tmp_path / "scores.json").read_text())["mean"]

    clean, encoded = get_scores(), get_scores("--crf", 35, "--html", tmp_path / "report.html")
    assert clean["fast_x2"]["psnr"] > clean["bicubic"]["psnr"] > encoded["bicubic"]["psnr"] + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["clip.mkv", "--jpeg", 50], "use --crf"),
        (["clip.mkv", "--degrade", "video"], "--degrade applies to images"),
        (["missing.mp4"], "missing.mp4"),
        (["-"], "Pass a file"),
    ],
)
def test_evaluate_rejects_invalid_video_options(run_cli, clip, monkeypatch, arguments, message):
    monkeypatch.chdir(clip.parent)
    status, output = run_cli(main, "-m", "fast_x2", *arguments)
    assert status == 1 and message in output
