"""Videos through `sr-upscale`, locally and on Ray."""

import contextlib
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from PIL import Image

from sdk.commands.upscale import main
from sdk.image_io.reader import read_rgb
from sdk.imaging.metrics import compute_psnr
from tests.support.video import read_clip, write_clip

COMMAND = [sys.executable, "-m", "sdk.commands.upscale"]


def write_mixed_directory(directory, image, image_count=2, frame_count=12):
    (directory / "sub").mkdir(parents=True)
    for index in range(image_count):
        Image.fromarray(image + index).save(directory / f"{index}.png")
    write_clip(directory / "sub" / "a.mp4", frame_count, audio="aac")
    write_clip(directory / "sub" / "a.avi", 3)
    write_clip(directory / "sub" / "b.vob", 4, codec="mpeg2video")
    write_clip(directory / "sub" / "c.mxf", 5, codec="mpeg2video").rename(directory / "sub" / "c.capture")
    (directory / "bad.mkv").write_text("words")
    return directory


def test_directory_of_images_and_videos_is_upscaled_once(run_cli, tmp_path, sample_image):
    arguments = write_mixed_directory(tmp_path / "in", sample_image), "-o", tmp_path / "out", "--height", 64
    status, text = run_cli(main, *arguments)
    assert status == 1 and "bad.mkv is not a video" in text and "6 upscaled" in text and "fast_x2 on" in text
    frame_counts = {path.name[0]: len(read_clip(path).frames) for path in sorted((tmp_path / "out" / "sub").iterdir())}
    assert frame_counts == {"a": 12, "b": 4, "c": 5} and (tmp_path / "out" / "sub" / "a.avi.mp4").exists()
    assert "6 already done" in run_cli(main, *arguments)[1]
    assert "4 upscaled, 2 already done" in run_cli(main, *arguments, "--vf", "vflip")[1]


@pytest.mark.slow
def test_ray_matches_local_run_although_workers_are_killed(tmp_path, sample_image):
    directory = write_mixed_directory(tmp_path / "in", sample_image, image_count=30, frame_count=250)
    interlaced = [np.roll(sample_image, 4 * index, 1) for index in range(40)]
    for index, frame in enumerate(interlaced):
        frame[1::2] = np.roll(sample_image, 4 * index + 2, 1)[1::2]
    write_clip(directory / "sub" / "interlaced.mkv", interlaced, options={"flags": "+ildct", "crf": "8"})
    arguments = [*COMMAND, directory, "-m", "fast_x2", "--precision", "fp32", "--vf", "lagfun=0.5", "--crf", "0", "-o"]
    subprocess.run([*arguments, tmp_path / "local"])
    kill_patterns = ["*.png", "sub/.sr-upscale-*/*/*.segment"]
    environment = {**os.environ, "RAY_USAGE_STATS_ENABLED": "1"}
    arguments += [tmp_path / "ray", "--ray", "--ray-cores", "1"]
    with psutil.Popen(arguments, stderr=subprocess.PIPE, text=True, env=environment) as driver:
        while kill_patterns and driver.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                children = driver.children(recursive=True) if any((tmp_path / "ray").glob(kill_patterns[0])) else []
                if workers := [child for child in children if "".join(child.cmdline()).startswith("ray::_call")]:
                    raylet_environment = workers[0].parent().environ()
                    connections = [connection for child in children for connection in child.net_connections()]
                    addresses = {connection.laddr.ip for connection in connections if connection.status == "LISTEN"}
                    workers[0].kill()
                    kill_patterns.pop(0)
            time.sleep(0.02)
        text = driver.communicate(timeout=300)[1]
    assert not kill_patterns and raylet_environment["RAY_USAGE_STATS_ENABLED"] == "0"
    assert raylet_environment["RAY_AUTH_MODE"] == "token"
    assert all(address.endswith("127.0.0.1") for address in addresses)
    assert driver.returncode == 1 and "bad.mkv is not a video" in text and "35 upscaled" in text
    for index in range(30):
        assert compute_psnr(*(read_rgb(tmp_path / name / f"{index}.png") for name in ("ray", "local")), 0) > 52
    for name, frame_count in (("a.mp4", 250), ("interlaced.mkv", 80)):
        actual, expected = (read_clip(tmp_path / run / "sub" / name) for run in ("ray", "local"))
        assert (len(actual.frames), actual.times, actual.audio_packets) == (
            frame_count,
            expected.times,
            expected.audio_packets,
        )
        assert all(
            np.array_equal(a.to_ndarray(), b.to_ndarray()) for a, b in zip(actual.frames, expected.frames, strict=True)
        )
