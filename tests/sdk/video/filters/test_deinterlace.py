from fractions import Fraction
from itertools import pairwise

import av
import numpy as np
import pytest

from sdk.conversion.samples import SAMPLE_IMAGE_DIRECTORY
from sdk.image_io.reader import read_rgb
from sdk.imaging.metrics import compute_psnr
from sdk.video.options import VideoOptions
from sdk.video.source import SourceSpec, VideoSource
from tests.support.video import write_clip

NTSC_RATE = Fraction(30000, 1001)
FLAGGED = {"flags": "+ildct", "crf": "4"}


@pytest.fixture(scope="module")
def images():
    """96 gray images of a pan."""
    scene = read_rgb(SAMPLE_IMAGE_DIRECTORY / "guitar.png")[16:80, :, 1:2].repeat(3, 2)
    scene = np.hstack([scene, scene[:, ::-1]])
    return [np.roll(scene, 3 * index, 1)[:, :96].copy() for index in range(96)]


def weave(first, second, order="tff"):
    frame = first.copy()
    frame[order == "tff" :: 2] = second[order == "tff" :: 2]
    return frame


def interlace(images, order="tff"):
    return [weave(first, second, order) for first, second in zip(images[::2], images[1::2], strict=True)]


def telecine(images, order="tff"):
    return interlace([image for index, image in enumerate(images) for _ in range(2 + index % 2)], order)


def filter_file(path, **options):
    """Return the frames that reach the upscaler, and their nominal rate."""
    with VideoSource(SourceSpec(path, VideoOptions(**options)).detect_cadence(), logs_decisions=True) as source:
        return list(source.clip.frames), source.clip.frame_rate


def compute_psnrs(frames, expected):
    pairs = zip(frames, expected, strict=True)
    return np.array([compute_psnr(frame.to_ndarray(format="rgb24"), image, 0) for frame, image in pairs])


def assert_constant_rate(frames, rate):
    assert np.diff([frame.time for frame in frames]) == pytest.approx(float(1 / rate), abs=1e-3)


def test_interlaced_vob_gives_one_frame_for_each_field(upscale_file, tmp_path, caplog, images):
    options = {"flags": "+ildct+ilme", "b": "4M"}
    path = write_clip(
        tmp_path / "in.vob",
        interlace(images[:60]),
        frame_rate=NTSC_RATE,
        codec="mpeg2video",
        options=options,
        audio="ac3",
    )
    actual = upscale_file(path)
    assert_constant_rate(actual.frames, 2 * NTSC_RATE)
    assert compute_psnrs([frame.reformat(96, 64) for frame in actual.frames], images[:60]).min() > 24
    assert not actual.frames[0].interlaced_frame and actual.audio_duration == pytest.approx(1, abs=0.05)
    assert "interlaced, top field first: deinterlaced, 59.94 frames/s" in caplog.text


@pytest.mark.parametrize("order", ["tff", "bff"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("in.mp4", {"options": FLAGGED}),
        ("in.avi", {}),
        ("in.mkv", {"codec": "ffv1", "pixel_format": "yuv422p10le"}),
        ("in.mov", {"codec": "qtrle", "pixel_format": "rgb24"}),
    ],
)
def test_field_order_comes_from_content_whatever_the_flags(tmp_path, images, order, name, options):
    frames, rate = filter_file(write_clip(tmp_path / name, interlace(images[:60], order), **options))
    assert rate == 50
    assert_constant_rate(frames, rate)
    assert compute_psnrs(frames, images[:60]).min() > 25


