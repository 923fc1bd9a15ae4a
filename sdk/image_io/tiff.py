"""TIFF. Pillow decodes pages of up to 8 bits; tifffile decodes the others, which Pillow truncates or rejects."""

import io
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import ExifTags, Image, TiffTags
from tifffile import COMPRESSION, EXTRASAMPLE, FILETYPE, PHOTOMETRIC, RESUNIT

from sdk.errors import InputError
from sdk.image_io.arrays import (
    apply_orientation,
    cast_to_uint16,
    get_channel_count,
    get_max_value,
    is_gray,
    is_transposed,
    rescale_values,
    unpremultiply_alpha,
)
from sdk.image_io.formats import ImageFormat
from sdk.image_io.image import DecodedFrame, DecodedImage, ImageDecoder, validate_pixel_count
from sdk.image_io.metadata.blocks import Metadata
from sdk.image_io.metadata.exif import parse_exif, serialize_exif
from sdk.image_io.metadata.ifd import Field, FieldTree, TiffLayout
from sdk.image_io.metadata.photoshop import parse_resources
from sdk.image_io.pillow import decode_pillow_frame

_TAG = ExifTags.Base
_XMP_TAG, _IPTC_TAG, _PHOTOSHOP_TAG = 700, 33723, 34377
_DESCRIPTIVE_TAGS = {
    *(_TAG.DocumentName, _TAG.ImageDescription, _TAG.Make, _TAG.Model, _TAG.PageName, _TAG.Software, _TAG.DateTime),
    *(_TAG.Artist, _TAG.HostComputer, _TAG.Copyright, _TAG.Rating, _TAG.RatingPercent),
    *(_TAG.XPTitle, _TAG.XPComment, _TAG.XPAuthor, _TAG.XPKeywords, _TAG.XPSubject),
    *(_TAG.WhitePoint, _TAG.PrimaryChromaticities, _TAG.PrintImageMatching, ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo),
}
"""The tags of the first IFD that do not depend on how the pixels are stored."""
_FIRST_PRIVATE_TAG = 32768
_HANDLED_PRIVATE_TAGS = {*_DESCRIPTIVE_TAGS, _IPTC_TAG, _PHOTOSHOP_TAG, _TAG.InterColorProfile}
_LOSSY_COMPRESSIONS = (COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.JPEG_LOSSY)
_IMAGECODECS_COMPRESSIONS = (COMPRESSION.WEBP, COMPRESSION.JPEG2000, COMPRESSION.JPEGXL, COMPRESSION.LERC)
_COLOR_CHANNEL_COUNTS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_CANON_RAW_MARKER = b"CR\x02"
_CENTIMETERS_PER_INCH = 2.54
_MAX_CLASSIC_TIFF_SIZE = 2**32 - 2**25


