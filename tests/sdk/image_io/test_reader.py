import struct
import subprocess
import sys
import zlib

import cv2
import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

from sdk import InputError
from sdk.image_io.discovery import find_images
from sdk.image_io.png import encode_frame
from sdk.image_io.reader import read_header, read_image, read_rgb
from tests.support.image_files import save_image

SUFFIXES = [".png", ".jpg", ".webp", ".tif", ".avif", ".heic", ".bmp", ".gif", ".jp2", ".ppm", ".tga", ".qoi"]


@pytest.fixture
def rgb16(rng):
    return rng.integers(2**16, size=(9, 7, 3), dtype=np.uint16)


@pytest.mark.parametrize("suffix", [".ppm", ".pnm", ".tga", ".pcx", ".sgi", ".qoi", ".dds", ".dib", ".j2k"])
def test_read_rgb_decodes_lossless_pillow_formats(sample_image, tmp_path, suffix):
    path = save_image(sample_image, tmp_path / f"in{suffix}")
    assert find_images(tmp_path) == [path]
    np.testing.assert_array_equal(read_rgb(path), sample_image)


def test_read_image_takes_largest_icon(sample_image, tmp_path):
    path = save_image(sample_image[:32, :32], tmp_path / "in.ico", sizes=[(16, 16), (32, 32)])
    (frame,) = read_image(path).frames
    np.testing.assert_array_equal(frame[..., :3], sample_image[:32, :32])


def test_read_image_takes_psd_composite(sample_image, tmp_path):
    header = struct.pack(">4sH6xHIIHH", b"8BPS", 1, 3, *sample_image.shape[:2], 8, 3)
    (path := tmp_path / "in.psd").write_bytes(header + bytes(14) + sample_image.transpose(2, 0, 1).tobytes())
    np.testing.assert_array_equal(read_image(path).frames, [sample_image])


def test_read_image_rejects_postscript_without_running_it(sample_image, tmp_path):
    with pytest.raises(InputError, match="not an image in a supported format"):
        read_image(save_image(sample_image, tmp_path / "in.eps"))


@pytest.mark.parametrize(
    ("suffix", "options", "expected"),
    [
        (".jpg", {}, True),
        (".png", {}, False),
        (".gif", {}, False),
        (".webp", {}, True),
        (".webp", {"lossless": True, "xmp": b"VP8 in text"}, False),
        (".webp", {"save_all": True, "append_images": [Image.new("RGB", (52, 40))]}, True),
        (".avif", {}, True),
        (".heic", {}, True),
        (".heic", {"quality": -1, "chroma": 444, "matrix_coefficients": 0}, False),
        (".tif", {"compression": "jpeg"}, True),
        (".tif", {"compression": "tiff_lzw"}, False),
        (".jp2", {"irreversible": True}, True),
        (".jp2", {}, False),
        (".dds", {"pixel_format": "DXT1"}, True),
    ],
)
def test_read_header_detects_lossy_compression_from_content(sample_image, tmp_path, suffix, options, expected):
    path = save_image(sample_image, tmp_path / f"in{suffix}", **options).rename(tmp_path / "misnamed.bmp")
    assert (read_header(path).is_lossy, read_image(path).is_lossy) == (expected, expected)
    assert read_header(path).size == sample_image.shape[:2]


def test_read_header_detects_lossless_avif(sample_image, tmp_path):
    (path := tmp_path / "in.avif").write_bytes(imagecodecs.avif_encode(sample_image, 100, speed=10))
    assert not read_header(path).is_lossy


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_encode_frame_round_trips_every_png_color_type(tmp_path, rng, dtype, channel_count):
    frame = np.squeeze(rng.integers(np.iinfo(dtype).max, size=(9, 7, channel_count), dtype=dtype))
    (path := tmp_path / "in.png").write_bytes(encode_frame(frame))
    np.testing.assert_array_equal(imagecodecs.png_decode(path.read_bytes()), frame)
    np.testing.assert_array_equal(read_image(path).frames, [frame])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("has_alpha", [False, True])
