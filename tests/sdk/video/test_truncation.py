import numpy as np
import pytest

from sdk import InputError
from sdk.video.options import VideoOptions
from sdk.video.scan import scan_packets
from tests.support.video import write_clip

FORMATS = {
    "mp4": {"audio": "aac", "container_options": {"movflags": "faststart"}},
    "fragmented.mp4": {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "mkv": {"audio": "aac"},
    "webm": {"codec": "libvpx"},
    "avi": {"audio": "mp3"},
    "flv": {},
    "asf": {"codec": "wmv2"},
    "mxf": {"codec": "mpeg2video"},
    "nut": {},
    "ivf": {"codec": "libvpx"},
    "y4m": {"codec": "wrapped_avframe"},
    "gif": {"codec": "gif", "pixel_format": "rgb8"},
}


def write_noise_clip(path, frame_count=50, **options):
    images = list(np.random.default_rng(0).integers(256, size=(frame_count, 32, 48, 3), dtype=np.uint8))
    return write_clip(path, images, **options)


@pytest.mark.parametrize("suffix", FORMATS)
def test_scan_packets_rejects_only_truncated_files(tmp_path, suffix):
    path = write_noise_clip(tmp_path / f"in.{suffix}", **FORMATS[suffix])
    assert scan_packets(path, VideoOptions()).frame_count == 50
    data = path.read_bytes()
    for fraction in (0.51, 0.93):
        path.write_bytes(data[: int(fraction * len(data))])
        with pytest.raises(InputError, match=rf"in\.{suffix} is truncated"):
            scan_packets(path, VideoOptions())


def test_truncation_error_names_missing_time_and_duration_avoids_it(upscale_file, tmp_path):
    path = write_noise_clip(tmp_path / "in.mp4", 100, options={"bf": "0", "qp": "20"}, **FORMATS["mp4"])
    path.write_bytes(path.read_bytes()[: int(0.93 * path.stat().st_size)])
    with pytest.raises(InputError, match=r"at 3\.\d+ s of 4\.00 s, so 0\.\d+ s are missing"):
        upscale_file(path)
    assert [path.name for path in tmp_path.iterdir()] == ["in.mp4"]
    assert len(upscale_file(path, duration=0.4).frames) == 10


def test_scan_packets_accepts_avi_written_to_pipe(tmp_path):
    path = write_noise_clip(tmp_path / "in.avi", container_options={"seekable": "0"})
    assert path.read_bytes()[4:8] == b"\xff" * 4
    assert scan_packets(path, VideoOptions()).frame_count == 50


def test_scan_packets_rejects_zero_filled_tail(tmp_path):
    path = write_noise_clip(tmp_path / "in.mkv", 100)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(InputError, match="truncated"):
        scan_packets(path, VideoOptions())
