import struct

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms

from sdk import InputError
from sdk.image_io.png import encode_frame
from sdk.image_io.reader import read_image
from tests.support.image_files import list_png_chunks, open_image, save_image

COLOR = (60, 160, 110)
FLAT_IMAGE = np.full((16, 16, 3), COLOR, np.uint8)
ADOBE_RGB_TO_SRGB = np.array([[1.39836, -0.39836, 0], [0, 1, 0], [0, -0.04293, 1.04293]])
P3_TO_SRGB = np.array([[1.22494, -0.22494, 0], [-0.04206, 1.04206, 0], [-0.01964, -0.07864, 1.09827]])
SUFFIXES = [".png", ".jpg", ".webp", ".tif", ".avif", ".heic", ".bmp", ".gif", ".ppm", ".tga"]


def encode_srgb(linear):
    linear = np.clip(linear, 0, 1)
    return 255 * np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)


def decode_srgb(values):
    return ((np.array(values) / 255 + 0.055) / 1.055) ** 2.4


def get_displayed_color(path):
    """Return the center pixel in sRGB, as a color-managed viewer shows it."""
    image = open_image(path)
    if profile := image.info.get("icc_profile"):
        profile = ImageCms.ImageCmsProfile(ImageCms.core.profile_frombytes(profile))
        image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
    return image.convert("RGB").getpixel((8, 8))


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("strip_metadata", [False, True])
def test_icc_profile_is_embedded_or_converted(upscale_file, tmp_path, suffix, strip_metadata):
    profile = imagecodecs.cms_profile("displayp3")
    source = save_image(FLAT_IMAGE, tmp_path / "in.png", icc_profile=profile)
    output_path = upscale_file(source, suffix, strip_metadata=strip_metadata)
    assert open_image(output_path).info.get("icc_profile") == (profile if suffix in SUFFIXES[:6] else None)
    linear = decode_srgb(get_displayed_color(output_path))
    np.testing.assert_allclose(linear, np.clip(P3_TO_SRGB @ decode_srgb(COLOR), 0, 1), atol=0.01)


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
@pytest.mark.parametrize("frame", [FLAT_IMAGE, FLAT_IMAGE[..., 0]], ids=["rgb", "gray"])
def test_png_gamma_is_honored_in_other_formats(upscale_file, tmp_path, suffix, frame):
    (source := tmp_path / "in.png").write_bytes(encode_frame(frame, [(b"gAMA", struct.pack(">I", 100_000))]))
    np.testing.assert_allclose(
        get_displayed_color(upscale_file(source, suffix)), encode_srgb(frame[0, 0] / 255), atol=3
    )


def test_png_color_chunks_are_copied_to_png(upscale_file, tmp_path):
    chunks = [(b"gAMA", struct.pack(">I", 100_000)), (b"cICP", bytes([9, 16, 0, 1])), (b"cLLI", bytes(range(8)))]
    (source := tmp_path / "in.png").write_bytes(encode_frame(FLAT_IMAGE, chunks))
    output_path = upscale_file(source, strip_metadata=True)
    assert list_png_chunks(output_path, b"gAMA", b"cICP", b"cLLI", b"iCCP") == chunks
    assert open_image(output_path).getpixel((0, 0)) == COLOR


@pytest.mark.parametrize(("suffix", "strip_metadata"), [(".jpg", True), (".png", False), (".bmp", False)])
def test_adobe_rgb_marker_is_honored_without_jpeg_exif(upscale_file, tmp_path, suffix, strip_metadata):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    color = (120, 160, 110)
    source = save_image(Image.new("RGB", (16, 16), color), tmp_path / "in.jpg", exif=exif, quality=100)
    actual = get_displayed_color(upscale_file(source, suffix, strip_metadata=strip_metadata))
    np.testing.assert_allclose(actual, encode_srgb(ADOBE_RGB_TO_SRGB @ (np.array(color) / 255) ** 2.2), atol=3)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".bmp"])
def test_wide_gamut_cicp_becomes_profile_or_srgb(upscale_file, tmp_path, suffix):
    color = (120, 160, 110)
    data = imagecodecs.avif_encode(np.full((16, 16, 3), color, np.uint8), primaries=12, transfer=13)
    (source := tmp_path / "in.avif").write_bytes(data)
    actual = get_displayed_color(upscale_file(source, suffix))
    np.testing.assert_allclose(actual, encode_srgb(P3_TO_SRGB @ decode_srgb(color)), atol=3)


def test_hdr_cicp_is_kept_or_rejected(upscale_file, tmp_path):
    data = imagecodecs.avif_encode(FLAT_IMAGE * np.uint16(4), bitspersample=10, primaries=9, transfer=16)
    (source := tmp_path / "in.avif").write_bytes(data)
    assert list_png_chunks(upscale_file(source, ".png"), b"cICP", b"iCCP") == [(b"cICP", bytes([9, 16, 0, 1]))]
    for suffix in (".avif", ".heic"):
        nclx = pillow_heif.open_heif(upscale_file(source, suffix)).info["nclx_profile"]
        assert (nclx["color_primaries"], nclx["transfer_characteristics"]) == (9, 16)
    with pytest.raises(InputError, match=r"HDR.*--format png"):
        upscale_file(source, ".jpg")


def test_tiff_pages_with_different_profiles_are_converted(tmp_path):
    with tifffile.TiffWriter(source := tmp_path / "in.tif") as writer:
        writer.write(FLAT_IMAGE, iccprofile=imagecodecs.cms_profile("linearrgb"), metadata=None)
        writer.write(FLAT_IMAGE, metadata=None)
    image = read_image(source)
    assert image.color_space.icc_profile is None
    np.testing.assert_allclose(
        [frame[0, 0] for frame in image.frames], [encode_srgb(np.array(COLOR) / 255), COLOR], atol=1
    )


def test_lab_tiff_is_converted_to_srgb(upscale_file, tmp_path):
    source = save_image(Image.fromarray(FLAT_IMAGE).convert("LAB"), tmp_path / "in.tif")
    np.testing.assert_allclose(get_displayed_color(upscale_file(source)), COLOR, atol=3)


def test_corrupt_profile_is_copied_but_not_converted(upscale_file, tmp_path):
    profile = imagecodecs.cms_profile("displayp3")[:140]
    source = save_image(FLAT_IMAGE, tmp_path / "in.png", icc_profile=profile)
    assert open_image(upscale_file(source, ".tif")).info["icc_profile"] == profile
    with pytest.raises(InputError, match="ICC profile is corrupt"):
        upscale_file(source, ".bmp")


def build_cmyk_profile(rng):
    """Return an ICC profile with a random 2×2×2×2 lookup table from CMYK to Lab."""
    identity = bytes(range(256))
    matrix = (65536 * np.eye(3)).astype(">i4").tobytes()
    corners = rng.integers([60, 100, 100], [220, 156, 156], size=(16, 3), dtype=np.uint8).tobytes()
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + 4 * identity + corners + 3 * identity
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def test_cmyk_is_converted_through_its_profile(upscale_file, rng, tmp_path):
    profile = build_cmyk_profile(rng)
    source = save_image(Image.new("CMYK", (16, 16), (200, 30, 90, 10)), tmp_path / "in.tif", icc_profile=profile)
    output_path = upscale_file(source, ".png")
    assert "icc_profile" not in open_image(output_path).info
    np.testing.assert_allclose(get_displayed_color(output_path), get_displayed_color(source), atol=2)
    assert open_image(upscale_file(source, ".jpg")).info["icc_profile"] == profile
