"""`av.VideoFrame` through `Upscaler`."""

from fractions import Fraction

import av
import numpy as np
import pytest

from engines.context_pool import ExecutionContextPool
from sdk import InputError, InputTypeError, Upscaler
from sdk.adapters.pyav import VideoFrameAdapter
from tests.support.models import compute_max_abs_error, write_tiny_model
from tests.support.video import make_color_bars, read_bar_colors

PIXEL_FORMATS = [
    "yuv420p", "yuvj420p", "nv12", "nv21", "yuv422p", "yuv444p", "yuv420p10le", "p010le", "bgr24", "rgb48le",
]  # fmt: skip


@pytest.fixture(scope="module")
def upscaler():
    with Upscaler("fast_x4", device="cpu") as instance:
        yield instance


def create_frame(image, pixel_format="yuv420p"):
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24").reformat(format=pixel_format)


def get_planes(frame):
    """Return views of the planes, or their values if they have 16 bits."""
    planes = VideoFrameAdapter(frame).planes.values()
    return [plane @ np.array([1, 256]) if plane.ndim == 5 else plane for plane in planes]


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS)
def test_frame_keeps_format_timestamp_and_colors(upscaler, pixel_format):
    frame = create_frame(make_color_bars(), pixel_format)
    frame.time_base, frame.pts, frame.duration = Fraction(1, 30000), 1001, 7
    (result,) = upscaler.stream([frame])
    assert (result.format.name, result.height, result.width) == (pixel_format, 128, 384)
    assert (result.pts, result.time_base, result.duration) == (1001, Fraction(1, 30000), 7)
    assert compute_max_abs_error(read_bar_colors(result), read_bar_colors(frame)) < 3


