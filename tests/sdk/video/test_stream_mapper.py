"""Audio, subtitles and metadata."""

from fractions import Fraction

import av
import numpy as np
import pytest

from sdk import InputError
from tests.support.video import CAPTIONS, MILLISECOND, read_clip, remux_clip, write_clip

VARIABLE_TIMES = [500 + 40 * index + 13 * (index % 3) + 300 * (index > 20) for index in range(40)]


def add_metadata(container, stream):
    container.metadata.update(title="Été", location="+48.8577+002.2950/")
    stream.metadata["title"] = "Camera 1"
    spans = [{"id": i + 1, "start": 200 * i, "end": 200 * i + 200, "time_base": MILLISECOND} for i in range(2)]
    container.set_chapters([span | {"metadata": {"title": f"Part {span['id']}"}} for span in spans])


def read_chapters(path):
    with av.open(path) as container:
        return [(item["metadata"]["title"], float(item["start"] * item["time_base"])) for item in container.chapters()]


@pytest.mark.parametrize(("source", "target"), [("mp4", "mp4"), ("mp4", "mkv"), ("mkv", "mov"), ("mkv", "mkv")])
def test_upscale_video_keeps_timestamps_and_audio_packets(upscale_file, tmp_path, source, target):
    path = write_clip(tmp_path / f"in.{source}", 40, times=VARIABLE_TIMES, audio="aac", audio_start=0.25)
    expected, actual = read_clip(path), upscale_file(path, f"out.{target}")
    assert (actual.indices, actual.times) == (list(range(40)), expected.times)
    (times, data), (expected_times, expected_data) = (zip(*c.audio_packets, strict=True) for c in (actual, expected))
    assert data == expected_data
    assert np.abs(np.subtract(times, expected_times)).max() <= 1
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"in.{source}", f"out.{target}"]


@pytest.mark.parametrize("target", ["mp4", "mkv"])
def test_audio_priming_does_not_shift_the_video(upscale_file, tmp_path, target):
    path = write_clip(tmp_path / "in.mp4", audio="aac")
    expected, actual = read_clip(path), upscale_file(path, f"out.{target}")
    assert expected.audio_packets[0][0] < 0
    assert actual.times == expected.times
    assert abs(actual.audio_packets[3][0] - expected.audio_packets[3][0]) <= 1


@pytest.mark.parametrize("target", ["mp4", "mkv", "webm", "ts"])
def test_audio_trimmed_by_edit_list_stays_trimmed(upscale_file, tmp_path, target):
    def trim_first_second(packets):
        for packet in packets:
            shift = round(1 / packet.time_base)
            packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
        return packets

    path = remux_clip(write_clip(tmp_path / "full.mp4", 50, audio="aac"), tmp_path / "in.mp4", trim_first_second)
    actual = upscale_file(path, f"out.{target}")
    assert actual.indices == list(range(25, 50))
    assert len(actual.audio_packets) <= 53 and actual.audio_duration == pytest.approx(1, abs=0.03)
    assert actual.get_tone_position(actual.frames[10].time) == pytest.approx(1.4, abs=0.08)


@pytest.mark.parametrize(
    ("source", "subtitles", "audio", "target", "codecs"),
    [
        ("mp4", "mov_text", "aac", "mkv", ["h264", "aac", "subrip"]),
        ("mkv", "srt", "libopus", "mp4", ["h264", "opus", "mov_text"]),
        ("mkv", "ass", "flac", "mov", ["h264", "aac", "mov_text"]),
        ("mkv", "ass", "flac", "mkv", ["h264", "flac", "ass"]),
        ("mp4", "mov_text", "aac", "webm", ["vp9", "opus", "webvtt"]),
    ],
)
def test_streams_are_copied_or_converted(upscale_file, tmp_path, source, subtitles, audio, target, codecs):
    path = write_clip(tmp_path / f"in.{source}", audio=audio, subtitles=subtitles, prepare=add_metadata)
    actual = upscale_file(path, f"out.{target}")
    assert (actual.codecs, actual.captions, actual.times) == (codecs, CAPTIONS, read_clip(path).times)
    assert actual.audio_duration == pytest.approx(0.48, abs=0.05)
    assert read_chapters(tmp_path / f"out.{target}") == [("Part 1", 0), ("Part 2", 0.2)]
    with av.open(tmp_path / f"out.{target}") as container:
        assert container.streams.subtitles[0].language in ("fra", "fre")
        assert container.metadata["title"] == "Été"