def test_read_image_inverts_white_is_zero_tiff(tmp_path, dtype, has_alpha):
    max_value = 1 if dtype is np.float32 else np.iinfo(dtype).max
    stored = np.zeros((8, 8, 1 + has_alpha), dtype)
    stored[2:6, 2:6] = max_value
    extra = ["unassalpha"] if has_alpha else None
    tifffile.imwrite(path := tmp_path / "in.tif", stored.squeeze(), photometric="miniswhite", extrasamples=extra)
    expected = stored.copy()
    expected[..., 0] = max_value - stored[..., 0]
    np.testing.assert_array_equal(read_image(path).frames[0], expected.squeeze())


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lzw", "predictor": True},
        {"byteorder": ">"},
        {"bigtiff": True, "compression": "zstd"},
        {"tile": (16, 16), "compression": "packbits"},
        {"planarconfig": "separate"},
    ],
)
def test_read_image_keeps_16_bits_in_every_tiff_layout(rgb16, tmp_path, options):
    stored = rgb16.transpose(2, 0, 1) if "planarconfig" in options else rgb16
    tifffile.imwrite(path := tmp_path / "in.tif", stored, photometric="rgb", **options)
    np.testing.assert_array_equal(read_image(path).frames, [rgb16], strict=True)


def test_read_image_scales_12_bit_tiff(tmp_path):
    tifffile.imwrite(path := tmp_path / "in.tif", np.array([[0, 4095], [1365, 2730]], np.uint16), bitspersample=12)
    assert read_image(path).frames[0].tolist() == [[0, 65535], [21845, 43690]]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_read_image_unpremultiplies_tiff_alpha(tmp_path, dtype):
    fifth = np.iinfo(dtype).max // 5
    stored = np.full((4, 4, 4), [fifth, 0, 0, fifth], dtype)
    tifffile.imwrite(path := tmp_path / "in.tif", stored, extrasamples=["assocalpha"])
    assert read_image(path).frames[0][0, 0].tolist() == [5 * fifth, 0, 0, fifth]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_orients_16_bit_tiff_like_8_bit(sample_image, tmp_path, orientation):
    for name, values in (("8.tif", sample_image), ("16.tif", sample_image * np.uint16(257))):
        tifffile.imwrite(tmp_path / name, values, extratags=[(274, "H", 1, orientation, True)])
    expected = read_rgb(tmp_path / "8.tif")
    np.testing.assert_array_equal(read_rgb(tmp_path / "16.tif"), expected)
    assert read_header(tmp_path / "16.tif").size == expected.shape[:2]


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (np.full((4, 4), -5, np.int16), {}, "from -5 to -5"),
        (np.zeros((4, 4, 6), np.uint16), {"photometric": "minisblack", "planarconfig": "contig"}, "6 uint16 samples"),
        (np.zeros((7, 5, 6), np.uint16), {"imagej": True, "truncate": True}, "stack of 7 images"),
        (np.zeros((4, 4, 3), np.uint8), {"subfiletype": 1}, "camera raw"),
    ],
)
def test_read_image_rejects_tiff_that_is_not_a_displayable_image(tmp_path, values, options, message):
    tifffile.imwrite(path := tmp_path / "in.tif", values, **options)
    with pytest.raises(InputError, match=message):
        read_image(path)


def test_read_image_rejects_tiff_with_missing_pages(sample_image, tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "in.tif") as writer:
        for _ in range(3):
            writer.write(sample_image, metadata=None)
    with tifffile.TiffFile(path) as file:
        offset = file.pages[2].offset
    path.write_bytes(path.read_bytes()[:offset])
    with pytest.raises(InputError, match="page 3 is missing"):
        read_image(path)


@pytest.mark.parametrize("bit_depth", [10, 12])
@pytest.mark.parametrize("codec", ["avif", "jpeg2k", "ppm", "heic"])
def test_read_image_scales_high_bit_depth_to_uint16(rng, tmp_path, codec, bit_depth):
    max_value = 2**bit_depth - 1
    stored = rng.integers(max_value + 1, size=(16, 16, 3), dtype=np.uint16)
    path = tmp_path / "in"
    if codec == "ppm":
        path.write_bytes(b"P6 16 16 %d\n" % max_value + stored.astype(">u2").tobytes())
    elif codec == "heic":
        lossless = {"quality": -1, "chroma": 444, "matrix_coefficients": 0, "bit_depth": bit_depth}
        pillow_heif.encode("RGB;16", (16, 16), (stored << 16 - bit_depth).tobytes(), path, **lossless)
    else:
        path.write_bytes(getattr(imagecodecs, f"{codec}_encode")(stored, bitspersample=bit_depth))
    image = read_image(path)
    assert (image.bit_depth, image.frames[0].dtype) == (bit_depth, np.uint16)
    np.testing.assert_allclose(image.frames[0], stored * (65535 / max_value), atol=1)


