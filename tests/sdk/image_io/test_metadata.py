import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps, IptcImagePlugin, PngImagePlugin

from sdk.image_io.metadata.exif import is_valid_exif, parse_exif, serialize_exif, update_exif
from sdk.image_io.metadata.ifd import Field
from sdk.image_io.metadata.xmp import update_xmp
from sdk.image_io.png import encode_frame
from sdk.image_io.reader import read_header
from tests.support.image_files import (
    assert_upscaled,
    list_png_chunks,
    open_image,
    pack_jpeg_segment,
    pack_photoshop_resource,
    save_image,
)

TAG, IFD = ExifTags.Base, ExifTags.IFD
SUFFIXES = [".jpg", ".png", ".webp", ".tif", ".avif", ".heic"]
COPYRIGHT = "© 2026 東京".encode()
XMP = '<x:xmpmeta xmlns:x="adobe:ns:meta/"><dc:rights>Café 東京</dc:rights></x:xmpmeta>'.encode()
IPTC = b"\x1c\x02\x74\x00\x07Example"
THUMBNAIL = b"\xff\xd8thumbnail\xff\xd9"


def build_exif(orientation=1, byte_order=">"):
    exif = Image.Exif()
    exif.endian = byte_order
    exif.update({TAG.Orientation: orientation, TAG.Copyright: COPYRIGHT})
    exif[IFD.Exif] = {
        TAG.DateTimeOriginal: "2020:01:02 03:04:05",
        TAG.ExifImageWidth: 24,
        TAG.ExifImageHeight: 16,
        TAG.MakerNote: b"maker note",
        IFD.Interop: {1: "R03"},
    }
    exif[IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (51.0, 30.0, 0.0)}
    return exif.tobytes()


def assert_metadata_kept(path, size=(48, 32)):
    image = open_image(path)
    exif = image.getexif()
    assert exif[TAG.Copyright].encode("latin-1") == COPYRIGHT
    assert exif.get_ifd(IFD.Exif)[TAG.DateTimeOriginal] == "2020:01:02 03:04:05"
    assert exif.get_ifd(IFD.Exif)[TAG.MakerNote] == b"maker note"
    assert (exif.get_ifd(IFD.Exif)[TAG.ExifImageWidth], exif.get_ifd(IFD.Exif)[TAG.ExifImageHeight]) == size
    assert exif.get_ifd(IFD.Interop)[1] == "R03"
    assert exif.get_ifd(IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] == (51, 30, 0)
    assert image.info["xmp"] == XMP


@pytest.fixture
def small_image(sample_image):
    return sample_image[:16, :24]


@pytest.fixture
def tagged_jpeg(small_image, tmp_path):
    resources = [(1028, IPTC), (1036, THUMBNAIL), (2000, b"clipping path", b"Path 1")]
    photoshop = b"Photoshop 3.0\0" + b"".join(pack_photoshop_resource(*resource) for resource in resources)
    extra = pack_jpeg_segment(0xED, photoshop) + pack_jpeg_segment(0xEC, b"Ducky data")
    options = {"exif": build_exif(), "xmp": XMP, "comment": "注釈", "extra": extra, "dpi": (300, 300)}
    return save_image(small_image, tmp_path / "in.jpg", **options)


@pytest.mark.parametrize("first_suffix", SUFFIXES)
@pytest.mark.parametrize("second_suffix", [None, ".jpg"])
def test_exif_and_xmp_survive_each_format(upscale_file, tagged_jpeg, first_suffix, second_suffix):
    first_path = upscale_file(tagged_jpeg, first_suffix)
    assert_metadata_kept(first_path)
    assert_metadata_kept(upscale_file(first_path, second_suffix), size=(96, 64))


@pytest.mark.parametrize("suffix", [".tif", ".avif", ".heic"])
@pytest.mark.parametrize("byte_order", ["<", ">"])
@pytest.mark.parametrize("channel_count", [3, 4])
def test_exif_and_xmp_survive_high_bit_depth(upscale_file, tmp_path, suffix, byte_order, channel_count):
    chunks = [(b"eXIf", build_exif(1, byte_order)[6:]), (b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + XMP)]
    (source := tmp_path / "in.png").write_bytes(encode_frame(np.full((16, 24, channel_count), 9000, np.uint16), chunks))
    output_path = upscale_file(upscale_file(source, suffix), scale=1)
    assert_metadata_kept(output_path)
    np.testing.assert_allclose(np.asarray(open_image(output_path)), 35, atol=1)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once(upscale_file, small_image, tmp_path, suffix, orientation):
    source = save_image(small_image, tmp_path / f"in{suffix}", exif=build_exif(orientation))
    expected = ImageOps.exif_transpose(open_image(source))
    actual = open_image(upscale_file(source))
    assert actual.getexif().get(TAG.Orientation, 1) == 1
    assert read_header(source).size == expected.size[::-1]
    assert_upscaled(actual, expected, tolerance=5)


