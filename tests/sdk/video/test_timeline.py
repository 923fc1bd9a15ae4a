"""Timestamps that reset, jump or are missing, and damaged packets."""

import av
import numpy as np
import pytest

from sdk import InputError
from tests.support.video import make_indexed_frame, read_clip, remux_clip, write_clip


def join_clips(path, *parts, **options):
    """Concatenate the bytes of clips. Each part is the index range of its frames and its first time in ms."""
    clips = [
        write_clip(
            path.with_stem(f"part{number}"), [make_indexed_frame(index) for index in indices],
            times=[start + 40 * position for position in range(len(indices))], audio_start=start / 1000, **options,
        )
        for number, (indices, start) in enumerate(parts)
    ]  # fmt: skip
    path.write_bytes(b"".join(clip.read_bytes() for clip in clips))
    return path


def assert_constant_rate(clip, frame_count):
    assert clip.indices == list(range(frame_count))
    assert set(np.diff(clip.times).round()) == {40}


@pytest.mark.parametrize(
    ("name", "codec", "second_start"),
    [
        ("in.ts", "libx264", 10_000), ("in.ts", "libx264", 10_880), ("in.ts", "libx264", 1_000),
        ("in.ts", "libx264", 500_000), ("in.vob", "mpeg2video", 10_000),
    ],
)  # fmt: skip
def test_clock_reset_continues_the_timeline_in_sync(upscale_file, tmp_path, caplog, name, codec, second_start):
    options = {"codec": codec, "audio": "mp2", "options": {"bf": "2", "b": "1M"}}
    path = join_clips(tmp_path / name, (range(25), 10_000), (range(25, 50), second_start), **options)
    actual = upscale_file(path, "out.mkv", strict=True)
    assert_constant_rate(actual, 50)
    assert actual.audio_duration == pytest.approx(2, abs=0.05)
    assert actual.get_tone_position(actual.frames[37].time) == pytest.approx(0.48, abs=0.04)
    assert "warning" not in caplog.text


def test_start_after_clock_reset_selects_exact_frames(upscale_file, tmp_path):
    parts = [(range(256), 1000), (range(256), 1000), (range(100), 5000)]
    path = join_clips(tmp_path / "in.ts", *parts, options={"g": "20", "preset": "ultrafast"}, audio="mp2")
    actual = upscale_file(path, start=22.009, duration=0.2)
    assert actual.indices == list(range(38, 43))
    assert actual.get_tone_position(0.1) == pytest.approx(38 * 0.04 + 0.1, abs=0.05)


def test_one_corrupt_timestamp_moves_nothing(upscale_file, tmp_path):
    path = write_clip(tmp_path / "in.ts", 30, options={"bf": "0"})
    data = bytearray(path.read_bytes())
    headers = [index for index in range(0, len(data), 188) if b"\0\0\1\xe0" in data[index : index + 188]]
    data[data.index(b"\0\0\1\xe0", headers[15]) + 11] += 16  # Adds 2.9 s to the PTS.
    path.write_bytes(data)
    assert_constant_rate(upscale_file(path), 30)


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "audio"),
    [
        ("in.avi", "libx264", "yuv420p", "mp2"), ("in.avi", "mpeg4", "yuv420p", "mp2"),
        ("in.avi", "mjpeg", "yuvj420p", "pcm_s16le"), ("in.ts", "libx264", "yuv420p", "mp2"),
        ("in.vob", "mpeg2video", "yuv420p", "ac3"), ("in.mxf", "mpeg2video", "yuv420p", "pcm_s16le"),
        ("in.nut", "libx264", "yuv420p", "aac"), ("in.flv", "libx264", "yuv420p", "aac"),
        ("in.h264", "libx264", "yuv420p", None), ("in.asf", "wmv2", "yuv420p", "mp2"),
    ],
)  # fmt: skip
def test_other_containers_give_constant_rate_in_sync(upscale_file, tmp_path, name, codec, pixel_format, audio):
    options = {"b": "1M"} | ({} if codec in ("mjpeg", "wmv2") else {"bf": "2"})
    path = write_clip(tmp_path / name, 25, codec=codec, pixel_format=pixel_format, options=options, audio=audio)
    actual = upscale_file(path)
    assert_constant_rate(actual, 25)
    assert actual.times[0] < 100
    assert not audio or actual.get_tone_position(actual.frames[15].time) == pytest.approx(0.6, abs=0.1)


