from fractions import Fraction

import pytest

from sdk import InputError
from sdk.video import decoder
from tests.support.video import write_clip


@pytest.mark.parametrize(
    ("name", "codec", "audio", "target"),
    [
        ("in.mp4", "libx264", "aac", "mp4"), ("in.mp4", "libx264", "aac", "mkv"), ("in.mkv", "libx264", "flac", "webm"),
        ("in.ts", "libx264", "mp2", "mp4"), ("in.vob", "mpeg2video", "ac3", "mkv"),
        ("in.avi", "libx264", "pcm_s16le", "mkv"), ("in.mxf", "mpeg2video", "pcm_s16le", "mov"),
    ],
)  # fmt: skip
def test_start_and_duration_are_exact_and_skip_decoding(
    upscale_file, tmp_path, monkeypatch, name, codec, audio, target
):
    options = {"g": "12", "bf": "2", "b": "1M"} | ({"preset": "ultrafast"} if codec == "libx264" else {})
    path, times = write_clip(tmp_path / name, 200, codec=codec, options=options, audio=audio), []
    monkeypatch.setattr(decoder, "_complete_color_metadata", lambda frame: times.append(frame.time))
    actual = upscale_file(path, f"out.{target}", start="0:06.2", duration=0.4)
    assert (actual.indices, actual.times) == (list(range(155, 165)), list(range(0, 400, 40)))
    assert actual.audio_duration == pytest.approx(0.4, abs=0.04)
    assert actual.get_tone_position(0.2) == pytest.approx(6.4, abs=0.1)
    assert min(times) > 5 and max(times) < 7.5


def test_start_tolerates_millisecond_timestamps(upscale_file, tmp_path):
    path = write_clip(tmp_path / "in.mkv", 20, frame_rate=Fraction(30000, 1001))
    assert upscale_file(path, start=4 * 1001 / 30000, duration=6 * 1001 / 30000).indices == list(range(4, 10))


def test_start_past_the_end_is_rejected(upscale_file, tmp_path):
    with pytest.raises(InputError, match="start=60"):
        upscale_file(write_clip(tmp_path / "in.mp4"), start=60)
