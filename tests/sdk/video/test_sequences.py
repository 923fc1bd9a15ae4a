"""Image sequences as input and output."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from sdk import InputError, NotFoundError, OptionError, upscale_video
from tests.support.models import compute_max_abs_error
from tests.support.video import BARS, make_color_bars, make_indexed_frame, read_bar_colors, read_clip, write_clip


@pytest.fixture
def pattern(tmp_path):
    """Frames 1001 to 1020, in a directory whose name is no pattern."""
    (directory := tmp_path / "100%d").mkdir()
    for index in range(20):
        Image.fromarray(make_indexed_frame(index)).save(directory / f"frame_{1001 + index:05}.png")
    return directory / "frame_%05d.png"


def test_sequence_input_takes_frame_rate(upscale_file, tmp_path, pattern):
    assert upscale_file(pattern, frame_rate=23.976).indices == list(range(20))
    with av.open(tmp_path / "out.mp4") as container:
        assert container.streams.video[0].average_rate == Fraction(24000, 1001)


def test_sequence_output_keeps_frame_numbers(upscaler, tmp_path, pattern):
    upscale_video(pattern, tmp_path / "out" / "%04d.png", upscaler=upscaler, start=0.4, duration=0.12)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["1011.png", "1012.png", "1013.png"]
    assert read_clip(tmp_path / "out" / "1011.png").indices == [10]


@pytest.mark.parametrize("suffix", ["png", "tif", "dpx", "exr", "jpg"])
def test_video_to_sequence_and_back_keeps_colors(upscale_file, upscaler, tmp_path, suffix):
    path = write_clip(tmp_path / "in.mp4", [make_color_bars()] * 3, tags={"colorspace": 1})
    upscale_video(path, tmp_path / "out" / f"%02d.{suffix}", upscaler=upscaler)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [f"0{number}.{suffix}" for number in (1, 2, 3)]
    frames = upscale_file(tmp_path / "out" / f"%02d.{suffix}").frames
    assert (len(frames), frames[0].width) == (3, 384)
    assert compute_max_abs_error(read_bar_colors(frames[2]), BARS) < 7


@pytest.mark.parametrize(("suffix", "bits"), [("png", 16), ("tif", 16), ("dpx", 10)])
def test_sequence_output_keeps_bit_depth(upscaler, tmp_path, suffix, bits):
    path = write_clip(tmp_path / "in.mkv", 1, codec="ffv1", pixel_format="yuv420p10le")
    upscale_video(path, tmp_path / f"%d.{suffix}", upscaler=upscaler)
    assert read_clip(tmp_path / f"1.{suffix}").frames[0].format.components[0].bits == bits


@pytest.mark.parametrize("precision", ["half", "float"])
def test_exr_keeps_linear_values_above_one(upscaler, tmp_path, precision):
    values = np.array([0.001, 0.18, 1, 30, 2000], np.float32)
    image = np.broadcast_to(values.repeat(16)[None, :, None], (16, 80, 3)) * np.float32([1, 0.5, 0.25])
    with av.open(tmp_path / "in_1.exr", "w", container_options={"update": "1"}) as container:
        stream = container.add_stream("exr", 25, {"format": precision}, width=80, height=16, pix_fmt="gbrpf32le")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "gbrpf32le")) + stream.encode(None))
    upscale_video(tmp_path / "in_%d.exr", tmp_path / "out_%d.exr", upscaler=upscaler)
    frame = read_clip(tmp_path / "out_1.exr").frames[0]
    green = np.frombuffer(frame.planes[0], f"<f{frame.format.components[0].bits // 8}").reshape(32, -1)[:, :160]
    assert green[16, 16::32].tolist() == pytest.approx(values / 2, rel=0.01)
    assert green.max() <= 1010


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_sequence_output_is_upright(upscaler, tmp_path, sample_image, degrees):
    path = write_clip(
        tmp_path / "in.mp4", [sample_image], prepare=lambda _, stream: stream.set_display_rotation(degrees)
    )
    upscale_video(path, tmp_path / "%d.png", upscaler=upscaler)
    actual = np.asarray(Image.open(tmp_path / "1.png").reduce(2), float)
    assert np.abs(actual - np.rot90(sample_image, degrees // 90)).mean() < 6


def test_older_files_of_the_pattern_are_named(upscaler, tmp_path, caplog):
    (tmp_path / "7.png").write_text("old")
    upscale_video(write_clip(tmp_path / "in.mp4", 2), tmp_path / "%d.png", upscaler=upscaler)
    assert "1 older files" in caplog.text and (tmp_path / "7.png").read_text() == "old"


def test_unusable_sequences_are_rejected(upscale_file, upscaler, tmp_path, pattern):
    with pytest.raises(OptionError, match="replace the input"):
        upscale_video(pattern, pattern, upscaler=upscaler)
    with pytest.raises(NotFoundError, match="No file matches"):
        upscale_file(pattern.with_name("frame_%06d.png"))
    damaged = pattern.with_name("frame_01005.png")
    damaged.write_bytes(damaged.read_bytes()[:60])
    with pytest.raises(InputError, match="Image 5 of the sequence"):
        upscale_file(pattern)
    damaged.unlink()
    with pytest.raises(InputError, match=r"lacks 1 of the frames 1001 to 1020, first frame_01005\.png"):
        upscale_file(pattern)
