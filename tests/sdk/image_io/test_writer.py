import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageSequence

from sdk import InputError
from sdk.image_io.formats import OUTPUT_SUFFIXES
from sdk.image_io.png import encode_frame
from sdk.image_io.reader import read_image
from tests.support.image_files import assert_upscaled, open_image, save_image


@pytest.mark.parametrize("suffix", OUTPUT_SUFFIXES)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_encode_image_writes_format_of_suffix(upscale_file, sample_image, tmp_path, suffix, mode):
    original = Image.fromarray(sample_image).convert("L" if suffix == ".pgm" else mode)
    output_path = upscale_file(save_image(original, tmp_path / "in.png"), suffix)
    if OUTPUT_SUFFIXES[suffix].name == "HEIC":
        actual = open_image(output_path.rename(tmp_path / "output.heic"))
    else:
        actual = open_image(output_path)
        assert actual.format == Image.registered_extensions()[suffix]
    assert actual.mode == original.mode or suffix in (".gif", ".webp", ".ppm")
    assert_upscaled(actual.convert("RGB"), original.convert("RGB"))


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tif", ".avif", ".heic", ".jp2", ".tga"])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_encode_image_keeps_alpha(upscale_file, sample_image, tmp_path, suffix, mode):
    original = Image.fromarray(np.dstack([sample_image, sample_image[::-1, :, 0] | 1])).convert(mode)
    actual = open_image(upscale_file(save_image(original, tmp_path / "in.png"), suffix)).convert(mode)
    assert_upscaled(actual.getchannel("A"), original.getchannel("A"))
    assert_upscaled(actual.getchannel(0), original.getchannel(0), tolerance=5)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jp2"])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_encode_image_keeps_dark_16_bit_values(upscale_file, rng, tmp_path, suffix, channel_count):
    dark = rng.integers(256, size=(9, 7, channel_count), dtype=np.uint16).squeeze()
    (source := tmp_path / "in.png").write_bytes(encode_frame(dark))
    actual = imagecodecs.imread(upscale_file(source, suffix))
    np.testing.assert_array_equal(actual[::2, ::2], dark, strict=True)


@pytest.mark.parametrize(("suffix", "bit_depth"), [(".png", 16), (".ppm", 16), (".avif", 10), (".heic", 10)])
def test_encode_image_keeps_depth_of_10_bit_avif(upscale_file, warnings, tmp_path, suffix, bit_depth):
    ramp = np.broadcast_to(np.arange(400, 464, dtype=np.uint16)[:, None], (16, 64, 3)).copy()
    (source := tmp_path / "in.avif").write_bytes(imagecodecs.avif_encode(ramp, bitspersample=10, speed=10))
    actual = read_image(upscale_file(source, suffix))
    assert (actual.bit_depth, warnings) == (bit_depth, [])
    assert len(np.unique(actual.frames[0])) > 32  # Eight bits would leave 17 values.
    np.testing.assert_allclose(actual.frames[0][::2, ::2] * (1023 / 65535), ramp, atol=3)


def test_encode_image_reports_reduced_bit_depth(upscale_file, warnings, sample_image, tmp_path):
    cv2.imwrite(str(source := tmp_path / "in.png"), sample_image[..., ::-1] * np.uint16(257))
    assert_upscaled(open_image(upscale_file(source, ".jpg")), Image.fromarray(sample_image))
    assert warnings == ["reduced from 16 to 8 bits per sample for JPEG"]


def test_encode_image_keeps_float_tiff(upscale_file, rng, tmp_path):
    values = rng.random((9, 7, 3), np.float32)
    tifffile.imwrite(source := tmp_path / "in.tif", values, photometric="rgb")
    np.testing.assert_array_equal(tifffile.imread(upscale_file(source))[::2, ::2], values, strict=True)


@pytest.mark.parametrize("mode", ["P", "L", "RGB"])
def test_encode_image_turns_transparent_color_into_alpha(upscale_file, tmp_path, mode):
    image = Image.new(mode, (16, 16), 0)
    image.paste(1 if mode == "P" else "white", (0, 0, 8, 16))
    if mode == "P":
        image.putpalette([0, 255, 0, 255, 255, 255])
    source = save_image(image, tmp_path / "in.png", transparency=(0, 0, 0) if mode == "RGB" else 0)
    actual = np.asarray(open_image(upscale_file(source)).convert("RGBA"))
    assert (actual[:, :16] == 255).all() and not actual[:, 16:, 3].any()


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_encode_image_keeps_cmyk_where_format_stores_it(upscale_file, sample_image, tmp_path, suffix):
    inks = Image.frombytes("CMYK", (52, 40), np.dstack([~sample_image, sample_image[::-1, :, 0] // 3]).tobytes())
    source = save_image(inks, tmp_path / f"in{suffix}", **({"quality": 98} if suffix == ".jpg" else {}))
    assert_upscaled(open_image(upscale_file(source)), inks)
    assert_upscaled(open_image(upscale_file(source, ".png")), inks.convert("RGB"))


def test_encode_image_keeps_16_bit_cmyk_tiff(upscale_file, rng, tmp_path):
    inks = rng.integers(2**16, size=(9, 7, 4), dtype=np.uint16)
    tifffile.imwrite(source := tmp_path / "in.tif", inks, photometric="separated")
    with tifffile.TiffFile(upscale_file(source)) as file:
        assert file.pages[0].photometric == tifffile.PHOTOMETRIC.SEPARATED
        np.testing.assert_array_equal(file.asarray()[::2, ::2], inks)


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp", ".avif"])
@pytest.mark.parametrize("loop", [0, 3])
def test_encode_image_keeps_animation_frames_and_timing(upscale_file, sample_image, tmp_path, suffix, loop):
    first, *remaining = (Image.fromarray(sample_image[shift : shift + 20, :24]) for shift in (0, 8, 16))
    durations = [50, 200, 90]
    options = {"save_all": True, "append_images": remaining, "duration": durations, "loop": loop}
    source = save_image(first, tmp_path / f"in{suffix}", **options)
    actual, original = open_image(upscale_file(source)), open_image(source)
    assert actual.info.get("loop") == original.info.get("loop")
    for frames in zip(ImageSequence.Iterator(actual), ImageSequence.Iterator(original), durations, strict=True):
        assert_upscaled(frames[0].convert("RGB"), frames[1].convert("RGB"))
        assert frames[0].info["duration"] == frames[2]
    with pytest.raises(InputError, match="3 frames"):
        upscale_file(source, ".jpg")


def test_encode_image_keeps_tiff_pages_of_different_kinds(upscale_file, sample_image, tmp_path):
    pages = [sample_image, sample_image[:9, :3, 0] * np.uint16(257), sample_image[:5]]
    with tifffile.TiffWriter(source := tmp_path / "in.tif") as writer:
        for page in pages:
            writer.write(page, metadata=None, photometric="rgb" if page.ndim == 3 else "minisblack")
    with tifffile.TiffFile(upscale_file(source)) as file:
        for actual, expected in zip(file.pages, pages, strict=True):
            np.testing.assert_array_equal(actual.asarray()[::2, ::2], expected, strict=True)


@pytest.mark.parametrize(
    ("shape", "suffix", "message"),
    [((4, 4, 4), ".jpg", r"transparency.*--format png"), ((1, 9000), ".webp", "18000"), ((4, 4, 3), ".pgm", "color")],
)
def test_convert_for_format_rejects_content_that_would_be_lost(upscale_file, tmp_path, shape, suffix, message):
    with pytest.raises(InputError, match=message):
        upscale_file(save_image(np.zeros(shape, np.uint8), tmp_path / "in.png"), suffix)