def test_rotated_avif_keeps_non_ascii_exif(upscale_file, tagged_jpeg):
    source = upscale_file(tagged_jpeg, ".avif")
    upright, rotated = (struct.pack(">HHIH", TAG.Orientation, 3, 1, value) for value in (1, 6))
    assert upright in source.read_bytes()
    source.write_bytes(source.read_bytes().replace(upright, rotated))  # The container's rotation takes precedence.
    assert_metadata_kept(upscale_file(source), size=(96, 64))


def test_jpeg_keeps_segments_but_not_thumbnail(upscale_file, warnings, tagged_jpeg):
    output_path = upscale_file(tagged_jpeg)
    actual, data = open_image(output_path), output_path.read_bytes()
    assert IptcImagePlugin.getiptcinfo(actual) == {(2, 116): b"Example"}
    assert (actual.info["comment"].decode(), actual.info["dpi"], actual.app["APP12"]) == (
        "注釈",
        (300, 300),
        b"Ducky data",
    )
    assert pack_photoshop_resource(2000, b"clipping path", b"Path 1") in data and THUMBNAIL not in data
    assert "icc_profile" not in actual.info and not warnings


def test_iptc_and_comment_are_mapped_to_other_formats(upscale_file, warnings, tagged_jpeg):
    tiff_path = upscale_file(tagged_jpeg, ".tif")
    assert IptcImagePlugin.getiptcinfo(open_image(upscale_file(tiff_path, ".jpg"))) == {(2, 116): b"Example"}
    text = open_image(upscale_file(tagged_jpeg, ".png")).text
    assert text["Comment"] == "注釈" and IPTC.hex() in text["Raw profile type iptc"].replace("\n", "")
    assert warnings == ["not carried over to the PNG output: APP12 segment, Photoshop resources"]


def test_png_keeps_text_and_safe_to_copy_chunks(upscale_file, warnings, small_image, tmp_path):
    info = PngImagePlugin.PngInfo()
    info.add_text("parameters", "a lighthouse, Seed: 7")
    info.add_text("workflow", '{"nodes":[]}', zip=True)
    info.add_itxt("Title", "東京", lang="ja")
    info.add(b"tEXt", b"parameters\0second value", after_idat=True)
    info.add(b"prVt", b"safe to copy")
    info.add(b"prVT", b"depends on the pixels")
    source = save_image(small_image, tmp_path / "in.png", pnginfo=info)
    names, output_path = (b"tEXt", b"zTXt", b"iTXt", b"prVt"), upscale_file(source)
    assert len(list_png_chunks(source, *names)) == 5
    assert list_png_chunks(output_path, *names, b"prVT") == list_png_chunks(source, *names)
    upscale_file(source, ".jpg")
    assert "PNG text 'parameters', PNG text 'workflow'" in warnings[0]


def test_png_keeps_pixel_aspect_ratio(upscale_file, small_image, tmp_path):
    (source := tmp_path / "in.png").write_bytes(encode_frame(small_image, [(b"pHYs", struct.pack(">IIB", 2, 1, 0))]))
    assert open_image(upscale_file(source)).info["aspect"] == (2, 1)


def test_png_raw_exif_profile_is_oriented_and_kept(upscale_file, small_image, tmp_path):
    exif, info = build_exif(6), PngImagePlugin.PngInfo()
    info.add_text("Raw profile type exif", f"\nexif\n{len(exif):8}\n{exif.hex()}\n", zip=True)
    info.add_itxt("XML:com.adobe.xmp", XMP.decode())
    assert_metadata_kept(upscale_file(save_image(small_image, tmp_path / "in.png", pnginfo=info)), size=(32, 48))


def test_oversized_xmp_becomes_extended_xmp_in_jpeg(upscale_file, small_image, tmp_path):
    xmp = XMP.replace(b"Caf", b"x" * 150_000)
    first_path = upscale_file(save_image(small_image, tmp_path / "in.webp", xmp=xmp), ".jpg")
    for image in map(open_image, (first_path, upscale_file(first_path))):
        parts = [payload[35:] for _, payload in image.applist if b"/xmp/extension/" in payload[:35]]
        assert b"".join(part[40:] for part in parts) == xmp and parts[0][:32] in image.info["xmp"]


