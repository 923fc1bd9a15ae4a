"""The VapourSynth example."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import compute_max_abs_error
from tests.support.video import BARS, make_color_bars, read_bar_colors, read_clip, write_clip

EXAMPLE = Path(__file__).parents[3] / "examples" / "vapoursynth_filter.py"


@pytest.mark.slow
def test_vapoursynth_example_upscales_with_correct_colors(tmp_path):
    path = write_clip(tmp_path / "in.mp4", [make_color_bars()] * 5, tags={"colorspace": 6})
    subprocess.run([sys.executable, EXAMPLE, path, tmp_path / "out.y4m"], check=True)
    frames = read_clip(tmp_path / "out.y4m").frames
    assert (len(frames), frames[0].width, frames[0].height) == (5, 384, 128)
    frames[4].colorspace = 1
    assert compute_max_abs_error(read_bar_colors(frames[4]), BARS) < 6
