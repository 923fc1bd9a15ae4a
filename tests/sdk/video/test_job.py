"""Resuming, failures and resources."""

import gc
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from sdk import InputError, NotFoundError, OptionError, Upscaler, upscale_video
from sdk.video import decoder
from sdk.video.encoder import VideoEncoder
from tests.support.video import make_indexed_frame, read_clip, write_clip

KILL_AT_FRAME_20 = """
import os, sys
from sdk import upscale_video
def kill(done, total):
    if done == 20:
        os.kill(os.getpid(), 9)
upscale_video(*sys.argv[1:], progress=kill)
"""
VARIABLE_TIMES = [0, 40, 80, 400, 440, 480]


def interrupt_at_frame_20(done, total):
    if done == 20:
        raise KeyboardInterrupt


@pytest.mark.slow
def test_killed_job_resumes(upscale_file, tmp_path):
    path, progress = write_clip(tmp_path / "in.mp4", 40, audio="aac"), []
    process = subprocess.run([sys.executable, "-c", KILL_AT_FRAME_20, path, tmp_path / "out.mp4"])
    assert process.returncode == -signal.SIGKILL and not (tmp_path / "out.mp4").exists()
    actual = upscale_file(path, upscaler=None, progress=lambda done, total: progress.append((done, total)))
    assert progress == [(done, 40) for done in range(16, 41)]
    assert (actual.indices, actual.times) == (list(range(40)), read_clip(path).times)
    upscale_file(path, "expected.mp4", upscaler=None)
    assert (tmp_path / "out.mp4").read_bytes() == (tmp_path / "expected.mp4").read_bytes()
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("change", "resumed_count"), [(None, 16), ("input", 0), ("crf", 0), ("upscaler", 0), ("filters", 0), ("start", 0)]
)
def test_job_resumes_only_identical_work(upscale_file, tmp_path, tiny_model_path, change, resumed_count):
    path, progress = write_clip(tmp_path / "in.mp4", 40), []
    with pytest.raises(KeyboardInterrupt):
        upscale_file(path, progress=interrupt_at_frame_20)
    indices = list(range(100, 140) if change == "input" else range(40))
    write_clip(path, [make_indexed_frame(index) for index in indices])
    options = {name: value for name, value in {"crf": 30, "filters": "vflip", "start": 0.04}.items() if name == change}
    options |= {"upscaler": Upscaler(tiny_model_path, detail=0)} if change == "upscaler" else {}
    actual = upscale_file(path, progress=lambda done, total: progress.append(done), **options)
    assert (actual.indices, progress[0]) == (indices[change == "start" :], resumed_count)


@pytest.mark.parametrize("replace", [os.replace, shutil.copyfile])
@pytest.mark.parametrize("target", ["out.mp4", "out.y4m"])
def test_replaced_input_fails_the_job(upscale_file, tmp_path, replace, target):
    path, original = tmp_path / "in.mkv", write_clip(tmp_path / "original.mkv", 40)
    other = write_clip(tmp_path / "other.mkv", [make_indexed_frame(100 + index) for index in range(40)])
    shutil.copyfile(original, path)
    with pytest.raises(InputError, match=r"in\.mkv was replaced or modified"):
        upscale_file(path, target, progress=lambda done, total: done == 20 and replace(other, path))
    assert not (tmp_path / target).exists()
    assert [path.name for path in tmp_path.glob(".*/*/*.segment")] == ["000000.segment"] * (target == "out.mp4")
    shutil.copyfile(original, path)
    assert upscale_file(path, target).indices == list(range(40))


def test_second_job_on_one_output_is_rejected(upscale_file, tmp_path):
    path = write_clip(tmp_path / "in.mp4", 3)

    def start_second_job(done, total):
        with pytest.raises(OptionError, match="Another job"):
            upscale_file(path)

    assert upscale_file(path, progress=start_second_job).indices == [0, 1, 2]


@pytest.mark.parametrize("part", ["decoder", "upscaler", "encoder"])
def test_error_in_any_thread_ends_job_and_keeps_old_output(upscaler, tmp_path, monkeypatch, part):
    path, calls = write_clip(tmp_path / "in.mp4", 250), []
    (tmp_path / "out.mp4").write_text("old")
    owner, name = {
        "decoder": (decoder, "_complete_color_metadata"),
        "upscaler": (sys.modules["sdk.adapters.pyav"].VideoFrameAdapter, "unwrap"),
        "encoder": (VideoEncoder, "encode_frame"),
    }[part]
    original = getattr(owner, name)

    def fail_ninth_call(*arguments):
        calls.append(None)
        if len(calls) == 9:
            time.sleep(0.1)  # The queues fill.
            raise RuntimeError(part)
        return original(*arguments)

    monkeypatch.setattr(owner, name, fail_ninth_call)
    with pytest.raises(RuntimeError, match=part):
        upscale_video(path, tmp_path / "out.mp4", upscaler=upscaler, deinterlace="off")
    assert len(calls) < 20
    assert (tmp_path / "out.mp4").read_text() == "old"
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("sr-read")]