@pytest.mark.parametrize(
    ("name", "payload", "transform"),
    [
        (b"irot", b"\1".ljust(32, b"\0"), np.rot90),
        (b"clap", struct.pack(">IIIIiIiI", 10, 1, 4, 1, -1, 1, 2, 1), lambda frame: frame[4:8, 2:12]),
    ],
)
def test_read_image_applies_avif_container_transform(rng, tmp_path, name, payload, transform):
    stored = rng.integers(1024, size=(8, 16, 3), dtype=np.uint16)
    data = imagecodecs.avif_encode(stored, bitspersample=10, iccprofile=bytes(28))
    # Replace the fourth property, a placeholder profile of the same size, and mark it essential.
    data = data.replace(b"colrprof" + bytes(28), name + payload).replace(b"\x83\x04", b"\x83\x84", 1)
    (path := tmp_path / "in.avif").write_bytes(data)
    np.testing.assert_allclose(read_image(path).frames[0], transform(stored) * (65535 / 1023), atol=1)
    assert read_header(path).size == transform(stored).shape[:2]


def test_read_image_keeps_16_bit_sgi(rgb16, tmp_path):
    header = struct.pack(">HBBHHHH", 474, 0, 2, 3, 7, 9, 3).ljust(512, b"\0")
    (path := tmp_path / "in.sgi").write_bytes(header + rgb16[::-1].transpose(2, 0, 1).astype(">u2").tobytes())
    np.testing.assert_array_equal(read_image(path).frames, [rgb16])


def test_read_image_applies_fits_zero_offset(rgb16, tmp_path):
    cards = {"SIMPLE": "T", "BITPIX": 16, "NAXIS": 2, "NAXIS1": 7, "NAXIS2": 9, "BZERO": 32768}
    header = "".join(f"{key:8}= {value:>20}".ljust(80) for key, value in cards.items()) + "END"
    stored = (rgb16[::-1, :, 0].astype(int) - 32768).astype(">i2")
    (path := tmp_path / "in.fits").write_bytes(header.ljust(2880).encode() + stored.tobytes().ljust(2880, b"\0"))
    np.testing.assert_array_equal(read_image(path).frames, [rgb16[..., 0]])


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_read_image_names_truncated_file(sample_image, tmp_path, suffix):
    data = save_image(sample_image, tmp_path / f"in{suffix}").read_bytes()
    (path := tmp_path / "half.png").write_bytes(data[: len(data) * 2 // 3])
    with pytest.raises(InputError, match=r"half\.png.*corrupt"):
        read_image(path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_read_image_raises_only_input_error_for_corrupt_headers(sample_image, tmp_path, rng, suffix):
    exif = Image.Exif()
    exif.update({274: 6, 315: "Artist", 0x8769: {0xA002: 16}})
    data = save_image(sample_image[:16, :16], path := tmp_path / f"in{suffix}", exif=exif.tobytes()).read_bytes()
    for position in rng.integers(min(len(data), 400), size=25):
        path.write_bytes(data[:position] + bytes([data[position] ^ 1 << rng.integers(8)]) + data[position + 1 :])
        try:
            assert read_image(path).frames[0].size
        except InputError as error:
            assert str(error)


def test_read_image_rejects_oversized_header_before_decoding(sample_image, tmp_path):
    data = bytearray(encode_frame(sample_image))
    data[16:24] = struct.pack(">II", 60_000, 60_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (path := tmp_path / "huge.png").write_bytes(data)
    with pytest.raises(InputError, match="megapixels"):
        read_image(path)


def test_read_header_rejects_oversized_tiff_stack(tmp_path):
    tifffile.imwrite(path := tmp_path / "huge.tif", shape=(5, 6000, 6000), dtype=np.uint8)  # A sparse file.
    with pytest.raises(InputError, match="180 megapixels"):
        read_header(path)


def test_read_rgb_imports_no_optional_codec_for_common_formats(sample_image, tmp_path):
    for suffix in (".png", ".jpg", ".webp", ".tif", ".avif", ".bmp", ".gif"):
        save_image(sample_image, tmp_path / f"in{suffix}")
    cv2.imwrite(str(tmp_path / "16.png"), sample_image * np.uint16(257))
    tifffile.imwrite(tmp_path / "16.tif", sample_image * np.uint16(257), compression="zlib")
    program = """
import sys, pathlib
sys.modules.update(imagecodecs=None, pillow_heif=None, av=None)
from sdk.image_io.discovery import find_images
from sdk.image_io.reader import read_rgb
print([read_rgb(path).shape for path in find_images(pathlib.Path(sys.argv[1]))])
"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert printed.strip() == str([sample_image.shape] * 9)
