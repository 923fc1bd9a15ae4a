"""EXIF blocks. They are patched in place, because maker notes contain offsets into the block."""

import struct

from PIL import ExifTags, TiffTags

from sdk.image_io.metadata.ifd import Field, FieldTree, Ifd, TiffLayout

EXIF_PREFIX = b"Exif\0\0"

_TAG = ExifTags.Base
_THUMBNAIL_TAGS = ((_TAG.JpegIFOffset, _TAG.JpegIFByteCount), (_TAG.StripOffsets, _TAG.StripByteCounts))


def strip_exif_prefix(data: bytes | None) -> bytes | None:
    """Return the TIFF structure in `data`, which some encoders prefix once or twice."""
    return (data or b"").removeprefix(EXIF_PREFIX).removeprefix(EXIF_PREFIX) or None


def is_valid_exif(exif: bytes) -> bool:
    """Return whether the first IFD of `exif` can be parsed. The other functions of this module require that."""
    try:
        _read_first_ifd(exif)
    except (struct.error, OverflowError):
        return False
    return True


def parse_exif(exif: bytes) -> tuple[str, FieldTree]:
    """Return the byte order and the fields of `exif`, without the thumbnail."""
    layout, first_ifd = _read_first_ifd(exif)
    return layout.byte_order, layout.read_tree(exif, first_ifd)


def serialize_exif(byte_order: str, tree: FieldTree) -> bytes:
    """Invert `parse_exif`."""
    header = struct.pack(f"{byte_order}2sHI", b"II" if byte_order == "<" else b"MM", 42, 8)
    return header + TiffLayout(byte_order).pack_tree(tree, len(header))


def has_adobe_rgb_marker(exif: bytes) -> bool:
    """Return whether the interoperability index is R03, which DCF defines as Adobe RGB."""
    node: Field | FieldTree | None = parse_exif(exif)[1]
    for tag in (ExifTags.IFD.Exif, ExifTags.IFD.Interop, ExifTags.Interop.InteropIndex):
        node = node.get(tag) if isinstance(node, dict) else None
    return isinstance(node, Field) and node.data.startswith(b"R03")


def update_exif(exif: bytes, height: int, width: int) -> bytes:
    """Return `exif` with orientation 1, the given size and no thumbnail. All other bytes keep their offsets."""
    layout, first_ifd = _read_first_ifd(exif)
    exif_ifd = layout.read_sub_ifd(exif, first_ifd, ExifTags.IFD.Exif)
    updated = bytearray(exif)
    for ifd, tag, value in (
        (first_ifd, _TAG.Orientation, 1),
        (first_ifd, _TAG.ImageWidth, width),
        (first_ifd, _TAG.ImageLength, height),
        (exif_ifd, _TAG.ExifImageWidth, width),
        (exif_ifd, _TAG.ExifImageHeight, height),
    ):
        if ifd and tag in ifd.fields:
            is_short = ifd.fields[tag].type == TiffTags.SHORT and value < 2**16
            field_type, value_format = (TiffTags.SHORT, "H") if is_short else (TiffTags.LONG, "I")
            packed = struct.pack(layout.byte_order + value_format, value)
            layout.entry.pack_into(updated, ifd.entry_offsets[tag], tag, field_type, 1, packed)
    if first_ifd.next_offset:
        layout.pointer.pack_into(updated, first_ifd.link_offset, 0)
        for start, length in sorted(_locate_thumbnail(exif, layout, first_ifd.next_offset), reverse=True):
            # Erased as well as unlinked: a thumbnail can show what was cropped from the image.
            is_last = not any(updated[start + length :])
            updated[start : len(updated) if is_last else start + length] = b"" if is_last else bytes(length)
    return bytes(updated)


def _read_first_ifd(exif: bytes) -> tuple[TiffLayout, Ifd]:
    layout = TiffLayout.from_header(exif)
    return layout, layout.read_ifd(exif, layout.read_first_offset(exif))


def _locate_thumbnail(exif: bytes, layout: TiffLayout, ifd_offset: int) -> list[tuple[int, int]]:
    try:
        fields = layout.read_ifd(exif, ifd_offset).fields
    except (struct.error, OverflowError):
        return []
    return [
        (start, length)
        for tags in _THUMBNAIL_TAGS
        for start, length in zip(*(layout.unpack_integers(fields.get(tag)) for tag in tags), strict=False)
        if start > ifd_offset or exif.startswith(b"\xff\xd8", start)  # Editors leave stale offsets behind.
    ]