def test_tiff_omits_tags_that_describe_input_geometry(upscale_file, warnings, small_image, tmp_path):
    tifffile.imwrite(source := tmp_path / "in.tif", small_image, extratags=[(33550, "d", 3, (1, 1, 0), True)])
    assert tifffile.imread(upscale_file(source)).shape == (32, 48, 3)
    assert warnings == ["not carried over to the TIFF output: TIFF tag ModelPixelScaleTag"]


def test_bigtiff_metadata_is_kept(upscale_file, small_image, tmp_path):
    tags = [(TAG.Copyright, "s", 0, COPYRIGHT, True), (700, "B", len(XMP), XMP, True)]
    tifffile.imwrite(source := tmp_path / "in.tif", small_image, bigtiff=True, extratags=tags, resolution=(204, 98))
    actual = open_image(upscale_file(source))
    assert (actual.tag_v2[TAG.Copyright].encode("latin-1"), actual.info["xmp"]) == (COPYRIGHT, XMP)
    assert actual.info["dpi"] == (204, 98)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exif", [b"Exif\0\0not a TIFF header", b"Exif\0\0MM\0*\0\0\xff\xff"])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_corrupt_exif_is_reported_and_image_is_upscaled(upscale_file, warnings, small_image, tmp_path, exif, suffix):
    assert open_image(upscale_file(save_image(small_image, tmp_path / f"in{suffix}", exif=exif))).size == (48, 32)
    assert "corrupt EXIF" in warnings[0]


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".gif"])
def test_strip_metadata_removes_everything_but_color(upscale_file, warnings, tagged_jpeg, suffix):
    output_path = upscale_file(upscale_file(tagged_jpeg, suffix), strip_metadata=True)
    data, image = output_path.read_bytes(), open_image(output_path)
    assert not any(
        text in data for text in (COPYRIGHT, b"2020:01:02", b"xmpmeta", IPTC, "注釈".encode(), b"Ducky", b"iptc")
    )
    assert IFD.GPSInfo not in image.getexif() and not warnings
    assert suffix == ".gif" or image.info["icc_profile"] == imagecodecs.cms_profile("adobergb")


@pytest.mark.parametrize("trailer", [b"", b"data after the thumbnail"])
def test_update_exif_changes_only_orientation_size_and_thumbnail(trailer):
    original = bytearray(build_exif(6)[6:])
    link_offset = 10 + 12 * int.from_bytes(original[8:10])
    original[link_offset : link_offset + 4] = len(original).to_bytes(4)
    thumbnail_ifd = struct.pack(">HHHIIHHIII", 2, 513, 4, 1, len(original) + 30, 514, 4, 1, len(THUMBNAIL), 0)
    actual = update_exif(bytes(original + thumbnail_ifd + THUMBNAIL + trailer), 70_000, 48)
    expected = bytearray(build_exif(1)[6:])
    for tag, old, new in ((TAG.ExifImageWidth, 24, (3, 48 << 16)), (TAG.ExifImageHeight, 16, (4, 70_000))):
        expected = expected.replace(
            struct.pack(">HHIH2x", tag, 3, 1, old), struct.pack(">HHII", tag, new[0], 1, new[1])
        )
    assert actual == expected + thumbnail_ifd + (trailer and bytes(len(THUMBNAIL)) + trailer)


@given(st.integers(0, 250), st.binary(min_size=1, max_size=4), st.integers(100, 300))
def test_update_exif_returns_valid_block_for_corrupt_input(position, patch, length):
    exif = build_exif(6)[6:]
    exif = (exif[:position] + patch + exif[position + len(patch) :])[:length]
    assert not is_valid_exif(exif) or len(update_exif(exif, 2, 3)) <= len(exif)


fields = st.dictionaries(st.integers(0, 999), st.binary(max_size=9).map(lambda data: Field(7, len(data), data)))


@given(st.sampled_from("<>"), fields, fields, fields)
def test_serialize_exif_round_trips(byte_order, first, second, third):
    tree = first | {IFD.Exif: second | {IFD.Interop: third}}
    assert parse_exif(serialize_exif(byte_order, tree)) == (byte_order, tree)


def test_update_xmp_rewrites_geometry_and_removes_thumbnails():
    template = """<a tiff:Orientation='%d' exif:PixelXDimension="%d"><tiff:ImageLength>%d</tiff:ImageLength>%s é</a>"""
    original = template % (6, 24, 16, "<xmp:Thumbnails><rdf:Alt>base64</rdf:Alt></xmp:Thumbnails>")
    assert update_xmp(original.encode(), 48, 32).decode() == template % (1, 32, 48, "")