@pytest.mark.parametrize("target", ["mp4", "mkv"])
def test_start_cuts_subtitles_and_chapters(upscale_file, tmp_path, target):
    path = write_clip(tmp_path / "in.mkv", subtitles="srt", prepare=add_metadata)
    actual = upscale_file(path, f"out.{target}", start=0.08, duration=0.2)
    assert actual.captions == [(0, 60, "Ça va?"), (160, 40, "Très bien")]
    assert read_chapters(tmp_path / f"out.{target}") == [("Part 1", 0), ("Part 2", 0.12)]


@pytest.mark.parametrize("target", ["mp4", "mkv"])
def test_strip_metadata_keeps_only_color_rotation_and_language(upscale_file, tmp_path, target):
    def prepare(container, stream):
        add_metadata(container, stream)
        stream.set_display_rotation(90)

    path = write_clip(tmp_path / "in.mkv", audio="aac", subtitles="srt", tags={"colorspace": 9}, prepare=prepare)
    upscale_file(path, f"kept.{target}")
    actual = upscale_file(path, f"out.{target}", strip_metadata=True)
    assert (actual.frames[0].colorspace, actual.frames[0].rotation, actual.captions) == (9, 90, CAPTIONS)
    for text in ("Été", "Camera 1", "Part 1"):
        assert text.encode() in (tmp_path / f"kept.{target}").read_bytes()
        assert text.encode() not in (tmp_path / f"out.{target}").read_bytes()
    for name, has_location in (("kept", True), ("out", False)):
        with av.open(tmp_path / f"{name}.{target}") as container:
            assert ("location" in map(str.lower, container.metadata)) == has_location
            assert container.streams.subtitles[0].language in ("fra", "fre")


def test_overlapping_audio_is_dropped_and_logged(upscale_file, tmp_path, caplog):
    path = write_clip(tmp_path / "in.ts", 50, audio="mp2", container_options={"pes_payload_size": "0"})
    data = bytearray(path.read_bytes())
    headers = [index for index in range(0, len(data), 188) if b"\0\0\1\xc0" in data[index : index + 188]]
    stamps = [data.index(b"\0\0\1\xc0", index) + 9 for index in headers]
    original = [bytes(data[position : position + 5]) for position in stamps]
    for position, stamp in zip(stamps[40:], original[35:], strict=False):  # The audio clock steps back by 120 ms.
        data[position : position + 5] = stamp
    path.write_bytes(data)
    actual = upscale_file(path)
    assert actual.indices == list(range(50))
    assert set(np.diff([time for time, _ in actual.audio_packets]).round()) == {24}
    assert "overlapping timestamps, dropped: 5, at 0.96 s" in caplog.text
    with pytest.raises(InputError, match=r"damaged at 0\.96 s"):
        upscale_file(path, strict=True)


def test_late_stream_of_program_stream_is_kept(upscale_file, tmp_path):
    options = {"codec": "mpeg2video"}
    parts = write_clip(tmp_path / "a.mpg", 250, **options), write_clip(tmp_path / "b.mpg", 25, audio="mp2", **options)
    (tmp_path / "in.mpg").write_bytes(b"".join(part.read_bytes() for part in parts))
    actual = upscale_file(tmp_path / "in.mpg")
    assert len(actual.frames) == 275 and actual.audio_duration == pytest.approx(1, abs=0.05)
    assert actual.audio_frames[0].time == pytest.approx(10, abs=0.05)


def test_audio_layout_change_is_transcoded(upscale_file, tmp_path):
    def use_mono(container, stream):
        container.streams.audio[0].cctx.layout = "mono"

    parts = [
        write_clip(tmp_path / "a.ts", 25, audio="ac3"),
        write_clip(tmp_path / "b.ts", 25, audio="ac3", prepare=use_mono),
    ]
    (tmp_path / "in.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert upscale_file(tmp_path / "in.ts", "out.webm").audio_duration == pytest.approx(2, abs=0.06)


@pytest.mark.parametrize("target", ["mp4", "mkv"])
def test_rotation_and_pixel_aspect_are_kept(upscale_file, tmp_path, target):
    def prepare(container, stream):
        stream.set_display_rotation(90)
        stream.cctx.sample_aspect_ratio = Fraction(4, 3)

    frame = upscale_file(write_clip(tmp_path / "in.mp4", prepare=prepare), f"out.{target}").frames[0]
    assert (frame.rotation, frame.width, frame.height) == (90, 96, 64)
    with av.open(tmp_path / f"out.{target}") as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)
        assert container.streams.video[0].average_rate == 25