@pytest.mark.parametrize("content", ["pan", "still", "grain", "lines", "scroll"])
@pytest.mark.parametrize("options", [FLAGGED, None])
def test_progressive_video_passes_unchanged_whatever_the_flags(tmp_path, images, rng, content, options):
    lines = np.arange(64)[:, None, None] % 2 * np.uint8(60)
    clips = {
        "pan": images[:30],
        "still": images[:1] * 30,
        "grain": [(image // 2 + rng.integers(64, size=(64, 96, 1))).astype(np.uint8) for image in images[:1] * 30],
        "lines": [(image // 2 + lines).astype(np.uint8) for image in images[:30]],
        "scroll": [np.roll(images[0][::2].repeat(2, 0), 2 * index, 0) for index in range(30)],
    }
    path = write_clip(tmp_path / "in.mp4", clips[content], options=options)
    with av.open(path) as container:
        decoded = list(container.decode(video=0))
    frames, rate = filter_file(path)
    assert decoded[0].interlaced_frame == bool(options) and not any(frame.interlaced_frame for frame in frames)
    assert (rate, [frame.time for frame in frames]) == (25, [frame.time for frame in decoded])
    assert all(np.array_equal(a.to_ndarray(), b.to_ndarray()) for a, b in zip(frames, decoded, strict=True))


def test_flagged_video_with_vertical_motion_is_deinterlaced(tmp_path, images):
    clip = interlace([np.roll(images[0], (index, index), (0, 1)) for index in range(40)])
    assert len(filter_file(write_clip(tmp_path / "in.mp4", clip, options=FLAGGED))[0]) == 40


def test_hard_telecine_returns_to_film_rate(upscale_file, tmp_path, caplog, images):
    path = write_clip(
        tmp_path / "in.mpg", telecine(images[:48]), frame_rate=NTSC_RATE, codec="mpeg2video", options={"b": "4M"}
    )
    actual = upscale_file(path)
    assert compute_psnrs([frame.reformat(96, 64) for frame in actual.frames], images[:48]).min() > 26
    with av.open(tmp_path / "out.mp4") as container:
        assert container.streams.video[0].average_rate == Fraction(24000, 1001)
    assert "telecined, top field first: inverse telecine, 23.976 frames/s" in caplog.text


@pytest.mark.parametrize("phase", range(5))
@pytest.mark.parametrize(("order", "pixel_format"), [("tff", "yuv420p"), ("bff", "yuv422p10le")])
def test_inverse_telecine_restores_frames_at_any_phase(tmp_path, images, phase, order, pixel_format):
    clip = telecine(images[:40], order)[phase : phase + 40]
    path = write_clip(tmp_path / "in.mkv", clip, frame_rate=NTSC_RATE, codec="ffv1", pixel_format=pixel_format)
    frames, rate = filter_file(path)
    assert (len(frames), rate, frames[0].format.name) == (32, NTSC_RATE * 4 / 5, pixel_format)
    assert_constant_rate(frames, rate)
    first = int(compute_psnrs([frames[1]] * 8, images[:8]).argmax())
    assert compute_psnrs(frames[1:-1], images[first : first + 30]).min() > 42


def test_soft_telecine_gets_even_timestamps(tmp_path, images):
    options = {"b": "4M", "flags": "+ildct", "g": "100"}
    path = write_clip(tmp_path / "in.m2v", images[:32], frame_rate=NTSC_RATE, codec="mpeg2video", options=options)
    data = bytearray(path.read_bytes())
    starts = [
        index for index in range(len(data)) if data.startswith(b"\0\0\1\xb5", index) and data[index + 4] >> 4 == 8
    ]
    for index, start in enumerate(starts):  # Set top_field_first, repeat_first_field and progressive_frame.
        data[start + 7] = data[start + 7] & 0x7D | (0x82, 0, 0x02, 0x80)[index % 4]
        data[start + 8] |= 0x80
    path.write_bytes(data)
    frames, rate = filter_file(path)
    assert (len(frames), rate) == (32, NTSC_RATE * 4 / 5)
    assert_constant_rate(frames, rate)


def test_field_shifted_video_is_matched(tmp_path, images):
    clip = [weave(first, second) for first, second in pairwise(images[:31])]
    frames, rate = filter_file(write_clip(tmp_path / "in.mkv", clip, codec="ffv1"))
    assert rate == 25 and compute_psnrs(frames[1:], images[1:30]).min() > 45


def test_cadence_changes_with_content(tmp_path, caplog, images):
    caplog.set_level("INFO")
    clip = images[:40] + interlace(images[:80]) + telecine(images[:32]) + images[:40]
    frames, _ = filter_file(write_clip(tmp_path / "in.mkv", clip, frame_rate=30, codec="ffv1"))
    counts = np.histogram([frame.time + 0.002 for frame in frames], np.arange(5) * 4 / 3)[0]
    assert counts.tolist() == pytest.approx([40, 80, 32, 40], abs=3)
    assert frames[-1].time == pytest.approx(159 / 30, abs=0.002)
    assert caplog.text.count(" s ") == 3 and "from 1.37 s interlaced" in caplog.text.replace("1.33", "1.37")


def test_still_opening_does_not_decide_the_cadence(tmp_path, images):
    path = write_clip(tmp_path / "in.mkv", images[:1] * 60 + interlace(images[:60]), codec="ffv1")
    assert len(filter_file(path)[0]) == 180


@pytest.mark.parametrize(("mode", "frame_count"), [("off", 30), ("frame", 30), ("field", 60), ("ivtc", 24)])
def test_deinterlace_option_overrides_detection(tmp_path, images, mode, frame_count):
    clip = interlace(images[:60]) if mode in ("off", "frame") else images[:30]
    frames, rate = filter_file(write_clip(tmp_path / "in.mp4", clip, frame_rate=30, options=FLAGGED), deinterlace=mode)
    assert len(frames) == rate == frame_count
    if mode in ("off", "frame"):
        assert compute_psnrs(frames, clip if mode == "off" else images[:60:2]).min() > (40 if mode == "off" else 25)


@pytest.mark.parametrize(("make_clip", "filters"), [(interlace, "tmix=5"), (telecine, "lagfun")])
def test_resumed_job_equals_uninterrupted_job(upscale_file, tmp_path, images, make_clip, filters):
    def interrupt(done, total):
        if done == 35:
            raise KeyboardInterrupt

    path, progress = write_clip(tmp_path / "in.mp4", make_clip(images[:56]), frame_rate=30), []
    with pytest.raises(KeyboardInterrupt):
        upscale_file(path, filters=filters, progress=interrupt)
    upscale_file(path, filters=filters, progress=lambda done, total: progress.append((done, total)))
    upscale_file(path, "expected.mp4", filters=filters)
    assert (progress[0], progress[-1]) == ((32, 56), (56, 56))
    assert (tmp_path / "out.mp4").read_bytes() == (tmp_path / "expected.mp4").read_bytes()