class TiffDecoder(ImageDecoder):
    """Decodes TIFF and BigTIFF."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with ExitStack() as stack:
            self._file = stack.enter_context(tifffile.TiffFile(path))
            self._layout = TiffLayout(self._file.byteorder, self._file.is_bigtiff)
            self._pages = self._list_pages()
            stack.pop_all()

    def _list_pages(self) -> list[Any]:
        """Return the pages other than previews and masks. The size is validated before the file is read whole."""
        all_pages: list[Any] = list(self._file.pages)
        pages = [page for page in all_pages if not page.subfiletype & (FILETYPE.REDUCEDIMAGE | FILETYPE.MASK)]
        validate_pixel_count(sum(page.imagelength * page.imagewidth for page in pages), self.path)
        if (image_count := (self._file.imagej_metadata or {}).get("images", 0)) > len(all_pages):
            raise InputError(f"{self.path} is an ImageJ stack of {image_count} images in one page. Save it in parts.")
        if not all_pages or self._layout.read_ifd(self.data, all_pages[-1].offset).next_offset >= len(self.data):
            raise ValueError(f"page {len(all_pages) + 1} is missing")  # tifffile only logs this.
        if not pages or self._file.is_dng or self.data.startswith(_CANON_RAW_MARKER, 8):
            raise InputError(
                f"{self.path} is a camera raw file, or a TIFF with only a preview. Export it as a 16-bit TIFF or PNG."
            )
        return pages

    @property
    def size(self) -> tuple[int, int]:
        page = self._pages[0]
        size = page.imagelength, page.imagewidth
        return size[::-1] if is_transposed(_get_orientation(page)) else size

    @property
    def is_lossy(self) -> bool:
        return any(page.compression in _LOSSY_COMPRESSIONS for page in self._pages)

    def decode_frames(self) -> Iterator[DecodedFrame]:
        pillow_image = None
        for page in self._pages:
            bit_depth = max(int(np.max(page.bitspersample)), 8)
            if bit_depth > 8 or _is_rejected_by_pillow(page):
                pixels = apply_orientation(self._decode_with_tifffile(page), _get_orientation(page))
            else:
                pillow_image = pillow_image or Image.open(io.BytesIO(self.data), formats=["TIFF"])
                pillow_image.seek(page.index)
                pixels = decode_pillow_frame(pillow_image)  # Pillow applies the orientation of a TIFF.
            icc_profile = None if page.photometric == PHOTOMETRIC.CIELAB else page.iccprofile
            yield DecodedFrame(pixels, bit_depth, page.photometric == PHOTOMETRIC.SEPARATED, icc_profile)

    def _decode_with_tifffile(self, page: Any) -> np.ndarray:
        color_count = _COLOR_CHANNEL_COUNTS.get(page.photometric)
        extra_count = page.samplesperpixel - (color_count or 0)
        is_cmyk = page.photometric == PHOTOMETRIC.SEPARATED
        is_supported = color_count and 0 <= extra_count <= int(not is_cmyk) and page.imagedepth == 1
        if not is_supported or page.dtype is None or page.dtype.kind not in ("u" if is_cmyk else "uif"):
            raise InputError(
                f"{self.path} has {page.samplesperpixel} {page.dtype} samples per pixel with photometric "
                f"interpretation {getattr(page.photometric, 'name', page.photometric)}, expected gray or RGB with "
                "optional alpha, or CMYK. Convert it to one of these."
            )
        values = page.asarray(squeeze=False)[:, 0]
        values = np.moveaxis(values[..., 0], 0, -1) if len(values) > 1 else values[0]
        if values.dtype.kind == "f":
            values = values.astype(np.float32)
        elif values.dtype not in (np.uint8, np.uint16):
            values = cast_to_uint16(values)
        elif page.bitspersample != 8 * values.itemsize:
            values = rescale_values(values, 2**page.bitspersample - 1, get_max_value(values.dtype))
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            values[..., 0] = get_max_value(values.dtype) - values[..., 0]
        if _has_unspecified_channel(page):
            values = values[..., :color_count]
        elif EXTRASAMPLE.ASSOCALPHA in page.extrasamples:
            values = unpremultiply_alpha(values)
        return values[..., 0] if values.shape[2] == 1 else values

    def read_metadata(self) -> Metadata:
        page = self._pages[0]
        ifd = self._layout.read_ifd(self.data, page.offset)
        payloads = {tag: field.data for tag, field in ifd.fields.items()}
        descriptive = _select_descriptive_fields(self._layout.read_tree(self.data, ifd))
        omitted_labels = [
            f"TIFF tag {tifffile.TIFF.TAGS.get(tag, str(tag))}"
            for tag in ifd.fields
            if tag >= _FIRST_PRIVATE_TAG and tag not in _HANDLED_PRIVATE_TAGS
        ]
        if page.is_shaped or page.is_imagej or page.is_ome:  # These descriptions state the input's dimensions.
            descriptive.pop(_TAG.ImageDescription, None)
            omitted_labels += [] if page.is_shaped else ["ImageJ or OME description"]
        if _has_unspecified_channel(page):
            omitted_labels.append("extra channels")
        photoshop = parse_resources(payloads.get(_PHOTOSHOP_TAG, b""))
        return replace(
            photoshop,
            exif=serialize_exif(self._layout.byte_order, descriptive) if descriptive else None,
            xmp=payloads.get(_XMP_TAG),
            iptc=payloads.get(_IPTC_TAG, photoshop.iptc),
            dpi=_get_dpi(page),
            omitted_labels=tuple(omitted_labels),
        )

    def close(self) -> None:
        self._file.close()


def encode_tiff(image: DecodedImage, image_format: ImageFormat, quality: int | None) -> bytes:
    """Encode `image` as a Deflate-compressed TIFF, with the metadata on its first page."""
    metadata = image.metadata
    byte_order, fields = parse_exif(metadata.exif) if metadata.exif else ("<", {})
    fields = _select_descriptive_fields(fields)
    for tag, payload in ((_XMP_TAG, metadata.xmp), (_PHOTOSHOP_TAG, metadata.photoshop_resources)):
        if payload:
            fields[tag] = Field(TiffTags.BYTE, len(payload), payload)
    if metadata.iptc:
        fields[_IPTC_TAG] = Field(TiffTags.UNDEFINED, len(metadata.iptc), metadata.iptc)

    layout = TiffLayout(byte_order, sum(frame.nbytes for frame in image.frames) > _MAX_CLASSIC_TIFF_SIZE)
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer, bigtiff=layout.is_bigtiff, byteorder="<" if byte_order == "<" else ">") as writer:
        for frame in image.frames:
            has_alpha = not image.is_cmyk and get_channel_count(frame) % 2 == 0
            writer.write(
                frame,
                photometric="separated" if image.is_cmyk else "minisblack" if is_gray(frame) else "rgb",
                planarconfig="contig" if frame.ndim == 3 else None,
                extrasamples=["unassalpha"] if has_alpha else None,
                compression="zlib",
                predictor=frame.dtype.kind == "u",
                iccprofile=image.color_space.icc_profile,
                resolution=metadata.dpi,
                metadata=None,
                software=False,
            )
    return _add_fields(buffer.getvalue(), layout, fields) if fields else buffer.getvalue()


def _add_fields(data: bytes, layout: TiffLayout, fields: FieldTree) -> bytes:
    """Append a copy of the first IFD that includes `fields`. tifffile cannot write the EXIF and GPS IFDs."""
    first_ifd = layout.read_ifd(data, layout.read_first_offset(data))
    padding = bytes(len(data) % 2)
    offset, pointer_size = len(data) + len(padding), layout.pointer.size
    new_ifd = layout.pack_tree({**fields, **first_ifd.fields}, offset, first_ifd.next_offset)
    body = memoryview(data)[2 * pointer_size :]
    return b"".join([data[:pointer_size], layout.pointer.pack(offset), body, padding, new_ifd])


def _select_descriptive_fields(fields: FieldTree) -> FieldTree:
    return {tag: field for tag, field in fields.items() if tag in _DESCRIPTIVE_TAGS}


def _is_rejected_by_pillow(page: Any) -> bool:
    """Return whether an 8-bit page has a compression or an alpha layout that Pillow lacks."""
    has_unusual_alpha = page.extrasamples and page.photometric not in (PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
    return bool(has_unusual_alpha) or page.compression in _IMAGECODECS_COMPRESSIONS


def _has_unspecified_channel(page: Any) -> bool:
    return EXTRASAMPLE.UNSPECIFIED in page.extrasamples


def _get_orientation(page: Any) -> int:
    return page.tags.valueof(_TAG.Orientation, 1)


def _get_dpi(page: Any) -> tuple[float, float] | None:
    factor = {RESUNIT.INCH: 1, RESUNIT.CENTIMETER: _CENTIMETERS_PER_INCH}.get(page.resolutionunit, 0)
    horizontal, vertical = (factor * resolution for resolution in page.resolution)
    if min(horizontal, vertical) <= 1:
        return None
    return (vertical, horizontal) if is_transposed(_get_orientation(page)) else (horizontal, vertical)