@pytest.mark.parametrize(("matrix", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
@pytest.mark.parametrize(("location", "offsets"), [(1, (0.5, 0)), (2, (0.5, 0.5)), (3, (0, 0))])
@pytest.mark.parametrize("is_full_range", [False, True])
def test_yuv_conversion_matches_reference(tiny_model_path, rng, matrix, red, blue, location, offsets, is_full_range):
    frame = av.VideoFrame(12, 8, "yuv420p")
    frame.colorspace, frame.chroma_location, frame.color_range = matrix, location, 2 if is_full_range else 1
    for plane, (low, high) in zip(get_planes(frame), [(90, 160), (112, 144), (112, 144)], strict=True):
        plane[...] = rng.integers(low, high, plane.shape)
    black, luma_range, chroma_range = (0, 255, 255) if is_full_range else (16, 219, 224)

    def upsample_chroma(plane):
        for axis, offset in enumerate(offsets):
            positions = 2 * np.arange(plane.shape[axis]) + offset
            plane = np.apply_along_axis(lambda v, p=positions: np.interp(np.arange(2 * len(v)), p, v), axis, plane)
        return (plane - 128) / chroma_range

    def downsample_chroma(plane):
        plane = (plane[::2] + plane[1::2]) / 2 if offsets[0] else plane[::2]
        return 128 + chroma_range * ((plane[:, ::2] + plane[:, 1::2]) / 2 if offsets[1] else plane[:, ::2])

    y, u, v = (plane[0, 0].astype(float) for plane in get_planes(frame))
    y = (y - black) / luma_range
    r, b = y + 2 * (1 - red) * upsample_chroma(v), y + 2 * (1 - blue) * upsample_chroma(u)
    upscaler = Upscaler(tiny_model_path, detail=0)
    r, g, b = upscaler.run(np.dstack([r, (y - red * r - blue * b) / (1 - red - blue), b])).transpose(2, 0, 1)
    y = red * r + (1 - red - blue) * g + blue * b
    chroma = downsample_chroma((b - y) / (2 - 2 * blue)), downsample_chroma((r - y) / (2 - 2 * red))
    for actual, expected in zip(get_planes(upscaler.run(frame)), (black + luma_range * y, *chroma), strict=True):
        assert compute_max_abs_error(actual[0, 0], expected) < 0.51


@pytest.mark.parametrize("pixel_format", ["nv12", "nv21"])
def test_semi_planar_frame_matches_planar_frame(tiny_model_path, sample_image, pixel_format):
    upscaler, planar = Upscaler(tiny_model_path), create_frame(sample_image)
    actual = upscaler.run(planar.reformat(format=pixel_format)).reformat(format="yuv420p")
    assert compute_max_abs_error(actual.to_ndarray(), upscaler.run(planar).to_ndarray()) <= 1


@pytest.mark.parametrize("pixel_format", ["yuv420p", "nv12", "p010le", "yuv422p10le"])
@pytest.mark.parametrize("backend", ["openvino", "onnxruntime", "torch"])
def test_tiled_odd_size_matches_untiled(tmp_path, sample_image, pixel_format, backend):
    model, frame = write_tiny_model(tmp_path, scale=3), create_frame(sample_image[:17, :33], pixel_format)
    expected, actual = Upscaler(model, tile=0).run(frame), Upscaler(model, tile=6, backend=backend).run(frame)
    assert (actual.width, actual.height) == (99, 51)
    for planes in zip(get_planes(actual), get_planes(expected), strict=True):
        assert compute_max_abs_error(*planes) <= (64 if pixel_format == "p010le" else 1)


def test_untagged_sd_frame_is_tagged_at_hd_size(upscaler):
    frame = create_frame(make_color_bars(200, 330))
    frame.colorspace, frame.color_range = 2, 0
    result = upscaler.run(frame)
    assert (result.colorspace, result.color_range) == (6, 1)


def test_ten_bit_ramp_keeps_every_code_value(upscaler):
    frame = av.VideoFrame(128, 16, "yuv420p10le")
    ramps = [800 + np.arange(128) // 4, 512, 512]
    for plane, values in zip(VideoFrameAdapter(frame).planes.values(), ramps, strict=True):
        plane[..., 0], plane[..., 1] = values % 256, values // 256
    assert set(get_planes(upscaler.run(frame))[0].ravel()) >= set(range(800, 832))


@pytest.mark.parametrize("pixel_format", ["yuv420p10le", "p010le", "rgb48le"])
def test_pq_frame_stays_within_input_range(upscaler, pixel_format):
    image = np.full((16, 16, 3), 40, np.uint8)
    image[4:10, 4:10] = 192
    frame = create_frame(image, pixel_format)
    peak, sdr_peak = get_planes(frame)[0].max(), get_planes(upscaler.run(frame))[0].max()
    frame.color_trc = 16
    assert get_planes(upscaler.run(frame))[0].max() == peak < sdr_peak


def test_unsupported_frame_is_rejected(upscaler):
    with pytest.raises(InputTypeError, match=r"yuv411p.*reformat"):
        upscaler.run(av.VideoFrame(16, 16, "yuv411p"))
    frame = create_frame(make_color_bars())
    frame.colorspace = 8
    with pytest.raises(InputError, match="color matrix 8"):
        upscaler.run(frame)


@pytest.mark.parametrize("wrap", [np.copy, create_frame])
def test_reuse_computes_only_changed_tiles(tiny_model_path, rng, monkeypatch, wrap):
    images = [rng.integers(256, size=(64, 64, 3), dtype=np.uint8)]
    for row, column in [(0, 0), (0, 0), (31, 31), (40, 5), (0, 0)]:
        images.append(images[-1].copy())
        images[-1][row, column] = 255
    upscaler, requests, run = Upscaler(tiny_model_path, tile=16, backend="openvino"), [], ExecutionContextPool.run
    monkeypatch.setattr(
        ExecutionContextPool, "run", lambda pool, request: (requests.append(request), run(pool, request))
    )

    def generate_results(reuse):
        requests.clear()
        for result in upscaler.stream(map(wrap, images), reuse=reuse):
            arrays = [result] if wrap is np.copy else get_planes(result)
            yield [array.tobytes() for array in arrays]
            arrays[0][...] = 0  # A caller may modify its results.

    expected, request_count = list(generate_results(False)), len(requests)
    assert list(generate_results(True)) == expected
    assert 0 < len(requests) <= request_count // len(images) + 1 + 4 + 4


def test_repeated_size_gives_identical_bytes(sample_image):
    upscaler = Upscaler()
    assert len({upscaler.run(sample_image).tobytes() for _ in range(5)}) == 1