@pytest.mark.parametrize("target", ["mp4", "mkv"])
def test_zeroed_packet_is_skipped_and_logged(upscale_file, tmp_path, caplog, target):
    def zero_packet(packets):
        packet = [packet for packet in packets if packet.stream.type == "video"][10]
        packet.update(bytes(packet.size))
        return packets

    clean = write_clip(tmp_path / "clean.mp4", 20, options={"g": "1"}, audio="aac")
    path = remux_clip(clean, tmp_path / "in.mp4", zero_packet)
    actual, indices = upscale_file(path, f"out.{target}"), [*range(10), *range(11, 20)]
    assert (actual.indices, actual.times) == (indices, [40 * index for index in indices])
    assert "damaged or missing video frames: 1, at 0.40 s" in caplog.text
    with pytest.raises(InputError, match=r"in\.mp4 is damaged at 0\.40 s"):
        upscale_file(path, "strict.mp4", strict=True)
    assert not (tmp_path / "strict.mp4").exists()


@pytest.mark.parametrize(("pid", "category"), [(0x100, "video frames"), (0x101, "audio packets")])
@pytest.mark.parametrize("target", ["mp4", "mkv"])
def test_lost_transport_packet_keeps_every_decodable_frame(upscale_file, tmp_path, caplog, pid, category, target):
    data = write_clip(tmp_path / "clean.ts", 50, options={"g": "10"}, audio="aac").read_bytes()
    packets = [data[index : index + 188] for index in range(0, len(data), 188)]
    positions = [index for index, packet in enumerate(packets) if int.from_bytes(packet[1:3]) & 0x1FFF == pid]
    del packets[positions[len(positions) // 2 + 2]]
    (path := tmp_path / "in.ts").write_bytes(b"".join(packets))
    with av.open(path) as container:
        times = [frame.time - container.start_time / av.time_base for frame in container.decode(video=0)]
    actual = upscale_file(path, f"out.{target}")
    assert [frame.time for frame in actual.frames] == pytest.approx(times, abs=0.001)
    assert actual.get_tone_position(actual.frames[-5].time) == pytest.approx(1.8, abs=0.08)
    assert category in caplog.text


@pytest.mark.parametrize("suffix", ["mkv", "avi"])
def test_overwritten_container_data_keeps_sync_and_is_logged(upscale_file, tmp_path, caplog, suffix):
    container_options = {"cluster_time_limit": "200"} if suffix == "mkv" else None
    path = write_clip(
        tmp_path / f"in.{suffix}", 30, options={"g": "1"}, audio="mp2", container_options=container_options
    )
    with av.open(path) as container:
        packet = list(container.demux(video=0))[12]
    data = bytearray(path.read_bytes())
    data[packet.pos - 8 : packet.pos + packet.size] = bytes(8 + packet.size)
    path.write_bytes(data)
    actual = upscale_file(path)
    assert 12 not in actual.indices and actual.indices[-1] == 29
    assert np.subtract(actual.times, actual.times[0]).tolist() == [40 * index for index in actual.indices]
    assert f"video frames: {30 - len(actual.frames)}, at 0.4" in caplog.text


def test_y4m_repeats_a_frame_where_one_is_lost(upscale_file, tmp_path):
    def drop_frame(packets):
        return packets[:5] + packets[6:]

    path = remux_clip(write_clip(tmp_path / "clean.ts", 10, options={"g": "1"}), tmp_path / "in.ts", drop_frame)
    assert upscale_file(path, "out.y4m").indices == [0, 1, 2, 3, 4, 4, 6, 7, 8, 9]


def test_recording_that_starts_between_keyframes_is_not_damaged(upscale_file, tmp_path):
    data = write_clip(tmp_path / "full.ts", 30, options={"g": "10", "sc_threshold": "0"}).read_bytes()
    (tmp_path / "in.ts").write_bytes(data[188 * 16 :])
    actual = upscale_file(tmp_path / "in.ts", strict=True)
    assert actual.indices == read_clip(tmp_path / "in.ts").indices and actual.indices[0] in (10, 20)