def test_decoder_stays_few_frames_ahead_of_slow_encoder(upscaler, tmp_path, monkeypatch):
    times, leads = [], []
    monkeypatch.setattr(decoder, "_complete_color_metadata", lambda frame: times.append(frame.time))

    def record_lead(done, total):
        time.sleep(0.003)
        leads.append(25 * times[-1] - done)

    upscale_video(write_clip(tmp_path / "in.mp4", 100), tmp_path / "out.mp4", upscaler=upscaler, progress=record_lead)
    assert 2 < max(leads) < 40


def test_jobs_release_threads_and_descriptors_without_garbage_collection(upscaler, tmp_path):
    path, process, counts = write_clip(tmp_path / "in.mkv", 3, audio="flac", subtitles="srt"), psutil.Process(), []
    gc.collect()
    gc.disable()
    try:
        for _ in range(4):
            for name, options in (("a.mov", {"filters": "gblur", "height": 900}), ("a.ts", {}), ("%d.png", {})):
                upscale_video(path, tmp_path / name, upscaler=upscaler, **options)
            with pytest.raises(OptionError):
                upscale_video(path, tmp_path / "a.webm", upscaler=upscaler, codec="h264")
            counts.append((process.num_threads(), process.num_fds()))
    finally:
        gc.enable()
    assert counts[-1][0] <= counts[0][0] + 1 and counts[-1][1] == counts[0][1]


def test_job_ends_with_summary_line(upscale_file, tmp_path, caplog):
    upscale_file(write_clip(tmp_path / "in.mp4"))
    expected = r"in\.mp4: nearest_x2 on openvino, fp32, 12 frames, [\d.]+ frames/s$"
    assert re.search(expected, caplog.messages[-1])


def write_disguised_playlist(path):
    write_clip(path.with_name("other.mp4"))
    path.write_text("ffconcat version 1.0\nfile other.mp4\n")


@pytest.mark.parametrize(
    ("write_input", "name", "options", "error", "message"),
    [
        (lambda path: None, "a.mp4", {}, NotFoundError, "in.mkv is not a file"),
        (lambda path: path.write_text("words"), "a.mp4", {}, InputError, "in.mkv is not a video"),
        (write_disguised_playlist, "a.mp4", {}, InputError, "not a video"),
        (lambda path: write_clip(path, 6, times=VARIABLE_TIMES), "a.y4m", {}, InputError, "variable frame rate"),
        (lambda path: write_clip(path, audio="aac"), "a.y4m", {}, InputError, "audio"),
        (write_clip, "in.mkv", {}, OptionError, "replace the input"),
        (write_clip, "a.gif", {}, OptionError, "no video suffix"),
        (write_clip, "a.mp4", {"codec": "aac"}, OptionError, "no video encoder"),
        (write_clip, "a.webm", {"codec": "h264"}, OptionError, "another codec"),
        (write_clip, "a.ts", {"codec": "vp9"}, OptionError, "another codec"),
        (write_clip, "a.mp4", {"encoder_options": {"sped": 1}}, OptionError, "no option sped"),
        (write_clip, "a.mp4", {"encoder_options": {"preset": "quick"}}, OptionError, "quick"),
        (write_clip, "a.mp4", {"pixel_format": "rgb9"}, OptionError, "rgb9"),
        (write_clip, "a.mp4", {"codec": "hevc", "width": 48}, OptionError, "at least 50"),
        (write_clip, "a.mp4", {"height": 0}, OptionError, "height"),
        (write_clip, "a.mp4", {"scale": 2, "height": 100}, OptionError, "scale=2 cannot be combined"),
        (write_clip, "a.mp4", {"scale": float("nan")}, OptionError, "scale must be"),
        (write_clip, "a.mp4", {"scale": 1000}, OptionError, "48000×32000"),
        (write_clip, "a.mp4", {"start": -1}, OptionError, "start must be"),
        (write_clip, "a.mp4", {"duration": "1h"}, OptionError, "duration must be"),
        (write_clip, "a.mp4", {"duration": 0}, OptionError, "duration must be"),
        (write_clip, "a.mp4", {"deinterlace": "yes"}, OptionError, "deinterlace"),
        (write_clip, "a.mp4", {"frame_rate": 30}, OptionError, "own timestamps"),
    ],
)
def test_invalid_job_is_rejected_before_upscaling(
    upscaler, tmp_path, monkeypatch, write_input, name, options, error, message
):
    write_input(tmp_path / "in.mkv")
    expected_files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(upscaler, "stream", None)
    with pytest.raises(error, match=message):
        upscale_video(tmp_path / "in.mkv", tmp_path / name, upscaler=upscaler, **options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == expected_files


def test_file_name_is_never_a_protocol_or_pattern(upscaler, tmp_path, monkeypatch):
    write_clip(tmp_path / "a.mp4", 3).rename(tmp_path / "concat:é 字.MP4")
    monkeypatch.chdir(tmp_path)
    upscale_video("concat:é 字.MP4", "pipe:%d.mp4", upscaler=upscaler)
    assert read_clip(tmp_path / "pipe:%d.mp4").indices == [0, 1, 2]
