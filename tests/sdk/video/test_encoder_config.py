"""Color, bit depth, HDR, transparency, sizes and encoders."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest

from engines.cuda.driver import get_device_count
from sdk import BackendError, InputError, Upscaler, upscale_video
from sdk.imaging.metrics import compute_psnr
from sdk.video.encoder_config import resolve_encoder_config
from sdk.video.hdr import read_hdr_metadata
from sdk.video.options import VideoOptions
from sdk.video.source import SourceSpec, VideoSource
from tests.support.models import compute_max_abs_error, write_tiny_model
from tests.support.video import BARS, make_color_bars, read_bar_colors, read_clip, write_clip

HDR10_TAGS = {"colorspace": 9, "color_range": 1, "color_primaries": 9, "color_trc": 16}
HDR10_PARAMETERS = (
    "master-display=G(13250,34500)B(7500,3000)R(34000,16000)WP(15635,16450)L(10000000,50):max-cll=1000,400"
)


def get_pixel_aspect(path):
    with av.open(path) as container:
        return container.streams.video[0].sample_aspect_ratio


def set_pixel_aspect(aspect):
    return lambda container, stream: setattr(stream.cctx, "sample_aspect_ratio", aspect)


def read_alpha(path, index):
    with VideoSource(SourceSpec(path, VideoOptions())) as source:
        return list(source.clip.frames)[index].to_ndarray(format="rgba")[9, [9, -9], 3].tolist()


@pytest.mark.parametrize(("matrix", "color_range", "height"), [(1, 1, None), (5, 2, 100), (6, 1, 100), (9, 2, None)])
def test_colors_and_tags_are_kept(upscale_file, tmp_path, matrix, color_range, height):
    tags = {"colorspace": matrix, "color_range": color_range, "color_primaries": 5, "color_trc": 6}
    frame = upscale_file(write_clip(tmp_path / "in.mp4", [make_color_bars()] * 2, tags=tags), height=height).frames[1]
    assert {name: getattr(frame, name) for name in tags} == tags
    assert compute_max_abs_error(read_bar_colors(frame), BARS) < 4


@pytest.mark.parametrize(("codec", "pixel_format"), [("libx264", "yuv420p"), ("ffv1", "bgr0"), ("ffv1", "yuv411p")])
def test_untagged_sd_is_tagged_at_hd_size(upscale_file, tmp_path, codec, pixel_format):
    path = write_clip(tmp_path / "in.mkv", [make_color_bars(64, 672)], codec=codec, pixel_format=pixel_format)
    frame = upscale_file(path).frames[0]
    assert (frame.format.name, frame.colorspace, frame.color_range) == (
        "yuv420p",
        1 if pixel_format == "bgr0" else 6,
        1,
    )
    assert compute_max_abs_error(read_bar_colors(frame), BARS) < 4


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "av1"), ("a.mov", "hevc"), ("a.webm", "av1")])
def test_ten_bits_and_hlg_are_kept(upscale_file, tmp_path, name, codec):
    tags = HDR10_TAGS | {"color_trc": 18}
    actual = upscale_file(
        write_clip(tmp_path / "in.mkv", 20, codec="ffv1", pixel_format="yuv422p10le", tags=tags), name
    )
    assert (actual.codecs, actual.frames[0].format.name, actual.indices) == ([codec], "yuv420p10le", list(range(20)))
    assert {name: getattr(actual.frames[0], name) for name in tags} == tags


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", None), ("a.webm", None), ("a.mkv", "h264")])
def test_hdr10_keeps_its_metadata(upscale_file, tmp_path, name, codec):
    options = {"x265-params": f"log-level=error:{HDR10_PARAMETERS}"}
    path = write_clip(
        tmp_path / "in.mp4",
        [make_color_bars()] * 20,
        codec="libx265",
        pixel_format="yuv420p10le",
        tags=HDR10_TAGS,
        options=options,
    )
    frames = upscale_file(path, name, codec=codec).frames
    assert (frames[0].format.name, {tag: getattr(frames[0], tag) for tag in HDR10_TAGS}) == ("yuv420p10le", HDR10_TAGS)
    with av.open(tmp_path / name) as container:
        for frame in (frames[0], frames[16]):  # The second segment starts at frame 16.
            metadata = read_hdr_metadata(frame, container.streams.video[0])
            expected = [0.265, 0.69, 0.15, 0.06, 0.68, 0.32, 0.3127, 0.329, 1000, 0.005]
            assert metadata.light_level == (1000, 400)
            assert list(map(float, metadata.mastering_display)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("height", [None, 50])
def test_hdr10_highlights_do_not_ring(upscale_file, tmp_path, height):
    image = np.full((32, 48, 3), 40, np.uint8)
    image[10:20, 10:20] = image[25, 30] = 192
    path = write_clip(tmp_path / "in.mkv", [image], codec="ffv1", pixel_format="yuv420p10le", tags=HDR10_TAGS)
    output = upscale_file(path, "out.mkv", Upscaler("fast_x2", backend="openvino"), codec="ffv1", height=height)
    frames = read_clip(path).frames[0], output.frames[0]
    expected, actual = (np.frombuffer(f.planes[0], "<u2").reshape(f.height, -1)[:, : f.width] for f in frames)
    assert (actual.min(), actual.max()) == (expected.min(), expected.max())


def test_default_encoding_is_visually_lossless_and_plays_in_browsers(upscale_file, tmp_path, sample_image):
    images = [np.roll(sample_image, index, 1) for index in range(8)]
    path = write_clip(tmp_path / "in.mkv", images, pixel_format="yuv444p")
    default, lossless = upscale_file(path), upscale_file(path, "lossless.mkv", codec="ffv1", pixel_format="yuv420p")
    assert (default.codecs, default.frames[0].format.name) == (["h264"], "yuv420p")
    pairs = zip(default.frames, lossless.frames, strict=True)
    assert min(compute_psnr(*(frame.to_ndarray(format="rgb24") for frame in pair), 0) for pair in pairs) > 38
    data = (tmp_path / "out.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")


def test_odd_size_is_rounded_only_for_subsampled_encoders(upscale_file, tmp_path, sample_image):
    path = write_clip(tmp_path / "in.mkv", [sample_image[:17, :33].copy()] * 3, codec="ffv1")
    upscaler = Upscaler(write_tiny_model(tmp_path, scale=3))
    assert [(f.width, f.height) for f in upscale_file(path, upscaler=upscaler).frames] == [(100, 52)] * 3
    assert [(f.width, f.height) for f in upscale_file(path, "a.mkv", upscaler, codec="ffv1").frames] == [(99, 51)] * 3


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [("in.webm", "libvpx-vp9", "yuva420p"), ("in.mov", "qtrle", "argb"), ("in.mkv", "ffv1", "yuva444p10le")],
)
def test_transparency_after_opaque_frame_is_kept_or_rejected(
    upscale_file, upscaler, tmp_path, name, codec, pixel_format
):
    alpha = np.tile(np.arange(96, dtype=np.uint8) // 48 * 255, (32, 1))
    images = [np.dstack([make_color_bars(), plane]) for plane in (np.full_like(alpha, 255), alpha)]
    path = write_clip(tmp_path / name, images, codec=codec, pixel_format=pixel_format)
    for target in ("a.webm", "a.mov", "a.mkv", "a_%d.png"):
        upscale_video(path, tmp_path / target, upscaler=upscaler)
        assert read_alpha(tmp_path / target, 1) == pytest.approx([0, 255], abs=2)
    for target, options in (("a.mp4", {}), ("b.mkv", {"codec": "h264"}), ("b.mp4", {"codec": "vp9"})):
        with pytest.raises(InputError, match="transparency"):
            upscale_file(path, target, **options)
    assert upscale_file(path, "a.mp4", pixel_format="yuv420p").frames[1].format.name == "yuv420p"


def test_opaque_alpha_channel_is_dropped(upscale_file, tmp_path):
    path = write_clip(tmp_path / "in.mov", 3, codec="qtrle", pixel_format="argb")
    assert upscale_file(path).codecs == upscale_file(path, "a.mov").codecs == ["h264"]


@pytest.mark.parametrize(
    ("options", "size", "pixel_aspect", "model"),
    [
        ({"height": 108}, (192, 108), 1, "fast_x3"),
        ({"width": 128}, (128, 72), 1, "fast_x2"),
        ({"width": 192, "height": 108}, (192, 108), 1, "fast_x3"),
        ({"width": 144, "height": 108}, (144, 108), Fraction(4, 3), "fast_x3"),
        ({"scale": 1.5}, (108, 72), Fraction(32, 27), "fast_x2"),
        ({"scale": "9/2"}, (324, 216), Fraction(32, 27), "fast_x4"),
    ],
)
def test_size_options_keep_display_shape_and_select_model(
    upscale_file, tmp_path, caplog, options, size, pixel_aspect, model
):
    path = write_clip(tmp_path / "in.mp4", [make_color_bars(48, 72)], prepare=set_pixel_aspect(Fraction(32, 27)))
    frame = upscale_file(path, upscaler=None, **options).frames[0]
    assert ((frame.width, frame.height), get_pixel_aspect(tmp_path / "out.mp4")) == (size, pixel_aspect)
    assert f"{model} on " in caplog.text


def test_height_refers_to_upright_frame(upscale_file, tmp_path):
    path = write_clip(tmp_path / "in.mp4", 1, prepare=lambda container, stream: stream.set_display_rotation(90))
    frame = upscale_file(path, height=120).frames[0]
    assert (frame.rotation, frame.width, frame.height) == (90, 120, 80)


@pytest.mark.parametrize(
    ("size", "pixel_aspect", "expected_box"),
    [((48, 32), 1, (64, 42)), ((32, 48), 2, (32, 96)), ((64, 96), 1, (64, 96))],
)
def test_shape_change_is_padded(upscale_file, tmp_path, size, pixel_aspect, expected_box):
    parts = [
        write_clip(
            tmp_path / f"{index}.ts", [np.full((*shape, 3), 200, np.uint8)] * 5, prepare=set_pixel_aspect(aspect)
        )
        for index, (shape, aspect) in enumerate([((32, 48), 1), (size, pixel_aspect)])
    ]
    (tmp_path / "in.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    masks = [frame.to_ndarray(format="gray") > 100 for frame in upscale_file(tmp_path / "in.ts").frames]
    assert [(mask.any(1).sum(), mask.any(0).sum()) for mask in masks] == [(64, 96)] * 5 + [expected_box] * 5
    assert masks[-1][32, 48]


def test_clap_box_crops_the_input(upscale_file, tmp_path):
    image = np.zeros((64, 96, 3), np.uint8)
    image[8:56, 8:88] = 200
    data = bytearray(write_clip(tmp_path / "in.mp4", [image] * 2).read_bytes())
    clap = struct.pack(">I4s8i", 40, b"clap", 80, 1, 48, 1, 0, 1, 0, 1)
    position = data.index(b"moov")
    for box in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        position = data.index(box, position)
        struct.pack_into(">I", data, position - 4, int.from_bytes(data[position - 4 : position]) + len(clap))
    position = data.index(b"avcC", position) - 4
    (tmp_path / "in.mp4").write_bytes(data[:position] + clap + data[position:])
    pixels = upscale_file(tmp_path / "in.mp4").frames[0].to_ndarray(format="gray")
    assert pixels.shape == (96, 160) and pixels.min() > 180


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"cq": "14", "rc": "vbr", "b": "0"}),
        ({"crf": 23}, {"cq": "23", "rc": "vbr", "b": "0"}),
        ({"encoder_options": {"b": "8M"}}, {"b": "8M"}),
    ],
)
@pytest.mark.parametrize("codec", ["h264_nvenc", "hevc_nvenc", "av1_nvenc"])
def test_nvenc_takes_crf_as_cq_and_defaults_to_420(tmp_path, codec, options, expected):
    path = write_clip(tmp_path / "in.mkv", 1, codec="ffv1", pixel_format="bgr0")
    with VideoSource(SourceSpec(path, VideoOptions(codec=codec, **options))) as source:
        config = resolve_encoder_config(source, 2, tmp_path / "a.mp4", "mp4", is_transparent=False)
    assert (config.options, config.pixel_format) == (expected, "yuv420p")
    supported = av.CodecContext.create(codec, "w").supported_options
    assert set(expected) <= {option.name for option in (*supported.generic, *supported.private)}


def test_nvenc_without_driver_names_the_driver(upscale_file, tmp_path):
    if get_device_count():
        pytest.skip("an NVIDIA driver is installed")
    with pytest.raises(BackendError, match="no driver was found"):
        upscale_file(write_clip(tmp_path / "in.mp4", 1), codec="h264_nvenc", crf=20)
