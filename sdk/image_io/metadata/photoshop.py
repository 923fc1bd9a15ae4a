"""Photoshop image resource blocks, which hold IPTC in JPEG and all metadata in PSD."""

import struct
from collections.abc import Iterator

from sdk.image_io.metadata.blocks import Metadata
from sdk.image_io.metadata.exif import strip_exif_prefix

_SIGNATURE = b"8BIM"
_IPTC_ID, _EXIF_ID, _XMP_ID = 1028, 1058, 1060
_DISCARDED_IDS = {1032, 1033, 1036, 1039, 1050, 1059}
"""Guides, thumbnails and slices describe the input's pixels. The ICC profile and EXIF have blocks of their own."""


def parse_resources(data: bytes) -> Metadata:
    """Split resource blocks into IPTC, EXIF, XMP and the remaining blocks."""
    payloads: dict[int, bytes] = {}
    remaining = []
    for resource_id, payload, block in _iterate_resources(data):
        if resource_id in (_IPTC_ID, _EXIF_ID, _XMP_ID):
            payloads[resource_id] = payload
        elif resource_id not in _DISCARDED_IDS:
            remaining.append(block)
    return Metadata(
        exif=strip_exif_prefix(payloads.get(_EXIF_ID)),
        xmp=payloads.get(_XMP_ID),
        iptc=payloads.get(_IPTC_ID),
        photoshop_resources=b"".join(remaining) or None,
    )


def pack_iptc_resource(iptc: bytes | None) -> bytes:
    """Return the resource block for `iptc`, or nothing."""
    return struct.pack(">4sH2xI", _SIGNATURE, _IPTC_ID, len(iptc)) + iptc + bytes(len(iptc) % 2) if iptc else b""


def _iterate_resources(data: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield the identifier, the payload and the whole block. The name and the payload are padded to even lengths."""
    position = 0
    while data.startswith(_SIGNATURE, position) and position + 12 <= len(data):
        resource_id, name_length = struct.unpack_from(">HB", data, position + 4)
        start = position + 6 + (name_length + 2) // 2 * 2 + 4
        length = int.from_bytes(data[start - 4 : start])
        if start + length > len(data):
            return
        yield resource_id, data[start : start + length], data[position : start + length] + bytes(length % 2)
        position = start + length + length % 2
